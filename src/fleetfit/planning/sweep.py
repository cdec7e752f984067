"""`fleetfit sweep`: how a replay or a plan changes with one or two settings.

A sweep over the load also finds the landmarks of its curve: the knee, the capacity, and the highest rate that meets
the SLO.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any

from msgspec import Struct

from fleetfit.analysis.run_log import statistic
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.engine.spec import RetrySpec
from fleetfit.execution import run_each
from fleetfit.planning.bisect import highest_passing_load
from fleetfit.planning.given_gpus import answer_plan
from fleetfit.planning.points import Job, Point, PointResult, PointsResult, SavedPoints, jobs_for
from fleetfit.planning.shortlist import confirming_replay
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import Limit
from fleetfit.scenario.settings import FORMAT
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.policies import changes_size
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Progress, Target
from fleetfit.simulation.traffic import has_worst_case, is_lasting
from fleetfit.units import NS_PER_MS, NS_PER_S

LOAD_KEYS = ("workload.rate", "workload.load_scale", "workload.time_scale")

# The knee is the load at which the P99 of end-to-end latency is this many times that at light load.
_KNEE_RATIO = 2.0
_TOLERANCE = 0.01
_MAX_HALVINGS = 10
# A landmark lies where no amount of sampling is decisive, so its probes stop at this many requests.
_LANDMARK_REQUESTS = 600_000
_CAPACITY_REQUESTS = 100_000
_MAX_CAPACITY_REQUESTS = 2_000_000
_MAX_DOUBLINGS = 8
# A run measures capacity once its requests arrive in less than this share of the time that it takes to serve them.
_SATURATED_SHARE = 0.7


class RateCurve(Struct, frozen=True, kw_only=True):
    """Rates are requests a second, or sessions where --rate counts those. One that lies beyond the points is None."""

    # The sweep's other setting, if it has one.
    set: dict[str, Any]
    light_load_p99_ms: float | None
    knee_rate: float | None
    capacity_rate: float | None
    max_slo_rate: float | None
    # True where every point met the SLO, so that `max_slo_rate` is only the highest tried.
    max_slo_rate_is_lower_bound: bool


class SweepResult(Struct, PointsResult, frozen=True, kw_only=True):
    """A sweep over the load has a curve for each value of its other setting. The three rates are a lone curve's."""

    format: int = FORMAT
    points: tuple[Point, ...]
    knee_rate: float | None
    capacity_rate: float | None
    max_slo_rate: float | None
    curves: tuple[RateCurve, ...]


def sweep_scenario(
    load: Loader,
    variations: Sequence[Variation],
    progress: Progress,
    notice: Callable[[str], None],
    *,
    plan: bool,
    resume: bool,
) -> SweepResult:
    """Replay or plan each point. With `resume`, finished points are kept until the end, and `notice` is told where."""
    jobs = jobs_for(load, variations, progress, planning=plan)
    saved = SavedPoints(jobs, notice, plan=plan) if resume else None
    load_variation = next((variation for variation in variations if variation.setting.key in LOAD_KEYS), None)
    try:
        results = _run_points(jobs, saved, plan=plan)
        curves = tuple(_rate_curves(load_variation, jobs, results) if load_variation and not plan else ())
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*saved.reminder() if saved else ()) from None
    if saved:
        saved.delete()
    lone = curves[0] if len(curves) == 1 else None
    return SweepResult(
        points=tuple(Point(set=job.values, result=result) for job, result in zip(jobs, results, strict=True)),
        knee_rate=lone.knee_rate if lone else None,
        capacity_rate=lone.capacity_rate if lone else None,
        max_slo_rate=lone.max_slo_rate if lone else None,
        curves=curves,
    )


def replays_at_landmarks(sweep: SweepResult, progress: Progress) -> list[Point]:
    """Replay each curve at its knee and at the highest rate that meets the SLO, so that a chart passes through them."""
    points = []
    for curve in sweep.curves:
        own = [point for point in sweep.points if curve.set.items() <= point.set.items()]
        (key,) = own[0].set.keys() - curve.set.keys()
        top = max(own, key=lambda point: point.set[key])
        simulator, setting = Simulator.of(top.result.scenario, progress), Variation(key, ()).setting.key
        for rate in filter(None, (curve.knee_rate, curve.max_slo_rate)):
            value = top.set[key] * rate / (simulator.traffic.rate_per_s or rate)
            if not any(math.isclose(value, point.set[key]) for point in own):
                scenario = changed(top.result.scenario, {setting: value})
                traffic = simulator.traffic.varied(**{setting.removeprefix("workload."): value})
                result = confirming_replay(scenario, Simulator.of(scenario, progress, traffic))
                points.append(Point(set=top.set | {key: value}, result=result.without_requests()))
    return points


def _run_points(jobs: Sequence[Job], saved: SavedPoints | None, *, plan: bool) -> list[PointResult]:
    results = saved.load() if saved else {}
    left = [position for position in range(len(jobs)) if position not in results]

    def keep(index: int, result: PointResult) -> None:
        results[left[index]] = result
        if saved:
            saved.add(left[index], result)

    run_each(_plan_point if plan else _replay_point, [jobs[position] for position in left], "points", keep)
    return [results[position] for position in range(len(jobs))]


def _replay_point(job: Job) -> PointResult:
    return replay_scenario(job.scenario, job.simulator(), job.notes).without_requests()


def _plan_point(job: Job) -> PointResult:
    return answer_plan(job.scenario, job.simulator(), job.notes).without_requests()


def _rate_curves(load: Variation, jobs: Sequence[Job], results: Sequence[PointResult]) -> Iterator[RateCurve]:
    """Yield a curve for each group of points that differ only in their load. Traffic with no rate has no curve."""
    groups: dict[tuple[tuple[str, object], ...], list[tuple[Job, ReplayResult]]] = {}
    for job, result in zip(jobs, results, strict=True):
        assert isinstance(result, ReplayResult)
        groups.setdefault(tuple(item for item in job.values.items() if item[0] != load.key), []).append((job, result))
    searches = {others: search for others, points in groups.items() if (search := _Landmarks.of(load, points))}
    tasks = [task for search in searches.values() for task in (search.knee, search.highest_passing, search.capacity)]
    answers: Iterator[Any] = iter(run_each(call, tasks, "landmarks"))
    for others, search in searches.items():
        (light_ns, knee), highest, capacity = next(answers), next(answers), next(answers)
        yield RateCurve(
            set=dict(others),
            light_load_p99_ms=light_ns and light_ns / NS_PER_MS,
            knee_rate=knee and knee * search.top_rate,
            capacity_rate=capacity,
            max_slo_rate=highest and highest * search.top_rate,
            max_slo_rate_is_lower_bound=all(search.points_pass),
        )


@dataclass(frozen=True)
class _Landmarks:
    """Three searches along one curve, which need nothing of one another. Loads are shares of the highest point's."""

    top: Job
    top_rate: float
    spec: FleetSpec
    # The field of `Workload` that the sweep varies.
    load_field: str
    # The points, in rising order of load.
    loads: list[float]
    results: list[ReplayResult]
    # True where the points are finite runs of generated traffic. The landmarks are then those of its long run.
    is_cut_short: bool

    @classmethod
    def of(cls, load: Variation, points: Sequence[tuple[Job, ReplayResult]]) -> "_Landmarks | None":
        points = sorted(points, key=lambda point: point[0].values[load.key])
        top = points[-1][0]
        traffic = top.simulator().traffic
        if (top_rate := traffic.rate_per_s) is None:
            return None
        is_cut_short = is_lasting(traffic.workload) and not traffic.steady and traffic.workload.hourly_rates is None
        return cls(
            top=top,
            top_rate=top_rate,
            spec=resolve_fleet(top.scenario, traffic).spec,
            load_field=load.setting.key.removeprefix("workload."),
            loads=[job.values[load.key] / top.values[load.key] for job, _ in points],
            results=[result for _, result in points],
            is_cut_short=is_cut_short and not changes_size(top.scenario.scaling),
        )

    @property
    def points_pass(self) -> list[bool]:
        if self.is_cut_short and not has_worst_case(self.top.scenario.slo):
            return [result.long_run_verdict == "pass" for result in self.results]
        return [result.lasting_verdict() == "pass" for result in self.results]

    def knee(self) -> tuple[float | None, float | None]:
        """Return the P99 at light load in nanoseconds, and the load that doubles it."""
        simulator = self._simulator()
        light_ns = statistic(simulator.floor(self.spec).measurement.samples("e2e"), 99)
        if light_ns is None:
            return None, None
        knee_ns = _KNEE_RATIO * light_ns
        target = Target(limits=(Limit("e2e", 99.0, round(knee_ns), counts_rejected=False),))

        def is_below(load: float) -> bool:
            outcome = replace(self._at(simulator, load), target=target).probe(self.spec)
            return outcome is not None and outcome.stable and outcome.share_of_limit < 1

        if self.is_cut_short:
            first_above = bisect_left(self.loads, True, key=lambda load: not is_below(load))
            below = [position < first_above for position in range(len(self.loads))]
        else:
            below = [each.stable and (each.e2e_ms.p99 or math.inf) * NS_PER_MS < knee_ns for each in self.results]
        if all(below):
            return light_ns, None
        low, high = self._narrow(is_below, below)
        return light_ns, (low + high) / 2 if low else None

    def highest_passing(self) -> float | None:
        if all(self.points_pass):
            return 1.0
        slo = self.top.scenario.slo
        simulator = self.top.simulator() if has_worst_case(slo) else self._simulator()
        if not simulator.target.limits:
            return None

        def passes(load: float) -> bool:
            return self._at(simulator, load * slo.min_headroom).for_plan().passes(self.spec)

        return self._narrow(passes, self.points_pass)[0] or None

    def capacity(self) -> float | None:
        """Return requests over the time that it takes to drain them, when they come faster than they are served."""
        simulator = self._simulator()
        traffic = simulator.traffic
        if traffic.has_calls:
            return None  # The drain would be mostly think time, and a flood of sessions evicts every prefix.
        spec = replace(self.spec, max_in_flight=traffic.clients or UNLIMITED, gateway=None, retry=RetrySpec())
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
            drain_ns = int(log.end_ns.max() - trace.arrival_ns[0])
            if int(trace.arrival_ns[-1] - trace.arrival_ns[0]) < _SATURATED_SHARE * drain_ns:
                # A short run is mostly its last request's lifetime, which says nothing of capacity.
                alone = replace(simulator, traffic=faster).floor(spec).measurement
                longest_ns = statistic(alone.samples("e2e"), 100) or 0
                return int(log.served.sum()) * NS_PER_S / drain_ns if drain_ns > 10 * longest_ns else None
        return None

    def _simulator(self) -> Simulator:
        own = self.top.simulator()
        return (own.long_run() if self.is_cut_short else None) or own

    def _at(self, simulator: Simulator, load: float) -> Simulator:
        """Return the simulator at another load, with probes that are patient enough for a landmark."""
        value = getattr(simulator.traffic.workload, self.load_field) * load
        traffic = simulator.traffic.varied(**{self.load_field: value})
        return replace(simulator, traffic=traffic, probe_requests=_LANDMARK_REQUESTS, gives_up=False)

    def _narrow(self, holds: Callable[[float], bool], held: list[bool]) -> tuple[float, float]:
        """Narrow the gap before the first point at which a condition failed. A low end of 0 means it held nowhere."""
        first_miss = held.index(False)
        return highest_passing_load(
            holds,
            self.loads[first_miss - 1] if first_miss else 0.0,
            self.loads[first_miss],
            partial(math.isclose, rel_tol=_TOLERANCE),
            max_trials=_MAX_HALVINGS if first_miss else _MAX_HALVINGS // 2,
        )
