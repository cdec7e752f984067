"""Tells metrics from logs, reads the chosen time of them, and says what a trace that is made of them assumes.

prometheus    series of samples, from saved answers, from scrapes or from a server
counters      those series as what the fleet counted in each period
dashboard     the same from a table of rates and mean lengths
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.errors import MAX_REQUESTS, MAX_SPAN_S, InputError
from fleetfit.files import PATH_SEPARATOR
from fleetfit.scenario.objects import Frame, is_url
from fleetfit.scenario.parsing import parse_filter
from fleetfit.scenario.settings import TraceReading
from fleetfit.units import NS_PER_MS, NS_PER_S, format_ms, parse_duration_ns
from fleetfit.workload.inputs import Input, Text, and_more, open_sources
from fleetfit.workload.metrics.counters import Counters
from fleetfit.workload.metrics.dashboard import is_dashboard_header, read_dashboard
from fleetfit.workload.metrics.prometheus import Scrapes, ask_server, is_answer, is_scrape, read_answers
from fleetfit.workload.periods import ROUGH_PACE, Periods, draw_requests
from fleetfit.workload.read.assemble import read_logs, several_models_note
from fleetfit.workload.read.columns import is_trace_header
from fleetfit.workload.read.formats import open_table
from fleetfit.workload.read.refusals import NotRequestsError
from fleetfit.workload.read.table import EmptyFileError
from fleetfit.workload.read.times import Clock
from fleetfit.workload.trace import Reading, Trace

_DEFAULT_SPAN_NS = 86_400 * NS_PER_S
_SHOWN_FIELDS = {"prompt_tokens": "prompt_tokens", "output_tokens": "output_tokens", "hits": "cached_tokens"}


def read_traffic(name: str, settings: TraceReading) -> Trace:
    """Read a log, or make a trace of metrics."""
    if _is_server(name):
        return trace_of(_from_server(name, settings), settings)
    # A pipe can be opened only once.
    sources = open_sources(name)
    if (periods := _from_files(sources, settings)) is None:
        try:
            return read_logs(sources, settings)
        except InputError as error:
            if (periods := _from_dashboard(sources, settings, error)) is None:
                raise
    return trace_of(periods, settings)


def read_counters(name: str, settings: TraceReading) -> Periods | None:
    """Read the chosen time of a server's or of files' series. Return None if they are something else."""
    return _from_server(name, settings) if _is_server(name) else _from_files(open_sources(name), settings)


def _is_server(name: str) -> bool:
    if PATH_SEPARATOR in name and any(map(is_url, name.split(PATH_SEPARATOR))):
        raise InputError("a Prometheus server is read alone. Give one address, and no file beside it.")
    return is_url(name)


def _from_server(url: str, settings: TraceReading) -> Periods:
    """A server has no first arrival, so a length of time counts back from now."""
    clock, zone, now_ns = Clock.UNIVERSAL, settings.time_zone, int(time.time()) * NS_PER_S
    end_ns = clock.moment_ns(settings.until or "0s", zone, now_ns, -1)
    start_ns = clock.moment_ns(settings.since, zone, now_ns, -1) if settings.since else end_ns - _DEFAULT_SPAN_NS
    start_s, end_s = start_ns // NS_PER_S, end_ns // NS_PER_S
    if not 0 < end_s - start_s <= MAX_SPAN_S / 10 or start_s < 0:
        raise InputError("--since must be before --until, by up to a year. For a server, 7d means seven days ago.")
    span = f"{clock.format(start_s * NS_PER_S)} to {clock.format(end_s * NS_PER_S)}"
    counters = Counters(f"{url}, {span}", settings.filter)
    ask_server(url, start_s, end_s, counters)
    counters.notes.append(f"Asked for {span} (--since, --until).")
    return _chosen(counters.periods("a Prometheus server"), url, structs.replace(settings, since=None, until=None))


def _from_files(sources: Sequence[Input | Frame], settings: TraceReading) -> Periods | None:
    if not (texts := [Text(source, settings.encoding) for source in sources if isinstance(source, Input)]):
        return None
    counters = Counters(and_more(texts[0].name, len(texts)), settings.filter)
    scrapes, kinds = Scrapes(counters), set[str]()
    for text in texts:
        head = None
        # What is not text is left to the reader of logs.
        with suppress(InputError):
            head = text.head()
        if head and is_answer(head):
            read_answers(text, counters)
            kinds.add("answers of Prometheus")
        elif head and is_scrape(head):
            scrapes.read(text)
            kinds.add("scrapes")
        elif head != b"" and not kinds:
            return None
        elif head != b"":
            raise InputError(f"{text.name} is not metrics, as the files before it are. Remove it, or save it again.")
    scrapes.flush()
    return _chosen(counters.periods(" and ".join(sorted(kinds))), counters.place, settings) if kinds else None


def _from_dashboard(sources: Sequence[Input | Frame], settings: TraceReading, why: InputError) -> Periods | None:
    """Read what was refused as a log, unless it is a log with a fault."""
    tables = []
    for source in sources:
        try:
            tables.append(open_table(source, settings, is_dashboard_header))
            columns = tables[-1].names().columns
        except EmptyFileError:
            continue
        except InputError:
            return None
        if settings.row_per_request or (is_trace_header(columns, settings) and not isinstance(why, NotRequestsError)):
            return None
    periods = read_dashboard(tables, settings) if tables else None
    return None if periods is None else _chosen(periods, tables[0].name, settings)


def _chosen(periods: Periods, place: str, settings: TraceReading) -> Periods:
    """Keep the periods within --since and --until, and of those the --busiest. They must be of one model."""
    if settings.arrival_rate is not None:
        raise InputError(f"{place} has its own rates, so it takes no --rate. Scale them with --load-scale.")
    start_ns, step_ns, clock = periods.start_ns, periods.step_ns, periods.clock

    def edge(text: str | None, otherwise: int) -> int:
        if text is None:
            return otherwise
        at_ns = clock.moment_ns(text, settings.time_zone, start_ns)
        return min(max(round((at_ns - start_ns) / step_ns), 0), len(periods))

    def span(first: int, end: int) -> str:
        return f"from {clock.format(start_ns + first * step_ns)} to {clock.format(start_ns + end * step_ns)}"

    first, end = edge(settings.since, 0), edge(settings.until, len(periods))
    so_far = np.append(0, np.cumsum(periods.counts["requests"]))
    if settings.busiest and (length := math.ceil(parse_duration_ns(settings.busiest) / step_ns)) < end - first:
        first += int(np.argmax(so_far[first + length : end + 1] - so_far[first : end + 1 - length]))
        end = first + length
    if (requests := so_far[end] - so_far[first]) < 1:
        raise InputError(f"{place} has no request in the chosen time. Its metrics run {span(0, len(periods))}.")
    if requests > MAX_REQUESTS:
        raise InputError(
            f"{place} counts over {MAX_REQUESTS:,} requests, the limit. Choose a part, as in --busiest 1h."
        )
    notes = [f"Kept the metrics {span(first, end)}."] if end - first < len(periods) else []
    periods = periods.cut(first, end)
    if len(models := _models(periods, requests)) > 1:
        rules = map(parse_filter, settings.filter)
        are_chosen = settings.all_models or any(rule.keeps and rule.column in ("model", "model_name") for rule in rules)
        notes.append(several_models_note(place, models, are_chosen=are_chosen))
    return replace(periods, notes=(*periods.notes, *notes))


def _models(periods: Periods, requests: float) -> dict[str, int]:
    """Share these requests among the models, the busiest first, so that they add up."""
    counted = sorted(((values.sum(), name) for name, values in periods.models.items()), reverse=True)
    so_far = np.cumsum([count for count, _ in counted])
    counts = np.diff(np.rint(so_far / so_far[-1] * requests), prepend=0)
    return {name: int(count) for (_, name), count in zip(counted, counts, strict=True) if name and count}


def trace_of(periods: Periods, settings: TraceReading) -> Trace:
    trace, sources = draw_requests(periods, settings.arrival_seed), periods.sources
    columns = {"arrival": sources.get("first_tokens", sources["requests"])}
    columns |= {field: sources[name] for name, field in _SHOWN_FIELDS.items() if name in sources}
    units = {
        name: "buckets and sums" if name in periods.buckets else "means" for name in _SHOWN_FIELDS if name != "hits"
    }
    reading = Reading(
        files=1,
        formats=(periods.format,),
        layouts=({"vllm": "vLLM's metrics", "sglang": "SGLang's metrics"}.get(periods.engine or "", "metrics"),),
        columns=columns,
        units={"arrival": f"a count for each {format_ms(periods.step_ns / NS_PER_MS)}", **units},
        start=periods.clock.format(periods.start_ns) if periods.clock is not Clock.RELATIVE else None,
        rows=periods.samples,
        requests=len(trace),
        bad_rows=0,
        left_out={},
        models=_models(periods, len(trace)),
        period_s=periods.step_ns / NS_PER_S,
    )
    return replace(trace, reading=reading, notes=(*periods.notes, *_assumptions(periods)))


def _assumptions(periods: Periods) -> Iterator[str]:
    step = format_ms(periods.step_ns / NS_PER_MS)
    yield (
        f"The requests are drawn to match metrics, which hide bursts shorter than {step} and how lengths go together. "
        f"Arrivals are taken to vary within each {step} as they do from one to the next, and outputs not to depend "
        f"on prompts. The top of a plan's GPU range has bursts of {ROUGH_PACE:g} times the rate, and longer outputs "
        "after longer prompts."
    )
    if names := [name for name in ("prompt", "output") if f"{name}_tokens" not in periods.buckets]:
        yield (
            f"Only the mean of {' and '.join(names)} lengths is known, so they are taken to be exponential. A limit "
            "on a high percentile rests on that: give the servers' histograms if you can."
        )
    if periods.hit_rate and not periods.knows_uncached:
        yield f"The {periods.hit_rate:.0%} of prompt tokens that were cached are taken to be whole prompts."
    if rejected := round(np.sum(periods.counts.get("rejections", 0))):
        yield f"The servers also turned away {rejected:,} attempts, which are not in this traffic."
