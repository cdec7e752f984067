"""Resolves a pool's scheduler and eviction settings."""

from dataclasses import replace
from typing import Literal, NamedTuple

from msgspec import structs

from fleetfit.engine import UNLIMITED, HostCacheSpec, PoolSpec, SwapSpec
from fleetfit.errors import InputError
from fleetfit.hardware import Gpu
from fleetfit.scenario.languages.policy_names import is_user_policy
from fleetfit.scenario.languages.slo import Limit, parse_limit
from fleetfit.scenario.languages.timings import HOST_LINKS, parse_host_link, parse_quanta, parse_swap_space
from fleetfit.scenario.settings import Scenario, Server
from fleetfit.simulation.resolving.front_door import token_prices
from fleetfit.simulation.resolving.user_policies import load_user_policy
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import PS_PER_S, parse_duration_ns

DEFAULT_HOST_LINK = "pcie5"
_HOST_LINK_EFFICIENCY = 25 / 32
# Later than any real deadline, and still safe to add to a timestamp.
_NO_DEADLINE_NS = 1 << 59

# How stock vLLM runs each scheduler that it can.
StockVllm = Literal["yes", "with-client-priorities", "no"]
_IN_STOCK_VLLM: dict[str, StockVllm] = {
    "fcfs": "yes",
    "priority": "yes",
    "shortest-prompt": "with-client-priorities",
    "earliest-deadline": "with-client-priorities",
    "program-las": "with-client-priorities",
}


class SwapHardware(NamedTuple):
    """Of one GPU. The size of a token's KV may be unknown for an ideal server."""

    kv_bytes_per_token: int | None
    host_link: str = DEFAULT_HOST_LINK


def host_link(gpu: Gpu) -> str:
    name = f"pcie{gpu.pcie_generation}"
    return name if name in HOST_LINKS else f"{_HOST_LINK_EFFICIENCY * gpu.host_link_gb_per_s:g}GB/s"


def in_stock_vllm(server: Server) -> StockVllm:
    """vLLM has no way to pause a request or to swap."""
    is_other = server.preemption_mode != "recompute" or server.prefill_first or server.reserved_output_tokens
    return "no" if is_other else _IN_STOCK_VLLM.get(server.scheduler or "", "no")


def class_deadlines_ns(limits: tuple[Limit, ...], class_names: tuple[str, ...]) -> tuple[int, ...]:
    def tightest_ns(metric: str, name: str | None) -> int:
        bounds_ns = (limit.limit_ns for limit in limits if limit.metric == metric and limit.class_name in (None, name))
        return min(bounds_ns, default=0)

    names: tuple[str | None, ...] = class_names or (None,)
    return tuple(tightest_ns("ttft", name) or tightest_ns("e2e", name) or _NO_DEADLINE_NS for name in names)


def with_scheduler(server: Server, spec: PoolSpec, scenario: Scenario, traffic: Traffic) -> tuple[Server, PoolSpec]:
    """The settings with this scheduler's defaults filled in, and the spec that follows."""
    server = structs.replace(server, scheduler=server.scheduler or "fcfs")
    spec = replace(spec, scheduler=str(server.scheduler), separate_first_token=bool(server.separate_first_token))
    if server.scheduler == "earliest-deadline":
        limits = tuple(map(parse_limit, scenario.slo.limits))
        spec = replace(spec, deadlines_ns=class_deadlines_ns(limits, traffic.names("class")))
    elif server.scheduler == "fair":
        spec = replace(spec, token_prices=token_prices(scenario.admission, traffic))
    elif is_user_policy(spec.scheduler):
        spec = replace(spec, scheduler="user", user_scheduler=load_user_policy(spec.scheduler, "rank", traffic))
    elif server.scheduler == "round-robin":
        quantum = server.quantum or 1
        server, spec = structs.replace(server, quantum=quantum), replace(spec, quanta=(quantum,))
    elif server.scheduler == "mlfq":
        quanta = server.mlfq_quanta or "10,50,inf"
        server = structs.replace(server, mlfq_quanta=quanta, mlfq_skip_join=bool(server.mlfq_skip_join))
        spec = replace(
            spec,
            quanta=tuple(steps or UNLIMITED for steps in parse_quanta(quanta)),
            skip_join=bool(server.mlfq_skip_join),
            boost_ns=None if server.mlfq_boost is None else parse_duration_ns(server.mlfq_boost),
        )
    return server, spec


def with_host_cache(server: Server, spec: PoolSpec, hardware: SwapHardware, tp: int) -> PoolSpec:
    """The size is for the whole replica, whose GPUs each load their part."""
    if server.kv_offloading_size is None:
        return spec
    token_bytes = hardware.kv_bytes_per_token
    if token_bytes is None:
        raise InputError("--kv-offloading-size needs the size of a token's KV. Give --model or --kv-bytes-per-token.")
    host_cache = HostCacheSpec(
        blocks=min(parse_swap_space(server.kv_offloading_size) // (tp * token_bytes * spec.block_size), UNLIMITED),
        token_ps=round(token_bytes * PS_PER_S / parse_host_link(server.swap_link or hardware.host_link)),
    )
    return replace(spec, host_cache=host_cache)


def with_eviction(server: Server, spec: PoolSpec, hardware: SwapHardware) -> tuple[Server, PoolSpec]:
    """Likewise for the preemption mode."""
    server = structs.replace(server, preemption_mode=server.preemption_mode or "recompute")
    if server.preemption_mode == "recompute":
        return server, spec
    if server.preemption_mode == "fixed-delay":
        if server.swap_delay is None:
            raise InputError("--preemption-mode fixed-delay needs its delay. Add --swap-delay, such as 225ms.")
        return server, replace(spec, swap_delay_ns=parse_duration_ns(server.swap_delay))
    token_bytes = hardware.kv_bytes_per_token
    if token_bytes is None:
        raise InputError("--preemption-mode swap needs the size of a token's KV. Give --model or --kv-bytes-per-token.")
    space, link = server.swap_space or "64GiB", server.swap_link or hardware.host_link
    watermark = server.swap_watermark or 0.9
    swap = SwapSpec(
        host_blocks=min(parse_swap_space(space) // (token_bytes * spec.block_size), UNLIMITED),
        token_ps=round(token_bytes * PS_PER_S / parse_host_link(link)),
        watermark_blocks=int(watermark * spec.blocks),
    )
    return structs.replace(server, swap_space=space, swap_link=link, swap_watermark=watermark), replace(spec, swap=swap)
