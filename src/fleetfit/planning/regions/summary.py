"""From a confirmed placement to its result."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.verdicts import worst_verdict
from fleetfit.deploy import launch_commands
from fleetfit.planning.regions import remarks
from fleetfit.planning.regions.blockers import Shortfall, explain
from fleetfit.planning.regions.confirming import Period
from fleetfit.planning.regions.error_range import needs_at_ends
from fleetfit.planning.regions.market import Market
from fleetfit.planning.regions.problem import Placement
from fleetfit.planning.regions.results import Capacity, Confirmation, PoolPlan, RegionPlan, RegionsResult, Route
from fleetfit.planning.regions.solving import Solved
from fleetfit.planning.searching.layouts import Fleet
from fleetfit.planning.shortlist import as_replayed
from fleetfit.scenario.catalogue import as_flags, changed, flatten
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.fleet_setup import set_up_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import NS_PER_MS


class Replayed(NamedTuple):
    period: Period
    scenario: Scenario
    result: ReplayResult


def no_plan(market: Market, shortfall: Shortfall, repairs: int, notes: Sequence[str]) -> RegionsResult:
    reason, blockers = explain(market, shortfall)
    return RegionsResult(
        verdict="fail", reason=" ".join((reason, *blockers)), blockers=blockers, **_common(market, repairs, notes)
    )


def summarise(
    market: Market,
    solved: Solved,
    alone: Sequence[Placement | None],
    replayed: Sequence[Replayed],
    repairs: int,
    notes: Sequence[str],
) -> RegionsResult:
    placement, problem = solved.placement, market.problem
    regions = tuple(_region(market, placement, region, own, replayed) for region, own in enumerate(alone))
    verdict = worst_verdict(region.verdict for region in regions)
    cost = round(placement.cost_per_month, 2)
    bound = min(cost, round(solved.lower_bound, 2))
    peak_gpus = int(np.sum([region.gpus_by_hour for region in regions], axis=0).max())
    fast, slow = needs_at_ends(market, placement)
    results = [entry.result for entry in replayed]
    least_sure = max(results, key=lambda result: result.model_error.tpot.high if result.model_error else 0)
    parts = [own.cost_per_month for own in alone if own is not None]
    return RegionsResult(
        verdict=verdict,
        reason=remarks.how_sure(verdict, cost, bound, repairs),
        cost_per_month=cost,
        standalone_cost_per_month=round(sum(parts), 2) if len(parts) == len(alone) else None,
        lower_bound_per_month=bound,
        peak_gpus=peak_gpus,
        gpus_range=(fast and min(fast.peak_gpus, peak_gpus), slow and max(slow.peak_gpus, peak_gpus)),
        cost_range_per_month=(fast and min(fast.cost_per_month, cost), slow and max(slow.cost_per_month, cost)),
        calibrated=least_sure.calibrated,
        model_error=least_sure.model_error,
        regions=regions,
        routes=tuple(_routes(market, placement.flows[:, 0])),
        failover_routes={
            market.names[lost]: tuple(_routes(market, placement.flows[:, state]))
            for state, lost in enumerate(problem.losses)
            if lost is not None and regions[lost].gpus
        },
        warnings=tuple(remarks.warnings(market, placement, results)),
        **_common(market, repairs, (*notes, *remarks.left_out(market))),
    )


def _common(market: Market, repairs: int, notes: Sequence[str]) -> dict[str, Any]:
    capacities = (
        Capacity(
            gpu=gpu,
            tp=curve.tp,
            round_trip_ms=reach_ns / NS_PER_MS,
            replicas=curve.counts,
            rates_per_s=_rates(rates[list(curve.counts)]),
        )
        for gpu, curve in market.curves.items()
        for reach_ns, rates in zip(curve.reaches_ns, curve.capacity, strict=True)
    )
    return {
        "survive_region_loss": market.geography.survive_region_loss,
        "hours": len(market.demand),
        "capacities": tuple(capacities),
        "repairs": repairs,
        "assumptions": tuple(remarks.assumptions(market)),
        "notes": (*notes, *remarks.notes(market)),
        "scenario": changed(market.loads.scenario, {"workload.rate": None}),
    }


def _region(
    market: Market, placement: Placement, region: int, alone: Placement | None, replayed: Sequence[Replayed]
) -> RegionPlan:
    homes = [pool.region for pool in market.problem.pools]
    pools = tuple(
        _pool(market, placement, position)
        for position, home in enumerate(homes)
        if home == region and placement.running[:, position].any()
    )
    gpus_by_hour = tuple(sum(pool.gpus_by_hour[hour] for pool in pools) for hour in range(len(market.demand)))
    hosts = {region} if pools else {home for at, home in enumerate(homes) if placement.flows[:, :, region, at].any()}
    replays = [_confirmation(market, entry) for entry in replayed if homes[entry.period.pool] in hosts]
    return RegionPlan(
        name=market.names[region],
        gpus=max(gpus_by_hour),
        reserved_gpus=sum(pool.reserved_gpus for pool in pools),
        cost_per_month=round(sum(pool.cost_per_month for pool in pools), 2),
        standalone_cost_per_month=None if alone is None else round(alone.cost_per_month, 2),
        verdict=worst_verdict(replay.verdict for replay in replays),
        demand_per_s=_rates(market.demand[:, region]),
        gpus_by_hour=gpus_by_hour,
        pools=pools,
        replays=tuple(replays) if pools else (),
    )


def _pool(market: Market, placement: Placement, position: int) -> PoolPlan:
    pool, running = market.problem.pools[position], placement.running[:, position]
    curve, reserved = market.curves[pool.offer.gpu], int(placement.reserved[position])
    flows = placement.flows[:, 0, :, position]
    scenario = changed(market.loads.scenario, Fleet(curve.layout, (1,)).settings)
    commands = launch_commands(scenario, set_up_fleet(scenario, market.loads.traffic))
    return PoolPlan(
        gpu=pool.offer.gpu,
        tp=curve.tp,
        gpus=int(running.max()) * pool.unit.gpus,
        reserved_gpus=reserved * pool.unit.gpus,
        quota=pool.offer.quota,
        cost_per_month=round(pool.cost_per_month(reserved, running), 2),
        gpus_by_hour=tuple((running * pool.unit.gpus).tolist()),
        replicas_by_hour=tuple((running * pool.unit.replicas).tolist()),
        load_per_s=_rates(flows.sum(axis=1)),
        capacity_per_s=_rates(
            np.array([pool.capacity_for(hour)[units] for hour, units in zip(flows, running, strict=True)])
        ),
        launch=commands.get("colocated"),
        launch_commands=commands,
    )


def _confirmation(market: Market, replayed: Replayed) -> Confirmation:
    period, scenario, result = replayed
    return Confirmation(
        gpu=market.problem.pools[period.pool].offer.gpu,
        hour=period.hour,
        lost_region=None if period.lost is None else market.names[period.lost],
        replicas=period.replicas,
        rate_per_s=round(period.rate, 6),
        round_trip_ms=period.round_trip_ns / NS_PER_MS,
        verdict=result.lasting_verdict(),
        flags=tuple(as_flags(flatten(as_replayed(scenario, result)))),
        result=result,
    )


def _routes(market: Market, flows: Floats) -> Iterator[Route]:
    homes = np.array([pool.region for pool in market.problem.pools])
    for origin, name in enumerate(market.names):
        for region, host in enumerate(market.names):
            rates = flows[:, origin, homes == region].sum(axis=1)
            if rates.any():
                yield Route(
                    origin=name,
                    region=host,
                    round_trip_ms=float(market.problem.round_trip_ms[origin, region]),
                    rates_per_s=_rates(rates),
                    share=round(float(rates.sum() / market.demand[:, origin].sum()), 6),
                )


def _rates(rates: Floats) -> tuple[float, ...]:
    return tuple(np.round(rates, 6).tolist())
