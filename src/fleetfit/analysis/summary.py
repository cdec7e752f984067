"""The figures of a run, of its classes and of its tenants. Field names are the JSON keys."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.analysis.intervals import RequestSamples, Samples, interval, quantile, statistic
from fleetfit.analysis.run_log import REJECTED, TRUNCATED, Measurement
from fleetfit.analysis.verdicts import within_limits
from fleetfit.engine import REASON_NAMES
from fleetfit.scenario.parsing import METRICS, SESSION, Limit
from fleetfit.units import NS_PER_MS, NS_PER_S
from fleetfit.workload.trace import Floats

MAX_TENANTS_LISTED = 100
# An output token counts as this many prompt tokens, as it does for the fair scheduler.
_OUTPUT_PRICE = 2


class Latency(Struct, frozen=True, kw_only=True):
    """A latency of the served requests, in milliseconds. Without samples every field is None."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    p99_interval: tuple[float, float] | None = None


class RequestCounts(Struct, frozen=True, kw_only=True):
    """`completed` includes `truncated`. `measured` are the completed ones behind the latency figures."""

    offered: int
    completed: int
    rejected: int
    measured: int
    truncated: int


class Throughput(Struct, frozen=True, kw_only=True):
    requests_per_s: float | None
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None
    goodput_per_s: float | None


class RequestFigures(Struct, frozen=True, kw_only=True):
    """The counts and latencies of all requests, or of one class."""

    requests: RequestCounts
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    e2e_ms: Latency
    queue_ms: Latency


class SessionFigures(Struct, frozen=True, kw_only=True):
    """A broken session has a request that was not served, and no time."""

    measured: int
    broken: int
    time_ms: Latency


class TenantFigures(Struct, frozen=True, kw_only=True):
    """One tenant's measured requests. Its shares are of the service given while requests were still arriving."""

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


def request_figures(measurement: Measurement, class_name: str | None = None) -> RequestFigures:
    log = measurement.log
    status = log.status if class_name is None else log.status[log.in_class(class_name)]
    rejected = int(np.count_nonzero(status == REJECTED))
    counts = RequestCounts(
        offered=len(status),
        completed=len(status) - rejected,
        rejected=rejected,
        measured=int(np.count_nonzero(measurement.in_class(class_name) & ~measurement.rejected)),
        truncated=int(np.count_nonzero(status == TRUNCATED)),
    )
    latencies = {f"{metric}_ms": _latency(measurement, metric, class_name) for metric in (*METRICS, "queue")}
    return RequestFigures(requests=counts, **latencies)


def session_figures(measurement: Measurement) -> SessionFigures | None:
    if "session" not in measurement.log.trace.labels:
        return None
    times_ns, is_first = measurement.log.session_times
    times_ns = times_ns[measurement.rows][is_first[measurement.rows]]
    broken = int(np.isinf(times_ns).sum())
    return SessionFigures(measured=len(times_ns), broken=broken, time_ms=latency(measurement.samples(SESSION)))


def rejections(measurement: Measurement) -> dict[str, int]:
    counts = np.bincount(measurement.log.reason[measurement.log.reason > 0]).tolist()
    return {REASON_NAMES[code]: count for code, count in enumerate(counts) if count}


def prefix_hit_rate(measurement: Measurement) -> float | None:
    log, rows = measurement.log, measurement.rows
    # A retry finds what its own earlier attempt left in the cache.
    counted = _served_at_first_attempt(measurement)
    prompt_tokens = int(log.trace.prompt_tokens[rows].sum(where=counted, dtype=np.int64))
    return int(log.cached_tokens[rows].sum(where=counted, dtype=np.int64)) / prompt_tokens if prompt_tokens else None


def duration_s(measurement: Measurement, *, steady: bool) -> float:
    """Return the time from the first measured arrival to the last end, or in a steady state to the last arrival."""
    last_ns = int(measurement.arrival_ns[-1])
    if not steady:
        last_ns = max(last_ns, int(measurement.log.end_ns[measurement.rows].max()))
    return (last_ns - int(measurement.arrival_ns[0])) / NS_PER_S


def throughput(measurement: Measurement, limits: Sequence[Limit], *, steady: bool) -> Throughput:
    log = measurement.log
    measured = np.zeros(len(log), np.bool_)
    measured[measurement.rows] = ~measurement.rejected
    counted = measured
    if steady:
        # Only what ends within the measured time counts, so that an overloaded fleet shows its capacity.
        counted = (log.end_ns > measurement.arrival_ns[0]) & (log.end_ns <= measurement.arrival_ns[-1])
    seconds = duration_s(measurement, steady=steady)

    def per_s(amounts: NDArray[np.bool_] | NDArray[np.int32]) -> float | None:
        return int(amounts.sum(where=counted, dtype=np.int64)) / seconds if seconds > 0 else None

    return Throughput(
        requests_per_s=per_s(counted),
        prompt_tokens_per_s=per_s(log.trace.prompt_tokens),
        output_tokens_per_s=per_s(log.generated_tokens),
        goodput_per_s=per_s(within_limits(log, limits) & measured) if limits else None,
    )


def _latency(measurement: Measurement, metric: str, class_name: str | None) -> Latency:
    samples = measurement.samples(metric, class_name, keep=False)
    if metric != "itl":
        return latency(samples)
    gaps_ns = measurement.log.max_gap_ns[measurement.rows]
    if class_name is not None:
        gaps_ns = gaps_ns[measurement.in_class(class_name)]
    longest_ns: float = int(gaps_ns.max(initial=0))
    if samples.count and not _served_at_first_attempt(measurement).all():
        # An attempt that was given up leaves its gaps in the histogram alone.
        longest_ns = max(longest_ns, quantile(samples, 1))
    return latency(samples, longest_ns / NS_PER_MS)


def _served_at_first_attempt(measurement: Measurement) -> NDArray[np.bool_]:
    return ~measurement.rejected & (measurement.log.attempts[measurement.rows] <= 1)


def latency(samples: Samples, most_ms: float | None = None) -> Latency:
    """Summarise the samples. If they are binned, `most_ms` gives their exact maximum."""
    mean_ns = statistic(samples, None)
    if mean_ns is None:
        return Latency()
    most_ms = most_ms or quantile(samples, 1) / NS_PER_MS
    p50, p90, p95, p99 = (min(quantile(samples, share) / NS_PER_MS, most_ms) for share in (0.5, 0.9, 0.95, 0.99))
    bounds_ns = interval(samples, 99)
    bounds_ms = bounds_ns and (bounds_ns[0] / NS_PER_MS, bounds_ns[1] / NS_PER_MS)
    return Latency(mean=mean_ns / NS_PER_MS, p50=p50, p90=p90, p95=p95, p99=p99, max=most_ms, p99_interval=bounds_ms)


def tenant_figures(
    measurement: Measurement, limits: Sequence[Limit], weights_by_name: Mapping[str, float], *, steady: bool
) -> tuple[dict[str, TenantFigures], float | None]:
    """Return the figures of the busiest tenants, and Jain's fairness index over all of them."""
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
    """Share out `total` by weighted max-min fairness: nobody gets more than they want, and the rest goes by weight."""
    order = np.argsort(wanted / weights)
    left = total - (np.cumsum(wanted[order]) - wanted[order])
    levels = left / np.cumsum(weights[order][::-1])[::-1]
    return np.minimum(wanted, weights * float(levels.max()))


def _service(measurement: Measurement, tenants: int) -> tuple[Floats, Floats]:
    """Return what each tenant got and wanted in the measured time. Over a drained run everyone is served in full."""
    log = measurement.log
    start_ns, stop_ns = int(measurement.arrival_ns[0]), int(measurement.arrival_ns[-1])
    ended = (log.end_ns > start_ns) & (log.end_ns <= stop_ns)
    if not ended.any():
        ended = log.end_ns > start_ns
    asked = (log.arrival_ns <= stop_ns) & ((log.arrival_ns >= start_ns) | (log.end_ns > start_ns))
    output_tokens = np.where(log.served, log.generated_tokens, log.trace.output_tokens)
    tokens = log.trace.prompt_tokens + _OUTPUT_PRICE * output_tokens
    codes = log.trace.labels["tenant"].codes
    given, wanted = (np.bincount(codes, tokens * rows, tenants).astype(np.float64) for rows in (ended, asked))
    return given, wanted
