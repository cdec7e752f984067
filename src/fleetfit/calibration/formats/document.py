"""A measurement file as records, whether it is JSON, JSON Lines, a text table or a workbook."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fleetfit.errors import InputError
from fleetfit.limits import MAX_MEASUREMENT_BYTES
from fleetfit.scenario.keys import SETTINGS
from fleetfit.scenario.parsing import MARK_FAULT, MARK_REMEDY, MARKS, decimal_mark_of, plain_number
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import quoted
from fleetfit.units import format_binary_size
from fleetfit.workload.read.inputs import Input, Text
from fleetfit.workload.read.names import column_key, may_show

_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TEXT_FIELD = re.compile(r"(.*_)?(prompt|input|output|completion|response|messages?|content|texts?)", re.IGNORECASE)
# Above any count or time, nanosecond clocks included, and far from overflowing a float.
_MAX_NUMBER = 1e19


@dataclass(frozen=True)
class Fields:
    """Null and blank count as absent. Errors name the place and the field."""

    place: str
    values: dict[str, Any]
    prefix: str = "field "
    # Of numbers that are text. None where the table does not show it.
    decimal_mark: str | None = "."

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        value = self.values.get(name)
        return (value.strip() or None) if isinstance(value, str) else value

    def error(self, name: str, fault: str, remedy: str) -> InputError:
        value = self.get(name)
        if value is None:
            return self.refusal(name, f"the value is missing. {remedy}")
        text = value if isinstance(value, str) else json.dumps(value)
        # Benchmark tools save prompts and replies beside their figures.
        beside_prompts = any(isinstance(cell, str) and _TEXT_FIELD.fullmatch(key) for key, cell in self.values.items())
        shown = quoted(text) if may_show(text, beside_prompts=beside_prompts) else "the value"
        return self.refusal(name, f"{shown} {fault}. {remedy}")

    def refusal(self, name: str, message: str) -> InputError:
        return InputError(f"{self.place}, {self.prefix}{name}: {message}")

    def plain(self, name: str) -> Any:
        """A number that is text, with a decimal point and no separators."""
        value = self.get(name)
        if isinstance(value, str) and (value := plain_number(value, self.decimal_mark)) is None:
            raise self.error(name, MARK_FAULT, MARK_REMEDY)
        return value

    def number(self, name: str, low: float = 0, high: float = _MAX_NUMBER) -> float:
        value = self.plain(name)
        if isinstance(value, str) and _DECIMAL.fullmatch(value):
            value = float(value)
        if type(value) not in (int, float) or (type(value) is float and math.isnan(value)):
            raise self.error(name, "is not a number", "Use plain digits with a decimal point, as in 1250.5.")
        if not low <= value <= high:
            bounds = f"{low:,} or more" if value < low else f"at most {high:,.0f}"
            raise self.error(name, "is out of range", f"Use {bounds}.")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if name in self else None

    def integer(self, name: str, low: int = 0, high: float = _MAX_NUMBER) -> int:
        number, value = self.number(name, low, high), self.plain(name)
        if not number.is_integer():
            raise self.error(name, "is not a whole number", "Use plain digits.")
        # A nanosecond clock has more digits than a float.
        return int(value if isinstance(value, int) or str(value).isdigit() else number)

    def text(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, dict | list):
            raise self.error(name, "is not text", "Use the file as the tool wrote it.")
        return "" if value is None else str(value)

    def setting(self, name: str, key: str) -> dict[str, Any]:
        """The field as the scenario setting `key`; empty if it is absent."""
        if name not in self:
            return {}
        return self.checked_setting(
            name, key, self.plain(name) if SETTINGS[key].kind in (int, float) else self.get(name)
        )

    def checked_setting(self, name: str, key: str, value: object) -> dict[str, Any]:
        """A setting that was worked out from the field."""
        try:
            return {key: SETTINGS[key].read(value)}
        except InputError as error:
            raise self.refusal(name, str(error)) from None

    def decoded(self, name: str) -> "Fields":
        """This field alone, with the JSON that it holds as text unpacked."""
        value = self.get(name)
        try:
            return replace(self, values={name: json.loads(value) if isinstance(value, str) else value})
        except (ValueError, RecursionError):
            raise self.error(name, "is not valid JSON", "Use the file as the tool wrote it.") from None

    def section(self, *names: str) -> "Fields":
        """A nested object; empty if it is absent."""
        name, *deeper = names
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise self.error(name, "is not an object", "Use the file as the tool wrote it.")
        section = Fields(self.place, value or {}, f"{self.prefix}{name}.")
        return section.section(*deeper) if deeper else section

    def array(self, name: str) -> "Fields":
        """A list, as the fields `[0]`, `[1]` and so on; empty if it is absent."""
        value = self.get(name)
        if value is not None and not isinstance(value, list):
            raise self.error(name, "is not a list", "Use the file as the tool wrote it.")
        return Fields(self.place, {f"[{index}]": item for index, item in enumerate(value or [])}, self.prefix + name)

    def sections(self, name: str) -> "list[Fields]":
        array = self.array(name)
        return [array.section(index) for index in array.values]


if TYPE_CHECKING:
    from fleetfit.workload.read.csv_table import DelimitedTable
    from fleetfit.workload.read.formats import FrameTable

_BINARY_MARKS = (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SPACE = re.compile(r"\s*")
_HEADER_NAME = re.compile(r"(ttft|tpot|itl|e2e)[\w.]*ms|prompttokens|runinfo|successfulrequests")
# Their commas and points are not those of a number: 128,512 is a mix, and 0.11 a version.
_NOT_NUMBERS = ("prompttokens", "outputtokens", "version", "model")


class Document:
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
    def table(self) -> "DelimitedTable | FrameTable | None":
        return _table(self._source, self.settings)

    @cached_property
    def text(self) -> str:
        """Empty for a workbook or Parquet."""
        if self._source.start().startswith(_BINARY_MARKS):
            return ""
        return "".join(map(bytes.decode, Text(self._source, self.settings.encoding).chunks()))

    @cached_property
    def names(self) -> list[str]:
        """The columns, or the keys of the first object."""
        return [name.strip() for name in (self.table.columns if self.table else self.records[0].values)]

    @property
    def header_place(self) -> str:
        return self.table.header_place if self.table else self.records[0].place

    def has(self, *names: str) -> bool:
        return {column_key(name) for name in names} <= {column_key(name) for name in self.names}

    @cached_property
    def records(self) -> list[Fields]:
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
        """None where no cell shows it."""
        if self.settings.decimal_mark:
            return MARKS[self.settings.decimal_mark]
        if self.table is None or self.table.separator is None:
            return "."
        places = [place for place, name in enumerate(self.names) if column_key(name) not in _NOT_NUMBERS]
        mark = decimal_mark_of(cells[place] for _, cells in self.rows for place in places)
        has_commas = any("," in cells[place] for _, cells in self.rows for place in places)
        return mark or (None if self.table.separator == ";" or has_commas else ".")

    def _named_rows(self) -> Iterator[Fields]:
        keys = [column_key(name) for name in self.names]
        for name, key in zip(self.names, keys, strict=True):
            if key and keys.count(key) > 1:
                raise InputError(f"{self.header_place}: {keys.count(key)} columns are named {name}. Keep one.")
        for place, cells in self.rows:
            yield Fields(place, dict(zip(self.names, cells, strict=True)), "column ", self.decimal_mark)

    def _objects(self) -> Iterator[Fields]:
        values = list(self._json_values())
        for line, value in values:
            place = f"{self.path}, line {line}" if len(values) > 1 else self.path
            is_array = isinstance(value, list)
            for number, item in enumerate(value if is_array else [value], start=1):
                item_place = f"{place}, item {number}" if is_array else place
                if not isinstance(item, dict):
                    raise InputError(f"{item_place}: not a JSON object. Use the file as the tool wrote it.")
                yield Fields(item_place, item)

    def _json_values(self) -> Iterator[tuple[int, Any]]:
        # The standard decoder, because Python benchmarks write Infinity and NaN.
        decoder = json.JSONDecoder()
        text, line, counted, end = self.text, 1, 0, 0
        while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
            line, counted = line + text.count("\n", counted, start), start
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.path}, line {getattr(error, 'lineno', line)}: not valid JSON "
                    f"({getattr(error, 'msg', error)}). Use the whole file, as the tool wrote it."
                ) from None
            yield line, value


def _table(source: Input, settings: TraceReading) -> "DelimitedTable | FrameTable | None":
    from fleetfit.workload.read.csv_table import DelimitedTable
    from fleetfit.workload.read.formats import FrameTable, open_table
    from fleetfit.workload.read.table import Wanted

    table = open_table(source, Wanted(settings, _is_header))
    return table if isinstance(table, DelimitedTable | FrameTable) else None


def _is_header(names: list[str]) -> bool:
    return any(_HEADER_NAME.fullmatch(column_key(name)) for name in names) and not any(map(str.isdigit, names))
