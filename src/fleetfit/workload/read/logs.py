"""Reads every file of a trace, and puts the requests of all their batches end to end."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_ROWS
from fleetfit.scenario.objects import named_frame
from fleetfit.scenario.settings import TraceReading
from fleetfit.workload.read.calls import CALL_COLUMNS
from fleetfit.workload.read.cells import Tally, label_text
from fleetfit.workload.read.columns import LENGTHS, find_requests, is_trace_header
from fleetfit.workload.read.formats import open_frame, open_table
from fleetfit.workload.read.inputs import Input, list_paths
from fleetfit.workload.read.prefixes import Prefixes
from fleetfit.workload.read.refusals import check_not_totals
from fleetfit.workload.read.rows import Filters, Rows, TableReader
from fleetfit.workload.read.table import EmptyFileError, Table, ignore
from fleetfit.workload.read.times import Clock
from fleetfit.workload.trace import Integers

_LABELS = ("model", "class", "tenant", "session", "follows")
_NUMBERS = ("arrival", *LENGTHS, "cached_tokens", "priority", "request_id", "parent_id")
# A log's totals may hold more tokens than were found, by up to this share of its output tokens.
_UNFOUND_SHARE = 0.1


class Logs:
    """The files of one trace, read and checked. Their requests are in `store`, in the order of the files."""

    def __init__(self, trace: str, settings: TraceReading, open_input: Callable[[str], Input]) -> None:
        self.settings, self._open_input = settings, open_input
        self.tally = Tally(skips_bad_rows=settings.skip_bad_rows)
        self.filters = Filters(settings.filter)
        self.store = _RequestStore(settings)
        # There is a reader for each file that is not empty. Its requests begin at one of `first_kept_rows`.
        self.readers: list[TableReader] = []
        self.first_kept_rows: list[int] = []
        self._frame = named_frame(trace)
        self._paths = [trace] if self._frame is not None else list_paths(trace)
        self._passed_over = (EmptyFileError,) if len(self._paths) > 1 else ()
        self._has_counted_rows = False
        for path in self._paths:
            with suppress(*self._passed_over):
                self._read(self._open(path))
        if not self.readers:
            raise InputError(f"all {len(self._paths):,} files are empty. Give a trace with at least one request.")
        self._check_choices()
        self._check_totals()

    @property
    def name(self) -> str:
        more = len(self._paths) - 1
        return self.readers[0].table.name + (f" and {more:,} more" if more else "")

    @property
    def remarks(self) -> Counter[str]:
        return sum((reader.remarks for reader in self.readers), Counter())

    @property
    def sources(self) -> dict[str, list[str]]:
        """For each field that was read, the sources that gave it a value in any file."""
        sources = defaultdict(list)
        for field, source in dict.fromkeys(pair for reader in self.readers for pair in reader.used):
            sources[field].append(source)
        return dict(sources)

    def shared_clock(self) -> Clock:
        clocks = {reader.times.clock: reader.table.name for reader in reversed(self.readers) if reader.times.clock}
        if len(clocks) > 1:
            (first, one), (second, other), *_ = clocks.items()
            remedy = "Replay them apart." if Clock.RELATIVE in clocks else "Give the missing zone with --time-zone."
            raise InputError(
                f"{one} has {first.value}, but {other} has {second.value}, so they share no clock. {remedy}"
            )
        return next(iter(clocks), Clock.RELATIVE)

    def _open(self, path: str) -> Table:
        if self._frame is not None:
            return open_frame("the data frame", self._frame)
        return open_table(self._open_input(path), self.settings, partial(is_trace_header, settings=self.settings))

    def _read(self, table: Table) -> None:
        table, field_map = find_requests(table, self.settings)
        if not self.settings.row_per_request:
            check_not_totals(table, field_map)
        field_map.check(table.header_place)
        reader = TableReader(table, field_map, self.settings, self.filters, self.tally, is_alone=len(self._paths) == 1)
        self.readers.append(reader)
        self.first_kept_rows.append(self.store.kept_rows)
        for number, rows in enumerate(reader):
            self.store.add(reader, number, rows)
            self._check_row_count(self.store.rows)
            if self.store.rows > table.counts_after_rows and not self._has_counted_rows:
                self._has_counted_rows = True
                self._count_all_rows()

    def _count_all_rows(self) -> None:
        rows = 0
        for path in self._paths:
            with suppress(*self._passed_over):
                rows += self._open(path).count_rows()
            self._check_row_count(rows)

    def _check_row_count(self, rows: int) -> None:
        if rows > MAX_ROWS:
            raise InputError(f"{self.name} has over {MAX_ROWS:,} rows, the limit. Give a part of it.")

    def _check_choices(self) -> None:
        """Refuse a filter or a chosen column that no row answers."""
        if self.store.rows == 0:
            if not self.tally.bad_rows:
                raise InputError(f"{self.name} has a header but no requests. Give a trace with at least one.")
            return
        self.filters.check_all_matched(self.name)
        for field, source in self.readers[0].map.chosen.items():
            if source and field not in self.sources:
                raise InputError(f"{self.name}: no row has a value in {source}. Check --column {field}={source}.")

    def _check_totals(self) -> None:
        remarks, chosen = self.remarks, self.readers[0].map.chosen
        unfound = remarks["tokens_only_in_total"]
        if unfound > _UNFOUND_SHARE * remarks["totalled_output_tokens"] and chosen.keys().isdisjoint(LENGTHS):
            raise InputError(
                f"{self.name}, column {self.sources['total_tokens'][0]}: the totals hold {unfound:,} tokens more than "
                "the prompts and outputs. If the log counts some apart, add them: --column output_tokens=A+B, or "
                "prompt_tokens=A+B. To go on without them, name the output's column alone: --column output_tokens=A."
            )


class _RequestStore:
    """The columns of the requests that were kept, and the way back from a request to its line.

    A row's number counts through all rows of the files. A kept row's number counts only through the requests.
    """

    def __init__(self, settings: TraceReading) -> None:
        self.rows = self.kept_rows = 0
        self.prefixes = Prefixes(settings.hash_block_tokens)
        # These hold every row of the files whose calls wait for one another.
        self.logged_calls: list[pl.DataFrame] = []
        # For each field: its pieces, each after its first kept row.
        self._pieces: dict[str, list[tuple[int, NDArray[Any]]]] = defaultdict(list)
        # For each label field: the code of each text, which is the same through all batches.
        self._codes: dict[str, dict[str, int]] = defaultdict(lambda: {"": 0})
        self._dropped_rows: list[Integers] = []
        # For each batch: its first row, its table, and its number within that table.
        self._batches: list[tuple[int, Table, int]] = []

    def add(self, reader: TableReader, batch_number: int, rows: Rows) -> None:
        size, count = len(rows.kept), int(np.count_nonzero(rows.kept))
        numbers, texts = rows.numbers, rows.texts
        if "think_ns" in numbers or "ended" in numbers or "parents" in texts:
            self._add_calls(rows)
        if count < size:
            self._dropped_rows.append(self.rows + np.flatnonzero(~rows.kept))
            numbers = {field: values[rows.kept] for field, values in numbers.items()}
            texts = {field: text.filter(rows.kept) for field, text in texts.items()}
        if count:
            columns = {field: numbers[field] for field in _NUMBERS if field in numbers}
            columns |= {field: self._encode(field, texts[field]) for field in _LABELS if field in texts}
            for field, values in columns.items():
                self._pieces[field].append((self.kept_rows, values))
            self._add_prefixes(reader, numbers, texts, count)
        self._batches.append((self.rows, reader.table, batch_number))
        self.rows, self.kept_rows = self.rows + size, self.kept_rows + count

    def pop_column(self, field: str) -> NDArray[Any] | None:
        """Return a field for every kept row, with 0 where a file lacks it, or None if all files do."""
        pieces = self._pieces.pop(field, None)
        if pieces is None:
            return None
        column = np.zeros(self.kept_rows, dtype=pieces[0][1].dtype)
        # Letting the pieces go one by one halves the memory that is needed.
        while pieces:
            start, values = pieces.pop()
            column[start : start + len(values)] = values
        return column

    def label_names(self, field: str) -> list[str]:
        """Return the text of each code of a label field. Code 0 is blank."""
        return list(self._codes[field])

    def rows_of(self, kept_rows: Integers) -> Integers:
        if not self._dropped_rows:
            return kept_rows
        dropped = np.concatenate(self._dropped_rows)
        return kept_rows + np.searchsorted(dropped - np.arange(len(dropped)), kept_rows, side="right")

    def place_of_row(self, row: int) -> str:
        """Return the file and line of a row. It reads the table again, so it is for errors only."""
        start, table, number = self._batches[bisect_right(self._batches, row, key=lambda batch: batch[0]) - 1]
        batch = next(islice(table.batches(ignore), number, None), None)
        return table.name if batch is None else batch.place(row - start)

    def place_of_kept_row(self, kept_row: int) -> str:
        return self.place_of_row(int(self.rows_of(np.array([kept_row]))[0]))

    def _encode(self, field: str, text: pl.Series) -> NDArray[np.int32]:
        known, distinct = self._codes[field], text.unique(maintain_order=True)
        codes = np.array([known.setdefault(name, len(known)) for name in label_text(distinct).to_list()], np.int32)
        return codes.take(text.cast(pl.Enum(distinct)).to_physical().to_numpy())

    def _add_prefixes(
        self, reader: TableReader, numbers: dict[str, NDArray[Any]], texts: dict[str, pl.Series], count: int
    ) -> None:
        if "prefix" in texts:
            self.prefixes.add_pairs(self.kept_rows, texts["prefix"])
        if "hash_ids" in texts:
            stated = numbers.get("hash_block_tokens", np.zeros(count, dtype=np.int32))
            hashes = {
                "request": np.arange(self.kept_rows, self.kept_rows + count),
                "hashes": texts["hash_ids"],
                "prompt_tokens": numbers["prompt_tokens"],
                "scope": texts.get("hash_scope", ""),
                "block_tokens": np.where(stated > 0, stated, reader.map.layout.hash_block_tokens or 0),
            }
            self.prefixes.add_hashes(pl.DataFrame(hashes), reader.table.name)

    def _add_calls(self, rows: Rows) -> None:
        columns = {
            "session": label_text(rows.texts["session"]) if "session" in rows.texts else "",
            "row": np.arange(self.rows, self.rows + len(rows.kept)),
            "kept_row": np.where(rows.kept, self.kept_rows + np.cumsum(rows.kept) - 1, -1),
            "arrival_ns": rows.numbers.get("arrival", 0),
            "call": rows.texts.get("call", ""),
            "parents": rows.texts.get("parents"),
            "think_ns": rows.numbers.get("think_ns", -1),
            "ended_ns": rows.numbers.get("ended"),
        }
        self.logged_calls.append(pl.DataFrame(columns, CALL_COLUMNS))
