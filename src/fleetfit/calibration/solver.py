"""A robust fit of logarithmic factors to a simulation, which is costly to run and slightly noisy.

It alternates between measuring slopes and solving the linear problem that they give.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fleetfit.analysis.intervals import Floats

# Log of predicted over measured, for each figure, at these log factors.
Residuals = Callable[[Floats], Floats]

# Slopes are taken over a wide step, so that the simulation's small jumps do not swamp them.
_SLOPE_STEP = 0.15
# The linear problem is trusted this far.
_MAX_MOVE = 1.0
_LEAPS = (-2.0, 2.0, 4.0)
_SETTLED_LOSS = 0.02


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A Cauchy loss, under which a figure that nothing explains has little pull, and a normal prior about 0."""

    # Of each figure: the residual that is put down to chance, and its weight. A weight of 0 leaves it out.
    noise: Floats
    weights: Floats
    # Of each log factor.
    prior_deviations: Floats
    lowest: Floats
    highest: Floats

    def loss(self, residuals: Floats, point: Floats) -> float:
        misfit = self.weights @ np.log1p((residuals / self.noise) ** 2)
        return float(misfit + np.sum((point / self.prior_deviations) ** 2))

    def solve_linear(self, residuals: Floats, slopes: Floats, point: Floats) -> tuple[Floats, float]:
        """The best point nearby and its loss, if the slopes held."""
        from scipy.optimize import least_squares

        figures, scaled = len(residuals), slopes / self.noise[:, None]
        jacobian = np.vstack([scaled, np.diag(1 / self.prior_deviations)])
        offset = np.concatenate([residuals / self.noise - scaled @ point, np.zeros(len(point))])

        def loss_and_derivatives(squares: Floats) -> Floats:
            rho = np.stack([squares, np.ones_like(squares), np.zeros_like(squares)])
            # With no curvature this is reweighted least squares, which stays stable far from the optimum.
            rho[:2, :figures] = self.weights * [np.log1p(squares[:figures]), 1 / (1 + squares[:figures])]
            return rho

        def scaled_residuals(trial: Floats, /) -> Floats:
            return jacobian @ trial + offset

        def constant_jacobian(_: Floats, /) -> Floats:
            return jacobian.copy()  # SciPy rescales it in place.

        solution = least_squares(
            scaled_residuals,
            point,
            jac=constant_jacobian,
            bounds=(np.maximum(self.lowest, point - _MAX_MOVE), np.minimum(self.highest, point + _MAX_MOVE)),
            loss=cast(Any, loss_and_derivatives),
            ftol=1e-4,
        )
        return solution.x, 2 * float(solution.cost)

    def covariance(self, residuals: Floats, slopes: Floats) -> Floats:
        """Of the log factors, after the fit."""
        precision = self.weights / (self.noise**2 + residuals**2)
        information = slopes.T @ (precision[:, None] * slopes) + np.diag(self.prior_deviations**-2.0)
        return np.linalg.inv(information).astype(np.float64)


def measure_slopes(residuals_at: Residuals, point: Floats) -> Floats:
    """Backwards, so that a load near its knee is not pushed over it."""
    here = residuals_at(point)
    slopes = np.zeros((len(here), len(point)))
    for index in range(len(point)):
        slopes[:, index] = (here - residuals_at(point - _SLOPE_STEP * np.eye(len(point))[index])) / _SLOPE_STEP
    return slopes


def descend(objective: Objective, residuals_at: Residuals, slopes: Floats, point: Floats, moves: int) -> Floats:
    """Move while these slopes lead to a lower loss in the simulation itself."""
    residuals = residuals_at(point)
    loss = objective.loss(residuals, point)
    for _ in range(moves):
        target, hoped = objective.solve_linear(residuals, slopes, point)
        if loss - hoped < _SETTLED_LOSS:
            break
        for share in (1, 0.5, 0.2):
            trial = point + share * (target - point)
            trial_residuals = residuals_at(trial)
            if (trial_loss := objective.loss(trial_residuals, trial)) < loss:
                point, residuals, loss = trial, trial_residuals, trial_loss
                break
        else:
            break
    return point


def leap(objective: Objective, residuals_at: Residuals, point: Floats) -> Floats:
    """Try each factor far from where it is. One that is too small to matter has no slope to lead there.

    The first factor must scale every prediction alike. It is moved to make up for each leap.
    """

    def levelled(trial: Floats) -> tuple[float, Floats]:
        residuals = residuals_at(trial)
        shift = float(np.median(residuals))
        trial = np.clip(trial - shift * np.eye(len(trial))[0], objective.lowest, objective.highest)
        return objective.loss(residuals_at(trial), trial), trial

    best = objective.loss(residuals_at(point), point), point
    for direction in np.eye(len(point))[1:]:
        trials = (np.clip(best[1] + size * direction, objective.lowest, objective.highest) for size in _LEAPS)
        best = min(best, *map(levelled, trials), key=lambda option: option[0])
    return best[1]
