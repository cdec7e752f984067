"""A limit on a latency, or on the share of requests rejected, read the same way."""

from typing import NamedTuple

from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.report import phrases
from fleetfit.units import format_number


class Reading(NamedTuple):
    """In milliseconds, or as shares. `value` is the one that was judged: the worst window's, where there are any."""

    value: float | None
    interval: tuple[float, float] | None
    limit: float | None
    is_share: bool = False

    @classmethod
    def of(cls, check: LimitCheck | RejectionCheck) -> "Reading":
        if isinstance(check, RejectionCheck):
            return cls(check.value, check.interval, check.limit, is_share=True)
        value_ms = check.worst_window.value_ms if check.worst_window else check.value_ms
        return cls(value_ms, check.interval_ms, check.limit_ms)

    @property
    def value_text(self) -> str:
        return self._text(self.value)

    @property
    def limit_text(self) -> str:
        return self._text(self.limit)

    @property
    def interval_text(self) -> str:
        return (
            " to ".join(map(share_text, self.interval))
            if self.is_share and self.interval
            else phrases.span(self.interval)
        )

    def _text(self, value: float | None) -> str:
        return share_text(value or 0) if self.is_share else phrases.latency(value)


def share_text(share: float) -> str:
    return f"{format_number(100 * share)}%"
