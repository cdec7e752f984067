"""Who got what: the classes and tenants, the requests that were turned away, and the pools."""

from collections.abc import Sequence

from fleetfit.report import phrases
from fleetfit.report.html import blocks, words
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.markup import Html
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_count

_MAX_ROWS = 30
_LATENCY_HEADER = ("First token, median", "First token, P99", "Per token, P99", "End to end, P99")
_REASONS = {
    "too-long": "Longer than the length limit",
    "queue-full": "The queue was full",
    "predicted-late": "Its first token was predicted to be late",
    "rate-limited": "Its tenant was over its rate",
    "policy": "Refused by the admission policy",
    "timed-out": "Its client gave up waiting",
}


def classes_section(result: ReplayResult) -> Section | None:
    if not result.classes:
        return None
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
    card = _largest(["Class", "Requests", "Rejected", *_LATENCY_HEADER, "Longest stall"], rows)
    return Section("Classes", "What each class got", None, card)


def tenants_section(result: ReplayResult) -> Section | None:
    if len(result.tenants) < 2:
        return None
    rows = [
        [
            name or "(none)",
            f"{tenant.weight:g}",
            f"{tenant.offered:,}",
            f"{tenant.rejected:,}",
            *map(phrases.latency, (tenant.ttft_ms.p50, tenant.ttft_ms.p99, tenant.tpot_ms.p99, tenant.e2e_ms.p99)),
            *map(_percent, (tenant.slo_attainment, tenant.share, tenant.fair_share)),
        ]
        for name, tenant in result.tenants.items()
    ]
    header = ["Tenant", "Weight", "Requests", "Rejected", *_LATENCY_HEADER, "Within limits", "Share", "Fair share"]
    finding = "A tenant's share is of the service given while requests were still arriving."
    if result.fairness_index is not None:
        finding = f"Jain's fairness index is {result.fairness_index:.3f}, where 1 gives each its fair share. {finding}"
    return Section("Tenants", "What each tenant got", finding, _largest(header, rows))


def rejections_section(result: ReplayResult) -> Section | None:
    if not (result.rejections or result.retries):
        return None
    offered = result.requests.offered
    rows = [
        [_REASONS.get(reason, reason), f"{count:,}", words.percent(count / offered)]
        for reason, count in result.rejections.items()
    ]
    finding = f"{result.requests.rejected:,} of {format_count(offered, 'request')} were not served."
    if result.retries:
        finding += f" Clients made {format_count(result.retries, 'further attempt')}."
    if result.sessions and result.sessions.broken:
        finding += f" That broke {result.sessions.broken:,} of {format_count(result.sessions.measured, 'session')}."
    finding += " The charts of latency show only the requests that were served."
    card = blocks.card(None, blocks.table(["Reason", "Requests", "Of all"], rows)) if rows else None
    return Section("Rejected", "Requests that were turned away", finding, card)


def pools_card(result: ReplayResult) -> Html:
    rows = [
        [
            name.capitalize(),
            f"{pool.replicas:,}",
            words.fleet_title(f"{pool.tp} x {pool.gpu}") if pool.gpu else "ideal",
            pool.scheduler,
            "no limit" if pool.kv_tokens is None else f"{pool.kv_tokens:,} tokens",
            _percent(pool.utilization),
        ]
        for name, pool in result.pools.items()
    ]
    header = ["Pool", "Replicas", "GPUs of each", "Scheduler", "KV memory of each", "Time busy"]
    return blocks.card(None, blocks.table(header, rows), caption="A batching server is busy long before it is full.")


def _largest(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    more = f"The {_MAX_ROWS} with most requests. --json has {len(rows):,}." if len(rows) > _MAX_ROWS else None
    return blocks.card(None, blocks.table(header, rows[:_MAX_ROWS]), caption=more)


def _percent(share: float | None) -> str:
    return "-" if share is None else words.percent(share)
