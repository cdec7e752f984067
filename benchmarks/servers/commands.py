"""Gives the launch commands of many fleets to the real servers, and compares what they parse with what was simulated.

    python benchmarks/servers/commands.py FOLDER [SERVER ...]

No server is started and nothing is downloaded but the servers. FOLDER holds their environments, and a log for each.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from configs import write_drafter, write_model
from environments import SERVERS, python_of

from fleetfit.deploy import check_launchable, launch_commands
from fleetfit.errors import InputError
from fleetfit.hardware import Gpu, load_engine, load_gpu, load_model, model_names
from fleetfit.hardware.gpus import read_catalogue
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.parsing import parse_swap_space
from fleetfit.scenario.settings import PARALLEL_SIZES
from fleetfit.simulation.fleet import Fleet, Pool
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

_CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "blackwell-rtx": (12, 0)}
# These addresses are reserved for examples. Nothing connects to them.
_ADDRESSES = {"NODE_IP": "192.0.2.1", "HEAD_IP": "192.0.2.2"}
_DRAFTS = {"draft_tokens": 3, "draft_acceptance": 0.7}
_SPLIT = {"prefill": 3, "decode": 2}
# Each is tried on a dense model. Those that depend on the kind of layer are tried on one model of each kind.
_OPTIONS = [
    {"max_num_seqs": 48, "max_num_batched_tokens": 1024, "max_model_len": 5000},
    {"max_num_batched_tokens": 128},
    {"max_num_batched_tokens": 1000, "gpu": "b200"},
    {"max_num_batched_tokens": 1000},
    {"max_num_batched_tokens": 32768},
    {"block_size": 32},
    {"block_size": 128},
    {"gpu_memory_utilization": 0.7},
    {"kv_tokens": 64000},
    {"scheduler_reserve_full_isl": False},
    {"scheduler": "shortest-prompt"},
    {"prefill_first": False, "reserved_output_tokens": 0},
    {"max_num_queued_reqs": 500, "max_num_queued_tokens": 90000},
    {"dtype": "float32"},
    *({"quantization": name} for name in ("bf16", "fp16", "fp8", "int8", "int4")),
    *({"quantization": name, "gpu": "b200"} for name in ("fp4", "mxfp4")),
    *(_DRAFTS | {"draft_model": f"local/{name}"} for name in ("eagle-head", "eagle3-head", "small")),
    _DRAFTS | {"draft_model": "local/head", "draft_method": "eagle3", "prefill_first": False},
    _DRAFTS | {"draft_model": "local/small", "prefill_first": False},
    _DRAFTS | {"draft_model": "local/small", "async_scheduling": False},
    _DRAFTS | {"max_num_batched_tokens": 512, "kv_offloading_size": "400GiB", "scheduler": "priority"},
    _SPLIT | {"scheduler": "priority", "enable_chunked_prefill": False, "max_model_len": 9000, "kv_tokens": 64000},
    _SPLIT | {"enable_prefix_caching": True, "kv_offloading_size": "400GiB", "async_scheduling": False},
    _SPLIT | {"prefill_tp": 1, "decode_tp": 4, "router": "round-robin", "decode_router": "power-of-two"},
    _SPLIT | {"prefill_tp": 4, "decode_tp": 2, "router": "kv-aware", "enable_prefix_caching": True},
    _SPLIT | {"prefill_gpu": "b200", "decode_gpu": "h200"},
    _SPLIT | {"prefill_gpu": "h100", "decode_gpu": "a100"},
    _SPLIT | {"prefill_gpu": "h100", "decode_gpu": "l40s", "kv_cache_dtype": "fp8"},
    {"model": "llama-3.1-405b", "tp": 32},
    _SPLIT | {"model": "deepseek-v3", "gpu": "h100", "tp": 16},
]
_WIDE = {"model": "deepseek-v3", "enable_expert_parallel": True}
_FP4 = {"quantization": "fp4"}
_MTP = {"draft_tokens": 2}
# Data-parallel ranks and pipeline stages. Only their titles have the text "ranks or stages".
_LAYOUTS = [
    _WIDE | {"dp": 8},
    _WIDE | _MTP | {"dp": 16, "kv_cache_dtype": "fp8"},
    _WIDE | {"tp": 4, "dp": 8, "gpu": "h100", "max_num_seqs": 64, "max_num_batched_tokens": 2048},
    _WIDE | {"tp": 16, "dp": 2},
    _WIDE | {"dp": 8, "gpu": "b200"},
    _WIDE | {"dp": 16, "gpu": "b300"},
    _WIDE | _FP4 | _MTP | {"dp": 16, "gpu": "gb200"},
    _WIDE | {"dp": 8, "gpu": "gb300", "kv_offloading_size": "400GiB", "kv_tokens": 64000},
    _WIDE | _SPLIT | _FP4 | _MTP | {"prefill_dp": 4, "decode_dp": 32, "gpu": "gb200"},
    _WIDE | _SPLIT | {"prefill_tp": 8, "prefill_expert_parallel": False, "decode_dp": 16, "router": "random"},
    _WIDE | _SPLIT | {"prefill_dp": 8, "decode_dp": 16, "kv_offloading_size": "400GiB"},
    _WIDE | _SPLIT | _MTP | {"prefill_tp": 4, "prefill_pp": 2, "decode_dp": 8},
    {"model": "deepseek-v3", "tp": 8, "pp": 2, "gpu": "h100"},
    {"model": "deepseek-v3", "dp": 8},
    *(_WIDE | {"model": name, "dp": 8, "gpu": "b200"} for name in ("gpt-oss-120b", "deepseek-v3.2", "kimi-k2.5")),
    *(_WIDE | {"model": name, "dp": 2} for name in ("qwen3-30b-a3b", "qwen3.6-35b-a3b")),
    _WIDE | {"model": "qwen3-30b-a3b", "dp": 2, "gpu": "rtx-pro-6000"},
    {"model": "llama-3.1-70b", "tp": 1, "pp": 2},
    {"model": "llama-3.1-405b", "tp": 4, "pp": 3},
    {"model": "llama-3.1-405b", "tp": 8, "pp": 2, "gpu": "gb200"},
    _SPLIT | {"model": "llama-3.1-70b", "tp": 2, "pp": 2},
]
_KINDS = ("llama-3.1-8b", "qwen3-30b-a3b", "gpt-oss-20b", "qwen3.5-27b", "deepseek-v3", "deepseek-v3.2")
_OPTIONS_OF_EACH_KIND = [
    {"gpu": "b200"},
    {"gpu": "l40s"},
    {"gpu": "rtx-pro-6000"},
    {"gpu": "b200", "kv_cache_dtype": "fp8"},
    {"block_size": 16},
    {"dtype": "half"},
    {"enable_chunked_prefill": False, "max_model_len": 9000},
    {"scheduler": "priority"},
    {"gpu": "a100"},
    {"kv_cache_dtype": "fp8"},
    {"enable_prefix_caching": False, "async_scheduling": False},
    {"kv_offloading_size": "400GiB"},
    {"max_num_batched_tokens": 512},
    _DRAFTS,
    _SPLIT,
    _SPLIT | {"kv_offloading_size": "400GiB"},
    _SPLIT | _DRAFTS,
    _SPLIT | {"enable_prefix_caching": True},
    _SPLIT | {"prefill_tp": 8, "decode_tp": 16},
]
# The check must catch each: a flag that does not exist, a value that is not allowed, one that was not simulated.
_FAULTS = [" --no-such-flag", " --kv-cache-dtype fp9", " --tensor-parallel-size 4"]
# These servers cannot be asked about these models in the environments that we build.
_UNCHECKED = {
    ("vllm-0.36", "minimax-m3"): "its code imports CUTLASS, which the environment leaves out",
    **dict.fromkeys(
        [("vllm-0.26", "gemma-4-26b-a4b"), ("vllm-0.26", "gemma-4-31b")],
        "it cannot read the config as the environment's newer Transformers gives it",
    ),
}
# The check needs this many, so that it cannot pass by refusing the fleets.
_LEAST_COMMANDS = 200


@dataclass(frozen=True)
class Case:
    title: str
    command: str
    gpu: Gpu
    simulated: dict


def questions() -> Iterator[tuple[str, dict]]:
    """Yields the catalogue's name of a model, and the settings of a fleet of it."""
    for name in model_names():
        for model in (name, *read_catalogue("models")[name].get("checkpoints", ())):
            yield name, {"model": model, "gpu": "b200" if "FP4" in model else "h200"}
        if load_model(name).experts:
            yield name, {"model": name, "gpu": "b200", "tp": 8, "enable_expert_parallel": True}
        yield name, {"model": name, "gpu": "h100", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 4096}
    yield from ((_KINDS[0], {"model": _KINDS[0], "gpu": gpu}) for gpu in read_catalogue("gpus"))
    for name, options in [(_KINDS[0], _OPTIONS), *((kind, _OPTIONS_OF_EACH_KIND) for kind in _KINDS)]:
        yield from ((option.get("model", name), {"model": name, "gpu": "h200"} | option) for option in options)
    yield from ((layout["model"], {"gpu": "h200"} | layout) for layout in _LAYOUTS)


def resolve(settings: dict, describe: Callable = launch_commands) -> tuple[Fleet, dict[str, str]]:
    """Returns a fleet and its commands, on the fewest GPUs that a plan would accept unless the settings say."""
    sizes = [{}] if any(name.endswith(PARALLEL_SIZES) for name in settings) else [{"tp": tp} for tp in (1, 2, 4, 8, 16)]
    errors = []
    for size in sizes:
        try:
            scenario = load_scenario(settings=settings | size | {"count": 1})
            fleet = resolve_fleet(scenario, Traffic(scenario.workload))
            check_launchable(scenario, fleet)
            return fleet, describe(scenario, fleet)
        except InputError as error:
            errors.append(error)
    raise errors[-1]


def cases(engine: str, root: Path, only: str, refusals: list[str]) -> Iterator[Case]:
    """Yields each command to check, and writes the folder of its model under `root`."""
    for name, settings in questions():
        if load_gpu(settings["gpu"]).generation not in _CAPABILITIES:
            continue
        title = " ".join(f"{key}={value}" for key, value in settings.items())
        title += " (ranks or stages)" * any(name.endswith(("dp", "pp")) for name in settings)
        if only not in title:
            continue
        if reason := _UNCHECKED.get((engine, name)):
            print(f"not checked for {engine}, {title}: {reason}")
            continue
        if "draft_tokens" in settings and not load_model(name).drafts_itself:
            settings = {"draft_model": f"local/eagle3-for-{name}"} | settings
        try:
            fleet, commands = resolve(settings | {"engine": engine})
        except InputError as error:
            refusals.append(f"{title}: {error}")
            continue
        write_model(root, name, fleet.model)
        if drafter := settings.get("draft_model"):
            write_drafter(root, drafter, fleet.model, is_eagle3="eagle3" in settings.get("draft_method", drafter))
        pools = {pool.role: pool for pool in fleet.pools}
        for key, command in commands.items():
            role, _, rank = key.partition("_node_")
            pool = pools.get(role, fleet.prefill_pool)
            nodes = sum(other.partition("_node_")[0] == role for other in commands)
            wanted = (
                simulated_proxy(fleet) if key == "proxy" else simulated(fleet, pool, int(rank or 0), nodes, settings)
            )
            yield Case(title, command, pool.gpu, wanted)


def simulated(fleet: Fleet, pool: Pool, rank: int, nodes: int, settings: dict) -> dict:
    """Returns what the server should parse, from the engine's own spec of the pool where that has the value."""
    spec, model, server, admission = pool.spec, fleet.model, pool.server, fleet.scenario.admission
    drafts, offloaded = fleet.decode_pool.spec.draft, server.kv_offloading_size
    host_bytes = parse_swap_space(offloaded) if offloaded and spec.prefix_caching else 0
    wanted = {
        "tp": pool.parallelism.tp,
        "dp": spec.dp,
        "pp": spec.pp,
        "nodes": nodes,
        "node_rank": rank,
        "expert_parallel": pool.parallelism.ep,
        "value_bytes": model.value_bytes,
        "is_quantized": model.quantization is not None,
        "fp8_kv_cache": pool.deployment.kv_cache_dtype == "fp8" or model.fp8_kv_cache,
        "remote_code": model.remote_code,
        **{name: getattr(spec, name) for name in ("token_budget", "max_num_seqs", "max_model_len", "block_size")},
        **{name: getattr(spec, name) for name in ("chunked_prefill", "prefix_caching", "async_scheduling")},
        "memory_share": server.gpu_memory_utilization,
        "by_priority": spec.scheduler != "fcfs",
        "draft_tokens": drafts.tokens if drafts else 0,
        "role": pool.role,
        "host_cache_bytes": host_bytes,
    }
    if pool.parallelism.gpus > nodes * pool.gpu.node_gpus:
        raise ValueError(f"{nodes} nodes cannot hold a replica of {settings}")
    if pool.role != "colocated":
        wanted |= {"address": _ADDRESSES["NODE_IP"], "port": {"prefill": 8100, "decode": 8200}[pool.role]}
    engine = load_engine(server.engine)
    if engine.is_sglang:
        whole_gb = pool.parallelism.gpus * 10**9
        return wanted | {
            "kv_tokens": spec.blocks * spec.block_size if "kv_tokens" in settings else None,
            "host_cache_bytes": host_bytes + -host_bytes % whole_gb,
            "prefill_first": spec.prefill_first,
            "reserved_output_tokens": server.reserved_output_tokens,
        }
    token_bytes = pool.deployment.kv_bytes_per_token_per_gpu
    wanted["kv_bytes"] = (spec.blocks + 1) * spec.block_size * token_bytes if "kv_tokens" in settings else None
    if "kv_tokens" in settings:
        del wanted["memory_share"]
    if model.is_hybrid:
        wanted["hybrid_cache"] = True
    if engine.is_at_least("0.29"):
        wanted["queue_limits"] = [admission.max_num_queued_reqs, admission.max_num_queued_tokens]
    return wanted | {"reserve_full_prompt": spec.reserve_full_prompt}


def simulated_proxy(fleet: Fleet) -> dict:
    prefill, decode = fleet.prefill_pool.spec, fleet.decode_pool.spec
    by_name = {"round-robin": "round_robin", "power-of-two": "power_of_two", "random": "random"}
    return {
        "prefill_urls": [f"http://prefill-{n + 1}:8100" for n in range(prefill.replicas)],
        "decode_urls": [f"http://decode-{n + 1}:8200" for n in range(decode.replicas)],
        "policies": [by_name.get(spec.router, "cache_aware") for spec in (prefill, decode)],
    }


def as_run(case: Case) -> dict:
    """What the program would be given, after Bash has read the line. Each program is a function that only prints."""
    programs = ("vllm", "sglang", "vllm-router", "python", "python3")
    script = "".join(f"""{name}() {{ printf '%s\\0' {name} "$@"; echo; env -0; }}\n""" for name in programs)
    variables = _ADDRESSES | {"PATH": os.defpath}
    printed = subprocess.check_output(["bash", "-c", script + case.command], env=variables, text=True)
    words, _, environment = printed.partition("\0\n")
    gpu = case.gpu
    capability = (8, 6) if gpu.name == "a10g" else _CAPABILITIES[gpu.generation]
    return {
        "words": words.split("\0"),
        "variables": dict(line.split("=", 1) for line in environment.split("\0") if line.startswith(("VLLM", "SGL"))),
        "gpu": {"name": f"NVIDIA {gpu.description}", "capability": capability, "memory_bytes": gpu.memory_bytes}
        | {"count": gpu.node_gpus},
    }


def run_inside(folder: Path, engine: str, script_name: str, root: Path, asked: list[dict]) -> list:
    """Runs a script of this folder in the server's environment, in `root`, and gives its answers."""
    (root / "asked.json").write_text(json.dumps(asked))
    python, script = python_of(folder, engine), Path(__file__).with_name(script_name).resolve()
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(folder / engine / "cache")}
    with (folder / f"{engine}.log").open("w") as log:
        words = [python, script, "asked.json", "answers.json"]
        subprocess.run(words, cwd=root, env=os.environ | offline, stdout=log, stderr=log, check=True)
    return json.loads((root / "answers.json").read_text())


def faults(case: Case, parsed: dict) -> list[str]:
    if "refused" in parsed:
        return [parsed["refused"]]
    return [
        f"{name} is {parsed[name]}, simulated {value}"
        for name, value in case.simulated.items()
        if parsed[name] != value
    ]


def check(folder: Path, engine: str, only: str, cases: Callable = cases, least: int = _LEAST_COMMANDS) -> bool:
    refusals: list[str] = []
    with tempfile.TemporaryDirectory() as directory:
        real = list(cases(engine, Path(directory), only, refusals))
        spoilt = [replace(real[0], command=real[0].command + fault) for fault in _FAULTS]
        asked = [as_run(case) for case in real + spoilt]
        answers = run_inside(folder, engine, f"ask_{load_engine(engine).kind}.py", Path(directory), asked)
    handshakes: dict[str, str] = {}
    wrong = values = 0
    for case, parsed in zip(real, answers, strict=False):
        found = faults(case, parsed)
        # A server may fall back on another backend with only a line in its log.
        named = re.search(r"--(?:all2all|moe-a2a)-backend (\S+)", case.command)
        if named and parsed.get("all_to_all", named[1]) != named[1]:
            found.append(f"its all-to-all is {parsed['all_to_all']}, not {named[1]}")
        if "handshake" in parsed and handshakes.setdefault(case.title, parsed["handshake"]) != parsed["handshake"]:
            found.append("NIXL's handshake differs from the prefill side's")
        wrong, values = wrong + bool(found), values + len(case.simulated)
        if found:
            print(f"WRONG {engine} {case.title} ({case.simulated.get('role', 'proxy')}): {'; '.join(found)}")
    distinct = len({case.command for case in real})
    caught = sum(bool(faults(case, parsed)) for case, parsed in zip(spoilt, answers[len(real) :], strict=True))
    for refusal in refusals:
        print(f"not planned for {engine}, {refusal}")
    print(
        f"{SERVERS.get(engine, engine)}: {len(real) - wrong} of {len(real)} commands ({distinct} distinct) "
        f"are accepted and as simulated, in {values:,} values. {caught} of {len(spoilt)} planted faults were caught."
    )
    return not wrong and caught == len(spoilt) and bool(only or distinct >= least)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"Default: {', '.join(SERVERS)}.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Only fleets with this text, as in gpu=b200.")
    arguments = parser.parse_args()
    passed = [check(arguments.folder.resolve(), name, arguments.only) for name in arguments.servers or SERVERS]
    sys.exit(not all(passed))
