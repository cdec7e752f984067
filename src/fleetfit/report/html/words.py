"""Plain words for a reader who has not met the abbreviations."""

import re

from fleetfit.report import phrases
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_number

METRICS = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between tokens",
    "e2e": "end-to-end time",
    "queue": "time in the queue",
    "session": "session time",
}
_LIMIT_NAME = re.compile(r"(?:(.+):)?(\w+)\.(mean|p[\d.]+)", re.DOTALL)
_CLOCK_FROM_S = 120


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def limit(name: str) -> str:
    """`heavy:ttft.p99` is `P99 time to first token (heavy)`."""
    if (match := _LIMIT_NAME.fullmatch(name)) is None:
        class_name, _, kind = name.rpartition(":")
        return f"requests rejected{f' ({class_name})' if class_name else ''}" if kind == "rejected" else name
    class_name, metric, statistic = match.groups()
    statistic = {"mean": "mean", "p100": "longest"}.get(statistic, statistic.upper())
    return f"{statistic} {METRICS.get(metric, metric)}{f' ({class_name})' if class_name else ''}"


def requests(result: ReplayResult) -> str:
    """Those that its latencies are of."""
    return "served requests" if result.requests.rejected else "requests"


def percent(share: float) -> str:
    """Never rounded to none or all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.095 or 0.99 < share < 1 else f"{share:,.0%}"


def share_of_limit(share: float) -> str:
    return percent(share) if share < 3 else f"{format_number(share)}\N{MULTIPLICATION SIGN}"


def amount(value: float) -> str:
    return "<0.01" if 0 < value < 0.01 else format_number(round(value, 2))


def moment(seconds: float, run_s: float) -> str:
    """A time in a run of this length."""
    if run_s < _CLOCK_FROM_S:
        return f"{seconds:.{3 if run_s < 8 else 2}f} s"
    return phrases.clock(seconds)


def fleet_title(text: str) -> str:
    """`4 x h100`, as print would set it."""
    count, times, gpu = text.partition(" x ")
    return f"{count} \N{MULTIPLICATION SIGN} {gpu.upper()}" if times else text
