"""What ties the rows of a log to one another: the prefixes that they share, and the calls that they wait for.

A row is known by its place among all rows of the files. Prefixes come from block hashes or from the native `prefix`
column. Until they are the pairs of `Trace.prefixes`, they are arrays with the columns row, run and end.
"""

import heapq
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.units import format_count
from fleetfit.workload.read.cells import Column, mask
from fleetfit.workload.trace import Calls, Integers, Labels, Ragged, Trace

_PAIRS = r"(?:[0-9]{1,18}:[0-9]{1,9}(?:\s+|$))*"
_PREFIX_REMEDY = "Write RUN:END pairs with rising ends, as in 7:512 9:2048."
_BLOCK_SIZES = tuple(1 << power for power in range(15))
# Tokenizers and templates make a few prompts disagree with their hashes, so only this share must fit a block size.
_FITTING_SHARE = 0.9
_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})")
# The think times of many calls that were left out may add up, and must still fit in 64 bits.
_MAX_THINK_NS = 1 << 60

# Sorted lists of hashes that start alike: the blocks that they share, their first and end, and those blocks' bytes.
_Group = tuple[int, int, int, int]
# It returns the file and line of a row.
_PlaceOf = Callable[[int], str]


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

    def add_pairs(self, rows: Integers, text: pl.Series) -> None:
        pairs = _parse_pairs(text)
        pairs[:, 0] = rows[pairs[:, 0]]
        self._written_pairs.append(pairs)

    def add_hashes(self, rows: pl.DataFrame, place: str) -> None:
        """`rows` has the columns row, hashes, prompt_tokens, scope, and block_tokens, which is 0 if unknown.

        Hashes are shared only within their scope, and no scope spans two batches.
        """
        for (scope,), group in rows.filter(pl.col("hashes") != "").group_by("scope", maintain_order=True):
            if scope:
                self._find_runs(group, place)
            else:
                self._unscoped.append(group)

    def finish(self, rows: int, place: str, place_of: _PlaceOf) -> Ragged | None:
        """Return the pairs of so many rows. Where a row has both, its hashes overrule its written pairs."""
        if self._unscoped:
            self._find_runs(pl.concat(self._unscoped), place)
        found = self._hashed_pairs
        if self._written_pairs:
            written = np.concatenate(self._written_pairs)
            _check_runs_start_alike(written, place_of)
            written[:, 1] = self._hashed_runs + np.unique(written[:, 1], return_inverse=True)[1]
            hashed_rows = np.concatenate([[], *(pairs[:, 0] for pairs in found)])
            found = [*found, written[~np.isin(written[:, 0], hashed_rows)]]
        if not found:
            return None
        pairs = np.concatenate(found)
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        return Ragged.of_lengths(np.bincount(pairs[:, 0], minlength=rows), np.ascontiguousarray(pairs[:, 1:]))

    def _find_runs(self, rows: pl.DataFrame, place: str) -> None:
        for (usual,), group in rows.group_by("block_tokens", maintain_order=True):
            prompts = group["prompt_tokens"].to_numpy().astype(np.int64)
            blocks = group["hashes"].str.count_matches(",", literal=True).to_numpy().astype(np.int64)
            block_tokens = self._block_tokens(usual, blocks, prompts, place)
            self.block_sizes[block_tokens] = None
            members, runs, ends = _shared_runs(group["hashes"].cast(pl.Binary).to_list()).T
            ends = ends * block_tokens
            in_prompt = _previous(members, ends) < prompts[members]
            pairs = [group["row"].to_numpy()[members], runs + self._hashed_runs, np.minimum(ends, prompts[members])]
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


def _check_runs_start_alike(pairs: Integers, place_of: _PlaceOf) -> None:
    requests, runs, ends = pairs.T
    starts, run_before = _previous(requests, ends), _previous(requests, runs, -1)
    _, firsts, of_pair = np.unique(runs, return_index=True, return_inverse=True)
    first = firsts[of_pair]
    differs = (starts != starts[first]) | (run_before != run_before[first])
    if differs.any():
        at = int(differs.argmax())
        here, there = (place_of(int(requests[pair])) for pair in (at, first[at]))
        raise InputError(
            f"{here}, column prefix: run {runs[at]} starts at token {starts[at]:,}, after other tokens than at "
            f"{there}. A run has one start: give this one its own number."
        )


def _shared_runs(hashes: Sequence[bytes]) -> Integers:
    """Return the pairs of lists of hashes, with ends in blocks. Every hash ends with a comma.

    A block is shared only if all before it are. A run goes on for as long as the shared blocks do not fork.
    """
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    texts = [hashes[request] for request in order]
    paths: list[tuple[int, ...]] = [()] * len(texts)
    # Each group waits with the whole runs and ends before its last run, and with that run's number, or -1 if it is new.
    waiting: list[tuple[_Group, tuple[int, ...], int]] = [(each, (), -1) for each in _groups(texts, 0, len(texts), 0)]
    heapq.heapify(waiting)
    runs = 0
    while waiting:
        (blocks, first, end, length), above, run = heapq.heappop(waiting)
        if run < 0:
            run, runs = runs, runs + 1
        path = (*above, run, blocks)
        paths[first:end] = [path] * (end - first)
        forks = list(_groups(texts, first, end, length))
        for group in forks:
            heapq.heappush(waiting, (group, above, run) if len(forks) == 1 else (group, path, -1))
    requests = np.repeat(order, [len(path) // 2 for path in paths])
    return np.column_stack([requests, np.fromiter(chain.from_iterable(paths), np.int64).reshape(-1, 2)])


def _groups(texts: list[bytes], first: int, end: int, shared_length: int) -> Iterator[_Group]:
    """Yield the groups of these sorted texts that share more blocks than those in the first bytes, which all share."""
    while first < end:
        text, stop = texts[first], first + 1
        if (comma := text.find(b",", shared_length)) >= 0:
            # In the order of bytes, a hyphen follows a comma.
            stop = bisect_left(texts, text[:comma] + b"-", first, end)
        if stop - first > 1:
            last, length = texts[stop - 1], len(text)
            if not last.startswith(text):
                size = min(length, len(last))
                differs = np.frombuffer(text, np.uint8, size) != np.frombuffer(last, np.uint8, size)
                length = text.rfind(b",", 0, differs.argmax()) + 1
            yield text.count(b",", 0, length), first, stop, length
        first = stop


class _LoggedCall(NamedTuple):
    """A row of a file whose calls wait for one another. Rows that are left out have one too."""

    session: str
    row: int
    arrival_ns: int
    call: str
    # This is None where each call of a session waits for the one before it.
    parents: str | None
    # This is negative where the file does not say.
    think_ns: int
    ended_ns: int | None


CALL_COLUMNS = {name: pl.String if name in ("session", "call", "parents") else pl.Int64 for name in _LoggedCall._fields}


def link_calls(rows: pl.DataFrame, trace: Trace, place_of: _PlaceOf) -> Calls:
    """Return the number, the parents and the think time of each request. `rows` has the columns `CALL_COLUMNS`.

    A call whose parent is not in the trace waits for that parent's parents, and for both think times.
    """
    arrival_ns, labels = trace.arrival_ns, trace.labels.get("session") or Labels.blank(len(trace))
    chosen = np.arange(len(trace)) if trace.input_row is None else trace.input_row
    request_of = dict(zip(chosen.tolist(), range(len(chosen)), strict=True))
    number, think_ns = np.zeros(len(chosen), dtype=np.int32), np.zeros(len(chosen), dtype=np.int64)
    parents: list[list[int]] = [[]] * len(chosen)
    sessions: dict[str, list[_LoggedCall]] = {}
    for entry in map(_LoggedCall._make, rows.filter(pl.col("session") != "").sort("arrival_ns", "row").iter_rows()):
        sessions.setdefault(entry.session, []).append(entry)
    # In a file that says nothing of waits, calls keep their recorded times.
    for other in np.flatnonzero(~np.isin(chosen, rows["row"].to_numpy())).tolist():
        if name := labels.names[labels.codes[other]]:
            sessions.setdefault(name, []).append(_LoggedCall(name, int(chosen[other]), 0, "", "", -1, None))
    for logged in sessions.values():
        requests = [request_of.get(entry.row) for entry in logged]
        start_ns = min((int(arrival_ns[request]) for request in requests if request is not None), default=0)
        waits = _parents(logged, place_of)
        order = _parents_first(logged, waits, place_of)
        numbers = _numbers(logged, waits, order)
        # For each call: the calls of the trace that it waits for, and how long it waits after them.
        resolved: dict[int, tuple[list[int], int]] = {}
        for at in order:
            absent = [resolved[parent] for parent in waits[at] if requests[parent] is None]
            present = [parent for parent in waits[at] if requests[parent] is not None]
            found = list(dict.fromkeys([*present, *(call for calls, _ in absent for call in calls)]))
            wait_ns = _think_ns(logged[at], [logged[parent] for parent in waits[at]])
            resolved[at] = found, wait_ns + (0 if present else max((ns for _, ns in absent), default=0))
            if (request := requests[at]) is not None:
                is_stated = found or (not waits[at] and logged[at].think_ns >= 0)
                think_ns[request] = min(resolved[at][1], _MAX_THINK_NS) if is_stated else arrival_ns[request] - start_ns
                number[request], parents[request] = numbers[at], sorted(numbers[parent] for parent in found)
    values = np.array([parent for listed in parents for parent in listed], dtype=np.int64)
    return Calls(number=number, think_ns=think_ns, parents=Ragged.of_lengths(np.array(list(map(len, parents))), values))


def _think_ns(entry: _LoggedCall, parents: list[_LoggedCall]) -> int:
    """Return the time since the last parent ended if the log shows it, or else the stated think time."""
    ends_ns = [parent.ended_ns for parent in parents if parent.ended_ns is not None]
    return max(0, entry.arrival_ns - max(ends_ns) if ends_ns else entry.think_ns)


def _parents(logged: list[_LoggedCall], place_of: _PlaceOf) -> list[list[int]]:
    """Return the parents of each call of a session, as indexes into `logged`."""
    named: dict[str, int] = {}
    for at, entry in enumerate(logged):
        if entry.parents is not None and entry.call and named.setdefault(_name(entry.call), at) != at:
            raise InputError(
                f"{place_of(entry.row)}, column call: {quoted(entry.call)} is in session {quoted(entry.session)} "
                "twice. Give each call of a session its own number."
            )
    waits = []
    for at, entry in enumerate(logged):
        names = re.findall(r"[^\s,;\[\]]+", entry.parents or "")
        if unknown := [name for name in names if _name(name) not in named]:
            raise InputError(
                f"{place_of(entry.row)}, column parents: session {quoted(entry.session)} has no call "
                f"{quoted(unknown[0])}. List calls of the same session, separated by spaces."
            )
        is_chained = entry.parents is None and at > 0
        waits.append([at - 1] if is_chained else list(dict.fromkeys(named[_name(name)] for name in names)))
    return waits


def _name(call: str) -> str:
    """A data frame writes 3.0 in a column that has blanks."""
    return call.removesuffix(".0")


def _parents_first(logged: list[_LoggedCall], waits: list[list[int]], place_of: _PlaceOf) -> list[int]:
    if all(parent < at for at, parents in enumerate(waits) for parent in parents):
        return list(range(len(logged)))
    try:
        return list(TopologicalSorter(dict(enumerate(waits))).static_order())
    except CycleError as error:
        cycle = [logged[at] for at in error.args[1]]
        names = quoted(" ".join(entry.call for entry in cycle[1:]))
        raise InputError(
            f"{place_of(cycle[0].row)}, column parents: the calls {names} of "
            f"session {quoted(cycle[0].session)} wait for each other in a cycle. Remove one of those parents."
        ) from None


def _numbers(logged: list[_LoggedCall], waits: list[list[int]], order: list[int]) -> list[int]:
    """Number the calls. The file's own numbers are kept if they are distinct and rise from parent to child."""
    if all(_NUMBER.fullmatch(entry.call) for entry in logged):
        own = [int(entry.call) for entry in logged]
        if len(set(own)) == len(own) and all(own[p] < own[at] for at, parents in enumerate(waits) for p in parents):
            return own
    ranks: list[int] = np.argsort(order).tolist()
    return ranks
