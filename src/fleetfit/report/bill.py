"""Schedules, bills, break-even loads and failovers, in a terminal. The sentences also go on the HTML pages."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from fleetfit.analysis.verdicts import MissedWindow
from fleetfit.planning.results import BreakEven, Candidate, Failover, Period, Schedule
from fleetfit.report import phrases
from fleetfit.report.limits import limits_table
from fleetfit.report.page import Page
from fleetfit.simulation.billing import Purchase, ScalingFigures
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_count, format_ms, format_number

_MAX_PERIOD_ROWS = 48
_MAX_WINDOWS_NAMED = 3


def show_schedule_answer(page: Page, schedule: Schedule, fixed: Candidate) -> None:
    page.line((schedule_headline(schedule), "bold green" if schedule.verdict == "pass" else "bold red"))
    page.line(saving(schedule, fixed))
    for purchase in schedule.purchases:
        page.line(purchase_line(purchase))
    if schedule.break_even:
        page.line(break_even_line(schedule.break_even, "schedule"))


def show_periods(page: Page, schedule: Schedule) -> None:
    page.line()
    rows = list(period_rows(schedule.periods))
    page.table(period_header(schedule), rows[:_MAX_PERIOD_ROWS])
    if len(rows) > _MAX_PERIOD_ROWS:
        page.line("--json and --html have the later periods.")
    page.line()
    page.line(confirmation(schedule))
    limits_table(page, schedule.result)
    page.line()


def schedule_headline(schedule: Schedule) -> str:
    gpus = [period.gpus for period in schedule.periods]
    span = f"{min(gpus):,} to {max(gpus):,} GPUs" if min(gpus) < max(gpus) else format_count(gpus[0], "GPU")
    return (
        f"Following the load: {span}{f', {phrases.dollars(bill)} a month' if (bill := schedule.cost_per_month) else ''}"
    )


def saving(schedule: Schedule, fixed: Candidate) -> str:
    text = f"{format_number(schedule.gpu_hours)} GPU-hours, "
    text += f"against {format_number(schedule.fixed_gpu_hours)} for a fixed {phrases.gpu_count(fixed.result)}"
    if not (schedule.cost_per_month and schedule.fixed_cost_per_month):
        return f"{text}."
    share = 1 - schedule.cost_per_month / schedule.fixed_cost_per_month
    outcome = (
        f"the schedule saves {share:.0%}" if share > 0.005 else "the schedule saves nothing, so keep the fixed fleet"
    )
    return f"{text} at {phrases.dollars(schedule.fixed_cost_per_month)} a month: {outcome}."


def confirmation(schedule: Schedule) -> str:
    scenario = schedule.result.scenario
    held = "Every" if schedule.verdict == "pass" else "NOT every"
    cold_starts = f"cold starts of {scenario.scaling.cold_start}"
    return f"{held} {scenario.slo.window} window holds in one continuous replay, with {cold_starts}."


def purchase_line(purchase: Purchase) -> str:
    gpu, hours = purchase.gpu or "GPU", purchase.on_demand_gpu_hours_per_month
    on_demand = (
        f"{hours:,.0f} GPU-hours a month on demand, up to {purchase.peak_gpus - purchase.reserved_gpus:,} at once"
    )
    if not purchase.reserved_gpus:
        return f"Rent {gpu} for {on_demand}."
    return f"Reserve {purchase.reserved_gpus:,} x {gpu}{f', and rent {on_demand}' if hours else ''}."


def period_header(schedule: Schedule) -> list[str]:
    names = list(schedule.periods[0].replicas)
    return ["from", "until", "requests/s", *(["replicas"] if len(names) == 1 else names), "GPUs"]


def period_rows(periods: Sequence[Period]) -> Iterator[list[str]]:
    """Neighbours of one size share a row."""
    for replicas, group in groupby(periods, key=lambda period: period.replicas):
        first, *_ = alike = list(group)
        rates = sorted(
            {format_number(pick(period.requests / period.length_s for period in alike)) for pick in (min, max)},
            key=lambda text: float(text.replace(",", "")),
        )
        until_s = alike[-1].start_s + alike[-1].length_s
        yield [
            phrases.clock(first.start_s),
            phrases.clock(until_s),
            " to ".join(rates),
            *(f"{count:,}" for count in replicas.values()),
            f"{first.gpus:,}",
        ]


def break_even_line(figures: BreakEven, subject: str = "fleet") -> str:
    text = f"The API would cost {phrases.dollars(figures.api_cost_per_month)} a month."
    if figures.load_scale is None or figures.requests_per_s is None:
        return text
    beyond = "" if figures.within_headroom else ", which is more than it is known to serve within the SLO"
    load = f"{figures.load_scale:.3g}x the load ({format_number(figures.requests_per_s)} requests/s)"
    return f"{text} This {subject} breaks even at {load}{beyond}."


def failover_line(failover: Failover, spare: int) -> str:
    outcome = {"pass": "the run still passes", "marginal": "the run is marginal", "fail": "the run misses"}[
        failover.verdict
    ]
    windows = f"; {missed_phrase(failover.missed_windows)}" if failover.missed_windows else ""
    when = phrases.clock(failover.time_s)
    lost = format_count(spare, phrases.replica(failover.pool))
    return f"With {lost} lost at {when}, requests restart and {outcome}{windows}."


def missed_phrase(missed: Sequence[MissedWindow]) -> str:
    named = ", ".join(
        f"{phrases.clock(window.start_s)} ({window.name}"
        f"{'' if window.value_ms is None else ' ' + phrases.latency(window.value_ms)})"
        for window in missed[:_MAX_WINDOWS_NAMED]
    )
    more = f" and {len(missed) - _MAX_WINDOWS_NAMED:,} more" if len(missed) > _MAX_WINDOWS_NAMED else ""
    return f"{format_count(len(missed), 'window')} of {format_ms(missed[0].length_s * 1e3)} missed, at {named}{more}"


def scaling_lines(result: ReplayResult, scaling: ScalingFigures) -> Iterator[str]:
    spans = (
        f"{min(count.serving for count in counts):,} to {max(count.serving for count in counts):,} "
        f"{phrases.replica(name)}s"
        for name, counts in scaling.replicas.items()
    )
    price = f", {phrases.dollars(result.cost_per_hour)} an hour on average" if result.cost_per_hour else ""
    yield f"Serving with {' and '.join(spans)}: {format_number(result.gpu_hours)} GPU-hours{price}."
    if scaling.missed_windows:
        yield f"Out of {scaling.windows:,}, {missed_phrase(scaling.missed_windows)}."
    elif result.verdict:
        yield f"All {format_count(scaling.windows, 'window')} hold the limits."
