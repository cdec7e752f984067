"""A plan, on one screen."""

import math

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.report import bill, phrases
from fleetfit.report.page import Page, verdict_part
from fleetfit.report.routing import routing_lines
from fleetfit.units import format_count

_MISS_LABELS = {"one-fewer": "With one fewer", "marginal": "Cheaper"}


def show_plan(page: Page, plan: PlanResult) -> None:
    best = plan.best
    if best is None:
        page.line(("No plan. ", "bold red"), plan.reason)
        for closest in plan.candidates:
            page.line()
            page.line(f"Closest: {phrases.gpu_count(closest.result)} as {phrases.fleet(closest.result)}")
            phrases.limits_table(page, closest.result)
            _users(page, closest)
        page.remarks(plan.warnings, plan.notes)
        return
    if plan.schedule:
        bill.show_schedule(page, plan.schedule, best)
    _headline(page, plan, best)
    if not plan.schedule:
        page.line()
        phrases.limits_table(page, best.result)
        page.line()
        _cheaper_misses(page, plan)
        _worst_five_minutes(page, plan, best)
    for line in (*routing_lines(plan), *(bill.failover_line(each, plan.scenario.slo.spare) for each in plan.failovers)):
        page.line(line)
    _runners_up(page, plan)
    page.line()
    for name, command in best.launch.items():
        page.line((f"Start each {'replica' if name == 'colocated' else name + ' replica'}: ", "dim"), command)
    page.remarks(plan.warnings, plan.notes)
    if plan.assumptions:
        page.line((f"Assumed: {'; '.join(plan.assumptions)}.", "dim"))


def _headline(page: Page, plan: PlanResult, best: Candidate) -> None:
    result = best.result
    title, style = ("Fixed fleet", "bold") if plan.schedule else ("Cheapest fleet", "bold green")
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
    if error := phrases.model_error(result):
        low, high = best.gpus_range
        needs = f"{low or best.gpus:,} to {high:,} GPUs" if high else f"from {low or best.gpus:,} GPUs to out of reach"
        needs = f"still {format_count(best.gpus, 'GPU')}" if low == high else needs
        page.line(f"{error}, so ", (needs, "bold"))
    if result.stable:
        page.line(
            f"Headroom: passes at {'over' if best.headroom_is_lower_bound else 'up to'} {best.headroom:g}x this load"
            f"{' with ' + format_count(spare, 'replica') + ' gone' if (spare := plan.scenario.slo.spare) else ''}"
        )
    else:
        page.line(("Headroom: none. The limits hold, but the fleet cannot keep up with this load.", "bold red"))
    _users(page, best)
    page.line((f"Serving {phrases.server(plan.scenario)} to {phrases.traffic(result)}", "dim"))


def _users(page: Page, candidate: Candidate) -> None:
    if candidate.max_users is not None:
        bound = "over" if candidate.headroom_is_lower_bound else "up to"
        page.line((f"It holds {bound} {format_count(candidate.max_users, 'user')} within the SLO.", "bold"))


def _cheaper_misses(page: Page, plan: PlanResult) -> None:
    for other in plan.candidates:
        if other.role in _MISS_LABELS:
            result = other.result
            page.line(
                f"{_MISS_LABELS[other.role]}, {phrases.fleet(result)}: ", verdict_part(other.verdict), _why(other)
            )
    if not any(other.role == "one-fewer" for other in plan.candidates):
        page.line("There is no smaller fleet of this kind.")


def _worst_five_minutes(page: Page, plan: PlanResult, best: Candidate) -> None:
    if best.result.holds_worst_five_minutes():
        return
    steadier = next((other for other in plan.candidates if other.role == "holds-worst-window"), None)
    remedy = "no fleet in this search holds them"
    if steadier is not None:
        price = "" if steadier.cost_per_hour is None else f", {phrases.dollars(steadier.cost_per_hour)} an hour"
        remedy = f"holding them takes {phrases.gpu_count(steadier.result)}, as {phrases.fleet(steadier.result)}{price}"
    page.line(("The worst five minutes miss", "yellow"), f"; {remedy} (--slo-window 5m).")


def _runners_up(page: Page, plan: PlanResult) -> None:
    rows = [
        [
            phrases.gpu_count(other.result),
            phrases.fleet(other.result),
            phrases.dollars(other.cost_per_hour),
            phrases.headroom(other),
        ]
        for other in plan.candidates
        if other.role == "runner-up"
    ]
    if rows:
        page.table(["runners-up", "", "an hour", "headroom"], rows, left=(0, 1))


def _why(candidate: Candidate) -> str:
    result = candidate.result
    check = result.binding_check()
    if candidate.cause is None:
        return ""
    if not result.stable:
        what = "it cannot keep up"
    elif check.verdict == "pass":
        what = (
            f"its headroom is {phrases.headroom(candidate)}{' with the spare gone' * bool(result.scenario.slo.spare)}"
        )
    elif isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        what = f"it rejects {format_count(result.requests.rejected, 'request')}"
    else:
        what = f"{check.name} is {phrases.latency(check.share_of_limit * check.limit_ms)}"
    return f", {what}. Cause: {candidate.cause}."
