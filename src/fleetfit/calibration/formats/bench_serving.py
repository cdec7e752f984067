"""Reads the results of `vllm bench serve` and of SGLang's `bench_serving`, as JSON or as they print them.

Both tools grew from one script, so their results share most of their keys, and all three forms end in `_measurement`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import AS_WRITTEN, Count, Number, Record
from fleetfit.calibration.measurements import (
    DEPLOYMENT_COLUMNS,
    SERVER_SPELLINGS,
    Measurement,
    PromptTokens,
    RequestRow,
    Statistics,
    Tokens,
    point_of_requests,
    point_of_summary,
    run_of,
)
from fleetfit.errors import InputError
from fleetfit.hardware.quantization import FORMAT_ALIASES
from fleetfit.units import MS_PER_S, NS_PER_S

_LATENCY_KEY = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(ttft|tpot|itl|e2el|e2e_latency)_ms")
_NumberOrInfinity = Annotated[float, Meta(ge=0)]


class _Result(Struct):
    """Beside these it has the totals of tokens, latencies under keys such as p99_ttft_ms, and any --metadata."""

    completed: Count
    failed: Count = 0
    num_prompts: Count = 0
    request_rate: _NumberOrInfinity | Literal["trace"] | None = None
    burstiness: _NumberOrInfinity = 1.0
    max_concurrency: Count | None = None
    spec_decode_num_drafts: Number = 0


class _Details(Struct):
    """What --save-detailed and --output-details add. Each list has one value per request, and times are in seconds.

    A request that failed may have null for any of them.
    """

    input_lens: list[Tokens | None]
    output_lens: list[Tokens | None]
    ttfts: list[Number | None]
    itls: list[list[Number] | None]
    errors: list[Any] | None = None
    latencies: list[Number | None] | None = None
    start_times: list[Number | None] | None = None


def is_vllm(document: Document) -> bool:
    return document.has("completed", "total_input_tokens", "request_rate")


def read_vllm(document: Document) -> list[Measurement]:
    return [
        _measurement(record, {"source": "vllm bench serve"}, record.setting("model_id", "hardware.model"))
        for record in document.records
    ]


def _measurement(
    record: Record,
    tags: dict[str, str],
    settings: dict[str, Any],
    notes: Sequence[str] = (),
    bounds: tuple[Statistics, Statistics] | None = None,
) -> Measurement:
    """Read one result. `bounds` has the `min` and `max` of the prompt and output lengths, if the file shows them."""
    result, origin = record.parse(_Result), record.place
    if not result.completed:
        raise record.refusal("completed", "no request completed. Run the benchmark again, or remove this result.")
    tags = _tags(record, result, tags)
    if "tp" in tags:
        settings = record.setting("tp", "hardware.tp", tags.pop("tp")) | settings
    if result.request_rate == "trace":
        note = "The file lacks the times of the trace, so its requests are taken to arrive at their mean rate."
        notes = [*notes, note]
    if "ttfts" in record:
        rows, failed = _rows(record, result.completed)
        if "start_times" in record:
            return run_of(origin, rows, failed=failed, tags=tags, settings=settings, notes=notes)
        settings = settings | _load(record, result, len(rows) + failed)
        return point_of_requests(origin, rows, failed=failed, tags=tags, settings=settings, notes=notes)

    if bounds is None:
        bounds, notes = ({}, {}), [*notes, "The file has only mean lengths, so every request is taken to have them."]
    failed = max(result.failed, result.num_prompts - result.completed)
    return point_of_summary(
        origin,
        completed=result.completed,
        failed=failed,
        prompts=bounds[0] | {"mean": record.number("total_input_tokens") / result.completed},
        outputs=bounds[1] | {"mean": record.number("total_output_tokens") / result.completed},
        latencies_ms=_latencies_ms(record),
        tags=tags,
        settings=settings | _load(record, result, result.completed + failed),
        notes=notes,
    )


def _tags(record: Record, result: _Result, known: dict[str, str]) -> dict[str, str]:
    tags = {}
    for name in ("accept_length", "spec_decode_acceptance_length"):
        if name in record and record.number(name):
            tags["accept_length"] = record.text(name)
    if steps := result.spec_decode_num_drafts:
        tags["speculative_tokens"] = str(math.ceil(record.number("spec_decode_draft_tokens") / steps))
    # vLLM's --metadata writes any key beside the results.
    for name in filter(record.get, record.values):
        if (column := SERVER_SPELLINGS.get(name, name)) in ("tp", *DEPLOYMENT_COLUMNS):
            tags[column] = record.text(name)
    tags |= known | {name: record.text(name) for name in ("backend", "label", "dataset_name") if name in record}
    return tags | {"engine": "sglang"} if record.text("backend").startswith("sglang") else tags


def _latencies_ms(record: Record) -> dict[str, Statistics]:
    by_metric: dict[str, Statistics] = {}
    for name in record.values:
        if name in record and (match := _LATENCY_KEY.fullmatch(name)):
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            by_metric.setdefault(metric, {})[match[1].replace("median", "p50")] = record.number(name)
    return by_metric


def _load(record: Record, result: _Result, count: int) -> dict[str, Any]:
    if "ramp_up_strategy" in record:
        raise record.error("ramp_up_strategy", "means that the rate changed", "Run it again with --save-detailed.")
    load: dict[str, Any] = {"workload.count": count, "workload.concurrency": result.max_concurrency}
    if result.request_rate == "trace":
        load["workload.rate"] = count / record.number("duration", 0.001)
    elif result.request_rate == math.inf:
        load["workload.concurrency"] = count if result.max_concurrency is None else result.max_concurrency
    elif result.request_rate is not None:
        load["workload.rate"] = result.request_rate
        load["workload.arrival"] = {math.inf: "constant", 1: "poisson"}.get(result.burstiness, "gamma")
        if load["workload.arrival"] == "gamma":
            load["workload.burstiness"] = result.burstiness
    return record.settings(load)


def _rows(record: Record, completed: int) -> tuple[list[RequestRow], int]:
    """Return the requests that succeeded, and how many failed."""
    details = record.parse(_Details)
    count = len(details.ttfts)
    for name in details.__struct_fields__:
        if (values := getattr(details, name)) is not None and len(values) != count:
            raise record.refusal(name, f"it has {len(values):,} values, but ttfts has {count:,}. {AS_WRITTEN}")
    succeeded = [index for index in range(count) if not (details.errors and details.errors[index])]
    if len(succeeded) > completed:
        # An HTTP error may come with no text, and then only the count of completed requests gives it away.
        succeeded = [index for index in succeeded if details.output_lens[index]]

    def value(name: str, index: int) -> Any:
        return record.required(f"{name}[{index}]", getattr(details, name)[index])

    rows = []
    for index in succeeded:
        ttft_s = value("ttfts", index)
        e2e_s = value("latencies", index) if details.latencies else ttft_s and ttft_s + sum(value("itls", index))
        row = RequestRow(
            round(value("start_times", index) * NS_PER_S) if details.start_times else 0,
            record.required(f"input_lens[{index}]", details.input_lens[index] or None),
            value("output_lens", index),
            ttft_s * MS_PER_S,
            e2e_s * MS_PER_S,
        )
        rows.append(row.checked(record.at(f"latencies[{index}]")))
    return rows, count - len(rows)


# SGLang writes one line per run, with its server's own report of its arguments.

_SHARED_PREFIX_COLUMNS = {
    "gsp_system_prompt_len": "shared_prefix_tokens",
    "gsp_num_groups": "prefix_groups",
    "gsp_prompts_per_group": "prompts_per_group",
}
_PARALLELISM = ("dp_size", "pp_size", "ep_size")


class _Server(Struct, frozen=True):
    model_path: str | None = None
    version: str = ""
    quantization: str = ""
    kv_cache_dtype: str = ""
    tp_size: int | None = None
    dp_size: int = 0
    pp_size: int = 0
    ep_size: int = 0
    enable_dp_attention: bool = False
    # For these three limits, -1 means that there is none.
    max_total_num_tokens: int = -1
    chunked_prefill_size: int = -1
    max_running_requests: int = -1
    disable_radix_cache: bool = False
    speculative_algorithm: str = ""
    speculative_num_steps: int = 0
    # A router lists the workers of each pool instead.
    prefill: tuple["_Server", ...] = ()
    decode: tuple["_Server", ...] = ()


class _Sglang(Struct):
    backend: str = "sglang"
    dataset_name: str = ""
    server_info: _Server = _Server()
    cached_tokens: Number = field(name="cache_report.total_cached_tokens", default=0)


class _RandomLengths(Struct):
    random_input_len: PromptTokens
    random_output_len: PromptTokens
    # Unlike vLLM's ratio, this one is the shortest length over the longest, so 1 means fixed lengths.
    random_range_ratio: Annotated[float, Meta(ge=0, le=1)]

    def bounds(self, longest: int) -> Statistics:
        return {"min": int(longest * self.random_range_ratio), "max": longest}


def is_sglang(document: Document) -> bool:
    return document.has("completed", "total_output_tokens_retokenized")


def read_sglang(document: Document) -> list[Measurement]:
    return [_sglang_measurement(record) for record in document.records]


def _sglang_measurement(record: Record) -> Measurement:
    run = record.parse(_Sglang)
    settings, tags = _sglang_deployment(run.server_info)
    if run.backend.startswith("sglang"):
        tags["engine"] = "sglang"
    if run.dataset_name == "generated-shared-prefix":
        tags |= {column: record.text(name) for name, column in _SHARED_PREFIX_COLUMNS.items() if record.get(name)}
    elif run.cached_tokens:
        prompt_tokens = record.section("cache_report").number("total_prompt_tokens", run.cached_tokens)
        settings["workload.prefix_hit_rate"] = run.cached_tokens / prompt_tokens
    bounds = None
    # The lengths are written for every dataset, but only these two use them.
    if run.dataset_name in ("random", "random-ids"):
        lengths = record.parse(_RandomLengths)
        bounds = lengths.bounds(lengths.random_input_len), lengths.bounds(lengths.random_output_len)
    notes = [] if "errors" in record else ["Without --output-details, SGLang does not say whether any request failed."]
    return _measurement(record, tags | {"source": "SGLang bench_serving"}, record.settings(settings), notes, bounds)


def _sglang_deployment(info: _Server) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the settings and the tags that describe the server, or the pools behind a router."""
    pools = {pool: workers for pool, workers in (("prefill", info.prefill), ("decode", info.decode)) if workers}
    server, section = ((*info.prefill, *info.decode)[-1], "decode_server") if pools else (info, "server")
    limits = {
        "kv_tokens": server.max_total_num_tokens,
        "max_num_batched_tokens": server.chunked_prefill_size,
        "max_num_seqs": server.max_running_requests,
    }
    settings = {
        "hardware.model": server.model_path,
        "hardware.tp": server.tp_size,
        **{f"{section}.{name}": limit for name, limit in limits.items() if limit != -1},
        f"{section}.enable_prefix_caching": False if server.disable_radix_cache else None,
        "hardware.quantization": server.quantization if server.quantization in FORMAT_ALIASES else None,
        "hardware.kv_cache_dtype": "fp8" if server.kv_cache_dtype.startswith("fp8") else None,
    }
    speculation = ("speculative_algorithm", "speculative_num_steps") if server.speculative_algorithm else ()
    tags = _server_tags(server, (*_PARALLELISM, "version", *speculation))
    servers = (server, *info.prefill, *info.decode)
    if any(each.dp_size > 1 or each.enable_dp_attention for each in servers):
        tags["enable_dp_attention"] = str(any(each.enable_dp_attention for each in servers))
    for pool, workers in pools.items():
        settings |= {f"fleet.{pool}": len(workers), f"fleet.{pool}_tp": workers[0].tp_size}
        tags |= _server_tags(workers[0], _PARALLELISM, f"{pool}_")
    return settings, tags


def _server_tags(server: _Server, names: Sequence[str], prefix: str = "") -> dict[str, str]:
    return {prefix + SERVER_SPELLINGS.get(name, name): str(value) for name in names if (value := getattr(server, name))}


# What either tool prints, saved from a terminal or within a log.

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TITLE = re.compile(r"=\sServing\sBenchmark\sResult\s=")
_END = "=" * 20
# A JSON result may quote the title within a generated text.
_JSON_START = re.compile(r"\s*\[?\s*\{")
# This maps the label of a line to the key that the tool gives the same figure in JSON.
_KEYS = {
    "Backend": "backend",
    "Traffic request rate": "request_rate",
    "Request rate configured (RPS)": "request_rate",
    "Burstiness factor": "burstiness",
    "Traffic ramp-up strategy": "ramp_up_strategy",
    "Maximum request concurrency": "max_concurrency",
    "Max request concurrency": "max_concurrency",
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Accept length": "accept_length",
    "Acceptance length": "spec_decode_acceptance_length",
    "Drafts": "spec_decode_num_drafts",
    "Draft tokens": "spec_decode_draft_tokens",
}
_FIGURE = re.compile(rf"\b({'|'.join(map(re.escape, _KEYS))}):\s+(?!None|not set)(\S+)")
_PRINTED_LATENCY = re.compile(r"\b(Mean|Median|P[\d.]+) (TTFT|TPOT|ITL|E2EL|E2E Latency) \(ms\):\s+(\S+)")


def is_printed(document: Document) -> bool:
    return bool(_TITLE.search(document.text) and not _JSON_START.match(document.text))


def read_printed(document: Document) -> list[Measurement]:
    return [_measurement(record, {"source": "printed"}, {}) for record in _printed_results(document)]


def _printed_results(document: Document) -> Iterator[Record]:
    """Give each result the keys that it has in JSON. vLLM prints the load earlier, so lines above a title count too."""
    place, values = "", dict[str, str]()
    lines = _COLOUR.sub("", document.text).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    for number, line in enumerate(lines, start=1):
        if _TITLE.search(line):
            if place:
                break
            place = f"{document.path}, line {number}"
        elif place and _END in line:
            # A rate is left out only if there is no limit to it. Early versions print neither.
            unlimited = {"request_rate": "inf"} if "max_concurrency" in values else {}
            yield Record(place, unlimited | values, "")
            place, values = "", {}
        elif figure := _FIGURE.search(line):
            values[_KEYS[figure[1]]] = figure[2]
        elif latency := _PRINTED_LATENCY.search(line):
            values[f"{latency[1]} {latency[2]} ms".lower().replace(" ", "_")] = latency[3]
    if place:
        raise InputError(f"{place}: the result is cut short. Copy all of it, down to the line of = that ends it.")
