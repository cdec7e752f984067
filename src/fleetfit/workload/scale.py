"""Scales a recorded trace in load and in time.

Load comes in layers: layer 0 is the trace and each further one a displaced copy, of which the last may be thinned.
A layer's draws depend on the seed and its number alone, so a larger scale contains every smaller one. More traffic
brings new conversations but the same system prompts, so the copies share only those.
"""

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from fleetfit.errors import MAX_REQUESTS, MAX_SPAN_S, InputError
from fleetfit.scenario.settings import Workload
from fleetfit.units import NS_PER_S, format_count, parse_duration_ns
from fleetfit.workload.sessions import session_codes
from fleetfit.workload.timing import Stretches, steady_stretches, stretches_across_sessions
from fleetfit.workload.trace import Integers, Labels, Mask, Ragged, Stream, Trace, arrival_order, random_stream

# A lone session shows no rate of starts, so its copies start within this time.
_LONE_SESSION_WINDOW_NS = 120 * NS_PER_S
# A prefix is a system prompt if at least this many conversations share it.
_FEWEST_CONVERSATIONS = 3
# Without session ids, a conversation that forks looks like several. But it has fewer branches than this, and lasts
# less than this share of the trace.
_SURELY_CONVERSATIONS = 32
_LASTING_SHARE_OF_TRACE = 0.25
# A plan scales one trace dozens of times, so its sessions are kept for as long as it lives.
_SESSIONS_OF: "WeakKeyDictionary[Trace, _Sessions]" = WeakKeyDictionary()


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
    """Return how many requests `count` becomes, unless that is none or too many."""
    scaled = round(count * load_scale)
    if scaled == 0:
        raise InputError(f"--load-scale {load_scale:g} leaves none of {format_count(count, 'request')}. Raise it.")
    if scaled > MAX_REQUESTS:
        raise InputError(
            f"--load-scale {load_scale:g} makes {scaled:,} requests; the limit is {MAX_REQUESTS:,}. "
            "Lower it, or shorten the traffic with --count or --duration."
        )
    return scaled


def _scale_load(trace: Trace, workload: Workload) -> Trace:
    scale = workload.load_scale
    whole_layers, remainder = divmod(scaled_count(len(trace), scale), len(trace))
    sessions = _SESSIONS_OF[trace] = _SESSIONS_OF.get(trace) or _Sessions(trace)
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
        window = workload.load_scale_window
        place = "keeping the trace's bursts" if window is None else f"each moved within a {window} window"
        method = f"by adding seeded copies of {units}, {place}"
    return scaled.noting(f"Load scaled by {scale:g}, from {len(trace):,} to {len(scaled):,} requests, {method}.")


def _stack(trace: Trace, layers: list[Integers], sessions: "_Sessions", workload: Workload) -> Trace:
    """Merge the layers, each given as rows of the trace, into one trace in order of arrival."""
    window = workload.load_scale_window
    arrivals_ns = [trace.arrival_ns]
    for copy, rows in enumerate(layers[1:], start=1):
        random = random_stream(workload.seed, Stream.DISPLACEMENT, copy)
        if window is None:
            arrivals_ns.append(sessions.arrivals_at_own_rate_ns(random)[rows])
        else:
            arrivals_ns.append(sessions.arrivals_in_window_ns(parse_duration_ns(window), random)[rows])
    arrival_ns = np.concatenate(arrivals_ns)
    order = arrival_order(arrival_ns)
    rows = np.concatenate(layers)[order]
    # Copies are in no file, so the result has no input order.
    stacked = replace(replace(trace, prefixes=None, input_row=None).take(rows), arrival_ns=arrival_ns[order])
    if sessions.split is not None:
        originals, is_system_prompt = sessions.split
        prefixes, copies = originals.take(rows), np.repeat(np.arange(len(layers)), list(map(len, layers)))[order]
        runs = prefixes.values[:, 0]
        runs += np.where(is_system_prompt[runs], 0, copies[prefixes.rows] * len(is_system_prompt))
        stacked = replace(stacked, prefixes=prefixes)
    if sessions.labels is None:
        return stacked
    renamed = _renamed_sessions(sessions.labels, layers)
    return replace(stacked, labels=stacked.labels | {"session": Labels(renamed.codes[order], renamed.names)})


def _renamed_sessions(column: Labels, layers: list[Integers]) -> Labels:
    """Return the session column of the layers end to end. The second copy of `a` is `a#2`, and blank stays blank."""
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


class _Sessions:
    """The groups of requests that are kept or moved as one.

    They are the trace's sessions, failing those the conversations that its prefixes show, and else single requests.
    """

    def __init__(self, trace: Trace) -> None:
        # A reference to the trace itself would keep it in the cache for ever.
        self._trace = replace(trace)
        self.labels = trace.labels.get("session")
        self.split = None if trace.prefixes is None else _split_prefixes(trace, trace.prefixes)
        # This is the session of each row, or None if every request stands alone.
        self._session_of_row: Integers | None = None
        self._start_ns = self._end_ns = trace.arrival_ns
        self._first_ns, self._last_ns = int(trace.arrival_ns[0]), int(trace.arrival_ns[-1])
        keys = session_codes(trace)
        if keys is None and self.split is not None:
            keys = _conversations(*self.split)
        if keys is not None and keys.max() >= 0:
            keys = np.where(keys < 0, -1 - np.arange(len(keys)), keys)
            _, first_rows, self._session_of_row = np.unique(keys, return_index=True, return_inverse=True)
            self._start_ns = trace.arrival_ns[first_rows]
            self._end_ns = self._start_ns.copy()
            if trace.calls is None:
                np.maximum.at(self._end_ns, self._session_of_row, trace.arrival_ns)
        self.are_requests = self._session_of_row is None

    def sample_rows(self, count: int, random: "np.random.Generator") -> Integers:
        """Return the rows of whole sessions, taken in a random order until they come nearest to `count`."""
        order = random.permutation(len(self._start_ns))
        if self._session_of_row is None:
            return np.sort(order[:count])
        sizes = np.bincount(self._session_of_row)[order]
        kept = np.empty(len(order), dtype=bool)
        kept[order] = np.cumsum(sizes) - sizes / 2 < count
        return np.flatnonzero(kept[self._session_of_row])

    def arrivals_in_window_ns(self, window_ns: int, random: "np.random.Generator") -> Integers:
        """Draw each row's time in a copy. Reflecting at the trace's ends keeps the rate there level."""
        shifts_ns = ((random.random(len(self._start_ns)) - 0.5) * window_ns).astype(np.int64)
        earliest_ns, latest_ns = self._first_ns - self._start_ns, self._last_ns - self._end_ns
        outside = np.flatnonzero((shifts_ns < earliest_ns) | (shifts_ns > latest_ns))
        earliest_ns, latest_ns = earliest_ns[outside], latest_ns[outside]
        room_ns = latest_ns - earliest_ns
        folded_ns = (shifts_ns[outside] - earliest_ns) % np.maximum(2 * room_ns, 1)
        shifts_ns[outside] = latest_ns - np.abs(folded_ns - room_ns)
        return self._trace.arrival_ns + (shifts_ns if self._session_of_row is None else shifts_ns[self._session_of_row])

    def arrivals_at_own_rate_ns(self, random: "np.random.Generator") -> Integers:
        """Draw each row's time in a copy, anywhere in the stretch of steady traffic that it came in."""
        if self._session_of_row is None:
            return _drawn_ns(*self._request_stretches.bounds_ns(), random)
        if self._trace.calls is not None and len(self._start_ns) == 1:
            return self.arrivals_in_window_ns(_LONE_SESSION_WINDOW_NS, random)
        arrival_ns = self._trace.arrival_ns + _drawn_ns(*self._shift_bounds_ns, random)[self._session_of_row]
        # A session that fills most of the trace has no room to move, and its copies would march in step.
        # So its requests move singly, and keep their order.
        is_long = 2 * (self._end_ns - self._start_ns) > self._last_ns - self._first_ns
        if len(rows := np.flatnonzero(is_long[self._session_of_row])):
            drawn_ns = _drawn_ns(*self._request_stretches.bounds_ns(), random)[rows]
            session = self._session_of_row[rows]
            arrival_ns[rows[np.argsort(session, kind="stable")]] = drawn_ns[np.lexsort((drawn_ns, session))]
        return arrival_ns

    @cached_property
    def _request_stretches(self) -> Stretches:
        return steady_stretches(self._trace.arrival_ns, [self._trace.prompt_tokens, self._trace.output_tokens])

    @cached_property
    def _shift_bounds_ns(self) -> tuple[Integers, Integers]:
        """How far each session may move earlier, and how far later."""
        trace, session = self._trace, self._session_of_row
        assert session is not None
        order = arrival_order(self._start_ns)
        sizes = [np.bincount(session, tokens)[order] for tokens in (trace.prompt_tokens, trace.output_tokens)]
        back_ns, forth_ns = np.empty((2, len(order)), np.int64)
        back_ns[order], forth_ns[order] = steady_stretches(self._start_ns[order], sizes).bounds_ns()
        back_ns, forth_ns = back_ns - self._start_ns, forth_ns - self._start_ns
        if trace.calls is None and len(order) < len(trace):
            # Later requests come at their recorded times too, so they must stay in their bursts, and in the trace.
            from_ns, until_ns = stretches_across_sessions(trace.arrival_ns, session).bounds_ns()
            np.maximum.at(back_ns, session, from_ns - trace.arrival_ns)
            np.minimum.at(forth_ns, session, until_ns - trace.arrival_ns)
        return back_ns, forth_ns


def _drawn_ns(low_ns: Integers, high_ns: Integers, random: "np.random.Generator") -> Integers:
    return low_ns + (random.random(len(low_ns)) * (high_ns - low_ns)).astype(np.int64)


def _conversations(prefixes: Ragged, is_system_prompt: Mask) -> Integers:
    """Return each request's first run that is no system prompt, or -1."""
    keys, runs = np.full(len(prefixes.lengths), -1), prefixes.values[:, 0]
    own = np.flatnonzero(~is_system_prompt[runs])
    rows, first = np.unique(prefixes.rows[own], return_index=True)
    keys[rows] = runs[own[first]]
    return keys


def _split_prefixes(trace: Trace, prefixes: Ragged) -> tuple[Ragged, Mask]:
    """Return the prefixes with runs numbered from 0, and whether each run is a system prompt or one conversation's."""
    rows, ends = prefixes.rows, prefixes.values[:, 1]
    runs = np.unique(prefixes.values[:, 0], return_inverse=True)[1]
    common_ends = _common_ends(trace, rows, runs, ends)
    # What comes before a system prompt is common too.
    last_common = np.full(len(trace), -1)
    common = np.flatnonzero(common_ends[runs] > 0)
    last_common[rows[common]] = common
    before = np.arange(len(runs)) < last_common[rows]
    np.maximum.at(common_ends, runs[before], ends[before])
    # One conversation may carry on a system prompt's run. That run is cut in two.
    common_end = common_ends[runs]
    halves = np.stack([2 * runs, np.minimum(ends, common_end), 2 * runs + 1, ends], axis=1).reshape(-1, 2, 2)
    used = np.column_stack([common_end > 0, ends > common_end])
    pairs = halves[used]
    numbers, pairs[:, 0] = np.unique(pairs[:, 0], return_inverse=True)
    lengths = np.bincount(np.repeat(rows, used.sum(axis=1)), minlength=len(trace))
    return Ragged.of_lengths(lengths, pairs), numbers % 2 == 0


def _common_ends(trace: Trace, rows: Integers, runs: Integers, ends: Integers) -> Integers:
    """Return for each run the token up to which several conversations share it, or 0."""
    if not len(runs):
        return runs
    branches, fewest, is_named = _branches(trace, rows, runs, ends), _FEWEST_CONVERSATIONS, np.zeros(len(runs), bool)
    if (sessions := session_codes(trace)) is not None:
        is_named = sessions[rows] >= 0
        branches = np.where(is_named, branches.max() + 1 + sessions[rows], branches)
        if sessions.min() >= 0 and len(np.unique(sessions)) <= 2 * (fewest - 1):
            fewest -= 1  # Two sessions are then at least half of all there are.
    # This takes each branch of each run once, the longest first.
    order = np.lexsort((-ends, runs))
    keys = runs[order] * (int(branches.max()) + 1) + branches[order]
    longest = order[np.sort(np.unique(keys, return_index=True)[1])]
    counts = np.bincount(runs[longest])
    common_ends = ends[longest[np.cumsum(counts) - counts + np.minimum(counts, fewest) - 1]]

    arrival_ns = trace.arrival_ns[rows]
    first_ns, last_ns = np.full(len(counts), arrival_ns.max()), np.zeros(len(counts), np.int64)
    np.minimum.at(first_ns, runs, arrival_ns)
    np.maximum.at(last_ns, runs, arrival_ns)
    lasts = last_ns - first_ns >= _LASTING_SHARE_OF_TRACE * (trace.arrival_ns[-1] - trace.arrival_ns[0])
    named = np.bincount(runs[longest], is_named[longest])
    is_system_prompt = (named >= fewest) | ((counts >= fewest) & lasts) | (counts >= _SURELY_CONVERSATIONS)
    return np.where(is_system_prompt, common_ends, 0)


def _branches(trace: Trace, rows: Integers, runs: Integers, ends: Integers) -> Integers:
    """Number for each pair the way that its request leaves the run, which is by the next run or by its own tokens.

    The turns of one conversation are all branch 0. Each goes further along the run than any before it or, if it adds
    less than a hashed block, is at least long enough to hold every earlier prompt and output.
    """
    is_last = np.append(rows[1:] != rows[:-1], True)
    branches = 1 + np.where(is_last, len(runs) + rows, np.roll(runs, -1))
    last = np.flatnonzero(is_last)
    last = last[np.argsort(runs[last], kind="stable")]
    # The run in the high bits restarts each running maximum.
    run_bits = runs[last] << 32
    end, prompt = run_bits + ends[last], run_bits + trace.prompt_tokens[rows[last]]
    goes_further = np.diff(np.maximum.accumulate(end), prepend=-1) > 0
    holds_earlier = prompt >= np.append(0, np.maximum.accumulate(prompt + trace.output_tokens[rows[last]])[:-1])
    branches[last[goes_further | holds_earlier]] = 0
    return branches
