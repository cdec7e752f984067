"""How the calls of each session wait for one another."""

import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.workload.trace import Calls, Labels, Ragged

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})")


class Link(NamedTuple):
    """A row of a file whose calls wait, also one that is left out."""

    session: str
    # Among all rows of the files.
    row: int
    # Its place among those that were kept, or -1.
    kept_row: int
    arrival_ns: int
    call: str
    # None where a session's calls follow each other.
    parents: str | None
    # Negative where the file does not say.
    think_ns: int
    ended_ns: int | None


def link_calls(
    rows: pl.DataFrame,
    chosen: NDArray[np.int64],
    arrival_ns: NDArray[np.int64],
    labels: Labels,
    place_of: Callable[[int], str],
) -> Calls:
    """`rows` are `Link`s; `chosen` is the kept row of each request of the trace, and `labels` its session.

    A call whose parent is not in the trace waits for that parent's parents, and for both think times.
    """
    request_of = dict(zip(chosen.tolist(), range(len(chosen)), strict=True))
    number, think_ns = np.zeros(len(chosen), dtype=np.int32), np.zeros(len(chosen), dtype=np.int64)
    parents: list[list[int]] = [[]] * len(chosen)
    sessions: dict[str, list[Link]] = {}
    for link in map(Link._make, rows.filter(pl.col("session") != "").sort("arrival_ns", "row").iter_rows()):
        sessions.setdefault(link.session, []).append(link)
    # In a file that says nothing of waits, calls keep their recorded times.
    for other in np.flatnonzero(~np.isin(chosen, rows["kept_row"].to_numpy())).tolist():
        if name := labels.names[labels.codes[other]]:
            sessions.setdefault(name, []).append(Link(name, 0, int(chosen[other]), 0, "", "", -1, None))
    for links in sessions.values():
        requests = [request_of.get(link.kept_row) for link in links]
        start_ns = min((int(arrival_ns[request]) for request in requests if request is not None), default=0)
        waits = _parents(links, place_of)
        order = _parents_first(links, waits, place_of)
        numbers = _numbers(links, waits, order)
        # By call: the calls of the trace that it waits for, and for how long after them.
        resolved: dict[int, tuple[list[int], int]] = {}
        for at in order:
            absent = [resolved[parent] for parent in waits[at] if requests[parent] is None]
            present = [parent for parent in waits[at] if requests[parent] is not None]
            found = list(dict.fromkeys([*present, *(call for calls, _ in absent for call in calls)]))
            wait_ns = _think_ns(links[at], [links[parent] for parent in waits[at]])
            resolved[at] = found, wait_ns + (0 if present else max((ns for _, ns in absent), default=0))
            if (request := requests[at]) is not None:
                is_stated = found or (not waits[at] and links[at].think_ns >= 0)
                think_ns[request] = min(resolved[at][1], 1 << 60) if is_stated else arrival_ns[request] - start_ns
                number[request], parents[request] = numbers[at], sorted(numbers[parent] for parent in found)
    values = np.array([parent for listed in parents for parent in listed], dtype=np.int64)
    return Calls(number=number, think_ns=think_ns, parents=Ragged.of_lengths(np.array(list(map(len, parents))), values))


def _think_ns(link: Link, parents: list[Link]) -> int:
    ends_ns = [parent.ended_ns for parent in parents if parent.ended_ns is not None]
    return max(0, link.arrival_ns - max(ends_ns) if ends_ns else link.think_ns)


def _parents(links: list[Link], place_of: Callable[[int], str]) -> list[list[int]]:
    named: dict[str, int] = {}
    for at, link in enumerate(links):
        if link.parents is not None and link.call and named.setdefault(_name(link.call), at) != at:
            raise InputError(
                f"{place_of(link.row)}, column call: {quoted(link.call)} is in session {quoted(link.session)} twice. "
                "Give each call of a session its own number."
            )
    return [
        [at - 1] * (at > 0) if link.parents is None else list(dict.fromkeys(_named_parents(link, named, place_of)))
        for at, link in enumerate(links)
    ]


def _named_parents(link: Link, named: dict[str, int], place_of: Callable[[int], str]) -> Iterator[int]:
    for name in re.findall(r"[^\s,;\[\]]+", link.parents or ""):
        if _name(name) not in named:
            raise InputError(
                f"{place_of(link.row)}, column parents: session {quoted(link.session)} has no call {quoted(name)}. "
                "List calls of the same session, separated by spaces."
            )
        yield named[_name(name)]


def _name(call: str) -> str:
    """A data frame writes 3.0 in a column that has blanks."""
    return call.removesuffix(".0")


def _parents_first(links: list[Link], waits: list[list[int]], place_of: Callable[[int], str]) -> list[int]:
    if all(parent < at for at, parents in enumerate(waits) for parent in parents):
        return list(range(len(links)))
    try:
        return list(TopologicalSorter(dict(enumerate(waits))).static_order())
    except CycleError as error:
        cycle = [links[at] for at in error.args[1]]
        names = quoted(" ".join(link.call for link in cycle[1:]))
        raise InputError(
            f"{place_of(cycle[0].row)}, column parents: the calls {names} of "
            f"session {quoted(cycle[0].session)} wait for each other in a cycle. Remove one of those parents."
        ) from None


def _numbers(links: list[Link], waits: list[list[int]], order: list[int]) -> list[int]:
    """The file's own, if they are distinct and rise from parent to child."""
    if all(_NUMBER.fullmatch(link.call) for link in links):
        own = [int(link.call) for link in links]
        if len(set(own)) == len(own) and all(own[p] < own[at] for at, parents in enumerate(waits) for p in parents):
            return own
    ranks: list[int] = np.argsort(order).tolist()
    return ranks
