"""What a fleet with spare replicas does at the moment when they are needed."""

import numpy as np
from msgspec import Struct

from fleetfit.analysis.verdicts import MissedWindow, Verdict
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.languages.scaling_rules import format_time
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolving.fleet_setup import set_up_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S

# A steady state has no busiest moment, so a run of this length stands in for it.
_STEADY_DURATION = "15m"


class Failover(Struct, frozen=True, kw_only=True):
    """A replay in which the spare replicas of one pool die at the busiest time, and are not replaced."""

    pool: str
    time_s: float
    verdict: Verdict
    missed_windows: tuple[MissedWindow, ...]


def failovers(scenario: Scenario, simulator: Simulator, pools: list[str]) -> tuple[Failover, ...]:
    spare, traffic = scenario.slo.spare, simulator.traffic
    if not spare:
        return ()
    scenario = changed(scenario, {"slo.spare": 0, "slo.min_headroom": 1.0})
    if traffic.steady:
        scenario, traffic = (
            changed(scenario, {"workload.duration": _STEADY_DURATION}),
            traffic.varied(duration=_STEADY_DURATION),
        )
    simulator = Simulator.of(scenario, simulator.progress, traffic)
    arrival_ns = simulator.run(set_up_fleet(scenario, traffic).spec).measurement.arrival_ns
    ahead = np.searchsorted(arrival_ns, arrival_ns + WORST_WINDOW_NS) - np.arange(len(arrival_ns))
    first = int(ahead.argmax())
    time_ns = int(arrival_ns[first + ahead[first] // 2])
    results = []
    for pool in pools:
        failures = tuple(
            f"{format_time(time_ns)}{':prefill' * (pool == 'prefill')}:{replica}" for replica in range(spare)
        )
        result = replay_scenario(changed(scenario, {"scaling.fail": failures}), simulator)
        missed = result.scaling.missed_windows if result.scaling else ()
        results.append(
            Failover(pool=pool, time_s=time_ns / NS_PER_S, verdict=result.verdict or "pass", missed_windows=missed)
        )
    return tuple(results)
