"""Bounds on a pool's replicas, outside which a search need not look. They come from arithmetic, not from trials."""

import math
from itertools import pairwise

import numpy as np

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.engine import FleetSpec, PoolSpec
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import PS_PER_NS
from fleetfit.workload.sessions import parent_rows
from fleetfit.workload.trace import Floats, Trace

# The work of an endless stream is estimated from a sample of it, so only this share is counted on.
_SAMPLING_ALLOWANCE = 0.9
_EVEN_ROUTERS = ("least-loaded", "round-robin", "shared-queue")
# Any other router may put two requests on one replica while others idle, so it may need this many times as many.
_UNEVEN_ALLOWANCE = 4


def may_shed(simulator: Simulator, spec: FleetSpec) -> bool:
    """Whether a fleet may pass while it leaves some of its work undone."""
    return bool(spec.gateway or spec.retry.timeout_ns or simulator.target.max_rejected)


def fewest_replicas(simulator: Simulator, pool: PoolSpec, *, may_shed: bool) -> int:
    """Return the count below which the pool could not do its work in time, even in perfect batches and never idle."""
    traffic = simulator.traffic
    # Where arrivals wait for the fleet, or work may be turned away, no amount of work has to be done in time.
    closed_rate_per_ns = _least_closed_rate_per_ns(simulator)
    if (traffic.closed_loop and not closed_rate_per_ns) or (traffic.has_calls and not traffic.steady) or may_shed:
        return 1
    trace = traffic.trace
    rows = slice(0 if traffic.steady else first_measured(trace.arrival_ns, traffic), None)
    span_ns = int(trace.arrival_ns[-1] - trace.arrival_ns[rows][0])
    prompt = trace.prompt_tokens[rows].astype(np.float64)
    output = trace.output_tokens[rows].astype(np.float64)
    # Requests that may be rejected or cut short are counted as no work.
    fits = prompt + output <= pool.max_model_len
    prefills, decodes = pool.role != "decode", pool.role != "prefill"
    prefill_ns = fits * _prefill_ns(pool, prompt, reusable_tokens(trace)[rows].astype(np.float64)) * prefills
    whole_ns = prefill_ns + fits * _decode_ns(pool, prompt, output) * decodes
    if traffic.steady:
        rate_per_ns = closed_rate_per_ns or len(trace) / max(span_ns, 1)
        return max(1, math.ceil(_SAMPLING_ALLOWANCE * whole_ns.mean() * rate_per_ns))

    # Each latency has a limit, and a share of the requests that may miss it.
    deadlines = {
        limit.metric: (limit.limit_ns, 1 - limit.percentile / 100)
        for limit in simulator.target.limits
        if limit.counts_rejected and limit.percentile is not None and limit.class_name is None
    }
    demands = []
    if "ttft" in deadlines:
        demands.append((prefill_ns, *deadlines["ttft"]))
    if "e2e" in deadlines:
        demands.append((whole_ns, *deadlines["e2e"]))
    if "ttft" in deadlines and "tpot" in deadlines:
        (ttft_ns, ttft_share), (tpot_ns, tpot_share) = deadlines["ttft"], deadlines["tpot"]
        demands.append((whole_ns, ttft_ns + tpot_ns * int(output.max()), ttft_share + tpot_share))
    needs = (_on_time_work_ns(work_ns, late_share) / (span_ns + limit_ns) for work_ns, limit_ns, late_share in demands)
    return max(1, math.ceil(max(needs, default=0) - 1e-9))


def _least_closed_rate_per_ns(simulator: Simulator) -> float:
    """Clients that never pause send at least this fast, by Little's law, if the limits bound the mean latency."""
    traffic = simulator.traffic
    if not (traffic.closed_loop and traffic.steady) or traffic.has_calls:
        return 0
    means_ns = {
        limit.metric: limit.limit_ns
        for limit in simulator.target.limits
        if limit.percentile is None and limit.class_name is None
    }
    in_parts_ns = means_ns.get("ttft", math.inf) + means_ns.get("tpot", math.inf) * int(
        traffic.trace.output_tokens.max()
    )
    return (traffic.clients or 0) / max(1, min(means_ns.get("e2e", math.inf), in_parts_ns))


def most_useful_replicas(simulator: Simulator, spec: FleetSpec, alone: RunLog) -> int:
    """Return the count above which more replicas cannot help. `alone` is a run in which no request met another."""
    traffic = simulator.traffic
    if traffic.closed_loop:
        needed = (traffic.clients or 1) * _most_parallel_calls(traffic.trace)
    else:
        needed = int((np.searchsorted(alone.arrival_ns, alone.end_ns, side="right") - np.arange(len(alone))).max())
    if traffic.sample.prefixes is not None:
        needed = max(needed, _replicas_to_cache_all(spec, alone))
    is_plain = (
        traffic.sample.prefixes is None
        and spec.gateway is None
        and all(pool.router in _EVEN_ROUTERS and pool.routing.refresh_ns is None for pool in spec.pools)
    )
    return max(1, needed) * (1 if is_plain else _UNEVEN_ALLOWANCE)


def _most_parallel_calls(trace: Trace) -> int:
    """Return the most calls that a session can have in flight: one if each waits for the last, and otherwise all."""
    calls = trace.calls
    if calls is None:
        return 1
    sizes = np.bincount(trace.labels["session"].codes)
    followed = np.unique(parent_rows(trace, calls).values)
    is_chain = len(followed) == len(calls.parents.values) == len(trace) - np.count_nonzero(sizes)
    return 1 if is_chain else int(sizes.max())


def _replicas_to_cache_all(spec: FleetSpec, alone: RunLog) -> int:
    tokens = int((alone.trace.prompt_tokens + alone.generated_tokens - alone.cached_tokens).sum(dtype=np.int64))
    return math.ceil(tokens / (spec.prefill_pool.blocks * spec.prefill_pool.block_size))


def _on_time_work_ns(work_ns: Floats, late_share: float) -> float:
    """Return the work that must be on time, if the heaviest requests are the late ones."""
    on_time = len(work_ns) - math.ceil(late_share * len(work_ns)) - 2
    return float(np.partition(work_ns, on_time)[:on_time].sum()) if on_time > 0 else 0.0


def _prefill_ns(pool: PoolSpec, prompt: Floats, cached: Floats) -> Floats:
    """Return each request's share of a replica's time, in full prefill steps."""
    cost = pool.cost
    token_ps = cost.prefill_token_ps + _curves_ps_per_token(pool) + cost.base_ps / pool.token_budget
    return (
        (prompt - cached) * (token_ps + cost.attention_pair_ps * (prompt + cached) / 2)
        + cost.prefill_base_ps / pool.max_num_seqs
    ) / (PS_PER_NS * _batches_at_once(pool))


def _decode_ns(pool: PoolSpec, prompt: Floats, output: Floats) -> Floats:
    """Return each request's share of a replica's time, in full decode steps."""
    cost = pool.cost
    token_ps = cost.decode_token_ps + _curves_ps_per_token(pool) + cost.decode_base_ps / pool.max_num_seqs
    steps = (output - 1) / (1 if pool.draft is None else pool.draft.yield_millionths / 1e6)
    return steps * (token_ps + cost.context_token_ps * (prompt + output / 2)) / (PS_PER_NS * _batches_at_once(pool))


def _batches_at_once(pool: PoolSpec) -> int:
    """At best, each stage of each rank is at work on a batch of its own."""
    return pool.dp * pool.pp


def _curves_ps_per_token(pool: PoolSpec) -> float:
    """Return the least that the curves charge a token, in one rank's time. The experts' time is that of every rank."""
    return _least_ps_per_token(pool.cost.token_curve) + pool.dp * _least_ps_per_token(pool.cost.expert_curve)


def _least_ps_per_token(knots: tuple[tuple[int, int], ...]) -> float:
    if not knots:
        return 0.0
    *_, (left, right) = pairwise(knots)
    return min((right[1] - left[1]) // (right[0] - left[0]), *(ps // tokens for tokens, ps in knots[1:]))
