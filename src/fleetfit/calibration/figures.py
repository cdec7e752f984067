"""The numbers on which a prediction is compared with a measurement."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.formats.measured import LoadPoint, RequestRun
from fleetfit.units import NS_PER_S

METRICS = ("ttft", "tpot", "e2e")
_RUN_STATISTICS = ("mean", "p50", "p99")
# Single requests are noisy: where an arrival falls within a step is chance. Means of a few are not.
_GROUP_REQUESTS = 4
_MAX_PERIODS, _MAX_LENGTH_BINS = 15, 3


@dataclass(frozen=True, kw_only=True)
class Figure:
    # The load, or the group of a run's requests, that it is a figure of.
    point: str
    metric: str
    statistic: str
    measured_ms: float
    # The requests that it covers, in a run.
    rows: NDArray[np.int64] | None = None
    # Figures of one period share their queue, so they are left out of a fit together.
    period: int = 0
    # Whether it stands for its metric at this point: the mean, or else the median.
    leads: bool = True


def statistic_of(values: Floats, statistic: str) -> float:
    """NaN values have no say. With none left, it is NaN too."""
    values = values[~np.isnan(values)]
    if not len(values):
        return float("nan")
    return float(values.mean() if statistic == "mean" else np.percentile(values, float(statistic[1:])))


def load_figures(load: LoadPoint) -> list[Figure]:
    """Mean ITL differs from mean TPOT only in its weights, so it stands in. Its percentiles do not."""
    latencies_ms = dict(load.latencies_ms)
    if ("itl", "mean") in latencies_ms:
        latencies_ms.setdefault(("tpot", "mean"), latencies_ms["itl", "mean"])
    return [
        Figure(
            point=load.origin,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            leads=statistic == ("mean" if (metric, "mean") in latencies_ms else "p50"),
        )
        for (metric, statistic), value_ms in latencies_ms.items()
        if metric in METRICS
    ]


def run_figures(run: RequestRun, first_row: int) -> list[Figure]:
    """Of all the measured requests."""
    rows = np.arange(first_row, len(run.trace))
    return [figure for statistic in _RUN_STATISTICS for figure in _of_rows(run, rows, run.origin, statistic, 0)]


def group_figures(run: RequestRun, first_row: int) -> list[Figure]:
    """Means over requests of like arrival time and prompt length, which is what tells the costs apart."""
    rows = first_row + np.flatnonzero(~(np.isnan(run.ttft_ms) & np.isnan(run.e2e_ms))[first_row:])
    groups = max(1, len(rows) // _GROUP_REQUESTS)
    bins = min(_MAX_LENGTH_BINS, max(1, groups // 4))
    figures = []
    for period, together in enumerate(np.array_split(rows, min(_MAX_PERIODS, groups // bins)) if len(rows) else ()):
        start_s, end_s = run.trace.arrival_ns[together[[0, -1]]] / NS_PER_S
        by_length = together[np.argsort(run.trace.prompt_tokens[together], kind="stable")]
        for group in np.array_split(by_length, bins):
            shortest, longest = run.trace.prompt_tokens[group[[0, -1]]]
            point = f"{run.origin}, {start_s:.4g} to {end_s:.4g} s, prompts of {shortest:,} to {longest:,}"
            figures += _of_rows(run, group, point, "mean", period)
    return figures


def _of_rows(run: RequestRun, rows: NDArray[np.int64], point: str, statistic: str, period: int) -> list[Figure]:
    gaps = run.trace.output_tokens[rows] - 1
    ttft_ms, e2e_ms = run.ttft_ms[rows], run.e2e_ms[rows]
    tpot_ms = np.where(gaps > 0, (e2e_ms - ttft_ms) / np.maximum(gaps, 1), np.nan)
    return [
        Figure(
            point=point,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            rows=rows[~np.isnan(values_ms)],
            period=period,
            leads=statistic == "mean",
        )
        for metric, values_ms in zip(METRICS, (ttft_ms, tpot_ms, e2e_ms), strict=True)
        if (value_ms := statistic_of(values_ms, statistic)) > 0
    ]
