"""A report as lines of text: on standard output, at Python's prompt, or in a notebook."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO, TextIOWrapper
from itertools import pairwise

import rich.text
from rich.console import Console

from fleetfit.report import report_of, ui
from fleetfit.simulation.results import Result
from fleetfit.text import printable

_STYLES = {"good": "green", "doubtful": "yellow", "bad": "red", "muted": "dim", None: ""}
_PIPED_WIDTH, _SCREEN_LINES = 120, 30
_GUTTER = "  "
_PLOT_ROWS, _MAX_PLOT_WIDTH = 10, 64
_PLOT_MARKS, _OFF_SCALE = "*o+x#@%&", "^"
_BLANK = ui.Line("")
# A notebook gets the report laid out at each of these widths, in characters.
_NOTEBOOK_WIDTHS = (_PIPED_WIDTH, 80, 42)


class _Unbroken(ui.Line):
    """A line that stays whole even if it is too long: a command, or a row of a table."""


def show(blocks: Iterable[ui.Block], console: Console | None = None) -> None:
    """In a terminal, sentences are broken between words. In a pipe, each stays one line."""
    wraps = console is not None or sys.stdout.isatty()
    if console is None and isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = console or Console(highlight=False, width=None if wraps else _PIPED_WIDTH)
    for line in _spaced(_lines(blocks, console.width)):
        text = _styled(line.text, unicode=console.encoding.startswith("utf"))
        text.rstrip()
        console.print(text, soft_wrap=not wraps or isinstance(line, _Unbroken))


def as_text(result: Result) -> str:
    return "\n".join(_printed(report_of(type(result))(result)))


def summary(result: Result) -> str:
    """Return as much of the report as fits a screen. Its warnings are never left out."""
    report = report_of(type(result))
    if len(lines := _printed(report(result))) <= _SCREEN_LINES:
        return "\n".join(lines)
    alerts = _printed(block for block in report(result) if isinstance(block, ui.Alert))
    others = _printed(block for block in report(result) if not isinstance(block, ui.Alert))
    shown = others[: max(_SCREEN_LINES - len(alerts) - 1, _SCREEN_LINES // 3)]
    return "\n".join([*shown, f"... print() shows all {len(lines)} lines.", *alerts])


def as_html(result: Result) -> str:
    """Only the browser knows the width, so it picks the widest layout that fits. Without styles, it shows the first."""
    report = report_of(type(result))
    layouts: list[str] = []
    for width in _NOTEBOOK_WIDTHS:
        show(report(result), console := _recorder(width))
        style = "display:none;" * bool(layouts) + "font:inherit;white-space:pre-wrap;overflow-wrap:anywhere"
        layout = f'<pre class="fleetfit-{width}" style="{style}">{{code}}</pre>'
        layouts.append(console.export_html(inline_styles=True, code_format=layout))
    rules = "".join(
        f"@container (width < {wide}ch) {{ .fleetfit-{wide} {{ display: none !important }} "
        f".fleetfit-{narrow} {{ display: block !important }} }}"
        for wide, narrow in pairwise(_NOTEBOOK_WIDTHS)
    )
    frame = "container-type:inline-size;width:100%;font:13px/1.35 monospace"
    return f'<style>{rules}</style><div style="{frame}">{"".join(layouts)}</div>'


def _recorder(width: int = _PIPED_WIDTH) -> Console:
    return Console(file=StringIO(), record=True, width=width, highlight=False, force_jupyter=False)


def _printed(blocks: Iterable[ui.Block]) -> list[str]:
    show(blocks, console := _recorder())
    return console.export_text().splitlines()


def _lines(blocks: Iterable[ui.Block], width: int, *, in_card: bool = False) -> Iterator[ui.Line]:
    """Turn blocks into lines. Charts match no case here."""
    for block in blocks:
        match block:
            case ui.PageOnly():
                pass
            case ui.Card():
                yield from (_BLANK, *_lines(block.blocks, width, in_card=True), _BLANK)
            case ui.Table() | ui.TextPlot() if not in_card:
                yield from _lines(ui.Card(block), width)
            case ui.Section():
                yield from (_BLANK, *_lines(block.blocks, width))
            case ui.Group():
                yield from _lines(block.blocks, width, in_card=in_card)
            case ui.Headline():
                status = (": ", block.status) if _styled(block.status) else ""
                context = (", ", block.context) if _styled(block.context) else ""
                yield ui.Line((ui.Span(block.text, block.tone, strong=True), status, context))
            case ui.Note():
                yield ui.Line(ui.Span(("Note: ", block.text), "muted"))
            case ui.Context():
                yield ui.Line(ui.Span(block.text, "muted"))
            case ui.Line():
                yield block
            case ui.Assumptions():
                yield ui.Line(ui.Span(f"Assumed: {'; '.join(block.texts)}.", "muted"))
            case ui.Fact():
                yield ui.Line(_fact(block))
            case ui.Facts(blocks=[first, *others]):
                yield ui.Line((_fact(first), *((block.separator, _fact(fact)) for fact in others)))
            case ui.Command():
                yield _Unbroken((ui.Span(f"{block.title}: ", "muted"), block.text))
            case ui.Table():
                yield from _table_lines(block, width)
                if block.when_cut and len(block.rows) > (block.terminal_rows or math.inf):
                    yield ui.Line(block.when_cut)
            case ui.TextPlot():
                yield from map(ui.Line, _plot(block, max(8, min(_MAX_PLOT_WIDTH, width - 16))))


def _spaced(lines: Iterable[ui.Line]) -> Iterator[ui.Line]:
    """Let a blank line through only once more text follows, so that none is at either end or follows another."""
    has_begun = is_due = False
    for line in lines:
        if line is not _BLANK:
            yield from (_BLANK, line) if is_due and has_begun else (line,)
            has_begun = True
        is_due = line is _BLANK


def _columns(table: ui.Table) -> Iterator[list[ui.Text]]:
    """Yield each column that shows anything here, as cells of one width from the title down."""
    for position, column in table.columns().items():
        cells = [row[position] if position < len(row) else "" for row in table.rows[: table.terminal_rows]]
        if not position or (not column.page_only and _styled((column.title, *cells))):
            yield _aligned([ui.Span(column.title, "muted"), *cells], is_left=column.left)


def _table_lines(table: ui.Table, max_width: int) -> Iterator[ui.Line]:
    """No cell is ever broken. Columns that do not fit go on in a further table, which repeats the first column."""
    first, *others = _columns(table)
    parts: list[list[list[ui.Text]]] = [[]]
    for column in others:
        titles = (first[0], *((_GUTTER, each[0]) for each in (*parts[-1], column)))
        if parts[-1] and _styled(titles).cell_len > max_width:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        if part is not parts[0]:
            yield _BLANK
        for name, *cells in zip(first, *part, strict=True):
            yield _Unbroken((name, *((_GUTTER, cell) for cell in cells)))


def _aligned(cells: Sequence[ui.Text], *, is_left: bool) -> list[ui.Text]:
    widths = [_styled(cell).cell_len for cell in cells]
    widest = max(widths)
    gaps = (" " * (widest - width) for width in widths)
    return [(cell, gap) if is_left else (gap, cell) for cell, gap in zip(cells, gaps, strict=True)]


def _styled(text: ui.Text, *, unicode: bool = True) -> rich.text.Text:
    match text:
        case str():
            return rich.text.Text(printable(text))
        case ui.Term():
            return _styled(text.short, unicode=unicode)
        case ui.Badge():
            return _styled(ui.Span(text.text or text.verdict, ui.TONES[text.verdict], strong=True))
        case ui.Sparkline():
            return rich.text.Text(text.text(unicode=unicode))
        case ui.Span():
            styled = _styled(text.text, unicode=unicode)
            styled.stylize_before(f"{'bold not dim' if text.strong else ''} {_STYLES[text.tone]}".strip())
            return styled
        case tuple():
            return rich.text.Text.assemble(*(_styled(part, unicode=unicode) for part in text))


def _fact(fact: ui.Fact) -> ui.Text:
    figure = ui.Span(fact.figure, strong=True)
    parts: dict[str, ui.Text] = {"{label}": fact.label, "{figure}": figure, "{detail}": fact.detail}
    return tuple(parts.get(piece, piece) for piece in re.split(r"(\{\w+\})", fact.line))


def _plot(plot: ui.TextPlot, width: int) -> Iterator[ui.Text]:
    """Yield the lines of the plot, or none if it would show nothing."""
    finite = [y for values in plot.series.values() for y in values if y and math.isfinite(y)]
    if len(plot.xs) < 2 or not finite or len(plot.series) > len(_PLOT_MARKS):
        return
    limit = plot.limit
    low, high = min(*finite, limit or math.inf), max(*finite, limit or 0)
    if high < 1.001 * low:
        return

    def row_of(y: float) -> int:
        """Row 0 is above the scale."""
        return 0 if y == math.inf else _PLOT_ROWS - round((_PLOT_ROWS - 1) * math.log(y / low) / math.log(high / low))

    first, last = min(plot.xs), max(plot.xs)
    columns = [round((x - first) / (last - first) * (width - 1)) for x in plot.xs]
    grid = [["-" if limit and row == row_of(limit) else " "] * width for row in range(_PLOT_ROWS + 1)]
    for mark, values in zip(_PLOT_MARKS, plot.series.values(), strict=False):
        for column, y in zip(columns, values, strict=True):
            if y:
                grid[row_of(y)][column] = _OFF_SCALE if y == math.inf else mark
    ticks = {1: high, _PLOT_ROWS: low} | ({row_of(limit): limit} if limit else {})

    key = [f"{mark} {name}" for mark, name in zip(_PLOT_MARKS, plot.series, strict=False) if name]
    key += ["--- limit"] * bool(limit) + [f"{_OFF_SCALE} unbounded"] * (_OFF_SCALE in grid[0])
    yield f"{plot.title}, log scale", ui.Span("".join(f"   {entry}" for entry in key), "muted")
    for row, cells in enumerate(grid):
        if row or _OFF_SCALE in cells:
            yield ui.Span(f"{plot.y_text(ticks[row]) if row in ticks else '':>10} |", "muted"), "".join(cells)
    yield ui.Span(f"{'':>10} +{'-' * width}", "muted")
    # As many labels as fit, each centred under its column.
    labels = ""
    for column, label in sorted(zip(columns, plot.xs.values(), strict=True)):
        start = max(0, 12 + column - len(label) // 2)
        if start > len(labels):
            labels = labels.ljust(start) + label
    yield ui.Span(labels, "muted")
