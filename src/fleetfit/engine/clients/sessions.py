"""Calls that wait for one another, and the users who run one session after another."""

from typing import final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.clients.rows import Rows
from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request
from fleetfit.engine.spec import FleetSpec


@final
class _Call:
    def __init__(self, request: Request, row: i64, think_ns: i64) -> None:
        self.request = request
        self.row = row
        self.think_ns = think_ns
        self.parents_left: i64 = 0
        self.children: list[_Call] = []


@final
class Sessions:
    def __init__(self, spec: FleetSpec) -> None:
        self._users: i64 = spec.users or 0
        self._ramp_ns = spec.ramp_ns
        # The users that have joined, and those of them that are between sessions.
        self._joined: i64 = 0
        self._free: i64 = 0
        self._rows_started: i64 = 0
        # By arrival and row.
        self._ready = RequestHeap()
        self._ready_by_row: dict[int, _Call] = {}
        self._sent_by_index: dict[int, _Call] = {}
        self._calls_left: dict[int, int] = {}
        # The row and the arrival of each call sent, one after the other.
        self._sent = vec[i64]()

    def next_start_ns(self, rows: Rows, now_ns: i64) -> i64:
        if rows.taken == rows.size:
            return NEVER
        if self._users == 0:
            return rows.arrival_ns[rows.taken]
        if self._free > 0:
            return now_ns
        return i64(int(self._joined) * self._ramp_ns // int(self._users)) if self._joined < self._users else i64(NEVER)

    def next_call_ns(self) -> i64:
        return self._ready.head_key() if self._ready.size > 0 else i64(NEVER)

    def start(self, rows: Rows, now_ns: i64) -> None:
        if self._free > 0:
            self._free -= 1
        else:
            self._joined += 1
        session = rows.session[rows.taken]
        calls: list[_Call] = []
        while rows.taken < rows.size and rows.session[rows.taken] == session:
            row = rows.taken
            call = _Call(rows.take(), self._rows_started, rows.think_ns[row])
            self._rows_started += 1
            for slot in range(rows.parent_offsets[row], rows.parent_offsets[row + 1]):
                calls[rows.parents[slot]].children.append(call)
                call.parents_left += 1
            if call.parents_left == 0:
                self._make_ready(call, now_ns)
            calls.append(call)
        self._calls_left[session] = len(calls)

    def send(self, index: i64) -> Request:
        request = self._ready.pop()
        call = self._ready_by_row.pop(request.heap_tie)
        self._sent_by_index[index] = call
        self._sent = append(append(self._sent, call.row), request.arrival_ns)
        return request

    def hear_back(self, request: Request, now_ns: i64) -> None:
        for child in self._sent_by_index.pop(request.index).children:
            child.parents_left -= 1
            if child.parents_left == 0:
                self._make_ready(child, now_ns)
        self._calls_left[request.session] -= 1
        if self._calls_left[request.session] == 0:
            del self._calls_left[request.session]
            if self._users > 0:
                self._free += 1

    def take_sent(self) -> vec[i64]:
        sent = self._sent
        self._sent = vec[i64]()
        return sent

    def _make_ready(self, call: _Call, now_ns: i64) -> None:
        call.request.arrival_ns = now_ns + call.think_ns
        self._ready.push(call.request, call.request.arrival_ns, call.row)
        self._ready_by_row[call.row] = call
