"""A column of arrivals as exact nanoseconds, whether it holds numbers in some unit, Unix times or dates.

Nothing is guessed. Where a column has two readings, the error names both and the flag that chooses.
"""

import re
from datetime import UTC, datetime, timedelta
from enum import Enum

import numpy as np
import polars as pl

from fleetfit.scenario.parsing import parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, Numbers, mask
from fleetfit.workload.read.dates import MAX_CLOCK_S, ORDER_NAMES, Dates, digits_of_dates, looks_like_dates
from fleetfit.workload.read.layouts import Layout
from fleetfit.workload.read.table import text_of
from fleetfit.workload.trace import Integers

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A number is taken for a Unix time if it lies between the years 2000 and 2100.
_UNIX_RANGE_S = (946_684_800, 4_102_444_800)
_SAMPLE_CELLS = 101

# A unit has this many digits of nanoseconds, or else this many seconds.
_NS_DIGITS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
_SECONDS = {"m": 60, "h": 3_600, "d": 86_400}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIT_NAMES |= {"m": "minutes", "h": "hours", "d": "days"}
# A column's name states its unit by ending in one of these words.
_UNIT_WORDS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "usec", "micros", "microseconds"),
    "ns": ("ns", "nano", "nanos", "nanoseconds"),
    "m": ("min", "minutes"),
}

# A Unix time such as 1.74082E+12, with up to seven digits, is rounded to `_LOST_DIGITS_STEP_NS` or worse.
_FEW_DIGITS = r"[1-9]([.,][0-9]{0,6}0*)?e\+?0*(9|1[0-9])"
_MORE_DIGITS = r"[1-9][.,][0-9]{6,}[1-9]0*e.*"
_LOST_DIGITS_STEP_NS = 1_000 * NS_PER_S
# This many times are not all that round by chance.
_MANY_ROUND_TIMES = 20
_LOST_DIGITS = "has lost its last digits, as happens when a spreadsheet saves a long number"
_LOST_DIGITS_REMEDY = "No format brings them back: use the log as it was first exported."

_TIME_OF_DAY = r"[0-9]{1,2}:[0-9:.,]+(\s*[ap]m)?"
_NO_DATE_REMEDY = (
    "If another column has it, join them: --column arrival=DATE+TIME. "
    "If a spreadsheet cut it off, use the log as it was first exported."
)
_DATE_REMEDY = "Write it as in 2024-05-10 18:15:46.25, or with a zone as in 2024-05-10 18:15:46.25+00:00."


class Clock(Enum):
    """What a log's times count from. Only logs on the same clock can be replayed together."""

    RELATIVE = "times from a start"
    LOCAL = "dates without a time zone"
    UNIVERSAL = "dates with a time zone, or Unix times"

    def format(self, time_ns: int) -> str:
        if self is Clock.RELATIVE:
            return f"{time_ns / NS_PER_S:,.3f} s"
        moment = EPOCH + timedelta(microseconds=time_ns // 1_000)
        return moment.replace(tzinfo=None).isoformat(" ") + (" UTC" if self is Clock.UNIVERSAL else "")


class Times:
    """Reads the times of one table, batch by batch, in the way that its first values show."""

    def __init__(self, settings: TraceReading, layout: Layout, numbers: Numbers, dates: Dates) -> None:
        self._layout, self._numbers, self.dates = layout, numbers, dates
        self._zone = settings.time_zone or ("UTC" if layout.is_utc else None)
        self._is_year_first = settings.date_order == "ymd"
        units = [choice.time_unit for choice in map(parse_column, settings.column) if choice.time_unit]
        self._unit: str | None = settings.time_unit or (units[-1] if units else None)
        # These stay unknown until a cell shows what the column holds.
        self._has_dates: bool | None = None
        self._why_unit = ""
        self.clock: Clock | None = None
        # Many traces borrow Mooncake's names, and not all of them its milliseconds.
        self.is_unit_assumed = False

    @property
    def description(self) -> str:
        """How the times were read, as `inspect` shows it."""
        if not self._has_dates:
            kind = "Unix time in " if self.clock is Clock.UNIVERSAL else ""
            return f"{kind}{_UNIT_NAMES[self._unit or 'ns']}, {self._why_unit}"
        order = f", {ORDER_NAMES[self.dates.order]}" if self.dates.order and self.dates.is_day_known else ""
        if self.clock is Clock.LOCAL:
            return f"date and time{order}, no zone"
        return f"date and time{order}, {f'in {self._zone} unless stated' if self._zone else 'with zone'}"

    def read_ns(self, column: Column) -> Integers:
        """Return the times, with 0 for each cell that is flagged as bad."""
        time_ns = self._nullable_ns(column)
        if time_ns.has_nulls():
            is_bad = mask(time_ns.is_null())
            column.flag(is_bad & column.matches(_TIME_OF_DAY), "has no date", _NO_DATE_REMEDY)
            if self._has_dates:
                column.flag(is_bad, "is not a date and time", _DATE_REMEDY)
            else:
                column.flag(is_bad, "is not a time", "Use a number such as 12.5, or an ISO date and time.")
            time_ns = time_ns.fill_null(0)
        return time_ns.to_numpy()

    def _nullable_ns(self, column: Column) -> pl.Series:
        cells = column.cells
        if cells.dtype == pl.Duration:
            self._unit, self._why_unit, self.clock = "ns", "from its type", Clock.RELATIVE
            return cells.dt.total_nanoseconds()
        if cells.dtype in (pl.Datetime, pl.Date):
            self._has_dates = True
            time_ns = cells.dt.epoch("ns").set(~cells.dt.year().is_between(1700, 2250).fill_null(False), None)
            has_zone = pl.repeat(getattr(cells.dtype, "time_zone", None) is not None, len(cells), eager=True)
            return self._on_one_clock(column, time_ns, has_zone)
        if self._has_dates is None:
            self._choose_reading(column)
        if self._has_dates is None:
            return pl.repeat(None, len(cells), dtype=pl.Int64, eager=True)
        if self._has_dates:
            return self._on_one_clock(column, *self.dates.read(column))
        time_ns = self._numbers_ns(column)
        if self.clock is Clock.UNIVERSAL:
            _flag_lost_digits(column, time_ns)
        return time_ns

    def _choose_reading(self, column: Column) -> None:
        """Settle whether the column holds dates or numbers, and in which unit, if any of its cells shows that."""
        sample = text_of(column.cells.drop_nulls().head(100 * _SAMPLE_CELLS))
        sample = sample.filter(sample.str.contains("[0-9]")).head(_SAMPLE_CELLS)
        date_digits = 0 if self._unit else digits_of_dates(sample)
        # A date down to its minutes has no Unix time's size. Only a count of micro- or nanoseconds grows as large.
        is_surely_date = date_digits >= 12 and _unit_in_name(column.name) not in ("us", "ns")
        if looks_like_dates(sample) or is_surely_date or (date_digits and self._is_year_first):
            self._has_dates = True
            return
        if date_digits == 10:
            remedy = "Say which: --date-order ymd, or --time-unit s."
            raise column.error(_first_filled(column), "may be a date and an hour, or a Unix time", remedy)
        numbers = sample.cast(pl.Float64, strict=False)
        if numbers.has_nulls():
            numbers = self._numbers.plain(column, is_whole=False).cast(pl.Float64, strict=False).drop_nulls()
        if len(numbers) == 0:
            return
        typical = sorted(head := numbers.head(_SAMPLE_CELLS).to_list())[len(head) // 2]
        low_s, high_s = _UNIX_RANGE_S
        unix_unit = next((unit for unit, n in _NS_DIGITS.items() if low_s <= typical * 10 ** (n - 9) <= high_s), None)
        self._has_dates = False
        self._unit, self._why_unit = self._choose_unit(column, unix_unit, is_whole=bool((numbers % 1 == 0).all()))
        self.clock = Clock.UNIVERSAL if unix_unit == self._unit else Clock.RELATIVE

    def _choose_unit(self, column: Column, unix_unit: str | None, *, is_whole: bool) -> tuple[str, str]:
        """Return the unit and how it is known. In `unix_unit`, if any, the numbers have the size of a Unix time."""
        if self._unit:
            return self._unit, "as given"
        named = _unit_in_name(column.name)
        usual = self._layout.time_unit if is_whole or not self._layout.has_whole_times else None
        if named:
            # Seconds since 1970 are as large as twenty days in milliseconds.
            if (named, unix_unit) != ("ms", "s"):
                return named, "from its name"
        elif usual and unix_unit in (None, usual):
            self.is_unit_assumed = usual == "ms" and unix_unit is None
            return usual, f"as {self._layout.name} writes them"
        elif unix_unit and (not usual or _NS_DIGITS[unix_unit] < _NS_DIGITS[usual]):
            return unix_unit, "from its size"

        row = _first_filled(column)
        if unix_unit:
            other = named or usual or "s"
            fault = f"looks like a Unix time in {_UNIT_NAMES[unix_unit]}, in a column of {_UNIT_NAMES[other]}"
            raise column.error(row, fault, f"Say which: --time-unit {unix_unit}, or --time-unit {other}.")
        if column.matches(_FEW_DIGITS).all():
            raise column.error(row, _LOST_DIGITS, _LOST_DIGITS_REMEDY)
        if digits_of_dates(column.text):
            raise column.error(row, "may be a date or a number", "Say which: --date-order ymd, or --time-unit UNIT.")
        remedy = (
            "Give the unit: --time-unit s, ms, us or ns; or d for the day numbers of a spreadsheet. "
            "If it is not the time of arrival, name that with --column arrival=NAME."
        )
        raise column.error(row, "may be in seconds or milliseconds", remedy)

    def _numbers_ns(self, column: Column) -> pl.Series:
        unit = self._unit or "s"
        if unit in _NS_DIGITS:
            exact = self._numbers.scaled(column, _NS_DIGITS[unit])
        else:
            count = pl.lit(self._numbers.scaled(column, 15).cast(pl.Int128))
            exact = pl.select(count.clip(-(10**27), 10**27) * _SECONDS[unit] // 10**6).to_series()
        if exact.dtype == pl.Int64:
            return exact
        too_large = mask(~exact.is_between(-MAX_CLOCK_S * NS_PER_S, MAX_CLOCK_S * NS_PER_S))
        fault = f"is too large for a time in {_UNIT_NAMES[unit]}"
        column.flag(too_large, fault, "If the unit is wrong, give --time-unit.")
        return exact.cast(pl.Int64, strict=False)

    def _on_one_clock(self, column: Column, time_ns: pl.Series, has_zone: pl.Series) -> pl.Series:
        """Move the dates that state no zone into the log's zone. If it has none, all must state one or none may."""
        is_valid = time_ns.is_not_null()
        if self._zone is not None:
            self.clock = Clock.UNIVERSAL
            if self._zone == "UTC" or has_zone.all():
                return time_ns
            local = time_ns.cast(pl.Datetime("ns"))
            zoned = local.dt.replace_time_zone(self._zone, ambiguous="null", non_existent="null")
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


def _first_filled(column: Column) -> int:
    return int(np.argmin(column.blank))


def _unit_in_name(name: str) -> str | None:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("\N{MICRO SIGN}", "u"))
    return next((unit for unit, endings in _UNIT_WORDS.items() if words and words[-1].lower() in endings), None)


def _flag_lost_digits(column: Column, unix_ns: pl.Series) -> None:
    """Flag Unix times that a program saved with only their first digits."""
    if column.cells.dtype == pl.Float32:
        column.flag(~column.blank, "has lost its last digits in a 32-bit float", _LOST_DIGITS_REMEDY)
    elif (is_round := mask(unix_ns % _LOST_DIGITS_STEP_NS == 0)).any():
        if is_round.sum() == unix_ns.count() >= _MANY_ROUND_TIMES:
            column.flag(is_round, _LOST_DIGITS, _LOST_DIGITS_REMEDY)
        elif column.cells.dtype == pl.String and not column.matches(_MORE_DIGITS).any():
            is_short = column.matches(_FEW_DIGITS)
            short_ns, others_ns = (unix_ns.filter(rows).drop_nulls().to_numpy() for rows in (is_short, ~is_short))
            # A program that keeps every digit also writes few for one time that happens to be round.
            if not (len(short_ns) == 1 and len(others_ns) and others_ns.min() <= short_ns[0] <= others_ns.max()):
                column.flag(is_short, _LOST_DIGITS, _LOST_DIGITS_REMEDY)
