"""A run's timeline in users' units. Field names are the JSON keys."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.samples import Floats
from fleetfit.engine import UNLIMITED, PoolSpec
from fleetfit.engine.recording.gauges import BUCKETS
from fleetfit.engine.recording.timeline import FIRST_QUEUE, MOVING, RUNNING, PoolTrack, Timeline
from fleetfit.units import NS_PER_S

# Memory this full has no room for a further request of any size to speak of.
SATURATED_SHARE = 0.95
_DECIMALS = 4


class Level(Struct, frozen=True, kw_only=True):
    """For each bucket, the mean over its time and the highest value that it held."""

    mean: list[float]
    peak: list[float]


class Lane(Level, frozen=True, kw_only=True):
    """The requests on one replica. In a large pool: the mean and the highest of several neighbours."""

    first_replica: int
    replicas: int


class PoolSeries(Struct, frozen=True, kw_only=True):
    """Counts are those of the whole pool."""

    replicas: int
    running: Level
    # The requests that are not running: in all, and by where they are.
    held_up: Level
    queues: dict[str, Level]
    # Of one replica: the pool's mean, and the peak of the fullest.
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
    # By the time of their first arrival.
    rejections: list[int]
    preemptions: list[int]
    pools: dict[str, PoolSeries]

    def saturated(self) -> list[bool]:
        """The buckets in which a replica's memory was nearly full, or a request was evicted from it."""
        columns = [pool.saturated() for pool in self.pools.values()]
        return [any(flags) for flags in zip(self.preemptions, *columns, strict=True)]


def time_series(log: RunLog, pools: dict[str, PoolSpec], at_least_bucket_s: float = 0) -> TimeSeries:
    """`at_least_bucket_s` is the bucket of another series, to share its time axis."""
    assert log.timeline is not None, "the run was not recorded"
    reader = _Reader(log.timeline, at_least_bucket_s)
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
            name: _pool(reader, track, spec)
            for (name, spec), track in zip(pools.items(), log.timeline.pools, strict=True)
        },
    )


class _Reader:
    def __init__(self, timeline: Timeline, at_least_bucket_s: float) -> None:
        timeline.flush()
        self._buckets = timeline.buckets
        recorded_ns = int(timeline.buckets.bucket_ns)
        self._merged = max(1, round(at_least_bucket_s * NS_PER_S / recorded_ns))
        self.bucket_ns = recorded_ns * self._merged
        self.start_ns, self.end_ns = int(timeline.buckets.start_ns), int(timeline.now_ns)
        self._count = max(1, -(-(self.end_ns - self.start_ns) // self.bucket_ns))
        self._lengths_ns = np.clip(
            self.end_ns - self.start_ns - np.arange(self._count) * self.bucket_ns, 1, self.bucket_ns
        )

    def level(self, series: int, *, gauges: int = 1, unit: int = 1) -> Level:
        mean = self._joined(np.add, self._buckets.sums(series)) / self._lengths_ns / gauges
        peak = self._joined(np.maximum, self._buckets.peaks(series))
        return Level(mean=(mean * unit).round(_DECIMALS).tolist(), peak=(peak * unit).round().astype(int).tolist())

    def totals(self, series: int) -> list[int]:
        return [round(total) for total in self._joined(np.add, self._buckets.sums(series))]

    def histogram(self, times_ns: NDArray[np.int64]) -> list[int]:
        buckets = np.clip((times_ns - self.start_ns) // self.bucket_ns, 0, self._count - 1)
        return [int(count) for count in np.bincount(buckets, minlength=self._count)]

    def _joined(self, join: np.ufunc, values: Sequence[float]) -> Floats:
        """The last bucket also takes what happened at the very end of the run."""
        return np.asarray(join.reduceat(np.array(values), np.arange(0, BUCKETS, self._merged)[: self._count]))


def _pool(reader: _Reader, track: PoolTrack, spec: PoolSpec) -> PoolSeries:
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
        running=reader.level(track.states[RUNNING].series),
        held_up=reader.level(track.held_up.series),
        queues={name: reader.level(gauge.series) for name, gauge in queues.items()},
        kv_tokens=reader.level(track.kv_blocks, gauges=spec.most_replicas, unit=spec.block_size),
        kv_limit_tokens=spec.blocks * spec.block_size if spec.blocks < UNLIMITED else None,
        swapped_out_tokens=reader.totals(track.swapped_out_tokens),
        swapped_in_tokens=reader.totals(track.swapped_in_tokens),
        load=lanes,
    )
