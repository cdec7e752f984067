"""The cheapest fleet that meets the SLO, and the fleets around it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from fleetfit.errors import InputError
from fleetfit.planning import explanations
from fleetfit.planning.choosing import Choice, choose
from fleetfit.planning.headroom import roomiest
from fleetfit.planning.long_trace import LongTracePlanner
from fleetfit.planning.results import PlanResult, Role
from fleetfit.planning.sampling import sample_of
from fleetfit.planning.schedules.day import plan_by_period
from fleetfit.planning.searching.layouts import (
    LEAST_SAVING,
    Fleet,
    Layout,
    TooLongError,
    open_layouts,
    with_other_routers,
)
from fleetfit.planning.searching.search import Search
from fleetfit.planning.searching.sizing import Sizer
from fleetfit.planning.searching.trials import Trials
from fleetfit.planning.shortlist import Shortlist, tried_fleets
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.resolving.autoscaling import changes_size
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import format_count


def plan_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    if changes_size(scenario.scaling):
        raise InputError(
            "`plan` chooses the fleet's size itself, so it takes no --schedule, --autoscale or --fail. "
            "Use --by 1h or --spare 1, or try them with `replay`."
        )
    try:
        layouts = open_layouts(scenario, simulator.traffic)
    except TooLongError as error:
        return explanations.no_plan(scenario, simulator.traffic, [], notes, str(error))
    if scenario.scaling.by is not None:
        return plan_by_period(scenario, simulator, layouts, notes)
    simulator = simulator.for_plan()
    sample = sample_of(simulator, scenario.fleet.sample_above)
    quick = None if sample is None else LongTracePlanner(scenario, simulator, sample, layouts, notes).plan()
    return quick or _Planner(scenario, simulator, layouts, notes).plan()


class _Planner:
    """Searches on estimates where the load is a steady one. Whatever it shows is confirmed by a replay."""

    def __init__(self, scenario: Scenario, simulator: Simulator, layouts: list[Layout], notes: Sequence[str]) -> None:
        self._scenario = scenario
        self._notes = notes
        self._stage = "searching"
        self._simulator = replace(simulator, progress=lambda line: simulator.progress(self._status(line)))
        self._layouts = layouts
        self._prober = self._simulator.estimating()
        self._sizer = self._new_sizer(self._prober)
        self._shortlist = Shortlist(scenario, self._simulator, self._sizer, layouts, notes)

    def plan(self) -> PlanResult:
        choice = choose(self._layouts, self._cheapest, self._shortlist.ends)
        self._stage = "checking the alternatives"
        if choice is None:
            return self._no_plan()
        self._shortlist.eligible = choice.eligible
        best = self._roomiest(choice.best, choice.eligible)
        steadier = self._holding_worst_window(best, choice.eligible)
        if steadier and steadier.cost <= best.cost and self._shortlist.confirm(steadier):
            best, steadier = steadier, None
        others = list(self._alternatives(best, choice))
        if steadier:
            others.append((steadier, "holds-worst-window"))
        return self._shortlist.plan(best, [*others, *self._rerouted(best)])

    def _no_plan(self) -> PlanResult:
        traffic = self._simulator.traffic
        reason = explanations.out_of_reach(self._layouts, self._sizer.trials) or explanations.over_quota(
            self._layouts, self._new_sizer(self._prober)
        )
        closest = None if reason else self._closest()
        shown = closest and self._shortlist.candidate(closest, "closest")
        reason = reason or explanations.closest_miss(shown, self._scenario)
        return structs.replace(
            explanations.no_plan(self._scenario, traffic, self._layouts, self._notes, reason),
            candidates=(shown,) if shown else (),
            fleets_tried=len(self._sizer.tried),
            tried=tried_fleets(self._sizer),
        )

    def _status(self, line: str) -> str:
        return f"{self._stage} ({format_count(len(self._sizer.tried), 'fleet')} tried): {line}"

    def _new_sizer(self, simulator: Simulator) -> Sizer:
        return Sizer(Trials(simulator, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _cheapest(self, layouts: Sequence[Layout], max_cost: float) -> Fleet | None:
        search = Search(layouts, self._sizer)
        while True:
            fleet = search.cheapest_of_all(max_cost, len(layouts) / len(self._layouts))
            if fleet is not None and not self._shortlist.try_to_confirm(fleet):
                continue
            # A longer run may settle what a probe could not.
            undecided = search.nearest_miss(fleet.cost if fleet else max_cost, "marginal")
            if not (undecided and self._shortlist.try_to_confirm(undecided)):
                return fleet

    def _roomiest(self, fleet: Fleet, layouts: Sequence[Layout]) -> Fleet:
        equals = Search(layouts, self._sizer).equals(fleet)
        rival, headroom = roomiest(self._prober, equals, self._scenario.slo.min_headroom)
        if not self._shortlist.confirm(rival):
            return fleet
        self._shortlist.headrooms[rival] = headroom
        return rival

    def _alternatives(self, best: Fleet, choice: Choice) -> Iterator[tuple[Fleet, Role]]:
        alike = [layout for layout in self._layouts if layout.gpu_names == best.layout.gpu_names]
        for fleet in Search(alike if choice.of_each_gpu else self._layouts, self._sizer).runners_up(best):
            if self._shortlist.confirm(fleet):
                yield fleet, "runner-up"
        yield from ((fleet, "best-of-gpu") for fleet in (choice.best, *choice.of_each_gpu) if fleet != best)
        yield from ((fleet, "worth-measuring") for fleet in choice.worth_measuring)
        nearest = Search(choice.eligible, self._sizer).nearest_miss(best.cost)
        if nearest and not self._shortlist.confirm(nearest):
            yield nearest, "marginal" if self._sizer.trial(*nearest).verdict == "marginal" else "nearest-miss"
        yield from ((fleet, "one-fewer") for fleet in best.with_one_fewer())

    def _rerouted(self, best: Fleet) -> Iterator[tuple[Fleet, Role]]:
        """What the same hardware takes with, and without, a router that minds the cache. It may pass at no size."""
        traffic = self._simulator.traffic
        for layout in with_other_routers(best.layout, self._scenario, traffic):
            other, sizer = Fleet(layout, best.counts), self._new_sizer(self._prober)
            while (found := sizer.rescaled(other, 1)) and not self._shortlist.confirm(found):
                sizer.trials.known[found.spec] = self._sizer.trial(*found)
            yield found or other, "other-router"

    def _holding_worst_window(self, best: Fleet, layouts: Sequence[Layout]) -> Fleet | None:
        if self._shortlist.replays[best].holds_worst_five_minutes():
            return None
        target = replace(self._simulator.target, window_ns=WORST_WINDOW_NS)
        sizer = self._new_sizer(replace(self._prober, target=target))
        own = None if any(best.layout.fixed) else sizer.rescaled(best, 1)
        return Search(layouts, sizer).cheapest(own.cost - LEAST_SAVING if own else math.inf) or own

    def _closest(self) -> Fleet | None:
        tried = self._sizer.tried
        return min(tried, key=lambda fleet: (tried[fleet].share_of_limit, -fleet.gpus), default=None)
