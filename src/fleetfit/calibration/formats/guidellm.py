"""Reads GuideLLM's benchmarks.json and benchmarks.csv. Both changed their layout in version 0.4."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from fleetfit.calibration.formats.document import MAX_NUMBER, Count, Document, Number, Record
from fleetfit.calibration.measurements import AS_WRITTEN, Benchmark, LoadPoint, Statistics
from fleetfit.errors import MAX_REQUESTS, InputError
from fleetfit.text import quoted
from fleetfit.units import MS_PER_S, format_count

# A request with no first token may be given one in 1970, and so a TTFT of minus fifty years.
_LOWEST_MS = -(10**13)
_Signed = Annotated[float, Meta(ge=_LOWEST_MS, le=MAX_NUMBER)]
# Each metric has a name in the JSON, and a title in the CSV with three header rows.
_METRICS = {
    "prompt": ("prompt_token_count", "Token Metrics/Successful Input Tokens"),
    "output": ("output_token_count", "Token Metrics/Successful Output Tokens"),
    "ttft": ("time_to_first_token_ms", "Time to First Token/Successful ms"),
    # Its time_per_output_token_ms includes the first token.
    "tpot": ("inter_token_latency_ms", "Inter Token Latency/Successful ms"),
    "e2e": ("request_latency", "Request Latency/Successful Sec"),
}
_CONCURRENCY = ("request_concurrency", "Server Throughput/Successful Concurrency")
# In a CSV, a metric's percentiles share one cell, in this order.
_LISTED = ("min", "p0.1", "p1", "p5", "p10", "p25", "p75", "p90", "p95", "p99", "max")
_LIST_TITLE = "[min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"
_STRATEGY = "Benchmark/Strategy"


class _Layout(NamedTuple):
    """The names of a benchmark's fields."""

    strategy: str
    model: str
    # This one counts the requests of a status, which it has as `status` or, with a capital, as `title`.
    total: str
    duration_s: str
    # It takes a metric's name and title, and returns its statistics over the successful requests.
    statistics: Callable[[Record, str, str], Statistics]


def _point(record: Record, layout: _Layout) -> LoadPoint:
    strategy = record.section(layout.strategy)
    kind, limit = strategy.text("type_"), strategy.optional("max_concurrency", Count)
    benchmark = Benchmark(record.place, {"source": "GuideLLM", "strategy": kind})
    benchmark.state({"hardware.model": record.text(layout.model) or None})
    completed, cut_off, failed = (
        record.optional(layout.total.format(status=status, title=status.title()), Count) or 0
        for status in ("successful", "incomplete", "errored")
    )
    if kind == "synchronous":
        benchmark.state({"workload.concurrency": 1})
    elif kind in ("concurrent", "throughput"):
        if (clients := strategy.optional("streams", Count) if "streams" in strategy else limit) is None:
            clients = round(layout.statistics(record, *_CONCURRENCY).get("max", 0))
            benchmark.notes.append("The concurrency is not stated, and is taken as the most requests seen in flight.")
        benchmark.state({"workload.concurrency": clients})
    elif kind in ("constant", "poisson"):
        duration_s = record.optional(layout.duration_s, Number)
        rate = _rate(strategy, benchmark, (completed + cut_off + failed) / duration_s if duration_s else None)
        benchmark.state({"workload.rate": rate, "workload.arrival": kind, "workload.concurrency": limit})
    else:
        raise InputError(
            f"{record.place}: the strategy {quoted(kind)} is not a steady load. "
            "Use a synchronous, concurrent, throughput, constant or poisson one."
        )
    if cut_off:
        benchmark.notes.append(f"{format_count(cut_off, 'request')} cut off at the end: in no latency figure.")
    benchmark.notes.append("TPOT is GuideLLM's inter-token latency, which weights each request by its output length.")
    figures = {metric: layout.statistics(record, *names) for metric, names in _METRICS.items()}
    figures["e2e"] = {name: value_s * MS_PER_S for name, value_s in figures["e2e"].items()}
    if min(figures["ttft"].values(), default=0) < 0:
        figures["ttft"].pop("mean", None)
        benchmark.notes.append("GuideLLM recorded a negative TTFT, so its mean TTFT is left out.")
    return benchmark.point_of_summary(completed, failed, figures, cut_off)


def _rate(strategy: Record, benchmark: Benchmark, sent_per_s: float | None) -> float:
    if "rate" in strategy or sent_per_s is None:
        benchmark.note_any_lag(rate := strategy.number("rate"), sent_per_s)
    else:
        rate = sent_per_s
        benchmark.notes.append("The rate is not stated, and is taken as requests over duration.")
    if strategy.optional("initial_burst", bool):
        benchmark.notes.append("GuideLLM opened with a burst of requests, which raises the tail of TTFT.")
    return rate


# JSON


def is_json(document: Document) -> bool:
    if document.table is not None or not isinstance(benchmarks := document.records[0].get("benchmarks"), list):
        return False
    # Other tools have a list of that name too.
    first = benchmarks[0] if benchmarks else None
    return not benchmarks or (isinstance(first, dict) and "metrics" in first and ("config" in first or "args" in first))


def read_json(document: Document) -> Iterator[LoadPoint]:
    def statistics(record: Record, name: str, _: str) -> Statistics:
        summary = record.section(f"metrics.{name}.successful")
        percentiles = summary.statistics("percentiles.", low=_LOWEST_MS)
        return percentiles | summary.statistics("", names={"p50": "median"}, low=_LOWEST_MS)

    late = _Layout("config.strategy", "config.backend.model", "metrics.request_totals.{status}", "duration", statistics)
    early = _Layout("args.strategy", "worker.backend_model", "request_totals.{status}", "duration", statistics)
    for report in document.records:
        if not (benchmarks := report.items("benchmarks")):
            raise report.refusal("benchmarks", "the list is empty. Give a report with at least one.")
        for number, each in enumerate(benchmarks, start=1):
            record = Record(f"{report.place}, benchmark {number}", each.values)
            yield _point(record, late if "config" in record else early)


# CSV. It had one header row before version 0.4, and is then also found as JSON rows. It has had three since.


def read_flat_csv(document: Document) -> Iterator[LoadPoint]:
    def statistics(row: Record, name: str, _: str) -> Statistics:
        title = "Successful " + name.replace("_", " ").capitalize()
        return _column_statistics(row, f"{title} mean", f"{title} median", f"{title} {_LIST_TITLE}")

    layout = _Layout("Args.strategy", "Worker.backend_model", "{title} Requests", "Duration", statistics)
    return (_point(_decoded(row, "Args", "Worker"), layout) for row in document.records)


def read_grouped_csv(document: Document) -> Iterator[LoadPoint]:
    def statistics(row: Record, _: str, title: str) -> Statistics:
        return _column_statistics(row, f"{title}/Mean", f"{title}/Median", f"{title}/Percentiles")

    if len(document.rows) <= 2:
        raise InputError(f"{document.path} has no results. Give a file with at least one.")
    (_, groups), (_, subgroups), *rows = document.rows
    names = ["/".join(filter(None, parts)) for parts in zip(document.names, groups, subgroups, strict=True)]
    layout = _Layout(_STRATEGY, "Run Info/Backend.model", "Request Counts/{title}", "Timings/Duration/Sec", statistics)
    for place, cells in rows:
        row = _decoded(document.record(place, names, cells), "Run Info/Backend", "Run Info/Profile")
        row.values[_STRATEGY] = _grouped_strategy(row)
        yield _point(row, layout)


def _grouped_strategy(row: Record) -> dict[str, Any]:
    """Later versions name the strategy with its load, as in concurrent@8. Otherwise the profile may list the load.

    The profile is the plan of the whole report. Unless that is a sweep, it has a load for each benchmark.
    """
    kind, _, named = row.text(_STRATEGY).partition("@")
    profile = row.section("Run Info/Profile")
    listed = [name for name in ("rate", "streams") if isinstance(profile.get(name), list)]
    loads = {name: profile.required(name, list[Number]) for name in listed}
    strategy: dict[str, Any] = {"type_": kind, "max_concurrency": profile.optional("max_concurrency", Count)}
    if named in ("", "0.00"):
        index = round(row.number("Run Info/Run Index", 0, MAX_REQUESTS))
        return strategy | {name: values[index] for name, values in loads.items() if values[index:]}
    if named != "unlimited":
        strategy[{"concurrent": "streams", "throughput": "max_concurrency"}.get(kind, "rate")] = named
    # The name rounds a rate to two decimals, and the profile has it exactly.
    for rate in loads.get("rate", ()):
        if f"{rate:.2f}" == named:
            strategy["rate"] = rate
    return strategy


def _column_statistics(row: Record, mean: str, median: str, listed: str) -> Statistics:
    columns = {"mean": mean, "p50": median}
    statistics = {statistic: row.number(name, _LOWEST_MS) for statistic, name in columns.items() if name in row}
    if listed not in row:
        return statistics
    if len(values := _decoded(row, listed).required(listed, list[_Signed])) != len(_LISTED):
        raise row.error(listed, f"is not a list of {len(_LISTED)} values", AS_WRITTEN)
    return statistics | {name: values[_LISTED.index(name)] for name in ("p90", "p95", "p99", "min", "max")}


def _decoded(row: Record, *names: str) -> Record:
    """Decode the cells that hold JSON as text."""
    values = dict(row.values)
    for name in names:
        try:
            values[name] = json.loads(cell) if isinstance(cell := row.get(name), str) else cell
        except (ValueError, RecursionError):
            raise row.error(name, "is not valid JSON", AS_WRITTEN) from None
    return replace(row, values=values)
