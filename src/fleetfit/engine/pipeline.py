"""A replica of pipeline stages, with several batches in flight. docs/simulator.md states the rules.

It has one scheduler, as vLLM does. A batch takes the decoding requests with it, out of the scheduler's sight, and
brings them back when it has passed through the last stage.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import RequestList
from fleetfit.engine.metrics import BatchGaps, GapHistograms
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.scheduler import Scheduler
from fleetfit.engine.spec import PS_PER_NS, PoolSpec
from fleetfit.engine.step_time import MAX_GROWTH_PS, Jump, SchedulerOutput, StepTimer

# This is three days. A pass of that length still fits in picoseconds.
_MAX_PASS_NS: Final = 1 << 48
# The replica looks this many passes ahead at most, since an arrival makes it throw the rest away.
_MAX_REPEATS: Final = 256


@final
class PipelinedReplica(Replica):
    """Its `jump` ends with the next pass that needs the scheduler.

    Until then, batches that only decode are sent round again as they are. Each waits for those ahead of it, so their
    times have no simple closed form, and are worked out pass by pass.
    """

    def __init__(self, index: i64, generation: i64, pool: PoolSpec, scheduler: Scheduler, timer: StepTimer) -> None:
        super().__init__(index, generation, pool, scheduler, timer, Jump())
        self._stages: Final = _Stages(pool.pp)
        self._stages_ahead: Final = _Stages(pool.pp)
        # The batches in flight are in the order in which they will come back.
        self._in_flight: Final[list[_Batch]] = []
        self._spare: Final = [_Batch(pool, scheduler.running.gaps.histograms) for _ in range(pool.pp)]
        # So many of the next passes to end will be repeated without asking the scheduler.
        self._num_repeats: i64 = 0
        self._passes: Final = Jump()
        self._last_return_ns: i64 = -1
        self._busy_since_ns: i64 = 0

    def deliver(self, request: Request, now_ns: i64) -> None:
        self.input_queue.push(request, now_ns, self._num_inputs)
        self._num_inputs += 1

    def start_step(self, now_ns: i64) -> None:
        """Sends off new batches, while there is room for one and something to put in it."""
        self._repeat_passes_before(now_ns)
        if self.is_busy and self._in_flight[0].end_ns == now_ns:
            self._finish_pass()
        while len(self._spare) > 0:
            output = self.schedule(now_ns)
            if output.is_empty():
                break
            self._send(output, now_ns)
        if self.is_busy:
            self.output = self._in_flight[0].output
            self._num_repeats = self._count_repeats()
            self.jump.stand_for(self._in_flight[0].start_ns, self._end_after_repeats_ns(), 1, 0)

    def finish_step(self) -> RequestList:
        self._repeat_passes_before(self.jump.end_ns)
        return self._finish_pass()

    def _finish_pass(self) -> RequestList:
        self._num_repeats = 0
        batch = self._in_flight.pop(0)
        self._spare.append(batch)
        self._last_return_ns = batch.end_ns
        if len(self._in_flight) == 0:
            self.is_busy = False
            self._busy_ns += batch.end_ns - self._busy_since_ns
        if batch.output.batch_size > 0 and not batch.decoding.has_skipped_step:
            self._record_gaps(batch)
        self._take_back(batch)
        self._passes.stand_for(batch.start_ns, batch.end_ns, 1, (batch.end_ns - batch.start_ns) * PS_PER_NS)
        finished = self._update_requests(self._passes)
        self.scheduler.free_deferred()
        return finished

    def _send(self, output: SchedulerOutput, now_ns: i64) -> None:
        batch = self._spare.pop()
        batch.repeats_left = self._steps_unchanged(output) - 1
        batch.gpu_ps, batch.growth_ps = self._timer.gpu_ps(output), self._timer.growth_ps(output)
        batch.host_ns = self._timer.host_ps(output.batch_size + output.requests.size) // PS_PER_NS
        overlaps_host = self._async_scheduling and (self.is_busy or self._last_return_ns == now_ns)
        batch.start_ns = now_ns
        batch.end_ns = self._stages.run(now_ns, batch.gpu_ps, batch.host_ns, overlaps_host)
        batch.output.set_batch(output.batch_size, 0)
        batch.output.num_prefill_tokens = output.num_prefill_tokens
        batch.output.requests.clear()
        batch.emitting.clear()
        for slot in range(output.requests.size):
            request = output.requests.items[slot]
            batch.output.requests.append(request)
            if request.num_uncomputed_tokens() > 0:
                # Its next chunk need not wait for this one to come back.
                self.scheduler.continue_prefill(request)
            else:
                batch.emitting.append(request)
        self._take_away(batch)
        self._in_flight.append(batch)
        if not self.is_busy:
            self.is_busy = True
            self._busy_since_ns = now_ns

    def _take_away(self, batch: "_Batch") -> None:
        """Moves the scheduler's decoding requests to the batch. Their blocks count as held meanwhile."""
        scheduler, kv_cache = self.scheduler, self.scheduler.kv_cache
        tokens_ahead = kv_cache.tokens_per_decode if batch.output.batch_size > 0 else i64(0)
        batch.num_blocks = kv_cache.used_blocks(tokens_ahead) - kv_cache.num_held_blocks
        kv_cache.num_held_blocks += batch.num_blocks
        scheduler.running.exchange(batch.decoding)
        scheduler.num_in_flight += batch.decoding.size + batch.emitting.size
        scheduler.output.clear()

    def _take_back(self, batch: "_Batch") -> None:
        """Leaves the scheduler as if this batch were the last that it had scheduled."""
        scheduler = self.scheduler
        scheduler.num_in_flight -= batch.decoding.size + batch.emitting.size
        scheduler.running.exchange(batch.decoding)
        scheduler.kv_cache.num_held_blocks -= batch.num_blocks
        scheduler.output.set_batch(batch.output.batch_size, 0)
        for slot in range(batch.emitting.size):
            scheduler.output.requests.append(batch.emitting.items[slot])
            scheduler.output.num_prefill_tokens = batch.output.num_prefill_tokens

    def _record_gaps(self, batch: "_Batch") -> None:
        self._passes.stand_for(batch.start_ns, batch.end_ns, 1, (batch.end_ns - batch.start_ns) * PS_PER_NS)
        batch.decoding.gaps.record(self._passes)

    # Repeating passes

    def _count_repeats(self) -> i64:
        """Returns how many of the next passes to end would be scheduled again unchanged, if no request arrived."""
        scheduler, num_batches = self.scheduler, len(self._in_flight)
        if self.input_queue.size + scheduler.running_prefills.size > 0 or len(scheduler.aborted) > 0:
            return 0
        if scheduler.num_queued() > 0 and scheduler.has_slot():
            return 0
        repeats: i64 = _MAX_REPEATS
        for slot in range(num_batches):
            batch = self._in_flight[slot]
            if batch.output.requests.size > 0 or batch.growth_ps > MAX_GROWTH_PS:
                return 0
            repeats = min(repeats, min(batch.repeats_left, i64(_MAX_REPEATS)) * num_batches + slot)
        # No request needs more than one new block in as many passes as a block has tokens.
        kv_cache = scheduler.kv_cache
        blocks_each = min((kv_cache.max_blocks - kv_cache.num_held_blocks) // scheduler.num_in_flight, repeats)
        return min(repeats, max(blocks_each, i64(0)) * kv_cache.block_size * num_batches)

    def _end_after_repeats_ns(self) -> i64:
        if self._num_repeats == 0:
            return self._in_flight[0].end_ns
        stages, batches = self._stages_ahead, self._in_flight
        stages.copy_from(self._stages)
        for batch in batches:
            batch.foreseen_end_ns = batch.end_ns
        slot: i64 = 0
        rounds: i64 = 1
        for _ in range(self._num_repeats):
            batch = batches[slot]
            gpu_ps = batch.gpu_ps + rounds * batch.growth_ps
            batch.foreseen_end_ns = stages.run(batch.foreseen_end_ns, gpu_ps, batch.host_ns, self._async_scheduling)
            slot += 1
            if slot == len(batches):
                slot, rounds = i64(0), rounds + 1
        return batches[slot].foreseen_end_ns

    def _repeat_passes_before(self, time_ns: i64) -> None:
        """Sends round again the batches that have come back before this time, and then tells the scheduler of it."""
        if self._num_repeats == 0 or self._in_flight[0].end_ns >= time_ns:
            return
        batches = self._in_flight
        slot: i64 = 0
        while self._num_repeats > 0 and batches[slot].end_ns < time_ns:
            batch = batches[slot]
            self._record_gaps(batch)
            batch.repeat(self._stages, self._async_scheduling)
            self._num_repeats -= 1
            slot = slot + 1 if slot + 1 < len(batches) else i64(0)
        for _ in range(slot):
            batches.append(batches.pop(0))
        for batch in batches:
            if batch.num_untold > 0:
                self._passes.stand_for(batch.start_ns, batch.start_ns, batch.num_untold, batch.longest_ns * PS_PER_NS)
                batch.num_untold = batch.longest_ns = 0
                self._take_back(batch)
                self._update_requests(self._passes)
                self._take_away(batch)

    # What routers, autoscalers and the timeline can see

    def count_by_state(self) -> tuple[i64, i64, i64]:
        scheduler = self.scheduler
        running = scheduler.num_in_flight + scheduler.running.size + scheduler.running_prefills.size
        return running, scheduler.num_queued() + self.input_queue.size, scheduler.resident.size

    def busy_ns(self, now_ns: i64) -> i64:
        return self._busy_ns + (now_ns - self._busy_since_ns if self.is_busy else i64(0))

    def _tokens_into_jump(self, time_ns: i64) -> i64:
        """The batches in flight hold their own blocks, so it only has to bring them up to this time."""
        self._repeat_passes_before(time_ns)
        return 0


@final
class _Batch:
    """One of the batches in flight, on its present pass through the stages."""

    def __init__(self, pool: PoolSpec, gaps: GapHistograms) -> None:
        self.output: Final = SchedulerOutput(0)
        self.decoding: Final = DecodeBatch(
            pool.block_size, pool.cost.window_tokens, BatchGaps(gaps), records_gaps=False
        )
        self.num_blocks: i64 = 0
        # These are the other requests that have to wait for it, because it computes the last of their known tokens.
        self.emitting: Final = RequestList()
        self.start_ns: i64 = 0
        self.end_ns: i64 = 0
        self.gpu_ps: i64 = 0
        self.growth_ps: i64 = 0
        self.host_ns: i64 = 0
        self.repeats_left: i64 = 0
        self.foreseen_end_ns: i64 = 0
        # It has made this many passes that the scheduler has not been told of, and the longest took this long.
        self.num_untold: i64 = 0
        self.longest_ns: i64 = 0

    def repeat(self, stages: "_Stages", overlaps_host: bool) -> None:
        self.repeats_left -= 1
        self.num_untold += 1
        self.longest_ns = max(self.longest_ns, self.end_ns - self.start_ns)
        self.gpu_ps += self.growth_ps
        self.start_ns = self.end_ns
        self.end_ns = stages.run(self.start_ns, self.gpu_ps, self.host_ns, overlaps_host)


@final
class _Stages:
    """When the host and each stage will have done with the batches that they have been given."""

    def __init__(self, pp: i64) -> None:
        self._pp = pp
        self._host_free_ns: i64 = 0
        self._free_ns: Final = vec[i64]([0] * pp)

    def run(self, now_ns: i64, gpu_ps: i64, host_ns: i64, overlaps_host: bool) -> i64:
        """Puts a batch behind the others, and returns when it will leave the last stage."""
        self._host_free_ns = max(self._host_free_ns, now_ns) + host_ns
        time_ns = now_ns if overlaps_host else self._host_free_ns
        stage_ns, free_ns = max(gpu_ps // (self._pp * PS_PER_NS), i64(1)), self._free_ns
        for stage in range(self._pp):
            time_ns = max(time_ns, free_ns[stage]) + stage_ns
            free_ns[stage] = time_ns
        time_ns = max(time_ns, self._host_free_ns)
        free_ns[self._pp - 1] = time_ns
        if time_ns - now_ns > _MAX_PASS_NS:
            raise OverflowError("one step would take days")
        return time_ns

    def copy_from(self, other: "_Stages") -> None:
        self._host_free_ns = other._host_free_ns
        for stage in range(self._pp):
            self._free_ns[stage] = other._free_ns[stage]
