"""A placement problem in numbers, and an answer to one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.intervals import Floats
from fleetfit.scenario.prices import Offer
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
