"""The report of `replay`: what one fleet did with the traffic.

A plan's page ends with the same sections, and a comparison's has those on latency.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from fleetfit.analysis.run_log import Measurement
from fleetfit.analysis.summary import RequestFigures
from fleetfit.engine import Role
from fleetfit.report import phrases, sections, timeline, ui
from fleetfit.report.charts import Axis, Chart, LatencyAxis, NamedAxis, StackedBar, TimeAxis, series_color, series_style
from fleetfit.scenario.parsing import METRICS, SESSION, parse_limit
from fleetfit.simulation.recording import PHASES, Breakdown, Recording, tail
from fleetfit.simulation.results import PoolFigures, ReplayResult, ScalingFigures
from fleetfit.units import NS_PER_MS, NS_PER_S, format_bytes, format_count, format_ms, format_number

# The most classes or tenants that the terminal shows, and that the page does.
_MAX_GROUPS_PRINTED = 8
_MAX_GROUPS_ON_PAGE = 30
_MAX_WINDOW_ROWS = 100
_MAX_WINDOWS_SHADED = 300
_STATISTICS: dict[str, ui.Text] = {
    "mean": "mean",
    "p50": ui.Term("p50", "median"),
    "p90": "p90",
    "p99": "p99",
    "max": ui.Term("max", "slowest"),
}
_REJECTION_REASONS = {
    "too-long": "Longer than the length limit",
    "queue-full": "The queue was full",
    "predicted-late": "Its first token was predicted to be late",
    "rate-limited": "Its tenant was over its rate",
    "policy": "Refused by the admission policy",
    "timed-out": "Its client gave up waiting",
}
# Each run has the name that the page calls it by. A lone run has an empty name.
_NamedRuns = Sequence[tuple[str, Recording]]

_DISTRIBUTED = (*METRICS, SESSION)
_DISTRIBUTION_TITLE = "How latency is distributed"
_HOW_TO_READ = "Each step to the right is ten times rarer, so the slowest requests get as much room as the rest."
_MAX_CLASS_LINES = 5
_MAX_CLASSES_COMPARED = 4
_MAX_RUNS_DESCRIBED = 3
# A percentile is placed at its number of nines, so that P90 is at 1 and P99 at 2.
_NINES = {math.log10(2): "P50", 1: "P90", 2: "P99", 3: "P99.9", 4: "P99.99"}
# The name, colour and width of each statistic's line over time.
_LINES_OVER_TIME = {
    "max": ("Slowest", "faint", 1),
    "p99": ("P99", "series-2", 2),
    "p90": ("P90", "series-3", 1.5),
    "p50": ("Median", "series-1", 1.5),
}
_PHASE_WORDS = {
    "queue": "waiting in a queue",
    "prefill": "in prefill, while the prompt is read",
    "transfer": "in KV transfer",
    "decode": "in decode, while tokens are generated",
    "preempted": "preempted: set aside for other requests",
}


def report(result: ReplayResult, recording: Recording | None = None) -> ui.Blocks:
    """The charts need a `recording` of the run, which is made only for the page."""
    yield ui.Headline(phrases.fleet(result), status=_status(result))
    yield from sections.serving(result)
    yield ui.PageOnly([ui.Lead(sections.what_binds(result)), sections.cost(result)])
    yield sections.model_error([result])
    yield from request_sections(result, recording)
    yield from sections.limits(result)
    if not result.verdict and result.worst_five_minutes and result.duration_s > 300:
        windows = result.worst_five_minutes
        worst = (f"{name} {sections.worst_window(window, result)}" for name, window in windows.items())
        yield ui.Line(f"Worst five minutes: {', '.join(worst)}")
    yield from _totals(result)
    yield from fleet_sections(result, recording)
    yield from sections.bill([("", each) for each in result.purchases] * bool(result.scaling))
    yield from sections.remarks(result.warnings, result.notes)


def _status(result: ReplayResult) -> ui.Text:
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
    return ui.Term(("SLO ", ui.Badge(verdict), scope), sections.badge(verdict, result, words + scope))


def _totals(result: ReplayResult) -> ui.Blocks:
    counts, rates = result.requests, result.throughput
    swapped = f", {format_bytes(result.swap.bytes)} swapped" if result.swap.bytes else ""
    others = f"{counts.rejected:,} rejected, {counts.measured:,} measured"
    preemptions = format_count(result.preemptions, "preemption")
    yield ui.Fact("Requests", f"{counts.completed:,}", f"completed, {others}; {preemptions}{swapped}")
    if result.retries:
        yield ui.Line(f"Retries: {result.retries:,}")
    if result.sessions:
        yield ui.Line(f"Sessions: {result.sessions.measured:,} measured, {result.sessions.broken:,} broken")
    yield from sections.prefix_cache(result)
    if rates.requests_per_s is not None and rates.output_tokens_per_s is not None:
        tokens = f"{format_number(rates.output_tokens_per_s)} output tokens/s"
        facts = [ui.Fact("Throughput", format_number(rates.requests_per_s), f"requests/s, {tokens}")]
        if rates.goodput_per_s is not None:
            goodput, within = f"goodput {format_number(rates.goodput_per_s)}/s", f"{result.slo_attainment:.2%}"
            facts.append(ui.Fact("Requests within limits", within, goodput, line="{detail}, {figure} within limits"))
        yield ui.Facts(facts, "; ")


def request_sections(result: ReplayResult, recording: Recording | None) -> ui.Blocks:
    """Show what the requests got: their latency, in all and by class and tenant, and who was turned away."""
    yield ui.PageOnly(_rejections(result))
    table = _latency_table("", result)
    if recording and result.requests.measured:
        yield _distribution(result, recording, table)
        yield from slowest_requests([("", recording)])
        yield _over_time(result, recording)
    else:
        yield table
    if result.classes:
        yield ui.Section("Classes", "What each class got", _classes(result))
    if len(result.tenants) > 1:
        finding = "A tenant's share is of the service given while requests were still arriving."
        yield ui.Section("Tenants", "What each tenant got", _tenants(result), finding)


def _rejections(result: ReplayResult) -> ui.Blocks:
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
    tables = [ui.Table([ui.left("reason"), "requests", "of all"], rows)] if rows else []
    yield ui.Section("Rejected", "Requests that were turned away", tables, finding)


def _latency_table(title: str, figures: ReplayResult | RequestFigures) -> ui.Table:
    latencies = {
        ui.Term(metric, phrases.metric_title(metric)): getattr(figures, f"{metric}_ms")
        for metric in (*METRICS, "queue")
    }
    if isinstance(figures, ReplayResult) and (sessions := figures.sessions) and sessions.time_ms.mean is not None:
        whole = sessions.measured - sessions.broken
        latencies[ui.Term("session", f"Session time, of {format_count(whole, 'session')}")] = sessions.time_ms
    rows: list[list[ui.Text]] = []
    for name, each in latencies.items():
        cells = [*(phrases.latency(getattr(each, key)) for key in _STATISTICS), phrases.interval(each.p99_interval)]
        rows.append([name, *(["no samples"] if each.mean is None else cells)])
    return ui.Table([ui.left(ui.Span(title)), *_STATISTICS.values(), "p99, 95% interval"], rows)


def _classes(result: ReplayResult) -> ui.Blocks:
    busiest_first = sorted(result.classes.items(), key=lambda item: -item[1].requests.offered)
    rows: list[ui.Row] = [
        {
            ui.left("class"): name or "(none)",
            "requests": f"{figures.requests.offered:,}",
            "rejected": f"{figures.requests.rejected:,}",
            "first token, median": phrases.latency(figures.ttft_ms.p50),
            "first token, P99": phrases.latency(figures.ttft_ms.p99),
            "per token, P99": phrases.latency(figures.tpot_ms.p99),
            "end to end, P99": phrases.latency(figures.e2e_ms.p99),
            "longest stall": phrases.latency(figures.itl_ms.max),
        }
        for name, figures in busiest_first[:_MAX_GROUPS_ON_PAGE]
    ]
    yield ui.PageOnly(ui.Card(ui.Table.of(rows), caption=_cut_on_page(len(result.classes))))
    tables: list[ui.Block] = [
        _latency_table(f"{name} ({figures.requests.measured:,})", figures)
        for name, figures in list(result.classes.items())[:_MAX_GROUPS_PRINTED]
    ]
    if (others := len(result.classes) - len(tables)) > 0:
        tables.append(ui.Line(f"--json has the other {others} classes."))
    yield ui.Folded(tables, "Each class in full")


def _tenants(result: ReplayResult) -> ui.Card:
    rows: list[ui.Row] = [
        {
            ui.left("tenant"): name or "(none)",
            "weight": f"{tenant.weight:g}",
            "requests": f"{tenant.offered:,}",
            "rejected": f"{tenant.rejected:,}",
            ui.Column("first token, median", page_only=True): phrases.latency(tenant.ttft_ms.p50),
            ui.Term("ttft.p99", "first token, P99"): phrases.latency(tenant.ttft_ms.p99),
            ui.Term("tpot.p99", "per token, P99"): phrases.latency(tenant.tpot_ms.p99),
            ui.Column("end to end, P99", page_only=True): phrases.latency(tenant.e2e_ms.p99),
            "goodput": "-" if tenant.goodput_per_s is None else f"{format_number(tenant.goodput_per_s)}/s",
            ui.Column("within limits", page_only=True): phrases.percent_cell(tenant.slo_attainment),
            "share": phrases.percent_cell(tenant.share),
            "fair share": phrases.percent_cell(tenant.fair_share),
        }
        for name, tenant in result.tenants.items()
    ]
    when_cut = f"--json has the busiest {len(rows)} tenants."
    blocks: list[ui.Block] = [ui.Table.of(rows[:_MAX_GROUPS_ON_PAGE], _MAX_GROUPS_PRINTED, when_cut)]
    if (index := result.fairness_index) is not None:
        blocks.append(ui.Line(f"Jain's fairness index: {index:.3f}, where 1 gives each tenant its fair share"))
    return ui.Card(blocks, caption=_cut_on_page(len(rows)))


def _cut_on_page(groups: int) -> str:
    return f"The {_MAX_GROUPS_ON_PAGE} with most requests. --json has {groups:,}." * (groups > _MAX_GROUPS_ON_PAGE)


def fleet_sections(result: ReplayResult, recording: Recording | None) -> ui.Blocks:
    """Show what the fleet did: its size over time, its pools, and its prefill queue against theory."""
    if result.scaling:
        yield ui.Section("Scaling", "Replicas over time", _scaling(result, result.scaling, recording))
    table = ui.Table.of([_pool_row(result, role, pool) for role, pool in result.pools.items()])
    pools = ui.Card(table, caption="A batching server is busy long before it is full.")
    yield timeline.section([("", recording.series)], phrases.Clock.of(result), pools) if recording else pools
    if result.queueing:
        yield from sections.queueing_theory([({}, result.queueing)])


def _pool_row(result: ReplayResult, role: Role, pool: PoolFigures) -> ui.Row:
    kv_tokens = "no limit" if pool.kv_tokens is None else f"{pool.dp} x " * (pool.dp > 1) + f"{pool.kv_tokens:,}"
    return {
        ui.left("pool"): ui.Term(role, role.capitalize()),
        "replicas": _serving_range(result.scaling, role) if result.scaling else f"{pool.replicas:,}",
        "GPUs per replica": phrases.typeset(f"{pool.gpus_per_replica} x {pool.gpu}") if pool.gpu else "ideal",
        "scheduler": pool.scheduler,
        "KV tokens per replica": kv_tokens,
        "KV link": (result.scenario.fleet.kv_transfer or "") if role == "decode" else "",
        "time busy": "never ran" if pool.utilization is None else f"{pool.utilization:.1%}",
    }


def _serving_range(scaling: ScalingFigures, pool_name: str) -> str:
    serving = [count.serving for count in scaling.replicas[pool_name]]
    return phrases.span(min(serving), max(serving))


def _scaling(result: ReplayResult, scaling: ScalingFigures, recording: Recording | None) -> ui.Blocks:
    # The result's times are on the trace's clock. The page's charts and text count from the first arrival.
    clock = phrases.Clock.of(result)
    start_s = int(recording.measurement.log.arrival_ns[0]) / NS_PER_S if recording and not clock.start else 0
    missed = [replace(window, start_s=window.start_s - start_s) for window in scaling.missed_windows]
    serving = {name: _serving_range(scaling, name) for name in scaling.replicas}
    sizes = " and ".join(f"{count} {phrases.replica(name)}{'s' * (count != '1')}" for name, count in serving.items())
    price = f", billed at {phrases.dollars(result.cost_per_hour)} an hour on average" if result.cost_per_hour else ""
    yield ui.Line(f"Serving with {sizes}: {format_number(result.gpu_hours)} GPU-hours{price}.")
    if missed:
        yield ui.Line(f"Out of {scaling.windows:,}, {sections.missed_windows(missed, clock)}.")
    elif result.verdict:
        yield ui.Line(f"All {format_count(scaling.windows, 'window')} hold the limits.")
    if recording is None:
        return

    last_change_s = max(counts[-1].time_s for counts in scaling.replicas.values()) - start_s
    time = TimeAxis(max(recording.series.end_s, last_change_s), clock)
    for name, counts in scaling.replicas.items():
        chart = Chart(time, Axis("Replicas", whole=True))
        for window in missed[:_MAX_WINDOWS_SHADED]:
            chart.shade(window.start_s, window.start_s + window.length_s, "Window that misses")
        times_s = [*(max(count.time_s - start_s, 0) for count in counts), time.end_s]
        chart.line("Paid for", times_s, [count.paid for count in counts], "series-2", steps=True)
        chart.line("Serving", times_s, [count.serving for count in counts], steps=True)
        yield ui.Card(chart, title=f"{phrases.replica(name).capitalize()}s")
    if missed:
        rows = [
            [clock.bare(window.start_s), f"{window.requests:,}", window.name, phrases.latency(window.value_ms)]
            for window in missed[:_MAX_WINDOW_ROWS]
        ]
        table = ui.Table([ui.left(f"from ({clock.name})"), "requests", ui.left("limit"), "value"], rows)
        yield ui.Card(
            table, title="Windows that miss", caption="--json has the later ones." * (len(missed) > len(rows))
        )


def _distribution(result: ReplayResult, recording: Recording, table: ui.Table) -> ui.Section:
    """Chart latency against percentile for one run, with a line for each class, above its table of latencies."""
    measurement, ttft = recording.measurement, result.ttft_ms
    classes: Sequence[str] = measurement.log.class_names
    classes = classes if 1 < len(classes) <= _MAX_CLASS_LINES else ()
    lines = [("All requests", measurement, None), *((name, measurement, name) for name in classes)]
    cards = [card for metric in _DISTRIBUTED for card in _percentile_chart(metric, lines, result)]
    finding = (
        f"Half the {phrases.requests(result)} get their first token within {format_ms(ttft.p50)}, "
        f"and 99% within {format_ms(ttft.p99)}; the slowest waits {format_ms(ttft.max)}. "
        f"{_HOW_TO_READ}{_which_seed(result)}"
    )
    return ui.Section("Latency", _DISTRIBUTION_TITLE, [ui.Columns(cards), table], finding)


def distributions(runs: _NamedRuns, first: ReplayResult) -> ui.Section:
    """Chart latency against percentile with a line for each run, class by class where they share a few."""
    logs = [recording.measurement.log for _, recording in runs]
    shared = [name for name in logs[0].class_names if all(name in log.class_names for log in logs)]
    classes: Sequence[str | None] = shared if 1 < len(shared) <= _MAX_CLASSES_COMPARED else [None]
    cards = [
        card
        for class_name in classes
        for metric in (("ttft", "e2e") if class_name else _DISTRIBUTED)
        for card in _percentile_chart(metric, [(name, run.measurement, class_name) for name, run in runs], first)
    ]
    return ui.Section("Latency", _DISTRIBUTION_TITLE, ui.Columns(cards), _HOW_TO_READ + _which_seed(first))


def _which_seed(result: ReplayResult) -> str:
    return " Charts show the first seed." if result.scenario.workload.seeds > 1 else ""


def _percentile_chart(
    metric: str, lines: Sequence[tuple[str, Measurement, str | None]], result: ReplayResult
) -> ui.Blocks:
    """Each line is a name, a measurement and a class. The result's limits on those classes are marked."""
    if metric == SESSION and not result.sessions:
        return
    curves = [tail(measurement, metric, class_name) for _, measurement, class_name in lines]
    if not any(curves):
        return
    percentiles = NamedAxis("Percentile", _NINES, lambda nines: f"P{100 - 100 * 10**-nines:.4g}", margin=0.08)
    chart = Chart(percentiles, LatencyAxis())
    for index, curve in enumerate(curves):
        if curve:
            chart.line(lines[index][0], curve.nines, curve.values_ms, **series_style(index))
    classes = [class_name for *_, class_name in lines]
    for limit in map(parse_limit, result.scenario.slo.limits):
        if limit.metric != metric or limit.class_name not in (None, *classes):
            continue
        if limit.percentile and limit.percentile < 100:
            nines, limit_ms = -math.log10(1 - limit.percentile / 100), limit.limit_ns / NS_PER_MS
            is_one_line = limit.class_name and classes.count(limit.class_name) == 1
            name = f"Limit for {limit.class_name}" if is_one_line else "Limit"
            color = series_color(classes.index(limit.class_name)) if is_one_line else "ink"
            chart.points(name, [nines], [limit_ms], [limit.name], color, "diamond", size=12)
    yield ui.Card(chart, title=phrases.metric_title(metric) + (f": {classes[0]}" if classes[0] else ""))


def slowest_requests(runs: _NamedRuns) -> ui.Blocks:
    """Show where the slowest requests spent their time. Those of a lone run are set beside all its requests."""
    runs = [(name, recording) for name, recording in runs if recording.phases]
    if not runs:
        return
    caption = "Mean times. Queue includes the front end's delay and any wait for a decode replica."
    cards = []
    for metric in ("ttft", "e2e"):
        bars = [_phase_bar(name or "Slowest 1%", run.phases[metric]["slowest"]) for name, run in runs]
        bars += [_phase_bar("All requests", run.phases[metric]["all"]) for name, run in runs if not name]
        cards.append(ui.Card(bars, title=phrases.metric_title(metric), caption=caption))
    findings = (_longest_phase(name, run.phases["ttft"]["slowest"]) for name, run in runs[:_MAX_RUNS_DESCRIBED])
    yield ui.Section("Slowest 1%", "Where the slowest 1% spent their time", ui.Columns(cards), " ".join(findings))


def _phase_bar(name: str, breakdown: Breakdown) -> StackedBar:
    total_ms = sum(breakdown.phases_ms.values())
    parts = [
        (f"{phase.capitalize()} {format_ms(span_ms)}", phase, span_ms / total_ms)
        for phase, span_ms in breakdown.phases_ms.items()
        if span_ms > 1e-6 * total_ms
    ]
    return StackedBar(name, format_ms(total_ms), parts)


def _longest_phase(name: str, slowest: Breakdown) -> str:
    total_ms = sum(slowest.phases_ms.values())
    phase = max(PHASES, key=slowest.phases_ms.__getitem__)
    return (
        f"{f'With {name}, the' if name else 'The'} slowest 1% wait {format_ms(total_ms)} for a first token, "
        f"{phrases.percent(slowest.phases_ms[phase] / total_ms)} of it {_PHASE_WORDS[phase]}."
    )


def _over_time(result: ReplayResult, recording: Recording) -> ui.Section:
    """Chart each metric's percentiles by time of arrival, with its limits and its worst five minutes."""
    windows = recording.windows
    count = len(windows.values_ms["ttft"]["max"])
    edges_s = [windows.start_s + index * windows.window_s for index in range(count + 1)]
    limits_ms = {check.name: check.limit_ms for check in result.limits}
    # With several seeds, the result's worst window may be that of a seed which is not charted.
    worst, clock = recording.worst_five_minutes, phrases.Clock.of(result)
    worst = {name: window for name, window in worst.items() if edges_s[-1] - edges_s[0] > window.length_s}

    cards = {}
    for metric, statistics in windows.values_ms.items():
        if all(value is None for value in statistics["max"]):
            continue
        chart = Chart(TimeAxis(edges_s[-1], clock), LatencyAxis())
        for statistic, (name, color, width) in _LINES_OVER_TIME.items():
            chart.line(name, edges_s, statistics[statistic], color, width=width, steps=True)
        for name, limit_ms in limits_ms.items():
            if ":" not in name and name.startswith(f"{metric}."):
                chart.level(limit_ms, f"{name.partition('.')[2].capitalize()} limit")
        for name, window in worst.items():
            if _chart_of(name) == metric:
                label = f"Worst five minutes of {name}, from {clock.text(window.start_s)}"
                chart.shade(window.start_s, min(window.start_s + window.length_s, edges_s[-1]), label)
        cards[metric] = ui.Card(chart, title=phrases.metric_title(metric))

    step = format_ms(windows.window_s * 1e3)
    finding = f"Each step of a line shows the requests that arrived within {step}.{_which_seed(result)}"
    first = "ttft"
    if worst:
        name = max(worst, key=lambda name: worst[name].value_ms / limits_ms.get(name, math.inf))
        value_ms, against = worst[name].value_ms, ""
        first = _chart_of(name)
        if name in limits_ms:
            against = f", {'over' if value_ms > limits_ms[name] else 'within'} its {format_ms(limits_ms[name])} limit"
        finding = (
            f"In its worst five minutes, from {clock.text(worst[name].start_s)}, "
            f"{phrases.limit_words(name)} is {phrases.latency(value_ms)}{against}. {finding}"
        )
    # The large chart is the one that the finding is about.
    large = cards.pop(first if first in cards else "ttft")
    return ui.Section("Over time", "Latency over time", [large, ui.Columns(list(cards.values()))], finding)


def _chart_of(limit_name: str) -> str:
    """Return the metric whose chart over time is the nearest to this limit's."""
    metric = limit_name.rpartition(":")[2].partition(".")[0]
    return {"itl": "tpot", "queue": "ttft", SESSION: "e2e"}.get(metric, metric)
