"""A trace: requests in order of arrival, held as columns. Everything that is simulated starts as one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Working through a long trace in pieces of this size needs no copies of its columns.
PIECE_ROWS = 1 << 16

# The reasons for which a row of a log is no request, and how a note words each.
LEFT_OUT = {
    "not_model_calls": "other than model calls",
    "not_generating": "generating nothing, such as embeddings",
    "cached_replies": "answered from a cache",
    "warm_up": "of a benchmark's warm-up",
    "failed": "failed or with no output tokens",
    "no_token_counts": "without token counts",
    "filtered": "not selected by --filter",
    "repeated": "logged twice",
    "outside_time": "outside the chosen time",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Requests in order of arrival. Those that arrive together keep their input order."""

    arrival_ns: Integers
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    priority: NDArray[np.int32] | None = None
    # The optional text columns, by their native names: class, tenant and session.
    labels: "dict[str, Labels]" = field(default_factory=dict)
    # The start of each request that others may share, as (run, end) pairs with rising ends. Its tokens, prompt and
    # then output, from the previous pair's end up to `end` belong to `run`, a number from 0. A run starts at the same
    # token, after the same tokens, in every request that has it. Tokens past the last end are the request's own.
    prefixes: "Ragged | None" = None
    # The prompt tokens that the logged server found in its cache.
    cached_tokens: NDArray[np.int32] | None = None
    calls: "Calls | None" = None
    # These requests are served to their end before the trace's clock starts, and leave only what they cached.
    warming: "Trace | None" = None
    # Each request's row in its files, if they were not sorted by arrival or rows were left out.
    input_row: Integers | None = None
    reading: "Reading | None" = None
    # What the user should know about how the trace was read or changed.
    notes: tuple[str, ...] = ()

    @property
    def tells_of_reuse(self) -> bool:
        """Whether the trace says anything about shared prefixes."""
        return self.prefixes is not None or self.cached_tokens is not None

    def __len__(self) -> int:
        return len(self.arrival_ns)

    def take(self, rows: slice | Integers) -> "Trace":
        return replace(
            self,
            arrival_ns=self.arrival_ns[rows],
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=self.output_tokens[rows],
            priority=None if self.priority is None else self.priority[rows],
            labels={name: Labels(column.codes[rows], column.names) for name, column in self.labels.items()},
            prefixes=None if self.prefixes is None else self.prefixes.take(rows),
            cached_tokens=None if self.cached_tokens is None else self.cached_tokens[rows],
            calls=None if self.calls is None else self.calls.take(rows),
            input_row=None if self.input_row is None else self.input_row[rows],
        )

    def noting(self, *notes: str) -> "Trace":
        """Return the same trace with these notes added."""
        return replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class Labels:
    """A text column, as indexes into `names`."""

    codes: NDArray[np.int32]
    names: tuple[str, ...]

    @classmethod
    def blank(cls, rows: int) -> "Labels":
        return cls(np.zeros(rows, dtype=np.int32), ("",))


@dataclass(frozen=True)
class Ragged:
    """A column with a list in each row. Row `i` is `values[offsets[i]:offsets[i + 1]]`; a value may be a pair."""

    offsets: Integers
    values: Integers

    @classmethod
    def of_lengths(cls, lengths: NDArray[np.integer], values: Integers) -> "Ragged":
        return cls(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values)

    @property
    def lengths(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def rows(self) -> Integers:
        """The row of each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def take(self, rows: slice | Integers) -> "Ragged":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self.offsets) - 1)
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        positions = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        return Ragged.of_lengths(lengths, self.values[positions])


@dataclass(frozen=True)
class Calls:
    """How the requests of each session wait for one another. The trace's `session` labels say which belong together.

    A session starts at its earliest `arrival_ns`. A call arrives `think_ns` after the last of its parents has ended,
    or after the session's start if it has none. Its own `arrival_ns` only says when it came in the recording.
    """

    # A call's number is unique within its session, and larger than those of its parents.
    number: NDArray[np.int32]
    think_ns: Integers
    # The numbers of each call's parents. One that is not in the trace is not waited for.
    parents: Ragged

    def take(self, rows: slice | Integers) -> "Calls":
        return Calls(number=self.number[rows], think_ns=self.think_ns[rows], parents=self.parents.take(rows))


class Reading(Struct, frozen=True, kw_only=True):
    """How a trace was read from its files. Later cuts and scaling do not change it."""

    files: int
    # The formats are worded as in "CSV, gzip".
    formats: tuple[str, ...]
    layouts: tuple[str, ...]
    # The columns that gave each field.
    columns: dict[str, str]
    # The unit of each field's columns, and how that was known.
    units: dict[str, str]
    # The date and time of arrival 0, if the log has dates.
    start: str | None
    # The rows are the requests, the bad rows and those that were left out.
    rows: int
    requests: int
    # The rows that were skipped under --skip-bad-rows.
    bad_rows: int
    # The keys are those of `LEFT_OUT`.
    left_out: dict[str, int]
    # The number of requests to each model.
    models: dict[str, int]
    # Each arrival was moved later by a random part of this.
    spread_s: float = 0.0
    # If the requests were drawn to match metrics, the length of their periods. `rows` then counts their samples.
    period_s: float | None = None


def concatenate(traces: Sequence[Trace]) -> Trace:
    """Join consecutive chunks of one generator, which share their columns and notes. Later ones add label names."""
    first = traces[0]
    if len(traces) == 1:
        return first

    def joined(path: str) -> NDArray[Any]:
        return np.concatenate([attrgetter(path)(trace) for trace in traces])

    def ragged(path: str) -> Ragged:
        return Ragged.of_lengths(joined(f"{path}.lengths"), joined(f"{path}.values"))

    calls = first.calls and Calls(joined("calls.number"), joined("calls.think_ns"), ragged("calls.parents"))
    return Trace(
        arrival_ns=joined("arrival_ns"),
        prompt_tokens=joined("prompt_tokens"),
        output_tokens=joined("output_tokens"),
        priority=None if first.priority is None else joined("priority"),
        labels={
            name: Labels(np.concatenate([trace.labels[name].codes for trace in traces]), column.names)
            for name, column in traces[-1].labels.items()
        },
        prefixes=ragged("prefixes") if all(trace.prefixes for trace in traces) else None,
        cached_tokens=None if first.cached_tokens is None else joined("cached_tokens"),
        calls=calls,
        notes=first.notes,
    )


def busiest_stretch(arrival_ns: Integers, length_ns: int) -> slice:
    """Return the rows of the earliest stretch of this length that has the most arrivals."""
    best = slice(0, 0)
    for first in range(0, len(arrival_ns), PIECE_ROWS):
        starts_ns = arrival_ns[first : first + PIECE_ROWS]
        counts = np.searchsorted(arrival_ns[first:], starts_ns + length_ns) - np.arange(len(starts_ns))
        if (count := int(counts.max())) > best.stop - best.start:
            start = first + int(counts.argmax())
            best = slice(start, start + count)
    return best


def arrival_order(arrival_ns: Integers) -> Integers:
    """Return the rows in order of arrival, with ties in their own order. No arrival may be negative."""
    row_bits = len(arrival_ns).bit_length()
    if int(arrival_ns.max()).bit_length() + row_bits > 63:
        return np.argsort(arrival_ns, kind="stable")
    # Sorting plain keys is vectorised, and several times faster than a stable argsort.
    keys = arrival_ns << row_bits
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << row_bits) - 1
    return keys


class Stream(IntEnum):
    """Independent random streams from one seed, so that changing one source leaves the others as they were."""

    # Renumbering these changes every seeded result.
    ARRIVALS = 0
    CLASSES = 1
    PROMPTS = 2
    OUTPUTS = 3
    THINNING = 4
    DISPLACEMENT = 5
    TURNS = 6
    THINK_TIMES = 7
    SYSTEM_PROMPTS = 8
    ROUTING = 9
    SHARED_ORDER = 10
    SHARED_LENGTHS = 11


def random_stream(seed: int, stream: Stream, copy: int = 0) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), copy)))
