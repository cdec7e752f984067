"""What a calibration minimises: how far each figure is trusted, and how far each factor may stray."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import Case
from fleetfit.calibration.coefficients import COEFFICIENTS, IS_TIME, log_bounds
from fleetfit.calibration.figures import Figure
from fleetfit.calibration.solver import Objective
from fleetfit.hardware import Profile

_NOISE = {"ttft": 0.05, "tpot": 0.015, "e2e": 0.015}
_TAIL_NOISE_FACTOR, _LESSER_FIGURES_WEIGHT = 2.0, 0.6
# The first factor is on every time at once: most errors are shared.
_SHARED_DEVIATION = 0.2
LOOSE_SHARED_DEVIATION, _LOOSE_EXTRA_DEVIATION = 3.0, 0.7


def blurred(objective: Objective, factor: float) -> Objective:
    return replace(objective, noise=objective.noise * factor)


def log_factors_at(point: Floats) -> Floats:
    log_factors: Floats = point[1:] + point[0] * IS_TIME
    return log_factors


def objective_for(cases: Sequence[Case], start: Profile, *, loose: bool) -> Objective:
    deviations = np.array([coefficient.deviation for coefficient in COEFFICIENTS.values()])
    shared = _SHARED_DEVIATION
    if loose:
        shared, deviations = LOOSE_SHARED_DEVIATION, deviations + _LOOSE_EXTRA_DEVIATION * IS_TIME
    lowest, highest = log_bounds(start.constants)
    figures = [figure for case in cases for figure in case.figures]
    return Objective(
        noise=np.array([_noise(figure) for figure in figures]),
        weights=np.concatenate([_weights(case.figures) for case in cases]),
        prior_deviations=np.array([shared, *deviations]),
        lowest=np.array([lowest[0] / 2, *np.where(IS_TIME, lowest / 2, lowest)]),
        highest=np.array([highest[0] / 2, *np.where(IS_TIME, highest / 2, highest)]),
    )


def _noise(figure: Figure) -> float:
    return _NOISE[figure.metric] * (1 if figure.statistic in ("mean", "p50") else _TAIL_NOISE_FACTOR)


def _weights(figures: Sequence[Figure]) -> Floats:
    """A point's other statistics of a metric share one small weight. End-to-end time adds nothing to TTFT and TPOT."""
    has_parts = {"ttft", "tpot"} <= {figure.metric for figure in figures}
    lesser = [figure.metric for figure in figures if not figure.leads]
    weights = [1.0 if f.leads else _LESSER_FIGURES_WEIGHT / lesser.count(f.metric) for f in figures]
    return np.array([0.0 if has_parts and f.metric == "e2e" else w for f, w in zip(figures, weights, strict=True)])
