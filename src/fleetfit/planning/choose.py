"""Chooses among kinds of fleet, so that none wins because its step times are the more hopeful guess.

A well measured kind competes at its cost. Any other competes at what it would cost at the slow end of its own range.
That only picks the kind: the fleet that is named is the smallest that passes as simulated.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fleetfit.hardware import ModelError, Parallelism
from fleetfit.hardware.evidence import ErrorRange, Traits, evidence_for
from fleetfit.planning.candidates import LEAST_SAVING, Layout, SizedFleet, Style, style_of
from fleetfit.planning.search import FAR_COST_RATIO, RangeSearch

# Once a GPU type has a fleet to show, its less sure kinds are searched only this far above the cost to beat.
_NEAR_COST_RATIO = 1.5
# Where layouts are screened, a GPU type that has lost is shown by the best of this many.
_SHOWN_LAYOUTS = 2
# Slower steps take at least this share of as many more GPUs, but for the room in the last replica of each pool.
_LEAST_SCALING = 0.85

# Returns the cheapest passing fleet of these layouts that costs no more than this.
_Cheapest = Callable[[Sequence[Layout], float], SizedFleet | None]


class Choice(NamedTuple):
    best: SizedFleet
    # The well measured layouts, and those of the winner's kind. No fleet of another layout may take its place.
    eligible: list[Layout]
    # For each other GPU type, the fleet that would be chosen on it alone.
    of_each_gpu: list[SizedFleet]
    # The fleets that are cheaper than `best` as simulated, but not at their slow end.
    worth_measuring: list[SizedFleet]


class _Contender(NamedTuple):
    fleet: SizedFleet
    # The cost at which it competes. This is infinite if nothing within reach passes at the slow end.
    cost: float

    def rank(self) -> tuple[float, float, bool, bool]:
        layout = self.fleet.layout
        # Where neither kind passes at its slow end, the width of their ranges must decide.
        slowed_cost = self.fleet.cost * _slow_factor(layout) if self.cost == math.inf else 0
        return self.cost, slowed_cost, not layout.resolved.is_well_measured, layout.is_disaggregated


def choose(
    layouts: Sequence[Layout], cheapest: _Cheapest, ranges: RangeSearch, *, each_gpu: bool = True
) -> Choice | None:
    """Return the winner, or None if nothing passes. Without `each_gpu`, no GPU type is searched above the best cost."""
    by_gpus = _grouped(layouts, lambda layout: layout.gpu_names)
    has_rival_kinds = len(_grouped(layouts, _kind)) > 1
    winners: list[_Contender] = []
    passed: list[SizedFleet] = []
    for group in sorted(by_gpus, key=_turn):
        to_beat = _least_cost(winners)
        is_listed = each_gpu and len(group[0].gpu_names) == 1
        found = _cheapest_by_kind(
            group, cheapest, math.inf if is_listed else to_beat, to_beat, is_rough=ranges.stands_in
        )
        passed += found
        contenders: list[_Contender] = []
        for fleet, kind in found.items():
            # The slow end cannot matter to a fleet that has no rival, or that has lost already.
            is_decided = len(found) == 1 and (not has_rival_kinds or fleet.cost > to_beat)
            rival_cost = min(_least_cost(contenders), to_beat if fleet.layout.is_screened else math.inf)
            cost = fleet.cost if is_decided else _cost_at_slow_end(fleet, kind, ranges, rival_cost)
            contenders.append(_Contender(fleet, cost))
        if contenders:
            winners.append(min(contenders, key=_Contender.rank))
    if not winners:
        return None
    best = min(winners, key=_Contender.rank).fleet
    others = [fleet for fleet, _ in winners if fleet != best and len(fleet.layout.gpu_names) == 1]
    return Choice(
        best=best,
        eligible=eligible_beside(best, layouts),
        of_each_gpu=sorted(others, key=lambda fleet: fleet.cost) if each_gpu else [],
        worth_measuring=sorted((fleet for fleet in passed if fleet.cost < best.cost), key=lambda fleet: fleet.cost),
    )


def eligible_beside(best: SizedFleet, layouts: Sequence[Layout]) -> list[Layout]:
    return [layout for layout in layouts if _kind(layout) in (None, _kind(best.layout))]


def _turn(layouts: Sequence[Layout]) -> tuple[int, bool, float]:
    """Put first the GPU types that are likely to set the cost to beat."""
    first = layouts[0]
    return len(first.gpu_names), not first.resolved.is_well_measured, first.estimated_cost or 0


def _cheapest_by_kind(
    layouts: Sequence[Layout], cheapest: _Cheapest, max_cost: float, to_beat: float, *, is_rough: bool
) -> dict[SizedFleet, list[Layout]]:
    """Return each kind's cheapest fleet, with the layouts of that kind, the surest kind first.

    A later fleet must cost less than the one before it, and not much more than `to_beat`.
    """
    found: dict[SizedFleet, list[Layout]] = {}
    for kind in sorted(_grouped(layouts, _kind), key=lambda kind: _doubt(kind[0])):
        fleet, is_screened = None, all(layout.is_screened for layout in kind)
        may_win = to_beat
        if is_screened and is_rough and not kind[0].resolved.is_well_measured:
            room = max(sum(layout.replica_costs) for layout in kind)
            may_win = min(to_beat, min([to_beat, *(each.cost for each in found)]) / least_growth(kind[0]) + room)
        if is_screened and may_win < max_cost:
            # A fleet that cannot win is only there to be shown, so the likeliest layouts will do.
            likeliest = sorted(kind, key=lambda layout: layout.estimated_cost or 0)[:_SHOWN_LAYOUTS]
            fleet = cheapest(likeliest, max_cost)
            fleet = cheapest(kind, min(may_win, fleet.cost if fleet else math.inf)) or fleet
        if fleet is None and not (is_screened and may_win < max_cost < math.inf):
            fleet = cheapest(kind, max_cost)
        if fleet:
            found[fleet] = kind
            max_cost = min(fleet.cost - LEAST_SAVING, to_beat * (1 if is_screened else _NEAR_COST_RATIO))
    return found


def _cost_at_slow_end(fleet: SizedFleet, kind: Sequence[Layout], ranges: RangeSearch, to_beat: float) -> float:
    error = _own_error(fleet.layout)
    if fleet.layout.resolved.is_well_measured or error is None:
        return fleet.cost
    alike = [layout for layout in kind if layout.tuning == fleet.layout.tuning]
    if fleet.layout.is_screened and ranges.scales_with_speed:
        growth = least_growth(fleet.layout)
        alike = [each for each in alike if max(fleet.cost, growth * (fleet.cost - sum(each.replica_costs))) <= to_beat]
    slow = ranges.cheapest(alike, error, "slow", min(to_beat, FAR_COST_RATIO * fleet.cost))
    return max(slow.cost, fleet.cost) if slow else math.inf


def _own_error(layout: Layout) -> ModelError | None:
    """Return the error at whose slow end a little-measured layout competes.

    Most of the error of a model with experts is there in any layout, and a well measured fleet is not charged for it.
    Data-parallel attention would never win if it were, so it is charged only for what its range adds to that fleet's.
    """
    resolved, error = layout.resolved, layout.resolved.model_error
    if error is None or resolved.profile is not None or style_of(layout.shape) != Style.RANKS:
        return error
    plain = (replace(pool.deployment, parallelism=Parallelism()) for pool in resolved.pools if pool.deployment)
    usual = [evidence_for(deployment, Traits()) for deployment in plain]
    if not all(evidence.is_well_measured for evidence in usual):
        return error

    def beyond_usual(metric: str) -> ErrorRange:
        shared = min(evidence.error.of(metric).high for evidence in usual)
        return ErrorRange(error.of(metric).low, max(1, error.of(metric).high / shared))

    return ModelError(tpot=beyond_usual("tpot"), ttft=beyond_usual("ttft"))


def _kind(layout: Layout) -> Hashable:
    """Return what layouts share if their step times are equally sure. All well measured ones are the kind None."""
    resolved = layout.resolved
    if resolved.is_well_measured:
        return None
    return layout.gpu_names, resolved.kind_of_fleet, resolved.model_error, style_of(layout.shape) == Style.RANKS


def _doubt(layout: Layout) -> tuple[bool, bool, bool, float]:
    resolved = layout.resolved
    is_charged_in_full = _own_error(layout) == resolved.model_error
    return not resolved.is_well_measured, is_charged_in_full, layout.is_disaggregated, _slow_factor(layout)


def _slow_factor(layout: Layout) -> float:
    error = _own_error(layout)
    return error.tpot.high if error else 1


def least_growth(layout: Layout) -> float:
    """Return the least ratio by which a large fleet of this layout is likely to grow at its slow end."""
    return max(1, _LEAST_SCALING * _slow_factor(layout))


def _least_cost(contenders: Iterable[_Contender]) -> float:
    return min((contender.cost for contender in contenders), default=math.inf)


def _grouped(layouts: Iterable[Layout], key: Callable[[Layout], Hashable]) -> list[list[Layout]]:
    groups: dict[Hashable, list[Layout]] = {}
    for layout in layouts:
        groups.setdefault(key(layout), []).append(layout)
    return list(groups.values())
