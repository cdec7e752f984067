"""Judges latencies against their limits, and the share of unserved requests against the share allowed."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.analysis.intervals import RequestSamples, interval, statistic
from fleetfit.analysis.run_log import Measurement, RunLog
from fleetfit.scenario.parsing import SESSION, Limit
from fleetfit.units import NS_PER_MS, NS_PER_S

Verdict = Literal["pass", "marginal", "fail"]
BEST_TO_WORST: tuple[Verdict, ...] = ("pass", "marginal", "fail")


class WorstWindow(Struct, frozen=True, kw_only=True):
    """The span of arrivals in which a statistic was highest. Times count from the first arrival."""

    start_s: float
    length_s: float
    requests: int
    value_ms: float


class MissedWindow(Struct, frozen=True, kw_only=True):
    """A window in which a limit was missed. It starts on the trace's clock.

    `name` is the limit that was missed by most. If that is the share rejected, there is no `value_ms`.
    """

    start_s: float
    length_s: float
    requests: int
    name: str
    value_ms: float | None


class LimitCheck(Struct, frozen=True, kw_only=True):
    """One limit and its verdict. A value is infinite (null in JSON) where rejected requests decide it."""

    name: str
    metric: str
    limit_ms: float
    value_ms: float | None
    interval_ms: tuple[float, float] | None
    worst_window: WorstWindow | None
    verdict: Verdict
    # The value divided by its limit. Where the SLO has windows, it is the worst one's.
    share_of_limit: float


class RejectionCheck(Struct, frozen=True, kw_only=True):
    """The share of requests that were not served, against the share allowed."""

    name: str = "rejected"
    limit: float
    # Where the SLO has windows, this is the worst one's.
    value: float
    interval: tuple[float, float] | None
    verdict: Verdict
    share_of_limit: float


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=BEST_TO_WORST.index, default="pass")


def verdict_between(low: float, high: float, limit: float) -> Verdict:
    return "pass" if high <= limit else "fail" if low > limit else "marginal"


def check_limit(measurement: Measurement, limit: Limit, *, steady: bool, window_ns: int | None) -> LimitCheck:
    """Judge one limit: a finite run on the value that it replayed, and a steady state on the whole interval."""
    samples = measurement.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
    value_ns = statistic(samples, limit.percentile)
    bounds_ns = interval(samples, limit.percentile)
    window = worst_window(measurement, limit, window_ns) if window_ns else None
    judged_ns = value_ns if window is None else round(window.value_ms * NS_PER_MS, 3)
    verdict: Verdict
    if judged_ns is None:
        # One-token outputs have no gaps to break a limit with; an absent class shows nothing either way.
        in_class = measurement.in_class(limit.class_name)
        is_served = limit.metric != SESSION and (in_class & ~measurement.rejected).any()
        verdict = "pass" if is_served else "marginal"
    else:
        low_ns, high_ns = (bounds_ns or (0, math.inf)) if steady else (judged_ns, judged_ns)
        verdict = verdict_between(low_ns, high_ns, limit.limit_ns)
    return LimitCheck(
        name=limit.name,
        metric=limit.metric,
        limit_ms=limit.limit_ns / NS_PER_MS,
        value_ms=None if value_ns is None else value_ns / NS_PER_MS,
        interval_ms=bounds_ns and (bounds_ns[0] / NS_PER_MS, bounds_ns[1] / NS_PER_MS),
        worst_window=window,
        verdict=verdict,
        share_of_limit=(judged_ns or 0) / limit.limit_ns,
    )


def worst_window(measurement: Measurement, limit: Limit, window_ns: int) -> WorstWindow | None:
    """Return the window in which a limit's statistic is highest, or None if no window has a sample."""
    parts = measurement.window_rows(window_ns)
    each = measurement.samples_of_parts(parts, limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
    values_ns = (statistic(samples, limit.percentile) for samples in each)
    sampled = [(value_ns, rows) for value_ns, rows in zip(values_ns, parts, strict=True) if value_ns is not None]
    if not sampled:
        return None
    value_ns, rows = max(sampled, key=itemgetter(0))
    return WorstWindow(
        start_s=(measurement.window_start_ns(rows.start, window_ns) - int(measurement.log.arrival_ns[0])) / NS_PER_S,
        length_s=window_ns / NS_PER_S,
        requests=int(measurement.part(rows).in_class(limit.class_name).sum()),
        value_ms=value_ns / NS_PER_MS,
    )


def within_limits(log: RunLog, limits: Sequence[Limit]) -> NDArray[np.bool_]:
    """Mark the requests that were served with their own latencies inside every limit of their class."""
    good = log.served.copy()
    for limit in limits:
        good &= ~((log.latency_ns(limit.metric) > limit.limit_ns) & log.in_class(limit.class_name))
    return good


def check_rejections(
    measurement: Measurement, limits: Sequence[Limit], allowed: float, *, steady: bool, window_ns: int | None
) -> RejectionCheck:
    """Return the worst check of all requests, and of each class and of sessions where a limit is about those.

    Otherwise a class's limit could hold for a few survivors.
    """
    parts = measurement.windows(window_ns) if window_ns else [measurement]
    groups = dict.fromkeys([(None, False), *((limit.class_name, limit.metric == SESSION) for limit in limits)])
    checks = []
    for class_name, of_sessions in groups:
        value = max(statistic(_losses(part, class_name, of_sessions), None) or 0.0 for part in parts)
        bounds = interval(_losses(measurement, class_name, of_sessions), None)
        bounds = bounds and (bounds[0], min(bounds[1], 1.0))
        low, high = (bounds or (0, 1)) if steady else (value, value)
        check = RejectionCheck(
            name=f"{class_name + ':' if class_name else ''}{'broken sessions' if of_sessions else 'rejected'}",
            limit=allowed,
            value=value,
            interval=bounds,
            verdict=verdict_between(low, high, allowed),
            share_of_limit=value / allowed if allowed else math.inf if value else 0.0,
        )
        checks.append(check)
    return max(checks, key=lambda check: (BEST_TO_WORST.index(check.verdict), check.value))


def _losses(part: Measurement, class_name: str | None, of_sessions: bool) -> RequestSamples:
    """Return a sample of 1 for each request, or session, of the class that was lost, and of 0 for each other."""
    lost, judged = part.rejected, part.in_class(class_name)
    if of_sessions:
        times_ns, is_first = part.log.session_times
        lost, judged = np.isinf(times_ns[part.rows]), judged & is_first[part.rows]
    return RequestSamples(np.where(judged, lost, np.nan), part.edges)


def missed_windows(
    measurement: Measurement, limits: Sequence[Limit], max_rejected: float | None, window_ns: int
) -> tuple[MissedWindow, ...]:
    missed = []
    for rows in measurement.window_rows(window_ns):
        window = measurement.part(rows)
        misses: list[tuple[float, str, float | None]] = []
        for limit in limits:
            samples = window.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
            if (value_ns := statistic(samples, limit.percentile) or 0) > limit.limit_ns:
                misses.append((value_ns / limit.limit_ns, limit.name, value_ns / NS_PER_MS))
        if max_rejected is not None:
            check = check_rejections(window, limits, max_rejected, steady=False, window_ns=None)
            misses += [(check.share_of_limit, check.name, None)] * (check.verdict == "fail")
        if misses:
            _, name, value_ms = max(misses, key=itemgetter(0))
            missed.append(
                MissedWindow(
                    start_s=measurement.window_start_ns(rows.start, window_ns) / NS_PER_S,
                    length_s=window_ns / NS_PER_S,
                    requests=len(window.arrival_ns),
                    name=name,
                    value_ms=value_ms,
                )
            )
    return tuple(missed)
