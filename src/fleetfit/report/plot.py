"""Points against a log axis, in characters."""

import math
from collections.abc import Callable, Mapping, Sequence

from fleetfit.report.page import Page

_ROWS = 10
_MAX_WIDTH = 64
_MARKS = "*o+x#@%&"
_OFF_SCALE = "^"


def plot(
    page: Page,
    labels: Sequence[str],
    positions: Sequence[float],
    series: Mapping[str, Sequence[float | None]],
    *,
    title: str,
    y_text: Callable[[float], str],
    limit: float | None = None,
) -> None:
    """Each series has a value for each position: None leaves a gap, and infinity is marked above the plot."""
    finite = [y for values in series.values() for y in values if y and math.isfinite(y)]
    if len(positions) < 2 or not finite or len(series) > len(_MARKS):
        return
    low, high = min(*finite, limit or math.inf), max(*finite, limit or 0)
    if high < 1.001 * low:
        return
    width = max(8, min(_MAX_WIDTH, page.width - 16))

    def row_of(y: float) -> int:
        return 0 if y == math.inf else _ROWS - round((_ROWS - 1) * math.log(y / low) / math.log(high / low))

    first, last = min(positions), max(positions)
    columns = [round((x - first) / (last - first) * (width - 1)) for x in positions]
    grid = [["-" if limit and row == row_of(limit) else " "] * width for row in range(_ROWS + 1)]
    for mark, values in zip(_MARKS, series.values(), strict=False):
        for column, y in zip(columns, values, strict=True):
            if y:
                grid[row_of(y)][column] = _OFF_SCALE if y == math.inf else mark
    ticks = {1: y_text(high), _ROWS: y_text(low)} | ({row_of(limit): y_text(limit)} if limit else {})

    key = [f"{mark} {name}" for mark, name in zip(_MARKS, series, strict=False) if name]
    key += ["--- limit"] * bool(limit) + [f"{_OFF_SCALE} unbounded"] * (_OFF_SCALE in grid[0])
    page.line(f"{title}, log scale", ("".join(f"   {entry}" for entry in key), "dim"))
    for row, cells in enumerate(grid):
        if row or _OFF_SCALE in cells:
            page.line((f"{ticks.get(row, ''):>10} |", "dim"), "".join(cells).rstrip())
    page.line((f"{'':>10} +{'-' * width}", "dim"))
    page.line((_axis(labels, columns), "dim"))


def _axis(labels: Sequence[str], columns: Sequence[int]) -> str:
    """As many labels as fit, each centred under its column."""
    line = ""
    for column, label in sorted(zip(columns, labels, strict=True)):
        start = max(0, 12 + column - len(label) // 2)
        if start > len(line):
            line = line.ljust(start) + label
    return line
