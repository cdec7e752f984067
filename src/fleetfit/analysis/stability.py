"""Whether the backlog of a run grows without bound, has settled, or is still wandering."""

import math

import numpy as np

from fleetfit.analysis.run_log import REJECTED, RunLog

_POINTS = 64
# Steady growth doubles the backlog when the run doubles; a ramp to a level does not.
_GROWTH_RATIO = 1.5
_MIN_GROWING_BACKLOG = 20
_FINITE_RUN_SIGNIFICANCE = 2.0
_MAX_SETTLED_CORRELATION = 0.5


def backlog_grew(log: RunLog) -> bool:
    """Throughout a finite run. Most runs end with so little of one that a quick look settles it."""
    left = int(np.count_nonzero(log.end_ns > log.arrival_ns[-1]))
    return left >= _MIN_GROWING_BACKLOG and Backlog(log).grows(_FINITE_RUN_SIGNIFICANCE)


def waits_grew(log: RunLog, factor: float) -> bool:
    """From the first quarter to the last. A short run that only fills up has a growing backlog, but not this."""
    waits_ns = log.latency_ns("ttft")[log.served]
    quarter = len(waits_ns) // 4
    return bool(waits_ns[-quarter:].mean() > factor * waits_ns[:quarter].mean())


class Backlog:
    """Requests in the system, seen by evenly spaced arrivals."""

    def __init__(self, log: RunLog) -> None:
        accepted = log.status != REJECTED
        arrival_ns = log.arrival_ns[accepted] if not accepted.all() else log.arrival_ns
        self._levels = np.zeros(_POINTS)
        if len(arrival_ns) >= _POINTS:
            times_ns = arrival_ns[np.arange(1, _POINTS + 1) * len(arrival_ns) // _POINTS - 1]
            ended = np.searchsorted(np.sort(log.end_ns[log.served]), times_ns, side="right")
            self._levels += np.searchsorted(arrival_ns, times_ns, side="right") - ended

    def grows(self, significance: float) -> bool:
        """`significance` is the standard errors by which the drift must exceed zero."""
        levels = self._levels
        early, middle, late = (levels[_POINTS // (2 * part) : _POINTS // part].mean() for part in (4, 2, 1))
        if levels[-1] < _MIN_GROWING_BACKLOG or late < _GROWTH_RATIO * max(middle, _GROWTH_RATIO * early):
            return False
        rises = np.diff(levels[_POINTS // 4 :])
        return bool(rises.mean() * math.sqrt(len(rises)) > significance * rises.std())

    def has_settled(self) -> bool:
        """Whether the run is long beside the time in which the backlog forgets its past."""
        levels = self._levels[_POINTS // 8 :]
        if np.ptp(levels) <= 2 + 0.02 * levels.mean():
            return True
        swings = levels - levels.mean()
        return bool((swings[1:] * swings[:-1]).sum() < _MAX_SETTLED_CORRELATION * (swings**2).sum())
