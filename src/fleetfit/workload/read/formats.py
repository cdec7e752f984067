"""The containers of rows, told apart by their first bytes. A new one is a module and a line of `open_table`."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from fleetfit.errors import InputError, unknown_name
from fleetfit.limits import MAX_HELD_BYTES, MAX_SHEET_CELLS
from fleetfit.units import format_binary_size
from fleetfit.workload.read.cells import text_of
from fleetfit.workload.read.csv_table import MAX_TITLE_ROWS, check_header
from fleetfit.workload.read.inputs import CHUNK_BYTES, Input, Text
from fleetfit.workload.read.names import Names
from fleetfit.workload.read.table import (
    NONE_LIKELY,
    SAMPLE_ROWS,
    Batch,
    ColumnBatch,
    EmptyFileError,
    Likely,
    OnBadRow,
    Table,
    Wanted,
    series_of,
)

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(source: Input, wanted: Wanted) -> Table:
    start = source.start()
    if start.startswith(b"PAR1"):
        return open_parquet(source)
    if start.startswith(_WORKBOOK_MARKS):
        return open_workbook(source, wanted)
    text = Text(source, wanted.settings.encoding)
    head = text.head()
    if not head:
        raise EmptyFileError(f"{source.name} is empty. Give a file with a header and at least one row.")
    if _is_json(head):
        from fleetfit.workload.read.json_table import JsonTable

        return JsonTable(text, head)
    from fleetfit.workload.read.csv_table import DelimitedTable

    return DelimitedTable(text, wanted)


def _is_json(head: bytes) -> bool:
    if head.startswith(b"["):
        # Not a title in brackets.
        return head[1:].lstrip()[:1] in (b"", *(bytes([char]) for char in b'{["]0123456789'))
    # A log that was cut may start within a line.
    lines = head.split(b"\n", 2)
    return head.startswith(b"{") or (len(lines) > 1 and lines[1].startswith(b'{"') and lines[1].rstrip().endswith(b"}"))


_BATCH_ROWS = 500_000
# Nested cells become Python objects.
_NESTED_BATCH_ROWS = 50_000

# A column's name, the first row and the number of rows.
_Load = Callable[[str, int, int], pl.Series]


class FrameTable(Table):
    def __init__(
        self,
        name: str,
        kind: str,
        columns: list[str],
        rows: int,
        load: _Load,
        place: Callable[[int], str] | None = None,
    ) -> None:
        self.name = self.header_place = name
        self.columns, self._kind, self._rows, self._load = columns, kind, rows, load
        self._place = place or (lambda row: f"{name}, row {row + 1}")

    @property
    def format(self) -> str:
        return self._kind

    @cached_property
    def names(self) -> Names:
        sample = self._batch(0, SAMPLE_ROWS).records()
        self.first_record = {}
        return Names(self.columns, sample)

    def count_rows(self) -> int:
        return self._rows

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """The place and the text of each row."""
        batch = self._batch(0, self._rows)
        columns = [text_of(batch.cells(name)).to_list() for name in self.columns]
        return ((self._place(row), list(cells)) for row, cells in enumerate(zip(*columns, strict=True)))

    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        is_flat = len(self.names.paths) <= len(self.columns)
        size = _BATCH_ROWS if is_flat else _NESTED_BATCH_ROWS
        return (self._batch(start, size) for start in range(0, self._rows, size))

    def _batch(self, start: int, size: int) -> Batch:
        size = min(size, self._rows - start)
        load = cache(lambda name: self._load(name, start, size))
        return ColumnBatch(self.columns, size, load, lambda row: self._place(start + row))


def open_parquet(source: Input) -> Table:
    content = Path(source.path).absolute() if source.is_plain_file else source.whole()
    with _explained(source.name, "Parquet file"):
        scan = pl.scan_parquet(content, glob=False, hive_partitioning=False)
    return _lazy_table(source.name, "Parquet", "Parquet file", scan)


def open_frame(name: str, frame: Any) -> Table:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        with _explained(name, "frame"):
            # A query may give its rows in another order each time, so it is run once.
            return _lazy_table(name, "Polars frame", "frame", frame.lazy().collect().lazy())
    if frame.index.dtype.kind in "Mm" or any(name is not None for name in frame.index.names):
        has_name = frame.index.names != [None]
        frame = frame.reset_index(names=None if has_name else "timestamp", allow_duplicates=True)
    columns = [str(column) for column in frame.columns]

    def load(column: str, start: int, size: int) -> pl.Series:
        return _from_pandas(frame.iloc[start : start + size, columns.index(column)])

    return FrameTable(name, "pandas frame", columns, len(frame), load)


def _lazy_table(name: str, kind: str, noun: str, scan: pl.LazyFrame) -> Table:
    with _explained(name, noun):
        columns, rows = scan.collect_schema().names(), scan.select(pl.len()).collect().item()

    def load(column: str, start: int, size: int) -> pl.Series:
        with _explained(name, noun):
            cells = scan.select(pl.nth(columns.index(column))).slice(start, size).collect().to_series()
            if len(cells) != size:
                raise OSError("it has fewer rows than it states")
            return (
                series_of([text and text.decode(errors="replace") for text in cells])
                if cells.dtype == pl.Binary
                else cells
            )

    return FrameTable(name, kind, columns, rows, load)


def _from_pandas(column: Any) -> pl.Series:
    """Through NumPy, as the conversion of Polars needs PyArrow."""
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


@contextmanager
def _explained(name: str, noun: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(
            f"cannot read {name}: the {noun} is damaged or incomplete ({reason}). Make it again."
        ) from None


_CELL_COLUMN = re.compile(rb"""r=["']([A-Za-z]{1,7})\d""")
_ROW = re.compile(rb"""r=["'][A-Za-z]*(\d{1,12})""")


class Sheet(FrameTable):
    def __init__(self, name: str, cells: pl.DataFrame, wanted: Wanted) -> None:
        cells = cells.select(_tidied(pl.nth(place)) for place in range(cells.width))
        filled = cells.with_row_index("row", offset=1).filter(pl.any_horizontal(pl.exclude("row") != ""))
        self._row_numbers, cells = filled["row"], filled.drop("row")
        top = [list(row) for row in cells.head(MAX_TITLE_ROWS + 1).rows()]
        header = next((at for at, row in enumerate(top) if wanted.is_header(row)), None)
        self.has_wanted_header = header is not None
        if header is None:
            widths = [sum(map(bool, row)) for row in top]
            header = next(at for at, width in enumerate(widths) if 2 * width > max(widths))
        self._cells = cells.slice(header + 1)
        super().__init__(
            name,
            "xlsx",
            top[header],
            self._cells.height,
            lambda column, start, size: self._cells.to_series(self.columns.index(column)).slice(start, size),
            lambda row: f"{name}, row {self._row_numbers[header + 1 + row]}",
        )
        self.header_place = f"{name}, row {self._row_numbers[header]}"
        check_header(self.header_place, self.columns, top[:header])


def open_workbook(source: Input, wanted: Wanted) -> Sheet:
    """The sheet that was asked for; else the only one with the wanted header; else the first."""
    content, chosen = source.whole(), wanted.settings.sheet
    with _workbook_errors(source.name):
        _check_size(source.name, content)
        book = fastexcel.read_excel(content)
    if chosen is not None and chosen not in book.sheet_names:
        raise InputError(f"{source.name}: {unknown_name('sheet', chosen, book.sheet_names)}")
    sheets = {}
    for title in book.sheet_names if chosen is None else [chosen]:
        with _workbook_errors(source.name):
            cells = pl.DataFrame(book.load_sheet(title, header_row=None, skip_rows=0, dtypes="string"))
        if cells.width and cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "").any()).item():
            name = f"{source.name}, sheet {title}" if len(book.sheet_names) > 1 else source.name
            sheets[title] = Sheet(name, cells, wanted)
    if not sheets:
        raise InputError(f"{source.name} is empty. Give a workbook with a header and at least one row.")
    titles = [title for title, sheet in sheets.items() if sheet.has_wanted_header] or list(sheets)[:1]
    if len(titles) > 1:
        raise InputError(
            f"{source.name} has such a table in several sheets: {', '.join(titles)}. Choose one with --sheet."
        )
    return sheets[titles[0]]


def _tidied(cells: pl.Expr) -> pl.Expr:
    """The library prints nine decimals, which for a Unix time is more than its float knows."""
    text = cells.cast(pl.String).fill_null("").str.strip_chars()
    shortest = text.cast(pl.Float64, strict=False).cast(pl.String)
    return pl.when(text.str.contains(r"^[0-9]{7,15}\.[0-9]{4,}$")).then(shortest).otherwise(text)


def _check_size(name: str, content: bytes) -> None:
    """The library holds every cell of a sheet's rectangle, and ends the process if memory runs out."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(f"{name} is a zip archive but not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        if sum(member.file_size for member in archive.infolist()) > MAX_HELD_BYTES:
            raise InputError(f"{name} unpacks to over {format_binary_size(MAX_HELD_BYTES)}, the limit. Save it as CSV.")
        for member in archive.namelist():
            if "worksheets/" in member and member.endswith(".xml") and _cells_of(archive, member) > MAX_SHEET_CELLS:
                raise InputError(
                    f"{name} has a sheet that spans over {MAX_SHEET_CELLS:,} cells, the limit. Save it as CSV."
                )


def _cells_of(archive: zipfile.ZipFile, member: str) -> int:
    rows = columns = 0
    with archive.open(member) as sheet:
        tail = b""
        while chunk := sheet.read(CHUNK_BYTES):
            text, tail = tail + chunk, chunk[-32:]
            rows = max(rows, *map(int, set(_ROW.findall(text))), 0)
            columns = max(columns, *map(_column_number, set(_CELL_COLUMN.findall(text))), 0)
    return rows * columns


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))


@contextmanager
def _workbook_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt):
        raise
    except BaseException:  # A panic of the library is no Exception.
        raise InputError(
            f"cannot read {name}: the workbook is damaged, encrypted or in the old xls format. Save it as xlsx or CSV."
        ) from None
