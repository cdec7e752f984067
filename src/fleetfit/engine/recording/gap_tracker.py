"""The token gaps of a replica's decoders, recorded without visiting each of them."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.recording.gaps import GapHistograms
from fleetfit.engine.steps.jump import PS_PER_NS, Jump

# Longer than any step.
_ENDLESS_PS: Final = (1 << 63) - 1


@final
class GapTracker:
    def __init__(self, histograms: GapHistograms) -> None:
        self._histograms: Final = histograms
        # The gap groups now decoding, and how many requests each has. Mostly there is only the first.
        self._group: i64 = -1
        self._members: i64 = 0
        self._other_groups = vec[i64]()
        self._other_members = vec[i64]()
        self._others: i64 = 0
        # A stack of the steps that no later step has outlasted: step numbers rise, durations fall.
        self._peak_steps = vec[i64]([-1])
        self._peak_ps = vec[i64]([_ENDLESS_PS])
        self._top: i64 = 0

    def join(self, group: i64) -> None:
        if self._members == 0 or group == self._group:
            self._group = group
            self._members += 1
        else:
            self._count_other(group, 1)

    def leave(self, group: i64) -> None:
        if group != self._group:
            self._count_other(group, -1)
            return
        self._members -= 1
        if self._members == 0:
            if self._others == 0:
                self._top = 0
            else:
                self._others -= 1
                self._group, self._members = self._other_groups[self._others], self._other_members[self._others]

    def count(self, jump: Jump) -> None:
        self._histograms.add_run(self._group, self._members, jump.first_ps, jump.growth_ps, jump.steps)
        for slot in range(self._others):
            group, members = self._other_groups[slot], self._other_members[slot]
            self._histograms.add_run(group, members, jump.first_ps, jump.growth_ps, jump.steps)

    def note_peak(self, jump: Jump, last_step: i64) -> None:
        longest_ps = jump.last_step_ps()
        top = self._top
        while self._peak_ps[top] <= longest_ps:
            top -= 1
        top += 1
        if top == len(self._peak_ps):
            self._peak_steps = append(self._peak_steps, 0)
            self._peak_ps = append(self._peak_ps, 0)
        self._peak_steps[top] = last_step
        self._peak_ps[top] = longest_ps
        self._top = top

    def longest_after_ns(self, step: i64) -> i64:
        """The longest step since this one. There has been at least one."""
        before: i64 = 0
        span = self._top
        while span > 1:
            half = span >> 1
            middle = before + half
            before = middle if self._peak_steps[middle] <= step else before
            span -= half
        return self._peak_ps[before + 1] // PS_PER_NS

    def _count_other(self, group: i64, change: i64) -> None:
        slot: i64 = 0
        while slot < self._others and self._other_groups[slot] != group:
            slot += 1
        if slot == self._others:
            if slot == len(self._other_groups):
                self._other_groups = append(self._other_groups, 0)
                self._other_members = append(self._other_members, 0)
            self._other_groups[slot], self._other_members[slot] = group, 0
            self._others += 1
        self._other_members[slot] += change
        if self._other_members[slot] == 0:
            self._others -= 1
            self._other_groups[slot] = self._other_groups[self._others]
            self._other_members[slot] = self._other_members[self._others]
