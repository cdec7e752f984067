"""What every kind of worker has in common: tasks go out as orders, and come back as replies."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from fleetfit.execution.orders import Order, Packer, Reply, perform
from fleetfit.execution.shared_traces import write_trace_file
from fleetfit.workload import Trace


class Sent(NamedTuple):
    position: int
    order: Order


class Workers(ABC):
    # Whether the process that deals the tasks should take some itself.
    wants_help = False

    def __init__(self) -> None:
        self._packer = Packer(self._share)
        self._sent: dict[Future[Reply], Sent] = {}
        self._folder: str | None = None

    @property
    @abstractmethod
    def description(self) -> str:
        """Such as "on 4 cores"."""

    @abstractmethod
    def has_room(self) -> bool: ...

    @abstractmethod
    def _submit(self, order: Order) -> Future[Reply]: ...

    @abstractmethod
    def _settle(self, future: Future[Reply], sent: Sent) -> Iterator[tuple[int, Reply | None]]: ...

    def expect(self, tasks: int, in_sight_s: float, task_s: float) -> None:  # noqa: B027
        """So many tasks are waiting, and will take at least this long."""

    def send(self, position: int, work: Callable[[Any], Any], task: Any) -> None:
        order = self._packer.order(work, task)
        self._sent[self._submit(order)] = Sent(position, order)

    def replies(self, timeout_s: float) -> Iterator[tuple[int, Reply | None]]:
        """By position. None is a task that was lost, and must be dealt again."""
        # With nothing sent there is only a future that never ends to wait for.
        for future in wait(self._sent or [Future()], timeout_s, FIRST_COMPLETED).done:
            yield from self._settle(future, self._sent.pop(future))

    def abandon(self) -> None:
        for future in self._sent:
            future.cancel()
        self._sent.clear()

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _share(self, key: str, trace: Trace) -> str | None:
        """The file that workers on this machine map into memory."""
        try:
            self._folder = self._folder or self._new_folder()
            write_trace_file(trace, Path(self._folder, key))
        except OSError:
            return None
        return str(Path(self._folder, key))

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(prefix="fleetfit-")


def submitted(executor: Executor, order: Order) -> Future[Reply]:
    """An executor that is broken or shut down fails the task, as it does those that it had already."""
    try:
        return executor.submit(perform, order)
    except RuntimeError as error:
        failed: Future[Reply] = Future()
        failed.set_exception(error)
        return failed
