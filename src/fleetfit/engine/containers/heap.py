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
        slot = self.size
        self.size = slot + 1
        if slot == len(self.items):
            self.items = append(self.items, request)
        if slot > 0:
            slot = self._rise(request, slot)
        self.items[slot] = request
        request.heap_slot = slot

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
            self._fill(request.heap_slot)

    def _rise(self, request: Request, slot: i64) -> i64:
        """Move the hole at `slot` up to where the request belongs."""
        while slot > 0:
            above = (slot - 1) >> 1
            parent = self.items[above]
            if not sorts_before(request, parent):
                break
            parent.heap_slot = slot
            self.items[slot] = parent
            slot = above
        return slot

    def _fill(self, slot: i64) -> None:
        """Sink the hole to the bottom, near which the last request is likely to belong, and put that in."""
        items, size = self.items, self.size
        below = 2 * slot + 1
        while below < size:
            if below + 1 < size:
                right = below + 1
                left_key, right_key = items[below].heap_key, items[right].heap_key
                if left_key != right_key:
                    below += i64(right_key < left_key)
                else:
                    below += i64(items[right].heap_tie < items[below].heap_tie)
            items[below].heap_slot = slot
            items[slot] = items[below]
            slot, below = below, 2 * below + 1
        last = items[size]
        slot = self._rise(last, slot)
        last.heap_slot = slot
        items[slot] = last


def sorts_before(first: Request, second: Request) -> bool:
    if first.heap_key != second.heap_key:
        return first.heap_key < second.heap_key
    return first.heap_tie < second.heap_tie
