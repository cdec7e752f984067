"""Copies of KV from prefill replicas to decode replicas."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.containers.request_list import RequestList
from fleetfit.engine.request import Request
from fleetfit.engine.spec import LinkSpec
from fleetfit.engine.steps.jump import PS_PER_NS

_MAX_COPY_PS: Final = 1 << 60
# 36 years. The clock stops well short of the keys that mean "never".
MAX_TIME_NS: Final = 1 << 60


@final
class Transfers:
    """Each replica has one link, which carries its copies one after another."""

    def __init__(self, link: LinkSpec, replicas: i64) -> None:
        self._latency_ns: i64 = link.latency_ns
        self._token_ps: i64 = link.token_ps
        self._max_tokens: i64 = _MAX_COPY_PS // max(link.token_ps, 1)
        self._link_free_ns: Final = vec[i64]([0] * replicas)
        self.by_landing_ns: Final = RequestHeap()
        self.next_landing_ns: i64 = NEVER
        # Requests whose pinned blocks are to be freed once the plan is made.
        self.to_unpin: Final = RequestList()

    def start(self, request: Request, tokens: i64, now_ns: i64) -> bool:
        """Begin to copy these tokens of the request to its replica. True if it lands at once."""
        if tokens > self._max_tokens:
            raise OverflowError("one KV transfer would take weeks")
        request.transfer_ns = now_ns
        copy_ns = tokens * self._token_ps // PS_PER_NS
        sent_ns = self._occupy(request.source, now_ns, copy_ns)
        received_ns = self._occupy(request.replica, now_ns, copy_ns)
        landing_ns = max(sent_ns, received_ns) + self._latency_ns
        if landing_ns > MAX_TIME_NS:
            raise OverflowError("KV transfers would queue for decades")
        if landing_ns == now_ns:
            self.to_unpin.append(request)
            return True
        self.by_landing_ns.push(request, landing_ns, request.index)
        self.next_landing_ns = min(self.next_landing_ns, landing_ns)
        return False

    def end(self, request: Request) -> None:
        self.by_landing_ns.remove(request)
        self.next_landing_ns = self.by_landing_ns.head_key() if self.by_landing_ns.size > 0 else i64(NEVER)

    def _occupy(self, replica: i64, now_ns: i64, copy_ns: i64) -> i64:
        free_ns = max(self._link_free_ns[replica], now_ns) + copy_ns
        self._link_free_ns[replica] = free_ns
        return free_ns
