"""Synthetic traffic: an endless seeded stream of requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_CLASSES, MAX_REQUEST_TOKENS, MAX_REQUESTS, MAX_SPAN_S
from fleetfit.scenario.parsing import (
    LengthRange,
    parse_hourly_rates,
    parse_lengths,
    parse_think_time,
    with_long_fraction,
)
from fleetfit.scenario.settings import MAX_SYSTEM_PROMPTS, RequestClass, Workload
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import Integers, with_reuse
from fleetfit.workload.streams import Stream, random_stream
from fleetfit.workload.trace import Calls, Labels, Ragged, Trace

DEFAULT_PROMPT_TOKENS = "512"
DEFAULT_OUTPUT_TOKENS = "128"


class TrafficGenerator:
    """The stream depends on the workload alone, never on how it is taken in chunks."""

    def __init__(self, workload: Workload) -> None:
        classes = list(workload.classes.values()) or [RequestClass()]
        shares = _class_shares(classes)
        prompts = _prompt_mixes(workload, classes)
        outputs = [
            parse_lengths(kind.output_tokens or workload.output_tokens or DEFAULT_OUTPUT_TOKENS) for kind in classes
        ]
        self._sessions = sessions = SessionBuilder(workload, classes)
        self.longest_request_tokens = max(
            sessions.longest_tokens(index, _longest(prompts[index]), _longest(outputs[index]))
            for index, kind in enumerate(classes)
            if kind.share > 0
        )
        self.has_calls = sessions.has_calls
        self.calls_per_session = sum(part.share * sessions.mean_calls(part.low) for part in shares)
        self.session_think_ns = sum(part.share * sessions.mean_think_ns(part.low) for part in shares)
        self._sessions_taken = 0
        self._session_names: tuple[str, ...] = ()

        self._workload = workload
        self._clock = ArrivalClock(workload)
        self._classes = MixSampler([shares], random_stream(workload.seed, Stream.CLASSES))
        self._prompts = MixSampler(prompts, random_stream(workload.seed, Stream.PROMPTS))
        self._outputs = MixSampler(outputs, random_stream(workload.seed, Stream.OUTPUTS))
        self._class_names = tuple(workload.classes)
        tenants = [kind.tenant or "" for kind in classes]
        self.tenant_names = tuple(dict.fromkeys(tenants)) if any(tenants) else ()
        self._tenants = np.array([self.tenant_names.index(name) for name in tenants if any(tenants)], np.int32)
        priorities = np.array([kind.priority for kind in classes], dtype=np.int32)
        self._priorities = priorities if priorities.any() else None
        self._notes: tuple[str, ...] = ()
        if workload.burstiness is not None and workload.arrival != "gamma":
            self._notes = ("--burstiness has no effect without --arrival gamma.",)

    def take(self, count: int, *, exact_shares: bool = False) -> Trace:
        """The next `count` sessions, which are single requests unless they have turns.

        With `exact_shares`, the classes split this chunk as their shares say.
        """
        arrival_ns = self._clock.take_ns(count)
        if count and arrival_ns[-1] > MAX_SPAN_S * NS_PER_S:
            raise InputError("the arrivals would span over ten years. Raise --rate or lower --count.")
        classes = self._classes.take(count, stratified=exact_shares)
        if self.has_calls or self._sessions.system_tokens.any():
            return with_reuse(self._in_sessions(arrival_ns.astype(np.int64), classes), self._workload)
        return with_reuse(self._requests(arrival_ns.astype(np.int64), classes), self._workload)

    def take_about(self, requests: int) -> Trace:
        return self.take(max(1, round(requests / self.calls_per_session)))

    def _requests(self, arrival_ns: NDArray[np.int64], classes: NDArray[np.int32]) -> Trace:
        labels = {"class": Labels(classes, self._class_names)} if self._class_names else {}
        if self.tenant_names:
            labels["tenant"] = Labels(self._tenants[classes], self.tenant_names)
        return Trace(
            arrival_ns=arrival_ns,
            prompt_tokens=self._prompts.take(len(classes), classes if self._class_names else None),
            output_tokens=self._outputs.take(len(classes), classes if self._class_names else None),
            priority=None if self._priorities is None else self._priorities[classes],
            labels=labels,
            notes=self._notes,
        )

    def _in_sessions(self, start_ns: NDArray[np.int64], session_classes: NDArray[np.int32]) -> Trace:
        layout, first = self._sessions.lay_out(session_classes), self._sessions_taken
        self._sessions_taken += len(start_ns)
        classes = session_classes[layout.session]
        trace = self._requests(start_ns[layout.session], classes)
        added, outputs = trace.prompt_tokens.astype(np.int64), trace.output_tokens.astype(np.int64)
        prompts, prefixes = self._sessions.prompts(layout, classes, added, outputs, first)
        trace = replace(trace, prompt_tokens=prompts, prefixes=prefixes if self._shares_prefixes else None)
        if not self.has_calls:
            return trace
        self._session_names += tuple(map(str, range(first, self._sessions_taken)))
        sessions = Labels((first + layout.session).astype(np.int32), self._session_names)
        return replace(trace, labels=trace.labels | {"session": sessions}, calls=self._sessions.calls(layout, classes))

    @property
    def _shares_prefixes(self) -> bool:
        return self.calls_per_session > 1 + 1e-9 or bool(self._sessions.system_tokens.any())


def _class_shares(classes: list[RequestClass]) -> list[LengthRange]:
    """The classes as a mix of their indexes."""
    if len(classes) > MAX_CLASSES:
        raise InputError(f"workload.classes has {len(classes):,} classes. Use at most {MAX_CLASSES:,}.")
    total = sum(kind.share for kind in classes)
    if total <= 0:
        raise InputError("the shares of workload.classes add up to 0. Give at least one a share above 0.")
    return [LengthRange(index, index, kind.share / total) for index, kind in enumerate(classes)]


def _prompt_mixes(workload: Workload, classes: list[RequestClass]) -> list[tuple[LengthRange, ...]]:
    mixes = [parse_lengths(kind.prompt_tokens or workload.prompt_tokens or DEFAULT_PROMPT_TOKENS) for kind in classes]
    if workload.long_fraction is None:
        return mixes
    # Single lengths are left alone, unless there is nothing else: then `with_long_fraction` refuses them.
    any_mixed = any(len(mix) > 1 for mix in mixes)
    return [mix if any_mixed and len(mix) == 1 else with_long_fraction(mix, workload.long_fraction) for mix in mixes]


def _longest(mix: tuple[LengthRange, ...]) -> int:
    return max(part.high for part in mix if part.share > 0)


DEFAULT_BURSTINESS = 0.25


class ArrivalClock:
    """An endless process with a mean gap of 1, stretched to the rate: every rate sees the same draws."""

    def __init__(self, workload: Workload) -> None:
        self._kind = workload.arrival
        self._shape = workload.burstiness or DEFAULT_BURSTINESS
        self._mean_gap_ns = 0.0
        if workload.rate is not None:
            self._mean_gap_ns = NS_PER_S / (workload.rate * workload.load_scale * workload.time_scale)
        self._random = random_stream(workload.seed, Stream.ARRIVALS)
        self._hour_ns = 3_600 * NS_PER_S / workload.time_scale
        # Each hour's rate over their mean.
        self._hourly: NDArray[np.float64] | None = None
        if workload.hourly_rates is not None:
            rates = np.array(parse_hourly_rates(workload.hourly_rates))
            self._hourly = rates / rates.mean()
        self._elapsed_gaps = -1.0 if self._kind == "constant" else 0.0

    def take_ns(self, count: int) -> NDArray[np.float64]:
        """The next arrivals in whole nanoseconds, as floats: they may lie beyond what an integer holds."""
        if count == 0 or self._mean_gap_ns == 0:
            return np.zeros(count)
        times = self._unit_gaps(count)
        # One running sum through all chunks rounds the same way whatever their sizes.
        times[0] += self._elapsed_gaps
        np.cumsum(times, out=times)
        self._elapsed_gaps = float(times[-1])
        times *= self._mean_gap_ns
        if self._hourly is not None:
            times = self._bent(times / self._hour_ns, self._hourly) * self._hour_ns
        return times.round(out=times)

    @staticmethod
    def _bent(even_hours: NDArray[np.float64], hourly: NDArray[np.float64]) -> NDArray[np.float64]:
        """When the changing rate has brought as much as the mean rate has by these times. The hours repeat."""
        cycles, within = np.divmod(even_hours, len(hourly))
        busy = np.flatnonzero(hourly)
        before = (np.cumsum(hourly) - hourly)[busy]
        slot = np.searchsorted(before, within, side="right") - 1
        bent: NDArray[np.float64] = cycles * len(hourly) + busy[slot] + (within - before[slot]) / hourly[busy[slot]]
        return bent

    def _unit_gaps(self, count: int) -> NDArray[np.float64]:
        if self._kind == "constant":
            return np.ones(count)
        if self._kind == "gamma":
            return self._random.gamma(self._shape, 1 / self._shape, count)
        return -np.log(1 - self._random.random(count))


# Unit draws become integers below this, so that adding a class's offset to one never rounds.
_RESOLUTION = 1 << 48


class MixSampler:
    """One mix a class. All lie end to end in one table, so that a single search serves every class."""

    def __init__(self, mixes: Sequence[Sequence[LengthRange]], random: "np.random.Generator") -> None:
        self._random = random
        parts: list[LengthRange] = []
        starts: list[int] = []
        for index, mix in enumerate(mixes):
            share_before = 0.0
            for part in mix:
                if part.share > 0:
                    parts.append(part)
                    starts.append(index * _RESOLUTION + min(round(share_before * _RESOLUTION), _RESOLUTION))
                    share_before += part.share
        self._starts = np.array(starts, dtype=np.int64)
        self._lows = np.array([part.low for part in parts], dtype=np.int32)
        sizes = np.array([part.high - part.low + 1 for part in parts])
        widths = np.diff(self._starts, append=len(mixes) * _RESOLUTION)
        self._values_per_draw = sizes / np.maximum(widths, 1)
        self._has_ranges = bool((sizes > 1).any())

    def take(
        self, count: int, classes: NDArray[np.int32] | None = None, *, stratified: bool = False
    ) -> NDArray[np.int32]:
        """With `stratified`, the draws are evenly spaced and only their order is random."""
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


# System prompts take the run numbers below this, and conversations those from it on.
_FIRST_CONVERSATION_RUN = 10_000 * MAX_SYSTEM_PROMPTS


@dataclass(frozen=True, kw_only=True)
class SessionLayout:
    """For each call: its session in the chunk, its turn, and the first call of its session and of its turn."""

    session: Integers
    turn: Integers
    session_row: Integers
    turn_row: Integers
    is_branch: NDArray[np.bool_]


class SessionBuilder:
    """Arrays hold one value a class."""

    def __init__(self, workload: Workload, classes: Sequence[RequestClass]) -> None:
        def each(name: str) -> list[object]:
            return [getattr(workload if getattr(kind, name) is None else kind, name) for kind in classes]

        self._turn_mixes = [parse_lengths(str(turns or 1)) for turns in each("turns")]
        self._fan_out = np.array([width or 1 for width in each("fan_out")], np.int64)
        self._think_ns = np.array([parse_think_time(str(text or "0s")) for text in each("think_time")], np.int64)
        self._think_ns = (self._think_ns / workload.time_scale).astype(np.int64)
        self.system_tokens = np.array([tokens or 0 for tokens in each("system_prompt_tokens")], np.int64)
        self._system_prompts = np.array([count or 1 for count in each("system_prompts")], np.int64)
        self._is_closed_loop = workload.rate is None and bool(workload.users or workload.concurrency)
        self.has_calls = bool(workload.users or any(each("turns")) or (self._is_closed_loop and self._think_ns.any()))
        self._turns = MixSampler(self._turn_mixes, random_stream(workload.seed, Stream.TURNS))
        self._think_random = random_stream(workload.seed, Stream.THINK_TIMES)
        self._system_random = random_stream(workload.seed, Stream.SYSTEM_PROMPTS)

    def mean_calls(self, kind: int) -> float:
        return self._mean(kind, lambda turns: turns + turns // 2 * (self._fan_out[kind] - 1))

    def mean_think_ns(self, kind: int) -> float:
        """In a whole session of a user."""
        return self._mean(kind, lambda turns: turns) * float(self._think_ns[kind].mean())

    def longest_tokens(self, kind: int, prompt: int, output: int) -> int:
        """The longest request, given the longest prompt and output of a turn."""
        turns, extra = self._turn_mixes[kind][-1].high, int(self._fan_out[kind]) - 1
        return int(self.system_tokens[kind]) + turns * (prompt + output) + (turns - 1) // 2 * extra * output

    def lay_out(self, classes: NDArray[np.int32]) -> SessionLayout:
        turns = self._turns.take(len(classes), classes).astype(np.int64)
        if int((turns + turns // 2 * (self._fan_out[classes] - 1)).sum()) > MAX_REQUESTS:
            raise InputError(f"these sessions make over {MAX_REQUESTS:,} requests. Lower --count or --turns.")
        session = np.repeat(np.arange(len(classes)), turns)
        first_turns = np.cumsum(turns) - turns
        turn = np.arange(len(session)) - first_turns[session]
        widths = np.where(turn % 2 == 1, self._fan_out[classes][session], 1)
        turn_rows = np.cumsum(widths) - widths
        of_call = np.repeat(np.arange(len(widths)), widths)
        return SessionLayout(
            session=session[of_call],
            turn=turn[of_call],
            session_row=turn_rows[first_turns][session][of_call],
            turn_row=turn_rows[of_call],
            is_branch=(widths > 1)[of_call],
        )

    def calls(self, layout: SessionLayout, classes: NDArray[np.int32]) -> Calls:
        """`classes` has one value a call, here and below."""
        low_ns, high_ns = self._think_ns[classes].T
        think_ns = low_ns + (self._think_random.random(len(classes)) * (high_ns - low_ns)).astype(np.int64)
        is_first = layout.turn == 0
        if not self._is_closed_loop:
            think_ns[is_first] = 0
        first_parent = layout.turn_row[layout.turn_row - 1]
        counts = np.where(is_first, 0, layout.turn_row - first_parent)
        offsets = np.repeat(first_parent - layout.session_row - np.cumsum(counts) + counts, counts)
        return Calls(
            number=(np.arange(len(classes)) - layout.session_row).astype(np.int32),
            think_ns=think_ns,
            parents=Ragged.of_lengths(counts, offsets + np.arange(counts.sum())),
        )

    def prompts(
        self, layout: SessionLayout, classes: NDArray[np.int32], added: Integers, outputs: Integers, first_session: int
    ) -> tuple[NDArray[np.int32], Ragged]:
        """Whole prompts, from what each turn adds, and the prefixes that they share."""
        system_tokens = self.system_tokens[classes]
        # The conversation keeps a branch's output, but not its prompt.
        kept = outputs + added * ~layout.is_branch
        before = np.cumsum(kept) - kept
        history = system_tokens + before[layout.turn_row] - before[layout.session_row]
        if len(classes) and int((history + added).max()) > MAX_REQUEST_TOKENS:
            raise InputError(f"a prompt would grow past {MAX_REQUEST_TOKENS:,} tokens. Lower --turns or the lengths.")
        draws = self._system_random.random(int(layout.session[-1]) + 1 if len(classes) else 0)[layout.session]
        system_run = classes * np.int64(MAX_SYSTEM_PROMPTS) + (draws * self._system_prompts[classes]).astype(np.int64)
        conversation_run = _FIRST_CONVERSATION_RUN + first_session + layout.session
        conversation_end = np.where(layout.is_branch, history, history + added + outputs)
        pairs = np.stack([system_run, system_tokens, conversation_run, conversation_end], axis=1).reshape(-1, 2, 2)
        has_turns = np.bincount(layout.session)[layout.session] > 1
        used = np.column_stack([system_tokens > 0, has_turns])
        return (history + added).astype(np.int32), Ragged.of_lengths(used.sum(axis=1), pairs[used])

    def _mean(self, kind: int, of_turns: Callable[[Integers], Integers]) -> float:
        return sum(
            part.share * float(of_turns(np.arange(part.low, part.high + 1)).mean()) for part in self._turn_mixes[kind]
        )
