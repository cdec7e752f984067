"""Where one hour's traffic goes, once the pools have their sizes."""

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.planning.regions.formulation import Supply, add_flows, read_flows
from fleetfit.planning.regions.linear import Programme
from fleetfit.planning.regions.problem import Ints, Problem

_UNSERVED_COST = 10_000
# A region's pools share its load rather than one running full, but no request travels for the sake of that.
_WARM_SHARE = 0.9
_WARM_COST = 0.1


def route(problem: Problem, demand: Floats, running: Ints, lost: int | None) -> Floats:
    """By the users' region and the pool: as much as can be served, and as near home as can be."""
    programme = Programme()
    one = programme.variable(1)
    programme.equal([(one, 1)], 1)
    supplies: list[Supply | None] = []
    for pool, units in zip(problem.pools, running, strict=True):
        rates = pool.capacity[:, units]
        supply = Supply([[(one, rate)] for rate in rates], rates[0] - rates, [(one, 1)])
        supplies.append(supply if units and pool.region != lost else None)
    costs = (1 + problem.round_trip_ms / max(1, problem.round_trip_ms.max())) * (1 - np.eye(len(demand)))
    flows = add_flows(programme, problem, demand, supplies, costs=costs, unserved_cost=_UNSERVED_COST)
    for position, (pool, units) in enumerate(zip(problem.pools, running, strict=True)):
        if load := [(flow, 1.0) for (_, served_by), flow in flows.items() if served_by == position]:
            programme.at_most([*load, (programme.variable(cost=_WARM_COST), -1)], _WARM_SHARE * pool.capacity[0, units])
    solution = programme.solve()
    assert solution is not None
    return read_flows(problem, demand, flows, solution.values)
