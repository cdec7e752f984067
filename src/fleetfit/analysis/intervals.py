"""Percentiles and means of a latency, and their 95% intervals.

Neighbouring requests are correlated, so the values are grouped in blocks of time. The blocks are treated as
independent, and resampled by leaving out one at a time (the jackknife).
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetfit.workload.trace import Floats

_Z = 1.959964
# With this, the interval covers the P99 of M/M/1 queues at 50 to 90% load about as often as it claims.
_TAIL_ALLOWANCE = 1.2
# The share above a percentile is known this well after some 35 independent spells above it.
_TRUSTED_TAIL_ERROR = 0.35
_TRUSTED_MEAN_RATIO = 1.2


class RequestSamples:
    """One value per request, in order of arrival. NaN is no sample, and block `i` starts at `edges[i]`."""

    def __init__(self, values: Floats, edges: NDArray[np.int64]) -> None:
        missing = np.isnan(values)
        if np.count_nonzero(missing):
            values, edges = values[~missing], edges - np.flatnonzero(missing).searchsorted(edges)
        self._values, self._edges = values, edges
        self._sorted: Floats | None = None
        self.count = len(values)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return self._edges[_lengths(self._edges, self.count) > 0]

    @cached_property
    def block_sizes(self) -> Floats:
        return _lengths(self._starts, self.count).astype(np.float64)

    def block_sums(self) -> Floats:
        return np.add.reduceat(self._values, self._starts)

    def block_counts_above(self, value: float) -> Floats:
        (above,) = (self._values > value).nonzero()
        return _lengths(above.searchsorted(self._starts), len(above)).astype(np.float64)

    def at_rank(self, rank: int) -> float:
        """Return the value that has this many before it in sorted order."""
        if self._sorted is None:
            self._sorted = np.sort(self._values)
        return float(self._sorted[rank])


class GapSamples:
    """Token gaps as a (block, bucket) histogram. Each gap counts as the mean of its bucket."""

    def __init__(self, counts: Floats, sums_ns: Floats, unserved: Floats) -> None:
        counts = np.column_stack([counts, unserved])
        sums_ns = np.column_stack([sums_ns, np.where(unserved > 0, np.inf, 0.0)])
        used = np.ix_(counts.any(axis=1), counts.any(axis=0))
        self._counts, self._sums_ns = counts[used], sums_ns[used]
        totals = self._counts.sum(axis=0)
        self._bucket_ns = self._sums_ns.sum(axis=0) / totals
        self._ranks = np.cumsum(totals)
        self.block_sizes: Floats = self._counts.sum(axis=1)
        self.count = int(self.block_sizes.sum())

    def block_sums(self) -> Floats:
        return np.asarray(self._sums_ns.sum(axis=1))

    def block_counts_above(self, value: float) -> Floats:
        first_above = np.searchsorted(self._bucket_ns, value, side="right")
        return np.asarray(self._counts[:, first_above:].sum(axis=1))

    def at_rank(self, rank: int) -> float:
        return float(self._bucket_ns[self._ranks.searchsorted(rank, side="right")])


# The values of one latency, in nanoseconds. An infinite one stands for a request that was never served.
Samples = RequestSamples | GapSamples


def statistic(samples: Samples, percentile: float | None) -> float | None:
    """Return a percentile, or the mean if `percentile` is None. Without samples there is neither."""
    if samples.count == 0:
        return None
    if percentile is None:
        return float(samples.block_sums().sum()) / samples.count
    return quantile(samples, percentile / 100)


def quantile(samples: Samples, share: float) -> float:
    """Interpolate as NumPy does, but let infinite values through."""
    position = share * (samples.count - 1)
    below = math.floor(position + 1e-9)
    low = samples.at_rank(below)
    if position - below < 1e-9 or low == math.inf:
        return low
    return low + (samples.at_rank(below + 1) - low) * (position - below)


def interval(samples: Samples, percentile: float | None) -> tuple[float, float] | None:
    """Return the interval of a percentile or of the mean. A maximum has none, and neither has a single block."""
    if len(samples.block_sizes) < 2:
        return None
    return _mean_interval(samples) if percentile is None else _quantile_interval(samples, percentile / 100)


def _lengths(starts: NDArray[np.int64], end: int) -> NDArray[np.int64]:
    """Return the distances between starts. `np.diff` with `append` takes ten times as long, once for every window."""
    return np.concatenate((starts[1:], (end,))) - starts


def is_trustworthy(samples: Samples, percentile: float | None) -> bool:
    """Say whether the run met enough separate spells of slow requests for its interval to hold."""
    if samples.count == 0:
        return True
    if len(samples.block_sizes) < 2:
        return False
    if percentile is None:
        low, high = _mean_interval(samples)
        return high <= low * _TRUSTED_MEAN_RATIO
    share = percentile / 100
    above = samples.block_counts_above(quantile(samples, share))
    return _half_width(above, samples.block_sizes) <= _TRUSTED_TAIL_ERROR * (1 - share)


def student_t(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t. Past two degrees it comes from a series that is good to 1%."""
    if degrees <= 2:
        return (12.706, 4.303)[degrees - 1]
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / degrees + second / degrees**2 + third / degrees**3


def _mean_interval(samples: Samples) -> tuple[float, float]:
    sums = samples.block_sums()
    mean = float(sums.sum()) / samples.count
    if mean in (0, math.inf):
        return mean, mean
    # The interval is on a log scale, because queueing delays are skewed to the right.
    spread = math.exp(_half_width(sums, samples.block_sizes) / mean)
    return mean / spread, mean * spread


def _quantile_interval(samples: Samples, share: float) -> tuple[float, float] | None:
    """Bound the share of values above the percentile, and read the bounds back as values (Woodruff's method)."""
    value, count = quantile(samples, share), samples.count
    tail = 1 - share
    if tail == 0:
        # Nothing bounds the maximum of another run.
        return None
    blocked = _half_width(samples.block_counts_above(value), samples.block_sizes)
    independent = _Z * math.sqrt(share * tail / count)
    # The odds scale keeps both bounds between 0 and 1.
    spread = math.exp(min(max(blocked, independent) / (share * tail), 30))
    odds = tail / share
    low_tail, high_tail = odds * spread / (1 + odds * spread), odds / (spread + odds)
    low, high = quantile(samples, 1 - low_tail), quantile(samples, 1 - high_tail)
    # Slow requests come in clusters, and a run that met no large one has too short a tail to read a bound from.
    clustering = math.sqrt(max(blocked**2 - independent**2, 0)) / (share * tail)
    if clustering > 0 and value < math.inf:
        high = max(high, value + _TAIL_ALLOWANCE * clustering * _tail_scale(samples, tail))
    return low, high


def _tail_scale(samples: Samples, tail: float) -> float:
    """Return the rise in value that makes it e times rarer, from well-sampled ranks below the percentile."""
    near, far = min(3 * tail, 0.25), min(30 * tail, 0.75)
    near_value = quantile(samples, 1 - near)
    return 0.0 if near_value == math.inf else (near_value - quantile(samples, 1 - far)) / math.log(far / near)


def _half_width(totals: Floats, sizes: Floats) -> float:
    """Return half the width of the interval of the ratio sum(totals) / sum(sizes)."""
    without_each = (totals.sum() - totals) / (sizes.sum() - sizes)
    blocks = len(sizes)
    return student_t(blocks - 1) * math.sqrt((blocks - 1) * float(np.var(without_each)))
