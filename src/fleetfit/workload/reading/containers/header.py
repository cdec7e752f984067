"""Finds the header of a table under any titles, and the separator of a text table."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fleetfit.errors import InputError
from fleetfit.limits import MAX_COLUMNS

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
