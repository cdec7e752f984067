"""Writes a trace as native CSV, or gives it as a data frame."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.files import replacing
from fleetfit.units import NS_PER_S
from fleetfit.workload.sessions import parent_rows
from fleetfit.workload.trace import Labels, Ragged, Trace

if TYPE_CHECKING:
    import polars as pl

# Writing in pieces bounds the text held in memory, and lets Ctrl-C through between writes.
_ROWS_PER_WRITE = 250_000
_TIMES = ("arrival_s", "think_s")
# Labels that already look escaped are escaped again, so that escaping and unescaping are exact inverses.
_FORMULA = r"('*[=+\-@\t\r])"

# Further columns, each aligned with the rows of the trace.
_Extra = Mapping[str, NDArray[Any] | Labels] | None


def write_trace(trace: Trace, path: str | Path, extra: _Extra = None) -> None:
    """Write the requests in input order, so that they read back identically.

    In the `extra` columns, NaN is written blank and floats to nine decimals.
    """
    import polars as pl

    frame = _frame(trace, extra, escape_formulas)
    seconds = {
        name: pl.format("{}.{}", pl.col(name) // NS_PER_S, (pl.col(name) % NS_PER_S).cast(pl.String).str.zfill(9))
        for name in _TIMES
        if name in frame
    }
    with replacing(path) as handle:
        for start in range(0, max(1, len(trace)), _ROWS_PER_WRITE):
            rows = frame.slice(start, _ROWS_PER_WRITE).with_columns(**seconds)
            handle.write(rows.write_csv(include_header=start == 0, float_scientific=False).encode())


def as_frame(trace: Trace, extra: _Extra = None) -> "pl.DataFrame":
    """Return the rows and columns that `write_trace` writes, with text as it is."""
    import polars as pl

    frame = _frame(trace, extra, lambda text: text)
    return frame.with_columns(pl.col(name) / NS_PER_S for name in _TIMES if name in frame)


def _frame(trace: Trace, extra: _Extra, as_text: Callable[["pl.Series"], "pl.Series"]) -> "pl.DataFrame":
    """Return the native columns in input order. The times are still in nanoseconds."""
    import polars as pl

    columns: dict[str, NDArray[Any] | Labels | pl.Series] = {
        "arrival_s": trace.arrival_ns,
        "prompt_tokens": trace.prompt_tokens,
        "output_tokens": trace.output_tokens,
        **trace.labels,
    }
    if trace.priority is not None:
        columns["priority"] = trace.priority
    if trace.cached_tokens is not None:
        columns["cached_tokens"] = trace.cached_tokens
    if trace.prefixes is not None:
        columns["prefix"] = _listed(trace.prefixes)
    if trace.calls is not None:
        # A cut may have taken a parent away, and reading refuses one that is unknown.
        present = parent_rows(trace, trace.calls)
        parents = _listed(Ragged(present.offsets, trace.calls.number[present.values].astype(np.int64)))
        columns |= {"call": trace.calls.number, "parents": parents, "think_s": trace.calls.think_ns}

    def series(column: NDArray[Any] | Labels | pl.Series) -> pl.Series:
        if isinstance(column, Labels):
            return as_text(pl.Series([name or None for name in column.names], dtype=pl.String)).gather(column.codes)
        cells = pl.Series(column)
        if cells.dtype.is_float():
            return cells.fill_nan(None).round(9)
        return as_text(cells) if cells.dtype == pl.String else cells

    frame = pl.DataFrame({name: series(column) for name, column in (columns | dict(extra or {})).items()})
    return frame if trace.input_row is None else frame[np.argsort(trace.input_row, kind="stable")]


def _listed(column: Ragged) -> "pl.Series":
    """Spell each row's values with spaces between them, and a pair with a colon."""
    import polars as pl

    fields = pl.DataFrame(column.values if column.values.ndim > 1 else column.values[:, None], orient="row")
    items = fields.select(text=pl.concat_str(pl.all(), separator=":"), row=pl.Series(column.rows))
    joined = items.group_by("row", maintain_order=True).agg(pl.col("text").str.join(" "))
    cells = pl.repeat(None, len(column.lengths), dtype=pl.String, eager=True)
    return cells.scatter(joined["row"], joined["text"]) if joined.height else cells


def escape_formulas(labels: "pl.Series") -> "pl.Series":
    """Keep spreadsheets from running a label as a formula, in a way that reading undoes."""
    return labels.str.replace(f"^{_FORMULA}", "'${1}")


def unescape_formulas(labels: "pl.Series") -> "pl.Series":
    return labels.str.replace(f"^'{_FORMULA}", "${1}")
