"""The workers behind a `concurrent.futures.Executor`, the caller's or our own, and how a task reaches them.

A trace is too large to travel with every task, so a task names it by a key. The worker finds it in its own memory,
maps a file that holds it, or asks for it.
"""

import contextvars
import io
import mmap
import os
import pickle
import shutil
import signal
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from multiprocessing import resource_tracker as standard_tracker
from pathlib import Path
from typing import Any

import loky
import psutil
from loky.backend import resource_tracker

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
from fleetfit.policy import UserPolicy
from fleetfit.scenario.objects import PackedPolicies, pack_policies
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import no_progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace

# A task's answer, or else its error.
Reply = tuple[Any, BaseException | None]

# An `Executor` need not say how many workers it has.
_ASSUMED_WORKERS = 64
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
_ALIGNMENT_BYTES = 64
# A worker of someone else's executor is never told that a command is over, so it keeps only the latest traces.
_MAX_RECENT_TRACES = 4

# These traces stay in this process until whoever put them here takes them away.
PINNED_TRACES: dict[str, Trace] = {}
_recent_traces: dict[str, Trace] = {}
_traces_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class PackedTask:
    # The call stays pickled until the worker has checked that it runs the same code on the same files.
    call: bytes
    versions: dict[str, str]
    inputs: dict[NamedInput, str]
    policies: PackedPolicies


class MissingTraceError(Exception):
    """A worker asks for a trace. The arguments are its name, and the number of the task that named the trace."""


class Workers:
    """Those of the caller's executor, which is left running.

    Threads see a trace itself, and local processes map its file. Any other worker asks for it, and keeps it.
    """

    # Whether the process that sends the tasks should run some itself.
    wants_help = False

    def __init__(self, executor: Executor) -> None:
        # Once this is set, the tasks that were sent will get no reply.
        self.is_broken = False
        self._executor = executor
        self._size: int = getattr(executor, "_max_workers", _ASSUMED_WORKERS)
        self._cleanup = ExitStack()
        self._digests_of = cache(digests_of)
        # Each trace by its id, with its key and any file that holds it.
        self._traces: dict[int, tuple[Trace, str, str | None]] = {}
        # Tasks are numbered as they are sent. For each worker that asked, this is the last that carried its traces.
        self._number = 0
        self._carriers: dict[str, int] = {}
        self._asking: set[str] = set()

    @property
    def description(self) -> str:
        return "on the executor"

    def has_room(self, sent: int, waiting: int) -> bool:
        return sent < self._size

    def send(self, call: Callable[[], Any]) -> Future[Reply]:
        self._number += 1
        if carries := bool(self._asking):
            self._carriers[self._asking.pop()] = self._number
        pickler = _TaskPickler(file := io.BytesIO(), partial(self._trace_arguments, carries=carries))
        pickler.dump(call)
        inputs = {key: digest for name in sorted(pickler.named) for key, digest in self._digests_of((name,)).items()}
        task = PackedTask(
            call=file.getvalue(), versions=versions(), inputs=inputs, policies=pack_policies(pickler.policies)
        )
        try:
            return self._executor.submit(_perform, task)
        except RuntimeError as error:
            # An executor that is broken or shut down fails this task, as it does those that it had already.
            future: Future[Reply] = Future()
            future.set_exception(error)
            return future

    def wait(self, sent: Collection[Future[Reply]], timeout_s: float) -> set[Future[Reply]]:
        # With nothing sent, a future that never ends makes this wait all the same.
        return wait(sent or [Future()], timeout_s, FIRST_COMPLETED).done

    def read(self, future: Future[Reply], sendings: int) -> Reply | None:
        """Return the reply to a task that has been sent this many times, or None if it must be sent again."""
        if future.cancelled() or isinstance(error := future.exception(), BrokenExecutor):
            self.is_broken = True
        elif isinstance(error, MissingTraceError):
            worker, number = error.args
            # For a task sent before the worker's last carrier, the traces are already on their way.
            if number > self._carriers.get(worker, 0):
                self._asking.add(worker)
        elif isinstance(error, ImportError) and "fleetfit" in str(error):
            return None, InputError(
                "a worker of the executor lacks this version of fleetfit. Install the same on both."
            )
        else:
            return future.result() if error is None else (None, error)
        return None

    def withdraw(self, futures: Iterable[Future[Reply]]) -> None:
        for future in futures:
            future.cancel()

    def close(self) -> None:
        self._cleanup.close()

    def _trace_arguments(self, trace: Trace, *, carries: bool) -> tuple[Any, ...]:
        """Return the arguments with which `_find_trace` finds it on a worker."""
        if id(trace) not in self._traces:
            self._traces[id(trace)] = trace, (key := uuid.uuid4().hex), self._share(key, trace)
        _, key, path = self._traces[id(trace)]
        return key, path, pickle.dumps(trace, 5) if carries else None, self._number

    def _share(self, key: str, trace: Trace) -> str | None:
        """Return the file that workers on this machine can map, or None if it could not be written."""
        PINNED_TRACES[key] = trace
        self._cleanup.callback(PINNED_TRACES.pop, key)
        with suppress(OSError):
            _write_trace_file(trace, path := Path(self._folder, key))
            return str(path)
        return None

    @cached_property
    def _folder(self) -> str:
        folder = tempfile.mkdtemp(prefix="fleetfit-")
        self._delete_at_the_end(folder)
        return folder

    def _delete_at_the_end(self, folder: str) -> None:
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)


class LocalPool(Workers):
    """Processes on this machine. loky starts each afresh, without forking this one or importing its `__main__`."""

    wants_help = True

    def __init__(self, size: int, max_size: int) -> None:
        self._pool = loky.ProcessPoolExecutor(size, initializer=_prepare, initargs=(os.getpid(),), env=_ONE_THREAD)
        super().__init__(self._pool)
        self._max_size = max_size
        with ExitStack() as blocked:
            if os.name == "posix":
                # Starting the tracker unblocks signals, so it must come first.
                standard_tracker.ensure_running()
                # A process started now never hears Ctrl-C, so it prints no traceback. This one stops it instead.
                before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                blocked.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            self._started: Future[object] = self._pool.submit(versions)

    @classmethod
    def start(cls, jobs: int | None, tasks: int) -> "LocalPool | None":
        """Return None where there is no core or memory to spare, or no process can be started."""
        # This process is at work on such a task, so its size is a fair guess at a worker's. It may yet double.
        affordable = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
        max_size = min((jobs or loky.cpu_count()) - 1, affordable)
        try:
            return cls(min(max_size, tasks), max_size) if max_size else None
        except (OSError, AssertionError, RuntimeError):
            # Some sandboxes have no semaphores, and a daemonic process may have no children.
            return None

    @property
    def description(self) -> str:
        return f"on {self._size + 1} cores"

    def has_room(self, sent: int, waiting: int) -> bool:
        # No task waits for the workers to start, as this process may well get to it sooner. A few more than they can
        # run keep them busy between polls, but near the end those would leave this process idle.
        return self._started.done() and sent < self._size + min(2 * self._size, waiting // 2)

    def is_too_small_for(self, tasks: int) -> bool:
        return min(tasks, self._max_size) >= 1.5 * self._size

    def read(self, future: Future[Reply], sendings: int) -> Reply | None:
        """Whatever goes wrong with a worker, this process can still run the task, and meet any real error itself."""
        self.is_broken |= future.exception() is not None
        return None if future.exception() else future.result()

    def withdraw(self, futures: Iterable[Future[Reply]]) -> None:
        """loky fails at shutdown over a cancelled future, so the tasks are left to run until then."""

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        super().close()

    def _delete_at_the_end(self, folder: str) -> None:
        # The tracker deletes the folder even if this process is killed.
        resource_tracker.register(folder, "folder")
        self._cleanup.callback(resource_tracker.unregister, folder, "folder")
        super()._delete_at_the_end(folder)


class _TaskPickler(pickle.Pickler):
    """Leaves out traces and whatever has been derived from them, and notes the files that scenarios name."""

    def __init__(self, file: io.BytesIO, trace_arguments: Callable[[Trace], tuple[Any, ...]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.named: set[NamedInput] = set()
        self.policies: set[str] = set()
        self._trace_arguments = trace_arguments

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Trace):
            return _find_trace, self._trace_arguments(value)
        if isinstance(value, Traffic):
            return partial(type(value), is_prepared=True), (value.workload, value.recorded)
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


# What a worker runs


def _perform(task: PackedTask) -> Reply:
    """An error of the call is a reply. One that is raised is the worker's: it has other code, or lacks something."""
    worker = f"the worker on {socket.gethostname()}"
    check_versions(task.versions, versions(), worker)
    check_inputs(task.inputs, worker)
    # The context is empty, so that a fork or a thread does not inherit the command's pool.
    context = contextvars.Context()
    context.run(task.policies.unpack)
    try:
        call = context.run(pickle.loads, task.call)
        return context.run(call), None
    except InputError as error:
        return None, error


def _find_trace(key: str, path: str | None, carried: bytes | None, number: int) -> Trace:
    with _traces_lock:
        if key in PINNED_TRACES:
            return PINNED_TRACES[key]
        trace = _recent_traces.pop(key, None)
        if trace is None and carried is not None:
            trace = pickle.loads(carried)
        if trace is None and path is not None:
            trace = _map_trace_file(Path(path))
        if trace is None:
            raise MissingTraceError(f"{socket.gethostname()}:{os.getpid()}", number)
        _recent_traces[key] = trace
        if len(_recent_traces) > _MAX_RECENT_TRACES:
            del _recent_traces[next(iter(_recent_traces))]
        return trace


def _write_trace_file(trace: Trace, path: Path) -> None:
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


def _prepare(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent_pid,), daemon=True).start()


def _exit_with(parent_pid: int) -> None:
    """End this worker when the command's process has ended, even if that was killed."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
