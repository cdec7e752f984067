"""Containers that keep their integers unboxed when compiled, which `heapq`, `list`, `deque` and `dict` do not."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64, mypyc_attr

from fleetfit.engine.request import Request

# This is larger than any time or load.
NEVER: Final = 1 << 61


@final
class RequestHeap:
    """A binary heap with the smallest (key, tie) first. A request is in at most one heap at a time."""

    def __init__(self) -> None:
        # Only the first `size` items are in the heap.
        self.items = vec[Request]()
        self.size: i64 = 0

    def peek(self) -> Request:
        return self.items[0]

    def min_key(self) -> i64:
        """Returns `NEVER` if the heap is empty."""
        return self.items[0].heap_key if self.size > 0 else i64(NEVER)

    def contains(self, request: Request) -> bool:
        return request.heap_slot < self.size and self.items[request.heap_slot] is request

    def to_list(self) -> list[Request]:
        return [self.items[slot] for slot in range(self.size)]

    def push(self, request: Request, key: i64, tie: i64) -> None:
        request.heap_key = key
        request.heap_tie = tie
        slot = self.size
        self.size = slot + 1
        if slot == len(self.items):
            self.items = append(self.items, request)
        if slot > 0:
            slot = self._sift_up(request, slot)
        self.items[slot] = request
        request.heap_slot = slot

    def push_in_queue_order(self, request: Request) -> None:
        self.push(request, request.rank, request.arrival_order)

    def last_in_queue_order(self, other: Request | None) -> Request | None:
        """Returns the request that would be served last, among those in the heap and `other`."""
        if self.size == 0:
            return other
        last = self.items[0] if other is None else other
        for slot in range(self.size):
            if last.precedes(self.items[slot]):
                last = self.items[slot]
        return last

    def pop(self) -> Request:
        request = self.items[0]
        self.remove(request)
        return request

    def remove(self, request: Request) -> None:
        self.size -= 1
        if request.heap_slot < self.size:
            self._fill_hole(request.heap_slot)

    def clear(self) -> None:
        self.size = 0

    def exchange(self, other: "RequestHeap") -> None:
        self.items, other.items = other.items, self.items
        self.size, other.size = other.size, self.size

    def _sift_up(self, request: Request, slot: i64) -> i64:
        """Moves the hole at `slot` up to where the request belongs, and returns that slot."""
        while slot > 0:
            above = (slot - 1) >> 1
            parent = self.items[above]
            if not _sorts_before(request, parent):
                break
            parent.heap_slot = slot
            self.items[slot] = parent
            slot = above
        return slot

    def _fill_hole(self, slot: i64) -> None:
        """Sinks the hole to the bottom, near which the last item is likely to belong, and puts that item in."""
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
        slot = self._sift_up(last, slot)
        last.heap_slot = slot
        items[slot] = last


def _sorts_before(first: Request, second: Request) -> bool:
    if first.heap_key != second.heap_key:
        return first.heap_key < second.heap_key
    return first.heap_tie < second.heap_tie


@final
class RequestList:
    """A list that keeps its buffer when it is cleared, because resizing a `vec` costs more than a step does."""

    def __init__(self) -> None:
        # Only the first `size` items are in the list.
        self.items = vec[Request]()
        self.size: i64 = 0

    def append(self, request: Request) -> None:
        if self.size == len(self.items):
            self.items = append(self.items, request)
        else:
            self.items[self.size] = request
        self.size += 1

    def insert_by_index(self, request: Request) -> None:
        self.append(request)
        slot = self.size - 1
        while slot > 0 and self.items[slot - 1].index > request.index:
            self.items[slot] = self.items[slot - 1]
            slot -= 1
            self.items[slot] = request

    def insert_in_queue_order(self, request: Request) -> None:
        self.append(request)
        slot = self.size - 1
        while slot > 0 and request.precedes(self.items[slot - 1]):
            self.items[slot] = self.items[slot - 1]
            slot -= 1
            self.items[slot] = request

    def drop_first(self, count: i64) -> None:
        self.size -= count
        for slot in range(self.size):
            self.items[slot] = self.items[slot + count]

    def clear(self) -> None:
        self.size = 0


@final
class MinTree:
    """Holds one key for each index, at first `NEVER`, and finds the smallest in logarithmic time."""

    def __init__(self, size: i64) -> None:
        leaves: i64 = 1
        while leaves < size:
            leaves *= 2
        self._leaves = leaves
        # The keys are at the leaves, and each inner node holds the smaller key of its two children.
        self._keys: Final = vec[i64]([NEVER] * (2 * leaves))
        self.min_key: i64 = NEVER

    def set(self, index: i64, key: i64) -> None:
        keys = self._keys
        node = self._leaves + index
        while node > 1:
            keys[node] = key
            key = min(key, keys[node ^ 1])
            node >>= 1
        self.min_key = key

    def min_index(self) -> i64:
        """Returns the lowest index that has the smallest key."""
        node: i64 = 1
        while node < self._leaves:
            node *= 2
            node += i64(self._keys[node] != self.min_key)
        return node - self._leaves


@final
class BySession:
    """Holds an integer for each session. Sessions are numbered from 0, so this is a list that grows."""

    def __init__(self, default: i64) -> None:
        self._default = default
        self._values = vec[i64]()

    def get(self, session: i64) -> i64:
        return self._values[session] if 0 <= session < len(self._values) else self._default

    def set(self, session: i64, value: i64) -> None:
        while len(self._values) <= session:
            self._values = append(self._values, self._default)
        self._values[session] = value


@mypyc_attr(acyclic=True)
class Keyed:
    """An item of a `KeyedTable`. The garbage collector does not follow it, so it must be part of no cycle."""

    def __init__(self, key: i64) -> None:
        self.key = key
        self.next_in_bucket: Keyed | None = None


@final
class KeyedTable:
    """A hash table whose items hold their own keys, and are chained within each bucket."""

    def __init__(self) -> None:
        self._buckets = vec[Keyed | None]([None])
        self.size: i64 = 0

    def get(self, key: i64) -> Keyed | None:
        item = self._buckets[self._bucket(key)]
        while item is not None and item.key != key:
            item = item.next_in_bucket
        return item

    def add(self, item: Keyed) -> None:
        if 2 * self.size > len(self._buckets):
            self._grow()
        bucket = self._bucket(item.key)
        item.next_in_bucket = self._buckets[bucket]
        self._buckets[bucket] = item
        self.size += 1

    def pop(self, key: i64) -> Keyed:
        bucket = self._bucket(key)
        before: Keyed | None = None
        item = self._buckets[bucket]
        while item is not None and item.key != key:
            before, item = item, item.next_in_bucket
        assert item is not None
        if before is None:
            self._buckets[bucket] = item.next_in_bucket
        else:
            before.next_in_bucket = item.next_in_bucket
        item.next_in_bucket = None
        self.size -= 1
        return item

    def _bucket(self, key: i64) -> i64:
        """Fibonacci hashing spreads the keys that a router deals out at a fixed stride. Neither product overflows."""
        return (((key & 0x7FFFFFFF) * 0x9E3779B9 & 0xFFFFFFFF) * len(self._buckets)) >> 32

    def _grow(self) -> None:
        old = self._buckets
        self._buckets, self.size = vec[Keyed | None]([None] * (4 * len(old))), 0
        for item in old:
            while item is not None:
                following = item.next_in_bucket
                self.add(item)
                item = following
