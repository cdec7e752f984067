"""Choosing a stretch of a log's time, and giving requests better arrivals than the log has."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_SPAN_S
from fleetfit.scenario.parsing import parse_moment
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S, parse_duration_ns
from fleetfit.workload.read.clocks import EPOCH, Clock, moment_text
from fleetfit.workload.trace import busiest_stretch

Ints = NDArray[np.int64]


def chosen_stretch(time_ns: Ints, clock: Clock, settings: TraceReading) -> slice:
    """The rows within `since` and `until`, and of those the busiest stretch. `time_ns` is sorted."""
    start, stop = 0, len(time_ns)
    if settings.since is not None:
        start = _rows_before(time_ns, settings.since, clock, settings)
    if settings.until is not None:
        stop = _rows_before(time_ns, settings.until, clock, settings)
    if stop <= start:
        first, last = (moment_text(int(time_ns[row]), clock) for row in (0, -1))
        raise InputError(f"no request arrives between --since and --until. The log runs from {first} to {last}.")
    if settings.busiest is not None:
        rows = busiest_stretch(time_ns[start:stop] - time_ns[start], parse_duration_ns(settings.busiest))
        start, stop = start + rows.start, start + rows.stop
    return slice(start, stop)


def spread(arrival_ns: Ints, width_ns: int, settings: TraceReading) -> Ints:
    """Each arrival a uniform time later. Sorting the times alone keeps the requests in their order."""
    return np.sort(arrival_ns + (_uniform(len(arrival_ns), settings) * width_ns).astype(np.int64))


def poisson_arrivals(count: int, rate_per_s: float, settings: TraceReading) -> Ints:
    arrival_s = np.cumsum(-np.log(1 - _uniform(count, settings))) / rate_per_s
    if arrival_s[-1] > MAX_SPAN_S:
        raise InputError("the arrivals would span over ten years. Raise --arrival-rate.")
    times_ns: Ints = np.rint(arrival_s * NS_PER_S).astype(np.int64)
    return times_ns


def _uniform(count: int, settings: TraceReading) -> NDArray[np.float64]:
    return np.random.default_rng(settings.arrival_seed).random(count)


def _rows_before(time_ns: Ints, text: str, clock: Clock, settings: TraceReading) -> int:
    moment = parse_moment(text)
    if isinstance(moment, int):
        edge_ns = int(time_ns[0]) + moment
    elif clock is Clock.RELATIVE:
        raise InputError(
            f"the log has no dates, so {text!r} is not in it. Give a time after its first arrival, as in 90m."
        )
    elif clock is Clock.LOCAL and moment.tzinfo is not None:
        raise InputError(
            f"{text!r} has a time zone, and the log has none. Leave it out, or give the log's --time-zone."
        )
    else:
        edge_ns = _since_epoch_us(moment, settings.time_zone) * 1_000
    return int(np.searchsorted(time_ns, min(max(edge_ns, int(time_ns[0])), int(time_ns[-1]) + 1)))


def _since_epoch_us(moment: datetime, zone: str | None) -> int:
    if moment.tzinfo is None and zone is not None:
        zoned = pl.Series([moment]).dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        if zoned.has_nulls():
            raise InputError(f"{moment} does not exist in {zone}, as the clocks changed. Give another time.")
        return int(zoned.dt.epoch("us")[0])
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
