"""The page of a validation: predictions against measurements."""

from collections.abc import Sequence

from fleetfit.calibration.results import Comparison, ValidationResult
from fleetfit.report.calibration import (
    SCORE_HEADER,
    SIGN_OF_ERRORS,
    WORST_HEADER,
    score_cells,
    validation_title,
    worst_rows,
)
from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import LatencyAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.document import Report
from fleetfit.report.html.markup import Html
from fleetfit.report.html.reproduce import notes_section

_SHAPES = ("round", "diamond", "cross", "ring")
_WORST_SHOWN = 10
_MAX_WHISKERS = 60


def validation_report(result: ValidationResult) -> Report:
    scores, title = result.scores, validation_title(result)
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
        blocks.answer(title, sentence, SIGN_OF_ERRORS),
        blocks.tiles(tiles),
        blocks.warnings(result.warnings),
    ]
    sections = [
        Section(
            "Predictions",
            "Predicted against measured",
            "A perfect prediction lies on the dashed line. Below it, the real server is slower than predicted.",
            blocks.columns(_parity_card(metric, comparisons) for metric, comparisons in by_metric.items()),
        ),
        Section("Errors", "The errors", None, _error_cards(result)),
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


def _error_cards(result: ValidationResult) -> list[Html]:
    scores = ([words.capital(words.limit(name)), *score_cells(score)] for name, score in result.scores.items())
    worst = worst_rows(result.comparisons, _WORST_SHOWN)
    return [
        blocks.card(None, blocks.table(["", *map(words.capital, SCORE_HEADER)], scores)),
        blocks.card(
            "Furthest off",
            blocks.table(["Measurement", "Figure", *map(words.capital, WORST_HEADER)], worst, left=(0, 1)),
        ),
    ]
