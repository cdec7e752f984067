"""The report of `plan`: the fleet or the schedule, its bill, and what the other fleets would do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.deploy.launch import by_title
from fleetfit.planning.explain import cause_in_words
from fleetfit.planning.neighbours import Surroundings
from fleetfit.planning.results import BreakEven, Candidate, Capacity, Failover, Period, PlanResult, Schedule
from fleetfit.report import phrases, plan_charts, replay, savings, sections
from fleetfit.report.blocks import (
    Alert,
    Badge,
    Block,
    Blocks,
    Card,
    Column,
    Context,
    Fact,
    Facts,
    Headline,
    Lead,
    Line,
    PageOnly,
    Section,
    Span,
    Table,
    Term,
    Text,
    left,
    on_page,
)
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.simulation.fleet import Purchase
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_count, format_number

_MAX_PERIODS_PRINTED = 48
# The roles of cheaper fleets that fall short, with the words that open the line about each.
_MISSES = {"one-fewer": "With one fewer", "marginal": "Cheaper", "nearest-miss": "Nearest cheaper miss"}
_ROLES = {
    "best": "Recommended",
    "nearest-miss": "Nearest cheaper miss",
    "one-fewer": "One replica fewer",
    "marginal": "Cheaper, but unsure",
    "closest": "Closest",
    "other-router": "Another router",
    "holds-worst-window": "Holds the worst five minutes",
}


def report(plan: PlanResult, recording: Recording | None = None, around: Surroundings | None = None) -> Blocks:
    """The charts need a `recording` of the schedule, or else of the first candidate, and that candidate's neighbours.

    Both take further replays, and so are made only for the page. A schedule's page shows no neighbours.
    """
    best = plan.best
    if best is None:
        yield from _no_plan(plan)
    elif plan.capacity:
        yield from _given_gpus(plan, best, plan.capacity)
    elif plan.schedule:
        yield from _schedule(plan.schedule, best)
        yield from _replay_sections(plan.schedule.result, recording)
        yield Section("Fixed fleet", "If the fleet keeps one size", _fixed_fleet(plan, best))
    else:
        yield from _cheapest_fleet(plan, best)
    if best:
        bought = plan.schedule.purchases if plan.schedule else best.result.purchases
        api = () if plan.schedule or plan.capacity else plan_charts.against_the_api(best)
        yield from sections.bill([("", purchase) for purchase in bought], "", PageOnly(api))
    yield from savings.savings(plan)
    if not plan.capacity and ((around and plan.candidates) or (best and len(plan.candidates) > 1)):
        yield _choices(plan, around)
    if best and not plan.capacity:
        yield from _gpu_types(plan, best)
        yield PageOnly(_smaller(plan, best))
        yield PageOnly(_how_wrong(plan, best))
    if around and plan.candidates:
        yield from () if plan.capacity else plan_charts.replica_grids(plan, around)
        yield plan_charts.latency_against_load(plan.candidates[0], around)
        yield from _replay_sections(plan.candidates[0].result, recording)
    if best:
        yield from sections.launch(by_title(best.launch), decides=True)
    yield from sections.remarks(plan.warnings, plan.notes, plan.assumptions)


def _replay_sections(result: ReplayResult, recording: Recording | None) -> Blocks:
    if recording:
        yield from replay.request_sections(result, recording)
        yield from replay.fleet_sections(result, recording)


def _no_plan(plan: PlanResult) -> Blocks:
    slo_limits = plan.scenario.slo.limits
    yield Headline(
        Term("No plan.", "No fleet in this search meets the limits"),
        "bad",
        status=on_page(Badge("fail", "No plan")),
        context=on_page(
            f"serving {phrases.server(plan.scenario)}{' under ' * bool(slo_limits)}{', '.join(slo_limits)}"
        ),
    )
    yield Lead(plan.reason)
    yield from sections.daily_rate(plan.scenario.workload)
    for closest in plan.candidates:
        result = closest.result
        yield PageOnly([sections.cost(result), sections.model_error([result])])
        yield from sections.limits(result, above=("Closest: ", phrases.fleet(result)))
        yield from _users(closest)


def _cheapest_fleet(plan: PlanResult, best: Candidate) -> Blocks:
    result, claim = best.result, sections.VERDICT_WORDS["pass"]
    if any(other.role == "worth-measuring" for other in plan.candidates):
        claim += ", and is the cheapest with little-measured kinds at their slow end"
    title = _title("Cheapest fleet", plan, best), on_page(f", {phrases.dollars(best.cost_per_month)} a month")
    status = on_page(sections.badge("pass", result, claim))
    yield Headline(title if best.cost_per_month else title[0], "good", status)
    yield PageOnly(_lead(best))
    yield from _bill(best)
    if best.break_even:
        yield _break_even(best.break_even, "fleet", " over the day" * bool(best.result.scenario.workload.daily_users))
    yield _model_error(best)
    yield from sections.bill_with_error(*best.cost_range_per_month) if result.model_error else ()
    yield from _headroom(plan, best)
    yield PageOnly(sections.prefix_cache(result))
    yield from sections.serving(result)
    yield from sections.limits(result)
    if plan.why_layout:
        yield Line(f"Why this layout: {plan.why_layout[0].lower()}{plan.why_layout[1:]}")
    yield from _cheaper_misses(plan)
    if not result.holds_worst_five_minutes():
        yield Alert((Span("The worst five minutes miss", "doubtful"), f"; {_worst_window_remedy(plan)}."))
    yield from _routing(plan)
    yield from (_failover(failover, result) for failover in plan.failovers)


def _given_gpus(plan: PlanResult, best: Candidate, capacity: Capacity) -> Blocks:
    """Say what the GPUs carry. The cost of a token and the limits are those of the fleet at that load."""
    full, carries = capacity.result, best.verdict == "pass"
    where, load = f", in {best.region}" if best.region else "", phrases.headroom(best)
    status = sections.badge("pass", best.result, "Carries all of this traffic")
    status = status if carries else Badge("fail", "Falls short of this traffic")
    gpus = phrases.typeset(phrases.gpu_count(full))
    title = gpus, f" can carry {load} this load, as {phrases.pools(full)}{where}"
    yield Headline(title, "good" if carries else "doubtful", status=on_page(status))
    rates = full.throughput
    tokens = f"{format_number(rates.output_tokens_per_s or 0)} output tokens/s"
    yield Fact(
        "It carries", f"{format_number(rates.requests_per_s or 0)} requests/s", tokens, "{label} {figure}, {detail}"
    )
    yield from _users(best)
    if daily_users := plan.scenario.workload.daily_users:
        users = int(daily_users * full.scenario.workload.load_scale)
        yield Fact("That is", f"{users:,}", "daily users", line="{label} {figure} {detail}.")
    if full.cost_per_hour:
        yield replace(sections.cost(full), line="They cost {figure} a month, {detail}")
    slow, fast = capacity.headroom_range
    ends = Fact(
        "Load, with error",
        f"{format_number(slow or 0)}x to {format_number(fast or 0)}x",
        "this load",
        line="so {figure} {detail}",
    )
    yield sections.model_error([full], ends)
    if idle := capacity.gpus - best.gpus:
        yield Line(f"It leaves {format_count(idle, 'GPU')} unused, as no layout that uses more carries more.")
    yield from sections.serving(full)
    yield PageOnly([Context("The charts further down are of the load as given.")])
    yield from sections.limits(full, title=f"Against the limits, at {best.headroom:g}x this load")
    if not full.holds_worst_five_minutes():
        yield Alert((Span("The worst five minutes miss", "doubtful"), " at that load; --slo-window 5m holds them too."))
    if not carries and best.cause:
        yield Line(("At the load as given: ", Badge(best.verdict), f". Cause: {cause_in_words(best.cause)}."))
    for other in plan.candidates[1:]:
        kind = "The best that is well measured" if other.well_measured > best.well_measured else "Also"
        yield Line((f"{kind}: ", phrases.fleet(other.result), f" carries {phrases.headroom(other)}."))


def _lead(best: Candidate) -> Blocks:
    yield Lead(sections.what_binds(best.result))


def _title(kind: str, plan: PlanResult, best: Candidate) -> Text:
    size = " of the size given" * plan_charts.has_given_counts(plan)
    where = f", in {best.region}" if best.region else ""
    return (
        f"{kind}{size}: ",
        phrases.typeset(phrases.gpu_count(best.result)),
        f", as {phrases.pools(best.result)}{where}",
    )


def _bill(best: Candidate) -> Blocks:
    if best.paid_gpus > best.gpus:
        yield Line(f"Whole nodes make that {best.paid_gpus:,} GPUs to pay for.")
    if best.cost_per_hour is None:
        yield PageOnly([sections.cost(best.result)])
        return
    indicative = ", at indicative prices" * (best.price_source == "indicative")
    hourly = f"{phrases.dollars(best.cost_per_hour)} an hour", on_page(indicative)
    facts = [Fact("Cost a month", phrases.dollars(best.cost_per_month), hourly, line="{detail}, {figure} a month")]
    if best.cost_per_million_tokens:
        output = f"{phrases.dollars(best.cost_per_million_output_tokens)} per million output"
        line = "{figure} per million tokens ({detail})"
        facts.append(Fact("A million tokens", phrases.dollars(best.cost_per_million_tokens), output, line))
    facts[-1] = replace(facts[-1], line=facts[-1].line + indicative)
    yield Facts(facts)


def _break_even(figures: BreakEven, subject: str, span: str = "") -> Line:
    text = f"The API would cost {phrases.dollars(figures.api_cost_per_month)} a month."
    if figures.load_scale is None or figures.requests_per_s is None:
        return Line(text)
    beyond = "" if figures.within_headroom else ", which is more than it is known to serve within the SLO"
    load = f"{figures.load_scale:.3g}x the load ({format_number(figures.requests_per_s)} requests/s{span})"
    return Line(f"{text} This {subject} breaks even at {load}{beyond}.")


def _model_error(best: Candidate, *, beside_schedule: bool = False) -> Block:
    """Say how wrong the step times may be, and how many GPUs the fleet would then need."""
    label, line = "GPUs, with error", "so "
    if beside_schedule:
        label, line = "Fixed GPUs, with error", "so the fixed fleet takes "
    if best.gpus_range == (best.gpus, best.gpus):
        line += "still {figure} GPU" + "s" * (best.gpus > 1)
    else:
        line += "{figure} GPUs"
    detail = "at either end of the model's error"
    if best.result.reading and best.result.reading.period_s:
        line, detail = f"{line}, allowing for what metrics hide", "allowing for the model's error and what metrics hide"
    if best.gpus_range[1] is None:
        detail, line = "at the slow end no fleet in this search passes", line + "; {detail}"
    if best.result.model_error is None and best.gpus_range != (best.gpus, best.gpus):
        line = "It takes {figure} GPUs, {detail}"
        return Fact(label, phrases.gpu_range(*best.gpus_range), "allowing for what metrics hide", line)
    return sections.model_error([best.result], Fact(label, phrases.gpu_range(*best.gpus_range), detail, line))


def _headroom(plan: PlanResult, best: Candidate) -> Blocks:
    assert best.headroom is not None, "a fleet that passes has headroom"
    detail = f"passes at {'over' if best.headroom_is_lower_bound else 'up to'} {best.headroom:g}x this load"
    if spare := plan.scenario.slo.spare:
        detail += f" with {format_count(spare, 'replica')} gone"
    yield Fact("Headroom", f"{best.headroom - 1:+,.0%}", detail, line="{label}: {detail}")
    yield from _users(best)


def _users(candidate: Candidate) -> Blocks:
    if (users := candidate.max_users) is not None:
        figure = f"{'over' if candidate.headroom_is_lower_bound else 'up to'} {users:,}"
        yield Fact("It holds", figure, f"user{'s' * (users != 1)} within the SLO", line="{label} {figure} {detail}.")


def _cheaper_misses(plan: PlanResult) -> Blocks:
    for other in plan.candidates:
        if other.role in _MISSES:
            fleet = phrases.pools(other.result) if other.role == "one-fewer" else phrases.fleet(other.result)
            yield Line((f"{_MISSES[other.role]}, ", fleet, ": ", _why_not(other)))
    if not any(other.role == "one-fewer" for other in plan.candidates):
        yield Line("There is no smaller fleet of this kind.")


def _why_not(fleet: Candidate) -> Text:
    if fleet.cause == "no-spare":
        return Badge(fleet.verdict), ", it has too few replicas for --spare."
    why = (", ", _shortfall(fleet), f". Cause: {cause_in_words(fleet.cause)}.") if fleet.cause else ""
    return Badge(fleet.verdict), why


def _shortfall(candidate: Candidate) -> Text:
    """Say how a fleet falls short."""
    result = candidate.result
    check = result.binding_check()
    if sections.falls_behind(result):
        return "it cannot keep up"
    if result.verdict == "pass":
        return "it does not hold in the long run"
    if check.verdict == "pass":
        return (
            f"its headroom is {phrases.headroom(candidate)}{' with the spare gone' * bool(result.scenario.slo.spare)}"
        )
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        return f"it rejects {format_count(result.requests.rejected, 'request')}"
    doubt = ", too close to call" * (check.verdict == "marginal")
    value = phrases.latency(check.share_of_limit * check.limit_ms)
    return Term(check.name, phrases.limit_words(check.name)), f" is {value}{doubt}"


def _worst_window_remedy(plan: PlanResult) -> str:
    steadier = next((other for other in plan.candidates if other.role == "holds-worst-window"), None)
    if steadier is None and plan.sampled_requests:
        return "--slo-window 5m plans a fleet that holds them"
    if steadier is None:
        return "no fleet in this search holds them (--slo-window 5m)"
    price = "" if steadier.cost_per_hour is None else f", {phrases.dollars(steadier.cost_per_hour)} an hour"
    fleet = f"{phrases.gpu_count(steadier.result)}, as {phrases.pools(steadier.result)}"
    return f"holding them takes {fleet}{price} (--slo-window 5m)"


def _routing(plan: PlanResult) -> Blocks:
    """Say what each router needs, and what following the prefix cache saves."""
    fleets = [other for other in plan.candidates if other.role in ("best", "other-router")]
    # One replica leaves a router no choice.
    if len(fleets) < 2 or all(fleet.replicas == 1 for fleet in fleets):
        return
    for fleet in fleets:
        takes = f"{phrases.gpu_count(fleet.result)}, with headroom {phrases.headroom(fleet)}"
        yield Line(
            f"Routed {fleet.router}, {fleet.result.prefix_hit_rate or 0:.1%} of prompt tokens are cached: "
            f"{takes if fleet.verdict == 'pass' else 'that misses the SLO'}."
        )
    aware = next((fleet for fleet in fleets if fleet.router in CACHE_AWARE_ROUTERS), None)
    blind = next((fleet for fleet in fleets if fleet.router == "round-robin"), None)
    if aware and blind and aware.verdict == blind.verdict == "pass":
        saving = "no GPU here"
        if aware.gpus < blind.gpus:
            money = (blind.cost_per_month or 0) - (aware.cost_per_month or 0)
            saving = format_count(blind.gpus - aware.gpus, "GPU") + f", {phrases.dollars(money)} a month" * bool(money)
        yield Line(f"Against round-robin, {aware.router} saves {saving}.")


def _failover(failover: Failover, result: ReplayResult) -> Line:
    clock = phrases.Clock.of(result)
    lost, when = format_count(result.scenario.slo.spare, phrases.replica(failover.pool)), clock.text(failover.time_s)
    outcome = {"pass": "still passes", "marginal": "is marginal", "fail": "misses"}[failover.verdict]
    windows = f"; {sections.missed_windows(failover.missed_windows, clock)}" if failover.missed_windows else ""
    return Line(f"With {lost} lost at {when}, requests restart and the run {outcome}{windows}.")


def _choices(plan: PlanResult, around: Surroundings | None) -> Section:
    """List the other fleets that pass. The page adds the rest of the candidates, and charts every fleet tried."""
    runners_up = [other for other in plan.candidates if other.role == "runner-up"]
    rest = [other for other in plan.candidates if other.role not in ("runner-up", "best-of-gpu", "worth-measuring")]
    blocks: list[Block] = [plan_charts.frontier(plan, around)] if around else []
    blocks.append(PageOnly(_shortlist(plan, rest)))
    if runners_up:
        blocks.append(_fleets_table("runners-up", plan, runners_up))
    finding = f"The search tried {format_count(plan.fleets_tried, 'fleet')}."
    finding += " Those in the tables were confirmed by a full replay. A headroom of 1x is the planned load."
    return Section("Choices", "What else the money could buy", blocks, finding)


def _shortlist(plan: PlanResult, candidates: Sequence[Candidate]) -> Blocks:
    yield _fleets_table("shortlist", plan, candidates, with_roles=True)


def _gpu_types(plan: PlanResult, best: Candidate) -> Blocks:
    """A type's best fleet may be listed in another role, such as that of holding the worst five minutes."""
    cheapest: dict[str | None, Candidate] = {best.gpu: best}
    for other in sorted(plan.candidates, key=lambda other: other.cost_per_hour or 0):
        if other.role in ("best-of-gpu", "holds-worst-window") and other.gpu:
            cheapest.setdefault(other.gpu, other)
    blocks: list[Block] = [_fleets_table("best of each GPU type", plan, list(cheapest.values()))] * (len(cheapest) > 1)
    if worth_measuring := [other for other in plan.candidates if other.role == "worth-measuring"]:
        why = Line(
            "Those worth measuring cost less as simulated, but not at the slow end of their range, "
            "and few such fleets were measured. Calibrating one settles it."
        )
        blocks.append(Card(_fleets_table("worth measuring", plan, worth_measuring), why))
    if blocks:
        finding = "Each was confirmed by a full replay. A headroom of 1x is the planned load."
        yield Section("GPU types", "The best of each GPU type", blocks, finding, decides=True)
    elif best.gpu and not plan.schedule:
        yield PageOnly(
            [Line(f"This plan has no fleet of another type than {best.gpu.upper()}; --gpu lists those to try.")]
        )


def _smaller(plan: PlanResult, best: Candidate) -> Blocks:
    """Show each cheaper fleet that falls short against the limits, with what it would save."""
    cards: list[Block] = []
    for other in sorted(plan.candidates, key=lambda other: other.role != "one-fewer"):
        if other.role in _MISSES:
            money = (best.cost_per_month or 0) - (other.cost_per_month or 0)
            saves = f" would save {phrases.dollars(money)} a month" if money > 0 else " saves no money"
            above = phrases.fleet(other.result), saves * bool(best.cost_per_month), ": ", _why_not(other)
            cards += sections.limits(other.result, title=_ROLES[other.role], above=above)
    if cards:
        yield Section("Smaller", "What one size smaller breaks", cards, decides=True)


def _how_wrong(plan: PlanResult, best: Candidate) -> Blocks:
    if (error := best.result.model_error) is None:
        return
    (fewest, most), (least, dearest) = best.gpus_range, best.cost_range_per_month
    cases = [
        (f"At the fast end: steps take {1 - error.tpot.low:.0%} less time", fewest, least),
        ("As predicted", best.gpus, best.cost_per_month),
        (f"At the slow end: steps take {error.tpot.high - 1:.0%} longer", most, dearest),
    ]
    rows = [[case, f"{gpus:,}" if gpus else "no fleet passes", phrases.dollars(cost)] for case, gpus, cost in cases]
    finding = f"The {'fixed ' * bool(plan.schedule)}fleet may need {phrases.gpu_range(fewest, most)} GPU"
    finding += "s" * (most != 1) + f", at {phrases.dollar_range(least, dearest)} a month" * bool(least or dearest)
    caption = "The step times are calibrated to measurements of this hardware."
    if not best.calibrated:
        caption = "The step times were not measured on this hardware. Calibrating to a benchmark narrows the range."
    caption += " The range leaves out changes in traffic and in prices."
    table = Table([left(""), "GPUs needed", "a month"], rows)
    yield Section("Error", "How wrong it may be", [Card(table, caption=caption)], f"{finding}.", decides=True)


def _fleets_table(title: str, plan: PlanResult, candidates: Sequence[Candidate], *, with_roles: bool = False) -> Table:
    has_cache = any(candidate.result.prefix_hit_rate for candidate in plan.candidates)
    header: list[Column | Text] = [
        left(title),
        left(""),
        Column("router", left=True, page_only=True),
        Column("cached", page_only=True),
        Column("a GPU-hour", page_only=True),
        Term("an hour", "a month"),
        Column("tightest limit", page_only=True),
        "headroom",
        "GPUs, with error",
        left(Term("", "verdict")),
    ]
    rows: list[list[Text]] = []
    for candidate in candidates:
        result, hourly = candidate.result, candidate.cost_per_hour
        cause = f" {cause_in_words(candidate.cause)}" if candidate.cause else ""
        has_range = not with_roles and candidate.role != "runner-up"
        rows.append(
            [
                _ROLES[candidate.role] if with_roles else phrases.typeset(phrases.gpu_count(result)),
                phrases.fleet(result) if with_roles else phrases.pools(result),
                candidate.router if has_cache else "",
                phrases.percent(result.prefix_hit_rate or 0) if has_cache else "",
                phrases.dollars(hourly and hourly / candidate.paid_gpus) if has_range else "",
                Term(phrases.dollars(hourly), phrases.dollars(candidate.cost_per_month)),
                sections.tightest_limit(result),
                phrases.headroom(candidate),
                phrases.gpu_range(*candidate.gpus_range) if has_range else "",
                Term(sections.hidden_miss(result), (sections.badge(candidate.verdict, result), cause)),
            ]
        )
    return Table(header, rows)


def _schedule(schedule: Schedule, fixed: Candidate) -> Blocks:
    holds, scenario = schedule.verdict == "pass", schedule.result.scenario
    gpus = [period.gpus for period in schedule.periods]
    size = f"{phrases.count_range(min(gpus), max(gpus))} GPU{'s' * (max(gpus) > 1)}"
    bill = f", {phrases.dollars(schedule.cost_per_month)} a month" if schedule.cost_per_month else ""
    confirmation = (
        f"{'Every' if holds else 'NOT every'} {scenario.slo.window} window holds in one continuous replay, "
        f"with cold starts of {scenario.scaling.cold_start}."
    )
    status = on_page(Badge(schedule.verdict, sections.VERDICT_WORDS[schedule.verdict]))
    yield Headline(f"Following the load: {size}{bill}", "good" if holds else "bad", status)
    yield Lead(_saving(schedule, fixed))
    yield PageOnly(_schedule_summary(schedule))
    yield from map(_purchase, schedule.purchases)
    if schedule.break_even:
        yield _break_even(schedule.break_even, "schedule")
    yield _model_error(fixed, beside_schedule=True)

    clock = phrases.Clock.of(schedule.result)
    pools = ["replicas" if role == "colocated" else role for role in schedule.periods[0].replicas]
    periods = Table(
        [left(f"from ({clock.name})"), "until", "requests/s", *pools, "GPUs"],
        list(_period_rows(schedule.periods, clock)),
        _MAX_PERIODS_PRINTED,
        "--json and --html have the later periods.",
    )
    charts = PageOnly(plan_charts.load_and_gpus(schedule, fixed))
    yield Section("Schedule", "What to rent, and when", [charts, Card(periods, title="Each period")], decides=True)
    yield from sections.limits(schedule.result, above=confirmation)


def _schedule_summary(schedule: Schedule) -> Blocks:
    yield from sections.serving(schedule.result)
    fixed_cost = schedule.fixed_cost_per_month
    against = f"{phrases.dollars(fixed_cost)} for the fixed fleet" if fixed_cost else "give --gpu-price"
    yield Fact("Cost a month", phrases.dollars(schedule.cost_per_month), against)
    reserved = sum(purchase.reserved_gpus for purchase in schedule.purchases)
    on_demand = sum(purchase.on_demand_gpu_hours_per_month for purchase in schedule.purchases)
    yield Fact("Reserved GPUs", f"{reserved:,}", f"and {on_demand:,.0f} GPU-hours a month on demand")


def _saving(schedule: Schedule, fixed: Candidate) -> str:
    text = f"{format_number(schedule.gpu_hours)} GPU-hours, "
    text += f"against {format_number(schedule.fixed_gpu_hours)} for a fixed {phrases.gpu_count(fixed.result)}"
    if not (schedule.cost_per_month and schedule.fixed_cost_per_month):
        return f"{text}."
    share = 1 - schedule.cost_per_month / schedule.fixed_cost_per_month
    saved = f"{share:.0%}" if share > 0.005 else "nothing, so keep the fixed fleet"
    return f"{text} at {phrases.dollars(schedule.fixed_cost_per_month)} a month: the schedule saves {saved}."


def _purchase(purchase: Purchase) -> Line:
    gpu, hours = purchase.gpu or "GPU", purchase.on_demand_gpu_hours_per_month
    on_demand = (
        f"{hours:,.0f} GPU-hours a month on demand, up to {purchase.peak_gpus - purchase.reserved_gpus:,} at once"
    )
    if not purchase.reserved_gpus:
        return Line(f"Rent {gpu} for {on_demand}.")
    return Line(f"Reserve {purchase.reserved_gpus:,} x {gpu}{f', and rent {on_demand}' if hours else ''}.")


def _period_rows(periods: Sequence[Period], clock: phrases.Clock) -> Iterator[list[str]]:
    """Neighbouring periods of one size share a row."""
    for replicas, group in groupby(periods, key=lambda period: period.replicas):
        alike = list(group)
        rates = [period.requests / period.length_s for period in alike]
        yield [
            clock.bare(alike[0].start_s),
            clock.bare(alike[-1].start_s + alike[-1].length_s),
            " to ".join(dict.fromkeys(map(format_number, (min(rates), max(rates))))),
            *(f"{count:,}" for count in replicas.values()),
            f"{alike[0].gpus:,}",
        ]


def _fixed_fleet(plan: PlanResult, fixed: Candidate) -> Blocks:
    """Describe the fleet of one size that a schedule is set against."""
    yield Headline(_title("Fixed fleet", plan, fixed))
    yield from _bill(fixed)
    yield from _headroom(plan, fixed)
    yield from sections.serving(fixed.result)
    yield from _routing(plan)
    yield from (_failover(failover, fixed.result) for failover in plan.failovers)
