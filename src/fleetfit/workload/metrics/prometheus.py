"""The ways in which Prometheus's series come: saved answers of its API, scrapes of /metrics, and a server."""

import json
import os
import re
from array import array
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec
import numpy as np
import polars as pl

from fleetfit.errors import MAX_ANSWER_BYTES, InputError
from fleetfit.scenario.parsing import Filter
from fleetfit.text import printable, quoted
from fleetfit.units import format_binary_size
from fleetfit.workload.inputs import CHUNK_BYTES, Text, joined
from fleetfit.workload.metrics.counters import METRIC_NAMES, Counters, Labels, Series
from fleetfit.workload.read.rows import filter_values
from fleetfit.workload.read.times import LATEST_UNIX_S

if TYPE_CHECKING:
    import httpx

# Answers

_ANSWER = re.compile(
    rb'\{\s*"(?:status|data|error|errorType|warnings)"(?s:.{0,1000}?)"(?:resultType|errorType)"\s*:'
    rb'|(?:\{\s*"data"\s*:\s*\{\s*"result"\s*:\s*)?\[\s*\{\s*"metric"\s*:\s*\{'
)
# Prometheus's own words, and those of Mimir and Thanos, for a query that asked for too much at once.
_TOO_MUCH = re.compile("too many samples|exceed|timed out|timeout|deadline", re.IGNORECASE)


class _TooMuchError(InputError):
    """A shorter time may succeed."""


class _Series(msgspec.Struct):
    metric: Labels
    values: msgspec.Raw = msgspec.Raw(b"[]")
    # An instant query gives one sample.
    value: msgspec.Raw = msgspec.Raw(b"[]")


class _Data(msgspec.Struct):
    result: list[_Series] | None = None


class _Answer(msgspec.Struct, rename="camel"):
    status: str = "success"
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    # VictoriaMetrics says this in place of a warning.
    is_partial: bool = False


def is_answer(head: bytes) -> bool:
    return bool(_ANSWER.match(head))


def read_answers(text: Text, counters: Counters) -> None:
    """Read one answer, or several pages one after another."""
    _add_answers(_joined(text.chunks(), text.name), text.name, counters, may_repeat=True)


def _joined(chunks: Iterable[bytes], place: str) -> bytes:
    fault = f"the answer is over {format_binary_size(MAX_ANSWER_BYTES)}, the limit"
    remedy = "Ask for fewer series, or save shorter times in a file each."
    return joined(chunks, MAX_ANSWER_BYTES, _TooMuchError(f"{place}: {fault}. {remedy}"))


def _add_answers(content: bytes, place: str, counters: Counters, *, may_repeat: bool) -> None:
    try:
        # promtool prints the list of series alone.
        answers = msgspec.json.Decoder(_Answer | list[_Series]).decode_lines(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{place} is not a whole answer of Prometheus with series: {error}. Ask again.") from None
    for answer in answers:
        batch, size = list[_Series](), 0
        for series in answer if isinstance(answer, list) else _series_of(answer, place):
            if counters.wants(series.metric):
                batch.append(series)
                size += len(series.values)
            if size > CHUNK_BYTES:
                _add_samples(batch, place, counters, may_repeat)
                batch, size = [], 0
        _add_samples(batch, place, counters, may_repeat)


def _series_of(answer: _Answer, place: str) -> list[_Series]:
    if answer.status != "success":
        said = f"{place}: Prometheus answered with an error: {quoted(answer.error, 200)}."
        if _TOO_MUCH.search(answer.error):
            raise _TooMuchError(f"{said} Ask for fewer series, or for shorter times, each saved in a file.")
        raise InputError(f"{said} Mend that, and ask again.")
    if answer.warnings or answer.is_partial:
        warning = quoted(answer.warnings[0] if answer.warnings else "isPartial", 200)
        raise InputError(
            f"{place}: the answer may lack traffic, as Prometheus warns {warning}. Mend that, and ask again."
        )
    return (answer.data and answer.data.result) or []


def _add_samples(batch: list[_Series], place: str, counters: Counters, may_repeat: bool) -> None:
    """Parse the pairs of many series at once as CSV, which makes no Python object for a sample."""
    texts = [bytes(max(series.values, series.value, key=len)).translate(None, b'[" \t\r\n') for series in batch]
    texts = [text.rstrip(b"]").replace(b"],", b"\n") + b"\n" if b"," in text else b"" for text in texts]
    if not any(texts):
        return
    try:
        schema = {"time": pl.Float64, "value": pl.Float64}
        pairs = pl.read_csv(b"".join(texts), has_header=False, schema=schema, quote_char=None)
        time_ms, values = (pairs["time"] * 1_000).round().cast(pl.Int64).to_numpy(), pairs["value"].to_numpy()
    except pl.exceptions.PolarsError:
        raise InputError(f"{place}: a sample is not a time and a number. Give the answer as it came.") from None
    if pairs["time"].has_nulls() or not 0 <= time_ms.min() <= time_ms.max() < LATEST_UNIX_S * 1_000:
        raise InputError(f"{place}: a sample's time is not a Unix time in seconds. Give the answer as it came.")
    start = 0
    for series, text in zip(batch, texts, strict=True):
        rows = slice(start, start := start + text.count(b"\n"))
        counters.add(Series(series.metric, time_ms[rows], values[rows]), may_repeat=may_repeat)


# Scrapes

_TIME = (
    r"(?<!\d)(?:\d{4}-?\d\d-?\d\d[T _-]?\d\d[:_-]?\d\d[:_-]?\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
    r"|[1-3]\d{9}(?:\d{3}|\.\d+)?)(?!\d)"
)
_TIME_LINE = rf"(?:#(?! HELP| TYPE)[^\d\n]*)?({_TIME})[ \t\r]*$"
_SCRAPE = re.compile(
    rf'(?:{_TIME_LINE}\s*)?(?:# (?:HELP|TYPE) [\w:]+ |[\w:]+\{{\w+=".*\}} \S|(?:vllm|sglang):\w+ \d)'.encode(),
    re.MULTILINE,
)
_LINE = re.compile(rf"^(?:({METRIC_NAMES}(?=[{{ ]).*)|{_TIME_LINE})", re.MULTILINE)
_SAMPLE = re.compile(r'([\w:]+(?:\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\})?)[ \t]+(\S+)(?:[ \t]+([\d.e+]+))?(?: # .*)?\s*')
_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_PENDING_SAMPLES = 4_000_000


def is_scrape(head: bytes) -> bool:
    return bool(_SCRAPE.match(head))


class Scrapes:
    """Reads the text format. A sample's time is its own, that of a line above it, or that in its file's name."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        # For each pod and each series as written: its labels, and its times and values in turn, unless it is unwanted.
        self._pending: dict[tuple[str, str], tuple[Labels, array[float]] | None] = {}
        self._count = 0

    def read(self, text: Text) -> None:
        # Scrapes do not name their pod. Files whose names differ only in a time are of one.
        stamps, pod = re.findall(_TIME, text.name), re.sub(_TIME, "", text.name)
        time_s = _seconds(stamps[-1], text.name) if stamps else None
        for first_line, block in text.blocks():
            lines = block.decode()
            if not self._counters.samples and not self._pending:
                for name in set(re.findall(r"^[a-zA-Z][\w:]*", lines, re.MULTILINE)):
                    if not re.fullmatch(METRIC_NAMES, name):
                        self._counters.wants({"__name__": name})
            for line in _LINE.finditer(lines):
                try:
                    if line[1]:
                        self._add(pod, line[1], time_s)
                    else:
                        time_s = _seconds(line[4], "the time")
                except ValueError as error:
                    number = first_line + lines.count("\n", 0, line.start())
                    raise InputError(f"{text.name}, line {number}: {error}") from None
            if self._count > _PENDING_SAMPLES:
                self.flush()

    def _add(self, pod: str, line: str, time_s: float | None) -> None:
        if not (sample := _SAMPLE.fullmatch(line)):
            raise InputError(f"{quoted(line)} is not a sample. Give the scrape as it came.")
        written, value, stamp = sample.groups()
        if (pod, written) not in self._pending:
            labels = {name: re.sub(r'\\([\\"])', r"\1", text) for name, text in _LABEL.findall(written)}
            labels = {"instance": pod, **labels, "__name__": written.partition("{")[0]}
            self._pending[pod, written] = (labels, array("d")) if self._counters.wants(labels) else None
        if stamp:
            time_s = _unix_s(float(stamp))
        if time_s is None:
            raise InputError(
                "the scrape has no time. Put the output of `date +%s` in a line above each scrape, or in the name "
                "of its file."
            )
        if series := self._pending[pod, written]:
            series[1].extend((time_s, float(value)))
            self._count += 1

    def flush(self) -> None:
        for labels, samples in filter(None, self._pending.values()):
            time_s, values = np.array(samples).reshape(-1, 2).T
            self._counters.add(Series(labels, np.rint(time_s * 1_000).astype(np.int64), values))
        self._pending, self._count = {}, 0


def _unix_s(number: float) -> float:
    """OpenMetrics counts seconds, and Prometheus's own format milliseconds."""
    if number >= LATEST_UNIX_S * 1_000:
        raise InputError(f"{number:g} is not a Unix time in seconds or milliseconds. Give the scrape as it came.")
    return number / 1_000 if number > LATEST_UNIX_S else number


def _seconds(stamp: str, place: str) -> float:
    """Read a match of `_TIME`. A date with no zone is taken as UTC."""
    if re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", stamp):
        return _unix_s(float(stamp))
    try:
        moment = datetime.fromisoformat(re.sub(r"^(....)-?(..)-?(..)\D?(..)\D?(..)\D?", r"\1-\2-\3T\4:\5:", stamp))
    except ValueError:
        raise InputError(f"{place}: {stamp} is not a date and time. Write it as in 2025-03-01T10:00:00Z.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


# A server

AUTH_VARIABLE = "FLEETFIT_PROMETHEUS_AUTH"
_LONGEST_PAGE_S, _SHORTEST_PAGE_S = 3 * 3_600, 60
# Prometheus gives a query up after two minutes by default, and then says so.
_TIMEOUT_S = 150


def ask_server(url: str, start_s: int, end_s: int, counters: Counters) -> None:
    """Fetch the samples themselves, page by page.

    A range selector gives each scrape once at its own time, which a range query does not, and has no limit on points.
    """
    import httpx

    base = re.sub(r"(/graph|/query|/api/v1(/query(_range)?)?)?/*$", "", url, count=1)
    # The credential names its host, so that an address in someone's scenario file cannot draw it out.
    host, _, credential = os.environ.get(AUTH_VARIABLE, "").strip().partition(" ")
    is_ours = credential and host.lower() in (urlsplit(url).hostname, urlsplit(url).netloc.lower())
    if is_ours and not (credential.isascii() and credential.isprintable()):
        raise InputError(f"{AUTH_VARIABLE} has a character that no header can hold. Write it as HOST Bearer TOKEN.")
    names, page_s = f"__name__=~{json.dumps(METRIC_NAMES)}", _LONGEST_PAGE_S
    selector = ",".join([names, *_matchers(counters.filters)])
    headers = {"Authorization": credential.strip()} if is_ours else {}
    # A proxy that the environment names could read the credential. A client with its own transport uses none.
    transport = httpx.HTTPTransport() if is_ours and urlsplit(url).scheme == "http" else None
    with httpx.Client(headers=headers, transport=transport, timeout=_TIMEOUT_S) as client:

        def ask(selector: str, from_s: int, to_s: int) -> None:
            # From version 3 the range leaves its start out.
            query = {"query": f"{{{selector}}}[{(to_s - from_s) * 1_000 + 1}ms]", "time": str(to_s)}
            _add_answers(_get(client, base, query), url, counters, may_repeat=False)

        at_s = start_s
        while at_s < end_s:
            try:
                ask(selector, at_s, min(at_s + page_s, end_s))
                at_s += page_s
            except _TooMuchError as error:
                if (page_s := min(page_s, end_s - at_s) // 4) < _SHORTEST_PAGE_S // 4:
                    cause = str(error).partition(" Ask for fewer")[0]
                    raise InputError(
                        f"{cause} That is for a minute or less. Choose fewer pods with --filter."
                    ) from None
        if counters.filters and not counters.samples:
            # This shows which values the labels do have.
            ask(names, max(start_s, end_s - 5 * _SHORTEST_PAGE_S), end_s)


def _matchers(filters: Sequence[Filter]) -> Iterable[str]:
    """Let the server leave out what the filters would."""
    for label in dict.fromkeys(rule.column for rule in filters if rule.keeps):
        values = [value for rule in filters if rule.keeps and rule.column == label for value in filter_values(rule)]
        pattern = "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", value) for value in values)
        if re.fullmatch(r"[a-zA-Z_]\w*", label, re.ASCII):
            yield f"{'model_name' if label == 'model' else label}=~{json.dumps(pattern, ensure_ascii=False)}"


def _get(client: "httpx.Client", base: str, query: dict[str, str]) -> bytes:
    import httpx

    try:
        with client.stream("GET", f"{base}/api/v1/query", params=query) as reply:
            content = _joined(reply.iter_bytes(), base)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = printable(str(error) or type(error).__name__)
        raise InputError(f"cannot ask {base}: {reason}. Check the address of your Prometheus.") from None
    if reply.status_code in (401, 403):
        raise InputError(
            f"{base} answered {reply.status_code}. Set {AUTH_VARIABLE} to '{urlsplit(base).hostname} Bearer TOKEN', "
            "or to the host and another value of the Authorization header."
        )
    if is_answer(content[:4_096].lstrip()) and (reply.is_success or b'"errorType"' in content):
        return content
    said = f"{base} answered {reply.status_code} at /api/v1/query, and not as Prometheus does."
    if reply.status_code in (413, 504):
        raise _TooMuchError(said)
    raise InputError(f"{said} Give the address of Prometheus itself, and not of Grafana or of the model's server.")
