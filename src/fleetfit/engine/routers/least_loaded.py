"""The replica with the fewest requests."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER, MinTree
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members, Router
from fleetfit.engine.spec import PoolSpec


class LeastLoaded(Router):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self._loads: Final = vec[i64]([0] * pool.most_replicas)
        self._serving_loads: Final = MinTree(pool.most_replicas, NEVER)
        for index in members.serving:
            self._serving_loads.set(index, 0)

    def pick(self, request: Request, now_ns: i64) -> i64:
        return i64(-1) if self._serving_loads.min_key == NEVER else self._serving_loads.min_index()

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._set_load(index, replica.load)

    def serving_changed(self, index: i64) -> None:
        self._set_load(index, self._loads[index])

    def _set_load(self, index: i64, load: i64) -> None:
        self._loads[index] = load
        self._serving_loads.set(index, load if self.members.is_serving[index] else i64(NEVER))
