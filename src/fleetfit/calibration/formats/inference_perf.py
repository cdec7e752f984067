"""Reads the reports of inference-perf, which gives its times in seconds."""

import math
from typing import Any

from msgspec import Struct, structs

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


class _Latency(Struct, frozen=True):
    time_to_first_token: _Metric = _Metric()
    time_per_output_token: _Metric = _Metric()
    request_latency: _Metric = _Metric()


class _Successes(Struct):
    count: Count
    latency: _Latency = _Latency()
    # The server counts these tokens.
    prompt_tokens: _Metric = _Metric()
    output_tokens: _Metric = _Metric()
    # The client counts these.
    prompt_len: _Metric = _Metric()
    output_len: _Metric = _Metric()


class _Failures(Struct, frozen=True):
    count: Count = 0


class _Load(Struct, frozen=True):
    concurrency: Count | None = None
    # Beside a concurrency, the requested rate is only a placeholder.
    requested_rate: float | None = None
    achieved_rate: Number | None = None


class _Stage(Struct):
    successes: _Successes
    failures: _Failures = _Failures()
    load_summary: _Load = _Load()


def is_stage(document: Document) -> bool:
    return document.has("load_summary", "successes")


def read_stage(document: Document) -> list[LoadPoint]:
    return [_point(record) for record in document.records]


def _point(record: Record) -> LoadPoint:
    stage = record.parse(_Stage)
    successes, latency = stage.successes, stage.successes.latency
    load, notes = _load(record, stage.load_summary)
    if not (outputs := successes.output_tokens.statistics()):
        outputs = successes.output_len.statistics()
        notes.append("Output lengths were counted by the client, and may differ from the server's.")
    ttft_ms, e2e_ms = latency.time_to_first_token.statistics(MS_PER_S), latency.request_latency.statistics(MS_PER_S)
    tpot_ms, derived_ms = latency.time_per_output_token.statistics(MS_PER_S), derived_tpot_ms(ttft_ms, e2e_ms, outputs)
    if derived_ms and abs(tpot_ms.get("mean", 0) - derived_ms["mean"]) > _TPOT_TOLERANCE * derived_ms["mean"]:
        tpot_ms = derived_ms
        notes.append("time_per_output_token does not fit the other latencies, so mean TPOT is derived from those.")
    return point_of_summary(
        record.place,
        completed=successes.count,
        failed=stage.failures.count,
        prompts=successes.prompt_tokens.statistics() or successes.prompt_len.statistics(),
        outputs=outputs,
        latencies_ms={"ttft": ttft_ms, "tpot": tpot_ms, "e2e": e2e_ms},
        tags={"source": "inference-perf"},
        settings=record.settings(load),
        notes=notes,
    )


def _load(record: Record, load: _Load) -> tuple[dict[str, Any], list[str]]:
    if load.concurrency is not None:
        return {"workload.concurrency": load.concurrency}, []
    if (rate := load.requested_rate) is None:
        remedy = "This file may span several loads: give the file of each stage."
        raise record.refusal("load_summary.requested_rate", f"the value is missing. {remedy}")
    return {"workload.rate": rate}, lag_notes(rate, load.achieved_rate or rate)


# Single requests: per_request_lifecycle_metrics.json.


class _Usage(Struct, frozen=True):
    prompt_tokens: PromptTokens | None = None
    completion_tokens: Tokens | None = None


class _Metrics(Struct, frozen=True):
    """What is known of a request or of its response. Each version has some of these, in one place or another."""

    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    server_usage: _Usage = _Usage()
    output_token_times: tuple[Number, ...] = ()
    time_to_first_token: Number | None = None


class _RequestMetrics(Struct):
    text: _Metrics = _Metrics()


class _Info(_Metrics, frozen=True):
    """Early versions keep the metrics at this level."""

    request_metrics: _RequestMetrics | None = None
    response_metrics: _Metrics = _Metrics()


class _Request(Struct):
    start_time: Number
    end_time: Number
    # A report can be set to leave out `info`, or the times of the tokens within it.
    info: _Info | None = None
    computed_metrics: _Metrics = _Metrics()


def is_requests(document: Document) -> bool:
    return any(document.has("start_time", "end_time", name) for name in ("info", "computed_metrics"))


def read_requests(document: Document) -> list[RequestRun]:
    rows = [_row(record) for record in document.records if "error" not in record]
    return [run_of(document.path, rows, failed=len(document.records) - len(rows), tags={"source": "inference-perf"})]


def _row(record: Record) -> RequestRow:
    request = record.parse(_Request)
    sent = received = request.info or request.computed_metrics
    if request.info and request.info.request_metrics:
        sent, received = request.info.request_metrics.text, request.info.response_metrics
    usage, ttft_s = received.server_usage, request.computed_metrics.time_to_first_token
    if received.output_token_times:
        ttft_s = received.output_token_times[0] - request.start_time
    output_tokens = received.output_tokens if usage.completion_tokens is None else usage.completion_tokens
    return RequestRow(
        round(request.start_time * NS_PER_S),
        record.required("input_tokens", usage.prompt_tokens or sent.input_tokens or None),
        record.required("output_tokens", output_tokens),
        math.nan if ttft_s is None else ttft_s * MS_PER_S,
        (request.end_time - request.start_time) * MS_PER_S,
    ).checked(record.at("end_time"))
