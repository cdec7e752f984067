"""Swapping to finite host memory, over a link that copies while the GPU computes."""

from typing import Final

from mypy_extensions import i64

from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.eviction.recompute import Recompute
from fleetfit.engine.request import Request
from fleetfit.engine.spec import SwapSpec
from fleetfit.engine.steps.jump import PS_PER_NS

# Three days: a stall this long still fits in picoseconds.
_MAX_BACKLOG_NS: Final = 1 << 48


class HostSwap(Recompute):
    def __init__(self, roster: Roster, spec: SwapSpec) -> None:
        super().__init__(roster)
        self.swaps = True
        self._host_blocks_free: i64 = spec.host_blocks
        self._token_ps: i64 = spec.token_ps
        self._max_tokens: i64 = _MAX_BACKLOG_NS * PS_PER_NS // max(spec.token_ps, 1)
        self._watermark_blocks: i64 = spec.watermark_blocks
        # Both by the time at which the copy ends.
        self._going_out = RequestHeap()
        self._coming_in = RequestHeap()
        self._link_out_free_ns: i64 = 0

    def evict(self, request: Request, now_ns: i64) -> None:
        self.roster.take(request)
        request.preemptions += 1
        request.interrupt(now_ns)
        if request.blocks > self._host_blocks_free:
            self.roster.discard_kv(request, now_ns)
            return
        request.host_blocks = request.blocks
        self._host_blocks_free -= request.blocks
        memory = self.roster.memory
        held_before = memory.held_blocks
        memory.release(request, may_return=True)
        # Those that it does not share stay in use until they have been copied.
        request.blocks = held_before - memory.held_blocks
        memory.held_blocks = held_before
        memory.leaving_blocks += request.blocks
        memory.settle(0)
        self.swapped_out_tokens += request.computed
        self._link_out_free_ns = max(self._link_out_free_ns, now_ns) + self._copy_ns(request)
        if self._link_out_free_ns - now_ns > _MAX_BACKLOG_NS:
            raise OverflowError("page-outs would queue for days")
        self._going_out.push(request, self._link_out_free_ns, 0)
        self._set_alarm()

    def finish_swaps(self, now_ns: i64) -> None:
        if self.alarm_ns > now_ns:
            return
        roster = self.roster
        while self._going_out.size > 0 and self._going_out.head_key() <= now_ns:
            request = self._going_out.pop()
            roster.memory.leaving_blocks -= request.blocks
            roster.memory.held_blocks -= request.blocks
            request.blocks = 0
            roster.enqueue(request, now_ns)
        if self._coming_in.size > 0 and self._coming_in.head_key() <= now_ns:
            request = self._coming_in.pop()
            self._host_blocks_free += request.host_blocks
            request.host_blocks = 0
            roster.enqueue(request, now_ns)
        self._set_alarm()

    def forget(self, request: Request) -> None:
        self._host_blocks_free += request.host_blocks

    def can_page_in(self) -> bool:
        return self._coming_in.size == 0

    def page_in(self, request: Request, now_ns: i64) -> None:
        self.swapped_in_tokens += request.computed
        self._coming_in.push(request, now_ns + self._copy_ns(request), 0)
        self._set_alarm()

    def evict_ahead(self, now_ns: i64) -> bool:
        roster = self.roster
        evicted = False
        while not roster.memory.will_have_room(roster.memory.blocks - self._watermark_blocks):
            victim = roster.first_to_evict(roster.resident, None)
            if victim is None or victim.blocks > self._host_blocks_free:
                break
            self.evict(victim, now_ns)
            roster.memory.settle(roster.memory.stride)
            evicted = True
        return evicted

    def stall_ns(self, now_ns: i64) -> i64:
        memory = self.roster.memory
        if memory.has_room(0):
            return 0
        freed_blocks: i64 = 0
        until_ns = now_ns
        leaving = [self._going_out.items[slot] for slot in range(self._going_out.size)]
        for request in sorted(leaving, key=lambda request: request.heap_key):
            freed_blocks += request.blocks
            until_ns = request.heap_key
            if memory.has_room(-freed_blocks):
                break
        return until_ns - now_ns

    def steps_undisturbed(self, steps: i64) -> i64:
        roster = self.roster
        if roster.memory.leaving_blocks > 0 and roster.queued() > 0:
            # The decoders may grow into the room that a queued request is waiting for.
            return 1
        if roster.resident.size == 0:
            return steps
        below = roster.memory.steps_within(self._watermark_blocks, steps)
        # Already over it: nothing more could be paged out, and growth will not change that.
        return below if below > 0 else steps

    def _copy_ns(self, request: Request) -> i64:
        if request.computed > self._max_tokens:
            raise OverflowError("one page-out would take days")
        return max(request.computed * self._token_ps // PS_PER_NS, i64(1))

    def _set_alarm(self) -> None:
        self.alarm_ns = NEVER
        if self._going_out.size > 0:
            self.alarm_ns = self._going_out.head_key()
        if self._coming_in.size > 0:
            self.alarm_ns = min(self.alarm_ns, self._coming_in.head_key())
