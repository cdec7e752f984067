"""Results as JSON data that gives them back exactly: 0 apart from 0.0, a tuple from a list, infinity from None."""

import ast
import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from fleetfit.execution.versions import digests_of, named_in, versions
from fleetfit.planning.points import Job, PointResult


def to_data(value: Any) -> Any:
    """Whatever is not a plain JSON value becomes an object whose one key says what it is."""
    if isinstance(value, Struct):
        return {_name(type(value)): {name: to_data(getattr(value, name)) for name in value.__struct_fields__}}
    if isinstance(value, dict):
        return {"dict": [[to_data(key), to_data(item)] for key, item in value.items()]}
    if type(value) is tuple:
        return {"tuple": [to_data(item) for item in value]}
    if isinstance(value, list):
        return [to_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a result cannot hold a {type(value).__name__}")


def from_data(data: Any) -> Any:
    """Builds nothing but plain values and fleetfit's own structs."""
    if isinstance(data, list):
        return [from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    if kind == "float":
        return float(content)
    if kind in ("dict", "tuple"):
        return (dict if kind == "dict" else tuple)(from_data(content))
    return _struct(kind)(**{name: from_data(item) for name, item in content.items()})


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@cache
def _struct(name: str) -> type[Struct]:
    kinds: list[type[Struct]] = [Struct]
    for kind in kinds:
        if name.startswith("fleetfit.") and _name(kind) == name:
            return kind
        kinds += kind.__subclasses__()
    raise ValueError(f"{name} is no part of a result")


CACHE_VARIABLE = "FLEETFIT_CACHE"

# A shorter sweep writes nothing.
_LONG_S = 2.0
_FORGOTTEN_S = 30 * 86_400
# A policy that uses only these cannot depend on anything outside its own file.
_PURE_MODULES = {"__future__", "bisect", "collections", "dataclasses", "enum", "fleetfit", "functools", "heapq"}
_PURE_MODULES |= {"itertools", "math", "operator", "random", "statistics", "typing"}
_IMPURE_NAMES = {"open", "eval", "exec", "input", "__import__"}


class SavedPoints:
    """The file is named for the settings. Each line has a point, under a digest of all that decided it."""

    def __init__(self, jobs: Sequence[Job], notice: Callable[[str], None], *, plan: bool) -> None:
        self._jobs, self._notice = jobs, notice
        self._settings = _digest(repr([plan, *((job.scenario, job.notes) for job in jobs)]))
        self._path = _folder() / f"{self._settings[:16]}.jsonl"
        self._inputs = digests_of(name for job in jobs for name in named_in(job.scenario))
        self._stamp: str | None = None
        self._unsaved: dict[int, PointResult] = {}
        self._saved = 0
        self._is_off = False
        self._long_from_s = time.monotonic() + _LONG_S

    def resumed(self) -> dict[int, PointResult]:
        """By position."""
        try:
            lines = self._path.read_bytes().splitlines()
        except OSError:
            return {}
        points = dict(point for line in lines if (point := self._read(line)))
        self._saved = len(points)
        if points:
            self._notice(f"resuming: {len(points):,} of {len(self._jobs):,} points are from {self._path}")
        else:
            self._notice(f"starting afresh: an input or fleetfit has changed since {self._path} was saved")
            self.discard()
        return points

    def add(self, position: int, result: PointResult) -> None:
        self._unsaved[position] = result
        if self._is_off or not (self._saved or time.monotonic() >= self._long_from_s):
            return
        if obstacle := self._obstacle() or self._write():
            self._is_off = True
            self._notice(f"finished points are not being kept, as {obstacle}")

    def discard(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def reminder(self) -> tuple[str, ...]:
        """For an interruption."""
        kept = f"{self._saved:,} of {len(self._jobs):,} points are in {self._path}. The same command resumes."
        return (kept,) if self._saved else ()

    def _obstacle(self) -> str | None:
        if digests_of(self._inputs) != self._inputs:
            return "an input file changed during the sweep"
        policies = () if self._saved else (name for kind, name in self._inputs if kind == "policy")
        impure = next((path for path in policies if not _is_self_contained(path)), None)
        return impure and f"{impure} may depend on other files"

    def _write(self) -> str | None:
        """The reason, if it fails. A line starts with its break, in case the one before was cut short."""
        lines = ((position, json.dumps(to_data(result))) for position, result in self._unsaved.items())
        text = "".join(f'\n[{position},"{self._seal(position, data.encode())}",{data}]' for position, data in lines)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            return f"{self._path} cannot be written ({error.strerror}). Set {CACHE_VARIABLE} to another folder."
        is_first = not self._saved
        self._saved += len(self._unsaved)
        self._unsaved.clear()
        if is_first:
            self._notice(f"keeping finished points in {self._path}, so that the same command can resume")
            _forget_old(self._path.parent)
        return None

    def _read(self, line: bytes) -> tuple[int, PointResult] | None:
        with suppress(ValueError):
            position, seal, data = msgspec.json.decode(line, type=tuple[int, str, msgspec.Raw])
            if seal == self._seal(position, bytes(data)):
                return position, from_data(json.loads(bytes(data)))
        return None

    def _seal(self, position: int, data: bytes) -> str:
        if self._stamp is None:
            traces = {id(job.recorded): job.recorded for job in self._jobs}.values()
            columns = (part for trace in traces for part in _parts(trace))
            self._stamp = _digest(repr((self._settings, versions(), sorted(self._inputs.items()))), *columns)
        return _digest(f"{self._stamp} {position}", data)


def _folder() -> Path:
    if not (cache := os.environ.get(CACHE_VARIABLE)):
        from platformdirs import user_cache_dir

        cache = user_cache_dir("fleetfit", appauthor=False)
    return Path(cache, "sweeps")


def _forget_old(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]" * 16 + ".jsonl"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _FORGOTTEN_S:
                path.unlink()


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    """All that a trace holds, wherever it came from."""
    if isinstance(value, np.ndarray):
        yield from (f"{value.dtype}{value.shape}", np.ascontiguousarray(value))
    elif dataclasses.is_dataclass(value):
        yield from _parts({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (repr(key), *_parts(item))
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
