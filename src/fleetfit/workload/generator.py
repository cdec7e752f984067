"""Synthetic traffic: an endless seeded stream of requests."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_CLASSES, MAX_SPAN_S
from fleetfit.scenario.languages.lengths import LengthRange, parse_lengths, with_long_fraction
from fleetfit.scenario.settings import RequestClass, Workload
from fleetfit.units import NS_PER_S
from fleetfit.workload.arrivals import ArrivalClock
from fleetfit.workload.mixes import MixSampler
from fleetfit.workload.reuse import with_reuse
from fleetfit.workload.session_builder import SessionBuilder
from fleetfit.workload.streams import Stream, random_stream
from fleetfit.workload.trace import Labels, Trace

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
