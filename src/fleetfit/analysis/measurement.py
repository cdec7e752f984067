"""The part of a run that counts, cut by latency, class and time."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import REJECTED, RunLog
from fleetfit.analysis.samples import GapSamples, RequestSamples, Samples
from fleetfit.scenario.slo import SESSION

BLOCKS = 20


def block_edges(arrival_ns: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first request of each block: equal spans of time, or equal counts if all arrive together."""
    steps = np.arange(BLOCKS) / BLOCKS
    span_ns = int(arrival_ns[-1] - arrival_ns[0])
    if span_ns == 0:
        return (steps * len(arrival_ns)).astype(np.int64)
    return np.asarray(np.searchsorted(arrival_ns, arrival_ns[0] + (steps * span_ns).astype(np.int64)))


def window_edges(arrival_ns: NDArray[np.int64], window_ns: int) -> NDArray[np.int64]:
    """The first request of each window that has any. Windows follow one another from the first arrival."""
    windows = int(arrival_ns[-1] - arrival_ns[0]) // window_ns + 1
    if windows <= len(arrival_ns):
        edges = np.searchsorted(arrival_ns, arrival_ns[0] + np.arange(windows) * window_ns)
        return np.asarray(edges[np.diff(edges, prepend=-1) > 0])
    return np.flatnonzero(np.diff((arrival_ns - arrival_ns[0]) // window_ns, prepend=-1)).astype(np.int64)


class Measurement:
    """The requests from `start` up to `stop`, all of which have ended. There is at least one."""

    def __init__(self, log: RunLog, start: int, stop: int, *, in_blocks: bool = True) -> None:
        self.log = log
        self.rows = slice(start, stop)
        self.arrival_ns = log.arrival_ns[self.rows]
        self.edges = block_edges(self.arrival_ns) if in_blocks else np.zeros(1, np.int64)
        self._samples: dict[tuple[str, str | None, bool], Samples] = {}

    @cached_property
    def rejected(self) -> NDArray[np.bool_]:
        return np.equal(self.log.status[self.rows], REJECTED)

    def in_class(self, class_name: str | None) -> NDArray[np.bool_]:
        if class_name is None:
            return np.ones(len(self.arrival_ns), np.bool_)
        return np.equal(self.log.trace.labels["class"].codes[self.rows], self.log.class_names.index(class_name))

    def samples(self, metric: str, class_name: str | None = None, *, with_rejected: bool = False) -> Samples:
        """With `with_rejected`, a rejected request counts as an infinite latency."""
        key = (metric, class_name, with_rejected and (metric == SESSION or bool(self.rejected.any())))
        if key not in self._samples:
            self._samples[key] = self._gap_samples(*key[1:]) if metric == "itl" else self._request_samples(*key)
        return self._samples[key]

    def windows(self, window_ns: int) -> list["Measurement"]:
        edges = (window_edges(self.arrival_ns, window_ns) + self.rows.start).tolist()
        stops = [*edges[1:], self.rows.stop]
        return [Measurement(self.log, *rows, in_blocks=False) for rows in zip(edges, stops, strict=True)]

    def _request_samples(self, metric: str, class_name: str | None, with_rejected: bool) -> Samples:
        values = self.log.latency_ns(metric, self.rows)
        if metric == SESSION:
            values[~self.log.session_times[1][self.rows] | (np.isinf(values) & (not with_rejected))] = np.nan
        elif with_rejected:
            values[self.rejected] = np.inf
        if class_name is not None:
            values[~self.in_class(class_name)] = np.nan
        return RequestSamples(values, self.edges)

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
