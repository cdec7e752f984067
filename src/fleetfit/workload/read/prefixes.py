"""What requests share at their start, from block hashes or from the native `prefix` column."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.units import format_count
from fleetfit.workload.read.block_tree import shared_runs
from fleetfit.workload.read.cells import Column, mask
from fleetfit.workload.trace import Ragged

Ints = NDArray[np.int64]

_PAIRS = r"(?:[0-9]{1,18}:[0-9]{1,9}(?:\s+|$))*"
_PREFIX_REMEDY = "Write RUN:END pairs with rising ends, as in 7:512 9:2048."
_BLOCK_SIZES = tuple(1 << power for power in range(15))
# Tokenizers and templates make a few prompts disagree with their hashes.
_FITTING_SHARE = 0.9


def checked_hashes(column: Column) -> pl.Series:
    """Each list as `1,2,3,`."""
    ids = column.text.str.strip_chars("[]{}() ")
    ids = ids.str.replace_all(", ", ",", literal=True)
    if ids.str.contains(".", literal=True).any():
        ids = ids.str.replace_all(r"\.0\b", "")
    if ids.str.contains(r"""[\s;|"']""").any():
        ids = ids.str.replace_all(r"""[\s,;|"']+""", ",").str.strip_chars(",")
    is_list = mask(ids.str.contains(r"^(?:[0-9A-Za-z_-]+(?:,[0-9A-Za-z_-]+)*)?$"))
    column.flag(~is_list & ~column.blank, "is not a list of hashes", "Write it as in [0, 1, 2].")
    return (ids + ",").set(pl.Series(~is_list | column.blank) | (ids == ""), "")


def checked_prefixes(column: Column, tokens: NDArray[np.integer]) -> pl.Series:
    is_pairs = column.matches(_PAIRS)
    column.flag(~is_pairs & ~column.blank, "is not a list of pairs", _PREFIX_REMEDY)
    text = column.text.set(pl.Series(~is_pairs), "")
    rows, _, ends = _pairs(text).T
    column.flag(_marked(rows[ends <= _starts(rows, ends)], len(text)), "has ends that do not rise", _PREFIX_REMEDY)
    too_long = _marked(rows[ends > tokens[rows]], len(text))
    column.flag(too_long, "ends after the request's prompt and output", "Count ends in tokens from the prompt's start.")
    return text


class Prefixes:
    """Gathers the shared runs of every batch. A row is a request's place among all that were kept."""

    def __init__(self, stated_block_tokens: int | None) -> None:
        self._stated = stated_block_tokens
        self._written: list[Ints] = []
        self._found: list[Ints] = []
        self._runs = 0
        self._waiting: list[pl.DataFrame] = []
        self.block_sizes: dict[int, None] = {}
        self.notes: list[str] = []

    def add_pairs(self, first_row: int, text: pl.Series) -> None:
        self._written.append(_pairs(text) + np.array([first_row, 0, 0]))

    def add_hashes(self, rows: pl.DataFrame, name: str) -> None:
        """`rows` has row, hashes, prompt_tokens, scope, and the usual block_tokens or 0. No scope spans batches."""
        for (scope,), group in rows.filter(pl.col("hashes") != "").group_by("scope", maintain_order=True):
            if scope:
                self._resolve(group, name)
            else:
                self._waiting.append(group)

    def finish(self, size: int, name: str, place_of: Callable[[int], str]) -> Ragged | None:
        if self._waiting:
            self._resolve(pl.concat(self._waiting), name)
        if self._written:
            written = np.concatenate(self._written)
            _check_runs(written, place_of)
            written[:, 1] = self._runs + np.unique(written[:, 1], return_inverse=True)[1]
            self._found.append(written[~np.isin(written[:, 0], np.concatenate([[], *(p[:, 0] for p in self._found)]))])
        if not self._found:
            return None
        pairs = np.concatenate(self._found)
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        return Ragged.of_lengths(np.bincount(pairs[:, 0], minlength=size), np.ascontiguousarray(pairs[:, 1:]))

    def _resolve(self, rows: pl.DataFrame, name: str) -> None:
        for (usual,), group in rows.group_by("block_tokens", maintain_order=True):
            prompts = group["prompt_tokens"].to_numpy().astype(np.int64)
            blocks = group["hashes"].str.count_matches(",", literal=True).to_numpy().astype(np.int64)
            block_tokens = self._block_tokens(usual, blocks, prompts, name)
            self.block_sizes[block_tokens] = None
            requests, runs, ends = shared_runs(group["hashes"].cast(pl.Binary).to_list()).T
            ends = ends * block_tokens
            within = _starts(requests, ends) < prompts[requests]
            pairs = [group["row"].to_numpy()[requests], runs + self._runs, np.minimum(ends, prompts[requests])]
            self._found.append(np.column_stack(pairs)[within])
            self._runs += int(runs.max(initial=-1)) + 1

    def _block_tokens(self, usual: int, blocks: Ints, prompts: Ints, name: str) -> int:
        """The last block of a prompt may be partial, or have no hash."""

        def fits(size: int) -> bool:
            return bool(np.mean((blocks >= prompts // size) & (blocks <= -(-prompts // size))) >= _FITTING_SHARE)

        expected = self._stated or usual
        if expected and fits(expected):
            return expected
        fitting = [] if self._stated else [size for size in _BLOCK_SIZES if fits(size)]
        if len(fitting) == 1 and not (usual and fitting[0] > usual):
            return fitting[0]
        if self._stated or (usual and np.mean(blocks <= -(-prompts // usual)) >= _FITTING_SHARE):
            self.notes.append(
                f"Many requests have more or fewer hash_ids than their prompts have blocks of "
                f"{format_count(expected, 'token')}. If the blocks are of another size, give --hash-block-tokens."
            )
            return expected
        raise InputError(
            f"{name}: the number of hash_ids does not show how many tokens each stands for. "
            "Give --hash-block-tokens N, or ignore them with --column hash_ids=."
        )


def _pairs(text: pl.Series) -> Ints:
    """Rows of (row, run, end)."""
    numbers = text.str.extract_all("[0-9]+")
    rows = np.repeat(np.arange(len(text)), numbers.list.len().to_numpy() // 2)
    values = numbers.explode().drop_nulls().cast(pl.Int64).to_numpy()
    return np.column_stack([rows, values.reshape(-1, 2)])


def _starts(rows: Ints, values: Ints, first: int = 0) -> Ints:
    """Each pair's predecessor in its row."""
    return np.where(np.diff(rows, prepend=-1) == 0, np.roll(values, 1), first)


def _marked(rows: Ints, size: int) -> NDArray[np.bool_]:
    return np.bincount(rows, minlength=size) > 0


def _check_runs(pairs: Ints, place_of: Callable[[int], str]) -> None:
    rows, runs, ends = pairs.T
    starts, before = _starts(rows, ends), _starts(rows, runs, -1)
    _, firsts, of_pair = np.unique(runs, return_index=True, return_inverse=True)
    first = firsts[of_pair]
    differs = (starts != starts[first]) | (before != before[first])
    if differs.any():
        at = int(differs.argmax())
        raise InputError(
            f"{place_of(int(rows[at]))}, column prefix: run {runs[at]} starts at token {starts[at]:,}, after other "
            f"tokens than at {place_of(int(rows[first[at]]))}. A run has one start: give this one its own number."
        )
