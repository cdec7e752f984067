"""What happened to each request of a run."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.engine import STATUS_NAMES
from fleetfit.engine.recording.timeline import Timeline
from fleetfit.scenario.languages.slo import SESSION
from fleetfit.workload.sessions import session_codes
from fleetfit.workload.trace import Trace

PENDING = -1
REJECTED = STATUS_NAMES.index("rejected")
TRUNCATED = STATUS_NAMES.index("truncated")


@dataclass(frozen=True, kw_only=True)
class GapLog:
    """Histograms of token gaps, as pages: one for each octave of each class in each cell of consecutive requests."""

    first_request: NDArray[np.int64]
    class_code: NDArray[np.int64]
    octave: NDArray[np.int64]
    counts: NDArray[np.float64]
    sums_ns: NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class RunLog:
    """Columns in the order of `trace`. A time that a request never reached is -1."""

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
    # The cache hit at its first grant, and the code in `REASON_NAMES` of why it was not served.
    cached_tokens: NDArray[np.int32]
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
    # Only where the fleet's spec asked for one.
    timeline: Timeline | None = None

    def __len__(self) -> int:
        return len(self.status)

    @cached_property
    def served(self) -> NDArray[np.bool_]:
        return self.end_ns >= 0

    @property
    def class_names(self) -> tuple[str, ...]:
        classes = self.trace.labels.get("class")
        return () if classes is None else classes.names

    @property
    def paid_ns(self) -> tuple[int, ...]:
        """For each pool, the time of all its replicas from 0 until `clock_ns`."""
        return tuple(self.replica_time_ns(pool, 0) for pool in range(len(self.replica_counts)))

    def reordered(self, rows: NDArray[np.int64]) -> "RunLog":
        """Token gaps stay where they were, so they are right only for the run as a whole."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        taken: dict[str, Any] = {
            name: column[rows] for name, column in columns.items() if isinstance(column, np.ndarray)
        }
        return replace(self, trace=self.trace.take(rows), **taken)

    def replica_time_ns(self, pool: int, from_ns: int) -> int:
        counts = self.replica_counts[pool]
        times_ns = [min(max(time_ns, from_ns), self.clock_ns) for time_ns, _, _ in counts] + [self.clock_ns]
        return sum((times_ns[at + 1] - times_ns[at]) * paid for at, (_, paid, _) in enumerate(counts))

    @cached_property
    def session_times(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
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

    def latency_ns(self, metric: str, rows: slice | NDArray[np.int64] = slice(None)) -> NDArray[np.float64]:
        """One value a request, NaN where it has none. For `itl` that is its mean gap."""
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


def _blanked(values: NDArray[np.float64], missing: NDArray[np.bool_]) -> NDArray[np.float64]:
    values[missing] = np.nan
    return values
