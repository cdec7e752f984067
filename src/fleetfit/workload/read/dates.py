"""Dates and times, in ISO 8601 or as spreadsheets and servers write them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import polars as pl

from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column
from fleetfit.workload.read.iso_dates import MAX_CLOCK_S, iso_times_ns, zone_offset_s

_DATE_AND_TIME = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?<a>[0-9]{1,4}|[a-z]{3,9})(?<mark>\.? +|[-/.])(?<b>[0-9]{1,2}|[a-z]{3,9})(?:[.,]? +|[-/.])(?<c>[0-9]{1,4})\.?"
    r"(?:(?<lead>,? +(?:at +|@ +)?|[T:_])(?<hour>[0-9]{1,2})[:.](?<minute>[0-9]{2})"
    r"(?:[:.](?<second>[0-9]{2})(?:[.,:](?<fraction>[0-9]+))?)?\s*(?:(?<half>[ap])\.?m\.?)?)?"
    r"\s*(?<zone>[a-z]{1,4}|(?:utc|gmt)?[+-][0-9:]{1,5})?(?:\[[a-z_/]+\]| [a-z]{3,4}| \([\w ]+\))?$"
)
# 2025030112 and so on, down to fractions of a second.
_ALL_DIGITS = r"^20[0-2][0-9](0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])(([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9.,]+)?)?)?$"
# As `date` and ctime write it.
_YEAR_LAST = r"^([A-Za-z ]+[0-9]{1,2}) ([0-9]{2}:[0-9:.]+(?: \S+)?) ([0-9]{4})$"
# In turn, these put the marks into a date that lacks them.
_EXPANSIONS = (
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2})([0-9]{2})[.,]?([0-9]+)", "$1-$2-$3 $4:$5:$6.$7"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2}):?([0-9]{2})", "$1-$2-$3 $4:$5:$6"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})[T _-]?([0-9]{2}):?([0-9]{2})", "$1-$2-$3 $4:$5"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})([0-9]{2})$", "$1-$2-$3 $4:00"),
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})$", "$1-$2-$3"),
)
_LOOKS_LIKE_DATE = r"(?i)^[0-9]{1,4}[-/][0-9]{1,2}[-/]|^[0-9]{1,4}\.[0-9]{1,2}\.|[a-z]{3}.*[0-9]|^[0-9]{8}[T _-][0-9]"
_MONTHS = {
    name: str(number)
    for number, name in enumerate(
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"], 1
    )
}
_PLACES = {"dmy": "cba", "mdy": "cab", "ymd": "abc"}
ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


class Moments(NamedTuple):
    """Since 1970 in UTC, or on the local clock where a cell states no zone. Null where a cell is no date."""

    time_ns: pl.Series
    has_zone: pl.Series


def looks_like_dates(text: pl.Series) -> bool:
    return 2 * text.str.contains(_LOOKS_LIKE_DATE).sum() > len(text)


def digits_of_dates(text: pl.Series) -> int:
    """How many digits most cells have, if they are dates written in nothing else, as 20250301120000 is; else 0."""
    lengths = text.filter(text.str.contains(_ALL_DIGITS)).str.len_bytes().to_list()
    return max(lengths) if 2 * len(lengths) > len(text) else 0


class Dates:
    """Reads the dates of one table. Whether day or month comes first is decided from all of them."""

    def __init__(self, stated_order: str | None, scan: Callable[[], Iterable[pl.Series]], *, day_matters: bool) -> None:
        """Unless `day_matters`, a table that stays within one day may be read either way."""
        self._stated, self._scan, self._day_matters = stated_order, scan, day_matters
        self.order: str | None = None
        self.is_day_known = True

    def read(self, column: Column) -> Moments:
        if column.cells.dtype == pl.String and (iso := iso_times_ns(column.cells)):
            return Moments(pl.Series(iso[0]), pl.repeat(iso[1], len(iso[0]), eager=True))
        parts = _parts(column.text)
        is_local = parts.select(_is_local()).to_series()
        if is_local.any():
            orders = self._orders
            if len(orders) > 1:
                flags = " or ".join(f"--date-order {order}" for order in orders)
                readings = " or ".join(ORDER_NAMES[order] for order in orders)
                raise column.error(is_local.arg_true()[0], f"may be {readings}", f"Say which: {flags}.")
            self.order = orders[0]
        return _moments(parts, self.order or "ymd")

    @cached_property
    def _orders(self) -> list[str]:
        if self._stated:
            return [self._stated]
        days = pl.concat(
            [_parts(text).filter(_is_local()).select("a", "mark", "b", "c").unique() for text in self._scan()]
        )
        dates = {order: days.unique().select(_date(order)).to_series() for order in _PLACES}
        if (days["mark"] == ".").all() and dates["dmy"].null_count() <= dates["mdy"].null_count():
            return ["dmy"]  # No country writes the month first between points.
        fewest = min(found.null_count() for found in dates.values())
        spans = {order: _span_days(found) for order, found in dates.items() if found.null_count() == fewest}
        # With two digits for the year, a reading that takes the days for years is not a rival.
        orders = [order for order, span in spans.items() if span < 365] or list(spans)
        self.is_day_known = len(orders) == 1
        is_immaterial = days.n_unique() == 1 and not self._day_matters
        return orders[:1] if is_immaterial or fewest == days.n_unique() else orders


def _span_days(dates: pl.Series) -> int:
    days = dates.drop_nulls().to_physical().to_numpy()
    return int(days.max() - days.min()) if len(days) else 0


def _parts(text: pl.Series) -> pl.DataFrame:
    if text.str.contains("^[0-9]{8}").any():
        for pattern, marked in _EXPANSIONS:
            text = text.str.replace(pattern, marked)
    return text.str.replace(_YEAR_LAST, "$1 $3 $2").str.extract_groups(_DATE_AND_TIME).struct.unnest()


def _is_local() -> pl.Expr:
    """Whether day and month could change places."""
    return (pl.col("a").str.contains("^[0-9]{1,2}$") & pl.col("b").str.contains("^[0-9]")).fill_null(False)


def _date(order: str) -> pl.Expr:
    def ordered(places: str) -> pl.Expr:
        year, month, day = (pl.col(place) for place in places)
        year = pl.when(year.str.len_bytes() == 2).then("20" + year).when(year.str.len_bytes() == 4).then(year)
        month = month.str.to_lowercase().str.head(3).replace(_MONTHS)
        return pl.concat_str(year, month, day, separator="-")

    return (
        pl.when(_is_local())
        .then(ordered(_PLACES[order]))
        .when(pl.col("a").str.contains("^[0-9]{4}$"))
        .then(ordered("abc"))
        .when(pl.col("a").str.contains("^[0-9]"))
        .then(ordered("cba"))
        .otherwise(ordered("cab"))
        .str.to_date("%Y-%m-%d", strict=False)
    )


def _moments(parts: pl.DataFrame, order: str) -> Moments:
    hour, minute, second = (pl.col(name).cast(pl.Int64).fill_null(0) for name in ("hour", "minute", "second"))
    half = pl.col("half").str.to_lowercase()
    is_valid = (hour <= pl.when(half.is_null()).then(23).otherwise(12)) & (minute < 60) & (second <= 60)
    # In "Mar 1 12:00:05", which has no year, 12 is not one.
    is_valid &= pl.col("lead").ne_missing(":") | pl.any_horizontal(pl.col("a", "c").str.contains("^[0-9]{4}$"))
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p").cast(pl.Int64))
    whole_s = _date(order).to_physical().cast(pl.Int64) * 86_400 + hour * 3_600 + minute * 60 + second
    fraction_ns = pl.col("fraction").fill_null("").str.pad_end(9, "0").str.head(9).cast(pl.Int64)
    frame = parts.select(
        whole_s=pl.when(is_valid).then(whole_s), fraction_ns=fraction_ns, zone=pl.col("zone").fill_null("")
    )
    offsets_s = {name: zone_offset_s(name) if name else 0 for name in frame["zone"].unique().to_list()}
    whole = frame["whole_s"] - frame["zone"].replace_strict(offsets_s, return_dtype=pl.Int64)
    whole = whole.set((whole.abs() > MAX_CLOCK_S).fill_null(False), None)
    return Moments(whole * NS_PER_S + frame["fraction_ns"], frame["zone"] != "")
