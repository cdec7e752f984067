"""Timelines worked by hand for windows, the front end, a separate first token and clients that stop."""

import pytest

from engine.simulators import MS, ONE_MS_A_TOKEN, PS_PER_MS, check_timeline, fleet, ms, on_both_simulators, pool
from fleetfit.engine.spec import StepCost

TIMELINES = {
    # After the prefill, steps of 10 ms plus 3, 4, 5, 5, 5 and 5.
    "decodes stop slowing down when the window is full": (
        fleet(pool(StepCost(base_ps=10 * PS_PER_MS, window_token_ps=PS_PER_MS, window_tokens=5))),
        [(0, 2, 7)],
        {"first_token_ns": ms(10), "max_gap_ns": ms(15), "end_ns": ms(97)},
    ),
    # Chunks of 1 + 2 + 3, 4 + 5 + 5 and 5 + 5 pairs.
    "a window fills inside a chunk": (
        fleet(pool(StepCost(window_pair_ps=PS_PER_MS, window_tokens=5), token_budget=3)),
        [(0, 8, 1)],
        {"first_token_ns": ms(30)},
    ),
    "a short prompt overtakes in the front end": (
        fleet(pool(replicas=2, router="round-robin"), front_end=ONE_MS_A_TOKEN),
        [(0, 20, 1), (1 * MS, 4, 1)],
        {"arrival_ns": ms(0, 1), "replica": [1, 0], "started_ns": ms(25, 10), "end_ns": ms(35, 20)},
    ),
    "requests that leave the front end together go in input order": (
        fleet(pool(max_num_seqs=1), front_end=ONE_MS_A_TOKEN),
        [(0, 5, 1), (1 * MS, 4, 1)],
        {"started_ns": ms(10, 20)},
    ),
    "a request in the front end is in flight": (
        fleet(pool(), front_end=ONE_MS_A_TOKEN, max_in_flight=1),
        [(0, 5, 1), (0, 5, 1)],
        {"started_ns": ms(10, 30)},
    ),
    "a separate first token takes a step of its own": (
        fleet(pool(separate_first_token=True, max_num_seqs=1)),
        [(0, 10, 2), (0, 10, 1)],
        {"started_ns": ms(0, 30), "first_token_ns": ms(20, 50), "end_ns": ms(30, 50)},
    ),
    "a prefill after a preemption emits its token": (
        fleet(pool(separate_first_token=True, block_size=4, blocks=4, max_model_len=16)),
        [(0, 8, 3), (0, 8, 3)],
        {"preemptions": [0, 1], "first_token_ns": ms(20, 20), "end_ns": ms(40, 60)},
    ),
    "closed-loop clients send nothing from the end of the duration on": (
        fleet(pool(), max_in_flight=1, closed_loop=True, send_until_ns=40 * MS),
        [(0, 10, 2)] * 4,
        {"arrival_ns": ms(0, 20), "end_ns": ms(20, 40)},
    ),
}


@on_both_simulators
@pytest.mark.parametrize("name", TIMELINES)
def test_timeline(name, run):
    check_timeline(run, *TIMELINES[name])
