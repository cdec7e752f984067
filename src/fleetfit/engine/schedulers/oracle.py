"""Shortest remaining time first. It reads true output lengths, which no real server has: a bound, not a policy."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.schedulers.base import Scheduler
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.engine.steps.jump import PS_PER_NS


class OracleShortestRemaining(Scheduler):
    def __init__(self, pool: PoolSpec, prefill_only: bool) -> None:
        super().__init__(pool, prefill_only)
        self.takes_turns = True
        self.ranks_by_work_left = True
        self._timer = StepTimer(pool)
        self._token_budget: i64 = pool.token_budget
        if not prefill_only:
            self.rank_per_decode = self._timer.token_terms_ps(0, 1) // PS_PER_NS

    def rank(self, request: Request) -> i64:
        remaining_ns = (request.final_tokens - request.known) * self.rank_per_decode
        if not request.decoding:
            gap = request.known - request.computed
            remaining_ns += self._chunk_ns(gap % self._token_budget)
            if gap >= self._token_budget:
                remaining_ns += gap // self._token_budget * self._chunk_ns(self._token_budget)
        return remaining_ns

    def _chunk_ns(self, tokens: i64) -> i64:
        return self._timer.token_terms_ps(tokens, 0) // PS_PER_NS if tokens > 0 else i64(0)
