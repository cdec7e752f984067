"""A long run's traffic, cut into periods that can be sized one by one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.verdicts import MissedWindow, missed_windows
from fleetfit.errors import InputError
from fleetfit.planning import explain
from fleetfit.planning.bisect import find_headroom
from fleetfit.planning.candidates import LEAST_SAVING, Counts, Fleet, Layout
from fleetfit.planning.results import Candidate, Period, PlanResult, Schedule
from fleetfit.planning.search import ErrorEnds, Search, choose
from fleetfit.planning.shortlist import Shortlist, break_even, tried_fleets
from fleetfit.planning.sizing import Sizer, Trials
from fleetfit.scenario.keys import as_flags, changed, flatten
from fleetfit.scenario.parsing import format_schedule, format_time
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.billing import cheapest_mix, monthly_bill
from fleetfit.simulation.pricing import api_prices
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import set_up_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S, parse_duration_ns
from fleetfit.workload import Trace
from fleetfit.workload.sessions import session_starts_ns

MAX_PERIODS = 2_000
_LEAD_IN_NS = 300 * NS_PER_S


@dataclass(frozen=True)
class PeriodTraffic:
    start_ns: int
    # Less than the others' where the traffic ends part of the way through.
    length_ns: int
    requests: int
    tokens: int
    # Replays the period after a lead-in that fills queues and caches. None if nothing arrives in it.
    simulator: Simulator | None


def cut_into_periods(simulator: Simulator, period_ns: int) -> list[PeriodTraffic]:
    """Periods start at multiples of their length. A session whose calls wait belongs to the one in which it starts."""
    trace = simulator.traffic.trace
    start_ns = session_starts_ns(trace)
    from_ns, until_ns = simulator.traffic.span_ns or (int(start_ns.min()), int(start_ns.max()) + 1)
    first, last = from_ns // period_ns, (until_ns - 1) // period_ns
    if last - first >= MAX_PERIODS:
        raise InputError(f"--by makes {last - first + 1:,} periods; the limit is {MAX_PERIODS:,}. Lengthen it.")
    order = np.argsort(start_ns, kind="stable")
    sorted_ns = start_ns[order]
    periods = []
    for begin_ns in range(first * period_ns, (last + 1) * period_ns, period_ns):
        edges_ns = [begin_ns - _LEAD_IN_NS, begin_ns, begin_ns + period_ns]
        lead, begin, end = np.searchsorted(sorted_ns, edges_ns).tolist()
        length_ns = min(period_ns, until_ns - begin_ns)
        if begin == end:
            periods.append(PeriodTraffic(begin_ns, length_ns, 0, 0, None))
            continue
        own = trace.take(np.sort(order[begin:end]))
        lead_rows = _thinned(trace, order[lead:begin], (end - begin) * _LEAD_IN_NS / length_ns)
        part = trace.take(np.sort(np.concatenate([lead_rows, order[begin:end]])))
        tokens = int(own.prompt_tokens.sum(dtype=np.int64) + own.output_tokens.sum(dtype=np.int64))
        # A period of generated traffic may be too short to fill the fleet, or to show that it falls behind.
        excerpt = replace(simulator.on_excerpt(part, own), lasting=simulator.long_run((begin_ns, begin_ns + length_ns)))
        periods.append(PeriodTraffic(begin_ns, length_ns, len(own), tokens, excerpt))
    return periods


def _thinned(trace: Trace, rows: NDArray[np.int64], most: float) -> NDArray[np.int64]:
    """A busier period before this one has more replicas, so it leaves no backlog of the size that it would here."""
    if len(rows) <= most:
        return rows
    units = np.arange(len(rows))
    if trace.calls is not None:
        _, units = np.unique(trace.labels["session"].codes[rows], return_inverse=True)
    share = most / len(rows)
    kept: NDArray[np.bool_] = np.floor((units + 1) * share) > np.floor(units * share)
    return rows[kept]


@dataclass(frozen=True)
class Timetable:
    layout: Layout
    start_ns: int
    period_ns: int
    end_ns: int
    counts: tuple[Counts, ...]

    @property
    def peak(self) -> Fleet:
        return Fleet(self.layout, tuple(map(max, zip(*self.counts, strict=True))))

    def settings(self, cold_start_ns: int) -> dict[str, Any]:
        """Replicas are ordered a cold start before their period, and given up when the next one begins.

        The run is taken to repeat, so it ends by ordering what the first period needs.
        """
        lookahead = -(-cold_start_ns // self.period_ns)
        again_ns = max(self.end_ns - cold_start_ns, self.start_ns)
        starts_ns = [self.start_ns + index * self.period_ns for index in range(len(self.counts))]
        moments_ns = {
            max(start_ns - early_ns, self.start_ns) for start_ns in starts_ns for early_ns in (0, cold_start_ns)
        }
        moments_ns |= {again_ns} - {self.end_ns}
        first, schedules = [], []
        for sizes in zip(*self.counts, strict=True):
            orders: list[tuple[int, int]] = []
            for time_ns in sorted(moments_ns):
                index = (time_ns - self.start_ns) // self.period_ns
                soon = range(index, min(index + lookahead + 1, len(sizes)))
                wanted = max(sizes[other] for other in soon if starts_ns[other] <= time_ns + cold_start_ns)
                wanted = max(wanted, sizes[0] if time_ns >= again_ns else 0)
                if not orders or wanted != orders[-1][1]:
                    orders.append((time_ns, wanted))
            first.append(orders[0][1])
            schedules.append(format_schedule(orders[1:]))
        keys = ("scaling.prefill_schedule", "scaling.schedule")[-len(schedules) :]
        return Fleet(self.layout, tuple(first)).settings | dict(zip(keys, schedules, strict=True))

    def mended(self, missed: Sequence[MissedWindow], *, broadly: bool) -> "Timetable":
        """One more replica in each period that missed, in the likelier pool; `broadly`, in both, and nearby too."""
        growth: set[tuple[int, int]] = set()
        pools = len(self.counts[0])
        for window in missed:
            middle_ns = round((window.start_s + window.length_s / 2) * NS_PER_S)
            index = min(max((middle_ns - self.start_ns) // self.period_ns, 0), len(self.counts) - 1)
            reach_ns = round(window.length_s * NS_PER_S)
            near = [(middle_ns + shift_ns - self.start_ns) // self.period_ns for shift_ns in (-reach_ns, reach_ns // 2)]
            indexes = range(max(near[0], 0), min(near[1], len(self.counts) - 1) + 1) if broadly else ()
            positions = range(pools) if broadly else [0 if "ttft." in window.name else pools - 1]
            growth |= {(each, position) for each in (index, *indexes) for position in positions}
        counts = tuple(
            tuple(count + ((index, position) in growth) for position, count in enumerate(sizes))
            for index, sizes in enumerate(self.counts)
        )
        return replace(self, counts=counts)


_WINDOW = "5m"
_MAX_MENDINGS = 12
_NARROW_MENDINGS = 3
_MAX_SEARCHES = 3


def plan_by_period(scenario: Scenario, simulator: Simulator, layouts: list[Layout], notes: Sequence[str]) -> PlanResult:
    if scenario.fleet.replicas or scenario.fleet.prefill or scenario.fleet.decode:
        raise InputError("--by chooses the replicas of each period. Leave out --replicas, --prefill and --decode.")
    if simulator.traffic.steady or simulator.traffic.closed_loop:
        raise InputError("--by needs load that changes over time. Give a trace or --hourly-rates.")
    scenario = changed(scenario, {"slo.window": scenario.slo.window or _WINDOW})
    period_ns = parse_duration_ns(scenario.scaling.by or "")
    simulator = Simulator.of(scenario, simulator.progress, simulator.traffic)
    return _DayPlanner(scenario, simulator, layouts, period_ns, notes).plan()


def _cheapest(sizer: Sizer, layouts: Sequence[Layout], max_cost: float) -> Fleet | None:
    return Search(layouts, sizer).cheapest(max_cost)


class _DayPlanner:
    def __init__(
        self,
        scenario: Scenario,
        simulator: Simulator,
        layouts: list[Layout],
        period_ns: int,
        notes: Sequence[str],
    ) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self._periods = periods = cut_into_periods(simulator, period_ns)
        self._period_ns = period_ns
        self._notes = notes
        self._cold_start_ns = parse_duration_ns(scenario.scaling.cold_start)
        self._layouts = self._eligible = layouts
        self._whole = self._sizer(simulator.for_plan(), "the whole run")
        self._run_loads = [load for load in self._whole.trials.loads if not load.traffic.steady]
        self._sizers = {
            index: self._sizer(period.simulator, f"the period from {format_time(period.start_ns)}")
            for index, period in enumerate(periods)
            if period.simulator is not None
        }
        self._busiest = max(self._sizers, key=lambda index: periods[index].tokens)
        # The latest period that some layout could not serve.
        self._hardest = self._busiest

    def plan(self) -> PlanResult:
        tables = self._timetables()
        for table in sorted(tables, key=self._estimated_bill):
            held = self._holding(table)
            fixed = held and self._whole.rescaled(table.peak, 1)
            if held and fixed:
                return self._result(held, fixed)
        return self._no_plan(sized=bool(tables))

    def _sizer(self, simulator: Simulator, name: str) -> Sizer:
        progress = self._simulator.progress
        named = replace(simulator, progress=lambda line: progress(f"{name}: {line}"))
        return Sizer(Trials(named, self._scenario.slo.min_headroom), self._scenario.fleet.max_gpus)

    def _timetables(self) -> list[Timetable]:
        """Of the cheapest layout at the peak, and of runners-up whose smaller replicas may follow the load better."""
        # A quieter period may have the longer requests. If it rules these layouts out, search again there.
        for _ in range(_MAX_SEARCHES):
            self._busiest = self._hardest
            sizer = self._sizers[self._busiest]
            ends = ErrorEnds(self._scenario, sizer.trials.simulator.estimating())
            if (choice := choose(self._layouts, partial(_cheapest, sizer), ends, each_gpu=False)) is None:
                break
            best, self._eligible = choice.best, choice.eligible
            finer = [
                other
                for other in Search(choice.eligible, sizer).runners_up(best)
                if sum(other.layout.replica_costs) < sum(best.layout.replica_costs)
            ]
            if tables := [table for fleet in (best, *finer) if (table := self._sized(fleet))]:
                return tables
        return []

    def _sized(self, at_peak: Fleet) -> Timetable | None:
        layout, counts = at_peak.layout, []
        for index, period in enumerate(self._periods):
            if index not in self._sizers:
                counts.append((1 + self._scenario.slo.spare,) * len(at_peak.counts))
                continue
            sizer = self._sizers[index]
            fleet = sizer.rescaled(at_peak, period.tokens / self._periods[self._busiest].tokens)
            if fleet is None:
                self._hardest = index
                return None
            if layout.is_split:
                fleet = sizer.cheapest(layout, fleet.cost - LEAST_SAVING) or fleet
            counts.append(fleet.counts)
        last = self._periods[-1]
        return Timetable(
            layout, self._periods[0].start_ns, self._period_ns, last.start_ns + last.length_ns, tuple(counts)
        )

    def _estimated_bill(self, table: Timetable) -> float:
        paid = [Fleet(table.layout, counts).paid_gpus for counts in table.counts]
        bill = monthly_bill([cheapest_mix(tariff, Counter(gpus[tariff] for gpus in paid)) for tariff in paid[0]])
        return bill or sum(sum(gpus.values()) for gpus in paid)

    def _holding(self, table: Timetable) -> Timetable | None:
        """Periods were sized apart. Run together, backlogs carry over and new replicas start cold."""
        for mending in range(_MAX_MENDINGS):
            if not all(
                Fleet(table.layout, counts).is_within(math.inf, self._scenario.fleet.max_gpus)
                for counts in table.counts
            ):
                break
            if not (missed := self._misses(table)):
                return table
            table = table.mended(missed, broadly=mending >= _NARROW_MENDINGS)
        return None

    def _misses(self, table: Timetable) -> list[MissedWindow]:
        target = self._simulator.target
        spec = set_up_fleet(changed(self._scenario, table.settings(self._cold_start_ns)), self._simulator.traffic).spec
        missed: list[MissedWindow] = []
        for each, load in product(filter(None, self._simulator.to_hold(spec)), self._run_loads):
            outcome = load.run(each)
            missed += missed_windows(outcome.measurement, target.limits, target.max_rejected, target.window_ns or 0)
            if outcome.ceiling == "fail":
                missed += self._behind(outcome.measurement.log)
        return missed

    def _behind(self, log: RunLog) -> list[MissedWindow]:
        """The periods in which the wait for a first token grew, of a run that ends behind."""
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

    def _result(self, table: Timetable, fixed: Fleet) -> PlanResult:
        # The error's range is that of the period that needs most.
        hardest = max(
            self._sizers, key=lambda index: (Fleet(table.layout, table.counts[index]).cost, self._periods[index].tokens)
        )
        whole = self._whole.trials.simulator
        shortlist = Shortlist(self._scenario, whole, self._sizers[hardest], self._layouts, self._notes)
        shortlist.eligible = self._eligible
        shortlist.headrooms[fixed] = find_headroom(whole, fixed.spec, self._scenario.slo.min_headroom, roughly=True)
        best = shortlist.candidate(fixed, "best")
        schedule = self._schedule(table, best)
        warnings = dict.fromkeys([*explain.plan_warnings(best), *schedule.result.warnings])
        return PlanResult(
            best=best,
            reason=explain.what_binds(best, "A fixed fleet of the schedule's layout"),
            candidates=(best,),
            fleets_tried=self._fleets_tried(),
            tried=tried_fleets(self._whole),
            schedule=schedule,
            warnings=tuple(warnings),
            assumptions=(
                "every month is like this traffic, to which the schedule is fitted (--min-headroom adds a margin)",
                f"a cold start of {self._scenario.scaling.cold_start} (--cold-start)",
                *explain.assumptions(table.layout, self._layouts, self._simulator.traffic),
            ),
            notes=best.result.notes,
            scenario=self._scenario,
        )

    def _schedule(self, table: Timetable, fixed: Candidate) -> Schedule:
        scenario = changed(self._scenario, table.settings(self._cold_start_ns))
        result = replay_scenario(scenario, self._whole.trials.simulator, self._notes)
        setup = table.layout.setup
        bought = (
            result.scaling.purchases
            if result.scaling
            else tuple(cheapest_mix(tariff, {gpus: 1}) for tariff, gpus in table.peak.paid_gpus.items())
        )
        periods = (
            Period(
                start_s=period.start_ns / NS_PER_S,
                length_s=period.length_ns / NS_PER_S,
                requests=period.requests,
                replicas={pool.name: count for pool, count in zip(setup.pools, counts, strict=True)},
                gpus=Fleet(table.layout, counts).gpus,
            )
            for period, counts in zip(self._periods, table.counts, strict=True)
        )
        return Schedule(
            periods=tuple(periods),
            gpu_hours=result.gpu_hours,
            fixed_gpu_hours=fixed.result.gpu_hours,
            purchases=bought,
            cost_per_month=monthly_bill(bought),
            fixed_cost_per_month=fixed.cost_per_month,
            break_even=break_even(api_prices(scenario), result, scenario.slo.min_headroom),
            verdict=result.verdict or "fail",
            flags=tuple(as_flags(flatten(scenario))),
            result=result,
        )

    def _no_plan(self, *, sized: bool) -> PlanResult:
        sizer, start = self._sizers[self._hardest], format_time(self._periods[self._hardest].start_ns)
        why = explain.out_of_reach(self._layouts, sizer.trials) or explain.over_quota(
            self._layouts, Sizer(sizer.trials, sizer.max_gpus)
        )
        reason = f"In the period from {start}, each {self._scenario.slo.window} window counts. "
        reason += why or f"No fleet of up to {sizer.max_gpus:,} GPUs (--max-gpus) holds them all."
        if sized:
            reason = "Each period can be served alone, but no schedule within the limits on GPUs held in one replay."
        plan = explain.no_plan(self._scenario, self._simulator.traffic, self._layouts, self._notes, reason)
        return structs.replace(plan, fleets_tried=self._fleets_tried())

    def _fleets_tried(self) -> int:
        return sum(len(sizer.tried) for sizer in (self._whole, *self._sizers.values()))
