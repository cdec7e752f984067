"""The path of each request from its client to a pool's queue, and back."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.backlog import Backlog
from fleetfit.engine.clients.attempts import Attempts
from fleetfit.engine.clients.front_end import FrontEnd
from fleetfit.engine.clients.sending import Clients
from fleetfit.engine.gateway import Gateway
from fleetfit.engine.pool import Pool
from fleetfit.engine.recording.records import Records
from fleetfit.engine.replica_set import ReplicaSet
from fleetfit.engine.request import (
    IN_FRONT_END,
    IN_POOL_QUEUE,
    ON_REPLICA,
    REJECTED,
    TIMED_OUT,
    TOO_LONG,
    TRUNCATED,
    Request,
)
from fleetfit.engine.spec import FleetSpec, RetrySpec


@final
class Dispatch:
    def __init__(
        self,
        spec: FleetSpec,
        clients: Clients,
        replicas: ReplicaSet,
        pools: list[Pool],
        backlog: Backlog | None,
        records: Records,
    ) -> None:
        self._clients: Final = clients
        self._replicas: Final = replicas
        self._first_pool: Final = pools[0]
        self._last_pool: Final = pools[-1]
        self._records: Final = records
        self._front_end: Final = FrontEnd(spec.front_end)
        self._gateway: Gateway | None = None
        if spec.gateway is not None and backlog is not None:
            self._gateway = Gateway(spec.gateway, backlog, pools[0].members, pools[-1].members)
        may_fail = any(pool.scaling is not None and pool.scaling.failures for pool in spec.pools)
        self._attempts: Final = Attempts(spec.retry) if may_fail or spec.retry != RetrySpec() else None
        self._max_prompt_tokens: i64 = min([pool.max_model_len for pool in spec.pools]) - 1
        self._max_model_len: i64 = spec.pools[-1].max_model_len
        self._truncate_output = spec.pools[-1].truncate_output

    def next_ns(self) -> i64:
        next_ns = min(self._clients.ready_ns, self._front_end.next_ready_ns)
        if self._attempts is not None:
            next_ns = min(next_ns, min(self._attempts.next_retry_ns(), self._attempts.next_timeout_ns()))
        return next_ns

    def run(self, now_ns: i64) -> None:
        """Time out, release and send whatever is due."""
        while self._attempts is not None and self._attempts.next_timeout_ns() == now_ns:
            request = self._attempts.take_timed_out()
            self._give_up(request, now_ns)
            self._fail(request, TIMED_OUT, now_ns)
        while self._front_end.next_ready_ns == now_ns:
            self._present(self._front_end.release(), now_ns)
        while self._attempts is not None and self._attempts.next_retry_ns() == now_ns:
            self._send(self._attempts.take_retry(), now_ns)
        while self._clients.is_due(now_ns):
            self._check(self._clients.send(now_ns), now_ns)

    def finish(self, request: Request, now_ns: i64) -> None:
        """The request has been served."""
        if self._gateway is not None:
            self._gateway.see_served(request, now_ns)
        if self._attempts is not None:
            self._attempts.end(request)
        if self._first_pool.tenants is not None:
            self._first_pool.tenants.charge_output(request, request.known - request.prompt_tokens)
        if self._last_pool.tenants is not None and self._last_pool is not self._first_pool:
            self._last_pool.tenants.charge_output(request, request.known - request.prompt_tokens)
        self._clients.hear_back(request, now_ns)
        self._records.add(request)

    def restart_requests_of(self, index: i64, now_ns: i64) -> None:
        """This replica is about to fail."""
        attempts, replica = self._attempts, self._replicas.items[index]
        assert attempts is not None
        for key in sorted([key for key, request in attempts.live.items() if _depends_on(request, index)]):
            request = attempts.live[key]
            self._give_up(request, now_ns)
            copy = attempts.live[key] = request.afresh()
            if self._gateway is not None:
                self._gateway.backlog.enter(copy, now_ns)
            self._first_pool.enqueue(copy)
        for request in sorted(replica.roster.abandoned, key=lambda request: request.index):
            if self._replicas.transfers.by_landing_ns.holds(request):
                self._replicas.transfers.end(request)
            if request.pinned_blocks > 0:
                self._replicas.unpin(request, now_ns)

    def _check(self, request: Request, now_ns: i64) -> None:
        too_long = request.final_tokens > self._max_model_len
        if request.prompt_tokens > self._max_prompt_tokens or (too_long and not self._truncate_output):
            self._reject(request, TOO_LONG, now_ns)
            return
        if too_long:
            request.status = TRUNCATED
            request.final_tokens = self._max_model_len
        self._send(request, now_ns)

    def _send(self, request: Request, now_ns: i64) -> None:
        if self._attempts is not None:
            self._attempts.begin(request, now_ns)
        if not self._front_end.delays(request, now_ns):
            self._present(request, now_ns)

    def _present(self, request: Request, now_ns: i64) -> None:
        reason = i64(0) if self._gateway is None else self._gateway.judge(request, now_ns)
        if reason == 0:
            self._first_pool.enqueue(request)
        else:
            self._fail(request, reason, now_ns)

    def _fail(self, request: Request, reason: i64, now_ns: i64) -> None:
        if self._attempts is not None:
            self._attempts.end(request)
            if self._attempts.retry(request, now_ns):
                return
        self._reject(request.afresh(), reason, now_ns)

    def _reject(self, request: Request, reason: i64, now_ns: i64) -> None:
        request.status = REJECTED
        request.reason = reason
        self._clients.hear_back(request, now_ns)
        self._records.add(request)

    def _give_up(self, request: Request, now_ns: i64) -> None:
        request.abandoned = True
        if request.place == IN_FRONT_END:
            self._front_end.remove(request)
            return
        if self._gateway is not None:
            self._gateway.backlog.leave(request, now_ns)
        if request.place == IN_POOL_QUEUE:
            (self._last_pool if request.prefilled else self._first_pool).remove(request)
            if request.pinned_blocks > 0:
                self._replicas.unpin(request, now_ns)
            return
        replica = self._replicas.items[request.replica]
        replica.abandon(request)
        (self._first_pool if replica.prefill_only else self._last_pool).observe(replica, now_ns)
        self._replicas.interrupt(replica, now_ns)


def _depends_on(request: Request, index: i64) -> bool:
    is_on_it = request.place == ON_REPLICA and request.replica == index
    return is_on_it or (request.pinned_blocks > 0 and request.source == index)
