"""The integer programme, against a search of every fleet that shares no code with it."""

import math
import random
from functools import cache
from itertools import combinations, product

import numpy as np
import pytest

from fleetfit.planning.regions import placement
from fleetfit.planning.regions.capacity import interpolated
from fleetfit.planning.regions.market import worst_shortfall
from fleetfit.planning.regions.placement import Pool, Problem, Unit, cheapest_by_table, route, solve
from fleetfit.scenario.prices import Offer


def random_problem(seed, regions=None):
    """Capacities of any rising shape, that fall with distance; barred routes; nodes; offers with one rate only."""
    draw = random.Random(seed)
    regions, pools = regions or draw.randint(2, 3), []
    for position in range(draw.randint(3, 4) if regions > 1 else 3):
        home = position % regions
        near = np.cumsum([0, *(draw.uniform(2, 9) for _ in range(draw.randint(2, 3)))])
        middle = near * draw.choice([1, draw.uniform(0.6, 1)])
        capacity = np.array([near, middle, (middle - draw.uniform(0, 3)).clip(0)])
        reach = {
            at: 0 if at == home else draw.randint(1, 2) for at in range(regions) if at == home or draw.random() < 0.8
        }
        rate = draw.uniform(1, 4)
        both = {"on_demand": rate, "reserved": rate * draw.uniform(0.3, 1.1)}
        rates = draw.choice([both, both, both, {"on_demand": rate}, {"reserved": rate * 0.6}])
        pools.append(Pool(home, Offer(gpu="g", **rates), Unit(draw.choice([1, 1, 2]), 1), capacity, reach))
    survive = regions > 1 and draw.random() < 0.35
    most = 7 if survive else 36 / regions
    demand = [
        [draw.uniform(0.1, most) * (draw.random() < 0.85) for _ in range(regions)] for _ in range(draw.randint(1, 3))
    ]
    return Problem(np.array(demand), 50.0 * (1 - np.eye(regions)), tuple(pools), survive)


@cache
def can_serve(pools, units, demand):
    """Each pool picks how far it reaches. Then by Hall's theorem, no group of regions may exceed what it can use."""
    groups = [group for size in range(len(demand), 0, -1) for group in combinations(range(len(demand)), size)]
    return any(
        all(
            sum(demand[at] for at in group)
            <= sum(
                pool.capacity[row, count]
                for pool, count, row in zip(pools, units, rows, strict=True)
                if any(pool.reach.get(at, math.inf) <= row for at in group)
            )
            for group in groups
        )
        for rows in product(*(set(pool.reach.values()) for pool in pools))
    )


def serves_every_state(problem, units, hour):
    losses = [None, *(range(problem.demand.shape[1]) if problem.survive_region_loss else ())]
    return all(
        can_serve(
            problem.pools, tuple(n * (p.region != lost) for p, n in zip(problem.pools, units, strict=True)), tuple(hour)
        )
        for lost in losses
    )


@cache
def exhaustive_cost(seed, regions=None):
    problem = random_problem(seed, regions)
    fleets = list(product(*(range(pool.capacity.shape[1]) for pool in problem.pools)))
    enough = [[units for units in fleets if serves_every_state(problem, units, hour)] for hour in problem.demand]

    def bill(kind, units):
        rates = [getattr(pool.offer, kind) or math.inf for pool in problem.pools]
        return sum(
            730 * rate * pool.unit.gpus * n for pool, rate, n in zip(problem.pools, rates, units, strict=True) if n > 0
        )

    return min(
        bill("reserved", held)
        + np.mean(
            [min((bill("on_demand", np.subtract(units, held)) for units in hour), default=math.inf) for hour in enough]
        )
        for held in fleets
    )


def check_is_feasible(problem, found):
    for demand, running in zip(problem.demand, found.running, strict=True):
        assert serves_every_state(problem, running, demand * (1 - 1e-5))
        for lost in problem.losses:
            flows = route(problem, demand, running, lost)
            assert flows.sum(axis=1) == pytest.approx(demand, rel=1e-5)
            for pool, units, sent in zip(problem.pools, running, flows.T, strict=True):
                for origin in np.flatnonzero(sent):
                    assert pool.region != lost
                    assert sent.sum() <= pool.capacity[pool.reach[origin], units] + 1e-4


@pytest.mark.parametrize("seed", range(40))
def test_costs_the_same_as_exhaustive_search(seed):
    problem, expected = random_problem(seed), exhaustive_cost(seed)
    assert (worst_shortfall(problem) is None) == (expected < math.inf)
    if expected < math.inf:
        found, bound = solve(problem)
        assert (found.cost_per_month, bound) == pytest.approx((expected, expected), rel=1e-6)
        check_is_feasible(problem, found)


def test_the_seeded_cases_cover_each_kind():
    kinds = {(random_problem(seed).survive_region_loss, exhaustive_cost(seed) < math.inf) for seed in range(40)}
    assert len(kinds) == 4
    assert sum(exhaustive_cost(seed) < math.inf for seed in range(40)) >= 30


@pytest.mark.parametrize("seed", range(20))
def test_hour_by_hour_is_feasible_and_brackets_the_best(seed, monkeypatch):
    monkeypatch.setattr(placement, "SMALL_PROGRAMME", 0)
    if seed % 2:
        monkeypatch.setattr(placement, "RELAXED_VARIABLES", 1)
    problem, expected = random_problem(seed), exhaustive_cost(seed)
    if expected == math.inf:
        assert worst_shortfall(problem)
        return
    found, bound = solve(problem)
    assert bound - 0.01 <= expected <= found.cost_per_month + 0.01
    check_is_feasible(problem, found)


@pytest.mark.parametrize("seed", range(20))
def test_a_region_alone_costs_the_same_as_exhaustive_search(seed):
    problem = random_problem(seed, 1)
    cost = math.inf if worst_shortfall(problem) else cheapest_by_table(problem, 0).cost_per_month
    assert cost == pytest.approx(exhaustive_cost(seed, 1))


def test_interpolation_never_promises_more_than_square_root_staffing():
    replicas = np.arange(101)
    true = (10 * replicas - 6 * np.sqrt(replicas))[None]
    counts = [1, 2, 4, 8, 16, 32]
    table = interpolated(counts, true[:, counts], 100)
    assert table[:, counts] == pytest.approx(true[:, counts])
    assert (table <= true + 1e-9).all()
    assert (table >= 0.94 * true).all()
