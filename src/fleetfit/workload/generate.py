"""Synthetic traffic: an endless seeded stream of requests, or of sessions with turns and system prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fleetfit.errors import MAX_CLASSES, MAX_REQUEST_TOKENS, MAX_REQUESTS, MAX_SPAN_S, InputError
from fleetfit.scenario.parsing import (
    LengthRange,
    parse_hourly_rates,
    parse_lengths,
    parse_think_time,
    with_long_fraction,
)
from fleetfit.scenario.settings import MAX_SYSTEM_PROMPTS, RequestClass, Workload
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import with_reuse
from fleetfit.workload.trace import Calls, Floats, Integers, Labels, Mask, Ragged, Stream, Trace, random_stream

DEFAULT_PROMPT_TOKENS = "512"
DEFAULT_OUTPUT_TOKENS = "128"
DEFAULT_BURSTINESS = 0.25
# Unit draws become integers below this, so that adding a class's offset to one never rounds.
_RESOLUTION = 1 << 48
# System prompts take the run numbers below these. Then come conversations, and then prompts that repeat.
_FIRST_CONVERSATION_RUN = 10_000 * MAX_SYSTEM_PROMPTS
_FIRST_REPEATED_RUN = 2 * _FIRST_CONVERSATION_RUN

# The index of each request's class, or of each session's.
_Classes = NDArray[np.int32]
_Mix = Sequence[LengthRange]
# For each request: whether it has this run of shared tokens, the run's number, and where it ends.
_Run = tuple[Mask, Integers, Integers]


class TrafficGenerator:
    """The stream depends on the workload alone, and never on the chunks in which it is taken."""

    def __init__(self, workload: Workload) -> None:
        classes = list(workload.classes.values()) or [RequestClass()]
        if len(classes) > MAX_CLASSES:
            raise InputError(f"workload.classes has {len(classes):,} classes. Use at most {MAX_CLASSES:,}.")
        if (total := sum(kind.share for kind in classes)) <= 0:
            raise InputError("the shares of workload.classes add up to 0. Give at least one a share above 0.")
        # The classes are drawn as a mix of their indexes.
        shares = [LengthRange(index, index, kind.share / total) for index, kind in enumerate(classes)]
        prompts = _prompt_mixes(workload, classes)
        outputs = [
            parse_lengths(kind.output_tokens or workload.output_tokens or DEFAULT_OUTPUT_TOKENS) for kind in classes
        ]
        self._workload = workload
        self._clock = ArrivalClock(workload)
        self._classes = _MixSampler([shares], workload.seed, Stream.CLASSES)
        self._prompts = _MixSampler(prompts, workload.seed, Stream.PROMPTS)
        self._outputs = _MixSampler(outputs, workload.seed, Stream.OUTPUTS)

        self._sessions = sessions = _SessionBuilder(workload, classes, prompts)
        self._sessions_taken = 0
        self._session_names: tuple[str, ...] = ()
        self.has_calls = sessions.has_calls
        self.calls_per_session = workload.calls_per_session
        self.session_think_ns = sum(part.share * sessions.mean_think_ns(part.low) for part in shares)
        self.longest_request_tokens = max(
            sessions.longest_tokens(index, _longest(prompts[index]), _longest(outputs[index]))
            for index, kind in enumerate(classes)
            if kind.share > 0
        )

        tenants = [kind.tenant or "" for kind in classes]
        self.tenant_names = tuple(dict.fromkeys(tenants)) if any(tenants) else ()
        self._tenants = np.array([self.tenant_names.index(name) for name in tenants if any(tenants)], np.int32)
        self._priorities = np.array([kind.priority for kind in classes], dtype=np.int32)

    def take(self, count: int, *, exact_shares: bool = False) -> Trace:
        """Return the next `count` sessions, which are single requests unless they have turns.

        With `exact_shares`, the classes split this chunk as their shares say.
        """
        arrival_ns = self._clock.take_ns(count)
        if count and arrival_ns[-1] > MAX_SPAN_S * NS_PER_S:
            raise InputError("the arrivals would span over ten years. Raise --rate or lower --count.")
        classes = self._classes.take(count, stratified=exact_shares)
        build = self._in_sessions if self.has_calls or self._sessions.shares_starts else self._requests
        trace = with_reuse(build(arrival_ns.astype(np.int64), classes), self._workload)
        is_warm = self._workload.warm_cache and self._sessions.shares_starts and trace.prefixes is not None
        return replace(trace, warming=self._warming) if is_warm else trace

    def take_about(self, requests: int) -> Trace:
        """Return the next sessions that make about this many requests."""
        return self.take(max(1, round(requests / self.calls_per_session)))

    @cached_property
    def _warming(self) -> Trace:
        """A request for each shared start, at the workload's mean pace. Its draws leave the stream's as they are."""
        workload, starts = self._workload, self._sessions.starts
        other = TrafficGenerator(structs.replace(workload, hourly_rates=None, seed=workload.seed + 1))
        arrival_ns = np.minimum(other._clock.take_ns(len(starts.classes)), MAX_SPAN_S * NS_PER_S)
        return self._sessions.with_each_start(other._requests(arrival_ns.astype(np.int64), starts.classes))

    def _requests(self, arrival_ns: Integers, classes: _Classes) -> Trace:
        workload = self._workload
        labels = {"class": Labels(classes, tuple(workload.classes))} if workload.classes else {}
        if self.tenant_names:
            labels["tenant"] = Labels(self._tenants[classes], self.tenant_names)
        ignores_burstiness = workload.burstiness is not None and workload.arrival != "gamma"
        return Trace(
            arrival_ns=arrival_ns,
            prompt_tokens=self._prompts.take(len(classes), classes if workload.classes else None),
            output_tokens=self._outputs.take(len(classes), classes if workload.classes else None),
            priority=self._priorities[classes] if self._priorities.any() else None,
            labels=labels,
            notes=("--burstiness has no effect without --arrival gamma.",) if ignores_burstiness else (),
        )

    def _in_sessions(self, start_ns: Integers, session_classes: _Classes) -> Trace:
        sessions, first = self._sessions, self._sessions_taken
        self._sessions_taken += len(start_ns)
        turns = sessions.draw_turns(session_classes)
        classes = session_classes[turns.session]
        trace = self._requests(start_ns[turns.session], classes)
        prompts, prefixes = sessions.whole_prompts(turns, classes, trace, first)
        shares_prefixes = self.calls_per_session > 1 + 1e-9 or sessions.shares_starts
        trace = replace(trace, prompt_tokens=prompts, prefixes=prefixes if shares_prefixes else None)
        if not self.has_calls:
            return trace
        self._session_names += tuple(map(str, range(first, self._sessions_taken)))
        names = Labels((first + turns.session).astype(np.int32), self._session_names)
        return replace(trace, labels=trace.labels | {"session": names}, calls=sessions.draw_calls(turns, classes))


def _prompt_mixes(workload: Workload, classes: list[RequestClass]) -> Sequence[_Mix]:
    mixes = [parse_lengths(kind.prompt_tokens or workload.prompt_tokens or DEFAULT_PROMPT_TOKENS) for kind in classes]
    if workload.long_fraction is None:
        return mixes
    # Single lengths are left alone, unless there is nothing else: then `with_long_fraction` refuses them.
    any_mixed = any(len(mix) > 1 for mix in mixes)
    return [mix if any_mixed and len(mix) == 1 else with_long_fraction(mix, workload.long_fraction) for mix in mixes]


def _prefixes(*runs: _Run) -> Ragged:
    used = np.column_stack([has_run for has_run, _, _ in runs])
    pairs = np.stack([np.column_stack([number, end]) for _, number, end in runs], axis=1)
    return Ragged.of_lengths(used.sum(axis=1), pairs[used])


def _longest(mix: _Mix) -> int:
    return max(part.high for part in mix if part.share > 0)


class ArrivalClock:
    """An endless arrival process. It has a mean gap of 1 and is stretched to the rate, so all rates share its draws."""

    def __init__(self, workload: Workload) -> None:
        self._process = workload.arrival
        self._gamma_shape = workload.burstiness or DEFAULT_BURSTINESS
        self._random = random_stream(workload.seed, Stream.ARRIVALS)
        self._elapsed_gaps = -1.0 if self._process == "constant" else 0.0
        self._mean_gap_ns = 0.0
        if workload.rate is not None:
            self._mean_gap_ns = NS_PER_S / (workload.rate * workload.load_scale * workload.time_scale)
        self._hour_ns = 3_600 * NS_PER_S / workload.time_scale
        self._relative_hourly_rates: Floats | None = None
        if workload.hourly_rates is not None:
            rates = np.array(parse_hourly_rates(workload.hourly_rates))
            self._relative_hourly_rates = rates / rates.mean()

    def take_ns(self, count: int) -> Floats:
        """Return the next arrivals in whole nanoseconds. They are floats, as they may exceed what an integer holds."""
        if count == 0 or self._mean_gap_ns == 0:
            return np.zeros(count)
        times = self._unit_gaps(count)
        # One running sum through all chunks rounds the same way whatever their sizes.
        times[0] += self._elapsed_gaps
        np.cumsum(times, out=times)
        self._elapsed_gaps = float(times[-1])
        times *= self._mean_gap_ns
        if self._relative_hourly_rates is not None:
            times = self._at_hourly_rates(times, self._relative_hourly_rates)
        return times.round(out=times)

    def _unit_gaps(self, count: int) -> Floats:
        if self._process == "constant":
            return np.ones(count)
        if self._process == "gamma":
            return self._random.gamma(self._gamma_shape, 1 / self._gamma_shape, count)
        return -np.log(1 - self._random.random(count))

    def _at_hourly_rates(self, steady_ns: Floats, rates: Floats) -> Floats:
        """Return when these repeating rates, whose mean is 1, bring as many arrivals as a steady rate has by then."""
        cycles, within = np.divmod(steady_ns / self._hour_ns, len(rates))
        busy = np.flatnonzero(rates)
        before = (np.cumsum(rates) - rates)[busy]
        slot = np.searchsorted(before, within, side="right") - 1
        hours: Floats = cycles * len(rates) + busy[slot] + (within - before[slot]) / rates[busy[slot]]
        return hours * self._hour_ns


class _MixSampler:
    """Draws whole numbers from weighted ranges by inverse transform, with one unit draw for each value.

    Each class has its own mix. All lie end to end in one table, so that a single search serves every class.
    """

    def __init__(self, mixes: Sequence[_Mix], seed: int, stream: Stream) -> None:
        self._random = random_stream(seed, stream)
        parts, starts = list[LengthRange](), list[int]()
        for index, mix in enumerate(mixes):
            used = [part for part in mix if part.share > 0]
            shares_before = accumulate((part.share for part in used[:-1]), initial=0.0)
            starts += (index * _RESOLUTION + min(round(share * _RESOLUTION), _RESOLUTION) for share in shares_before)
            parts += used
        self._starts = np.array(starts, dtype=np.int64)
        self._lows = np.array([part.low for part in parts], dtype=np.int32)
        sizes = np.array([part.high - part.low + 1 for part in parts])
        widths = np.diff(self._starts, append=len(mixes) * _RESOLUTION)
        self._values_per_draw = sizes / np.maximum(widths, 1)
        self._has_ranges = bool((sizes > 1).any())

    def take(self, count: int, classes: _Classes | None = None, *, stratified: bool = False) -> NDArray[np.int32]:
        """Draw the next values. With `stratified`, the unit draws are evenly spaced and only their order is random."""
        if len(self._lows) == 1 and not self._has_ranges:
            return np.full(count, self._lows[0])
        units = self._random.random(count)
        if stratified:
            units[np.argsort(units)] = (np.arange(count) + 0.5) / count
        draws = (units * _RESOLUTION).astype(np.int64)
        if classes is not None:
            draws += classes.astype(np.int64) * _RESOLUTION
        parts = np.searchsorted(self._starts[1:], draws, side="right")
        values = self._lows[parts]
        if self._has_ranges:
            values += ((draws - self._starts[parts]) * self._values_per_draw[parts]).astype(np.int32)
        return values


class _Turns(NamedTuple):
    """Where each call of a chunk stands. Every second turn of a session fans out into parallel branches."""

    # The call's session within the chunk, and its turn within the session.
    session: Integers
    turn: Integers
    # The rows of the first call of its session, and of its turn.
    session_row: Integers
    turn_row: Integers
    is_branch: Mask


class _SharedStarts:
    """A table of the different ways in which sessions start. Each class has a stretch of it, in a random order.

    A row is a system prompt, and where prompts repeat also one of those that follow it.
    """

    def __init__(self, system_prompts: Integers, prompts_each: Integers, lengths: Sequence[_Mix], seed: int) -> None:
        self._rows = system_prompts * prompts_each
        if (total := int(self._rows.sum())) > MAX_SYSTEM_PROMPTS:
            raise InputError(
                f"{total:,} different prompts are too many to repeat or to warm a cache with. "
                f"Lower --system-prompts or --distinct-prompts, to at most {MAX_SYSTEM_PROMPTS:,} in all."
            )
        self._first_rows = np.cumsum(self._rows) - self._rows
        self._taken = np.zeros(len(self._rows), np.int64)
        random = random_stream(seed, Stream.SHARED_ORDER)
        self.classes = np.repeat(np.arange(len(self._rows), dtype=np.int32), self._rows)
        order = np.concatenate([random.permutation(rows) for rows in self._rows])
        self.system_prompt = order // prompts_each[self.classes]
        self.prompt_tokens = _MixSampler(lengths, seed, Stream.SHARED_LENGTHS).take(total, self.classes)

    def take_rows(self, session_classes: _Classes) -> Integers:
        """Return each session's row. A class goes through its rows in turn, and one without any gets row 0."""
        rows = np.zeros(len(session_classes), np.int64)
        for kind in np.flatnonzero(self._rows):
            own = np.flatnonzero(session_classes == kind)
            rows[own] = self._first_rows[kind] + (self._taken[kind] + np.arange(len(own))) % self._rows[kind]
            self._taken[kind] += len(own)
        return rows


class _SessionBuilder:
    """Turns arrivals into sessions of calls, and gives them system prompts. Its arrays have a value for each class."""

    def __init__(self, workload: Workload, classes: Sequence[RequestClass], prompts: Sequence[_Mix]) -> None:
        def of_each_class(setting: str) -> list[Any]:
            return [getattr(workload if getattr(kind, setting) is None else kind, setting) for kind in classes]

        self._turn_mixes = [parse_lengths(str(turns or 1)) for turns in of_each_class("turns")]
        self._fan_out = np.array([width or 1 for width in of_each_class("fan_out")], np.int64)
        think_ns = np.array([parse_think_time(str(text or "0s")) for text in of_each_class("think_time")], np.int64)
        self._think_range_ns = (think_ns / workload.time_scale).astype(np.int64)
        self._system_tokens = np.array([tokens or 0 for tokens in of_each_class("system_prompt_tokens")], np.int64)
        self._system_prompts = np.array([count or 1 for count in of_each_class("system_prompts")], np.int64)
        self._is_closed_loop = workload.rate is None and bool(workload.users or workload.concurrency)
        clients_think = self._is_closed_loop and self._think_range_ns.any()
        self.has_calls = bool(workload.users or any(of_each_class("turns")) or clients_think)
        self._distinct_prompts = np.array([count or 0 for count in of_each_class("distinct_prompts")], np.int64)
        self._is_used = np.array([kind.share > 0 for kind in classes])
        self._repeats = (self._distinct_prompts > 0) & self._is_used
        self.shares_starts = bool(self._system_tokens.any() or self._repeats.any())
        self._prompt_mixes, self._seed = prompts, workload.seed
        self._turns = _MixSampler(self._turn_mixes, workload.seed, Stream.TURNS)
        self._think_random = random_stream(workload.seed, Stream.THINK_TIMES)
        self._system_random = random_stream(workload.seed, Stream.SYSTEM_PROMPTS)

    @cached_property
    def starts(self) -> _SharedStarts:
        system_prompts = np.where(self._system_tokens > 0, self._system_prompts, self._repeats) * self._is_used
        return _SharedStarts(system_prompts, np.maximum(self._distinct_prompts, 1), self._prompt_mixes, self._seed)

    def mean_think_ns(self, kind: int) -> float:
        """Return how long a user of this class thinks in a whole session."""
        turns = sum(part.share * (part.low + part.high) / 2 for part in self._turn_mixes[kind])
        return turns * float(self._think_range_ns[kind].mean())

    def longest_tokens(self, kind: int, prompt: int, output: int) -> int:
        """Return the longest request of this class, given the longest prompt and output of one turn."""
        turns, extra = self._turn_mixes[kind][-1].high, int(self._fan_out[kind]) - 1
        return int(self._system_tokens[kind]) + turns * (prompt + output) + (turns - 1) // 2 * extra * output

    def draw_turns(self, session_classes: _Classes) -> _Turns:
        turns, fan_out = self._turns.take(len(session_classes), session_classes), self._fan_out[session_classes]
        if int((turns + turns // 2 * (fan_out - 1)).sum()) > MAX_REQUESTS:
            raise InputError(f"these sessions make over {MAX_REQUESTS:,} requests. Lower --count or --turns.")
        session = np.repeat(np.arange(len(turns)), turns)
        first_turns = np.cumsum(turns, dtype=np.int64) - turns
        turn = np.arange(len(session)) - first_turns[session]
        widths = np.where(turn % 2 == 1, fan_out[session], 1)
        turn_rows = np.cumsum(widths) - widths
        of_call = np.repeat(np.arange(len(widths)), widths)
        return _Turns(
            session=session[of_call],
            turn=turn[of_call],
            session_row=turn_rows[first_turns][session][of_call],
            turn_row=turn_rows[of_call],
            is_branch=(widths > 1)[of_call],
        )

    def draw_calls(self, turns: _Turns, classes: _Classes) -> Calls:
        """Make each call wait for all the calls of the turn before it, and for a think time."""
        low_ns, high_ns = self._think_range_ns[classes].T
        think_ns = low_ns + (self._think_random.random(len(classes)) * (high_ns - low_ns)).astype(np.int64)
        is_first = turns.turn == 0
        if not self._is_closed_loop:
            think_ns[is_first] = 0
        first_parent = turns.turn_row[turns.turn_row - 1]
        counts = np.where(is_first, 0, turns.turn_row - first_parent)
        offsets = np.repeat(first_parent - turns.session_row - np.cumsum(counts) + counts, counts)
        return Calls(
            number=(np.arange(len(classes)) - turns.session_row).astype(np.int32),
            think_ns=think_ns,
            parents=Ragged.of_lengths(counts, offsets + np.arange(counts.sum())),
        )

    def whole_prompts(
        self, turns: _Turns, classes: _Classes, drawn: Trace, first_session: int
    ) -> tuple[NDArray[np.int32], Ragged]:
        """Return each call's prompt with its history, and the prefixes shared. `drawn` has what each call adds."""
        added, outputs = drawn.prompt_tokens.astype(np.int64), drawn.output_tokens.astype(np.int64)
        system_tokens, repeats = self._system_tokens[classes], self._repeats[classes]
        draws = self._system_random.random(int(turns.session[-1]) + 1 if len(classes) else 0)[turns.session]
        system_prompt = (draws * self._system_prompts[classes]).astype(np.int64)
        start_rows = np.zeros(len(classes), np.int64)
        if repeats.any():
            start_rows = self.starts.take_rows(classes[turns.turn == 0])[turns.session]
            system_prompt = np.where(repeats, self.starts.system_prompt[start_rows], system_prompt)
            added = np.where(repeats & (turns.turn == 0), self.starts.prompt_tokens[start_rows], added)
        # The conversation keeps a branch's output, but not its prompt.
        kept = outputs + added * ~turns.is_branch
        before = np.cumsum(kept) - kept
        history = system_tokens + before[turns.turn_row] - before[turns.session_row]
        if len(classes) and int((history + added).max()) > MAX_REQUEST_TOKENS:
            raise InputError(f"a prompt would grow past {MAX_REQUEST_TOKENS:,} tokens. Lower --turns or the lengths.")
        conversation_run = _FIRST_CONVERSATION_RUN + first_session + turns.session
        conversation_end = np.where(turns.is_branch, history, history + added + outputs)
        has_turns = np.bincount(turns.session)[turns.session] > 1
        runs = self._start_runs(classes, system_prompt, start_rows, added[turns.session_row])
        return (history + added).astype(np.int32), _prefixes(*runs, (has_turns, conversation_run, conversation_end))

    def with_each_start(self, drawn: Trace) -> Trace:
        """Give each of these requests its own row of `starts`. `drawn` has what each adds, if that does not repeat."""
        starts = self.starts
        added = np.where(self._repeats[starts.classes], starts.prompt_tokens, drawn.prompt_tokens).astype(np.int64)
        runs = self._start_runs(starts.classes, starts.system_prompt, np.arange(len(drawn)), added)
        prompts = (self._system_tokens[starts.classes] + added).astype(np.int32)
        return replace(drawn, prompt_tokens=prompts, prefixes=_prefixes(*runs))

    def _start_runs(self, classes: _Classes, system_prompt: Integers, rows: Integers, added: Integers) -> list[_Run]:
        """Return the runs of the system prompts, and of the first prompts that repeat, which add so many tokens."""
        system_tokens = self._system_tokens[classes]
        return [
            (system_tokens > 0, classes * np.int64(MAX_SYSTEM_PROMPTS) + system_prompt, system_tokens),
            (self._repeats[classes], _FIRST_REPEATED_RUN + rows, system_tokens + added),
        ]
