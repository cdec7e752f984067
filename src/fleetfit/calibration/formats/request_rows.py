"""From a tool's single requests to a run, or to a load point where their start times are unknown."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.length_mixes import mix_of_values
from fleetfit.calibration.formats.measured import LoadPoint, RequestRun
from fleetfit.calibration.formats.summaries import PERCENTILES, failure_notes
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUEST_TOKENS, MAX_SPAN_S
from fleetfit.units import NS_PER_S, format_count
from fleetfit.workload import Trace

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
