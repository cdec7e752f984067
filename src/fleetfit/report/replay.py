"""One fleet's figures."""

from fleetfit.analysis.summary import RequestFigures
from fleetfit.report import bill, phrases
from fleetfit.report.limits import limits_table, window
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.report.queueing import show_queues
from fleetfit.scenario.parsing import METRICS
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_bytes, format_count, format_number

_MAX_CLASSES_SHOWN = 8


def show_replay(page: Page, result: ReplayResult) -> None:
    verdict: list[Part] = [": SLO ", verdict_part(result.verdict), phrases.run_scope(result)] if result.verdict else []
    page.line(
        (f"{phrases.gpu_count(result)} as {phrases.fleet(result)}{' at first' * bool(result.scaling)}", "bold"),
        *verdict,
    )
    page.line(f"Serving {phrases.server(result.scenario)} to {phrases.traffic(result)}")
    if error := phrases.model_error(result):
        page.line(error)
    page.line()
    _latencies(page, "", result)
    for name, figures in list(result.classes.items())[:_MAX_CLASSES_SHOWN]:
        page.line()
        _latencies(page, f"{name} ({figures.requests.measured:,})", figures)
    if len(result.classes) > _MAX_CLASSES_SHOWN:
        page.line(f"--json has the other {len(result.classes) - _MAX_CLASSES_SHOWN} classes.")
    page.line()
    if len(result.tenants) > 1:
        _tenants(page, result)
        page.line()
    if result.verdict:
        limits_table(page, result)
        page.line()
    elif result.worst_five_minutes and result.duration_s > 300:
        worst = (f"{name} {window(each)[0]}" for name, each in result.worst_five_minutes.items())
        page.line(f"Worst five minutes: {', '.join(worst)}")
    _totals(page, result)
    for line in bill.scaling_lines(result, result.scaling) if result.scaling else ():
        page.line(line)
    if result.queueing is not None:
        show_queues(page, [], [([], result.queueing)])
    page.remarks(result.warnings, result.notes)


def _latencies(page: Page, title: str, figures: ReplayResult | RequestFigures) -> None:
    statistics = ("mean", "p50", "p90", "p99", "max")
    rows = []
    for metric in (*METRICS, "queue"):
        latency = getattr(figures, f"{metric}_ms")
        if latency.mean is None:
            rows.append([metric, "no samples"])
        else:
            values = (phrases.latency(getattr(latency, statistic)) for statistic in statistics)
            rows.append([metric, *values, phrases.span(latency.p99_interval)])
    if isinstance(figures, ReplayResult) and figures.sessions and figures.sessions.time_ms.mean is not None:
        latency = figures.sessions.time_ms
        values = (phrases.latency(getattr(latency, statistic)) for statistic in statistics)
        rows.append(["session", *values, phrases.span(latency.p99_interval)])
    page.table([title, *statistics, "p99, 95% interval"], rows)


def _tenants(page: Page, result: ReplayResult) -> None:
    rows = [
        [
            name or "(none)",
            f"{tenant.weight:g}",
            f"{tenant.offered:,}",
            f"{tenant.rejected:,}",
            phrases.latency(tenant.ttft_ms.p99),
            phrases.latency(tenant.tpot_ms.p99),
            "-" if tenant.goodput_per_s is None else f"{format_number(tenant.goodput_per_s)}/s",
            *("-" if share is None else f"{share:.1%}" for share in (tenant.share, tenant.fair_share)),
        ]
        for name, tenant in list(result.tenants.items())[:_MAX_CLASSES_SHOWN]
    ]
    page.table(
        ["tenant", "weight", "requests", "rejected", "ttft.p99", "tpot.p99", "goodput", "share", "fair share"], rows
    )
    if len(result.tenants) > len(rows):
        page.line(f"--json has the busiest {len(result.tenants)} tenants.")
    if result.fairness_index is not None:
        page.line(f"Jain's fairness index: {result.fairness_index:.3f}, where 1 gives each tenant its fair share")


def _totals(page: Page, result: ReplayResult) -> None:
    counts, rates = result.requests, result.throughput
    page.line(
        f"Requests: {counts.completed:,} completed, {counts.rejected:,} rejected, {counts.measured:,} measured; "
        f"{format_count(result.preemptions, 'preemption')}"
        f"{f', {format_bytes(result.swap.bytes)} swapped' if result.swap.bytes else ''}"
    )
    if result.retries:
        page.line(f"Retries: {result.retries:,}")
    if result.sessions:
        page.line(f"Sessions: {result.sessions.measured:,} measured, {result.sessions.broken:,} broken")
    if result.prefix_hit_rate:
        router = result.scenario.fleet.router
        page.line(f"Prefix cache: {result.prefix_hit_rate:.1%} of prompt tokens found, with {router} routing")
    if rates.requests_per_s is not None and rates.output_tokens_per_s is not None:
        line = (
            f"Throughput: {format_number(rates.requests_per_s)} requests/s, "
            f"{format_number(rates.output_tokens_per_s)} output tokens/s"
        )
        if rates.goodput_per_s is not None:
            line += f"; goodput {format_number(rates.goodput_per_s)}/s, {result.slo_attainment:.2%} within limits"
        page.line(line)
    for name, pool in result.pools.items():
        busy = "never ran" if pool.utilization is None else f"busy {pool.utilization:.1%} of the time"
        memory = "" if pool.kv_tokens is None else f", {pool.kv_tokens:,} KV tokens a replica"
        link = f", KV link {result.scenario.fleet.kv_transfer}" if name == "decode" else ""
        scheduler = "" if pool.scheduler == "fcfs" else f", {pool.scheduler} scheduler"
        page.line(f"{name.capitalize()} pool: {busy}{scheduler}{memory}{link}")
