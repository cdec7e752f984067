"""What every file format gives: a table that comes in batches of rows, whose cells are found by name or path."""

import ast
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec
import polars as pl

from fleetfit.errors import MAX_ROWS, InputError
from fleetfit.text import column_key, is_value
from fleetfit.workload.inputs import Text

SAMPLE_ROWS = 200
# Below this many seconds, a float holds every nanosecond with room to spare.
MAX_EXACT_FLOAT_S = 2_000_000

_MAX_DEPTH = 6
# A prompt may itself be JSON, with keys such as `model`. Nothing within these keys is taken for a field.
_CONTENT_KEYS = ("prompt", "messages", "content", "text", "completion", "choices", "arguments")
_CONTENT_KEYS_IF_TEXT = ("input", "output")
# A phone or a GPU has a model too. Such a path is found only by its whole name.
_MODEL_OF_A_DEVICE = re.compile(
    r"(?:device|phone|mobile|handset|hardware|gpu|cpu|machine|vehicle|car|camera|browser|useragent)"
    r"(?:info|details|context)?\.model[^.]*$"
)
# Both decoders leave fractions as text, so that no time passes through a float.
_FAST_DECODER = msgspec.json.Decoder(float_hook=str)
LENIENT_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str, strict=False)

Record = dict[str, Any]
# It takes the error of a row that is too broken to be in a batch, and may raise it.
OnBadRow = Callable[[InputError], None]
# The columns that a text table may parse as Int32 or Float64 for speed, where that loses nothing.
NumberTypes = dict[str, type[pl.DataType]]
# It tells the names of a header from a title above it.
IsHeader = Callable[[list[str]], bool]
# It returns the rows that one record holds, and raises `ValueError` for a record that is not of its form.
Unpack = Callable[[Record], Iterable[Record]]


class EmptyFileError(InputError):
    """A file has no rows. Among several files that is no fault, as a log that rotates leaves such files."""


def ignore(_: InputError) -> None:
    """Pass over a bad row while looking ahead. It is met again when the table is read."""


def refuse(error: InputError) -> None:
    raise error


class Table(ABC):
    """The rows of one file, sheet or data frame. They can be read any number of times."""

    name: str
    # Where the header is, for messages.
    header_place: str
    # The format without encoding and compression, such as "CSV".
    kind: str
    text: Text | None = None
    # Between the cells of a text table, whose numbers may be written in a local way.
    separator: str | None = None
    # Whether later rows may have columns that the first ones lack, as in JSON.
    has_varying_keys = False
    # Past this many rows the rest are counted first, so that too many are refused soon and in little memory.
    counts_after_rows = MAX_ROWS // 8

    @property
    def format(self) -> str:
        return self.text.format_name(self.kind) if self.text else self.kind

    @abstractmethod
    def batches(self, on_bad_row: OnBadRow, number_types: NumberTypes | None = None) -> Iterator["Batch"]:
        """Yield the rows from the start, without blank ones. The batches are the same each time."""

    @abstractmethod
    def count_rows(self) -> int:
        """Count the rows quickly. The count is too low only where a record holds several requests."""

    def names(self) -> "Names":
        """Return what the start of the table shows."""
        return names_in(islice(self.batches(ignore), 1))


class HeadedTable(Table):
    """A table whose columns are named once, above its rows. Every format but JSON is one."""

    columns: list[str]

    @abstractmethod
    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the place of each row and its cells as text."""


class UnpackedTable(Table):
    """The rows within the records of another table."""

    def __init__(self, packed: Table, unpack: Unpack) -> None:
        self._packed, self._unpack = packed, unpack
        self.name, self.header_place, self.kind, self.text = packed.name, packed.header_place, packed.kind, packed.text
        self.counts_after_rows = packed.counts_after_rows

    def count_rows(self) -> int:
        return self._packed.count_rows()

    def batches(self, on_bad_row: OnBadRow, number_types: NumberTypes | None = None) -> Iterator["Batch"]:
        for batch in self._packed.batches(on_bad_row):
            rows: list[Record] = []
            # For each row: its record, and its number within it, or 0 if it is the only one.
            origins: list[tuple[int, int]] = []
            for row, record in enumerate(batch.records()):
                try:
                    items = list(self._unpack(record))
                except (ValueError, ArithmeticError, RecursionError) as error:
                    # Other errors may quote a value, which may be a prompt.
                    is_safe = isinstance(error, msgspec.ValidationError | InputError)
                    fault = str(error)[:200] if is_safe else "a value is not valid"
                    on_bad_row(InputError(f"{batch.place(row)}: {fault}. Use the file as it was exported."))
                    continue
                rows += items
                origins += [(row, item + 1 if len(items) > 1 else 0) for item in range(len(items))]
            if rows:
                yield RecordBatch(rows, partial(_place_of_item, batch, origins))


def _place_of_item(packed: "Batch", origins: list[tuple[int, int]], row: int) -> str:
    outer, item = origins[row]
    return packed.place(outer) + (f", item {item}" if item else "")


class Batch:
    """Consecutive rows of a table, whose columns are loaded by their index, and only when they are asked for.

    `place` gives the file and line of a row. It may be slow, so it is for errors.
    """

    def __init__(
        self, columns: list[str], size: int, load: Callable[[int], pl.Series | list[Any]], place: Callable[[int], str]
    ) -> None:
        self.columns, self.size, self._load, self.place = columns, size, load, place
        # A column of objects is decoded once, however many paths lead into it.
        self._objects: dict[str, list[Record | None]] = {}

    def cells_at(self, index: int) -> pl.Series:
        """Return a column in the file's own type if that is flat, and else as whole numbers or text."""
        column = self._load(index)
        return series_of(column) if isinstance(column, list) else column

    def cells(self, path: str) -> pl.Series:
        """Return the values at a path, with null where a row has none."""
        if path in self.columns:
            return self.cells_at(self.columns.index(path))
        root = max((name for name in self.columns if path.startswith(f"{name}.")), key=len, default=None)
        if root is None:
            return pl.repeat(None, self.size, dtype=pl.String, eager=True)
        if root not in self._objects:
            self._objects[root] = [as_object(value) for value in self._load(self.columns.index(root))]
        rest = path[len(root) + 1 :]
        return series_of([value_at(value, rest) if value else None for value in self._objects[root]])

    def json_text(self, name: str) -> pl.Series | None:
        """Return a column's lists and objects as JSON and its other cells as null, or None if it has no such cell."""
        column = self._load(self.columns.index(name))
        if isinstance(column, list):
            texts = series_of([_as_json(value) for value in column])
            return texts if texts.count() else None
        if column.dtype != pl.String:
            return None
        is_json = (column.str.starts_with("{") | column.str.starts_with("[")).fill_null(False)
        return column.set(~is_json, None) if is_json.any() else None

    def sample(self) -> list[Record]:
        """Return some rows that show which paths the batch has, starting with the first."""
        return self.records(SAMPLE_ROWS)

    def records(self, limit: int | None = None) -> list[Record]:
        columns = (_python_values(self._load(index)[:limit]) for index in range(len(self.columns)))
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]


class RecordBatch(Batch):
    """Rows that are held as objects, each with keys of its own."""

    def __init__(self, records: list[Record], place: Callable[[int], str]) -> None:
        keys = list(dict.fromkeys(chain.from_iterable(dict.fromkeys(map(tuple, records)))))

        def load(index: int) -> list[Any]:
            key = keys[index]
            return [record.get(key) for record in records]

        super().__init__(keys, len(records), load, place)
        self._records = records

    def sample(self) -> list[Record]:
        """Return rows from all over the batch, and one for each set of keys."""
        shapes = {tuple(record): record for record in self._records}
        return [*self._records[:: -(-self.size // SAMPLE_ROWS)], *islice(shapes.values(), SAMPLE_ROWS)]

    def records(self, limit: int | None = None) -> list[Record]:
        return self._records[:limit]


# Names, and paths into nested records


class Names:
    """The columns of a table, and the paths into them that a sample of its rows has."""

    def __init__(self, columns: Iterable[str], sample: Iterable[Record] = (), known_paths: Iterable[str] = ()) -> None:
        self.columns = list(columns)
        nested = (path for record in sample for path in _paths_in(record))
        self.paths = list(dict.fromkeys(chain(self.columns, known_paths, nested)))
        self._by_key: dict[str, str] = {}
        self._by_ending: dict[str, str] = {}
        for path in sorted(self.paths, key=lambda path: path.count(".")):
            key = column_key(path)
            self._by_key.setdefault(key, path)
            if not _MODEL_OF_A_DEVICE.search(key):
                parts = key.split(".")
                for start in range(1, min(len(parts), 2 * _MAX_DEPTH)):
                    self._by_ending.setdefault(".".join(parts[start:]), path)

    def find(self, name: str, *, anywhere: bool = False) -> str | None:
        """Return the path that spells this name, or with `anywhere` the shallowest that ends in it."""
        key = column_key(name)
        return self._by_key.get(key) or (self._by_ending.get(key) if anywhere else None)

    def find_possible(self, name: str, *, anywhere: bool = False) -> list[str]:
        """Like `find`, but `*` matches anything, and a path may lead further into a column than the sample shows."""
        if "*" in name:
            pattern = column_key(name)
            if flat := [column for column in self.columns if fnmatchcase(column_key(column), pattern)]:
                return flat
        elif path := self.find(name, anywhere=anywhere):
            return [path]
        parts = name.split(".")
        for end in range(len(parts) - 1, 0, -1):
            if parent := self.find(".".join(parts[:end]), anywhere=anywhere):
                return [".".join([parent, *parts[end:]])]
        return []

    def shown(self) -> list[str]:
        """Return the paths for a message. Where a file has no header, its first row may hold a prompt."""
        if len(self.paths) == 1 or any(name[:1].isdigit() and is_value(name) for name in self.paths):
            return [name if is_value(name) else "..." for name in self.paths]
        return ["..." if len(name) > 80 or name.count(" ") > 2 else name for name in self.paths]


def names_in(batches: Iterable[Batch]) -> Names:
    names = Names([])
    for batch in batches:
        names = Names(dict.fromkeys([*names.columns, *batch.columns]), batch.sample(), names.paths)
    return names


def _paths_in(record: Record, prefix: str = "", depth: int = 1) -> Iterator[str]:
    """Yield the record's keys, and the dotted paths into the objects within it."""
    for key, value in record.items():
        yield f"{prefix}{key}"
        is_content = key in _CONTENT_KEYS or (isinstance(value, str) and key in _CONTENT_KEYS_IF_TEXT)
        if depth < _MAX_DEPTH and not is_content and (inner := as_object(value)):
            yield from _paths_in(inner, f"{prefix}{key}.", depth + 1)


def value_at(value: Any, path: str) -> Any:
    """Follow a dotted path, whose keys may have dots of their own. A last part with `*` sums the keys that match."""
    record = as_object(value)
    if record is None:
        return None
    if path in record:
        return record[path]
    dot = path.find(".")
    if dot < 0 and "*" in path:
        counts = [str(count) for key, count in record.items() if count is not None and fnmatchcase(str(key), path)]
        if wrong := [count for count in counts if not re.fullmatch(r"[0-9]{1,18}(\.0*)?", count)]:
            return wrong[0]
        return sum(int(count.partition(".")[0]) for count in counts) if counts else None
    while dot >= 0:
        if path[:dot] in record:
            return value_at(record[path[:dot]], path[dot + 1 :])
        dot = path.find(".", dot + 1)
    return None


def as_object(value: Any) -> Record | None:
    """Return the object that a cell holds, also as JSON text or as the key and value pairs of Parquet and OTLP."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.startswith("{"):
        try:
            return as_object(decode_json(value))
        except (ValueError, RecursionError):
            return _python_dict(value)
    if isinstance(value, list) and value and all(isinstance(pair, dict) and "key" in pair for pair in value):
        return {str(pair["key"]): _otlp_value(pair.get("value")) for pair in value}
    return None


def decode_json(text: str | bytes) -> Any:
    """Decode one JSON value, or raise `ValueError` or `RecursionError`."""
    try:
        return _FAST_DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Python programs write NaN, and cut prompts within a surrogate pair.
        return LENIENT_DECODER.decode(text if isinstance(text, str) else text.decode())


def _otlp_value(value: Any) -> Any:
    """OTLP wraps a value in an object that names its type, such as `intValue`."""
    if isinstance(value, dict) and all(str(key).lower().endswith("value") for key in value):
        return next((inner for inner in value.values() if inner is not None), None)
    return value


def _python_dict(text: str) -> Record | None:
    """pandas writes a dictionary into a CSV as Python would print it."""
    if not text.startswith("{'") or len(text) > 100_000:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


# Cells


def series_of(values: Sequence[Any]) -> pl.Series:
    """Return Python values as whole numbers if all are, and else as text."""
    kinds = set(map(type, values)) - {type(None)}
    with suppress(OverflowError, TypeError, ValueError, RuntimeError):
        if kinds == {int}:
            return pl.Series(values, dtype=pl.Int64)
        if kinds <= {str}:
            return pl.Series(values, dtype=pl.String)
    return pl.Series([_as_text(value) for value in values], dtype=pl.String)


def text_of(cells: pl.Series) -> pl.Series:
    """Return the cells as text without padding, and null as empty text."""
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String, strict=False).fill_null("").str.strip_chars()


def _python_values(cells: pl.Series | list[Any]) -> list[Any]:
    if isinstance(cells, list):
        return cells
    # Dates go as text, because Python's hold less than those of Polars.
    return (cells.cast(pl.String, strict=False) if cells.dtype in (pl.Datetime, pl.Date) else cells).to_list()


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int, str}:
        value = f"[{','.join(map(str, value))}]"
    elif isinstance(value, dict | list | tuple):
        return "{...}" if value else None  # It may hold a prompt.
    return str(value).lower() if isinstance(value, bool) else str(value).encode(errors="replace").decode()


def _as_json(value: Any) -> str | None:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) and value.startswith(("{", "[")) else None
    value = as_object(value) or value
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (TypeError, ValueError, OverflowError):
        return str(value)  # The text is only searched, so Python's spelling will do.
