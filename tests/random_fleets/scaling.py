"""Schedules, target tracking and failures that never leave a pool without a replica for good."""

from dataclasses import replace

from fleetfit.engine.spec import ScalingSpec, TrackingSpec

METRICS = ("queue", "concurrency", "kv-use")


def with_scaling(dice, pool, rows):
    busy_ticks = rows[-1].arrival_ns // dice.tick_ns + dice.choice((1, 3)) * dice.request_ticks

    def times_ns(most):
        return sorted(dice.time_ns(busy_ticks, least_ticks=0) for _ in range(dice.randint(1, most)))

    most = pool.replicas + dice.choice((0, 1, 2, 6, 8))
    cold_start_ns = dice.choice((0, dice.time_ns(4), dice.time_ns(dice.request_ticks)))
    scaling = ScalingSpec(max_replicas=most, cold_start_ns=cold_start_ns)
    kind = dice.choice(("schedule", "schedule", "tracking", "tracking", "fixed"))
    if kind == "schedule":
        *earlier_ns, last_ns = sorted(set(times_ns(8)))
        schedule = (*((time_ns, dice.randint(0, most)) for time_ns in earlier_ns), (last_ns, dice.randint(1, most)))
        scaling = replace(scaling, schedule=schedule)
    elif kind == "tracking":
        scaling = replace(scaling, tracking=random_tracking(dice, pool))

    if kind == "fixed" or dice.chance(0.5):
        failures = [(time_ns, dice.randrange(min(most, pool.replicas + 1))) for time_ns in times_ns(5)]
        replaces_failed = dice.chance(0.6)
        if not replaces_failed and kind == "schedule":
            failures = [failure for failure in failures if failure[0] <= last_ns]
        elif not replaces_failed and kind == "fixed":
            survivor = dice.randrange(pool.replicas)
            failures = [failure for failure in failures if failure[1] != survivor]
        scaling = replace(scaling, failures=tuple(failures), replaces_failed=replaces_failed)
    return replace(pool, scaling=scaling)


def random_tracking(dice, pool):
    metric = dice.choice(METRICS)
    targets = (100, 500, dice.randint(1, 1000)) if metric == "kv-use" else (200, 1000, 2000, dice.randint(100, 4000))
    period_ns = dice.time_ns(dice.choice((6, dice.request_ticks)), least_ticks=2)
    return TrackingSpec(
        metric=metric,
        target_thousandths=dice.choice(targets),
        period_ns=period_ns,
        cooldown_ns=dice.choice((0, dice.randint(1, 4) * period_ns, dice.time_ns(dice.request_ticks))),
        min_replicas=dice.choice((1, dice.randint(1, pool.replicas))),
    )
