"""Where a command's tasks run. The command says so once, and the code beneath it calls `run_each`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from fleetfit.errors import InputError
from fleetfit.execution.batch import Batch, Crew
from fleetfit.simulation.target import Progress, no_progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

Task = TypeVar("Task")
Answer = TypeVar("Answer")


class _Runner:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.batch: Batch | None = None

    def __call__(self, line: str) -> None:
        """Simulations report often, so this is also when workers are fed while this process has a task of its own."""
        if self.batch is None:
            self.crew.progress(line)
        else:
            self.batch.report(line)

    def __reduce__(self) -> tuple[Any, ...]:
        return _silent, ()


def _silent() -> Progress:
    return no_progress


_RUNNER: ContextVar[_Runner | None] = ContextVar("runner", default=None)


@contextmanager
def spreading(
    progress: Progress,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
) -> Iterator[Progress]:
    """Within the block `run_each` uses these workers. Tasks must report to the `Progress` that it gives."""
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"jobs is {jobs!r}. Give a number of cores from 1, or None for all of them.")
    if executor is not None and cluster is not None:
        raise InputError("executor and cluster both say where the work runs. Give one of them.")
    crew = Crew(progress, jobs)
    runner = _Runner(crew)
    token = _RUNNER.set(runner)
    try:
        if executor is not None or cluster is not None:
            from fleetfit.execution.given import given_workers

            crew.workers = given_workers(executor, cluster, progress)
        yield runner
    finally:
        _RUNNER.reset(token)
        if crew.workers is not None:
            crew.workers.close()


def run_each(
    work: Callable[[Task], Answer],
    tasks: Iterable[Task],
    noun: str,
    finished: Callable[[int, Answer], None] = lambda _position, _answer: None,
) -> list[Answer]:
    """The answers in order, or the error of the first task that fails, just as in one process.

    `work` is a module's own function, and no task depends on another. `noun` names them in the progress line,
    and `finished` hears of each answer as it comes.
    """
    tasks, runner = list(tasks), _RUNNER.get()
    if runner is None or runner.batch is not None or (len(tasks) < 2 and runner.crew.works_too):
        answers = []
        for position, task in enumerate(tasks):
            answers.append(work(task))
            finished(position, answers[-1])
        return answers
    runner.batch = Batch(runner.crew, work, tasks, noun, finished)
    try:
        return runner.batch.run()
    finally:
        runner.batch = None


def stay_in_this_process() -> None:
    """For a worker, which may be a fork or a thread of the process that runs the command."""
    _RUNNER.set(None)
