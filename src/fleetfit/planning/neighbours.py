"""What lies around a plan: the fleets next to it, and its latency at other loads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from msgspec import structs

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.errors import InputError
from fleetfit.planning.bisect import Headroom
from fleetfit.planning.candidates import Fleet, Layout, open_layouts
from fleetfit.planning.plan import headroom_on, matching_load, sample_of
from fleetfit.planning.results import Candidate, PlanResult, TriedFleet
from fleetfit.simulation.resolve import set_up_fleet
from fleetfit.simulation.results import has_diverged
from fleetfit.simulation.simulator import Simulator, judge
from fleetfit.simulation.steady_state import first_sample_size

# A point of the load curve runs for this many times a first sample. It has its interval to show how rough it is.
_CURVE_SAMPLES = 3
# With more requests than this in all the replays that judge one fleet, fewer neighbours are tried.
_MANY_REQUESTS = 250_000
_NEIGHBOUR_STEP_SHARE = 0.05
_LOAD_SHARES = (0.25, 0.5, 0.7, 0.85, 0.93, 1.0, 1.07, 1.15)


class LoadPoint(NamedTuple):
    factor: float
    checks: tuple[LimitCheck | RejectionCheck, ...]
    # Where the fleet falls behind, latencies only say how long it ran.
    diverged: bool


class Surroundings(NamedTuple):
    # Every fleet of the search, and the neighbours.
    fleets: list[TriedFleet]
    # The plan's own fleet, or the closest to passing.
    chosen: TriedFleet | None
    # Replica counts varied: around the best colocated fleet, and around the best split one. The chosen one's first.
    grids: list[list[TriedFleet]]
    loads: list[LoadPoint]


def survey(plan: PlanResult, simulator: Simulator) -> Surroundings:
    if not plan.candidates:
        return Surroundings(list(plan.tried), None, [], [])
    lead = plan.candidates[0]
    spec = set_up_fleet(lead.result.scenario, simulator.traffic).spec
    progress = simulator.progress
    simulator = replace(simulator, progress=lambda line: progress(f"replaying the neighbours: {line}"))
    if plan.sampled_requests and (sample := sample_of(simulator, plan.scenario.fleet.sample_above)):
        on_whole = Headroom(lead.headroom, lead.headroom_is_lower_bound)
        simulator = sample.at_load(matching_load(headroom_on(sample, spec), on_whole))
    judges = simulator.for_plan().loads(plan.scenario.slo.min_headroom)
    layouts = open_layouts(plan.scenario, simulator.traffic)
    own_layouts = [
        layout
        for layout in layouts
        if (layout.setup.scenario.fleet.router, layout.setup.scenario.cost.region) == (lead.router, lead.region)
    ]
    # A tried fleet does not name its router or region, so it stands for a neighbour only if the search had just one.
    known = {_identity(fleet): fleet for fleet in plan.tried} if own_layouts == layouts else {}
    for candidate in plan.candidates:
        # The search's figure may be that of a shorter run, or of one that it abandoned.
        has_figures = candidate.result.stable
        if candidate.router == lead.router and len(judges) == 1 and not plan.scenario.slo.spare and has_figures:
            known[_identity(_as_tried(candidate))] = _as_tried(candidate)
    chosen = _as_tried(lead)
    reach = 1 if len(judges) * lead.result.requests.offered > _MANY_REQUESTS and not simulator.traffic.steady else 2
    grids = []
    within_reach = [fleet for fleet in (*plan.tried, *known.values()) if _layout_of(fleet, own_layouts)]
    for centre in _centres(within_reach, chosen):
        grid = []
        for fleet in _neighbours(centre, own_layouts, reach):
            entry = _entry(fleet, centre)
            key = _identity(entry)
            if key not in known or (known[key].share_of_limit == math.inf and not simulator.traffic.steady):
                trial = judge(judges, fleet.spec, to_the_end=True)
                known[key] = structs.replace(entry, verdict=trial.verdict, share_of_limit=trial.share_of_limit)
            grid.append(known[key])
        grids.append(grid)
    rough = simulator.capped(_CURVE_SAMPLES * first_sample_size(spec, simulator.traffic))
    loads = [point for factor in _load_factors(lead) if (point := _at_load(rough, lead, factor))]
    searched = [] if own_layouts == layouts else plan.tried
    return Surroundings(
        list(dict.fromkeys([*searched, *known.values()])), known.get(_identity(chosen), chosen), grids, loads
    )


def _identity(fleet: TriedFleet) -> tuple[object, ...]:
    return fleet.gpu, fleet.tp, fleet.replicas, fleet.max_num_batched_tokens


def _as_tried(candidate: Candidate) -> TriedFleet:
    pools, scenario = candidate.result.pools.values(), candidate.result.scenario
    return TriedFleet(
        gpu=tuple(pool.gpu or "" for pool in pools),
        tp=tuple(pool.tp for pool in pools),
        replicas=tuple(pool.replicas for pool in pools),
        max_num_batched_tokens=(scenario.server if len(pools) == 1 else scenario.prefill_server).max_num_batched_tokens,
        gpus=candidate.gpus,
        cost_per_hour=candidate.cost_per_hour,
        verdict=candidate.verdict,
        share_of_limit=candidate.result.binding_check().share_of_limit,
    )


def _centres(fleets: list[TriedFleet], chosen: TriedFleet) -> Iterator[TriedFleet]:
    def merit(fleet: TriedFleet) -> tuple[float, float]:
        cost = fleet.cost_per_hour or fleet.gpus
        return (0, cost) if fleet.verdict == "pass" else (fleet.share_of_limit, -cost)

    yield chosen
    if others := [fleet for fleet in fleets if len(fleet.replicas) != len(chosen.replicas)]:
        yield min(others, key=merit)


def _layout_of(fleet: TriedFleet, layouts: list[Layout]) -> Layout | None:
    shape = tuple(zip(fleet.gpu, fleet.tp, strict=True))
    alike = (layout for layout in layouts if layout.shape == shape)
    return next(
        (each for each in alike if each.setup.pools[0].server.max_num_batched_tokens == fleet.max_num_batched_tokens),
        None,
    )


def _neighbours(centre: TriedFleet, layouts: list[Layout], reach: int) -> Iterator[Fleet]:
    layout = _layout_of(centre, layouts)
    assert layout is not None
    choices = []
    for count in centre.replicas:
        step = max(1, round(_NEIGHBOUR_STEP_SHARE * count))
        first = count - step * min(reach, (count - 1) // step)
        choices.append(range(first, first + step * (2 * reach + 1), step))
    return (Fleet(layout, counts) for counts in product(*choices))


def _entry(fleet: Fleet, like: TriedFleet) -> TriedFleet:
    return structs.replace(
        like, replicas=fleet.counts, gpus=fleet.gpus, cost_per_hour=like.cost_per_hour and fleet.cost
    )


def _load_factors(lead: Candidate) -> list[float]:
    edge = lead.headroom or 1.0
    return sorted({1.0, *(round(edge * share, 2) for share in _LOAD_SHARES)} - {0.0})


def _at_load(simulator: Simulator, lead: Candidate, factor: float) -> LoadPoint | None:
    result = lead.result
    if factor == 1:
        return LoadPoint(factor, result.all_checks(), has_diverged(result))
    try:
        outcome = simulator.at_load(factor).run(set_up_fleet(result.scenario, simulator.traffic).spec)
    except InputError:
        return None  # Thinned to nothing, or past a limit on size.
    return LoadPoint(factor, outcome.all_checks, outcome.ceiling == "fail")
