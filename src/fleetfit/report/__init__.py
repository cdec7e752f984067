"""Results as a person reads them: which report a result gets, and the files that docs/results.md describes.

Each command has a function in this package that turns its result into the blocks of `ui.py`, which `terminal.py` prints
and `html.py` draws as a page. To add a line to both, yield one more block.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import fspath
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from fleetfit.files import PATH_SEPARATOR, FilePath, replacing
from fleetfit.report import ui
from fleetfit.scenario.keys import CLASS_PREFIX, as_flags, find_setting, flatten
from fleetfit.scenario.objects import trace_name
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.recording import Recording, Window, on_one_axis, perfetto_trace, record
from fleetfit.simulation.results import ReplayResult, plain
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Progress

if TYPE_CHECKING:
    from fleetfit.calibration.results import ValidationResult
    from fleetfit.planning.compare import CompareResult
    from fleetfit.planning.regions.plan import RegionsResult
    from fleetfit.planning.results import PerModelResult, PlanResult
    from fleetfit.planning.sweep import SweepResult

# The report on `XResult` is the function `report` of `x.py`, except for these.
_REPORTS = {"calibration": "validate:calibration", "permodel": "plan:per_model", "validation": "validate:report"}
_FIRST_POINT = "The first point's scenario"
_SAME = "The simulation is deterministic: the same command and files give the same figures."


def report_of(kind: type) -> Any:
    """Return the function that turns this kind of result into blocks. Only its own file is imported."""
    name = kind.__name__.removesuffix("Result").lower()
    return resolve_name(f"{__name__}.{_REPORTS.get(name, f'{name}:report')}")


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """The paths that were asked for, already checked."""

    # The command line that makes these files, which the page shows.
    command: str
    html: FilePath | None = None
    timeline: FilePath | None = None
    perfetto: FilePath | None = None
    perfetto_window: Window | None = None

    def write_replay(self, result: ReplayResult, simulator: Simulator) -> None:
        recording = record(result, simulator)
        self._write_page("Replay", _report(result, recording), result.scenario)
        self._write_recording(recording)

    def write_plan(self, plan: "PlanResult", simulator: Simulator) -> None:
        from fleetfit.planning.neighbours import survey

        simulator = Simulator.of(plan.scenario, simulator.progress, simulator.traffic)
        shown = plan.schedule or next(iter(plan.candidates), None)
        recording = None if shown is None else record(shown.result, simulator)
        around = None if self.html is None or plan.schedule else survey(plan, simulator)
        self._write_page("Capacity plan", _report(plan, recording, around), plan.scenario)
        if recording and plan.best:
            self._write_recording(recording)

    def write_per_model(self, result: "PerModelResult") -> None:
        self._write_page("Plan for each model", _report(result), result.scenario)

    def write_sweep(self, sweep: "SweepResult", progress: Progress) -> None:
        from fleetfit.planning.sweep import replays_at_landmarks

        first = sweep.points[0].result
        kind = "Sweep" if isinstance(first, ReplayResult) else "Sweep of plans"
        self._write_page(kind, _report(sweep, replays_at_landmarks(sweep, progress)), first.scenario, _FIRST_POINT)

    def write_comparison(self, comparison: "CompareResult", progress: Progress, *, ticks: bool) -> None:
        from fleetfit.report.compare import MAX_CHARTED, report

        results = [point.result for point in comparison.points if isinstance(point.result, ReplayResult)]
        wanted = results[:MAX_CHARTED] if self.timeline is None else results
        recordings = on_one_axis([record(result, Simulator.of(result.scenario, progress)) for result in wanted])
        self._write_page("Comparison", report(comparison, recordings, ticks=ticks), results[0].scenario, _FIRST_POINT)
        if self.timeline is not None:
            pairs = zip(comparison.points, recordings, strict=True)
            points = [{"set": plain(point.set), "timeline": recording.to_dict()} for point, recording in pairs]
            _write_json(self.timeline, {"format": FORMAT, "points": points})

    def write_regions(self, plan: "RegionsResult") -> None:
        self._write_page("Regional plan", _report(plan), None)

    def write_validation(self, result: "ValidationResult", given: Scenario) -> None:
        finding = "The command loads the server again, so its figures will differ." if result.sent else _SAME
        settings = None if given == Scenario() else given
        self._write_page("Validation", _report(result), settings, "The settings given", finding)

    def _write_page(
        self, kind: str, blocks: ui.Blocks, scenario: Scenario | None, title: str = "The scenario", finding: str = _SAME
    ) -> None:
        """Write the page if one was asked for. Otherwise `blocks`, a generator, is never run."""
        if self.html is None:
            return
        from fleetfit.report.html import page

        recipe: list[ui.Block] = [ui.Command("The command", self.command)]
        if scenario is not None:
            recipe.append(ui.Folded(ui.Command(title, _scenario_file(scenario)), f"{title}, as a file for -c"))
        _write(self.html, page(kind, blocks, ui.Section("Reproduce", "Reproduce this page", recipe, finding)))

    def _write_recording(self, recording: Recording) -> None:
        if self.timeline is not None:
            _write_json(self.timeline, {"format": FORMAT, **recording.to_dict()})
        if self.perfetto is not None:
            _write_json(self.perfetto, perfetto_trace(recording, self.perfetto_window))


def _report(result: object, *extras: object) -> ui.Blocks:
    yield from report_of(type(result))(result, *extras)


def command_line(command: str, source: object, options: Mapping[str, Any], settings: Mapping[str, object]) -> str:
    """Word a call of the public API as a command line.

    `options` are the command's own flags: True for a switch, and a list for a flag that is repeated.
    """
    words = ["fleetfit", command]
    if isinstance(source, Scenario):
        settings = flatten(source) | dict(settings)
    elif source is not None:
        paths = trace_name(source).split(PATH_SEPARATOR)
        words += [f"./{path}" if path.startswith("-") and path != "-" else path for path in paths]
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value] if value else []:
            words += [f"--{name}"] if item is True else [f"--{name}", fspath(item)]
    for key, value in settings.items():
        setting = find_setting(key)
        # A list of values for a setting that takes one is what `compare` compares.
        is_compared = command == "compare" and isinstance(value, list | tuple) and setting.kind is not tuple
        for item in cast("Sequence[object]", value) if is_compared else [value]:
            words += ["--set", f"{setting.key}="] if item is None else as_flags({setting.key: setting.read(item)})
    return shlex.join([*words, "--html", "report.html"])


def _scenario_file(scenario: Scenario) -> str:
    """Return the scenario as TOML for `-c`."""

    def toml(value: object) -> str:
        """JSON's scalars and lists are TOML's too."""
        return json.dumps(value, ensure_ascii=False)

    tables: dict[str, list[str]] = {}
    for key, value in flatten(scenario).items():
        table, _, field = key.rpartition(".")
        if key.startswith(CLASS_PREFIX):
            name = table.removeprefix(CLASS_PREFIX)
            table = CLASS_PREFIX + (name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml(name))
        tables.setdefault(table, []).append(f"{field} = {toml(value)}")
    return "\n\n".join([f"format = {FORMAT}", *("\n".join([f"[{name}]", *rows]) for name, rows in tables.items())])


def _write_json(path: FilePath, document: object) -> None:
    _write(path, json.dumps(document, separators=(",", ":"), allow_nan=False) + "\n")


def _write(path: FilePath, text: str) -> None:
    with replacing(fspath(path)) as file:
        file.write(text.encode())
