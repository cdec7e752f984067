"""`fleetfit sweep`: how a replay or a plan changes with one or two settings.

A sweep over the load also finds the landmarks of its curve: the knee, the capacity, and the highest rate that meets
the SLO. A long sweep keeps its finished points in a file, so that it can go on after an interruption.
"""

import ast
import hashlib
import json
import math
import os
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from fleetfit.analysis.intervals import statistic
from fleetfit.engine import UNLIMITED
from fleetfit.engine.spec import RetrySpec
from fleetfit.execution import run_each
from fleetfit.execution.versions import digests_of, named_in, policies_in, versions
from fleetfit.planning.bisect import highest_passing_load
from fleetfit.planning.given_gpus import answer_plan
from fleetfit.planning.points import Job, Point, PointResult, PointsResult, jobs_for
from fleetfit.planning.shortlist import confirming_replay
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import Limit, is_policy_object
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


def _run_points(jobs: Sequence[Job], saved: "SavedPoints | None", *, plan: bool) -> list[PointResult]:
    results = saved.load() if saved else {}
    left = [position for position in range(len(jobs)) if position not in results]

    def keep(index: int, result: PointResult) -> None:
        results[left[index]] = result
        if saved:
            saved.add(left[index], result)

    run_each(partial(_run_point, plan=plan), [jobs[position] for position in left], "points", keep)
    return [results[position] for position in range(len(jobs))]


def _run_point(job: Job, *, plan: bool) -> PointResult:
    answer = answer_plan if plan else replay_scenario
    return answer(job.scenario, job.simulator(), job.notes).without_requests()


def _rate_curves(load: Variation, jobs: Sequence[Job], results: Sequence[PointResult]) -> Iterator[RateCurve]:
    """Yield a curve for each group of points that differ only in their load. Traffic with no rate has no curve."""
    groups: dict[tuple[tuple[str, object], ...], list[tuple[Job, ReplayResult]]] = {}
    for job, result in zip(jobs, results, strict=True):
        assert isinstance(result, ReplayResult)
        groups.setdefault(tuple(item for item in job.values.items() if item[0] != load.key), []).append((job, result))
    searches = {others: search for others, points in groups.items() if (search := _Landmarks(load, points)).top_rate}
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


class _Landmarks:
    """Three searches along one curve, which need nothing of one another. Loads are shares of the highest point's."""

    def __init__(self, load: Variation, points: Sequence[tuple[Job, ReplayResult]]) -> None:
        points = sorted(points, key=lambda point: point[0].values[load.key])
        self.top = top = points[-1][0]
        self.loads = [job.values[load.key] / top.values[load.key] for job, _ in points]
        self.results = [result for _, result in points]
        # The field of `Workload` that the sweep varies.
        self.load_field = load.setting.key.removeprefix("workload.")
        traffic = top.simulator().traffic
        self.top_rate = traffic.rate_per_s or 0.0
        self.spec = resolve_fleet(top.scenario, traffic).spec
        # Where the points are finite runs of generated traffic, the landmarks are those of its long run.
        is_finite = is_lasting(traffic.workload) and not traffic.steady and traffic.workload.hourly_rates is None
        self.is_cut_short = is_finite and not changes_size(top.scenario.scaling)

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


# Resuming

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
