"""A placement problem in numbers, and an answer to one."""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.intervals import Floats
from fleetfit.scenario.prices import Offer
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.units import HOURS_PER_MONTH

Ints = NDArray[np.int64]

# In requests a second. The solver's sums are no more exact than this.
TOLERANCE = 1e-6


class Unit(NamedTuple):
    """The least that can be rented and used: a node, or the nodes of one replica if that takes several."""

    gpus: int
    replicas: int

    @classmethod
    def of(cls, gpus_per_node: int | None, tp: int) -> "Unit":
        """Where an offer names no node, GPUs are rented one by one."""
        gpus_per_node = gpus_per_node or 1
        return cls(math.ceil(tp / gpus_per_node) * gpus_per_node, max(1, gpus_per_node // tp))


@dataclass(frozen=True, eq=False)
class Pool:
    """The replicas of one GPU type in one region."""

    region: int
    offer: Offer
    unit: Unit
    # Requests a second, by reach and by units from none to the most allowed. It rises with units and falls with reach.
    capacity: Floats
    # For each region that may send here, the row of `capacity` that leaves room for its round trip.
    reach: dict[int, int]

    @property
    def most_units(self) -> int:
        return int(self.capacity.shape[1]) - 1

    @property
    def reserved_month(self) -> float:
        """The cost of a unit."""
        return (self.offer.reserved or 0) * self.unit.gpus * HOURS_PER_MONTH

    @property
    def on_demand_month(self) -> float:
        return (self.offer.on_demand or 0) * self.unit.gpus * HOURS_PER_MONTH

    def capacity_for(self, flows: Floats) -> Floats:
        """By units, when it takes these flows from each region. The farthest of them decides."""
        return np.asarray(self.capacity[max((row for at, row in self.reach.items() if flows[at] > 0), default=0)])

    def best_reserved(self, running: Ints) -> int:
        """A unit is worth reserving if it runs for more than reserved / on_demand of the hours."""
        if self.offer.reserved is None:
            return 0
        if self.offer.on_demand is None:
            return int(running.max())
        break_even_hours = math.floor(len(running) * self.offer.reserved / self.offer.on_demand + 1e-9)
        return int(np.sort(running)[-1 - break_even_hours]) if break_even_hours < len(running) else 0

    def cost_per_month(self, reserved: int, running: Ints) -> float:
        return reserved * self.reserved_month + float((running - reserved).clip(0).mean()) * self.on_demand_month


@dataclass(frozen=True, eq=False)
class Problem:
    # Requests a second, by hour and region.
    demand: Floats
    # By the users' region and the pool's.
    round_trip_ms: Floats
    pools: tuple[Pool, ...]
    survive: bool = False

    @cached_property
    def losses(self) -> tuple[int | None, ...]:
        """The states to be served: no region lost, then each that can be."""
        return (None, *sorted({pool.region for pool in self.pools if self.survive}))

    def alone(self, region: int) -> "Problem":
        """One region, with only its own users and its own offers."""
        pools = tuple(
            replace(pool, reach={region: pool.reach[region]})
            for pool in self.pools
            if pool.region == region and region in pool.reach
        )
        return Problem(self.demand * (np.arange(self.demand.shape[1]) == region), self.round_trip_ms, pools)

    def units_needed(self, flows: Floats) -> Ints:
        """For each pool, to carry one hour's flows in every state. One past the most allowed if nothing does."""
        return np.array(
            [max(_units_for(pool, state[:, position]) for state in flows) for position, pool in enumerate(self.pools)],
            np.int64,
        )


def _units_for(pool: Pool, flows: Floats) -> int:
    load = float(flows.sum())
    return max(load > 0, int(np.searchsorted(pool.capacity_for(flows), load * (1 - 10 * TOLERANCE) - 10 * TOLERANCE)))


@dataclass(frozen=True, eq=False)
class Placement:
    # Units, by pool; and by hour and pool, the reserved ones included.
    reserved: Ints
    running: Ints
    # Requests a second, by hour, state of loss, users' region and pool.
    flows: Floats
    cost_per_month: float

    @classmethod
    def carrying(cls, problem: Problem, flows: Floats) -> "Placement":
        """The cheapest for these flows."""
        needed = np.array([problem.units_needed(hour) for hour in flows])
        pools = [(pool, pool.best_reserved(units), units) for pool, units in zip(problem.pools, needed.T, strict=True)]
        cost = sum(pool.cost_per_month(held, units) for pool, held, units in pools)
        reserved = np.array([held for _, held, _ in pools], np.int64)
        return cls(reserved, np.maximum(needed, reserved), flows, cost)

    def holds(self, problem: Problem, hour: int) -> bool:
        return bool((problem.units_needed(self.flows[hour]) <= self.running[hour]).all())


# A weighted sum of variables.
Terms = list[tuple[int, float]]

_INFEASIBLE = 2


class Solution(NamedTuple):
    values: Floats
    # No solution costs less.
    bound: float


class Programme:
    """Minimises. No variable is negative."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._most: list[float] = []
        self._whole: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._ranges: list[tuple[float, float]] = []

    @property
    def variables(self) -> int:
        return len(self._costs)

    @property
    def whole_variables(self) -> int:
        return sum(self._whole)

    def variable(self, most: float = math.inf, *, cost: float = 0, whole: bool = False) -> int:
        self._costs.append(cost)
        self._most.append(most)
        self._whole.append(whole)
        return len(self._costs) - 1

    def at_most(self, terms: Terms, value: float) -> None:
        self._row(terms, -math.inf, value)

    def equal(self, terms: Terms, value: float) -> None:
        self._row(terms, value, value)

    def solve(
        self, *, gap: float = 0, nodes: int | None = None, only_whole: list[int] | None = None
    ) -> Solution | None:
        """None if there is no solution. Stops within `gap` of the best, or after `nodes` if it has a solution by then.

        Work is limited and time is not, so that every machine gives the same answer.
        With `only_whole`, the other variables may take fractions.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        if not self._costs:
            return Solution(np.zeros(0), 0)
        rows, columns, weights = np.array(self._entries).reshape(-1, 3).T
        shape = len(self._ranges), len(self._costs)
        matrix = csr_array((weights, (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)
        lows, highs = np.array(self._ranges).reshape(-1, 2).T
        whole = self._whole if only_whole is None else np.isin(np.arange(shape[1]), only_whole)
        options: Any = {"mip_rel_gap": gap, "node_limit": nodes}
        with _quietly():
            result = milp(
                self._costs,
                integrality=np.array(whole, int),
                bounds=Bounds(0, self._most),
                constraints=LinearConstraint(matrix, lows, highs),
                options=options,
            )
        if result.x is not None:
            return Solution(
                result.x,
                float(result.fun or 0) if result.mip_dual_bound is None or not any(whole) else result.mip_dual_bound,
            )
        if result.status == _INFEASIBLE:
            return None
        if nodes is None:
            raise RuntimeError(f"HiGHS gave no answer: {result.message}")
        return self.solve(gap=1, only_whole=only_whole)

    def _row(self, terms: Terms, low: float, high: float) -> None:
        self._entries += [(len(self._ranges), variable, weight) for variable, weight in terms if weight]
        self._ranges.append((low, high))


def minus(terms: Terms, factor: float = 1) -> Terms:
    return [(variable, -factor * weight) for variable, weight in terms]


@contextmanager
def _quietly() -> Iterator[None]:
    """HiGHS has a debugging line that no option turns off, and which would spoil the JSON on standard output."""
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            with suppress(OSError, TypeError):
                ctypes.CDLL(None).fflush(None)
            os.dup2(kept, 1)
            os.close(kept)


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
