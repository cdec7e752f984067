"""Resolves a scenario's names into the fleet that the engine runs."""

import dataclasses
from functools import reduce

from msgspec.structs import asdict, replace

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import FleetSpec, LinkSpec
from fleetfit.errors import InputError
from fleetfit.hardware import (
    UNKNOWN,
    Model,
    ModelError,
    Profile,
    fitted_constants,
    front_end_delay,
    load_gpu,
    load_model,
    read_profile,
)
from fleetfit.hardware.bias import Correction, Evidence, evidence_for
from fleetfit.scenario.keys import flatten
from fleetfit.scenario.loading import with_defaults
from fleetfit.scenario.overrides import is_split
from fleetfit.scenario.parsing import parse_link
from fleetfit.scenario.settings import Scenario, Server
from fleetfit.simulation.pools import (
    DEFAULT_ROUTER,
    PoolSetup,
    engine_of,
    gateway_spec,
    gpu_pool,
    has_ample_room_for_windows,
    ideal_pool,
    retry_spec,
    with_drafts,
    with_eviction,
    with_host_cache,
    with_router,
    with_scaling,
    with_scheduler,
)
from fleetfit.simulation.pricing import Tariff, gpus_by_tariff, tariff_of
from fleetfit.simulation.profiles import (
    check_can_follow,
    doubt_warnings,
    hardware_warning,
    range_warnings,
    with_measured_hardware,
    with_profile,
)
from fleetfit.simulation.traffic import Traffic, for_the_long_run
from fleetfit.units import PS_PER_S, parse_duration_ns
from fleetfit.workload import Trace
from fleetfit.workload.generate import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS

DEFAULT_GPU = "h100"
# One 400 Gbit/s network port.
DEFAULT_LINK = "50GB/s"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FleetSetup:
    """`scenario` has every default filled in."""

    scenario: Scenario
    model: Model | None
    pools: tuple[PoolSetup, ...]
    spec: FleetSpec
    # One for each pool.
    tariffs: tuple[Tariff, ...]
    profile: Profile | None = None

    @property
    def calibrated(self) -> bool | None:
        """Whether step times are as a profile measured them, as a stand-in's always are. None for an ideal server."""
        if self.pools[0].deployment is None:
            return None
        if self.profile is None:
            return False
        return not (self.profile.carries_over and any(pool.unlike_profile for pool in self.pools))

    @property
    def model_error(self) -> ModelError | None:
        """None for an ideal server. A profile's own error holds only on the hardware that it measured."""
        if self.calibrated is None:
            return None
        own = self.profile.error if self.profile else None
        if own and self.calibrated:
            return own
        biases = [evidence.bias for evidence in self._evidence]
        errors = [bias.uncorrected_error if self._is_carried_over else bias.error for bias in biases]
        return reduce(ModelError.widened, [*errors, own] if own else errors)

    @property
    def is_well_measured(self) -> bool:
        """Whether enough real servers like this one were measured for its step times to be taken at their word."""
        if self.calibrated is not False:
            return True
        if self._is_carried_over and any(evidence.bias.correction != Correction() for evidence in self._evidence):
            return False
        return all(evidence.is_well_measured for evidence in self._evidence)

    @property
    def kind_of_fleet(self) -> str:
        """For messages: "disaggregated dense models on AMD"."""
        return " and ".join(dict.fromkeys(str(evidence.kind) for evidence in self._evidence)) or "ideal servers"

    @property
    def _is_carried_over(self) -> bool:
        """Step times then have neither a measurement of this hardware nor the correction of its kind."""
        return self.profile is not None and not self.calibrated

    @property
    def _evidence(self) -> list[Evidence]:
        is_disaggregated = len(self.pools) > 1
        return [evidence_for(p.deployment, is_disaggregated=is_disaggregated) for p in self.pools if p.deployment]

    def engine_warnings(self) -> list[str]:
        newer = {pool.engine.name: known for pool in self.pools if (known := pool.engine.stand_in_release)}
        return [
            f"{name} is newer than this fleetfit knows, and is taken to behave as {known} does."
            for name, known in newer.items()
        ]

    def profile_warnings(self, traffic: Trace | RunLog) -> list[str]:
        """Where the profile fitted poorly, or is used beyond what it measured. Only a log shows batch sizes."""
        if self.profile is None:
            return []
        changed = list(dict.fromkeys(aspect for pool in self.pools for aspect in pool.unlike_profile))
        warnings = [hardware_warning(self.profile, changed)] if changed else []
        return warnings + doubt_warnings(self.profile) + range_warnings(self.profile, traffic)

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @property
    def cost_per_hour(self) -> float | None:
        """With its first replicas running all the time."""
        paid = gpus_by_tariff(self.tariffs, (pool.gpus for pool in self.pools))
        return round(sum(gpus * (tariff.steady_rate or 0) for tariff, gpus in paid.items()), 6) or None


def at_speed(spec: FleetSpec, factor: float) -> FleetSpec:
    """Steps and the front end take `factor` times as long: one end of an `ErrorRange`."""
    front_end = LinkSpec(
        latency_ns=round(spec.front_end.latency_ns * factor), token_ps=round(spec.front_end.token_ps * factor)
    )
    pools = tuple(pool.at_speed(factor) for pool in spec.pools)
    return dataclasses.replace(spec, pools=pools, front_end=front_end)


def wants_split(scenario: Scenario) -> bool:
    return any(is_split(key, value) for key, value in flatten(scenario).items())


def pool_server(scenario: Scenario, pool_name: str) -> Server:
    """The server settings that the user gave for this pool."""
    overrides = getattr(scenario, f"{pool_name}_server", Server())
    return replace(scenario.server, **{k: value for k, value in asdict(overrides).items() if value is not None})


def set_up_fleet(
    scenario: Scenario, traffic: Traffic, profile: Profile | None = None, *, has_run: bool = False
) -> FleetSetup:
    """`profile` stands in for the file that the scenario names. `has_run` is for a fleet that was measured."""
    if profile is None and scenario.hardware.profile is not None:
        profile = read_profile(scenario.hardware.profile)
    if profile is not None:
        if scenario.hardware.step_time is not None:
            raise InputError("--profile and --step-time both say what a step costs. Give one of them.")
        scenario = with_measured_hardware(scenario, profile)
    hardware = scenario.hardware
    model = load_model(hardware.model, hardware.quantization) if hardware.model else None
    names = ("prefill", "decode") if wants_split(scenario) else ("colocated",)
    model = model and engine_of(pool_server(scenario, names[0]), profile).serving(model)
    pools = tuple(
        _with_policies(
            _pool(scenario, name, model, traffic.longest_request_tokens, profile, has_run), scenario, traffic
        )
        for name in names
    )
    if profile is None and any(pool.gpu and model and UNKNOWN in (pool.gpu.name, model.name) for pool in pools):
        raise InputError(
            f"an {UNKNOWN} model or GPU has no step costs. Name it, or give the --profile that measured it."
        )
    roles = ("colocated",) if len(pools) == 1 else ("prefill", "decode")
    pools = tuple(
        dataclasses.replace(pool, spec=dataclasses.replace(pool.spec, role=role))  # type: ignore[arg-type]
        for pool, role in zip(pools, roles, strict=True)
    )
    resolved = _resolved(scenario, pools)
    link = _link(resolved, model) if len(pools) == 2 else LinkSpec()
    spec = FleetSpec(
        pools=tuple(pool.spec for pool in pools),
        transfer=link,
        front_end=_front_end(scenario, pools[0], profile),
        gateway=gateway_spec(scenario.admission, pools[0].spec, traffic),
        retry=retry_spec(scenario.workload),
    )
    tariffs = tuple(tariff_of(scenario, pool.gpu, pool.tp) for pool in pools)
    return FleetSetup(scenario=resolved, tariffs=tariffs, model=model, pools=pools, spec=spec, profile=profile)


def _front_end(scenario: Scenario, pool: PoolSetup, profile: Profile | None) -> LinkSpec:
    given = scenario.hardware.front_end or (profile.hardware.front_end if profile else None)
    if given is not None:
        return LinkSpec(latency_ns=parse_duration_ns(given))
    if pool.deployment is None:
        return LinkSpec()
    return front_end_delay(profile.constants if profile else fitted_constants())


def _pool(
    scenario: Scenario,
    name: str,
    model: Model | None,
    longest_request_tokens: int,
    profile: Profile | None,
    has_run: bool,
) -> PoolSetup:
    hardware, fleet = scenario.hardware, scenario.fleet
    replicas, gpu, tp, router = {
        "colocated": (fleet.replicas, None, None, fleet.router),
        "prefill": (fleet.prefill, fleet.prefill_gpu, fleet.prefill_tp, fleet.router),
        "decode": (fleet.decode, fleet.decode_gpu, fleet.decode_tp, fleet.decode_router or fleet.router),
    }[name]
    server, router = pool_server(scenario, name), router or DEFAULT_ROUTER
    if name == "prefill":
        # It never drafts, but holds the decode pool's drafter, whose KV and state it sends with the model's.
        drafting = pool_server(scenario, "decode")
        server = replace(server, draft_tokens=drafting.draft_tokens, draft_model=drafting.draft_model)
    if hardware.step_time is not None or model is None:
        return ideal_pool(
            name, hardware.step_time or "", server, replicas or 1, router, kv_bytes_per_token(scenario, model)
        )
    gpu_flag = f"--{name}-gpu" if gpu else "--gpu"
    gpu = gpu or hardware.gpu or DEFAULT_GPU
    if "," in gpu:
        raise InputError(f"{gpu_flag} {gpu}: a pool has one GPU type. Name one, or let `plan` choose among them.")
    # One that is still being fitted has no file, and takes the pools as they were measured.
    if profile is not None and hardware.profile is not None:
        check_can_follow(profile, model, load_gpu(gpu), tp or hardware.tp or 1, hardware)
    pool = gpu_pool(
        name,
        model,
        load_gpu(gpu),
        tp or hardware.tp or 1,
        hardware,
        server,
        replicas=replicas or 1,
        router=router,
        longest_request_tokens=longest_request_tokens,
        profile=profile,
        tp_flags=_tp_flags(scenario, name) if tp else ("--tp",),
        gpu_flag=gpu_flag,
        has_run=has_run,
    )
    return _with_correction(pool) if profile is None else pool


def _tp_flags(scenario: Scenario, name: str) -> tuple[str, ...]:
    """What stops the prefill pool stops a decode pool of the same shape too, so advice has to change both."""
    fleet = scenario.fleet
    is_twin = name == "prefill" and (fleet.prefill_tp, fleet.prefill_gpu) == (fleet.decode_tp, fleet.decode_gpu)
    return ("--prefill-tp", "--decode-tp") if is_twin else (f"--{name}-tp",)


def _with_correction(pool: PoolSetup) -> PoolSetup:
    """Step times with the measured bias of the pool's kind taken out."""
    assert pool.deployment is not None
    correction = evidence_for(pool.deployment, is_disaggregated=pool.name != "colocated").bias.correction
    return dataclasses.replace(pool, spec=dataclasses.replace(pool.spec, cost=correction.applied_to(pool.spec.cost)))


def _with_policies(pool: PoolSetup, scenario: Scenario, traffic: Traffic) -> PoolSetup:
    server, spec = with_eviction(*with_scheduler(pool.server, pool.spec, scenario, traffic), pool.swap_hardware)
    spec = with_router(with_host_cache(server, spec, pool.swap_hardware, pool.tp), scenario, traffic)
    if pool.name != "prefill":
        server, spec = with_drafts(server, spec)
    shares = traffic.sample.tells_of_reuse
    if spec.swap_delay_ns is not None and not (shares or scenario.workload.retries or scenario.scaling.fail):
        # No request ever looks for its blocks again, so naming them at each page-out would only cost time.
        spec = dataclasses.replace(spec, prefix_caching=False)
    if not shares and has_ample_room_for_windows(spec):
        # Following their blocks one by one would take ten times as long.
        spec = dataclasses.replace(spec, hybrid=None)
    return dataclasses.replace(pool, server=server, spec=with_scaling(spec, pool.name, scenario, traffic))


def _resolved(scenario: Scenario, pools: tuple[PoolSetup, ...]) -> Scenario:
    workload, hardware = scenario.workload, scenario.hardware
    if workload.trace is None:
        workload = replace(
            workload,
            prompt_tokens=workload.prompt_tokens or DEFAULT_PROMPT_TOKENS,
            output_tokens=workload.output_tokens or DEFAULT_OUTPUT_TOKENS,
        )
    first, last = pools[0], pools[-1]
    scenario = replace(scenario, fleet=replace(scenario.fleet, router=scenario.fleet.router or DEFAULT_ROUTER))
    first_gpu, last_gpu = (pool.gpu.name if pool.gpu else None for pool in (first, last))
    if first is last:
        return replace(
            scenario,
            workload=workload,
            hardware=replace(hardware, gpu=first_gpu, tp=first.tp),
            fleet=replace(scenario.fleet, layout="colocated", replicas=first.spec.replicas),
            server=first.server,
        )
    fleet = replace(
        scenario.fleet,
        layout="split",
        prefill=first.spec.replicas,
        decode=last.spec.replicas,
        prefill_tp=first.tp,
        decode_tp=last.tp,
        prefill_gpu=first_gpu,
        decode_gpu=last_gpu,
        decode_router=scenario.fleet.decode_router or scenario.fleet.router,
        kv_transfer=scenario.fleet.kv_transfer or ("0ms" if hardware.step_time else DEFAULT_LINK),
    )
    return replace(scenario, workload=workload, fleet=fleet, prefill_server=first.server, decode_server=last.server)


def kv_bytes_per_token(scenario: Scenario, model: Model | None) -> int | None:
    hardware = scenario.hardware
    if hardware.kv_bytes_per_token is not None:
        return hardware.kv_bytes_per_token
    return None if model is None else model.kv_bytes_per_token(hardware.kv_cache_dtype)


def _link(scenario: Scenario, model: Model | None) -> LinkSpec:
    text = scenario.fleet.kv_transfer or DEFAULT_LINK
    speed = parse_link(text)
    if speed.bytes_per_s is None:
        return LinkSpec(latency_ns=speed.latency_ns)
    token_bytes = kv_bytes_per_token(scenario, model)
    if token_bytes is None:
        raise InputError(f"--kv-transfer {text} needs the size of a token's KV. Give --model or --kv-bytes-per-token.")
    return LinkSpec(latency_ns=speed.latency_ns, token_ps=round(token_bytes * PS_PER_S / speed.bytes_per_s))


def completed(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """With notes on what was filled in. A plan's generated traffic becomes the lasting load that it stands for."""
    scenario, notes = with_defaults(with_profile(scenario), planning=planning)
    return for_the_long_run(scenario) if planning else scenario, notes
