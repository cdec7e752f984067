"""A scenario's requests at any multiple of its load, and the lasting load that generated traffic stands for."""

import math
from dataclasses import replace as replace_fields
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from fleetfit.analysis.traffic import seen_tokens
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.errors import InputError
from fleetfit.scenario.keys import changed
from fleetfit.scenario.parsing import format_time, parse_hourly_rates, parse_limit
from fleetfit.scenario.settings import Scenario, Slo, Workload
from fleetfit.units import NS_PER_S, format_count, parse_duration_ns
from fleetfit.workload import Trace, TrafficGenerator, base_trace, finite_trace, scale_trace
from fleetfit.workload.generate import ArrivalClock
from fleetfit.workload.scale import scaled_clients
from fleetfit.workload.sessions import (
    earliest_arrivals_ns,
    session_by_session,
    session_codes,
    session_starts_ns,
    with_calls,
    with_reuse,
)
from fleetfit.workload.trace import Integers, Ragged, Stream, random_stream

_SAMPLE_REQUESTS, _OPENING_REQUESTS = 20_000, 1_000
# With fewer, the run is mostly users who have yet to start or have already finished.
SESSIONS_A_USER = 5
# A prefix is common if this share of a file's sessions has it, and this many of them or half.
_COMMON_SHARE, _COMMON_SESSIONS = 0.01, 10

WITHOUT_END: dict[str, Any] = {"count": None, "duration": None, "warmup": None}

_HOUR_NS = 3_600 * NS_PER_S
# A plan holds a maximum or a window for at least an hour, or for this many requests if they come sooner.
_STRETCH_REQUESTS = 50_000
# A closed loop has no rate to count them by.
_CLOSED_LOOP_STRETCH_NS = _HOUR_NS // 4
_STRETCH_WARMUP_SHARE = 0.2


class Traffic:
    """The requests of a workload, recorded or generated, and the clients that send them."""

    def __init__(self, workload: Workload, recorded: Trace | None = None, *, is_prepared: bool = False) -> None:
        """`recorded` is the workload's file, if it has been read already."""
        self.workload = workload
        if recorded is None and workload.trace:
            recorded = base_trace(workload)
        if recorded is not None and not is_prepared:
            recorded = with_calls(with_reuse(recorded, workload), workload)
        self.recorded = recorded
        self._stream = TrafficGenerator(workload) if recorded is None else None
        # Whether calls wait for one another.
        self.has_calls = self._stream.has_calls if self._stream else recorded is not None and recorded.calls is not None
        # Without arrival times, requests are all there from the start, or sent by a closed loop.
        self._timed = (workload.trace is not None or workload.rate is not None) and workload.users is None
        self.closed_loop = not self._timed and bool(workload.concurrency or workload.users)
        # In a closed loop or a session, only the simulation can tell when requests arrive.
        self.arrivals_known = not (self.closed_loop or self.has_calls)
        self.steady = not (workload.trace or workload.count or workload.duration)
        # Only the simulation can tell how many requests these runs need.
        self.endless = self.steady or (self.closed_loop and workload.count is None and workload.trace is None)
        self.warmup_ns = None if workload.warmup is None else parse_duration_ns(workload.warmup)

    def varied(self, **changes: object) -> "Traffic":
        """Return this traffic with other settings, such as its rate, scale, seed or cap."""
        return type(self)(replace(self.workload, **changes), self.recorded, is_prepared=True)

    def without_end(self, span_ns: tuple[int, int] | None = None) -> "Traffic | None":
        """Return the steady load that generated arrivals stand for: under hourly rates, the highest in `span_ns`."""
        workload, recorded = self.workload, self.recorded
        if recorded is not None:
            if workload.arrival_rate is None or workload.one_off or self.closed_loop:
                return None
            return _RedrawnTraffic(replace(workload, warmup=None), _standing_alone(recorded), is_prepared=True)
        if self.steady or not is_lasting(workload):
            return None
        if workload.hourly_rates is None or workload.rate is None:
            return self.varied(**WITHOUT_END)
        rates = np.array(parse_hourly_rates(workload.hourly_rates))
        hour_ns = _HOUR_NS / workload.time_scale
        start_ns, end_ns = span_ns or (0, int(self.trace.arrival_ns[-1]) + 1)
        peak = rates[np.arange(int(start_ns // hour_ns), math.ceil(end_ns / hour_ns)) % len(rates)].max()
        rate = float(peak * workload.rate / rates.mean())
        return self.varied(**WITHOUT_END, hourly_rates=None, rate=rate) if rate else None

    def scaled(self, factor: float) -> "Traffic":
        # It is rounded as the user would type it, so that a replay with that --load-scale gets the same requests.
        return self if factor == 1 else self.varied(load_scale=round(self.workload.load_scale * factor, 9))

    @cached_property
    def trace(self) -> Trace:
        """Every request, or the first ones of an endless stream."""
        workload = self.workload
        if self.recorded is not None:
            return self._for_users(self.recorded) if workload.users else scale_trace(self.recorded, workload)
        if self.endless:
            return self.stream().take_about(_SAMPLE_REQUESTS)
        if not self._timed and workload.count is not None:
            count = max(1, round(workload.count * workload.load_scale))
            workload = replace(workload, count=count, duration=None)
        return finite_trace(workload)

    @cached_property
    def opening(self) -> Trace:
        """At least the first few hundred requests, which for a steady state take less time to draw than `trace`."""
        return self.stream().take_about(_OPENING_REQUESTS) if self.steady else self.trace

    def _for_users(self, recorded: Trace) -> Trace:
        sessions = len(np.unique(recorded.labels["session"].codes))
        copies = max(1.0, SESSIONS_A_USER * (self.clients or 1) / sessions)
        trace = scale_trace(recorded, replace(self.workload, users=None, load_scale=copies, time_scale=1.0))
        note = (
            f"The trace's {format_count(sessions, 'session')} copied, so that each user runs about {SESSIONS_A_USER}."
        )
        trace = replace_fields(trace, notes=(*recorded.notes, note)) if copies > 1 else trace
        return scale_trace(trace, replace(self.workload, users=None, load_scale=1.0))

    @property
    def span_ns(self) -> tuple[int, int] | None:
        """The time that an hourly profile covers, which may begin or end with nothing arriving."""
        workload = self.workload
        if workload.hourly_rates is None or workload.duration is None or workload.count is not None:
            return None
        return 0, round(parse_duration_ns(workload.duration) / workload.time_scale)

    def stream(self) -> "TrafficGenerator | _Redrawn":
        return TrafficGenerator(self.workload)

    @cached_property
    def sample(self) -> Trace:
        """A trace with the columns and label names of this traffic, except for the names of its sessions."""
        return self.recorded if self.recorded is not None else TrafficGenerator(self.workload).take(1)

    @cached_property
    def longest_request_tokens(self) -> int:
        if self._stream is not None:
            return self._stream.longest_request_tokens
        return int((self.sample.prompt_tokens + self.sample.output_tokens).max())

    def length_needed(self, context_tokens: int) -> int:
        """Return the least --max-model-len that refuses or cuts nothing that a model with this context could take."""
        if self._stream is not None or self.longest_request_tokens <= context_tokens:
            return min(self.longest_request_tokens, context_tokens)
        prompts = self.sample.prompt_tokens
        return min(int((prompts + self.sample.output_tokens)[prompts < context_tokens].max(initial=1)), context_tokens)

    def names(self, label: str) -> tuple[str, ...]:
        """List the names of the classes or of the tenants."""
        column = self.sample.labels.get(label)
        return () if column is None else column.names

    @property
    def calls_per_session(self) -> float:
        """The mean for generated traffic, whose rate and count are in sessions. It is 1 for a log."""
        return 1.0 if self._stream is None else self._stream.calls_per_session

    @property
    def rate_per_s(self) -> float | None:
        """The mean rate offered, in sessions where generated traffic has them. Without arrival times it is None."""
        workload = self.workload
        if workload.rate is not None:
            return workload.rate * workload.load_scale * workload.time_scale
        span_ns = int(self.trace.arrival_ns[-1] - self.trace.arrival_ns[0]) if self._timed else 0
        return len(self.trace) * NS_PER_S / span_ns if span_ns else None

    @property
    def thinks(self) -> bool:
        if self._stream is not None:
            return self._stream.session_think_ns > 0
        return self.sample.calls is not None and bool(self.sample.calls.think_ns.any())

    @property
    def clients(self) -> int | None:
        """The users of a closed loop, or else the limit on requests in flight."""
        workload = self.workload
        if self.closed_loop:
            return scaled_clients(workload.users or workload.concurrency or 1, workload.load_scale)
        return workload.concurrency

    def drive(self, spec: FleetSpec) -> FleetSpec:
        """Put this traffic's clients before a fleet."""
        workload = self.workload
        duration = workload.duration if self.closed_loop and workload.trace is None else None
        spec = replace_fields(spec, send_until_ns=None if duration is None else parse_duration_ns(duration))
        if not (self.closed_loop and self.has_calls):
            return replace_fields(spec, max_in_flight=self.clients or UNLIMITED, closed_loop=self.closed_loop)
        in_flight = workload.concurrency if workload.users else None
        return replace_fields(spec, users=self.clients, ramp_ns=self._ramp_ns, max_in_flight=in_flight or UNLIMITED)

    @cached_property
    def _ramp_ns(self) -> int:
        """The mean time that a session spends thinking, along its longest chain of calls."""
        if self._stream is not None:
            return round(self._stream.session_think_ns)
        assert self.sample.calls is not None
        trace = session_by_session(self.sample, self.sample.calls)
        last_ns = np.zeros(len(trace.labels["session"].names))
        thought_ns = earliest_arrivals_ns(trace, np.zeros(len(trace), np.int64)) - session_starts_ns(trace)
        np.maximum.at(last_ns, trace.labels["session"].codes, thought_ns)
        return int(last_ns.sum() / len(np.unique(trace.labels["session"].codes)) / self.workload.time_scale)


def _standing_alone(rows: Trace) -> Trace:
    """Make rows that can be drawn in any order. Each finds cached all that one before it in the file had."""
    labels = {name: column for name, column in rows.labels.items() if name != "session"}
    if rows.prefixes is None:
        return replace_fields(rows, labels=labels, calls=None)
    seen = seen_tokens(rows.prefixes)
    common = _common_prefixes(rows, rows.prefixes, seen)
    return replace_fields(rows, labels=labels, calls=None, prefixes=common, cached_tokens=seen.astype(np.int32))


def _common_prefixes(trace: Trace, prefixes: Ragged, seen: Integers) -> Ragged | None:
    """Keep the prefixes, such as system prompts, that requests in flight are likely to hold in the same blocks.

    The others would be shared only because one row was drawn twice.
    """
    (runs, ends), rows, codes = prefixes.values.T, prefixes.rows, session_codes(trace)
    # A row with no session counts as one of its own.
    sessions = np.arange(len(trace)) if codes is None else np.where(codes < 0, -1 - np.arange(len(trace)), codes)
    names, sessions = np.unique(sessions, return_inverse=True)
    _, runs = np.unique(runs, return_inverse=True)
    holders = np.bincount(np.unique(runs * len(names) + sessions[rows]) // len(names))
    least = max(_COMMON_SHARE * len(names), min(_COMMON_SESSIONS, len(names) / 2), 2)
    kept = (holders[runs] >= least) & (ends <= seen[rows])
    return (
        Ragged.of_lengths(np.bincount(rows[kept], minlength=len(trace)), prefixes.values[kept]) if kept.any() else None
    )


class _Redrawn:
    """An endless stream of a file's rows, drawn at random, with Poisson arrivals."""

    def __init__(self, workload: Workload, rows: Trace) -> None:
        self._clock = ArrivalClock(replace(workload, rate=workload.arrival_rate))
        self._random = random_stream(workload.seed, Stream.PROMPTS)
        self._rows = replace_fields(rows, input_row=None)

    def take_about(self, requests: int) -> Trace:
        drawn = self._rows.take((self._random.random(requests) * len(self._rows)).astype(np.int64))
        return replace_fields(drawn, arrival_ns=self._clock.take_ns(requests).astype(np.int64))


class _RedrawnTraffic(Traffic):
    """The steady state of a file that has only lengths."""

    def __init__(self, workload: Workload, recorded: Trace | None = None, *, is_prepared: bool = False) -> None:
        super().__init__(workload, recorded, is_prepared=is_prepared)
        self.steady = self.endless = True

    def stream(self) -> _Redrawn:
        return _Redrawn(self.workload, self.sample)

    @cached_property
    def trace(self) -> Trace:
        return self.stream().take_about(_SAMPLE_REQUESTS)


def for_the_long_run(scenario: Scenario) -> Scenario:
    """Turn a scenario into the question that a plan answers, whatever --duration or --count cut out of its load.

    Applying this twice changes nothing more.
    """
    workload = scenario.workload
    if workload.one_off and not (workload.trace or workload.count or workload.duration):
        raise InputError("--one-off traffic needs an end. Give --count or --duration.")
    if not is_lasting(workload):
        return scenario
    if workload.hourly_rates is not None:
        cycle_ns = len(parse_hourly_rates(workload.hourly_rates)) * _HOUR_NS
        changes = _stretched(workload, cycle_ns)
    elif scenario.scaling.by is not None:
        return scenario
    elif has_worst_case(scenario.slo):
        # The worst case worsens the longer one looks, so these keep an end. The long run is then checked beside it.
        rate = workload.rate and workload.rate * workload.load_scale
        least_ns = min(_HOUR_NS, round(_STRETCH_REQUESTS / rate) * NS_PER_S) if rate else _CLOSED_LOOP_STRETCH_NS
        changes = _stretched(workload, max(least_ns, NS_PER_S))
        warmup_ns = _STRETCH_WARMUP_SHARE * parse_duration_ns(changes["duration"]) / workload.time_scale
        changes["warmup"] = workload.warmup or format_time(round(warmup_ns))
    else:
        changes = WITHOUT_END if workload.count or workload.duration else {}
    return changed(scenario, {f"workload.{name}": value for name, value in changes.items()})


def is_lasting(workload: Workload) -> bool:
    """Say whether the traffic is generated to go on. Requests that are all there at once are a batch, however named."""
    has_pace = workload.rate or workload.concurrency or workload.users
    return bool(has_pace and workload.trace is None and not workload.one_off)


def has_worst_case(slo: Slo) -> bool:
    return slo.window is not None or any(parse_limit(text).percentile == 100 for text in slo.limits)


def _stretched(workload: Workload, least_ns: int) -> dict[str, Any]:
    given_ns = [parse_duration_ns(workload.duration)] if workload.duration else []
    if workload.count and workload.rate:
        given_ns.append(round(workload.count / workload.rate) * NS_PER_S)
    if workload.count is None and min(given_ns, default=0) >= least_ns:
        return {"duration": workload.duration}
    return {"count": None, "duration": format_time(max(least_ns, min(given_ns, default=0)))}
