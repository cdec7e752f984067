"""The small languages that say how to read a trace: columns, filters and moments."""

import re
from datetime import datetime
from typing import NamedTuple

from fleetfit.errors import InputError, unknown_name
from fleetfit.units import parse_duration_ns

FIELDS = (
    *("arrival", "prompt_tokens", "output_tokens", "cached_tokens"),
    *("model", "class", "tenant", "session", "priority"),
    *("hash_ids", "prefix", "call", "parents", "think_s"),
)
_ARRIVAL_WITH_UNIT = re.compile(r"arrival_(s|ms|us|ns)")
_DATE = re.compile(r"\s*\d{4}-\d\d-")


class ColumnChoice(NamedTuple):
    field: str
    # Empty to ignore the field.
    source: str
    # Of `arrival_ms=...` and its like.
    time_unit: str | None


class Filter(NamedTuple):
    column: str
    value: str
    keeps: bool


def parse_column(text: str) -> ColumnChoice:
    field, equals, source = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"{text!r} is not FIELD=COLUMN. Write it as in prompt_tokens=usage.input.")
    field = field.lower().replace("-", "_")
    if match := _ARRIVAL_WITH_UNIT.fullmatch(field):
        return ColumnChoice("arrival", source, match[1])
    if field not in FIELDS:
        raise unknown_name("field", field, FIELDS, "The field comes first, as in prompt_tokens=usage.input.")
    return ColumnChoice(field, source, None)


def parse_filter(text: str) -> Filter:
    column, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and column.strip("!")) or column.endswith(("<", ">")):
        raise InputError(
            f"{text!r} is not COLUMN=VALUE. Write it as in model=llama; for times, use --since and --until."
        )
    return Filter(column.removesuffix("!").strip(), value, keeps=not column.endswith("!"))


def parse_moment(text: str) -> datetime | int:
    """A date and time, or nanoseconds after the first arrival."""
    try:
        return datetime.fromisoformat(text.strip()) if _DATE.match(text) else parse_duration_ns(text)
    except ValueError:
        raise InputError(
            f"{text!r} is not a moment. Write 2024-05-10T09:00, or the time after the first arrival, as in 90m."
        ) from None


def check_time_zone(name: str) -> None:
    import polars as pl

    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(name)
    except (pl.exceptions.PolarsError, ValueError):
        raise InputError(f"{name!r} is not a time zone. Write it as in UTC or America/New_York.") from None


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"{name!r} is not a text encoding. Write it as in cp1251 or shift_jis.") from None
