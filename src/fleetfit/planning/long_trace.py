"""Plans for a trace too long to replay a hundred times: search on a sample, and settle the size on the whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from fleetfit.planning import explanations
from fleetfit.planning.choosing import Choice, choose
from fleetfit.planning.error_range import ErrorEnds
from fleetfit.planning.headroom import find_headroom, roomiest
from fleetfit.planning.results import PlanResult, Role
from fleetfit.planning.sampling import AGREEMENT, headroom_on, matching_load, sample_of
from fleetfit.planning.searching.layouts import LEAST_SAVING, Fleet, Layout, with_other_routers
from fleetfit.planning.searching.search import Search
from fleetfit.planning.searching.sizing import Sizer, first_true
from fleetfit.planning.searching.trials import Trials
from fleetfit.planning.shortlist import Shortlist
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.simulator import Simulator

# A fleet that the sample passed and the whole trace failed grows by these shares in turn, and at least by a replica.
_GROWTHS = (0.0, 0.02, 0.05, 0.12, 0.3, 1.0)


class LongTracePlanner:
    def __init__(
        self, scenario: Scenario, simulator: Simulator, sample: Simulator, layouts: list[Layout], notes: Sequence[str]
    ) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self._sample = replace(sample, progress=lambda line: simulator.progress(f"trying a sample: {line}"))
        self._layouts = layouts
        self._shortlist = Shortlist(scenario, simulator, self._new_sizer(self._sample), layouts, notes)

    def plan(self) -> PlanResult | None:
        """None if the sample leads to no fleet, which only the whole trace can confirm."""
        shortlist = self._shortlist
        choice = choose(self._layouts, self._cheapest, shortlist.ends)
        if choice is None:
            return None
        shortlist.eligible = choice.eligible
        best = self._settled(self._roomiest(choice.best))
        if best is None:
            return None
        load = self._measure(best)
        if load != 1:
            shortlist.use(self._new_sizer(self._sample.at_load(load)))
            rival = self._cheapest(choice.eligible, best.cost - LEAST_SAVING)
            best = self._cheaper(best, rival and self._settled(self._roomiest(rival)))
        others = self._rivals(best, choice)
        for rival, _ in list(others):
            if rival.cost < best.cost and rival.layout in choice.eligible:
                others.append((best, "runner-up" if best.layout.gpu_names == rival.layout.gpu_names else "best-of-gpu"))
                best = self._cheaper(best, self._settled(rival))
        steadier = None if self._holds_worst_window(best) else self._steadier(best)
        others += [(steadier, "holds-worst-window")] if steadier else []
        shortlist.ends = ErrorEnds(self._scenario, shortlist.sizer.trials.simulator, self._simulator.estimating())
        plan = shortlist.plan(best, [*(entry for entry in others if entry[0] != best), *self._around(best)])
        assert plan.best is not None
        sampled = len(self._sample.traffic.trace)
        return structs.replace(
            plan,
            reason=explanations.what_binds(plan.best, "The cheapest fleet that a search on a sample found to pass"),
            sampled_requests=sampled,
            warnings=(*plan.warnings, explanations.sample_warning(sampled, len(self._simulator.traffic.trace), load)),
        )

    def _new_sizer(self, simulator: Simulator) -> Sizer:
        return Sizer(Trials(simulator, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _cheapest(self, layouts: Sequence[Layout], max_cost: float) -> Fleet | None:
        return Search(layouts, self._shortlist.sizer).cheapest(max_cost)

    def _roomiest(self, fleet: Fleet) -> Fleet:
        sizer = self._shortlist.sizer
        equals = Search(self._shortlist.eligible, sizer).equals(fleet)
        return roomiest(sizer.trials.simulator, equals, self._scenario.slo.min_headroom)[0]

    def _rivals(self, best: Fleet, choice: Choice) -> list[tuple[Fleet, Role]]:
        """Each passes on the whole trace."""
        runners_up = [] if choice.of_each_gpu else Search(self._layouts, self._shortlist.sizer).runners_up(best)[:1]
        rivals: list[tuple[Fleet | None, Role]] = [
            *((other, "runner-up") for other in runners_up if self._shortlist.confirm(other)),
            *((self._settled(other), "best-of-gpu") for other in (choice.best, *choice.of_each_gpu)),
            *((self._settled(other), "runner-up") for other in choice.worth_measuring),
        ]
        return [(fleet, role) for fleet, role in rivals if fleet is not None]

    def _measure(self, fleet: Fleet) -> float:
        """Finds its headroom on the whole trace, and so the load at which the sample is as hard."""
        on_sample, least = headroom_on(self._sample, fleet.spec), self._scenario.slo.min_headroom
        # It misses with one replica fewer, so it has about one replica's worth of room at most.
        guess = min(on_sample.factor or least, least * (1 + 1 / max(1, max(fleet.counts) - 1)))
        # If the sample says no more, and the whole bears it out, looking higher is not worth a replay.
        up_to = guess if least < (on_sample.factor or 0) <= AGREEMENT * guess else math.inf
        on_whole = find_headroom(self._simulator, fleet.spec, least, roughly=True, guess=guess, up_to=up_to)
        self._shortlist.headrooms[fleet] = on_whole
        return matching_load(on_sample, on_whole)

    def _cheaper(self, best: Fleet, rival: Fleet | None) -> Fleet:
        if rival is None or rival.cost >= best.cost:
            return best
        self._measure(rival)
        return rival

    def _settled(self, guess: Fleet) -> Fleet | None:
        """A fleet of this layout that passes on the whole trace, and fails with a replica fewer in any open pool."""
        fleet, before = self._grown(guess, self._shortlist.confirm), None
        while fleet is not None and fleet != before:
            before = fleet
            for position, fixed in enumerate(guess.layout.fixed):
                fleet = fleet if fixed else self._trimmed(fleet, position)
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

    def _around(self, best: Fleet) -> Iterator[tuple[Fleet, Role]]:
        yield from ((fleet, "one-fewer") for fleet in best.with_one_fewer())
        for layout in with_other_routers(best.layout, self._scenario, self._simulator.traffic):
            other = Fleet(layout, best.counts)
            guess = self._new_sizer(self._shortlist.sizer.trials.simulator).rescaled(other, 1)
            yield (guess and self._settled(guess)) or other, "other-router"

    def _holds_worst_window(self, fleet: Fleet) -> bool:
        return self._shortlist.confirm(fleet) and self._shortlist.replays[fleet].holds_worst_five_minutes()

    def _steadier(self, best: Fleet) -> Fleet | None:
        windowed = replace(self._simulator, target=replace(self._simulator.target, window_ns=WORST_WINDOW_NS))
        busiest = sample_of(windowed, self._scenario.fleet.sample_above) or windowed
        guess = None if any(best.layout.fixed) else self._new_sizer(busiest).rescaled(best, 1)
        return guess and self._grown(max(guess, best, key=lambda fleet: fleet.gpus), self._holds_worst_window)
