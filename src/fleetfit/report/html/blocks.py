"""The parts that pages are made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetfit.report.html.markup import Content, Html, join, tag

# Each has a sign as well as a colour.
_SIGNS = {"pass": "\N{CHECK MARK}", "marginal": "~", "fail": "\N{MULTIPLICATION X}"}


class Section(NamedTuple):
    """`name` is its link in the page's menu; `finding` says in a sentence what it shows."""

    name: str
    title: str
    finding: Content
    body: Content


def sign(verdict: str) -> Html:
    return tag("span", _SIGNS[verdict], aria_hidden="true")


def badge(verdict: str, text: str | None = None) -> Html:
    return tag(f"span.badge.{verdict}", sign(verdict), text or verdict)


def answer(headline: Content, sentence: Content, context: Content, *, status: Content = None) -> Html:
    """The top of a page."""
    return join(status, tag("h1", headline), tag("p.lead", sentence), tag("p.context", context))


def tile(label: str, value: Content, detail: Content = None) -> Html:
    return tag("div.tile", tag("dt", label), tag("dd.value", value), detail and tag("dd.detail", detail))


def tiles(*items: Content) -> Html:
    return tag("dl.tiles", items)


def card(title: Content, *contents: Content, caption: Content = None) -> Html:
    return tag("figure.card", title and tag("h3", title), contents, caption and tag("figcaption", caption))


def columns(*cards: Content) -> Html:
    """Side by side, where there is room."""
    return tag("div.columns", cards)


def table(header: Sequence[Content], rows: Iterable[Sequence[Content]], *, left: Sequence[int] = (0,)) -> Html:
    """Columns are aligned right, except those in `left`. A row of one cell is a heading; a blank column is dropped."""
    rows = list(rows)
    filled = {column for row in rows for column, cell in enumerate(row) if cell not in (None, "", "-")}

    def cells(name: str, row: Sequence[Content]) -> Html:
        if len(row) == 1 < len(header):
            return tag("tr", tag("th.left.group", row[0], colspan=len(header)))
        padded = [*row, *[""] * (len(header) - len(row))]
        return tag("tr", (tag(name + ".left" * (column in left), padded[column]) for column in sorted(filled)))

    body = tag("tbody", (cells("td", row) for row in rows))
    return tag("div.scrolls", tag("table", tag("thead", cells("th", header)), body), tabindex=0)


def swatch(color: str, shape: str = "box") -> Html:
    return tag(f"span.swatch.{shape}", style=f"--color:var(--{color})", aria_hidden="true")


def legend(entries: Iterable[tuple[str, str, str]]) -> Html:
    """Of (name, colour, shape)."""
    return tag("ul.legend", (tag("li", swatch(color, shape), tag("span", name)) for name, color, shape in entries))


def warnings(texts: Iterable[str]) -> Html:
    return join(tag("p.warning", tag("strong", "Warning: "), text) for text in texts)


def bullets(texts: Iterable[Content]) -> Html:
    return tag("ul.bullets", (tag("li", text) for text in texts))


def code(text: str) -> Html:
    return tag("div.code", tag("pre", text), tag("button.copy", "Copy", type="button"))


def folded(summary: str, *contents: Content) -> Html:
    return tag("details", tag("summary", summary), contents)
