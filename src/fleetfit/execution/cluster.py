"""The workers of a Dask cluster."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin

from fleetfit.errors import InputError
from fleetfit.execution.versions import check_versions, versions
from fleetfit.execution.workers import PINNED_TRACES, MissingTraceError, Reply, Workers
from fleetfit.simulation.target import Progress
from fleetfit.units import format_count
from fleetfit.workload import Trace

_CONNECT_TIMEOUT_S = 10
_RECOUNT_S = 2.0
_TASKS_PER_THREAD = 2
# Dask gives up on a task that several workers died holding, though it may only have been in their queues.
_MAX_SENDINGS = 2


class Cluster(Workers):
    def __init__(self, executor: Any, progress: Progress) -> None:
        """`executor` is a Dask `Client`, or one's executor."""
        self._client = client = getattr(executor, "_client", executor)
        super().__init__(client.get_executor(pure=False) if executor is client else executor)
        self._address = client.scheduler.address
        self._threads: dict[str, int] = {}
        self._recount_s = 0.0
        progress(f"checking the cluster at {self._address}")
        with self._connected():
            check_versions(versions(), client.run_on_scheduler(_version_probe()), f"the scheduler at {self._address}")
        self._count_workers()

    @classmethod
    def at(cls, address: str, progress: Progress) -> "Cluster":
        progress(f"connecting to {address}")
        with ExitStack() as own:
            # Dask logs a traceback for each error that it then raises.
            for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado.application")):
                own.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
            client = _connect(address)
            own.callback(client.close)
            cluster = cls(client, progress)
            cluster._cleanup = own.pop_all()
        return cluster

    @property
    def description(self) -> str:
        if not self._threads:
            return f"waiting for a `dask worker` to join {self._address}"
        return f"on {format_count(len(self._threads), 'Dask worker')}"

    def has_room(self, sent: int, waiting: int) -> bool:
        return sent < _TASKS_PER_THREAD * sum(self._threads.values())

    def send(self, call: Callable[[], Any]) -> Future[Reply]:
        with self._connected():
            return super().send(call)

    def wait(self, sent: Collection[Future[Reply]], timeout_s: float) -> set[Future[Reply]]:
        if time.monotonic() >= self._recount_s:
            self._count_workers()
        return super().wait(sent, timeout_s)

    def read(self, future: Future[Reply], sendings: int) -> Reply | None:
        error = CancelledError() if future.cancelled() else future.exception()
        if not isinstance(error, KilledWorker | CancelledError | MissingTraceError):
            return future.result() if error is None else (None, error)
        self._recount_s = 0
        if sendings < _MAX_SENDINGS:
            return None
        return None, InputError(
            f"the cluster at {self._address} keeps losing one task. If its workers run out of memory, "
            "raise `dask worker --memory-limit`."
        )

    def _count_workers(self) -> None:
        """Workers may come and go at any time, and each new one must run the same code."""
        with self._connected():
            threads = self._client.nthreads()
            if new := sorted(threads.keys() - self._threads.keys()):
                for worker, found in self._client.run(_version_probe(), workers=new, on_error="ignore").items():
                    check_versions(versions(), found, f"the worker at {worker}")
        self._threads, self._recount_s = threads, time.monotonic() + _RECOUNT_S

    def _share(self, key: str, trace: Trace) -> None:
        self._client.register_plugin(_TracePlugin(key, trace), name=(name := f"fleetfit-trace-{key}"))
        self._cleanup.callback(self._unshare, name)

    def _unshare(self, name: str) -> None:
        if self._client.status == "running":
            with suppress(Exception):
                self._client.unregister_worker_plugin(name)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        lost = InputError(f"lost the Dask scheduler at {self._address}. Start it again, and repeat the command.")
        try:
            if self._client.status != "running":
                raise lost
            yield
        except Exception as error:
            if isinstance(error, OSError) or self._client.status != "running":
                raise lost from None
            raise


class _TracePlugin(WorkerPlugin):
    """The scheduler hands a plugin once to each worker, and to each that joins later."""

    def __init__(self, key: str, trace: Trace) -> None:
        self._key, self._trace = key, trace

    def setup(self, worker: object) -> None:
        PINNED_TRACES[self._key] = self._trace

    def teardown(self, worker: object) -> None:
        PINNED_TRACES.pop(self._key, None)


def _connect(address: str) -> Any:
    try:
        if not address.strip():
            raise ValueError("the address is empty")
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # Each transport has errors of its own.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise InputError(
            f"cannot reach a Dask scheduler at {address!r} ({reason}). "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from None


def _version_probe() -> Callable[[], dict[str, str]]:
    """A nested function travels as code, so it also runs where fleetfit is missing."""

    def probe() -> dict[str, str]:
        try:
            from fleetfit.execution.versions import versions as theirs
        except ImportError:
            return {}
        return theirs()

    return probe
