"""Logs that could be read, but would give a wrong plan.

A table of rates or totals may have the very columns of a log of requests. And requests with images, audio or LoRA
adapters cost more than the plain text that is simulated.
"""

import re
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetfit.errors import InputError
from fleetfit.units import NS_PER_MS, NS_PER_S, format_ms, format_number
from fleetfit.workload.read.cells import mask
from fleetfit.workload.read.columns import FieldMap, Fields
from fleetfit.workload.read.layouts import ANY_TABLE, LENGTHS
from fleetfit.workload.read.table import Batch, Table, ignore, text_of
from fleetfit.workload.read.times import UNITS_S, Clock
from fleetfit.workload.timing import grid_step_ns
from fleetfit.workload.trace import Integers, Mask

# These patterns match a column's name as `letters` spells it.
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
RATE = re.compile(
    f".*(?:{_REQUEST}|{_REQUESTS})(?:per(?P<unit>s|sec|second|m|min|minute|h|hr|hour|d|day)|rate|throughput)"
    "|(?:avg|mean|peak|max|total)?[rq]p(?P<letter>[smh])(?:avg|mean|peak|max)?|(?:sum)?i?rate(?:.*request.*)?|arrivalrate"
)
_STATISTIC = "(?:avg|average|mean|median|sum(?!mar)|p[59][0-9]{1,2})"
_SUMMED_TOKENS = re.compile(f"{_STATISTIC}.*tokens.*|.*tokens{_STATISTIC}")
_TOKEN_RATE = re.compile(".*tokensper[smhd].*")
_OF_A_PERIOD = re.compile(
    f"{_STATISTIC}.+|.+{_STATISTIC}|.*(?:bucket|period|interval).*|(?:time)?window.*|throughput|tpm|.*tokenspermin.*"
)
_OF_A_REQUEST = re.compile("(?:request|req|trace|span|generation|response|message|call|session|conversation)?(?:uu)?id")

# No dashboard has a shorter step than this.
_SHORTEST_PERIOD_S = 15
# This many even steps of this length are enough to show a table of periods.
_MANY_PERIODS, _PERIOD_S = 12, 60
# Several series side by side show themselves sooner.
_MANY_GROUPED_PERIODS = 4
# A series may lack a few of its rows.
_NEARLY_ALL = 0.8
_MAX_GROUPING_COLUMNS = 8
# A column `n` that is typically above this is not the number of completions that one request asks for.
_MAX_CHOICES = 8
_LABELS = ("model", "tenant", "class")
# The typical request of a log has fewer tokens than these.
_MAX_TYPICAL_TOKENS = {"prompt_tokens": 1_000_000, "output_tokens": 50_000}

_MEDIUM = "(?:image|img|audio|video|media|vision|multi_?modal|mm)"
_SIDE = "(?:(?:usage|input|output|prompt|completion|request|total|native|tokens?|num|number|of|n|has|is)_?)*"
_AMOUNT = "(?:_?(?:tokens?|count|frames|seconds|s|ms|duration|inputs?|items|prompt|completion))*"
_MEDIA_COUNT = f"{_SIDE}{_MEDIUM}s?{_AMOUNT}"
_MEDIA_SOURCE = f"{_SIDE}{_MEDIUM}_?(?:url|path|file|data|size|hash|id|width|resolution)(?:e?s)?"
_MEDIA_KIND = f"(?:input_|output_)?{_MEDIUM}(?:_url)?"
_KIND = "(?:(?:input|request|content|media)_?)?(?:type|modality|modalities)"
_ADAPTER = (
    "(?:(?:num|has|is|use|uses|active)_?)?"
    "(?:(?:q?loras?|peft)(?:_?(?:adapters?|model|modules?))?|adapters?)(?:_?(?:name|id|int_?id|path|request|rank)s?)?"
)
# These values say that a request has no such thing.
_NOTHING = r"[0.,]*|false|f|no|n|none|null|nan|n/a|base|base[_ ]model|default|text|-1?|\[[\s0,]*\]|\{\s*\}"
# A container's image is named as in registry/vllm:v1. A web address or a data URL has more after its colon.
_CONTAINER_IMAGE = r"[\w./-]+(?:(?::[0-9]+/[\w./-]+)?:[\w.-]+|@sha256:\w+)"


def _json_pair(key: str, value: str) -> str:
    """Match a key and its value, also as Python prints them. Quotes within a prompt are escaped, and do not match."""
    return rf"""[{{,]\s*["'](?:[a-z0-9_.]+\.)?(?:{key})["']\s*:\s*(?:{value})"""


_SOMETHING = r"""(?:\{\s*"value"\s*:\s*|\[\s*)?(?:true|"?[0.]*[1-9][0-9.]*"?\s*[,}\]])"""
_MEDIA_IN_JSON = "|".join(
    [
        _json_pair(_MEDIA_COUNT, _SOMETHING),
        _json_pair(_KIND, f"[\"']{_MEDIA_KIND}[\"']"),
        _json_pair("mime_?type", "[\"'](?:image|audio|video)/"),
        _json_pair("images|videos|audios|(?:image|audio|video)_?urls?", r"""\[?\s*["'][a-z0-9/.]"""),
        # Spans hold their messages as JSON within a string.
        rf""":\s*"\[\{{(?:[^"\\]|\\.)*\\"(?:type|modality)\\":\s*\\"{_MEDIA_KIND}\\\"""",
    ]
)
_ADAPTER_IN_JSON = _json_pair(_ADAPTER, f"""{_SOMETHING}|["']""")
_NO_ADAPTER_IN_JSON = _json_pair(_ADAPTER, f"""["'](?:{_NOTHING})["']""")


class NotRequestsError(InputError):
    """The rows of a table are not single requests."""


def check_not_totals(table: Table, field_map: FieldMap) -> None:
    """Refuse a table whose columns count or sum up requests.

    This comes before a missing column is asked for, and before any mean or total is taken for a bad row.
    """
    within_a_request = _named(field_map, _VAGUE_COUNT) if _named(field_map, _REQUEST_ID) else []
    for path in (path for path in _named(field_map, _COUNT) if path not in within_a_request):
        for batch in table.batches(ignore):
            counts = _rough_numbers(batch, path)
            is_row_number = batch.size > 2 and (np.diff(counts) == 1).all()
            if (counts > 1).any() and not is_row_number:
                row = int((counts > 1).argmax())
                raise _not_requests(batch.place(row), f"column {path} counts several requests in this row")
    if not (field_map.has_lengths and "arrival" in field_map.sources):
        for path in _named(field_map, RATE):
            if any(len(np.unique(_rough_numbers(batch, path))) > 1 for batch in islice(table.batches(ignore), 1)):
                raise _not_requests(table.header_place, f"column {path} is a rate of requests")
    lengths = [path for field in LENGTHS for path in field_map.first_terms(field)]
    for path in lengths if field_map.has_lengths else field_map.names.columns:
        if _SUMMED_TOKENS.fullmatch(letters(path)) or (path in lengths and _TOKEN_RATE.fullmatch(letters(path))):
            raise _not_requests(table.header_place, f"column {path} sums up several requests")


def check_not_periods(fields: Fields, time_ns: Integers, clock: Clock | None, place: str) -> None:
    """Refuse rows that come at even steps, and show themselves to stand for the time between the steps."""
    field_map, batch = fields.map, fields.batch
    rates = _named(field_map, RATE)
    if not rates and field_map.layout is not ANY_TABLE:
        return
    times_ns, rows_per_time = np.unique(time_ns, return_counts=True)
    gaps_ns = np.diff(times_ns)
    if (step_ns := grid_step_ns(gaps_ns)) is None or (step_s := round(step_ns / NS_PER_S, 2)) < 1 or step_s % 1:
        return
    is_even = bool(np.mean(gaps_ns < 1.5 * step_ns) >= _NEARLY_ALL)
    labels = {field: column.text for field in _LABELS if (column := fields.text(field))}
    is_series = is_even and not pl.DataFrame({"time": time_ns, **labels}).is_duplicated().any()
    steps = f"rows come every {format_ms(step_ns / NS_PER_MS)}"

    for path in rates if is_series or step_s >= _SHORTEST_PERIOD_S else ():
        rate = _rough_numbers(batch, path)
        # A benchmark may note its own rate in each request's row, and the rows then come at that rate.
        if rate.any() and not 2 / 3 < rate.mean() / rate_unit_s(path) * step_s / rows_per_time.mean() < 3 / 2:
            raise _not_requests(place, f"{steps}, and column {path} is a rate of requests")
    if field_map.layout is not ANY_TABLE or _named(field_map, _OF_A_REQUEST):
        return
    for field, limit in _MAX_TYPICAL_TOKENS.items():
        path = field_map.first_terms(field)[0]
        if (is_even or step_s >= _PERIOD_S) and (typical := float(np.median(_rough_numbers(batch, path)))) > limit:
            raise _not_requests(place, f"{steps}, and column {path} is typically {format_number(typical)}")

    if not is_even or step_s < _SHORTEST_PERIOD_S or len(gaps_ns) < 2:
        return
    groups = _grouping_columns(fields, time_ns, rows_per_time)
    if not (is_series or groups):
        return
    if paths := _named(field_map, _OF_A_PERIOD):
        raise _not_requests(place, f"{steps}, and column {paths[0]} describes a period")
    for path in _named(field_map, _SERIES_COUNT):
        counts = _rough_numbers(batch, path)
        is_not_row_number = (np.diff(counts) < 0).any() and (np.diff(counts) != 1).mean() > 0.5
        if np.median(counts) > _MAX_CHOICES and is_not_row_number:
            raise _not_requests(place, f"{steps}, and column {path} counts several requests")

    # Even steps from a start are what people write by hand, so they show nothing without the signs above.
    if clock is Clock.RELATIVE:
        return
    if groups and len(times_ns) >= _MANY_GROUPED_PERIODS:
        raise _not_requests(place, f"{steps}, one for each {' and '.join(groups)}")
    if is_series and step_s >= _PERIOD_S and len(times_ns) >= _MANY_PERIODS:
        raise _not_requests(place, f"{steps} exactly")


def _grouping_columns(fields: Fields, time_ns: Integers, rows_per_time: NDArray[np.intp]) -> tuple[str, ...]:
    """Return the columns that, alone or together, take each of their values once at nearly every time."""
    field_map, batch, most_rows = fields.map, fields.batch, int(rows_per_time.max())
    most_series = batch.size / len(rows_per_time) / _NEARLY_ALL
    # Waves of requests that were made by hand repeat their lengths, and totals do not.
    if not 1 < most_rows <= most_series or fields.first("prompt_tokens").cells.n_unique() <= most_rows:
        return ()
    taken = field_map.paths(*(field for field in field_map.sources if field not in _LABELS))
    others = ((path, batch.cells(path)) for path in field_map.names.paths if path not in taken)
    few_valued = ((path, cells) for path, cells in others if 1 < cells.n_unique() <= most_series)
    keys = pl.DataFrame(dict(islice(few_valued, _MAX_GROUPING_COLUMNS)))
    for size in range(1, keys.width + 1):
        for names in combinations(keys.columns, size):
            series = pl.DataFrame([keys[name] for name in names]).to_struct()
            is_likely = most_rows <= series.n_unique() <= most_series
            if is_likely and pl.DataFrame({"time": time_ns, "series": series}).is_unique().all():
                return names
    return ()


def _not_requests(place: str, cause: str) -> InputError:
    return NotRequestsError(
        f"{place}: {cause}, so this is a table of rates or totals, and not a log of requests. Export one row for each "
        "request, or the columns time, requests_per_s, mean_prompt_tokens and mean_output_tokens at even steps. "
        "Or describe the peak with --rate, --prompt-tokens and --output-tokens in place of the file. "
        "If each row is one request after all, add --row-per-request."
    )


def letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower().replace("/", "per").replace("#", "number"))


def _named(field_map: FieldMap, pattern: re.Pattern[str]) -> list[str]:
    """Return the paths with such a name, among the table's own columns and the keys beside its token counts."""
    parents = tuple(parent for parent in field_map.parents_of_lengths if parent)
    names = {column: column for column in field_map.names.columns}
    names |= {path: path.rpartition(".")[2] for path in field_map.names.paths if path.startswith(parents)}
    return [path for path, name in names.items() if pattern.fullmatch(letters(name))]


def _rough_numbers(batch: Batch, path: str) -> NDArray[np.float64]:
    """Read numbers to which a dashboard may have added a unit or separators, with 0 for any other cell."""
    text = text_of(batch.cells(path)).str.replace_all(r"[,\s']([0-9]{3})\b", "${1}").str.replace(",", ".")
    numbers = text.str.extract(r"^([0-9.]+(?:[eE][-+]?[0-9]+)?)(?:\s*[a-zA-Z/]+)*$").cast(pl.Float64, strict=False)
    return numbers.fill_null(0).to_numpy()


def rate_unit_s(path: str) -> int:
    match = RATE.fullmatch(letters(path)) or RATE.fullmatch(letters(path.rpartition(".")[2]))
    unit = match and (match["unit"] or match["letter"])
    return UNITS_S[unit[0]] if unit else 1


def rows_beyond_text(fields: Fields, *, is_allowed: bool) -> Mask:
    """Return the kept rows that have media or an adapter. Unless that `is_allowed`, refuse the first."""
    found = np.zeros(fields.batch.size, dtype=bool)
    for what, name, marked in _signs_beyond_text(fields):
        if (rows := marked & fields.kept).any() and not is_allowed:
            raise InputError(
                f"{fields.batch.place(int(rows.argmax()))}, column {name}: the request has {what}, "
                "whose cost is not simulated, so a fleet planned for it may be too small. To take such requests as "
                "plain text on the base model, add --plain-text."
            )
        found |= rows
    return found


def _signs_beyond_text(fields: Fields) -> Iterator[tuple[str, str, Mask]]:
    """Yield what a column may show, its name, and the rows in which it does."""
    media, adapter = "images, audio or video", "a LoRA adapter"
    read = set(fields.map.paths(*fields.map.sources))
    for name in fields.batch.columns:
        key = re.sub(r"[\W_]+", "_", name.rpartition(".")[2].lower()).strip("_")
        if re.fullmatch(f"{_MEDIA_COUNT}|{_MEDIA_SOURCE}", key) and not re.search("container|docker|k8s", name):
            yield media, name, fields.column(name).other_than(f"{_NOTHING}|{_CONTAINER_IMAGE}")
        elif re.fullmatch(_ADAPTER, key):
            yield adapter, name, fields.column(name).other_than(_NOTHING)
        elif re.fullmatch(_KIND, key):
            yield media, name, fields.column(name).matches(rf"(?:.*\W)?{_MEDIA_KIND}(?:\W.*)?")
        elif name not in read and (text := fields.batch.json_text(name)) is not None:
            yield media, name, mask(text.str.contains(f"(?i){_MEDIA_IN_JSON}"))
            if (adapters := text.str.count_matches(f"(?i){_ADAPTER_IN_JSON}")).sum():
                yield adapter, name, mask(adapters > text.str.count_matches(f"(?i){_NO_ADAPTER_IN_JSON}"))
