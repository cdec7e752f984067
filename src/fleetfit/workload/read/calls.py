"""Works out how the calls of each session wait for one another, from a log's parents, think times or end times."""

import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import polars as pl

from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.workload.trace import Calls, Integers, Labels, Ragged

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})")
# The think times of many calls that were left out may add up, and must still fit in 64 bits.
_MAX_THINK_NS = 1 << 60


class _LoggedCall(NamedTuple):
    """A row of a file whose calls wait for one another. Rows that are left out have one too."""

    session: str
    # Its place among all rows of the files.
    row: int
    # Its place among the rows that were kept, or -1.
    kept_row: int
    arrival_ns: int
    call: str
    # This is None where each call of a session waits for the one before it.
    parents: str | None
    # This is negative where the file does not say.
    think_ns: int
    ended_ns: int | None


CALL_COLUMNS = {name: pl.String if name in ("session", "call", "parents") else pl.Int64 for name in _LoggedCall._fields}


def link_calls(
    rows: pl.DataFrame, chosen: Integers, arrival_ns: Integers, labels: Labels, place_of: Callable[[int], str]
) -> Calls:
    """Return the number, the parents and the think time of each request of the trace.

    `rows` has the columns `CALL_COLUMNS`. Each request has its kept row in `chosen`, and its session in `labels`.
    A call whose parent is not in the trace waits for that parent's parents, and for both think times.
    """
    request_of = dict(zip(chosen.tolist(), range(len(chosen)), strict=True))
    number, think_ns = np.zeros(len(chosen), dtype=np.int32), np.zeros(len(chosen), dtype=np.int64)
    parents: list[list[int]] = [[]] * len(chosen)
    sessions: dict[str, list[_LoggedCall]] = {}
    for entry in map(_LoggedCall._make, rows.filter(pl.col("session") != "").sort("arrival_ns", "row").iter_rows()):
        sessions.setdefault(entry.session, []).append(entry)
    # In a file that says nothing of waits, calls keep their recorded times.
    for other in np.flatnonzero(~np.isin(chosen, rows["kept_row"].to_numpy())).tolist():
        if name := labels.names[labels.codes[other]]:
            sessions.setdefault(name, []).append(_LoggedCall(name, 0, int(chosen[other]), 0, "", "", -1, None))
    for logged in sessions.values():
        requests = [request_of.get(entry.kept_row) for entry in logged]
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


def _parents(logged: list[_LoggedCall], place_of: Callable[[int], str]) -> list[list[int]]:
    """Return the parents of each call of a session, as indexes into `logged`."""
    named: dict[str, int] = {}
    for at, entry in enumerate(logged):
        if entry.parents is not None and entry.call and named.setdefault(_name(entry.call), at) != at:
            raise InputError(
                f"{place_of(entry.row)}, column call: {quoted(entry.call)} is in session {quoted(entry.session)} "
                "twice. Give each call of a session its own number."
            )
    return [
        [at - 1] * (at > 0) if entry.parents is None else list(dict.fromkeys(_named_parents(entry, named, place_of)))
        for at, entry in enumerate(logged)
    ]


def _named_parents(entry: _LoggedCall, named: dict[str, int], place_of: Callable[[int], str]) -> Iterator[int]:
    for name in re.findall(r"[^\s,;\[\]]+", entry.parents or ""):
        if _name(name) not in named:
            raise InputError(
                f"{place_of(entry.row)}, column parents: session {quoted(entry.session)} has no call {quoted(name)}. "
                "List calls of the same session, separated by spaces."
            )
        yield named[_name(name)]


def _name(call: str) -> str:
    """A data frame writes 3.0 in a column that has blanks."""
    return call.removesuffix(".0")


def _parents_first(logged: list[_LoggedCall], waits: list[list[int]], place_of: Callable[[int], str]) -> list[int]:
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
