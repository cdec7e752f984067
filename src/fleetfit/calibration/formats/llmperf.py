"""LLMPerf's individual responses and its summary. Its inter-token latency includes TTFT, so it is not used."""

from fleetfit.calibration.formats import summaries
from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.measured import LoadPoint, Measured
from fleetfit.calibration.formats.request_rows import RequestRow, checked_row, output_length, point_of, prompt_length
from fleetfit.calibration.formats.summaries import MS_PER_S, PERCENTILES, Statistics

_TOKENIZER_NOTE = "LLMPerf counts tokens with one Llama tokenizer, whatever the model."


def matches(document: Document) -> bool:
    return document.has("ttft_s", "end_to_end_latency_s") or document.has("results_ttft_s_mean")


def read(document: Document) -> list[Measured]:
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
        return summaries.statistics_of(summary, spellings, scale=scale)

    failed = summaries.request_count(summary, "results_number_errors")
    count = summaries.completed_count(summary, "results_num_completed_requests") + failed
    ttft_ms, e2e_ms = statistics("ttft_s", MS_PER_S), statistics("end_to_end_latency_s", MS_PER_S)
    outputs = statistics("number_output_tokens")
    clients = summary.integer("num_concurrent_requests")
    return LoadPoint(
        settings=summary.setting("model", "hardware.model")
        | summary.checked_setting("num_concurrent_requests", "workload.concurrency", clients)
        | {"workload.count": count}
        | summaries.lengths(summary.place, statistics("number_input_tokens"), outputs),
        latencies_ms=summaries.latency_table(
            summary.place, ttft=ttft_ms, tpot=summaries.mean_tpot(ttft_ms, e2e_ms, outputs), e2e=e2e_ms
        ),
        tags={"source": "LLMPerf"},
        origin=summary.place,
        notes=(*summaries.failure_notes(failed, count), _TOKENIZER_NOTE),
    )
