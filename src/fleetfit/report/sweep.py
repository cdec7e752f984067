"""The report of `sweep`: how a replay, or a plan, changes with one or two settings."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from fleetfit.planning.points import Point, label, value_text
from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.planning.sweep import LOAD_KEYS, RateCurve, SweepResult
from fleetfit.report import charts, phrases, sections, ui
from fleetfit.report.charts import Axis, Chart, series_color, series_style
from fleetfit.report.sections import Judged
from fleetfit.scenario.variations import Variation
from fleetfit.simulation.results import ReplayResult, has_diverged
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_count, format_ms, format_number

_R = TypeVar("_R")
# A point is the values of the varied settings, and the result there.
_Point = tuple[dict[str, Any], _R]
# The landmarks of a line. Each has a position, a title and a colour.
_Marks = list[tuple[float, str, str]]

_MAX_POINTS_NAMED = 4
# A landmark beyond this multiple of the highest rate would squeeze the curve into a corner.
_FAR_RATIO = 2
_ALWAYS_SHOWN = ("ttft.p99", "tpot.p99", "e2e.p99")
_AXIS_TITLES = {
    "workload.load_scale": "Load, as a multiple",
    "workload.time_scale": "Speed of arrivals, as a multiple",
    "workload.concurrency": "Concurrent clients",
    "fleet.replicas": "Replicas",
    "fleet.prefill": "Prefill replicas",
    "fleet.decode": "Decode replicas",
}


class _Lines(Generic[_R]):
    """A sweep's points as lines along one setting, which is the load if that is varied.

    There is a line for each value of the other setting. A lone line has an empty name.
    """

    def __init__(self, points: Sequence[_Point[_R]], rate_unit: str) -> None:
        self.points, self.keys, self.rate_unit = points, list(points[0][0]), rate_unit
        settings = {key: Variation(key, ()).setting.key for key in self.keys}
        self.along = next((key for key in self.keys if settings[key] in LOAD_KEYS), self.keys[0])
        titles = _AXIS_TITLES | {"workload.rate": f"{rate_unit.capitalize()} offered a second"}
        self._title = titles.get(settings[self.along], self.along)
        self._values = list(dict.fromkeys(values[self.along] for values, _ in points))
        self._is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in self._values)
        # Every line has a result at each of these positions. Values that are not numbers are placed at 0, 1, 2 and on.
        self.labels = dict(sorted((self._position(value), value_text(value)) for value in self._values))
        self.xs = list(self.labels)
        by_line: dict[str, dict[float, _R]] = {}
        for values, result in points:
            by_line.setdefault(self.name_of(values), {})[self._position(values[self.along])] = result
        self.results = {name: [line[x] for x in self.xs] for name, line in by_line.items()}

    def axis(self) -> Axis:
        axis: Axis = charts.NamedAxis(self._title, self.labels)
        if self._is_numeric:
            whole = all(isinstance(value, int) for value in self._values)
            ratio = charts.LOG_FROM_RATIO if self.xs[0] > 0 else math.inf
            unit = charts.EXACT_NUMBER
            axis = Axis(self._title, unit, from_zero=False, whole=whole, ticks=7, log_from_ratio=ratio)
        axis.cover(self.xs)
        return axis

    def series(self, y_of: Callable[[_R], float | None]) -> dict[str, list[float | None]]:
        return {name: list(map(y_of, results)) for name, results in self.results.items()}

    def name_of(self, values: dict[str, Any]) -> str:
        """Name the line that a point is on."""
        return label({key: value for key, value in values.items() if key != self.along})

    def _position(self, value: Any) -> float:
        position: float = value if self._is_numeric else self._values.index(value)
        return position


def report(sweep: SweepResult, refined: Sequence[Point] = ()) -> ui.Blocks:
    """`refined` has the replays at the curves' landmarks, which are made only for the page."""
    replays = [(point.set, point.result) for point in sweep.points if isinstance(point.result, ReplayResult)]
    plans = [(point.set, point.result) for point in sweep.points if isinstance(point.result, PlanResult)]
    if replays:
        yield from _replays(_Lines(replays, _rate_unit(replays[0][1])), sweep.curves, refined)
    else:
        yield from _plans(plans)
    assumptions = dict.fromkeys(text for _, plan in plans for text in plan.assumptions)
    yield from remarks_of_points(sweep.points, list(assumptions))


def _settings(values: dict[str, Any]) -> ui.Row:
    return {ui.Span(key): value_text(value) for key, value in values.items()}


def _rate_unit(result: ReplayResult) -> str:
    """Name what a rate of this traffic counts."""
    return "sessions" if result.sessions and result.scenario.workload.rate else "requests"


def _replays(lines: _Lines[ReplayResult], curves: Sequence[RateCurve], refined: Sequence[Point]) -> ui.Blocks:
    results = [result for _, result in lines.points]
    title, servers = f"Sweep over {' and '.join(lines.keys)}", phrases.server(*(each.scenario for each in results))
    yield ui.PageOnly(_answer(title, lines, curves))
    yield ui.Context((ui.Span(title, strong=True), f", serving {servers}"))
    yield ui.Context((f"First point: {phrases.pools(results[0])}; ", phrases.traffic(results[0])))
    yield sections.model_error(results)
    yield from _landmarks(lines, curves)

    limited = list(dict.fromkeys(check.name for result in results for check in result.limits)) or ["e2e.p99"]
    names = list(dict.fromkeys([*(check.name for result in results for check in result.all_checks()), *_ALWAYS_SHOWN]))
    yield ui.PageOnly(_curves(lines, names, curves, refined))
    tables: list[ui.Block] = [ui.Table.of([_point_row(point, names) for point in lines.points])]
    if len(lines.keys) == 2:
        tables = [*(_grid(lines, name) for name in limited), ui.PageOnly(tables)]
    yield ui.Section("Points", "Every point", tables)
    if cheapest := _cheapest_passing(lines):
        gpus = phrases.gpus(cheapest[1])
        yield ui.Fact("Cheapest that passes", gpus, label(cheapest[0]), line="{label}: {detail}, {figure}")

    plotted = limited[0]
    limits_ms = {check.limit_ms for result in results for check in result.limits if check.name == plotted}
    series = lines.series(lambda result: _figure(result, plotted).value if result.stable else math.inf)
    limit_ms = limits_ms.pop() if len(limits_ms) == 1 else None
    yield ui.TextPlot(f"{plotted} by {lines.along}", lines.labels, series, format_ms, limit_ms)
    queues = [(_settings(values), each.queueing) for values, each in lines.points if each.queueing]
    theory = sections.queueing_theory(queues, _queue_charts(lines))
    yield from theory if len(lines.keys) == 1 else ui.PageOnly(theory)


def _answer(title: str, lines: _Lines[ReplayResult], curves: Sequence[RateCurve]) -> ui.Blocks:
    """Head the page with what the sweep found, and with the limits at the point that matters most."""
    points, first = lines.points, lines.points[0][1]
    passing = [point for point in points if point[1].verdict == "pass"]
    headline: ui.Text = title
    shown, why = None, ""
    priced = first if len({result.cost_per_hour for _, result in points}) == 1 else None
    if len(curves) == 1 and passing and (rate := curves[0].max_slo_rate):
        headline = f"{_slo_reach(curves[0])} {format_number(rate)} {lines.rate_unit} a second"
        shown = max(passing, key=lambda point: point[1].throughput.requests_per_s or 0)
        why = "the busiest point that passes"
    elif cheapest := _cheapest_passing(lines):
        headline = "Cheapest that passes: ", phrases.fleet(cheapest[1])
        shown, why, priced = cheapest, "the cheapest point that passes", cheapest[1]
    elif first.verdict:
        shown = min(points, key=lambda point: (has_diverged(point[1]), point[1].binding_check().share_of_limit))
        why = "the point with most to spare" if passing else "the point nearest to passing"
    yield ui.Headline(headline)
    if priced:
        yield sections.cost(priced)
    if shown is None:
        yield ui.Lead("No limits were set.")
        return
    values, result = shown
    count = f"{len(passing):,} of {format_count(len(points), 'point')} meet every limit."
    yield ui.Lead(f"{count} At {label(values)}: {sections.what_binds(result)}")
    yield from sections.limits(result, title=f"At {label(values)}, {why}")


def _landmarks(lines: _Lines[ReplayResult], curves: Sequence[RateCurve]) -> ui.Blocks:
    """Give the knee, the capacity and the SLO's highest rate: as facts for one curve, and as a table for several."""
    unit = " sessions/s" if lines.rate_unit == "sessions" else "/s"
    has_limits = bool(lines.points[0][1].limits)

    def rate(per_s: float | None, otherwise: str = "") -> str:
        return otherwise if per_s is None else format_number(per_s) + unit

    if len(curves) > 1:
        rows: list[ui.Row] = [
            {
                ui.left(""): label(curve.set),
                "knee": rate(curve.knee_rate, "not in range"),
                "where e2e.p99 doubles from": format_ms(curve.light_load_p99_ms),
                "capacity": rate(curve.capacity_rate),
                "the SLO holds up to": rate(curve.max_slo_rate, "no rate tried" * has_limits)
                + " or more" * curve.max_slo_rate_is_lower_bound,
            }
            for curve in curves
        ]
        yield ui.Table.of(rows)
    elif curves:
        (curve,) = curves
        doubling = f"where e2e.p99 doubles from {format_ms(curve.light_load_p99_ms)}"
        line = "No knee in this range ({detail})" if curve.knee_rate is None else "Knee at {figure} ({detail})"
        facts = [ui.Fact("Knee", rate(curve.knee_rate, "Not in range"), doubling, line)]
        if curve.capacity_rate is not None:
            detail = "what it serves when saturated, at any latency"
            facts.append(ui.Fact("Capacity", rate(curve.capacity_rate), detail, line="capacity {figure}"))
        if curve.max_slo_rate is not None or has_limits:
            reach, figure = _slo_reach(curve), rate(curve.max_slo_rate, "no rate tried")
            facts.append(ui.Fact(phrases.capital(reach), figure, line=reach + " {figure}"))
        yield ui.Facts(facts, "; ")


def _slo_reach(curve: RateCurve) -> str:
    if curve.max_slo_rate is None:
        return "the SLO holds at"
    return f"the SLO holds {'at least to' if curve.max_slo_rate_is_lower_bound else 'up to'}"


def _cheapest_passing(lines: _Lines[ReplayResult]) -> _Point[ReplayResult] | None:
    """There is a cheapest point only where the points answer one question with different fleets."""

    def cost(point: _Point[ReplayResult]) -> float:
        return point[1].cost_per_hour or sum(pool.gpus for pool in point[1].pools.values())

    questions = [(result.scenario.workload, result.scenario.slo) for _, result in lines.points]
    if any(question != questions[0] for question in questions) or len(set(map(cost, lines.points))) == 1:
        return None
    return min((point for point in lines.points if point[1].verdict == "pass"), key=cost, default=None)


def _figure(result: ReplayResult, name: str) -> Judged:
    """Return a limit's value at one point, or else one of the figures that are always shown."""
    judged = Judged(None)
    if check := next((check for check in result.all_checks() if check.name == name), None):
        judged = Judged.of(check)
    elif name in _ALWAYS_SHOWN:
        figures = getattr(result, f"{name.partition('.')[0]}_ms")
        judged = Judged(figures.p99, figures.p99_interval)
    return judged._replace(value=None, interval=None) if has_diverged(result) else judged


def _figure_text(result: ReplayResult, name: str) -> str:
    return "-" if has_diverged(result) else _figure(result, name).value_text


def _point_row(point: _Point[ReplayResult], names: Sequence[str]) -> ui.Row:
    values, result = point
    served = result.throughput.requests_per_s
    verdict = sections.badge(result.verdict, result) if result.verdict else ""
    return {
        **_settings(values),
        ui.left(""): verdict if result.stable else ui.Badge("fail", "unstable"),
        **{phrases.limit_term(name): _figure_text(result, name) for name in names},
        "served/s": "-" if served is None else format_number(served),
        "busy": " + ".join(f"{pool.utilization or 0:.0%}" for pool in result.pools.values()),
        ui.Column("an hour", page_only=True): phrases.dollars(result.cost_per_hour),
    }


def _grid(lines: _Lines[ReplayResult], name: str) -> ui.Table:
    """Show one figure with the first setting down and the second across."""
    down, across = lines.keys
    rows: dict[str, list[ui.Text]] = {}
    for values, result in lines.points:
        cell: ui.Text = _figure_text(result, name)
        if not result.stable:
            cell = ui.Span("unstable", "bad")
        elif result.verdict:
            cell = ui.Span((cell, f" {result.verdict}"), ui.TONES[result.verdict])
            cell = (cell, ", ", miss) if (miss := sections.hidden_miss(result)) else cell
        rows.setdefault(label({down: values[down]}), []).append(cell)
    columns = dict.fromkeys(label({across: values[across]}) for values, _ in lines.points)
    return ui.Table(
        [ui.left(phrases.limit_term(name)), *map(ui.Span, columns)], [[key, *row] for key, row in rows.items()]
    )


def _curves(
    lines: _Lines[ReplayResult], names: Sequence[str], curves: Sequence[RateCurve], refined: Sequence[Point]
) -> ui.Blocks:
    # A landmark is a rate. Its place on the axis follows from the rate at the last point of its line.
    marks: dict[str, _Marks] = {}
    along = {name: dict(zip(lines.xs, results, strict=True)) for name, results in lines.results.items()}
    for curve in curves:
        results = lines.results.get(label(curve.set))
        if results and (last_rate := Traffic(results[-1].scenario.workload).rate_per_s):
            rates = {"Knee,": curve.knee_rate, phrases.capital(_slo_reach(curve)): curve.max_slo_rate}
            # Capacity is a rate of requests, which an axis of sessions has no place for.
            rates["Capacity,"] = curve.capacity_rate if lines.rate_unit == "requests" else None
            marks[label(curve.set)] = [
                (rate / last_rate * lines.xs[-1], f"{title} {format_number(rate)}/s", color)
                for (title, rate), color in zip(rates.items(), ("muted", "series-3", "fail"), strict=True)
                if rate and rate < _FAR_RATIO * last_rate
            ]
    for point in refined:
        assert isinstance(point.result, ReplayResult)
        along[lines.name_of(point.set)][point.set[lines.along]] = point.result
    along = {name: dict(sorted(results.items())) for name, results in along.items()}
    cards = [*(_curve(lines, along, name, marks) for name in names), _throughput(lines)]
    finding = "Whiskers are 95% intervals."
    if curves:
        finding += " The knee is where P99 end-to-end time has doubled from its value at light load."
    if refined:
        finding += " The curves also have a replay at the knee, and at the highest rate that holds the SLO."
    if any(curve.max_slo_rate for curve in curves):
        finding += " That rate is judged as a plan is, so a curve may reach its limit later."
    yield ui.Section("Curves", f"Latency against {lines.along}", ui.Columns(cards), finding)


def _curve(
    lines: _Lines[ReplayResult], along: dict[str, dict[float, ReplayResult]], name: str, marks: dict[str, _Marks]
) -> ui.Card:
    """`along` has each line's results by position, and `marks` its landmarks."""
    everywhere = [_figure(result, name) for _, result in lines.points]
    chart = Chart(lines.axis(), max(everywhere, key=lambda judged: judged.is_share).axis())
    is_lone, has_limit = len(along) == 1, any(each.limit is not None for each in everywhere)
    for index, (line_name, results) in enumerate(along.items()):
        style, figures = series_style(index), [_figure(result, name) for result in results.values()]
        chart.whiskers(list(results), [judged.interval for judged in figures], style["color"])
        chart.line(line_name or "Simulated", list(results), [judged.value for judged in figures], dots=True, **style)
        diverged = [x for x, result in results.items() if has_diverged(result)]
        chart.rug("Cannot keep up" if is_lone else "", diverged, "fail" if is_lone else style["color"])
        for x, title, color in marks.get(line_name, ()):
            # Several lines have room for one mark each.
            if is_lone or ("SLO" in title if has_limit else "Knee" in title and name == "e2e.p99"):
                chart.mark(x, title, color if is_lone else style["color"])
    for limit, text in sorted({(each.limit, each.limit_text) for each in everywhere if each.limit is not None}):
        chart.level(limit, f"Limit, {text}")
    return ui.Card(chart, title=phrases.limit_title(name))


def _throughput(lines: _Lines[ReplayResult]) -> ui.Card:
    chart = Chart(lines.axis(), Axis("Requests a second"))
    for index, (name, results) in enumerate(lines.results.items()):
        served = [result.throughput.requests_per_s for result in results]
        chart.line(name or "Served", lines.xs, served, dots=True, **series_style(index))
        if len(lines.results) == 1 and results[0].limits:
            good = [None if has_diverged(result) else result.throughput.goodput_per_s for result in results]
            chart.line("Served within the limits", lines.xs, good, "series-2", dots=True, dash="dash")
    return ui.Card(chart, title="Throughput")


def _queue_charts(lines: _Lines[ReplayResult]) -> ui.Blocks:
    """Chart the prefill queue of a lone line, as simulated and by each formula."""
    if len(lines.results) > 1:
        return
    queues = [result.queueing if result.stable else None for result in next(iter(lines.results.values()))]

    def card(title: str, axis: Axis, simulated: str, formulas: dict[str, str]) -> ui.Card:
        chart = Chart(lines.axis(), axis)
        chart.line("Simulated", lines.xs, [getattr(queue, simulated, None) for queue in queues], dots=True)
        for index, (name, field) in enumerate(formulas.items(), start=1):
            values = [getattr(queue, field, None) for queue in queues]
            chart.line(name, lines.xs, values, series_color(index), dash="dash", width=1.5)
        return ui.Card(chart, title=title)

    chances = {"Erlang-C": "erlang_c_wait_probability", "Halfin-Whitt": "halfin_whitt_wait_probability"}
    waits = {"M/M/c": "erlang_c_mean_wait_ms", "Corrected (Allen-Cunneen)": "corrected_mean_wait_ms"}
    chance = card("Chance of waiting", Axis("Share of requests", charts.SHARE), "simulated_wait_probability", chances)
    yield ui.Columns([chance, card("Mean wait", charts.LatencyAxis("Wait"), "simulated_mean_wait_ms", waits)])


def _plans(points: Sequence[_Point[PlanResult]]) -> ui.Blocks:
    results = [plan.best.result for _, plan in points if plan.best]
    lines = _Lines(points, _rate_unit(results[0]) if results else "requests")
    servers = phrases.server(*(plan.scenario for _, plan in points))
    has_gpus = all(plan.scenario.fleet.gpus for _, plan in points)
    question = "Most traffic" if has_gpus else "Cheapest fleet"
    yield ui.Headline(f"{question} by {' and '.join(lines.keys)}", context=f"serving {servers}")
    yield ui.PageOnly(_headroom_curve(lines) if has_gpus else _plans_summary(lines))
    if results:
        yield ui.Context(("First plan: ", phrases.traffic(results[0])))
        yield sections.model_error(results)
    rows = [_settings(values) | _plan_row(plan) for values, plan in points]
    yield ui.Section("Points", "Every plan", ui.Table.of(rows))
    yield from (ui.Alert(f"At {label(values)}: {plan.reason}") for values, plan in points if plan.best is None)
    if not has_gpus:
        series = lines.series(lambda plan: plan.best.gpus if plan.best else math.inf)
        yield ui.TextPlot(f"GPUs by {lines.along}", lines.labels, series, format_number)


def _headroom_curve(lines: _Lines[PlanResult]) -> ui.Blocks:
    chart = _plans_chart(lines, Axis("Multiple of this load"), lambda best: best.headroom)
    yield ui.Section("Curves", f"The traffic against {lines.along}", ui.Card(chart, title="What the GPUs carry"))


def _plan_row(plan: PlanResult) -> ui.Row:
    best = plan.best
    if best is None:
        return {"GPUs": ui.Badge("fail", "none")}
    check = best.result.binding_check()
    marginal = [other for other in plan.candidates if other.verdict == "marginal" and other.gpus < best.gpus]
    return {
        "GPUs": phrases.gpus(best.result),
        ui.left("fleet"): phrases.pools(best.result),
        "an hour": phrases.dollars(best.cost_per_hour),
        ui.Column("a month", page_only=True): phrases.dollars(best.cost_per_month),
        ui.left(""): sections.hidden_miss(best.result),
        ui.Column("tightest limit", page_only=True): sections.tightest_limit(best.result),
        ui.Column("95% interval", page_only=True): Judged.of(check).interval_text,
        ui.Column("of the limit", page_only=True): phrases.percent(check.share_of_limit),
        "headroom": phrases.headroom(best),
        "GPUs with error": "" if best.calibrated is None or plan.capacity else phrases.error_span(*best.gpus_range),
        "cheaper but marginal": phrases.pools(marginal[0].result) if marginal else "",
    }


def _plans_summary(lines: _Lines[PlanResult]) -> ui.Blocks:
    """Name the cheapest and the dearest plan, and chart the GPUs and the cost of all."""
    found = [(label(values), plan.best) for values, plan in lines.points if plan.best]
    found.sort(key=lambda point: point[1].cost_per_hour or point[1].gpus)
    count = f"There is a plan at {len(found):,} of {format_count(len(lines.points), 'point')}."
    if not found:
        yield ui.Lead(count)
        return
    yield ui.Lead(f"{count} At {found[-1][0]}: {sections.what_binds(found[-1][1].result)}")
    for name, (where, best) in (("Cheapest plan", found[0]), ("Dearest plan", found[-1])):
        cost = f"{phrases.dollars(best.cost_per_month)} a month, " if best.cost_per_month else ""
        yield ui.Fact(name, phrases.gpus(best.result), f"{cost}at {where}")
    gpus = _plans_chart(lines, Axis("GPUs", whole=True), lambda best: best.gpus, with_error=True)
    caption = "" if found[0][1].calibrated is None else "Whiskers span the model's error."
    cards = [ui.Card(gpus, title="GPUs needed", caption=caption)]
    if all(best.cost_per_month for _, best in found):
        costs = _plans_chart(lines, Axis("Cost a month", charts.DOLLARS), lambda best: best.cost_per_month)
        cards.append(ui.Card(costs, title="Cost"))
    yield ui.Section("Curves", f"The fleet against {lines.along}", ui.Columns(cards))


def _plans_chart(
    lines: _Lines[PlanResult], axis: Axis, y_of: Callable[[Candidate], float | None], *, with_error: bool = False
) -> Chart:
    chart = Chart(lines.axis(), axis)
    for index, (name, plans) in enumerate(lines.results.items()):
        style, bests = series_style(index), [plan.best for plan in plans]
        if with_error:
            ranges = [best.gpus_range if best else (None, None) for best in bests]
            bounds = [(low, high) if low and high and low < high else None for low, high in ranges]
            chart.whiskers(lines.xs, bounds, style["color"])
        chart.line(name or axis.title, lines.xs, [y_of(best) if best else None for best in bests], dots=True, **style)
        chart.rug("No plan", [x for x, best in zip(lines.xs, bests, strict=True) if best is None])
    return chart


def remarks_of_points(points: Sequence[Point], assumptions: Sequence[str] = ()) -> ui.Blocks:
    """Give each remark of a sweep or a comparison once, naming its points unless it holds for all."""

    def gathered(texts_by_point: Iterable[Sequence[str]]) -> Iterable[str]:
        where: dict[str, list[str]] = {}
        for point, texts in zip(points, texts_by_point, strict=True):
            for text in texts:
                where.setdefault(text, []).append(label(point.set))
        for text, labels in where.items():
            more = f" and {len(labels) - _MAX_POINTS_NAMED} more" if len(labels) > _MAX_POINTS_NAMED else ""
            yield text if len(labels) == len(points) else f"At {'; '.join(labels[:_MAX_POINTS_NAMED])}{more}: {text}"

    results = [point.result for point in points]
    return sections.remarks(
        gathered(each.warnings for each in results), gathered(each.notes for each in results), assumptions
    )
