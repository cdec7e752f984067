"""Why there is no placement: the quotas, round trips and rules that stand in the way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.planning.regions.market import Market
from fleetfit.planning.regions.problem import TOLERANCE, Problem, Unit
from fleetfit.planning.regions.routing import route
from fleetfit.scenario.prices import Offer
from fleetfit.units import NS_PER_MS, format_count, format_ms, format_number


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
