"""The page of a sweep of replays."""

from fleetfit.planning.points import label, value_text
from fleetfit.planning.sweep import SweepResult
from fleetfit.report import phrases
from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import Axis, axis_for
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.document import Report
from fleetfit.report.html.markup import Content, Html
from fleetfit.report.html.queueing import queueing_section
from fleetfit.report.html.reproduce import notes_section
from fleetfit.report.html.sweep_answer import rate_text, sweep_answer
from fleetfit.report.html.sweep_lines import SweepLines
from fleetfit.report.html.transcript import Transcript
from fleetfit.report.points import (
    figure_names,
    figure_text,
    rate_unit,
    reading_of,
    remarks_of_points,
)
from fleetfit.simulation.results import ReplayResult, has_diverged
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_number


def sweep_report(sweep: SweepResult) -> Report:
    points = [(point.set, point.result) for point in sweep.points if isinstance(point.result, ReplayResult)]
    lines, remarks = SweepLines(points, rate_unit(points[0][1])), Transcript()
    remarks_of_points(remarks, sweep.points)
    names = figure_names(points)
    rate_per_unit = _rate_per_unit(lines) if sweep.curves else {}
    charts = [_curve_card(lines, name, sweep, rate_per_unit) for name in names]
    finding = (
        "Whiskers are 95% intervals. The knee is where P99 end-to-end time has doubled from its value at light load."
    )
    rows = [
        [
            *map(value_text, values.values()),
            _verdict(result),
            *(figure_text(result, name) for name in names),
            format_number(result.throughput.requests_per_s or 0),
            phrases.dollars(result.cost_per_hour),
        ]
        for values, result in points
    ]
    header = [*lines.keys, "Verdict", *names, "Served a second", "An hour"]
    theory = None
    if len(lines.lines) == 1:
        (line,) = lines.lines.values()
        axis = lines.axis()
        theory = queueing_section(
            lines.keys[:1], [([axis.text(x)], result) for x, result in line], (axis, [x for x, _ in line])
        )
    sections = [
        Section(
            "Curves",
            f"Latency against {lines.along}",
            finding if sweep.curves else finding.partition(" The knee")[0],
            blocks.columns(charts, _throughput_card(lines)),
        ),
        Section(
            "Points",
            "Every point",
            None,
            blocks.card(None, blocks.table(header, rows, left=range(len(lines.keys) + 1))),
        ),
        theory
        or queueing_section(lines.keys, [([*map(value_text, values.values())], result) for values, result in points]),
        notes_section(remarks.notes),
    ]
    title, answer = sweep_answer(sweep, points)
    return Report("Sweep", title, [answer, blocks.warnings(remarks.warnings)], sections)


def _rate_per_unit(lines: SweepLines[ReplayResult]) -> dict[str, float]:
    """For each line, the rate that one unit of the load setting stands for."""
    tops = {name: line[-1] for name, line in lines.lines.items()}
    return {name: (Traffic(result.scenario.workload).rate_per_s or 0) / x for name, (x, result) in tops.items()}


def _verdict(result: ReplayResult) -> Content:
    return (
        blocks.badge("fail", "cannot keep up")
        if has_diverged(result)
        else result.verdict and blocks.badge(result.verdict)
    )


def _curve_card(
    lines: SweepLines[ReplayResult], name: str, sweep: SweepResult, rate_per_unit: dict[str, float]
) -> Html:
    readings = [reading_of(result, name) for line in lines.lines.values() for _, result in line]
    chart = Chart(lines.axis(), axis_for(max(readings, key=lambda reading: reading.is_share)))
    for index, (line_name, line) in enumerate(lines.lines.items()):
        style, xs = series_style(index), [x for x, _ in line]
        values, intervals, *_ = zip(*(reading_of(result, name) for _, result in line), strict=True)
        chart.whiskers(xs, intervals, color=style["color"])
        chart.line(line_name or "Simulated", xs, values, dots=True, **style)
        chart.rug(
            "Cannot keep up" if len(lines.lines) == 1 else "",
            [x for x, result in line if has_diverged(result)],
            color="fail" if len(lines.lines) == 1 else style["color"],
        )
        knee = next((curve.knee_rate for curve in sweep.curves if label(curve.set) == line_name), None)
        if knee and rate_per_unit.get(line_name) and (not line_name or name == "e2e.p99"):
            chart.mark(
                knee / rate_per_unit[line_name],
                f"Knee, {rate_text(knee)}",
                color=style["color"] if line_name else "muted",
            )
    for limit, text in sorted({(each.limit, each.limit_text) for each in readings if each.limit is not None}):
        chart.level(limit, f"Limit, {text}")
    return chart.card(words.capital(words.limit(name)))


def _throughput_card(lines: SweepLines[ReplayResult]) -> Html:
    chart = Chart(lines.axis(), Axis("Requests a second"))
    for index, (name, line) in enumerate(lines.lines.items()):
        served = [result.throughput.requests_per_s for _, result in line]
        chart.line(name or "Served", [x for x, _ in line], served, dots=True, **series_style(index))
        if len(lines.lines) == 1 and line[0][1].limits:
            good = [None if has_diverged(result) else result.throughput.goodput_per_s for _, result in line]
            chart.line("Served within the limits", [x for x, _ in line], good, dots=True, color="series-2", dash="dash")
    return chart.card("Throughput")
