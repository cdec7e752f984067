"""What `calibrate` and `validate` return. Field names are the JSON keys."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import METRICS, Figure
from fleetfit.hardware import ErrorRange, ModelError, Profile
from fleetfit.scenario.settings import FORMAT
from fleetfit.simulation.results import Result


class Comparison(Struct, frozen=True, kw_only=True):
    """One figure of one load, run or group of requests."""

    point: str
    metric: str
    statistic: str
    measured_ms: float
    predicted_ms: float
    # Predicted over measured, less 1, in percent.
    error_percent: float
    # What is predicted at the two ends of the stated error. Only for the mean (or else median) TTFT and TPOT.
    range_ms: tuple[float, float] | None = None


class Score(Struct, frozen=True, kw_only=True):
    """The errors of one statistic of one metric, over all points."""

    points: int
    median_absolute_percent: float
    # With its sign: above 0, predictions are too slow.
    median_percent: float
    worst_percent: float
    worst_point: str
    # The share of points within their `range_ms`.
    coverage: float | None


class Unpredicted(Struct, frozen=True, kw_only=True):
    point: str
    reason: str


class ValidationResult(Struct, Result, frozen=True, kw_only=True):
    format: int = FORMAT
    # None under --step-time. False if any point was predicted without a profile of its own hardware.
    calibrated: bool | None
    # By names such as ttft.mean.
    scores: dict[str, Score]
    comparisons: tuple[Comparison, ...]
    # These could not be simulated, and are in no score.
    unpredicted: tuple[Unpredicted, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


class FittedCoefficient(Struct, frozen=True, kw_only=True):
    meaning: str
    # On the physical model's value.
    factor: float
    pinned: bool


class CalibrationResult(Struct, Result, frozen=True, kw_only=True):
    format: int = FORMAT
    # Where the profile was written.
    output: str | None
    profile: Profile
    # Those that have any effect on these measurements.
    coefficients: dict[str, FittedCoefficient]
    # Server settings that nobody stated, and that the measurements showed.
    inferred: dict[str, int]
    # Scores of the physical model (none for a stand-in), of the fit, and of points predicted from the others.
    uncalibrated: dict[str, Score]
    fitted: dict[str, Score]
    left_out: dict[str, Score]
    # The left-out predictions, or the fitted ones if there are none.
    comparisons: tuple[Comparison, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


_STATED_COVERAGE = 0.9
# A few points cannot show a spread, so one more is imagined with the error that calibrations typically have.
_TYPICAL_ERROR = {"tpot": 0.04, "ttft": 0.12}
_ENOUGH_FOR_A_QUANTILE = 15
# Where the measurements hold nothing of a metric, its error is about that of no calibration.
_UNMEASURED_ERROR = 0.5


def compare(figure: Figure, predicted_ms: float, range_ms: tuple[float, float] | None = None) -> Comparison:
    return Comparison(
        point=figure.point,
        metric=figure.metric,
        statistic=figure.statistic,
        measured_ms=figure.measured_ms,
        predicted_ms=float(predicted_ms),
        error_percent=100 * (float(predicted_ms) / figure.measured_ms - 1),
        range_ms=range_ms,
    )


def scores(comparisons: Iterable[Comparison]) -> dict[str, Score]:
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[comparison.metric, comparison.statistic].append(comparison)
    order = sorted(groups, key=lambda key: (METRICS.index(key[0]), 0 if key[1] == "mean" else float(key[1][1:])))
    return {".".join(key): _score(groups[key]) for key in order}


def _score(comparisons: Sequence[Comparison]) -> Score:
    errors = np.array([comparison.error_percent for comparison in comparisons])
    worst = max(comparisons, key=lambda comparison: abs(math.log(comparison.predicted_ms / comparison.measured_ms)))
    inside = [c.range_ms[0] <= c.measured_ms <= c.range_ms[1] for c in comparisons if c.range_ms]
    return Score(
        points=len(errors),
        median_absolute_percent=float(np.median(np.abs(errors))),
        median_percent=float(np.median(errors)),
        worst_percent=worst.error_percent,
        worst_point=worst.point,
        coverage=sum(inside) / len(inside) if inside else None,
    )


def left_out_error(figures: Sequence[Figure], left_out_ms: Floats, sensitivities: Floats) -> ModelError:
    """Near a knee a small change of step time moves a latency far, so errors there are scaled back to it."""
    errors = np.log(left_out_ms / [figure.measured_ms for figure in figures]) / np.maximum(sensitivities, 1)

    def range_of(metric: str) -> ErrorRange:
        shown = metric if any(figure.metric == metric for figure in figures) else "e2e"
        sizes = np.abs(errors[[figure.leads and figure.metric == shown for figure in figures]])
        width = _half_width(sizes, _TYPICAL_ERROR[metric]) if len(sizes) else _UNMEASURED_ERROR
        return ErrorRange(round(math.exp(-width), 3), round(math.exp(width), 3))

    return ModelError(tpot=range_of("tpot"), ttft=range_of("ttft"))


def _half_width(sizes: Floats, typical: float) -> float:
    if len(sizes) >= _ENOUGH_FOR_A_QUANTILE:
        # A new error is as likely to fall in any of the n + 1 gaps between these.
        return max(0.005, float(np.quantile(sizes, _STATED_COVERAGE, method="weibull")))
    # The mean size of a normal error is sqrt(2 / pi) deviations. Unlike their squares, it survives one outlier.
    deviation = (float(sizes.sum()) + typical) / (len(sizes) + 1) * math.sqrt(math.pi / 2)
    return deviation * NormalDist().inv_cdf((1 + _STATED_COVERAGE) / 2)
