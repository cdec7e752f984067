"""What a fleet counted in each period, and requests that would give those counts.

A server counts a request's lengths when it ends, and its first token soon after it arrives. So the arrivals follow the
first tokens, and take the lengths in the order in which they were counted.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fleetfit.errors import MAX_REQUEST_TOKENS
from fleetfit.units import NS_PER_MS, NS_PER_S
from fleetfit.workload.trace import PIECE_ROWS, Floats, Integers, Trace

if TYPE_CHECKING:
    from fleetfit.workload.read.times import Clock

# The slow end of a plan's range takes each period's requests to come this many times as fast.
ROUGH_PACE = 1.5
# A swing is the variance of a rate between the two halves of a stretch, beyond chance, over the rate squared.
_LEAST_SWING, _MOST_SWING = 0.05**2, 1 / 3
_SWING_PERIODS = 21
# A clump takes this long. More variance than clumps of about ten give is taken for swings of the rate.
_CLUMP_NS, _MOST_CLUMPING = 30 * NS_PER_MS, 9
# Between longer periods than this, the rate's own swings drown the sign of clumps.
_CLUMPS_SHOW_NS = 30 * NS_PER_S
# Where only their mean is known, lengths are exponential up to this many times the mean.
_LONGEST_OVER_MEAN = 8
# A histogram of uncached tokens is used if it gives the cache's own hit rate to within this.
_HIT_RATE_TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Periods:
    """Consecutive periods of one length. Every array has a value for each, which need not be whole."""

    start_ns: int
    step_ns: int
    # The keys are those of `counters.QUANTITIES`. There are always requests, prompt_tokens and output_tokens.
    counts: dict[str, Floats]
    # For a sum of tokens in `counts`: the requests with up to each number of tokens, of which the last is infinite.
    buckets: dict[str, dict[float, Floats]] = field(default_factory=dict)
    # The requests to each model.
    models: dict[str, Floats]
    # The metric or the column that gave each of `counts`.
    sources: dict[str, str]
    format: str
    samples: int
    engine: str | None = None
    is_disaggregated: bool = False
    clock: "Clock"
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.counts["requests"])

    def cut(self, first: int, end: int) -> "Periods":
        return replace(
            self,
            start_ns=self.start_ns + first * self.step_ns,
            counts={name: values[first:end] for name, values in self.counts.items()},
            buckets={name: {le: row[first:end] for le, row in rows.items()} for name, rows in self.buckets.items()},
            models={name: values[first:end] for name, values in self.models.items()},
        )

    @property
    def hit_rate(self) -> float | None:
        queries = self.counts["queries"].sum() if {"hits", "queries"} <= self.counts.keys() else 0
        return min(1.0, float(self.counts["hits"].sum() / queries)) if queries else None

    @property
    def knows_uncached(self) -> bool:
        """Whether a histogram shows what was computed of each prompt. It also leaves out KV that came from a peer."""
        if "uncached_tokens" not in self.buckets or not self.hit_rate:
            return False
        computed = self.counts["uncached_tokens"].sum() / self.counts["prompt_tokens"].sum()
        return bool(abs(1 - computed - self.hit_rate) <= _HIT_RATE_TOLERANCE)


def draw_requests(periods: Periods, seed: int) -> Trace:
    """Return requests with the counts of these periods. Time 0 is the start of the first."""
    random, counts = np.random.default_rng(seed), periods.counts
    ended = np.cumsum(counts["requests"])
    # Arrivals and ends are matched piece by piece, so that requests that never end shift no lengths far in time.
    cuts = np.searchsorted(ended, np.arange(PIECE_ROWS, ended[-1] - PIECE_ROWS, PIECE_ROWS)) + 1
    cuts = cuts[ended[cuts - 1] <= ended[-1] - 1]
    pieces = [slice(*ends) for ends in pairwise(np.unique([0, *cuts, len(periods)]))]
    arrivals = _whole(np.concatenate([_arrivals(periods.cut(piece.start, piece.stop)) for piece in pieces]))
    swings, clumping = _swings(arrivals), _clumping(arrivals) if periods.step_ns <= _CLUMPS_SHOW_NS else 0
    hit_rate, knows_uncached = periods.hit_rate, periods.knows_uncached
    names = ("prompt_tokens", "output_tokens", *["uncached_tokens"] * knows_uncached)
    lengths = {name: _Lengths(periods, name) for name in names}

    arrival_ns = np.empty(arrivals.sum(), np.int64)
    prompts, outputs = np.empty(len(arrival_ns), np.int32), np.empty(len(arrival_ns), np.int32)
    cached = np.empty(len(arrival_ns), np.int32) if hit_rate else None
    for piece in pieces:
        first, count = arrivals[: piece.start].sum(), arrivals[piece].sum()
        rows = slice(first, first + count)
        times = piece.start + _times(arrivals[piece], swings[piece], clumping, periods.step_ns, random)
        arrival_ns[rows] = times * periods.step_ns
        prompts[rows], period = lengths["prompt_tokens"].draw(piece, count, random)
        outputs[rows], _ = lengths["output_tokens"].draw(piece, count, random)
        if cached is not None and knows_uncached:
            uncached, _ = lengths["uncached_tokens"].draw(piece, count, random)
            cached[rows] = _cached_by_rank(prompts[rows], uncached, period)
        elif cached is not None:
            rates = ratio(counts["hits"][piece], counts["queries"][piece], hit_rate or 0)
            cached[rows] = _cached_whole(prompts[rows], rates, period)
    return Trace(arrival_ns=arrival_ns, prompt_tokens=prompts, output_tokens=outputs, cached_tokens=cached)


def roughened(trace: Trace) -> Trace:
    """Return harder traffic that has the same metrics, or the trace itself if it is not from metrics.

    Each period's requests come at `ROUGH_PACE`, and its longer prompts tend to have its longer outputs.
    """
    if not (trace.reading and trace.reading.period_s):
        return trace
    step_ns, random = round(trace.reading.period_s * NS_PER_S), np.random.default_rng(0)
    period, within_ns = np.divmod(trace.arrival_ns, step_ns)
    ranks = np.argsort(np.argsort(trace.prompt_tokens + random.random(len(trace))))
    # This much noise leaves a rank correlation of about a half.
    by_prompt = np.lexsort((ranks + 1.7 * len(trace) * random.random(len(trace)), period))
    outputs = np.empty_like(trace.output_tokens)
    outputs[by_prompt] = trace.output_tokens[np.lexsort((trace.output_tokens, period))]
    # The longest request stays the longest, as a fleet's --max-model-len was chosen for it.
    outputs = np.minimum(outputs, (trace.prompt_tokens + trace.output_tokens).max() - trace.prompt_tokens)
    arrival_ns = period * step_ns + (within_ns / ROUGH_PACE).astype(np.int64)
    return replace(trace, arrival_ns=arrival_ns, output_tokens=outputs)


def ratio(above: NDArray[Any], below: NDArray[Any], otherwise: float) -> Floats:
    quotients: Floats = np.divide(above, below, out=np.full(len(above), float(otherwise)), where=below > 1e-9)
    return quotients


def _whole(counts: Floats) -> Integers:
    """Round counts along time, and carry what is left over to the next period."""
    return np.diff(np.floor(np.cumsum(counts, axis=-1) + 0.5), prepend=0).astype(np.int64)


# Arrivals


def _arrivals(periods: Periods) -> Floats:
    """Return the requests that arrived in each period. There are at least as many in all as ended."""
    ended, started = periods.counts["requests"], periods.counts.get("first_tokens")
    if started is None or not started.any():
        return ended
    # A queue that grew took arrivals that have no first token yet.
    so_far = np.cumsum(started + periods.counts.get("waiting", 0))
    arrived: Floats = np.diff(np.maximum.accumulate(so_far.clip(min=0)), prepend=0)
    return arrived * max(1, ended.sum() / arrived.sum()) if arrived.any() else ended


def _swings(counts: Integers) -> Floats:
    """Return the swing between neighbouring periods around each. The largest jump may be a lasting change."""

    def around(values: Floats) -> Floats:
        return sliding_window_view(np.pad(values, _SWING_PERIODS // 2), _SWING_PERIODS)

    both, apart = (np.append(0.0, combine(counts[1:], counts[:-1])) for combine in (np.add, np.subtract))
    excess = around(apart**2 - both)
    swings = ratio(excess.sum(axis=1) - excess.max(axis=1), around(both * (both - 1)).sum(axis=1), 0)
    return swings.clip(_LEAST_SWING, _MOST_SWING)


def _clumping(counts: Integers) -> float:
    """Return the variance of the counts over their mean, less the 1 of Poisson arrivals, or 0 if that may be chance.

    Requests that come in clumps make nearby periods differ as much as periods further apart. A rate that drifts
    does not, and is left out.
    """
    dispersions = []
    for lag in (2, 4):
        both = counts[lag:] + counts[:-lag]
        if len(squares := (counts[lag:] - counts[:-lag])[both > 0] ** 2 / both[both > 0]) < _SWING_PERIODS:
            return 0
        # One large burst says nothing of the other periods.
        dispersions.append(float(squares.clip(max=3 * np.quantile(squares, 0.9)).mean()))
    (near, far), noise = dispersions, 2 * math.sqrt(3 / len(squares))
    excess = (2 * near - far if far > near * (1 + noise) else (near + far) / 2) - 1
    return min(excess, _MOST_CLUMPING) if excess > noise else 0


def _times(counts: Integers, swings: Floats, clumping: float, step_ns: int, random: np.random.Generator) -> Floats:
    """Return sorted times, in periods, by dividing each period's requests between its halves, and so on.

    Down to a second, halves swing as neighbouring periods do. Clumps are as large at every scale.
    """
    starts, width, per_period = np.arange(len(counts), dtype=np.float64), 1.0, counts
    while width * step_ns > (_CLUMP_NS if clumping else NS_PER_S):
        starts, counts = starts[counts > 0], counts[counts > 0]
        period = starts.astype(np.int64)
        shape = (1 / swings[period] - 1) / 2 if width * step_ns > NS_PER_S else np.inf
        width /= 2
        if clumping:
            shape = np.minimum(shape, per_period[period] * width / clumping).clip(min=0.01)
        early = random.binomial(counts, random.beta(shape, shape))
        starts, counts = np.append(starts, starts + width), np.append(early, counts - early)
    return np.sort(np.repeat(starts, counts) + width * random.random(counts.sum()))


# Lengths


class _Lengths:
    """Draws lengths that fill each period's buckets, and add up to its sum."""

    def __init__(self, periods: Periods, name: str) -> None:
        self._sums = periods.counts[name]
        self._requests = periods.counts["requests"]
        self._has_buckets = name in periods.buckets
        if not self._has_buckets:
            return
        edges = sorted(periods.buckets[name])
        self._counts = np.diff([periods.buckets[name][edge] for edge in edges], axis=0, prepend=0).clip(min=0)
        self._low = np.floor([0, *edges[:-1]]) + 1
        # The open bucket is taken to end where a context would: at a power of two.
        self._high = np.maximum(np.floor([*edges[:-1], 2 ** np.ceil(np.log2(1.25 * self._low[-1]))]), self._low)
        self._fit()

    def _fit(self) -> None:
        """Find each bucket's mean, and the spread within buckets, from how the sums vary with the buckets' counts."""
        counts, low, width = self._counts, self._low, self._high - self._low + 1
        middle = np.sqrt(low * self._high)
        weights = ratio(np.ones(counts.shape[1]), width**2 @ counts, 0)
        # The middle of each bucket counts as one request more.
        normal = (counts * weights) @ counts.T + np.diag(1 / width**2)
        means = middle + np.linalg.solve(normal, (counts * weights) @ (self._sums - middle @ counts))
        self._high[-1] = min(max(self._high[-1], 2 * means[-1] - low[-1]), MAX_REQUEST_TOKENS)
        self._means, width = means.clip(low, self._high), self._high - low
        self._places = ratio(self._means - low, width, 0.5).clip(1e-3, 1 - 1e-3)
        widest = (width**2 * self._places * (1 - self._places)) @ counts
        shares = ratio((self._sums - self._means @ counts) ** 2, widest, 0)
        # This is the variance as a share of the most that these means allow. Uniform lengths have a third;
        # more than that is a sign of means that drift.
        free = max(0, int(np.count_nonzero(widest) - np.count_nonzero(counts.any(axis=1))))
        self._spread = min((shares.sum() + 1 / 3) / (free + 1), 1 / 3)

    def draw(self, piece: slice, count: int, random: np.random.Generator) -> tuple[Integers, Integers]:
        """Return so many lengths, in the order of the periods in which they were counted, and those periods."""
        tokens, period = (self._in_buckets if self._has_buckets else self._around_means)(piece, random)
        order = np.argsort(period + random.random(len(period)))
        chosen = order[((np.arange(count) + 0.5) * len(order) / count).astype(np.int64)]
        rounded = np.floor(tokens + random.random(len(tokens))).clip(1, MAX_REQUEST_TOKENS)
        return rounded[chosen].astype(np.int64), period[chosen]

    def _in_buckets(self, piece: slice, random: np.random.Generator) -> tuple[Floats, Integers]:
        exact = self._counts[:, piece]
        counts = _whole(exact)
        if not counts.any():
            return self._around_means(piece, random)
        bucket, period = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
        low, high, place = self._low[bucket], self._high[bucket], self._places[bucket]
        tokens = low + (high - low) * random.beta(place * (1 / self._spread - 1), (1 - place) * (1 / self._spread - 1))
        # Each length then moves the same share of the way to an end of its bucket.
        lacking = self._sums[piece] + self._means @ (counts - exact) - np.bincount(period, tokens, counts.shape[1])
        room = np.where(lacking[period] > 0, high, low) - tokens
        moved = ratio(abs(lacking), np.abs(np.bincount(period, room, counts.shape[1])), 0).clip(max=1)
        return tokens + room * moved[period], period

    def _around_means(self, piece: slice, random: np.random.Generator) -> tuple[Floats, Integers]:
        requests, sums = self._requests[piece], self._sums[piece]
        counts = _whole(requests)
        # Tokens may be counted before their request ends, so they wait for the next period in which one does.
        so_far = [np.diff(np.cumsum(values)[counts > 0], prepend=0) for values in (sums, requests)]
        wanted = np.zeros(len(counts))
        wanted[counts > 0] = so_far[0] / so_far[1] * counts[counts > 0]
        period = np.repeat(np.arange(len(counts)), counts)
        shares = random.exponential(size=len(period)).clip(1e-3, _LONGEST_OVER_MEAN)
        return shares * ratio(wanted, np.bincount(period, shares, len(counts)), 0)[period], period


def _cached_whole(prompts: NDArray[np.int32], hit_rates: Floats, period: Integers) -> Integers:
    """Give each period's hits to a few whole prompts. That leaves the slowest requests as slow as they can be."""
    tokens = np.bincount(period, prompts, len(hit_rates))
    before = np.cumsum(prompts, dtype=np.int64) - prompts - (np.cumsum(tokens) - tokens)[period]
    cached: Integers = ((hit_rates * tokens)[period] - before).clip(0, prompts - 1).astype(np.int64)
    return cached


def _cached_by_rank(prompts: NDArray[np.int32], uncached: Integers, period: Integers) -> Integers:
    """Take the longer prompts of a period to be those of which more was computed."""
    cached = np.empty(len(prompts))
    by_prompt, by_uncached = (np.argsort(period * (MAX_REQUEST_TOKENS + 1) + each) for each in (prompts, uncached))
    cached[by_prompt] = prompts[by_prompt] - uncached[by_uncached]
    wanted = np.bincount(period, cached).clip(min=0)
    cached = cached.clip(min=0)
    return (cached * ratio(wanted, np.bincount(period, cached), 0)[period]).astype(np.int64)
