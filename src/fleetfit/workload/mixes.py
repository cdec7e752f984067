"""Draws whole numbers from weighted ranges by inverse transform: one unit draw a value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetfit.scenario.languages.lengths import LengthRange

# Unit draws become integers below this, so that adding a class's offset to one never rounds.
_RESOLUTION = 1 << 48


class MixSampler:
    """One mix a class. All lie end to end in one table, so that a single search serves every class."""

    def __init__(self, mixes: Sequence[Sequence[LengthRange]], random: "np.random.Generator") -> None:
        self._random = random
        parts: list[LengthRange] = []
        starts: list[int] = []
        for index, mix in enumerate(mixes):
            share_before = 0.0
            for part in mix:
                if part.share > 0:
                    parts.append(part)
                    starts.append(index * _RESOLUTION + min(round(share_before * _RESOLUTION), _RESOLUTION))
                    share_before += part.share
        self._starts = np.array(starts, dtype=np.int64)
        self._lows = np.array([part.low for part in parts], dtype=np.int32)
        sizes = np.array([part.high - part.low + 1 for part in parts])
        widths = np.diff(self._starts, append=len(mixes) * _RESOLUTION)
        self._values_per_draw = sizes / np.maximum(widths, 1)
        self._has_ranges = bool((sizes > 1).any())

    def take(
        self, count: int, classes: NDArray[np.int32] | None = None, *, stratified: bool = False
    ) -> NDArray[np.int32]:
        """With `stratified`, the draws are evenly spaced and only their order is random."""
        if len(self._lows) == 1 and not self._has_ranges:
            return np.full(count, self._lows[0])
        units = self._random.random(count)
        if stratified:
            units[np.argsort(units)] = (np.arange(count) + 0.5) / count
        draws = (units * _RESOLUTION).astype(np.int64)
        if classes is not None:
            draws += classes.astype(np.int64) * _RESOLUTION
        parts = np.searchsorted(self._starts[1:], draws, side="right")
        values = self._lows[parts]
        if self._has_ranges:
            values += ((draws - self._starts[parts]) * self._values_per_draw[parts]).astype(np.int32)
        return values
