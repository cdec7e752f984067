"""The event loop. The order of `Engine._run_instant` is the one place where ties are broken."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.clients import Clients
from fleetfit.engine.front_end import FrontEnd
from fleetfit.engine.gaps import GapHistograms
from fleetfit.engine.min_tree import NEVER, MinTree
from fleetfit.engine.pool import Pool
from fleetfit.engine.records import Records
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import REJECTED, TRUNCATED, Request
from fleetfit.engine.spec import FleetSpec
from fleetfit.engine.timeline import Timeline
from fleetfit.engine.transfers import MAX_TIME_NS, Transfers


@final
class Engine:
    """A resumable simulation: `clients.load` a chunk whenever they are starved, `run`, and `records.take`."""

    def __init__(self, spec: FleetSpec) -> None:
        entry, last = spec.pools[0], spec.pools[-1]
        count = sum([pool.replicas for pool in spec.pools])
        gaps = GapHistograms()
        transfers = Transfers(spec.transfer, count)
        # The last pool comes first, so that index order is planning order.
        replicas = [Replica(index, last, False, transfers, gaps) for index in range(last.replicas)]
        replicas += [Replica(index, entry, True, transfers, gaps) for index in range(last.replicas, count)]
        last_pool = Pool(last, replicas[: last.replicas])
        self._last_pool = last_pool
        self._entry_pool = last_pool if len(spec.pools) == 1 else Pool(entry, replicas[last.replicas :])
        self._replicas = vec[Replica](replicas)
        self._transfers = transfers
        self.gaps = gaps
        self.clients = Clients(spec)
        self._front_end = FrontEnd(spec.front_end)

        self._max_prompt_tokens: i64 = min(entry.max_model_len, last.max_model_len) - 1
        self._max_model_len: i64 = last.max_model_len
        self._truncate_output = last.truncate_output

        self.now_ns: i64 = 0
        self.finished = False
        self._calendar = MinTree(count, NEVER)
        # The replicas that plan at this instant, in index order: `_due[_planned:_due_count]`.
        self._due = vec[i64]([0] * count)
        self._due_count: i64 = 0
        self._planned: i64 = 0
        self.records = Records()
        self.timeline = Timeline(spec) if spec.records_timeline else None

    def run(self, max_instants: i64) -> None:
        """Advance until the clients are starved, everything has ended, or this many instants have passed."""
        while max_instants > 0:
            max_instants -= 1
            if not self._run_instant():
                return
            next_ns = min(self._calendar.min_key, self.clients.ready_ns)
            if self._transfers.by_landing_ns.size > 0:
                next_ns = min(next_ns, self._transfers.by_landing_ns.head_key())
            next_ns = min(next_ns, self._front_end.next_ready_ns)
            if next_ns == NEVER:
                assert self.clients.in_flight == 0, "requests are stuck in an idle fleet"
                self.finished = True
                return
            if next_ns > MAX_TIME_NS:
                raise OverflowError("the run would last for decades")
            self.now_ns = next_ns

    def pools(self) -> list[Pool]:
        return [self._last_pool] if self._entry_pool is self._last_pool else [self._entry_pool, self._last_pool]

    def held_blocks(self) -> int:
        """Blocks held by anything but a standing decoder; none once the run has finished."""
        return sum([int(replica.roster.memory.held_blocks) for replica in self._replicas])

    def _run_instant(self) -> bool:
        """False if more input is needed first. Calling again then goes on with the same instant."""
        if self._calendar.min_key == self.now_ns:
            self._end_jumps()
        if self._transfers.by_landing_ns.size > 0:
            self._land_transfers()
        while self._front_end.next_ready_ns == self.now_ns:
            self._entry_pool.enqueue(self._front_end.release())
        while self.clients.is_due(self.now_ns):
            self._accept(self.clients.send(self.now_ns))
        if self.clients.starved:
            return False
        if self._last_pool.queue.size > 0:
            self._route(self._last_pool)
        if self._entry_pool.queue.size > 0:
            self._route(self._entry_pool)
        # A jump that was just cut may end at this very instant.
        if self._calendar.min_key == self.now_ns:
            self._end_jumps()
        if self._due_count > 0:
            self._plan()
        if self.timeline is not None:
            split = self._entry_pool is not self._last_pool
            decode_queue = self._last_pool.queue.size if split else i64(0)
            self.timeline.observe_queues(self._entry_pool.queue.size, decode_queue, self.now_ns)
        return True

    def _end_jumps(self) -> None:
        while self._calendar.min_key == self.now_ns:
            replica = self._replicas[self._calendar.min_index()]
            self._calendar.set(replica.index, NEVER)
            self._observe(replica)
            # Otherwise the replica is idle, and a swap has ended.
            if replica.running:
                replica.end_jump()
            if replica.load_changed:
                self._collect(replica)
            self._wake(replica)

    def _collect(self, replica: Replica) -> None:
        for slot in range(replica.ended.size):
            request = replica.ended.items[slot]
            if replica.prefill_only:
                self._last_pool.enqueue(request)
            else:
                self._record(request)
        replica.ended.size = 0
        replica.load_changed = False
        (self._entry_pool if replica.prefill_only else self._last_pool).observe(replica)

    def _land_transfers(self) -> None:
        under_way = self._transfers.by_landing_ns
        while under_way.size > 0 and under_way.head_key() == self.now_ns:
            request = under_way.pop()
            request.landed_ns = self.now_ns
            self._unpin(request)
            replica = self._replicas[request.replica]
            replica.offer(request, self.now_ns)
            self._wake(replica)

    def _unpin(self, request: Request) -> None:
        source = self._replicas[request.source]
        source.roster.memory.free(request.pinned_blocks)
        request.pinned_blocks = 0
        if source.load > 0:
            self._wake(source)

    def _accept(self, request: Request) -> None:
        too_long = request.final_tokens > self._max_model_len
        if request.prompt_tokens > self._max_prompt_tokens or (too_long and not self._truncate_output):
            request.status = REJECTED
            self._record(request)
            return
        if too_long:
            request.status = TRUNCATED
            request.final_tokens = self._max_model_len
        if not self._front_end.delays(request, self.now_ns):
            self._entry_pool.enqueue(request)

    def _record(self, request: Request) -> None:
        self.clients.hear_back()
        self.records.add(request)
        if self.timeline is not None:
            self.timeline.record(request)

    def _observe(self, replica: Replica) -> None:
        if self.timeline is not None:
            self.timeline.observe(replica, self.now_ns)

    def _route(self, pool: Pool) -> None:
        while pool.queue.size > 0:
            replica = pool.route_head(self.now_ns)
            if replica is None:
                return
            self._wake(replica)
            self._observe(replica)

    def _wake(self, replica: Replica) -> None:
        """Something changed for this replica: have it plan as soon as it can."""
        if replica.running:
            if replica.jump.steps > 1:
                replica.cut_jump(self.now_ns)
                self._calendar.set(replica.index, replica.jump.end_ns)
        elif not replica.due:
            replica.due = True
            slot = self._due_count
            self._due_count += 1
            while slot > self._planned and self._due[slot - 1] > replica.index:
                self._due[slot] = self._due[slot - 1]
                slot -= 1
            self._due[slot] = replica.index

    def _plan(self) -> None:
        while self._planned < self._due_count:
            index = self._due[self._planned]
            self._planned += 1
            replica = self._replicas[index]
            replica.due = False
            replica.plan(self.now_ns)
            if replica.running:
                self._calendar.set(index, replica.jump.end_ns)
            elif replica.eviction.swaps:
                self._calendar.set(index, replica.eviction.alarm_ns)
            self._observe(replica)
            instant = self._transfers.instant
            while instant.size > 0:
                instant.size -= 1
                self._unpin(instant.items[instant.size])
        self._planned = 0
        self._due_count = 0
