"""What every container gives: batches of rows, whose cells are found by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import polars as pl

from fleetfit.errors import InputError
from fleetfit.limits import MAX_ROWS
from fleetfit.scenario.settings import TraceReading
from fleetfit.workload.read.names import Names, Record, as_object, encode_json, value_at

SAMPLE_ROWS = 200

# Takes the error of a row that is too broken to be in a batch. It may raise it.
OnBadRow = Callable[[InputError], None]


class EmptyFileError(InputError):
    """Among several files, this is no fault: a log that rotates leaves such."""


class Wanted(NamedTuple):
    """What a container needs to know to find the table in a file."""

    settings: TraceReading
    is_header: Callable[[list[str]], bool]


class Likely(NamedTuple):
    """Columns that a text table may give as numbers, which is quicker, where that loses nothing."""

    counts: tuple[str, ...] = ()
    # Only while they stay below `MAX_EXACT_FLOAT_S`.
    times: tuple[str, ...] = ()


NONE_LIKELY = Likely()


def ignore(_: InputError) -> None:
    """For a look ahead. The row is met again when it is read."""


def refuse(error: InputError) -> None:
    raise error


class Batch(ABC):
    size: int
    columns: list[str]

    @abstractmethod
    def cells(self, path: str) -> pl.Series:
        """In the container's type, or as text. Null where a row has no such value."""

    @abstractmethod
    def records(self, limit: int | None = None) -> list[Record]: ...

    @abstractmethod
    def json_text(self, column: str) -> pl.Series | None:
        """The column's lists and objects as JSON, and null for its other cells. None if it has only those."""

    def sample(self) -> list[Record]:
        return self.records(SAMPLE_ROWS)

    @abstractmethod
    def place(self, row: int) -> str:
        """The file and line of a row. It may be slow, so it is for errors only."""


class Table(ABC):
    name: str
    header_place: str
    # Between the cells of a text table, whose numbers may be written in a local way.
    separator: str | None = None
    has_varying_keys = False
    # Past this many rows the rest are counted first, so that too many are refused soon, and in little memory.
    counts_after_rows = MAX_ROWS // 8
    # Its lists and objects only, once `names` is known.
    first_record: Record

    @property
    @abstractmethod
    def format(self) -> str: ...

    @abstractmethod
    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        """From the start, without blank rows."""

    @abstractmethod
    def count_rows(self) -> int:
        """Quickly, and never too few unless rows hold several requests."""

    @cached_property
    def names(self) -> Names:
        return self.names_in(1)

    def names_in(self, batches: int) -> Names:
        columns: dict[str, None] = {}
        self.first_record = {}

        def sample() -> Iterator[Record]:
            for number, batch in enumerate(islice(self.batches(ignore), batches)):
                columns.update(dict.fromkeys(batch.columns))
                records = batch.sample()
                if not number:
                    self.first_record = {
                        key: value for key, value in records[0].items() if isinstance(value, list | dict)
                    }
                yield from records

        return Names(columns, sample())


class RecordBatch(Batch):
    def __init__(self, records: list[Record], place: Callable[[int], str]) -> None:
        self._records, self._place = records, place
        self.size = len(records)
        self.columns = list({key: None for keys in dict.fromkeys(map(tuple, records)) for key in keys})
        self._nested = _Nested(lambda root: [record.get(root) for record in records])

    def cells(self, path: str) -> pl.Series:
        if path in self.columns:
            return series_of([record.get(path) for record in self._records])
        return self._nested.cells(path, self.columns, self.size)

    def records(self, limit: int | None = None) -> list[Record]:
        return self._records[:limit]

    def json_text(self, column: str) -> pl.Series | None:
        return _as_json([record.get(column) for record in self._records])

    def sample(self) -> list[Record]:
        """Rows from all over the batch, and one of each shape."""
        shapes = {tuple(record): record for record in self._records}
        return [*self._records[:: -(-self.size // SAMPLE_ROWS)], *islice(shapes.values(), SAMPLE_ROWS)]

    def place(self, row: int) -> str:
        return self._place(row)


class ColumnBatch(Batch):
    """Loads only the columns that are asked for."""

    def __init__(
        self, columns: list[str], size: int, load: Callable[[str], pl.Series], place: Callable[[int], str]
    ) -> None:
        self.columns, self.size, self._load, self._place = columns, size, load, place
        self._nested = _Nested(lambda root: load(root).to_list())

    def cells(self, path: str) -> pl.Series:
        if path not in self.columns:
            return self._nested.cells(path, self.columns, self.size)
        cells = self._load(path)
        return series_of(cells.to_list()) if cells.dtype.is_nested() or cells.dtype == pl.Object else cells

    def records(self, limit: int | None = None) -> list[Record]:
        columns = [_plain(self._load(name)[:limit]).to_list() for name in self.columns]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def json_text(self, column: str) -> pl.Series | None:
        cells = self._load(column)
        if cells.dtype.is_nested() or cells.dtype == pl.Object:
            return _as_json(cells.to_list())
        if cells.dtype != pl.String:
            return None
        is_json = (cells.str.starts_with("{") | cells.str.starts_with("[")).fill_null(False)
        return cells.set(~is_json, None) if is_json.any() else None

    def place(self, row: int) -> str:
        return self._place(row)


class _Nested:
    """Decodes a column of objects once, however many paths lead into it."""

    def __init__(self, load: Callable[[str], list[Any]]) -> None:
        self._load = load
        self._objects: dict[str, list[Record | None]] = {}

    def cells(self, path: str, columns: list[str], size: int) -> pl.Series:
        root = max((name for name in columns if path.startswith(f"{name}.")), key=len, default=None)
        if root is None:
            return pl.repeat(None, size, dtype=pl.String, eager=True)
        if root not in self._objects:
            self._objects[root] = [as_object(value) for value in self._load(root)]
        rest = path[len(root) + 1 :]
        return series_of([value_at(value, rest) if value else None for value in self._objects[root]])


def series_of(values: Sequence[Any]) -> pl.Series:
    """Whole numbers if all are, else text."""
    kinds = set(map(type, values)) - {type(None)}
    with suppress(OverflowError, TypeError, ValueError, RuntimeError):
        if kinds == {int}:
            return pl.Series(values, dtype=pl.Int64)
        if kinds <= {str}:
            return pl.Series(values, dtype=pl.String)
    return pl.Series([_text(value) for value in values], dtype=pl.String)


def _as_json(values: list[Any]) -> pl.Series | None:
    def encoded(value: Any) -> str | None:
        if isinstance(value, dict | list):
            return encode_json(as_object(value) or value)
        return value if isinstance(value, str) and value.startswith(("{", "[")) else None

    texts = series_of([encoded(value) for value in values])
    return texts if texts.count() else None


def _text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int, str}:
        value = f"[{','.join(map(str, value))}]"
    elif isinstance(value, dict | list | tuple):
        return "{...}" if value else None  # It may hold a prompt.
    return str(value).lower() if isinstance(value, bool) else str(value).encode(errors="replace").decode()


def _plain(cells: pl.Series) -> pl.Series:
    """Python's dates hold less than those of Polars."""
    return cells.cast(pl.String, strict=False) if cells.dtype in (pl.Datetime, pl.Date) else cells
