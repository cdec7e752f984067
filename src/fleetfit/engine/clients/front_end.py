"""The time that HTTP and tokenising take before a request reaches a router."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request
from fleetfit.engine.spec import LinkSpec
from fleetfit.engine.steps.jump import PS_PER_NS


@final
class FrontEnd:
    def __init__(self, delay: LinkSpec) -> None:
        self._latency_ns: i64 = delay.latency_ns
        self._token_ps: i64 = delay.token_ps
        self._by_ready_ns: Final = RequestHeap()
        self.next_ready_ns: i64 = NEVER

    def delays(self, request: Request, now_ns: i64) -> bool:
        """Take the request in, unless it passes at once."""
        delay_ns = self._latency_ns + request.prompt_tokens * self._token_ps // PS_PER_NS
        if delay_ns == 0:
            return False
        self._by_ready_ns.push(request, now_ns + delay_ns, request.index)
        self.next_ready_ns = self._by_ready_ns.head_key()
        return True

    def release(self) -> Request:
        request = self._by_ready_ns.head()
        self.remove(request)
        return request

    def remove(self, request: Request) -> None:
        self._by_ready_ns.remove(request)
        self.next_ready_ns = self._by_ready_ns.head_key() if self._by_ready_ns.size > 0 else i64(NEVER)
