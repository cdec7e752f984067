"""A measurement file as names and records, whether it is JSON, JSON Lines, a text table, a workbook or Parquet.

The readers of traces do the work. They import Polars, so they are imported only once a file is read.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from fleetfit.calibration.formats.record import AS_WRITTEN, Record
from fleetfit.errors import InputError
from fleetfit.limits import MAX_MEASUREMENT_BYTES
from fleetfit.scenario.parsing import MARKS, decimal_mark_of
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import format_binary_size
from fleetfit.workload.read.inputs import Input, Text
from fleetfit.workload.read.names import column_key

if TYPE_CHECKING:
    from fleetfit.workload.read.table import HeadedTable

_BINARY_MARKS = (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A row with one of these column keys is a header, and not a title above it.
_HEADER_NAME = re.compile(r"(ttft|tpot|itl|e2e)[\w.]*ms|prompttokens|runinfo|successfulrequests")
# These columns say nothing of the decimal mark, as 128,512 is a mix and 0.11 is a version.
_NOT_NUMBERS = ("prompttokens", "outputtokens", "version", "model")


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
        mark = decimal_mark_of(cells[place] for _, cells in self.rows for place in places)
        has_commas = any("," in cells[place] for _, cells in self.rows for place in places)
        return mark or (None if self.table.separator == ";" or has_commas else ".")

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
