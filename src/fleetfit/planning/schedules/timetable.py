"""From a size for each period to orders, and from a replay's misses back to larger sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fleetfit.analysis.verdicts import MissedWindow
from fleetfit.planning.searching.layouts import Counts, Fleet, Layout
from fleetfit.scenario.languages.scaling_rules import format_schedule
from fleetfit.units import NS_PER_S


@dataclass(frozen=True)
class Timetable:
    layout: Layout
    start_ns: int
    period_ns: int
    end_ns: int
    counts: tuple[Counts, ...]

    @property
    def peak(self) -> Fleet:
        return Fleet(self.layout, tuple(map(max, zip(*self.counts, strict=True))))

    def settings(self, cold_start_ns: int) -> dict[str, Any]:
        """Replicas are ordered a cold start before their period, and given up when the next one begins.

        The run is taken to repeat, so it ends by ordering what the first period needs.
        """
        lookahead = -(-cold_start_ns // self.period_ns)
        again_ns = max(self.end_ns - cold_start_ns, self.start_ns)
        starts_ns = [self.start_ns + index * self.period_ns for index in range(len(self.counts))]
        moments_ns = {
            max(start_ns - early_ns, self.start_ns) for start_ns in starts_ns for early_ns in (0, cold_start_ns)
        }
        moments_ns |= {again_ns} - {self.end_ns}
        first, schedules = [], []
        for sizes in zip(*self.counts, strict=True):
            orders: list[tuple[int, int]] = []
            for time_ns in sorted(moments_ns):
                index = (time_ns - self.start_ns) // self.period_ns
                soon = range(index, min(index + lookahead + 1, len(sizes)))
                wanted = max(sizes[other] for other in soon if starts_ns[other] <= time_ns + cold_start_ns)
                wanted = max(wanted, sizes[0] if time_ns >= again_ns else 0)
                if not orders or wanted != orders[-1][1]:
                    orders.append((time_ns, wanted))
            first.append(orders[0][1])
            schedules.append(format_schedule(orders[1:]))
        keys = ("scaling.prefill_schedule", "scaling.schedule")[-len(schedules) :]
        return Fleet(self.layout, tuple(first)).settings | dict(zip(keys, schedules, strict=True))

    def mended(self, missed: Sequence[MissedWindow], *, broadly: bool) -> "Timetable":
        """One more replica in each period that missed, in the likelier pool; `broadly`, in both, and nearby too."""
        growth: set[tuple[int, int]] = set()
        pools = len(self.counts[0])
        for window in missed:
            middle_ns = round((window.start_s + window.length_s / 2) * NS_PER_S)
            index = min(max((middle_ns - self.start_ns) // self.period_ns, 0), len(self.counts) - 1)
            reach_ns = round(window.length_s * NS_PER_S)
            near = [(middle_ns + shift_ns - self.start_ns) // self.period_ns for shift_ns in (-reach_ns, reach_ns // 2)]
            indexes = range(max(near[0], 0), min(near[1], len(self.counts) - 1) + 1) if broadly else ()
            positions = range(pools) if broadly else [0 if "ttft." in window.name else pools - 1]
            growth |= {(each, position) for each in (index, *indexes) for position in positions}
        counts = tuple(
            tuple(count + ((index, position) in growth) for position, count in enumerate(sizes))
            for index, sizes in enumerate(self.counts)
        )
        return replace(self, counts=counts)
