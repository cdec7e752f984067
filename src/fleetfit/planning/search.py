"""The cheapest passing fleet over all layouts."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import call, ne
from typing import Literal, NamedTuple

from fleetfit.analysis.verdicts import Verdict
from fleetfit.execution import run_each
from fleetfit.hardware import ModelError
from fleetfit.planning.candidates import LEAST_SAVING, Fleet, Layout
from fleetfit.planning.sizing import Sizer, SlowerTtftTrials, Trials, without_idle_routers
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.simulator import Simulator, Trial

RUNNERS_UP = 3
_RUNNER_UP_COST_RATIO = 2.0
# Cheaper fleets that pruning passed over are replayed too, if that takes no more than this many requests.
_EXHAUSTIVE_REQUESTS = 1_000_000
_MIN_REQUESTS_PER_TRIAL = 500


class Search:
    def __init__(self, layouts: Sequence[Layout], sizer: Sizer) -> None:
        self.sizer = sizer
        # Likely winners first, so that the rest need only be tried at the price to beat.
        self.layouts = sorted(layouts, key=lambda layout: (layout.is_split, self._least(layout).cost))
        self._tunings = {layout.tuning for layout in layouts}

    def cheapest(self, max_cost: float = math.inf) -> Fleet | None:
        best: Fleet | None = None
        for layout in self.layouts:
            if self._changes_budget_and_router(layout):
                continue
            # Colocated fleets of equal cost compete. A split must be cheaper to be worth its moving parts.
            undercut = LEAST_SAVING if layout.is_split else 0
            found = self.sizer.cheapest(layout, best.cost - undercut if best else max_cost)
            best = min(filter(None, (best, found)), key=self._preference, default=None)
            self.sizer.leading_tuning = best.layout.tuning if best else self.sizer.leading_tuning
        # A fleet that a full replay has since passed may lie below where the search stopped.
        passed = [fleet for fleet, trial in self._tried() if fleet.cost <= max_cost and trial.passes]
        return min(filter(None, (best, *passed)), key=self._preference, default=None)

    def cheapest_of_all(self, max_cost: float, share_of_search: float) -> Fleet | None:
        """Like `cheapest`, but on a small problem it assumes nothing about how fleets compare."""
        best = self.cheapest(max_cost)
        if best is None:
            return None
        requests = max(len(self.sizer.trials.loads[0].traffic.trace), _MIN_REQUESTS_PER_TRIAL)
        allowance = round(share_of_search * _EXHAUSTIVE_REQUESTS) // requests
        untried = list(islice((f for f in self._cheaper_than(best.cost) if f not in self.sizer.tried), allowance + 1))
        if len(untried) > allowance:
            return best
        return min((best, *(fleet for fleet in untried if self.sizer.trial(*fleet).passes)), key=self._preference)

    def equals(self, best: Fleet) -> list[Fleet]:
        """It, and then the other passing fleets that only their margin to the limits put behind it."""
        rank = self._preference(best)[:-1]
        passed = (fleet for fleet, trial in self._tried() if fleet != best and trial.passes)
        rivals = sorted((fleet for fleet in passed if self._preference(fleet)[:-1] == rank), key=self._preference)
        distinct = {without_idle_routers(best.spec): best}
        for fleet in rivals:
            distinct.setdefault(without_idle_routers(fleet.spec), fleet)
        return list(distinct.values())

    def nearest_miss(self, cost: float, verdict: Verdict | None = None) -> Fleet | None:
        """Of the fleets tried that cost less than this, the one that came closest to passing, if any came close."""
        misses = {
            fleet: trial.share_of_limit
            for fleet, trial in self._tried()
            if fleet.cost < cost and trial.is_close and not trial.passes and verdict in (None, trial.verdict)
        }
        return min(misses, key=lambda fleet: (round(misses[fleet], 2), fleet.cost), default=None)

    def runners_up(self, best: Fleet) -> list[Fleet]:
        """The cheapest fleets on other hardware, each tuned as the first of its layouts or as the winner."""
        found: dict[object, Fleet] = {}
        seen = {best.layout.shape}
        for layout in self.layouts:
            if layout.shape == best.layout.shape:
                continue
            if layout.shape in seen and layout.tuning != best.layout.tuning:
                continue
            seen.add(layout.shape)
            costs = sorted(fleet.cost for fleet in found.values())
            max_cost = (
                costs[RUNNERS_UP - 1] - LEAST_SAVING if len(costs) >= RUNNERS_UP else _RUNNER_UP_COST_RATIO * best.cost
            )
            if layout.shape in found:
                max_cost = min(max_cost, found[layout.shape].cost - LEAST_SAVING)
            if fleet := self.sizer.cheapest(layout, max_cost):
                found[layout.shape] = fleet
        return sorted(found.values(), key=self._preference)[:RUNNERS_UP]

    def _changes_budget_and_router(self, layout: Layout) -> bool:
        """The two hardly interact, so they are varied one at a time from the best so far."""
        leading = self.sizer.leading_tuning
        return leading in self._tunings and all(map(ne, layout.tuning, leading or ()))

    def _tried(self) -> list[tuple[Fleet, Trial]]:
        own = set(self.layouts)
        return [(fleet, self.sizer.trial(*fleet)) for fleet in list(self.sizer.tried) if fleet.layout in own]

    def _least(self, layout: Layout) -> Fleet:
        return Fleet(layout, self.sizer.least_counts(layout))

    def _preference(self, fleet: Fleet) -> tuple[float, bool, int, float]:
        # Within whole nodes, more GPUs cost no more.
        gpus = 0 if fleet.layout.is_linear else fleet.gpus
        return fleet.cost, fleet.layout.is_split, gpus, self.sizer.trial(*fleet).share_of_limit

    def _cheaper_than(self, cost: float) -> Iterator[Fleet]:
        for layout in self.layouts:
            for fleet in self._growing(self._least(layout), 0, cost):
                yield from self._growing(fleet, 1, cost) if layout.is_split else [fleet]

    def _growing(self, fleet: Fleet, position: int, cost: float) -> Iterator[Fleet]:
        while fleet.cost < cost and fleet.is_within(cost, self.sizer.max_gpus):
            yield fleet
            if fleet.layout.fixed[position] is not None:
                return
            fleet = fleet.resized(position, fleet.counts[position] + 1)


End = Literal["fast", "slow"]
_ENDS: tuple[End, End] = ("fast", "slow")
# Only for the recommended fleet is the slow end followed beyond this many times its cost.
FAR_COST_RATIO = 4


class ErrorEnds:
    """TPOT shows how fast steps really are, so its error applies to every limit. TTFT may be worse than that alone.

    Where `simulator` is a sample, `whole` is the trace on which a recommended fleet's range is settled.
    """

    def __init__(self, scenario: Scenario, simulator: Simulator, whole: Simulator | None = None) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self._whole = whole and ErrorEnds(scenario, whole)
        self._trials: dict[float, Trials] = {}

    def gpus_range(
        self, fleet: Fleet, error: ModelError | None, headroom: float | None, layouts: Sequence[Layout]
    ) -> tuple[int | None, int | None]:
        """Over the fleet's own layout and `layouts`. `error` is the fleet's. None: nothing passes."""
        if error is None:
            return fleet.gpus, fleet.gpus
        ends = (partial(self._gpus, fleet, error, end, headroom, layouts) for end in _ENDS)
        low, high = run_each(call, ends, "ends of the GPU range")
        return low and min(low, fleet.gpus), high and max(high, fleet.gpus)

    def cheapest(self, layouts: Sequence[Layout], error: ModelError, end: End, max_cost: float) -> Fleet | None:
        scaled = [layout.at_speed(_factor(error, end)) for layout in layouts]
        return Search(scaled, self._sizer(error, end)).cheapest(max_cost)

    def _gpus(
        self, fleet: Fleet, own_error: ModelError, end: End, headroom: float | None, layouts: Sequence[Layout]
    ) -> int | None:
        factor, error = _factor(own_error, end), own_error
        growth = factor * self._scenario.slo.min_headroom / (headroom or 1)
        sizer = self._sizer(error, end)
        if not layouts:
            sizer.max_gpus = min(sizer.max_gpus, FAR_COST_RATIO * fleet.gpus)
        found = sizer.rescaled(Fleet(fleet.layout.at_speed(factor), fleet.counts), growth)
        for stated in dict.fromkeys(layout.setup.model_error for layout in layouts):
            alike = [layout for layout in layouts if layout.setup.model_error == stated]
            # The fleet's own may have been widened for its load.
            theirs = own_error if stated is None or stated == fleet.layout.setup.model_error else stated
            if cheaper := self.cheapest(alike, theirs, end, found.cost - LEAST_SAVING if found else math.inf):
                found, error = cheaper, theirs
        if found and layouts and self._whole:
            found = self._whole._sizer(error, end).rescaled(found, 1)
        return found.gpus if found else None

    def _sizer(self, error: ModelError, end: End) -> Sizer:
        simulator, min_headroom = self._simulator, self._scenario.slo.min_headroom
        limits_ttft = any(limit.metric == "ttft" for limit in simulator.target.limits)
        beyond = max(1.0, error.ttft.high / error.tpot.high) if end == "slow" and limits_ttft else 1.0
        if beyond not in self._trials:
            self._trials[beyond] = (
                Trials(simulator, min_headroom) if beyond == 1 else SlowerTtftTrials(simulator, min_headroom, beyond)
            )
        return Sizer(self._trials[beyond], self._scenario.fleet.max_gpus)


def _factor(error: ModelError, end: End) -> float:
    return error.tpot.low if end == "fast" else error.tpot.high


# Once a GPU type has a fleet to show, its less sure kinds are searched only this far above the cost to beat.
_NEAR_COST_RATIO = 1.5
# The cheapest passing fleet of these layouts that costs no more than this.
Finder = Callable[[Sequence[Layout], float], Fleet | None]


class Choice(NamedTuple):
    best: Fleet
    # The well measured layouts, and those of the winner's kind. No fleet of another may take its place.
    eligible: list[Layout]
    # Of each other GPU type, the fleet that would be chosen on it alone.
    of_each_gpu: list[Fleet]
    # Cheaper than `best` as simulated, but not at the slow end.
    worth_measuring: list[Fleet]


class _Bid(NamedTuple):
    fleet: Fleet
    # Infinite if nothing within reach passes at the slow end.
    cost: float

    @property
    def rank(self) -> tuple[float, float, bool, bool]:
        setup = self.fleet.layout.setup
        # Where neither kind passes at its slow end, the width of their ranges must decide.
        slowed = self.fleet.cost * (setup.model_error.tpot.high if setup.model_error else 1)
        return self.cost, slowed * (self.cost == math.inf), not setup.is_well_measured, self.fleet.layout.is_split


def choose(layouts: Sequence[Layout], find: Finder, ends: ErrorEnds, *, each_gpu: bool = True) -> Choice | None:
    """Without `each_gpu`, a GPU type is searched only below the cost to beat."""
    by_gpus = _grouped(layouts, lambda layout: layout.gpu_names)
    has_rivals = len(_grouped(layouts, _kind)) > 1
    winners: list[_Bid] = []
    passed: list[Fleet] = []
    for group in sorted(by_gpus, key=lambda group: (len(group[0].gpu_names), not group[0].setup.is_well_measured)):
        to_beat = min((bid.cost for bid in winners), default=math.inf)
        is_listed = each_gpu and len(group[0].gpu_names) == 1
        found = _ever_cheaper(group, find, math.inf if is_listed else to_beat, _NEAR_COST_RATIO * to_beat)
        passed += [fleet for fleet, _ in found]
        # The slow end cannot matter to a fleet that has no rival, or that has lost already.
        if len(found) == 1 and (not has_rivals or found[0][0].cost > to_beat):
            winners.append(_Bid(found[0][0], found[0][0].cost))
            continue
        bids: list[_Bid] = []
        for fleet, kind in found:
            bids.append(_Bid(fleet, _slow_cost(fleet, kind, ends, min((bid.cost for bid in bids), default=math.inf))))
        if bids:
            winners.append(min(bids, key=lambda bid: bid.rank))
    if not winners:
        return None
    best = min(winners, key=lambda bid: bid.rank).fleet
    others = [bid.fleet for bid in winners if bid.fleet != best and len(bid.fleet.layout.gpu_names) == 1]
    return Choice(
        best=best,
        eligible=[layout for layout in layouts if _kind(layout) in (None, _kind(best.layout))],
        of_each_gpu=sorted(others, key=lambda fleet: fleet.cost) if each_gpu else [],
        worth_measuring=sorted((fleet for fleet in passed if fleet.cost < best.cost), key=lambda fleet: fleet.cost),
    )


def _ever_cheaper(
    layouts: Sequence[Layout], find: Finder, max_cost: float, near_cost: float
) -> list[tuple[Fleet, list[Layout]]]:
    """Each kind's cheapest fleet, the surest first. A later one must cost less, and no more than `near_cost`."""
    found = []
    for kind in sorted(_grouped(layouts, _kind), key=lambda kind: _doubt(kind[0])):
        if fleet := find(kind, max_cost):
            found.append((fleet, kind))
            max_cost = min(fleet.cost - LEAST_SAVING, near_cost)
    return found


def _doubt(layout: Layout) -> tuple[bool, bool, float]:
    error = layout.setup.model_error
    return not layout.setup.is_well_measured, layout.is_split, error.tpot.high if error else 1


def _slow_cost(fleet: Fleet, kind: Sequence[Layout], ends: ErrorEnds, to_beat: float) -> float:
    setup = fleet.layout.setup
    if setup.is_well_measured or setup.model_error is None:
        return fleet.cost
    alike = [layout for layout in kind if layout.tuning == fleet.layout.tuning]
    slow = ends.cheapest(alike, setup.model_error, "slow", min(to_beat, FAR_COST_RATIO * fleet.cost))
    return max(slow.cost, fleet.cost) if slow else math.inf


def _kind(layout: Layout) -> Hashable:
    """All that are well measured count as one."""
    setup = layout.setup
    return None if setup.is_well_measured else (layout.gpu_names, setup.kind_of_fleet, setup.model_error)


def _grouped(layouts: Iterable[Layout], key: Callable[[Layout], Hashable]) -> list[list[Layout]]:
    groups: dict[Hashable, list[Layout]] = {}
    for layout in layouts:
        groups.setdefault(key(layout), []).append(layout)
    return list(groups.values())
