"""Runs with the contention taken out: each request alone, or one pool alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import UNLIMITED, FleetSpec, PoolSpec, StepCost
from fleetfit.simulation.running.runner import run_trace
from fleetfit.units import NS_PER_S
from fleetfit.workload import Trace
from fleetfit.workload.sessions import earliest_arrivals_ns, session_by_session

_PILOT_REQUESTS = 200
_TIMED_LENGTHS = 48


def run_alone(spec: FleetSpec, trace: Trace, cell_edges: NDArray[np.int64] | None = None) -> RunLog:
    """Serves the requests one after another, then moves each back to when it would have arrived."""
    # Enough replicas would keep every shared prefix somewhere.
    pools = tuple(
        replace(pool, replicas=1, scaling=None, blocks=pool.blocks if trace.prefixes is None else UNLIMITED)
        for pool in spec.pools
    )
    alone = FleetSpec(pools=pools, transfer=spec.transfer, front_end=spec.front_end, max_in_flight=1, closed_loop=True)
    if trace.calls is not None:
        trace = session_by_session(trace, trace.calls)
    log = run_trace(alone, replace(trace, calls=None), cell_edges)
    arrival_ns = trace.arrival_ns
    if trace.calls is not None:
        arrival_ns = earliest_arrivals_ns(trace, (log.end_ns - log.arrival_ns) * log.served)
    shift_ns = np.where(log.served, arrival_ns - log.arrival_ns, 0)
    times = {name: getattr(log, name) + shift_ns for name in ("started_ns", "first_token_ns", "end_ns")}
    log = replace(log, arrival_ns=arrival_ns, **times)
    return log if trace.calls is None else log.reordered(np.argsort(arrival_ns, kind="stable"))


def ttft_alone_ns(spec: FleetSpec, prompt_tokens: NDArray[np.int32]) -> NDArray[np.float64]:
    """With nothing cached. A few lengths are replayed, and the others interpolated."""
    longest = min(int(prompt_tokens.max()), *(pool.max_model_len - 1 for pool in spec.pools))
    lengths = np.unique(np.geomspace(1, max(longest, 1), _TIMED_LENGTHS).round().astype(np.int32))
    trace = Trace(
        arrival_ns=np.zeros(len(lengths), np.int64), prompt_tokens=lengths, output_tokens=np.ones_like(lengths)
    )
    return np.interp(prompt_tokens, lengths, run_alone(spec, trace).latency_ns("ttft"))


def with_free_prefill(pool: PoolSpec) -> FleetSpec:
    """This pool decoding, behind a prefill pool that takes no time."""
    return FleetSpec(pools=(PoolSpec(cost=StepCost(), role="prefill"), replace(pool, role="decode")))


def with_free_decode(pool: PoolSpec) -> FleetSpec:
    """This pool prefilling, before a decode pool that takes no time."""
    return FleetSpec(pools=(replace(pool, role="prefill"), PoolSpec(cost=StepCost(), role="decode")))


def typical_lifetimes(spec: FleetSpec, trace: Trace) -> tuple[float, float]:
    """The mean seconds of the first requests, and of their sessions, each alone. A rejected one takes none."""
    pilot = run_alone(spec, trace.take(slice(_PILOT_REQUESTS)))
    request_s = float(np.nansum(pilot.latency_ns("e2e"))) / len(pilot) / NS_PER_S
    if trace.calls is None:
        return request_s, request_s
    times_ns, is_first = pilot.session_times
    return request_s, float(np.nan_to_num(times_ns[is_first], posinf=0).mean()) / NS_PER_S
