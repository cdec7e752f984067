"""The commands, as functions.

Each takes a trace's path or a `Scenario`, then the command line's flags as keyword arguments
(`max_num_seqs=256`, `slo=["ttft.p99<=2s"]`). Dotted keys reach the rest: `**{"decode_server.max_num_seqs": 64}`.
`calibrate` and `validate` take files of measurements instead, and their settings fill in what those leave out.
`html`, `timeline` and `perfetto` name the files that docs/results.md describes. Bad input raises `InputError`.
`deploy` names a folder for the manifests of docs/launch.md, and `overwrite` lets them replace earlier ones.

`jobs` is the most cores to use; `executor` or `cluster` moves the work elsewhere. docs/performance.md describes them.

A function imports the planner, the calibration or the report only when it is called, so that a short run starts fast.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import fspath
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from msgspec import structs

from fleetfit.analysis.traffic import describe
from fleetfit.errors import InputError, explaining
from fleetfit.execution import spreading
from fleetfit.execution.versions import named_in
from fleetfit.files import FilePath, check_output_path
from fleetfit.hardware import load_engine, load_gpu, load_model, read_profile, write_profile
from fleetfit.scenario.keys import unflatten
from fleetfit.scenario.loading import Source, check_daily_users, load_scenario, load_settings
from fleetfit.scenario.settings import FILE_SETTINGS, METRICS_SETTINGS, TABLE_SETTINGS, Scenario
from fleetfit.scenario.variations import Loader, pick_compared, read_vary
from fleetfit.simulation.replay import replay_scenario
from fleetfit.simulation.resolve import complete_scenario
from fleetfit.simulation.results import InspectResult, ReplayResult
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import parse_duration_ns
from fleetfit.workload import Trace, finite_trace, write_trace

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fleetfit.calibration.formats import Files
    from fleetfit.calibration.results import CalibrationResult, ValidationResult
    from fleetfit.planning.compare import CompareResult
    from fleetfit.planning.regions.plan import RegionsResult
    from fleetfit.planning.results import PerModelResult, PlanResult
    from fleetfit.planning.sweep import SweepResult
    from fleetfit.report import Outputs

_Deployable = TypeVar("_Deployable", bound="PlanResult | ReplayResult")

# A CSV is refused a name that ends like one of these, as other programs would then misread it.
_OTHER_FORMATS = (".parquet", ".xlsx", ".json", ".jsonl", ".gz", ".zst")
_ONLY_WITH_URL = {*FILE_SETTINGS} - {*TABLE_SETTINGS, *METRICS_SETTINGS}


@overload
def plan(source: Source = None, /, *, per_model: Literal[False] = False, **keywords: Any) -> "PlanResult": ...
@overload
def plan(source: Source = None, /, *, per_model: Literal[True], **keywords: Any) -> "PerModelResult": ...
def plan(
    source: Source = None,
    /,
    *,
    per_model: bool = False,
    model_map: Mapping[str, str] | Iterable[str] | str = (),
    savings: bool | None = None,
    example: str | None = None,
    config: FilePath | None = None,
    requests: FilePath | None = None,
    html: FilePath | None = None,
    timeline: FilePath | None = None,
    perfetto: FilePath | None = None,
    perfetto_window: str | None = None,
    deploy: FilePath | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> "PlanResult | PerModelResult":
    """Find the cheapest fleet that meets the SLO. `requests` names a CSV for that fleet's per-request rows.

    `savings=False` leaves out what would make it cheaper, and True replays every such change on a long trace too.
    `per_model` plans each model of a log, and `model_map` says which open model serves each of its names.
    """
    from fleetfit.planning.given_gpus import answer_plan
    from fleetfit.planning.savings import with_savings

    files = {"requests": requests, "html": html, "timeline": timeline, "perfetto": perfetto}
    call = _Call("plan", source, example, config, settings, files)
    scenario = call.load(planning=True)
    _check_deploy(deploy, overwrite, scenario)
    pairs = [f"{name}={model}" for name, model in model_map.items()] if isinstance(model_map, Mapping) else model_map
    mapped = [pairs] if isinstance(pairs, str) else list(pairs)
    options = {"savings": savings, "no-savings": savings is False, "per-model": per_model, "model-map": mapped}
    outputs = call.outputs(options, perfetto_window)
    if per_model:
        from fleetfit.planning.per_model import plan_each_model

        if requests or timeline or perfetto or deploy:
            raise InputError(
                "--requests, --timeline, --perfetto and --deploy are of one fleet. Use --filter model=NAME for them."
            )
        with spreading(progress, jobs, executor, cluster) as progress:
            bill = plan_each_model(scenario, mapped, progress, savings=savings)
        if outputs:
            outputs.write_per_model(bill)
        return bill
    if mapped:
        raise InputError("--model-map names the models of --per-model. Add that, or give one --model.")
    scenario, notes = complete_scenario(scenario, planning=True)
    with spreading(progress, jobs, executor, cluster) as progress:
        simulator = Simulator.of(scenario, progress)
        result = answer_plan(scenario, simulator, notes)
        if savings is not False:
            result = with_savings(result, simulator, replays_all=bool(savings))
    if requests is not None and result.best is not None:
        result.best.result.write_requests(requests)
    if outputs:
        outputs.write_plan(result, simulator)
    fleet = result.fleet_to_run()
    return result if deploy is None or fleet is None else _deployed(result, deploy, fleet, simulator.traffic)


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
    deploy: FilePath | None = None,
    overwrite: bool = False,
    progress: Progress = no_progress,
    **settings: object,
) -> ReplayResult:
    """Simulate one fleet under the traffic. `requests` names a CSV for the per-request rows."""
    files = {"requests": requests, "html": html, "timeline": timeline, "perfetto": perfetto}
    call = _Call("replay", source, example, config, settings, files)
    scenario, notes = complete_scenario(call.load(), planning=False)
    call.check_files(scenario)  # A profile may have named more inputs.
    _check_deploy(deploy, overwrite, scenario)
    outputs = call.outputs({}, perfetto_window)
    simulator = Simulator.of(scenario, progress)
    result = replay_scenario(scenario, simulator, notes)
    if requests is not None:
        result.write_requests(requests)
    if outputs:
        outputs.write_replay(result, simulator)
    return result if deploy is None else _deployed(result, deploy, scenario, simulator.traffic)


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
) -> "SweepResult":
    """Run a replay, or with `plan` a plan, at each point of `vary`: `{"rate": [20, 40]}` or `"rate=20:120:10"`.

    A long sweep keeps its finished points, to `resume` from. It tells `notice` where, or else the log.
    """
    from fleetfit.planning.sweep import sweep_scenario

    variations = read_vary(vary)
    call = _Call("sweep", source, example, config, settings, {"csv": csv, "html": html})
    load = call.loader(planning=plan)
    outputs = call.outputs({"vary": [variation.text for variation in variations], "plan": plan})
    with spreading(progress, jobs, executor, cluster) as progress:
        result = sweep_scenario(load, variations, progress, notice or _log, plan=plan, resume=resume)
    if csv is not None:
        result.write_csv(csv)
    if outputs:
        outputs.write_sweep(result, progress)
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
) -> "CompareResult":
    """Run a replay for each value of the one setting that is a list, as in `scheduler=["fcfs", "mlfq"]`.

    With `ticks`, a scenario is refused unless its steps have one constant length.
    """
    from fleetfit.planning.compare import compare_scenario

    variation, settings = pick_compared(settings)
    call = _Call("compare", source, example, config, settings, {"csv": csv, "html": html, "timeline": timeline})
    load = call.loader(planning=False)
    outputs = replace(call, settings=settings | {variation.key: variation.values}).outputs({"ticks": ticks})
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
    """Find the cheapest placement across the regions of the file `source`. docs/inputs.md describes it."""
    from fleetfit.planning.regions.market import read_question
    from fleetfit.planning.regions.plan import plan_regions

    question = read_question(source, example, survive_region_loss, settings)
    call = _Call("regions", source, example, None, settings, {"html": html})
    call.check_files(question.scenario, question.path)
    switch = "survive-region-loss" if survive_region_loss else "no-survive-region-loss"
    outputs = call.outputs({switch: survive_region_loss is not None})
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
    scenario = _Call("generate", source, example, config, settings, {"output": output}).load()
    _check_csv_name("output", output)
    trace = _finite_traffic(scenario)
    write_trace(trace, fspath(output))
    return InspectResult(**structs.asdict(describe(trace)))


def inspect(
    source: Source = None, /, *, example: str | None = None, config: FilePath | None = None, **settings: object
) -> InspectResult:
    """Describe a trace, or the traffic that a scenario would replay."""
    scenario = load_scenario(source, example=example, config=config, settings=settings)
    return InspectResult(**structs.asdict(describe(_finite_traffic(scenario))))


def calibrate(
    files: "Files" = (),
    /,
    *,
    output: FilePath | None = None,
    filter: str | Iterable[str] = (),
    url: str | None = None,
    served_model: str | None = None,
    api_key: str | None = None,
    budget_seconds: float = 300.0,
    budget_requests: int = 2_000,
    requests: FilePath | None = None,
    example: str | None = None,
    config: FilePath | None = None,
    progress: Progress = no_progress,
    **settings: object,
) -> "CalibrationResult":
    """Fit step costs to measurements of one deployment, and write them to `output` as a profile.

    With `url`, that server is measured too, within the budgets. Its rows are kept in `requests`, or beside `output`.
    After Ctrl-C, the message of the `KeyboardInterrupt` says where.
    """
    from fleetfit.calibration.calibrate import calibrate_measurements
    from fleetfit.calibration.formats import paths_of, read_selected

    given, _ = _settings_given(example, config, settings)
    if given.hardware.step_time or given.hardware.profile:
        raise InputError("calibrate finds the step costs itself. Leave out --step-time and --profile.")
    paths = paths_of(files)
    if not paths and url is None:
        raise InputError("there is nothing to fit. Give a benchmark's result file, or a server's --url.")
    if url is None and requests is not None:
        raise InputError("--requests keeps the rows that --url measures. Give --url, or leave it out.")
    if url is not None and requests is None and output and (Path(output).is_file() or not Path(output).exists()):
        requests = Path(output).with_suffix(".requests.csv")
    call = _Call("calibrate", None, example, config, settings, {"output": output, "requests": requests})
    call.check_files(given, *paths)
    measurements = read_selected(paths, filter, given.workload)
    kept: tuple[str, ...] = ()
    if url is not None:
        from fleetfit.calibration.live import measure_server, write_run

        run = measure_server(
            url,
            served_model=served_model,
            max_seconds=budget_seconds,
            max_requests=budget_requests,
            api_key=api_key,
            progress=progress,
        )
        if requests is not None:
            write_run(run, fspath(requests))
            kept = (f"The measured requests are in {fspath(requests)}.",)
        if run.tags.get("stopped") == "interrupted":
            raise KeyboardInterrupt(*kept)
        if run.tags.get("stopped") == "failed" and run.tags["most_clients"] == "1":
            raise InputError(" ".join((run.notes[-1], "No batch was measured, so there is no profile.", *kept)))
        measurements.append(replace(run, notes=(*run.notes, *kept)))
    try:
        with explaining(after=" ".join(kept)):
            result = calibrate_measurements(measurements, given, progress)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(*kept) from None
    if output is None:
        return result
    write_profile(result.profile, fspath(output))
    return structs.replace(result, output=fspath(output))


def validate(
    files: "Files",
    /,
    *,
    filter: str | Iterable[str] = (),
    by: str | None = None,
    url: str | None = None,
    served_model: str | None = None,
    api_key: str | None = None,
    budget_seconds: float = 900.0,
    budget_requests: int = 100_000,
    requests: FilePath | None = None,
    example: str | None = None,
    config: FilePath | None = None,
    html: FilePath | None = None,
    jobs: int | None = None,
    executor: "Executor | None" = None,
    cluster: str | None = None,
    progress: Progress = no_progress,
    notice: Callable[[str], None] | None = None,
    **settings: object,
) -> "ValidationResult":
    """Score the predictions of `profile=`, or else of the roofline model, against measurements; with `by`, in windows.

    With `url`, the files are a trace, which is sent to that server within the budgets. `notice`, or else the log, is
    told first how much that is. After Ctrl-C, what was measured is still returned, with `sent.stopped` set.
    """
    from fleetfit.calibration.formats import paths_of, read_selected
    from fleetfit.calibration.validate import validate_measurements

    paths, conditions = paths_of(files), [filter] if isinstance(filter, str) else list(filter)
    # This is checked as `plan`'s period is, but a scenario file that has one does not ask for windows.
    window_ns = None if by is None else parse_duration_ns(str(load_scenario(settings={"by": by}).scaling.by))
    traffic: dict[str, object] = {} if url is None else {"trace": paths, "filter": conditions}
    given, stated = _settings_given(example, config, settings | {key: each for key, each in traffic.items() if each})
    profile = None if given.hardware.profile is None else read_profile(given.hardware.profile)
    if url is None and not paths:
        raise InputError("there is nothing to score. Give a benchmark's result file, or a trace and --url.")
    unused = [name for name in settings if name in _ONLY_WITH_URL] + ["requests"] * (requests is not None)
    if url is None and unused:
        raise InputError(f"--{unused[0].replace('_', '-')} applies to what --url sends. Give --url, or leave it out.")
    call = _Call("validate", paths or None, example, config, settings, {"html": html, "requests": requests})
    call.check_files(given, *paths)
    options: dict[str, Any] = {"filter": conditions, "by": by and str(by)}
    with spreading(progress, jobs, executor, cluster) as progress:
        if url is None:
            measurements = read_selected(paths, conditions, given.workload)
            result = validate_measurements(measurements, given, profile, progress, window_ns, stated)
        else:
            from fleetfit.calibration.endpoint import Endpoint
            from fleetfit.calibration.prove import prove_server

            result = prove_server(
                endpoint := Endpoint(url, api_key),
                given,
                profile,
                served_model=served_model,
                max_seconds=budget_seconds,
                max_requests=budget_requests,
                window_ns=window_ns,
                rows_path=None if requests is None else fspath(requests),
                progress=progress,
                notice=notice or _log,
            )
            options |= {"url": endpoint.url, "served-model": served_model}
            options |= {"budget-seconds": f"{budget_seconds:g}", "budget-requests": str(budget_requests)}
    if outputs := call.outputs(options):
        outputs.write_validation(result, given)
    return result


@dataclass(frozen=True)
class _Call:
    """What a command was given."""

    command: str
    source: Source
    example: str | None
    config: FilePath | None
    settings: dict[str, object]
    # The files that it is to write, by the names of their flags.
    files: Mapping[str, FilePath | None]

    def load(self, varied: dict[str, object] | None = None, *, planning: bool = False) -> Scenario:
        settings = self.settings | (varied or {})
        scenario = load_scenario(
            self.source, example=self.example, config=self.config, settings=settings, planning=planning
        )
        self.check_files(scenario)
        return scenario

    def loader(self, *, planning: bool) -> Loader:
        """Return a function that loads the scenario at one point of a sweep or a comparison."""
        # Loading it once with nothing varied keeps a common mistake from being blamed on the first point.
        self.load(planning=planning)
        return partial(self.load, planning=planning)

    def check_files(self, scenario: Scenario, *inputs: FilePath) -> None:
        """Refuse, before any work is done, a file that cannot be written or would replace an input or another."""
        read = [*inputs, scenario.workload.trace, *(named.name for named in named_in(scenario)), self.config]
        flags: dict[str, str] = {}
        written = {flag: fspath(path) for flag, path in self.files.items() if path is not None}
        for flag, path in written.items():
            check_output_path(path, read)
            if flag in ("requests", "csv"):
                _check_csv_name(flag, path)
            if (earlier := flags.setdefault(realpath(path), flag)) != flag:
                raise InputError(f"--{earlier} and --{flag} are both {path}. Give them different names.")

    def outputs(self, options: Mapping[str, Any], window: str | None = None) -> "Outputs | None":
        """Return the writer of the page and the recordings, if any is wanted. `options` are the command's own flags."""
        recorded = {flag: self.files.get(flag) for flag in ("html", "timeline", "perfetto")}
        if window is not None and recorded["perfetto"] is None:
            raise InputError("--perfetto-window chooses the requests of a trace. Give --perfetto FILE too.")
        if not any(recorded.values()):
            return None
        from fleetfit.report import Outputs, command_line
        from fleetfit.simulation.recording import parse_window

        options = {"example": self.example, "config": self.config, **options}
        command = command_line(self.command, self.source, options, self.settings)
        return Outputs(command=command, perfetto_window=None if window is None else parse_window(window), **recorded)


def _check_deploy(folder: FilePath | None, overwrite: bool, scenario: Scenario) -> None:
    if folder is not None:
        from fleetfit.deploy.manifests import check_folder

        check_folder(folder, [scenario.workload.trace], overwrite=overwrite)
    elif overwrite:
        raise InputError("--overwrite replaces the files of --deploy. Give --deploy DIR too.")


def _deployed(result: _Deployable, folder: FilePath, scenario: Scenario, traffic: Traffic) -> _Deployable:
    """Write the fleet's manifests, and return the result with their paths and what is to be said of them."""
    from fleetfit.deploy.manifests import manifests_of, write_manifests

    manifests = manifests_of(scenario, traffic)
    paths = write_manifests(folder, manifests.texts)
    if not paths:
        return structs.replace(result, warnings=(*result.warnings, *manifests.left_out))
    warnings = (*result.warnings, *manifests.warnings)
    return structs.replace(result, manifests=paths, warnings=warnings, notes=(*result.notes, *manifests.left_out))


def _check_csv_name(flag: str, path: FilePath) -> None:
    if fspath(path).lower().endswith(_OTHER_FORMATS):
        raise InputError(f"cannot write {fspath(path)}: --{flag} writes plain CSV. End its name in .csv.")


def _log(line: str) -> None:
    import logging

    logging.getLogger("fleetfit").warning(line)


def _finite_traffic(scenario: Scenario) -> Trace:
    """Return the scenario's requests, or refuse traffic that has no end or whose arrivals depend on a server."""
    workload = scenario.workload
    check_daily_users(workload)
    if not (workload.trace or workload.rate or workload.count or workload.users):
        raise InputError("there is no traffic. Give a trace, or --rate with --count or --duration.")
    if workload.users or (workload.concurrency and not (workload.trace or workload.rate)):
        raise InputError("closed-loop arrivals depend on the server. Write them with `replay --requests FILE`.")
    if workload.trace and (workload.think_time or workload.prefix_source or workload.prefix_hit_rate is not None):
        return Traffic(workload).trace
    return finite_trace(workload)


def _settings_given(
    example: str | None, config: FilePath | None, settings: dict[str, object]
) -> tuple[Scenario, set[str]]:
    """Return the scenario and the keys that were set. Names are checked now, so a misspelt one costs no measurement."""
    stated = load_settings(None, example, config, settings, planning=False)
    given = unflatten(stated)
    if given.fleet.gpus:
        raise InputError("--gpus is a question for `plan`. Say what was measured with --tp and --replicas.")
    if given.hardware.model:
        load_model(given.hardware.model, given.hardware.quantization)
    if given.hardware.gpu:
        load_gpu(given.hardware.gpu)
    if given.server.engine:
        load_engine(given.server.engine)
    return given, set(stated)
