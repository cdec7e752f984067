"""The report of `plan`: the fleet, the schedule or the fleet for each model, and the bill."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec.structs import replace

from fleetfit.deploy import by_title
from fleetfit.planning.explain import cause_in_words
from fleetfit.planning.neighbours import Surroundings
from fleetfit.planning.results import BreakEven, Candidate, Capacity, Period, PerModelResult, PlanResult, Schedule
from fleetfit.report import alternatives, phrases, replay, sections, ui
from fleetfit.report.charts import DOLLARS, Axis, Chart, TimeAxis
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.simulation.pricing import Purchase, listed_offers
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_count, format_number

_MAX_PERIODS_PRINTED = 48
_WORST_MISS = ui.Span("The worst five minutes miss", "doubtful")
_ONLY_FILTERED = re.compile(r"Left out [\d,]+ rows?: [\d,]+ not selected by --filter\.")


def report(plan: PlanResult, recording: Recording | None = None, around: Surroundings | None = None) -> ui.Blocks:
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
        yield ui.Section("Fixed fleet", "If the fleet keeps one size", _fixed_fleet(plan, best))
    else:
        yield from _cheapest_fleet(plan, best)
    if best:
        bought = plan.schedule.purchases if plan.schedule else best.result.purchases
        api = () if plan.schedule or plan.capacity else _against_the_api(best)
        yield from sections.bill([("", purchase) for purchase in bought], more=api)
    yield from alternatives.savings(plan)
    if not plan.capacity:
        yield from alternatives.other_fleets(plan, around)
    if around and plan.candidates:
        yield alternatives.latency_against_load(plan.candidates[0], around)
        yield from _replay_sections(plan.candidates[0].result, recording)
    if best:
        yield from sections.launch(by_title(best.launch), decides=True)
    yield from sections.remarks(plan.warnings, plan.notes, plan.assumptions)


def _replay_sections(result: ReplayResult, recording: Recording | None) -> ui.Blocks:
    if recording:
        yield from replay.request_sections(result, recording)
        yield from replay.fleet_sections(result, recording)


def _no_plan(plan: PlanResult) -> ui.Blocks:
    limits = ", ".join(plan.scenario.slo.limits)
    context = f"serving {phrases.server(plan.scenario)}" + f" under {limits}" * bool(limits)
    yield sections.no_plan("No fleet in this search meets the limits", context)
    yield ui.Lead(plan.reason)
    yield from sections.daily_rate(plan.scenario.workload)
    for closest in plan.candidates:
        result = closest.result
        yield ui.PageOnly([sections.cost(result), sections.model_error([result])])
        yield from sections.limits(result, above=("Closest: ", phrases.fleet(result)))
        yield from _users(closest)


def _cheapest_fleet(plan: PlanResult, best: Candidate) -> ui.Blocks:
    result, claim = best.result, sections.VERDICT_WORDS["pass"]
    if any(other.role == "worth-measuring" for other in plan.candidates):
        claim += ", and is the cheapest with little-measured kinds at their slow end"
    title = _title("Cheapest fleet", plan, best), ui.on_page(phrases.monthly(best.cost_per_month))
    yield ui.Headline(title, "good", ui.on_page(sections.badge("pass", result, claim)))
    yield ui.PageOnly(ui.Lead(sections.what_binds(result)))
    yield from _bill(best)
    if best.break_even:
        yield _break_even(best.break_even, "fleet", " over the day" * bool(best.result.scenario.workload.daily_users))
    yield _model_error(best)
    yield from sections.bill_with_error(*best.cost_range_per_month) if result.model_error else ()
    yield from _headroom(plan, best)
    yield ui.PageOnly(sections.prefix_cache(result))
    yield from sections.serving(result)
    yield from sections.limits(result)
    if plan.why_layout:
        yield ui.Line(f"Why this layout: {plan.why_layout[0].lower()}{plan.why_layout[1:]}")
    yield from alternatives.cheaper_misses(plan)
    if not result.holds_worst_five_minutes():
        yield ui.Alert((_WORST_MISS, f"; {_worst_window_remedy(plan)}."))
    yield from _routing(plan)
    yield from _failovers(plan, result)


def _given_gpus(plan: PlanResult, best: Candidate, capacity: Capacity) -> ui.Blocks:
    """Say what the GPUs carry. The cost of a token and the limits are those of the fleet at that load."""
    full, carries = capacity.result, best.verdict == "pass"
    status = sections.badge("pass", best.result, "Carries all of this traffic")
    status = status if carries else ui.Badge("fail", "Falls short of this traffic")
    title = phrases.gpus(full), f" can carry {phrases.headroom(best)} this load, as {phrases.pools(full)}{_where(best)}"
    yield ui.Headline(title, "good" if carries else "doubtful", status=ui.on_page(status))
    requests = f"{format_number(full.throughput.requests_per_s or 0)} requests/s"
    tokens = f"{format_number(full.throughput.output_tokens_per_s or 0)} output tokens/s"
    yield ui.Fact("It carries", requests, tokens, "{label} {figure}, {detail}")
    yield from _users(best)
    if daily_users := plan.scenario.workload.daily_users:
        users = int(daily_users * full.scenario.workload.load_scale)
        yield ui.Fact("That is", f"{users:,}", "daily users", line="{label} {figure} {detail}.")
    yield from _whole_nodes(best)
    if full.cost_per_hour:
        yield replace(sections.cost(full), line="They cost {figure} a month, {detail}")
    ends = " to ".join(f"{format_number(end or 0)}x" for end in capacity.headroom_range)
    yield sections.model_error([full], ui.Fact("Load, with error", ends, "this load", "so {figure} {detail}"))
    if idle := capacity.gpus - best.gpus:
        yield ui.Line(f"It leaves {format_count(idle, 'GPU')} unused, as {_why_unused(plan)}.")
    if spare := plan.scenario.slo.spare:
        yield ui.Line(f"It carries that with {format_count(spare, 'replica')} gone too. The figures below are of all.")
    yield from sections.serving(full)
    yield ui.PageOnly(ui.Context("The charts further down are of the load as given."))
    yield from sections.limits(full, title=f"Against the limits, at {best.headroom:g}x this load")
    if not full.holds_worst_five_minutes():
        yield ui.Alert((_WORST_MISS, " at that load; --slo-window 5m holds them too."))
    if not carries and best.cause:
        least = plan.scenario.slo.min_headroom
        load = f"At {least:g}x the load, as --min-headroom asks: " if least > 1 else "At the load as given: "
        yield ui.Line((load, ui.Badge(best.verdict), f". Cause: {cause_in_words(best.cause)}."))
    for other in plan.candidates[1:]:
        kind = "The best that is well measured" if other.well_measured > best.well_measured else "Also"
        yield ui.Line((f"{kind}: ", phrases.fleet(other.result), f" carries {phrases.headroom(other)}."))


def _why_unused(plan: PlanResult) -> str:
    scenario = plan.scenario
    if alternatives.has_given_counts(plan):
        return "you gave its replica count"
    if scenario.fleet.max_gpus < (scenario.fleet.gpus or 0):
        return f"--max-gpus is {scenario.fleet.max_gpus:,}"
    within = " within the quotas" * any(offer.quota is not None for offer in listed_offers(scenario))
    return f"no layout{within} that uses more carries more"


def _title(kind: str, plan: PlanResult, best: Candidate) -> ui.Text:
    size = " of the size given" * alternatives.has_given_counts(plan)
    return f"{kind}{size}: ", phrases.gpus(best.result), f", as {phrases.pools(best.result)}{_where(best)}"


def _where(fleet: Candidate) -> str:
    return f", in {fleet.region}" if fleet.region else ""


def _whole_nodes(best: Candidate) -> ui.Blocks:
    if best.paid_gpus > best.gpus:
        yield ui.Line(f"Whole nodes make that {best.paid_gpus:,} GPUs to pay for.")


def _bill(best: Candidate) -> ui.Blocks:
    yield from _whole_nodes(best)
    if best.cost_per_hour is None:
        yield ui.PageOnly(sections.cost(best.result))
        return
    indicative = ", at indicative prices" * (best.price_source == "indicative")
    hourly = f"{phrases.dollars(best.cost_per_hour)} an hour", ui.on_page(indicative)
    facts = [ui.Fact("Cost a month", phrases.dollars(best.cost_per_month), hourly, line="{detail}, {figure} a month")]
    if best.cost_per_million_tokens:
        output = f"{phrases.dollars(best.cost_per_million_output_tokens)} per million output"
        line = "{figure} per million tokens ({detail})"
        facts.append(ui.Fact("A million tokens", phrases.dollars(best.cost_per_million_tokens), output, line))
    facts[-1].line += indicative
    yield ui.Facts(facts)


def _break_even(figures: BreakEven, subject: str, span: str = "") -> ui.Line:
    text = f"The API would cost {phrases.dollars(figures.api_cost_per_month)} a month."
    if figures.load_scale is None or figures.requests_per_s is None:
        return ui.Line(text)
    beyond = "" if figures.within_headroom else ", which is more than it is known to serve within the SLO"
    load = f"{figures.load_scale:.3g}x the load ({format_number(figures.requests_per_s)} requests/s{span})"
    return ui.Line(f"{text} This {subject} breaks even at {load}{beyond}.")


def _against_the_api(best: Candidate) -> ui.Blocks:
    """Chart the fleet's fixed bill against that of an API, which grows with the load."""
    figures = best.break_even
    if figures is None or not (figures.requests_per_s and figures.load_scale and best.cost_per_month):
        return
    planned = figures.requests_per_s / figures.load_scale
    most = planned * (best.headroom or 1)
    widest = 1.2 * max(most, min(figures.requests_per_s, 5 * most))
    chart = Chart(Axis("Requests a second"), Axis("Cost a month", DOLLARS))
    chart.line("The API", [0, widest], [0, figures.api_cost_per_month * widest / planned], "series-2")
    chart.line("This fleet, while it meets the limits", [0, most], [best.cost_per_month] * 2)
    chart.mark(planned, "Planned load")
    yield ui.Card(chart, title="Against the API")


def _model_error(best: Candidate, *, beside_schedule: bool = False) -> ui.Block:
    """Say how wrong the step times may be, and how many GPUs the fleet would then need."""
    label = "Fixed GPUs, with error" if beside_schedule else "GPUs, with error"
    gpus, is_sure = phrases.error_span(*best.gpus_range), best.gpus_range == (best.gpus, best.gpus)
    if best.result.model_error is None and not is_sure:
        return ui.Fact(label, gpus, "allowing for what metrics hide", "It takes {figure} GPUs, {detail}")
    line = "so the fixed fleet takes " if beside_schedule else "so "
    line += "still {figure} GPU" + "s" * (best.gpus > 1) if is_sure else "{figure} GPUs"
    detail = "at either end of the model's error"
    if best.result.reading and best.result.reading.period_s:
        line, detail = f"{line}, allowing for what metrics hide", "allowing for the model's error and what metrics hide"
    if best.gpus_range[1] is None:
        line, detail = line + "; {detail}", "at the slow end no fleet in this search passes"
    return sections.model_error([best.result], ui.Fact(label, gpus, detail, line))


def _headroom(plan: PlanResult, best: Candidate) -> ui.Blocks:
    assert best.headroom is not None, "a fleet that passes has headroom"
    detail = f"passes at {'over' if best.headroom_is_lower_bound else 'up to'} {best.headroom:g}x this load"
    if spare := plan.scenario.slo.spare:
        detail += f" with {format_count(spare, 'replica')} gone"
    yield ui.Fact("Headroom", f"{best.headroom - 1:+,.0%}", detail, line="{label}: {detail}")
    yield from _users(best)


def _users(candidate: Candidate) -> ui.Blocks:
    if (users := candidate.max_users) is not None:
        figure = f"{'over' if candidate.headroom_is_lower_bound else 'up to'} {users:,}"
        yield ui.Fact("It holds", figure, f"user{'s' * (users != 1)} within the SLO", line="{label} {figure} {detail}.")


def _worst_window_remedy(plan: PlanResult) -> str:
    steadier = next((other for other in plan.candidates if other.role == "holds-worst-window"), None)
    if steadier is None and plan.sampled_requests:
        return "--slo-window 5m plans a fleet that holds them"
    if steadier is None:
        return "no fleet in this search holds them (--slo-window 5m)"
    price = "" if steadier.cost_per_hour is None else f", {phrases.dollars(steadier.cost_per_hour)} an hour"
    fleet = f"{phrases.gpu_count(steadier.result)}, as {phrases.pools(steadier.result)}"
    return f"holding them takes {fleet}{price} (--slo-window 5m)"


def _routing(plan: PlanResult) -> ui.Blocks:
    """Say what each router needs, and what following the prefix cache saves."""
    fleets = [other for other in plan.candidates if other.role in ("best", "other-router")]
    # One replica leaves a router no choice.
    if len(fleets) < 2 or all(fleet.replicas == 1 for fleet in fleets):
        return
    for fleet in fleets:
        takes = f"{phrases.gpu_count(fleet.result)}, with headroom {phrases.headroom(fleet)}"
        yield ui.Line(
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
        yield ui.Line(f"Against round-robin, {aware.router} saves {saving}.")


def _failovers(plan: PlanResult, result: ReplayResult) -> ui.Blocks:
    for failover in plan.failovers:
        clock, lost = phrases.Clock.of(result), format_count(result.scenario.slo.spare, phrases.replica(failover.pool))
        outcome = {"pass": "still passes", "marginal": "is marginal", "fail": "misses"}[failover.verdict]
        outcome += f"; {sections.missed_windows(failover.missed_windows, clock)}" if failover.missed_windows else ""
        yield ui.Line(f"With {lost} lost at {clock.text(failover.time_s)}, requests restart and the run {outcome}.")


def _schedule(schedule: Schedule, fixed: Candidate) -> ui.Blocks:
    holds, scenario = schedule.verdict == "pass", schedule.result.scenario
    gpus = [period.gpus for period in schedule.periods]
    size = f"{phrases.span(min(gpus), max(gpus))} GPU{'s' * (max(gpus) > 1)}"
    confirmation = (
        f"{'Every' if holds else 'NOT every'} {scenario.slo.window} window holds in one continuous replay, "
        f"with cold starts of {scenario.scaling.cold_start}."
    )
    status = ui.on_page(ui.Badge(schedule.verdict, sections.VERDICT_WORDS[schedule.verdict]))
    yield ui.Headline(
        f"Following the load: {size}{phrases.monthly(schedule.cost_per_month)}", "good" if holds else "bad", status
    )
    yield ui.Lead(_saving(schedule, fixed))
    yield ui.PageOnly(_schedule_summary(schedule))
    yield from map(_purchase, schedule.purchases)
    if schedule.break_even:
        yield _break_even(schedule.break_even, "schedule")
    yield _model_error(fixed, beside_schedule=True)

    rows = list(_period_rows(schedule.periods, phrases.Clock.of(schedule.result)))
    periods = ui.Table.of(rows, _MAX_PERIODS_PRINTED, "--json and --html have the later periods.")
    charts = ui.PageOnly(_load_and_gpus(schedule, fixed))
    yield ui.Section(
        "Schedule", "What to rent, and when", [charts, ui.Card(periods, title="Each period")], decides=True
    )
    yield from sections.limits(schedule.result, above=confirmation)


def _schedule_summary(schedule: Schedule) -> ui.Blocks:
    yield from sections.serving(schedule.result)
    fixed_cost = schedule.fixed_cost_per_month
    against = f"{phrases.dollars(fixed_cost)} for the fixed fleet" if fixed_cost else "give --gpu-price"
    yield ui.Fact("Cost a month", phrases.dollars(schedule.cost_per_month), against)
    reserved = sum(purchase.reserved_gpus for purchase in schedule.purchases)
    on_demand = sum(purchase.on_demand_gpu_hours_per_month for purchase in schedule.purchases)
    yield ui.Fact("Reserved GPUs", f"{reserved:,}", f"and {on_demand:,.0f} GPU-hours a month on demand")


def _saving(schedule: Schedule, fixed: Candidate) -> str:
    text = f"{format_number(schedule.gpu_hours)} GPU-hours, "
    text += f"against {format_number(schedule.fixed_gpu_hours)} for a fixed {phrases.gpu_count(fixed.result)}"
    if not (schedule.cost_per_month and schedule.fixed_cost_per_month):
        return f"{text}."
    share = 1 - schedule.cost_per_month / schedule.fixed_cost_per_month
    saved = f"{share:.0%}" if share > 0.005 else "nothing, so keep the fixed fleet"
    return f"{text} at {phrases.dollars(schedule.fixed_cost_per_month)} a month: the schedule saves {saved}."


def _purchase(purchase: Purchase) -> ui.Line:
    gpu, hours = purchase.gpu or "GPU", purchase.on_demand_gpu_hours_per_month
    most = purchase.peak_gpus - purchase.reserved_gpus
    on_demand = f"{hours:,.0f} GPU-hours a month on demand, up to {most:,} at once"
    if not purchase.reserved_gpus:
        return ui.Line(f"Rent {gpu} for {on_demand}.")
    return ui.Line(f"Reserve {purchase.reserved_gpus:,} x {gpu}{f', and rent {on_demand}' if hours else ''}.")


def _load_and_gpus(schedule: Schedule, fixed: Candidate) -> ui.Blocks:
    """Chart the load of each period of a schedule, and the GPUs that it rents."""
    periods = schedule.periods
    edges_s = [period.start_s - periods[0].start_s for period in periods] + [sum(period.length_s for period in periods)]
    time = TimeAxis(edges_s[-1], phrases.Clock.of(schedule.result), since="the first period began")
    load, gpus = Chart(time, Axis("Requests a second")), Chart(time, Axis("GPUs", whole=True))
    load.line("", edges_s, [period.requests / period.length_s for period in periods], steps=True)
    reserved = sum(purchase.reserved_gpus for purchase in schedule.purchases)
    if reserved:
        in_use = [min(period.gpus, reserved) for period in periods]
        gpus.area("Reserved, in use", edges_s, in_use, "series-1")
    on_demand = [max(period.gpus - reserved, 0) for period in periods]
    gpus.area("On demand", edges_s, on_demand, "series-2")
    gpus.level(fixed.gpus, "The fixed fleet")
    yield ui.Columns([ui.Card(load, title="Load"), ui.Card(gpus, title="GPUs")])


def _period_rows(periods: Sequence[Period], clock: phrases.Clock) -> Iterator[ui.Row]:
    """Neighbouring periods of one size share a row."""
    for replicas, group in groupby(periods, key=lambda period: period.replicas):
        alike = list(group)
        rates = [period.requests / period.length_s for period in alike]
        yield {
            ui.left(f"from ({clock.name})"): clock.bare(alike[0].start_s),
            "until": clock.bare(alike[-1].start_s + alike[-1].length_s),
            "requests/s": phrases.span(min(rates), max(rates), format_number),
            **{role.replace("colocated", "replicas"): f"{count:,}" for role, count in replicas.items()},
            "GPUs": f"{alike[0].gpus:,}",
        }


def _fixed_fleet(plan: PlanResult, fixed: Candidate) -> ui.Blocks:
    """Describe the fleet of one size that a schedule is set against."""
    yield ui.Headline(_title("Fixed fleet", plan, fixed))
    yield from _bill(fixed)
    yield from _headroom(plan, fixed)
    yield from sections.serving(fixed.result)
    yield from _routing(plan)
    yield from _failovers(plan, fixed.result)


def per_model(result: PerModelResult) -> ui.Blocks:
    """The report of `plan --per-model`: the bill, a row for each model, and then each model's fleet."""
    fleets = {name: plan.best for name, plan in result.models.items() if plan.best}
    plans = {name: result.models[name] for name in fleets}
    models = format_count(len(result.models), "model")
    subject = f"{len(plans):,} of {models}" if result.unplanned else models
    title = f"{subject}: {format_count(result.gpus, 'GPU')}{phrases.monthly(result.cost_per_month)}"
    words = "Not every model is planned" if result.unplanned else sections.VERDICT_WORDS["pass"]
    status = ui.on_page(ui.Badge(result.verdict, words))
    yield ui.Headline(title if plans else f"No plan for {models}", "bad" if result.unplanned else "good", status)
    if plans:
        limits = dict.fromkeys(limit for plan in plans.values() for limit in plan.scenario.slo.limits)
        indicative = ", at indicative prices" * any(fleet.price_source == "indicative" for fleet in fleets.values())
        yield ui.Lead(f"Each fleet serves one model, and holds {', '.join(limits)}{indicative}.")
        gpus = phrases.error_span(*_sums([fleet.gpus_range for fleet in fleets.values()]))
        in_all = ui.Fact("GPUs, with error", gpus, "in all", line="so the GPUs are {figure} {detail}")
        yield sections.model_error([fleet.result for fleet in fleets.values()], in_all)
        yield from sections.bill_with_error(*_sums([fleet.cost_range_per_month for fleet in fleets.values()]))
        yield from sections.bill([(name, each) for name in fleets for each in fleets[name].result.purchases], "model")
    yield ui.Card(ui.Table.of([_model_row(name, result) for name in result.models]), title="The bill")
    for name, reason in result.unplanned.items():
        yield ui.Alert((ui.Span(f"No plan for {name}. ", "bad", strong=True), reason))
    for name, plan in plans.items():
        most = max(plan.savings, key=lambda saving: saving.saving_per_month or 0, default=None)
        if most and most.saving_per_month:
            change, saved = alternatives.name_of_change(most, plan), phrases.dollars(most.saving_per_month)
            doubt = ", but can change its output" * most.may_change_output
            yield ui.Line(f"For {name}, {change} would save {saved} a month{doubt}.")
    if plans:
        blocks = (block for name in plans for block in _model_fleet(name, plans[name], fleets[name]))
        yield ui.PageOnly(ui.Section("Fleets", "Each model's fleet", blocks))
    # Each plan notes that it left out the other models' rows.
    notes = {name: [note for note in plan.notes if not _ONLY_FILTERED.fullmatch(note)] for name, plan in plans.items()}
    assumptions = _by_model({name: plan.assumptions for name, plan in plans.items()})
    yield from sections.remarks(result.warnings, [*result.notes, *_by_model(notes)], assumptions)


def _sums(ranges: Sequence[tuple[float | None, float | None]]) -> tuple[float | None, float | None]:
    """Add up each end of the ranges. It is unknown if that of any one is."""
    low, high = (sum(ends) if all(ends) else None for ends in zip(*ranges, strict=True))
    return low, high


def _model_row(name: str, result: PerModelResult) -> ui.Row:
    best, served = result.models[name].best, result.models[name].scenario.hardware.model or ""
    is_itself = served.rpartition("/")[2].casefold() == name.rpartition("/")[2].casefold()
    return {
        ui.left("model"): name,
        ui.left("served by"): "" if is_itself else served,
        "requests": f"{result.requests[name]:,}",
        ui.left("fleet"): phrases.fleet(best.result) if best else ui.Badge("fail", "no plan"),
        ui.left(""): sections.hidden_miss(best.result) if best else "",
        ui.Column("headroom", page_only=True): phrases.headroom(best) if best else "",
        "a month": phrases.dollars(best.cost_per_month) if best else "",
    }


def _model_fleet(name: str, plan: PlanResult, best: Candidate) -> ui.Blocks:
    yield ui.Headline((ui.Span(name), ": ", phrases.fleet(best.result), _where(best)))
    yield from sections.limits(best.result)
    for section in (*alternatives.savings(plan), *sections.launch(by_title(best.launch))):
        yield from section.blocks


def _by_model(texts: Mapping[str, Sequence[str]]) -> list[str]:
    """Give each text once, with the names of its models unless it holds for all."""
    names = {text: [name for name in texts if text in texts[name]] for own in texts.values() for text in own}
    return [f"for {', '.join(own)}: " * (len(own) < len(texts)) + text for text, own in names.items()]
