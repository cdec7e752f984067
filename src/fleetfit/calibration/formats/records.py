"""What a benchmark says of its token lengths, as the text of a length mix."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fleetfit.calibration.formats.document import Fields
from fleetfit.calibration.measurements import LoadPoint, RequestRun
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUEST_TOKENS, MAX_REQUESTS, MAX_SPAN_S
from fleetfit.units import NS_PER_S, format_count, format_number
from fleetfit.workload import Trace


def mix_of_values(lengths: Iterable[int]) -> str:
    counts = Counter(lengths)
    if len(counts) == 1:
        return str(*counts)
    return ",".join(f"{length}:{count}" for length, count in sorted(counts.items()))


def mix_of_mean(mean: float) -> str:
    """The two nearest whole lengths, weighted to keep the mean."""
    below, share_above = divmod(round(mean * 1_000), 1_000)
    if share_above == 0:
        return str(below)
    return f"{below}:{(1_000 - share_above) / 1_000:g},{below + 1}:{share_above / 1_000:g}"


def mix_of_spread(low: int, mean: float, high: int) -> str:
    """Lengths from `low` to `high` with this mean: uniform on each side of it, and so throughout if it is central."""
    if abs(mean - (low + high) / 2) < 1e-3:
        return f"{low}..{high}" if low < high else str(low)
    split = min(math.floor(mean), high - 1)
    lower_mean, upper_mean = (low + split) / 2, (split + 1 + high) / 2
    if not low <= mean <= high or not lower_mean < mean < upper_mean:
        return mix_of_mean(mean)
    lower_share = (upper_mean - mean) / (upper_mean - lower_mean)
    return f"{low}..{split}:{lower_share:.6g},{split + 1}..{high}:{1 - lower_share:.6g}"


PERCENTILES = (50, 90, 95, 99)

_LATENCY_STATISTICS = ("mean", *(f"p{rank}" for rank in PERCENTILES))
# Below this share of the rate that was asked for, the client is taken to have fallen behind.
_KEPT_UP_SHARE = 0.9

# By statistic: mean, min, max, p50 and so on.
Statistics = dict[str, float]


def statistics_of(fields: Fields, spellings: Mapping[str, str], *, scale: float = 1, low: float = 0) -> Statistics:
    """Those that are present. `spellings` gives the tool's name for a statistic where it is not ours."""
    names = {ours: spellings.get(ours, ours) for ours in (*_LATENCY_STATISTICS, "min", "max")}
    return {ours: fields.number(name, low) * scale for ours, name in names.items() if name in fields}


def latency_table(place: str, **statistics_ms: Mapping[str, float]) -> dict[tuple[str, str], float]:
    """Tools write 0 for a latency that had no samples."""
    latencies_ms = {
        (metric, statistic): value_ms
        for metric, values_ms in statistics_ms.items()
        for statistic, value_ms in values_ms.items()
        if statistic not in ("min", "max") and value_ms > 0
    }
    if not latencies_ms:
        raise InputError(f"{place}: every latency is 0 or missing. Run the benchmark again, with streaming.")
    return latencies_ms


def mean_tpot(ttft_ms: Statistics, e2e_ms: Statistics, outputs: Statistics) -> Statistics:
    """From the means of the others, for tools whose own figure is something else."""
    if not ttft_ms.get("mean") or not e2e_ms.get("mean") or outputs.get("mean", 0) <= 1:
        return {}
    return {"mean": (e2e_ms["mean"] - ttft_ms["mean"]) / (outputs["mean"] - 1)}


def length_settings(place: str, prompts: Statistics, outputs: Statistics) -> dict[str, Any]:
    settings = {}
    for kind, tokens in (("prompt", prompts), ("output", outputs)):
        mean = tokens.get("mean", 0)
        if mean < 1 or not all(0 <= value <= MAX_REQUEST_TOKENS for value in tokens.values()):
            raise InputError(
                f"{place}: the {kind} lengths are missing or not within 1 to {MAX_REQUEST_TOKENS:,} tokens. "
                "Use the whole file of a benchmark that generated text."
            )
        settings[f"workload.{kind}_tokens"] = (
            mix_of_spread(max(1, round(tokens["min"])), mean, round(tokens["max"]))
            if "min" in tokens and "max" in tokens
            else mix_of_mean(mean)
        )
    return settings


def request_count(fields: Fields, name: str) -> int:
    return fields.integer(name, 0, MAX_REQUESTS) if name in fields else 0


def completed_count(fields: Fields, name: str) -> int:
    if completed := fields.integer(name, 0, MAX_REQUESTS):
        return completed
    raise fields.refusal(name, "no request completed. Run the benchmark again, or remove this result.")


def failure_notes(failed: int, total: int) -> list[str]:
    return [f"{failed:,} of {total:,} requests failed, and are in no latency figure."] if failed else []


def lag_notes(asked_per_s: float, sent_per_s: float) -> list[str]:
    if sent_per_s >= _KEPT_UP_SHARE * asked_per_s:
        return []
    return [
        f"The client sent {format_number(sent_per_s)} requests a second of the {format_number(asked_per_s)} "
        "asked for, so the latencies flatter that rate."
    ]


# Some tools read the clock twice for a request's only chunk, so that it seems to end before it starts.
_CLOCK_SLACK_MS = 1.0


class RequestRow(NamedTuple):
    start_ns: int
    prompt_tokens: int
    output_tokens: int
    ttft_ms: float = math.nan
    e2e_ms: float = math.nan


def prompt_length(fields: Fields, name: str) -> int:
    return fields.integer(name, 1, MAX_REQUEST_TOKENS)


def output_length(fields: Fields, name: str) -> int:
    return fields.integer(name, 0, MAX_REQUEST_TOKENS)


def checked_row(row: RequestRow, fields: Fields, e2e_name: str) -> RequestRow:
    """A latency of 0 means none. An empty answer still took a prefill, so it stays as load."""
    if row.output_tokens == 0:
        return RequestRow(row.start_ns, row.prompt_tokens, 1)
    ttft_ms, e2e_ms = row.ttft_ms or math.nan, row.e2e_ms or math.nan
    if e2e_ms < ttft_ms - _CLOCK_SLACK_MS:
        raise fields.refusal(e2e_name, "the request ends before its first token. Use the file as the tool wrote it.")
    return row._replace(ttft_ms=ttft_ms, e2e_ms=ttft_ms if e2e_ms < ttft_ms else e2e_ms)


def run_of(
    rows: Sequence[RequestRow],
    *,
    failed: int,
    settings: dict[str, Any],
    tags: dict[str, str],
    origin: str,
    notes: Sequence[str] = (),
) -> RequestRun:
    all_notes = (*_notes_on(rows, failed, origin), *notes)
    starts_ns, prompts, outputs, ttfts_ms, e2es_ms = zip(*sorted(rows, key=lambda row: row.start_ns), strict=True)
    if starts_ns[-1] - starts_ns[0] > MAX_SPAN_S * NS_PER_S:
        raise InputError(f"{origin}: the start times span over ten years. Check their values and unit.")
    trace = Trace(
        arrival_ns=np.array([start_ns - starts_ns[0] for start_ns in starts_ns], dtype=np.int64),
        prompt_tokens=np.array(prompts, dtype=np.int32),
        output_tokens=np.array(outputs, dtype=np.int32),
    )
    return RequestRun(
        trace=trace,
        ttft_ms=np.array(ttfts_ms),
        e2e_ms=np.array(e2es_ms),
        settings=settings,
        tags=tags,
        origin=origin,
        notes=all_notes,
    )


def point_of(
    rows: Sequence[RequestRow],
    *,
    failed: int,
    settings: dict[str, Any],
    tags: dict[str, str],
    origin: str,
    notes: Sequence[str] = (),
) -> LoadPoint:
    all_notes = (*_notes_on(rows, failed, origin), *notes)
    samples_ms = {
        "ttft": [row.ttft_ms for row in rows],
        "tpot": [(row.e2e_ms - row.ttft_ms) / (row.output_tokens - 1) for row in rows if row.output_tokens > 1],
        "e2e": [row.e2e_ms for row in rows],
    }
    latencies_ms = {}
    for metric, values_ms in samples_ms.items():
        if measured_ms := [value_ms for value_ms in values_ms if value_ms > 0]:
            latencies_ms[metric, "mean"] = float(np.mean(measured_ms))
            latencies_ms |= {(metric, f"p{rank}"): float(np.percentile(measured_ms, rank)) for rank in PERCENTILES}
    workload = {
        "workload.count": len(rows) + failed,
        "workload.prompt_tokens": mix_of_values(row.prompt_tokens for row in rows),
        "workload.output_tokens": mix_of_values(row.output_tokens for row in rows),
    }
    return LoadPoint(
        settings=settings | workload,
        latencies_ms=latencies_ms,
        tags=tags,
        origin=origin,
        notes=all_notes,
    )


def _notes_on(rows: Sequence[RequestRow], failed: int, origin: str) -> list[str]:
    unmeasured = sum(math.isnan(row.ttft_ms) and math.isnan(row.e2e_ms) for row in rows)
    if unmeasured == len(rows):
        raise InputError(
            f"{origin}: no request has a latency ({failed:,} of {len(rows) + failed:,} failed). "
            "Run the benchmark again, with streaming."
        )
    notes = failure_notes(failed, len(rows) + failed)
    if unmeasured:
        notes.append(f"{format_count(unmeasured, 'request')} without latencies: counted as load, not fitted.")
    return notes
