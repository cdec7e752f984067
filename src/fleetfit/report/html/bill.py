"""A fleet that changes size, a plan's schedule, and what else bears on the bill."""

from msgspec.structs import replace

from fleetfit.planning.results import Candidate, PlanResult, Schedule
from fleetfit.report import bill as sentences
from fleetfit.report import phrases
from fleetfit.report.alternatives import routing_lines
from fleetfit.report.html import blocks, limits, words
from fleetfit.report.html.axes import Axis, TimeAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart
from fleetfit.report.html.markup import Content, Html
from fleetfit.simulation.billing import ScalingFigures
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_number

_MAX_WINDOW_ROWS = 100
_MAX_SHADED = 300


def schedule_answer(schedule: Schedule, fixed: Candidate, more_tiles: Content) -> Content:
    reserved = sum(purchase.reserved_gpus for purchase in schedule.purchases)
    on_demand = sum(purchase.on_demand_gpu_hours_per_month for purchase in schedule.purchases)
    fixed_cost = (
        schedule.fixed_cost_per_month and f"{phrases.dollars(schedule.fixed_cost_per_month)} for the fixed fleet"
    )
    return [
        blocks.answer(
            sentences.schedule_headline(schedule),
            sentences.saving(schedule, fixed),
            limits.context(schedule.result),
            status=blocks.badge(schedule.verdict, sentences.confirmation(schedule).removesuffix(".")),
        ),
        blocks.tiles(
            blocks.tile("Cost a month", phrases.dollars(schedule.cost_per_month), fixed_cost or "Give --gpu-price"),
            blocks.tile("Reserved GPUs", f"{reserved:,}", f"and {on_demand:,.0f} GPU-hours a month on demand"),
            blocks.tile(
                "The fixed fleet", words.fleet_title(phrases.gpu_count(fixed.result)), phrases.fleet(fixed.result)
            ),
            more_tiles,
            limits.model_tile(schedule.result),
        ),
        limits.limits_card(schedule.result),
    ]


def schedule_section(schedule: Schedule, fixed: Candidate) -> Section:
    periods = schedule.periods
    edges_s = [period.start_s - periods[0].start_s for period in periods] + [sum(period.length_s for period in periods)]
    time = TimeAxis(edges_s[-1])
    time.title = time.title.replace("the first arrival", "the first period began")
    load, gpus = Chart(time, Axis("Requests a second")), Chart(time, Axis("GPUs", whole=True))
    load.line("", edges_s, [period.requests / period.length_s for period in (*periods, periods[-1])], steps=True)
    reserved = sum(purchase.reserved_gpus for purchase in schedule.purchases)
    sizes = [period.gpus for period in (*periods, periods[-1])]
    if reserved:
        gpus.area("Reserved, in use", edges_s, [min(size, reserved) for size in sizes], color="series-1")
    gpus.area("On demand", edges_s, [max(size - reserved, 0) for size in sizes], color="series-2")
    gpus.level(fixed.gpus, "The fixed fleet")
    table = blocks.table(list(map(words.capital, sentences.period_header(schedule))), sentences.period_rows(periods))
    body = [blocks.columns(load.card("Load"), gpus.card("GPUs")), blocks.card("Each period", table)]
    return Section(
        "Schedule", "What to rent, and when", " ".join(map(sentences.purchase_line, schedule.purchases)), body
    )


def scaling_section(result: ReplayResult, start_s: float, run_s: float) -> Section | None:
    """`start_s` is the first arrival, on the trace's clock. `run_s` includes any warm-up."""
    scaling = result.scaling
    if scaling is None:
        return None
    missed = tuple(replace(window, start_s=window.start_s - start_s) for window in scaling.missed_windows)
    scaling = replace(scaling, missed_windows=missed)
    last_s = max(counts[-1].time_s for counts in scaling.replicas.values()) - start_s
    time = TimeAxis(max(run_s, last_s))
    cards = []
    for name, counts in scaling.replicas.items():
        chart = Chart(time, Axis("Replicas", whole=True))
        for window in scaling.missed_windows[:_MAX_SHADED]:
            chart.shade(window.start_s, window.start_s + window.length_s, "Window that misses")
        times_s = [*(max(count.time_s - start_s, 0) for count in counts), time.end_s]
        shown = (*counts, counts[-1])
        chart.line("Paid for", times_s, [count.paid for count in shown], color="series-2", steps=True)
        chart.line("Serving", times_s, [count.serving for count in shown], steps=True)
        cards.append(chart.card(f"{phrases.replica(name).capitalize()}s"))
    finding = " ".join(sentences.scaling_lines(result, scaling))
    return Section("Scaling", "Replicas over time", finding, [cards, _missed_card(scaling)])


def _missed_card(scaling: ScalingFigures) -> Html | None:
    rows = [
        [phrases.clock(window.start_s), f"{window.requests:,}", window.name, phrases.latency(window.value_ms)]
        for window in scaling.missed_windows[:_MAX_WINDOW_ROWS]
    ]
    if not rows:
        return None
    more = "--json has the later ones." if len(scaling.missed_windows) > len(rows) else None
    table = blocks.table(["From", "Requests", "Limit", "Value"], rows, left=(0, 2))
    return blocks.card("Windows that miss", table, caption=more)


def terms_section(plan: PlanResult, best: Candidate) -> Section | None:
    """Whatever of region, nodes, the API's price, spare replicas and routing applies."""
    lines = [f"It is priced in {best.region}."] if best.region else []
    if best.paid_gpus > best.gpus:
        lines.append(f"Whole nodes make it {best.paid_gpus:,} GPUs to pay for, of which {best.gpus:,} are used.")
    if figures := plan.schedule.break_even if plan.schedule else best.break_even:
        lines.append(sentences.break_even_line(figures, "schedule" if plan.schedule else "fleet"))
    lines += [sentences.failover_line(failover, plan.scenario.slo.spare) for failover in plan.failovers]
    lines += routing_lines(plan)
    if not lines:
        return None
    return Section(
        "Bill", "What bears on the bill", None, [blocks.card(None, blocks.bullets(lines)), _api_card(plan, best)]
    )


def _api_card(plan: PlanResult, best: Candidate) -> Html | None:
    figures = best.break_even
    if plan.schedule or figures is None or not (figures.requests_per_s and figures.load_scale and best.cost_per_month):
        return None
    planned = figures.requests_per_s / figures.load_scale
    most = planned * (best.headroom or 1)
    widest = 1.2 * max(most, min(figures.requests_per_s, 5 * most))
    chart = Chart(Axis("Requests a second", format_number), Axis("Cost a month", phrases.dollars))
    chart.line("The API", [0, widest], [0, figures.api_cost_per_month * widest / planned], color="series-2")
    chart.line("This fleet, while it meets the limits", [0, most], [best.cost_per_month] * 2)
    chart.mark(planned, "Planned load")
    return chart.card("Against the API")
