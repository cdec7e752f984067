"""Cached blocks one by one, as vLLM's block pool keeps them. Only hybrid models need this much detail.

A block is an index into the pool's columns. Blocks that are not cached are not here: their holders only count them.
"""

from typing import Final, cast, final

from librt.vecs import append, extend, vec
from mypy_extensions import i64, mypyc_attr

from fleetfit.engine.heaps import Keyed, KeyedTable
from fleetfit.engine.request import Request

# What vLLM knows by a hash is known here by the key of a run of tokens, and a position within that run.
BlockHash = tuple[int, int]

# This is the KV cache group of the full-attention layers. The groups of layers with a window or a state follow it.
FULL_ATTENTION: Final = 0
# No block has this index. In the free queue it stands for both ends.
NULL_BLOCK: Final = 0
# A run's table grows by this many positions more than it needs, since a decode asks for one at a time.
_SPARE_POSITIONS: Final = 8


@final
@mypyc_attr(acyclic=True)
class _RunBlocks(Keyed):
    """The cached blocks of one run of tokens."""

    def __init__(self, key: i64) -> None:
        super().__init__(key)
        self.table = vec[i64]()
        self.count: i64 = 0
        # Somebody might still look for these blocks.
        self.is_wanted = True


@final
class BlockPool:
    """A table of blocks, here and in `hybrid.py`, has a row for each position, and in it a block for each group."""

    def __init__(self, block_size: i64, num_groups: i64) -> None:
        self._block_size = block_size
        self._num_groups = num_groups
        self._runs: Final = KeyedTable()
        # These columns say in which run's table a block is, and where.
        self._run_of: Final = [_RunBlocks(0)]
        self._slot_of = vec[i64]([0])
        # This is the next block with the same hash. Lookups find the oldest.
        self._duplicate = vec[i64]([NULL_BLOCK])
        self.ref_count = vec[i64]([0])
        # This is the number of the `schedule` call whose step computes the block.
        self.computed_in = vec[i64]([0])
        # The free queue is a doubly linked list, oldest first. `_newer` also chains the indexes that are spare.
        self._newer = vec[i64]([NULL_BLOCK])
        self._older = vec[i64]([NULL_BLOCK])
        self._first_spare: i64 = NULL_BLOCK
        self._num_evictable: i64 = 0
        self._found = vec[i64]()
        self._nulls = vec[i64]([NULL_BLOCK])

    def empty_table(self, positions: i64) -> vec[i64]:
        """Copying a whole table is many times faster than appending its blocks one by one."""
        size = positions * self._num_groups
        while len(self._nulls) < size:
            self._nulls = extend(self._nulls, self._nulls)
        return self._nulls[:size]

    def find(self, request: Request, max_blocks: i64) -> vec[i64]:
        """Returns the table of the request's cached blocks, as far as it has full-attention blocks without a gap."""
        num_groups = self._num_groups
        found: i64 = 0
        run: i64 = 0
        while found < max_blocks:
            start, end = found, request.run_end(run, self._block_size, max_blocks)
            if end > start:
                cached = self._find_run(request.run_key(run))
                if cached is None:
                    break
                table = cached.table
                last = min(end, start + len(table) // num_groups)
                while found < last and table[(found - start) * num_groups + FULL_ATTENTION] != NULL_BLOCK:
                    found += 1
                while len(self._found) < found * num_groups:
                    self._found = append(self._found, NULL_BLOCK)
                for slot in range((found - start) * num_groups):
                    self._found[start * num_groups + slot] = table[slot]
                if found < end:
                    break
            run += 1
        return self._found[: found * num_groups]

    def cache_blocks(self, request: Request, group: i64, first: i64, end: i64, table: vec[i64], step: i64) -> None:
        """Caches the request's blocks of one group at the positions from `first` to `end`, and enters them in a table.

        `step` is the number of the `schedule` call whose step computes them, or 0 if they are computed already.
        """
        run_start: i64 = 0
        run: i64 = 0
        while run_start < end:
            run_end = request.run_end(run, self._block_size, end)
            if run_end > max(run_start, first):
                cached = self._run_with_room(request.run_key(run), run_end - run_start)
                for position in range(max(run_start, first), run_end):
                    block = self._add(cached, (position - run_start) * self._num_groups + group)
                    table[position * self._num_groups + group] = block
                    self.computed_in[block] = step
            run_start = run_end
            run += 1

    def block_hash(self, request: Request, position: i64) -> BlockHash:
        start: i64 = 0
        run: i64 = 0
        while (end := request.run_end(run, self._block_size, position + 1)) <= position:
            start = end
            run += 1
        return int(request.run_key(run)), int(position - start)

    def get_cached_block(self, block_hash: BlockHash, group: i64) -> i64:
        cached, slot = self._find_run(block_hash[0]), i64(block_hash[1]) * self._num_groups + group
        return i64(NULL_BLOCK) if cached is None or slot >= len(cached.table) else cached.table[slot]

    def touch(self, block: i64) -> i64:
        """Adds a holder. Returns 1 if that takes a free block, and otherwise 0."""
        self.ref_count[block] += 1
        if self.ref_count[block] > 1:
            return 0
        self._unlink(block)
        return 1

    def free(self, block: i64) -> i64:
        """Drops a holder. Returns 1 if that frees the block, and otherwise 0."""
        self.ref_count[block] -= 1
        if self.ref_count[block] > 0:
            return 0
        self._link_after(self._older[NULL_BLOCK], block)
        return 1

    def evict_first(self, block: i64) -> None:
        """Moves a block to the front of the free queue, unless somebody holds it."""
        if self.ref_count[block] == 0:
            self._unlink(block)
            self._link_after(NULL_BLOCK, block)

    def mark_unwanted(self, request: Request) -> None:
        """Notes that nobody will look for the blocks of this request's own tokens."""
        cached = self._find_run(request.run_key(len(request.prefix_runs)))
        if cached is not None:
            cached.is_wanted = False

    def evict_beyond(self, max_evictable: i64) -> None:
        """Evicts the oldest free blocks beyond this many. An unwanted one at the front goes too: it protects none."""
        while self._num_evictable > 0:
            block = self._newer[NULL_BLOCK]
            if self._num_evictable <= max_evictable and self._run_of[block].is_wanted:
                return
            self._unlink(block)
            self._evict(block)

    def _add(self, cached: _RunBlocks, slot: i64) -> i64:
        block = self._first_spare
        if block == NULL_BLOCK:
            block = len(self._slot_of)
            self._run_of.append(cached)
            self._slot_of = append(self._slot_of, slot)
            self._duplicate = append(self._duplicate, NULL_BLOCK)
            self.ref_count = append(self.ref_count, 0)
            self.computed_in = append(self.computed_in, 0)
            self._newer = append(self._newer, NULL_BLOCK)
            self._older = append(self._older, NULL_BLOCK)
        self._first_spare = self._newer[block]
        self._run_of[block] = cached
        self._slot_of[block] = slot
        self._duplicate[block] = NULL_BLOCK
        self.ref_count[block] = 1
        cached.count += 1
        older = cached.table[slot]
        if older == NULL_BLOCK:
            cached.table[slot] = block
        else:
            while self._duplicate[older] != NULL_BLOCK:
                older = self._duplicate[older]
            self._duplicate[older] = block
        return block

    def _evict(self, block: i64) -> None:
        cached, slot = self._run_of[block], self._slot_of[block]
        older = cached.table[slot]
        if older == block:
            cached.table[slot] = self._duplicate[block]
        else:
            while self._duplicate[older] != block:
                older = self._duplicate[older]
            self._duplicate[older] = self._duplicate[block]
        cached.count -= 1
        if cached.count == 0:
            self._runs.pop(cached.key)
        self._newer[block] = self._first_spare
        self._first_spare = block

    def _link_after(self, older: i64, block: i64) -> None:
        newer = self._newer[older]
        self._older[block] = older
        self._newer[block] = newer
        self._newer[older] = block
        self._older[newer] = block
        self._num_evictable += 1

    def _unlink(self, block: i64) -> None:
        self._newer[self._older[block]] = self._newer[block]
        self._older[self._newer[block]] = self._older[block]
        self._num_evictable -= 1

    def _find_run(self, key: i64) -> _RunBlocks | None:
        return cast("_RunBlocks | None", self._runs.get(key))

    def _run_with_room(self, key: i64, positions: i64) -> _RunBlocks:
        cached = self._find_run(key)
        if cached is None:
            cached = _RunBlocks(key)
            self._runs.add(cached)
        missing = positions - len(cached.table) // self._num_groups
        if missing > 0:
            cached.table = extend(cached.table, self.empty_table(missing + _SPARE_POSITIONS))
        return cached


# This takes the place of a state's predecessor once a later turn has gone on from that state.
_CONTINUED: Final[BlockHash] = (-1, -1)


@final
class ConversationStates:
    """Follows conversations by the recurrent states that their turns start from and end with, as vLLM does.

    A conversation needs its latest state, and the one before it for a second try. Older ones are evicted first.
    """

    def __init__(self, pool: BlockPool, num_groups: i64, num_blocks: i64) -> None:
        self._pool: Final = pool
        self._num_groups = num_groups
        self._num_blocks = num_blocks
        # This maps the state that a turn ended with to the one it started from, if an earlier turn ended with that.
        self._previous: dict[BlockHash, BlockHash | None] = {}

    def end_turn(self, hit: BlockHash | None, junction: BlockHash | None, last: BlockHash | None) -> None:
        """A request that started from the state `hit` has finished, and `last` is the furthest state it cached."""
        if junction is not None:
            self._previous.pop(junction, None)
        if last is None or last in (hit, junction):
            return
        follows = None
        if hit is not None and hit in self._previous:
            older = self._previous.pop(hit)
            if older != _CONTINUED:
                self._previous[hit], follows = _CONTINUED, hit
                if older is not None and self._previous.pop(older, None) is not None:
                    self._evict_first(older)
        # A negative key is that of a request's own tokens, from which no other turn starts.
        if last[0] >= 0:
            self._previous[last] = follows
        if len(self._previous) > self._num_blocks:
            self._previous = {
                state: older
                for state, older in self._previous.items()
                if self._pool.get_cached_block(state, 1) != NULL_BLOCK
            }

    def _evict_first(self, state: BlockHash) -> None:
        for group in range(1, self._num_groups):
            if (block := self._pool.get_cached_block(state, group)) != NULL_BLOCK:
                self._pool.evict_first(block)
