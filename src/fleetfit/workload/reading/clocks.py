"""The clocks that logs keep, and how coarse they are."""

from datetime import UTC, datetime, timedelta
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from fleetfit.units import NS_PER_S, format_count

Ints = NDArray[np.int64]

# Below this many seconds, a float holds every nanosecond with room to spare.
MAX_EXACT_FLOAT_S = 2_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Timestamps are called clumped where this share of the requests repeat one, in a trace of some size.
_CLUMPED_SHARE = 0.25
_CLUMPED_MIN_REQUESTS = 20


class Clock(Enum):
    RELATIVE = "times from a start"
    LOCAL = "dates without a time zone"
    UNIVERSAL = "dates with a time zone, or Unix times"


def clump_notes(arrival_ns: Ints) -> list[str]:
    distinct = 1 + int(np.count_nonzero(arrival_ns[1:] != arrival_ns[:-1]))
    if len(arrival_ns) < _CLUMPED_MIN_REQUESTS or distinct > (1 - _CLUMPED_SHARE) * len(arrival_ns):
        return []
    gaps_ns = np.diff(arrival_ns)
    step_s = int(np.sort(gaps_ns[gaps_ns > 0])[distinct // 10]) / NS_PER_S if distinct > 1 else 1.0
    return [
        f"Arrivals are clumped: {len(arrival_ns):,} requests share {format_count(distinct, 'timestamp')}. If the log "
        f"rounded its times, queueing and TTFT are overstated; --spread {float(f'{step_s:.2g}'):g}s undoes that."
    ]


def are_whole_days(time_ns: Ints) -> bool:
    day_ns = 86_400 * NS_PER_S
    return len(time_ns) >= _CLUMPED_MIN_REQUESTS and time_ns[-1] % day_ns == 0 and not (time_ns % day_ns).any()


def moment_text(time_ns: int, clock: Clock) -> str:
    if clock is Clock.RELATIVE:
        return f"{time_ns / NS_PER_S:,.3f} s"
    moment = EPOCH + timedelta(microseconds=time_ns // 1_000)
    return moment.replace(tzinfo=None).isoformat(" ") + (" UTC" if clock is Clock.UNIVERSAL else "")
