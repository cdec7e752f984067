"""Lines and tables on standard output. Text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence
from io import TextIOWrapper

from rich.console import Console
from rich.text import Text

from fleetfit.text import printable

# A cell or a part of a line: plain, or with a style.
Part = str | tuple[str, str]

_VERDICT_STYLES = {"pass": "green", "marginal": "yellow", "fail": "red"}
_PIPED_WIDTH = 120
_GUTTER = "  "


def verdict_part(verdict: str) -> Part:
    return verdict, f"bold {_VERDICT_STYLES[verdict]}"


class Page:
    def __init__(self) -> None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        self._console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
        self.width = self._console.width
        self.unicode = self._console.encoding.startswith("utf")

    def line(self, *parts: Part) -> None:
        """In a terminal it is broken between words; in a pipe it stays one line."""
        self._console.print(_text(parts), soft_wrap=not sys.stdout.isatty())

    def command(self, lead: str, command: str) -> None:
        """Never broken, so that it can be copied whole."""
        self._console.print(_text([(lead, "dim"), command]), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Part]], *, left: Sequence[int] = (0,)) -> None:
        """Columns are aligned right, except those in `left`. Too many go on in a further table; no cell is broken."""
        lines = [[(title, "dim") for title in header], *rows]
        cells = [[_text([cell]) for cell in (*line, *[""] * (len(header) - len(line)))] for line in lines]
        widths = [max(line[column].cell_len for line in cells) for column in range(len(header))]
        groups = [[0]]
        for column in range(1, len(header)):
            if len(groups[-1]) > 1 and sum(widths[c] + len(_GUTTER) for c in groups[-1]) + widths[column] > self.width:
                groups.append([0])
            groups[-1].append(column)
        for number, columns in enumerate(groups):
            if number:
                self.line()
            for line in cells:
                text = Text(_GUTTER).join(_padded(line[c], widths[c], left=c in left) for c in columns)
                text.rstrip()
                self._console.print(text, soft_wrap=True)

    def remarks(self, warnings: Iterable[str], notes: Iterable[str]) -> None:
        for warning in warnings:
            self.line(("Warning: ", "bold yellow"), warning)
        for note in notes:
            self.line((f"Note: {note}", "dim"))


def _padded(cell: Text, width: int, *, left: bool) -> Text:
    padding = " " * (width - cell.cell_len)
    return Text.assemble(cell, padding) if left else Text.assemble(padding, cell)


def _text(parts: Iterable[Part]) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))
