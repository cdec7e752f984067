"""The tokens a second that a measurement implies, against what its GPUs could compute at their peak."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.calibration.case import Case, Figure, statistic_of
from fleetfit.calibration.measurements import RequestRun
from fleetfit.engine import FleetSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.errors import InputError
from fleetfit.hardware import CostConstants, Profile
from fleetfit.simulation.profiles import SHORTEST_STEP_MS, impossible_speed
from fleetfit.units import NS_PER_S, format_ms
from fleetfit.workload import Trace
from fleetfit.workload.sessions import Integers

# A step this large spends next to nothing on reading weights.
_FULL_STEP_TOKENS = 1 << 16
_PS_PER_S, _MS_PER_S = 1e12, 1e3


class Throughput(NamedTuple):
    tokens_per_s: float
    times_peak: float


class _Served(NamedTuple):
    """The tokens that were computed, and the longest that this can have taken."""

    prompt_tokens: int
    output_tokens: int
    duration_s: float


def implied_throughput(case: Case, peak: FleetSpec) -> Throughput | None:
    """None if the measurement does not show one. Attention is taken to be free, so `times_peak` errs low."""
    served = _of_run(case, case.measured) if isinstance(case.measured, RequestRun) else _of_load(case)
    if served is None or served.duration_s <= 0:
        return None
    busy_s = np.zeros(len(peak.pools))
    for at, tokens, step in (
        (0, served.prompt_tokens, (_FULL_STEP_TOKENS, 0)),
        (-1, served.output_tokens, (0, _FULL_STEP_TOKENS)),
    ):
        pool = peak.pools[at]
        token_s = StepTimer(replace(pool, draft=None)).token_terms_ps(*step) / _FULL_STEP_TOKENS / _PS_PER_S
        busy_s[at] += tokens * token_s / pool.most_replicas
    tokens = served.prompt_tokens + served.output_tokens
    return Throughput(tokens / served.duration_s, float(busy_s.max()) / served.duration_s)


def _of_run(case: Case, run: RequestRun) -> _Served | None:
    trace, has_ended = case.traffic.trace, ~np.isnan(run.e2e_ms)
    latency_s = np.where(has_ended, run.e2e_ms, run.ttft_ms) / _MS_PER_S
    if not (rows := np.flatnonzero(~np.isnan(latency_s))).size:
        return None
    arrival_s = trace.arrival_ns[rows] / NS_PER_S
    duration_s = (arrival_s + latency_s[rows]).max() - arrival_s[0]
    if clients := case.traffic.clients:
        # A request may have waited for a client, before its clock started.
        if not has_ended[rows].all():
            return None
        duration_s += latency_s[rows].sum() / clients
    return _Served(int(_uncached(trace)[rows].sum()), int((trace.output_tokens - 1)[has_ended].sum()), duration_s)


def _of_load(case: Case) -> _Served | None:
    traffic, trace = case.traffic, case.traffic.trace
    # A median may hide a slow half.
    mean_s = {
        figure.metric: figure.measured_ms / _MS_PER_S * (1 if figure.statistic == "mean" else 2)
        for figure in case.figures
        if figure.leads
    }
    outputs = int(trace.output_tokens.sum()) - len(trace)
    if "ttft" in mean_s and "tpot" in mean_s:
        mean_s.setdefault("e2e", mean_s["ttft"] + mean_s["tpot"] * outputs / len(trace))
    latency_s = mean_s.get("e2e") or (None if traffic.clients else mean_s.get("ttft"))
    if latency_s is None or traffic.has_calls:
        return None
    # The last of a backlog waits twice as long as its mean.
    duration_s = 2 * latency_s + (len(trace) / traffic.rate_per_s if traffic.rate_per_s else 0)
    if traffic.clients:
        # Little's law, and the last round's drain.
        duration_s = max(duration_s, latency_s * (len(trace) / traffic.clients + 1))
    return _Served(int(_uncached(trace).sum()), outputs if "e2e" in mean_s else 0, duration_s)


def _uncached(trace: Trace) -> Integers:
    """Whatever a prompt may share is taken to be a hit."""
    uncached: Integers = trace.prompt_tokens - reusable_tokens(trace)
    return uncached


# Every kernel at the datasheet's peak, no overhead, and tokens that crowd onto few experts.
_PEAK_CONSTANTS = CostConstants(
    **{name: 1.0 for name in CostConstants.__struct_fields__ if name.endswith("efficiency")},
    **{name: 0.0 for name in CostConstants.__struct_fields__ if name.endswith("_s") and "_per_" not in name},
    sampler_bytes_per_logit=0,
    expert_imbalance=1,
    routing_diversity=0.3,
    knee_sharpness=20,
)
# Clocks may run above the datasheet's, and the simulated lengths are not the very ones that were sent.
PEAK_TOLERANCE = 1.25
# Real servers are up to some tens of times slower than predicted. A wrong unit makes them a thousand times.
_UNIT_FACTOR = 200
# A stand-in may be a CPU, whose steps take up to a second or two.
_LONGEST_STEP_MS = 4_000
# The first token takes a step too, so it does not come in this share of the time between later ones.
_LEAST_TTFT_SHARE = 0.02
POOR_FIT_PERCENT = {"ttft": 25, "tpot": 10, "e2e": 10}
FAR_FACTOR = 2
# How much more than no calibration a fit must miss by. Left-out points are predicted from fewer, and vary more.
_WORSE_FIT, _WORSE_LEFT_OUT = 1.05, 1.5
_PS_PER_MS = 1e9

_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end time"}
_HARDWARE_FLAGS = "--model, --gpu, --tp and --quantization"
_HIDDEN_SPEED_UP = {
    "ttft": "Prefix-cache hits also look like this: measure with different prompts, or give --prefix-hit-rate.",
    "tpot": "Speculative decoding also looks like this: give --draft-tokens and --draft-acceptance.",
    "e2e": "So do prefix-cache hits, speculative decoding, and outputs that ended early.",
}


def check_measurements(cases: Sequence[Case], start: Profile) -> None:
    for case in cases:
        _check_not_too_fast(case, start)
    for case in cases if start.carries_over else ():
        _check_throughput(case, start)
    _check_not_too_slow(cases, start)


def _check_not_too_fast(case: Case, start: Profile) -> None:
    least_ms = _least_latencies_ms(case, start)
    tpots_ms = [figure.measured_ms for figure in case.figures if figure.metric == "tpot"]
    for metric in ("tpot", "ttft", "e2e"):
        if not (figures := [figure for figure in case.figures if figure.metric == metric]):
            continue
        bounds_ms = [statistic_of(least_ms[metric][_rows(figure)], figure.statistic) for figure in figures]
        if metric == "ttft" and tpots_ms:
            bounds_ms = [max(bound_ms, _LEAST_TTFT_SHARE * min(tpots_ms)) for bound_ms in bounds_ms]
        # The median, since a few of a run's requests may have been held in a buffer.
        ranked = sorted(zip(figures, bounds_ms, strict=True), key=lambda pair: pair[0].measured_ms / pair[1])
        figure, bound_ms = ranked[(len(ranked) - 1) // 2]
        if (factor := bound_ms / figure.measured_ms) > PEAK_TOLERANCE:
            hardware = start.hardware
            subject = (
                f"{hardware.model} on {hardware.gpu} at tp {hardware.tp}, at its peak,"
                if start.carries_over
                else "any server"
            )
            remedy = "The units are the likely cause: were seconds read as ms?"
            if start.carries_over and factor < _UNIT_FACTOR / 10:
                remedy = f"Check the units, and {_HARDWARE_FLAGS}. {_HIDDEN_SPEED_UP[metric]}"
            raise InputError(
                f"{figure.point}: no GPU could give a {_described(figure)}: {subject} takes at least "
                f"{format_ms(bound_ms)}. {remedy}"
            )


def _check_throughput(case: Case, start: Profile) -> None:
    """Each latency may be that of a lone request, and all of them together still be too much."""
    implied = implied_throughput(case, case.fleet(start, _PEAK_CONSTANTS))
    if implied and implied.times_peak > PEAK_TOLERANCE:
        hardware = start.hardware
        raise InputError(
            f"{case.measured.origin}: no GPU could give these latencies at this load: they take "
            f"{implied.tokens_per_s:,.0f} tokens a second, {implied.times_peak:,.1f} times the peak of "
            f"{hardware.model} on {hardware.gpu} at tp {hardware.tp}. Check the load, the units, --replicas, "
            f"{_HARDWARE_FLAGS}. {_HIDDEN_SPEED_UP['ttft']}"
        )


def _least_latencies_ms(case: Case, start: Profile) -> dict[str, Floats]:
    """Of each request if it ran alone on GPUs at their peak. No load or setting makes it quicker."""
    trace = case.traffic.trace
    first_ms = step_ms = np.full(len(trace), SHORTEST_STEP_MS)
    if start.carries_over:
        pools = case.fleet(start, _PEAK_CONSTANTS).pools
        prefill, decode = (StepTimer(replace(pool, draft=None)) for pool in (pools[0], pools[-1]))
        # A cache hit may spare all of a prompt but its last token.
        uncached = np.ones_like(trace.prompt_tokens) if case.traffic.sample.tells_of_reuse else trace.prompt_tokens
        lengths, positions = np.unique(uncached, return_inverse=True)
        first_ms = np.array([prefill.token_terms_ps(int(length), 0) for length in lengths])[positions] / _PS_PER_MS
        most_tokens = 1 + (pools[-1].draft.tokens if pools[-1].draft else 0)
        step_ms = np.full(len(trace), decode.token_terms_ps(0, 1) / most_tokens / _PS_PER_MS)
    return {"ttft": first_ms, "tpot": step_ms, "e2e": first_ms + step_ms * (trace.output_tokens - 1)}


def _check_not_too_slow(cases: Sequence[Case], start: Profile) -> None:
    """A queue can make any wait long, but not a step. So each load's TPOT is judged, and only the best of the waits."""
    slowness = [case.measured_ms / case.predict(case.fleet(start, start.constants)) for case in cases]
    rated = [list(zip(factors, case.figures, strict=True)) for factors, case in zip(slowness, cases, strict=True)]
    everything = [pair for pairs in rated for pair in pairs]
    for metric, pairs in (*(("tpot", pairs) for pairs in rated), ("ttft", everything), ("e2e", everything)):
        if not (of_metric := [pair for pair in pairs if pair[1].metric == metric]):
            continue
        factor, figure = min(of_metric, key=lambda pair: pair[0])
        is_beyond_a_cpu = metric == "tpot" and figure.measured_ms > _LONGEST_STEP_MS
        if factor > _UNIT_FACTOR if start.carries_over else is_beyond_a_cpu:
            overload = "" if metric == "tpot" else " If the server was overloaded, add a light load."
            raise InputError(
                f"{figure.point}: a {_described(figure)} is {factor:,.0f} times what is expected. The units are the "
                f"likely cause: were microseconds read as ms, or ms as seconds?{overload}"
            )


def check_fit(
    cases: Sequence[Case], profile: Profile, physical_ms: Floats, fitted_ms: Floats, left_out_ms: Floats | None
) -> None:
    """Each array has the figures of the first so many cases."""
    origin = cases[0].measured.origin + " and the rest" * (len(cases) > 1)
    if speed := impossible_speed(profile):
        raise InputError(
            f"{origin}: a profile of these measurements {speed}, which no GPU can. Check the units, --replicas, "
            f"{_HARDWARE_FLAGS}. Prefix-cache hits and speculative decoding also look like this."
        )
    if not profile.carries_over:
        return
    figures = [figure for case in cases for figure in case.figures]
    trials = [(fitted_ms, {metric: 1 + percent / 100 for metric, percent in POOR_FIT_PERCENT.items()}, _WORSE_FIT)]
    # Of two loads, each is predicted from a single one, which says little of the fit to both.
    if left_out_ms is not None and len({figure.point for figure in figures}) > 2:
        trials.append((left_out_ms, dict.fromkeys(_NAMES, FAR_FACTOR), _WORSE_LEFT_OUT))
    for predicted_ms, allowed, margin in trials:
        before, after = _misses(figures, physical_ms[: len(predicted_ms)]), _misses(figures, predicted_ms)
        worsened = [metric for metric, miss in after.items() if miss > max(allowed[metric], before[metric])]
        # A fit may give up some of one latency for more of another.
        if worsened and math.prod(after.values()) > margin * math.prod(before.values()):
            metric = worsened[0]
            raise InputError(
                f"{origin}: the fit is worse than none: it misses {_NAMES[metric]} by a median factor of "
                f"{after[metric]:.2f}, against {before[metric]:.2f} with no calibration. Likely causes: "
                "prefix-cache hits (give --prefix-hit-rate), speculative decoding (--draft-tokens), other traffic, "
                "wrong units or lengths, or --replicas or a server setting that was not given."
            )


def _misses(figures: Sequence[Figure], predicted_ms: Floats) -> dict[str, float]:
    """The median factor by which each metric is missed, either way. End-to-end time adds nothing to TTFT and TPOT."""
    errors = defaultdict(list)
    for figure, value_ms in zip(figures, predicted_ms, strict=False):
        if figure.leads:
            errors[figure.metric].append(abs(math.log(value_ms / figure.measured_ms)))
    if len(errors) == len(_NAMES):
        del errors["e2e"]
    return {metric: math.exp(np.median(sizes)) for metric, sizes in errors.items()}


def _rows(figure: Figure) -> slice | NDArray[np.int64]:
    return slice(None) if figure.rows is None else figure.rows


def _described(figure: Figure) -> str:
    return f"{figure.statistic} {_NAMES[figure.metric]} of {figure.measured_ms:,.5g} ms"
