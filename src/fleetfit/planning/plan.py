"""The cheapest fleet that meets the SLO, and the fleets around it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetfit.errors import InputError
from fleetfit.planning import explanations
from fleetfit.planning.headroom import roomiest
from fleetfit.planning.long_trace import LongTracePlanner
from fleetfit.planning.results import PlanResult, Role
from fleetfit.planning.sampling import sample_of
from fleetfit.planning.schedules.day import plan_by_period
from fleetfit.planning.searching.layouts import (
    LEAST_SAVING,
    TOKEN_BUDGETS,
    Fleet,
    open_layouts,
    with_other_routers,
)
from fleetfit.planning.searching.search import Search
from fleetfit.planning.searching.sizing import Sizer
from fleetfit.planning.searching.trials import Trials
from fleetfit.planning.shortlist import Shortlist, tried_fleets
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.autoscaling import changes_size
from fleetfit.simulation.running.finite import WORST_WINDOW_NS
from fleetfit.simulation.running.steady import first_sample_size
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import format_count

# A steady-state probe gives up, as marginal, after this many requests or this many times its first sample.
_PROBE_REQUESTS = 350_000
_PROBE_FILLINGS = 8


def plan_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    if changes_size(scenario.scaling):
        raise InputError(
            "`plan` chooses the fleet's size itself, so it takes no --schedule, --autoscale or --fail. "
            "Use --by 1h or --spare 1, or try them with `replay`."
        )
    if scenario.scaling.by is not None:
        return plan_by_period(scenario, simulator, notes)
    sample = sample_of(simulator, scenario.fleet.sample_above)
    quick = None if sample is None else LongTracePlanner(scenario, simulator, sample, notes).plan()
    return quick or _Planner(scenario, simulator, notes).plan()


class _Planner:
    def __init__(self, scenario: Scenario, simulator: Simulator, notes: Sequence[str]) -> None:
        self._scenario = scenario
        self._notes = notes
        self._stage = "searching"
        self._simulator = replace(simulator, progress=lambda line: simulator.progress(self._status(line)))
        self._layouts = open_layouts(scenario, simulator.traffic)
        self._prober = self._simulator
        if simulator.traffic.steady:
            filling = max(
                first_sample_size(layout.setup.spec, simulator.traffic)
                for layout in self._layouts[:: len(TOKEN_BUDGETS)]
            )
            self._prober = self._simulator.capped(max(_PROBE_REQUESTS, _PROBE_FILLINGS * filling))
        self._sizer = self._new_sizer(self._prober)
        self._search = Search(self._layouts, self._sizer)
        self._shortlist = Shortlist(scenario, self._simulator, self._sizer, self._layouts, notes)

    def plan(self) -> PlanResult:
        fleet = self._confirmed_winner()
        self._stage = "checking the alternatives"
        if fleet is None:
            return self._no_plan()
        rival, headroom = roomiest(self._prober, self._search.equals(fleet), self._scenario.slo.min_headroom)
        if self._shortlist.confirm(rival):
            fleet, self._shortlist.headrooms[rival] = rival, headroom
        # Fleets that differ only in their token budget are shown once, in the later role.
        others = {(other.layout.shape, other.counts): (other, role) for other, role in self._alternatives(fleet)}
        return self._shortlist.plan(fleet, [*others.values(), *self._rerouted(fleet)])

    def _no_plan(self) -> PlanResult:
        reason = explanations.out_of_reach(self._layouts, self._sizer.trials) or explanations.over_quota(
            self._layouts, self._new_sizer(self._prober)
        )
        closest = None if reason else self._closest()
        shown = closest and self._shortlist.candidate(closest, "closest")
        return PlanResult(
            best=None,
            reason=reason or explanations.closest_miss(shown, self._scenario),
            candidates=(shown,) if shown else (),
            fleets_tried=len(self._sizer.tried),
            tried=tried_fleets(self._sizer),
            warnings=(),
            assumptions=tuple(explanations.assumptions(self._layouts[0], self._layouts, self._simulator.traffic)),
            notes=(*self._notes, *self._simulator.traffic.trace.notes),
            scenario=self._scenario,
        )

    def _status(self, line: str) -> str:
        return f"{self._stage} ({format_count(len(self._sizer.tried), 'fleet')} tried): {line}"

    def _new_sizer(self, simulator: Simulator) -> Sizer:
        return Sizer(Trials(simulator, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _confirmed_winner(self) -> Fleet | None:
        while True:
            fleet = self._search.cheapest_of_all()
            if fleet is not None and not self._shortlist.confirm(fleet):
                continue
            # A longer run may settle what a probe could not.
            undecided = self._marginal_below(fleet.cost if fleet else math.inf)
            if not (undecided and self._shortlist.confirm(undecided)):
                return fleet

    def _marginal_below(self, cost: float) -> Fleet | None:
        """The cheaper fleet that came nearest to passing."""
        tried = self._sizer.tried
        marginal = [fleet for fleet in tried if fleet.cost < cost and self._sizer.trial(*fleet).verdict == "marginal"]
        return min(marginal, key=lambda fleet: (round(tried[fleet].share_of_limit, 2), fleet.cost), default=None)

    def _alternatives(self, best: Fleet) -> Iterator[tuple[Fleet, Role]]:
        for fleet in self._search.runners_up(best):
            if self._shortlist.confirm(fleet):
                yield fleet, "runner-up"
        if (marginal := self._marginal_below(best.cost)) and not self._shortlist.confirm(marginal):
            yield marginal, "marginal"
        for position, count in enumerate(best.counts):
            if count > 1:
                yield best.resized(position, count - 1), "one-fewer"
        if steadier := self._holding_worst_window(best):
            yield steadier, "holds-worst-window"

    def _rerouted(self, best: Fleet) -> Iterator[tuple[Fleet, Role]]:
        """What the same hardware takes with, and without, a router that minds the cache. It may pass at no size."""
        traffic = self._simulator.traffic
        for layout in with_other_routers(best.layout, self._scenario, traffic):
            other = Fleet(layout, best.counts)
            yield self._new_sizer(self._prober).rescaled(other, 1) or other, "other-router"

    def _holding_worst_window(self, best: Fleet) -> Fleet | None:
        if self._shortlist.replays[best].holds_worst_five_minutes():
            return None
        target = replace(self._simulator.target, window_ns=WORST_WINDOW_NS)
        sizer = self._new_sizer(replace(self._simulator, target=target))
        own = None if any(best.layout.fixed) else sizer.rescaled(best, 1)
        return Search(self._layouts, sizer).cheapest(own.cost - LEAST_SAVING if own else math.inf) or own

    def _closest(self) -> Fleet | None:
        tried = self._sizer.tried
        return min(tried, key=lambda fleet: (tried[fleet].share_of_limit, -fleet.gpus), default=None)
