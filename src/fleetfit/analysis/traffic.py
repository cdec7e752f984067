"""What a trace looks like before any server sees it, and what suggests that its log was cut, capped or misread."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.units import NS_PER_MS, NS_PER_S, format_ms, format_number
from fleetfit.workload.trace import PIECE_ROWS, Ragged, Reading, Trace, busiest_stretch

MAX_RATE_BINS = 60
MAX_TENANTS = 1_000
# The peak is taken over the longest of these that fits ten times into the trace.
_PEAK_WINDOWS_NS = (60 * NS_PER_S, 10 * NS_PER_S, NS_PER_S)

# Fewer requests show no pattern.
_MIN_REQUESTS = 50
_NOTABLE_SHARE = 0.01
# A silence is notable where it takes this share of the trace, and this many mean gaps.
_SILENCE_SHARE, _SILENCE_GAPS = 0.2, 20
_MAX_LIKELY_RATE_PER_S = 50_000


class LengthProfile(Struct, frozen=True, kw_only=True):
    """Token counts of the requests."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: int
    total: int


class PeakRate(Struct, frozen=True, kw_only=True):
    """The busiest window, wherever it starts."""

    rate_per_s: float
    window_s: float
    start_s: float


class RateSeries(Struct, frozen=True, kw_only=True):
    """The rate in equal bins from the first arrival to the last."""

    start_s: float
    bin_s: float
    rates_per_s: tuple[float, ...]


class PrefixReuse(Struct, frozen=True, kw_only=True):
    """The share of all prompt tokens that a prefix cache could save at most, and the column that shows it."""

    share: float
    source: Literal["prefixes", "cached-tokens"]


class TrafficProfile(Struct, frozen=True, kw_only=True):
    """What `inspect` tells. Times are on the trace's clock. A figure with no samples, or over no time, is None."""

    requests: int
    # This runs from the first arrival to the last.
    duration_s: float
    # The inverse of the mean gap.
    mean_rate_per_s: float | None
    peak: PeakRate | None
    rate_series: RateSeries | None
    # The coefficient of variation of the gaps: 0 is constant, 1 is Poisson, more is burstier.
    burstiness_cv: float | None
    shared_timestamp_share: float | None
    prompt_tokens: LengthProfile | None
    output_tokens: LengthProfile | None
    prefix_reuse: PrefixReuse | None
    sessions: int
    # Whether the calls of a session wait for one another.
    has_calls: bool
    classes: dict[str, int]
    # Only the busiest `MAX_TENANTS` are listed, in falling order.
    tenants: dict[str, int]
    reading: Reading | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def describe(trace: Trace) -> TrafficProfile:
    gaps_ns = np.diff(trace.arrival_ns)
    duration_ns = int(gaps_ns.sum())
    tied = np.pad(gaps_ns == 0, 1)
    return TrafficProfile(
        requests=len(trace),
        duration_s=duration_ns / NS_PER_S,
        mean_rate_per_s=len(gaps_ns) * NS_PER_S / duration_ns if duration_ns else None,
        peak=_peak(trace.arrival_ns, duration_ns) if duration_ns else None,
        rate_series=_rate_series(trace.arrival_ns, duration_ns) if duration_ns else None,
        burstiness_cv=_variation(gaps_ns) if duration_ns and len(gaps_ns) > 1 else None,
        shared_timestamp_share=float(np.mean(tied[:-1] | tied[1:])) if len(trace) else None,
        prompt_tokens=_lengths(trace.prompt_tokens),
        output_tokens=_lengths(trace.output_tokens),
        prefix_reuse=possible_reuse(trace),
        sessions=sum(bool(name and count) for name, count in _label_counts(trace, "session").items()),
        has_calls=trace.calls is not None,
        classes=_label_counts(trace, "class"),
        tenants=dict(Counter(_label_counts(trace, "tenant")).most_common(MAX_TENANTS)),
        reading=trace.reading,
        warnings=(*_time_warnings(trace, gaps_ns), *_length_warnings(trace, gaps_ns)) if trace.reading else (),
        notes=trace.notes,
    )


def _variation(gaps_ns: NDArray[np.int64]) -> float:
    mean_ns = gaps_ns.mean()
    pieces = np.array_split(gaps_ns, len(gaps_ns) // PIECE_ROWS + 1)
    return float(np.sqrt(sum(np.square(piece - mean_ns).sum() for piece in pieces) / len(gaps_ns)) / mean_ns)


def _peak(arrival_ns: NDArray[np.int64], duration_ns: int) -> PeakRate:
    fitting = (window_ns for window_ns in _PEAK_WINDOWS_NS if 10 * window_ns <= duration_ns)
    window_ns = next(fitting, min(duration_ns, NS_PER_S))
    rows = busiest_stretch(arrival_ns, window_ns)
    return PeakRate(
        rate_per_s=(rows.stop - rows.start) * NS_PER_S / window_ns,
        window_s=window_ns / NS_PER_S,
        start_s=int(arrival_ns[rows.start]) / NS_PER_S,
    )


def _rate_series(arrival_ns: NDArray[np.int64], duration_ns: int) -> RateSeries:
    bins = min(MAX_RATE_BINS, len(arrival_ns) - 1)
    starts_ns = arrival_ns[0] + np.ceil(np.arange(bins) * (duration_ns / bins)).astype(np.int64)
    counts = np.diff(np.searchsorted(arrival_ns, starts_ns), append=len(arrival_ns))
    bin_s = duration_ns / bins / NS_PER_S
    return RateSeries(start_s=int(arrival_ns[0]) / NS_PER_S, bin_s=bin_s, rates_per_s=tuple((counts / bin_s).tolist()))


def _lengths(tokens: NDArray[np.int32]) -> LengthProfile | None:
    if len(tokens) == 0:
        return None
    p50, p90, p99 = np.percentile(tokens, [50, 90, 99]).tolist()
    total = int(tokens.sum(dtype=np.int64))
    return LengthProfile(mean=total / len(tokens), p50=p50, p90=p90, p99=p99, max=int(tokens.max()), total=total)


def _label_counts(trace: Trace, name: str) -> dict[str, int]:
    column = trace.labels.get(name)
    if column is None:
        return {}
    counts = np.bincount(column.codes, minlength=len(column.names))
    return dict(zip(column.names, counts.tolist(), strict=True))


def possible_reuse(trace: Trace) -> PrefixReuse | None:
    total = int(trace.prompt_tokens.sum(dtype=np.int64))
    if total and trace.prefixes is not None:
        # The last token of a prompt is always computed.
        hits = np.minimum(seen_tokens(trace.prefixes), trace.prompt_tokens - 1)
        return PrefixReuse(share=int(hits.sum()) / total, source="prefixes")
    if total and trace.cached_tokens is not None:
        return PrefixReuse(share=int(trace.cached_tokens.sum(dtype=np.int64)) / total, source="cached-tokens")
    return None


def reusable_tokens(trace: Trace) -> NDArray[np.int64]:
    """Return the most that each request could find in a cache, even if it is the first with its prefix."""
    tokens = np.zeros(len(trace), np.int64) if trace.cached_tokens is None else trace.cached_tokens.astype(np.int64)
    if trace.prefixes is not None:
        # `at` is many times slower where it has to cast.
        np.maximum.at(tokens, trace.prefixes.rows, trace.prefixes.values[:, 1].astype(np.int64))
    return np.minimum(tokens, trace.prompt_tokens - 1, out=tokens)


def seen_tokens(prefixes: Ragged) -> NDArray[np.int64]:
    """Return how many tokens at the start of each request an earlier request had too."""
    order = np.argsort(prefixes.values[:, 0], kind="stable")
    runs, ends = prefixes.values[order].T
    # Lifting each run above those before it lets one running maximum serve them all.
    floors = np.cumsum(np.diff(runs, prepend=-1) != 0) << 32
    earlier_ends = np.maximum.accumulate(np.concatenate([[0], floors + ends]))[:-1] - floors
    seen = np.zeros(len(prefixes.lengths), dtype=np.int64)
    np.maximum.at(seen, prefixes.rows[order], np.minimum(ends, earlier_ends))
    return seen


def _time_warnings(trace: Trace, gaps_ns: NDArray[np.int64]) -> Iterator[str]:
    span_ns = int(gaps_ns.sum())
    if span_ns == 0:
        return
    longest = int(gaps_ns.argmax())
    if gaps_ns[longest] > span_ns * max(_SILENCE_SHARE, min(0.9, _SILENCE_GAPS / len(gaps_ns))) and len(gaps_ns) > 4:
        yield (
            f"Nothing arrives for {format_ms(gaps_ns[longest] / NS_PER_MS)}, {gaps_ns[longest] / span_ns:.0%} of the "
            "trace. That lowers the mean rate; --busiest, --since and --until choose a part."
        )
    if len(trace) >= _MIN_REQUESTS and (rate_per_s := len(gaps_ns) * NS_PER_S / span_ns) > _MAX_LIKELY_RATE_PER_S:
        yield f"{format_number(rate_per_s)} requests a second is more than most services see. Check --time-unit."


def _length_warnings(trace: Trace, gaps_ns: NDArray[np.int64]) -> Iterator[str]:
    if len(trace) < _MIN_REQUESTS:
        return
    prompt, output = trace.prompt_tokens, trace.output_tokens
    for name, tokens in (("prompts", prompt), ("outputs", output)):
        share = np.count_nonzero(tokens == tokens.max()) / len(tokens)
        if share >= max(_NOTABLE_SHARE, 5 / len(tokens)) and tokens.min() < tokens.max():
            yield f"{share:.1%} of the {name} have exactly the greatest length, {tokens.max():,}. They may be capped."
    if (prompt == output).all() and prompt.min() < prompt.max():
        yield "Every output is as long as its prompt. Check that the two come from different columns."
    elif (output > prompt).all() and prompt.min() < prompt.max():
        yield "Every output is longer than its prompt. Check that its column is not the total, or the two swapped."
    is_tied = gaps_ns <= (trace.reading.spread_s * NS_PER_S if trace.reading else 0)
    repeats = np.count_nonzero(is_tied & (prompt[1:] == prompt[:-1]) & (output[1:] == output[:-1])) / len(trace)
    if repeats >= _NOTABLE_SHARE and prompt.min() < prompt.max():
        yield f"{repeats:.1%} of the requests repeat the time and lengths of the one before. They may be logged twice."
