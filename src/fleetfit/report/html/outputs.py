"""The files that a command writes from a recording of its result: the page, the time series and the Perfetto trace."""

import json
from dataclasses import dataclass
from os import fspath

from fleetfit.calibration.results import ValidationResult
from fleetfit.files import FilePath, replacing
from fleetfit.planning.compare import CompareResult
from fleetfit.planning.neighbours import survey
from fleetfit.planning.regions.results import RegionsResult
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweep import SweepResult
from fleetfit.report.html.compare import MAX_CHARTED, compare_report
from fleetfit.report.html.document import Report, render
from fleetfit.report.html.plan import plan_report, schedule_report
from fleetfit.report.html.plan_sweep import plan_sweep_report
from fleetfit.report.html.regions import regions_report
from fleetfit.report.html.replay import replay_report
from fleetfit.report.html.reproduce import reproduce_section
from fleetfit.report.html.sweep import sweep_report
from fleetfit.report.html.validate import validation_report
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.recording import Recording, Window, on_one_axis, perfetto_trace, record
from fleetfit.simulation.results import ReplayResult, plain
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """The paths have been checked. `command` is the command line that makes them."""

    command: str
    html: FilePath | None = None
    timeline: FilePath | None = None
    perfetto: FilePath | None = None
    perfetto_window: Window | None = None

    def write_replay(self, result: ReplayResult, simulator: Simulator) -> None:
        recording = record(result, simulator)
        if self.html is not None:
            self._write_page(replay_report(result, recording), result.scenario)
        self._write_recording(recording)

    def write_plan(self, plan: PlanResult, simulator: Simulator) -> None:
        simulator = Simulator.of(plan.scenario, simulator.progress, simulator.traffic)
        shown = plan.schedule or next(iter(plan.candidates), None)
        recording = None if shown is None else record(shown.result, simulator)
        if self.html is not None and plan.schedule and recording:
            self._write_page(schedule_report(plan, plan.schedule, recording), plan.scenario)
        elif self.html is not None:
            self._write_page(plan_report(plan, survey(plan, simulator), recording), plan.scenario)
        if recording and plan.best:
            self._write_recording(recording)

    def write_sweep(self, sweep: SweepResult) -> None:
        first = sweep.points[0].result
        report = plan_sweep_report(sweep) if isinstance(first, PlanResult) else sweep_report(sweep)
        self._write_page(report, first.scenario, "The first point's scenario")

    def write_comparison(self, comparison: CompareResult, progress: Progress, *, ticks: bool) -> None:
        results = [point.result for point in comparison.points if isinstance(point.result, ReplayResult)]
        wanted = results[:MAX_CHARTED] if self.timeline is None else results
        recordings = on_one_axis([record(result, Simulator.of(result.scenario, progress)) for result in wanted])
        if self.html is not None:
            report = compare_report(comparison, recordings[:MAX_CHARTED], ticks=ticks)
            self._write_page(report, results[0].scenario, "The first point's scenario")
        if self.timeline is not None:
            pairs = zip(comparison.points, recordings, strict=True)
            points = [{"set": plain(point.set), "timeline": recording.to_dict()} for point, recording in pairs]
            _write_json(self.timeline, {"format": FORMAT, "points": points})

    def write_regions(self, plan: RegionsResult) -> None:
        self._write_page(regions_report(plan), None)

    def write_validation(self, result: ValidationResult, given: Scenario) -> None:
        self._write_page(validation_report(result), None if given == Scenario() else given, "The settings given")

    def _write_page(self, report: Report, scenario: Scenario | None, scenario_title: str = "The scenario") -> None:
        assert self.html is not None
        _write(self.html, render(report, reproduce_section(self.command, scenario, scenario_title)))

    def _write_recording(self, recording: Recording) -> None:
        if self.timeline is not None:
            _write_json(self.timeline, {"format": FORMAT, **recording.to_dict()})
        if self.perfetto is not None:
            _write_json(self.perfetto, perfetto_trace(recording, self.perfetto_window))


def _write_json(path: FilePath, document: object) -> None:
    _write(path, json.dumps(document, separators=(",", ":"), allow_nan=False) + "\n")


def _write(path: FilePath, text: str) -> None:
    with replacing(fspath(path)) as file:
        file.write(text.encode())
