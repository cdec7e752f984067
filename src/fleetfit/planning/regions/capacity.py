"""Measures the rate that a pool of one GPU type can carry within the SLO, in few simulations.

A request from another region spends its round trip out of its limits on TTFT and end-to-end latency. The *slack* of a
run is the longest round trip that it leaves room for. Capacity is measured for a few round trips, called *reaches*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise, repeat
from typing import Literal, NamedTuple

import numpy as np

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import Parallelism
from fleetfit.planning.bisect import highest_passing_load
from fleetfit.planning.candidates import Layout, SizedFleet, Style, open_layouts, style_of
from fleetfit.planning.explain import binding_check
from fleetfit.planning.shortlist import confirming_replay
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import parse_limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.run import typical_lifetimes
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome, Progress
from fleetfit.simulation.traffic import Traffic, for_the_long_run
from fleetfit.units import NS_PER_MS, format_count, format_ms
from fleetfit.workload.trace import Floats

# The latencies that a round trip adds to.
TRAVELLING = ("ttft", "e2e")

# Any lighter load is simulated at this one, in requests a second.
_LEAST_RATE = 1e-3
_PROBE_REQUESTS = 40_000
# A trace is stretched rather than thinned below this many requests.
_FEWEST_REQUESTS = 200
_MOST_REACHES = 4
# Every count is simulated where no pool needs more than this. Otherwise powers of two are, up to the largest.
_FEW_REPLICAS = 6
_LARGEST_COUNT = 32
# Layouts are compared on a pool of at most this many GPUs.
_COMPARED_GPUS = 8
# These many requests are in flight on a replica at the first guess of its capacity, and in a pool that is nearly idle.
_GUESSED_IN_FLIGHT = 8
_IDLE_IN_FLIGHT = 0.005
# No rate is tried that is over this many times what a pool could be sent.
_BEYOND_DEMAND = 2
_PRECISION = 0.02
_FIRST_STEP = 1.06
# The ends of the step-time model's error are measured more roughly, and on a pool of at most this many replicas.
_ERROR_PRECISION = 0.04
_ERROR_REPLICAS = 4


@dataclass(frozen=True)
class Loads:
    """The scenario's kind of traffic, at any rate."""

    scenario: Scenario
    traffic: Traffic
    progress: Progress

    @classmethod
    def of(cls, scenario: Scenario, progress: Progress) -> "Loads":
        traffic = Traffic(scenario.workload)
        if not traffic.rate_per_s:
            raise InputError("the trace's requests all arrive together. Space them with --arrival-rate 10.")
        Simulator.of(scenario, traffic=traffic)  # A limit that does not suit the traffic is reported now.
        return cls(scenario, traffic, progress)

    def titled(self, title: str) -> "Loads":
        return replace(self, progress=lambda line: self.progress(f"{title}: {line}"))

    def at_rate(self, rate: float) -> Scenario:
        rate, traffic = _rounded_up(max(rate, _LEAST_RATE)), self.traffic
        if traffic.recorded is None:
            return for_the_long_run(changed(self.scenario, {"workload.rate": rate}))
        scale = rate / (traffic.rate_per_s or 1)
        thinned = max(scale, min(1, _FEWEST_REQUESTS / len(traffic.recorded)), 1e-3)
        scales = {"workload.load_scale": _rounded_up(thinned), "workload.time_scale": _rounded_up(scale / thinned)}
        return changed(self.scenario, scales)

    def simulator(self, scenario: Scenario) -> Simulator:
        return Simulator.of(scenario, traffic=Traffic(scenario.workload, self.traffic.recorded, is_prepared=True))

    def confirm(self, scenario: Scenario) -> ReplayResult:
        simulator = replace(self.simulator(scenario), progress=self.titled("confirming").progress)
        return confirming_replay(scenario, simulator).without_requests()

    def slack_ns(self, spec: FleetSpec, rate: float) -> float:
        """Return the slack of this pool at this rate, which is negative if it misses the SLO with no round trip."""
        self.progress(f"{format_count(spec.pools[0].replicas, 'replica')} at {rate:.3g}/s")
        slack_ns = math.inf
        simulator = self.simulator(self.at_rate(rate * self.scenario.slo.min_headroom))
        for load in replace(simulator, probe_requests=_PROBE_REQUESTS).for_plan().loads():
            outcome = load.probe(spec)
            if outcome is None or outcome.verdict != "pass":
                return -math.inf
            slack_ns = min(slack_ns, _slack_ns(outcome))
        return slack_ns


def _rounded_up(value: float) -> float:
    """Round up to four digits, as the value is written in a replay's flags."""
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return float(f"{math.ceil(value / step - 1e-3) * step:.4g}")


def _slack_ns(outcome: Outcome) -> float:
    if outcome.verdict == "fail":
        return -math.inf
    slack_ns = math.inf
    for check in outcome.checks:
        value_ms = check.share_of_limit * check.limit_ms
        if outcome.steady and check.interval_ms:
            value_ms = max(value_ms, check.interval_ms[1])  # A steady state must pass with its whole interval.
        if check.metric in TRAVELLING or value_ms > check.limit_ms:
            slack_ns = min(slack_ns, (check.limit_ms - value_ms) * NS_PER_MS)
    return slack_ns


@dataclass(frozen=True, eq=False)
class Curve:
    """What a pool of one GPU type can carry, by its replicas and by the round trip that it must leave room for."""

    layout: Layout
    # How long a request or session lasts, and the slack, when no request meets another.
    lifetime_s: float
    max_slack_ns: float
    # The rising round trips, and the rising replica counts from 1, that were simulated.
    reaches_ns: tuple[int, ...]
    counts: tuple[int, ...]
    # Requests a second, by reach and by replicas from none.
    capacity: Floats

    @property
    def parallelism(self) -> Parallelism:
        return self.layout.shape[0].parallelism

    def fleet(self, replicas: int) -> SizedFleet:
        return self.layout.sized({"colocated": replicas})

    def reach_of(self, round_trip_ns: int) -> int | None:
        """Return the row of `capacity` that leaves room for this round trip, or None if it is too long."""
        return next((row for row, reach_ns in enumerate(self.reaches_ns) if round_trip_ns <= reach_ns), None)

    def lowered(self, reach: int, replicas: int, rate: float) -> "Curve":
        """Return a curve that carries only `rate` there. Counts that rest on the same simulation fall in proportion."""
        first = max(count for count in self.counts if count <= replicas)
        stop = min((count for count in self.counts if count > replicas), default=None)
        capacity = self.capacity.copy()
        ceiling = capacity[reach, first:stop] * rate / capacity[reach, replicas]
        capacity[reach:, first:stop] = np.minimum(capacity[reach:, first:stop], ceiling)
        # No smaller pool is trusted with more.
        return replace(self, capacity=np.minimum.accumulate(capacity[:, ::-1], axis=1)[:, ::-1])

    def share_at_error(self, end: Literal["fast", "slow"], loads: Loads, reach: int, replicas: int) -> float:
        """Return the share of its capacity that a pool has at one end of the step-time model's error.

        As in `plan`, TPOT's error applies to every limit, and TTFT's error to the limits on TTFT as well.
        """
        error = self.layout.resolved.model_error
        if error is None:
            return 1
        count = max(count for count in self.counts if count <= min(replicas, _ERROR_REPLICAS))
        count = next(other for other in self.counts if other >= count and self.capacity[reach, other] > 0)
        usual, loads = float(self.capacity[reach, count]), loads.titled("allowing for the model's error")

        def share(factor: float, loads: Loads, most_share: float) -> float:
            spec = self.layout.at_speed(factor).sized({"colocated": count}).spec
            search = _RateSearch(loads, spec, self.lifetime_s * factor, most_share * usual)
            return search.capacity(self.reaches_ns[reach], usual / factor**1.5, 1.12, _ERROR_PRECISION) / usual

        if end == "fast":
            return max(1, share(error.tpot.low, loads, most_share=4))
        slow = share(error.tpot.high, loads, most_share=1)
        ttft_limits = tuple(text for text in loads.scenario.slo.limits if parse_limit(text).metric == "ttft")
        if slow and ttft_limits and error.ttft.high > error.tpot.high:
            ttft_only = replace(loads, scenario=changed(loads.scenario, {"slo.limits": ttft_limits}))
            return share(error.ttft.high, ttft_only, most_share=slow)
        return slow

    def shares_at_error(self, loads: Loads, reach: int, replicas: int) -> tuple[float, float]:
        return self.share_at_error("fast", loads, reach, replicas), self.share_at_error("slow", loads, reach, replicas)


def _gpus_per_replica(layout: Layout) -> int:
    return layout.shape[0].parallelism.gpus


class Refusal(NamedTuple):
    """Why a GPU type is of no use."""

    kind: Literal["Quota", "Latency", "Memory"]
    reason: str


class _RateSearch:
    """One pool at many rates. Each run tells its slack, so the searches for all reaches share the runs."""

    def __init__(self, loads: Loads, spec: FleetSpec, lifetime_s: float, most_rate: float) -> None:
        self._loads, self._spec = loads, spec
        self.idle_rate = max(_LEAST_RATE, _IDLE_IN_FLIGHT / max(lifetime_s, 1e-6))
        self._most_rate = max(most_rate, self.idle_rate)
        self._slack_ns_by_rate: dict[float, float] = {}

    def slack_ns(self, rate: float) -> float:
        if rate not in self._slack_ns_by_rate:
            self._slack_ns_by_rate[rate] = self._loads.slack_ns(self._spec, rate)
        return self._slack_ns_by_rate[rate]

    def capacity(
        self, round_trip_ns: int, guess: float, first_step: float = _FIRST_STEP, precision: float = _PRECISION
    ) -> float:
        """Return the highest rate that leaves room for this round trip, below every rate that did not."""
        known = self._slack_ns_by_rate
        high = min((rate for rate, slack_ns in known.items() if slack_ns < round_trip_ns), default=math.inf)
        low, _ = highest_passing_load(
            lambda rate: self.slack_ns(rate) >= round_trip_ns,
            max((rate for rate in known if rate < high), default=0.0),
            high,
            lambda low, high: high <= low * (1 + precision),
            guess=None if known else guess,
            steps=accumulate(repeat(first_step), lambda step, _: step**2 if step < 4 else step),
            between=(self.idle_rate, self._most_rate),
            geometric=True,
        )
        return low


@dataclass(frozen=True, kw_only=True)
class GpuStudy:
    """The simulations that find one GPU type's best layout, and that layout's curve."""

    gpu: str
    loads: Loads
    # The round trips of those who may send to it, and its largest quota.
    round_trips_ns: Sequence[int]
    most_gpus: int
    # The most that any one pool could be sent, and what a region sends in an average hour.
    most_rate: float
    usual_rate: float
    _lifetimes_s: dict[Layout, float] = field(default_factory=dict)
    _searches: dict[SizedFleet, _RateSearch] = field(default_factory=dict)

    def run(self) -> Curve | Refusal:
        scenario = self.loads.scenario
        gpu = self.gpu if scenario.hardware.step_time is None else None
        scenario = changed(scenario, {"fleet.layout": "colocated", "hardware.gpu": gpu})
        try:
            layouts = open_layouts(scenario, self.loads.traffic)
        except DoesNotFitError as error:
            return Refusal("Memory", str(error).rstrip("."))
        # No layout is taken at its slow end here, so those that were hardly ever measured are a last resort.
        layouts = [layout for layout in layouts if style_of(layout.shape) != Style.RARE] or layouts
        layouts.sort(key=_gpus_per_replica)
        if (fewest := _gpus_per_replica(layouts[0])) > self.most_gpus:
            reason = f"a replica takes {format_count(fewest, 'GPU')}, and no quota is over {self.most_gpus:,}"
            return Refusal("Quota", reason)
        layouts = [layout for layout in layouts if _gpus_per_replica(layout) <= self.most_gpus]

        # The first layout that can hold the SLO at all is the one to beat.
        too_slow = []
        for index, layout in enumerate(layouts):
            alone = self._alone(layout)
            if _slack_ns(alone) >= min(self.round_trips_ns):
                best = self._best_layout(layout, layouts[index + 1 :]) if len(layouts) > 1 else layout
                return self._curve(best, _slack_ns(alone if best is layout else self._alone(best)))
            too_slow.append((_slack_ns(alone), binding_check(alone.all_checks)))
        return self._why_too_slow(too_slow)

    def _alone(self, layout: Layout) -> Outcome:
        return self.loads.simulator(self.loads.scenario).floor(layout.resolved.spec)

    def _best_layout(self, first: Layout, others: Sequence[Layout]) -> Layout:
        """Return the layout that carries most on the GPUs of a usual pool. Each is first tried at the rate to beat."""
        nearest_ns, rate = min(self.round_trips_ns), self._rate_of_one_replica(first)
        usual_replicas = min(self.usual_rate / (rate or _LEAST_RATE), _COMPARED_GPUS / _gpus_per_replica(first))
        replicas = 2 ** int(math.log2(max(1, usual_replicas)))
        gpus = replicas * _gpus_per_replica(first)
        best, best_rate = first, self._search(first, replicas).capacity(nearest_ns, rate * replicas)
        for size, layouts in groupby(others, key=_gpus_per_replica):
            if size > gpus or size > 2 * _gpus_per_replica(best):
                break
            for layout in layouts:
                if gpus % size == 0 and best_rate < self.most_rate:
                    search = self._search(layout, gpus // size)
                    to_beat = max(search.idle_rate, best_rate * (1 + _PRECISION))
                    if search.slack_ns(to_beat) >= nearest_ns:
                        best, best_rate = layout, search.capacity(nearest_ns, to_beat)
        return best

    def _curve(self, layout: Layout, max_slack_ns: float) -> Curve:
        reaches_ns = _reaches([trip_ns for trip_ns in self.round_trips_ns if trip_ns <= max_slack_ns])
        most_replicas = self.most_gpus // _gpus_per_replica(layout)

        def capacities(replicas: int, guess: float) -> list[float]:
            return [self._search(layout, replicas).capacity(reach_ns, guess) for reach_ns in reaches_ns]

        counts, rates = [1], [capacities(1, self._rate_of_one_replica(layout))]
        is_small = min(most_replicas, self.most_rate / (rates[0][0] or 1e-9)) <= _FEW_REPLICAS
        while (last := counts[-1]) < most_replicas and rates[-1][-1] < self.most_rate:
            # Bursts may need a large pool at any rate, so the counts go on rising until one carries something.
            if last >= _LARGEST_COUNT and rates[-1][0]:
                break
            count = min(last + 1 if is_small and last < _FEW_REPLICAS else 2 ** last.bit_length(), most_replicas)
            rates.append(capacities(count, rates[-1][0] * count / last))
            counts.append(count)
        capacity = interpolated(counts, np.array(rates).T, most_replicas)
        return Curve(layout, self._lifetimes_s[layout], max_slack_ns, reaches_ns, tuple(counts), capacity)

    def _rate_of_one_replica(self, layout: Layout) -> float:
        search = self._search(layout, 1)
        guess = _GUESSED_IN_FLIGHT / max(self._lifetimes_s[layout], 1e-6)
        return search.capacity(min(self.round_trips_ns), guess, first_step=2)

    def _search(self, layout: Layout, replicas: int) -> _RateSearch:
        fleet = layout.sized({"colocated": replicas})
        if layout not in self._lifetimes_s:
            _, self._lifetimes_s[layout] = typical_lifetimes(fleet.spec, self.loads.traffic.trace)
        if fleet not in self._searches:
            loads, most_rate = self.loads.titled(f"measuring {self.gpu}"), _BEYOND_DEMAND * self.most_rate
            self._searches[fleet] = _RateSearch(loads, fleet.spec, self._lifetimes_s[layout], most_rate)
        return self._searches[fleet]

    def _why_too_slow(self, layouts: Sequence[tuple[float, LimitCheck | RejectionCheck]]) -> Refusal:
        """Word the refusal, given each layout's slack and binding check when no request meets another."""
        slack_ns, nearest_ns = max(slack_ns for slack_ns, _ in layouts), min(self.round_trips_ns)
        check = min((check for _, check in layouts), key=lambda check: check.share_of_limit)
        if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
            return Refusal("Memory", f"too many requests exceed the length limit for {check.name} to hold")
        if nearest_ns and slack_ns >= 0:
            trip, room = format_ms(nearest_ns / NS_PER_MS), format_ms(slack_ns / NS_PER_MS)
            return Refusal("Latency", f"the shortest round trip is {trip}, and the SLO leaves room for at most {room}")
        value, limit = format_ms(check.share_of_limit * check.limit_ms), format_ms(check.limit_ms)
        return Refusal("Latency", f"with each request alone {check.name} is {value}, against a limit of {limit}")


def _reaches(round_trips_ns: Sequence[int]) -> tuple[int, ...]:
    """Pick the shortest round trip, the longest and some between. Any other is rounded up to one of them."""
    distinct = sorted(set(round_trips_ns))
    steps = min(len(distinct), _MOST_REACHES) - 1
    return tuple(distinct[math.ceil(step * (len(distinct) - 1) / max(steps, 1))] for step in range(steps + 1))


def interpolated(counts: list[int], rates: Floats, most_replicas: int) -> Floats:
    """Extend `rates`, which are by reach and simulated count, to every count.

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
