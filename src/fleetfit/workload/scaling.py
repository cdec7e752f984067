"""Scales a recorded trace in load and in time.

Load comes in layers: layer 0 is the trace and each further one a displaced copy; the last may be thinned.
A layer's draws depend on the seed and its number alone, so a larger scale contains every smaller one.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUESTS, MAX_SPAN_S
from fleetfit.scenario.settings import Workload
from fleetfit.units import NS_PER_S, format_count, parse_duration_ns
from fleetfit.workload.ragged import Ragged
from fleetfit.workload.sessions import session_codes
from fleetfit.workload.streams import Stream, random_stream
from fleetfit.workload.trace import Labels, Trace, arrival_order

# A run that more requests share than this, and this share of them, is a system prompt and not one conversation.
_CONVERSATION_REQUESTS = 100
_CONVERSATION_SHARE = 0.02


def scale_trace(trace: Trace, workload: Workload) -> Trace:
    """Apply the workload's `load_scale`, then its `time_scale`."""
    if workload.load_scale != 1:
        trace = _scale_load(trace, workload)
    if workload.time_scale != 1:
        trace = _scale_time(trace, workload.time_scale)
    return trace


def scaled_clients(clients: int, load_scale: float) -> int:
    return max(1, round(clients * load_scale))


def scaled_count(count: int, load_scale: float) -> int:
    """How many requests `count` becomes; an error if that is none or too many."""
    scaled = round(count * load_scale)
    if scaled == 0:
        raise InputError(f"--load-scale {load_scale:g} leaves none of {format_count(count, 'request')}. Raise it.")
    if scaled > MAX_REQUESTS:
        raise InputError(
            f"--load-scale {load_scale:g} makes {scaled:,} requests; the limit is {MAX_REQUESTS:,}. "
            "Lower it, or shorten the traffic with --count or --duration."
        )
    return scaled


class _Sessions:
    """What is kept or moved as one: a session, else a conversation that its prefixes show, else one request."""

    def __init__(self, trace: Trace) -> None:
        self.column = trace.labels.get("session")
        self._of_row: NDArray[np.int64] | None = None
        self._start_ns = self._end_ns = trace.arrival_ns
        self._first_ns, self._last_ns = int(trace.arrival_ns[0]), int(trace.arrival_ns[-1])
        keys = session_codes(trace)
        if keys is None and trace.prefixes is not None:
            keys = _conversations(trace.prefixes)
        self.are_requests = keys is None
        if keys is not None:
            keys = np.where(keys < 0, -1 - np.arange(len(keys)), keys)
            _, first_rows, self._of_row = np.unique(keys, return_index=True, return_inverse=True)
            self._start_ns = trace.arrival_ns[first_rows]
            self._end_ns = self._start_ns.copy()
            if trace.calls is None:
                np.maximum.at(self._end_ns, self._of_row, trace.arrival_ns)

    def sample_rows(self, count: int, random: "np.random.Generator") -> NDArray[np.int64]:
        """The rows of whole sessions, taken in a random order until they come nearest to `count`."""
        order = random.permutation(len(self._start_ns))
        if self._of_row is None:
            return np.sort(order[:count])
        sizes = np.bincount(self._of_row)[order]
        kept = np.empty(len(order), dtype=bool)
        kept[order] = np.cumsum(sizes) - sizes / 2 < count
        return np.flatnonzero(kept[self._of_row])

    def shifts_ns(self, window_ns: int, random: "np.random.Generator") -> NDArray[np.int64]:
        """Each row's displacement. Reflecting at the ends keeps the rate there from sagging or piling up."""
        shifts_ns = ((random.random(len(self._start_ns)) - 0.5) * window_ns).astype(np.int64)
        earliest_ns, latest_ns = self._first_ns - self._start_ns, self._last_ns - self._end_ns
        outside = np.flatnonzero((shifts_ns < earliest_ns) | (shifts_ns > latest_ns))
        earliest_ns, latest_ns = earliest_ns[outside], latest_ns[outside]
        room_ns = latest_ns - earliest_ns
        folded_ns = (shifts_ns[outside] - earliest_ns) % np.maximum(2 * room_ns, 1)
        shifts_ns[outside] = latest_ns - np.abs(folded_ns - room_ns)
        return shifts_ns if self._of_row is None else shifts_ns[self._of_row]


def _conversations(prefixes: Ragged) -> NDArray[np.int64]:
    """Each request's first run that is not a common one, or -1."""
    keys = np.full(len(prefixes.lengths), -1)
    _, run, counts = np.unique(prefixes.values[:, 0], return_inverse=True, return_counts=True)
    rare = np.flatnonzero(counts[run] <= max(_CONVERSATION_REQUESTS, _CONVERSATION_SHARE * len(keys)))
    rows, first = np.unique(prefixes.rows[rare], return_index=True)
    keys[rows] = run[rare[first]]
    return keys


def _scale_load(trace: Trace, workload: Workload) -> Trace:
    scale = workload.load_scale
    whole_layers, remainder = divmod(scaled_count(len(trace), scale), len(trace))
    sessions = _Sessions(trace)
    units = "requests" if sessions.are_requests else "whole sessions"
    layers = [np.arange(len(trace))] * whole_layers
    if remainder:
        layers.append(sessions.sample_rows(remainder, random_stream(workload.seed, Stream.THINNING, whole_layers)))
    if scale < 1:
        scaled = trace.take(layers[0])
        if len(scaled) == 0:
            raise InputError(f"--load-scale {scale:g} leaves no whole session of the trace. Raise it.")
        method = f"by keeping a seeded sample of {units}"
    else:
        scaled = _stack(trace, layers, sessions, workload)
        method = f"by adding seeded copies of {units}, each moved within a {workload.load_scale_window} window"
    return scaled.noting(f"Load scaled by {scale:g}, from {len(trace):,} to {len(scaled):,} requests, {method}.")


def _stack(trace: Trace, layers: list[NDArray[np.int64]], sessions: _Sessions, workload: Workload) -> Trace:
    window_ns = parse_duration_ns(workload.load_scale_window)
    arrivals_ns = [trace.arrival_ns]
    for copy, rows in enumerate(layers[1:], start=1):
        shifts_ns = sessions.shifts_ns(window_ns, random_stream(workload.seed, Stream.DISPLACEMENT, copy))
        arrivals_ns.append((trace.arrival_ns + shifts_ns)[rows])
    arrival_ns = np.concatenate(arrivals_ns)
    order = arrival_order(arrival_ns)
    # Copies are in no file, so the result has no input order.
    stacked = replace(trace.take(np.concatenate(layers)[order]), arrival_ns=arrival_ns[order], input_row=None)
    if trace.prefixes is not None and stacked.prefixes is not None:
        # A copy is another user's traffic, and must not find the original in the cache.
        copies = np.repeat(np.arange(len(layers)), [len(rows) for rows in layers])[order]
        pairs = stacked.prefixes.values.copy()
        runs, pairs[:, 0] = np.unique(pairs[:, 0], return_inverse=True)
        pairs[:, 0] += copies[stacked.prefixes.rows] * len(runs)
        stacked = replace(stacked, prefixes=replace(stacked.prefixes, values=pairs))
    if sessions.column is None:
        return stacked
    renamed = _renamed_sessions(sessions.column, layers)
    return replace(stacked, labels=stacked.labels | {"session": Labels(renamed.codes[order], renamed.names)})


def _renamed_sessions(column: Labels, layers: list[NDArray[np.int64]]) -> Labels:
    """The session column of the layers end to end: the second copy of `a` is `a#2`, and blank stays blank."""
    mark = "#"
    while any(mark in name for name in column.names):
        mark += "#"
    names = list(column.names)
    codes = [column.codes]
    for copy, rows in enumerate(layers[1:], start=1):
        originals = column.codes[rows]
        copied = [code for code in np.unique(originals).tolist() if column.names[code]]
        new_codes = np.arange(len(column.names), dtype=np.int32)
        new_codes[copied] = np.arange(len(names), len(names) + len(copied))
        names += [f"{column.names[code]}{mark}{copy}" for code in copied]
        codes.append(new_codes[originals])
    return Labels(np.concatenate(codes), tuple(names))


def _scale_time(trace: Trace, scale: float) -> Trace:
    if int(trace.arrival_ns[-1]) / scale > MAX_SPAN_S * NS_PER_S:
        raise InputError(f"--time-scale {scale:g} stretches the trace over ten years. Raise it.")
    arrival_ns = np.rint(trace.arrival_ns / scale).astype(np.int64)
    if trace.calls is not None:
        think_ns = np.rint(trace.calls.think_ns / scale).clip(max=MAX_SPAN_S * NS_PER_S).astype(np.int64)
        trace = replace(trace, calls=replace(trace.calls, think_ns=think_ns))
    return replace(trace, arrival_ns=arrival_ns).noting(f"Time scaled: played at {scale:g} times the speed.")
