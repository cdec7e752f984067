"""`fleetfit compare`: runs the points of a varied setting on the same requests, and gives each figure's change."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.planning.points import Job, Point, PointsResult, jobs_for
from fleetfit.scenario.parsing import parse_step_time
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.replay import replay_each_seed
from fleetfit.simulation.results import ReplayResult, combined, has_diverged, mean_interval
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, PS_PER_NS

_Unit = Literal["ms", "per_s", "share", "count", "bytes"]
# For each point, the result of each of its seeds.
_Runs = Sequence[Sequence[ReplayResult]]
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

    # The key is for programs, and the name is for people.
    key: str
    name: str
    class_name: str | None
    unit: _Unit
    values: tuple[float | None, ...]
    change_percent: tuple[float | None, ...]
    change_interval_percent: tuple[tuple[float, float] | None, ...]


class CompareResult(Struct, PointsResult, frozen=True, kw_only=True):
    """`tick_ms` is the length of a step, where every point has the same constant one."""

    format: int = FORMAT
    points: tuple[Point, ...]
    figures: tuple[Figure, ...]
    seeds: int
    tick_ms: float | None


def compare_scenario(
    load: Loader, variation: Variation, progress: Progress, *, needs_ticks: bool = False
) -> CompareResult:
    jobs = jobs_for(load, [variation], progress, planning=False)
    tick_ms, *other_ticks_ms = {_tick_ms(job.scenario) for job in jobs}
    if needs_ticks and (tick_ms is None or other_ticks_ms):
        raise InputError("--ticks needs one constant step, such as --step-time 15ms. Leave it out for real time.")
    counts = [1 if job.scenario.workload.seeds == 1 else sum(1 for _ in job.simulator().each_seed()) for job in jobs]
    tasks = [(job, seed_index) for job, count in zip(jobs, counts, strict=True) for seed_index in range(count)]
    results = iter(run_each(_replay_seed, tasks, "replays"))
    runs = [list(islice(results, count)) for count in counts]
    return CompareResult(
        points=tuple(Point(set=job.values, result=combined(seeds)) for job, seeds in zip(jobs, runs, strict=True)),
        figures=tuple(_figure(row, runs) for row in _rows(runs)),
        seeds=len(runs[0]),
        tick_ms=None if other_ticks_ms else tick_ms,
    )


def _replay_seed(task: tuple[Job, int]) -> ReplayResult:
    job, seed_index = task
    seeded = next(islice(job.simulator().each_seed(), seed_index, None))
    return next(replay_each_seed(job.scenario, seeded, job.notes)).without_requests()


def _tick_ms(scenario: Scenario) -> float | None:
    terms_ps = parse_step_time(scenario.hardware.step_time) if scenario.hardware.step_time else {}
    return terms_ps["base"] / PS_PER_NS / NS_PER_MS if list(terms_ps) == ["base"] else None


class _Row(NamedTuple):
    key: str
    name: str
    unit: _Unit
    # This reads the figure from a result, where `key` is not its path there.
    read: Callable[[ReplayResult], float | None] | None = None
    class_name: str | None = None


def _rows(runs: _Runs) -> Iterator[_Row]:
    """Yield the rows that say something about these results."""
    first, results = runs[0][0], [result for seeds in runs for result in seeds]
    class_names: list[str | None] = [name for name in first.classes if all(name in seeds[0].classes for seeds in runs)]
    for class_name in class_names or [None]:
        yield from (_Row(key, name, "ms", class_name=class_name) for name, key in _LATENCIES.items())
    yield _Row("throughput.requests_per_s", "requests a second", "per_s")
    yield _Row("throughput.output_tokens_per_s", "output tokens a second", "per_s")
    for statistic in ("mean", "p99") if first.sessions is not None else ():
        yield _Row(f"sessions.time_ms.{statistic}", f"{statistic} session time", "ms")
    if any(result.prefix_hit_rate for result in results):
        yield _Row("prefix_hit_rate", "prefix hit rate", "share")
    if any(result.requests.rejected for result in results):
        yield _Row("served_share", "served", "share", lambda each: each.requests.completed / each.requests.offered)
    if len(first.tenants) > 1:
        for tenant in [name for name in first.tenants if name not in first.classes][:_MAX_TENANTS]:
            name = f"p99 TTFT of {tenant or 'no tenant'}"
            yield _Row(f"tenants.{tenant}.ttft_ms.p99", name, "ms", partial(_at, ("tenants", tenant, "ttft_ms", "p99")))
        yield _Row("fairness_index", "fairness index", "share")
    if first.limits:
        yield _Row("throughput.goodput_per_s", "goodput a second", "per_s")
        yield _Row("slo_attainment", "within limits", "share")
    if any(result.scaling for result in results):
        yield _Row("gpu_hours", "GPU-hours", "count")
        yield _Row("scaling.missed_windows", "windows missed", "count", _windows_missed)
    yield _Row("utilization", "GPU utilization", "share", _gpu_utilization)
    if not first.steady_state:
        yield _Row("duration_ms", "time to drain", "ms", lambda each: each.duration_s * 1e3)
    yield _Row("preemptions", "preemptions", "count")
    yield _Row("swap.bytes", "bytes swapped", "bytes")


def _at(path: Sequence[str], value: Any) -> Any:
    """Follow the fields and keys of a result. Return None if it lacks one, such as sessions or a tenant."""
    for step in path:
        if value is not None:
            value = value.get(step) if isinstance(value, dict) else getattr(value, step)
    return value


def _windows_missed(result: ReplayResult) -> int | None:
    return len(result.scaling.missed_windows) if result.scaling and result.verdict else None


def _gpu_utilization(result: ReplayResult) -> float:
    pools = result.pools.values()
    return fmean([pool.utilization or 0 for pool in pools], [pool.replicas * pool.gpus_per_replica for pool in pools])


def _figure(row: _Row, runs: _Runs) -> Figure:
    within = () if row.class_name is None else ("classes", row.class_name)
    read = row.read or partial(_at, (*within, *row.key.split(".")))

    def value(result: ReplayResult) -> float | None:
        # In a steady state that is unstable, whatever adds up over time only says how long the run was.
        if row.unit in ("ms", "count", "bytes") and has_diverged(result):
            return None
        return read(result)

    samples = [[each for each in map(value, seeds) if each is not None] for seeds in runs]
    changes = [(None, None), *(_change(samples[0], values, len(runs[0])) for values in samples[1:])]
    return Figure(
        key=row.key,
        name=row.name,
        class_name=row.class_name,
        unit=row.unit,
        values=tuple(fmean(values) if values else None for values in samples),
        change_percent=tuple(percent for percent, _ in changes),
        change_interval_percent=tuple(interval for _, interval in changes),
    )


def _change(before: list[float], after: list[float], seeds: int) -> tuple[float | None, tuple[float, float] | None]:
    """Return the change of the mean in percent, with its interval if every seed has both values."""
    if not (before and after and (base := fmean(before))):
        return None, None
    ratio = fmean(after) / base
    if not len(before) == len(after) == seeds:
        return 100 * (ratio - 1), None
    # The interval of a ratio of means comes from each seed's departure from that ratio.
    by_seed = [100 * (ratio - 1 + (new - ratio * old) / base) for old, new in zip(before, after, strict=True)]
    return 100 * (ratio - 1), mean_interval(by_seed)
