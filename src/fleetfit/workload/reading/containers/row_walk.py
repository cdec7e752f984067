"""The rows of a text table one by one, with their lines."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.units import format_count
from fleetfit.workload.reading.containers.header import SEPARATORS, split_rows
from fleetfit.workload.reading.privacy import is_value
from fleetfit.workload.reading.table import OnBadRow
from fleetfit.workload.reading.text_blocks import count_bytes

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
