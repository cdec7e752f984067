"""The report of `validate`: predictions against measurements."""

import math
from collections.abc import Mapping, Sequence

from fleetfit.calibration.results import Comparison, GroupScores, Score, ValidationResult
from fleetfit.report import phrases, sections
from fleetfit.report.blocks import (
    Blocks,
    Card,
    Column,
    Columns,
    Context,
    Fact,
    Headline,
    Lead,
    PageOnly,
    Section,
    Table,
    Text,
    left,
)
from fleetfit.report.charts import Chart, LatencyAxis, series_style
from fleetfit.units import format_count, format_ms

# How many of the comparisons that are furthest off the terminal lists, and the page.
_WORST_PRINTED = 5
_WORST_ON_PAGE = 10
_GROUPS_PRINTED = 20
_SHAPES = ("round", "diamond", "cross", "ring")
_MAX_WHISKERS = 60


def report(result: ValidationResult) -> Blocks:
    kind = {None: "A formula's", True: "Calibrated", False: "Uncalibrated"}[result.calibrated]
    points = len({comparison.point for comparison in result.comparisons})
    yield Headline(f"{kind} predictions against {format_count(points, 'measurement')}")
    yield Context("A positive error or bias means that the prediction is slower than the real server.")
    yield PageOnly(_summary(result))
    yield Section("Errors", "The errors", [_scores(result), _furthest_off(result.comparisons)])
    if len(result.groups) > 1:
        yield Section("Groups", "The errors of each group", [_groups(result.groups)])
    yield from sections.remarks(result.warnings, result.notes)


def _scores(result: ValidationResult) -> Table:
    rows: list[list[Text]] = [
        [
            phrases.limit_term(name),
            f"{score.points:,}",
            f"{score.median_absolute_percent:.1f}%",
            f"{score.median_percent:+,.1f}%",
            f"{score.worst_percent:+,.1f}%",
            _coverage(score),
        ]
        for name, score in result.scores.items()
    ]
    return Table([left(""), "points", "median error", "bias", "worst", "within stated error"], rows)


def _groups(groups: Mapping[str, GroupScores]) -> Table:
    """Give each group's median error, bias and coverage, on the means or else the medians of TPOT and TTFT."""
    header: list[Column | Text] = [left("group"), "predicted"]
    rows: list[list[Text]] = [
        [name or "(none)", f"{group.predicted:,} of {group.measurements:,}"] for name, group in groups.items()
    ]
    for metric in ("tpot", "ttft"):
        header += [f"{metric.upper()} error", "bias", "within"]
        for row, group in zip(rows, groups.values(), strict=True):
            score = group.scores.get(f"{metric}.mean") or group.scores.get(f"{metric}.p50")
            if score is None:
                row += ["-"] * 3
            else:
                row += [f"{score.median_absolute_percent:,.0f}%", f"{score.median_percent:+,.0f}%", _coverage(score)]
    return Table(header, rows, _GROUPS_PRINTED, "--json and --html have the other groups.")


def _coverage(score: Score) -> str:
    return "-" if score.coverage is None else f"{score.coverage:.0%}"


def _furthest_off(comparisons: Sequence[Comparison]) -> Table:
    ranked = sorted(comparisons, key=lambda each: -abs(math.log(each.predicted_ms / each.measured_ms)))
    rows: list[list[Text]] = [
        [
            each.point,
            phrases.limit_term(f"{each.metric}.{each.statistic}"),
            format_ms(each.measured_ms),
            format_ms(each.predicted_ms),
            f"{each.error_percent:+,.1f}%",
        ]
        for each in ranked[:_WORST_ON_PAGE]
    ]
    return Table([left("furthest off"), left(""), "measured", "predicted", "error"], rows, _WORST_PRINTED)


def _summary(result: ValidationResult) -> Blocks:
    """Name the figure that is predicted least well, and give each metric a tile and a chart."""
    scores = result.scores
    name, weakest = max(scores.items(), key=lambda item: item[1].median_absolute_percent)
    yield Lead(
        f"{phrases.limit_title(name)} is predicted least well, with a median error of "
        f"{weakest.median_absolute_percent:.1f}% and a bias of {weakest.median_percent:+.1f}%."
    )
    cards = []
    for metric in dict.fromkeys(comparison.metric for comparison in result.comparisons):
        # The tile shows the statistic that most measurements give.
        name = max((name for name in scores if name.startswith(f"{metric}.")), key=lambda name: scores[name].points)
        yield Fact(phrases.limit_title(name), f"{scores[name].median_absolute_percent:.1f}%", "median error")
        cards.append(_parity_chart(metric, [each for each in result.comparisons if each.metric == metric]))
    finding = "A perfect prediction lies on the dashed line. Below it, the real server is slower than predicted."
    yield Section("Predictions", "Predicted against measured", [Columns(cards)], finding)


def _parity_chart(metric: str, comparisons: Sequence[Comparison]) -> Card:
    chart, caption = Chart(LatencyAxis("Measured"), LatencyAxis("Predicted")), ""
    values_ms = [value for each in comparisons for value in (each.measured_ms, each.predicted_ms)]
    ends_ms = [min(values_ms), max(values_ms)]
    chart.line("", ends_ms, ends_ms, color="muted", dash="dash", width=1, hover=False)
    for index, statistic in enumerate(dict.fromkeys(each.statistic for each in comparisons)):
        own = [each for each in comparisons if each.statistic == statistic]
        color, shape = series_style(index)["color"], _SHAPES[index % len(_SHAPES)]
        measured, predicted = [each.measured_ms for each in own], [each.predicted_ms for each in own]
        if len(own) <= _MAX_WHISKERS and any(each.range_ms for each in own):
            chart.whiskers(measured, [each.range_ms for each in own], color=color)
            caption = "Whiskers span the model's stated error."
        labels = [f"{each.point} ({each.error_percent:+.1f}%)" for each in own]
        chart.points(phrases.capital(statistic), measured, predicted, labels, color=color, shape=shape, size=7)
    return Card(chart, title=phrases.metric_title(metric), caption=caption)
