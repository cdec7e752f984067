"""Excel workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

import fastexcel
import polars as pl

from fleetfit.errors import InputError, unknown_name
from fleetfit.limits import MAX_HELD_BYTES, MAX_SHEET_CELLS
from fleetfit.units import format_binary_size
from fleetfit.workload.reading.containers.frames import FrameTable
from fleetfit.workload.reading.containers.header import MAX_TITLE_ROWS, check_header
from fleetfit.workload.reading.inputs import CHUNK_BYTES, Input
from fleetfit.workload.reading.table import Wanted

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
    with _explained(source.name):
        _check_size(source.name, content)
        book = fastexcel.read_excel(content)
    if chosen is not None and chosen not in book.sheet_names:
        raise InputError(f"{source.name}: {unknown_name('sheet', chosen, book.sheet_names)}")
    sheets = {}
    for title in book.sheet_names if chosen is None else [chosen]:
        with _explained(source.name):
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
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt):
        raise
    except BaseException:  # A panic of the library is no Exception.
        raise InputError(
            f"cannot read {name}: the workbook is damaged, encrypted or in the old xls format. Save it as xlsx or CSV."
        ) from None
