"""Swapping with no link: a request is away for a fixed time, and comes back whether or not there is room."""

from mypy_extensions import i64

from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.containers.request_list import RequestList
from fleetfit.engine.eviction.recompute import Recompute


class FixedDelaySwap(Recompute):
    def __init__(self, roster: Roster, blocks: i64, delay_ns: i64) -> None:
        super().__init__(roster)
        self.swaps = True
        self._blocks = blocks
        self._delay_ns = delay_ns
        # In order of leaving, from `_first_away` on. Each has its time of return as its heap key.
        self._away = RequestList()
        self._first_away: i64 = 0
        # Requests that may be paged out in this plan, next victim first.
        self._candidates = RequestHeap()

    def finish_swaps(self, now_ns: i64) -> None:
        roster, away = self.roster, self._away
        while self._first_away < away.size and away.items[self._first_away].heap_key <= now_ns:
            request = away.items[self._first_away]
            self._first_away += 1
            self.swapped_in_tokens += request.computed
            request.blocks = request.host_blocks
            request.host_blocks = 0
            roster.memory.held_blocks += request.blocks
            roster.memory.name(request, request.computed // roster.memory.block_size)
            roster.memory.settle(0)
            roster.issue_ticket(request)
            self._candidates.push(request, -request.rank, request.index)
        if roster.has_abandoned:
            self._return_candidates(now_ns)

    def shed_excess(self, now_ns: i64) -> None:
        roster, away = self.roster, self._away
        if roster.memory.used_blocks(0) > self._blocks:
            self._page_out(now_ns)
        self._return_candidates(now_ns)
        if 2 * self._first_away > away.size:
            away.drop_first(self._first_away)
            self._first_away = 0
        self.alarm_ns = away.items[self._first_away].heap_key if self._first_away < away.size else i64(NEVER)

    def steps_undisturbed(self, steps: i64) -> i64:
        return min(steps, self.roster.memory.steps_within(self._blocks, steps) + 1)

    def _page_out(self, now_ns: i64) -> None:
        roster = self.roster
        while roster.decoders.count > 0:
            roster.pause(roster.decoders.by_last_step.head(), now_ns)
        if roster.half_prefilled is not None:
            roster.pause(roster.half_prefilled, now_ns)
        for slot in range(roster.resident.size):
            request = roster.resident.items[slot]
            self._candidates.push(request, -request.rank, request.index)
        roster.resident.size = 0
        while roster.memory.held_blocks > self._blocks and self._candidates.size > 0:
            request = self._candidates.pop()
            request.preemptions += 1
            request.interrupt(now_ns)
            request.queued_ns = -1
            request.heap_key = now_ns + self._delay_ns
            request.host_blocks = request.blocks
            roster.memory.release(request, may_return=True)
            self.swapped_out_tokens += request.computed
            self._away.append(request)

    def _return_candidates(self, now_ns: i64) -> None:
        for slot in range(self._candidates.size):
            request = self._candidates.items[slot]
            if request.queued_ns < 0:
                self.roster.enqueue(request, now_ns)
            else:
                # It was resident all along, so its wait for a boost goes on.
                self.roster.resident.enqueue(request)
        self._candidates.size = 0
