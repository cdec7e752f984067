"""The fleets that a plan may choose from.

A `Layout` settles all that the user left open but the replica counts: each pool's role, GPU and parallelism, the token
budget, the router and the region. A `SizedFleet` adds the counts. `open_layouts` lists the layouts of a scenario.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from fleetfit.analysis.verdicts import Verdict
from fleetfit.deploy.launch import check_launchable
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.engine.spec import Role
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import load_engine, load_gpu, load_model, read_profile, rentable_gpu_names, tensor_parallel_sizes
from fleetfit.hardware.parallelism import Parallelism
from fleetfit.planning.results import TriedFleet
from fleetfit.scenario.keys import changed
from fleetfit.scenario.overrides import wants_split
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_ROUTER, Scenario, Server
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.pricing import Tariff, gpus_by_tariff, listed_offers, region_names
from fleetfit.simulation.profiles import check_can_plan
from fleetfit.simulation.resolve import FleetSetup, pool_server, set_up_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic

KV_TOKENS_ARE_MEASURED = "--kv-tokens is true only of the model, GPU type and tensor parallelism that logged it."
# Costs are rounded to this, so a fleet is cheaper only if it saves as much.
LEAST_SAVING = 1e-6

# The values of --max-num-batched-tokens that a plan tries, the likeliest winner first.
_TOKEN_BUDGETS = (8192, 2048, 512, 4096, 1024, 16384)
_REPLICA_KEYS = {"colocated": "fleet.replicas", "prefill": "fleet.prefill", "decode": "fleet.decode"}


class PoolShape(NamedTuple):
    """The hardware of one pool. An ideal server's GPU has an empty name."""

    role: Role
    gpu: str
    parallelism: Parallelism


Shape = tuple[PoolShape, ...]


class Tuning(NamedTuple):
    """What tells apart the layouts of one shape."""

    token_budget: int
    router: str


@dataclass(frozen=True, eq=False)
class Layout:
    # The settings that the search picked, and the fleet to which they resolve.
    settings: dict[str, Any]
    setup: FleetSetup
    # The replica counts that the user gave.
    fixed: Mapping[Role, int]

    @cached_property
    def shape(self) -> Shape:
        return tuple(
            PoolShape(pool.spec.role, pool.gpu.name if pool.gpu else "", Parallelism(tp=pool.tp))
            for pool in self.setup.pools
        )

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        return tuple(pool.role for pool in self.shape)

    @property
    def is_disaggregated(self) -> bool:
        return "colocated" not in self.roles

    @cached_property
    def gpu_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(pool.gpu for pool in self.shape))

    @cached_property
    def tuning(self) -> Tuning:
        spec = next(pool for pool in self.setup.spec.pools if pool.role != "decode")
        return Tuning(spec.token_budget, spec.router)

    @cached_property
    def summary(self) -> tuple[tuple[str, ...], tuple[int, ...], int | None]:
        """What a `TriedFleet` says of its layout: `gpu`, `tp` and `max_num_batched_tokens`."""
        server = next(pool.server for pool in self.setup.pools if pool.spec.role != "decode")
        gpus, tps = tuple(pool.gpu for pool in self.shape), tuple(pool.parallelism.tp for pool in self.shape)
        return gpus, tps, server.max_num_batched_tokens

    @cached_property
    def replica_costs(self) -> tuple[float, ...]:
        """The hourly cost of one replica of each pool. Where there is no price, each GPU counts as 1."""
        return tuple(
            pool.parallelism.gpus * (tariff.steady_rate or 1.0)
            for pool, tariff in zip(self.shape, self.setup.tariffs, strict=True)
        )

    @cached_property
    def has_linear_cost(self) -> bool:
        """Whether each replica costs the same, and any number can be had."""
        return all(tariff.unit_gpus == 1 and tariff.quota is None for tariff in self.setup.tariffs)

    def sized(self, replicas: Mapping[Role, int]) -> "SizedFleet":
        return SizedFleet(self, tuple(replicas[role] for role in self.roles))

    def without_quotas(self) -> "Layout":
        tariffs = tuple(tariff._replace(quota=None) for tariff in self.setup.tariffs)
        return replace(self, setup=replace(self.setup, tariffs=tariffs))

    def at_speed(self, factor: float) -> "Layout":
        """Return this layout with steps that take `factor` times as long, every count open, and no quota."""
        setup = replace(self.setup, spec=at_speed(self.setup.spec, factor))
        return replace(self, setup=setup, fixed={}).without_quotas()


class SizedFleet(NamedTuple):
    """A layout with a replica count for each of its pools."""

    layout: Layout
    counts: tuple[int, ...]

    @property
    def replicas(self) -> dict[Role, int]:
        return dict(zip(self.layout.roles, self.counts, strict=True))

    @property
    def gpus(self) -> int:
        return sum(self._gpus_by_pool())

    @property
    def paid_gpus(self) -> dict[Tariff, int]:
        return gpus_by_tariff(self.layout.setup.tariffs, self._gpus_by_pool())

    @property
    def cost(self) -> float:
        """The hourly cost that the search minimises. Where there is no price, each GPU counts as 1."""
        if self.layout.has_linear_cost:
            return round(sum(n * cost for n, cost in zip(self.counts, self.layout.replica_costs, strict=True)), 6)
        return round(sum(gpus * (tariff.steady_rate or 1.0) for tariff, gpus in self.paid_gpus.items()), 6)

    @property
    def spec(self) -> FleetSpec:
        spec, replicas = self.layout.setup.spec, self.replicas
        return replace(spec, pools=tuple(replace(pool, replicas=replicas[pool.role]) for pool in spec.pools))

    @property
    def settings(self) -> dict[str, Any]:
        """What to add to the user's scenario to replay this fleet."""
        settings = self.layout.settings | {_REPLICA_KEYS[role]: count for role, count in self.replicas.items()}
        pools = self.layout.setup.pools
        lowered = {pool.spec.role: pool.spec.max_model_len for pool in pools if pool.length_lowered}
        if len(lowered) == len(pools) and len(set(lowered.values())) == 1:
            return settings | {"server.max_model_len": min(lowered.values())}
        return settings | {f"{_server_table(role)}.max_model_len": length for role, length in lowered.items()}

    def is_within(self, max_cost: float, max_gpus: int) -> bool:
        """Whether the fleet keeps to this cost, to this many GPUs, and to the quotas."""
        if self.cost > max_cost + LEAST_SAVING / 10 or self.gpus > max_gpus:
            return False
        return self.layout.has_linear_cost or all(
            tariff.quota is None or gpus <= tariff.quota for tariff, gpus in self.paid_gpus.items()
        )

    def resized(self, role: Role, count: int) -> "SizedFleet":
        return self.layout.sized({**self.replicas, role: count})

    def with_one_fewer(self) -> list["SizedFleet"]:
        """Return the fleets that have one replica fewer in one pool."""
        return [self.resized(role, count - 1) for role, count in self.replicas.items() if count > 1]

    def record(self, verdict: Verdict, share_of_limit: float) -> TriedFleet:
        """Describe the fleet, and how it did, as a plan's JSON does."""
        gpu, tp, max_num_batched_tokens = self.layout.summary
        return TriedFleet(
            gpu=gpu,
            tp=tp,
            replicas=self.counts,
            max_num_batched_tokens=max_num_batched_tokens,
            gpus=self.gpus,
            cost_per_hour=self.layout.setup.cost_per_hour and self.cost,
            verdict=verdict,
            share_of_limit=share_of_limit,
        )

    def _gpus_by_pool(self) -> Iterator[int]:
        return (count * pool.parallelism.gpus for count, pool in zip(self.counts, self.layout.shape, strict=True))


@dataclass(frozen=True)
class PlanQuestion:
    """What a plan is asked. `simulator` holds the traffic and the SLO, and `notes` are passed on to the result."""

    scenario: Scenario
    simulator: Simulator
    layouts: Sequence[Layout]
    notes: Sequence[str]


class TooLongError(DoesNotFitError):
    """The model starts, but every layout would refuse or cut requests that the model could take."""


class _Option(NamedTuple):
    """A layout before it is resolved. An ideal server has no hardware to choose, so its shape is empty."""

    shape: Shape
    settings: dict[str, Any]

    @property
    def has_decode_pool(self) -> bool:
        return any(pool.role == "decode" for pool in self.shape)


def open_layouts(scenario: Scenario, traffic: Traffic) -> list[Layout]:
    """Return the layouts that can start and take every request, colocated ones first. If none can, raise the reason."""
    if scenario.hardware.profile is not None:
        check_can_plan(read_profile(scenario.hardware.profile))
    options = list(_options_in_each_region(scenario))
    _check_kv_tokens_apply(scenario, options)
    given = {"colocated": scenario.fleet.replicas, "prefill": scenario.fleet.prefill, "decode": scenario.fleet.decode}
    layouts: list[Layout] = []
    too_small: list[FleetSetup] = []
    refusal: DoesNotFitError | None = None
    for option, router in product(options, _routers(scenario, traffic)):
        settings = option.settings | router
        try:
            setup = set_up_fleet(changed(scenario, settings), traffic)
            if lengths := _lengths_to_raise(scenario, setup, traffic):
                too_small.append(setup)
                if _safe_length(setup) < _length_needed(setup, traffic):
                    continue
                settings |= lengths
                setup = set_up_fleet(changed(scenario, settings), traffic)
            check_launchable(changed(scenario, settings), setup)
        except DoesNotFitError as error:
            # What would mend a colocated layout is the simpler advice.
            if not option.has_decode_pool or options[0].has_decode_pool:
                refusal = error
            continue
        fixed = {pool.role: count for pool in setup.spec.pools if (count := given[pool.role])}
        layouts.append(Layout(settings, setup, fixed))
    if not layouts and too_small:
        raise _too_long(too_small, traffic)
    if not layouts and refusal is not None:
        raise refusal
    return layouts


def with_other_routers(layout: Layout, scenario: Scenario, traffic: Traffic) -> Iterator[Layout]:
    """Yield the variants that it takes for a plan to show both a cache-aware router and round-robin."""
    own = layout.tuning.router
    for router in ("kv-aware", "round-robin") if _routing_affects_hit_rate(scenario, traffic) else ():
        if router != own and not (router in CACHE_AWARE_ROUTERS and own in CACHE_AWARE_ROUTERS):
            settings = layout.settings | {"fleet.router": router}
            yield Layout(settings, set_up_fleet(changed(scenario, settings), traffic), layout.fixed)


def _options_in_each_region(scenario: Scenario) -> Iterator[_Option]:
    regions = region_names(listed_offers(scenario)) if scenario.cost.region is None else []
    for where in [{"cost.region": region} for region in regions] or [{}]:
        yield from (_Option(shape, where | settings) for shape, settings in _options(changed(scenario, where)))


def _options(scenario: Scenario) -> Iterator[_Option]:
    """Yield each combination of pools, GPUs, token budget and parallelism."""
    fleet, hardware = scenario.fleet, scenario.hardware
    # A logged KV capacity, or a profile of an unknown model or GPU, describes only the server that was measured.
    is_stand_in = hardware.profile is not None and not read_profile(hardware.profile).carries_over
    is_measured = is_stand_in or (scenario.server.kv_tokens is not None and hardware.step_time is None)
    colocated = not wants_split(scenario)
    disaggregated = not colocated or (fleet.replicas is None and fleet.layout is None and not is_measured)
    if hardware.step_time is not None:
        yield from [_Option((), {})] * colocated + [_Option((), {"fleet.layout": "split"})] * disaggregated
        return
    for gpus in _gpus_by_role(scenario, colocated=colocated, disaggregated=disaggregated):
        pools = ([PoolShape(role, gpu, each) for each in _parallelisms(scenario, role)] for role, gpu in gpus.items())
        budgets = _token_budgets(scenario, "colocated" if "colocated" in gpus else "prefill")
        for budget, shape in product(budgets, product(*pools)):
            yield _Option(shape, _shape_settings(shape) | budget)


def _gpus_by_role(scenario: Scenario, *, colocated: bool, disaggregated: bool) -> Iterator[dict[Role, str]]:
    offered = tuple(offer.gpu for offer in listed_offers(scenario))
    gpus = _gpu_names(scenario.hardware.gpu) or offered or rentable_gpu_names()
    if colocated:
        yield from ({"colocated": gpu} for gpu in gpus)
    # Indicative prices are too rough to justify two GPU types, so only a price file's are mixed unasked.
    groups = [(gpu,) for gpu in gpus] + [gpus] * bool(offered)
    prefill_gpus, decode_gpus = _gpu_names(scenario.fleet.prefill_gpu), _gpu_names(scenario.fleet.decode_gpu)
    pairs = dict.fromkeys(pair for group in groups for pair in product(prefill_gpus or group, decode_gpus or group))
    if disaggregated:
        yield from ({"prefill": prefill, "decode": decode} for prefill, decode in pairs)


def _gpu_names(names: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(load_gpu(name.strip()).name for name in names.split(","))) if names else ()


def _parallelisms(scenario: Scenario, role: Role) -> list[Parallelism]:
    hardware, fleet = scenario.hardware, scenario.fleet
    if tp := {"prefill": fleet.prefill_tp, "decode": fleet.decode_tp}.get(role) or hardware.tp:
        return [Parallelism(tp=tp)]
    return [Parallelism(tp=tp) for tp in tensor_parallel_sizes(load_model(hardware.model or "", hardware.quantization))]


def _shape_settings(shape: Shape) -> dict[str, Any]:
    pools = {pool.role: pool for pool in shape}
    if colocated := pools.get("colocated"):
        return {"hardware.gpu": colocated.gpu, "hardware.tp": colocated.parallelism.tp}
    prefill, decode = pools["prefill"], pools["decode"]
    return {
        "hardware.gpu": decode.gpu,
        "fleet.prefill_gpu": None if prefill.gpu == decode.gpu else prefill.gpu,
        "fleet.decode_gpu": None,
        "fleet.prefill_tp": prefill.parallelism.tp,
        "fleet.decode_tp": decode.parallelism.tp,
    }


def _token_budgets(scenario: Scenario, role: Role) -> list[dict[str, int]]:
    """Return the budgets to try for the pool that prefills. A decode pool computes too few tokens for it to matter."""
    server = pool_server(scenario, role)
    if server.max_num_batched_tokens is not None or server.enable_chunked_prefill is False:
        return [{}]
    most = max(_TOKEN_BUDGETS)
    if server.kv_tokens is not None:
        # A larger budget than that of the measured server would take memory from its cache.
        gpu, *_ = _gpu_names(scenario.hardware.gpu) or (DEFAULT_GPU,)
        most = load_engine(server.engine or DEFAULT_ENGINE).token_budget(load_gpu(gpu))
    return [{f"{_server_table(role)}.max_num_batched_tokens": budget} for budget in _TOKEN_BUDGETS if budget <= most]


def _routers(scenario: Scenario, traffic: Traffic) -> list[dict[str, Any]]:
    if scenario.fleet.router is not None or not _routing_affects_hit_rate(scenario, traffic):
        return [{}]
    sticky = ["session-affinity"] * ("session" in traffic.sample.labels)
    return [{"fleet.router": router} for router in ("kv-aware", *sticky, "llm-d", DEFAULT_ROUTER)]


def _routing_affects_hit_rate(scenario: Scenario, traffic: Traffic) -> bool:
    return traffic.sample.prefixes is not None and scenario.server.enable_prefix_caching is not False


def _server_table(role: Role) -> str:
    return "server" if role == "colocated" else f"{role}_server"


def _check_kv_tokens_apply(scenario: Scenario, options: Sequence[_Option]) -> None:
    """Refuse a logged KV capacity that the search would apply to more than one GPU type or parallelism."""
    hardware_by_table: dict[str, set[tuple[str, Parallelism]]] = {}
    for pool in {pool for option in options for pool in option.shape}:
        if pool_server(scenario, pool.role).kv_tokens is not None:
            own_table = _server_table(pool.role)
            own: Server = getattr(scenario, own_table)
            table = "server" if own.kv_tokens is None else own_table
            hardware_by_table.setdefault(table, set()).add((pool.gpu, pool.parallelism))
    if any(len(hardware) > 1 for hardware in hardware_by_table.values()):
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")


def _lengths_to_raise(scenario: Scenario, setup: FleetSetup, traffic: Traffic) -> dict[str, int]:
    """Return a safe --max-model-len for each pool whose own, which the user did not choose, is unsafe or too short."""
    needed = _length_needed(setup, traffic)
    return {
        f"{_server_table(pool.spec.role)}.max_model_len": pool.safe_length_tokens
        for pool in setup.pools
        if pool_server(scenario, pool.spec.role).max_model_len is None
        and min(pool.spec.max_model_len, pool.safe_length_tokens) < needed
    }


def _length_needed(setup: FleetSetup, traffic: Traffic) -> int:
    has_gpus = all(pool.gpu is not None for pool in setup.pools)
    return traffic.length_needed(setup.model.max_position_tokens if setup.model and has_gpus else UNLIMITED)


def _safe_length(setup: FleetSetup) -> int:
    return min(pool.safe_length_tokens for pool in setup.pools)


def _too_long(setups: Sequence[FleetSetup], traffic: Traffic) -> TooLongError:
    most = max(map(_safe_length, setups))
    return TooLongError(
        f"No layout in this search has safe room for the longest request, of {_length_needed(setups[0], traffic):,} "
        f"tokens: the most is {most:,}. It takes more KV memory: a larger GPU or --tp, or --kv-cache-dtype fp8. "
        f"To refuse or cut the longer requests, give --max-model-len {most}, and with --max-rejected the share allowed."
    )
