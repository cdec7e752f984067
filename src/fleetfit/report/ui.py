"""The blocks that a report is made of. They say what to show, and each renderer decides how.

The terminal prints blocks in the order given. The page puts the blocks that are outside any `Section` at its top, as
the answer, and then shows the sections in order. Text is always plain: neither renderer reads it as markup.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from fleetfit.analysis.verdicts import Verdict

Tone = Literal["good", "doubtful", "bad", "muted"]
TONES: dict[Verdict, Tone] = {"pass": "good", "marginal": "doubtful", "fail": "bad"}

# The text of a line or a cell. The items of a tuple are joined with nothing between them.
Text: TypeAlias = "str | Span | Term | Badge | Sparkline | tuple[Text, ...]"


class Span(Struct, frozen=True):
    text: Text
    tone: Tone | None = None
    strong: bool = False


class Term(Struct, frozen=True):
    """Text that the terminal abbreviates and the page spells out, such as `ttft` for the time to first token."""

    short: Text
    long: Text


def on_page(text: Text) -> Term:
    """Return words that only the page has room for."""
    return Term("", text)


class Badge(Struct, frozen=True):
    """A verdict. It is worded as `text`, or else by its own name."""

    verdict: Verdict
    text: Text = ""


class Sparkline(Struct, frozen=True):
    """Bars of one character each, with heights from 0 to 8."""

    heights: Sequence[int]

    def text(self, *, unicode: bool = True) -> str:
        bars = "\N{MIDDLE DOT}" + "".join(map(chr, range(0x2581, 0x2589))) if unicode else " .:-=+*#@"
        return "".join(bars[height] for height in self.heights)


class Block(Struct):
    """The base class of everything that a report yields. One block will do wherever several may stand."""

    def __iter__(self) -> "Blocks":
        yield self


Blocks = Iterator[Block]


class Headline(Block):
    """The answer in one line. The terminal adds `status` and `context` to it; the page sets them above and below."""

    text: Text
    tone: Tone | None = None
    status: Text = ""
    context: Text = ""


class Line(Block):
    text: Text


class Lead(Line):
    """A sentence that explains the headline. The page sets it in large type right below."""


class Context(Line):
    """A sentence in small print, such as what was run."""


class Alert(Line):
    """A sentence that the reader must not miss."""


class Note(Line):
    """A remark on how the figures came about. The page gathers these in its last sections."""


class Assumptions(Block):
    """What was assumed where the user gave no value. The page puts them beside the notes."""

    texts: Sequence[str]


class Fact(Block):
    """A key figure. The page sets its three parts as a tile, and the terminal fills them into the pattern `line`."""

    label: str
    figure: Text
    detail: Text = ""
    line: str = "{label}: {figure} {detail}"
    # The page sets such a tile after the others.
    is_last: bool = False


class Facts(Block):
    """Several facts that share one line of the terminal."""

    blocks: Sequence[Fact]
    separator: str = ", "


class Command(Block):
    """A shell command to copy. Neither renderer adds a line break to it."""

    title: str
    text: str


class Column(Struct, frozen=True):
    """A column of a table. It is aligned right unless it is `left`."""

    title: Text
    left: bool = False
    page_only: bool = False


def left(title: Text) -> Column:
    return Column(title, left=True)


# One row of a table: each cell by its column, or by the title of a plain column.
Row: TypeAlias = "dict[Column | Text, Text]"


class Table(Block):
    """Rows under a header. A row of one cell is a heading, and a column with nothing in it is left out.

    The page capitalises the titles, so wrap a title that is a name in a `Span`. The terminal stops after
    `terminal_rows` rows, and then prints `when_cut`.
    """

    header: "Sequence[Column | Text]"
    rows: Sequence[Sequence[Text]]
    terminal_rows: int | None = None
    when_cut: str = ""

    @classmethod
    def of(cls, rows: Sequence[Row], terminal_rows: int | None = None, when_cut: str = "") -> "Table":
        """The fullest row gives the header. The others may leave cells out."""
        fullest = max(rows, key=len)
        header = list(fullest)
        return cls(header, [[row.get(column, "") for column in header] for row in rows], terminal_rows, when_cut)

    def columns(self) -> dict[int, Column]:
        """Return the columns that hold anything, by their position in a row."""
        filled = {position for row in self.rows for position, cell in enumerate(row) if cell not in ("", "-")}
        columns = [title if isinstance(title, Column) else Column(title) for title in self.header]
        return {position: columns[position] for position in sorted(filled | {0})}


class TextPlot(Block):
    """Points against a logarithmic axis, in characters. The page has charts instead, and leaves it out.

    Each series has a value for each of `xs`, which maps a position to its label. None leaves a gap, and infinity is
    marked above the plot.
    """

    title: str
    xs: Mapping[float, str]
    series: Mapping[str, Sequence[float | None]]
    y_text: Callable[[float], str]
    limit: float | None = None


class Group(Block):
    """The base class of blocks that arrange others."""

    blocks: Iterable[Block]


class Card(Group):
    """Blocks that the terminal sets off with blank lines. The page frames them, and adds the title and the caption."""

    title: str = ""
    caption: str = ""


class Columns(Group):
    """Cards that the page sets side by side where there is room."""


class Folded(Group):
    """Blocks that the page hides until `summary` is clicked."""

    summary: str


class PageOnly(Group):
    """Blocks that the terminal leaves out. Pass a generator, so that the terminal never computes them."""


class TerminalOnly(Group):
    """Blocks that the page leaves out."""


class Section(Block):
    """A part of the page, with `name` as its link in the menu and `finding` under its title.

    The terminal prints only the blocks, after a blank line. The page puts those that `decide` before the others.
    """

    name: str
    title: str
    blocks: Iterable[Block]
    finding: str = ""
    decides: bool = False
