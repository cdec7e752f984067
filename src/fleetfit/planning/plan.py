"""The cheapest fleet that meets the SLO, and the fleets around it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, find_headroom, roomiest
from fleetfit.planning.candidates import LEAST_SAVING, Fleet, Layout, TooLongError, open_layouts, with_other_routers
from fleetfit.planning.day import plan_by_period
from fleetfit.planning.results import PlanResult, Role
from fleetfit.planning.search import Choice, ErrorEnds, Search, choose
from fleetfit.planning.shortlist import Shortlist, tried_fleets
from fleetfit.planning.sizing import Sizer, Trials, first_true
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S, format_count
from fleetfit.workload.sessions import session_starts_ns
from fleetfit.workload.trace import arrival_order


def plan_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    if changes_size(scenario.scaling):
        raise InputError(
            "`plan` chooses the fleet's size itself, so it takes no --schedule, --autoscale or --fail. "
            "Use --by 1h or --spare 1, or try them with `replay`."
        )
    try:
        layouts = open_layouts(scenario, simulator.traffic)
    except TooLongError as error:
        return explain.no_plan(scenario, simulator.traffic, [], notes, str(error))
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
        reason = explain.out_of_reach(self._layouts, self._sizer.trials) or explain.over_quota(
            self._layouts, self._new_sizer(self._prober)
        )
        closest = None if reason else self._closest()
        shown = closest and self._shortlist.candidate(closest, "closest")
        reason = reason or explain.closest_miss(shown, self._scenario)
        return structs.replace(
            explain.no_plan(self._scenario, traffic, self._layouts, self._notes, reason),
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
            reason=explain.what_binds(plan.best, "The cheapest fleet that a search on a sample found to pass"),
            sampled_requests=sampled,
            warnings=(*plan.warnings, explain.sample_warning(sampled, len(self._simulator.traffic.trace), load)),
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
