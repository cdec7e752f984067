"""The scenario's kind of traffic at any rate, and what a pool makes of it."""

import math
from dataclasses import dataclass
from typing import Any

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.stability import backlog_grew, waits_grew
from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUESTS
from fleetfit.scenario.catalogue import changed
from fleetfit.scenario.languages.slo import parse_limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.running.alone import typical_lifetime_s
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS, NS_PER_S, parse_duration_ns

# The latencies that a round trip adds to.
TRAVELLING = ("ttft", "e2e")
# Any lighter load is simulated at this one, in requests a second.
LEAST_RATE = 1e-3

_PROBE_REQUESTS = 20_000
_CONFIRMING_PROBES = 3
# A sample lasts this many times a request's life, and its longest limit, so that a slow pile-up would show.
_SAMPLE_LIFETIMES = 30
_WARMUP_SHARE = 0.1
# A run of a set length is stretched rather than thinned below this.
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

    @property
    def is_sampled(self) -> bool:
        """Whether runs are samples of an endless stream, or have the length that the user gave."""
        return self.traffic.steady

    def lifetime_s(self, spec: FleetSpec) -> float:
        return typical_lifetime_s(spec, self.traffic.trace)

    def settings(self, rate: float, lifetime_s: float, *, confirming: bool = False) -> dict[str, Any]:
        rate, traffic = _rounded_up(max(rate, LEAST_RATE)), self.traffic
        if traffic.recorded is not None:
            scale = rate / (traffic.rate_per_s or 1)
            thinned = max(scale, min(1, _FEWEST_REQUESTS / len(traffic.recorded)), 1e-3)
            return {"workload.load_scale": _rounded_up(thinned), "workload.time_scale": _rounded_up(scale / thinned)}
        if not self.is_sampled:
            duration = traffic.workload.duration
            is_thin = duration is not None and rate * parse_duration_ns(duration) < _FEWEST_REQUESTS * NS_PER_S
            return {"workload.rate": rate} | (
                {"workload.duration": None, "workload.count": _FEWEST_REQUESTS} if is_thin else {}
            )
        limits = map(parse_limit, self.scenario.slo.limits)
        longest_s = max([lifetime_s, *(limit.limit_ns / NS_PER_S for limit in limits if limit.metric in TRAVELLING)])
        count = max(_PROBE_REQUESTS / self.traffic.calls_per_session, rate * _SAMPLE_LIFETIMES * longest_s)
        count = min(MAX_REQUESTS, math.ceil(count * (_CONFIRMING_PROBES if confirming else 1)))
        warmup = self.scenario.workload.warmup or f"{_WARMUP_SHARE * count / rate:.3g}s"
        return {"workload.rate": rate, "workload.count": count, "workload.warmup": warmup}

    def simulator(self, scenario: Scenario) -> Simulator:
        return Simulator.of(scenario, traffic=Traffic(scenario.workload, self.traffic.recorded, is_prepared=True))

    def spare_ns(self, spec: FleetSpec, rate: float, lifetime_s: float) -> float:
        """The longest round trip that this pool leaves room for at this rate. Negative if it misses the SLO anyway."""
        scenario = changed(self.scenario, self.settings(rate * self.scenario.slo.min_headroom, lifetime_s))
        outcome = self.simulator(scenario).probe(spec)
        if outcome is None or outcome.verdict != "pass" or _falls_behind(outcome.measurement.log):
            return -math.inf
        return self.spare_in(outcome)

    def alone(self, spec: FleetSpec) -> Outcome:
        """If no request ever met another."""
        return self.simulator(self.scenario).floor(spec)

    def spare_in(self, outcome: Outcome) -> float:
        if outcome.verdict == "fail":
            return -math.inf
        spares_ns = (
            (check.metric in TRAVELLING, (check.limit_ms - self._judged_ms(check)) * NS_PER_MS)
            for check in outcome.checks
        )
        return min(spare_ns if travels or spare_ns < 0 else math.inf for travels, spare_ns in spares_ns)

    def _judged_ms(self, check: LimitCheck) -> float:
        """A sample must pass with its whole interval, as a steady state must."""
        value_ms = check.share_of_limit * check.limit_ms
        return max(value_ms, check.interval_ms[1]) if self.is_sampled and check.interval_ms else value_ms


def tightened(limits: tuple[str, ...], round_trip_ns: int) -> tuple[str, ...]:
    """What is left of the limits for a pool that is this far from its users."""
    return tuple(
        f"{limit.name}<={(limit.limit_ns - round_trip_ns) / NS_PER_MS:.15g}ms"
        if round_trip_ns and limit.metric in TRAVELLING
        else text
        for text, limit in zip(limits, map(parse_limit, limits), strict=True)
    )


def _falls_behind(log: RunLog) -> bool:
    """Quicker to say so than a replay is, as a short probe stands for a whole hour."""
    return backlog_grew(log) and waits_grew(log, 1.5)


def _rounded_up(value: float) -> float:
    """To four digits, as it is written in a replay's flags."""
    step = 10.0 ** (math.floor(math.log10(value)) - 3)
    return float(f"{math.ceil(value / step - 1e-3) * step:.4g}")
