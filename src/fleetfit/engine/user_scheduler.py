"""The scheduler whose batch a user's policy forms. It checks each choice, and docs/python.md states its rules."""

from typing import Any, Final, Protocol, final

from mypy_extensions import i64

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER, RequestList
from fleetfit.engine.kv_cache import CacheHit, KVCacheManager
from fleetfit.engine.kv_transfer import KVConnector
from fleetfit.engine.queue_order import RequestQueue, UserOrder
from fleetfit.engine.request import Request, RequestStatus, queue_position
from fleetfit.engine.scheduler import Parts, Preemption, Scheduler, SchedulingPolicy
from fleetfit.engine.spec import PS_PER_NS, PoolSpec
from fleetfit.engine.step_time import Jump, SchedulerOutput, StepTimer

# A policy that is called this often, while no request gets a token or ends its prefill, is going round in circles.
MAX_FRUITLESS_CALLS: Final = 100_000


class _BatchFormer(Protocol):
    """What else `PoolSpec.user_scheduler` must return, where the pool has `forms_batch`."""

    only_on_change: bool

    def view(self, scheduler: "UserScheduler", request: Request) -> object: ...

    def schedule(self, scheduler: "UserScheduler") -> None: ...


@final
class UserScheduler(Scheduler):
    """The decode batch is in each step by itself. All else is the policy's choice, made with the public methods."""

    def __init__(self, pool: PoolSpec, preemption: Preemption, running: DecodeBatch, connector: KVConnector | None):
        order, queue = UserOrder(pool), _ListedQueue()
        parts = Parts(SchedulingPolicy(order, queue), preemption, running, connector)
        super().__init__(pool, parts, KVCacheManager(pool, running))
        self.wakes_itself = True
        self.former: Final[_BatchFormer] = order.policy
        self._only_on_change = self.former.only_on_change
        self._queue: Final = queue
        # This has what the policy is shown of each request that is here.
        self.views: Final = queue.views
        queue.scheduler = self
        self._timer: Final = StepTimer(pool)
        self._trial: Final = SchedulerOutput(pool.cost.window_tokens)
        self.now_ns: i64 = 0
        self.is_choosing = False
        self._has_changed = False
        self._seen_counts: tuple[i64, i64, i64, i64] = (0, 0, 0, 0)
        self._num_fruitless_calls: i64 = 0

    def schedule(self, now_ns: i64) -> SchedulerOutput:
        self.output.clear()
        self.now_ns = now_ns
        self.preemption.finish_swaps(self, now_ns)
        if self._has_aborted:
            aborted = self.aborted
            self.drop_aborted()
            for request in aborted:
                if request.status == RequestStatus.FINISHED:
                    self.views.pop(request, None)
        if self._is_due() or self.running.size == 0 or self.policy.alarm_ns <= now_ns or self.is_overdrawn():
            self.policy.alarm_ns = NEVER
            if len(self.views) > 0:
                self._num_fruitless_calls += 1
                self.is_choosing = True
                self.former.schedule(self)
                self.is_choosing = False
            self._has_changed = self.output.requests.size > 0 or self.output.has_preempted
            self._seen_counts = self._counts()
        self.kv_cache.evict_for_step()
        self.running.add_to_step(self.output)
        self.output.stall_ns = self.preemption.stall_ns(self, now_ns)
        return self.output

    def steps_unchanged(self) -> i64:
        if self._is_due() or self.output.stall_ns > 0:
            return 1
        return self.kv_cache.steps_within(self.kv_cache.max_blocks, self.running.steps_until_one_finishes())

    def idle_until_ns(self) -> i64:
        return self.alarm_ns() if self._num_arrivals > self.num_finished else i64(NEVER)

    def update_from_output(self, jump: Jump, num_new_tokens: i64) -> RequestList:
        is_fruitful = self.output.batch_size > 0
        for slot in range(self.output.requests.size):
            is_fruitful = is_fruitful or self.output.requests.items[slot].num_uncomputed_tokens() == 0
        if is_fruitful:
            self._num_fruitless_calls = 0
        finished = super().update_from_output(jump, num_new_tokens)
        for slot in range(finished.size):
            del self.views[finished.items[slot]]
        return finished

    def _is_due(self) -> bool:
        return self._has_changed or not self._only_on_change or self._counts() != self._seen_counts

    def _counts(self) -> tuple[i64, i64, i64, i64]:
        """One of these changes when a request arrives, ends, has its blocks freed, or has moved its KV."""
        return self._num_arrivals, self.num_finished, self._num_deferred_slots, self.num_queued()

    # What the policy sees

    def waiting_views(self) -> list[Any]:
        """Returns the queue in the order in which vLLM would admit it."""
        if self.resident.size == 0:
            return self._queue.ordered_views.copy()
        return self.views_in_order(self.resident.to_list()) + self._queue.ordered_views

    def views_in_order(self, requests: list[Request]) -> list[Any]:
        requests.sort(key=queue_position)
        return [self.views[request] for request in requests]

    def free_blocks(self) -> i64:
        """Returns the blocks that are left once the decode batch has its own, and the swaps under way have ended."""
        kv_cache = self.kv_cache
        return kv_cache.max_blocks - kv_cache.used_blocks(kv_cache.tokens_per_decode) + kv_cache.num_swapping_blocks

    def is_overdrawn(self) -> bool:
        return not self.kv_cache.will_have_room(0)

    def find_hit(self, request: Request) -> CacheHit:
        """As in vLLM, the decode batch has taken its blocks by the time that a waiting request looks for its own."""
        if request.num_blocks == 0:
            self.kv_cache.evict_overwritten(i64(0) if self.is_overdrawn() else self.kv_cache.tokens_per_decode)
        return self.kv_cache.get_computed_blocks(request)

    # In the next four, `max_tokens` is -1 for as many as the token budget allows.

    def blocks_needed(self, request: Request, max_tokens: i64) -> i64:
        hit = self.find_hit(request)
        end = request.num_computed_tokens + hit.tokens + self._num_tokens(request, hit, max_tokens)
        return self._blocks_to_reach(request, hit, end)

    def broken_rule(self, request: Request, max_tokens: i64) -> str:
        """Returns the name of the rule that scheduling a queued or prefilling request would break, or an empty text."""
        is_running = request.status == RequestStatus.RUNNING_PREFILL
        if not (is_running or self.has_slot()):
            return "max_num_seqs"
        hit = self.find_hit(request)
        num_tokens = self._num_tokens(request, hit, max_tokens)
        if num_tokens > self.token_budget():
            return "token budget"
        if self.blocks_to_admit(request, hit, num_tokens) < 0:
            return "one swap-in at a time" if request.has_remote_kv() else "no chunked prefill"
        blocks = self.blocks_needed(request, max_tokens)
        if request.num_blocks > 0 and blocks == 0 and not is_running:
            return ""
        if not self.kv_cache.will_have_room(blocks):
            return "KV blocks"
        # A step waits for a swap to free the blocks of those that are running, but not of one that it admits.
        return "" if is_running or self.kv_cache.has_room(blocks) else "swap-out under way"

    def predict_ns(self, request: Request | None, max_tokens: i64) -> i64:
        """Returns the time of the step as it stands, or with this request too. It leaves out any wait for a swap."""
        trial, output = self._trial, self.output
        trial.requests.clear()
        trial.num_prefill_tokens, trial.num_decode_tokens = output.num_prefill_tokens, output.num_decode_tokens
        trial.attention_pairs, trial.window_pairs = output.attention_pairs, output.window_pairs
        trial.context_tokens, trial.window_context_tokens = output.context_tokens, output.window_context_tokens
        trial.num_loaded_tokens = output.num_loaded_tokens
        self.running.add_to_step(trial)
        if request is not None:
            hit = self.find_hit(request)
            num_tokens = self._num_tokens(request, hit, max_tokens)
            request.num_computed_tokens += hit.tokens
            trial.add(request, num_tokens, hit.host_tokens)
            request.num_computed_tokens -= hit.tokens
        gpu_ps = self._timer.gpu_ps(trial)
        host_ps = self._timer.host_ps(trial.batch_size + trial.requests.size + output.requests.size)
        return (max(gpu_ps, host_ps) if self.is_ahead else gpu_ps + host_ps) // PS_PER_NS

    # What the policy does

    def schedule_request(self, request: Request, max_tokens: i64) -> None:
        """Adds a request for which `broken_rule` has found nothing. If its KV is remote, starts to fetch that."""
        hit, was_remote = self.find_hit(request), request.has_remote_kv()
        self.admit(request, hit, self._num_tokens(request, hit, max_tokens), self.now_ns)
        if was_remote and request.status == RequestStatus.RESIDENT:
            self._schedule_resident(request, self.now_ns)

    def preempt_to_recompute(self, request: Request) -> None:
        Preemption().preempt(self, request, self.now_ns)
        self.output.has_preempted = True

    def rule_broken_by_step(self) -> str:
        """Returns the name of the rule that the step breaks as a whole, or an empty text."""
        if self.is_overdrawn():
            return "KV blocks"
        if self._num_fruitless_calls >= MAX_FRUITLESS_CALLS:
            return "progress"
        if self.running.size + self.output.requests.size > 0 or self.output.has_preempted or self.is_ahead:
            return ""
        # The end of a swap or of a transfer has the policy called again.
        is_moving = len(self.views) > self.num_queued() + self.running_prefills.size
        is_timed = self.now_ns < self.policy.alarm_ns < NEVER
        if is_moving or self.kv_cache.num_pinned_requests > 0 or is_timed:
            self.policy.alarm_ns = self.policy.alarm_ns if is_timed else i64(NEVER)
            return ""
        return "no idle replica"

    def _num_tokens(self, request: Request, hit: CacheHit, max_tokens: i64) -> i64:
        limit = max(self.token_budget(), i64(1)) if max_tokens < 0 else max_tokens
        return min(request.num_uncomputed_tokens() - hit.tokens, limit)


@final
class _ListedQueue(RequestQueue):
    """Keeps its requests' views in order, so that no call has to sort them. Its heap stays empty."""

    def __init__(self) -> None:
        super().__init__()
        self.scheduler: UserScheduler | None = None
        self.views: Final[dict[Request, object]] = {}
        self.ordered_views: Final[list[object]] = []
        self._ordered: Final[list[Request]] = []

    def add_new(self, request: Request) -> None:
        assert self.scheduler is not None
        self.views[request] = self.scheduler.former.view(self.scheduler, request)
        self.add(request)

    def add(self, request: Request) -> None:
        position = self._position_of(request)
        self._ordered.insert(position, request)
        self.ordered_views.insert(position, self.views[request])
        self.size += 1

    def remove(self, request: Request) -> None:
        position = self._position_of(request)
        self._ordered.pop(position)
        self.ordered_views.pop(position)
        self.size -= 1

    def _position_of(self, request: Request) -> int:
        low, high = 0, len(self._ordered)
        while low < high:
            middle = (low + high) // 2
            if self._ordered[middle].precedes(request):
                low = middle + 1
            else:
                high = middle
        return low
