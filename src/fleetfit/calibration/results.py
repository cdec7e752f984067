"""What `calibrate` and `validate` return, and how comparisons add up to scores. Field names are the JSON keys."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck, Verdict
from fleetfit.hardware import Profile
from fleetfit.scenario.settings import FORMAT
from fleetfit.simulation.results import Result

METRICS = ("ttft", "tpot", "e2e")
# Why a load test ended early.
Stop = Literal["interrupted", "out of time", "server failed", "client failed"]


class Comparison(Struct, frozen=True, kw_only=True):
    """One figure of one load, run or group of requests, as measured and as predicted."""

    point: str
    metric: str
    statistic: str
    measured_ms: float
    predicted_ms: float
    # Predicted over measured, less 1, in percent.
    error_percent: float
    # The predictions at the two ends of the stated error. Only the mean (or else median) TTFT and TPOT have them.
    range_ms: tuple[float, float] | None = None


class Score(Struct, frozen=True, kw_only=True):
    """The errors of one statistic of one metric, over all points."""

    points: int
    median_absolute_percent: float
    # This one keeps its sign. Above 0, the predictions are too slow.
    median_percent: float
    worst_percent: float
    worst_point: str
    # The share of points that lie within their `range_ms`.
    coverage: float | None


class Unpredicted(Struct, frozen=True, kw_only=True):
    """A measurement that could not be simulated, and so is in no score."""

    point: str
    reason: str


class GroupScores(Struct, frozen=True, kw_only=True):
    """The scores of the rows that have one value in a table's column `group`."""

    measurements: int
    # How many of them could be simulated.
    predicted: int
    scores: dict[str, Score]


class WindowFigure(Struct, frozen=True, kw_only=True):
    """The mean of one latency in one window."""

    measured_ms: float
    predicted_ms: float
    # The predictions at the two ends of the stated error, widened for the window's noise.
    range_ms: tuple[float, float]
    # Steps this many times as long as predicted would give the measured mean.
    step_factor: float
    # The factors that would give the ends of the range. None is beyond any that is simulated.
    step_factor_range: tuple[float | None, float | None]

    @property
    def side(self) -> Literal["slower", "faster", "within"]:
        low_ms, high_ms = self.range_ms
        return "slower" if self.measured_ms > high_ms else "faster" if self.measured_ms < low_ms else "within"


# An unanswered window has far more requests without a latency than the others, as when the server was down.
FLAGGED = ("slower", "faster", "unanswered")


class Window(Struct, frozen=True, kw_only=True):
    """The requests that arrived in one stretch of a measurement. It starts on that measurement's clock."""

    point: str
    start_s: float
    # The date and time, if the measurement has dates.
    start: str | None
    # Those that have a latency.
    requests: int
    status: Literal["slower", "faster", "unanswered", "within", "unjudged"]
    # Whether it began with a queue that a slower window had left, which may be all that is wrong with it.
    inherits_queue: bool = False
    # The keys are ttft, tpot and, where neither was measured, e2e.
    figures: dict[str, WindowFigure]


class Drift(Struct, frozen=True, kw_only=True):
    window_s: float
    # How many windows are slower or faster than their range, or unanswered.
    flagged: int
    # The least further slowdown of steps that nine in ten of the windows within their range would flag.
    detectable_slowdown: float | None
    windows: tuple[Window, ...]


class Sent(Struct, frozen=True, kw_only=True):
    """What was sent to a live server, and how it fared against the limits."""

    url: str
    served_model: str
    # The requests that were to be sent. Those that were are completed, failed, or cut off by an early stop.
    planned: int
    completed: int
    failed: int
    cut_off: int
    duration_s: float
    # How long after their time the requests left, by p50, p99 and p100.
    lag_ms: dict[str, float]
    stopped: Stop | None
    # The measured one is None unless the server reports its cache hits.
    prefix_hit_rate: float | None
    predicted_prefix_hit_rate: float | None
    limits: tuple[LimitCheck | RejectionCheck, ...]
    predicted_limits: tuple[LimitCheck | RejectionCheck, ...]
    predicted_verdict: Verdict | None
    # The file that holds the measured requests.
    output: str | None = None


class ValidationResult(Struct, Result, frozen=True, kw_only=True):
    format: int = FORMAT
    # It is None under --step-time, and False if any point was predicted without a profile of its own hardware.
    calibrated: bool | None
    # Each different model and GPU that was simulated, in words.
    deployments: tuple[str, ...] = ()
    # The verdict of a live server on its limits.
    verdict: Verdict | None = None
    sent: Sent | None = None
    drift: Drift | None = None
    # The keys are names such as ttft.mean.
    scores: dict[str, Score] = {}
    # It is empty unless a table has the column `group`. Measurements that name none are under the empty name.
    groups: dict[str, GroupScores] = {}
    comparisons: tuple[Comparison, ...] = ()
    unpredicted: tuple[Unpredicted, ...] = ()
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


class FittedCoefficient(Struct, frozen=True, kw_only=True):
    meaning: str
    # What the fit multiplied the roofline model's value by.
    factor: float
    # Whether the measurements determine the factor. If they do not, it stays near its prior.
    pinned: bool


class CalibrationResult(Struct, Result, frozen=True, kw_only=True):
    format: int = FORMAT
    # The file that the profile was written to.
    output: str | None
    profile: Profile
    # Only the coefficients that have an effect on these measurements are listed.
    coefficients: dict[str, FittedCoefficient]
    # Server settings that nobody stated, and that the measurements showed.
    inferred: dict[str, int]
    # The scores of the roofline model. There are none if the model or the GPU is unknown.
    uncalibrated: dict[str, Score]
    fitted: dict[str, Score]
    # The scores when each point is predicted by a fit to the others.
    left_out: dict[str, Score]
    # The left-out predictions, or the fitted ones if there are none.
    comparisons: tuple[Comparison, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def scores(comparisons: Iterable[Comparison]) -> dict[str, Score]:
    """Score each statistic of each metric. A metric's mean comes first, and then its percentiles in order."""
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
