"""The kinds of fleet that a plan may choose from: everything that the user left open, but replica counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from fleetfit.deploy.launch import check_launchable
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import load_engine, load_gpu, load_model, read_profile, rentable_gpu_names, tensor_parallel_sizes
from fleetfit.scenario.keys import changed
from fleetfit.scenario.overrides import wants_split
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ENGINE, DEFAULT_GPU, DEFAULT_ROUTER, Scenario, Server
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.pricing import Tariff, gpus_by_tariff, listed_offers, region_names
from fleetfit.simulation.profiles import check_can_plan
from fleetfit.simulation.resolve import FleetSetup, pool_server, set_up_fleet
from fleetfit.simulation.traffic import Traffic

KV_TOKENS_ARE_MEASURED = "--kv-tokens is true only of the model, GPU type and tensor parallelism that logged it."
TOKEN_BUDGETS: tuple[int, ...] = (8192, 2048, 512, 4096, 1024, 16384)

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
    def tuning(self) -> tuple[int, str]:
        """The token budget and the router."""
        return self.setup.spec.pools[0].token_budget, self.setup.spec.pools[0].router

    @cached_property
    def gpu_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(gpu for gpu, _ in self.shape))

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

    def with_one_fewer(self) -> list["Fleet"]:
        return [self.resized(position, count - 1) for position, count in enumerate(self.counts) if count > 1]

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


class TooLongError(DoesNotFitError):
    """The model starts, but every layout would refuse or cut requests that the model could take."""


def open_layouts(scenario: Scenario, traffic: Traffic) -> list[Layout]:
    """Those that can start and take every request, colocated ones first. If none can, raises the reason."""
    if scenario.hardware.profile is not None:
        check_can_plan(read_profile(scenario.hardware.profile))
    fleet = scenario.fleet
    layouts: list[Layout] = []
    too_small: list[FleetSetup] = []
    refusal: DoesNotFitError | None = None
    every_choice = list(_regional_choices(scenario))
    _check_kv_tokens_apply(scenario, every_choice)
    for hardware, routing in product(every_choice, _routers(scenario, traffic)):
        choices = hardware | routing
        try:
            setup = set_up_fleet(changed(scenario, choices), traffic)
            if lengths := _lengths_to_raise(scenario, setup, traffic):
                too_small.append(setup)
                if any(pool.safe_length_tokens < _length_needed(setup, traffic) for pool in setup.pools):
                    continue
                choices |= lengths
                setup = set_up_fleet(changed(scenario, choices), traffic)
            check_launchable(changed(scenario, choices), setup)
        except DoesNotFitError as error:
            # What would mend a colocated layout is the simpler advice.
            if "fleet.decode_tp" not in choices or "fleet.decode_tp" in every_choice[0]:
                refusal = error
            continue
        fixed = (fleet.prefill, fleet.decode) if len(setup.pools) == 2 else (fleet.replicas,)
        layouts.append(Layout(choices, setup, fixed))
    if not layouts and too_small:
        raise _too_long(too_small, traffic)
    if not layouts and refusal is not None:
        raise refusal
    return layouts


def _length_needed(setup: FleetSetup, traffic: Traffic) -> int:
    is_real = setup.model is not None and setup.pools[0].gpu is not None
    return traffic.length_needed(setup.model.max_position_tokens if setup.model and is_real else UNLIMITED)


def _lengths_to_raise(scenario: Scenario, setup: FleetSetup, traffic: Traffic) -> dict[str, int]:
    """Where a length limit that the user did not choose, but memory or a profile did, is unsafe or refuses requests."""
    needed = _length_needed(setup, traffic)
    return {
        f"{_server_section(pool.name)}.max_model_len": pool.safe_length_tokens
        for pool in setup.pools
        if pool_server(scenario, pool.name).max_model_len is None
        and min(pool.spec.max_model_len, pool.safe_length_tokens) < needed
    }


def _too_long(setups: list[FleetSetup], traffic: Traffic) -> TooLongError:
    most = max(min(pool.safe_length_tokens for pool in setup.pools) for setup in setups)
    return TooLongError(
        f"No layout in this search has safe room for the longest request, of {_length_needed(setups[0], traffic):,} "
        f"tokens: the most is {most:,}. It takes more KV memory: a larger GPU or --tp, or --kv-cache-dtype fp8. "
        f"To refuse or cut the longer requests, give --max-model-len {most}, and with --max-rejected the share allowed."
    )


def _check_kv_tokens_apply(scenario: Scenario, every_choice: list[dict[str, Any]]) -> None:
    """A server's logged KV capacity is true of the hardware that logged it, and of no other."""
    hardware: dict[str, set[tuple[str, int]]] = {}
    for choices in every_choice if scenario.hardware.step_time is None else ():
        for name in ("prefill", "decode") if "fleet.decode_tp" in choices else ("colocated",):
            if pool_server(scenario, name).kv_tokens is not None:
                is_own = getattr(scenario, f"{name}_server", Server()).kv_tokens is not None
                gpu = choices.get(f"fleet.{name}_gpu") or choices["hardware.gpu"]
                tp = choices.get(f"fleet.{name}_tp") or choices["hardware.tp"]
                hardware.setdefault(name if is_own else "", set()).add((gpu, tp))
    if any(len(shapes) > 1 for shapes in hardware.values()):
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")


def _regional_choices(scenario: Scenario) -> Iterator[dict[str, Any]]:
    regions = region_names(listed_offers(scenario)) if scenario.cost.region is None else []
    for where in [{"cost.region": region} for region in regions] or [{}]:
        yield from (where | choices for choices in _choices(changed(scenario, where)))


def _choices(scenario: Scenario) -> Iterator[dict[str, Any]]:
    fleet, hardware = scenario.fleet, scenario.hardware
    colocated = not wants_split(scenario)
    # A profile of an unknown model or GPU describes only the server that it measured.
    is_stand_in = hardware.profile is not None and not read_profile(hardware.profile).carries_over
    is_measured = is_stand_in or (scenario.server.kv_tokens is not None and hardware.step_time is None)
    split = not colocated or (fleet.replicas is None and fleet.layout is None and not is_measured)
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
    if scenario.fleet.router is not None or not routing_matters(scenario, traffic):
        return [{}]
    sticky = ["session-affinity"] * ("session" in traffic.sample.labels)
    return [{"fleet.router": router} for router in ("kv-aware", *sticky, "llm-d", DEFAULT_ROUTER)]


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
    budgets = TOKEN_BUDGETS
    if server.kv_tokens is not None:
        # A larger budget than that of the measured server takes memory from its cache.
        engine, gpus = load_engine(server.engine or DEFAULT_ENGINE), _gpus(scenario.hardware.gpu) or (DEFAULT_GPU,)
        budgets = tuple(budget for budget in budgets if budget <= engine.token_budget(load_gpu(gpus[0])))
    return [{f"{_server_section(pool_name)}.max_num_batched_tokens": budget} for budget in budgets]


def _server_section(pool_name: str) -> str:
    return "server" if pool_name == "colocated" else f"{pool_name}_server"
