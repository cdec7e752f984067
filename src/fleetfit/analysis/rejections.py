"""The share of requests that went unserved, against the share allowed."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fleetfit.analysis.intervals import interval
from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.samples import Floats, RequestSamples, statistic
from fleetfit.analysis.verdicts import BEST_TO_WORST, RejectionCheck, verdict_between
from fleetfit.scenario.languages.slo import SESSION, Limit

# For each request: 1 if it counts as lost, 0 if not, NaN if it is not judged.
Losses = Callable[[Measurement], Floats]


def check_rejections(
    measurement: Measurement, limits: Sequence[Limit], allowed: float, *, steady: bool, window_ns: int | None
) -> RejectionCheck:
    """The worst of all requests, and of whatever else a limit is about: else it would hold for a few survivors."""
    parts = measurement.windows(window_ns) if window_ns else [measurement]
    checks = [_check(name, losses, measurement, parts, allowed, steady) for name, losses in _groups(limits)]
    return max(checks, key=lambda check: (BEST_TO_WORST.index(check.verdict), check.value))


def _groups(limits: Sequence[Limit]) -> Iterator[tuple[str, Losses]]:
    groups = dict.fromkeys([(None, False), *((limit.class_name, limit.metric == SESSION) for limit in limits)])
    for class_name, of_sessions in groups:
        name = f"{class_name + ':' if class_name else ''}{'broken sessions' if of_sessions else 'rejected'}"
        yield name, _losses(class_name, of_sessions)


def _losses(class_name: str | None, of_sessions: bool) -> Losses:
    def losses(part: Measurement) -> Floats:
        lost, judged = part.rejected, part.in_class(class_name)
        if of_sessions:
            times_ns, is_first = part.log.session_times
            lost, judged = np.isinf(times_ns[part.rows]), judged & is_first[part.rows]
        return np.where(judged, lost, np.nan)

    return losses


def _check(
    name: str, losses: Losses, whole: Measurement, parts: Sequence[Measurement], allowed: float, steady: bool
) -> RejectionCheck:
    value = max(statistic(RequestSamples(losses(part), part.edges), None) or 0.0 for part in parts)
    bounds = interval(RequestSamples(losses(whole), whole.edges), None)
    bounds = bounds and (bounds[0], min(bounds[1], 1.0))
    low, high = (bounds or (0, 1)) if steady else (value, value)
    return RejectionCheck(
        name=name,
        limit=allowed,
        value=value,
        interval=bounds,
        verdict=verdict_between(low, high, allowed),
        share_of_limit=value / allowed if allowed else math.inf if value else 0.0,
    )
