"""Synthetic arrival times."""

import numpy as np
from numpy.typing import NDArray

from fleetfit.scenario.languages.scaling_rules import parse_hourly_rates
from fleetfit.scenario.settings import Workload
from fleetfit.units import NS_PER_S
from fleetfit.workload.streams import Stream, random_stream

DEFAULT_BURSTINESS = 0.25


class ArrivalClock:
    """An endless process with a mean gap of 1, stretched to the rate: every rate sees the same draws."""

    def __init__(self, workload: Workload) -> None:
        self._kind = workload.arrival
        self._shape = workload.burstiness or DEFAULT_BURSTINESS
        self._mean_gap_ns = 0.0
        if workload.rate is not None:
            self._mean_gap_ns = NS_PER_S / (workload.rate * workload.load_scale * workload.time_scale)
        self._random = random_stream(workload.seed, Stream.ARRIVALS)
        self._hour_ns = 3_600 * NS_PER_S / workload.time_scale
        # Each hour's rate over their mean.
        self._hourly: NDArray[np.float64] | None = None
        if workload.hourly_rates is not None:
            rates = np.array(parse_hourly_rates(workload.hourly_rates))
            self._hourly = rates / rates.mean()
        self._elapsed_gaps = -1.0 if self._kind == "constant" else 0.0

    def take_ns(self, count: int) -> NDArray[np.float64]:
        """The next arrivals in whole nanoseconds, as floats: they may lie beyond what an integer holds."""
        if count == 0 or self._mean_gap_ns == 0:
            return np.zeros(count)
        times = self._unit_gaps(count)
        # One running sum through all chunks rounds the same way whatever their sizes.
        times[0] += self._elapsed_gaps
        np.cumsum(times, out=times)
        self._elapsed_gaps = float(times[-1])
        times *= self._mean_gap_ns
        if self._hourly is not None:
            times = self._bent(times / self._hour_ns, self._hourly) * self._hour_ns
        return times.round(out=times)

    @staticmethod
    def _bent(even_hours: NDArray[np.float64], hourly: NDArray[np.float64]) -> NDArray[np.float64]:
        """When the changing rate has brought as much as the mean rate has by these times. The hours repeat."""
        cycles, within = np.divmod(even_hours, len(hourly))
        busy = np.flatnonzero(hourly)
        before = (np.cumsum(hourly) - hourly)[busy]
        slot = np.searchsorted(before, within, side="right") - 1
        bent: NDArray[np.float64] = cycles * len(hourly) + busy[slot] + (within - before[slot]) / hourly[busy[slot]]
        return bent

    def _unit_gaps(self, count: int) -> NDArray[np.float64]:
        if self._kind == "constant":
            return np.ones(count)
        if self._kind == "gamma":
            return self._random.gamma(self._shape, 1 / self._shape, count)
        return -np.log(1 - self._random.random(count))
