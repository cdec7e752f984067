"""The largest multiple of the load at which a fleet still passes."""

import math
from typing import NamedTuple

from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.simulation.running.steady import first_sample_size
from fleetfit.simulation.simulator import Simulator

# Loads are tried in whole percent, so that the figure shown is one that was replayed.
_PERCENT = 100
_NEAR_PERCENT = 85
_MAX_PERCENT = 100_000
_TOLERANCE = 1.01
_ROUGH_TOLERANCE = 1.04
_MAX_REQUESTS = 400_000


class Headroom(NamedTuple):
    """`at_least` where the fleet still passed at the largest load that was worth simulating."""

    factor: float | None
    at_least: bool = False


def find_headroom(simulator: Simulator, spec: FleetSpec, passes_at: float | None, *, roughly: bool = False) -> Headroom:
    """`passes_at` is a load factor at which the fleet is known to pass; None if it misses at the planned load."""
    traffic = simulator.traffic
    requests = first_sample_size(spec, traffic) if traffic.steady else len(traffic.trace)
    most = min(_MAX_PERCENT, round(_PERCENT * max(4, _MAX_REQUESTS / requests)))

    def passes(percent: int) -> bool:
        try:
            return simulator.at_load(percent / _PERCENT).passes(spec)
        except InputError:
            return False  # Thinned to nothing, or past a limit on size.

    if passes_at is None:
        low, high = (_NEAR_PERCENT, _PERCENT) if passes(_NEAR_PERCENT) else (0, _NEAR_PERCENT)
    else:
        low, growth = math.floor(passes_at * _PERCENT + 1e-9), 1.12
        while passes(high := min(most, math.ceil(low * growth))):
            if high >= most:
                return Headroom(max(low, high) / _PERCENT, at_least=True)
            low, growth = high, min(2 * growth - 1, 4)
    while high > max(low + 1, low * (_ROUGH_TOLERANCE if roughly else _TOLERANCE)):
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return Headroom(low / _PERCENT or None)
