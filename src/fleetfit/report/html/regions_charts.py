"""The charts of a regional plan: each region hour by hour, and what a pool can carry."""

from collections.abc import Sequence

from fleetfit.planning.regions.results import RegionPlan, RegionsResult
from fleetfit.report.html import blocks
from fleetfit.report.html.axes import Axis, NamedAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.markup import Html
from fleetfit.units import format_ms

_TICK_HOURS = (1, 3, 6, 12, 24, 48, 168)
_MOST_TICKS = 7


def hours_section(plan: RegionsResult) -> Section:
    step = next(step for step in _TICK_HOURS if plan.hours <= step * _MOST_TICKS)
    ticks: dict[float, str] = {hour: str(hour) for hour in range(0, plan.hours + 1, step)}
    hours = NamedAxis("Hour", ticks, lambda hour: f"hour {hour:g}", margin=0)
    rates, gpus = Axis("Requests a second"), Axis("GPUs", whole=True)
    charts = [
        (region.name, _traffic_chart(plan, region, hours, rates), _gpu_chart(plan, region, hours, gpus))
        for region in plan.regions
    ]
    rows: list[Html] = [
        blocks.columns(traffic.card(f"{name}: traffic"), rented.card(f"{name}: GPUs"))
        for name, traffic, rented in charts
    ]
    finding = "Whose requests each region serves, against what its own users send; and what it rents."
    return Section("Hours", "Each region, hour by hour", finding, rows)


def _traffic_chart(plan: RegionsResult, region: RegionPlan, hours: Axis, rates: Axis) -> Chart:
    chart, edges = Chart(hours, rates), range(plan.hours + 1)
    names = [other.name for other in plan.regions]
    routes = [route for route in plan.routes if route.region == region.name]
    for route in sorted(routes, key=lambda route: route.origin != region.name):
        color = series_style(names.index(route.origin))["color"]
        chart.area(f"From {route.origin}", edges, _to_the_end(route.rates_per_s), color=color)
    if region.pools:
        capacity = [sum(pool.capacity_per_s[hour] for pool in region.pools) for hour in range(plan.hours)]
        chart.line("Capacity", edges, _to_the_end(capacity), color="muted", width=1.3, steps=True)
    chart.line("Own demand", edges, _to_the_end(region.demand_per_s), color="ink", dash="dash", width=1.5, steps=True)
    return chart


def _gpu_chart(plan: RegionsResult, region: RegionPlan, hours: Axis, gpus: Axis) -> Chart:
    chart, edges = Chart(hours, gpus), range(plan.hours + 1)
    types = list(dict.fromkeys(pool.gpu for other in plan.regions for pool in other.pools))
    for kind, is_reserved in (("reserved", True), ("on demand", False)):
        for pool in region.pools:
            counts = [pool.reserved_gpus if is_reserved else count - pool.reserved_gpus for count in pool.gpus_by_hour]
            if any(counts):
                color = series_style(2 * types.index(pool.gpu) + (not is_reserved))["color"]
                chart.area(f"{pool.gpu}, {kind}", edges, _to_the_end(counts), color=color)
    chart.line("In all", edges, _to_the_end(region.gpus_by_hour), color="ink", width=1.3, steps=True)
    return chart


def capacity_section(plan: RegionsResult) -> Section | None:
    per_gpu = Axis("Requests a second for each GPU")
    charts: dict[str, Chart] = {}
    drawn: dict[str, int] = {}
    for capacity in plan.capacities:
        title = f"{capacity.gpu} (tp {capacity.tp})"
        chart = charts.setdefault(title, Chart(Axis("Replicas in the pool", whole=True), per_gpu))
        drawn[title] = drawn.get(title, -1) + 1
        rates = [
            rate / count / capacity.tp for count, rate in zip(capacity.replicas, capacity.rates_per_s, strict=True)
        ]
        name = f"Round trips up to {format_ms(capacity.round_trip_ms)}" if capacity.round_trip_ms else "No round trip"
        chart.line(name, capacity.replicas, rates, dots=True, **series_style(drawn[title]))
    if not charts:
        return None
    finding = "Each point was simulated. Where lines coincide, a round trip costs no capacity, as another limit binds."
    cards = (chart.card(title) for title, chart in charts.items())
    return Section("Capacity", "What a pool can carry within the SLO", finding, blocks.columns(*cards))


def _to_the_end(by_hour: Sequence[float]) -> list[float]:
    """The last hour's step needs a point at its end."""
    return [*by_hour, by_hour[-1]]
