"""The fleets that a plan may choose from.

A `Layout` settles all that the user left open but the replica counts: each pool's role, GPU and parallelism, the token
budget, the router and the region. A `SizedFleet` adds the counts. A `LayoutMaker` lists what a scenario
leaves open, and makes layouts of it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from fleetfit.analysis.verdicts import Verdict
from fleetfit.deploy import check_launchable
from fleetfit.engine import UNLIMITED, FleetSpec, Role
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    Parallelism,
    load_engine,
    load_gpu,
    load_model,
    parallelisms,
    read_profile,
    rentable_gpu_names,
    tensor_parallel_sizes,
)
from fleetfit.hardware.gpus import USUAL_NODE_GPUS
from fleetfit.planning.results import TriedFleet
from fleetfit.scenario.keys import changed, flatten, for_pool, pool_key
from fleetfit.scenario.loading import wants_split
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS, CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_ROUTER, Scenario
from fleetfit.simulation.fleet import Fleet, Pool, at_speed
from fleetfit.simulation.pricing import Tariff, listed_offers, region_names
from fleetfit.simulation.profiles import check_can_plan
from fleetfit.simulation.resolve import FleetResolver, resolve_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic

KV_TOKENS_ARE_MEASURED = "--kv-tokens is true only of the model, GPU type and parallelism that logged it."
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


class Style(IntEnum):
    """The ways to lay a model out that differ in what limits them, and in how often they were measured."""

    # Tensor parallelism alone, as wide as a usual node at most.
    SHARDS = 0
    # Data-parallel attention.
    RANKS = 1
    # Pipeline stages, or wider tensor parallelism.
    RARE = 2


def style_of(shape: Iterable[PoolShape]) -> Style:
    """Return the least usual style among these pools."""
    return max(
        Style.RARE if each.pp > 1 or each.tp > USUAL_NODE_GPUS else Style.RANKS if each.dp > 1 else Style.SHARDS
        for _, _, each in shape
    )


def rival_style(shape: Shape) -> Style:
    """Return the style that a reader would most want this shape to be set against."""
    return Style.RANKS if style_of(shape) == Style.SHARDS else Style.SHARDS


def shape_of(fleet: TriedFleet) -> Shape:
    layouts = map(Parallelism, fleet.tp, fleet.dp, fleet.pp, fleet.ep)
    return tuple(map(PoolShape, fleet.roles, fleet.gpu, layouts))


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
    # Where layouts are screened, the search takes them in order of this cost, and starts from these counts.
    estimated_cost: float | None = None
    estimated_replicas: Mapping[Role, float] = field(default_factory=dict)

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
    def summary(self) -> tuple[Shape, int | None]:
        """What a `TriedFleet` says of its layout: its shape and `max_num_batched_tokens`."""
        return self.shape, self.resolved.prefill_pool.server.max_num_batched_tokens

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

    @property
    def is_screened(self) -> bool:
        return self.estimated_cost is not None

    def guess(self, role: Role) -> int | None:
        return math.ceil(self.estimated_replicas[role]) if role in self.estimated_replicas else None

    def sized(self, replicas: Mapping[Role, int]) -> "SizedFleet":
        return SizedFleet(self, tuple(replicas[role] for role in self.roles))

    def without_quotas(self) -> "Layout":
        tariffs = tuple(tariff._replace(quota=None) for tariff in self.resolved.tariffs)
        return replace(self, resolved=replace(self.resolved, tariffs=tariffs))

    def at_speed(self, factor: float) -> "Layout":
        """Return this layout with steps that take `factor` times as long, every count open, and no quota."""
        resolved = replace(self.resolved, spec=at_speed(self.resolved.spec, factor))
        estimated = {role: replicas * factor for role, replicas in self.estimated_replicas.items()}
        return replace(self, resolved=resolved, fixed={}, estimated_replicas=estimated).without_quotas()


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
        return self.layout.resolved.paid_gpus(self._gpus_by_pool())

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

    def with_largest_pool(self, replicas: int) -> "SizedFleet":
        """Return the fleet scaled until its largest pool has this many replicas. The other is rounded up."""
        return SizedFleet(self.layout, tuple(-(-count * replicas // max(self.counts)) for count in self.counts))

    def with_one_fewer(self) -> list["SizedFleet"]:
        """Return the fleets that have one replica fewer in one pool."""
        return [self.resized(role, count - 1) for role, count in self.replicas.items() if count > 1]

    def record(self, verdict: Verdict, share_of_limit: float) -> TriedFleet:
        """Describe the fleet, and how it did, as a plan's JSON does."""
        shape, max_num_batched_tokens = self.layout.summary
        return TriedFleet(
            roles=self.layout.roles,
            gpu=tuple(pool.gpu for pool in shape),
            tp=tuple(pool.parallelism.tp for pool in shape),
            dp=tuple(pool.parallelism.dp for pool in shape),
            pp=tuple(pool.parallelism.pp for pool in shape),
            ep=tuple(pool.parallelism.ep for pool in shape),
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Menu:
    """What is left to choose, once the region, the pools and their GPU types are settled."""

    # The user's scenario, and the settings that were added to it for that.
    scenario: Scenario
    settings: dict[str, Any]
    # The choices for each pool. An ideal server has no hardware to choose, so it has no such lists.
    pools: tuple[list[PoolShape], ...]
    budgets: list[dict[str, int]]
    # Whether more than `tp` is open, which makes too many layouts to search them all.
    is_wide: bool = False

    @property
    def has_decode_pool(self) -> bool:
        return any(pool.role == "decode" for choices in self.pools for pool in choices)


class LayoutMaker:
    """Makes the layouts of a scenario that can start and take every request, and remembers why the others cannot."""

    def __init__(self, scenario: Scenario, traffic: Traffic) -> None:
        if scenario.hardware.profile is not None:
            check_can_plan(read_profile(scenario.hardware.profile))
        self._scenario, self._traffic, self._resolver = scenario, traffic, FleetResolver(scenario, traffic)
        self._too_small: list[Fleet] = []
        self._refusal: DoesNotFitError | None = None
        fleet = scenario.fleet
        self.given_replicas = {"colocated": fleet.replicas, "prefill": fleet.prefill, "decode": fleet.decode}
        self._simple_menus = list(_menus_in_each_region(scenario))
        _check_kv_tokens_apply(scenario, self._simple_menus)
        self._routers = _routers(scenario, traffic)
        # Those of colocated fleets come first in each region.
        self.menus = list(map(self._widened, self._simple_menus))

    def count_layouts(self) -> int:
        """Count the combinations, whether or not they would start."""
        return len(self._routers) * sum(len(menu.budgets) * math.prod(map(len, menu.pools)) for menu in self.menus)

    def layouts(self, menu: Menu, shape: Shape, budget: dict[str, int]) -> list[Layout]:
        """Return this layout with each router that is worth trying, or nothing if it is of no use."""
        layouts = []
        for router in self._routers:
            settings = menu.settings | _shape_settings(shape, self._scenario) | budget | router
            try:
                layouts += self._resolved(settings)
            except DoesNotFitError as error:
                # What would mend a colocated layout is the simpler advice.
                if not menu.has_decode_pool or self.menus[0].has_decode_pool:
                    self._refusal = error
        return layouts

    def every_layout(self, menu: Menu, only: Collection[Shape] | None = None) -> Iterator[Layout]:
        for budget, shape in product(menu.budgets, product(*menu.pools)):
            if only is None or shape in only:
                yield from self.layouts(menu, shape, budget)

    def simplest_or_refusal(self) -> list[Layout]:
        """Return the layouts in which only `tp` is chosen. If there are none, raise the reason."""
        if layouts := [layout for menu in self._simple_menus for layout in self.every_layout(menu)]:
            return layouts
        if self._too_small:
            raise _too_long(self._too_small, self._traffic)
        assert self._refusal is not None
        raise self._refusal

    def pool(self, menu: Menu, shape: PoolShape, budget: dict[str, int]) -> Pool | None:
        """Return one pool by itself, if it starts and has room for every request."""
        pool = self._started(menu, shape, budget)
        is_length_given = for_pool(menu.scenario, shape.role).server.max_model_len is not None
        return pool if pool and (is_length_given or pool.safe_length_tokens >= self._length_needed) else None

    @cached_property
    def _length_needed(self) -> int:
        hardware, server = self._scenario.hardware, for_pool(self._scenario, "prefill").server
        model = load_engine(server.engine or DEFAULT_ENGINE).serving(
            load_model(hardware.model or "", hardware.quantization)
        )
        return self._traffic.length_needed(model.max_position_tokens)

    def _started(self, menu: Menu, shape: PoolShape, budget: dict[str, int]) -> Pool | None:
        settings = _shape_settings((shape,), menu.scenario) | budget
        try:
            return self._resolver.pool(changed(menu.scenario, settings), shape.role)
        except DoesNotFitError:
            return None

    def _resolved(self, settings: dict[str, Any]) -> list[Layout]:
        scenario = changed(self._scenario, settings)
        resolved = self._resolver.fleet(scenario)
        if _routes_to_ranks_unasked(self._scenario, resolved):
            return []
        if lengths := _lengths_to_raise(self._scenario, resolved, self._traffic):
            self._too_small.append(resolved)
            if _safe_length(resolved) < _length_needed(resolved, self._traffic):
                return []
            settings, scenario = settings | lengths, changed(scenario, lengths)
            resolved = self._resolver.fleet(scenario)
        check_launchable(scenario, resolved)
        fixed = {pool.role: count for pool in resolved.pools if (count := self.given_replicas[pool.role])}
        return [Layout(settings, resolved, fixed)]

    def _widened(self, menu: Menu) -> Menu:
        """Add ranks, stages and several nodes: for a model with experts, and for a dense one that no node can hold."""
        hardware = menu.scenario.hardware
        # A profile, or a logged KV capacity, is true only of the layout that was measured.
        is_measured = hardware.profile or gives_kv_tokens(menu.scenario)
        if is_measured or not menu.pools:
            return menu
        model, pools = load_model(hardware.model or "", hardware.quantization), []
        for choices in menu.pools:
            role, gpu, _ = largest = choices[-1]
            given = for_pool(menu.scenario, role).hardware
            budgets = [{}] if role == "decode" else menu.budgets
            if model.experts is None and (given.tp or any(self._started(menu, largest, each) for each in budgets)):
                pools.append(choices)
                continue
            ep, pp = given.enable_expert_parallel, given.pp
            # vLLM sends no KV to stages, so they would only crowd the layouts that start out of the screen.
            if role == "decode" and load_engine(for_pool(menu.scenario, role).server.engine or DEFAULT_ENGINE).is_vllm:
                pp = pp or 1
            found = parallelisms(model, load_gpu(gpu), tp=given.tp, dp=given.dp, pp=pp, ep=ep)
            # If every layout needs the expert parallelism that the user ruled out, they stay, to be refused with why.
            found = [each for each in found if ep is not False or not each.ep] or found
            pools.append([PoolShape(role, gpu, each) for each in found])
        return menu if tuple(pools) == menu.pools else replace(menu, pools=tuple(pools), is_wide=True)


def open_layouts(scenario: Scenario, traffic: Traffic, only: Collection[Shape] | None = None) -> list[Layout]:
    """Return every layout, colocated ones first, or raise the reason that there is none.

    Where more than `tp` is open, a disaggregated fleet has thousands of layouts. `only` then keeps to these shapes.
    """
    maker = LayoutMaker(scenario, traffic)
    layouts = [layout for menu in maker.menus for layout in maker.every_layout(menu, only if menu.is_wide else None)]
    return layouts or maker.simplest_or_refusal()


def with_other_routers(fleet: SizedFleet, scenario: Scenario, traffic: Traffic) -> Iterator[Layout]:
    """Yield the variants that it takes for a plan to show both a cache-aware router and round-robin."""
    layout, own = fleet.layout, fleet.layout.tuning.router
    has_choice = any(pool.replicas * pool.dp > 1 for pool in fleet.spec.pools)
    for router in ("kv-aware", "round-robin") if has_choice and _routing_affects_hit_rate(scenario, traffic) else ():
        if router != own and not (router in CACHE_AWARE_ROUTERS and own in CACHE_AWARE_ROUTERS):
            settings = layout.settings | {"fleet.router": router}
            resolved = resolve_fleet(changed(scenario, settings), traffic)
            if not _routes_to_ranks_unasked(scenario, resolved):
                yield Layout(settings, resolved, layout.fixed)


def _routes_to_ranks_unasked(scenario: Scenario, resolved: Fleet) -> bool:
    """A replica's launch command has one endpoint and picks ranks by load, so only the user may assume otherwise."""
    return any(
        pool.parallelism.dp > 1
        and pool.router in CACHE_FOLLOWING_ROUTERS
        and pool.router not in (scenario.fleet.router, for_pool(scenario, pool.role).fleet.router)
        for pool in resolved.pools
    )


def _menus_in_each_region(scenario: Scenario) -> Iterator[Menu]:
    regions = region_names(listed_offers(scenario)) if scenario.cost.region is None else []
    for where in [{"cost.region": region} for region in regions] or [{}]:
        yield from _simple_menus(changed(scenario, where), where)


def _simple_menus(scenario: Scenario, where: dict[str, Any]) -> Iterator[Menu]:
    """Yield a menu for each combination of pools and GPU types, in which only `tp` and the token budget are open."""
    fleet, hardware = scenario.fleet, scenario.hardware
    # A logged KV capacity, or a profile of an unknown model or GPU, describes only the server that was measured.
    is_stand_in = hardware.profile is not None and not read_profile(hardware.profile).carries_over
    is_measured = is_stand_in or (scenario.server.kv_tokens is not None and hardware.step_time is None)
    colocated = not wants_split(scenario)
    disaggregated = not colocated or (fleet.replicas is None and fleet.layout is None and not is_measured)
    if hardware.step_time is not None:
        layouts: list[dict[str, Any]] = [{}] * colocated + [{"fleet.layout": "split"}] * disaggregated
        for layout in layouts:
            yield Menu(scenario=scenario, settings=where | layout, pools=(), budgets=[{}])
        return
    for gpus in _gpus_by_role(scenario, colocated=colocated, disaggregated=disaggregated):
        pools = tuple([PoolShape(role, gpu, each) for each in _by_tp(scenario, role)] for role, gpu in gpus.items())
        budgets = _token_budgets(scenario, "colocated" if "colocated" in gpus else "prefill")
        yield Menu(scenario=scenario, settings=where, pools=pools, budgets=budgets)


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


def _by_tp(scenario: Scenario, role: Role) -> list[Parallelism]:
    """Return the pool's layout as it is given, with each `tp` of one node if that is open."""
    hardware = for_pool(scenario, role).hardware
    given = Parallelism.of(hardware)
    if hardware.tp:
        return [given]
    sizes = tensor_parallel_sizes(load_model(hardware.model or "", hardware.quantization))
    return [replace(given, tp=tp) for tp in sizes]


def _shape_settings(shape: Shape, scenario: Scenario) -> dict[str, Any]:
    """Return what to add to the scenario for this shape. --gpu names the decoding pool's GPU, and any that is alike."""
    if not shape:
        return {}
    shared_gpu = next((pool.gpu for pool in shape if pool.role != "prefill"), shape[0].gpu)
    settings: dict[str, Any] = {}
    for role, gpu, parallelism in shape:
        settings[pool_key(role, "hardware.gpu")] = None if gpu == shared_gpu else gpu
        settings[pool_key(role, "hardware.tp")] = parallelism.tp
        # These are left out where they are off, unless the user gave them, and then they are as given.
        others = {"dp": parallelism.dp > 1 and parallelism.dp, "pp": parallelism.pp > 1 and parallelism.pp}
        others["enable_expert_parallel"] = parallelism.ep
        if any(others.values()):
            given = for_pool(scenario, role).hardware
            chosen = {name: value for name, value in others.items() if value and getattr(given, name) is None}
            settings |= {pool_key(role, f"hardware.{name}"): value for name, value in chosen.items()}
    return settings | {"hardware.gpu": shared_gpu}


def budget_tokens(budget: dict[str, int]) -> int:
    """Return the tokens of one of a menu's budgets, or 0 if the search does not choose them."""
    return sum(budget.values())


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


def _check_kv_tokens_apply(scenario: Scenario, menus: Sequence[Menu]) -> None:
    """Refuse a logged KV capacity that the search would apply to more than one GPU type or parallelism."""
    given = flatten(scenario)
    hardware_by_key: dict[str, set[tuple[str, Parallelism]]] = {}
    for role, gpu, parallelism in {pool for menu in menus for choices in menu.pools for pool in choices}:
        if key := next((key for key in (pool_key(role, "server.kv_tokens"), "server.kv_tokens") if key in given), None):
            hardware_by_key.setdefault(key, set()).add((gpu, parallelism))
    if any(len(hardware) > 1 for hardware in hardware_by_key.values()):
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")


def gives_kv_tokens(scenario: Scenario) -> bool:
    """Whether the user gave a logged KV capacity, for the fleet or for one of its pools."""
    return any(key.endswith(".kv_tokens") for key in flatten(scenario))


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
