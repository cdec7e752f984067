"""Draws a report's blocks as one page, with its styles, its scripts and Plotly inside. htpy escapes all text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from itertools import groupby
from string import Template

import htpy as h
from markupsafe import Markup
from msgspec.structs import replace
from plotly.offline import get_plotlyjs

from fleetfit.analysis.verdicts import Verdict
from fleetfit.report import ui
from fleetfit.report.charts import Chart, Grid, GridCell, StackedBar
from fleetfit.report.phrases import capital
from fleetfit.report.sections import LimitBar
from fleetfit.report.timeline import Scrubber, Track
from fleetfit.text import printable

_STYLES = ("theme.css", "page.css", "blocks.css", "scrubber.css", "print.css")
_SCRIPTS = ("charts.js", "scrubber.js", "page.js")
# A verdict has a sign as well as a colour.
_SIGNS = {"pass": "\N{CHECK MARK}", "marginal": "~", "fail": "\N{MULTIPLICATION X}"}
# The order of blocks at the top of the page, whatever their order in the terminal. The other kinds have rank 4.
_RANKS: dict[type[ui.Block], int] = {ui.Headline: 0, ui.Lead: 1, ui.Context: 2, ui.Fact: 3, ui.Line: 5, ui.Alert: 6}
# A limit's bar shows values up to this multiple of the limit.
_BAR_SPAN = 1.25
# The distance in pixels from a scrubber's plot area to the sides of its track. The cursor is placed by these too.
_TRACK_LEFT, _TRACK_RIGHT = 62, 24


def page(kind: str, blocks: Iterable[ui.Block], last_section: ui.Section) -> str:
    """Return the page. `kind` names it in the top bar, and its one `Headline` outside any section is its title."""
    shown = _shown(blocks)
    answer = [block for block in shown if not isinstance(block, ui.Section | ui.Note | ui.Assumptions)]
    answer.sort(key=lambda block: (_RANKS.get(type(block), 4), isinstance(block, ui.Fact) and block.is_last))
    sections = sorted((block for block in shown if isinstance(block, ui.Section)), key=lambda each: not each.decides)
    sections += [*_notes_section(shown), last_section]
    headline = next(block for block in answer if isinstance(block, ui.Headline))
    return Template(_asset("page.html")).substitute(
        kind=_markup(kind),
        title=_markup(Markup(_markup(_capitalised(headline.text))).striptags()),
        version=version("fleetfit"),
        menu=_markup(h.a(href=f"#{_anchor(section)}")[section.name] for section in sections),
        answer=_markup(_flow(answer, heading=h.h1)),
        sections=_markup(map(_section, sections)),
        styles="\n".join(map(_asset, _STYLES)),
        plotly=get_plotlyjs(),
        scripts="\n".join(map(_asset, _SCRIPTS)),
    )


def _markup(node: h.Node) -> str:
    """Render the node, with any control character in a user's text spelled out."""
    return "\n".join(map(printable, str(h.fragment[node]).split("\n")))


def _asset(name: str) -> str:
    return (files("fleetfit.report") / "assets" / name).read_text(encoding="utf-8")


def _shown(blocks: Iterable[ui.Block]) -> list[ui.Block]:
    """Return the blocks that the page shows, with `PageOnly` and `Facts` opened and a headline's context on its own.

    Generators run to their end here, so charts that share an axis are all filled before the first is drawn.
    """
    shown = []
    for block in blocks:
        if isinstance(block, ui.PageOnly | ui.Facts):
            shown += _shown(block.blocks)
        elif isinstance(block, ui.Headline) and block.context:
            shown += [replace(block, context=""), ui.Context(block.context)]
        elif not isinstance(block, ui.TextPlot | ui.TerminalOnly):
            shown.append(block)
    return shown


def _notes_section(blocks: Sequence[ui.Block]) -> Iterator[ui.Section]:
    lists: dict[str, list[ui.Text]] = {
        "Assumed": [text for block in blocks if isinstance(block, ui.Assumptions) for text in block.texts],
        "Notes": [block.text for block in blocks if isinstance(block, ui.Note)],
    }
    if cards := [ui.Card(map(ui.Line, texts), title) for title, texts in lists.items() if texts]:
        yield ui.Section("Notes", "What the figures rest on", ui.Columns(cards))


def _anchor(section: ui.Section) -> str:
    return re.sub(r"\W+", "-", section.name.lower())


def _section(section: ui.Section) -> h.Node:
    header = h.header[h.h2[section.title], section.finding and h.p(".finding")[section.finding]]
    return h.section(id=_anchor(section))[header, _flow(section.blocks)]


def _flow(blocks: Iterable[ui.Block], *, heading: h.Element = h.h3) -> Iterator[h.Node]:
    """Draw blocks that are not in a card. Neighbouring facts make a row of tiles, and neighbouring lines one card."""
    for kind, run in groupby(_shown(blocks), key=type):
        if kind is ui.Fact:
            yield h.dl(".tiles")[list(map(_block, run))]
            continue
        for block in ui.Card(run) if kind is ui.Line else run:
            if isinstance(block, ui.Headline):
                yield bool(block.status) and h.p(".status")[_text(block.status)]
                yield heading[_capitalised(block.text)]
            elif isinstance(block, ui.Command):
                yield _block(ui.Card(block, block.title))
            else:
                yield _block(ui.Card(block) if isinstance(block, ui.Table) else block)


def _block(block: ui.Block, title: str = "") -> h.Node:
    """Draw one block. `title` is that of the card which holds it."""
    match block:
        case ui.Card():
            return h.figure(".card")[
                block.title and h.h3[block.title],
                [_block(each, block.title) for each in _shown(block.blocks)],
                block.caption and h.figcaption[block.caption],
            ]
        case ui.Columns():
            return h.div(".columns")[_flow(block.blocks)]
        case ui.Folded():
            return h.details[h.summary[block.summary], list(map(_block, _shown(block.blocks)))]
        case ui.Context():
            return h.p(".context")[_capitalised(block.text)]
        case ui.Line():
            kinds: dict[type[ui.Line], str] = {ui.Lead: ".lead", ui.Alert: ".warning"}
            return h.p(kinds.get(type(block), ".line"))[_text(block.text)]
        case ui.Fact():
            detail = bool(block.detail) and h.dd(".detail")[_text(block.detail)]
            return h.div(".tile")[h.dt[block.label], h.dd(".value")[_text(block.figure)], detail]
        case ui.Command():
            return h.div(".code")[h.pre[block.text], h.button(".copy", type="button")["Copy"]]
        case ui.Table():
            return _table(block)
        case LimitBar():
            return _limit_bar(block)
        case Chart():
            return _legend(block.legend), _plot(block, title, block.figure())
        case StackedBar():
            return _stacked_bar(block)
        case Grid():
            return _grid(block)
        case Scrubber():
            return _scrubber(block)
    raise TypeError(f"the page cannot draw a {type(block).__name__} here")


def _text(text: ui.Text) -> h.Node:
    match text:
        case str():
            return text
        case ui.Term():
            return _text(text.long)
        case ui.Badge():
            return h.span(class_=["badge", text.verdict])[_sign(text.verdict), _text(text.text or text.verdict)]
        case ui.Sparkline():
            return h.code(".muted")[text.text()]
        case ui.Span():
            return (h.strong if text.strong else h.span)(class_=text.tone)[_text(text.text)]
        case tuple():
            return list(map(_text, text))


def _capitalised(text: ui.Text) -> h.Node:
    match text:
        case str():
            return capital(text)
        case ui.Term():
            return _capitalised(text.long)
        case (first, *others):
            return _capitalised(first), _text(tuple(others))
    return _text(text)


def _sign(verdict: Verdict) -> h.Node:
    return h.span(aria_hidden="true")[_SIGNS[verdict]]


def _table(table: ui.Table) -> h.Node:
    columns = table.columns()

    def draw_row(row: Sequence[ui.Text]) -> h.Node:
        if len(row) == 1 < len(columns):
            return h.tr[h.th(".left.group", colspan=len(columns))[_text(row[0])]]
        cells = {position: _text(cell) for position, cell in enumerate(row)}
        return h.tr[[h.td(class_={"left": column.left})[cells.get(position)] for position, column in columns.items()]]

    header = h.tr[(h.th(class_={"left": column.left})[_capitalised(column.title)] for column in columns.values())]
    return h.div(".scrolls", tabindex=0)[h.table[h.thead[header], h.tbody[map(draw_row, table.rows)]]]


def _limit_bar(limit: LimitBar) -> h.Node:
    judged = limit.judged

    def place(value: float | None) -> str:
        return f"{min((value or 0) / judged.limit / _BAR_SPAN, 1) if judged.limit else bool(value):.2%}"

    bar = [h.span(".fill", style=f"width:{place(judged.value)}"), h.span(".bound", style=f"left:{place(judged.limit)}")]
    if judged.interval:
        low, high = map(place, judged.interval)
        bar.append(h.span(".interval", style=f"left:{low};right:calc(100% - {high})"))
    details = [h.span[_text(detail)] for detail in limit.details if detail]
    return h.div(class_=["limit", limit.verdict])[
        h.div(".name")[_capitalised(limit.name), h.code[_text(limit.name.short)]],
        h.div(".figure")[h.strong[judged.value_text], f" of {judged.limit_text}"],
        h.div(".gauge")[h.div(".bar")[bar], h.div(".details")[details]],
        h.div(".outcome")[h.span(".margin")[limit.margin], _text(ui.Badge(limit.verdict))],
    ]


def _data(value: object) -> h.Node:
    """Embed JSON for the page's scripts. With no `<` in it, nothing in it can end its element."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return h.script(type="application/json")[Markup(text)]


def _plot(chart: Chart, title: str, figure: object) -> h.Node:
    return h.div(".chart", role="img", aria_label=f"{title}: {chart.y.title} against {chart.x.title}")[_data(figure)]


def _swatch(color: str, shape: str = "box") -> h.Node:
    return h.span(class_=["swatch", shape], style=f"--color:var(--{color})", aria_hidden="true")


def _legend(swatches: Mapping[str, tuple[str, str]]) -> h.Node:
    return h.ul(".legend")[[h.li[_swatch(*swatch), h.span[name]] for name, swatch in swatches.items()]]


def _stacked_bar(bar: StackedBar) -> h.Node:
    parts = [h.span(style=f"flex:{100 * share:.4f};background:var(--{color})") for _, color, share in bar.parts]
    return h.div(".breakdown")[
        h.div(".heading")[h.span[bar.name], h.strong[bar.total]],
        h.div(".parts", aria_hidden="true")[parts],
        _legend({name: (color, "box") for name, color, _ in bar.parts}),
    ]


def _grid(grid: Grid) -> h.Node:
    def draw_cell(cell: GridCell, column: str) -> h.Node:
        return h.td(
            data_label=f"{grid.column_title}: {column}",
            class_=[cell.verdict, {"chosen": cell.outlined}],
            style=f"--strength:{12 + 36 * cell.strength:.0f}%",
            title=cell.tooltip,
        )[h.strong[_sign(cell.verdict), " ", cell.text], h.small[cell.detail]]

    has_rows = bool(grid.row_title)
    head = [
        h.tr[has_rows and h.td, h.th(colspan=len(grid.columns))[grid.column_title]],
        h.tr[has_rows and h.th[grid.row_title], [h.th[name] for name in grid.columns]],
    ]
    body = [
        h.tr[has_rows and h.th(data_label=grid.row_title)[name], map(draw_cell, cells, grid.columns)]
        for name, cells in grid.rows.items()
    ]
    return h.div(".scrolls")[h.table(".heat")[h.thead[head], h.tbody[body]]]


def _scrubber(scrubber: Scrubber) -> h.Node:
    times, spells, name = scrubber.times, scrubber.spells, "Memory full"
    marks = [
        h.span(style=f"left:{first / len(times):.2%};width:{(last - first + 1) / len(times):.2%}")
        for first, last in spells
    ]
    jumps = h.div(".jumps")[
        h.button(".previous", type="button", aria_label=f"Previous: {name}")["\N{LEFTWARDS ARROW}"],
        h.span[_swatch("flag"), name],
        h.button(".next", type="button", aria_label=f"Next: {name}")["\N{RIGHTWARDS ARROW}"],
    ]
    controls = h.div(".controls")[
        h.button(".play", type="button")["Play"],
        h.output(".time", aria_live="off")[times[scrubber.start]],
        h.div(".slider")[
            h.input(type="range", min=0, max=len(times) - 1, value=scrubber.start, aria_label="Time"),
            h.div(".spells", aria_hidden="true")[marks],
        ],
        bool(spells) and jumps,
    ]
    groups = [
        h.div(".tracks")[
            h.h3[group.title],
            h.p(".caption")[group.caption],
            [_track(track, group.title, scrubber.start, is_last=track is group.tracks[-1]) for track in group.tracks],
        ]
        for group in scrubber.groups
    ]
    keys = "Drag on any chart. On the slider: arrow keys step, Page Up and Page Down leap, Space plays"
    keys += ", and N and P jump to the next and previous marked spell." if spells else "."
    places = [round(place, 5) for place in scrubber.places]
    return h.div(".scrubber", style=f"--left:{_TRACK_LEFT}px;--right:{_TRACK_RIGHT}px")[
        _data({"times": times, "places": places, "jumps": [first for first, _ in spells]}),
        controls,
        groups,
        h.p(".keys")[keys],
    ]


def _track(track: Track, title: str, start: int, *, is_last: bool) -> h.Node:
    """Only the last track of a group has a title under its time axis."""
    figure, bottom = track.chart.figure(), 44 if is_last else 22
    layout = figure["layout"]
    layout.update(margin={"l": _TRACK_LEFT, "r": _TRACK_RIGHT, "t": 6, "b": bottom}, hovermode=False)
    layout["xaxis"]["automargin"] = layout["yaxis"]["automargin"] = False
    if not is_last:
        del layout["xaxis"]["title"]
    readouts = [
        h.div(".readout")[h.dt[_swatch(color, shape), name], h.dd[texts[min(start, len(texts) - 1)]], _data(texts)]
        for name, texts, color, shape in track.readouts
    ]
    plot = _plot(track.chart, f"{title} {track.name}".strip(), figure), h.div(".cursor")
    return h.div(".track")[
        track.name and h.h4[track.name],
        h.div(".plot", style=f"--bottom:{bottom}px")[plot],
        h.dl(".readouts")[readouts],
    ]
