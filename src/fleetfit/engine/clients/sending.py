"""When each request is sent, within the limit on those in flight."""

from collections.abc import Iterable, Mapping
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.clients.rows import Rows
from fleetfit.engine.clients.sessions import Sessions
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request
from fleetfit.engine.spec import FleetSpec


@final
class Clients:
    """Token gaps are kept apart for each class in each cell of requests; `cell_edges` are their first indexes."""

    def __init__(self, spec: FleetSpec, cell_edges: Iterable[int]) -> None:
        self._spec: Final = spec
        self._max_in_flight: i64 = spec.max_in_flight
        self._closed_loop = spec.closed_loop
        self._send_until_ns: i64 = NEVER if spec.send_until_ns is None else spec.send_until_ns
        self.in_flight: i64 = 0
        self.sent: i64 = 0
        self.closed = False
        # Whether the next chunk is needed before time can move on.
        self.starved = True
        # From when the next request can be sent, or the next session starts.
        self.ready_ns: i64 = NEVER
        self._now_ns: i64 = 0
        self._rows = Rows({})
        self.sessions: Sessions | None = None
        self._attained_ns: Final[dict[int, int]] = {}
        self._cell_edges: Final = append(vec[i64](cell_edges), NEVER)
        self._cell: i64 = 0
        self._classes: i64 = 1

    def load(self, columns: Mapping[str, Iterable[int]], classes: i64) -> None:
        self._rows = Rows(columns)
        self._classes = classes
        if self.sessions is None and "think_ns" in columns:
            self.sessions = Sessions(self._spec)
        self._look_ahead()

    def close(self) -> None:
        """No chunk follows the one loaded."""
        self.closed = True
        self._look_ahead()

    def is_due(self, now_ns: i64) -> bool:
        if self.ready_ns > now_ns:
            return False
        self._now_ns = now_ns
        if now_ns >= self._send_until_ns:
            self._rows.taken = self._rows.size
            self.close()
        if self.sessions is not None:
            while self.sessions.next_start_ns(self._rows, now_ns) <= now_ns:
                self.sessions.start(self._rows, now_ns)
            self._look_ahead()
        return self.ready_ns <= now_ns

    def send(self, now_ns: i64) -> Request:
        request = self._rows.take() if self.sessions is None else self.sessions.send(self.sent)
        request.index = self.sent
        if self._closed_loop:
            request.arrival_ns = now_ns
        while self._cell_edges[self._cell + 1] <= self.sent:
            self._cell += 1
        request.gap_group = self._cell * self._classes + request.class_index
        if request.session >= 0:
            request.attained_ns = self._attained_ns.get(request.session, 0)
        self.sent += 1
        self.in_flight += 1
        self._look_ahead()
        return request

    def hear_back(self, request: Request, now_ns: i64) -> None:
        self.in_flight -= 1
        if request.session >= 0:
            self._follow_session(request, now_ns)
        if self.ready_ns == NEVER:
            self._look_ahead()

    def _follow_session(self, request: Request, now_ns: i64) -> None:
        if request.started_ns >= 0:
            attained_ns = int(request.attained_ns + now_ns - request.started_ns)
            self._attained_ns[request.session] = max(self._attained_ns.get(request.session, 0), attained_ns)
        if self.sessions is not None:
            self._now_ns = now_ns
            self.sessions.hear_back(request, now_ns)
            self._look_ahead()

    def _look_ahead(self) -> None:
        rows = self._rows
        self.starved = rows.taken == rows.size and not self.closed
        is_full = self.in_flight == self._max_in_flight
        if self.sessions is not None and not self.starved:
            start_ns = self.sessions.next_start_ns(rows, self._now_ns)
            self.ready_ns = start_ns if start_ns < self._send_until_ns else i64(NEVER)
            if not is_full:
                self.ready_ns = min(self.ready_ns, self.sessions.next_call_ns())
        elif is_full or rows.taken == rows.size:
            self.ready_ns = NEVER
        else:
            self.ready_ns = i64(0) if self._closed_loop else rows.arrival_ns[rows.taken]
