"""The page's sections on the latency of a recorded run: its distribution, its slowest requests, and its course."""

import math
from collections.abc import Sequence

from fleetfit.analysis.run_log import Measurement
from fleetfit.report import phrases
from fleetfit.report.blocks import Blocks, Card, Columns, Section, Table
from fleetfit.report.charts import Chart, LatencyAxis, NamedAxis, StackedBar, TimeAxis, series_style, to_the_end
from fleetfit.scenario.parsing import METRICS, SESSION, parse_limit
from fleetfit.simulation.recording import PHASES, Breakdown, Recording, tail
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import NS_PER_MS, format_ms

# Each run has the name that the page calls it by. A lone run has an empty name.
_NamedRuns = Sequence[tuple[str, Recording]]

_DISTRIBUTION_TITLE = "How latency is distributed"
_HOW_TO_READ = "Each step to the right is ten times rarer, so the slowest requests get as much room as the rest."
_MAX_CLASS_LINES = 5
_MAX_CLASSES_COMPARED = 4
_MAX_RUNS_DESCRIBED = 3
# A percentile is placed at its number of nines, so that P90 is at 1 and P99 at 2.
_NINES = {math.log10(2): "P50", 1: "P90", 2: "P99", 3: "P99.9", 4: "P99.99"}
# The name, colour and width of each statistic's line over time.
_LINES_OVER_TIME = {
    "max": ("Slowest", "faint", 1),
    "p99": ("P99", "series-2", 2),
    "p90": ("P90", "series-3", 1.5),
    "p50": ("Median", "series-1", 1.5),
}
_PHASE_WORDS = {
    "queue": "waiting in a queue",
    "prefill": "in prefill, while the prompt is read",
    "transfer": "in KV transfer",
    "decode": "in decode, while tokens are generated",
    "preempted": "preempted: set aside for other requests",
}


def distribution(result: ReplayResult, recording: Recording, table: Table) -> Section:
    """Chart latency against percentile for one run, with a line for each class, above its table of latencies."""
    measurement, ttft = recording.measurement, result.ttft_ms
    classes: Sequence[str] = measurement.log.class_names
    classes = classes if 1 < len(classes) <= _MAX_CLASS_LINES else ()
    lines = [("All requests", measurement, None), *((name, measurement, name) for name in classes)]
    cards = [card for metric in _metrics(result) for card in _percentile_chart(metric, lines, result)]
    finding = (
        f"Half the {phrases.requests(result)} get their first token within {format_ms(ttft.p50)}, "
        f"and 99% within {format_ms(ttft.p99)}; the slowest waits {format_ms(ttft.max)}. "
        f"{_HOW_TO_READ}{_which_seed(result)}"
    )
    return Section("Latency", _DISTRIBUTION_TITLE, [Columns(cards), table], finding)


def distributions(runs: _NamedRuns, first: ReplayResult) -> Section:
    """Chart latency against percentile with a line for each run, class by class where they share a few."""
    logs = [recording.measurement.log for _, recording in runs]
    shared = [name for name in logs[0].class_names if all(name in log.class_names for log in logs)]
    classes: Sequence[str | None] = shared if 1 < len(shared) <= _MAX_CLASSES_COMPARED else [None]
    cards = [
        card
        for class_name in classes
        for metric in (("ttft", "e2e") if class_name else _metrics(first))
        for card in _percentile_chart(metric, [(name, run.measurement, class_name) for name, run in runs], first)
    ]
    return Section("Latency", _DISTRIBUTION_TITLE, [Columns(cards)], _HOW_TO_READ + _which_seed(first))


def _metrics(result: ReplayResult) -> list[str]:
    return [*METRICS, SESSION] if result.sessions else [*METRICS]


def _which_seed(result: ReplayResult) -> str:
    return " Charts show the first seed." if result.scenario.workload.seeds > 1 else ""


def _percentile_chart(
    metric: str, lines: Sequence[tuple[str, Measurement, str | None]], result: ReplayResult
) -> Blocks:
    """Each line is a name, a measurement and a class. The result's limits on those classes are marked."""
    curves = [tail(measurement, metric, class_name) for _, measurement, class_name in lines]
    if not any(curves):
        return
    percentiles = NamedAxis("Percentile", _NINES, lambda nines: f"P{100 - 100 * 10**-nines:.4g}", margin=0.08)
    chart = Chart(percentiles, LatencyAxis())
    for index, curve in enumerate(curves):
        if curve:
            chart.line(lines[index][0], curve.nines, curve.values_ms, **series_style(index))
    classes = [class_name for *_, class_name in lines]
    for limit in map(parse_limit, result.scenario.slo.limits):
        if limit.metric != metric or limit.class_name not in (None, *classes):
            continue
        if limit.percentile and limit.percentile < 100:
            nines, limit_ms = -math.log10(1 - limit.percentile / 100), limit.limit_ns / NS_PER_MS
            is_one_line = limit.class_name and classes.count(limit.class_name) == 1
            name = f"Limit for {limit.class_name}" if is_one_line else "Limit"
            color = series_style(classes.index(limit.class_name))["color"] if is_one_line else "ink"
            chart.points(name, [nines], [limit_ms], [limit.name], color=color, shape="diamond", size=12)
    yield Card(chart, title=phrases.metric_title(metric) + (f": {classes[0]}" if classes[0] else ""))


def slowest_requests(runs: _NamedRuns) -> Blocks:
    """Show where the slowest requests spent their time. Those of a lone run are set beside all its requests."""
    runs = [(name, recording) for name, recording in runs if recording.phases]
    if not runs:
        return
    caption = "Mean times. Queue includes the front end's delay and any wait for a decode replica."
    cards = []
    for metric in ("ttft", "e2e"):
        bars = [_phase_bar(name or "Slowest 1%", run.phases[metric]["slowest"]) for name, run in runs]
        bars += [_phase_bar("All requests", run.phases[metric]["all"]) for name, run in runs if not name]
        cards.append(Card(*bars, title=phrases.metric_title(metric), caption=caption))
    findings = (_longest_phase(name, run.phases["ttft"]["slowest"]) for name, run in runs[:_MAX_RUNS_DESCRIBED])
    yield Section("Slowest 1%", "Where the slowest 1% spent their time", [Columns(cards)], " ".join(findings))


def _phase_bar(name: str, breakdown: Breakdown) -> StackedBar:
    total_ms = sum(breakdown.phases_ms.values())
    parts = [
        (f"{phase.capitalize()} {format_ms(span_ms)}", phase, span_ms / total_ms)
        for phase, span_ms in breakdown.phases_ms.items()
        if span_ms > 1e-6 * total_ms
    ]
    return StackedBar(name, format_ms(total_ms), parts)


def _longest_phase(name: str, slowest: Breakdown) -> str:
    total_ms = sum(slowest.phases_ms.values())
    phase = max(PHASES, key=slowest.phases_ms.__getitem__)
    return (
        f"{f'With {name}, the' if name else 'The'} slowest 1% wait {format_ms(total_ms)} for a first token, "
        f"{phrases.percent(slowest.phases_ms[phase] / total_ms)} of it {_PHASE_WORDS[phase]}."
    )


def over_time(result: ReplayResult, recording: Recording) -> Section:
    """Chart each metric's percentiles by time of arrival, with its limits and its worst five minutes."""
    windows = recording.windows
    count = len(windows.values_ms["ttft"]["max"])
    edges_s = [windows.start_s + index * windows.window_s for index in range(count + 1)]
    limits_ms = {check.name: check.limit_ms for check in result.limits}
    # With several seeds, the result's worst window may be that of a seed which is not charted.
    worst, clock = recording.worst_five_minutes, phrases.Clock.of(result)
    worst = {name: window for name, window in worst.items() if edges_s[-1] - edges_s[0] > window.length_s}

    cards = {}
    for metric, statistics in windows.values_ms.items():
        if all(value is None for value in statistics["max"]):
            continue
        chart = Chart(TimeAxis(edges_s[-1], clock), LatencyAxis())
        for statistic, (name, color, width) in _LINES_OVER_TIME.items():
            chart.line(name, edges_s, to_the_end(statistics[statistic]), color=color, width=width, steps=True)
        for name, limit_ms in limits_ms.items():
            if ":" not in name and name.startswith(f"{metric}."):
                chart.level(limit_ms, f"{name.partition('.')[2].capitalize()} limit")
        for name, window in worst.items():
            if _chart_of(name) == metric:
                label = f"Worst five minutes of {name}, from {clock.text(window.start_s)}"
                chart.shade(window.start_s, min(window.start_s + window.length_s, edges_s[-1]), label)
        cards[metric] = Card(chart, title=phrases.metric_title(metric))

    step = format_ms(windows.window_s * 1e3)
    finding = f"Each step of a line shows the requests that arrived within {step}.{_which_seed(result)}"
    first = "ttft"
    if worst:
        name = max(worst, key=lambda name: worst[name].value_ms / limits_ms.get(name, math.inf))
        value_ms, against = worst[name].value_ms, ""
        first = _chart_of(name)
        if name in limits_ms:
            against = f", {'over' if value_ms > limits_ms[name] else 'within'} its {format_ms(limits_ms[name])} limit"
        finding = (
            f"In its worst five minutes, from {clock.text(worst[name].start_s)}, "
            f"{phrases.limit_words(name)} is {phrases.latency(value_ms)}{against}. {finding}"
        )
    # The large chart is the one that the finding is about.
    large = cards.pop(first if first in cards else "ttft")
    return Section("Over time", "Latency over time", [large, Columns(list(cards.values()))], finding)


def _chart_of(limit_name: str) -> str:
    """Return the metric whose chart over time is the nearest to this limit's."""
    metric = limit_name.rpartition(":")[2].partition(".")[0]
    return {"itl": "tpot", "queue": "ttft", SESSION: "e2e"}.get(metric, metric)
