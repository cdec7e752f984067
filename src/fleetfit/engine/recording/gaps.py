"""Log-scale histograms of the gaps between tokens, one for each group of requests."""

from typing import Final, final

from librt.vecs import append, extend, vec
from mypy_extensions import i64

# Each doubling of the gap has 128 buckets, so a bucket is at most 0.8% wide.
_BUCKET_BITS: Final = 7
BUCKETS_PER_OCTAVE: Final = 1 << _BUCKET_BITS
_OCTAVES: Final = 64
_MAX_GAP_NS: Final = 1 << 51


@final
class GapHistograms:
    """Storage comes in pages, one for each (group, octave) that has gaps.

    A bucket keeps the sum of its gaps beside their count, so a bucket of equal gaps gives them back exactly.
    """

    def __init__(self) -> None:
        self.page_groups = vec[i64]()
        self.page_octaves = vec[i64]()
        self.counts = vec[i64]()
        self.sums_ps = vec[float]()
        self._page_numbers = vec[i64]()
        # The page used last. Steps change slowly, so the next gap usually falls in it too.
        self._group: i64 = -1
        self._low_ps: i64 = 0
        # A gap on that page, shifted by this, is its bucket's index less `_offset`. The mask is what is shifted out.
        self._shift: i64 = 0
        self._mask: i64 = 0
        self._offset: i64 = 0

    def add(self, group: i64, gap_ns: i64) -> None:
        self.add_run(group, 1, min(gap_ns, i64(_MAX_GAP_NS)) * 1000, 0, 1)

    def add_run(self, group: i64, requests: i64, gap_ps: i64, growth_ps: i64, steps: i64) -> None:
        """Count `steps` gaps, each `growth_ps` longer than the last, for each of `requests`."""
        while steps > 0:
            if group != self._group or gap_ps < self._low_ps or gap_ps >> 1 >= self._low_ps:
                self._turn_to(group, gap_ps)
            room_ps = (gap_ps | self._mask) - gap_ps
            inside = steps
            rise_ps = growth_ps * (steps - 1)
            if rise_ps > room_ps:
                inside = room_ps // growth_ps + 1
                rise_ps = growth_ps * (inside - 1)
            bucket = self._offset + (gap_ps >> self._shift)
            self.counts[bucket] += inside * requests
            self.sums_ps[bucket] += float(gap_ps * inside + ((rise_ps * inside) >> 1)) * float(requests)
            gap_ps += rise_ps + growth_ps
            steps -= inside

    def _turn_to(self, group: i64, gap_ps: i64) -> None:
        octave: i64 = int(gap_ps).bit_length()
        octave -= 1
        entry = group * _OCTAVES + octave
        if entry >= len(self._page_numbers) or self._page_numbers[entry] < 0:
            self._add_page(group, octave)
        self._group = group
        self._low_ps = i64(1) << octave
        self._shift = octave - _BUCKET_BITS
        self._mask = (self._low_ps >> _BUCKET_BITS) - 1
        self._offset = (self._page_numbers[entry] - 1) * BUCKETS_PER_OCTAVE

    def _add_page(self, group: i64, octave: i64) -> None:
        while len(self._page_numbers) <= group * _OCTAVES + octave:
            self._page_numbers = extend(self._page_numbers, vec[i64]([-1] * _OCTAVES))
        self._page_numbers[group * _OCTAVES + octave] = len(self.page_groups)
        self.page_groups = append(self.page_groups, group)
        self.page_octaves = append(self.page_octaves, octave)
        self.counts = extend(self.counts, vec[i64]([0] * BUCKETS_PER_OCTAVE))
        self.sums_ps = extend(self.sums_ps, vec[float]([0.0] * BUCKETS_PER_OCTAVE))
