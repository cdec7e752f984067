"""CSV and its kin.

The header is the first line that has known names, which also shows the separator. Polars parses each regular block of
rows below it. Any other block goes to the csv module, which is slower but can name the line of a bad row and go on.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fleetfit.errors import MAX_COLUMNS, MAX_LINE_BYTES, InputError
from fleetfit.text import is_value, quoted
from fleetfit.units import format_count
from fleetfit.workload.inputs import SAMPLE_BYTES, Text, count_bytes
from fleetfit.workload.read.table import (
    MAX_EXACT_FLOAT_S,
    SAMPLE_ROWS,
    Batch,
    HeadedTable,
    IsHeader,
    Names,
    NumberTypes,
    OnBadRow,
    ignore,
    refuse,
)

MAX_TITLE_ROWS = 100

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces", ":": "colons"}
_TOP_LINES = 1_000
# A prompt may hold separators, but not so many that their cells would fill the memory.
_MAX_SEPARATORS_IN_LINE = 10_000_000
_NUMBER = re.compile(r"\s*[\d.,]+\s*")
# This is what psql, MySQL and Markdown draw around the rows of a table.
_RULING = re.compile(r"[+: ]*---[-+: ]*|\([0-9]+ rows?\)")


class CsvTable(HeadedTable):
    text: Text
    separator: str

    def __init__(self, text: Text, is_header: IsHeader) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        self.text, self.name = text, text.name
        first_line, lines = _top_lines(text)
        start, end, self.separator, self.columns = _find_header(lines, is_header)
        self.kind = {",": "CSV", "\t": "TSV"}.get(self.separator, f"CSV with {_SEPARATORS[self.separator]}")
        self.header_place = f"{self.name}, line {first_line + start}"
        self._first_row_line = first_line + end
        check_header(self.header_place, self.columns, [line.strip().split(self.separator) for line in lines[:start]])
        self._sample: list[list[str]] = []
        with suppress(csv.Error):
            self._sample += filter(None, islice(_reader(lines, end, self.separator), SAMPLE_ROWS))
        if self._sample and all(len(cells) == len(self.columns) + 1 and not cells[-1] for cells in self._sample):
            self.columns = [*self.columns, ""]  # The rows end with a separator, and the header does not.
        # A row may lack the cells after the last column that has a name.
        self._fewest_cells = 1 + max((place for place, name in enumerate(self.columns) if name), default=0)

    def names(self) -> Names:
        # Only a cell that holds an object adds a path.
        records = (dict(zip(self.columns, cells, strict=False)) for cells in self._sample if "{" in "".join(cells))
        return Names(self.columns, records)

    def count_rows(self) -> int:
        return self.text.count_lines() - self._first_row_line + 1

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        for first_line, block in self._blocks():
            yield from ((f"{self.name}, line {line}", cells) for line, cells in self._split(first_line, block, refuse))

    def batches(self, on_bad_row: OnBadRow, number_types: NumberTypes | None = None) -> Iterator[Batch]:
        types = number_types or {}
        for first_line, block in self._blocks():
            frame = None
            if self._suits_polars(block):
                frame = self._parse(block, types)
                if frame is None and types:
                    # Times that a float cannot hold in this block will not fit one in the next.
                    types = {name: kind for name, kind in types.items() if kind != pl.Float64}
                    frame = self._parse(block, {})
            if frame is None or (frame := self._regular_rows(block, frame)) is None:
                rows = (cells for _, cells in self._split(first_line, block, on_bad_row))
                frame = pl.DataFrame(list(zip(*rows, strict=True)), orient="col")
            if frame.height:
                yield Batch(self.columns, frame.height, frame.to_series, partial(self._place, first_line, block))

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Yield the text under the header in blocks of whole rows, each after the number of its first line."""
        line, pending = self._first_row_line, b""
        for first_line, block in self.text.blocks():
            if first_line < self._first_row_line:
                first_line, block = self._first_row_line, block.split(b"\n", self._first_row_line - first_line)[-1]
            line, pending = first_line - pending.count(b"\n"), pending + block
            end = _end_outside_quotes(pending)
            rows, pending = pending[:end], pending[end:]
            if rows and not rows.isspace():
                yield line, rows
            if pending:
                line += rows.count(b"\n")
            if len(pending) >= MAX_LINE_BYTES:
                raise self.text.row_too_long(line)
        if pending:
            yield line, pending

    def _place(self, first_line: int, block: bytes, row: int) -> str:
        lines = (line for line, _ in self._split(first_line, block, ignore))
        return f"{self.name}, line {next(islice(lines, row, None), first_line)}"

    def _suits_polars(self, block: bytes) -> bool:
        separator = self.separator.encode()
        if separator == b" " or (separator == b"|" and b"---" in block):
            return False  # Spaces may be padding, and bars may come with rulings.
        if b'"' in block and re.search(rb'(?:%s|\n|^) +"[^"]' % re.escape(separator), block):
            return False  # After a space, Polars would keep the quotes as text.
        # Polars would fill each of a great many blank lines with cells.
        return len(self.columns) <= 4 or count_bytes(block, b"\n") * len(self.columns) <= 4 * len(block)

    def _parse(self, block: bytes, types: NumberTypes) -> pl.DataFrame | None:
        """Return the block as Polars reads it, or None if it fails or a float is too large to be exact."""
        schema = {str(place): types.get(name, pl.String) for place, name in enumerate(self.columns)}
        # Polars takes some first bytes for the mark of a compression or an encoding, so a line goes above them.
        header = b"" if block[:1].isdigit() else (self.separator.join(schema) + "\n").encode()
        try:
            frame = pl.read_csv(header + block, has_header=bool(header), schema=schema, separator=self.separator)
        except pl.exceptions.PolarsError:
            return None
        floats = (column.to_numpy() for column in frame.iter_columns() if column.dtype == pl.Float64)
        return frame if all(np.abs(values).max(initial=0) < MAX_EXACT_FLOAT_S for values in floats) else None

    def _regular_rows(self, block: bytes, frame: pl.DataFrame) -> pl.DataFrame | None:
        """Return what Polars read without its blank rows, or None if it may have misread a row."""
        if self.separator == "\t" and b'"' in block and frame.height != count_bytes(block, b"\n"):
            return None  # A stray quote may have swallowed rows.
        if pl.Int32 in frame.dtypes and not any(frame.null_count().row(0)):
            return frame
        filled, first = frame, frame.to_series(0)
        is_text = first.dtype == pl.String
        # If the first column holds only numbers, no row is blank or the header of a file that was appended.
        if first.has_nulls() or (is_text and not "!" <= str(first.min()) <= str(first.max()) < ":"):
            if is_text and first.str.strip_chars("\ufeff \t").is_in(self.columns).any():
                return None
            filled = frame.filter(pl.any_horizontal(pl.all().cast(pl.String).fill_null("").str.strip_chars() != ""))
        if not filled.to_series(-1).has_nulls():
            return filled
        # Polars pads a short row with nulls, which only a count of the separators tells from blank cells.
        separators = count_bytes(block, self.separator.encode())
        if b'"' in block:
            texts = (column for column in frame.iter_columns() if column.dtype == pl.String)
            separators -= sum(int(text.str.count_matches(self.separator, literal=True).sum()) for text in texts)
        return frame if filled.height == frame.height and separators == frame.height * (frame.width - 1) else None

    def _split(self, first_line: int, block: bytes, on_bad_row: OnBadRow) -> Iterator[tuple[int, list[str]]]:
        """Yield the line and the cells of each row, with one cell for each column."""
        width = len(self.columns)
        for line, cells in self._records(first_line, block, on_bad_row):
            content = "".join(cells).strip()
            if not content or _RULING.fullmatch(content):
                continue
            if self._fewest_cells <= len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) == width + 1 and self.separator == " " and not cells[-1]:
                cells.pop()
            if self._is_appended_header(line, cells):
                continue
            if len(cells) == width:
                yield line, cells
            else:
                on_bad_row(self._wrong_width(line, cells))

    def _is_appended_header(self, line: int, cells: list[str]) -> bool:
        """Another order of columns is no bad row to skip, since every row after it would be misread."""
        if cells[0].strip("\ufeff \t") not in self.columns:
            return False
        names = [cell.strip("\ufeff \t") for cell in cells]
        if names != self.columns and sorted(names) == sorted(self.columns):
            raise InputError(
                f"{self.name}, line {line}: a second header has the columns in another order. "
                "Give the files separately, rather than joined."
            )
        return names == self.columns

    def _records(self, first_line: int, block: bytes, on_bad_row: OnBadRow) -> Iterator[tuple[int, list[str]]]:
        """Yield what the csv module reads. An error costs only one line, as an open quote would swallow good rows."""
        lines, start = _lines_of(block), 0
        while start < len(lines):
            offset, reader = start, _reader(lines, start, self.separator)
            try:
                for cells in reader:
                    end = offset + reader.line_num
                    if end > start + 1 and all(map(self._is_whole_tsv_row, filter(str.strip, lines[start:end]))):
                        raise csv.Error("a quote has swallowed rows")
                    yield first_line + start, cells
                    start = end
            except csv.Error as error:
                if self._is_whole_tsv_row(lines[start]):
                    # Databases write TSV without quoting, so a quote there is only text.
                    yield first_line + start, lines[start].rstrip("\r\n").split("\t")
                else:
                    fault = f"not valid CSV ({str(error).partition(' - ')[0]})"
                    remedy = "Close every quote, and double any within."
                    on_bad_row(InputError(f"{self.name}, line {first_line + start}: {fault}. {remedy}"))
                start += 1

    def _is_whole_tsv_row(self, line: str) -> bool:
        return self.separator == "\t" and line.count("\t") == len(self.columns) - 1

    def _wrong_width(self, line: int, cells: list[str]) -> InputError:
        shown = quoted(self.separator.join(cells), 60) if all(map(is_value, cells)) else "the row"
        return InputError(
            f"{self.name}, line {line}: {shown} has {format_count(len(cells), 'field')}, but the header has "
            f"{len(self.columns)}. Give each column one value, and quote any that holds {_SEPARATORS[self.separator]}."
        )


def check_header(place: str, names: Sequence[str], rows_above: Sequence[Sequence[str]]) -> None:
    """Refuse a header that is too wide, or that has rows of data above it, which would be lost as titles."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: the header has over {MAX_COLUMNS:,} columns, the limit. Keep those that matter.")
    for cells in rows_above:
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if len(cells) == len(names) and numbers >= max(2, sum(map(bool, cells)) / 2):
            raise InputError(f"{place}: there are rows of numbers above this header. Move it up, or remove them.")


class _Header(NamedTuple):
    """A row that may be the header. It takes the lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    separator: str
    names: list[str]


def _find_header(lines: list[str], is_header: IsHeader) -> _Header:
    """Return the first row with known names, and failing that the first that is as wide as the rows below it."""
    found: dict[str, list[_Header]] = {separator: [] for separator in _SEPARATORS}
    filled = list(islice((start for start, line in enumerate(lines) if line.strip()), MAX_TITLE_ROWS + 1))
    for start in filled:
        for separator, rows in found.items():
            if separator in lines[start] and (not rows or rows[-1].end <= start):
                with suppress(csv.Error):
                    reader = _reader(lines, start, separator)
                    names = [name.strip() for name in next(reader)]
                    rows.append(_Header(start, start + reader.line_num, separator, names))
                    if len(names) > MAX_COLUMNS or is_header(names):
                        return rows[-1]
    likely = [header for separator in ",\t;|" if (header := _first_of_usual_width(found[separator]))]
    one_column = _Header(filled[0], filled[0] + 1, ",", [lines[filled[0]].strip()])
    return min(likely, key=lambda header: (header.start, -len(header.names)), default=one_column)


def _first_of_usual_width(rows: list[_Header]) -> _Header | None:
    rows = [row for row in rows if sum(map(bool, row.names)) > 1]
    if not rows:
        return None
    widths = Counter(len(row.names) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    first = next(row for row in rows if len(row.names) == usual)
    # If that row already holds values, the header above it has another width, and the rows are reported against it.
    has_values = any(_NUMBER.fullmatch(name) for name in first.names)
    return rows[max(0, rows.index(first) - 1)] if has_values else first


def _top_lines(text: Text) -> tuple[int, list[str]]:
    """Return the number of the first line that is not blank, and the lines from there on in which to find a header."""
    first_line, lines, size = 1, list[str](), 0
    for line, block in text.blocks(SAMPLE_BYTES):
        if not lines:
            content = block.decode()
            blank = content.count("\n", 0, len(content) - len(content.lstrip()))
            first_line, block = line + blank, block.split(b"\n", blank)[-1] if content.strip() else b""
        lines += _lines_of(block, _TOP_LINES - len(lines))
        size += len(block)
        if len(lines) >= _TOP_LINES or size > 16 * SAMPLE_BYTES:
            break
    return first_line, lines or ["?"]


def _lines_of(block: bytes, limit: int | None = None) -> list[str]:
    return list(map(bytes.decode, islice(io.BytesIO(block), limit)))


def _reader(lines: list[str], start: int, separator: str) -> Any:
    """Return a csv reader of the lines from `start` on."""

    def bounded() -> Iterator[str]:
        for line in map(lines.__getitem__, range(start, len(lines))):
            if len(line) > _MAX_SEPARATORS_IN_LINE and line.count(separator) > _MAX_SEPARATORS_IN_LINE:
                raise csv.Error(f"over {MAX_COLUMNS:,} columns, the limit")
            yield line

    return csv.reader(bounded(), delimiter=separator, strict=True, skipinitialspace=True)


def _end_outside_quotes(block: bytes) -> int:
    """Return the end of the last line at which every quote is closed."""
    end = len(block)
    is_open = b'"' in block and count_bytes(block, b'"') % 2 == 1
    while is_open:
        start = block.rfind(b"\n", 0, block.rfind(b'"', 0, end)) + 1
        is_open ^= block.count(b'"', start, end) % 2 == 1
        end = start
    return end
