"""Confirms fleets by a full replay, and describes them as a plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fleetfit.deploy.launch import launch_commands
from fleetfit.execution import run_each
from fleetfit.hardware import ModelError
from fleetfit.planning import explain
from fleetfit.planning.bisect import Headroom, confirmed_headroom, find_headroom
from fleetfit.planning.candidates import Fleet, Layout
from fleetfit.planning.explain import diagnose
from fleetfit.planning.results import BreakEven, Candidate, Cause, Failover, PlanResult, Role, TriedFleet
from fleetfit.planning.search import ErrorEnds
from fleetfit.planning.sizing import Sizer
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.parsing import format_time
from fleetfit.scenario.prices import ApiPrices
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.pricing import api_prices
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import set_up_fleet
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator, Trial
from fleetfit.simulation.steady_state import could_pass, first_sample_size
from fleetfit.units import HOURS_PER_MONTH, NS_PER_S

# A steady state is replayed for these many times its first sample in turn, while it looks like a pass but is not clear.
_REPLAY_SAMPLES = (2, 8, 32)
_BURSTY_SAMPLES = 4
_CAP = "workload.max_requests"
_MOST_REPLAYED_REQUESTS = 1_500_000
# The same GPUs are given up after staying marginal at this many token budgets or routers.
_UNDECIDED_TUNINGS = 2
# After this many estimates near a limit were overruled, the next on that hardware must be a step further from it.
_OVERRULED_ESTIMATES, _NEAR_SHARE, _SHARE_STEP = 3, 0.9, 0.015
# Of fleets that differ only in their token budget or router, the one with the later of these roles is shown.
_ROLE_ORDER: tuple[Role, ...] = (
    "runner-up",
    "best-of-gpu",
    "worth-measuring",
    "nearest-miss",
    "marginal",
    "one-fewer",
    "holds-worst-window",
)


class _Margins(NamedTuple):
    headroom: Headroom
    cause: Cause | None
    gpus_range: tuple[int | None, int | None]


@dataclass(frozen=True, kw_only=True)
class _Examination:
    """The simulations that describe one fleet. They need nothing of another's."""

    fleet: Fleet
    is_best: bool
    passes: bool
    passes_at: float | None
    known_headroom: Headroom | None
    prober: Simulator
    # Confirms the headroom, where `prober` only estimates it.
    strict: Simulator | None
    loads: Sequence[Simulator]
    ends: ErrorEnds
    error: ModelError | None
    layouts: Sequence[Layout]

    def run(self) -> _Margins:
        fleet = self.fleet
        headroom = self.known_headroom or find_headroom(
            self.prober, fleet.spec, self.passes_at, roughly=not self.is_best
        )
        if self.strict and self.passes_at:
            headroom = confirmed_headroom(self.strict, fleet.spec, headroom, self.passes_at)
        cause = None if self.passes else diagnose(self.loads, fleet.spec)
        return _Margins(headroom, cause, self.ends.gpus_range(fleet, self.error, headroom.factor, self.layouts))


def confirming_replay(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> ReplayResult:
    """A steady state runs no longer than its verdict needs. The result's --max-requests repeats that run."""
    traffic = simulator.traffic
    if not traffic.steady:
        return replay_scenario(scenario, simulator, notes)
    spec = set_up_fleet(scenario, traffic).spec
    first = first_sample_size(spec, traffic)
    most = min(traffic.workload.max_requests, max(_MOST_REPLAYED_REQUESTS, _REPLAY_SAMPLES[1] * first))
    is_bursty = traffic.workload.arrival == "gamma" and (traffic.workload.burstiness or 0) < 1
    for requests in dict.fromkeys(min(most, int(float(f"{samples * first:.2g}"))) for samples in _REPLAY_SAMPLES):
        result = replay_scenario(changed(scenario, {_CAP: requests}), simulator.capped(requests), notes)
        # Bursty arrivals make rare, long spells of queueing, which the shortest run may have been spared.
        may_be_lucky = is_bursty and requests < _BURSTY_SAMPLES * first and result.verdict == "pass"
        is_undecided = result.verdict == "marginal" and could_pass(result.limits, most / requests)
        if not (may_be_lucky or (is_undecided and not simulator.tips(spec))):
            break
    return result


def as_replayed(scenario: Scenario, result: ReplayResult) -> Scenario:
    return changed(scenario, {_CAP: result.scenario.workload.max_requests})


def _figures(task: tuple[Scenario, Simulator, Sequence[str]]) -> ReplayResult:
    return confirming_replay(*task).without_requests()


class Shortlist:
    """Replays go through `simulator`; headroom, causes and ranges through that of `sizer`, which may be quicker."""

    def __init__(
        self, scenario: Scenario, simulator: Simulator, sizer: Sizer, layouts: Sequence[Layout], notes: Sequence[str]
    ) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self.sizer = sizer
        self.ends = ErrorEnds(scenario, sizer.trials.simulator)
        self._layouts = layouts
        # Those over which the best fleet's GPU range is found.
        self.eligible = layouts
        self._notes = notes
        self._api = api_prices(scenario)
        self.replays: dict[Fleet, ReplayResult] = {}
        self._overruled_shares: dict[object, list[float]] = {}
        # Those that are known already.
        self.headrooms: dict[Fleet, Headroom] = {}

    def confirm(self, fleet: Fleet) -> bool:
        """A steady-state probe stops early, and the replay has the last word."""
        if fleet not in self.replays:
            self._keep(fleet, confirming_replay(*self._replay_task(fleet)))
        return self.replays[fleet].lasting_verdict() == "pass"

    def try_to_confirm(self, fleet: Fleet) -> bool:
        """Like `confirm`, but learns from estimates that replays did not bear out, so that a search comes to an end."""
        if fleet in self.replays:
            return self.confirm(fleet)
        estimate, shape = self.sizer.trial(*fleet), fleet.layout.shape
        undecided = sum(
            result.lasting_verdict() == "marginal"
            for other, result in self.replays.items()
            if (other.layout.shape, other.counts) == (shape, fleet.counts)
        )
        if undecided >= _UNDECIDED_TUNINGS:
            self.sizer.overrule(fleet, "marginal")
            return False
        if self.confirm(fleet):
            return True
        # Hardware that sits just under a limit at any size would otherwise be replayed at every size.
        if estimate.passes and estimate.share_of_limit > _NEAR_SHARE:
            shares = self._overruled_shares.setdefault(shape, [])
            shares.append(estimate.share_of_limit)
            if len(shares) >= _OVERRULED_ESTIMATES:
                self.sizer.doubted_shares[shape] = max(shares[-_OVERRULED_ESTIMATES:]) - _SHARE_STEP
        return False

    def _replay_task(self, fleet: Fleet) -> tuple[Scenario, Simulator, Sequence[str]]:
        return changed(self._scenario, fleet.settings), self._simulator, self._notes

    def _keep(self, fleet: Fleet, result: ReplayResult) -> None:
        """Only the latest fleet that passed, and the cheapest, keep their requests."""
        self.replays[fleet] = result
        self._overrule_probe(fleet)
        passed = [other for other, kept in self.replays.items() if kept.lasting_verdict() == "pass"]
        likely = passed and (passed[-1], min(passed, key=lambda other: other.cost))
        for other in self.replays.keys() - likely:
            self.replays[other] = self.replays[other].without_requests()

    def _overrule_probe(self, fleet: Fleet) -> None:
        verdict = self.replays[fleet].lasting_verdict()
        self.sizer.overrule(fleet, verdict)

    def use(self, sizer: Sizer) -> None:
        self.sizer = sizer
        for fleet in self.replays:
            self._overrule_probe(fleet)

    def plan(self, best: Fleet, others: Iterable[tuple[Fleet, Role]]) -> PlanResult:
        candidates = self.candidates([(best, "best"), *_each_once(best, others)])
        lead = candidates[0]
        claim = "The cheapest fleet that passes"
        if any(other.role == "worth-measuring" for other in candidates):
            claim += ", with kinds that have few measurements taken at their slow end"
        return PlanResult(
            best=lead,
            reason=explain.what_binds(lead, claim),
            candidates=tuple(candidates),
            fleets_tried=len(self.sizer.tried),
            tried=tried_fleets(self.sizer),
            failovers=failovers(changed(self._scenario, best.settings), self._simulator, list(lead.result.pools)),
            warnings=tuple(explain.plan_warnings(lead)),
            assumptions=tuple(explain.assumptions(best.layout, self._layouts, self._simulator.traffic)),
            notes=(*lead.result.notes, *explain.gpus_without_fleet(self._layouts, candidates)),
            scenario=self._scenario,
        )

    def candidate(self, fleet: Fleet, role: Role) -> Candidate:
        return self.candidates([(fleet, role)])[0]

    def candidates(self, entries: Iterable[tuple[Fleet, Role]]) -> list[Candidate]:
        listed, results = list(entries), {}
        for fleet, role in listed:
            if role == "best":
                # Taken now, as it may lose its requests to a later entry.
                if fleet in self.replays and not self.replays[fleet].has_requests():
                    del self.replays[fleet]
                self.confirm(fleet)
                results[fleet] = self.replays[fleet]
        new = list(dict.fromkeys(fleet for fleet, _ in listed if fleet not in self.replays))
        replayed = dict(zip(new, run_each(_figures, map(self._replay_task, new), "replays"), strict=True))
        examinations = []
        for fleet, role in listed:
            if fleet not in self.replays:
                self._keep(fleet, replayed[fleet])
            results.setdefault(fleet, self.replays[fleet])
            examinations.append(self._examination(fleet, role, results[fleet]))
        margins = run_each(_Examination.run, examinations, "candidates")
        return [
            self._described(fleet, role, results[fleet], found)
            for (fleet, role), found in zip(listed, margins, strict=True)
        ]

    def _examination(self, fleet: Fleet, role: Role, result: ReplayResult) -> _Examination:
        passes, slo = self.confirm(fleet), self._scenario.slo
        is_best, prober = role == "best", self.sizer.trials.simulator
        is_estimate = prober.estimates and (prober.traffic.steady or prober.lasting is not None)
        passes_as_is = slo.min_headroom > 1 and not passes and prober.passes(fleet.spec)
        return _Examination(
            fleet=fleet,
            is_best=is_best,
            passes=passes,
            passes_at=slo.min_headroom if passes else 1.0 if passes_as_is else None,
            known_headroom=self.headrooms.get(fleet),
            prober=prober,
            strict=self._simulator if is_best and is_estimate else None,
            loads=self.sizer.trials.loads,
            ends=self.ends,
            error=result.model_error,
            layouts=[layout for layout in self.eligible if is_best and _is_tuned_alike(layout, fleet.layout)],
        )

    def _described(self, fleet: Fleet, role: Role, result: ReplayResult, margins: _Margins) -> Candidate:
        scenario = as_replayed(changed(self._scenario, fleet.settings), result)
        setup = set_up_fleet(scenario, self._simulator.traffic)
        headroom = margins.headroom
        gpus, tps = ({part[position] for part in fleet.layout.shape} for position in (0, 1))
        cost = setup.cost_per_hour
        prompt_per_s = (result.throughput.prompt_tokens_per_s or 0) * result.active_share
        output_per_s = (result.throughput.output_tokens_per_s or 0) * result.active_share
        return Candidate(
            role=role,
            gpus=fleet.gpus,
            gpu=(fleet.layout.shape[0][0] or None) if len(gpus) == 1 else None,
            tp=setup.pools[0].tp if len(tps) == 1 else None,
            replicas=None if fleet.layout.is_split else fleet.counts[0],
            prefill=fleet.counts[0] if fleet.layout.is_split else None,
            decode=fleet.counts[1] if fleet.layout.is_split else None,
            cost_per_hour=cost,
            cost_per_month=cost and round(cost * HOURS_PER_MONTH, 2),
            cost_per_million_tokens=_per_million(cost, prompt_per_s + output_per_s),
            cost_per_million_output_tokens=_per_million(cost, output_per_s),
            price_source=None if cost is None else "indicative" if setup.tariffs[0].is_indicative else "user",
            region=scenario.cost.region,
            paid_gpus=sum(fleet.paid_gpus.values()),
            break_even=break_even(self._api, result, headroom.factor),
            verdict=result.lasting_verdict(),
            cause=margins.cause,
            headroom=headroom.factor,
            headroom_is_lower_bound=headroom.at_least,
            max_users=self._max_users(headroom.factor),
            router=str(setup.scenario.fleet.router),
            calibrated=result.calibrated,
            well_measured=setup.is_well_measured,
            gpus_range=margins.gpus_range,
            flags=tuple(as_flags(flatten(scenario))),
            launch=launch_commands(scenario, setup),
            result=result if role == "best" else result.without_requests(),
        )

    def _max_users(self, headroom: float | None) -> int | None:
        traffic = self._simulator.traffic
        if not (traffic.closed_loop and traffic.has_calls):
            return None
        if not headroom:
            return 0
        most = traffic.scaled(headroom)
        # A user with no session to run is no load.
        return most.clients if most.endless else min(most.clients or 0, len(most.trace.labels["session"].names))


def _is_tuned_alike(layout: Layout, best: Layout) -> bool:
    return (layout.gpu_names, layout.tuning) == (best.gpu_names, best.tuning)


def _each_once(best: Fleet, others: Iterable[tuple[Fleet, Role]]) -> list[tuple[Fleet, Role]]:
    shown: dict[object, tuple[Fleet, Role]] = {}
    for fleet, role in others:
        if role in ("runner-up", "best-of-gpu") and fleet.cost < best.cost and not fleet.layout.setup.is_well_measured:
            role = "worth-measuring"
        key = fleet if role == "other-router" else (fleet.layout.shape, fleet.counts)
        if role == "best-of-gpu" and fleet.layout.gpu_names == best.layout.gpu_names:
            continue
        if key not in shown or role == "other-router" or _ROLE_ORDER.index(role) >= _ROLE_ORDER.index(shown[key][1]):
            shown[key] = fleet, role
    return list(shown.values())


def tried_fleets(sizer: Sizer) -> tuple[TriedFleet, ...]:
    return tuple(_tried_fleet(fleet, sizer.trial(*fleet)) for fleet in list(sizer.tried))


def _tried_fleet(fleet: Fleet, trial: Trial) -> TriedFleet:
    setup = fleet.layout.setup
    return TriedFleet(
        gpu=tuple(gpu for gpu, _ in fleet.layout.shape),
        tp=tuple(tp for _, tp in fleet.layout.shape),
        replicas=fleet.counts,
        max_num_batched_tokens=setup.pools[0].server.max_num_batched_tokens,
        gpus=fleet.gpus,
        cost_per_hour=setup.cost_per_hour and fleet.cost,
        verdict=trial.verdict,
        share_of_limit=trial.share_of_limit,
    )


def _per_million(cost_per_hour: float | None, tokens_per_s: float | None) -> float | None:
    return cost_per_hour / 3_600 / tokens_per_s * 1e6 if cost_per_hour and tokens_per_s else None


def break_even(api: ApiPrices | None, result: ReplayResult, headroom: float | None) -> BreakEven | None:
    rates = result.throughput
    if api is None or not (result.cost_per_hour and rates.requests_per_s):
        return None
    cached_price = api.prompt if api.cached_prompt is None else api.cached_prompt
    prompt_price = api.prompt + (cached_price - api.prompt) * (result.prefix_hit_rate or 0)
    per_hour = (
        ((rates.prompt_tokens_per_s or 0) * prompt_price + (rates.output_tokens_per_s or 0) * api.output) * 3_600 / 1e6
    )
    per_hour *= result.active_share
    scale = result.cost_per_hour / per_hour if per_hour else None
    return BreakEven(
        api_cost_per_month=round(per_hour * HOURS_PER_MONTH, 2),
        load_scale=scale,
        requests_per_s=scale and scale * rates.requests_per_s * result.active_share,
        within_headroom=scale is not None and scale <= (headroom or 0),
    )


# A steady state has no busiest moment, so a run of this length stands in for it.
_STEADY_DURATION = "15m"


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
