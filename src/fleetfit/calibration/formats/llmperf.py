"""LLMPerf's individual responses and its summary. Its inter-token latency includes TTFT, so it is not used."""

from fleetfit.calibration.formats.document import Document, Fields
from fleetfit.calibration.formats.records import (
    PERCENTILES,
    RequestRow,
    Statistics,
    checked_row,
    completed_count,
    failure_notes,
    latency_table,
    length_settings,
    mean_tpot,
    output_length,
    point_of,
    prompt_length,
    request_count,
    statistics_of,
)
from fleetfit.calibration.measurements import LoadPoint, Measurement
from fleetfit.units import MS_PER_S

_TOKENIZER_NOTE = "LLMPerf counts tokens with one Llama tokenizer, whatever the model."


def is_llmperf(document: Document) -> bool:
    return document.has("ttft_s", "end_to_end_latency_s") or document.has("results_ttft_s_mean")


def read_llmperf(document: Document) -> list[Measurement]:
    if document.has("results_ttft_s_mean"):
        return [_summary_point(summary) for summary in document.records]
    rows = [_row(response) for response in document.records if "error_code" not in response]
    point = point_of(
        rows,
        failed=len(document.records) - len(rows),
        settings={},
        tags={"source": "LLMPerf"},
        origin=document.path,
        notes=(_TOKENIZER_NOTE,),
    )
    return [point]


def _row(response: Fields) -> RequestRow:
    row = RequestRow(
        0,
        prompt_length(response, "number_input_tokens"),
        output_length(response, "number_output_tokens"),
        response.number("ttft_s") * MS_PER_S,
        response.number("end_to_end_latency_s") * MS_PER_S,
    )
    return checked_row(row, response, "end_to_end_latency_s")


def _summary_point(summary: Fields) -> LoadPoint:
    def statistics(metric: str, scale: float = 1) -> Statistics:
        spellings = {name: f"results_{metric}_{name}" for name in ("mean", "min", "max")}
        spellings |= {f"p{rank}": f"results_{metric}_quantiles_p{rank}" for rank in PERCENTILES}
        return statistics_of(summary, spellings, scale=scale)

    failed = request_count(summary, "results_number_errors")
    count = completed_count(summary, "results_num_completed_requests") + failed
    ttft_ms, e2e_ms = statistics("ttft_s", MS_PER_S), statistics("end_to_end_latency_s", MS_PER_S)
    outputs = statistics("number_output_tokens")
    clients = summary.integer("num_concurrent_requests")
    return LoadPoint(
        settings=summary.setting("model", "hardware.model")
        | summary.checked_setting("num_concurrent_requests", "workload.concurrency", clients)
        | {"workload.count": count}
        | length_settings(summary.place, statistics("number_input_tokens"), outputs),
        latencies_ms=latency_table(summary.place, ttft=ttft_ms, tpot=mean_tpot(ttft_ms, e2e_ms, outputs), e2e=e2e_ms),
        tags={"source": "LLMPerf"},
        origin=summary.place,
        notes=(*failure_notes(failed, count), _TOKENIZER_NOTE),
    )


_MS_PER_UNIT = {"s": MS_PER_S, "ms": 1}


def is_genai_bench(document: Document) -> bool:
    return document.has("aggregated_metrics", "individual_request_metrics")


def read_genai_bench(document: Document) -> list[Measurement]:
    return [_point(run) for run in document.records]


def _point(run: Fields) -> Measurement:
    # Early versions do not state the unit, and write seconds.
    if (scale := _MS_PER_UNIT.get(run.text("_time_unit") or "s")) is None:
        raise run.error("_time_unit", "is not s or ms", "Use the file as the tool wrote it.")
    summary, requests = run.section("aggregated_metrics"), run.sections("individual_request_metrics")
    rows = [_genai_row(request, scale) for request in requests if "error_code" not in request]
    return point_of(
        rows,
        failed=len(requests) - len(rows),
        settings=summary.setting("num_concurrency", "workload.concurrency"),
        tags={"source": "genai-bench"} | ({"scenario": summary.text("scenario")} if "scenario" in summary else {}),
        origin=run.place,
    )


def _genai_row(request: Fields, scale: int) -> RequestRow:
    row = RequestRow(
        0,
        prompt_length(request, "num_input_tokens"),
        output_length(request, "num_output_tokens"),
        request.number("ttft") * scale,
        request.number("e2e_latency") * scale,
    )
    return checked_row(row, request, "e2e_latency")
