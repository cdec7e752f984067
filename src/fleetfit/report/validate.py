"""The reports of `validate` and `calibrate`: predictions against measurements."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import groupby, product

from fleetfit.analysis.verdicts import Verdict
from fleetfit.calibration import results
from fleetfit.calibration.results import FLAGGED, METRICS, Comparison, Drift, Score, Sent, ValidationResult, Window
from fleetfit.hardware import Parallelism
from fleetfit.report import phrases, sections, ui
from fleetfit.report.charts import Chart, LatencyAxis, TimeAxis, series_color
from fleetfit.units import format_count, format_ms

# How many of the comparisons that are furthest off the terminal lists, and the page.
_WORST_PRINTED = 5
_WORST_ON_PAGE = 10
_GROUPS_PRINTED = 20
_WINDOWS_PRINTED, _SPELLS_NAMED, _DEPLOYMENTS_NAMED = 30, 8, 3
_SHAPES = ("round", "diamond", "cross", "ring")
_MAX_WHISKERS = 60


def report(result: ValidationResult) -> ui.Blocks:
    kind = {None: "A formula's", True: "Calibrated", False: "Uncalibrated"}[result.calibrated]
    points = len({comparison.point for comparison in result.comparisons})
    more = len(result.deployments) - _DEPLOYMENTS_NAMED
    simulated = "; ".join(result.deployments[:_DEPLOYMENTS_NAMED]) + f"; and {more:,} more" * (more > 0)
    if result.sent and result.verdict:
        yield _verdict(result.sent, result.verdict)
    elif result.drift:
        yield ui.Headline(_drift_in_words(result.drift), "bad" if result.drift.flagged else "good")
    else:
        yield ui.Headline(f"{kind} predictions against {format_count(points, 'measurement')}")
    yield ui.Context(f"{kind} predictions for {simulated}" if result.verdict or result.drift else f"For {simulated}")
    if result.sent:
        yield from _sent(result.sent)
    if result.drift:
        yield from _drift(result.drift, is_headline=not result.verdict)
    if result.scores:
        is_alone = not (result.verdict or result.drift)
        yield ui.PageOnly(_summary(result) if is_alone else ())
        sign = ui.Context("A positive error or bias means that the prediction is slower than the real server.")
        if points == 1 and (result.sent or result.drift):
            tables = [_whole_run(result.comparisons)]
        else:
            tables = [_scores(result), _furthest_off(result.comparisons)]
        yield ui.Section("Errors", "The errors", [*tables, sign])
    if len(result.groups) > 1:
        yield ui.Section("Groups", "The errors of each group", _groups(result.groups))
    yield from sections.remarks(result.warnings, result.notes)


# A live server


def _verdict(sent: Sent, verdict: Verdict) -> ui.Headline:
    words = {"pass": "meets every limit", "marginal": "is not proved to meet its limits", "fail": "misses its limits"}
    foreseen = sent.predicted_verdict
    predicted = "as predicted" if verdict == foreseen else f"where the prediction was '{foreseen}'"
    return ui.Headline(f"The server {words[verdict]}", ui.TONES[verdict], context=predicted)


def _sent(sent: Sent) -> ui.Blocks:
    lost = {"failed": sent.failed, "cut off": sent.cut_off}
    detail = f"in {format_ms(sent.duration_s * 1e3)}, by {sent.served_model} at {sent.url}"
    detail += "".join(f"; {count:,} {name}" for name, count in lost.items() if count)
    yield ui.Fact("Completed", f"{sent.completed:,} of {format_count(sent.planned, 'request')}", detail)
    yield ui.Fact("Client lag", format_ms(sent.lag_ms["p99"]), f"at P99, and {format_ms(sent.lag_ms['p100'])} at most")
    if sent.prefix_hit_rate is not None and sent.predicted_prefix_hit_rate:
        predicted = f"of prompt tokens found, and {sent.predicted_prefix_hit_rate:.1%} predicted"
        yield ui.Fact("Prefix cache", f"{sent.prefix_hit_rate:.1%}", predicted)
    rows: list[list[ui.Text]] = []
    for check, forecast in zip(sent.limits, sent.predicted_limits, strict=True):
        judged, predicted = sections.Judged.of(check), sections.Judged.of(forecast).value_text
        cells = [judged.limit_text, predicted, judged.value_text, judged.interval_text]
        rows.append([phrases.limit_term(check.name), *cells, ui.Badge(check.verdict)])
    if rows:
        header: list[ui.Column | ui.Text] = [
            ui.left(""),
            "limit",
            "predicted",
            "measured",
            "95% interval",
            ui.left("verdict"),
        ]
        yield ui.Section("Limits", "Against the limits", ui.Table(header, rows))
    if sent.output:
        yield ui.Note(f"The measured requests are in {sent.output}.")


def _whole_run(comparisons: Sequence[Comparison]) -> ui.Table:
    rows: list[ui.Row] = [
        {
            ui.left("whole run"): phrases.limit_term(f"{each.metric}.{each.statistic}"),
            "predicted": format_ms(each.predicted_ms),
            "stated range": phrases.interval(each.range_ms),
            "measured": format_ms(each.measured_ms),
            "error": f"{each.error_percent:+,.1f}%",
        }
        for each in sorted(comparisons, key=lambda each: METRICS.index(each.metric))
    ]
    return ui.Table.of(rows)


# Windows


def _drift_in_words(drift: Drift) -> str:
    judged = sum(window.status != "unjudged" for window in drift.windows)
    windows = format_count(judged, "window")
    if drift.flagged:
        return f"The server left its range in {drift.flagged:,} of {windows}"
    return f"The server stayed within its range in {windows}"


def _drift(drift: Drift, *, is_headline: bool) -> ui.Blocks:
    if not is_headline:
        yield ui.Line(f"{_drift_in_words(drift)}.")
    points = list(dict.fromkeys(window.point for window in drift.windows))

    # Dates tell apart the parts of one file.
    sources = {each.point: each.point.partition(", ")[0] if each.start else each.point for each in drift.windows}

    def when(window: Window) -> str:
        seconds = phrases.clock(window.start_s) if drift.window_s % 1 == 0 else f"{window.start_s:.10g} s"
        return f"{sources[window.point]}, " * (len({*sources.values()}) > 1) + (window.start or seconds)

    spells = [list(spell) for _, spell in groupby(drift.windows, lambda window: (window.point, window.status))]
    for status in FLAGGED:
        lengths_s = [(spell[0], len(spell) * drift.window_s) for spell in spells if spell[0].status == status]
        if named := [f"{format_ms(length_s * 1e3)} from {when(first)}" for first, length_s in lengths_s]:
            more = f"; and {len(named) - _SPELLS_NAMED:,} more spells" * (len(named) > _SPELLS_NAMED)
            yield ui.Lead(f"{status.capitalize()} for {'; '.join(named[:_SPELLS_NAMED])}{more}.")
    if drift.detectable_slowdown is not None:
        size = f"+{drift.detectable_slowdown:.0%} or more"
        yield ui.Fact("Change that would be flagged", size, "in step time, for nine in ten unflagged windows")
    elif not drift.flagged:
        yield ui.Fact("Change that would be flagged", "None for sure", "as the windows are too noisy. Lengthen --by")
    metrics = [metric for metric in METRICS if any(metric in window.figures for window in drift.windows)]
    header: list[ui.Column | ui.Text] = [ui.left("window"), "requests"]
    for metric in metrics:
        header += [ui.Span(metric.upper()), "range"]
    header += ["step time", ui.left("")]

    def row(window: Window) -> list[ui.Text]:
        cells: list[ui.Text] = [when(window), f"{window.requests:,}"]
        for figure in map(window.figures.get, metrics):
            if figure is None:
                cells += ["-", "-"]
            else:
                measured = ui.Span(format_ms(figure.measured_ms), None if figure.side == "within" else "bad")
                cells += [measured, phrases.interval(figure.range_ms)]
        last = next(reversed(window.figures.values()), None)
        status = window.status + ", behind a queue" * window.inherits_queue
        return [*cells, f"{last.step_factor - 1:+.0%}" if last else "-", status]

    is_short = len(drift.windows) <= _WINDOWS_PRINTED
    shown = [window for window in drift.windows if is_short or window.status in FLAGGED]
    blocks: list[ui.Block] = [ui.PageOnly(_window_charts(drift, points, metrics))]
    if shown:
        blocks.append(ui.Table(header, list(map(row, shown)), _WINDOWS_PRINTED, "--json and --html have the others."))
    finding = "Each window's mean, against the stated error and its own noise."
    yield ui.Section("Windows", "Window by window", blocks, f"{finding} Step time is what would explain the mean.")


def _window_charts(drift: Drift, points: Sequence[str], metrics: Sequence[str]) -> ui.Blocks:
    cards = []
    for point, metric in product(points[:_DEPLOYMENTS_NAMED], metrics):
        if not (own := [window for window in drift.windows if window.point == point and metric in window.figures]):
            continue
        end_s = own[-1].start_s + drift.window_s
        clock = phrases.Clock.at(own[0].start, end_s - own[0].start_s)
        clock = clock._replace(start=clock.start and clock.start - timedelta(seconds=own[0].start_s))
        chart = Chart(TimeAxis(end_s, clock, "the start"), LatencyAxis("Mean"))
        times_s, figures = [each.start_s + drift.window_s / 2 for each in own], [each.figures[metric] for each in own]
        for window in own:
            if window.status != "within":
                chart.shade(window.start_s, window.start_s + drift.window_s, "Flagged")
        for end in (0, 1):
            chart.line("Range", times_s, [each.range_ms[end] for each in figures], "muted", dash="dash", width=1)
        chart.line("Predicted", times_s, [each.predicted_ms for each in figures], "series-2")
        chart.line("Measured", times_s, [each.measured_ms for each in figures])
        cards.append(ui.Card(chart, title=phrases.metric_title(metric), caption=point if len(points) > 1 else ""))
    yield ui.Columns(cards)


# Scores


def _scores(result: ValidationResult) -> ui.Table:
    rows: list[ui.Row] = [
        {
            ui.left(""): phrases.limit_term(name),
            "points": f"{score.points:,}",
            "median error": _median_error(score),
            "bias": f"{score.median_percent:+,.1f}%",
            "worst": f"{score.worst_percent:+,.1f}%",
            "within stated error": _coverage(score),
        }
        for name, score in result.scores.items()
    ]
    return ui.Table.of(rows)


def _groups(groups: Mapping[str, results.GroupScores]) -> ui.Table:
    """Give each group's median error, bias and coverage, on the means or else the medians of TPOT and TTFT."""
    header: list[ui.Column | ui.Text] = [ui.left("group"), "predicted"]
    rows: list[list[ui.Text]] = [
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
    return ui.Table(header, rows, _GROUPS_PRINTED, "--json and --html have the other groups.")


def _coverage(score: Score) -> str:
    return "-" if score.coverage is None else f"{score.coverage:.0%}"


def _furthest_off(comparisons: Sequence[Comparison]) -> ui.Table:
    ranked = sorted(comparisons, key=lambda each: -abs(math.log(each.predicted_ms / each.measured_ms)))
    rows: list[ui.Row] = [
        {
            ui.left("furthest off"): each.point,
            ui.left(""): phrases.limit_term(f"{each.metric}.{each.statistic}"),
            "measured": format_ms(each.measured_ms),
            "predicted": format_ms(each.predicted_ms),
            "error": f"{each.error_percent:+,.1f}%",
        }
        for each in ranked[:_WORST_ON_PAGE]
    ]
    return ui.Table.of(rows, _WORST_PRINTED)


def _summary(result: ValidationResult) -> ui.Blocks:
    """Name the figure that is predicted least well, and give each metric a tile and a chart."""
    scores = result.scores
    name, weakest = max(scores.items(), key=lambda item: item[1].median_absolute_percent)
    yield ui.Lead(
        f"{phrases.limit_title(name)} is predicted least well, with a median error of "
        f"{weakest.median_absolute_percent:.1f}% and a bias of {weakest.median_percent:+.1f}%."
    )
    cards = []
    for metric in dict.fromkeys(comparison.metric for comparison in result.comparisons):
        # The tile shows the statistic that most measurements give.
        name = max((name for name in scores if name.startswith(f"{metric}.")), key=lambda name: scores[name].points)
        yield ui.Fact(phrases.limit_title(name), _median_error(scores[name]), "median error")
        cards.append(_parity_chart(metric, [each for each in result.comparisons if each.metric == metric]))
    finding = "A perfect prediction lies on the dashed line. Below it, the real server is slower than predicted."
    yield ui.Section("Predictions", "Predicted against measured", ui.Columns(cards), finding)


def _parity_chart(metric: str, comparisons: Sequence[Comparison]) -> ui.Card:
    chart, caption = Chart(LatencyAxis("Measured"), LatencyAxis("Predicted")), ""
    # The diagonal spans all that is drawn, which gives both axes the one scale on which it is straight.
    values_ms = [ms for each in comparisons for ms in (each.measured_ms, each.predicted_ms, *(each.range_ms or ()))]
    ends_ms = [min(values_ms), max(filter(math.isfinite, values_ms))]
    chart.line("", ends_ms, ends_ms, "muted", dash="dash", width=1, hover=False)
    for index, statistic in enumerate(dict.fromkeys(each.statistic for each in comparisons)):
        own = [each for each in comparisons if each.statistic == statistic]
        color, shape = series_color(index), _SHAPES[index % len(_SHAPES)]
        measured, predicted = [each.measured_ms for each in own], [each.predicted_ms for each in own]
        if len(own) <= _MAX_WHISKERS and any(each.range_ms for each in own):
            chart.whiskers(measured, [each.range_ms for each in own], color)
            caption = "Whiskers span the model's stated error."
        labels = [f"{each.point} ({each.error_percent:+.1f}%)" for each in own]
        chart.points(phrases.capital(statistic), measured, predicted, labels, color, shape, size=7)
    return ui.Card(chart, title=phrases.metric_title(metric), caption=caption)


# A profile's fit


def calibration(result: results.CalibrationResult) -> ui.Blocks:
    """Say how well the profile fits, and which of its factors the measurements pin down."""
    profile, seen, hardware = result.profile, result.profile.seen, result.profile.hardware
    where = "" if result.output is None else f", written to {result.output}"
    yield ui.Headline(f"Profile of {hardware.model} on {hardware.gpu} at {Parallelism.of(hardware)}{where}")
    if profile.error:
        yield ui.Line(f"By the points left out of the fit, {phrases.error_bounds(profile.error)}.")
    yield ui.Line(
        f"It saw prompts of {phrases.span(*seen.prompt_tokens)} tokens, "
        f"outputs of {phrases.span(*seen.output_tokens)}, "
        f"and {phrases.span(*seen.running_requests)} requests at once on a replica."
    )
    errors = [
        [
            name,
            f"{result.left_out.get(name, fitted).points:,}",
            *(_median_error(scores.get(name)) for scores in (result.uncalibrated, result.fitted, result.left_out)),
            f"{result.left_out[name].worst_percent:+.1f}%" if result.left_out else "-",
        ]
        for name, fitted in result.fitted.items()
    ]
    yield ui.Table([ui.left("median error"), "points", "uncalibrated", "fitted", "left out", "worst left out"], errors)
    pinned = [[name, f"{each.factor:.2f}", each.meaning] for name, each in result.coefficients.items() if each.pinned]
    if pinned:
        yield ui.Table([ui.left("coefficient"), "factor", ui.left("")], pinned)
    if profile.unpinned:
        yield ui.Line(f"Not pinned down: {', '.join(profile.unpinned)}. Other lengths and loads would tell them apart.")
    yield from sections.remarks(result.warnings, result.notes)


def _median_error(score: Score | None) -> str:
    return "-" if score is None else f"{score.median_absolute_percent:.1f}%"
