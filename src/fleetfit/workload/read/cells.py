"""The cells of a batch as text, numbers and labels, and the count of the rows that are bad or left out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.scenario.parsing import (
    AMBIGUOUS,
    GROUPED_BY_SPACES,
    MARK_FAULT,
    MARK_REMEDY,
    MARKS,
    SPACES,
    WITH_COMMA,
    WITH_POINT,
    decimal_mark_of,
)
from fleetfit.text import may_show, quoted
from fleetfit.units import format_count
from fleetfit.workload.read.table import MAX_EXACT_FLOAT_S, Batch, text_of
from fleetfit.workload.trace import LEFT_OUT, Mask
from fleetfit.workload.write import unescape_formulas

SKIPPING_HINT = " To go on without such rows, add --skip-bad-rows."
# This is what databases, data frames and web servers write for no value.
_NO_VALUE = ["", "-", "\\N", "NULL", "null", "None", "NaN", "nan", "NA", "N/A", "n/a", "<NA>", "NaT"]
_NO_LABEL = [text for text in _NO_VALUE if text != "NA"]  # That may be a region.
_MARK_SAMPLE_CELLS = 10_000


@dataclass
class Tally:
    """What became of the rows of all files, for the account that the user is given."""

    skips_bad_rows: bool = False
    # This follows the error of a bad row.
    hint: str = SKIPPING_HINT
    bad_rows: int = 0
    first_fault: str = ""
    # The keys are those of `LEFT_OUT`.
    left_out: Counter[str] = field(default_factory=Counter)
    # What is remarkable about the requests that were kept, as counts of rows or of tokens.
    remarks: Counter[str] = field(default_factory=Counter)
    # For each field that was read: the columns that gave it a value, in order.
    used: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def add_bad_rows(self, rows: int, first_error: Callable[[], InputError]) -> None:
        """Count bad rows if they are skipped, and else raise. The error is made late, as finding a line is slow."""
        if not self.skips_bad_rows:
            raise InputError(f"{first_error()}{self.hint}")
        self.first_fault = self.first_fault or str(first_error())
        self.bad_rows += rows

    def add_bad_row(self, error: InputError) -> None:
        self.add_bad_rows(1, lambda: error)

    def notes(self) -> list[str]:
        notes = []
        if self.bad_rows:
            notes.append(f"Skipped {format_count(self.bad_rows, 'bad row')}, such as {self.first_fault}")
        if total := self.left_out.total():
            reasons = [f"{self.left_out[key]:,} {words}" for key, words in LEFT_OUT.items() if self.left_out[key]]
            notes.append(f"Left out {format_count(total, 'row')}: {'; '.join(reasons)}.")
        return notes


class RowChecks:
    """Decides which rows of one batch are kept. A fault counts only in a row that no rule leaves out."""

    def __init__(self, batch: Batch, tally: Tally, *, may_hold_prompts: bool) -> None:
        self.batch, self.tally, self.may_hold_prompts = batch, tally, may_hold_prompts
        self.kept: Mask = np.ones(batch.size, dtype=bool)
        self._faults: list[tuple[Mask, Callable[[int], InputError]]] = []

    def leave_out(self, reason: str, rows: Mask) -> None:
        if count := int(np.count_nonzero(rows & self.kept)):
            self.tally.left_out[reason] += count
            self.kept &= ~rows

    def flag(self, rows: Mask, error_of_row: Callable[[int], InputError]) -> None:
        if rows.any():
            self._faults.append((rows, error_of_row))

    def finish(self) -> Mask:
        """Report the bad rows by the earliest of them, and return the rows that are kept."""
        faults = [(bad, error_of_row) for rows, error_of_row in self._faults if (bad := rows & self.kept).any()]
        if faults:
            earliest, error_of_row = min(faults, key=lambda fault: fault[0].argmax())
            bad = np.logical_or.reduce([rows for rows, _ in faults])
            self.tally.add_bad_rows(int(np.count_nonzero(bad)), lambda: error_of_row(int(earliest.argmax())))
            self.kept &= ~bad
        return self.kept


@dataclass
class Column:
    """The cells of one column in one batch."""

    name: str
    cells: pl.Series
    checks: RowChecks

    @cached_property
    def text(self) -> pl.Series:
        """The cells without padding, and never null. A column of clean numbers is read without it."""
        return text_of(self.cells)

    @cached_property
    def blank(self) -> Mask:
        return mask(self.text.is_in(_NO_VALUE))

    def matches(self, pattern: str) -> Mask:
        """Return the rows whose whole cell matches, in any letter case."""
        return mask(self.text.str.contains(f"(?is)^(?:{pattern})$"))

    def other_than(self, pattern: str) -> Mask:
        return ~self.blank & ~self.matches(pattern)

    def flag(self, rows: Mask, fault: str, remedy: str) -> None:
        """Mark rows as bad. `fault` goes on from the cell's value, as "is not a time" does."""
        self.checks.flag(rows, lambda row: self.error(row, fault, remedy))

    def error(self, row: int, fault: str, remedy: str) -> InputError:
        cell = self.text[row]
        is_shown = may_show(cell, beside_prompts=self.checks.may_hold_prompts)
        shown = quoted(cell) if is_shown else f"a text of {format_count(len(cell), 'character')}"
        problem = f"{shown} {fault}" if cell else "the value is blank"
        return InputError(f"{self.checks.batch.place(row)}, column {self.name}: {problem}. {remedy}")


def mask(flags: pl.Series) -> Mask:
    return flags.fill_null(False).to_numpy()


def normalized(text: pl.Series) -> pl.Series:
    """Make texts that look the same equal: accents are composed, spaces are plain and invisible marks are gone."""
    visible = text.str.replace_all(r"\p{Cf}", "").str.replace_all(r"\p{Zs}+", " ")
    return visible.str.strip_chars(" ").str.normalize("NFC")


def label_text(text: pl.Series) -> pl.Series:
    """Return cells as the names of models, classes, tenants or sessions, with empty text for none."""
    return unescape_formulas(normalized(text).replace(_NO_LABEL, ""))


class Counts(NamedTuple):
    """Whole numbers. A blank cell has the value 0, and a bad cell one less than its range allows."""

    values: NDArray[np.int32]
    blank: Mask


class Numbers:
    """Reads the numbers of one table, which may have decimal commas and thousands separators.

    Where a cell such as 1,250 has two readings, the rest of the table decides. Only then is `scan` called, which gives
    each numeric column batch by batch, and whether it holds whole numbers.
    """

    def __init__(
        self, stated_mark: str | None, separator: str | None, scan: Callable[[], Iterable[tuple[pl.Series, bool]]]
    ) -> None:
        self._stated_mark, self._separator, self._scan = MARKS.get(stated_mark or ""), separator, scan

    def counts(self, column: Column, low: int, high: int) -> Counts:
        """Read whole numbers from `low` to `high`, and flag any other cell that is not blank."""
        remedy = f"Use digits, from {low:,} to {high:,}." if low else f"Use digits, for a count of up to {high:,}."
        cells, blank = column.cells, np.zeros(len(column.cells), dtype=bool)
        numbers = cells.cast(pl.Int32, strict=False) if cells.dtype.is_integer() or cells.dtype == pl.String else None
        if numbers is None or numbers.null_count() > cells.null_count():
            blank, floats = column.blank, self.plain(column, is_whole=True).cast(pl.Float64, strict=False)
            is_whole = mask(floats.is_finite() & (floats.round() == floats))
            column.flag(~is_whole & ~blank, "is not a whole number", remedy)
            numbers = floats.cast(pl.Int32, strict=False).fill_null(low - 1)
            values = np.where(blank, 0, np.where(is_whole, numbers.to_numpy(), low - 1)).astype(np.int32)
        elif numbers.has_nulls():
            blank, values = mask(numbers.is_null()), numbers.fill_null(0).to_numpy()
        else:
            values = numbers.to_numpy()
        if values.min() < low or values.max() > high:
            outside = (values < low) | (values > high)
            column.flag(outside, "is out of range", remedy)
            values = np.where(outside, np.int32(low - 1), values)
        return Counts(values, blank)

    def scaled(self, column: Column, digits: int) -> pl.Series:
        """Return each number times 10 ** digits, rounded, or null. The type is Int128 if any number is large."""
        cells = column.cells if column.cells.dtype in (pl.String, pl.Float64, pl.Int64) else column.text
        floats = cells.cast(pl.Float64, strict=False)
        if cells.dtype == pl.String:
            is_sure = column.cells.dtype != pl.String or self.points_are_decimal(is_whole=False)
            if floats.has_nulls() or (not is_sure and cells.str.contains(AMBIGUOUS).any()):
                cells = self.plain(column, is_whole=False)
                floats = cells.cast(pl.Float64, strict=False)
        with np.errstate(over="ignore"):
            scaled = floats.to_numpy() * float(10**digits)
        np.rint(scaled, out=scaled)
        limit = MAX_EXACT_FLOAT_S * 1e9
        if -limit < scaled.min() and scaled.max() < limit:
            return pl.Series(scaled.astype(np.int64))
        exact = cells.cast(pl.String).cast(pl.Decimal(38, digits), strict=False).to_physical()
        return pl.Series(scaled).cast(pl.Int128, strict=False).zip_with(pl.Series(np.abs(scaled) < limit), exact)

    def plain(self, column: Column, *, is_whole: bool) -> pl.Series:
        """Return the numbers as text with a decimal point and no separators. Other cells stay as they are."""
        text = _without_spaces(column.text)
        if column.cells.dtype != pl.String:
            return text
        fits_point, has_comma = text.str.contains(WITH_POINT), text.str.contains(",", literal=True)
        comma_is_decimal = text.str.contains(WITH_COMMA) & ~fits_point
        ambiguous = text.str.contains(AMBIGUOUS)
        if self.points_are_decimal(is_whole=is_whole) and not comma_is_decimal.any():
            ambiguous &= has_comma
        if ambiguous.any() and self._mark == ",":
            comma_is_decimal |= ambiguous
        elif ambiguous.any() and self._mark is None:
            unsettled = ambiguous if is_whole or self._separator == ";" else ambiguous & has_comma
            if (rows := mask(unsettled) & column.checks.kept).any():
                raise column.error(int(rows.argmax()), MARK_FAULT, MARK_REMEDY)
        by_point = text.str.replace_all(",", "", literal=True).zip_with(fits_point, text)
        by_comma = text.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
        return by_comma.zip_with(comma_is_decimal, by_point)

    def points_are_decimal(self, *, is_whole: bool) -> bool:
        """Return whether 1.250 can be taken as it stands. It is suspect in a count, and beside semicolons."""
        if self._stated_mark or self._separator is None:
            return self._stated_mark != ","
        return not is_whole and self._separator == ","

    @cached_property
    def _mark(self) -> str | None:
        if self._stated_mark:
            return self._stated_mark
        hints: set[str] = set()
        for cells, is_whole in self._scan():
            text = text_of(cells)
            telling = text.filter(text.str.contains("[.,]") & ~text.str.contains(AMBIGUOUS))
            if mark := decimal_mark_of(telling.head(_MARK_SAMPLE_CELLS)):
                return mark
            if is_whole:
                hints |= _marks_hinted_by_counts(_without_spaces(text))
        return hints.pop() if len(hints) == 1 else None


def _marks_hinted_by_counts(counts: pl.Series) -> set[str]:
    """A count has no fraction, so its mark sets off thousands, unless every cell has one, as means like 512.250 do."""
    marked = counts.filter(counts.str.contains(AMBIGUOUS))
    has_plain = counts.str.contains("^[0-9]+$").any()
    if not (has_plain and marked.str.contains(",").any()):
        marked = marked.filter(~marked.str.ends_with("000"))
    hints = {"."} if marked.str.contains(",").any() else set()
    return hints | {","} if has_plain and marked.str.contains(r"\.").any() else hints


def _without_spaces(text: pl.Series) -> pl.Series:
    """Join the digits of numbers that are grouped as in 1 250 or 1'250."""
    grouped = text.str.contains(GROUPED_BY_SPACES)
    return text.str.replace_all(SPACES, "").zip_with(grouped, text) if grouped.any() else text
