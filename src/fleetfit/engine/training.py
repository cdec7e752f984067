"""Made-up runs that show the C compiler which of the engine's branches are common. setup.py runs this while building.

They change how the machine code is laid out, and no result. Code that they never reach is compiled for size, so a new
feature needs a run here. New routers and queue orders get one by being in their tables.
"""

from array import array
from dataclasses import replace
from itertools import accumulate
from random import Random

from fleetfit.engine.loop import Engine
from fleetfit.engine.queue_order import QUEUE_ORDERS
from fleetfit.engine.routers import ROUTERS
from fleetfit.engine.spec import (
    DraftSpec,
    FleetSpec,
    GatewaySpec,
    HostCacheSpec,
    HybridSpec,
    LinkSpec,
    PoolSpec,
    RetrySpec,
    RouterSpec,
    ScalingSpec,
    StepCost,
    SwapSpec,
    TrackingSpec,
)

_Columns = dict[str, list[int]]

_S = 10**9
_US_IN_PS = 10**6
_COST = StepCost(
    base_ps=1_000 * _US_IN_PS,
    context_token_ps=40_000,
    attention_pair_ps=1_000,
    token_curve=((0, 6_000 * _US_IN_PS), *((2**power, (6_000 + 20 * 2**power) * _US_IN_PS) for power in range(4, 14))),
    host_base_ps=500 * _US_IN_PS,
)
_POOL = PoolSpec(
    cost=_COST,
    replicas=4,
    token_budget=4_096,
    max_num_seqs=256,
    block_size=16,
    blocks=30_000,
    async_scheduling=True,
    prefix_caching=True,
)
_CRAMPED = replace(_POOL, replicas=2, blocks=2_000, max_num_seqs=24)
_COMMON_REQUESTS = 20_000
_RARE_REQUESTS = 1_500


def _fleet(*pools: PoolSpec) -> FleetSpec:
    if len(pools) == 2:
        pools = replace(pools[0], role="prefill"), replace(pools[1], role="decode")
    return FleetSpec(pools=pools, transfer=LinkSpec(token_ps=2 * _US_IN_PS), front_end=LinkSpec(latency_ns=_S // 200))


def _traffic(requests: int, per_s: float) -> _Columns:
    random = Random(1)
    return {
        "arrival_ns": list(accumulate(int(random.expovariate(per_s) * _S) for _ in range(requests))),
        "prompt_tokens": [1 + int(random.expovariate(1 / 1_000)) for _ in range(requests)],
        "output_tokens": [1 + int(random.expovariate(1 / 200)) for _ in range(requests)],
    }


def _labelled(columns: _Columns) -> _Columns:
    """Adds classes, tenants, priorities, and sessions of four requests that share their first tokens."""
    rows = range(len(columns["arrival_ns"]))
    return columns | {
        "class_index": [row % 2 for row in rows],
        "tenant": [row % 3 for row in rows],
        "priority": [row % 2 for row in rows],
        "session": [row // 4 for row in rows],
        "prompt_tokens": [tokens + 1_000 for tokens in columns["prompt_tokens"]],
        "run_offsets": list(range(0, 4 * len(rows) + 1, 4)),
        "runs": [value for row in rows for value in (0, 200, 1 + row // 4, 1_000)],
    }


def _chained(columns: _Columns) -> _Columns:
    """Makes each request of a session wait for the one before."""
    turns = [row % 4 for row in range(len(columns["arrival_ns"]))]
    return columns | {
        "think_ns": [_S] * len(turns),
        "parent_offsets": [0, *accumulate(min(turn, 1) for turn in turns)],
        "parents": [turn - 1 for turn in turns if turn > 0],
    }


def _run(spec: FleetSpec, columns: _Columns) -> None:
    requests = len(columns["arrival_ns"])
    engine = Engine(spec, range(0, requests, 1_000))
    engine.records.add_rows(requests)
    engine.clients.load({name: array("q", values) for name, values in columns.items()}, 1 + ("class_index" in columns))
    engine.clients.close()
    while not engine.finished:
        engine.run(10_000)
        engine.records.take_ended()


def train() -> None:
    for per_s, router in ((5, "round-robin"), (10, "least-loaded"), (35, "least-loaded")):
        plain, pool = _traffic(_COMMON_REQUESTS, per_s), replace(_POOL, router=router)
        _run(_fleet(pool), plain)
        _run(_fleet(replace(pool, replicas=2), replace(pool, replicas=2)), plain)
    _run(_fleet(replace(_POOL, replicas=1, blocks=5_000)), plain)
    _run(_fleet(_CRAMPED), _traffic(_COMMON_REQUESTS // 4, 20))
    _run(_fleet(replace(_POOL, token_budget=256)), _traffic(_COMMON_REQUESTS // 2, 20))

    plain = _traffic(_RARE_REQUESTS, 20)
    labelled = _labelled(plain)
    cramped = replace(_CRAMPED, quanta=(8, 32, 128), deadlines_ns=(_S, 2 * _S), token_prices=(1, 2, 3))
    mlfq = replace(cramped, scheduler="mlfq", async_scheduling=False, boost_ns=10 * _S)
    tracking = TrackingSpec(metric="concurrency", target_thousandths=8_000, period_ns=5 * _S, cooldown_ns=20 * _S)
    for pool in (
        *(replace(_POOL, router=name, blocks=4_000) for name in ROUTERS if name != "user"),
        *(replace(cramped, scheduler=name) for name in QUEUE_ORDERS if name != "user"),
        replace(mlfq, swap=SwapSpec(host_blocks=10_000, token_ps=_US_IN_PS, watermark_blocks=1_800)),
        replace(mlfq, swap_delay_ns=_S // 10),
        replace(cramped, host_cache=HostCacheSpec(blocks=10_000, token_ps=_US_IN_PS)),
        replace(cramped, prefill_first=True, reserved_output_tokens=200),
        replace(_POOL, draft=DraftSpec(tokens=3, yield_millionths=2_500_000)),
        replace(_POOL, blocks=4_000, max_model_len=16_384, hybrid=HybridSpec(groups=1, window_tokens=128)),
        replace(_POOL, block_size=512, blocks=200, max_model_len=16_384, hybrid=HybridSpec(groups=3)),
        replace(_POOL, cost=replace(_COST, window_tokens=1_500, window_token_ps=20_000)),
        replace(_POOL, routing=RouterSpec(refresh_ns=_S), scaling=ScalingSpec(max_replicas=8, tracking=tracking)),
        replace(cramped, reserve_full_output=True),
        replace(_POOL, replicas=1, dp=4, router="kv-aware"),
        replace(_POOL, replicas=1, dp=4, reserve_full_output=True, attention_dp_timeout_iters=60),
    ):
        _run(_fleet(pool), labelled)
    wide = replace(_POOL, replicas=1, dp=16, cost=replace(_COST, expert_curve=_COST.token_curve))
    for pool in (wide, replace(wide, blocks=1_500), replace(_POOL, replicas=2, pp=2)):
        _run(_fleet(pool), _traffic(_RARE_REQUESTS, 60))
        _run(_fleet(pool, pool), plain)
    _run(FleetSpec(pools=(PoolSpec(cost=StepCost(base_ps=10_000 * _US_IN_PS)),)), plain)
    _run(replace(_fleet(_POOL), closed_loop=True, max_in_flight=64), plain)
    chats = _chained(_labelled(_traffic(_COMMON_REQUESTS // 2, 20)))
    _run(replace(_fleet(replace(_POOL, router="session-affinity")), users=256), chats)
    _run(replace(_fleet(_POOL, _POOL), records_timeline=True), plain)
    guarded = replace(_fleet(_CRAMPED), gateway=GatewaySpec(max_requests=40, max_ttft_ns=5 * _S))
    _run(replace(guarded, retry=RetrySpec(timeout_ns=10 * _S, retries=2, backoff_ns=_S)), labelled)
