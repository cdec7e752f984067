"""The workers behind a `concurrent.futures.Executor`: one that the caller made, or a pool of our own."""

import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import resource_tracker as standard_tracker
from pathlib import Path
from typing import Any

import loky
import psutil
from loky.backend import resource_tracker

from fleetfit.errors import InputError
from fleetfit.execution.tasks import PINNED_TRACES, PackedTask, Packer, Reply, perform, write_trace_file
from fleetfit.execution.versions import versions
from fleetfit.workload import Trace

# Each is a task's position and its reply. None means that the task must be sent again.
Replies = Iterator[tuple[int, Reply | None]]

# An `Executor` need not say how many workers it has.
_ASSUMED_WORKERS = 64
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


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
        self._packer = Packer(self._share)
        self._sent: dict[Future[Reply], tuple[int, PackedTask]] = {}
        self._folder: str | None = None
        # One task carries the traces to a worker that asked. Its other tasks wait for that one to end.
        self._carriers: dict[str, Future[Reply]] = {}
        self._held_back: dict[Future[Reply], list[int]] = {}

    @property
    def description(self) -> str:
        return "on the executor"

    def has_room(self, waiting: int) -> bool:
        return len(self._sent) + sum(map(len, self._held_back.values())) < self._size

    def send(self, position: int, work: Callable[[Any], Any], task: Any) -> None:
        self._submit(position, self._packer.pack(work, task))

    def replies(self, timeout_s: float) -> Replies:
        # With nothing sent, a future that never ends makes this wait all the same.
        for future in wait(self._sent or [Future()], timeout_s, FIRST_COMPLETED).done:
            yield from self._read(future, *self._sent.pop(future))

    def abandon(self) -> None:
        """Withdraw the tasks that have not begun, and forget the others."""
        for future in self._sent:
            future.cancel()
        self._sent.clear()
        self._held_back.clear()

    def close(self) -> None:
        for key in self._packer.traces:
            PINNED_TRACES.pop(key, None)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _submit(self, position: int, task: PackedTask) -> Future[Reply]:
        try:
            future = self._executor.submit(perform, task)
        except RuntimeError as error:
            # An executor that is broken or shut down fails this task, as it does those that it had already.
            future = Future()
            future.set_exception(error)
        self._sent[future] = position, task
        return future

    def _read(self, future: Future[Reply], position: int, task: PackedTask) -> Replies:
        yield from ((held, None) for held in self._held_back.pop(future, ()))
        if future.cancelled() or isinstance(error := future.exception(), BrokenExecutor):
            self.is_broken = True
        elif error is not None:
            if isinstance(error, ImportError) and "fleetfit" in str(error):
                error = InputError("a worker of the executor lacks this version of fleetfit. Install the same on both.")
            yield position, Reply(error=error)
        elif (worker := future.result().lacks_traces) is None:
            yield position, future.result()
        elif self._carriers.get(worker) in self._held_back:
            self._held_back[self._carriers[worker]].append(position)
        else:
            traces = {key: pickle.dumps(self._packer.traces[key], 5) for key in task.trace_files}
            self._carriers[worker] = self._submit(position, replace(task, enclosed_traces=traces))
            self._held_back[self._carriers[worker]] = []

    def _share(self, key: str, trace: Trace) -> str | None:
        """Return the file that workers on this machine can map, or None if it could not be written."""
        PINNED_TRACES[key] = trace
        try:
            self._folder = self._folder or self._make_folder()
            write_trace_file(trace, Path(self._folder, key))
        except OSError:
            return None
        return str(Path(self._folder, key))

    def _make_folder(self) -> str:
        return tempfile.mkdtemp(prefix="fleetfit-")


class LocalPool(Workers):
    """Processes on this machine. loky starts each afresh, without forking this one or importing its `__main__`."""

    wants_help = True

    def __init__(self, size: int, max_size: int) -> None:
        self._pool = loky.ProcessPoolExecutor(size, initializer=_prepare, initargs=(os.getpid(),), env=_ONE_THREAD)
        super().__init__(self._pool)
        self._max_size = max_size
        if os.name == "posix":
            # Starting the tracker unblocks signals, so it must come first.
            standard_tracker.ensure_running()
        with _deaf_to_interrupts():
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

    def is_too_small_for(self, tasks: int) -> bool:
        """A pool is replaced only while it is idle, and by one half again as large."""
        return not self._sent and min(tasks, self._max_size) >= 1.5 * self._size

    def has_room(self, waiting: int) -> bool:
        # No task waits for the workers to start, as this process may well get to it sooner. A few more than they can
        # run keep them busy between polls, but near the end those would leave this process idle.
        return self._started.done() and len(self._sent) < self._size + min(2 * self._size, waiting // 2)

    def abandon(self) -> None:
        """loky fails at shutdown over a cancelled future, so the tasks are left to run until then."""
        self._sent.clear()

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        super().close()
        if self._folder is not None:
            resource_tracker.unregister(self._folder, "folder")

    def _read(self, future: Future[Reply], position: int, task: PackedTask) -> Replies:
        """Whatever goes wrong with a worker, this process can still run the task, and meet any real error itself."""
        reply = None if future.exception() else future.result()
        if reply is None or reply.is_refusal or reply.lacks_traces:
            self.is_broken = True
        else:
            yield position, reply

    def _make_folder(self) -> str:
        # The tracker deletes the folder even if this process is killed.
        folder = super()._make_folder()
        resource_tracker.register(folder, "folder")
        return folder


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """A process started within the block never hears Ctrl-C, so it prints no traceback. This one stops it instead."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
