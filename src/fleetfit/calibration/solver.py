"""Robust least squares for a simulation, which is costly to run and slightly noisy.

The parameters are logarithms of factors, and the residuals are logarithms of predicted over measured. The caller
measures the slopes once, and `descend` reuses them for several moves. SciPy solves the linear problem of each move,
but is not given the simulation itself, because it would measure the slopes again after every move.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fleetfit.analysis.intervals import Floats

Residuals = Callable[[Floats], Floats]

# Slopes are taken over a wide step, so that the simulation's small jumps do not swamp them.
_SLOPE_STEP = 0.15
# The linear problem is trusted this far from where it was set up.
_MAX_MOVE = 1.0
# A move that promises to lower the loss by less than this is not tried.
_SETTLED_LOSS = 0.02
_FAR_MOVES = (-2.0, 2.0, 4.0)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A Cauchy loss, under which a residual that nothing explains has little pull, and a normal prior about 0."""

    # Each residual has a size that is put down to chance, and a weight. A weight of 0 leaves it out.
    noise: Floats
    weights: Floats
    # Each parameter has a standard deviation before the fit, and bounds.
    prior_deviations: Floats
    lowest: Floats
    highest: Floats

    def noisier(self, factor: float) -> "Objective":
        return replace(self, noise=self.noise * factor)

    def loss(self, residuals: Floats, parameters: Floats) -> float:
        misfit = self.weights @ np.log1p((residuals / self.noise) ** 2)
        return float(misfit + np.sum((parameters / self.prior_deviations) ** 2))

    def solve_linear(self, residuals: Floats, slopes: Floats, parameters: Floats) -> tuple[Floats, float]:
        """Return the best parameters nearby and their loss, supposing that the slopes hold."""
        from scipy.optimize import least_squares

        count, scaled = len(residuals), slopes / self.noise[:, None]
        jacobian = np.vstack([scaled, np.diag(1 / self.prior_deviations)])
        offset = np.concatenate([residuals / self.noise - scaled @ parameters, np.zeros(len(parameters))])

        def loss_and_derivatives(squares: Floats) -> Floats:
            rho = np.stack([squares, np.ones_like(squares), np.zeros_like(squares)])
            # With no second derivative this is reweighted least squares, which stays stable far from the optimum.
            rho[:2, :count] = self.weights * [np.log1p(squares[:count]), 1 / (1 + squares[:count])]
            return rho

        def scaled_residuals(trial: Floats, /) -> Floats:
            return jacobian @ trial + offset

        def constant_jacobian(_: Floats, /) -> Floats:
            return jacobian.copy()  # SciPy rescales it in place.

        solution = least_squares(
            scaled_residuals,
            parameters,
            jac=constant_jacobian,
            bounds=(np.maximum(self.lowest, parameters - _MAX_MOVE), np.minimum(self.highest, parameters + _MAX_MOVE)),
            loss=cast(Any, loss_and_derivatives),
            ftol=1e-4,
        )
        return solution.x, 2 * float(solution.cost)

    def covariance(self, residuals: Floats, slopes: Floats) -> Floats:
        """Return the covariance of the parameters after the fit."""
        precision = self.weights / (self.noise**2 + residuals**2)
        information = slopes.T @ (precision[:, None] * slopes) + np.diag(self.prior_deviations**-2.0)
        return np.linalg.inv(information).astype(np.float64)


def measure_slopes(residuals_at: Residuals, parameters: Floats) -> Floats:
    """Return the Jacobian. It is taken backwards, so that a load near saturation is not pushed into it."""
    here = residuals_at(parameters)
    steps = _SLOPE_STEP * np.eye(len(parameters))
    return np.column_stack([(here - residuals_at(parameters - step)) / _SLOPE_STEP for step in steps])


def descend(objective: Objective, residuals_at: Residuals, slopes: Floats, parameters: Floats, moves: int) -> Floats:
    """Follow these slopes for as long as the simulation itself shows a lower loss, and for at most `moves` moves."""
    residuals = residuals_at(parameters)
    loss = objective.loss(residuals, parameters)
    for _ in range(moves):
        target, promised_loss = objective.solve_linear(residuals, slopes, parameters)
        if loss - promised_loss < _SETTLED_LOSS:
            break
        for share in (1, 0.5, 0.2):
            trial = parameters + share * (target - parameters)
            trial_residuals = residuals_at(trial)
            if (trial_loss := objective.loss(trial_residuals, trial)) < loss:
                parameters, residuals, loss = trial, trial_residuals, trial_loss
                break
        else:
            break
    return parameters


def search_far(objective: Objective, residuals_at: Residuals, parameters: Floats) -> Floats:
    """Try each parameter far from where it is, since a factor that is too small to matter has no slope to follow.

    The first parameter must scale every prediction alike. It is moved to make up for each trial.
    """
    directions = np.eye(len(parameters))

    def rescaled(trial: Floats) -> tuple[float, Floats]:
        shift = float(np.median(residuals_at(trial)))
        trial = np.clip(trial - shift * directions[0], objective.lowest, objective.highest)
        return objective.loss(residuals_at(trial), trial), trial

    best = objective.loss(residuals_at(parameters), parameters), parameters
    for direction in directions[1:]:
        trials = (np.clip(best[1] + size * direction, objective.lowest, objective.highest) for size in _FAR_MOVES)
        best = min(best, *map(rescaled, trials), key=lambda option: option[0])
    return best[1]
