"""Preemption that keeps a request's KV in host memory. docs/simulator.md states the rules of both kinds."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, RequestHeap, RequestList
from fleetfit.engine.request import Request, RequestStatus
from fleetfit.engine.scheduler import Preemption, Scheduler
from fleetfit.engine.spec import PS_PER_NS, SwapSpec

# This is three days. A stall of that length still fits in picoseconds.
_MAX_BACKLOG_NS: Final = 1 << 48


@final
class HostSwap(Preemption):
    """Swaps to finite host memory, over a link that copies in both directions while the GPU computes."""

    def __init__(self, spec: SwapSpec) -> None:
        super().__init__()
        self.swaps = True
        self._free_host_blocks: i64 = spec.host_blocks
        self._token_ps: i64 = spec.token_ps
        self._max_tokens: i64 = _MAX_BACKLOG_NS * PS_PER_NS // max(spec.token_ps, 1)
        self._watermark_blocks: i64 = spec.watermark_blocks
        # In both heaps, a request's key is the time at which its copy ends.
        self._swapping_out: Final = RequestHeap()
        self._swapping_in: Final = RequestHeap()
        self._link_out_free_ns: i64 = 0

    def preempt(self, scheduler: Scheduler, request: Request, now_ns: i64) -> None:
        scheduler.remove(request)
        request.mark_preempted(now_ns)
        if request.num_blocks > self._free_host_blocks:
            scheduler.requeue_to_recompute(request, now_ns)
            return
        request.status = RequestStatus.SWAPPING
        request.num_host_blocks = request.num_blocks
        self._free_host_blocks -= request.num_blocks
        scheduler.kv_cache.start_swap_out(request)
        self.swapped_out_tokens += request.num_computed_tokens
        self._link_out_free_ns = max(self._link_out_free_ns, now_ns) + self._copy_ns(request)
        if self._link_out_free_ns - now_ns > _MAX_BACKLOG_NS:
            raise OverflowError("page-outs would queue for days")
        self._swapping_out.push(request, self._link_out_free_ns, 0)
        self._set_alarm()

    def finish_swaps(self, scheduler: Scheduler, now_ns: i64) -> None:
        scheduler.kv_cache.evict_overwritten(0)
        if self.alarm_ns > now_ns:
            return
        while self._swapping_out.min_key() <= now_ns:
            request = self._swapping_out.pop()
            scheduler.kv_cache.finish_swap_out(request)
            scheduler.enqueue(request, now_ns)
        if self._swapping_in.min_key() <= now_ns:
            request = self._swapping_in.pop()
            self.forget(request)
            scheduler.enqueue(request, now_ns)
        self._set_alarm()

    def swap_out_ahead(self, scheduler: Scheduler, now_ns: i64) -> None:
        kv_cache = scheduler.kv_cache
        while not kv_cache.will_have_room(kv_cache.max_blocks - self._watermark_blocks):
            victim = scheduler.resident.last_in_queue_order(None)
            if victim is None or victim.num_blocks > self._free_host_blocks:
                return
            self.preempt(scheduler, victim, now_ns)
            scheduler.output.has_preempted = True
            kv_cache.evict_for_step()

    def can_swap_in(self) -> bool:
        return self._swapping_in.size == 0

    def swap_in(self, scheduler: Scheduler, request: Request, now_ns: i64) -> None:
        request.status = RequestStatus.SWAPPING
        scheduler.kv_cache.cache_computed_blocks(request)
        self.swapped_in_tokens += request.num_computed_tokens
        self._swapping_in.push(request, now_ns + self._copy_ns(request), 0)
        self._set_alarm()

    def forget(self, request: Request) -> None:
        self._free_host_blocks += request.num_host_blocks
        request.num_host_blocks = 0

    def stall_ns(self, scheduler: Scheduler, now_ns: i64) -> i64:
        if scheduler.kv_cache.has_room(0):
            return 0
        freed_blocks: i64 = 0
        until_ns = now_ns
        for request in sorted(self._swapping_out.to_list(), key=lambda request: request.heap_key):
            freed_blocks += request.num_blocks
            until_ns = request.heap_key
            if scheduler.kv_cache.has_room(-freed_blocks):
                break
        return until_ns - now_ns

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        if scheduler.kv_cache.num_swapping_blocks > 0 and scheduler.num_queued() > 0:
            # The decode batch may grow into the room that a queued request is waiting for.
            return 1
        if scheduler.resident.size == 0:
            return max_steps
        steps = scheduler.kv_cache.steps_within(self._watermark_blocks, max_steps)
        # If use is over the watermark already, nothing more could be swapped out, and growth will not change that.
        return steps if steps > 0 else max_steps

    def _copy_ns(self, request: Request) -> i64:
        if request.num_computed_tokens > self._max_tokens:
            raise OverflowError("one page-out would take days")
        return max(request.num_computed_tokens * self._token_ps // PS_PER_NS, i64(1))

    def _set_alarm(self) -> None:
        self.alarm_ns = min(self._swapping_out.min_key(), self._swapping_in.min_key())


@final
class FixedDelaySwap(Preemption):
    """Swaps with no link: a request is away for a fixed time, and comes back whether or not there is room.

    The scheduler sees unlimited memory and so never preempts. Any overflow is swapped out before the next step.
    """

    def __init__(self, delay_ns: i64) -> None:
        super().__init__()
        self.swaps = True
        self._delay_ns = delay_ns
        # The requests from `_first_away` on are away, in the order they left. Their `queued_ns` says when that was.
        self._away: Final = RequestList()
        self._first_away: i64 = 0
        # These hold blocks and may be swapped out before this step, with the next victim first.
        self._candidates: Final = RequestHeap()

    def finish_swaps(self, scheduler: Scheduler, now_ns: i64) -> None:
        scheduler.kv_cache.evict_overwritten(0)
        while self._next_return_ns() <= now_ns:
            request = self._away.items[self._first_away]
            self._first_away += 1
            self.swapped_in_tokens += request.num_computed_tokens
            scheduler.kv_cache.allocate_blocks(request, request.num_host_blocks)
            request.num_host_blocks = 0
            scheduler.kv_cache.cache_computed_blocks(request)
            scheduler.kv_cache.evict_overwritten(0)
            scheduler.move_to_back(request)
            self._candidates.push(request, -request.rank, request.index)
        if scheduler.aborted:
            # The scheduler is about to drop aborted requests, and finds them only in its own queues.
            self._requeue_candidates(scheduler, now_ns)

    def swap_out_overflow(self, scheduler: Scheduler, now_ns: i64) -> None:
        if scheduler.kv_cache.used_blocks(0) > scheduler.kv_cache.num_blocks:
            self._swap_out(scheduler, now_ns)
        self._requeue_candidates(scheduler, now_ns)
        if 2 * self._first_away > self._away.size:
            self._away.drop_first(self._first_away)
            self._first_away = 0
        self.alarm_ns = self._next_return_ns()

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        return min(max_steps, scheduler.kv_cache.steps_within(scheduler.kv_cache.num_blocks, max_steps) + 1)

    def _next_return_ns(self) -> i64:
        if self._first_away == self._away.size:
            return NEVER
        return self._away.items[self._first_away].queued_ns + self._delay_ns

    def _swap_out(self, scheduler: Scheduler, now_ns: i64) -> None:
        kv_cache, resident = scheduler.kv_cache, scheduler.resident
        while scheduler.running.size > 0:
            scheduler.pause(scheduler.running.requests.peek(), now_ns)
        while scheduler.running_prefills.size > 0:
            scheduler.pause(scheduler.running_prefills.peek(), now_ns)
        for slot in range(resident.size):
            request = resident.items[slot]
            self._candidates.push(request, -request.rank, request.index)
        resident.clear()
        while kv_cache.num_held_blocks > kv_cache.num_blocks and self._candidates.size > 0:
            request = self._candidates.pop()
            request.mark_preempted(now_ns)
            request.status = RequestStatus.SWAPPING
            request.queued_ns = now_ns
            request.num_host_blocks = request.num_blocks
            kv_cache.free(request, may_return=True)
            self.swapped_out_tokens += request.num_computed_tokens
            self._away.append(request)

    def _requeue_candidates(self, scheduler: Scheduler, now_ns: i64) -> None:
        for slot in range(self._candidates.size):
            request = self._candidates.items[slot]
            if request.status == RequestStatus.SWAPPING:
                scheduler.enqueue(request, now_ns)
            else:
                # It was resident all along, so its wait for a boost goes on.
                scheduler.resident.push_in_queue_order(request)
        self._candidates.clear()
