"""Latencies as curves: against the percentile, and over time. Field names are the JSON keys."""

import math

import numpy as np
from msgspec import Struct

from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.samples import quantile
from fleetfit.units import NS_PER_MS, NS_PER_S

_POINTS_PER_NINE = 20
_MAX_NINES = 4
# Each divides five minutes, or is a multiple of them.
_WINDOWS_S = (0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 30, 60, 150, 300, 600, 1800, 3600)
_MAX_WINDOWS = 80
_MIN_WINDOWS = 12
_REQUESTS_PER_WINDOW = 200
_STATISTICS = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Tail(Struct, frozen=True, kw_only=True):
    """Evenly spaced in nines (P90 is one, P99 two), as far as there are samples."""

    nines: list[float]
    values_ms: list[float]


class LatencyWindows(Struct, frozen=True, kw_only=True):
    """Measured requests by time of arrival. Window `i` starts `start_s + i * window_s` after the first arrival."""

    start_s: float
    window_s: float
    # By metric, then by statistic. None where a window has no sample.
    values_ms: dict[str, dict[str, list[float | None]]]


def tail(measurement: Measurement, metric: str, class_name: str | None = None) -> Tail | None:
    samples = measurement.samples(metric, class_name)
    if samples.count == 0:
        return None
    points = math.floor(min(max(math.log10(samples.count), 1), _MAX_NINES) * _POINTS_PER_NINE)
    nines = [point / _POINTS_PER_NINE for point in range(points + 1)]
    return Tail(nines=nines, values_ms=[quantile(samples, 1 - 10**-nine) / NS_PER_MS for nine in nines])


def latency_windows(measurement: Measurement) -> LatencyWindows:
    log, arrival_ns = measurement.log, measurement.arrival_ns
    order = np.argsort(arrival_ns, kind="stable")
    since_first_ns = arrival_ns[order] - arrival_ns.min()
    wanted = min(max(len(order) / _REQUESTS_PER_WINDOW, _MIN_WINDOWS), _MAX_WINDOWS)
    shortest_s = int(since_first_ns[-1]) / NS_PER_S / wanted
    window_s = next((length for length in _WINDOWS_S if length >= shortest_s), math.ceil(shortest_s / 3600) * 3600)
    window_ns = round(window_s * NS_PER_S)
    edges = np.searchsorted(since_first_ns, np.arange(window_ns, since_first_ns[-1] + 1, window_ns))
    values_ms = {}
    for metric in ("ttft", "tpot", "e2e"):
        windows = np.split(log.latency_ns(metric, measurement.rows)[order] / NS_PER_MS, edges)
        rows = [_statistics(window[~np.isnan(window)]) for window in windows]
        values_ms[metric] = {name: [row[column] for row in rows] for column, name in enumerate(_STATISTICS)}
    start_s = int(arrival_ns.min() - log.arrival_ns.min()) / NS_PER_S
    return LatencyWindows(start_s=start_s, window_s=window_s, values_ms=values_ms)


def _statistics(values: np.ndarray) -> list[float | None]:
    if len(values) == 0:
        return [None] * len(_STATISTICS)
    return [float(value) for value in np.percentile(values, list(_STATISTICS.values()))]
