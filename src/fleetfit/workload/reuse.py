"""Settles what a trace's requests share. Afterwards it has prefixes, or assumed hits, or neither."""

from dataclasses import replace

import numpy as np

from fleetfit.errors import InputError
from fleetfit.scenario.settings import Workload
from fleetfit.workload.ragged import Ragged
from fleetfit.workload.sessions import Integers, parent_rows, previous_in_session, session_codes
from fleetfit.workload.trace import Trace


def with_reuse(trace: Trace, workload: Workload) -> Trace:
    bare = replace(trace, prefixes=None, cached_tokens=None)
    if workload.prefix_hit_rate is not None:
        cached = np.rint(trace.prompt_tokens * workload.prefix_hit_rate).astype(np.int32)
        return replace(bare, cached_tokens=cached) if workload.prefix_hit_rate else bare
    available = _sources(trace)
    source = workload.prefix_source or available[0]
    if source not in available:
        raise InputError(f"--prefix-source {source}: this traffic has none. Use {' or '.join(available)}.")
    if source == "hashes":
        return replace(bare, prefixes=trace.prefixes)
    if source == "cached-tokens":
        return replace(bare, cached_tokens=trace.cached_tokens).noting(
            "Cache hits are assumed to be those of the log, whatever the fleet and its router (--prefix-source)."
        )
    if source == "sessions" and len((prefixes := _continued_prefixes(trace)).values):
        return replace(bare, prefixes=prefixes).noting(
            "A request is taken to begin with the one before it in its session, if it is long enough (--prefix-source)."
        )
    return bare


def _sources(trace: Trace) -> list[str]:
    """In order of preference."""
    cached = ["cached-tokens"] * (trace.cached_tokens is not None)
    sessions = ["sessions"] * ("session" in trace.labels)
    inferred = sessions + cached if trace.calls is not None else cached + sessions
    return [*["hashes"] * (trace.prefixes is not None), *inferred, "none"]


def _predecessors(trace: Trace) -> Integers:
    if trace.calls is None:
        codes = session_codes(trace)
        assert codes is not None
        return previous_in_session(codes)
    parents = parent_rows(trace, trace.calls)
    previous = np.full(len(trace), -1)
    np.maximum.at(previous, parents.rows, parents.values)
    return np.where(previous < np.arange(len(trace)), previous, -1)


def _continued_prefixes(trace: Trace) -> Ragged:
    """Of the requests that continue one, that which shares most carries on its run; the others branch off."""
    previous, prompt = _predecessors(trace), trace.prompt_tokens.astype(np.int64)
    whole = prompt + trace.output_tokens
    shared = np.where(prompt >= whole[previous], whole[previous], prompt[previous] * (prompt >= prompt[previous]))
    shared[previous < 0] = 0
    handed_on = np.zeros_like(shared)
    np.maximum.at(handed_on, previous[shared > 0], shared[shared > 0])

    # For each request, the pairs before its last run, and that run.
    paths: list[tuple[tuple[int, ...], int]] = []
    has_heir = [False] * len(trace)
    most = handed_on.tolist()
    values: list[int] = []
    lengths = []
    for row, (before, tokens) in enumerate(zip(previous.tolist(), shared.tolist(), strict=True)):
        path: tuple[tuple[int, ...], int] = ((), row)
        if tokens and tokens == most[before] and not has_heir[before]:
            path, has_heir[before] = paths[before], True
        elif tokens:
            stem, run = paths[before]
            path = (stem if stem and stem[-1] == tokens else (*stem, run, tokens), row)
        paths.append(path)
        end = max(tokens, most[row])
        pairs = (*path[0], path[1], end) if end > (path[0][-1] if path[0] else 0) else path[0]
        values += pairs
        lengths.append(len(pairs) // 2)
    return Ragged.of_lengths(np.array(lengths, np.int64), np.array(values, np.int64).reshape(-1, 2))
