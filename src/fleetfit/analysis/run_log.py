"""What happened to each request of a run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetfit.engine import STATUS_NAMES
from fleetfit.engine.timeline import Timeline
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
    gaps: GapLog
    # For each pool, the time its replicas spent in steps up to `clock_ns`.
    busy_ns: tuple[int, ...]
    clock_ns: int
    swapped_out_tokens: tuple[int, ...]
    swapped_in_tokens: tuple[int, ...]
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

    def latency_ns(self, metric: str, rows: slice | NDArray[np.int64] = slice(None)) -> NDArray[np.float64]:
        """One value a request, NaN where it has none. For `itl` that is its mean gap."""
        if metric in ("tpot", "itl"):
            gaps = self.generated_tokens[rows] - 1
            decode_ns = self.end_ns[rows] - self.first_token_ns[rows]
            return _blanked(decode_ns / np.maximum(gaps, 1), gaps < 1)
        if metric == "max_gap":
            return _blanked(self.max_gap_ns[rows].astype(np.float64), self.generated_tokens[rows] < 2)
        until_ns = {"queue": self.started_ns, "ttft": self.first_token_ns, "e2e": self.end_ns}[metric]
        return _blanked((until_ns[rows] - self.arrival_ns[rows]).astype(np.float64), self.end_ns[rows] < 0)


def _blanked(values: NDArray[np.float64], missing: NDArray[np.bool_]) -> NDArray[np.float64]:
    values[missing] = np.nan
    return values
