"""`fleetfit plan --gpus N`: the layout of at most N GPUs that carries the most of the traffic.

Each layout is filled up to N GPUs and tried once, a little above the highest load so far. Only one that passes there
has its own highest load found.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from msgspec import structs

from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, last_passing
from fleetfit.planning.candidates import Layout, PlanQuestion, SizedFleet, TooLongError, open_layouts
from fleetfit.planning.plan import plan_scenario
from fleetfit.planning.results import Capacity, PlanResult
from fleetfit.planning.screen import Screen
from fleetfit.planning.search import RangeSearch
from fleetfit.planning.shortlist import Entry, Replays, Shortlist, confirming_replay
from fleetfit.planning.sizing import Sizer
from fleetfit.planning.stand_in import NO_GUIDE_RATIO, sample_of, slices_of
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import SESSION
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator, Trial, judge
from fleetfit.units import format_count

# A load is found to within these ratios: as a rule, where that is dear or matters less, and at a first look.
_TOLERANCE, _ROUGH_TOLERANCE, _FIRST_TOLERANCE = 1.01, 1.05, 1.5
# A layout must carry this many times what the leader does.
_LEAD = 1.02
# Loads are searched as whole numbers, of which this many make the traffic as given.
_UNITS = 100_000
# If the leader carries more requests than this, layouts are compared on a sample.
_SAMPLED_ABOVE = 150_000
# These are the ends of --load-scale.
_LEAST_SCALE, _MOST_SCALE = 0.001, 10_000
# Traffic with an end is not thinned to fewer requests than this, nor grown to more.
_FEWEST_REQUESTS, _MOST_REQUESTS = 10, 3_000_000
_MOST_CLIENTS = 200_000
# The sizer wants a cost to beat, and here only the number of GPUs limits a fleet.
_ANY_COST = 1e15


def answer_plan(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    """Find what the scenario's --gpus can carry, or without them the cheapest fleet."""
    if scenario.fleet.gpus is None:
        return plan_scenario(scenario, simulator, notes)
    if changes_size(scenario.scaling) or scenario.scaling.by:
        raise InputError("--gpus asks about a fleet of fixed size. Leave out --by, --schedule, --autoscale and --fail.")
    traffic, target = simulator.traffic, simulator.target
    limits_waiting = any(limit.metric in ("ttft", "e2e", SESSION) for limit in target.limits)
    if (traffic.closed_loop or target.may_fall_behind) and not limits_waiting:
        raise InputError(
            "any number of clients, or a batch of any size, passes if it may wait without limit. "
            "With --gpus, add a limit such as --slo 'ttft.p99<=2s'."
        )
    question = PlanQuestion(changed(scenario, {"fleet.gpus": None}), simulator.for_plan(), [], notes)
    try:
        plan = _Filler(question, min(scenario.fleet.gpus, scenario.fleet.max_gpus)).plan()
    except TooLongError as error:
        plan = explain.no_plan(question, str(error))
    return structs.replace(plan, scenario=scenario)


class _Loaded(NamedTuple):
    """A fleet, and the highest multiple of the traffic at which it was seen to pass."""

    fleet: SizedFleet
    load: float


class _Filler:
    def __init__(self, question: PlanQuestion, gpus: int, *, samples: bool = True) -> None:
        self._question, self._gpus, self._whole = question, gpus, question.simulator
        self._samples = samples
        # Headroom is what is measured here, so none is demanded.
        self._scenario = changed(question.scenario, {"slo.min_headroom": 1.0, "fleet.max_gpus": gpus})
        self._prober = self._sample(question.scenario.fleet.sample_above) or self._whole.estimating()
        self._loads = _Loads(self._whole)
        self._sizers: dict[float, Sizer] = {}
        self._layouts: list[Layout] = []
        self._notes: list[str] = []
        # The latest leader of each kind: well measured or not, and colocated or not.
        self._leaders: dict[tuple[bool, bool], _Loaded] = {}

    def plan(self) -> PlanResult:
        self._search()
        question = PlanQuestion(self._question.scenario, self._whole, self._layouts, self._question.notes)
        replays = Replays(question, Sizer.on(self._whole, question.scenario))
        confirmed = filter(None, (self._confirmed(leader, replays) for leader in self._leaders.values()))
        ranked = sorted(confirmed, key=lambda each: -each[0].load)
        if self._is_misled(ranked[0][0].load if ranked else 0):
            return _Filler(self._question, self._gpus, samples=False).plan()
        if not ranked:
            return explain.no_plan(question, self._why_none())
        best, at_capacity = ranked[0]
        headrooms = {each.fleet: Headroom(each.load, each.load >= self._loads.most) for each, _ in ranked}
        ranges = RangeSearch(question.scenario, self._prober)
        others: list[Entry] = [(each.fleet, "runner-up") for each, _ in ranked[1:]]
        candidates = Shortlist(question, replays, ranges, [], headrooms).candidates([(best.fleet, "best"), *others])
        lead, warnings = candidates[0], list(self._warnings(best))
        return PlanResult(
            best=lead,
            reason=f"Of the layouts of at most {format_count(self._gpus, 'GPU')}, it carries the most: "
            f"{best.load:g} times this traffic.",
            candidates=tuple(candidates),
            fleets_tried=len({fleet for sizer in self._sizers.values() for fleet in sizer.tried}),
            capacity=Capacity(gpus=self._gpus, headroom_range=self._range(best, at_capacity), result=at_capacity),
            warnings=(*warnings, *explain.plan_warnings(structs.replace(lead, result=at_capacity))),
            assumptions=tuple(explain.assumptions(best.fleet.layout, question)),
            notes=(*at_capacity.notes, *self._notes),
            scenario=question.scenario,
        )

    def _sample(self, above_requests: int) -> Simulator | None:
        return sample_of(self._whole, above_requests) if self._samples else None

    def _is_misled(self, load: float) -> bool:
        """Whether the leader carries so much less of the whole that its sample must lack what makes the trace hard."""
        leader, is_sample = self._leader, self._prober.stands_in and not self._prober.slices
        return is_sample and leader is not None and leader.load > NO_GUIDE_RATIO * load

    def _search(self) -> None:
        """Try every colocated layout. The others may be thousands, so they are screened at the load that leads."""
        scenario, traffic = self._question.scenario, self._whole.traffic
        screened = Screen(scenario, self._whole).layouts
        self._layouts = [layout for layout in screened if layout.is_disaggregated]
        may_split = bool(self._layouts)
        if len(self._layouts) < len(screened):
            colocated = open_layouts(changed(scenario, {"fleet.layout": "colocated"}), traffic)
            self._layouts = colocated + self._layouts
            self._try(colocated)
        if not may_split or self._to_beat > self._loads.most:
            return
        split = changed(self._scenario, {"fleet.layout": "split"})
        try:
            screen = Screen(split, self._prober.at_load(self._to_beat if self._leaders else 1))
        except DoesNotFitError:
            return  # Two pools take more GPUs than there are.
        if leader := self._leader:
            screen.widen(cost := leader.fleet.cost * self._gpus / leader.fleet.gpus)
            self._notes += screen.notes(cost)
        self._try(screen.layouts)
        if (leader := self._leader) and leader.fleet.layout in (tried := screen.layouts):
            screen.widen(leader.fleet.cost, [leader.fleet])
            self._try(screen.layouts[len(tried) :])

    @property
    def _leader(self) -> _Loaded | None:
        return max(self._leaders.values(), key=lambda leader: leader.load, default=None)

    @property
    def _to_beat(self) -> float:
        return self._loads.above(self._leader.load * _LEAD) if self._leader else self._loads.least

    def _try(self, layouts: Iterable[Layout]) -> None:
        for layout in sorted(layouts, key=lambda layout: not layout.resolved.is_well_measured):
            # Another split of the same GPUs between two pools may lead in its turn.
            while self._to_beat <= self._loads.most and (fleet := self._passing(layout, self._to_beat)):
                load = self._to_beat if self._leaders else self._first_load(fleet)
                passes_at = load if self._leaders else 0
                load = self._loads.highest(self._prober, fleet.spec, load * _LEAD, _TOLERANCE, passes_at)
                # Thinning may have dropped the very requests that no fleet of this layout can serve in time.
                if not load or (load < 1 and not self._sizer(1).trials.floor(layout.resolved.spec).in_reach):
                    break
                self._leaders[layout.resolved.is_well_measured, layout.is_disaggregated] = _Loaded(fleet, load)

    def _first_load(self, fleet: SizedFleet) -> float:
        """Find roughly what a first fleet carries. If that is much, a stand-in takes the place of the whole."""
        bound = 1 if self._whole.traffic.closed_loop else fleet.gpus / self._sizer(1).smallest(fleet.layout).gpus / 2
        load = self._loads.highest(self._prober, fleet.spec, bound, _FIRST_TOLERANCE) or self._loads.least
        above = min(self._scenario.fleet.sample_above, _SAMPLED_ABOVE) / max(1, load)
        if slices_of(self._whole.at_load(load), fleet.spec):
            self._prober, self._sizers = replace(self._prober, stands_in=True, slices=True), {}
        elif sample := self._sample(int(above)):
            self._prober, self._sizers = sample, {}
        return load

    def _sizer(self, load: float) -> Sizer:
        if load not in self._sizers:
            self._sizers[load] = Sizer.on(self._prober.at_load(load), self._scenario)
        return self._sizers[load]

    def _passing(self, layout: Layout, load: float) -> SizedFleet | None:
        """Return a fleet of this layout that passes at this load, with as many replicas as there is room for."""
        sizer = self._sizer(load)
        fleet = sizer.cheapest(layout, _ANY_COST) if layout.is_disaggregated else sizer.smallest(layout)
        if fleet is None or not fleet.is_within(math.inf, self._gpus):
            return None
        full = self._filled(fleet)
        return full if sizer.trial(full).passes else None

    def _filled(self, fleet: SizedFleet) -> SizedFleet:
        """Grow the pools in proportion, and then give each what is left."""
        layout, share = fleet.layout, self._gpus / fleet.gpus
        grown = layout.sized({**{role: int(share * count) for role, count in fleet.replicas.items()}, **layout.fixed})
        fleet = grown if grown.is_within(math.inf, self._gpus) else fleet
        for role in (role for role in reversed(layout.roles) if role not in layout.fixed):
            while (larger := fleet.resized(role, fleet.replicas[role] + 1)).is_within(math.inf, self._gpus):
                fleet = larger
        return fleet

    def _confirmed(self, leader: _Loaded, replays: Replays) -> tuple[_Loaded, ReplayResult] | None:
        """Lower the load, in ever larger steps, until the fleet passes the replay that confirms a plan."""
        (fleet, load), loads = leader, self._loads
        if self._prober.stands_in:
            fleet, load = self._rebalanced(
                fleet, loads.highest(self._whole.estimating(), fleet.spec, load, _ROUGH_TOLERANCE)
            )
        # Near a limit, luck must not let the headroom contradict the verdict on the planned load.
        least = self._question.scenario.slo.min_headroom
        passes_at = least if replays.passes(fleet) else 0
        load, cut = max(load, passes_at) if passes_at or load < least else loads.below(least), _TOLERANCE - 1
        while load >= loads.least:
            simulator = self._whole.at_load(load)
            scale = {"workload.load_scale": simulator.traffic.workload.load_scale, "slo.min_headroom": 1.0}
            scenario = changed(self._question.scenario, fleet.settings | scale)
            result = confirming_replay(scenario, simulator, self._question.notes)
            if result.lasting_verdict() == "pass":
                return _Loaded(fleet, load), result.without_requests()
            cut = min(2 * cut, 0.5)
            lower = loads.below(load * (1 - cut))
            load = max(lower, passes_at) if load > passes_at else lower
        return None

    def _rebalanced(self, fleet: SizedFleet, load: float) -> _Loaded:
        """Move GPUs from one pool to the other while the whole traffic, unlike its stand-in, gains by that."""
        whole, layout = self._whole.estimating(), fleet.layout
        for role, other in permutations(layout.roles, 2) if load and not layout.fixed else ():
            while (higher := self._loads.above(load * _ROUGH_TOLERANCE)) <= self._loads.most:
                moved = fleet.resized(role, math.ceil(fleet.replicas[role] * _ROUGH_TOLERANCE))
                while not moved.is_within(math.inf, self._gpus) and moved.replicas[other] > 1:
                    moved = moved.resized(other, moved.replicas[other] - 1)
                if not (moved.is_within(math.inf, self._gpus) and whole.at_load(higher).passes(moved.spec)):
                    break
                fleet, load = (
                    moved,
                    self._loads.highest(whole, moved.spec, higher * _ROUGH_TOLERANCE, _ROUGH_TOLERANCE, higher),
                )
        return _Loaded(fleet, load)

    def _range(self, best: _Loaded, result: ReplayResult) -> tuple[float | None, float | None]:
        """Return the loads that pass with steps at the slow and the fast end of the model's error."""
        if (error := result.model_error) is None or best.load >= self._loads.most:
            return best.load, best.load
        spec, prober = best.fleet.spec, self._prober
        # The ends are found on the prober, and so are scaled by how this very fleet does there.
        probed = next((leader.load for leader in self._leaders.values() if leader.fleet == best.fleet), 0)
        probed = probed or self._loads.highest(prober, spec, best.load, _ROUGH_TOLERANCE) or best.load

        def at(simulator: Simulator, factor: float) -> float:
            load = self._loads.highest(simulator, at_speed(spec, factor), probed / factor, _ROUGH_TOLERANCE)
            return self._loads.rounded(load * best.load / probed)

        # The slow end also allows for what metrics hide, if the traffic is from those.
        rough = prober.roughened()
        slow, fast = at(rough, error.tpot.high), at(prober, error.tpot.low)
        on_ttft = tuple(limit for limit in rough.target.limits if limit.metric == "ttft")
        if on_ttft and error.ttft.high > error.tpot.high:
            slow = min(slow, at(rough.with_limits(on_ttft), error.ttft.high))
        return min(slow, best.load) or None, max(fast, best.load)

    def _why_none(self) -> str:
        spare, gpus = self._scenario.slo.spare, format_count(self._gpus, "GPU")
        smallest = list(map(self._smallest, self._layouts))
        if (fewest := min(fleet.gpus for fleet in smallest)) > self._gpus:
            return (
                f"No layout fits on {gpus}: the smallest that starts and has room for every request takes {fewest:,}"
                f"{', with its spares' * bool(spare)}. Fewer may do with --quantization or a lower --max-model-len."
            )
        if not (fitting := [fleet.layout for fleet in smallest if fleet.is_within(math.inf, self._gpus)]):
            return "No layout fits within the quotas."
        hopeless = explain.out_of_reach(fitting, Sizer.on(self._whole.estimating(), self._scenario))
        if hopeless:
            return f"No layout of at most {gpus} meets the SLO. {hopeless}"
        return f"No layout of at most {gpus} meets the SLO, even at {self._loads.least:g} times this load."

    def _smallest(self, layout: Layout) -> SizedFleet:
        return layout.sized({**dict.fromkeys(layout.roles, 1 + self._scenario.slo.spare), **layout.fixed})

    def _warnings(self, best: _Loaded) -> Iterator[str]:
        if best.load < 1:
            yield f"These GPUs carry only {100 * best.load:.3g}% of this traffic. Without --gpus, `plan` sizes for all."
        if best.load >= self._loads.most:
            yield "No higher load was simulated, so this fleet may carry more, and another layout more than it."
        if self._prober.stands_in:
            yield "Layouts were compared on a part of the traffic, so another may carry more. The headroom is of all."


class _Loads:
    """The multiples of the traffic that are replayed: of three digits, or in a closed loop of whole clients."""

    def __init__(self, simulator: Simulator) -> None:
        traffic, scale = simulator.traffic, simulator.traffic.workload.load_scale
        self._clients = traffic.clients if traffic.closed_loop else None
        least, most = _LEAST_SCALE / scale, _MOST_SCALE / scale
        if self._clients:
            least, most = max(least, 1 / self._clients), min(most, _MOST_CLIENTS / self._clients)
        if not traffic.endless:
            requests = len(traffic.trace)
            least, most = max(least, _FEWEST_REQUESTS / requests), min(most, max(4, _MOST_REQUESTS / requests))
        self.least, self.most = self.above(min(least, 1)), self.rounded(max(most, 1))

    def rounded(self, load: float) -> float:
        return round(round(load * self._clients) / self._clients, 6) if self._clients else float(f"{load:.3g}")

    def above(self, load: float) -> float:
        return self.rounded(math.ceil(load * self._clients - 1e-3) / self._clients if self._clients else load)

    def below(self, load: float) -> float:
        return self.rounded(
            (math.ceil(load * self._clients - 1e-3) - 1) / self._clients if self._clients else 0.995 * load
        )

    def highest(
        self, simulator: Simulator, spec: FleetSpec, guess: float, tolerance: float, passes_at: float = 0
    ) -> float:
        """Return the highest load that passes. Failing that, return `passes_at`, which is known to pass or is 0."""
        units = self._clients or _UNITS

        def trial_at(count: int) -> Trial:
            try:
                return judge(simulator.at_load(self.rounded(count / units)).loads(), spec)
            except InputError:
                return Trial("fail", math.inf)  # The traffic was thinned to nothing.

        low, high, first = (max(1, round(load * units)) for load in (passes_at or self.least, self.most, guess))
        count = last_passing(trial_at, low, high, first, is_load=True, tolerance=tolerance)
        return self.rounded(count / units) if count else passes_at
