"""The small languages that settings are written in, such as `ttft.p99<=500ms`, `100..500` and `1h=4,2h=2`.

A scenario keeps each value as the user's text. The parser here checks it when it is given, and reads it where it is
used. Each raises InputError with an example of what to write. Plain durations and sizes are in units.py.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from fleetfit.errors import MAX_RATE, MAX_REPLICAS, MAX_REQUEST_TOKENS, InputError, explaining, unknown_name
from fleetfit.units import (
    NS_PER_S,
    PS_PER_NS,
    PS_PER_S,
    parse_bytes,
    parse_bytes_per_s,
    parse_duration_ns,
    parse_duration_ps,
)

# Latency limits

METRICS = ("ttft", "tpot", "itl", "e2e")
# A limit may also be on the time of a whole session.
SESSION = "session"

_LIMIT = re.compile(r"(?:(.+):)?\s*(\w+)\.([\w.]+)\s*<=?(.*)", re.ASCII)
_PERCENTILE = re.compile(r"p(\d{1,3}(?:\.\d{1,6})?)")
_NAMED_PERCENTILES = {"mean": None, "median": 50.0, "max": 100.0}


class Limit(NamedTuple):
    """One statistic of one latency may not exceed `limit_ns`. With no `percentile`, the statistic is the mean."""

    metric: str
    percentile: float | None
    limit_ns: int
    class_name: str | None = None
    # Whether requests that were not served count against it, as infinitely slow.
    counts_rejected: bool = True

    @property
    def name(self) -> str:
        statistic = "mean" if self.percentile is None else f"p{self.percentile:.10g}"
        return f"{self.class_name + ':' if self.class_name else ''}{self.metric}.{statistic}"


def parse_limit(text: str) -> Limit:
    """Reads `ttft.p99<=500ms` or `interactive:e2e.mean<=2s`."""
    match = _LIMIT.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{text!r} is not a limit. Write it, in quotes, like 'ttft.p99<=500ms'.")
    class_name, metric, statistic, bound = match.groups()
    if metric.lower() not in (*METRICS, SESSION):
        raise unknown_name("latency", metric, (*METRICS, SESSION))
    limit_ns = parse_latency_ns(bound.strip())
    if limit_ns == 0:
        raise InputError(f"{text!r} cannot be met. Use a limit above zero.")
    return Limit(metric.lower(), _parse_statistic(statistic.lower()), limit_ns, class_name and class_name.strip())


def _parse_statistic(statistic: str) -> float | None:
    if statistic in _NAMED_PERCENTILES:
        return _NAMED_PERCENTILES[statistic]
    match = _PERCENTILE.fullmatch(statistic)
    if match is None or not 0 < float(match[1]) <= 100:
        raise InputError(f"{statistic!r} is not a statistic. Use mean, max or a percentile such as p99.9.")
    return float(match[1])


def parse_latency_ns(text: str) -> int:
    """Reads a duration that has to state its unit."""
    return parse_duration_ps(text) // PS_PER_NS


def check_positive_duration(text: str) -> None:
    if parse_duration_ns(text) == 0:
        raise InputError(f"{text!r} is no time at all. Use a duration above zero, such as 5m.")


# Generated traffic

# This think time stands for a trace's own, and for none where the trace has none.
RECORDED_THINK_TIME = "recorded"

_MAX_THINK_NS = 7 * 86_400 * NS_PER_S
_MAX_TURNS = 1_000
_MAX_HOURS = 24 * 366
_LENGTH_RANGE = re.compile(r"\s*(-?\d{1,18})\s*(?:\.\.\s*(-?\d{1,18})\s*)?(?::\s*([\d.eE+-]+)\s*)?", re.ASCII)
# This finds digits such as 2,048. Those after a colon or a decimal point are a weight, and do not count.
_GROUPED_DIGITS = re.compile(r"(?<![\d:])(?<![^.]\.)(?<!:\s)(?=(\d{1,3}),(\d{3})(?![\d:]))", re.ASCII)


class LengthRange(NamedTuple):
    """Uniform whole lengths from `low` to `high` inclusive, drawn with probability `share`."""

    low: int
    high: int
    share: float


def parse_lengths(text: str) -> tuple[LengthRange, ...]:
    """Reads `512`, `100..500` or `512:0.9,2048:0.1` into ranges, shortest first. Weights are relative."""
    if _has_thousands_separator(text):
        raise InputError(
            f"{text!r} may have a thousands separator. Write one length as in 8192, or several as in '8, 192'."
        )
    parts = text.split(",")
    if len({":" in part for part in parts}) > 1:
        raise InputError(f"{text!r} weights only some lengths. Weight them all, as in 512:0.9,2048:0.1.")
    ranges = sorted((_parse_length_range(part, text) for part in parts), key=lambda part: (part.high, part.low))
    total = sum(part.share for part in ranges)
    if not 0 < total < math.inf:
        raise InputError(f"the weights of {text!r} must add up to more than 0.")
    return tuple(part._replace(share=part.share / total) for part in ranges)


def _has_thousands_separator(text: str) -> bool:
    """2,048 and 16,384 are hardly meant as two lengths, while 64,512 is."""
    return any(
        len(thousands) == 1 or rest.startswith("0") or int(thousands + rest).bit_count() == 1
        for thousands, rest in _GROUPED_DIGITS.findall(text)
    )


def _parse_length_range(part: str, text: str) -> LengthRange:
    match = _LENGTH_RANGE.fullmatch(part)
    if match is None or math.isnan(weight := _float_or_nan(match[3] or "1")):
        raise InputError(f"{text!r} is not a length. Write 512, 100..500 or 512:0.9,2048:0.1.")
    low, high = int(match[1]), int(match[2] or match[1])
    if min(low, high) < 1 or max(low, high) > MAX_REQUEST_TOKENS:
        raise InputError(f"{text!r} is out of range. A length is 1 to {MAX_REQUEST_TOKENS:,} tokens.")
    if low > high:
        raise InputError(f"{text!r} runs backwards. Write {high}..{low}.")
    if weight < 0:
        raise InputError(f"{text!r} has a negative weight. Use weights of 0 or more.")
    return LengthRange(low, high, weight)


def with_long_fraction(ranges: tuple[LengthRange, ...], fraction: float) -> tuple[LengthRange, ...]:
    """Gives the longest range this share. The others keep their ratio."""
    *shorter, longest = ranges
    rest = sum(part.share for part in shorter)
    if rest == 0:
        raise InputError(
            "--long-fraction needs a mix of prompt lengths. Give one, as in --prompt-tokens 512:0.9,2048:0.1."
        )
    scaled = (part._replace(share=part.share * (1 - fraction) / rest) for part in shorter)
    return (*scaled, longest._replace(share=fraction))


def from_percent(raw: object) -> object:
    """Turns a text such as `12%` into its share, and leaves any other value as it is."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", raw) if isinstance(raw, str) else None
    return float(match[1]) / 100 if match else raw


def check_turns(text: str) -> None:
    if parse_lengths(text)[-1].high > _MAX_TURNS:
        raise InputError(f"{text!r} is too many turns. Use at most {_MAX_TURNS:,}.")


def parse_think_time(text: str) -> tuple[int, int]:
    """Reads `5s` or `2s..20s` into the least and the most nanoseconds."""
    if text == RECORDED_THINK_TIME:
        return 0, 0
    low, _, high = text.partition("..")
    low_ns, high_ns = (parse_latency_ns(part.strip()) for part in (low, high or low))
    if low_ns > high_ns:
        raise InputError(f"{text!r} runs backwards. Write {high}..{low}.")
    if high_ns > _MAX_THINK_NS:
        raise InputError(f"{text!r} is over a week. Check the unit.")
    return low_ns, high_ns


def parse_hourly_rates(text: str) -> tuple[float, ...]:
    """Reads `2,1.5,8` into requests per second for each hour."""
    rates = tuple(map(_float_or_nan, text.replace(",", " ").split()))
    if not (
        0 < len(rates) <= _MAX_HOURS
        and all(0 <= rate <= MAX_RATE for rate in rates)
        and sum(rates) / len(rates) >= 1e-4
    ):
        raise InputError(
            f"{text[:60]!r} is not a list of rates. Give requests per second for each hour, "
            "up to a year and not all 0, as in 2,1.5,8."
        )
    return rates


# How to read a trace

FIELDS = (
    *("arrival", "prompt_tokens", "output_tokens", "cached_tokens"),
    *("model", "class", "tenant", "session", "priority"),
    *("hash_ids", "prefix", "call", "parents", "think_s"),
)
_ARRIVAL_WITH_UNIT = re.compile(r"arrival_(s|ms|us|ns)")
_DATE = re.compile(r"\s*\d{4}-\d\d-")


class ColumnChoice(NamedTuple):
    field: str
    # The column that holds the field. If it is empty, the field is ignored.
    source: str
    # The unit that a choice such as `arrival_ms=...` states.
    time_unit: str | None


class Filter(NamedTuple):
    column: str
    value: str
    # Whether rows with this value are kept, as with `=`, or dropped, as with `!=`.
    keeps: bool


def parse_column(text: str) -> ColumnChoice:
    field, equals, source = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"{text!r} is not FIELD=COLUMN. Write it as in prompt_tokens=usage.input.")
    field = field.lower().replace("-", "_")
    if match := _ARRIVAL_WITH_UNIT.fullmatch(field):
        return ColumnChoice("arrival", source, match[1])
    if field not in FIELDS:
        raise unknown_name("field", field, FIELDS, "The field comes first, as in prompt_tokens=usage.input.")
    return ColumnChoice(field, source, None)


def parse_filter(text: str) -> Filter:
    column, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and column.strip("!")) or column.endswith(("<", ">")):
        raise InputError(
            f"{text!r} is not COLUMN=VALUE. Write it as in model=llama; for times, use --since and --until."
        )
    return Filter(column.removesuffix("!").strip(), value, keeps=not column.endswith("!"))


def parse_moment(text: str) -> datetime | int:
    """Returns a date and time, or nanoseconds after the first arrival."""
    try:
        return datetime.fromisoformat(text.strip()) if _DATE.match(text) else parse_duration_ns(text)
    except ValueError:
        raise InputError(
            f"{text!r} is not a moment. Write 2024-05-10T09:00, or the time after the first arrival, as in 90m."
        ) from None


def check_time_zone(name: str) -> None:
    import polars as pl

    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(name)
    except (pl.exceptions.PolarsError, ValueError):
        raise InputError(f"{name!r} is not a time zone. Write it as in UTC or America/New_York.") from None


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"{name!r} is not a text encoding. Write it as in cp1251 or shift_jis.") from None


# Step times, links and host memory

# These are what copies of pinned memory reach on 16 lanes, in each direction: about 80% of the signalling rate.
HOST_LINKS = {"pcie4": "25GB/s", "pcie5": "50GB/s"}

_STEP_TERMS = ("base", "prefill_base", "decode_base", "prefill_token", "decode_token", "context_token")
_MAX_TERM_PS = 3_600 * PS_PER_S


class LinkSpeed(NamedTuple):
    """A copy takes `latency_ns`, plus its bytes over `bytes_per_s` if that is set."""

    latency_ns: int
    bytes_per_s: int | None
    # Each GPU has this bandwidth, and not each replica or rank.
    is_per_gpu: bool = False


def parse_step_time(text: str) -> dict[str, int]:
    """Reads `10ms` or `prefill_token=0.08ms,decode_base=0.1ms` into picoseconds by term."""
    terms_ps: dict[str, int] = {}
    for part in text.split(","):
        term, _, duration = part.rpartition("=")
        term = term.strip() or "base"
        if term not in _STEP_TERMS:
            raise unknown_name("step-time term", term, _STEP_TERMS)
        if term in terms_ps:
            raise InputError(f"{text!r} gives {term} twice. Give each term once.")
        terms_ps[term] = parse_duration_ps(duration)
        if terms_ps[term] > _MAX_TERM_PS:
            raise InputError(f"{part!r} is over an hour a step. Check the unit.")
    if not any(terms_ps.values()):
        raise InputError(f"{text!r} makes steps take no time. Use a duration above zero, such as 10ms.")
    return terms_ps


def parse_link(text: str) -> LinkSpeed:
    """Reads `50ms`, `64GB/s`, `50GB/s/GPU` or `2ms+64GB/s`."""
    whole, is_per_gpu = re.subn(r"(?<=[/p]s)\s*/\s*gpu", "", text, flags=re.IGNORECASE)
    parts = whole.split("+")
    speeds = [part for part in parts if part.strip().endswith(("/s", "bps"))]
    latencies = [part for part in parts if part not in speeds]
    if len(speeds) > 1 or len(latencies) > 1:
        raise InputError(f"{text!r} is not a link. Write 50ms, 64GB/s, 50GB/s/GPU or 2ms+64GB/s.")
    with explaining(after="For a bandwidth, write 64GB/s."):
        latency_ns = parse_latency_ns(latencies[0]) if latencies else 0
    return LinkSpeed(latency_ns, parse_bytes_per_s(speeds[0]) if speeds else None, bool(is_per_gpu))


def parse_host_link(text: str) -> int:
    """Reads `pcie4`, `pcie5` or `25GB/s` into bytes per second."""
    with explaining(after=f"Or name a link: {', '.join(HOST_LINKS)}."):
        return parse_bytes_per_s(HOST_LINKS.get(text.lower(), text))


def parse_swap_space(text: str) -> int:
    """Reads a size of host memory into bytes. A bare number is GiB, as in vLLM."""
    return parse_bytes(text + "GiB" if text.replace(".", "", 1).isdigit() else text)


# Schedulers and routers

SCHEDULERS = (
    "fcfs",
    "priority",
    "shortest-prompt",
    "earliest-deadline",
    "program-las",
    "fair",
    "round-robin",
    "mlfq",
    "oracle-shortest-remaining",
)
# These name classes of schedulers.py, which run as a user's own would.
EXAMPLE_SCHEDULERS = {"sarathi": "Sarathi", "andes": "Andes", "shortest-predicted": "ShortestPredicted"}
ROUTERS = (
    "least-loaded",
    "round-robin",
    "random",
    "shared-queue",
    "power-of-two",
    "session-affinity",
    "kv-aware",
    "llm-d",
    "llm-d-approximate",
)
CACHE_AWARE_ROUTERS = ("kv-aware", "llm-d", "llm-d-approximate")
# Session affinity does not look at the prefix cache, but it too sends a request to where its prefix is.
CACHE_FOLLOWING_ROUTERS = (*CACHE_AWARE_ROUTERS, "session-affinity")

_MAX_QUANTUM = 10**9
_MAX_LEVELS = 64
_MIN_WEIGHT, _MAX_WEIGHT = 0.001, 1_000


def is_user_policy(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def is_policy_object(text: str) -> bool:
    """Whether the text stands for a class or an instance that a program gave."""
    return text.startswith("<") and text.endswith(">")


def split_user_policy(text: str) -> tuple[str, str]:
    """Reads `FILE.py:CLASS` into the file and the class."""
    path, _, class_name = text.rpartition(":")
    if not (path.endswith(".py") and class_name.isidentifier()):
        raise InputError(f"{text!r} does not name a policy. Write FILE.py:CLASS, such as my_policy.py:MyPolicy.")
    return path, class_name


def one_of_or_own(names: Sequence[str]) -> Callable[[str], None]:
    """Returns a check that takes one of these built-in policies, or a user's own."""

    def check(text: str) -> None:
        if is_policy_object(text):
            return
        if is_user_policy(text) or not names:
            split_user_policy(text)
        elif text not in names:
            raise unknown_name("value", text, names, "Name one of your own as FILE.py:CLASS.")

    return check


def parse_quanta(text: str) -> tuple[int | None, ...]:
    """Reads `10,50,inf` into the steps of a turn at each level. None is a turn without end."""
    parts = text.split(",")
    is_endless = parts[-1].strip().lower() in ("inf", "unlimited")
    quanta = [_whole_number(part, _MAX_QUANTUM) for part in (parts[:-1] if is_endless else parts)]
    if not all(quanta):
        raise InputError(f"{text!r} is not a list of quanta. Write steps for each level, as in 10,50,inf.")
    if len(parts) > _MAX_LEVELS:
        raise InputError(f"{len(parts)} levels are too many. Use at most {_MAX_LEVELS}.")
    return (*quanta, None) if is_endless else tuple(quanta)


def parse_tenant_weights(text: str) -> dict[str, float]:
    """Reads `gold=3,free=1`."""
    weights: dict[str, float] = {}
    for part in text.split(","):
        name, _, number = (piece.strip() for piece in part.rpartition("="))
        weight = _float_or_nan(number)
        if not name or name in weights or math.isnan(weight):
            raise InputError(f"{text!r} is not a list of weights. Name each tenant once, as in gold=3,free=1.")
        if not _MIN_WEIGHT <= weight <= _MAX_WEIGHT:
            raise InputError(f"the weight of {name!r} is out of range. Use {_MIN_WEIGHT} to {_MAX_WEIGHT:,}.")
        weights[name] = weight
    return weights


def parse_score_weights(text: str) -> tuple[int, int, int]:
    """Reads `3,2,2` into llm-d's weights of prefix, queue and memory."""
    match [_whole_number(part, 9_999) for part in re.split("[,:]", text)]:
        case [int(prefix), int(queue), int(memory)]:
            if not 0 < max(prefix, queue, memory) <= _MAX_WEIGHT:
                raise InputError(f"{text!r} is out of range. Use weights up to {_MAX_WEIGHT:,}, and not all 0.")
            return prefix, queue, memory
    raise InputError(f"{text!r} is not three whole weights. Write those of prefix, queue and memory, as in 3,2,2.")


# Schedules, autoscaling and failures

_SCALING_METRICS = ("queue", "concurrency", "kv-use")


class Failure(NamedTuple):
    time_ns: int
    # This is "prefill" or "decode". With None, it is the pool that decodes, which may be the colocated one.
    pool: str | None
    replica: int


def parse_schedule(text: str) -> tuple[tuple[int, int], ...]:
    """Reads `1h=4,2h=2` into pairs of nanoseconds and replicas."""
    orders = []
    for part in text.split(","):
        time, _, count = part.partition("=")
        replicas = _whole_number(count, MAX_REPLICAS)
        if not replicas:
            raise InputError(f"{part!r} is not an order. Write a time and 1 to {MAX_REPLICAS:,} replicas, as in 1h=4.")
        orders.append((parse_duration_ns(time.strip()), replicas))
    if any(later[0] <= earlier[0] for earlier, later in pairwise(orders)):
        raise InputError(f"the times of {text!r} do not rise. Put them in order, each once.")
    return tuple(orders)


def format_schedule(orders: list[tuple[int, int]]) -> str | None:
    return ",".join(f"{format_time(time_ns)}={replicas}" for time_ns, replicas in orders) or None


def format_time(time_ns: int) -> str:
    """Writes a time exactly, in the largest unit that divides it."""
    units = (("h", 3_600 * NS_PER_S), ("m", 60 * NS_PER_S), ("s", NS_PER_S), ("ms", 10**6), ("ns", 1))
    return next(f"{time_ns // size}{unit}" for unit, size in units if time_ns % size == 0)


def parse_scaling_target(text: str) -> tuple[str, float]:
    """Reads `concurrency=40` or `kv-use=0.6`."""
    metric, _, number = (part.strip() for part in text.partition("="))
    if metric not in _SCALING_METRICS:
        raise unknown_name("metric", metric, _SCALING_METRICS)
    most = 1 if metric == "kv-use" else 10**6
    if not 0.001 <= (target := _float_or_nan(number)) <= most:
        raise InputError(f"{text!r} needs a target for each replica, from 0.001 to {most:,}, as in {metric}=0.5.")
    return metric, target


def check_autoscale_period(text: str) -> None:
    if parse_duration_ns(text) < NS_PER_S:
        raise InputError(f"{text!r} is too short. Use 1s or more.")


def parse_failure(text: str) -> Failure:
    """Reads `10m`, `10m:2` or `10m:prefill:2`."""
    time, *rest = (part.strip() for part in text.split(":"))
    pool = rest.pop(0) if rest and rest[0] in ("prefill", "decode") else None
    replica = _whole_number(rest[0], MAX_REPLICAS) if rest else 0
    if len(rest) > 1 or replica is None:
        raise InputError(f"{text!r} is not a failure. Write its time, then any pool and replica: 10m or 10m:prefill:2.")
    return Failure(parse_duration_ns(time), pool, replica)


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _whole_number(text: str, most: int) -> int | None:
    """Returns None unless the text is the digits of a number up to `most`."""
    return int(text) if re.fullmatch("[0-9]{1,10}", text.strip()) and int(text) <= most else None


# Numbers in files, which may have a decimal comma or thousands separators. Polars uses these patterns too.

MARKS = {"point": ".", "comma": ","}
MARK_FAULT = "may have a decimal mark or a thousands separator"
MARK_REMEDY = "Say which mark is decimal: --decimal-mark point, or --decimal-mark comma."
# 1,250 may be a thousand and more, or one and a quarter.
AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
SPACES = r"[\s'\u2019_]"
GROUPED_BY_SPACES = rf"^[+-]?[0-9]{{1,3}}(?:{SPACES}[0-9]{{3}})+(?:[.,][0-9]*)?$"


def _written_with(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{2,3}})*[{thousands}][0-9]{{3}}"
    return rf"^[+-]?(?:{grouped}|[0-9]*)(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?$"


WITH_POINT, WITH_COMMA = _written_with(".", ","), _written_with(",", ".")


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark of most of the cells that have only one reading."""
    votes = Counter(marks for cell in cells if len(marks := _possible_marks(_ungrouped(cell.strip()))) == 1)
    return votes.most_common(1)[0][0] if votes else None


def plain_number(text: str, mark: str | None) -> str | None:
    """Rewrites a number with a decimal point and no separators. Returns None if that needs a `mark` that is None."""
    text = _ungrouped(text)
    marks = _possible_marks(text)
    if len(marks) == 2 and re.match(AMBIGUOUS, text):
        if mark is None:
            return None
        marks = mark
    if marks == ",":
        return text.replace(".", "").replace(",", ".")
    return text.replace(",", "") if marks else text


def _ungrouped(text: str) -> str:
    return re.sub(SPACES, "", text) if re.match(GROUPED_BY_SPACES, text) else text


def _possible_marks(text: str) -> str:
    return "." * bool(re.match(WITH_POINT, text)) + "," * bool(re.match(WITH_COMMA, text))
