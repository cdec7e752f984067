"""`fleetfit plan --by`: a fleet that follows the load, with a size for each period, against one sized for the peak.

The layout is chosen in the busiest period, and each period is sized on its own. The resulting timetable is replayed as
one run, and grown wherever that misses.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.verdicts import MissedWindow, missed_windows
from fleetfit.engine import Role
from fleetfit.errors import InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import find_headroom
from fleetfit.planning.candidates import LEAST_SAVING, Layout, PlanQuestion, SizedFleet
from fleetfit.planning.choose import choose
from fleetfit.planning.results import Candidate, Period, PlanResult, Schedule
from fleetfit.planning.search import RangeSearch, Search
from fleetfit.planning.shortlist import Replays, Shortlist, api_break_even
from fleetfit.planning.sizing import Sizer
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.parsing import format_schedule, format_time
from fleetfit.simulation.pricing import cheapest_mix, monthly_bill
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S, parse_duration_ns
from fleetfit.workload import Trace
from fleetfit.workload.sessions import session_starts_ns

# The limits hold in each window of this length, unless the user gives another.
_DEFAULT_WINDOW = "5m"
_MAX_PERIODS = 2_000
# A period is replayed after this much of the traffic before it, which fills queues and caches.
_LEAD_IN_NS = 300 * NS_PER_S
_MAX_SEARCHES = 3
# A timetable that misses is grown this many times. The first few grow only the period and pool likeliest at fault.
_MAX_REPAIRS = 12
_NARROW_REPAIRS = 3


def plan_by_period(question: PlanQuestion) -> PlanResult:
    scenario, traffic = question.scenario, question.simulator.traffic
    if scenario.fleet.replicas or scenario.fleet.prefill or scenario.fleet.decode:
        raise InputError("--by chooses the replicas of each period. Leave out --replicas, --prefill and --decode.")
    if traffic.steady or traffic.closed_loop:
        raise InputError("--by needs load that changes over time. Give a trace or --hourly-rates.")
    scenario = changed(scenario, {"slo.window": scenario.slo.window or _DEFAULT_WINDOW})
    simulator = Simulator.of(scenario, question.simulator.progress, traffic)
    return _DayPlanner(replace(question, scenario=scenario, simulator=simulator)).plan()


@dataclass(frozen=True)
class _PeriodTraffic:
    start_ns: int
    # The last period is shorter than the others if the traffic ends part of the way through it.
    length_ns: int
    requests: int
    tokens: int
    # This replays the period after its lead-in. It is None if nothing arrives in the period.
    simulator: Simulator | None


@dataclass(frozen=True)
class _Timetable:
    """A fleet for each period, all of one layout."""

    fleets: tuple[SizedFleet, ...]
    start_ns: int
    end_ns: int
    period_ns: int
    cold_start_ns: int

    @property
    def layout(self) -> Layout:
        return self.fleets[0].layout

    @property
    def peak(self) -> SizedFleet:
        return self.layout.sized({role: max(self._counts(role)) for role in self.layout.roles})

    @property
    def settings(self) -> dict[str, Any]:
        """What to add to the user's scenario to replay this timetable."""
        first, schedules = {}, {}
        for role in self.layout.roles:
            (_, first[role]), *later = self._orders(self._counts(role))
            schedules["scaling.prefill_schedule" if role == "prefill" else "scaling.schedule"] = format_schedule(later)
        return self.layout.sized(first).settings | schedules

    def estimated_bill(self) -> float:
        """Return a month's cost without cold starts, or the sum of each period's GPUs where there are no prices."""
        paid = [fleet.paid_gpus for fleet in self.fleets]
        bill = monthly_bill([cheapest_mix(tariff, Counter(gpus[tariff] for gpus in paid)) for tariff in paid[0]])
        return bill or sum(sum(gpus.values()) for gpus in paid)

    def repaired(self, missed: Sequence[MissedWindow], *, broadly: bool) -> "_Timetable":
        """Add a replica to the likelier pool in each period that missed. `broadly` adds to both, and nearby too."""
        growing: set[tuple[int, Role]] = set()
        for window in missed:
            middle_ns = round((window.start_s + window.length_s / 2) * NS_PER_S)
            length_ns = round(window.length_s * NS_PER_S)
            if broadly:
                indexes = range(self._index(middle_ns - length_ns), self._index(middle_ns + length_ns // 2) + 1)
                growing.update(product(indexes, self.layout.roles))
            else:
                at_fault: Role = "prefill" if "ttft." in window.name else "decode"
                growing.add((self._index(middle_ns), at_fault if self.layout.is_disaggregated else "colocated"))
        fleets = (
            self.layout.sized({role: count + ((index, role) in growing) for role, count in fleet.replicas.items()})
            for index, fleet in enumerate(self.fleets)
        )
        return replace(self, fleets=tuple(fleets))

    def _counts(self, role: Role) -> list[int]:
        return [fleet.replicas[role] for fleet in self.fleets]

    def _index(self, time_ns: int) -> int:
        """Return the index of the period nearest to this time."""
        return min(max((time_ns - self.start_ns) // self.period_ns, 0), len(self.fleets) - 1)

    def _orders(self, counts: Sequence[int]) -> list[tuple[int, int]]:
        """Return the times at which one pool's size is set, and to what.

        Replicas are ordered a cold start before their period, and given up when the next one begins. The run is taken
        to repeat, so it ends by ordering what the first period needs.
        """
        start_ns, cold_start_ns = self.start_ns, self.cold_start_ns
        again_ns = max(self.end_ns - cold_start_ns, start_ns)
        starts_ns = (start_ns + index * self.period_ns for index in range(len(counts)))
        moments_ns = {max(each_ns - early_ns, start_ns) for each_ns in starts_ns for early_ns in (0, cold_start_ns)}
        orders: list[tuple[int, int]] = []
        for time_ns in sorted(moments_ns | ({again_ns} - {self.end_ns})):
            soon = counts[self._index(time_ns) : self._index(time_ns + cold_start_ns) + 1]
            wanted = max(*soon, counts[0] if time_ns >= again_ns else 0)
            if not orders or wanted != orders[-1][1]:
                orders.append((time_ns, wanted))
        return orders


class _DayPlanner:
    def __init__(self, question: PlanQuestion) -> None:
        self._question = question
        self._scenario = question.scenario
        self._period_ns = parse_duration_ns(question.scenario.scaling.by or "")
        self._periods = _cut_into_periods(question.simulator, self._period_ns)
        self._whole = self._sizer(question.simulator.for_plan(), "the whole run")
        # Each period that has requests has its own search, under its index.
        self._searches = {
            index: Search(self._sizer(period.simulator, f"the period from {format_time(period.start_ns)}"))
            for index, period in enumerate(self._periods)
            if period.simulator is not None
        }

    def plan(self) -> PlanResult:
        hardest = max(self._searches, key=lambda index: self._periods[index].tokens)
        # A quieter period may have the longer requests. If it rules out every layout, the search is run there instead.
        for _ in range(_MAX_SEARCHES):
            searched, search = hardest, self._searches[hardest]
            ranges = RangeSearch(self._scenario, search.sizer.simulator.estimating())
            if (choice := choose(self._question.layouts, search.cheapest, ranges, each_gpu=False)) is None:
                break
            # A runner-up with smaller replicas may follow the load better.
            best, runners_up = choice.best, search.runners_up(choice.best, choice.eligible)
            finer = [other for other in runners_up if sum(other.layout.replica_costs) < sum(best.layout.replica_costs)]
            tables = []
            for fleet in (best, *finer):
                fleets = self._size_periods(fleet, self._periods[searched])
                if len(fleets) == len(self._periods):
                    tables.append(self._timetable(fleets))
                else:
                    hardest = len(fleets)
            if tables:
                return self._cheapest_that_holds(tables, choice.eligible)
        return self._no_plan(self._why_not_served(hardest))

    def _sizer(self, simulator: Simulator, name: str) -> Sizer:
        progress = self._question.simulator.progress
        return Sizer.on(replace(simulator, progress=lambda line: progress(f"{name}: {line}")), self._scenario)

    def _size_periods(self, known: SizedFleet, known_for: _PeriodTraffic) -> list[SizedFleet]:
        """Size this fleet's layout for each period in turn, stopping at the first that it cannot serve."""
        layout, fleets = known.layout, []
        for index, period in enumerate(self._periods):
            if index not in self._searches:
                fleets.append(layout.sized(dict.fromkeys(layout.roles, 1 + self._scenario.slo.spare)))
                continue
            sizer = self._searches[index].sizer
            if (fleet := sizer.rescaled(known, period.tokens / known_for.tokens)) is None:
                break
            if layout.is_disaggregated:
                fleet = sizer.cheapest(layout, fleet.cost - LEAST_SAVING) or fleet
            fleets.append(fleet)
        return fleets

    def _timetable(self, fleets: Sequence[SizedFleet]) -> _Timetable:
        first, last = self._periods[0], self._periods[-1]
        cold_start_ns = parse_duration_ns(self._scenario.scaling.cold_start)
        return _Timetable(tuple(fleets), first.start_ns, last.start_ns + last.length_ns, self._period_ns, cold_start_ns)

    def _cheapest_that_holds(self, tables: Sequence[_Timetable], eligible: Sequence[Layout]) -> PlanResult:
        for table in sorted(tables, key=_Timetable.estimated_bill):
            if (held := self._repair(table)) and (fixed := self._whole.rescaled(table.peak, 1)):
                return self._result(held, fixed, eligible)
        return self._no_plan(
            "Each period can be served alone, but no schedule within the limits on GPUs held in one replay."
        )

    def _repair(self, table: _Timetable) -> _Timetable | None:
        """Grow the timetable until it holds in one run, where backlogs carry over and new replicas start cold."""
        for repair in range(_MAX_REPAIRS):
            if not all(fleet.is_within(math.inf, self._scenario.fleet.max_gpus) for fleet in table.fleets):
                break
            if not (missed := self._misses(table)):
                return table
            table = table.repaired(missed, broadly=repair >= _NARROW_REPAIRS)
        return None

    def _misses(self, table: _Timetable) -> list[MissedWindow]:
        simulator = self._question.simulator
        target, spec = simulator.target, resolve_fleet(changed(self._scenario, table.settings), simulator.traffic).spec
        finite_loads = [load for load in self._whole.trials.loads if not load.traffic.steady]
        missed: list[MissedWindow] = []
        for each, load in product(filter(None, simulator.to_hold(spec)), finite_loads):
            outcome = load.run(each)
            missed += missed_windows(outcome.measurement, target.limits, target.max_rejected, target.window_ns or 0)
            if outcome.ceiling == "fail":
                missed += self._periods_falling_behind(outcome.measurement.log)
        return missed

    def _periods_falling_behind(self, log: RunLog) -> list[MissedWindow]:
        """For a run that ends behind, return the last period and those in which the wait for a first token grew."""
        starts = np.searchsorted(log.arrival_ns, [period.start_ns for period in self._periods]).tolist()
        waits_ns = np.nan_to_num(log.latency_ns("ttft"))
        return [
            MissedWindow(
                start_s=period.start_ns / NS_PER_S,
                length_s=period.length_ns / NS_PER_S,
                requests=period.requests,
                name="ttft.mean",
                value_ms=None,
            )
            for period, waits in zip(self._periods, np.split(waits_ns, starts[1:]), strict=True)
            if period is self._periods[-1] or (len(waits) > 1 and waits[len(waits) // 2 :].mean() > 1.2 * waits.mean())
        ]

    def _result(self, table: _Timetable, fixed: SizedFleet, eligible: Sequence[Layout]) -> PlanResult:
        scenario, question = self._scenario, replace(self._question, simulator=self._whole.simulator)
        # The GPU range is that of the period that needs most.
        hardest = max(self._searches, key=lambda index: (table.fleets[index].cost, self._periods[index].tokens))
        sizer = self._searches[hardest].sizer
        headrooms = {fixed: find_headroom(question.simulator, fixed.spec, scenario.slo.min_headroom, roughly=True)}
        ranges = RangeSearch(scenario, sizer.simulator)
        [best] = Shortlist(question, Replays(question, sizer), ranges, eligible, headrooms).candidates(
            [(fixed, "best")]
        )
        schedule = self._schedule(table, best)
        return PlanResult(
            best=best,
            reason=explain.what_binds(best, "A fixed fleet of the schedule's layout"),
            candidates=(best,),
            fleets_tried=self._fleets_tried(),
            tried=self._whole.records(),
            schedule=schedule,
            warnings=tuple(dict.fromkeys([*explain.plan_warnings(best), *schedule.result.warnings])),
            assumptions=(
                "every month is like this traffic, to which the schedule is fitted (--min-headroom adds a margin)",
                f"a cold start of {scenario.scaling.cold_start} (--cold-start)",
                *explain.assumptions(table.layout, question),
            ),
            notes=best.result.notes,
            scenario=scenario,
        )

    def _schedule(self, table: _Timetable, fixed: Candidate) -> Schedule:
        scenario = changed(self._scenario, table.settings)
        result = replay_scenario(scenario, self._whole.simulator, self._question.notes)
        purchases = result.scaling.purchases if result.scaling else result.purchases
        periods = (
            Period(
                start_s=period.start_ns / NS_PER_S,
                length_s=period.length_ns / NS_PER_S,
                requests=period.requests,
                replicas={str(role): count for role, count in fleet.replicas.items()},
                gpus=fleet.gpus,
            )
            for period, fleet in zip(self._periods, table.fleets, strict=True)
        )
        return Schedule(
            periods=tuple(periods),
            gpu_hours=result.gpu_hours,
            fixed_gpu_hours=fixed.result.gpu_hours,
            purchases=purchases,
            cost_per_month=monthly_bill(purchases),
            fixed_cost_per_month=fixed.cost_per_month,
            break_even=api_break_even(scenario, result, scenario.slo.min_headroom),
            verdict=result.verdict or "fail",
            flags=tuple(as_flags(flatten(scenario))),
            result=result,
        )

    def _why_not_served(self, index: int) -> str:
        layouts, sizer = self._question.layouts, self._searches[index].sizer
        why = (
            explain.out_of_reach(layouts, sizer)
            or explain.over_quota(layouts, Sizer(sizer.trials, sizer.max_gpus))
            or f"No fleet of up to {sizer.max_gpus:,} GPUs (--max-gpus) holds them all."
        )
        start = format_time(self._periods[index].start_ns)
        return f"In the period from {start}, each {self._scenario.slo.window} window counts. {why}"

    def _no_plan(self, reason: str) -> PlanResult:
        return structs.replace(explain.no_plan(self._question, reason), fleets_tried=self._fleets_tried())

    def _fleets_tried(self) -> int:
        return len(self._whole.tried) + sum(len(search.sizer.tried) for search in self._searches.values())


def _cut_into_periods(simulator: Simulator, period_ns: int) -> list[_PeriodTraffic]:
    """Periods start at multiples of their length. A session whose calls wait belongs to the one in which it starts."""
    trace = simulator.traffic.trace
    start_ns = session_starts_ns(trace)
    from_ns, until_ns = simulator.traffic.span_ns or (int(start_ns.min()), int(start_ns.max()) + 1)
    first, last = from_ns // period_ns, (until_ns - 1) // period_ns
    if last - first >= _MAX_PERIODS:
        raise InputError(f"--by makes {last - first + 1:,} periods; the limit is {_MAX_PERIODS:,}. Lengthen it.")
    order = np.argsort(start_ns, kind="stable")
    sorted_ns = start_ns[order]
    periods = []
    for begin_ns in range(first * period_ns, (last + 1) * period_ns, period_ns):
        edges_ns = [begin_ns - _LEAD_IN_NS, begin_ns, begin_ns + period_ns]
        lead, begin, end = np.searchsorted(sorted_ns, edges_ns).tolist()
        length_ns = min(period_ns, until_ns - begin_ns)
        if begin == end:
            periods.append(_PeriodTraffic(begin_ns, length_ns, 0, 0, None))
            continue
        own = trace.take(np.sort(order[begin:end]))
        # A busier period before this one has more replicas, so its traffic must not leave a backlog on these few.
        lead_rows = _thinned(trace, order[lead:begin], (end - begin) * _LEAD_IN_NS / length_ns)
        with_lead_in = trace.take(np.sort(np.concatenate([lead_rows, order[begin:end]])))
        tokens = int(own.prompt_tokens.sum(dtype=np.int64) + own.output_tokens.sum(dtype=np.int64))
        # A period of generated traffic may be too short to fill the fleet, or to show that it falls behind.
        lasting = simulator.long_run((begin_ns, begin_ns + length_ns))
        excerpt = replace(simulator.on_excerpt(with_lead_in, own), lasting=lasting)
        periods.append(_PeriodTraffic(begin_ns, length_ns, len(own), tokens, excerpt))
    return periods


def _thinned(trace: Trace, rows: NDArray[np.int64], most: float) -> NDArray[np.int64]:
    """Keep about `most` of these rows, evenly spread. Sessions whose calls wait for one another stay whole."""
    if len(rows) <= most:
        return rows
    units = np.arange(len(rows))
    if trace.calls is not None:
        _, units = np.unique(trace.labels["session"].codes[rows], return_inverse=True)
    share = most / len(rows)
    kept: NDArray[np.bool_] = np.floor((units + 1) * share) > np.floor(units * share)
    return rows[kept]
