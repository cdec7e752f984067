"""The report of `regions`: what to rent in each region, where the traffic goes, and the replays that test it."""

import math
import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.deploy import by_title
from fleetfit.planning.regions.capacity import TRAVELLING
from fleetfit.planning.regions.plan import Confirmation, PoolPlan, RegionPlan, RegionsResult, Route
from fleetfit.report import phrases, sections, ui
from fleetfit.report.charts import Axis, Chart, NamedAxis, series_color, series_style
from fleetfit.report.sections import Judged
from fleetfit.simulation.pricing import Purchase
from fleetfit.units import HOURS_PER_MONTH, format_count, format_ms, format_number

_MAX_BARS = 24
_MAX_HOSTS_PRINTED = 4
_TICK_HOURS = (1, 3, 6, 12, 24, 48, 168)
_MAX_TICKS = 7


def report(plan: RegionsResult) -> ui.Blocks:
    limits = ", ".join(plan.scenario.slo.limits)
    context = ui.Context(f"Serving {phrases.server(plan.scenario)} under {limits}, round trips included")
    if plan.regions:
        yield from _answer(plan)
        yield context
        yield ui.Card(ui.Table.of(list(_pool_rows(plan))), title="What to rent")
        bought = [(region.name, _purchase(pool)) for region in plan.regions for pool in region.pools]
        yield from sections.bill(bought, "region")
        yield ui.PageOnly(_hour_by_hour(plan))
        yield _routes(plan)
        yield _replays(plan)
    else:
        yield sections.no_plan("No placement serves all the demand")
        # The reason ends with the blockers, which get a line each.
        yield ui.Lead(plan.reason.removesuffix(" ".join(plan.blockers)).strip())
        yield ui.PageOnly(context)
        yield from (ui.Line(f"  {blocker}") for blocker in plan.blockers)
    yield ui.PageOnly(_capacities(plan))
    commands = (by_title(pool.launch_commands, pool.gpu) for region in plan.regions for pool in region.pools)
    yield from sections.launch({title: command for each in commands for title, command in each.items()})
    yield from sections.remarks(plan.warnings, plan.notes, plan.assumptions)


def _answer(plan: RegionsResult) -> ui.Blocks:
    passes, cost, alone = plan.verdict == "pass", phrases.dollars(plan.cost_per_month), plan.standalone_cost_per_month
    used = format_count(sum(1 for region in plan.regions if region.gpus), "region")
    title = f"{cost} a month, for up to {format_count(plan.peak_gpus or 0, 'GPU')} in {used}"
    title += ", surviving the loss of any one" * plan.survive_region_loss
    status = ui.Badge(plan.verdict, "Every replay passes" if passes else "Not every replay passes")
    yield ui.Headline(title, "good" if passes else "bad", ui.on_page(status))
    yield ui.Lead(_against_standalone(plan))
    reserved = sum(region.reserved_gpus for region in plan.regions)
    against = f"{phrases.dollars(alone)} with each region alone" if alone else ""
    yield ui.PageOnly(ui.Fact("Cost a month", cost, against))
    yield ui.PageOnly(ui.Fact("GPUs at the peak", f"{plan.peak_gpus:,}", f"{reserved:,} of them reserved"))
    results = (replay.result for region in plan.regions for replay in region.replays)
    result = next(result for result in results if result.model_error == plan.model_error)
    yield sections.model_error([result], *_gpus_with_error(plan))
    yield from sections.bill_with_error(*plan.cost_range_per_month) if plan.model_error else ()
    yield ui.Lead(plan.reason)


def _purchase(pool: PoolPlan) -> Purchase:
    return Purchase(
        gpu=pool.gpu,
        peak_gpus=pool.gpus,
        reserved_gpus=pool.reserved_gpus,
        on_demand_gpu_hours_per_month=(fmean(pool.gpus_by_hour) - pool.reserved_gpus) * HOURS_PER_MONTH,
        cost_per_month=pool.cost_per_month,
        on_demand_price=pool.on_demand_price,
        reserved_price=pool.reserved_price,
    )


def _hour_title(plan: RegionsResult) -> str:
    return f"hour ({plan.time_zone})" if plan.time_zone else "hour"


def _against_standalone(plan: RegionsResult) -> str:
    cost, alone = plan.cost_per_month or 0, plan.standalone_cost_per_month
    if alone is None:
        unable = [region.name for region in plan.regions if region.standalone_cost_per_month is None]
        return f"Sizing each region alone is not possible: {', '.join(unable)} cannot do without the others."
    opening = f"Sizing each region alone{', which survives no loss,' if plan.survive_region_loss else ''} costs"
    if abs(alone - cost) < 0.5:
        return f"{opening} the same."
    # Large sums are shown in whole dollars, and the three must add up.
    difference = round(alone) - round(cost) if cost >= 1_000 else alone - cost
    change = f"{phrases.dollars(abs(difference))} ({abs(1 - cost / alone):.0%})"
    return f"{opening} {phrases.dollars(alone)}: this plan {'saves' if cost < alone else 'adds'} {change}."


def _gpus_with_error(plan: RegionsResult) -> Iterator[ui.Fact]:
    if plan.model_error is None:
        return
    (low, high), (least, most) = plan.gpus_range, map(phrases.dollars, plan.cost_range_per_month)
    if high is None:
        detail = f"from about {low:,} GPUs and {least} a month to out of reach with this routing"
    else:
        gpus = f"still {format_count(high, 'GPU')}" if low == high else f"about {low:,} to {high:,} GPUs"
        detail = f"{gpus}, {least if least == most else f'{least} to {most}'} a month"
    yield ui.Fact("GPUs, with error", phrases.error_span(low, high), ui.Term(detail, "at the peak"), line="so {detail}")


def _pool_rows(plan: RegionsResult) -> Iterator[ui.Row]:
    """What belongs to a pool's whole region stands in the region's first row."""
    most = max(pool.gpus for region in plan.regions for pool in region.pools)
    hours_per_bar = math.ceil(plan.hours / _MAX_BARS)
    for region in plan.regions:
        total = phrases.dollars(region.cost_per_month) if len(region.pools) > 1 else ""
        name: ui.Row = {ui.left("region"): region.name}
        whole: ui.Row = {
            ui.Column("all its pools", page_only=True): total,
            ui.Term("alone", "sized alone"): phrases.dollars(region.standalone_cost_per_month),
            ui.Column("verdict", left=True, page_only=True): ui.Badge(region.verdict),
        }
        if not region.pools:
            yield {**name, ui.left("pool"): "none", "GPUs": "0", "a month": "-", **whole}
        for pool in region.pools:
            peaks = (max(pool.gpus_by_hour[at : at + hours_per_bar]) for at in range(0, plan.hours, hours_per_bar))
            yield {
                **name,
                ui.left("pool"): f"{pool.gpu} ({pool.parallelism})",
                "GPUs": phrases.span(min(pool.gpus_by_hour), max(pool.gpus_by_hour)),
                "reserved": f"{pool.reserved_gpus:,}",
                "quota": "-" if pool.quota is None else f"{pool.quota:,}",
                "a month": phrases.dollars(pool.cost_per_month),
                **whole,
                ui.left("GPUs by hour"): ui.Sparkline([math.ceil(8 * gpus / most) for gpus in peaks]),
            }
            name, whole = {}, {}


def _routes(plan: RegionsResult) -> ui.Section:
    origins = dict.fromkeys(route.origin for route in plan.routes)
    header = [ui.left("users in"), ui.left("are served in")]
    table = ui.Table(header, [[origin, _hosts(plan.routes, origin)] for origin in origins])
    blocks: list[ui.Block] = [
        ui.Card(table, caption="Shares of each region's requests over all hours, with the round trip.")
    ]
    if failovers := plan.failover_routes:
        moves = [[lost, each, _hosts(routes, each)] for lost, routes in failovers.items() for each in origins]
        blocks.append(ui.PageOnly(ui.Card(ui.Table([ui.left("lost"), *header], moves), title="If a region is lost")))
    finding = "No request leaves its region."
    if away := sum(sum(route.rates_per_s) for route in plan.routes if route.origin != route.region):
        share = away / sum(sum(route.rates_per_s) for route in plan.routes)
        finding = f"{_share(share)} of requests leave their region."
    return ui.Section("Routes", "Where the traffic goes", blocks, finding)


def _hosts(routes: Sequence[Route], origin: str) -> ui.Text:
    """List the regions that serve one region's users. The terminal sums up all but the largest."""
    own = sorted((route for route in routes if route.origin == origin), key=lambda route: -route.share)
    hosts = [
        f"{route.region} {_share(route.share)}" + f" ({format_ms(route.round_trip_ms)})" * bool(route.round_trip_ms)
        for route in own
    ]
    rest = own[_MAX_HOSTS_PRINTED:]
    others = [f"{len(rest)} more {_share(sum(route.share for route in rest))}"] if rest else []
    return ui.Term(", ".join(hosts[:_MAX_HOSTS_PRINTED] + others), ", ".join(hosts))


def _share(share: float) -> str:
    return "<1%" if share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _replays(plan: RegionsResult) -> ui.Section:
    replays = [(region.name, replay) for region in plan.regions for replay in region.replays]
    rows: list[ui.Row] = [
        {
            ui.left("replayed"): region_name,
            ui.left("pool"): replay.gpu,
            ui.left(_hour_title(plan)): f"{replay.hour}{f', {replay.lost_region} lost' if replay.lost_region else ''}",
            "replicas": f"{replay.replicas:,}",
            "requests/s": format_number(replay.rate_per_s),
            "round trip": format_ms(replay.round_trip_ms),
            ui.left("tightest limit"): _tightest_limit(replay),
            ui.left(""): sections.badge(replay.verdict, replay.result),
        }
        for region_name, replay in replays
    ]
    caption = "The longest round trip that a pool serves in that hour is added to every request's TTFT and total time."
    commands = "\n".join(shlex.join(["fleetfit", "replay", *replay.flags]) for _, replay in replays)
    folded = ui.Folded(ui.Command("", commands), "These replays, as commands")
    finding = "Each pool was replayed in its region's busiest hour, and in the hour in which it is fullest."
    if plan.repairs:
        finding += f" Misses led to {format_count(plan.repairs, 'repair')} of the plan."
    blocks = [ui.Card(ui.Table.of(rows), caption=caption), ui.PageOnly(folded)]
    return ui.Section("Replays", "The replays that test it", blocks, finding)


def _tightest_limit(replay: Confirmation) -> str:
    """Latencies are as the farthest users see them."""
    check = replay.result.binding_check()
    if not replay.result.stable:
        return "cannot keep up"
    if isinstance(check, RejectionCheck):
        return f"{check.name} {Judged.of(check).value_text} of {Judged.of(check).limit_text}"
    trip_ms = replay.round_trip_ms if check.metric in TRAVELLING else 0
    value = phrases.latency(check.share_of_limit * check.limit_ms + trip_ms)
    return f"{check.name} {value} of {format_ms(check.limit_ms + trip_ms)}"


def _hour_by_hour(plan: RegionsResult) -> ui.Blocks:
    step = next(step for step in _TICK_HOURS if plan.hours <= step * _MAX_TICKS)
    ticks: dict[float, str] = {hour: str(hour) for hour in range(0, plan.hours + 1, step)}
    hours = NamedAxis(phrases.capital(_hour_title(plan)), ticks, lambda hour: f"hour {hour:g}", margin=0)
    rates, gpus = Axis("Requests a second"), Axis("GPUs", whole=True)
    rows = [
        ui.Columns([_traffic_chart(plan, region, Chart(hours, rates)), _gpu_chart(plan, region, Chart(hours, gpus))])
        for region in plan.regions
    ]
    finding = "Whose requests each region serves, against what its own users send; and what it rents."
    if plan.time_zone is None:
        finding += " Hour 0 is the same moment in every region. The file gives no time_zone for it."
    yield ui.Section("Hours", "Each region, hour by hour", rows, finding)


def _traffic_chart(plan: RegionsResult, region: RegionPlan, chart: Chart) -> ui.Card:
    edges, names = range(plan.hours + 1), [other.name for other in plan.regions]
    routes = [route for route in plan.routes if route.region == region.name]
    for route in sorted(routes, key=lambda route: route.origin != region.name):
        color = series_color(names.index(route.origin))
        chart.area(f"From {route.origin}", edges, route.rates_per_s, color)
    if region.pools:
        capacity = [sum(pool.capacity_per_s[hour] for pool in region.pools) for hour in range(plan.hours)]
        chart.line("Capacity", edges, capacity, "muted", width=1.3, steps=True)
    chart.line("Own demand", edges, region.demand_per_s, "ink", dash="dash", width=1.5, steps=True)
    return ui.Card(chart, title=f"{region.name}: traffic")


def _gpu_chart(plan: RegionsResult, region: RegionPlan, chart: Chart) -> ui.Card:
    edges = range(plan.hours + 1)
    gpu_types = list(dict.fromkeys(pool.gpu for other in plan.regions for pool in other.pools))
    for kind, is_reserved in (("reserved", True), ("on demand", False)):
        for pool in region.pools:
            counts = [pool.reserved_gpus if is_reserved else count - pool.reserved_gpus for count in pool.gpus_by_hour]
            if any(counts):
                color = series_color(2 * gpu_types.index(pool.gpu) + (not is_reserved))
                chart.area(f"{pool.gpu}, {kind}", edges, counts, color)
    chart.line("In all", edges, region.gpus_by_hour, "ink", width=1.3, steps=True)
    return ui.Card(chart, title=f"{region.name}: GPUs")


def _capacities(plan: RegionsResult) -> ui.Blocks:
    """Chart what each kind of pool carries by its size, with a line for each round trip."""
    per_gpu, cards = Axis("Requests a second for each GPU"), []
    for gpu, parallelism in {capacity.gpu: capacity.parallelism for capacity in plan.capacities}.items():
        chart = Chart(Axis("Replicas in the pool", whole=True), per_gpu)
        for index, capacity in enumerate(each for each in plan.capacities if each.gpu == gpu):
            sizes = zip(capacity.replicas, capacity.rates_per_s, strict=True)
            rates = [rate / count / capacity.parallelism.gpus for count, rate in sizes]
            trip_ms = capacity.round_trip_ms
            name = f"Round trips up to {format_ms(trip_ms)}" if trip_ms else "No round trip"
            chart.line(name, capacity.replicas, rates, dots=True, **series_style(index))
        cards.append(ui.Card(chart, title=f"{gpu} ({parallelism})"))
    finding = "Each point was simulated. Where lines coincide, a round trip costs no capacity, as another limit binds."
    if cards:
        yield ui.Section("Capacity", "What a pool can carry within the SLO", ui.Columns(cards), finding)
