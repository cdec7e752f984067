"""Confirms fleets by a full replay, and describes the winner and its rivals as a plan.

A search judges fleets by probes, which stop early or run on a sample. Whatever a plan shows has been replayed in full.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.deploy import launch_commands
from fleetfit.execution import run_each
from fleetfit.hardware import ModelError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, confirm_headroom, find_headroom, likely_headroom
from fleetfit.planning.candidates import Layout, PlanQuestion, SizedFleet
from fleetfit.planning.choose import least_growth
from fleetfit.planning.results import BreakEven, Candidate, CandidateRole, Cause, Failover, PlanResult
from fleetfit.planning.search import RangeSearch
from fleetfit.planning.sizing import Sizer
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.parsing import format_time
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.pricing import api_prices
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator, Trial
from fleetfit.simulation.steady_state import could_pass, first_sample_size
from fleetfit.simulation.target import CLEAR_MISS, Outcome
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import HOURS_PER_MONTH, NS_PER_S

# While a steady state is undecided, it is replayed for up to this many times its first sample.
# The second is for a fleet that is only there to be shown, and the third for a large one.
_MOST_SAMPLES, _BRIEF_SAMPLES, _LARGE_SAMPLES = 32, 8, 8
_MOST_REPLAYED_REQUESTS = 1_500_000
# A short run may have been unlucky, so a fleet is given the benefit of 1.5 standard errors.
_LUCK = 0.75
# Bursty arrivals make rare, long spells of queueing, which a run of fewer samples than this may have been spared.
_BURSTY_SAMPLES = 4
# So does full memory, as preempted work is done again just when the queue is longest.
_PREEMPTING_SAMPLES = 8
# One of this many replicas is under 4% of a pool, which is not worth lengthening a large replay near a limit.
MANY_REPLICAS, _LARGE_SAMPLE, _NEAR_SHARE = 26, 50_000, 0.97
# A steady state has no busiest moment, so a failover is tried on a run of this length.
_FAILOVER_DURATION = "15m"
# Of fleets that differ only in their token budget or router, the one with the later of these roles is shown.
_ROLE_ORDER: tuple[CandidateRole, ...] = (
    "runner-up",
    "best-of-gpu",
    "worth-measuring",
    "nearest-miss",
    "marginal",
    "one-fewer",
    "holds-worst-window",
)

_T = TypeVar("_T")

# A fleet to show, and why.
Entry = tuple[SizedFleet, CandidateRole]


def confirming_replay(
    scenario: Scenario, simulator: Simulator, notes: Sequence[str] = (), *, briefly: bool = False
) -> ReplayResult:
    """Replay a fleet, a steady state for no longer than its verdict needs. `as_replayed` repeats the run."""
    traffic = simulator.traffic
    if not traffic.steady:
        return replay_scenario(scenario, simulator, notes)
    spec = resolve_fleet(scenario, traffic).spec
    first = first_sample_size(spec, traffic)
    most = min((_BRIEF_SAMPLES if briefly else _MOST_SAMPLES) * first, traffic.workload.max_requests)
    most = min(most, max(_MOST_REPLAYED_REQUESTS, _LARGE_SAMPLES * first))
    # Only a closed loop, which cannot fall behind, is judged on one sample.
    least = first if first > _LARGE_SAMPLE and traffic.closed_loop else 2 * first
    is_bursty = traffic.workload.arrival == "gamma" and (traffic.workload.burstiness or 0) < 1
    may_pile_up = first <= _LARGE_SAMPLE and not traffic.closed_loop
    has_many = first > _LARGE_SAMPLE and max(pool.replicas for pool in spec.pools) >= MANY_REPLICAS

    def stays_marginal(checks: Sequence[LimitCheck], requests: int) -> bool:
        if has_many and max((check.share_of_limit for check in checks), default=0) >= _NEAR_SHARE:
            return True
        return not could_pass(checks, most / requests, _LUCK) or simulator.tips(spec)

    def is_decided(run: Outcome, requests: int) -> bool:
        share = max((check.share_of_limit for check in run.checks), default=0)
        if requests < least:
            # The figures of a miss are shown too, so it is cut short only where its run is dear.
            return run.verdict == "fail" and share > CLEAR_MISS and (first > _LARGE_SAMPLE or traffic.has_calls)
        preempts = may_pile_up and run.measurement.log.preemptions.any()
        samples = _PREEMPTING_SAMPLES if preempts else _BURSTY_SAMPLES if is_bursty else 0
        if run.verdict == "pass" and requests < samples * first:
            return briefly and share < 1 / CLEAR_MISS
        return run.verdict != "marginal" or stays_marginal(run.checks, requests)

    while True:
        capped = simulator.capped(most).decided(spec, least, is_decided)
        requests = min(most, capped.traffic.workload.max_requests)
        result = replay_scenario(changed(scenario, {"workload.max_requests": requests}), capped, notes)
        # Another seed, or the run with more load or fewer replicas, may still be undecided.
        is_own = traffic.workload.seeds == 1 and any(check.verdict != "pass" for check in result.all_checks())
        if (
            result.verdict != "marginal"
            or is_own
            or requests == most
            or (requests >= least and stays_marginal(result.limits, requests))
        ):
            return result
        least = 4 * requests


def as_replayed(scenario: Scenario, result: ReplayResult) -> Scenario:
    """Return the scenario with the --max-requests at which its confirming replay stopped."""
    return changed(scenario, {"workload.max_requests": result.scenario.workload.max_requests})


class Replays:
    """The confirming replays of one plan. Each verdict overrules that of the sizer's probe."""

    def __init__(self, question: PlanQuestion, sizer: Sizer) -> None:
        self._question = question
        self.sizer = sizer
        self._results: dict[SizedFleet, ReplayResult] = {}

    def __contains__(self, fleet: SizedFleet) -> bool:
        return fleet in self._results

    def __len__(self) -> int:
        return len(self._results)

    def of(self, fleet: SizedFleet) -> ReplayResult:
        if fleet not in self._results:
            self._keep(fleet, self._task(fleet)())
        return self._results[fleet]

    def passes(self, fleet: SizedFleet) -> bool:
        return self.of(fleet).lasting_verdict() == "pass"

    def trial(self, fleet: SizedFleet) -> Trial:
        """Say how near the replay came to its limits. A steady state must keep its whole interval within them."""
        result = self.of(fleet)
        shares = [check.share_of_limit for check in result.all_checks()]
        shares += [
            each.interval_ms[1] / each.limit_ms for each in result.limits if result.steady_state and each.interval_ms
        ]
        return Trial(result.lasting_verdict(), max(shares) if result.stable else math.inf)

    def with_requests(self, fleet: SizedFleet) -> ReplayResult:
        """Return the replay with its per-request log, running it again if that was dropped."""
        if not (result := self.of(fleet)).has_requests():
            question, requests = self._question, result.scenario.workload.max_requests
            scenario = as_replayed(changed(question.scenario, fleet.settings), result)
            result = replay_scenario(scenario, question.simulator.capped(requests), question.notes)
        return result

    def run_side_by_side(self, fleets: Iterable[SizedFleet]) -> None:
        new = [fleet for fleet in dict.fromkeys(fleets) if fleet not in self._results]
        for fleet, result in zip(new, run_each(_replay_figures, map(self._task, new), "replays"), strict=True):
            self._keep(fleet, result)

    def marginal_tunings(self, fleet: SizedFleet) -> int:
        """Count the token budgets and routers with which these same GPUs were marginal."""
        return sum(
            result.lasting_verdict() == "marginal"
            for other, result in self._results.items()
            if (other.layout.shape, other.counts) == (fleet.layout.shape, fleet.counts)
        )

    def switch_to(self, sizer: Sizer) -> None:
        """Give every verdict, so far and to come, to another sizer."""
        self.sizer = sizer
        for fleet in self._results:
            sizer.overrule(fleet, self.trial(fleet))

    def is_beaten(self, fleet: SizedFleet) -> bool:
        """Whether a well measured fleet has passed that costs no more than this one is likely to compete at."""
        cost = fleet.cost * (1 if fleet.layout.resolved.is_well_measured else least_growth(fleet.layout))
        sure = (other for other in self._results if other != fleet and other.layout.resolved.is_well_measured)
        return any(other.cost <= cost and self.passes(other) for other in sure)

    def _task(self, fleet: SizedFleet) -> Callable[[], ReplayResult]:
        question = self._question
        scenario = changed(question.scenario, fleet.settings)
        return partial(confirming_replay, scenario, question.simulator, question.notes, briefly=self.is_beaten(fleet))

    def _keep(self, fleet: SizedFleet, result: ReplayResult) -> None:
        self._results[fleet] = result
        self.sizer.overrule(fleet, self.trial(fleet))
        # To save memory, only the likely winners keep their requests: the latest fleet that passed, and the leader.
        passed = [other for other, kept in self._results.items() if kept.lasting_verdict() == "pass"]
        likely_winners = passed and [passed[-1], min(passed, key=_sure_then_cheap)]
        for other in self._results.keys() - likely_winners:
            self._results[other] = self._results[other].without_requests()


def _sure_then_cheap(fleet: SizedFleet) -> tuple[bool, float]:
    return not fleet.layout.resolved.is_well_measured, fleet.cost


def _replay_figures(replay: Callable[[], ReplayResult]) -> ReplayResult:
    return replay().without_requests()


class _Margins(NamedTuple):
    headroom: Headroom
    cause: Cause | None
    gpus_range: tuple[int | None, int | None]
    hourly_cost_range: tuple[float | None, float | None]


@dataclass(frozen=True, kw_only=True)
class _MarginsTask:
    """The further simulations that describe one fleet. They need nothing of another's, so they can run on a worker."""

    fleet: SizedFleet
    passes: bool
    # Its replay showed this cause, which the search's estimates do not see.
    known_cause: Cause | None
    error: ModelError | None
    known_headroom: Headroom | None
    likely_headroom: float
    is_best: bool
    min_headroom: float
    # The search's simulator, and the loads that a fleet must hold on it.
    prober: Simulator
    loads: Sequence[Simulator]
    # The simulator that confirms the headroom, where `prober` only estimates it.
    confirmer: Simulator | None
    ranges: RangeSearch
    range_layouts: Sequence[Layout]

    def run(self) -> _Margins:
        spec = self.fleet.spec
        passes_at = self.min_headroom if self.passes else None
        if not self.passes and self.min_headroom > 1 and self.prober.passes(spec):
            passes_at = 1.0
        headroom = self.known_headroom or find_headroom(
            self.prober, spec, passes_at, roughly=not self.is_best, guess=self.likely_headroom
        )
        if self.confirmer and passes_at:
            headroom = confirm_headroom(self.confirmer, spec, headroom, passes_at)
        cause = None if self.passes else self.known_cause or explain.diagnose(self.loads, spec)
        own = self.fleet
        fast, slow = self.ranges.fleets_at_ends(own, self.error, headroom.factor, self.range_layouts)
        gpus_range = fast and min(fast.gpus, own.gpus), slow and max(slow.gpus, own.gpus)
        cost_range = fast and min(fast.cost, own.cost), slow and max(slow.cost, own.cost)
        return _Margins(headroom, cause, gpus_range, cost_range)


@dataclass(frozen=True)
class Shortlist:
    """Turns the fleets that a search picked into results."""

    question: PlanQuestion
    replays: Replays
    ranges: RangeSearch
    # The layouts over which the best fleet's GPU range is found.
    eligible: Sequence[Layout]
    # The headrooms that the search has already found.
    headrooms: Mapping[SizedFleet, Headroom]
    # If there is one, this quicker simulator finds the margins of the fleets on other GPU types.
    rough: Simulator | None = None

    def plan(self, best: SizedFleet, others: Iterable[Entry]) -> PlanResult:
        question, sizer = self.question, self.replays.sizer
        entries: list[Entry] = [(best, "best"), *_each_once(best, others)]
        candidates = self.candidates(entries)
        lead, fleets = candidates[0], [fleet for fleet, _ in entries]
        claim = "The cheapest fleet that passes"
        if any(other.role == "worth-measuring" for other in candidates):
            claim += ", with kinds that have few measurements taken at their slow end"
        return PlanResult(
            best=lead,
            reason=explain.what_binds(lead, claim),
            why_layout=explain.why_layout(list(zip(fleets, candidates, strict=True)), question.layouts, sizer),
            candidates=tuple(candidates),
            fleets_tried=len(sizer.tried),
            tried=sizer.records(),
            failovers=tuple(_failovers(question, best)),
            warnings=tuple(explain.plan_warnings(lead)),
            assumptions=tuple(explain.assumptions(best.layout, question)),
            notes=(*lead.result.notes, *explain.gpus_without_fleet(question.layouts, candidates)),
            scenario=question.scenario,
        )

    def candidates(self, entries: Sequence[Entry]) -> list[Candidate]:
        # The best fleet's replay is taken first, as a later replay may make it drop its requests.
        whole = {fleet: self.replays.with_requests(fleet) for fleet, role in entries if role == "best"}
        self.replays.run_side_by_side(fleet for fleet, _ in entries)
        tasks = [self._margins_task(*entry) for entry in entries]
        if self.rough:
            ranges, gpus = RangeSearch(self.question.scenario, self.rough), entries[0][0].layout.gpu_names
            tasks = [
                task if task.fleet.layout.gpu_names == gpus else replace(task, prober=self.rough, ranges=ranges)
                for task in tasks
            ]
        margins = run_each(_MarginsTask.run, tasks, "candidates")
        return [
            self._candidate(fleet, role, whole.get(fleet) or self.replays.of(fleet), found)
            for (fleet, role), found in zip(entries, margins, strict=True)
        ]

    def _margins_task(self, fleet: SizedFleet, role: CandidateRole) -> _MarginsTask:
        is_best, sizer = role == "best", self.replays.sizer
        prober = sizer.simulator
        is_estimate = prober.estimates and (prober.traffic.steady or prober.lasting is not None)
        tuned_alike = (
            layout
            for layout in self.eligible
            if (layout.gpu_names, layout.tuning) == (fleet.layout.gpu_names, fleet.layout.tuning)
        )
        return _MarginsTask(
            fleet=fleet,
            passes=self.replays.passes(fleet),
            known_cause="kv-memory" if self.replays.of(fleet).near_tipping_point else None,
            error=self.replays.of(fleet).model_error,
            known_headroom=self.headrooms.get(fleet),
            likely_headroom=likely_headroom(sizer.trial(fleet), self.question.scenario.slo.min_headroom),
            is_best=is_best,
            min_headroom=self.question.scenario.slo.min_headroom,
            prober=prober,
            loads=sizer.trials.loads,
            confirmer=self.question.simulator if is_best and is_estimate else None,
            ranges=self.ranges,
            range_layouts=list(tuned_alike) if is_best else [],
        )

    def _candidate(self, fleet: SizedFleet, role: CandidateRole, result: ReplayResult, margins: _Margins) -> Candidate:
        traffic, headroom = self.question.simulator.traffic, margins.headroom
        scenario = as_replayed(changed(self.question.scenario, fleet.settings), result)
        resolved = resolve_fleet(scenario, traffic)
        gpu, *other_gpus = fleet.layout.gpu_names
        layouts = [pool.parallelism for pool in fleet.layout.shape]
        cost = resolved.cost_per_hour
        least, most = (cost and end and round(end * HOURS_PER_MONTH, 2) for end in margins.hourly_cost_range)
        prompt_per_s = (result.throughput.prompt_tokens_per_s or 0) * result.active_share
        output_per_s = (result.throughput.output_tokens_per_s or 0) * result.active_share
        return Candidate(
            role=role,
            gpus=fleet.gpus,
            gpu=None if other_gpus else gpu or None,
            tp=_shared(layout.tp for layout in layouts),
            dp=_shared(layout.dp for layout in layouts),
            pp=_shared(layout.pp for layout in layouts),
            ep=_shared(layout.ep for layout in layouts),
            replicas=fleet.replicas.get("colocated"),
            prefill=fleet.replicas.get("prefill"),
            decode=fleet.replicas.get("decode"),
            cost_per_hour=cost,
            cost_per_month=cost and round(cost * HOURS_PER_MONTH, 2),
            cost_per_million_tokens=_cost_per_million(cost, prompt_per_s + output_per_s),
            cost_per_million_output_tokens=_cost_per_million(cost, output_per_s),
            price_source=None if cost is None else "indicative" if resolved.tariffs[0].is_indicative else "user",
            region=scenario.cost.region,
            paid_gpus=sum(fleet.paid_gpus.values()),
            break_even=api_break_even(scenario, result, headroom.factor),
            verdict=result.lasting_verdict(),
            cause=margins.cause,
            headroom=headroom.factor,
            headroom_is_lower_bound=headroom.is_lower_bound,
            max_users=_max_users(traffic, headroom.factor),
            router=str(resolved.scenario.fleet.router),
            calibrated=result.calibrated,
            well_measured=resolved.is_well_measured,
            gpus_range=margins.gpus_range,
            cost_range_per_month=(least, most),
            flags=tuple(as_flags(flatten(scenario))),
            launch=launch_commands(scenario, resolved),
            result=result if role == "best" else result.without_requests(),
            _scenario=scenario,
        )


def _each_once(best: SizedFleet, others: Iterable[Entry]) -> list[Entry]:
    """Keep one entry for each set of GPUs, and every entry that is there to show another router."""
    shown: dict[object, Entry] = {}
    for fleet, role in others:
        if (
            role in ("runner-up", "best-of-gpu")
            and fleet.cost < best.cost
            and not fleet.layout.resolved.is_well_measured
        ):
            role = "worth-measuring"
        if role == "best-of-gpu" and fleet.layout.gpu_names == best.layout.gpu_names:
            continue
        key = fleet if role == "other-router" else (fleet.layout.shape, fleet.counts)
        if key not in shown or role == "other-router" or _ROLE_ORDER.index(role) >= _ROLE_ORDER.index(shown[key][1]):
            shown[key] = fleet, role
    return list(shown.values())


def _shared(values: Iterable[_T]) -> _T | None:
    """Return the value that all pools have, or None if they differ."""
    value, *others = set(values)
    return None if others else value


def _cost_per_million(cost_per_hour: float | None, tokens_per_s: float) -> float | None:
    return cost_per_hour / 3_600 / tokens_per_s * 1e6 if cost_per_hour and tokens_per_s else None


def _max_users(traffic: Traffic, headroom: float | None) -> int | None:
    if not (traffic.closed_loop and traffic.has_calls):
        return None
    if not headroom:
        return 0
    most = traffic.scaled(headroom)
    # A user with no session to run is no load.
    return most.clients if most.endless else min(most.clients or 0, len(most.trace.labels["session"].names))


def api_break_even(scenario: Scenario, result: ReplayResult, headroom: float | None) -> BreakEven | None:
    """Compare the fleet's cost with that of the same tokens from a hosted API, if the scenario gives its prices."""
    api, rates = api_prices(scenario), result.throughput
    if api is None or not (result.cost_per_hour and rates.requests_per_s):
        return None
    cached_price = api.prompt if api.cached_prompt is None else api.cached_prompt
    prompt_price = api.prompt + (cached_price - api.prompt) * (result.prefix_hit_rate or 0)
    priced_per_s = (rates.prompt_tokens_per_s or 0) * prompt_price + (rates.output_tokens_per_s or 0) * api.output
    api_cost_per_hour = priced_per_s * 3_600 / 1e6 * result.active_share
    scale = result.cost_per_hour / api_cost_per_hour if api_cost_per_hour else None
    return BreakEven(
        api_cost_per_month=round(api_cost_per_hour * HOURS_PER_MONTH, 2),
        load_scale=scale,
        requests_per_s=scale and scale * rates.requests_per_s * result.active_share,
        within_headroom=scale is not None and scale <= (headroom or 0),
    )


def _failovers(question: PlanQuestion, fleet: SizedFleet) -> Iterator[Failover]:
    """Replay the loss of each pool's spare replicas, in the middle of the busiest five minutes."""
    spare, traffic = question.scenario.slo.spare, question.simulator.traffic
    if not spare:
        return
    scenario = changed(question.scenario, fleet.settings | {"slo.spare": 0, "slo.min_headroom": 1.0})
    if traffic.steady:
        scenario = changed(scenario, {"workload.duration": _FAILOVER_DURATION})
        traffic = traffic.varied(duration=_FAILOVER_DURATION)
    simulator = Simulator.of(scenario, question.simulator.progress, traffic)
    arrival_ns = simulator.run(resolve_fleet(scenario, traffic).spec).measurement.arrival_ns
    in_window = np.searchsorted(arrival_ns, arrival_ns + WORST_WINDOW_NS) - np.arange(len(arrival_ns))
    busiest = int(in_window.argmax())
    time_ns = int(arrival_ns[busiest + in_window[busiest] // 2])
    for role in fleet.layout.roles:
        when = format_time(time_ns) + (":prefill" if role == "prefill" else "")
        failures = tuple(f"{when}:{replica}" for replica in range(spare))
        result = replay_scenario(changed(scenario, {"scaling.fail": failures}), simulator)
        missed = result.scaling.missed_windows if result.scaling else ()
        yield Failover(pool=role, time_s=time_ns / NS_PER_S, verdict=result.verdict or "pass", missed_windows=missed)
