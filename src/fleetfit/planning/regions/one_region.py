"""The cheapest placement for one region alone, from a table of every mix of its pools."""

import math

import numpy as np

from fleetfit.planning.regions.problem import Placement, Problem

_MOST_CELLS = 20_000_000


def cheapest_by_table(problem: Problem, region: int) -> Placement | None:
    """The problem has a solution, and no other region has demand. None if the table would be too large.

    A baseline that a search left short of its best would flatter the plan, and the solver is slow to prove this one.
    """
    pools, demand = problem.pools, problem.demand[:, region]
    flows = np.zeros((len(demand), 1, problem.demand.shape[1], len(pools)))
    if not demand.any():
        return Placement.carrying(problem, flows)
    curves = [pool.capacity[pool.reach[region]] for pool in pools]
    curves = [curve[: np.searchsorted(curve, demand.max()) + 1] for curve in curves]
    if math.prod(map(len, curves)) * len(demand) > _MOST_CELLS:
        return None
    # Each has one axis for each pool, along which its units rise.
    units = np.ix_(*(np.arange(len(curve)) for curve in curves))
    capacity = sum(curve[count] for curve, count in zip(curves, units, strict=True))
    on_demand = sum(pool.on_demand_month * count for pool, count in zip(pools, units, strict=True))
    costs = [np.where(capacity >= rate * (1 - 1e-7), on_demand, math.inf) for rate in demand]

    by_reserved = np.zeros(costs[0].shape)
    for cost in costs:
        for axis, pool in enumerate(pools):
            if pool.offer.on_demand:
                cost = np.flip(np.minimum.accumulate(np.flip(cost, axis), axis), axis)
        by_reserved += (cost - on_demand) / len(demand)
    for pool, count in zip(pools, units, strict=True):
        by_reserved += pool.reserved_month * count if pool.offer.reserved else np.where(count > 0, math.inf, 0)
    reserved = np.unravel_index(by_reserved.argmin(), by_reserved.shape)

    allowed = tuple(
        slice(held, None if pool.offer.on_demand else held + 1) for pool, held in zip(pools, reserved, strict=True)
    )
    for hour in np.flatnonzero(demand):
        running = np.add(reserved, np.unravel_index(costs[hour][allowed].argmin(), costs[hour][allowed].shape))
        rates = np.array([curve[count] for curve, count in zip(curves, running, strict=True)])
        flows[hour, 0, region] = demand[hour] * rates / rates.sum()
    return Placement.carrying(problem, flows)
