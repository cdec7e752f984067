"""From the measurements of one deployment to its profile."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import Case, split_for_fit
from fleetfit.calibration.checks import FAR_FACTOR, PEAK_TOLERANCE, POOR_FIT_PERCENT, check_fit, check_measurements
from fleetfit.calibration.coefficients import COEFFICIENTS
from fleetfit.calibration.fit import Fit, Fitter
from fleetfit.calibration.formats import check_one_deployment
from fleetfit.calibration.measurements import Measured, RequestRun
from fleetfit.calibration.results import (
    CalibrationResult,
    Comparison,
    FittedCoefficient,
    compare,
    left_out_error,
    scores,
)
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.errors import InputError
from fleetfit.hardware import UNKNOWN, CostConstants, Profile, Seen, fitted_constants
from fleetfit.scenario.keys import as_flags
from fleetfit.scenario.settings import Hardware, Scenario, Server
from fleetfit.simulation.profiles import beyond_peak, requests_in_flight, running_requests, with_fingerprints
from fleetfit.simulation.resolve import at_speed
from fleetfit.simulation.target import Progress, no_progress

# A coefficient is pinned down when the measurements leave this share of its uncertainty, and this much at most.
_PINNED_SHARE, _PINNED_DEVIATION = 0.7, 0.25
# Of a longer run, only so many requests are fitted. Some on either side stay, as load.
_MAX_RUN_REQUESTS, _MARGIN_REQUESTS = 5_000, 500
# Steps this much slower show how sensitive a figure is.
_NUDGE_FACTOR = 1.05


def calibrate_measurements(
    measurements: Sequence[Measured],
    given: Scenario,
    progress: Progress = no_progress,
    constants: CostConstants | None = None,
) -> CalibrationResult:
    """`given` fills what the measurements do not state. The fit starts from `constants`, or the built-in ones."""
    cases, notes = _cases(measurements, given)
    start = _starting_profile(cases, constants or fitted_constants())
    for case in cases:
        try:
            case.predict(case.fleet(start, start.constants))
        except InputError as error:
            raise InputError(f"{case.measured.origin}: {error}") from None
    check_measurements(cases, start)
    if any(case.notes for case in cases):
        # The memory had to be raised, and whoever uses the profile needs that too.
        raised = max(case.setup(start).pools[0].server.gpu_memory_utilization or 0 for case in cases)
        start = structs.replace(start, server=structs.replace(start.server, gpu_memory_utilization=raised))
    fitted, others = split_for_fit(cases)
    if len(fitted) < len(cases):
        notes.append(
            f"Of {len(cases):,} measurements, {len(fitted)} are fitted, from the lightest load to the heaviest. "
            f"The {len(others):,} at other loads are scored as left out."
        )
    fit = Fitter(fitted, start, progress).fit()
    left_out_ms, sensitivities = _left_out(fit, others, progress)

    scored = [*fitted, *others]
    figures = [figure for case in scored for figure in case.figures]
    coefficients = _coefficients(fit)
    profile = structs.replace(
        with_fingerprints(fit.profile),
        error=None if left_out_ms is None else left_out_error(figures, left_out_ms, sensitivities),
        seen=_seen(scored, fit.profile),
        unpinned=tuple(name for name, coefficient in coefficients.items() if not coefficient.pinned),
    )

    def compared(predicted_ms: Floats | None) -> tuple[Comparison, ...]:
        return () if predicted_ms is None else tuple(map(compare, figures, predicted_ms))

    physical_ms = np.concatenate([case.predict(case.fleet(start, start.constants)) for case in scored])
    check_fit(scored, profile, physical_ms, fit.fitted_ms, left_out_ms)
    result = CalibrationResult(
        output=None,
        profile=profile,
        coefficients=coefficients,
        inferred=fit.inferred,
        uncalibrated=scores(compared(physical_ms if profile.carries_over else None)),
        fitted=scores(compared(fit.fitted_ms)),
        left_out=scores(compared(left_out_ms)),
        comparisons=compared(left_out_ms) or compared(fit.fitted_ms),
        warnings=(),
        notes=tuple(dict.fromkeys([*notes, *(note for case in cases for note in case.notes)])),
    )
    return structs.replace(
        result,
        profile=structs.replace(profile, doubts=lasting_doubts(result)),
        warnings=(
            *warnings_about(result),
            *lockstep_warnings([case.measured.origin for case in cases if case.is_in_lockstep]),
        ),
    )


def _left_out(fit: Fit, others: Sequence[Case], progress: Progress) -> tuple[Floats | None, Floats]:
    """Predictions and sensitivities: of the fit's own folds, and then of the cases that it never saw."""
    if fit.left_out_ms is None:
        return None, fit.sensitivities
    predicted_ms, sensitivities = [fit.left_out_ms], [fit.sensitivities]
    for number, case in enumerate(others, start=1):
        progress(f"scoring {number:,} of {len(others):,} other measurements")
        fleet = case.fleet(fit.profile, fit.profile.constants)
        predicted_ms.append(case.predict(fleet))
        growth = case.predict(at_speed(fleet, _NUDGE_FACTOR)) / predicted_ms[-1]
        sensitivities.append(np.log(growth) / np.log(_NUDGE_FACTOR))
    return np.concatenate(predicted_ms), np.concatenate(sensitivities)


def _cases(measurements: Sequence[Measured], given: Scenario) -> tuple[list[Case], list[str]]:
    check_one_deployment(measurements)
    cases, notes = [], []
    for measured in map(_shortened, measurements):
        try:
            scenario, assumed = scenario_of(measured, given)
            cases.append(Case(measured, _with_stand_ins(scenario), in_groups=True))
        except InputError as error:
            raise InputError(f"{measured.origin}: {error}") from None
        notes += [*measured.notes, *assumed]
    if len({case.scenario.hardware for case in cases}) > 1:
        raise InputError("only some measurements state their model, GPU or --tp. Give it as a flag for the others.")
    return cases, notes


def _shortened(measured: Measured) -> Measured:
    if not isinstance(measured, RequestRun) or len(measured.trace) <= _MAX_RUN_REQUESTS + 2 * _MARGIN_REQUESTS:
        return measured
    first = int(np.argmax(~(np.isnan(measured.ttft_ms) & np.isnan(measured.e2e_ms))))
    rows = np.arange(
        max(0, first - _MARGIN_REQUESTS), min(len(measured.trace), first + _MAX_RUN_REQUESTS + _MARGIN_REQUESTS)
    )
    is_fitted = rows < first + _MAX_RUN_REQUESTS
    note = f"Of a long run, the first {_MAX_RUN_REQUESTS:,} measured requests are fitted. `validate` scores them all."
    return replace(
        measured,
        trace=measured.trace.take(rows),
        ttft_ms=np.where(is_fitted, measured.ttft_ms[rows], np.nan),
        e2e_ms=np.where(is_fitted, measured.e2e_ms[rows], np.nan),
        notes=(*measured.notes, note),
    )


def _with_stand_ins(scenario: Scenario) -> Scenario:
    hardware, fleet = scenario.hardware, scenario.fleet
    gpu = hardware.gpu or fleet.decode_gpu or UNKNOWN
    return structs.replace(scenario, hardware=structs.replace(hardware, model=hardware.model or UNKNOWN, gpu=gpu))


def _starting_profile(cases: Sequence[Case], constants: CostConstants) -> Profile:
    scenario = cases[0].scenario
    stated = scenario.hardware
    hardware = Hardware(
        model=_lasting_name(str(stated.model)),
        gpu=_lasting_name(str(stated.gpu)),
        tp=scenario.fleet.decode_tp or stated.tp or 1,
        quantization=stated.quantization,
        kv_cache_dtype=stated.kv_cache_dtype,
        enable_expert_parallel=stated.enable_expert_parallel,
        front_end=stated.front_end,
    )
    servers = [structs.asdict(case.scenario.server) for case in cases]
    shared = {name: value for name, value in servers[0].items() if all(other[name] == value for other in servers)}
    if shared.get("draft_tokens"):
        # Each load has its own. The least is the safe one to plan with.
        shared["draft_acceptance"] = min(server["draft_acceptance"] or 0 for server in servers)
    nothing = Seen(prompt_tokens=(0, 0), output_tokens=(0, 0), running_requests=(0, 0))
    return Profile(hardware=hardware, server=Server(**shared), constants=constants, error=None, seen=nothing)


def _lasting_name(name: str) -> str:
    """A path must still lead there when the profile is used from another folder."""
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file() or (path / "config.json").is_file():
            return str(path.resolve())
    return name


def _coefficients(fit: Fit) -> dict[str, FittedCoefficient]:
    pinned = fit.deviations < np.minimum(_PINNED_SHARE * fit.prior_deviations, _PINNED_DEVIATION)
    return {
        name: FittedCoefficient(
            meaning=coefficient.meaning, factor=round(float(np.exp(log_factor)), 3), pinned=bool(is_pinned)
        )
        for (name, coefficient), log_factor, is_pinned, matters in zip(
            COEFFICIENTS.items(), fit.log_factors, pinned, fit.has_effect, strict=True
        )
        if matters
    }


def _seen(cases: Sequence[Case], profile: Profile) -> Seen:
    """Requests that only added load say nothing of their own lengths."""
    prompts, outputs, running, in_flight = [], [], [], []
    for case in cases:
        log = case.run(case.fleet(profile, profile.constants))
        found, with_waiting = running_requests(log), requests_in_flight(log)
        for rows in {figure.point: figure.rows for figure in case.figures}.values():
            chosen = slice(None) if rows is None else rows
            prompts.append(log.trace.prompt_tokens[chosen])
            outputs.append(log.trace.output_tokens[chosen])
            running.append(round(float(found[chosen].mean()), 1))
            in_flight.append(round(float(with_waiting[chosen].mean()), 1))
    prompt_tokens, output_tokens = np.concatenate(prompts), np.concatenate(outputs)
    return Seen(
        prompt_tokens=(int(prompt_tokens.min()), int(prompt_tokens.max())),
        output_tokens=(int(output_tokens.min()), int(output_tokens.max())),
        running_requests=(min(running), max(running)),
        requests_in_flight=(min(in_flight), max(in_flight)),
    )


def warnings_about(result: CalibrationResult) -> tuple[str, ...]:
    warnings = []
    if not result.left_out:
        warnings.append(
            "One load leaves none to test on, so the error is taken to be that of no calibration. Measure more loads."
        )
    warnings += [
        f"The profile {miss}. Check --replicas, the other settings, the lengths and any count. "
        "The fit does not infer shared prefixes or speculative decoding."
        for miss in _misses(result)
    ]
    if far := _far_points(result):
        warnings.append(f"The profile {_far_miss(result)}, such as {far[0]}. Do not trust it at such loads.")
    if excess := _beyond_datasheet(result):
        warnings.append(
            f"The profile {excess}, which no GPU can. Check --replicas, --tp, --gpu, --model, --quantization and "
            "--kv-cache-dtype. Shared prefixes and speculative decoding also look like this."
        )
    physical = result.uncalibrated.get("tpot.mean") or result.uncalibrated.get("tpot.p50")
    if physical and not 1 / FAR_FACTOR < (ratio := 1 + physical.median_percent / 100) < FAR_FACTOR:
        warnings.append(
            f"The measured TPOT is {1 / ratio:.2g} times what this hardware should give. "
            "Check --model, --gpu, --tp and --quantization."
        )
    if result.inferred:
        flags = " ".join(as_flags({f"server.{name}": value for name, value in result.inferred.items()}))
        warnings.append(
            f"The measurements fit best with {flags}, which the profile keeps. State them if you know them."
        )
    if not result.profile.carries_over:
        warnings.append(
            "Without both --model and --gpu, the profile describes only the measured server: "
            "it cannot predict another model, GPU or --tp."
        )
    return tuple(warnings)


def lasting_doubts(result: CalibrationResult) -> tuple[str, ...]:
    """What whoever uses the profile must hear too. Each follows "The profile"."""
    return tuple(filter(None, (*_misses(result), _far_miss(result), _beyond_datasheet(result))))


def lockstep_warnings(origins: Sequence[str]) -> list[str]:
    if not origins:
        return []
    which = origins[0] if len(origins) == 1 else f"{origins[0]} and {len(origins) - 1:,} more"
    return [
        f"{which}: a closed loop with fixed or mean-only lengths. Simulated clients then stay in step, where real ones "
        "drift apart, so TTFT may be far off. If the lengths varied, give the real mix, such as 819..1024, "
        "in a table of loads or as a file of single requests."
    ]


def _misses(result: CalibrationResult) -> list[str]:
    return [
        f"misses {name} by a median of {score.median_absolute_percent:.0f}%"
        for name, score in (result.left_out or result.fitted).items()
        if name.endswith((".mean", ".p50")) and score.median_absolute_percent > POOR_FIT_PERCENT[name.partition(".")[0]]
    ]


def _far_points(result: CalibrationResult) -> list[str]:
    missed = (c for c in result.comparisons if not 1 / FAR_FACTOR < c.predicted_ms / c.measured_ms < FAR_FACTOR)
    return list(dict.fromkeys(comparison.point for comparison in missed))


def _far_miss(result: CalibrationResult) -> str | None:
    far, points = _far_points(result), {comparison.point for comparison in result.comparisons}
    return f"misses {len(far):,} of {len(points):,} points by over a factor of {FAR_FACTOR}" if far else None


def _beyond_datasheet(result: CalibrationResult) -> str | None:
    return beyond_peak(result.profile, PEAK_TOLERANCE) if result.profile.carries_over else None
