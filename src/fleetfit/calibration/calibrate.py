"""Turns the measurements of one deployment into a profile, with its stated error and the warnings that go with it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import NormalDist

import numpy as np
from msgspec import structs

from fleetfit.analysis.run_log import Floats
from fleetfit.calibration import checks
from fleetfit.calibration.case import Case, Figure, load_numbers, lockstep_warnings
from fleetfit.calibration.checks import FAR_FACTOR, PEAK_TOLERANCE, POOR_FIT_PERCENT
from fleetfit.calibration.fit import Fit, Fitter
from fleetfit.calibration.formats.prometheus import stretches_to_fit
from fleetfit.calibration.measurements import Measurement, RequestRun
from fleetfit.calibration.results import CalibrationResult, Comparison, scores
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.errors import InputError
from fleetfit.hardware import UNKNOWN, CostConstants, ErrorRange, ModelError, Profile, Seen
from fleetfit.scenario.keys import as_flags, for_pool
from fleetfit.scenario.settings import Hardware, Scenario, Server
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.profiles import beyond_peak, requests_in_flight, running_requests, with_fingerprints
from fleetfit.simulation.target import Progress, no_progress

_MAX_FITTED_CASES = 48
# Only so many requests of a long run are fitted. A margin on either side of them stays in as load.
_MAX_RUN_REQUESTS, _MARGIN_REQUESTS = 5_000, 500
# A figure's sensitivity is measured by making every step this much slower.
_NUDGE_FACTOR = 1.05
# The share of new measurements that the stated error should cover.
_STATED_COVERAGE = 0.9
_ENOUGH_FOR_A_QUANTILE = 15
# A few points cannot show a spread, so one more is added with the error that calibrations typically have.
_TYPICAL_ERROR = {"tpot": 0.04, "ttft": 0.12}
# If the measurements say nothing of a metric, its error is about that of no calibration.
_UNMEASURED_ERROR = 0.5


def calibrate_measurements(
    measurements: Sequence[Measurement],
    given: Scenario,
    progress: Progress = no_progress,
    constants: CostConstants | None = None,
) -> CalibrationResult:
    """`given` fills in what the measurements do not state. The fit starts from `constants`, or the built-in ones."""
    cases, notes = _cases(measurements, given)
    start = _starting_profile(cases, constants)
    checks.check_measurements(cases, start)
    fleets = [case.resolve(start) for case in cases]
    if memory_notes := [note for _, case_notes in fleets for note in case_notes]:
        # If a case needs more than the default share of GPU memory, so does whoever uses the profile.
        share = max(fleet.prefill_pool.server.gpu_memory_utilization or 0 for fleet, _ in fleets)
        start = structs.replace(start, server=structs.replace(start.server, gpu_memory_utilization=share))
    notes += [note for case in cases for note in case.assumed_under(start).notes()]
    fitted, others = _split_for_fit(cases)
    if len(fitted) < len(cases):
        notes.append(
            f"Of {len(cases):,} measurements, {len(fitted)} are fitted, from the lightest load to the heaviest. "
            f"The {len(others):,} at other loads are scored as left out."
        )
    fit = Fitter(fitted, start, progress).fit()
    left_out_ms, sensitivities = _left_out(fit, others, progress)

    scored = [*fitted, *others]
    figures = [figure for case in scored for figure in case.figures]
    profile = structs.replace(
        with_fingerprints(fit.profile),
        error=None if left_out_ms is None else _stated_error(figures, left_out_ms, sensitivities),
        seen=_seen(scored, fit.profile),
        unpinned=tuple(name for name, coefficient in fit.coefficients.items() if not coefficient.pinned),
    )
    uncalibrated_ms = np.concatenate([case.predict_under(start) for case in scored])
    checks.check_fit(scored, profile, uncalibrated_ms, fit.fitted_ms, left_out_ms)
    if fit.inferred:
        # An inferred setting, such as more tokens per step, may itself leave too little memory.
        memory_notes += [note for case in scored for note in case.resolve(fit.profile)[1]]

    def compared(predicted_ms: Floats | None) -> tuple[Comparison, ...]:
        return () if predicted_ms is None else tuple(map(Figure.compare, figures, predicted_ms))

    result = CalibrationResult(
        output=None,
        profile=profile,
        coefficients=fit.coefficients,
        inferred=fit.inferred,
        uncalibrated=scores(compared(uncalibrated_ms if profile.carries_over else None)),
        fitted=scores(compared(fit.fitted_ms)),
        left_out=scores(compared(left_out_ms)),
        comparisons=compared(left_out_ms) or compared(fit.fitted_ms),
        warnings=(),
        notes=tuple(dict.fromkeys([*notes, *memory_notes])),
    )
    return _with_warnings(result, cases)


# What is fitted


def _cases(measurements: Sequence[Measurement], given: Scenario) -> tuple[list[Case], list[str]]:
    """Return a case for each measurement, and notes on what was assumed. An unknown model or GPU gets a stand-in."""
    checks.check_one_deployment(measurements)
    cases, notes = [], []
    for measurement in map(_shortened, stretches_to_fit(measurements)):
        try:
            scenario, assumptions = scenario_of(measurement, given)
            stated = scenario.hardware
            gpu = stated.gpu or scenario.fleet.decode_gpu or UNKNOWN
            hardware = structs.replace(stated, model=stated.model or UNKNOWN, gpu=gpu)
            cases.append(Case(measurement, structs.replace(scenario, hardware=hardware), in_groups=True))
        except InputError as error:
            raise InputError(f"{measurement.origin}: {error}") from None
        notes += [*measurement.notes, *assumptions]
    if len({case.scenario.hardware for case in cases}) > 1:
        raise InputError("only some measurements state their model, GPU or --tp. Give it as a flag for the others.")
    return cases, notes


def _shortened(run: Measurement) -> Measurement:
    if not isinstance(run, RequestRun) or run.period_ns or len(run.trace) <= _MAX_RUN_REQUESTS + 2 * _MARGIN_REQUESTS:
        return run
    first = int(np.argmax(run.is_measured))
    end = first + _MAX_RUN_REQUESTS
    note = f"Of a long run, the first {_MAX_RUN_REQUESTS:,} measured requests are fitted. `validate` scores them all."
    return run.part(max(0, first - _MARGIN_REQUESTS), end + _MARGIN_REQUESTS, np.arange(len(run.trace)) < end, note)


def _starting_profile(cases: Sequence[Case], constants: CostConstants | None) -> Profile:
    """Return an uncalibrated profile of the cases' hardware, with the server settings that they all share."""
    scenario = cases[0].scenario
    stated, decoding = scenario.hardware, for_pool(scenario, "decode").hardware
    hardware = Hardware(
        model=_absolute_if_path(str(stated.model)),
        gpu=_absolute_if_path(str(stated.gpu)),
        tp=decoding.tp or 1,
        dp=decoding.dp,
        pp=decoding.pp,
        quantization=stated.quantization,
        kv_cache_dtype=stated.kv_cache_dtype,
        enable_expert_parallel=decoding.enable_expert_parallel,
        front_end=stated.front_end,
    )
    servers = [structs.asdict(case.scenario.server) for case in cases]
    shared = {name: value for name, value in servers[0].items() if all(other[name] == value for other in servers)}
    if shared.get("draft_tokens"):
        # Each load has its own acceptance rate, and the lowest is the safe one to plan with.
        shared["draft_acceptance"] = min(server["draft_acceptance"] or 0 for server in servers)
    nothing = Seen(prompt_tokens=(0, 0), output_tokens=(0, 0), running_requests=(0, 0))
    start = Profile(hardware=hardware, server=Server(**shared), constants=CostConstants(), error=None, seen=nothing)
    return structs.replace(start, constants=constants or start.built_in_constants)


def _absolute_if_path(name: str) -> str:
    """A path must still lead to its file when the profile is used from another folder."""
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file() or (path / "config.json").is_file():
            return str(path.resolve())
    return name


def _split_for_fit(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Return the cases to fit, spread from the lightest load to the heaviest, and those at other loads to test on."""
    if len(cases) <= _MAX_FITTED_CASES:
        return list(cases), []
    numbers, indexes = load_numbers(cases), range(len(cases))

    def heaviness(index: int) -> tuple[float, ...]:
        first = cases[numbers[index]]
        return first.traffic.rate_per_s or 0, first.traffic.clients or 0, *first.mean_tokens, numbers[index]

    order = sorted(indexes, key=heaviness)
    chosen = {order[round(place)] for place in np.linspace(0, len(order) - 1, _MAX_FITTED_CASES - 1)}
    # Without the longest request, the fit could infer a KV cache that is too small for it.
    chosen.add(max(indexes, key=lambda index: cases[index].traffic.longest_request_tokens))
    fitted_loads = {numbers[index] for index in chosen}
    return [cases[i] for i in sorted(chosen)], [cases[i] for i in indexes if numbers[i] not in fitted_loads]


# What the profile says of itself


def _left_out(fit: Fit, others: Sequence[Case], progress: Progress) -> tuple[Floats | None, Floats]:
    """Extend the fit's left-out predictions and its sensitivities to the cases that it never saw."""
    if fit.left_out_ms is None:
        return None, fit.sensitivities
    predicted_ms, sensitivities = [fit.left_out_ms], [fit.sensitivities]
    for number, case in enumerate(others, start=1):
        progress(f"scoring {number:,} of {len(others):,} other measurements")
        predicted_ms.append(case.predict_under(fit.profile))
        slower = at_speed(case.fleet_spec(fit.profile), _NUDGE_FACTOR)
        growth = case.predict(slower, assumed=case.assumed_under(fit.profile)) / predicted_ms[-1]
        sensitivities.append(np.log(growth) / np.log(_NUDGE_FACTOR))
    return np.concatenate(predicted_ms), np.concatenate(sensitivities)


def _stated_error(figures: Sequence[Figure], left_out_ms: Floats, sensitivities: Floats) -> ModelError:
    """Return the range of factors on step time that explains most of the left-out errors.

    Near saturation a small change of step time moves a latency far, so each error is divided by its sensitivity.
    """
    errors = np.log(left_out_ms / [figure.measured_ms for figure in figures]) / np.maximum(sensitivities, 1)

    def range_of(metric: str) -> ErrorRange:
        shown = metric if any(figure.metric == metric for figure in figures) else "e2e"
        sizes = np.abs(errors[[figure.is_primary and figure.metric == shown for figure in figures]])
        width = _half_width(sizes, _TYPICAL_ERROR[metric]) if len(sizes) else _UNMEASURED_ERROR
        return ErrorRange(round(math.exp(-width), 3), round(math.exp(width), 3))

    return ModelError(tpot=range_of("tpot"), ttft=range_of("ttft"))


def _half_width(sizes: Floats, typical: float) -> float:
    if len(sizes) >= _ENOUGH_FOR_A_QUANTILE:
        # A new error is equally likely to fall in any of the n + 1 gaps between these.
        return max(0.005, float(np.quantile(sizes, _STATED_COVERAGE, method="weibull")))
    # The mean size of a normal error is sqrt(2 / pi) deviations. Unlike the mean square, it survives one outlier.
    deviation = (float(sizes.sum()) + typical) / (len(sizes) + 1) * math.sqrt(math.pi / 2)
    return deviation * NormalDist().inv_cdf((1 + _STATED_COVERAGE) / 2)


def _seen(cases: Sequence[Case], profile: Profile) -> Seen:
    """Return the range of lengths and batch sizes that were measured. Requests that only added load do not count."""
    prompts, outputs, running, in_flight = [], [], [], []
    for case in cases:
        log = case.run(case.fleet_spec(profile))
        running_at_arrival, in_flight_at_arrival = running_requests(log), requests_in_flight(log)
        for requests in {figure.point: figure.requests for figure in case.figures}.values():
            prompts.append(log.trace.prompt_tokens[requests])
            outputs.append(log.trace.output_tokens[requests])
            running.append(round(float(running_at_arrival[requests].mean()), 1))
            in_flight.append(round(float(in_flight_at_arrival[requests].mean()), 1))
    prompt_tokens, output_tokens = np.concatenate(prompts), np.concatenate(outputs)
    return Seen(
        prompt_tokens=(int(prompt_tokens.min()), int(prompt_tokens.max())),
        output_tokens=(int(output_tokens.min()), int(output_tokens.max())),
        running_requests=(min(running), max(running)),
        requests_in_flight=(min(in_flight), max(in_flight)),
        is_disaggregated=cases[0].fleet_spec(profile).is_disaggregated,
    )


# Warnings


def _with_warnings(result: CalibrationResult, cases: Sequence[Case]) -> CalibrationResult:
    """Add what a user should know before trusting the profile. Its doubts are stored in it, for every later user."""
    profile, warnings = result.profile, []
    if not result.left_out:
        warnings.append(
            "One load leaves none to test on, so the error is taken to be that of no calibration. Measure more loads."
        )
    doubts = _doubts(result)
    warnings += [f"The profile {doubt}{advice}" for doubt, advice in doubts.items()]
    roofline = result.uncalibrated.get("tpot.mean") or result.uncalibrated.get("tpot.p50")
    if roofline and not 1 / FAR_FACTOR < (ratio := 1 + roofline.median_percent / 100) < FAR_FACTOR:
        warnings.append(
            f"The measured TPOT is {1 / ratio:.2g} times what this hardware should give. "
            "Check --model, --gpu, --tp and --quantization."
        )
    if result.inferred:
        flags = " ".join(as_flags({f"server.{name}": value for name, value in result.inferred.items()}))
        warnings.append(
            f"The measurements fit best with {flags}, which the profile keeps. State them if you know them."
        )
    if not profile.carries_over:
        warnings.append(
            "Without both --model and --gpu, the profile describes only the measured server: "
            "it cannot predict another model, GPU or --tp."
        )
    warnings += lockstep_warnings([case.measurement.origin for case in cases if case.is_in_lockstep])
    return structs.replace(result, profile=structs.replace(profile, doubts=tuple(doubts)), warnings=tuple(warnings))


def _doubts(result: CalibrationResult) -> dict[str, str]:
    """Map each doubt, worded to follow "The profile", to the advice that follows it in a warning."""
    doubts = {}
    for name, score in (result.left_out or result.fitted).items():
        metric, _, statistic = name.partition(".")
        if statistic in ("mean", "p50") and score.median_absolute_percent > POOR_FIT_PERCENT[metric]:
            doubts[f"misses {name} by a median of {score.median_absolute_percent:.0f}%"] = (
                ". Check --replicas, the other settings, the lengths and any count. "
                "The fit does not infer shared prefixes or speculative decoding."
            )
    if far := [c.point for c in result.comparisons if not 1 / FAR_FACTOR < c.predicted_ms / c.measured_ms < FAR_FACTOR]:
        points = {comparison.point for comparison in result.comparisons}
        doubts[f"misses {len(set(far)):,} of {len(points):,} points by over a factor of {FAR_FACTOR}"] = (
            f", such as {far[0]}. Do not trust it at such loads."
        )
    if result.profile.carries_over and (excess := beyond_peak(result.profile, PEAK_TOLERANCE)):
        doubts[excess] = (
            ", which no GPU can. Check --replicas, --tp, --gpu, --model, --quantization and --kv-cache-dtype. "
            "Shared prefixes and speculative decoding also look like this."
        )
    return doubts
