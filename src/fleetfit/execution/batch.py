"""`run_each`: a `map` that starts in this process, and turns to workers once the work is worth their start-up.

A command says once where its tasks may run, with `spreading`. The code beneath it only calls `run_each`.
"""

import heapq
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from fleetfit.errors import InputError
from fleetfit.simulation.target import Progress, no_progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fleetfit.execution.workers import Workers

Task = TypeVar("Task")
Answer = TypeVar("Answer")

# A worker takes about half a second of CPU to start, so a pool waits until this much work is in sight.
WORTH_A_POOL_S = 4.0
# Less than this share of that time says little about how long a task takes.
_LEAST_EVIDENCE_SHARE = 1 / 16
# Until so many tasks have ended, those to come count for half, because the first is often the longest.
_TYPICAL_AFTER_TASKS = 3
# Pools that break are replaced only so often, since the likeliest cause is a lack of memory.
_MAX_BROKEN_POOLS = 3
_POLL_S = 0.2


def run_each(
    work: Callable[[Task], Answer],
    tasks: Iterable[Task],
    noun: str,
    finished: Callable[[int, Answer], None] = lambda _position, _answer: None,
) -> list[Answer]:
    """Return the answers in order, or raise the error of the first task that fails, just as one process would.

    `work` is a module-level function, and no task depends on another. `noun` names the tasks in the progress line,
    and `finished` is called with each answer as it comes.
    """
    tasks, session = list(tasks), _SESSION.get()
    # A task's own tasks run where it does. A lone task runs here, which leaves the workers free for its tasks.
    if session is None or session.batch is not None or (len(tasks) < 2 and session.runs_tasks_here):
        session = _Session(no_progress, jobs=1)
    session.batch = _Batch(session, work, tasks, noun, finished)
    try:
        return session.batch.run()
    finally:
        session.batch = None


@contextmanager
def spreading(
    progress: Progress, jobs: int | None = None, executor: "Executor | None" = None, cluster: str | None = None
) -> Iterator[Progress]:
    """Let `run_each` use these workers within the block. Tasks must report to the `Progress` that this yields."""
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"jobs is {jobs!r}. Give a number of cores from 1, or None for all of them.")
    if executor is not None and cluster is not None:
        raise InputError("executor and cluster both say where the work runs. Give one of them.")
    session = _Session(progress, jobs)
    if executor is not None or cluster is not None:
        session.workers, session.jobs = _given_workers(executor, cluster, progress), 1
    token = _SESSION.set(session)
    try:
        yield session
    finally:
        _SESSION.reset(token)
        session.stop_workers()


def _given_workers(executor: Any, address: str | None, progress: Progress) -> "Workers":
    dask = sys.modules.get("distributed")
    client = getattr(executor, "_client", executor)
    if address is None and not (dask and isinstance(client, dask.Client)):
        from fleetfit.execution.workers import Workers

        if not callable(getattr(executor, "submit", None)):
            raise InputError(f"executor is {executor!r}. Give a concurrent.futures Executor, or a Dask Client.")
        return Workers(executor)
    try:
        from fleetfit.execution.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("--cluster needs Dask. Install it with: pip install 'fleetfit[dask]'") from None
    if address is not None:
        return Cluster.at(address, progress)
    return Cluster(client, client.get_executor(pure=False) if executor is client else executor, progress)


class _Session:
    """The workers of one command, which outlive a batch so that they start once. It is also the tasks' `Progress`."""

    def __init__(self, progress: Progress, jobs: int | None) -> None:
        self.progress, self.jobs = progress, jobs
        self.workers: Workers | None = None
        self.batch: _Batch | None = None
        self._broken_pools = 0

    def __call__(self, line: str) -> None:
        self.progress(line if self.batch is None else self.batch.poll(line))

    def __reduce__(self) -> tuple[Any, ...]:
        """A task that travels to a worker reports to nobody."""
        return _silence, ()

    @property
    def runs_tasks_here(self) -> bool:
        return self.workers is None or self.workers.wants_help

    def start_pool(self, tasks: int) -> None:
        """Start a pool for this many tasks, unless the one that is running could not be made larger."""
        if self.jobs == 1:
            return
        from fleetfit.execution.workers import LocalPool

        if self.workers is None or (isinstance(self.workers, LocalPool) and self.workers.is_too_small_for(tasks)):
            self.stop_workers()
            self.workers = LocalPool.start(self.jobs, tasks)
            if self.workers is None:
                self.jobs = 1

    def drop_broken_workers(self) -> None:
        if self.workers is not None and self.workers.is_broken:
            self.stop_workers()
            self._broken_pools += 1
            if self._broken_pools == _MAX_BROKEN_POOLS:
                self.jobs = 1

    def stop_workers(self) -> None:
        workers, self.workers = self.workers, None
        if workers is not None:
            workers.close()


def _silence() -> Progress:
    return no_progress


_SESSION: ContextVar[_Session | None] = ContextVar("session", default=None)


class _Batch:
    """One call of `run_each`. Tasks are known by their positions, and the earliest one waiting always goes next."""

    def __init__(
        self,
        session: _Session,
        work: Callable[[Any], Any],
        tasks: Sequence[Any],
        noun: str,
        finished: Callable[[int, Any], None],
    ) -> None:
        self._session, self._work, self._tasks, self._noun, self._finished = session, work, tasks, noun, finished
        self._waiting = list(range(len(tasks)))
        self._sent: set[int] = set()
        self._answers: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._started_here = 0
        self._start_s = time.thread_time()

    def run(self) -> list[Any]:
        session = self._session
        try:
            while self._waiting or self._sent:
                if self._waiting and session.runs_tasks_here:
                    self._run_here(heapq.heappop(self._waiting))
                else:
                    self._exchange(_POLL_S)
                    session.progress(self._status())
        finally:
            if session.workers is not None:
                session.workers.abandon()
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._answers[position] for position in range(len(self._tasks))]

    def poll(self, line: str) -> str:
        """Feed the workers whenever a task of this process reports progress, and return the line to show."""
        self._exchange(0)
        return f"{self._status()}; {line}" if self._sent else line

    def _status(self) -> str:
        where = f", {self._session.workers.description}" if self._session.workers else ""
        return f"{len(self._answers):,} of {len(self._tasks):,} {self._noun} done{where}"

    def _run_here(self, position: int) -> None:
        self._started_here += 1
        self._exchange(0)
        try:
            answer = self._work(self._tasks[position])
        except InputError as error:
            self._record(position, None, error)
        else:
            self._record(position, answer, None)

    def _exchange(self, timeout_s: float) -> None:
        """Send as many tasks as the workers have room for, and take in the replies that come within the time."""
        if self._waiting and self._work_in_sight_s() >= WORTH_A_POOL_S:
            self._session.start_pool(len(self._waiting))
        if (workers := self._session.workers) is None:
            return
        while self._waiting and workers.has_room(len(self._waiting)):
            self._sent.add(position := heapq.heappop(self._waiting))
            workers.send(position, self._work, self._tasks[position])
        for position, reply in workers.replies(timeout_s):
            if position not in self._sent:
                continue
            self._sent.remove(position)
            if reply is None:
                heapq.heappush(self._waiting, position)
            else:
                self._record(position, reply.answer, reply.error)
        self._session.drop_broken_workers()
        if self._session.workers is None:
            self._waiting, self._sent = sorted([*self._waiting, *self._sent]), set()

    def _work_in_sight_s(self) -> float:
        """Estimate the waiting tasks' CPU time. Wall time would make short work look long on a busy machine."""
        spent_s = time.thread_time() - self._start_s
        if spent_s < _LEAST_EVIDENCE_SHARE * WORTH_A_POOL_S:
            return 0
        in_sight_s = spent_s / max(1, self._started_here) * len(self._waiting)
        return in_sight_s if len(self._answers) >= _TYPICAL_AFTER_TASKS else in_sight_s / 2

    def _record(self, position: int, answer: Any, error: BaseException | None) -> None:
        if error is None:
            self._answers[position] = answer
            self._finished(position, answer)
            return
        # Earlier tasks still run, because one process would have reported the first of their errors.
        self._errors[position] = error
        self._waiting = sorted(other for other in self._waiting if other < position)
        self._sent = {other for other in self._sent if other < position}
