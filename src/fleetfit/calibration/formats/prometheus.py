"""Reads a fleet's own metrics as runs, one for each stretch in which the same number of pods was up.

The requests are drawn to match the metrics, and each is given the mean latencies of its period. Quantiles are not
read, as the buckets are too coarse for them: vLLM's for TTFT go from 0.1 s to 0.25 s.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from msgspec import structs

from fleetfit.calibration.measurements import Measurement, RequestRun
from fleetfit.errors import InputError
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import MS_PER_S, NS_PER_MS, NS_PER_S, format_count, format_ms
from fleetfit.workload.periods import Periods, ratio
from fleetfit.workload.trace import Floats

# A run starts empty and ends with nothing arriving, so its ends are only load, for this many requests' lifetimes.
_MARGIN_LIFETIMES = 2
# A fit takes so many stretches. Each has at least these periods and requests, and is scored in parts.
_FITTED_STRETCHES, _STRETCH_PERIODS, _STRETCH_REQUESTS = 5, 8, 1_000
_NOTES = (
    "Metrics give each period's mean TTFT and TPOT, timed inside the server, so the network's delay is not in them.",
    "The requests are drawn to match the metrics. Near saturation, TTFT depends on bursts that those do not show.",
)


def read_metrics(name: str, settings: TraceReading) -> list[RequestRun] | None:
    """Return None if the source is not metrics."""
    from fleetfit.workload.metrics import read_counters, trace_of

    if (periods := read_counters(name, settings)) is None:
        return None
    place, counts = name.partition("\n")[0], periods.counts
    ttft_ms, tpot_ms = _means_ms(periods, place)
    trace = trace_of(periods, settings)
    assert trace.reading
    period = np.minimum(trace.arrival_ns // periods.step_ns, len(periods) - 1)
    lifetime_ms = np.nanmean(ttft_ms) + np.nanmean(tpot_ms) * trace.output_tokens.mean()
    # TPOT is counted when a request ends.
    ended = np.minimum((trace.arrival_ns + int(lifetime_ms * NS_PER_MS)) // periods.step_ns, len(periods) - 1)
    margin = math.ceil(_MARGIN_LIFETIMES * lifetime_ms * NS_PER_MS / periods.step_ns)
    pods = counts.get("pods", np.zeros(len(periods))).astype(np.int64)
    edges = [0, *(np.flatnonzero(np.diff(pods)) + 1).tolist(), len(periods)]
    stated = {"hardware.model": next(iter(trace.reading.models))} if len(trace.reading.models) == 1 else {}
    runs = []
    for first, end in pairwise(edges):
        rows = slice(*np.searchsorted(period, (first, end)))
        own = period[rows]
        is_measured = (first + margin <= own) & (own < end - margin) & (counts["unseen"][own] == 0)
        first_ms = np.where(is_measured, ttft_ms[own], np.nan)
        if np.isnan(first_ms).all() or ("pods" in counts and not pods[first]):
            continue
        start = periods.clock.format(periods.start_ns + first * periods.step_ns)
        part = trace.take(rows)
        runs.append(
            RequestRun(
                origin=f"{place}, from {start}" if len(edges) > 2 else place,
                # The flags say how many pods there were, unless that changed or they do not say.
                settings=stated | ({"fleet.replicas": int(pods[first])} if len(edges) > 2 else {}),
                replicas=int(pods[first]) if "pods" in counts and len(edges) == 2 else None,
                tags={"source": "Prometheus"} | ({"engine": periods.engine} if periods.engine else {}),
                trace=replace(
                    part,
                    arrival_ns=part.arrival_ns - first * periods.step_ns,
                    reading=structs.replace(trace.reading, start=start),
                ),
                ttft_ms=first_ms,
                e2e_ms=first_ms + tpot_ms[ended[rows]] * (part.output_tokens - 1),
                period_ns=periods.step_ns,
            )
        )
    if not runs:
        raise InputError(
            f"{place}: the same pods are never up for long enough to compare requests that take "
            f"{format_ms(float(lifetime_ms))}. Give a longer time, or check that the latencies are in seconds."
        )
    unmeasured = len(trace) - sum(int(run.is_measured.sum()) for run in runs)
    note = f"{format_count(unmeasured, 'request')} in a gap, or near a change of pods or an end, are not compared."
    return [replace(run, notes=(*periods.notes, *_NOTES, note)) for run in runs]


def _means_ms(periods: Periods, place: str) -> tuple[Floats, Floats]:
    """Return each period's mean TTFT, which is NaN where it has none, and its mean TPOT."""
    counts, none = periods.counts, np.zeros(len(periods))
    if periods.is_disaggregated:
        raise InputError(
            f"{place} is of prefill and decode workers, whose latencies do not add up to a request's. "
            "Measure this fleet from a client, with --url or a benchmark."
        )
    ttft_ms = MS_PER_S * ratio(counts.get("ttft_s", none), counts.get("ttft_count", none), np.nan)
    tpot_ms = MS_PER_S * ratio(counts.get("tpot_s", none), counts.get("tpot_count", none), np.nan)
    # With speculation, vLLM's gaps between tokens are those between steps. The time spent decoding is always right.
    if "decode_s" in counts:
        tpot_ms = MS_PER_S * ratio(counts["decode_s"], counts["output_tokens"] - counts["requests"], np.nan)
    if not ((ttft_ms > 0).any() and (known := np.flatnonzero(tpot_ms > 0)).size):
        raise InputError(
            f"{place} has no latencies of streamed replies. Give the _sum and _count of time_to_first_token_seconds "
            "and of inter_token_latency_seconds too."
        )
    return np.where(ttft_ms > 0, ttft_ms, np.nan), np.interp(np.arange(len(periods)), known, tpot_ms[known])


def stretches_to_fit(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Replace long runs from metrics with a few stretches of them, from the lightest load to the heaviest."""
    others: list[Measurement] = []
    stretches = []
    for run in measurements:
        if not (isinstance(run, RequestRun) and run.period_ns):
            others.append(run)
            continue
        arrival_ns, tokens = run.trace.arrival_ns, np.cumsum(run.trace.prompt_tokens + run.trace.output_tokens)
        margin_ns = int(_MARGIN_LIFETIMES * np.nanmean(run.e2e_ms) * NS_PER_MS) + run.period_ns
        measured = np.flatnonzero(run.is_measured)
        periods = int(np.ptp(arrival_ns[measured])) // run.period_ns
        parts = max(1, min(periods // _STRETCH_PERIODS, len(measured) // _STRETCH_REQUESTS))
        for rows in np.array_split(measured, parts):
            start_ns, end_ns = int(arrival_ns[rows[0]]), int(arrival_ns[rows[-1]]) + 1
            load = (tokens[rows[-1]] - tokens[rows[0]]) / (end_ns - start_ns) / run.settings.get("fleet.replicas", 1)
            stretches.append((load, run, start_ns, end_ns, margin_ns))
    stretches.sort(key=lambda stretch: stretch[0])
    places = np.linspace(0, len(stretches) - 1, min(len(stretches), _FITTED_STRETCHES)).round().astype(int)
    return [*others, *(_stretch(*stretches[place][1:]) for place in places)]


def _stretch(run: RequestRun, start_ns: int, end_ns: int, margin_ns: int) -> RequestRun:
    arrival_ns = run.trace.arrival_ns
    first, end = np.searchsorted(arrival_ns, (start_ns - margin_ns, end_ns + margin_ns))
    note = f"Up to {_FITTED_STRETCHES} stretches of the metrics are fitted, from light to heavy."
    part = run.part(first, end, (start_ns <= arrival_ns) & (arrival_ns < end_ns), note)
    trace = replace(part.trace, arrival_ns=part.trace.arrival_ns - arrival_ns[first])
    return replace(part, origin=f"{run.origin}, after {start_ns // NS_PER_S:,} s", trace=trace)
