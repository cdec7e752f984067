"""Dynamo's cost: the prefill that a replica has ahead of it, plus the KV of its requests."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members
from fleetfit.engine.routers.scoring import ScoringRouter
from fleetfit.engine.spec import PoolSpec


class KvAware(ScoringRouter):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self._weight: i64 = pool.routing.overlap_weight_thousandths
        self._pending_tokens: Final = vec[i64]([0] * pool.most_replicas)
        self._active_tokens: Final = vec[i64]([0] * pool.most_replicas)

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._pending_tokens[index] = replica.tally.pending_tokens
        self._active_tokens[index] = replica.tally.prompt_tokens

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        prefill_tokens = (
            i64(0) if request.prefilled else self._pending_tokens[index] + request.prompt_tokens - hit_tokens
        )
        return self._weight * prefill_tokens + 1000 * self._active_tokens[index]
