"""Turns the measurements of one deployment into a profile, with its stated error and warnings, or refuses them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.calibration.case import Case, Figure, load_numbers, lockstep_warnings
from fleetfit.calibration.fit import Fit, Fitter
from fleetfit.calibration.measurements import PARALLELISM_COLUMNS, Measurement, RequestRun, parts_to_fit, statistic_of
from fleetfit.calibration.results import CalibrationResult, Comparison, scores
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.engine import FleetSpec
from fleetfit.engine.step_time import StepTimer
from fleetfit.errors import InputError
from fleetfit.hardware import UNKNOWN, CostConstants, ErrorRange, ModelError, Parallelism, Profile, Seen, peak_constants
from fleetfit.scenario.keys import as_flags, for_pool
from fleetfit.scenario.settings import Hardware, Scenario, Server
from fleetfit.simulation.fleet import at_speed
from fleetfit.simulation.profiles import (
    SHORTEST_STEP_MS,
    beyond_peak,
    impossible_speed,
    requests_in_flight,
    running_requests,
    with_fingerprints,
)
from fleetfit.simulation.target import Progress, no_progress
from fleetfit.units import MS_PER_S, NS_PER_S, PS_PER_S, format_ms
from fleetfit.workload.trace import Floats

_MAX_FITTED_CASES = 48
# A figure's sensitivity is measured by making every step this much slower.
_NUDGE_FACTOR = 1.05
# The share of new measurements that the stated error should cover.
_STATED_COVERAGE = 0.9
_ENOUGH_FOR_A_QUANTILE = 15
# A few points cannot show a spread, so one more is added with the error that calibrations typically have.
_TYPICAL_ERROR = {"tpot": 0.04, "ttft": 0.12}
# If the measurements say nothing of a metric, its error is about that of no calibration.
_UNMEASURED_ERROR = 0.5
# Clocks may run above the datasheet's, and the simulated lengths are not the very ones that were sent.
_PEAK_TOLERANCE = 1.25
# A fit is poor if its median error is above these, and a point is far off if it is missed by this factor.
_POOR_FIT_PERCENT = {"ttft": 25, "tpot": 10, "e2e": 10}
_FAR_FACTOR = 2


def calibrate_measurements(
    measurements: Sequence[Measurement],
    given: Scenario,
    progress: Progress = no_progress,
    constants: CostConstants | None = None,
) -> CalibrationResult:
    """`given` fills in what the measurements do not state. The fit starts from `constants`, or the built-in ones."""
    cases, notes = _cases(measurements, given)
    start = _starting_profile(cases, constants)
    check_measurements(cases, start)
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
    check_fit(scored, profile, uncalibrated_ms, fit.fitted_ms, left_out_ms)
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
    _check_one_deployment(measurements)
    cases, notes = [], []
    for measurement in parts_to_fit(measurements):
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
    if roofline and not 1 / _FAR_FACTOR < (ratio := 1 + roofline.median_percent / 100) < _FAR_FACTOR:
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
        if statistic in ("mean", "p50") and score.median_absolute_percent > _POOR_FIT_PERCENT[metric]:
            doubts[f"misses {name} by a median of {score.median_absolute_percent:.0f}%"] = (
                ". Check --replicas, the other settings, the lengths and any count. "
                "The fit does not infer shared prefixes or speculative decoding."
            )
    if far := [
        c.point for c in result.comparisons if not 1 / _FAR_FACTOR < c.predicted_ms / c.measured_ms < _FAR_FACTOR
    ]:
        points = {comparison.point for comparison in result.comparisons}
        doubts[f"misses {len(set(far)):,} of {len(points):,} points by over a factor of {_FAR_FACTOR}"] = (
            f", such as {far[0]}. Do not trust it at such loads."
        )
    if result.profile.carries_over and (excess := beyond_peak(result.profile, _PEAK_TOLERANCE)):
        doubts[excess] = (
            ", which no GPU can. Check --replicas, --tp, --gpu, --model, --quantization and --kv-cache-dtype. "
            "Shared prefixes and speculative decoding also look like this."
        )
    return doubts


# Refusals. Each names the likely cause: a wrong unit or a forgotten flag must not become a profile.

# These put every kernel at the datasheet's peak, with no overhead, and crowd the tokens onto few experts.
_PEAK_CONSTANTS = peak_constants()
# Real servers are up to some tens of times slower than predicted. A wrong unit makes them a thousand times slower.
_UNIT_FACTOR = 200
# Unknown hardware may be a CPU, whose steps take up to a second or two.
_LONGEST_STEP_MS = 4_000
# The first token takes a step too, so TTFT is at least this share of TPOT.
_LEAST_TTFT_SHARE = 0.02
# A step this large spends next to nothing on reading weights.
_FULL_STEP_TOKENS = 1 << 16
# A fit is refused if it misses by this much more than no calibration. Left-out predictions vary more.
_WORSE_FIT, _WORSE_LEFT_OUT = 1.05, 1.5
_PS_PER_MS = PS_PER_S / MS_PER_S

_DEPLOYMENT_COLUMNS = (
    *("model", "gpu", "tp", *PARALLELISM_COLUMNS, "checkpoint", "prefill_tp", "decode_tp", "prefill_gpu", "decode_gpu"),
    *("dtype", "kv_cache_dtype", "enable_expert_parallel", "engine", "version", "speculative", "speculative_tokens"),
)
_MAX_VALUES_SHOWN = 4
_METRIC_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end time"}
_HARDWARE_FLAGS = "--model, --gpu, --tp and --quantization"
_HIDDEN_SPEED_UPS = {
    "ttft": "Prefix-cache hits also look like this: measure with different prompts, or give --prefix-hit-rate.",
    "tpot": "Speculative decoding also looks like this: give --draft-tokens and --draft-acceptance.",
    "e2e": "So do prefix-cache hits, speculative decoding, and outputs that ended early.",
}


def _check_one_deployment(measurements: Sequence[Measurement]) -> None:
    """Refuse measurements of several deployments, since a profile describes one."""
    rows = [measurement.columns() for measurement in measurements]
    # Different tools state different things, so a blank counts as a value only within one table of sweeps.
    is_one_table = all("sweep" in row or "group" in row for row in rows)
    mixed = {}
    for name in _DEPLOYMENT_COLUMNS:
        values = sorted({row.get(name, "") for row in rows if name in row or is_one_table})
        if len(values) > 1:
            shown = ", ".join(value or "(blank)" for value in values[:_MAX_VALUES_SHOWN])
            mixed[name] = f"{name} {shown}{', ...' if len(values) > _MAX_VALUES_SHOWN else ''}"
    if mixed:
        first = {name: rows[0].get(name, "") for name in mixed}
        example = " ".join(f"--filter {name}={value}" for name, value in first.items() if " " not in value)
        raise InputError(
            f"{measurements[0].origin} and the rest measure several deployments ({'; '.join(mixed.values())}), and a "
            f"profile describes one. Select it{f', as in {example}' if example else ' with --filter COLUMN=VALUE'}."
        )


def check_measurements(cases: Sequence[Case], start: Profile) -> None:
    """Refuse what cannot be simulated, and what is too fast or too slow for the uncalibrated profile's hardware."""
    slowness = []
    for case in cases:
        try:
            slowness.append(case.measured_ms / case.predict_under(start))
        except InputError as error:
            raise InputError(f"{case.measurement.origin}: {error}") from None
    for case in cases:
        _check_latencies(case, start)
    if start.carries_over:
        for case in cases:
            _check_throughput(case, start)
    _check_slowness(cases, slowness, start)


def _check_latencies(case: Case, start: Profile) -> None:
    """Refuse latencies below those of a lone request on GPUs at their peak."""
    least_ms = _least_latencies_ms(case, start)
    tpots_ms = [figure.measured_ms for figure in case.figures if figure.metric == "tpot"]
    for metric in ("tpot", "ttft", "e2e"):
        if not (figures := [figure for figure in case.figures if figure.metric == metric]):
            continue
        bounds_ms = [statistic_of(least_ms[metric][figure.requests], figure.statistic) for figure in figures]
        if metric == "ttft" and tpots_ms:
            bounds_ms = [max(bound_ms, _LEAST_TTFT_SHARE * min(tpots_ms)) for bound_ms in bounds_ms]
        # The median figure is judged, since a few of a run's answers may have been held in a buffer.
        ranked = sorted(zip(figures, bounds_ms, strict=True), key=lambda pair: pair[0].measured_ms / pair[1])
        figure, bound_ms = ranked[(len(ranked) - 1) // 2]
        if (factor := bound_ms / figure.measured_ms) > _PEAK_TOLERANCE:
            subject = f"{_hardware_text(start)}, at its peak," if start.carries_over else "any server"
            remedy = "The units are the likely cause: were seconds read as ms?"
            if start.carries_over and factor < _UNIT_FACTOR / 10:
                remedy = f"Check the units, and {_HARDWARE_FLAGS}. {_HIDDEN_SPEED_UPS[metric]}"
            raise InputError(
                f"{figure.point}: no GPU could give a {_figure_text(figure)}: {subject} takes at least "
                f"{format_ms(bound_ms)}. {remedy}"
            )


def _least_latencies_ms(case: Case, start: Profile) -> dict[str, Floats]:
    """Return each request's latencies if it ran alone on GPUs at their peak. No load or setting makes it quicker."""
    trace = case.traffic.trace
    first_ms = step_ms = np.full(len(trace), SHORTEST_STEP_MS)
    if start.carries_over:
        spec = _at_peak(case, start)
        prefill, decode = (StepTimer(replace(pool, draft=None)) for pool in (spec.prefill_pool, spec.decode_pool))
        # A cache hit may spare all of a prompt but its last token.
        uncached = np.ones_like(trace.prompt_tokens) if case.traffic.sample.tells_of_reuse else trace.prompt_tokens
        lengths, positions = np.unique(uncached, return_inverse=True)
        first_ms = np.array([prefill.token_terms_ps(int(length), 0) for length in lengths])[positions] / _PS_PER_MS
        most_tokens = 1 + (spec.decode_pool.draft.tokens if spec.decode_pool.draft else 0)
        step_ms = np.full(len(trace), decode.token_terms_ps(0, 1) / most_tokens / _PS_PER_MS)
    return {"ttft": first_ms, "tpot": step_ms, "e2e": first_ms + step_ms * (trace.output_tokens - 1)}


class _Work(NamedTuple):
    """The fewest tokens that the server must have computed, and the longest that this can have taken."""

    prompt_tokens: int
    output_tokens: int
    duration_s: float


def _check_throughput(case: Case, start: Profile) -> None:
    """Refuse more tokens per second than the GPUs can compute, even though each latency alone may be possible.

    Attention is taken to be free, and every token that a prompt may share is taken to be a cache hit.
    """
    run = case.measurement
    work = _work_of_run(case, run) if isinstance(run, RequestRun) else _work_of_load(case)
    if work is None or work.duration_s <= 0:
        return
    spec = _at_peak(case, start)
    busy_s = {pool.role: 0.0 for pool in spec.pools}
    for pool, tokens, step in (
        (spec.prefill_pool, work.prompt_tokens, (_FULL_STEP_TOKENS, 0)),
        (spec.decode_pool, work.output_tokens, (0, _FULL_STEP_TOKENS)),
    ):
        token_s = StepTimer(replace(pool, draft=None)).token_terms_ps(*step) / _FULL_STEP_TOKENS / PS_PER_S
        busy_s[pool.role] += tokens * token_s / (pool.most_replicas * pool.dp * pool.pp)
    if (times_peak := max(busy_s.values()) / work.duration_s) > _PEAK_TOLERANCE:
        tokens_per_s = (work.prompt_tokens + work.output_tokens) / work.duration_s
        raise InputError(
            f"{run.origin}: no GPU could give these latencies at this load: they take {tokens_per_s:,.0f} tokens a "
            f"second, {times_peak:,.1f} times the peak of {_hardware_text(start)}. Check the load, the units, "
            f"--replicas, {_HARDWARE_FLAGS}. {_HIDDEN_SPEED_UPS['ttft']}"
        )


def _work_of_run(case: Case, run: RequestRun) -> _Work | None:
    trace, has_ended = case.traffic.trace, ~np.isnan(run.e2e_ms)
    latency_s = np.where(has_ended, run.e2e_ms, run.ttft_ms) / MS_PER_S
    if not (rows := np.flatnonzero(run.is_measured)).size:
        return None
    arrival_s = trace.arrival_ns[rows] / NS_PER_S
    duration_s = (arrival_s + latency_s[rows]).max() - arrival_s[0]
    if clients := case.traffic.clients:
        # A request may have waited for a free client before its clock started.
        if not has_ended[rows].all():
            return None
        duration_s += latency_s[rows].sum() / clients
    uncached = trace.prompt_tokens - reusable_tokens(trace)
    return _Work(int(uncached[rows].sum()), int((trace.output_tokens - 1)[has_ended].sum()), duration_s)


def _work_of_load(case: Case) -> _Work | None:
    traffic, trace = case.traffic, case.traffic.trace
    # A median may hide a slow half, so it is doubled.
    mean_s = {
        figure.metric: figure.measured_ms / MS_PER_S * (1 if figure.statistic == "mean" else 2)
        for figure in case.figures
        if figure.is_primary
    }
    outputs = int(trace.output_tokens.sum()) - len(trace)
    if "ttft" in mean_s and "tpot" in mean_s:
        mean_s.setdefault("e2e", mean_s["ttft"] + mean_s["tpot"] * outputs / len(trace))
    latency_s = mean_s.get("e2e") or (None if traffic.clients else mean_s.get("ttft"))
    if latency_s is None or traffic.has_calls:
        return None
    # The last request of a backlog waits twice as long as the mean.
    duration_s = 2 * latency_s + (len(trace) / traffic.rate_per_s if traffic.rate_per_s else 0)
    if traffic.clients:
        # This is Little's law, plus the time in which the last round of requests drains.
        duration_s = max(duration_s, latency_s * (len(trace) / traffic.clients + 1))
    # A warm cache may hold any prompt from the start.
    uncached = 0 if trace.warming else int((trace.prompt_tokens - reusable_tokens(trace)).sum())
    return _Work(uncached, outputs if "e2e" in mean_s else 0, duration_s)


def _check_slowness(cases: Sequence[Case], slowness: Sequence[Floats], start: Profile) -> None:
    """Refuse latencies so long that their unit must be wrong. `slowness` is measured over predicted, by case.

    A queue can make any wait long, but not a step. So the TPOT of each load is judged, and only the best of the waits.
    """
    by_case = [list(zip(factors, case.figures, strict=True)) for factors, case in zip(slowness, cases, strict=True)]
    everything = [pair for pairs in by_case for pair in pairs]
    for metric, pairs in (*(("tpot", pairs) for pairs in by_case), ("ttft", everything), ("e2e", everything)):
        if not (of_metric := [pair for pair in pairs if pair[1].metric == metric]):
            continue
        factor, figure = min(of_metric, key=lambda pair: pair[0])
        is_slower_than_a_cpu = metric == "tpot" and figure.measured_ms > _LONGEST_STEP_MS
        if factor > _UNIT_FACTOR if start.carries_over else is_slower_than_a_cpu:
            overload = "" if metric == "tpot" else " If the server was overloaded, add a light load."
            raise InputError(
                f"{figure.point}: a {_figure_text(figure)} is {factor:,.0f} times what is expected. The units are the "
                f"likely cause: were microseconds read as ms, or ms as seconds?{overload}"
            )


def _hardware_text(profile: Profile) -> str:
    return f"{profile.hardware.model} on {profile.hardware.gpu} at {Parallelism.of(profile.hardware)}"


def _figure_text(figure: Figure) -> str:
    return f"{figure.statistic} {_METRIC_NAMES[figure.metric]} of {figure.measured_ms:,.5g} ms"


def check_fit(
    cases: Sequence[Case], profile: Profile, uncalibrated_ms: Floats, fitted_ms: Floats, left_out_ms: Floats | None
) -> None:
    """Refuse a profile that is impossibly fast, or that predicts worse than no calibration.

    The arrays hold predictions of the cases' figures in order. `fitted_ms` stops at the last case that was fitted.
    """
    origin = cases[0].measurement.origin + (" and the rest" if len(cases) > 1 else "")
    if speed := impossible_speed(profile):
        raise InputError(
            f"{origin}: a profile of these measurements {speed}, which no GPU can. Check the units, --replicas, "
            f"{_HARDWARE_FLAGS}. Prefix-cache hits and speculative decoding also look like this."
        )
    if not profile.carries_over:
        return
    figures = [figure for case in cases for figure in case.figures]
    trials = [(fitted_ms, {metric: 1 + percent / 100 for metric, percent in _POOR_FIT_PERCENT.items()}, _WORSE_FIT)]
    # With only two loads, each is predicted from a single one, which says little about the fit to both.
    if left_out_ms is not None and len({figure.point for figure in figures}) > 2:
        trials.append((left_out_ms, dict.fromkeys(_METRIC_NAMES, _FAR_FACTOR), _WORSE_LEFT_OUT))
    for predicted_ms, allowed, margin in trials:
        before, after = _misses(figures, uncalibrated_ms[: len(predicted_ms)]), _misses(figures, predicted_ms)
        worsened = [metric for metric, miss in after.items() if miss > max(allowed[metric], before[metric])]
        # A fit may give up some accuracy on one latency for more on another.
        if worsened and math.prod(after.values()) > margin * math.prod(before.values()):
            metric = worsened[0]
            raise InputError(
                f"{origin}: the fit is worse than none: it misses {_METRIC_NAMES[metric]} by a median factor of "
                f"{after[metric]:.2f}, against {before[metric]:.2f} with no calibration. Likely causes: "
                "prefix-cache hits (give --prefix-hit-rate), speculative decoding (--draft-tokens), other traffic, "
                "wrong units or lengths, or --replicas or a server setting that was not given."
            )


def _misses(figures: Sequence[Figure], predicted_ms: Floats) -> dict[str, float]:
    """Return the median factor by which each metric is missed, in either direction."""
    errors = defaultdict(list)
    for figure, value_ms in zip(figures, predicted_ms, strict=False):
        if figure.is_primary:
            errors[figure.metric].append(abs(math.log(value_ms / figure.measured_ms)))
    if "ttft" in errors and "tpot" in errors:
        # End-to-end time adds nothing to those two.
        errors.pop("e2e", None)
    return {metric: math.exp(np.median(sizes)) for metric, sizes in errors.items()}


def _at_peak(case: Case, start: Profile) -> FleetSpec:
    return case.with_constants(case.fleet_of(start), lambda gpu, engine: _PEAK_CONSTANTS)
