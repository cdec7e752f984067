"""A replica of data-parallel ranks, which have a scheduler and a KV cache each, and step together.

A rank that only decodes is left alone until its own batch changes. Meanwhile its GPU time is a straight line in the
replica's count of steps, and the replica jumps along the highest of those lines. docs/simulator.md states the rules.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, RequestList
from fleetfit.engine.metrics import LongestSteps
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.scheduler import Scheduler
from fleetfit.engine.servers import PrefillBalancer
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.step_time import MAX_GROWTH_PS, MAX_JUMP_STEPS, Jump, SchedulerOutput, StepTimer

# vLLM's balancer counts a queued request more as the cache fills beyond half: up to four times in all.
_PENALTY_FROM_THOUSANDTHS: Final = 500
_PENALTY_SLOPE: Final = 6


@final
class DataParallelReplica(Replica):
    """Gives requests to its ranks, and times their common steps. Its own `scheduler` is merely the first rank's."""

    def __init__(
        self, index: i64, generation: i64, pool: PoolSpec, schedulers: list[Scheduler], timer: StepTimer
    ) -> None:
        clock = _Clock()
        super().__init__(index, generation, pool, schedulers[0], timer, clock.jump)
        self._clock: Final = clock
        self._ranks: Final = vec[_Rank]([_Rank(index, generation, pool, each, timer, clock) for each in schedulers])
        self._dp: i64 = pool.dp
        self._is_told_rank = pool.routes_to_ranks
        self._first_in_scan: i64 = 0
        self._prefill_balancer: Final = (
            PrefillBalancer(schedulers, pool.attention_dp_timeout_iters) if pool.holds_prefills else None
        )
        self.output = SchedulerOutput(0)
        self._finished: Final = RequestList()

        # Each rank must schedule again once the replica has run this many steps. That is `NEVER` for an idle one.
        self._due_step: Final = vec[i64]([NEVER] * pool.dp)
        # Each rank has run its present batch from this step on, at these costs. They are all 0 for an idle one.
        self._first_step: Final = vec[i64]([0] * pool.dp)
        self._first_ps: Final = vec[i64]([0] * pool.dp)
        self._growth_ps: Final = vec[i64]([0] * pool.dp)
        self._host_ps: Final = vec[i64]([0] * pool.dp)
        # All ranks together have this many tokens in a step.
        self._num_tokens: i64 = 0
        # The gaps of these ranks' decode batches are not those of the step, since they sit it out, or sat out the last.
        self._out_of_step: Final[list[_Rank]] = []

    def add_request(self, request: Request, now_ns: i64) -> None:
        if not self._is_told_rank:
            request.dp_rank = self._balance(now_ns)
        self._ranks[request.dp_rank].add_request(request, now_ns)
        self._count_load(request, 1)
        self._expect_input(request.dp_rank, now_ns)

    def deliver(self, request: Request, now_ns: i64) -> None:
        self._ranks[request.dp_rank].deliver(request, now_ns)
        self._expect_input(request.dp_rank, now_ns)

    def abort_request(self, request: Request) -> None:
        self._ranks[request.dp_rank].abort_request(request)
        self._count_load(request, -1)
        self._due_step[request.dp_rank] = 0

    def unpin(self, request: Request) -> None:
        self._ranks[request.source_dp_rank].unpin(request)
        if self._ranks[request.source_dp_rank].num_requests() > 0:
            self._due_step[request.source_dp_rank] = 0

    def _balance(self, now_ns: i64) -> i64:
        """Returns the rank with the lowest of vLLM's scores. Each scan starts a rank further on, which spreads ties."""
        dp_rank = best = self._first_in_scan
        self._first_in_scan = dp_rank + 1 if dp_rank + 1 < self._dp else i64(0)
        least: i64 = NEVER
        for _ in range(self._dp):
            score = 1000 * self._ranks[dp_rank].load
            if score < least:
                score += self._ranks[dp_rank].queue_penalty_thousandths(now_ns)
                if score == 0:
                    return dp_rank
                if score < least:
                    best, least = dp_rank, score
            dp_rank = dp_rank + 1 if dp_rank + 1 < self._dp else i64(0)
        return best

    def _expect_input(self, dp_rank: i64, now_ns: i64) -> None:
        """Makes the rank due at the first step whose scheduling can see what has just been delivered to it."""
        step = self._clock.steps_begun_before(now_ns) + i64(self._async_scheduling)
        self._due_step[dp_rank] = min(self._due_step[dp_rank], step)

    # Starting a step

    def start_step(self, now_ns: i64) -> None:
        self.output.requests.clear()
        if self._async_scheduling and self.jump.end_ns == now_ns:
            self._schedule_ranks(self._clock.steps, now_ns, is_ahead=True)
            if self._num_tokens > 0:
                self._run_ranks(now_ns, overlaps_host=True)
                return
        self._schedule_ranks(self._clock.steps + i64(self._async_scheduling), now_ns, is_ahead=False)
        if self._num_tokens > 0:
            self._run_ranks(now_ns, overlaps_host=False)

    def _schedule_ranks(self, due_by_step: i64, now_ns: i64, is_ahead: bool) -> None:
        if self._prefill_balancer is not None:
            self._hold_or_release(self._prefill_balancer, due_by_step, now_ns, is_ahead)
        due_step = self._due_step
        for dp_rank in range(self._dp):
            if due_step[dp_rank] <= due_by_step:
                self._schedule_rank(dp_rank, now_ns, is_ahead)

    def _hold_or_release(self, balancer: PrefillBalancer, due_by_step: i64, now_ns: i64, is_ahead: bool) -> None:
        """Decides from what the ranks' passes will see. If they may prefill, any that may have been held is due."""
        for dp_rank in range(self._dp):
            if self._due_step[dp_rank] <= due_by_step:
                if self._ranks[dp_rank].is_busy:
                    self._finish_rank(dp_rank)
                self._ranks[dp_rank].look(now_ns, is_ahead)
        if balancer.decide(self._clock.steps):
            for dp_rank in range(self._dp):
                if balancer.schedulers[dp_rank].has_backlog():
                    self._due_step[dp_rank] = 0

    def _schedule_rank(self, dp_rank: i64, now_ns: i64, is_ahead: bool) -> None:
        rank, step = self._ranks[dp_rank], self._clock.steps
        if rank.is_busy:
            self._finish_rank(dp_rank)
        output = rank.schedule_ahead(now_ns) if is_ahead else rank.schedule(now_ns)
        if output.is_empty():
            is_held_up = rank.scheduler.num_queued() + rank.input_queue.size > 0
            self._due_step[dp_rank] = step + 1 if is_held_up else i64(NEVER)
            return
        steps, growth_ps = rank.start(output), self._timer.growth_ps(output)
        self._due_step[dp_rank] = step + (steps if growth_ps <= MAX_GROWTH_PS else i64(1))
        self._first_step[dp_rank] = step
        self._first_ps[dp_rank] = self._timer.gpu_ps(output)
        self._growth_ps[dp_rank] = growth_ps
        self._host_ps[dp_rank] = self._timer.host_ps(output.batch_size + output.requests.size)
        self._num_tokens += rank.num_tokens
        for slot in range(output.requests.size):
            self.output.requests.append(output.requests.items[slot])
        if rank.scheduler.running.size > output.batch_size or rank.scheduler.running.has_skipped_step:
            self._out_of_step.append(rank)

    def _run_ranks(self, now_ns: i64, overlaps_host: bool) -> None:
        """Starts the clock on a jump that ends when a rank is due, or becomes slower than the slowest is now."""
        step, due_steps, first_steps = self._clock.steps, self._due_step, self._first_step
        firsts_ps, growths_ps, hosts_ps = self._first_ps, self._growth_ps, self._host_ps
        due_step: i64 = i64(NEVER) if self._prefill_balancer is None else self._prefill_balancer.due_step
        gpu_ps: i64 = -1
        growth_ps: i64 = 0
        max_growth_ps: i64 = 0
        host_ps: i64 = 0
        for dp_rank in range(self._dp):
            if due_steps[dp_rank] != NEVER:
                due_step = min(due_step, due_steps[dp_rank])
                host_ps = max(host_ps, hosts_ps[dp_rank])
                max_growth_ps = max(max_growth_ps, growths_ps[dp_rank])
                rank_ps = firsts_ps[dp_rank] + growths_ps[dp_rank] * (step - first_steps[dp_rank])
                if rank_ps > gpu_ps:
                    gpu_ps, growth_ps = rank_ps, growths_ps[dp_rank]
        steps = due_step - step
        if steps > 1 and max_growth_ps > growth_ps:
            steps = self._steps_as_slowest(gpu_ps, growth_ps, steps)
        gpu_ps += self._timer.expert_curve.at_ps(self._num_tokens)
        if overlaps_host:
            self.jump.begin(now_ns, gpu_ps, growth_ps, host_ps, steps)
        else:
            self.jump.begin(now_ns, gpu_ps + host_ps, growth_ps, 0, steps)
        self.is_busy = self._clock.is_running = True

    def _steps_as_slowest(self, gpu_ps: i64, growth_ps: i64, steps: i64) -> i64:
        """Returns for how many of these steps no rank overtakes the one that has these costs."""
        step, growths_ps = self._clock.steps, self._growth_ps
        for dp_rank in range(self._dp):
            gain_ps = growths_ps[dp_rank] - growth_ps
            if gain_ps > 0:
                lead_ps = gpu_ps - self._first_ps[dp_rank] - growths_ps[dp_rank] * (step - self._first_step[dp_rank])
                if gain_ps * (steps - 1) > lead_ps:
                    steps = lead_ps // gain_ps + 1
        return steps

    # Finishing a step

    def finish_step(self) -> RequestList:
        self.is_busy = False
        self._busy_ns += self.jump.end_ns - self.jump.start_ns
        self._clock.finish_jump()
        self._record_gaps()
        self._finished.clear()
        step, due_step = self._clock.steps, self._due_step
        for dp_rank in range(self._dp):
            if due_step[dp_rank] <= step and self._ranks[dp_rank].is_busy:
                self._finish_rank(dp_rank)
        return self._finished

    def _finish_rank(self, dp_rank: i64) -> None:
        rank = self._ranks[dp_rank]
        unprefilled_tokens, expected_prefill_tokens = rank.unprefilled_tokens, rank.expected_prefill_tokens
        finished = rank.catch_up()
        self._num_tokens -= rank.num_tokens
        self._first_ps[dp_rank] = self._growth_ps[dp_rank] = self._host_ps[dp_rank] = 0
        self.load -= finished.size
        self.unprefilled_tokens += rank.unprefilled_tokens - unprefilled_tokens
        self.expected_prefill_tokens += rank.expected_prefill_tokens - expected_prefill_tokens
        for slot in range(finished.size):
            request = finished.items[slot]
            # A request that has waited in a long queue has been made anew, without its rank.
            request.dp_rank = request.source_dp_rank = dp_rank
            self._finished.append(request)

    def _record_gaps(self) -> None:
        """All ranks count their decoding requests in one `BatchGaps`, so a jump is recorded once for all of them."""
        if len(self._out_of_step) == 0:
            self.scheduler.running.gaps.record(self.jump)
            return
        gaps = self.scheduler.running.gaps
        left_out = [request for rank in self._out_of_step for request in rank.scheduler.running.requests.to_list()]
        for request in left_out:
            gaps.remove(request.gap_group)
        gaps.record(self.jump)
        for request in left_out:
            gaps.add(request.gap_group)
        self._out_of_step.clear()

    # What routers, autoscalers and the timeline can see

    def ranks(self) -> list[Replica]:
        return [self._ranks[dp_rank] for dp_rank in range(self._dp)]

    def rank_at(self, dp_rank: i64) -> Replica:
        return self._ranks[dp_rank]

    def count_by_state(self) -> tuple[i64, i64, i64]:
        running: i64 = 0
        queued: i64 = 0
        resident: i64 = 0
        for rank in self._ranks:
            counts = rank.count_by_state()
            running, queued, resident = running + counts[0], queued + counts[1], resident + counts[2]
        return running, queued, resident

    def num_requests(self) -> i64:
        total: i64 = 0
        for rank in self._ranks:
            total += rank.num_requests()
        return total

    def num_unadmitted(self) -> i64:
        total: i64 = 0
        for rank in self._ranks:
            total += rank.num_unadmitted()
        return total

    def used_blocks(self, time_ns: i64) -> i64:
        total: i64 = 0
        for rank in self._ranks:
            total += rank.used_blocks(time_ns)
        return total

    def hit_tokens(self, request: Request, now_ns: i64) -> i64:
        longest: i64 = 0
        for rank in self._ranks:
            longest = max(longest, rank.hit_tokens(request, now_ns))
        return longest


@final
class _Clock:
    """The steps that the ranks of one replica have in common."""

    def __init__(self) -> None:
        self.jump: Final = Jump()
        self.is_running = False
        # This many steps came before the jump that is running.
        self.steps: i64 = 0
        self.longest_steps: Final = LongestSteps()

    def finish_jump(self) -> None:
        self.is_running = False
        self.steps += self.jump.steps
        self.longest_steps.add(self.jump, self.steps)

    def steps_begun_before(self, time_ns: i64) -> i64:
        """A jump's first step counts from the instant at which it begins."""
        if not self.is_running:
            return self.steps
        return self.steps + (i64(1) if self.jump.steps == 1 else self.jump.steps_to_reach(time_ns))


@final
class _Rank(Replica):
    """One rank. It is busy from when it schedules a batch until it catches up on the steps that have run it."""

    def __init__(
        self, index: i64, generation: i64, pool: PoolSpec, scheduler: Scheduler, timer: StepTimer, clock: _Clock
    ) -> None:
        super().__init__(index, generation, pool, scheduler, timer, clock.jump)
        self._clock: Final = clock
        self._steps_run: Final = Jump()
        self._first_step: i64 = 0
        # Its batch has this many tokens in each step.
        self.num_tokens: i64 = 0

    def look(self, now_ns: i64, is_ahead: bool) -> None:
        """Takes in the arrivals that its next pass will see."""
        if self.input_queue.size > 0:
            self._read_input(self.jump.last_step_start_ns() if is_ahead else now_ns, now_ns)

    def start(self, output: SchedulerOutput) -> i64:
        """Returns for how many steps it may run the batch that it has just scheduled."""
        self.is_busy = True
        self._first_step = self._clock.steps
        self.num_tokens = output.num_prefill_tokens + self._timer.decode_tokens(output)
        if self.scheduler.alarm_ns() != NEVER:
            return 1
        return min(self._steps_unchanged(output), i64(MAX_JUMP_STEPS))

    def catch_up(self) -> RequestList:
        """Updates its requests at the end of the replica's jump, and returns those that finished here."""
        self.is_busy = False
        longest_ps = self._clock.longest_steps.after_ps(self._first_step)
        self._steps_run.stand_for(
            self.jump.start_ns, self.jump.end_ns, self._clock.steps - self._first_step, longest_ps
        )
        return self._update_requests(self._steps_run)

    def queue_penalty_thousandths(self, now_ns: i64) -> i64:
        queue = self.num_unadmitted()
        if queue == 0:
            return 0
        use_thousandths = 1000 * self.used_blocks(now_ns) // self.scheduler.kv_cache.num_blocks
        return _PENALTY_SLOPE * queue * max(use_thousandths - _PENALTY_FROM_THOUSANDTHS, i64(0))

    def _tokens_into_jump(self, time_ns: i64) -> i64:
        if not self.is_busy or self.scheduler.output.batch_size == 0:
            return 0
        return self.scheduler.kv_cache.tokens_per_decode * (self._clock.steps_begun_before(time_ns) - self._first_step)
