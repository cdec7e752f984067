"""Predicts measurements as `replay` would, and scores the predictions: as a whole, and window by window for drift."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.calibration.case import Assumptions, Case, lockstep_warnings
from fleetfit.calibration.measurements import Measurement, RequestRun
from fleetfit.calibration.results import (
    FLAGGED,
    Comparison,
    Drift,
    GroupScores,
    Unpredicted,
    ValidationResult,
    Window,
    WindowFigure,
    scores,
)
from fleetfit.calibration.scenarios import scenario_of, uncalibrated_scenario_of
from fleetfit.engine import FleetSpec
from fleetfit.errors import MAX_POINTS, InputError
from fleetfit.execution import run_each
from fleetfit.hardware import UNKNOWN, ErrorRange, ModelError, Profile, fitted_constants
from fleetfit.scenario.parsing import format_time
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.fleet import Fleet, at_speed
from fleetfit.simulation.profiles import error_at, error_of_lengths
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count
from fleetfit.workload.periods import ROUGH_PACE
from fleetfit.workload.trace import Floats, Integers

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
    drift = _drift_of([window for each in predictions for window in each.windows], window_ns) if window_ns else None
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
            *(_drift_warnings(drift, calibrated) if drift else ()),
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
        windows = _windows_of(case, fleet, task.window_ns, task.measurements) if task.window_ns else []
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


# Drift: the windows of a long measurement in which the server was slower or faster than its stated range.
#
# The whole measurement is simulated at several speeds, so each window starts with the queue that the one before would
# leave at that speed. That gives each window a curve of mean latency against step time, on which the measured mean, the
# ends of the stated error and the window's noise are all read off.

# A window's noise comes from leaving out each of this many runs of consecutive requests. It needs one request in each.
_BLOCKS = 10
# The chance that noise alone flags any window of a whole check, even of a server that sits at the edge of its range.
_FALSE_ALARMS = 0.02
# No server is the same from day to day, and a fit to one day cannot know that. This error of step time is independent
# of the stated one, so the two add as squares.
_DAILY_ERROR = math.log(1.1)
# Steps are simulated at these factors and their inverses, as far out as is needed.
_FACTORS = tuple(1.1**power for power in (0.5, 1.1, 1.7, 2.5, 3.5, 5, 7, 9.5, 13))
_NOTABLE_SPREAD = 1.2
_NO_ERROR = ModelError(tpot=ErrorRange(1, 1), ttft=ErrorRange(1, 1))
# At most this share of a run is left out at each end, where it lacks the requests before and after it.
_EDGE_SHARE = 0.1
# A window inherits a queue if this many times the predicted requests are in flight as it starts, and this many more.
_QUEUE_FACTOR, _QUEUE_REQUESTS = 2, 10
# A spell at another speed is no noise. What is left without it counts this many times, as some spell always fits.
_BESIDE_A_SPELL = 3
# Noise excuses a mean of up to this many times the range's end, once this share of the slowest requests is left out.
_MOST_NOISE, _SLOWEST_SHARE = 5, 0.01
# A window is unanswered if the share of its requests that have no latency is this much above a good window's.
_UNANSWERED_SHARE = 0.25


def _windows_of(case: Case, fleet: Fleet, window_ns: int, measurements: int) -> list[Window]:
    """Judge each window of a case, which is one of this many measurements that share the chance of a false alarm."""
    from scipy.special import stdtrit

    run = case.measurement
    if not isinstance(run, RequestRun):
        raise InputError("it is a summary, with no times to cut into windows. Give single requests, or leave out --by.")
    if window_ns < (run.period_ns or 0):
        raise InputError(
            f"--by is shorter than the {format_time(run.period_ns or 0)} between its samples. Lengthen it."
        )
    # The calls of a session came when they did, whenever their parents would end in a simulation.
    trace = replace(case.traffic.trace, calls=None)
    numbers, firsts = np.unique(trace.arrival_ns // window_ns, return_index=True)
    if len(numbers) > MAX_POINTS:
        raise InputError(f"--by makes {len(numbers):,} windows; the limit is {MAX_POINTS:,}. Lengthen it.")
    metrics = ["e2e"] if np.isnan(run.ttft_ms).all() else ["ttft", "tpot"]
    measured_ms = run.by_metric_ms()
    log = run_trace(case.traffic.drive(fleet.spec), trace)

    @cache
    def simulated_ms(factor: float) -> dict[str, Floats]:
        own = log if factor == 1 else run_trace(case.traffic.drive(at_speed(fleet.spec, factor)), trace)
        return {metric: (own.latency_ns(metric) / NS_PER_MS).astype(np.float32) for metric in metrics}

    def simulated_rows_ms(metric: str, rows: Integers, factor: float) -> Floats:
        return simulated_ms(factor)[metric][rows]

    is_judged = _away_from_the_ends(log.arrival_ns, log.end_ns)
    is_judged[: first_measured(trace.arrival_ns, case.traffic)] = False
    # So many standard errors are allowed. The more figures are checked, the rarer each false alarm must be.
    deviations = float(stdtrit(_BLOCKS - 1, 1 - _FALSE_ALARMS / (measurements * len(numbers) * len(metrics))))
    if run.period_ns:
        # Metrics have a mean for each period, which hides the real noise of shorter blocks. It is like the simulated.
        deviations *= math.sqrt(2)
    measured_ends_ns = np.sort(trace.arrival_ns + np.nan_to_num(run.e2e_ms) * NS_PER_MS)
    simulated_ends_ns, is_measured = np.sort(log.end_ns), run.is_measured
    # Metrics lack latencies only where they were not scraped.
    is_due = is_judged & (log.latency_ns("e2e") > 0) & (not run.period_ns)
    due, lacking = (np.add.reduceat(mask, firsts, dtype=int) for mask in (is_due, is_due & ~is_measured))
    unanswered = set(numbers[_are_unanswered(due, lacking, deviations)].tolist())
    windows: list[Window] = []
    for number, first, rows in zip(numbers.tolist(), firsts, np.split(np.arange(len(trace)), firsts[1:]), strict=True):
        error = fleet.model_error or _NO_ERROR
        if fleet.profile and fleet.model_error:
            error = error_at(fleet.profile, error, log.reordered(rows))
        figures = {}
        for metric in metrics:
            if len(own := rows[is_judged[rows] & (measured_ms[metric][rows] > 0)]) >= _BLOCKS:
                ends = _with_unseen_bursts(error, metric) if run.period_ns else error.of(metric)
                simulate = partial(simulated_rows_ms, metric, own)
                figures[metric] = _figure(measured_ms[metric][own], simulate, ends, deviations)
        window = _window(run, number * window_ns / NS_PER_S, int(is_measured[rows].sum()), figures)
        if window.status == "slower" and windows and windows[-1].status == "slower":
            real, predicted = (
                first - np.searchsorted(ends_ns, trace.arrival_ns[first])
                for ends_ns in (measured_ends_ns, simulated_ends_ns)
            )
            window = structs.replace(window, inherits_queue=bool(real > _QUEUE_FACTOR * predicted + _QUEUE_REQUESTS))
        windows.append(structs.replace(window, status="unanswered") if number in unanswered else window)
    return windows


def _drift_of(windows: Sequence[Window], window_ns: int) -> Drift:
    if all(window.status == "unjudged" for window in windows):
        raise InputError(f"no window has {_BLOCKS} requests with latencies, so none can be judged. Lengthen --by.")
    slowdowns = [
        min((figure.step_factor_range[1] or math.inf) / figure.step_factor - 1 for figure in window.figures.values())
        for window in windows
        if window.status == "within"
    ]
    slowdown = float(np.quantile(slowdowns, 0.9, method="higher")) if slowdowns else math.inf
    return Drift(
        window_s=window_ns / NS_PER_S,
        flagged=sum(window.status in FLAGGED for window in windows),
        detectable_slowdown=slowdown if slowdown < math.inf else None,
        windows=tuple(windows),
    )


def _drift_warnings(drift: Drift, calibrated: bool | None) -> Iterator[str]:
    if calibrated is False:
        yield (
            "Without a profile of this server, the range is the wide one of no calibration. It can show an overload or "
            "a gross fault, but not a change that stays inside it, and a flagged window may be the model's own error. "
            "Run `calibrate` on the measurements of a good day, and give that --profile."
        )
    factors = [window.figures["tpot"].step_factor for window in drift.windows if "tpot" in window.figures]
    if factors and not drift.flagged:
        low, high = np.quantile(factors, (0.1, 0.9))
        if high > _NOTABLE_SPREAD * low:
            yield (
                f"Within the range, step time went between {low - 1:+.0%} and {high - 1:+.0%} of the prediction. "
                "The server changed, or the model's error depends on the load. A profile of all its loads would tell."
            )
    # A measurement seldom starts or ends with a whole window.
    if unjudged := sum(window.status == "unjudged" for window in drift.windows[1:-1]):
        yield (
            f"{format_count(unjudged, 'window')} had too few requests with latencies to be judged. "
            "If the server was up then, lengthen --by."
        )


def _with_unseen_bursts(error: ModelError, metric: str) -> ErrorRange:
    """Requests that were drawn to match metrics have other bursts than the real ones had, and often harsher ones.

    TTFT depends on those either way. TPOT depends on them little, but may then be shorter than predicted.
    """
    own = error.of(metric)
    return ErrorRange(own.low / ROUGH_PACE, own.high * (ROUGH_PACE if metric == "ttft" else 1))


def _away_from_the_ends(arrival_ns: np.ndarray, end_ns: np.ndarray) -> np.ndarray:
    """Mark the requests that, as simulated, shared the server with none from before or after the log."""
    edge, rows = int(_EDGE_SHARE * len(arrival_ns)), np.arange(len(arrival_ns))
    filled_ns = arrival_ns[0] + np.percentile((end_ns - arrival_ns)[: edge + 1], 90)
    return np.asarray(
        ((arrival_ns >= filled_ns) | (rows >= edge)) & ((end_ns <= arrival_ns[-1]) | (rows < len(rows) - edge))
    )


def _are_unanswered(due: np.ndarray, lacking: np.ndarray, deviations: float) -> np.ndarray:
    """Mark the windows that lack far more latencies than others. Some logs time only a share of their requests."""
    shares = (lacking / np.maximum(due, 1))[due >= _BLOCKS]
    usual = float(np.quantile(shares, 0.25)) if len(shares) else 0.0
    allowed = due * (usual + _UNANSWERED_SHARE) + deviations * np.sqrt(due * usual * (1 - usual))
    return np.asarray((lacking >= _BLOCKS) & (lacking > allowed))


def _figure(
    latencies_ms: Floats, simulate: Callable[[float], Floats], error: ErrorRange, deviations: float
) -> WindowFigure:
    """Judge one latency of a window's requests. `simulate` predicts them at a factor on step time.

    Each number here is a logarithm: of such a factor, or of the sum of the window's latencies.
    """
    requests = len(latencies_ms)

    def by_block(values_ms: Floats) -> Floats:
        return np.add.reduceat(values_ms, np.arange(_BLOCKS) * requests // _BLOCKS, dtype=np.float64)

    measured_ms, blocks = by_block(latencies_ms), {0.0: by_block(simulate(1))}
    measured, curve = math.log(measured_ms.sum()), {0.0: math.log(blocks[0].sum())}
    low = -math.hypot(math.log(error.low), _DAILY_ERROR)
    high = math.hypot(math.log(error.high), _DAILY_ERROR)

    def extend(sign: int, step: float, total: float) -> None:
        """Simulate further from 1 until both are passed. Chance must not make the curve turn back."""
        last = 0.0
        for factor in _FACTORS:
            if sign * last >= sign * step - 1e-9 and sign * curve[last] >= sign * total:
                return
            knot = sign * math.log(factor)
            blocks[knot] = by_block(simulate(factor**sign))
            curve[knot], last = sign * max(sign * math.log(blocks[knot].sum()), sign * curve[last] + 1e-9), knot

    def total_at(step: float) -> float:
        return float(np.interp(step, sorted(curve), sorted(curve.values())))

    def factor_at(total: float) -> float:
        return math.exp(np.interp(total, sorted(curve.values()), sorted(curve)))

    extend(-1, low, measured)
    extend(1, high, measured)
    # The simulation had the same bursts and lengths, so only what it does not explain is noise.
    nearest_ms = blocks[min(curve, key=lambda knot: abs(curve[knot] - measured))]
    without_each = np.log((measured_ms.sum() - measured_ms) / (nearest_ms.sum() - nearest_ms))
    noise = deviations * math.sqrt((_BLOCKS - 1) * without_each.var())
    noise *= min(1.0, _BESIDE_A_SPELL * _share_beside_a_spell(np.log(measured_ms / nearest_ms)))
    least = total_at(low) - noise
    without_slowest_ms = np.sort(latencies_ms)[: -math.ceil(_SLOWEST_SHARE * requests)].sum()
    most = total_at(high) + min(noise, measured + math.log(_MOST_NOISE / without_slowest_ms))
    extend(-1, low, least)
    extend(1, high, most)
    return WindowFigure(
        measured_ms=math.exp(measured) / requests,
        predicted_ms=math.exp(curve[0]) / requests,
        range_ms=(math.exp(least) / requests, math.exp(most) / requests),
        step_factor=factor_at(measured),
        step_factor_range=(
            factor_at(least) if least >= min(curve.values()) else None,
            factor_at(most) if most <= max(curve.values()) else None,
        ),
    )


def _share_beside_a_spell(errors: Floats) -> float:
    """Return the share of the blocks' scatter that is left if a run of two or more has a level of its own.

    The block on each side of that run may lie anywhere between the two levels.
    """
    squares = []
    for first, end in combinations(range(_BLOCKS + 1), 2):
        inside, outside = errors[first:end], np.append(errors[: max(0, first - 1)], errors[end + 1 :])
        if min(len(inside), len(outside)) >= 2:
            sides = np.append(errors[:first][-1:], errors[end : end + 1])
            beyond = sides - sides.clip(*sorted((inside.mean(), outside.mean())))
            squares.append(len(inside) * inside.var() + len(outside) * outside.var() + beyond @ beyond)
    return math.sqrt(min(squares) / (_BLOCKS * errors.var() + 1e-12))


def _window(run: RequestRun, start_s: float, requests: int, figures: dict[str, WindowFigure]) -> Window:
    sides = {figure.side for figure in figures.values()}
    if start := run.trace.reading.start if run.trace.reading else None:
        moment = datetime.fromisoformat(start.removesuffix(" UTC")) + timedelta(seconds=start_s)
        start = moment.isoformat(" ", "seconds") + " UTC" * start.endswith(" UTC")
    return Window(
        point=run.origin,
        start_s=start_s,
        start=start,
        requests=requests,
        status="slower" if "slower" in sides else "faster" if "faster" in sides else "within" if sides else "unjudged",
        figures=figures,
    )
