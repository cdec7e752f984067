"""A `Simulator` holds one traffic and one SLO, and runs any fleet against them. Every command goes through it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.run_log import Measurement
from fleetfit.analysis.verdicts import Verdict, worst_verdict
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.scenario.parsing import SESSION, Limit, format_time
from fleetfit.scenario.settings import Scenario, Workload
from fleetfit.simulation.finite import cell_edges, first_measured, run_finite
from fleetfit.simulation.fleet import with_replicas_lost
from fleetfit.simulation.run import run_alone
from fleetfit.simulation.slices import sliced
from fleetfit.simulation.steady_state import SteadyRun
from fleetfit.simulation.target import CLEAR_MISS, Outcome, Progress, Target, no_progress, read_target
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace
from fleetfit.workload.periods import roughened

# A steady-state probe gives up, as marginal, after this many times its first sample, or `probe_requests` if more.
_PROBE_SAMPLES = 4
SURGE = 1.15
# An estimate of a steady state's floor takes this many requests, unless a limit is about a few of them.
_FLOOR_REQUESTS = 4_000


class Trial(NamedTuple):
    """How a fleet fared under all the loads that it must hold. A search keeps this, and not the runs."""

    verdict: Verdict
    # This is for the limit that binds. It is infinite if the fleet falls behind, or the run was abandoned.
    share_of_limit: float
    # Whether a limit on the time between tokens was missed.
    decodes_slowly: bool = False

    @property
    def passes(self) -> bool:
        return self.verdict == "pass"

    @property
    def is_close(self) -> bool:
        """Whether it passes, or misses so narrowly that a smaller fleet might pass by luck."""
        return self.verdict != "fail" or self.share_of_limit <= CLEAR_MISS


@dataclass(frozen=True)
class Simulator:
    traffic: Traffic
    target: Target
    progress: Progress = no_progress
    # In a plan on traffic with an end, this is the steady load that it stands for, which a fleet must hold too.
    lasting: "Simulator | None" = None
    # If set, probes of a steady state are short runs, judged on their values. That suits a search, but no verdict.
    estimates: bool = False
    # If set, this only stands in for a larger problem: it is a sample of a trace, or it `slices`.
    stands_in: bool = False
    # If set, it runs a slice of each fleet.
    slices: bool = False
    probe_requests: int = 80_000
    # This is cleared where a probe's values are wanted even if it cannot pass.
    gives_up: bool = True
    # The answers of `tips` so far. Copies share them, so that a probe and each longer replay need only one surge.
    _known_tips: dict[tuple[FleetSpec, str], bool] = field(default_factory=dict, compare=False, repr=False)
    # The replay that `decided` has made, with its traffic and its fleet.
    _replayed: tuple[Traffic, FleetSpec, Outcome] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, scenario: Scenario, progress: Progress = no_progress, traffic: Traffic | None = None) -> "Simulator":
        traffic = traffic or Traffic(scenario.workload)
        return cls(traffic, read_target(scenario.slo, traffic), progress)

    def at_load(self, factor: float) -> "Simulator":
        return replace(self, traffic=self.traffic.scaled(factor), lasting=self.lasting and self.lasting.at_load(factor))

    def roughened(self) -> "Simulator":
        """Return a copy with harder traffic that has the same metrics, or itself if its traffic is not from metrics."""
        recorded = self.traffic.recorded
        if recorded is None or (rough := roughened(recorded)) is recorded:
            return self
        return replace(self, traffic=Traffic(self.traffic.workload, rough, is_prepared=True))

    def capped(self, requests: int) -> "Simulator":
        """Return a copy whose steady state stops sampling at this many requests."""
        workload = self.traffic.workload
        if not self.traffic.steady or requests >= workload.max_requests:
            return self
        return replace(self, traffic=self.traffic.varied(max_requests=requests))

    def decided(self, spec: FleetSpec, least: int, is_decided: Callable[[Outcome, int], bool]) -> "Simulator":
        """Replay a steady state until `is_decided`. Return a copy that is capped there, and need not run it again."""
        outcome = SteadyRun(spec, self.traffic, self.target, self.progress).replay(is_decided)
        capped = self.capped(outcome.sampled_requests if outcome.capped else max(least, outcome.sampled_requests))
        return replace(capped, _replayed=(capped.traffic, spec, outcome))

    def estimating(self) -> "Simulator":
        return replace(self, estimates=True, lasting=self.lasting and self.lasting.estimating())

    def with_limits(self, limits: tuple[Limit, ...]) -> "Simulator":
        """Return a copy that keeps only these of its limits."""
        lasting = self.lasting and self.lasting.with_limits(limits)
        kept = tuple(limit for limit in self.target.limits if limit in limits)
        return replace(self, target=replace(self.target, limits=kept), lasting=lasting)

    def long_run(self, span_ns: tuple[int, int] | None = None) -> "Simulator | None":
        """Return the steady load that this traffic is a stretch of: under hourly rates, the busiest in `span_ns`.

        A log or a batch stands for no such load, and a steady state is its own, so those give None.
        """
        traffic, target = self.traffic.without_end(span_ns), self.target
        if traffic is None:
            return None
        # A percentile over a day leaves its busiest hour free to miss, but not to fall behind.
        binds = self.traffic.workload.hourly_rates is None or target.window_ns is not None
        limits = tuple(limit for limit in target.limits if binds and limit.percentile != 100)
        limits = tuple(limit for limit in limits if limit.metric != SESSION or "session" in traffic.sample.labels)
        target = replace(target, limits=limits, window_ns=None, max_rejected=target.max_rejected if binds else None)
        return replace(self, traffic=traffic, target=target, lasting=None)

    def for_plan(self) -> "Simulator":
        """Return a copy under which a fleet must also hold in the long run."""
        return replace(self, lasting=self.long_run())

    def on_excerpt(self, excerpt: Trace, measured: Trace) -> "Simulator":
        """Return a copy for a part of this traffic that ends in `measured`, without limits on classes that it lacks."""
        workload = Workload(
            trace="excerpt",
            warmup=format_time(int(measured.arrival_ns[0] - excerpt.arrival_ns[0])),
            seed=self.traffic.workload.seed,
            one_off=self.traffic.workload.one_off,
            load_scale_window=self.traffic.workload.load_scale_window,
            concurrency=self.traffic.workload.concurrency,
        )
        classes = measured.labels.get("class")
        present = {None, *([] if classes is None else [classes.names[code] for code in np.unique(classes.codes)])}
        limits = tuple(limit for limit in self.target.limits if limit.class_name in present)
        traffic = Traffic(workload, replace(excerpt, input_row=None), is_prepared=True)
        return replace(self, traffic=traffic, target=replace(self.target, limits=limits), lasting=None)

    def each_seed(self) -> Iterator["Simulator"]:
        yield self
        workload = self.traffic.workload
        if workload.trace is not None and workload.load_scale == 1:
            return  # Nothing is random.
        for seed in range(workload.seed + 1, workload.seed + workload.seeds):
            yield replace(self, traffic=self.traffic.varied(seed=seed))

    def to_hold(self, spec: FleetSpec) -> list[FleetSpec | None]:
        """List the fleets that must pass for this one to, likeliest miss first. None is one with an empty pool."""
        return [*with_replicas_lost(spec, self.target.spare), spec]

    def loads(self, min_headroom: float = 1.0) -> list["Simulator"]:
        """List all that a fleet must pass under. The heavier load comes first, as it is the likelier to miss."""
        scaled = [self.at_load(min_headroom), self] if min_headroom > 1 else [self]
        own = [seeded for load in scaled for seeded in load.each_seed()]
        return own + (replace(self.lasting, progress=self.progress).loads(min_headroom) if self.lasting else [])

    def passes(self, spec: FleetSpec) -> bool:
        return judge(self.loads(), spec).passes

    def run(self, spec: FleetSpec) -> Outcome:
        """Run in full, for figures as well as a verdict."""
        if self._replayed and self._replayed[:2] == (self.traffic, spec):
            return self._unless_it_tips(spec, self._replayed[2])
        if self.traffic.steady:
            replayed = SteadyRun(*self._part(spec), self.target, self.progress).replay()
            return replayed if self.stands_in else self._unless_it_tips(spec, replayed)
        outcome = run_finite(*self._part(spec), self.target, self.progress)
        assert outcome is not None
        return outcome

    def probe(self, spec: FleetSpec) -> Outcome | None:
        """Run only as far as the verdict needs. A miss by a wide margin gives None."""
        if not self.traffic.steady:
            return run_finite(*self._part(spec), self.target, self.progress, stop_early=True)
        run = SteadyRun(*self._part(spec), self.target, self.progress)
        if self.estimates:
            return run.estimate(_PROBE_SAMPLES, is_rough=self.stands_in)
        outcome = run.probe(_PROBE_SAMPLES, self.probe_requests, gives_up=self.gives_up)
        return outcome and self._unless_it_tips(spec, outcome)

    def _part(self, spec: FleetSpec) -> tuple[FleetSpec, Traffic]:
        return sliced(spec, self.traffic) if self.slices else (spec, self.traffic)

    def _unless_it_tips(self, spec: FleetSpec, outcome: Outcome) -> Outcome:
        tips = outcome.verdict == "pass" and bool(outcome.all_checks) and self.tips(spec)
        return replace(outcome.at_best("marginal"), tips=True) if tips else outcome

    def tips(self, spec: FleetSpec) -> bool:
        """Say whether a little more load makes the fleet lose its prefix cache and fall far behind.

        A queue evicts the sessions' cache, and the misses lengthen the queue, so one rare burst may do that for good.
        A steady run may never meet the burst, but more load makes it common.
        """
        traffic, pool = self.traffic, spec.prefill_pool
        if traffic.closed_loop or not (traffic.has_calls and pool.prefix_caching and pool.blocks < UNLIMITED):
            return False
        # The surge has its own length, so --max-requests makes no difference to it.
        key = spec, repr(structs.replace(traffic.workload, max_requests=1))
        if key not in self._known_tips:
            self._known_tips[key] = SteadyRun(spec, traffic.scaled(SURGE), self.target, self.progress).collapses()
        return self._known_tips[key]

    def floor(self, spec: FleetSpec) -> Outcome:
        """Return the outcome if no request ever met another, which no number of replicas can beat."""
        traffic = self.traffic
        trace, knows_warmup = traffic.trace, traffic.arrivals_known and not traffic.steady
        if self.estimates and traffic.steady and self.target.has_plain_limits:
            trace = traffic.stream().take_about(_FLOOR_REQUESTS)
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


def judge(loads: Sequence[Simulator], spec: FleetSpec, *, to_the_end: bool = False) -> Trial:
    """Return the worst verdict under these loads, with the spare replicas gone and with them there.

    With `to_the_end`, no finite run is abandoned or left out, so that a wide miss has a figure too.
    """
    trials = []
    for each, load in product(loads[0].to_hold(spec), loads):
        is_whole = to_the_end and not load.traffic.steady
        outcome = None if each is None else load.run(each) if is_whole else load.probe(each)
        if outcome is None or outcome.ceiling == "fail":
            return Trial("fail", math.inf)
        slow = any(check.verdict == "fail" and check.metric in ("tpot", "itl") for check in outcome.checks)
        trials.append(Trial(outcome.verdict, outcome.share_of_limit, slow and outcome.share_of_limit < math.inf))
        if outcome.verdict == "fail" and not to_the_end:
            break
    return worst_trial(trials)


def worst_trial(trials: Sequence[Trial]) -> Trial:
    verdicts, shares, slow = zip(*trials, strict=True)
    return Trial(worst_verdict(verdicts), max(shares), any(slow))
