"""The page of a comparison."""

import math
from collections.abc import Sequence

from fleetfit.planning.compare import CompareResult
from fleetfit.planning.points import value_text
from fleetfit.report import phrases
from fleetfit.report.compare import show_comparison
from fleetfit.report.html import blocks, limits, words
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.document import Report
from fleetfit.report.html.fleet_section import fleet_section
from fleetfit.report.html.latency import TAIL_CAPTION, charted_metrics, first_seed, tail_chart
from fleetfit.report.html.markup import Html
from fleetfit.report.html.phases import phases_section
from fleetfit.report.html.replay import fleet_headline
from fleetfit.report.html.reproduce import notes_section
from fleetfit.report.html.transcript import Transcript
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult, has_diverged
from fleetfit.units import HOURS_PER_MONTH, format_ms

# Further points are in the table only.
MAX_CHARTED = 6
_MAX_CLASSES = 4
# Smaller changes are not worth a headline.
_NOTABLE_RATIO = 1.05


def compare_report(comparison: CompareResult, recordings: Sequence[Recording], *, ticks: bool) -> Report:
    """`recordings` are those of the first points."""
    results = [point.result for point in comparison.points if isinstance(point.result, ReplayResult)]
    (key,) = comparison.points[0].set
    values = [value_text(point.set[key]) for point in comparison.points]
    # A bare number or `true` says too little by itself.
    names = [value if value[:1].isalpha() and value not in ("true", "false") else f"{key}={value}" for value in values]
    transcript = Transcript()
    show_comparison(transcript, comparison, ticks=ticks)
    listed = " against ".join(values) if len(values) < 4 else f"{len(values)} values"
    title = f"{words.capital(key.replace('_', '-'))}: {listed}"
    context = limits.context(results[0])
    if len({(phrases.server(result.scenario), repr(result.scenario.workload)) for result in results}) > 1:
        context = f"With {names[0]}: {context}"
    answer = [
        blocks.answer(title, _trade(comparison, names), context),
        blocks.tiles(map(_tile, names[:MAX_CHARTED], results), limits.model_tile(*results)),
        (
            limits.limits_card(result, f"With {name}")
            for name, result in zip(names[:MAX_CHARTED], results, strict=False)
        ),
        blocks.warnings(transcript.warnings),
    ]
    same_requests = len({repr(result.scenario.workload) for result in results}) == 1
    finding = f"{'Every column is offered the same traffic. ' * same_requests}Changes are from {names[0]}."
    if comparison.seeds > 1:
        finding += f" Figures are means of {comparison.seeds} seeds, and changes have their paired 95% intervals."
    if len(recordings) < len(results):
        finding += f" The charts show the first {len(recordings)}."
    runs = list(zip(names, recordings, strict=False))
    sections = [
        Section("Figures", "Who gains, and who pays", finding, blocks.card(None, transcript.tables)),
        fleet_section([(name, recording.series) for name, recording in runs]),
        _tails_section(runs, results[0]),
        phases_section(runs),
        notes_section(transcript.notes),
    ]
    return Report("Comparison", title, answer, sections)


def _tile(name: str, result: ReplayResult) -> Html:
    cost = f", {phrases.dollars(result.cost_per_hour * HOURS_PER_MONTH)} a month" if result.cost_per_hour else ""
    value = "Cannot keep up" if has_diverged(result) else phrases.latency(result.ttft_ms.p99)
    return blocks.tile(f"P99 time to first token, {name}", value, f"{fleet_headline(result)}{cost}")


def _trade(comparison: CompareResult, names: Sequence[str]) -> str:
    """The largest gain and the largest loss in latency, beside the first point."""
    changes = []
    for figure in comparison.figures:
        before = figure.values[0]
        for name, after, bounds in list(zip(names, figure.values, figure.change_interval_percent, strict=True))[1:]:
            if figure.unit == "ms" and before and after and not (bounds and bounds[0] <= 0 <= bounds[1]):
                whose = f" of {figure.class_name} requests" if figure.class_name else ""
                what = figure.name.replace("TTFT", words.METRICS["ttft"]).replace("p99", "P99")
                changes.append(
                    (after / before, name, f"the {what}{whose} from {format_ms(before)} to {format_ms(after)}")
                )
    if not changes and any(not getattr(point.result, "stable", True) for point in comparison.points):
        return "Latencies cannot be compared where the fleet does not keep up."
    gain, loss = min(changes, default=(1, "", "")), max(changes, default=(1, "", ""))
    parts = [f"{gain[1]} cuts {gain[2]}"] * (gain[0] < 1 / _NOTABLE_RATIO)
    if math.inf > loss[0] > _NOTABLE_RATIO:
        parts.append(f"{'it' if parts and loss[1] == gain[1] else loss[1]} raises {loss[2]}")
    if not parts:
        return f"No latency differs clearly from that with {names[0]} by {_NOTABLE_RATIO - 1:.0%} or more."
    return f"Beside {names[0]}, {', but '.join(parts)}."


def _tails_section(runs: Sequence[tuple[str, Recording]], first: ReplayResult) -> Section:
    logs = [recording.measurement.log for _, recording in runs]
    shared = [name for name in logs[0].class_names if all(name in log.class_names for log in logs)]
    classes: Sequence[str | None] = shared if 1 < len(shared) <= _MAX_CLASSES else [None]
    cards = [
        chart.card(words.capital(words.METRICS[metric]) + (f": {class_name}" if class_name else ""))
        for class_name in classes
        for metric in (("ttft", "e2e") if class_name else charted_metrics(first))
        if (chart := tail_chart(metric, [(name, run.measurement, class_name) for name, run in runs], first))
    ]
    return Section("Latency", "How latency is distributed", TAIL_CAPTION + first_seed(first), blocks.columns(cards))
