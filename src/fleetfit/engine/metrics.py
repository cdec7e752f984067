"""What every run writes down: a record of each request, and histograms of the gaps between tokens.

None of it bears on what the run does. The caller reads the columns in place, as buffers.
"""

from typing import Final, final

from librt.vecs import append, extend, vec
from mypy_extensions import i32, i64, u8

from fleetfit.engine.request import Request
from fleetfit.engine.spec import PS_PER_NS
from fleetfit.engine.step_time import Jump

# A request that has not ended has this status, which is -1 when read as a signed byte.
_PENDING: Final = 255

# Each doubling of a gap (an octave) has 128 buckets, so a bucket is at most 0.8% wide.
_BUCKET_BITS: Final = 7
BUCKETS_PER_OCTAVE: Final = 1 << _BUCKET_BITS
_OCTAVES: Final = 64
_MAX_GAP_NS: Final = 1 << 51
_LONGER_THAN_ANY_STEP_PS: Final = (1 << 63) - 1


@final
class Records:
    """Has a row for each request, in order of sending. A row stays blank until its request ends."""

    def __init__(self) -> None:
        self.status = vec[u8]()
        self.replica = vec[i32]()
        self.started_ns = vec[i64]()
        self.first_token_ns = vec[i64]()
        self.end_ns = vec[i64]()
        self.generated_tokens = vec[i32]()
        self.max_gap_ns = vec[i64]()
        self.preemptions = vec[i32]()
        self.cached_tokens = vec[i32]()
        self.attempts = vec[u8]()
        self.reason = vec[u8]()
        # The first `_ended_size` values are what `take_ended` will return.
        self._ended = vec[i64]()
        self._ended_size: i64 = 0

    def add_rows(self, rows: i64) -> None:
        """Makes room for this many more requests. The columns may move in memory."""
        self.status = _lengthen_u8(self.status, rows, _PENDING)
        self.replica = _lengthen_i32(self.replica, rows, -1)
        self.started_ns = _lengthen_i64(self.started_ns, rows, -1)
        self.first_token_ns = _lengthen_i64(self.first_token_ns, rows, -1)
        self.end_ns = _lengthen_i64(self.end_ns, rows, -1)
        self.generated_tokens = _lengthen_i32(self.generated_tokens, rows, 0)
        self.max_gap_ns = _lengthen_i64(self.max_gap_ns, rows, 0)
        self.preemptions = _lengthen_i32(self.preemptions, rows, 0)
        self.cached_tokens = _lengthen_i32(self.cached_tokens, rows, 0)
        self.attempts = _lengthen_u8(self.attempts, rows, 1)
        self.reason = _lengthen_u8(self.reason, rows, 0)

    def add(self, request: Request) -> None:
        row = request.index
        self.status[row] = u8(request.outcome)
        self.replica[row] = i32(request.replica)
        self.started_ns[row] = request.scheduled_ns
        self.first_token_ns[row] = request.first_token_ns
        self.end_ns[row] = request.last_token_ns
        self.generated_tokens[row] = i32(request.num_output_tokens())
        self.max_gap_ns[row] = request.max_gap_ns
        # For most requests, the blank row has these four right already.
        if request.num_preemptions + request.num_cached_tokens + request.reason + request.attempt > 1:
            self.preemptions[row] = i32(request.num_preemptions)
            self.cached_tokens[row] = i32(request.num_cached_tokens)
            self.attempts[row] = u8(request.attempt)
            self.reason[row] = u8(request.reason)
        size = self._ended_size
        if size == len(self._ended):
            self._ended = append(append(self._ended, 0), 0)
        ended = self._ended
        ended[size] = row
        ended[size + 1] = request.arrival_ns
        self._ended_size = size + 2

    def take_ended(self) -> vec[i64]:
        """Returns the row and then the arrival time of each request that has ended since the last call."""
        size = self._ended_size
        self._ended_size = 0
        return self._ended[:size]


# A vec cannot be generic, so there is one function for each type. The first rows, often the only ones, are not copied.
def _lengthen_u8(column: vec[u8], rows: i64, blank: u8) -> vec[u8]:
    added = vec[u8]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added


def _lengthen_i32(column: vec[i32], rows: i64, blank: i32) -> vec[i32]:
    added = vec[i32]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added


def _lengthen_i64(column: vec[i64], rows: i64, blank: i64) -> vec[i64]:
    added = vec[i64]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added


@final
class GapHistograms:
    """Log-scale histograms of the gaps between tokens, one for each group of requests.

    They are stored in pages, one for each (group, octave) that has gaps. A bucket keeps the sum of its gaps beside
    their count, so a bucket of equal gaps gives them back exactly.
    """

    def __init__(self) -> None:
        self.page_groups = vec[i64]()
        self.page_octaves = vec[i64]()
        self.counts = vec[i64]()
        self.sums_ps = vec[float]()
        self._page_numbers = vec[i64]()
        # These describe the page used last. Steps change slowly, so the next gap usually falls on it too.
        self._group: i64 = -1
        self._low_ps: i64 = 0
        # The bucket of a gap on that page is `_offset + (gap >> _shift)`. The mask covers the bits shifted out.
        self._shift: i64 = 0
        self._mask: i64 = 0
        self._offset: i64 = 0

    def add(self, group: i64, gap_ns: i64) -> None:
        self.add_series(group, 1, min(gap_ns, i64(_MAX_GAP_NS)) * PS_PER_NS, 0, 1)

    def add_series(self, group: i64, num_requests: i64, gap_ps: i64, growth_ps: i64, steps: i64) -> None:
        """Counts `steps` gaps for each of these requests, where each gap is `growth_ps` longer than the last."""
        while steps > 0:
            if group != self._group or gap_ps < self._low_ps or gap_ps >> 1 >= self._low_ps:
                self._turn_to_page(group, gap_ps)
            room_ps = (gap_ps | self._mask) - gap_ps
            steps_in_bucket = steps
            rise_ps = growth_ps * (steps - 1)
            if rise_ps > room_ps:
                steps_in_bucket = room_ps // growth_ps + 1
                rise_ps = growth_ps * (steps_in_bucket - 1)
            bucket = self._offset + (gap_ps >> self._shift)
            sum_ps = gap_ps * steps_in_bucket + ((rise_ps * steps_in_bucket) >> 1)
            self.counts[bucket] += steps_in_bucket * num_requests
            self.sums_ps[bucket] += float(sum_ps) * float(num_requests)
            gap_ps += rise_ps + growth_ps
            steps -= steps_in_bucket

    def _turn_to_page(self, group: i64, gap_ps: i64) -> None:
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


@final
class BatchGaps:
    """Records the token gaps of a decode batch without visiting each of its requests."""

    def __init__(self, histograms: GapHistograms) -> None:
        self.histograms: Final = histograms
        # These are the gap groups in the batch, and how many requests each has. Mostly there is only the first.
        self._group: i64 = -1
        self._group_size: i64 = 0
        self._other_groups = vec[i64]()
        self._other_sizes = vec[i64]()
        self._num_others: i64 = 0

    def add(self, group: i64) -> None:
        if self._group_size == 0 or group == self._group:
            self._group = group
            self._group_size += 1
        else:
            self._count_other(group, 1)

    def remove(self, group: i64) -> None:
        if group != self._group:
            self._count_other(group, -1)
            return
        self._group_size -= 1
        if self._group_size == 0 and self._num_others > 0:
            self._num_others -= 1
            self._group = self._other_groups[self._num_others]
            self._group_size = self._other_sizes[self._num_others]

    def record(self, jump: Jump) -> None:
        if self._group_size > 0:
            self.histograms.add_series(self._group, self._group_size, jump.first_ps, jump.growth_ps, jump.steps)
        for slot in range(self._num_others):
            group, size = self._other_groups[slot], self._other_sizes[slot]
            self.histograms.add_series(group, size, jump.first_ps, jump.growth_ps, jump.steps)

    def exchange(self, other: "BatchGaps") -> None:
        self._group, other._group = other._group, self._group
        self._group_size, other._group_size = other._group_size, self._group_size
        self._other_groups, other._other_groups = other._other_groups, self._other_groups
        self._other_sizes, other._other_sizes = other._other_sizes, self._other_sizes
        self._num_others, other._num_others = other._num_others, self._num_others

    def _count_other(self, group: i64, change: i64) -> None:
        slot: i64 = 0
        while slot < self._num_others and self._other_groups[slot] != group:
            slot += 1
        if slot == self._num_others:
            if slot == len(self._other_groups):
                self._other_groups = append(self._other_groups, 0)
                self._other_sizes = append(self._other_sizes, 0)
            self._other_groups[slot], self._other_sizes[slot] = group, 0
            self._num_others += 1
        self._other_sizes[slot] += change
        if self._other_sizes[slot] == 0:
            self._num_others -= 1
            self._other_groups[slot] = self._other_groups[self._num_others]
            self._other_sizes[slot] = self._other_sizes[self._num_others]


@final
class LongestSteps:
    """Finds the longest step since any earlier one."""

    def __init__(self) -> None:
        # This is a stack of the steps that no later step has outlasted, so its numbers rise and its durations fall.
        self._steps = vec[i64]([-1])
        self._durations_ps = vec[i64]([_LONGER_THAN_ANY_STEP_PS])
        self._top: i64 = 0

    def add(self, jump: Jump, last_step: i64) -> None:
        """Remembers the jump's last step, which is its longest."""
        longest_ps = jump.last_step_ps()
        top = self._top
        while self._durations_ps[top] <= longest_ps:
            top -= 1
        top += 1
        if top == len(self._durations_ps):
            self._steps = append(self._steps, 0)
            self._durations_ps = append(self._durations_ps, 0)
        self._steps[top] = last_step
        self._durations_ps[top] = longest_ps
        self._top = top

    def after_ps(self, step: i64) -> i64:
        """Returns how long the longest step since this one took. There must have been at least one."""
        before: i64 = 0
        span = self._top
        while span > 1:
            half = span >> 1
            middle = before + half
            before = middle if self._steps[middle] <= step else before
            span -= half
        return self._durations_ps[before + 1]

    def clear(self) -> None:
        self._top = 0

    def exchange(self, other: "LongestSteps") -> None:
        self._steps, other._steps = other._steps, self._steps
        self._durations_ps, other._durations_ps = other._durations_ps, self._durations_ps
        self._top, other._top = other._top, self._top
