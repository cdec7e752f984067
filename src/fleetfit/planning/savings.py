"""What would make a plan cheaper: an FP8 KV cache, FP8 weights, KV offload or a looser limit.

Each change is tried by itself, on a few sizes of the winner's layout and of those next to it. That is no whole search,
so a saving is the least that the change is worth. A fleet is shown only if it passes the replay that confirms a plan.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from fleetfit.errors import InputError
from fleetfit.planning.candidates import (
    LEAST_SAVING,
    Layout,
    PoolShape,
    Shape,
    SizedFleet,
    gives_kv_tokens,
    open_layouts,
)
from fleetfit.planning.explain import unfinished_savings
from fleetfit.planning.results import Candidate, Change, PlanResult, Saving
from fleetfit.planning.shortlist import as_replayed, confirming_replay
from fleetfit.planning.stand_in import VERY_LONG_REQUESTS, like_the_whole
from fleetfit.scenario.keys import as_flags, changed, flatten, pool_key
from fleetfit.scenario.parsing import format_time, parse_limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import Fleet
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator, Trial, judge
from fleetfit.simulation.target import read_target
from fleetfit.units import HOURS_PER_MONTH

# Fleets are tried at these shares of the winner's GPUs.
_SHARES = (0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95)
# Up to this many replicas, one fewer is tried too. In a larger fleet it would save too little for its replay.
_FEW_REPLICAS = 50
# A short run or a sample must stay under this share of each limit, so that the full replay is seldom wasted.
_CLEAR_SHARE = 0.97
# One that does not is still replayed if it would cost no more than this share of the winner.
_WORTH_A_CHANCE = 0.9
# On a longer trace only the change that promises most is replayed, and on a very long one none, unless asked for.
LONG_TRACE_REQUESTS = 2_000_000
_LOOSENING = 2
# The host memory offered for each GPU is twice its own, up to this.
_MOST_HOST_GIB = 128


class _Offer(NamedTuple):
    change: Change
    settings: dict[str, Any]
    shapes: Sequence[Shape]


def with_savings(plan: PlanResult, simulator: Simulator, *, replays_all: bool = False) -> PlanResult:
    """Add what each change that applies would save. A fleet whose size was given has nothing to save."""
    best, given = plan.best, plan.scenario.fleet
    if best is None or given.gpus or given.replicas or given.prefill or given.decode or best.gpus == 1:
        return plan
    try:
        return _with_savings(plan, best, simulator, replays_all=replays_all)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(unfinished_savings(best)) from None


def _with_savings(plan: PlanResult, best: Candidate, simulator: Simulator, *, replays_all: bool) -> PlanResult:
    progress = simulator.progress
    whole = Simulator.of(plan.scenario, lambda line: progress(f"looking for savings: {line}"), simulator.traffic)
    fleet = resolve_fleet(best.result.scenario, whole.traffic)
    prober = like_the_whole(plan, whole, fleet.spec) or whole.for_plan().estimating()
    changes = [_Change(offer, plan.scenario, fleet, prober, whole) for offer in _offers(plan, best, fleet, whole)]
    changes = [change for change in changes if change.layouts]
    requests = 0 if whole.traffic.steady or replays_all else best.result.requests.offered
    most = 0 if requests > VERY_LONG_REQUESTS else 1 if requests > LONG_TRACE_REQUESTS else None
    replayed = sorted(changes, key=lambda change: change.found.cost if change.found else math.inf)[:most]
    savings = (change.saving(replays=change in replayed) for change in changes)
    return structs.replace(plan, savings=tuple(savings))


def _offers(plan: PlanResult, best: Candidate, fleet: Fleet, simulator: Simulator) -> Iterator[_Offer]:
    """Yield the changes that the user has not made yet, and that can make a difference."""
    scenario, own, pool = plan.scenario, _shape(best), fleet.prefill_pool
    misses = [other for other in plan.candidates if other.verdict != "pass" and _cost(other) < _cost(best)]
    misses = [other for other in misses if other.result.stable and other.gpu == best.gpu]
    nearest = min(misses, key=lambda other: other.result.binding_check().share_of_limit, default=best)
    # A logged KV capacity, or a profile of an unknown model or GPU, says nothing of a changed server.
    is_logged = gives_kv_tokens(scenario)
    if fleet.model and pool.gpu and not is_logged and (fleet.profile is None or fleet.profile.carries_over):
        # Whatever takes less memory may fit on half the GPUs.
        halved = tuple(
            each._replace(parallelism=replace(each.parallelism, tp=max(1, each.parallelism.tp // 2))) for each in own
        )
        if fleet.model.kv_bytes_per_token("fp8") < fleet.model.kv_bytes_per_token(scenario.hardware.kv_cache_dtype):
            yield _Offer("fp8-kv-cache", {"hardware.kv_cache_dtype": "fp8"}, [own, halved])
        if fleet.model.weight_format is None and fleet.model.value_bytes == 2:
            yield _Offer("fp8-weights", {"hardware.quantization": "fp8"}, [halved, own])
    shares_prefixes = simulator.traffic.sample.prefixes is not None and pool.spec.prefix_caching
    if pool.gpu and shares_prefixes and not pool.server.kv_offloading_size:
        host_gib = pool.parallelism.gpus * min(_MOST_HOST_GIB, round(2 * pool.gpu.memory_gib))
        yield _Offer("kv-offload", {pool_key(pool.role, "server.kv_offloading_size"): f"{host_gib}GiB"}, [own])
    checks = nearest.result.limits
    names = {check.name for check in checks if check.verdict != "pass" and check.share_of_limit < _LOOSENING}
    names = names or {max(checks, key=lambda check: check.share_of_limit).name}
    limits = tuple(
        f"{limit.name}<={format_time(_LOOSENING * limit.limit_ns)}" if limit.name in names else text
        for text in scenario.slo.limits
        for limit in [parse_limit(text)]
    )
    yield _Offer("looser-limit", {"slo.limits": limits}, [own, _shape(nearest)])


class _Change:
    """One change. `found` is the cheapest fleet that passed a probe with it, if any is cheaper than the winner."""

    def __init__(self, offer: _Offer, scenario: Scenario, winner: Fleet, prober: Simulator, whole: Simulator) -> None:
        self._offer, self._winner, self._asked = offer, winner, flatten(scenario)
        self._cost = winner.cost_per_hour or sum(winner.paid_gpus(pool.gpus for pool in winner.pools).values())
        self._scenario = changed(scenario, offer.settings | _kept_settings(winner) | {"scaling.by": None})
        self._whole = Simulator.of(self._scenario, whole.progress, whole.traffic)
        self._is_exact = prober.traffic is whole.traffic and not (prober.traffic.steady or prober.lasting)
        prober = replace(prober, target=read_target(self._scenario.slo, prober.traffic)).for_plan().estimating()
        self._loads = prober.loads(scenario.slo.min_headroom)
        self.layouts = self._layouts(self._scenario, offer.shapes)
        self._trials: dict[SizedFleet, Trial] = {}
        self.found: SizedFleet | None = None
        for layout in self.layouts:
            to_beat = self.found.cost if self.found else self._cost
            self.found = self._smallest(self._ladder(layout, to_beat)) or self.found
        self.found = self.found or self._nearest()

    def saving(self, *, replays: bool) -> Saving:
        change, found = self._offer.change, self.found
        saving = Saving(
            change=change,
            change_flags=tuple(as_flags(self._offer.settings)),
            may_change_output=change in ("fp8-kv-cache", "fp8-weights"),
            outcome="not-replayed" if found and not replays else "none-found",
        )
        if found is None or not replays:
            return saving
        for fleet in self._to_replay(found):
            scenario = changed(self._scenario, fleet.settings)
            result = confirming_replay(scenario, self._whole, briefly=True).without_requests()
            if result.lasting_verdict() == "pass":
                cost = result.cost_per_hour
                return structs.replace(
                    saving,
                    outcome="saves",
                    gpus=fleet.gpus,
                    cost_per_month=cost and round(cost * HOURS_PER_MONTH, 2),
                    saving_per_month=cost and round((self._cost - cost) * HOURS_PER_MONTH, 2),
                    flags=tuple(as_flags(flatten(as_replayed(scenario, result)))),
                    result=result,
                )
        return saving

    def _layouts(self, scenario: Scenario, shapes: Sequence[Shape]) -> list[Layout]:
        """Return those that start. None may be less sure of its step times than the winner is."""
        try:
            layouts = open_layouts(scenario, self._whole.traffic, only=shapes)
        except InputError:
            return []
        sure = [each for each in layouts if each.resolved.is_well_measured or not self._winner.is_well_measured]
        return [layout for shape in dict.fromkeys(shapes) for layout in sure if layout.shape == shape]

    def _nearest(self) -> SizedFleet | None:
        """Return the fleet that is worth a replay though no probe clearly passed."""
        near = min(self._trials, key=self._share, default=None)
        if near is None or not self._trial(near).is_close or near.cost > _WORTH_A_CHANCE * self._cost:
            return None
        return near if not self._is_exact and self._share(near) * _CLEAR_SHARE <= 1 else self._retuned(near)

    def _retuned(self, fleet: SizedFleet) -> SizedFleet | None:
        """Return the same GPUs with a token budget that does better and passes, if the user left that open."""
        key = pool_key(fleet.layout.roles[0], "server.max_num_batched_tokens")
        layouts = self._layouts(changed(self._scenario, {key: self._asked.get(key)}), [fleet.layout.shape])
        others = (SizedFleet(layout, fleet.counts) for layout in layouts if layout.tuning != fleet.layout.tuning)
        best = min(others, key=self._share, default=None)
        return best if best and self._trial(best).passes and self._share(best) < self._share(fleet) else None

    def _to_replay(self, found: SizedFleet) -> Iterator[SizedFleet]:
        """Yield this fleet and, should it miss, one more: the next size up or else another token budget."""
        yield found
        larger = (fleet for fleet in self._ladder(found.layout, self._cost) if fleet.gpus > found.gpus)
        if second := next(larger, None) or self._retuned(found):
            yield second

    def _share(self, fleet: SizedFleet) -> float:
        return self._trial(fleet).share_of_limit

    def _trial(self, fleet: SizedFleet) -> Trial:
        if fleet not in self._trials:
            self._trials[fleet] = judge(self._loads, fleet.spec)
        return self._trials[fleet]

    def _ladder(self, layout: Layout, cost: float) -> list[SizedFleet]:
        """List fleets under this cost, the smallest first, whose pools divide the GPUs as the winner's do."""
        pools = list(zip(self._winner.pools, layout.shape, strict=True))
        is_small = max(own.spec.replicas for own, _ in pools) <= _FEW_REPLICAS
        shares = (*_SHARES, 1 - 1 / _FEW_REPLICAS) if is_small else _SHARES
        fleets = (
            SizedFleet(layout, tuple(max(1, int(share * own.gpus / new.parallelism.gpus)) for own, new in pools))
            for share in shares
        )
        most_gpus = self._scenario.fleet.max_gpus
        return [fleet for fleet in dict.fromkeys(fleets) if fleet.is_within(cost - LEAST_SAVING, most_gpus)]

    def _smallest(self, fleets: Sequence[SizedFleet]) -> SizedFleet | None:
        found = None
        while fleets:
            middle = len(fleets) // 2
            trial = self._trial(fleets[middle])
            if trial.passes and (self._is_exact or trial.share_of_limit <= _CLEAR_SHARE):
                found, fleets = fleets[middle], fleets[:middle]
            else:
                fleets = fleets[middle + 1 :]
        return found


def _kept_settings(winner: Fleet) -> dict[str, Any]:
    """Return what the search chose and no change varies: the GPU types, region, pools, router and token budget."""
    pool, scenario = winner.prefill_pool, winner.scenario
    settings = {"fleet.layout": scenario.fleet.layout, "fleet.router": pool.router, "cost.region": scenario.cost.region}
    if pool.gpu is None or (decoding := winner.decode_pool.gpu) is None:
        return settings
    return settings | {
        pool_key(pool.role, "hardware.gpu"): pool.gpu.name,
        pool_key(winner.decode_pool.role, "hardware.gpu"): decoding.name,
        "hardware.gpu": decoding.name,
        pool_key(pool.role, "server.max_num_batched_tokens"): pool.server.max_num_batched_tokens,
    }


def _shape(candidate: Candidate) -> Shape:
    return tuple(PoolShape(role, pool.gpu or "", pool.parallelism) for role, pool in candidate.result.pools.items())


def _cost(candidate: Candidate) -> float:
    return candidate.cost_per_hour or candidate.paid_gpus
