"""Batching for schedulers that take turns: a request can be paused, or evicted, for one that is ahead of it."""

from mypy_extensions import i64

from fleetfit.engine.batching.batcher import Batcher
from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.batching.turns import Turns
from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.eviction.recompute import Recompute
from fleetfit.engine.kv.transfers import Transfers
from fleetfit.engine.request import Request
from fleetfit.engine.spec import PoolSpec


class TurnBatcher(Batcher):
    def __init__(self, pool: PoolSpec, roster: Roster, eviction: Recompute, transfers: Transfers) -> None:
        super().__init__(pool, roster, eviction, transfers)
        self._turns = Turns(roster, self.grants, pool.boost_ns)

    def steps_unchanged(self) -> i64:
        if self.roster.waiting.size > 0 and not (self._reserve_full_prompt or self.roster.memory.cache.is_empty):
            # As its hit is evicted, a waiting request needs fewer blocks for its first chunk.
            return 1
        steps = super().steps_unchanged()
        return self._turns.steps_in_same_order(steps) if steps > 1 else steps

    def review_ns(self) -> i64:
        return self._turns.next_boost_ns()

    def charge(self, steps: i64, tokens: i64) -> None:
        self._turns.charge(steps, tokens)

    def review(self, now_ns: i64) -> None:
        self._turns.review(now_ns)

    def set_aside(self, request: Request, now_ns: i64) -> None:
        self.roster.enqueue(request, now_ns)

    def _victim(self) -> Request | None:
        return self.roster.first_to_evict(self.roster.resident, super()._victim())

    def _admit(self, now_ns: i64) -> None:
        self._admit_in_order(now_ns)
        if self.eviction.swaps and self.eviction.evict_ahead(now_ns):
            self.evicted = True

    def _admit_in_order(self, now_ns: i64) -> None:
        roster = self.roster
        waiting_barred = False
        while True:
            request = self._first_queued(waiting_barred or self.evicted)
            if request is None:
                return
            budget = self._budget_left()
            if not self._has_slot():
                last = roster.first_to_evict(roster.decoders.by_last_step, None)
                if last is None or not request.precedes(last):
                    return
                budget += self._decoder_tokens
            if budget <= 0:
                return
            cached = roster.memory.look_up(request)
            tokens = min(request.known - request.computed - cached, budget)
            blocks = self._blocks_to_start(request, cached, tokens)
            if self._evict_for(request, blocks, now_ns):
                cached = roster.memory.look_up(request)
                tokens = min(request.known - request.computed - cached, budget)
                blocks = self._blocks_to_start(request, cached, tokens)
            if blocks < 0 or (blocks > 0 and not roster.memory.has_room(blocks)):
                if request.blocks > 0:
                    return
                waiting_barred = True
                continue
            fetches = request.kv_is_elsewhere()
            if not (fetches or self._has_slot()):
                last = roster.first_to_evict(roster.decoders.by_last_step, None)
                assert last is not None
                roster.pause(last, now_ns)
            self._start(request, cached, tokens, now_ns)
            if not fetches and request.computed < request.known:
                return

    def _first_queued(self, waiting_barred: bool) -> Request | None:
        resident, waiting = self.roster.resident, self.roster.waiting
        if waiting.size > 0 and not waiting_barred and (resident.size == 0 or waiting.head().precedes(resident.head())):
            return waiting.head()
        return resident.head() if resident.size > 0 else None

    def _evict_for(self, request: Request, blocks: i64, now_ns: i64) -> bool:
        """Evict those behind the request, if that might free these blocks. True if any was."""
        roster, memory = self.roster, self.roster.memory
        if blocks <= 0 or memory.will_have_room(blocks):
            return False
        evictable = self._blocks_behind(request, roster.resident)
        evictable += self._blocks_behind(request, roster.decoders.by_last_step)
        if not memory.will_have_room(blocks - evictable):
            return False
        while not memory.will_have_room(blocks):
            victim = self._victim()
            if victim is None or not _may_evict(request, victim):
                break
            self._evict(victim, now_ns)
            memory.settle(memory.stride)
        return True

    def _blocks_behind(self, request: Request, among: RequestHeap) -> i64:
        roster, memory = self.roster, self.roster.memory
        blocks: i64 = 0
        for slot in range(among.size):
            other = among.items[slot]
            if _may_evict(request, other):
                blocks += other.blocks or memory.blocks_for(roster.decoders.known_tokens(other) + memory.stride - 1)
        return blocks


def _may_evict(request: Request, other: Request) -> bool:
    """Without KV a request must outrank the other, or equals would thrash."""
    return request.precedes(other) if request.blocks > 0 else request.rank < other.rank
