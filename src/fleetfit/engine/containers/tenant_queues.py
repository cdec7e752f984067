"""The virtual token counter: a queue for each tenant, served in order of what each has had."""

from typing import final

from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap, sorts_before
from fleetfit.engine.request import Request


@final
class TenantQueues:
    def __init__(self, token_prices: tuple[int, ...]) -> None:
        self._prices = token_prices
        self._counters: dict[int, int] = {}
        # Only of the tenants that have a request waiting.
        self._queues: dict[int, RequestHeap] = {}
        self._last_charged: i64 = 0

    def counter(self, tenant: i64) -> int:
        return self._counters.get(tenant, 0)

    def is_contested(self) -> bool:
        return len(self._queues) > 1

    def lift(self, tenant: i64) -> None:
        """A new request is about to join. Time without one waiting earns no credit."""
        if tenant not in self._queues:
            others = [self.counter(other) for other in self._queues]
            self._counters[tenant] = max(
                self.counter(tenant), min(others) if others else self.counter(self._last_charged)
            )

    def push(self, request: Request, ticket: i64) -> None:
        if request.tenant not in self._queues:
            self._queues[request.tenant] = RequestHeap()
        self._queues[request.tenant].push(request, 0, ticket)

    def head(self) -> Request:
        first: Request | None = None
        least = 0
        for tenant, queue in self._queues.items():
            counter = self.counter(tenant)
            if first is None or counter < least or (counter == least and sorts_before(queue.head(), first)):
                first, least = queue.head(), counter
        assert first is not None
        return first

    def remove(self, request: Request) -> None:
        queue = self._queues[request.tenant]
        queue.remove(request)
        if queue.size == 0:
            del self._queues[request.tenant]

    def charge_prompt(self, request: Request) -> None:
        self._charge(request.tenant, request.prompt_tokens)
        self._last_charged = request.tenant

    def charge_output(self, request: Request, tokens: i64) -> None:
        self._charge(request.tenant, 2 * tokens)

    def _charge(self, tenant: i64, tokens: int) -> None:
        self._counters[tenant] = self.counter(tenant) + tokens * self._prices[tenant]
