"""The policies whose order changes as requests are served. docs/simulator.md states the rules.

Under round-robin, MLFQ and shortest remaining time, a request can be paused, or lose its blocks, for one that is ahead
of it. Fairness between tenants is by the virtual token counter (Sheng et al., OSDI 2024).
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, RequestHeap
from fleetfit.engine.queue_order import QueueOrder, RequestQueue
from fleetfit.engine.request import Request, RequestStatus, queue_position
from fleetfit.engine.scheduler import Scheduler, SchedulingPolicy


@final
class PreemptivePolicy(SchedulingPolicy):
    """Admits requests strictly in order, and changes that order by quanta, demotion and boosts."""

    def __init__(self, order: QueueOrder, boost_ns: int | None) -> None:
        super().__init__(order, RequestQueue())
        self.is_preemptive = True
        self._boost_ns: i64 = NEVER if boost_ns is None else boost_ns
        # With a boost, this has (when, who) for each time that a request below the top level was queued, oldest first.
        self._queued_below_top: Final[deque[tuple[int, Request]]] = deque()

    def assign_rank(self, request: Request) -> None:
        request.rank = self.order.rank(request)
        request.quantum_left = self.order.quantum(request.rank)

    def victim(self, scheduler: Scheduler) -> Request | None:
        return scheduler.resident.last_in_queue_order(super().victim(scheduler))

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        if max_steps == 1:
            return 1
        if self.queue.size > 0 and not (scheduler.reserves_full_prompt or scheduler.kv_cache.prefix_cache.is_empty):
            # As its hit is evicted, a waiting request needs fewer blocks for its first chunk.
            return 1
        # With nobody queued, a new quantum at the same rank changes only the arrival order. `after_step` catches up.
        is_contested = scheduler.num_queued() > 0
        batch = scheduler.running.requests
        for slot in range(batch.size):
            request = batch.items[slot]
            if request.quantum_left < max_steps and (is_contested or self.order.demote(request.rank) != request.rank):
                max_steps = request.quantum_left
        return max_steps

    # Admission

    def schedule_queued(self, scheduler: Scheduler, now_ns: i64) -> None:
        self._admit_in_order(scheduler, now_ns)
        scheduler.preemption.swap_out_ahead(scheduler, now_ns)

    def _admit_in_order(self, scheduler: Scheduler, now_ns: i64) -> None:
        kv_cache = scheduler.kv_cache
        is_waiting_blocked = False
        while True:
            request = self._first_queued(scheduler.resident, is_waiting_blocked or scheduler.output.has_preempted)
            if request is None:
                return
            token_budget = scheduler.token_budget()
            if not scheduler.has_slot():
                last = scheduler.running.requests.last_in_queue_order(None)
                if last is None or not request.precedes(last):
                    return
                token_budget += scheduler.budget_per_decode
            if token_budget <= 0:
                return
            hit = kv_cache.get_computed_blocks(request)
            num_new_tokens = min(request.num_uncomputed_tokens() - hit.tokens, token_budget)
            blocks = scheduler.blocks_to_admit(request, hit, num_new_tokens)
            if self._preempt_for(scheduler, request, blocks, now_ns):
                hit = kv_cache.get_computed_blocks(request)
                num_new_tokens = min(request.num_uncomputed_tokens() - hit.tokens, token_budget)
                blocks = scheduler.blocks_to_admit(request, hit, num_new_tokens)
            if blocks < 0 or (blocks > 0 and not kv_cache.has_room(blocks)):
                if request.status == RequestStatus.RESIDENT:
                    return
                is_waiting_blocked = True
                continue
            # A request that only fetches its KV takes no slot and no tokens.
            only_fetches = request.has_remote_kv()
            if not (only_fetches or scheduler.has_slot()):
                last = scheduler.running.requests.last_in_queue_order(None)
                assert last is not None
                scheduler.pause(last, now_ns)
            scheduler.admit(request, hit, num_new_tokens, now_ns)
            if only_fetches:
                continue
            # Recomputing is free, or it could use up every quantum that the request gets.
            if not request.is_recomputing:
                request.quantum_left -= 1
            if request.num_uncomputed_tokens() > 0:
                return

    def _first_queued(self, resident: RequestHeap, skips_waiting: bool) -> Request | None:
        if self.queue.size > 0 and not skips_waiting:
            request = self.queue.peek()
            if resident.size == 0 or request.precedes(resident.peek()):
                return request
        return resident.peek() if resident.size > 0 else None

    def _preempt_for(self, scheduler: Scheduler, request: Request, blocks: i64, now_ns: i64) -> bool:
        """Preempts requests behind this one, if that might free these blocks. Returns whether it tried."""
        kv_cache = scheduler.kv_cache
        if blocks <= 0 or kv_cache.will_have_room(blocks):
            return False
        if not kv_cache.will_have_room(blocks - _preemptible_blocks(scheduler, request)):
            return False
        while not kv_cache.will_have_room(blocks):
            victim = self.victim(scheduler)
            if victim is None or not _may_preempt(request, victim):
                break
            scheduler.preempt(victim, now_ns)
            kv_cache.evict_for_step()
        return True

    # Quanta, demotion and boosts

    def on_queued(self, request: Request, now_ns: i64) -> None:
        if self._boost_ns != NEVER and request.rank > 0:
            self._queued_below_top.append((int(now_ns), request))
            self.alarm_ns = min(self.alarm_ns, now_ns + self._boost_ns)

    def charge_batch(self, scheduler: Scheduler, steps: i64, num_new_tokens: i64) -> None:
        batch = scheduler.running.requests
        rank_change = num_new_tokens * self.order.rank_per_decode
        for slot in range(batch.size):
            request = batch.items[slot]
            request.quantum_left -= steps
            request.rank -= rank_change

    def after_step(self, scheduler: Scheduler, now_ns: i64) -> None:
        if self.order.ranks_by_work_left:
            self._rerank_scheduled(scheduler, now_ns)
        else:
            self._demote_spent(scheduler, now_ns)
        if self.alarm_ns <= now_ns:
            self._boost_starved(scheduler, now_ns)

    def _rerank_scheduled(self, scheduler: Scheduler, now_ns: i64) -> None:
        scheduled = scheduler.output.requests
        for slot in range(scheduled.size):
            request = scheduled.items[slot]
            is_queued = request.is_queued()
            if is_queued:
                scheduler.remove(request)
            request.rank = self.order.rerank(request)
            if is_queued:
                scheduler.enqueue(request, now_ns)

    def _demote_spent(self, scheduler: Scheduler, now_ns: i64) -> None:
        spent: list[Request] = []
        batch, scheduled = scheduler.running.requests, scheduler.output.requests
        for slot in range(batch.size):
            if batch.items[slot].quantum_left <= 0:
                spent.append(batch.items[slot])
        for slot in range(scheduled.size):
            request = scheduled.items[slot]
            if request.quantum_left <= 0 and request.is_queued():
                spent.append(request)
        if len(spent) > 1:
            spent.sort(key=lambda request: (-self._steps_overrun(request), request.rank, request.arrival_order))
        for request in spent:
            steps_overrun = self._steps_overrun(request)
            self._start_quantum(scheduler, request, self.order.demote(request.rank), now_ns)
            request.quantum_left -= steps_overrun

    def _steps_overrun(self, request: Request) -> i64:
        """Returns the steps that it has run of its next quantum. Only a jump with nobody queued can overrun one."""
        return -request.quantum_left % self.order.quantum(request.rank)

    def _boost_starved(self, scheduler: Scheduler, now_ns: i64) -> None:
        starved: dict[int, Request] = {}
        entries = self._queued_below_top
        while self.alarm_ns <= now_ns:
            queued_ns, request = entries.popleft()
            self.alarm_ns = i64(entries[0][0]) + self._boost_ns if entries else i64(NEVER)
            # A request that has moved on since, even to another replica, leaves a stale entry.
            if request.is_queued() and request.queued_ns == queued_ns and request.rank > 0:
                starved[request.index] = request
        for request in sorted(starved.values(), key=queue_position):
            self._start_quantum(scheduler, request, 0, now_ns)

    def _start_quantum(self, scheduler: Scheduler, request: Request, rank: i64, now_ns: i64) -> None:
        """Puts a queued or running request at the back of this rank, with a whole quantum."""
        is_queued = request.is_queued()
        if is_queued:
            scheduler.remove(request)
        request.rank = rank
        request.quantum_left = self.order.quantum(rank)
        scheduler.move_to_back(request)
        if is_queued:
            scheduler.enqueue(request, now_ns)


def _may_preempt(request: Request, other: Request) -> bool:
    """A request without blocks must have the smaller rank, or requests of one rank would preempt each other forever."""
    return request.precedes(other) if request.num_blocks > 0 else request.rank < other.rank


def _preemptible_blocks(scheduler: Scheduler, request: Request) -> i64:
    """Returns the blocks of all those that the request may preempt, whether or not others share them."""
    kv_cache, resident, batch = scheduler.kv_cache, scheduler.resident, scheduler.running
    blocks: i64 = 0
    for slot in range(resident.size):
        if _may_preempt(request, resident.items[slot]):
            blocks += resident.items[slot].num_blocks
    for slot in range(batch.size):
        other = batch.requests.items[slot]
        if _may_preempt(request, other):
            blocks += kv_cache.blocks_for(batch.num_tokens_of(other) + kv_cache.tokens_per_decode - 1)
    return blocks


# An output token counts as this many prompt tokens.
_OUTPUT_TOKEN_WEIGHT: Final = 2


@final
class FairQueue(RequestQueue):
    """Keeps a queue and a counter of service for each tenant. The tenant with the smallest counter goes first."""

    def __init__(self, token_prices: tuple[int, ...]) -> None:
        super().__init__()
        self._token_prices = token_prices
        self._counters: Final[dict[int, int]] = {}
        # Only the tenants that have a request waiting have a queue.
        self.queues: Final[dict[int, RequestHeap]] = {}
        self._last_admitted_tenant: i64 = 0

    def add_new(self, request: Request) -> None:
        if request.tenant not in self.queues:
            # A tenant earns no credit for the time in which it had nothing waiting.
            others = [self.counter(tenant) for tenant in self.queues]
            least = min(others) if others else self.counter(self._last_admitted_tenant)
            self._counters[request.tenant] = max(self.counter(request.tenant), least)
        self.add(request)

    def add(self, request: Request) -> None:
        if request.tenant not in self.queues:
            self.queues[request.tenant] = RequestHeap()
        self.queues[request.tenant].push_in_queue_order(request)
        self.size += 1

    def peek(self) -> Request:
        first: Request | None = None
        least = 0
        for tenant, queue in self.queues.items():
            counter = self.counter(tenant)
            if first is None or counter < least or (counter == least and queue.peek().precedes(first)):
                first, least = queue.peek(), counter
        assert first is not None
        return first

    def remove(self, request: Request) -> None:
        queue = self.queues[request.tenant]
        queue.remove(request)
        self.size -= 1
        if queue.size == 0:
            del self.queues[request.tenant]

    def counter(self, tenant: i64) -> int:
        return self._counters.get(tenant, 0)

    def charge_prompt(self, request: Request) -> None:
        self._charge(request.tenant, request.num_prompt_tokens)
        self._last_admitted_tenant = request.tenant

    def charge_output(self, request: Request, num_tokens: i64) -> None:
        self._charge(request.tenant, _OUTPUT_TOKEN_WEIGHT * num_tokens)

    def _charge(self, tenant: i64, num_tokens: int) -> None:
        self._counters[tenant] = self.counter(tenant) + num_tokens * self._token_prices[tenant]


@final
class FairPolicy(SchedulingPolicy):
    """Charges tenants for the tokens that a replica serves them, and preempts the tenant that has had the most."""

    def __init__(self, order: QueueOrder, tenants: FairQueue) -> None:
        super().__init__(order, tenants)
        self._tenants: Final = tenants

    def victim(self, scheduler: Scheduler) -> Request | None:
        return max(scheduler.running_requests(), key=self._victim_key, default=None)

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        # After any step another tenant may come to the front, with a request that fits.
        return i64(1) if len(self._tenants.queues) > 1 and scheduler.has_slot() else max_steps

    def on_admitted(self, request: Request) -> None:
        self._tenants.charge_prompt(request)

    def charge_batch(self, scheduler: Scheduler, steps: i64, num_new_tokens: i64) -> None:
        batch = scheduler.running
        for slot in range(batch.size):
            request = batch.requests.items[slot]
            tokens_left = request.num_final_tokens - batch.num_tokens_of(request)
            self._tenants.charge_output(request, min(num_new_tokens, tokens_left))

    def after_step(self, scheduler: Scheduler, now_ns: i64) -> None:
        scheduled = scheduler.output.requests
        for slot in range(scheduled.size):
            if scheduled.items[slot].last_token_ns == now_ns:
                self._tenants.charge_output(scheduled.items[slot], 1)

    def _victim_key(self, request: Request) -> tuple[int, int]:
        return self._tenants.counter(request.tenant), request.arrival_order
