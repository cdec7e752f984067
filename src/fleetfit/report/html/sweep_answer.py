"""The top of a sweep's page: its landmarks, and the point that matters most."""

from collections.abc import Iterator

from fleetfit.planning.points import label
from fleetfit.planning.sweep import RateCurve, SweepResult
from fleetfit.report import phrases
from fleetfit.report.html import blocks, limits
from fleetfit.report.html.markup import Content, Html
from fleetfit.report.html.replay import cost_tile, fleet_headline
from fleetfit.report.points import Points, cheapest_passing, rate_unit
from fleetfit.simulation.results import ReplayResult, has_diverged
from fleetfit.units import format_count, format_ms, format_number


def sweep_answer(sweep: SweepResult, points: Points[ReplayResult]) -> tuple[str, Content]:
    results = [result for _, result in points]
    first, unit = results[0], rate_unit(results[0])
    passing = [(values, result) for values, result in points if result.verdict == "pass"]
    title = f"A sweep over {' and '.join(points[0][0])}"
    sentence = (
        f"{len(passing):,} of {format_count(len(points), 'point')} meet every limit."
        if first.verdict
        else "No limits were set."
    )
    shown, priced = None, first if len({result.cost_per_hour for result in results}) == 1 else None
    if len(sweep.curves) == 1 and passing and (rate := sweep.max_slo_rate):
        reach = "to at least" if sweep.curves[0].max_slo_rate_is_lower_bound else "up to"
        title = f"The limits hold {reach} {format_number(rate)} {unit} a second"
        shown = max(passing, key=lambda point: point[1].throughput.requests_per_s or 0), "the busiest point that passes"
    elif cheapest := cheapest_passing(points):
        title = f"Cheapest that passes: {fleet_headline(cheapest[1])}"
        shown, priced = (cheapest, "the cheapest point that passes"), cheapest[1]
    elif first.verdict:
        nearest = min(points, key=lambda point: (has_diverged(point[1]), point[1].binding_check().share_of_limit))
        shown = nearest, "the point with most to spare" if passing else "the point nearest to passing"
    card = None
    if shown:
        (values, result), why = shown
        sentence += f" At {label(values)}: {limits.what_binds(result)}"
        card = limits.limits_card(result, f"At {label(values)}, {why}")
    fleet = f"{fleet_headline(first)}. " if len(set(map(fleet_headline, results))) == 1 else ""
    servers = phrases.server(*(result.scenario for result in results))
    return title, [
        blocks.answer(title, sentence, f"{fleet}Serving {servers}. The first point has {limits.traffic(first)}."),
        blocks.tiles(
            _landmark_tiles(sweep.curves[0]) if len(sweep.curves) == 1 else None,
            cost_tile(priced) if priced else None,
            limits.model_tile(*results),
        ),
        card,
        _landmarks_card(sweep.curves, unit) if len(sweep.curves) > 1 else None,
    ]


def rate_text(per_s: float | None) -> str:
    return "Not in range" if per_s is None else f"{format_number(per_s)}/s"


def _landmark_tiles(curve: RateCurve) -> Iterator[Html]:
    yield blocks.tile(
        "The knee",
        rate_text(curve.knee_rate),
        f"Where P99 end-to-end time doubles from {format_ms(curve.light_load_p99_ms)}",
    )
    if curve.capacity_rate is not None:
        yield blocks.tile("Capacity", rate_text(curve.capacity_rate), "What it serves when saturated, at any latency")


def _landmarks_card(curves: tuple[RateCurve, ...], unit: str) -> Html:
    rows = [
        [
            label(curve.set),
            rate_text(curve.max_slo_rate) + " or more" * curve.max_slo_rate_is_lower_bound,
            rate_text(curve.knee_rate),
            rate_text(curve.capacity_rate),
        ]
        for curve in curves
    ]
    return blocks.card(
        f"{unit.capitalize()} a second", blocks.table(["", "Limits hold up to", "Knee", "Capacity"], rows)
    )
