"""Tries fleets against the SLO, each once."""

import math
from itertools import product
from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck, Verdict, worst_verdict
from fleetfit.engine import FleetSpec
from fleetfit.planning.searching.bounds import most_useful_replicas
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import CLEAR_MISS, Outcome


class Trial(NamedTuple):
    verdict: Verdict
    share_of_limit: float

    @property
    def passes(self) -> bool:
        return self.verdict == "pass"

    @property
    def is_close(self) -> bool:
        """Passes, or misses so narrowly that a smaller fleet might pass by luck."""
        return self.verdict != "fail" or self.share_of_limit <= CLEAR_MISS


class Floor(NamedTuple):
    """How a layout does when no request meets another, and the replicas that it takes to get there."""

    checks: tuple[LimitCheck | RejectionCheck, ...]
    replicas: int

    @property
    def in_reach(self) -> bool:
        return all(check.verdict != "fail" for check in self.checks)


class Trials:
    def __init__(self, simulator: Simulator, min_headroom: float = 1.0) -> None:
        self.simulator = simulator
        # The heavier load first, as it is the likelier to miss.
        loads = [simulator.at_load(min_headroom), simulator] if min_headroom > 1 else [simulator]
        self.loads = [seeded for load in loads for seeded in load.each_seed()]
        self.known: dict[FleetSpec, Trial] = {}
        self._floors: dict[FleetSpec, Floor] = {}

    def of(self, spec: FleetSpec) -> Trial:
        if spec not in self.known:
            trials = []
            for each, simulator in product(self.simulator.to_hold(spec), self.loads):
                trials.append(_trial(None if each is None else simulator.probe(each)))
                if trials[-1].verdict == "fail":
                    break
            verdicts, shares = zip(*trials, strict=True)
            self.known[spec] = Trial(worst_verdict(verdicts), max(shares))
        return self.known[spec]

    def floor(self, spec: FleetSpec) -> Floor:
        if spec not in self._floors:
            outcome = self.loads[0].floor(spec)
            replicas = most_useful_replicas(self.loads[0], spec, outcome.measurement.log)
            # The slowest requests may be the very ones that are turned away, and excused.
            sheds = self.simulator.target.max_rejected and (spec.gateway or spec.retry.timeout_ns)
            self._floors[spec] = Floor(() if sheds else outcome.all_checks, replicas + self.simulator.target.spare)
        return self._floors[spec]


def _trial(outcome: Outcome | None) -> Trial:
    if outcome is None or outcome.diverged:
        return Trial("fail", math.inf)
    return Trial(outcome.verdict, outcome.share_of_limit)
