"""Which layouts are simulated, where there are too many to simulate them all.

With ranks and stages, each pool has dozens of layouts, and a disaggregated fleet has thousands. Each pool is therefore
judged apart, by an estimate, and the likeliest fleets of each style are searched first. What they cost then rules out,
by a bound, most of the others. The rest are searched in order of their estimate, as far as the traffic's size allows.
The same goes for a dense model's hundreds of layouts, where each trial is long.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product

import numpy as np

from fleetfit.engine import UNLIMITED, PoolSpec
from fleetfit.planning.bounds import fewest_replicas, may_shed
from fleetfit.planning.candidates import (
    LEAST_SAVING,
    Layout,
    LayoutMaker,
    Menu,
    PoolShape,
    SizedFleet,
    Style,
    budget_tokens,
    style_of,
)
from fleetfit.planning.estimate import Demand, estimate
from fleetfit.planning.stand_in import sample_of
from fleetfit.scenario.keys import changed
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.pricing import tariff_of
from fleetfit.simulation.simulator import Simulator

# Further layouts are searched while one trial of each takes no more than this many requests in all.
SCREENED_REQUESTS = 500_000
# A dense model's layouts are screened too, if one trial of each would take more requests than this.
UNSCREENED_REQUESTS = 3_000_000

_MIN_REQUESTS_PER_TRIAL = 500
# By default, a trace is sampled if one trial of each layout would take this many requests, and it has the second.
_SAMPLED_WORK, _LEAST_SAMPLED = 6_000_000, 60_000
# Whatever the traffic's size, this many layouts are let through that differ from a leading one in one pool.
_NEIGHBOURS = 24
# A trial of a closed loop takes about this many requests for each client.
_REQUESTS_PER_CLIENT = 25
# This many layouts of each style are searched first, and fewer of those that are seldom measured, and so seldom win.
_FIRST_LAYOUTS, _FIRST_RARE_LAYOUTS = 6, 2
# An estimate may be this far off, which matters most where it is of a few large replicas.
_ESTIMATE_ERRORS = (0.8, 0.9, 1.0, 1.1, 1.25, 1.5)
# Each further token budget of the same GPUs is ranked as if it cost this much more, so that other GPUs get a turn.
_REPEAT_SURCHARGE = 1.04
# A pool that seems too slow for the limits is ranked behind the others, as if it needed this many GPUs or more.
_OUT_OF_REACH_GPUS = 1e6


@dataclass(frozen=True, eq=False)
class _PoolChoice:
    shape: PoolShape
    # The setting of its token budget, if the search chooses that.
    budget: dict[str, int]
    spec: PoolSpec
    replica_cost: float
    # The replicas that the user gave it, if any.
    fixed: int | None
    # This is infinite if it seems too slow for the limits.
    estimated_replicas: float
    estimated_cost: float


_Fleet = tuple[_PoolChoice, ...]


class Screen:
    """`layouts` holds those that have been let through. If none can start, making a screen raises the reason.

    `sample` is that of a long trace, and `scenario` has the --sample-above at which it was taken.
    """

    def __init__(self, scenario: Scenario, simulator: Simulator) -> None:
        self._maker, traffic = LayoutMaker(scenario, simulator.traffic), simulator.traffic
        count, above = self._maker.count_layouts(), scenario.fleet.sample_above
        is_whole = scenario.scaling.by is None
        if is_whole and above == Scenario().fleet.sample_above:
            above = min(above, max(_SAMPLED_WORK // count, _LEAST_SAMPLED))
        self.sample = sample_of(simulator, above) if is_whole else None
        self.scenario = changed(scenario, {"fleet.sample_above": above}) if self.sample else scenario
        self._simulator = self.sample or simulator
        requests = len(traffic.trace) + _REQUESTS_PER_CLIENT * (traffic.clients or 0) * traffic.endless
        self._allowance = SCREENED_REQUESTS // max(requests, _MIN_REQUESTS_PER_TRIAL)
        # The trials of a steady state often run on past a first look.
        is_large = is_whole and count * requests * (1 + traffic.steady) > UNSCREENED_REQUESTS
        screened = [menu for menu in self._maker.menus if menu.is_wide or (is_large and menu.pools)]
        self._choices = {menu: self._pool_choices(menu) for menu in screened}
        self._listed: set[_Fleet] = set()
        self._sources: dict[Layout, tuple[Menu, _Fleet]] = {}
        self._fewest: dict[PoolSpec, int] = {}
        self.layouts: list[Layout] = []
        for menu in self._maker.menus:
            self.layouts += self._likeliest(menu) if menu in screened else self._maker.every_layout(menu)
        self.layouts = self.layouts or self._maker.simplest_or_refusal()

    def widen(self, max_cost: float, leaders: Sequence[SizedFleet] = ()) -> bool:
        """Let through layouts that may cost no more than this, or are like the leaders. Say whether there were any."""
        before = len(self.layouts)
        others: list[tuple[Menu, _Fleet]] = []
        for menu, own in filter(None, (self._sources.get(leader.layout) for leader in leaders)):
            near = [(*own[:at], pool, *own[at + 1 :]) for at, pools in enumerate(self._choices[menu]) for pool in pools]
            # Where there are many, only those that the bound leaves able to win are counted.
            near = [
                fleet for fleet in near if len(near) <= _NEIGHBOURS or sum(map(self._least_cost, fleet)) <= max_cost
            ]
            near = sorted(filter(self._is_allowed, near), key=_estimated_cost)
            others += ((menu, fleet) for fleet in near[:_NEIGHBOURS])
        rest = sorted(self._left_out(max_cost), key=lambda other: _estimated_cost(other[1]))
        # A dense model's leaders have few rivals but their neighbours, so others are added only to finish the search.
        finishes = len(rest) <= self._allowance
        likeliest = [other for other in rest if other[0].is_wide or finishes or not leaders][: self._allowance]
        self._allowance -= len(likeliest)
        # That there is no fleet must not rest on an estimate, where that can be helped.
        others += [other for other in rest if max_cost == math.inf and not other[0].is_wide]
        for menu, fleet in (*others, *likeliest):
            self.layouts = [*self.layouts, *(() if fleet in self._listed else self._layouts_of(menu, fleet))]
        return len(self.layouts) > before

    def notes(self, cost: float) -> Iterator[str]:
        """Say how many layouts were neither searched nor shown to cost this much or more."""
        if count := sum(1 for _ in self._left_out(cost - 2 * LEAST_SAVING)):
            yield (
                f"The {len(self.layouts):,} layouts that an estimate ranks first were searched, and {count:,} "
                "less likely ones were not. Giving --tp, --dp, --pp or --layout narrows the search."
            )

    @cached_property
    def _demand(self) -> Demand:
        return Demand.of(self._simulator, self.scenario.slo.min_headroom)

    def _pool_choices(self, menu: Menu) -> list[list[_PoolChoice]]:
        """List the choices for each pool, the likeliest first."""
        pools = ([choice for shape in shapes for choice in self._tunings(menu, shape)] for shapes in menu.pools)
        return [sorted(choices, key=lambda choice: choice.estimated_cost) for choices in pools]

    def _tunings(self, menu: Menu, shape: PoolShape) -> list[_PoolChoice]:
        """Judge one pool's GPUs with each token budget. Its memory is worked out only for the two extremes."""
        budgets = [{}] if shape.role == "decode" else sorted(menu.budgets, key=budget_tokens)
        if shape.parallelism.gpus > self.scenario.fleet.max_gpus:
            return []
        # A budget may be too small to start, as for a recurrent model's blocks, or too large for the memory.
        while (roomiest := self._maker.pool(menu, shape, budgets[0])) is None:
            if not (budgets := budgets[1:]):
                return []
        while (pool := self._maker.pool(menu, shape, budgets[-1])) is None:
            budgets.pop()
        extremes = [roomiest.spec.token_budget, pool.spec.token_budget], [roomiest.spec.blocks, pool.spec.blocks]
        rate = tariff_of(menu.scenario, pool.gpu, 1).steady_rate or 1.0
        replica_cost, fixed = rate * shape.parallelism.gpus, self._maker.given_replicas[shape.role]
        choices = []
        # Of budgets that seem alike, the usual ones stay first.
        for budget in sorted(budgets, key=[*menu.budgets, {}].index):
            tokens = budget_tokens(budget) or pool.spec.token_budget
            blocks, seqs = int(np.interp(tokens, *extremes)), min(pool.spec.max_num_seqs, tokens)
            spec = replace(pool.spec, token_budget=tokens, max_num_seqs=seqs, blocks=blocks)
            replicas, idle_share = estimate(spec, self._demand)
            if replicas == math.inf or (fixed and replicas > fixed * max(_ESTIMATE_ERRORS)):
                cost = rate * _OUT_OF_REACH_GPUS * (1 + (idle_share if replicas == math.inf else replicas))
            else:
                cost = replica_cost * self._expected_replicas(replicas, fixed)
            choices.append(_PoolChoice(shape, budget, pool.spec, replica_cost, fixed, replicas, cost))
        choices.sort(key=lambda choice: choice.estimated_cost)
        return [
            replace(choice, estimated_cost=choice.estimated_cost * _REPEAT_SURCHARGE**rank)
            for rank, choice in enumerate(choices)
        ]

    def _expected_replicas(self, replicas: float, fixed: int | None) -> float:
        """Round an estimate up to whole replicas. Of two pools that round alike, the less loaded one comes first."""
        whole = sum(max(1, math.ceil(replicas * error)) for error in _ESTIMATE_ERRORS) / len(_ESTIMATE_ERRORS)
        return (fixed or whole + self.scenario.slo.spare) + replicas / 100

    def _likeliest(self, menu: Menu) -> Iterator[Layout]:
        """Yield the likeliest layouts of each style. Their pools can only be the likeliest of their own styles."""
        leaders = [
            [
                choice
                for style in Style
                for choice in islice((each for each in choices if style_of([each.shape]) == style), _FIRST_LAYOUTS)
            ]
            for choices in self._choices[menu]
        ]
        fleets = sorted(filter(self._is_allowed, product(*leaders)), key=_estimated_cost)
        for style in Style:
            alike = (fleet for fleet in fleets if style_of([pool.shape for pool in fleet]) == style)
            starting = filter(None, (self._layouts_of(menu, fleet) for fleet in alike))
            for layouts in islice(starting, _FIRST_RARE_LAYOUTS if style == Style.RARE else _FIRST_LAYOUTS):
                yield from layouts
        # A dense model's few shapes are each worth a trial, as the rounding of a small fleet may favour any.
        for pool in () if menu.is_wide or menu.has_decode_pool else self._choices[menu][0]:
            if not any((each,) in self._listed for each in self._choices[menu][0] if each.shape == pool.shape):
                yield from self._layouts_of(menu, (pool,))

    def _layouts_of(self, menu: Menu, fleet: _Fleet) -> list[Layout]:
        self._listed.add(fleet)
        budget = {key: tokens for pool in fleet for key, tokens in pool.budget.items()}
        layouts = self._maker.layouts(menu, tuple(pool.shape for pool in fleet), budget)
        spare = self.scenario.slo.spare
        replicas = {
            pool.shape.role: pool.estimated_replicas + spare for pool in fleet if pool.estimated_replicas < math.inf
        }
        layouts = [
            replace(each, estimated_cost=_estimated_cost(fleet), estimated_replicas=replicas) for each in layouts
        ]
        self._sources |= dict.fromkeys(layouts, (menu, fleet))
        return layouts

    def _left_out(self, max_cost: float) -> Iterator[tuple[Menu, _Fleet]]:
        """Yield the layouts that have not been let through, and whose lower bound is within this cost."""
        max_cost += LEAST_SAVING
        for menu, pools in self._choices.items():
            bounds = {pool: self._least_cost(pool) for each in pools for pool in each if pool.replica_cost <= max_cost}
            for fleet in product(*([pool for pool in each if pool in bounds] for each in pools)):
                is_within_cost = sum(map(bounds.__getitem__, fleet)) <= max_cost
                if is_within_cost and fleet not in self._listed and self._is_allowed(fleet):
                    yield menu, fleet

    def _least_cost(self, pool: _PoolChoice) -> float:
        if pool.spec not in self._fewest:
            # Without limits on its batches, the bound holds for every token budget.
            roomy = replace(pool.spec, token_budget=UNLIMITED, max_num_seqs=UNLIMITED)
            sheds = may_shed(self._simulator, self.layouts[0].resolved.spec)
            self._fewest[pool.spec] = fewest_replicas(self._simulator, roomy, may_shed=sheds)
        return pool.replica_cost * (pool.fixed or self._fewest[pool.spec] + self.scenario.slo.spare)

    def _is_allowed(self, fleet: _Fleet) -> bool:
        return sum(pool.shape.parallelism.gpus * (pool.fixed or 1) for pool in fleet) <= self.scenario.fleet.max_gpus


def _estimated_cost(fleet: Sequence[_PoolChoice]) -> float:
    return sum(pool.estimated_cost for pool in fleet)
