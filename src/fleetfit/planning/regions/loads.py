"""The scenario's kind of traffic at any rate, and what a pool makes of it."""

import math
from dataclasses import dataclass, replace

from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.languages.slo import parse_limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.run import typical_lifetimes
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import Traffic, for_the_long_run
from fleetfit.units import NS_PER_MS

# The latencies that a round trip adds to.
TRAVELLING = ("ttft", "e2e")
# Any lighter load is simulated at this one, in requests a second.
LEAST_RATE = 1e-3

_PROBE_REQUESTS = 40_000
# A trace is stretched rather than thinned below this.
_FEWEST_REQUESTS = 200


@dataclass(frozen=True)
class Loads:
    """`traffic` is the scenario's own, at any rate if that is synthetic."""

    scenario: Scenario
    traffic: Traffic

    @classmethod
    def of(cls, scenario: Scenario) -> "Loads":
        traffic = Traffic(scenario.workload)
        if not traffic.rate_per_s:
            raise InputError("the trace's requests all arrive together. Space them with --arrival-rate 10.")
        # A limit that does not suit the traffic is reported now.
        Simulator.of(scenario, traffic=traffic)
        return cls(scenario, traffic)

    def lifetime_s(self, spec: FleetSpec) -> float:
        return typical_lifetimes(spec, self.traffic.trace)[1]

    def at_rate(self, rate: float) -> Scenario:
        rate, traffic = _rounded_up(max(rate, LEAST_RATE)), self.traffic
        if traffic.recorded is None:
            return for_the_long_run(changed(self.scenario, {"workload.rate": rate}))
        scale = rate / (traffic.rate_per_s or 1)
        thinned = max(scale, min(1, _FEWEST_REQUESTS / len(traffic.recorded)), 1e-3)
        scales = {"workload.load_scale": _rounded_up(thinned), "workload.time_scale": _rounded_up(scale / thinned)}
        return changed(self.scenario, scales)

    def simulator(self, scenario: Scenario) -> Simulator:
        return Simulator.of(scenario, traffic=Traffic(scenario.workload, self.traffic.recorded, is_prepared=True))

    def spare_ns(self, spec: FleetSpec, rate: float) -> float:
        """The longest round trip that this pool leaves room for at this rate. Negative if it misses the SLO anyway."""
        spare_ns = math.inf
        simulator = self.simulator(self.at_rate(rate * self.scenario.slo.min_headroom))
        for load in replace(simulator, probe_requests=_PROBE_REQUESTS).for_plan().loads():
            outcome = load.probe(spec)
            if outcome is None or outcome.verdict != "pass":
                return -math.inf
            spare_ns = min(spare_ns, self.spare_in(outcome))
        return spare_ns

    def alone(self, spec: FleetSpec) -> Outcome:
        """If no request ever met another."""
        return self.simulator(self.scenario).floor(spec)

    def spare_in(self, outcome: Outcome) -> float:
        if outcome.verdict == "fail":
            return -math.inf
        spares_ns = (
            (check.metric in TRAVELLING, (check.limit_ms - _judged_ms(check, steady=outcome.steady)) * NS_PER_MS)
            for check in outcome.checks
        )
        return min((ns if travels or ns < 0 else math.inf for travels, ns in spares_ns), default=math.inf)


def _judged_ms(check: LimitCheck, *, steady: bool) -> float:
    """A steady state must pass with its whole interval."""
    value_ms = check.share_of_limit * check.limit_ms
    return max(value_ms, check.interval_ms[1]) if steady and check.interval_ms else value_ms


def tightened(limits: tuple[str, ...], round_trip_ns: int) -> tuple[str, ...]:
    """What is left of the limits for a pool that is this far from its users."""
    return tuple(
        f"{limit.name}<={(limit.limit_ns - round_trip_ns) / NS_PER_MS:.15g}ms"
        if round_trip_ns and limit.metric in TRAVELLING
        else text
        for text, limit in zip(limits, map(parse_limit, limits), strict=True)
    )


def _rounded_up(value: float) -> float:
    """To four digits, as it is written in a replay's flags."""
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return float(f"{math.ceil(value / step - 1e-3) * step:.4g}")
