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


class _Requests(Struct, frozen=True):
    avg: Count = 0


class _Endpoint(Struct, frozen=True):
    model_names: tuple[str, ...] = ()


class _Model(Struct, frozen=True):
    name: str | None = None


class _Models(Struct, frozen=True):
    items: tuple[_Model, ...] = ()


class _Config(Struct):
    # Early versions have these three, and write only the options that were given.
    endpoint: _Endpoint = _Endpoint()
    input: dict[str, Any] = field(default_factory=dict)
    loadgen: dict[str, Any] = field(default_factory=dict)
    # Later versions have these two.
    models: _Models = _Models()
    phases: list[dict[str, Any]] | None = None


class _Summary(Struct):
    request_count: _Requests = _Requests()
    error_request_count: _Requests = _Requests()
    input_sequence_length: _Metric = _Metric()
    output_sequence_length: _Metric = _Metric()
    ttft: _Latency | None = field(name="time_to_first_token", default=None)
    tpot: _Latency | None = field(name="inter_token_latency", default=None)
    itl: _Latency | None = field(name="inter_chunk_latency", default=None)
    e2e: _Latency | None = field(name="request_latency", default=None)
    input_config: _Config = field(default_factory=_Config)


def is_summary(document: Document) -> bool:
    return document.has("request_latency", "request_count", "input_sequence_length")


def read_summary(document: Document) -> list[LoadPoint]:
    return [_point(record) for record in document.records]


def _point(record: Record) -> LoadPoint:
    summary = record.parse(_Summary)
    config = summary.input_config
    names = [*(model.name for model in config.models.items[:1]), *config.endpoint.model_names[:1]]
    model = record.settings({"hardware.model": next(filter(None, names), None)})
    latencies = {"ttft": summary.ttft, "tpot": summary.tpot, "itl": summary.itl, "e2e": summary.e2e}
    return point_of_summary(
        record.place,
        completed=summary.request_count.avg,
        failed=summary.error_request_count.avg,
        prompts=summary.input_sequence_length.statistics(),
        outputs=summary.output_sequence_length.statistics(),
        latencies_ms={name: each.statistics(_MS_PER_UNIT[each.unit]) for name, each in latencies.items() if each},
        tags={"source": "AIPerf"},
        settings=model | (_early_load(record, config) if config.phases is None else _phase_load(record, config.phases)),
    )


def _early_load(record: Record, config: _Config) -> dict[str, Any]:
    if config.input.get("fixed_schedule"):
        raise record.inner("input_config.input", config.input).error("fixed_schedule", "is not a steady load", _REMEDY)
    options = record.inner("input_config.loadgen", config.loadgen)
    pattern = "arrival_pattern" if "arrival_pattern" in options else "request_rate_mode"
    return _load(options, "request_rate", pattern, "arrival_smoothness")


def _phase_load(record: Record, phases: list[dict[str, Any]]) -> dict[str, Any]:
    measured = [
        record.inner(f"input_config.phases[{index}]", phase)
        for index, phase in enumerate(phases)
        if not phase.get("exclude_from_results") and "warmup" not in (phase.get("kind"), phase.get("name"))
    ]
    if len(measured) != 1:
        fault = f"the summary covers {len(measured)} phases, and not one load"
        raise record.refusal("input_config.phases", f"{fault}. {_REMEDY}")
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


class _Prompt(Struct):
    value: PromptTokens


class _Output(Struct):
    value: Tokens


class _Time(Struct):
    value: Number
    unit: _Unit

    @property
    def ms(self) -> float:
        return self.value * _MS_PER_UNIT[self.unit]


class _RequestMetrics(Struct):
    input_sequence_length: _Prompt
    output_sequence_length: _Output
    request_latency: _Time | None = None
    # Only a streamed request has this one.
    time_to_first_token: _Time | None = None


class _Metadata(Struct):
    request_start_ns: ClockNs | None = None
    benchmark_phase: str = ""
    was_cancelled: bool = False


def is_requests(document: Document) -> bool:
    return document.table is None and document.has("metadata", "metrics")


def read_requests(document: Document) -> list[RequestRun]:
    rows = [row for record in document.records if "error" not in record and (row := _row(record))]
    return [run_of(document.path, rows, failed=len(document.records) - len(rows), tags={"source": "AIPerf"})]


def _row(record: Record) -> RequestRow | None:
    """Return None for a request that was cancelled. One of the warm-up only adds load."""
    metadata = record.convert("metadata", record.get("metadata"), _Metadata)
    if metadata.was_cancelled:
        return None
    metrics = record.convert("metrics", record.get("metrics"), _RequestMetrics)
    ttft_ms = e2e_ms = math.nan
    if metadata.benchmark_phase != "warmup":
        ttft_ms = metrics.time_to_first_token.ms if metrics.time_to_first_token else math.nan
        e2e_ms = record.required("metrics.request_latency", metrics.request_latency).ms
    start_ns = int(record.required("metadata.request_start_ns", metadata.request_start_ns))
    lengths = metrics.input_sequence_length.value, metrics.output_sequence_length.value
    return RequestRow(start_ns, *lengths, ttft_ms, e2e_ms).checked(record.at("metrics.request_latency"))
