"""One flat record for each request that has ended."""

from typing import Final, final

from librt.vecs import extend, vec
from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.timeline import Timeline

RECORD_COLUMNS: Final = (
    "index",
    "status",
    "replica",
    "arrival_ns",
    "started_ns",
    "first_token_ns",
    "end_ns",
    "generated_tokens",
    "max_gap_ns",
    "preemptions",
    "cached_tokens",
    "attempts",
    "reason",
)
_WIDTH: Final = 13


@final
class Records:
    def __init__(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        self._values = vec[i64]([0] * _WIDTH)
        self._used: i64 = 0

    def add(self, request: Request) -> None:
        at = self._used
        if at == len(self._values):
            self._values = extend(self._values, self._values[:])
        values = self._values
        values[at] = request.index
        values[at + 1] = request.status
        values[at + 2] = request.replica
        values[at + 3] = request.arrival_ns
        values[at + 4] = request.started_ns
        values[at + 5] = request.first_token_ns
        values[at + 6] = request.last_token_ns
        values[at + 7] = request.known - request.prompt_tokens
        values[at + 8] = request.max_gap_ns
        values[at + 9] = request.preemptions
        values[at + 10] = request.hit_tokens
        values[at + 11] = request.attempts
        values[at + 12] = request.reason
        self._used = at + _WIDTH
        if self._timeline is not None:
            self._timeline.record(request)

    def take(self) -> tuple[vec[i64], i64]:
        """A buffer, and how many of its values are rows of `RECORD_COLUMNS`. It holds until the engine runs again."""
        used = self._used
        self._used = 0
        return self._values, used
