"""A user's own router."""

from mypy_extensions import i64

from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.routers.base import Members, Router
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.user_policies import ReplicaFacts, RouterPolicy, request_facts


class UserRouter(Router):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        assert pool.user_router is not None
        self.scores_all = True
        self._policy: RouterPolicy = pool.user_router()
        self._blocks = pool.blocks
        self._figures = [(0, 0, 0, 0)] * pool.most_replicas

    def pick(self, request: Request, now_ns: i64) -> i64:
        replicas: list[ReplicaFacts] = []
        for index in self.members.serving:
            load, queue, unprefilled_tokens, used_blocks = self._figures[index]
            hit_tokens = self.members.at(index).hit_tokens(request, now_ns)
            replicas.append((index, load, queue, unprefilled_tokens, used_blocks, self._blocks, hit_tokens))
        return self._policy.pick(request_facts(request), replicas)

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        queue = replica.roster.unadmitted
        self._figures[index] = (replica.load, queue, replica.tally.unprefilled_tokens, replica.used_blocks(time_ns))
