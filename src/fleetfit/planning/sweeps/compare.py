"""Values of one setting side by side, on the same requests."""

from itertools import islice
from os import PathLike, fspath

from msgspec import Struct

from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.planning.sweeps.changes import Figure, figures_of
from fleetfit.planning.sweeps.points import Job, Point, jobs_for
from fleetfit.planning.sweeps.sweep_table import write_points
from fleetfit.scenario.languages.timings import parse_step_time
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.scenario.variations import Loader, Variation
from fleetfit.simulation.replay import combined, replay_each_seed
from fleetfit.simulation.results import ReplayResult, Result
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS, PS_PER_NS


class CompareResult(Struct, Result, frozen=True, kw_only=True):
    """`tick_ms` is the length of a step, where every point has the same constant one."""

    format: int = FORMAT
    points: tuple[Point, ...]
    figures: tuple[Figure, ...]
    seeds: int
    tick_ms: float | None

    def write_csv(self, path: str | PathLike[str]) -> None:
        """One row a point."""
        write_points(self.points, fspath(path))


def compare_scenario(
    load: Loader, variation: Variation, progress: Progress, *, needs_ticks: bool = False
) -> CompareResult:
    jobs = jobs_for(load, [variation], progress, planning=False)
    ticks_ms = {_tick_ms(job.scenario) for job in jobs}
    tick_ms = ticks_ms.pop() if len(ticks_ms) == 1 else None
    if needs_ticks and tick_ms is None:
        raise InputError("--ticks needs one constant step, such as --step-time 15ms. Leave it out for real time.")
    counts = [1 if job.scenario.workload.seeds == 1 else sum(1 for _ in job.simulator().each_seed()) for job in jobs]
    tasks = [(job, repeat) for job, count in zip(jobs, counts, strict=True) for repeat in range(count)]
    results = iter(run_each(_replay, tasks, "replays"))
    runs = [list(islice(results, count)) for count in counts]
    return CompareResult(
        points=tuple(Point(set=job.values, result=combined(seeds)) for job, seeds in zip(jobs, runs, strict=True)),
        figures=figures_of(runs),
        seeds=len(runs[0]),
        tick_ms=tick_ms,
    )


def _replay(task: tuple[Job, int]) -> ReplayResult:
    job, repeat = task
    seeded = next(islice(job.simulator().each_seed(), repeat, None))
    return next(replay_each_seed(job.scenario, seeded, job.notes)).without_requests()


def _tick_ms(scenario: Scenario) -> float | None:
    terms_ps = parse_step_time(scenario.hardware.step_time) if scenario.hardware.step_time else {}
    return terms_ps["base"] / PS_PER_NS / NS_PER_MS if list(terms_ps) == ["base"] else None
