"""The reasons to refuse a calibration: mixed deployments, measurements that no GPU could give, a fit worse than none.

Each check raises `InputError` with the likely cause. A wrong unit or a forgotten flag must not become a profile.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.run_log import Floats
from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.calibration.case import Case, Figure
from fleetfit.calibration.measurements import PARALLELISM_COLUMNS, Measurement, RequestRun, statistic_of
from fleetfit.engine import FleetSpec
from fleetfit.engine.step_time import StepTimer
from fleetfit.errors import InputError
from fleetfit.hardware import Parallelism, Profile, peak_constants
from fleetfit.simulation.profiles import SHORTEST_STEP_MS, impossible_speed
from fleetfit.units import MS_PER_S, NS_PER_S, PS_PER_S, format_ms

# Clocks may run above the datasheet's, and the simulated lengths are not the very ones that were sent.
PEAK_TOLERANCE = 1.25
# A fit is poor if its median error is above these, and a point is far off if it is missed by this factor.
POOR_FIT_PERCENT = {"ttft": 25, "tpot": 10, "e2e": 10}
FAR_FACTOR = 2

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


def check_one_deployment(measurements: Sequence[Measurement]) -> None:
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


# Before the fit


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
        if (factor := bound_ms / figure.measured_ms) > PEAK_TOLERANCE:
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
    if (times_peak := max(busy_s.values()) / work.duration_s) > PEAK_TOLERANCE:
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


# After the fit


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
    trials = [(fitted_ms, {metric: 1 + percent / 100 for metric, percent in POOR_FIT_PERCENT.items()}, _WORSE_FIT)]
    # With only two loads, each is predicted from a single one, which says little about the fit to both.
    if left_out_ms is not None and len({figure.point for figure in figures}) > 2:
        trials.append((left_out_ms, dict.fromkeys(_METRIC_NAMES, FAR_FACTOR), _WORSE_LEFT_OUT))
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
