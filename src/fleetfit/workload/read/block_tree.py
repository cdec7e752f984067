"""From the block hashes of requests to the runs of tokens that they share."""

from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_COMMA = ord(",")
_ROOT = 0


def shared_runs(hashes: Sequence[bytes]) -> NDArray[np.int64]:
    """Rows of (request, run, end in blocks), each request's with rising ends. Every hash ends with a comma.

    A block is its hash and all before it. A run goes on for as long as the shared blocks do not fork.
    """
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    # Sorted, a request shares most with a neighbour.
    common = [_common_blocks(hashes[first], hashes[second]) for first, second in pairwise(order)]
    depths, parents, deepest = _tree([0, *common, 0])
    forks = np.bincount(parents[1:], minlength=len(parents)).tolist()

    # By node: its run, and the (run, end) of each whole run above it.
    runs, above, count = [-1] * len(depths), [array("q")] * len(depths), 0
    for node in sorted(range(1, len(depths)), key=depths.__getitem__):
        parent = parents[node]
        if parent != _ROOT and forks[parent] == 1:
            runs[node], above[node] = runs[parent], above[parent]
        else:
            runs[node], count = count, count + 1
            if parent != _ROOT:
                above[node] = above[parent] + array("q", (runs[parent], depths[parent]))

    pairs, lengths = array("q"), []
    for node in deepest:
        lengths.append(0 if node == _ROOT else len(above[node]) // 2 + 1)
        if node != _ROOT:
            pairs += above[node]
            pairs.extend((runs[node], depths[node]))
    requests = np.repeat(np.array(order, dtype=np.int64), lengths)
    return np.column_stack([requests, np.array(pairs, dtype=np.int64).reshape(-1, 2)])


def _common_blocks(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    if length and not second.startswith(first):
        length = int((np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)).argmax())
    return first.count(_COMMA, 0, length)


def _tree(common: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The points where requests part: their depths and parents, and the deepest of each request.

    Request `i` shares `common[i]` blocks with the one before it, and `common[i + 1]` with the next.
    """
    depths, parents, deepest, path = [0], [_ROOT], [], [_ROOT]
    for before, after in pairwise(common):
        own, left = path[-1], None
        while depths[path[-1]] > after:
            left = path.pop()
        if depths[path[-1]] < after:
            depths.append(after)
            parents.append(path[-1])
            path.append(len(depths) - 1)
            if left is not None:
                parents[left] = path[-1]
        deepest.append(own if before >= after else path[-1])
    return depths, parents, deepest
