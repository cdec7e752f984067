"""A column of arrivals as exact nanoseconds, whatever its unit."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, mask, text_of
from fleetfit.workload.read.clocks import Clock
from fleetfit.workload.read.dates import ORDER_NAMES, Dates, Moments, digits_of_dates, looks_like_dates
from fleetfit.workload.read.iso_dates import MAX_CLOCK_S
from fleetfit.workload.read.layouts import Layout
from fleetfit.workload.read.lost_digits import check_not_all_cut, flag_lost_digits
from fleetfit.workload.read.numbers import Numbers

_DIGITS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
_SECONDS = {"m": 60, "h": 3_600, "d": 86_400}
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_NAMES |= {"m": "minutes", "h": "hours", "d": "days"}
_UNIT_WORDS = {
    word: unit
    for unit, words in {
        "s": "s sec secs seconds",
        "ms": "ms msec millis milliseconds",
        "us": "us usec micros microseconds",
        "ns": "ns nano nanos nanoseconds",
        "m": "min minutes",
    }.items()
    for word in words.split()
}
# Unix times from 2000 to 2100.
_UNIX_S = (946_684_800, 4_102_444_800)
_SAMPLE_CELLS = 101
_DATE_REMEDY = "Write it as in 2024-05-10 18:15:46.25, or with a zone as in 2024-05-10 18:15:46.25+00:00."
_TIME_OF_DAY = r"[0-9]{1,2}:[0-9:.,]+(\s*[ap]m)?"
_NO_DATE_REMEDY = (
    "If another column has it, join them: --column arrival=DATE+TIME. "
    "If a spreadsheet cut it off, use the log as it was first exported."
)


class Times:
    """Reads the arrivals of one table, in the way that its first values show."""

    def __init__(
        self, settings: TraceReading, unit: str | None, layout: Layout, numbers: Numbers, dates: Dates
    ) -> None:
        """`unit` is the one that the user stated."""
        self._zone = settings.time_zone or ("UTC" if layout.is_utc else None)
        self._unit, self._layout, self._numbers, self.dates = unit, layout, numbers, dates
        self._is_year_first = settings.date_order == "ymd"
        self._has_dates: bool | None = None
        self._reason = ""
        self.clock: Clock | None = None
        # Many traces borrow Mooncake's names, and not all its milliseconds.
        self.is_unit_assumed = False

    @property
    def description(self) -> str:
        if not self._has_dates:
            return f"{'Unix time in ' * (self.clock is Clock.UNIVERSAL)}{_NAMES[self._unit or 'ns']}, {self._reason}"
        order = f", {ORDER_NAMES[self.dates.order]}" if self.dates.order and self.dates.is_day_known else ""
        zone = (
            "no zone" if self.clock is Clock.LOCAL else f"in {self._zone} unless stated" if self._zone else "with zone"
        )
        return f"date and time{order}, {zone}"

    def read(self, column: Column) -> NDArray[np.int64]:
        cells = column.cells
        if cells.dtype == pl.Duration:
            self._unit, self._reason, self.clock = "ns", "from its type", Clock.RELATIVE
            time_ns = cells.dt.total_nanoseconds()
        elif cells.dtype in (pl.Datetime, pl.Date):
            self._has_dates = True
            is_near = cells.dt.year().is_between(1700, 2250)
            has_zone = pl.repeat(getattr(cells.dtype, "time_zone", None) is not None, len(cells), eager=True)
            time_ns = self._on_one_clock(
                column, Moments(cells.dt.epoch("ns").set(~is_near.fill_null(False), None), has_zone)
            )
        elif self._decide(column):
            time_ns = (
                self._on_one_clock(column, self.dates.read(column)) if self._has_dates else self._numeric_ns(column)
            )
            if not self._has_dates and self.clock is Clock.UNIVERSAL:
                flag_lost_digits(column, time_ns)
        else:
            time_ns = pl.repeat(None, len(cells), dtype=pl.Int64, eager=True)
        if time_ns.has_nulls():
            is_bad = mask(time_ns.is_null())
            column.flag(is_bad & column.matches(_TIME_OF_DAY), "has no date", _NO_DATE_REMEDY)
            if self._has_dates:
                column.flag(is_bad, "is not a date and time", _DATE_REMEDY)
            else:
                column.flag(is_bad, "is not a time", "Use a number such as 12.5, or an ISO date and time.")
            time_ns = time_ns.fill_null(0)
        return time_ns.to_numpy()

    def _decide(self, column: Column) -> bool:
        """False while no cell has shown what the column holds."""
        if self._has_dates is not None:
            return True
        sample = text_of(column.cells.drop_nulls().head(100 * _SAMPLE_CELLS))
        sample = sample.filter(sample.str.contains("[0-9]")).head(_SAMPLE_CELLS)
        date_digits = 0 if self._unit else digits_of_dates(sample)
        # With minutes, such a date is of no Unix time's size; only a count of micro- or nanoseconds grows as large.
        is_surely_date = date_digits >= 12 and _named_unit(column.name) not in ("us", "ns")
        if looks_like_dates(sample) or is_surely_date or (date_digits and self._is_year_first):
            self._has_dates = True
            return True
        if date_digits == 10:
            remedy = "Say which: --date-order ymd, or --time-unit s."
            raise column.error(int(np.argmin(column.blank)), "may be a date and an hour, or a Unix time", remedy)
        numbers = sample.cast(pl.Float64, strict=False)
        if numbers.has_nulls():
            numbers = self._numbers.plain(column, is_whole=False).cast(pl.Float64, strict=False).drop_nulls()
        if len(numbers) == 0:
            return False
        self._has_dates = False
        typical = sorted(head := numbers.head(_SAMPLE_CELLS).to_list())[len(head) // 2]
        unix_unit = next(
            (unit for unit in _DIGITS if _UNIX_S[0] <= typical * 10 ** (_DIGITS[unit] - 9) <= _UNIX_S[1]), None
        )
        self._unit, self._reason = self._unit_of(column, unix_unit, is_whole=bool((numbers % 1 == 0).all()))
        self.clock = Clock.UNIVERSAL if unix_unit == self._unit else Clock.RELATIVE
        return True

    def _unit_of(self, column: Column, unix_unit: str | None, *, is_whole: bool) -> tuple[str, str]:
        if self._unit:
            return self._unit, "as given"
        named = _named_unit(column.name)
        usual = self._layout.time_unit if is_whole or not self._layout.has_whole_times else None
        row = int(np.argmin(column.blank)) if not (named or usual) or unix_unit not in (None, named or usual) else 0
        if named:
            # Seconds since 1970 are as large as twenty days in milliseconds.
            if (named, unix_unit) != ("ms", "s"):
                return named, "from its name"
        elif usual and unix_unit in (None, usual):
            self.is_unit_assumed = usual == "ms" and unix_unit is None
            return usual, f"as {self._layout.name} writes them"
        elif unix_unit and _DIGITS[unix_unit] < _DIGITS.get(usual or "", 10):
            return unix_unit, "from its size"
        if unix_unit:
            fault = f"looks like a Unix time in {_NAMES[unix_unit]}, in a column of {_NAMES[named or usual or 's']}"
            raise column.error(row, fault, f"Say which: --time-unit {unix_unit}, or --time-unit {named or usual}.")
        check_not_all_cut(column, row)
        if digits_of_dates(column.text):
            raise column.error(row, "may be a date or a number", "Say which: --date-order ymd, or --time-unit UNIT.")
        remedy = (
            "Give the unit: --time-unit s, ms, us or ns; or d for the day numbers of a spreadsheet. "
            "If it is not the time of arrival, name that with --column arrival=NAME."
        )
        raise column.error(row, "may be in seconds or milliseconds", remedy)

    def _numeric_ns(self, column: Column) -> pl.Series:
        unit = self._unit or "s"
        if unit in _DIGITS:
            exact = self._numbers.scaled(column, _DIGITS[unit])
        else:
            count = pl.lit(self._numbers.scaled(column, 15).cast(pl.Int128))
            exact = pl.select(count.clip(-(10**27), 10**27) * _SECONDS[unit] // 10**6).to_series()
        if exact.dtype == pl.Int64:
            return exact
        time_ns = exact.cast(pl.Int64, strict=False)
        values, limit_ns = time_ns.fill_null(0).to_numpy(), MAX_CLOCK_S * NS_PER_S
        if time_ns.has_nulls() or values.min() < -limit_ns or values.max() > limit_ns:
            too_large = mask(exact.is_not_null() & time_ns.is_null()) | (values < -limit_ns) | (values > limit_ns)
            column.flag(
                too_large, f"is too large for a time in {_NAMES[unit]}", "If the unit is wrong, give --time-unit."
            )
        return time_ns

    def _on_one_clock(self, column: Column, moments: Moments) -> pl.Series:
        time_ns, has_zone = moments
        is_valid = time_ns.is_not_null()
        if self._zone is not None:
            self.clock = Clock.UNIVERSAL
            if self._zone == "UTC" or has_zone.all():
                return time_ns
            zoned = time_ns.cast(pl.Datetime("ns")).dt.replace_time_zone(
                self._zone, ambiguous="null", non_existent="null"
            )
            time_ns = time_ns.zip_with(has_zone, zoned.to_physical())
            fault = f"is in the hour that {self._zone} skips or repeats when its clocks change"
            column.flag(mask(is_valid & time_ns.is_null()), fault, "Export the log in UTC.")
        elif is_valid.any():
            self.clock = self.clock or (Clock.UNIVERSAL if has_zone[is_valid.arg_max() or 0] else Clock.LOCAL)
            column.flag(
                mask(is_valid & (has_zone != (self.clock is Clock.UNIVERSAL))),
                "cannot be compared with the first arrival, as only one has a time zone",
                "Give the zone of the others with --time-zone.",
            )
        return time_ns


def _named_unit(name: str) -> str | None:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("\N{MICRO SIGN}", "u"))
    return _UNIT_WORDS.get(words[-1].lower()) if words else None
