"""How many of a replica's requests wait at each level of a feedback queue."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.containers.heap import RequestHeap

# The requests that one look may visit, on average.
_VISITS_PER_LOOK: Final = 128


@final
class QueueLevels:
    """Counting visits only the levels above the last. Where even those are long, it is done less often."""

    def __init__(self, levels: i64) -> None:
        self.counts = vec[i64]([0] * levels)
        self._last: i64 = levels - 1
        self._credit: i64 = 0

    def look(self, roster: Roster, unseen: RequestHeap) -> None:
        counts = self.counts
        self._credit = min(self._credit, i64(0)) + _VISITS_PER_LOOK
        recounts = self._credit > 0
        if recounts:
            for level in range(self._last + 1):
                counts[level] = 0
            self._count_from(roster.resident, 0)
            self._count_from(roster.waiting, 0)
            for slot in range(unseen.size):
                request = unseen.items[slot]
                counts[roster.scheduler.rank(request) if request.ticket < 0 else request.rank] += 1
            self._credit -= unseen.size
        uncounted = roster.queued() + unseen.size
        fullest: i64 = 0
        for level in range(self._last + 1):
            uncounted -= counts[level]
            if counts[level] > counts[fullest]:
                fullest = level
        level = self._last if recounts else fullest
        counts[level] = max(counts[level] + uncounted, i64(0))

    def _count_from(self, heap: RequestHeap, slot: i64) -> None:
        if slot < heap.size and heap.items[slot].rank < self._last:
            self.counts[heap.items[slot].rank] += 1
            self._credit -= 1
            self._count_from(heap, 2 * slot + 1)
            self._count_from(heap, 2 * slot + 2)
