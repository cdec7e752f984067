"""Notices when a finite run can no longer come near its SLO."""

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.measurement import window_edges
from fleetfit.analysis.run_log import REJECTED, RunLog
from fleetfit.scenario.languages.slo import SESSION, Limit
from fleetfit.simulation.target import CLEAR_MISS, Target
from fleetfit.workload import Trace


class _Allowance:
    """How much of one limit each window has left: late requests for a percentile, total latency for a mean."""

    def __init__(self, limit: Limit, trace: Trace, start: int, window_ns: int | None) -> None:
        self._limit = limit
        self._threshold_ns = CLEAR_MISS * limit.limit_ns
        self._counts = np.arange(len(trace)) >= start
        if limit.class_name is not None:
            classes = trace.labels["class"]
            self._counts &= classes.codes == classes.names.index(limit.class_name)
        self._edges = start + (
            window_edges(trace.arrival_ns[start:], window_ns) if window_ns else np.zeros(1, np.int64)
        )
        requests = np.add.reduceat(self._counts, self._edges, dtype=np.int64)
        if limit.percentile is None:
            self._left = requests * self._threshold_ns
        else:
            self._left = np.ceil((requests - 1).clip(0) * (1 - limit.percentile / 100))

    def spend(self, log: RunLog, rows: NDArray[np.int64]) -> bool:
        """Account for requests that just ended. True once a window is overdrawn."""
        rows = rows[self._counts[rows]]
        latency_ns = log.latency_ns(self._limit.metric, rows)
        if self._limit.counts_rejected:
            latency_ns[log.status[rows] == REJECTED] = np.inf
        is_mean = self._limit.percentile is None
        spending = latency_ns > (0 if is_mean else self._threshold_ns)
        if not spending.any():
            return False
        windows = np.searchsorted(self._edges, rows[spending], side="right") - 1
        np.subtract.at(self._left, windows, latency_ns[spending] if is_mean else 1)
        return bool(self._left[windows].min() < 0)


class EarlyStop:
    """Limits on ITL and sessions are left out: their samples are not requests."""

    def __init__(self, target: Target, trace: Trace, start: int) -> None:
        limits = [limit for limit in target.limits if limit.metric not in ("itl", SESSION)]
        self._allowances = [_Allowance(limit, trace, start, target.window_ns) for limit in limits]

    def is_doomed(self, log: RunLog, ended_rows: NDArray[np.int64]) -> bool:
        return any(allowance.spend(log, ended_rows) for allowance in self._allowances)
