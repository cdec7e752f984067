"""Quantities over time, in a fixed number of buckets that double in length as the run goes on."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

BUCKETS: Final = 1024
# 1/512 s, so that longer buckets last a whole number of seconds.
_FIRST_BUCKET_NS: Final = 1_953_125


@final
class Gauge:
    """A value that holds until it is set again. Several gauges may share a series."""

    def __init__(self, series: i64) -> None:
        self.series = series
        self.value: i64 = 0
        self.since_ns: i64 = 0


@final
class Buckets:
    """For each series and bucket, a sum and a peak. A value that holds for no time counts in neither."""

    def __init__(self) -> None:
        self.start_ns: i64 = 0
        self.bucket_ns: i64 = _FIRST_BUCKET_NS
        self._sums: list[vec[float]] = []
        self._peaks: list[vec[float]] = []

    def new_series(self) -> i64:
        self._sums.append(vec[float]([0.0] * BUCKETS))
        self._peaks.append(vec[float]([0.0] * BUCKETS))
        return len(self._sums) - 1

    def sums(self, series: i64) -> list[float]:
        """Of amounts added, or of gauges' values times nanoseconds."""
        return list(self._sums[series])

    def peaks(self, series: i64) -> list[float]:
        """The highest value of any one gauge."""
        return list(self._peaks[series])

    def reach(self, now_ns: i64) -> i64:
        """Make room for this time, as the other methods need. Returns the end of its bucket."""
        while now_ns - self.start_ns >= self.bucket_ns * BUCKETS:
            self.bucket_ns *= 2
            for series in range(len(self._sums)):
                sums, peaks = self._sums[series], self._peaks[series]
                for bucket in range(BUCKETS):
                    kept = 2 * bucket < BUCKETS
                    sums[bucket] = sums[2 * bucket] + sums[2 * bucket + 1] if kept else 0.0
                    peaks[bucket] = max(peaks[2 * bucket], peaks[2 * bucket + 1]) if kept else 0.0
        return self._end_ns(self._bucket_at(now_ns))

    def add(self, series: i64, amount: i64, now_ns: i64) -> None:
        self._sums[series][self._bucket_at(now_ns)] += float(amount)

    def set(self, gauge: Gauge, value: i64, now_ns: i64) -> None:
        if value != gauge.value:
            self.ramp(gauge, gauge.value, now_ns)
            gauge.value = value

    def ramp(self, gauge: Gauge, value: i64, now_ns: i64) -> None:
        """The gauge has moved to this value in a straight line."""
        from_ns = gauge.since_ns
        if now_ns > from_ns and (value != 0 or gauge.value != 0):
            sums, peaks = self._sums[gauge.series], self._peaks[gauge.series]
            slope = float(value - gauge.value) / float(now_ns - from_ns)
            level = float(gauge.value)
            bucket = self._bucket_at(from_ns)
            while from_ns < now_ns:
                until_ns = min(now_ns, self._end_ns(bucket))
                reached = float(value) - slope * float(now_ns - until_ns)
                sums[bucket] += 0.5 * (level + reached) * float(until_ns - from_ns)
                peaks[bucket] = max(peaks[bucket], max(level, reached))
                level, from_ns = reached, until_ns
                bucket += 1
        gauge.value = value
        gauge.since_ns = now_ns

    def _bucket_at(self, time_ns: i64) -> i64:
        return (time_ns - self.start_ns) // self.bucket_ns

    def _end_ns(self, bucket: i64) -> i64:
        return self.start_ns + (bucket + 1) * self.bucket_ns
