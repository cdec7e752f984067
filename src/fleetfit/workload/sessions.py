"""Sessions: which requests belong together, which wait for which, and what prefixes they share."""

from dataclasses import replace

import numpy as np

from fleetfit.errors import InputError
from fleetfit.scenario.parsing import RECORDED_THINK_TIME, parse_think_time
from fleetfit.scenario.settings import NO_THINKING_NOTE, THINK_TIME_REMEDY, Workload
from fleetfit.workload.trace import Calls, Integers, Labels, Ragged, Stream, Trace, random_stream


def session_codes(trace: Trace) -> Integers | None:
    """Return the session of each request, with -1 for none, or None if the trace has no sessions."""
    column = trace.labels.get("session")
    if column is None:
        return None
    codes = column.codes.astype(np.int64)
    # Only a file has blanks, and a long synthetic run has too many names to search for each chunk.
    if trace.calls is None and "" in column.names:
        codes[codes == column.names.index("")] = -1
    return codes


def _first_rows(trace: Trace) -> Integers:
    """Return the row at which each request's session starts."""
    _, first_rows, session = np.unique(trace.labels["session"].codes, return_index=True, return_inverse=True)
    return first_rows[session]


def session_starts_ns(trace: Trace) -> Integers:
    """Return when each request's session starts if calls wait for one another, and else when it arrives."""
    return trace.arrival_ns if trace.calls is None else trace.arrival_ns[_first_rows(trace)]


def parent_rows(trace: Trace, calls: Calls) -> Ragged:
    """Return each call's parents as rows of the trace, without those that the trace lacks."""
    keys = trace.labels["session"].codes.astype(np.int64) << 32
    rows = calls.parents.rows
    wanted = keys[rows] + calls.parents.values
    keys += calls.number
    order = np.argsort(keys, kind="stable")
    parents = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    found = keys[parents] == wanted
    return Ragged.of_lengths(np.bincount(rows[found], minlength=len(keys)), parents[found])


def session_by_session(trace: Trace, calls: Calls) -> Trace:
    """Put each session's calls together, with the sessions in order of their start. `input_row` keeps the old order."""
    order = np.lexsort((calls.number, _first_rows(trace)))
    if (order == np.arange(len(order))).all():
        return trace
    grouped = trace.take(order)
    return grouped if trace.input_row is not None else replace(grouped, input_row=order)


def earliest_arrivals_ns(trace: Trace, durations_ns: Integers) -> Integers:
    """Return when each call would arrive if the calls took this long. The trace must go session by session."""
    calls = trace.calls
    assert calls is not None
    parents = parent_rows(trace, calls)
    offsets, rows = parents.offsets.tolist(), parents.values.tolist()
    starts_ns = session_starts_ns(trace).tolist()
    ends_ns: list[int] = []
    for row, taken_ns in enumerate((calls.think_ns + durations_ns).tolist()):
        parent_ends_ns = [ends_ns[parent] for parent in rows[offsets[row] : offsets[row + 1]]]
        ends_ns.append(max(parent_ends_ns, default=starts_ns[row]) + taken_ns)
    return np.array(ends_ns, np.int64) - durations_ns


def with_calls(trace: Trace, workload: Workload) -> Trace:
    """Apply `think_time` and `users` to a recorded trace. Sessions that say nothing of waiting become chains."""
    think_time = workload.think_time
    if think_time in (None, RECORDED_THINK_TIME):
        if workload.users is None or (trace.calls is not None and trace.calls.think_ns.any()):
            return trace
        if think_time is None:
            raise InputError(f"--users needs a think time, and this trace has none. {THINK_TIME_REMEDY}")
        trace, think_time = trace.noting(NO_THINKING_NOTE), "0s"
    if trace.calls is None and workload.users is None and "session" not in trace.labels:
        return trace.noting("--think-time has no effect, as this trace has no sessions. Add --users.")
    low_ns, high_ns = parse_think_time(str(think_time))
    draws = random_stream(workload.seed, Stream.THINK_TIMES).random(len(trace))
    think_ns = low_ns + (draws * (high_ns - low_ns)).astype(np.int64)
    calls = trace.calls
    if calls is None:
        trace = with_own_sessions(trace)
        previous = _predecessors(trace)
        parents = Ragged.of_lengths((previous >= 0).astype(np.int64), previous[previous >= 0])
        calls = Calls(number=np.arange(len(trace), dtype=np.int32), think_ns=np.zeros_like(think_ns), parents=parents)
    if workload.users is None:
        think_ns = np.where(calls.parents.lengths > 0, think_ns, calls.think_ns)
    note = f"Each call waits for the one before it, and {think_time} more, whatever the log says."
    return replace(trace, calls=replace(calls, think_ns=think_ns)).noting(note)


def with_own_sessions(trace: Trace) -> Trace:
    """Give each request that has no session one to itself."""
    sessions = trace.labels.get("session") or Labels.blank(len(trace))
    if "" not in sessions.names:
        return trace
    blank, names = sessions.names.index(""), [name for name in sessions.names if name]
    alone = np.flatnonzero(sessions.codes == blank)
    codes = sessions.codes - (sessions.codes > blank)
    codes[alone] = len(names) + np.arange(len(alone))
    stem = "request-"
    while any(name.startswith(stem) for name in names):
        stem += "-"
    labels = Labels(codes, (*names, *(f"{stem}{row}" for row in alone.tolist())))
    return replace(trace, labels=trace.labels | {"session": labels})


def with_reuse(trace: Trace, workload: Workload) -> Trace:
    """Settle what the requests share. The result has prefixes, or assumed cache hits, or neither."""
    bare = replace(trace, prefixes=None, cached_tokens=None)
    if workload.prefix_hit_rate is not None:
        cached = np.rint(trace.prompt_tokens * workload.prefix_hit_rate).astype(np.int32)
        return replace(bare, cached_tokens=cached) if workload.prefix_hit_rate else bare
    available = _prefix_sources(trace)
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


def _prefix_sources(trace: Trace) -> list[str]:
    """Return the values of `--prefix-source` that this trace allows, in order of preference."""
    cached = ["cached-tokens"] * (trace.cached_tokens is not None)
    sessions = ["sessions"] * ("session" in trace.labels)
    inferred = sessions + cached if trace.calls is not None else cached + sessions
    return [*["hashes"] * (trace.prefixes is not None), *inferred, "none"]


def _predecessors(trace: Trace) -> Integers:
    """Return the row of the request that each one continues, or -1."""
    previous = np.full(len(trace), -1)
    if trace.calls is None:
        codes = session_codes(trace)
        assert codes is not None
        order = np.argsort(codes, kind="stable")
        follows = (codes[order[1:]] == codes[order[:-1]]) & (codes[order[1:]] >= 0)
        previous[order[1:][follows]] = order[:-1][follows]
        return previous
    parents = parent_rows(trace, trace.calls)
    np.maximum.at(previous, parents.rows, parents.values)
    return np.where(previous < np.arange(len(trace)), previous, -1)


def _continued_prefixes(trace: Trace) -> Ragged:
    """Return the prefixes of requests that begin with the one before them in their session.

    Where several continue the same request, the one that shares most with it carries on its run. The others branch off.
    """
    previous, prompt = _predecessors(trace), trace.prompt_tokens.astype(np.int64)
    whole = prompt + trace.output_tokens
    shared = np.where(prompt >= whole[previous], whole[previous], prompt[previous] * (prompt >= prompt[previous]))
    shared[previous < 0] = 0
    most_shared = np.zeros_like(shared)
    np.maximum.at(most_shared, previous[shared > 0], shared[shared > 0])

    # For each request, this has the runs and ends before its last run, and that run.
    paths: list[tuple[tuple[int, ...], int]] = []
    is_carried_on = [False] * len(trace)
    most = most_shared.tolist()
    values: list[int] = []
    lengths = []
    for row, (before, tokens) in enumerate(zip(previous.tolist(), shared.tolist(), strict=True)):
        path: tuple[tuple[int, ...], int] = ((), row)
        if tokens and tokens == most[before] and not is_carried_on[before]:
            path, is_carried_on[before] = paths[before], True
        elif tokens:
            stem, run = paths[before]
            path = (stem if stem and stem[-1] == tokens else (*stem, run, tokens), row)
        paths.append(path)
        end = max(tokens, most[row])
        pairs = (*path[0], path[1], end) if end > (path[0][-1] if path[0] else 0) else path[0]
        values += pairs
        lengths.append(len(pairs) // 2)
    return Ragged.of_lengths(np.array(lengths, np.int64), np.array(values, np.int64).reshape(-1, 2))
