"""Axes that pick their own range and ticks, and write their own units."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

from fleetfit.report import phrases
from fleetfit.report.html import words
from fleetfit.report.readings import Reading, share_text
from fleetfit.text import printable
from fleetfit.units import format_ms, format_number

LOG_FROM_RATIO = 30
_ROUND_MS = (0.001, 0.01, 0.1, 1, 10, 100, 1e3, 1e4, 6e4, 6e5, 3.6e6, 3.6e7, 3.6e8)
_HALFWAY_MS = (0.003, 0.03, 0.3, 3, 30, 300, 3e3, 3e4, 1.8e5, 1.8e6, 1.08e7)
_CLOCK_STEPS_S = (30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_TICKS = 5


def label(text: str) -> str:
    """Plotly reads some tags in its labels, so text is escaped for it too."""
    return escape(printable(text), quote=False)


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


class Axis:
    """It covers all that its charts have plotted. Values `log_from_ratio` apart make it logarithmic."""

    def __init__(
        self,
        title: str,
        text: Callable[[float], str] = format_number,
        *,
        log_from_ratio: float = math.inf,
        from_zero: bool = True,
        whole: bool = False,
        ticks: int = _TICKS,
    ) -> None:
        self.title, self.text = title, text
        self._log_from_ratio, self._from_zero, self._whole, self._ticks = log_from_ratio, from_zero, whole, ticks
        self._low, self._least_positive, self._high = math.inf, math.inf, -math.inf

    def cover(self, values: Iterable[float | None]) -> None:
        for value in values:
            if value is not None and math.isfinite(value):
                self._low, self._high = min(self._low, value), max(self._high, value)
                self._least_positive = min(self._least_positive, value or math.inf)

    @property
    def is_log(self) -> bool:
        return self._high > self._log_from_ratio * self._least_positive

    def layout(self) -> dict[str, Any]:
        low, high = self._range()
        ticks = self._log_ticks(low, high) if self.is_log else self._linear_ticks(low, high)
        return {
            "title": {"text": label(self.title + ", log scale" * self.is_log)},
            "type": "log" if self.is_log else "linear",
            "range": [math.log10(low), math.log10(high)] if self.is_log else [low, high],
            "tickvals": ticks,
            "ticktext": [label(self._tick_text(tick)) for tick in ticks],
        }

    def _tick_text(self, value: float) -> str:
        return self.text(value)

    def _range(self) -> tuple[float, float]:
        if self.is_log:
            margin = (self._high / self._least_positive) ** 0.07
            return self._least_positive / margin, self._high * margin
        low, high = (self._low, self._high) if self._low <= self._high else (0, 1)
        if self._from_zero and low >= 0:
            return 0, max(1.08 * high, 1.08 * self._whole) or 1
        margin = 0.06 * ((high - low) or abs(high) or 1)
        return low - margin, high + margin

    def _step(self, least: float) -> float:
        return max(round_step(least), self._whole)

    def _linear_ticks(self, low: float, high: float) -> list[float]:
        step = self._step((high - low) / (self._ticks + 0.5))
        return [round(step * count, 9) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def _round_values(self) -> tuple[Sequence[float], Sequence[float]]:
        powers = [10.0**power for power in range(-6, 13)]
        return powers, [factor * power for power in powers for factor in (2, 5)]

    def _log_ticks(self, low: float, high: float) -> list[float]:
        main, halfway = ([value for value in values if low <= value <= high] for values in self._round_values())
        return sorted(main + halfway) if len(main) < 3 else main[:: math.ceil(len(main) / (self._ticks + 2))]


class LatencyAxis(Axis):
    """In milliseconds."""

    def __init__(self, title: str = "Latency") -> None:
        super().__init__(title, format_ms, log_from_ratio=LOG_FROM_RATIO)

    def _tick_text(self, value: float) -> str:
        return (
            "1 min" if value == 6e4 and self.is_log else "1 h" if value == 3.6e6 else format_ms(value) if value else "0"
        )

    def _step(self, least: float) -> float:
        unit_ms = next((unit for unit in (3.6e6, 6e4) if least >= unit / 2), 1)
        return unit_ms * round_step(least / unit_ms)

    def _round_values(self) -> tuple[Sequence[float], Sequence[float]]:
        return _ROUND_MS, _HALFWAY_MS


def axis_for(reading: Reading) -> Axis:
    return Axis("Share of requests", share_text) if reading.is_share else LatencyAxis()


class TimeAxis(Axis):
    """Seconds since the first arrival, from edge to edge."""

    def __init__(self, end_s: float) -> None:
        self.end_s = end_s or 1.0
        self._is_clock = ":" in words.moment(0, self.end_s)
        title = f"Time since the first arrival ({'h:mm:ss' if self._is_clock else 'seconds'})"
        super().__init__(title, lambda seconds: words.moment(seconds, self.end_s), ticks=5)

    def _tick_text(self, value: float) -> str:
        return phrases.clock(value) if self._is_clock else f"{value:g} s"

    def _range(self) -> tuple[float, float]:
        return 0, self.end_s

    def _step(self, least: float) -> float:
        if not self._is_clock:
            return round_step(least)
        return next((step for step in _CLOCK_STEPS_S if step >= least), 86400 * round_step(least / 86400))


class NamedAxis(Axis):
    """Ticks at given positions, with given names."""

    def __init__(
        self, title: str, names: dict[float, str], text: Callable[[float], str] | None = None, margin: float = 0.5
    ) -> None:
        super().__init__(title, text or names.__getitem__)
        self._names, self._margin = names, margin

    def _tick_text(self, value: float) -> str:
        return self._names[value]

    def _range(self) -> tuple[float, float]:
        low, high = (self._low, self._high) if self._low <= self._high else (0, 0)
        return low - self._margin, high + self._margin

    def _linear_ticks(self, low: float, high: float) -> list[float]:
        return [position for position in self._names if low <= position <= high]
