"""The requests of every batch of every table, end to end."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.scenario.settings import TraceReading
from fleetfit.workload.read.calls import Link
from fleetfit.workload.read.labels import LabelCoder, label_text
from fleetfit.workload.read.prefixes import Prefixes
from fleetfit.workload.read.rows import RowReader, Rows
from fleetfit.workload.read.table import Table, ignore

_LABELS = ("model", "class", "tenant", "session", "follows")
_NUMBERS = ("arrival", "prompt_tokens", "output_tokens", "cached_tokens", "priority", "request_id", "parent_id")


class Gathered:
    """A row counts through all rows of the files; a kept row through those that are requests."""

    def __init__(self, settings: TraceReading) -> None:
        self.rows = self.kept_rows = 0
        self.coders: dict[str, LabelCoder] = defaultdict(LabelCoder)
        self.prefixes = Prefixes(settings.hash_block_tokens)
        self.links: list[pl.DataFrame] = []
        self.odd: Counter[str] = Counter()
        # By column: each piece after its first kept row.
        self._pieces: dict[str, list[tuple[int, NDArray[Any]]]] = defaultdict(list)
        self._dropped: list[NDArray[np.int64]] = []
        self._batch_starts: list[int] = []
        self._batches: list[tuple[Table, int]] = []

    def add(self, reader: RowReader, number: int, rows: Rows) -> None:
        """`number` is that of the batch within its table."""
        count = int(np.count_nonzero(rows.kept))
        is_whole = count == len(rows.kept)
        numbers = {name: values if is_whole else values[rows.kept] for name, values in rows.numbers.items()}
        texts = {name: text if is_whole else text.filter(rows.kept) for name, text in rows.texts.items()}
        if not is_whole:
            self._dropped.append(self.rows + np.flatnonzero(~rows.kept))
        if "think_ns" in numbers or "ended" in numbers or "parents" in texts:
            self.links.append(self._links(rows))
        if count:
            self._add_columns(numbers, texts)
            self._add_prefixes(reader, numbers, texts, count)
        for kind, odd in rows.odd.items():
            self.odd[kind] += int(odd[rows.kept].sum())
        self._batch_starts.append(self.rows)
        self._batches.append((reader.table, number))
        self.rows, self.kept_rows = self.rows + len(rows.kept), self.kept_rows + count

    def take_column(self, name: str) -> NDArray[Any] | None:
        """0 where a file lacks it. The pieces are let go one by one, which halves the memory needed."""
        pieces = self._pieces.pop(name, None)
        if pieces is None:
            return None
        column = np.zeros(self.kept_rows, dtype=pieces[0][1].dtype)
        while pieces:
            start, values = pieces.pop()
            column[start : start + len(values)] = values
        return column

    def rows_of(self, kept_rows: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self._dropped:
            return kept_rows
        dropped = np.concatenate(self._dropped)
        return kept_rows + np.searchsorted(dropped - np.arange(len(dropped)), kept_rows, side="right")

    def place_of(self, row: int) -> str:
        """Reads the table again, so it is for errors only."""
        at = bisect_right(self._batch_starts, row) - 1
        table, number = self._batches[at]
        batch = next(islice(table.batches(ignore), number, None), None)
        return table.name if batch is None else batch.place(row - self._batch_starts[at])

    def place_of_kept(self, kept_row: int) -> str:
        return self.place_of(int(self.rows_of(np.array([kept_row]))[0]))

    def _add_columns(self, numbers: dict[str, NDArray[Any]], texts: dict[str, pl.Series]) -> None:
        for name in _NUMBERS:
            if name in numbers:
                self._pieces[name].append((self.kept_rows, numbers[name]))
        for name in _LABELS:
            if name in texts:
                self._pieces[name].append((self.kept_rows, self.coders[name].code(texts[name])))

    def _add_prefixes(
        self, reader: RowReader, numbers: dict[str, NDArray[Any]], texts: dict[str, pl.Series], count: int
    ) -> None:
        if "prefix" in texts:
            self.prefixes.add_pairs(self.kept_rows, texts["prefix"])
        if "hash_ids" in texts:
            stated = numbers.get("hash_block_tokens", np.zeros(count, dtype=np.int32))
            hashes = {
                "row": np.arange(self.kept_rows, self.kept_rows + count),
                "hashes": texts["hash_ids"],
                "prompt_tokens": numbers["prompt_tokens"],
                "scope": texts.get("hash_scope", ""),
                "block_tokens": np.where(stated > 0, stated, reader.mapping.layout.hash_block_tokens or 0),
            }
            self.prefixes.add_hashes(pl.DataFrame(hashes), reader.table.name)

    def _links(self, rows: Rows) -> pl.DataFrame:
        size = len(rows.kept)
        columns = (
            label_text(rows.texts["session"]) if "session" in rows.texts else "",
            np.arange(self.rows, self.rows + size),
            np.where(rows.kept, self.kept_rows + np.cumsum(rows.kept) - 1, -1),
            rows.numbers.get("arrival", 0),
            rows.texts.get("call", ""),
            rows.texts.get("parents"),
            rows.numbers.get("think_ns", -1),
            rows.numbers.get("ended"),
        )
        types = (pl.String, pl.Int64, pl.Int64, pl.Int64, pl.String, pl.String, pl.Int64, pl.Int64)
        return pl.DataFrame(dict(zip(Link._fields, columns, strict=True)), dict(zip(Link._fields, types, strict=True)))
