"""A comparison: who gains, and who pays."""

from fleetfit.planning.compare import CompareResult, Figure
from fleetfit.planning.points import value_text
from fleetfit.report import phrases
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.report.points import (
    remarks_of_points,
)
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_bytes, format_ms, format_number

_AS_MULTIPLE_PERCENT = 2_000
# Smaller changes are not coloured.
_NOTABLE_PERCENT = 2


def show_comparison(page: Page, comparison: CompareResult, *, ticks: bool) -> None:
    results = [point.result for point in comparison.points if isinstance(point.result, ReplayResult)]
    ((key, _),) = comparison.points[0].set.items()
    names = [value_text(point.set[key]) for point in comparison.points]
    tick_ms = comparison.tick_ms if ticks else None
    page.line(
        (f"{key}: {' against '.join(names)}", "bold"),
        f", serving {phrases.server(*(result.scenario for result in results))}",
    )
    page.line((f"First column: {phrases.fleet(results[0])}; {phrases.traffic(results[0])}", "dim"))
    if comparison.seeds > 1:
        page.line((f"Means of {comparison.seeds} seeds; changes with their paired 95% intervals", "dim"))
    if error := phrases.model_error(*results):
        page.line(error)
    page.line()

    rows: list[list[Part]] = []
    class_name = None
    for figure in comparison.figures:
        if figure.class_name != class_name:
            class_name = figure.class_name
            rows.append([(class_name or "all requests", "bold")])
        rows.append([f"  {figure.name}", *_cells(figure, tick_ms)])
    if not all(result.stable for result in results):
        rows.append(["  keeps up", *_spread(["yes" if result.stable else ("no", "red") for result in results])])
    if results[0].verdict:
        rows.append(["  SLO", *_spread([verdict_part(result.verdict or "fail") for result in results])])
    stock = [
        max((pool.stock_vllm for pool in result.pools.values()), key=lambda text: (text == "no", text != "yes"))
        for result in results
    ]
    rows.append(["  runs on stock vLLM", *_spread([answer.replace("-", " ") for answer in stock])])
    header = ["in ticks" if tick_ms else "", names[0], *(cell for name in names[1:] for cell in (name, "change"))]
    page.table(header, rows)
    page.line()
    if comparison.tick_ms and not ticks:
        page.line((f"--ticks shows times in steps of {format_ms(comparison.tick_ms)}.", "dim"))
    remarks_of_points(page, comparison.points)


def _spread(cells: list[Part]) -> list[Part]:
    """Leave the columns of changes empty."""
    return [cells[0], *(part for cell in cells[1:] for part in (cell, ""))]


def _cells(figure: Figure, tick_ms: float | None) -> list[Part]:
    cells: list[Part] = []
    for point, value in enumerate(figure.values):
        cells.append(_value(value, figure, tick_ms))
        if point > 0:
            cells.append(_change(figure, point))
    return cells


def _value(value: float | None, figure: Figure, tick_ms: float | None) -> str:
    if value is None:
        return "-"
    if figure.unit == "ms":
        return format_number(value / tick_ms) if tick_ms else format_ms(value)
    if figure.unit == "share":
        return f"{value:.1%}"
    return format_bytes(value) if figure.unit == "bytes" else format_number(value)


def _change(figure: Figure, point: int) -> Part:
    percent, bounds = figure.change_percent[point], figure.change_interval_percent[point]
    if percent is None:
        return ""
    if percent >= _AS_MULTIPLE_PERCENT:
        return f"{1 + percent / 100:,.0f}x", "green" if figure.unit in ("per_s", "share") else "red"
    # Only a fall to nothing is -100%.
    percent = percent if percent == -100 else max(percent, -99.99)
    digits = 0 if 10 <= abs(percent) <= 99 or percent > 100 else 2 if percent < -99 else 1
    text = f"{percent:+z,.{digits}f}%"
    if bounds is not None and (half_width := round((bounds[1] - bounds[0]) / 2, digits)):
        text += f" +-{half_width:,.{digits}f}"
    if abs(percent) < _NOTABLE_PERCENT or (bounds and bounds[0] <= 0 <= bounds[1]) or figure.key == "utilization":
        return text
    higher_is_better = figure.unit in ("per_s", "share")
    return text, "green" if (percent > 0) == higher_is_better else "red"
