"""The formats of measurement files. A new one is a module with `matches` and `read`, and a line of `FORMATS`."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path

from fleetfit.calibration.formats import aiperf, bench_serving, guidellm, inference_perf, llmperf, tables, vllm_spans
from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.measurements import PARALLELISM_COLUMNS, Measured
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.keys import find_setting
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import quoted

Format = tuple[Callable[[Document], bool], Callable[[Document], list[Measured]]]


# The first that matches is used. SGLang writes the keys of vLLM and more, so it comes before it.
FORMATS: dict[str, Format] = {
    "the printed result of vllm bench serve or bench_serving": (bench_serving.is_printed, bench_serving.read_printed),
    "a table of requests": (tables.is_request_table, tables.read_request_table),
    "a table of loads": (tables.is_load_table, tables.read_load_table),
    "SGLang bench_serving": (bench_serving.is_sglang, bench_serving.read_sglang),
    "vllm bench serve": (bench_serving.is_vllm, bench_serving.read_vllm),
    "vLLM spans": (vllm_spans.is_spans, vllm_spans.read_spans),
    "GuideLLM JSON": (guidellm.is_json, guidellm.read_json),
    "GuideLLM CSV": (guidellm.is_csv, guidellm.read_csv),
    "an AIPerf summary": (aiperf.is_summary, aiperf.read_summary),
    "AIPerf requests": (aiperf.is_requests, aiperf.read_requests),
    "an inference-perf stage": (inference_perf.is_stage, inference_perf.read_stage),
    "inference-perf requests": (inference_perf.is_requests, inference_perf.read_requests),
    "LLMPerf": (llmperf.is_llmperf, llmperf.read_llmperf),
    "genai-bench": (llmperf.is_genai_bench, llmperf.read_genai_bench),
}


def read_measurements(path: str | Path, settings: TraceReading | None = None) -> list[Measured]:
    document = Document(str(path), settings or TraceReading())
    for matches, read in FORMATS.values():
        if matches(document):
            return read(document)
    if document.table and len(document.names) == 1:
        found = f"{quoted(document.names[0])} is not JSON, nor the header of a table"
    else:
        found = f"no known measurements in {quoted(','.join(document.names), 100)}"
    raise InputError(
        f"{document.header_place}: Unknown format: {found}. Give one of: {', '.join(FORMATS)}. A table starts with a "
        "header, such as arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms or concurrency,ttft_mean_ms,tpot_mean_ms."
    )


Files = str | PathLike[str] | Iterable[str | PathLike[str]]

_COLUMN_NAMES = {"quantization": "dtype", "prefill": "prefill_workers", "decode": "decode_workers"}
_MAX_VALUES_SHOWN = 12
_DEPLOYMENT_COLUMNS = (
    *("model", "gpu", "tp", *PARALLELISM_COLUMNS, "checkpoint", "prefill_tp", "decode_tp", "prefill_gpu", "decode_gpu"),
    *("dtype", "kv_cache_dtype", "enable_expert_parallel", "engine", "version", "speculative", "speculative_tokens"),
)
_MAX_MIXED_SHOWN = 4


def paths_of(files: Files) -> list[str]:
    return [fspath(files)] if isinstance(files, str | PathLike) else [fspath(file) for file in files]


def read_selected(
    paths: Sequence[str], conditions: str | Iterable[str], settings: TraceReading | None = None
) -> list[Measured]:
    """Conditions such as `tp=4` must all hold. `version=` selects blanks."""
    selected = [measured for path in paths for measured in read_measurements(path, settings)]
    known = sorted({name for measured in selected for name in columns(measured)})
    for condition in [conditions] if isinstance(conditions, str) else conditions:
        name, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--filter {condition}: write COLUMN=VALUE, as in tp=4.")
        name = name.replace("-", "_")
        name = _COLUMN_NAMES.get(name, name)
        if name not in known:
            raise InputError(f"--filter {condition}: {unknown_name('column', name, known)}")
        values = [columns(measured).get(name, "") for measured in selected]
        selected = [measured for measured, value in zip(selected, values, strict=True) if _equal(value, wanted)]
        if not selected:
            offered = ", ".join(value or "(blank)" for value in sorted(set(values))[:_MAX_VALUES_SHOWN])
            raise InputError(f"--filter {condition} leaves no measurement. The others have {name}: {offered}.")
    return selected


def check_one_deployment(measurements: Sequence[Measured]) -> None:
    """Files of different tools state different things, so only a table's blanks count as a value."""
    rows = [columns(measured) for measured in measurements]
    is_one_table = all("sweep" in row or "group" in row for row in rows)
    mixed = {}
    for name in _DEPLOYMENT_COLUMNS:
        values = sorted({row.get(name, "") for row in rows if name in row or is_one_table})
        if len(values) > 1:
            mixed[name] = values
    if not mixed:
        return
    listed = "; ".join(
        f"{name} {', '.join(value or '(blank)' for value in values[:_MAX_MIXED_SHOWN])}"
        + (", ..." if len(values) > _MAX_MIXED_SHOWN else "")
        for name, values in mixed.items()
    )
    example = " ".join(f"--filter {name}={rows[0].get(name, '')}" for name in mixed if " " not in rows[0].get(name, ""))
    raise InputError(
        f"{measurements[0].origin} and the rest measure several deployments ({listed}), and a profile describes one. "
        f"Select it{f', as in {example}' if example else ' with --filter COLUMN=VALUE'}."
    )


def columns(measured: Measured) -> dict[str, str]:
    """What a measurement states, under the column names of a table of loads."""
    stated = {find_setting(key).name or key: str(value) for key, value in measured.settings.items()}
    return {_COLUMN_NAMES.get(name, name): value for name, value in stated.items()} | measured.tags


def _equal(value: str, wanted: str) -> bool:
    try:
        return float(value) == float(wanted)
    except ValueError:
        return value.lower() == wanted.lower()
