"""The kinds of fleet that a plan may choose from: everything that the user left open, but replica counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError
from fleetfit.hardware import load_gpu, load_model, read_profile, rentable_gpu_names, tensor_parallel_sizes
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.languages.policy_names import CACHE_AWARE_ROUTERS
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.fleet_setup import FleetSetup, at_speed, pool_server, set_up_fleet, wants_split
from fleetfit.simulation.resolving.front_door import DEFAULT_ROUTER
from fleetfit.simulation.resolving.pricing import Tariff, gpus_by_tariff, listed_offers, region_names
from fleetfit.simulation.traffic import Traffic

TOKEN_BUDGETS = (8192, 2048, 512, 4096, 1024, 16384)

# Costs are rounded to this, so a fleet is cheaper only if it saves as much.
LEAST_SAVING = 1e-6

Counts = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """`choices` are the settings that the search picked; `setup` has them resolved."""

    choices: dict[str, Any]
    setup: FleetSetup
    # For each pool, the count that the user fixed, if any.
    fixed: tuple[int | None, ...]

    @property
    def is_split(self) -> bool:
        return len(self.fixed) == 2

    @cached_property
    def shape(self) -> tuple[tuple[str, int], ...]:
        """The hardware of each pool. Layouts of one shape differ only in their token budget or router."""
        return tuple((pool.gpu.name if pool.gpu else "", pool.tp) for pool in self.setup.pools)

    @cached_property
    def replica_costs(self) -> tuple[float, ...]:
        """For an hour. Without a price, GPUs are counted."""
        return tuple(
            pool.tp * (tariff.steady_rate or 1.0)
            for pool, tariff in zip(self.setup.pools, self.setup.tariffs, strict=True)
        )

    @cached_property
    def is_linear(self) -> bool:
        """Whether each replica costs the same, and any number can be had."""
        return all(tariff.unit_gpus == 1 and tariff.quota is None for tariff in self.setup.tariffs)

    def without_quotas(self) -> "Layout":
        tariffs = tuple(tariff._replace(quota=None) for tariff in self.setup.tariffs)
        return replace(self, setup=replace(self.setup, tariffs=tariffs))

    def at_speed(self, factor: float) -> "Layout":
        """With steps that take `factor` times as long, every count open, and no quota."""
        setup = replace(self.setup, spec=at_speed(self.setup.spec, factor))
        return replace(self, setup=setup, fixed=(None,) * len(self.fixed)).without_quotas()


class Fleet(NamedTuple):
    layout: Layout
    counts: Counts

    @property
    def cost(self) -> float:
        if self.layout.is_linear:
            return round(sum(n * cost for n, cost in zip(self.counts, self.layout.replica_costs, strict=True)), 6)
        return round(sum(gpus * (tariff.steady_rate or 1.0) for tariff, gpus in self.paid_gpus.items()), 6)

    @property
    def paid_gpus(self) -> dict[Tariff, int]:
        return gpus_by_tariff(
            self.layout.setup.tariffs, (n * tp for n, (_, tp) in zip(self.counts, self.layout.shape, strict=True))
        )

    def is_within(self, max_cost: float, max_gpus: int) -> bool:
        """And within the quotas."""
        if self.cost > max_cost + LEAST_SAVING / 10 or self.gpus > max_gpus:
            return False
        return self.layout.is_linear or all(
            tariff.quota is None or gpus <= tariff.quota for tariff, gpus in self.paid_gpus.items()
        )

    @property
    def gpus(self) -> int:
        return sum(n * tp for n, (_, tp) in zip(self.counts, self.layout.shape, strict=True))

    @property
    def spec(self) -> FleetSpec:
        spec = self.layout.setup.spec
        return replace(spec, pools=tuple(replace(p, replicas=n) for p, n in zip(spec.pools, self.counts, strict=True)))

    def resized(self, position: int, count: int) -> "Fleet":
        return Fleet(self.layout, (*self.counts[:position], count, *self.counts[position + 1 :]))

    @property
    def settings(self) -> dict[str, Any]:
        """What to add to the user's scenario to replay this fleet."""
        keys = ("fleet.prefill", "fleet.decode") if self.layout.is_split else ("fleet.replicas",)
        settings = self.layout.choices | dict(zip(keys, self.counts, strict=True))
        pools = self.layout.setup.pools
        lowered = {pool.name: pool.spec.max_model_len for pool in pools if pool.length_lowered}
        if len(lowered) == len(pools) and len(set(lowered.values())) == 1:
            return settings | {"server.max_model_len": pools[0].spec.max_model_len}
        return settings | {f"{name}_server.max_model_len": length for name, length in lowered.items()}


def open_layouts(scenario: Scenario, traffic: Traffic) -> list[Layout]:
    """Those that can start, colocated ones first. If none can, raises the reason why the last cannot."""
    fleet = scenario.fleet
    layouts: list[Layout] = []
    refusal: DoesNotFitError | None = None
    for hardware, routing in product(_regional_choices(scenario), _routers(scenario, traffic)):
        choices = hardware | routing
        try:
            setup = set_up_fleet(changed(scenario, choices), traffic)
        except DoesNotFitError as error:
            refusal = error
            continue
        fixed = (fleet.prefill, fleet.decode) if len(setup.pools) == 2 else (fleet.replicas,)
        layouts.append(Layout(choices, setup, fixed))
    if not layouts and refusal is not None:
        raise refusal
    return layouts


def _regional_choices(scenario: Scenario) -> Iterator[dict[str, Any]]:
    regions = region_names(listed_offers(scenario)) if scenario.cost.region is None else []
    for where in [{"cost.region": region} for region in regions] or [{}]:
        yield from (where | choices for choices in _choices(changed(scenario, where)))


def _choices(scenario: Scenario) -> Iterator[dict[str, Any]]:
    fleet, hardware = scenario.fleet, scenario.hardware
    colocated = not wants_split(scenario)
    # A profile of an unknown model or GPU describes only the server that it measured.
    is_stand_in = hardware.profile is not None and not read_profile(hardware.profile).carries_over
    split = not colocated or (fleet.replicas is None and fleet.layout is None and not is_stand_in)
    if scenario.hardware.step_time is not None:
        yield from [{}] * colocated + [{"fleet.layout": "split"}] * split
        return
    offered = tuple(offer.gpu for offer in listed_offers(scenario))
    gpus = _gpus(scenario.hardware.gpu) or offered or rentable_gpu_names()
    for gpu in gpus if colocated else ():
        for budget, tp in product(_budgets(scenario, "colocated"), _sizes(scenario, None)):
            yield {"hardware.gpu": gpu, "hardware.tp": tp} | budget
    # Indicative prices are too rough to justify two GPU types, unless the user names one for a pool.
    groups = [(gpu,) for gpu in gpus] + [gpus] * bool(offered)
    pairs = [product(_gpus(fleet.prefill_gpu) or group, _gpus(fleet.decode_gpu) or group) for group in groups]
    for prefill_gpu, decode_gpu in dict.fromkeys(pair for some in pairs for pair in some) if split else ():
        for budget, prefill_tp, decode_tp in product(
            _budgets(scenario, "prefill"),
            _sizes(scenario, fleet.prefill_tp),
            _sizes(scenario, fleet.decode_tp),
        ):
            same = prefill_gpu == decode_gpu
            yield {
                "hardware.gpu": decode_gpu,
                "fleet.prefill_gpu": None if same else prefill_gpu,
                "fleet.decode_gpu": None,
                "fleet.prefill_tp": prefill_tp,
                "fleet.decode_tp": decode_tp,
            } | budget


def _routers(scenario: Scenario, traffic: Traffic) -> list[dict[str, Any]]:
    if scenario.fleet.router is None and routing_matters(scenario, traffic):
        return [{"fleet.router": router} for router in ("kv-aware", DEFAULT_ROUTER)]
    return [{}]


def routing_matters(scenario: Scenario, traffic: Traffic) -> bool:
    """To the hit rate."""
    return traffic.sample.prefixes is not None and scenario.server.enable_prefix_caching is not False


def with_other_routers(layout: Layout, scenario: Scenario, traffic: Traffic) -> Iterator[Layout]:
    """So that one router that minds the cache, and round-robin, are among those shown."""
    own = layout.setup.spec.pools[0].router
    for router in ("kv-aware", "round-robin") if routing_matters(scenario, traffic) else ():
        if router != own and not (router in CACHE_AWARE_ROUTERS and own in CACHE_AWARE_ROUTERS):
            choices = layout.choices | {"fleet.router": router}
            yield Layout(choices, set_up_fleet(changed(scenario, choices), traffic), layout.fixed)


def _gpus(names: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(load_gpu(name.strip()).name for name in names.split(","))) if names else ()


def _sizes(scenario: Scenario, pool_tp: int | None) -> tuple[int, ...]:
    hardware = scenario.hardware
    if fixed := pool_tp or hardware.tp:
        return (fixed,)
    return tensor_parallel_sizes(load_model(hardware.model or "", hardware.quantization))


def _budgets(scenario: Scenario, pool_name: str) -> list[dict[str, int]]:
    """A decode pool computes too few tokens for its budget to matter, so it keeps the default."""
    server = pool_server(scenario, pool_name)
    if server.max_num_batched_tokens is not None or server.enable_chunked_prefill is False:
        return [{}]
    section = "server" if pool_name == "colocated" else f"{pool_name}_server"
    return [{f"{section}.max_num_batched_tokens": budget} for budget in TOKEN_BUDGETS]
