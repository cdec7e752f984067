"""Searches for the point at which a fleet stops passing: the fewest replicas, the highest load, and so its headroom.

Every trial is a simulation, so each search starts from the likeliest answer and takes ever larger steps from it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, count, islice, repeat
from typing import NamedTuple

from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.simulation.simulator import Simulator, Trial
from fleetfit.simulation.steady_state import first_sample_size

# A count that is too small is multiplied by this.
COUNT_GROWTH = 1.5
_CLOSE_MISSES_IN_A_ROW = 2

# Headroom is followed to four times the load, and further while a replay has fewer requests than this.
HEADROOM_REQUESTS = 400_000
# Loads are tried in whole percent, so that the figure shown is one that was replayed.
_PERCENT = 100
_MAX_PERCENT = 100_000
# A fleet that misses at the planned load is tried here first.
_NEAR_PERCENT = 85
_TOLERANCE = 1.01
_ROUGH_TOLERANCE = 1.04
_FIRST_STEP = 1.12
_MAX_STEP = 4


def first_true(
    holds: Callable[[int], bool], low: int, high: int, *, from_top: bool, guess: int | None = None
) -> int | None:
    """Return the least count in [low, high] that holds, given that all above it do, or None if none does.

    The search starts from `guess` if that is in the range, and otherwise from one end.
    """
    if guess is not None and (guess := max(guess, low)) < high:
        if holds(guess):
            return first_true(holds, low, guess, from_top=True)
        return first_true(holds, guess + 1, high, from_top=False)
    if high < low or (from_top and not holds(high)):
        return None
    if from_top:
        stride = 1
        while high - stride >= low and holds(high - stride):
            high, stride = high - stride, 2 * stride
        low = max(low, high - stride + 1)
    else:
        tried = low
        while not holds(tried):
            if tried == high:
                return None
            low, tried = tried + 1, min(high, math.ceil(tried * COUNT_GROWTH))
        high = tried
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return high


def fewest_passing(
    trial_at: Callable[[int], Trial], low: int, high: int, *, from_top: bool, guess: int | None = None
) -> int | None:
    """Return the fewest replicas in [low, high] that pass, or None.

    More replicas rarely hurt, so the count is bisected. Near a limit, luck can let a smaller fleet pass where a larger
    one misses, so the search then goes on downwards past close misses.
    """
    best = first_true(lambda replicas: trial_at(replicas).passes, low, high, from_top=from_top, guess=guess)
    replicas, misses = high if best is None else best - 1, 0
    while replicas >= low and misses < _CLOSE_MISSES_IN_A_ROW and trial_at(replicas).is_close:
        best, misses = (replicas, 0) if trial_at(replicas).passes else (best, misses + 1)
        replicas -= 1
    return best


def highest_passing_load(
    passes: Callable[[float], bool],
    low: float,
    high: float,
    is_narrow: Callable[[float, float], bool],
    *,
    guess: float | None = None,
    steps: Iterable[float] = (),
    between: tuple[float, float] = (0, math.inf),
    geometric: bool = False,
    whole: bool = False,
    max_trials: int | None = None,
) -> tuple[float, float]:
    """Narrow the gap between a load that passes and one that misses until `is_narrow`, and return the two.

    `low` is 0 while no load is known to pass, and `high` is infinite while none is known to miss. The first trial is
    at `guess`, if there is one. The load then grows by each ratio of `steps` until it misses, and the gap is halved.
    A `geometric` search halves it on a log scale, and comes down from a miss by no more than the next step.
    Only loads `between` two bounds are tried, and with `whole` only whole numbers.
    """
    steps, (least, most) = iter(steps), between
    for trial in islice(count(), max_trials):
        if is_narrow(low, high):
            break
        if trial == 0 and guess is not None:
            load = guess
        elif high == math.inf:
            load = low * next(steps)
        elif geometric:
            load = max(math.sqrt(low * high), high / next(steps))
        else:
            load = (low + high) / 2
        load = min(max(_whole_above(low, load) if whole else load, least), most)
        if not low < load < high:
            break
        low, high = (load, high) if passes(load) else (low, load)
    return low, high


class Headroom(NamedTuple):
    """The largest multiple of the planned load at which a fleet passes. The factor is None if it passes at none."""

    factor: float | None
    # True where the fleet still passed at the largest load that was worth simulating.
    is_lower_bound: bool = False


def find_headroom(
    simulator: Simulator,
    spec: FleetSpec,
    passes_at: float | None,
    *,
    roughly: bool = False,
    guess: float | None = None,
    up_to: float = math.inf,
) -> Headroom:
    """Find the headroom of a fleet that passes at the load factor `passes_at`. None means that it misses as planned.

    With a good `guess`, a rough figure takes two replays. No factor above `up_to` is tried.
    """
    passes = partial(_passes_at_percent, simulator, spec)
    tolerance = _ROUGH_TOLERANCE if roughly else _TOLERANCE
    if passes_at is None:
        near_passes = passes(_NEAR_PERCENT)
        return _bisect_percent(passes, *(_NEAR_PERCENT, _PERCENT) if near_passes else (0, _NEAR_PERCENT), tolerance)

    least, most = _floor(passes_at * _PERCENT), round(min(_most_percent(simulator, spec), up_to * _PERCENT))
    if most <= least:
        return Headroom(least / _PERCENT, is_lower_bound=passes(most))
    first_step = _ROUGH_TOLERANCE if guess else _FIRST_STEP
    guessed = round((guess or 0) * _PERCENT)
    low, high = highest_passing_load(
        passes,
        least,
        math.inf,
        lambda _, high: high < math.inf,
        guess=guessed if guessed >= _whole_above(least, least * first_step) else None,
        steps=accumulate(repeat(first_step), lambda step, _: min(2 * step - 1, _MAX_STEP)),
        between=(least, most),
        whole=True,
    )
    if high == math.inf:
        return Headroom(low / _PERCENT, is_lower_bound=True)
    # A guess that missed is likely to be only a little too high.
    if guess and low < (near := math.ceil(high / _ROUGH_TOLERANCE)):
        low, high = (near, high) if passes(near) else (low, near)
    return _bisect_percent(passes, low, high, tolerance)


def confirm_headroom(simulator: Simulator, spec: FleetSpec, estimate: Headroom, passes_at: float) -> Headroom:
    """Lower a headroom that was found on estimates, in ever larger steps, until a full probe passes there."""
    percent, least = round((estimate.factor or 0) * _PERCENT), _floor(passes_at * _PERCENT)
    cut, is_lower_bound = 2 * (_TOLERANCE - 1), estimate.is_lower_bound
    while percent > least and not _passes_at_percent(simulator, spec, percent):
        percent = min(percent - 1, round(percent * (1 - cut)))
        cut, is_lower_bound = min(1.5 * cut, 0.5), False
    return Headroom(max(percent, least) / _PERCENT, is_lower_bound)


def most_headroom(simulator: Simulator, specs: Sequence[FleetSpec], passes_at: float) -> tuple[int, Headroom]:
    """Return the index and headroom of the first of these passing fleets that no other clearly outlasts.

    Each other fleet takes one trial, at the load to beat, unless it passes there.
    """
    best, headroom = 0, find_headroom(simulator, specs[0], passes_at, roughly=True)
    for index, spec in enumerate(specs[1:], start=1):
        to_beat = _clearly_above(headroom.factor or passes_at)
        if not headroom.is_lower_bound and _passes_at_percent(simulator, spec, to_beat):
            best, headroom = index, find_headroom(simulator, spec, to_beat / _PERCENT, roughly=True)
    if headroom.is_lower_bound or headroom.factor is None:
        return best, headroom
    low, high = round(headroom.factor * _PERCENT), _clearly_above(headroom.factor) + 1
    return best, _bisect_percent(partial(_passes_at_percent, simulator, specs[best]), low, high, _TOLERANCE)


def _bisect_percent(passes: Callable[[float], bool], low: float, high: float, tolerance: float) -> Headroom:
    low, _ = highest_passing_load(passes, low, high, lambda low, high: high <= low * tolerance, whole=True)
    return Headroom(low / _PERCENT or None)


def _passes_at_percent(simulator: Simulator, spec: FleetSpec, percent: float) -> bool:
    try:
        return simulator.at_load(percent / _PERCENT).passes(spec)
    except InputError:
        return False  # The traffic was thinned to nothing, or grew past a limit on its size.


def _most_percent(simulator: Simulator, spec: FleetSpec) -> int:
    traffic = simulator.traffic
    requests = first_sample_size(spec, traffic) if traffic.steady else len(traffic.trace)
    return min(_MAX_PERCENT, round(_PERCENT * max(4, HEADROOM_REQUESTS / requests)))


def _clearly_above(factor: float) -> float:
    """Return the percent that a rough search can tell apart from this load factor."""
    percent = round(factor * _PERCENT)
    return _whole_above(percent, percent * _ROUGH_TOLERANCE)


def _whole_above(low: float, load: float) -> float:
    """Round a load down to a whole number, but keep it above `low`."""
    return max(low + 1, _floor(load))


def _floor(value: float) -> int:
    """Round down, forgiving the float error of a product such as 1.15 * 100."""
    return math.floor(value + 1e-9)
