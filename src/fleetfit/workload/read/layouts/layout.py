"""What a layout says about a log."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fleetfit.workload.read.names import Record

Unpack = Callable[[Record], Iterable[Record]]


class Rule(NamedTuple):
    """Leaves out the rows whose column matches the pattern, in any letter case. `reason` is a key of `LEFT_OUT`."""

    reason: str
    column: str
    pattern: str


class Layout(NamedTuple):
    """In `marks` and `fields`, `a | b` is the first that has a value, `a+b` a sum, and `a.b` a path."""

    name: str
    # The columns by which it is known.
    marks: tuple[str, ...]
    fields: Mapping[str, str]
    # Of arrivals that are numbers. With `has_whole_times`, only if they are whole.
    time_unit: str | None = None
    has_whole_times: bool = False
    # Whether dates that state no zone are in UTC.
    is_utc: bool = False
    hash_block_tokens: int | None = None
    rules: tuple[Rule, ...] = ()
    # Why a row with no token counts is left out. If None, it is a bad row.
    uncounted: str | None = None
    # Its models work together, as those of an agent do.
    is_one_workload: bool = False
    # Makes rows of a record that holds several requests, or one in an awkward form. `fields` name their columns.
    unpack: Unpack | None = None
