"""Reads the files of AIPerf, inference-perf, LLMPerf, genai-bench and GuideLLM, and vLLM's OpenTelemetry spans.

Each has a layout for single requests, one for the summary of a load, or both.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from fleetfit.calibration.formats.document import MAX_NUMBER, Count, Document, Number, Record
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
from fleetfit.errors import MAX_REQUESTS, InputError
from fleetfit.text import quoted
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


def aiperf_summary(record: Record) -> LoadPoint:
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
    return benchmark.point_of_summary(completed, failed, figures)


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


def inference_perf_stage(record: Record) -> LoadPoint:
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
    figures["prompt"] = statistics("prompt_tokens") or statistics("prompt_len")
    figures["output"] = statistics("output_tokens")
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


def llmperf_summary(record: Record) -> LoadPoint:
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
    return benchmark.point_of_summary(completed, record.optional("results_number_errors", Count) or 0, figures)


def read_llmperf_responses(document: Document) -> Iterator[LoadPoint]:
    benchmark = Benchmark(document.path, {"source": "LLMPerf"}, notes=[_TOKENIZER_NOTE])
    rows = [_row(record, _LLMPERF_FIELDS) for record in document.records if "error_code" not in record]
    yield benchmark.point_of_requests(rows, len(document.records))


# genai-bench: the JSON file of one scenario at one concurrency.

_GENAI_BENCH_FIELDS = ("num_input_tokens", "num_output_tokens", "ttft", "e2e_latency")


def genai_bench_result(record: Record) -> LoadPoint:
    scenario, requests = record.text("aggregated_metrics.scenario"), record.items("individual_request_metrics")
    benchmark = Benchmark(record.place, {"source": "genai-bench"} | ({"scenario": scenario} if scenario else {}))
    benchmark.state({"workload.concurrency": record.optional("aggregated_metrics.num_concurrency", Count)})
    # Early versions do not state the unit, and write seconds.
    ms_per_unit = _ms_per_unit(record, "_time_unit") if "_time_unit" in record else MS_PER_S
    rows = [_row(request, _GENAI_BENCH_FIELDS, ms_per_unit) for request in requests if "error_code" not in request]
    return benchmark.point_of_requests(rows, len(requests))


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


# GuideLLM: benchmarks.json and benchmarks.csv. Both changed their layout in version 0.4.

# A request with no first token may be given one in 1970, and so a TTFT of minus fifty years.
_LOWEST_MS = -(10**13)
_Signed = Annotated[float, Meta(ge=_LOWEST_MS, le=MAX_NUMBER)]
# Each metric has a name in the JSON, and a title in the CSV with three header rows.
_GUIDELLM_METRICS = {
    "prompt": ("prompt_token_count", "Token Metrics/Successful Input Tokens"),
    "output": ("output_token_count", "Token Metrics/Successful Output Tokens"),
    "ttft": ("time_to_first_token_ms", "Time to First Token/Successful ms"),
    # Its time_per_output_token_ms includes the first token.
    "tpot": ("inter_token_latency_ms", "Inter Token Latency/Successful ms"),
    "e2e": ("request_latency", "Request Latency/Successful Sec"),
}
_CONCURRENCY = ("request_concurrency", "Server Throughput/Successful Concurrency")
# In a CSV, a metric's percentiles share one cell, in this order.
_LISTED = ("min", "p0.1", "p1", "p5", "p10", "p25", "p75", "p90", "p95", "p99", "max")
_LIST_TITLE = "[min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"
_STRATEGY = "Benchmark/Strategy"


class _Layout(NamedTuple):
    """The names of a benchmark's fields."""

    strategy: str
    model: str
    # This one counts the requests of a status, which it has as `status` or, with a capital, as `title`.
    total: str
    duration_s: str
    # A CSV's columns of a metric's mean, median and percentiles. They have its `title`, or its name as `words`.
    columns: tuple[str, ...] = ()


_EARLY_JSON = _Layout("args.strategy", "worker.backend_model", "request_totals.{status}", "duration")
_LATE_JSON = _Layout("config.strategy", "config.backend.model", "metrics.request_totals.{status}", "duration")
# The CSV had one header row before version 0.4, and is then also found as JSON rows. It has had three since.
_FLAT_COLUMNS = tuple(f"Successful {{words}} {name}" for name in ("mean", "median", _LIST_TITLE))
_FLAT_CSV = _Layout("Args.strategy", "Worker.backend_model", "{title} Requests", "Duration", _FLAT_COLUMNS)
_GROUPED_COLUMNS = ("{title}/Mean", "{title}/Median", "{title}/Percentiles")
_GROUPED_CSV = _Layout(
    _STRATEGY, "Run Info/Backend.model", "Request Counts/{title}", "Timings/Duration/Sec", _GROUPED_COLUMNS
)


def _guidellm_point(record: Record, layout: _Layout) -> LoadPoint:
    strategy = record.section(layout.strategy)
    kind, limit = strategy.text("type_"), strategy.optional("max_concurrency", Count)
    benchmark = Benchmark(record.place, {"source": "GuideLLM", "strategy": kind})
    benchmark.state({"hardware.model": record.text(layout.model) or None})
    completed, cut_off, failed = (
        record.optional(layout.total.format(status=status, title=status.title()), Count) or 0
        for status in ("successful", "incomplete", "errored")
    )
    if kind == "synchronous":
        benchmark.state({"workload.concurrency": 1})
    elif kind in ("concurrent", "throughput"):
        if (clients := strategy.optional("streams", Count) if "streams" in strategy else limit) is None:
            clients = round(_guidellm_statistics(record, layout, *_CONCURRENCY).get("max", 0))
            benchmark.notes.append("The concurrency is not stated, and is taken as the most requests seen in flight.")
        benchmark.state({"workload.concurrency": clients})
    elif kind in ("constant", "poisson"):
        duration_s = record.optional(layout.duration_s, Number)
        rate = _guidellm_rate(strategy, benchmark, (completed + cut_off + failed) / duration_s if duration_s else None)
        benchmark.state({"workload.rate": rate, "workload.arrival": kind, "workload.concurrency": limit})
    else:
        raise InputError(
            f"{record.place}: the strategy {quoted(kind)} is not a steady load. "
            "Use a synchronous, concurrent, throughput, constant or poisson one."
        )
    if cut_off:
        benchmark.notes.append(f"{format_count(cut_off, 'request')} cut off at the end: in no latency figure.")
    benchmark.notes.append("TPOT is GuideLLM's inter-token latency, which weights each request by its output length.")
    figures = {metric: _guidellm_statistics(record, layout, *names) for metric, names in _GUIDELLM_METRICS.items()}
    figures["e2e"] = {name: value_s * MS_PER_S for name, value_s in figures["e2e"].items()}
    if min(figures["ttft"].values(), default=0) < 0:
        figures["ttft"].pop("mean", None)
        benchmark.notes.append("GuideLLM recorded a negative TTFT, so its mean TTFT is left out.")
    return benchmark.point_of_summary(completed, failed, figures, cut_off)


def _guidellm_rate(strategy: Record, benchmark: Benchmark, sent_per_s: float | None) -> float:
    if "rate" in strategy or sent_per_s is None:
        benchmark.note_any_lag(rate := strategy.number("rate"), sent_per_s)
    else:
        rate = sent_per_s
        benchmark.notes.append("The rate is not stated, and is taken as requests over duration.")
    if strategy.optional("initial_burst", bool):
        benchmark.notes.append("GuideLLM opened with a burst of requests, which raises the tail of TTFT.")
    return rate


def is_guidellm_json(document: Document) -> bool:
    if document.table is not None or not isinstance(benchmarks := document.records[0].get("benchmarks"), list):
        return False
    # Other tools have a list of that name too.
    first = benchmarks[0] if benchmarks else None
    return not benchmarks or (isinstance(first, dict) and "metrics" in first and ("config" in first or "args" in first))


def read_guidellm_json(document: Document) -> Iterator[LoadPoint]:
    for report in document.records:
        if not (benchmarks := report.items("benchmarks")):
            raise report.refusal("benchmarks", "the list is empty. Give a report with at least one.")
        for number, each in enumerate(benchmarks, start=1):
            record = Record(f"{report.place}, benchmark {number}", each.values)
            yield _guidellm_point(record, _LATE_JSON if "config" in record else _EARLY_JSON)


def guidellm_flat_row(row: Record) -> LoadPoint:
    return _guidellm_point(_decoded(row, "Args", "Worker"), _FLAT_CSV)


def read_guidellm_grouped_csv(document: Document) -> Iterator[LoadPoint]:
    if len(document.rows) <= 2:
        raise InputError(f"{document.path} has no results. Give a file with at least one.")
    (_, groups), (_, subgroups), *rows = document.rows
    names = ["/".join(filter(None, parts)) for parts in zip(document.names, groups, subgroups, strict=True)]
    for place, cells in rows:
        row = _decoded(document.record(place, names, cells), "Run Info/Backend", "Run Info/Profile")
        row.values[_STRATEGY] = _grouped_strategy(row)
        yield _guidellm_point(row, _GROUPED_CSV)


def _grouped_strategy(row: Record) -> dict[str, Any]:
    """Later versions name the strategy with its load, as in concurrent@8. Otherwise the profile may list the load.

    The profile is the plan of the whole report. Unless that is a sweep, it has a load for each benchmark.
    """
    kind, _, named = row.text(_STRATEGY).partition("@")
    profile = row.section("Run Info/Profile")
    listed = [name for name in ("rate", "streams") if isinstance(profile.get(name), list)]
    loads = {name: profile.required(name, list[Number]) for name in listed}
    strategy: dict[str, Any] = {"type_": kind, "max_concurrency": profile.optional("max_concurrency", Count)}
    if named in ("", "0.00"):
        index = round(row.number("Run Info/Run Index", 0, MAX_REQUESTS))
        return strategy | {name: values[index] for name, values in loads.items() if values[index:]}
    if named != "unlimited":
        strategy[{"concurrent": "streams", "throughput": "max_concurrency"}.get(kind, "rate")] = named
    # The name rounds a rate to two decimals, and the profile has it exactly.
    for rate in loads.get("rate", ()):
        if f"{rate:.2f}" == named:
            strategy["rate"] = rate
    return strategy


def _guidellm_statistics(row: Record, layout: _Layout, metric: str, title: str) -> Statistics:
    """Return a metric's statistics over the successful requests."""
    if not layout.columns:
        summary = row.section(f"metrics.{metric}.successful")
        percentiles = summary.statistics("percentiles.", low=_LOWEST_MS)
        return percentiles | summary.statistics("", names={"p50": "median"}, low=_LOWEST_MS)
    words = metric.replace("_", " ").capitalize()
    mean, median, listed = (column.format(words=words, title=title) for column in layout.columns)
    columns = {"mean": mean, "p50": median}
    statistics = {statistic: row.number(name, _LOWEST_MS) for statistic, name in columns.items() if name in row}
    if listed not in row:
        return statistics
    if len(values := _decoded(row, listed).required(listed, list[_Signed])) != len(_LISTED):
        raise row.error(listed, f"is not a list of {len(_LISTED)} values", AS_WRITTEN)
    return statistics | {name: values[_LISTED.index(name)] for name in ("p90", "p95", "p99", "min", "max")}


def _decoded(row: Record, *names: str) -> Record:
    """Decode the cells that hold JSON as text."""
    values = dict(row.values)
    for name in names:
        try:
            values[name] = json.loads(cell) if isinstance(cell := row.get(name), str) else cell
        except (ValueError, RecursionError):
            raise row.error(name, "is not valid JSON", AS_WRITTEN) from None
    return replace(row, values=values)
