"""Which rows of a batch become requests, and the count of those that do not."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.units import format_count
from fleetfit.workload.read.names import may_show
from fleetfit.workload.read.table import Batch

Mask = NDArray[np.bool_]

# What databases, data frames and web servers write for no value.
NO_VALUE = ["", "-", "\\N", "NULL", "null", "None", "NaN", "nan", "NA", "N/A", "n/a", "<NA>", "NaT"]
SKIPPING_HINT = " To go on without such rows, add --skip-bad-rows."


class Tally:
    def __init__(self, *, skips_bad_rows: bool) -> None:
        self._skips_bad_rows = skips_bad_rows
        self.left_out: Counter[str] = Counter()
        self.bad_rows = 0
        self.first_fault = ""

    def bad(self, describe: Callable[[], InputError], rows: int = 1) -> None:
        if not self._skips_bad_rows:
            raise InputError(f"{describe()}{SKIPPING_HINT}")
        self.first_fault = self.first_fault or str(describe())
        self.bad_rows += rows

    def bad_row(self, error: InputError) -> None:
        self.bad(lambda: error)


class Sieve:
    """A fault counts only in a row that no rule leaves out."""

    def __init__(self, batch: Batch, tally: Tally, *, may_hold_prompts: bool) -> None:
        self.batch, self._tally, self.may_hold_prompts = batch, tally, may_hold_prompts
        self.kept: Mask = np.ones(batch.size, dtype=bool)
        self._faults: list[tuple[Mask, Callable[[int], InputError]]] = []

    def leave_out(self, reason: str, rows: Mask) -> None:
        if count := int(np.count_nonzero(rows & self.kept)):
            self._tally.left_out[reason] += count
            self.kept &= ~rows

    def flag(self, rows: Mask, describe: Callable[[int], InputError]) -> None:
        if rows.any():
            self._faults.append((rows, describe))

    def settle(self) -> Mask:
        """The rows that are kept."""
        faults = [(bad, describe) for rows, describe in self._faults if (bad := rows & self.kept).any()]
        if faults:
            rows, describe = min(faults, key=lambda fault: fault[0].argmax())
            bad = np.logical_or.reduce([rows for rows, _ in faults])
            self._tally.bad(lambda: describe(int(rows.argmax())), int(np.count_nonzero(bad)))
            self.kept &= ~bad
        return self.kept


class Column:
    """The cells of one column in one batch."""

    def __init__(self, name: str, cells: pl.Series, sieve: Sieve) -> None:
        self.name, self.cells, self.sieve = name, cells, sieve

    @cached_property
    def text(self) -> pl.Series:
        """Without padding, and never null. A column of clean numbers does not need it."""
        return text_of(self.cells)

    @cached_property
    def blank(self) -> Mask:
        return mask(self.text.is_in(NO_VALUE))

    def matches(self, pattern: str) -> Mask:
        return mask(self.text.str.contains(f"(?is)^(?:{pattern})$"))

    def flag(self, rows: Mask, fault: str, remedy: str) -> None:
        self.sieve.flag(rows, lambda row: self.error(row, fault, remedy))

    def error(self, row: int, fault: str, remedy: str) -> InputError:
        cell = self.text[row]
        is_shown = may_show(cell, beside_prompts=self.sieve.may_hold_prompts)
        shown = quoted(cell) if is_shown else f"a text of {format_count(len(cell), 'character')}"
        problem = f"{shown} {fault}" if cell else "the value is blank"
        return InputError(f"{self.sieve.batch.place(row)}, column {self.name}: {problem}. {remedy}")


def text_of(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String, strict=False).fill_null("").str.strip_chars()


def mask(flags: pl.Series) -> Mask:
    return flags.fill_null(False).to_numpy()
