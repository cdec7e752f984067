"""The points of a sweep or a comparison: their scenarios, all checked before any is run, and their files.

One is the CSV of results. Another keeps a long sweep's finished points, so that it can go on after an interruption.
"""

import ast
import hashlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
from msgspec import Struct

from fleetfit.engine import Role
from fleetfit.errors import InputError
from fleetfit.execution.versions import digests_of, named_in, policies_in, versions
from fleetfit.files import replacing
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED
from fleetfit.planning.results import PlanResult
from fleetfit.scenario.keys import flatten, pool_key
from fleetfit.scenario.parsing import is_policy_object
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


# A sweep that is over sooner than this writes nothing.
SAVE_AFTER_S = 2.0

_CACHE_VARIABLE = "FLEETFIT_CACHE"
_DELETE_AFTER_S = 30 * 86_400
# A policy that imports only these modules, and uses none of these names, depends on nothing outside its own file.
_PURE_MODULES = {"__future__", "bisect", "collections", "dataclasses", "enum", "fleetfit", "functools", "heapq"}
_PURE_MODULES |= {"itertools", "math", "operator", "random", "statistics", "typing"}
_IMPURE_NAMES = {"open", "eval", "exec", "input", "__import__"}


class SavedPoints:
    """The file of one sweep, which is named for its settings.

    Each line holds a point's position, a checksum and its result. The checksum also covers everything that decided the
    result, so a line is ignored if it is damaged, or if an input or fleetfit itself has changed.
    """

    def __init__(self, jobs: Sequence[Job], notice: Callable[[str], None], *, plan: bool) -> None:
        self._jobs, self._notice = jobs, notice
        self._settings_digest = _digest(repr([plan, *((job.scenario, job.notes) for job in jobs)]))
        self._path = _folder() / f"{self._settings_digest[:16]}.jsonl"
        self._input_digests = digests_of(name for job in jobs for name in named_in(job.scenario))
        self._save_from_s = time.monotonic() + SAVE_AFTER_S
        self._unsaved: dict[int, PointResult] = {}
        self._saved_count = 0
        self._has_given_up = False

    def load(self) -> dict[int, PointResult]:
        """Return the results that an earlier run left, by the position of their point."""
        try:
            lines = self._path.read_bytes().splitlines()
        except OSError:
            return {}
        points = dict(point for line in lines if (point := self._read(line)))
        self._saved_count = len(points)
        if points:
            self._notice(f"resuming: {len(points):,} of {len(self._jobs):,} points are from {self._path}")
        else:
            self._notice(f"starting afresh: an input or fleetfit has changed since {self._path} was saved")
            self.delete()
        return points

    def add(self, position: int, result: PointResult) -> None:
        """Keep a finished point. If that cannot be done safely, say so once and let the sweep go on."""
        self._unsaved[position] = result
        if self._has_given_up or not (self._saved_count or time.monotonic() >= self._save_from_s):
            return
        if obstacle := self._why_unsafe() or self._write():
            self._has_given_up = True
            self._notice(f"finished points are not being kept, as {obstacle}")

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def reminder(self) -> tuple[str, ...]:
        """Return what to tell a user who interrupts the sweep, if any point was kept."""
        kept = f"{self._saved_count:,} of {len(self._jobs):,} points are in {self._path}. The same command resumes."
        return (kept,) if self._saved_count else ()

    def _why_unsafe(self) -> str | None:
        if digests_of(self._input_digests) != self._input_digests:
            return "an input file changed during the sweep"
        for name in filter(is_policy_object, (name for job in self._jobs for name in policies_in(job.scenario))):
            return f"{name} is an object, which may be another next time"
        policies = () if self._saved_count else (name for kind, name in self._input_digests if kind == "policy")
        impure = next((path for path in policies if not _is_self_contained(path)), None)
        return impure and f"{impure} may depend on other files"

    def _write(self) -> str | None:
        """Append the unsaved points, and return the reason if that fails."""
        encoded = ((position, json.dumps(_to_data(result))) for position, result in self._unsaved.items())
        # A line starts with its break, in case a crash cut the one before it short.
        text = "".join(f'\n[{at},"{self._checksum(at, data.encode())}",{data}]' for at, data in encoded)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            return f"{self._path} cannot be written ({error.strerror}). Set {_CACHE_VARIABLE} to another folder."
        if not self._saved_count:
            self._notice(f"keeping finished points in {self._path}, so that the same command can resume")
            _delete_old_files(self._path.parent)
        self._saved_count += len(self._unsaved)
        self._unsaved.clear()
        return None

    def _read(self, line: bytes) -> tuple[int, PointResult] | None:
        with suppress(ValueError):
            position, checksum, data = msgspec.json.decode(line, type=tuple[int, str, msgspec.Raw])
            if checksum == self._checksum(position, bytes(data)):
                return position, _from_data(json.loads(bytes(data)))
        return None

    def _checksum(self, position: int, data: bytes) -> str:
        return _digest(f"{self._question_digest} {position}", data)

    @cached_property
    def _question_digest(self) -> str:
        """A digest of the settings, the versions, the input files and every trace's requests."""
        traces = {id(job.recorded): job.recorded for job in self._jobs}.values()
        return _digest(
            repr((self._settings_digest, versions(), sorted(self._input_digests.items()))),
            *(part for trace in traces for part in _contents(trace)),
        )


def _folder() -> Path:
    from platformdirs import user_cache_dir

    return Path(os.environ.get(_CACHE_VARIABLE) or user_cache_dir("fleetfit", appauthor=False), "sweeps")


def _delete_old_files(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]" * 16 + ".jsonl"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _DELETE_AFTER_S:
                path.unlink()


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
    return digest.hexdigest()


def _contents(value: Any) -> Iterator[Any]:
    """Yield all that a trace holds as text and buffers, whether it came from a file or from a data frame."""
    if isinstance(value, np.ndarray):
        yield from (f"{value.dtype}{value.shape}", np.ascontiguousarray(value))
    elif is_dataclass(value):
        yield from _contents({field.name: getattr(value, field.name) for field in fields(value)})
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (repr(key), *_contents(item))
    else:
        yield repr(value)


def _is_self_contained(policy_path: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(Path(policy_path).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return False
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return {module.partition(".")[0] for module in modules} <= _PURE_MODULES and not names & _IMPURE_NAMES


def _to_data(value: Any) -> Any:
    """Turn a result into JSON data in which any value that JSON lacks is an object whose one key names its type.

    A typed decoder would turn 0 into 0.0, and so change a resumed sweep's JSON. Pickle would run code from the file.
    """
    if isinstance(value, Struct):
        content = {name: _to_data(item) for name, item in msgspec.structs.asdict(value).items()}
        return {f"{type(value).__module__}.{type(value).__name__}": content}
    if type(value) in (tuple, list, dict):
        return {type(value).__name__: [_to_data(item) for item in (value.items() if type(value) is dict else value)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a result cannot hold a {type(value).__name__}")


def _from_data(data: Any) -> Any:
    """Undo `_to_data`, building nothing but plain values and fleetfit's own structs."""
    if isinstance(data, list):
        return [_from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    [(type_name, content)] = data.items()
    if plain_type := {"tuple": tuple, "list": list, "dict": dict, "float": float}.get(type_name):
        return plain_type(_from_data(content))
    module, _, name = type_name.rpartition(".")
    struct = getattr(sys.modules.get(module), name, None)
    if not (module.startswith("fleetfit.") and isinstance(struct, type) and issubclass(struct, Struct)):
        raise ValueError(f"{type_name} is no part of a result")
    return struct(**{field: _from_data(item) for field, item in content.items()})
