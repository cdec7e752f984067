"""Latency limits: `ttft.p99<=500ms`, `interactive:e2e.mean<=2s`."""

import re
from typing import NamedTuple

from fleetfit.errors import InputError, unknown_name
from fleetfit.units import PS_PER_NS, parse_duration_ps

METRICS = ("ttft", "tpot", "itl", "e2e")
# The time of a whole session.
SESSION = "session"

_LIMIT = re.compile(r"(?:(.+):)?\s*(\w+)\.([\w.]+)\s*<=?(.*)", re.ASCII)
_PERCENTILE = re.compile(r"p(\d{1,3}(?:\.\d{1,6})?)")
_NAMED_PERCENTILES = {"mean": None, "median": 50.0, "max": 100.0}


class Limit(NamedTuple):
    """One statistic of one latency may not exceed `limit_ns`. No `percentile` means the mean."""

    metric: str
    percentile: float | None
    limit_ns: int
    class_name: str | None = None
    # Whether requests that were not served count against it, as infinitely slow.
    counts_rejected: bool = True

    @property
    def name(self) -> str:
        statistic = "mean" if self.percentile is None else f"p{self.percentile:.10g}"
        return f"{self.class_name + ':' if self.class_name else ''}{self.metric}.{statistic}"


def parse_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{text!r} is not a limit. Write it, in quotes, like 'ttft.p99<=500ms'.")
    metric = match[2].lower()
    if metric not in (*METRICS, SESSION):
        raise unknown_name("latency", match[2], (*METRICS, SESSION))
    limit_ns = parse_duration_ps(match[4].strip()) // PS_PER_NS
    if limit_ns == 0:
        raise InputError(f"{text!r} cannot be met. Use a limit above zero.")
    return Limit(metric, _parse_statistic(match[3].lower()), limit_ns, match[1] and match[1].strip())


def _parse_statistic(statistic: str) -> float | None:
    if statistic in _NAMED_PERCENTILES:
        return _NAMED_PERCENTILES[statistic]
    match = _PERCENTILE.fullmatch(statistic)
    if match is None or not 0 < float(match[1]) <= 100:
        raise InputError(f"{statistic!r} is not a statistic. Use mean, max or a percentile such as p99.9.")
    return float(match[1])
