"""What became of each request, as columns that the caller reads in place."""

from typing import Final, final

from librt.vecs import append, extend, vec
from mypy_extensions import i32, i64, u8

from fleetfit.engine.recording.timeline import Timeline
from fleetfit.engine.request import Request

# -1, read as a signed byte.
_PENDING: Final = 255


@final
class Records:
    """A row for each request, in order of sending. It stays blank until the request ends."""

    def __init__(self, timeline: Timeline | None) -> None:
        self._timeline: Final = timeline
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
        # The row and the arrival of each request that has ended since `take_ended`, one after the other.
        self._ended = vec[i64]()
        self._used: i64 = 0

    def add_rows(self, rows: i64) -> None:
        """Make room for this many more requests. The columns may move."""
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
        self.status[row] = u8(request.status)
        self.replica[row] = i32(request.replica)
        self.started_ns[row] = request.started_ns
        self.first_token_ns[row] = request.first_token_ns
        self.end_ns[row] = request.last_token_ns
        self.generated_tokens[row] = i32(request.known - request.prompt_tokens)
        self.max_gap_ns[row] = request.max_gap_ns
        if request.preemptions + request.hit_tokens + request.reason + request.attempts > 1:
            self.preemptions[row] = i32(request.preemptions)
            self.cached_tokens[row] = i32(request.hit_tokens)
            self.attempts[row] = u8(request.attempts)
            self.reason[row] = u8(request.reason)
        used = self._used
        if used == len(self._ended):
            self._ended = append(append(self._ended, 0), 0)
        ended = self._ended
        ended[used] = row
        ended[used + 1] = request.arrival_ns
        self._used = used + 2
        if self._timeline is not None:
            self._timeline.record(request)

    def take_ended(self) -> vec[i64]:
        used = self._used
        self._used = 0
        return self._ended[:used]


# A vec cannot be generic. A first lot of rows, which is usually the only one, is not copied.
def _lengthen_u8(column: vec[u8], rows: i64, blank: u8) -> vec[u8]:
    added = vec[u8]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added


def _lengthen_i32(column: vec[i32], rows: i64, blank: i32) -> vec[i32]:
    added = vec[i32]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added


def _lengthen_i64(column: vec[i64], rows: i64, blank: i64) -> vec[i64]:
    added = vec[i64]([blank] * rows)
    return extend(column, added) if len(column) > 0 else added
