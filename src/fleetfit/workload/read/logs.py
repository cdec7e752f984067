"""Reads every file of a trace."""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from fleetfit.errors import InputError
from fleetfit.limits import MAX_ROWS
from fleetfit.scenario.parsing import parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.scenario.trace_source import named_frame
from fleetfit.workload.read.cells import Tally
from fleetfit.workload.read.clocks import Clock
from fleetfit.workload.read.columns import LENGTHS, is_trace_header, mapped
from fleetfit.workload.read.filters import Filters
from fleetfit.workload.read.formats import open_table
from fleetfit.workload.read.gathering import Gathered
from fleetfit.workload.read.inputs import Input, list_paths
from fleetfit.workload.read.rows import RowReader
from fleetfit.workload.read.summaries import check_header
from fleetfit.workload.read.table import EmptyFileError, Table, Wanted

# A log's totals may hold this share of its output tokens more than was found.
_UNFOUND_SHARE = 0.1


class Logs:
    def __init__(self, trace: str, settings: TraceReading) -> None:
        self.settings = settings
        self._frame = named_frame(trace)
        self._paths = [trace] if self._frame is not None else list_paths(trace)
        self.tally = Tally(skips_bad_rows=settings.skip_bad_rows)
        self.filters = Filters(settings.filter)
        self.gathered = Gathered(settings)
        self.readers: list[RowReader] = []
        # The kept row at which each reader began.
        self.first_kept_rows: list[int] = []
        self._is_counted = False
        for path in self._paths:
            with self._unless_empty():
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
    def clock(self) -> Clock:
        clocks = {reader.times.clock: reader.table.name for reader in reversed(self.readers) if reader.times.clock}
        if len(clocks) > 1:
            (first, one), (second, other), *_ = clocks.items()
            remedy = "Replay them apart." if Clock.RELATIVE in clocks else "Give the missing zone with --time-zone."
            raise InputError(
                f"{one} has {first.value}, but {other} has {second.value}, so they share no clock. {remedy}"
            )
        return next(iter(clocks), Clock.RELATIVE)

    def _unless_empty(self) -> AbstractContextManager[None]:
        return suppress(EmptyFileError) if len(self._paths) > 1 else nullcontext()

    def _open(self, path: str) -> Table:
        if self._frame is not None:
            from fleetfit.workload.read.formats import open_frame

            return open_frame("the data frame", self._frame)
        return open_table(Input(path), Wanted(self.settings, partial(is_trace_header, settings=self.settings)))

    def _read(self, table: Table) -> None:
        table, mapping = mapped(table, self.settings)
        if not self.settings.row_per_request:
            check_header(table, mapping)
        mapping.check(table.header_place)
        reader = RowReader(table, mapping, self.settings, self.filters, self.tally, is_alone=len(self._paths) == 1)
        self.readers.append(reader)
        self.first_kept_rows.append(self.gathered.kept_rows)
        for number, rows in enumerate(reader):
            self.gathered.add(reader, number, rows)
            self._check_rows(self.gathered.rows)
            if self.gathered.rows > table.counts_after_rows and not self._is_counted:
                self._is_counted = True
                self._count_all_rows()

    def _count_all_rows(self) -> None:
        rows = 0
        for path in self._paths:
            with self._unless_empty():
                rows += self._open(path).count_rows()
            self._check_rows(rows)

    def _check_rows(self, rows: int) -> None:
        if rows > MAX_ROWS:
            raise InputError(f"{self.name} has over {MAX_ROWS:,} rows, the limit. Give a part of it.")

    def _check_totals(self) -> None:
        odd, mapping = self.gathered.odd, self.readers[0].mapping
        unfound = odd["tokens_only_in_total"]
        if unfound > _UNFOUND_SHARE * odd["totalled_output_tokens"] and not any(map(mapping.is_chosen, LENGTHS)):
            total = next(path for reader in self.readers for path in reader.used.get("total_tokens", ()))
            raise InputError(
                f"{self.name}, column {total}: the totals hold {unfound:,} tokens more than the prompts and outputs. "
                "If the log counts some apart, add them: --column output_tokens=A+B, or prompt_tokens=A+B. "
                "To go on without them, name the output's column alone: --column output_tokens=A."
            )

    def _check_choices(self) -> None:
        if self.gathered.rows == 0 and not self.tally.bad_rows:
            raise InputError(f"{self.name} has a header but no requests. Give a trace with at least one.")
        if self.gathered.rows:
            self.filters.check_all_matched(self.name)
        chosen = {choice.field: choice.source for choice in map(parse_column, self.settings.column)}
        for field, source in chosen.items():
            if source and self.gathered.rows and not any(field in reader.used for reader in self.readers):
                raise InputError(f"{self.name}: no row has a value in {source}. Check --column {field}={source}.")
