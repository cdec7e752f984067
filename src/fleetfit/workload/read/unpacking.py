"""Tables whose records each hold many rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import ValidationError

from fleetfit.errors import InputError
from fleetfit.workload.read.layouts.layout import Unpack
from fleetfit.workload.read.names import Record
from fleetfit.workload.read.table import NONE_LIKELY, Batch, Likely, OnBadRow, RecordBatch, Table


class UnpackedTable(Table):
    def __init__(self, packed: Table, unpack: Unpack) -> None:
        self._packed, self._unpack = packed, unpack
        self.name, self.header_place = packed.name, packed.header_place
        self.counts_after_rows = packed.counts_after_rows

    @property
    def format(self) -> str:
        return self._packed.format

    def count_rows(self) -> int:
        return self._packed.count_rows()

    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        for batch in self._packed.batches(on_bad_row):
            rows: list[Record] = []
            origins: list[tuple[int, int]] = []
            for row, record in enumerate(batch.records()):
                try:
                    items = list(self._unpack(record))
                except (ValueError, ArithmeticError, RecursionError) as error:
                    fault = (
                        str(error)[:200] if isinstance(error, ValidationError | InputError) else "a value is not valid"
                    )
                    on_bad_row(InputError(f"{batch.place(row)}: {fault}. Use the file as it was exported."))
                    continue
                rows += items
                origins += [(row, item + 1 if len(items) > 1 else 0) for item in range(len(items))]
            if rows:
                yield RecordBatch(rows, partial(_place, batch, origins))


def _place(packed: Batch, origins: list[tuple[int, int]], row: int) -> str:
    outer, item = origins[row]
    return packed.place(outer) + (f", item {item}" if item else "")


def wrappings(record: Record) -> Iterator[Unpack]:
    """The ways in which rows may lie within this record: as a list under some key, or as columns."""
    for key, value in record.items():
        if _is_rows(value):
            yield partial(_rows_under, (key,))
        elif isinstance(value, dict):
            yield from (partial(_rows_under, (key, inner)) for inner, rows in value.items() if _is_rows(rows))
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        yield _rows_of_split
    yield _rows_of_columns


def rows_by_key(record: Record) -> list[Record]:
    """An object for each id, or as pandas writes it, for each row number."""
    return list(record.values())


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows_under(path: tuple[str, ...], record: Record) -> list[Record]:
    rows: Any = record
    for key in path:
        rows = rows.get(key) if isinstance(rows, dict) else None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{'.'.join(path)} is not a list of objects")
    return rows


def _rows_of_split(record: Record) -> list[Record]:
    names, rows = record.get("columns"), record.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise InputError("columns and data are not lists")
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _rows_of_columns(record: Record) -> list[Record]:
    """Each column is a list, or as pandas writes it, an object by row number."""
    rows: dict[str, Record] = {}
    for name, cells in record.items():
        if isinstance(cells, list) or (isinstance(cells, dict) and all(str(key).isdigit() for key in cells)):
            for key, cell in enumerate(cells) if isinstance(cells, list) else cells.items():
                rows.setdefault(str(key), {})[name] = cell
    return list(rows.values())
