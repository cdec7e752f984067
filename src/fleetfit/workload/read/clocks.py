"""The clocks that logs keep, and how coarse they are."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from fleetfit.units import NS_PER_MS, NS_PER_S, format_count

Ints = NDArray[np.int64]

# Below this many seconds, a float holds every nanosecond with room to spare.
MAX_EXACT_FLOAT_S = 2_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Fewer requests, or fewer times, may well have been written by hand, as waves.
_MANY_REQUESTS, _MANY_TIMES = 100, 10
# Dates that all fall on a whole minute show their rounding sooner.
_MANY_MINUTES = 4
_MANY_DAYS_REQUESTS = 20
# A finer grid moves a request by no more than a few steps of a server.
_COARSE_STEP_NS = 100 * NS_PER_MS
# A few rows may be off a grid, and a conversion of units may have moved its points a little.
_STRAY_SHARE, _STEP_TOLERANCE = 0.1, 0.01
_UNITS_NS = (60 * NS_PER_S, NS_PER_S, _COARSE_STEP_NS, 1)


class Clock(Enum):
    RELATIVE = "times from a start"
    LOCAL = "dates without a time zone"
    UNIVERSAL = "dates with a time zone, or Unix times"


def grid_step_ns(gaps_ns: Ints) -> int | None:
    """The step of the grid that distinct times with these gaps lie on. Some must be neighbours on it."""
    if len(gaps_ns) == 0:
        return None
    short_ns = np.quantile(gaps_ns, _STRAY_SHARE, method="lower")
    step_ns = int(np.quantile(gaps_ns[abs(gaps_ns - short_ns) <= _STEP_TOLERANCE * short_ns], 0.5, method="lower"))
    return step_ns if _are_whole_steps(gaps_ns, step_ns) else None


def coarse_step_ns(gaps_ns: Ints) -> int | None:
    """As `grid_step_ns`, if it is coarse enough to matter. The times may be so sparse that few are neighbours."""
    step_ns = grid_step_ns(gaps_ns) or int(np.gcd.reduce(gaps_ns))
    return step_ns if _is_coarse(step_ns) else None


def _is_coarse(step_ns: int) -> bool:
    return step_ns >= _COARSE_STEP_NS * (1 - _STEP_TOLERANCE)


def _are_whole_steps(gaps_ns: Ints, step_ns: int) -> bool:
    steps = gaps_ns[gaps_ns > 0] / step_ns
    is_off = abs(steps - np.maximum(1, np.rint(steps))) > _STEP_TOLERANCE
    return bool(np.count_nonzero(is_off) <= _STRAY_SHARE * len(steps))


def are_mostly_shared(time_ns: Ints) -> bool:
    """Whether there are many requests, and most have the time of another. `time_ns` is sorted."""
    is_tied = time_ns[1:] == time_ns[:-1]
    sharing = np.count_nonzero(is_tied[1:] | is_tied[:-1])
    return len(time_ns) >= _MANY_REQUESTS and bool(sharing > len(time_ns) / 2)


def rounding_ns(time_ns: Ints, clock: Clock) -> int | None:
    """The step that sorted times show themselves to be rounded to, if it is coarse enough to matter."""
    if not are_mostly_shared(time_ns):
        return None
    gaps_ns = np.diff(time_ns)
    gaps_ns = gaps_ns[gaps_ns > 0]
    are_minutes = clock is not Clock.RELATIVE and not (time_ns % (60 * NS_PER_S)).any()
    if len(gaps_ns) + 1 < (_MANY_MINUTES if are_minutes else _MANY_TIMES):
        return None
    step_ns = grid_step_ns(gaps_ns)
    return step_ns if step_ns and _is_coarse(step_ns) else None


def roundings_ns(files_ns: Sequence[Ints], clock: Clock) -> list[int]:
    """The step of each file's sorted times, or 0.

    A file may be too small a part of its log to show one. It is then judged with the files whose times end in the
    same unit, and then with all, and takes their step if it lies on it.
    """
    steps_ns = [rounding_ns(time_ns, clock) or 0 for time_ns in files_ns]
    if len(files_ns) == 1:
        return steps_ns
    units_ns = [next(unit for unit in _UNITS_NS if not (time_ns % unit).any()) for time_ns in files_ns]
    alike = [[file for file, own in enumerate(units_ns) if own == unit] for unit in set(units_ns)]
    for files in (*alike, range(len(files_ns))):
        if all(steps_ns[file] for file in files):
            continue
        if step_ns := rounding_ns(np.sort(np.concatenate([files_ns[file] for file in files])), clock):
            for file in files:
                if not steps_ns[file] and _are_whole_steps(np.diff(files_ns[file]), step_ns):
                    steps_ns[file] = step_ns
    return steps_ns


def wave_notes(time_ns: Ints) -> list[str]:
    """For times that are too few to show whether they were rounded."""
    if not are_mostly_shared(time_ns) or (times := 1 + np.count_nonzero(np.diff(time_ns))) >= _MANY_TIMES:
        return []
    return [
        f"The {len(time_ns):,} requests have only {format_count(int(times), 'timestamp')}, and arrive together as "
        "written. If each stands for a stretch of time, give its length with --spread."
    ]


def are_whole_days(time_ns: Ints) -> bool:
    day_ns = 86_400 * NS_PER_S
    return len(time_ns) >= _MANY_DAYS_REQUESTS and time_ns[-1] % day_ns == 0 and not (time_ns % day_ns).any()


def moment_text(time_ns: int, clock: Clock) -> str:
    if clock is Clock.RELATIVE:
        return f"{time_ns / NS_PER_S:,.3f} s"
    moment = EPOCH + timedelta(microseconds=time_ns // 1_000)
    return moment.replace(tzinfo=None).isoformat(" ") + (" UTC" if clock is Clock.UNIVERSAL else "")
