"""The landmarks of latency against load: the knee, the capacity, and the highest rate that meets the SLO."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import call
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from fleetfit.analysis.intervals import statistic
from fleetfit.engine import UNLIMITED, FleetSpec, RetrySpec
from fleetfit.execution import run_each
from fleetfit.planning.plan import plan_scenario
from fleetfit.planning.points import Job, Point, PointResult, jobs_for, write_points
from fleetfit.planning.results import PlanResult
from fleetfit.scenario.parsing import Limit
from fleetfit.scenario.settings import FORMAT
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import set_up_fleet
from fleetfit.simulation.results import ReplayResult, Result
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Progress, Target
from fleetfit.simulation.traffic import has_worst_case, is_lasting
from fleetfit.units import NS_PER_MS, NS_PER_S

LOAD_KEYS = ("workload.rate", "workload.load_scale", "workload.time_scale")

_KNEE_RATIO = 2.0
_TOLERANCE = 0.01
_MAX_HALVINGS = 10
# Refining closes in on the loads where no amount of sampling is decisive.
_REFINING_REQUESTS = 600_000
_CAPACITY_REQUESTS = 100_000
_MAX_CAPACITY_REQUESTS = 2_000_000
_MAX_DOUBLINGS = 8
# A run measures capacity once it is served this much more slowly than it arrives.
_SATURATED = 0.7


class RateCurve(Struct, frozen=True, kw_only=True):
    """Requests a second, or sessions where --rate counts those.

    The knee and the SLO's rate are None if they lie beyond the points.
    """

    # The sweep's other setting, if it has one.
    set: dict[str, Any]
    light_load_p99_ms: float | None
    knee_rate: float | None
    capacity_rate: float | None
    max_slo_rate: float | None
    # Every point met the SLO, so `max_slo_rate` is only the highest tried.
    max_slo_rate_is_lower_bound: bool


Points = Sequence[tuple[Job, ReplayResult]]


def rate_curves(key: str, groups: Sequence[tuple[dict[str, Any], Points]]) -> list[RateCurve]:
    """Each group is its other settings, and points that differ only in the load setting `key`.

    Traffic that has no rate has no curve.
    """
    searches = [(others, search) for others, points in groups if (search := _Landmarks.of(key, points))]
    tasks = [task for _, search in searches for task in (search.knee, search.highest_passing, search.capacity)]
    answers: Iterator[Any] = iter(run_each(call, tasks, "landmarks"))
    curves = []
    for others, search in searches:
        (light_ns, knee), highest, capacity = next(answers), next(answers), next(answers)
        curves.append(
            RateCurve(
                set=others,
                light_load_p99_ms=light_ns and light_ns / NS_PER_MS,
                knee_rate=knee and knee * search.top_rate,
                capacity_rate=capacity,
                max_slo_rate=highest and highest * search.top_rate,
                max_slo_rate_is_lower_bound=all(search.passing),
            )
        )
    return curves


@dataclass(frozen=True)
class _Landmarks:
    """Three searches that need nothing of one another. Loads are factors on the highest point's."""

    top: Job
    top_rate: float
    spec: FleetSpec
    field: str
    factors: list[float]
    results: list[ReplayResult]
    # The points are finite runs of generated traffic, and the landmarks are those of its long run.
    is_cut_short: bool

    @classmethod
    def of(cls, key: str, points: Points) -> "_Landmarks | None":
        points = sorted(points, key=lambda point: point[0].values[key])
        top = points[-1][0]
        traffic = top.simulator().traffic
        is_cut_short = is_lasting(traffic.workload) and not traffic.steady and traffic.workload.hourly_rates is None
        if (top_rate := traffic.rate_per_s) is None:
            return None
        return cls(
            top,
            top_rate,
            set_up_fleet(top.scenario, traffic).spec,
            next(name for name in ("rate", "load_scale", "time_scale") if key.replace("-", "_").endswith(name)),
            [job.values[key] / top.values[key] for job, _ in points],
            [result for _, result in points],
            is_cut_short and not changes_size(top.scenario.scaling),
        )

    @property
    def passing(self) -> list[bool]:
        if self.is_cut_short and not has_worst_case(self.top.scenario.slo):
            return [result.long_run_verdict == "pass" for result in self.results]
        return [result.lasting_verdict() == "pass" for result in self.results]

    def _simulator(self) -> Simulator:
        own = self.top.simulator()
        return (own.long_run() if self.is_cut_short else None) or own

    def knee(self) -> tuple[float | None, float | None]:
        """The P99 at light load in nanoseconds, and the load that doubles it."""
        simulator = self._simulator()
        light_ns = statistic(simulator.floor(self.spec).measurement.samples("e2e"), 99)
        if light_ns is None:
            return None, None
        results = None if self.is_cut_short else self.results
        return light_ns, _knee(self._loads(simulator), self.spec, _KNEE_RATIO * light_ns, self.factors, results)

    def highest_passing(self) -> float | None:
        if all(self.passing):
            return 1.0
        simulator = self.top.simulator() if has_worst_case(self.top.scenario.slo) else self._simulator()
        if not simulator.target.limits:
            return None
        at, headroom = self._loads(simulator), self.top.scenario.slo.min_headroom
        low, _ = _bracket(lambda factor: at(factor * headroom).for_plan().passes(self.spec), self.factors, self.passing)
        return low or None

    def capacity(self) -> float | None:
        return _capacity(self._simulator(), self.spec)

    def _loads(self, simulator: Simulator) -> Callable[[float], Simulator]:
        patient, traffic = replace(simulator, probe_requests=_REFINING_REQUESTS, gives_up=False), simulator.traffic
        own = getattr(traffic.workload, self.field)
        return lambda factor: replace(patient, traffic=traffic.varied(**{self.field: own * factor}))


def _knee(
    at: Callable[[float], Simulator],
    spec: FleetSpec,
    threshold_ns: float,
    factors: list[float],
    results: list[ReplayResult] | None,
) -> float | None:
    target = Target(limits=(Limit("e2e", 99.0, round(threshold_ns), counts_rejected=False),))

    def is_below(factor: float) -> bool:
        outcome = replace(at(factor), target=target).probe(spec)
        return outcome is not None and outcome.stable and outcome.share_of_limit < 1

    if results is None:
        first_above = bisect_left(factors, True, key=lambda factor: not is_below(factor))
        below = [position < first_above for position in range(len(factors))]
    else:
        below = [result.stable and (result.e2e_ms.p99 or math.inf) * NS_PER_MS < threshold_ns for result in results]
    if all(below):
        return None
    low, high = _bracket(is_below, factors, below)
    return (low + high) / 2 if low else None


def _bracket(holds: Callable[[float], bool], factors: list[float], held: list[bool]) -> tuple[float, float]:
    """Narrow the gap before the first point at which a condition failed. A low of 0: it held nowhere."""
    first_miss = held.index(False)
    low, high = factors[first_miss - 1] if first_miss else 0.0, factors[first_miss]
    for _ in range(_MAX_HALVINGS if first_miss else _MAX_HALVINGS // 2):
        if high - low <= _TOLERANCE * high:
            break
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def _capacity(simulator: Simulator, spec: FleetSpec) -> float | None:
    """Requests over the time to drain them, when they come faster than they can be served."""
    traffic = simulator.traffic
    if traffic.has_calls:
        return None  # The drain is mostly think time, and a flood of sessions evicts every prefix.
    spec = replace(spec, max_in_flight=traffic.clients or UNLIMITED, gateway=None, retry=RetrySpec())
    for doubling in range(_MAX_DOUBLINGS):
        simulator.progress("measuring capacity")
        faster = traffic.varied(time_scale=traffic.workload.time_scale * 2**doubling)
        trace = faster.trace
        if faster.steady:
            count = max(_CAPACITY_REQUESTS, first_sample_size(spec, faster))
            if count > _MAX_CAPACITY_REQUESTS:
                return None
            trace = faster.stream().take_about(count)
        log = run_trace(spec, trace)
        arrivals_ns, drain_ns = (
            int(end_ns - trace.arrival_ns[0]) for end_ns in (trace.arrival_ns[-1], log.end_ns.max())
        )
        if arrivals_ns < _SATURATED * drain_ns:
            # A short run is mostly its last request's lifetime, which says nothing of capacity.
            lifetime_ns = statistic(replace(simulator, traffic=faster).floor(spec).measurement.samples("e2e"), 100) or 0
            return int(log.served.sum()) * NS_PER_S / drain_ns if drain_ns > 10 * lifetime_ns else None
    return None


if TYPE_CHECKING:
    from fleetfit.planning.resume import SavedPoints


class SweepResult(Struct, Result, frozen=True, kw_only=True):
    """A sweep over the load has a curve for each value of its other setting. The three rates are a lone curve's."""

    format: int = FORMAT
    points: tuple[Point, ...]
    knee_rate: float | None
    capacity_rate: float | None
    max_slo_rate: float | None
    curves: tuple[RateCurve, ...]

    def write_csv(self, path: str | PathLike[str]) -> None:
        """One row a point."""
        write_points(self.points, fspath(path))


def sweep_scenario(
    load: Loader,
    variations: Sequence[Variation],
    progress: Progress,
    notice: Callable[[str], None],
    *,
    plan: bool,
    resume: bool,
) -> SweepResult:
    """With `resume`, finished points are kept until the end, and `notice` is told where."""
    from fleetfit.planning.resume import SavedPoints

    jobs = jobs_for(load, variations, progress, planning=plan)
    saved = SavedPoints(jobs, notice, plan=plan) if resume else None
    load_keys = [variation.key for variation in variations if variation.setting.key in LOAD_KEYS]
    try:
        points = _points(jobs, saved, plan=plan)
        curves = _curves(load_keys[0], jobs, points) if load_keys and not plan else []
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*saved.reminder() if saved else ()) from None
    if saved:
        saved.discard()
    lone = curves[0] if len(curves) == 1 else None
    return SweepResult(
        points=tuple(points),
        knee_rate=lone.knee_rate if lone else None,
        capacity_rate=lone.capacity_rate if lone else None,
        max_slo_rate=lone.max_slo_rate if lone else None,
        curves=tuple(curves),
    )


def _points(jobs: Sequence[Job], saved: "SavedPoints | None", *, plan: bool) -> list[Point]:
    results = saved.resumed() if saved else {}
    left = [position for position in range(len(jobs)) if position not in results]

    def keep(index: int, result: PointResult) -> None:
        results[left[index]] = result
        if saved:
            saved.add(left[index], result)

    work: Callable[[Job], PointResult] = _plan if plan else _replay
    run_each(work, [jobs[position] for position in left], "points", keep)
    return [Point(set=job.values, result=results[position]) for position, job in enumerate(jobs)]


def _replay(job: Job) -> ReplayResult:
    return replay_scenario(job.scenario, job.simulator(), job.notes).without_requests()


def _plan(job: Job) -> PlanResult:
    return plan_scenario(job.scenario, job.simulator(), job.notes).without_requests()


def _curves(load_key: str, jobs: Sequence[Job], points: Sequence[Point]) -> list[RateCurve]:
    groups: dict[tuple[tuple[str, object], ...], list[tuple[Job, ReplayResult]]] = {}
    for job, point in zip(jobs, points, strict=True):
        assert isinstance(point.result, ReplayResult)
        others = tuple(item for item in job.values.items() if item[0] != load_key)
        groups.setdefault(others, []).append((job, point.result))
    return rate_curves(load_key, [(dict(others), group) for others, group in groups.items()])
