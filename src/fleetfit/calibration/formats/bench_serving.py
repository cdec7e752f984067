"""What `vllm bench serve` and SGLang's `bench_serving` share, as both grew from one script."""

import math
import re
from collections.abc import Iterator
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
    point_of,
    prompt_length,
    request_count,
    run_of,
)
from fleetfit.calibration.measurements import DEPLOYMENT_COLUMNS, SERVER_SPELLINGS, LoadPoint, Measurement
from fleetfit.errors import InputError
from fleetfit.hardware.quantization import FORMAT_ALIASES
from fleetfit.units import MS_PER_S, NS_PER_S

_LATENCY = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(ttft|tpot|itl|e2el|e2e_latency)_ms")
_PER_REQUEST = ("input_lens", "output_lens", "ttfts", "itls")
_OPTIONAL_PER_REQUEST = ("errors", "latencies", "start_times")


def read_result(
    result: Fields,
    *,
    settings: dict[str, Any],
    tags: dict[str, str],
    notes: list[str],
    prompt_bounds: Statistics,
    output_bounds: Statistics,
) -> Measurement:
    """The bounds are the `min` and `max` of the lengths, where the file gives them away."""
    tags = tags | {name: result.text(name) for name in ("backend", "label", "dataset_name") if name in result}
    if tags.get("backend", "").startswith("sglang"):
        tags["engine"] = "sglang"
    tags = _speculation(result) | _metadata(result) | tags
    if "tp" in tags:
        settings = result.checked_setting("tp", "hardware.tp", tags.pop("tp")) | settings
    if result.get("request_rate") == "trace":
        notes = [
            *notes,
            "The file lacks the times of the trace, so its requests are taken to arrive at their mean rate.",
        ]
    completed = completed_count(result, "completed")
    if "ttfts" in result:
        rows, failed = _rows(result)
        if "start_times" in result:
            return run_of(rows, failed=failed, settings=settings, tags=tags, origin=result.place, notes=notes)
        return point_of(
            rows,
            failed=failed,
            settings=settings | _load(result, len(rows) + failed),
            tags=tags,
            origin=result.place,
            notes=notes,
        )

    failed = max(request_count(result, "failed"), request_count(result, "num_prompts") - completed)
    prompts = prompt_bounds | {"mean": result.number("total_input_tokens") / completed}
    outputs = output_bounds | {"mean": result.number("total_output_tokens") / completed}
    if not prompt_bounds:
        notes = [*notes, "The file has only mean lengths, so every request is taken to have them."]
    return LoadPoint(
        settings=settings | _load(result, completed + failed) | length_settings(result.place, prompts, outputs),
        latencies_ms=_latencies_ms(result),
        tags=tags,
        origin=result.place,
        notes=(*failure_notes(failed, completed + failed), *notes),
    )


def _speculation(result: Fields) -> dict[str, str]:
    tags = {}
    for name in ("accept_length", "spec_decode_acceptance_length"):
        if result.optional_number(name):
            tags["accept_length"] = result.text(name)
    if steps := result.optional_number("spec_decode_num_drafts"):
        tags["speculative_tokens"] = str(math.ceil(result.number("spec_decode_draft_tokens") / steps))
    return tags


def _metadata(result: Fields) -> dict[str, str]:
    """vLLM's --metadata writes any key beside the results."""
    ours = {name: SERVER_SPELLINGS.get(name, name) for name in result.values if result.get(name)}
    return {column: result.text(name) for name, column in ours.items() if column in ("tp", *DEPLOYMENT_COLUMNS)}


def _latencies_ms(result: Fields) -> dict[tuple[str, str], float]:
    by_metric: dict[str, Statistics] = {}
    for name in result.values:
        if name in result and (match := _LATENCY.fullmatch(name)):
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            by_metric.setdefault(metric, {})[match[1].replace("median", "p50")] = result.number(name)
    return latency_table(result.place, **by_metric)


def _load(result: Fields, count: int) -> dict[str, Any]:
    if "ramp_up_strategy" in result:
        raise result.error("ramp_up_strategy", "means that the rate changed", "Run it again with --save-detailed.")
    load = result.checked_setting("completed", "workload.count", count)
    load |= result.setting("max_concurrency", "workload.concurrency")
    if "request_rate" not in result:
        return load
    if result.get("request_rate") == "trace":
        return load | result.checked_setting("duration", "workload.rate", count / result.number("duration", 0.001))
    if _is_infinite(result, "request_rate"):
        return {"workload.concurrency": count} | load
    load |= result.checked_setting("request_rate", "workload.rate", result.number("request_rate"))
    if _is_infinite(result, "burstiness"):
        return load | {"workload.arrival": "constant"}
    if result.optional_number("burstiness") in (None, 1):
        return load | {"workload.arrival": "poisson"}
    return load | {"workload.arrival": "gamma"} | result.setting("burstiness", "workload.burstiness")


def _is_infinite(result: Fields, name: str) -> bool:
    return result.get(name) in (math.inf, "inf", "Infinity")


def _rows(result: Fields) -> tuple[list[RequestRow], int]:
    """The requests that succeeded, and how many failed."""
    arrays = {name: result.array(name) for name in (*_PER_REQUEST, *_OPTIONAL_PER_REQUEST)}
    indexes = arrays["ttfts"].values
    for name, array in arrays.items():
        if (name in result or name in _PER_REQUEST) and len(array.values) != len(indexes):
            raise result.refusal(
                name,
                f"it has {len(array.values):,} values, but ttfts has {len(indexes):,}. "
                "Use the file as the tool wrote it.",
            )
    rows = []
    for index in indexes:
        if arrays["errors"].get(index):
            continue
        ttft_s = arrays["ttfts"].number(index)
        if "latencies" in result:
            e2e_s = arrays["latencies"].number(index)
        else:
            gaps = arrays["itls"].array(index)
            e2e_s = ttft_s and ttft_s + sum(gaps.number(gap) for gap in gaps.values)
        row = RequestRow(
            round(arrays["start_times"].number(index) * NS_PER_S) if "start_times" in result else 0,
            prompt_length(arrays["input_lens"], index),
            output_length(arrays["output_lens"], index),
            ttft_s * MS_PER_S,
            e2e_s * MS_PER_S,
        )
        rows.append((checked_row(row, arrays["latencies"], index), row.output_tokens))
    # An HTTP error may come with no text, and then only the count of completed requests gives it away.
    has_silent_failures = len(rows) > result.integer("completed")
    kept = [row for row, output_tokens in rows if output_tokens or not has_silent_failures]
    return kept, len(indexes) - len(kept)


def is_vllm(document: Document) -> bool:
    return document.has("completed", "total_input_tokens", "request_rate")


def read_vllm(document: Document) -> list[Measurement]:
    return [
        read_result(
            result,
            settings=result.setting("model_id", "hardware.model"),
            tags={"source": "vllm bench serve"},
            notes=[],
            prompt_bounds={},
            output_bounds={},
        )
        for result in document.records
    ]


_PARALLELISM = ("dp_size", "pp_size", "ep_size")
_LIMITS = {
    "max_total_num_tokens": "kv_tokens",
    "chunked_prefill_size": "max_num_batched_tokens",
    "max_running_requests": "max_num_seqs",
}
_SHARED_PREFIX = {
    "gsp_system_prompt_len": "shared_prefix_tokens",
    "gsp_num_groups": "prefix_groups",
    "gsp_prompts_per_group": "prompts_per_group",
}


def is_sglang(document: Document) -> bool:
    return document.has("completed", "total_output_tokens_retokenized")


def read_sglang(document: Document) -> list[Measurement]:
    return [_measured(result) for result in document.records]


def _measured(result: Fields) -> Measurement:
    server = result.section("server_info")
    # Behind a router, it lists the workers of each pool.
    pools = {pool: server.sections(pool) for pool in ("prefill", "decode") if server.get(pool)}
    workers = [worker for pool in pools.values() for worker in pool] or [server]
    settings, tags = _server(workers[-1], "decode_server" if pools else "server")
    for pool, members in pools.items():
        settings |= {f"fleet.{pool}": len(members)} | members[0].setting("tp_size", f"fleet.{pool}_tp")
        tags |= _stated(members[0], {name: f"{pool}_{SERVER_SPELLINGS[name]}" for name in _PARALLELISM})
    if result.text("backend").startswith("sglang") or "backend" not in result:
        tags["engine"] = "sglang"
    if result.text("dataset_name") == "generated-shared-prefix":
        tags |= _stated(result, _SHARED_PREFIX)
    elif cached := (report := result.section("cache_report")).optional_number("total_cached_tokens"):
        hit_rate = cached / report.number("total_prompt_tokens", cached)
        settings |= report.checked_setting("total_cached_tokens", "workload.prefix_hit_rate", hit_rate)
    notes = []
    if "errors" not in result:
        notes.append("Without --output-details, SGLang does not say whether any request failed.")
    return read_result(
        result,
        settings=settings,
        tags=tags | {"source": "SGLang bench_serving"},
        notes=notes,
        prompt_bounds=_bounds(result, "random_input_len"),
        output_bounds=_bounds(result, "random_output_len"),
    )


def _server(server: Fields, section: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and the tags that a server's own report of its arguments gives."""
    settings = server.setting("model_path", "hardware.model") | server.setting("tp_size", "hardware.tp")
    for name, ours in _LIMITS.items():
        # -1 turns a limit off.
        if server.get(name) != -1:
            settings |= server.setting(name, f"{section}.{ours}")
    if server.get("disable_radix_cache"):
        settings[f"{section}.enable_prefix_caching"] = False
    if server.text("quantization") in FORMAT_ALIASES:
        settings |= server.setting("quantization", "hardware.quantization")
    if server.text("kv_cache_dtype").startswith("fp8"):
        settings["hardware.kv_cache_dtype"] = "fp8"
    names = [*_PARALLELISM, "version", "enable_dp_attention", "speculative_algorithm"]
    names += ["speculative_num_steps"] * ("speculative_algorithm" in server)
    return settings, _stated(server, {name: SERVER_SPELLINGS.get(name, name) for name in names})


def _stated(fields: Fields, columns: dict[str, str]) -> dict[str, str]:
    return {column: fields.text(name) for name, column in columns.items() if fields.get(name)}


def _bounds(result: Fields, name: str) -> Statistics:
    # The lengths are written for every dataset, but only these use them.
    if result.text("dataset_name") not in ("random", "random-ids"):
        return {}
    # Unlike vLLM's ratio, this one is the shortest length over the longest: 1 means fixed.
    longest = result.integer(name, 1)
    return {"min": int(longest * result.number("random_range_ratio", 0, 1)), "max": longest}


_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TITLE = re.compile(r"=\sServing\sBenchmark\sResult\s=")
_END = "=" * 20
# JSON results may quote the title in a generated text.
_JSON_START = re.compile(r"\s*\[?\s*\{")
# By the label of a line: the key that the tool gives the figure in JSON.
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
    return [
        read_result(result, settings={}, tags={"source": "printed"}, notes=[], prompt_bounds={}, output_bounds={})
        for result in _results(document)
    ]


def _results(document: Document) -> Iterator[Fields]:
    """vLLM prints the load as a run starts, so the lines above a title count too."""
    place, values = "", dict[str, str]()
    for number, line in enumerate(
        _COLOUR.sub("", document.text).replace("\N{NO-BREAK SPACE}", " ").split("\n"), start=1
    ):
        if _TITLE.search(line):
            if place:
                break
            place = f"{document.path}, line {number}"
        elif place and _END in line:
            # A rate is left out only if there is no limit to it. Early versions print neither.
            unlimited = {"request_rate": "inf"} if "max_concurrency" in values else {}
            yield Fields(place, unlimited | values, "")
            place, values = "", {}
        elif figure := _FIGURE.search(line):
            values[_KEYS[figure[1]]] = figure[2]
        elif latency := _PRINTED_LATENCY.search(line):
            values[f"{latency[1]} {latency[2]} ms".lower().replace(" ", "_")] = latency[3]
    if place:
        raise InputError(f"{place}: the result is cut short. Copy all of it, down to the line of = that ends it.")
