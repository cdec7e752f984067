"""What a replay says of a fleet that changes size."""

from collections.abc import Iterator

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.windows import missed_windows
from fleetfit.scenario.languages.scaling_rules import format_time
from fleetfit.simulation.billing import paid_spans, purchases, replica_counts
from fleetfit.simulation.resolving.fleet_setup import FleetSetup
from fleetfit.simulation.resolving.pricing import gpus_by_tariff
from fleetfit.simulation.results import ReplicaCount, ScalingFigures
from fleetfit.simulation.running.finite import WORST_WINDOW_NS
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S

_NS_PER_HOUR = 3_600 * NS_PER_S


def gpu_hours(setup: FleetSetup, log: RunLog, traffic: Traffic) -> float:
    start_ns, end_ns = traffic.span_ns or (int(log.arrival_ns[0]), 0)
    spans = paid_spans(setup, log, start_ns, max(end_ns, log.clock_ns))
    return sum(sum(gpus) * length_ns for gpus, length_ns in spans) / _NS_PER_HOUR


def scaling_figures(setup: FleetSetup, outcome: Outcome, simulator: Simulator) -> ScalingFigures | None:
    if all(pool.scaling is None for pool in setup.spec.pools):
        return None
    target = simulator.target
    measurement, window_ns = outcome.measurement, target.window_ns or WORST_WINDOW_NS
    return ScalingFigures(
        replicas={
            pool.name: tuple(
                ReplicaCount(time_s=at_ns / NS_PER_S, paid=paid, serving=serving) for at_ns, paid, serving in counts
            )
            for pool, counts in zip(setup.pools, replica_counts(setup, measurement.log), strict=True)
        },
        windows=len(measurement.windows(window_ns)),
        missed_windows=missed_windows(measurement, target.limits, target.max_rejected, window_ns),
        purchases=purchases(setup, measurement.log, simulator.traffic.span_ns),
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
        if len(rules.schedule) > 1 and rules.schedule[-1][0] < log.arrival_ns[0]:
            yield f"The whole schedule of the {pool.name} pool is before the first arrival, on the trace's clock."
        for time_ns, replica in rules.failures:
            if time_ns > log.clock_ns:
                yield f"Replica {replica} was to fail at {format_time(time_ns)}, after the run had ended."
            elif time_ns < (first_ns := int(log.arrival_ns[0])):
                yield (
                    f"Replica {replica} fails at {format_time(time_ns)} on the trace's clock, "
                    f"before the first arrival at {first_ns / NS_PER_S:,.0f} s."
                )
            elif all(changed_ns != time_ns for changed_ns, _, _ in counts):
                yield f"Replica {replica} was to fail at {format_time(time_ns)}, but was not running then."
