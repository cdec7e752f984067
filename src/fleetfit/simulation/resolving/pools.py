"""Resolves one pool: its hardware, and every server setting that was left open."""

import dataclasses
from typing import TypeVar

from msgspec.structs import replace

from fleetfit.engine import UNLIMITED, PoolSpec, StepCost
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    UNKNOWN,
    Deployment,
    EngineDefaults,
    Gpu,
    MemoryLayout,
    Model,
    Parallelism,
    Profile,
    check_kernels,
    check_memory,
    check_parallelism,
    check_settings,
    load_engine,
    memory_layout,
    step_cost,
)
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.scenario.languages.timings import parse_step_time
from fleetfit.scenario.settings import Hardware, Server
from fleetfit.simulation.resolving.hybrid import hybrid_spec
from fleetfit.simulation.resolving.policies import SwapHardware, host_link
from fleetfit.simulation.resolving.profile_use import differences, measured_deployment, with_measured_server

DEFAULT_ENGINE = "vllm"
# A server whose cache cannot hold its longest request does not start, and the cache's size is an estimate.
_KV_MARGIN = 1.1
_LENGTH_ROUNDING = 256

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolSetup:
    """`gpu` is None for an ideal server. In `server`, None now means no limit."""

    name: str
    gpu: Gpu | None
    tp: int
    server: Server
    spec: PoolSpec
    swap_hardware: SwapHardware
    # What the step costs are those of.
    deployment: Deployment | None = None
    # How the hardware differs from that which the profile measured.
    unlike_profile: tuple[str, ...] = ()
    # Whether the length limit had to go below the model's own, for lack of KV memory.
    length_lowered: bool = False
    # The longest request that the KV cache is sure to hold.
    safe_length_tokens: int = UNLIMITED
    # The share of GPU memory that an estimated KV cache takes. The smaller it is, the less sure the estimate.
    estimated_kv_share: float | None = None

    @property
    def engine(self) -> EngineDefaults:
        return _engine(self.server)

    @property
    def gpus(self) -> int:
        return self.tp * self.spec.replicas


def ideal_pool(
    name: str, step_time: str, server: Server, replicas: int, router: str, kv_bytes_per_token: int | None
) -> PoolSetup:
    """Synchronous, and limited only by what the user sets."""
    server = _with_rules(server, block_size=1, async_scheduling=False)
    kv_tokens = _whole_blocks(server)
    server = replace(
        server,
        kv_tokens=kv_tokens,
        max_num_seqs=server.max_num_seqs or server.max_num_batched_tokens,
        max_model_len=server.max_model_len or kv_tokens,
    )
    cost = StepCost(token_curve=(), **{f"{term}_ps": ps for term, ps in parse_step_time(step_time).items()})
    return PoolSetup(
        name=name,
        gpu=None,
        tp=1,
        server=server,
        spec=_spec(server, cost, replicas, router),
        swap_hardware=SwapHardware(kv_bytes_per_token),
        safe_length_tokens=kv_tokens or UNLIMITED,
    )


def gpu_pool(
    name: str,
    model: Model,
    gpu: Gpu,
    tp: int,
    hardware: Hardware,
    server: Server,
    *,
    replicas: int,
    router: str,
    longest_request_tokens: int,
    profile: Profile | None = None,
    tp_flags: tuple[str, ...] = ("--tp",),
    gpu_flag: str = "--gpu",
    has_run: bool = False,
) -> PoolSetup:
    """`has_run` says that this very server was measured, so that it starts whatever our tables say."""
    engine = engine_of(server, profile)
    deployment = Deployment(
        model=model,
        gpu=gpu,
        parallelism=Parallelism(tp=tp, ep=bool(hardware.enable_expert_parallel)),
        engine=engine.in_its_container() if has_run else engine,
        kv_cache_dtype=hardware.kv_cache_dtype,
        role=name,
        tp_flags=tp_flags,
        gpu_flag=gpu_flag,
    )
    check_parallelism(deployment)
    given = server
    unlike_profile = () if profile is None else tuple(differences(profile, deployment))
    if profile is not None:
        server = with_measured_server(server, profile, unlike_profile)
    # A profile shows that its server had the kernels, as a nightly build may before the release does.
    is_as_measured = profile is not None and engine == _engine(profile.server) and set(unlike_profile) <= {"--tp"}
    if not (has_run or is_as_measured):
        check_kernels(deployment, server)
    server = replace(server, async_scheduling=_given_or(server.async_scheduling, engine.async_scheduling))
    layout = memory_layout(deployment, server)
    if profile is not None and not has_run:
        server = _within_limits(server, given, model, layout)
        layout = memory_layout(deployment, server)
    check_memory(deployment, server, layout)
    if not has_run:
        check_settings(deployment, given, layout)
    server = replace(server, block_size=layout.block_size, enable_prefix_caching=layout.prefix_caching)
    server = _with_rules(server, block_size=layout.block_size, async_scheduling=engine.async_scheduling)
    kv_tokens, budget = _whole_blocks(server) or layout.kv_tokens, layout.token_budget
    kv_share = None if server.kv_tokens else kv_tokens * deployment.kv_bytes_per_token_per_gpu / gpu.memory_bytes
    room_tokens = max(1, layout.room_tokens)
    safe_tokens = min(model.max_position_tokens, room_tokens if kv_share is None else _safe_length(room_tokens))
    if not server.enable_chunked_prefill and safe_tokens < model.max_position_tokens:
        safe_tokens = min(safe_tokens, budget)
    # A replay may go past the safe length, for requests that fit by the estimate.
    enough_tokens = min(longest_request_tokens, room_tokens, model.max_position_tokens)
    max_model_len = server.max_model_len or max(safe_tokens, enough_tokens)
    lowered = server.max_model_len is None and max_model_len < model.max_position_tokens
    server = replace(
        server,
        max_num_batched_tokens=budget,
        max_num_seqs=layout.max_num_seqs,
        max_model_len=max_model_len,
        kv_tokens=kv_tokens,
        gpu_memory_utilization=layout.utilization,
    )
    timed = _as_timed(deployment, profile)
    cost = step_cost(timed, profile.constants if profile else None)
    spec = _spec(server, cost, replicas, router, layout.sequence_blocks)
    spec = dataclasses.replace(spec, hybrid=hybrid_spec(deployment))
    return PoolSetup(
        name=name,
        gpu=gpu,
        tp=tp,
        server=server,
        spec=spec,
        swap_hardware=SwapHardware(deployment.kv_bytes_per_token_per_gpu, host_link(gpu)),
        deployment=timed,
        unlike_profile=unlike_profile,
        length_lowered=lowered,
        safe_length_tokens=safe_tokens,
        estimated_kv_share=kv_share,
    )


def _as_timed(deployment: Deployment, profile: Profile | None) -> Deployment:
    """A profile of an unstated release has the usual CUDA graphs: a fit can shrink launch time, but not add it."""
    if profile is None:
        return deployment
    if not profile.carries_over:
        return measured_deployment(profile)
    if profile.server.engine not in (None, DEFAULT_ENGINE):
        return deployment
    engine = dataclasses.replace(deployment.engine, blackwell_graph_tokens=USUAL_GRAPH_TOKENS)
    return dataclasses.replace(deployment, engine=engine)


def _within_limits(server: Server, given: Server, model: Model, layout: MemoryLayout) -> Server:
    """What a profile brings is lowered to what the server takes. What the user gave is refused instead."""
    if server.max_model_len and not given.max_model_len and model.name != UNKNOWN:
        server = replace(server, max_model_len=min(server.max_model_len, model.max_position_tokens))
    if server.max_num_seqs and not given.max_num_seqs and layout.safe_seqs:
        server = replace(server, max_num_seqs=min(server.max_num_seqs, layout.safe_seqs))
    return server


def engine_of(server: Server, profile: Profile | None) -> EngineDefaults:
    return _engine(server if server.engine or profile is None else profile.server)


def _engine(server: Server) -> EngineDefaults:
    return load_engine(server.engine or DEFAULT_ENGINE)


def _given_or(value: T | None, default: T) -> T:
    return default if value is None else value


def _with_rules(server: Server, *, block_size: int, async_scheduling: bool) -> Server:
    engine = _engine(server)
    return replace(
        server,
        engine=engine.name,
        block_size=server.block_size or block_size,
        enable_chunked_prefill=_given_or(server.enable_chunked_prefill, True),
        enable_prefix_caching=_given_or(server.enable_prefix_caching, True),
        prefill_first=_given_or(server.prefill_first, engine.prefill_first),
        reserved_output_tokens=_given_or(server.reserved_output_tokens, engine.reserved_output_tokens),
        async_scheduling=_given_or(server.async_scheduling, async_scheduling),
        scheduler_reserve_full_isl=_given_or(server.scheduler_reserve_full_isl, engine.reserve_full_prompt),
    )


def _whole_blocks(server: Server) -> int | None:
    if server.kv_tokens is None:
        return None
    block_size = server.block_size or 1
    if server.kv_tokens < block_size:
        raise InputError(
            f"--kv-tokens {server.kv_tokens} is less than one block of {block_size} tokens. "
            "Raise it, or lower --block-size."
        )
    return server.kv_tokens - server.kv_tokens % block_size


def _safe_length(estimated_kv_tokens: int) -> int:
    tokens = max(1, int(estimated_kv_tokens / _KV_MARGIN))
    return tokens - tokens % _LENGTH_ROUNDING or tokens


def _spec(server: Server, cost: StepCost, replicas: int, router: str, sequence_blocks: int = 0) -> PoolSpec:
    """Refuses what vLLM refuses to start with."""
    block_size = server.block_size or 1
    spec = PoolSpec(
        cost=cost,
        replicas=replicas,
        router=router,
        token_budget=server.max_num_batched_tokens or UNLIMITED,
        max_num_seqs=server.max_num_seqs or UNLIMITED,
        max_model_len=server.max_model_len or UNLIMITED,
        block_size=block_size,
        blocks=server.kv_tokens // block_size if server.kv_tokens else UNLIMITED,
        chunked_prefill=bool(server.enable_chunked_prefill),
        reserve_full_prompt=bool(server.scheduler_reserve_full_isl),
        truncate_output=_engine(server).truncate_output,
        async_scheduling=bool(server.async_scheduling),
        sequence_blocks=sequence_blocks,
        prefix_caching=bool(server.enable_prefix_caching),
        prefill_first=bool(server.prefill_first),
        reserved_output_tokens=min(server.reserved_output_tokens or 0, server.max_model_len or UNLIMITED),
    )
    if spec.max_num_seqs > spec.token_budget:
        raise DoesNotFitError(
            f"--max-num-seqs {spec.max_num_seqs} is over the token budget of {spec.token_budget}. "
            "Lower it, or raise --max-num-batched-tokens."
        )
    if server.kv_tokens and spec.max_model_len + sequence_blocks * block_size > server.kv_tokens:
        raise DoesNotFitError(
            f"a request of --max-model-len {spec.max_model_len} does not fit in the KV cache of "
            f"{server.kv_tokens:,} tokens, so the server would not start. Lower it, or leave it out."
        )
    if not spec.chunked_prefill and spec.max_model_len > spec.token_budget:
        raise DoesNotFitError(
            f"without chunked prefill, the longest request must fit in the token budget of {spec.token_budget}. "
            "Set --max-model-len no higher than --max-num-batched-tokens."
        )
    return spec
