"""A sweep: its table, its plot and its landmarks."""

import math
from collections.abc import Callable, Sequence

from fleetfit.planning.points import label, value_text
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweep import RateCurve, SweepResult
from fleetfit.report import phrases
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.report.plot import plot
from fleetfit.report.points import (
    Points,
    R,
    cheapest_passing,
    figure_names,
    figure_text,
    rate_unit,
    reading_of,
    remarks_of_points,
)
from fleetfit.report.queueing import show_queues
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_ms, format_number


def show_sweep(page: Page, sweep: SweepResult) -> None:
    replays = [(point.set, point.result) for point in sweep.points if isinstance(point.result, ReplayResult)]
    if replays:
        _show_replays(page, replays, sweep.curves)
    else:
        _show_plans(page, [(point.set, point.result) for point in sweep.points if isinstance(point.result, PlanResult)])
    page.line()
    remarks_of_points(page, sweep.points)


def _show_replays(page: Page, points: Points[ReplayResult], curves: Sequence[RateCurve]) -> None:
    keys, first = list(points[0][0]), points[0][1]
    page.line(
        (f"Sweep over {' and '.join(keys)}", "bold"),
        f", serving {phrases.server(*(result.scenario for _, result in points))}",
    )
    page.line((f"First point: {phrases.fleet(first)}; {phrases.traffic(first)}", "dim"))
    if error := phrases.model_error(*(result for _, result in points)):
        page.line(error)
    for curve in curves:
        page.line(*([f"{label(curve.set)}: "] if curve.set else []), _landmarks(curve, first))
    page.line()
    names = list(dict.fromkeys(check.name for _, result in points for check in result.limits))
    shown = figure_names(points)
    if len(keys) == 2:
        for name in names or ["e2e.p99"]:
            _grid(page, points, name)
    else:
        rows = [
            [
                value_text(values[keys[0]]),
                _state(result),
                *(figure_text(result, name) for name in shown),
                *_load(result),
            ]
            for values, result in points
        ]
        page.table([*keys, "", *shown, "served/s", "busy"], rows, left=(1,))
        page.line()
    if cheapest := cheapest_passing(points):
        page.line(f"Cheapest that passes: {label(cheapest[0])}, {phrases.gpu_count(cheapest[1])}")
        page.line()
    name = (names or ["e2e.p99"])[0]
    limits_ms = {check.limit_ms for _, result in points for check in result.limits if check.name == name}
    limit_ms = limits_ms.pop() if len(limits_ms) == 1 else None
    _plot(
        page,
        points,
        lambda result: reading_of(result, name).value if result.stable else math.inf,
        name,
        format_ms,
        limit_ms,
    )
    queues = [([value_text(value) for value in values.values()], r.queueing) for values, r in points if r.queueing]
    if len(keys) == 1:
        show_queues(page, keys, queues)


def _landmarks(curve: RateCurve, first: ReplayResult) -> str:
    unit = " sessions/s" if rate_unit(first) == "sessions" else "/s"
    knee = "no knee in this range" if curve.knee_rate is None else f"knee at {format_number(curve.knee_rate)}{unit}"
    parts = [f"{knee} (where e2e.p99 doubles from {format_ms(curve.light_load_p99_ms)})"]
    if curve.capacity_rate is not None:
        parts.append(f"capacity {format_number(curve.capacity_rate)}{unit}")
    if curve.max_slo_rate is not None:
        reach = "at least to" if curve.max_slo_rate_is_lower_bound else "up to"
        parts.append(f"the SLO holds {reach} {format_number(curve.max_slo_rate)}{unit}")
    elif first.limits:
        parts.append("the SLO holds at no rate tried")
    text = "; ".join(parts)
    return text[0].upper() + text[1:]


def _state(result: ReplayResult) -> Part:
    if not result.stable:
        return "unstable", "bold red"
    return verdict_part(result.verdict) if result.verdict else ""


def _load(result: ReplayResult) -> list[str]:
    served = result.throughput.requests_per_s
    busy = " + ".join(f"{pool.utilization or 0:.0%}" for pool in result.pools.values())
    return ["-" if served is None else format_number(served), busy]


def _grid(page: Page, points: Points[ReplayResult], name: str) -> None:
    """The first setting down, the second across."""
    down, across = points[0][0]
    rows: dict[str, list[Part]] = {}
    for values, result in points:
        state = _state(result)
        word, style = state if isinstance(state, tuple) else ("", "")
        text = word if not result.stable else f"{figure_text(result, name)} {word}".strip()
        rows.setdefault(value_text(values[down]), []).append((text, style.removeprefix("bold ")))
    columns = dict.fromkeys(value_text(values[across]) for values, _ in points)
    page.table(
        [name, *(f"{across}={column}" for column in columns)], [[f"{down}={key}", *row] for key, row in rows.items()]
    )
    page.line()


def _show_plans(page: Page, points: Points[PlanResult]) -> None:
    keys = list(points[0][0])
    page.line(
        (f"Cheapest fleet by {' and '.join(keys)}", "bold"),
        f", serving {phrases.server(*(plan.scenario for _, plan in points))}",
    )
    if results := [plan.best.result for _, plan in points if plan.best]:
        page.line((f"First plan: {phrases.traffic(results[0])}", "dim"))
    if error := phrases.model_error(*results):
        page.line(error)
    page.line()
    rows = [[*map(value_text, values.values()), *_plan_cells(plan)] for values, plan in points]
    header = [*keys, "GPUs", "fleet", "an hour", "headroom", "GPUs with error", "cheaper but marginal"]
    used = [column for column in range(len(header)) if any(row[column] not in ("", "-") for row in rows)]
    page.table([header[c] for c in used], [[row[c] for c in used] for row in rows], left=(len(keys) + 1,))
    for values, plan in points:
        if plan.best is None:
            page.line(f"At {label(values)}: {plan.reason}")
    page.line()
    _plot(page, points, lambda plan: plan.best.gpus if plan.best else math.inf, "GPUs", format_number, None)
    assumed = dict.fromkeys(assumption for _, plan in points for assumption in plan.assumptions)
    page.line((f"Assumed: {'; '.join(assumed)}.", "dim"))


def _plan_cells(plan: PlanResult) -> list[str]:
    best = plan.best
    if best is None:
        return ["none", "", "", "", "", ""]
    marginal = [other for other in plan.candidates if other.verdict == "marginal" and other.gpus < best.gpus]
    return [
        phrases.gpu_count(best.result),
        phrases.fleet(best.result),
        phrases.dollars(best.cost_per_hour),
        phrases.headroom(best),
        "" if best.calibrated is None else phrases.gpu_range(*best.gpus_range),
        phrases.fleet(marginal[0].result) if marginal else "",
    ]


def _plot(
    page: Page,
    points: Points[R],
    y_of: Callable[[R], float | None],
    title: str,
    y_text: Callable[[float], str],
    limit: float | None,
) -> None:
    """Along the first setting, with a series for each value of the second."""
    along, *other = points[0][0]
    xs = list(dict.fromkeys(values[along] for values, _ in points))
    series: dict[str, list[float | None]] = {}
    for values, result in points:
        series.setdefault(label({key: values[key] for key in other}), []).append(y_of(result))
    numeric = all(isinstance(x, int | float) for x in xs)
    positions = xs if numeric else list(range(len(xs)))
    plot(page, [value_text(x) for x in xs], positions, series, title=f"{title} by {along}", y_text=y_text, limit=limit)
