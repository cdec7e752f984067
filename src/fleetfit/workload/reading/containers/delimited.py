"""CSV and its kin. Polars reads each regular block; the csv module, which counts lines, takes over from odd ones."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice

import numpy as np
import polars as pl

from fleetfit.limits import MAX_LINE_BYTES
from fleetfit.workload.reading.clocks import MAX_EXACT_FLOAT_S
from fleetfit.workload.reading.containers.header import SEPARATORS, check_header, find_header, split_rows
from fleetfit.workload.reading.containers.row_walk import Shape, Walk, end_outside_quotes, with_stray_quotes_escaped
from fleetfit.workload.reading.names import Names
from fleetfit.workload.reading.table import (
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
from fleetfit.workload.reading.text_blocks import SAMPLE_BYTES, Text, count_bytes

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
