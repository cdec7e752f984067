"""Continuous batching as vLLM does it: who is in a replica's next step."""

from mypy_extensions import i64

from fleetfit.engine.eviction.recompute import Recompute
from fleetfit.engine.grants import Grants
from fleetfit.engine.jump import Jump
from fleetfit.engine.min_tree import NEVER
from fleetfit.engine.request import Request
from fleetfit.engine.roster import Roster
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.transfers import Transfers


class Batcher:
    """Decides a step; `Replica` runs it."""

    def __init__(self, pool: PoolSpec, roster: Roster, eviction: Recompute, transfers: Transfers) -> None:
        self._token_budget: i64 = pool.token_budget
        self._max_num_seqs: i64 = pool.max_num_seqs
        self._chunked_prefill = pool.chunked_prefill
        self._reserve_full_prompt = pool.reserve_full_prompt
        self.roster = roster
        self.eviction = eviction
        self._transfers = transfers
        self.grants = Grants(pool.cost.window_tokens)
        # Whether the latest plan evicted a request.
        self.evicted = False
        self.stall_ns: i64 = 0
        # What requests that have ended still hold, under async scheduling.
        self._lingering_slots: i64 = 0
        self._lingering_blocks: i64 = 0
        self._freed_after_plan = False

    def fill(self, now_ns: i64) -> bool:
        """Choose the next step's requests. False if there are none."""
        self.evicted = False
        self._freed_after_plan = False
        if self.eviction.swaps:
            self.eviction.before_plan(now_ns)
        self._serve_running(now_ns)
        if self.roster.queued() > 0:
            self._admit(now_ns)
        if self.eviction.swaps:
            self.stall_ns = self.eviction.stall_ns(now_ns)
        return self.roster.decoders.count + self.grants.requests.size > 0

    def steps_unchanged(self) -> i64:
        """For how many steps the batch just chosen would be chosen again, if nothing arrives."""
        if self.grants.requests.size > 0 or self.evicted or self._freed_after_plan or self.stall_ns > 0:
            return 1
        memory = self.roster.memory
        steps = memory.steps_within(memory.blocks, self.roster.decoders.steps_until_one_ends())
        return self.eviction.steps_undisturbed(steps) if self.eviction.swaps else steps

    def review_ns(self) -> i64:
        """A time at which the order of service changes by itself."""
        return NEVER

    def charge(self, jump: Jump) -> None:
        """The steps have run, and their tokens are yet to be handed out."""

    def review(self, now_ns: i64) -> None:
        """The tokens have been handed out."""

    def set_aside(self, request: Request, now_ns: i64) -> None:
        """The request's chunk has left it half prefilled."""
        self.roster.half_prefilled = request

    def linger(self, blocks: i64) -> None:
        """Keep a sequence slot and these held blocks out of the next plan."""
        self._lingering_slots += 1
        self._lingering_blocks += blocks

    def release_lingering(self) -> None:
        if self._lingering_slots > 0:
            self.roster.memory.free(self._lingering_blocks)
            self._lingering_slots = 0
            self._lingering_blocks = 0
            self._freed_after_plan = self.roster.queued() > 0

    def _serve_running(self, now_ns: i64) -> None:
        roster, memory = self.roster, self.roster.memory
        while True:
            request = roster.half_prefilled
            if request is None:
                if memory.will_have_room(0):
                    return
            else:
                tokens = min(request.known - request.computed, self._budget_left())
                if memory.will_have_room(memory.blocks_short(request, request.computed + tokens)):
                    self._grant(request, tokens, now_ns)
                    return
            self._evict(self._victim(), now_ns)

    def _admit(self, now_ns: i64) -> None:
        roster = self.roster
        while not self.evicted and roster.queued() > 0 and self._has_slot() and self._budget_left() > 0:
            if roster.resident.size > 0:
                request = roster.resident.head()
                self._grant(request, min(request.known - request.computed, self._budget_left()), now_ns)
                continue
            request = roster.waiting.head()
            cached = self._cached_tokens(request)
            tokens = min(request.known - request.computed - cached, self._budget_left())
            blocks = self._blocks_to_start(request, cached, tokens)
            if blocks < 0 or not roster.memory.has_room(blocks):
                return
            self._start(request, cached, tokens, now_ns)

    def _victim(self) -> Request | None:
        return self.roster.first_to_evict(self.roster.decoders.by_last_step, self.roster.half_prefilled)

    def _evict(self, request: Request | None, now_ns: i64) -> None:
        assert request is not None, "memory is overdrawn with nobody to evict"
        self.eviction.evict(request, now_ns)
        self.evicted = True

    def _cached_tokens(self, request: Request) -> i64:
        return self.roster.survivors.tokens(request) if request.cached_blocks > 0 else i64(0)

    def _blocks_to_start(self, request: Request, cached: i64, tokens: i64) -> i64:
        """The free blocks that a queued request needs for this grant; -1 if no memory would let it start."""
        memory = self.roster.memory
        if request.kv_is_elsewhere():
            paging_blocked = request.host_blocks > 0 and not self.eviction.can_page_in()
            return i64(-1) if paging_blocked else memory.blocks_for(request.known)
        through = request.computed + cached + tokens
        if through < request.known and not self._chunked_prefill:
            return -1
        whole = self._reserve_full_prompt and request.blocks == 0
        return memory.blocks_short(request, request.known if whole else through)

    def _start(self, request: Request, cached: i64, tokens: i64, now_ns: i64) -> None:
        """Grant a queued request its tokens, or begin to fetch its KV."""
        roster = self.roster
        if not request.kv_is_elsewhere():
            if request.cached_blocks > 0:
                roster.survivors.reclaim(request, cached)
                request.computed = cached
            self._grant(request, tokens, now_ns)
            return
        roster.take(request)
        roster.memory.hold(request, request.known)
        if request.host_blocks > 0:
            self.eviction.page_in(request, now_ns)
        elif self._transfers.start(request, now_ns):
            roster.enqueue(request, now_ns)

    def _grant(self, request: Request, tokens: i64, now_ns: i64) -> None:
        self.roster.take(request)
        if request.started_ns < 0:
            request.started_ns = now_ns
        elif request.interrupted_since_ns >= 0:
            request.interrupted_ns += now_ns - request.interrupted_since_ns
            request.interrupted_since_ns = -1
        self.grants.add(request, tokens)
        self.roster.memory.hold(request, request.computed)

    def _has_slot(self) -> bool:
        return self.roster.decoders.count + self.grants.requests.size + self._lingering_slots < self._max_num_seqs

    def _budget_left(self) -> i64:
        return self._token_budget - self.roster.decoders.count - self.grants.prefill_tokens - self.grants.decode_tokens
