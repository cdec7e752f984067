"""The part of a run that counts, cut by latency, class and time."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import REJECTED, RunLog
from fleetfit.analysis.samples import GapSamples, RequestSamples, Samples
from fleetfit.scenario.languages.slo import SESSION

BLOCKS = 20
_ONE_BLOCK = np.zeros(1, np.int64)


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
        self.edges = block_edges(self.arrival_ns) if in_blocks else _ONE_BLOCK
        self._samples: dict[tuple[str, str | None, bool], Samples] = {}

    @cached_property
    def rejected(self) -> NDArray[np.bool_]:
        return np.equal(self.log.status[self.rows], REJECTED)

    @property
    def _has_rejected(self) -> bool:
        return bool(np.count_nonzero(self.log.status[self.rows] == REJECTED))

    def in_class(self, class_name: str | None) -> NDArray[np.bool_]:
        if class_name is None:
            return np.ones(len(self.arrival_ns), np.bool_)
        return np.equal(self.log.trace.labels["class"].codes[self.rows], self.log.class_names.index(class_name))

    def samples(
        self, metric: str, class_name: str | None = None, *, with_rejected: bool = False, keep: bool = True
    ) -> Samples:
        """With `with_rejected`, a rejected request counts as an infinite latency.

        Keeping them for the next call takes 16 bytes a request.
        """
        key = (metric, class_name, with_rejected and (metric == SESSION or self._has_rejected))
        samples = self._samples.get(key)
        if samples is None:
            samples = self._gap_samples(*key[1:]) if metric == "itl" else RequestSamples(self._values(*key), self.edges)
        if keep:
            self._samples[key] = samples
        return samples

    def windows(self, window_ns: int) -> list["Measurement"]:
        return [self.part(rows) for rows in self.window_rows(window_ns)]

    def window_rows(self, window_ns: int) -> list[slice]:
        """Counted from the first measured request."""
        edges = window_edges(self.arrival_ns, window_ns).tolist()
        return [slice(*ends) for ends in zip(edges, [*edges[1:], len(self.arrival_ns)], strict=True)]

    def part(self, rows: slice) -> "Measurement":
        return Measurement(self.log, self.rows.start + rows.start, self.rows.start + rows.stop, in_blocks=False)

    def samples_of_parts(
        self, parts: list[slice], metric: str, class_name: str | None, *, with_rejected: bool
    ) -> Iterator[Samples]:
        """The `samples` of each `part`."""
        if metric == "itl":
            return (self.part(rows).samples(metric, class_name, with_rejected=with_rejected) for rows in parts)
        values = self._values(metric, class_name, with_rejected)
        return (RequestSamples(values[rows], _ONE_BLOCK) for rows in parts)

    def _values(self, metric: str, class_name: str | None, with_rejected: bool) -> NDArray[np.float64]:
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
