"""A run of steps whose durations rise by a constant, in closed form."""

from math import sqrt
from typing import Final, final

from mypy_extensions import i64

PS_PER_NS: Final = 1000

# Within these, a jump's length in picoseconds fits in 63 bits. Beyond them the replica steps.
_MAX_STEPS: Final = 1 << 13
_MAX_FIRST_PS: Final = 1 << 48
_MAX_GROWTH_PS: Final = 1 << 35


@final
class Jump:
    """The steps that a replica is running, or ran last. Step `k`, from 0, takes `first_ps + k * growth_ps`."""

    def __init__(self) -> None:
        self.start_ns: i64 = -1
        self.end_ns: i64 = -1
        self.steps: i64 = 0
        self.first_ps: i64 = 0
        self.growth_ps: i64 = 0
        # What rounding down took from `start_ns` and `end_ns`.
        self._start_rest_ps: i64 = 0
        self._end_rest_ps: i64 = 0

    def begin(self, now_ns: i64, work_ps: i64, growth_ps: i64, floor_ps: i64, steps: i64) -> None:
        """Start up to `steps` steps of `max(work, floor)`, stopping where that maximum changes sides."""
        if floor_ps < PS_PER_NS:
            floor_ps = PS_PER_NS
        if work_ps < floor_ps:
            if growth_ps > 0:
                steps = min(steps, (floor_ps - work_ps) // growth_ps + 1)
            work_ps = floor_ps
            growth_ps = 0
        if work_ps > _MAX_FIRST_PS or growth_ps > _MAX_GROWTH_PS:
            steps = 1
        self._start_rest_ps = self._end_rest_ps if self.end_ns == now_ns else i64(0)
        self.start_ns = now_ns
        self.first_ps = work_ps
        self.growth_ps = growth_ps
        self._end_after(min(steps, i64(_MAX_STEPS)))

    def end_by(self, time_ns: i64, extra_steps: i64) -> None:
        """Shorten the jump to the first step that ends at or after this time, and some more."""
        if self.steps > 1 + extra_steps and time_ns < self.end_ns:
            steps = self.steps_to_reach(max(time_ns, self.start_ns + 1)) + extra_steps
            if steps < self.steps:
                self._end_after(steps)

    def _end_after(self, steps: i64) -> None:
        elapsed_ps = self._elapsed_ps(steps)
        self.steps = steps
        elapsed_ns = elapsed_ps // PS_PER_NS
        self.end_ns = self.start_ns + elapsed_ns
        self._end_rest_ps = elapsed_ps - elapsed_ns * PS_PER_NS

    def steps_to_reach(self, time_ns: i64) -> i64:
        """The fewest steps that end at or after a time within the jump."""
        target_ps = (time_ns - self.start_ns) * PS_PER_NS
        # Where growth adds a step or more, floats guess the root. Integers confirm it.
        steps = target_ps // self.first_ps + 1
        if steps > self.steps or self.growth_ps * steps * steps > self.first_ps:
            linear = float(self.first_ps) - 0.5 * float(self.growth_ps)
            root = sqrt(linear * linear + 2.0 * float(self.growth_ps) * float(target_ps))
            steps = int(2.0 * float(target_ps) / (linear + root)) + 1
        while steps > 1 and self._elapsed_ps(steps - 1) >= target_ps:
            steps -= 1
        while self._elapsed_ps(steps) < target_ps:
            steps += 1
        return steps

    def last_step_start_ns(self) -> i64:
        return self.start_ns + self._elapsed_ps(self.steps - 1) // PS_PER_NS

    def last_step_ps(self) -> i64:
        return self.first_ps + self.growth_ps * (self.steps - 1)

    def _elapsed_ps(self, steps: i64) -> i64:
        return self._start_rest_ps + self.first_ps * steps + self.growth_ps * ((steps * (steps - 1)) >> 1)
