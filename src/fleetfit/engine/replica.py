"""One server: plan a step, run it, hand out its tokens."""

from typing import final

from mypy_extensions import i64

from fleetfit.engine.batcher import Batcher
from fleetfit.engine.cost import StepTimer
from fleetfit.engine.eviction import eviction_rule
from fleetfit.engine.gaps import GapHistograms
from fleetfit.engine.heap import RequestHeap
from fleetfit.engine.jump import PS_PER_NS, Jump
from fleetfit.engine.request import Request
from fleetfit.engine.request_list import RequestList
from fleetfit.engine.roster import Roster
from fleetfit.engine.schedulers import SCHEDULERS
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.transfers import Transfers
from fleetfit.engine.turn_batcher import TurnBatcher


@final
class Replica:
    def __init__(
        self, index: i64, pool: PoolSpec, prefill_only: bool, transfers: Transfers, gaps: GapHistograms
    ) -> None:
        scheduler = SCHEDULERS[pool.scheduler](pool, prefill_only)
        roster = Roster(pool, scheduler, gaps)
        eviction = eviction_rule(pool, roster)
        self.index = index
        self.prefill_only = prefill_only
        self.roster = roster
        self.eviction = eviction
        self._batcher: Batcher = (TurnBatcher if scheduler.takes_turns else Batcher)(pool, roster, eviction, transfers)
        self._takes_turns = scheduler.takes_turns
        self._async = pool.async_scheduling
        self._separate_first_token = pool.separate_first_token
        self._timer = StepTimer(pool.cost)
        self._gaps = gaps
        # Requests that no plan has seen yet, in the order they came.
        self._unseen = RequestHeap()
        self._offers: i64 = 0

        self.jump = Jump()
        self.running = False
        self.due = False
        self.busy_ns: i64 = 0
        # What routers go by.
        self.load: i64 = 0
        self.unprefilled_tokens: i64 = 0
        self.load_changed = False
        # Requests that have ended here, for the fleet to collect.
        self.ended = RequestList()

    def receive(self, request: Request, now_ns: i64) -> None:
        request.replica = self.index
        request.ticket = -1
        self.load += 1
        if not request.prefilled:
            self.unprefilled_tokens += request.prompt_tokens
        self.offer(request, now_ns)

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
        if self.load == 0:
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
        if self._takes_turns:
            self._batcher.charge(self.jump)
        decoders = self.roster.decoders
        if decoders.count > 0:
            decoders.advance(self.jump)
            while decoders.count > 0 and decoders.steps_until_one_ends() == 0:
                request = decoders.by_last_step.head()
                self.roster.take(request)
                self._end(request)
        grants = self._batcher.grants
        for slot in range(grants.requests.size):
            self._end_grant(grants.requests.items[slot])
        if self._takes_turns:
            self._batcher.review(self.jump.end_ns)
        grants.clear()

    def _see_until(self, time_ns: i64, now_ns: i64) -> None:
        while self._unseen.size > 0 and self._unseen.head_key() <= time_ns:
            self._see(self._unseen.pop(), now_ns)

    def _see(self, request: Request, now_ns: i64) -> None:
        if request.ticket < 0:
            self.roster.start_turn(request, self.roster.scheduler.rank(request))
        self.roster.enqueue(request, now_ns)

    def _start(self, now_ns: i64, overlaps_host: bool) -> None:
        batcher, decoders = self._batcher, self.roster.decoders
        steps = i64(1) if self._unseen.size > 0 else batcher.steps_unchanged()
        if decoders.windows.size > 0:
            steps = min(steps, decoders.measure_windows())
        work_ps = self._timer.gpu_ps(batcher.grants, decoders)
        floor_ps = self._timer.host_ps(decoders.count + batcher.grants.requests.size)
        if not overlaps_host:
            work_ps, floor_ps = work_ps + floor_ps, i64(0)
        if batcher.stall_ns > 0:
            work_ps = max(max(work_ps, floor_ps), i64(PS_PER_NS)) + batcher.stall_ns * PS_PER_NS
        self.jump.begin(now_ns, work_ps, self._timer.growth_ps(decoders), floor_ps, steps)
        if self._takes_turns or self.eviction.swaps:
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
            self.unprefilled_tokens -= request.prompt_tokens
            self.load_changed = True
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
        request.computed -= 1
        if not self.prefill_only:
            self.roster.enqueue(request, now_ns)
            return
        request.source = self.index
        request.pinned_blocks = request.blocks
        request.blocks = 0
        request.recovering = False
        self._end(request)

    def _emit(self, request: Request, now_ns: i64) -> None:
        if request.first_token_ns < 0:
            request.first_token_ns = now_ns
        else:
            gap_ns = now_ns - request.last_token_ns
            self._gaps.add(request.gap_group, gap_ns)
            request.max_gap_ns = max(request.max_gap_ns, gap_ns)
        request.last_token_ns = now_ns
        request.known += 1
        request.recovering = False

    def _end(self, request: Request) -> None:
        self.load -= 1
        self.load_changed = True
        self.ended.append(request)
        if self._async:
            self._batcher.linger(request.blocks)
        else:
            self.roster.memory.release(request)
