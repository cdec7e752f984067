"""One queue for the pool: a request is sent on only when a replica could start it."""

from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.replica import Replica
from fleetfit.engine.routers.base import Members
from fleetfit.engine.routers.least_loaded import LeastLoaded
from fleetfit.engine.spec import PoolSpec


class SharedQueue(LeastLoaded):
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        super().__init__(pool, members)
        self.keeps_a_queue = True
        self._max_num_seqs: i64 = pool.max_num_seqs
        self._token_budget: i64 = pool.token_budget

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        is_open = replica.load < self._max_num_seqs and replica.tally.unprefilled_tokens < self._token_budget
        self._set_load(index, replica.load if is_open else i64(NEVER))
