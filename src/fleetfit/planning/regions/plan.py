"""Replays of the hours that a placement is likeliest to fail in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.verdicts import Verdict, worst_verdict
from fleetfit.deploy.launch import launch_commands
from fleetfit.execution import run_each
from fleetfit.planning.candidates import Fleet
from fleetfit.planning.explain import unlimited_warnings
from fleetfit.planning.regions.capacity import TRAVELLING, Loads, tightened
from fleetfit.planning.regions.market import (
    Market,
    Shortfall,
    explain,
    needs_at_ends,
    without_hopeful_offers,
    worst_shortfall,
)
from fleetfit.planning.regions.placement import Placement, Problem, Solved, cheapest_by_table, route, solve
from fleetfit.planning.regions.results import Capacity, Confirmation, PoolPlan, RegionPlan, RegionsResult, Route
from fleetfit.planning.shortlist import as_replayed, confirming_replay
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.regions import Geography
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolve import set_up_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, format_count, format_ms


class Period(NamedTuple):
    """One pool in one hour, perhaps with another region lost."""

    pool: int
    hour: int
    lost: int | None
    replicas: int
    rate: float
    # That of the farthest users that it serves, and the row of its capacity that this comes to.
    round_trip_ns: int
    reach: int


def periods_to_confirm(market: Market, placement: Placement) -> Iterator[Period]:
    """Of each pool: its region's busiest hour, the hour in which it is fullest, and the fullest with a region lost."""
    problem = market.problem
    for position, pool in enumerate(problem.pools):
        flows = placement.flows[..., position]
        loads = flows.sum(axis=2)
        capacities = np.array(
            [
                [pool.capacity_for(state)[units] for state in states]
                for states, units in zip(flows, placement.running[:, position], strict=True)
            ]
        )
        fullness = loads / np.maximum(capacities, 1e-12)
        neighbours = [at for at, other in enumerate(problem.pools) if other.region == pool.region]
        busiest = placement.flows[:, 0][..., neighbours].sum(axis=(1, 2)).argmax()
        moments = [(int(busiest), 0), (int(fullness[:, 0].argmax()), 0)]
        if problem.survive:
            hour, loss = divmod(int(fullness[:, 1:].argmax()), len(problem.losses) - 1)
            moments.append((hour, loss + 1))
        for hour, state in dict.fromkeys(moments):
            if origins := np.flatnonzero(flows[hour, state]).tolist():
                yield Period(
                    pool=position,
                    hour=hour,
                    lost=problem.losses[state],
                    replicas=int(placement.running[hour, position]) * pool.unit.replicas,
                    rate=float(loads[hour, state]),
                    round_trip_ns=max(market.senders(pool.offer)[origin] for origin in origins),
                    reach=max(pool.reach[origin] for origin in origins),
                )


def scenario_of(market: Market, period: Period) -> Scenario:
    """Every request is held to the limits that are left for the farthest users."""
    loads, curve = market.loads, market.curves[market.problem.pools[period.pool].offer.gpu]
    limits = tightened(loads.scenario.slo.limits, period.round_trip_ns)
    return changed(
        loads.at_rate(period.rate), Fleet(curve.layout, (period.replicas,)).settings | {"slo.limits": limits}
    )


def replay(task: tuple[Loads, Scenario, Progress]) -> ReplayResult:
    loads, scenario, progress = task
    simulator = replace(loads.simulator(scenario), progress=lambda line: progress(f"confirming: {line}"))
    return confirming_replay(scenario, simulator).without_requests()


_MOST_REPAIRS = 12
# A pool that missed is trusted with this much less than it was sent, and with less still at each further repair.
_REPAIR_STEP = 0.02


def plan_regions(scenario: Scenario, geography: Geography, progress: Progress, notes: Sequence[str]) -> RegionsResult:
    market, left_out = without_hopeful_offers(Market.measured(geography, Loads.of(scenario), progress))
    return _Planner(market, progress).plan([*notes, *left_out])


class _Planner:
    def __init__(self, market: Market, progress: Progress) -> None:
        self._market, self._progress = market, progress
        self._replays: dict[str, ReplayResult] = {}
        # The last solution: of the whole problem under None, and of each region alone.
        self._solved: dict[int | None, Solved] = {}
        self._pools = market.problem.pools

    def plan(self, notes: Sequence[str]) -> RegionsResult:
        repairs = 0
        while True:
            problem = self._market.problem
            if shortfall := worst_shortfall(problem):
                return no_plan(self._market, shortfall, repairs, notes)
            if [(pool.offer, pool.reach) for pool in problem.pools] != [(old.offer, old.reach) for old in self._pools]:
                self._solved, self._pools = {}, problem.pools
            alone = [self._alone(region) for region in range(len(self._market.names))]
            solved = self._solved[None] = solve(problem, self._solved.get(None), self._progress)
            placement = _near_home(problem, _cheaper(problem, solved.placement, alone))
            replayed = self._confirm(placement)
            missed = [period for period, _, result in replayed if result.lasting_verdict() != "pass"]
            if not missed or repairs == _MOST_REPAIRS:
                self._progress("allowing for the model's error")
                return summarise(self._market, Solved(placement, solved.lower_bound), alone, replayed, repairs, notes)
            repairs += 1
            self._lower(missed, 1 - repairs * _REPAIR_STEP)

    def _alone(self, region: int) -> Placement | None:
        self._progress(f"sizing {self._market.names[region]} alone")
        problem = self._market.problem.alone(region)
        if worst_shortfall(problem):
            return None
        if placement := cheapest_by_table(problem, region):
            return placement
        self._solved[region] = solve(problem, self._solved.get(region))
        return self._solved[region].placement

    def _confirm(self, placement: Placement) -> list["Replayed"]:
        market = self._market
        periods = periods_to_confirm(market, placement)
        scenarios = {period: scenario_of(market, period) for period in periods}
        new = {repr(scenario): scenario for scenario in scenarios.values() if repr(scenario) not in self._replays}
        self._progress(f"confirming with {format_count(len(new), 'replay')}")
        tasks = [(market.loads, scenario, self._progress) for scenario in new.values()]
        results = run_each(replay, tasks, "replays")
        self._replays |= zip(new, results, strict=True)
        return [Replayed(period, scenario, self._replays[repr(scenario)]) for period, scenario in scenarios.items()]

    def _lower(self, missed: Sequence[Period], factor: float) -> None:
        """Pools of one GPU type are alike in every region, so all learn from the miss."""
        curves = dict(self._market.curves)
        for period in missed:
            gpu = self._market.problem.pools[period.pool].offer.gpu
            curves[gpu] = curves[gpu].lowered(period.reach, period.replicas, factor * period.rate)
        self._market = replace(self._market, curves=curves)


def _cheaper(problem: Problem, together: Placement, alone: Sequence[Placement | None]) -> Placement:
    """A search that stopped short must not do worse than leaving every region to itself."""
    parts = [part for part in alone if part is not None]
    if problem.survive or len(parts) < len(alone) or sum(p.cost_per_month for p in parts) > together.cost_per_month:
        return together
    flows = np.zeros_like(together.flows)
    for region, part in enumerate(parts):
        flows[..., [pool.region == region and region in pool.reach for pool in problem.pools]] = part.flows
    return Placement.carrying(problem, flows)


def _near_home(problem: Problem, placement: Placement) -> Placement:
    """The same pools, with no more traffic sent away than they need."""
    flows = [
        [route(problem, demand, running, lost) for lost in problem.losses]
        for demand, running in zip(problem.demand, placement.running, strict=True)
    ]
    return Placement.carrying(problem, np.array(flows))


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
        reason=how_sure(verdict, cost, bound, repairs),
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
        warnings=tuple(warnings(market, placement, results)),
        **_common(market, repairs, (*notes, *left_out(market))),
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
        "assumptions": tuple(assumptions(market)),
        "notes": (*notes, *_notes(market)),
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


_PROVEN_GAP = 1e-4
_LISTED_ROUTES = 4


def how_sure(verdict: Verdict, cost: float, bound: float, repairs: int) -> str:
    if verdict != "pass":
        return f"A replay still misses after {format_count(repairs, 'repair')}. Loosen the SLO, or add --min-headroom."
    if cost - bound <= _PROVEN_GAP * cost:
        return "No placement is cheaper at the simulated capacities, and every replay passes."
    return f"No placement is over {1 - bound / cost:.1%} cheaper at the simulated capacities, and every replay passes."


def warnings(market: Market, placement: Placement, replays: Sequence[ReplayResult]) -> Iterator[str]:
    yield from dict.fromkeys(warning for result in replays for warning in result.warnings)
    if not all(result.holds_worst_five_minutes() for result in replays):
        yield "A replay holds the limits as a whole, but not in its worst five minutes. --slo-window 5m holds them."
    for pool, running in zip(market.problem.pools, placement.running.T, strict=True):
        offer, tp = pool.offer, market.curves[pool.offer.gpu].tp
        if running.any() and 1 < (offer.gpus_per_node or 1) < tp:
            yield (
                f"In {offer.region}, a replica of {tp} x {offer.gpu} spans nodes, but is timed as if it were in one. "
                f"--tp {offer.gpus_per_node} keeps it within one."
            )
    yield from unlimited_warnings(replays[0])
    if not any(check.metric in TRAVELLING for check in replays[0].limits):
        yield "No limit counts round trips, so traffic may be sent any distance."


def left_out(market: Market) -> list[str]:
    return [f"{gpu} is left out: {reason}." for gpu, (_, reason) in market.refusals.items()]


def _notes(market: Market) -> Iterator[str]:
    if market.loads.traffic.recorded is not None:
        yield from market.loads.traffic.recorded.notes
    for gpu, curve in market.curves.items():
        offers = [offer for offer in market.geography.offers if offer.gpu == gpu]
        if any(curve.reach_of(ns) is None for offer in offers for ns in market.senders(offer).values()):
            yield f"On {gpu} the SLO rules out round trips over {format_ms(curve.spare_ns / NS_PER_MS)}."
    unknown = [
        f"{one.name} and {other.name}"
        for one, other in combinations(market.geography.regions, 2)
        if other.name not in one.round_trip_ns and (other.name in one.may_use or one.name in other.may_use)
    ]
    if unknown:
        more = f"; and {len(unknown) - _LISTED_ROUTES} more pairs" * (len(unknown) > _LISTED_ROUTES)
        yield f"With no round trip given, nothing is sent between {'; '.join(unknown[:_LISTED_ROUTES])}{more}."


def assumptions(market: Market) -> Iterator[str]:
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
    for curve in list(market.curves.values())[:1]:
        if curve.layout.setup.calibrated is not None:
            yield f"{curve.layout.setup.pools[0].server.engine} defaults (--engine)"
    if not traffic.sample.tells_of_reuse:
        yield "no prefix reuse"
