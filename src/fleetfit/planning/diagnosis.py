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
from fleetfit.simulation.running.alone import with_free_prefill
from fleetfit.simulation.simulator import Simulator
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


def diagnose(loads: Sequence[Simulator], spec: FleetSpec, *, length_lowered: bool) -> Cause:
    """Under the worst of `loads`. `length_lowered`: memory, not the model or the user, set the length limit."""
    specs = [each for each in loads[0].to_hold(spec) if each is not None]
    if len(specs) < len(loads[0].to_hold(spec)):
        return "no-spare"
    runs = ((load, each, _judge(load, each)) for load in loads for each in specs)
    simulator, spec, outcome = max(runs, key=lambda run: run[2].share_of_limit)
    check = binding_check(outcome.all_checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        reasons = rejections(outcome.measurement)
        if reasons.get("too-long", 0) < sum(reasons.values()) / 2:
            return "rejections"
        return "kv-memory" if length_lowered else "request-length"
    position = outcome.checks.index(check)

    def is_cured(lifted: Outcome) -> bool:
        """Lifting the constraint removes most of the excess, on a log scale."""
        share = lifted.checks[position].share_of_limit
        return not lifted.diverged and share < min(math.sqrt(check.share_of_limit), 0.9 * check.share_of_limit)

    if any(pool.blocks < UNLIMITED for pool in spec.pools):
        roomy = replace(spec, pools=tuple(replace(pool, blocks=UNLIMITED, swap=None) for pool in spec.pools))
        if is_cured(_judge(simulator, roomy)):
            return "kv-memory"
    if outcome.diverged or check.metric == "ttft" or (check.metric in ("e2e", SESSION) and _mostly_waits(outcome)):
        too_slow_alone = simulator.floor(spec).checks[position].verdict == "fail"
        return "prefill-speed" if too_slow_alone and check.metric == "ttft" else "queueing"
    if len(spec.pools) == 1 and is_cured(_judge(simulator, with_free_prefill(spec.pools[0]))):
        return "prefill-interference"
    return "decode-speed"


def _judge(simulator: Simulator, spec: FleetSpec) -> Outcome:
    return (simulator.probe(spec) if simulator.traffic.steady else None) or simulator.run(spec)


def _mostly_waits(outcome: Outcome) -> bool:
    """Whether the slowest twentieth lose more time, beside the typical request, before their first token than after."""
    measurement = outcome.measurement
    ttft_ns, e2e_ns = (measurement.log.latency_ns(metric, measurement.rows) for metric in ("ttft", "e2e"))
    slowest = e2e_ns >= np.nanpercentile(e2e_ns, 95)
    return bool(2 * (ttft_ns[slowest].mean() - np.nanmin(ttft_ns)) > e2e_ns[slowest].mean() - np.nanmin(e2e_ns))
