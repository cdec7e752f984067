"""A column of arrivals as exact nanoseconds, whether it holds numbers in some unit, Unix times or dates.

Nothing is guessed. Where a column has two readings, the error names both and the flag that chooses. Polars parses dates
only with an explicit format: left to itself, it would take 01/02/2024 for 1 February.
"""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import cached_property

import numpy as np
import polars as pl

from fleetfit.errors import InputError
from fleetfit.scenario.parsing import parse_column, parse_moment
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, Numbers, mask
from fleetfit.workload.read.layouts import Layout
from fleetfit.workload.read.table import text_of
from fleetfit.workload.trace import Integers

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A number is taken for a Unix time if it lies between the years 2000 and 2100.
EARLIEST_UNIX_S, LATEST_UNIX_S = 946_684_800, 4_102_444_800
_SAMPLE_CELLS = 101

# A unit has this many digits of nanoseconds, or else this many seconds.
_NS_DIGITS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
UNITS_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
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

# This is in the year 2255. Nanoseconds in 64 bits end soon after.
_MAX_CLOCK_S = 9 * 10**9
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?P<separator>[T ])\d\d:\d\d:\d\d(?P<fraction>\.\d{1,9})?(?P<zone>\D.*)?", re.ASCII)
_ISO_SECONDS_LENGTH = len("2024-05-10 18:15:46")
# The parts of a date are called a, b and c, as their order is not known yet.
_ANY_SPELLING = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?<a>[0-9]{1,4}|[a-z]{3,9})(?<mark>\.? +|[-/.])(?<b>[0-9]{1,2}|[a-z]{3,9})(?:[.,]? +|[-/.])(?<c>[0-9]{1,4})\.?"
    r"(?:(?<lead>,? +(?:at +|@ +)?|[T:_])(?<hour>[0-9]{1,2})[:.](?<minute>[0-9]{2})"
    r"(?:[:.](?<second>[0-9]{2})(?:[.,:](?<fraction>[0-9]+))?)?\s*(?:(?<half>[ap])\.?m\.?)?)?"
    r"\s*(?<zone>[a-z]{1,4}|(?:utc|gmt)?[+-][0-9:]{1,5})?(?:\[[a-z_/]+\]| [a-z]{3,4}| \([\w ]+\))?$"
)
# For each order, these parts are the year, the month and the day.
_YEAR_MONTH_DAY = {"dmy": "cba", "mdy": "cab", "ymd": "abc"}
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NUMBERS = {name: str(number) for number, name in enumerate(_MONTH_NAMES, start=1)}
# `date` and ctime write the year after the time.
_YEAR_LAST = r"^([A-Za-z ]+[0-9]{1,2}) ([0-9]{2}:[0-9:.]+(?: \S+)?) ([0-9]{4})$"
# This matches 20250301, 2025030112 and so on, down to fractions of a second.
_ALL_DIGITS = r"^20[0-2][0-9](0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])(([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9.,]+)?)?)?$"
# Applied in turn, these put the marks into a date that lacks them.
_MISSING_MARKS = (
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2})([0-9]{2})[.,]?([0-9]+)", "$1-$2-$3 $4:$5:$6.$7"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2}):?([0-9]{2})", "$1-$2-$3 $4:$5:$6"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2})", "$1-$2-$3 $4:$5"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})([0-9]{2})$", "$1-$2-$3 $4:00"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})$", "$1-$2-$3"),
)
_LOOKS_LIKE_DATE = r"(?i)^[0-9]{1,4}[-/][0-9]{1,2}[-/]|^[0-9]{1,4}\.[0-9]{1,2}\.|[a-z]{3}.*[0-9]|^[0-9]{8}[T _-][0-9]"
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?", re.ASCII)
# These names have one meaning each. CST, IST and BST have several.
_ZONE_HOURS = {"": 0, "Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class Clock(Enum):
    """What a log's times count from. Only logs on the same clock can be replayed together."""

    RELATIVE = "times from a start"
    LOCAL = "dates without a time zone"
    UNIVERSAL = "dates with a time zone, or Unix times"

    def format(self, time_ns: int) -> str:
        if self is Clock.RELATIVE:
            return f"{time_ns / NS_PER_S:,.3f} s"
        moment = _EPOCH + timedelta(microseconds=time_ns // 1_000)
        return moment.replace(tzinfo=None).isoformat(" ") + (" UTC" if self is Clock.UNIVERSAL else "")

    def moment_ns(self, text: str, zone: str | None, origin_ns: int, direction: int = 1) -> int:
        """Return the time that --since or --until names. A length of time counts from `origin_ns`."""
        moment = parse_moment(text)
        if isinstance(moment, int):
            return origin_ns + direction * moment
        if self is Clock.RELATIVE:
            raise InputError(
                f"the log has no dates, so {text!r} is not in it. Give a time after its first arrival, as in 90m."
            )
        if self is Clock.LOCAL and moment.tzinfo:
            raise InputError(
                f"{text!r} has a time zone, and the log has none. Leave it out, or give the log's --time-zone."
            )
        if moment.tzinfo or zone is None:
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1_000
        zoned = pl.Series([moment]).dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        if zoned.has_nulls():
            raise InputError(f"{moment} does not exist in {zone}, as the clocks changed. Give another time.")
        return int(zoned.dt.epoch("us")[0]) * 1_000


class Times:
    """Reads the times of one table, batch by batch, in the way that its first values show.

    Whether the day or the month comes first is decided from all of its dates, which `scan` gives batch by batch.
    """

    def __init__(
        self,
        settings: TraceReading,
        layout: Layout,
        numbers: Numbers,
        scan: Callable[[], Iterable[pl.Series]],
        *,
        is_alone: bool = False,
    ) -> None:
        self._layout, self._numbers, self._scan, self._stated_order = layout, numbers, scan, settings.date_order
        # Otherwise a table that stays within one day may be read either way.
        self._day_matters = not is_alone or any((settings.since, settings.until, settings.time_zone))
        self._zone = settings.time_zone or ("UTC" if layout.is_utc else None)
        units = [choice.time_unit for choice in map(parse_column, settings.column) if choice.time_unit]
        self._unit: str | None = settings.time_unit or (units[-1] if units else None)
        # These stay unknown until a cell shows what the column holds.
        self._has_dates: bool | None = None
        self._why_unit = ""
        self.clock: Clock | None = None
        # These two are settled at the first date whose day and month could change places.
        self._order: str | None = None
        self.is_day_known = True
        # Many traces borrow Mooncake's names, and not all of them its milliseconds.
        self.is_unit_assumed = False

    @property
    def description(self) -> str:
        """How the times were read, as `inspect` shows it."""
        if not self._has_dates:
            kind = "Unix time in " if self.clock is Clock.UNIVERSAL else ""
            return f"{kind}{_UNIT_NAMES[self._unit or 'ns']}, {self._why_unit}"
        order = f", {_ORDER_NAMES[self._order]}" if self._order and self.is_day_known else ""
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
            return self._on_one_clock(column, *self._dates_ns(column))
        time_ns = self._numbers_ns(column)
        if self.clock is Clock.UNIVERSAL:
            _flag_lost_digits(column, time_ns)
        return time_ns

    def _choose_reading(self, column: Column) -> None:
        """Settle whether the column holds dates or numbers, and in which unit, if any of its cells shows that."""
        sample = text_of(column.cells.drop_nulls().head(100 * _SAMPLE_CELLS))
        sample = sample.filter(sample.str.contains("[0-9]")).head(_SAMPLE_CELLS)
        date_digits = 0 if self._unit else _digits_of_dates(sample)
        # A date down to its minutes has no Unix time's size. Only a count of micro- or nanoseconds grows as large.
        is_surely_date = date_digits >= 12 and _unit_in_name(column.name) not in ("us", "ns")
        looks_like_dates = 2 * sample.str.contains(_LOOKS_LIKE_DATE).sum() > len(sample)
        if looks_like_dates or is_surely_date or (date_digits and self._stated_order == "ymd"):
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
        sizes_s = {unit: typical * 10 ** (digits - 9) for unit, digits in _NS_DIGITS.items()}
        unix_unit = next((unit for unit, size_s in sizes_s.items() if EARLIEST_UNIX_S <= size_s <= LATEST_UNIX_S), None)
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
        if _digits_of_dates(column.text):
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
            exact = pl.select(count.clip(-(10**27), 10**27) * UNITS_S[unit] // 10**6).to_series()
        if exact.dtype == pl.Int64:
            return exact
        too_large = mask(~exact.is_between(-_MAX_CLOCK_S * NS_PER_S, _MAX_CLOCK_S * NS_PER_S))
        fault = f"is too large for a time in {_UNIT_NAMES[unit]}"
        column.flag(too_large, fault, "If the unit is wrong, give --time-unit.")
        return exact.cast(pl.Int64, strict=False)

    def _dates_ns(self, column: Column) -> tuple[pl.Series, pl.Series]:
        """Return nanoseconds since 1970, or null for what is no date, and whether each cell states a zone.

        A cell that states none counts on its local clock.
        """
        if column.cells.dtype == pl.String and (iso := _read_iso(column.cells)):
            return iso
        parts = _parts(column.text)
        could_swap = parts.select(_day_and_month_could_swap()).to_series()
        if could_swap.any():
            orders = self._possible_orders
            if len(orders) > 1:
                flags = " or ".join(f"--date-order {order}" for order in orders)
                readings = " or ".join(_ORDER_NAMES[order] for order in orders)
                raise column.error(could_swap.arg_true()[0], f"may be {readings}", f"Say which: {flags}.")
            self._order = orders[0]
        return _read_parts(parts, self._order or "ymd")

    @cached_property
    def _possible_orders(self) -> list[str]:
        if self._stated_order:
            return [self._stated_order]
        batches = (_parts(text_of(cells)).filter(_day_and_month_could_swap()) for cells in self._scan())
        days = pl.concat([parts.select("a", "mark", "b", "c").unique() for parts in batches]).unique()
        dates = {order: days.select(_date(order)).to_series() for order in _YEAR_MONTH_DAY}
        if (days["mark"] == ".").all() and dates["dmy"].null_count() <= dates["mdy"].null_count():
            return ["dmy"]  # No country writes the month first between points.
        fewest_invalid = min(found.null_count() for found in dates.values())
        spans = {order: _span_days(found) for order, found in dates.items() if found.null_count() == fewest_invalid}
        # With two digits for the year, a reading that takes the days for years is no rival.
        orders = [order for order, span in spans.items() if span < 365] or list(spans)
        self.is_day_known = len(orders) == 1
        is_immaterial = (days.height == 1 and not self._day_matters) or fewest_invalid == days.height
        return orders[:1] if is_immaterial else orders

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


def _digits_of_dates(text: pl.Series) -> int:
    """Return the length of the cells if most are dates in nothing but digits, as 20250301120000 is, and else 0."""
    lengths = text.filter(text.str.contains(_ALL_DIGITS)).str.len_bytes().to_list()
    return max(lengths) if 2 * len(lengths) > len(text) else 0


def _read_iso(cells: pl.Series) -> tuple[pl.Series, pl.Series] | None:
    """Read ISO times that all have the zone of the first, or return None. This is far quicker than `_parts`."""
    first = _ISO.fullmatch(cells[0] or "")
    if first is None:
        return None
    zone, digits = first["zone"] or "", len(first["fraction"] or ".") - 1
    offset_s, has_zone = _offset_s(zone.strip()), bool(zone.strip())
    # Polars would let the nanoseconds of a far year overflow.
    if offset_s is None or not cells.str.starts_with("20").all():
        return None
    # Polars is quick only where every cell has the same 0, 3, 6 or 9 decimals, so others are padded to 9.
    lengths = cells.str.len_bytes()
    are_alike = lengths.min() == lengths.max()
    if digits % 3 or not are_alike:
        ends_at_point = lengths == _ISO_SECONDS_LENGTH + 1 + len(zone)
        if ends_at_point.any() or (zone and not cells.str.ends_with(zone).all()):
            return None
        cells = cells.str.strip_suffix(zone) if zone else cells
        if are_alike:
            cells += "0" * (9 - digits)
        else:
            cells = cells.str.pad_end(_ISO_SECONDS_LENGTH + 1, ".").str.pad_end(_ISO_SECONDS_LENGTH + 10, "0")
        zone, digits = "", 9
    pattern = f"%Y-%m-%d{first['separator']}%H:%M:%S{f'.%{digits}f' if digits else ''}{zone}"
    time_ns = cells.str.to_datetime(pattern, time_unit="ns", strict=False, cache=False).to_physical()
    if time_ns.has_nulls():
        return None
    return time_ns - offset_s * NS_PER_S, pl.repeat(has_zone, len(cells), eager=True)


def _parts(text: pl.Series) -> pl.DataFrame:
    """Return a column for each group of `_ANY_SPELLING`."""
    if text.str.contains("^[0-9]{8}").any():
        for pattern, marked in _MISSING_MARKS:
            text = text.str.replace(pattern, marked)
    return text.str.replace(_YEAR_LAST, "$1 $3 $2").str.extract_groups(_ANY_SPELLING).struct.unnest()


def _day_and_month_could_swap() -> pl.Expr:
    return (pl.col("a").str.contains("^[0-9]{1,2}$") & pl.col("b").str.contains("^[0-9]")).fill_null(False)


def _date(order: str) -> pl.Expr:
    """Return the date of the parts. `order` applies only where neither a long year nor a month's name shows it."""

    def in_order(order: str) -> pl.Expr:
        year, month, day = map(pl.col, _YEAR_MONTH_DAY[order])
        year = pl.when(year.str.len_bytes() == 2).then("20" + year).when(year.str.len_bytes() == 4).then(year)
        return pl.concat_str(year, month.str.to_lowercase().str.head(3).replace(_MONTH_NUMBERS), day, separator="-")

    return (
        pl.when(_day_and_month_could_swap())
        .then(in_order(order))
        .when(pl.col("a").str.contains("^[0-9]{4}$"))
        .then(in_order("ymd"))
        .when(pl.col("a").str.contains("^[0-9]"))
        .then(in_order("dmy"))
        .otherwise(in_order("mdy"))
        .str.to_date("%Y-%m-%d", strict=False)
    )


def _read_parts(parts: pl.DataFrame, order: str) -> tuple[pl.Series, pl.Series]:
    hour, minute, second = (pl.col(name).cast(pl.Int64).fill_null(0) for name in ("hour", "minute", "second"))
    half = pl.col("half").str.to_lowercase()
    is_valid = (hour <= pl.when(half.is_null()).then(23).otherwise(12)) & (minute < 60) & (second <= 60)
    # "Mar 1 12:00:05" has no year, so its 12 must not be taken for one.
    is_valid &= pl.col("lead").ne_missing(":") | pl.any_horizontal(pl.col("a", "c").str.contains("^[0-9]{4}$"))
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p").cast(pl.Int64))
    local_s = _date(order).to_physical().cast(pl.Int64) * 86_400 + hour * 3_600 + minute * 60 + second
    fraction_ns = pl.col("fraction").fill_null("").str.pad_end(9, "0").str.head(9).cast(pl.Int64)
    times = parts.select(local_s=pl.when(is_valid).then(local_s), fraction_ns=fraction_ns)
    zones = parts["zone"].fill_null("")
    offsets_s = zones.replace_strict({zone: _offset_s(zone) for zone in zones.unique()}, return_dtype=pl.Int64)
    whole_s = times["local_s"] - offsets_s
    whole_s = whole_s.set((whole_s.abs() > _MAX_CLOCK_S).fill_null(False), None)
    return whole_s * NS_PER_S + times["fraction_ns"], zones != ""


def _span_days(dates: pl.Series) -> int:
    days = dates.drop_nulls().to_physical().to_numpy()
    return int(days.max() - days.min()) if len(days) else 0


def _offset_s(zone: str) -> int | None:
    """Return how far a zone is ahead of UTC, which is 0 for no zone and None for one that is not known."""
    if match := _OFFSET.fullmatch(zone.upper()):
        sign, hours, minutes = match.groups("0")
        return (-60 if sign == "-" else 60) * (60 * int(hours) + int(minutes))
    named_hours = _ZONE_HOURS.get(zone.upper())
    return None if named_hours is None else named_hours * 3_600
