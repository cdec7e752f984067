"""Turns each batch of a table into checked columns of requests, and decides which rows are load."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError, unknown_name
from fleetfit.limits import MAX_REQUEST_TOKENS, MAX_SPAN_S
from fleetfit.scenario.parsing import FIELDS, Filter, parse_filter
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, Counts, Numbers, RowChecks, Tally, label_text, mask, normalized
from fleetfit.workload.read.columns import LENGTHS, FieldMap, Fields, arrival_cells
from fleetfit.workload.read.dates import Dates
from fleetfit.workload.read.layouts import NATIVE
from fleetfit.workload.read.names import column_key
from fleetfit.workload.read.prefixes import checked_hashes, checked_prefixes
from fleetfit.workload.read.refusals import check_not_periods, rows_beyond_text
from fleetfit.workload.read.table import NumberTypes, Table, ignore, text_of
from fleetfit.workload.read.times import Times
from fleetfit.workload.read.tokens import read_lengths
from fleetfit.workload.trace import Mask
from fleetfit.workload.write import unescape_formulas

_MAX_PRIORITY = 10**9
_TEXT_FIELDS = ("model", "class", "tenant", "session", "follows", "call", "parents", "hash_scope")
_COUNT_FIELDS = (*LENGTHS, "cached_tokens", "priority")
# OpenTelemetry's status 2 is an error.
_FAILED_STATUS = r".*(fail|error|timeout|cancel|abort).*|[45][0-9]{2}(\.0)?|2"
# A message offers the values of only these fields, as any other column may hold prompts.
_OFFERED_FIELDS = ("model", "tenant", "class")
_MAX_OFFERED = 1_000


class Rows(NamedTuple):
    """The fields of every row of a batch. `kept` marks the rows that are requests."""

    kept: Mask
    numbers: dict[str, NDArray[Any]]
    texts: dict[str, pl.Series]


class TableReader:
    """Reads one table, and remembers how, for the account that the user is given."""

    def __init__(
        self,
        table: Table,
        field_map: FieldMap,
        settings: TraceReading,
        filters: "Filters",
        tally: Tally,
        *,
        is_alone: bool,
    ) -> None:
        if "arrival" not in field_map.sources and settings.arrival_rate is None:
            raise InputError(
                f"{table.header_place}: no column arrival_s in {field_map.listed_names}. Name yours with "
                "--column arrival=NAME, or give these lengths arrivals with --arrival-rate R."
            )
        if "arrival" in field_map.sources and settings.arrival_rate is not None:
            raise InputError(
                f"--rate cannot be used with a trace that has arrivals, as {table.name} does, nor can --arrival-rate. "
                "Scale it with --load-scale, or drop its arrivals with --column arrival=."
            )
        self.table, self.map, self._settings, self._filters, self._tally = table, field_map, settings, filters, tally
        self._numbers = Numbers(settings.decimal_mark, table.separator, self._scan_numbers)
        day_matters = not is_alone or any((settings.since, settings.until, settings.time_zone))
        dates = Dates(settings.date_order, self._scan_dates, day_matters=day_matters)
        self.times = Times(settings, field_map.layout, self._numbers, dates)
        # Each field that was read, with each source that gave it a value.
        self.used: dict[tuple[str, str], None] = {}
        # What is remarkable about the requests that were kept, as counts of rows or of tokens.
        self.remarks: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Rows]:
        types: NumberTypes = {}
        if self.map.layout.time_unit and self._numbers.points_are_decimal(is_whole=False):
            types |= dict.fromkeys(self.map.paths("arrival"), pl.Float64)
        types |= dict.fromkeys(self.map.paths(*LENGTHS), pl.Int32)
        for number, batch in enumerate(self.table.batches(self._tally.add_bad_row, types)):
            self.map = self.map.with_columns(batch.columns)
            checks = RowChecks(batch, self._tally, may_hold_prompts=self.map.may_hold_prompts)
            yield self._read(Fields(self.map, checks, self._numbers), is_first=number == 0)

    def has_exact_times(self) -> bool:
        """Return whether fleetfit wrote the table, as its nine decimals show. Its times must read back the same."""
        if self.map.layout is not NATIVE or (batch := next(self.table.batches(ignore), None)) is None:
            return False
        cells = batch.cells(self.map.first_terms("arrival")[0])
        return bool(text_of(cells).str.contains(r"^[0-9]+\.[0-9]{9}$").all())

    def _read(self, fields: Fields, *, is_first: bool) -> Rows:
        for rule in self.map.layout.rules:
            if column := fields.text_of_source(self.map.find(rule.column)):
                fields.checks.leave_out(rule.reason, column.matches(rule.pattern))
        prompt, output, remarks = read_lengths(fields)
        _leave_out_unserved(fields, prompt, output)
        self._filters.apply(fields, self.table.header_place)

        numbers: dict[str, NDArray[Any]] = {"prompt_tokens": prompt.values, "output_tokens": output.values}
        if "arrival" in fields:
            numbers["arrival"] = self.times.read_ns(fields.arrival())
            if is_first and not self._settings.row_per_request:
                check_not_periods(fields, numbers["arrival"], self.times.clock, self.table.header_place)
        texts = {field: column.text for field in _TEXT_FIELDS if (column := fields.text(field))}
        if "cached_tokens" in fields and not (cached := _cached_tokens(fields, prompt)).blank.all():
            numbers["cached_tokens"] = cached.values
        if "priority" in fields:
            numbers["priority"], remarks["blank_priority"] = fields.counts("priority", -_MAX_PRIORITY, _MAX_PRIORITY)
        for field in ("request_id", "parent_id"):
            if column := fields.text(field, is_reported=False):
                numbers[field] = np.where(column.blank, 0, column.text.hash().to_numpy().view(np.int64))

        if (hashes := fields.text("hash_ids")) and not hashes.blank.all():
            texts["hash_ids"] = checked_hashes(hashes)
            if "hash_block_tokens" in fields:
                numbers["hash_block_tokens"] = fields.counts("hash_block_tokens", 0, MAX_REQUEST_TOKENS).values
        if prefix := fields.text("prefix"):
            texts["prefix"] = checked_prefixes(prefix, prompt.values + output.values)

        if (parents := fields.text("parents")) and (session := fields.text("session")):
            parents.flag(~parents.blank & mask(label_text(session.text) == ""), "needs a session", "Give the row one.")
        if think := fields.text("think_s"):
            numbers["think_ns"] = self._think_ns(think)
        if "ended" in fields:
            numbers["ended"] = self.times.read_ns(fields.first("ended"))

        kept = fields.checks.finish()
        remarks["beyond_text"] = rows_beyond_text(fields, kept, is_allowed=self._settings.plain_text)
        self.remarks.update({kind: int(counts[kept].sum()) for kind, counts in remarks.items()})
        self.used |= fields.used
        return Rows(kept, numbers, texts)

    def _think_ns(self, think: Column) -> NDArray[np.int64]:
        """Return the think times, with -1 where a row states none."""
        think_ns = self._numbers.scaled(think, 9).cast(pl.Int64, strict=False)
        is_valid = mask(think_ns.is_between(0, MAX_SPAN_S * NS_PER_S))
        think.flag(~is_valid & ~think.blank, "is not a wait", "Use seconds, from 0 to ten years.")
        return np.where(is_valid, think_ns.fill_null(0).to_numpy(), -1)

    def _scan_numbers(self) -> Iterator[tuple[pl.Series, bool]]:
        for batch in self.table.batches(ignore):
            for field in ("arrival", "think_s", *_COUNT_FIELDS):
                yield from ((batch.cells(path), field in _COUNT_FIELDS) for path in self.map.paths(field))

    def _scan_dates(self) -> Iterator[pl.Series]:
        return (text_of(arrival_cells(batch, self.map)) for batch in self.table.batches(ignore))


def _leave_out_unserved(fields: Fields, prompt: Counts, output: Counts) -> None:
    """Leave out calls that failed or have no token counts. Any other length of 0 makes a bad row."""
    if prompt.values.min() > 0 and output.values.min() > 0:
        return
    checks, layout = fields.checks, fields.map.layout
    failed = (output.values == 0) & ~output.blank
    if output.blank.any():
        if status := fields.text("status", is_reported=False):
            failed |= output.blank & status.matches(_FAILED_STATUS)
        if error := fields.text("error", is_reported=False):
            failed |= output.blank & ~error.blank & ~error.matches("false|0")
    checks.leave_out("failed", failed)
    if layout.uncounted:
        checks.leave_out(layout.uncounted, prompt.blank & output.blank)
        checks.leave_out("failed", output.blank)
    if layout is not NATIVE:
        checks.leave_out("no_token_counts", (prompt.values == 0) & ~prompt.blank)
    for field, counts in zip(LENGTHS, (prompt, output), strict=True):
        fields.first(field).flag(counts.values == 0, "is not a length", "Give at least 1 token.")


def _cached_tokens(fields: Fields, prompt: Counts) -> Counts:
    def error(row: int) -> InputError:
        fault = f"is more than the prompt of {prompt.values[row]:,} tokens"
        remedy = "If the log counts them apart, add them: --column prompt_tokens=INPUT+CACHED."
        return fields.column_of_row("cached_tokens", row).error(row, fault, remedy)

    cached = fields.counts("cached_tokens", 0, MAX_REQUEST_TOKENS)
    fields.checks.flag((cached.values > prompt.values) & ~cached.blank, error)
    return cached


class Filters:
    """`--filter` keeps a row if each filtered column has one of the values asked for, and none of those refused."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        filters = list(map(parse_filter, texts))
        self._by_column: dict[str, list[Filter]] = {}
        for rule in filters:
            self._by_column.setdefault(column_key(rule.column), []).append(rule)
        # A value that no row of any file has is likely to be misspelt.
        self._unmatched = [rule for rule in filters if rule.keeps]
        self._seen: dict[str, dict[str, None]] = {field: {} for field in _OFFERED_FIELDS}

    @property
    def chooses_models(self) -> bool:
        """Whether the user has said which models belong together."""
        return any(rule.keeps for key in ("model", "modelgroup") for rule in self._by_column.get(key, ()))

    def uses_column(self, name: str) -> bool:
        return column_key(name) in self._by_column

    def apply(self, fields: Fields, place: str) -> None:
        for key, rules in self._by_column.items():
            text = _filtered_column(fields, rules[0].column, place).text
            text = label_text(text) if key in (*_OFFERED_FIELDS, "session") else unescape_formulas(normalized(text))
            if key in self._seen and len(self._seen[key]) < _MAX_OFFERED:
                self._seen[key] |= dict.fromkeys(text.unique(maintain_order=True).head(_MAX_OFFERED))
            self._unmatched = [rule for rule in self._unmatched if not (rule in rules and _among(text, [rule]).any())]
            dropped = _among(text, [rule for rule in rules if not rule.keeps])
            if wanted := [rule for rule in rules if rule.keeps]:
                dropped |= ~_among(text, wanted)
            fields.checks.leave_out("filtered", mask(dropped))

    def check_all_matched(self, place: str) -> None:
        for rule in self._unmatched:
            seen = [value for value in self._seen.get(column_key(rule.column), ()) if value]
            fault = unknown_name(rule.column, rule.value, seen) if seen else "no row has that value."
            raise InputError(f"{place}, --filter {rule.column}={rule.value}: {fault}")


def _filtered_column(fields: Fields, name: str, place: str) -> Column:
    """A filter names a field, or any column."""
    if name.lower() in FIELDS and (column := fields.text_of_source(fields.map.sources.get(name.lower(), ()))):
        return column
    if paths := fields.map.names.find_possible(name, anywhere=True):
        return fields.column(paths[0])
    raise InputError(f"{place}: {unknown_name('column', name, fields.map.names.shown(), 'Check --filter.')}")


def _among(text: pl.Series, rules: list[Filter]) -> pl.Series:
    """A filter's value is one text, or several between commas."""
    values = [value for rule in rules for value in (rule.value, *map(str.strip, rule.value.split(",")))]
    return text.is_in(normalized(pl.Series(values, dtype=pl.String)).implode())
