"""Tells a trace's real swings from its chance ones, by cutting it into blocks of steady traffic.

The gaps of Poisson arrivals are exponential. Each gap starts as a block, and neighbours merge, the most alike first,
until each cut that is left explains more of the log-likelihood than chance would. These are Bayesian blocks, found
greedily, which takes linear time.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.units import NS_PER_S
from fleetfit.workload.read.clocks import coarse_step_ns
from fleetfit.workload.sessions import Integers
from fleetfit.workload.trace import PIECE_ROWS

# Fewer times may well have been written by hand.
_MANY_TIMES = 30
# A tie is real if a Poisson trace has one like it this rarely,
_TIE_FALSE_ALARM_SHARE = 0.01
# or if there are this many times as many like it as chance makes, and this many more.
_TIE_TIMES_CHANCE, _TIE_MORE_THAN_CHANCE = 4, 6
# The rate around a time is taken from this many times on either side.
_NEIGHBOURS = (3, 10)


class Unrounded(NamedTuple):
    """Rising times without chance ties, and how far either way of its recorded time each arrival may have come."""

    times_ns: Integers
    leeway_ns: Integers


def unrounded(times_ns: Integers) -> Unrounded:
    """Where most of these rising times are shared, they are as meant: the reader has had its turn to spread them."""
    as_written = Unrounded(times_ns, np.broadcast_to(np.int64(0), len(times_ns)))
    is_new = times_ns[1:] > times_ns[:-1]
    if is_new.all():
        return as_written
    first = np.flatnonzero(np.append(True, is_new))
    counts = np.diff(first, append=len(times_ns))
    if len(first) < _MANY_TIMES or counts[counts > 1].sum() > len(times_ns) / 2:
        return as_written
    if (step_ns := coarse_step_ns(np.diff(times_ns[first]))) is None:
        return as_written
    points = (times_ns[first] - times_ns[0]) / step_ns
    width_ns = np.repeat(np.where(_are_real(points, counts), 0, step_ns), counts)
    # Evenly, so that no clump is finer than the grid.
    place = (np.arange(len(times_ns)) - np.repeat(first, counts) + 0.5) / np.repeat(counts, counts) - 0.5
    return Unrounded(np.sort(times_ns + (place * width_ns).astype(np.int64)), width_ns // 2)


def _are_real(points: NDArray[np.float64], counts: Integers) -> NDArray[np.bool_]:
    """Whether the count at each used point of a grid is far beyond what the traffic around it would put there."""
    rate = _rates_around(points, counts)
    log_factorial = np.cumsum(np.log(np.arange(1, counts.max() + 1)))[counts - 1]
    # The Poisson chance of so many or more, given that there is one. A geometric series bounds the tail.
    exactly = np.exp(counts * np.log(rate) - rate - log_factorial) / -np.expm1(-rate)
    chance = np.where(counts > np.maximum(rate, 1), exactly / (1 - np.minimum(rate, counts) / (counts + 1)), 1)
    by_chance = chance * len(counts)
    ranked = np.sort(by_chance)
    are_too_many = np.arange(1, len(ranked) + 1) >= _TIE_TIMES_CHANCE * ranked + _TIE_MORE_THAN_CHANCE
    are_real: NDArray[np.bool_] = by_chance <= ranked.max(where=are_too_many, initial=_TIE_FALSE_ALARM_SHARE)
    return are_real


def _rates_around(points: NDArray[np.float64], counts: Integers) -> NDArray[np.float64]:
    """Requests a step, without the point's own. The highest of several views, so that a short rush is seen."""
    are_adjacent = np.diff(points) < 1.5
    views = [np.append(0, counts[:-1] * are_adjacent), np.append(counts[1:] * are_adjacent, 0)]
    index, before = np.arange(len(counts)), np.append(0, np.cumsum(counts))
    for reach in _NEIGHBOURS:
        low, high = np.maximum(index - reach, 0), np.minimum(index + reach, len(counts) - 1)
        views.append((before[high + 1] - before[low] - counts) / (points[high] - points[low]))
    rates: NDArray[np.float64] = np.max(views, axis=0)
    return rates


Floats = NDArray[np.float64]

# A cut's gain is the log-likelihood that merging its two blocks would lose.
_LEAST_GAIN = 2
# A cut stands alone if a Poisson trace has one like it this rarely. A chance clump that is kept gets multiplied.
_FALSE_ALARM_SHARE = 0.01
# Weaker cuts stand together, if there are this many times as many as chance makes, and this many more.
_TIMES_CHANCE = 2
_MORE_THAN_CHANCE = 6
_SIZE_BINS_PER_DOUBLING = 8
# A long trace's sizes start in blocks of a few, for speed.
_MOST_SIZES_PER_BLOCK = 8


class Blocks(NamedTuple):
    """Block `i` has the gaps from `edges[i]` up to `edges[i + 1]`, which add up to `sums[i]`."""

    edges: Integers
    sums: Floats

    @property
    def gains(self) -> Floats:
        """Of the cut after each block but the last."""
        counts = np.diff(self.edges)
        costs = counts * np.log(self.sums / counts)
        both = counts[:-1] + counts[1:]
        gains: Floats = both * np.log((self.sums[:-1] + self.sums[1:]) / both) - costs[:-1] - costs[1:]
        return gains

    def without(self, cuts: NDArray[np.bool_]) -> "Blocks":
        kept = np.flatnonzero(np.concatenate([[True], ~cuts, [True]]))
        return Blocks(self.edges[kept], np.add.reduceat(self.sums, kept[:-1]))

    def merged(self, least_gain: float) -> "Blocks":
        blocks, random = self, np.random.default_rng(0)
        while (weak := (gains := blocks.gains) < least_gain).any():
            # A round drops each weak cut that is weaker than its neighbours. Noise breaks ties, so that many are.
            gains += random.random(len(gains)) * (least_gain / 100)
            gains[~weak] = np.inf
            weak[1:] &= gains[1:] < gains[:-1]
            weak[:-1] &= gains[:-1] <= gains[1:]
            blocks = blocks.without(weak)
        return blocks


class Stretches(NamedTuple):
    """Consecutive arrivals that are alike: `counts[i]` of them, which may as well fall anywhere in stretch `i`."""

    counts: Integers
    from_ns: Integers
    until_ns: Integers

    def bounds_ns(self) -> tuple[Integers, Integers]:
        """The earliest and the latest time of each arrival."""
        return np.repeat(self.from_ns, self.counts), np.repeat(self.until_ns, self.counts)


def steady_stretches(times_ns: Integers, sizes: Sequence[NDArray[np.number]]) -> Stretches:
    """Within each, neither the rate of these rising times nor any of their sizes changes by more than chance."""
    if len(times_ns) == 1:
        return Stretches(np.ones(1, np.int64), times_ns, times_ns)
    apart = unrounded(times_ns)
    by_rate = _steady_blocks(_gaps_ns(apart.times_ns))
    return _widened(_stretches(apart.times_ns, by_rate, [_size_cuts(each) for each in sizes]), times_ns, apart)


def stretches_across_sessions(times_ns: Integers, session: Integers) -> Stretches:
    """Cut only by swings that many sessions make together. One session's quick calls are no burst of the traffic."""
    apart = unrounded(times_ns)
    blocks = _steady_blocks(_gaps_ns(apart.times_ns))
    counts = np.diff(blocks.edges)
    visits = np.unique(np.repeat(np.arange(len(counts)), counts) * len(session) + session[1:])
    sessions_per_request = np.bincount(visits // len(session)) / counts
    denser = np.arange(len(counts) - 1) + (np.diff(blocks.sums / counts) < 0)
    weak = blocks.gains * sessions_per_request[denser] < _lone_gain(len(times_ns))
    return _widened(_stretches(apart.times_ns, blocks.without(weak), []), times_ns, apart)


def _widened(stretches: Stretches, times_ns: Integers, apart: Unrounded) -> Stretches:
    """To whole steps of the times' grid, within the trace."""
    last = np.cumsum(stretches.counts) - 1
    first = last + 1 - stretches.counts
    from_ns = np.minimum(stretches.from_ns, times_ns[first] - apart.leeway_ns[first])
    until_ns = np.maximum(stretches.until_ns, times_ns[last] + apart.leeway_ns[last])
    return Stretches(stretches.counts, np.maximum(from_ns, times_ns[0]), np.minimum(until_ns, times_ns[-1]))


def _gaps_ns(times_ns: Integers) -> Floats:
    gaps_ns = np.diff(times_ns).astype(np.float64)
    # Equal times are apart by less than the log's clock can show. No gap at all would be an infinite rate.
    tick_ns = gaps_ns.min(where=gaps_ns > 0, initial=NS_PER_S)
    return np.maximum(gaps_ns, min(tick_ns / 2, gaps_ns.mean() / 4) or 1)


def _size_cuts(sizes: NDArray[np.number]) -> Integers:
    """Where sizes change. Each stands for an exponential gap of its rank, so that a run of large ones is a burst."""
    bins = (np.log2(sizes + 1, dtype=np.float32) * _SIZE_BINS_PER_DOUBLING).astype(np.int32)
    shares = np.bincount(bins) / len(sizes)
    below = np.cumsum(shares).clip(min=1e-300)
    # The mean of -log(quantile) over each bin.
    gaps = np.diff(below - below * np.log(below), prepend=0) / shares.clip(min=1e-300)
    stride = min(1 + len(sizes) // PIECE_ROWS, _MOST_SIZES_PER_BLOCK)
    return _steady_blocks(gaps.clip(min=0.5 / len(sizes))[bins], stride).edges[1:-1]


def _cuts_by_chance(gaps: int, gain: int) -> float:
    """How many cuts with at least this gain are left among Poisson gaps. The factor is fitted to simulations."""
    return gaps * (0.2 + 0.3 * gain) * math.exp(-gain)


def _lone_gain(gaps: int) -> int:
    return next(gain for gain in count(_LEAST_GAIN) if _cuts_by_chance(gaps, gain) < _FALSE_ALARM_SHARE)


def _steady_blocks(gaps: Floats, stride: int = 1) -> Blocks:
    pieces = []
    for first in range(0, len(gaps), PIECE_ROWS):
        piece = gaps[first : first + PIECE_ROWS]
        starts = np.arange(0, len(piece), stride)
        finest = Blocks(first + np.append(starts, len(piece)), np.add.reduceat(piece, starts))
        pieces.append(finest.merged(_LEAST_GAIN / 2).merged(_LEAST_GAIN))
    edges = np.concatenate([*(piece.edges[:-1] for piece in pieces), [len(gaps)]])
    blocks = Blocks(edges, np.concatenate([piece.sums for piece in pieces]))
    by_gain = {}
    for gain in range(_LEAST_GAIN, _lone_gain(len(gaps)) + 1):
        by_gain[gain] = blocks = blocks.merged(gain)
    # Small bursts that come often are real, though any one of them could be chance.
    for gain, finer in reversed(by_gain.items()):
        if len(finer.sums) - len(blocks.sums) >= _TIMES_CHANCE * _cuts_by_chance(len(gaps), gain) + _MORE_THAN_CHANCE:
            blocks = finer
    return blocks


def _stretches(times_ns: Integers, by_rate: Blocks, more_cuts: list[Integers]) -> Stretches:
    """`more_cuts` are arrivals that start a stretch, whatever the rate."""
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
