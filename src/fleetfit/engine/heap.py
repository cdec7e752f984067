"""A binary heap of requests on integer keys; `heapq` would box every key."""

from typing import final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.request import Request


@final
class RequestHeap:
    """Smallest (key, tie) first. A request is in at most one heap at a time."""

    def __init__(self) -> None:
        # Only the first `size` count.
        self.items = vec[Request]()
        self.size: i64 = 0

    def head(self) -> Request:
        return self.items[0]

    def head_key(self) -> i64:
        return self.items[0].heap_key

    def holds(self, request: Request) -> bool:
        return request.heap_slot < self.size and self.items[request.heap_slot] is request

    def push(self, request: Request, key: i64, tie: i64) -> None:
        request.heap_key = key
        request.heap_tie = tie
        if self.size == len(self.items):
            self.items = append(self.items, request)
        self.size += 1
        if self.size > 1:
            self._settle(request, self.size - 1)
        else:
            self.items[0] = request
            request.heap_slot = 0

    def enqueue(self, request: Request) -> None:
        """Push in the order of service."""
        self.push(request, request.rank, request.ticket)

    def pop(self) -> Request:
        request = self.items[0]
        self.remove(request)
        return request

    def remove(self, request: Request) -> None:
        self.size -= 1
        if request.heap_slot < self.size:
            self._settle(self.items[self.size], request.heap_slot)

    def _settle(self, request: Request, slot: i64) -> None:
        """Put the request in the hole at `slot`, moving the hole up or down first."""
        items = self.items
        while slot > 0:
            parent = items[(slot - 1) >> 1]
            if not sorts_before(request, parent):
                break
            items[slot] = parent
            parent.heap_slot = slot
            slot = (slot - 1) >> 1
        while True:
            below = 2 * slot + 1
            if below >= self.size:
                break
            if below + 1 < self.size and sorts_before(items[below + 1], items[below]):
                below += 1
            child = items[below]
            if not sorts_before(child, request):
                break
            items[slot] = child
            child.heap_slot = slot
            slot = below
        items[slot] = request
        request.heap_slot = slot


def sorts_before(first: Request, second: Request) -> bool:
    if first.heap_key != second.heap_key:
        return first.heap_key < second.heap_key
    return first.heap_tie < second.heap_tie
