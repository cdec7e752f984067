"""Reads GuideLLM's benchmarks.json and benchmarks.csv. Both changed their layout in version 0.4.

Each of the four layouts is turned into a `_Benchmark`, from which `_point` builds the load.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import AS_WRITTEN, MAX_NUMBER, Count, Distribution, Number, Record
from fleetfit.calibration.measurements import LoadPoint, Statistics, lag_notes, point_of_summary
from fleetfit.errors import InputError
from fleetfit.text import quoted
from fleetfit.units import MS_PER_S, format_count

# A request with no first token may be given one in 1970, and so a TTFT of minus fifty years.
_LOWEST_MS = -(10**13)
_Signed = Annotated[float, Meta(ge=_LOWEST_MS, le=MAX_NUMBER)]
_T = TypeVar("_T")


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
    model: str | None
    duration_s: float | None
    totals: _Totals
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
        settings=record.settings({"hardware.model": benchmark.model} | load),
        notes=notes,
    )


def _load(benchmark: _Benchmark) -> tuple[dict[str, Any], list[str]]:
    strategy, totals = benchmark.strategy, benchmark.totals
    if strategy.type_ == "synchronous":
        return {"workload.concurrency": 1}, []
    if strategy.type_ in ("concurrent", "throughput"):
        if (clients := strategy.max_concurrency if strategy.streams is None else strategy.streams) is not None:
            return {"workload.concurrency": clients}, []
        note = "The concurrency is not stated, and is taken as the most requests seen in flight."
        return {"workload.concurrency": round(benchmark.statistics("request_concurrency").get("max", 0))}, [note]
    if strategy.type_ not in ("constant", "poisson"):
        raise InputError(
            f"{benchmark.record.place}: the strategy {quoted(strategy.type_)} is not a steady load. "
            "Use a synchronous, concurrent, throughput, constant or poisson one."
        )
    count = totals.successful + totals.incomplete + totals.errored
    sent_per_s = count / benchmark.duration_s if benchmark.duration_s else None
    if strategy.rate is None:
        rate = benchmark.record.required("rate", sent_per_s)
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


class _Metric(Struct, frozen=True):
    successful: _Summary = _Summary()


class _Metrics(Struct, frozen=True):
    request_totals: _Totals = _Totals()
    time_to_first_token_ms: _Metric = _Metric()
    inter_token_latency_ms: _Metric = _Metric()
    request_latency: _Metric = _Metric()
    prompt_token_count: _Metric = _Metric()
    output_token_count: _Metric = _Metric()
    request_concurrency: _Metric = _Metric()


class _Backend(Struct, frozen=True):
    model: str | None = None


class _Worker(Struct, frozen=True):
    backend_model: str | None = None


class _Config(Struct, frozen=True):
    strategy: _Strategy = _Strategy()
    backend: _Backend = _Backend()


class _JsonBenchmark(Struct):
    metrics: _Metrics = _Metrics()
    duration: Number | None = None
    config: _Config | None = None
    # Before version 0.4 these three stood in place of `config` and of the totals among the metrics.
    args: _Config = _Config()
    worker: _Worker = _Worker()
    request_totals: _Totals = _Totals()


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
        for number, values in enumerate(benchmarks, start=1):
            if not isinstance(values, dict):
                raise InputError(f"{report.place}, benchmark {number}: not a JSON object. {AS_WRITTEN}")
            points.append(_point(_json_benchmark(Record(f"{report.place}, benchmark {number}", values))))
    return points


def _json_benchmark(record: Record) -> _Benchmark:
    stated = record.parse(_JsonBenchmark)

    def statistics(metric: str) -> Statistics:
        summary: _Summary = getattr(stated.metrics, metric).successful
        return summary.percentiles.statistics() | summary.statistics()

    if stated.config is None:
        strategy, model, totals = stated.args.strategy, stated.worker.backend_model, stated.request_totals
    else:
        strategy, model, totals = stated.config.strategy, stated.config.backend.model, stated.metrics.request_totals
    return _Benchmark(record, strategy, model, stated.duration, totals, statistics)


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


class _FlatRow(_Totals, frozen=True, rename=lambda name: f"{name.capitalize()} Requests"):
    successful: Count = 0
    incomplete: Count = 0
    errored: Count = 0
    duration_s: Number | None = field(name="Duration", default=None)


class _GroupedRow(_Totals, frozen=True, rename=lambda name: f"Request Counts/{name.capitalize()}"):
    successful: Count = 0
    incomplete: Count = 0
    errored: Count = 0
    duration_s: Number | None = field(name="Timings/Duration/Sec", default=None)
    strategy: str = field(name="Benchmark/Strategy", default="")
    run_index: Count | None = field(name="Run Info/Run Index", default=None)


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

    stated = row.parse(_FlatRow)
    strategy, model = _json_cell(row, "Args", _Config).strategy, _json_cell(row, "Worker", _Worker).backend_model
    return _Benchmark(row, strategy, model, stated.duration_s, stated, statistics)


def _grouped_benchmark(row: Record) -> _Benchmark:
    def statistics(metric: str) -> Statistics:
        title = _GROUPED_TITLES[metric]
        return _column_statistics(row, f"{title}/Mean", f"{title}/Median", f"{title}/Percentiles")

    stated, model = row.parse(_GroupedRow), _json_cell(row, "Run Info/Backend", _Backend).model
    return _Benchmark(row, _grouped_strategy(row, stated), model, stated.duration_s, stated, statistics)


def _grouped_strategy(row: Record, stated: _GroupedRow) -> _Strategy:
    """Later versions name the strategy with its load, as in concurrent@8. Otherwise the profile may list the load."""
    kind, _, named = stated.strategy.partition("@")
    profile = _json_cell(row, "Run Info/Profile", _Profile)
    rates, streams = (loads if isinstance(loads, tuple) else () for loads in (profile.rate, profile.streams))
    strategy: dict[str, object] = {"type_": kind, "max_concurrency": profile.max_concurrency}
    if named in ("", "0.00"):
        index = row.required("Run Info/Run Index", stated.run_index)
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
    if len(values := _json_cell(row, listed, list[_Signed])) != len(_LISTED):
        raise row.error(listed, f"is not a list of {len(_LISTED)} values", AS_WRITTEN)
    return statistics | {name: values[_LISTED.index(name)] for name in ("p90", "p95", "p99", "min", "max")}


def _json_cell(row: Record, name: str, kind: type[_T]) -> _T:
    """Read a cell that holds JSON as text. A blank one is an empty object."""
    value = row.get(name)
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise row.error(name, "is not valid JSON", AS_WRITTEN) from None
    return row.convert(name, {} if value is None else value, kind)
