"""The scenario's kind of traffic at any rate, and what a pool makes of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.planning.candidates import Fleet, Layout, open_layouts
from fleetfit.planning.explain import binding_check
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import parse_limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.run import typical_lifetimes
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome, Progress
from fleetfit.simulation.traffic import Traffic, for_the_long_run
from fleetfit.units import NS_PER_MS, format_count, format_ms

# The latencies that a round trip adds to.
TRAVELLING = ("ttft", "e2e")
# Any lighter load is simulated at this one, in requests a second.
LEAST_RATE = 1e-3

_PROBE_REQUESTS = 40_000
# A trace is stretched rather than thinned below this.
_FEWEST_REQUESTS = 200


@dataclass(frozen=True)
class Loads:
    """`traffic` is the scenario's own, at any rate if that is synthetic."""

    scenario: Scenario
    traffic: Traffic

    @classmethod
    def of(cls, scenario: Scenario) -> "Loads":
        traffic = Traffic(scenario.workload)
        if not traffic.rate_per_s:
            raise InputError("the trace's requests all arrive together. Space them with --arrival-rate 10.")
        # A limit that does not suit the traffic is reported now.
        Simulator.of(scenario, traffic=traffic)
        return cls(scenario, traffic)

    def lifetime_s(self, spec: FleetSpec) -> float:
        return typical_lifetimes(spec, self.traffic.trace)[1]

    def at_rate(self, rate: float) -> Scenario:
        rate, traffic = _rounded_up(max(rate, LEAST_RATE)), self.traffic
        if traffic.recorded is None:
            return for_the_long_run(changed(self.scenario, {"workload.rate": rate}))
        scale = rate / (traffic.rate_per_s or 1)
        thinned = max(scale, min(1, _FEWEST_REQUESTS / len(traffic.recorded)), 1e-3)
        scales = {"workload.load_scale": _rounded_up(thinned), "workload.time_scale": _rounded_up(scale / thinned)}
        return changed(self.scenario, scales)

    def simulator(self, scenario: Scenario) -> Simulator:
        return Simulator.of(scenario, traffic=Traffic(scenario.workload, self.traffic.recorded, is_prepared=True))

    def spare_ns(self, spec: FleetSpec, rate: float) -> float:
        """The longest round trip that this pool leaves room for at this rate. Negative if it misses the SLO anyway."""
        spare_ns = math.inf
        simulator = self.simulator(self.at_rate(rate * self.scenario.slo.min_headroom))
        for load in replace(simulator, probe_requests=_PROBE_REQUESTS).for_plan().loads():
            outcome = load.probe(spec)
            if outcome is None or outcome.verdict != "pass":
                return -math.inf
            spare_ns = min(spare_ns, self.spare_in(outcome))
        return spare_ns

    def alone(self, spec: FleetSpec) -> Outcome:
        """If no request ever met another."""
        return self.simulator(self.scenario).floor(spec)

    def spare_in(self, outcome: Outcome) -> float:
        if outcome.verdict == "fail":
            return -math.inf
        spares_ns = (
            (check.metric in TRAVELLING, (check.limit_ms - _judged_ms(check, steady=outcome.steady)) * NS_PER_MS)
            for check in outcome.checks
        )
        return min((ns if travels or ns < 0 else math.inf for travels, ns in spares_ns), default=math.inf)


def _judged_ms(check: LimitCheck, *, steady: bool) -> float:
    """A steady state must pass with its whole interval."""
    value_ms = check.share_of_limit * check.limit_ms
    return max(value_ms, check.interval_ms[1]) if steady and check.interval_ms else value_ms


def tightened(limits: tuple[str, ...], round_trip_ns: int) -> tuple[str, ...]:
    """What is left of the limits for a pool that is this far from its users."""
    return tuple(
        f"{limit.name}<={(limit.limit_ns - round_trip_ns) / NS_PER_MS:.15g}ms"
        if round_trip_ns and limit.metric in TRAVELLING
        else text
        for text, limit in zip(limits, map(parse_limit, limits), strict=True)
    )


def _rounded_up(value: float) -> float:
    """To four digits, as it is written in a replay's flags."""
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return float(f"{math.ceil(value / step - 1e-3) * step:.4g}")


@dataclass(frozen=True, eq=False)
class Curve:
    layout: Layout
    lifetime_s: float
    # The longest round trip that the SLO leaves room for, with each request alone.
    spare_ns: float
    # The rising round trips, and the rising replica counts from 1, that were simulated.
    reaches_ns: tuple[int, ...]
    counts: tuple[int, ...]
    # Requests a second, by reach and by replicas from none.
    capacity: Floats

    @property
    def tp(self) -> int:
        return tp_of(self.layout)

    def reach_of(self, round_trip_ns: int) -> int | None:
        """None if that is too far."""
        return next((row for row, reach_ns in enumerate(self.reaches_ns) if round_trip_ns <= reach_ns), None)

    def lowered(self, reach: int, replicas: int, rate: float) -> "Curve":
        """It carries only `rate` there. The counts that rest on the same simulation fall in proportion."""
        first = max(count for count in self.counts if count <= replicas)
        stop = min((count for count in self.counts if count > replicas), default=None)
        capacity = self.capacity.copy()
        ceiling = capacity[reach, first:stop] * rate / capacity[reach, replicas]
        capacity[reach:, first:stop] = np.minimum(capacity[reach:, first:stop], ceiling)
        # No smaller pool is trusted with more.
        return replace(self, capacity=np.minimum.accumulate(capacity[:, ::-1], axis=1)[:, ::-1])


def tp_of(layout: Layout) -> int:
    """A region's layouts are colocated, so they have one pool."""
    return layout.shape[0][1]


def interpolated(counts: list[int], rates: Floats, most_replicas: int) -> Floats:
    """From `rates`, by reach and simulated count, to every count.

    Each further replica adds more than the one before, so a line between two counts would promise too much.
    The line from the counts below is extended instead. Past the last count, each replica carries the same.
    """
    points = [(0, np.zeros(len(rates))), *zip(counts, np.maximum.accumulate(rates, axis=1).T, strict=True)]
    slopes = [(high - low) / (right - left) for (left, low), (right, high) in pairwise(points)]
    capacity = np.zeros((len(rates), max(most_replicas, counts[-1]) + 1))
    for position, (count, rate) in enumerate(points[1:]):
        slope = np.minimum(*slopes[position : position + 2]) if count < counts[-1] else rate / count
        capacity[:, count:] = rate[:, None] + slope[:, None] * np.arange(capacity.shape[1] - count)
    return np.minimum.accumulate(capacity, axis=0)


PRECISION = 0.02
_FIRST_STEP = 1.06
# The requests in flight in a pool that is nearly idle.
_IDLE_IN_FLIGHT = 0.005


class RateSearch:
    """One pool at many rates. Each run tells the round trip that it leaves room for, so all reaches share the runs."""

    def __init__(self, loads: Loads, spec: FleetSpec, lifetime_s: float, most_rate: float, progress: Progress) -> None:
        self._loads, self._spec, self._progress = loads, spec, progress
        self.idle_rate = max(LEAST_RATE, _IDLE_IN_FLIGHT / max(lifetime_s, 1e-6))
        self._most_rate = max(most_rate, self.idle_rate)
        self._spares_ns: dict[float, float] = {}

    def spare_ns(self, rate: float) -> float:
        if rate not in self._spares_ns:
            self._progress(f"{format_count(self._spec.pools[0].replicas, 'replica')} at {rate:.3g}/s")
            self._spares_ns[rate] = self._loads.spare_ns(self._spec, rate)
        return self._spares_ns[rate]

    def capacity(
        self, round_trip_ns: int, guess: float, step: float = _FIRST_STEP, precision: float = PRECISION
    ) -> float:
        """The highest rate that passed, below every rate that missed."""
        while True:
            high = min((rate for rate, ns in self._spares_ns.items() if ns < round_trip_ns), default=math.inf)
            low = max((rate for rate in self._spares_ns if rate < high), default=0.0)
            if high <= max(low * (1 + precision), self.idle_rate) or low >= self._most_rate:
                return low
            if low and high < math.inf:
                rate = max(math.sqrt(low * high), high / step)
            else:
                rate = low * step if low else high / step if self._spares_ns else guess
            step = step**2 if self._spares_ns and step < 4 else step
            self.spare_ns(min(max(rate, self.idle_rate), self._most_rate))


MOST_REACHES = 4
# Every count is simulated where no pool needs more than this; otherwise powers of two, up to the largest.
_FEW_REPLICAS = 6
_LARGEST_COUNT = 32
_COMPARED_GPUS = 8
# The requests in flight on a replica at the first guess of its capacity.
_GUESSED_IN_FLIGHT = 8
# No rate is tried that is over this many times what a pool could be sent.
_BEYOND_DEMAND = 2


class GpuQuestion(NamedTuple):
    loads: Loads
    gpu: str
    # That of `loads`, with this GPU in it.
    scenario: Scenario
    round_trips_ns: tuple[int, ...]
    most_gpus: int
    # The most that any one pool could be sent, and what a region sends in an average hour.
    most_rate: float
    usual_rate: float
    progress: Progress


class Refusal(NamedTuple):
    """Why a GPU type is of no use."""

    kind: Literal["Quota", "Latency", "Memory"]
    reason: str


def on_gpu(scenario: Scenario, gpu: str) -> Scenario:
    is_ideal = scenario.hardware.step_time is not None
    return changed(scenario, {"fleet.layout": "colocated", "hardware.gpu": None if is_ideal else gpu})


def measure(question: GpuQuestion) -> Curve | Refusal:
    try:
        layouts = open_layouts(question.scenario, question.loads.traffic)
    except DoesNotFitError as error:
        return Refusal("Memory", str(error).rstrip("."))
    if (least := min(map(tp_of, layouts))) > question.most_gpus:
        return Refusal(
            "Quota", f"a replica takes {format_count(least, 'GPU')}, and no quota is over {question.most_gpus:,}"
        )
    return _Measurer(question).curve([layout for layout in layouts if tp_of(layout) <= question.most_gpus])


class _Measurer:
    def __init__(self, question: GpuQuestion) -> None:
        self._question = question
        self._nearest_ns = min(question.round_trips_ns)
        self._lifetimes_s: dict[Layout, float] = {}
        self._searches: dict[Fleet, RateSearch] = {}
        self._floors: dict[Layout, tuple[float, LimitCheck | RejectionCheck]] = {}

    def curve(self, layouts: Sequence[Layout]) -> Curve | Refusal:
        question = self._question
        layout = self._best_layout(layouts)
        if layout is None:
            return self._why_too_slow()
        spare_ns = self._floor_spare_ns(layout)
        reaches_ns = _reaches([ns for ns in question.round_trips_ns if ns <= spare_ns])
        most_replicas = question.most_gpus // tp_of(layout)
        counts, rates = [1], [self._capacities(layout, 1, reaches_ns, self._first_rate(layout))]
        is_small = min(most_replicas, question.most_rate / (rates[0][0] or 1e-9)) <= _FEW_REPLICAS
        while counts[-1] < most_replicas and rates[-1][-1] < question.most_rate:
            # Bursts may need a large pool at any rate.
            if counts[-1] >= _LARGEST_COUNT and rates[-1][0]:
                break
            count = counts[-1] + 1 if is_small and counts[-1] < _FEW_REPLICAS else 2 ** counts[-1].bit_length()
            count = min(count, most_replicas)
            rates.append(self._capacities(layout, count, reaches_ns, rates[-1][0] * count / counts[-1]))
            counts.append(count)
        capacity = interpolated(counts, np.array(rates).T, most_replicas)
        return Curve(layout, self._lifetimes_s[layout], spare_ns, reaches_ns, tuple(counts), capacity)

    def _capacities(self, layout: Layout, count: int, reaches_ns: Sequence[int], guess: float) -> list[float]:
        return [self._search(layout, count).capacity(reach_ns, guess) for reach_ns in reaches_ns]

    def _search(self, layout: Layout, count: int) -> RateSearch:
        question, fleet = self._question, Fleet(layout, (count,))
        if layout not in self._lifetimes_s:
            self._lifetimes_s[layout] = question.loads.lifetime_s(fleet.spec)
        if fleet not in self._searches:
            self._searches[fleet] = RateSearch(
                question.loads,
                fleet.spec,
                self._lifetimes_s[layout],
                _BEYOND_DEMAND * question.most_rate,
                lambda line: question.progress(f"measuring {question.gpu}: {line}"),
            )
        return self._searches[fleet]

    def _first_rate(self, layout: Layout) -> float:
        search = self._search(layout, 1)
        return search.capacity(self._nearest_ns, _GUESSED_IN_FLIGHT / max(self._lifetimes_s[layout], 1e-6), step=2)

    def _best_layout(self, layouts: Sequence[Layout]) -> Layout | None:
        """The one that carries most on the GPUs of a usual pool. Each is first tried at the rate to beat."""
        best, best_rate, gpus = None, 0.0, 0
        for tp, group in groupby(sorted(layouts, key=tp_of), key=tp_of):
            if best is not None and (tp > gpus or tp > 2 * tp_of(best)):
                break
            for layout in group:
                if best is None:
                    if self._floor_spare_ns(layout) < self._nearest_ns:
                        continue
                    rate = self._first_rate(layout)
                    if len(layouts) == 1:
                        return layout
                    count = 2 ** int(
                        math.log2(max(1, min(self._question.usual_rate / (rate or LEAST_RATE), _COMPARED_GPUS / tp)))
                    )
                    best, gpus = layout, count * tp
                    best_rate = self._search(layout, count).capacity(self._nearest_ns, rate * count)
                elif gpus % tp == 0 and best_rate < self._question.most_rate:
                    search = self._search(layout, gpus // tp)
                    to_beat = max(search.idle_rate, best_rate * (1 + PRECISION))
                    if search.spare_ns(to_beat) >= self._nearest_ns:
                        best, best_rate = layout, search.capacity(self._nearest_ns, to_beat)
        return best

    def _floor_spare_ns(self, layout: Layout) -> float:
        if layout not in self._floors:
            outcome = self._question.loads.alone(layout.setup.spec)
            self._floors[layout] = self._question.loads.spare_in(outcome), binding_check(outcome.all_checks)
        return self._floors[layout][0]

    def _why_too_slow(self) -> Refusal:
        check = min((check for _, check in self._floors.values()), key=lambda check: check.share_of_limit)
        if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
            return Refusal("Memory", f"too many requests exceed the length limit for {check.name} to hold")
        reason = (
            f"with each request alone {check.name} is {format_ms(check.share_of_limit * check.limit_ms)}, "
            f"against a limit of {format_ms(check.limit_ms)}"
        )
        if self._nearest_ns and any(spare_ns >= 0 for spare_ns, _ in self._floors.values()):
            room_ns = max(spare_ns for spare_ns, _ in self._floors.values())
            reason = (
                f"the shortest round trip is {format_ms(self._nearest_ns / NS_PER_MS)}, "
                f"and the SLO leaves room for at most {format_ms(room_ns / NS_PER_MS)}"
            )
        return Refusal("Latency", reason)


def _reaches(round_trips_ns: Sequence[int]) -> tuple[int, ...]:
    """The shortest, the longest and some between. Any other is rounded up to one of them."""
    distinct = sorted(set(round_trips_ns))
    steps = min(len(distinct), MOST_REACHES) - 1
    return tuple(distinct[math.ceil(step * (len(distinct) - 1) / max(steps, 1))] for step in range(steps + 1))
