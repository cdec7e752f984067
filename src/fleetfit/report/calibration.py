"""How well predictions match measurements, with and without a profile."""

import math
from collections.abc import Sequence

from fleetfit.calibration.results import CalibrationResult, Comparison, Score, ValidationResult
from fleetfit.report import phrases
from fleetfit.report.page import Page
from fleetfit.units import format_count, format_ms

SCORE_HEADER = ("points", "median error", "bias", "worst", "within stated error")
WORST_HEADER = ("measured", "predicted", "error")
SIGN_OF_ERRORS = "A positive error or bias means that the prediction is slower than the real server."

_WORST_SHOWN = 5


def show_calibration(page: Page, result: CalibrationResult) -> None:
    profile, seen = result.profile, result.profile.seen
    hardware = profile.hardware
    where = "" if result.output is None else f", written to {result.output}"
    page.line((f"Profile of {hardware.model} on {hardware.gpu} at tp {hardware.tp}{where}", "bold"))
    if profile.error:
        page.line(f"By the points left out of the fit, {phrases.error_bounds(profile.error)}.")
    page.line(
        f"It saw prompts of {_span(seen.prompt_tokens)} tokens, outputs of {_span(seen.output_tokens)}, "
        f"and {_span(seen.running_requests)} requests at once on a replica."
    )
    page.line()
    page.table(
        ["median error", "points", "uncalibrated", "fitted", "left out", "worst left out"],
        (
            [
                name,
                f"{result.left_out.get(name, fitted).points:,}",
                *(_median(scores.get(name)) for scores in (result.uncalibrated, result.fitted, result.left_out)),
                f"{result.left_out[name].worst_percent:+.1f}%" if result.left_out else "-",
            ]
            for name, fitted in result.fitted.items()
        ),
    )
    page.line()
    if pinned := {name: coefficient for name, coefficient in result.coefficients.items() if coefficient.pinned}:
        rows = ([name, f"{coefficient.factor:.2f}", coefficient.meaning] for name, coefficient in pinned.items())
        page.table(["coefficient", "factor", ""], rows, left=(0, 2))
    if profile.unpinned:
        page.line(f"Not pinned down: {', '.join(profile.unpinned)}. Other lengths and loads would tell them apart.")
    page.remarks(result.warnings, result.notes)


def show_validation(page: Page, result: ValidationResult) -> None:
    page.line((validation_title(result), "bold"))
    page.line((SIGN_OF_ERRORS, "dim"))
    page.line()
    page.table(["", *SCORE_HEADER], ([name, *score_cells(score)] for name, score in result.scores.items()))
    page.line()
    page.table(["furthest off", "", *WORST_HEADER], worst_rows(result.comparisons, _WORST_SHOWN), left=(0, 1))
    page.remarks(result.warnings, result.notes)


def validation_title(result: ValidationResult) -> str:
    kind = {None: "A formula's", True: "Calibrated", False: "Uncalibrated"}[result.calibrated]
    points = len({comparison.point for comparison in result.comparisons})
    return f"{kind} predictions against {format_count(points, 'measurement')}"


def score_cells(score: Score) -> list[str]:
    coverage = "-" if score.coverage is None else f"{score.coverage:.0%}"
    return [
        f"{score.points:,}",
        _median(score),
        f"{score.median_percent:+,.1f}%",
        f"{score.worst_percent:+,.1f}%",
        coverage,
    ]


def worst_rows(comparisons: Sequence[Comparison], count: int) -> list[list[str]]:
    worst = sorted(comparisons, key=lambda c: -abs(math.log(c.predicted_ms / c.measured_ms)))[:count]
    return [
        [
            c.point,
            f"{c.metric}.{c.statistic}",
            *map(format_ms, (c.measured_ms, c.predicted_ms)),
            f"{c.error_percent:+,.1f}%",
        ]
        for c in worst
    ]


def _median(score: Score | None) -> str:
    return "-" if score is None else f"{score.median_absolute_percent:.1f}%"


def _span(ends: tuple[float, float]) -> str:
    least, most = (f"{end:,.0f}" for end in ends)
    return least if least == most else f"{least} to {most}"
