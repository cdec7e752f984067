"""A user's own order of service."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.schedulers.base import Scheduler
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.user_policies import SchedulerPolicy, request_facts


class UserScheduler(Scheduler):
    def __init__(self, pool: PoolSpec, prefill_only: bool) -> None:
        super().__init__(pool, prefill_only)
        assert pool.user_scheduler is not None
        self._policy: SchedulerPolicy = pool.user_scheduler()
        self.takes_turns = self._policy.takes_turns

    def rank(self, request: Request) -> i64:
        return self._policy.rank(request_facts(request))

    def quantum(self, rank: i64) -> i64:
        return self._policy.quantum(rank)

    def demote(self, rank: i64) -> i64:
        return self._policy.demote(rank)
