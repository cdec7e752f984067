"""Identical replicas behind one router."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.containers.tenant_queues import TenantQueues
from fleetfit.engine.replica import Replica
from fleetfit.engine.replica_set import ReplicaSet
from fleetfit.engine.request import IN_POOL_QUEUE, Request
from fleetfit.engine.routers import ROUTERS
from fleetfit.engine.routers.base import Members
from fleetfit.engine.spec import PoolSpec


@final
class Pool:
    def __init__(self, spec: PoolSpec, replicas: ReplicaSet, first_index: i64) -> None:
        members = Members(spec, replicas, first_index)
        router = ROUTERS[spec.router](spec, members)
        self._replicas: Final = replicas
        self.members: Final = members
        self._router: Final = router
        self._refresh_ns: i64 = 0 if router.keeps_a_queue else spec.routing.refresh_ns or 0
        self.next_poll_ns: i64 = 0 if self._refresh_ns > 0 else NEVER
        self._follows_changes = self._refresh_ns == 0 and not (router.scores_all or router.is_blind)
        # Requests that wait for the router are in one of these two.
        self._queue: Final = RequestHeap()
        by_tenant = router.keeps_a_queue and members.at(0).roster.scheduler.by_tenant
        self.tenants: Final = TenantQueues(spec.token_prices) if by_tenant else None
        self.queued: i64 = 0
        self._tickets: i64 = 0

    def enqueue(self, request: Request) -> None:
        request.place = IN_POOL_QUEUE
        if self.tenants is None:
            rank = self.members.at(0).roster.scheduler.rank(request) if self._router.keeps_a_queue else i64(0)
            self._queue.push(request, rank, self._tickets)
        else:
            self.tenants.lift(request.tenant)
            self.tenants.push(request, self._tickets)
        self._tickets += 1
        self.queued += 1

    def remove(self, request: Request) -> None:
        self.queued -= 1
        if self.tenants is None:
            self._queue.remove(request)
        else:
            self.tenants.remove(request)

    def route(self, now_ns: i64) -> None:
        """Send requests to replicas, until the router keeps one waiting."""
        while self.queued > 0 and len(self.members.serving) > 0:
            request = self._queue.head() if self.tenants is None else self.tenants.head()
            if self._router.scores_all and self._refresh_ns == 0:
                self._observe_all(now_ns)
            index = self._router.pick(request, now_ns)
            if index < 0:
                return
            self.remove(request)
            if self.tenants is not None:
                self.tenants.charge_prompt(request)
            replica = self.members.at(index)
            replica.receive(request, now_ns)
            self.observe(replica, now_ns)
            self._replicas.wake(replica, now_ns)
            self._replicas.observe(replica, now_ns)

    def observe(self, replica: Replica, now_ns: i64) -> None:
        """This replica's load has changed."""
        if self._follows_changes:
            self._router.observe(replica.index - self.members.first_index, replica, now_ns)

    def poll(self, now_ns: i64) -> None:
        """Catch up on the latest poll. Nothing has happened since it was due, but for steps within jumps."""
        if now_ns >= self.next_poll_ns:
            poll_ns = now_ns - now_ns % self._refresh_ns
            self._observe_all(poll_ns)
            self.next_poll_ns = poll_ns + self._refresh_ns

    def set_serving(self, index: i64, serving: bool) -> None:
        self.members.set_serving(index, serving)
        self._router.serving_changed(index)

    def renew(self, index: i64, now_ns: i64) -> None:
        """Turn a replica off. Whichever takes its index next starts empty."""
        self.set_serving(index, False)
        self._replicas.renew(self.members.first_index + index, now_ns)
        self._router.observe(index, self.members.at(index), now_ns)

    def busy_ns(self, now_ns: i64) -> int:
        total_ns = 0
        for replica in self._all():
            total_ns += int(replica.busy_ns + (now_ns - replica.jump.start_ns if replica.running else 0))
        return total_ns

    def swapped_out_tokens(self) -> int:
        return sum([int(replica.eviction.swapped_out_tokens) for replica in self._all()])

    def swapped_in_tokens(self) -> int:
        return sum([int(replica.eviction.swapped_in_tokens) for replica in self._all()])

    def _all(self) -> list[Replica]:
        return [self.members.at(index) for index in range(self.members.size)]

    def _observe_all(self, time_ns: i64) -> None:
        for index in range(self.members.size):
            self._router.observe(index, self.members.at(index), time_ns)
