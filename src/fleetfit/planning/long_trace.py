"""Plans for a trace too long to replay a hundred times: search on a sample, and settle the size on the whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fleetfit.planning import explanations
from fleetfit.planning.failover import failovers
from fleetfit.planning.results import PlanResult, Role
from fleetfit.planning.sampling import sample_of
from fleetfit.planning.searching.layouts import Fleet, open_layouts, with_other_routers
from fleetfit.planning.searching.search import Search
from fleetfit.planning.searching.sizing import Sizer, first_true
from fleetfit.planning.searching.trials import Trials
from fleetfit.planning.shortlist import Shortlist, tried_fleet
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.running.finite import WORST_WINDOW_NS
from fleetfit.simulation.simulator import Simulator

# A fleet that the sample passed and the whole trace failed grows by these shares in turn, and at least by a replica.
_GROWTHS = (0.0, 0.02, 0.05, 0.12, 0.3, 1.0)


class LongTracePlanner:
    def __init__(self, scenario: Scenario, simulator: Simulator, sample: Simulator, notes: Sequence[str]) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self._sample = replace(sample, progress=lambda line: simulator.progress(f"trying a sample: {line}"))
        self._layouts = open_layouts(scenario, simulator.traffic)
        self._sizer = self._new_sizer(self._sample)
        self._search = Search(self._layouts, self._sizer)
        self._shortlist = Shortlist(scenario, simulator, self._sizer, self._layouts, notes)

    def plan(self) -> PlanResult | None:
        """None if the sample leads to no fleet, which only the whole trace can confirm."""
        guess = self._search.cheapest()
        best = guess and self._settled(guess)
        if best is None:
            return None
        runners_up = [other for other in self._search.runners_up(best)[:1] if self._shortlist.confirm(other)]
        if runners_up and runners_up[0].cost < best.cost:
            best, runners_up = self._settled(runners_up[0]) or best, [best]
        candidates = self._shortlist.candidates(self._shown(best, runners_up))
        lead = candidates[0]
        sampled = len(self._sample.traffic.trace)
        return PlanResult(
            best=lead,
            reason=explanations.what_binds(lead),
            candidates=tuple(candidates),
            fleets_tried=len(self._sizer.tried),
            tried=tuple(tried_fleet(other, self._sizer.trial(*other)) for other in list(self._sizer.tried)),
            sampled_requests=sampled,
            failovers=failovers(changed(self._scenario, best.settings), self._simulator, list(lead.result.pools)),
            warnings=tuple(explanations.plan_warnings(lead)),
            assumptions=(
                f"a sample of {sampled:,} requests for the choice of layout, headroom and GPU range (--sample-above)",
                *explanations.assumptions(best.layout, self._layouts, self._simulator.traffic),
            ),
            notes=lead.result.notes,
            scenario=self._scenario,
        )

    def _new_sizer(self, simulator: Simulator) -> Sizer:
        return Sizer(Trials(simulator, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _settled(self, guess: Fleet) -> Fleet | None:
        """A fleet of this layout that passes on the whole trace, and fails with a replica fewer in any open pool."""
        fleet = self._grown(guess, self._shortlist.confirm)
        for position, fixed in enumerate(guess.layout.fixed):
            if fleet is not None and fixed is None:
                fleet = self._trimmed(fleet, position)
        return fleet

    def _trimmed(self, fleet: Fleet, position: int) -> Fleet:
        def passes(count: int) -> bool:
            return self._shortlist.confirm(fleet.resized(position, count))

        return fleet.resized(position, first_true(passes, 1, fleet.counts[position], from_top=True) or 1)

    def _grown(self, fleet: Fleet, holds: Callable[[Fleet], bool]) -> Fleet | None:
        for share in _GROWTHS:
            sizes = zip(fleet.counts, fleet.layout.fixed, strict=True)
            fleet = Fleet(fleet.layout, tuple(fixed or math.ceil(count * (1 + share)) for count, fixed in sizes))
            if not fleet.is_within(math.inf, self._scenario.fleet.max_gpus):
                break
            if holds(fleet):
                return fleet
        return None

    def _shown(self, best: Fleet, runners_up: list[Fleet]) -> Iterator[tuple[Fleet, Role]]:
        yield best, "best"
        yield from ((other, "runner-up") for other in runners_up)
        for position, count in enumerate(best.counts):
            if count > 1:
                yield best.resized(position, count - 1), "one-fewer"
        if not self._holds_worst_window(best) and (steadier := self._steadier(best)):
            yield steadier, "holds-worst-window"
        for layout in with_other_routers(best.layout, self._scenario, self._simulator.traffic):
            other = Fleet(layout, best.counts)
            guess = self._new_sizer(self._sample).rescaled(other, 1)
            yield (guess and self._settled(guess)) or other, "other-router"

    def _holds_worst_window(self, fleet: Fleet) -> bool:
        return self._shortlist.confirm(fleet) and self._shortlist.replays[fleet].holds_worst_five_minutes()

    def _steadier(self, best: Fleet) -> Fleet | None:
        windowed = replace(self._simulator, target=replace(self._simulator.target, window_ns=WORST_WINDOW_NS))
        busiest = sample_of(windowed, self._scenario.fleet.sample_above) or windowed
        guess = None if any(best.layout.fixed) else self._new_sizer(busiest).rescaled(best, 1)
        return guess and self._grown(max(guess, best, key=lambda fleet: fleet.gpus), self._holds_worst_window)
