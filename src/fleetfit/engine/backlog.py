"""The requests that the gateway has let in, and how fast they get their first tokens."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.request import Request

# The recent past is about this many first tokens.
_MEMORY: Final = 64
_COUNT_UNIT: Final = 1024


@final
class Backlog:
    def __init__(self) -> None:
        self.requests: i64 = 0
        self.unanswered: i64 = 0
        self.unanswered_tokens: i64 = 0
        self._changed_ns: i64 = 0
        # Time with a request unanswered: since the last first token, and over the recent ones.
        self._waited_ns: i64 = 0
        self._recent_ns: i64 = 0
        self._recent_count: i64 = 0

    def enter(self, request: Request, now_ns: i64) -> None:
        self.requests += 1
        self._count(request, 1, now_ns)

    def answer(self, request: Request, now_ns: i64) -> None:
        self._count(request, -1, now_ns)
        self._recent_ns += self._waited_ns - self._recent_ns // _MEMORY
        self._recent_count += _COUNT_UNIT - self._recent_count // _MEMORY
        self._waited_ns = 0

    def leave(self, request: Request, now_ns: i64) -> None:
        self.requests -= 1
        if request.first_token_ns < 0:
            self._count(request, -1, now_ns)

    def wait_ns(self, replicas: i64, prefill_ns: int) -> int:
        """How long a new request is likely to wait. Its own prefill stands in while there is nothing to go by."""
        count = int(self._recent_count)
        gap_ns = int(self._recent_ns) * _COUNT_UNIT // count if count else prefill_ns // int(replicas)
        return max(0, int(self.unanswered - replicas + 1)) * gap_ns

    def _count(self, request: Request, change: i64, now_ns: i64) -> None:
        if self.unanswered > 0:
            self._waited_ns += now_ns - self._changed_ns
        self._changed_ns = now_ns
        self.unanswered += change
        self.unanswered_tokens += change * request.prompt_tokens
