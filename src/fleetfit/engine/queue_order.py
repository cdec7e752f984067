"""The orders in which requests can be served, and the queues that keep waiting requests in such an order.

To add an order, write a subclass of `QueueOrder`, enter it in `QUEUE_ORDERS`, and add its name to the scenario's
`SCHEDULERS`. docs/simulator.md describes those that are here.
"""

from collections.abc import Callable
from typing import Any, Final, Protocol, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.heaps import RequestHeap
from fleetfit.engine.request import Request, RequestFacts, RequestStatus
from fleetfit.engine.spec import PS_PER_NS, UNLIMITED, PoolSpec
from fleetfit.engine.step_time import StepTimer


class QueueOrder:
    """Gives each request a rank. A smaller rank goes first, and requests of one rank go in the order they arrived.

    This base class gives all requests the same rank, which is first come, first served.
    """

    def __init__(self, pool: PoolSpec) -> None:
        # A running request may be paused for one that is ahead of it. See `policies.py`.
        self.is_preemptive = False
        # The rank follows the work that is left, and so falls by `rank_per_decode` with each output token.
        self.ranks_by_work_left = False
        self.rank_per_decode: i64 = 0

    def rank(self, request: Request) -> i64:
        """Returns the rank of a request that is new to a replica or to a shared queue."""
        return 0

    def rerank(self, request: Request) -> i64:
        """Returns the rank of a request whose remaining work has changed."""
        return self.rank(request) if self.ranks_by_work_left else request.rank

    def quantum(self, rank: i64) -> i64:
        """Returns how many steps a request may run at this rank, if the order is preemptive."""
        return UNLIMITED

    def demote(self, rank: i64) -> i64:
        """Returns the rank of a request that has spent its quantum at this one."""
        return rank


class _Priority(QueueOrder):
    def rank(self, request: Request) -> i64:
        return request.priority


class _ShortestPrompt(QueueOrder):
    def rank(self, request: Request) -> i64:
        return request.num_prompt_tokens


class _EarliestDeadline(QueueOrder):
    def __init__(self, pool: PoolSpec) -> None:
        super().__init__(pool)
        self._allowed_ns: Final = vec[i64](pool.deadlines_ns)

    def rank(self, request: Request) -> i64:
        return request.arrival_ns + self._allowed_ns[request.class_index]


class _ProgramLeastAttained(QueueOrder):
    """The request whose session has had the least service goes first."""

    def rank(self, request: Request) -> i64:
        return request.attained_ns


class _MultiLevelFeedback(QueueOrder):
    """The rank is the level in a multi-level feedback queue. With one level, this is round-robin."""

    def __init__(self, pool: PoolSpec) -> None:
        super().__init__(pool)
        self.is_preemptive = True
        self._quanta: Final = vec[i64](pool.quanta)
        self._last_level: i64 = len(pool.quanta) - 1
        self._skip_join = pool.skip_join
        self._token_budget: i64 = pool.token_budget

    def rank(self, request: Request) -> i64:
        level: i64 = 0
        if self._skip_join:
            prefill_steps = (request.num_uncomputed_tokens() + self._token_budget - 1) // self._token_budget
            while level < self._last_level and self._quanta[level] < prefill_steps:
                level += 1
        return level

    def quantum(self, rank: i64) -> i64:
        return self._quanta[rank]

    def demote(self, rank: i64) -> i64:
        return min(rank + 1, self._last_level)


class _OracleShortestRemaining(QueueOrder):
    """The rank is the time that a request still needs. No real server knows output lengths, so this is a bound."""

    def __init__(self, pool: PoolSpec) -> None:
        super().__init__(pool)
        self.is_preemptive = True
        self.ranks_by_work_left = True
        self._timer: Final = StepTimer(pool)
        self._token_budget: i64 = pool.token_budget
        if pool.role != "prefill":
            self.rank_per_decode = self._timer.token_terms_ps(0, 1) // PS_PER_NS

    def rank(self, request: Request) -> i64:
        remaining_ns = (request.num_final_tokens - request.num_tokens) * self.rank_per_decode
        if not request.is_decoding:
            tokens = request.num_uncomputed_tokens()
            remaining_ns += self._chunk_ns(tokens % self._token_budget)
            if tokens >= self._token_budget:
                remaining_ns += tokens // self._token_budget * self._chunk_ns(self._token_budget)
        return remaining_ns

    def _chunk_ns(self, tokens: i64) -> i64:
        return self._timer.token_terms_ps(tokens, 0) // PS_PER_NS if tokens > 0 else i64(0)


class _UserOrderPolicy(Protocol):
    """What `PoolSpec.user_scheduler` must return."""

    is_preemptive: bool

    def rank(self, request: RequestFacts) -> int: ...

    def quantum(self, rank: int) -> int: ...

    def demote(self, rank: int) -> int: ...


class UserOrder(QueueOrder):
    def __init__(self, pool: PoolSpec) -> None:
        super().__init__(pool)
        assert pool.user_scheduler is not None
        self.policy: Any = pool.user_scheduler()
        self._policy: _UserOrderPolicy = self.policy
        self.is_preemptive = self._policy.is_preemptive

    def rank(self, request: Request) -> i64:
        return self._policy.rank(request.facts())

    def quantum(self, rank: i64) -> i64:
        return self._policy.quantum(rank)

    def demote(self, rank: i64) -> i64:
        return self._policy.demote(rank)


QUEUE_ORDERS: Final[dict[str, Callable[[PoolSpec], QueueOrder]]] = {
    "fcfs": QueueOrder,
    "priority": _Priority,
    "shortest-prompt": _ShortestPrompt,
    "earliest-deadline": _EarliestDeadline,
    "program-las": _ProgramLeastAttained,
    "fair": QueueOrder,
    "round-robin": _MultiLevelFeedback,
    "mlfq": _MultiLevelFeedback,
    "oracle-shortest-remaining": _OracleShortestRemaining,
    "user": UserOrder,
}


class RequestQueue:
    """Requests by rank and then by arrival order. Neither may change while a request is in the queue."""

    def __init__(self) -> None:
        self.heap: Final = RequestHeap()
        self.size: i64 = 0

    def add_new(self, request: Request) -> None:
        """Adds a request that has never been in this queue."""
        self.heap.push_in_queue_order(request)
        self.size += 1

    def add(self, request: Request) -> None:
        """Adds a request that comes back, as a preempted one does."""
        self.heap.push_in_queue_order(request)
        self.size += 1

    def peek(self) -> Request:
        return self.heap.peek()

    def remove(self, request: Request) -> None:
        self.heap.remove(request)
        self.size -= 1


# New requests behind this many are stored as rows.
_LONG_QUEUE: Final = 16
_ROW_WIDTH: Final = 15
_PAGE_VALUES: Final = 64 * _ROW_WIDTH


@final
class _Page:
    def __init__(self) -> None:
        self.values: Final = vec[i64]([0] * _PAGE_VALUES)
        self.read: i64 = 0
        self.written: i64 = 0
        self.next: _Page | None = None


@final
class FCFSRequestQueue(RequestQueue):
    """A replica's first-come queue, whose far end is stored as rows of integers in a linked list of pages.

    In overload most of a run's requests are waiting, and a row takes a quarter of the memory of a `Request`. The first
    request of all is always in the heap.
    """

    def __init__(self) -> None:
        super().__init__()
        self._first_page: _Page | None = None
        self._last_page: _Page | None = None

    def add_new(self, request: Request) -> None:
        if self.size >= _LONG_QUEUE and _fits_in_row(request):
            self._push_row(request)
        else:
            self.heap.push_in_queue_order(request)
        self.size += 1

    def remove(self, request: Request) -> None:
        self.heap.remove(request)
        self.size -= 1
        if self.size > self.heap.size:
            page = self._first_page
            assert page is not None
            if self.heap.size == 0 or page.values[page.read] < self.heap.peek().arrival_order:
                self.heap.push_in_queue_order(self._pop_row(page))

    def _push_row(self, request: Request) -> None:
        page = self._page_with_room()
        values, at = page.values, page.written
        values[at] = request.arrival_order
        values[at + 1] = request.index
        values[at + 2] = request.arrival_ns
        values[at + 3] = request.num_prompt_tokens
        values[at + 4] = request.num_final_tokens - request.num_prompt_tokens
        values[at + 5] = request.priority
        values[at + 6] = request.class_index
        values[at + 7] = request.gap_group
        values[at + 8] = request.tenant
        values[at + 9] = request.session
        values[at + 10] = request.attained_ns
        values[at + 11] = request.assumed_hit_tokens
        values[at + 12] = request.expected_prefill_tokens
        values[at + 13] = request.outcome
        values[at + 14] = request.replica
        page.written += _ROW_WIDTH

    def _pop_row(self, page: _Page) -> Request:
        values, at = page.values, page.read
        request = Request(values[at + 1], values[at + 2], values[at + 3], values[at + 4])
        request.arrival_order = values[at]
        request.priority = values[at + 5]
        request.class_index = values[at + 6]
        request.gap_group = values[at + 7]
        request.tenant = values[at + 8]
        request.session = values[at + 9]
        request.attained_ns = values[at + 10]
        request.assumed_hit_tokens = values[at + 11]
        request.expected_prefill_tokens = values[at + 12]
        request.outcome = values[at + 13]
        request.replica = values[at + 14]
        request.status = RequestStatus.WAITING
        page.read += _ROW_WIDTH
        if page.read == _PAGE_VALUES:
            self._first_page = page.next
        return request

    def _page_with_room(self) -> _Page:
        last = self._last_page
        if last is not None and last.written < _PAGE_VALUES:
            return last
        page = self._last_page = _Page()
        if last is None or self._first_page is None:
            self._first_page = page
        else:
            last.next = page
        return page


def _fits_in_row(request: Request) -> bool:
    """Returns whether a row says everything about a new request, and no client will look for the object again."""
    return not (request.is_prefilled() or request.may_repeat or len(request.prefix_runs) > 0)
