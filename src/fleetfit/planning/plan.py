"""The cheapest fleet that meets the SLO, and the fleets around it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetfit.planning import explanations
from fleetfit.planning.diagnosis import diagnose
from fleetfit.planning.error_range import GpuRanges
from fleetfit.planning.headroom import find_headroom
from fleetfit.planning.launch import launch_commands
from fleetfit.planning.layouts import (
    LEAST_SAVING,
    TOKEN_BUDGETS,
    Fleet,
    open_layouts,
    routing_matters,
    with_other_router,
)
from fleetfit.planning.results import Candidate, PlanResult, Role, TriedFleet
from fleetfit.planning.search import Search
from fleetfit.planning.sizing import Sizer
from fleetfit.planning.trials import Trial, Trials
from fleetfit.scenario.catalogue import as_flags, changed, flatten
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.fleet_setup import set_up_fleet
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady import first_sample_size
from fleetfit.units import HOURS_PER_MONTH, format_count

# A steady-state probe gives up, as marginal, after this many requests or this many times its first sample.
_PROBE_REQUESTS = 350_000
_PROBE_FILLINGS = 8


def plan_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> PlanResult:
    return _Planner(scenario, simulator, notes).plan()


class _Planner:
    def __init__(self, scenario: Scenario, simulator: Simulator, notes: Sequence[str]) -> None:
        self._scenario = scenario
        self._notes = notes
        self._stage = "searching"
        self._simulator = replace(simulator, progress=lambda line: simulator.progress(self._status(line)))
        self._layouts = open_layouts(scenario, simulator.traffic)
        self._prober = self._simulator
        if simulator.traffic.steady:
            filling = max(
                first_sample_size(layout.setup.spec, simulator.traffic)
                for layout in self._layouts[:: len(TOKEN_BUDGETS)]
            )
            self._prober = self._simulator.capped(max(_PROBE_REQUESTS, _PROBE_FILLINGS * filling))
        self._sizer = self._new_sizer(self._prober)
        self._search = Search(self._layouts, self._sizer)
        self._gpu_ranges = GpuRanges(scenario, self._prober)
        self._replays: dict[Fleet, ReplayResult] = {}

    def plan(self) -> PlanResult:
        fleet = self._confirmed_winner()
        self._stage = "checking the alternatives"
        if fleet is None:
            reason = explanations.out_of_reach(self._layouts, self._sizer.trials)
            closest = None if reason else self._closest()
            candidates = [] if closest is None else [self._candidate(closest, "closest")]
            reason = reason or explanations.closest_miss(next(iter(candidates), None), self._scenario)
        else:
            # Fleets that differ only in their token budget are shown once, in the later role.
            others = {(other.layout.shape, other.counts): (other, role) for other, role in self._alternatives(fleet)}
            candidates = [self._candidate(fleet, "best"), *(self._candidate(*entry) for entry in others.values())]
            if rerouted := self._rerouted(fleet):
                candidates.append(self._candidate(rerouted, "other-router"))
            reason = explanations.what_binds(candidates[0])
        best = candidates[0] if fleet else None
        return PlanResult(
            best=best,
            reason=reason,
            candidates=tuple(candidates),
            fleets_tried=len(self._sizer.tried),
            tried=tuple(_tried(other, self._sizer.trial(*other)) for other in list(self._sizer.tried)),
            warnings=tuple(explanations.plan_warnings(best)) if best else (),
            assumptions=tuple(
                explanations.assumptions(
                    fleet.layout if fleet else self._layouts[0], self._layouts, self._simulator.traffic
                )
            ),
            notes=best.result.notes if best else (*self._notes, *self._simulator.traffic.trace.notes),
            scenario=self._scenario,
        )

    def _status(self, line: str) -> str:
        return f"{self._stage} ({format_count(len(self._sizer.tried), 'fleet')} tried): {line}"

    def _new_sizer(self, simulator: Simulator) -> Sizer:
        return Sizer(Trials(simulator, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _confirmed_winner(self) -> Fleet | None:
        while True:
            fleet = self._search.cheapest_of_all()
            if fleet is not None and not self._confirm(fleet):
                continue
            # A longer run may settle what a probe could not.
            undecided = self._marginal_below(fleet.cost if fleet else math.inf)
            if not (undecided and self._confirm(undecided)):
                return fleet

    def _marginal_below(self, cost: float) -> Fleet | None:
        """The cheaper fleet that came nearest to passing."""
        tried = self._sizer.tried
        marginal = [fleet for fleet in tried if fleet.cost < cost and self._sizer.trial(*fleet).verdict == "marginal"]
        return min(marginal, key=lambda fleet: (round(tried[fleet].share_of_limit, 2), fleet.cost), default=None)

    def _confirm(self, fleet: Fleet) -> bool:
        """A steady-state probe stops early, and the full replay has the last word."""
        if fleet not in self._replays:
            result = replay_scenario(changed(self._scenario, fleet.settings), self._simulator, self._notes)
            self._replays[fleet] = result
            self._sizer.trials.known[fleet.spec] = self._sizer.trial(*fleet)._replace(verdict=result.verdict or "fail")
        return self._sizer.trial(*fleet).passes

    def _alternatives(self, best: Fleet) -> Iterator[tuple[Fleet, Role]]:
        for fleet in self._search.runners_up(best):
            if self._confirm(fleet):
                yield fleet, "runner-up"
        if (marginal := self._marginal_below(best.cost)) and not self._confirm(marginal):
            yield marginal, "marginal"
        for position, count in enumerate(best.counts):
            if count > 1:
                yield best.resized(position, count - 1), "one-fewer"
        if steadier := self._holding_worst_window(best):
            yield steadier, "holds-worst-window"

    def _rerouted(self, best: Fleet) -> Fleet | None:
        """What the same hardware takes with, or without, a router that minds the cache. It may pass at no size."""
        traffic = self._simulator.traffic
        if not routing_matters(self._scenario, traffic):
            return None
        other = Fleet(with_other_router(best.layout, self._scenario, traffic), best.counts)
        return self._new_sizer(self._prober).rescaled(other, 1) or other

    def _holding_worst_window(self, best: Fleet) -> Fleet | None:
        if self._replays[best].holds_worst_five_minutes():
            return None
        target = replace(self._simulator.target, window_ns=WORST_WINDOW_NS)
        sizer = self._new_sizer(replace(self._simulator, target=target))
        own = None if any(best.layout.fixed) else sizer.rescaled(best, 1)
        return Search(self._layouts, sizer).cheapest(own.cost - LEAST_SAVING if own else math.inf) or own

    def _closest(self) -> Fleet | None:
        tried = self._sizer.tried
        return min(tried, key=lambda fleet: (tried[fleet].share_of_limit, -fleet.gpus), default=None)

    def _candidate(self, fleet: Fleet, role: Role) -> Candidate:
        passes = self._confirm(fleet)
        result = self._replays[fleet]
        scenario = changed(self._scenario, fleet.settings)
        setup = set_up_fleet(scenario, self._simulator.traffic)
        passes_as_is = all(check.verdict == "pass" for check in result.all_checks())
        passes_at = scenario.slo.min_headroom if passes else 1.0 if passes_as_is else None
        headroom = find_headroom(self._prober, fleet.spec, passes_at, roughly=role != "best")
        loads = self._sizer.trials.loads
        lowered = any(pool.length_lowered for pool in fleet.layout.setup.pools)
        gpus, tps = ({part[position] for part in fleet.layout.shape} for position in (0, 1))
        cost = setup.cost_per_hour
        prompt_per_s, output_per_s = (
            result.throughput.prompt_tokens_per_s,
            result.throughput.output_tokens_per_s,
        )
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
            cost_per_million_tokens=_per_million(cost, (prompt_per_s or 0) + (output_per_s or 0)),
            cost_per_million_output_tokens=_per_million(cost, output_per_s),
            price_source=None if cost is None else "user" if scenario.hardware.gpu_price else "indicative",
            verdict=result.verdict or "fail",
            cause=None if passes else diagnose(loads, fleet.spec, length_lowered=lowered),
            headroom=headroom.factor,
            headroom_is_lower_bound=headroom.at_least,
            max_users=self._max_users(headroom.factor),
            router=str(setup.scenario.fleet.router),
            calibrated=result.calibrated,
            gpus_range=self._gpu_ranges.of(fleet, headroom.factor, self._layouts if role == "best" else ()),
            flags=tuple(as_flags(flatten(scenario))),
            launch=launch_commands(scenario, setup),
            result=result if role == "best" else result.without_requests(),
        )

    def _max_users(self, headroom: float | None) -> int | None:
        traffic = self._simulator.traffic
        if not (traffic.closed_loop and traffic.has_calls):
            return None
        return traffic.scaled(headroom).clients if headroom else 0


def _tried(fleet: Fleet, trial: Trial) -> TriedFleet:
    setup = fleet.layout.setup
    return TriedFleet(
        gpu=tuple(gpu for gpu, _ in fleet.layout.shape),
        tp=tuple(tp for _, tp in fleet.layout.shape),
        replicas=fleet.counts,
        token_budget=setup.pools[0].server.max_num_batched_tokens,
        gpus=fleet.gpus,
        cost_per_hour=setup.cost_per_hour and fleet.cost,
        verdict=trial.verdict,
        share_of_limit=trial.share_of_limit,
    )


def _per_million(cost_per_hour: float | None, tokens_per_s: float | None) -> float | None:
    return cost_per_hour / 3_600 / tokens_per_s * 1e6 if cost_per_hour and tokens_per_s else None
