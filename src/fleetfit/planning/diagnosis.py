"""Why a fleet misses: replay it with one constraint lifted, and see whether that was the one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np

from fleetfit.analysis.summary import rejections
from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.scenario.languages.slo import SESSION
from fleetfit.simulation.run import with_free_prefill
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Outcome

Cause = Literal[
    "queueing",
    "prefill-interference",
    "decode-speed",
    "kv-memory",
    "prefill-speed",
    "request-length",
    "rejections",
    "no-spare",
]
Check = TypeVar("Check", bound=LimitCheck | RejectionCheck)


def cause_in_words(cause: Cause | None) -> str:
    return (cause or "").replace("-", " ").replace("kv", "KV")


def binding_check(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: check.share_of_limit)


def diagnose(loads: Sequence[Simulator], spec: FleetSpec) -> Cause:
    """Under the worst of `loads`."""
    specs = [each for each in loads[0].to_hold(spec) if each is not None]
    if len(specs) < len(loads[0].to_hold(spec)):
        return "no-spare"
    runs = ((load, each, _outcome(load, each)) for load in loads for each in specs)
    simulator, spec, outcome = max(runs, key=lambda run: (run[2].ceiling == "fail", run[2].share_of_limit))
    if outcome.ceiling == "fail" or not outcome.all_checks:
        roomy = _with_unlimited_memory(simulator, spec)
        return "kv-memory" if roomy and roomy.ceiling != "fail" else "queueing"
    check = binding_check(outcome.all_checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        reasons = rejections(outcome.measurement)
        return "rejections" if reasons.get("too-long", 0) < sum(reasons.values()) / 2 else "request-length"
    position = outcome.checks.index(check)

    def is_cured(lifted: Outcome | None) -> bool:
        """Lifting the constraint removes most of the excess, on a log scale."""
        enough = min(math.sqrt(check.share_of_limit), 0.9 * check.share_of_limit)
        return lifted is not None and not lifted.diverged and lifted.checks[position].share_of_limit < enough

    if is_cured(_with_unlimited_memory(simulator, spec)):
        return "kv-memory"
    if check.metric == "ttft" or (check.metric in ("e2e", SESSION) and _mostly_waits(outcome)):
        too_slow_alone = simulator.floor(spec).checks[position].verdict == "fail"
        return "prefill-speed" if too_slow_alone and check.metric == "ttft" else "queueing"
    if len(spec.pools) == 1 and is_cured(_outcome(simulator, with_free_prefill(spec.pools[0]))):
        return "prefill-interference"
    return "decode-speed"


def _with_unlimited_memory(simulator: Simulator, spec: FleetSpec) -> Outcome | None:
    if all(pool.blocks >= UNLIMITED for pool in spec.pools):
        return None
    pools = tuple(replace(pool, blocks=UNLIMITED, swap=None) for pool in spec.pools)
    return _outcome(simulator, replace(spec, pools=pools))


def _outcome(simulator: Simulator, spec: FleetSpec) -> Outcome:
    if not simulator.traffic.steady:
        return simulator.run(spec)
    if outcome := simulator.probe(spec):
        return outcome
    # A probe gives no figures for an overload.
    short = simulator.capped(first_sample_size(spec, simulator.traffic)).run(spec)
    return replace(short, stable=False).at_best("fail")


def _mostly_waits(outcome: Outcome) -> bool:
    """Whether the slowest twentieth lose more time, beside the typical request, before their first token than after."""
    measurement = outcome.measurement
    ttft_ns, e2e_ns = (measurement.log.latency_ns(metric, measurement.rows) for metric in ("ttft", "e2e"))
    slowest = e2e_ns >= np.nanpercentile(e2e_ns, 95)
    return bool(2 * (ttft_ns[slowest].mean() - np.nanmin(ttft_ns)) > e2e_ns[slowest].mean() - np.nanmin(e2e_ns))
