"""What a trace's times show beyond chance: the grid that they are rounded to, real ties, and real bursts.

Bursts are found by cutting the trace into stretches of steady traffic. The gaps of Poisson arrivals are exponential.
Each gap starts as a block, and neighbours merge, the most alike first, until each cut that is left explains more of the
log-likelihood than chance would. These are Bayesian blocks, found greedily, which takes linear time. A cut's gain is
the log-likelihood that merging its two blocks would lose.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.units import NS_PER_MS, NS_PER_S
from fleetfit.workload.trace import PIECE_ROWS, Floats, Integers, Mask

# Fewer requests, or fewer distinct times, may well have been written by hand, as waves.
_MANY_REQUESTS, _MANY_TIMES = 100, 10
# Dates that all fall on a whole minute show their rounding sooner.
_MANY_MINUTES = 4
# A finer grid moves a request by no more than a few steps of a server.
_COARSE_STEP_NS = 100 * NS_PER_MS
# A few rows may be off a grid, and a conversion of units may have moved its points a little.
_STRAY_SHARE, _STEP_TOLERANCE = 0.1, 0.01
_SHORTEST_COARSE_NS = _COARSE_STEP_NS * (1 - _STEP_TOLERANCE)
_UNITS_NS = (60 * NS_PER_S, NS_PER_S, _COARSE_STEP_NS, 1)

# With fewer distinct times than this, every tie is taken as meant.
_MANY_TIMES_FOR_TIES = 30
# The rate around a time is taken from this many times on either side.
_NEIGHBOURS = (3, 10)

_LEAST_GAIN = 2
# A cut or a tie is real if a Poisson trace has one like it this rarely. Scaling would multiply a chance clump.
_FALSE_ALARM_SHARE = 0.01
# Weaker ones are real together, if there are this many times as many as chance makes, and this many more.
_CUTS_TIMES_CHANCE, _TIES_TIMES_CHANCE, _MORE_THAN_CHANCE = 2, 4, 6
_SIZE_BINS_PER_DOUBLING = 8
# For speed, the sizes of a long trace start in blocks of up to this many.
_MOST_SIZES_PER_BLOCK = 8


def rounding_steps_ns(files_ns: Sequence[Integers], *, are_dates: bool) -> list[int]:
    """Return the step that each file's sorted times are rounded to, or 0 if none is coarse enough to matter.

    A file may be too small a part of its log to show a step. It is then judged with the files whose times end in the
    same unit, and then with all, and takes their step if it lies on it.
    """
    steps_ns = [_rounding_step_ns(time_ns, are_dates) for time_ns in files_ns]
    if len(files_ns) == 1:
        return steps_ns
    units_ns = [next(unit for unit in _UNITS_NS if not (time_ns % unit).any()) for time_ns in files_ns]
    alike = [[file for file, own in enumerate(units_ns) if own == unit] for unit in set(units_ns)]
    for files in (*alike, range(len(files_ns))):
        if all(steps_ns[file] for file in files):
            continue
        if step_ns := _rounding_step_ns(np.sort(np.concatenate([files_ns[file] for file in files])), are_dates):
            for file in files:
                if not steps_ns[file] and _are_whole_steps(np.diff(files_ns[file]), step_ns):
                    steps_ns[file] = step_ns
    return steps_ns


def count_waves(time_ns: Integers) -> int:
    """Count the distinct times if many requests share too few of them to show a step, and else return 0."""
    if not _are_mostly_shared(time_ns):
        return 0
    times = 1 + int(np.count_nonzero(np.diff(time_ns)))
    return times if times < _MANY_TIMES else 0


def grid_step_ns(gaps_ns: Integers) -> int | None:
    """Return the step of the grid that distinct times with these gaps lie on. Some must be neighbours on it."""
    if len(gaps_ns) == 0:
        return None
    short_ns = np.quantile(gaps_ns, _STRAY_SHARE, method="lower")
    step_ns = int(np.quantile(gaps_ns[abs(gaps_ns - short_ns) <= _STEP_TOLERANCE * short_ns], 0.5, method="lower"))
    return step_ns if _are_whole_steps(gaps_ns, step_ns) else None


def _rounding_step_ns(time_ns: Integers, are_dates: bool) -> int:
    if not _are_mostly_shared(time_ns):
        return 0
    gaps_ns = np.diff(time_ns)
    gaps_ns = gaps_ns[gaps_ns > 0]
    are_minutes = are_dates and not (time_ns % (60 * NS_PER_S)).any()
    if len(gaps_ns) + 1 < (_MANY_MINUTES if are_minutes else _MANY_TIMES):
        return 0
    step_ns = grid_step_ns(gaps_ns) or 0
    return step_ns if step_ns >= _SHORTEST_COARSE_NS else 0


def _are_mostly_shared(time_ns: Integers) -> bool:
    """Return whether there are many sorted times, and most equal another."""
    is_tied = time_ns[1:] == time_ns[:-1]
    sharing = np.count_nonzero(is_tied[1:] | is_tied[:-1])
    return len(time_ns) >= _MANY_REQUESTS and bool(sharing > len(time_ns) / 2)


def _are_whole_steps(gaps_ns: Integers, step_ns: int) -> bool:
    steps = gaps_ns[gaps_ns > 0] / step_ns
    is_off = abs(steps - np.maximum(1, np.rint(steps))) > _STEP_TOLERANCE
    return bool(np.count_nonzero(is_off) <= _STRAY_SHARE * len(steps))


def _break_chance_ties(times_ns: Integers) -> tuple[Integers, Integers]:
    """Move apart the requests that only share a rounded time, and leave those that really came together.

    Return the new times, and how far either side of its recorded time each arrival may have come. Where most of the
    times are shared, they are as meant, because the reader has already had its turn to spread them.
    """
    as_written = times_ns, np.broadcast_to(np.int64(0), len(times_ns))
    is_new = times_ns[1:] > times_ns[:-1]
    if is_new.all():
        return as_written
    first = np.flatnonzero(np.append(True, is_new))
    counts = np.diff(first, append=len(times_ns))
    if len(first) < _MANY_TIMES_FOR_TIES or counts[counts > 1].sum() > len(times_ns) / 2:
        return as_written
    gaps_ns = np.diff(times_ns[first])
    # The times may be so sparse that too few are neighbours to show the grid.
    step_ns = grid_step_ns(gaps_ns) or int(np.gcd.reduce(gaps_ns))
    if step_ns < _SHORTEST_COARSE_NS:
        return as_written
    points = (times_ns[first] - times_ns[0]) / step_ns
    width_ns = np.repeat(np.where(_are_real_ties(points, counts), 0, step_ns), counts)
    # They are spaced evenly, so that no clump is finer than the grid.
    place = (np.arange(len(times_ns)) - np.repeat(first, counts) + 0.5) / np.repeat(counts, counts) - 0.5
    return np.sort(times_ns + (place * width_ns).astype(np.int64)), width_ns // 2


def _are_real_ties(points: Floats, counts: Integers) -> Mask:
    """Return whether the count at each used point of a grid is far beyond what the traffic around would put there."""
    rate = _rates_around(points, counts)
    log_factorial = np.cumsum(np.log(np.arange(1, counts.max() + 1)))[counts - 1]
    # This is the Poisson chance of so many or more, given that there is one. A geometric series bounds the tail.
    exactly = np.exp(counts * np.log(rate) - rate - log_factorial) / -np.expm1(-rate)
    chance = np.where(counts > np.maximum(rate, 1), exactly / (1 - np.minimum(rate, counts) / (counts + 1)), 1)
    by_chance = chance * len(counts)
    ranked = np.sort(by_chance)
    are_too_many = np.arange(1, len(ranked) + 1) >= _TIES_TIMES_CHANCE * ranked + _MORE_THAN_CHANCE
    are_real: Mask = by_chance <= ranked.max(where=are_too_many, initial=_FALSE_ALARM_SHARE)
    return are_real


def _rates_around(points: Floats, counts: Integers) -> Floats:
    """Return the requests per step around each point. The highest of several views counts, to see a short rush."""
    are_adjacent = np.diff(points) < 1.5
    views = [np.append(0, counts[:-1] * are_adjacent), np.append(counts[1:] * are_adjacent, 0)]
    index, before = np.arange(len(counts)), np.append(0, np.cumsum(counts))
    for reach in _NEIGHBOURS:
        low, high = np.maximum(index - reach, 0), np.minimum(index + reach, len(counts) - 1)
        views.append((before[high + 1] - before[low] - counts) / (points[high] - points[low]))
    rates: Floats = np.max(views, axis=0)
    return rates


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
    untied_ns, leeway_ns = _break_chance_ties(times_ns)
    by_rate = _steady_blocks(_gaps_ns(untied_ns))
    return _widened(_stretches(untied_ns, by_rate, [_size_cuts(each) for each in sizes]), times_ns, leeway_ns)


def stretches_across_sessions(times_ns: Integers, session: Integers) -> Stretches:
    """Cut only at swings that many sessions make together. One session's quick calls are no burst of the traffic."""
    untied_ns, leeway_ns = _break_chance_ties(times_ns)
    blocks = _steady_blocks(_gaps_ns(untied_ns))
    counts = np.diff(blocks.edges)
    visits = np.unique(np.repeat(np.arange(len(counts)), counts) * len(session) + session[1:])
    sessions_per_request = np.bincount(visits // len(session)) / counts
    denser = np.arange(len(counts) - 1) + (np.diff(blocks.sums / counts) < 0)
    weak = blocks.gains * sessions_per_request[denser] < _lone_gain(len(times_ns))
    return _widened(_stretches(untied_ns, blocks.without(weak), []), times_ns, leeway_ns)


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


def _widened(stretches: Stretches, times_ns: Integers, leeway_ns: Integers) -> Stretches:
    """Widen the stretches to whole steps of the grid that the times were rounded to, but not beyond the trace."""
    last = np.cumsum(stretches.counts) - 1
    first = last + 1 - stretches.counts
    from_ns = np.minimum(stretches.from_ns, times_ns[first] - leeway_ns[first])
    until_ns = np.maximum(stretches.until_ns, times_ns[last] + leeway_ns[last])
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
        by_chance = _cuts_by_chance(len(gaps), gain)
        if len(finer.sums) - len(blocks.sums) >= _CUTS_TIMES_CHANCE * by_chance + _MORE_THAN_CHANCE:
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
