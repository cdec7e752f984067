"""GuideLLM's benchmarks JSON, and what its CSV layouts share with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fleetfit.calibration.formats.document import Document, Fields
from fleetfit.calibration.formats.records import (
    Statistics,
    completed_count,
    failure_notes,
    lag_notes,
    latency_table,
    length_settings,
    request_count,
    statistics_of,
)
from fleetfit.calibration.measurements import LoadPoint, Measurement
from fleetfit.errors import InputError
from fleetfit.units import MS_PER_S, format_count

_MAX_CLOCK_MS = 10**13
_LOAD_KEYS = {"config", "args"}


class Benchmark(NamedTuple):
    place: str
    strategy: Fields
    settings: dict[str, Any]
    duration_s: float | None
    successful: int
    incomplete: int
    errored: int
    # Of the successful requests, by the metric's name in the JSON.
    statistics: Callable[[str], Statistics]


def is_json(document: Document) -> bool:
    if document.table is not None or not isinstance(benchmarks := document.records[0].get("benchmarks"), list):
        return False
    # Other tools have a list of that name too.
    return all(isinstance(first, dict) and "metrics" in first and first.keys() & _LOAD_KEYS for first in benchmarks[:1])


def read_json(document: Document) -> list[Measurement]:
    points: list[Measurement] = []
    for report in document.records:
        if not (benchmarks := report.sections("benchmarks")):
            raise report.refusal("benchmarks", "the list is empty. Give a report with at least one.")
        for number, fields in enumerate(benchmarks, start=1):
            points.append(load_point(_benchmark(Fields(f"{report.place}, benchmark {number}", fields.values))))
    return points


def _benchmark(fields: Fields) -> Benchmark:
    metrics = fields.section("metrics")
    if "config" in fields:
        strategy, totals = fields.section("config", "strategy"), metrics.section("request_totals")
        model = fields.section("config", "backend").setting("model", "hardware.model")
    else:  # Before version 0.4.
        strategy, totals = fields.section("args", "strategy"), fields.section("request_totals")
        model = fields.section("worker").setting("backend_model", "hardware.model")

    def statistics(metric: str) -> Statistics:
        summary = metrics.section(metric, "successful")
        return signed_statistics(summary.section("percentiles"), {}) | signed_statistics(summary, {"p50": "median"})

    return Benchmark(
        place=fields.place,
        strategy=strategy,
        settings=model,
        duration_s=fields.optional_number("duration"),
        successful=completed_count(totals, "successful"),
        incomplete=request_count(totals, "incomplete"),
        errored=request_count(totals, "errored"),
        statistics=statistics,
    )


def signed_statistics(fields: Fields, spellings: dict[str, str]) -> Statistics:
    """A request with no first token may be given one in 1970, and so a TTFT of minus fifty years."""
    return statistics_of(fields, spellings, low=-_MAX_CLOCK_MS)


def load_point(benchmark: Benchmark) -> LoadPoint:
    statistics, place = benchmark.statistics, benchmark.place
    count = benchmark.successful + benchmark.incomplete + benchmark.errored
    load, load_notes = _load(benchmark, count)
    notes = [*failure_notes(benchmark.errored, count), *load_notes]
    if benchmark.incomplete:
        notes.append(f"{format_count(benchmark.incomplete, 'request')} cut off at the end: in no latency figure.")
    notes.append("TPOT is GuideLLM's inter-token latency, which weights each request by its output length.")
    ttft_ms = statistics("time_to_first_token_ms")
    if min(ttft_ms.values(), default=0) < 0:
        ttft_ms.pop("mean", None)
        notes.append("GuideLLM recorded a negative TTFT, so its mean TTFT is left out.")
    lengths = length_settings(place, statistics("prompt_token_count"), statistics("output_token_count"))
    return LoadPoint(
        settings=benchmark.settings | load | {"workload.count": count} | lengths,
        latencies_ms=latency_table(
            place,
            ttft=ttft_ms,
            # Its time_per_output_token_ms includes the first token.
            tpot=statistics("inter_token_latency_ms"),
            e2e={name: value_s * MS_PER_S for name, value_s in statistics("request_latency").items()},
        ),
        tags={"source": "GuideLLM", "strategy": benchmark.strategy.text("type_")},
        origin=place,
        notes=tuple(notes),
    )


def _load(benchmark: Benchmark, count: int) -> tuple[dict[str, Any], list[str]]:
    strategy = benchmark.strategy
    kind = strategy.text("type_")
    limit = strategy.setting("max_concurrency", "workload.concurrency")
    if kind == "synchronous":
        return {"workload.concurrency": 1}, []
    if kind in ("concurrent", "throughput"):
        if stated := strategy.setting("streams", "workload.concurrency") or limit:
            return stated, []
        most_in_flight = round(benchmark.statistics("request_concurrency").get("max", 0))
        note = "The concurrency is not stated, and is taken as the most requests seen in flight."
        return strategy.checked_setting("max_concurrency", "workload.concurrency", most_in_flight), [note]
    if kind not in ("constant", "poisson"):
        raise strategy.error(
            "type_", "is not a steady load", "Use a synchronous, concurrent, throughput, constant or poisson one."
        )
    sent_per_s = count / benchmark.duration_s if benchmark.duration_s else None
    if "rate" in strategy or sent_per_s is None:
        rate = strategy.number("rate")
        notes = lag_notes(rate, sent_per_s or rate)
    else:
        rate, notes = sent_per_s, ["The rate is not stated, and is taken as requests over duration."]
    if strategy.get("initial_burst"):
        notes.append("GuideLLM opened with a burst of requests, which raises the tail of TTFT.")
    return strategy.checked_setting("rate", "workload.rate", rate) | {"workload.arrival": kind} | limit, notes


_LISTED = ("min", "p0.1", "p1", "p5", "p10", "p25", "p75", "p90", "p95", "p99", "max")
_LIST_TITLE = "[min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"
_NAMED_LOADS = {"concurrent": "streams", "throughput": "max_concurrency"}
_GROUPED_TITLES = {
    "time_to_first_token_ms": "Time to First Token/Successful ms",
    "inter_token_latency_ms": "Inter Token Latency/Successful ms",
    "request_latency": "Request Latency/Successful Sec",
    "prompt_token_count": "Token Metrics/Successful Input Tokens",
    "output_token_count": "Token Metrics/Successful Output Tokens",
    "request_concurrency": "Server Throughput/Successful Concurrency",
}


def is_csv(document: Document) -> bool:
    return document.has("Successful Requests", "Args") or document.has("Run Info", "Request Counts")


def read_csv(document: Document) -> list[Measurement]:
    if document.has("Run Info"):
        return [load_point(_grouped_benchmark(row)) for row in _grouped_rows(document)]
    return [load_point(_flat_benchmark(row)) for row in document.records]


def _flat_benchmark(row: Fields) -> Benchmark:
    def statistics(metric: str) -> Statistics:
        title = "Successful " + metric.replace("_", " ").capitalize()
        return _statistics(row, f"{title} mean", f"{title} median", f"{title} {_LIST_TITLE}")

    return Benchmark(
        place=row.place,
        strategy=row.decoded("Args").section("Args", "strategy"),
        settings=row.decoded("Worker").section("Worker").setting("backend_model", "hardware.model"),
        duration_s=row.optional_number("Duration"),
        successful=completed_count(row, "Successful Requests"),
        incomplete=request_count(row, "Incomplete Requests"),
        errored=request_count(row, "Errored Requests"),
        statistics=statistics,
    )


def _grouped_rows(document: Document) -> list[Fields]:
    subheaders = [cells for _, cells in document.rows[:2]]
    names = ["/".join(filter(None, parts)) for parts in zip(document.names, *subheaders, strict=True)]
    rows = [
        Fields(place, dict(zip(names, cells, strict=True)), "column ", document.decimal_mark)
        for place, cells in document.rows[2:]
    ]
    if not rows:
        raise InputError(f"{document.path} has no results. Give a file with at least one.")
    return rows


def _grouped_benchmark(row: Fields) -> Benchmark:
    def statistics(metric: str) -> Statistics:
        title = _GROUPED_TITLES[metric]
        return _statistics(row, f"{title}/Mean", f"{title}/Median", f"{title}/Percentiles")

    return Benchmark(
        place=row.place,
        strategy=_strategy(row),
        settings=row.decoded("Run Info/Backend").section("Run Info/Backend").setting("model", "hardware.model"),
        duration_s=row.optional_number("Timings/Duration/Sec"),
        successful=completed_count(row, "Request Counts/Successful"),
        incomplete=request_count(row, "Request Counts/Incomplete"),
        errored=request_count(row, "Request Counts/Errored"),
        statistics=statistics,
    )


def _strategy(row: Fields) -> Fields:
    """Later versions name it with its load, as in concurrent@8. The profile lists loads too, unless it is a sweep."""
    kind, _, named = row.text("Benchmark/Strategy").partition("@")
    profile = row.decoded("Run Info/Profile").section("Run Info/Profile")
    strategy = {"type_": kind, "max_concurrency": profile.get("max_concurrency")}
    if named in ("", "0.00"):
        index = f"[{row.integer('Run Info/Run Index')}]"
        strategy |= {name: profile.array(name).get(index) for name in ("rate", "streams")}
    elif named != "unlimited":
        strategy[_NAMED_LOADS.get(kind, "rate")] = named
        # The name rounds a rate to two decimals.
        for rate in listed if isinstance(listed := profile.get("rate"), list) else ():
            if isinstance(rate, float) and f"{rate:.2f}" == named:
                strategy["rate"] = rate
    return Fields(row.place, strategy, "the strategy's ")


def _statistics(row: Fields, mean: str, median: str, listed: str) -> Statistics:
    statistics = signed_statistics(row, {"mean": mean, "p50": median})
    if listed in row:
        array = row.decoded(listed).array(listed)
        if len(array.values) != len(_LISTED):
            raise row.error(listed, f"is not a list of {len(_LISTED)} values", "Use the file as the tool wrote it.")
        statistics |= signed_statistics(array, {name: f"[{place}]" for place, name in enumerate(_LISTED)})
    return statistics
