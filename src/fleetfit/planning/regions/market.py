"""Regions, offers and measured capacities, put together as a placement problem."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.errors import InputError, unknown_name
from fleetfit.execution import run_each
from fleetfit.files import FilePath
from fleetfit.hardware import load_gpu
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED, Fleet
from fleetfit.planning.regions.capacity import Curve, GpuQuestion, Loads, RateSearch, Refusal, measure, on_gpu
from fleetfit.planning.regions.placement import TOLERANCE, Placement, Pool, Problem, Unit, route, solve
from fleetfit.scenario.keys import changed
from fleetfit.scenario.loading import example_path
from fleetfit.scenario.overrides import is_split
from fleetfit.scenario.parsing import SESSION, parse_limit
from fleetfit.scenario.prices import Offer
from fleetfit.scenario.regions import Geography, RegionsFile
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.profiles import with_profile
from fleetfit.simulation.resolve import completed
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, format_count, format_ms, format_number

_FROM_DEMAND = "each region's demand sets the rate. Leave this out; --load-scale multiplies all demand."
_FROM_OFFERS = "the regions file's [[offers]] set the prices. Leave this out."
# By setting, or by its table.
_REFUSED = {
    "workload.rate": _FROM_DEMAND,
    "workload.hourly_rates": _FROM_DEMAND,
    "workload.users": _FROM_DEMAND,
    "workload.concurrency": _FROM_DEMAND,
    "workload.time_scale": _FROM_DEMAND,
    "hardware.gpu_price": _FROM_OFFERS,
    "cost": _FROM_OFFERS,
    "workload.one_off": "a region's demand lasts. Leave this out; `plan` takes it.",
    "scaling": "`regions` sizes each hour on its own. Leave this out; `plan --by` and `replay` take it.",
    "slo.spare": "`regions` keeps no spare replicas. Use --min-headroom or --survive-region-loss.",
    "fleet.replicas": "`regions` chooses the replica counts. Leave this out, and cap them with an offer's quota.",
}


class Question(NamedTuple):
    path: Path
    scenario: Scenario
    geography: Geography
    notes: list[str]


def read_question(
    source: FilePath | None, example: str | None, survive_region_loss: bool | None, settings: Mapping[str, object]
) -> Question:
    if (source is None) == (example is None):
        raise InputError("give either a regions file or --example three-regions. docs/regions.md describes the file.")
    file = RegionsFile(example_path(str(example), "regions") if source is None else Path(source))
    given = with_profile(file.scenario(settings, _refusal))
    workload, hardware = given.workload, given.hardware
    # Any rate will do: it keeps the bundled default's traffic out, and each simulation sets its own.
    shape: dict[str, Any] = {"workload.rate": 1.0}
    if workload.trace:
        shape = {} if workload.count or workload.duration else {"workload.busiest": workload.busiest or "1h"}
    scenario, notes = completed(changed(given, shape | {"workload.load_scale": 1.0}), planning=True)
    scenario = changed(scenario, {"hardware.gpu": None})

    def gpu_name(name: str) -> str:
        if hardware.step_time:
            return name
        return load_gpu(str(file.path.parent / name) if name.lower().endswith(".toml") else name).name

    geography = file.geography(gpu_name)
    offers = geography.offers
    if hardware.gpu:
        wanted = [
            name.strip() if hardware.step_time else load_gpu(name.strip()).name for name in hardware.gpu.split(",")
        ]
        offered = dict.fromkeys(offer.gpu for offer in offers)
        if missing := [name for name in wanted if name not in offered]:
            raise InputError(f"{file.path}: {unknown_name('offer of the GPU', missing[0], offered, 'Or add one.')}")
        if others := [name for name in offered if name not in wanted]:
            notes.append(f"Offers of {', '.join(others)} are left out, as --gpu or the profile names other types.")
        offers = tuple(offer for offer in offers if offer.gpu in wanted)
    if given.server.kv_tokens and not hardware.step_time and len({offer.gpu for offer in offers}) > 1:
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")
    if workload.load_scale != 1:
        notes.append(f"All demand is multiplied by {workload.load_scale:g}.")
    regions = tuple(
        structs.replace(region, demand=tuple(rate * workload.load_scale for rate in region.demand))
        for region in geography.regions
    )
    survive = geography.survive_region_loss if survive_region_loss is None else survive_region_loss
    return Question(file.path, scenario, Geography(regions=regions, offers=offers, survive_region_loss=survive), notes)


def _refusal(key: str, value: Any) -> str | None:
    if is_split(key, value):
        return "`regions` places colocated replicas only. Leave this out; `plan` sizes a split fleet."
    if key == "slo.limits" and any(parse_limit(text).metric == SESSION for text in value):
        return "a round trip is counted for each request, not each session. Limit ttft or e2e instead."
    return _REFUSED.get(key) or _REFUSED.get(key.partition(".")[0])


@dataclass(frozen=True, eq=False)
class Market:
    geography: Geography
    loads: Loads
    progress: Progress
    # By GPU type: its capacities, or why it is of no use.
    curves: dict[str, Curve]
    refusals: dict[str, Refusal]

    @classmethod
    def measured(cls, geography: Geography, loads: Loads, progress: Progress) -> "Market":
        market = cls(geography, loads, progress, {}, {})
        questions = list(market._questions())
        answers = dict(
            zip((question.gpu for question in questions), run_each(measure, questions, "GPU types"), strict=True)
        )
        return replace(
            market,
            curves={gpu: curve for gpu, curve in answers.items() if isinstance(curve, Curve)},
            refusals={gpu: reason for gpu, reason in answers.items() if isinstance(reason, Refusal)},
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(region.name for region in self.geography.regions)

    @cached_property
    def demand(self) -> Floats:
        return np.array([region.demand for region in self.geography.regions]).T

    @cached_property
    def problem(self) -> Problem:
        round_trips_ns = [[region.round_trip_ns.get(to, 0) for to in self.names] for region in self.geography.regions]
        pools = tuple(pool for offer in self.geography.offers if (pool := self.pool(offer)))
        return Problem(self.demand, np.array(round_trips_ns) / NS_PER_MS, pools, self.geography.survive_region_loss)

    def senders(self, offer: Offer) -> dict[int, int]:
        """The round trip of each region that has demand, and may send it there."""
        return {
            origin: region.round_trip_ns[offer.region]
            for origin, region in enumerate(self.geography.regions)
            if any(region.demand) and offer.region in region.may_use and offer.region in region.round_trip_ns
        }

    def most_gpus(self, offer: Offer) -> int:
        most = self.loads.scenario.fleet.max_gpus
        return most if offer.quota is None else min(most, offer.quota)

    def pool(self, offer: Offer) -> Pool | None:
        """None if it could serve no one."""
        curve = self.curves.get(offer.gpu)
        if curve is None:
            return None
        unit = Unit.of(offer.gpus_per_node, curve.tp)
        capacity = curve.capacity[:, :: unit.replicas][:, : self.most_gpus(offer) // unit.gpus + 1]
        rows = {origin: curve.reach_of(trip_ns) for origin, trip_ns in self.senders(offer).items()}
        reach = {origin: row for origin, row in rows.items() if row is not None and capacity[row, -1] > 0}
        return Pool(self.names.index(str(offer.region)), offer, unit, capacity, reach) if reach else None

    def _questions(self) -> Iterator[GpuQuestion]:
        usual_rate = float(self.demand[:, self.demand.any(axis=0)].mean())
        for gpu in dict.fromkeys(offer.gpu for offer in self.geography.offers):
            offers = [offer for offer in self.geography.offers if offer.gpu == gpu and self.senders(offer)]
            if most_gpus := max(map(self.most_gpus, offers), default=0):
                senders = [self.senders(offer) for offer in offers]
                trips_ns = tuple(trip_ns for trips in senders for trip_ns in trips.values())
                most_rate = max(float(self.demand[:, list(trips)].sum(axis=1).max()) for trips in senders)
                scenario = on_gpu(self.loads.scenario, gpu)
                yield GpuQuestion(self.loads, gpu, scenario, trips_ns, most_gpus, most_rate, usual_rate, self.progress)


class Shortfall(NamedTuple):
    hour: int
    lost: int | None
    # Requests a second, by region, with every pool at its quota.
    unserved: Floats
    flows: Floats


def worst_shortfall(problem: Problem) -> Shortfall | None:
    """None if the problem has a solution."""
    demand = problem.demand
    most = np.array([pool.most_units for pool in problem.pools], np.int64)
    # An hour can be served if one that is as busy in every region can.
    _, hours = np.unique(demand, axis=0, return_index=True)
    peaks = [hour for hour in sorted(hours) if (demand[hours] >= demand[hour]).all(axis=1).sum() == 1]
    for lost in problem.losses:
        shortfalls = []
        for hour in peaks:
            flows = route(problem, demand[hour], most, lost)
            unserved = demand[hour] - flows.sum(axis=1)
            unserved[unserved <= 5 * TOLERANCE * demand[hour]] = 0
            shortfalls.append(Shortfall(int(hour), lost, unserved, flows))
        worst = max(shortfalls, key=lambda shortfall: shortfall.unserved.sum())
        if worst.unserved.any():
            return worst
    return None


def explain(market: Market, shortfall: Shortfall) -> tuple[str, tuple[str, ...]]:
    """What cannot be served, and each thing that blocks it."""
    names, pools = market.names, market.problem.pools
    short = [int(origin) for origin in np.flatnonzero(shortfall.unserved)]
    reason = (
        f"At hour {shortfall.hour}{'' if shortfall.lost is None else f', with {names[shortfall.lost]} lost'}, "
        f"{format_number(shortfall.unserved.sum())} of the {format_number(market.demand[shortfall.hour, short].sum())} "
        f"requests a second from {', '.join(names[origin] for origin in short)} cannot be served."
    )
    # Whoever shares a pool with those who are short could make room for them, if only they could go elsewhere.
    blockers: dict[str, None] = {}
    for origin in short:
        blockers |= dict.fromkeys(_blockers(market, origin, shortfall.lost))
        shared = [at for at, pool in enumerate(pools) if origin in pool.reach]
        short += [int(other) for other in np.flatnonzero(shortfall.flows[:, shared].any(axis=1)) if other not in short]
    return reason, tuple(sorted(blockers, key=lambda text: not text.startswith("Quota")))


def _blockers(market: Market, origin: int, lost: int | None) -> Iterator[str]:
    region = market.geography.regions[origin]
    offers = [offer for offer in market.geography.offers if lost is None or offer.region != market.names[lost]]
    if not offers:
        yield "Offers: no other region has any."
    barred = dict.fromkeys(str(offer.region) for offer in offers if offer.region not in region.may_use)
    if barred:
        yield f"Rule: may_use keeps the traffic of {region.name} out of {', '.join(barred)}."
    for offer in offers:
        if offer.region in barred:
            continue
        if offer.region not in region.round_trip_ns:
            yield f"Route: no round trip is given from {region.name} to {offer.region}."
        else:
            yield _limit_of(market, offer, origin)


def _limit_of(market: Market, offer: Offer, origin: int) -> str:
    trip_ns, most_gpus = market.senders(offer)[origin], market.most_gpus(offer)
    quota = (
        f"Quota: {offer.region} allows {most_gpus:,} x {offer.gpu}{'' if most_gpus == offer.quota else ' (--max-gpus)'}"
    )
    if not most_gpus:
        return f"{quota}."
    path = f"from {market.names[origin]} to {offer.region}"
    if refusal := market.refusals.get(offer.gpu):
        where = f" {path}" if trip_ns and refusal.kind == "Latency" else ""
        return f"{refusal.kind}: on {offer.gpu}{where}, {refusal.reason}."
    curve, pool = market.curves[offer.gpu], market.pool(offer)
    if pool is not None and origin in pool.reach:
        rate = pool.capacity[pool.reach[origin], -1]
        travelling = f" with a round trip of {format_ms(trip_ns / NS_PER_MS)}" if rate < pool.capacity[0, -1] else ""
        return f"{quota}, enough for {format_number(rate)} requests a second{travelling}."
    if (unit_gpus := Unit.of(offer.gpus_per_node, curve.tp).gpus) > most_gpus:
        return f"{quota}, and the least that can be rented and used is {format_count(unit_gpus, 'GPU')}."
    trip = format_ms(trip_ns / NS_PER_MS)
    if trip_ns <= curve.spare_ns:
        return f"{quota}, too few to hold the SLO at any load{f' with a round trip of {trip}' if trip_ns else ''}."
    room = format_ms(curve.spare_ns / NS_PER_MS)
    return f"Latency: the round trip {path} is {trip}, and on {offer.gpu} the SLO leaves room for at most {room}."


_MOST_REPLICAS = 4
_PRECISION = 0.04


class Needs(NamedTuple):
    peak_gpus: int
    cost_per_month: float


def needs_at_ends(market: Market, placement: Placement) -> tuple[Needs | None, Needs | None]:
    """An estimate, with the same routing and no quotas. None: some pool would miss the SLO at any size."""
    usage: dict[tuple[str, int], int] = {}
    for position, pool in enumerate(market.problem.pools):
        if origins := np.flatnonzero(placement.flows[..., position].any(axis=(0, 1))).tolist():
            key = pool.offer.gpu, max(pool.reach[origin] for origin in origins)
            usage[key] = max(usage.get(key, 0), int(placement.running[:, position].max()) * pool.unit.replicas)
    # Each GPU type is simulated once, at the farthest reach at which it is used.
    tasks = {
        gpu: (market.loads, market.curves[gpu], reach, count, market.progress)
        for (gpu, reach), count in sorted(usage.items())
    }
    shares = dict(zip(tasks, run_each(shares_of_capacity, tasks.values(), "GPU types"), strict=True))
    fast, slow = (_needs(market, placement, {gpu: ends[end] for gpu, ends in shares.items()}) for end in (0, 1))
    return fast, slow


def shares_of_capacity(task: tuple[Loads, Curve, int, int, Progress]) -> tuple[float, float]:
    """As in `plan`, TPOT's error applies to every limit, and TTFT's to its own as well."""
    loads, curve, reach, replicas, progress = task
    error = curve.layout.setup.model_error
    if error is None:
        return 1, 1
    count = max(count for count in curve.counts if count <= min(replicas, _MOST_REPLICAS))
    count = next(other for other in curve.counts if other >= count and curve.capacity[reach, other] > 0)
    usual = float(curve.capacity[reach, count])

    def share(factor: float, loads: Loads, most: float) -> float:
        spec = Fleet(curve.layout.at_speed(factor), (count,)).spec
        search = RateSearch(
            loads,
            spec,
            curve.lifetime_s * factor,
            most * usual,
            lambda line: progress(f"allowing for the model's error: {line}"),
        )
        return search.capacity(curve.reaches_ns[reach], usual / factor**1.5, step=1.12, precision=_PRECISION) / usual

    slow = share(error.tpot.high, loads, 1)
    ttft_limits = tuple(text for text in loads.scenario.slo.limits if parse_limit(text).metric == "ttft")
    if slow and ttft_limits and error.ttft.high > error.tpot.high:
        slow = share(
            error.ttft.high, replace(loads, scenario=changed(loads.scenario, {"slo.limits": ttft_limits})), slow
        )
    return max(1, share(error.tpot.low, loads, 4)), slow


def _needs(market: Market, placement: Placement, shares: dict[str, float]) -> Needs | None:
    if not all(shares.values()):
        return None
    gpus, cost = np.zeros(len(placement.running), np.int64), 0.0
    for position, pool in enumerate(market.problem.pools):
        units = np.zeros(len(gpus), np.int64)
        for hour, state in np.argwhere(placement.flows[..., position].any(axis=2)):
            flows = placement.flows[hour, state, :, position]
            capacity, load = pool.capacity_for(flows), flows.sum() / shares[pool.offer.gpu] * (1 - 1e-4)
            beyond_quota = math.ceil(load / capacity[-1] * pool.most_units)
            units[hour] = max(units[hour], np.searchsorted(capacity, load) if load <= capacity[-1] else beyond_quota)
        reserved = pool.best_reserved(units)
        gpus += np.maximum(units, reserved) * pool.unit.gpus
        cost += pool.cost_per_month(reserved, units)
    return Needs(int(gpus.max()), round(cost, 2))


def without_hopeful_offers(market: Market) -> tuple[Market, list[str]]:
    """With a note on each offer that only its optimism would have rented. What stays is sized as simulated."""
    doubted = {gpu: curve for gpu, curve in market.curves.items() if not curve.layout.setup.is_well_measured}
    if not doubted or len(market.curves) == 1:
        return market, []
    hoped = [offer for offer in _rented(market) if offer.gpu in doubted]
    if not hoped:
        return market, []
    slowed = {}
    for gpu, curve in doubted.items():
        if curve.capacity.any():
            _, share = shares_of_capacity((market.loads, curve, 0, curve.counts[-1], market.progress))
            slowed[gpu] = replace(curve, capacity=share * curve.capacity)
    safe = _rented(replace(market, curves=market.curves | slowed))
    if not safe:
        return market, []  # The demand cannot be served without that hope.
    offers = tuple(offer for offer in market.geography.offers if offer.gpu not in doubted or offer in safe)
    notes = [
        f"{offer.gpu} in {offer.region} is worth measuring: it is cheaper as simulated, but not at the slow end of "
        "its range, so it is left out."
        for offer in hoped
        if offer not in safe
    ]
    return replace(market, geography=structs.replace(market.geography, offers=offers)), notes


def _rented(market: Market) -> list[Offer]:
    problem = market.problem
    if worst_shortfall(problem):
        return []
    running = solve(problem, None, market.progress).placement.running
    return [pool.offer for pool, units in zip(problem.pools, running.T, strict=True) if units.any()]
