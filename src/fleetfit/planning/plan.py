"""`fleetfit plan`: the cheapest fleet that meets the SLO, and the fleets around it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile

from msgspec import structs

from fleetfit.engine import Role
from fleetfit.errors import InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, find_headroom, last_passing
from fleetfit.planning.candidates import (
    LEAST_SAVING,
    Layout,
    PlanQuestion,
    SizedFleet,
    TooLongError,
    with_other_routers,
)
from fleetfit.planning.choose import Choice, choose, eligible_beside
from fleetfit.planning.day import plan_by_period
from fleetfit.planning.results import PlanResult
from fleetfit.planning.screen import Screen
from fleetfit.planning.search import RangeSearch, Search
from fleetfit.planning.shortlist import MANY_REPLICAS, Entry, Replays, Shortlist, as_replayed
from fleetfit.planning.sizing import Sizer
from fleetfit.planning.stand_in import (
    NO_GUIDE_RATIO,
    VERY_LONG_REQUESTS,
    headroom_on,
    matching_load,
    sample_of,
    slices_of,
    slices_of_sample,
)
from fleetfit.scenario.keys import changed
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.simulator import Simulator, Trial
from fleetfit.units import format_count

# The same GPUs are given up after staying marginal with this many token budgets or routers.
_MARGINAL_TUNINGS = 2

# Layouts that come within this ratio of the best cost have their neighbours searched too.
_NEAR_COST_RATIO = 1.15

# A stand-in may be wrong by a few percent, so rivals need only pass on it at this share of its load.
_EASED_LOAD = 0.95
_CHALLENGERS = 3
_FEW_GPU_TYPES = 3
# The interval of a large fleet's replay reaches about this far above its value.
_INTERVAL_ROOM = 1.015
# Other fleets are sized for this multiple of its load, and grow to at most the second multiple if they then miss.
_SPARE_LOAD, _MOST_GROWTH = 1.04, 4
# A trace of this many times --sample-above is sized on a second sample first, taken as if that were this much higher.
_TWO_SAMPLES_ABOVE, _SECOND_SAMPLE = 20, 16
# If the whole then needs this much more or less, the second sample or the estimates were no guide.
_MISLED_RATIO = 1.08
# A pool of this many replicas that misses with one fewer has little more headroom than that one's share.
_SEVERAL_REPLICAS = 10
# Where a sample's load must change by more than this ratio to match the trace, the GPU range is found on the whole.
_UNLIKE_RATIO = 1.15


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
    scenario = screen.scenario
    if scenario.scaling.by is not None:
        plan = plan_by_period(PlanQuestion(scenario, simulator, screen.layouts, notes))
    else:
        question = PlanQuestion(scenario, simulator.for_plan(), screen.layouts, notes)
        likeliest = min(screen.layouts, key=lambda layout: layout.estimated_cost or 0)
        stand_in = screen.sample or slices_of(simulator, likeliest.resolved.spec)
        found = stand_in and _StandInPlanner(question, screen, stand_in).run()
        found = found or _WholePlanner(question, screen, question.simulator.estimating()).run()
        assert found is not None
        plan = found
    cost = (plan.best.cost_per_hour or plan.best.paid_gpus) if plan.best else math.inf
    return structs.replace(plan, notes=(*plan.notes, *screen.notes(cost)))


class _Planner:
    """Searches by the probes of `prober`, and tells of the best fleet so far: in its progress, and on Ctrl-C."""

    def __init__(self, question: PlanQuestion, screen: Screen, prober: Simulator) -> None:
        self._screen, self._scenario = screen, question.scenario
        self._stage, self._status = "searching", (-1, "")
        progress = question.simulator.progress
        simulator = replace(question.simulator, progress=lambda line: progress(f"{self._so_far()}: {line}"))
        self._question = replace(question, simulator=simulator, layouts=screen.layouts)
        self._prober = replace(prober, progress=simulator.progress)
        self._search = Search(Sizer.on(self._prober, question.scenario))
        self._ranges = RangeSearch(question.scenario, self._prober)
        self._replays = Replays(self._question, self._sizer)

    @property
    def _sizer(self) -> Sizer:
        return self._search.sizer

    @property
    def _layouts(self) -> Sequence[Layout]:
        return self._question.layouts

    def run(self) -> PlanResult | None:
        try:
            return self._plan()
        except KeyboardInterrupt:
            if (best := self._leader()) is None:
                raise KeyboardInterrupt("The search is unfinished, and no fleet has passed yet.") from None
            scenario, is_replayed = changed(self._scenario, best.settings), best in self._replays
            scenario = as_replayed(scenario, self._replays.of(best)) if is_replayed else scenario
            raise KeyboardInterrupt(explain.unfinished(best, scenario, is_replayed=is_replayed)) from None

    def _plan(self) -> PlanResult | None:
        raise NotImplementedError

    def _widen(self, choice: Choice | None, best: SizedFleet | None = None) -> bool:
        leaders = [best or choice.best, *choice.worth_measuring, *choice.of_each_gpu] if choice else []
        cost = leaders[0].cost if leaders else math.inf
        widened = self._screen.widen(cost, [each for each in leaders if each.cost <= _NEAR_COST_RATIO * cost])
        self._question = replace(self._question, layouts=self._screen.layouts)
        return widened

    def _leader(self) -> SizedFleet | None:
        """Return the cheapest of the surest fleets that have passed."""
        return min(
            (fleet for fleet, trial in self._sizer.tried.items() if trial.passes),
            key=lambda fleet: (not fleet.layout.resolved.is_well_measured, fleet not in self._replays, fleet.cost),
            default=None,
        )

    def _so_far(self) -> str:
        if (tried := len(self._sizer.tried)) + len(self._replays) != self._status[0]:
            best = f", best so far {explain.size_and_cost(leader)}" if (leader := self._leader()) else ""
            self._status = tried + len(self._replays), f"{format_count(tried, 'fleet')} tried{best}"
        return f"{self._stage} ({self._status[1]})"


class _WholePlanner(_Planner):
    """Searches on all of the traffic, by short estimates where it is a steady state."""

    def _choice(self) -> Choice | None:
        if any(layout.is_screened for layout in self._layouts):
            self._widen(choose(self._layouts, self._search.cheapest, self._ranges))
        choice = choose(self._layouts, self._cheapest_confirmed, self._ranges)
        return choose(self._layouts, self._cheapest_confirmed, self._ranges) if self._widen(choice) else choice

    def _plan(self) -> PlanResult:
        choice = self._choice()
        self._stage = "checking the alternatives"
        if choice is None:
            return self._no_plan()
        roomiest, headroom = self._search.roomiest(choice.best, choice.eligible, self._scenario.slo.min_headroom)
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
            if undecided is None or self._replays.is_beaten(undecided) or not self._confirm(undecided):
                return fleet

    def _confirm(self, fleet: SizedFleet) -> bool:
        """Replay a fleet, and learn from estimates that replays refute, so that the search comes to an end."""
        if fleet in self._replays:
            return self._replays.passes(fleet)
        estimate = self._sizer.trial(fleet)
        if self._replays.marginal_tunings(fleet) >= _MARGINAL_TUNINGS:
            self._sizer.overrule(fleet, estimate._replace(verdict="marginal"))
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
        for layout in with_other_routers(best, self._scenario, self._prober.traffic):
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


def _in_every_window(simulator: Simulator) -> Simulator:
    """Return a simulator on which the limits must hold in every five minutes."""
    return replace(simulator, target=replace(simulator.target, window_ns=WORST_WINDOW_NS))


class _StandInPlanner(_Planner):
    """For a large problem: compares layouts on a stand-in, and settles the leaders' sizes on the whole.

    Where even a few replays of the whole take long, sizes are first found on something between the two: the estimates
    of a steady state, or a larger sample.
    """

    def __init__(self, question: PlanQuestion, screen: Screen, stand_in: Simulator) -> None:
        super().__init__(question, screen, stand_in)
        self._whole, above = self._question.simulator, self._scenario.fleet.sample_above
        self._is_steady, requests = self._whole.traffic.steady, len(self._whole.traffic.trace)
        self._is_very_long = requests > VERY_LONG_REQUESTS
        closer: Simulator | None = self._whole.estimating() if self._is_steady else None
        if not self._is_steady and requests > _TWO_SAMPLES_ABOVE * above:
            closer = sample_of(self._whole, _SECOND_SAMPLE * above, is_even=True)
        self._closer = Sizer.on(closer, self._scenario) if closer else None
        self._headrooms: dict[tuple[SizedFleet, bool], Headroom] = {}
        # At this multiple of its load, the stand-in is as hard as the whole.
        self._load = 1.0
        # Most of many GPU types lose, so the first search and the losers' margins make do with slices.
        has_many_types = len({layout.gpu_names for layout in self._layouts}) > _FEW_GPU_TYPES
        self._rough = slices_of_sample(self._prober, self._layouts[0].resolved.spec) if has_many_types else None
        if self._rough:
            self._search_on(self._rough)
            self._ranges = RangeSearch(self._scenario, self._rough)
        self._first_sizer = self._sizer

    def _search_on(self, prober: Simulator) -> None:
        self._search = Search(Sizer.on(prober, self._scenario))
        self._replays.switch_to(self._sizer)

    def _plan(self) -> PlanResult | None:
        """Return None if the stand-in leads to no fleet, since only the whole can show that there is none."""
        # A few replicas flatter every router but one that keeps each session in place. Others come in as challengers.
        one_router: dict[object, Layout] = {}
        for layout in self._layouts:
            key = layout.summary, layout.resolved.scenario.cost.region
            if key not in one_router or (self._is_steady and layout.tuning.router == "session-affinity"):
                one_router[key] = layout
        choice = choose(list(one_router.values()), self._search.cheapest, self._ranges)
        if choice is None:
            return None
        guess = choice.best
        if self._rough:
            self._search_on(self._prober)
            same_gpus = [layout for layout in choice.eligible if layout.gpu_names == guess.layout.gpu_names]
            guess = self._search.cheapest(same_gpus) or guess
        guess, _ = self._search.roomiest(guess, choice.eligible, self._scenario.slo.min_headroom)
        self._stage = "confirming"
        near = self._challenged(guess, choice)
        if near is None or (best := self._settled(near, self._replays.trial)) is None:
            return None
        if max(best.cost / near.cost, near.cost / best.cost) > _MISLED_RATIO:
            if self._is_steady and best.gpus > near.gpus + max(pool.parallelism.gpus for pool in near.layout.shape):
                return None
            if not self._is_steady:
                self._closer = None
                best = self._challenged(best, choice) or best
        if not self._is_steady and max(self._load, 1 / self._load) > NO_GUIDE_RATIO:
            best = self._contested(best)
        self._stage = "checking the alternatives"
        eligible, others = eligible_beside(best, self._layouts), self._rivals(best, choice)
        for rival, _ in list(others):
            if rival.cost < best.cost and rival.layout in eligible:
                others.append((best, "runner-up" if best.layout.gpu_names == rival.layout.gpu_names else "best-of-gpu"))
                best = self._settled(rival, self._replays.trial) or rival
        if steadier := self._holding_worst_window(best):
            others.append((steadier, "holds-worst-window"))
        others = [*(entry for entry in others if entry[0] != best), *self._around(best)]
        return self._described(best, others, choice)

    def _described(self, best: SizedFleet, others: Sequence[Entry], choice: Choice) -> PlanResult:
        is_estimated = self._is_steady or self._is_foreseen(best)
        is_unlike = not is_estimated and max(self._load, 1 / self._load) > _UNLIKE_RATIO
        ranges = RangeSearch(self._scenario, self._sizer.simulator, self._whole if is_unlike else None)
        headrooms = {best: self._headroom(best, on_closer=is_estimated)}
        eligible = eligible_beside(best, self._layouts)
        rough = self._rough and self._rough.at_load(self._load)
        plan = Shortlist(self._question, self._replays, ranges, eligible, headrooms, rough).plan(best, others)
        # Before the stand-in was matched to the whole, it may have passed cheaper fleets that cannot pass.
        earlier = [
            fleet.record(trial.verdict, trial.share_of_limit)
            for fleet, trial in self._first_sizer.tried.items()
            if fleet not in self._sizer.tried and not (trial.passes and fleet.cost < best.cost)
        ]
        plan = structs.replace(plan, tried=(*earlier, *plan.tried), fleets_tried=len(earlier) + plan.fleets_tried)
        if self._is_steady:
            claim = "The cheapest fleet that a search on a few replicas of each layout found to pass"
            return structs.replace(plan, reason=explain.what_binds(plan.candidates[0], claim))
        sampled, requests = len(self._prober.traffic.trace), len(self._whole.traffic.trace)
        left_out = [fleet for fleet in choice.worth_measuring if self._is_very_long]
        warning = explain.sample_warning(sampled, requests, self._load, has_own_headroom=not is_estimated)
        return structs.replace(
            plan,
            reason=explain.what_binds(plan.candidates[0], "The cheapest fleet that a search on a sample found to pass"),
            sampled_requests=sampled,
            warnings=(*plan.warnings, warning),
            notes=(*plan.notes, *map(explain.not_replayed, left_out[:1])),
        )

    def _challenged(self, guess: SizedFleet, choice: Choice) -> SizedFleet | None:
        """Size this fleet, match the stand-in to it, and give a turn to those that then seem about as cheap."""
        trial = self._closer_trial if self._closer else self._replays.trial
        if (best := self._settled(guess, trial)) is None:
            return None
        on_stand_in = headroom_on(self._prober, best.spec)
        self._load = matching_load(on_stand_in, self._headroom(best, on_closer=bool(self._closer), guess=on_stand_in))
        if self._load != 1:
            self._search_on(self._prober.at_load(self._load))
        self._widen(choice, best)
        eased, own = Sizer.on(self._prober.at_load(_EASED_LOAD * self._load), self._scenario), best.layout
        # The router and the rest hardly interact, so other routers are tried on the leader's hardware alone.
        routers = {layout.shape for layout in self._layouts if layout.tuning.router == own.tuning.router}
        layouts = [
            layout
            for layout in eligible_beside(best, self._layouts)
            if layout != own
            and (
                layout.summary == own.summary
                or layout.tuning.router == own.tuning.router
                or layout.shape not in routers
            )
        ]
        rivals = list(filter(None, (eased.cheapest(layout, best.cost - LEAST_SAVING) for layout in layouts)))
        for rival in sorted(rivals, key=lambda fleet: (fleet.cost, eased.trial(fleet).share_of_limit))[:_CHALLENGERS]:
            sizes = (rival.with_largest_pool(size) for size in count(max(rival.counts)))
            cheaper = partial(SizedFleet.is_within, max_cost=best.cost - LEAST_SAVING, max_gpus=eased.max_gpus)
            within = list(takewhile(cheaper, [rival] if rival.layout.fixed else sizes))
            if within and trial(within[-1]).passes:
                best = self._settled(within[-1], trial) or best
        return best

    def _contested(self, best: SizedFleet) -> SizedFleet:
        """Try each other shape on the whole, tuned as this fleet, and then the best shape with each tuning."""
        eligible, search = eligible_beside(best, self._layouts), Search(Sizer.on(self._whole, self._scenario))
        # Where a shape was not screened with this tuning, its likeliest stands for it.
        shapes = {each.shape: each for each in reversed(eligible)}
        shapes |= {each.shape: each for each in eligible if each.tuning == best.layout.tuning}
        leader = search.cheapest(list(shapes.values()), best.cost - LEAST_SAVING) or best
        tunings = [each for each in eligible if each.shape == leader.layout.shape]
        leader = search.cheapest(tunings, leader.cost - LEAST_SAVING) or leader
        return self._settled(leader, self._replays.trial) or best

    def _closer_trial(self, fleet: SizedFleet) -> Trial:
        """A replay must pass with its whole interval, so an estimate of many replicas leaves room for that."""
        assert self._closer is not None
        trial = self._closer.trial(fleet)
        if not self._is_steady or max(fleet.counts) < MANY_REPLICAS:
            return trial
        share = trial.share_of_limit * _INTERVAL_ROOM
        return trial._replace(verdict="marginal" if trial.passes and share > 1 else trial.verdict, share_of_limit=share)

    def _settled(self, guess: SizedFleet, trial: Callable[[SizedFleet], Trial]) -> SizedFleet | None:
        """Return a fleet of this layout that passes the trial, and fails it with one fewer in any open pool."""
        fleet, before = self._grown(guess, trial), None
        while fleet is not None and fleet != before:
            before = fleet
            for role in (role for role in guess.layout.roles if role not in guess.layout.fixed):
                fleet = _trimmed(fleet, role, trial)
        return fleet

    def _grown(self, fleet: SizedFleet, trial: Callable[[SizedFleet], Trial]) -> SizedFleet | None:
        """Return this fleet if it passes the trial, or else the least that does as its open pools grow together."""
        counts = {role: count for role, count in fleet.replicas.items() if role not in fleet.layout.fixed}
        least = max(counts.values(), default=1)

        def at(size: int) -> SizedFleet:
            return fleet.layout.sized(fleet.replicas | {role: -(-n * size // least) for role, n in counts.items()})

        sizes = range(least, _MOST_GROWTH * least + 1 if counts else least + 1)
        most = least - 1 + bisect_left(sizes, True, key=lambda n: not at(n).is_within(math.inf, self._sizer.max_gpus))
        # A large pool goes from a wide miss to a pass within a few percent.
        size = last_passing(lambda size: trial(at(size)), least, most, least, is_near=least >= MANY_REPLICAS)
        return None if size is None else at(size)

    def _headroom(self, fleet: SizedFleet, *, on_closer: bool, guess: Headroom | None = None) -> Headroom:
        """Find the headroom of a fleet that misses with one replica fewer, and so has about that much at most."""
        least, replicas = self._scenario.slo.min_headroom, max(fleet.counts)
        if replicas >= MANY_REPLICAS and not fleet.layout.fixed:
            return Headroom(least)
        if (fleet, on_closer) not in self._headrooms:
            simulator = self._closer.simulator if self._closer and on_closer else self._whole
            factor = (guess or headroom_on(self._sizer.simulator, fleet.spec)).factor or least
            most = least * (1 + 1 / max(1, replicas - 1))
            # A sample that gives it more than that is no guide.
            first = factor if factor <= most or fleet.layout.fixed else (least + most) / 2
            up_to = most if replicas >= _SEVERAL_REPLICAS and not fleet.layout.fixed else math.inf
            found = find_headroom(simulator, fleet.spec, least, roughly=True, guess=first, up_to=up_to)
            self._headrooms[fleet, on_closer] = found
        return self._headrooms[fleet, on_closer]

    def _is_foreseen(self, best: SizedFleet) -> bool:
        """Say whether the second sample of a very long trace told so well how this fleet does that it can tell more."""
        if not (self._is_very_long and self._closer) or best.layout.fixed:
            return False
        closer, whole = self._closer.trial, self._replays.trial
        is_no_worse = whole(best).share_of_limit <= _MISLED_RATIO * closer(best).share_of_limit
        agrees = closer(best).passes and not any(closer(fleet).passes for fleet in best.with_one_fewer())
        return agrees and (is_no_worse or max(best.counts) >= _SEVERAL_REPLICAS)

    def _rivals(self, best: SizedFleet, choice: Choice) -> list[Entry]:
        """Return the alternatives to show, each of which passes on the whole."""
        other_gpus = (
            fleet for fleet in (choice.best, *choice.of_each_gpu) if fleet.layout.gpu_names != best.layout.gpu_names
        )
        rivals: list[Entry] = [(fleet, "best-of-gpu") for fleet in other_gpus]
        if not self._is_very_long:
            # One fleet of another layout is enough to say why this one wins.
            alike = [*choice.worth_measuring[:1], *filter(None, [self._search.in_other_style(best, self._layouts)])]
            alike = alike or ([] if rivals else self._search.runners_up(best, self._layouts, 1))
            rivals += ((fleet, "runner-up") for fleet in alike)
        return [(found, role) for fleet, role in rivals if (found := self._confirmed(fleet))]

    def _confirmed(self, fleet: SizedFleet) -> SizedFleet | None:
        """Size a fleet on the stand-in with a little to spare, so that one replay is likely to confirm it."""
        load, replicas = self._load * _SPARE_LOAD, max(fleet.counts)
        is_unlike = self._rough is not None or not 1 / _UNLIKE_RATIO < load < _UNLIKE_RATIO
        if replicas < _SEVERAL_REPLICAS or fleet.layout.fixed or is_unlike:
            guess = Sizer.on(self._prober.at_load(load), self._scenario).rescaled(fleet, load)
        else:
            guess = fleet.with_largest_pool(round(replicas * load))
        # On a stand-in that is unlike the whole, it may also be far too large.
        size = self._grown if 1 / _UNLIKE_RATIO < load < _UNLIKE_RATIO else self._settled
        return size(guess or fleet, self._replays.trial)

    def _holding_worst_window(self, best: SizedFleet) -> SizedFleet | None:
        """If the best fleet misses in its worst five minutes, return a larger one that does not."""

        def trial(fleet: SizedFleet) -> Trial:
            holds = self._replays.passes(fleet) and self._replays.of(fleet).holds_worst_five_minutes()
            return Trial("pass" if holds else "fail", 1)

        if trial(best).passes or best.layout.fixed or self._is_very_long:
            return None
        windowed = _in_every_window(self._whole)
        busiest = sample_of(windowed, self._scenario.fleet.sample_above) or windowed
        guess = Sizer.on(busiest, self._scenario).rescaled(best, _SPARE_LOAD)
        return guess and self._grown(max(guess, best, key=lambda fleet: fleet.gpus), trial)

    def _around(self, best: SizedFleet) -> Iterator[Entry]:
        yield from ((fleet, "one-fewer") for fleet in best.with_one_fewer())
        # A slice cannot size another router's fleet, and the whole would take longer than the plan.
        for layout in () if self._is_steady else with_other_routers(best, self._scenario, self._whole.traffic):
            same_size = SizedFleet(layout, best.counts)
            guess = Sizer.on(self._sizer.simulator, self._scenario).rescaled(same_size, 1)
            yield (guess and self._grown(guess, self._replays.trial)) or same_size, "other-router"


def _trimmed(fleet: SizedFleet, role: Role, trial: Callable[[SizedFleet], Trial]) -> SizedFleet:
    count = fleet.replicas[role]
    fewest = last_passing(lambda n: trial(fleet.resized(role, n)), 1, count, count - 1)
    return fleet.resized(role, fewest or count)
