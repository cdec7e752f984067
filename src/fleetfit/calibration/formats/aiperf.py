"""Reads the exports of AIPerf, in which every metric states its unit."""

import math
from typing import Any, Literal

from msgspec import Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import ClockNs, Count, Distribution, Number, Record
from fleetfit.calibration.measurements import (
    LoadPoint,
    PromptTokens,
    RequestRow,
    RequestRun,
    Tokens,
    point_of_summary,
    run_of,
)

_Unit = Literal["ns", "us", "ms", "s", "sec"]
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}

# The summary of one load: profile_export_aiperf.json.

_REMEDY = "Give the run's profile_export.jsonl instead."


class _Metric(Distribution[Number], frozen=True):
    mean: Number | None = field(name="avg", default=None)


class _Latency(_Metric, frozen=True, kw_only=True):
    unit: _Unit


class _Summary(Struct):
    completed: Count = field(name="request_count.avg", default=0)
    failed: Count = field(name="error_request_count.avg", default=0)
    prompts: _Metric = field(name="input_sequence_length", default=_Metric())
    outputs: _Metric = field(name="output_sequence_length", default=_Metric())
    ttft: _Latency | None = field(name="time_to_first_token", default=None)
    tpot: _Latency | None = field(name="inter_token_latency", default=None)
    itl: _Latency | None = field(name="inter_chunk_latency", default=None)
    e2e: _Latency | None = field(name="request_latency", default=None)
    models: tuple[dict[str, Any], ...] = field(name="input_config.models.items", default=())
    phases: list[dict[str, Any]] | None = field(name="input_config.phases", default=None)
    # Early versions name the model here, and have `loadgen` in place of the phases.
    model_names: tuple[str, ...] = field(name="input_config.endpoint.model_names", default=())


def is_summary(document: Document) -> bool:
    return document.has("request_latency", "request_count", "input_sequence_length")


def read_summary(document: Document) -> list[LoadPoint]:
    return [_point(record) for record in document.records]


def _point(record: Record) -> LoadPoint:
    summary, config = record.parse(_Summary), record.section("input_config")
    model = record.settings({"hardware.model": next(iter(summary.model_names), None) or None})
    model |= config.inner("models.items[0]", next(iter(summary.models), None)).setting("name", "hardware.model")
    latencies = {"ttft": summary.ttft, "tpot": summary.tpot, "itl": summary.itl, "e2e": summary.e2e}
    return point_of_summary(
        record.place,
        completed=summary.completed,
        failed=summary.failed,
        prompts=summary.prompts.statistics(),
        outputs=summary.outputs.statistics(),
        latencies_ms={name: each.statistics(_MS_PER_UNIT[each.unit]) for name, each in latencies.items() if each},
        tags={"source": "AIPerf"},
        settings=model | (_early_load(config) if summary.phases is None else _phase_load(config, summary.phases)),
    )


def _early_load(config: Record) -> dict[str, Any]:
    """Early versions write only the options that were given."""
    if config.section("input").get("fixed_schedule"):
        raise config.section("input").error("fixed_schedule", "is not a steady load", _REMEDY)
    options = config.section("loadgen")
    pattern = "arrival_pattern" if "arrival_pattern" in options else "request_rate_mode"
    return _load(options, "request_rate", pattern, "arrival_smoothness")


def _phase_load(config: Record, phases: list[dict[str, Any]]) -> dict[str, Any]:
    measured = [
        config.inner(f"phases[{index}]", phase)
        for index, phase in enumerate(phases)
        if not phase.get("exclude_from_results") and "warmup" not in (phase.get("kind"), phase.get("name"))
    ]
    if len(measured) != 1:
        raise config.refusal("phases", f"the summary covers {len(measured)} phases, and not one load. {_REMEDY}")
    (phase,) = measured
    if phase.text("type") == "concurrency":
        return {"workload.concurrency": 1} | phase.setting("concurrency", "workload.concurrency")
    if "rate" not in phase:
        raise phase.error("type", "is not a steady load", _REMEDY)
    return _load(phase, "rate", "type", "smoothness")


def _load(options: Record, rate: str, pattern: str, smoothness: str) -> dict[str, Any]:
    """Read the load from options in which the rate, its pattern and its smoothness have these names."""
    for name in options.values:
        if options.get(name) and any(word in name for word in ("ramp", "series", "user_centric")):
            raise options.error(name, "is not a steady load", _REMEDY)
    load = options.setting("concurrency", "workload.concurrency")
    if rate not in options:
        return load
    arrival = options.text(pattern) or "poisson"
    if arrival not in ("poisson", "constant", "gamma"):
        raise options.error(pattern, "is not a steady load", _REMEDY)
    if arrival == "gamma":
        load |= {"workload.burstiness": 1.0} | options.setting(smoothness, "workload.burstiness")
    return load | options.setting(rate, "workload.rate") | {"workload.arrival": arrival}


# Single requests: profile_export.jsonl, with one line for each.


class _Time(Struct):
    value: Number
    unit: _Unit

    @property
    def ms(self) -> float:
        return self.value * _MS_PER_UNIT[self.unit]


class _Request(Struct):
    start_ns: ClockNs = field(name="metadata.request_start_ns")
    prompt_tokens: PromptTokens = field(name="metrics.input_sequence_length.value")
    output_tokens: Tokens = field(name="metrics.output_sequence_length.value")
    phase: str = field(name="metadata.benchmark_phase", default="")
    e2e: _Time | None = field(name="metrics.request_latency", default=None)
    # Only a streamed request has this one.
    ttft: _Time | None = field(name="metrics.time_to_first_token", default=None)


def is_requests(document: Document) -> bool:
    return document.table is None and document.has("metadata", "metrics")


def read_requests(document: Document) -> list[RequestRun]:
    rows = [
        _row(record)
        for record in document.records
        if "error" not in record and not record.section("metadata").get("was_cancelled")
    ]
    return [run_of(document.path, rows, failed=len(document.records) - len(rows), tags={"source": "AIPerf"})]


def _row(record: Record) -> RequestRow:
    """A request of the warm-up only adds load."""
    request = record.parse(_Request)
    row = RequestRow(int(request.start_ns), request.prompt_tokens, request.output_tokens)
    if request.phase != "warmup":
        e2e = record.required("metrics.request_latency", request.e2e)
        row = row._replace(ttft_ms=request.ttft.ms if request.ttft else math.nan, e2e_ms=e2e.ms)
    return row.checked(record.at("metrics.request_latency"))
