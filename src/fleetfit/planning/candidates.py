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
from fleetfit.engine import UNLIMITED, FleetSpec, Role
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    Parallelism,
    load_engine,
    load_gpu,
    load_model,
    read_profile,
    rentable_gpu_names,
    tensor_parallel_sizes,
)
from fleetfit.planning.results import TriedFleet
from fleetfit.scenario.keys import changed, flatten, for_pool, pool_key
from fleetfit.scenario.overrides import wants_split
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_ROUTER, Scenario
from fleetfit.simulation.fleet import Fleet, at_speed
from fleetfit.simulation.pricing import Tariff, gpus_by_tariff, listed_offers, region_names
from fleetfit.simulation.profiles import check_can_plan
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic

KV_TOKENS_ARE_MEASURED = "--kv-tokens is true only of the model, GPU type and tensor parallelism that logged it."
# Costs are rounded to this, so a fleet is cheaper only if it saves as much.
LEAST_SAVING = 1e-6

# The values of --max-num-batched-tokens that a plan tries, the likeliest winner first.
_TOKEN_BUDGETS = (8192, 2048, 512, 4096, 1024, 16384)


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
    resolved: Fleet
    # The replica counts that the user gave.
    fixed: Mapping[Role, int]

    @cached_property
    def shape(self) -> Shape:
        return tuple(
            PoolShape(pool.role, pool.gpu.name if pool.gpu else "", pool.parallelism) for pool in self.resolved.pools
        )

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        return tuple(pool.role for pool in self.shape)

    @property
    def is_disaggregated(self) -> bool:
        return self.resolved.is_disaggregated

    @cached_property
    def gpu_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(pool.gpu for pool in self.shape))

    @cached_property
    def tuning(self) -> Tuning:
        spec = self.resolved.spec.prefill_pool
        return Tuning(spec.token_budget, spec.router)

    @cached_property
    def summary(self) -> tuple[tuple[str, ...], tuple[int, ...], int | None]:
        """What a `TriedFleet` says of its layout: `gpu`, `tp` and `max_num_batched_tokens`."""
        gpus, tps = tuple(pool.gpu for pool in self.shape), tuple(pool.parallelism.tp for pool in self.shape)
        return gpus, tps, self.resolved.prefill_pool.server.max_num_batched_tokens

    @cached_property
    def replica_costs(self) -> tuple[float, ...]:
        """The hourly cost of one replica of each pool. Where there is no price, each GPU counts as 1."""
        return tuple(
            pool.parallelism.gpus * (tariff.steady_rate or 1.0)
            for pool, tariff in zip(self.shape, self.resolved.tariffs, strict=True)
        )

    @cached_property
    def has_linear_cost(self) -> bool:
        """Whether each replica costs the same, and any number can be had."""
        return all(tariff.unit_gpus == 1 and tariff.quota is None for tariff in self.resolved.tariffs)

    def sized(self, replicas: Mapping[Role, int]) -> "SizedFleet":
        return SizedFleet(self, tuple(replicas[role] for role in self.roles))

    def without_quotas(self) -> "Layout":
        tariffs = tuple(tariff._replace(quota=None) for tariff in self.resolved.tariffs)
        return replace(self, resolved=replace(self.resolved, tariffs=tariffs))

    def at_speed(self, factor: float) -> "Layout":
        """Return this layout with steps that take `factor` times as long, every count open, and no quota."""
        resolved = replace(self.resolved, spec=at_speed(self.resolved.spec, factor))
        return replace(self, resolved=resolved, fixed={}).without_quotas()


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
        return gpus_by_tariff(self.layout.resolved.tariffs, self._gpus_by_pool())

    @property
    def cost(self) -> float:
        """The hourly cost that the search minimises. Where there is no price, each GPU counts as 1."""
        if self.layout.has_linear_cost:
            return round(sum(n * cost for n, cost in zip(self.counts, self.layout.replica_costs, strict=True)), 6)
        return round(sum(gpus * (tariff.steady_rate or 1.0) for tariff, gpus in self.paid_gpus.items()), 6)

    @property
    def spec(self) -> FleetSpec:
        spec, replicas = self.layout.resolved.spec, self.replicas
        return replace(spec, pools=tuple(replace(pool, replicas=replicas[pool.role]) for pool in spec.pools))

    @property
    def settings(self) -> dict[str, Any]:
        """What to add to the user's scenario to replay this fleet."""
        settings = self.layout.settings | {
            pool_key(role, "fleet.replicas"): count for role, count in self.replicas.items()
        }
        pools = self.layout.resolved.pools
        lowered = {pool.role: pool.spec.max_model_len for pool in pools if pool.length_lowered}
        if len(lowered) == len(pools) and len(set(lowered.values())) == 1:
            return settings | {"server.max_model_len": min(lowered.values())}
        return settings | {pool_key(role, "server.max_model_len"): length for role, length in lowered.items()}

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
            cost_per_hour=self.layout.resolved.cost_per_hour and self.cost,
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
    too_small: list[Fleet] = []
    refusal: DoesNotFitError | None = None
    for option, router in product(options, _routers(scenario, traffic)):
        settings = option.settings | router
        try:
            resolved = resolve_fleet(changed(scenario, settings), traffic)
            if lengths := _lengths_to_raise(scenario, resolved, traffic):
                too_small.append(resolved)
                if _safe_length(resolved) < _length_needed(resolved, traffic):
                    continue
                settings |= lengths
                resolved = resolve_fleet(changed(scenario, settings), traffic)
            check_launchable(changed(scenario, settings), resolved)
        except DoesNotFitError as error:
            # What would mend a colocated layout is the simpler advice.
            if not option.has_decode_pool or options[0].has_decode_pool:
                refusal = error
            continue
        fixed = {pool.role: count for pool in resolved.spec.pools if (count := given[pool.role])}
        layouts.append(Layout(settings, resolved, fixed))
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
            yield Layout(settings, resolve_fleet(changed(scenario, settings), traffic), layout.fixed)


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
    for gpu in gpus if colocated else ():
        yield {"colocated": gpu}
    # Indicative prices are too rough to justify two GPU types, so only a price file's are mixed unasked.
    groups = [(gpu,) for gpu in gpus] + [gpus] * bool(offered)
    prefill_gpus, decode_gpus = _gpu_names(scenario.fleet.prefill_gpu), _gpu_names(scenario.fleet.decode_gpu)
    pairs = dict.fromkeys(pair for group in groups for pair in product(prefill_gpus or group, decode_gpus or group))
    for prefill, decode in pairs if disaggregated else ():
        yield {"prefill": prefill, "decode": decode}


def _gpu_names(names: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(load_gpu(name.strip()).name for name in names.split(","))) if names else ()


def _parallelisms(scenario: Scenario, role: Role) -> list[Parallelism]:
    hardware = for_pool(scenario, role).hardware
    if hardware.tp:
        return [Parallelism(tp=hardware.tp)]
    return [Parallelism(tp=tp) for tp in tensor_parallel_sizes(load_model(hardware.model or "", hardware.quantization))]


def _shape_settings(shape: Shape) -> dict[str, Any]:
    """Return the settings that ask for this shape. --gpu names the decoding pool's GPU, and any that is the same."""
    shared_gpu = next(pool.gpu for pool in shape if pool.role != "prefill")
    settings: dict[str, Any] = {}
    for role, gpu, parallelism in shape:
        settings[pool_key(role, "hardware.gpu")] = None if gpu == shared_gpu else gpu
        settings[pool_key(role, "hardware.tp")] = parallelism.tp
    return settings | {"hardware.gpu": shared_gpu}


def _token_budgets(scenario: Scenario, role: Role) -> list[dict[str, int]]:
    """Return the budgets to try for the pool that prefills. A decode pool computes too few tokens for it to matter."""
    server = for_pool(scenario, role).server
    if server.max_num_batched_tokens is not None or server.enable_chunked_prefill is False:
        return [{}]
    most = max(_TOKEN_BUDGETS)
    if server.kv_tokens is not None:
        # A larger budget than that of the measured server would take memory from its cache.
        gpu, *_ = _gpu_names(scenario.hardware.gpu) or (DEFAULT_GPU,)
        most = load_engine(server.engine or DEFAULT_ENGINE).token_budget(load_gpu(gpu))
    key = pool_key(role, "server.max_num_batched_tokens")
    return [{key: budget} for budget in _TOKEN_BUDGETS if budget <= most]


def _routers(scenario: Scenario, traffic: Traffic) -> list[dict[str, Any]]:
    if scenario.fleet.router is not None or not _routing_affects_hit_rate(scenario, traffic):
        return [{}]
    sticky = ["session-affinity"] * ("session" in traffic.sample.labels)
    return [{"fleet.router": router} for router in ("kv-aware", *sticky, "llm-d", DEFAULT_ROUTER)]


def _routing_affects_hit_rate(scenario: Scenario, traffic: Traffic) -> bool:
    return traffic.sample.prefixes is not None and scenario.server.enable_prefix_caching is not False


def _check_kv_tokens_apply(scenario: Scenario, options: Sequence[_Option]) -> None:
    """Refuse a logged KV capacity that the search would apply to more than one GPU type or parallelism."""
    given = flatten(scenario)
    hardware_by_key: dict[str, set[tuple[str, Parallelism]]] = {}
    for role, gpu, parallelism in {pool for option in options for pool in option.shape}:
        if key := next((key for key in (pool_key(role, "server.kv_tokens"), "server.kv_tokens") if key in given), None):
            hardware_by_key.setdefault(key, set()).add((gpu, parallelism))
    if any(len(hardware) > 1 for hardware in hardware_by_key.values()):
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")


def _lengths_to_raise(scenario: Scenario, resolved: Fleet, traffic: Traffic) -> dict[str, int]:
    """Return a safe --max-model-len for each pool whose own, which the user did not choose, is unsafe or too short."""
    needed = _length_needed(resolved, traffic)
    return {
        pool_key(pool.role, "server.max_model_len"): pool.safe_length_tokens
        for pool in resolved.pools
        if min(pool.spec.max_model_len, pool.safe_length_tokens) < needed
        and for_pool(scenario, pool.role).server.max_model_len is None
    }


def _length_needed(resolved: Fleet, traffic: Traffic) -> int:
    has_gpus = all(pool.gpu is not None for pool in resolved.pools)
    return traffic.length_needed(resolved.model.max_position_tokens if resolved.model and has_gpus else UNLIMITED)


def _safe_length(resolved: Fleet) -> int:
    return min(pool.safe_length_tokens for pool in resolved.pools)


def _too_long(fleets: Sequence[Fleet], traffic: Traffic) -> TooLongError:
    most = max(map(_safe_length, fleets))
    return TooLongError(
        f"No layout in this search has safe room for the longest request, of {_length_needed(fleets[0], traffic):,} "
        f"tokens: the most is {most:,}. It takes more KV memory: a larger GPU or --tp, or --kv-cache-dtype fp8. "
        f"To refuse or cut the longer requests, give --max-model-len {most}, and with --max-rejected the share allowed."
    )
