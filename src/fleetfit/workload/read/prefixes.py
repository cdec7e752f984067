"""What requests share at their start, from block hashes or from the native `prefix` column.

Both become the (run, end) pairs of `Trace.prefixes`. Until then they are arrays with the columns request, run and end,
where a request is known by its place among all the rows that were kept.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.units import format_count
from fleetfit.workload.read.cells import Column, mask
from fleetfit.workload.trace import Integers, Ragged

_PAIRS = r"(?:[0-9]{1,18}:[0-9]{1,9}(?:\s+|$))*"
_PREFIX_REMEDY = "Write RUN:END pairs with rising ends, as in 7:512 9:2048."
_BLOCK_SIZES = tuple(1 << power for power in range(15))
# Tokenizers and templates make a few prompts disagree with their hashes, so only this share must fit a block size.
_FITTING_SHARE = 0.9
_ROOT = 0


def checked_hashes(column: Column) -> pl.Series:
    """Return each list of hashes in the form `1,2,3,`, and flag the cells that are no such list."""
    ids = column.text.str.strip_chars("[]{}() ").str.replace_all(", ", ",", literal=True)
    if ids.str.contains(".", literal=True).any():
        ids = ids.str.replace_all(r"\.0\b", "")
    if ids.str.contains(r"""[\s;|"']""").any():
        ids = ids.str.replace_all(r"""[\s,;|"']+""", ",").str.strip_chars(",")
    is_list = mask(ids.str.contains(r"^(?:[0-9A-Za-z_-]+(?:,[0-9A-Za-z_-]+)*)?$"))
    column.flag(~is_list & ~column.blank, "is not a list of hashes", "Write it as in [0, 1, 2].")
    return (ids + ",").set(pl.Series(~is_list | column.blank) | (ids == ""), "")


def checked_prefixes(column: Column, request_tokens: NDArray[np.integer]) -> pl.Series:
    """Return the cells that are lists of pairs, and flag the others and those whose ends are impossible."""
    is_pairs = column.matches(_PAIRS)
    column.flag(~is_pairs & ~column.blank, "is not a list of pairs", _PREFIX_REMEDY)
    text = column.text.set(pl.Series(~is_pairs), "")
    rows, _, ends = _parse_pairs(text).T
    not_rising = np.bincount(rows[ends <= _previous(rows, ends)], minlength=len(text)) > 0
    column.flag(not_rising, "has ends that do not rise", _PREFIX_REMEDY)
    too_long = np.bincount(rows[ends > request_tokens[rows]], minlength=len(text)) > 0
    column.flag(too_long, "ends after the request's prompt and output", "Count ends in tokens from the prompt's start.")
    return text


class Prefixes:
    """Gathers the shared runs of every batch of every file."""

    def __init__(self, stated_block_tokens: int | None) -> None:
        self._stated_block_tokens = stated_block_tokens
        self._written_pairs: list[Integers] = []
        self._hashed_pairs: list[Integers] = []
        self._hashed_runs = 0
        # Hashes without a scope may be shared with any later row, so they wait for the end.
        self._unscoped: list[pl.DataFrame] = []
        # The block sizes that were used and the doubts about them, for the account that the user is given.
        self.block_sizes: dict[int, None] = {}
        self.notes: dict[str, None] = {}

    def add_pairs(self, first_request: int, text: pl.Series) -> None:
        self._written_pairs.append(_parse_pairs(text) + np.array([first_request, 0, 0]))

    def add_hashes(self, rows: pl.DataFrame, place: str) -> None:
        """`rows` has the columns request, hashes, prompt_tokens, scope, and block_tokens, which is 0 if unknown.

        Hashes are shared only within their scope, and no scope spans two batches.
        """
        for (scope,), group in rows.filter(pl.col("hashes") != "").group_by("scope", maintain_order=True):
            if scope:
                self._find_runs(group, place)
            else:
                self._unscoped.append(group)

    def finish(self, requests: int, place: str, place_of_request: Callable[[int], str]) -> Ragged | None:
        """Return the pairs of every request. Where a request has both, its hashes overrule its written pairs."""
        if self._unscoped:
            self._find_runs(pl.concat(self._unscoped), place)
        found = self._hashed_pairs
        if self._written_pairs:
            written = np.concatenate(self._written_pairs)
            _check_runs_start_alike(written, place_of_request)
            written[:, 1] = self._hashed_runs + np.unique(written[:, 1], return_inverse=True)[1]
            hashed_requests = np.concatenate([[], *(pairs[:, 0] for pairs in found)])
            found = [*found, written[~np.isin(written[:, 0], hashed_requests)]]
        if not found:
            return None
        pairs = np.concatenate(found)
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        return Ragged.of_lengths(np.bincount(pairs[:, 0], minlength=requests), np.ascontiguousarray(pairs[:, 1:]))

    def _find_runs(self, rows: pl.DataFrame, place: str) -> None:
        for (usual,), group in rows.group_by("block_tokens", maintain_order=True):
            prompts = group["prompt_tokens"].to_numpy().astype(np.int64)
            blocks = group["hashes"].str.count_matches(",", literal=True).to_numpy().astype(np.int64)
            block_tokens = self._block_tokens(usual, blocks, prompts, place)
            self.block_sizes[block_tokens] = None
            members, runs, ends = _shared_runs(group["hashes"].cast(pl.Binary).to_list()).T
            ends = ends * block_tokens
            in_prompt = _previous(members, ends) < prompts[members]
            pairs = [group["request"].to_numpy()[members], runs + self._hashed_runs, np.minimum(ends, prompts[members])]
            self._hashed_pairs.append(np.column_stack(pairs)[in_prompt])
            self._hashed_runs += int(runs.max(initial=-1)) + 1

    def _block_tokens(self, usual: int, blocks: Integers, prompts: Integers, place: str) -> int:
        """Return how many tokens a hash stands for: as stated, as the layout usually has it, or as the counts show."""

        def fits(size: int) -> bool:
            # The last block of a prompt may be partial, or have no hash.
            return bool(np.mean((blocks >= prompts // size) & (blocks <= -(-prompts // size))) >= _FITTING_SHARE)

        stated = self._stated_block_tokens
        expected = stated or usual
        if expected and fits(expected):
            return expected
        fitting = [] if stated else [size for size in _BLOCK_SIZES if fits(size)]
        if len(fitting) == 1 and not (usual and fitting[0] > usual):
            return fitting[0]
        if stated or (usual and np.mean(blocks <= -(-prompts // usual)) >= _FITTING_SHARE):
            note = (
                f"Many requests have more or fewer hash_ids than their prompts have blocks of "
                f"{format_count(expected, 'token')}. If the blocks are of another size, give --hash-block-tokens."
            )
            self.notes[note] = None
            return expected
        raise InputError(
            f"{place}: the number of hash_ids does not show how many tokens each stands for. "
            "Give --hash-block-tokens N, or ignore them with --column hash_ids=."
        )


def _parse_pairs(text: pl.Series) -> Integers:
    numbers = text.str.extract_all("[0-9]+")
    rows = np.repeat(np.arange(len(text)), numbers.list.len().to_numpy() // 2)
    values = numbers.explode().drop_nulls().cast(pl.Int64).to_numpy()
    return np.column_stack([rows, values.reshape(-1, 2)])


def _previous(requests: Integers, values: Integers, first: int = 0) -> Integers:
    """Return the value before each one in its request, and `first` for a request's first."""
    return np.where(np.diff(requests, prepend=-1) == 0, np.roll(values, 1), first)


def _check_runs_start_alike(pairs: Integers, place_of_request: Callable[[int], str]) -> None:
    requests, runs, ends = pairs.T
    starts, run_before = _previous(requests, ends), _previous(requests, runs, -1)
    _, firsts, of_pair = np.unique(runs, return_index=True, return_inverse=True)
    first = firsts[of_pair]
    differs = (starts != starts[first]) | (run_before != run_before[first])
    if differs.any():
        at = int(differs.argmax())
        here, there = (place_of_request(int(requests[pair])) for pair in (at, first[at]))
        raise InputError(
            f"{here}, column prefix: run {runs[at]} starts at token {starts[at]:,}, after other tokens than at "
            f"{there}. A run has one start: give this one its own number."
        )


def _shared_runs(hashes: Sequence[bytes]) -> Integers:
    """Return the pairs of lists of hashes, with ends in blocks. Every hash ends with a comma.

    A block is shared only if all before it are. A run goes on for as long as the shared blocks do not fork.
    """
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    # In sorted order, a request shares most with one of its neighbours.
    common = [_common_blocks(hashes[first], hashes[second]) for first, second in pairwise(order)]
    depths, parents, deepest = _prefix_tree([0, *common, 0])
    children = np.bincount(parents[1:], minlength=len(parents)).tolist()

    # For each node: its run, and the run and end of each whole run above it.
    runs, above, count = [-1] * len(depths), [array("q")] * len(depths), 0
    for node in sorted(range(1, len(depths)), key=depths.__getitem__):
        parent = parents[node]
        if parent != _ROOT and children[parent] == 1:
            runs[node], above[node] = runs[parent], above[parent]
        else:
            runs[node], count = count, count + 1
            if parent != _ROOT:
                above[node] = above[parent] + array("q", (runs[parent], depths[parent]))

    pairs, lengths = array("q"), []
    for node in deepest:
        lengths.append(0 if node == _ROOT else len(above[node]) // 2 + 1)
        if node != _ROOT:
            pairs += above[node]
            pairs.extend((runs[node], depths[node]))
    requests = np.repeat(np.array(order, dtype=np.int64), lengths)
    return np.column_stack([requests, np.array(pairs, dtype=np.int64).reshape(-1, 2)])


def _common_blocks(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    if length and not second.startswith(first):
        length = int((np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)).argmax())
    return first.count(b",", 0, length)


def _prefix_tree(common: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Return the depth and the parent of each node at which requests part, and the deepest node of each request.

    Request `i` shares `common[i]` blocks with the one before it, and `common[i + 1]` with the next.
    """
    depths, parents, deepest, path = [0], [_ROOT], [], [_ROOT]
    for before, after in pairwise(common):
        own, left = path[-1], None
        while depths[path[-1]] > after:
            left = path.pop()
        if depths[path[-1]] < after:
            depths.append(after)
            parents.append(path[-1])
            path.append(len(depths) - 1)
            if left is not None:
                parents[left] = path[-1]
        deepest.append(own if before >= after else path[-1])
    return depths, parents, deepest
