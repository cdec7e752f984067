"""The token gaps of a replica's decoders, recorded without visiting each of them."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.gaps import GapHistograms
from fleetfit.engine.jump import PS_PER_NS, Jump


@final
class GapTracker:
    def __init__(self, histograms: GapHistograms) -> None:
        self._histograms: Final = histograms
        # The gap groups now decoding, and how many requests each has. There are only ever a few.
        self._groups = vec[i64]()
        self._members = vec[i64]()
        self._group_count: i64 = 0
        # A stack of the steps that no later step has outlasted: step numbers rise, durations fall.
        self._peak_steps = vec[i64]()
        self._peak_ns = vec[i64]()
        self._peaks: i64 = 0

    def join(self, group: i64) -> None:
        for slot in range(self._group_count):
            if self._groups[slot] == group:
                self._members[slot] += 1
                return
        if self._group_count == len(self._groups):
            self._groups = append(self._groups, 0)
            self._members = append(self._members, 0)
        self._groups[self._group_count] = group
        self._members[self._group_count] = 1
        self._group_count += 1

    def leave(self, group: i64) -> None:
        slot: i64 = 0
        while self._groups[slot] != group:
            slot += 1
        self._members[slot] -= 1
        if self._members[slot] == 0:
            self._group_count -= 1
            self._groups[slot] = self._groups[self._group_count]
            self._members[slot] = self._members[self._group_count]
            if self._group_count == 0:
                self._peaks = 0

    def count(self, jump: Jump) -> None:
        for slot in range(self._group_count):
            self._histograms.add_run(self._groups[slot], self._members[slot], jump.first_ps, jump.growth_ps, jump.steps)

    def note_peak(self, jump: Jump, last_step: i64) -> None:
        longest_ns = jump.last_step_ps() // PS_PER_NS
        top = self._peaks
        while top > 0 and self._peak_ns[top - 1] <= longest_ns:
            top -= 1
        if top == len(self._peak_ns):
            self._peak_steps = append(self._peak_steps, 0)
            self._peak_ns = append(self._peak_ns, 0)
        self._peak_steps[top] = last_step
        self._peak_ns[top] = longest_ns
        self._peaks = top + 1

    def longest_after_ns(self, step: i64) -> i64:
        """The longest step since this one. There has been at least one."""
        low: i64 = 0
        high = self._peaks - 1
        while low < high:
            middle = (low + high) >> 1
            if self._peak_steps[middle] > step:
                high = middle
            else:
                low = middle + 1
        return self._peak_ns[low]
