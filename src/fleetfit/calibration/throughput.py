"""The tokens a second that a measurement implies, against what its GPUs could compute at their peak."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.calibration.case import Case
from fleetfit.calibration.formats.measured import RequestRun
from fleetfit.engine import FleetSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.units import NS_PER_S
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
