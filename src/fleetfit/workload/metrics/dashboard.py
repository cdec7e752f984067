"""Reads a dashboard's table, whose rows each give a period's rate of requests and their mean lengths."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from fleetfit.errors import MAX_PERIODS, MAX_REQUEST_TOKENS, InputError
from fleetfit.scenario.parsing import parse_column
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_S, format_count
from fleetfit.workload.periods import Periods
from fleetfit.workload.read.cells import Column, Numbers, Tally, label_text
from fleetfit.workload.read.columns import FieldMap, Fields
from fleetfit.workload.read.layouts import ANY_TABLE
from fleetfit.workload.read.refusals import RATE, letters, rate_unit_s
from fleetfit.workload.read.rows import Filters
from fleetfit.workload.read.table import Table, refuse, text_of
from fleetfit.workload.read.times import UNITS_S, Clock, Times
from fleetfit.workload.timing import grid_step_ns
from fleetfit.workload.trace import Floats

# These match a column's name as `letters` spells it. A percentile, a total or a latency is not a mean length.
_MEAN = "(?:avg|average|mean)?"
_LENGTH = (
    f"{_MEAN}(?:request)?(?:(?:{{}})(?:tokens?|toks?|length|len|tokenlength)|{{}}){_MEAN}"
    "(?:tokens|perreq(?:uest)?|per(?P<unit>s|sec|second|min|minute|h|hour))?"
)
_COLUMNS = {
    "arrival": re.compile("time|timestamp|date|datetime|timeutc"),
    "requests": RATE,
    "prompt_tokens": re.compile(_LENGTH.format("prompt|input|context", "isl")),
    "output_tokens": re.compile(_LENGTH.format("output|generation|generated|completion", "osl")),
    "hits": re.compile(f"{_MEAN}(?:prefix|kv)?(?:cache)?hit(?:rate|ratio)(?:percent|pct)?"),
    "model": re.compile("model(?:name)?"),
}
_NEEDED = ("arrival", "requests", "prompt_tokens", "output_tokens")
# A rate may lag its lengths by a row or two, so this share of the rows may lack only the rate.
_MOST_LOST_RATES = 0.1
# Grafana writes a panel's unit into each cell, unless it is told not to format them.
_UNIT_IN_CELL = r"(?i)\s*(req/s|reqps|rps|tokens?|%)$"


def is_dashboard_header(names: list[str]) -> bool:
    return all(any(_COLUMNS[field].fullmatch(letters(name)) for name in names) for field in _NEEDED[1:])


def read_dashboard(tables: Sequence[Table], settings: TraceReading) -> Periods | None:
    """Return None if the tables do not have such columns, or their rows come at no even step."""
    frames, clocks, names, filters = [], set(), dict[str, str](), Filters(settings.filter)
    for table in tables:
        if not (names := _find_columns(table, settings)):
            return None
        frame, clock = _rows(table, names, settings, filters)
        frames.append(frame)
        clocks.add(clock)
    rows, place = pl.concat(frames, how="diagonal"), tables[0].name
    filters.check_all_matched(place)
    if len(clocks) > 1:
        raise InputError(f"{place} and the other files share no clock. Give the missing zone with --time-zone.")
    step_ns = grid_step_ns(np.diff(np.unique(rows["arrival"].to_numpy())))
    if step_ns is None or step_ns < NS_PER_S:
        return None
    if rows.select("arrival", "model", "others").is_duplicated().any():
        raise InputError(f"{place}: a time comes twice, and no column tells the rows apart. Keep one of them.")
    rows = rows.sort("arrival")
    time_ns = rows["arrival"].to_numpy()
    period = np.rint((time_ns - time_ns[0]) / step_ns).astype(np.int64)
    if period[-1] >= MAX_PERIODS:
        raise InputError(f"{place} spans over {MAX_PERIODS:,} periods, the limit. Give a shorter time.")
    rates = rows["requests"].to_numpy()
    if np.mean(np.isnan(rates) & (rows["prompt_tokens"].to_numpy() > 0)) > _MOST_LOST_RATES:
        raise InputError(
            f"{place}: column {names['requests']} is blank in many rows that have lengths, and so had requests. "
            "Export all columns at one step."
        )
    requests = np.nan_to_num(rates) * step_ns / NS_PER_S
    counts = {"requests": np.bincount(period, requests)}
    for field in ("prompt_tokens", "output_tokens", "hits"):
        if field not in rows.columns or not (known := np.isfinite(means := rows[field].to_numpy())).any():
            if field in _NEEDED:
                raise InputError(f"{place}: column {names[field]} has no value beside a rate. Export it again.")
            continue
        means = np.where(known, means, np.interp(period, period[known], means[known]))
        counts[field] = np.bincount(period, means * requests)
    if "hits" in counts:
        counts["queries"] = counts["requests"]
    models = rows["model"].to_numpy()
    notes = [f"Each row is read as a period with the rate in {names['requests']}, and not as one request."]
    for field in _NEEDED[2:]:
        if not _tokens_unit_s(names[field]) and not re.search("avg|average|mean|len|perreq", letters(names[field])):
            notes.append(f"{names[field]} is taken as a mean length. If it is a rate, end its name in _per_s.")
    if blank := len(counts["requests"]) - len(np.unique(period[np.isfinite(rates)])):
        notes.append(f"{format_count(blank, 'period')} without a rate: taken to have no requests.")
    return Periods(
        start_ns=int(time_ns[0]),
        step_ns=step_ns,
        counts={name: values.astype(np.float64) for name, values in counts.items()},
        models={name: np.bincount(period, requests * (models == name)).astype(np.float64) for name in set(models)},
        sources={field: name for field, name in names.items() if field != "model"},
        format=f"a table of rates, {tables[0].format}",
        samples=len(rows),
        clock=clocks.pop() or Clock.LOCAL,
        notes=tuple(notes),
    )


def _find_columns(table: Table, settings: TraceReading) -> dict[str, str]:
    columns = table.names().columns
    found = {field: [name for name in columns if match.fullmatch(letters(name))] for field, match in _COLUMNS.items()}
    for choice in map(parse_column, settings.column):
        if choice.field in found:
            found[choice.field] = [name for name in columns if letters(name) == letters(choice.source)]
    if not all(found[field] for field in _NEEDED):
        return {}
    for names in found.values():
        if len(names) > 1:
            raise InputError(f"{table.header_place}: {names[0]} and {names[1]} give the same thing. Keep one column.")
    return {field: names[0] for field, names in found.items() if names}


def _tokens_unit_s(name: str) -> int | None:
    """Return the seconds in the unit of a rate of tokens, or None for a length."""
    match = _COLUMNS["prompt_tokens"].fullmatch(letters(name)) or _COLUMNS["output_tokens"].fullmatch(letters(name))
    return UNITS_S[match["unit"][0]] if match and match["unit"] else None


def _rows(
    table: Table, names: dict[str, str], settings: TraceReading, filters: Filters
) -> tuple[pl.DataFrame, Clock | None]:
    """Return the chosen rows, with rates per second and mean lengths, which are NaN where a cell is blank."""
    batches, frames = list(table.batches(refuse)), []
    if not batches:
        raise InputError(f"{table.name} has a header but no rows. Export it again.")
    measures = [field for field in names if field not in ("arrival", "model")]

    def bare(cells: pl.Series) -> pl.Series:
        is_text = cells.dtype == pl.String
        return text_of(cells).str.replace(_UNIT_IN_CELL, "").replace("undefined", "") if is_text else cells

    scanned = [(bare(batch.cells(names[field])), False) for batch in batches for field in measures]
    numbers = Numbers(settings.decimal_mark, table.separator, lambda: scanned)
    times = Times(settings, ANY_TABLE, numbers, lambda: (batch.cells(names["arrival"]) for batch in batches))
    for batch in batches:
        checks = Fields(batch, FieldMap(table.names(), settings), Tally(hint=""), numbers)
        checks.may_hold_prompts = False
        filters.apply(checks, table.header_place)
        columns: dict[str, Floats] = {}
        for field in measures:
            column = Column(names[field], bare(batch.cells(names[field])), checks)
            values = numbers.plain(column, is_whole=False).cast(pl.Float64, strict=False).to_numpy()
            is_bad = ~column.blank & ~((values >= 0) & (values < np.inf))
            column.flag(is_bad, "is not a number from 0 up", "Export the data without formatting.")
            columns[field] = values
        arrival_ns = times.read_ns(checks.column(names["arrival"]))
        kept = checks.finish()
        rates = columns["requests"] = columns["requests"] / rate_unit_s(names["requests"])
        for field in _NEEDED[2:]:
            if unit_s := _tokens_unit_s(names[field]):
                columns[field] = columns[field] / unit_s / np.where(rates > 0, rates, np.nan)
            if (is_long := kept & (columns[field] > MAX_REQUEST_TOKENS / 10)).any():
                place = batch.place(int(is_long.argmax()))
                raise InputError(f"{place}, column {names[field]}: no mean length is so long. Give means, not totals.")
        if "hits" in columns:
            is_percent = re.search("%|percent|pct", f"{names['hits']} {batch.cells(names['hits']).max()!s}".lower())
            columns["hits"] = columns["hits"] / (100 if is_percent or (columns["hits"] > 1.01).any() else 1)
        # The other columns, such as a pod's name, tell the rows of one time apart.
        labels = {name: label_text(checks.column(name).text) for name in batch.columns if name not in names.values()}
        labels["model"] = label_text(checks.column(names.get("model", "model")).text)
        keys = {"arrival": arrival_ns, "model": labels["model"], "others": pl.DataFrame(labels).hash_rows()}
        frames.append(pl.DataFrame({**columns, **keys}).filter(kept))
    return pl.concat(frames), times.clock
