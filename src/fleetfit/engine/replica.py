"""One server, which schedules a step, runs it and updates its requests; and the calendar of all the fleet's servers."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, MinTree, RequestHeap, RequestList
from fleetfit.engine.request import Request, RequestStatus
from fleetfit.engine.scheduler import Scheduler
from fleetfit.engine.spec import PS_PER_NS, PoolSpec
from fleetfit.engine.step_time import Jump, SchedulerOutput, StepTimer

_MILLION: Final = 1_000_000


class Replica:
    """vLLM's engine core, with a clock in place of the model.

    Its step is split in two, since time passes in between: `start_step` schedules it and works out when it will end,
    and `finish_step` updates the requests. A step that would only be repeated is stretched into a `Jump` of many.
    The replicas of `data_parallel.py` and `pipeline.py` are subclasses.
    """

    def __init__(
        self, index: i64, generation: i64, pool: PoolSpec, scheduler: Scheduler, timer: StepTimer, jump: Jump
    ) -> None:
        # The index counts through the whole fleet. This many replicas had the same index before this one.
        self.index = index
        self.generation = generation
        self.is_prefill_only = pool.role == "prefill"
        # A pipeline may start a step while it is busy with others.
        self.is_pipelined = pool.pp > 1
        self.scheduler: Final = scheduler
        # This is what is in the step that ends next, or has just ended.
        self.output = scheduler.output
        self._timer: Final = timer
        self._async_scheduling = pool.async_scheduling
        # Speculative decoding yields this many tokens per step. The fraction left over is carried to the next step.
        self._yield_millionths: i64 = 0 if pool.draft is None else pool.draft.yield_millionths
        self._carried_millionths: i64 = 0

        # These requests arrived, or their KV landed, during a step, and the scheduler has not seen them yet.
        self.input_queue: Final = RequestHeap()
        self._num_inputs: i64 = 0
        self.jump: Final = jump
        self.is_busy = False
        self._busy_ns: i64 = 0

        # Routers go by these. The load is the requests here that a client is still waiting for.
        self.load: i64 = 0
        self.unprefilled_tokens: i64 = 0
        self.expected_prefill_tokens: i64 = 0
        self._num_received: i64 = 0
        self._num_aborted_unadmitted: i64 = 0
        # llm-d scrapes vLLM's gauges, which change only when a step ends. That matters while a long one runs: the
        # blocks are then those from before it, and are otherwise -1.
        self._is_scraped = pool.router in ("llm-d", "llm-d-approximate") and pool.pp == 1
        self.reported_waiting: i64 = 0
        self._reported_blocks: i64 = -1

        # Under a sliding window, chunks do not grow longer by a constant.
        is_linear = pool.cost.window_tokens == 0 and pool.draft is None
        self._jumps_over_chunks = scheduler.foresees_chunks and is_linear and not self._is_scraped
        # In a jump over chunks, the scheduler has been told of this many. In any other it is 0.
        self._num_chunks_begun: i64 = 0

    def inherit_totals(self, old: "Replica", now_ns: i64) -> None:
        """Counts on from where the last replica with this index left off."""
        self._busy_ns = old.busy_ns(now_ns)
        self.scheduler.preemption.swapped_out_tokens = old.scheduler.preemption.swapped_out_tokens
        self.scheduler.preemption.swapped_in_tokens = old.scheduler.preemption.swapped_in_tokens

    def add_request(self, request: Request, now_ns: i64) -> None:
        request.replica = self.index
        request.status = RequestStatus.ARRIVED
        request.is_admitted = False
        self._num_received += 1
        self._count_load(request, 1)
        self.deliver(request, now_ns)

    def deliver(self, request: Request, now_ns: i64) -> None:
        """Shows the scheduler a request that has arrived or whose KV has landed, as soon as it can look."""
        if self.jump.end_ns < now_ns:
            self._show_scheduler(request, now_ns)
        else:
            self.input_queue.push(request, now_ns, self._num_inputs)
            self._num_inputs += 1

    def abort_request(self, request: Request) -> None:
        """The request leaves the load at once, and the replica when the scheduler can drop it."""
        self._count_load(request, -1)
        if not request.is_admitted:
            self._num_aborted_unadmitted += 1
        self.scheduler.abort_request(request)

    def unpin(self, request: Request) -> None:
        self.scheduler.kv_cache.unpin(request)

    def start_step(self, now_ns: i64) -> None:
        """Schedules a step and starts to run it. The replica stays idle if there is nothing to run."""
        if self.num_requests() == 0:
            self.scheduler.free_deferred()
            return
        if self._async_scheduling and self.jump.end_ns == now_ns:
            output = self.schedule_ahead(now_ns)
            if not output.is_empty():
                self._run(output, now_ns, overlaps_host=True)
                return
        output = self.schedule(now_ns)
        if not output.is_empty():
            self._run(output, now_ns, overlaps_host=False)

    def schedule(self, now_ns: i64) -> SchedulerOutput:
        blocks_before = self.scheduler.kv_cache.used_blocks(0) if self._is_scraped else i64(-1)
        self._read_input(now_ns, now_ns)
        output = self.scheduler.schedule(now_ns)
        while output.is_empty() and output.has_preempted:
            output = self.scheduler.schedule(now_ns)
        if self._is_scraped and output.num_prefill_tokens > 0:
            self._reported_blocks = blocks_before
        else:
            self.reported_waiting = self.scheduler.waiting.size
        return output

    def schedule_ahead(self, now_ns: i64) -> SchedulerOutput:
        """The host scheduled this step while the last one ran, so it saw only what was there when that one began."""
        if self.input_queue.size > 0:
            self._read_input(self.jump.last_step_start_ns(), now_ns)
        self.scheduler.is_ahead = True
        output = self.scheduler.schedule(now_ns)
        self.scheduler.is_ahead = False
        self.scheduler.free_deferred()
        self.reported_waiting = self.scheduler.waiting.size
        return output

    def finish_step(self) -> RequestList:
        """Updates the requests at the end of the jump, and returns those that finished here."""
        self.is_busy = False
        self._busy_ns += self.jump.end_ns - self.jump.start_ns - self.scheduler.output.stall_ns
        if self._num_chunks_begun > 0:
            self.scheduler.repeat_chunk(self.jump.steps - self._num_chunks_begun)
            self._num_chunks_begun = 0
        return self._update_requests(self.jump)

    def catch_up_on_chunks(self, time_ns: i64) -> None:
        """In a jump over chunks, has the prompt take the blocks of those that have begun by this time."""
        if self._num_chunks_begun > 0 and (begun := self.jump.steps_to_reach(time_ns)) > self._num_chunks_begun:
            self.scheduler.repeat_chunk(begun - self._num_chunks_begun)
            self._num_chunks_begun = begun

    def _update_requests(self, jump: Jump) -> RequestList:
        finished = self.scheduler.update_from_output(jump, self._num_new_tokens(jump.steps))
        if not self._async_scheduling:
            self.scheduler.free_deferred()
        self.load -= finished.size
        if self._reported_blocks >= 0:
            self.reported_waiting, self._reported_blocks = self.scheduler.waiting.size, -1
        if self.scheduler.output.num_prefill_tokens > 0:
            self._note_ended_prefills(self.scheduler.output.requests, jump.end_ns)
        return finished

    def cut_jump(self, now_ns: i64) -> None:
        """Ends the jump before the first step whose scheduling can see what has just happened."""
        self.jump.end_by(now_ns, i64(1) if self._async_scheduling else i64(0))

    def _run(self, output: SchedulerOutput, now_ns: i64, overlaps_host: bool) -> None:
        """Starts the clock on a step, and on as many repeats of it as the scheduler would choose."""
        steps, growth_ps = self._steps_unchanged(output), self._timer.growth_ps(output)
        is_lone_chunk = output.num_prefill_tokens > 0 and output.requests.size == 1 and self.input_queue.size == 0
        if is_lone_chunk and self._jumps_over_chunks and overlaps_host == self._async_scheduling:
            steps = self.scheduler.chunks_unchanged()
            if steps > 1:
                self._num_chunks_begun = 1
                growth_ps += self._timer.chunk_growth_ps(output)
        step_ps = self._timer.gpu_ps(output)
        floor_ps = self._timer.host_ps(output.batch_size + output.requests.size)
        if not overlaps_host:
            step_ps, floor_ps = step_ps + floor_ps, i64(0)
        if output.stall_ns > 0:
            step_ps = max(max(step_ps, floor_ps), i64(PS_PER_NS)) + output.stall_ns * PS_PER_NS
        self.jump.begin(now_ns, step_ps, growth_ps, floor_ps, steps)
        if (alarm_ns := self.scheduler.alarm_ns()) < self.jump.end_ns:
            self.jump.end_by(alarm_ns, 0)
        self.is_busy = True

    def _steps_unchanged(self, output: SchedulerOutput) -> i64:
        if output.requests.size > 0 or self.input_queue.size > 0 or self._yield_millionths > 0:
            return 1
        return min(self.scheduler.steps_unchanged(), output.steps_until_window_fills)

    def _num_new_tokens(self, steps: i64) -> i64:
        """Returns how many tokens these steps have generated for each request in the decode batch."""
        if self._yield_millionths == 0 or self.scheduler.output.batch_size == 0:
            return steps
        self._carried_millionths += self._yield_millionths
        tokens = self._carried_millionths // _MILLION
        self._carried_millionths -= tokens * _MILLION
        return tokens

    def _read_input(self, until_ns: i64, now_ns: i64) -> None:
        while self.input_queue.min_key() <= until_ns:
            self._show_scheduler(self.input_queue.pop(), now_ns)

    def _show_scheduler(self, request: Request, now_ns: i64) -> None:
        if request.status == RequestStatus.ARRIVED:
            self.scheduler.add_request(request, now_ns)
        else:
            self.scheduler.enqueue(request, now_ns)

    def _note_ended_prefills(self, scheduled: RequestList, now_ns: i64) -> None:
        """Takes ended prefills off the routers' figures, and notes where a KV transfer will find their blocks."""
        for slot in range(scheduled.size):
            request = scheduled.items[slot]
            if request.prefilled_ns == now_ns and not request.is_aborted:
                self._count_prefill(request, -1)
                request.source_replica = self.index
                request.source_generation = self.generation

    def _count_load(self, request: Request, change: i64) -> None:
        self.load += change
        if not request.is_prefilled():
            self._count_prefill(request, change)

    def _count_prefill(self, request: Request, change: i64) -> None:
        self.unprefilled_tokens += change * request.num_prompt_tokens
        self.expected_prefill_tokens += change * request.expected_prefill_tokens

    # What routers, autoscalers and the timeline can see

    def ranks(self) -> "list[Replica]":
        """Returns the parts of the replica that have a scheduler each."""
        return [self]

    def rank_at(self, dp_rank: i64) -> "Replica":
        return self

    def count_by_state(self) -> tuple[i64, i64, i64]:
        """Returns how many requests are running, how many are queued, and how many of the queued are resident."""
        scheduler = self.scheduler
        running = scheduler.running.size + (scheduler.output.requests.size if self.is_busy else i64(0))
        return running, scheduler.num_queued() + self.input_queue.size, scheduler.resident.size

    def num_requests(self) -> i64:
        """Returns how many requests are here, including aborted ones that have not been dropped yet."""
        return self._num_received - self.scheduler.num_finished

    def num_unadmitted(self) -> i64:
        """Returns how much of the load has never been admitted here."""
        return self._num_received - self._num_aborted_unadmitted - self.scheduler.num_admitted

    def busy_ns(self, now_ns: i64) -> i64:
        return self._busy_ns + (now_ns - self.jump.start_ns if self.is_busy else i64(0))

    def used_blocks(self, time_ns: i64) -> i64:
        self.catch_up_on_chunks(time_ns)
        return self.scheduler.kv_cache.used_blocks(self._tokens_into_jump(time_ns))

    def reported_blocks(self, time_ns: i64) -> i64:
        return self._reported_blocks if self._reported_blocks >= 0 else self.used_blocks(time_ns)

    def hit_tokens(self, request: Request, now_ns: i64) -> i64:
        """Returns how many of the request's tokens are in this GPU's prefix cache."""
        kv_cache = self.scheduler.kv_cache
        tokens = kv_cache.hit_tokens(request)
        if tokens > 0 and (num_evictable := kv_cache.prefix_cache.num_evictable) > 0:
            # The jump under way may have overwritten part of the hit by now.
            self.catch_up_on_chunks(now_ns)
            kv_cache.evict_overwritten(self._tokens_into_jump(now_ns))
            if kv_cache.prefix_cache.num_evictable < num_evictable:
                return kv_cache.hit_tokens(request)
        return tokens

    def _tokens_into_jump(self, time_ns: i64) -> i64:
        """Returns for how many more tokens each request in the decode batch has taken blocks by this time."""
        if not self.is_busy or self.scheduler.output.batch_size == 0:
            return 0
        return self.scheduler.kv_cache.tokens_per_decode if self.jump.steps == 1 else self.jump.steps_to_reach(time_ns)


@final
class ReplicaSet:
    """Every replica by its index, with when its step ends and whether it is due to start one at this instant."""

    def __init__(self, size: i64) -> None:
        self.items = vec[Replica]()
        self.calendar: Final = MinTree(size)
        # The indexes of the replicas that are due are `_due[_first_due:_end_due]`, in order.
        self._due: Final = vec[i64]([0] * size)
        self._first_due: i64 = 0
        self._end_due: i64 = 0
        self._is_due: Final = vec[bool]([False] * size)

    def add(self, replica: Replica) -> None:
        self.items = append(self.items, replica)

    def replace(self, replica: Replica) -> None:
        """Puts a new replica in the place of the one that has its index."""
        self.items[replica.index] = replica
        self.calendar.set(replica.index, NEVER)

    def book(self, replica: Replica) -> None:
        """Enters in the calendar when the replica's jump ends or, if it is idle, when its scheduler next wakes."""
        if replica.is_busy:
            self.calendar.set(replica.index, replica.jump.end_ns)
        elif replica.scheduler.wakes_itself:
            self.calendar.set(replica.index, replica.scheduler.idle_until_ns())

    def pop_booked(self) -> Replica:
        """Returns the replica that is first in the calendar, and makes it due."""
        index = self.calendar.min_index()
        self.calendar.set(index, NEVER)
        self._make_due(index)
        return self.items[index]

    def wake(self, replica: Replica, now_ns: i64) -> None:
        """Has the replica schedule a step as soon as it can see what has just happened."""
        if not replica.is_busy or replica.is_pipelined:
            self._make_due(replica.index)
        elif replica.jump.steps > 1:
            replica.cut_jump(now_ns)
            self.book(replica)

    def interrupt(self, replica: Replica, now_ns: i64) -> None:
        """Has the replica schedule when its current step ends, even under async scheduling."""
        if replica.is_busy and not replica.is_pipelined:
            replica.jump.end_by(now_ns, 0)
            self.book(replica)
        else:
            self._make_due(replica.index)

    def has_due(self) -> bool:
        return self._end_due > 0

    def pop_due(self) -> Replica:
        index = self._due[self._first_due]
        self._first_due += 1
        if self._first_due == self._end_due:
            self._first_due = self._end_due = 0
        self._is_due[index] = False
        return self.items[index]

    def unpin(self, request: Request, now_ns: i64) -> None:
        """Frees any blocks that the request's prefill replica has kept for it, unless that replica has failed."""
        if request.num_pinned_blocks > 0:
            source = self.items[request.source_replica]
            if source.generation == request.source_generation:
                source.catch_up_on_chunks(now_ns)
                source.unpin(request)
                if source.num_requests() > 0:
                    self.wake(source, now_ns)
            request.num_pinned_blocks = 0

    def _make_due(self, index: i64) -> None:
        if not self._is_due[index]:
            self._is_due[index] = True
            slot = self._end_due
            self._end_due += 1
            while slot > self._first_due and self._due[slot - 1] > index:
                self._due[slot] = self._due[slot - 1]
                slot -= 1
            self._due[slot] = index
