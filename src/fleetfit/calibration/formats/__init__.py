"""Reads the files of benchmark tools, and selects among their measurements.

A new format is a function that reads a `Document` or each `Record` of one, and a row of `_FORMATS`. A file is
recognised by its names alone, so that a bad value is reported by its reader.
"""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike, fspath

from msgspec import structs

from fleetfit.calibration.formats import bench_serving, native, tools
from fleetfit.calibration.formats.document import Document, Record
from fleetfit.calibration.measurements import COLUMN_NAMES, Measurement
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.objects import trace_name
from fleetfit.scenario.settings import METRICS_SETTINGS, TraceReading
from fleetfit.text import quoted

Files = str | PathLike[str] | Iterable[str | PathLike[str]]
_Reader = Callable[[Document], Iterable[Measurement]]


def _each(read: Callable[[Record], Measurement]) -> _Reader:
    return lambda document: map(read, document.records)


# Each format has a title, the names that a file must have or else a test, and a reader. The first that matches is used.
# SGLang writes the keys of vLLM and more, so it comes before it.
_FORMATS: list[tuple[str, list[str] | Callable[[Document], bool], _Reader]] = [
    ("the printed result of vllm bench serve or bench_serving", bench_serving.is_printed, bench_serving.read_printed),
    ("a table of requests", native.is_request_table, native.read_request_table),
    ("a table of loads", native.is_load_table, native.read_load_table),
    ("SGLang bench_serving", ["completed", "total_output_tokens_retokenized"], _each(bench_serving.sglang_result)),
    ("vllm bench serve", ["completed", "total_input_tokens", "request_rate"], _each(bench_serving.vllm_result)),
    ("vLLM spans", ["resourceSpans"], tools.read_spans),
    ("GuideLLM JSON", tools.is_guidellm_json, tools.read_guidellm_json),
    ("GuideLLM CSV", ["Run Info", "Request Counts"], tools.read_guidellm_grouped_csv),
    ("GuideLLM CSV", ["Successful Requests", "Args"], _each(tools.guidellm_flat_row)),
    ("an AIPerf summary", ["request_latency", "request_count", "input_sequence_length"], _each(tools.aiperf_summary)),
    ("AIPerf requests", ["metadata", "metrics"], tools.read_aiperf_requests),
    ("an inference-perf stage", ["load_summary", "successes"], _each(tools.inference_perf_stage)),
    ("inference-perf requests", ["start_time", "end_time", "info"], tools.read_inference_perf_requests),
    ("inference-perf requests", ["start_time", "end_time", "computed_metrics"], tools.read_inference_perf_requests),
    ("LLMPerf", ["results_ttft_s_mean"], _each(tools.llmperf_summary)),
    ("LLMPerf", ["ttft_s", "end_to_end_latency_s"], tools.read_llmperf_responses),
    ("genai-bench", ["aggregated_metrics", "individual_request_metrics"], _each(tools.genai_bench_result)),
]
_MAX_VALUES_SHOWN = 12


def read_measurements(path: str | PathLike[str], settings: TraceReading | None = None) -> list[Measurement]:
    """Return everything that a file measured, which is at least one item. The format is found from the content."""
    document = Document(fspath(path), settings or TraceReading())
    for _, test, read in _FORMATS:
        if test(document) if callable(test) else document.has(*test):
            return list(read(document))
    if document.table and len(document.names) == 1:
        found = f"{quoted(document.names[0])} is not JSON, nor the header of a table"
    else:
        found = f"no known measurements in {quoted(','.join(document.names), 100)}"
    titles = ", ".join(dict.fromkeys(title for title, _, _ in _FORMATS))
    raise InputError(
        f"{document.header_place}: Unknown format: {found}. Give one of: {titles}, or Prometheus's metrics. A table "
        "starts with a header, such as arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms or "
        "concurrency,ttft_mean_ms,tpot_mean_ms."
    )


def paths_of(files: Files) -> list[str]:
    return [fspath(files)] if isinstance(files, str | PathLike) else [fspath(file) for file in files]


def read_selected(
    paths: Sequence[str], conditions: str | Iterable[str], settings: TraceReading | None = None
) -> list[Measurement]:
    """Read the files, and keep the measurements that meet every condition, such as `tp=4`. `version=` means blank."""
    conditions = (conditions,) if isinstance(conditions, str) else tuple(conditions)
    # The files of metrics are one source, and their conditions are on labels.
    reading = structs.replace(settings or TraceReading(), filter=conditions)
    if paths and (runs := native.read_metrics(trace_name(paths), reading)):
        return list(runs)
    if unused := next((name for name in METRICS_SETTINGS if getattr(reading, name)), None):
        raise InputError(f"--{unused} chooses a part of metrics, or of what `validate --url` sends. Leave it out.")
    selected = [measurement for path in paths for measurement in read_measurements(path, settings)]
    known = sorted({name for measurement in selected for name in measurement.columns()})
    for condition in conditions:
        name, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--filter {condition}: write COLUMN=VALUE, as in tp=4.")
        name = name.replace("-", "_")
        name = COLUMN_NAMES.get(name, name)
        if name not in known:
            raise InputError(f"--filter {condition}: {unknown_name('column', name, known)}")
        values = [measurement.columns().get(name, "") for measurement in selected]
        selected = [measurement for measurement, value in zip(selected, values, strict=True) if _equal(value, wanted)]
        if not selected:
            offered = ", ".join(value or "(blank)" for value in sorted(set(values))[:_MAX_VALUES_SHOWN])
            raise InputError(f"--filter {condition} leaves no measurement. The others have {name}: {offered}.")
    return selected


def _equal(value: str, wanted: str) -> bool:
    try:
        return float(value) == float(wanted)
    except ValueError:
        return value.lower() == wanted.lower()
