"""How a replay or a plan changes with one or two settings."""

from collections.abc import Callable, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING

from msgspec import Struct

from fleetfit.execution import run_each
from fleetfit.planning.plan import plan_scenario
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweeps.points import Job, Point, PointResult, jobs_for
from fleetfit.planning.sweeps.rate_curve import LOAD_KEYS, RateCurve, rate_curves
from fleetfit.planning.sweeps.sweep_table import write_points
from fleetfit.scenario.settings import FORMAT
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.results import ReplayResult, Result
from fleetfit.simulation.target import Progress

if TYPE_CHECKING:
    from fleetfit.planning.sweeps.saved_points import SavedPoints


class SweepResult(Struct, Result, frozen=True, kw_only=True):
    """A sweep over the load has a curve for each value of its other setting. The three rates are a lone curve's."""

    format: int = FORMAT
    points: tuple[Point, ...]
    knee_rate: float | None
    capacity_rate: float | None
    max_slo_rate: float | None
    curves: tuple[RateCurve, ...]

    def write_csv(self, path: str | PathLike[str]) -> None:
        """One row a point."""
        write_points(self.points, fspath(path))


def sweep_scenario(
    load: Loader,
    variations: Sequence[Variation],
    progress: Progress,
    notice: Callable[[str], None],
    *,
    plan: bool,
    resume: bool,
) -> SweepResult:
    """With `resume`, finished points are kept until the end, and `notice` is told where."""
    from fleetfit.planning.sweeps.saved_points import SavedPoints

    jobs = jobs_for(load, variations, progress, planning=plan)
    saved = SavedPoints(jobs, notice, plan=plan) if resume else None
    load_keys = [variation.key for variation in variations if variation.setting.key in LOAD_KEYS]
    try:
        points = _points(jobs, saved, plan=plan)
        curves = _curves(load_keys[0], jobs, points) if load_keys and not plan else []
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*saved.reminder() if saved else ()) from None
    if saved:
        saved.discard()
    lone = curves[0] if len(curves) == 1 else None
    return SweepResult(
        points=tuple(points),
        knee_rate=lone.knee_rate if lone else None,
        capacity_rate=lone.capacity_rate if lone else None,
        max_slo_rate=lone.max_slo_rate if lone else None,
        curves=tuple(curves),
    )


def _points(jobs: Sequence[Job], saved: "SavedPoints | None", *, plan: bool) -> list[Point]:
    results = saved.resumed() if saved else {}
    left = [position for position in range(len(jobs)) if position not in results]

    def keep(index: int, result: PointResult) -> None:
        results[left[index]] = result
        if saved:
            saved.add(left[index], result)

    work: Callable[[Job], PointResult] = _plan if plan else _replay
    run_each(work, [jobs[position] for position in left], "points", keep)
    return [Point(set=job.values, result=results[position]) for position, job in enumerate(jobs)]


def _replay(job: Job) -> ReplayResult:
    return replay_scenario(job.scenario, job.simulator(), job.notes).without_requests()


def _plan(job: Job) -> PlanResult:
    return plan_scenario(job.scenario, job.simulator(), job.notes).without_requests()


def _curves(load_key: str, jobs: Sequence[Job], points: Sequence[Point]) -> list[RateCurve]:
    groups: dict[tuple[tuple[str, object], ...], list[tuple[Job, ReplayResult]]] = {}
    for job, point in zip(jobs, points, strict=True):
        assert isinstance(point.result, ReplayResult)
        others = tuple(item for item in job.values.items() if item[0] != load_key)
        groups.setdefault(others, []).append((job, point.result))
    return rate_curves(load_key, [(dict(others), group) for others, group in groups.items()])
