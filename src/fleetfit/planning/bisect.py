"""Searches for the point at which a fleet stops passing: the fewest replicas, the highest load, and so its headroom.

Every trial is a simulation, so each search starts from the likeliest answer, and steps by how near the trials came.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.simulation.simulator import Simulator, Trial, judge
from fleetfit.simulation.steady_state import first_sample_size

_CLOSE_MISSES_IN_A_ROW = _WIDE_MISSES = 2
# A latency is first taken to grow as this power of the load, a wait as the second, and neither as less than the third.
_USUAL_POWER, _QUEUE_POWER, _LEAST_POWER = 1.5, 5, 0.3
# A fleet that is marginal within its limits is taken to miss them by this much.
_MARGINAL_EXCESS = 0.02
# The first step from a wide miss, and the longest first step from any other trial. Both grow with each step.
_BLIND_STEP, _LONGEST_STEP, _MAX_STEP = 1.12, 1.5, 4
_NEAR_STEP = 1.025

# Headroom is followed to four times the load, and further while a replay has fewer requests than this.
HEADROOM_REQUESTS = 400_000
# Loads are tried in whole percent, so that the figure shown is one that was replayed.
_PERCENT = 100
_MAX_PERCENT = 100_000
# A fleet that misses at the planned load is tried here first, and one that passes at this multiple of it.
_NEAR_PERCENT, _FIRST_STEP = 88, 1.15
_TOLERANCE = 1.01
_ROUGH_TOLERANCE = 1.04


def last_passing(
    trial_at: Callable[[int], Trial],
    low: int,
    high: int,
    first: int,
    *,
    is_load: bool = False,
    tolerance: float = 1,
    known: dict[int, Trial] | None = None,
    is_near: bool = False,
) -> int | None:
    """Return the least count in [low, high] that passes, or with `is_load` the highest load, or None if none does.

    All easier ones are taken to pass. The answer is within the ratio `tolerance` of one that misses. The search starts
    at `first`, unless some trials are `known`, and adds its own to those. If that `is_near`, its first steps are short.
    """
    if high < low:
        return None
    # With this sign, a higher number is always the harder one.
    sign, known = 1 if is_load else -1, {} if known is None else known
    easiest, hardest = sorted((sign * low, sign * high))
    streak, before = 0, None
    while True:
        points = sorted((sign * at, trial) for at, trial in known.items())
        misses = [point for point in points if not point[1].passes]
        passes = [point for point in points if point[1].passes and (not misses or point[0] < misses[0][0])]
        # The next trial lies between these two, at a distance from either end that tells something new.
        least = _beside(passes[-1][0], 1, tolerance) if passes and passes[-1][0] >= easiest else easiest
        most = _beside(misses[0][0], -1, tolerance) if misses else hardest
        if passes and passes[-1][0] >= hardest:
            return sign * hardest
        if misses and misses[0][0] <= easiest:
            return None
        if misses and least >= misses[0][0]:
            return sign * passes[-1][0]
        longest = min(_NEAR_STEP ** (2 ** min(streak, 6)) if is_near else _LONGEST_STEP ** (1 + streak), _MAX_STEP)
        aim = sign * first
        if points:
            aim = _floor(sign * math.exp(sign * _aim(passes[::-1], misses, streak, math.log(longest))))
        at = sign * min(max(min(aim, most), least), hardest)
        known[at] = trial_at(at)
        streak, before = streak + 1 if known[at].passes == before else 0, known[at].passes


def _beside(at: int, direction: int, tolerance: float) -> int:
    return at + direction * max(1, _floor(abs(at) * (tolerance - 1)))


def _aim(
    passes: Sequence[tuple[int, Trial]], misses: Sequence[tuple[int, Trial]], streak: int, longest: float
) -> float:
    """Guess the signed logarithm at which a limit is just met. Both lists start with the point nearest to that.

    Where `streak` guesses in a row fell on the same side, the guess grows bolder, up to the `longest` step.
    """
    below, above = (
        [(math.copysign(math.log(abs(at)), at), _excess(trial)) for at, trial in side[:2]] for side in (passes, misses)
    )
    is_blind = not above or above[0][1] == math.inf
    if not below and is_blind:
        return above[0][0] - min(longest, math.log(_BLIND_STEP) * 2 ** (len(misses) - 1))
    (x, y), *others = [below[0], above[0]] if below and not is_blind else below or above
    power: float = _USUAL_POWER if below or misses[0][1].decodes_slowly else _QUEUE_POWER
    if others and others[0][1] < math.inf:
        power = max((others[0][1] - y) / (others[0][0] - x), _LEAST_POWER)
    if below and above:
        half = (above[0][0] - x) / 2
        return x + (half if streak > 1 else min(-y / power, half if is_blind else 2 * half))
    return x + (1 if below else -1) * min(longest, max(abs(y) / power, 0.01 * 2**streak))


def _excess(trial: Trial) -> float:
    """Say how far over its limits a trial went, on a scale on which a wait grows about evenly with the load."""
    share = max(trial.share_of_limit, 1e-3)
    if trial.passes:
        return math.log(min(share, 1))
    if 1 < share < math.inf:
        return 1 - 1 / share
    return _MARGINAL_EXCESS if trial.verdict == "marginal" and share <= 1 else math.inf


def fewest_passing(trial_at: Callable[[int], Trial], low: int, high: int, first: int) -> int | None:
    """Return the fewest replicas in [low, high] that pass, or None.

    More replicas rarely hurt, so the count is bisected. Near a limit, luck can let a smaller fleet pass where a larger
    one misses, so the search then goes on downwards past close misses.
    """
    best = last_passing(trial_at, low, high, first)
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
    trial_at, tolerance = partial(_trial_at_percent, simulator, spec), _ROUGH_TOLERANCE if roughly else _TOLERANCE
    if passes_at is None:
        first = max(_NEAR_PERCENT, round((guess or 0) * _PERCENT))
        percent = last_passing(trial_at, 1, _PERCENT - 1, first, is_load=True, tolerance=tolerance)
        return Headroom(percent and percent / _PERCENT)
    least, most = _floor(passes_at * _PERCENT), round(min(_most_percent(simulator, spec), up_to * _PERCENT))
    if most <= least:
        return Headroom(least / _PERCENT, is_lower_bound=trial_at(most).passes)
    low, first = min(_beside(least, 1, tolerance), most), round((guess or passes_at * _FIRST_STEP) * _PERCENT)
    percent = last_passing(trial_at, low, most, first, is_load=True, tolerance=tolerance) or least
    return Headroom(percent / _PERCENT, is_lower_bound=percent == most)


def likely_headroom(trial: Trial, passes_at: float) -> float:
    """Guess a headroom from how near a fleet came to its limits."""
    return passes_at * min(_LONGEST_STEP, float(max(trial.share_of_limit, 1e-3) ** (-1 / _USUAL_POWER)))


def confirm_headroom(simulator: Simulator, spec: FleetSpec, estimate: Headroom, passes_at: float) -> Headroom:
    """Lower a headroom that was found on estimates, in ever larger steps, until a full probe passes there."""
    percent, least = round((estimate.factor or 0) * _PERCENT), _floor(passes_at * _PERCENT)
    cut, is_lower_bound = 2 * (_TOLERANCE - 1), estimate.is_lower_bound
    while percent > least and not _trial_at_percent(simulator, spec, percent).passes:
        percent = min(percent - 1, round(percent * (1 - cut)))
        cut, is_lower_bound = min(1.5 * cut, 0.5), False
    return Headroom(max(percent, least) / _PERCENT, is_lower_bound)


def most_headroom(
    simulator: Simulator, kinds: Sequence[Sequence[FleetSpec]], passes_at: float, guess: float
) -> tuple[FleetSpec, Headroom]:
    """Return the first of these passing fleets that no other clearly outlasts, and its headroom.

    Each other fleet takes one trial, at the load to beat, unless it passes there. Fleets of one kind differ only in
    their tuning, the likeliest first, so two wide misses rule out the rest.
    """
    best = kinds[0][0]
    headroom = find_headroom(simulator, best, passes_at, guess=guess)
    for kind in kinds:
        wide_misses = 0
        for spec in kind:
            if spec == kinds[0][0] or headroom.is_lower_bound or wide_misses == _WIDE_MISSES:
                continue
            to_beat = _beside(round((headroom.factor or passes_at) * _PERCENT), 1, _ROUGH_TOLERANCE) / _PERCENT
            trial = _trial_at_percent(simulator, spec, round(to_beat * _PERCENT))
            wide_misses += not trial.is_close
            if trial.passes:
                best, headroom = spec, find_headroom(simulator, spec, to_beat, guess=likely_headroom(trial, to_beat))
    return best, headroom


def _trial_at_percent(simulator: Simulator, spec: FleetSpec, percent: int) -> Trial:
    try:
        return judge(simulator.at_load(percent / _PERCENT).loads(), spec)
    except InputError:
        return Trial("fail", math.inf)  # The traffic was thinned to nothing, or grew past a limit on its size.


def _most_percent(simulator: Simulator, spec: FleetSpec) -> int:
    traffic = simulator.traffic
    requests = first_sample_size(spec, traffic) if traffic.steady else len(traffic.trace)
    return min(_MAX_PERCENT, round(_PERCENT * max(4, HEADROOM_REQUESTS / requests)))


def _whole_above(low: float, load: float) -> float:
    """Round a load down to a whole number, but keep it above `low`."""
    return max(low + 1, _floor(load))


def _floor(value: float) -> int:
    """Round down, forgiving the float error of a product such as 1.15 * 100."""
    return math.floor(value + 1e-9)
