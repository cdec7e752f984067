"""What a pool asks of its router."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.replica import Replica
from fleetfit.engine.replica_set import ReplicaSet
from fleetfit.engine.request import Request
from fleetfit.engine.spec import PoolSpec


@final
class Members:
    """A pool's replicas, by their index within it."""

    def __init__(self, pool: PoolSpec, replicas: ReplicaSet, first_index: i64) -> None:
        self._replicas: Final = replicas
        self.first_index = first_index
        self.size: i64 = pool.most_replicas
        self.serving = vec[i64](range(pool.replicas))
        self.is_serving: Final = vec[bool]([index < pool.replicas for index in range(pool.most_replicas)])

    def at(self, index: i64) -> Replica:
        return self._replicas.items[self.first_index + index]

    def set_serving(self, index: i64, serving: bool) -> None:
        self.is_serving[index] = serving
        self.serving = vec[i64]([other for other in range(self.size) if self.is_serving[other]])


class Router:
    def __init__(self, pool: PoolSpec, members: Members) -> None:
        self.members: Final = members
        # Whether requests may wait for this router, and so need ordering.
        self.keeps_a_queue = False
        # Whether it observes every replica before each pick, rather than each one as it changes.
        self.scores_all = False
        # Whether it has no use for their figures at all.
        self.is_blind = False

    def pick(self, request: Request, now_ns: i64) -> i64:
        """The index of a serving replica, of which there is at least one; -1 keeps the request queued."""
        raise NotImplementedError

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        """Take this replica's figures."""

    def serving_changed(self, index: i64) -> None:
        """This replica has begun or ceased to serve."""
