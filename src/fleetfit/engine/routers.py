"""The ways in which a pool picks a replica for a request. docs/simulator.md describes them.

To add a router, write a subclass of `Router`, enter it in `ROUTERS` below, and add its name to the scenario's
`ROUTERS`.
"""

from collections.abc import Callable
from typing import Final, Protocol, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, BySession, MinTree
from fleetfit.engine.kv_cache import PrefixCache
from fleetfit.engine.replica import Replica, ReplicaSet
from fleetfit.engine.request import Request, RequestFacts
from fleetfit.engine.spec import PoolSpec

# Park and Miller's generator of random numbers has products that fit in 63 bits.
_RANDOM_MULTIPLIER: Final = 48271
_RANDOM_MODULUS: Final = 2147483647
_MILLION: Final = 1_000_000


@final
class Endpoints:
    """A pool's replicas, by their index within the pool, and which of them are serving.

    With `are_ranks`, each data-parallel rank of each replica has an index, and a router takes it for a replica.
    """

    def __init__(self, pool: PoolSpec, replicas: ReplicaSet, first_index: i64, are_ranks: bool) -> None:
        self._replicas: Final = replicas
        self.first_index = first_index
        self.dp: i64 = pool.dp
        self.are_ranks = are_ranks
        per_replica = pool.dp if are_ranks else 1
        self.size: i64 = pool.most_replicas * per_replica
        num_serving = pool.replicas * per_replica
        # These are the indexes of the replicas that take new requests, in order.
        self.serving = vec[i64](range(num_serving))
        self.is_serving: Final = vec[bool]([index < num_serving for index in range(self.size)])

    def at(self, index: i64) -> Replica:
        if self.are_ranks:
            return self._replicas.items[self.first_index + index // self.dp].rank_at(index % self.dp)
        return self._replicas.items[self.first_index + index]

    def indexes_of(self, replica: int) -> list[int]:
        return list(range(replica * self.dp, (replica + 1) * self.dp)) if self.are_ranks else [replica]

    def set_serving(self, replica: i64, is_serving: bool) -> None:
        for index in self.indexes_of(replica):
            self.is_serving[index] = is_serving
        self.serving = vec[i64]([other for other in range(self.size) if self.is_serving[other]])


class Router:
    """Picks replicas for one pool. Only `pick` has to be written.

    A router should go by the figures that it has copied in `observe`, such as `_loads`. The pool calls that whenever a
    replica's load changes, or at fixed intervals if the user has asked for stale figures.
    """

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        self._endpoints: Final = endpoints
        self._loads: Final = vec[i64]([0] * endpoints.size)
        self._random_state: i64 = pool.routing.seed
        # `pick` may keep requests waiting, so they queue in the pool's queue order. Its figures are never stale.
        self.keeps_a_queue = False
        # It uses figures that change within a jump, so it observes every replica before each pick.
        self.observes_before_pick = False
        # It uses no figures, which saves observing them.
        self.is_blind = False

    def pick(self, request: Request, now_ns: i64) -> i64:
        """Returns the index of a serving replica, of which there is at least one, or -1 to keep the request queued."""
        raise NotImplementedError

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        """Copies the figures that this replica has at this time."""
        self._loads[index] = replica.load

    def on_serving_changed(self, index: i64) -> None:
        """This replica has begun or ceased to serve."""

    def on_turned_off(self, index: i64) -> None:
        """This replica has gone. The next to have its index will start empty."""

    def on_departure(self, index: i64, request: Request) -> None:
        """A request that was routed to this replica has finished there, or has been aborted."""

    def _random_below(self, count: i64) -> i64:
        """Returns the next of a seeded series of random numbers, so that a replay repeats."""
        self._random_state = self._random_state * _RANDOM_MULTIPLIER % _RANDOM_MODULUS
        return self._random_state % count


class _RoundRobin(Router):
    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self.is_blind = True
        self._last: i64 = -1

    def pick(self, request: Request, now_ns: i64) -> i64:
        while True:
            self._last = self._last + 1 if self._last + 1 < self._endpoints.size else i64(0)
            if self._endpoints.is_serving[self._last]:
                return self._last


class _Random(Router):
    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self.is_blind = True

    def pick(self, request: Request, now_ns: i64) -> i64:
        return self._endpoints.serving[self._random_below(len(self._endpoints.serving))]


class _PowerOfTwo(Router):
    """Picks the less loaded of two replicas drawn at random."""

    def pick(self, request: Request, now_ns: i64) -> i64:
        serving = self._endpoints.serving
        count: i64 = len(serving)
        if count == 1:
            return serving[0]
        slot = self._random_below(count)
        first = serving[slot]
        second = serving[(slot + 1 + self._random_below(count - 1)) % count]
        return second if self._loads[second] < self._loads[first] else first


class _LeastLoaded(Router):
    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self._serving_loads: Final = MinTree(endpoints.size)
        for index in endpoints.serving:
            self._serving_loads.set(index, 0)

    def pick(self, request: Request, now_ns: i64) -> i64:
        return i64(-1) if self._serving_loads.min_key == NEVER else self._serving_loads.min_index()

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._set_load(index, replica.load)

    def on_serving_changed(self, index: i64) -> None:
        self._set_load(index, self._loads[index])

    def _set_load(self, index: i64, load: i64) -> None:
        self._loads[index] = load
        self._serving_loads.set(index, load if self._endpoints.is_serving[index] else i64(NEVER))


class _SharedQueue(_LeastLoaded):
    """Keeps one queue for the pool, and sends a request on only when a replica could start it."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self.keeps_a_queue = True
        self._max_num_seqs: i64 = pool.max_num_seqs * pool.dp
        self._token_budget: i64 = pool.token_budget * pool.dp * pool.pp

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        is_open = replica.load < self._max_num_seqs and replica.unprefilled_tokens < self._token_budget
        self._set_load(index, replica.load if is_open else i64(NEVER))


class _SessionAffinity(_LeastLoaded):
    """Keeps a session on the replica that has its cache."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self._index_by_session: Final = BySession(-1)

    def pick(self, request: Request, now_ns: i64) -> i64:
        index = self._index_by_session.get(request.session)
        if index < 0 or not self._endpoints.is_serving[index]:
            index = super().pick(request, now_ns)
            if request.session >= 0:
                self._index_by_session.set(request.session, index)
        return index


class _ScoringRouter(Router):
    """Picks the replica with the lowest `_cost`. Dynamo and llm-d both break a tie at random."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self.observes_before_pick = True
        # These hold the replicas with the lowest cost so far, and the request's hit on each.
        self._best: Final = vec[i64]([0] * endpoints.size)
        self._best_hit_tokens: Final = vec[i64]([0] * endpoints.size)

    def pick(self, request: Request, now_ns: i64) -> i64:
        least: i64 = NEVER
        ties: i64 = 0
        for index in self._endpoints.serving:
            hit_tokens = self._hit_tokens(index, request, now_ns)
            cost = self._cost(index, request, hit_tokens)
            if ties == 0 or cost < least:
                least, ties = cost, 0
            if cost == least:
                self._best[ties] = index
                self._best_hit_tokens[ties] = hit_tokens
                ties += 1
        slot = self._random_below(ties) if ties > 1 else i64(0)
        request.expected_prefill_tokens = request.num_prompt_tokens - self._best_hit_tokens[slot]
        return self._best[slot]

    def _hit_tokens(self, index: i64, request: Request, now_ns: i64) -> i64:
        return self._endpoints.at(index).hit_tokens(request, now_ns)

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        raise NotImplementedError


class _KVAware(_ScoringRouter):
    """Dynamo's cost is the prefill that a replica has ahead of it, plus the KV of its requests."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self._weight_thousandths: i64 = pool.routing.overlap_weight_thousandths
        self._block_size: i64 = pool.block_size
        self._prefill_tokens: Final = vec[i64]([0] * endpoints.size)
        self._num_active_blocks: Final = vec[i64]([0] * endpoints.size)
        # Dynamo's prefill router has no term for active blocks, and its decode router assumes that none is shared.
        self._counts_blocks = pool.role != "prefill"
        are_shared = pool.prefix_caching and pool.role != "decode"
        self._active_blocks: Final = vec[_ActiveBlocks](
            [_ActiveBlocks(pool.block_size, are_shared) for _ in range(endpoints.size)]
        )

    def pick(self, request: Request, now_ns: i64) -> i64:
        index = super().pick(request, now_ns)
        if self._counts_blocks:
            self._active_blocks[index].add(request)
        return index

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._prefill_tokens[index] = replica.expected_prefill_tokens
        self._num_active_blocks[index] = self._active_blocks[index].count

    def on_departure(self, index: i64, request: Request) -> None:
        if self._counts_blocks:
            self._active_blocks[index].remove(request)

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        prefill_tokens: i64 = 0
        if not request.is_prefilled():
            prefill_tokens = self._prefill_tokens[index] + request.num_prompt_tokens - hit_tokens
        blocks = self._num_active_blocks[index] - self._active_blocks[index].overlap(request)
        return self._weight_thousandths * prefill_tokens + 1000 * self._block_size * blocks


@final
class _ActiveBlocks:
    """Counts the full prompt blocks of the requests on one replica, as Dynamo's router does."""

    def __init__(self, block_size: i64, are_shared: bool) -> None:
        self._block_size = block_size
        self._are_shared = are_shared
        self._shared: Final = PrefixCache(block_size)
        self.count: i64 = 0

    def add(self, request: Request) -> None:
        counted_already = self._shared.touch(request, 0, self._shareable(request))
        self.count += request.num_prompt_tokens // self._block_size - counted_already

    def remove(self, request: Request) -> None:
        self.count -= request.num_prompt_tokens // self._block_size
        if (blocks := self._shareable(request)) > 0:
            self.count += self._shared.free(request, blocks)
            self._shared.evict_beyond(0)

    def overlap(self, request: Request) -> i64:
        """Returns how many of this request's blocks are counted already."""
        return self._shared.find(request, self._shareable(request))[0]

    def _shareable(self, request: Request) -> i64:
        if not self._are_shared:
            return 0
        return min(request.num_prompt_tokens, request.num_shared_tokens()) // self._block_size


class _LlmD(_ScoringRouter):
    """llm-d's score is a weighted sum of three shares: for the prefix, the queue and the free memory."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        self._weights: Final = vec[i64](pool.routing.llm_d_weights)
        self._num_blocks: i64 = pool.blocks
        self._queues: Final = vec[i64]([0] * endpoints.size)
        self._used_blocks: Final = vec[i64]([0] * endpoints.size)
        self._longest_queue: i64 = 0
        self._shortest_queue: i64 = 0

    def pick(self, request: Request, now_ns: i64) -> i64:
        self._longest_queue, self._shortest_queue = 0, NEVER
        for index in self._endpoints.serving:
            self._longest_queue = max(self._longest_queue, self._queues[index])
            self._shortest_queue = min(self._shortest_queue, self._queues[index])
        return super().pick(request, now_ns)

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        self._queues[index] = replica.reported_waiting
        self._used_blocks[index] = replica.reported_blocks(time_ns)

    def _cost(self, index: i64, request: Request, hit_tokens: i64) -> i64:
        spread = self._longest_queue - self._shortest_queue
        prefix = self._prefix_millionths(request, hit_tokens)
        queue = _MILLION * (self._longest_queue - self._queues[index]) // spread if spread > 0 else i64(_MILLION)
        memory = _MILLION * (self._num_blocks - self._used_blocks[index]) // self._num_blocks
        return -(self._weights[0] * prefix + self._weights[1] * queue + self._weights[2] * memory)

    def _prefix_millionths(self, request: Request, hit_tokens: i64) -> i64:
        return _MILLION * hit_tokens // request.num_prompt_tokens


class _ApproximateLlmD(_LlmD):
    """llm-d's default. It does not see the caches, but remembers the prompts that it last sent to each replica."""

    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        entry_tokens = max(pool.block_size, pool.routing.min_entry_tokens)
        self._entry_tokens: i64 = entry_tokens
        self._sent: Final = vec[PrefixCache]([PrefixCache(entry_tokens) for _ in range(endpoints.size)])

    def pick(self, request: Request, now_ns: i64) -> i64:
        index = super().pick(request, now_ns)
        entries = wanted = request.num_prompt_tokens // self._entry_tokens
        if not request.may_repeat:
            wanted = min(entries, request.num_shared_tokens() // self._entry_tokens)
        self._sent[index].store(request, wanted, entries, self._num_blocks)
        return index

    def on_turned_off(self, index: i64) -> None:
        self._sent[index] = PrefixCache(self._entry_tokens)

    def _hit_tokens(self, index: i64, request: Request, now_ns: i64) -> i64:
        if not self._sent[index].may_have(request):
            return 0
        return self._sent[index].find(request, request.num_prompt_tokens // self._entry_tokens)[0] * self._entry_tokens

    def _prefix_millionths(self, request: Request, hit_tokens: i64) -> i64:
        indexed_tokens = request.num_prompt_tokens - request.num_prompt_tokens % self._entry_tokens
        return _MILLION * hit_tokens // max(indexed_tokens, i64(1))


# What a user's router may know of a replica:
# index, load, unadmitted requests, unprefilled tokens, used blocks, all blocks, the request's hit in tokens.
ReplicaFacts = tuple[int, int, int, int, int, int, int]


class _UserRouterPolicy(Protocol):
    """What `PoolSpec.user_router` must return."""

    def pick(self, request: RequestFacts, replicas: list[ReplicaFacts]) -> int:
        """Returns the index of one of the replicas."""


class _UserRouter(Router):
    def __init__(self, pool: PoolSpec, endpoints: Endpoints) -> None:
        super().__init__(pool, endpoints)
        assert pool.user_router is not None
        self.observes_before_pick = True
        self._policy: _UserRouterPolicy = pool.user_router()
        self._num_blocks = pool.blocks * pool.dp
        self._figures = [(0, 0, 0, 0)] * endpoints.size

    def pick(self, request: Request, now_ns: i64) -> i64:
        replicas: list[ReplicaFacts] = []
        for index in self._endpoints.serving:
            load, queue, unprefilled_tokens, used_blocks = self._figures[index]
            hit_tokens = self._endpoints.at(index).hit_tokens(request, now_ns)
            replicas.append((index, load, queue, unprefilled_tokens, used_blocks, self._num_blocks, hit_tokens))
        return self._policy.pick(request.facts(), replicas)

    def observe(self, index: i64, replica: Replica, time_ns: i64) -> None:
        used_blocks = replica.used_blocks(time_ns)
        self._figures[index] = (replica.load, replica.num_unadmitted(), replica.unprefilled_tokens, used_blocks)


ROUTERS: Final[dict[str, Callable[[PoolSpec, Endpoints], Router]]] = {
    "least-loaded": _LeastLoaded,
    "round-robin": _RoundRobin,
    "random": _Random,
    "shared-queue": _SharedQueue,
    "power-of-two": _PowerOfTwo,
    "session-affinity": _SessionAffinity,
    "kv-aware": _KVAware,
    "llm-d": _LlmD,
    "llm-d-approximate": _ApproximateLlmD,
    "user": _UserRouter,
}
