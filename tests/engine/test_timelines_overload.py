"""The gateway, timeouts, scaling and failures, worked by hand."""

import pytest
from reference import Row

from engine.simulators import FIFTY_MS_LATENCY, MS, PS_PER_MS, check_timeline, fleet, ms, on_both_simulators, pool
from fleetfit.engine.spec import GatewaySpec, RetrySpec, ScalingSpec, TrackingSpec


def guarded(one_pool=None, **gateway):
    return fleet(one_pool or pool(), gateway=GatewaySpec(**gateway))


def scaled(replicas, most, router="least-loaded", **scaling):
    return pool(replicas=replicas, router=router, max_num_seqs=1, scaling=ScalingSpec(max_replicas=most, **scaling))


def tracking(metric, target_thousandths, cooldown_ms=0):
    return TrackingSpec(
        metric=metric, target_thousandths=target_thousandths, period_ns=15 * MS, cooldown_ns=cooldown_ms * MS
    )


TIMELINES = {
    "the backlog is limited for each replica": (
        guarded(pool(replicas=2), max_requests=1),
        [(0, 10, 1)] * 3 + [(10 * MS, 10, 1)],
        {"reason": ["", "", "queue-full", ""], "replica": [0, 1, -1, 0]},
    ),
    "a prompt stops counting at its first token": (
        guarded(max_unanswered_tokens=10),
        [(0, 10, 5), (5 * MS, 1, 1), (10 * MS, 1, 1)],
        {"reason": ["", "queue-full", ""]},
    ),
    "a low priority is shed first": (
        guarded(max_requests=4, shares_thousandths=(1000, 500)),
        [(0, 10, 1, priority) for priority in (1, 1, 7, -1, 0, 0)],
        {"reason": ["", "", "queue-full", "", "", "queue-full"]},
    ),
    "before any first token, each request ahead costs one's own prefill": (
        guarded(max_ttft_ns=20 * MS, prompt_token_ps=PS_PER_MS),
        [(0, 10, 1)] * 3,
        {"reason": ["", "", "predicted-late"]},
    ),
    # The gap is 10 ms, for the idle spell does not count: 1, 11 and 21 ms are predicted.
    "after it, the time between first tokens": (
        guarded(max_ttft_ns=20 * MS, prompt_token_ps=PS_PER_MS),
        [(50 * MS, 1, 1)] + [(100 * MS, 1, 1)] * 3,
        {"reason": ["", "", "", "predicted-late"]},
    ),
    "a hit shortens the prediction": (
        guarded(pool(prefix_caching=True), max_ttft_ns=20 * MS, prompt_token_ps=PS_PER_MS),
        [Row(0, 30, 1), Row(0, 30, 1, assumed_tokens=10)],
        {"reason": ["predicted-late", ""]},
    ),
    # The first's prompt and output leave its bucket full again at 31 ms, and 10 more tokens would make that 41.
    "a full bucket lets in any prompt, and tenants have their own": (
        guarded(earn_token_ps=(PS_PER_MS,) * 3, burst_ns=20 * MS),
        [Row(0, 30, 1), Row(0, 30, 1, tenant=1), Row(20 * MS, 10, 1), Row(21 * MS, 10, 1)],
        {"reason": ["", "", "rate-limited", ""]},
    ),
    "retries come after 10, 20 and 40 ms": (
        fleet(pool(), gateway=GatewaySpec(max_requests=1), retry=RetrySpec(retries=3, backoff_ns=10 * MS)),
        [(0, 10, 5), (0, 10, 1)],
        {"attempts": [1, 4], "arrival_ns": [0, 0], "started_ns": ms(0, 70)},
    ),
    "a request that ends at its timeout is served": (
        fleet(pool(), retry=RetrySpec(timeout_ns=30 * MS)),
        [(0, 10, 3), (0, 10, 4)],
        {"reason": ["", "timed-out"], "generated_tokens": [3, 0], "end_ns": [30 * MS, -1]},
    ),
    "an attempt that is given up keeps its slot until the next pass": (
        fleet(pool(max_num_seqs=1), retry=RetrySpec(timeout_ns=25 * MS)),
        [(0, 10, 9), (20 * MS, 10, 1)],
        {"started_ns": [-1, 30 * MS]},
    ),
    "the run stops at the last timeout, in the middle of a step": (
        fleet(pool(), retry=RetrySpec(timeout_ns=25 * MS)),
        [(0, 10, 9)],
        {"status": ["rejected"], "busy_ns": ms(25), "paid_ns": ms(25)},
    ),
    "a retry finds the blocks of the attempt before": (
        fleet(pool(token_budget=4, prefix_caching=True), retry=RetrySpec(timeout_ns=25 * MS, retries=1, backoff_ns=MS)),
        [(0, 16, 1)],
        {"attempts": [2], "cached_tokens": [12], "started_ns": ms(30), "end_ns": ms(40)},
    ),
    "a replica is paid for from its order, and serves after its cold start": (
        fleet(scaled(1, 2, "shared-queue", cold_start_ns=20 * MS, schedule=((5 * MS, 2),))),
        [(0, 10, 5), (0, 10, 1)],
        {"replica": [0, 1], "started_ns": ms(0, 25), "paid_ns": ms(50 + 45)},
    ),
    "a draining replica finishes its work and takes no more": (
        fleet(scaled(2, 2, schedule=((5 * MS, 1),))),
        [(0, 10, 5), (0, 10, 2), (6 * MS, 10, 1), (7 * MS, 10, 1)],
        {"replica": [0, 1, 0, 0], "paid_ns": ms(70 + 20)},
    ),
    "a draining replica serves again with no cold start": (
        fleet(scaled(2, 2, cold_start_ns=900 * MS, schedule=((5 * MS, 1), (15 * MS, 2)))),
        [(0, 10, 5), (0, 10, 2), (30 * MS, 10, 1)],
        {"replica": [0, 1, 1], "paid_ns": ms(100)},
    ),
    # At 15 ms it wants 7 and gets 4; at 30 ms it gets 7.
    "tracking grows to at most four at first": (
        fleet(scaled(1, 9, "shared-queue", tracking=tracking("concurrency", 1000, cooldown_ms=900))),
        [(0, 10, 10)] * 7,
        {"started_ns": ms(0, 15, 15, 15, 30, 30, 30), "paid_ns": ms(130 + 3 * 115 + 3 * 100)},
    ),
    # They run one by one until 180 ms. At 30 ms six are left, but the 7 that it wanted at 15 ms still stands.
    "tracking grows to the largest recommendation within the cool-down": (
        fleet(scaled(1, 9, tracking=tracking("concurrency", 1000, cooldown_ms=900))),
        [(0, 10, 2)] * 5 + [(0, 10, 4)] * 2,
        {"paid_ns": ms(180 + 3 * 165 + 3 * 150)},
    ),
    "the first count holds until the cool-down is over": (
        fleet(scaled(3, 3, tracking=tracking("queue", 1000, cooldown_ms=45))),
        [(0, 10, 10)],
        {"paid_ns": ms(100 + 2 * 45)},
    ),
    "tracking leaves a total within a tenth of its target alone": (
        fleet(scaled(1, 2, tracking=tracking("concurrency", 910))),
        [(0, 10, 10)],
        {"paid_ns": ms(100)},
    ),
    "and grows just beyond it": (
        fleet(scaled(1, 2, tracking=tracking("concurrency", 909))),
        [(0, 10, 10)],
        {"paid_ns": ms(100 + 85)},
    ),
    "a failure loses the step and the output, and is not a retry": (
        fleet(scaled(2, 2, failures=((25 * MS, 0),))),
        [(0, 10, 3)],
        {"replica": [1], "attempts": [1], "first_token_ns": ms(35), "busy_ns": ms(55), "paid_ns": ms(25 + 55)},
    ),
    "requests wait for a replacement": (
        fleet(scaled(1, 1, cold_start_ns=100 * MS, failures=((25 * MS, 0),), replaces_failed=True)),
        [(0, 10, 3)],
        {"started_ns": ms(125), "end_ns": ms(155), "paid_ns": ms(155)},
    ),
    "a copy keeps the timeout": (
        fleet(scaled(2, 2, failures=((25 * MS, 0),)), retry=RetrySpec(timeout_ns=40 * MS)),
        [(0, 10, 3)],
        {"reason": ["timed-out"], "paid_ns": ms(25 + 40)},
    ),
    "KV that a failed replica pins is computed again": (
        fleet(scaled(2, 2, failures=((30 * MS, 0),)), pool(), transfer=FIFTY_MS_LATENCY),
        [(0, 10, 1)],
        {"started_ns": ms(30), "end_ns": ms(100), "busy_ns": ms(20, 10)},
    ),
    "a failure in the decode pool frees the blocks pinned for it": (
        fleet(pool(blocks=16, max_model_len=16), scaled(2, 2, failures=((30 * MS, 0),)), transfer=FIFTY_MS_LATENCY),
        [(0, 10, 1)],
        {"replica": [1], "started_ns": ms(30), "end_ns": ms(100)},
    ),
}


@on_both_simulators
@pytest.mark.parametrize("name", TIMELINES)
def test_timeline(name, run):
    check_timeline(run, *TIMELINES[name])
