"""Tries fleets against the SLO, each once."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck, Verdict
from fleetfit.engine import FleetSpec, PoolSpec
from fleetfit.planning.bounds import fewest_replicas, most_useful_replicas
from fleetfit.planning.candidates import LEAST_SAVING, Counts, Fleet, Layout
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ROUTER
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.run import with_free_decode, with_free_prefill
from fleetfit.simulation.simulator import Simulator, Trial, judge, worst_trial


class Floor(NamedTuple):
    """How a layout does when no request meets another, and the replicas that it takes to get there."""

    checks: tuple[LimitCheck | RejectionCheck, ...]
    replicas: int

    @property
    def in_reach(self) -> bool:
        return all(check.verdict != "fail" for check in self.checks)


def without_idle_routers(spec: FleetSpec) -> FleetSpec:
    """The same fleet, but equal to any that differs only in how it chooses among one replica."""
    pools = (
        replace(pool, router=DEFAULT_ROUTER) if pool.replicas == 1 and pool.router in CACHE_FOLLOWING_ROUTERS else pool
        for pool in spec.pools
    )
    return replace(spec, pools=tuple(pools))


class Trials:
    def __init__(self, simulator: Simulator, min_headroom: float = 1.0) -> None:
        self.simulator = simulator
        self.loads = simulator.loads(min_headroom)
        self.known: dict[FleetSpec, Trial] = {}
        self._judged: dict[FleetSpec, Trial] = {}
        self._floors: dict[FleetSpec, Floor] = {}

    def of(self, spec: FleetSpec) -> Trial:
        if spec not in self.known:
            plain = without_idle_routers(spec)
            if plain not in self._judged:
                self._judged[plain] = judge(self.loads, spec)
            self.known[spec] = self._judged[plain]
        return self.known[spec]

    def floor(self, spec: FleetSpec) -> Floor:
        if spec not in self._floors:
            outcome = self.loads[0].floor(spec)
            replicas = most_useful_replicas(self.loads[0], spec, outcome.measurement.log)
            # The slowest requests may be the very ones that are turned away, and excused.
            sheds = self.simulator.target.max_rejected and (spec.gateway or spec.retry.timeout_ns)
            self._floors[spec] = Floor(() if sheds else outcome.all_checks, replicas + self.simulator.target.spare)
        return self._floors[spec]


class SlowerTtftTrials(Trials):
    """Fleets must also hold their limits on TTFT with steps that take `factor` times as long."""

    def __init__(self, simulator: Simulator, min_headroom: float, factor: float) -> None:
        super().__init__(simulator, min_headroom)
        limits = tuple(limit for limit in simulator.target.limits if limit.metric == "ttft")
        self._ttft, self._factor = Trials(simulator.with_limits(limits), min_headroom), factor

    def of(self, spec: FleetSpec) -> Trial:
        slower = self._ttft.of(at_speed(spec, self._factor))
        return slower if slower.verdict == "fail" else worst_trial([slower, super().of(spec)])

    def floor(self, spec: FleetSpec) -> Floor:
        own, slower = super().floor(spec), self._ttft.floor(at_speed(spec, self._factor))
        return Floor((*own.checks, *slower.checks), max(own.replicas, slower.replicas))


_GROWTH = 1.5
_CLOSE_MISSES_IN_A_ROW = 2
_BEYOND_LUCK = 1.03
_MISSES_BEFORE_FLOOR = 2


def first_true(holds: Callable[[int], bool], low: int, high: int, *, from_top: bool) -> int | None:
    """The least count in [low, high] that holds, given that all above it do. Starts from the likelier end."""
    if high < low or (from_top and not holds(high)):
        return None
    if from_top:
        stride = 1
        while high - stride >= low and holds(high - stride):
            high, stride = high - stride, 2 * stride
        low = max(low, high - stride + 1)
    else:
        count = low
        while not holds(count):
            if count == high:
                return None
            low, count = count + 1, min(high, math.ceil(count * _GROWTH))
        high = count
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return high


def fewest_passing(trial_at: Callable[[int], Trial], low: int, high: int, *, from_top: bool) -> int | None:
    best = first_true(lambda count: trial_at(count).passes, low, high, from_top=from_top)
    count, misses = high if best is None else best - 1, 0
    while count >= low and misses < _CLOSE_MISSES_IN_A_ROW and trial_at(count).is_close:
        best, misses = (count, 0) if trial_at(count).passes else (best, misses + 1)
        count -= 1
    return best


class Sizer:
    def __init__(self, trials: Trials, max_gpus: int) -> None:
        self.trials = trials
        self.max_gpus = max_gpus
        self.tried: dict[Fleet, Trial] = {}
        # The token budget and router of the best fleet that a search has found.
        self.leading_tuning: tuple[int, str] | None = None
        # For a shape, the share of its limit above which a pass is taken as marginal.
        self.doubted_shares: dict[object, float] = {}
        self._overruled: set[Fleet] = set()
        self._least: dict[tuple[object, ...], int] = {}

    def trial(self, layout: Layout, counts: Counts) -> Trial:
        fleet = Fleet(layout, counts)
        trial = self.trials.of(fleet.spec)
        is_doubted = trial.share_of_limit > self.doubted_shares.get(layout.shape, math.inf)
        if trial.passes and is_doubted and fleet not in self._overruled:
            trial = trial._replace(verdict="marginal")
        self.tried[fleet] = trial
        return trial

    def overrule(self, fleet: Fleet, verdict: Verdict) -> None:
        self._overruled.add(fleet)
        self.tried[fleet] = self.trials.known[fleet.spec] = self.trials.of(fleet.spec)._replace(verdict=verdict)

    def least_counts(self, layout: Layout) -> Counts:
        """From the capacity bound, where the user has not fixed a count."""
        counts = []
        for position, (pool, fixed) in enumerate(zip(layout.setup.spec.pools, layout.fixed, strict=True)):
            prefills, decodes = position == 0, position == len(layout.fixed) - 1
            key = (pool, prefills, decodes)
            if fixed is None and key not in self._least:
                self._least[key] = fewest_replicas(
                    self.trials.loads[0], pool, prefills=prefills, decodes=decodes, may_shed=self._may_shed(layout)
                )
            counts.append(fixed or self._least[key] + self.trials.simulator.target.spare)
        return tuple(counts)

    def cheapest(self, layout: Layout, max_cost: float = math.inf) -> Fleet | None:
        """The cheapest passing fleet of this layout that costs no more than `max_cost`."""
        least = Fleet(layout, self.least_counts(layout))
        if not least.is_within(max_cost, self.max_gpus):
            return None
        ceiling = self.max_gpus
        if max_cost == math.inf:
            floor = self.trials.floor(layout.setup.spec)
            if not floor.in_reach:
                return None
            ceiling = max(floor.replicas, *least.counts)
        if layout.is_split:
            return self._cheapest_split(least, max_cost, ceiling)
        high = self._most(least, 0, max_cost, ceiling)
        count = fewest_passing(lambda n: self.trial(layout, (n,)), least.counts[0], high, from_top=max_cost < math.inf)
        return None if count is None else Fleet(layout, (count,))

    def rescaled(self, fleet: Fleet, factor: float) -> Fleet | None:
        """The smallest passing fleet whose pools keep the ratio of this one's. `factor` guesses how it compares.

        Where the user has fixed a count, that can only be this fleet.
        """
        layout, largest = fleet.layout, max(fleet.counts)
        if any(layout.fixed):
            return fleet if self.trial(*fleet).passes else None

        def at(size: int) -> Fleet:
            return Fleet(layout, tuple(math.ceil(count * size / largest) for count in fleet.counts))

        def passes(size: int) -> bool:
            return self.trial(*at(size)).passes

        most = bisect_left(
            range(1, self.max_gpus + 1), True, key=lambda size: not at(size).is_within(math.inf, self.max_gpus)
        )
        if most == 0:
            return None
        guess = max(1, min(most, round(largest * factor)))
        if passes(guess):
            size = first_true(passes, 1, guess, from_top=True)
        elif guess < most and passes(guess + 1):
            size = guess + 1
        else:
            floor = self.trials.floor(layout.setup.spec)
            size = first_true(passes, guess + 2, min(most, floor.replicas), from_top=False) if floor.in_reach else None
        return None if size is None else at(size)

    def _may_shed(self, layout: Layout) -> bool:
        spec = layout.setup.spec
        return bool(spec.gateway or spec.retry.timeout_ns or self.trials.simulator.target.max_rejected)

    def _most(self, fleet: Fleet, position: int, max_cost: float, ceiling: int) -> int:
        """The most replicas that one pool can have while the other stays as it is."""
        counts = range(1, min(fleet.layout.fixed[position] or ceiling, self.max_gpus) + 1)
        return bisect_left(
            counts, True, key=lambda count: not fleet.resized(position, count).is_within(max_cost, self.max_gpus)
        )

    def _cheapest_split(self, least: Fleet, max_cost: float, ceiling: int) -> Fleet | None:
        layout = least.layout
        start = self._each_pool_alone(least, max_cost, ceiling)
        best = self._grow_until_passing(start, ceiling) if start and max_cost == math.inf else None
        if start is None or (best is None and max_cost == math.inf):
            return None
        prefill, least_decode = start.counts
        while prefill <= self._most(start, 0, best.cost if best else max_cost, ceiling):
            # Once there is a fleet to beat, only a cheaper one is of interest.
            budget = best.cost - LEAST_SAVING if best else max_cost
            high = self._most(Fleet(layout, (prefill, least_decode)), 1, budget, ceiling)
            decode = fewest_passing(partial(self._split_trial, layout, prefill), least_decode, high, from_top=True)
            best = best if decode is None else Fleet(layout, (prefill, decode))
            if decode is None and high >= least_decode and self._waits_on_decode(layout, prefill, high):
                break
            # The pools were sized without the KV transfer, which may miss a limit by itself.
            is_hopeless = best is None and prefill == start.counts[0] + _MISSES_BEFORE_FLOOR
            if is_hopeless and not self.trials.floor(layout.setup.spec).in_reach:
                break
            prefill += 1
        return best

    def _waits_on_decode(self, layout: Layout, prefill: int, decode: int) -> bool:
        """More prefill replicas would only feed the decode pool faster, and leave less to spend on it."""
        trial = self.trial(layout, (prefill, decode))
        return trial.decodes_slowly and trial.share_of_limit > _BEYOND_LUCK

    def _each_pool_alone(self, least: Fleet, max_cost: float, ceiling: int) -> Fleet | None:
        """Raise each count until that pool comes close when the other takes no time."""
        layout = least.layout
        traffic, target = self.trials.simulator.traffic, self.trials.simulator.target
        # Where requests may wait without limit, a starved prefill pool shields the decode pool.
        waits_count = not target.may_fall_behind or any(limit.metric in ("ttft", "e2e") for limit in target.limits)
        slows_arrivals = traffic.clients is not None or (traffic.has_calls and not traffic.steady)
        shielded = not waits_count or slows_arrivals or self._may_shed(layout)
        fleet = least
        for position, relaxed in ((1, with_free_prefill), (0, with_free_decode)):
            if layout.fixed[position] is not None or shielded:
                continue
            pool = layout.setup.spec.pools[position]
            count = first_true(
                partial(self._comes_close, relaxed, pool),
                fleet.counts[position],
                self._most(fleet, position, max_cost, ceiling),
                from_top=position == 0 and max_cost < math.inf,
            )
            if count is None:
                return None
            fleet = fleet.resized(position, count)
        return fleet

    def _split_trial(self, layout: Layout, prefill: int, decode: int) -> Trial:
        return self.trial(layout, (prefill, decode))

    def _comes_close(self, relaxed: Callable[[PoolSpec], FleetSpec], pool: PoolSpec, replicas: int) -> bool:
        trial = self.trials.of(relaxed(replace(pool, replicas=replicas)))
        # A real decode pool only adds to the prefill pool's latency, but a real prefill pool evens out arrivals.
        return trial.is_close and (
            trial.verdict != "fail" or relaxed is with_free_prefill or trial.share_of_limit <= _BEYOND_LUCK
        )

    def _grow_until_passing(self, fleet: Fleet, ceiling: int) -> Fleet | None:
        while not self.trial(*fleet).passes:
            grown = fleet
            for position, count in enumerate(fleet.counts):
                more = max(count, min(math.ceil(count * _GROWTH), self._most(grown, position, math.inf, ceiling)))
                grown = grown.resized(position, more)
            if grown == fleet:
                return None
            fleet = grown
        return fleet
