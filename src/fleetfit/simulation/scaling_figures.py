"""What a replay says of a fleet that changes size."""

from collections.abc import Iterator

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.windows import missed_windows
from fleetfit.scenario.scaling_rules import format_time
from fleetfit.simulation.billing import purchases
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.fleet_setup import FleetSetup
from fleetfit.simulation.pricing import gpus_by_tariff
from fleetfit.simulation.results import ReplicaCount, ScalingFigures
from fleetfit.simulation.target import Outcome, Target
from fleetfit.units import NS_PER_S

_NS_PER_HOUR = 3_600 * NS_PER_S


def gpu_hours(setup: FleetSetup, log: RunLog) -> float:
    start_ns = int(log.arrival_ns[0])
    return sum(pool.tp * log.replica_time_ns(at, start_ns) for at, pool in enumerate(setup.pools)) / _NS_PER_HOUR


def scaling_figures(setup: FleetSetup, outcome: Outcome, target: Target) -> ScalingFigures | None:
    if all(pool.scaling is None for pool in setup.spec.pools):
        return None
    measurement, window_ns = outcome.measurement, target.window_ns or WORST_WINDOW_NS
    return ScalingFigures(
        replicas={
            pool.name: tuple(
                ReplicaCount(time_s=at_ns / NS_PER_S, paid=paid, serving=serving) for at_ns, paid, serving in counts
            )
            for pool, counts in zip(setup.pools, measurement.log.replica_counts, strict=True)
        },
        windows=len(measurement.windows(window_ns)),
        missed_windows=missed_windows(measurement, target.limits, target.max_rejected, window_ns),
        purchases=purchases(setup, measurement.log),
    )


def scaling_warnings(setup: FleetSetup, log: RunLog, figures: ScalingFigures | None) -> Iterator[str]:
    peaks = {purchase.gpu: purchase.peak_gpus for purchase in figures.purchases} if figures else {}
    for tariff, gpus in gpus_by_tariff(setup.tariffs, (pool.gpus for pool in setup.pools)).items():
        if tariff.quota is not None and (most := peaks.get(tariff.gpu, gpus)) > tariff.quota:
            yield f"This takes {most:,} x {tariff.gpu}, over the quota of {tariff.quota:,}."
    for pool, counts in zip(setup.pools, log.replica_counts, strict=True):
        if (rules := pool.spec.scaling) is None:
            continue
        if rules.tracking and max(paid for _, paid, _ in counts) == rules.max_replicas > rules.tracking.min_replicas:
            yield f"The {pool.name} pool reached --max-replicas {rules.max_replicas:,}."
        for time_ns, replica in rules.failures:
            if time_ns > log.clock_ns:
                yield f"Replica {replica} was to fail at {format_time(time_ns)}, after the run had ended."
