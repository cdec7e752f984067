"""Dates and times as text, in ISO 8601 or as spreadsheets and servers write them.

Polars parses them, always with an explicit format. Left to itself, it would take 01/02/2024 for 1 February.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

import polars as pl

from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column

# This is in the year 2255. Nanoseconds in 64 bits end soon after.
MAX_CLOCK_S = 9 * 10**9
ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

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


class Dates:
    """Reads the dates of one table.

    Whether the day or the month comes first is decided from all of them, which `scan` gives batch by batch. Unless
    `day_matters`, a table that stays within one day may be read either way.
    """

    def __init__(self, stated_order: str | None, scan: Callable[[], Iterable[pl.Series]], *, day_matters: bool) -> None:
        self._stated_order, self._scan, self._day_matters = stated_order, scan, day_matters
        # These two are settled at the first date whose day and month could change places.
        self.order: str | None = None
        self.is_day_known = True

    def read(self, column: Column) -> tuple[pl.Series, pl.Series]:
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
                readings = " or ".join(ORDER_NAMES[order] for order in orders)
                raise column.error(could_swap.arg_true()[0], f"may be {readings}", f"Say which: {flags}.")
            self.order = orders[0]
        return _read_parts(parts, self.order or "ymd")

    @cached_property
    def _possible_orders(self) -> list[str]:
        if self._stated_order:
            return [self._stated_order]
        batches = (_parts(text).filter(_day_and_month_could_swap()) for text in self._scan())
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


def looks_like_dates(text: pl.Series) -> bool:
    return 2 * text.str.contains(_LOOKS_LIKE_DATE).sum() > len(text)


def digits_of_dates(text: pl.Series) -> int:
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
    whole_s = whole_s.set((whole_s.abs() > MAX_CLOCK_S).fill_null(False), None)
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
