"""The other side of the fleet: who sends which request when, how long they wait, and when they try again."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Final, cast, final

from librt.vecs import append, vec
from mypy_extensions import i64, mypyc_attr

from fleetfit.engine.heaps import NEVER, BySession, Keyed, KeyedTable, RequestHeap
from fleetfit.engine.request import Request
from fleetfit.engine.spec import MAX_TIME_NS, FleetSpec, RetrySpec


@final
class Clients:
    """Sends the requests of a trace, chunk by chunk, within the limit on requests in flight.

    Token gaps are kept apart for each class in each cell of consecutive requests. `cell_edges` are the indexes of the
    cells' first requests.
    """

    def __init__(self, spec: FleetSpec, cell_edges: Iterable[int]) -> None:
        self._spec: Final = spec
        self._max_in_flight: i64 = spec.max_in_flight
        self._closed_loop = spec.closed_loop
        self._send_until_ns: i64 = NEVER if spec.send_until_ns is None else spec.send_until_ns
        self.in_flight: i64 = 0
        self.sent: i64 = 0
        self.closed = False
        # The next chunk is needed before time can move on.
        self.starved = True
        # From this time the next request can be sent, or the next session starts.
        self.ready_ns: i64 = NEVER
        self._now_ns: i64 = 0
        self._chunk = _Chunk({})
        self.sessions: Sessions | None = None
        self._attained_ns: Final = BySession(0)
        self._cell_edges: Final = append(vec[i64](cell_edges), NEVER)
        self._cell: i64 = 0
        self._num_classes: i64 = 1

    def load(self, columns: Mapping[str, Iterable[int]], num_classes: i64) -> None:
        """Takes the next chunk of requests. `_Chunk` lists its columns."""
        self._chunk = _Chunk(columns)
        self._num_classes = num_classes
        if self.sessions is None and "think_ns" in columns:
            self.sessions = Sessions(self._spec)
        self._update_ready()

    def close(self) -> None:
        """Says that no chunk follows the one that is loaded."""
        self.closed = True
        self._update_ready()

    def poll(self, now_ns: i64) -> bool:
        """Starts the sessions that are due, and returns whether a request can be sent now."""
        if self.ready_ns > now_ns:
            return False
        self._now_ns = now_ns
        if now_ns >= self._send_until_ns:
            self._chunk.skip_rest()
            self.close()
        if self.sessions is not None:
            while self.sessions.next_start_ns(self._chunk, now_ns) <= now_ns:
                self.sessions.start(self._chunk, now_ns)
            self._update_ready()
        return self.ready_ns <= now_ns

    def send(self, now_ns: i64) -> Request:
        request = self._chunk.take() if self.sessions is None else self.sessions.send(self.sent)
        request.index = self.sent
        if self._closed_loop:
            request.arrival_ns = now_ns
        while self._cell_edges[self._cell + 1] <= self.sent:
            self._cell += 1
        request.gap_group = self._cell * self._num_classes + request.class_index
        if request.session >= 0:
            request.attained_ns = self._attained_ns.get(request.session)
        self.sent += 1
        self.in_flight += 1
        self._update_ready()
        return request

    def receive(self, request: Request, now_ns: i64) -> None:
        """The request has been served, or rejected for good."""
        self.in_flight -= 1
        if request.session >= 0:
            self._continue_session(request, now_ns)
        if self.ready_ns == NEVER:
            self._update_ready()

    def _continue_session(self, request: Request, now_ns: i64) -> None:
        if request.scheduled_ns >= 0:
            attained_ns = request.attained_ns + now_ns - request.scheduled_ns
            self._attained_ns.set(request.session, max(self._attained_ns.get(request.session), attained_ns))
        if self.sessions is not None:
            self._now_ns = now_ns
            self.sessions.receive(request, now_ns)
            self._update_ready()

    def _update_ready(self) -> None:
        chunk = self._chunk
        self.starved = chunk.is_used_up() and not self.closed
        is_full = self.in_flight == self._max_in_flight
        if self.sessions is not None and not self.starved:
            start_ns = self.sessions.next_start_ns(chunk, self._now_ns)
            self.ready_ns = start_ns if start_ns < self._send_until_ns else i64(NEVER)
            if not is_full:
                self.ready_ns = min(self.ready_ns, self.sessions.next_call_ns())
        elif is_full or chunk.is_used_up():
            self.ready_ns = NEVER
        else:
            self.ready_ns = i64(0) if self._closed_loop else chunk.arrival_ns[chunk.next_row]


@final
class _Chunk:
    """Requests that have yet to be sent, as columns. A column that is not given is empty.

    A column named `*_offsets` says where each row's values start in another column, and where the last row's end.
    """

    def __init__(self, columns: Mapping[str, Iterable[int]]) -> None:
        self.arrival_ns: Final = _column(columns, "arrival_ns")
        self._prompt_tokens: Final = _column(columns, "prompt_tokens")
        self._output_tokens: Final = _column(columns, "output_tokens")
        self._priority: Final = _column(columns, "priority")
        self._class_index: Final = _column(columns, "class_index")
        self._tenant: Final = _column(columns, "tenant")
        # Sessions are numbered from 0, and -1 means none.
        self.session: Final = _column(columns, "session")
        self._cached_tokens: Final = _column(columns, "cached_tokens")
        self._run_offsets: Final = _column(columns, "run_offsets")
        self._runs: Final = _column(columns, "runs")
        # Where calls wait for one another, a session's rows are together, and parents count from its first row.
        self.think_ns: Final = _column(columns, "think_ns")
        self.parent_offsets: Final = _column(columns, "parent_offsets")
        self.parents: Final = _column(columns, "parents")
        self._has_optional_columns = len(columns) > 3
        self._size: i64 = len(self.arrival_ns)
        self.next_row: i64 = 0

    def is_used_up(self) -> bool:
        return self.next_row == self._size

    def skip_rest(self) -> None:
        self.next_row = self._size

    def take(self) -> Request:
        row = self.next_row
        self.next_row += 1
        request = Request(-1, self.arrival_ns[row], self._prompt_tokens[row], self._output_tokens[row])
        if self._has_optional_columns:
            self._fill_in(request, row)
        return request

    def _fill_in(self, request: Request, row: i64) -> None:
        if len(self._priority) > 0:
            request.priority = self._priority[row]
        if len(self._class_index) > 0:
            request.class_index = self._class_index[row]
        if len(self._tenant) > 0:
            request.tenant = self._tenant[row]
        if len(self.session) > 0:
            request.session = self.session[row]
        if len(self._cached_tokens) > 0:
            request.assumed_hit_tokens = min(self._cached_tokens[row], request.num_prompt_tokens - 1)
        if len(self._run_offsets) > 0:
            request.prefix_runs = self._runs[self._run_offsets[row] : self._run_offsets[row + 1]]


def _column(columns: Mapping[str, Iterable[int]], name: str) -> vec[i64]:
    """Columns come as buffers of 64-bit integers, which copy at memory speed. mypyc would leak a vec passed in."""
    return vec[i64](columns[name]) if name in columns else vec[i64]()


@final
@mypyc_attr(acyclic=True)
class _Call(Keyed):
    """A request of a session, which is sent `think_ns` after the last of its parents has ended.

    Its key is its row until it is sent, and then the request's index.
    """

    def __init__(self, request: Request, row: i64, think_ns: i64) -> None:
        super().__init__(row)
        self.request = request
        self.think_ns = think_ns
        self.parents_left: i64 = 0
        self.children: list[_Call] = []


@final
class Sessions:
    """Calls that wait for one another, and the users who run one session after another. See docs/simulator.md."""

    def __init__(self, spec: FleetSpec) -> None:
        self._num_users: i64 = spec.users or 0
        self._ramp_ns = spec.ramp_ns
        # So many users have joined, and so many of those are between two sessions.
        self._num_joined: i64 = 0
        self._num_free: i64 = 0
        self._num_rows_started: i64 = 0
        # The calls whose parents have all ended are in order of arrival, and then of row.
        self._ready: Final = RequestHeap()
        self._ready_by_row: Final = KeyedTable()
        self._in_flight_by_index: Final = KeyedTable()
        self._calls_left: Final = BySession(0)
        self._sent = vec[i64]()

    def next_start_ns(self, chunk: _Chunk, now_ns: i64) -> i64:
        if chunk.is_used_up():
            return NEVER
        if self._num_users == 0:
            return chunk.arrival_ns[chunk.next_row]
        if self._num_free > 0:
            return now_ns
        if self._num_joined >= self._num_users:
            return NEVER
        return int(self._num_joined) * self._ramp_ns // int(self._num_users)

    def next_call_ns(self) -> i64:
        return self._ready.min_key()

    def start(self, chunk: _Chunk, now_ns: i64) -> None:
        """Starts the chunk's next session."""
        if self._num_free > 0:
            self._num_free -= 1
        else:
            self._num_joined += 1
        session = chunk.session[chunk.next_row]
        calls: list[_Call] = []
        while not chunk.is_used_up() and chunk.session[chunk.next_row] == session:
            row = chunk.next_row
            call = _Call(chunk.take(), self._num_rows_started, chunk.think_ns[row])
            self._num_rows_started += 1
            for slot in range(chunk.parent_offsets[row], chunk.parent_offsets[row + 1]):
                calls[chunk.parents[slot]].children.append(call)
                call.parents_left += 1
            if call.parents_left == 0:
                self._make_ready(call, now_ns)
            calls.append(call)
        self._calls_left.set(session, len(calls))

    def send(self, index: i64) -> Request:
        """Returns the call that is ready first, which the caller gives this index."""
        request = self._ready.pop()
        call = self._ready_by_row.pop(request.heap_tie)
        self._sent = append(append(self._sent, call.key), request.arrival_ns)
        call.key = index
        self._in_flight_by_index.add(call)
        return request

    def receive(self, request: Request, now_ns: i64) -> None:
        for child in cast(_Call, self._in_flight_by_index.pop(request.index)).children:
            child.parents_left -= 1
            if child.parents_left == 0:
                self._make_ready(child, now_ns)
        calls_left = self._calls_left.get(request.session) - 1
        self._calls_left.set(request.session, calls_left)
        if calls_left == 0 and self._num_users > 0:
            self._num_free += 1

    def take_sent(self) -> vec[i64]:
        """Returns the row and then the arrival time of each call that has been sent since this was last called."""
        sent = self._sent
        self._sent = vec[i64]()
        return sent

    def _make_ready(self, call: _Call, now_ns: i64) -> None:
        call.request.arrival_ns = now_ns + call.think_ns
        self._ready.push(call.request, call.request.arrival_ns, call.key)
        self._ready_by_row.add(call)


@final
class Attempts:
    """Follows the attempt that each client is waiting for: when it times out, and when the client tries again."""

    def __init__(self, spec: RetrySpec) -> None:
        self._timeout_ns: i64 = spec.timeout_ns or 0
        self._max_retries: i64 = spec.retries
        self._backoff_ns = spec.backoff_ns
        self.by_index: Final[dict[int, Request]] = {}
        # This has (deadline, index, attempt) in order of sending, which is also the order of the deadlines.
        self._deadlines: Final[deque[tuple[int, int, int]]] = deque()
        self._by_retry_ns: Final = RequestHeap()

    def begin(self, request: Request, now_ns: i64) -> None:
        request.may_repeat = True
        self.by_index[request.index] = request
        if self._timeout_ns > 0:
            self._deadlines.append((now_ns + self._timeout_ns, request.index, request.attempt))

    def restart(self, request: Request) -> Request:
        """Returns a fresh copy that goes on as the same attempt, with the same deadline."""
        copy = self.by_index[request.index] = request.fresh_copy()
        return copy

    def end(self, request: Request) -> None:
        del self.by_index[request.index]

    def retry(self, request: Request, now_ns: i64) -> bool:
        """Books the attempt that follows this failed one. Returns False if the client has no tries left."""
        if request.attempt > self._max_retries:
            return False
        retry = request.fresh_copy()
        retry.attempt += 1
        wait_ns = min(self._backoff_ns << int(request.attempt - 1), MAX_TIME_NS)
        self._by_retry_ns.push(retry, now_ns + wait_ns, retry.index)
        return True

    def next_event_ns(self) -> i64:
        return min(self.next_retry_ns(), self.next_timeout_ns())

    def next_retry_ns(self) -> i64:
        return self._by_retry_ns.min_key()

    def pop_retry(self) -> Request:
        return self._by_retry_ns.pop()

    def next_timeout_ns(self) -> i64:
        while self._deadlines:
            deadline_ns, index, attempt = self._deadlines[0]
            if index in self.by_index and self.by_index[index].attempt == attempt:
                return deadline_ns
            self._deadlines.popleft()
        return NEVER

    def pop_timed_out(self) -> Request:
        """Returns the attempt whose deadline `next_timeout_ns` has just given."""
        return self.by_index[self._deadlines.popleft()[1]]
