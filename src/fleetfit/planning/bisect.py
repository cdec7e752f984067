"""The largest multiple of the load at which a fleet still passes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.planning.candidates import Fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size

# Loads are tried in whole percent, so that the figure shown is one that was replayed.
_PERCENT = 100
_NEAR_PERCENT = 85
_MAX_PERCENT = 100_000
_TOLERANCE = 1.01
_ROUGH_TOLERANCE = 1.04
_FIRST_GROWTH = 1.12
_MAX_REQUESTS = 400_000


class Headroom(NamedTuple):
    """`at_least` where the fleet still passed at the largest load that was worth simulating."""

    factor: float | None
    at_least: bool = False


def find_headroom(
    simulator: Simulator,
    spec: FleetSpec,
    passes_at: float | None,
    *,
    roughly: bool = False,
    guess: float | None = None,
    up_to: float = math.inf,
) -> Headroom:
    """`passes_at` is a load factor at which the fleet is known to pass; None if it misses at the planned load.

    With a good `guess`, a fleet that passes takes two replays for a rough figure. No load past `up_to` is tried.
    """
    most, passes = round(min(_most_percent(simulator, spec), up_to * _PERCENT)), partial(_passes, simulator, spec)
    if passes_at is None:
        low, high = (_NEAR_PERCENT, _PERCENT) if passes(_NEAR_PERCENT) else (0, _NEAR_PERCENT)
    else:
        low, growth = math.floor(passes_at * _PERCENT + 1e-9), _ROUGH_TOLERANCE if guess else _FIRST_GROWTH
        high = max(_grown(low, growth), round((guess or 0) * _PERCENT))
        while passes(high := min(most, high)):
            if high >= most:
                return Headroom(max(low, high) / _PERCENT, at_least=True)
            growth = growth if guess and high == round(guess * _PERCENT) else min(2 * growth - 1, 4)
            low, high = high, _grown(high, growth)
        if guess and low < (near := math.ceil(high / _ROUGH_TOLERANCE)):
            low, high = (near, high) if passes(near) else (low, near)
    return _bisected(passes, low, high, _ROUGH_TOLERANCE if roughly else _TOLERANCE)


def _bisected(passes: Callable[[int], bool], low: int, high: int, tolerance: float) -> Headroom:
    while high > max(low + 1, low * tolerance):
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return Headroom(low / _PERCENT or None)


def confirmed_headroom(simulator: Simulator, spec: FleetSpec, estimate: Headroom, passes_at: float) -> Headroom:
    """Lowers a figure that was found on estimates, in ever larger steps, until a probe passes there."""
    percent, least = round((estimate.factor or 0) * _PERCENT), math.floor(passes_at * _PERCENT + 1e-9)
    step, at_least = 2 * (_TOLERANCE - 1), estimate.at_least
    while percent > least and not _passes(simulator, spec, percent):
        percent, step, at_least = min(percent - 1, round(percent * (1 - step))), min(1.5 * step, 0.5), False
    return Headroom(max(percent, least) / _PERCENT, at_least)


def roomiest(simulator: Simulator, fleets: Sequence[Fleet], passes_at: float) -> tuple[Fleet, Headroom]:
    """Of fleets that pass, the first that no other clearly outlasts. Each other is tried at the load to beat."""
    best, headroom = fleets[0], find_headroom(simulator, fleets[0].spec, passes_at, roughly=True)
    for fleet in fleets[1:]:
        to_beat = _grown(round((headroom.factor or passes_at) * _PERCENT), _ROUGH_TOLERANCE)
        if not headroom.at_least and _passes(simulator, fleet.spec, to_beat):
            best, headroom = fleet, find_headroom(simulator, fleet.spec, to_beat / _PERCENT, roughly=True)
    if headroom.at_least or headroom.factor is None:
        return best, headroom
    low = round(headroom.factor * _PERCENT)
    return best, _bisected(partial(_passes, simulator, best.spec), low, _grown(low, _ROUGH_TOLERANCE) + 1, _TOLERANCE)


def _grown(percent: int, growth: float) -> int:
    return max(percent + 1, math.floor(percent * growth + 1e-9))


def _most_percent(simulator: Simulator, spec: FleetSpec) -> int:
    traffic = simulator.traffic
    requests = first_sample_size(spec, traffic) if traffic.steady else len(traffic.trace)
    return min(_MAX_PERCENT, round(_PERCENT * max(4, _MAX_REQUESTS / requests)))


def _passes(simulator: Simulator, spec: FleetSpec, percent: int) -> bool:
    try:
        return simulator.at_load(percent / _PERCENT).passes(spec)
    except InputError:
        return False  # Thinned to nothing, or past a limit on size.
