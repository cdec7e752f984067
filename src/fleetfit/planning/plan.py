"""`fleetfit plan`: the cheapest fleet that meets the SLO, and the fleets around it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.engine import FleetSpec, Role
from fleetfit.errors import InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, find_headroom, first_true, most_headroom
from fleetfit.planning.candidates import (
    LEAST_SAVING,
    Layout,
    PlanQuestion,
    SizedFleet,
    TooLongError,
    with_other_routers,
)
from fleetfit.planning.choose import Choice, choose
from fleetfit.planning.day import plan_by_period
from fleetfit.planning.results import PlanResult
from fleetfit.planning.screen import Screen
from fleetfit.planning.search import RangeSearch, Search
from fleetfit.planning.shortlist import Entry, Replays, Shortlist
from fleetfit.planning.sizing import Sizer
from fleetfit.scenario.keys import changed
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S, format_count
from fleetfit.workload.sessions import session_starts_ns
from fleetfit.workload.trace import arrival_order

# The same GPUs are given up after staying marginal with this many token budgets or routers.
_MARGINAL_TUNINGS = 2

# Ranks and stages take longer to simulate, so where they are searched this is the default of --sample-above.
_SCREENED_SAMPLE_ABOVE = 200_000
# A fleet that the sample passed and the whole trace failed grows by these shares in turn, and at least by a replica.
_GROWTH_SHARES = (0.0, 0.02, 0.05, 0.12, 0.3, 1.0)
# Headroom on the whole trace is itself known only to 4%, so a sample that comes within this ratio agrees with it.
_AGREEMENT = 1.05
# A search is a hundred replays or more, so a sample of this share makes it cost about as much as two of the whole.
_LEAST_SAMPLE_SHARE = 1 / 80
# A sample has at least this share of --sample-above's requests, and is not worth taking above a third of the trace.
_SHARE_OF_THRESHOLD = 0.2
_MOST_SAMPLE_SHARE = 0.34
_STRETCHES = 40
_FEWEST_STRETCHES = 8
_FEWEST_WINDOWS = 3
# The shortest and longest stretch. Caches and sessions take longer to fill than queues do.
_STRETCH_S = (30, 120)
_CACHED_STRETCH_S = (600, 1_200)


def plan_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    if changes_size(scenario.scaling):
        raise InputError(
            "`plan` chooses the fleet's size itself, so it takes no --schedule, --autoscale or --fail. "
            "Use --by 1h or --spare 1, or try them with `replay`."
        )
    try:
        screen = Screen(scenario, simulator)
    except TooLongError as error:
        return explain.no_plan(PlanQuestion(scenario, simulator, [], notes), str(error))
    if screen.is_selective and scenario.fleet.sample_above == Scenario().fleet.sample_above:
        is_long = len(simulator.traffic.trace) > _SCREENED_SAMPLE_ABOVE
        scenario = changed(scenario, {"fleet.sample_above": _SCREENED_SAMPLE_ABOVE}) if is_long else scenario
    if scenario.scaling.by is not None:
        plan = plan_by_period(PlanQuestion(scenario, simulator, screen.layouts, notes))
    else:
        question = PlanQuestion(scenario, simulator.for_plan(), screen.layouts, notes)
        sample = sample_of(question.simulator, scenario.fleet.sample_above)
        plan = (sample and _SamplePlanner(question, sample).plan()) or _Planner(question, screen).plan()
    cost = (plan.best.cost_per_hour or plan.best.paid_gpus) if plan.best else math.inf
    return structs.replace(plan, notes=(*plan.notes, *screen.notes(cost)))


def cheapest_fleet(scenario: Scenario, simulator: Simulator) -> SizedFleet | None:
    """Return the fleet whose cost a plan on all of the traffic would have, without the figures and fleets around it."""
    screen = Screen(scenario, simulator)
    choice = _Planner(PlanQuestion(scenario, simulator.for_plan(), screen.layouts, ()), screen).choice()
    return choice.best if choice else None


class _Planner:
    """Searches on all of the traffic, by short estimates where it is a steady state."""

    def __init__(self, question: PlanQuestion, screen: Screen) -> None:
        self._screen = screen
        progress, self._stage = question.simulator.progress, "searching"
        simulator = replace(question.simulator, progress=lambda line: progress(self._status(line)))
        self._question = replace(question, simulator=simulator)
        self._scenario, self._layouts = question.scenario, question.layouts
        self._prober = simulator.estimating()
        self._sizer = Sizer.on(self._prober, question.scenario)
        self._search = Search(self._sizer)
        self._ranges = RangeSearch(question.scenario, self._prober)
        self._replays = Replays(self._question, self._sizer)

    def choice(self) -> Choice | None:
        choice = choose(self._layouts, self._cheapest_confirmed, self._ranges)
        if self._screen.widen(choice.best.cost if choice else math.inf):
            self._layouts = self._screen.layouts
            self._question = replace(self._question, layouts=self._layouts)
            choice = choose(self._layouts, self._cheapest_confirmed, self._ranges)
        return choice

    def plan(self) -> PlanResult:
        choice = self.choice()
        self._stage = "checking the alternatives"
        if choice is None:
            return self._no_plan()
        roomiest, headroom = _roomiest(self._search, choice.best, choice.eligible, self._scenario)
        best, headrooms = (roomiest, {roomiest: headroom}) if self._replays.passes(roomiest) else (choice.best, {})
        steadier = self._holding_worst_window(best, choice.eligible)
        if steadier and steadier.cost <= best.cost and self._replays.passes(steadier):
            best, steadier = steadier, None
        others = list(self._alternatives(best, choice))
        if steadier:
            others.append((steadier, "holds-worst-window"))
        others += self._rerouted(best)
        return Shortlist(self._question, self._replays, self._ranges, choice.eligible, headrooms).plan(best, others)

    def _cheapest_confirmed(self, layouts: Sequence[Layout], max_cost: float) -> SizedFleet | None:
        """Search again until a replay bears out the winner, as each replay corrects the estimate of its fleet."""
        while True:
            fleet = self._search.cheapest_of_all(layouts, max_cost, len(layouts) / len(self._layouts))
            if fleet is not None and not self._confirm(fleet):
                continue
            # A longer run may settle what an estimate could not.
            undecided = self._search.nearest_miss(layouts, fleet.cost if fleet else max_cost, "marginal")
            if not (undecided and self._confirm(undecided)):
                return fleet

    def _confirm(self, fleet: SizedFleet) -> bool:
        """Replay a fleet, and learn from estimates that replays refute, so that the search comes to an end."""
        if fleet in self._replays:
            return self._replays.passes(fleet)
        estimate = self._sizer.trial(fleet)
        if self._replays.marginal_tunings(fleet) >= _MARGINAL_TUNINGS:
            self._sizer.overrule(fleet, "marginal")
            return False
        if not (passes := self._replays.passes(fleet)):
            self._sizer.distrust(fleet.layout.shape, estimate)
        return passes

    def _holding_worst_window(self, best: SizedFleet, layouts: Sequence[Layout]) -> SizedFleet | None:
        """If the best fleet misses in its worst five minutes, return the cheapest that does not."""
        if self._replays.of(best).holds_worst_five_minutes():
            return None
        sizer = Sizer.on(_in_every_window(self._prober), self._scenario)
        grown = None if best.layout.fixed else sizer.rescaled(best, 1)
        return Search(sizer).cheapest(layouts, grown.cost - LEAST_SAVING if grown else math.inf) or grown

    def _alternatives(self, best: SizedFleet, choice: Choice) -> Iterator[Entry]:
        same_gpus = [layout for layout in self._layouts if layout.gpu_names == best.layout.gpu_names]
        runners_up = self._search.runners_up(best, same_gpus if choice.of_each_gpu else self._layouts)
        for fleet in (*runners_up, self._search.in_other_style(best, self._layouts)):
            if fleet and self._replays.passes(fleet):
                yield fleet, "runner-up"
        yield from ((fleet, "best-of-gpu") for fleet in (choice.best, *choice.of_each_gpu) if fleet != best)
        yield from ((fleet, "worth-measuring") for fleet in choice.worth_measuring)
        nearest = self._search.nearest_miss(choice.eligible, best.cost)
        if nearest and not self._replays.passes(nearest):
            yield nearest, "marginal" if self._sizer.trial(nearest).verdict == "marginal" else "nearest-miss"
        yield from ((fleet, "one-fewer") for fleet in best.with_one_fewer())

    def _rerouted(self, best: SizedFleet) -> Iterator[Entry]:
        """Yield what the same hardware takes with other routers, or the same fleet if it then passes at no size."""
        for layout in with_other_routers(best.layout, self._scenario, self._prober.traffic):
            same_size, sizer = SizedFleet(layout, best.counts), Sizer.on(self._prober, self._scenario)
            while (found := sizer.rescaled(same_size, 1)) and not self._replays.passes(found):
                sizer.trials.overrule(found.spec, self._sizer.trial(found))
            yield found or same_size, "other-router"

    def _no_plan(self) -> PlanResult:
        tried, shown = self._sizer.tried, []
        reason = explain.out_of_reach(self._layouts, self._sizer) or explain.over_quota(
            self._layouts, Sizer.on(self._prober, self._scenario)
        )
        if tried and not reason:
            closest = min(tried, key=lambda fleet: (tried[fleet].share_of_limit, -fleet.gpus))
            shortlist = Shortlist(self._question, self._replays, self._ranges, eligible=[], headrooms={})
            shown = shortlist.candidates([(closest, "closest")])
        plan = explain.no_plan(self._question, reason or explain.closest_miss(next(iter(shown), None), self._scenario))
        return structs.replace(plan, candidates=tuple(shown), fleets_tried=len(tried), tried=self._sizer.records())

    def _status(self, line: str) -> str:
        return f"{self._stage} ({format_count(len(self._sizer.tried), 'fleet')} tried): {line}"


def _roomiest(
    search: Search, fleet: SizedFleet, layouts: Sequence[Layout], scenario: Scenario
) -> tuple[SizedFleet, Headroom]:
    """Of the fleets that tie with this one, return the one with the most headroom, and that headroom."""
    tied = search.tied_with(fleet, layouts)
    index, headroom = most_headroom(search.sizer.simulator, [each.spec for each in tied], scenario.slo.min_headroom)
    return tied[index], headroom


def _in_every_window(simulator: Simulator) -> Simulator:
    """Return a simulator on which the limits must hold in every five minutes."""
    return replace(simulator, target=replace(simulator.target, window_ns=WORST_WINDOW_NS))


class _SamplePlanner:
    """For a trace too long to replay a hundred times: searches on a sample, and settles each size on the whole."""

    def __init__(self, question: PlanQuestion, sample: Simulator) -> None:
        self._question = question
        self._scenario, self._whole = question.scenario, question.simulator
        self._sample = replace(sample, progress=lambda line: question.simulator.progress(f"trying a sample: {line}"))
        self._search = Search(Sizer.on(self._sample, self._scenario))
        self._replays = Replays(question, self._search.sizer)
        self._headrooms: dict[SizedFleet, Headroom] = {}

    def plan(self) -> PlanResult | None:
        """Return None if the sample leads to no fleet, since only the whole trace can show that there is none."""
        choice = choose(self._question.layouts, self._search.cheapest, RangeSearch(self._scenario, self._sample))
        if choice is None or (best := self._settle_roomiest(choice.best, choice)) is None:
            return None
        load = self._measure(best)
        if load != 1:
            # The sample was easier or harder than the trace, so the search is run again at the load that matches.
            self._search = Search(Sizer.on(self._sample.at_load(load), self._scenario))
            self._replays.switch_to(self._search.sizer)
            # Screened layouts often tie, and the sample may have favoured one that had to grow.
            rival = self._search.cheapest(choice.eligible, best.cost - LEAST_SAVING * (not best.layout.is_screened))
            best = self._better(best, rival and self._settle_roomiest(rival, choice))
        others = self._rivals(best, choice)
        for rival, _ in list(others):
            if rival.cost < best.cost and rival.layout in choice.eligible:
                others.append((best, "runner-up" if best.layout.gpu_names == rival.layout.gpu_names else "best-of-gpu"))
                best = self._better(best, self._settle(rival))
        if steadier := self._holding_worst_window(best):
            others.append((steadier, "holds-worst-window"))
        others = [*(entry for entry in others if entry[0] != best), *self._around(best)]

        ranges = RangeSearch(self._scenario, self._search.sizer.simulator, self._whole.estimating())
        plan = Shortlist(self._question, self._replays, ranges, choice.eligible, self._headrooms).plan(best, others)
        sampled = len(self._sample.traffic.trace)
        return structs.replace(
            plan,
            reason=explain.what_binds(plan.candidates[0], "The cheapest fleet that a search on a sample found to pass"),
            sampled_requests=sampled,
            warnings=(*plan.warnings, explain.sample_warning(sampled, len(self._whole.traffic.trace), load)),
        )

    def _settle_roomiest(self, fleet: SizedFleet, choice: Choice) -> SizedFleet | None:
        roomiest, _ = _roomiest(self._search, fleet, choice.eligible, self._scenario)
        return self._settle(roomiest)

    def _settle(self, guess: SizedFleet) -> SizedFleet | None:
        """Return a fleet of this layout that passes on the whole trace, and fails with one fewer in any open pool."""
        fleet, before = self._grow_until(self._replays.passes, guess), None
        while fleet is not None and fleet != before:
            before = fleet
            for role in guess.layout.roles:
                fleet = fleet if role in guess.layout.fixed else self._trim(fleet, role)
        return fleet

    def _grow_until(self, holds: Callable[[SizedFleet], bool], fleet: SizedFleet) -> SizedFleet | None:
        for share in _GROWTH_SHARES:
            grown = {role: math.ceil(count * (1 + share)) for role, count in fleet.replicas.items()}
            fleet = fleet.layout.sized({**grown, **fleet.layout.fixed})
            if not fleet.is_within(math.inf, self._scenario.fleet.max_gpus):
                break
            if holds(fleet):
                return fleet
        return None

    def _trim(self, fleet: SizedFleet, role: Role) -> SizedFleet:
        def passes(count: int) -> bool:
            return self._replays.passes(fleet.resized(role, count))

        return fleet.resized(role, first_true(passes, 1, fleet.replicas[role], from_top=True) or 1)

    def _measure(self, fleet: SizedFleet) -> float:
        """Find the fleet's headroom on the whole trace, and return the load at which the sample is as hard."""
        on_sample, least = headroom_on(self._sample, fleet.spec), self._scenario.slo.min_headroom
        # It misses with one replica fewer, so it has about one replica's worth of room at most.
        guess = min(on_sample.factor or least, least * (1 + 1 / max(1, max(fleet.counts) - 1)))
        # If the sample says no more, and the whole bears it out, looking higher is not worth a replay.
        up_to = guess if least < (on_sample.factor or 0) <= _AGREEMENT * guess else math.inf
        self._headrooms[fleet] = find_headroom(self._whole, fleet.spec, least, roughly=True, guess=guess, up_to=up_to)
        return matching_load(on_sample, self._headrooms[fleet])

    def _better(self, best: SizedFleet, rival: SizedFleet | None) -> SizedFleet:
        """Return the cheaper of the two, or of screened ones that tie the roomier, with its headroom measured."""
        if rival is None or rival == best or rival.cost > best.cost:
            return best
        if rival.cost == best.cost and not best.layout.is_screened:
            return best
        self._measure(rival)
        return min(best, rival, key=lambda fleet: (fleet.cost, -(self._headrooms[fleet].factor or 0)))

    def _rivals(self, best: SizedFleet, choice: Choice) -> list[Entry]:
        """Return the alternatives to show, each of which passes on the whole trace."""
        runners_up = [] if choice.of_each_gpu else self._search.runners_up(best, self._question.layouts)[:1]
        rivals: list[Entry] = [(fleet, "runner-up") for fleet in runners_up if self._replays.passes(fleet)]
        other_style = self._search.in_other_style(best, self._question.layouts)
        if settled := other_style and self._settle(other_style):
            rivals.append((settled, "runner-up"))
        of_each_gpu = filter(None, map(self._settle, (choice.best, *choice.of_each_gpu)))
        rivals += ((fleet, "best-of-gpu") for fleet in of_each_gpu)
        rivals += ((fleet, "runner-up") for fleet in filter(None, map(self._settle, choice.worth_measuring)))
        return rivals

    def _holding_worst_window(self, best: SizedFleet) -> SizedFleet | None:
        """If the best fleet misses in its worst five minutes, return a larger one that does not."""

        def holds(fleet: SizedFleet) -> bool:
            return self._replays.passes(fleet) and self._replays.of(fleet).holds_worst_five_minutes()

        if holds(best) or best.layout.fixed:
            return None
        windowed = _in_every_window(self._whole)
        busiest = sample_of(windowed, self._scenario.fleet.sample_above) or windowed
        guess = Sizer.on(busiest, self._scenario).rescaled(best, 1)
        return guess and self._grow_until(holds, max(guess, best, key=lambda fleet: fleet.gpus))

    def _around(self, best: SizedFleet) -> Iterator[Entry]:
        yield from ((fleet, "one-fewer") for fleet in best.with_one_fewer())
        for layout in with_other_routers(best.layout, self._scenario, self._whole.traffic):
            same_size = SizedFleet(layout, best.counts)
            guess = Sizer.on(self._search.sizer.simulator, self._scenario).rescaled(same_size, 1)
            yield (guess and self._settle(guess)) or same_size, "other-router"


def sample_of(simulator: Simulator, above_requests: int) -> Simulator | None:
    """Return a short stand-in for a long trace, made of stretches of it one after another, or None if none would pay.

    The stretches cover every level of load. Where the SLO holds in each window, they are the busiest windows.
    """
    traffic, window_ns = simulator.traffic, simulator.target.window_ns
    if traffic.steady or traffic.closed_loop or len(trace := traffic.trace) <= above_requests:
        return None
    since_ns = session_starts_ns(trace) - (trace.arrival_ns[0] + (traffic.warmup_ns or 0))
    share = max(_LEAST_SAMPLE_SHARE, _SHARE_OF_THRESHOLD * above_requests / len(trace))
    fills_slowly = trace.prefixes is not None or trace.calls is not None
    least_ns, most_ns = (seconds * NS_PER_S for seconds in (_CACHED_STRETCH_S if fills_slowly else _STRETCH_S))
    stretch_ns = window_ns or min(max(int(share * int(since_ns.max()) / _STRETCHES), least_ns), most_ns)
    if int(since_ns.max()) // stretch_ns > len(trace):
        return None
    # Each request gets the number of its stretch. Stretch 0 is the warm-up.
    stretch = np.maximum(since_ns // stretch_ns + 1, 0).astype(np.int32)
    del since_ns
    tokens = np.bincount(stretch, trace.prompt_tokens + trace.output_tokens)
    by_load = 1 + np.argsort(-tokens[1:], kind="stable")[: np.count_nonzero(tokens[1:])]
    count = max(round(share * len(by_load)), _FEWEST_WINDOWS if window_ns else _FEWEST_STRETCHES)
    if count > _MOST_SAMPLE_SHARE * len(by_load):
        return None
    ranks = np.arange(count) if window_ns else ((np.arange(count) + 0.5) * len(by_load) / count).astype(int)
    chosen = np.sort(by_load[ranks])
    # A chosen stretch moves forward by the stretches that were skipped before it. The others are marked -1.
    skipped = np.full(len(tokens), -1)
    skipped[chosen] = chosen - 1 - np.arange(count)
    rows = np.flatnonzero((skipped >= 0)[stretch])
    arrival_ns = trace.arrival_ns[rows] - skipped[stretch[rows]] * stretch_ns
    order = arrival_order(arrival_ns)
    sample = replace(trace.take(rows[order]), arrival_ns=arrival_ns[order])
    excerpt = simulator.on_excerpt(sample, sample)
    # A sample that lacks a class says nothing of that class's limits.
    return excerpt if excerpt.target == simulator.target else None


def headroom_on(sample: Simulator, spec: FleetSpec) -> Headroom:
    return find_headroom(sample, spec, 1.0 if sample.passes(spec) else None)


def matching_load(on_sample: Headroom, on_whole: Headroom) -> float:
    """Return the load at which a sample is as hard as its trace, given one fleet's headroom on each.

    They differ because stretches miss a rare burst, and are too short for a backlog to build.
    """
    if on_whole.is_lower_bound or not (on_sample.factor and on_whole.factor):
        return 1.0
    load = round(on_sample.factor / on_whole.factor, 2)
    return 1.0 if 1 / _AGREEMENT <= load <= _AGREEMENT else max(load, 0.01)
