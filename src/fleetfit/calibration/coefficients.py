"""The cost model's factors as the vector of logarithms that a fit moves. hardware/roofline.py lists them."""

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.hardware import FACTORS, CostConstants

IS_TIME = np.array([factor.is_time for factor in FACTORS.values()])
_MAX_LOG_FACTOR = 12.0


def adjusted(constants: CostConstants, log_factors: Floats) -> CostConstants:
    return constants.scaled(dict(zip(FACTORS, np.exp(log_factors), strict=True)))


def log_bounds(constants: CostConstants) -> tuple[Floats, Floats]:
    """The least and the greatest log factors. The range has room inside it even if a constant sits at one end."""
    bounds = [
        np.log(np.array(factor.bounds) / getattr(constants, factor.constants[0]))
        if factor.bounds
        else (-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        for factor in FACTORS.values()
    ]
    lowest, highest = np.array(bounds).T
    return np.minimum(lowest, 0), np.maximum(highest, 0)
