"""What a pool of one GPU type can carry, by its replicas and by the round trip that it must leave room for."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.planning.searching.layouts import Layout


@dataclass(frozen=True, eq=False)
class Curve:
    layout: Layout
    lifetime_s: float
    # The longest round trip that the SLO leaves room for, with each request alone.
    spare_ns: float
    # The rising round trips, and the rising replica counts from 1, that were simulated.
    reaches_ns: tuple[int, ...]
    counts: tuple[int, ...]
    # Requests a second, by reach and by replicas from none.
    capacity: Floats

    @property
    def tp(self) -> int:
        return tp_of(self.layout)

    def reach_of(self, round_trip_ns: int) -> int | None:
        """None if that is too far."""
        return next((row for row, reach_ns in enumerate(self.reaches_ns) if round_trip_ns <= reach_ns), None)

    def lowered(self, reach: int, replicas: int, rate: float) -> "Curve":
        """It carries only `rate` there. The counts that rest on the same simulation fall in proportion."""
        first = max(count for count in self.counts if count <= replicas)
        stop = min((count for count in self.counts if count > replicas), default=None)
        capacity = self.capacity.copy()
        ceiling = capacity[reach, first:stop] * rate / capacity[reach, replicas]
        capacity[reach:, first:stop] = np.minimum(capacity[reach:, first:stop], ceiling)
        # No smaller pool is trusted with more.
        return replace(self, capacity=np.minimum.accumulate(capacity[:, ::-1], axis=1)[:, ::-1])


def tp_of(layout: Layout) -> int:
    """A region's layouts are colocated, so they have one pool."""
    return layout.shape[0][1]


def interpolated(counts: list[int], rates: Floats, most_replicas: int) -> Floats:
    """From `rates`, by reach and simulated count, to every count.

    Each further replica adds more than the one before, so a line between two counts would promise too much.
    The line from the counts below is extended instead. Past the last count, each replica carries the same.
    """
    points = [(0, np.zeros(len(rates))), *zip(counts, np.maximum.accumulate(rates, axis=1).T, strict=True)]
    slopes = [(high - low) / (right - left) for (left, low), (right, high) in pairwise(points)]
    capacity = np.zeros((len(rates), max(most_replicas, counts[-1]) + 1))
    for position, (count, rate) in enumerate(points[1:]):
        slope = np.minimum(*slopes[position : position + 2]) if count < counts[-1] else rate / count
        capacity[:, count:] = rate[:, None] + slope[:, None] * np.arange(capacity.shape[1] - count)
    return np.minimum.accumulate(capacity, axis=0)
