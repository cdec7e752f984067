"""Tells a trace's real swings from its chance ones, by cutting it into stretches of steady traffic.

The gaps of Poisson arrivals are exponential. Each gap starts as a block, and neighbours merge, the most alike first,
until each cut that is left explains more of the log-likelihood than chance would. These are Bayesian blocks, found
greedily, which takes linear time. A cut's gain is the log-likelihood that merging its two blocks would lose.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.units import NS_PER_S
from fleetfit.workload.rounding import Untied, break_chance_ties
from fleetfit.workload.trace import PIECE_ROWS, Floats, Integers, Mask

_LEAST_GAIN = 2
# A cut stands alone if a Poisson trace has one like it this rarely. Scaling would multiply a chance clump that is kept.
_FALSE_ALARM_SHARE = 0.01
# Weaker cuts stand together, if there are this many times as many as chance makes, and this many more.
_TIMES_CHANCE, _MORE_THAN_CHANCE = 2, 6
_SIZE_BINS_PER_DOUBLING = 8
# For speed, the sizes of a long trace start in blocks of up to this many.
_MOST_SIZES_PER_BLOCK = 8


class Stretches(NamedTuple):
    """Consecutive arrivals that are alike: `counts[i]` of them, which may as well fall anywhere in stretch `i`."""

    counts: Integers
    from_ns: Integers
    until_ns: Integers

    def bounds_ns(self) -> tuple[Integers, Integers]:
        """Return the earliest and the latest time of each arrival."""
        return np.repeat(self.from_ns, self.counts), np.repeat(self.until_ns, self.counts)


def steady_stretches(times_ns: Integers, sizes: Sequence[NDArray[np.number]]) -> Stretches:
    """Cut rising times wherever their rate, or any of their sizes, changes by more than chance."""
    if len(times_ns) == 1:
        return Stretches(np.ones(1, np.int64), times_ns, times_ns)
    untied = break_chance_ties(times_ns)
    by_rate = _steady_blocks(_gaps_ns(untied.times_ns))
    return _widened(_stretches(untied.times_ns, by_rate, [_size_cuts(each) for each in sizes]), times_ns, untied)


def stretches_across_sessions(times_ns: Integers, session: Integers) -> Stretches:
    """Cut only at swings that many sessions make together. One session's quick calls are no burst of the traffic."""
    untied = break_chance_ties(times_ns)
    blocks = _steady_blocks(_gaps_ns(untied.times_ns))
    counts = np.diff(blocks.edges)
    visits = np.unique(np.repeat(np.arange(len(counts)), counts) * len(session) + session[1:])
    sessions_per_request = np.bincount(visits // len(session)) / counts
    denser = np.arange(len(counts) - 1) + (np.diff(blocks.sums / counts) < 0)
    weak = blocks.gains * sessions_per_request[denser] < _lone_gain(len(times_ns))
    return _widened(_stretches(untied.times_ns, blocks.without(weak), []), times_ns, untied)


class _Blocks(NamedTuple):
    """Block `i` has the gaps from `edges[i]` up to `edges[i + 1]`, which add up to `sums[i]`."""

    edges: Integers
    sums: Floats

    @property
    def gains(self) -> Floats:
        """The gain of the cut after each block but the last."""
        counts = np.diff(self.edges)
        costs = counts * np.log(self.sums / counts)
        both = counts[:-1] + counts[1:]
        gains: Floats = both * np.log((self.sums[:-1] + self.sums[1:]) / both) - costs[:-1] - costs[1:]
        return gains

    def without(self, cuts: Mask) -> "_Blocks":
        kept = np.flatnonzero(np.concatenate([[True], ~cuts, [True]]))
        return _Blocks(self.edges[kept], np.add.reduceat(self.sums, kept[:-1]))

    def merged(self, least_gain: float) -> "_Blocks":
        """Merge neighbours until every cut has at least this gain."""
        blocks, random = self, np.random.default_rng(0)
        while (weak := (gains := blocks.gains) < least_gain).any():
            # A round drops each weak cut that is weaker than its neighbours. Noise breaks ties, so that it drops many.
            gains += random.random(len(gains)) * (least_gain / 100)
            gains[~weak] = np.inf
            weak[1:] &= gains[1:] < gains[:-1]
            weak[:-1] &= gains[:-1] <= gains[1:]
            blocks = blocks.without(weak)
        return blocks


def _widened(stretches: Stretches, times_ns: Integers, untied: Untied) -> Stretches:
    """Widen the stretches to whole steps of the grid that the times were rounded to, but not beyond the trace."""
    last = np.cumsum(stretches.counts) - 1
    first = last + 1 - stretches.counts
    from_ns = np.minimum(stretches.from_ns, times_ns[first] - untied.leeway_ns[first])
    until_ns = np.maximum(stretches.until_ns, times_ns[last] + untied.leeway_ns[last])
    return Stretches(stretches.counts, np.maximum(from_ns, times_ns[0]), np.minimum(until_ns, times_ns[-1]))


def _gaps_ns(times_ns: Integers) -> Floats:
    gaps_ns = np.diff(times_ns).astype(np.float64)
    # Equal times are apart by less than the log's clock can show. No gap at all would be an infinite rate.
    tick_ns = gaps_ns.min(where=gaps_ns > 0, initial=NS_PER_S)
    return np.maximum(gaps_ns, min(tick_ns / 2, gaps_ns.mean() / 4) or 1)


def _size_cuts(sizes: NDArray[np.number]) -> Integers:
    """Return where sizes change. Each stands for the exponential gap of its rank, so a run of large ones is a burst."""
    bins = (np.log2(sizes + 1, dtype=np.float32) * _SIZE_BINS_PER_DOUBLING).astype(np.int32)
    shares = np.bincount(bins) / len(sizes)
    below = np.cumsum(shares).clip(min=1e-300)
    # This is the mean of -log(quantile) over each bin.
    gaps = np.diff(below - below * np.log(below), prepend=0) / shares.clip(min=1e-300)
    stride = min(1 + len(sizes) // PIECE_ROWS, _MOST_SIZES_PER_BLOCK)
    return _steady_blocks(gaps.clip(min=0.5 / len(sizes))[bins], stride).edges[1:-1]


def _cuts_by_chance(gaps: int, gain: int) -> float:
    """Return how many cuts with at least this gain are left among Poisson gaps. The factor is fitted to simulations."""
    return gaps * (0.2 + 0.3 * gain) * math.exp(-gain)


def _lone_gain(gaps: int) -> int:
    """Return the gain at which a cut among this many gaps is real by itself."""
    return next(gain for gain in count(_LEAST_GAIN) if _cuts_by_chance(gaps, gain) < _FALSE_ALARM_SHARE)


def _steady_blocks(gaps: Floats, stride: int = 1) -> _Blocks:
    pieces = []
    for first in range(0, len(gaps), PIECE_ROWS):
        piece = gaps[first : first + PIECE_ROWS]
        starts = np.arange(0, len(piece), stride)
        finest = _Blocks(first + np.append(starts, len(piece)), np.add.reduceat(piece, starts))
        pieces.append(finest.merged(_LEAST_GAIN / 2).merged(_LEAST_GAIN))
    edges = np.concatenate([*(piece.edges[:-1] for piece in pieces), [len(gaps)]])
    blocks = _Blocks(edges, np.concatenate([piece.sums for piece in pieces]))
    by_gain = {}
    for gain in range(_LEAST_GAIN, _lone_gain(len(gaps)) + 1):
        by_gain[gain] = blocks = blocks.merged(gain)
    # Small bursts that come often are real, though any one of them could be chance.
    for gain, finer in reversed(by_gain.items()):
        if len(finer.sums) - len(blocks.sums) >= _TIMES_CHANCE * _cuts_by_chance(len(gaps), gain) + _MORE_THAN_CHANCE:
            blocks = finer
    return blocks


def _stretches(times_ns: Integers, by_rate: _Blocks, more_cuts: list[Integers]) -> Stretches:
    """Turn blocks of gaps into stretches of arrivals. The arrivals in `more_cuts` start one whatever the rate."""
    mean_gaps_ns = by_rate.sums / np.diff(by_rate.edges)
    # The arrival between two blocks belongs to the denser one.
    rate_cuts = by_rate.edges[1:-1] + (np.diff(mean_gaps_ns) > 0)
    edges = np.unique(np.concatenate([[0, len(times_ns)], rate_cuts, *more_cuts]))
    first, last = edges[:-1], edges[1:] - 1
    # A burst began about one of its own gaps before its first arrival. Where only sizes change, stretches meet halfway.
    block = np.searchsorted(rate_cuts, first, side="right")
    tied = times_ns[by_rate.edges[1:]] == times_ns[by_rate.edges[:-1]]
    reach_ns = np.where(tied, 0, mean_gaps_ns).astype(np.int64)[block]
    between_ns = times_ns[first[1:]] - times_ns[last[:-1]]
    same_rate = block[1:] == block[:-1]
    before_ns = np.where(same_rate, between_ns // 2, np.minimum(reach_ns[1:], between_ns))
    after_ns = np.where(same_rate, between_ns // 2, np.minimum(reach_ns[:-1], between_ns))
    return Stretches(np.diff(edges), times_ns[first] - np.append(0, before_ns), times_ns[last] + np.append(after_ns, 0))
