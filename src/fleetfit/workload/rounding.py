"""Times that a log has rounded: the grid that they lie on, and which of its ties are real."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fleetfit.units import NS_PER_MS, NS_PER_S
from fleetfit.workload.trace import Floats, Integers, Mask

# Fewer requests, or fewer distinct times, may well have been written by hand, as waves.
_MANY_REQUESTS, _MANY_TIMES = 100, 10
# Dates that all fall on a whole minute show their rounding sooner.
_MANY_MINUTES = 4
# A finer grid moves a request by no more than a few steps of a server.
_COARSE_STEP_NS = 100 * NS_PER_MS
# A few rows may be off a grid, and a conversion of units may have moved its points a little.
_STRAY_SHARE, _STEP_TOLERANCE = 0.1, 0.01
_UNITS_NS = (60 * NS_PER_S, NS_PER_S, _COARSE_STEP_NS, 1)

# With fewer distinct times than this, every tie is taken as meant.
_MANY_TIMES_FOR_TIES = 30
# A tie is real if a Poisson trace has one like it this rarely.
_FALSE_ALARM_SHARE = 0.01
# Ties are also real if there are this many times as many like them as chance makes, and this many more.
_TIMES_CHANCE, _MORE_THAN_CHANCE = 4, 6
# The rate around a time is taken from this many times on either side.
_NEIGHBOURS = (3, 10)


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
    return step_ns if _is_coarse(step_ns) else 0


def _are_mostly_shared(time_ns: Integers) -> bool:
    """Return whether there are many sorted times, and most equal another."""
    is_tied = time_ns[1:] == time_ns[:-1]
    sharing = np.count_nonzero(is_tied[1:] | is_tied[:-1])
    return len(time_ns) >= _MANY_REQUESTS and bool(sharing > len(time_ns) / 2)


def _is_coarse(step_ns: int) -> bool:
    return step_ns >= _COARSE_STEP_NS * (1 - _STEP_TOLERANCE)


def _are_whole_steps(gaps_ns: Integers, step_ns: int) -> bool:
    steps = gaps_ns[gaps_ns > 0] / step_ns
    is_off = abs(steps - np.maximum(1, np.rint(steps))) > _STEP_TOLERANCE
    return bool(np.count_nonzero(is_off) <= _STRAY_SHARE * len(steps))


class Untied(NamedTuple):
    """Rising times without chance ties, and how far either side of its recorded time each arrival may have come."""

    times_ns: Integers
    leeway_ns: Integers


def break_chance_ties(times_ns: Integers) -> Untied:
    """Move apart the requests that only share a rounded time, and leave those that really came together.

    Where most of the times are shared, they are as meant, because the reader has already had its turn to spread them.
    """
    as_written = Untied(times_ns, np.broadcast_to(np.int64(0), len(times_ns)))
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
    if not _is_coarse(step_ns):
        return as_written
    points = (times_ns[first] - times_ns[0]) / step_ns
    width_ns = np.repeat(np.where(_are_real_ties(points, counts), 0, step_ns), counts)
    # They are spaced evenly, so that no clump is finer than the grid.
    place = (np.arange(len(times_ns)) - np.repeat(first, counts) + 0.5) / np.repeat(counts, counts) - 0.5
    return Untied(np.sort(times_ns + (place * width_ns).astype(np.int64)), width_ns // 2)


def _are_real_ties(points: Floats, counts: Integers) -> Mask:
    """Return whether the count at each used point of a grid is far beyond what the traffic around would put there."""
    rate = _rates_around(points, counts)
    log_factorial = np.cumsum(np.log(np.arange(1, counts.max() + 1)))[counts - 1]
    # This is the Poisson chance of so many or more, given that there is one. A geometric series bounds the tail.
    exactly = np.exp(counts * np.log(rate) - rate - log_factorial) / -np.expm1(-rate)
    chance = np.where(counts > np.maximum(rate, 1), exactly / (1 - np.minimum(rate, counts) / (counts + 1)), 1)
    by_chance = chance * len(counts)
    ranked = np.sort(by_chance)
    are_too_many = np.arange(1, len(ranked) + 1) >= _TIMES_CHANCE * ranked + _MORE_THAN_CHANCE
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
