"""`run_each`: a `map` that starts in this process, and turns to workers once the work is worth their start-up.

A command says once where its tasks may run, with `spreading`. The code beneath it only calls `run_each`.
"""

import heapq
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fleetfit.errors import InputError
from fleetfit.simulation.target import Progress, no_progress

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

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
    calls, session = [partial(work, task) for task in tasks], _SESSION.get()
    # A task's own tasks run where it does. A lone task runs here, which leaves the workers free for its tasks.
    if session is None or session.batch is not None or (len(calls) < 2 and session.runs_tasks_here):
        session = _Session(no_progress, jobs=1)
    session.batch = _Batch(session, calls, noun, finished)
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
        session = _Session(progress, jobs=1, workers=_given_workers(executor, cluster, progress))
    token = _SESSION.set(session)
    try:
        yield session
    finally:
        _SESSION.reset(token)
        session.stop_workers()


def _given_workers(executor: Any, address: str | None, progress: Progress) -> "Workers":
    dask = sys.modules.get("distributed")
    if address is None and not (dask and isinstance(getattr(executor, "_client", executor), dask.Client)):
        from fleetfit.execution.workers import Workers

        if not callable(getattr(executor, "submit", None)):
            raise InputError(f"executor is {executor!r}. Give a concurrent.futures Executor, or a Dask Client.")
        return Workers(executor)
    try:
        from fleetfit.execution.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("--cluster needs Dask. Install it with: pip install 'fleetfit[dask]'") from None
    return Cluster(executor, progress) if address is None else Cluster.at(address, progress)


@dataclass(eq=False, repr=False)
class _Session:
    """The workers of one command, which outlive a batch so that they start once. It is also the tasks' `Progress`."""

    progress: Progress
    # At 1, no pool is started.
    jobs: int | None
    workers: "Workers | None" = None
    batch: "_Batch | None" = None
    broken_pools: int = 0

    def __call__(self, line: str) -> None:
        self.progress(line if self.batch is None else self.batch.poll(line))

    def __reduce__(self) -> tuple[Any, ...]:
        """A task that travels to a worker reports to nobody."""
        return _Session, (no_progress, 1)

    @property
    def runs_tasks_here(self) -> bool:
        return self.workers is None or self.workers.wants_help

    def start_pool(self, tasks: int) -> None:
        """Start a pool for this many tasks, unless the one that is running could not be made much larger."""
        if self.jobs == 1:
            return
        from fleetfit.execution.workers import LocalPool

        if not isinstance(self.workers, LocalPool) or self.workers.is_too_small_for(tasks):
            self.stop_workers()
            self.workers = LocalPool.start(self.jobs, tasks)
            if self.workers is None:
                self.jobs = 1

    def stop_workers(self) -> None:
        workers, self.workers = self.workers, None
        if workers is not None:
            self.broken_pools += workers.is_broken
            if self.broken_pools == _MAX_BROKEN_POOLS:
                self.jobs = 1
            workers.close()


_SESSION: ContextVar[_Session | None] = ContextVar("session", default=None)


class _Batch:
    """One call of `run_each`. Tasks are known by their positions, and the earliest one waiting always goes next."""

    def __init__(
        self, session: _Session, calls: Sequence[Callable[[], Any]], noun: str, finished: Callable[[int, Any], None]
    ) -> None:
        self._session, self._calls, self._noun, self._finished = session, calls, noun, finished
        self._waiting = list(range(len(calls)))
        self._sent: dict[Future[Any], int] = {}
        self._sendings: Counter[int] = Counter()
        self._answers: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._started_here = 0
        self._start_s = time.thread_time()

    def run(self) -> list[Any]:
        try:
            while self._waiting or self._sent:
                if self._waiting and self._session.runs_tasks_here:
                    self._run_here(heapq.heappop(self._waiting))
                else:
                    self._exchange(_POLL_S)
                    self._session.progress(self._status())
        finally:
            self._drop_from(0)
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._answers[position] for position in range(len(self._calls))]

    def poll(self, line: str) -> str:
        """Feed the workers whenever a task of this process reports progress, and return the line to show."""
        self._exchange(0)
        return f"{self._status()}; {line}" if self._sent else line

    def _status(self) -> str:
        where = f", {self._session.workers.description}" if self._session.workers else ""
        return f"{len(self._answers):,} of {len(self._calls):,} {self._noun} done{where}"

    def _run_here(self, position: int) -> None:
        self._started_here += 1
        self._exchange(0)
        try:
            answer = self._calls[position]()
        except InputError as error:
            self._record(position, None, error)
        else:
            self._record(position, answer, None)

    def _exchange(self, timeout_s: float) -> None:
        """Send as many tasks as the workers have room for, and take in the replies that come within the time."""
        if self._waiting and not self._sent and self._work_in_sight_s() >= WORTH_A_POOL_S:
            self._session.start_pool(len(self._waiting))
        if (workers := self._session.workers) is None:
            return
        while self._waiting and workers.has_room(len(self._sent), len(self._waiting)):
            self._sendings[position := heapq.heappop(self._waiting)] += 1
            self._sent[workers.send(self._calls[position])] = position
        for future in workers.wait(self._sent, timeout_s):
            # An earlier task's error may just have dropped it.
            if future in self._sent:
                position = self._sent.pop(future)
                if reply := workers.read(future, self._sendings[position]):
                    self._record(position, *reply)
                else:
                    heapq.heappush(self._waiting, position)
        if workers.is_broken:
            self._session.stop_workers()
            self._waiting, self._sent = sorted([*self._waiting, *self._sent.values()]), {}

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
        else:
            # Earlier tasks still run, because one process would have reported the first of their errors.
            self._errors[position] = error
            self._drop_from(position)

    def _drop_from(self, first: int) -> None:
        """Forget the tasks from this position on, and withdraw those that have not begun."""
        if self._session.workers is not None:
            self._session.workers.withdraw([future for future, position in self._sent.items() if position >= first])
        self._waiting = sorted(position for position in self._waiting if position < first)
        self._sent = {future: position for future, position in self._sent.items() if position < first}
