"""What the fleet looked like over time, and where each request's time went. Only runs that ask for it have one."""

from array import array
from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.heaps import RequestHeap
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request, RequestStatus
from fleetfit.engine.spec import FleetSpec, PoolSpec

# Every series has this many buckets, which double in length as the run goes on.
BUCKETS: Final = 1024
# This is 1/512 s, so that longer buckets last a whole number of seconds.
_FIRST_BUCKET_NS: Final = 1_953_125

# These are positions in `PoolTrack.states`. A moving request's KV is being transferred or swapped. The queues come
# last: waiting and resident, or one for each level of a feedback queue.
RUNNING: Final = 0
MOVING: Final = 1
FIRST_QUEUE: Final = 2

# These are spans of time in nanoseconds. All are zero for a request that ran from start to end on one replica.
DELAY_COLUMNS: Final = ("prefill_paused", "before_transfer", "transfer", "before_decode", "decode_paused", "first_step")

# In a larger pool, neighbouring replicas share a series of their load.
_MAX_LANES: Final = 32
# If more idle replicas than this have pinned KV, they are looked at only so many times in each bucket.
_FEW_PINNING: Final = 4
_PINNING_LOOKS_PER_BUCKET: Final = 32
# Counting preemptions visits every request under way. Each request beyond this many is paid for by an observation.
_FREE_PREEMPTION_VISITS: Final = 4096
# Counting a replica's queue by level may visit this many requests for each observation, on average.
_LEVEL_VISITS_PER_LOOK: Final = 128


@final
class Timeline:
    def __init__(self, spec: FleetSpec) -> None:
        buckets = Buckets()
        pools = [PoolTrack(pool, buckets) for pool in spec.pools]
        self.buckets: Final = buckets
        self.pools: Final = pools
        self.preemptions = buckets.new_series()
        self.phases: Final = Phases()
        self.now_ns: i64 = 0
        # This is in the order of the replicas' indexes, which start with the decode pool.
        self._replicas: Final[list[_ReplicaTrack]] = []
        for pool in reversed(pools):
            self._replicas.extend([_ReplicaTrack(pool, position) for position in range(pool.num_replicas)])
        self._counted_preemptions: i64 = 0
        self._looks_since_count: i64 = 0
        # This is 0 until the first request reaches a replica, which is when the first bucket starts.
        self._bucket_end_ns: i64 = 0
        # These idle prefill replicas keep KV for a transfer. Nothing wakes them when it is freed, so they are polled.
        self._pinning: Final[dict[int, Replica]] = {}
        self._pinning_due_ns: i64 = 0

    def observe(self, replica: Replica, now_ns: i64) -> None:
        """The replica has been given a request, has scheduled a step, or is about to finish one."""
        if self._bucket_end_ns == 0:
            self.buckets.start_ns = self.now_ns = now_ns
        self._advance_to(now_ns)
        track, jump = self._replicas[replica.index], replica.jump
        if not replica.is_busy:
            self.buckets.set(track.kv_blocks, _used_blocks(replica, now_ns), now_ns)
            if replica.is_prefill_only and track.kv_blocks.value > 0:
                self._pinning[replica.index] = replica
        elif jump.end_ns == now_ns:
            self.buckets.ramp(track.kv_blocks, max(_used_blocks(replica, now_ns), track.kv_blocks.value), now_ns)
            scheduled = replica.output.requests
            for slot in range(scheduled.size):
                self.phases.note_step(scheduled.items[slot], jump.start_ns, now_ns)
        elif jump.start_ns == now_ns or replica.is_pipelined:
            self.buckets.ramp(track.kv_blocks, track.kv_blocks.value, now_ns)
            self.buckets.set(track.kv_blocks, _used_blocks(replica, now_ns), now_ns)
        self.buckets.set(track.load, replica.num_requests(), now_ns)
        track.count_requests(replica, self.buckets, now_ns)
        if replica.scheduler.preemption.swaps:
            track.count_swaps(replica, self.buckets, now_ns)

    def observe_replacement(self, replica: Replica, now_ns: i64) -> None:
        """This empty replica has taken the place of one that was turned off or has failed."""
        self._pinning.pop(replica.index, None)
        self.observe(replica, now_ns)

    def observe_routers(self, prefill_queue: i64, decode_queue: i64, now_ns: i64) -> None:
        """This many requests are waiting for each pool's router, at the end of an instant."""
        if self._bucket_end_ns == 0:
            return
        self._advance_to(now_ns)
        for pool in self.pools:
            self.buckets.set(pool.at_router, decode_queue if pool.is_decode_only else prefill_queue, now_ns)
            held_up = pool.at_router.value
            for state in range(MOVING, len(pool.states)):
                held_up += pool.states[state].value
            self.buckets.set(pool.held_up, held_up, now_ns)
        if self._pinning and (len(self._pinning) <= _FEW_PINNING or now_ns >= self._pinning_due_ns):
            self._poll_pinning(now_ns)

    def flush(self) -> None:
        """Brings every series up to the last instant."""
        self._count_preemptions()
        gauges = [gauge for pool in self.pools for gauge in (*pool.states, pool.at_router, pool.held_up)]
        for gauge in gauges + [gauge for track in self._replicas for gauge in (track.load, track.kv_blocks)]:
            self.buckets.ramp(gauge, gauge.value, self.now_ns)

    def _advance_to(self, now_ns: i64) -> None:
        if now_ns >= self._bucket_end_ns:
            if self.phases.num_under_way() <= _FREE_PREEMPTION_VISITS + self._looks_since_count:
                self._count_preemptions()
            self._bucket_end_ns = self.buckets.extend_to(now_ns)
        self.now_ns = now_ns
        self._looks_since_count += 1

    def _poll_pinning(self, now_ns: i64) -> None:
        self._pinning_due_ns = now_ns + self.buckets.bucket_ns // _PINNING_LOOKS_PER_BUCKET
        for replica in list(self._pinning.values()):
            if not replica.is_busy:
                self.buckets.set(self._replicas[replica.index].kv_blocks, _used_blocks(replica, now_ns), now_ns)
            if replica.is_busy or _used_blocks(replica, now_ns) == 0:
                del self._pinning[replica.index]

    def _count_preemptions(self) -> None:
        total = self.phases.num_preemptions()
        self.buckets.add(self.preemptions, total - self._counted_preemptions, self.now_ns)
        self._counted_preemptions = total
        self._looks_since_count = 0


def _used_blocks(replica: Replica, now_ns: i64) -> i64:
    """A step may be promised blocks that are still held, as by a swap. No more count than the ranks' caches have."""
    blocks, rank_blocks = replica.used_blocks(now_ns), replica.scheduler.kv_cache.max_blocks
    if blocks <= rank_blocks:
        return blocks
    dp: i64 = len(replica.ranks())
    return min(blocks, dp * rank_blocks)


@final
class PoolTrack:
    """The gauges and series of one pool."""

    def __init__(self, spec: PoolSpec, buckets: "Buckets") -> None:
        self.is_decode_only = spec.role == "decode"
        self.num_replicas = spec.most_replicas
        self.levels: i64 = len(spec.quanta) if spec.scheduler == "mlfq" else 0
        self.states = [Gauge(buckets.new_series()) for _ in range(FIRST_QUEUE + (self.levels or 2))]
        self.at_router = Gauge(buckets.new_series())
        # This counts every request of the pool that is not running.
        self.held_up = Gauge(buckets.new_series())
        self.kv_blocks = buckets.new_series()
        self.swapped_out_tokens = buckets.new_series()
        self.swapped_in_tokens = buckets.new_series()
        self.replicas_per_lane = -(-spec.most_replicas // _MAX_LANES)
        self.lanes = [buckets.new_series() for _ in range(0, spec.most_replicas, self.replicas_per_lane)]


@final
class _ReplicaTrack:
    """Keeps one replica's share of its pool's figures up to date, by remembering what it last added to them."""

    def __init__(self, pool: PoolTrack, position: int) -> None:
        self._pool: Final = pool
        self.load: Final = Gauge(pool.lanes[position // pool.replicas_per_lane])
        self.kv_blocks: Final = Gauge(pool.kv_blocks)
        self._states: Final = vec[i64]([0] * len(pool.states))
        self._swapped_out_tokens: i64 = 0
        self._swapped_in_tokens: i64 = 0
        self._queued_by_level: Final = vec[i64]([0] * pool.levels)
        self._visits_left: i64 = 0

    def count_requests(self, replica: Replica, buckets: "Buckets", now_ns: i64) -> None:
        running, queued, resident = replica.count_by_state()
        self._set_state(RUNNING, running, buckets, now_ns)
        self._set_state(MOVING, replica.num_requests() - running - queued, buckets, now_ns)
        if self._pool.levels == 0:
            self._set_state(FIRST_QUEUE, queued - resident, buckets, now_ns)
            self._set_state(FIRST_QUEUE + 1, resident, buckets, now_ns)
            return
        self._count_levels(replica, queued)
        for level in range(self._pool.levels):
            self._set_state(FIRST_QUEUE + level, self._queued_by_level[level], buckets, now_ns)

    def count_swaps(self, replica: Replica, buckets: "Buckets", now_ns: i64) -> None:
        preemption = replica.scheduler.preemption
        buckets.add(self._pool.swapped_out_tokens, preemption.swapped_out_tokens - self._swapped_out_tokens, now_ns)
        buckets.add(self._pool.swapped_in_tokens, preemption.swapped_in_tokens - self._swapped_in_tokens, now_ns)
        self._swapped_out_tokens = preemption.swapped_out_tokens
        self._swapped_in_tokens = preemption.swapped_in_tokens

    def _set_state(self, state: i64, num_requests: i64, buckets: "Buckets", now_ns: i64) -> None:
        if num_requests != self._states[state]:
            gauge = self._pool.states[state]
            buckets.set(gauge, gauge.value + num_requests - self._states[state], now_ns)
            self._states[state] = num_requests

    def _count_levels(self, replica: Replica, queued: i64) -> None:
        """Visits only the levels above the last. Where even those are long, the fullest takes the changes meanwhile."""
        counts, last_level = self._queued_by_level, self._pool.levels - 1
        self._visits_left = min(self._visits_left, i64(0)) + _LEVEL_VISITS_PER_LOOK
        recounts = self._visits_left > 0
        if recounts:
            for level in range(last_level + 1):
                counts[level] = 0
            for rank in replica.ranks():
                self._count_levels_of(rank)
        uncounted = queued
        fullest: i64 = 0
        for level in range(last_level + 1):
            uncounted -= counts[level]
            if counts[level] > counts[fullest]:
                fullest = level
        level = last_level if recounts else fullest
        counts[level] = max(counts[level] + uncounted, i64(0))

    def _count_levels_of(self, rank: Replica) -> None:
        scheduler = rank.scheduler
        self._count_upper_levels(scheduler.resident, 0)
        self._count_upper_levels(scheduler.waiting.heap, 0)
        for slot in range(rank.input_queue.size):
            request = rank.input_queue.items[slot]
            is_new = request.status == RequestStatus.ARRIVED
            self._queued_by_level[scheduler.policy.order.rank(request) if is_new else request.rank] += 1
        self._visits_left -= rank.input_queue.size

    def _count_upper_levels(self, heap: RequestHeap, slot: i64) -> None:
        if slot < heap.size and heap.items[slot].rank < self._pool.levels - 1:
            self._queued_by_level[heap.items[slot].rank] += 1
            self._visits_left -= 1
            self._count_upper_levels(heap, 2 * slot + 1)
            self._count_upper_levels(heap, 2 * slot + 2)


@final
class Gauge:
    """A value that holds until it is set again. Several gauges may share a series."""

    def __init__(self, series: i64) -> None:
        self.series = series
        self.value: i64 = 0
        self.since_ns: i64 = 0


@final
class Buckets:
    """Keeps a sum and a peak for each series and bucket of time. A value that holds for no time counts in neither."""

    def __init__(self) -> None:
        self.start_ns: i64 = 0
        self.bucket_ns: i64 = _FIRST_BUCKET_NS
        self._sums: list[vec[float]] = []
        self._peaks: list[vec[float]] = []

    def new_series(self) -> i64:
        self._sums.append(vec[float]([0.0] * BUCKETS))
        self._peaks.append(vec[float]([0.0] * BUCKETS))
        return len(self._sums) - 1

    def sums(self, series: i64) -> list[float]:
        """Returns, for each bucket, the sum of the amounts added, or of the gauges' values times nanoseconds."""
        return list(self._sums[series])

    def peaks(self, series: i64) -> list[float]:
        """Returns, for each bucket, the highest value of any one gauge."""
        return list(self._peaks[series])

    def extend_to(self, now_ns: i64) -> i64:
        """Lengthens the buckets until they cover this time, as the methods below need. Returns its bucket's end."""
        while now_ns - self.start_ns >= self.bucket_ns * BUCKETS:
            self.bucket_ns *= 2
            for series in range(len(self._sums)):
                sums, peaks = self._sums[series], self._peaks[series]
                for bucket in range(BUCKETS):
                    kept = 2 * bucket < BUCKETS
                    sums[bucket] = sums[2 * bucket] + sums[2 * bucket + 1] if kept else 0.0
                    peaks[bucket] = max(peaks[2 * bucket], peaks[2 * bucket + 1]) if kept else 0.0
        return self._end_ns(self._bucket_at(now_ns))

    def add(self, series: i64, amount: i64, now_ns: i64) -> None:
        self._sums[series][self._bucket_at(now_ns)] += float(amount)

    def set(self, gauge: Gauge, value: i64, now_ns: i64) -> None:
        if value != gauge.value:
            self.ramp(gauge, gauge.value, now_ns)
            gauge.value = value

    def ramp(self, gauge: Gauge, value: i64, now_ns: i64) -> None:
        """Records that the gauge has moved to this value in a straight line."""
        from_ns = gauge.since_ns
        if now_ns > from_ns and (value != 0 or gauge.value != 0):
            sums, peaks = self._sums[gauge.series], self._peaks[gauge.series]
            slope = float(value - gauge.value) / float(now_ns - from_ns)
            level = float(gauge.value)
            bucket = self._bucket_at(from_ns)
            while from_ns < now_ns:
                until_ns = min(now_ns, self._end_ns(bucket))
                reached = float(value) - slope * float(now_ns - until_ns)
                sums[bucket] += 0.5 * (level + reached) * float(until_ns - from_ns)
                peaks[bucket] = max(peaks[bucket], max(level, reached))
                level, from_ns = reached, until_ns
                bucket += 1
        gauge.value = value
        gauge.since_ns = now_ns

    def _bucket_at(self, time_ns: i64) -> i64:
        return (time_ns - self.start_ns) // self.bucket_ns

    def _end_ns(self, bucket: i64) -> i64:
        return self.start_ns + (bucket + 1) * self.bucket_ns


@final
class _UnderWay:
    """A request that has been in a step, and has not ended."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prefill_ns: i64 = 0
        self.last_chunk_end_ns: i64 = 0
        # The step that emits its first token starts then, unless that is the last step of its prefill.
        self.resumed_ns: i64 = -1
        self.interrupted_before_decode_ns: i64 = 0


@final
class Phases:
    """Works out the `DELAY_COLUMNS` of each request."""

    def __init__(self) -> None:
        self._under_way: Final[dict[int, _UnderWay]] = {}
        self._ended_preemptions: i64 = 0
        # Only a request with some delay has a row. Single precision halves the memory of a long run.
        self.rows = array("i")
        self.delays_ns = array("f")

    def note_step(self, request: Request, start_ns: i64, end_ns: i64) -> None:
        """The request was scheduled in this step, whose tokens have not been handed out yet."""
        if request.first_token_ns >= 0 or request.is_aborted:
            return
        entry = self._under_way.get(request.index)
        # Each attempt at a request is an object of its own, with the same index.
        if entry is None or entry.request is not request:
            self._pop(request.index)
            entry = self._under_way[request.index] = _UnderWay(request)
        if not request.is_prefilled():
            # In a pipeline, a chunk may start before the last one has ended.
            entry.prefill_ns += end_ns - max(start_ns, entry.last_chunk_end_ns)
            entry.last_chunk_end_ns = end_ns
        elif entry.resumed_ns < 0:
            entry.resumed_ns = start_ns
        else:
            return
        entry.interrupted_before_decode_ns = request.interrupted_ns

    def note_end(self, request: Request) -> None:
        entry = self._pop(request.index)
        if entry is None or entry.request is not request:
            return
        prefill_paused_ns = request.prefilled_ns - request.scheduled_ns - entry.prefill_ns
        decode_paused_ns = request.interrupted_ns - entry.interrupted_before_decode_ns
        if prefill_paused_ns == 0 and decode_paused_ns == 0 and entry.resumed_ns < 0:
            return
        sent_ns = max(request.transfer_started_ns, request.prefilled_ns)
        landed_ns = max(request.transfer_landed_ns, sent_ns)
        resumed_ns = max(entry.resumed_ns, landed_ns)
        self.rows.append(request.index)
        self._add_delay(prefill_paused_ns)
        self._add_delay(sent_ns - request.prefilled_ns)
        self._add_delay(landed_ns - sent_ns)
        self._add_delay(resumed_ns - landed_ns)
        self._add_delay(decode_paused_ns)
        self._add_delay(request.first_token_ns - resumed_ns)

    def num_under_way(self) -> i64:
        return len(self._under_way)

    def num_preemptions(self) -> i64:
        """Returns the whole fleet's preemptions so far. It takes time in proportion to the requests under way."""
        total = self._ended_preemptions
        for entry in self._under_way.values():
            total += entry.request.num_preemptions
        return total

    def _pop(self, index: i64) -> _UnderWay | None:
        entry = self._under_way.pop(index, None)
        if entry is not None:
            self._ended_preemptions += entry.request.num_preemptions
        return entry

    def _add_delay(self, delay_ns: i64) -> None:
        self.delays_ns.append(float(delay_ns))
