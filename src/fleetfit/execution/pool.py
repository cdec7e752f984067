"""Worker processes on this machine, started as the work turns out to need them.

loky starts each afresh, without forking this process or importing its `__main__`.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import resource_tracker as standard_tracker

import loky
import psutil
from loky.backend import resource_tracker

from fleetfit.execution.orders import Order, Reply
from fleetfit.execution.versions import versions
from fleetfit.execution.workers import Sent, Workers, submitted
from fleetfit.workload import Trace

_WORK_FOR_A_WORKER_S = 1.5
# Short tasks queue at a worker, so that it has work while this process is busy with a task of its own.
_QUEUED_S, _MOST_QUEUED = 0.4, 16
# After so many, a worker that dies is not replaced: the likeliest cause is a lack of memory.
_MOST_REPLACEMENTS = 2
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


@dataclass(eq=False)
class _Worker:
    """Has an executor to itself, as one death breaks a whole executor."""

    executor: loky.ProcessPoolExecutor
    started: Future[None]
    tasks: set[Future[Reply]] = field(default_factory=set)


class Pool(Workers):
    wants_help = True

    def __init__(self, jobs: int | None) -> None:
        super().__init__()
        # This process is at work on such a task, so its size is a fair guess of a worker's. It may yet double.
        affordable = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
        self._most = min((jobs or loky.cpu_count()) - 1, affordable)
        self._workers: list[_Worker] = []
        self._deaths = 0
        self._queued = 1

    @property
    def description(self) -> str:
        return f"on {len(self._workers) + 1} cores" if self._workers else "on one core"

    def expect(self, tasks: int, in_sight_s: float, task_s: float) -> None:
        for worker in list(self._workers):
            if worker.started.done() and worker.started.exception():
                self._bury(worker)
        # Near the end, a queue at one worker would leave the others idle.
        fair_share = tasks // (len(self._workers) + 1)
        self._queued = 1 + min(_MOST_QUEUED, fair_share, int(_QUEUED_S / max(task_s, 1e-3)))
        while len(self._workers) < min(self._most, tasks, int(in_sight_s / _WORK_FOR_A_WORKER_S)):
            try:
                self._start_worker()
            except (OSError, AssertionError, RuntimeError):
                # Some sandboxes have no semaphores, and a daemonic process may have no children.
                self._most = len(self._workers)

    def has_room(self) -> bool:
        return any(len(worker.tasks) < self._queued for worker in self._ready())

    def close(self) -> None:
        for worker in self._workers:
            worker.executor.shutdown(kill_workers=True)
        super().close()
        if self._folder is not None:
            resource_tracker.unregister(self._folder, "folder")

    def abandon(self) -> None:
        """loky fails at shutdown over a cancelled future, so these are left to run until then."""
        self._sent.clear()

    def _ready(self) -> list[_Worker]:
        """No task waits for a worker to start: this process may well get to it sooner."""
        return [worker for worker in self._workers if worker.started.done()] if self._most else []

    def _start_worker(self) -> None:
        executor = loky.ProcessPoolExecutor(1, env=_ONE_THREAD)
        if os.name == "posix":
            # Starting this unblocks signals, so it must come first.
            standard_tracker.ensure_running()
        with _deaf_to_interrupts():
            self._workers.append(_Worker(executor, executor.submit(_prepare, os.getpid())))

    def _share(self, key: str, trace: Trace) -> str | None:
        if (path := super()._share(key, trace)) is None:
            self._most = 0
        return path

    def _submit(self, order: Order) -> Future[Reply]:
        worker = min((each for each in self._workers if each.started.done()), key=lambda worker: len(worker.tasks))
        future = submitted(worker.executor, order)
        worker.tasks.add(future)
        return future

    def _settle(self, future: Future[Reply], sent: Sent) -> Iterator[tuple[int, Reply | None]]:
        """Whatever goes wrong with a worker, this process can still run the task, and meet any real error itself."""
        owner = next((worker for worker in self._workers if future in worker.tasks), None)
        reply = None if future.exception() else future.result()
        if owner is not None:
            owner.tasks.remove(future)
        if reply is None and owner is not None:
            self._bury(owner)
        elif reply is not None and (reply.is_refusal or reply.lacks_traces):
            reply, self._most = None, 0
        yield sent.position, reply

    def _bury(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.executor.shutdown(kill_workers=True)
        self._deaths += 1
        if self._deaths > _MOST_REPLACEMENTS:
            self._most = max(0, self._most - 1)

    def _new_folder(self) -> str:
        """The tracker deletes it even if this process is killed."""
        folder = super()._new_folder()
        resource_tracker.register(folder, "folder")
        return folder


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """A process started within the block never hears Ctrl-C, so it prints no traceback: this one stops it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _prepare(parent_pid: int) -> None:
    """A worker's first task."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent_pid,), daemon=True).start()
    versions()


def _exit_with(parent_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
