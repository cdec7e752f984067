"""The rows of a comparison: each figure at each point, and its change from the first."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from os import PathLike, fspath
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.planning.points import Job, Point, jobs_for, write_points
from fleetfit.scenario.parsing import parse_step_time
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.replay import combined, mean_interval, replay_each_seed
from fleetfit.simulation.results import ReplayResult, Result, has_diverged
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, PS_PER_NS

Unit = Literal["ms", "per_s", "share", "count", "bytes"]
_Reader = Callable[[ReplayResult], float | None]

_MAX_TENANTS = 8
_LATENCIES = {
    "mean turnaround": "e2e_ms.mean",
    "p99 turnaround": "e2e_ms.p99",
    "mean TTFT": "ttft_ms.mean",
    "p99 TTFT": "ttft_ms.p99",
    "mean time between tokens": "tpot_ms.mean",
    "longest stall": "itl_ms.max",
}


class Figure(Struct, frozen=True, kw_only=True):
    """One row of a comparison. Changes are from the first point, and their intervals pair the seeds."""

    # For programs; `name` is for people.
    key: str
    name: str
    class_name: str | None
    unit: Unit
    values: tuple[float | None, ...]
    change_percent: tuple[float | None, ...]
    change_interval_percent: tuple[tuple[float, float] | None, ...]


class _Row(NamedTuple):
    key: str
    name: str
    unit: Unit
    # None where `key` is the path to the figure.
    read: _Reader | None = None
    class_name: str | None = None


def figures_of(runs: Sequence[Sequence[ReplayResult]]) -> tuple[Figure, ...]:
    """`runs` has the seeds of each point."""
    return tuple(_figure(row, runs) for row in _rows(runs))


def _rows(runs: Sequence[Sequence[ReplayResult]]) -> Iterator[_Row]:
    first, results = runs[0][0], [result for seeds in runs for result in seeds]
    class_names: list[str | None] = [name for name in first.classes if all(name in seeds[0].classes for seeds in runs)]
    for class_name in class_names or [None]:
        for name, key in _LATENCIES.items():
            yield _Row(key, name, "ms", _latency_reader(class_name, key), class_name)
    yield _Row("throughput.requests_per_s", "requests a second", "per_s")
    yield _Row("throughput.output_tokens_per_s", "output tokens a second", "per_s")
    if first.sessions is not None:
        for statistic in ("mean", "p99"):
            key = f"sessions.time_ms.{statistic}"
            yield _Row(key, f"{statistic} session time", "ms", _session_reader(key))
    if any(result.prefix_hit_rate for result in results):
        yield _Row("prefix_hit_rate", "prefix hit rate", "share")
    if any(result.requests.rejected for result in results):
        yield _Row("served_share", "served", "share", _served_share)
    if len(first.tenants) > 1:
        for tenant in [name for name in first.tenants if name not in first.classes][:_MAX_TENANTS]:
            name = f"p99 TTFT of {tenant or 'no tenant'}"
            yield _Row(f"tenants.{tenant}.ttft_ms.p99", name, "ms", _tenant_reader(tenant))
        yield _Row("fairness_index", "fairness index", "share")
    if first.limits:
        yield _Row("throughput.goodput_per_s", "goodput a second", "per_s")
        yield _Row("slo_attainment", "within limits", "share")
    if any(result.scaling for result in results):
        yield _Row("gpu_hours", "GPU-hours", "count")
        yield _Row("scaling.missed_windows", "windows missed", "count", _windows_missed)
    yield _Row("utilization", "GPU utilization", "share", _gpu_utilization)
    if not first.steady_state:
        yield _Row("duration_ms", "time to drain", "ms", lambda result: result.duration_s * 1e3)
    yield _Row("preemptions", "preemptions", "count")
    yield _Row("swap.bytes", "bytes swapped", "bytes")


def _latency_reader(class_name: str | None, path: str) -> _Reader:
    return lambda result: attrgetter(path)(result if class_name is None else result.classes[class_name])


def _session_reader(path: str) -> _Reader:
    return lambda result: None if result.sessions is None else attrgetter(path)(result)


def _tenant_reader(name: str) -> _Reader:
    return lambda result: result.tenants[name].ttft_ms.p99 if name in result.tenants else None


def _served_share(result: ReplayResult) -> float:
    return result.requests.completed / result.requests.offered


def _windows_missed(result: ReplayResult) -> int | None:
    return len(result.scaling.missed_windows) if result.scaling and result.verdict else None


def _gpu_utilization(result: ReplayResult) -> float:
    pools = result.pools.values()
    return fmean([pool.utilization or 0 for pool in pools], [pool.replicas * pool.tp for pool in pools])


def _figure(row: _Row, runs: Sequence[Sequence[ReplayResult]]) -> Figure:
    read = row.read or attrgetter(row.key)
    # In a steady-state run that is unstable, whatever adds up over time only says how long the run was.
    adds_up = row.unit in ("ms", "count", "bytes")
    shown = [[result for result in seeds if not (adds_up and has_diverged(result))] for seeds in runs]
    samples = [[value for result in seeds if (value := read(result)) is not None] for seeds in shown]
    means = [fmean(values) if values else None for values in samples]
    changes: list[float | None] = [None] * len(runs)
    intervals: list[tuple[float, float] | None] = [None] * len(runs)
    for point, (values, mean) in enumerate(zip(samples, means, strict=True)):
        if point == 0 or mean is None or not means[0]:
            continue
        changes[point] = 100 * (mean / means[0] - 1)
        if len(values) == len(samples[0]) == len(runs[0]):
            # The interval of a ratio of means, from each seed's departure from that ratio.
            ratio = mean / means[0]
            pairs = zip(values, samples[0], strict=True)
            intervals[point] = mean_interval(
                [100 * (ratio - 1 + (value - ratio * first) / means[0]) for value, first in pairs]
            )
    return Figure(
        key=row.key,
        name=row.name,
        class_name=row.class_name,
        unit=row.unit,
        values=tuple(means),
        change_percent=tuple(changes),
        change_interval_percent=tuple(intervals),
    )


class CompareResult(Struct, Result, frozen=True, kw_only=True):
    """`tick_ms` is the length of a step, where every point has the same constant one."""

    format: int = FORMAT
    points: tuple[Point, ...]
    figures: tuple[Figure, ...]
    seeds: int
    tick_ms: float | None

    def write_csv(self, path: str | PathLike[str]) -> None:
        """One row a point."""
        write_points(self.points, fspath(path))


def compare_scenario(
    load: Loader, variation: Variation, progress: Progress, *, needs_ticks: bool = False
) -> CompareResult:
    jobs = jobs_for(load, [variation], progress, planning=False)
    ticks_ms = {_tick_ms(job.scenario) for job in jobs}
    tick_ms = ticks_ms.pop() if len(ticks_ms) == 1 else None
    if needs_ticks and tick_ms is None:
        raise InputError("--ticks needs one constant step, such as --step-time 15ms. Leave it out for real time.")
    counts = [1 if job.scenario.workload.seeds == 1 else sum(1 for _ in job.simulator().each_seed()) for job in jobs]
    tasks = [(job, repeat) for job, count in zip(jobs, counts, strict=True) for repeat in range(count)]
    results = iter(run_each(_replay, tasks, "replays"))
    runs = [list(islice(results, count)) for count in counts]
    return CompareResult(
        points=tuple(Point(set=job.values, result=combined(seeds)) for job, seeds in zip(jobs, runs, strict=True)),
        figures=figures_of(runs),
        seeds=len(runs[0]),
        tick_ms=tick_ms,
    )


def _replay(task: tuple[Job, int]) -> ReplayResult:
    job, repeat = task
    seeded = next(islice(job.simulator().each_seed(), repeat, None))
    return next(replay_each_seed(job.scenario, seeded, job.notes)).without_requests()


def _tick_ms(scenario: Scenario) -> float | None:
    terms_ps = parse_step_time(scenario.hardware.step_time) if scenario.hardware.step_time else {}
    return terms_ps["base"] / PS_PER_NS / NS_PER_MS if list(terms_ps) == ["base"] else None
