"""The fewest replicas with which one layout passes.

`Trials` judges a fleet against the SLO, once for each fleet. `Sizer` decides which replica counts are worth a trial.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.engine.spec import FleetSpec, LinkSpec, PoolSpec, Role, RouterSpec
from fleetfit.planning.bisect import fewest_passing, last_passing
from fleetfit.planning.bounds import fewest_replicas, may_shed, most_useful_replicas
from fleetfit.planning.candidates import LEAST_SAVING, Layout, Shape, SizedFleet
from fleetfit.planning.results import TriedFleet
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import DEFAULT_ROUTER, Scenario
from fleetfit.simulation.run import with_free_decode, with_free_prefill
from fleetfit.simulation.simulator import Simulator, Trial, judge
from fleetfit.simulation.target import CLEAR_MISS

# A miss by more than this share of the limit is not bad luck.
_BEYOND_LUCK = 1.03
# After this many counts of prefill replicas have missed, the sizer checks whether any number could pass.
_MISSES_BEFORE_FLOOR = 3
# Once replays have overruled this many estimates near a limit, the next on that hardware must be a step further off.
_OVERRULED_ESTIMATES = 3
_NEAR_SHARE = 0.9
_SHARE_STEP = 0.015
# A walk towards a passing count goes by this share of the count, and by at least one replica.
_WALK_SHARE = 0.15
# Two pools that miss together grow by this ratio, and then by ever more.
_GROWTH = 1.15
# A count is found to within this ratio on a stand-in, and to within the second where a rough size will do.
_STAND_IN_TOLERANCE, _ROUGH_TOLERANCE = 1.025, 1.1
# A count that is guessed within this share of the most that could win is not worth a trial of its own.
_NEAR_TOP = 0.8


class Floor(NamedTuple):
    """How a layout does when no request meets another, and the replicas that it takes to get there."""

    checks: tuple[LimitCheck | RejectionCheck, ...]
    replicas: int

    @property
    def in_reach(self) -> bool:
        return all(check.verdict != "fail" for check in self.checks)


class Trials:
    """Judges fleets under every load that they must hold, and remembers the outcomes."""

    def __init__(self, simulator: Simulator, min_headroom: float, ttft_factor: float = 1) -> None:
        self.simulator = simulator
        # Limits on TTFT must also hold with everything taking this many times as long.
        self.ttft_factor = ttft_factor
        self.loads = simulator.loads(min_headroom)
        # Fleets that differ only in an idle router share one trial.
        self._known: dict[FleetSpec, Trial] = {}
        self._floors: dict[FleetSpec, Floor] = {}
        # How each pool did at each count, with the other pool taking no time.
        self.alone: dict[PoolSpec, dict[int, Trial]] = {}

    def of(self, spec: FleetSpec) -> Trial:
        if (plain := without_idle_routers(spec)) not in self._known:
            self._known[plain] = judge(self.loads, spec)
        return self._known[plain]

    def overrule(self, spec: FleetSpec, trial: Trial) -> None:
        self._known[without_idle_routers(spec)] = trial

    def floor(self, spec: FleetSpec) -> Floor:
        if spec not in self._floors:
            target, outcome = self.simulator.target, self.loads[0].floor(spec)
            replicas = most_useful_replicas(self.loads[0], spec, outcome.measurement.log)
            # The slowest requests may be the very ones that are turned away, and so excused from the limits.
            sheds = target.max_rejected and (spec.gateway or spec.retry.timeout_ns)
            self._floors[spec] = Floor(() if sheds else outcome.all_checks, replicas + target.spare)
        return self._floors[spec]


def without_idle_routers(spec: FleetSpec) -> FleetSpec:
    """Return the same fleet, made equal to any that differs only in how it routes to a pool of one replica."""
    pools = (
        replace(pool, router=DEFAULT_ROUTER, routing=RouterSpec())
        if pool.replicas * pool.dp == 1 and pool.router in (DEFAULT_ROUTER, *CACHE_FOLLOWING_ROUTERS)
        else pool
        for pool in spec.pools
    )
    return replace(spec, pools=tuple(pools))


def in_proportion(
    fleet: SizedFleet, trial: Callable[[SizedFleet], Trial], first: int, max_gpus: int, *, most: int, tolerance: float
) -> SizedFleet | None:
    """Return the smallest passing fleet whose pools keep this one's ratio. `first` and `most` size the larger pool."""
    sizes = range(1, min(max(most, 2), max_gpus) + 1)
    most = bisect_left(sizes, True, key=lambda size: not fleet.with_largest_pool(size).is_within(math.inf, max_gpus))
    size = last_passing(lambda size: trial(fleet.with_largest_pool(size)), 1, most, first, tolerance=tolerance)
    return None if size is None else fleet.with_largest_pool(size)


class Sizer:
    """Sizes layouts to at most `max_gpus`. `tried` holds every fleet that it has judged, in order."""

    def __init__(self, trials: Trials, max_gpus: int) -> None:
        self.trials = trials
        self.simulator = trials.simulator
        self.max_gpus = max_gpus
        self.tried: dict[SizedFleet, Trial] = {}
        self._overruled: set[SizedFleet] = set()
        self._refuted_shares: dict[Shape, list[float]] = {}
        # On these shapes, an estimate that passes above this share of its limit is taken as marginal.
        self._doubted_above: dict[Shape, float] = {}
        self._fewest: dict[PoolSpec, int] = {}
        # The replicas that the latest pool of each role took, over its estimate.
        self._bias: dict[Role, float] = {}
        self._tolerance = _STAND_IN_TOLERANCE if self.simulator.stands_in else 1

    @classmethod
    def on(cls, simulator: Simulator, scenario: Scenario) -> "Sizer":
        return cls(Trials(simulator, scenario.slo.min_headroom), scenario.fleet.max_gpus)

    def trial(self, fleet: SizedFleet) -> Trial:
        trial = self.trials.of(fleet.spec)
        is_doubted = trial.share_of_limit > self._doubted_above.get(fleet.layout.shape, math.inf)
        if trial.passes and is_doubted and fleet not in self._overruled:
            trial = trial._replace(verdict="marginal")
        self.tried[fleet] = trial
        return trial

    def overrule(self, fleet: SizedFleet, surer: Trial) -> None:
        """Replace a trial's verdict with a surer one. A fleet that has had no trial needs none after this."""
        self._overruled.add(fleet)
        self.tried[fleet] = self.trials.of(fleet.spec)._replace(verdict=surer.verdict) if fleet in self.tried else surer
        self.trials.overrule(fleet.spec, self.tried[fleet])

    def distrust(self, shape: Shape, estimate: Trial) -> None:
        """Learn from an estimate that a replay did not bear out.

        Hardware that sits just under a limit at any size would otherwise be replayed at every size.
        """
        if estimate.passes and estimate.share_of_limit > _NEAR_SHARE:
            shares = self._refuted_shares.setdefault(shape, [])
            shares.append(estimate.share_of_limit)
            if len(shares) >= _OVERRULED_ESTIMATES:
                self._doubted_above[shape] = max(shares[-_OVERRULED_ESTIMATES:]) - _SHARE_STEP

    def records(self) -> tuple[TriedFleet, ...]:
        trials = {fleet: self.trial(fleet) for fleet in list(self.tried)}
        return tuple(fleet.record(trial.verdict, trial.share_of_limit) for fleet, trial in trials.items())

    def smallest(self, layout: Layout) -> SizedFleet:
        """Return the fleet at the lower bound on each pool's replicas, or at the count that the user gave."""
        replicas = dict(layout.fixed)
        for pool in layout.resolved.spec.pools:
            if pool.role not in replicas:
                if pool not in self._fewest:
                    self._fewest[pool] = fewest_replicas(self.trials.loads[0], pool, may_shed=self._may_shed(layout))
                replicas[pool.role] = self._fewest[pool] + self.simulator.target.spare
        return layout.sized(replicas)

    def cheapest(self, layout: Layout, max_cost: float = math.inf) -> SizedFleet | None:
        """Return the cheapest passing fleet of this layout that costs no more than `max_cost`."""
        smallest = self.smallest(layout)
        if not smallest.is_within(max_cost, self.max_gpus):
            return None
        max_replicas = self.max_gpus
        if max_cost == math.inf:
            floor = self.trials.floor(layout.resolved.spec)
            if not floor.in_reach:
                return None
            max_replicas = max(floor.replicas, *smallest.counts)
        if layout.is_disaggregated:
            return self._cheapest_disaggregated(smallest, max_cost, max_replicas)
        most = self._most_replicas(smallest, "colocated", max_cost, max_replicas)
        found = self._grow_pool(smallest, "colocated", most, self._first_count(smallest, "colocated", most, max_cost))
        self._learn(found, "colocated")
        return found

    def rescaled(self, fleet: SizedFleet, factor: float, *, roughly: bool = False) -> SizedFleet | None:
        """Return the smallest passing fleet whose pools keep this one's ratio. `factor` guesses how it compares.

        Where the user has fixed a count, that can only be this fleet. `roughly` sizes a large one in larger steps.
        """
        layout = fleet.layout
        if layout.fixed:
            return fleet if self.trial(fleet).passes else None
        first, tolerance = round(max(fleet.counts) * factor), _ROUGH_TOLERANCE if roughly else self._tolerance
        near = in_proportion(fleet, self.trial, first, self.max_gpus, most=2 * first, tolerance=tolerance)
        if near or not (floor := self.trials.floor(layout.resolved.spec)).in_reach or floor.replicas <= 2 * first:
            return near
        return in_proportion(fleet, self.trial, 4 * first, self.max_gpus, most=floor.replicas, tolerance=tolerance)

    def _first_count(self, fleet: SizedFleet, role: Role, most: int, max_cost: float) -> int:
        """Return the count to try first: the estimate, or the most that could win unless that is well over it."""
        guess = math.ceil(fleet.layout.estimated_replicas.get(role, 0) * self._bias.get(role, 1))
        if max_cost == math.inf:
            return guess or fleet.replicas[role]
        is_trusted = role in self._bias or role != "colocated"
        return guess if is_trusted and 0 < guess < _NEAR_TOP * most else most

    def _learn(self, fleet: SizedFleet | None, role: Role) -> None:
        # Clients who may wait without limit are estimated to need no replicas at all.
        estimate = fleet.layout.estimated_replicas.get(role) if fleet and role not in fleet.layout.fixed else None
        if fleet and estimate and fleet.replicas[role] > 1:
            self._bias[role] = (fleet.replicas[role] - 0.5) / estimate

    def _grow_pool(self, fleet: SizedFleet, role: Role, most: int, first: int) -> SizedFleet | None:
        """Return the smallest passing fleet that grows only this pool, to at most `most` replicas."""

        def trial_at(count: int) -> Trial:
            return self.trial(fleet.resized(role, count))

        if self.simulator.stands_in:
            count = last_passing(trial_at, fleet.replicas[role], most, first, tolerance=self._tolerance)
        else:
            count = fewest_passing(trial_at, fleet.replicas[role], most, first)
        return None if count is None else fleet.resized(role, count)

    def _most_replicas(self, fleet: SizedFleet, role: Role, max_cost: float, max_replicas: int) -> int:
        """Return the most replicas that one pool can have while the other stays as it is."""
        counts = range(1, min(fleet.layout.fixed.get(role, max_replicas), self.max_gpus) + 1)
        return bisect_left(counts, True, key=lambda n: not fleet.resized(role, n).is_within(max_cost, self.max_gpus))

    def _cheapest_disaggregated(self, smallest: SizedFleet, max_cost: float, max_replicas: int) -> SizedFleet | None:
        """Add prefill replicas one at a time, and for each count find the fewest decode replicas within the budget."""
        start, best = self._size_pools_apart(smallest, max_cost, max_replicas), None
        if start is None:
            return None
        if max_cost == math.inf and (best := self._grow_until_passing(start, max_replicas)) is None:
            return None
        if start.layout.is_screened and self.simulator.traffic.closed_loop:
            return self._balance_pools(start, best, max_cost, max_replicas)
        prefill, misses = start.replicas["prefill"], 0
        while prefill <= self._most_replicas(start, "prefill", best.cost if best else max_cost, max_replicas):
            fleet = start.resized("prefill", prefill)
            # Once there is a fleet to beat, only a cheaper one is of interest.
            most = self._most_replicas(fleet, "decode", best.cost - LEAST_SAVING if best else max_cost, max_replicas)
            # If the most that could win passes, what the pool needs alone is the likeliest answer.
            may_win = most >= fleet.replicas["decode"] and self.trial(fleet.resized("decode", most)).passes
            if found := self._grow_pool(fleet, "decode", most, fleet.replicas["decode"] if may_win else most):
                best = found
            elif most >= fleet.replicas["decode"] and self._is_bound_by_decode(fleet.resized("decode", most)):
                break
            # The pools were sized without the KV transfer, which may miss a limit by itself.
            misses += best is None
            if misses == _MISSES_BEFORE_FLOOR and not self.trials.floor(start.layout.resolved.spec).in_reach:
                break
            prefill = max(prefill + 1, int(prefill * self._tolerance))
        return best

    def _balance_pools(
        self, start: SizedFleet, best: SizedFleet | None, max_cost: float, max_replicas: int
    ) -> SizedFleet | None:
        """Size a closed loop's pools, where either can be too large: faster decoding sends more prompts to prefill.

        Prefill replicas are added until what they leave to spend on decoding makes the miss wider.
        """
        fleet, nearest = start, math.inf
        while True:
            budget = best.cost - LEAST_SAVING if best else max_cost
            if fleet.replicas["prefill"] > self._most_replicas(start, "prefill", budget, max_replicas):
                return best
            most = self._most_replicas(fleet, "decode", budget, max_replicas)
            closest = self._closest_by_decode(fleet, most)
            if closest.replicas["decode"] == most and self._is_bound_by_decode(closest):
                return best
            trial = self.trial(closest)
            if trial.passes:
                best = closest
            elif trial.share_of_limit > _BEYOND_LUCK * max(1, nearest):
                return best
            nearest = min(nearest, trial.share_of_limit)
            fleet = fleet.resized("prefill", fleet.replicas["prefill"] + 1)

    def _closest_by_decode(self, fleet: SizedFleet, most: int) -> SizedFleet:
        """Return the smallest decode pool that passes or, failing that, the one that comes closest."""
        least = fleet.replicas["decode"]

        def trial_at(count: int) -> Trial:
            return self.trial(fleet.resized("decode", count))

        count = min(max(fleet.layout.guess("decode") or most, least), most)
        for direction in (1,) if trial_at(count).decodes_slowly else (-1, 1):
            while not trial_at(count).passes:
                beside = min(max(count + direction * math.ceil(count * _WALK_SHARE), least), most)
                if not (trial_at(beside).passes or trial_at(beside).share_of_limit < trial_at(count).share_of_limit):
                    break
                count = beside
        return fleet.resized("decode", last_passing(trial_at, least, count, count, tolerance=self._tolerance) or count)

    def _is_bound_by_decode(self, fleet: SizedFleet) -> bool:
        """Whether more prefill replicas would only feed the decode pool faster, and leave less to spend on it."""
        trial = self.trial(fleet)
        return trial.decodes_slowly and trial.share_of_limit > _BEYOND_LUCK

    def _size_pools_apart(self, fleet: SizedFleet, max_cost: float, max_replicas: int) -> SizedFleet | None:
        """Raise each count until that pool comes close to passing when the other takes no time."""
        traffic, target, layout = self.simulator.traffic, self.simulator.target, fleet.layout
        # Where requests may wait without limit, a starved prefill pool shields the decode pool, so they act together.
        waits_count = not target.may_fall_behind or any(limit.metric in ("ttft", "e2e") for limit in target.limits)
        slows_arrivals = traffic.clients is not None or (traffic.has_calls and not traffic.steady)
        if not waits_count or (slows_arrivals and not self._slowest_ns("tpot")) or self._may_shed(layout):
            return fleet
        for pool in (layout.resolved.spec.decode_pool, layout.resolved.spec.prefill_pool):
            if pool.role in layout.fixed:
                continue
            least, most = fleet.replicas[pool.role], self._most_replicas(fleet, pool.role, max_cost, max_replicas)
            first = self._first_count(fleet, pool.role, most, max_cost if pool.role == "prefill" else math.inf)
            known = self.trials.alone.setdefault(pool, {})
            count = last_passing(partial(self._alone, pool), least, most, first, tolerance=self._tolerance, known=known)
            if count is None:
                return None
            fleet = fleet.resized(pool.role, count)
            self._learn(fleet, pool.role)
        return fleet

    def _slowest_ns(self, metric: str) -> int:
        """Return the TTFT or TPOT that just keeps its limit, and so leaves a lasting closed loop the least to do.

        It is 0 for other traffic, and where other limits would see such a pace.
        """
        traffic, limits = self.simulator.traffic, self.simulator.target.limits
        limited = {(limit.metric, limit.class_name) for limit in limits}
        if not (traffic.closed_loop and traffic.steady) or limited != {("ttft", None), ("tpot", None)}:
            return 0
        return round(min(limit.limit_ns for limit in limits if limit.metric == metric) / _BEYOND_LUCK)

    def _alone(self, pool: PoolSpec, replicas: int) -> Trial:
        """Try a pool with the other taking no time, against limits that are eased by what that may cost it."""
        pool = replace(pool, replicas=replicas)
        # A real prefill pool evens out arrivals, so a decode pool that narrowly misses alone may pass behind one.
        # A real decode pool only adds to the prefill pool's latency.
        if pool.role == "decode":
            delay = LinkSpec(latency_ns=round(self._slowest_ns("ttft") / self.trials.ttft_factor))
            trial, easing = self.trials.of(replace(with_free_prefill(pool), front_end=delay)), CLEAR_MISS
        else:
            trial, easing = self.trials.of(with_free_decode(pool, self._slowest_ns("tpot"))), _BEYOND_LUCK
        share = trial.share_of_limit / easing
        return (
            Trial("pass", min(share, 1))
            if trial.verdict != "fail" or share <= 1
            else trial._replace(share_of_limit=share)
        )

    def _grow_until_passing(self, fleet: SizedFleet, max_replicas: int) -> SizedFleet | None:
        growth = 1.0
        while not self.trial(fleet).passes:
            grown, growth = fleet, min(2, growth * _GROWTH)
            for role, count in fleet.replicas.items():
                most = self._most_replicas(grown, role, math.inf, max_replicas)
                grown = grown.resized(role, max(count, min(math.ceil(count * growth), most)))
            if grown == fleet:
                return None
            fleet = grown
        return fleet

    def _may_shed(self, layout: Layout) -> bool:
        return may_shed(self.simulator, layout.resolved.spec)
