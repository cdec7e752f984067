"""A short stand-in for a long trace: stretches of it, played one after another."""

from dataclasses import replace

import numpy as np

from fleetfit.engine import FleetSpec
from fleetfit.planning.headroom import Headroom, find_headroom
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import session_starts_ns
from fleetfit.workload.trace import arrival_order

# A search is a hundred replays or more, so this makes it cost about as much as two of the whole trace.
_LEAST_SHARE = 1 / 80
_SHARE_OF_THRESHOLD = 0.2
_MOST_SHARE = 0.34
_STRETCHES = 40
_FEWEST_STRETCHES = 8
_FEWEST_WINDOWS = 3
_STRETCH_S = (30, 120)
# Caches and sessions take longer to fill than queues do.
_SLOW_STRETCH_S = (600, 1_200)
# Headroom on the whole trace is itself known only to 4%.
AGREEMENT = 1.05


def sample_of(simulator: Simulator, above_requests: int) -> Simulator | None:
    """Stretches of every level of load, or with an SLO on windows the busiest ones. None if that would not pay."""
    traffic, window_ns = simulator.traffic, simulator.target.window_ns
    if traffic.steady or traffic.closed_loop or len(trace := traffic.trace) <= above_requests:
        return None
    since_ns = session_starts_ns(trace) - (trace.arrival_ns[0] + (traffic.warmup_ns or 0))
    share = max(_LEAST_SHARE, _SHARE_OF_THRESHOLD * above_requests / len(trace))
    is_slow = trace.prefixes is not None or trace.calls is not None
    least_ns, most_ns = (seconds * NS_PER_S for seconds in (_SLOW_STRETCH_S if is_slow else _STRETCH_S))
    stretch_ns = window_ns or min(max(int(share * int(since_ns.max()) / _STRETCHES), least_ns), most_ns)
    if int(since_ns.max()) // stretch_ns > len(trace):
        return None
    # Stretch 0 is the warm-up.
    stretch = np.maximum(since_ns // stretch_ns + 1, 0).astype(np.int32)
    del since_ns
    tokens = np.bincount(stretch, trace.prompt_tokens + trace.output_tokens)
    by_load = 1 + np.argsort(-tokens[1:], kind="stable")[: np.count_nonzero(tokens[1:])]
    count = max(round(share * len(by_load)), _FEWEST_WINDOWS if window_ns else _FEWEST_STRETCHES)
    if count > _MOST_SHARE * len(by_load):
        return None
    chosen = np.sort(
        by_load[:count] if window_ns else by_load[((np.arange(count) + 0.5) * len(by_load) / count).astype(int)]
    )
    skipped = np.full(len(tokens), -1)
    skipped[chosen] = chosen - 1 - np.arange(count)
    rows = np.flatnonzero((skipped >= 0)[stretch])
    arrival_ns = trace.arrival_ns[rows] - skipped[stretch[rows]] * stretch_ns
    order = arrival_order(arrival_ns)
    sample = replace(trace.take(rows[order]), arrival_ns=arrival_ns[order])
    excerpt = simulator.on_excerpt(sample, sample)
    # A sample that lacks a class says nothing of its limits.
    return excerpt if excerpt.target == simulator.target else None


def headroom_on(sample: Simulator, spec: FleetSpec) -> Headroom:
    return find_headroom(sample, spec, 1.0 if sample.passes(spec) else None)


def matching_load(on_sample: Headroom, on_whole: Headroom) -> float:
    """The load at which a sample is as hard as its trace, by one fleet's headroom on each.

    Stretches miss a rare burst, and are too short for a backlog to build.
    """
    if on_whole.at_least or not (on_sample.factor and on_whole.factor):
        return 1.0
    load = round(on_sample.factor / on_whole.factor, 2)
    return 1.0 if 1 / AGREEMENT <= load <= AGREEMENT else max(load, 0.01)
