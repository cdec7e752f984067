"""Reads the measurements that need no benchmark tool: a table of requests, a table of loads, and a fleet's metrics."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs

from fleetfit.calibration.formats.document import MAX_NUMBER, Document, Record
from fleetfit.calibration.measurements import (
    DEPLOYMENT_COLUMNS,
    MARGIN_LIFETIMES,
    SERVER_SPELLINGS,
    LoadPoint,
    RequestRun,
    mix_of_mean,
    mix_of_spread,
)
from fleetfit.errors import MAX_REQUEST_TOKENS, MAX_SPAN_S, InputError
from fleetfit.scenario.keys import NAMED_SETTINGS, POOL_SECTIONS, SETTINGS
from fleetfit.scenario.parsing import plain_number
from fleetfit.scenario.settings import FILE_SETTINGS, TABLE_SETTINGS, TraceReading
from fleetfit.text import column_key
from fleetfit.units import MS_PER_S, NS_PER_MS, format_count, format_ms
from fleetfit.workload import read_trace
from fleetfit.workload.periods import Periods, ratio
from fleetfit.workload.trace import Floats

# A table of requests is a trace with `ttft_ms` and `e2e_ms`, as --requests writes it.

_STATUSES_WITH_WHOLE_OUTPUT = ("", "completed", "ok", "success", "200")


def is_request_table(document: Document) -> bool:
    from fleetfit.workload.read.columns import is_trace_header

    is_timed = document.has("ttft_ms") or document.has("e2e_ms")
    return document.has("arrival_s") or (is_timed and is_trace_header(document.names, TraceReading()))


def read_request_table(document: Document) -> Iterator[RequestRun]:
    from fleetfit.workload.read.cells import SKIPPING_HINT

    spelt = {column_key(name): name for name in document.names}
    ttft, e2e, status, replica = (spelt.get(column_key(n), n) for n in ("ttft_ms", "e2e_ms", "status", "replica"))
    if not document.has(ttft) and not document.has(e2e):
        raise InputError(
            f"{document.header_place}: no column ttft_ms or e2e_ms. Add the latencies that were measured, in ms."
        )
    stated = {name: getattr(document.settings, name) for name in TABLE_SETTINGS}
    try:
        trace = read_trace(document.path, TraceReading(all_models=True, **stated))
    except InputError as error:
        # Skipping the row is no remedy here, because the load would then not be the measured one.
        raise InputError(str(error).removesuffix(SKIPPING_HINT)) from None
    rows = document.records
    latencies_ms = np.array([_request_latencies_ms(row, ttft, e2e) for row in rows])
    unfinished = np.array([row.text(status).lower() not in _STATUSES_WITH_WHOLE_OUTPUT for row in rows])
    latencies_ms[unfinished] = np.nan
    unmeasured = np.isnan(latencies_ms).all(axis=1)
    if unmeasured.all():
        raise InputError(f"{document.path}: no completed request has a ttft_ms or an e2e_ms. Fill them in.")

    notes = [*trace.notes]
    for name, is_blank in zip((ttft, e2e), np.isnan(latencies_ms).all(axis=0), strict=True):
        if is_blank:
            notes.append(f"No request has {name}, so it is not fitted.")
    reasons = {"a status other than completed": unfinished, "blank latencies": unmeasured & ~unfinished}
    for reason, chosen in reasons.items():
        if chosen.any():
            notes.append(f"{format_count(int(chosen.sum()), 'request')} with {reason}: counted as load, not fitted.")
    # The trace is in order of arrival and may have left rows out, so the latencies follow its rows.
    ttft_ms, e2e_ms = (latencies_ms if trace.input_row is None else latencies_ms[trace.input_row]).T
    replicas = len({row.text(replica) for row in rows} - {"", "-1"}) or None
    yield RequestRun(
        trace=trace, ttft_ms=ttft_ms, e2e_ms=e2e_ms, replicas=replicas, origin=document.path, notes=tuple(notes)
    )


def _request_latencies_ms(row: Record, ttft: str, e2e: str) -> tuple[float, float]:
    ttft_ms, e2e_ms = (_time_ms(row, name, MAX_SPAN_S * MS_PER_S) if name in row else math.nan for name in (ttft, e2e))
    if e2e_ms < ttft_ms:
        raise row.error(e2e, f"is less than {ttft}", "Give both in milliseconds from the request's arrival.")
    return ttft_ms, e2e_ms


def _time_ms(row: Record, name: str, longest_ms: float = MAX_NUMBER) -> float:
    if (value_ms := row.number(name, 0, longest_ms)) == 0:
        raise row.error(name, "is no time at all", "Leave it blank if it was not measured.")
    return value_ms


# A table of loads has one row for each load, with its settings and the statistics of its latencies.

_REQUESTS_PER_CLIENT = 10
# These two match column keys, which have no spaces or underscores.
_LATENCY = re.compile(r"(ttft|tpot|itl|e2e)(mean|median|p\d\d?(?:\.\d+)?)ms")
_METRIC = re.compile(r"ttft|tpot|e2e|^itl")
_TAGS = (
    *("group", "source", "sweep", "engine", "version", "dtype", "length_distribution", "output_tokens_per_s"),
    *DEPLOYMENT_COLUMNS,
)
_READ_APART = ("arrival", "prompt_tokens", "output_tokens")
# This maps each column that is simply a setting to the setting's dotted key.
_SETTING_KEYS = {
    name: setting.key
    for name, setting in NAMED_SETTINGS.items()
    if name not in (*_TAGS, *_READ_APART, *FILE_SETTINGS, "trace", "gpus", "preset")
    and not setting.key.startswith("slo.")
} | {"prefill_workers": "fleet.prefill", "decode_workers": "fleet.decode"}
_SETTING_KEYS |= {key.replace("_server.", "_"): key for key in SETTINGS if key.startswith(tuple(POOL_SECTIONS))}
# This maps the key of each column that we know to our name for it.
_OUR_NAMES = {column_key(name): name for name in (*_TAGS, *_READ_APART, *_SETTING_KEYS)} | {
    column_key(theirs): ours for theirs, ours in SERVER_SPELLINGS.items()
}
_TOTALS = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
# These are the forms of the column length_distribution.
_UNIFORM = re.compile(r"uniform (?:\+-|\+/-|±) ?(\d\d?(?:\.\d+)?) ?%(?: around (\d{1,8})/(\d{1,8}))?")
_OUTPUT_CAP = re.compile(r"output capped at (\d{1,8})")
_NO_SPREAD = re.compile(r"\b(fixed|nominal)\b")


def is_load_table(document: Document) -> bool:
    return any(_LATENCY.fullmatch(column_key(name)) for name in document.names)


def read_load_table(document: Document) -> list[LoadPoint]:
    for name in document.names:
        if _METRIC.search(key := column_key(name)) and not _LATENCY.fullmatch(key):
            raise InputError(
                f"{document.header_place}: column {name} looks like a latency. "
                "Name it as in ttft_mean_ms or tpot_p99_ms, with values in ms, or remove it."
            )
    known = [_OUR_NAMES.get(column_key(name)) for name in document.names]
    if same := [name for name, ours in zip(document.names, known, strict=True) if ours and known.count(ours) > 1]:
        raise InputError(f"{document.header_place}: {len(same)} columns are named {' or '.join(same)}. Keep one.")
    unknown = [name for name in document.names if name and not _is_known(name)]
    notes = [f"These columns are not settings and have no effect: {', '.join(unknown)}."] if unknown else []
    return [_point(row, [*notes]) for row in document.records]


def _is_known(name: str) -> bool:
    return column_key(name) in _OUR_NAMES or bool(_LATENCY.fullmatch(column_key(name)))


def _point(row: Record, notes: list[str]) -> LoadPoint:
    row = replace(row, values={_OUR_NAMES.get(column_key(name), name): value for name, value in row.values.items()})
    filled = [name for name in row.values if name in row]
    if filled and _TOTALS.fullmatch(row.text(filled[0])):
        raise row.error(filled[0], "marks a row of totals", "Remove it, so that each row is one load.")
    settings: dict[str, Any] = {}
    if (dtype := row.text("dtype").lower()) not in ("", "auto") and "default" not in dtype:
        settings["hardware.quantization"] = _DTYPE_ALIASES.get(dtype, dtype)
    for name, key in _SETTING_KEYS.items():
        if name in row.values:
            settings |= row.setting(name, key)
    settings |= _arrival(row)
    lengths, length_notes = _lengths(row)
    if "concurrency" in row and not any(name in row for name in ("rate", "count", "duration")):
        settings["workload.count"] = _REQUESTS_PER_CLIENT * settings["workload.concurrency"]
        notes.append(f"With no count, each client is taken to send {_REQUESTS_PER_CLIENT} requests.")
    latencies_ms = {
        (match[1], match[2].replace("median", "p50")): _time_ms(row, name)
        for name in filled
        if (match := _LATENCY.fullmatch(column_key(name)))
    }
    if not latencies_ms:
        raise InputError(f"{row.place}: every latency is blank. Give at least one, or remove the row.")
    return LoadPoint(
        origin=row.place,
        settings=settings | lengths,
        tags={name: row.text(name) for name in filled if name in _TAGS or not _is_known(name)},
        notes=(*notes, *length_notes),
        latencies_ms=latencies_ms,
        has_blank_kv_format="kv_cache_dtype" in row.values and "kv_cache_dtype" not in row,
        is_published="source" in row,
    )


def _arrival(row: Record) -> dict[str, Any]:
    # A remark may follow in brackets.
    arrival = row.text("arrival").partition("(")[0].strip().lower()
    if arrival == "closed":
        if "rate" in row:
            raise row.error("rate", "does not apply to a closed loop", "Leave it blank, or change arrival.")
        return {}
    if arrival:
        if "concurrency" in row and "rate" not in row:
            raise row.error("arrival", "needs a rate", "Give one, or write closed.")
        return row.setting("arrival", "workload.arrival", arrival)
    return {"workload.arrival": "gamma"} if "burstiness" in row else {}


def _lengths(row: Record) -> tuple[dict[str, Any], list[str]]:
    """Return the mixes of prompt and output lengths, and notes. A mean is spread as length_distribution says."""
    distribution = row.text("length_distribution").lower()
    uniform, cap = _UNIFORM.search(distribution), _OUTPUT_CAP.search(distribution)
    settings: dict[str, Any] = {}
    notes = []
    if distribution and not (uniform or cap or _NO_SPREAD.search(distribution)):
        notes.append(f"The length_distribution {distribution!r} is not understood. Lengths are used as written.")
    for name, nominal_group in (("prompt_tokens", 2), ("output_tokens", 3)):
        mix = _length_text(row, name)
        if re.fullmatch(r"\d+(\.\d*)?([eE][+-]?\d+)?", mix):
            mean = Record(row.place, {name: mix}, row.prefix).number(name, 1, MAX_REQUEST_TOKENS)
            mix = mix_of_mean(mean)
            if uniform:
                nominal, spread = float(uniform[nominal_group] or mean), float(uniform[1]) / 100
                low, high = max(1, round(nominal * (1 - spread))), round(nominal * (1 + spread))
                mix = _spread(row, name, low, mean, high)
            elif cap and name == "output_tokens":
                mix = _spread(row, name, 1, mean, int(cap[1]))
                notes.append("Output lengths are taken to spread from 1 to their cap, keeping the mean.")
        if mix:
            settings |= row.setting(name, f"workload.{name}", mix)
    return settings, notes


def _length_text(row: Record, name: str) -> str:
    """Return a cell that holds one number or a mix. A comma may belong to either, so a doubtful one is refused."""
    text = row.text(name)
    # These can only be numbers: 1,024 (no length starts with 0), 1,200.5 and 1 200.
    if row.decimal_mark == "," or re.fullmatch(r"\d+(,0\d\d|\W\d{3}\.\d+|[^\w.,:]\d{3})", text):
        text = plain_number(text, row.decimal_mark or ".") or text
    if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text):
        raise row.error(name, "may be one length or several", "Write 1024 for one, or 128:1,512:1 for a mix.")
    if re.fullmatch(r"\d\.\d{3}", text) and row.decimal_mark != ",":
        raise row.error(name, "may be a thousand or more", "Write 1024, or a mean to two decimals.")
    return text


def _spread(row: Record, name: str, low: int, mean: float, high: int) -> str:
    if not low <= mean <= high:
        raise row.error(name, f"is outside the {low} to {high} of length_distribution", "Correct one of them.")
    return mix_of_spread(low, mean, high)


# A fleet's metrics give a run for each stretch in which the same number of pods was up. Its requests are drawn to match
# them, and each has the mean latencies of its period. Quantiles are not read, as the buckets are too coarse for them:
# vLLM's for TTFT go from 0.1 s to 0.25 s.

_METRICS_NOTES = (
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
    margin = math.ceil(MARGIN_LIFETIMES * lifetime_ms * NS_PER_MS / periods.step_ns)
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
    return [replace(run, notes=(*periods.notes, *_METRICS_NOTES, note)) for run in runs]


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
