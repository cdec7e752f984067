"""The spans of time in which a run missed its limits."""

from collections.abc import Sequence

from msgspec import Struct

from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.rejections import check_rejections
from fleetfit.analysis.samples import statistic
from fleetfit.scenario.languages.slo import Limit
from fleetfit.units import NS_PER_MS, NS_PER_S


class MissedWindow(Struct, frozen=True, kw_only=True):
    """Its start is on the trace's clock. `name` is the limit missed by most, and a share rejected has no value."""

    start_s: float
    length_s: float
    requests: int
    name: str
    value_ms: float | None


def missed_windows(
    measurement: Measurement, limits: Sequence[Limit], max_rejected: float | None, window_ns: int
) -> tuple[MissedWindow, ...]:
    missed = []
    first_ns = int(measurement.arrival_ns[0])
    for window in measurement.windows(window_ns):
        misses: list[tuple[float, str, float | None]] = []
        for limit in limits:
            samples = window.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
            if (value_ns := statistic(samples, limit.percentile) or 0) > limit.limit_ns:
                misses.append((value_ns / limit.limit_ns, limit.name, value_ns / NS_PER_MS))
        if max_rejected is not None:
            check = check_rejections(window, limits, max_rejected, steady=False, window_ns=None)
            misses += [(check.share_of_limit, check.name, None)] * (check.verdict == "fail")
        if misses:
            _, name, value_ms = max(misses, key=lambda miss: miss[0])
            start_ns = int(window.arrival_ns[0]) - (int(window.arrival_ns[0]) - first_ns) % window_ns
            missed.append(
                MissedWindow(
                    start_s=start_ns / NS_PER_S,
                    length_s=window_ns / NS_PER_S,
                    requests=len(window.arrival_ns),
                    name=name,
                    value_ms=value_ms,
                )
            )
    return tuple(missed)
