"""SGLang's `bench_serving`: one line a run, with or without `--output-details`."""

from typing import Any

from fleetfit.calibration.formats.bench_serving import read_result
from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.fields import Fields
from fleetfit.calibration.formats.measured import SERVER_SPELLINGS, Measured
from fleetfit.calibration.formats.summaries import Statistics
from fleetfit.hardware.quantization import FORMAT_ALIASES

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


def matches(document: Document) -> bool:
    return document.has("completed", "total_output_tokens_retokenized")


def read(document: Document) -> list[Measured]:
    return [_measured(result) for result in document.records]


def _measured(result: Fields) -> Measured:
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
