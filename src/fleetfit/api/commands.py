"""The commands on traffic and fleets, as functions.

Each takes a trace's path or a `Scenario`, then the command line's flags as keyword arguments
(`max_num_seqs=256`, `slo=["ttft.p99<=2s"]`). Dotted keys reach the rest: `**{"decode_server.max_num_seqs": 64}`.
`html`, `timeline` and `perfetto` name the files that docs/report.md describes. Bad input raises `InputError`.

`jobs` is the most cores to use; `executor` or `cluster` moves the work elsewhere. docs/parallel.md describes them.
"""

from collections.abc import Callable, Iterable, Mapping
from os import fspath
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from fleetfit.analysis.traffic import describe
from fleetfit.api.outputs import check_csv_name, check_outputs, recorded_outputs, vary_text
from fleetfit.errors import InputError
from fleetfit.execution import spreading
from fleetfit.files import FilePath
from fleetfit.planning.plan import plan_scenario
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweeps.compare import CompareResult, compare_scenario
from fleetfit.planning.sweeps.sweep import SweepResult, sweep_scenario
from fleetfit.scenario.loading import Source, load_scenario
from fleetfit.scenario.settings import Scenario
from fleetfit.scenario.variations import Loader, pick_compared, read_vary
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolving.defaults import completed
from fleetfit.simulation.results import InspectResult, ReplayResult
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.workload import Trace, finite_trace, write_trace

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fleetfit.planning.regions.results import RegionsResult


def plan(
    source: Source = None,
    /,
    *,
    example: str | None = None,
    config: FilePath | None = None,
    requests: FilePath | None = None,
    html: FilePath | None = None,
    timeline: FilePath | None = None,
    perfetto: FilePath | None = None,
    perfetto_window: str | None = None,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> PlanResult:
    """The cheapest fleet that meets the SLO. `requests` names a CSV for that fleet's per-request rows."""
    scenario = load_scenario(source, example=example, config=config, settings=settings, planning=True)
    scenario, notes = completed(scenario, planning=True)
    check_outputs(scenario, config, requests=requests, html=html, timeline=timeline, perfetto=perfetto)
    options = {"example": example, "config": config}
    outputs = recorded_outputs("plan", source, options, settings, html, timeline, perfetto, perfetto_window)
    with spreading(progress, jobs, executor, cluster) as progress:
        simulator = Simulator.of(scenario, progress)
        result = plan_scenario(scenario, simulator, notes)
    if requests is not None and result.best is not None:
        result.best.result.write_requests(requests)
    if outputs:
        outputs.write_plan(result, simulator)
    return result


def replay(
    source: Source = None,
    /,
    *,
    example: str | None = None,
    config: FilePath | None = None,
    requests: FilePath | None = None,
    html: FilePath | None = None,
    timeline: FilePath | None = None,
    perfetto: FilePath | None = None,
    perfetto_window: str | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> ReplayResult:
    """What this fleet does with this traffic. `requests` names a CSV for the per-request rows."""
    scenario = load_scenario(source, example=example, config=config, settings=settings)
    scenario, notes = completed(scenario, planning=False)
    check_outputs(scenario, config, requests=requests, html=html, timeline=timeline, perfetto=perfetto)
    options = {"example": example, "config": config}
    outputs = recorded_outputs("replay", source, options, settings, html, timeline, perfetto, perfetto_window)
    simulator = Simulator.of(scenario, progress)
    result = replay_scenario(scenario, simulator, notes)
    if requests is not None:
        result.write_requests(requests)
    if outputs:
        outputs.write_replay(result, simulator)
    return result


def sweep(
    source: Source = None,
    /,
    *,
    vary: Mapping[str, object] | Iterable[str] | str,
    plan: bool = False,
    resume: bool = True,
    example: str | None = None,
    config: FilePath | None = None,
    csv: FilePath | None = None,
    html: FilePath | None = None,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    notice: Callable[[str], None] | None = None,
    **settings: object,
) -> SweepResult:
    """A replay, or with `plan` a plan, at each point of `vary`: `{"rate": [20, 40]}` or `"rate=20:120:10"`.

    A long sweep keeps its finished points, to `resume` from. It says where to `notice`, or else to the log.
    """
    variations = read_vary(vary)
    load = _loader(source, example, config, settings, planning=plan, csv=csv, html=html)
    options = {"example": example, "config": config, "vary": list(map(vary_text, variations)), "plan": plan}
    outputs = recorded_outputs("sweep", source, options, settings, html)
    with spreading(progress, jobs, executor, cluster) as progress:
        result = sweep_scenario(load, variations, progress, notice or _log, plan=plan, resume=resume)
    if csv is not None:
        result.write_csv(csv)
    if outputs:
        outputs.write_sweep(result)
    return result


def compare(
    source: Source = None,
    /,
    *,
    example: str | None = None,
    config: FilePath | None = None,
    csv: FilePath | None = None,
    html: FilePath | None = None,
    timeline: FilePath | None = None,
    ticks: bool = False,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> CompareResult:
    """Replays side by side. One setting is a list, as in `scheduler=["fcfs", "mlfq"]`.

    With `ticks`, refuses a scenario whose steps are not of one constant length.
    """
    variation, settings = pick_compared(settings)
    load = _loader(source, example, config, settings, planning=False, csv=csv, html=html, timeline=timeline)
    options = {"example": example, "config": config, "ticks": ticks}
    outputs = recorded_outputs("compare", source, options, settings | {variation.key: variation.values}, html, timeline)
    with spreading(progress, jobs, executor, cluster) as progress:
        result = compare_scenario(load, variation, progress, needs_ticks=ticks)
    if csv is not None:
        result.write_csv(csv)
    if outputs:
        outputs.write_comparison(result, progress, ticks=ticks)
    return result


def regions(
    source: FilePath | None = None,
    /,
    *,
    example: str | None = None,
    survive_region_loss: bool | None = None,
    html: FilePath | None = None,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> "RegionsResult":
    """The cheapest placement across the regions of the file `source`. docs/regions.md describes it."""
    from fleetfit.planning.regions.planner import plan_regions
    from fleetfit.planning.regions.question import read_question

    question = read_question(source, example, survive_region_loss, settings)
    check_outputs(question.scenario, question.path, html=html)
    switch = {None: None, True: "survive-region-loss", False: "no-survive-region-loss"}[survive_region_loss]
    outputs = recorded_outputs(
        "regions", source, {"example": example} | ({switch: True} if switch else {}), settings, html
    )
    with spreading(progress, jobs, executor, cluster) as progress:
        result = plan_regions(question.scenario, question.geography, progress, question.notes)
    if outputs:
        outputs.write_regions(result)
    return result


def generate(
    source: Source = None,
    /,
    *,
    output: FilePath,
    example: str | None = None,
    config: FilePath | None = None,
    **settings: object,
) -> InspectResult:
    """Write the scenario's traffic as a native trace, and describe it."""
    scenario = load_scenario(source, example=example, config=config, settings=settings)
    check_outputs(scenario, config, output=output)
    check_csv_name("output", output)
    trace = _finite_traffic(scenario)
    write_trace(trace, fspath(output))
    return InspectResult(**asdict(describe(trace)))


def inspect(
    source: Source = None,
    /,
    *,
    example: str | None = None,
    config: FilePath | None = None,
    **settings: object,
) -> InspectResult:
    """Describe a trace, or the traffic that a scenario would replay."""
    scenario = load_scenario(source, example=example, config=config, settings=settings)
    return InspectResult(**asdict(describe(_finite_traffic(scenario))))


def _log(line: str) -> None:
    import logging

    logging.getLogger("fleetfit").warning(line)


def _loader(
    source: Source,
    example: str | None,
    config: FilePath | None,
    settings: dict[str, object],
    *,
    planning: bool,
    **outputs: FilePath | None,
) -> Loader:
    def load(varied: dict[str, object]) -> Scenario:
        scenario = load_scenario(source, example=example, config=config, settings=settings | varied, planning=planning)
        check_outputs(scenario, config, **outputs)
        return scenario

    # A mistake that no point is to blame for is reported as such.
    load({})
    return load


def _finite_traffic(scenario: Scenario) -> Trace:
    workload = scenario.workload
    if not (workload.trace or workload.rate or workload.count or workload.users):
        raise InputError("there is no traffic. Give a trace, or --rate with --count or --duration.")
    if workload.users or (workload.concurrency and not (workload.trace or workload.rate)):
        raise InputError("closed-loop arrivals depend on the server. Write them with `replay --requests FILE`.")
    if workload.trace and (workload.think_time or workload.prefix_source or workload.prefix_hit_rate is not None):
        return Traffic(workload).trace
    return finite_trace(workload)
