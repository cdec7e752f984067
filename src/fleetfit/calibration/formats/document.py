"""A measurement file as records, whether it is JSON, JSON Lines, a text table, a workbook or Parquet.

A record is a JSON object or a row, with checked access to its fields. A field's name may be a path, such as
`failures.count`. One that is null or blank counts as absent, and an error names the file, the field and a remedy.

The readers of traces do the parsing. They import Polars, so they are imported only once a file is read.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from fleetfit.calibration.measurements import AS_WRITTEN, LATENCY_STATISTICS, Statistics
from fleetfit.errors import MAX_MEASUREMENT_BYTES, MAX_REQUESTS, InputError
from fleetfit.scenario.keys import SETTINGS
from fleetfit.scenario.parsing import MARK_FAULT, MARK_REMEDY, MARKS, decimal_mark_of, plain_number
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import column_key, may_show, quoted
from fleetfit.units import format_binary_size
from fleetfit.workload.inputs import Input, Text

if TYPE_CHECKING:
    from fleetfit.workload.read.table import HeadedTable

# This is above any count or time, nanosecond clocks included, and far from overflowing a float.
MAX_NUMBER = 1e19
Number = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
Count = Annotated[int, Meta(ge=0, le=MAX_REQUESTS)]
_T = TypeVar("_T")

_CLOCK_DIGITS = 19
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TEXT_FIELD = re.compile(r"(.*_)?(prompt|input|output|completion|response|messages?|content|texts?)", re.IGNORECASE)
_BINARY_MARKS = (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A row with one of these column keys is a header, and not a title above it.
_HEADER_NAME = re.compile(r"(ttft|tpot|itl|e2e)[\w.]*ms|prompttokens|runinfo|successfulrequests")
# These columns say nothing of the decimal mark, as 128,512 is a mix and 0.11 is a version.
_NOT_NUMBERS = ("prompttokens", "outputtokens", "version", "model")


@dataclass(slots=True)
class Record:
    # The file, and the line or item within it.
    place: str
    values: dict[str, Any]
    # What comes before a field's name in an error.
    prefix: str = "field "
    # The mark in numbers that are written as text. It is None where the table does not show which it uses.
    decimal_mark: str | None = "."

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        if name in self.values or "." not in name:
            value = self.values.get(name)
        else:
            parents, _, last = name.rpartition(".")
            value = self._object(parents).get(last)
        return (value.strip() or None) if isinstance(value, str) else value

    def section(self, name: str) -> "Record":
        """Return the object in a field, which is empty if it is absent."""
        return Record(self.place, self._object(name), f"{self.prefix}{name}.")

    def items(self, name: str) -> list["Record"]:
        """Return the objects in a field that holds a list."""
        listed = self.optional(name, list[dict[str, Any]]) or ()
        return [Record(self.place, item, f"{self.prefix}{name}[{index}].") for index, item in enumerate(listed)]

    def optional(self, name: str, kind: type[_T]) -> _T | None:
        """Check a field that a tool wrote against a type. A number may be written as text."""
        value = self._with_number(name)
        try:
            return None if value is None else msgspec.convert(value, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            fault, _, within = str(error).partition(" - at `$")
            raise self.refusal(name + within.removesuffix("`"), f"{fault}. {AS_WRITTEN}") from None

    def required(self, name: str, kind: type[_T]) -> _T:
        if (value := self.optional(name, kind)) is None:
            raise self.missing(name)
        return value

    def clock_ns(self, name: str) -> int:
        """A nanosecond clock has more digits than a float, so it stays an integer where the file has one."""
        rounded, exact = self.number(name), self._with_number(name)
        return exact if isinstance(exact, int) else int(rounded)

    def statistics(self, prefix: str, scale: float = 1, names: Mapping[str, str] = {}, low: float = 0) -> Statistics:
        """Read the fields that have the name of a statistic after `prefix`, or else the one that `names` gives it."""
        fields = {each: prefix + names.get(each, each) for each in (*LATENCY_STATISTICS, "min", "max")}
        return {each: self.number(name, low) * scale for each, name in fields.items() if name in self}

    def text(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, dict | list):
            raise self.error(name, "is not text", AS_WRITTEN)
        return "" if value is None else str(value)

    def number(self, name: str, low: float = 0, high: float = MAX_NUMBER) -> float:
        if (value := self._with_number(name)) is None:
            raise self.missing(name)
        if type(value) not in (int, float) or (type(value) is float and math.isnan(value)):
            raise self.error(name, "is not a number", "Use plain digits with a decimal point, as in 1250.5.")
        if not low <= value <= high:
            bounds = f"{low:,} or more" if value < low else f"at most {high:,.0f}"
            raise self.error(name, "is out of range", f"Use {bounds}.")
        return float(value)

    def setting(self, name: str, key: str, value: object = None) -> dict[str, Any]:
        """Read a field as the scenario setting `key`, or check a `value` worked out from it. It may be empty."""
        if value is None:
            value = self._plain(name) if SETTINGS[key].kind in (int, float) else self.get(name)
        try:
            return {} if value is None else {key: SETTINGS[key].read(value)}
        except InputError as error:
            raise self.refusal(name, str(error)) from None

    def _plain(self, name: str) -> Any:
        """Return the field. If it is a number written as text, it gets a decimal point and no separators."""
        value = self.get(name)
        if isinstance(value, str) and (value := plain_number(value, self.decimal_mark)) is None:
            raise self.error(name, MARK_FAULT, MARK_REMEDY)
        return value

    def _with_number(self, name: str) -> Any:
        """Return the field, as a number if it is one written as text."""
        if not isinstance(value := self._plain(name), str) or not _DECIMAL.fullmatch(value):
            return value
        return int(value) if value.isdigit() and len(value) <= _CLOCK_DIGITS else float(value)

    def _object(self, name: str) -> dict[str, Any]:
        if (value := self.get(name)) is not None and not isinstance(value, dict):
            raise self.refusal(name, f"the value is not an object. {AS_WRITTEN}")
        return value or {}

    # Errors

    def at(self, name: str) -> str:
        return f"{self.place}, {self.prefix}{name}"

    def refusal(self, name: str, message: str) -> InputError:
        return InputError(f"{self.at(name)}: {message}")

    def missing(self, name: str, remedy: str = AS_WRITTEN) -> InputError:
        return self.refusal(name, f"the value is missing. {remedy}")

    def error(self, name: str, fault: str, remedy: str) -> InputError:
        """Say that the field's value has this fault. The value is shown unless it may be part of a prompt."""
        if (value := self.get(name)) is None:
            return self.missing(name, remedy)
        text = value if isinstance(value, str) else json.dumps(value)
        # Benchmark tools save prompts and replies beside their figures.
        beside_prompts = any(isinstance(cell, str) and _TEXT_FIELD.fullmatch(key) for key, cell in self.values.items())
        shown = quoted(text) if may_show(text, beside_prompts=beside_prompts) else "the value"
        return self.refusal(name, f"{shown} {fault}. {remedy}")


class Document:
    """Each view of the file is worked out when a reader first asks for it."""

    def __init__(self, path: str, settings: TraceReading) -> None:
        self.path, self.settings = path, settings
        self._source = Input(path)
        size = 0
        for chunk in self._source.chunks():
            if (size := size + len(chunk)) > MAX_MEASUREMENT_BYTES:
                raise InputError(
                    f"{path} has over {format_binary_size(MAX_MEASUREMENT_BYTES)}, the limit for measurements. "
                    "Give a part of it."
                )

    @cached_property
    def table(self) -> "HeadedTable | None":
        """The file as a table with a header, or None if it is JSON."""
        from fleetfit.workload.read.formats import open_table
        from fleetfit.workload.read.table import HeadedTable

        table = open_table(self._source, self.settings, _is_header)
        return table if isinstance(table, HeadedTable) else None

    @cached_property
    def text(self) -> str:
        """The whole file as text, which is empty for a workbook or Parquet."""
        if self._source.start().startswith(_BINARY_MARKS):
            return ""
        return "".join(map(bytes.decode, Text(self._source, self.settings.encoding).chunks()))

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns, or the keys of the first object."""
        return [name.strip() for name in (self.table.columns if self.table else self.records[0].values)]

    @property
    def header_place(self) -> str:
        return self.table.header_place if self.table else self.records[0].place

    def has(self, *names: str) -> bool:
        """Whether the file has all of these names, in any letter case and with any spaces or underscores."""
        return {column_key(name) for name in names} <= {column_key(name) for name in self.names}

    @cached_property
    def records(self) -> list[Record]:
        """Each row, each object of a top-level array, or each top-level object. There is at least one."""
        records = list(self._named_rows() if self.table else self._objects())
        if not records:
            raise InputError(f"{self.path} has no results. Give a file with at least one.")
        return records

    @cached_property
    def rows(self) -> list[tuple[str, list[str]]]:
        """The place and the cells of each row under a table's header."""
        return list(self.table.rows()) if self.table else []

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark of the table's numbers, or None if it is in doubt and no cell shows it."""
        if self.settings.decimal_mark:
            return MARKS[self.settings.decimal_mark]
        if self.table is None or self.table.separator is None:
            return "."
        places = [place for place, name in enumerate(self.names) if column_key(name) not in _NOT_NUMBERS]
        numbers = [cells[place] for _, cells in self.rows for place in places]
        is_in_doubt = self.table.separator == ";" or any("," in cell for cell in numbers)
        return decimal_mark_of(numbers) or (None if is_in_doubt else ".")

    def record(self, place: str, names: list[str], cells: list[str]) -> Record:
        """Give names to the cells of one of the `rows`."""
        return Record(place, dict(zip(names, cells, strict=True)), "column ", self.decimal_mark)

    def _named_rows(self) -> Iterator[Record]:
        keys = [column_key(name) for name in self.names]
        for name, key in zip(self.names, keys, strict=True):
            if key and keys.count(key) > 1:
                raise InputError(f"{self.header_place}: {keys.count(key)} columns are named {name}. Keep one.")
        for place, cells in self.rows:
            yield self.record(place, self.names, cells)

    def _objects(self) -> Iterator[Record]:
        from fleetfit.workload.read.json_table import json_values

        values = list(json_values(Text(self._source, self.settings.encoding)))
        for line, value in values:
            place = f"{self.path}, line {line}" if len(values) > 1 else self.path
            is_array = isinstance(value, list)
            for number, item in enumerate(value if is_array else [value], start=1):
                item_place = f"{place}, item {number}" if is_array else place
                if not isinstance(item, dict):
                    raise InputError(f"{item_place}: not a JSON object. {AS_WRITTEN}")
                yield Record(item_place, item)


def _is_header(names: list[str]) -> bool:
    return any(_HEADER_NAME.fullmatch(column_key(name)) for name in names) and not any(map(str.isdigit, names))
