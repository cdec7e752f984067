"""The fields of one batch, each drawn from the columns that give it."""

from functools import reduce

import numpy as np
import polars as pl

from fleetfit.workload.read.cells import Column, Sieve, text_of
from fleetfit.workload.read.columns import Mapping, Source
from fleetfit.workload.read.layouts.common import NOT_A_MODEL
from fleetfit.workload.read.numbers import Counts, Numbers


class Fields:
    def __init__(self, mapping: Mapping, sieve: Sieve, numbers: Numbers, used: dict[str, dict[str, None]]) -> None:
        """`used` gains, by field, each source that has a value."""
        self.mapping, self.sieve, self._numbers, self._used = mapping, sieve, numbers, used
        self._columns: dict[str, Column] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.mapping.sources

    def first(self, name: str) -> Column:
        return self._column(self.mapping.sources[name][0][0])

    def giving(self, name: str, row: int) -> Column:
        columns = [self._column(paths[0]) for paths in self.mapping.sources[name]]
        return next((column for column in columns if not column.blank[row]), columns[0])

    def arrival(self) -> Column:
        paths = self.mapping.sources["arrival"][0]
        self._note_use("arrival", paths)
        return Column("+".join(paths), reduce(joined_arrival, (self._column(path).cells for path in paths)), self.sieve)

    def text(self, name: str, *, is_used: bool = True) -> Column | None:
        source = self.mapping.sources.get(name, ())
        if name == "model" and self.mapping.is_model_in_doubt:
            columns = {paths: self._column(paths[0]) for paths in source}
            source = tuple(paths for paths, one in columns.items() if not (one.blank | one.matches(NOT_A_MODEL)).all())
        if is_used and name not in ("status", "error"):
            for paths in source:
                if not self._column(paths[0]).blank.all():
                    self._note_use(name, paths)
        return self.text_column(source)

    def text_column(self, source: Source) -> Column | None:
        columns = [self._column(paths[0]) for paths in source]
        if len(columns) < 2:
            return columns[0] if columns else None
        cells = columns[-1].text
        for column in reversed(columns[:-1]):
            cells = cells.zip_with(pl.Series(column.blank), column.text)
        return Column(columns[0].name, cells, self.sieve)

    def counts(self, name: str, low: int, high: int, *, is_summed: bool = True) -> Counts:
        """Unless `is_summed`, a sum gives only its first term."""
        found, *others = (paths if is_summed else paths[:1] for paths in self.mapping.sources[name])
        name = name if is_summed else f"bare_{name}"
        counts = self._sum(name, found, low, high)
        for paths in others:
            if counts.blank.any():
                values, blank = self._sum(name, paths, low, high)
                counts = Counts(np.where(counts.blank, values, counts.values), counts.blank & blank)
        return counts

    def _sum(self, name: str, paths: tuple[str, ...], low: int, high: int) -> Counts:
        parts = {path: self._numbers.counts(self._column(path), low, high) for path in paths}
        self._note_use(name, tuple(path for path, part in parts.items() if not part.blank.all()))
        if len(parts) == 1:
            return parts[paths[0]]
        values = np.array([part.values for part in parts.values()], dtype=np.int64)
        total = values.sum(axis=0)
        self._column(paths[0]).flag(total > high, f"makes a sum of over {high:,}", "Check the columns that are added.")
        total[(values < low).any(axis=0) | (total > high)] = low - 1
        return Counts(total.astype(np.int32), np.logical_and.reduce([part.blank for part in parts.values()]))

    def _note_use(self, name: str, paths: tuple[str, ...]) -> None:
        if paths:
            self._used.setdefault(name, {})[" + ".join(paths)] = None

    def _column(self, path: str) -> Column:
        if path not in self._columns:
            self._columns[path] = Column(path, self.sieve.batch.cells(path), self.sieve)
        return self._columns[path]


def joined_arrival(date: pl.Series, time: pl.Series) -> pl.Series:
    """A workbook gives a day as its midnight, and a time of day as one in 1899."""
    day = text_of(date).str.replace(r"[T ]00:00:00(\.0+)?$", "")
    clock = text_of(time).str.replace(r"^1899-12-3[01] ", "")
    return clock.zip_with(clock.str.contains(r"^[0-9]{1,4}[-/]"), day + " " + clock)
