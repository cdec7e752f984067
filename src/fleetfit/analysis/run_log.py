"""What happened to each request of a run, and the part of the run that is measured."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.intervals import GapSamples, RequestSamples, Samples
from fleetfit.engine import STATUS_NAMES
from fleetfit.engine.timeline import Timeline
from fleetfit.scenario.parsing import SESSION
from fleetfit.workload.sessions import session_codes
from fleetfit.workload.trace import Floats, Trace

PENDING = -1
REJECTED = STATUS_NAMES.index("rejected")
TRUNCATED = STATUS_NAMES.index("truncated")

BLOCKS = 20
_ONE_BLOCK = np.zeros(1, np.int64)


@dataclass(frozen=True, kw_only=True)
class GapLog:
    """Histograms of the gaps between tokens.

    A cell is a range of consecutive requests. Each row, or page, holds one octave of gaps of one class in one cell.
    """

    first_request: NDArray[np.int64]
    class_code: NDArray[np.int64]
    octave: NDArray[np.int64]
    counts: Floats
    sums_ns: Floats


@dataclass(frozen=True, kw_only=True)
class RunLog:
    """One column per fact, in the order of `trace`. A time that a request never reached is -1."""

    trace: Trace
    status: NDArray[np.int8]
    replica: NDArray[np.int32]
    arrival_ns: NDArray[np.int64]
    started_ns: NDArray[np.int64]
    first_token_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    generated_tokens: NDArray[np.int32]
    max_gap_ns: NDArray[np.int64]
    preemptions: NDArray[np.int32]
    # The tokens that it found in the prefix cache when it was first scheduled.
    cached_tokens: NDArray[np.int32]
    # Why it was not served, as a position in `REASON_NAMES`.
    reason: NDArray[np.int8]
    attempts: NDArray[np.int8]
    gaps: GapLog
    # For each pool, the time its replicas spent in steps up to `clock_ns`.
    busy_ns: tuple[int, ...]
    clock_ns: int
    swapped_out_tokens: tuple[int, ...]
    swapped_in_tokens: tuple[int, ...]
    # For each pool: (time, replicas paid for, replicas serving) from each change on.
    replica_counts: tuple[list[tuple[int, int, int]], ...]
    # There is one only if the fleet's spec asked for it.
    timeline: Timeline | None = None
    # The timeline alone also counts the requests that warmed the caches, and the time that they took.
    warming_requests: int = 0
    warming_ns: int = 0

    def __len__(self) -> int:
        return len(self.status)

    @cached_property
    def served(self) -> NDArray[np.bool_]:
        return self.end_ns >= 0

    @property
    def class_names(self) -> tuple[str, ...]:
        classes = self.trace.labels.get("class")
        return () if classes is None else classes.names

    def in_class(self, class_name: str | None, rows: slice = slice(None)) -> NDArray[np.bool_]:
        if class_name is None:
            return np.ones(len(self.status[rows]), np.bool_)
        return np.equal(self.trace.labels["class"].codes[rows], self.class_names.index(class_name))

    def reordered(self, rows: NDArray[np.int64]) -> "RunLog":
        """Put the requests in this order. Token gaps do not move, so they are right only for the whole run."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        taken: dict[str, Any] = {
            name: column[rows] for name, column in columns.items() if isinstance(column, np.ndarray)
        }
        return replace(self, trace=self.trace.take(rows), **taken)

    def replica_time_ns(self, pool: int, from_ns: int) -> int:
        """Add up the time for which a pool's replicas were paid, from `from_ns` until `clock_ns`."""
        counts = self.replica_counts[pool]
        times_ns = [min(max(time_ns, from_ns), self.clock_ns) for time_ns, _, _ in counts] + [self.clock_ns]
        return sum((times_ns[at + 1] - times_ns[at]) * paid for at, (_, paid, _) in enumerate(counts))

    @cached_property
    def session_times(self) -> tuple[Floats, NDArray[np.bool_]]:
        """The time of each request's session, and whether the request is its first.

        The time is infinite if the session has a request that was not served, and NaN without a session.
        """
        times_ns, is_first = np.full(len(self), np.nan), np.zeros(len(self), np.bool_)
        codes = session_codes(self.trace)
        if codes is not None:
            rows = np.flatnonzero(codes >= 0)
            _, firsts, session = np.unique(codes[rows], return_index=True, return_inverse=True)
            end_ns = np.zeros(len(firsts))
            since_start_ns = self.end_ns[rows] - self.arrival_ns[rows[firsts]][session]
            np.maximum.at(end_ns, session, np.where(self.served[rows], since_start_ns, np.inf))
            times_ns[rows], is_first[rows[firsts]] = end_ns[session], True
        return times_ns, is_first

    def latency_ns(self, metric: str, rows: slice | NDArray[np.int64] = slice(None)) -> Floats:
        """Return one value per request, or NaN where it has none. For `itl` that is its mean gap."""
        if metric in ("tpot", "itl"):
            gaps = self.generated_tokens[rows] - 1
            decode_ns = self.end_ns[rows] - self.first_token_ns[rows]
            return _blanked(decode_ns / np.maximum(gaps, 1), gaps < 1)
        if metric == SESSION:
            return self.session_times[0][rows].copy()
        if metric == "max_gap":
            return _blanked(self.max_gap_ns[rows].astype(np.float64), self.generated_tokens[rows] < 2)
        until_ns = {"queue": self.started_ns, "ttft": self.first_token_ns, "e2e": self.end_ns}[metric]
        return _blanked((until_ns[rows] - self.arrival_ns[rows]).astype(np.float64), self.end_ns[rows] < 0)


class Measurement:
    """The requests from `start` up to `stop`, which the figures rest on. There is at least one, and all have ended."""

    def __init__(self, log: RunLog, start: int, stop: int, *, in_blocks: bool = True) -> None:
        self.log = log
        self.rows = slice(start, stop)
        self.arrival_ns = log.arrival_ns[self.rows]
        self.edges = block_edges(self.arrival_ns) if in_blocks else _ONE_BLOCK
        self._samples: dict[tuple[str, str | None, bool], Samples] = {}

    @cached_property
    def rejected(self) -> NDArray[np.bool_]:
        return np.equal(self.log.status[self.rows], REJECTED)

    def in_class(self, class_name: str | None) -> NDArray[np.bool_]:
        return self.log.in_class(class_name, self.rows)

    def samples(
        self, metric: str, class_name: str | None = None, *, with_rejected: bool = False, keep: bool = True
    ) -> Samples:
        """Return one latency's values. With `with_rejected`, a rejected request counts as an infinite latency.

        With `keep` they are kept for the next call, which takes 16 bytes per request.
        """
        key = (metric, class_name, with_rejected and (metric == SESSION or bool(self.rejected.any())))
        samples = self._samples.get(key)
        if samples is None:
            samples = self._gap_samples(*key[1:]) if metric == "itl" else RequestSamples(self._values(*key), self.edges)
        if keep:
            self._samples[key] = samples
        return samples

    def window_start_ns(self, row: int, window_ns: int) -> int:
        """Return when the window of a measured request starts, on the trace's clock."""
        return int(self.arrival_ns[row] - (self.arrival_ns[row] - self.arrival_ns[0]) % window_ns)

    def windows(self, window_ns: int) -> list["Measurement"]:
        return [self.part(rows) for rows in self.window_rows(window_ns)]

    def window_rows(self, window_ns: int) -> list[slice]:
        """Return the rows of each window, counted from the first measured request."""
        edges = window_edges(self.arrival_ns, window_ns).tolist()
        return [slice(*ends) for ends in zip(edges, [*edges[1:], len(self.arrival_ns)], strict=True)]

    def part(self, rows: slice) -> "Measurement":
        return Measurement(self.log, self.rows.start + rows.start, self.rows.start + rows.stop, in_blocks=False)

    def samples_of_parts(
        self, parts: list[slice], metric: str, class_name: str | None, *, with_rejected: bool
    ) -> Iterator[Samples]:
        """Return the `samples` of each `part`, computing the latencies only once."""
        if metric == "itl":
            return (self.part(rows).samples(metric, class_name, with_rejected=with_rejected) for rows in parts)
        values = self._values(metric, class_name, with_rejected)
        return (RequestSamples(values[rows], _ONE_BLOCK) for rows in parts)

    def _values(self, metric: str, class_name: str | None, with_rejected: bool) -> Floats:
        values = self.log.latency_ns(metric, self.rows)
        if metric == SESSION:
            values[~self.log.session_times[1][self.rows] | (np.isinf(values) & (not with_rejected))] = np.nan
        elif with_rejected:
            values[self.rejected] = np.inf
        if class_name is not None:
            values[~self.in_class(class_name)] = np.nan
        return values

    def _gap_samples(self, class_name: str | None, with_rejected: bool) -> Samples:
        gaps = self.log.gaps
        wanted = (gaps.first_request >= self.rows.start) & (gaps.first_request < self.rows.stop)
        if class_name is not None:
            wanted &= gaps.class_code == self.log.class_names.index(class_name)
        pages = np.flatnonzero(wanted)
        octaves, octave = np.unique(gaps.octave[pages], return_inverse=True)
        block = self._block_of(gaps.first_request[pages] - self.rows.start)
        blocks, width = len(self.edges), gaps.counts.shape[1]
        cells = (((block * len(octaves) + octave) * width)[:, None] + np.arange(width)).ravel()
        counts, sums_ns = (
            np.bincount(cells, column[pages].ravel(), blocks * len(octaves) * width).reshape(blocks, -1)
            for column in (gaps.counts, gaps.sums_ns)
        )
        unserved = np.zeros(blocks)
        if with_rejected:
            rows = np.flatnonzero(self.rejected & self.in_class(class_name))
            missed_gaps = np.maximum(self.log.trace.output_tokens[self.rows][rows] - 1, 1)
            unserved += np.bincount(self._block_of(rows), missed_gaps, blocks)
        return GapSamples(counts.astype(np.float64), sums_ns.astype(np.float64), unserved)

    def _block_of(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.edges, rows, side="right") - 1


def _blanked(values: Floats, missing: NDArray[np.bool_]) -> Floats:
    values[missing] = np.nan
    return values


def block_edges(arrival_ns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the first request of each block. Blocks are equal in time, or in count if all arrive together."""
    steps = np.arange(BLOCKS) / BLOCKS
    span_ns = int(arrival_ns[-1] - arrival_ns[0])
    if span_ns == 0:
        return (steps * len(arrival_ns)).astype(np.int64)
    return np.asarray(np.searchsorted(arrival_ns, arrival_ns[0] + (steps * span_ns).astype(np.int64)))


def window_edges(arrival_ns: NDArray[np.int64], window_ns: int) -> NDArray[np.int64]:
    """Return the first request of each window that has any. Windows follow one another from the first arrival."""
    windows = int(arrival_ns[-1] - arrival_ns[0]) // window_ns + 1
    if windows <= len(arrival_ns):
        edges = np.searchsorted(arrival_ns, arrival_ns[0] + np.arange(windows) * window_ns)
        return np.asarray(edges[np.diff(edges, prepend=-1) > 0])
    return np.flatnonzero(np.diff((arrival_ns - arrival_ns[0]) // window_ns, prepend=-1)).astype(np.int64)
