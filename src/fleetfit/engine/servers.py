"""The schedulers of SGLang and TensorRT-LLM, as changes to vLLM's. docs/simulator.md states the rules."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER, RequestList
from fleetfit.engine.kv_cache import CacheHit, KVCacheManager
from fleetfit.engine.request import Request, RequestStatus
from fleetfit.engine.scheduler import Parts, Scheduler
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.step_time import Jump, SchedulerOutput

# SGLang's `new_token_ratio` is the share of a request's possible output for which room is kept. It falls from the
# first of these values to the last over so many decode steps, and starts again after a preemption.
_FIRST_RATIO_THOUSANDTHS: Final = 700
_LAST_RATIO_THOUSANDTHS: Final = 98
_DECAY_STEPS: Final = 600


@final
class SGLangScheduler(Scheduler):
    """SGLang's two rules: prefills run first, in steps without the decode batch, and admission keeps room for output.

    A pool's settings may turn on either rule without the other.
    """

    def __init__(self, pool: PoolSpec, parts: Parts) -> None:
        super().__init__(pool, parts, KVCacheManager(pool, parts.running))
        self._prefill_first = pool.prefill_first
        if pool.prefill_first:
            self.budget_per_decode = 0
        self._retracts_by_output = pool.prefill_first and pool.scheduler == "fcfs"
        self._reserved_output_tokens: i64 = pool.reserved_output_tokens
        self._steps_since_preemption: i64 = 0

    def schedule(self, now_ns: i64) -> SchedulerOutput:
        output = super().schedule(now_ns)
        if self._prefill_first and output.num_prefill_tokens > 0:
            output.set_batch(0, 0)
            output.set_batch_windows(0, 0, NEVER)
        return output

    def steps_unchanged(self) -> i64:
        is_reserve_falling = self._reserved_output_tokens > 0 and self._steps_since_preemption < _DECAY_STEPS
        return i64(1) if is_reserve_falling and self.num_queued() > 0 else super().steps_unchanged()

    def update_from_output(self, jump: Jump, num_new_tokens: i64) -> RequestList:
        if self.output.batch_size > 0:
            self._steps_since_preemption += jump.steps
        return super().update_from_output(jump, num_new_tokens)

    def blocks_to_admit(self, request: Request, hit: CacheHit, num_new_tokens: i64) -> i64:
        blocks = super().blocks_to_admit(request, hit, num_new_tokens)
        return blocks if blocks < 0 or request.num_blocks > 0 else blocks + self._reserved_blocks()

    def victim(self) -> Request:
        if self._retracts_by_output:
            return max(self.running_requests(), key=self._retraction_key)
        return super().victim()

    def preempt(self, request: Request, now_ns: i64) -> None:
        super().preempt(request, now_ns)
        self._steps_since_preemption = 0

    def _reserved_blocks(self) -> i64:
        steps = min(self._steps_since_preemption, i64(_DECAY_STEPS))
        ratio = _FIRST_RATIO_THOUSANDTHS - steps * (_FIRST_RATIO_THOUSANDTHS - _LAST_RATIO_THOUSANDTHS) // _DECAY_STEPS
        num_running = self.running.size + self.output.requests.size + self.num_in_flight
        return num_running * self._reserved_output_tokens * ratio // 1000 // self.kv_cache.block_size

    def _retraction_key(self, request: Request) -> tuple[int, int, int]:
        """SGLang retracts the request with the least output, then the longest prompt, then the last to arrive."""
        is_in_batch = request.status == RequestStatus.RUNNING
        num_tokens = self.running.num_tokens_of(request) if is_in_batch else request.num_tokens
        return request.num_prompt_tokens - num_tokens, request.num_prompt_tokens, request.arrival_order


@final
class NoEvictScheduler(Scheduler):
    """TensorRT-LLM's `GUARANTEED_NO_EVICT`: admits a request only if all admitted ones can then run to their ends."""

    def __init__(self, pool: PoolSpec, parts: Parts) -> None:
        kv_cache = NoEvictKVCacheManager(pool, parts.running)
        super().__init__(pool, parts, kv_cache)
        self._reserving_cache: Final = kv_cache
        # The step that is being scheduled takes no prompt tokens.
        self.is_held = False

    def has_prompt(self) -> bool:
        """Returns whether it is in the middle of a prompt, or has a slot and blocks for the first that waits."""
        if self.running_prefills.size > 0:
            return True
        if self.waiting.size == 0 or self.running.size + self._num_deferred_slots >= self._max_num_seqs:
            return False
        request = self.waiting.peek()
        return self._reserving_cache.can_reserve(request, self.kv_cache.get_computed_blocks(request))

    def has_backlog(self) -> bool:
        """Returns whether it has requests outside the decode batch."""
        return self.num_queued() + self.running_prefills.size > 0

    def _schedule_running(self, now_ns: i64) -> None:
        if self.is_held:
            self.kv_cache.evict_for_step()
        else:
            super()._schedule_running(now_ns)

    def blocks_to_admit(self, request: Request, hit: CacheHit, num_new_tokens: i64) -> i64:
        if self.is_held and not request.is_decoding:
            return -1
        if request.num_blocks == 0 and not self._reserving_cache.can_reserve(request, hit):
            return -1
        return super().blocks_to_admit(request, hit, num_new_tokens)

    def admit(self, request: Request, hit: CacheHit, num_new_tokens: i64, now_ns: i64) -> None:
        if request.num_blocks == 0:
            self._reserving_cache.reserve(request)
        super().admit(request, hit, num_new_tokens, now_ns)


@final
class PrefillBalancer:
    """TensorRT-LLM's `attention_dp_config.enable_balance`: decides in which steps a replica's ranks take prompts."""

    def __init__(self, schedulers: list[Scheduler], timeout_steps: i64) -> None:
        self.schedulers: Final = [each for each in schedulers if isinstance(each, NoEvictScheduler)]
        self._timeout_steps = timeout_steps
        # The timeouts count from this step, whether or not any prompt is waiting.
        self._restart_step: i64 = 0
        # It must decide again at this step, even if no rank has changed.
        self.due_step: i64 = NEVER

    def decide(self, step: i64) -> bool:
        """Tells the schedulers whether they are held in this step, and returns whether they may prefill."""
        has_backlog = has_only_backlog = False
        all_have_prompts = True
        for scheduler in self.schedulers:
            scheduler.drop_aborted()
            if scheduler.has_backlog():
                has_backlog = True
                has_only_backlog = has_only_backlog or scheduler.running.size == 0
            all_have_prompts = all_have_prompts and scheduler.has_prompt()
        if all_have_prompts or has_only_backlog:
            self._restart_step, self.due_step = step, step + 1
            is_open = True
        else:
            steps_waited = (step - self._restart_step) % self._timeout_steps
            self.due_step = step + self._timeout_steps - steps_waited if has_backlog else i64(NEVER)
            is_open = steps_waited == 0
        for scheduler in self.schedulers:
            scheduler.is_held = not is_open
        return is_open


@final
class NoEvictKVCacheManager(KVCacheManager):
    """Also counts the blocks that requests will hold at their ends. Cached blocks stay until those are really taken."""

    def __init__(self, pool: PoolSpec, batch: DecodeBatch) -> None:
        super().__init__(pool, batch)
        self._is_prefill_only = pool.role == "prefill"
        self._num_reserved_blocks: i64 = 0

    def can_reserve(self, request: Request, hit: CacheHit) -> bool:
        shared_blocks = self.prefix_cache.num_shared + hit.blocks_in_use
        return self._num_reserved_blocks + self._blocks_to_finish(request) - shared_blocks <= self.max_blocks

    def reserve(self, request: Request) -> None:
        self._num_reserved_blocks += self._blocks_to_finish(request)

    def _free(self, request: Request, blocks: i64, cached_blocks: i64, computed_tokens: i64, may_return: bool) -> None:
        self._num_reserved_blocks -= self._blocks_to_finish(request)
        super()._free(request, blocks, cached_blocks, computed_tokens, may_return)

    def _blocks_to_finish(self, request: Request) -> i64:
        if self._is_prefill_only:
            return self.blocks_for(request.num_prompt_tokens)
        # The last token gets no KV, but the drafts of the last step do.
        return self.blocks_for(request.num_final_tokens - 2 + self.tokens_per_decode)
