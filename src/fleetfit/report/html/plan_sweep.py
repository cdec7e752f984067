"""The page of a sweep of plans."""

from collections.abc import Callable

from fleetfit.planning.points import label, value_text
from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.planning.sweep import SweepResult
from fleetfit.report import phrases
from fleetfit.report.html import blocks, limits, words
from fleetfit.report.html.axes import Axis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.document import Report
from fleetfit.report.html.markup import Content
from fleetfit.report.html.replay import fleet_headline
from fleetfit.report.html.reproduce import notes_section
from fleetfit.report.html.sweep_lines import SweepLines
from fleetfit.report.html.transcript import Transcript
from fleetfit.report.points import (
    rate_unit,
    remarks_of_points,
)
from fleetfit.report.readings import Reading
from fleetfit.units import format_count


def plan_sweep_report(sweep: SweepResult) -> Report:
    points = [(point.set, point.result) for point in sweep.points if isinstance(point.result, PlanResult)]
    results = [plan.best.result for _, plan in points if plan.best]
    lines, remarks = SweepLines(points, rate_unit(results[0]) if results else "requests"), Transcript()
    remarks_of_points(remarks, sweep.points)
    found = sorted(
        ((label(values), plan.best) for values, plan in points if plan.best),
        key=lambda point: point[1].cost_per_hour or point[1].gpus,
    )
    title = f"The cheapest fleet by {' and '.join(lines.keys)}"
    sentence = f"There is a plan at {len(found):,} of {format_count(len(points), 'point')}."
    tiles, cards = [], []
    if found:
        for name, (where, best) in (("Cheapest", found[0]), ("Dearest", found[-1])):
            cost = f"{phrases.dollars(best.cost_per_month)} a month, " if best.cost_per_month else ""
            tiles.append(
                blocks.tile(f"{name} plan", words.fleet_title(phrases.gpu_count(best.result)), f"{cost}at {where}")
            )
        tiles.append(limits.model_tile(*results))
        sentence += f" At {found[-1][0]}: {limits.what_binds(found[-1][1].result)}"
        gpus = _chart(lines, Axis("GPUs", whole=True), lambda best: best.gpus, with_error=True)
        cards.append(
            gpus.card(
                "GPUs needed", (found[0][1].calibrated is not None and "Whiskers span the model's error.") or None
            )
        )
        if all(best.cost_per_month for _, best in found):
            costs = Axis("Cost a month", lambda dollars: f"${dollars:,.0f}")
            cards.append(_chart(lines, costs, lambda best: best.cost_per_month).card("Cost"))
    answer = [
        blocks.answer(title, sentence, f"Serving {phrases.server(*(plan.scenario for _, plan in points))}."),
        blocks.tiles(tiles) if tiles else None,
        blocks.warnings(
            [*(f"At {label(values)}: {plan.reason}" for values, plan in points if not plan.best), *remarks.warnings]
        ),
    ]
    header = [*lines.keys, "Fleet", "A month", "Tightest limit", "95% interval", "Of the limit", "Passes up to"]
    rows = [[*map(value_text, values.values()), *_cells(plan.best)] for values, plan in points]
    assumed = dict.fromkeys(text for _, plan in points for text in plan.assumptions)
    sections = [
        Section("Curves", f"The fleet against {lines.along}", None, blocks.columns(cards)) if cards else None,
        Section(
            "Points", "Every plan", None, blocks.card(None, blocks.table(header, rows, left=range(len(lines.keys) + 1)))
        ),
        notes_section(remarks.notes, list(assumed)),
    ]
    return Report("Sweep of plans", title, answer, sections)


def _chart(
    lines: SweepLines[PlanResult], axis: Axis, read: Callable[[Candidate], float | None], *, with_error: bool = False
) -> Chart:
    chart = Chart(lines.axis(), axis)
    for index, (name, line) in enumerate(lines.lines.items()):
        style, xs = series_style(index), [x for x, _ in line]
        if with_error:
            ranges = [plan.best.gpus_range if plan.best else (None, None) for _, plan in line]
            chart.whiskers(
                xs, [(low, high) if low and high and low < high else None for low, high in ranges], color=style["color"]
            )
        chart.line(
            name or axis.title, xs, [read(plan.best) if plan.best else None for _, plan in line], dots=True, **style
        )
        chart.rug("No plan", [x for x, plan in line if plan.best is None], color="fail")
    return chart


def _cells(best: Candidate | None) -> list[Content]:
    if best is None:
        return [blocks.badge("fail", "no plan")]
    check = best.result.binding_check()
    return [
        fleet_headline(best.result),
        phrases.dollars(best.cost_per_month),
        limits.tightest(best.result),
        Reading.of(check).interval_text,
        words.percent(check.share_of_limit),
        phrases.headroom(best),
    ]
