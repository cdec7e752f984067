"""Small stand-ins for a problem that is too large to simulate a hundred times.

A long trace has a sample of its stretches. A steady state on many replicas has a slice of each fleet.
"""

from dataclasses import replace

import numpy as np

from fleetfit.engine import FleetSpec
from fleetfit.planning.bisect import Headroom, find_headroom, likely_headroom
from fleetfit.planning.results import PlanResult
from fleetfit.scenario.settings import RequestClass, Workload
from fleetfit.simulation.simulator import Simulator, judge
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import session_starts_ns
from fleetfit.workload.trace import arrival_order

# On a trace of more requests than this, no saving is replayed unasked, nor a rival that has the winner's GPU type.
VERY_LONG_REQUESTS = 5_000_000
# Headroom on the whole trace is itself known only to 4%, so a sample that comes within this ratio agrees with it.
_AGREEMENT = 1.05
# One that is further off than this lacks what makes the trace hard, which another layout may bear better.
NO_GUIDE_RATIO = 1.4
# A sample has this share of --sample-above's requests, and is not worth taking above a third of the trace.
_SHARE_OF_THRESHOLD = 0.3
_MOST_SAMPLE_SHARE = 0.34
_STRETCHES = 40
# Stretches are taken at ranks of load that are evenly spaced, and then raised to this power.
_LEAN = 1.5
_OUTPUT_WEIGHT = 0.5
_FEWEST_STRETCHES = 8
_FEWEST_WINDOWS = 3
# The shortest and longest stretch. Caches and sessions take longer to fill than queues do.
_STRETCH_S = (30, 120)
_CACHED_STRETCH_S = (600, 1_200)
# A steady state is sliced if its first sample has more requests than this.
_SLICED_ABOVE = 50_000
# A few replicas can cache no more than this many system prompts as well as many can.
_FEW_SYSTEM_PROMPTS = 8


def slices_of(simulator: Simulator, spec: FleetSpec) -> Simulator | None:
    """Return a simulator that runs a slice of each fleet, if fleets like this one are large and a slice will do."""
    traffic, workload = simulator.traffic, simulator.traffic.workload
    kinds: list[Workload | RequestClass] = [workload, *workload.classes.values()]
    # These limits and caches are those of the whole fleet.
    is_shared = spec.gateway or (workload.concurrency and (workload.rate or workload.users))
    is_shared = is_shared or any(
        each.distinct_prompts or (each.system_prompts or 0) > _FEW_SYSTEM_PROMPTS for each in kinds
    )
    if not traffic.steady or is_shared or first_sample_size(spec, traffic) <= _SLICED_ABOVE:
        return None
    return replace(simulator.estimating(), stands_in=True, slices=True)


def slices_of_sample(sample: Simulator, spec: FleetSpec) -> Simulator | None:
    """Return a simulator that runs a slice of each fleet on a part of this sample's rows, if they can stand alone."""
    traffic, target = sample.traffic, sample.target
    is_plain = target.has_plain_limits and not (target.window_ns or spec.gateway or traffic.clients)
    if traffic.steady or traffic.has_calls or traffic.trace.prefixes is not None or not is_plain:
        return None
    return replace(sample, slices=True)


def like_the_whole(plan: PlanResult, simulator: Simulator, spec: FleetSpec) -> Simulator | None:
    """Return a stand-in on which the plan's first fleet, `spec`, does as it did on the whole, if there is one."""
    stand_in = slices_of(simulator, spec)
    if plan.sampled_requests or plan.schedule:
        stand_in = sample_of(simulator, plan.scenario.fleet.sample_above)
    on_whole = Headroom(plan.candidates[0].headroom, plan.candidates[0].headroom_is_lower_bound)
    return stand_in and stand_in.at_load(matching_load(headroom_on(stand_in, spec), on_whole))


def sample_of(simulator: Simulator, above_requests: int, *, is_even: bool = False) -> Simulator | None:
    """Return a short stand-in for a long trace, made of stretches of it one after another, or None if none would pay.

    The stretches cover every level of load and, unless `is_even`, favour the higher ones, where limits are missed.
    Where the SLO holds in each window, they are the busiest windows.
    """
    traffic, window_ns = simulator.traffic, simulator.target.window_ns
    if traffic.steady or traffic.closed_loop or len(trace := traffic.trace) <= above_requests:
        return None
    since_ns = session_starts_ns(trace) - (trace.arrival_ns[0] + (traffic.warmup_ns or 0))
    share = _SHARE_OF_THRESHOLD * above_requests / len(trace)
    fills_slowly = trace.prefixes is not None or trace.calls is not None
    least_ns, most_ns = (seconds * NS_PER_S for seconds in (_CACHED_STRETCH_S if fills_slowly else _STRETCH_S))
    stretch_ns = window_ns or min(max(int(share * int(since_ns.max()) / _STRETCHES), least_ns), most_ns)
    if int(since_ns.max()) // stretch_ns > len(trace):
        return None
    # Each request gets the number of its stretch. Stretch 0 is the warm-up.
    stretch = np.maximum(since_ns // stretch_ns + 1, 0).astype(np.int32)
    del since_ns
    # Output is a small part of the tokens but may bind, so a stretch with far more than its share is busy too.
    prompt, output = (np.bincount(stretch, tokens) for tokens in (trace.prompt_tokens, trace.output_tokens))
    loads = np.maximum((prompt + output) / (prompt + output).sum(), _OUTPUT_WEIGHT * output / output.sum())
    by_load = 1 + np.argsort(-loads[1:], kind="stable")[: np.count_nonzero(loads[1:])]
    count = max(round(share * len(by_load)), _FEWEST_WINDOWS if window_ns else _FEWEST_STRETCHES)
    if count > _MOST_SAMPLE_SHARE * len(by_load):
        return None
    places = ((np.arange(count) + 0.5) / count) ** (1 if is_even else _LEAN)
    ranks = np.arange(count) if window_ns else np.maximum((places * len(by_load)).astype(int), np.arange(count))
    chosen = np.sort(by_load[ranks])
    # With the busiest first, a wide miss shows early. A cache must fill before it, though.
    chosen = np.roll(chosen, 0 if fills_slowly or is_even else -int(loads[chosen].argmax()))
    # Each chosen stretch gets its place in the sample. The others are marked -1.
    place = np.full(len(loads), -1)
    place[chosen] = np.arange(count)
    rows = np.flatnonzero((place >= 0)[stretch])
    arrival_ns = trace.arrival_ns[rows] + (place[stretch[rows]] + 1 - stretch[rows]) * stretch_ns
    order = arrival_order(arrival_ns)
    sample = replace(trace.take(rows[order]), arrival_ns=arrival_ns[order])
    excerpt = simulator.on_excerpt(sample, sample)
    # A sample that lacks a class says nothing of that class's limits.
    return replace(excerpt, stands_in=True) if excerpt.target == simulator.target else None


def headroom_on(sample: Simulator, spec: FleetSpec) -> Headroom:
    trial = judge(sample.loads(), spec)
    return find_headroom(sample, spec, 1.0 if trial.passes else None, guess=likely_headroom(trial, 1))


def matching_load(on_sample: Headroom, on_whole: Headroom) -> float:
    """Return the load at which a sample is as hard as its trace, given one fleet's headroom on each.

    They differ because stretches miss a rare burst, and are too short for a backlog to build.
    """
    if on_whole.is_lower_bound or not (on_sample.factor and on_whole.factor):
        return 1.0
    load = round(on_sample.factor / on_whole.factor, 2)
    return 1.0 if 1 / _AGREEMENT <= load <= _AGREEMENT else max(load, 0.01)
