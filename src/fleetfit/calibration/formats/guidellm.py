"""Reads GuideLLM's benchmarks.json and benchmarks.csv. Both changed their layout in version 0.4.

Each of the four layouts is turned into a `_Benchmark`, from which `_point` builds the load.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import AS_WRITTEN, MAX_NUMBER, Count, Distribution, Number, Record
from fleetfit.calibration.measurements import LoadPoint, Statistics, lag_notes, point_of_summary
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUESTS
from fleetfit.text import quoted
from fleetfit.units import MS_PER_S, format_count

# A request with no first token may be given one in 1970, and so a TTFT of minus fifty years.
_LOWEST_MS = -(10**13)
_Signed = Annotated[float, Meta(ge=_LOWEST_MS, le=MAX_NUMBER)]


class _Strategy(Struct, frozen=True):
    type_: str = ""
    rate: Number | None = None
    streams: Count | None = None
    max_concurrency: Count | None = None
    initial_burst: bool = False


class _Totals(Struct, frozen=True):
    successful: Count = 0
    incomplete: Count = 0
    errored: Count = 0


class _Benchmark(NamedTuple):
    record: Record
    strategy: _Strategy
    model: str
    totals: _Totals
    # The name of the record's field that holds the duration in seconds.
    duration_field: str
    # It takes a metric's name in the JSON, and returns its statistics over the successful requests.
    statistics: Callable[[str], Statistics]


def _point(benchmark: _Benchmark) -> LoadPoint:
    record, totals, statistics = benchmark.record, benchmark.totals, benchmark.statistics
    load, notes = _load(benchmark)
    if totals.incomplete:
        notes.append(f"{format_count(totals.incomplete, 'request')} cut off at the end: in no latency figure.")
    notes.append("TPOT is GuideLLM's inter-token latency, which weights each request by its output length.")
    ttft_ms = statistics("time_to_first_token_ms")
    if min(ttft_ms.values(), default=0) < 0:
        ttft_ms.pop("mean", None)
        notes.append("GuideLLM recorded a negative TTFT, so its mean TTFT is left out.")
    return point_of_summary(
        record.place,
        completed=totals.successful,
        failed=totals.errored,
        cut_off=totals.incomplete,
        prompts=statistics("prompt_token_count"),
        outputs=statistics("output_token_count"),
        latencies_ms={
            "ttft": ttft_ms,
            # Its time_per_output_token_ms includes the first token.
            "tpot": statistics("inter_token_latency_ms"),
            "e2e": {name: value_s * MS_PER_S for name, value_s in statistics("request_latency").items()},
        },
        tags={"source": "GuideLLM", "strategy": benchmark.strategy.type_},
        settings=record.settings({"hardware.model": benchmark.model or None} | load),
        notes=notes,
    )


def _load(benchmark: _Benchmark) -> tuple[dict[str, Any], list[str]]:
    record, strategy, totals = benchmark.record, benchmark.strategy, benchmark.totals
    if strategy.type_ == "synchronous":
        return {"workload.concurrency": 1}, []
    if strategy.type_ in ("concurrent", "throughput"):
        if (clients := strategy.max_concurrency if strategy.streams is None else strategy.streams) is not None:
            return {"workload.concurrency": clients}, []
        note = "The concurrency is not stated, and is taken as the most requests seen in flight."
        return {"workload.concurrency": round(benchmark.statistics("request_concurrency").get("max", 0))}, [note]
    if strategy.type_ not in ("constant", "poisson"):
        raise InputError(
            f"{record.place}: the strategy {quoted(strategy.type_)} is not a steady load. "
            "Use a synchronous, concurrent, throughput, constant or poisson one."
        )
    count = totals.successful + totals.incomplete + totals.errored
    duration_s = record.number(benchmark.duration_field) if benchmark.duration_field in record else 0
    sent_per_s = count / duration_s if duration_s else None
    if strategy.rate is None:
        rate = record.required("rate", sent_per_s)
        notes = ["The rate is not stated, and is taken as requests over duration."]
    else:
        rate, notes = strategy.rate, lag_notes(strategy.rate, sent_per_s or strategy.rate)
    if strategy.initial_burst:
        notes.append("GuideLLM opened with a burst of requests, which raises the tail of TTFT.")
    load = {"workload.rate": rate, "workload.arrival": strategy.type_, "workload.concurrency": strategy.max_concurrency}
    return load, notes


# JSON


class _Summary(Distribution[_Signed], frozen=True):
    p50: _Signed | None = field(name="median", default=None)
    percentiles: Distribution[_Signed] = Distribution()


def is_json(document: Document) -> bool:
    if document.table is not None or not isinstance(benchmarks := document.records[0].get("benchmarks"), list):
        return False
    # Other tools have a list of that name too.
    first = benchmarks[0] if benchmarks else None
    return not benchmarks or (isinstance(first, dict) and "metrics" in first and ("config" in first or "args" in first))


def read_json(document: Document) -> list[LoadPoint]:
    points = []
    for report in document.records:
        if not isinstance(benchmarks := report.get("benchmarks"), list) or not benchmarks:
            raise report.refusal("benchmarks", "the list is empty. Give a report with at least one.")
        for number, benchmark in enumerate(benchmarks, start=1):
            values = report.inner(f"benchmarks[{number - 1}]", benchmark).values
            points.append(_point(_json_benchmark(Record(f"{report.place}, benchmark {number}", values))))
    return points


def _json_benchmark(record: Record) -> _Benchmark:
    def statistics(metric: str) -> Statistics:
        summary = record.section(f"metrics.{metric}.successful").parse(_Summary)
        return summary.percentiles.statistics() | summary.statistics()

    if "config" in record:
        strategy, totals = record.section("config.strategy"), record.section("metrics.request_totals")
        model = record.section("config.backend").text("model")
    else:  # This is the layout before version 0.4.
        strategy, totals = record.section("args.strategy"), record.section("request_totals")
        model = record.section("worker").text("backend_model")
    return _Benchmark(record, strategy.parse(_Strategy), model, totals.parse(_Totals), "duration", statistics)


# CSV. It had one header row before version 0.4, and is then also found as JSON rows. It has had three since.

# A metric's percentiles share one cell, in this order.
_LISTED = ("min", "p0.1", "p1", "p5", "p10", "p25", "p75", "p90", "p95", "p99", "max")
_LIST_TITLE = "[min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"
_GROUPED_TITLES = {
    "time_to_first_token_ms": "Time to First Token/Successful ms",
    "inter_token_latency_ms": "Inter Token Latency/Successful ms",
    "request_latency": "Request Latency/Successful Sec",
    "prompt_token_count": "Token Metrics/Successful Input Tokens",
    "output_token_count": "Token Metrics/Successful Output Tokens",
    "request_concurrency": "Server Throughput/Successful Concurrency",
}


class _FlatTotals(_Totals, frozen=True):
    successful: Count = field(name="Successful Requests", default=0)
    incomplete: Count = field(name="Incomplete Requests", default=0)
    errored: Count = field(name="Errored Requests", default=0)


class _GroupedTotals(_Totals, frozen=True):
    successful: Count = field(name="Request Counts/Successful", default=0)
    incomplete: Count = field(name="Request Counts/Incomplete", default=0)
    errored: Count = field(name="Request Counts/Errored", default=0)


class _Profile(Struct):
    """The plan of a whole report. Unless it is a sweep, it lists the load of each benchmark."""

    rate: tuple[Number, ...] | Number = ()
    streams: tuple[Count, ...] | Count = ()
    max_concurrency: Count | None = None


def is_csv(document: Document) -> bool:
    return document.has("Successful Requests", "Args") or document.has("Run Info", "Request Counts")


def read_csv(document: Document) -> list[LoadPoint]:
    if not document.has("Run Info"):
        return [_point(_flat_benchmark(row)) for row in document.records]
    if len(document.rows) <= 2:
        raise InputError(f"{document.path} has no results. Give a file with at least one.")
    (_, groups), (_, statistics), *rows = document.rows
    names = ["/".join(filter(None, parts)) for parts in zip(document.names, groups, statistics, strict=True)]
    return [_point(_grouped_benchmark(document.record(place, names, cells))) for place, cells in rows]


def _flat_benchmark(row: Record) -> _Benchmark:
    def statistics(metric: str) -> Statistics:
        title = "Successful " + metric.replace("_", " ").capitalize()
        return _column_statistics(row, f"{title} mean", f"{title} median", f"{title} {_LIST_TITLE}")

    strategy = row.inner("Args", _json_cell(row, "Args")).section("strategy").parse(_Strategy)
    model = row.inner("Worker", _json_cell(row, "Worker")).text("backend_model")
    return _Benchmark(row, strategy, model, row.parse(_FlatTotals), "Duration", statistics)


def _grouped_benchmark(row: Record) -> _Benchmark:
    def statistics(metric: str) -> Statistics:
        title = _GROUPED_TITLES[metric]
        return _column_statistics(row, f"{title}/Mean", f"{title}/Median", f"{title}/Percentiles")

    model = row.inner("Run Info/Backend", _json_cell(row, "Run Info/Backend")).text("model")
    return _Benchmark(row, _grouped_strategy(row), model, row.parse(_GroupedTotals), "Timings/Duration/Sec", statistics)


def _grouped_strategy(row: Record) -> _Strategy:
    """Later versions name the strategy with its load, as in concurrent@8. Otherwise the profile may list the load."""
    kind, _, named = row.text("Benchmark/Strategy").partition("@")
    profile = row.inner("Run Info/Profile", _json_cell(row, "Run Info/Profile")).parse(_Profile)
    rates, streams = (loads if isinstance(loads, tuple) else () for loads in (profile.rate, profile.streams))
    strategy: dict[str, object] = {"type_": kind, "max_concurrency": profile.max_concurrency}
    if named in ("", "0.00"):
        index = round(row.number("Run Info/Run Index", 0, MAX_REQUESTS))
        strategy |= {name: loads[index] for name, loads in (("rate", rates), ("streams", streams)) if loads[index:]}
    elif named != "unlimited":
        strategy[{"concurrent": "streams", "throughput": "max_concurrency"}.get(kind, "rate")] = named
        # The name rounds a rate to two decimals, and the profile has it exactly.
        for rate in rates:
            if f"{rate:.2f}" == named:
                strategy["rate"] = rate
    return row.convert("Benchmark/Strategy", strategy, _Strategy)


def _column_statistics(row: Record, mean: str, median: str, listed: str) -> Statistics:
    columns = {"mean": mean, "p50": median}
    statistics = {statistic: row.number(name, _LOWEST_MS) for statistic, name in columns.items() if name in row}
    if listed not in row:
        return statistics
    if len(values := row.convert(listed, _json_cell(row, listed), list[_Signed])) != len(_LISTED):
        raise row.error(listed, f"is not a list of {len(_LISTED)} values", AS_WRITTEN)
    return statistics | {name: values[_LISTED.index(name)] for name in ("p90", "p95", "p99", "min", "max")}


def _json_cell(row: Record, name: str) -> object:
    """Decode a cell that holds JSON as text."""
    value = row.get(name)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise row.error(name, "is not valid JSON", AS_WRITTEN) from None
