"""A trace as the chunks of columns that the engine takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.workload import Trace
from fleetfit.workload.sessions import parent_rows, session_codes


def engine_chunks(trace: Trace, requests: int) -> Iterator[dict[str, NDArray[np.int64]]]:
    """Of about this many requests. A session's calls, which must lie together, stay in one chunk."""
    sessions = session_codes(trace)
    edges = np.arange(0, len(trace), requests)
    if trace.calls is not None and sessions is not None:
        starts = np.flatnonzero(np.diff(sessions, prepend=-1))
        edges = np.unique(starts[np.searchsorted(starts, edges, side="right") - 1])
    for start, stop in zip(edges.tolist(), [*edges[1:].tolist(), len(trace)], strict=False):
        columns = _columns(trace.take(slice(start, stop)), None if sessions is None else sessions[start:stop])
        yield {name: np.ascontiguousarray(column, np.int64) for name, column in columns.items() if column is not None}


def _columns(chunk: Trace, sessions: NDArray[np.int64] | None) -> dict[str, NDArray[Any] | None]:
    labels = {name: column.codes for name, column in chunk.labels.items()}
    columns: dict[str, NDArray[Any] | None] = {
        "arrival_ns": chunk.arrival_ns,
        "prompt_tokens": chunk.prompt_tokens,
        "output_tokens": chunk.output_tokens,
        "priority": chunk.priority,
        "class_index": labels.get("class"),
        "tenant": labels.get("tenant"),
        "session": sessions,
        "cached_tokens": chunk.cached_tokens,
    }
    if chunk.prefixes is not None:
        columns |= {"run_offsets": 2 * chunk.prefixes.offsets, "runs": chunk.prefixes.values.ravel()}
    if chunk.calls is not None and sessions is not None:
        starts = np.flatnonzero(np.diff(sessions, prepend=-1))
        sizes = np.diff(starts, append=len(chunk))
        parents = parent_rows(chunk, chunk.calls)
        columns |= {
            "arrival_ns": np.repeat(np.minimum.reduceat(chunk.arrival_ns, starts), sizes),
            "think_ns": chunk.calls.think_ns,
            "parent_offsets": parents.offsets,
            "parents": parents.values - np.repeat(starts, sizes)[parents.values],
        }
    return columns
