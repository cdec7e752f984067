"""A plan, on one screen."""

from fleetfit.deploy.launch import by_title
from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.report import bill, phrases
from fleetfit.report.alternatives import (
    WORTH_MEASURING,
    best_of_other_gpus,
    has_given_counts,
    routing_lines,
    shortfall,
    worst_window_remedy,
)
from fleetfit.report.launch import show_commands
from fleetfit.report.limits import limits_table
from fleetfit.report.page import Page, verdict_part
from fleetfit.units import format_count

_MISS_LABELS = {"one-fewer": "With one fewer", "marginal": "Cheaper", "nearest-miss": "Nearest cheaper miss"}
_TABLE_TITLES = {"runner-up": "runners-up", "best-of-gpu": "other GPU types", "worth-measuring": "worth measuring"}


def show_plan(page: Page, plan: PlanResult) -> None:
    best = plan.best
    if best is None:
        page.line(("No plan. ", "bold red"), plan.reason)
        for closest in plan.candidates:
            page.line()
            page.line(f"Closest: {phrases.gpu_count(closest.result)} as {phrases.fleet(closest.result)}")
            limits_table(page, closest.result)
            _users(page, closest)
        page.remarks(plan.warnings, plan.notes)
        return
    if plan.schedule:
        bill.show_schedule_answer(page, plan.schedule, best)
        _model_error(page, best, "the fixed fleet takes ")
        bill.show_periods(page, plan.schedule)
    _headline(page, plan, best)
    if not plan.schedule:
        page.line()
        limits_table(page, best.result)
        page.line()
        _cheaper_misses(page, plan)
        if not best.result.holds_worst_five_minutes():
            page.line(("The worst five minutes miss", "yellow"), f"; {worst_window_remedy(plan)} (--slo-window 5m).")
    for line in (*routing_lines(plan), *(bill.failover_line(each, plan.scenario.slo.spare) for each in plan.failovers)):
        page.line(line)
    _other_fleets(page, plan)
    page.line()
    show_commands(page, by_title(best.launch))
    page.remarks(plan.warnings, plan.notes)
    if plan.assumptions:
        page.line((f"Assumed: {'; '.join(plan.assumptions)}.", "dim"))


def _headline(page: Page, plan: PlanResult, best: Candidate) -> None:
    result = best.result
    title, style = ("Fixed fleet", "bold") if plan.schedule else ("Cheapest fleet", "bold green")
    title += " of the size given" * has_given_counts(plan)
    where = f", in {best.region}" if best.region else ""
    page.line((f"{title}: {phrases.gpu_count(result)}, as {phrases.fleet(result)}{where}", style))
    if best.paid_gpus > best.gpus:
        page.line(f"Whole nodes make that {best.paid_gpus:,} GPUs to pay for.")
    if best.cost_per_hour is not None:
        page.line(
            f"{phrases.dollars(best.cost_per_hour)} an hour, {phrases.dollars(best.cost_per_month)} a month, "
            f"{phrases.dollars(best.cost_per_million_tokens)} per million tokens "
            f"({phrases.dollars(best.cost_per_million_output_tokens)} per million output)"
            f"{', at indicative prices' if best.price_source == 'indicative' else ''}"
        )
    if best.break_even and not plan.schedule:
        page.line(bill.break_even_line(best.break_even))
    if not plan.schedule:
        _model_error(page, best)
    page.line(
        f"Headroom: passes at {'over' if best.headroom_is_lower_bound else 'up to'} {best.headroom:g}x this load"
        f"{' with ' + format_count(spare, 'replica') + ' gone' if (spare := plan.scenario.slo.spare) else ''}"
    )
    _users(page, best)
    page.line((f"Serving {phrases.server(plan.scenario)} to {phrases.traffic(result)}", "dim"))


def _model_error(page: Page, best: Candidate, lead: str = "") -> None:
    if error := phrases.model_error(best.result):
        needs = f"{phrases.gpu_range(*best.gpus_range)} GPUs"
        if best.gpus_range == (best.gpus, best.gpus):
            needs = f"still {format_count(best.gpus, 'GPU')}"
        beyond = "; at the slow end no fleet in this search passes" * (best.gpus_range[1] is None)
        page.line(f"{error}, so {lead}", (needs, "bold"), beyond)


def _users(page: Page, candidate: Candidate) -> None:
    if candidate.max_users is not None:
        bound = "over" if candidate.headroom_is_lower_bound else "up to"
        page.line((f"It holds {bound} {format_count(candidate.max_users, 'user')} within the SLO.", "bold"))


def _cheaper_misses(page: Page, plan: PlanResult) -> None:
    for other in plan.candidates:
        if other.role in _MISS_LABELS:
            why = f", {shortfall(other)}." if other.cause else ""
            fleet = phrases.fleet(other.result)
            fleet = fleet if other.role == "one-fewer" else f"{phrases.gpu_count(other.result)} as {fleet}"
            page.line(f"{_MISS_LABELS[other.role]}, {fleet}: ", verdict_part(other.verdict), why)
    if not any(other.role == "one-fewer" for other in plan.candidates):
        page.line("There is no smaller fleet of this kind.")


def _other_fleets(page: Page, plan: PlanResult) -> None:
    for role, title in _TABLE_TITLES.items():
        rows = [
            [
                phrases.gpu_count(other.result),
                phrases.fleet(other.result),
                phrases.dollars(other.cost_per_hour),
                phrases.headroom(other),
                phrases.gpu_range(*other.gpus_range),
            ]
            for other in (best_of_other_gpus(plan) if role == "best-of-gpu" else plan.candidates)
            if role in ("best-of-gpu", other.role)
        ]
        columns = 4 if role == "runner-up" else 5
        if rows:
            page.line()
            header = [title, "", "an hour", "headroom", "GPUs, with error"]
            page.table(header[:columns], [row[:columns] for row in rows], left=(0, 1))
    if any(other.role == "worth-measuring" for other in plan.candidates):
        page.line(WORTH_MEASURING)
