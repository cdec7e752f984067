"""Routers that weigh every replica for every request."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members, Router
from fleetfit.engine.spec import PoolSpec


class ScoringRouter(Router):
    """The lowest cost wins, and then the replica picked longest ago."""

    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self.scores_all = True
        self._picks: i64 = 0
        self._last_picked: Final = vec[i64]([0] * pool.most_replicas)

    def pick(self, request: Request, now_ns: i64) -> i64:
        best: i64 = -1
        least: i64 = NEVER
        best_hit: i64 = 0
        for index in self.members.serving:
            hit = self.members.at(index).hit_tokens(request, now_ns)
            cost = self._cost(index, request, hit)
            if best < 0 or cost < least or (cost == least and self._last_picked[index] < self._last_picked[best]):
                best, least, best_hit = index, cost, hit
        self._picks += 1
        self._last_picked[best] = self._picks
        request.pending_tokens = request.prompt_tokens - best_hit
        return best

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        raise NotImplementedError
