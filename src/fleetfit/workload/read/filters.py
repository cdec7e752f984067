"""`--filter`: the rows with given values."""

import polars as pl

from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.parsing import Filter, parse_filter
from fleetfit.workload.read.cells import mask
from fleetfit.workload.read.fields import Fields
from fleetfit.workload.read.labels import as_seen, comparable, label_text
from fleetfit.workload.read.names import column_key

# Only these are offered as values. Any other column may hold prompts.
_LABELS = ("model", "tenant", "class")
_MAX_OFFERED = 1_000


class Filters:
    """A row is kept if each filtered column has one of the values asked for, and none of those refused."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self._by_column: dict[str, list[Filter]] = {}
        for chosen in map(parse_filter, texts):
            self._by_column.setdefault(column_key(chosen.column), []).append(chosen)
        self._unmatched = [chosen for chosen in dict.fromkeys(map(parse_filter, texts)) if chosen.keeps]
        self._seen: dict[str, dict[str, None]] = {name: {} for name in _LABELS}

    @property
    def names_models(self) -> bool:
        """Whether the user has said which models belong together."""
        return any(chosen.keeps for key in ("model", "modelgroup") for chosen in self._by_column.get(key, ()))

    def names(self, column: str) -> bool:
        return column_key(column) in self._by_column

    def apply(self, fields: Fields, place: str) -> None:
        for key, filters in self._by_column.items():
            column = fields.text_column(fields.mapping.named(filters[0].column, place))
            assert column is not None
            text = (label_text if key in (*_LABELS, "session") else comparable)(column.text)
            if key in self._seen and len(self._seen[key]) < _MAX_OFFERED:
                self._seen[key] |= dict.fromkeys(text.unique(maintain_order=True).head(_MAX_OFFERED))
            self._unmatched = [one for one in self._unmatched if one not in filters or not _among(text, [one]).any()]
            dropped = _among(text, [chosen for chosen in filters if not chosen.keeps])
            if wanted := [chosen for chosen in filters if chosen.keeps]:
                dropped |= ~_among(text, wanted)
            fields.sieve.leave_out("filtered", mask(dropped))

    def check_all_matched(self, name: str) -> None:
        for chosen in self._unmatched:
            seen = [value for value in self._seen.get(column_key(chosen.column), ()) if value]
            fault = unknown_name(chosen.column, chosen.value, seen) if seen else "no row has that value."
            raise InputError(f"{name}, --filter {chosen.column}={chosen.value}: {fault}")


def _among(text: pl.Series, filters: list[Filter]) -> pl.Series:
    values = [value for chosen in filters for value in (chosen.value, *map(str.strip, chosen.value.split(",")))]
    return text.is_in(as_seen(pl.Series(values, dtype=pl.String)).implode())
