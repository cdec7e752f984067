"""AIPerf's `profile_export_aiperf.json`."""

from typing import Any

from fleetfit.calibration.formats.document import Document, Fields
from fleetfit.calibration.formats.records import (
    RequestRow,
    Statistics,
    checked_row,
    completed_count,
    failure_notes,
    latency_table,
    length_settings,
    output_length,
    prompt_length,
    request_count,
    run_of,
    statistics_of,
)
from fleetfit.calibration.measurements import LoadPoint, Measurement

_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_REMEDY = "Give the run's profile_export.jsonl instead."


def is_summary(document: Document) -> bool:
    return document.has("request_latency", "request_count", "input_sequence_length")


def read_summary(document: Document) -> list[Measurement]:
    return [_point(summary) for summary in document.records]


def ms_per_unit(metric: Fields) -> float:
    if metric.text("unit") not in _MS_PER_UNIT:
        raise metric.error("unit", "is not a unit of time", f"Use one of {', '.join(_MS_PER_UNIT)}.")
    return _MS_PER_UNIT[metric.text("unit")]


def _point(summary: Fields) -> LoadPoint:
    def statistics(name: str, scale: float = 1) -> Statistics:
        return statistics_of(summary.section(name), {"mean": "avg"}, scale=scale)

    def statistics_ms(name: str) -> Statistics:
        return statistics(name, ms_per_unit(summary.section(name))) if name in summary else {}

    failed = request_count(summary.section("error_request_count"), "avg")
    count = completed_count(summary.section("request_count"), "avg") + failed
    config = summary.section("input_config")
    load = _phase_load(config) if "phases" in config else _loadgen_load(config)
    model = config.section("endpoint").array("model_names").setting("[0]", "hardware.model")
    model |= config.section("models").array("items").section("[0]").setting("name", "hardware.model")
    lengths = length_settings(summary.place, statistics("input_sequence_length"), statistics("output_sequence_length"))
    return LoadPoint(
        settings=model | load | {"workload.count": count} | lengths,
        latencies_ms=latency_table(
            summary.place,
            ttft=statistics_ms("time_to_first_token"),
            tpot=statistics_ms("inter_token_latency"),
            itl=statistics_ms("inter_chunk_latency"),
            e2e=statistics_ms("request_latency"),
        ),
        tags={"source": "AIPerf"},
        origin=summary.place,
        notes=tuple(failure_notes(failed, count)),
    )


def _loadgen_load(config: Fields) -> dict[str, Any]:
    """Early versions, which write only the options that were given."""
    loadgen = config.section("loadgen")
    if config.section("input").get("fixed_schedule"):
        raise config.section("input").error("fixed_schedule", "is not a steady load", _REMEDY)
    pattern = "arrival_pattern" if "arrival_pattern" in loadgen else "request_rate_mode"
    return _load(loadgen, "request_rate", pattern, "arrival_smoothness")


def _phase_load(config: Fields) -> dict[str, Any]:
    phases = [
        phase
        for phase in config.sections("phases")
        if not phase.get("exclude_from_results") and "warmup" not in (phase.get("kind"), phase.get("name"))
    ]
    if len(phases) != 1:
        raise config.refusal("phases", f"the summary covers {len(phases)} phases, and not one load. {_REMEDY}")
    (phase,) = phases
    if phase.text("type") == "concurrency":
        return {"workload.concurrency": 1} | phase.setting("concurrency", "workload.concurrency")
    if "rate" not in phase:
        raise phase.error("type", "is not a steady load", _REMEDY)
    return _load(phase, "rate", "type", "smoothness")


def _load(options: Fields, rate: str, pattern: str, smoothness: str) -> dict[str, Any]:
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


def is_requests(document: Document) -> bool:
    return document.table is None and document.has("metadata", "metrics")


def read_requests(document: Document) -> list[Measurement]:
    records = document.records
    rows = [
        _row(record)
        for record in records
        if "error" not in record and not record.section("metadata").get("was_cancelled")
    ]
    return [run_of(rows, failed=len(records) - len(rows), settings={}, tags={"source": "AIPerf"}, origin=document.path)]


def _row(record: Fields) -> RequestRow:
    metadata, metrics = record.section("metadata"), record.section("metrics")
    row = RequestRow(
        metadata.integer("request_start_ns"),
        prompt_length(metrics.section("input_sequence_length"), "value"),
        output_length(metrics.section("output_sequence_length"), "value"),
    )
    if metadata.text("benchmark_phase") != "warmup":
        row = row._replace(e2e_ms=_value_ms(metrics.section("request_latency")))
        if "time_to_first_token" in metrics:  # Only a streamed request has it.
            row = row._replace(ttft_ms=_value_ms(metrics.section("time_to_first_token")))
    return checked_row(row, metrics, "request_latency")


def _value_ms(metric: Fields) -> float:
    return metric.number("value") * ms_per_unit(metric)
