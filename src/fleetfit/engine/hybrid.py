"""vLLM's scheduler and KV cache manager for hybrid models. docs/simulator.md states the rules.

A hybrid model has "local" layers beside those of full attention. They keep only a sliding window or a recurrent state,
so a request frees blocks as it runs, and can start from a cached prefix only where the local layers were cached too.
A "junction" is the end of a prefix that is known to be shared, because the full-attention layers had a hit up to there.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from fleetfit.engine.block_pool import FULL_ATTENTION, NULL_BLOCK, BlockHash, BlockPool, ConversationStates
from fleetfit.engine.decode_batch import DecodeBatch
from fleetfit.engine.heaps import NEVER, RequestList
from fleetfit.engine.kv_cache import KVCacheManager
from fleetfit.engine.metrics import BatchGaps, GapHistograms
from fleetfit.engine.request import Request
from fleetfit.engine.scheduler import Parts, Scheduler
from fleetfit.engine.spec import UNLIMITED, HybridSpec, PoolSpec
from fleetfit.engine.step_time import SchedulerOutput

# In a block table, this stands for a block that is held and is not cached.
_UNCACHED: Final = -1


@final
class HybridScheduler(Scheduler):
    """Serves running requests one by one, since each may free blocks that the next one needs.

    A chunk may stop short of the token budget, so several prefills can be under way at once.
    """

    def __init__(self, pool: PoolSpec, parts: Parts, kv_cache: "HybridKVCacheManager") -> None:
        super().__init__(pool, parts, kv_cache)
        self._hybrid_cache: Final = kv_cache
        # The blocks of these running requests may change in the step being scheduled.
        self._changing: Final = RequestList()
        self._steps_until_blocks_change: i64 = NEVER

    def schedule(self, now_ns: i64) -> SchedulerOutput:
        output = super().schedule(now_ns)
        self._hybrid_cache.finish_scheduling()
        return output

    def steps_unchanged(self) -> i64:
        if self._may_change_at_once():
            return 1
        return min(self.running.steps_until_one_finishes(), self._steps_until_blocks_change)

    def _schedule_running(self, now_ns: i64) -> None:
        self._find_changing()
        for slot in range(self._changing.size):
            request = self._changing.items[slot]
            # One that came before it may have preempted it.
            if request.is_running():
                if request.is_decoding:
                    self._schedule_decode(request, now_ns)
                else:
                    self._schedule_next_chunk(request, now_ns)

    def _find_changing(self) -> None:
        batch, prefills = self.running, self.running_prefills
        self._changing.clear()
        soonest: i64 = NEVER
        for slot in range(batch.size):
            request = batch.requests.items[slot]
            steps = request.blocks_change_at - batch.num_tokens_of(request) + 1
            if steps > 0:
                soonest = min(soonest, steps)
            else:
                self._changing.insert_in_queue_order(request)
        self._steps_until_blocks_change = soonest
        for slot in range(prefills.size):
            self._changing.insert_in_queue_order(prefills.items[slot])

    def _schedule_decode(self, request: Request, now_ns: i64) -> None:
        table, num_new_tokens = self._hybrid_cache.tables[request], self.kv_cache.tokens_per_decode
        computed = self.running.num_tokens_of(request) - 1
        if num_new_tokens == 1 and computed > request.num_computed_tokens:
            table.tokens_before_step = computed - 1
        if self._allocate_or_preempt(request, table, computed, computed + num_new_tokens, now_ns):
            steps = max(request.blocks_change_at - computed, i64(1))
            self._steps_until_blocks_change = min(self._steps_until_blocks_change, steps)

    def _schedule_next_chunk(self, request: Request, now_ns: i64) -> None:
        table, computed = self._hybrid_cache.tables[request], request.num_computed_tokens
        num_new_tokens = min(request.num_uncomputed_tokens(), self.token_budget())
        num_new_tokens = self._hybrid_cache.align_chunk(request, computed, num_new_tokens, table.junction)
        if num_new_tokens == 0:
            table.tokens_before_step = computed
        elif self._allocate_or_preempt(request, table, computed, computed + num_new_tokens, now_ns):
            self._add_to_step(request, num_new_tokens, 0, now_ns)

    def _allocate_or_preempt(self, request: Request, table: "_BlockTable", start: i64, end: i64, now_ns: i64) -> bool:
        """Finds blocks for a step from `start` to `end` tokens. Returns False if the request itself was preempted."""
        kv_cache = self._hybrid_cache
        kv_cache.remove_skipped_blocks(request, table, start)
        while not kv_cache.can_allocate(request, kv_cache.blocks_for_step(request, table, start, end)):
            victim = self.victim()
            self.preempt(victim, now_ns)
            if victim is request:
                return False
        kv_cache.allocate_for_step(request, table, start, end)
        return True

    def _schedule_resident(self, request: Request, now_ns: i64) -> None:
        kv_cache, computed = self._hybrid_cache, request.num_computed_tokens
        table = kv_cache.tables[request]
        kv_cache.remove_skipped_blocks(request, table, computed)
        kv_cache.allocate_for_step(request, table, computed, computed + 1)
        self._add_to_step(request, 1, 0, now_ns)

    def _try_waiting(self, request: Request, now_ns: i64) -> bool:
        kv_cache = self._hybrid_cache
        hit = kv_cache.find_longest_cache_hit(request)
        if request.has_remote_kv():
            return self._try_transfer(request, hit, now_ns)
        num_new_tokens = min(request.num_tokens - hit.tokens, self.token_budget())
        if hit.tokens + num_new_tokens < request.num_tokens and not self._chunked_prefill:
            return False
        num_new_tokens = kv_cache.align_chunk(request, hit.tokens, num_new_tokens, hit.junction)
        end = hit.tokens + num_new_tokens
        if num_new_tokens == 0 or kv_cache.is_hit_pending(hit):
            return False
        if not kv_cache.can_allocate(request, kv_cache.blocks_to_start(request, hit, hit.tokens, end)):
            return False
        if self.reserves_full_prompt and end < request.num_tokens and not kv_cache.fits_whole_prompt(request, hit):
            return False
        self._mark_admitted(request, hit.tokens)
        request.num_computed_tokens = hit.tokens
        kv_cache.allocate_for_step(request, kv_cache.start(request, hit, hit.tokens), hit.tokens, end)
        self._add_to_step(request, num_new_tokens, hit.host_tokens, now_ns)
        return True

    def _try_transfer(self, request: Request, hit: "_HybridHit", now_ns: i64) -> bool:
        kv_cache = self._hybrid_cache
        blocks = kv_cache.blocks_to_start(request, hit, request.num_tokens, request.num_tokens)
        if not kv_cache.can_allocate(request, blocks):
            return False
        self._mark_admitted(request, 0)
        self.remove(request)
        kv_cache.start_transfer(request, hit)
        self._start_transfer(request, hit.blocks, now_ns)
        return True


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _HybridHit:
    """What a waiting request finds cached. The fields that `CacheHit` has too mean the same."""

    def __init__(self, found: vec[i64], blocks: i64, junction: i64, tokens: i64, host_tokens: i64) -> None:
        # This is the table of the cached blocks, which may go on beyond the hit.
        self.found = found
        self.blocks = blocks
        # This is where the full-attention hit ends, in blocks, if that is beyond the hit; otherwise it is 0.
        self.junction = junction
        self.tokens = tokens
        self.host_tokens = host_tokens


@final
@mypyc_attr(acyclic=True)
class _BlockTable:
    """The blocks that one request holds. All its positions count blocks."""

    def __init__(self, blocks: vec[i64], hit_blocks: i64, junction: i64, computed_tokens: i64) -> None:
        # This has room for all that the request will ever hold.
        self.blocks = blocks
        self.num_positions: i64 = 0
        self.hit_blocks = hit_blocks
        self.junction = junction
        # Caching has dealt with the positions before the first of these, and cached no local block beyond the second.
        self.cached_end = hit_blocks
        self.cached_local_end: i64 = 0
        # No local block before this position is held.
        self.first_local: i64 = 0
        # Its newest state was copied from the one at this position.
        self.previous_state: i64 = UNLIMITED
        # It had computed this many tokens before the step that is on the GPU while the next one is scheduled.
        self.tokens_before_step = computed_tokens


@final
class HybridKVCacheManager(KVCacheManager):
    """Keeps a block table for every request, also in the decode batch. So a jump ends wherever a table changes.

    A request's `num_blocks` is 1 while it has a table.
    """

    def __init__(self, pool: PoolSpec, hybrid: HybridSpec) -> None:
        # The base class is given an empty batch, so that it counts no blocks but the held ones.
        super().__init__(pool, DecodeBatch(1, 0, BatchGaps(GapHistograms()), records_gaps=False))
        has_state = hybrid.window_tokens == 0
        self._has_state = has_state
        self._num_local_groups: i64 = hybrid.groups
        self._num_groups: i64 = 1 + hybrid.groups
        # The next token needs local blocks from this many tokens back, which at the end of a block is so many blocks.
        self._lookback_tokens: i64 = max(hybrid.window_tokens - 1, 1)
        self._lookback_blocks: i64 = -(-max(hybrid.window_tokens - 1, 1) // pool.block_size)
        self._draft_blocks: i64 = hybrid.groups * (pool.tokens_per_decode - 1) if has_state else 0
        # Blocks are freed only once the step that passed them has left the GPU.
        self._frees_late = pool.async_scheduling and hybrid.frees_windows_after_step
        in_flight_tokens = (2 if self._frees_late else 1) * pool.token_budget
        window_tokens = min(max(hybrid.window_tokens - 1, 1) + in_flight_tokens, pool.max_model_len)
        self._max_window_blocks: i64 = -(-window_tokens // pool.block_size) + 1
        self._strands_states = has_state and self._frees_late and hybrid.strands_states
        self._caches_every_local_block = hybrid.caches_every_local_block
        self._caches_junctions = hybrid.caches_shared_prefixes
        self._caches_decode_state = has_state and hybrid.caches_decode_state
        self._caches_state_within_chunk = has_state and hybrid.caches_state_within_chunk
        self._aligns_chunks = has_state and pool.chunked_prefill
        self._block_fits_budget = pool.block_size <= pool.token_budget

        block_pool = BlockPool(pool.block_size, 1 + hybrid.groups)
        self._pool: Final = block_pool
        self._conversations: Final = ConversationStates(block_pool, 1 + hybrid.groups, pool.blocks)
        self.tables: Final[dict[Request, _BlockTable]] = {}
        # This numbers the calls of `schedule`.
        self._step: i64 = 1
        # The step being scheduled saves states within its chunks in these blocks, which belong to no request's table.
        self._checkpoints: Final[list[int]] = []
        self._checkpoint_table = vec[i64]()

    def can_allocate(self, request: Request, blocks: i64) -> bool:
        """vLLM's check at start-up leaves out a few states that a long prompt needs, so a lone request may overdraw."""
        return self.num_held_blocks + blocks <= self.max_blocks or len(self.tables) == request.num_blocks

    def join_batch(self, request: Request) -> None:
        request.blocks_change_at = 0

    def leave_batch(self, request: Request) -> None:
        """The request has kept its table."""

    # Admitting a request

    def hit_tokens(self, request: Request) -> i64:
        return self._usable_blocks(self._pool.find(request, self._max_hit_blocks(request))) * self.block_size

    def find_longest_cache_hit(self, request: Request) -> _HybridHit:
        found = self._pool.find(request, self._max_hit_blocks(request))
        full_attention_blocks = len(found) // self._num_groups
        if request.has_remote_kv() or not self._enable_caching:
            # A transfer brings the local blocks with it.
            return _HybridHit(found, full_attention_blocks, 0, 0, 0)
        blocks = self._usable_blocks(found)
        junction = full_attention_blocks if self._caches_junctions and full_attention_blocks > blocks else i64(0)
        tokens, host_tokens = self._longest_hit(request, blocks * self.block_size)
        return _HybridHit(found, blocks, junction, tokens, host_tokens)

    def _usable_blocks(self, found: vec[i64]) -> i64:
        """Returns the longest part of a full-attention hit that has the local blocks which its next token needs."""
        blocks: i64 = len(found) // self._num_groups
        for position in range(blocks - 1, -1, -1):
            for group in range(1, self._num_groups):
                if found[position * self._num_groups + group] == NULL_BLOCK:
                    blocks = position
            if blocks - position == self._lookback_blocks:
                break
        return blocks

    def is_hit_pending(self, hit: _HybridHit) -> bool:
        """Returns whether the hit ends in a state that the step being scheduled has yet to compute."""
        if self._has_state and hit.blocks > 0:
            for slot in range((hit.blocks - 1) * self._num_groups + 1, hit.blocks * self._num_groups):
                if self._pool.computed_in[hit.found[slot]] == self._step:
                    return True
        return False

    def align_chunk(self, request: Request, start: i64, num_new_tokens: i64, junction: i64) -> i64:
        """Shortens a chunk to where its state can be cached, and returns its new length, which may be 0."""
        if not self._aligns_chunks:
            return num_new_tokens
        size, end = self.block_size, start + num_new_tokens
        if end < request.num_tokens and (self._block_fits_budget or end - end % size > start):
            end -= end % size
        if start % size > 0:
            end = min(end, start - start % size + size)
        last_block_end = self._max_hit_blocks(request) * size
        if start < last_block_end < end and not self._caches_state_within_chunk:
            end = last_block_end
        if start < junction * size < end:
            end = junction * size
        return max(end - start, i64(0))

    def blocks_to_start(self, request: Request, hit: _HybridHit, start: i64, end: i64) -> i64:
        """Returns the free blocks that a waiting request needs, to have `start` tokens and go to `end` in one step."""
        ref_count, found, num_groups = self._pool.ref_count, hit.found, self._num_groups
        first, positions = self._first_needed(start), self._positions_for(start)
        blocks = self._positions_for(end) + self._draft_blocks + self._num_local_groups * (positions - first)
        for position in range(hit.blocks):
            blocks -= i64(ref_count[found[position * num_groups + FULL_ATTENTION]] > 0)
        if start == hit.blocks * self.block_size:
            for position in range(first, positions):
                for group in range(1, num_groups):
                    blocks -= i64(ref_count[found[position * num_groups + group]] > 0)
        return blocks + self._new_local_blocks(request, start, end, positions)

    def fits_whole_prompt(self, request: Request, hit: _HybridHit) -> bool:
        blocks = self.blocks_to_start(request, hit, hit.tokens, request.num_tokens)
        if not self._has_state:
            # The window moves on, so vLLM does not ask for all of its blocks at once.
            max_positions = max(self._max_window_blocks, self._positions_for(hit.tokens))
            blocks -= self._num_local_groups * max(self._positions_for(request.num_tokens) - max_positions, i64(0))
        return self.can_allocate(request, blocks)

    def start(self, request: Request, hit: _HybridHit, num_tokens: i64) -> _BlockTable:
        """Gives a request the blocks of its hit, and new blocks for any further tokens that it need not compute."""
        blocks = self._pool.empty_table(self._positions_for(request.num_final_tokens + self.tokens_per_decode))
        table = self.tables[request] = _BlockTable(blocks, hit.blocks, hit.junction, num_tokens)
        request.num_blocks = 1
        table.first_local = self._first_needed(num_tokens)
        table.num_positions = self._positions_for(num_tokens)
        self.num_held_blocks += self._draft_blocks
        has_local_hit = num_tokens == hit.blocks * self.block_size
        for position in range(table.num_positions):
            for group in range(self._num_groups if position >= table.first_local else i64(1)):
                is_found = position < hit.blocks if group == FULL_ATTENTION else has_local_hit
                slot = position * self._num_groups + group
                blocks[slot] = hit.found[slot] if is_found else i64(_UNCACHED)
                self.num_held_blocks += self._pool.touch(blocks[slot]) if is_found else i64(1)
        return table

    def start_transfer(self, request: Request, hit: _HybridHit) -> None:
        table = self.start(request, hit, request.num_tokens)
        self._evict()
        if self._enable_caching:
            end = request.num_tokens // self.block_size
            self._pool.cache_blocks(request, FULL_ATTENTION, table.cached_end, end, table.blocks, 0)
            table.cached_end = end

    # Allocating for a step from `start` to `end` tokens

    def remove_skipped_blocks(self, request: Request, table: _BlockTable, start: i64) -> None:
        """Frees the local blocks that the request has passed."""
        self._free_passed(request, table, table.tokens_before_step if self._frees_late else start)

    def blocks_for_step(self, request: Request, table: _BlockTable, start: i64, end: i64) -> i64:
        new_positions = max(self._positions_for(end) - table.num_positions, i64(0))
        return new_positions + self._new_local_blocks(request, start, end, table.num_positions)

    def allocate_for_step(self, request: Request, table: _BlockTable, start: i64, end: i64) -> None:
        self.num_held_blocks += self.blocks_for_step(request, table, start, end)
        positions = self._positions_for(end)
        if 0 < table.num_positions < positions:
            table.previous_state = table.num_positions - 1
        blocks, num_groups = table.blocks, self._num_groups
        for position in range(table.num_positions, positions):
            # A state is held at the last position only.
            for group in range(i64(1) if self._has_state and position < positions - 1 else num_groups):
                blocks[position * num_groups + group] = _UNCACHED
        table.num_positions = max(table.num_positions, positions)
        self._evict()
        if request.is_decoding:
            self._cache_full_blocks(request, table, start, 0)
        else:
            if self._saves_checkpoint(request, start, end):
                self._cache_checkpoint(request, table)
            self._cache_full_blocks(request, table, end, self._step)
        request.blocks_change_at = self._next_change(table, table.tokens_before_step if self._frees_late else start)
        table.tokens_before_step = start

    def finish_scheduling(self) -> None:
        self._step += 1
        if self._checkpoints:
            # vLLM frees them a group at a time.
            for group in range(self._num_local_groups):
                for block in self._checkpoints[group :: self._num_local_groups]:
                    self.num_held_blocks -= self._pool.free(block)
            self._checkpoints.clear()
            self._evict()

    def _new_local_blocks(self, request: Request, start: i64, end: i64, positions_held: i64) -> i64:
        positions = max(self._positions_for(end) - positions_held, i64(0))
        if self._has_state:
            positions = min(positions, i64(1)) + i64(self._saves_checkpoint(request, start, end))
        return self._num_local_groups * positions

    def _saves_checkpoint(self, request: Request, start: i64, end: i64) -> bool:
        """Returns whether the chunk passes the last block end at which a later request could have a hit."""
        if not self._caches_state_within_chunk or request.is_decoding or start % self.block_size > 0:
            return False
        return start < (request.num_prompt_tokens - 1) // self.block_size * self.block_size < end

    def _next_change(self, table: _BlockTable, passed_tokens: i64) -> i64:
        """Returns the computed tokens at which a decode next takes or frees a block. With drafts, any step may."""
        if self.tokens_per_decode > 1:
            return 0
        size = self.block_size
        change = (self._first_needed(passed_tokens) + 1) * size + self._lookback_tokens
        if self._caches_decode_state:
            change = min(change, passed_tokens - passed_tokens % size + size)
        return min(change + i64(self._frees_late), table.num_positions * size)

    # Caching

    def _cache_full_blocks(self, request: Request, table: _BlockTable, num_tokens: i64, step: i64) -> None:
        first, full = table.cached_end, num_tokens // self.block_size
        if full <= first or not self._enable_caching:
            return
        table.cached_end = full
        self._pool.cache_blocks(request, FULL_ATTENTION, first, full, table.blocks, step)
        position = max(first, table.first_local)
        while position < full:
            end = position
            while end < full and self._local_block(table, end) == _UNCACHED and self._is_retained(request, table, end):
                end += 1
            if end > position:
                self._cache_local_blocks(request, table, position, end, step)
            position = end + 1

    def _cache_local_blocks(self, request: Request, table: _BlockTable, first: i64, end: i64, step: i64) -> None:
        table.cached_local_end = max(table.cached_local_end, end)
        for group in range(1, self._num_groups):
            self._pool.cache_blocks(request, group, first, end, table.blocks, step)

    def _cache_checkpoint(self, request: Request, table: _BlockTable) -> None:
        end = (request.num_prompt_tokens - 1) // self.block_size
        table.cached_local_end = max(table.cached_local_end, end)
        if len(self._checkpoint_table) < end * self._num_groups:
            self._checkpoint_table = self._pool.empty_table(end)
        for group in range(1, self._num_groups):
            self._pool.cache_blocks(request, group, end - 1, end, self._checkpoint_table, self._step)
            self._checkpoints.append(self._checkpoint_table[(end - 1) * self._num_groups + group])

    def _is_retained(self, request: Request, table: _BlockTable, position: i64) -> bool:
        """Returns whether local blocks here are cached, which they are for a hit at the prompt's end or a junction."""
        if self._caches_every_local_block or position < table.junction <= position + self._lookback_blocks:
            return True
        size = self.block_size
        return (position + 1) * size <= request.num_prompt_tokens <= (position + self._lookback_blocks + 1) * size

    # Freeing

    def pin(self, request: Request) -> None:
        self._free_passed(request, self.tables[request], request.num_prompt_tokens)
        super().pin(request)

    def _free(self, request: Request, blocks: i64, cached_blocks: i64, computed_tokens: i64, may_return: bool) -> None:
        table = self.tables.pop(request)
        self._cache_full_blocks(request, table, computed_tokens, 0)
        position = self._decode_state_position(request, computed_tokens)
        if position >= 0 and self._local_block(table, position) == _UNCACHED:
            self._cache_local_blocks(request, table, position, position + 1, 0)
        if self._caches_decode_state and request.num_tokens == request.num_final_tokens:
            hit, junction = self._state_hash(request, table.hit_blocks), self._state_hash(request, table.junction)
            self._conversations.end_turn(hit, junction, self._state_hash(request, table.cached_local_end))
        for group in range(1, self._num_groups):
            self._free_range(table, group, table.first_local, table.num_positions)
        self._free_range(table, FULL_ATTENTION, 0, table.num_positions)
        self.num_held_blocks -= self._draft_blocks
        if not may_return:
            self._pool.mark_unwanted(request)
        self._evict()
        self._offload_to_host(request, table.cached_end, table.cached_end)

    def _free_passed(self, request: Request, table: _BlockTable, passed_tokens: i64) -> None:
        end = self._first_needed(passed_tokens)
        if (kept := self._decode_state_position(request, passed_tokens)) >= 0:
            end = min(end, kept)
        first = table.first_local
        if self._strands_states:
            # These releases of vLLM free only the states that adjoin `end`, and the last but one.
            first = end
            while first > 0 and self._local_block(table, first - 1) != NULL_BLOCK:
                first -= 1
        else:
            table.first_local = max(first, end)
        for group in range(1, self._num_groups):
            self._free_range(table, group, first, end)
            if self._strands_states and table.previous_state < end:
                self._free_range(table, group, table.previous_state, table.previous_state + 1)
        self._evict()

    def _free_range(self, table: _BlockTable, group: i64, first: i64, end: i64) -> None:
        blocks = table.blocks
        for position in range(end - 1, first - 1, -1):
            block = blocks[position * self._num_groups + group]
            if block != NULL_BLOCK:
                self.num_held_blocks -= i64(1) if block == _UNCACHED else self._pool.free(block)
                blocks[position * self._num_groups + group] = NULL_BLOCK

    def _evict(self) -> None:
        self._pool.evict_beyond(self.max_blocks - self.num_held_blocks)

    # Positions

    def _positions_for(self, num_tokens: i64) -> i64:
        return (num_tokens + self.block_size - 1) // self.block_size

    def _first_needed(self, num_tokens: i64) -> i64:
        """Returns the first position whose local blocks are needed by the token that follows these."""
        return max(num_tokens - self._lookback_tokens, i64(0)) // self.block_size

    def _decode_state_position(self, request: Request, num_tokens: i64) -> i64:
        """Returns the last block that output has filled, from whose state a next turn would start; or -1."""
        if not self._caches_decode_state:
            return -1
        position = num_tokens // self.block_size - 1
        return position if position >= request.num_prompt_tokens // self.block_size else i64(-1)

    def _state_hash(self, request: Request, blocks: i64) -> BlockHash | None:
        return self._pool.block_hash(request, blocks - 1) if blocks > 0 else None

    def _local_block(self, table: _BlockTable, position: i64) -> i64:
        """A request's local blocks at one position come and go together, so the first group's stands for all."""
        return table.blocks[position * self._num_groups + 1]
