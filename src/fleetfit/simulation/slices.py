"""A slice of a large fleet: a few of its replicas, with their share of its load. It does much as the whole would.

A slice gets every so many of the arrivals, which makes its load as even as that of the whole.
"""

import math
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.engine import FleetSpec, PoolSpec, StepCost
from fleetfit.simulation.steady_state import MIN_REQUESTS, first_sample_size
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload.generate import DEFAULT_BURSTINESS

# A slice of a steady state fills with about this many requests, and one of a trace replays the second.
_STEADY_REQUESTS, _TRACE_REQUESTS = 10_000, 5_000
# The speed of a slice's prefill pool may be this far from the real one.
_SPEED_ERROR = 0.1


def sliced(spec: FleetSpec, traffic: Traffic) -> tuple[FleetSpec, Traffic]:
    """Return a slice and its traffic, or both as they are where the fleet is too small."""
    workload = traffic.workload
    if not traffic.steady:
        spec, share = _few_replicas(spec, _TRACE_REQUESTS / len(trace := traffic.trace))
        rows = (np.arange(math.ceil(share * len(trace))) / share).astype(np.int64)
        return spec, Traffic(structs.replace(workload, load_scale=1.0), trace.take(rows), is_prepared=True)
    spec, share = _few_replicas(spec, _STEADY_REQUESTS / max(1, first_sample_size(spec, traffic) - MIN_REQUESTS))
    part = traffic.scaled(share)
    if share == 1 or traffic.closed_loop or workload.arrival == "constant":
        return spec, part
    shape = (workload.burstiness or DEFAULT_BURSTINESS) if workload.arrival == "gamma" else 1
    return spec, part.varied(arrival="gamma", burstiness=shape / share)


def _few_replicas(spec: FleetSpec, least_share: float) -> tuple[FleetSpec, float]:
    """Return a fleet with at least this share of the replicas, and the share that it has."""
    # A pool whose pace is the same at any load has no need to shrink.
    *others, pool = [pool for pool in spec.pools if not _has_fixed_pace(pool)] or spec.pools
    for kept in range(max(math.ceil(least_share * pool.replicas), 1 if pool.role == "decode" else 2), pool.replicas):
        share, small = kept / pool.replicas, {pool.role: replace(pool, replicas=kept)}
        # The prefill pool's share is seldom a whole number, so its speed makes up for the rounding.
        rounded = [(other, max(1, round(share * other.replicas))) for other in others]
        factors = [count / (share * other.replicas) for other, count in rounded]
        if all(abs(factor - 1) <= _SPEED_ERROR for factor in factors):
            for (other, count), factor in zip(rounded, factors, strict=True):
                small[other.role] = replace(other.at_speed(factor), replicas=count)
            return replace(spec, pools=tuple(small.get(each.role, each) for each in spec.pools)), share
    return spec, 1


def _has_fixed_pace(pool: PoolSpec) -> bool:
    return pool == PoolSpec(role=pool.role, replicas=pool.replicas, cost=StepCost(base_ps=pool.cost.base_ps))
