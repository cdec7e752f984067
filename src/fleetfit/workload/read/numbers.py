"""Numbers as people write them: with decimal commas and thousands separators."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.scenario.parsing import (
    AMBIGUOUS,
    GROUPED_BY_SPACES,
    MARK_FAULT,
    MARK_REMEDY,
    MARKS,
    SPACES,
    WITH_COMMA,
    WITH_POINT,
)
from fleetfit.workload.read.cells import Column, Mask, mask, text_of
from fleetfit.workload.read.clocks import MAX_EXACT_FLOAT_S


class Counts(NamedTuple):
    """A blank cell has the value 0, and a bad one less than its range allows."""

    values: NDArray[np.int32]
    blank: Mask


class Numbers:
    """Reads the numbers of one table. Where a cell has two readings, the rest of the table decides."""

    def __init__(
        self, stated_mark: str | None, separator: str | None, scan: Callable[[], Iterable[tuple[pl.Series, bool]]]
    ) -> None:
        """`scan` gives every numeric column piece by piece, and whether it holds whole numbers."""
        self._stated, self._separator, self._scan = MARKS.get(stated_mark or ""), separator, scan

    @cached_property
    def _mark(self) -> str | None:
        if self._stated:
            return self._stated
        hints: set[str] = set()
        for cells, is_whole in self._scan():
            text = _ungrouped(text_of(cells))
            point, comma = text.str.contains(WITH_POINT), text.str.contains(WITH_COMMA)
            if (point != comma).any():
                return "." if (point & ~comma).sum() >= (comma & ~point).sum() else ","
            if is_whole:
                hints |= _hints(text)
        return hints.pop() if len(hints) == 1 else None

    def points_are_decimal(self, *, is_whole: bool) -> bool:
        """Whether 1.250 can be taken as it stands. In a count it is suspect, and so it is beside semicolons."""
        if self._stated or self._separator is None:
            return self._stated != ","
        return not is_whole and self._separator == ","

    def plain(self, column: Column, *, is_whole: bool) -> pl.Series:
        """With a decimal point and no separators. What is no number stays as it is."""
        text = _ungrouped(column.text)
        if column.cells.dtype != pl.String:
            return text
        is_comma = text.str.contains(WITH_COMMA) & ~text.str.contains(WITH_POINT)
        ambiguous = text.str.contains(AMBIGUOUS)
        has_comma = text.str.contains(",", literal=True)
        if self.points_are_decimal(is_whole=is_whole) and not is_comma.any():
            ambiguous &= has_comma
        if ambiguous.any():
            if self._mark == ",":
                is_comma |= ambiguous
            elif self._mark is None:
                unsettled = ambiguous if is_whole or self._separator == ";" else ambiguous & has_comma
                if (rows := mask(unsettled) & column.sieve.kept).any():
                    raise column.error(int(rows.argmax()), MARK_FAULT, MARK_REMEDY)
        with_point = text.str.replace_all(",", "", literal=True).zip_with(text.str.contains(WITH_POINT), text)
        return (
            text.str.replace_all(".", "", literal=True)
            .str.replace(",", ".", literal=True)
            .zip_with(is_comma, with_point)
        )

    def scaled(self, column: Column, digits: int) -> pl.Series:
        """Each number times 10 ** digits, to the nearest whole one; null for what is none. Int128 if any is large."""
        cells = column.cells if column.cells.dtype in (pl.String, pl.Float64, pl.Int64) else column.text
        if cells.dtype == pl.String:
            is_sure = column.cells.dtype != pl.String or self.points_are_decimal(is_whole=False)
            floats = cells.cast(pl.Float64, strict=False)
            if floats.has_nulls() or not (is_sure or not cells.str.contains(AMBIGUOUS).any()):
                cells = self.plain(column, is_whole=False)
                floats = cells.cast(pl.Float64, strict=False)
        else:
            floats = cells.cast(pl.Float64)
        with np.errstate(over="ignore"):
            scaled = floats.to_numpy() * float(10**digits)
        np.rint(scaled, out=scaled)
        limit = MAX_EXACT_FLOAT_S * 1e9
        if -limit < scaled.min() and scaled.max() < limit:
            return pl.Series(scaled.astype(np.int64))
        exact = cells.cast(pl.String).cast(pl.Decimal(38, digits), strict=False).to_physical()
        return pl.Series(scaled).cast(pl.Int128, strict=False).zip_with(pl.Series(np.abs(scaled) < limit), exact)

    def counts(self, column: Column, low: int, high: int) -> Counts:
        cells, blank = column.cells, np.zeros(len(column.cells), dtype=bool)
        numbers = cells.cast(pl.Int32, strict=False) if cells.dtype.is_integer() or cells.dtype == pl.String else None
        if numbers is None or numbers.null_count() > cells.null_count():
            blank, plain = column.blank, self.plain(column, is_whole=True)
            exact = plain.cast(pl.Float64, strict=False)
            is_whole = mask(exact.is_finite() & (exact.round() == exact))
            column.flag(~is_whole & ~blank, "is not a whole number", _remedy(low, high))
            numbers = exact.cast(pl.Int32, strict=False).fill_null(low - 1)
            values = np.where(blank, 0, np.where(is_whole, numbers.to_numpy(), low - 1)).astype(np.int32)
        elif numbers.has_nulls():
            blank, values = mask(numbers.is_null()), numbers.fill_null(0).to_numpy()
        else:
            values = numbers.to_numpy()
        if values.min() < low or values.max() > high:
            outside = (values < low) | (values > high)
            column.flag(outside, "is out of range", _remedy(low, high))
            values = np.where(outside, np.int32(low - 1), values)
        return Counts(values, blank)


def _remedy(low: int, high: int) -> str:
    return f"Use digits, from {low:,} to {high:,}." if low else f"Use digits, for a count of up to {high:,}."


def _ungrouped(text: pl.Series) -> pl.Series:
    grouped = text.str.contains(GROUPED_BY_SPACES)
    if not grouped.any():
        return text
    return text.str.replace_all(SPACES, "").zip_with(grouped, text)


def _hints(counts: pl.Series) -> set[str]:
    """A count has no fraction, so its mark sets off thousands; unless all have one, as means written 512.250 would."""
    marked = counts.filter(counts.str.contains(AMBIGUOUS))
    has_plain = counts.str.contains("^[0-9]+$").any()
    marked = marked if has_plain and marked.str.contains(",").any() else marked.filter(~marked.str.ends_with("000"))
    hints = {"."} if marked.str.contains(",").any() else set()
    return hints | {","} if has_plain and marked.str.contains(r"\.").any() else hints
