"""Turns each batch of a table into checked columns of requests, and decides which rows are load."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import MAX_REQUEST_TOKENS, MAX_SPAN_S, InputError, unknown_name
from fleetfit.scenario.parsing import FIELDS, Filter, parse_filter
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import column_key
from fleetfit.units import NS_PER_S
from fleetfit.workload.read.cells import Column, Counts, Numbers, Tally, label_text, mask, normalized
from fleetfit.workload.read.columns import Fields, arrival_cells, find_requests
from fleetfit.workload.read.layouts import LENGTHS, NATIVE
from fleetfit.workload.read.links import checked_hashes, checked_prefixes
from fleetfit.workload.read.refusals import check_not_periods, check_not_totals, rows_beyond_text
from fleetfit.workload.read.table import NumberTypes, Table, ignore, text_of
from fleetfit.workload.read.times import Times
from fleetfit.workload.trace import Integers, Mask
from fleetfit.workload.write import unescape_formulas

_MAX_PRIORITY = 10**9
_TEXT_FIELDS = ("model", "class", "tenant", "session", "follows", "call", "parents", "hash_scope")
_COUNT_FIELDS = (*LENGTHS, "cached_tokens", "priority")
# OpenTelemetry's status 2 is an error.
_FAILED_STATUS = r".*(fail|error|timeout|cancel|abort).*|[45][0-9]{2}(\.0)?|2"
# A message offers the values of only these fields, as any other column may hold prompts.
_OFFERED_FIELDS = ("model", "tenant", "class")
_MAX_OFFERED = 1_000
# These fields tell how to read the lengths, and are not kept. A bare count is one without any of its parts.
CHECKING_FIELDS = (
    *("total_tokens", "reasoning_tokens", "cache_write_tokens"),
    *(f"{kind}_{field}" for kind in ("bare", "tier") for field in LENGTHS),
)
# A model's parts are counted apart if they exceed their whole in more than this share of the rows that have them.
_APART_SHARE = 0.1


class Rows(NamedTuple):
    """The fields of every row of a batch. `kept` marks the rows that are requests."""

    kept: Mask
    numbers: dict[str, NDArray[Any]]
    texts: dict[str, pl.Series]


class TableReader:
    """Finds the requests of a table, or refuses it, and then gives their rows batch by batch."""

    def __init__(
        self, table: Table, settings: TraceReading, filters: "Filters", tally: Tally, *, is_alone: bool
    ) -> None:
        table, field_map = find_requests(table, settings)
        if not settings.row_per_request:
            check_not_totals(table, field_map)
        field_map.check(table.header_place)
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
        self.times = Times(settings, field_map.layout, self._numbers, self._scan_dates, is_alone=is_alone)

    def __iter__(self) -> Iterator[Rows]:
        types: NumberTypes = {}
        if self.map.layout.time_unit and self._numbers.points_are_decimal(is_whole=False):
            types |= dict.fromkeys(self.map.paths("arrival"), pl.Float64)
        types |= dict.fromkeys(self.map.paths(*LENGTHS), pl.Int32)
        for number, batch in enumerate(self.table.batches(self._tally.add_bad_row, types)):
            self.map = self.map.with_columns(batch.columns)
            yield self._read(Fields(batch, self.map, self._tally, self._numbers), is_first=number == 0)

    def has_exact_times(self) -> bool:
        """Return whether fleetfit wrote the table, as its nine decimals show. Its times must read back the same."""
        if self.map.layout is not NATIVE or (batch := next(self.table.batches(ignore), None)) is None:
            return False
        cells = batch.cells(self.map.first_terms("arrival")[0])
        return bool(text_of(cells).str.contains(r"^[0-9]+\.[0-9]{9}$").all())

    def _read(self, fields: Fields, *, is_first: bool) -> Rows:
        for rule in self.map.layout.rules:
            if column := fields.text_of_source(self.map.find(rule.column)):
                fields.leave_out(rule.reason, column.matches(rule.pattern))
        prompt, output, remarks = _read_lengths(fields)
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
            texts["parents"] = parents.text.set(pl.Series(parents.blank), "")
            parents.flag(~parents.blank & mask(label_text(session.text) == ""), "needs a session", "Give the row one.")
        if think := fields.text("think_s"):
            numbers["think_ns"] = self._think_ns(think)
        if "ended" in fields:
            numbers["ended"] = self.times.read_ns(fields.first("ended"))

        kept = fields.finish()
        remarks["beyond_text"] = rows_beyond_text(fields, is_allowed=self._settings.plain_text)
        self._tally.remarks.update({kind: int(counts[kept].sum()) for kind, counts in remarks.items()})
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
        return (arrival_cells(batch, self.map) for batch in self.table.batches(ignore))


class _Readings(NamedTuple):
    """The ways to read the prompts of a batch, or its outputs."""

    usual: Integers
    # What else a total may hold, the likeliest first.
    others: list[Integers]
    # In these rows `usual` is right, and a total that differs has left a part out.
    is_sure: Mask


def _read_lengths(fields: Fields) -> tuple[Counts, Counts, dict[str, Mask | Integers]]:
    """Return the prompts, the outputs, and for each remark a mark or a count of tokens for each row.

    Some logs count cached and reasoning tokens within the prompt and the output, and others beside them, often under
    the same names. A layout gives the usual reading, and a row's own counts may show another.
    """
    prompt, output = (fields.counts(field, 0, MAX_REQUEST_TOKENS) for field in LENGTHS)
    # Providers that count cached tokens beside the prompt call them cache reads.
    has_cache_reads = any("read" in path.lower() for path in fields.map.first_terms("cached_tokens"))
    if not (has_cache_reads or any(field in fields for field in CHECKING_FIELDS)):
        return prompt, output, {}
    cached, written, reasoning, total = (
        _counts(fields, field) for field in ("cached_tokens", "cache_write_tokens", "reasoning_tokens", "total_tokens")
    )
    sides = [
        _readings(fields, "prompt_tokens", prompt, cached, written, may_be_apart=has_cache_reads),
        _readings(fields, "output_tokens", output, reasoning, np.zeros_like(reasoning), may_be_apart=True),
    ]
    is_counted = ~prompt.blank & ~output.blank & (prompt.values >= 0) & (output.values >= 0)
    lengths, differs = _fit_totals(sides, total, is_counted & (total > 0))
    new_prompt, new_output = (
        Counts(np.where(is_counted, values, old.values).astype(np.int32), old.blank)
        for values, old in zip(lengths, (prompt, output), strict=True)
    )
    for field, counts in zip(LENGTHS, (new_prompt, new_output), strict=True):
        fault = f"makes a sum of over {MAX_REQUEST_TOKENS:,}"
        fields.first(field).flag(counts.values > MAX_REQUEST_TOKENS, fault, "Check the row's token counts.")
    remarks: dict[str, Mask | Integers] = {
        "parts_added": (new_prompt.values > prompt.values) | (new_output.values > output.values),
        "parts_overlap": (new_prompt.values < prompt.values) | (new_output.values < output.values),
        "other_total": differs,
        "tokens_only_in_total": np.where(differs, np.maximum(total - lengths[0] - lengths[1], 0), 0),
        "totalled_output_tokens": np.where(total > 0, lengths[1], 0),
    }
    return new_prompt, new_output, remarks


def _counts(fields: Fields, field: str) -> Integers:
    """Return a field's counts, with 0 where there is none."""
    if field not in fields:
        return np.zeros(fields.batch.size, dtype=np.int64)
    return np.maximum(fields.counts(field, 0, 2 * MAX_REQUEST_TOKENS).values, 0).astype(np.int64)


def _readings(
    fields: Fields, field: str, counts: Counts, part: Integers, written: Integers, *, may_be_apart: bool
) -> _Readings:
    """`part` is the cached or the reasoning tokens. The tokens `written` to a cache may go with them or not."""
    summed = counts.values.astype(np.int64)
    if field in fields.map.chosen:
        return _Readings(summed, [], np.ones(len(summed), dtype=bool))
    if f"bare_{field}" in fields:
        bare = _counts(fields, f"bare_{field}")
    else:
        bare = fields.counts(field, 0, MAX_REQUEST_TOKENS, is_summed=False).values.astype(np.int64)
    # A tier says how tokens were billed, and so counts them again, unless they were taken out of the bare count.
    usual = summed - np.minimum(_counts(fields, f"tier_{field}"), bare)
    bare = np.where(bare > 0, bare, usual)
    is_apart = _is_apart(fields, part, bare) & may_be_apart
    usual = np.where(is_apart, np.maximum(usual, bare + part + written), usual)
    others = [summed, bare, np.maximum(bare, usual - written), bare + part + written, bare + part]
    return _Readings(usual, others, is_apart)


def _is_apart(fields: Fields, part: Integers, whole: Integers) -> Mask:
    """A part cannot be larger than what holds it. The providers in one log differ, so each model is judged alone."""
    exceeds = part > whole
    if not exceeds.any():
        return exceeds
    model = fields.text("model", is_reported=False)
    rows = pl.DataFrame({"exceeds": exceeds, "has_part": part > 0, "model": model.text if model else ""})
    is_usual = (pl.col("exceeds").sum() > _APART_SHARE * pl.col("has_part").sum()).over("model")
    return rows.select(pl.col("exceeds") | (is_usual & pl.col("has_part"))).to_series().to_numpy()


def _fit_totals(sides: list[_Readings], total: Integers, has_total: Mask) -> tuple[list[Integers], Mask]:
    """Return the prompts and outputs that make each row's total, and the rows where no reading does."""
    lengths = [side.usual.copy() for side in sides]
    differs = has_total.copy()
    for readings in product(*([side.usual, *side.others] for side in sides)):
        if not differs.any():
            break
        fits = differs & (readings[0] + readings[1] == total)
        for length, reading, side in zip(lengths, readings, sides, strict=True):
            np.copyto(length, reading, where=fits & ~side.is_sure)
        differs &= ~fits
    return lengths, differs


def _leave_out_unserved(fields: Fields, prompt: Counts, output: Counts) -> None:
    """Leave out calls that failed or have no token counts. Any other length of 0 makes a bad row."""
    if prompt.values.min() > 0 and output.values.min() > 0:
        return
    layout = fields.map.layout
    failed = (output.values == 0) & ~output.blank
    if output.blank.any():
        if status := fields.text("status", is_reported=False):
            failed |= output.blank & status.matches(_FAILED_STATUS)
        if error := fields.text("error", is_reported=False):
            failed |= output.blank & error.other_than("false|0")
    fields.leave_out("failed", failed)
    if layout.uncounted:
        fields.leave_out(layout.uncounted, prompt.blank & output.blank)
        fields.leave_out("failed", output.blank)
    if layout is not NATIVE:
        fields.leave_out("no_token_counts", (prompt.values == 0) & ~prompt.blank)
    for field, counts in zip(LENGTHS, (prompt, output), strict=True):
        fields.first(field).flag(counts.values == 0, "is not a length", "Give at least 1 token.")


def _cached_tokens(fields: Fields, prompt: Counts) -> Counts:
    def error(row: int) -> InputError:
        fault = f"is more than the prompt of {prompt.values[row]:,} tokens"
        remedy = "If the log counts them apart, add them: --column prompt_tokens=INPUT+CACHED."
        columns = [fields.column(path) for path in fields.map.first_terms("cached_tokens")]
        return next((each for each in columns if not each.blank[row]), columns[0]).error(row, fault, remedy)

    cached = fields.counts("cached_tokens", 0, MAX_REQUEST_TOKENS)
    fields.flag((cached.values > prompt.values) & ~cached.blank, error)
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
            fields.leave_out("filtered", mask(dropped))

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


def filter_values(rule: Filter) -> list[str]:
    """A filter's value is one text, or several between commas."""
    return list(dict.fromkeys([rule.value, *map(str.strip, rule.value.split(","))]))


def _among(text: pl.Series, rules: list[Filter]) -> pl.Series:
    values = [value for rule in rules for value in filter_values(rule)]
    return text.is_in(normalized(pl.Series(values, dtype=pl.String)).implode())
