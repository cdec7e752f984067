"""What the terminal and the page both say of the points of a sweep or a comparison."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from fleetfit.planning.points import Point, label
from fleetfit.report.page import Page
from fleetfit.report.readings import Reading
from fleetfit.simulation.results import ReplayResult, has_diverged

R = TypeVar("R")
Points = Sequence[tuple[dict[str, Any], R]]

_ALWAYS_SHOWN = ("ttft.p99", "tpot.p99", "e2e.p99")


def figure_names(points: Points[ReplayResult]) -> list[str]:
    """The limits, and then the usual figures."""
    return list(dict.fromkeys([*(check.name for _, result in points for check in result.all_checks()), *_ALWAYS_SHOWN]))


def reading_of(result: ReplayResult, name: str) -> Reading:
    reading = Reading(None, None, None)
    if name in _ALWAYS_SHOWN:
        figures = getattr(result, f"{name.partition('.')[0]}_ms")
        reading = Reading(figures.p99, figures.p99_interval, None)
    for check in result.all_checks():
        if check.name == name:
            reading = Reading.of(check)
            # An interval is that of the whole run, not of its worst window.
            reading = reading._replace(interval=None) if result.scenario.slo.window else reading
    return reading._replace(value=None, interval=None) if has_diverged(result) else reading


def figure_text(result: ReplayResult, name: str) -> str:
    return "-" if has_diverged(result) else reading_of(result, name).value_text


def cheapest_passing(points: Points[ReplayResult]) -> tuple[dict[str, Any], ReplayResult] | None:
    """Where the points answer one question with different fleets."""

    def cost(result: ReplayResult) -> float:
        return result.cost_per_hour or sum(pool.replicas * pool.tp for pool in result.pools.values())

    first = points[0][1].scenario
    same_question = all((r.scenario.workload, r.scenario.slo) == (first.workload, first.slo) for _, r in points)
    if not same_question or len({cost(result) for _, result in points}) == 1:
        return None
    return min(
        (point for point in points if point[1].verdict == "pass"), key=lambda point: cost(point[1]), default=None
    )


def rate_unit(result: ReplayResult) -> str:
    """What a rate of this traffic counts."""
    return "sessions" if result.sessions and result.scenario.workload.rate else "requests"


def remarks_of_points(page: Page, points: Sequence[Point]) -> None:
    """Each remark once, naming its points unless it holds for all."""

    def gathered(kind: str) -> Iterator[str]:
        where: dict[str, list[str]] = {}
        for point in points:
            for text in getattr(point.result, kind):
                where.setdefault(text, []).append(label(point.set))
        for text, labels in where.items():
            shown = "; ".join(labels[:4]) + (f" and {len(labels) - 4} more" if len(labels) > 4 else "")
            yield text if len(labels) == len(points) else f"At {shown}: {text}"

    page.remarks(gathered("warnings"), gathered("notes"))
