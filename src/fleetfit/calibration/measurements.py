"""What every benchmark is read into: a run of single requests, or the summary of one load.

A reader gathers what its tool's file says in a `Benchmark`, and has that build the measurement. The metrics then have
our definitions, whatever the tool called them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from fleetfit.errors import MAX_REQUEST_TOKENS, MAX_SPAN_S, InputError
from fleetfit.scenario.keys import SETTINGS, find_setting
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count, format_number
from fleetfit.workload.trace import Floats, Integers, Mask, Trace

PromptTokens = Annotated[int, Meta(ge=1, le=MAX_REQUEST_TOKENS)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_REQUEST_TOKENS)]
# The keys are mean, min, max, and percentiles such as p50.
Statistics = dict[str, float]
LATENCY_STATISTICS = ("mean", "p50", "p90", "p95", "p99")

# These tags say what was deployed, although they are not settings.
PARALLELISM_COLUMNS = tuple(f"{pool}{name}" for pool in ("", "prefill_", "decode_") for name in ("dp", "pp", "ep"))
DEPLOYMENT_COLUMNS = (
    *PARALLELISM_COLUMNS,
    *("gpus", "speculative", "speculative_tokens", "accept_length", "checkpoint", "enable_dp_attention"),
    *("routing", "shared_prefix_tokens", "prefix_groups", "prompts_per_group"),
)
# The columns of these settings are not named as their flags are.
COLUMN_NAMES = {"quantization": "dtype", "prefill": "prefill_workers", "decode": "decode_workers"}
# This maps the names that vLLM, SGLang and their benchmarks use to our columns.
SERVER_SPELLINGS = {
    theirs: ours
    for ours, spellings in {
        "tp": ("tensor_parallel_size", "tensor_parallel", "tp_size"),
        "dp": ("data_parallel_size", "data_parallel", "dp_size"),
        "pp": ("pipeline_parallel_size", "pipeline_parallel", "pp_size"),
        "ep": ("expert_parallel_size", "ep_size"),
        "gpus": ("num_gpus", "gpu_count"),
        "speculative": ("speculative_algorithm", "speculative_method", "spec_decoding"),
        "speculative_tokens": ("num_speculative_tokens", "speculative_num_steps"),
    }.items()
    for theirs in spellings
}
AS_WRITTEN = "Use the file as the tool wrote it."
# A run from metrics starts empty and ends with nothing arriving, so its ends are only load, for this many lifetimes.
MARGIN_LIFETIMES = 2

# Some tools read the clock twice for a request's only chunk, so that it seems to end before its first token.
_CLOCK_SLACK_MS = 1.0
# A client that sent less than this share of the rate that was asked for has fallen behind.
_KEPT_UP_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class _Stated:
    # The file, and the line or item within it.
    origin: str
    # What the file states of the workload and the deployment, by dotted scenario key.
    settings: dict[str, Any] = field(default_factory=dict)
    # Text that is not a setting, as the file has it. Blanks are left out.
    tags: dict[str, str] = field(default_factory=dict)
    # What the reader assumed or left out.
    notes: tuple[str, ...] = ()

    def columns(self) -> dict[str, str]:
        """Return the settings and the tags, under the names that they have as columns of a table of loads."""
        stated = {find_setting(key).name or key: str(value) for key, value in self.settings.items()}
        return {COLUMN_NAMES.get(name, name): value for name, value in stated.items()} | self.tags


@dataclass(frozen=True, kw_only=True)
class RequestRun(_Stated):
    """One run, request by request."""

    trace: Trace
    # These line up with the trace, and are NaN where nothing was measured. Such a request only adds load.
    ttft_ms: Floats
    e2e_ms: Floats
    # How many replicas the file names as having served requests.
    replicas: int | None = None
    # If set, each request has only the mean TTFT and TPOT of its period of this length, as metrics give them.
    period_ns: int | None = None

    @property
    def is_measured(self) -> Mask:
        """Whether each request has either latency."""
        return ~(np.isnan(self.ttft_ms) & np.isnan(self.e2e_ms))

    def by_metric_ms(self, rows: Integers | slice = slice(None)) -> dict[str, Floats]:
        """Return the TTFT, TPOT and end-to-end time of each of these requests."""
        ttft_ms, e2e_ms, tokens = self.ttft_ms[rows], self.e2e_ms[rows], self.trace.output_tokens[rows]
        return {"ttft": ttft_ms, "tpot": (e2e_ms - ttft_ms) / np.where(tokens > 1, tokens - 1, np.nan), "e2e": e2e_ms}

    def part(self, first: int, end: int, measured: Mask, note: str) -> "RequestRun":
        """Return these rows, of which only those that `measured` marks in the whole run keep their latencies."""
        ttft_ms, e2e_ms = (np.where(measured, each_ms, np.nan)[first:end] for each_ms in (self.ttft_ms, self.e2e_ms))
        trace = self.trace.take(slice(first, end))
        return replace(self, trace=trace, ttft_ms=ttft_ms, e2e_ms=e2e_ms, notes=(*self.notes, note))


@dataclass(frozen=True, kw_only=True)
class LoadPoint(_Stated):
    """The summary of one steady load."""

    # The keys are a metric (ttft, tpot, itl or e2e) and a statistic (mean, p50, p99.9, ...). Each value is above 0.
    latencies_ms: dict[tuple[str, str], float]
    # Its table has the column kv_cache_dtype, and leaves it blank: the source does not know.
    has_blank_kv_format: bool = False
    # Its table names a source, as published collections do. A tool's own file is a user's own benchmark.
    is_published: bool = False


Measurement = RequestRun | LoadPoint


class RequestRow(NamedTuple):
    start_ns: int
    prompt_tokens: int
    output_tokens: int
    ttft_ms: float = math.nan
    e2e_ms: float = math.nan

    def checked(self, place: str) -> "RequestRow":
        """Tidy a row that a tool wrote at `place`. A latency of 0 means that none was measured."""
        if self.ttft_ms < 0 or self.e2e_ms < 0:
            raise InputError(f"{place}: the answer comes before the request. {AS_WRITTEN}")
        if self.output_tokens == 0:
            # An empty answer still took a prefill, so it stays in as load.
            return RequestRow(self.start_ns, self.prompt_tokens, 1)
        ttft_ms, e2e_ms = self.ttft_ms or math.nan, self.e2e_ms or math.nan
        if e2e_ms < ttft_ms - _CLOCK_SLACK_MS:
            raise InputError(f"{place}: the request ends before its first token. {AS_WRITTEN}")
        return self._replace(ttft_ms=ttft_ms, e2e_ms=ttft_ms if e2e_ms < ttft_ms else e2e_ms)


@dataclass
class Benchmark:
    """What a reader has found of one benchmark, apart from its figures. The fields are those of a measurement."""

    origin: str
    tags: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def state(self, settings: Mapping[str, Any]) -> None:
        """Check and add settings by dotted key, apart from those that are None."""
        for key, value in settings.items():
            try:
                self.settings |= {} if value is None else {key: SETTINGS[key].read(value)}
            except InputError as error:
                raise InputError(f"{self.origin}, {SETTINGS[key].name or key}: {error}") from None

    def note_any_lag(self, asked_per_s: float, sent_per_s: float | None) -> None:
        if sent_per_s and sent_per_s < _KEPT_UP_SHARE * asked_per_s:
            self.notes.append(
                f"The client sent {format_number(sent_per_s)} requests a second of the {format_number(asked_per_s)} "
                "asked for, so the latencies flatter that rate."
            )

    def run(self, rows: Sequence[RequestRow], count: int) -> RequestRun:
        """Build a run from the requests that succeeded, in any order, of the `count` that were sent."""
        unmeasured = sum(math.isnan(row.ttft_ms) and math.isnan(row.e2e_ms) for row in rows)
        if unmeasured == len(rows):
            raise InputError(
                f"{self.origin}: no request has a latency ({count - len(rows):,} of {count:,} failed). "
                "Run the benchmark again, with streaming."
            )
        notes = _failure_notes(count - len(rows), count)
        if unmeasured:
            notes.append(f"{format_count(unmeasured, 'request')} without latencies: counted as load, not fitted.")
        starts_ns, prompts, outputs, ttfts_ms, e2es_ms = zip(*sorted(rows, key=lambda row: row.start_ns), strict=True)
        if starts_ns[-1] - starts_ns[0] > MAX_SPAN_S * NS_PER_S:
            raise InputError(f"{self.origin}: the start times span over ten years. Check their values and unit.")
        return RequestRun(
            origin=self.origin,
            settings=self.settings,
            tags=self.tags,
            notes=(*notes, *self.notes),
            trace=Trace(
                arrival_ns=np.array([start_ns - starts_ns[0] for start_ns in starts_ns], dtype=np.int64),
                prompt_tokens=np.array(prompts, dtype=np.int32),
                output_tokens=np.array(outputs, dtype=np.int32),
            ),
            ttft_ms=np.array(ttfts_ms),
            e2e_ms=np.array(e2es_ms),
        )

    def point_of_requests(self, rows: Sequence[RequestRow], count: int) -> LoadPoint:
        """Summarise a run whose start times are unknown. The load keeps its real mix of lengths."""
        run = self.run(rows, count)
        latencies_ms: dict[tuple[str, str], float] = {}
        for metric, values_ms in run.by_metric_ms().items():
            if (measured_ms := values_ms[values_ms > 0]).size:
                latencies_ms |= {(metric, name): statistic_of(measured_ms, name) for name in LATENCY_STATISTICS}
        prompts, outputs = _mix_of_values(run.trace.prompt_tokens), _mix_of_values(run.trace.output_tokens)
        return self._point(count, prompts, outputs, latencies_ms, run.notes)

    def point_of_summary(
        self, completed: int, failed: int, figures: Mapping[str, Statistics], cut_off: int = 0
    ) -> LoadPoint:
        """Build a load from a tool's statistics: of `prompt` and `output` lengths, and of each latency in ms."""
        if not completed:
            raise InputError(f"{self.origin}: no request completed. Run the benchmark again, or remove this result.")
        prompts, outputs = (_mix_of_statistics(self.origin, kind, figures[kind]) for kind in ("prompt", "output"))
        # Tools write 0 for a latency that had no samples.
        latencies_ms = {
            (metric, statistic): value_ms
            for metric, values_ms in figures.items()
            for statistic, value_ms in values_ms.items()
            if metric not in ("prompt", "output") and statistic not in ("min", "max") and value_ms > 0
        }
        if not latencies_ms:
            raise InputError(f"{self.origin}: every latency is 0 or missing. Run the benchmark again, with streaming.")
        count = completed + failed + cut_off
        return self._point(count, prompts, outputs, latencies_ms, (*_failure_notes(failed, count), *self.notes))

    def _point(
        self, count: int, prompts: str, outputs: str, latencies_ms: dict[tuple[str, str], float], notes: tuple[str, ...]
    ) -> LoadPoint:
        load = {"workload.count": count, "workload.prompt_tokens": prompts, "workload.output_tokens": outputs}
        settings = self.settings | load
        return LoadPoint(origin=self.origin, settings=settings, tags=self.tags, notes=notes, latencies_ms=latencies_ms)


def _failure_notes(failed: int, count: int) -> list[str]:
    return [f"{failed:,} of {count:,} requests failed, and are in no latency figure."] if failed else []


def statistic_of(values: Floats, statistic: str) -> float:
    """Return the `mean`, or a percentile such as `p99`, of the values that are not NaN. It is NaN if all are."""
    values = values[~np.isnan(values)]
    if not len(values):
        return math.nan
    return float(values.mean() if statistic == "mean" else np.percentile(values, float(statistic[1:])))


# The parts of long runs that are fitted

# Only so many requests of a long run are fitted. A margin on either side of them stays in as load.
_MAX_RUN_REQUESTS, _MARGIN_REQUESTS = 5_000, 500
# Of metrics, a fit takes so many stretches. Each has at least these periods and requests, and is scored in parts.
_FITTED_STRETCHES, _STRETCH_PERIODS, _STRETCH_REQUESTS = 5, 8, 1_000


def parts_to_fit(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Cut long runs short, and replace those of metrics with a few stretches, from light load to heavy."""
    others: list[Measurement] = []
    stretches = []
    for run in measurements:
        if not (isinstance(run, RequestRun) and run.period_ns):
            others.append(_shortened(run))
            continue
        arrival_ns, tokens = run.trace.arrival_ns, np.cumsum(run.trace.prompt_tokens + run.trace.output_tokens)
        margin_ns = int(MARGIN_LIFETIMES * np.nanmean(run.e2e_ms) * NS_PER_MS) + run.period_ns
        measured = np.flatnonzero(run.is_measured)
        periods = int(np.ptp(arrival_ns[measured])) // run.period_ns
        parts = max(1, min(periods // _STRETCH_PERIODS, len(measured) // _STRETCH_REQUESTS))
        for rows in np.array_split(measured, parts):
            start_ns, end_ns = int(arrival_ns[rows[0]]), int(arrival_ns[rows[-1]]) + 1
            load = (tokens[rows[-1]] - tokens[rows[0]]) / (end_ns - start_ns) / run.settings.get("fleet.replicas", 1)
            stretches.append((load, run, start_ns, end_ns, margin_ns))
    stretches.sort(key=lambda stretch: stretch[0])
    places = np.linspace(0, len(stretches) - 1, min(len(stretches), _FITTED_STRETCHES)).round().astype(int)
    return [*others, *(_stretch(*stretches[place][1:]) for place in places)]


def _stretch(run: RequestRun, start_ns: int, end_ns: int, margin_ns: int) -> RequestRun:
    arrival_ns = run.trace.arrival_ns
    first, end = np.searchsorted(arrival_ns, (start_ns - margin_ns, end_ns + margin_ns))
    note = f"Up to {_FITTED_STRETCHES} stretches of the metrics are fitted, from light to heavy."
    part = run.part(first, end, (start_ns <= arrival_ns) & (arrival_ns < end_ns), note)
    trace = replace(part.trace, arrival_ns=part.trace.arrival_ns - arrival_ns[first])
    return replace(part, origin=f"{run.origin}, after {start_ns // NS_PER_S:,} s", trace=trace)


def _shortened(run: Measurement) -> Measurement:
    if not isinstance(run, RequestRun) or len(run.trace) <= _MAX_RUN_REQUESTS + 2 * _MARGIN_REQUESTS:
        return run
    first = int(np.argmax(run.is_measured))
    end = first + _MAX_RUN_REQUESTS
    note = f"Of a long run, the first {_MAX_RUN_REQUESTS:,} measured requests are fitted. `validate` scores them all."
    return run.part(max(0, first - _MARGIN_REQUESTS), end + _MARGIN_REQUESTS, np.arange(len(run.trace)) < end, note)


# Lengths, written as the mixes that --prompt-tokens takes


def _mix_of_values(lengths: np.ndarray) -> str:
    counts = Counter(lengths.tolist())
    if len(counts) == 1:
        return str(*counts)
    return ",".join(f"{length}:{count}" for length, count in sorted(counts.items()))


def _mix_of_statistics(origin: str, kind: str, tokens: Statistics) -> str:
    mean = tokens.get("mean", 0)
    if mean < 1 or not all(0 <= value <= MAX_REQUEST_TOKENS for value in tokens.values()):
        raise InputError(
            f"{origin}: the {kind} lengths are missing or not within 1 to {MAX_REQUEST_TOKENS:,} tokens. "
            "Use the whole file of a benchmark that generated text."
        )
    if "min" in tokens and "max" in tokens:
        return mix_of_spread(max(1, round(tokens["min"])), mean, round(tokens["max"]))
    return mix_of_mean(mean)


def mix_of_mean(mean: float) -> str:
    """Mix the two nearest whole lengths, weighted to keep the mean."""
    below, share_above = divmod(round(mean * 1_000), 1_000)
    if share_above == 0:
        return str(below)
    return f"{below}:{(1_000 - share_above) / 1_000:g},{below + 1}:{share_above / 1_000:g}"


def mix_of_spread(low: int, mean: float, high: int) -> str:
    """Spread lengths from `low` to `high` with this mean, uniformly on each side of it."""
    if abs(mean - (low + high) / 2) < 1e-3:
        return f"{low}..{high}" if low < high else str(low)
    split = min(math.floor(mean), high - 1)
    lower_mean, upper_mean = (low + split) / 2, (split + 1 + high) / 2
    if not low <= mean <= high or not lower_mean < mean < upper_mean:
        return mix_of_mean(mean)
    lower_share = (upper_mean - mean) / (upper_mean - lower_mean)
    return f"{low}..{split}:{lower_share:.6g},{split + 1}..{high}:{1 - lower_share:.6g}"
