"""Each replica in turn."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members, Router
from fleetfit.engine.spec import PoolSpec


class RoundRobin(Router):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self.is_blind = True
        self._last: i64 = -1

    def pick(self, request: Request, now_ns: i64) -> i64:
        while True:
            self._last = self._last + 1 if self._last + 1 < self.members.size else i64(0)
            if self.members.is_serving[self._last]:
                return self._last
