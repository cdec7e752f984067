"""The part of a plan's report on what else could be done: other fleets, other loads, and changes that would save."""

import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import chain

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.planning.candidates import shape_of
from fleetfit.planning.explain import cause_in_words
from fleetfit.planning.neighbours import Surroundings
from fleetfit.planning.results import Candidate, PlanResult, Saving, TriedFleet
from fleetfit.report import phrases, sections, ui
from fleetfit.report.charts import DOLLARS, MULTIPLE, SHARE, Axis, Chart, Grid, GridCell
from fleetfit.report.sections import Judged
from fleetfit.units import HOURS_PER_MONTH, format_count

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
# The name and the shape of the marks for each verdict.
_MARKS = {"pass": ("Passes", "round"), "marginal": ("Marginal", "diamond"), "fail": ("Misses", "cross")}
# A cell's colour is at its strongest this many times over, or under, the limit.
_FULL_COLOR_RATIO = 4
# Beyond this multiple of its limit, a fleet would squeeze the ones that matter into a corner of the chart.
_FAR_OVER = 10
# A looser limit is named by its new value.
_CHANGES = {"fp8-kv-cache": "an FP8 KV cache", "fp8-weights": "FP8 weights", "kv-offload": "KV offload"}


def has_given_counts(plan: PlanResult) -> bool:
    """Whether the user gave replica counts. The search then kept to them, so a smaller fleet may pass too."""
    fleet = plan.scenario.fleet
    return bool(fleet.replicas or fleet.prefill or fleet.decode)


def other_fleets(plan: PlanResult, around: Surroundings | None) -> ui.Blocks:
    if (around and plan.candidates) or (plan.best and len(plan.candidates) > 1):
        yield _choices(plan, around)
    if plan.best:
        yield from _gpu_types(plan, plan.best)
        yield ui.PageOnly(chain(_smaller(plan, plan.best), _how_wrong(plan, plan.best)))
    if around and around.grids:
        yield _replica_grids(plan, around)


def _choices(plan: PlanResult, around: Surroundings | None) -> ui.Section:
    """List the other fleets that pass. The page adds the rest of the candidates, and charts every fleet tried."""
    runners_up = [other for other in plan.candidates if other.role == "runner-up"]
    rest = [other for other in plan.candidates if other.role not in ("runner-up", "best-of-gpu", "worth-measuring")]
    blocks: list[ui.Block] = [_frontier(plan, around)] if around else []
    blocks.append(ui.PageOnly(_fleets_table("shortlist", plan, rest, with_roles=True)))
    if runners_up:
        blocks.append(_fleets_table("runners-up", plan, runners_up))
    finding = f"The search tried {format_count(plan.fleets_tried, 'fleet')}."
    finding += " Those in the tables were confirmed by a full replay. A headroom of 1x is the planned load."
    return ui.Section("Choices", "What else the money could buy", blocks, finding)


def _gpu_types(plan: PlanResult, best: Candidate) -> ui.Blocks:
    """A type's best fleet may be listed in another role, such as that of holding the worst five minutes."""
    cheapest: dict[str | None, Candidate] = {best.gpu: best}
    for other in sorted(plan.candidates, key=lambda other: other.cost_per_hour or 0):
        if other.role in ("best-of-gpu", "holds-worst-window") and other.gpu:
            cheapest.setdefault(other.gpu, other)
    blocks: list[ui.Block] = [_fleets_table("best of each GPU type", plan, list(cheapest.values()))] * (
        len(cheapest) > 1
    )
    if worth_measuring := [other for other in plan.candidates if other.role == "worth-measuring"]:
        why = ui.Line(
            "Those worth measuring cost less as simulated, but not at the slow end of their range, "
            "and few such fleets were measured. Calibrating one settles it."
        )
        blocks.append(ui.Card([_fleets_table("worth measuring", plan, worth_measuring), why]))
    if blocks:
        finding = "Each was confirmed by a full replay. A headroom of 1x is the planned load."
        yield ui.Section("GPU types", "The best of each GPU type", blocks, finding, decides=True)
    elif best.gpu and not plan.schedule:
        advice = f"This plan has no fleet of another type than {best.gpu.upper()}; --gpu lists those to try."
        yield ui.PageOnly(ui.Line(advice))


def _fleets_table(title: str, plan: PlanResult, fleets: Sequence[Candidate], *, with_roles: bool = False) -> ui.Table:
    has_cache = any(candidate.result.prefix_hit_rate for candidate in plan.candidates)

    def row(fleet: Candidate) -> ui.Row:
        result, hourly = fleet.result, fleet.cost_per_hour
        verdict = sections.badge(fleet.verdict, result), f" {cause_in_words(fleet.cause)}" if fleet.cause else ""
        has_range = not with_roles and fleet.role != "runner-up"
        return {
            ui.left(title): _ROLES[fleet.role] if with_roles else phrases.gpus(result),
            ui.left(""): phrases.fleet(result) if with_roles else phrases.pools(result),
            ui.Column("router", left=True, page_only=True): fleet.router * has_cache,
            ui.Column("cached", page_only=True): phrases.percent(result.prefix_hit_rate or 0) * has_cache,
            ui.Column("a GPU-hour", page_only=True): phrases.dollars(hourly and hourly / fleet.paid_gpus) * has_range,
            ui.Term("an hour", "a month"): ui.Term(phrases.dollars(hourly), phrases.dollars(fleet.cost_per_month)),
            ui.Column("tightest limit", page_only=True): sections.tightest_limit(result),
            "headroom": phrases.headroom(fleet),
            "GPUs, with error": phrases.error_span(*fleet.gpus_range) * has_range,
            ui.left(ui.on_page("verdict")): ui.Term(sections.hidden_miss(result), verdict),
        }

    return ui.Table.of(list(map(row, fleets)))


def cheaper_misses(plan: PlanResult) -> ui.Blocks:
    for other in plan.candidates:
        if other.role in _MISSES:
            fleet = phrases.pools(other.result) if other.role == "one-fewer" else phrases.fleet(other.result)
            yield ui.Line((f"{_MISSES[other.role]}, ", fleet, ": ", _why_not(other)))
    if not any(other.role == "one-fewer" for other in plan.candidates):
        yield ui.Line("There is no smaller fleet of this kind.")


def _smaller(plan: PlanResult, best: Candidate) -> ui.Blocks:
    """Show each cheaper fleet that falls short against the limits, with what it would save."""
    cards: list[ui.Block] = []
    for other in sorted(plan.candidates, key=lambda other: other.role != "one-fewer"):
        if other.role in _MISSES:
            money = (best.cost_per_month or 0) - (other.cost_per_month or 0)
            saves = f" would save {phrases.dollars(money)} a month" if money > 0 else " saves no money"
            above = phrases.fleet(other.result), saves * bool(best.cost_per_month), ": ", _why_not(other)
            cards += sections.limits(other.result, title=_ROLES[other.role], above=above)
    if cards:
        yield ui.Section("Smaller", "What one size smaller breaks", cards, decides=True)


def _why_not(fleet: Candidate) -> ui.Text:
    if fleet.cause == "no-spare":
        return ui.Badge(fleet.verdict), ", it has too few replicas for --spare."
    why = (", ", _shortfall(fleet), f". Cause: {cause_in_words(fleet.cause)}.") if fleet.cause else ""
    return ui.Badge(fleet.verdict), why


def _shortfall(candidate: Candidate) -> ui.Text:
    """Say how a fleet falls short."""
    result = candidate.result
    check = result.binding_check()
    if sections.falls_behind(result):
        return "it cannot keep up"
    if result.verdict == "pass":
        return "it does not hold in the long run"
    if result.near_tipping_point:
        return "one burst could evict its cache for good"
    if check.verdict == "pass":
        spare = " with the spare gone" * bool(result.scenario.slo.spare)
        return f"its headroom is {phrases.headroom(candidate)}{spare}"
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        return f"it rejects {format_count(result.requests.rejected, 'request')}"
    doubt = ", too close to call" * (check.verdict == result.verdict == "marginal")
    value = phrases.latency(check.share_of_limit * check.limit_ms)
    return ui.Term(check.name, phrases.limit_words(check.name)), f" is {value}{doubt}"


def _how_wrong(plan: PlanResult, best: Candidate) -> ui.Blocks:
    if (error := best.result.model_error) is None:
        return
    (fewest, most), (least, dearest) = best.gpus_range, best.cost_range_per_month
    cases = [
        (f"At the fast end: steps take {1 - error.tpot.low:.0%} less time", fewest, least),
        ("As predicted", best.gpus, best.cost_per_month),
        (f"At the slow end: steps take {error.tpot.high - 1:.0%} longer", most, dearest),
    ]
    rows = [[case, f"{gpus:,}" if gpus else "no fleet passes", phrases.dollars(cost)] for case, gpus, cost in cases]
    bill = phrases.error_span(least, dearest, phrases.dollars)
    finding = f"The {'fixed ' * bool(plan.schedule)}fleet may need {phrases.error_span(fewest, most)} GPU"
    finding += "s" * (most != 1) + f", at {bill} a month" * bool(least or dearest)
    caption = "The step times are calibrated to measurements of this hardware."
    if not best.calibrated:
        caption = "The step times were not measured on this hardware. Calibrating to a benchmark narrows the range."
    caption += " The range leaves out changes in traffic and in prices."
    table = ui.Table([ui.left(""), "GPUs needed", "a month"], rows)
    yield ui.Section("Error", "How wrong it may be", ui.Card(table, caption=caption), f"{finding}.", decides=True)


def _frontier(plan: PlanResult, around: Surroundings) -> ui.Card:
    """Chart every fleet that was tried by its cost and its tightest latency."""
    priced = all(fleet.cost_per_hour for fleet in around.fleets)
    costs = Axis("Cost a month", DOLLARS, from_zero=False) if priced else Axis("GPUs", from_zero=False, whole=True)
    chart = Chart(costs, Axis("Latency, of its limit", SHARE, log_from_ratio=4))

    def cost(fleet: TriedFleet) -> float:
        return (fleet.cost_per_hour or 0) * HOURS_PER_MONTH if priced else fleet.gpus

    def place(fleets: Sequence[TriedFleet]) -> tuple[list[float], list[float]]:
        return list(map(cost, fleets)), [fleet.share_of_limit for fleet in fleets]

    near = (each for each in around.fleets if each.share_of_limit < (math.inf if each == around.chosen else _FAR_OVER))
    on_scale = sorted(near, key=lambda fleet: (cost(fleet), fleet.share_of_limit))
    unbeaten: list[TriedFleet] = []
    for fleet in on_scale:
        if not unbeaten or fleet.share_of_limit < unbeaten[-1].share_of_limit:
            unbeaten.append(fleet)
    chart.line("Frontier", *place(unbeaten), "muted", width=1.5, hover=False)
    for verdict, (name, shape) in _MARKS.items():
        fleets = [fleet for fleet in on_scale if fleet.verdict == verdict]
        chart.points(name, *place(fleets), list(map(_name, fleets)), verdict, shape)
    if (chosen := around.chosen) in on_scale:
        name = "Recommended" if plan.best else "Closest"
        chart.points(name, *place([chosen]), [_name(chosen)], "ink", "ring", size=18)
    chart.level(1, "The limit")
    caption = (
        "Each mark is a fleet of the search or one of the neighbours below, placed by whichever latency is nearest its "
        "limit, or furthest over it. The frontier joins those that no cheaper fleet beats on latency."
    )
    if off_scale := [cost(fleet) for fleet in around.fleets if fleet not in on_scale]:
        chart.rug("Far over the limit", off_scale)
        fleets_off = format_count(len(off_scale), "fleet")
        caption += f" The ticks along the top are {fleets_off} off the scale, or abandoned early."
    return ui.Card(chart, title="Cost against tail latency", caption=caption)


def _replica_grids(plan: PlanResult, around: Surroundings) -> ui.Section:
    """Show the verdicts of the same hardware with more replicas, and with fewer."""
    cost = "cost a month" if around.grids[0][0].cost_per_hour else "GPUs"
    finding = f"Each cell is a replay: its tightest latency as a share of the limit, and below that its {cost}."
    if has_given_counts(plan):
        finding += " The search kept to the replica counts that were given; the others are here for comparison."
    if (headroom := plan.scenario.slo.min_headroom) > 1:
        finding += f" Here and in the chart above, fleets are judged at {headroom:g} times the load too."
    if spare := plan.scenario.slo.spare:
        finding += f" Each is judged with {format_count(spare, 'replica')} down, as --spare asks."
    if plan.candidates[0].result.steady_state:
        finding += " These replays stop once their verdict is clear, so their figures are rough."
    if plan.sampled_requests:
        finding += " Beyond the shortlist, these and the other loads below are estimates from a sample of the trace."
    cards = [_grid(fleets, around.chosen) for fleets in around.grids]
    return ui.Section("Replicas", "With more replicas, or fewer", cards, finding)


def _grid(fleets: Sequence[TriedFleet], chosen: TriedFleet | None) -> ui.Card:
    """Each row has one size of the prefill pool, if there is one, and each column one of the last pool."""
    is_disaggregated = "prefill" in fleets[0].roles
    rows: dict[str, list[GridCell]] = {}
    for fleet in fleets:
        rows.setdefault(f"{fleet.replicas[0]:,}" * is_disaggregated, []).append(_cell(fleet, fleet == chosen))
    columns = list(dict.fromkeys(f"{fleet.replicas[-1]:,}" for fleet in fleets))
    sentences = [f"{phrases.capital(hardware)}."] if (hardware := _hardware(fleets[0])) else []
    if chosen in fleets:
        sentences.append("The outlined cell is this page's fleet.")
    if any(fleet.verdict == "fail" and fleet.share_of_limit < 1 for fleet in fleets):
        sentences.append("A miss below 100% has another cause than this latency, such as a growing backlog.")
    caption = " ".join(sentences)
    if is_disaggregated:
        grid = Grid("Decode replicas", columns, "Prefill", rows)
        return ui.Card(grid, "Disaggregated: separate prefill and decode pools", caption)
    return ui.Card(Grid("Replicas", columns, "", rows), "One pool for prefill and decode", caption)


def _cell(fleet: TriedFleet, is_chosen: bool) -> GridCell:
    share, hourly = fleet.share_of_limit, fleet.cost_per_hour
    return GridCell(
        fleet.verdict,
        text=phrases.percent(share) if share < _FAR_OVER else "far over",
        detail=phrases.dollars(hourly * HOURS_PER_MONTH) if hourly else format_count(fleet.gpus, "GPU"),
        tooltip=f"{_name(fleet)}: {fleet.verdict}",
        strength=min(abs(math.log(max(share, 1e-9))) / math.log(_FULL_COLOR_RATIO), 1),
        outlined=is_chosen,
    )


def _name(fleet: TriedFleet) -> str:
    counts = " + ".join(map(phrases.pool_size, fleet.roles, fleet.replicas))
    return ", ".join(filter(None, [counts, _hardware(fleet)]))


def _hardware(fleet: TriedFleet) -> str:
    pools = (f"{gpu.upper()} at {parallelism}" for _, gpu, parallelism in shape_of(fleet) if gpu)
    budget = fleet.max_num_batched_tokens
    return ", ".join(filter(None, [" + ".join(dict.fromkeys(pools)), f"{budget:,} tokens per step" if budget else ""]))


def latency_against_load(candidate: Candidate, around: Surroundings) -> ui.Section:
    slo = candidate.result.scenario.slo
    points = [point for point in around.loads if not point.diverged]
    factors = [point.factor for point in points]
    cards = []
    for position, check in enumerate(candidate.result.all_checks()):
        planned, curve = Judged.of(check), [Judged.of(point.checks[position]) for point in points]
        chart = Chart(Axis("Load, as a multiple of the planned one", MULTIPLE), planned.axis())
        chart.whiskers(factors, [judged.interval for judged in curve])
        chart.line("Simulated", factors, [judged.value for judged in curve], dots=True)
        chart.level(planned.limit or 0, f"Limit, {planned.limit_text}")
        chart.mark(1, "Planned")
        if candidate.headroom and candidate.headroom != 1:
            chart.mark(candidate.headroom, f"Passes up to {MULTIPLE.text(candidate.headroom)}", "series-3")
        cards.append(ui.Card(chart, title=phrases.limit_title(check.name)))
    which = "recommended" if candidate.role == "best" else "closest"
    finding = f"The {which} fleet under lighter and heavier traffic, with 95% intervals."
    if slo.spare:
        finding += " The curves have every replica up; the load that it passes at allows for the spares."
    if diverged := [point.factor for point in around.loads if point.diverged]:
        finding += f" From {min(diverged):g} times the load it cannot keep up."
    return ui.Section("Load", "If the traffic changes", ui.Columns(cards), finding)


def savings(plan: PlanResult) -> Iterator[ui.Section]:
    if plan.best and plan.savings:
        finding = "Each change was tried by itself, on a few fleets near this one. None is part of the plan."
        yield ui.Section("Savings", "What would make it cheaper", ui.Card(_savings(plan, plan.best)), finding)


def _savings(plan: PlanResult, best: Candidate) -> ui.Blocks:
    if found := [saving for saving in plan.savings if saving.outcome == "saves"]:
        yield ui.Table.of([_saving_row(saving, plan, best) for saving in found])
        caution = "Each passed a full replay, with that change alone. Planning with it may find a cheaper fleet still."
        if any(saving.may_change_output for saving in found):
            caution += " FP8 can change the model's output, so test its quality first."
        caution += " Host memory is not priced." * any(saving.change == "kv-offload" for saving in found)
        yield ui.Context(caution)
    if idle := [name_of_change(saving, plan) for saving in plan.savings if saving.outcome == "none-found"]:
        yield ui.Line(f"No cheaper fleet near this one was found with {' or '.join(idle)}.")
    if skipped := [name_of_change(saving, plan) for saving in plan.savings if saving.outcome == "not-replayed"]:
        yield ui.Line(f"A sample suggests a saving with {' or '.join(skipped)}. --savings replays that in full.")


def name_of_change(saving: Saving, plan: PlanResult) -> str:
    return _CHANGES.get(saving.change) or " and ".join(_new_flags(saving, plan)[1::2])


def _new_flags(saving: Saving, plan: PlanResult) -> list[str]:
    """Leave out the limits that stay as they are."""
    pairs = zip(saving.change_flags[::2], saving.change_flags[1::2], strict=True)
    return [word for pair in pairs if pair[1] not in plan.scenario.slo.limits for word in pair]


def _saving_row(saving: Saving, plan: PlanResult, best: Candidate) -> ui.Row:
    assert saving.result and saving.gpus
    saved = format_count(best.gpus - saving.gpus, "GPU")
    if saving.saving_per_month and best.cost_per_month:
        saved = f"{phrases.dollars(saving.saving_per_month)} ({saving.saving_per_month / best.cost_per_month:.0%})"
    title = "a cheaper fixed fleet, with" if plan.schedule else "cheaper, with"
    return {
        ui.left(title): shlex.join(_new_flags(saving, plan)),
        ui.left("passes on"): phrases.fleet(saving.result),
        ui.left(""): sections.hidden_miss(saving.result),
        ui.Column("tightest limit", page_only=True): sections.tightest_limit(saving.result),
        ui.Column("a month", page_only=True): phrases.dollars(saving.cost_per_month),
        "saves a month" if best.cost_per_month else "saves": saved,
    }
