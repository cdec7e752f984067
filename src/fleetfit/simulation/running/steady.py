"""The steady state: sample until the answer is precise, or the backlog is seen to grow without bound."""

from dataclasses import replace

import numpy as np

from fleetfit.analysis.intervals import interval, is_trustworthy
from fleetfit.analysis.measurement import Measurement
from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.samples import statistic
from fleetfit.analysis.stability import Backlog
from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.scenario.languages.slo import Limit
from fleetfit.simulation.running.alone import typical_lifetime_s
from fleetfit.simulation.running.runner import Run, growing_cells
from fleetfit.simulation.target import Outcome, Progress, Target
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S

PRECISION = 0.02
_MIN_REQUESTS = 10_000
_WARMUP_SHARE = 0.1
# A run lasts this many request lifetimes at least, so that warm-up covers several and blocks outlast one.
_MIN_LIFETIMES = 50
# Stopping at the first clear look would overstate confidence, so a probe wants its interval this much wider.
_CLEAR_WIDENING = 1.5
# Past this many requests, a clear verdict is enough if the value is roughly known or far from its limit.
_PATIENCE_REQUESTS = 1_000_000
_ROUGH_PRECISION = 0.04
_FAR_RATIO = 2.0
# High, because a run that is unsure can go on, and the backlog is looked at after every doubling.
_GROWTH_SIGNIFICANCE = 4.0
_WITHOUT_SLO = tuple(Limit(metric, 99.0, 0, counts_rejected=False) for metric in ("ttft", "tpot", "e2e"))


def first_sample_size(spec: FleetSpec, traffic: Traffic) -> int:
    """Enough requests to fill the fleet many times over."""
    lifetime_s = typical_lifetime_s(spec, traffic.trace)
    rate_per_s = traffic.rate_per_s or ((traffic.clients or 1) / lifetime_s if lifetime_s else 0.0)
    span_s = _MIN_LIFETIMES * lifetime_s + (traffic.warmup_ns or 0) / NS_PER_S
    return _MIN_REQUESTS + round(rate_per_s * span_s * traffic.calls_per_session)


def run_steady(
    spec: FleetSpec, traffic: Traffic, target: Target, progress: Progress, *, stop_when_clear: bool = False
) -> Outcome:
    cap = traffic.workload.max_requests
    run = Run(traffic.drive(spec), growing_cells())
    stream = traffic.stream()
    wanted = min(cap, first_sample_size(spec, traffic))
    while True:
        for _ in run.feed(stream.take_about(wanted - len(run))):
            progress(f"{run.ended:,} requests of the steady state")
        log = run.log()
        backlog = Backlog(log)
        diverged = not traffic.closed_loop and backlog.grows(_GROWTH_SIGNIFICANCE)
        # Only up to the first request still in flight, so every measured one met later arrivals until it ended.
        measurement = _measure(log, run.settled(log), traffic)
        settled = measurement is not None and backlog.has_settled() and _is_long_enough(measurement, target)
        enough = measurement is not None and _is_enough(measurement, target, settled, stop_when_clear)
        if diverged or enough or wanted == cap:
            break
        wanted = min(cap, 2 * wanted)

    for _ in run.drain():
        progress(f"draining, {len(run) - run.ended:,} requests left")
    log = replace(run.log(), busy_ns=log.busy_ns, clock_ns=log.clock_ns)
    measurement = _measure(log, len(log) if diverged or measurement is None else measurement.rows.stop, traffic)
    if measurement is None:
        raise InputError(f"--warmup {traffic.workload.warmup} outlasts the run. Shorten it, or raise --max-requests.")
    outcome = replace(
        target.judge(measurement, steady=True), steady=True, diverged=diverged, capped=not (diverged or enough)
    )
    return outcome.at_best("fail" if diverged else "pass" if settled else "marginal")


def _measure(log: RunLog, stop: int, traffic: Traffic) -> Measurement | None:
    """Both ends fall on cell edges, where token gaps can be cut too."""
    start = round(_WARMUP_SHARE * len(log))
    if traffic.warmup_ns is not None:
        start = int(np.searchsorted(log.arrival_ns, log.arrival_ns[0] + traffic.warmup_ns))
    edges = growing_cells()
    start, stop = int(edges[edges >= start][0]), int(edges[edges <= stop][-1])
    return Measurement(log, start, stop) if start < stop else None


def _is_long_enough(measurement: Measurement, target: Target) -> bool:
    """A short run that was spared the queue's rare long spells looks both fast and precise."""
    lifetime_ns = statistic(measurement.samples("e2e"), None) or 0
    if int(measurement.arrival_ns[-1] - measurement.log.arrival_ns[0]) < _MIN_LIFETIMES * lifetime_ns:
        return False
    for limit in target.limits or _WITHOUT_SLO:
        samples = measurement.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
        is_far = limit.limit_ns > 0 and _is_far((statistic(samples, limit.percentile) or 0) / limit.limit_ns)
        if not (is_far or is_trustworthy(samples, limit.percentile)):
            return False
    return True


def _is_enough(measurement: Measurement, target: Target, settled: bool, stop_when_clear: bool) -> bool:
    rejections = target.check_rejections(measurement, steady=True)
    if rejections is not None and rejections.verdict == "fail" and stop_when_clear:
        return True
    if rejections is not None and rejections.verdict == "marginal":
        return False
    if not (target.limits and (stop_when_clear or len(measurement.log) >= _PATIENCE_REQUESTS)):
        return settled and all(_is_precise(measurement, limit) for limit in target.limits or _WITHOUT_SLO)
    decided, missed = [], False
    for limit, check in zip(target.limits, target.check(measurement, steady=True), strict=True):
        side = _clear_side(check)
        is_far = _is_far(check.share_of_limit)
        is_clear = side is not None and (stop_when_clear or is_far or _is_precise(measurement, limit, _ROUGH_PRECISION))
        missed |= is_clear and side == "fail"
        decided.append(is_clear or _is_precise(measurement, limit))
    # Starting empty flatters a fleet, so a probe's miss needs no settling.
    return (missed and stop_when_clear) or (settled and all(decided))


def _is_far(share_of_limit: float) -> bool:
    return not 1 / _FAR_RATIO < share_of_limit < _FAR_RATIO


def _is_precise(measurement: Measurement, limit: Limit, precision: float = PRECISION) -> bool:
    if not measurement.in_class(limit.class_name).any():
        return False
    samples = measurement.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
    value_ns = statistic(samples, limit.percentile)
    if value_ns is None:
        return True
    low_ns, high_ns = interval(samples, limit.percentile) or (0, np.inf)
    return low_ns >= value_ns * (1 - precision) and high_ns <= value_ns * (1 + precision)


def _clear_side(check: LimitCheck) -> str | None:
    if check.value_ms is None or check.interval_ms is None:
        return None
    low_ms, high_ms = check.interval_ms
    if check.value_ms + _CLEAR_WIDENING * (high_ms - check.value_ms) <= check.limit_ms:
        return "pass"
    if low_ms == np.inf or check.value_ms - _CLEAR_WIDENING * (check.value_ms - low_ms) > check.limit_ms:
        return "fail"
    return None
