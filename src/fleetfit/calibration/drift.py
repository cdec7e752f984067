"""Finds the windows of a long measurement in which the server was slower or faster than its stated range.

The whole measurement is simulated at several speeds, so each window starts with the queue that the one before would
leave at that speed. That gives each window a curve of mean latency against step time, on which the measured mean, the
ends of the stated error and the window's noise are all read off.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import combinations

import numpy as np
from msgspec import structs

from fleetfit.calibration.case import Case
from fleetfit.calibration.measurements import RequestRun
from fleetfit.calibration.results import FLAGGED, Drift, Window, WindowFigure
from fleetfit.errors import MAX_POINTS, InputError
from fleetfit.hardware import ErrorRange, ModelError
from fleetfit.scenario.parsing import format_time
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.fleet import Fleet, at_speed
from fleetfit.simulation.profiles import error_at
from fleetfit.simulation.run import run_trace
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count
from fleetfit.workload.periods import ROUGH_PACE
from fleetfit.workload.trace import Floats, Integers

# A window's noise comes from leaving out each of this many runs of consecutive requests. It needs one request in each.
_BLOCKS = 10
# The chance that noise alone flags any window of a whole check, even of a server that sits at the edge of its range.
_FALSE_ALARMS = 0.02
# No server is the same from day to day, and a fit to one day cannot know that. This error of step time is independent
# of the stated one, so the two add as squares.
_DAILY_ERROR = math.log(1.1)
# Steps are simulated at these factors and their inverses, as far out as is needed.
_FACTORS = tuple(1.1**power for power in (0.5, 1.1, 1.7, 2.5, 3.5, 5, 7, 9.5, 13))
_NOTABLE_SPREAD = 1.2
_NO_ERROR = ModelError(tpot=ErrorRange(1, 1), ttft=ErrorRange(1, 1))
# At most this share of a run is left out at each end, where it lacks the requests before and after it.
_EDGE_SHARE = 0.1
# A window inherits a queue if this many times the predicted requests are in flight as it starts, and this many more.
_QUEUE_FACTOR, _QUEUE_REQUESTS = 2, 10
# A spell at another speed is no noise. What is left without it counts this many times, as some spell always fits.
_BESIDE_A_SPELL = 3
# Noise excuses a mean of up to this many times the range's end, once this share of the slowest requests is left out.
_MOST_NOISE, _SLOWEST_SHARE = 5, 0.01
# A window is unanswered if the share of its requests that have no latency is this much above a good window's.
_UNANSWERED_SHARE = 0.25


def windows_of(case: Case, fleet: Fleet, window_ns: int, measurements: int) -> list[Window]:
    """Judge each window of a case, which is one of this many measurements that share the chance of a false alarm."""
    from scipy.special import stdtrit

    run = case.measurement
    if not isinstance(run, RequestRun):
        raise InputError("it is a summary, with no times to cut into windows. Give single requests, or leave out --by.")
    if window_ns < (run.period_ns or 0):
        raise InputError(
            f"--by is shorter than the {format_time(run.period_ns or 0)} between its samples. Lengthen it."
        )
    # The calls of a session came when they did, whenever their parents would end in a simulation.
    trace = replace(case.traffic.trace, calls=None)
    numbers, firsts = np.unique(trace.arrival_ns // window_ns, return_index=True)
    if len(numbers) > MAX_POINTS:
        raise InputError(f"--by makes {len(numbers):,} windows; the limit is {MAX_POINTS:,}. Lengthen it.")
    metrics = ["e2e"] if np.isnan(run.ttft_ms).all() else ["ttft", "tpot"]
    measured_ms = run.by_metric_ms()
    log = run_trace(case.traffic.drive(fleet.spec), trace)

    @cache
    def simulated_ms(factor: float) -> dict[str, Floats]:
        own = log if factor == 1 else run_trace(case.traffic.drive(at_speed(fleet.spec, factor)), trace)
        return {metric: (own.latency_ns(metric) / NS_PER_MS).astype(np.float32) for metric in metrics}

    def simulated_rows_ms(metric: str, rows: Integers, factor: float) -> Floats:
        return simulated_ms(factor)[metric][rows]

    is_judged = _away_from_the_ends(log.arrival_ns, log.end_ns)
    is_judged[: first_measured(trace.arrival_ns, case.traffic)] = False
    # So many standard errors are allowed. The more figures are checked, the rarer each false alarm must be.
    deviations = float(stdtrit(_BLOCKS - 1, 1 - _FALSE_ALARMS / (measurements * len(numbers) * len(metrics))))
    if run.period_ns:
        # Metrics have a mean for each period, which hides the real noise of shorter blocks. It is like the simulated.
        deviations *= math.sqrt(2)
    measured_ends_ns = np.sort(trace.arrival_ns + np.nan_to_num(run.e2e_ms) * NS_PER_MS)
    simulated_ends_ns, is_measured = np.sort(log.end_ns), run.is_measured
    # Metrics lack latencies only where they were not scraped.
    is_due = is_judged & (log.latency_ns("e2e") > 0) & (not run.period_ns)
    due, lacking = (np.add.reduceat(mask, firsts, dtype=int) for mask in (is_due, is_due & ~is_measured))
    unanswered = set(numbers[_are_unanswered(due, lacking, deviations)].tolist())
    windows: list[Window] = []
    for number, first, rows in zip(numbers.tolist(), firsts, np.split(np.arange(len(trace)), firsts[1:]), strict=True):
        error = fleet.model_error or _NO_ERROR
        if fleet.profile and fleet.model_error:
            error = error_at(fleet.profile, error, log.reordered(rows))
        figures = {}
        for metric in metrics:
            if len(own := rows[is_judged[rows] & (measured_ms[metric][rows] > 0)]) >= _BLOCKS:
                ends = _with_unseen_bursts(error, metric) if run.period_ns else error.of(metric)
                simulate = partial(simulated_rows_ms, metric, own)
                figures[metric] = _figure(measured_ms[metric][own], simulate, ends, deviations)
        window = _window(run, number * window_ns / NS_PER_S, int(is_measured[rows].sum()), figures)
        if window.status == "slower" and windows and windows[-1].status == "slower":
            real, predicted = (
                first - np.searchsorted(ends_ns, trace.arrival_ns[first])
                for ends_ns in (measured_ends_ns, simulated_ends_ns)
            )
            window = structs.replace(window, inherits_queue=bool(real > _QUEUE_FACTOR * predicted + _QUEUE_REQUESTS))
        windows.append(structs.replace(window, status="unanswered") if number in unanswered else window)
    return windows


def drift_of(windows: Sequence[Window], window_ns: int) -> Drift:
    if all(window.status == "unjudged" for window in windows):
        raise InputError(f"no window has {_BLOCKS} requests with latencies, so none can be judged. Lengthen --by.")
    slowdowns = [
        min((figure.step_factor_range[1] or math.inf) / figure.step_factor - 1 for figure in window.figures.values())
        for window in windows
        if window.status == "within"
    ]
    slowdown = float(np.quantile(slowdowns, 0.9, method="higher")) if slowdowns else math.inf
    return Drift(
        window_s=window_ns / NS_PER_S,
        flagged=sum(window.status in FLAGGED for window in windows),
        detectable_slowdown=slowdown if slowdown < math.inf else None,
        windows=tuple(windows),
    )


def drift_warnings(drift: Drift, calibrated: bool | None) -> Iterator[str]:
    if calibrated is False:
        yield (
            "Without a profile of this server, the range is the wide one of no calibration. It can show an overload or "
            "a gross fault, but not a change that stays inside it, and a flagged window may be the model's own error. "
            "Run `calibrate` on the measurements of a good day, and give that --profile."
        )
    factors = [window.figures["tpot"].step_factor for window in drift.windows if "tpot" in window.figures]
    if factors and not drift.flagged:
        low, high = np.quantile(factors, (0.1, 0.9))
        if high > _NOTABLE_SPREAD * low:
            yield (
                f"Within the range, step time went between {low - 1:+.0%} and {high - 1:+.0%} of the prediction. "
                "The server changed, or the model's error depends on the load. A profile of all its loads would tell."
            )
    # A measurement seldom starts or ends with a whole window.
    if unjudged := sum(window.status == "unjudged" for window in drift.windows[1:-1]):
        yield (
            f"{format_count(unjudged, 'window')} had too few requests with latencies to be judged. "
            "If the server was up then, lengthen --by."
        )


def _with_unseen_bursts(error: ModelError, metric: str) -> ErrorRange:
    """Requests that were drawn to match metrics have other bursts than the real ones had, and often harsher ones.

    TTFT depends on those either way. TPOT depends on them little, but may then be shorter than predicted.
    """
    own = error.of(metric)
    return ErrorRange(own.low / ROUGH_PACE, own.high * (ROUGH_PACE if metric == "ttft" else 1))


def _away_from_the_ends(arrival_ns: np.ndarray, end_ns: np.ndarray) -> np.ndarray:
    """Mark the requests that, as simulated, shared the server with none from before or after the log."""
    edge, rows = int(_EDGE_SHARE * len(arrival_ns)), np.arange(len(arrival_ns))
    filled_ns = arrival_ns[0] + np.percentile((end_ns - arrival_ns)[: edge + 1], 90)
    return np.asarray(
        ((arrival_ns >= filled_ns) | (rows >= edge)) & ((end_ns <= arrival_ns[-1]) | (rows < len(rows) - edge))
    )


def _are_unanswered(due: np.ndarray, lacking: np.ndarray, deviations: float) -> np.ndarray:
    """Mark the windows that lack far more latencies than others. Some logs time only a share of their requests."""
    shares = (lacking / np.maximum(due, 1))[due >= _BLOCKS]
    usual = float(np.quantile(shares, 0.25)) if len(shares) else 0.0
    allowed = due * (usual + _UNANSWERED_SHARE) + deviations * np.sqrt(due * usual * (1 - usual))
    return np.asarray((lacking >= _BLOCKS) & (lacking > allowed))


def _figure(
    latencies_ms: Floats, simulate: Callable[[float], Floats], error: ErrorRange, deviations: float
) -> WindowFigure:
    """Judge one latency of a window's requests. `simulate` predicts them at a factor on step time.

    Each number here is a logarithm: of such a factor, or of the sum of the window's latencies.
    """
    requests = len(latencies_ms)

    def by_block(values_ms: Floats) -> Floats:
        return np.add.reduceat(values_ms, np.arange(_BLOCKS) * requests // _BLOCKS, dtype=np.float64)

    measured_ms, blocks = by_block(latencies_ms), {0.0: by_block(simulate(1))}
    measured, curve = math.log(measured_ms.sum()), {0.0: math.log(blocks[0].sum())}
    low = -math.hypot(math.log(error.low), _DAILY_ERROR)
    high = math.hypot(math.log(error.high), _DAILY_ERROR)

    def extend(sign: int, step: float, total: float) -> None:
        """Simulate further from 1 until both are passed. Chance must not make the curve turn back."""
        last = 0.0
        for factor in _FACTORS:
            if sign * last >= sign * step - 1e-9 and sign * curve[last] >= sign * total:
                return
            knot = sign * math.log(factor)
            blocks[knot] = by_block(simulate(factor**sign))
            curve[knot], last = sign * max(sign * math.log(blocks[knot].sum()), sign * curve[last] + 1e-9), knot

    def total_at(step: float) -> float:
        return float(np.interp(step, sorted(curve), sorted(curve.values())))

    def factor_at(total: float) -> float:
        return math.exp(np.interp(total, sorted(curve.values()), sorted(curve)))

    extend(-1, low, measured)
    extend(1, high, measured)
    # The simulation had the same bursts and lengths, so only what it does not explain is noise.
    nearest_ms = blocks[min(curve, key=lambda knot: abs(curve[knot] - measured))]
    without_each = np.log((measured_ms.sum() - measured_ms) / (nearest_ms.sum() - nearest_ms))
    noise = deviations * math.sqrt((_BLOCKS - 1) * without_each.var())
    noise *= min(1.0, _BESIDE_A_SPELL * _share_beside_a_spell(np.log(measured_ms / nearest_ms)))
    least = total_at(low) - noise
    without_slowest_ms = np.sort(latencies_ms)[: -math.ceil(_SLOWEST_SHARE * requests)].sum()
    most = total_at(high) + min(noise, measured + math.log(_MOST_NOISE / without_slowest_ms))
    extend(-1, low, least)
    extend(1, high, most)
    return WindowFigure(
        measured_ms=math.exp(measured) / requests,
        predicted_ms=math.exp(curve[0]) / requests,
        range_ms=(math.exp(least) / requests, math.exp(most) / requests),
        step_factor=factor_at(measured),
        step_factor_range=(
            factor_at(least) if least >= min(curve.values()) else None,
            factor_at(most) if most <= max(curve.values()) else None,
        ),
    )


def _share_beside_a_spell(errors: Floats) -> float:
    """Return the share of the blocks' scatter that is left if a run of two or more has a level of its own.

    The block on each side of that run may lie anywhere between the two levels.
    """
    squares = []
    for first, end in combinations(range(_BLOCKS + 1), 2):
        inside, outside = errors[first:end], np.append(errors[: max(0, first - 1)], errors[end + 1 :])
        if min(len(inside), len(outside)) >= 2:
            sides = np.append(errors[:first][-1:], errors[end : end + 1])
            beyond = sides - sides.clip(*sorted((inside.mean(), outside.mean())))
            squares.append(len(inside) * inside.var() + len(outside) * outside.var() + beyond @ beyond)
    return math.sqrt(min(squares) / (_BLOCKS * errors.var() + 1e-12))


def _window(run: RequestRun, start_s: float, requests: int, figures: dict[str, WindowFigure]) -> Window:
    sides = {figure.side for figure in figures.values()}
    if start := run.trace.reading.start if run.trace.reading else None:
        moment = datetime.fromisoformat(start.removesuffix(" UTC")) + timedelta(seconds=start_s)
        start = moment.isoformat(" ", "seconds") + " UTC" * start.endswith(" UTC")
    return Window(
        point=run.origin,
        start_s=start_s,
        start=start,
        requests=requests,
        status="slower" if "slower" in sides else "faster" if "faster" in sides else "within" if sides else "unjudged",
        figures=figures,
    )
