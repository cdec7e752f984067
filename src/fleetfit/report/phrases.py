"""The words for figures, fleets and traffic that several reports share."""

import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from fleetfit.files import PATH_SEPARATOR
from fleetfit.hardware import ModelError
from fleetfit.report import ui
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.results import PoolFigures, ReplayResult
from fleetfit.units import NS_PER_S, format_count, format_ms, format_number, parse_duration_ns

if TYPE_CHECKING:
    from fleetfit.planning.results import Candidate

METRIC_NAMES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between tokens",
    "e2e": "end-to-end time",
    "queue": "time in the queue",
    "session": "session time",
}
_LIMIT_NAME = re.compile(r"(?:(.+):)?(\w+)\.(mean|p[\d.]+)", re.DOTALL)
_count = "{:,.0f}".format


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def latency(value_ms: float | None) -> str:
    """A latency is infinite where rejected requests decide it."""
    return "rejected" if value_ms == math.inf else format_ms(value_ms)


def interval(bounds_ms: tuple[float, float] | None) -> str:
    """Word two latencies as `45 to 51 ms`, or as `903 ms to 1.63 s` where their units differ."""
    if bounds_ms is None:
        return "-"
    (low, _, low_unit), high = latency(bounds_ms[0]).partition(" "), latency(bounds_ms[1])
    return f"{low} to {high}" if high.endswith(f" {low_unit}") else f"{latency(bounds_ms[0])} to {high}"


def span(low: float, high: float, text: Callable[[float], str] = _count) -> str:
    """Word two figures as `1 to 4`, or as `4` if they read alike."""
    return " to ".join(dict.fromkeys(map(text, (low, high))))


def error_span(low: float | None, high: float | None, text: Callable[[float], str] = _count) -> str:
    """Word GPUs, or a bill, at the two ends of the model's error. None means that no fleet of the search is enough."""
    if low is None:
        return "unknown" if high is None else f"up to {text(high)}"
    return f"{text(low)} or more" if high is None else span(low, high, text)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Clock(NamedTuple):
    """Words a run's seconds as times of day if its log has dates, and otherwise as the time since its start."""

    # The date and time of second 0: in UTC if there is a zone, and else as the log has it.
    start: datetime | None = None
    zone: str | None = None
    shows_day: bool = False

    @classmethod
    def of(cls, *results: ReplayResult) -> "Clock":
        """Return the clock that the runs share. Traffic at another speed, or in a closed loop, leaves the log's."""
        starts = {
            each.reading.start if each.reading and load.time_scale == 1 and not load.users else None
            for each in results
            for load in [each.scenario.workload]
        }
        workload = results[0].scenario.workload
        length_s = max(each.duration_s for each in results) + parse_duration_ns(workload.warmup or "0s") / NS_PER_S
        return cls.at(starts.pop() if len(starts) == 1 else None, length_s, workload.time_zone)

    @classmethod
    def at(cls, start: str | None, length_s: float, zone: str | None = None) -> "Clock":
        """`start` is written as in a trace's `Reading`."""
        if start is None:
            return cls()
        zone = (zone or "UTC") if start.endswith(" UTC") else None
        clock = cls(datetime.fromisoformat(start.removesuffix(" UTC")), zone)
        return clock._replace(shows_day=clock.moment(0).date() != clock.moment(length_s).date())

    @property
    def name(self) -> str:
        return (self.zone or "log time") if self.start else "since the start"

    def moment(self, seconds: float) -> datetime:
        assert self.start is not None
        moment = self.start + timedelta(seconds=seconds)
        if self.zone in (None, "UTC"):
            return moment
        import polars as pl

        # Polars has its own table of zones, which Python lacks on Windows.
        zoned = pl.Series([moment]).dt.convert_time_zone(str(self.zone)).dt.replace_time_zone(None)
        return cast("datetime", zoned[0])

    def bare(self, seconds: float) -> str:
        """Word a time for a place whose title has the clock's `name`."""
        if self.start is None:
            return clock(seconds)
        moment = self.moment(seconds)
        return f"{moment.day} {moment:%b} " * self.shows_day + f"{moment:%H:%M:%S}"

    def text(self, seconds: float) -> str:
        return self.bare(seconds) + f" {self.name}" * bool(self.start)


def dollars(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"${amount:,.0f}" if amount >= 1_000 else f"${amount:.2f}" if amount >= 0.1 else f"${amount:.2g}"


def monthly(cost_per_month: float | None) -> str:
    """Return `, $730 a month`, to follow a fleet's name. It is empty if there is no price."""
    return f", {dollars(cost_per_month)} a month" if cost_per_month else ""


def percent(share: float) -> str:
    """Word a share with few digits, but never round it to none or all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.095 or 0.99 < share < 1 else f"{share:,.0%}"


def percent_cell(share: float | None) -> str:
    """Word a share with one decimal, so that a column of them lines up, but never round it to none or all."""
    if share is not None and (0 < share < 0.001 or 0.999 < share < 1):
        return percent(share)
    return "-" if share is None else f"{share:.1%}"


def amount(value: float) -> str:
    """Word a number with at most two decimals, but never round it to zero."""
    return "<0.01" if 0 < value < 0.01 else format_number(round(value, 2))


def metric_title(metric: str) -> str:
    return capital(METRIC_NAMES.get(metric, metric))


def limit_words(name: str) -> str:
    """Spell out a limit's name: `heavy:ttft.p99` is `P99 time to first token (heavy)`."""
    if (match := _LIMIT_NAME.fullmatch(name)) is None:
        class_name, _, kind = name.rpartition(":")
        return f"requests rejected{f' ({class_name})' if class_name else ''}" if kind == "rejected" else name
    class_name, metric, statistic = match.groups()
    statistic = {"mean": "mean", "p100": "longest"}.get(statistic, statistic.upper())
    return f"{statistic} {METRIC_NAMES.get(metric, metric)}{f' ({class_name})' if class_name else ''}"


def limit_title(name: str) -> str:
    return capital(limit_words(name))


def limit_term(name: str) -> ui.Term:
    return ui.Term(name, limit_title(name))


def requests(result: ReplayResult) -> str:
    """Name the requests that the result's latencies are about."""
    return "served requests" if result.requests.rejected else "requests"


def replica(role: str) -> str:
    return "replica" if role == "colocated" else f"{role} replica"


def pool_size(role: str, replicas: int) -> str:
    return format_count(replicas, "replica") if role == "colocated" else f"{replicas:,} {role}"


def gpu_count(result: ReplayResult) -> str:
    """Word the fleet's GPUs as `4 x h100`, or as `4 GPUs` unless they are of one known type."""
    total, types = sum(pool.gpus for pool in result.pools.values()), {pool.gpu for pool in result.pools.values()}
    return f"{total:,} x {types.pop()}" if len(types) == 1 and None not in types else format_count(total, "GPU")


def typeset(text: str) -> ui.Term:
    """Let the page set `4 x h100` with a multiplication sign and capitals."""
    count, times, gpu = text.partition(" x ")
    return ui.Term(text, f"{count} \N{MULTIPLICATION SIGN} {gpu.upper()}" if times else text)


def gpus(result: ReplayResult) -> ui.Term:
    return typeset(gpu_count(result))


def pools(result: ReplayResult) -> str:
    """Word the pools as `2 replicas (tp 4)` or as `1 prefill (h100, tp 2) + 3 decode (h200, tp 4)`."""
    is_mixed = len({pool.gpu for pool in result.pools.values()}) > 1

    def describe(role: str, pool: PoolFigures) -> str:
        hardware = f" ({f'{pool.gpu}, ' * is_mixed}{pool.parallelism})"
        return pool_size(role, pool.replicas) + hardware * bool(pool.gpu)

    return " + ".join(describe(role, pool) for role, pool in result.pools.items())


def fleet(result: ReplayResult) -> ui.Text:
    """Word the fleet as `8 x h100 as 2 replicas (tp 4)`."""
    return gpus(result), f" as {pools(result)}{' at first' * bool(result.scaling)}"


def server(*scenarios: Scenario) -> str:
    """Name each different model, or ideal server, of the scenarios."""
    names = (
        f"an ideal server ({hardware.step_time})"
        if hardware.step_time
        else f"{hardware.model}{f' in {hardware.quantization}' if hardware.quantization else ''}"
        for hardware in (scenario.hardware for scenario in scenarios)
    )
    return " or ".join(dict.fromkeys(names))


def error_bounds(error: ModelError) -> str:
    ttft, tpot = (f"{span.low - 1:+.0%} to {span.high - 1:+.0%}" for span in (error.ttft, error.tpot))
    return f"real steps may differ by {tpot} ({ttft} for TTFT)"


def headroom(candidate: "Candidate") -> str:
    if candidate.headroom is None:
        return "none"
    return f"{candidate.headroom:g}x{' or more' if candidate.headroom_is_lower_bound else ''}"


def traffic(result: ReplayResult) -> ui.Text:
    """Describe the traffic of a run: where it comes from, how it was changed, and how much of it was measured."""
    workload = result.scenario.workload
    parts: list[ui.Text] = [_traffic_source(result)]
    if workload.turns:
        parts.append(f", sessions of {workload.turns} turns")
    if not (workload.trace or workload.classes):
        parts += [", ", _lengths(result)]
    if workload.long_fraction is not None:
        parts.append(f", long fraction {workload.long_fraction:g}")
    if workload.load_scale != 1:
        parts.append(f", load x{workload.load_scale:g}")
    if workload.time_scale != 1:
        parts.append(f", speed x{workload.time_scale:g}")
    if result.steady_state:
        return *parts, f"; steady state from {result.requests.measured:,} requests"
    over = ", measured over the last" if workload.warmup else " over"
    return *parts, f"; {format_count(result.requests.offered, 'request')}{over} {format_ms(result.duration_s * 1e3)}"


def _traffic_source(result: ReplayResult) -> str:
    workload = result.scenario.workload
    if workload.trace:
        first, *others = workload.trace.split(PATH_SEPARATOR)
        source = "standard input" if first == "-" else Path(first).name or first
        source += f" and {len(others):,} more" if others else ""
        return f"{format_count(workload.users, 'user')} of {source}" if workload.users else source
    if workload.users:
        return format_count(workload.users, "user")
    if workload.hourly_rates and workload.rate:
        return f"hourly rates that average {format_number(workload.rate)}/s"
    if workload.rate:
        return f"{workload.arrival.replace('poisson', 'Poisson')} arrivals at {format_number(workload.rate)}/s"
    return format_count(workload.concurrency, "client") if workload.concurrency else "requests that arrive together"


def _lengths(result: ReplayResult) -> ui.Text:
    """On the page, means stand in for a mix of lengths, whose notation only its author can read."""
    workload, rates = result.scenario.workload, result.throughput
    given = f"{workload.prompt_tokens} tokens in, {workload.output_tokens} out"
    if ":" not in given or not rates.requests_per_s:
        return given
    prompt, output = (
        (tokens or 0) / rates.requests_per_s for tokens in (rates.prompt_tokens_per_s, rates.output_tokens_per_s)
    )
    means = f"{prompt:,.0f} tokens in and {output:,.0f} out on average"
    return f"{means} (--preset {workload.preset})" if workload.preset else ui.Term(given, means)
