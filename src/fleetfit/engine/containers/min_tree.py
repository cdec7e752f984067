"""The smallest of a fixed set of keys, kept in logarithmic time."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

# Larger than any time or load.
NEVER: Final = 1 << 61


@final
class MinTree:
    """One key an index, at the leaves; each inner node holds the smaller of its children."""

    def __init__(self, size: i64, key: i64) -> None:
        leaves: i64 = 1
        while leaves < size:
            leaves *= 2
        self._leaves = leaves
        self._keys: Final = vec[i64]([NEVER] * (2 * leaves))
        self.min_key: i64 = NEVER
        for index in range(size):
            self.set(index, key)

    def set(self, index: i64, key: i64) -> None:
        keys = self._keys
        node = self._leaves + index
        while node > 1:
            keys[node] = key
            key = min(key, keys[node ^ 1])
            node >>= 1
        self.min_key = key

    def min_index(self) -> i64:
        """The lowest index wins a tie."""
        node: i64 = 1
        while node < self._leaves:
            node *= 2
            node += i64(self._keys[node] != self.min_key)
        return node - self._leaves
