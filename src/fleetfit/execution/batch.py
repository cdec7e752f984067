"""Deals one list of tasks to the workers, and to this process."""

import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fleetfit.errors import InputError
from fleetfit.simulation.target import Progress

if TYPE_CHECKING:
    from fleetfit.execution.workers import Workers

# A worker takes about half a second of CPU to start, so a pool waits until this much work is in sight.
WORTH_A_POOL_S = 4.0
# Less than this says little of what a task takes.
_LEAST_EVIDENCE_S = 0.25
# Before so many have ended, the tasks to come count for half: the first is often the longest.
_TYPICAL_AFTER_TASKS = 3
_WAIT_S = 0.2


@dataclass
class Crew:
    """Outlives a batch, so that workers start once for a command."""

    progress: Progress
    jobs: int | None
    workers: "Workers | None" = None

    @property
    def works_too(self) -> bool:
        """Whether this process takes tasks itself."""
        return self.workers is None or self.workers.wants_help


class Batch:
    def __init__(
        self,
        crew: Crew,
        work: Callable[[Any], Any],
        tasks: Sequence[Any],
        noun: str,
        finished: Callable[[int, Any], None],
    ) -> None:
        self._crew, self._work, self._tasks, self._noun, self._finished = crew, work, tasks, noun, finished
        self._waiting = list(range(len(tasks)))
        self._away: set[int] = set()
        self._answers: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._begun_here = 0
        self._start_s = time.thread_time()

    def run(self) -> list[Any]:
        try:
            while self._waiting or self._away:
                if self._waiting and self._crew.works_too:
                    self._run_here(heapq.heappop(self._waiting))
                    self._collect(0)
                else:
                    self._deal()
                    self._collect(_WAIT_S)
                    self._crew.progress(self._status())
        finally:
            if self._crew.workers is not None:
                self._crew.workers.abandon()
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._answers[position] for position in range(len(self._tasks))]

    def report(self, line: str) -> None:
        """Called from inside a task, which must not be handed another's error."""
        self._collect(0)
        self._deal()
        self._crew.progress(f"{self._status()}; {line}" if self._away else line)

    def _status(self) -> str:
        where = f", {self._crew.workers.description}" if self._crew.workers else ""
        return f"{len(self._answers):,} of {len(self._tasks):,} {self._noun} done{where}"

    def _run_here(self, position: int) -> None:
        self._begun_here += 1
        self._deal()
        try:
            answer = self._work(self._tasks[position])
        except InputError as error:
            self._fail(position, error)
        else:
            self._keep(position, answer)

    def _deal(self) -> None:
        crew = self._crew
        # In CPU time, so that a busy machine does not make short work look long. The last task is not over yet.
        spent_s = time.thread_time() - self._start_s
        task_s = spent_s / max(1, self._begun_here)
        in_sight_s = task_s * len(self._waiting) if spent_s >= _LEAST_EVIDENCE_S else 0
        if len(self._answers) < _TYPICAL_AFTER_TASKS:
            in_sight_s /= 2
        if crew.workers is None and crew.jobs != 1 and in_sight_s > WORTH_A_POOL_S:
            from fleetfit.execution.pool import Pool

            crew.workers = Pool(crew.jobs)
        if crew.workers is not None:
            crew.workers.expect(len(self._waiting), in_sight_s, task_s)
            while self._waiting and crew.workers.has_room():
                self._away.add(position := heapq.heappop(self._waiting))
                crew.workers.send(position, self._work, self._tasks[position])

    def _collect(self, timeout_s: float) -> None:
        for position, reply in self._crew.workers.replies(timeout_s) if self._crew.workers else ():
            if position not in self._away:
                continue
            self._away.remove(position)
            if reply is None:
                heapq.heappush(self._waiting, position)
            elif reply.error is None:
                self._keep(position, reply.answer)
            else:
                self._fail(position, reply.error)

    def _keep(self, position: int, answer: Any) -> None:
        self._answers[position] = answer
        self._finished(position, answer)

    def _fail(self, position: int, error: BaseException) -> None:
        """Earlier tasks still run, as one process would have reported the first of their errors."""
        self._errors[position] = error
        self._waiting = sorted(other for other in self._waiting if other < position)
        self._away = {other for other in self._away if other < position}
