"""Turns synthetic arrivals into sessions, and gives them system prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUEST_TOKENS, MAX_REQUESTS
from fleetfit.scenario.languages.lengths import parse_lengths
from fleetfit.scenario.languages.timings import parse_think_time
from fleetfit.scenario.settings import RequestClass, Workload
from fleetfit.scenario.settings.sessions import MAX_SYSTEM_PROMPTS
from fleetfit.workload.mixes import MixSampler
from fleetfit.workload.ragged import Ragged
from fleetfit.workload.streams import Stream, random_stream
from fleetfit.workload.trace import Calls

Integers = NDArray[np.int64]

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
