"""The regional plan: a placement that is replayed where it is likeliest to fail, and repaired until it holds.

The structs' field names are the JSON keys, and rates are by hour.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import combinations
from operator import call
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from fleetfit.analysis.verdicts import Verdict, worst_verdict
from fleetfit.deploy import launch_commands, rank_routing_warnings
from fleetfit.execution import run_each
from fleetfit.hardware import ModelError, Parallelism
from fleetfit.planning.explain import missing_limit_warnings
from fleetfit.planning.regions.capacity import TRAVELLING, Loads
from fleetfit.planning.regions.market import Market, PoolHour, Replayed
from fleetfit.planning.regions.placement import Placement, Solved
from fleetfit.planning.shortlist import as_replayed
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.prices import Geography
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.results import ReplayResult, Result
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, format_count, format_ms
from fleetfit.workload.trace import Floats

_MAX_REPAIRS = 12
# A pool that missed is trusted with this much less than it was sent, and with less still at each further repair.
_REPAIR_STEP = 0.02
# A placement within this share of the lower bound is called the cheapest.
_PROVEN_GAP = 1e-4
_LISTED_PAIRS = 4


class _Replica(Struct, frozen=True, kw_only=True):
    gpu: str
    tp: int
    dp: int
    pp: int
    ep: bool

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.dp, self.pp, self.ep)


class PoolPlan(_Replica, frozen=True, kw_only=True):
    """The replicas of one GPU type in one region."""

    # This is for its fullest hour. Counts include the reserved GPUs, and those that only fill a node.
    gpus: int
    reserved_gpus: int
    quota: int | None
    # These are for one GPU for an hour.
    on_demand_price: float | None
    reserved_price: float | None
    cost_per_month: float
    gpus_by_hour: tuple[int, ...]
    replicas_by_hour: tuple[int, ...]
    load_per_s: tuple[float, ...]
    capacity_per_s: tuple[float, ...]
    launch: str | None
    # Like a plan's `launch`, this has that command and those for a replica's other nodes.
    launch_commands: dict[str, str]


class Confirmation(Struct, frozen=True, kw_only=True):
    """One pool in one hour, replayed. The limits of `result` are the SLO's, less the round trip."""

    gpu: str
    hour: int
    lost_region: str | None
    replicas: int
    rate_per_s: float
    round_trip_ms: float
    verdict: Verdict
    flags: tuple[str, ...]
    result: ReplayResult


class RegionPlan(Struct, frozen=True, kw_only=True):
    name: str
    # This is for its fullest hour.
    gpus: int
    reserved_gpus: int
    cost_per_month: float
    # This is None if the region cannot serve its users alone.
    standalone_cost_per_month: float | None
    # This is the worst verdict of its own replays or, if it has no GPUs, of the regions that serve its users.
    verdict: Verdict
    demand_per_s: tuple[float, ...]
    gpus_by_hour: tuple[int, ...]
    pools: tuple[PoolPlan, ...]
    replays: tuple[Confirmation, ...]


class Route(Struct, frozen=True, kw_only=True):
    """What the users of `origin` send to `region`."""

    origin: str
    region: str
    round_trip_ms: float
    rates_per_s: tuple[float, ...]
    # This is the share of all that they send.
    share: float


class Capacity(_Replica, frozen=True, kw_only=True):
    """What a pool of one GPU type carries while leaving room for a round trip, at the sizes that were simulated."""

    round_trip_ms: float
    replicas: tuple[int, ...]
    rates_per_s: tuple[float, ...]


class RegionsResult(Struct, Result, frozen=True, kw_only=True):
    """Without a plan, `regions` is empty, and `reason` and `blockers` say why."""

    format: int = FORMAT
    verdict: Verdict
    reason: str
    blockers: tuple[str, ...] = ()
    cost_per_month: float | None = None
    standalone_cost_per_month: float | None = None
    # No placement costs less, given the simulated capacities.
    lower_bound_per_month: float | None = None
    # The most GPUs that run at once, in all regions together.
    peak_gpus: int | None = None
    # These are estimates for steps that are faster, or slower, by the model's error. None means no number is enough.
    gpus_range: tuple[int | None, int | None] = (None, None)
    cost_range_per_month: tuple[float | None, float | None] = (None, None)
    calibrated: bool | None = None
    model_error: ModelError | None = None
    survive_region_loss: bool
    hours: int
    # Hour 0 is midnight in this zone, if the file names one.
    time_zone: str | None = None
    regions: tuple[RegionPlan, ...] = ()
    routes: tuple[Route, ...] = ()
    # The key is the region that is lost.
    failover_routes: dict[str, tuple[Route, ...]] = {}
    capacities: tuple[Capacity, ...]
    # How often a replay missed, and the problem was solved again.
    repairs: int
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    scenario: Scenario


def plan_regions(scenario: Scenario, geography: Geography, progress: Progress, notes: Sequence[str]) -> RegionsResult:
    market, left_out = Market.measured(geography, Loads.of(scenario, progress)).without_hopeful_offers()
    notes = (*notes, *left_out)
    earlier, replays, repairs = dict[int | None, Solved](), dict[str, ReplayResult](), 0
    while (shortfall := market.shortfall) is None:
        solved, alone = market.place(earlier)
        replayed = market.replay_hardest_hours(solved.placement, replays)
        missed = [each.load for each in replayed if each.result.lasting_verdict() != "pass"]
        if not missed or repairs == _MAX_REPAIRS:
            progress("allowing for the model's error")
            return _Summary(market, solved.placement, alone, replayed).result(solved.lower_bound, repairs, notes)
        repairs += 1
        routes = [(pool.offer, pool.reach) for pool in market.problem.pools]
        market = market.with_lower_capacities(missed, 1 - repairs * _REPAIR_STEP)
        # A repair may take a pool or a route away, and then the earlier solutions no longer fit.
        if routes != [(pool.offer, pool.reach) for pool in market.problem.pools]:
            earlier.clear()
    reason, blockers = market.explain_shortfall(shortfall)
    failed = _bare_result(market, repairs, notes)
    return structs.replace(failed, reason=" ".join((reason, *blockers)), blockers=blockers)


class _Needs(NamedTuple):
    peak_gpus: int
    cost_per_month: float


@dataclass(frozen=True)
class _Summary:
    """Describes a placement that has been replayed. `alone` has each region's own, where it can serve itself."""

    market: Market
    placement: Placement
    alone: Sequence[Placement | None]
    replayed: Sequence[Replayed]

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
        homes = market.problem.homes.tolist()
        pools = [self._pool(at) for at, home in enumerate(homes) if home == region and placement.running[:, at].any()]
        gpus_by_hour = tuple(sum(pool.gpus_by_hour[hour] for pool in pools) for hour in range(len(market.demand)))
        # A region without GPUs takes its verdict from those that serve its users.
        hosts = {region} if pools else {home for at, home in enumerate(homes) if placement.flows[..., region, at].any()}
        replays = [self._confirmation(*each) for each in self.replayed if each.load.pool.region in hosts]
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

    def _confirmation(self, load: PoolHour, scenario: Scenario, result: ReplayResult) -> Confirmation:
        return Confirmation(
            gpu=load.pool.offer.gpu,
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
        for origin, name in enumerate(market.names):
            for region, host in enumerate(market.names):
                rates = flows[:, origin, market.problem.homes == region].sum(axis=1)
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
        tasks = {
            gpu: partial(market.curves[gpu].shares_at_error, market.loads, reach, replicas)
            for gpu, reach, replicas in sorted(uses)
        }
        fast, slow = zip(*run_each(call, tasks.values(), "GPU types"), strict=True)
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
