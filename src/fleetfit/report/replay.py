"""The report of `replay`: what one fleet did with the traffic. A plan's page ends with the same sections."""

from msgspec.structs import replace

from fleetfit.analysis.summary import RequestFigures
from fleetfit.report import latency, phrases, sections, timeline
from fleetfit.report.blocks import (
    Badge,
    Block,
    Blocks,
    Card,
    Column,
    Fact,
    Facts,
    Folded,
    Headline,
    Lead,
    Line,
    PageOnly,
    Section,
    Span,
    Table,
    Term,
    Text,
    left,
)
from fleetfit.report.charts import Axis, Chart, TimeAxis, to_the_end
from fleetfit.scenario.parsing import METRICS
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult, ScalingFigures
from fleetfit.units import NS_PER_S, format_bytes, format_count, format_number

# The most classes or tenants that the terminal shows, and that the page does.
_MAX_GROUPS_PRINTED = 8
_MAX_GROUPS_ON_PAGE = 30
_MAX_WINDOW_ROWS = 100
_MAX_WINDOWS_SHADED = 300
_STATISTICS: dict[str, Text] = {
    "mean": "mean",
    "p50": Term("p50", "median"),
    "p90": "p90",
    "p99": "p99",
    "max": Term("max", "slowest"),
}
_REJECTION_REASONS = {
    "too-long": "Longer than the length limit",
    "queue-full": "The queue was full",
    "predicted-late": "Its first token was predicted to be late",
    "rate-limited": "Its tenant was over its rate",
    "policy": "Refused by the admission policy",
    "timed-out": "Its client gave up waiting",
}


def report(result: ReplayResult, recording: Recording | None = None) -> Blocks:
    """The charts need a `recording` of the run, which is made only for the page."""
    yield Headline(phrases.fleet(result), status=_status(result))
    yield from sections.serving(result)
    yield PageOnly(_summary(result))
    yield sections.model_error([result])
    yield from request_sections(result, recording)
    yield from sections.limits(result)
    if not result.verdict and result.worst_five_minutes and result.duration_s > 300:
        windows = result.worst_five_minutes
        worst = (f"{name} {sections.worst_window(window, result)}" for name, window in windows.items())
        yield Line(f"Worst five minutes: {', '.join(worst)}")
    yield from _totals(result)
    yield from fleet_sections(result, recording)
    yield from sections.bill([("", each) for each in result.purchases] * bool(result.scaling))
    yield from sections.remarks(result.warnings, result.notes)


def _status(result: ReplayResult) -> Text:
    verdict, in_long_run = result.verdict, result.long_run_verdict
    if verdict is None:
        return ""
    # A run of generated traffic is only a stretch of its load, which has a verdict of its own.
    scope = ""
    if in_long_run == verdict:
        scope = " for this run, as in the long run"
    elif in_long_run:
        scope = f" for this run only, and {in_long_run} in the long run"
    words = "Cannot keep up" if verdict == "fail" and sections.falls_behind(result) else sections.VERDICT_WORDS[verdict]
    return Term(("SLO ", Badge(verdict), scope), sections.badge(verdict, result, words + scope))


def _summary(result: ReplayResult) -> Blocks:
    yield Lead(sections.what_binds(result))
    yield sections.cost(result)


def _totals(result: ReplayResult) -> Blocks:
    counts, rates = result.requests, result.throughput
    swapped = f", {format_bytes(result.swap.bytes)} swapped" if result.swap.bytes else ""
    yield Fact(
        "Requests",
        f"{counts.completed:,}",
        f"completed, {counts.rejected:,} rejected, {counts.measured:,} measured; "
        f"{format_count(result.preemptions, 'preemption')}{swapped}",
    )
    if result.retries:
        yield Line(f"Retries: {result.retries:,}")
    if result.sessions:
        yield Line(f"Sessions: {result.sessions.measured:,} measured, {result.sessions.broken:,} broken")
    yield from sections.prefix_cache(result)
    if rates.requests_per_s is not None and rates.output_tokens_per_s is not None:
        tokens = f"{format_number(rates.output_tokens_per_s)} output tokens/s"
        facts = [Fact("Throughput", format_number(rates.requests_per_s), f"requests/s, {tokens}")]
        if rates.goodput_per_s is not None:
            goodput, within = f"goodput {format_number(rates.goodput_per_s)}/s", f"{result.slo_attainment:.2%}"
            facts.append(Fact("Requests within limits", within, goodput, line="{detail}, {figure} within limits"))
        yield Facts(facts, "; ")


def request_sections(result: ReplayResult, recording: Recording | None) -> Blocks:
    """Show what the requests got: their latency, in all and by class and tenant, and who was turned away."""
    yield PageOnly(_rejections(result))
    table = _latency_table("", result)
    if recording and result.requests.measured:
        yield latency.distribution(result, recording, table)
        yield from latency.slowest_requests([("", recording)])
        yield latency.over_time(result, recording)
    else:
        yield table
    if result.classes:
        yield Section("Classes", "What each class got", _classes(result))
    if len(result.tenants) > 1:
        finding = "A tenant's share is of the service given while requests were still arriving."
        yield Section("Tenants", "What each tenant got", [_tenants(result)], finding)


def _rejections(result: ReplayResult) -> Blocks:
    if not (result.rejections or result.retries):
        return
    offered = result.requests.offered
    rows = [
        [_REJECTION_REASONS.get(reason, reason), f"{count:,}", phrases.percent(count / offered)]
        for reason, count in result.rejections.items()
    ]
    finding = f"{result.requests.rejected:,} of {format_count(offered, 'request')} were not served."
    if result.retries:
        finding += f" Clients made {format_count(result.retries, 'further attempt')}."
    if result.sessions and result.sessions.broken:
        finding += f" That broke {result.sessions.broken:,} of {format_count(result.sessions.measured, 'session')}."
    finding += " The charts of latency show only the requests that were served."
    tables = [Table([left("reason"), "requests", "of all"], rows)] if rows else []
    yield Section("Rejected", "Requests that were turned away", tables, finding)


def _latency_table(title: str, figures: ReplayResult | RequestFigures) -> Table:
    latencies = {
        Term(metric, phrases.metric_title(metric)): getattr(figures, f"{metric}_ms") for metric in (*METRICS, "queue")
    }
    if isinstance(figures, ReplayResult) and (sessions := figures.sessions) and sessions.time_ms.mean is not None:
        whole = sessions.measured - sessions.broken
        latencies[Term("session", f"Session time, of {format_count(whole, 'session')}")] = sessions.time_ms
    rows: list[list[Text]] = []
    for name, each in latencies.items():
        cells = [*(phrases.latency(getattr(each, key)) for key in _STATISTICS), phrases.interval(each.p99_interval)]
        rows.append([name, *(["no samples"] if each.mean is None else cells)])
    return Table([left(Span(title)), *_STATISTICS.values(), "p99, 95% interval"], rows)


def _classes(result: ReplayResult) -> Blocks:
    yield PageOnly(_classes_side_by_side(result))
    tables: list[Block] = [
        _latency_table(f"{name} ({figures.requests.measured:,})", figures)
        for name, figures in list(result.classes.items())[:_MAX_GROUPS_PRINTED]
    ]
    if (others := len(result.classes) - len(tables)) > 0:
        tables.append(Line(f"--json has the other {others} classes."))
    yield Folded(tables, summary="Each class in full")


def _classes_side_by_side(result: ReplayResult) -> Blocks:
    rows = [
        [
            name or "(none)",
            f"{figures.requests.offered:,}",
            f"{figures.requests.rejected:,}",
            *map(phrases.latency, (figures.ttft_ms.p50, figures.ttft_ms.p99, figures.tpot_ms.p99, figures.e2e_ms.p99)),
            phrases.latency(figures.itl_ms.max),
        ]
        for name, figures in sorted(result.classes.items(), key=lambda item: -item[1].requests.offered)
    ]
    latencies = ["first token, median", "first token, P99", "per token, P99", "end to end, P99", "longest stall"]
    table = Table([left("class"), "requests", "rejected", *latencies], rows[:_MAX_GROUPS_ON_PAGE])
    yield Card(table, caption=_cut_on_page(len(rows)))


def _tenants(result: ReplayResult) -> Card:
    header: list[Column | Text] = [
        *(left("tenant"), "weight", "requests", "rejected"),
        Column("first token, median", page_only=True),
        Term("ttft.p99", "first token, P99"),
        Term("tpot.p99", "per token, P99"),
        Column("end to end, P99", page_only=True),
        "goodput",
        Column("within limits", page_only=True),
        *("share", "fair share"),
    ]
    rows = [
        [
            name or "(none)",
            f"{tenant.weight:g}",
            f"{tenant.offered:,}",
            f"{tenant.rejected:,}",
            *map(phrases.latency, (tenant.ttft_ms.p50, tenant.ttft_ms.p99, tenant.tpot_ms.p99, tenant.e2e_ms.p99)),
            "-" if tenant.goodput_per_s is None else f"{format_number(tenant.goodput_per_s)}/s",
            *map(phrases.percent_cell, (tenant.slo_attainment, tenant.share, tenant.fair_share)),
        ]
        for name, tenant in result.tenants.items()
    ]
    when_cut = f"--json has the busiest {len(rows)} tenants."
    blocks: list[Block] = [Table(header, rows[:_MAX_GROUPS_ON_PAGE], _MAX_GROUPS_PRINTED, when_cut)]
    if (index := result.fairness_index) is not None:
        blocks.append(Line(f"Jain's fairness index: {index:.3f}, where 1 gives each tenant its fair share"))
    return Card(*blocks, caption=_cut_on_page(len(rows)))


def _cut_on_page(groups: int) -> str:
    return f"The {_MAX_GROUPS_ON_PAGE} with most requests. --json has {groups:,}." * (groups > _MAX_GROUPS_ON_PAGE)


def fleet_sections(result: ReplayResult, recording: Recording | None) -> Blocks:
    """Show what the fleet did: its size over time, its pools, and its prefill queue against theory."""
    if result.scaling:
        yield Section("Scaling", "Replicas over time", _scaling(result, result.scaling, recording))
    pools = Card(_pools_table(result), caption="A batching server is busy long before it is full.")
    yield timeline.section([("", recording.series)], phrases.Clock.of(result), pools) if recording else pools
    if result.queueing:
        yield from sections.queueing_theory([], [([], result.queueing)])


def _pools_table(result: ReplayResult) -> Table:
    rows: list[list[Text]] = [
        [
            Term(name, name.capitalize()),
            _serving_range(result.scaling, name) if result.scaling else f"{pool.replicas:,}",
            phrases.typeset(f"{pool.gpus_per_replica} x {pool.gpu}") if pool.gpu else "ideal",
            pool.scheduler,
            "no limit" if pool.kv_tokens is None else f"{pool.dp} x " * (pool.dp > 1) + f"{pool.kv_tokens:,}",
            (result.scenario.fleet.kv_transfer or "") if name == "decode" else "",
            "never ran" if pool.utilization is None else f"{pool.utilization:.1%}",
        ]
        for name, pool in result.pools.items()
    ]
    header = ["replicas", "GPUs per replica", "scheduler", "KV tokens per replica", "KV link", "time busy"]
    return Table([left("pool"), *header], rows)


def _serving_range(scaling: ScalingFigures, pool_name: str) -> str:
    serving = [count.serving for count in scaling.replicas[pool_name]]
    return phrases.count_range(min(serving), max(serving))


def _scaling(result: ReplayResult, scaling: ScalingFigures, recording: Recording | None) -> Blocks:
    # The result's times are on the trace's clock. The page's charts and text count from the first arrival.
    clock = phrases.Clock.of(result)
    start_s = int(recording.measurement.log.arrival_ns[0]) / NS_PER_S if recording and not clock.start else 0
    missed = [replace(window, start_s=window.start_s - start_s) for window in scaling.missed_windows]
    serving = {name: _serving_range(scaling, name) for name in scaling.replicas}
    sizes = " and ".join(f"{count} {phrases.replica(name)}{'s' * (count != '1')}" for name, count in serving.items())
    price = f", billed at {phrases.dollars(result.cost_per_hour)} an hour on average" if result.cost_per_hour else ""
    yield Line(f"Serving with {sizes}: {format_number(result.gpu_hours)} GPU-hours{price}.")
    if missed:
        yield Line(f"Out of {scaling.windows:,}, {sections.missed_windows(missed, clock)}.")
    elif result.verdict:
        yield Line(f"All {format_count(scaling.windows, 'window')} hold the limits.")
    if recording is None:
        return

    last_change_s = max(counts[-1].time_s for counts in scaling.replicas.values()) - start_s
    time = TimeAxis(max(recording.series.end_s, last_change_s), clock)
    for name, counts in scaling.replicas.items():
        chart = Chart(time, Axis("Replicas", whole=True))
        for window in missed[:_MAX_WINDOWS_SHADED]:
            chart.shade(window.start_s, window.start_s + window.length_s, "Window that misses")
        times_s = [*(max(count.time_s - start_s, 0) for count in counts), time.end_s]
        chart.line("Paid for", times_s, to_the_end([count.paid for count in counts]), color="series-2", steps=True)
        chart.line("Serving", times_s, to_the_end([count.serving for count in counts]), steps=True)
        yield Card(chart, title=f"{phrases.replica(name).capitalize()}s")
    if missed:
        rows = [
            [clock.bare(window.start_s), f"{window.requests:,}", window.name, phrases.latency(window.value_ms)]
            for window in missed[:_MAX_WINDOW_ROWS]
        ]
        table = Table([left(f"from ({clock.name})"), "requests", left("limit"), "value"], rows)
        yield Card(table, title="Windows that miss", caption="--json has the later ones." * (len(missed) > len(rows)))
