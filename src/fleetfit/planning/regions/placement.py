"""The cheapest placement of pools and traffic, as a mixed-integer programme. It knows capacities, but no simulation.

The programme chooses how many units of each pool to reserve, how many to run in each hour, and what each region sends
to each pool. A pool's capacity is not linear in its units, and depends on the farthest region that it serves.
"""

import ctypes
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.scenario.prices import Offer
from fleetfit.simulation.pricing import worth_reserving
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.units import HOURS_PER_MONTH
from fleetfit.workload.trace import Floats

# A programme with no more integer variables than this is solved as one. A larger one is solved hour by hour.
SMALL_PROGRAMME = 200
# Reservations for a larger one come from relaxed programmes of about this many variables each.
RELAXED_VARIABLES = 20_000
# A region alone is solved by a table, if that has no more cells than this.
MAX_TABLE_CELLS = 20_000_000

# The solver's sums are no more exact than this, in requests a second.
_TOLERANCE = 1e-6
# The solver stops after so many branch-and-bound nodes, or within this share of its lower bound.
_SMALL_NODES, _PROVEN_GAP = 1_000, 1e-6
_LARGE_NODES, _LARGE_GAP = 20, 0.005
_MAX_PASSES = 3
# An hour with more variables than this is solved once, and more roughly.
_HUGE_HOUR_VARIABLES, _HUGE_GAP = 2_000, 0.04
# In routing, sending a request to another region costs between 1 and 2, and these are on the same scale.
_UNSERVED_COST = 10_000
# A region's pools share its load rather than one running nearly full, but no request travels for the sake of that.
_NEARLY_FULL_SHARE, _NEARLY_FULL_COST = 0.9, 0.1

_Ints = NDArray[np.int64]


class Unit(NamedTuple):
    """The least that can be rented and used: a node, or the nodes of one replica if that takes several."""

    gpus: int
    replicas: int

    @classmethod
    def of(cls, gpus_per_node: int | None, gpus_per_replica: int) -> "Unit":
        """Where an offer names no node, GPUs are rented one by one."""
        node = gpus_per_node or 1
        return cls(math.ceil(gpus_per_replica / node) * node, max(1, node // gpus_per_replica))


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
    def reserved_unit_cost(self) -> float:
        """The cost of a reserved unit for a month."""
        return (self.offer.reserved or 0) * self.unit.gpus * HOURS_PER_MONTH

    @property
    def on_demand_unit_cost(self) -> float:
        """The cost of an on-demand unit that runs for a whole month."""
        return (self.offer.on_demand or 0) * self.unit.gpus * HOURS_PER_MONTH

    def capacity_for(self, flows: Floats) -> Floats:
        """Return the capacity by units, when the pool takes these flows from each region. The farthest one decides."""
        return np.asarray(self.capacity[max((row for at, row in self.reach.items() if flows[at] > 0), default=0)])

    def capacities(self, flows: Floats, running: _Ints) -> Floats:
        """Return the capacity by hour and state of loss, given the pool's flows in those, and its units by hour."""
        return np.array([[self.capacity_for(state)[running[at]] for state in hour] for at, hour in enumerate(flows)])

    def units_for(self, flows: Floats) -> int:
        """Return the units that carry these flows, which is one more than allowed if none do."""
        load = float(flows.sum())
        forgiven = load * (1 - 10 * _TOLERANCE) - 10 * _TOLERANCE
        return max(load > 0, int(np.searchsorted(self.capacity_for(flows), forgiven)))

    def units_to_reserve(self, running: _Ints) -> int:
        return worth_reserving(Counter(running.tolist()), self.offer.on_demand, self.offer.reserved)

    def cost_per_month(self, reserved: int, running: _Ints) -> float:
        on_demand = float((running - reserved).clip(0).mean())
        return reserved * self.reserved_unit_cost + on_demand * self.on_demand_unit_cost


@dataclass(frozen=True, eq=False)
class Problem:
    # Requests a second, by hour and region.
    demand: Floats
    # The round trip from the users' region to the pool's.
    round_trip_ms: Floats
    pools: tuple[Pool, ...]
    survive_region_loss: bool = False

    @cached_property
    def losses(self) -> tuple[int | None, ...]:
        """The states that must be served: None for no region lost, and then each region that can be."""
        return (None, *sorted({pool.region for pool in self.pools if self.survive_region_loss}))

    @cached_property
    def homes(self) -> _Ints:
        """The region of each pool."""
        return np.array([pool.region for pool in self.pools], np.int64)

    def alone(self, region: int) -> "Problem":
        """Return the problem of one region, with only its own users and its own offers."""
        pools = tuple(
            replace(pool, reach={region: pool.reach[region]})
            for pool in self.pools
            if pool.region == region and region in pool.reach
        )
        return Problem(self.demand * (np.arange(self.demand.shape[1]) == region), self.round_trip_ms, pools)

    def units_needed(self, flows: Floats) -> _Ints:
        """Return the units of each pool that carry one hour's flows in every state."""
        needed = [max(pool.units_for(state[:, at]) for state in flows) for at, pool in enumerate(self.pools)]
        return np.array(needed, np.int64)


@dataclass(frozen=True, eq=False)
class Placement:
    # The units that are reserved, by pool, and those that run, by hour and pool. Reserved units always run.
    reserved: _Ints
    running: _Ints
    # Requests a second, by hour, state of loss, users' region and pool.
    flows: Floats
    cost_per_month: float

    @classmethod
    def carrying(cls, problem: Problem, flows: Floats) -> "Placement":
        """Return the cheapest placement for these flows."""
        needed = np.array([problem.units_needed(hour) for hour in flows])
        reserved = [pool.units_to_reserve(units) for pool, units in zip(problem.pools, needed.T, strict=True)]
        cost = sum(map(Pool.cost_per_month, problem.pools, reserved, needed.T))
        held = np.array(reserved, np.int64)
        return cls(held, np.maximum(needed, held), flows, cost)

    def holds(self, problem: Problem, hour: int) -> bool:
        return bool((problem.units_needed(self.flows[hour]) <= self.running[hour]).all())


class Solved(NamedTuple):
    placement: Placement
    # No placement costs less than this a month, with these capacities.
    lower_bound: float


class Shortfall(NamedTuple):
    """The demand that cannot be served in one hour and state of loss, with every pool at its quota."""

    hour: int
    lost: int | None
    # Requests a second, by region, and by region and pool.
    unserved: Floats
    flows: Floats


def worst_shortfall(problem: Problem) -> Shortfall | None:
    """Return None if the problem has a solution."""
    demand = problem.demand
    most = np.array([pool.most_units for pool in problem.pools], np.int64)
    # An hour can be served if one that is as busy in every region can, so only the peaks are tried.
    _, hours = np.unique(demand, axis=0, return_index=True)
    peaks = [hour for hour in sorted(hours) if (demand[hours] >= demand[hour]).all(axis=1).sum() == 1]
    for lost in problem.losses:
        shortfalls = []
        for hour in peaks:
            flows = route(problem, demand[hour], most, lost)
            unserved = demand[hour] - flows.sum(axis=1)
            unserved[unserved <= 5 * _TOLERANCE * demand[hour]] = 0
            shortfalls.append(Shortfall(int(hour), lost, unserved, flows))
        worst = max(shortfalls, key=lambda shortfall: shortfall.unserved.sum())
        if worst.unserved.any():
            return worst
    return None


def solve(problem: Problem, earlier: Solved | None = None, progress: Progress = no_progress) -> Solved:
    """Solve a problem that has no shortfall. `earlier` is its solution from before some capacities were lowered."""
    hours = range(len(problem.demand))
    if earlier is not None and all(earlier.placement.holds(problem, hour) for hour in hours):
        return earlier
    # Hours with the same demand are placed once.
    demands, first_hours, row_of_hour, repeats = np.unique(
        problem.demand, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    row_of_hour, shares = row_of_hour.ravel(), repeats / len(hours)
    model = _Model(problem, demands, shares)
    variables = len(model.programme.costs)
    best: Placement | None = None
    still_holding: dict[int, Floats] = {}
    if sum(model.programme.is_integer) <= SMALL_PROGRAMME:
        solution = model.programme.solve(nodes=_SMALL_NODES)
        assert solution is not None
        best = Placement.carrying(problem, model.flows(solution.values)[row_of_hour])
        if best.cost_per_month <= solution.bound * (1 + _PROVEN_GAP):
            return Solved(best, solution.bound)
        reserved, bound = best.reserved, solution.bound
    elif earlier is None:
        progress("choosing reservations")
        reserved, bound = _relaxed_reservations(problem, demands, shares, math.ceil(variables / RELAXED_VARIABLES))
    else:
        before, bound = earlier
        reserved = before.reserved
        still_holding = {row: before.flows[hour] for row, hour in enumerate(first_hours) if before.holds(problem, hour)}

    # Each pass places every hour for the reservations, and then takes the reservations that best suit those hours.
    for _ in range(1 if still_holding or variables > _HUGE_HOUR_VARIABLES * len(demands) else _MAX_PASSES):
        flows = []
        for row, (demand, share) in enumerate(zip(demands, shares, strict=True)):
            progress(f"placing hour {row + 1} of {len(demands)}")
            flows.append(still_holding[row] if row in still_holding else _place_hour(problem, demand, share, reserved))
        placement = Placement.carrying(problem, np.array(flows)[row_of_hour])
        if best is not None and placement.cost_per_month >= best.cost_per_month:
            break
        best = placement
        if np.array_equal(best.reserved, reserved):
            break
        reserved = best.reserved
    assert best is not None
    return Solved(best, bound)


def _relaxed_reservations(problem: Problem, demands: Floats, shares: Floats, parts: int) -> tuple[_Ints, float]:
    """Return the reservations, and a lower bound, from a programme in which all else may be a fraction.

    Only reservations tie the hours together. A large programme is dealt into parts that each choose their own, which
    can only be cheaper, so the bound still holds.
    """
    parts = min(parts, len(demands))
    reserved, bound = np.zeros(len(problem.pools)), 0.0
    for part in range(parts):
        weight = float(shares[part::parts].sum())
        model = _Model(problem, demands[part::parts], shares[part::parts] / weight)
        integers = model.reserved if parts == 1 else []
        solution = model.programme.solve(gap=_LARGE_GAP, nodes=_LARGE_NODES, only_integers=integers)
        assert solution is not None
        reserved += weight * solution.values[model.reserved]
        bound += weight * solution.bound
    return np.rint(reserved).astype(np.int64), bound


def _place_hour(problem: Problem, demand: Floats, share: float, reserved: _Ints) -> Floats:
    """Return one hour's flows. It reserves more only where it must, because an offer has no on-demand rate."""
    for held, hour_share in ((reserved, 1.0), (None, share)):
        model = _Model(problem, demand[None], np.array([hour_share]), held)
        is_huge = len(model.programme.costs) > _HUGE_HOUR_VARIABLES
        gap, nodes = (_HUGE_GAP, 1) if is_huge else (_LARGE_GAP, _LARGE_NODES)
        if solution := model.programme.solve(gap=gap, nodes=nodes):
            return np.asarray(model.flows(solution.values)[0])
    raise AssertionError("an hour cannot be served, though its quotas were checked")


def no_worse_than_alone(problem: Problem, together: Placement, alone: Sequence[Placement | None]) -> Placement:
    """Leave every region to itself, if a search that stopped short found nothing cheaper."""
    parts = [part for part in alone if part is not None]
    can_stand_alone = len(parts) == len(alone) and not problem.survive_region_loss
    if not can_stand_alone or sum(part.cost_per_month for part in parts) > together.cost_per_month:
        return together
    flows = np.zeros_like(together.flows)
    for region, part in enumerate(parts):
        flows[..., [pool.region == region and region in pool.reach for pool in problem.pools]] = part.flows
    return Placement.carrying(problem, flows)


def cheapest_by_table(problem: Problem, region: int) -> Placement | None:
    """Solve the problem of a region alone from a table of every mix of its pools. Return None if that is too large.

    This is the baseline against which the plan's saving is shown, so it must be exact. `solve` takes tens of times as
    long over it, and may still stop short of the best.
    """
    pools, demand = problem.pools, problem.demand[:, region]
    flows = np.zeros((len(demand), 1, problem.demand.shape[1], len(pools)))
    if not demand.any():
        return Placement.carrying(problem, flows)
    curves = [pool.capacity[pool.reach[region]] for pool in pools]
    curves = [curve[: np.searchsorted(curve, demand.max()) + 1] for curve in curves]
    if math.prod(map(len, curves)) * len(demand) > MAX_TABLE_CELLS:
        return None
    # Each table has one axis for each pool, along which its units rise.
    units = np.ix_(*(np.arange(len(curve)) for curve in curves))
    capacity = sum(curve[count] for curve, count in zip(curves, units, strict=True))
    on_demand = sum(pool.on_demand_unit_cost * count for pool, count in zip(pools, units, strict=True))
    costs = [np.where(capacity >= rate * (1 - 1e-7), on_demand, math.inf) for rate in demand]

    # With given reservations, an hour runs the cheapest mix that includes them, and pays for the rest on demand.
    by_reserved = np.zeros(costs[0].shape)
    for cost in costs:
        for axis, pool in enumerate(pools):
            if pool.offer.on_demand:
                cost = np.flip(np.minimum.accumulate(np.flip(cost, axis), axis), axis)
        by_reserved += (cost - on_demand) / len(demand)
    for pool, count in zip(pools, units, strict=True):
        by_reserved += pool.reserved_unit_cost * count if pool.offer.reserved else np.where(count > 0, math.inf, 0)
    reserved = np.unravel_index(by_reserved.argmin(), by_reserved.shape)

    allowed = tuple(
        slice(held, None if pool.offer.on_demand else held + 1) for pool, held in zip(pools, reserved, strict=True)
    )
    for hour in np.flatnonzero(demand):
        running = np.add(reserved, np.unravel_index(costs[hour][allowed].argmin(), costs[hour][allowed].shape))
        rates = np.array([curve[count] for curve, count in zip(curves, running, strict=True)])
        flows[hour, 0, region] = demand[hour] * rates / rates.sum()
    return Placement.carrying(problem, flows)


def route(problem: Problem, demand: Floats, running: _Ints, lost: int | None) -> Floats:
    """Route one hour's demand over pools of these sizes: as much as can be served, and as near home as can be."""
    programme = Programme()
    one = programme.variable(1)
    programme.equal([(one, 1)], 1)
    supplies: list[_Supply | None] = []
    for pool, units in zip(problem.pools, running, strict=True):
        rates = pool.capacity[:, units]
        supply = _Supply([[(one, rate)] for rate in rates], rates[0] - rates, [(one, 1)])
        supplies.append(supply if units and pool.region != lost else None)
    costs = (1 + problem.round_trip_ms / max(1, problem.round_trip_ms.max())) * (1 - np.eye(len(demand)))
    flows = _add_flows(programme, problem, demand, supplies, costs)
    for position, (pool, units) in enumerate(zip(problem.pools, running, strict=True)):
        if load := [(flow, 1.0) for (_, served_by), flow in flows.items() if served_by == position]:
            excess = programme.variable(cost=_NEARLY_FULL_COST)
            programme.at_most([*load, (excess, -1)], _NEARLY_FULL_SHARE * pool.capacity[0, units])
    solution = programme.solve()
    assert solution is not None
    return _read_flows(problem, demand, flows, solution.values)


# A weighted sum of variables.
_Terms = list[tuple[int, float]]
# The variable of each flow, by the users' region and the pool's position.
_FlowVariables = dict[tuple[int, int], int]


class _Solution(NamedTuple):
    values: Floats
    # No solution costs less than this.
    bound: float


class Programme:
    """A cost to minimise over variables that are not negative, built a row at a time and solved by SciPy's HiGHS."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._upper_bounds: list[float] = []
        self.is_integer: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._row_ranges: list[tuple[float, float]] = []

    def variable(self, most: float = math.inf, *, cost: float = 0, integer: bool = False) -> int:
        self.costs.append(cost)
        self._upper_bounds.append(most)
        self.is_integer.append(integer)
        return len(self.costs) - 1

    def at_most(self, terms: _Terms, high: float, low: float = -math.inf) -> None:
        self._entries += [(len(self._row_ranges), variable, weight) for variable, weight in terms if weight]
        self._row_ranges.append((low, high))

    def equal(self, terms: _Terms, value: float) -> None:
        self.at_most(terms, value, low=value)

    def solve(
        self, *, gap: float = 0, nodes: int | None = None, only_integers: list[int] | None = None
    ) -> _Solution | None:
        """Return a solution within `gap` of the best, or the best after `nodes`. Return None if there is none.

        Work is limited and time is not, so that every machine gives the same answer.
        With `only_integers`, the other variables may take fractions.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        if not self.costs:
            return _Solution(np.zeros(0), 0)
        rows, columns, weights = np.array(self._entries).reshape(-1, 3).T
        shape = len(self._row_ranges), len(self.costs)
        matrix = csr_array((weights, (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)
        lows, highs = np.array(self._row_ranges).reshape(-1, 2).T
        integer = self.is_integer if only_integers is None else np.isin(np.arange(len(self.costs)), only_integers)
        options: Any = {"mip_rel_gap": gap, "node_limit": nodes}
        with _without_stdout():
            result = milp(
                self.costs,
                integrality=np.array(integer, int),
                bounds=Bounds(0, self._upper_bounds),
                constraints=LinearConstraint(matrix, lows, highs),
                options=options,
            )
        if result.x is not None:
            bound = result.mip_dual_bound if any(integer) else None
            return _Solution(result.x, float(result.fun or 0) if bound is None else bound)
        if result.status == 2:  # The programme is infeasible.
            return None
        if nodes is None:
            raise RuntimeError(f"HiGHS gave no answer: {result.message}")
        # The nodes ran out before any solution was found, so the first one will do.
        return self.solve(gap=1, only_integers=only_integers)


@contextmanager
def _without_stdout() -> Iterator[None]:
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


class _Model:
    """The programme for some hours, each a share of the month. Reservations are open unless `reserved` gives them."""

    def __init__(self, problem: Problem, demands: Floats, shares: Floats, reserved: _Ints | None = None) -> None:
        self._problem, self._demands = problem, demands
        self.programme = programme = Programme()
        self.reserved = [
            programme.variable(pool.most_units * bool(pool.offer.reserved), cost=pool.reserved_unit_cost, integer=True)
            for pool in problem.pools
        ]
        if reserved is not None:
            for variable, units in zip(self.reserved, reserved, strict=True):
                programme.equal([(variable, 1)], units)
        self._flows = [self._add_hour(demand, share) for demand, share in zip(demands, shares, strict=True)]

    def flows(self, values: Floats) -> Floats:
        """Return a solution's flows by hour, state of loss, users' region and pool."""
        hours = zip(self._demands, self._flows, strict=True)
        return np.array([[_read_flows(self._problem, demand, each, values) for each in hour] for demand, hour in hours])

    def _add_hour(self, demand: Floats, share: float) -> list[_FlowVariables]:
        problem, programme, supplies = self._problem, self.programme, []
        for pool, reserved in zip(problem.pools, self.reserved, strict=True):
            units, supply = _add_units(programme, pool, demand)
            rented: _Terms = [(reserved, 1)]
            if pool.offer.on_demand:
                rented.append((programme.variable(cost=share * pool.on_demand_unit_cost), 1))
            programme.at_most([(units, 1), *_minus(rented)], 0)
            supplies.append((pool.region, supply))
        states = ([None if region == lost else supply for region, supply in supplies] for lost in problem.losses)
        return [_add_flows(programme, problem, demand, state, costs=None) for state in states]


class _Supply(NamedTuple):
    """One pool in one hour."""

    # Its capacity at each reach, and the most by which that falls short of the nearest reach's.
    capacity: list[_Terms]
    most_lost: Floats
    # This is 1 if the pool runs, and 0 if not. It may be more where reach makes no difference.
    runs: _Terms


class _Piece(NamedTuple):
    """A range of units over which capacity is a straight line, at each reach."""

    first: int
    last: int
    slopes: Floats
    intercepts: Floats


def _pieces(capacity: Floats) -> Iterator[_Piece]:
    """Cut the counts from 1 upwards into pieces."""
    first, most = 1, capacity.shape[1] - 1
    bends = np.flatnonzero((np.abs(np.diff(capacity, 2)) > 1e-9 * capacity.max()).any(axis=0)) + 1
    while first <= most:
        last = int(min(bends[bends > first], default=most))
        slopes = capacity[:, first + 1] - capacity[:, first] if last > first else capacity[:, first] / first
        intercepts = capacity[:, first] - first * slopes
        yield _Piece(first, last, slopes, np.where(np.abs(intercepts) > 1e-9, intercepts, 0))
        first = last + 1


def _add_units(programme: Programme, pool: Pool, demand: Floats) -> tuple[int, _Supply]:
    """Add the variable for the units that run. Capacity is not linear in them, so one piece of it is chosen."""
    enough = np.searchsorted(pool.capacity[max(pool.reach.values())], demand[list(pool.reach)].sum())
    table = pool.capacity[:, : enough + 1]
    units = programme.variable(table.shape[1] - 1, integer=True)
    most_lost = (table[0] - table).max(axis=1)
    pieces = list(_pieces(table))
    if len(pieces) == 1 and not (pieces[0].intercepts.any() or most_lost.any()):
        return units, _Supply([[(units, slope)] for slope in pieces[0].slopes], most_lost, [(units, 1)])
    capacity: list[_Terms] = [[] for _ in table]
    total: _Terms = []
    runs: _Terms = []
    for piece in pieces:
        # The count lies within the piece if that is chosen, and is otherwise 0.
        chosen, count = programme.variable(1, integer=True), programme.variable(piece.last)
        programme.at_most([(count, 1), (chosen, -piece.last)], 0)
        programme.at_most([(count, -1), (chosen, piece.first)], 0)
        total.append((count, 1))
        runs.append((chosen, 1))
        for terms, slope, intercept in zip(capacity, piece.slopes, piece.intercepts, strict=True):
            terms += [(count, slope), (chosen, intercept)]
    programme.equal([*total, (units, -1)], 0)
    programme.at_most(runs, 1)
    return units, _Supply(capacity, most_lost, runs)


def _add_flows(
    programme: Programme, problem: Problem, demand: Floats, supplies: Sequence[_Supply | None], costs: Floats | None
) -> _FlowVariables:
    """Serve one hour's demand. With `costs`, which are by pair of regions, it may also go unserved at a high one."""
    flows: _FlowVariables = {}
    served: list[_Terms] = [[] for _ in demand]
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
        if costs is not None:
            terms.append((programme.variable(cost=_UNSERVED_COST), 1))
        if rate > 0:
            programme.equal(terms, rate)
    return flows


def _limit_load(programme: Programme, pool: Pool, supply: _Supply, flows: dict[int, int], demand: Floats) -> None:
    """Hold a pool's whole load to its capacity at the farthest reach from which it takes any traffic."""
    load: _Terms = [(flow, 1) for flow in flows.values()]
    reaches = sorted({pool.reach[origin] for origin in flows})
    allowed = supply.runs
    for position, reach in enumerate(reaches):
        excess = load + _minus(supply.capacity[reach])
        if position == 0:
            programme.at_most(excess, 0)
        elif supply.capacity[reach] != supply.capacity[reaches[position - 1]]:
            # A reach is opened only if the one before it is, and its lower capacity binds only once it is open.
            opened, most_lost = programme.variable(1, integer=True), supply.most_lost[reach]
            programme.at_most([(opened, 1), *_minus(allowed)], 0)
            programme.at_most([*excess, (opened, most_lost), *_minus(supply.runs, most_lost)], 0)
            # This row follows from the rest once choices are integers, but guides the solver while they are not.
            farther: _Terms = [(flow, 1) for origin, flow in flows.items() if pool.reach[origin] >= reach]
            programme.at_most(farther + _minus(supply.capacity[reach]), 0)
            allowed = [(opened, 1)]
        for origin, flow in flows.items():
            if pool.reach[origin] == reach:
                programme.at_most([(flow, 1), *_minus(allowed, demand[origin])], 0)


def _minus(terms: _Terms, factor: float = 1) -> _Terms:
    return [(variable, -factor * weight) for variable, weight in terms]


def _read_flows(problem: Problem, demand: Floats, variables: _FlowVariables, values: Floats) -> Floats:
    """Return flows by the users' region and the pool, with the solver's rounding errors set to zero."""
    flows = np.zeros((len(demand), len(problem.pools)))
    for place, variable in variables.items():
        flows[place] = values[variable]
    return np.where(flows > 2 * _TOLERANCE * demand[:, None], flows, 0)
