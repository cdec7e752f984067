"""The blocks that only the page can draw: charts and their axes, stacked bars and grids.

A chart is built as the JSON that Plotly draws in the browser. A colour is the name of a variable in theme.css.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
from msgspec import field

from fleetfit.analysis.verdicts import Verdict
from fleetfit.report import phrases, ui
from fleetfit.text import printable
from fleetfit.units import format_ms, format_number

# An axis that may be logarithmic becomes so once its values are this far apart.
LOG_FROM_RATIO = 30

_Values = Sequence[float | None]
_SERIES_COLORS = 6
_DASHES = ("solid", "dash", "dot")
# Plotly's symbol for each shape of a legend's swatch.
_SYMBOLS = {"round": "circle", "ring": "circle-open", "diamond": "diamond", "cross": "x-thin"}
_MAX_LISTED_XS = 100
_ROUND_MS = (0.001, 0.01, 0.1, 1, 10, 100, 1e3, 1e4, 6e4, 6e5, 3.6e6, 3.6e7, 3.6e8)
_HALFWAY_MS = (0.003, 0.03, 0.3, 3, 30, 300, 3e3, 3e4, 1.8e5, 1.8e6, 1.08e7)
_CLOCK_STEPS_S = (30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_CLOCK_FROM_S = 120


class Chart(ui.Block):
    """Lines, points and areas on two axes. Each that is given a name gets an entry in the legend."""

    x: "Axis"
    y: "Axis"
    # The colour and the shape of each name's swatch.
    legend: dict[str, tuple[str, str]] = field(default_factory=dict)
    _traces: list[dict[str, Any]] = field(default_factory=list)
    _shapes: list[dict[str, Any]] = field(default_factory=list)

    def line(
        self,
        name: str,
        xs: _Values,
        ys: _Values,
        color: str = "series-1",
        *,
        dash: str = "solid",
        width: float = 2,
        dots: bool = False,
        steps: bool = False,
        hover: bool = True,
    ) -> None:
        """Draw a line. With `steps`, each value holds from one x until the next, so there is one more x."""
        ys = [*ys, ys[-1]] if steps else ys
        line = {"color": _css(color), "dash": dash, "width": width, "shape": "hv" if steps else "linear"}
        labels = self._hover_labels([name] * len(xs), xs, ys) if hover else {}
        self._add(xs, ys, mode="lines+markers" if dots else "lines", line=line, marker={"size": 6}, **labels)
        self._add_to_legend(name, color, "line" if dash == "solid" else "dashed")

    def points(
        self, name: str, xs: _Values, ys: _Values, labels: Sequence[str], color: str, shape: str, size: int = 8
    ) -> None:
        """Draw points, each with a label that shows on hovering."""
        if xs:
            edge, width = color if shape == "cross" else "card", 1.6 if shape in ("cross", "ring") else 1
            outline = {"color": _css(edge), "width": width}
            marker = {"color": _css(color), "symbol": _SYMBOLS[shape], "size": size, "line": outline}
            self._add(xs, ys, mode="markers", marker=marker, cliponaxis=False, **self._hover_labels(labels, xs, ys))
            self._add_to_legend(name, color, shape)

    def whiskers(self, xs: _Values, bounds: Sequence[tuple[float, float] | None], color: str = "series-1") -> None:
        """Draw an interval at each x."""
        ends = [(x, pair) for x, pair in zip(xs, bounds, strict=True) if pair and math.isfinite(pair[1])]
        xs = [value for x, _ in ends for value in (x, x, None)]
        ys = [value for _, (low, high) in ends for value in (low, high, None)]
        line = {"color": _css(color), "width": 1.5}
        marker = {"symbol": "line-ew", "size": 7, "line": line}
        self._add(xs, ys, mode="lines+markers", opacity=0.6, line=line, marker=marker)

    def area(self, name: str, xs: _Values, ys: _Values, color: str) -> None:
        """Draw an area in steps, stacked on the areas before it."""
        line = {"width": 0, "shape": "hv"}
        self._add(xs, [*ys, ys[-1]], mode="lines", stackgroup="areas", fillcolor=_css(color), line=line)
        self._add_to_legend(name, color, "box")

    def heat(self, x_edges: _Values, rows: Sequence[_Values], most: float) -> None:
        """Draw a heat map, with row `i` at y = `i` and its strongest colour at `most`."""
        self.y.cover([0, len(rows) - 1])
        scale = [[0, _css("heat-low")], [1, _css("heat-high")]]
        cells = {"x": x_edges, "z": rows, "zmin": 0, "zmax": most or 1}
        self._traces.append({"type": "heatmap", **cells, "colorscale": scale, "showscale": False, "hoverinfo": "skip"})

    def rug(self, name: str, xs: _Values, color: str = "fail") -> None:
        """Draw ticks along the top, for values that are off the scale."""
        self.x.cover(xs)
        for x in dict.fromkeys(xs):
            self._rule(name, color, "tick", x0=x, x1=x, yref="paper", y0=0.965, y1=1)

    def level(self, y: float, name: str, color: str = "ink") -> None:
        """Draw a dashed line across the chart."""
        self.y.cover([y])
        self._rule(name, color, "dashed", y0=y, y1=y, xref="paper", x0=0, x1=1)

    def mark(self, x: float, name: str, color: str = "muted") -> None:
        """Draw a dashed line up the chart."""
        self.x.cover([x])
        self._rule(name, color, "upright", x0=x, x1=x, yref="paper", y0=0, y1=1)

    def shade(self, from_x: float, to_x: float, name: str) -> None:
        place = {"x0": from_x, "x1": to_x, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        self._shapes.append({"type": "rect", **place, "fillcolor": _css("shade"), "line": {"width": 0}})
        self._add_to_legend(name, "shade", "box")

    def figure(self) -> dict[str, Any]:
        """Return Plotly's figure. Every chart that shares an axis with this one must be filled first."""
        layout = {"xaxis": self.x.layout(), "yaxis": self.y.layout(), "shapes": self._shapes}
        return {"data": self._traces, "layout": layout}

    def _rule(self, name: str, color: str, shape: str, **place: object) -> None:
        stroke = {"width": 2} if shape == "tick" else {"width": 1.3, "dash": "4px,3px"}
        self._shapes.append({"type": "line", **place, "line": {"color": _css(color), **stroke}})
        self._add_to_legend(name, color, shape)

    def _add(self, xs: _Values, ys: _Values, **trace: Any) -> None:
        self.x.cover(xs)
        self.y.cover(ys)
        self._traces.append({**_positions(xs), "y": _rounded(ys, 5), "hoverinfo": "skip"} | trace)

    def _hover_labels(self, labels: Sequence[str], xs: _Values, ys: _Values) -> dict[str, Any]:
        def text(label: str, x: float | None, y: float | None) -> str:
            if x is None or y is None or y == math.inf:
                return ""
            return f"{_escaped(label)}<br>{_escaped(f'{self.x.unit.text(x)}: {self.y.unit.text(y)}')}"

        return {"hovertext": list(map(text, labels, xs, ys)), "hoverinfo": "text"}

    def _add_to_legend(self, name: str, color: str, shape: str) -> None:
        if name:
            self.legend.setdefault(name, (color, shape))


def series_color(index: int) -> str:
    return f"series-{index % _SERIES_COLORS + 1}"


def series_style(index: int) -> dict[str, Any]:
    """Return the colour and the dash of the `index`th of several lines."""
    return {"color": series_color(index), "dash": _DASHES[index // _SERIES_COLORS % len(_DASHES)]}


def _css(color: str) -> str:
    return f"var(--{color})"


def _escaped(text: str) -> str:
    """Plotly reads some tags in its labels, so text is escaped for it too."""
    return escape(printable(text), quote=False)


def _positions(xs: _Values) -> dict[str, Any]:
    """A long and evenly spaced run of positions is written as its start and its step, to keep the page small."""
    if len(xs) > _MAX_LISTED_XS and None not in xs:
        steps = np.diff(np.array(xs))
        if np.allclose(steps, steps[0], rtol=1e-6, atol=0):
            return {"x0": xs[0], "dx": float(steps.mean())}
    return {"x": _rounded(xs, 8)}


def _rounded(values: _Values, digits: int) -> list[float | None]:
    rounded = (None if value is None or not math.isfinite(value) else float(f"{value:.{digits}g}") for value in values)
    return [int(value) if value is not None and value.is_integer() else value for value in rounded]


class Unit(NamedTuple):
    """How an axis words a value on hovering, and the settings with which Plotly words its ticks."""

    text: Callable[[float], str]
    ticks: Mapping[str, str]


NUMBER = Unit(format_number, {"tickformat": ",~r"})
EXACT_NUMBER = Unit("{:,.6g}".format, NUMBER.ticks)
# Plotly's default writes 20,000 as 20k, which suits a narrow margin.
SHORT_NUMBER = Unit(format_number, {})
DOLLARS = Unit(phrases.dollars, {"tickformat": "$,~r"})
SHARE = Unit(phrases.percent, {"tickformat": ",~%"})
MULTIPLE = Unit("{:g}\N{MULTIPLICATION SIGN}".format, {**NUMBER.ticks, "ticksuffix": "\N{MULTIPLICATION SIGN}"})


@dataclass
class Axis:
    """An axis of numbers, with Plotly's ticks. It covers all that its charts have plotted, so they can share it.

    It is logarithmic if its values are `log_from_ratio` apart. With `whole`, it has ticks only at whole numbers.
    """

    title: str
    unit: Unit = NUMBER
    _: KW_ONLY
    log_from_ratio: float = math.inf
    from_zero: bool = True
    whole: bool = False
    ticks: int = 5

    def __post_init__(self) -> None:
        self._low, self._least_positive, self._high = math.inf, math.inf, -math.inf

    def cover(self, values: Iterable[float | None]) -> None:
        for value in values:
            if value is not None and math.isfinite(value):
                self._low, self._high = min(self._low, value), max(self._high, value)
                self._least_positive = min(self._least_positive, value or math.inf)

    def layout(self) -> dict[str, Any]:
        low, high = self._range()
        return {
            "title": {"text": _escaped(self.title + ", log scale" * self._is_log)},
            "type": "log" if self._is_log else "linear",
            "range": [math.log10(low), math.log10(high)] if self._is_log else [low, high],
            **self._ticks(low, high),
        }

    @property
    def _is_log(self) -> bool:
        return self._high > self.log_from_ratio * self._least_positive

    def _range(self) -> tuple[float, float]:
        if self._is_log:
            margin = (self._high / self._least_positive) ** 0.07
            return self._least_positive / margin, self._high * margin
        low, high = (self._low, self._high) if self._low <= self._high else (0, 1)
        if self.from_zero and low >= 0:
            return 0, 1.08 * max(high, self.whole) or 1
        margin = 0.06 * ((high - low) or abs(high) or 1)
        return low - margin, high + margin

    def _ticks(self, low: float, high: float) -> dict[str, Any]:
        spacing: dict[str, Any] = {"nticks": self.ticks + 1}
        if self._is_log:
            # "D2" puts ticks at 1, 2 and 5 times each power of ten.
            spacing = {"dtick": "D2" if high < 300 * low else 1}
        elif self.whole and high - low <= self.ticks:
            spacing = {"dtick": 1}
        return {**self.unit.ticks, **spacing}


class LatencyAxis(Axis):
    """An axis of milliseconds. Plotly cannot change unit along an axis, so this one picks its own ticks."""

    def __init__(self, title: str = "Latency") -> None:
        super().__init__(title, Unit(format_ms, {}), log_from_ratio=LOG_FROM_RATIO)

    def _ticks(self, low: float, high: float) -> dict[str, Any]:
        names: dict[float, str] = {0: "0", 3.6e6: "1 h"}
        if self._is_log:
            main, halfway = ([ms for ms in values if low <= ms <= high] for values in (_ROUND_MS, _HALFWAY_MS))
            ticks = sorted(main + halfway) if len(main) < 3 else main[:: math.ceil(len(main) / (self.ticks + 2))]
            names[6e4] = "1 min"
        else:
            least_step = high / (self.ticks + 0.5)
            unit_ms = next((unit for unit in (3.6e6, 6e4) if least_step >= unit / 2), 1)
            ticks = _multiples(unit_ms * _round_up(least_step / unit_ms), high)
        return _named_ticks({tick: names.get(tick, format_ms(tick)) for tick in ticks})


class TimeAxis(Axis):
    """An axis of the seconds from 0 to `end_s`. From two minutes on, it reads as a clock: the log's, if it has one."""

    def __init__(self, end_s: float, clock: phrases.Clock, since: str = "the first arrival") -> None:
        self.end_s, self._clock = end_s or 1.0, clock
        self._is_clock = self.end_s >= _CLOCK_FROM_S
        text = clock.text if self._is_clock else ("{:.3f} s" if self.end_s < 8 else "{:.2f} s").format
        title = f"Time since {since} ({'h:mm:ss' if self._is_clock else 'seconds'})"
        if self._is_clock and clock.start:
            first = clock.moment(0)
            title = f"Time of day ({clock.name}), {'from' if clock.shows_day else 'on'} {first.day} {first:%b %Y}"
        super().__init__(title, Unit(text, {}))

    def _range(self) -> tuple[float, float]:
        return 0, self.end_s

    def _ticks(self, low: float, high: float) -> dict[str, Any]:
        if not self._is_clock:
            return {**super()._ticks(low, high), "ticksuffix": " s"}
        least_s = high / (self.ticks + 0.5)
        step_s = next((step for step in _CLOCK_STEPS_S if step >= least_s), 86400 * _round_up(least_s / 86400))
        if self._clock.start is None:
            return _named_ticks({tick: phrases.clock(tick) for tick in _multiples(step_s, high)})
        # Ticks are at round times of day, and one at midnight names the day.
        first, names = self._clock.moment(0), {}
        lead_s = (first.replace(hour=0, minute=0, second=0, microsecond=0) - first).total_seconds() % min(step_s, 86400)
        for tick in _multiples(step_s, high - lead_s):
            moment = self._clock.moment(lead_s + tick)
            time = f"{moment:%H:%M:%S}".removesuffix(":00" * (step_s >= 60))
            names[lead_s + tick] = f"{moment.day} {moment:%b}" if time == "00:00" or step_s >= 86400 else time
        return _named_ticks(names)


class NamedAxis(Axis):
    """An axis whose ticks are the keys of `names`. `text` words the positions between them."""

    def __init__(
        self, title: str, names: dict[float, str], text: Callable[[float], str] | None = None, margin: float = 0.5
    ) -> None:
        super().__init__(title, Unit(text or names.__getitem__, {}))
        self._names, self._margin = names, margin

    def _range(self) -> tuple[float, float]:
        low, high = (self._low, self._high) if self._low <= self._high else (0, 0)
        return low - self._margin, high + self._margin

    def _ticks(self, low: float, high: float) -> dict[str, Any]:
        return _named_ticks({position: name for position, name in self._names.items() if low <= position <= high})


def _named_ticks(names: Mapping[float, str]) -> dict[str, Any]:
    return {"tickvals": list(names), "ticktext": list(map(_escaped, names.values()))}


def _round_up(least: float) -> float:
    """Return the least of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _multiples(step: float, most: float) -> list[float]:
    return [round(step * count, 9) for count in range(math.floor(most / step) + 1)]


class StackedBar(ui.Block):
    """A total, split into parts that each have a name, a colour and a share."""

    name: str
    total: str
    parts: Sequence[tuple[str, str, float]]


class GridCell(NamedTuple):
    verdict: Verdict
    text: str
    detail: str
    tooltip: str
    # The strength of the verdict's colour, from 0 to 1.
    strength: float
    outlined: bool


class Grid(ui.Block):
    """A table of coloured verdicts. Without a `row_title` it has one row, whose name is not shown."""

    column_title: str
    columns: Sequence[str]
    row_title: str
    rows: Mapping[str, Sequence[GridCell]]
