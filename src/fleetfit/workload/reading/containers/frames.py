"""Tables that have types: Parquet files, and the frames of Polars and pandas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import polars as pl

from fleetfit.errors import InputError
from fleetfit.workload.reading.inputs import Input
from fleetfit.workload.reading.names import Names
from fleetfit.workload.reading.sieve import text_of
from fleetfit.workload.reading.table import (
    NONE_LIKELY,
    SAMPLE_ROWS,
    Batch,
    ColumnBatch,
    Likely,
    OnBadRow,
    Table,
    series_of,
)

_BATCH_ROWS = 500_000
# Nested cells become Python objects.
_NESTED_BATCH_ROWS = 50_000

# A column's name, the first row and the number of rows.
_Load = Callable[[str, int, int], pl.Series]


class FrameTable(Table):
    def __init__(
        self,
        name: str,
        kind: str,
        columns: list[str],
        rows: int,
        load: _Load,
        place: Callable[[int], str] | None = None,
    ) -> None:
        self.name = self.header_place = name
        self.columns, self._kind, self._rows, self._load = columns, kind, rows, load
        self._place = place or (lambda row: f"{name}, row {row + 1}")

    @property
    def format(self) -> str:
        return self._kind

    @cached_property
    def names(self) -> Names:
        sample = self._batch(0, SAMPLE_ROWS).records()
        self.first_record = {}
        return Names(self.columns, sample)

    def count_rows(self) -> int:
        return self._rows

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """The place and the text of each row."""
        batch = self._batch(0, self._rows)
        columns = [text_of(batch.cells(name)).to_list() for name in self.columns]
        return ((self._place(row), list(cells)) for row, cells in enumerate(zip(*columns, strict=True)))

    def batches(self, on_bad_row: OnBadRow, likely: Likely = NONE_LIKELY) -> Iterator[Batch]:
        is_flat = len(self.names.paths) <= len(self.columns)
        size = _BATCH_ROWS if is_flat else _NESTED_BATCH_ROWS
        return (self._batch(start, size) for start in range(0, self._rows, size))

    def _batch(self, start: int, size: int) -> Batch:
        size = min(size, self._rows - start)
        load = cache(lambda name: self._load(name, start, size))
        return ColumnBatch(self.columns, size, load, lambda row: self._place(start + row))


def open_parquet(source: Input) -> Table:
    content = Path(source.path).absolute() if source.is_plain_file else source.whole()
    with _explained(source.name, "Parquet file"):
        scan = pl.scan_parquet(content, glob=False, hive_partitioning=False)
    return _lazy_table(source.name, "Parquet", "Parquet file", scan)


def open_frame(name: str, frame: Any) -> Table:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        with _explained(name, "frame"):
            # A query may give its rows in another order each time, so it is run once.
            return _lazy_table(name, "Polars frame", "frame", frame.lazy().collect().lazy())
    if frame.index.dtype.kind in "Mm" or any(name is not None for name in frame.index.names):
        has_name = frame.index.names != [None]
        frame = frame.reset_index(names=None if has_name else "timestamp", allow_duplicates=True)
    columns = [str(column) for column in frame.columns]

    def load(column: str, start: int, size: int) -> pl.Series:
        return _from_pandas(frame.iloc[start : start + size, columns.index(column)])

    return FrameTable(name, "pandas frame", columns, len(frame), load)


def _lazy_table(name: str, kind: str, noun: str, scan: pl.LazyFrame) -> Table:
    with _explained(name, noun):
        columns, rows = scan.collect_schema().names(), scan.select(pl.len()).collect().item()

    def load(column: str, start: int, size: int) -> pl.Series:
        with _explained(name, noun):
            cells = scan.select(pl.nth(columns.index(column))).slice(start, size).collect().to_series()
            if len(cells) != size:
                raise OSError("it has fewer rows than it states")
            return (
                series_of([text and text.decode(errors="replace") for text in cells])
                if cells.dtype == pl.Binary
                else cells
            )

    return FrameTable(name, kind, columns, rows, load)


def _from_pandas(column: Any) -> pl.Series:
    """Through NumPy, as the conversion of Polars needs PyArrow."""
    if column.dtype.kind == "M" and getattr(column.dt, "tz", None) is not None:
        return _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if column.dtype.kind in "Mm":
        return pl.Series(column.dt.as_unit("us" if column.dt.unit == "s" else column.dt.unit).to_numpy())
    if (values := column.to_numpy()).dtype.kind in "iufb":
        return pl.Series(values, nan_to_null=True)
    cells = [
        None if is_missing else value.tolist() if hasattr(value, "tolist") else value
        for value, is_missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
    is_nested = any(isinstance(cell, dict | list) for cell in cells)
    return pl.Series(cells, dtype=pl.Object) if is_nested else series_of(cells)


@contextmanager
def _explained(name: str, noun: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(
            f"cannot read {name}: the {noun} is damaged or incomplete ({reason}). Make it again."
        ) from None
