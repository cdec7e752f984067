"""A chunk of requests yet to be sent, as columns."""

from collections.abc import Iterable, Mapping
from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from fleetfit.engine.request import Request


@final
class Rows:
    """A column that is not given is empty. One of `*_offsets` says where each row's values start, and the last end."""

    def __init__(self, columns: Mapping[str, Iterable[int]]) -> None:
        """Buffers of 64-bit integers copy at memory speed. They are not taken as vecs, which mypyc would leak."""
        self.arrival_ns = _column(columns, "arrival_ns")
        self._prompt_tokens: Final = _column(columns, "prompt_tokens")
        self._output_tokens: Final = _column(columns, "output_tokens")
        self._priority: Final = _column(columns, "priority")
        self._class_index: Final = _column(columns, "class_index")
        self._tenant: Final = _column(columns, "tenant")
        # From 0; -1 is no session.
        self.session = _column(columns, "session")
        self._cached_tokens: Final = _column(columns, "cached_tokens")
        self._run_offsets: Final = _column(columns, "run_offsets")
        self._runs: Final = _column(columns, "runs")
        # Where calls wait for one another, a session's rows are together, and parents count from its first row.
        self.think_ns: Final = _column(columns, "think_ns")
        self.parent_offsets: Final = _column(columns, "parent_offsets")
        self.parents: Final = _column(columns, "parents")
        self._is_plain = len(columns) == 3
        self.size: i64 = len(self.arrival_ns)
        self.taken: i64 = 0

    def take(self) -> Request:
        row = self.taken
        self.taken += 1
        request = Request(-1, self.arrival_ns[row], self._prompt_tokens[row], self._output_tokens[row])
        if not self._is_plain:
            self._fill(request, row)
        return request

    def _fill(self, request: Request, row: i64) -> None:
        if len(self._priority) > 0:
            request.priority = self._priority[row]
        if len(self._class_index) > 0:
            request.class_index = self._class_index[row]
        if len(self._tenant) > 0:
            request.tenant = self._tenant[row]
        if len(self.session) > 0:
            request.session = self.session[row]
        if len(self._cached_tokens) > 0:
            request.assumed_hit_tokens = min(self._cached_tokens[row], request.prompt_tokens - 1)
        if len(self._run_offsets) > 0:
            request.runs = self._runs[self._run_offsets[row] : self._run_offsets[row + 1]]


def _column(columns: Mapping[str, Iterable[int]], name: str) -> vec[i64]:
    return vec[i64](columns[name]) if name in columns else vec[i64]()
