"""Runs that have an end: a recorded trace, `--count` or `--duration`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import REJECTED, Measurement, RunLog, block_edges, window_edges
from fleetfit.analysis.stability import ends_behind, keeps_slowing, leaves_some_behind, piles_up
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.errors import MAX_REQUESTS, InputError
from fleetfit.scenario.parsing import SESSION, Limit
from fleetfit.simulation.run import Run, growing_cells, ttft_alone_ns
from fleetfit.simulation.target import CLEAR_MISS, Outcome, Progress, Target
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S
from fleetfit.workload import Trace

WORST_WINDOW_NS = 300 * NS_PER_S
_FIRST_CLOSED_LOOP_REQUESTS = 4_096


def run_finite(
    spec: FleetSpec, traffic: Traffic, target: Target, progress: Progress, *, stop_early: bool = False
) -> Outcome | None:
    """Run and judge. With `stop_early`, return None as soon as a limit is sure to be missed by a wide margin."""
    log = _run(spec, traffic, cell_edges(traffic, target), progress, target if stop_early else None)
    if log is not None and not traffic.arrivals_known and (traffic.warmup_ns or target.limits_itl):
        # Only now is it known when the requests arrive, and so where to cut their token gaps.
        log = _run(spec, traffic, edges_at(log.arrival_ns, traffic, target), progress, None)
    return None if log is None else judge_finite(spec, log, traffic, target, stop_early=stop_early)


def judge_finite(
    spec: FleetSpec, log: RunLog, traffic: Traffic, target: Target, *, stop_early: bool = False
) -> Outcome:
    """Judge a run that has ended, whether it was simulated or measured."""
    measurement = Measurement(log, first_measured(log.arrival_ns, traffic), len(log))
    outcome = target.judge(measurement, steady=False)
    is_missed_anyway = stop_early and (target.may_fall_behind or outcome.share_of_limit > CLEAR_MISS)
    if traffic.closed_loop or is_missed_anyway or not _falls_behind(spec, log, target):
        return outcome
    return replace(outcome, stable=False, ceiling="pass" if target.may_fall_behind else "fail")


def _falls_behind(spec: FleetSpec, log: RunLog, target: Target) -> bool:
    # With no limit on the batch, or a scheduler that preempts, an overload need not delay first tokens.
    pool = spec.decode_pool
    shares_time = pool.scheduler != "fcfs" or min(pool.max_num_seqs, pool.blocks) >= UNLIMITED
    alone_ns = partial(ttft_alone_ns, spec, log.trace.prompt_tokens)
    if ends_behind(log, alone_ns) or (shares_time and keeps_slowing(log)):
        return True
    if any(each.scheduler != "fcfs" for each in spec.pools) and leaves_some_behind(log, alone_ns):
        return True
    # A limit on waiting says how long a passing queue may be. Without one, a search would take any.
    waits = {limit.class_name for limit in target.limits if limit.metric in ("ttft", "e2e", SESSION)}
    is_bounded = None in waits or (bool(waits) and waits >= set(log.class_names))
    return bool(target.limits) and not is_bounded and piles_up(log, alone_ns)


def _run(
    spec: FleetSpec, traffic: Traffic, edges: NDArray[np.int64], progress: Progress, stop_on: Target | None
) -> RunLog | None:
    run = Run(traffic.drive(spec), edges)
    if traffic.endless:
        for _ in chain(_feed_until_closed(run, traffic), run.drain()):
            progress(f"{run.ended:,} requests")
        return run.log()
    trace, allowances = traffic.trace, []
    if stop_on is not None and traffic.arrivals_known:
        start = first_measured(trace.arrival_ns, traffic)
        # ITL and sessions are not figures of one request.
        limits = [limit for limit in stop_on.limits if limit.metric not in ("itl", SESSION)]
        allowances = [_Allowance(limit, trace, start, stop_on.window_ns) for limit in limits]
    for ended_rows in chain(run.feed(trace), run.drain()):
        progress(f"{run.ended / len(trace):.0%} of {len(trace):,} requests")
        if allowances:
            log = run.log(with_gaps=False)
            if any(allowance.spend(log, ended_rows) for allowance in allowances):
                return None
    return run.log()


def first_measured(arrival_ns: NDArray[np.int64], traffic: Traffic) -> int:
    """Return the first request after the warm-up."""
    start = int(np.searchsorted(arrival_ns, arrival_ns[0] + (traffic.warmup_ns or 0)))
    if start == len(arrival_ns):
        span_s = (arrival_ns[-1] - arrival_ns[0]) / NS_PER_S
        raise InputError(
            f"--warmup {traffic.workload.warmup} leaves nothing to measure: arrivals span {span_s:.4g} s. Shorten it."
        )
    return start


def cell_edges(traffic: Traffic, target: Target) -> NDArray[np.int64]:
    """Cut the requests wherever the statistics will, so that token gaps can be cut there too."""
    if traffic.steady or not traffic.arrivals_known:
        return growing_cells()
    return edges_at(traffic.trace.arrival_ns, traffic, target)


def edges_at(arrival_ns: NDArray[np.int64], traffic: Traffic, target: Target) -> NDArray[np.int64]:
    start = first_measured(arrival_ns, traffic)
    edges = [block_edges(arrival_ns[start:])]
    if target.limits_itl:
        edges += [window_edges(arrival_ns[start:], ns) for ns in (target.window_ns, WORST_WINDOW_NS) if ns]
    return np.array(sorted({0, *(start + np.concatenate(edges)).tolist()}), np.int64)


def _feed_until_closed(run: Run, traffic: Traffic) -> Iterator[NDArray[np.int64]]:
    """Feed closed-loop clients until their `--duration` is over."""
    stream = traffic.stream()
    while not (run.engine.clients.closed or run.engine.finished):
        if len(run) > MAX_REQUESTS // 2:
            raise InputError(f"--duration makes over {len(run):,} requests. Shorten it, or give --count.")
        yield from run.feed(stream.take_about(max(len(run), _FIRST_CLOSED_LOOP_REQUESTS)))
        if run.ended == len(run) and run.engine.now_ns == 0:
            return  # Every request is rejected at once, so time would never pass.


class _Allowance:
    """How much of one limit each window has left: late requests for a percentile, total latency for a mean."""

    def __init__(self, limit: Limit, trace: Trace, start: int, window_ns: int | None) -> None:
        self._limit = limit
        self._threshold_ns = CLEAR_MISS * limit.limit_ns
        self._counts = np.arange(len(trace)) >= start
        if limit.class_name is not None:
            classes = trace.labels["class"]
            self._counts &= classes.codes == classes.names.index(limit.class_name)
        self._edges = start + window_edges(trace.arrival_ns[start:], window_ns) if window_ns else np.array([start])
        requests = np.add.reduceat(self._counts, self._edges, dtype=np.int64)
        if limit.percentile is None:
            self._left = requests * self._threshold_ns
        else:
            self._left = np.ceil((requests - 1).clip(0) * (1 - limit.percentile / 100))

    def spend(self, log: RunLog, rows: NDArray[np.int64]) -> bool:
        """Account for the requests that just ended, and say whether a window is now overdrawn."""
        rows = rows[self._counts[rows]]
        latency_ns = log.latency_ns(self._limit.metric, rows)
        if self._limit.counts_rejected:
            latency_ns[log.status[rows] == REJECTED] = np.inf
        is_mean = self._limit.percentile is None
        spending = latency_ns > (0 if is_mean else self._threshold_ns)
        if not spending.any():
            return False
        windows = np.searchsorted(self._edges, rows[spending], side="right") - 1
        np.subtract.at(self._left, windows, latency_ns[spending] if is_mean else 1)
        return bool(self._left[windows].min() < 0)
