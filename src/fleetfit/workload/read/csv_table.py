"""Finds the header of a table under any titles, and the separator of a text table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from fleetfit.errors import InputError
from fleetfit.limits import MAX_COLUMNS, MAX_LINE_BYTES
from fleetfit.text import quoted
from fleetfit.units import format_count
from fleetfit.workload.read.clocks import MAX_EXACT_FLOAT_S
from fleetfit.workload.read.inputs import SAMPLE_BYTES, Text, count_bytes
from fleetfit.workload.read.names import Names, is_value
from fleetfit.workload.read.table import (
    NONE_LIKELY,
    SAMPLE_ROWS,
    Batch,
    ColumnBatch,
    Likely,
    OnBadRow,
    Table,
    Wanted,
    ignore,
    refuse,
)

SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces", ":": "colons"}
MAX_TITLE_ROWS = 100

_MAX_SEPARATORS = 10_000_000
_NUMBER = re.compile(r"\s*[\d.,]+\s*")


class Header(NamedTuple):
    """It takes the lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    separator: str
    names: list[str]


def split_rows(lines: Iterator[str], separator: str) -> "Iterator[list[str]]":
    return csv.reader(_bounded(lines, separator), delimiter=separator, strict=True, skipinitialspace=True)


def _bounded(lines: Iterator[str], separator: str) -> Iterator[str]:
    """A prompt may hold separators, but not so many that their cells would fill the memory."""
    for line in lines:
        if len(line) > _MAX_SEPARATORS and line.count(separator) > _MAX_SEPARATORS:
            raise csv.Error(f"over {MAX_COLUMNS:,} columns, the limit")
        yield line


def find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> Header:
    """The first line with the wanted names; else the first that is as wide as the rows below it."""
    found: dict[str, list[Header]] = {separator: [] for separator in SEPARATORS}
    filled = list(islice((start for start, line in enumerate(lines) if line.strip()), MAX_TITLE_ROWS + 1))
    for start in filled:
        for separator, rows in found.items():
            if separator in lines[start] and (not rows or rows[-1].end <= start):
                with suppress(csv.Error):
                    row = _row_at(lines, start, separator)
                    if len(row.names) > MAX_COLUMNS or is_header(row.names):
                        return row
                    rows.append(row)
    likely = [header for separator in ",\t;|" if (header := _first_of_usual_width(found[separator]))]
    plain = Header(filled[0], filled[0] + 1, ",", [lines[filled[0]].strip()])
    return min(likely, key=lambda header: (header.start, -len(header.names)), default=plain)


def check_header(place: str, names: Sequence[str], rows_above: Sequence[Sequence[str]]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: the header has over {MAX_COLUMNS:,} columns, the limit. Keep those that matter.")
    for cells in rows_above:
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if len(cells) == len(names) and numbers >= max(2, sum(map(bool, cells)) / 2):
            raise InputError(f"{place}: there are rows of numbers above this header. Move it up, or remove them.")


def _row_at(lines: list[str], start: int, separator: str) -> Header:
    reader = csv.reader(islice(lines, start, None), delimiter=separator, strict=True, skipinitialspace=True)
    names = [name.strip() for name in next(reader)]
    return Header(start, start + reader.line_num, separator, names)


def _first_of_usual_width(rows: list[Header]) -> Header | None:
    rows = [row for row in rows if sum(map(bool, row.names)) > 1]
    if not rows:
        return None
    widths = Counter(len(row.names) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    first = next(row for row in rows if len(row.names) == usual)
    # Where that is already a row of values, the header is the odd one, and the rows are reported against it.
    is_values = any(_NUMBER.fullmatch(name) for name in first.names)
    return rows[max(0, rows.index(first) - 1)] if is_values else first


# What psql, MySQL and Markdown draw around the rows of a table.
_RULING = re.compile(r"[+: ]*---[-+: ]*|\([0-9]+ rows?\)")
_CELL_WITH_QUOTE = re.compile(rb'(?<![^\t\n])[^\t\r\n"]*+"[^\t\r\n]*')


class Shape(NamedTuple):
    name: str
    separator: str
    columns: list[str]
    # A row may lack the cells after this one.
    last_named: int

    def fitted(self, line: int, cells: list[str], on_bad_row: OnBadRow) -> list[str] | None:
        """One cell a column; None for a blank row, a ruling, a bad row, or the header of a file that was appended."""
        width = len(self.columns)
        content = "".join(cells).strip()
        if not content or _RULING.fullmatch(content):
            return None
        if self.last_named < len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) == width + 1 and self.separator == " " and not cells[-1]:
            cells.pop()
        if len(cells) != width:
            on_bad_row(self._misfit(line, cells))
            return None
        is_header = cells[0].strip("\ufeff \t") == self.columns[0] and [*map(str.strip, cells[1:])] == self.columns[1:]
        return None if is_header else cells

    def _misfit(self, line: int, cells: list[str]) -> InputError:
        row = self.separator.join(cells)
        shown = quoted(row, 60) if all(map(is_value, cells)) else "the row"
        return InputError(
            f"{self.name}, line {line}: {shown} has {format_count(len(cells), 'field')}, but the header has "
            f"{len(self.columns)}. Give each column one value, and quote any that holds {SEPARATORS[self.separator]}."
        )


class Walk:
    """The rows of a block, each after its line. Unless the block is the last, it stops before a row that runs on."""

    def __init__(self, shape: Shape, line: int, block: bytes, on_bad_row: OnBadRow, *, is_last: bool) -> None:
        self._shape, self._line, self._block, self._on_bad_row, self._is_last = shape, line, block, on_bad_row, is_last
        self.used_bytes = len(block)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        shape, stream = self._shape, io.BytesIO(self._block)
        lines_read = 0

        def lines() -> Iterator[str]:
            nonlocal lines_read
            for text in iter(stream.readline, b""):
                lines_read += 1
                yield text.decode()

        rows = split_rows(lines(), shape.separator)
        while (start := stream.tell()) < len(self._block):
            line = self._line + lines_read
            try:
                cells = shape.fitted(line, next(rows), self._on_bad_row)
            except csv.Error as error:
                if not self._is_last and ("end of data" in str(error)):
                    self.used_bytes = start
                    return
                fault = str(error).partition(" - ")[0]
                self._on_bad_row(
                    InputError(
                        f"{shape.name}, line {line}: not valid CSV ({fault}). Close every quote, and double any within."
                    )
                )
                # Only the first line is given up, as an open quote would swallow good rows.
                stream.seek(start)
                stream.readline()
                lines_read = line - self._line + 1
                rows = split_rows(lines(), shape.separator)
                continue
            if cells is not None:
                yield line, cells


def with_stray_quotes_escaped(block: bytes, width: int) -> bytes:
    """Databases write TSV without quoting, where two prompts that each hold a quote would swallow the rows between.

    Where every line has the tabs of a whole row, no cell runs on to the next line.
    """
    if b'"' not in block:
        return block
    lines = block.splitlines()
    if any(line and line.count(b"\t") != width - 1 for line in lines):
        return block
    last_cell = lines[-1].rpartition(b"\t")[2]
    may_run_on = last_cell.startswith(b'"') and b'"' not in last_cell[1:].replace(b'""', b"")
    end = block.rfind(last_cell) if may_run_on else len(block)
    return _CELL_WITH_QUOTE.sub(_quoted_cell, block[:end]) + block[end:]


def _quoted_cell(match: re.Match[bytes]) -> bytes:
    cell = match[0].strip(b" ")
    is_quoted = len(cell) > 1 and cell[:1] == cell[-1:] == b'"' and b'"' not in cell[1:-1].replace(b'""', b"")
    return match[0] if is_quoted else b'"' + cell.replace(b'"', b'""') + b'"'


def end_outside_quotes(block: bytes) -> int:
    """The end of the last line that closes every quote."""
    end = len(block)
    is_open = b'"' in block and count_bytes(block, b'"') % 2 == 1
    while is_open:
        start = block.rfind(b"\n", 0, block.rfind(b'"', 0, end)) + 1
        is_open ^= block.count(b'"', start, end) % 2 == 1
        end = start
    return end


_HEADER_LINES = 1_000


class DelimitedTable(Table):
    separator: str

    def __init__(self, text: Text, wanted: Wanted) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        self._text, self.name = text, text.name
        first_line, lines = _first_lines(text)
        header = find_header(lines, wanted.is_header)
        self.separator, self.columns = header.separator, header.names
        self.header_place = f"{self.name}, line {first_line + header.start}"
        self._first_row_line = first_line + header.end
        above = [line.strip().split(self.separator) for line in lines[: header.start]]
        check_header(self.header_place, self.columns, above)
        self._sample: list[list[str]] = []
        with suppress(csv.Error):
            self._sample += islice(split_rows(iter(lines[header.end :]), self.separator), SAMPLE_ROWS)
        rows = [cells for cells in self._sample if cells]
        if rows and all(len(cells) == len(self.columns) + 1 and not cells[-1] for cells in rows):
            self.columns = [*self.columns, ""]  # Only the rows end with a separator.
        self._has_plain_times = True
        last_named = max((place for place, name in enumerate(self.columns) if name), default=0)
        self._shape = Shape(self.name, self.separator, self.columns, last_named)

    @property
    def format(self) -> str:
        kind = {",": "CSV", "\t": "TSV"}.get(self.separator) or f"CSV with {SEPARATORS[self.separator]}"
        return ", ".join(filter(None, [kind, self._text.encoding, self._text.source.compression]))

    @cached_property
    def names(self) -> Names:
        # Only a cell that holds an object adds a name.
        nested = [cells for cells in self._sample if "{" in "".join(cells)]
        return Names(self.columns, [dict(zip(self.columns, cells, strict=False)) for cells in nested])

    def count_rows(self) -> int:
        return self._text.count_lines() - self._first_row_line + 1

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """The place and the cells of each row."""
        lines = b"".join(block for _, block in self._blocks())
        for line, cells in Walk(self._shape, self._first_row_line, lines, refuse, is_last=True):
            yield f"{self.name}, line {line}", cells

    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        line, pending, tried_bytes = self._first_row_line, b"", 0
        for first_line, block in self._blocks():
            if not pending and block.isspace():
                continue
            if not pending and self.separator == "\t":
                block = with_stray_quotes_escaped(block, len(self.columns))
            line, pending = (line, pending + block) if pending else (first_line, block)
            # An open quote may run on for many blocks, which are not parsed again for each.
            if len(pending) < min(2 * tried_bytes, MAX_LINE_BYTES):
                continue
            batch, used = self._batch(line, pending, on_bad_row, likely, is_last=False)
            if used < len(pending):
                line += pending.count(b"\n", 0, used)
            pending = pending[used:]
            tried_bytes = len(pending)
            if batch.size:
                yield batch
            if tried_bytes >= MAX_LINE_BYTES:
                raise self._text.too_long(line)
        if pending and (batch := self._batch(line, pending, on_bad_row, likely, is_last=True)[0]).size:
            yield batch

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        for line, block in self._text.blocks():
            if line >= self._first_row_line:
                yield line, block
            elif rest := block.split(b"\n", self._first_row_line - line)[-1]:
                yield self._first_row_line, rest

    def _batch(
        self, line: int, block: bytes, on_bad_row: OnBadRow, likely: Likely, *, is_last: bool
    ) -> tuple[Batch, int]:
        """The block's whole rows, and the bytes that they take."""
        used = len(block) if is_last else end_outside_quotes(block)
        frame = self._read_regular(block[:used], likely) if used else None
        if frame is None:
            walk = Walk(self._shape, line, block, on_bad_row, is_last=is_last)
            columns = list(zip(*(cells for _, cells in walk), strict=True)) or [()] * len(self.columns)
            frame = pl.DataFrame([pl.Series(str(place), cells, pl.String) for place, cells in enumerate(columns)])
            used = walk.used_bytes
        place = partial(self._place, line, block, is_last)
        return ColumnBatch(
            self.columns, frame.height, lambda name: frame.to_series(self.columns.index(name)), place
        ), used

    def _place(self, line: int, block: bytes, is_last: bool, row: int) -> str:
        rows = iter(Walk(self._shape, line, block, ignore, is_last=is_last))
        return f"{self.name}, line {next(islice(rows, row, None), (line,))[0]}"

    def _read_regular(self, block: bytes, likely: Likely) -> pl.DataFrame | None:
        separator, has_quotes = self.separator.encode(), b'"' in block
        # After a space, Polars would keep quotes as text.
        if separator == b" " or (has_quotes and re.search(rb'(?:%s|\n|^) +"[^"]' % re.escape(separator), block)):
            return None
        if separator == b"|" and b"---" in block:
            return None  # It may have rulings.
        if len(self.columns) > 4 and count_bytes(block, b"\n") * len(self.columns) > 4 * len(block):
            return None  # Polars would fill each blank line with cells.
        frame = self._parsed(block, likely)
        if frame is None and likely != NONE_LIKELY:
            self._has_plain_times = False
            frame = self._parsed(block, NONE_LIKELY)
        if frame is None:
            return None
        if frame.null_count().sum_horizontal().item() == 0 and pl.Int32 in frame.dtypes:
            return frame  # No row is short, blank or a header.
        # Polars pads a short row with nulls, which only a count of separators tells from blank cells.
        has_blank_ends = frame.to_series(frame.width - 1).has_nulls()
        separators = count_bytes(block, separator) if has_blank_ends else 0
        if has_blank_ends and has_quotes:
            in_cells = frame.select(pl.col(pl.String).str.count_matches(self.separator, literal=True).sum())
            separators -= sum(in_cells.row(0)) if in_cells.width else 0
        records, first = frame.height, frame.to_series(0)
        # A number starts with none of the characters of a blank or of a repeated header.
        if first.has_nulls() or (first.dtype == pl.String and not "!" <= str(first.min()) <= str(first.max()) < ":"):
            if first.dtype == pl.String and (first.str.strip_chars("\ufeff \t") == self.columns[0]).any():
                return None
            frame = frame.filter(pl.any_horizontal(pl.all().cast(pl.String).fill_null("").str.strip_chars() != ""))
        if frame.height and frame.to_series(frame.width - 1).has_nulls():
            return frame if frame.height == records and separators == records * (frame.width - 1) else None
        return frame

    def _parsed(self, block: bytes, likely: Likely) -> pl.DataFrame | None:
        types = dict.fromkeys(likely.times if self._has_plain_times else (), pl.Float64)
        schema = {
            str(at): pl.Int32 if name in likely.counts else types.get(name, pl.String)
            for at, name in enumerate(self.columns)
        }
        try:
            # Polars takes some first bytes for the mark of a compression or an encoding, so a line goes above.
            header = b"" if block[:1].isdigit() else (self.separator.join(schema) + "\n").encode()
            frame = pl.read_csv(header + block, has_header=bool(header), schema=schema, separator=self.separator)
        except pl.exceptions.PolarsError:
            return None
        times = (column for column in frame.iter_columns() if column.dtype == pl.Float64)
        return frame if all(np.abs(column.to_numpy()).max(initial=0) < MAX_EXACT_FLOAT_S for column in times) else None


def _first_lines(text: Text) -> tuple[int, list[str]]:
    """The lines at the start of the text, after the number of the first."""
    first_line, lines, size = 1, list[str](), 0
    for line, block in text.blocks(SAMPLE_BYTES):
        if not lines:
            content = block.decode()
            blank = content.count("\n", 0, len(content) - len(content.lstrip()))
            first_line, block = line + blank, block.split(b"\n", blank)[-1] if content.strip() else b""
        lines += map(bytes.decode, islice(io.BytesIO(block), _HEADER_LINES - len(lines)))
        size += len(block)
        if len(lines) >= _HEADER_LINES or size > 16 * SAMPLE_BYTES:
            break
    return first_line, lines or ["?"]
