"""Reads the JSON of the tools that have one layout for single requests, and perhaps one for the summary of a load.

These are AIPerf, inference-perf, LLMPerf, genai-bench, and the collector of vLLM's OpenTelemetry spans.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from fleetfit.calibration.formats.document import Count, Document, Number, Record
from fleetfit.calibration.measurements import (
    AS_WRITTEN,
    LATENCY_STATISTICS,
    Benchmark,
    LoadPoint,
    PromptTokens,
    RequestRow,
    RequestRun,
    Statistics,
    Tokens,
)
from fleetfit.errors import InputError
from fleetfit.units import MS_PER_S, NS_PER_S, format_count

_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


def _row(record: Record, fields: Sequence[str], ms_per_unit: float = MS_PER_S, start_ns: int = 0) -> RequestRow:
    """Read a request from the fields of its prompt and output tokens, its TTFT and its end-to-end time."""
    prompt, output, ttft, e2e = fields
    lengths = record.required(prompt, PromptTokens), record.required(output, Tokens)
    ttft_ms, e2e_ms = record.number(ttft) * ms_per_unit, record.number(e2e) * ms_per_unit
    return RequestRow(start_ns, *lengths, ttft_ms, e2e_ms).checked(record.at(e2e))


def _ms_per_unit(record: Record, name: str) -> float:
    if (unit := record.text(name)) not in _MS_PER_UNIT:
        raise record.error(name, "is not a unit of time", AS_WRITTEN)
    return _MS_PER_UNIT[unit]


def _derived_tpot_ms(figures: dict[str, Statistics]) -> Statistics:
    """Work out mean TPOT from the other means, for a tool whose own figure is something else. It may be empty."""
    ttft_ms, e2e_ms, tokens = (figures[name].get("mean", 0) for name in ("ttft", "e2e", "output"))
    return {"mean": (e2e_ms - ttft_ms) / (tokens - 1)} if ttft_ms and e2e_ms and tokens > 1 else {}


# AIPerf: profile_export_aiperf.json and profile_export.jsonl. Every metric states its unit.

_AIPERF_LENGTHS = {"prompt": "input_sequence_length", "output": "output_sequence_length"}
_AIPERF_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2e": "request_latency",
}
_GIVE_REQUESTS = "Give the run's profile_export.jsonl instead."


def read_aiperf_summary(document: Document) -> Iterator[LoadPoint]:
    for record in document.records:
        benchmark, config = Benchmark(record.place, {"source": "AIPerf"}), record.section("input_config")
        # Early versions name the model with the endpoint.
        for model in (config.optional("endpoint.model_names", list[str]) or [])[:1]:
            benchmark.state({"hardware.model": model or None})
        for item in config.items("models.items")[:1]:
            benchmark.settings |= item.setting("name", "hardware.model")
        benchmark.settings |= _aiperf_load(config)
        figures = {kind: record.statistics(f"{name}.", 1, {"mean": "avg"}) for kind, name in _AIPERF_LENGTHS.items()}
        for metric, name in _AIPERF_LATENCIES.items():
            if name in record:
                figures[metric] = record.statistics(f"{name}.", _ms_per_unit(record, f"{name}.unit"), {"mean": "avg"})
        completed, failed = (record.optional(f"{name}request_count.avg", Count) or 0 for name in ("", "error_"))
        yield benchmark.point_of_summary(completed, failed, figures)


def _aiperf_load(config: Record) -> dict[str, Any]:
    if "phases" not in config:
        # Early versions write only the options that were given.
        if config.get("input.fixed_schedule"):
            raise config.error("input.fixed_schedule", "is not a steady load", _GIVE_REQUESTS)
        options = config.section("loadgen")
        pattern = "arrival_pattern" if "arrival_pattern" in options else "request_rate_mode"
        return _aiperf_options(options, "request_rate", pattern, "arrival_smoothness")
    phases = [
        phase
        for phase in config.items("phases")
        if not phase.get("exclude_from_results") and "warmup" not in (phase.get("kind"), phase.get("name"))
    ]
    if len(phases) != 1:
        raise config.refusal("phases", f"the summary covers {len(phases)} phases, and not one load. {_GIVE_REQUESTS}")
    (phase,) = phases
    if phase.text("type") == "concurrency":
        return {"workload.concurrency": 1} | phase.setting("concurrency", "workload.concurrency")
    if "rate" not in phase:
        raise phase.error("type", "is not a steady load", _GIVE_REQUESTS)
    return _aiperf_options(phase, "rate", "type", "smoothness")


def _aiperf_options(options: Record, rate: str, pattern: str, smoothness: str) -> dict[str, Any]:
    """Read the load from options in which the rate, its pattern and its smoothness have these names."""
    for name in options.values:
        if options.get(name) and any(word in name for word in ("ramp", "series", "user_centric")):
            raise options.error(name, "is not a steady load", _GIVE_REQUESTS)
    load = options.setting("concurrency", "workload.concurrency")
    if rate not in options:
        return load
    if (arrival := options.text(pattern) or "poisson") not in ("poisson", "constant", "gamma"):
        raise options.error(pattern, "is not a steady load", _GIVE_REQUESTS)
    if arrival == "gamma":
        load |= {"workload.burstiness": 1.0} | options.setting(smoothness, "workload.burstiness")
    return load | options.setting(rate, "workload.rate") | {"workload.arrival": arrival}


def is_aiperf_requests(document: Document) -> bool:
    return document.table is None and document.has("metadata", "metrics")


def read_aiperf_requests(document: Document) -> Iterator[RequestRun]:
    succeeded = (each for each in document.records if "error" not in each and not each.get("metadata.was_cancelled"))
    rows = [_aiperf_row(record.section("metadata"), record.section("metrics")) for record in succeeded]
    yield Benchmark(document.path, {"source": "AIPerf"}).run(rows, len(document.records))


def _aiperf_row(metadata: Record, metrics: Record) -> RequestRow:
    """A request of the warm-up only adds load. Only one that was streamed has a TTFT."""

    def time_ms(name: str) -> float:
        return metrics.number(f"{name}.value") * _ms_per_unit(metrics, f"{name}.unit")

    prompt_tokens = metrics.required("input_sequence_length.value", PromptTokens)
    output_tokens = metrics.required("output_sequence_length.value", Tokens)
    row = RequestRow(metadata.clock_ns("request_start_ns"), prompt_tokens, output_tokens)
    if metadata.text("benchmark_phase") != "warmup":
        ttft_ms = time_ms("time_to_first_token") if "time_to_first_token" in metrics else math.nan
        row = row._replace(ttft_ms=ttft_ms, e2e_ms=time_ms("request_latency"))
    return row.checked(metrics.at("request_latency"))


# inference-perf: stage_N_lifecycle_metrics.json and per_request_lifecycle_metrics.json. Times are in seconds.

_INFERENCE_PERF_LATENCIES = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "e2e": "request_latency"}
# Some versions count every streamed token twice, which halves their time_per_output_token.
_TPOT_TOLERANCE = 0.1


def read_inference_perf_stage(document: Document) -> Iterator[LoadPoint]:
    return map(_inference_perf_point, document.records)


def _inference_perf_point(record: Record) -> LoadPoint:
    def statistics(name: str, scale: float = 1) -> Statistics:
        path = f"successes.{name}."
        return record.statistics(path, scale, {"p50": "median"} if f"{path}median" in record else {})

    benchmark, load = Benchmark(record.place, {"source": "inference-perf"}), record.section("load_summary")
    # Beside a concurrency, the requested rate is only a placeholder.
    if "concurrency" in load:
        benchmark.state({"workload.concurrency": load.required("concurrency", Count)})
    elif (rate := load.optional("requested_rate", float)) is not None:
        benchmark.state({"workload.rate": rate})
        benchmark.note_any_lag(rate, load.optional("achieved_rate", Number))
    else:
        raise load.missing("requested_rate", "This file may span several loads: give the file of each stage.")
    figures = {metric: statistics(f"latency.{name}", MS_PER_S) for metric, name in _INFERENCE_PERF_LATENCIES.items()}
    figures |= {
        "prompt": statistics("prompt_tokens") or statistics("prompt_len"),
        "output": statistics("output_tokens"),
    }
    if not figures["output"]:
        figures["output"] = statistics("output_len")
        benchmark.notes.append("Output lengths were counted by the client, and may differ from the server's.")
    derived_ms = _derived_tpot_ms(figures)
    if derived_ms and abs(figures["tpot"].get("mean", 0) - derived_ms["mean"]) > _TPOT_TOLERANCE * derived_ms["mean"]:
        figures["tpot"] = derived_ms
        note = "time_per_output_token does not fit the other latencies, so mean TPOT is derived from those."
        benchmark.notes.append(note)
    completed, failed = record.required("successes.count", Count), record.optional("failures.count", Count)
    return benchmark.point_of_summary(completed, failed or 0, figures)


def read_inference_perf_requests(document: Document) -> Iterator[RequestRun]:
    rows = [_inference_perf_row(record) for record in document.records if "error" not in record]
    yield Benchmark(document.path, {"source": "inference-perf"}).run(rows, len(document.records))


def _inference_perf_row(record: Record) -> RequestRow:
    # A report can be set to leave out `info`, or the times of the tokens within it.
    sent = received = info = record.section("info" if "info" in record else "computed_metrics")
    if "request_metrics" in info:  # Early versions keep everything directly in `info`.
        sent, received = info.section("request_metrics.text"), info.section("response_metrics")
    # The server's counts come before the client's.
    prompt_tokens = received.optional("server_usage.prompt_tokens", PromptTokens)
    output_tokens = received.optional("server_usage.completion_tokens", Tokens)
    start_s, end_s = record.number("start_time"), record.number("end_time")
    token_times_s = received.optional("output_token_times", list[Number])
    ttft_s = record.optional("computed_metrics.time_to_first_token", Number)
    if token_times_s:
        ttft_s = token_times_s[0] - start_s
    return RequestRow(
        round(start_s * NS_PER_S),
        prompt_tokens or sent.required("input_tokens", PromptTokens),
        received.required("output_tokens", Tokens) if output_tokens is None else output_tokens,
        math.nan if ttft_s is None else ttft_s * MS_PER_S,
        (end_s - start_s) * MS_PER_S,
    ).checked(record.at("end_time"))


# LLMPerf: *_summary.json and *_individual_responses.json. Its inter-token latency includes TTFT, so it is not used.

_LLMPERF_FIELDS = ("number_input_tokens", "number_output_tokens", "ttft_s", "end_to_end_latency_s")
_LLMPERF_PERCENTILES = {name: f"quantiles_{name}" for name in LATENCY_STATISTICS if name != "mean"}
_TOKENIZER_NOTE = "LLMPerf counts tokens with one Llama tokenizer, whatever the model."


def read_llmperf_summary(document: Document) -> Iterator[LoadPoint]:
    for record in document.records:
        benchmark = Benchmark(record.place, {"source": "LLMPerf"}, notes=[_TOKENIZER_NOTE])
        clients = record.required("num_concurrent_requests", Count)
        benchmark.state({"hardware.model": record.text("model") or None, "workload.concurrency": clients})
        prompts, outputs, ttft_ms, e2e_ms = (
            record.statistics(f"results_{name}_", MS_PER_S if name.endswith("_s") else 1, _LLMPERF_PERCENTILES)
            for name in _LLMPERF_FIELDS
        )
        figures = {"prompt": prompts, "output": outputs, "ttft": ttft_ms, "tpot": {}, "e2e": e2e_ms}
        figures["tpot"] = _derived_tpot_ms(figures)
        completed = record.required("results_num_completed_requests", Count)
        yield benchmark.point_of_summary(completed, record.optional("results_number_errors", Count) or 0, figures)


def read_llmperf_responses(document: Document) -> Iterator[LoadPoint]:
    benchmark = Benchmark(document.path, {"source": "LLMPerf"}, notes=[_TOKENIZER_NOTE])
    rows = [_row(record, _LLMPERF_FIELDS) for record in document.records if "error_code" not in record]
    yield benchmark.point_of_requests(rows, len(document.records))


# genai-bench: the JSON file of one scenario at one concurrency.

_GENAI_BENCH_FIELDS = ("num_input_tokens", "num_output_tokens", "ttft", "e2e_latency")


def read_genai_bench(document: Document) -> Iterator[LoadPoint]:
    for record in document.records:
        scenario, requests = record.text("aggregated_metrics.scenario"), record.items("individual_request_metrics")
        benchmark = Benchmark(record.place, {"source": "genai-bench"} | ({"scenario": scenario} if scenario else {}))
        benchmark.state({"workload.concurrency": record.optional("aggregated_metrics.num_concurrency", Count)})
        # Early versions do not state the unit, and write seconds.
        ms_per_unit = _ms_per_unit(record, "_time_unit") if "_time_unit" in record else MS_PER_S
        rows = [_row(request, _GENAI_BENCH_FIELDS, ms_per_unit) for request in requests if "error_code" not in request]
        yield benchmark.point_of_requests(rows, len(requests))


# vLLM's spans, in the OTLP JSON that a collector's file exporter writes.

_SPAN_FIELDS = (
    *("gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"),
    *("gen_ai.latency.time_to_first_token", "gen_ai.latency.e2e"),
)
_SERVER_ATTRIBUTES = ("service.name", "service.instance.id", "host.name", "k8s.pod.name")
_ERROR_CODES = (2, "STATUS_CODE_ERROR")


class _Attribute(Struct):
    key: str | None = None
    # The value is wrapped in an object that names its type, as in {"intValue": "50"}.
    value: dict[str, Any] | None = None


def read_spans(document: Document) -> Iterator[RequestRun]:
    """Yield one run per server, since each had its own queue."""
    servers = defaultdict(list)
    for group in (group for record in document.records for group in record.items("resourceSpans")):
        resource = _attributes(group.section("resource"), group.place)
        server = "/".join(filter(None, (resource.text(name) for name in _SERVER_ATTRIBUTES if name in resource.values)))
        for span in (span for scope in group.items("scopeSpans") for span in scope.items("spans")):
            if span.text("name") == "llm_request":
                servers[server].append(span)
    if not servers:
        raise InputError(f"{document.path} has no span named llm_request. Start vLLM with --otlp-traces-endpoint.")
    for server, spans in servers.items():
        origin = f"{document.path}, server {server}" if len(servers) > 1 else document.path
        note = "Spans are taken to cover every request: if they were sampled, the load is understated."
        benchmark = Benchmark(origin, {"source": "vLLM spans", "engine": "vllm"}, notes=[note])
        # An exporter that retries sends a span again.
        distinct = {(span.text("spanId") or index, span.text("traceId")): span for index, span in enumerate(spans)}
        if repeats := len(spans) - len(distinct):
            benchmark.notes.append(f"{format_count(repeats, 'repeated span')}: counted once.")
        rows = [_span_row(span) for span in distinct.values() if span.get("status.code") not in _ERROR_CODES]
        yield benchmark.run(rows, len(distinct))


def _span_row(span: Record) -> RequestRow:
    attributes = _attributes(span, f"{span.place}, span {span.text('spanId')[:32]!r}")
    return _row(attributes, _SPAN_FIELDS, start_ns=span.clock_ns("startTimeUnixNano"))


def _attributes(owner: Record, place: str) -> Record:
    listed = owner.optional("attributes", list[_Attribute]) or ()
    values = {each.key: next(iter(each.value.values())) for each in listed if each.key and each.value}
    return Record(place, values, "attribute ")
