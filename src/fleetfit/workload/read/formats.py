"""Opens a file as a table, whatever its format. Parquet, Excel and data frames are here; text has its own modules."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from fleetfit.errors import MAX_HELD_BYTES, MAX_SHEET_CELLS, InputError, unknown_name
from fleetfit.scenario.objects import Frame
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import format_binary_size
from fleetfit.workload.inputs import CHUNK_BYTES, Input, Text, library_errors
from fleetfit.workload.read.csv_table import MAX_TITLE_ROWS, CsvTable, check_header
from fleetfit.workload.read.json_table import JsonTable, is_json
from fleetfit.workload.read.table import (
    SAMPLE_ROWS,
    Batch,
    EmptyFileError,
    HeadedTable,
    IsHeader,
    Names,
    NumberTypes,
    OnBadRow,
    series_of,
    text_of,
)

_FRAME = "the data frame"
_BATCH_ROWS = 500_000
# Nested cells become Python objects, which take far more memory.
_NESTED_BATCH_ROWS = 50_000
# In a sheet's XML, a cell's address is written as r="AB12".
_COLUMN_IN_SHEET = re.compile(rb"""r=["']([A-Za-z]{1,7})\d""")
_ROW_IN_SHEET = re.compile(rb"""r=["'][A-Za-z]*(\d{1,12})""")


def open_table(source: Input | Frame, settings: TraceReading, is_header: IsHeader) -> HeadedTable | JsonTable:
    """Open a data frame of Polars or pandas, or a file in the format that its first bytes show."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        # A query may give its rows in another order each time, so it is run once.
        return _polars_table(_FRAME, "Polars frame", "frame", lambda: source.lazy().collect().lazy())
    if not isinstance(source, Input):
        return _pandas_table(source)
    start = source.start()
    if start.startswith(b"PAR1"):
        content = Path(source.path).absolute() if source.is_plain_file else source.whole()
        scan = partial(pl.scan_parquet, content, glob=False, hive_partitioning=False)
        return _polars_table(source.name, "Parquet", "Parquet file", scan)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _open_workbook(source, settings.sheet, is_header)
    text = Text(source, settings.encoding)
    head = text.head()
    if not head:
        raise EmptyFileError(f"{source.name} is empty. Give a file with a header and at least one row.")
    return JsonTable(text, head) if is_json(head) else CsvTable(text, is_header)


@dataclass
class _FrameTable(HeadedTable):
    """A table of whole columns. `load` takes the index of a column, its first row and the number of rows."""

    name: str
    header_place: str
    kind: str
    columns: list[str]
    row_numbers: range | pl.Series
    load: Callable[[int, int, int], pl.Series]

    def __post_init__(self) -> None:
        self._names = Names(self.columns, self._batch(0, SAMPLE_ROWS).records())

    def names(self) -> Names:
        return self._names

    def count_rows(self) -> int:
        return len(self.row_numbers)

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        batch = self._batch(0, self.count_rows())
        columns = [text_of(batch.cells_at(index)).to_list() for index in range(len(self.columns))]
        return ((batch.place(row), list(cells)) for row, cells in enumerate(zip(*columns, strict=True)))

    def batches(self, on_bad_row: OnBadRow, number_types: NumberTypes | None = None) -> Iterator[Batch]:
        size = _BATCH_ROWS if len(self._names.paths) <= len(self.columns) else _NESTED_BATCH_ROWS
        return (self._batch(start, size) for start in range(0, self.count_rows(), size))

    def _batch(self, start: int, size: int) -> Batch:
        size = min(size, self.count_rows() - start)
        loaded = cache(lambda index: self.load(index, start, size))

        def load(index: int) -> pl.Series | list[Any]:
            cells = loaded(index)
            return cells.to_list() if cells.dtype.is_nested() or cells.dtype == pl.Object else cells

        return Batch(self.columns, size, load, lambda row: f"{self.name}, row {self.row_numbers[start + row]}")


def _polars_table(name: str, kind: str, noun: str, open_scan: Callable[[], pl.LazyFrame]) -> _FrameTable:
    errors = partial(library_errors, name, f"the {noun} is damaged or incomplete", "Make it again.")
    with errors():
        scan = open_scan()
        rows, columns = scan.select(pl.len()).collect().item(), scan.collect_schema().names()

    def load(column: int, start: int, size: int) -> pl.Series:
        with errors():
            cells = scan.select(pl.nth(column)).slice(start, size).collect().to_series()
            if len(cells) != size:
                raise OSError("it has fewer rows than it states")
        if cells.dtype == pl.Binary:
            return series_of([text and text.decode(errors="replace") for text in cells])
        return cells

    return _FrameTable(name, name, kind, columns, range(1, rows + 1), load)


def _pandas_table(frame: Any) -> _FrameTable:
    if frame.index.dtype.kind in "Mm" or any(level is not None for level in frame.index.names):
        has_name = frame.index.names != [None]
        frame = frame.reset_index(names=None if has_name else "timestamp", allow_duplicates=True)

    def load(column: int, start: int, size: int) -> pl.Series:
        return _from_pandas(frame.iloc[start : start + size, column])

    return _FrameTable(_FRAME, _FRAME, "pandas frame", list(map(str, frame.columns)), range(1, len(frame) + 1), load)


def _from_pandas(column: Any) -> pl.Series:
    """Convert a column through NumPy, as Polars' own conversion needs PyArrow."""
    if column.dtype.kind == "M" and getattr(column.dt, "tz", None) is not None:
        return _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if column.dtype.kind in "Mm":
        return pl.Series(column.dt.as_unit("us" if column.dt.unit == "s" else column.dt.unit).to_numpy())
    if (values := column.to_numpy()).dtype.kind in "iufb":
        return pl.Series(values, nan_to_null=True)
    cells = [
        None if is_missing else value.tolist() if hasattr(value, "tolist") else value
        for value, is_missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
    is_nested = any(isinstance(cell, dict | list) for cell in cells)
    return pl.Series(cells, dtype=pl.Object) if is_nested else series_of(cells)


def _open_workbook(source: Input, chosen: str | None, is_header: IsHeader) -> _FrameTable:
    """Open the chosen sheet, else the only one with a known header, else the first."""
    import fastexcel

    content, fault = source.whole(), "the workbook is damaged, encrypted or in the old xls format"
    errors = partial(library_errors, source.name, fault, "Save it as xlsx or CSV.")
    with errors():
        _check_workbook_size(source.name, content)
        book = fastexcel.read_excel(content)
    if chosen is not None and chosen not in book.sheet_names:
        raise InputError(f"{source.name}: {unknown_name('sheet', chosen, book.sheet_names)}")
    sheets = {}
    for title in book.sheet_names if chosen is None else [chosen]:
        with errors():
            cells = pl.DataFrame(book.load_sheet(title, header_row=None, skip_rows=0, dtypes="string"))
        if cells.width and cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "").any()).item():
            name = f"{source.name}, sheet {title}" if len(book.sheet_names) > 1 else source.name
            sheets[title] = _sheet_table(name, cells, is_header)
    if not sheets:
        raise InputError(f"{source.name} is empty. Give a workbook with a header and at least one row.")
    titles = [title for title, sheet in sheets.items() if is_header(sheet.columns)] or list(sheets)[:1]
    if len(titles) > 1:
        raise InputError(
            f"{source.name} has such a table in several sheets: {', '.join(titles)}. Choose one with --sheet."
        )
    return sheets[titles[0]]


def _sheet_table(name: str, cells: pl.DataFrame, is_header: IsHeader) -> _FrameTable:
    """The header is the first row with known names, and failing that the first that is over half full."""
    text = pl.all().cast(pl.String).fill_null("").str.strip_chars()
    # The library prints nine decimals, which for a Unix time is more than its float knows.
    is_long, shortest = text.str.contains(r"^[0-9]{7,15}\.[0-9]{4,}$"), text.cast(pl.Float64, strict=False)
    cells = cells.select(pl.when(is_long).then(shortest.cast(pl.String)).otherwise(text))
    filled = cells.with_row_index("row", offset=1).filter(pl.any_horizontal(pl.exclude("row") != ""))
    row_numbers, cells = filled["row"], filled.drop("row")
    top = [list(row) for row in cells.head(MAX_TITLE_ROWS + 1).rows()]
    header = next((place for place, row in enumerate(top) if is_header(row)), None)
    if header is None:
        widths = [sum(map(bool, row)) for row in top]
        header = next(place for place, width in enumerate(widths) if 2 * width > max(widths))
    header_place, rows = f"{name}, row {row_numbers[header]}", cells.slice(header + 1)
    check_header(header_place, top[header], top[:header])

    def load(column: int, start: int, size: int) -> pl.Series:
        return rows.to_series(column).slice(start, size)

    return _FrameTable(name, header_place, "xlsx", top[header], row_numbers[header + 1 :], load)


def _check_workbook_size(name: str, content: bytes) -> None:
    """The library holds every cell of a sheet's rectangle, and ends the process if memory runs out."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(f"{name} is a zip archive but not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        if sum(member.file_size for member in archive.infolist()) > MAX_HELD_BYTES:
            raise InputError(f"{name} unpacks to over {format_binary_size(MAX_HELD_BYTES)}, the limit. Save it as CSV.")
        sheets = (member for member in archive.namelist() if "worksheets/" in member and member.endswith(".xml"))
        if any(_spanned_cells(archive, sheet) > MAX_SHEET_CELLS for sheet in sheets):
            raise InputError(
                f"{name} has a sheet that spans over {MAX_SHEET_CELLS:,} cells, the limit. Save it as CSV."
            )


def _spanned_cells(archive: zipfile.ZipFile, member: str) -> int:
    rows = columns = 0
    with archive.open(member) as sheet:
        tail = b""
        while chunk := sheet.read(CHUNK_BYTES):
            text, tail = tail + chunk, chunk[-32:]
            rows = max(rows, *map(int, set(_ROW_IN_SHEET.findall(text))), 0)
            columns = max(columns, *map(_column_number, set(_COLUMN_IN_SHEET.findall(text))), 0)
    return rows * columns


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))
