"""The work of one step, beyond the one token of each standing decoder."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.containers.request_list import RequestList
from fleetfit.engine.request import Request


@final
class Grants:
    """Prefill chunks, and the first decode of requests that come back into the batch."""

    def __init__(self, window_tokens: i64) -> None:
        self._window = window_tokens
        self.requests: Final = RequestList()
        self.prefill_tokens: i64 = 0
        self.attention_pairs: i64 = 0
        self.window_pairs: i64 = 0
        self.decode_tokens: i64 = 0
        self.context_tokens: i64 = 0
        self.window_context_tokens: i64 = 0
        # Cached tokens that the step loads from host memory.
        self.loaded_tokens: i64 = 0

    def add(self, request: Request, tokens: i64) -> None:
        self.requests.append(request)
        if request.decoding:
            self.decode_tokens += 1
            self.context_tokens += request.known
            self.window_context_tokens += min(request.known, self._window)
        else:
            self.prefill_tokens += tokens
            self.attention_pairs += tokens * request.computed + ((tokens * (tokens + 1)) >> 1)
            if self._window > 0:
                self.window_pairs += self._pairs_through(request.computed + tokens) - self._pairs_through(
                    request.computed
                )
        request.computed += tokens

    def clear(self) -> None:
        self.requests.size = 0
        self.prefill_tokens = 0
        self.attention_pairs = 0
        self.window_pairs = 0
        self.decode_tokens = 0
        self.context_tokens = 0
        self.window_context_tokens = 0
        self.loaded_tokens = 0

    def _pairs_through(self, position: i64) -> i64:
        inside = min(position, self._window)
        return ((inside * (inside + 1)) >> 1) + (position - inside) * self._window
