"""The far end of a long first-come queue, as rows of integers. In overload that is most of a run's requests."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.request import ON_REPLICA, Request

_WIDTH: Final = 15
_PAGE_VALUES: Final = 64 * _WIDTH


@final
class _Page:
    def __init__(self) -> None:
        self.values: Final = vec[i64]([0] * _PAGE_VALUES)
        self.read: i64 = 0
        self.written: i64 = 0
        self.next: _Page | None = None


@final
class QueueTail:
    """First in, first out. A row takes a quarter of the memory of a `Request`, and comes out as a new one."""

    def __init__(self) -> None:
        self.size: i64 = 0
        self._first: _Page | None = None
        self._last: _Page | None = None

    def can_hold(self, request: Request) -> bool:
        """Of a request new to its replica: whether a row says all about it, and nothing else will look for it."""
        return not (request.prefilled or request.may_repeat or len(request.runs) > 0)

    def first_ticket(self) -> i64:
        page = self._first
        assert page is not None
        return page.values[page.read]

    def push(self, request: Request) -> None:
        page = self._page_with_room()
        values, at = page.values, page.written
        values[at] = request.ticket
        values[at + 1] = request.index
        values[at + 2] = request.arrival_ns
        values[at + 3] = request.prompt_tokens
        values[at + 4] = request.final_tokens - request.prompt_tokens
        values[at + 5] = request.priority
        values[at + 6] = request.class_index
        values[at + 7] = request.gap_group
        values[at + 8] = request.tenant
        values[at + 9] = request.session
        values[at + 10] = request.attained_ns
        values[at + 11] = request.assumed_hit_tokens
        values[at + 12] = request.pending_tokens
        values[at + 13] = request.status
        values[at + 14] = request.replica
        page.written += _WIDTH
        self.size += 1

    def pop(self) -> Request:
        page = self._first
        assert page is not None
        values, at = page.values, page.read
        request = Request(values[at + 1], values[at + 2], values[at + 3], values[at + 4])
        request.ticket = values[at]
        request.priority = values[at + 5]
        request.class_index = values[at + 6]
        request.gap_group = values[at + 7]
        request.tenant = values[at + 8]
        request.session = values[at + 9]
        request.attained_ns = values[at + 10]
        request.assumed_hit_tokens = values[at + 11]
        request.pending_tokens = values[at + 12]
        request.status = values[at + 13]
        request.replica = values[at + 14]
        request.place = ON_REPLICA
        # Only schedulers that take turns ask since when.
        request.queued_ns = request.arrival_ns
        page.read += _WIDTH
        self.size -= 1
        if page.read == _PAGE_VALUES:
            self._first = page.next
        return request

    def _page_with_room(self) -> _Page:
        last = self._last
        if last is not None and last.written < _PAGE_VALUES:
            return last
        page = self._last = _Page()
        if last is None or self._first is None:
            self._first = page
        else:
            last.next = page
        return page
