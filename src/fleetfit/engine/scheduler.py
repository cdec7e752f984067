"""vLLM's V1 scheduler: continuous batching with chunked prefill, under a token budget and a paged KV cache.

Another server's scheduler is a subclass, such as those in `servers.py`. Any of them is given a `SchedulingPolicy`,
which says who goes first, and a `Preemption`, which says what becomes of a request that loses its blocks.
docs/simulator.md states the rules.
"""

from typing import Final, NamedTuple

from mypy_extensions import i64

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER, RequestHeap, RequestList
from fleetfit.engine.kv_cache import CacheHit, KVCacheManager
from fleetfit.engine.kv_transfer import KVConnector
from fleetfit.engine.queue_order import QueueOrder, RequestQueue
from fleetfit.engine.request import Request, RequestStatus, queue_position
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.step_time import Jump, SchedulerOutput


class Scheduler:
    """Decides what is in each step of one replica, and hands out the step's tokens.

    A replica calls `schedule`, asks `steps_unchanged` how often it may repeat that step, runs the steps, and calls
    `update_from_output`. The public methods under "Moving requests" and "Admission" are for policies and preemptions.
    """

    def __init__(self, pool: PoolSpec, parts: "Parts", kv_cache: KVCacheManager) -> None:
        policy, preemption, running, connector = parts
        self.policy: Final = policy
        self.preemption: Final = preemption
        self.kv_cache: Final = kv_cache
        self._connector: Final = connector

        # A queued request is waiting, or it is resident if its KV is on the GPU already, as it is after a transfer.
        self.waiting: Final = policy.queue
        self.resident: Final = RequestHeap()
        # A running request is in the decode batch, or it is between two chunks of its prefill.
        self.running: Final = running
        self.running_prefills: Final = RequestHeap()
        self.output: Final = SchedulerOutput(pool.cost.window_tokens)
        # Their clients have given up on these requests, which have not been dropped yet.
        self.aborted: list[Request] = []
        self._has_aborted = False
        self._finished: Final = RequestList()
        # Finished requests keep their sequence slots and blocks until `free_deferred`.
        self._num_deferred_slots: i64 = 0
        self._deferred_frees: Final = RequestList()
        self._has_freed_since_schedule = False
        # These running requests are in earlier steps that have yet to end. Only a pipeline has any.
        self.num_in_flight: i64 = 0
        # The step is being scheduled while the last one runs.
        self.is_ahead = False
        # It may have a step to schedule at `idle_until_ns`, though nothing arrives.
        self.wakes_itself = preemption.swaps
        # Nothing but the token budget and free blocks decides the chunks of a prompt, so `chunks_unchanged` can tell.
        self.foresees_chunks = False
        # These three count from the replica's start.
        self._num_arrivals: i64 = 0
        self.num_admitted: i64 = 0
        self.num_finished: i64 = 0

        self._max_num_batched_tokens: i64 = pool.token_budget
        self._max_num_seqs: i64 = pool.max_num_seqs
        # Each request in the decode batch takes this much of the token budget.
        self.budget_per_decode: i64 = pool.tokens_per_decode
        self.reserves_full_prompt = pool.reserve_full_prompt
        self._chunked_prefill = pool.chunked_prefill
        self._async_scheduling = pool.async_scheduling
        self._is_prefill_only = pool.role == "prefill"
        self._defers_first_token = pool.role == "prefill" or pool.separate_first_token

    def add_request(self, request: Request, now_ns: i64) -> None:
        self.policy.assign_rank(request)
        self.move_to_back(request)
        self.waiting.add_new(request)
        self._mark_queued(request, RequestStatus.WAITING, now_ns)

    def abort_request(self, request: Request) -> None:
        """The next call of `schedule` that finds the request queued or running will drop it."""
        self.aborted.append(request)
        self._has_aborted = True

    # Scheduling a step

    def schedule(self, now_ns: i64) -> SchedulerOutput:
        """Returns the next step: the running requests first, and then as many of the queued ones as fit."""
        self.output.clear()
        self._has_freed_since_schedule = False
        if self.preemption.swaps or self._has_aborted:
            self.preemption.finish_swaps(self, now_ns)
            self.drop_aborted()
            self.preemption.swap_out_overflow(self, now_ns)
        self._schedule_running(now_ns)
        if self.num_queued() > 0:
            if self.policy.is_preemptive:
                self.policy.schedule_queued(self, now_ns)
            else:
                self._schedule_queued(now_ns)
        self.running.add_to_step(self.output)
        if self.preemption.swaps:
            self.output.stall_ns = self.preemption.stall_ns(self, now_ns)
        return self.output

    def steps_unchanged(self) -> i64:
        """Returns how many times in a row `schedule` would return this same step, if no request arrived."""
        if self._may_change_at_once():
            return 1
        steps = self.kv_cache.steps_within(self.kv_cache.max_blocks, self.running.steps_until_one_finishes())
        if self.preemption.swaps:
            steps = self.preemption.steps_unchanged(self, steps)
        return self.policy.steps_unchanged(self, steps)

    def chunks_unchanged(self) -> i64:
        """Returns how many times in a row `schedule` would run this step's decode batch and a chunk like its only one.

        Such a chunk uses up the token budget, so nobody else is admitted. The prompt's last chunk is left out.
        """
        request, chunk_tokens = self.output.requests.items[0], self.output.num_prefill_tokens
        # Routers would see shared blocks being cached one chunk after another.
        if request.num_computed_tokens < request.num_shared_tokens() or self.output.num_loaded_tokens > 0:
            return 1
        steps = min(1 + (request.num_uncomputed_tokens() - 1) // chunk_tokens, self.running.steps_until_one_finishes())
        while steps > 1:
            blocks = self.kv_cache.num_new_blocks(request, request.num_computed_tokens + (steps - 1) * chunk_tokens)
            if self.kv_cache.steps_within(self.kv_cache.max_blocks - blocks, steps) == steps:
                return steps
            steps >>= 1
        return 1

    def repeat_chunk(self, times: i64) -> None:
        """Gives the step's only listed request the tokens and blocks of this many more chunks."""
        request = self.output.requests.items[0]
        request.num_computed_tokens += times * self.output.num_prefill_tokens
        self.kv_cache.allocate_slots(request, request.num_computed_tokens)

    def alarm_ns(self) -> i64:
        """Returns the next time at which the schedule changes without a step or an arrival causing it."""
        return min(self.policy.alarm_ns, self.preemption.alarm_ns)

    def idle_until_ns(self) -> i64:
        return self.preemption.alarm_ns

    def _may_change_at_once(self) -> bool:
        """Returns whether this step does more than decode, or has left room that the next `schedule` could use."""
        return (
            self.output.requests.size > 0
            or self.output.has_preempted
            or self.output.stall_ns > 0
            or self._has_freed_since_schedule
            or self.running.has_skipped_step
        )

    def _schedule_running(self, now_ns: i64) -> None:
        """Finds blocks for the decode batch and for the next chunk of a prefill, preempting until there are enough."""
        # Only a chunk that used up the token budget leaves a prefill unfinished, so there is at most one.
        while self.running_prefills.size > 0:
            request = self.running_prefills.peek()
            num_new_tokens = min(request.num_uncomputed_tokens(), self.token_budget())
            blocks = self.kv_cache.num_new_blocks(request, request.num_computed_tokens + num_new_tokens)
            if self.kv_cache.will_have_room(blocks):
                self._schedule_tokens(request, num_new_tokens, 0, now_ns)
                return
            self.preempt(self.victim(), now_ns)
        while not self.kv_cache.will_have_room(0):
            self.preempt(self.victim(), now_ns)
        self.kv_cache.evict_for_step()

    def _schedule_queued(self, now_ns: i64) -> None:
        """Admits requests in order, resident ones first, and stops at the first that does not fit."""
        while not self.output.has_preempted and self.num_queued() > 0 and self.has_slot() and self.token_budget() > 0:
            if self.resident.size > 0:
                self._schedule_resident(self.resident.peek(), now_ns)
            elif not self._try_waiting(self.waiting.peek(), now_ns):
                return

    def _schedule_resident(self, request: Request, now_ns: i64) -> None:
        self._schedule_tokens(request, min(request.num_uncomputed_tokens(), self.token_budget()), 0, now_ns)

    def _try_waiting(self, request: Request, now_ns: i64) -> bool:
        """Admits the request if it fits, and returns whether it did."""
        hit = self.kv_cache.get_computed_blocks(request)
        num_new_tokens = min(request.num_uncomputed_tokens() - hit.tokens, self.token_budget())
        blocks = self.blocks_to_admit(request, hit, num_new_tokens)
        if blocks < 0 or not self.kv_cache.has_room(blocks):
            return False
        self.admit(request, hit, num_new_tokens, now_ns)
        return True

    def drop_aborted(self) -> None:
        if not self._has_aborted:
            return
        for request in sorted(self.aborted, key=queue_position):
            is_in_flight = request.status == RequestStatus.RUNNING and not self.running.requests.contains(request)
            if request.is_queued() or (request.is_running() and not is_in_flight):
                self.remove(request)
                request.status = RequestStatus.FINISHED
                self.num_finished += 1
                if request.num_blocks > 0:
                    self.kv_cache.free(request, may_return=True)
                self.preemption.forget(request)
                if request.num_pinned_blocks > 0 and self._connector is not None:
                    self._connector.release_source(request)
        self.aborted = [request for request in self.aborted if request.status != RequestStatus.FINISHED]
        self._has_aborted = len(self.aborted) > 0

    # Admission

    def num_queued(self) -> i64:
        return self.resident.size + self.waiting.size

    def free_slots(self) -> i64:
        """Returns how many more requests the step can take within `max_num_seqs`."""
        num_running = self.running.size + self.running_prefills.size + self.output.requests.size
        return self._max_num_seqs - num_running - self.num_in_flight - self._num_deferred_slots

    def has_slot(self) -> bool:
        return self.free_slots() > 0

    def token_budget(self) -> i64:
        """Returns how many more tokens the step can take."""
        scheduled = self.output.num_prefill_tokens + self.output.num_decode_tokens
        return self._max_num_batched_tokens - self.running.size * self.budget_per_decode - scheduled

    def blocks_to_admit(self, request: Request, hit: CacheHit, num_new_tokens: i64) -> i64:
        """Returns how many blocks must be free to admit a queued request, or -1 if no number would be enough."""
        end = request.num_computed_tokens + hit.tokens + num_new_tokens
        if request.has_remote_kv():
            if request.num_host_blocks > 0 and not self.preemption.can_swap_in():
                return -1
        elif end < request.num_tokens and not self._chunked_prefill:
            return -1
        return self._blocks_to_reach(request, hit, end)

    def _blocks_to_reach(self, request: Request, hit: CacheHit, end: i64) -> i64:
        if request.num_blocks > 0:
            return self.kv_cache.num_new_blocks(request, end)
        is_whole = self.reserves_full_prompt or request.has_remote_kv()
        return self.kv_cache.blocks_for(request.num_tokens if is_whole else end) - hit.blocks_in_use

    def admit(self, request: Request, hit: CacheHit, num_new_tokens: i64, now_ns: i64) -> None:
        """Gives a queued request its cache hit and these tokens. If its KV is remote, starts to fetch that instead."""
        self._mark_admitted(request, hit.tokens)
        if hit.blocks > 0:
            self.kv_cache.cache_blocks(request, hit.blocks)
        if not request.has_remote_kv():
            request.num_computed_tokens += hit.tokens
            self._schedule_tokens(request, num_new_tokens, hit.host_tokens, now_ns)
            return
        self.remove(request)
        self.kv_cache.allocate_slots(request, request.num_tokens)
        if request.num_host_blocks > 0:
            self.preemption.swap_in(self, request, now_ns)
        else:
            self.kv_cache.cache_prompt_blocks(request, request.num_prompt_tokens)
            self._start_transfer(request, hit.blocks, now_ns)
        self.kv_cache.evict_for_step()

    def _mark_admitted(self, request: Request, hit_tokens: i64) -> None:
        if not request.is_admitted:
            request.is_admitted = True
            self.num_admitted += 1
            self.policy.on_admitted(request)
        if request.scheduled_ns < 0:
            request.num_cached_tokens = hit_tokens

    def _start_transfer(self, request: Request, hit_blocks: i64, now_ns: i64) -> None:
        assert self._connector is not None
        request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
        num_tokens = request.num_prompt_tokens - hit_blocks * self.kv_cache.block_size
        if self._connector.start_load(request, num_tokens, now_ns):
            self.enqueue(request, now_ns)

    def _schedule_tokens(self, request: Request, num_new_tokens: i64, num_loaded_tokens: i64, now_ns: i64) -> None:
        self._add_to_step(request, num_new_tokens, num_loaded_tokens, now_ns)
        self.kv_cache.allocate_slots(request, request.num_computed_tokens)
        self.kv_cache.cache_prompt_blocks(request, request.num_computed_tokens)
        self.kv_cache.evict_for_step()

    def _add_to_step(self, request: Request, num_new_tokens: i64, num_loaded_tokens: i64, now_ns: i64) -> None:
        self.remove(request)
        request.mark_scheduled(now_ns)
        self.output.add(request, num_new_tokens, num_loaded_tokens)
        # As in vLLM, tokens count as computed from when they are scheduled.
        request.num_computed_tokens += num_new_tokens

    # Updating after a step

    def update_from_output(self, jump: Jump, num_new_tokens: i64) -> RequestList:
        """Hands out the tokens of the steps that have run, of which each in the decode batch gets `num_new_tokens`.

        Returns the requests that finished here and were not aborted. The list is valid until the next call.
        """
        self._finished.clear()
        if self.output.batch_size > 0:
            self.policy.charge_batch(self, jump.steps, num_new_tokens)
            self.running.advance(jump, num_new_tokens)
            while self.running.steps_until_one_finishes() <= 0:
                request = self.running.requests.peek()
                self._leave_batch(request)
                self._finish(request)
        else:
            self.running.skip_step()
        for slot in range(self.output.requests.size):
            self._update_request(self.output.requests.items[slot], jump.end_ns)
        self.policy.after_step(self, jump.end_ns)
        return self._finished

    def free_deferred(self) -> None:
        """Frees the slots and blocks of finished requests. Async scheduling does so only after the next `schedule`."""
        if self._num_deferred_slots > 0:
            for slot in range(self._deferred_frees.size):
                request = self._deferred_frees.items[slot]
                self.kv_cache.free(request, request.may_repeat)
            self._deferred_frees.clear()
            self._num_deferred_slots = 0
            self._has_freed_since_schedule = self.num_queued() > 0

    def _update_request(self, request: Request, now_ns: i64) -> None:
        """Moves a scheduled request on: to its next chunk, to the decode batch, or to its end on this replica."""
        if request.num_uncomputed_tokens() > 0:
            if self.policy.is_preemptive:
                self.enqueue(request, now_ns)
            else:
                self.continue_prefill(request)
            return
        request.is_decoding = True
        if not request.is_prefilled():
            request.prefilled_ns = now_ns
            if self._defers_first_token:
                self._defer_first_token(request, now_ns)
                return
        self._append_output_token(request, now_ns)
        if request.num_tokens == request.num_final_tokens:
            self._finish(request)
        else:
            request.status = RequestStatus.RUNNING
            self.kv_cache.join_batch(request)
            self.running.add(request)

    def _append_output_token(self, request: Request, now_ns: i64) -> None:
        if request.first_token_ns < 0:
            request.first_token_ns = now_ns
        else:
            self.running.record_gap(request, now_ns - request.last_token_ns)
        request.last_token_ns = now_ns
        request.num_tokens += 1
        request.is_recomputing = False

    def _defer_first_token(self, request: Request, now_ns: i64) -> None:
        """The first token will come from decoding the last prompt token again, here or on a decode replica."""
        if not self._is_prefill_only:
            request.num_computed_tokens -= 1
            self.enqueue(request, now_ns)
            return
        if not request.is_aborted:
            request.num_computed_tokens -= 1
            request.is_recomputing = False
            self.kv_cache.pin(request)
        self._finish(request)

    def _finish(self, request: Request) -> None:
        request.status = RequestStatus.FINISHED
        self.num_finished += 1
        self._num_deferred_slots += 1
        if request.num_blocks > 0:
            self._deferred_frees.insert_by_index(request)
        if not request.is_aborted:
            self._finished.append(request)

    # Moving requests

    def victim(self) -> Request:
        """Returns the request to preempt next."""
        victim = self.policy.victim(self)
        assert victim is not None, "the KV cache is overdrawn, with nobody to preempt"
        return victim

    def preempt(self, request: Request, now_ns: i64) -> None:
        """Takes the blocks of a running or resident request, because another needs them."""
        self.preemption.preempt(self, request, now_ns)
        self.output.has_preempted = True

    def requeue_to_recompute(self, request: Request, now_ns: i64) -> None:
        """Frees the blocks of a request that has been removed. It waits again, to prefill its prompt and output."""
        if self._async_scheduling and request.is_decoding and request.num_computed_tokens > request.num_prompt_tokens:
            # Its last token is still on the GPU, so a block that this token fills cannot be cached yet.
            request.num_computed_tokens -= 1
        self.kv_cache.free(request, may_return=True)
        request.num_computed_tokens = 0
        request.is_decoding = False
        request.is_recomputing = True
        request.rank = self.policy.order.rerank(request)
        self.enqueue(request, now_ns)

    def pause(self, request: Request, now_ns: i64) -> None:
        """Makes a running request resident. It keeps its blocks."""
        self.remove(request)
        request.mark_interrupted(now_ns)
        self.enqueue(request, now_ns)

    def continue_prefill(self, request: Request) -> None:
        """Has the next step go on with a request whose last chunk has left its prefill unfinished."""
        request.status = RequestStatus.RUNNING_PREFILL
        self.running_prefills.push_in_queue_order(request)

    def running_requests(self) -> list[Request]:
        return self.running.requests.to_list() + self.running_prefills.to_list()

    def move_to_back(self, request: Request) -> None:
        """Puts a request that is in no queue behind all others of its rank."""
        request.arrival_order = self._num_arrivals
        self._num_arrivals += 1

    def enqueue(self, request: Request, now_ns: i64) -> None:
        """Queues a request that the scheduler has seen before, at the place that its rank and arrival order give it."""
        if request.num_blocks > 0:
            self.resident.push_in_queue_order(request)
            self._mark_queued(request, RequestStatus.RESIDENT, now_ns)
        else:
            self.waiting.add(request)
            self._mark_queued(request, RequestStatus.WAITING, now_ns)

    def remove(self, request: Request) -> None:
        """Takes out a queued or running request. It keeps its blocks, and the caller gives it its next status."""
        if request.status == RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status == RequestStatus.RESIDENT:
            self.resident.remove(request)
        elif request.status == RequestStatus.RUNNING_PREFILL:
            self.running_prefills.remove(request)
        else:
            self._leave_batch(request)

    def _mark_queued(self, request: Request, status: i64, now_ns: i64) -> None:
        request.status = status
        request.queued_ns = now_ns
        if self.policy.is_preemptive:
            self.policy.on_queued(request, now_ns)

    def _leave_batch(self, request: Request) -> None:
        self.running.remove(request)
        self.kv_cache.leave_batch(request)


class SchedulingPolicy:
    """Who goes first. This one is vLLM's: it orders the queue, and a request runs until it ends or memory runs out.

    `policies.py` has the policies whose order changes as requests are served.
    """

    def __init__(self, order: QueueOrder, queue: RequestQueue) -> None:
        self.order: Final = order
        self.queue: Final = queue
        # A preemptive policy admits requests itself, and a prefill queues again after each of its chunks.
        self.is_preemptive = False
        # The order next changes by itself at this time.
        self.alarm_ns: i64 = NEVER

    def assign_rank(self, request: Request) -> None:
        request.rank = self.order.rank(request)

    def victim(self, scheduler: Scheduler) -> Request | None:
        return scheduler.running.requests.last_in_queue_order(scheduler.running_prefills.last_in_queue_order(None))

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        """Returns for how many decode steps the policy would make the same choices."""
        return max_steps

    def schedule_queued(self, scheduler: Scheduler, now_ns: i64) -> None:
        """Admits queued requests to the step. It is called only if the policy is preemptive."""
        raise NotImplementedError

    def on_queued(self, request: Request, now_ns: i64) -> None:
        """The request has become waiting or resident. It is called only if the policy is preemptive."""

    def on_admitted(self, request: Request) -> None:
        """The replica has admitted the request for the first time."""

    def charge_batch(self, scheduler: Scheduler, steps: i64, num_new_tokens: i64) -> None:
        """The decode batch has run these steps, and each of its requests is about to get these tokens."""

    def after_step(self, scheduler: Scheduler, now_ns: i64) -> None:
        """All the tokens of the step have been handed out."""


class Preemption:
    """What becomes of a preempted request. This one is vLLM's: its KV is dropped, and computed again later.

    `swapping.py` has those that keep the KV in host memory. The methods after `preempt` are for them to fill in.
    """

    def __init__(self) -> None:
        self.swaps = False
        # The next swap ends at this time.
        self.alarm_ns: i64 = NEVER
        self.swapped_out_tokens: i64 = 0
        self.swapped_in_tokens: i64 = 0

    def preempt(self, scheduler: Scheduler, request: Request, now_ns: i64) -> None:
        scheduler.remove(request)
        request.mark_preempted(now_ns)
        scheduler.requeue_to_recompute(request, now_ns)

    def finish_swaps(self, scheduler: Scheduler, now_ns: i64) -> None:
        """Lets the swaps that have ended take effect, before anything else is scheduled."""

    def swap_out_overflow(self, scheduler: Scheduler, now_ns: i64) -> None:
        """Brings the blocks in use back within the cache's size, once aborted requests have been dropped."""

    def swap_out_ahead(self, scheduler: Scheduler, now_ns: i64) -> None:
        """Makes room that nobody needs yet. A preemptive policy calls it after admission."""

    def can_swap_in(self) -> bool:
        return False

    def swap_in(self, scheduler: Scheduler, request: Request, now_ns: i64) -> None:
        """Starts to bring back the KV of a request that has left the queue and has been given its blocks."""
        raise NotImplementedError

    def forget(self, request: Request) -> None:
        """Frees the host memory of an aborted request."""

    def stall_ns(self, scheduler: Scheduler, now_ns: i64) -> i64:
        """Returns how long the step that was just scheduled must wait for its blocks."""
        return 0

    def steps_unchanged(self, scheduler: Scheduler, max_steps: i64) -> i64:
        """Returns how many decode steps can run before their growth would set off a swap."""
        return max_steps


class Parts(NamedTuple):
    """What any scheduler is put together from, besides its KV cache."""

    policy: SchedulingPolicy
    preemption: Preemption
    running: DecodeBatch
    connector: KVConnector | None
