"""Feeds a trace to the engine in chunks of columns, and gathers what it returns into a `RunLog`.

The runs at the end have the contention taken out: each request is alone, or one pool is.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from operator import sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.analysis.run_log import PENDING, GapLog, RunLog
from fleetfit.engine import UNLIMITED, Engine, FleetSpec, PoolSpec, StepCost
from fleetfit.engine.metrics import BUCKETS_PER_OCTAVE, GapHistograms
from fleetfit.errors import InputError
from fleetfit.units import NS_PER_S, PS_PER_NS
from fleetfit.workload import Trace, concatenate
from fleetfit.workload.sessions import earliest_arrivals_ns, parent_rows, session_by_session, session_codes

_CHUNK_REQUESTS = 8_192
# Progress, Ctrl-C and stopping rules get their turn this often.
_INSTANTS_PER_CALL = 16_384
_CELLS_PER_DOUBLING = 32

# The columns of the engine's records.
_COLUMN_TYPES: dict[str, type] = {
    "status": np.int8,
    "replica": np.int32,
    "started_ns": np.int64,
    "first_token_ns": np.int64,
    "end_ns": np.int64,
    "generated_tokens": np.int32,
    "max_gap_ns": np.int64,
    "preemptions": np.int32,
    "cached_tokens": np.int32,
    "attempts": np.int8,
    "reason": np.int8,
}

_PILOT_REQUESTS = 200
_TIMED_LENGTHS = 48


class Run:
    """One pass of an engine over a stream of requests.

    Token gaps are kept for each class in each cell of consecutive requests; `cell_edges` are their first rows.
    """

    def __init__(
        self,
        spec: FleetSpec,
        cell_edges: NDArray[np.int64],
        *,
        chunk_requests: int = _CHUNK_REQUESTS,
        instants_per_call: int = _INSTANTS_PER_CALL,
    ) -> None:
        self.engine = Engine(spec, cell_edges.tolist())
        self.ended = 0
        self._cell_edges = cell_edges
        self._chunk_requests = chunk_requests
        self._instants_per_call = instants_per_call
        self._classes = 1
        self._traces: list[Trace] = []
        # Calls that wait for one another are sent out of order. These are their rows among those fed.
        self._sent_rows: list[NDArray[np.int64]] = []
        self._spec, self._closed_loop = spec, spec.closed_loop
        # This is the run that warmed the caches. The engine counts its requests and its time, and the log does not.
        self._warming: RunLog | None = None
        self._first_row = self._start_ns = 0
        self._arrival_ns: NDArray[np.int64] = np.empty(0, np.int64)

    def __len__(self) -> int:
        """The requests fed so far."""
        return len(self._arrival_ns)

    def feed(self, trace: Trace) -> Iterator[NDArray[np.int64]]:
        """Run until the engine needs more requests. Now and then, yield the rows of those that just ended."""
        if trace.warming is not None and not self._traces:
            self._warm(trace.warming)
        if trace.calls is not None:
            trace = session_by_session(trace, trace.calls)
        if "class" in trace.labels:
            self._classes = len(trace.labels["class"].names)
        self._traces.append(trace)
        keeps_arrivals = len(self) == 0 and trace.calls is None and not self._closed_loop
        self._arrival_ns = trace.arrival_ns if keeps_arrivals else np.concatenate([self._arrival_ns, trace.arrival_ns])
        self.engine.records.add_rows(len(trace))
        for columns in _engine_chunks(trace, self._chunk_requests):
            if self.engine.clients.closed or self.engine.finished:
                return
            if self._start_ns:
                columns["arrival_ns"] = columns["arrival_ns"] + self._start_ns
            self.engine.clients.load(columns, self._classes)
            while not (self.engine.clients.starved or self.engine.finished):
                yield self._advance()

    def drain(self) -> Iterator[NDArray[np.int64]]:
        """Send no more than has been fed, and run until every request has ended."""
        self.engine.clients.close()
        while not self.engine.finished:
            yield self._advance()

    def log(self, *, with_gaps: bool = True) -> RunLog:
        """Return the run so far, in order of sending. Its columns are read-only, and fill in until the next `feed`."""
        if len(self._traces) > 1:
            self._traces = [concatenate(self._traces)]
        rows, pools = slice(self._first_row, self.engine.clients.sent), self.engine.pools
        # The requests that warmed the caches have the first cell of token gaps to themselves.
        cell_edges = self._cell_edges if self._warming is None else np.concatenate([[-1], self._cell_edges])
        columns: dict[str, Any] = {
            name: _array(getattr(self.engine.records, name), kind)[rows] for name, kind in _COLUMN_TYPES.items()
        }
        log = RunLog(
            trace=self._sent_trace(),
            replica_counts=tuple(list(pool.replica_counts) for pool in pools),
            gaps=_gap_log(self.engine.gaps if with_gaps else GapHistograms(), cell_edges, self._classes),
            busy_ns=tuple(pool.busy_ns(self.engine.now_ns) for pool in pools),
            swapped_out_tokens=tuple(pool.swapped_out_tokens() for pool in pools),
            swapped_in_tokens=tuple(pool.swapped_in_tokens() for pool in pools),
            clock_ns=self.engine.now_ns,
            timeline=self.engine.timeline,
            arrival_ns=self._arrival_ns[: self._sent],
            **columns,
        )
        return log if self._warming is None else _after(self._warming, log)

    def count_finished(self, log: RunLog) -> int:
        """Count the requests, from the first, that have ended with their whole sessions."""
        unfinished = log.status == PENDING
        if self._sent_rows:
            sessions = log.trace.labels["session"].codes
            calls = np.bincount(self._traces[0].labels["session"].codes)
            unfinished = (np.bincount(sessions[~unfinished], minlength=len(calls)) < calls)[sessions]
        return int(unfinished.argmax()) if unfinished.any() else len(log)

    @property
    def _sent(self) -> int:
        return int(self.engine.clients.sent) - self._first_row

    def _warm(self, requests: Trace) -> None:
        """Serve these requests to their end, and take over the engine that did."""
        spec = self._spec
        if spec.users or any(pool.scaling for pool in spec.pools):
            raise InputError("--warm-cache is not simulated with users who think, scaling or failures. Use --warmup.")
        if spec.send_until_ns is not None:
            lasts_ns = run_trace(replace(spec, send_until_ns=None), requests).clock_ns
            spec = replace(spec, send_until_ns=lasts_ns + spec.send_until_ns)
        run = Run(spec, np.concatenate([[0], len(requests) + self._cell_edges]))
        for _ in chain(run.feed(requests), run.drain()):
            pass
        self.engine, self._warming = run.engine, run.log(with_gaps=False)
        self._first_row, self._start_ns = len(requests), self._warming.clock_ns
        self.engine.finished = self.engine.clients.closed = False

    def _sent_trace(self) -> Trace:
        fed = self._traces[0]
        if not self._sent_rows:
            return fed.take(slice(self._sent))
        rows = np.concatenate(self._sent_rows)
        return fed.take(rows) if fed.input_row is not None else replace(fed.take(rows), input_row=rows)

    def _advance(self) -> NDArray[np.int64]:
        try:
            self.engine.run(self._instants_per_call)
        except OverflowError as error:
            raise InputError(
                f"too long to simulate: {error}. Check the units of --step-time and --kv-transfer, "
                "or set --max-num-batched-tokens."
            ) from None
        if (sessions := self.engine.clients.sessions) is not None:
            sent_rows, arrival_ns = _array(sessions.take_sent(), np.int64).reshape(-1, 2).T
            self._sent_rows.append(sent_rows.copy())
            self._arrival_ns[self._sent - len(sent_rows) : self._sent] = arrival_ns - self._start_ns
        ended: NDArray[np.int64] = _array(self.engine.records.take_ended(), np.int64)
        rows = ended[::2] - self._first_row
        if self._closed_loop:
            self._arrival_ns[rows] = ended[1::2] - self._start_ns
        self.ended += len(rows)
        return rows


def _after(warming: RunLog, log: RunLog) -> RunLog:
    """Take the warming's time and work out of the log of the run that followed it on the same engine."""
    start_ns = warming.clock_ns
    changes: dict[str, Any] = {}
    for name in ("started_ns", "first_token_ns", "end_ns"):
        changes[name] = np.where(getattr(log, name) < 0, -1, getattr(log, name) - start_ns)
    for name in ("busy_ns", "swapped_out_tokens", "swapped_in_tokens"):
        changes[name] = tuple(map(sub, getattr(log, name), getattr(warming, name)))
    return replace(log, clock_ns=log.clock_ns - start_ns, warming_requests=len(warming), warming_ns=start_ns, **changes)


def run_trace(spec: FleetSpec, trace: Trace, cell_edges: NDArray[np.int64] | None = None) -> RunLog:
    """Run a whole trace, with no statistics."""
    run = Run(spec, np.zeros(1, np.int64) if cell_edges is None else cell_edges)
    for _ in run.feed(trace):
        pass
    for _ in run.drain():
        pass
    return run.log()


def growing_cells() -> NDArray[np.int64]:
    """Return cell edges for a run of unknown length. Each cell is at most 1/32 of the requests before it."""
    steps = np.arange(_CELLS_PER_DOUBLING, 2 * _CELLS_PER_DOUBLING)
    return np.concatenate([np.arange(_CELLS_PER_DOUBLING), *(steps << doubling for doubling in range(23))])


def _gap_log(gaps: GapHistograms, cell_edges: NDArray[np.int64], classes: int) -> GapLog:
    cell, class_code = np.divmod(_array(gaps.page_groups, np.int64), classes)
    return GapLog(
        first_request=cell_edges[cell],
        class_code=class_code,
        octave=_array(gaps.page_octaves, np.int64).copy(),
        counts=_array(gaps.counts, np.int64).reshape(-1, BUCKETS_PER_OCTAVE).astype(np.float64),
        sums_ns=_array(gaps.sums_ps, np.float64).reshape(-1, BUCKETS_PER_OCTAVE) / PS_PER_NS,
    )


def _array(values: Any, kind: type) -> NDArray[Any]:
    return np.frombuffer(values, kind) if len(values) else np.empty(0, kind)


def _engine_chunks(trace: Trace, requests: int) -> Iterator[dict[str, NDArray[np.int64]]]:
    """Cut a trace into chunks of about this many requests. The calls of a session stay in one chunk."""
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


def run_alone(spec: FleetSpec, trace: Trace, cell_edges: NDArray[np.int64] | None = None) -> RunLog:
    """Serve the requests one after another, and then move each back to when it would have arrived."""
    # Enough replicas would keep every shared prefix somewhere.
    pools = tuple(
        replace(pool, replicas=1, scaling=None, blocks=pool.blocks if trace.prefixes is None else UNLIMITED)
        for pool in spec.pools
    )
    alone = FleetSpec(pools=pools, transfer=spec.transfer, front_end=spec.front_end, max_in_flight=1, closed_loop=True)
    if trace.calls is not None:
        trace = session_by_session(trace, trace.calls)
    log = run_trace(alone, replace(trace, calls=None), cell_edges)
    arrival_ns = trace.arrival_ns
    if trace.calls is not None:
        arrival_ns = earliest_arrivals_ns(trace, (log.end_ns - log.arrival_ns) * log.served)
    shift_ns = np.where(log.served, arrival_ns - log.arrival_ns, 0)
    times = {name: getattr(log, name) + shift_ns for name in ("started_ns", "first_token_ns", "end_ns")}
    log = replace(log, arrival_ns=arrival_ns, **times)
    return log if trace.calls is None else log.reordered(np.argsort(arrival_ns, kind="stable"))


def ttft_alone_ns(spec: FleetSpec, prompt_tokens: NDArray[np.int32]) -> NDArray[np.float64]:
    """Return each prompt's TTFT on an idle fleet with nothing cached. A few lengths are run, the rest interpolated."""
    longest = min(int(prompt_tokens.max()), *(pool.max_model_len - 1 for pool in spec.pools))
    lengths = np.unique(np.geomspace(1, max(longest, 1), _TIMED_LENGTHS).round().astype(np.int32))
    trace = Trace(
        arrival_ns=np.zeros(len(lengths), np.int64), prompt_tokens=lengths, output_tokens=np.ones_like(lengths)
    )
    return np.interp(prompt_tokens, lengths, run_alone(spec, trace).latency_ns("ttft"))


def with_free_prefill(pool: PoolSpec) -> FleetSpec:
    """Make a fleet in which this pool decodes, behind a prefill pool that takes no time."""
    return FleetSpec(pools=(PoolSpec(cost=StepCost(), role="prefill"), replace(pool, role="decode")))


def with_free_decode(pool: PoolSpec, step_ns: int = 0) -> FleetSpec:
    """Make a fleet in which this pool prefills, before a decode pool whose steps take this long at any load."""
    decode = PoolSpec(
        cost=StepCost(base_ps=step_ns * PS_PER_NS), role="decode", replicas=pool.replicas if step_ns else 1
    )
    return FleetSpec(pools=(replace(pool, role="prefill"), decode))


def typical_lifetimes(spec: FleetSpec, trace: Trace) -> tuple[float, float]:
    """Return the mean seconds that the first requests, and their sessions, take alone. A rejected one takes none."""
    pilot = run_alone(spec, trace.take(slice(_PILOT_REQUESTS)))
    request_s = float(np.nansum(pilot.latency_ns("e2e"))) / len(pilot) / NS_PER_S
    if trace.calls is None:
        return request_s, request_s
    times_ns, is_first = pilot.session_times
    return request_s, float(np.nan_to_num(times_ns[is_first], posinf=0).mean()) / NS_PER_S
