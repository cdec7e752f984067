"""A pool of identical replicas behind one router, and the choice of the scheduler that those replicas run."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.data_parallel import DataParallelReplica
from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER
from fleetfit.engine.hybrid import HybridKVCacheManager, HybridScheduler
from fleetfit.engine.kv_cache import KVCacheManager
from fleetfit.engine.kv_transfer import KVConnector
from fleetfit.engine.metrics import BatchGaps, GapHistograms
from fleetfit.engine.pipeline import PipelinedReplica
from fleetfit.engine.policies import FairPolicy, FairQueue, PreemptivePolicy
from fleetfit.engine.queue_order import QUEUE_ORDERS, FCFSRequestQueue, RequestQueue
from fleetfit.engine.replica import Replica, ReplicaSet
from fleetfit.engine.request import Request, RequestStatus
from fleetfit.engine.routers import ROUTERS, Endpoints
from fleetfit.engine.scheduler import Parts, Preemption, Scheduler, SchedulingPolicy
from fleetfit.engine.servers import NoEvictScheduler, SGLangScheduler
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.step_time import Jump, StepTimer
from fleetfit.engine.swapping import FixedDelaySwap, HostSwap
from fleetfit.engine.timeline import Timeline
from fleetfit.engine.user_scheduler import UserScheduler


@final
class ReplicaPool:
    """Adds its replicas to the fleet's set, and routes requests to them. An `index` here counts within the pool."""

    def __init__(
        self,
        spec: PoolSpec,
        replicas: ReplicaSet,
        connector: KVConnector | None,
        gaps: GapHistograms,
        timeline: Timeline | None,
    ) -> None:
        endpoints, timer = Endpoints(spec, replicas, len(replicas.items), are_ranks=False), StepTimer(spec)
        for index in range(endpoints.size):
            replicas.add(_new_replica(endpoints.first_index + index, 0, spec, connector, gaps, timer))
        targets = (
            Endpoints(spec, replicas, endpoints.first_index, are_ranks=True) if spec.routes_to_ranks else endpoints
        )
        router = ROUTERS[spec.router](spec, targets)
        tenants = FairQueue(spec.token_prices) if router.keeps_a_queue and spec.scheduler == "fair" else None

        self.spec: Final = spec
        self.endpoints: Final = endpoints
        # The router chooses among these. They are the same endpoints, or else each of their ranks.
        self._targets: Final = targets
        self._replicas: Final = replicas
        self._connector: Final = connector
        self._gaps: Final = gaps
        self._timeline: Final = timeline
        self._timer: Final = timer
        self._router: Final = router
        # These requests are waiting for the router. Most routers take them within the same instant.
        self.queue: Final[RequestQueue] = RequestQueue() if tenants is None else tenants
        self._tenants: Final = tenants
        self._num_arrivals: i64 = 0
        # A router that polls sees the replicas' figures only at multiples of this time.
        self._refresh_ns: i64 = 0 if router.keeps_a_queue else spec.routing.refresh_ns or 0
        self.polls = self._refresh_ns > 0
        self._next_poll_ns: i64 = 0 if self.polls else NEVER
        self._observes_before_pick = not self.polls and (router.observes_before_pick or spec.routes_to_ranks)
        self._observes_changes = not (self.polls or self._observes_before_pick or router.is_blind)
        # This has (time, replicas paid for, replicas serving) for the start and for each change.
        self.replica_counts = [(0, spec.replicas, spec.replicas)]

    def add_request(self, request: Request) -> None:
        request.status = RequestStatus.AT_ROUTER
        request.dp_rank = 0
        is_ranked = self._router.keeps_a_queue
        request.rank = self.endpoints.at(0).scheduler.policy.order.rank(request) if is_ranked else i64(0)
        request.arrival_order = self._num_arrivals
        self._num_arrivals += 1
        self.queue.add_new(request)

    def route(self, now_ns: i64) -> None:
        """Sends queued requests to replicas, until the router keeps one waiting."""
        while self.queue.size > 0 and len(self.endpoints.serving) > 0:
            request = self.queue.peek()
            if self._observes_before_pick:
                self._observe_all(now_ns)
            index = self._router.pick(request, now_ns)
            if index < 0:
                return
            self.queue.remove(request)
            if self._tenants is not None:
                self._tenants.charge_prompt(request)
            if self._targets.are_ranks:
                index, request.dp_rank = index // self._targets.dp, index % self._targets.dp
            replica = self.endpoints.at(index)
            replica.add_request(request, now_ns)
            self.note_load(replica, now_ns)
            self._replicas.wake(replica, now_ns)
            if self._timeline is not None:
                self._timeline.observe(replica, now_ns)

    def abort_request(self, request: Request, now_ns: i64) -> None:
        if request.status == RequestStatus.AT_ROUTER:
            self.queue.remove(request)
            self._replicas.unpin(request, now_ns)
            return
        replica = self._replicas.items[request.replica]
        replica.abort_request(request)
        self.note_departure(request)
        self.note_load(replica, now_ns)
        self._replicas.interrupt(replica, now_ns)

    # Keeping the router informed

    def note_load(self, replica: Replica, now_ns: i64) -> None:
        """The replica's load, or the prefill that it has ahead of it, may have changed."""
        if self._observes_changes:
            self._router.observe(replica.index - self.endpoints.first_index, replica, now_ns)

    def note_departure(self, request: Request) -> None:
        """The request has left the load of its replica in this pool."""
        index = request.replica - self.endpoints.first_index
        if self._targets.are_ranks:
            index = index * self._targets.dp + request.dp_rank
        self._router.on_departure(index, request)

    def note_served(self, request: Request) -> None:
        """The request has emitted its last token, in this pool or in the next."""
        if self._tenants is not None:
            self._tenants.charge_output(request, request.num_output_tokens())

    def poll(self, now_ns: i64) -> None:
        """Catches up on the latest poll. Nothing has happened since that was due, except for steps within jumps."""
        if now_ns >= self._next_poll_ns:
            poll_ns = now_ns - now_ns % self._refresh_ns
            self._observe_all(poll_ns)
            self._next_poll_ns = poll_ns + self._refresh_ns

    def _observe_all(self, time_ns: i64) -> None:
        for index in range(self._targets.size):
            self._router.observe(index, self._targets.at(index), time_ns)

    # Scaling

    def set_serving(self, index: i64, is_serving: bool) -> None:
        self.endpoints.set_serving(index, is_serving)
        if self._targets.are_ranks:
            self._targets.set_serving(index, is_serving)
        for target in self._targets.indexes_of(index):
            self._router.on_serving_changed(target)

    def turn_off(self, index: i64, now_ns: i64) -> None:
        """Turns off a replica that has only aborted requests left. Whichever takes its index next starts empty."""
        old = self.endpoints.at(index)
        aborted = [request for rank in old.ranks() for request in rank.scheduler.aborted]
        for request in sorted(aborted, key=lambda request: request.index):
            if self._connector is not None:
                self._connector.cancel(request)
            self._replicas.unpin(request, now_ns)
        new = _new_replica(old.index, old.generation + 1, self.spec, self._connector, self._gaps, self._timer)
        new.inherit_totals(old, now_ns)
        self._replicas.replace(new)
        self.set_serving(index, False)
        for target in self._targets.indexes_of(index):
            self._router.on_turned_off(target)
            self._router.observe(target, self._targets.at(target), now_ns)
        if self._timeline is not None:
            self._timeline.observe_replacement(new, now_ns)

    # Totals

    def busy_ns(self, now_ns: i64) -> int:
        return sum([int(replica.busy_ns(now_ns)) for replica in self.own_replicas()])

    def swapped_out_tokens(self) -> int:
        return sum([int(replica.scheduler.preemption.swapped_out_tokens) for replica in self.own_replicas()])

    def swapped_in_tokens(self) -> int:
        return sum([int(replica.scheduler.preemption.swapped_in_tokens) for replica in self.own_replicas()])

    def own_replicas(self) -> list[Replica]:
        return [self.endpoints.at(index) for index in range(self.endpoints.size)]


def _new_replica(
    index: i64, generation: i64, spec: PoolSpec, connector: KVConnector | None, gaps: GapHistograms, timer: StepTimer
) -> Replica:
    batch_gaps = BatchGaps(gaps)
    schedulers = [_new_scheduler(spec, connector, batch_gaps) for _ in range(spec.dp)]
    if spec.dp > 1:
        return DataParallelReplica(index, generation, spec, schedulers, timer)
    if spec.pp > 1:
        return PipelinedReplica(index, generation, spec, schedulers[0], timer)
    return Replica(index, generation, spec, schedulers[0], timer, Jump())


def _new_scheduler(spec: PoolSpec, connector: KVConnector | None, gaps: BatchGaps) -> Scheduler:
    """Puts one scheduler together. This is the one place that chooses between servers."""
    preemption = _new_preemption(spec)
    running = DecodeBatch(spec.block_size, spec.cost.window_tokens, gaps, records_gaps=spec.dp == spec.pp == 1)
    if spec.forms_batch and spec.scheduler == "user":
        return UserScheduler(spec, preemption, running, connector)
    parts, hybrid = Parts(_new_policy(spec), preemption, running, connector), spec.paged_hybrid
    reorders = parts.policy.is_preemptive or spec.scheduler == "fair"
    if hybrid is not None and not reorders:
        return HybridScheduler(spec, parts, HybridKVCacheManager(spec, hybrid))
    if spec.reserve_full_output:
        return NoEvictScheduler(spec, parts)
    if spec.has_sglang_rules:
        return SGLangScheduler(spec, parts)
    scheduler = Scheduler(spec, parts, KVCacheManager(spec, running))
    scheduler.foresees_chunks = not (reorders or preemption.swaps)
    return scheduler


def _new_policy(spec: PoolSpec) -> SchedulingPolicy:
    order = QUEUE_ORDERS[spec.scheduler](spec)
    if order.is_preemptive:
        return PreemptivePolicy(order, spec.boost_ns)
    if spec.scheduler == "fair":
        return FairPolicy(order, FairQueue(spec.token_prices))
    return SchedulingPolicy(order, FCFSRequestQueue() if spec.scheduler == "fcfs" else RequestQueue())


def _new_preemption(spec: PoolSpec) -> Preemption:
    if spec.swap is not None:
        return HostSwap(spec.swap)
    if spec.swap_delay_ns is not None:
        return FixedDelaySwap(spec.swap_delay_ns)
    return Preemption()
