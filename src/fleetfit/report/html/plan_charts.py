"""A plan's charts: the frontier, the replica counts around it, and its latency against load."""

import math
from collections.abc import Sequence

from fleetfit.planning.neighbours import Surroundings
from fleetfit.planning.results import Candidate, PlanResult, TriedFleet
from fleetfit.report import phrases
from fleetfit.report.alternatives import has_given_counts
from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import Axis, axis_for
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart
from fleetfit.report.html.markup import Html, tag
from fleetfit.report.readings import Reading
from fleetfit.units import HOURS_PER_MONTH, format_count

_MARKS = {"pass": ("Passes", "round"), "marginal": ("Marginal", "diamond"), "fail": ("Misses", "cross")}
# A cell's colour is at its strongest this many times over, or under, the limit.
_FULL_COLOR_RATIO = 4
# Beyond this multiple of its limit, a fleet would squeeze the ones that matter into a corner of the chart.
_FAR_OVER = 10


def frontier_card(plan: PlanResult, around: Surroundings) -> Html:
    priced = all(fleet.cost_per_hour for fleet in around.fleets)

    def cost(fleet: TriedFleet) -> float:
        return (fleet.cost_per_hour or 0) * HOURS_PER_MONTH if priced else fleet.gpus

    def plot(name: str, fleets: Sequence[TriedFleet], color: str, shape: str, size: int = 8) -> None:
        shares, notes = [fleet.share_of_limit for fleet in fleets], [_name(fleet) for fleet in fleets]
        chart.points(name, [cost(fleet) for fleet in fleets], shares, notes, color=color, shape=shape, size=size)

    costs = (
        Axis("Cost a month", lambda dollars: f"${dollars:,.0f}", from_zero=False)
        if priced
        else Axis("GPUs", from_zero=False, whole=True)
    )
    chart = Chart(costs, Axis("Latency, of its limit", words.percent, log_from_ratio=4))
    measured = sorted(
        (
            fleet
            for fleet in around.fleets
            if fleet.share_of_limit < _FAR_OVER or (fleet == around.chosen and fleet.share_of_limit < math.inf)
        ),
        key=lambda fleet: (cost(fleet), fleet.share_of_limit),
    )
    frontier: list[TriedFleet] = []
    for fleet in measured:
        if not frontier or fleet.share_of_limit < frontier[-1].share_of_limit:
            frontier.append(fleet)
    chart.line(
        "Frontier",
        [cost(fleet) for fleet in frontier],
        [fleet.share_of_limit for fleet in frontier],
        color="muted",
        width=1.5,
        hover=False,
    )
    for verdict, (name, shape) in _MARKS.items():
        plot(name, [fleet for fleet in measured if fleet.verdict == verdict], verdict, shape)
    if around.chosen in measured:
        plot("Recommended" if plan.best else "Closest", [around.chosen], "ink", "ring", 18)
    chart.level(1, "The limit")
    caption = "Each mark is one fleet, placed by whichever latency is nearest its limit, or furthest over it."
    if abandoned := [cost(fleet) for fleet in around.fleets if fleet not in measured]:
        chart.rug("Far over the limit", abandoned, color="fail")
        caption += (
            f" The ticks along the top are {format_count(len(abandoned), 'fleet')} off the scale, or abandoned early."
        )
    return chart.card("Cost against tail latency", caption)


def grid_section(plan: PlanResult, around: Surroundings) -> Section | None:
    if not around.grids:
        return None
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
    cards = (_grid_card(grid, around.chosen) for grid in around.grids)
    return Section("Replicas", "With more replicas, or fewer", finding, list(cards))


def load_section(lead: Candidate, around: Surroundings) -> Section:
    cards = []
    points = [point for point in around.loads if not point.diverged]
    factors = [point.factor for point in points]
    for position, limit in enumerate(lead.result.all_checks()):
        planned, readings = Reading.of(limit), [Reading.of(point.checks[position]) for point in points]
        chart = Chart(
            Axis("Load, as a multiple of the planned one", lambda factor: f"{factor:g}\N{MULTIPLICATION SIGN}"),
            axis_for(planned),
        )
        # An interval is that of the whole run, not of its worst window.
        chart.whiskers(factors, [None if lead.result.scenario.slo.window else reading.interval for reading in readings])
        chart.line("Simulated", factors, [reading.value for reading in readings], dots=True)
        chart.level(planned.limit or 0, f"Limit, {planned.limit_text}")
        chart.mark(1, "Planned")
        if lead.headroom and lead.headroom != 1:
            chart.mark(lead.headroom, f"Passes up to {lead.headroom:g}\N{MULTIPLICATION SIGN}", color="series-3")
        cards.append(chart.card(words.capital(words.limit(limit.name))))
    which = "recommended" if lead.role == "best" else "closest"
    finding = f"The {which} fleet under lighter and heavier traffic, with 95% intervals."
    if lead.result.scenario.slo.spare:
        finding += " The curves have every replica up; the load that it passes at allows for the spares."
    if diverged := [point.factor for point in around.loads if point.diverged]:
        finding += f" From {min(diverged):g} times the load it cannot keep up."
    return Section("Load", "If the traffic changes", finding, blocks.columns(cards))


def _name(fleet: TriedFleet) -> str:
    counts = " + ".join(f"{count:,} {role}" for count, role in zip(fleet.replicas, _roles(fleet), strict=True))
    return ", ".join(filter(None, [counts, _hardware(fleet)]))


def _roles(fleet: TriedFleet) -> tuple[str, ...]:
    return ("prefill", "decode") if len(fleet.replicas) == 2 else ("replica" + "s" * (fleet.replicas[0] > 1),)


def _hardware(fleet: TriedFleet) -> str:
    pools = " + ".join(
        dict.fromkeys(f"{gpu.upper()} at tp {tp}" for gpu, tp in zip(fleet.gpu, fleet.tp, strict=True) if gpu)
    )
    budget = fleet.max_num_batched_tokens
    return f"{pools}, {budget:,} tokens a step" if budget else pools


def _grid_card(grid: Sequence[TriedFleet], chosen: TriedFleet | None) -> Html:
    is_split = len(grid[0].replicas) == 2
    rows: dict[int, list[TriedFleet]] = {}
    for fleet in grid:
        rows.setdefault(fleet.replicas[0] if is_split else 0, []).append(fleet)
    across = [fleet.replicas[-1] for fleet in next(iter(rows.values()))]
    corner = tag("td") if is_split else None
    head = [
        tag("tr", corner, tag("th", "Decode replicas" if is_split else "Replicas", colspan=len(across))),
        tag("tr", tag("th", "Prefill") if is_split else None, (tag("th", f"{count:,}") for count in across)),
    ]
    body = (
        tag("tr", tag("th", f"{count:,}") if is_split else None, (_cell(fleet, fleet == chosen) for fleet in fleets))
        for count, fleets in rows.items()
    )
    return blocks.card(
        "Separate prefill and decode pools" if is_split else "One pool for prefill and decode",
        tag("div.scrolls", tag("table.heat", tag("thead", head), tag("tbody", body))),
        caption=[
            words.capital(_hardware(grid[0])) + ". " if _hardware(grid[0]) else None,
            "The outlined cell is this page's fleet." * (chosen in grid),
        ],
    )


def _cell(fleet: TriedFleet, is_chosen: bool) -> Html:
    share = fleet.share_of_limit
    strength = min(abs(math.log(max(share, 1e-9))) / math.log(_FULL_COLOR_RATIO), 1)
    cost = (
        phrases.dollars(fleet.cost_per_hour * HOURS_PER_MONTH)
        if fleet.cost_per_hour
        else format_count(fleet.gpus, "GPU")
    )
    return tag(
        f"td.{fleet.verdict}" + ".chosen" * is_chosen,
        tag("strong", blocks.sign(fleet.verdict), " ", words.percent(share) if share < _FAR_OVER else "far over"),
        tag("small", cost),
        style=f"--strength:{12 + 36 * strength:.0f}%",
        title=f"{_name(fleet)}: {fleet.verdict}",
    )
