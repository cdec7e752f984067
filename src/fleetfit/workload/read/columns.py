"""Which columns of a table give which field of a request, and the values of those fields in one batch."""

from collections import Counter
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl

from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.parsing import FIELDS, parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import column_key, quoted
from fleetfit.workload.read.cells import Column, Counts, Numbers, RowChecks, Tally
from fleetfit.workload.read.layouts import (
    ANY_TABLE,
    BESIDE_LENGTHS,
    LAYOUTS,
    LENGTHS,
    LOOSE_MODEL_NAMES,
    MODEL_NAMES,
    NOT_A_MODEL,
    OPTIONAL_FIELDS,
    Layout,
)
from fleetfit.workload.read.table import (
    Batch,
    EmptyFileError,
    Names,
    Record,
    Table,
    Unpack,
    UnpackedTable,
    ignore,
    names_in,
    refuse,
    text_of,
    value_at,
)

# A field's source is a list of alternatives, of which a row uses the first that it has. Each is the paths to add up.
Source = tuple[tuple[str, ...], ...]

# These may lie at any depth of a record. A plain name such as `status` is too likely to mean something else there.
_FOUND_ANYWHERE = ("arrival", *LENGTHS, "cached_tokens", "model")
_MAX_UNPACKINGS = 20
# A JSON log may start with many records that are no requests.
_SEARCHED_BATCHES = 32


class FieldMap:
    """The layout of a table and the source of each field that it has. What `--column` names takes precedence."""

    def __init__(self, names: Names, settings: TraceReading, layout: Layout | None = None) -> None:
        self.names, self._settings = names, settings
        self.chosen = {choice.field: choice.source for choice in map(parse_column, settings.column)}
        self.layout = layout or next((known for known in LAYOUTS if self._has_marks_of(known)), ANY_TABLE)
        self.sources: dict[str, Source] = {}
        for field, spelling in {**OPTIONAL_FIELDS, **self.layout.fields}.items():
            source = self.find(spelling, anywhere=field in _FOUND_ANYWHERE, needs_all=field == "arrival")
            self._add(field, source[:1] if field == "arrival" else source)

        self._add("model", self.find(MODEL_NAMES, anywhere=True))
        self._has_model_name = "model" in self.sources
        models = self.sources.pop("model", None) or self.find(LOOSE_MODEL_NAMES)
        # A model may be an object with a name or an id.
        for path, *_ in models:
            self._add("model", ((names.find(f"{path}.name") or names.find(f"{path}.id") or path,),))

        for field, spelling in self.chosen.items():
            self.sources.pop(field, None)
            if spelling in names.paths:
                self._add(field, ((spelling,),))
            elif spelling:
                self._add(field, self.find(spelling, anywhere=True, needs_all=True))
        for field, spellings in BESIDE_LENGTHS.items():
            if field not in self.chosen:
                paths = (names.find(parent + name) for parent in self.parents_of_lengths for name in spellings.split())
                self._add(field, tuple((path,) for path in paths if path))

    @property
    def has_lengths(self) -> bool:
        return all(field in self.sources for field in LENGTHS)

    @property
    def parents_of_lengths(self) -> list[str]:
        """The starts of the paths that give token counts, such as `usage.`, or empty text for a plain column."""
        return list(dict.fromkeys(path[: path.rfind(".") + 1] for field in LENGTHS for path in self.first_terms(field)))

    @property
    def is_model_in_doubt(self) -> bool:
        """Whether only a loose name such as `engine` gives the model. An id may be a model's, though it is a number."""
        if self._has_model_name or "model" in self.chosen:
            return False
        return not any(column_key(path).endswith("id") for path in self.first_terms("model"))

    @property
    def may_hold_prompts(self) -> bool:
        """Whether some column is not known by its name to be a field."""
        return bool(self.chosen) or not set(self.paths(*self.sources)).issuperset(self.names.columns)

    @property
    def listed_names(self) -> str:
        return quoted(",".join(self.names.shown()), 160)

    def paths(self, *fields: str) -> list[str]:
        """Return every path that these fields are read from."""
        return [path for field in fields for paths in self.sources.get(field, ()) for path in paths]

    def first_terms(self, field: str) -> list[str]:
        """Return the first path of each of a field's alternatives."""
        return [paths[0] for paths in self.sources.get(field, ())]

    def with_columns(self, columns: list[str]) -> "FieldMap":
        """Map the keys of later rows of JSON too. The arrival keeps its column, whose unit has been settled."""
        if set(self.names.columns).issuperset(columns):
            return self
        names = Names(dict.fromkeys([*self.names.columns, *columns]), known_paths=self.names.paths)
        wider = FieldMap(names, self._settings, self.layout)
        if "arrival" in self.sources:
            wider.sources["arrival"] = self.sources["arrival"]
        return wider

    def find(self, spelling: str, *, anywhere: bool = False, needs_all: bool = False) -> Source:
        """Resolve columns that are spelt as in a `Layout`. Unless `needs_all`, a sum needs only its first term."""
        found = []
        for alternative in spelling.split("|"):
            names = [name.strip() for name in alternative.split("+")]
            terms = [self.names.find_possible(name, anywhere=anywhere or "." in name) for name in names]
            if all(terms) if needs_all else terms[0]:
                found.append(tuple(path for paths in terms for path in paths))
        # A column of the table itself is preferred to one of the same kind deep within a record.
        nested = [paths for paths in found if "." in paths[0]] if anywhere and "." not in spelling else []
        return tuple(dict.fromkeys([paths for paths in found if paths not in nested] or nested))

    def check(self, place: str) -> None:
        """Refuse a table that lacks a column that is needed or chosen, or has it twice."""
        for field, spelling in self.chosen.items():
            if spelling and field not in self.sources:
                raise InputError(f"{place}: {unknown_name('column', spelling, self.names.shown(), 'Check --column.')}")
        if lacking := [field for field in LENGTHS if field not in self.sources]:
            raise InputError(
                f"{place}: no column {', '.join(lacking)} in {self.listed_names}. Start the file with a header such as "
                f"arrival_s,prompt_tokens,output_tokens, or name yours: --column {lacking[0]}=NAME."
            )
        keys = Counter(map(column_key, self.names.columns))
        for path in self.paths(*FIELDS):
            if (count := keys[column_key(path)]) > 1:
                raise InputError(f"{place}: {count} columns are named {path}. Keep one.")
        for field, needed in (("parents", "session"), ("parents", "call"), ("think_s", "session")):
            if field in self.sources and needed not in self.sources:
                raise InputError(f"{place}: {field} needs a column {needed}. Add it, or give --column {field}=.")

    def _add(self, field: str, source: Source) -> None:
        """Add further alternatives to a field."""
        if source:
            self.sources[field] = tuple(dict.fromkeys([*self.sources.get(field, ()), *source]))

    def _has_marks_of(self, layout: Layout) -> bool:
        return all(
            any(self.names.find(name.strip(), anywhere="." in name) for name in mark.split("|"))
            for mark in layout.marks
        )


def is_trace_header(columns: list[str], settings: TraceReading) -> bool:
    field_map = FieldMap(Names(columns), settings)
    return field_map.has_lengths or field_map.layout is not ANY_TABLE


def find_requests(table: Table, settings: TraceReading) -> tuple[Table, FieldMap]:
    """Return the table that has one request in each row, which may lie within this one, and its fields."""
    if table.has_varying_keys:
        table, field_map = _look_within(table, settings)
    else:
        field_map = FieldMap(table.names(), settings)
    if field_map.layout.unpack:
        table = UnpackedTable(table, field_map.layout.unpack)
        field_map = FieldMap(table.names(), settings, field_map.layout)
    if not field_map.names.columns:
        next(table.batches(refuse), None)  # If every row is bad, this raises the error of the first.
        raise EmptyFileError(f"{table.name} has no requests. Give a trace with at least one.")
    return table, field_map


def _look_within(table: Table, settings: TraceReading) -> tuple[Table, FieldMap]:
    """Look for rows within the lists and objects of the first record, and failing that for requests further on."""
    top = list(islice(table.batches(ignore), 1))
    outer = FieldMap(names_in(top), settings)
    if outer.layout.unpack or not top:
        return table, outer
    first = {key: value for key, value in top.pop().records(1)[0].items() if isinstance(value, list | dict)}
    is_request = outer.has_lengths and not all(outer.first_terms(field)[0] in first for field in LENGTHS)
    # The lengths of a lone record may be the totals of the rows within it, or those of the first of them.
    if is_request and not (first and sum(batch.size for batch in islice(table.batches(ignore), 2)) == 1):
        return table, outer
    # The record may have an object for each id or, as pandas writes it, for each row number.
    by_key: list[Unpack] = [dict.values] if is_request and _has_rows_by_key(first, outer) else []
    for unpack in islice(chain(by_key, _possible_unpackings(first)), _MAX_UNPACKINGS):
        unpacked = UnpackedTable(table, unpack)
        inner = FieldMap(unpacked.names(), settings)
        is_finer = not is_request or unpack in by_key or "arrival" in inner.sources
        if (inner.has_lengths and is_finer) or inner.layout.unpack:
            return unpacked, inner
    if is_request:
        return table, outer
    return table, FieldMap(names_in(islice(table.batches(ignore), _SEARCHED_BATCHES)), settings)


def _has_rows_by_key(record: Record, field_map: FieldMap) -> bool:
    """Return whether the record holds only objects, of which several have a prompt length in the same place."""
    path = field_map.first_terms("prompt_tokens")[0]
    within = next((path.removeprefix(f"{key}.") for key in record if path.startswith(f"{key}.")), None)
    if within is None or not all(isinstance(record.get(column), dict) for column in field_map.names.columns):
        return False
    return sum(value_at(row, within) is not None for row in record.values()) > 1


def _possible_unpackings(record: Record) -> Iterator[Unpack]:
    """Yield the ways in which rows may lie within this record: as a list under some key, or as columns."""
    for key, value in record.items():
        if _is_rows(value):
            yield partial(_rows_under, (key,))
        elif isinstance(value, dict):
            yield from (partial(_rows_under, (key, inner)) for inner, rows in value.items() if _is_rows(rows))
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        yield _rows_of_pandas_split
    yield _rows_of_columns


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows_under(path: tuple[str, ...], record: Record) -> list[Record]:
    rows: Any = record
    for key in path:
        rows = rows.get(key) if isinstance(rows, dict) else None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{'.'.join(path)} is not a list of objects")
    return rows


def _rows_of_pandas_split(record: Record) -> list[Record]:
    names, rows = record.get("columns"), record.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise InputError("columns and data are not lists")
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _rows_of_columns(record: Record) -> list[Record]:
    """Each column is a list or, as pandas writes it, an object by row number."""
    rows: dict[str, Record] = {}
    for name, cells in record.items():
        if isinstance(cells, list) or (isinstance(cells, dict) and all(str(key).isdigit() for key in cells)):
            for key, cell in enumerate(cells) if isinstance(cells, list) else cells.items():
                rows.setdefault(str(key), {})[name] = cell
    return list(rows.values())


class Fields(RowChecks):
    """The fields of one batch, each drawn from the columns that give it."""

    def __init__(self, batch: Batch, field_map: FieldMap, tally: Tally, numbers: Numbers) -> None:
        super().__init__(batch, tally, may_hold_prompts=field_map.may_hold_prompts)
        self.map, self._numbers = field_map, numbers
        self._columns: dict[str, Column] = {}

    def __contains__(self, field: str) -> bool:
        return field in self.map.sources

    def column(self, path: str) -> Column:
        if path not in self._columns:
            self._columns[path] = Column(path, self.batch.cells(path), self)
        return self._columns[path]

    def first(self, field: str) -> Column:
        """Return the first of the field's columns, which is the one that messages name."""
        return self.column(self.map.first_terms(field)[0])

    def arrival(self) -> Column:
        paths = self.map.sources["arrival"][0]
        self.tally.used["arrival"][" + ".join(paths)] = None
        return Column("+".join(paths), arrival_cells(self.batch, self.map), self)

    def text(self, field: str, *, is_reported: bool = True) -> Column | None:
        """Return a field as one column, or None if the table lacks it."""
        source = self.map.sources.get(field, ())
        if field == "model" and self.map.is_model_in_doubt:
            source = tuple(paths for paths in source if self.column(paths[0]).other_than(NOT_A_MODEL).any())
        for paths in source if is_reported else ():
            if not self.column(paths[0]).blank.all():
                self.tally.used[field][" + ".join(paths)] = None
        return self.text_of_source(source)

    def text_of_source(self, source: Source) -> Column | None:
        """Each row takes the first alternative in which it is not blank."""
        columns = [self.column(paths[0]) for paths in source]
        if len(columns) < 2:
            return columns[0] if columns else None
        cells = columns[-1].text
        for column in reversed(columns[:-1]):
            cells = cells.zip_with(pl.Series(column.blank), column.text)
        return Column(columns[0].name, cells, self)

    def counts(self, field: str, low: int, high: int, *, is_summed: bool = True) -> Counts:
        """Read a field as whole numbers. Unless `is_summed`, a sum gives only its first term."""
        first, *others = (paths if is_summed else paths[:1] for paths in self.map.sources[field])
        field = field if is_summed else f"bare_{field}"
        counts = self._sum(field, first, low, high)
        for paths in others:
            if counts.blank.any():
                values, blank = self._sum(field, paths, low, high)
                counts = Counts(np.where(counts.blank, values, counts.values), counts.blank & blank)
        return counts

    def _sum(self, field: str, paths: tuple[str, ...], low: int, high: int) -> Counts:
        terms = {path: self._numbers.counts(self.column(path), low, high) for path in paths}
        if filled := [path for path, term in terms.items() if not term.blank.all()]:
            self.tally.used[field][" + ".join(filled)] = None
        if len(terms) == 1:
            return terms[paths[0]]
        values = np.array([term.values for term in terms.values()], dtype=np.int64)
        total = values.sum(axis=0)
        self.column(paths[0]).flag(total > high, f"makes a sum of over {high:,}", "Check the columns that are added.")
        total[(values < low).any(axis=0) | (total > high)] = low - 1
        return Counts(total.astype(np.int32), np.logical_and.reduce([term.blank for term in terms.values()]))


def arrival_cells(batch: Batch, field_map: FieldMap) -> pl.Series:
    """Return the arrival's column, or its date and its time of day joined."""
    return reduce(_join_date_and_time, map(batch.cells, field_map.sources["arrival"][0]))


def _join_date_and_time(date: pl.Series, time: pl.Series) -> pl.Series:
    # A workbook gives a day as its midnight, and a time of day as one in 1899.
    day = text_of(date).str.replace(r"[T ]00:00:00(\.0+)?$", "")
    clock = text_of(time).str.replace(r"^1899-12-3[01] ", "")
    return clock.zip_with(clock.str.contains(r"^[0-9]{1,4}[-/]"), day + " " + clock)
