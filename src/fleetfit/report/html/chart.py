"""A chart, as the JSON that Plotly draws. Colours are the names of the theme's variables."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fleetfit.report.html import blocks
from fleetfit.report.html.axes import Axis, label
from fleetfit.report.html.markup import Content, Html, data, tag

Values = Sequence[float | None]

_SERIES_COLORS = 6
_MAX_LISTED = 100
_DASHES = ("solid", "dash", "dot")
# Plotly's symbol for each shape of a legend's swatch.
_SYMBOLS = {"round": "circle", "ring": "circle-open", "diamond": "diamond", "cross": "x-thin"}


def series_style(index: int) -> dict[str, Any]:
    """For the `index`th of several lines."""
    return {"color": f"series-{index % _SERIES_COLORS + 1}", "dash": _DASHES[index // _SERIES_COLORS % len(_DASHES)]}


class Chart:
    def __init__(self, x: Axis, y: Axis) -> None:
        self.x, self.y = x, y
        self._traces: list[dict[str, Any]] = []
        self._shapes: list[dict[str, Any]] = []
        self._legend: dict[str, tuple[str, str, str]] = {}

    def line(
        self,
        name: str,
        xs: Values,
        ys: Values,
        *,
        color: str = "series-1",
        dash: str = "solid",
        width: float = 2,
        dots: bool = False,
        steps: bool = False,
        hover: bool = True,
    ) -> None:
        """With `steps`, each value holds until the next x."""
        line = {"color": _var(color), "dash": dash, "width": width, "shape": "hv" if steps else "linear"}
        notes = self._notes([name] * len(xs), xs, ys) if hover else {}
        self._add(xs, ys, mode="lines+markers" if dots else "lines", line=line, marker={"size": 6}, **notes)
        self._name(name, color, "line" if dash == "solid" else "dashed")

    def points(
        self,
        name: str,
        xs: Values,
        ys: Values,
        notes: Sequence[str],
        *,
        color: str,
        shape: str = "round",
        size: int = 8,
    ) -> None:
        """`notes` are shown on hovering."""
        if xs:
            outline = {
                "color": _var(color if shape == "cross" else "card"),
                "width": 1.6 if shape in ("cross", "ring") else 1,
            }
            marker = {"color": _var(color), "symbol": _SYMBOLS[shape], "size": size, "line": outline}
            self._add(xs, ys, mode="markers", marker=marker, cliponaxis=False, **self._notes(notes, xs, ys))
            self._name(name, color, shape)

    def whiskers(self, xs: Values, bounds: Sequence[tuple[float, float] | None], *, color: str = "series-1") -> None:
        """An interval at each x."""
        ends = [(x, pair) for x, pair in zip(xs, bounds, strict=True) if pair and math.isfinite(pair[1])]
        self._add(
            [value for x, _ in ends for value in (x, x, None)],
            [value for _, (low, high) in ends for value in (low, high, None)],
            mode="lines+markers",
            opacity=0.6,
            line={"color": _var(color), "width": 1.5},
            marker={"symbol": "line-ew", "size": 7, "line": {"color": _var(color), "width": 1.5}},
        )

    def rug(self, name: str, xs: Values, *, color: str) -> None:
        """Ticks along the top, for values that are off the scale."""
        self.x.cover(xs)
        for x in dict.fromkeys(xs):
            place = {"x0": x, "x1": x, "yref": "paper", "y0": 0.965, "y1": 1}
            self._shapes.append({"type": "line", **place, "line": {"color": _var(color), "width": 2}})
            self._name(name, color, "tick")

    def area(self, name: str, xs: Values, ys: Values, *, color: str) -> None:
        """In steps, stacked on the areas before it."""
        self._add(xs, ys, mode="lines", stackgroup="areas", fillcolor=_var(color), line={"width": 0, "shape": "hv"})
        self._name(name, color, "box")

    def heat(self, x_edges: Values, rows: Sequence[Values], most: float) -> None:
        """Row `i` lies at y = `i`."""
        self.y.cover([0, len(rows) - 1])
        scale = [[0, _var("heat-low")], [1, _var("heat-high")]]
        cells = {"x": x_edges, "z": rows, "zmin": 0, "zmax": most or 1}
        self._traces.append({"type": "heatmap", **cells, "colorscale": scale, "showscale": False, "hoverinfo": "skip"})

    def level(self, y: float, name: str, *, color: str = "ink") -> None:
        """A line across the chart."""
        self.y.cover([y])
        self._rule({"y0": y, "y1": y, "xref": "paper", "x0": 0, "x1": 1}, name, color, "dashed")

    def mark(self, x: float, name: str, *, color: str = "muted") -> None:
        """A line up the chart."""
        self.x.cover([x])
        self._rule({"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}, name, color, "upright")

    def shade(self, from_x: float, to_x: float, name: str) -> None:
        place = {"x0": from_x, "x1": to_x, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        self._shapes.append({"type": "rect", **place, "fillcolor": _var("shade"), "line": {"width": 0}})
        self._name(name, "shade", "box")

    def card(self, title: str, caption: Content = None) -> Html:
        entries = list(self._legend.values())
        return blocks.card(title, blocks.legend(entries), self.plot(title), caption=caption)

    def plot(self, description: str, **layout: Any) -> Html:
        """Call it once every chart that shares an axis is filled. `layout` is Plotly's."""
        axes = {"xaxis": self.x.layout(), "yaxis": self.y.layout(), "shapes": self._shapes}
        figure = {"data": self._traces, "layout": axes | layout}
        return tag(
            "div.chart", data(figure), role="img", aria_label=f"{description}: {self.y.title} against {self.x.title}"
        )

    def _rule(self, place: dict[str, Any], name: str, color: str, shape: str) -> None:
        self._shapes.append({"type": "line", **place, "line": {"color": _var(color), "width": 1.3, "dash": "4px,3px"}})
        self._name(name, color, shape)

    def _add(self, xs: Values, ys: Values, **trace: Any) -> None:
        self.x.cover(xs)
        self.y.cover(ys)
        self._traces.append({**_positions(xs), "y": _compact(ys, 5), "hoverinfo": "skip"} | trace)

    def _notes(self, notes: Sequence[str], xs: Values, ys: Values) -> dict[str, Any]:
        texts = [
            ""
            if x is None or y is None or y == math.inf
            else f"{label(note)}<br>{label(f'{self.x.text(x)}: {self.y.text(y)}')}"
            for note, x, y in zip(notes, xs, ys, strict=True)
        ]
        return {"hovertext": texts, "hoverinfo": "text"}

    def _name(self, name: str, color: str, shape: str) -> None:
        if name:
            self._legend.setdefault(name, (name, color, shape))


def _var(color: str) -> str:
    return f"var(--{color})"


def _positions(xs: Values) -> dict[str, Any]:
    """A long, even run of them is written as its start and its step."""
    if len(xs) > _MAX_LISTED and None not in xs:
        steps = np.diff(np.array(xs))
        if np.allclose(steps, steps[0], rtol=1e-6, atol=0):
            return {"x0": xs[0], "dx": float(steps.mean())}
    return {"x": _compact(xs, 8)}


def _compact(values: Values, digits: int) -> list[float | None]:
    rounded = (None if value is None or not math.isfinite(value) else float(f"{value:.{digits}g}") for value in values)
    return [int(value) if value is not None and value.is_integer() else value for value in rounded]
