"""The event loop. The order of `Engine._run_instant` is the one place where ties are broken."""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.backlog import Backlog
from fleetfit.engine.clients.sending import Clients
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.dispatch import Dispatch
from fleetfit.engine.kv.transfers import MAX_TIME_NS
from fleetfit.engine.pool import Pool
from fleetfit.engine.recording.gaps import GapHistograms
from fleetfit.engine.recording.records import Records
from fleetfit.engine.recording.timeline import Timeline
from fleetfit.engine.replica import Replica
from fleetfit.engine.replica_set import ReplicaSet
from fleetfit.engine.scaler import Scaler
from fleetfit.engine.spec import FleetSpec


@final
class Engine:
    """A resumable simulation: `records.add_rows`, then `clients.load` a chunk whenever they are starved, and `run`."""

    def __init__(self, spec: FleetSpec, cell_edges: Iterable[int]) -> None:
        gaps = GapHistograms()
        timeline = Timeline(spec) if spec.records_timeline else None
        backlog = None if spec.gateway is None else Backlog()
        replicas = ReplicaSet(spec, gaps, backlog, timeline)
        pools = [Pool(spec.pools[-1], replicas, 0)]
        if len(spec.pools) == 2:
            pools.insert(0, Pool(spec.pools[0], replicas, spec.pools[-1].most_replicas))
        clients, records = Clients(spec, cell_edges), Records(timeline)
        self.gaps: Final = gaps
        self.timeline: Final = timeline
        self.clients: Final = clients
        self.records: Final = records
        self.pools: Final = pools
        self._replicas: Final = replicas
        self._calendar: Final = replicas.calendar
        self._transfers: Final = replicas.transfers
        self._first_pool: Final = pools[0]
        self._last_pool: Final = pools[-1]
        self._dispatch: Final = Dispatch(spec, clients, replicas, pools, backlog, records)
        self._scalers: Final = [
            Scaler(each.scaling, pools[position])
            for position, each in enumerate(spec.pools)
            if each.scaling is not None
        ]
        self._scales = any(each.scaling is not None for each in spec.pools)
        self._polls = any(pool.next_poll_ns < NEVER for pool in pools)
        self.now_ns: i64 = 0
        self.finished = False

    def run(self, max_instants: i64) -> None:
        """Advance until the clients are starved, every request has ended, or this many instants have passed."""
        while max_instants > 0:
            max_instants -= 1
            if not self._run_instant():
                return
            if self.clients.in_flight == 0 and self.clients.ready_ns == NEVER:
                self.finished = True
                return
            next_ns = self._next_ns()
            if next_ns > MAX_TIME_NS:
                assert next_ns != NEVER, "requests are stuck in an idle fleet"
                raise OverflowError("the run would last for decades")
            self.now_ns = next_ns

    def replica_counts(self, pool: Pool) -> list[tuple[int, int, int]]:
        """(time, replicas paid for, replicas serving) from each change on."""
        for scaler in self._scalers:
            if scaler.pool is pool:
                return list(scaler.history)
        return [(0, pool.members.size, pool.members.size)]

    def held_blocks(self) -> int:
        """Blocks in use. Once the run has finished, only attempts that were given up can hold any."""
        return sum([int(replica.roster.memory.used_blocks(0)) for replica in self._replicas.items])

    def _next_ns(self) -> i64:
        next_ns = min(min(self._calendar.min_key, self._transfers.next_landing_ns), self._dispatch.next_ns())
        if self._scales:
            for scaler in self._scalers:
                next_ns = min(next_ns, scaler.next_ns)
        return next_ns

    def _run_instant(self) -> bool:
        """False if more input is needed first. Calling again then goes on with the same instant."""
        now_ns = self.now_ns
        if self._polls:
            for pool in self.pools:
                pool.poll(now_ns)
        if self._calendar.min_key == now_ns:
            self._end_jumps(now_ns)
        if self._transfers.next_landing_ns == now_ns:
            self._replicas.land_transfers(now_ns)
        if self._scales:
            self._scale()
        if self._dispatch.next_ns() <= now_ns:
            self._dispatch.run(now_ns)
        if self.clients.starved:
            return False
        if self._last_pool.queued > 0:
            self._last_pool.route(now_ns)
        if self._first_pool.queued > 0:
            self._first_pool.route(now_ns)
        # A jump that was just cut may end at this very instant.
        if self._calendar.min_key == now_ns:
            self._end_jumps(now_ns)
        if self._replicas.due_count > 0:
            self._replicas.plan(now_ns)
        if self._scales:
            for scaler in self._scalers:
                scaler.retire_drained(now_ns)
        if self.timeline is not None:
            decode_queue = i64(0) if self._first_pool is self._last_pool else self._last_pool.queued
            self.timeline.observe_queues(self._first_pool.queued, decode_queue, now_ns)
        return True

    def _end_jumps(self, now_ns: i64) -> None:
        while self._calendar.min_key == now_ns:
            index = self._calendar.min_index()
            self._calendar.set(index, NEVER)
            replica = self._replicas.items[index]
            self._replicas.observe(replica, now_ns)
            # Otherwise the replica is idle, and a swap has ended.
            if replica.running:
                replica.end_jump()
            if replica.tally.has_fallen:
                self._collect(replica, now_ns)
            self._replicas.make_due(replica)

    def _collect(self, replica: Replica, now_ns: i64) -> None:
        for slot in range(self._replicas.ended.size):
            request = self._replicas.ended.items[slot]
            if replica.prefill_only:
                self._last_pool.enqueue(request)
            else:
                self._dispatch.finish(request, now_ns)
        self._replicas.ended.size = 0
        replica.tally.has_fallen = False
        (self._first_pool if replica.prefill_only else self._last_pool).observe(replica, now_ns)

    def _scale(self) -> None:
        now_ns = self.now_ns
        if all(scaler.next_ns > now_ns for scaler in self._scalers):
            return
        for scaler in self._scalers:
            while (index := scaler.take_failure(now_ns)) >= 0:
                self._dispatch.restart_requests_of(scaler.pool.members.first_index + index, now_ns)
                scaler.fail(index, now_ns)
        for scaler in self._scalers:
            scaler.resize(now_ns)
            scaler.make_ready(now_ns)
