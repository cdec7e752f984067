"""One server: plan a step, run it, hand out its tokens."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.backlog import Backlog
from fleetfit.engine.batcher import Batcher
from fleetfit.engine.cost import StepTimer
from fleetfit.engine.decoders import Decoders
from fleetfit.engine.eviction import eviction_rule
from fleetfit.engine.fair_batcher import FairBatcher
from fleetfit.engine.gaps import GapHistograms
from fleetfit.engine.heap import RequestHeap
from fleetfit.engine.jump import PS_PER_NS, Jump
from fleetfit.engine.request import GONE, ON_REPLICA, Request
from fleetfit.engine.request_list import RequestList
from fleetfit.engine.roster import Roster
from fleetfit.engine.schedulers import SCHEDULERS
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.transfers import Transfers
from fleetfit.engine.turn_batcher import TurnBatcher

_MILLION: Final = 1_000_000


@final
class Replica:
    def __init__(
        self,
        index: i64,
        pool: PoolSpec,
        prefill_only: bool,
        transfers: Transfers,
        gaps: GapHistograms,
        backlog: Backlog | None,
    ) -> None:
        scheduler = SCHEDULERS[pool.scheduler](pool, prefill_only)
        roster = Roster(pool, scheduler, gaps)
        eviction = eviction_rule(pool, roster)
        self.index = index
        # How many replicas had this index before it.
        self.life: i64 = 0
        self.prefill_only = prefill_only
        self.roster: Final = roster
        self.eviction: Final = eviction
        batcher = TurnBatcher if scheduler.takes_turns else FairBatcher if scheduler.by_tenant else Batcher
        self._batcher: Final[Batcher] = batcher(pool, roster, eviction, transfers)
        self._reorders = scheduler.takes_turns or scheduler.by_tenant
        self._async = pool.async_scheduling
        self._separate_first_token = pool.separate_first_token
        self._timer: Final = StepTimer(pool)
        self._gaps: Final = gaps
        self._backlog: Final = backlog
        self._no_decoders: Final = Decoders(1, 0, gaps) if pool.prefill_first else roster.decoders
        # Tokens a speculative step, and the fraction carried over, in millionths. 0 without speculation.
        self._yield: i64 = 0 if pool.draft is None else pool.draft.yield_millionths
        self._credit: i64 = 0
        # Requests that no plan has seen yet, in the order they came.
        self._unseen: Final = RequestHeap()
        self._offers: i64 = 0

        self.jump: Final = Jump()
        self.running = False
        self.due = False
        self.busy_ns: i64 = 0
        # What routers go by.
        self.load: i64 = 0
        self.prompt_tokens: i64 = 0
        self.unprefilled_tokens: i64 = 0
        self.pending_tokens: i64 = 0
        self.load_changed = False
        # Requests whose KV it keeps for a transfer.
        self.pins: i64 = 0
        # Requests that have ended here, for the fleet to collect.
        self.ended: Final = RequestList()

    def receive(self, request: Request, now_ns: i64) -> None:
        request.replica = self.index
        request.ticket = -1
        request.place = ON_REPLICA
        request.admitted = False
        self.roster.present += 1
        self.roster.unadmitted += 1
        self.load += 1
        self.prompt_tokens += request.prompt_tokens
        if not request.prefilled:
            self.unprefilled_tokens += request.prompt_tokens
            self.pending_tokens += request.pending_tokens
        self.offer(request, now_ns)

    def abandon(self, request: Request) -> None:
        """Its client has given up. It leaves the load now, and the replica when a plan can drop it."""
        if not request.admitted:
            self.roster.unadmitted -= 1
        if not request.prefilled:
            self._count_prefilled(request)
        self._count_ended(request)
        self.roster.abandoned.append(request)
        self.roster.has_abandoned = True

    def used_blocks(self, time_ns: i64) -> i64:
        return self.roster.memory.used_blocks(self._tokens_into_jump(time_ns))

    def hit_tokens(self, request: Request, now_ns: i64) -> i64:
        memory = self.roster.memory
        if memory.cache.idle_blocks > 0 and memory.hit_tokens(request) > 0:
            memory.settle(self._tokens_into_jump(now_ns))
        return memory.hit_tokens(request)

    def offer(self, request: Request, now_ns: i64) -> None:
        """Keep a new or landed request for the first plan that can see it."""
        if self.jump.end_ns < now_ns:
            self._see(request, now_ns)
        else:
            self._unseen.push(request, now_ns, self._offers)
            self._offers += 1

    def cut_jump(self, now_ns: i64) -> None:
        """Stop at the first plan that can see what has just happened."""
        self.jump.end_by(now_ns, i64(1) if self._async else i64(0))

    def plan(self, now_ns: i64) -> None:
        """Start the next steps, if there is work."""
        batcher = self._batcher
        if self.roster.present == 0:
            batcher.release_lingering()
            return
        if self._async and self.jump.end_ns == now_ns:
            if self._unseen.size > 0:
                self._see_until(self.jump.last_step_start_ns(), now_ns)
            planned_ahead = batcher.fill(now_ns)
            batcher.release_lingering()
            if planned_ahead:
                self._start(now_ns, overlaps_host=True)
                return
        if self._unseen.size > 0:
            self._see_until(now_ns, now_ns)
        while not batcher.fill(now_ns):
            if not batcher.evicted:
                return
        self._start(now_ns, overlaps_host=False)

    def end_jump(self) -> None:
        self.running = False
        self.busy_ns += self.jump.end_ns - self.jump.start_ns - self._batcher.stall_ns
        decoders = self.roster.decoders
        steps = i64(0) if decoders.count == 0 or self._batcher.decoders_sit_out() else self.jump.steps
        tokens = self._speculate() if self._yield > 0 and steps > 0 else steps
        if self._reorders:
            self._batcher.charge(steps, tokens)
        if steps == 0:
            decoders.sat_out = decoders.count > 0
        else:
            self._batcher.reserve.steps_since_eviction += steps
            decoders.advance(self.jump, tokens)
            while decoders.count > 0 and decoders.steps_until_one_ends() <= 0:
                request = decoders.by_last_step.head()
                self.roster.take(request)
                self._end(request)
        grants = self._batcher.grants
        for slot in range(grants.requests.size):
            self._end_grant(grants.requests.items[slot])
        if self._reorders:
            self._batcher.review(self.jump.end_ns)
        grants.clear()
        if not self._async:
            self._batcher.release_lingering()

    def _speculate(self) -> i64:
        self._credit += self._yield
        tokens = self._credit // _MILLION
        self._credit -= tokens * _MILLION
        return tokens

    def _tokens_into_jump(self, time_ns: i64) -> i64:
        """For how many more tokens each decoder has taken blocks by this time."""
        if not self.running or self._batcher.decoders_sit_out():
            return 0
        return self.roster.memory.stride if self.jump.steps == 1 else self.jump.steps_to_reach(time_ns)

    def _see_until(self, time_ns: i64, now_ns: i64) -> None:
        while self._unseen.size > 0 and self._unseen.head_key() <= time_ns:
            self._see(self._unseen.pop(), now_ns)

    def _see(self, request: Request, now_ns: i64) -> None:
        if request.ticket < 0:
            self.roster.start_turn(request, self.roster.scheduler.rank(request))
            if self.roster.tenants is not None:
                self.roster.tenants.lift(request.tenant)
        self.roster.enqueue(request, now_ns)

    def _start(self, now_ns: i64, overlaps_host: bool) -> None:
        batcher = self._batcher
        decoders = self._no_decoders if batcher.decoders_sit_out() else self.roster.decoders
        steps = i64(1) if self._unseen.size > 0 or self._yield > 0 or decoders.sat_out else batcher.steps_unchanged()
        if decoders.windows.size > 0:
            steps = min(steps, decoders.measure_windows())
        work_ps = self._timer.gpu_ps(batcher.grants, decoders)
        floor_ps = self._timer.host_ps(decoders.count + batcher.grants.requests.size)
        if not overlaps_host:
            work_ps, floor_ps = work_ps + floor_ps, i64(0)
        if batcher.stall_ns > 0:
            work_ps = max(max(work_ps, floor_ps), i64(PS_PER_NS)) + batcher.stall_ns * PS_PER_NS
        self.jump.begin(now_ns, work_ps, self._timer.growth_ps(decoders), floor_ps, steps)
        if self._reorders or self.eviction.swaps:
            self.jump.end_by(min(batcher.review_ns(), self.eviction.alarm_ns), 0)
        self.running = True

    def _end_grant(self, request: Request) -> None:
        now_ns = self.jump.end_ns
        if request.computed < request.known:
            self._batcher.set_aside(request, now_ns)
            return
        request.decoding = True
        if not request.prefilled:
            request.prefilled = True
            request.prefilled_ns = now_ns
            if not request.abandoned:
                self._count_prefilled(request)
            if self.prefill_only or self._separate_first_token:
                self._defer_first_token(request, now_ns)
                return
        self._emit(request, now_ns)
        if request.known == request.final_tokens:
            self._end(request)
        else:
            self.roster.join_decoders(request)

    def _defer_first_token(self, request: Request, now_ns: i64) -> None:
        """A decode of the last prompt token will emit it, here or on a decode replica."""
        if self.prefill_only and request.abandoned:
            self._end(request)
            return
        request.computed -= 1
        if not self.prefill_only:
            self.roster.enqueue(request, now_ns)
            return
        request.source = self.index
        request.source_life = self.life
        self.pins += 1
        request.pinned_blocks = request.blocks
        request.pinned_named_blocks = request.named_blocks
        request.blocks = request.named_blocks = 0
        request.recovering = False
        self._end(request)

    def _emit(self, request: Request, now_ns: i64) -> None:
        if request.first_token_ns < 0:
            request.first_token_ns = now_ns
            if self._backlog is not None and not request.abandoned:
                self._backlog.answer(request, now_ns)
        else:
            gap_ns = now_ns - request.last_token_ns
            self._gaps.add(request.gap_group, gap_ns)
            request.max_gap_ns = max(request.max_gap_ns, gap_ns)
        request.last_token_ns = now_ns
        request.known += 1
        request.recovering = False
        if self.roster.tenants is not None:
            self.roster.tenants.charge_output(request, 1)

    def _end(self, request: Request) -> None:
        request.place = GONE
        self.roster.present -= 1
        self._batcher.linger(request)
        if not request.abandoned:
            self._count_ended(request)
            self.ended.append(request)

    def _count_prefilled(self, request: Request) -> None:
        self.unprefilled_tokens -= request.prompt_tokens
        self.pending_tokens -= request.pending_tokens
        self.load_changed = True

    def _count_ended(self, request: Request) -> None:
        self.load -= 1
        self.prompt_tokens -= request.prompt_tokens
        self.load_changed = True
