"""Who got what: the pools, and the classes and tenants of the requests."""

from collections.abc import Mapping

from fleetfit.analysis.summary import RequestFigures
from fleetfit.report import phrases
from fleetfit.report.html import blocks, words
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.markup import Html
from fleetfit.simulation.results import ReplayResult

_MAX_ROWS = 30


def groups_section(result: ReplayResult) -> Section | None:
    cards = [_groups_card("Class", result.classes)] if result.classes else []
    return Section("Classes", "Classes", None, cards) if cards else None


def _groups_card(kind: str, groups: Mapping[str, RequestFigures]) -> Html:
    names = sorted(groups, key=lambda name: -groups[name].requests.offered)
    rows = [
        [
            name,
            f"{figures.requests.offered:,}",
            f"{figures.requests.rejected:,}",
            *map(
                phrases.latency,
                (figures.ttft_ms.p50, figures.ttft_ms.p99, figures.tpot_ms.p99, figures.e2e_ms.p99, figures.itl_ms.max),
            ),
        ]
        for name in names[:_MAX_ROWS]
        for figures in [groups[name]]
    ]
    header = [
        kind,
        "Requests",
        "Rejected",
        "First token, median",
        "First token, P99",
        "Per token, P99",
        "End to end, P99",
        "Longest stall",
    ]
    more = f"The {_MAX_ROWS} largest of {len(names):,}. --json has them all." if len(names) > _MAX_ROWS else None
    return blocks.card(None, blocks.table(header, rows), caption=more)


def pools_card(result: ReplayResult) -> Html:
    rows = [
        [
            name.capitalize(),
            f"{pool.replicas:,}",
            f"{pool.tp} x {pool.gpu}" if pool.gpu else "ideal",
            pool.scheduler,
            "no limit" if pool.kv_tokens is None else f"{pool.kv_tokens:,} tokens",
            "-" if pool.utilization is None else words.percent(pool.utilization),
        ]
        for name, pool in result.pools.items()
    ]
    header = ["Pool", "Replicas", "GPUs of each", "Scheduler", "KV memory of each", "Time busy"]
    return blocks.card(None, blocks.table(header, rows), caption="A batching server is busy long before it is full.")
