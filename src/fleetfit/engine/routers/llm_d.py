"""llm-d's weighted sum of scores for prefix, queue and memory."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members
from fleetfit.engine.routers.scoring import ScoringRouter
from fleetfit.engine.spec import PoolSpec

_WHOLE: Final = 1_000_000


class LlmD(ScoringRouter):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self._weights = vec[i64](pool.routing.llm_d_weights)
        self._blocks: i64 = pool.blocks
        self._queues = vec[i64]([0] * pool.most_replicas)
        self._used_blocks = vec[i64]([0] * pool.most_replicas)
        self._longest: i64 = 0
        self._shortest: i64 = 0

    def pick(self, request: Request, now_ns: i64) -> i64:
        self._longest, self._shortest = 0, NEVER
        for index in self.members.serving:
            self._longest = max(self._longest, self._queues[index])
            self._shortest = min(self._shortest, self._queues[index])
        return super().pick(request, now_ns)

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._queues[index] = replica.roster.unadmitted
        self._used_blocks[index] = replica.used_blocks(time_ns)

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        spread = self._longest - self._shortest
        prefix = _WHOLE * hit_tokens // request.prompt_tokens
        queue = _WHOLE * (self._longest - self._queues[index]) // spread if spread > 0 else i64(_WHOLE)
        memory = _WHOLE * (self._blocks - self._used_blocks[index]) // self._blocks
        return -(self._weights[0] * prefix + self._weights[1] * queue + self._weights[2] * memory)
