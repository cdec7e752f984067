"""The sections on latency: its distribution, and its course over the run."""

import math
from collections.abc import Iterator, Sequence

from fleetfit.analysis.run_log import Measurement
from fleetfit.analysis.summary import Latency
from fleetfit.analysis.time_series import tail
from fleetfit.report import phrases
from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import LatencyAxis, NamedAxis, TimeAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.markup import Html
from fleetfit.scenario.parsing import METRICS, SESSION, parse_limit
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import NS_PER_MS, format_ms

TAIL_CAPTION = "Each step to the right is ten times rarer, so the slowest requests get as much room as the rest."
_MAX_CLASS_LINES = 5
_NINES = {math.log10(2): "P50", 1: "P90", 2: "P99", 3: "P99.9", 4: "P99.99"}
_HEADER = ("", "Mean", "Median", "P90", "P99", "Slowest", "P99, 95% interval")
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_OVER_TIME = {
    "max": ("Slowest", "faint", 1),
    "p99": ("P99", "series-2", 2),
    "p90": ("P90", "series-3", 1.5),
    "p50": ("Median", "series-1", 1.5),
}


def tail_chart(metric: str, lines: Sequence[tuple[str, Measurement, str | None]], result: ReplayResult) -> Chart | None:
    """A line for each (name, measurement, class), with the result's limits on those classes."""
    percentiles = NamedAxis("Percentile", _NINES, lambda nines: f"P{100 - 100 * 10**-nines:.4g}", margin=0.08)
    chart, is_empty = Chart(percentiles, LatencyAxis()), True
    for index, (name, measurement, class_name) in enumerate(lines):
        if curve := tail(measurement, metric, class_name):
            chart.line(name, curve.nines, curve.values_ms, **series_style(index))
            is_empty = False
    classes = [class_name for *_, class_name in lines]
    for limit in map(parse_limit, result.scenario.slo.limits):
        if (
            limit.metric == metric
            and limit.percentile
            and limit.percentile < 100
            and limit.class_name in (None, *classes)
        ):
            nines, limit_ms = -math.log10(1 - limit.percentile / 100), limit.limit_ns / NS_PER_MS
            is_one_line = limit.class_name and classes.count(limit.class_name) == 1
            name = f"Limit for {limit.class_name}" if is_one_line else "Limit"
            color = series_style(classes.index(limit.class_name))["color"] if is_one_line else "ink"
            chart.points(name, [nines], [limit_ms], [limit.name], color=color, shape="diamond", size=12)
    return None if is_empty else chart


def distribution_section(result: ReplayResult, recording: Recording) -> Section | None:
    if not result.requests.measured:
        return None
    measurement = recording.measurement
    names = measurement.log.class_names
    classes: Sequence[str] = names if 1 < len(names) <= _MAX_CLASS_LINES else ()
    lines = [("All requests", measurement, None), *((name, measurement, name) for name in classes)]
    charts = {metric: tail_chart(metric, lines, result) for metric in charted_metrics(result)}
    rows = [
        [words.capital(name), *_latency_cells(figures)]
        for metric, name in words.METRICS.items()
        if (figures := getattr(result, f"{metric}_ms", None))
    ]
    if result.sessions:
        name = f"Session time, of {result.sessions.measured - result.sessions.broken:,} sessions"
        rows.append([name, *_latency_cells(result.sessions.time_ms)])
    ttft = result.ttft_ms
    return Section(
        "Latency",
        "How latency is distributed",
        f"Half the {words.requests(result)} get their first token within {format_ms(ttft.p50)}, "
        f"and 99% within {format_ms(ttft.p99)}; the slowest waits {format_ms(ttft.max)}. "
        f"{TAIL_CAPTION}{first_seed(result)}",
        [
            blocks.columns(
                chart.card(words.capital(words.METRICS[metric])) for metric, chart in charts.items() if chart
            ),
            blocks.card(None, blocks.table(_HEADER, rows)),
        ],
    )


def charted_metrics(result: ReplayResult) -> list[str]:
    return [*METRICS, SESSION] if result.sessions else [*METRICS]


def _latency_cells(figures: Latency) -> list[str]:
    if figures.mean is None:
        return ["no samples"]
    return [*(phrases.latency(getattr(figures, name)) for name in _STATISTICS), phrases.span(figures.p99_interval)]


def first_seed(result: ReplayResult) -> str:
    return " Charts show the first seed." if result.scenario.workload.seeds > 1 else ""


def over_time_section(result: ReplayResult, recording: Recording) -> Section | None:
    if not result.requests.measured:
        return None
    windows = recording.windows
    count = len(windows.values_ms["ttft"]["max"])
    edges_s = [windows.start_s + index * windows.window_s for index in range(count + 1)]
    limits_ms = {check.name: check.limit_ms for check in result.limits}
    # The worst window of several seeds may be another seed's.
    worst = result.worst_five_minutes if result.scenario.workload.seeds == 1 else {}
    worst = {name: window for name, window in worst.items() if edges_s[-1] - edges_s[0] > window.length_s}
    metrics = {name: name.rpartition(":")[2].partition(".")[0] for name in (*limits_ms, *worst)}

    def cards() -> Iterator[Html]:
        for metric, statistics in windows.values_ms.items():
            if all(value is None for value in statistics["max"]):
                continue
            chart = Chart(TimeAxis(edges_s[-1]), LatencyAxis())
            for statistic, (name, color, width) in _OVER_TIME.items():
                values = statistics[statistic]
                chart.line(name, edges_s, [*values, values[-1]], color=color, width=width, steps=True)
            for name in (name for name in metrics if metrics[name] == metric):
                if name in limits_ms and ":" not in name:
                    chart.level(limits_ms[name], f"{name.partition('.')[2].capitalize()} limit")
                if name in worst:
                    start_s = worst[name].start_s
                    chart.shade(start_s, start_s + worst[name].length_s, "Worst five minutes")
            yield chart.card(words.capital(words.METRICS[metric]))

    step = format_ms(windows.window_s * 1e3)
    finding = f"Each step of a line shows the requests that arrived within {step}.{first_seed(result)}"
    if worst:
        name = max(worst, key=lambda name: worst[name].value_ms / limits_ms.get(name, math.inf))
        value_ms, limit_ms = worst[name].value_ms, limits_ms.get(name)
        against = f", {'over' if value_ms > limit_ms else 'within'} its {format_ms(limit_ms)} limit" if limit_ms else ""
        finding = (
            f"In the worst five minutes, from {phrases.clock(worst[name].start_s)}, "
            f"{words.limit(name)} is {phrases.latency(value_ms)}{against}. {finding}"
        )
    first, *others = cards()
    return Section("Over time", "Latency over time", finding, [first, blocks.columns(others)])
