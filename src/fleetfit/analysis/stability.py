"""Whether the backlog of a run grows without bound, has settled, or is still wandering."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import REJECTED, RunLog
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import session_starts_ns

_POINTS = 64
# Steady growth doubles the backlog when the run doubles; a ramp to a level does not.
_GROWTH_RATIO = 1.5
_MIN_GROWING_BACKLOG = 20
_FINITE_RUN_SIGNIFICANCE = 2.0
_MAX_SETTLED_CORRELATION = 0.5
# At the edge of capacity a backlog swings by about half its mean, and rises by half over a run.
_LEVEL_SWING, _LEVEL_RISE, _WAIT_RISE = 0.3, 1.07, 1.25

_LOST_CACHE_SHARE = 0.75
_SLIGHT_OVERLOAD = 0.05

# A request is queued if its first token takes this many times as long as it would alone.
_QUEUED_RATIO = 3
_MIN_QUEUE = 10
# A queue counts as cleared at this share of its final length, since a scheduler may starve a few requests for good.
_CLEARED_SHARE = 0.1
# A queue that stands for the first share of a run is no burst. After the second, the fleet never caught up with it.
_STANDING_SHARE, _LASTING_SHARE = 0.25, 0.75
# This share of the rows at either end may be strays, far from the rest in time.
_STRAY_SHARE = 0.005
# A queue that builds within this time, and within this share of the time for which it stands, comes from one burst.
_BURST_NS, _BURST_SHARE = 30 * NS_PER_S, 0.1
# A queue piles up if it grows for this long, or this share of a shorter run, until requests wait a minute.
# It also does if they wait this long, however fast it grew.
_PILING_NS, _PILING_SHARE, _PILED_WAIT_NS = 300 * NS_PER_S, 0.1, 60 * NS_PER_S


def ends_behind(log: RunLog, alone_ttft_ns: Callable[[], NDArray[np.float64]], requests: float | None = None) -> bool:
    """Say whether a finite run ends with a queue that has been building, and that only the end of its traffic clears.

    Requests that merely run are no queue, so a fleet that is filling up, or whose load rises, is not behind.
    """
    first_ns, last_ns = _span_ns(log)
    # A queue at the edge of capacity wanders about as far as the root of the requests.
    least = max(_MIN_QUEUE, math.sqrt(requests or len(log)))
    is_left = (log.first_token_ns > last_ns) & (log.arrival_ns <= last_ns) & log.served
    if last_ns == first_ns or np.count_nonzero(is_left) < least:
        return False
    queued = (log.latency_ns("ttft") > _QUEUED_RATIO * alone_ttft_ns()) & (log.arrival_ns <= last_ns)
    final = int(np.count_nonzero(is_left & queued))
    if final < least:
        return False
    joined_ns, lengths = _queue(log, queued)
    since = int(np.flatnonzero(lengths <= max(1, _CLEARED_SHARE * final))[-1])
    span_ns, since_ns = last_ns - first_ns, int(joined_ns[since])
    stood_ns = int(log.first_token_ns[queued].max()) - since_ns
    is_burst = last_ns - since_ns < min(_BURST_NS, _BURST_SHARE * stood_ns)
    if stood_ns < _STANDING_SHARE * span_ns or is_burst:
        return False
    # Neither a queue like those that the fleet cleared before, nor what is left of an opening burst, is growth.
    opened = max(since + 1, int(np.searchsorted(joined_ns, first_ns + span_ns // 8, side="right")))
    cleared, opening = lengths[: since + 1].max(), lengths[since:opened].max()
    if final < max(_GROWTH_RATIO * cleared, min(_GROWTH_RATIO * opening, opening + 2 * least)):
        return False
    is_draining = final < lengths[since:].max() / 2
    return not is_draining or last_ns - since_ns >= _LASTING_SHARE * span_ns


def could_hide_overload(log: RunLog) -> bool:
    """Say whether a finite run leaves enough requests in flight for its fleet to be overloaded, queue or no queue.

    An overload by some share leaves about that share of the requests unfinished, give or take their root.
    """
    left = np.count_nonzero(log.end_ns > _span_ns(log)[1])
    return bool(left + math.sqrt(len(log)) >= _SLIGHT_OVERLOAD * len(log))


def leaves_some_behind(log: RunLog, alone_ttft_ns: Callable[[], NDArray[np.float64]]) -> bool:
    """Say whether a run `ends_behind` under a scheduler that pauses requests, or that serves the short ones first."""
    gaps, paused = (log.generated_tokens - 1).clip(0), log.served & (log.preemptions > 0)
    # A request that decoded more slowly than those that were never paused counts as having queued for the difference.
    unpaused = log.served & ~paused
    pace_ns = (log.end_ns - log.first_token_ns)[unpaused].sum(dtype=float) / max(1, gaps[unpaused].sum())
    resumed_ns = np.maximum(log.first_token_ns, log.end_ns - (gaps * pace_ns).astype(np.int64))
    # The queue may hold only the largest requests. This many of them would make the work wander as far as all do.
    lengths = (log.trace.prompt_tokens.astype(float), gaps + 1.0)
    requests = min(float(tokens.sum() ** 2 / (tokens**2).sum()) for tokens in lengths)
    waited = replace(log, first_token_ns=np.where(paused, resumed_ns, log.first_token_ns))
    return ends_behind(waited, alone_ttft_ns, requests)


def piles_up(log: RunLog, alone_ttft_ns: Callable[[], NDArray[np.float64]]) -> bool:
    """Say whether any queue grows to waits of minutes, even if a lull then clears it."""
    first_ns, last_ns = _span_ns(log)
    if first_ns == last_ns or not (log.first_token_ns - log.arrival_ns > _PILED_WAIT_NS).any():
        return False
    ttft_ns = log.latency_ns("ttft")
    queued = ttft_ns > _QUEUED_RATIO * alone_ttft_ns()
    waits_ns = ttft_ns[queued]
    if np.count_nonzero(waits_ns > _PILING_NS) >= _MIN_QUEUE:
        return True
    joined_ns, lengths = _queue(log, queued)
    least_ns = min(_PILING_NS, max(_BURST_NS, _PILING_SHARE * (last_ns - first_ns)))
    # The highest peak of each stretch is looked at, and then the stretches before and after its spell.
    stretches = [(0, len(lengths))]
    while stretches:
        start, stop = stretches.pop()
        if np.count_nonzero(waits_ns[start:stop] > _PILED_WAIT_NS) < _MIN_QUEUE:
            continue
        peak = start + int(lengths[start:stop].argmax())
        low = start + np.flatnonzero(lengths[start:stop] <= max(1, _CLEARED_SHARE * lengths[peak]))
        since, until = int(low[low <= peak].max(initial=start)), int(low[low > peak].min(initial=stop))
        if joined_ns[peak] - joined_ns[since] > least_ns and waits_ns[since:until].max() > _PILED_WAIT_NS:
            return True
        stretches += [(start, since), (until, stop)]
    return False


def keeps_slowing(log: RunLog) -> bool:
    """Say whether decoding gets ever slower. An overload shows so where every request starts at once."""
    left = int(np.count_nonzero(log.end_ns > log.arrival_ns[-1]))
    if left < _MIN_GROWING_BACKLOG or not Backlog(log).grows(_FINITE_RUN_SIGNIFICANCE):
        return False
    # Late requests end during the drain, which speeds them up, so the third quarter stands for them.
    tpot_ns = log.latency_ns("tpot")
    tpot_ns = tpot_ns[~np.isnan(tpot_ns)]
    eighth = len(tpot_ns) // 8
    return bool(eighth and tpot_ns[4 * eighth : 6 * eighth].mean() > 2 * tpot_ns[:eighth].mean())


def added_wait_share(log: RunLog) -> float:
    """Return how much TTFT has risen during a run that is still going on, as a share of the time gone by."""
    waits_ns = log.latency_ns("ttft")[log.served]
    tenth = len(waits_ns) // 10
    if tenth == 0 or log.clock_ns == 0:
        return 0.0
    return float(waits_ns[-tenth:].mean() - _QUEUED_RATIO * waits_ns[:tenth].mean()) / log.clock_ns


def loses_its_cache(log: RunLog) -> bool:
    """Say whether the hit rate in the last eighth of a run is well below the best of the other eighths."""
    parts = np.array_split(np.flatnonzero(log.served), 8)
    *earlier, last = (log.cached_tokens[rows].sum() / max(1, log.trace.prompt_tokens[rows].sum()) for rows in parts)
    return bool(last < _LOST_CACHE_SHARE * max(earlier))


class Backlog:
    """The number of requests in the system, as evenly spaced arrivals see it."""

    def __init__(self, log: RunLog) -> None:
        accepted = log.status != REJECTED
        arrival_ns = log.arrival_ns[accepted] if not accepted.all() else log.arrival_ns
        self._log = log
        self._levels = np.zeros(_POINTS)
        if len(arrival_ns) >= _POINTS:
            times_ns = arrival_ns[np.arange(1, _POINTS + 1) * len(arrival_ns) // _POINTS - 1]
            ended = np.searchsorted(np.sort(log.end_ns[log.served]), times_ns, side="right")
            self._levels += np.searchsorted(arrival_ns, times_ns, side="right") - ended

    def grows(self, significance: float) -> bool:
        """Say whether it grows steadily. Its drift must exceed zero by `significance` standard errors."""
        levels = self._levels
        early, middle, late = (levels[_POINTS // (2 * part) : _POINTS // part].mean() for part in (4, 2, 1))
        if levels[-1] < _MIN_GROWING_BACKLOG or late < _GROWTH_RATIO * max(middle, _GROWTH_RATIO * early):
            return False
        rises = np.diff(levels[_POINTS // 4 :])
        return bool(rises.mean() * math.sqrt(len(rises)) > significance * rises.std())

    def has_settled(self) -> bool:
        """Say whether the run is long beside the time in which the backlog forgets its past."""
        levels = self._levels[_POINTS // 8 :]
        if np.ptp(levels) <= 2 + 0.02 * levels.mean():
            return True
        swings = levels - levels.mean()
        forgets = (swings[1:] * swings[:-1]).sum() < _MAX_SETTLED_CORRELATION * (swings**2).sum()
        return bool(forgets) or self._is_level_with_slack(levels)

    def _is_level_with_slack(self, levels: NDArray[np.float64]) -> bool:
        """Long requests and sessions swing slowly. That is settled too, if nothing rises and few requests wait."""
        first, _, last = np.array_split(levels, 3)
        if levels.std() > _LEVEL_SWING * levels.mean() or last.mean() > _LEVEL_RISE * first.mean():
            return False
        log = self._log
        waits_ns = log.latency_ns("ttft")[log.served]
        early_ns, _, late_ns = (part.mean() for part in np.array_split(waits_ns[len(waits_ns) // 8 :], 3))
        waiting = late_ns * len(waits_ns) / max(log.clock_ns, 1)
        return bool(late_ns <= _WAIT_RISE * early_ns and waiting < math.sqrt(len(waits_ns)) / 4)


def _queue(log: RunLog, queued: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return when each queued request arrived, and how many were then waiting."""
    joined_ns = log.arrival_ns[queued]
    answered = np.searchsorted(np.sort(log.first_token_ns[queued]), joined_ns, side="right")
    return joined_ns, np.arange(1, len(joined_ns) + 1) - answered


def _span_ns(log: RunLog) -> tuple[int, int]:
    """Return the first and last start, leaving out strays. Later calls of a session belong to the drain."""
    starts_ns = log.arrival_ns if log.trace.calls is None else np.sort(session_starts_ns(log.trace))
    strays = round(_STRAY_SHARE * len(starts_ns))
    return int(starts_ns[strays]), int(starts_ns[-1 - strays])
