"""`vllm serve`. Each release named here is the first whose source has the feature."""

import json
from typing import Any

from fleetfit.deploy.server import HEAD_IP, NODE_IP, PORTS, Command, Replica, Translation, Unquoted
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware.memory import drafter_size
from fleetfit.hardware.model_loader import known_drafter
from fleetfit.scenario.parsing import parse_swap_space
from fleetfit.units import GIB

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Older releases add each GPU's rank to the port.
_SIDE_CHANNEL_PORTS = {"prefill": 5600, "decode": 5700}
_RAY_PORT = 6379
# Before it, a replica spans nodes through Ray.
_NNODES_SINCE = "0.11.1"
_FLASH_ATTENTION = {"ampere", "ada", "hopper"}
_NVIDIA = {*_FLASH_ATTENTION, "blackwell", "blackwell-rtx"}


def commands(replica: Replica) -> dict[str, str]:
    name, others = replica.pool.name, range(1, replica.nodes)
    if not others:
        return {name: str(_serve(replica))}
    if not replica.engine.is_at_least(_NNODES_SINCE):
        join = Command("ray", "start", "--address", Unquoted(f"{HEAD_IP.text}:{_RAY_PORT}"))
        return {
            f"{name}_ray": str(Command("ray", "start", "--head", "--port", _RAY_PORT)),
            **{f"{name}_node_{rank}": str(join) for rank in others},
            name: str(_serve(replica).add("--distributed-executor-backend", "ray")),
        }
    return {name: str(_on_node(replica, 0))} | {f"{name}_node_{rank}": str(_on_node(replica, rank)) for rank in others}


def check(replica: Replica) -> None:
    """Refuses features that this release has, but not together."""
    server, drafter = replica.pool.server, replica.drafter
    if server.async_scheduling and replica.nodes > 1:
        replica.require(_NNODES_SINCE, "schedule asynchronously on several nodes", "Give --no-async-scheduling")
    if drafter and server.async_scheduling:
        since = "0.16" if drafter.method == "draft_model" else "0.11.1"
        replica.require(since, "schedule asynchronously with this drafter", "Give --no-async-scheduling")
    if drafter and (since := {"draft_model": "0.15", "mtp": "0.11"}.get(drafter.method, "")):
        replica.require(since, f"speculate by {drafter.method}", "Name an EAGLE head with --draft-model")
    whole = known_drafter(drafter.model) if drafter and drafter.method == "draft_model" else None
    if whole and whole.vocab_size != replica.model.vocab_size:
        raise InputError(
            f"{whole.name} cannot draft for {replica.model.name}: their vocabularies differ in size. "
            "Name a --draft-model with the same vocabulary, or an EAGLE head."
        )
    is_0_16 = replica.engine.release[:2] == (0, 16)
    if replica.model.has_recurrent_state and server.enable_prefix_caching:
        if drafter:
            replica.require("0.17", "speculate with cached recurrent state", "Give --no-enable-prefix-caching")
        if server.async_scheduling and is_0_16:
            replica.require("0.17", "schedule asynchronously with cached recurrent state", "Give --no-async-scheduling")
    if _has_two_kinds_of_cache(replica) and _offloads(replica):
        replica.require("0.21", f"offload the KV of {replica.model.name}", "Leave out --kv-offloading-size")
    if replica.pool.name == "decode":
        _check_transfer(replica)


def _check_transfer(replica: Replica) -> None:
    prefill_tp, decode_tp = (pool.tp for pool in replica.setup.pools)
    if prefill_tp != decode_tp:
        since = "0.14" if prefill_tp > decode_tp else "0.9.2"
        replica.require(since, f"send KV from tp {prefill_tp} to tp {decode_tp}", "Give both pools one --tp")
    if _has_two_kinds_of_cache(replica):
        since = "0.22" if replica.model.has_recurrent_state else "0.18"
        replica.require(
            since, f"disaggregate {replica.model.name} with the simulated KV cache", "Give --layout colocated"
        )
    if _kernels_differ(replica) and (
        replica.model.has_mla or replica.model.has_windows or _generations(replica) - _NVIDIA
    ):
        raise DoesNotFitError(
            f"vLLM sends KV only between like attention kernels, which these GPUs lack for {replica.model.name}. "
            "Give both pools GPUs of one generation."
        )


def _serve(replica: Replica) -> Command:
    command = Command("vllm", "serve", replica.model.serve_id)
    replica.add_settings(command, _TRANSLATIONS)
    if replica.gpu.is_amd and not replica.engine.is_at_least("0.9.2"):
        # It would start the V0 engine, which has another scheduler.
        command.add("VLLM_USE_V1", 1)
    has_connector = replica.is_disaggregated or _offloads(replica)
    if has_connector and _has_two_kinds_of_cache(replica) and not replica.engine.is_at_least("0.22"):
        # A connector would otherwise give every layer the whole length.
        command.add("--no-disable-hybrid-kv-cache-manager")
    if replica.is_disaggregated:
        _add_transfer(replica, command)
    return command


def _on_node(replica: Replica, rank: int) -> Command:
    command = _serve(replica).add("--nnodes", replica.nodes).add("--node-rank", rank).add("--master-addr", HEAD_IP)
    return command.add("--headless") if rank else command


def _add_transfer(replica: Replica, command: Command) -> None:
    name = replica.pool.name
    connector: dict[str, Any] = {"kv_connector": "NixlConnector", "kv_role": _ROLES[name]}
    if _offloads(replica):
        # --kv-offloading-size would put its connector in the place of NIXL's.
        size = {"cpu_bytes_to_use": parse_swap_space(str(replica.pool.server.kv_offloading_size))}
        connector = _two_way("MultiConnector", {"connectors": [connector, _two_way("OffloadingConnector", size)]})
    command.add("--port", PORTS[name]).add("--kv-transfer-config", _json(connector))
    command.add("VLLM_NIXL_SIDE_CHANNEL_HOST", NODE_IP).add("VLLM_NIXL_SIDE_CHANNEL_PORT", _SIDE_CHANNEL_PORTS[name])
    if replica.model.has_recurrent_state:
        command.add("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    if _kernels_differ(replica) and replica.engine.is_at_least("0.13"):
        command.add("--attention-backend", "FLASHINFER")
    elif _kernels_differ(replica):
        command.add("VLLM_ATTENTION_BACKEND", "FLASHINFER")


def _two_way(connector: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": config}


def _offloads(replica: Replica) -> bool:
    return bool(replica.pool.server.kv_offloading_size and replica.pool.server.enable_prefix_caching)


def _has_two_kinds_of_cache(replica: Replica) -> bool:
    return replica.model.is_hybrid


def _generations(replica: Replica) -> set[str]:
    return {pool.gpu.generation for pool in replica.setup.pools if pool.gpu} - {"other"}


def _kernels_differ(replica: Replica) -> bool:
    """Whether the two pools may pick different attention backends, which NIXL's handshake refuses."""
    model, generations = replica.model, _generations(replica)
    has_fp8_cache = replica.setup.scenario.hardware.kv_cache_dtype == "fp8" or model.fp8_kv_cache
    is_plain = not (model.has_mla or model.has_windows or has_fp8_cache)
    return len(generations) > 1 and not (is_plain and generations <= _FLASH_ATTENTION)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _add_kv_size(replica: Replica, command: Command, flag: str, _: int) -> None:
    # vLLM keeps one block to itself.
    blocks = replica.pool.spec.blocks + 1
    if replica.engine.is_at_least("0.10.2"):
        pool = replica.pool
        drafter = drafter_size(replica.model, pool.server, replica.setup.scenario.hardware.kv_cache_dtype, pool.tp)
        token_bytes = (pool.swap_hardware.kv_bytes_per_token or 0) + drafter.kv_bytes_per_token
        command.add(flag, blocks * pool.spec.block_size * token_bytes)
    else:
        command.add("--num-gpu-blocks-override", blocks)


def _add_host_cache(replica: Replica, command: Command, flag: str, size: str) -> None:
    if not replica.is_disaggregated:
        command.add(flag, f"{parse_swap_space(size) / GIB:g}")


def _add_drafter(replica: Replica, command: Command, flag: str, _: int | None) -> None:
    if drafter := replica.drafter:
        model = {"model": drafter.model} if drafter.model else {}
        command.add(flag, _json({"method": drafter.method, **model, "num_speculative_tokens": drafter.tokens}))


_TRANSLATIONS: dict[str, Translation] = {
    "scheduler": lambda _replica, command, flag, _order: command.add(flag, "priority"),
    "kv_tokens": _add_kv_size,
    "kv_offloading_size": _add_host_cache,
    "draft_tokens": _add_drafter,
}
