"""The cheapest way to pay for a number of GPUs that changes over time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct

from fleetfit.analysis.run_log import RunLog
from fleetfit.simulation.resolving.fleet_setup import FleetSetup
from fleetfit.simulation.resolving.pricing import Tariff, gpus_by_tariff
from fleetfit.units import HOURS_PER_MONTH


class Purchase(Struct, frozen=True, kw_only=True):
    """Of one GPU type, if the month is like the run."""

    gpu: str | None
    peak_gpus: int
    reserved_gpus: int
    on_demand_gpu_hours_per_month: float
    cost_per_month: float | None


def replica_counts(setup: FleetSetup, log: RunLog) -> list[list[tuple[int, int, int]]]:
    """For each pool: those of the log, and then the orders that fall after the last request has ended."""
    counts = [list(changes) for changes in log.replica_counts]
    for changes, pool in zip(counts, setup.spec.pools, strict=True):
        for time_ns, replicas in pool.scaling.schedule if pool.scaling else ():
            if time_ns > log.clock_ns:
                changes.append((time_ns, replicas, min(replicas, changes[-1][1])))
    return counts


def paid_spans(setup: FleetSetup, log: RunLog, start_ns: int, end_ns: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """The GPUs of each pool, and for how long, with cold starts and drains paid for."""
    changes = sorted(
        (time_ns, position, paid)
        for position, counts in enumerate(replica_counts(setup, log))
        for time_ns, paid, _ in counts
    )
    gpus = [0] * len(setup.pools)
    for (time_ns, position, paid), (next_ns, _, _) in pairwise([*changes, (end_ns, 0, 0)]):
        gpus[position] = paid * setup.pools[position].tp
        if (span_ns := min(next_ns, end_ns) - max(time_ns, start_ns)) > 0:
            yield tuple(gpus), span_ns


def purchases(setup: FleetSetup, log: RunLog, span_ns: tuple[int, int] | None) -> tuple[Purchase, ...]:
    """Over this span, or else that of the arrivals."""
    first_ns = int(log.arrival_ns[0])
    times_ns: dict[Tariff, Counter[int]] = {tariff: Counter() for tariff in setup.tariffs}
    for gpus, length_ns in paid_spans(setup, log, *span_ns or (first_ns, max(int(log.arrival_ns[-1]), first_ns + 1))):
        for tariff, count in gpus_by_tariff(setup.tariffs, gpus).items():
            times_ns[tariff][count] += length_ns
    return tuple(cheapest_mix(tariff, times) for tariff, times in times_ns.items())


def cheapest_mix(tariff: Tariff, time_at_gpus: Mapping[int, float]) -> Purchase:
    """A GPU is worth reserving if it is in use for a larger share of the time than its rate is of the on-demand one."""
    total, peak = sum(time_at_gpus.values()), max(time_at_gpus)

    def on_demand_gpus(reserved: int) -> float:
        return sum(max(0, gpus - reserved) * time for gpus, time in time_at_gpus.items()) / total

    def cost_per_hour(reserved: int) -> float:
        return reserved * (tariff.reserved or 0) + on_demand_gpus(reserved) * (tariff.on_demand or 0)

    options = [0] if tariff.reserved is None else [peak] if tariff.on_demand is None else [0, *sorted(time_at_gpus)]
    reserved = min(options, key=lambda gpus: round(cost_per_hour(gpus), 9))
    return Purchase(
        gpu=tariff.gpu or None,
        peak_gpus=peak,
        reserved_gpus=reserved,
        on_demand_gpu_hours_per_month=round(on_demand_gpus(reserved) * HOURS_PER_MONTH, 2),
        cost_per_month=round(cost_per_hour(reserved) * HOURS_PER_MONTH, 2) or None,
    )


def monthly_bill(bought: Sequence[Purchase]) -> float | None:
    return round(sum(purchase.cost_per_month or 0 for purchase in bought), 2) or None
