"""Short descriptions that several reports share."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetfit.analysis.verdicts import WorstWindow
from fleetfit.files import PATH_SEPARATOR
from fleetfit.planning.results import Candidate
from fleetfit.planning.sweeps.points import Point, label
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.results import PoolFigures, ReplayResult
from fleetfit.units import format_count, format_ms, format_number


def latency(value_ms: float | None) -> str:
    return "rejected" if value_ms == math.inf else format_ms(value_ms)


def span(bounds_ms: tuple[float, float] | None) -> str:
    if bounds_ms is None:
        return "-"
    (low, _, low_unit), high = latency(bounds_ms[0]).partition(" "), latency(bounds_ms[1])
    return f"{low} to {high}" if high.endswith(f" {low_unit}") else f"{latency(bounds_ms[0])} to {high}"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"${amount:,.0f}" if amount >= 1_000 else f"${amount:.2f}" if amount >= 0.1 else f"${amount:.2g}"


def fleet(result: ReplayResult) -> str:
    """Such as `2 replicas, h100 tp 4` or `1 prefill tp 2 + 3 decode tp 4, h100`."""
    pools = result.pools
    gpus = {pool.gpu for pool in pools.values()}

    def describe(name: str, pool: PoolFigures) -> str:
        count = format_count(pool.replicas, "replica") if len(pools) == 1 else f"{pool.replicas:,} {name}"
        if pool.gpu is None:
            return count
        return f"{count} ({'' if len(gpus) == 1 else pool.gpu + ', '}tp {pool.tp})"

    return " + ".join(describe(name, pool) for name, pool in pools.items())


def gpu_count(result: ReplayResult) -> str:
    pools = result.pools.values()
    total, gpus = sum(pool.replicas * pool.tp for pool in pools), {pool.gpu for pool in pools}
    return f"{total:,} x {gpus.pop()}" if len(gpus) == 1 and None not in gpus else format_count(total, "GPU")


def server(scenario: Scenario) -> str:
    hardware = scenario.hardware
    if hardware.step_time:
        return f"an ideal server ({hardware.step_time})"
    return f"{hardware.model}{f' in {hardware.quantization}' if hardware.quantization else ''}"


def model_error(result: ReplayResult) -> str | None:
    """Whether step times were calibrated, and how far real ones may be from them."""
    if (error := result.model_error) is None:
        return None
    ttft, tpot = (f"{span.low - 1:+.0%} to {span.high - 1:+.0%}" for span in (error.ttft, error.tpot))
    return f"{'Calibrated' if result.calibrated else 'Uncalibrated'}: real steps may differ by {tpot} ({ttft} for TTFT)"


def traffic(result: ReplayResult) -> str:
    workload = result.scenario.workload
    if workload.trace:
        first, *others = workload.trace.split(PATH_SEPARATOR)
        source = "standard input" if first == "-" else Path(first).name or first
        source += f" and {len(others):,} more" if others else ""
    elif workload.hourly_rates and workload.rate:
        source = f"hourly rates that average {format_number(workload.rate)}/s"
    elif workload.rate:
        source = f"{workload.arrival} arrivals at {format_number(workload.rate)}/s"
    else:
        source = (
            format_count(workload.concurrency, "client") if workload.concurrency else "requests that arrive together"
        )
    if workload.users:
        source = f"{format_count(workload.users, 'user')}{f' of {source}' if workload.trace else ''}"
    if workload.turns:
        source += f", sessions of {workload.turns} turns"
    if not (workload.trace or workload.classes):
        source += f", {workload.prompt_tokens} tokens in, {workload.output_tokens} out"
    if workload.long_fraction is not None:
        source += f", long fraction {workload.long_fraction:g}"
    if workload.load_scale != 1:
        source += f", load x{workload.load_scale:g}"
    if result.steady_state:
        return f"{source}; steady state from {result.requests.measured:,} requests"
    span = format_ms(result.duration_s * 1e3)
    if workload.warmup:
        return f"{source}; {format_count(result.requests.offered, 'request')}, measured over the last {span}"
    return f"{source}; {format_count(result.requests.offered, 'request')} over {span}"


def window(worst: WorstWindow | None, limit_ms: float = math.inf) -> Part:
    if worst is None:
        return "-"
    return (
        f"{latency(worst.value_ms)} at {clock(worst.start_s)}",
        "yellow" if worst.value_ms > limit_ms else "",
    )


def limits_table(page: Page, result: ReplayResult) -> None:
    """Each limit, then the P99 of TTFT and TPOT where they have none."""
    slo_window = result.scenario.slo.window
    rows: list[list[Part]] = []
    for check in result.limits:
        worst = check.worst_window if slo_window else result.worst_five_minutes.get(check.name)
        rows.append(
            [
                check.name,
                latency(check.value_ms),
                latency(check.limit_ms),
                verdict_part(check.verdict),
                span(check.interval_ms),
                window(worst, check.limit_ms),
            ]
        )
    if rejected := result.rejection_limit:
        bounds = f"{rejected.interval[0]:.2%} to {rejected.interval[1]:.2%}" if rejected.interval else "-"
        rows.append(
            [
                rejected.name,
                f"{rejected.value:.2%}",
                f"{rejected.limit:.2%}",
                verdict_part(rejected.verdict),
                bounds,
                "",
            ]
        )
    limited = {check.metric for check in result.limits}
    for name, figures in (("ttft", result.ttft_ms), ("tpot", result.tpot_ms)):
        if name not in limited:
            rows.append([f"{name}.p99", latency(figures.p99), "none", "", span(figures.p99_interval), ""])
    header = ["", "value", "limit", "", "95% interval", f"worst {slo_window or '5 min'}"]
    columns = len(header) - result.steady_state
    page.table(header[:columns], [row[:columns] for row in rows], left=(0, 3))


def headroom(candidate: Candidate) -> str:
    if candidate.headroom is None or not candidate.result.stable:
        return "none"
    return f"{candidate.headroom:g}x{' or more' if candidate.headroom_is_lower_bound else ''}"


def remarks_of_points(page: Page, points: Sequence[Point]) -> None:
    """Each remark once, naming its points unless it holds for all."""

    def gathered(kind: str) -> Iterator[str]:
        where: dict[str, list[str]] = {}
        for point in points:
            for text in getattr(point.result, kind):
                where.setdefault(text, []).append(label(point.set))
        for text, labels in where.items():
            shown = "; ".join(labels[:4]) + (f" and {len(labels) - 4} more" if len(labels) > 4 else "")
            yield text if len(labels) == len(points) else f"At {shown}: {text}"

    page.remarks(gathered("warnings"), gathered("notes"))
