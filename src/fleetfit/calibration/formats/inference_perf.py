"""Reads the reports of inference-perf, which gives its times in seconds."""

import math
from typing import Any

from msgspec import Struct, field, structs

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import Count, Distribution, Number, Record
from fleetfit.calibration.measurements import (
    LoadPoint,
    PromptTokens,
    RequestRow,
    RequestRun,
    Statistics,
    Tokens,
    derived_tpot_ms,
    lag_notes,
    point_of_summary,
    run_of,
)
from fleetfit.units import MS_PER_S, NS_PER_S

# The summary of one stage: stage_N_lifecycle_metrics.json.

# Some versions count every streamed token twice, which halves their time_per_output_token.
_TPOT_TOLERANCE = 0.1


class _Metric(Distribution[Number], frozen=True):
    # Some versions give p50 this name.
    median: Number | None = None

    def statistics(self, scale: float = 1) -> Statistics:
        return Distribution.statistics(self if self.median is None else structs.replace(self, p50=self.median), scale)


class _Stage(Struct):
    completed: Count = field(name="successes.count")
    failed: Count = field(name="failures.count", default=0)
    ttft: _Metric = field(name="successes.latency.time_to_first_token", default=_Metric())
    tpot: _Metric = field(name="successes.latency.time_per_output_token", default=_Metric())
    e2e: _Metric = field(name="successes.latency.request_latency", default=_Metric())
    server_prompts: _Metric = field(name="successes.prompt_tokens", default=_Metric())
    server_outputs: _Metric = field(name="successes.output_tokens", default=_Metric())
    client_prompts: _Metric = field(name="successes.prompt_len", default=_Metric())
    client_outputs: _Metric = field(name="successes.output_len", default=_Metric())
    concurrency: Count | None = field(name="load_summary.concurrency", default=None)
    # Beside a concurrency, the requested rate is only a placeholder.
    requested_rate: float | None = field(name="load_summary.requested_rate", default=None)
    achieved_rate: Number | None = field(name="load_summary.achieved_rate", default=None)


def is_stage(document: Document) -> bool:
    return document.has("load_summary", "successes")


def read_stage(document: Document) -> list[LoadPoint]:
    return [_point(record) for record in document.records]


def _point(record: Record) -> LoadPoint:
    stage = record.parse(_Stage)
    load, notes = _load(record, stage)
    if not (outputs := stage.server_outputs.statistics()):
        outputs = stage.client_outputs.statistics()
        notes.append("Output lengths were counted by the client, and may differ from the server's.")
    ttft_ms, tpot_ms, e2e_ms = (metric.statistics(MS_PER_S) for metric in (stage.ttft, stage.tpot, stage.e2e))
    derived_ms = derived_tpot_ms(ttft_ms, e2e_ms, outputs)
    if derived_ms and abs(tpot_ms.get("mean", 0) - derived_ms["mean"]) > _TPOT_TOLERANCE * derived_ms["mean"]:
        tpot_ms = derived_ms
        notes.append("time_per_output_token does not fit the other latencies, so mean TPOT is derived from those.")
    return point_of_summary(
        record.place,
        completed=stage.completed,
        failed=stage.failed,
        prompts=stage.server_prompts.statistics() or stage.client_prompts.statistics(),
        outputs=outputs,
        latencies_ms={"ttft": ttft_ms, "tpot": tpot_ms, "e2e": e2e_ms},
        tags={"source": "inference-perf"},
        settings=record.settings(load),
        notes=notes,
    )


def _load(record: Record, stage: _Stage) -> tuple[dict[str, Any], list[str]]:
    if stage.concurrency is not None:
        return {"workload.concurrency": stage.concurrency}, []
    if (rate := stage.requested_rate) is None:
        remedy = "This file may span several loads: give the file of each stage."
        raise record.refusal("load_summary.requested_rate", f"the value is missing. {remedy}")
    return {"workload.rate": rate}, lag_notes(rate, stage.achieved_rate or rate)


# Single requests: per_request_lifecycle_metrics.json.


class _Request(Struct):
    start_s: Number = field(name="start_time")
    end_s: Number = field(name="end_time")
    ttft_s: Number | None = field(name="computed_metrics.time_to_first_token", default=None)


class _Counts(Struct):
    """What is known of a request or of its response. The server's counts come before the client's."""

    server_prompt_tokens: PromptTokens | None = field(name="server_usage.prompt_tokens", default=None)
    server_output_tokens: Tokens | None = field(name="server_usage.completion_tokens", default=None)
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    output_token_times: tuple[Number, ...] = ()


def is_requests(document: Document) -> bool:
    return any(document.has("start_time", "end_time", name) for name in ("info", "computed_metrics"))


def read_requests(document: Document) -> list[RequestRun]:
    rows = [_row(record) for record in document.records if "error" not in record]
    return [run_of(document.path, rows, failed=len(document.records) - len(rows), tags={"source": "inference-perf"})]


def _row(record: Record) -> RequestRow:
    # A report can be set to leave out `info`, or the times of the tokens within it.
    sent = received = info = record.section("info" if "info" in record else "computed_metrics")
    if "request_metrics" in info:  # Early versions keep everything directly in `info`.
        sent, received = info.section("request_metrics.text"), info.section("response_metrics")
    request, counts = record.parse(_Request), received.parse(_Counts)
    prompt_tokens = counts.server_prompt_tokens or sent.parse(_Counts).input_tokens or None
    output_tokens = counts.output_tokens if counts.server_output_tokens is None else counts.server_output_tokens
    ttft_s = counts.output_token_times[0] - request.start_s if counts.output_token_times else request.ttft_s
    return RequestRow(
        round(request.start_s * NS_PER_S),
        sent.required("input_tokens", prompt_tokens),
        received.required("output_tokens", output_tokens),
        math.nan if ttft_s is None else ttft_s * MS_PER_S,
        (request.end_s - request.start_s) * MS_PER_S,
    ).checked(record.at("end_time"))
