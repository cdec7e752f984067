"""TensorRT-LLM's default capacity policy, `GUARANTEED_NO_EVICT`. docs/server-variants.md states the rule."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.kv_cache import CacheHit, KVCacheManager
from fleetfit.engine.kv_transfer import KVConnector
from fleetfit.engine.request import Request
from fleetfit.engine.scheduler import Preemption, Scheduler, SchedulingPolicy
from fleetfit.engine.spec import PoolSpec


@final
class NoEvictScheduler(Scheduler):
    """Admits a request only if all admitted requests can then run to their ends, so that memory never runs out."""

    def __init__(
        self,
        pool: PoolSpec,
        policy: SchedulingPolicy,
        preemption: Preemption,
        running: DecodeBatch,
        kv_cache: "NoEvictKVCacheManager",
        connector: KVConnector | None,
    ) -> None:
        super().__init__(pool, policy, preemption, running, kv_cache, connector)
        self._reserving_cache: Final = kv_cache

    def blocks_to_admit(self, request: Request, hit: CacheHit, num_new_tokens: i64) -> i64:
        if request.num_blocks == 0 and not self._reserving_cache.can_reserve(request, hit):
            return -1
        return super().blocks_to_admit(request, hit, num_new_tokens)

    def admit(self, request: Request, hit: CacheHit, num_new_tokens: i64, now_ns: i64) -> None:
        if request.num_blocks == 0:
            self._reserving_cache.reserve(request)
        super().admit(request, hit, num_new_tokens, now_ns)


@final
class NoEvictKVCacheManager(KVCacheManager):
    """Also counts the blocks that requests will hold at their ends. Cached blocks stay until those are really taken."""

    def __init__(self, pool: PoolSpec, batch: DecodeBatch) -> None:
        super().__init__(pool, batch)
        self._is_prefill_only = pool.role == "prefill"
        self._num_reserved_blocks: i64 = 0

    def can_reserve(self, request: Request, hit: CacheHit) -> bool:
        shared_blocks = self.prefix_cache.num_shared + hit.blocks_in_use
        return self._num_reserved_blocks + self._blocks_to_finish(request) - shared_blocks <= self.max_blocks

    def reserve(self, request: Request) -> None:
        self._num_reserved_blocks += self._blocks_to_finish(request)

    def _free(self, request: Request, blocks: i64, cached_blocks: i64, computed_tokens: i64, may_return: bool) -> None:
        self._num_reserved_blocks -= self._blocks_to_finish(request)
        super()._free(request, blocks, cached_blocks, computed_tokens, may_return)

    def _blocks_to_finish(self, request: Request) -> i64:
        if self._is_prefill_only:
            return self.blocks_for(request.num_prompt_tokens)
        # The last token gets no KV, but the drafts of the last step do.
        return self.blocks_for(request.num_final_tokens - 2 + self.tokens_per_decode)
