"""The points of a varied setting, which comparisons and sweeps share. All are checked before any is run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

from msgspec import Struct

from fleetfit.engine import Role
from fleetfit.errors import InputError
from fleetfit.files import replacing
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED
from fleetfit.planning.results import PlanResult
from fleetfit.scenario.keys import flatten, pool_key
from fleetfit.scenario.settings import Scenario, TraceReading
from fleetfit.scenario.variations import Loader, Variation, varied_scenario
from fleetfit.simulation.resolve import complete_scenario, resolve_fleet
from fleetfit.simulation.results import ReplayResult, Result, frame_of, replay_figures
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace, base_trace
from fleetfit.workload.write import escape_formulas

PointResult = ReplayResult | PlanResult

_KEYS_OF_A_SHAPE = [f"hardware.{name}" for name in ("gpu", "tp", "dp", "pp", "enable_expert_parallel")]
_KEYS_THAT_SET_KV_CAPACITY = {
    *(f"hardware.{name}" for name in ("model", "quantization", "kv_cache_dtype")),
    *(pool_key(role, key) for role in get_args(Role) for key in _KEYS_OF_A_SHAPE),
    "server.gpu_memory_utilization",
}
_FLEET_COLUMNS = ("gpus", "gpu", "tp", "dp", "pp", "ep", "replicas", "prefill", "decode")
_PLAN_COLUMNS = (*_FLEET_COLUMNS, "cost_per_hour", "cost_per_month", "headroom", "max_users")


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
