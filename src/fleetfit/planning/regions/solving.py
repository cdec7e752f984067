"""The cheapest placement: by one programme if that is small, and otherwise hour by hour."""

import math
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.planning.regions.formulation import FlowVariables, add_flows, add_size, read_flows
from fleetfit.planning.regions.linear import Programme, Terms
from fleetfit.planning.regions.problem import Ints, Placement, Problem
from fleetfit.simulation.target import Progress, no_progress

# A programme with no more whole variables than this is solved as one.
_SMALL = 200
_SMALL_NODES = 1_000
_PROVEN_GAP = 1e-6
_LARGE_NODES = 20
_LARGE_GAP = 0.005
_MOST_PASSES = 3
_RELAXED_VARIABLES = 20_000
# An hour with more variables than this is solved once, and more roughly.
_HUGE_HOUR = 2_000
_HUGE_GAP = 0.04


class Solved(NamedTuple):
    placement: Placement
    # No placement costs less a month, with these capacities.
    lower_bound: float


class _Model:
    """Some hours, each standing for a share of the month. Reservations are open unless `reserved` gives them."""

    def __init__(self, problem: Problem, demands: Floats, shares: Floats, reserved: Ints | None = None) -> None:
        self._problem, self._demands = problem, demands
        self.programme = programme = Programme()
        self.reserved = [
            programme.variable(pool.most_units * bool(pool.offer.reserved), cost=pool.reserved_month, whole=True)
            for pool in problem.pools
        ]
        for variable, units in zip(self.reserved, [] if reserved is None else reserved, strict=False):
            programme.equal([(variable, 1)], units)
        self._flows: list[list[FlowVariables]] = []
        for demand, share in zip(demands, shares, strict=True):
            supplies = []
            for pool, held in zip(problem.pools, self.reserved, strict=True):
                units, supply = add_size(programme, pool, demand)
                rented: Terms = [(held, -1)]
                if pool.offer.on_demand:
                    rented.append((programme.variable(cost=share * pool.on_demand_month), -1))
                programme.at_most([(units, 1), *rented], 0)
                supplies.append((pool.region, supply))
            self._flows.append(
                [
                    add_flows(programme, problem, demand, [None if at == lost else supply for at, supply in supplies])
                    for lost in problem.losses
                ]
            )

    def flows(self, values: Floats) -> Floats:
        return np.array(
            [
                [read_flows(self._problem, demand, state, values) for state in states]
                for demand, states in zip(self._demands, self._flows, strict=True)
            ]
        )


def solve(problem: Problem, earlier: Solved | None = None, progress: Progress = no_progress) -> Solved:
    """The problem has a solution. `earlier` is that of the same problem before some capacities were lowered."""
    hours = range(len(problem.demand))
    if earlier is not None and all(earlier.placement.holds(problem, hour) for hour in hours):
        return earlier
    demands, firsts, kinds, counts = np.unique(
        problem.demand, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    kinds, shares = kinds.ravel(), counts / len(hours)
    model = _Model(problem, demands, shares)
    best: Placement | None = None
    known: dict[int, Floats] = {}
    if model.programme.whole_variables <= _SMALL:
        solution = model.programme.solve(nodes=_SMALL_NODES)
        assert solution is not None
        best = Placement.carrying(problem, model.flows(solution.values)[kinds])
        if best.cost_per_month <= solution.bound * (1 + _PROVEN_GAP):
            return Solved(best, solution.bound)
        reserved, bound = best.reserved, solution.bound
    elif earlier is None:
        progress("choosing reservations")
        reserved, bound = _relaxed(problem, demands, shares, math.ceil(model.programme.variables / _RELAXED_VARIABLES))
    else:
        placement, bound = earlier
        reserved = placement.reserved
        known = {kind: placement.flows[hour] for kind, hour in enumerate(firsts) if placement.holds(problem, hour)}
    for _ in range(1 if known or model.programme.variables > _HUGE_HOUR * len(demands) else _MOST_PASSES):
        flows = []
        for kind, demand in enumerate(demands):
            progress(f"placing hour {kind + 1} of {len(demands)}")
            flows.append(known[kind] if kind in known else _one_hour(problem, demand, shares[kind], reserved))
        placement = Placement.carrying(problem, np.array(flows)[kinds])
        if best is not None and placement.cost_per_month >= best.cost_per_month:
            break
        best, is_settled = placement, np.array_equal(placement.reserved, reserved)
        if is_settled:
            break
        reserved = placement.reserved
    assert best is not None
    return Solved(best, bound)


def _relaxed(problem: Problem, demands: Floats, shares: Floats, parts: int) -> tuple[Ints, float]:
    """Only reservations tie the hours together. They come from a programme in which all else may be a fraction.

    A large one is dealt into parts that each choose their own. That can only be cheaper, so the bound still holds.
    """
    parts = min(parts, len(demands))
    reserved, bound = np.zeros(len(problem.pools)), 0.0
    for part in range(parts):
        weight = float(shares[part::parts].sum())
        model = _Model(problem, demands[part::parts], shares[part::parts] / weight)
        whole = model.reserved if parts == 1 else []
        solution = model.programme.solve(gap=_LARGE_GAP, nodes=_LARGE_NODES, only_whole=whole)
        assert solution is not None
        reserved += weight * solution.values[model.reserved]
        bound += weight * solution.bound
    return np.rint(reserved).astype(np.int64), bound


def _one_hour(problem: Problem, demand: Floats, share: float, reserved: Ints) -> Floats:
    """With other reservations only if these will not do, which takes an offer that has no on-demand rate."""
    for held, hour_share in ((reserved, 1.0), (None, share)):
        model = _Model(problem, demand[None], np.array([hour_share]), held)
        gap, nodes = (_HUGE_GAP, 1) if model.programme.variables > _HUGE_HOUR else (_LARGE_GAP, _LARGE_NODES)
        if solution := model.programme.solve(gap=gap, nodes=nodes):
            return np.asarray(model.flows(solution.values)[0])
    raise AssertionError("an hour cannot be served, though its quotas were checked")
