"""A replica's paged KV cache, and the prefix cache that lets requests share its blocks.

Blocks are counted and are not objects. docs/simulator.md states the rules. Models with sliding windows or recurrent
state have a manager of their own, in `hybrid.py`.
"""

from typing import Final, cast, final

from mypy_extensions import i64, mypyc_attr

from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER, Keyed, KeyedTable
from fleetfit.engine.request import Request
from fleetfit.engine.spec import UNLIMITED, PoolSpec

_NO_RUN: Final = NEVER


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class CacheHit:
    """What a queued request finds cached."""

    def __init__(self, tokens: i64, host_tokens: i64, blocks: i64, blocks_in_use: i64) -> None:
        # It need not compute these tokens, of which `host_tokens` must be loaded from host memory.
        self.tokens = tokens
        self.host_tokens = host_tokens
        # It finds these blocks on the GPU, of which other requests hold `blocks_in_use`.
        self.blocks = blocks
        self.blocks_in_use = blocks_in_use


class KVCacheManager:
    """Allocates, caches and frees blocks.

    The blocks of the decode batch follow from its step counter. All other blocks in use are "held". A request counts
    all of its blocks, shared or not, and `num_held_blocks` is lowered by those that are thus counted more than once.
    """

    def __init__(self, pool: PoolSpec, batch: DecodeBatch) -> None:
        self.num_blocks: i64 = pool.blocks
        # The scheduler may use this many. Fixed-delay swapping lets the cache overflow, and swaps out afterwards.
        self.max_blocks: i64 = pool.blocks if pool.swap_delay_ns is None else UNLIMITED
        self.block_size: i64 = pool.block_size
        self.tokens_per_decode: i64 = pool.tokens_per_decode
        self._blocks_per_request: i64 = pool.sequence_blocks
        self._batch: Final = batch
        self.num_held_blocks: i64 = 0
        # These held blocks are being copied to host memory, and will then be free.
        self.num_swapping_blocks: i64 = 0
        self.num_pinned_requests: i64 = 0

        self._enable_caching = pool.prefix_caching
        self.prefix_cache: Final = PrefixCache(pool.block_size)
        host = pool.host_cache if pool.prefix_caching else None
        self._host_cache: Final = None if host is None else PrefixCache(pool.block_size)
        self._host_cache_blocks: i64 = 0 if host is None else host.blocks
        # A recurrent state is cached only at the end of a block.
        self._assumed_hit_unit: i64 = pool.block_size if pool.hybrid and pool.hybrid.window_tokens == 0 else 1
        self._no_hit: Final = CacheHit(0, 0, 0, 0)

    # Counting

    def blocks_for(self, num_tokens: i64) -> i64:
        return (num_tokens + self.block_size - 1) // self.block_size + self._blocks_per_request

    def num_new_blocks(self, request: Request, num_tokens: i64) -> i64:
        """Returns how many more blocks the request needs, to have room for this many tokens in all."""
        return max(self.blocks_for(num_tokens) - request.num_blocks, i64(0))

    def has_room(self, blocks: i64) -> bool:
        """Returns whether this many blocks are free once the decode batch has its own for the next step."""
        left = self._left_for_batch(self.max_blocks - blocks)
        steps = self.tokens_per_decode
        return self._batch.surely_fits(left, steps) or self._batch.blocks_after(steps) <= left

    def will_have_room(self, blocks: i64) -> bool:
        """Like `has_room`, but blocks that are being swapped out count as free."""
        return self.has_room(blocks - self.num_swapping_blocks)

    def used_blocks(self, tokens_ahead: i64) -> i64:
        """Returns the blocks in use once each request in the decode batch has computed this many more tokens."""
        batch_blocks = self._batch.blocks_after(tokens_ahead) + self._batch.size * self._blocks_per_request
        return self.num_held_blocks + batch_blocks

    def steps_within(self, blocks: i64, max_steps: i64) -> i64:
        """Returns how many more decode steps keep the blocks in use within this number."""
        return self._batch.steps_within(self._left_for_batch(blocks), max_steps)

    def _left_for_batch(self, blocks: i64) -> i64:
        return blocks - self.num_held_blocks - self._batch.size * self._blocks_per_request

    # Looking up prefixes

    def get_computed_blocks(self, request: Request) -> CacheHit:
        if request.num_blocks > 0 or not self._enable_caching:
            return self._no_hit
        blocks: i64 = 0
        blocks_in_use: i64 = 0
        if self.prefix_cache.may_have(request):
            max_tokens = request.num_computed_tokens if request.num_host_blocks > 0 else request.num_tokens - 1
            blocks, blocks_in_use = self.prefix_cache.find(request, max_tokens // self.block_size)
        elif request.assumed_hit_tokens == 0 and self._host_cache is None:
            return self._no_hit
        if request.has_remote_kv():
            # Its tokens have been computed, so a hit only saves blocks and copying.
            return CacheHit(0, 0, blocks, blocks_in_use)
        tokens, host_tokens = self._longest_hit(request, blocks * self.block_size)
        return CacheHit(tokens, host_tokens, blocks, blocks_in_use)

    def hit_tokens(self, request: Request) -> i64:
        """Returns how many of the request's tokens are cached on the GPU."""
        if not self.prefix_cache.may_have(request):
            return 0
        return self.prefix_cache.find(request, self._max_hit_blocks(request))[0] * self.block_size

    def assumed_hit_tokens(self, request: Request) -> i64:
        tokens = request.assumed_hit_tokens
        return tokens - tokens % self._assumed_hit_unit if self._enable_caching else i64(0)

    def _longest_hit(self, request: Request, gpu_tokens: i64) -> tuple[i64, i64]:
        """Returns the longest of the GPU's hit, an assumed one and the host's, and how much only the host has."""
        tokens = gpu_tokens
        if request.scheduled_ns < 0 and request.assumed_hit_tokens > tokens:
            tokens = max(tokens, self.assumed_hit_tokens(request))
        host_tokens: i64 = 0
        if self._host_cache is not None:
            found_tokens = self._host_cache.find(request, self._max_hit_blocks(request))[0] * self.block_size
            host_tokens = max(found_tokens - tokens, i64(0))
        return tokens + host_tokens, host_tokens

    def _max_hit_blocks(self, request: Request) -> i64:
        """The last token is always computed, since its step yields the next one."""
        return (request.num_tokens - 1) // self.block_size

    # Allocating and caching

    def allocate_slots(self, request: Request, num_tokens: i64) -> None:
        """Gives the request room for this many tokens in all. The scheduler has checked that there is."""
        self.allocate_blocks(request, self.num_new_blocks(request, num_tokens))

    def allocate_blocks(self, request: Request, blocks: i64) -> None:
        self.num_held_blocks += blocks
        request.num_blocks += blocks

    def join_batch(self, request: Request) -> None:
        """The request is about to join the decode batch, which counts its blocks from now on."""
        self.num_held_blocks -= request.num_blocks
        request.num_blocks = 0

    def leave_batch(self, request: Request) -> None:
        """The request has left the decode batch, and holds its own blocks again."""
        self.allocate_slots(request, request.num_computed_tokens)

    def cache_blocks(self, request: Request, blocks: i64) -> None:
        """Enters the request's first blocks in the prefix cache. It shares any that are there already."""
        if self._enable_caching and blocks > request.num_cached_blocks:
            self.num_held_blocks -= self.prefix_cache.touch(request, request.num_cached_blocks, blocks)
            request.num_cached_blocks = blocks

    def cache_prompt_blocks(self, request: Request, num_tokens: i64) -> None:
        """Caches the full blocks of these first tokens, as far as they are prompt tokens that others may share."""
        if len(request.prefix_runs) > 0:
            shared_tokens = min(min(num_tokens, request.num_prompt_tokens), request.num_shared_tokens())
            self.cache_blocks(request, shared_tokens // self.block_size)

    def cache_computed_blocks(self, request: Request) -> None:
        self.cache_blocks(request, request.num_computed_tokens // self.block_size)

    def evict_overwritten(self, tokens_ahead: i64) -> None:
        """Evicts the cached blocks that are no longer free once the decode batch has computed this many more tokens.

        Use only grows between one free and the next, so this is needed only before a free or a lookup.
        """
        if self.prefix_cache.num_evictable > 0:
            self.prefix_cache.evict_beyond(self.num_blocks - self.used_blocks(tokens_ahead))

    def evict_for_step(self) -> None:
        """Evicts the cached blocks that the step being scheduled will overwrite."""
        self.evict_overwritten(self.tokens_per_decode)

    # Freeing

    def free(self, request: Request, may_return: bool) -> None:
        """Frees the request's blocks. `may_return` says whether the request itself may look for them again."""
        self._free(request, request.num_blocks, request.num_cached_blocks, request.num_computed_tokens, may_return)
        request.num_blocks = request.num_cached_blocks = 0

    def pin(self, request: Request) -> None:
        """Keeps the blocks of a prefilled request here for its transfer, while the request goes on without them."""
        self.num_pinned_requests += 1
        request.num_pinned_blocks = request.num_blocks
        request.num_pinned_cached_blocks = request.num_cached_blocks
        request.num_blocks = request.num_cached_blocks = 0

    def unpin(self, request: Request) -> None:
        self.num_pinned_requests -= 1
        blocks, cached_blocks = request.num_pinned_blocks, request.num_pinned_cached_blocks
        self._free(request, blocks, cached_blocks, request.num_prompt_tokens, request.may_repeat)

    def start_swap_out(self, request: Request) -> None:
        """Frees the request's blocks, except that as many as it does not share stay in use until they are copied."""
        held_before = self.num_held_blocks
        self.free(request, may_return=True)
        self.allocate_blocks(request, held_before - self.num_held_blocks)
        self.num_swapping_blocks += request.num_blocks
        self.evict_overwritten(0)

    def finish_swap_out(self, request: Request) -> None:
        self.num_swapping_blocks -= request.num_blocks
        self.num_held_blocks -= request.num_blocks
        request.num_blocks = 0

    def _free(self, request: Request, blocks: i64, cached_blocks: i64, computed_tokens: i64, may_return: bool) -> None:
        may_be_found = may_return or len(request.prefix_runs) > 0
        if self._enable_caching and (may_be_found or not self.prefix_cache.is_empty or self._host_cache is not None):
            self._free_to_cache(request, blocks, cached_blocks, computed_tokens // self.block_size, may_return)
        else:
            self.num_held_blocks -= blocks

    def _free_to_cache(self, request: Request, blocks: i64, cached_blocks: i64, full: i64, may_return: bool) -> None:
        cache = self.prefix_cache
        self.evict_overwritten(0)
        full = max(full, cached_blocks)
        # Of its full blocks, somebody may still look for these.
        wanted = full if may_return else max(cached_blocks, min(full, request.num_shared_tokens() // self.block_size))
        self.num_held_blocks -= blocks + cache.touch(request, cached_blocks, wanted)
        cache.free_unwanted(full - wanted)
        self.num_held_blocks += cache.free(request, wanted)
        self.evict_overwritten(0)
        # A request that was preempted may have left more of its own blocks on the host than it has cached here.
        self._offload_to_host(request, full if request.num_preemptions > 0 else wanted, full)

    def _offload_to_host(self, request: Request, wanted_blocks: i64, full_blocks: i64) -> None:
        if self._host_cache is not None:
            self._host_cache.store(request, wanted_blocks, full_blocks, self._host_cache_blocks)


@final
class PrefixCache:
    """Which blocks are cached, who holds them, and in which order those that nobody holds are evicted.

    Blocks are freed last first and found first to last. So what is cached of a run of tokens is always its start,
    which is held up to one point and evictable from there to another, and no block needs an object of its own.
    """

    def __init__(self, block_size: i64) -> None:
        self._block_size = block_size
        self._runs: Final = KeyedTable()
        self.is_empty = True
        self.num_evictable: i64 = 0
        # A block that several requests hold counts here once for each of them but the first.
        self.num_shared: i64 = 0
        # This is vLLM's free queue, oldest first from `_oldest` on. An empty span stays until it is swept out.
        self._free_queue: list[_FreeSpan] = []
        self._oldest: i64 = 0
        self._num_empty_spans: i64 = 0

    def may_have(self, request: Request) -> bool:
        """A request that shares no prefix can find blocks only if it was preempted, or has been tried before."""
        return not self.is_empty and (len(request.prefix_runs) > 0 or request.num_preemptions > 0 or request.may_repeat)

    def find(self, request: Request, max_blocks: i64) -> tuple[i64, i64]:
        """Returns how many of the request's blocks are cached, from its first, and how many of those are held."""
        found: i64 = 0
        held: i64 = 0
        position: i64 = 0
        while found < max_blocks:
            end = request.run_end(position, self._block_size, max_blocks)
            if end > found:
                run = self._find_run(request.run_key(position))
                if run is None:
                    break
                if run.held_end > found:
                    held = min(run.held_end, end)
                found = min(run.end, end)
                if found < end:
                    break
            position += 1
        return found, held

    def touch(self, request: Request, held_blocks: i64, blocks: i64) -> i64:
        """Has a request that holds its first `held_blocks` hold its first `blocks`, caching those that are new.

        Returns how many of the added blocks other requests were holding already.
        """
        shared: i64 = 0
        start: i64 = 0
        position: i64 = 0
        while start < blocks:
            end = request.run_end(position, self._block_size, blocks)
            if end > max(start, held_blocks):
                run = self._run(request.run_key(position), start)
                if held_blocks > start:
                    run.drop_holder(held_blocks)
                shared += min(end, run.held_end) - max(start, held_blocks)
                if end > run.held_end:
                    self._take_from_free_queue(run, min(end, run.end) - run.held_end)
                run.add_holder(end)
            start = end
            position += 1
        self.num_shared += shared
        return shared

    def free(self, request: Request, held_blocks: i64) -> i64:
        """Frees the request's first `held_blocks`, and returns how many of them other requests still hold."""
        position: i64 = len(request.prefix_runs) >> 1
        shared = held_blocks
        while position >= 0:
            start = request.run_end(position - 1, self._block_size, held_blocks) if position > 0 else i64(0)
            end = request.run_end(position, self._block_size, held_blocks)
            if end > start:
                run = self._run(request.run_key(position), start)
                run.drop_holder(end)
                if run.num_furthest_holders == 0:
                    run.shrink_to_other_holders()
                    span = run.newest_span = _FreeSpan(run.key, end - run.held_end, run.newest_span)
                    self._free_queue.append(span)
                    self.num_evictable += span.blocks
                    shared -= span.blocks
            position -= 1
        self.num_shared -= shared
        return shared

    def store(self, request: Request, wanted_blocks: i64, full_blocks: i64, max_blocks: i64) -> None:
        """Makes the request's full blocks the newest, in a cache of this size in which nobody holds any."""
        self.touch(request, 0, wanted_blocks)
        self.free_unwanted(full_blocks - wanted_blocks)
        self.free(request, wanted_blocks)
        self.evict_beyond(max_blocks)

    def free_unwanted(self, blocks: i64) -> None:
        """Frees full blocks that nobody will look for. They matter only if older blocks are evicted before them."""
        if self.num_evictable > 0 and blocks > 0:
            self.num_evictable += blocks
            if self._free_queue[-1].run_key == _NO_RUN:
                self._free_queue[-1].blocks += blocks
            else:
                self._free_queue.append(_FreeSpan(_NO_RUN, blocks, None))

    def evict_beyond(self, max_evictable: i64) -> None:
        """Evicts the oldest blocks that nobody holds, until at most this many are left."""
        while self.num_evictable > 0:
            span = self._free_queue[self._oldest]
            if span.blocks > 0:
                has_run = span.run_key != _NO_RUN
                blocks = min(span.blocks, self.num_evictable - max_evictable) if has_run else span.blocks
                if blocks <= 0:
                    return
                span.blocks -= blocks
                self.num_evictable -= blocks
                if has_run:
                    self._shorten_run(span.run_key, blocks)
                if span.blocks > 0:
                    return
                span.older = None
                self._num_empty_spans += 1
            self._oldest += 1
            self._sweep()

    def _shorten_run(self, key: i64, blocks: i64) -> None:
        run = cast(_CachedRun, self._runs.get(key))
        run.end -= blocks
        if run.end == run.start:
            self._runs.pop(key)
            self.is_empty = self._runs.size == 0

    def _find_run(self, key: i64) -> "_CachedRun | None":
        return cast("_CachedRun | None", self._runs.get(key))

    def _run(self, key: i64, start: i64) -> "_CachedRun":
        run = self._find_run(key)
        if run is None:
            run = _CachedRun(key, start)
            self._runs.add(run)
            self.is_empty = False
        return run

    def _take_from_free_queue(self, run: "_CachedRun", blocks: i64) -> None:
        self.num_evictable -= blocks
        while blocks > 0:
            span = run.newest_span
            assert span is not None
            taken = min(blocks, span.blocks)
            span.blocks -= taken
            blocks -= taken
            if span.blocks == 0:
                run.newest_span = span.older
                self._num_empty_spans += 1
        self._sweep()

    def _sweep(self) -> None:
        if 2 * self._num_empty_spans > len(self._free_queue):
            self._free_queue = [span for span in self._free_queue if span.blocks > 0]
            self._num_empty_spans = self._oldest = 0


@final
@mypyc_attr(acyclic=True)
class _CachedRun(Keyed):
    """The cached blocks of one run of tokens. Its positions count blocks from the start of a request."""

    def __init__(self, key: i64, start: i64) -> None:
        super().__init__(key)
        self.start = start
        self.held_end = start
        self.end = start
        # So many requests hold it up to `held_end`. The other holders are counted by the position where they stop.
        self.num_furthest_holders: i64 = 0
        self._other_holders: dict[int, int] | None = None
        # This span and the older ones cover the blocks from `held_end` to `end`.
        self.newest_span: _FreeSpan | None = None

    def add_holder(self, end: i64) -> None:
        if end < self.held_end:
            self._count_other_holders(end, 1)
            return
        if end > self.held_end:
            if self.num_furthest_holders > 0:
                self._count_other_holders(self.held_end, self.num_furthest_holders)
            self.num_furthest_holders = 0
            self.held_end = end
            self.end = max(self.end, end)
        self.num_furthest_holders += 1

    def drop_holder(self, end: i64) -> None:
        if end == self.held_end:
            self.num_furthest_holders -= 1
        else:
            self._count_other_holders(end, -1)

    def shrink_to_other_holders(self) -> None:
        """Moves `held_end` back, now that the last of the furthest holders has gone."""
        self.held_end = self.start
        if self._other_holders:
            self.held_end = max(self._other_holders)
            self.num_furthest_holders = self._other_holders.pop(self.held_end)

    def _count_other_holders(self, end: i64, change: i64) -> None:
        if self._other_holders is None:
            self._other_holders = {}
        holders = self._other_holders.pop(end, 0) + int(change)
        if holders > 0:
            self._other_holders[end] = holders


@final
@mypyc_attr(acyclic=True)
class _FreeSpan:
    """Blocks that were freed together. If they have no run, nobody will look for them, and they only keep a place."""

    def __init__(self, run_key: i64, blocks: i64, older: "_FreeSpan | None") -> None:
        self.run_key = run_key
        self.blocks = blocks
        self.older = older
