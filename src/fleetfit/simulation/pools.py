"""Resolves what stands before the replicas: clients' patience, the gateway and the routers."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

from msgspec import structs

from fleetfit.engine import (
    UNLIMITED,
    DraftSpec,
    FleetSpec,
    GatewaySpec,
    HostCacheSpec,
    HybridSpec,
    PoolSpec,
    RetrySpec,
    RouterSpec,
    ScalingSpec,
    StepCost,
    SwapSpec,
    TrackingSpec,
)
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.errors import DoesNotFitError, InputError, unknown_name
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
from fleetfit.limits import MAX_REPLICAS
from fleetfit.scenario.parsing import (
    HOST_LINKS,
    Limit,
    is_user_policy,
    parse_failure,
    parse_host_link,
    parse_limit,
    parse_quanta,
    parse_scaling_target,
    parse_schedule,
    parse_score_weights,
    parse_step_time,
    parse_swap_space,
    parse_tenant_weights,
)
from fleetfit.scenario.settings import Admission, Hardware, Scaling, Scenario, Server, Workload
from fleetfit.simulation.profiles import differences, measured_deployment, with_measured_server
from fleetfit.simulation.traffic import Traffic
from fleetfit.simulation.user_policies import load_user_policy
from fleetfit.units import PS_PER_S, format_count, parse_duration_ns
from fleetfit.workload.streams import Stream, random_stream

DEFAULT_ROUTER = "least-loaded"
_SHED_LEVELS = 9
_FULL_STEP_TOKENS = 8_192
_PRICE_AT_WEIGHT_1 = 1_000_000


def tenant_weights(admission: Admission, traffic: Traffic) -> dict[str, float]:
    """Of every tenant. Traffic without tenants has one, with no name."""
    names = traffic.names("tenant")
    given = parse_tenant_weights(admission.tenant_weights) if admission.tenant_weights else {}
    if given and not names:
        raise InputError("--tenant-weights: this traffic has no tenants. Add a tenant column, or one to each class.")
    for name in given.keys() - set(names):
        raise InputError(f"--tenant-weights: {unknown_name('tenant', name, names)}")
    return {name: given.get(name, 1.0) for name in names or ("",)}


def token_prices(admission: Admission, traffic: Traffic) -> tuple[int, ...]:
    return tuple(round(_PRICE_AT_WEIGHT_1 / weight) for weight in tenant_weights(admission, traffic).values())


def with_router(spec: PoolSpec, scenario: Scenario, traffic: Traffic) -> PoolSpec:
    fleet, routing = scenario.fleet, RouterSpec()
    if fleet.router_refresh is not None:
        routing = replace(routing, refresh_ns=parse_duration_ns(fleet.router_refresh))
    if spec.router == "kv-aware":
        routing = replace(routing, overlap_weight_thousandths=round(1000 * fleet.kv_overlap_weight))
    elif spec.router == "llm-d":
        routing = replace(routing, llm_d_weights=parse_score_weights(fleet.llm_d_weights))
    elif spec.router == "power-of-two":
        routing = replace(
            routing, seed=int(random_stream(scenario.workload.seed, Stream.ROUTING).integers(1, 2**31 - 1))
        )
    elif is_user_policy(spec.router):
        spec = replace(spec, router="user", user_router=load_user_policy(spec.router, "pick", traffic))
    return replace(spec, routing=routing)


def gateway_spec(admission: Admission, first_pool: PoolSpec, traffic: Traffic) -> GatewaySpec | None:
    """None if it would let everything in."""
    weights = tenant_weights(admission, traffic).values()
    rate = admission.tenant_rate
    spec = GatewaySpec(
        max_requests=admission.max_num_queued_reqs,
        max_unanswered_tokens=admission.max_num_queued_tokens,
        max_ttft_ns=None if admission.admit_ttft is None else parse_duration_ns(admission.admit_ttft),
        earn_token_ps=() if rate is None else tuple(round(PS_PER_S / (rate * weight)) for weight in weights),
        user_policy=None if admission.policy is None else load_user_policy(admission.policy, "admit", traffic),
    )
    if admission.shed_share is not None and not (spec.max_requests or spec.max_unanswered_tokens or spec.max_ttft_ns):
        raise InputError("--shed-share needs a limit to take a share of. Add --max-num-queued-reqs or --admit-ttft.")
    if spec == GatewaySpec():
        return None
    if traffic.closed_loop and not (traffic.thinks or traffic.workload.retries):
        raise InputError(
            "a closed-loop client that is rejected would send again at once, without end. "
            "Add --retries 1, so that it backs off, or --think-time."
        )
    step_tokens = min(first_pool.token_budget, _FULL_STEP_TOKENS)
    return replace(
        spec,
        prompt_token_ps=StepTimer(first_pool).token_terms_ps(step_tokens, 0) // step_tokens,
        shares_thousandths=tuple(
            max(1, round(1000 * (admission.shed_share or 1) ** level)) for level in range(_SHED_LEVELS)
        ),
        burst_ns=parse_duration_ns(admission.tenant_burst),
    )


def retry_spec(workload: Workload) -> RetrySpec:
    if workload.timeout is None and workload.retries == 0:
        return RetrySpec()
    return RetrySpec(
        timeout_ns=None if workload.timeout is None else parse_duration_ns(workload.timeout),
        retries=workload.retries,
        backoff_ns=parse_duration_ns(workload.retry_backoff),
    )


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


_AMPLE_SHARE = 0.02


def hybrid_spec(deployment: Deployment) -> HybridSpec | None:
    model, engine = deployment.model, deployment.engine
    local_layers, full_layers = model.local_layers, model.growing_layers
    # With far fewer of these layers, vLLM's blocks are smaller than those that the engine counts.
    if engine.is_sglang or 1.5 * local_layers <= full_layers:
        return None
    # Layers share blocks in groups as large as the fewer kind, or as the other where there are nearly as many.
    return HybridSpec(
        groups=1 if local_layers < 1.5 * full_layers else -(-local_layers // full_layers),
        window_tokens=model.narrow_window_tokens,
        frees_windows_after_step=engine.frees_windows_after_step,
        strands_states=engine.strands_states,
        caches_every_local_block=engine.caches_every_local_block,
        caches_shared_prefixes=engine.caches_shared_prefixes,
        caches_state_within_chunk=engine.caches_state_within_chunk,
        caches_decode_state=engine.caches_decode_state,
    )


def has_ample_room_for_windows(pool: PoolSpec) -> bool:
    """Whether the window blocks of two steps in flight are a negligible part of the cache."""
    if pool.hybrid is None or not pool.hybrid.window_tokens:
        return False
    return 2 * pool.token_budget * pool.hybrid.groups < _AMPLE_SHARE * pool.blocks * pool.block_size


DEFAULT_DRAFT_COST = 0.05


def tokens_a_step(drafts: int, acceptance: float) -> float:
    return sum(acceptance**accepted for accepted in range(drafts + 1))


def with_drafts(server: Server, spec: PoolSpec) -> tuple[Server, PoolSpec]:
    """Slots and length are lowered until every sequence has room for its drafts."""
    drafts = server.draft_tokens
    if not drafts:
        return server, spec
    if server.draft_acceptance is None:
        raise InputError(
            "--draft-tokens needs the chance that a draft is accepted. Add --draft-acceptance, such as 0.7."
        )
    cost = DEFAULT_DRAFT_COST if server.draft_cost is None else server.draft_cost
    draft = DraftSpec(
        tokens=drafts,
        yield_millionths=round(1e6 * tokens_a_step(drafts, server.draft_acceptance)),
        step_ps=round(drafts * cost * int(StepTimer(spec).token_terms_ps(0, 1))),
    )
    server, spec = structs.replace(server, draft_cost=cost), replace(spec, draft=draft)
    if spec.token_budget < UNLIMITED:
        slots = min(spec.max_num_seqs, spec.token_budget // (1 + drafts))
        server, spec = structs.replace(server, max_num_seqs=slots), replace(spec, max_num_seqs=slots)
    if spec.blocks < UNLIMITED:
        length = min(spec.max_model_len, (spec.blocks - spec.sequence_blocks) * spec.block_size - drafts)
        server, spec = structs.replace(server, max_model_len=length), replace(spec, max_model_len=length)
    if spec.max_num_seqs < 1 or spec.max_model_len < 2:
        raise DoesNotFitError(f"--draft-tokens {drafts} do not fit in the token budget or the KV cache. Lower it.")
    return server, spec


_DEFAULT_MOST_REPLICAS = 64
_DEFAULT_GROWTH = 4


def changes_size(scaling: Scaling) -> bool:
    return bool(
        scaling.schedule or scaling.prefill_schedule or scaling.autoscale or scaling.prefill_autoscale or scaling.fail
    )


def with_scaling(spec: PoolSpec, name: str, scenario: Scenario, traffic: Traffic) -> PoolSpec:
    scaling = scenario.scaling
    if not changes_size(scaling):
        return spec
    _check(scenario, name, traffic)
    orders, target = scaling.schedule, scaling.autoscale
    if name == "prefill":
        orders, target = scaling.prefill_schedule, scaling.prefill_autoscale or target
    schedule = parse_schedule(orders) if orders else ()
    tracking = _tracking(scaling, target, spec) if target and not schedule else None
    counts = [spec.replicas, *(replicas for _, replicas in schedule)]
    most = max(counts)
    if tracking is not None:
        most = scaling.max_replicas or min(max(_DEFAULT_MOST_REPLICAS, _DEFAULT_GROWTH * most), MAX_REPLICAS)
        if not scaling.min_replicas <= spec.replicas <= most:
            raise InputError(
                f"the {name} pool starts with {format_count(spec.replicas, 'replica')}, outside --min-replicas "
                f"{scaling.min_replicas} and --max-replicas {most}. Change one of them."
            )
    own = [
        failure for failure in map(parse_failure, scaling.fail) if (failure.pool == "prefill") == (name == "prefill")
    ]
    failures = tuple(sorted((failure.time_ns, failure.replica) for failure in own))
    if any(replica >= most for _, replica in failures):
        raise InputError(f"--fail: the {name} pool has no such replica. They count from 0 to {most - 1}.")
    # Under a schedule, one index can come back and fail again.
    lost = len(failures) if schedule else len({replica for _, replica in failures})
    if lost >= min(counts) and not (scaling.replace_failed or tracking):
        raise InputError(f"--fail could leave the {name} pool with no replica. Add replicas, or --replace-failed.")
    if not (schedule or tracking or failures):
        return spec
    rules = ScalingSpec(
        max_replicas=most,
        cold_start_ns=parse_duration_ns(scaling.cold_start),
        schedule=schedule,
        tracking=tracking,
        failures=failures,
        replaces_failed=scaling.replace_failed,
    )
    return replace(spec, scaling=rules)


def _check(scenario: Scenario, name: str, traffic: Traffic) -> None:
    scaling = scenario.scaling
    if traffic.steady:
        raise InputError("a fleet that scales or fails needs a run of fixed length. Add --duration.")
    names_prefill = any(parse_failure(text).pool == "prefill" for text in scaling.fail)
    if name == "colocated" and (scaling.prefill_schedule or scaling.prefill_autoscale or names_prefill):
        raise InputError("this fleet has no prefill pool to scale or fail. Give --prefill P --decode D.")
    if scaling.prefill_schedule and scaling.prefill_autoscale:
        raise InputError("the prefill pool follows --prefill-schedule or --prefill-autoscale. Give one of them.")
    if scenario.slo.spare and (scaling.autoscale or scaling.prefill_autoscale or scaling.fail):
        raise InputError(
            "--spare takes replicas from a fixed fleet or a schedule. Use it without --autoscale and --fail."
        )


def _tracking(scaling: Scaling, text: str, spec: PoolSpec) -> TrackingSpec:
    metric, target = parse_scaling_target(text)
    if metric == "kv-use" and spec.blocks == UNLIMITED:
        raise InputError(f"--autoscale {text} needs a limit on memory. Give --kv-tokens.")
    return TrackingSpec(
        metric=metric,
        target_thousandths=round(1000 * target),
        period_ns=parse_duration_ns(scaling.autoscale_period),
        cooldown_ns=parse_duration_ns(scaling.cooldown),
        min_replicas=scaling.min_replicas,
    )


def short_of(spec: FleetSpec, spare: int) -> Iterator[FleetSpec | None]:
    """The fleet with this many replicas gone from each pool in turn. None where that leaves the pool empty."""
    for position, pool in enumerate(spec.pools if spare else ()):
        # A pool that takes no time only stands in for one, while the other is being sized.
        if pool.cost != StepCost():
            less = _less(pool, spare)
            yield (
                None
                if less is None
                else replace(spec, pools=(*spec.pools[:position], less, *spec.pools[position + 1 :]))
            )


def _less(pool: PoolSpec, replicas: int) -> PoolSpec | None:
    schedule = tuple((time_ns, count - replicas) for time_ns, count in pool.scaling.schedule) if pool.scaling else ()
    if min([pool.replicas - replicas, *(count for _, count in schedule)]) < 1:
        return None
    return replace(
        pool, replicas=pool.replicas - replicas, scaling=pool.scaling and replace(pool.scaling, schedule=schedule)
    )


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
    server = structs.replace(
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
    server = structs.replace(server, async_scheduling=_given_or(server.async_scheduling, engine.async_scheduling))
    layout = memory_layout(deployment, server)
    if profile is not None and not has_run:
        server = _within_limits(server, given, model, layout)
        layout = memory_layout(deployment, server)
    check_memory(deployment, server, layout)
    if not has_run:
        check_settings(deployment, given, layout)
    server = structs.replace(server, block_size=layout.block_size, enable_prefix_caching=layout.prefix_caching)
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
    server = structs.replace(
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
        server = structs.replace(server, max_model_len=min(server.max_model_len, model.max_position_tokens))
    if server.max_num_seqs and not given.max_num_seqs and layout.safe_seqs:
        server = structs.replace(server, max_num_seqs=min(server.max_num_seqs, layout.safe_seqs))
    return server


def engine_of(server: Server, profile: Profile | None) -> EngineDefaults:
    return _engine(server if server.engine or profile is None else profile.server)


def _engine(server: Server) -> EngineDefaults:
    return load_engine(server.engine or DEFAULT_ENGINE)


def _given_or(value: T | None, default: T) -> T:
    return default if value is None else value


def _with_rules(server: Server, *, block_size: int, async_scheduling: bool) -> Server:
    engine = _engine(server)
    return structs.replace(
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
