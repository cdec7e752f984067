"""What a replica asks of its scheduler."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.spec import UNLIMITED, PoolSpec


class Scheduler:
    def __init__(self, pool: PoolSpec, prefill_only: bool) -> None:
        # Whether a running request may be paused for one that is ahead of it.
        self.takes_turns = False
        # Whether the rank is set again as work gets done; it then falls by `rank_per_decode` for each token.
        self.ranks_by_work_left = False
        self.rank_per_decode: i64 = 0
        # Whether waiting requests are taken tenant by tenant.
        self.by_tenant = False

    def rank(self, request: Request) -> i64:
        """Where a new request stands in the order of service. Smaller goes first; tickets break ties."""
        raise NotImplementedError

    def quantum(self, rank: i64) -> i64:
        """The steps in a turn at this rank."""
        return UNLIMITED

    def demote(self, rank: i64) -> i64:
        """The rank that follows a spent turn."""
        return rank
