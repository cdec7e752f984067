"""Reads LLMPerf and genai-bench. Both run a fixed number of clients, and record no request's start time."""

from typing import Any, Literal

from msgspec import Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import Count, Number, Record
from fleetfit.calibration.measurements import (
    PERCENTILES,
    LoadPoint,
    PromptTokens,
    RequestRow,
    Statistics,
    Tokens,
    derived_tpot_ms,
    point_of_requests,
    point_of_summary,
)
from fleetfit.units import MS_PER_S

# LLMPerf: *_individual_responses.json and *_summary.json. Its inter-token latency includes TTFT, so it is not used.

_TOKENIZER_NOTE = "LLMPerf counts tokens with one Llama tokenizer, whatever the model."


class _Response(Struct):
    number_input_tokens: PromptTokens
    number_output_tokens: Tokens
    ttft_s: Number
    end_to_end_latency_s: Number


class _Summary(Struct):
    """Beside these it has a field for each statistic of each metric, such as results_ttft_s_quantiles_p99."""

    num_concurrent_requests: Count
    results_num_completed_requests: Count
    results_number_errors: Count = 0
    model: str | None = None


def is_llmperf(document: Document) -> bool:
    return document.has("ttft_s", "end_to_end_latency_s") or document.has("results_ttft_s_mean")


def read_llmperf(document: Document) -> list[LoadPoint]:
    if document.has("results_ttft_s_mean"):
        return [_summary_point(record) for record in document.records]
    rows = [_response_row(record) for record in document.records if "error_code" not in record]
    failed, tags = len(document.records) - len(rows), {"source": "LLMPerf"}
    return [point_of_requests(document.path, rows, failed=failed, tags=tags, settings={}, notes=[_TOKENIZER_NOTE])]


def _response_row(record: Record) -> RequestRow:
    response = record.parse(_Response)
    ttft_ms, e2e_ms = response.ttft_s * MS_PER_S, response.end_to_end_latency_s * MS_PER_S
    row = RequestRow(0, response.number_input_tokens, response.number_output_tokens, ttft_ms, e2e_ms)
    return row.checked(record.at("end_to_end_latency_s"))


def _summary_point(record: Record) -> LoadPoint:
    def statistics(metric: str, scale: float = 1) -> Statistics:
        names = {name: f"results_{metric}_{name}" for name in ("mean", "min", "max")}
        names |= {f"p{rank}": f"results_{metric}_quantiles_p{rank}" for rank in PERCENTILES}
        return {statistic: record.number(name) * scale for statistic, name in names.items() if name in record}

    summary, outputs = record.parse(_Summary), statistics("number_output_tokens")
    ttft_ms, e2e_ms = statistics("ttft_s", MS_PER_S), statistics("end_to_end_latency_s", MS_PER_S)
    return point_of_summary(
        record.place,
        completed=summary.results_num_completed_requests,
        failed=summary.results_number_errors,
        prompts=statistics("number_input_tokens"),
        outputs=outputs,
        latencies_ms={"ttft": ttft_ms, "tpot": derived_tpot_ms(ttft_ms, e2e_ms, outputs), "e2e": e2e_ms},
        tags={"source": "LLMPerf"},
        settings=record.settings(
            {"hardware.model": summary.model, "workload.concurrency": summary.num_concurrent_requests}
        ),
        notes=[_TOKENIZER_NOTE],
    )


# genai-bench: the JSON file of one scenario at one concurrency.


class _Request(Struct):
    num_input_tokens: PromptTokens
    num_output_tokens: Tokens
    ttft: Number
    e2e_latency: Number


class _Run(Struct):
    concurrency: Count | None = field(name="aggregated_metrics.num_concurrency", default=None)
    scenario: str = field(name="aggregated_metrics.scenario", default="")
    # A request that failed lacks the fields of `_Request`, so each is parsed apart.
    individual_request_metrics: list[dict[str, Any]] = field(default_factory=list)
    # Early versions do not state the unit, and write seconds.
    time_unit: Literal["s", "ms"] = field(name="_time_unit", default="s")


def is_genai_bench(document: Document) -> bool:
    return document.has("aggregated_metrics", "individual_request_metrics")


def read_genai_bench(document: Document) -> list[LoadPoint]:
    return [_genai_bench_point(record) for record in document.records]


def _genai_bench_point(record: Record) -> LoadPoint:
    run, rows = record.parse(_Run), []
    scale = MS_PER_S if run.time_unit == "s" else 1
    for index, values in enumerate(run.individual_request_metrics):
        if "error_code" not in values:
            item = record.inner(f"individual_request_metrics[{index}]", values)
            request = item.parse(_Request)
            lengths = request.num_input_tokens, request.num_output_tokens
            row = RequestRow(0, *lengths, request.ttft * scale, request.e2e_latency * scale)
            rows.append(row.checked(item.at("e2e_latency")))
    return point_of_requests(
        record.place,
        rows,
        failed=len(run.individual_request_metrics) - len(rows),
        tags={"source": "genai-bench"} | ({"scenario": run.scenario} if run.scenario else {}),
        settings=record.settings({"workload.concurrency": run.concurrency}),
    )
