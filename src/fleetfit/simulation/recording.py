"""A replay run again with its timeline on: its curves over time, where its requests waited, and a trace for Perfetto.

Runs are deterministic, so the second run is the very same replay. Field names are the JSON keys of `--timeline`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.analysis.intervals import quantile
from fleetfit.analysis.run_log import Measurement, RunLog
from fleetfit.analysis.verdicts import WorstWindow
from fleetfit.engine import UNLIMITED, PoolSpec
from fleetfit.engine.timeline import BUCKETS, DELAY_COLUMNS, FIRST_QUEUE, MOVING, RUNNING, PoolTrack, Timeline
from fleetfit.errors import InputError
from fleetfit.simulation.replay import worst_five_minutes
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.results import ReplayResult, plain
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_MS, NS_PER_S, parse_duration_ns
from fleetfit.workload.trace import Floats

# Memory this full has no room for a further request of any size to speak of.
SATURATED_SHARE = 0.95
_DECIMALS = 4

_POINTS_PER_NINE = 20
_MAX_NINES = 4
# Each window divides five minutes, or is a multiple of them.
_WINDOWS_S = (0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 30, 60, 150, 300, 600, 1800, 3600)
_MAX_WINDOWS = 80
_MIN_WINDOWS = 12
_REQUESTS_PER_WINDOW = 200
_WINDOW_STATISTICS = {"p50": 50, "p90": 90, "p99": 99, "max": 100}

PHASES = ("queue", "prefill", "transfer", "decode", "preempted")
# These are the stretches of a request's life, in order, with their phases. A pause lies within the stretch before it.
STRETCHES = {
    "before_prefill": "queue",
    "prefill": "prefill",
    "prefill_paused": "preempted",
    "before_transfer": "queue",
    "transfer": "transfer",
    "before_decode": "queue",
    "first_step": "decode",
    "decode": "decode",
    "decode_paused": "preempted",
}
_AFTER_FIRST_TOKEN = ("decode", "decode_paused")
_SLOWEST_SHARE = 0.01
_CHUNK_ROWS = 1 << 20


class Level(Struct, frozen=True, kw_only=True):
    """For each bucket, the mean over its time and the highest value that it held."""

    mean: list[float]
    peak: list[float]


class Lane(Level, frozen=True, kw_only=True):
    """The requests on one replica. In a large pool, a lane has the mean and the peak of several neighbours."""

    first_replica: int
    replicas: int


class PoolSeries(Struct, frozen=True, kw_only=True):
    """The series of one pool. Counts are those of the whole pool."""

    replicas: int
    # For each bucket, the mean number of replicas that serve or drain.
    replicas_up: list[float]
    running: Level
    # These two count the requests that are not running: in all, and by where they are.
    held_up: Level
    queues: dict[str, Level]
    # This is per replica. The mean is over those that are up, and the peak is the fullest replica's.
    kv_tokens: Level
    kv_limit_tokens: int | None
    swapped_out_tokens: list[int]
    swapped_in_tokens: list[int]
    load: list[Lane]

    def saturated(self) -> list[bool]:
        limit = SATURATED_SHARE * (self.kv_limit_tokens or UNLIMITED)
        return [tokens >= limit for tokens in self.kv_tokens.peak]


class TimeSeries(Struct, frozen=True, kw_only=True):
    """Bucket `i` starts `start_s + i * bucket_s` after the first arrival. The last ends at `end_s`."""

    start_s: float
    bucket_s: float
    end_s: float
    arrivals: list[int]
    completions: list[int]
    # A rejection is counted at the time of the request's first arrival.
    rejections: list[int]
    preemptions: list[int]
    pools: dict[str, PoolSeries]

    def saturated(self) -> list[bool]:
        """Mark the buckets in which a replica's KV cache was nearly full, or a request was preempted."""
        columns = [pool.saturated() for pool in self.pools.values()]
        return [any(flags) for flags in zip(self.preemptions, *columns, strict=True)]


class Tail(Struct, frozen=True, kw_only=True):
    """A latency against its percentile. Points are evenly spaced in nines: P90 is one, and P99 is two."""

    nines: list[float]
    values_ms: list[float]


class LatencyWindows(Struct, frozen=True, kw_only=True):
    """Measured requests by time of arrival. Window `i` starts `start_s + i * window_s` after the first arrival."""

    start_s: float
    window_s: float
    # The keys are the metric and then the statistic. A window with no sample has None.
    values_ms: dict[str, dict[str, list[float | None]]]


class Breakdown(Struct, frozen=True, kw_only=True):
    """The mean of one latency over some requests, by phase."""

    requests: int
    phases_ms: dict[str, float]


@dataclass(frozen=True)
class Recording:
    """One recorded run. Where there are several seeds, it is the first."""

    measurement: Measurement
    pools: dict[str, PoolSpec]
    worst_five_minutes: dict[str, WorstWindow]
    at_least_bucket_s: float = 0

    @cached_property
    def series(self) -> TimeSeries:
        return time_series(self.measurement.log, self.pools, self.at_least_bucket_s)

    @cached_property
    def windows(self) -> LatencyWindows:
        return latency_windows(self.measurement)

    @cached_property
    def phases(self) -> dict[str, dict[str, Breakdown]]:
        return breakdowns(self.measurement)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--timeline` writes."""
        return {**plain(self.series), "latency": plain(self.windows), "phases": plain(self.phases)}


def record(result: ReplayResult, simulator: Simulator) -> Recording:
    """Run a result's fleet again. `simulator` must have the result's traffic and SLO."""
    fleet = resolve_fleet(result.scenario, simulator.traffic)
    simulator = simulator.capped(result.scenario.workload.max_requests)
    recorder = replace(simulator, progress=lambda line: simulator.progress(f"recording: {line}"))
    outcome = recorder.run(replace(fleet.spec, records_timeline=True))
    worst = worst_five_minutes(outcome, simulator.target.limits)
    return Recording(outcome.measurement, {pool.role: pool.spec for pool in fleet.pools}, worst)


def on_one_axis(recordings: Sequence[Recording]) -> list[Recording]:
    bucket_s = max(recording.series.bucket_s for recording in recordings)
    return [replace(recording, at_least_bucket_s=bucket_s) for recording in recordings]


# Queues and memory over time


def time_series(log: RunLog, pools: dict[str, PoolSpec], at_least_bucket_s: float = 0) -> TimeSeries:
    """Read a recorded run. To share the time axis of another series, give its bucket as `at_least_bucket_s`."""
    assert log.timeline is not None, "the run was not recorded"
    reader = _Reader(log.timeline, at_least_bucket_s, log.warming_ns)
    first_ns = int(log.arrival_ns.min())
    return TimeSeries(
        start_s=max(reader.start_ns - first_ns, 0) / NS_PER_S,
        bucket_s=reader.bucket_ns / NS_PER_S,
        end_s=max(reader.end_ns - first_ns, 0) / NS_PER_S,
        arrivals=reader.histogram(log.arrival_ns),
        completions=reader.histogram(log.end_ns[log.served]),
        rejections=reader.histogram(log.arrival_ns[~log.served]),
        preemptions=reader.totals(log.timeline.preemptions),
        pools={
            name: _pool(reader, track, spec, counts)
            for (name, spec), track, counts in zip(pools.items(), log.timeline.pools, log.replica_counts, strict=True)
        },
    )


class _Reader:
    """Reads the engine's buckets, joined to the length that is wanted."""

    def __init__(self, timeline: Timeline, at_least_bucket_s: float, warming_ns: int) -> None:
        timeline.flush()
        self._buckets = timeline.buckets
        recorded_ns = int(timeline.buckets.bucket_ns)
        self._merged = max(1, round(at_least_bucket_s * NS_PER_S / recorded_ns))
        self.bucket_ns = recorded_ns * self._merged
        first_ns = int(timeline.buckets.start_ns) - warming_ns
        self._skipped = min(max(0, -first_ns // recorded_ns), BUCKETS - 1)
        self.start_ns, self.end_ns = first_ns + self._skipped * recorded_ns, int(timeline.now_ns) - warming_ns
        self._count = max(1, -(-(self.end_ns - self.start_ns) // self.bucket_ns))
        starts_ns = self.start_ns + np.arange(self._count) * self.bucket_ns
        self._lengths_ns = np.clip(self.end_ns - starts_ns, 1, self.bucket_ns)

    def level(self, series: int, *, gauges: int | Floats = 1, unit: int = 1) -> Level:
        mean = self._joined(np.add, self._buckets.sums(series)) / self._lengths_ns / gauges
        peak = self._joined(np.maximum, self._buckets.peaks(series))
        return Level(mean=(mean * unit).round(_DECIMALS).tolist(), peak=(peak * unit).round().astype(int).tolist())

    def replicas_up(self, counts: Sequence[tuple[int, int, int]]) -> Floats:
        """Average a pool's replicas over each bucket. One that stops serving is up for as long as it is paid for."""
        up = [counts[0][2]]
        for (_, paid_before, _), (_, paid, serving) in pairwise(counts):
            up.append(max(serving, up[-1] + min(paid - paid_before, 0)))
        edges_ns = np.append(0, np.cumsum(self._lengths_ns))
        times_ns = np.clip([0, *(at_ns - self.start_ns for at_ns, _, _ in counts[1:]), edges_ns[-1]], 0, edges_ns[-1])
        so_far = np.append(0, np.cumsum(np.diff(times_ns) * np.array(up, np.float64)))
        return np.asarray(np.diff(np.interp(edges_ns, times_ns, so_far)) / self._lengths_ns).round(9)

    def totals(self, series: int) -> list[int]:
        return [round(total) for total in self._joined(np.add, self._buckets.sums(series))]

    def histogram(self, times_ns: NDArray[np.int64]) -> list[int]:
        buckets = np.clip((times_ns - self.start_ns) // self.bucket_ns, 0, self._count - 1)
        return [int(count) for count in np.bincount(buckets, minlength=self._count)]

    def _joined(self, join: np.ufunc, values: Sequence[float]) -> Floats:
        """Join neighbouring buckets. The last also takes what happened at the very end of the run."""
        firsts = np.arange(self._skipped, BUCKETS, self._merged)
        return np.asarray(join.reduceat(np.array(values), firsts[: self._count]))


def _pool(reader: _Reader, track: PoolTrack, spec: PoolSpec, counts: Sequence[tuple[int, int, int]]) -> PoolSeries:
    up = reader.replicas_up(counts)
    names = [f"level_{level + 1}" for level in range(track.levels)] or ["waiting", "paused"]
    queues = {
        "router": track.at_router,
        **dict(zip(names, track.states[FIRST_QUEUE:], strict=True)),
        "moving": track.states[MOVING],
    }
    lanes = []
    for series, first in zip(track.lanes, range(0, spec.most_replicas, track.replicas_per_lane), strict=True):
        replicas = min(track.replicas_per_lane, spec.most_replicas - first)
        load = reader.level(series, gauges=replicas)
        lanes.append(Lane(mean=load.mean, peak=load.peak, first_replica=first, replicas=replicas))
    return PoolSeries(
        replicas=spec.most_replicas,
        replicas_up=up.round(_DECIMALS).tolist(),
        running=reader.level(track.states[RUNNING].series),
        held_up=reader.level(track.held_up.series),
        queues={name: reader.level(gauge.series) for name, gauge in queues.items()},
        kv_tokens=reader.level(track.kv_blocks, gauges=np.where(up > 0, up, 1), unit=spec.block_size),
        kv_limit_tokens=spec.dp * spec.blocks * spec.block_size if spec.blocks < UNLIMITED else None,
        swapped_out_tokens=reader.totals(track.swapped_out_tokens),
        swapped_in_tokens=reader.totals(track.swapped_in_tokens),
        load=lanes,
    )


# Latencies, and where they were spent


def tail(measurement: Measurement, metric: str, class_name: str | None = None) -> Tail | None:
    samples = measurement.samples(metric, class_name)
    if samples.count == 0:
        return None
    points = math.floor(min(max(math.log10(samples.count), 1), _MAX_NINES) * _POINTS_PER_NINE)
    nines = [point / _POINTS_PER_NINE for point in range(points + 1)]
    return Tail(nines=nines, values_ms=[quantile(samples, 1 - 10**-nine) / NS_PER_MS for nine in nines])


def latency_windows(measurement: Measurement) -> LatencyWindows:
    log, arrival_ns = measurement.log, measurement.arrival_ns
    order = np.argsort(arrival_ns, kind="stable")
    since_first_ns = arrival_ns[order] - arrival_ns.min()
    wanted = min(max(len(order) / _REQUESTS_PER_WINDOW, _MIN_WINDOWS), _MAX_WINDOWS)
    shortest_s = int(since_first_ns[-1]) / NS_PER_S / wanted
    window_s = next((length for length in _WINDOWS_S if length >= shortest_s), math.ceil(shortest_s / 3600) * 3600)
    window_ns = round(window_s * NS_PER_S)
    edges = np.searchsorted(since_first_ns, np.arange(window_ns, since_first_ns[-1] + 1, window_ns))
    values_ms = {}
    for metric in ("ttft", "tpot", "e2e"):
        windows = np.split(log.latency_ns(metric, measurement.rows)[order] / NS_PER_MS, edges)
        rows = [_statistics(window[~np.isnan(window)]) for window in windows]
        values_ms[metric] = {name: [row[column] for row in rows] for column, name in enumerate(_WINDOW_STATISTICS)}
    start_s = int(arrival_ns.min() - log.arrival_ns.min()) / NS_PER_S
    return LatencyWindows(start_s=start_s, window_s=window_s, values_ms=values_ms)


def _statistics(values: np.ndarray) -> list[float | None]:
    if len(values) == 0:
        return [None] * len(_WINDOW_STATISTICS)
    return [float(value) for value in np.percentile(values, list(_WINDOW_STATISTICS.values()))]


def stretches_ns(log: RunLog, rows: NDArray[np.int64]) -> dict[str, Floats]:
    """Split the end-to-end times of these served requests, which are in rising order, into `STRETCHES`."""
    assert log.timeline is not None, "the run was not recorded"
    delayed = np.array(log.timeline.phases.rows, copy=False) - log.warming_requests
    recorded = np.array(log.timeline.phases.delays_ns, copy=False).reshape(-1, len(DELAY_COLUMNS))
    nearby = np.flatnonzero((delayed >= rows[0]) & (delayed <= rows[-1]))
    positions = np.searchsorted(rows, delayed[nearby])
    found = rows[positions] == delayed[nearby]
    delays = np.zeros((len(rows), len(DELAY_COLUMNS)))
    delays[positions[found]] = recorded[nearby[found]]
    spans = dict(zip(DELAY_COLUMNS, delays.T, strict=True))
    started_ns, first_token_ns = log.started_ns[rows], log.first_token_ns[rows]
    spans["before_prefill"] = (started_ns - log.arrival_ns[rows]).astype(np.float64)
    spans["prefill"] = np.maximum(first_token_ns - started_ns - delays.sum(axis=1) + spans["decode_paused"], 0)
    spans["decode"] = np.maximum(log.end_ns[rows] - first_token_ns - spans["decode_paused"], 0)
    return {name: spans[name] for name in STRETCHES}


def breakdowns(measurement: Measurement) -> dict[str, dict[str, Breakdown]]:
    """Break down `ttft` and `e2e`, for `all` the served requests and for the `slowest` hundredth of them."""
    log = measurement.log
    rows = measurement.rows.start + np.flatnonzero(log.served[measurement.rows])
    if len(rows) == 0:
        return {}
    count = math.ceil(_SLOWEST_SHARE * len(rows))
    everyone = _mean_stretches_ms(log, rows)
    found = {}
    for metric in ("ttft", "e2e"):
        slowest = np.sort(rows[np.argpartition(log.latency_ns(metric, rows), -count)[-count:]])
        found[metric] = {
            "slowest": _by_phase(_mean_stretches_ms(log, slowest), count, metric),
            "all": _by_phase(everyone, len(rows), metric),
        }
    return found


def _mean_stretches_ms(log: RunLog, rows: NDArray[np.int64]) -> dict[str, float]:
    means = dict.fromkeys(STRETCHES, 0.0)
    for start in range(0, len(rows), _CHUNK_ROWS):
        for name, spans_ns in stretches_ns(log, rows[start : start + _CHUNK_ROWS]).items():
            means[name] += float(spans_ns.sum()) / len(rows) / NS_PER_MS
    return means


def _by_phase(stretches_ms: dict[str, float], requests: int, metric: str) -> Breakdown:
    phases_ms = dict.fromkeys(PHASES, 0.0)
    for name, phase in STRETCHES.items():
        if metric == "e2e" or name not in _AFTER_FIRST_TOKEN:
            phases_ms[phase] += stretches_ms[name]
    return Breakdown(requests=requests, phases_ms=phases_ms)


# The trace for Perfetto or chrome://tracing

Event = dict[str, Any]
Window = tuple[int, int]

_DEFAULT_REQUESTS = 1_000
_MAX_REQUESTS = 100_000
_NS_PER_US = 1_000
# Each replica is a process, numbered after these two.
_FLEET_PID, _REJECTED_PID, _FIRST_REPLICA_PID = 1, 2, 3


def parse_window(text: str) -> Window:
    """Read FROM..TO as nanoseconds after the first arrival."""
    start, dots, end = text.partition("..")
    try:
        if not dots:
            raise InputError("write it as FROM..TO, such as 10m..11m.")
        window = parse_duration_ns(start), parse_duration_ns(end)
        if window[1] <= window[0]:
            raise InputError("it must end after it starts.")
    except InputError as error:
        raise InputError(f"--perfetto-window {text}: {error}") from None
    return window


def perfetto_trace(recording: Recording, window: Window | None) -> dict[str, Any]:
    """Write a window's requests in the Trace Event format. The default is around the one with the longest TTFT."""
    log = recording.measurement.log
    rows = _around_the_slowest(recording) if window is None else _within(log, window)
    origin_ns = int(log.arrival_ns.min())
    from_s, until_s = (
        (int(time_ns) - origin_ns) / NS_PER_S
        for time_ns in (log.arrival_ns[rows].min(), max(log.arrival_ns[rows].max(), log.end_ns[rows].max()))
    )
    events = [*_counters(recording, from_s, until_s), *_requests(log, rows, origin_ns)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _around_the_slowest(recording: Recording) -> NDArray[np.int64]:
    log, measured = recording.measurement.log, recording.measurement.rows
    slowest = measured.start + int(np.nan_to_num(log.latency_ns("ttft", measured)).argmax())
    start = max(0, min(slowest - _DEFAULT_REQUESTS // 2, len(log) - _DEFAULT_REQUESTS))
    return np.arange(start, min(len(log), start + _DEFAULT_REQUESTS))


def _within(log: RunLog, window: Window) -> NDArray[np.int64]:
    since_first_ns = log.arrival_ns - log.arrival_ns.min()
    rows = np.flatnonzero((since_first_ns >= window[0]) & (since_first_ns < window[1]))
    if len(rows) == 0:
        span_s = since_first_ns.max() / NS_PER_S
        raise InputError(f"no request arrives in --perfetto-window. Choose one within the first {span_s:,.1f} s.")
    if len(rows) > _MAX_REQUESTS:
        raise InputError(f"--perfetto-window holds {len(rows):,} requests. Narrow it to {_MAX_REQUESTS:,} or fewer.")
    return rows


def _counters(recording: Recording, from_s: float, until_s: float) -> Iterator[Event]:
    series = recording.series
    yield _naming("process_name", "fleet", _FLEET_PID)
    for bucket in range(len(series.arrivals)):
        start_s = series.start_s + bucket * series.bucket_s
        for name, pool in series.pools.items() if from_s - series.bucket_s < start_s <= until_s else ():
            for title, level in (("requests held up", pool.held_up), ("KV tokens, fullest replica", pool.kv_tokens)):
                arguments = {"peak": level.peak[bucket]}
                yield {"ph": "C", "name": f"{name}: {title}", "pid": _FLEET_PID, "ts": start_s * 1e6, "args": arguments}


def _requests(log: RunLog, rows: NDArray[np.int64], origin_ns: int) -> Iterator[Event]:
    served = rows[log.served[rows]]
    for replica in np.unique(log.replica[served]).tolist():
        yield _naming("process_name", f"replica {replica}", _FIRST_REPLICA_PID + replica)
    if len(served) < len(rows):
        yield _naming("process_name", "rejected", _REJECTED_PID)
    spans_ns = stretches_ns(log, served) if len(served) else {}
    # Perfetto takes a thread whose number is a process's for that process's main thread.
    first_tid = _FIRST_REPLICA_PID + int(log.replica.max()) + 1
    for row in rows.tolist():
        pid = _FIRST_REPLICA_PID + int(log.replica[row]) if log.served[row] else _REJECTED_PID
        track = {"pid": pid, "tid": first_tid + row, "args": _facts(log, row)}
        arrival_ns = int(log.arrival_ns[row]) - origin_ns
        yield _naming("thread_name", f"request {row}", pid, first_tid + row)
        if not log.served[row]:
            yield {"ph": "i", "name": "rejected", "ts": arrival_ns / _NS_PER_US, **track}
            continue
        position = int(np.searchsorted(served, row))
        own_ns = {name: round(float(column[position])) for name, column in spans_ns.items()}
        yield from _slices(own_ns, arrival_ns, int(log.end_ns[row]) - origin_ns, track)


def _slices(spans_ns: dict[str, int], start_ns: int, end_ns: int, track: Event) -> Iterator[Event]:
    """Pauses are known only in total, so they are part of the slice that they interrupted."""
    spans_ns["decode"] += spans_ns.pop("first_step")
    paused_ns = {name: spans_ns.pop(f"{name}_paused") for name in ("prefill", "decode")}
    for name, span_ns in spans_ns.items():
        until_ns = min(start_ns + span_ns + paused_ns.get(name, 0), end_ns)
        if until_ns > start_ns:
            arguments = track["args"] | ({"preempted_ms": paused_ns[name] / NS_PER_MS} if paused_ns.get(name) else {})
            times = {"ts": start_ns / _NS_PER_US, "dur": (until_ns - start_ns) / _NS_PER_US}
            yield {"ph": "X", "name": STRETCHES[name], **times, **track, "args": arguments}
        start_ns = until_ns


def _facts(log: RunLog, row: int) -> dict[str, Any]:
    return {
        "prompt_tokens": int(log.trace.prompt_tokens[row]),
        "output_tokens": int(log.generated_tokens[row]),
        "preemptions": int(log.preemptions[row]),
        **{name: labels.names[labels.codes[row]] for name, labels in log.trace.labels.items()},
    }


def _naming(kind: str, name: str, pid: int, tid: int = 0) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}
