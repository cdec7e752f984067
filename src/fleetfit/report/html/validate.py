"""The page of a validation: predictions against measurements."""

import math
from collections.abc import Sequence

from fleetfit.calibration.results import Comparison, ValidationResult
from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import LatencyAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.document import Report
from fleetfit.report.html.markup import Html
from fleetfit.report.html.reproduce import notes_section
from fleetfit.units import format_count, format_ms

_KINDS = {None: "Formula", True: "Calibrated", False: "Uncalibrated"}
_SHAPES = ("round", "diamond", "cross", "ring")
_WORST_SHOWN = 10
_MAX_WHISKERS = 60


def validation_report(result: ValidationResult) -> Report:
    scores, kind = result.scores, _KINDS[result.calibrated]
    measurements = format_count(len({comparison.point for comparison in result.comparisons}), "measurement")
    title = f"{kind} predictions against {measurements}"
    by_metric: dict[str, list[Comparison]] = {}
    for comparison in result.comparisons:
        by_metric.setdefault(comparison.metric, []).append(comparison)
    # For each metric, the statistic that most measurements give.
    leads = [
        max((name for name in scores if name.startswith(f"{metric}.")), key=lambda name: scores[name].points)
        for metric in by_metric
    ]
    weakest = max(scores, key=lambda name: scores[name].median_absolute_percent)
    score = scores[weakest]
    sentence = (
        f"{words.capital(words.limit(weakest))} is predicted least well, with a median error of "
        f"{score.median_absolute_percent:.1f}% and a bias of {score.median_percent:+.1f}%."
    )
    tiles = [
        blocks.tile(words.capital(words.limit(name)), f"{scores[name].median_absolute_percent:.1f}%", "Median error")
        for name in leads
    ]
    answer = [
        blocks.answer(
            title, sentence, "A positive error or bias means that the prediction is slower than the real server."
        ),
        blocks.tiles(tiles, blocks.tile("Step-time model", kind)),
        blocks.warnings(result.warnings),
    ]
    sections = [
        Section(
            "Predictions",
            "Predicted against measured",
            "A perfect prediction lies on the dashed line. Below it, the real server is slower than predicted.",
            blocks.columns(_parity_card(metric, comparisons) for metric, comparisons in by_metric.items()),
        ),
        Section("Errors", "The errors", None, [_scores_card(result), _worst_card(result.comparisons)]),
        notes_section(result.notes),
    ]
    return Report("Validation", title, answer, sections)


def _parity_card(metric: str, comparisons: Sequence[Comparison]) -> Html:
    chart = Chart(LatencyAxis("Measured"), LatencyAxis("Predicted"))
    values_ms = [value for comparison in comparisons for value in (comparison.measured_ms, comparison.predicted_ms)]
    ends_ms = [min(values_ms), max(values_ms)]
    chart.line("", ends_ms, ends_ms, color="muted", dash="dash", width=1, hover=False)
    has_whiskers = False
    for index, statistic in enumerate(dict.fromkeys(comparison.statistic for comparison in comparisons)):
        own = [comparison for comparison in comparisons if comparison.statistic == statistic]
        color, measured = series_style(index)["color"], [comparison.measured_ms for comparison in own]
        if len(own) <= _MAX_WHISKERS and any(comparison.range_ms for comparison in own):
            chart.whiskers(measured, [comparison.range_ms for comparison in own], color=color)
            has_whiskers = True
        notes = [f"{comparison.point} ({comparison.error_percent:+.1f}%)" for comparison in own]
        predicted = [comparison.predicted_ms for comparison in own]
        chart.points(
            words.capital(statistic),
            measured,
            predicted,
            notes,
            color=color,
            shape=_SHAPES[index % len(_SHAPES)],
            size=7,
        )
    caption = "Whiskers span the model's stated error." if has_whiskers else None
    return chart.card(words.capital(words.METRICS.get(metric, metric)), caption)


def _scores_card(result: ValidationResult) -> Html:
    rows = [
        [
            words.capital(words.limit(name)),
            f"{score.points:,}",
            f"{score.median_absolute_percent:.1f}%",
            f"{score.median_percent:+.1f}%",
            f"{score.worst_percent:+,.1f}%",
            "-" if score.coverage is None else f"{score.coverage:.0%}",
        ]
        for name, score in result.scores.items()
    ]
    return blocks.card(
        None, blocks.table(["", "Points", "Median error", "Bias", "Worst", "Within the stated error"], rows)
    )


def _worst_card(comparisons: Sequence[Comparison]) -> Html:
    worst = sorted(comparisons, key=lambda item: -abs(math.log(item.predicted_ms / item.measured_ms)))[:_WORST_SHOWN]
    rows = [
        [
            item.point,
            f"{item.metric}.{item.statistic}",
            format_ms(item.measured_ms),
            format_ms(item.predicted_ms),
            f"{item.error_percent:+,.1f}%",
        ]
        for item in worst
    ]
    return blocks.card(
        "Furthest off", blocks.table(["Measurement", "Figure", "Measured", "Predicted", "Error"], rows, left=(0, 1))
    )
