"""The points of a varied setting, all checked before any is run, and `fleetfit compare`, which sets them side by side.

A comparison runs them on the same requests, and gives each figure's change. A sweep is built on the same points.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from fleetfit.engine import Role
from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.files import replacing
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED
from fleetfit.planning.results import PlanResult
from fleetfit.scenario.keys import flatten, pool_key
from fleetfit.scenario.parsing import parse_step_time
from fleetfit.scenario.settings import FORMAT, Scenario, TraceReading
from fleetfit.scenario.variations import Loader, Variation, varied_scenario
from fleetfit.simulation.replay import replay_each_seed
from fleetfit.simulation.resolve import complete_scenario, resolve_fleet
from fleetfit.simulation.results import (
    ReplayResult,
    Result,
    combined,
    frame_of,
    has_diverged,
    mean_interval,
    replay_figures,
)
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS, PS_PER_NS
from fleetfit.workload import Trace, base_trace
from fleetfit.workload.write import escape_formulas

PointResult = ReplayResult | PlanResult
_Unit = Literal["ms", "per_s", "share", "count", "bytes"]
# For each point, the result of each of its seeds.
_Runs = Sequence[Sequence[ReplayResult]]

_KEYS_OF_A_SHAPE = [f"hardware.{name}" for name in ("gpu", "tp", "dp", "pp", "enable_expert_parallel")]
_KEYS_THAT_SET_KV_CAPACITY = {
    *(f"hardware.{name}" for name in ("model", "quantization", "kv_cache_dtype")),
    *(pool_key(role, key) for role in get_args(Role) for key in _KEYS_OF_A_SHAPE),
    "server.gpu_memory_utilization",
}
_FLEET_COLUMNS = ("gpus", "gpu", "tp", "dp", "pp", "ep", "replicas", "prefill", "decode")
_PLAN_COLUMNS = (*_FLEET_COLUMNS, "cost_per_hour", "cost_per_month", "headroom", "max_users")
_MAX_TENANTS = 8
_LATENCIES = {
    "mean turnaround": "e2e_ms.mean",
    "p99 turnaround": "e2e_ms.p99",
    "mean TTFT": "ttft_ms.mean",
    "p99 TTFT": "ttft_ms.p99",
    "mean time between tokens": "tpot_ms.mean",
    "longest stall": "itl_ms.max",
}


class Point(Struct, frozen=True, kw_only=True):
    """The values of the varied settings, and the result that they gave."""

    set: dict[str, Any]
    result: PointResult

    def row(self) -> dict[str, Any]:
        figures = _plan_figures(self.result) if isinstance(self.result, PlanResult) else replay_figures(self.result)
        return self.set | {name: value for name, value in figures.items() if name not in self.set}


class PointsResult(Result):
    """The base of a result that has points."""

    __slots__ = ()
    points: tuple[Point, ...]

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write one row for each point."""
        import polars as pl

        columns = frame_of([point.row() for point in self.points]).get_columns()
        frame = pl.DataFrame([escape_formulas(column) if column.dtype == pl.String else column for column in columns])
        frame.columns = escape_formulas(pl.Series(frame.columns)).to_list()
        with replacing(os.fspath(path)) as handle:
            handle.write(frame.write_csv(float_scientific=False).encode())


@dataclass(frozen=True)
class Job:
    """One point, ready to run. `recorded` is its trace as read, which points share where they can."""

    values: dict[str, Any]
    scenario: Scenario
    notes: list[str]
    recorded: Trace | None
    title: str
    progress: Progress

    def simulator(self) -> Simulator:
        """Make a new one each time, so that a long sweep does not keep every point's requests."""
        traffic = Traffic(self.scenario.workload, self.recorded)
        return Simulator.of(self.scenario, lambda line: self.progress(f"{self.title}: {line}"), traffic)


def jobs_for(load: Loader, variations: Sequence[Variation], progress: Progress, *, planning: bool) -> list[Job]:
    """Return a job for each combination of values. Every point keeps the seed, so all draw the same random numbers."""
    traces: dict[object, Trace] = {}
    jobs = []
    combinations = list(product(*(variation.values for variation in variations)))
    for number, combination in enumerate(combinations, start=1):
        values = {variation.key: value for variation, value in zip(variations, combination, strict=True)}
        try:
            scenario, notes = complete_scenario(varied_scenario(load, variations, combination), planning=planning)
            _check_kv_tokens_apply(scenario, variations)
            reading = tuple(getattr(scenario.workload, name) for name in TraceReading.__struct_fields__)
            if scenario.workload.trace and reading not in traces:
                traces[reading] = base_trace(scenario.workload)
            title = f"{label(values)} ({number} of {len(combinations)})"
            job = Job(values, scenario, notes, traces.get(reading), title, progress)
            if not planning:
                resolve_fleet(scenario, job.simulator().traffic)
        except InputError as error:
            raise InputError(f"at {label(values)}: {error}") from None
        jobs.append(job)
    return jobs


def _check_kv_tokens_apply(scenario: Scenario, variations: Sequence[Variation]) -> None:
    varied = {variation.setting.key for variation in variations}
    is_given = any(key.endswith(".kv_tokens") and key not in varied for key in flatten(scenario))
    if is_given and scenario.hardware.step_time is None and varied & _KEYS_THAT_SET_KV_CAPACITY:
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Leave it out, or vary something else.")


def label(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in values.items())


def value_text(value: object) -> str:
    """Write a setting's value as a user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _plan_figures(plan: PlanResult) -> dict[str, Any]:
    if plan.best is None:
        return {"reason": plan.reason}
    figures = {name: getattr(plan.best, name) for name in _PLAN_COLUMNS} | replay_figures(plan.best.result)
    if plan.schedule is not None:
        figures |= {f"schedule_{name}": getattr(plan.schedule, name) for name in ("gpu_hours", "cost_per_month")}
    return figures


# The comparison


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
