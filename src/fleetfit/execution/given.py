"""The workers of an executor that the caller made, and will shut down."""

import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import replace
from typing import Any

from fleetfit.errors import InputError
from fleetfit.execution.orders import Order, Reply
from fleetfit.execution.shared_traces import PINNED
from fleetfit.execution.workers import Sent, Workers, submitted
from fleetfit.simulation.target import Progress
from fleetfit.workload import Trace

# An `Executor` need not say how many workers it has.
_ASSUMED_WORKERS = 64


def given_workers(executor: Any, cluster: str | None, progress: Progress) -> Workers:
    dask = sys.modules.get("distributed")
    client = getattr(executor, "_client", executor)
    if cluster is not None or (dask is not None and isinstance(client, dask.Client)):
        try:
            from fleetfit.execution.cluster import Cluster
        except ModuleNotFoundError:
            raise InputError("--cluster needs Dask. Install it with: pip install 'fleetfit[dask]'") from None
        if cluster is not None:
            return Cluster.at(cluster, progress)
        return Cluster(client, client.get_executor(pure=False) if executor is client else executor, progress)
    if not callable(getattr(executor, "submit", None)):
        raise InputError(f"executor is {executor!r}. Give a concurrent.futures Executor, or a Dask Client.")
    return _Borrowed(executor)


class _Borrowed(Workers):
    """Threads see the trace itself and local processes map its file. Any other worker asks for it, and keeps it."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._most_sent: int = getattr(executor, "_max_workers", _ASSUMED_WORKERS)
        # By the worker that asked for traces: the task that carries them, and those that wait for it to end.
        self._carriers: dict[str, Future[Reply]] = {}
        self._held_back: dict[Future[Reply], list[int]] = {}

    @property
    def description(self) -> str:
        return "here, as the executor broke" if self.wants_help else "on the executor"

    def has_room(self) -> bool:
        return not self.wants_help and len(self._sent) + sum(map(len, self._held_back.values())) < self._most_sent

    def close(self) -> None:
        for key in self._packer.traces:
            PINNED.pop(key, None)
        super().close()

    def _share(self, key: str, trace: Trace) -> str | None:
        PINNED[key] = trace
        return super()._share(key, trace)

    def _submit(self, order: Order) -> Future[Reply]:
        return submitted(self._executor, order)

    def _settle(self, future: Future[Reply], sent: Sent) -> Iterator[tuple[int, Reply | None]]:
        yield from ((position, None) for position in self._held_back.pop(future, ()))
        if future.cancelled() or isinstance(future.exception(), BrokenExecutor):
            self.wants_help = True
            yield sent.position, None
        elif error := future.exception():
            yield sent.position, Reply(error=_explained(error))
        elif worker := future.result().lacks_traces:
            self._send_traces(worker, sent)
        else:
            yield sent.position, future.result()

    def _send_traces(self, worker: str, sent: Sent) -> None:
        if self._carriers.get(worker) in self._held_back:
            self._held_back[self._carriers[worker]].append(sent.position)
            return
        enclosed = {key: pickle.dumps(self._packer.traces[key], 5) for key in sent.order.trace_files}
        carrier = self._carriers[worker] = self._submit(replace(sent.order, enclosed=enclosed))
        self._sent[carrier], self._held_back[carrier] = sent, []


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, ImportError) and "fleetfit" in str(error):
        return InputError("a worker of the executor lacks this version of fleetfit. Install the same on both.")
    return error
