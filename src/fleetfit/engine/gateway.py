"""The way of a request from its client to a pool, and back: the length check, the front end and admission control."""

from typing import Final, Protocol, final

from mypy_extensions import i64

from fleetfit.engine.clients import Attempts, Clients
from fleetfit.engine.heaps import NEVER, RequestHeap
from fleetfit.engine.metrics import Records
from fleetfit.engine.pool import ReplicaPool
from fleetfit.engine.request import REJECTED, TRUNCATED, Reason, Request, RequestFacts, RequestStatus
from fleetfit.engine.routers import Endpoints
from fleetfit.engine.spec import PS_PER_NS, FleetSpec, GatewaySpec, LinkSpec, RetrySpec
from fleetfit.engine.step_time import SchedulerOutput
from fleetfit.engine.timeline import Timeline


@final
class Gateway:
    """Takes requests from the clients to the prefill pool, and answers the clients when their requests end."""

    def __init__(
        self,
        spec: FleetSpec,
        clients: Clients,
        prefill_pool: ReplicaPool,
        decode_pool: ReplicaPool,
        records: Records,
        timeline: Timeline | None,
    ) -> None:
        self._clients: Final = clients
        self._prefill_pool: Final = prefill_pool
        self._decode_pool: Final = decode_pool
        self._records: Final = records
        self._timeline: Final = timeline
        self._front_end: Final = _FrontEnd(spec.front_end)
        limits = spec.gateway
        self._admission: Final = (
            None if limits is None else _AdmissionControl(limits, prefill_pool.endpoints, decode_pool.endpoints)
        )
        # Attempts are followed only where one can be cut short, since that costs time and memory.
        may_fail = any(pool.scaling is not None and pool.scaling.failures for pool in spec.pools)
        self._attempts: Final = Attempts(spec.retry) if may_fail or spec.retry != RetrySpec() else None
        self._max_prompt_tokens: i64 = min([pool.max_model_len for pool in spec.pools]) - 1
        self._max_model_len: i64 = spec.decode_pool.max_model_len
        self._truncate_output = spec.decode_pool.truncate_output

    def next_event_ns(self) -> i64:
        next_ns = min(self._clients.ready_ns, self._front_end.next_ready_ns)
        return next_ns if self._attempts is None else min(next_ns, self._attempts.next_event_ns())

    def run(self, now_ns: i64) -> None:
        """Deals with what is due now: timeouts, then requests that leave the front end, retries, and new requests."""
        while self._attempts is not None and self._attempts.next_timeout_ns() == now_ns:
            request = self._attempts.pop_timed_out()
            self._abort(request, now_ns)
            self._retry_or_reject(request, Reason.TIMED_OUT, now_ns)
        while self._front_end.next_ready_ns == now_ns:
            self._admit(self._front_end.pop(), now_ns)
        while self._attempts is not None and self._attempts.next_retry_ns() == now_ns:
            self._send(self._attempts.pop_retry(), now_ns)
        while self._clients.poll(now_ns):
            self._accept(self._clients.send(now_ns), now_ns)

    def note_first_tokens(self, step: SchedulerOutput, now_ns: i64) -> None:
        """This step has just ended, and may have emitted the first tokens of some requests."""
        if self._admission is not None:
            self._admission.note_first_tokens(step, now_ns)

    def finish(self, request: Request, now_ns: i64) -> None:
        """The request has been served to its last token."""
        if self._admission is not None:
            self._admission.note_served(request, now_ns)
        if self._attempts is not None:
            self._attempts.end(request)
        self._prefill_pool.note_served(request)
        if self._decode_pool is not self._prefill_pool:
            self._decode_pool.note_served(request)
        self._respond(request, now_ns)

    def restart_requests_on(self, replica: i64, now_ns: i64) -> None:
        """Sends every request that runs on this replica, or has its KV pinned there, to the prefill pool again."""
        attempts = self._attempts
        assert attempts is not None
        for index in sorted([index for index, request in attempts.by_index.items() if _depends_on(request, replica)]):
            request = attempts.by_index[index]
            self._abort(request, now_ns)
            copy = attempts.restart(request)
            if self._admission is not None:
                self._admission.enter(copy, now_ns)
            self._prefill_pool.add_request(copy)

    def _accept(self, request: Request, now_ns: i64) -> None:
        is_too_long = request.num_final_tokens > self._max_model_len
        if request.num_prompt_tokens > self._max_prompt_tokens or (is_too_long and not self._truncate_output):
            self._reject(request, Reason.TOO_LONG, now_ns)
            return
        if is_too_long:
            request.outcome = TRUNCATED
            request.num_final_tokens = self._max_model_len
        self._send(request, now_ns)

    def _send(self, request: Request, now_ns: i64) -> None:
        if self._attempts is not None:
            self._attempts.begin(request, now_ns)
        if not self._front_end.delay(request, now_ns):
            self._admit(request, now_ns)

    def _admit(self, request: Request, now_ns: i64) -> None:
        reason = i64(0) if self._admission is None else self._admission.admit(request, now_ns)
        if reason == 0:
            self._prefill_pool.add_request(request)
        else:
            self._retry_or_reject(request, reason, now_ns)

    def _abort(self, request: Request, now_ns: i64) -> None:
        request.is_aborted = True
        if request.status == RequestStatus.IN_FRONT_END:
            self._front_end.remove(request)
            return
        if self._admission is not None:
            self._admission.leave(request, now_ns)
        (self._decode_pool if request.is_prefilled() else self._prefill_pool).abort_request(request, now_ns)

    def _retry_or_reject(self, request: Request, reason: i64, now_ns: i64) -> None:
        if self._attempts is not None:
            self._attempts.end(request)
            if self._attempts.retry(request, now_ns):
                return
        self._reject(request.fresh_copy(), reason, now_ns)

    def _reject(self, request: Request, reason: i64, now_ns: i64) -> None:
        request.outcome = REJECTED
        request.reason = reason
        self._respond(request, now_ns)

    def _respond(self, request: Request, now_ns: i64) -> None:
        self._clients.receive(request, now_ns)
        self._records.add(request)
        if self._timeline is not None:
            self._timeline.phases.note_end(request)


def _depends_on(request: Request, replica: i64) -> bool:
    is_on_it = request.status != RequestStatus.AT_ROUTER and request.replica == replica
    return is_on_it or (request.num_pinned_blocks > 0 and request.source_replica == replica)


@final
class _FrontEnd:
    """The time that HTTP and tokenising take before a request reaches a router. Requests do not queue for it."""

    def __init__(self, delay: LinkSpec) -> None:
        self._latency_ns: i64 = delay.latency_ns
        self._token_ps: i64 = delay.token_ps
        self._by_ready_ns: Final = RequestHeap()
        self.next_ready_ns: i64 = NEVER

    def delay(self, request: Request, now_ns: i64) -> bool:
        """Keeps the request until its delay is over. Returns False, and does not keep it, if it has none."""
        delay_ns = self._latency_ns + request.num_prompt_tokens * self._token_ps // PS_PER_NS
        if delay_ns == 0:
            return False
        self._by_ready_ns.push(request, now_ns + delay_ns, request.index)
        self.next_ready_ns = min(self.next_ready_ns, now_ns + delay_ns)
        return True

    def pop(self) -> Request:
        request = self._by_ready_ns.peek()
        self.remove(request)
        return request

    def remove(self, request: Request) -> None:
        self._by_ready_ns.remove(request)
        self.next_ready_ns = self._by_ready_ns.min_key()


# What a user's admission policy may know of the requests that have been let in:
# now_ns, requests, unanswered requests, their prompt tokens, serving replicas, the new request's predicted TTFT in ns.
BacklogFacts = tuple[int, int, int, int, int, int]

# The time between first tokens is a moving average over about this many, whose count is kept in these fractions.
_AVERAGED_FIRST_TOKENS: Final = 64
_COUNT_UNIT: Final = 1024


class _UserAdmissionPolicy(Protocol):
    """What `GatewaySpec.user_policy` must return."""

    def admit(self, request: RequestFacts, backlog: BacklogFacts) -> bool: ...


@final
class _AdmissionControl:
    """Decides which requests get as far as a router, by the rules of docs/simulator.md.

    A request is "unanswered" until its first token. The limits are worked out in Python's own integers, because their
    products have no useful bound.
    """

    def __init__(self, spec: GatewaySpec, prefill: Endpoints, decode: Endpoints) -> None:
        self._spec: Final = spec
        self._prefill: Final = prefill
        self._decode: Final = decode
        self._max_requests = spec.max_requests
        self._max_unanswered_tokens = spec.max_unanswered_tokens
        self._max_ttft_ns = spec.max_ttft_ns
        self._shares_thousandths = spec.shares_thousandths
        self._earn_token_ps = spec.earn_token_ps
        # Each tenant's token bucket will be full again at this time.
        self._bucket_full_ns = [0] * len(spec.earn_token_ps)
        self._user_policy: _UserAdmissionPolicy | None = None if spec.user_policy is None else spec.user_policy()

        self._num_requests: i64 = 0
        self._num_unanswered: i64 = 0
        self._unanswered_tokens: i64 = 0
        self._changed_ns: i64 = 0
        # Only time with some request unanswered counts: first since the last first token, then over the recent ones.
        self._waited_ns: i64 = 0
        self._recent_ns: i64 = 0
        self._recent_count: i64 = 0

    def admit(self, request: Request, now_ns: i64) -> i64:
        """Lets the request in and returns 0, or returns the reason for which it is rejected."""
        reason = self._reason_to_reject(request, now_ns)
        if reason == 0:
            self.enter(request, now_ns)
            self._spend(request.tenant, request.num_prompt_tokens, now_ns)
        return reason

    def enter(self, request: Request, now_ns: i64) -> None:
        self._num_requests += 1
        self._count_unanswered(request, 1, now_ns)

    def leave(self, request: Request, now_ns: i64) -> None:
        self._num_requests -= 1
        if request.first_token_ns < 0:
            self._count_unanswered(request, -1, now_ns)

    def note_first_tokens(self, step: SchedulerOutput, now_ns: i64) -> None:
        for slot in range(step.requests.size):
            request = step.requests.items[slot]
            if request.first_token_ns == now_ns and not request.is_aborted:
                self._count_unanswered(request, -1, now_ns)
                self._recent_ns += self._waited_ns - self._recent_ns // _AVERAGED_FIRST_TOKENS
                self._recent_count += _COUNT_UNIT - self._recent_count // _AVERAGED_FIRST_TOKENS
                self._waited_ns = 0

    def note_served(self, request: Request, now_ns: i64) -> None:
        self.leave(request, now_ns)
        self._spend(request.tenant, request.num_output_tokens(), now_ns)

    def _reason_to_reject(self, request: Request, now_ns: i64) -> i64:
        share = self._shares_thousandths[min(max(int(request.priority), 0), len(self._shares_thousandths) - 1)]
        if _is_reached(self._num_requests, self._max_requests, self._decode, share):
            return Reason.QUEUE_FULL
        if _is_reached(self._unanswered_tokens, self._max_unanswered_tokens, self._prefill, share):
            return Reason.QUEUE_FULL
        max_ttft_ns = self._max_ttft_ns
        if max_ttft_ns is not None and 1000 * self._predict_ttft_ns(request, now_ns) > share * max_ttft_ns:
            return Reason.PREDICTED_LATE
        if self._earn_token_ps:
            owed_ns = self._bucket_full_ns[request.tenant] - int(now_ns)
            price_ns = self._earning_ns(request.tenant, request.num_prompt_tokens)
            if owed_ns > 0 and owed_ns + price_ns > self._spec.burst_ns:
                return Reason.RATE_LIMITED
        if self._user_policy is not None:
            replicas, ttft_ns = len(self._prefill.serving), self._predict_ttft_ns(request, now_ns)
            backlog = (now_ns, self._num_requests, self._num_unanswered, self._unanswered_tokens, replicas, ttft_ns)
            if not self._user_policy.admit(request.facts(), backlog):
                return Reason.REFUSED_BY_POLICY
        return 0

    def _predict_ttft_ns(self, request: Request, now_ns: i64) -> int:
        """Returns the request's own prefill, plus the recent time between first tokens for each request ahead of it."""
        hit_tokens = self._prefill.at(0).scheduler.kv_cache.assumed_hit_tokens(request)
        for index in self._prefill.serving:
            hit_tokens = max(hit_tokens, self._prefill.at(index).hit_tokens(request, now_ns))
        prefill_ns = int(request.num_prompt_tokens - hit_tokens) * self._spec.prompt_token_ps // PS_PER_NS
        ranks, count = max(len(self._prefill.serving), 1) * self._prefill.dp, int(self._recent_count)
        # The request's own prefill stands in while there have been no first tokens to go by.
        interval_ns = int(self._recent_ns) * _COUNT_UNIT // count if count else prefill_ns // ranks
        return prefill_ns + max(0, int(self._num_unanswered) - ranks + 1) * interval_ns

    def _count_unanswered(self, request: Request, change: i64, now_ns: i64) -> None:
        if self._num_unanswered > 0:
            self._waited_ns += now_ns - self._changed_ns
        self._changed_ns = now_ns
        self._num_unanswered += change
        self._unanswered_tokens += change * request.num_prompt_tokens

    def _earning_ns(self, tenant: i64, tokens: int) -> int:
        earning_ns: int = tokens * self._earn_token_ps[tenant] // PS_PER_NS
        return earning_ns

    def _spend(self, tenant: i64, tokens: int, now_ns: int) -> None:
        if self._earn_token_ps:
            self._bucket_full_ns[tenant] = max(self._bucket_full_ns[tenant], now_ns) + self._earning_ns(tenant, tokens)


def _is_reached(amount: int, limit_per_replica: int | None, endpoints: Endpoints, share_thousandths: int) -> bool:
    replicas = max(len(endpoints.serving), 1)
    return limit_per_replica is not None and 1000 * amount >= limit_per_replica * replicas * share_thousandths
