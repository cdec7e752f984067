"""What each tenant got, and how fairly the fleet was shared."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.samples import Floats, RequestSamples
from fleetfit.analysis.summary import Latency, duration_s, latency
from fleetfit.analysis.verdicts import within_limits
from fleetfit.scenario.languages.slo import Limit

MAX_TENANTS_LISTED = 100
# As the virtual token counter prices them, against a prompt token.
_OUTPUT_PRICE = 2


class TenantFigures(Struct, frozen=True, kw_only=True):
    """Of the measured requests. Shares are of the service given while requests were still arriving."""

    weight: float
    offered: int
    rejected: int
    ttft_ms: Latency
    tpot_ms: Latency
    e2e_ms: Latency
    goodput_per_s: float | None
    slo_attainment: float | None
    share: float | None
    fair_share: float | None


def tenant_figures(
    measurement: Measurement, limits: Sequence[Limit], weights_by_name: Mapping[str, float], *, steady: bool
) -> tuple[dict[str, TenantFigures], float | None]:
    """Those of the busiest tenants, and Jain's index over all."""
    log, rows = measurement.log, measurement.rows
    column = log.trace.labels.get("tenant")
    if column is None:
        return {}, None
    weights = np.array([weights_by_name.get(name, 1.0) for name in column.names])
    given, wanted = _service(measurement, len(weights))
    total = float(given.sum())
    fair = fair_shares(wanted, weights, total)
    codes, good = column.codes[rows], within_limits(log, limits)[rows]
    seconds = duration_s(measurement, steady=steady)
    offered = np.bincount(codes, minlength=len(weights))
    order, ends = np.argsort(codes, kind="stable"), np.cumsum(offered)
    figures = {}
    for code in np.argsort(-offered, kind="stable")[: min(MAX_TENANTS_LISTED, np.count_nonzero(offered))].tolist():
        own = order[ends[code] - offered[code] : ends[code]]
        edges = np.searchsorted(own, measurement.edges)
        ttft, tpot, e2e = (
            latency(RequestSamples(log.latency_ns(metric, own + rows.start), edges))
            for metric in ("ttft", "tpot", "e2e")
        )
        figures[column.names[code]] = TenantFigures(
            weight=float(weights[code]),
            offered=len(own),
            rejected=int(measurement.rejected[own].sum()),
            ttft_ms=ttft,
            tpot_ms=tpot,
            e2e_ms=e2e,
            goodput_per_s=int(good[own].sum()) / seconds if limits and seconds else None,
            slo_attainment=float(good[own].mean()) if limits else None,
            share=float(given[code]) / total if total else None,
            fair_share=float(fair[code]) / total if total else None,
        )
    return figures, jain_index(given[fair > 0] / fair[fair > 0]) if total else None


def jain_index(values: Floats) -> float:
    return float(values.sum() ** 2 / (len(values) * (values**2).sum()))


def fair_shares(wanted: Floats, weights: Floats, total: float) -> Floats:
    """Weighted max-min fairness: nobody gets more than they want, and the rest goes by weight."""
    order = np.argsort(wanted / weights)
    left = total - (np.cumsum(wanted[order]) - wanted[order])
    levels = left / np.cumsum(weights[order][::-1])[::-1]
    return np.minimum(wanted, weights * float(levels.max()))


def _service(measurement: Measurement, tenants: int) -> tuple[Floats, Floats]:
    """What each tenant got and wanted in the measured time. A run that is later drained serves everyone in full."""
    log = measurement.log
    start_ns, stop_ns = int(measurement.arrival_ns[0]), int(measurement.arrival_ns[-1])
    ended = (log.end_ns > start_ns) & (log.end_ns <= stop_ns)
    if not ended.any():
        ended = log.end_ns > start_ns
    asked = (log.arrival_ns <= stop_ns) & ((log.arrival_ns >= start_ns) | (log.end_ns > start_ns))
    tokens = log.trace.prompt_tokens + _OUTPUT_PRICE * np.where(
        log.served, log.generated_tokens, log.trace.output_tokens
    )
    codes = log.trace.labels["tenant"].codes
    given, wanted = (np.bincount(codes, tokens * rows, tenants).astype(np.float64) for rows in (ended, asked))
    return given, wanted
