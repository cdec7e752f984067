"""inference-perf's `stage_N_lifecycle_metrics.json`."""

from typing import Any

from fleetfit.calibration.formats import summaries
from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.measured import LoadPoint, Measured
from fleetfit.calibration.formats.summaries import MS_PER_S, Statistics

# Some versions count every streamed token twice, which halves their time_per_output_token.
_TPOT_TOLERANCE = 0.1


def matches(document: Document) -> bool:
    return document.has("load_summary", "successes")


def read(document: Document) -> list[Measured]:
    return [_point(stage) for stage in document.records]


def _point(stage: Fields) -> LoadPoint:
    successes = stage.section("successes")
    failed = summaries.request_count(stage.section("failures"), "count")
    count = summaries.completed_count(successes, "count") + failed
    load, notes = _load(stage.section("load_summary"))
    prompts = _statistics(successes.section("prompt_tokens")) or _statistics(successes.section("prompt_len"))
    if not (outputs := _statistics(successes.section("output_tokens"))):
        outputs = _statistics(successes.section("output_len"))
        notes.append("Output lengths were counted by the client, and may differ from the server's.")
    ttft_ms, tpot_ms, e2e_ms = (
        _statistics(successes.section("latency", name), MS_PER_S)
        for name in ("time_to_first_token", "time_per_output_token", "request_latency")
    )
    derived_ms = summaries.mean_tpot(ttft_ms, e2e_ms, outputs)
    if derived_ms and abs(tpot_ms.get("mean", 0) - derived_ms["mean"]) > _TPOT_TOLERANCE * derived_ms["mean"]:
        tpot_ms = derived_ms
        notes.append("time_per_output_token does not fit the other latencies, so mean TPOT is derived from those.")
    return LoadPoint(
        settings=load | {"workload.count": count} | summaries.lengths(stage.place, prompts, outputs),
        latencies_ms=summaries.latency_table(stage.place, ttft=ttft_ms, tpot=tpot_ms, e2e=e2e_ms),
        tags={"source": "inference-perf"},
        origin=stage.place,
        notes=(*summaries.failure_notes(failed, count), *notes),
    )


def _statistics(fields: Fields, scale: float = 1) -> Statistics:
    return summaries.statistics_of(fields, {"p50": "median"} if "median" in fields else {}, scale=scale)


def _load(summary: Fields) -> tuple[dict[str, Any], list[str]]:
    if "concurrency" in summary:  # Its requested_rate is then a placeholder.
        return summary.setting("concurrency", "workload.concurrency"), []
    if "requested_rate" not in summary:
        raise summary.error("requested_rate", "", "This file may span several loads: give the file of each stage.")
    rate = summary.number("requested_rate")
    notes = summaries.lag_notes(rate, summary.optional_number("achieved_rate") or rate)
    return summary.setting("requested_rate", "workload.rate"), notes
