"""From a scenario, with its names and open settings, to the fleet that the engine runs.

Each pool is first sized: its GPUs decide its step costs, its KV cache and its limits. policies.py then adds how it
schedules, routes and scales.
"""

import dataclasses
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from fleetfit.engine import UNLIMITED, FleetSpec, LinkSpec, PoolSpec, Role, StepCost
from fleetfit.engine.spec import HybridSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    UNKNOWN,
    CostConstants,
    Deployment,
    EngineDefaults,
    MemoryLayout,
    Model,
    Parallelism,
    Profile,
    check_kernels,
    check_memory,
    check_parallelism,
    check_settings,
    fitted_constants,
    front_end_delay,
    load_engine,
    load_gpu,
    load_model,
    memory_layout,
    read_profile,
    step_cost,
)
from fleetfit.hardware.layers import Shard
from fleetfit.scenario.keys import SETTINGS, for_pool, pool_key, with_pool_values
from fleetfit.scenario.loading import wants_split, with_defaults
from fleetfit.scenario.parsing import parse_link, parse_step_time
from fleetfit.scenario.settings import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_ROUTER, Scenario, Server
from fleetfit.simulation import profiles
from fleetfit.simulation.fleet import Fleet, Pool
from fleetfit.simulation.policies import gateway_spec, known_token_bytes, retry_spec, with_policies
from fleetfit.simulation.pricing import tariff_of
from fleetfit.simulation.traffic import Traffic, for_the_long_run
from fleetfit.units import PS_PER_S, parse_duration_ns
from fleetfit.workload.generate import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS

# A server whose cache cannot hold its longest request does not start, and the cache's size is an estimate.
_KV_MARGIN = 1.1
_LENGTH_ROUNDING = 256

_T = TypeVar("_T")


def complete_scenario(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """Fills a scenario in from its profile and then from the bundled default, and returns notes that say so.

    For a plan, generated traffic also becomes the lasting load that it stands for.
    """
    scenario, notes = with_defaults(profiles.with_profile(scenario), planning=planning)
    return for_the_long_run(scenario) if planning else scenario, notes


def resolve_fleet(
    scenario: Scenario, traffic: Traffic, profile: Profile | None = None, *, has_run: bool = False
) -> Fleet:
    """Returns the fleet that a scenario describes. Raises DoesNotFitError if one of its servers would not start.

    `profile` takes the place of the file that the scenario names. `has_run` says that this very fleet was measured,
    so that it starts whatever our tables say.
    """
    if profile is None and scenario.hardware.profile is not None:
        profile = read_profile(scenario.hardware.profile)
    resolver = _Resolver(scenario, traffic, profile, has_run=has_run)
    return resolver.fleet(tuple(map(resolver.pool, resolver.roles)))


class FleetResolver:
    """Resolves many fleets, each pool only once. Their scenarios may differ only in their pools and their region."""

    def __init__(self, scenario: Scenario, traffic: Traffic) -> None:
        self._traffic = traffic
        self._profile = None if scenario.hardware.profile is None else read_profile(scenario.hardware.profile)
        self._pools: dict[Hashable, Pool | DoesNotFitError] = {}

    def fleet(self, scenario: Scenario) -> Fleet:
        resolver = _Resolver(scenario, self._traffic, self._profile)
        return resolver.fleet(tuple(self._pool(resolver, role) for role in resolver.roles))

    def pool(self, scenario: Scenario, role: Role) -> Pool:
        """Returns one pool of a fleet, whether or not the other would start."""
        return self._pool(_Resolver(scenario, self._traffic, self._profile), role)

    def _pool(self, resolver: "_Resolver", role: Role) -> Pool:
        key = resolver.identity(role)
        if key not in self._pools:
            try:
                self._pools[key] = resolver.pool(role)
            except DoesNotFitError as error:
                self._pools[key] = error
        if isinstance(pool := self._pools[key], DoesNotFitError):
            raise pool.with_traceback(None)
        return pool


def kv_bytes_per_token(scenario: Scenario, model: Model | None) -> int | None:
    """Returns the size of a token's KV over all of a replica's GPUs. That of an ideal server may be unknown."""
    hardware = scenario.hardware
    return hardware.kv_bytes_per_token or (model.kv_bytes_per_token(hardware.kv_cache_dtype) if model else None)


class _Resolver:
    """Holds what all the pools of one fleet are resolved from."""

    def __init__(self, scenario: Scenario, traffic: Traffic, profile: Profile | None, *, has_run: bool = False) -> None:
        if profile is not None:
            if scenario.hardware.step_time is not None:
                raise InputError("--profile and --step-time both say what a step costs. Give one of them.")
            scenario = profiles.with_measured_hardware(scenario, profile)
        self._scenario, self._traffic, self._profile, self._has_run = scenario, traffic, profile, has_run
        self.roles: tuple[Role, ...] = ("prefill", "decode") if wants_split(scenario) else ("colocated",)
        # Each pool sees the scenario with its own settings in the place of the shared ones.
        self._by_role = {role: for_pool(scenario, role) for role in self.roles}
        self._model = None
        if scenario.hardware.model:
            model = load_model(scenario.hardware.model, scenario.hardware.quantization)
            # The length limit is the one that the server which takes prompts reads from the model's config.
            self._model = self._engine(for_pool(scenario, "prefill").server).serving(model)

    def fleet(self, pools: tuple[Pool, ...]) -> Fleet:
        scenario, model, profile = self._scenario, self._model, self._profile
        if profile is None and any(pool.gpu and model and UNKNOWN in (pool.gpu.name, model.name) for pool in pools):
            raise InputError(
                f"an {UNKNOWN} model or GPU has no step costs. Name it, or give the --profile that measured it."
            )
        resolved = _with_resolved_settings(scenario, pools)
        spec = FleetSpec(
            pools=tuple(pool.spec for pool in pools),
            front_end=self._front_end(pools[0]),
            transfer=_kv_link(resolved, model, *pools) if len(pools) > 1 else LinkSpec(),
            gateway=gateway_spec(scenario.admission, pools[0].spec, self._traffic),
            retry=retry_spec(scenario.workload),
        )
        tariffs = tuple(tariff_of(scenario, pool.gpu, pool.parallelism.gpus) for pool in pools)
        return Fleet(pools=pools, tariffs=tariffs, scenario=resolved, model=model, profile=profile, spec=spec)

    def identity(self, role: Role) -> Hashable:
        """Returns what tells this pool, and the advice if it does not start, from those of other layouts."""
        own = self._by_role[role]
        return role, own.hardware, own.server, own.fleet.router, self._size_flags(role, "hardware.tp")

    def pool(self, role: Role) -> Pool:
        server = self._by_role[role].server
        if role == "prefill":
            # It never drafts, but holds the decode pool's drafter, whose KV and state it sends with the model's.
            drafting = self._by_role["decode"].server
            server = replace(server, draft_tokens=drafting.draft_tokens, draft_model=drafting.draft_model)
        if self._model is None or self._scenario.hardware.step_time is not None:
            pool, token_bytes = self._ideal_pool(role, server), kv_bytes_per_token(self._scenario, self._model)
        else:
            deployment = self._deployment(role, self._model, server)
            pool, token_bytes = self._gpu_pool(role, deployment, server), deployment.kv_bytes_per_token_per_gpu
        return with_policies(pool, self._scenario, self._traffic, token_bytes)

    def _ideal_pool(self, role: Role, given: Server) -> Pool:
        """An ideal server is synchronous, and is limited only by what the user sets."""
        server = replace(given, block_size=given.block_size or 1, async_scheduling=bool(given.async_scheduling))
        kv_tokens = _given_kv_tokens(server)
        server = replace(
            _with_engine_defaults(server),
            kv_tokens=kv_tokens,
            max_num_seqs=server.max_num_seqs or server.max_num_batched_tokens,
            max_model_len=server.max_model_len or kv_tokens,
        )
        terms_ps = parse_step_time(self._scenario.hardware.step_time or "")
        cost = StepCost(token_curve=(), expert_curve=(), **{f"{term}_ps": ps for term, ps in terms_ps.items()})
        return Pool(
            role=role,
            gpu=None,
            parallelism=Parallelism(),
            router=self._router(role),
            server=server,
            spec=self._spec(role, server, cost),
            safe_length_tokens=kv_tokens or UNLIMITED,
        )

    def _deployment(self, role: Role, model: Model, server: Server) -> Deployment:
        hardware = self._by_role[role].hardware
        gpu_name, gpu_flag = hardware.gpu or DEFAULT_GPU, self._flag_for(role, "hardware.gpu")
        if "," in gpu_name:
            raise InputError(
                f"{gpu_flag} {gpu_name}: a pool has one GPU type. Name one, or let `plan` choose among them."
            )
        gpu = load_gpu(gpu_name)
        # A profile that is still being fitted has no file, and takes the pools as they were measured.
        if self._profile is not None and hardware.profile is not None:
            profiles.check_can_follow(self._profile, model, gpu, hardware)
        engine = self._engine(server)
        rules_out_ep = hardware.enable_expert_parallel is False and not self._has_run
        ep_flag = self._flag_for(role, "hardware.enable_expert_parallel")
        deployment = Deployment(
            model=model,
            gpu=gpu,
            parallelism=Parallelism.of(hardware),
            engine=engine.in_its_container() if self._has_run else engine,
            kv_cache_dtype=hardware.kv_cache_dtype,
            role=role,
            tp_flags=self._size_flags(role, "hardware.tp"),
            dp_flags=self._size_flags(role, "hardware.dp"),
            pp_flags=self._size_flags(role, "hardware.pp"),
            gpu_flag=gpu_flag,
            no_ep_flag=ep_flag.replace("--", "--no-") if rules_out_ep else None,
        )
        check_parallelism(deployment)
        return deployment

    def _gpu_pool(self, role: Role, deployment: Deployment, given: Server) -> Pool:
        model, gpu, profile = deployment.model, deployment.gpu, self._profile
        unlike_profile = tuple(profiles.differences(profile, deployment)) if profile else ()
        server, layout = self._started_server(deployment, given, unlike_profile)
        given_kv_tokens = _given_kv_tokens(server)
        kv_tokens = given_kv_tokens or layout.kv_tokens
        room_tokens = max(1, layout.room_tokens)
        safe_tokens = min(model.max_position_tokens, room_tokens if given_kv_tokens else _with_margin(room_tokens))
        if not server.enable_chunked_prefill and safe_tokens < model.max_position_tokens:
            safe_tokens = min(safe_tokens, layout.token_budget)
        # A replay may go past the safe length, for requests that fit by the estimate.
        enough_tokens = min(self._traffic.longest_request_tokens, room_tokens, model.max_position_tokens)
        max_model_len = server.max_model_len or max(safe_tokens, enough_tokens)
        resolved = replace(server, max_model_len=max_model_len, kv_tokens=kv_tokens)
        timed = profiles.timed_deployment(profile, deployment) if profile else deployment
        cost = step_cost(timed, self._constants(timed))
        kv_share = kv_tokens * deployment.kv_bytes_per_token_per_gpu / gpu.memory_bytes
        return Pool(
            role=role,
            gpu=gpu,
            parallelism=deployment.parallelism,
            router=self._router(role),
            server=resolved,
            spec=dataclasses.replace(
                self._spec(role, resolved, cost, layout.sequence_blocks, _hybrid_spec(deployment)),
                dp=deployment.parallelism.dp,
                pp=deployment.parallelism.pp,
            ),
            deployment=timed,
            unlike_profile=unlike_profile,
            length_lowered=server.max_model_len is None and max_model_len < model.max_position_tokens,
            safe_length_tokens=safe_tokens,
            estimated_kv_share=None if given_kv_tokens else kv_share,
        )

    def _started_server(
        self, deployment: Deployment, given: Server, unlike_profile: tuple[str, ...]
    ) -> tuple[Server, MemoryLayout]:
        """Returns the settings that the server would start with, and its memory. Raises if it would not start."""
        profile, engine, model = self._profile, self._engine(given), deployment.model
        server = profiles.with_measured_server(given, profile, unlike_profile) if profile else given
        # A profile shows that its server had the kernels, as a nightly build may before the release does.
        has_same_kernels = set(unlike_profile) <= {"--tp", "--dp", "--pp"}
        is_as_measured = profile and engine == profile.engine and has_same_kernels
        if not (self._has_run or is_as_measured):
            check_kernels(deployment, server)
        is_async = engine.schedules_asynchronously(deployment.role, deployment.parallelism.pp)
        server = replace(server, async_scheduling=_given_or(server.async_scheduling, is_async))
        layout = memory_layout(deployment, server)
        if profile is not None and not self._has_run:
            # A limit that the profile brought is lowered to what the server takes. The user's own is refused below.
            if server.max_model_len and not given.max_model_len and model.name != UNKNOWN:
                server = replace(server, max_model_len=min(server.max_model_len, model.max_position_tokens))
            if server.max_num_seqs and not given.max_num_seqs and layout.safe_seqs:
                server = replace(server, max_num_seqs=min(server.max_num_seqs, layout.safe_seqs))
            layout = memory_layout(deployment, server)
        check_memory(deployment, server, layout)
        if not self._has_run:
            check_settings(deployment, given, layout)
        started = replace(
            server,
            block_size=layout.block_size,
            enable_prefix_caching=layout.prefix_caching,
            attention_dp_timeout_iters=_attention_dp_timeout_iters(deployment, server),
            max_num_batched_tokens=layout.token_budget,
            max_num_seqs=layout.max_num_seqs,
            gpu_memory_utilization=layout.utilization,
        )
        return _with_engine_defaults(started), layout

    def _spec(
        self, role: Role, server: Server, cost: StepCost, sequence_blocks: int = 0, hybrid: HybridSpec | None = None
    ) -> PoolSpec:
        """Puts a server's limits in the engine's terms. Refuses those that contradict each other, as vLLM does."""
        block_size, engine = server.block_size or 1, load_engine(str(server.engine))
        spec = PoolSpec(
            role=role,
            cost=cost,
            replicas=self._by_role[role].fleet.replicas or 1,
            token_budget=server.max_num_batched_tokens or UNLIMITED,
            max_num_seqs=server.max_num_seqs or UNLIMITED,
            max_model_len=server.max_model_len or UNLIMITED,
            block_size=block_size,
            blocks=server.kv_tokens // block_size if server.kv_tokens else UNLIMITED,
            chunked_prefill=bool(server.enable_chunked_prefill),
            reserve_full_prompt=bool(server.scheduler_reserve_full_isl),
            reserve_full_output=engine.reserve_full_output,
            attention_dp_timeout_iters=server.attention_dp_timeout_iters or 0,
            truncate_output=engine.truncate_output,
            async_scheduling=bool(server.async_scheduling),
            sequence_blocks=sequence_blocks,
            hybrid=hybrid,
            prefix_caching=bool(server.enable_prefix_caching),
            prefill_first=bool(server.prefill_first),
            reserved_output_tokens=min(server.reserved_output_tokens or 0, server.max_model_len or UNLIMITED),
            separate_first_token=bool(server.separate_first_token),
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

    def _front_end(self, first: Pool) -> LinkSpec:
        hardware, profile = self._scenario.hardware, self._profile
        if (given := hardware.front_end or (profile.hardware.front_end if profile else None)) is not None:
            return LinkSpec(latency_ns=parse_duration_ns(given))
        if first.deployment is None:
            return LinkSpec()
        return front_end_delay(self._constants(first.deployment), is_disaggregated=first.role == "prefill")

    def _constants(self, timed: Deployment) -> CostConstants:
        return (self._profile.constants_for if self._profile else fitted_constants)(timed.gpu, timed.engine)

    def _engine(self, server: Server) -> EngineDefaults:
        if server.engine is None and self._profile is not None:
            return self._profile.engine
        return load_engine(server.engine or DEFAULT_ENGINE)

    def _router(self, role: Role) -> str:
        return self._by_role[role].fleet.router or DEFAULT_ROUTER

    def _flag_for(self, role: Role, key: str) -> str:
        """Returns the flag that advice should name: the pool's own if the user gave it, or else the shared one."""
        own = SETTINGS[pool_key(role, key)]
        is_given = attrgetter(own.key)(self._scenario) is not None
        return own.flag if is_given else SETTINGS[key].flag

    def _size_flags(self, role: Role, key: str) -> tuple[str, ...]:
        """What stops the prefill pool stops a decode pool of the same shape too, so advice has to change both."""
        if len({(each.hardware.dp or 1, each.hardware.pp or 1) for each in self._by_role.values()}) > 1:
            # A size that suits one kind of layout would break the other, so advice leaves the shared flag alone.
            return (SETTINGS[pool_key(role, key)].flag,)
        own = self._flag_for(role, key)
        has_twin = role == "prefill" and self._by_role[role].hardware == self._by_role["decode"].hardware
        return tuple(dict.fromkeys((own, self._flag_for("decode", key)))) if has_twin else (own,)


def _with_engine_defaults(server: Server) -> Server:
    """Fills in the rules of scheduling that were left open, from the server's release."""
    engine = load_engine(server.engine or DEFAULT_ENGINE)
    return replace(
        server,
        engine=engine.name,
        enable_chunked_prefill=_given_or(server.enable_chunked_prefill, True),
        enable_prefix_caching=_given_or(server.enable_prefix_caching, True),
        prefill_first=_given_or(server.prefill_first, engine.prefill_first),
        reserved_output_tokens=_given_or(server.reserved_output_tokens, engine.reserved_output_tokens),
        scheduler_reserve_full_isl=_given_or(server.scheduler_reserve_full_isl, engine.reserve_full_prompt),
    )


def _attention_dp_timeout_iters(deployment: Deployment, server: Server) -> int | None:
    """Returns None for a replica that the rule does not apply to, as a plan tries many layouts with one setting."""
    given, engine = server.attention_dp_timeout_iters, deployment.engine
    if given and engine.attention_dp_timeout_iters is None:
        raise InputError(f"{engine.name} has no --attention-dp-timeout-iters. Leave it out, or give --engine trtllm.")
    if deployment.role != "colocated" or deployment.parallelism.dp == 1 or engine.attention_dp_timeout_iters is None:
        return None
    return _given_or(given, engine.attention_dp_timeout_iters)


def _given_or(value: _T | None, default: _T) -> _T:
    return default if value is None else value


def _given_kv_tokens(server: Server) -> int | None:
    """Returns --kv-tokens in whole blocks, if it is given."""
    if server.kv_tokens is None:
        return None
    block_size = server.block_size or 1
    if server.kv_tokens < block_size:
        raise InputError(
            f"--kv-tokens {server.kv_tokens} is less than one block of {block_size} tokens. "
            "Raise it, or lower --block-size."
        )
    return server.kv_tokens - server.kv_tokens % block_size


def _with_margin(estimated_kv_tokens: int) -> int:
    """Returns a round length that a cache of this estimated size is sure to hold."""
    tokens = max(1, int(estimated_kv_tokens / _KV_MARGIN))
    return tokens - tokens % _LENGTH_ROUNDING or tokens


def _hybrid_spec(deployment: Deployment) -> HybridSpec | None:
    """Describes a model's sliding windows or recurrent state, as its release of vLLM treats them."""
    model, engine = deployment.model, deployment.engine
    local_layers, full_layers = model.local_layers, model.growing_layers
    if model.narrow_windows:
        # Windows may have other heads than full attention has, so they count by their bytes.
        local_layers = round(full_layers * model.window_kv_ratio(deployment.shard))
    # With far fewer of these layers, vLLM's blocks are smaller than those that the engine counts.
    if not engine.is_vllm or 1.5 * local_layers <= full_layers:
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


def _link_between(prefill: Pool, decode: Pool) -> str:
    """The default for --kv-transfer. Between ideal servers, KV moves in no time."""
    if prefill.gpu is None or decode.gpu is None:
        return "0ms"
    # Even within a rack, NIXL and Mooncake use the network unless the cache is set up for NVLink.
    return f"{min(prefill.gpu.network_gb_per_s, decode.gpu.network_gb_per_s):g}GB/s/GPU"


def _kv_link(resolved: Scenario, model: Model | None, prefill: Pool, decode: Pool) -> LinkSpec:
    text = str(resolved.fleet.kv_transfer)
    speed = parse_link(text)
    if speed.bytes_per_s is None:
        return LinkSpec(latency_ns=speed.latency_ns)
    token_bytes = known_token_bytes(kv_bytes_per_token(resolved, model), f"--kv-transfer {text}")
    byte_ps, dtype = PS_PER_S / speed.bytes_per_s, resolved.hardware.kv_cache_dtype
    if model is None:
        return LinkSpec(latency_ns=speed.latency_ns, token_ps=round(token_bytes * byte_ps))
    sender, reader = (pool.parallelism if speed.is_per_gpu else Parallelism() for pool in (prefill, decode))

    def end(own: Parallelism) -> LinkSpec:
        """Returns the times of the busiest port at one end.

        Each decode GPU reads its own shard from the prefill GPUs that hold it. So what tensor parallelism repeats, as
        it does all of MLA's cache, is read once for each decode GPU.
        """

        def port_ps(bytes_of: Callable[[Shard], float]) -> int:
            held_bytes, read_bytes = bytes_of(model.shard(own, dtype)), bytes_of(model.shard(reader, dtype))
            port_bytes = max(held_bytes, read_bytes * reader.tp / own.tp)
            return round(port_bytes * byte_ps * max(own.stage_layers(model.layers)) / model.layers)

        token_share = token_bytes / model.kv_bytes_per_token(dtype)
        return LinkSpec(
            token_ps=port_ps(lambda shard: token_share * model.kv_bytes_per_token(dtype, shard.parallelism)),
            state_ps=port_ps(lambda shard: model.state_bytes(shard) + model.tail_bytes(shard)),
            windows=tuple(
                (group.window_tokens, group.layers * port_ps(group.cache_bytes)) for group in model.narrow_windows
            ),
        )

    return dataclasses.replace(end(sender), latency_ns=speed.latency_ns, receiving=end(reader))


def _with_resolved_settings(scenario: Scenario, pools: tuple[Pool, ...]) -> Scenario:
    """Writes every default back into the scenario, so that a stored result asks the same question again."""
    workload = scenario.workload
    shared: dict[str, Any] = {"fleet.layout": "colocated"}
    if len(pools) > 1:
        link = scenario.fleet.kv_transfer or _link_between(*pools)
        shared = {"fleet.layout": "split", "fleet.kv_transfer": link}
    if workload.trace is None:
        shared["workload.prompt_tokens"] = workload.prompt_tokens or DEFAULT_PROMPT_TOKENS
        shared["workload.output_tokens"] = workload.output_tokens or DEFAULT_OUTPUT_TOKENS
    for pool in pools:
        own = {
            "fleet.replicas": pool.spec.replicas,
            "fleet.router": pool.router,
            "hardware.gpu": pool.gpu.name if pool.gpu else None,
            "hardware.tp": pool.parallelism.tp,
            "hardware.dp": pool.parallelism.dp,
            "hardware.pp": pool.parallelism.pp,
            **{f"server.{name}": value for name, value in asdict(pool.server).items()},
        }
        scenario = with_pool_values(scenario, pool.role, shared | own)
    return scenario
