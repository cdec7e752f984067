"""A column that holds a list for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. The offsets start at 0; a value may have several fields."""

    offsets: NDArray[np.int64]
    values: NDArray[np.int64]

    @classmethod
    def of_lengths(cls, lengths: NDArray[np.integer], values: NDArray[np.int64]) -> "Ragged":
        return cls(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values)

    @classmethod
    def joined(cls, columns: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([column.lengths for column in columns])
        return cls.of_lengths(lengths, np.concatenate([column.values for column in columns]))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def rows(self) -> NDArray[np.int64]:
        """The row of each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def take(self, rows: slice | NDArray[np.int64]) -> "Ragged":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self.offsets) - 1)
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        positions = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        return Ragged.of_lengths(lengths, self.values[positions])
