"""Turns each batch of a table into checked columns of requests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.limits import MAX_REQUEST_TOKENS, MAX_SPAN_S
from fleetfit.scenario.parsing import parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Mask, Sieve, Tally, mask, text_of
from fleetfit.workload.read.columns import LENGTHS, Mapping
from fleetfit.workload.read.dates import Dates
from fleetfit.workload.read.fields import Fields, joined_arrival
from fleetfit.workload.read.filters import Filters
from fleetfit.workload.read.labels import label_text
from fleetfit.workload.read.layouts import NATIVE
from fleetfit.workload.read.numbers import Counts, Numbers
from fleetfit.workload.read.plain_text import rows_beyond_text
from fleetfit.workload.read.prefixes import checked_hashes, checked_prefixes
from fleetfit.workload.read.summaries import check_periods
from fleetfit.workload.read.table import Likely, Table, ignore
from fleetfit.workload.read.times import Times
from fleetfit.workload.read.tokens import read_lengths

_MAX_PRIORITY = 10**9
_TEXT_FIELDS = ("model", "class", "tenant", "session", "follows", "call", "parents", "hash_scope")
_FAILED_STATUS = r".*(fail|error|timeout|cancel|abort).*|[45][0-9]{2}(\.0)?|2"
_COUNT_FIELDS = (*LENGTHS, "cached_tokens", "priority")


@dataclass
class Rows:
    """Every row of a batch, with those that are requests marked."""

    kept: Mask
    numbers: dict[str, NDArray[np.int32] | NDArray[np.int64]] = field(default_factory=dict)
    texts: dict[str, pl.Series] = field(default_factory=dict)
    # By what is odd about them, though they are kept: a mark or a count for each.
    odd: dict[str, Mask | NDArray[np.int64]] = field(default_factory=dict)


class RowReader:
    def __init__(
        self, table: Table, mapping: Mapping, settings: TraceReading, filters: Filters, tally: Tally, *, is_alone: bool
    ) -> None:
        self.table, self.mapping, self._filters, self._tally = table, mapping, filters, tally
        self._may_be_summary, self._is_plain_text = not settings.row_per_request, settings.plain_text
        # By field, the paths that gave a value.
        self.used: dict[str, dict[str, None]] = {}
        self._numbers = Numbers(settings.decimal_mark, table.separator, self._scan_numbers)
        day_matters = not is_alone or any((settings.since, settings.until, settings.time_zone))
        dates = Dates(settings.date_order, self._scan_dates, day_matters=day_matters)
        units = [choice.time_unit for choice in map(parse_column, settings.column) if choice.time_unit]
        self.times = Times(
            settings, settings.time_unit or next(reversed(units), None), mapping.layout, self._numbers, dates
        )
        _check_arrivals(table, mapping, settings)

    def __iter__(self) -> Iterator[Rows]:
        lengths = [path for name in LENGTHS for paths in self.mapping.sources[name] for path in paths]
        times = self.mapping.sources.get("arrival", ((),))[0]
        is_plain = self.mapping.layout.time_unit and self._numbers.points_are_decimal(is_whole=False)
        for batch in self.table.batches(self._tally.bad_row, Likely(tuple(lengths), times if is_plain else ())):
            self.mapping = self.mapping.extended(batch.columns)
            sieve = Sieve(batch, self._tally, may_hold_prompts=self.mapping.may_hold_prompts)
            yield self._read(Fields(self.mapping, sieve, self._numbers, self.used))

    def has_exact_times(self) -> bool:
        """Whether fleetfit wrote the table, as its nine decimals show. Its times must read back the same."""
        if self.mapping.layout is not NATIVE or (batch := next(self.table.batches(ignore), None)) is None:
            return False
        cells = batch.cells(self.mapping.sources["arrival"][0][0])
        return bool(text_of(cells).str.contains(r"^[0-9]+\.[0-9]{9}$").all())

    def _read(self, fields: Fields) -> Rows:
        sieve, layout = fields.sieve, self.mapping.layout
        for rule in layout.rules:
            if column := fields.text_column(self.mapping.find(rule.column)):
                sieve.leave_out(rule.reason, column.matches(rule.pattern))
        prompt, output, odd = read_lengths(fields)
        self._leave_out_unserved(fields, prompt, output)
        self._filters.apply(fields, self.table.header_place)
        rows = Rows(sieve.kept, {"prompt_tokens": prompt.values, "output_tokens": output.values}, odd=odd)
        if "arrival" in fields:
            rows.numbers["arrival"] = self.times.read(fields.arrival())
            if self._may_be_summary:
                self._may_be_summary = False
                check_periods(
                    fields, rows.numbers["arrival"].astype(np.int64), self.times.clock, self.table.header_place
                )
        rows.texts = {name: column.text for name in _TEXT_FIELDS if (column := fields.text(name))}
        self._add_counts(fields, rows)
        self._add_links(fields, rows)
        rows.kept = sieve.settle()
        rows.odd["beyond_text"] = rows_beyond_text(fields, rows.kept, is_allowed=self._is_plain_text)
        return rows

    def _leave_out_unserved(self, fields: Fields, prompt: Counts, output: Counts) -> None:
        if prompt.values.min() > 0 and output.values.min() > 0:
            return
        sieve, layout = fields.sieve, self.mapping.layout
        failed = (output.values == 0) & ~output.blank
        if output.blank.any():
            if status := fields.text("status"):
                failed |= output.blank & status.matches(_FAILED_STATUS)
            if error := fields.text("error"):
                failed |= output.blank & ~error.blank & ~error.matches("false|0")
        sieve.leave_out("failed", failed)
        if layout.uncounted:
            sieve.leave_out(layout.uncounted, prompt.blank & output.blank)
            sieve.leave_out("failed", output.blank)
        if layout is not NATIVE:
            sieve.leave_out("no_token_counts", (prompt.values == 0) & ~prompt.blank)
        for name, counts in zip(LENGTHS, (prompt, output), strict=True):
            fields.first(name).flag(counts.values == 0, "is not a length", "Give at least 1 token.")

    def _add_counts(self, fields: Fields, rows: Rows) -> None:
        prompt = rows.numbers["prompt_tokens"]
        if (
            "cached_tokens" in fields
            and not (cached := fields.counts("cached_tokens", 0, MAX_REQUEST_TOKENS)).blank.all()
        ):
            rows.numbers["cached_tokens"] = cached.values
            fields.sieve.flag(
                cached.values > prompt,
                lambda row: fields.giving("cached_tokens", row).error(
                    row,
                    f"is more than the prompt of {prompt[row]:,} tokens",
                    "If the log counts them apart, add them: --column prompt_tokens=INPUT+CACHED.",
                ),
            )
        if "priority" in fields:
            priority = fields.counts("priority", -_MAX_PRIORITY, _MAX_PRIORITY)
            rows.numbers["priority"], rows.odd["blank_priority"] = priority

    def _add_links(self, fields: Fields, rows: Rows) -> None:
        for name in ("request_id", "parent_id"):
            if column := fields.text(name, is_used=False):
                rows.numbers[name] = np.where(column.blank, 0, column.text.hash().to_numpy().view(np.int64))
        if (hashes := fields.text("hash_ids")) and not hashes.blank.all():
            rows.texts["hash_ids"] = checked_hashes(hashes)
            if "hash_block_tokens" in fields:
                rows.numbers["hash_block_tokens"] = fields.counts("hash_block_tokens", 0, MAX_REQUEST_TOKENS).values
        if prefix := fields.text("prefix"):
            rows.texts["prefix"] = checked_prefixes(
                prefix, rows.numbers["prompt_tokens"] + rows.numbers["output_tokens"]
            )
        if (parents := fields.text("parents")) and (session := fields.text("session")):
            parents.flag(~parents.blank & mask(label_text(session.text) == ""), "needs a session", "Give the row one.")
        if think := fields.text("think_s"):
            think_ns = self._numbers.scaled(think, 9).cast(pl.Int64, strict=False)
            is_valid = mask(think_ns.is_between(0, MAX_SPAN_S * NS_PER_S))
            think.flag(~is_valid & ~think.blank, "is not a wait", "Use seconds, from 0 to ten years.")
            rows.numbers["think_ns"] = np.where(is_valid, think_ns.fill_null(0).to_numpy(), -1)
        if "ended" in fields:
            rows.numbers["ended"] = self.times.read(fields.first("ended"))

    def _scan_numbers(self) -> Iterator[tuple[pl.Series, bool]]:
        for batch in self.table.batches(ignore):
            for name in ("arrival", "think_s", *_COUNT_FIELDS):
                for paths in self.mapping.sources.get(name, ()):
                    yield from ((batch.cells(path), name in _COUNT_FIELDS) for path in paths)

    def _scan_dates(self) -> Iterator[pl.Series]:
        paths = self.mapping.sources["arrival"][0]
        return (text_of(reduce(joined_arrival, map(batch.cells, paths))) for batch in self.table.batches(ignore))


def _check_arrivals(table: Table, mapping: Mapping, settings: TraceReading) -> None:
    if "arrival" not in mapping.sources and settings.arrival_rate is None:
        raise InputError(
            f"{table.header_place}: no column arrival_s in {mapping.listed}. Name yours with --column arrival=NAME, or "
            "give these lengths arrivals with --arrival-rate R."
        )
    if "arrival" in mapping.sources and settings.arrival_rate is not None:
        raise InputError(
            f"--rate cannot be used with a trace that has arrivals, as {table.name} does, nor can --arrival-rate. "
            "Scale it with --load-scale, or drop its arrivals with --column arrival=."
        )
