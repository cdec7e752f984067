"""Which columns of a table give which field."""

from collections import Counter
from itertools import chain, islice

from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.parsing import FIELDS, parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.text import quoted
from fleetfit.workload.read.layouts import ANY_TABLE, LAYOUTS, OPTIONAL_FIELDS, Layout
from fleetfit.workload.read.layouts.common import BESIDE_LENGTHS, LOOSE_MODEL_NAMES, MODEL_NAMES
from fleetfit.workload.read.names import Names, Record, column_key, shown_names, value_at
from fleetfit.workload.read.table import EmptyFileError, Table, ignore, refuse
from fleetfit.workload.read.unpacking import UnpackedTable, rows_by_key, wrappings

# Alternatives, of which a row uses the first that it has. Each is the paths to add up.
Source = tuple[tuple[str, ...], ...]

LENGTHS = ("prompt_tokens", "output_tokens")
# These may lie at any depth of a record. A plain name such as `status` is too likely to mean something else there.
_FOUND_ANYWHERE = ("arrival", *LENGTHS, "cached_tokens", "model")
_MAX_WRAPPINGS = 20
_SEARCHED_BATCHES = 32


class Mapping:
    def __init__(self, names: Names, settings: TraceReading, layout: Layout | None = None) -> None:
        self.names, self._settings = names, settings
        self._chosen = {choice.field: choice.source for choice in map(parse_column, settings.column)}
        self.layout = layout or next((known for known in LAYOUTS if self._is_marked(known)), ANY_TABLE)
        self.sources: dict[str, Source] = {}
        for field, spelt in {**OPTIONAL_FIELDS, **self.layout.fields}.items():
            if source := self.find(spelt, anywhere=field in _FOUND_ANYWHERE, joins=field == "arrival"):
                self.sources[field] = source[:1] if field == "arrival" else source
        self._add_models()
        for field, spelt in self._chosen.items():
            self.sources.pop(field, None)
            self._add(field, self._chosen_source(spelt))
        for field, spellings in BESIDE_LENGTHS.items():
            if not self.is_chosen(field):
                paths = (names.seen(parent + name) for parent in self.parents_of_lengths for name in spellings.split())
                self._add(field, tuple((path,) for path in paths if path))

    @property
    def parents_of_lengths(self) -> list[str]:
        """The start of the paths that give token counts, such as `usage.`; empty for the table's own columns."""
        paths = (paths[0] for field in LENGTHS for paths in self.sources.get(field, ()))
        return list(dict.fromkeys(path[: path.rfind(".") + 1] for path in paths))

    def is_chosen(self, field: str) -> bool:
        return field in self._chosen

    @property
    def is_model_in_doubt(self) -> bool:
        """Whether only a name such as `engine` gives it."""
        if self._has_model_name or self.is_chosen("model"):
            return False
        return not any(column_key(paths[0]).endswith("id") for paths in self.sources.get("model", ()))

    @property
    def has_lengths(self) -> bool:
        return all(field in self.sources for field in LENGTHS)

    @property
    def may_hold_prompts(self) -> bool:
        """Unless each column is known by its name for a field."""
        known = {path for source in self.sources.values() for paths in source for path in paths}
        return bool(self._chosen) or not known.issuperset(self.names.columns)

    def extended(self, columns: list[str]) -> "Mapping":
        names = self.names.extended(columns)
        if names is self.names:
            return self
        mapping = Mapping(names, self._settings, self.layout)
        if "arrival" in self.sources:
            mapping.sources["arrival"] = self.sources["arrival"]
        return mapping

    def find(self, spelt: str, *, anywhere: bool = False, joins: bool = False) -> Source:
        """With `joins`, every part of a sum must be there; else only the first."""
        found = []
        for alternative in spelt.split("|"):
            names = [name.strip() for name in alternative.split("+")]
            parts = [self.names.possible(name, anywhere=anywhere or "." in name) for name in names]
            if all(parts) if joins else parts[0]:
                found.append(tuple(path for paths in parts for path in paths))
        # A column of the table itself comes before one of the same kind deep within a record.
        nested = [paths for paths in found if "." in paths[0]] if anywhere and "." not in spelt else []
        return tuple(dict.fromkeys([paths for paths in found if paths not in nested] or nested))

    def named(self, name: str, place: str) -> Source:
        """A field, or any column."""
        field = name.lower()
        if field in FIELDS and field in self.sources:
            return self.sources[field]
        if paths := self.names.possible(name, anywhere=True):
            return (tuple(paths),)
        raise InputError(f"{place}: {unknown_name('column', name, shown_names(self.names.paths), 'Check --filter.')}")

    def check(self, place: str) -> None:
        for field, spelt in self._chosen.items():
            if spelt and field not in self.sources:
                raise InputError(
                    f"{place}: {unknown_name('column', spelt, shown_names(self.names.paths), 'Check --column.')}"
                )
        if lacking := [field for field in LENGTHS if field not in self.sources]:
            raise InputError(
                f"{place}: no column {', '.join(lacking)} in {self.listed}. Start the file with a header such as "
                f"arrival_s,prompt_tokens,output_tokens, or name yours: --column {lacking[0]}=NAME."
            )
        keys = Counter(map(column_key, self.names.columns))
        for field in FIELDS:
            for path in (path for paths in self.sources.get(field, ()) for path in paths):
                if (count := keys[column_key(path)]) > 1:
                    raise InputError(f"{place}: {count} columns are named {path}. Keep one.")
        waits = [field for field in ("parents", "think_s") if field in self.sources]
        for needed in ("session", "call")[: 2 if "parents" in waits else len(waits)]:
            if needed not in self.sources:
                raise InputError(f"{place}: {waits[0]} needs a column {needed}. Add it, or give --column {waits[0]}=.")

    @property
    def listed(self) -> str:
        return quoted(",".join(shown_names(self.names.paths)), 160)

    def _add(self, field: str, source: Source) -> None:
        """As further alternatives."""
        if source:
            self.sources[field] = tuple(dict.fromkeys([*self.sources.get(field, ()), *source]))

    def _add_models(self) -> None:
        self._add("model", self.find(MODEL_NAMES, anywhere=True))
        self._has_model_name = "model" in self.sources
        source = self.sources.pop("model", None) or self.find(LOOSE_MODEL_NAMES)
        # A model may be an object.
        paths = (self.names.seen(f"{path}.name") or self.names.seen(f"{path}.id") or path for path, *_ in source)
        self._add("model", tuple((path,) for path in paths))

    def _is_marked(self, layout: Layout) -> bool:
        return all(
            any(self.names.seen(name.strip(), anywhere="." in name) for name in mark.split("|"))
            for mark in layout.marks
        )

    def _chosen_source(self, spelt: str) -> Source:
        if spelt in self.names.paths:
            return ((spelt,),)
        return self.find(spelt, anywhere=True, joins=True) if spelt else ()


def is_trace_header(columns: list[str], settings: TraceReading) -> bool:
    mapping = Mapping(Names(columns), settings)
    return mapping.has_lengths or mapping.layout is not ANY_TABLE


def mapped(table: Table, settings: TraceReading) -> tuple[Table, Mapping]:
    """The table with one request a row, and its fields."""
    mapping = Mapping(table.names, settings)
    if table.separator is None and mapping.layout.unpack is None:
        table, mapping = _unwrapped(table, mapping, settings)
    if mapping.layout.unpack:
        table = UnpackedTable(table, mapping.layout.unpack)
        mapping = Mapping(table.names, settings, mapping.layout)
    if not mapping.names.columns:
        next(table.batches(refuse), None)
        raise EmptyFileError(f"{table.name} has no requests. Give a trace with at least one.")
    return table, mapping


def _unwrapped(table: Table, mapping: Mapping, settings: TraceReading) -> tuple[Table, Mapping]:
    """Looks for rows within the first record, and failing that for requests further on."""
    first, table.first_record = table.first_record, {}
    lengths = [first.get(mapping.sources[field][0][0]) for field in LENGTHS if field in mapping.sources]
    is_request = mapping.has_lengths and not all(isinstance(value, list | dict) for value in lengths)
    # The lengths of a lone record may be the totals of the rows within it, or those of the first.
    if is_request and not (first and sum(batch.size for batch in islice(table.batches(ignore), 2)) == 1):
        return table, mapping
    keyed = [rows_by_key] if is_request and _is_keyed(first, mapping) else []
    for unpack in islice(chain(keyed, wrappings(first)), _MAX_WRAPPINGS):
        inner = UnpackedTable(table, unpack)
        found = Mapping(inner.names, settings)
        is_finer = not is_request or unpack is rows_by_key or "arrival" in found.sources
        if (found.has_lengths and is_finer) or found.layout.unpack:
            return inner, found
    if is_request:
        return table, mapping
    return table, Mapping(table.names_in(_SEARCHED_BATCHES), settings) if table.has_varying_keys else mapping


def _is_keyed(record: Record, mapping: Mapping) -> bool:
    """Whether it holds only objects, of which several have a prompt length in the same place."""
    path = mapping.sources["prompt_tokens"][0][0]
    within = next((path.removeprefix(f"{key}.") for key in record if path.startswith(f"{key}.")), None)
    if within is None or not all(isinstance(record.get(column), dict) for column in mapping.names.columns):
        return False
    return sum(value_at(row, within) is not None for row in record.values()) > 1
