"""Runs without an end: they sample until the answer is precise, or the backlog is seen to grow without bound."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Samples, interval, is_trustworthy, statistic
from fleetfit.analysis.run_log import Measurement, RunLog
from fleetfit.analysis.stability import Backlog, added_wait_share, loses_its_cache
from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.engine import FleetSpec
from fleetfit.errors import InputError
from fleetfit.scenario.parsing import Limit
from fleetfit.simulation.run import Run, growing_cells, typical_lifetimes
from fleetfit.simulation.target import CLEAR_MISS, Outcome, Progress, Target
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S

PRECISION = 0.02
MIN_REQUESTS = 10_000
_WARMUP_SHARE = 0.1
_WARMUP_LIFETIMES = 3
# A run lasts this many times a request's life alone, and half as many under load, so that blocks outlast one.
_MIN_LIFETIMES = 50
# Queues forget faster than sessions last, so fewer of those will do.
_MIN_SESSION_LIFETIMES = 12
# An estimate takes this share of a first sample, spans this many lifetimes, and has this many values in its tail.
_ESTIMATE_SHARE = 0.5
_ESTIMATE_LIFETIMES = 9
_ESTIMATE_TAIL_SAMPLES = 20
# Most fleets of a search miss widely, which this share of a first sample already shows.
_GLANCE_SHARE = 0.125
# A wait that rises by this share of the time gone by is that of an overload by as much.
_PLAIN_OVERLOAD = 0.1
_SURGE_SAMPLES, _COLLAPSE_OVERLOAD = 2, 0.005
# Stopping at the first clear look would overstate confidence, so a probe wants its interval this much wider.
_CLEAR_WIDENING = 1.5
# It wants it this much wider where it rests on few spells of slow requests.
_ROUGH_WIDENING = 2.5
# Past this many requests, a clear verdict is enough if the value is roughly known or far from its limit.
_PATIENCE_REQUESTS = 1_000_000
_ROUGH_PRECISION = 0.04
_FAR_RATIO = 2.0
# This is high, because a run that is unsure can go on, and the backlog is looked at after every doubling.
_GROWTH_SIGNIFICANCE = 4.0
_WITHOUT_SLO = tuple(Limit(metric, 99.0, 0, counts_rejected=False) for metric in ("ttft", "tpot", "e2e"))


class SteadyRun:
    """One fleet under an endless stream. Each public method makes the whole run, so call one, once."""

    def __init__(self, spec: FleetSpec, traffic: Traffic, target: Target, progress: Progress) -> None:
        self._traffic, self._target, self._progress = traffic, target, progress
        self._run = Run(traffic.drive(spec), growing_cells())
        self._stream = traffic.stream()
        request_s, self._session_s = typical_lifetimes(spec, traffic.opening)
        self._first_requests = _first_sample_size(traffic, request_s, self._session_s)

    def replay(self, is_decided: Callable[[Outcome, int], bool] | None = None) -> Outcome:
        """Run until the figures are precise, and then drain the fleet.

        After each doubling, `is_decided` sees the outcome and the length so far, and may end the run as a cap would.
        """
        target, cap = self._target, self._traffic.workload.max_requests
        for wanted in _doublings(self._first_requests, cap):
            log, measurement = self._extend_to(wanted)
            backlog = Backlog(log)
            diverged = self._diverges(log, backlog)
            limits = target.limits or _WITHOUT_SLO
            settled = measurement is not None and backlog.has_settled() and _is_long_enough(measurement, limits)
            enough = measurement is not None and _is_enough(measurement, target, settled, stop_when_clear=False)
            if diverged or enough:
                break
            so_far = is_decided and measurement and self._judge(measurement, diverged=False, settled=settled)
            if is_decided and so_far and is_decided(so_far, wanted):
                break
        run = self._run
        for _ in run.drain():
            self._progress(f"draining, {len(run) - run.ended:,} requests left")
        log = replace(run.log(), busy_ns=log.busy_ns, clock_ns=log.clock_ns)
        if diverged or measurement is None:
            measurement = self._measure(log, len(log))
        else:
            measurement = Measurement(log, measurement.rows.start, measurement.rows.stop)
        if measurement is None:
            warmup = self._traffic.workload.warmup
            raise InputError(f"--warmup {warmup} outlasts the run. Shorten it, or raise --max-requests.")
        outcome = self._judge(measurement, diverged=diverged, settled=settled)
        return replace(outcome, capped=not (diverged or enough), sampled_requests=wanted)

    def probe(self, most_samples: int, most_requests: int, *, gives_up: bool) -> Outcome | None:
        """Run until the verdict is clear, or return None for a plain overload.

        The verdict is marginal after `most_samples` first samples or `most_requests`, whichever is more. With
        `gives_up`, the run also ends once no such length could make it a clear pass.
        """
        target, first = self._target, self._first_requests
        cap = min(self._traffic.workload.max_requests, max(most_samples * first, most_requests))
        for wanted in _doublings(math.ceil(_GLANCE_SHARE * first), cap):
            log, measurement = self._extend_to(wanted)
            backlog, is_full = Backlog(log), wanted >= min(first, cap)
            if self._is_overloaded(log) or (is_full and self._diverges(log, backlog)):
                return None
            settled = False
            if measurement is not None and not is_full and self._misses_widely(measurement):
                break
            if measurement is not None and is_full:
                settled = backlog.has_settled() and _is_long_enough(measurement, target.limits)
                if _is_enough(measurement, target, settled, stop_when_clear=True):
                    break
                if gives_up and not could_pass(target.check(measurement, steady=True), cap / wanted):
                    break
        return None if measurement is None else self._judge(measurement, diverged=False, settled=settled)

    def estimate(self, most_samples: int, *, is_rough: bool = False) -> Outcome | None:
        """Judge a short run on its values, or return None for a plain overload. A narrow miss is marginal."""
        target, first = self._target, self._first_requests
        for wanted in _doublings(
            math.ceil(_GLANCE_SHARE * first), min(self._traffic.workload.max_requests, most_samples * first)
        ):
            log, measurement = self._extend_to(wanted)
            is_long = wanted >= _ESTIMATE_SHARE * first / (1 + is_rough)
            # Past the root of the requests, a queue is no longer one that wanders.
            if self._is_overloaded(log, 2 / math.sqrt(len(log)) if is_long else _PLAIN_OVERLOAD):
                return None
            if is_long and self._diverges(log, Backlog(log)):
                return None
            if measurement and (self._misses_widely(measurement) or (is_long and _can_estimate(measurement, target))):
                break
        if measurement is None:
            return None
        outcome = replace(target.judge(measurement, steady=False), steady=True)
        checks = (
            structs.replace(check, verdict="marginal") if _may_yet_pass(check) else check for check in outcome.checks
        )
        return replace(outcome, checks=tuple(checks))

    def collapses(self) -> bool:
        """Say whether waits begin to grow within a few samples, as the cache stops being hit."""
        first = self._first_requests
        logs = (self._extend_to(n)[0] for n in _doublings(math.ceil(_ESTIMATE_SHARE * first), _SURGE_SAMPLES * first))
        return any(self._is_overloaded(log, _COLLAPSE_OVERLOAD) and loses_its_cache(log) for log in logs)

    def _extend_to(self, requests: int) -> tuple[RunLog, Measurement | None]:
        run = self._run
        for _ in run.feed(self._stream.take_about(requests - len(run))):
            self._progress(f"{run.ended:,} requests of the steady state")
        log = run.log(with_gaps=self._target.limits_itl)
        # Measuring stops at the first request still in flight, so every measured one met later arrivals until it ended.
        return log, self._measure(log, run.count_finished(log))

    def _measure(self, log: RunLog, stop: int) -> Measurement | None:
        """Leave out the warm-up. Both ends fall on cell edges, where token gaps can be cut too."""
        arrival_ns, warmup_ns = log.arrival_ns[:stop], self._traffic.warmup_ns
        if stop == 0:
            return None
        if warmup_ns is None:
            filled_ns = _WARMUP_LIFETIMES * max(self._session_s * NS_PER_S, _mean_lifetime_ns(log, stop))
            filled = min(int(np.searchsorted(arrival_ns, arrival_ns[0] + filled_ns)), stop // 2)
            start = max(filled, round(_WARMUP_SHARE * len(log)))
        else:
            start = int(np.searchsorted(arrival_ns, arrival_ns[0] + warmup_ns))
        edges = growing_cells()
        start, stop = int(edges[edges >= start][0]), int(edges[edges <= stop][-1])
        return Measurement(log, start, stop) if start < stop else None

    def _diverges(self, log: RunLog, backlog: Backlog) -> bool:
        """A run that is capped very short may still be filling the fleet, so it takes growing waits too."""
        is_filled = len(log) >= _GLANCE_SHARE * self._first_requests or self._is_overloaded(log)
        return not self._traffic.closed_loop and is_filled and backlog.grows(_GROWTH_SIGNIFICANCE)

    def _is_overloaded(self, log: RunLog, share: float = _PLAIN_OVERLOAD) -> bool:
        return not self._traffic.closed_loop and added_wait_share(log) > share

    def _misses_widely(self, measurement: Measurement) -> bool:
        """Starting empty flatters a fleet, so a miss needs no settling. Clients who never think start with a burst."""
        if (
            self._traffic.closed_loop
            and not self._traffic.thinks
            and _lifetimes_spanned(measurement) < _ESTIMATE_LIFETIMES
        ):
            return False
        checks = self._target.check(measurement, steady=True)
        return any(check.share_of_limit > CLEAR_MISS and _clear_side(check) == "fail" for check in checks)

    def _judge(self, measurement: Measurement, *, diverged: bool, settled: bool) -> Outcome:
        outcome = replace(self._target.judge(measurement, steady=True), steady=True, stable=not diverged)
        return outcome.at_best("fail" if diverged else "pass" if settled else "marginal")


def first_sample_size(spec: FleetSpec, traffic: Traffic) -> int:
    """Return a number of requests that fills the fleet many times over."""
    request_s, session_s = typical_lifetimes(spec, traffic.opening)
    return _first_sample_size(traffic, request_s, session_s)


def _first_sample_size(traffic: Traffic, request_s: float, session_s: float) -> int:
    rate_per_s = traffic.rate_per_s or ((traffic.clients or 1) / session_s if session_s else 0.0)
    span_s = max(_MIN_LIFETIMES * request_s, _MIN_SESSION_LIFETIMES * session_s) + (traffic.warmup_ns or 0) / NS_PER_S
    return MIN_REQUESTS + round(rate_per_s * span_s * traffic.calls_per_session)


def could_pass(checks: Iterable[LimitCheck], growth: float, luck: float = 0) -> bool:
    """Say whether intervals, which narrow as the root of a run's length, may clear their limits after this growth.

    Each value may also fall, by the share `luck` of the way to its interval's lower end.
    """
    for check in checks:
        if check.value_ms is not None and check.interval_ms is not None:
            low_ms, high_ms = check.interval_ms
            lucky_ms = (1 - luck) * check.value_ms + luck * low_ms if luck else check.value_ms
            if not lucky_ms + (high_ms - check.value_ms) / math.sqrt(growth) <= check.limit_ms:
                return False
    return True


def _doublings(first: int, cap: int) -> list[int]:
    return [first << step for step in range(cap.bit_length()) if first << step < cap] + [cap]


def _mean_lifetime_ns(log: RunLog, stop: int) -> float:
    return float(np.nansum(log.latency_ns("e2e", slice(stop)))) / stop


def _lifetimes_spanned(measurement: Measurement) -> float:
    lifetime_ns = statistic(measurement.samples("e2e"), None)
    return int(measurement.arrival_ns[-1] - measurement.log.arrival_ns[0]) / lifetime_ns if lifetime_ns else math.inf


def _can_estimate(measurement: Measurement, target: Target) -> bool:
    return _lifetimes_spanned(measurement) >= _ESTIMATE_LIFETIMES and all(
        np.count_nonzero(measurement.in_class(limit.class_name)) * (1 - (limit.percentile or 90) / 100)
        >= _ESTIMATE_TAIL_SAMPLES
        for limit in target.limits
    )


def _may_yet_pass(check: LimitCheck) -> bool:
    return check.verdict == "fail" and check.interval_ms is not None and check.interval_ms[0] <= check.limit_ms


def _is_long_enough(measurement: Measurement, limits: Iterable[Limit]) -> bool:
    """A short run that was spared the queue's rare long spells looks both fast and precise."""
    if _lifetimes_spanned(measurement) < _MIN_LIFETIMES / 2:
        return False
    for limit in limits:
        samples = measurement.samples(limit.metric, limit.class_name, with_rejected=limit.counts_rejected)
        if not (is_trustworthy(samples, limit.percentile) or _is_beyond_doubt(samples, limit)):
            return False
    return True


def _is_beyond_doubt(samples: Samples, limit: Limit) -> bool:
    """Say whether the value is so far from its limit that even an interval from too few spells tells the side."""
    if limit.limit_ns == 0:
        return False
    value_ns = statistic(samples, limit.percentile) or 0
    _, high_ns = interval(samples, limit.percentile) or (0, math.inf)
    return _is_far(value_ns / limit.limit_ns) or value_ns + _ROUGH_WIDENING * (high_ns - value_ns) <= limit.limit_ns


def _is_enough(measurement: Measurement, target: Target, settled: bool, *, stop_when_clear: bool) -> bool:
    """Say whether sampling can stop: every figure is precise or, where that will do, every verdict is clear."""
    rejections = target.check_rejections(measurement, steady=True)
    if rejections is not None and rejections.verdict == "fail" and stop_when_clear:
        return True
    if rejections is not None and rejections.verdict == "marginal":
        return False
    if stop_when_clear and not target.limits:
        return settled
    if not (target.limits and (stop_when_clear or len(measurement.log) >= _PATIENCE_REQUESTS)):
        return settled and all(_is_precise(measurement, limit) for limit in target.limits or _WITHOUT_SLO)
    decided, missed = [], False
    for limit, check in zip(target.limits, target.check(measurement, steady=True), strict=True):
        side = _clear_side(check)
        is_far = _is_far(check.share_of_limit)
        is_clear = side is not None and (stop_when_clear or is_far or _is_precise(measurement, limit, _ROUGH_PRECISION))
        missed |= is_clear and side == "fail"
        decided.append(is_clear or _is_precise(measurement, limit))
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
    """Return the verdict if a widened interval lies on one side of the limit, and otherwise None."""
    if check.value_ms is None or check.interval_ms is None:
        return None
    low_ms, high_ms = check.interval_ms
    if check.value_ms + _CLEAR_WIDENING * (high_ms - check.value_ms) <= check.limit_ms:
        return "pass"
    if low_ms == np.inf or check.value_ms - _CLEAR_WIDENING * (check.value_ms - low_ms) > check.limit_ms:
        return "fail"
    return None
