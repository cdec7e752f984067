"""Tells a table of rates or totals from a log of requests, whose columns it may well have."""

import re
from itertools import combinations, islice

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.units import NS_PER_MS, NS_PER_S, format_ms, format_number
from fleetfit.workload.read.cells import text_of
from fleetfit.workload.read.clocks import Clock, grid_step_ns
from fleetfit.workload.read.columns import Mapping
from fleetfit.workload.read.fields import Fields
from fleetfit.workload.read.layouts import ANY_TABLE
from fleetfit.workload.read.table import Batch, Table, ignore

# These match a name as `_key` spells it.
_FILLER = "(?:num|number|no|nb|n|of|total|sum|count|api|llm|model|http|vllm|success|successful|all|daily|hourly)*"
_REQUEST = "(?:request|req|call|query|invocation|inference|generation|observation)"
_REQUESTS = "(?:requests|reqs|calls|queries|invocations|inferences|observations|hits)"
_COUNT = re.compile(
    f"{_FILLER}(?:{_REQUESTS}|{_REQUEST}s?(?:count|cnt|volume|successtotal)|(?:count|sum){_REQUEST}(?:id)?){_FILLER}"
    "|(?:total|doc|row|sample|count)?(?:count|cnt)(?:star)?"
)
# Beside a request's own id, these count something within it, such as a search's hits.
_VAGUE_COUNT = re.compile("(?:num|n|total)?(?:hits|count|cnt)")
_REQUEST_ID = re.compile("x?(?:request|req|generation|response|completion)(?:uu)?id")
# These count requests only in a series of periods.
_SERIES_COUNT = re.compile(f"{_FILLER}(?:n|num|completions|responses)")
_RATE = re.compile(
    f".*(?:{_REQUEST}|{_REQUESTS})(?:per(?P<unit>s|sec|second|m|min|minute|h|hr|hour|d|day)|rate|throughput)"
    "|(?:avg|mean|peak|max|total)?[rq]p(?P<letter>[smh])(?:avg|mean|peak|max)?|(?:sum)?i?rate(?:.*request.*)?|arrivalrate"
)
_UNITS_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_STATISTIC = "(?:avg|average|mean|median|sum(?!mar)|p[59][0-9]{1,2})"
_SUMMED_TOKENS = re.compile(f"{_STATISTIC}.*tokens.*|.*tokens{_STATISTIC}")
_TOKEN_RATE = re.compile(".*tokensper[smhd].*")
_OF_A_PERIOD = re.compile(
    f"{_STATISTIC}.+|.+{_STATISTIC}|.*(?:bucket|period|interval).*|(?:time)?window.*|throughput|tpm|.*tokenspermin.*"
)
_OF_A_REQUEST = re.compile("(?:request|req|trace|span|generation|response|message|call|session|conversation)?(?:uu)?id")
# Dashboards have no shorter step than the first. At the second, even steps alone show a table of periods.
_SHORT_PERIOD_S, _PERIOD_S = 15, 60
_MANY_PERIODS = 12
# Several series side by side show themselves sooner. A few of their rows may be missing.
_MANY_GROUPED_PERIODS, _NEARLY_ALL = 4, 0.8
_MOST_GROUPING_COLUMNS = 8
_MANY_CHOICES = 8
_LABELS = ("model", "tenant", "class")
# The typical request of a log has less.
_LIKELY_TOKENS = {"prompt_tokens": 1_000_000, "output_tokens": 50_000}


def check_header(table: Table, mapping: Mapping) -> None:
    """Before a missing column is asked for, and before any mean or total is taken for a bad row."""
    within_a_request = _named(mapping, _VAGUE_COUNT) if _named(mapping, _REQUEST_ID) else []
    for path in (path for path in _named(mapping, _COUNT) if path not in within_a_request):
        for batch in table.batches(ignore):
            counts = _numbers(batch, path)
            is_row_number = batch.size > 2 and (np.diff(counts) == 1).all()
            if (counts > 1).any() and not is_row_number:
                row = int((counts > 1).argmax())
                raise _refusal(batch.place(row), f"column {path} counts several requests in this row")
    if not (mapping.has_lengths and "arrival" in mapping.sources):
        for path in _named(mapping, _RATE):
            if any(len(np.unique(_numbers(batch, path))) > 1 for batch in islice(table.batches(ignore), 1)):
                raise _refusal(table.header_place, f"column {path} is a rate of requests")
    lengths = [paths[0] for name in _LIKELY_TOKENS for paths in mapping.sources.get(name, ())]
    for path in lengths if mapping.has_lengths else mapping.names.columns:
        if _SUMMED_TOKENS.fullmatch(_key(path)) or (path in lengths and _TOKEN_RATE.fullmatch(_key(path))):
            raise _refusal(table.header_place, f"column {path} sums up several requests")


def check_periods(fields: Fields, time_ns: NDArray[np.int64], clock: Clock | None, place: str) -> None:
    """Refuses rows that come at even steps, and show themselves to stand for the time between."""
    mapping, batch = fields.mapping, fields.sieve.batch
    rates = _named(mapping, _RATE)
    if not rates and mapping.layout is not ANY_TABLE:
        return
    times_ns, rows_a_time = np.unique(time_ns, return_counts=True)
    gaps_ns = np.diff(times_ns)
    if (step_ns := grid_step_ns(gaps_ns)) is None or (step_s := round(step_ns / NS_PER_S, 2)) < 1 or step_s % 1:
        return
    is_even = bool(np.mean(gaps_ns < 1.5 * step_ns) >= _NEARLY_ALL)
    labels = {name: column.text for name in _LABELS if (column := fields.text(name))}
    is_series = is_even and not pl.DataFrame({"time": time_ns, **labels}).is_duplicated().any()
    steps = f"rows come every {format_ms(step_ns / NS_PER_MS)}"
    for path in rates if is_series or step_s >= _SHORT_PERIOD_S else ():
        rate = _numbers(batch, path)
        # A benchmark may note its own rate in each request's row.
        if rate.any() and not 2 / 3 < _per_second(path, rate.mean()) * step_s / rows_a_time.mean() < 3 / 2:
            raise _refusal(place, f"{steps}, and column {path} is a rate of requests")
    if mapping.layout is not ANY_TABLE or _named(mapping, _OF_A_REQUEST):
        return
    for name, limit in _LIKELY_TOKENS.items():
        path = mapping.sources[name][0][0]
        if (is_even or step_s >= _PERIOD_S) and (typical := float(np.median(_numbers(batch, path)))) > limit:
            raise _refusal(place, f"{steps}, and column {path} is typically {format_number(typical)}")
    if not is_even or step_s < _SHORT_PERIOD_S or len(gaps_ns) < 2:
        return
    groups = _grouping_columns(fields, time_ns, rows_a_time)
    if not (is_series or groups):
        return
    if paths := _named(mapping, _OF_A_PERIOD):
        raise _refusal(place, f"{steps}, and column {paths[0]} describes a period")
    for path in _named(mapping, _SERIES_COUNT):
        counts = _numbers(batch, path)
        # Neither a request's own few choices, nor a row's number.
        if np.median(counts) > _MANY_CHOICES and (np.diff(counts) < 0).any() and (np.diff(counts) != 1).mean() > 0.5:
            raise _refusal(place, f"{steps}, and column {path} counts several requests")
    if clock is Clock.RELATIVE:
        return
    if groups and len(times_ns) >= _MANY_GROUPED_PERIODS:
        raise _refusal(place, f"{steps}, one for each {' and '.join(groups)}")
    if is_series and step_s >= _PERIOD_S and len(times_ns) >= _MANY_PERIODS:
        raise _refusal(place, f"{steps} exactly")


def _grouping_columns(fields: Fields, time_ns: NDArray[np.int64], rows_a_time: NDArray[np.intp]) -> tuple[str, ...]:
    """Those that, alone or together, take each of their values once at nearly every time."""
    mapping, batch, most = fields.mapping, fields.sieve.batch, int(rows_a_time.max())
    most_series = batch.size / len(rows_a_time) / _NEARLY_ALL
    # Waves that were made by hand repeat their lengths, and totals do not.
    if not 1 < most <= most_series or batch.cells(mapping.sources["prompt_tokens"][0][0]).n_unique() <= most:
        return ()
    others = (source for field, source in mapping.sources.items() if field not in _LABELS)
    taken = {path for source in others for paths in source for path in paths}
    cells = ((path, batch.cells(path)) for path in mapping.names.paths if path not in taken)
    plain = ((path, column) for path, column in cells if not (column.dtype.is_nested() or column.dtype == pl.Object))
    few = ((path, column) for path, column in plain if 1 < column.n_unique() <= most_series)
    keys = pl.DataFrame(dict(islice(few, _MOST_GROUPING_COLUMNS)))
    for size in range(1, keys.width + 1):
        for names in combinations(keys.columns, size):
            series = pl.DataFrame([keys[name] for name in names]).to_struct()
            if most <= series.n_unique() <= most_series and pl.DataFrame({"t": time_ns, "s": series}).is_unique().all():
                return names
    return ()


def _refusal(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: {cause}, so this is a table of rates or totals, and not a log of requests. Export one row for each "
        "request, or describe the peak with --rate, --prompt-tokens and --output-tokens in place of the file. "
        "If each row is one request after all, add --row-per-request."
    )


def _key(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower().replace("/", "per").replace("#", "number"))


def _named(mapping: Mapping, pattern: re.Pattern[str]) -> list[str]:
    """Among the table's own columns and the keys beside its token counts."""
    parents = tuple(parent for parent in mapping.parents_of_lengths if parent)
    names = {column: column for column in mapping.names.columns}
    names |= {path: path.rpartition(".")[2] for path in mapping.names.paths if path.startswith(parents)}
    return [path for path, name in names.items() if pattern.fullmatch(_key(name))]


def _numbers(batch: Batch, path: str) -> NDArray[np.float64]:
    """Roughly, as a dashboard may add a unit or separators; 0 for what is none."""
    text = text_of(batch.cells(path)).str.replace_all(r"[,\s']([0-9]{3})\b", "${1}").str.replace(",", ".")
    numbers = text.str.extract(r"^([0-9.]+(?:[eE][-+]?[0-9]+)?)(?:\s*[a-zA-Z/]+)*$").cast(pl.Float64, strict=False)
    return numbers.fill_null(0).to_numpy()


def _per_second(path: str, rate: float) -> float:
    match = _RATE.fullmatch(_key(path)) or _RATE.fullmatch(_key(path.rpartition(".")[2]))
    return rate / _UNITS_S[((match and (match["unit"] or match["letter"])) or "s")[0]]
