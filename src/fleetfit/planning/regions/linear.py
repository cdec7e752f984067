"""A mixed-integer programme, written a variable and a row at a time, and solved by SciPy's HiGHS."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from fleetfit.analysis.intervals import Floats

# A weighted sum of variables.
Terms = list[tuple[int, float]]

_INFEASIBLE = 2


class Solution(NamedTuple):
    values: Floats
    # No solution costs less.
    bound: float


class Programme:
    """Minimises. No variable is negative."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._most: list[float] = []
        self._whole: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._ranges: list[tuple[float, float]] = []

    @property
    def variables(self) -> int:
        return len(self._costs)

    @property
    def whole_variables(self) -> int:
        return sum(self._whole)

    def variable(self, most: float = math.inf, *, cost: float = 0, whole: bool = False) -> int:
        self._costs.append(cost)
        self._most.append(most)
        self._whole.append(whole)
        return len(self._costs) - 1

    def at_most(self, terms: Terms, value: float) -> None:
        self._row(terms, -math.inf, value)

    def equal(self, terms: Terms, value: float) -> None:
        self._row(terms, value, value)

    def solve(
        self, *, gap: float = 0, nodes: int | None = None, only_whole: list[int] | None = None
    ) -> Solution | None:
        """None if there is no solution. Stops within `gap` of the best, or after `nodes` if it has a solution by then.

        Work is limited and time is not, so that every machine gives the same answer.
        With `only_whole`, the other variables may take fractions.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        if not self._costs:
            return Solution(np.zeros(0), 0)
        rows, columns, weights = np.array(self._entries).reshape(-1, 3).T
        shape = len(self._ranges), len(self._costs)
        matrix = csr_array((weights, (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)
        lows, highs = np.array(self._ranges).reshape(-1, 2).T
        whole = self._whole if only_whole is None else np.isin(np.arange(shape[1]), only_whole)
        options: Any = {"mip_rel_gap": gap, "node_limit": nodes}
        with _quietly():
            result = milp(
                self._costs,
                integrality=np.array(whole, int),
                bounds=Bounds(0, self._most),
                constraints=LinearConstraint(matrix, lows, highs),
                options=options,
            )
        if result.x is not None:
            return Solution(
                result.x,
                float(result.fun or 0) if result.mip_dual_bound is None or not any(whole) else result.mip_dual_bound,
            )
        if result.status == _INFEASIBLE:
            return None
        if nodes is None:
            raise RuntimeError(f"HiGHS gave no answer: {result.message}")
        return self.solve(gap=1, only_whole=only_whole)

    def _row(self, terms: Terms, low: float, high: float) -> None:
        self._entries += [(len(self._ranges), variable, weight) for variable, weight in terms if weight]
        self._ranges.append((low, high))


def minus(terms: Terms, factor: float = 1) -> Terms:
    return [(variable, -factor * weight) for variable, weight in terms]


@contextmanager
def _quietly() -> Iterator[None]:
    """HiGHS has a debugging line that no option turns off, and which would spoil the JSON on standard output."""
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            with suppress(OSError, TypeError):
                ctypes.CDLL(None).fflush(None)
            os.dup2(kept, 1)
            os.close(kept)
