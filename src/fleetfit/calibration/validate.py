"""Predicts measurements as `replay` would, and scores the predictions."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import chain
from typing import NamedTuple

from fleetfit.calibration.case import Assumptions, Case, lockstep_warnings
from fleetfit.calibration.drift import drift_of, drift_warnings, windows_of
from fleetfit.calibration.measurements import Measurement
from fleetfit.calibration.results import Comparison, GroupScores, Unpredicted, ValidationResult, Window, scores
from fleetfit.calibration.scenarios import scenario_of, uncalibrated_scenario_of
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.execution import run_each
from fleetfit.hardware import UNKNOWN, ModelError, Profile, fitted_constants
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import Fleet, at_speed
from fleetfit.simulation.profiles import error_at, error_of_lengths
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.units import format_count

_MAX_PROFILE_WARNINGS, _MAX_CAUSES = 3, 8


class _Task(NamedTuple):
    """One measurement to predict, which may go to another process."""

    measurement: Measurement
    scenario: Scenario
    assumptions: list[str]
    profile: Profile | None
    progress: Progress
    window_ns: int | None
    number: int
    measurements: int


class _Prediction(NamedTuple):
    origin: str
    comparisons: list[Comparison]
    notes: list[str]
    calibrated: bool | None
    is_in_lockstep: bool
    profile_warnings: list[str]
    deployment: str
    windows: list[Window]


def validate_measurements(
    measurements: Sequence[Measurement],
    given: Scenario,
    profile: Profile | None,
    progress: Progress = no_progress,
    window_ns: int | None = None,
    stated: Container[str] = (),
) -> ValidationResult:
    """Score `profile`, or else the roofline model. `given` fills in what the measurements do not state.

    Nothing is guessed of the settings whose keys are in `stated`, even if `given` has their defaults.
    """
    may_guess = profile is None and "hardware.kv_cache_dtype" not in stated
    # Different tools may name one model differently, so only the rows of one file are compared.
    models_by_file = defaultdict(set)
    for measurement in measurements:
        models_by_file[_file_of(measurement)].add(measurement.settings.get("hardware.model"))
    tasks: list[_Task | Unpredicted] = []
    for number, measurement in enumerate(measurements, start=1):
        try:
            scenario, notes = (
                uncalibrated_scenario_of(measurement, given) if may_guess else scenario_of(measurement, given, profile)
            )
            if len(models_by_file[_file_of(measurement)] - {None}) > 1:
                _check_own_model(measurement, scenario)
            check_hardware_is_known(scenario, profile, notes)
            tasks.append(_Task(measurement, scenario, notes, profile, progress, window_ns, number, len(measurements)))
        except InputError as error:
            tasks.append(Unpredicted(point=measurement.origin, reason=str(error)))
    outcomes = run_each(_predict, tasks, "measurements")
    predictions = [outcome for outcome in outcomes if isinstance(outcome, _Prediction)]
    unpredicted = [outcome for outcome in outcomes if isinstance(outcome, Unpredicted)]
    # A check for drift must not pass on a part of its input.
    if not predictions or (window_ns and unpredicted):
        raise InputError(f"{unpredicted[0].point}: {unpredicted[0].reason}")
    comparisons = tuple(comparison for prediction in predictions for comparison in prediction.comparisons)
    kinds = {prediction.calibrated for prediction in predictions}
    calibrated = None if kinds == {None} else kinds == {True}
    drift = drift_of([window for each in predictions for window in each.windows], window_ns) if window_ns else None
    unjudged = ["The limits are judged only with --url."] if given.slo.limits else []
    return ValidationResult(
        calibrated=calibrated,
        deployments=tuple(dict.fromkeys(prediction.deployment for prediction in predictions)),
        drift=drift,
        scores=scores(comparisons),
        groups=_groups(measurements, outcomes),
        comparisons=comparisons,
        unpredicted=tuple(unpredicted),
        warnings=(
            *(drift_warnings(drift, calibrated) if drift else ()),
            *_profile_warnings(predictions),
            *_unpredicted_warnings(unpredicted, len(measurements)),
            *lockstep_warnings([prediction.origin for prediction in predictions if prediction.is_in_lockstep]),
        ),
        notes=tuple(dict.fromkeys([*(note for each in predictions for note in each.notes), *unjudged])),
    )


def _groups(
    measurements: Sequence[Measurement], outcomes: Sequence[_Prediction | Unpredicted]
) -> dict[str, GroupScores]:
    members = defaultdict(list)
    for measurement, outcome in zip(measurements, outcomes, strict=True):
        members[measurement.tags.get("group", "")].append(outcome)
    groups = {}
    for name in sorted(members) if any(members) else ():
        predicted = [outcome.comparisons for outcome in members[name] if isinstance(outcome, _Prediction)]
        scored = scores(chain.from_iterable(predicted))
        groups[name] = GroupScores(measurements=len(members[name]), predicted=len(predicted), scores=scored)
    return groups


def _predict(task: _Task | Unpredicted) -> _Prediction | Unpredicted:
    if isinstance(task, Unpredicted):
        return task
    task.progress(f"measurement {task.number:,} of {task.measurements:,}")
    origin = task.measurement.origin
    try:
        case = Case(task.measurement, task.scenario)
        fleet, memory_notes = case.resolve(task.profile)
        error, warnings = fleet.model_error, []
        if task.profile and error:
            log = case.run(fleet.spec)
            error, warnings = error_at(task.profile, error, log), fleet.profile_warnings(log)
        elif error:
            error = error_of_lengths(error, case.traffic.sample)
        assumed = case.assumptions(fleet, task.profile.constants_for if task.profile else fitted_constants)
        comparisons = _comparisons(case, fleet.spec, error, assumed)
        windows = windows_of(case, fleet, task.window_ns, task.measurements) if task.window_ns else []
    except InputError as refusal:
        return Unpredicted(point=origin, reason=str(refusal))
    notes = [*task.measurement.notes, *task.assumptions, *memory_notes, *assumed.notes()]
    is_in_lockstep = case.is_in_lockstep and not assumed.may_drift
    return _Prediction(
        origin, comparisons, notes, fleet.calibrated, is_in_lockstep, warnings, deployment_in_words(fleet), windows
    )


def deployment_in_words(fleet: Fleet) -> str:
    """Word a fleet as `llama-3.1-70b on 2 replicas (h100, tp 4)`."""
    hardware = fleet.scenario.hardware
    model = "an unknown model" if hardware.model == UNKNOWN else hardware.model
    pools = (
        format_count(pool.spec.replicas, "replica" if pool.role == "colocated" else f"{pool.role} replica")
        + (f" ({'unknown GPU' if pool.gpu.name == UNKNOWN else pool.gpu.name}, {pool.parallelism})" if pool.gpu else "")
        for pool in fleet.pools
    )
    return f"{f'an ideal server ({hardware.step_time})' if hardware.step_time else model} on {' + '.join(pools)}"


def _comparisons(case: Case, fleet: FleetSpec, error: ModelError | None, assumed: Assumptions) -> list[Comparison]:
    """Compare each figure. Its range comes from running the fleet as fast and as slow as `error` allows."""
    comparisons, predictions_ms = [], case.predict(fleet, assumed=assumed)
    for index, (figure, predicted_ms) in enumerate(zip(case.figures, predictions_ms, strict=True)):
        range_ms = None
        if error and figure.is_primary and figure.metric != "e2e":
            factors = error.of(figure.metric)
            # At the fast end, the server was warm after all.
            ends = ((factors.low, 0.0), (factors.high, factors.high * assumed.compile_s))
            ends_ms = [
                case.predict(at_speed(fleet, factor), assumed=assumed._replace(compile_s=wait_s))[index]
                for factor, wait_s in ends
            ]
            range_ms = float(min(predicted_ms, *ends_ms)), float(max(predicted_ms, *ends_ms))
        comparisons.append(figure.compare(predicted_ms, range_ms))
    return comparisons


def _file_of(measurement: Measurement) -> str:
    return measurement.origin.partition(", ")[0]


def _check_own_model(measurement: Measurement, scenario: Scenario) -> None:
    """--model or a profile can stand for the one model of a file, but not for each of several."""
    name = measurement.settings.get("hardware.model")
    if name and scenario.hardware.model not in (name, measurement.tags.get("checkpoint", name)):
        raise InputError(
            f"the model {name!r} is not in the catalogue or on disk, and the file has others. "
            f"Select its rows with --filter model={name}, and give --model."
        )


def check_hardware_is_known(scenario: Scenario, profile: Profile | None, assumptions: Sequence[str] = ()) -> None:
    """A default model or GPU would give a score that means nothing."""
    hardware = scenario.hardware
    for flag, value in (("model", hardware.model), ("gpu", hardware.gpu or scenario.fleet.decode_gpu)):
        if value is None and profile is None and hardware.step_time is None:
            cause = "".join(f" {note}" for note in assumptions if f"--{flag}" in note)
            raise InputError(f"the {flag} is not known. Give --{flag}, or a --profile.{cause}")


def _profile_warnings(predictions: Sequence[_Prediction]) -> list[str]:
    """List the first few ways in which the profile was stretched, each with the first measurement that did so."""
    first_origins: dict[str, str] = {}
    for prediction in predictions:
        for warning in prediction.profile_warnings:
            first_origins.setdefault(warning, prediction.origin)
    warnings = [f"{origin}: {warning}" for warning, origin in first_origins.items()]
    if (more := len(warnings) - _MAX_PROFILE_WARNINGS) > 0:
        warnings[_MAX_PROFILE_WARNINGS:] = [f"And {more:,} more of the kind."]
    return warnings


def _unpredicted_warnings(unpredicted: Sequence[Unpredicted], total: int) -> list[str]:
    """Give one example of each cause. Reasons that differ only in their numbers have the same cause."""
    if not unpredicted:
        return []
    causes = defaultdict(list)
    for row in unpredicted:
        causes[re.sub(r"\d[\d,.]*", "", row.reason)].append(row)
    warnings = [
        f"{len(unpredicted):,} of {total:,} measurements could not be simulated, and are in no score. "
        f"The first is {unpredicted[0].point}: {unpredicted[0].reason}"
    ]
    for first, *others in list(causes.values())[1:_MAX_CAUSES]:
        more = f" and {len(others):,} more" if others else ""
        warnings.append(f"In no score, {first.point}{more}: {first.reason}")
    return warnings
