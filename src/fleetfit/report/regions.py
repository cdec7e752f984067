"""The report of `regions`: what to rent in each region, where the traffic goes, and the replays that test it."""

import math
import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.deploy.launch import by_title
from fleetfit.planning.regions.capacity import TRAVELLING
from fleetfit.planning.regions.results import Confirmation, PoolPlan, RegionPlan, RegionsResult, Route
from fleetfit.report import phrases, sections
from fleetfit.report.blocks import (
    Badge,
    Block,
    Blocks,
    Card,
    Column,
    Columns,
    Command,
    Context,
    Fact,
    Folded,
    Headline,
    Lead,
    Line,
    PageOnly,
    Section,
    Sparkline,
    Table,
    Term,
    Text,
    left,
    on_page,
)
from fleetfit.report.charts import Axis, Chart, NamedAxis, series_style, to_the_end
from fleetfit.report.sections import Judged
from fleetfit.simulation.fleet import Purchase
from fleetfit.units import HOURS_PER_MONTH, format_count, format_ms, format_number

_MAX_BARS = 24
_MAX_HOSTS_PRINTED = 4
_TICK_HOURS = (1, 3, 6, 12, 24, 48, 168)
_MAX_TICKS = 7


def report(plan: RegionsResult) -> Blocks:
    limits = ", ".join(plan.scenario.slo.limits)
    context = Context(f"Serving {phrases.server(plan.scenario)} under {limits}, round trips included")
    if plan.regions:
        yield from _answer(plan)
        yield context
        yield Card(_pools_table(plan), title="What to rent")
        yield from sections.bill(
            [(each.name, _purchase(pool)) for each in plan.regions for pool in each.pools], "region"
        )
        yield PageOnly(_hour_by_hour(plan))
        yield _routes(plan)
        yield _replays(plan)
    else:
        title = Term("No plan.", "No placement serves all the demand")
        yield Headline(title, "bad", status=on_page(Badge("fail", "No plan")))
        # The reason ends with the blockers, which get a line each.
        yield Lead(plan.reason.removesuffix(" ".join(plan.blockers)).strip())
        yield PageOnly([context])
        yield from (Line(f"  {blocker}") for blocker in plan.blockers)
    yield PageOnly(_capacities(plan))
    pools = [pool for region in plan.regions for pool in region.pools]
    yield from sections.launch(
        {title: command for pool in pools for title, command in by_title(pool.launch_commands, pool.gpu).items()}
    )
    yield from sections.remarks(plan.warnings, plan.notes, plan.assumptions)


def _answer(plan: RegionsResult) -> Blocks:
    passes, cost, alone = plan.verdict == "pass", phrases.dollars(plan.cost_per_month), plan.standalone_cost_per_month
    used = format_count(sum(1 for region in plan.regions if region.gpus), "region")
    yield Headline(
        f"{cost} a month, for up to {format_count(plan.peak_gpus or 0, 'GPU')} in {used}"
        f"{', surviving the loss of any one' if plan.survive_region_loss else ''}",
        "good" if passes else "bad",
        status=on_page(Badge(plan.verdict, "Every replay passes" if passes else "Not every replay passes")),
    )
    yield Lead(_against_standalone(plan))
    reserved = sum(region.reserved_gpus for region in plan.regions)
    yield PageOnly(
        [
            Fact("Cost a month", cost, f"{phrases.dollars(alone)} with each region alone" if alone else ""),
            Fact("GPUs at the peak", f"{plan.peak_gpus:,}", f"{reserved:,} of them reserved"),
        ]
    )
    results = (replay.result for region in plan.regions for replay in region.replays)
    result = next(result for result in results if result.model_error == plan.model_error)
    yield sections.model_error([result], *_gpus_with_error(plan))
    yield from sections.bill_with_error(*plan.cost_range_per_month) if plan.model_error else ()
    yield Lead(plan.reason)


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


def _gpus_with_error(plan: RegionsResult) -> Iterator[Fact]:
    if plan.model_error is None:
        return
    (low, high), (least, most) = plan.gpus_range, map(phrases.dollars, plan.cost_range_per_month)
    if high is None:
        detail = f"from about {low:,} GPUs and {least} a month to out of reach with this routing"
    else:
        gpus = f"still {format_count(high, 'GPU')}" if low == high else f"about {low:,} to {high:,} GPUs"
        detail = f"{gpus}, {least if least == most else f'{least} to {most}'} a month"
    yield Fact("GPUs, with error", phrases.gpu_range(low, high), Term(detail, "at the peak"), line="so {detail}")


def _pools_table(plan: RegionsResult) -> Table:
    """Each pool has a row. What belongs to its whole region stands in the region's first row."""
    header: list[Column | Text] = [
        *(left("region"), left("pool"), "GPUs", "reserved", "quota", "a month"),
        Column("all its pools", page_only=True),
        Term("alone", "sized alone"),
        Column("verdict", left=True, page_only=True),
        left("GPUs by hour"),
    ]
    most = max(pool.gpus for region in plan.regions for pool in region.pools)
    hours_per_bar = math.ceil(plan.hours / _MAX_BARS)
    rows: list[list[Text]] = []
    for region in plan.regions:
        of_region: list[Text] = [
            phrases.dollars(region.cost_per_month) if len(region.pools) > 1 else "",
            phrases.dollars(region.standalone_cost_per_month),
            Badge(region.verdict),
        ]
        if not region.pools:
            rows.append([region.name, "none", "0", "", "", "-", *of_region])
        for position, pool in enumerate(region.pools):
            peaks = (max(pool.gpus_by_hour[at : at + hours_per_bar]) for at in range(0, plan.hours, hours_per_bar))
            rows.append(
                [
                    "" if position else region.name,
                    f"{pool.gpu} ({pool.parallelism})",
                    phrases.count_range(min(pool.gpus_by_hour), max(pool.gpus_by_hour)),
                    f"{pool.reserved_gpus:,}",
                    "-" if pool.quota is None else f"{pool.quota:,}",
                    phrases.dollars(pool.cost_per_month),
                    *(["", "", ""] if position else of_region),
                    Sparkline([math.ceil(8 * gpus / most) for gpus in peaks]),
                ]
            )
    return Table(header, rows)


def _routes(plan: RegionsResult) -> Section:
    origins = dict.fromkeys(route.origin for route in plan.routes)
    header = [left("users in"), left("are served in")]
    table = Table(header, [[origin, _hosts(plan.routes, origin)] for origin in origins])
    blocks: list[Block] = [Card(table, caption="Shares of each region's requests over all hours, with the round trip.")]
    if plan.failover_routes:
        moves = [
            [lost, origin, _hosts(routes, origin)]
            for lost, routes in plan.failover_routes.items()
            for origin in origins
        ]
        blocks.append(PageOnly([Card(Table([left("lost"), *header], moves), title="If a region is lost")]))
    finding = "No request leaves its region."
    if away := sum(sum(route.rates_per_s) for route in plan.routes if route.origin != route.region):
        share = away / sum(sum(route.rates_per_s) for route in plan.routes)
        finding = f"{_share(share)} of requests leave their region."
    return Section("Routes", "Where the traffic goes", blocks, finding)


def _hosts(routes: Sequence[Route], origin: str) -> Text:
    """List the regions that serve one region's users. The terminal sums up all but the largest."""
    own = sorted((route for route in routes if route.origin == origin), key=lambda route: -route.share)
    hosts = [
        f"{route.region} {_share(route.share)}" + f" ({format_ms(route.round_trip_ms)})" * bool(route.round_trip_ms)
        for route in own
    ]
    rest = own[_MAX_HOSTS_PRINTED:]
    others = [f"{len(rest)} more {_share(sum(route.share for route in rest))}"] if rest else []
    return Term(", ".join(hosts[:_MAX_HOSTS_PRINTED] + others), ", ".join(hosts))


def _share(share: float) -> str:
    return "<1%" if share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _replays(plan: RegionsResult) -> Section:
    replays = [(region.name, replay) for region in plan.regions for replay in region.replays]
    header: list[Column | Text] = [
        *(left("replayed"), left("pool"), left(_hour_title(plan)), "replicas", "requests/s", "round trip"),
        *(left("tightest limit"), left("")),
    ]
    rows: list[list[Text]] = [
        [
            region_name,
            replay.gpu,
            f"{replay.hour}{f', {replay.lost_region} lost' if replay.lost_region else ''}",
            f"{replay.replicas:,}",
            format_number(replay.rate_per_s),
            format_ms(replay.round_trip_ms),
            _tightest_limit(replay),
            sections.badge(replay.verdict, replay.result),
        ]
        for region_name, replay in replays
    ]
    caption = "The longest round trip that a pool serves in that hour is added to every request's TTFT and total time."
    commands = "\n".join(shlex.join(["fleetfit", "replay", *replay.flags]) for _, replay in replays)
    folded = Folded([Command("", commands)], summary="These replays, as commands")
    finding = "Each pool was replayed in its region's busiest hour, and in the hour in which it is fullest."
    if plan.repairs:
        finding += f" Misses led to {format_count(plan.repairs, 'repair')} of the plan."
    blocks = [Card(Table(header, rows), caption=caption), PageOnly([folded])]
    return Section("Replays", "The replays that test it", blocks, finding)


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


def _hour_by_hour(plan: RegionsResult) -> Blocks:
    step = next(step for step in _TICK_HOURS if plan.hours <= step * _MAX_TICKS)
    ticks: dict[float, str] = {hour: str(hour) for hour in range(0, plan.hours + 1, step)}
    hours = NamedAxis(phrases.capital(_hour_title(plan)), ticks, lambda hour: f"hour {hour:g}", margin=0)
    rates, gpus = Axis("Requests a second"), Axis("GPUs", whole=True)
    rows = [
        Columns([_traffic_chart(plan, region, Chart(hours, rates)), _gpu_chart(plan, region, Chart(hours, gpus))])
        for region in plan.regions
    ]
    finding = "Whose requests each region serves, against what its own users send; and what it rents."
    if plan.time_zone is None:
        finding += " Hour 0 is the same moment in every region. The file gives no time_zone for it."
    yield Section("Hours", "Each region, hour by hour", rows, finding)


def _traffic_chart(plan: RegionsResult, region: RegionPlan, chart: Chart) -> Card:
    edges, names = range(plan.hours + 1), [other.name for other in plan.regions]
    routes = [route for route in plan.routes if route.region == region.name]
    for route in sorted(routes, key=lambda route: route.origin != region.name):
        color = series_style(names.index(route.origin))["color"]
        chart.area(f"From {route.origin}", edges, to_the_end(route.rates_per_s), color=color)
    if region.pools:
        capacity = [sum(pool.capacity_per_s[hour] for pool in region.pools) for hour in range(plan.hours)]
        chart.line("Capacity", edges, to_the_end(capacity), color="muted", width=1.3, steps=True)
    chart.line("Own demand", edges, to_the_end(region.demand_per_s), color="ink", dash="dash", width=1.5, steps=True)
    return Card(chart, title=f"{region.name}: traffic")


def _gpu_chart(plan: RegionsResult, region: RegionPlan, chart: Chart) -> Card:
    edges = range(plan.hours + 1)
    gpu_types = list(dict.fromkeys(pool.gpu for other in plan.regions for pool in other.pools))
    for kind, is_reserved in (("reserved", True), ("on demand", False)):
        for pool in region.pools:
            counts = [pool.reserved_gpus if is_reserved else count - pool.reserved_gpus for count in pool.gpus_by_hour]
            if any(counts):
                color = series_style(2 * gpu_types.index(pool.gpu) + (not is_reserved))["color"]
                chart.area(f"{pool.gpu}, {kind}", edges, to_the_end(counts), color=color)
    chart.line("In all", edges, to_the_end(region.gpus_by_hour), color="ink", width=1.3, steps=True)
    return Card(chart, title=f"{region.name}: GPUs")


def _capacities(plan: RegionsResult) -> Blocks:
    """Chart what each kind of pool carries by its size, with a line for each round trip."""
    per_gpu, cards = Axis("Requests a second for each GPU"), []
    for gpu, parallelism in {capacity.gpu: capacity.parallelism for capacity in plan.capacities}.items():
        chart = Chart(Axis("Replicas in the pool", whole=True), per_gpu)
        for index, capacity in enumerate(each for each in plan.capacities if each.gpu == gpu):
            sizes = zip(capacity.replicas, capacity.rates_per_s, strict=True)
            rates = [rate / count / capacity.gpus_per_replica for count, rate in sizes]
            trip_ms = capacity.round_trip_ms
            name = f"Round trips up to {format_ms(trip_ms)}" if trip_ms else "No round trip"
            chart.line(name, capacity.replicas, rates, dots=True, **series_style(index))
        cards.append(Card(chart, title=f"{gpu} ({parallelism})"))
    finding = "Each point was simulated. Where lines coincide, a round trip costs no capacity, as another limit binds."
    if cards:
        yield Section("Capacity", "What a pool can carry within the SLO", [Columns(cards)], finding)
