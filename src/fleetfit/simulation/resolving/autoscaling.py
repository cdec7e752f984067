"""Resolves how a pool's replicas come and go."""

from collections.abc import Iterator
from dataclasses import replace

from fleetfit.engine import UNLIMITED, FleetSpec, PoolSpec, ScalingSpec, StepCost, TrackingSpec
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REPLICAS
from fleetfit.scenario.languages.scaling_rules import parse_failure, parse_scaling_target, parse_schedule
from fleetfit.scenario.settings import Scaling, Scenario
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_count, parse_duration_ns

_DEFAULT_MOST_REPLICAS = 64
_DEFAULT_GROWTH = 4


def changes_size(scaling: Scaling) -> bool:
    return bool(
        scaling.schedule or scaling.prefill_schedule or scaling.autoscale or scaling.prefill_autoscale or scaling.fail
    )


def with_scaling(spec: PoolSpec, name: str, scenario: Scenario, traffic: Traffic) -> PoolSpec:
    scaling = scenario.scaling
    if not changes_size(scaling):
        return spec
    _check(scenario, name, traffic)
    orders, target = scaling.schedule, scaling.autoscale
    if name == "prefill":
        orders, target = scaling.prefill_schedule, scaling.prefill_autoscale or target
    schedule = parse_schedule(orders) if orders else ()
    tracking = _tracking(scaling, target, spec) if target and not schedule else None
    counts = [spec.replicas, *(replicas for _, replicas in schedule)]
    most = max(counts)
    if tracking is not None:
        most = scaling.max_replicas or min(max(_DEFAULT_MOST_REPLICAS, _DEFAULT_GROWTH * most), MAX_REPLICAS)
        if not scaling.min_replicas <= spec.replicas <= most:
            raise InputError(
                f"the {name} pool starts with {format_count(spec.replicas, 'replica')}, outside --min-replicas "
                f"{scaling.min_replicas} and --max-replicas {most}. Change one of them."
            )
    own = [
        failure for failure in map(parse_failure, scaling.fail) if (failure.pool == "prefill") == (name == "prefill")
    ]
    failures = tuple(sorted((failure.time_ns, failure.replica) for failure in own))
    if any(replica >= most for _, replica in failures):
        raise InputError(f"--fail: the {name} pool has no such replica. They count from 0 to {most - 1}.")
    # Under a schedule, one index can come back and fail again.
    lost = len(failures) if schedule else len({replica for _, replica in failures})
    if lost >= min(counts) and not (scaling.replace_failed or tracking):
        raise InputError(f"--fail could leave the {name} pool with no replica. Add replicas, or --replace-failed.")
    if not (schedule or tracking or failures):
        return spec
    rules = ScalingSpec(
        max_replicas=most,
        cold_start_ns=parse_duration_ns(scaling.cold_start),
        schedule=schedule,
        tracking=tracking,
        failures=failures,
        replaces_failed=scaling.replace_failed,
    )
    return replace(spec, scaling=rules)


def _check(scenario: Scenario, name: str, traffic: Traffic) -> None:
    scaling = scenario.scaling
    if traffic.steady:
        raise InputError("a fleet that scales or fails needs a run of fixed length. Add --duration.")
    names_prefill = any(parse_failure(text).pool == "prefill" for text in scaling.fail)
    if name == "colocated" and (scaling.prefill_schedule or scaling.prefill_autoscale or names_prefill):
        raise InputError("this fleet has no prefill pool to scale or fail. Give --prefill P --decode D.")
    if scaling.prefill_schedule and scaling.prefill_autoscale:
        raise InputError("the prefill pool follows --prefill-schedule or --prefill-autoscale. Give one of them.")
    if scenario.slo.spare and (scaling.autoscale or scaling.prefill_autoscale or scaling.fail):
        raise InputError(
            "--spare takes replicas from a fixed fleet or a schedule. Use it without --autoscale and --fail."
        )


def _tracking(scaling: Scaling, text: str, spec: PoolSpec) -> TrackingSpec:
    metric, target = parse_scaling_target(text)
    if metric == "kv-use" and spec.blocks == UNLIMITED:
        raise InputError(f"--autoscale {text} needs a limit on memory. Give --kv-tokens.")
    return TrackingSpec(
        metric=metric,
        target_thousandths=round(1000 * target),
        period_ns=parse_duration_ns(scaling.autoscale_period),
        cooldown_ns=parse_duration_ns(scaling.cooldown),
        min_replicas=scaling.min_replicas,
    )


def short_of(spec: FleetSpec, spare: int) -> Iterator[FleetSpec | None]:
    """The fleet with this many replicas gone from each pool in turn. None where that leaves the pool empty."""
    for position, pool in enumerate(spec.pools if spare else ()):
        # A pool that takes no time only stands in for one, while the other is being sized.
        if pool.cost != StepCost():
            less = _less(pool, spare)
            yield (
                None
                if less is None
                else replace(spec, pools=(*spec.pools[:position], less, *spec.pools[position + 1 :]))
            )


def _less(pool: PoolSpec, replicas: int) -> PoolSpec | None:
    schedule = tuple((time_ns, count - replicas) for time_ns, count in pool.scaling.schedule) if pool.scaling else ()
    if min([pool.replicas - replicas, *(count for _, count in schedule)]) < 1:
        return None
    return replace(
        pool, replicas=pool.replicas - replicas, scaling=pool.scaling and replace(pool.scaling, schedule=schedule)
    )
