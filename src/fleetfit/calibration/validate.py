"""Predicts measurements as `replay` would, and scores the result."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fleetfit.calibration.calibrate import lockstep_warnings
from fleetfit.calibration.case import Case
from fleetfit.calibration.measurements import Measured
from fleetfit.calibration.results import Comparison, Unpredicted, ValidationResult, compare, scores
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.hardware import ModelError, Profile
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.profiles import error_at
from fleetfit.simulation.resolve import FleetSetup, at_speed
from fleetfit.simulation.target import Progress, no_progress

_MAX_PROFILE_WARNINGS, _MAX_CAUSES = 3, 8


class _Task(NamedTuple):
    measured: Measured
    scenario: Scenario
    assumed: list[str]
    profile: Profile | None
    title: str
    progress: Progress


class _Prediction(NamedTuple):
    comparisons: list[Comparison]
    notes: list[str]
    calibrated: bool | None
    is_in_lockstep: bool
    profile_warnings: list[str]


def validate_measurements(
    measurements: Sequence[Measured], given: Scenario, profile: Profile | None, progress: Progress = no_progress
) -> ValidationResult:
    comparisons: list[Comparison] = []
    unpredicted, notes, calibrated = [], [], set()
    stretched: dict[str, str] = {}
    in_lockstep: list[str] = []
    for measured, prediction in zip(measurements, _predictions(measurements, given, profile, progress), strict=True):
        if isinstance(prediction, Unpredicted):
            unpredicted.append(prediction)
            continue
        comparisons += prediction.comparisons
        notes += prediction.notes
        calibrated.add(prediction.calibrated)
        in_lockstep += [measured.origin] * prediction.is_in_lockstep
        for warning in prediction.profile_warnings:
            stretched.setdefault(warning, measured.origin)
    if not comparisons:
        raise InputError(f"{unpredicted[0].point}: {unpredicted[0].reason}")

    warnings = [f"{origin}: {warning}" for warning, origin in stretched.items()]
    if len(warnings) > _MAX_PROFILE_WARNINGS:
        more = len(warnings) - _MAX_PROFILE_WARNINGS
        warnings[_MAX_PROFILE_WARNINGS:] = [f"And {more:,} more of the kind."]
    if unpredicted:
        warnings.append(
            f"{len(unpredicted):,} of {len(measurements):,} measurements could not be simulated, and are in no score. "
            f"The first is {unpredicted[0].point}: {unpredicted[0].reason}"
        )
        warnings += _other_causes(unpredicted)
    return ValidationResult(
        calibrated=None if calibrated == {None} else calibrated == {True},
        scores=scores(comparisons),
        comparisons=tuple(comparisons),
        unpredicted=tuple(unpredicted),
        warnings=(*warnings, *lockstep_warnings(in_lockstep)),
        notes=tuple(dict.fromkeys(notes)),
    )


def _other_causes(unpredicted: Sequence[Unpredicted]) -> list[str]:
    """One example of each, after the first. Reasons that differ only in their numbers have one cause."""
    causes: dict[str, list[Unpredicted]] = {}
    for row in unpredicted:
        causes.setdefault(re.sub(r"\d[\d,.]*", "", row.reason), []).append(row)
    return [
        f"In no score, {rows[0].point}{f' and {len(rows) - 1:,} more' * (len(rows) > 1)}: {rows[0].reason}"
        for rows in list(causes.values())[1:_MAX_CAUSES]
    ]


def _predictions(
    measurements: Sequence[Measured], given: Scenario, profile: Profile | None, progress: Progress
) -> list[_Prediction | Unpredicted]:
    tasks: dict[int, _Task] = {}
    found: dict[int, _Prediction | Unpredicted] = {}
    # Different tools may name one model differently, so only the rows of one file are compared.
    models = defaultdict(set)
    for measured in measurements:
        models[_file_of(measured)].add(measured.settings.get("hardware.model"))
    for position, measured in enumerate(measurements):
        try:
            scenario, assumed = scenario_of(measured, given, profile)
            if len(models[_file_of(measured)] - {None}) > 1:
                _check_own_model(measured, scenario)
            _check_hardware(scenario, profile, assumed)
        except InputError as error:
            found[position] = Unpredicted(point=measured.origin, reason=str(error))
        else:
            title = f"measurement {position + 1:,} of {len(measurements):,}"
            tasks[position] = _Task(measured, scenario, assumed, profile, title, progress)
    found |= zip(tasks, run_each(_predict, tasks.values(), "measurements"), strict=True)
    return [found[position] for position in range(len(measurements))]


def _predict(task: _Task) -> _Prediction | Unpredicted:
    task.progress(task.title)
    try:
        case = Case(task.measured, task.scenario)
        setup = case.setup(task.profile)
        error, warnings = setup.model_error, []
        if task.profile and error:
            log = case.run(setup.spec)
            error, warnings = error_at(task.profile, error, log), setup.profile_warnings(log)
        comparisons = _comparisons(case, setup, error)
    except InputError as refusal:
        return Unpredicted(point=task.measured.origin, reason=str(refusal))
    return _Prediction(
        comparisons,
        [*task.measured.notes, *task.assumed, *case.notes],
        setup.calibrated,
        case.is_in_lockstep,
        warnings,
    )


def _file_of(measured: Measured) -> str:
    return measured.origin.partition(", ")[0]


def _check_own_model(measured: Measured, scenario: Scenario) -> None:
    """--model or a profile can stand for the one model of a file, and not for each of several."""
    name = measured.settings.get("hardware.model")
    if name and scenario.hardware.model not in (name, measured.tags.get("checkpoint", name)):
        raise InputError(
            f"the model {name!r} is not in the catalogue or on disk, and the file has others. "
            f"Select its rows with --filter model={name}, and give --model."
        )


def _check_hardware(scenario: Scenario, profile: Profile | None, notes: list[str]) -> None:
    """A default GPU would give a score that means nothing."""
    hardware = scenario.hardware
    if profile is None and hardware.step_time is None:
        for flag, value in (("model", hardware.model), ("gpu", hardware.gpu or scenario.fleet.decode_gpu)):
            if value is None:
                cause = "".join(f" {note}" for note in notes if f"--{flag}" in note)
                raise InputError(f"the {flag} is not known. Give --{flag}, or a --profile.{cause}")


def _comparisons(case: Case, setup: FleetSetup, error: ModelError | None) -> list[Comparison]:
    comparisons = []
    for index, (figure, predicted_ms) in enumerate(zip(case.figures, case.predict(setup.spec), strict=True)):
        range_ms = None
        if error and figure.leads and figure.metric != "e2e":
            factors = error.of(figure.metric)
            ends_ms = [case.predict(at_speed(setup.spec, factor))[index] for factor in (factors.low, factors.high)]
            range_ms = float(min(predicted_ms, *ends_ms)), float(max(predicted_ms, *ends_ms))
        comparisons.append(compare(figure, predicted_ms, range_ms))
    return comparisons
