"""The event loop. The order of `Engine._run_instant` is the one place where ties are broken."""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.autoscaler import Autoscaler
from fleetfit.engine.clients import Clients
from fleetfit.engine.gateway import Gateway
from fleetfit.engine.heaps import NEVER
from fleetfit.engine.kv_transfer import KVConnector
from fleetfit.engine.metrics import GapHistograms, Records
from fleetfit.engine.pool import ReplicaPool
from fleetfit.engine.replica import Replica, ReplicaSet
from fleetfit.engine.spec import MAX_TIME_NS, FleetSpec
from fleetfit.engine.timeline import Timeline


@final
class Engine:
    """A simulation that can be resumed, so that a trace of any length is fed to it in chunks.

    The caller makes room with `records.add_rows`, gives `clients.load` a chunk whenever the clients are starved, and
    calls `run` in between. A request goes from the clients through the gateway to a pool, whose router gives it to a
    replica. Where the fleet is disaggregated, it goes on to the decode pool. The gateway then records it.
    """

    def __init__(self, spec: FleetSpec, cell_edges: Iterable[int]) -> None:
        num_replicas = sum([pool.most_replicas for pool in spec.pools])
        replicas = ReplicaSet(num_replicas)
        max_dp = max([pool.dp for pool in spec.pools])
        connector = KVConnector(spec.transfer, num_replicas, max_dp) if spec.is_disaggregated else None
        gaps = GapHistograms()
        timeline = Timeline(spec) if spec.records_timeline else None
        # The decode pool's replicas get the first indexes, and so start their steps first at any instant.
        decode_pool = prefill_pool = ReplicaPool(spec.decode_pool, replicas, connector, gaps, timeline)
        pools = [decode_pool]
        if spec.is_disaggregated:
            prefill_pool = ReplicaPool(spec.prefill_pool, replicas, connector, gaps, timeline)
            pools.insert(0, prefill_pool)
        clients, records = Clients(spec, cell_edges), Records()
        gateway = Gateway(spec, clients, prefill_pool, decode_pool, records, timeline)
        scales = any(pool.scaling is not None for pool in spec.pools)

        self.clients: Final = clients
        self.pools: Final = pools
        self.records: Final = records
        self.gaps: Final = gaps
        self.timeline: Final = timeline
        self.now_ns: i64 = 0
        self.finished = False
        self._replicas: Final = replicas
        self._gateway: Final = gateway
        # A colocated pool is both of these.
        self._prefill_pool: Final = prefill_pool
        self._decode_pool: Final = decode_pool
        self._connector: Final = connector
        self._autoscaler: Final = Autoscaler(pools, gateway) if scales else None
        self._routers_poll = any(pool.polls for pool in pools)

    def run(self, max_instants: i64) -> None:
        """Advances until the clients are starved, every request has ended, or this many instants have passed."""
        while max_instants > 0:
            max_instants -= 1
            if not self._run_instant(self.now_ns):
                return
            if self.clients.in_flight == 0 and self.clients.ready_ns == NEVER:
                self.finished = True
                return
            next_ns = self._next_event_ns()
            if next_ns > MAX_TIME_NS:
                assert next_ns != NEVER, "requests are stuck in an idle fleet"
                raise OverflowError("the run would last for decades")
            self.now_ns = next_ns

    def _next_event_ns(self) -> i64:
        next_ns = min(self._replicas.calendar.min_key, self._gateway.next_event_ns())
        if self._connector is not None:
            next_ns = min(next_ns, self._connector.next_landing_ns)
        if self._autoscaler is not None:
            next_ns = min(next_ns, self._autoscaler.next_event_ns)
        return next_ns

    def _run_instant(self, now_ns: i64) -> bool:
        """Returns False if the clients need another chunk first. The next call then goes on with the same instant."""
        if self._routers_poll:
            for pool in self.pools:
                pool.poll(now_ns)
        if self._replicas.calendar.min_key == now_ns:
            self._finish_steps(now_ns)
        if self._connector is not None and self._connector.next_landing_ns == now_ns:
            self._land_transfers(self._connector, now_ns)
        if self._autoscaler is not None and self._autoscaler.next_event_ns <= now_ns:
            self._autoscaler.run(now_ns)
        if self._gateway.next_event_ns() <= now_ns:
            self._gateway.run(now_ns)
        if self.clients.starved:
            return False
        if self._decode_pool.queue.size > 0:
            self._decode_pool.route(now_ns)
        if self._prefill_pool.queue.size > 0:
            self._prefill_pool.route(now_ns)
        # A jump that an arrival has just cut short may end at this very instant.
        if self._replicas.calendar.min_key == now_ns:
            self._finish_steps(now_ns)
        while self._replicas.has_due():
            self._start_step(self._replicas.pop_due(), now_ns)
        if self._autoscaler is not None:
            self._autoscaler.retire_drained(now_ns)
        if self.timeline is not None:
            self.timeline.observe_routers(self._prefill_pool.queue.size, self._decode_pool.queue.size, now_ns)
        return True

    def _start_step(self, replica: Replica, now_ns: i64) -> None:
        replica.start_step(now_ns)
        self._replicas.book(replica)
        if self.timeline is not None:
            self.timeline.observe(replica, now_ns)
        if self._connector is not None and self._connector.finished_sending.size > 0:
            self._unpin_sent(self._connector, now_ns)

    def _finish_steps(self, now_ns: i64) -> None:
        while self._replicas.calendar.min_key == now_ns:
            replica = self._replicas.pop_booked()
            if self.timeline is not None:
                self.timeline.observe(replica, now_ns)
            # An idle replica is in the calendar only because a swap has ended, or its scheduler asked to wake.
            if replica.is_busy:
                self._finish_step(replica, now_ns)

    def _finish_step(self, replica: Replica, now_ns: i64) -> None:
        finished = replica.finish_step()
        # A step that only decodes and finishes nobody changes nothing outside the replica.
        if finished.size == 0 and replica.output.requests.size == 0:
            return
        self._gateway.note_first_tokens(replica.output, now_ns)
        pool = self._prefill_pool if replica.is_prefill_only else self._decode_pool
        for slot in range(finished.size):
            request = finished.items[slot]
            pool.note_departure(request)
            if replica.is_prefill_only:
                self._decode_pool.add_request(request)
            else:
                self._gateway.finish(request, now_ns)
        pool.note_load(replica, now_ns)

    def _land_transfers(self, connector: KVConnector, now_ns: i64) -> None:
        while connector.next_landing_ns == now_ns:
            request = connector.pop_landed()
            self._replicas.unpin(request, now_ns)
            replica = self._replicas.items[request.replica]
            replica.deliver(request, now_ns)
            self._replicas.wake(replica, now_ns)

    def _unpin_sent(self, connector: KVConnector, now_ns: i64) -> None:
        for slot in range(connector.finished_sending.size):
            self._replicas.unpin(connector.finished_sending.items[slot], now_ns)
        connector.finished_sending.clear()
