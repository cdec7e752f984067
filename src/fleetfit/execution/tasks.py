"""A task packed for a worker, and what the worker does with it.

A trace is too large to travel with every task, so a task names it by a key. The worker finds it in its own memory,
maps a file that holds it, or asks for it.
"""

import contextvars
import io
import mmap
import os
import pickle
import socket
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fleetfit.errors import InputError
from fleetfit.execution.versions import (
    NamedInput,
    check_inputs,
    check_versions,
    digests_of,
    named_in,
    policies_in,
    versions,
)
from fleetfit.scenario.objects import PackedPolicies, pack_policies
from fleetfit.scenario.settings import Scenario, Workload
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import no_progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.simulation.user_policies import UserPolicy
from fleetfit.workload import Trace

_ALIGNMENT_BYTES = 64
# A worker of someone else's executor is never told that a command is over, so it keeps only the latest traces.
_MAX_RECENT_TRACES = 4

# These traces stay in this process until whoever put them here takes them away.
PINNED_TRACES: dict[str, Trace] = {}
_recent_traces: dict[str, Trace] = {}
_traces_lock = threading.Lock()
_TASK_TRACES: contextvars.ContextVar[dict[str, Trace]] = contextvars.ContextVar("traces")


@dataclass(frozen=True, kw_only=True)
class PackedTask:
    # The function and its argument stay pickled until the worker has checked that it runs the same code.
    call: bytes
    versions: dict[str, str]
    inputs: dict[NamedInput, str]
    # Both are by the trace's key. Traces are enclosed only for a worker that asked for them.
    trace_files: dict[str, str | None]
    enclosed_traces: dict[str, bytes] = field(default_factory=dict)
    policies: PackedPolicies


@dataclass(frozen=True, kw_only=True)
class Reply:
    answer: Any = None
    error: BaseException | None = None
    # The error says that this worker has other code or other files.
    is_refusal: bool = False
    # This is the name of the worker, if it could not start without the traces.
    lacks_traces: str | None = None


class Packer:
    def __init__(self, share: Callable[[str, Trace], str | None]) -> None:
        """`share` is called once for each trace, with its key, and may return the path of a file that holds it."""
        self.traces: dict[str, Trace] = {}
        self._share = share
        self._keys: dict[int, str] = {}
        self._files: dict[str, str | None] = {}
        self._digests: dict[NamedInput, dict[NamedInput, str]] = {}

    def pack(self, work: Callable[[Any], Any], task: Any) -> PackedTask:
        call = io.BytesIO()
        pickler = _TaskPickler(call, self._key_of)
        pickler.dump((work, task))
        for name in pickler.named - self._digests.keys():
            self._digests[name] = digests_of([name])
        return PackedTask(
            call=call.getvalue(),
            versions=versions(),
            inputs={key: digest for name in sorted(pickler.named) for key, digest in self._digests[name].items()},
            trace_files={key: self._files[key] for key in pickler.keys},
            policies=pack_policies(pickler.policies),
        )

    def _key_of(self, trace: Trace) -> str:
        if id(trace) not in self._keys:
            key = uuid.uuid4().hex
            self._files[key] = self._share(key, trace)
            self._keys[id(trace)], self.traces[key] = key, trace
        return self._keys[id(trace)]


class _TaskPickler(pickle.Pickler):
    """Leaves out traces and whatever has been derived from them, and notes the files that scenarios name."""

    def __init__(self, file: io.BytesIO, key_of: Callable[[Trace], str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.keys: set[str] = set()
        self.named: set[NamedInput] = set()
        self.policies: set[str] = set()
        self._key_of = key_of

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Trace):
            self.keys.add(key := self._key_of(value))
            return _task_trace, (key,)
        if isinstance(value, Traffic):
            return _prepared_traffic, (type(value), value.workload, value.recorded)
        if isinstance(value, Simulator):
            return Simulator, tuple(
                no_progress if each.name == "progress" else getattr(value, each.name) for each in fields(value)
            )
        if isinstance(value, Scenario):
            self.named.update(named_in(value))
            self.policies.update(policies_in(value))
        if isinstance(value, UserPolicy):
            self.policies.add(value.path)
        return NotImplemented


def _task_trace(key: str) -> Trace:
    return _TASK_TRACES.get()[key]


def _prepared_traffic(kind: type[Traffic], workload: Workload, recorded: Trace | None) -> Traffic:
    return kind(workload, recorded, is_prepared=True)


def perform(task: PackedTask) -> Reply:
    """Run a task on a worker. The context is empty, so that a fork or a thread does not inherit the command's pool."""
    return contextvars.Context().run(_perform, task)


def _perform(task: PackedTask) -> Reply:
    worker = f"the worker on {socket.gethostname()}"
    try:
        check_versions(task.versions, versions(), worker)
        check_inputs(task.inputs, worker)
    except InputError as error:
        return Reply(error=error, is_refusal=True)
    traces = {}
    for key, path in task.trace_files.items():
        if (trace := _find_trace(key, path, task.enclosed_traces.get(key))) is None:
            return Reply(lacks_traces=f"{socket.gethostname()}:{os.getpid()}")
        traces[key] = trace
    _TASK_TRACES.set(traces)
    task.policies.unpack()
    try:
        work, argument = pickle.loads(task.call)
        return Reply(answer=work(argument))
    except InputError as error:
        return Reply(error=error)


def _find_trace(key: str, path: str | None, enclosed: bytes | None) -> Trace | None:
    with _traces_lock:
        if key in PINNED_TRACES:
            return PINNED_TRACES[key]
        trace = _recent_traces.pop(key, None)
        if trace is None and enclosed is not None:
            trace = pickle.loads(enclosed)
        if trace is None and path is not None:
            trace = _map_trace_file(Path(path))
        if trace is not None:
            _recent_traces[key] = trace
            if len(_recent_traces) > _MAX_RECENT_TRACES:
                del _recent_traces[next(iter(_recent_traces))]
        return trace


def write_trace_file(trace: Trace, path: Path) -> None:
    """Lay the columns in a file as they lie in memory, so that every process that maps it shares one copy."""
    columns: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(trace, 5, buffer_callback=columns.append)
    with path.open("xb") as file:
        pickle.dump((outline, [column.raw().nbytes for column in columns]), file)
        for column in columns:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.write(column.raw())


def _map_trace_file(path: Path) -> Trace | None:
    try:
        with path.open("rb") as file:
            outline, sizes = pickle.load(file)
            start, memory = file.tell(), memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError:
        return None
    columns = []
    for size in sizes:
        start += -start % _ALIGNMENT_BYTES
        columns.append(memory[start : start + size])
        start += size
    trace: Trace = pickle.loads(outline, buffers=columns)
    return trace
