"""Timelines worked by hand for what happens when memory runs out. Steps take 10 ms unless a case sets a cost."""

import pytest

from engine.simulators import MS, PS_PER_MS, check_timeline, fleet, ms, on_both_simulators, pool
from fleetfit.engine.spec import UNLIMITED, StepCost, SwapSpec

# In four blocks of four, A and B each hold two after their prefill, and then both need a third.
A_AND_B = [(0, 8, 3), (0, 8, 3)]
ONE_MS_A_PREFILL_TOKEN = StepCost(base_ps=10 * PS_PER_MS, prefill_token_ps=PS_PER_MS)


def four_blocks(*cost, **settings):
    return fleet(pool(*cost, block_size=4, blocks=4, max_model_len=16, **settings))


def one_ms_a_token(host_blocks=UNLIMITED, **settings):
    return SwapSpec(host_blocks=host_blocks, token_ps=PS_PER_MS, **settings)


def preemptive(swap):
    return fleet(pool(scheduler="round-robin", quanta=(2,), max_num_seqs=1, blocks=20, max_model_len=20, swap=swap))


TIMELINES = {
    "TensorRT-LLM holds back a request that could not finish, and preempts nobody": (
        four_blocks(reserve_full_output=True),
        A_AND_B,
        {"started_ns": ms(0, 30), "end_ns": ms(30, 60), "preemptions": [0, 0]},
    ),
    "it reserves no block for the last token": (
        four_blocks(reserve_full_output=True),
        [(0, 6, 3), (0, 6, 3)],
        {"started_ns": [0, 0]},
    ),
    "a preempted request recomputes all 9 tokens": (
        four_blocks(ONE_MS_A_PREFILL_TOKEN),
        A_AND_B,
        {"first_token_ns": ms(26, 26), "end_ns": ms(46, 46 + 19 + 10)},
    ),
    "A's growth takes only B's second block, so B recomputes 5 tokens": (
        four_blocks(ONE_MS_A_PREFILL_TOKEN, prefix_caching=True),
        A_AND_B,
        {"preemptions": [0, 1], "first_token_ns": ms(26, 26), "end_ns": ms(46, 46 + 15 + 10)},
    ),
    "A's further growth takes B's first block too": (
        four_blocks(ONE_MS_A_PREFILL_TOKEN, prefix_caching=True),
        [(0, 8, 6), (0, 8, 3)],
        {"end_ns": ms(76, 76 + 19 + 10)},
    ),
    "sequence blocks keep a second request out": (
        fleet(pool(block_size=4, blocks=5, max_model_len=8, sequence_blocks=2)),
        [(0, 2, 2), (0, 2, 2)],
        {"started_ns": ms(0, 20)},
    ),
    # B goes out from 10 to 18 ms, and comes in from 38 to 46 ms.
    "a step stalls for a page-out, which is not busy time": (
        four_blocks(swap=one_ms_a_token(host_blocks=2)),
        A_AND_B,
        {
            "preemptions": [0, 1],
            "end_ns": ms(38, 66),
            "max_gap_ns": ms(18, 46),
            "busy_ns": ms(50),
            "swapped_out_tokens": [8],
            "swapped_in_tokens": [8],
        },
    ),
    "a free copy takes a nanosecond": (
        four_blocks(swap=SwapSpec(host_blocks=2, token_ps=0)),
        A_AND_B,
        {"end_ns": [30 * MS + 1, 50 * MS + 2]},
    ),
    "with the host full a request loses its KV": (
        four_blocks(swap=one_ms_a_token(host_blocks=1)),
        A_AND_B,
        {"preemptions": [0, 1], "end_ns": ms(30, 50), "swapped_out_tokens": [0], "swapped_in_tokens": [0]},
    ),
    # AABBA, in at most 9 + 5 blocks.
    "at the watermark a paused request stays": (
        preemptive(one_ms_a_token(watermark_blocks=14)),
        [(0, 8, 3), (0, 4, 2)],
        {"end_ns": ms(50, 40), "swapped_out_tokens": [0]},
    ),
    # B's second step makes it 9 + 5 blocks. A goes out from 30 to 39 ms, and comes in from 40 to 49 ms.
    "above the watermark a paused request is paged out while the GPU computes": (
        preemptive(one_ms_a_token(watermark_blocks=13)),
        [(0, 8, 3), (0, 4, 2)],
        {"end_ns": ms(59, 40), "busy_ns": ms(50), "swapped_out_tokens": [9], "swapped_in_tokens": [9]},
    ),
    "the watermark drops nobody's KV when the host is full": (
        preemptive(one_ms_a_token(host_blocks=8, watermark_blocks=13)),
        [(0, 8, 3), (0, 4, 2)],
        {"end_ns": ms(50, 40), "preemptions": [0, 0], "swapped_out_tokens": [0]},
    ),
    # At 20 ms B evicts A, and is blocked until 29 ms. A comes in from 39 to 48 ms.
    "admission waits for the page-out that it caused": (
        fleet(pool(scheduler="mlfq", quanta=(1, UNLIMITED), blocks=12, max_model_len=12, swap=one_ms_a_token())),
        [(0, 8, 4), (15 * MS, 8, 1)],
        {"started_ns": ms(0, 29), "end_ns": ms(68, 39), "preemptions": [1, 0]},
    ),
    # The second step overdraws memory. A is first in input order, so it is away from 20 to 70 ms.
    "a fixed delay starts after the step that overdraws memory": (
        four_blocks(swap_delay_ns=50 * MS),
        A_AND_B,
        {"end_ns": ms(80, 30), "busy_ns": ms(40), "swapped_out_tokens": [9], "swapped_in_tokens": [9]},
    ),
    # A leaves at 20 ms. At 40 ms it comes back to find B still there, and leaves until 60 ms.
    "a request comes back from a fixed delay whether or not there is room": (
        four_blocks(swap_delay_ns=20 * MS),
        [(0, 8, 3), (0, 8, 5)],
        {"end_ns": ms(70, 50), "swapped_out_tokens": [18], "swapped_in_tokens": [18]},
    ),
    "a fixed delay takes the largest rank first": (
        four_blocks(scheduler="priority", swap_delay_ns=50 * MS),
        [(0, 8, 3, 0), (0, 8, 3, 1)],
        {"end_ns": ms(30, 80)},
    ),
}


@on_both_simulators
@pytest.mark.parametrize("name", TIMELINES)
def test_timeline(name, run):
    check_timeline(run, *TIMELINES[name])
