"""The values of one latency, grouped in blocks of time so that their spread can be judged."""

import math
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Samples(Protocol):
    """Values in nanoseconds. An infinite one stands for a request that was never served."""

    count: int

    @property
    def block_sizes(self) -> Floats: ...

    def block_sums(self) -> Floats: ...

    def block_counts_above(self, value: float) -> Floats: ...

    def at_rank(self, rank: int) -> float:
        """The value with this many before it in sorted order."""


def quantile(samples: Samples, share: float) -> float:
    """Interpolates as NumPy does, and lets infinite values through."""
    position = share * (samples.count - 1)
    below = math.floor(position + 1e-9)
    low = samples.at_rank(below)
    if position - below < 1e-9 or low == math.inf:
        return low
    return low + (samples.at_rank(below + 1) - low) * (position - below)


def statistic(samples: Samples, percentile: float | None) -> float | None:
    """A percentile, or the mean; None without samples."""
    if samples.count == 0:
        return None
    if percentile is None:
        return float(samples.block_sums().sum()) / samples.count
    return quantile(samples, percentile / 100)


def _lengths(starts: NDArray[np.int64], end: int) -> NDArray[np.int64]:
    """`np.diff` with `append` takes ten times as long, and this runs for every window."""
    return np.concatenate((starts[1:], (end,))) - starts


class RequestSamples:
    """One value a request, in order of arrival; NaN is no sample. Block `i` starts at `edges[i]`."""

    def __init__(self, values: Floats, edges: NDArray[np.int64]) -> None:
        missing = np.isnan(values)
        if np.count_nonzero(missing):
            values, edges = values[~missing], edges - np.flatnonzero(missing).searchsorted(edges)
        self._values = values
        self._edges = edges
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
        if self._sorted is None:
            self._sorted = self._values.copy()
            self._sorted.sort()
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
