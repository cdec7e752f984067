"""What the decoders read in layers that attend only to a sliding window."""

from typing import final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER


@final
class Windows:
    """Follows the decoders whose context has yet to fill the window. A size of 0 means no such layers."""

    def __init__(self, size: i64) -> None:
        self.size = size
        self.filling: i64 = 0
        # Context minus step number, which never changes while a request decodes. The first `filling` count.
        self._offsets = vec[i64]()
        # As of the last `measure`.
        self.tokens: i64 = 0
        self.steps_until_one_fills: i64 = NEVER

    def join(self, context: i64, step: i64) -> None:
        if context < self.size:
            if self.filling == len(self._offsets):
                self._offsets = append(self._offsets, 0)
            self._offsets[self.filling] = context - step
            self.filling += 1

    def leave(self, context: i64, step: i64) -> None:
        if context < self.size:
            slot: i64 = 0
            while self._offsets[slot] != context - step:
                slot += 1
            self._drop(slot)

    def measure(self, decoders: i64, step: i64) -> None:
        self.tokens = decoders * self.size
        self.steps_until_one_fills = NEVER
        slot: i64 = 0
        while slot < self.filling:
            room = self.size - self._offsets[slot] - step
            if room <= 0:
                self._drop(slot)
                continue
            self.tokens -= room
            self.steps_until_one_fills = min(self.steps_until_one_fills, room + 1)
            slot += 1

    def _drop(self, slot: i64) -> None:
        self.filling -= 1
        self._offsets[slot] = self._offsets[self.filling]
