"""One traffic and one SLO, against any fleet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fleetfit.analysis.measurement import Measurement
from fleetfit.engine import FleetSpec
from fleetfit.scenario.languages.scaling_rules import format_time
from fleetfit.scenario.settings import Scenario, Workload
from fleetfit.simulation.resolving.autoscaling import short_of
from fleetfit.simulation.running.alone import run_alone
from fleetfit.simulation.running.finite import cell_edges, first_measured, run_finite
from fleetfit.simulation.running.steady import run_steady
from fleetfit.simulation.target import Outcome, Progress, Target, no_progress, read_target
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace


@dataclass(frozen=True)
class Simulator:
    traffic: Traffic
    target: Target
    progress: Progress = no_progress

    @classmethod
    def of(cls, scenario: Scenario, progress: Progress = no_progress, traffic: Traffic | None = None) -> "Simulator":
        traffic = traffic or Traffic(scenario.workload)
        return cls(traffic, read_target(scenario.slo, traffic), progress)

    def at_load(self, factor: float) -> "Simulator":
        return replace(self, traffic=self.traffic.scaled(factor))

    def capped(self, requests: int) -> "Simulator":
        """For a search, which closes in on the cases where no amount of sampling is decisive."""
        workload = self.traffic.workload
        if not self.traffic.steady or requests >= workload.max_requests:
            return self
        return replace(self, traffic=self.traffic.varied(max_requests=requests))

    def on_excerpt(self, excerpt: Trace, measured: Trace) -> "Simulator":
        """For a part of this traffic, which ends in `measured`. Limits on classes that it lacks are left out."""
        workload = Workload(
            trace="excerpt",
            warmup=format_time(int(measured.arrival_ns[0] - excerpt.arrival_ns[0])),
            seed=self.traffic.workload.seed,
            load_scale_window=self.traffic.workload.load_scale_window,
            concurrency=self.traffic.workload.concurrency,
        )
        classes = measured.labels.get("class")
        present = {None, *([] if classes is None else [classes.names[code] for code in np.unique(classes.codes)])}
        limits = tuple(limit for limit in self.target.limits if limit.class_name in present)
        traffic = Traffic(workload, replace(excerpt, input_row=None), is_prepared=True)
        return replace(self, traffic=traffic, target=replace(self.target, limits=limits))

    def each_seed(self) -> Iterator["Simulator"]:
        yield self
        workload = self.traffic.workload
        if workload.trace is not None and workload.load_scale == 1:
            return  # Nothing is random.
        for seed in range(workload.seed + 1, workload.seed + workload.seeds):
            yield replace(self, traffic=self.traffic.varied(seed=seed))

    def to_hold(self, spec: FleetSpec) -> list[FleetSpec | None]:
        """The fleets that must pass for this one to, the likeliest miss first. None is one with an empty pool."""
        return [*short_of(spec, self.target.spare), spec]

    def passes(self, spec: FleetSpec) -> bool:
        """With every seed, and without its spare replicas."""
        outcomes = (
            None if each is None else seeded.probe(each) for each in self.to_hold(spec) for seeded in self.each_seed()
        )
        return all(outcome is not None and outcome.verdict == "pass" for outcome in outcomes)

    def run(self, spec: FleetSpec) -> Outcome:
        if self.traffic.steady:
            return run_steady(spec, self.traffic, self.target, self.progress)
        outcome = run_finite(spec, self.traffic, self.target, self.progress)
        assert outcome is not None
        return outcome

    def probe(self, spec: FleetSpec) -> Outcome | None:
        """Run only as far as the verdict needs. None is a miss by a wide margin."""
        if self.traffic.steady:
            return run_steady(spec, self.traffic, self.target, self.progress, stop_when_clear=True)
        return run_finite(spec, self.traffic, self.target, self.progress, stop_early=True)

    def floor(self, spec: FleetSpec) -> Outcome:
        """The outcome if no request ever met another."""
        traffic = self.traffic
        trace, knows_warmup = traffic.trace, traffic.arrivals_known and not traffic.steady
        if trace.prefixes is not None and not knows_warmup and (traffic.steady or traffic.warmup_ns):
            # The warm-up cannot be cut off here, so take it to have cached the first thing that each request shares.
            first_end = np.zeros(len(trace), np.int32)
            shares = trace.prefixes.lengths > 0
            first_end[shares] = trace.prefixes.values[trace.prefixes.offsets[:-1][shares], 1]
            trace = replace(trace, cached_tokens=first_end)
        log = run_alone(spec, trace, cell_edges(traffic, self.target))
        start = first_measured(log.arrival_ns, traffic) if knows_warmup else 0
        measurement = Measurement(log, start, len(log))
        return self.target.judge(measurement, steady=traffic.endless)
