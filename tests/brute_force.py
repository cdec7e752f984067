"""The cheapest passing fleet, by replaying every candidate in full."""

from itertools import product

from fleetfit.errors import DoesNotFitError
from fleetfit.scenario.keys import changed
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator

BUDGETS = (512, 1024, 2048, 4096, 8192, 16384)


def candidates(max_gpus, gpu_names=(), sizes=(1, 2, 4, 8)):
    """Settings for every fleet of up to this many GPUs. Without GPU names, for an ideal server."""
    counts = range(1, max_gpus + 1)
    if not gpu_names:
        yield from ({"fleet.replicas": n} for n in counts)
        yield from ({"fleet.prefill": p, "fleet.decode": d} for p, d in product(counts, counts) if p + d <= max_gpus)
    for gpu, budget in product(gpu_names, BUDGETS):
        for tp, n in product(sizes, counts):
            if tp * n <= max_gpus:
                yield {
                    "hardware.gpu": gpu,
                    "hardware.tp": tp,
                    "fleet.replicas": n,
                    "server.max_num_batched_tokens": budget,
                }
        for prefill_tp, decode_tp, p, d in product(sizes, sizes, counts, counts):
            if prefill_tp * p + decode_tp * d <= max_gpus:
                yield {
                    "hardware.gpu": gpu,
                    "fleet.prefill_tp": prefill_tp,
                    "fleet.decode_tp": decode_tp,
                    "fleet.prefill": p,
                    "fleet.decode": d,
                    "prefill_server.max_num_batched_tokens": budget,
                }


def cheapest_cost(scenario, fleets):
    """For an hour; None if none passes. Fleets are replayed from the cheapest up."""
    simulator = Simulator.of(scenario)
    resolved = []
    for settings in fleets:
        try:
            resolved.append(resolve_fleet(changed(scenario, settings), simulator.traffic))
        except DoesNotFitError:
            continue
    resolved.sort(key=lambda fleet: fleet.cost_per_hour)
    return next((fleet.cost_per_hour for fleet in resolved if simulator.run(fleet.spec).verdict == "pass"), None)
