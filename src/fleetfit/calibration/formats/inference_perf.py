"""inference-perf's `stage_N_lifecycle_metrics.json`."""

from typing import Any

from fleetfit.calibration.formats.document import Document, Fields
from fleetfit.calibration.formats.records import (
    RequestRow,
    Statistics,
    checked_row,
    completed_count,
    failure_notes,
    lag_notes,
    latency_table,
    length_settings,
    mean_tpot,
    output_length,
    prompt_length,
    request_count,
    run_of,
    statistics_of,
)
from fleetfit.calibration.measurements import LoadPoint, Measurement
from fleetfit.units import MS_PER_S, NS_PER_S

# Some versions count every streamed token twice, which halves their time_per_output_token.
_TPOT_TOLERANCE = 0.1


def is_stage(document: Document) -> bool:
    return document.has("load_summary", "successes")


def read_stage(document: Document) -> list[Measurement]:
    return [_point(stage) for stage in document.records]


def _point(stage: Fields) -> LoadPoint:
    successes = stage.section("successes")
    failed = request_count(stage.section("failures"), "count")
    count = completed_count(successes, "count") + failed
    load, notes = _load(stage.section("load_summary"))
    prompts = _statistics(successes.section("prompt_tokens")) or _statistics(successes.section("prompt_len"))
    if not (outputs := _statistics(successes.section("output_tokens"))):
        outputs = _statistics(successes.section("output_len"))
        notes.append("Output lengths were counted by the client, and may differ from the server's.")
    ttft_ms, tpot_ms, e2e_ms = (
        _statistics(successes.section("latency", name), MS_PER_S)
        for name in ("time_to_first_token", "time_per_output_token", "request_latency")
    )
    derived_ms = mean_tpot(ttft_ms, e2e_ms, outputs)
    if derived_ms and abs(tpot_ms.get("mean", 0) - derived_ms["mean"]) > _TPOT_TOLERANCE * derived_ms["mean"]:
        tpot_ms = derived_ms
        notes.append("time_per_output_token does not fit the other latencies, so mean TPOT is derived from those.")
    return LoadPoint(
        settings=load | {"workload.count": count} | length_settings(stage.place, prompts, outputs),
        latencies_ms=latency_table(stage.place, ttft=ttft_ms, tpot=tpot_ms, e2e=e2e_ms),
        tags={"source": "inference-perf"},
        origin=stage.place,
        notes=(*failure_notes(failed, count), *notes),
    )


def _statistics(fields: Fields, scale: float = 1) -> Statistics:
    return statistics_of(fields, {"p50": "median"} if "median" in fields else {}, scale=scale)


def _load(summary: Fields) -> tuple[dict[str, Any], list[str]]:
    if "concurrency" in summary:  # Its requested_rate is then a placeholder.
        return summary.setting("concurrency", "workload.concurrency"), []
    if "requested_rate" not in summary:
        raise summary.error("requested_rate", "", "This file may span several loads: give the file of each stage.")
    rate = summary.number("requested_rate")
    notes = lag_notes(rate, summary.optional_number("achieved_rate") or rate)
    return summary.setting("requested_rate", "workload.rate"), notes


def is_requests(document: Document) -> bool:
    return any(document.has("start_time", "end_time", name) for name in ("info", "computed_metrics"))


def read_requests(document: Document) -> list[Measurement]:
    rows = [_row(record) for record in document.records if "error" not in record]
    failed = len(document.records) - len(rows)
    return [run_of(rows, failed=failed, settings={}, tags={"source": "inference-perf"}, origin=document.path)]


def _row(record: Fields) -> RequestRow:
    request = response = info = record.section("info")  # Early versions keep everything at this level.
    if "request_metrics" in info:
        request, response = info.section("request_metrics", "text"), info.section("response_metrics")
    # A report can be set to leave out `info`, or the times of tokens within it.
    computed = record.section("computed_metrics")
    if "info" not in record:
        request = response = computed
    usage = response.section("server_usage")
    start_s = record.number("start_time")
    token_times = response.array("output_token_times")
    row = RequestRow(
        round(start_s * NS_PER_S),
        prompt_length(*((usage, "prompt_tokens") if "prompt_tokens" in usage else (request, "input_tokens"))),
        output_length(*((usage, "completion_tokens") if "completion_tokens" in usage else (response, "output_tokens"))),
        e2e_ms=(record.number("end_time", start_s) - start_s) * MS_PER_S,
    )
    if token_times.values:
        row = row._replace(ttft_ms=(token_times.number("[0]", start_s) - start_s) * MS_PER_S)
    elif "time_to_first_token" in computed:
        row = row._replace(ttft_ms=computed.number("time_to_first_token") * MS_PER_S)
    return checked_row(row, record, "end_time")
