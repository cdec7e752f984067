"""Confirms fleets by a full replay, and describes them as a plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleetfit.execution import run_each
from fleetfit.planning import explanations
from fleetfit.planning.break_even import break_even
from fleetfit.planning.diagnosis import Cause, diagnose
from fleetfit.planning.error_range import GpuRanges
from fleetfit.planning.failover import failovers
from fleetfit.planning.headroom import Headroom, find_headroom
from fleetfit.planning.launch import launch_commands
from fleetfit.planning.results import Candidate, PlanResult, Role, TriedFleet
from fleetfit.planning.searching.layouts import Fleet, Layout
from fleetfit.planning.searching.sizing import Sizer
from fleetfit.planning.searching.trials import Trial
from fleetfit.scenario.catalogue import as_flags, changed, flatten
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolving.fleet_setup import set_up_fleet
from fleetfit.simulation.resolving.pricing import api_prices
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import HOURS_PER_MONTH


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
    loads: Sequence[Simulator]
    gpu_ranges: GpuRanges
    fallbacks: Sequence[Layout]

    def run(self) -> _Margins:
        fleet = self.fleet
        headroom = self.known_headroom or find_headroom(
            self.prober, fleet.spec, self.passes_at, roughly=not self.is_best
        )
        lowered = any(pool.length_lowered for pool in fleet.layout.setup.pools)
        cause = None if self.passes else diagnose(self.loads, fleet.spec, length_lowered=lowered)
        return _Margins(headroom, cause, self.gpu_ranges.of(fleet, headroom.factor, self.fallbacks))


def _figures(task: tuple[Scenario, Simulator, Sequence[str]]) -> ReplayResult:
    return replay_scenario(*task).without_requests()


class Shortlist:
    """Replays go through `simulator`; headroom, causes and ranges through that of `sizer`, which may be quicker."""

    def __init__(
        self, scenario: Scenario, simulator: Simulator, sizer: Sizer, layouts: Sequence[Layout], notes: Sequence[str]
    ) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self.sizer = sizer
        self._layouts = layouts
        self._notes = notes
        self._api = api_prices(scenario)
        self.replays: dict[Fleet, ReplayResult] = {}
        # Those that are known already.
        self.headrooms: dict[Fleet, Headroom] = {}

    def confirm(self, fleet: Fleet) -> bool:
        """A steady-state probe stops early, and the full replay has the last word."""
        if fleet not in self.replays:
            self._keep(fleet, replay_scenario(*self._replay_task(fleet)))
        return self.replays[fleet].verdict == "pass"

    def _replay_task(self, fleet: Fleet) -> tuple[Scenario, Simulator, Sequence[str]]:
        return changed(self._scenario, fleet.settings), self._simulator, self._notes

    def _keep(self, fleet: Fleet, result: ReplayResult) -> None:
        """Only a fleet that may turn out best keeps its requests."""
        self.replays[fleet] = result
        self._overrule_probe(fleet)
        least = min((other.cost for other, kept in self.replays.items() if kept.verdict == "pass"), default=0)
        for other, kept in self.replays.items():
            if kept.verdict != "pass" or other.cost > least:
                self.replays[other] = kept.without_requests()

    def _overrule_probe(self, fleet: Fleet) -> None:
        verdict = self.replays[fleet].verdict or "fail"
        self.sizer.trials.known[fleet.spec] = self.sizer.trial(*fleet)._replace(verdict=verdict)

    def use(self, sizer: Sizer) -> None:
        self.sizer = sizer
        for fleet in self.replays:
            self._overrule_probe(fleet)

    def plan(self, best: Fleet, others: Iterable[tuple[Fleet, Role]]) -> PlanResult:
        candidates = self.candidates([(best, "best"), *others])
        lead = candidates[0]
        return PlanResult(
            best=lead,
            reason=explanations.what_binds(lead),
            candidates=tuple(candidates),
            fleets_tried=len(self.sizer.tried),
            tried=tried_fleets(self.sizer),
            failovers=failovers(changed(self._scenario, best.settings), self._simulator, list(lead.result.pools)),
            warnings=tuple(explanations.plan_warnings(lead)),
            assumptions=tuple(explanations.assumptions(best.layout, self._layouts, self._simulator.traffic)),
            notes=lead.result.notes,
            scenario=self._scenario,
        )

    def candidate(self, fleet: Fleet, role: Role) -> Candidate:
        return self.candidates([(fleet, role)])[0]

    def candidates(self, entries: Iterable[tuple[Fleet, Role]]) -> list[Candidate]:
        listed, results = list(entries), {}
        for fleet, role in listed:
            if role == "best":
                # Taken now, as it may lose its requests to a later entry.
                self.confirm(fleet)
                results[fleet] = self.replays[fleet]
        new = list(dict.fromkeys(fleet for fleet, _ in listed if fleet not in self.replays))
        replayed = dict(zip(new, run_each(_figures, map(self._replay_task, new), "replays"), strict=True))
        examinations, gpu_ranges = [], GpuRanges(self._scenario, self.sizer.trials.simulator)
        for fleet, role in listed:
            if fleet not in self.replays:
                self._keep(fleet, replayed[fleet])
            results.setdefault(fleet, self.replays[fleet])
            examinations.append(self._examination(fleet, role, results[fleet], gpu_ranges))
        margins = run_each(_Examination.run, examinations, "candidates")
        return [
            self._described(fleet, role, results[fleet], found)
            for (fleet, role), found in zip(listed, margins, strict=True)
        ]

    def _examination(self, fleet: Fleet, role: Role, result: ReplayResult, gpu_ranges: GpuRanges) -> _Examination:
        passes, slo = self.confirm(fleet), self._scenario.slo
        passes_as_is = all(check.verdict == "pass" for check in result.all_checks())
        return _Examination(
            fleet=fleet,
            is_best=role == "best",
            passes=passes,
            passes_at=slo.min_headroom if passes else 1.0 if passes_as_is and not slo.spare else None,
            known_headroom=self.headrooms.get(fleet),
            prober=self.sizer.trials.simulator,
            loads=self.sizer.trials.loads,
            gpu_ranges=gpu_ranges,
            fallbacks=self._layouts if role == "best" else (),
        )

    def _described(self, fleet: Fleet, role: Role, result: ReplayResult, margins: _Margins) -> Candidate:
        scenario = changed(self._scenario, fleet.settings)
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
            verdict=result.verdict or "fail",
            cause=margins.cause,
            headroom=headroom.factor,
            headroom_is_lower_bound=headroom.at_least,
            max_users=self._max_users(headroom.factor),
            router=str(setup.scenario.fleet.router),
            calibrated=result.calibrated,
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
