"""Takes down what a terminal report would print, so that a page shows the same tables and remarks."""

from collections.abc import Iterable, Mapping, Sequence

from fleetfit.report.html import blocks, words
from fleetfit.report.html.markup import Html, join, tag
from fleetfit.report.page import Page, Part

_TONES = {"green": "good", "yellow": "doubtful", "red": "bad"}


class Transcript(Page):
    def __init__(self, titles: Mapping[str, str] | None = None) -> None:
        """`titles` spell out the terminal's short column titles."""
        self._titles = titles or {}
        self.width, self.unicode = 120, True
        self.lines: list[str] = []
        self.tables: list[Html] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def line(self, *parts: Part) -> None:
        if parts:
            self.lines.append("".join(part if isinstance(part, str) else part[0] for part in parts))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Part]], *, left: Sequence[int] = (0,)) -> None:
        titles = [self._titles.get(title, title) for title in header]
        self.tables.append(blocks.table(titles, ([_cell(part) for part in row] for row in rows), left=left))

    def remarks(self, warnings: Iterable[str], notes: Iterable[str]) -> None:
        self.warnings += warnings
        self.notes += notes


def _cell(part: Part) -> Html:
    text, style = (part, "") if isinstance(part, str) else part
    tone = _TONES.get(style.removeprefix("bold "))
    if tone and text in ("pass", "marginal", "fail", "unstable"):
        return blocks.badge("fail" if text == "unstable" else text, text)
    if text.startswith("  "):
        text = words.capital(text.strip())  # A row's name, indented under its group.
    return tag(f"span.{tone}", text.replace(" +-", " \N{PLUS-MINUS SIGN}")) if tone else join(text)
