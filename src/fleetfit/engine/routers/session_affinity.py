"""A session stays where its cache is."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members
from fleetfit.engine.routers.least_loaded import LeastLoaded
from fleetfit.engine.spec import PoolSpec


class SessionAffinity(LeastLoaded):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self._homes: dict[int, int] = {}

    def pick(self, request: Request, now_ns: i64) -> i64:
        home: i64 = self._homes.get(request.session, -1)
        if home < 0 or not self.members.is_serving[home]:
            home = super().pick(request, now_ns)
            if request.session >= 0:
                self._homes[request.session] = home
        return home
