"""Values of one setting side by side, on the same requests."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from os import PathLike, fspath
from statistics import fmean
from typing import Literal

from msgspec import Struct

from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.planning.sweeps.points import Job, Point, jobs_for
from fleetfit.planning.sweeps.sweep_table import write_points
from fleetfit.scenario.languages.timings import parse_step_time
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.repeats import combined, mean_interval
from fleetfit.simulation.replay import replay_each_seed
from fleetfit.simulation.results import ReplayResult, Result
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, PS_PER_NS

Unit = Literal["ms", "per_s", "share", "count", "bytes"]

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

    name: str
    class_name: str | None
    unit: Unit
    values: tuple[float | None, ...]
    change_percent: tuple[float | None, ...]
    change_interval_percent: tuple[tuple[float, float] | None, ...]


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
        figures=tuple(_figures(runs)),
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


def _figures(runs: Sequence[Sequence[ReplayResult]]) -> Iterator[Figure]:
    first = runs[0][0]
    class_names: list[str | None] = [name for name in first.classes if all(name in seeds[0].classes for seeds in runs)]
    for class_name in class_names or [None]:
        for name, path in _LATENCIES.items():
            yield _figure(name, class_name, "ms", _latency_reader(class_name, path), runs)
    yield _figure("requests a second", None, "per_s", attrgetter("throughput.requests_per_s"), runs)
    yield _figure("output tokens a second", None, "per_s", attrgetter("throughput.output_tokens_per_s"), runs)
    results = [result for seeds in runs for result in seeds]
    if first.sessions is not None:
        for name, field in (("mean session time", "mean"), ("p99 session time", "p99")):
            yield _figure(name, None, "ms", _session_reader(f"sessions.time_ms.{field}"), runs)
    if any(result.prefix_hit_rate for result in results):
        yield _figure("prefix hit rate", None, "share", attrgetter("prefix_hit_rate"), runs)
    if any(result.requests.rejected for result in results):
        yield _figure("served", None, "share", lambda result: result.requests.completed / result.requests.offered, runs)
    if len(first.tenants) > 1:
        for tenant in [name for name in first.tenants if name not in first.classes][:_MAX_TENANTS]:
            yield _figure(f"p99 TTFT of {tenant or 'no tenant'}", None, "ms", _tenant_reader(tenant), runs)
        yield _figure("fairness index", None, "share", attrgetter("fairness_index"), runs)
    if first.limits:
        yield _figure("goodput a second", None, "per_s", attrgetter("throughput.goodput_per_s"), runs)
        yield _figure("within limits", None, "share", attrgetter("slo_attainment"), runs)
    if any(result.scaling for result in results):
        yield _figure("GPU-hours", None, "count", attrgetter("gpu_hours"), runs)
        yield _figure("windows missed", None, "count", _windows_missed, runs)
    yield _figure("GPU utilization", None, "share", _gpu_utilization, runs)
    if not first.steady_state:
        yield _figure("time to drain", None, "ms", lambda result: result.duration_s * 1e3, runs)
    yield _figure("preemptions", None, "count", attrgetter("preemptions"), runs)
    yield _figure("bytes swapped", None, "bytes", attrgetter("swap.bytes"), runs)


def _latency_reader(class_name: str | None, path: str) -> Callable[[ReplayResult], float | None]:
    return lambda result: attrgetter(path)(result if class_name is None else result.classes[class_name])


def _session_reader(path: str) -> Callable[[ReplayResult], float | None]:
    return lambda result: None if result.sessions is None else attrgetter(path)(result)


def _tenant_reader(name: str) -> Callable[[ReplayResult], float | None]:
    return lambda result: result.tenants[name].ttft_ms.p99 if name in result.tenants else None


def _windows_missed(result: ReplayResult) -> int | None:
    return len(result.scaling.missed_windows) if result.scaling and result.verdict else None


def _gpu_utilization(result: ReplayResult) -> float:
    pools = result.pools.values()
    return fmean([pool.utilization or 0 for pool in pools], [pool.replicas * pool.tp for pool in pools])


def _figure(
    name: str,
    class_name: str | None,
    unit: Unit,
    read: Callable[[ReplayResult], float | None],
    runs: Sequence[Sequence[ReplayResult]],
) -> Figure:
    # In a steady-state run that is unstable, whatever adds up over time only says how long the run was.
    adds_up = unit in ("ms", "count", "bytes")
    shown = [[result for result in seeds if result.stable or not (result.steady_state and adds_up)] for seeds in runs]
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
        name=name,
        class_name=class_name,
        unit=unit,
        values=tuple(means),
        change_percent=tuple(changes),
        change_interval_percent=tuple(intervals),
    )
