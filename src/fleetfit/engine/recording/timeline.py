"""What the fleet looked like over time. It exists only in runs that ask for it."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.recording.gauges import Buckets, Gauge
from fleetfit.engine.recording.phases import Phases
from fleetfit.engine.recording.queue_levels import QueueLevels
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.spec import FleetSpec, PoolSpec

# In a larger pool, neighbouring replicas share a series of their load.
MAX_LANES: Final = 32
# Positions in `PoolTrack.states`. The queues follow: waiting and paused, or one for each level.
RUNNING: Final = 0
MOVING: Final = 1
FIRST_QUEUE: Final = 2
# More idle replicas than this with pinned KV are not all looked at after every instant.
_FEW_PINNING: Final = 4
_PINNING_LOOKS_PER_BUCKET: Final = 32
# Counting preemptions visits every request under way. With more than this, it waits for as many looks at the fleet.
_FREE_VISITS: Final = 4096


@final
class PoolTrack:
    """The gauges and series of one pool."""

    def __init__(self, spec: PoolSpec, buckets: Buckets) -> None:
        self.levels: i64 = len(spec.quanta) if spec.scheduler == "mlfq" else 0
        self.states = [Gauge(buckets.new_series()) for _ in range(FIRST_QUEUE + (self.levels or 2))]
        self.at_router = Gauge(buckets.new_series())
        # Every request of the pool that is not running.
        self.held_up = Gauge(buckets.new_series())
        self.kv_blocks = buckets.new_series()
        self.swapped_out_tokens = buckets.new_series()
        self.swapped_in_tokens = buckets.new_series()
        self.replicas_per_lane = -(-spec.most_replicas // MAX_LANES)
        self.lanes = [buckets.new_series() for _ in range(0, spec.most_replicas, self.replicas_per_lane)]


@final
class ReplicaTrack:
    """What one replica last added to its pool's figures."""

    def __init__(self, pool: PoolTrack, position: int) -> None:
        self.pool = pool
        self.load = Gauge(pool.lanes[position // pool.replicas_per_lane])
        self.kv_blocks = Gauge(pool.kv_blocks)
        self.states = vec[i64]([0] * len(pool.states))
        self.levels = QueueLevels(pool.levels)
        self.swapped_out_tokens: i64 = 0
        self.swapped_in_tokens: i64 = 0


@final
class Timeline:
    def __init__(self, spec: FleetSpec) -> None:
        buckets = Buckets()
        self.buckets = buckets
        self.pools = [PoolTrack(pool, buckets) for pool in spec.pools]
        self.preemptions = buckets.new_series()
        self.phases = Phases()
        self.now_ns: i64 = 0
        # As in the engine, the last pool's replicas come first.
        self._replicas: list[ReplicaTrack] = []
        for index in reversed(range(len(spec.pools))):
            self._replicas += [ReplicaTrack(self.pools[index], at) for at in range(spec.pools[index].most_replicas)]
        self._counted_preemptions: i64 = 0
        self._looks: i64 = 0
        # 0 until the first request reaches a replica, which is when the first bucket starts.
        self._bucket_end_ns: i64 = 0
        # Idle prefill replicas that keep KV for a transfer. Nothing wakes them when it is freed.
        self._pinning: dict[int, Replica] = {}
        self._pinning_due_ns: i64 = 0

    def observe(self, replica: Replica, now_ns: i64) -> None:
        """The replica has planned, been given a request, or is about to hand out the tokens of its jump."""
        if self._bucket_end_ns == 0:
            self.buckets.start_ns = self.now_ns = now_ns
        self._reach(now_ns)
        track, jump = self._replicas[replica.index], replica.jump
        if not replica.running:
            self.buckets.set(track.kv_blocks, _used_blocks(replica, now_ns), now_ns)
            if replica.prefill_only and track.kv_blocks.value > 0:
                self._pinning[replica.index] = replica
        elif jump.start_ns == now_ns:
            self.buckets.ramp(track.kv_blocks, track.kv_blocks.value, now_ns)
            track.kv_blocks.value = _used_blocks(replica, now_ns)
        elif jump.end_ns == now_ns:
            self.buckets.ramp(track.kv_blocks, max(_used_blocks(replica, now_ns), track.kv_blocks.value), now_ns)
            granted = replica._batcher.grants.requests
            for slot in range(granted.size):
                self.phases.note_step(granted.items[slot], jump.start_ns, now_ns)
        self.buckets.set(track.load, replica.roster.present, now_ns)
        self._count_requests(replica, track)
        if replica.eviction.swaps:
            self._count_swaps(replica, track)

    def observe_queues(self, entry_queue: i64, decode_queue: i64, now_ns: i64) -> None:
        """The requests that wait for a router, after each instant."""
        if self._bucket_end_ns == 0:
            return
        self._reach(now_ns)
        for position in range(len(self.pools)):
            pool = self.pools[position]
            self.buckets.set(pool.at_router, decode_queue if position else entry_queue, now_ns)
            held_up = pool.at_router.value
            for state in range(MOVING, len(pool.states)):
                held_up += pool.states[state].value
            self.buckets.set(pool.held_up, held_up, now_ns)
        if self._pinning and (len(self._pinning) <= _FEW_PINNING or now_ns >= self._pinning_due_ns):
            self._look_at_pinning()

    def record(self, request: Request) -> None:
        """The request has ended."""
        self.phases.end(request)

    def flush(self) -> None:
        """Bring every series up to the last instant."""
        self._count_preemptions()
        gauges = [gauge for pool in self.pools for gauge in (*pool.states, pool.at_router, pool.held_up)]
        for gauge in gauges + [gauge for track in self._replicas for gauge in (track.load, track.kv_blocks)]:
            self.buckets.ramp(gauge, gauge.value, self.now_ns)

    def _reach(self, now_ns: i64) -> None:
        if now_ns >= self._bucket_end_ns:
            if self.phases.under_way() <= _FREE_VISITS + self._looks:
                self._count_preemptions()
            self._bucket_end_ns = self.buckets.reach(now_ns)
        self.now_ns = now_ns
        self._looks += 1

    def _look_at_pinning(self) -> None:
        self._pinning_due_ns = self.now_ns + self.buckets.bucket_ns // _PINNING_LOOKS_PER_BUCKET
        for replica in list(self._pinning.values()):
            if not replica.running:
                self.buckets.set(
                    self._replicas[replica.index].kv_blocks, _used_blocks(replica, self.now_ns), self.now_ns
                )
            if replica.running or _used_blocks(replica, self.now_ns) == 0:
                del self._pinning[replica.index]

    def _count_preemptions(self) -> None:
        total = self.phases.preemptions()
        self.buckets.add(self.preemptions, total - self._counted_preemptions, self.now_ns)
        self._counted_preemptions = total
        self._looks = 0

    def _count_requests(self, replica: Replica, track: ReplicaTrack) -> None:
        roster, unseen = replica.roster, replica._unseen
        running = roster.decoders.count + replica._batcher.grants.requests.size
        queued = roster.queued() + unseen.size
        self._set_state(track, RUNNING, running)
        self._set_state(track, MOVING, roster.present - running - queued)
        if track.pool.levels == 0:
            self._set_state(track, FIRST_QUEUE, queued - roster.resident.size)
            self._set_state(track, FIRST_QUEUE + 1, roster.resident.size)
            return
        track.levels.look(roster, unseen)
        for level in range(track.pool.levels):
            self._set_state(track, FIRST_QUEUE + level, track.levels.counts[level])

    def _set_state(self, track: ReplicaTrack, state: i64, requests: i64) -> None:
        if requests != track.states[state]:
            gauge = track.pool.states[state]
            self.buckets.set(gauge, gauge.value + requests - track.states[state], self.now_ns)
            track.states[state] = requests

    def _count_swaps(self, replica: Replica, track: ReplicaTrack) -> None:
        tokens_out, tokens_in = replica.eviction.swapped_out_tokens, replica.eviction.swapped_in_tokens
        self.buckets.add(track.pool.swapped_out_tokens, tokens_out - track.swapped_out_tokens, self.now_ns)
        self.buckets.add(track.pool.swapped_in_tokens, tokens_in - track.swapped_in_tokens, self.now_ns)
        track.swapped_out_tokens, track.swapped_in_tokens = tokens_out, tokens_in


def _used_blocks(replica: Replica, now_ns: i64) -> i64:
    """A step that waits for a page-out is promised blocks that are still held. They count once."""
    return min(replica.used_blocks(now_ns), replica.roster.memory.blocks)
