"""Reads the results of `vllm bench serve` and of SGLang's `bench_serving`, as JSON or as they print them.

Both tools grew from one script, so their results share most of their keys, and all three forms end in `_measurement`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta

from fleetfit.calibration.formats.document import Count, Document, Number, Record
from fleetfit.calibration.measurements import (
    AS_WRITTEN,
    DEPLOYMENT_COLUMNS,
    SERVER_SPELLINGS,
    Benchmark,
    Measurement,
    PromptTokens,
    RequestRow,
    Statistics,
    Tokens,
)
from fleetfit.errors import InputError
from fleetfit.hardware.model import FORMAT_ALIASES
from fleetfit.units import MS_PER_S, NS_PER_S

_LATENCY_KEY = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(ttft|tpot|itl|e2el|e2e_latency)_ms")
_NumberOrInfinity = Annotated[float, Meta(ge=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
# --save-detailed and --output-details add these lists, with a value per request, or null if it failed. Times are in s.
_DETAILS: dict[str, Any] = {
    **dict.fromkeys(("input_lens", "output_lens"), list[Tokens | None]),
    **dict.fromkeys(("ttfts", "latencies", "start_times"), list[Number | None]),
    "itls": list[list[Number] | None],
    "errors": list,
}


def vllm_result(record: Record) -> Measurement:
    model = record.setting("model_id", "hardware.model")
    return _measurement(record, Benchmark(record.place, {"source": "vllm bench serve"}, model))


def _measurement(record: Record, benchmark: Benchmark, bounds: dict[str, Statistics] | None = None) -> Measurement:
    """Read one result. `bounds` has the `min` and `max` of the prompt and output lengths, if the file shows them."""
    if not (completed := record.required("completed", Count)):
        raise record.refusal("completed", "no request completed. Run the benchmark again, or remove this result.")
    benchmark.tags = _tags(record, benchmark.tags)
    if "tp" in benchmark.tags:
        benchmark.settings = record.setting("tp", "hardware.tp", benchmark.tags.pop("tp")) | benchmark.settings
    if record.get("request_rate") == "trace":
        note = "The file lacks the times of the trace, so its requests are taken to arrive at their mean rate."
        benchmark.notes.append(note)
    if "ttfts" in record:
        rows, count = _rows(record, completed)
        if "start_times" in record:
            return benchmark.run(rows, count)
        benchmark.state(_load(record, count))
        return benchmark.point_of_requests(rows, count)

    if not (figures := bounds or {}):
        benchmark.notes.append("The file has only mean lengths, so every request is taken to have them.")
    for kind, total in (("prompt", "total_input_tokens"), ("output", "total_output_tokens")):
        figures.setdefault(kind, {})["mean"] = record.number(total) / completed
    for name in record.values:
        if (match := _LATENCY_KEY.fullmatch(name)) and name in record:
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            figures.setdefault(metric, {})[match[1].replace("median", "p50")] = record.number(name)
    failed = max(record.optional("failed", Count) or 0, (record.optional("num_prompts", Count) or 0) - completed)
    benchmark.state(_load(record, completed + failed))
    return benchmark.point_of_summary(completed, failed, figures)


def _tags(record: Record, known: dict[str, str]) -> dict[str, str]:
    tags = {}
    for name in ("accept_length", "spec_decode_acceptance_length"):
        if name in record and record.number(name):
            tags["accept_length"] = record.text(name)
    if steps := record.optional("spec_decode_num_drafts", Number):
        tags["speculative_tokens"] = str(math.ceil(record.number("spec_decode_draft_tokens") / steps))
    # vLLM's --metadata writes any key beside the results.
    for name in filter(record.get, record.values):
        if (column := SERVER_SPELLINGS.get(name, name)) in ("tp", *DEPLOYMENT_COLUMNS):
            tags[column] = record.text(name)
    tags |= known | {name: record.text(name) for name in ("backend", "label", "dataset_name") if name in record}
    return tags | {"engine": "sglang"} if record.text("backend").startswith("sglang") else tags


def _load(record: Record, count: int) -> dict[str, Any]:
    if "ramp_up_strategy" in record:
        raise record.error("ramp_up_strategy", "means that the rate changed", "Run it again with --save-detailed.")
    clients = record.optional("max_concurrency", Count)
    load: dict[str, Any] = {"workload.count": count, "workload.concurrency": clients}
    if record.get("request_rate") == "trace":
        load["workload.rate"] = count / record.number("duration", 0.001)
    elif (rate := record.optional("request_rate", _NumberOrInfinity)) == math.inf:
        load["workload.concurrency"] = count if clients is None else clients
    elif rate is not None:
        burstiness = record.optional("burstiness", _NumberOrInfinity)
        arrival = {None: "poisson", 1: "poisson", math.inf: "constant"}.get(burstiness, "gamma")
        load |= {"workload.rate": rate, "workload.arrival": arrival}
        load["workload.burstiness"] = burstiness if arrival == "gamma" else None
    return load


def _rows(record: Record, completed: int) -> tuple[list[RequestRow], int]:
    """Return the requests that succeeded, and how many were sent."""
    optional = [name for name in ("errors", "latencies", "start_times") if name in record]
    names = ("input_lens", "output_lens", "ttfts", "itls", *optional)
    details = {name: record.required(name, _DETAILS[name]) for name in names}
    count = len(details["ttfts"])
    for name, values in details.items():
        if len(values) != count:
            raise record.refusal(name, f"it has {len(values):,} values, but ttfts has {count:,}. {AS_WRITTEN}")
    succeeded = [index for index, error in enumerate(details.get("errors", [""] * count)) if not error]
    if len(succeeded) > completed:
        # An HTTP error may come with no text, and then only the count of completed requests gives it away.
        succeeded = [index for index in succeeded if details["output_lens"][index]]

    def value(name: str, index: int) -> Any:
        if (found := details[name][index]) is None or (name == "input_lens" and found == 0):
            raise record.missing(f"{name}[{index}]")
        return found

    rows = []
    for index in succeeded:
        start_s, ttft_s = value("start_times", index) if "start_times" in details else 0, value("ttfts", index)
        e2e_s = value("latencies", index) if "latencies" in details else ttft_s and ttft_s + sum(value("itls", index))
        lengths = value("input_lens", index), value("output_lens", index)
        row = RequestRow(round(start_s * NS_PER_S), *lengths, ttft_s * MS_PER_S, e2e_s * MS_PER_S)
        rows.append(row.checked(record.at(f"latencies[{index}]")))
    return rows, count


# SGLang writes one line per run, with its server's own report of its arguments.

_SHARED_PREFIX_COLUMNS = {
    "gsp_system_prompt_len": "shared_prefix_tokens",
    "gsp_num_groups": "prefix_groups",
    "gsp_prompts_per_group": "prompts_per_group",
}
# For each of these, -1 means that there is no limit.
_LIMITS = {
    "max_total_num_tokens": "kv_tokens",
    "chunked_prefill_size": "max_num_batched_tokens",
    "max_running_requests": "max_num_seqs",
}
_PARALLELISM = ("dp_size", "pp_size", "ep_size")


def sglang_result(record: Record) -> Measurement:
    benchmark = Benchmark(record.place, {"source": "SGLang bench_serving"})
    _read_sglang_server(record.section("server_info"), benchmark)
    if "backend" not in record:
        benchmark.tags["engine"] = "sglang"
    if (dataset := record.text("dataset_name")) == "generated-shared-prefix":
        stated = filter(record.get, _SHARED_PREFIX_COLUMNS)
        benchmark.tags |= {_SHARED_PREFIX_COLUMNS[name]: record.text(name) for name in stated}
    elif cached_tokens := record.optional("cache_report.total_cached_tokens", Number):
        prompt_tokens = record.number("cache_report.total_prompt_tokens", cached_tokens)
        benchmark.state({"workload.prefix_hit_rate": cached_tokens / prompt_tokens})
    bounds: dict[str, Statistics] = {}
    # The lengths are written for every dataset, but only these two use them.
    if dataset in ("random", "random-ids"):
        # Unlike vLLM's ratio, this one is the shortest length over the longest, so 1 means fixed lengths.
        ratio = record.required("random_range_ratio", _Share)
        for kind, name in (("prompt", "random_input_len"), ("output", "random_output_len")):
            longest = record.required(name, PromptTokens)
            bounds[kind] = {"min": int(longest * ratio), "max": longest}
    if "errors" not in record:
        benchmark.notes.append("Without --output-details, SGLang does not say whether any request failed.")
    return _measurement(record, benchmark, bounds)


def _read_sglang_server(info: Record, benchmark: Benchmark) -> None:
    """Add the settings and the tags that describe the server. A router lists the workers of each pool instead."""
    pools = {pool: workers for pool in ("prefill", "decode") if (workers := info.items(pool))}
    servers = [worker for workers in pools.values() for worker in workers] or [info]
    server, section = servers[-1], "decode_server" if pools else "server"
    limits = {f"{section}.{ours}": server.optional(theirs, int) for theirs, ours in _LIMITS.items()}
    quantization = server.text("quantization")
    benchmark.state(
        {
            "hardware.model": server.text("model_path") or None,
            "hardware.tp": server.optional("tp_size", int),
            **{key: limit for key, limit in limits.items() if limit != -1},
            f"{section}.enable_prefix_caching": False if server.optional("disable_radix_cache", bool) else None,
            "hardware.quantization": quantization if quantization in FORMAT_ALIASES else None,
            "hardware.kv_cache_dtype": "fp8" if server.text("kv_cache_dtype").startswith("fp8") else None,
        }
    )
    benchmark.tags |= _counts(server, _PARALLELISM)
    if "version" in server:
        benchmark.tags["version"] = server.text("version")
    if algorithm := server.text("speculative_algorithm"):
        benchmark.tags |= {"speculative": algorithm} | _counts(server, ["speculative_num_steps"])
    has_dp_attention = any(each.optional("enable_dp_attention", bool) for each in servers)
    if has_dp_attention or any((each.optional("dp_size", int) or 0) > 1 for each in servers):
        benchmark.tags["enable_dp_attention"] = str(has_dp_attention)
    for pool, workers in pools.items():
        benchmark.state({f"fleet.{pool}": len(workers), f"fleet.{pool}_tp": workers[0].optional("tp_size", int)})
        benchmark.tags |= _counts(workers[0], _PARALLELISM, f"{pool}_")


def _counts(server: Record, names: Sequence[str], prefix: str = "") -> dict[str, str]:
    return {prefix + SERVER_SPELLINGS[name]: str(count) for name in names if (count := server.optional(name, int))}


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


def read_printed(document: Document) -> Iterator[Measurement]:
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
            yield _measurement(Record(place, unlimited | values, ""), Benchmark(place, {"source": "printed"}))
            place, values = "", {}
        elif figure := _FIGURE.search(line):
            values[_KEYS[figure[1]]] = figure[2]
        elif latency := _PRINTED_LATENCY.search(line):
            values[f"{latency[1]} {latency[2]} ms".lower().replace(" ", "_")] = latency[3]
    if place:
        raise InputError(f"{place}: the result is cut short. Copy all of it, down to the line of = that ends it.")
