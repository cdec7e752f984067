"""A task packed for a worker, and what the worker does with it."""

import contextvars
import io
import os
import pickle
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fleetfit.errors import InputError
from fleetfit.execution import shared_traces
from fleetfit.execution.runner import stay_in_this_process
from fleetfit.execution.versions import NamedInput, check_inputs, check_versions, digests_of, named_in, versions
from fleetfit.scenario.settings import Scenario, Workload
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace


@dataclass(frozen=True, kw_only=True)
class Order:
    # Stays packed until the worker has checked that it runs the same code.
    call: bytes
    versions: dict[str, str]
    inputs: dict[NamedInput, str]
    # By key: the file that holds each trace, and the traces themselves for a worker that asked.
    trace_files: dict[str, str | None]
    enclosed: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reply:
    answer: Any = None
    error: BaseException | None = None
    # The error is that this worker has other code or other files.
    is_refusal: bool = False
    # The name of a worker that could not start without the traces.
    lacks_traces: str | None = None


class Packer:
    def __init__(self, share: Callable[[str, Trace], str | None]) -> None:
        """`share` hears of each trace once, and may give the path of a file that holds it."""
        self.traces: dict[str, Trace] = {}
        self._share = share
        self._keys: dict[int, str] = {}
        self._files: dict[str, str | None] = {}
        self._digests: dict[NamedInput, dict[NamedInput, str]] = {}

    def order(self, work: Callable[[Any], Any], task: Any) -> Order:
        call = io.BytesIO()
        pickler = _TaskPickler(call, self._key)
        pickler.dump((work, task))
        for name in pickler.named - self._digests.keys():
            self._digests[name] = digests_of([name])
        return Order(
            call=call.getvalue(),
            versions=versions(),
            inputs={key: digest for name in sorted(pickler.named) for key, digest in self._digests[name].items()},
            trace_files={key: self._files[key] for key in pickler.keys},
        )

    def _key(self, trace: Trace) -> str:
        if id(trace) not in self._keys:
            key = uuid.uuid4().hex
            self._files[key] = self._share(key, trace)
            self._keys[id(trace)], self.traces[key] = key, trace
        return self._keys[id(trace)]


class _TaskPickler(pickle.Pickler):
    """Leaves out traces, whatever has been derived from them, and the means to report progress."""

    def __init__(self, file: io.BytesIO, key_of: Callable[[Trace], str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.keys: set[str] = set()
        self.named: set[NamedInput] = set()
        self._key_of = key_of

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Trace):
            self.keys.add(key := self._key_of(value))
            return _enclosed_trace, (key,)
        if isinstance(value, Traffic):
            return _prepared_traffic, (value.workload, value.recorded)
        if isinstance(value, Simulator):
            return Simulator, (value.traffic, value.target)
        if isinstance(value, Scenario):
            self.named.update(named_in(value))
        return NotImplemented


_TRACES: contextvars.ContextVar[dict[str, Trace]] = contextvars.ContextVar("traces")


def _enclosed_trace(key: str) -> Trace:
    return _TRACES.get()[key]


def _prepared_traffic(workload: Workload, recorded: Trace | None) -> Traffic:
    return Traffic(workload, recorded, is_prepared=True)


def perform(order: Order) -> Reply:
    """Runs on a worker."""
    return contextvars.copy_context().run(_perform, order)


def _perform(order: Order) -> Reply:
    worker = f"the worker on {socket.gethostname()}"
    try:
        check_versions(order.versions, versions(), worker)
        check_inputs(order.inputs, worker)
    except InputError as error:
        return Reply(error=error, is_refusal=True)
    traces = {}
    for key, path in order.trace_files.items():
        if (trace := shared_traces.find(key, path, order.enclosed.get(key))) is None:
            return Reply(lacks_traces=f"{socket.gethostname()}:{os.getpid()}")
        traces[key] = trace
    _TRACES.set(traces)
    stay_in_this_process()
    try:
        work, task = pickle.loads(order.call)
        return Reply(answer=work(task))
    except InputError as error:
        return Reply(error=error)
