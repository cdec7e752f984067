"""Solves the placement, replays it where it is likeliest to fail, repairs it until that holds, and describes it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations
from operator import call
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.run_log import Floats
from fleetfit.analysis.verdicts import Verdict, worst_verdict
from fleetfit.deploy.launch import launch_commands, rank_routing_warnings
from fleetfit.execution import run_each
from fleetfit.planning.explain import missing_limit_warnings
from fleetfit.planning.regions import Capacity, Confirmation, PoolPlan, RegionPlan, RegionsResult, Route
from fleetfit.planning.regions.capacity import TRAVELLING, Curve, Loads
from fleetfit.planning.regions.market import Market
from fleetfit.planning.regions.placement import (
    Placement,
    Problem,
    Solved,
    cheapest_by_table,
    route,
    solve,
    worst_shortfall,
)
from fleetfit.planning.shortlist import as_replayed
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.parsing import parse_limit
from fleetfit.scenario.prices import Geography
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, format_count, format_ms

_MAX_REPAIRS = 12
# A pool that missed is trusted with this much less than it was sent, and with less still at each further repair.
_REPAIR_STEP = 0.02
# A placement within this share of the lower bound is called the cheapest.
_PROVEN_GAP = 1e-4
_LISTED_PAIRS = 4


class _PoolHour(NamedTuple):
    """One pool in one hour, perhaps with another region lost."""

    pool: int
    hour: int
    lost: int | None
    replicas: int
    rate: float
    # The round trip of the farthest users that it serves, and the row of its capacity that this comes to.
    round_trip_ns: int
    reach: int


class _Replayed(NamedTuple):
    load: _PoolHour
    scenario: Scenario
    result: ReplayResult


class _Needs(NamedTuple):
    peak_gpus: int
    cost_per_month: float


def plan_regions(scenario: Scenario, geography: Geography, progress: Progress, notes: Sequence[str]) -> RegionsResult:
    market, left_out = Market.measured(geography, Loads.of(scenario, progress)).without_hopeful_offers()
    notes = (*notes, *left_out)
    earlier, replays, repairs = dict[int | None, Solved](), dict[str, ReplayResult](), 0
    while (shortfall := market.shortfall) is None:
        solved, alone = _solve(market, earlier)
        replayed = _replay_hardest_hours(market, solved.placement, replays)
        missed = [each.load for each in replayed if each.result.lasting_verdict() != "pass"]
        if not missed or repairs == _MAX_REPAIRS:
            progress("allowing for the model's error")
            return _Summary(market, solved.placement, alone, replayed).result(solved.lower_bound, repairs, notes)
        repairs += 1
        routes = [(pool.offer, pool.reach) for pool in market.problem.pools]
        market = _with_lower_capacities(market, missed, 1 - repairs * _REPAIR_STEP)
        # A repair may take a pool or a route away, and then the earlier solutions no longer fit.
        if routes != [(pool.offer, pool.reach) for pool in market.problem.pools]:
            earlier.clear()
    reason, blockers = market.explain_shortfall(shortfall)
    failed = _bare_result(market, repairs, notes)
    return structs.replace(failed, reason=" ".join((reason, *blockers)), blockers=blockers)


def _solve(market: Market, earlier: dict[int | None, Solved]) -> tuple[Solved, list[Placement | None]]:
    """Solve a market, and each of its regions alone. `earlier` keeps each solution, to start from after a repair."""
    problem, progress = market.problem, market.loads.progress

    def solve_alone(region: int) -> Placement | None:
        progress(f"sizing {market.names[region]} alone")
        own = problem.alone(region)
        if worst_shortfall(own):
            return None
        if placement := cheapest_by_table(own, region):
            return placement
        earlier[region] = solve(own, earlier.get(region))
        return earlier[region].placement

    alone = [solve_alone(region) for region in range(len(market.names))]
    together = earlier[None] = solve(problem, earlier[None], progress) if None in earlier else market.solution
    placement = _no_worse_than_alone(problem, together.placement, alone)
    # The same pools are kept, but no more traffic is sent away than they need.
    hours = zip(problem.demand, placement.running, strict=True)
    flows = [[route(problem, demand, running, lost) for lost in problem.losses] for demand, running in hours]
    return Solved(Placement.carrying(problem, np.array(flows)), together.lower_bound), alone


def _no_worse_than_alone(problem: Problem, together: Placement, alone: Sequence[Placement | None]) -> Placement:
    """Leave every region to itself, if a search that stopped short found nothing cheaper."""
    parts = [part for part in alone if part is not None]
    can_stand_alone = len(parts) == len(alone) and not problem.survive_region_loss
    if not can_stand_alone or sum(part.cost_per_month for part in parts) > together.cost_per_month:
        return together
    flows = np.zeros_like(together.flows)
    for region, part in enumerate(parts):
        flows[..., [pool.region == region and region in pool.reach for pool in problem.pools]] = part.flows
    return Placement.carrying(problem, flows)


def _replay_hardest_hours(market: Market, placement: Placement, known: dict[str, ReplayResult]) -> list[_Replayed]:
    """Replay each pool's hardest hours, unless `known` has the result. It keeps each under its scenario's `repr`."""
    scenarios = {load: _scenario_of(market, load) for load in _hardest_hours(market, placement)}
    new = {repr(scenario): scenario for scenario in scenarios.values() if repr(scenario) not in known}
    market.loads.progress(f"confirming with {format_count(len(new), 'replay')}")
    tasks = [partial(market.loads.confirm, scenario) for scenario in new.values()]
    known.update(zip(new, run_each(call, tasks, "replays"), strict=True))
    return [_Replayed(load, scenario, known[repr(scenario)]) for load, scenario in scenarios.items()]


def _hardest_hours(market: Market, placement: Placement) -> Iterator[_PoolHour]:
    """Yield, for each pool, its region's busiest hour, its own fullest hour, and its fullest with a region lost."""
    problem = market.problem
    for position, pool in enumerate(problem.pools):
        flows, running = placement.flows[..., position], placement.running[:, position]
        rates = flows.sum(axis=2)
        fullness = rates / np.maximum(pool.capacities(flows, running), 1e-12)
        same_region = [at for at, other in enumerate(problem.pools) if other.region == pool.region]
        busiest = placement.flows[:, 0][..., same_region].sum(axis=(1, 2)).argmax()
        # Each moment is an hour and a state of loss. In state 0, no region is lost.
        moments = [(int(busiest), 0), (int(fullness[:, 0].argmax()), 0)]
        if problem.survive_region_loss:
            hour, loss = divmod(int(fullness[:, 1:].argmax()), len(problem.losses) - 1)
            moments.append((hour, loss + 1))
        for hour, state in dict.fromkeys(moments):
            if origins := np.flatnonzero(flows[hour, state]).tolist():
                yield _PoolHour(
                    pool=position,
                    hour=hour,
                    lost=problem.losses[state],
                    replicas=int(running[hour]) * pool.unit.replicas,
                    rate=float(rates[hour, state]),
                    round_trip_ns=max(market.senders(pool.offer)[origin] for origin in origins),
                    reach=max(pool.reach[origin] for origin in origins),
                )


def _scenario_of(market: Market, load: _PoolHour) -> Scenario:
    """Return a replay in which every request is held to the limits that are left for the farthest users."""

    def less_round_trip(text: str) -> str:
        limit = parse_limit(text)
        if not load.round_trip_ns or limit.metric not in TRAVELLING:
            return text
        return f"{limit.name}<={(limit.limit_ns - load.round_trip_ns) / NS_PER_MS:.15g}ms"

    fleet = market.curves[market.problem.pools[load.pool].offer.gpu].fleet(load.replicas)
    limits = tuple(map(less_round_trip, market.loads.scenario.slo.limits))
    return changed(market.loads.at_rate(load.rate), fleet.settings | {"slo.limits": limits})


def _with_lower_capacities(market: Market, missed: Sequence[_PoolHour], share: float) -> Market:
    """Trust each pool that missed with this share of its load. All regions' pools of its GPU type learn from that."""
    curves = dict(market.curves)
    for load in missed:
        gpu = market.problem.pools[load.pool].offer.gpu
        curves[gpu] = curves[gpu].lowered(load.reach, load.replicas, share * load.rate)
    return replace(market, curves=curves)


@dataclass(frozen=True)
class _Summary:
    """Describes a placement that has been replayed. `alone` has each region's own, where it can serve itself."""

    market: Market
    placement: Placement
    alone: Sequence[Placement | None]
    replayed: Sequence[_Replayed]

    def result(self, lower_bound: float, repairs: int, notes: Sequence[str]) -> RegionsResult:
        market = self.market
        regions = tuple(map(self._region, range(len(market.names))))
        verdict = worst_verdict(region.verdict for region in regions)
        cost = round(self.placement.cost_per_month, 2)
        bound = min(cost, round(lower_bound, 2))
        peak_gpus = int(np.sum([region.gpus_by_hour for region in regions], axis=0).max())
        fast, slow = self._needs_at_error_ends()
        results = (each.result for each in self.replayed)
        least_sure = max(results, key=lambda result: result.model_error.tpot.high if result.model_error else 0)
        costs_alone = [own.cost_per_month for own in self.alone if own is not None]
        refused = (f"{gpu} is left out: {refusal.reason}." for gpu, refusal in market.refusals.items())
        return structs.replace(
            _bare_result(market, repairs, (*notes, *refused)),
            verdict=verdict,
            reason=_how_sure(verdict, cost, bound, repairs),
            cost_per_month=cost,
            standalone_cost_per_month=round(sum(costs_alone), 2) if len(costs_alone) == len(self.alone) else None,
            lower_bound_per_month=bound,
            peak_gpus=peak_gpus,
            gpus_range=(fast and min(fast.peak_gpus, peak_gpus), slow and max(slow.peak_gpus, peak_gpus)),
            cost_range_per_month=(fast and min(fast.cost_per_month, cost), slow and max(slow.cost_per_month, cost)),
            calibrated=least_sure.calibrated,
            model_error=least_sure.model_error,
            regions=regions,
            routes=tuple(self._routes(state=0)),
            failover_routes={
                market.names[lost]: tuple(self._routes(state))
                for state, lost in enumerate(market.problem.losses)
                if lost is not None and regions[lost].gpus
            },
            warnings=tuple(self._warnings()),
        )

    def _region(self, region: int) -> RegionPlan:
        market, placement, alone = self.market, self.placement, self.alone[region]
        homes = [pool.region for pool in market.problem.pools]
        pools = [self._pool(at) for at, home in enumerate(homes) if home == region and placement.running[:, at].any()]
        gpus_by_hour = tuple(sum(pool.gpus_by_hour[hour] for pool in pools) for hour in range(len(market.demand)))
        # A region without GPUs takes its verdict from those that serve its users.
        hosts = {region} if pools else {home for at, home in enumerate(homes) if placement.flows[..., region, at].any()}
        replays = [self._confirmation(*each) for each in self.replayed if homes[each.load.pool] in hosts]
        return RegionPlan(
            name=market.names[region],
            gpus=max(gpus_by_hour),
            reserved_gpus=sum(pool.reserved_gpus for pool in pools),
            cost_per_month=round(sum(pool.cost_per_month for pool in pools), 2),
            standalone_cost_per_month=None if alone is None else round(alone.cost_per_month, 2),
            verdict=worst_verdict(replay.verdict for replay in replays),
            demand_per_s=_rates(market.demand[:, region]),
            gpus_by_hour=gpus_by_hour,
            pools=tuple(pools),
            replays=tuple(replays) if pools else (),
        )

    def _pool(self, position: int) -> PoolPlan:
        market, placement = self.market, self.placement
        pool, running = market.problem.pools[position], placement.running[:, position]
        curve, reserved = market.curves[pool.offer.gpu], int(placement.reserved[position])
        flows = placement.flows[..., position]
        scenario = changed(market.loads.scenario, curve.fleet(1).settings)
        commands = launch_commands(scenario, resolve_fleet(scenario, market.loads.traffic))
        return PoolPlan(
            gpu=pool.offer.gpu,
            **asdict(curve.parallelism),
            gpus=int(running.max()) * pool.unit.gpus,
            reserved_gpus=reserved * pool.unit.gpus,
            quota=pool.offer.quota,
            on_demand_price=pool.offer.on_demand,
            reserved_price=pool.offer.reserved,
            cost_per_month=round(pool.cost_per_month(reserved, running), 2),
            gpus_by_hour=tuple((running * pool.unit.gpus).tolist()),
            replicas_by_hour=tuple((running * pool.unit.replicas).tolist()),
            load_per_s=_rates(flows[:, 0].sum(axis=1)),
            capacity_per_s=_rates(pool.capacities(flows, running)[:, 0]),
            launch=commands.get("colocated"),
            launch_commands=commands,
        )

    def _confirmation(self, load: _PoolHour, scenario: Scenario, result: ReplayResult) -> Confirmation:
        return Confirmation(
            gpu=self.market.problem.pools[load.pool].offer.gpu,
            hour=load.hour,
            lost_region=None if load.lost is None else self.market.names[load.lost],
            replicas=load.replicas,
            rate_per_s=round(load.rate, 6),
            round_trip_ms=load.round_trip_ns / NS_PER_MS,
            verdict=result.lasting_verdict(),
            flags=tuple(as_flags(flatten(as_replayed(scenario, result)))),
            result=result,
        )

    def _routes(self, state: int) -> Iterator[Route]:
        market, flows = self.market, self.placement.flows[:, state]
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

    def _needs_at_error_ends(self) -> tuple[_Needs | None, _Needs | None]:
        """Estimate what the same routing takes, with no quotas, at the fast and slow end of the model's error."""
        market, placement = self.market, self.placement
        uses: list[tuple[str, int, int]] = []
        for position, pool in enumerate(market.problem.pools):
            if origins := np.flatnonzero(placement.flows[..., position].any(axis=(0, 1))).tolist():
                replicas = int(placement.running[:, position].max()) * pool.unit.replicas
                uses.append((pool.offer.gpu, max(pool.reach[origin] for origin in origins), replicas))
        # Each GPU type is simulated once: for its largest pool at the farthest reach at which it is used.
        tasks = {gpu: (market.curves[gpu], market.loads, reach, replicas) for gpu, reach, replicas in sorted(uses)}
        fast, slow = zip(*run_each(_shares_at_error_ends, tasks.values(), "GPU types"), strict=True)
        return self._needs(dict(zip(tasks, fast, strict=True))), self._needs(dict(zip(tasks, slow, strict=True)))

    def _needs(self, shares: dict[str, float]) -> _Needs | None:
        """Size the pools if each GPU type has this share of its capacity. Return None if one has none at any size."""
        if not all(shares.values()):
            return None
        gpus, cost = np.zeros(len(self.placement.running), np.int64), 0.0
        for position, pool in enumerate(self.market.problem.pools):
            units, flows = np.zeros_like(gpus), self.placement.flows[..., position]
            for hour, state in np.argwhere(flows.any(axis=2)):
                capacity = pool.capacity_for(flows[hour, state])
                load = flows[hour, state].sum() / shares[pool.offer.gpu] * (1 - 1e-4)
                past_quota = math.ceil(load / capacity[-1] * pool.most_units)
                units[hour] = max(units[hour], np.searchsorted(capacity, load) if load <= capacity[-1] else past_quota)
            reserved = pool.units_to_reserve(units)
            gpus += np.maximum(units, reserved) * pool.unit.gpus
            cost += pool.cost_per_month(reserved, units)
        return _Needs(int(gpus.max()), round(cost, 2))

    def _warnings(self) -> Iterator[str]:
        results = [each.result for each in self.replayed]
        yield from dict.fromkeys(warning for result in results for warning in result.warnings)
        yield from dict.fromkeys(warning for result in results for warning in rank_routing_warnings(result))
        if not all(result.holds_worst_five_minutes() for result in results):
            yield "A replay holds the limits as a whole, but not in its worst five minutes. --slo-window 5m holds them."
        for pool, running in zip(self.market.problem.pools, self.placement.running.T, strict=True):
            offer, gpus = pool.offer, self.market.curves[pool.offer.gpu].parallelism.gpus
            if running.any() and (offer.gpus_per_node or gpus) < gpus:
                yield (
                    f"In {offer.region}, a replica of {gpus} x {offer.gpu} spans nodes, but is timed as if it were in "
                    f"one. --tp {offer.gpus_per_node} keeps it within one."
                )
        yield from missing_limit_warnings(results[0])
        if not any(check.metric in TRAVELLING for check in results[0].limits):
            yield "No limit counts round trips, so traffic may be sent any distance."


def _shares_at_error_ends(task: tuple[Curve, Loads, int, int]) -> tuple[float, float]:
    curve, pool = task[0], task[1:]
    return curve.share_at_error("fast", *pool), curve.share_at_error("slow", *pool)


def _how_sure(verdict: Verdict, cost: float, bound: float, repairs: int) -> str:
    if verdict != "pass":
        return f"A replay still misses after {format_count(repairs, 'repair')}. Loosen the SLO, or add --min-headroom."
    if cost - bound <= _PROVEN_GAP * cost:
        return "No placement is cheaper at the simulated capacities, and every replay passes."
    return f"No placement is over {1 - bound / cost:.1%} cheaper at the simulated capacities, and every replay passes."


def _bare_result(market: Market, repairs: int, notes: Sequence[str]) -> RegionsResult:
    """Return a failed result with what holds whether or not there is a placement."""
    capacities = (
        Capacity(
            gpu=gpu,
            **asdict(curve.parallelism),
            round_trip_ms=reach_ns / NS_PER_MS,
            replicas=curve.counts,
            rates_per_s=_rates(rates[list(curve.counts)]),
        )
        for gpu, curve in market.curves.items()
        for reach_ns, rates in zip(curve.reaches_ns, curve.capacity, strict=True)
    )
    return RegionsResult(
        verdict="fail",
        reason="",
        survive_region_loss=market.geography.survive_region_loss,
        hours=len(market.demand),
        capacities=tuple(capacities),
        repairs=repairs,
        time_zone=market.geography.time_zone,
        assumptions=tuple(_assumptions(market)),
        notes=(*notes, *_notes(market)),
        scenario=changed(market.loads.scenario, {"workload.rate": None}),
    )


def _notes(market: Market) -> Iterator[str]:
    if market.loads.traffic.recorded is not None:
        yield from market.loads.traffic.recorded.notes
    for gpu, curve in market.curves.items():
        offers = [offer for offer in market.geography.offers if offer.gpu == gpu]
        if any(curve.reach_of(trip_ns) is None for offer in offers for trip_ns in market.senders(offer).values()):
            yield f"On {gpu} the SLO rules out round trips over {format_ms(curve.max_slack_ns / NS_PER_MS)}."
    unknown = [
        f"{one.name} and {other.name}"
        for one, other in combinations(market.geography.regions, 2)
        if other.name not in one.round_trip_ns and (other.name in one.may_use or one.name in other.may_use)
    ]
    if unknown:
        more = f"; and {len(unknown) - _LISTED_PAIRS} more pairs" * (len(unknown) > _LISTED_PAIRS)
        yield f"With no round trip given, nothing is sent between {'; '.join(unknown[:_LISTED_PAIRS])}{more}."


def _assumptions(market: Market) -> Iterator[str]:
    traffic = market.loads.traffic
    if traffic.recorded is None:
        yield f"{traffic.workload.arrival} arrivals at a steady rate within each hour (--min-headroom allows for more)"
    else:
        yield "every region and hour has the trace's shape, scaled to its rate"
    if len(market.demand) > 1:
        yield f"the {len(market.demand)} hours repeat all month"
        yield "on-demand GPUs are there when wanted, with no cold start between hours"
    if market.geography.survive_region_loss:
        yield "a lost region's users move at once to GPUs that already run"
    yield "no charge for traffic between regions"
    yield "colocated replicas"
    resolved = next((curve.layout.resolved for curve in market.curves.values()), None)
    if resolved and resolved.calibrated is not None:
        yield f"{resolved.prefill_pool.server.engine} defaults (--engine)"
    if not traffic.sample.tells_of_reuse:
        yield "no prefix reuse"


def _rates(rates: Floats) -> tuple[float, ...]:
    return tuple(np.round(rates, 6).tolist())
