"""The formats of measurement files. A new one is a module with `matches` and `read`, and a line of `FORMATS`."""

from typing import Protocol

from fleetfit.calibration.formats import (
    aiperf_requests,
    aiperf_summary,
    bench_printed,
    genai_bench,
    guidellm,
    guidellm_csv,
    inference_perf_requests,
    inference_perf_stage,
    llmperf,
    request_table,
    sglang_bench,
    sweep_table,
    vllm_bench,
    vllm_spans,
)
from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.measured import Measured
from fleetfit.errors import InputError
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import quoted


class Format(Protocol):
    def matches(self, document: Document) -> bool:
        """Judged by names alone, so that a bad value is reported by `read`."""

    def read(self, document: Document) -> list[Measured]: ...


# The first that matches is used. SGLang writes the keys of vLLM and more, so it comes before it.
FORMATS: dict[str, Format] = {
    "the printed result of vllm bench serve or bench_serving": bench_printed,
    "a table of requests": request_table,
    "a table of loads": sweep_table,
    "SGLang bench_serving": sglang_bench,
    "vllm bench serve": vllm_bench,
    "vLLM spans": vllm_spans,
    "GuideLLM JSON": guidellm,
    "GuideLLM CSV": guidellm_csv,
    "an AIPerf summary": aiperf_summary,
    "AIPerf requests": aiperf_requests,
    "an inference-perf stage": inference_perf_stage,
    "inference-perf requests": inference_perf_requests,
    "LLMPerf": llmperf,
    "genai-bench": genai_bench,
}


def read_any(path: str, settings: TraceReading | None = None) -> list[Measured]:
    document = Document(path, settings or TraceReading())
    for candidate in FORMATS.values():
        if candidate.matches(document):
            return candidate.read(document)
    if document.table and len(document.names) == 1:
        found = f"{quoted(document.names[0])} is not JSON, nor the header of a table"
    else:
        found = f"no known measurements in {quoted(','.join(document.names), 100)}"
    raise InputError(
        f"{document.header_place}: Unknown format: {found}. Give one of: {', '.join(FORMATS)}. A table starts with a "
        "header, such as arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms or concurrency,ttft_mean_ms,tpot_mean_ms."
    )
