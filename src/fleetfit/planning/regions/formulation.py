"""Pools and flows as variables and rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.planning.regions.linear import Programme, Terms, minus
from fleetfit.planning.regions.problem import TOLERANCE, Pool, Problem

# The variable of each flow, by the users' region and the pool's position.
FlowVariables = dict[tuple[int, int], int]


class Supply(NamedTuple):
    """One pool in one hour."""

    # Its capacity at each reach, and the most by which that falls short of the nearest reach's.
    capacity: list[Terms]
    most_lost: Floats
    # 1 if it runs, and 0 if not. It may be more where reach makes no difference.
    runs: Terms


class Piece(NamedTuple):
    """A range of units over which capacity is a straight line, at each reach."""

    first: int
    last: int
    slopes: Floats
    intercepts: Floats


def pieces(capacity: Floats) -> Iterator[Piece]:
    """They cover every count but none."""
    first, most = 1, capacity.shape[1] - 1
    bends = np.flatnonzero((np.abs(np.diff(capacity, 2)) > 1e-9 * capacity.max()).any(axis=0)) + 1
    while first <= most:
        last = int(min(bends[bends > first], default=most))
        slopes = capacity[:, first + 1] - capacity[:, first] if last > first else capacity[:, first] / first
        intercepts = capacity[:, first] - first * slopes
        yield Piece(first, last, slopes, np.where(np.abs(intercepts) > 1e-9, intercepts, 0))
        first = last + 1


def add_size(programme: Programme, pool: Pool, demand: Floats) -> tuple[int, Supply]:
    """The variable for the units that run. Capacity is not linear in them, so one piece of it is chosen."""
    enough = np.searchsorted(pool.capacity[max(pool.reach.values())], demand[list(pool.reach)].sum())
    table = pool.capacity[:, : enough + 1]
    units = programme.variable(table.shape[1] - 1, whole=True)
    most_lost = (table[0] - table).max(axis=1)
    parts = list(pieces(table))
    if len(parts) == 1 and not (parts[0].intercepts.any() or most_lost.any()):
        return units, Supply([[(units, slope)] for slope in parts[0].slopes], most_lost, [(units, 1)])
    capacity: list[Terms] = [[] for _ in table]
    total: Terms = []
    runs: Terms = []
    for piece in parts:
        chosen, count = programme.variable(1, whole=True), programme.variable(piece.last)
        programme.at_most([(count, 1), (chosen, -piece.last)], 0)
        programme.at_most([(count, -1), (chosen, piece.first)], 0)
        total.append((count, 1))
        runs.append((chosen, 1))
        for terms, slope, intercept in zip(capacity, piece.slopes, piece.intercepts, strict=True):
            terms += [(count, slope), (chosen, intercept)]
    programme.equal([*total, (units, -1)], 0)
    programme.at_most(runs, 1)
    return units, Supply(capacity, most_lost, runs)


def add_flows(
    programme: Programme,
    problem: Problem,
    demand: Floats,
    supplies: Sequence[Supply | None],
    *,
    costs: Floats | None = None,
    unserved_cost: float | None = None,
) -> FlowVariables:
    """Serves one hour's demand. `costs` are by pair of regions. Only with `unserved_cost` may demand go unserved."""
    flows: FlowVariables = {}
    served: list[Terms] = [[] for _ in demand]
    for position, (pool, supply) in enumerate(zip(problem.pools, supplies, strict=True)):
        if supply is None:
            continue
        own = {
            origin: programme.variable(demand[origin], cost=0 if costs is None else costs[origin, pool.region])
            for origin in pool.reach
            if demand[origin] > 0
        }
        _limit_load(programme, pool, supply, own, demand)
        for origin, flow in own.items():
            flows[origin, position] = flow
            served[origin].append((flow, 1))
    for rate, terms in zip(demand, served, strict=True):
        if unserved_cost is not None:
            terms.append((programme.variable(cost=unserved_cost), 1))
        if rate > 0:
            programme.equal(terms, rate)
    return flows


def _limit_load(programme: Programme, pool: Pool, supply: Supply, flows: dict[int, int], demand: Floats) -> None:
    """Any traffic from afar holds the whole pool to the capacity at that reach."""
    load: Terms = [(flow, 1) for flow in flows.values()]
    reaches = sorted({pool.reach[origin] for origin in flows})
    allowed = supply.runs
    for position, reach in enumerate(reaches):
        excess = load + minus(supply.capacity[reach])
        slack = supply.most_lost[reach]
        if position == 0:
            programme.at_most(excess, 0)
        elif supply.capacity[reach] != supply.capacity[reaches[position - 1]]:
            opened = programme.variable(1, whole=True)
            programme.at_most([(opened, 1), *minus(allowed)], 0)
            programme.at_most([*excess, (opened, slack), *minus(supply.runs, slack)], 0)
            # This follows from the rest once choices are whole, but guides the solver while they are not.
            farther: Terms = [(flow, 1) for origin, flow in flows.items() if pool.reach[origin] >= reach]
            programme.at_most(farther + minus(supply.capacity[reach]), 0)
            allowed = [(opened, 1)]
        for origin, flow in flows.items():
            if pool.reach[origin] == reach:
                programme.at_most([(flow, 1), *minus(allowed, demand[origin])], 0)


def read_flows(problem: Problem, demand: Floats, variables: FlowVariables, values: Floats) -> Floats:
    """By the users' region and the pool, without the solver's crumbs."""
    flows = np.zeros((len(demand), len(problem.pools)))
    for place, variable in variables.items():
        flows[place] = values[variable]
    return np.where(flows > 2 * TOLERANCE * demand[:, None], flows, 0)
