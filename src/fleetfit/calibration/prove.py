"""Proves a fleet before its launch: sends it the traffic, and judges what came back as a replay is judged.

Each request leaves at its own time, with its own lengths and shared prefixes.
"""

import asyncio
import gc
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from msgspec import structs

from fleetfit.analysis.run_log import REJECTED, GapLog, RunLog
from fleetfit.analysis.summary import prefix_hit_rate
from fleetfit.analysis.verdicts import LimitCheck, Verdict, worst_verdict
from fleetfit.calibration.endpoint import Completion, Endpoint, ExhaustedError, StatusError, check_budget, sleep_until
from fleetfit.calibration.live import WORDS, write_run
from fleetfit.calibration.measurements import RequestRun
from fleetfit.calibration.results import Sent, Stop, ValidationResult
from fleetfit.calibration.validate import check_hardware_is_known, deployment_in_words, validate_measurements
from fleetfit.engine import STATUS_NAMES
from fleetfit.engine.metrics import BUCKETS_PER_OCTAVE
from fleetfit.errors import InputError
from fleetfit.hardware import Profile
from fleetfit.scenario.parsing import format_time
from fleetfit.scenario.settings import Scenario, Slo, Workload
from fleetfit.simulation.finite import edges_at, first_measured, judge_finite
from fleetfit.simulation.profiles import with_profile
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.target import Outcome, Progress
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count, format_ms
from fleetfit.workload import Trace
from fleetfit.workload.sessions import parent_rows, session_starts_ns
from fleetfit.workload.trace import Ragged, busiest_stretch

# Requests arrive for this share of the budget of time. The rest lets the last ones finish.
_SENDING_SHARE = 0.8
# A request is written and connected this long before its time, so that neither makes it late.
_LEAD_NS = 250 * NS_PER_MS
# These prompts show how the server counts tokens: the whole vocabulary in four parts, and the first two together.
_PROBES = [*(WORDS[part::4] for part in range(4)), WORDS[0::4] + WORDS[1::4]]
_MAX_FAILURES_IN_A_ROW = 50
_OPEN_FILES = 65_536
_WORD_ARRAY = np.array(WORDS, dtype=object)
# A client whose P99 lag is past the first is warned of. Past the second, the server did not get the trace's bursts.
_NOTABLE_LAG_MS, _MAX_LAG_MS = 20, 100
# With fewer of the trace's tokens than this, or more of the answers buffered, a pass proves nothing.
_LEAST_TOKEN_SHARE, _MAX_BUFFERED_SHARE = 0.95, 0.1
_STOPS = {
    "interrupted": "was interrupted",
    "out of time": "ran out of --budget-seconds",
    "server failed": "stopped, as the server kept failing",
    "client failed": "stopped, as this machine cannot open more connections (raise `ulimit -n`)",
}


def prove_server(
    endpoint: Endpoint,
    scenario: Scenario,
    profile: Profile | None,
    *,
    served_model: str | None,
    max_seconds: float,
    max_requests: int,
    window_ns: int | None,
    rows_path: str | None,
    progress: Progress,
    notice: Callable[[str], None],
) -> ValidationResult:
    """Send the scenario's traffic. A run that ends badly keeps its rows, in a new file if there is no `rows_path`."""
    check_hardware_is_known(scenario, profile)
    trace, warnings = _trace_to_send(scenario.workload, max_seconds, max_requests)
    workload = Workload(trace=endpoint.url, warmup=scenario.workload.warmup, one_off=scenario.workload.one_off)

    def simulator_of(requests: Trace) -> Simulator:
        return Simulator.of(scenario, progress, Traffic(workload, requests, is_prepared=True))

    # Whatever is wrong with the question shows here, before the server is loaded.
    simulator = simulator_of(trace)
    first_measured(trace.arrival_ns, simulator.traffic)
    fleet = resolve_fleet(with_profile(scenario), simulator.traffic, has_run=True)
    notice(_load_in_words(trace, endpoint.url))
    sender = _Sender(endpoint, trace, progress, with_priority=fleet.prefill_pool.server.scheduler == "priority")
    sender.run(served_model, max_seconds)

    rows = sorted(sender.sent, key=lambda row: sender.sent[row].sent_ns)
    run = _run_of(endpoint.url, trace, sender, [row for row in rows if row not in sender.failures])

    def keep_rows() -> str:
        path = rows_path or time.strftime("measured-%Y%m%d-%H%M%S.csv")
        write_run(run, path)
        return path

    output = keep_rows() if rows_path or sender.stopped else None
    try:
        simulator = simulator_of(trace.take(np.sort(rows)))
        predicted = simulator.run(fleet.spec)
        log = _measured_log(predicted.measurement.log, _run_of("", trace, sender, rows).trace, sender, rows, simulator)
        measured = judge_finite(fleet.spec, log, simulator.traffic, simulator.target)
        try:
            result = validate_measurements(
                [run], structs.replace(scenario, workload=workload, slo=Slo()), profile, progress, window_ns
            )
        except InputError as error:
            # The server's own verdict stands, even if the fleet as described could not have done what it did.
            if window_ns or not measured.all_checks:
                raise
            refusal, deployment = f"The latencies could not be predicted: {error}", deployment_in_words(fleet)
            result = ValidationResult(
                calibrated=fleet.calibrated, deployments=(deployment,), warnings=(refusal,), notes=run.notes
            )
    except InputError as error:
        raise InputError(f"{error} The measured requests are in {output or keep_rows()}.") from None
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The measured requests are in {output or keep_rows()}.") from None

    lags_ms = [(each.sent_ns - each.due_ns) / NS_PER_MS for each in sender.sent.values()]
    lag_ms = {f"p{rank}": float(np.percentile(lags_ms, rank)) for rank in (50, 99, 100)}
    measured = _allowing_for_lag(measured, lag_ms["p99"])
    doubts = list(_doubts(trace, sender, lag_ms["p99"]))
    verdict: Verdict = worst_verdict([measured.verdict, "marginal" if doubts else "pass"])
    reports_hits = any(each.cached_tokens is not None for each in sender.completed.values())
    sent = Sent(
        url=endpoint.url,
        served_model=endpoint.model,
        planned=len(trace),
        completed=len(sender.completed),
        failed=len(sender.failures),
        cut_off=len(rows) - len(sender.completed) - len(sender.failures),
        duration_s=log.clock_ns / NS_PER_S,
        lag_ms=lag_ms,
        stopped=sender.stopped,
        prefix_hit_rate=prefix_hit_rate(measured.measurement) or 0.0 if reports_hits else None,
        predicted_prefix_hit_rate=prefix_hit_rate(predicted.measurement),
        limits=measured.all_checks,
        predicted_limits=predicted.all_checks,
        predicted_verdict=predicted.verdict if predicted.all_checks else None,
        output=output,
    )
    warnings += [*doubts, *_warnings(scenario, sender, measured, lag_ms["p99"]), *result.warnings]
    return structs.replace(
        result, verdict=verdict if measured.all_checks else None, sent=sent, warnings=tuple(warnings)
    )


# What is sent


def _trace_to_send(workload: Workload, max_seconds: float, max_requests: int) -> tuple[Trace, list[str]]:
    """Return the requests that fit the budgets, with the prefixes that can be sent, and a warning of any cut."""
    check_budget(max_seconds, max_requests, len(_PROBES) + 1)
    if workload.users or workload.concurrency or not (workload.trace or workload.rate):
        raise InputError(
            "--url sends requests at their own times. Give a trace or --rate, and no --concurrency or --users."
        )
    if workload.warm_cache:
        raise InputError("--url does not fill the server's cache beforehand. Use --warmup in place of --warm-cache.")
    span_ns = round(_SENDING_SHARE * max_seconds * NS_PER_S)
    if not (workload.trace or workload.count or workload.duration):
        workload = structs.replace(workload, duration=format_time(round(span_ns * workload.time_scale)))
    whole = Traffic(workload).trace
    trace = whole.take(busiest_stretch(whole.arrival_ns, span_ns + 1))
    if len(trace) > (count := max_requests - len(_PROBES)):
        first = int(np.argmin(trace.arrival_ns[count - 1 :] - trace.arrival_ns[: len(trace) - count + 1]))
        trace = trace.take(slice(first, first + count))
    warnings = []
    if len(trace) < len(whole):
        warnings.append(
            f"Only the busiest {len(trace):,} of {len(whole):,} requests fit the budget, from "
            f"{trace.arrival_ns[0] / NS_PER_S:,.0f} s on. Raise --budget-seconds or --budget-requests to send more."
        )
    trace = replace(trace, arrival_ns=trace.arrival_ns - trace.arrival_ns[0], input_row=None)
    return _with_real_prefixes(trace), warnings


def _with_real_prefixes(trace: Trace) -> Trace:
    if trace.prefixes is None and trace.cached_tokens is not None and trace.cached_tokens.any():
        shared = trace.cached_tokens[trace.cached_tokens > 0].astype(np.int64)
        prefixes = Ragged.of_lengths(np.sign(trace.cached_tokens), np.column_stack([np.zeros_like(shared), shared]))
        trace = replace(trace, prefixes=prefixes).noting(
            "The trace says how many tokens were cached, but not which. They are sent as one common prefix, "
            "which takes less KV memory than many would."
        )
    if trace.prefixes is None:
        # Without this column, sessions would be taken to share their history.
        return replace(trace, cached_tokens=np.zeros(len(trace), np.int32) if "session" in trace.labels else None)
    if "session" in trace.labels:
        trace = trace.noting(
            "Prompts are made-up text, so a turn finds the prompt before it cached, but not the answer. "
            "The predictions are for that."
        )
    return _within_prompts(replace(trace, cached_tokens=None))


def _within_prompts(trace: Trace) -> Trace:
    """Cut the prefixes at the end of each prompt. What a server will write cannot be put in another prompt."""
    if trace.prefixes is None:
        return trace
    rows, (runs, ends) = trace.prefixes.rows, trace.prefixes.values.T
    starts = np.where(np.diff(rows, prepend=-1) > 0, 0, np.roll(ends, 1))
    ends = np.minimum(ends, trace.prompt_tokens[rows])
    kept = ends > starts
    lengths = np.bincount(rows[kept], minlength=len(trace))
    return replace(trace, prefixes=Ragged.of_lengths(lengths, np.column_stack([runs, ends])[kept]))


def _load_in_words(trace: Trace, url: str) -> str:
    busiest = busiest_stretch(trace.arrival_ns, NS_PER_S)
    return (
        f"sending {format_count(len(trace), 'request')} to {url} over {format_ms(trace.arrival_ns[-1] / NS_PER_MS)}, "
        f"up to {busiest.stop - busiest.start:,} in a second, with {trace.prompt_tokens.sum(dtype=int):,} prompt and "
        f"{trace.output_tokens.sum(dtype=int):,} output tokens. Ctrl-C stops, and keeps what was measured"
    )


# Sending


class _Sender:
    """Sends one trace. It is an open loop: no request waits for an answer, unless it is a later call of a session."""

    def __init__(self, endpoint: Endpoint, trace: Trace, progress: Progress, *, with_priority: bool) -> None:
        # The keys are rows of the trace. A request that was sent, and is neither completed nor failed, was cut off.
        self.sent: dict[int, Completion] = {}
        self.completed: dict[int, Completion] = {}
        self.failures: dict[int, InputError] = {}
        self.stopped: Stop | None = None
        self.end_ns = 0
        self._endpoint, self._trace, self._progress = endpoint, trace, progress
        self._priority = trace.priority if with_priority else None
        self._parents = trace.calls and parent_rows(trace, trace.calls)
        self._tasks: dict[int, asyncio.Task[int]] = {}
        self._failures_in_a_row = 0
        # Each run has other words, or a second one would find the prompts of the first in the prefix cache.
        self._salt = secrets.randbits(63)
        self._added_tokens, self._tokens_per_word = 0, 1.0

    def run(self, served_model: str | None, max_seconds: float) -> None:
        """Send it all, or set `stopped`. `InputError` or `KeyboardInterrupt` means that nothing was measured."""
        try:
            with _undisturbed():
                asyncio.run(self._run(served_model, max_seconds))
        except KeyboardInterrupt:
            if not self.completed:
                raise
            self.stopped = "interrupted"
        except TimeoutError:
            self.stopped = self.stopped or "out of time"
        self.end_ns = self.end_ns or time.perf_counter_ns()
        self.sent = {
            row: each for row, each in self.sent.items() if each.sent_ns <= self.end_ns or row in self.failures
        }
        if not self.completed:
            reason = next(iter(self.failures.values()), f"Allow more than {max_seconds:g} s with --budget-seconds.")
            raise InputError(f"no request of the trace was completed by {self._endpoint.url}. {reason}")

    def share_counted(self, column: str) -> float:
        """Return the share of the trace's prompt or output tokens that the server counted in completed requests."""
        counted = sum(getattr(each, column) for each in self.completed.values())
        return float(counted / getattr(self._trace, column)[list(self.completed)].sum(dtype=int))

    async def _run(self, served_model: str | None, max_seconds: float) -> None:
        async with self._endpoint, asyncio.timeout(max_seconds) as self._timeout:
            await self._endpoint.choose_model(served_model)
            await self._learn_tokens()
            starts_ns = session_starts_ns(self._trace) + time.perf_counter_ns() + _LEAD_NS
            # A call's number is larger than those of its parents.
            calls = self._trace.calls
            order = np.lexsort((calls.number, starts_ns)) if calls else np.arange(len(starts_ns))
            async with asyncio.TaskGroup() as group:
                for row in order.tolist():
                    await sleep_until(int(starts_ns[row]) - _LEAD_NS)
                    task = group.create_task(self._send(row, int(starts_ns[row])))
                    if calls:
                        self._tasks[row] = task
                    # Requests that are due leave between the preparations of a burst.
                    await asyncio.sleep(0)

    async def _learn_tokens(self) -> None:
        """Find the tokens that the server adds to each prompt, and those of a word."""
        counts = []
        for words in _PROBES:
            await self._endpoint.complete(" ".join(words), 2, completion := Completion(len(words)))
            counts.append(completion.prompt_tokens)
        *parts, first_two = counts
        self._added_tokens = parts[0] + parts[1] - first_two
        self._tokens_per_word = (sum(parts) - len(parts) * self._added_tokens) / len(WORDS)
        if self._tokens_per_word < 0.5:
            raise InputError(f"{self._endpoint.url} does not count prompt tokens. Use a server that reports its usage.")

    async def _send(self, row: int, due_ns: int) -> int:
        """Send one request, and return when it ended."""
        trace = self._trace
        if trace.calls and self._parents:
            for parent in self._parents.take(slice(row, row + 1)).values.tolist():
                due_ns = max(due_ns, await self._tasks[parent])
            due_ns += int(trace.calls.think_ns[row])
            await sleep_until(due_ns - _LEAD_NS)
        prompt, priority = self._prompt(row), 0 if self._priority is None else int(self._priority[row])
        completion = self.sent[row] = Completion(int(trace.prompt_tokens[row]), due_ns)
        try:
            await self._endpoint.complete(prompt, int(trace.output_tokens[row]), completion, priority)
            self.completed[row] = completion
            self._failures_in_a_row = 0
        except ExhaustedError:
            del self.sent[row]
            self._stop("client failed")
        except InputError as error:
            self.failures[row] = error.with_traceback(None)
            # A server that sheds load, or refuses a request that is too long, is still at work.
            self._failures_in_a_row += not (isinstance(error, StatusError) and error.status in (400, 413, 429, 503))
            if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                self._stop("server failed")
        except asyncio.CancelledError:
            self.end_ns = self.end_ns or time.perf_counter_ns()
            raise
        self._progress(f"{len(self.completed):,} of {len(trace):,} requests completed, {len(self.failures):,} failed")
        return time.perf_counter_ns()

    def _stop(self, reason: Stop) -> None:
        if not (self.stopped or self._timeout.expired()):
            self.stopped = reason
            self._timeout.reschedule(0)

    def _prompt(self, row: int) -> str:
        """Write random words. A shared run seeds its own, so it reads the same in every prompt that has it."""
        prefixes = self._trace.prefixes
        runs = [] if prefixes is None else prefixes.take(slice(row, row + 1)).values.tolist()
        words: list[str] = []
        for *seed, end_tokens in [*([0, *run] for run in runs), [1, row, int(self._trace.prompt_tokens[row])]]:
            count = max(1, round((end_tokens - self._added_tokens) / self._tokens_per_word)) - len(words)
            # Going through the whole vocabulary keeps the count of tokens close, even if some words take several.
            rounds = np.tile(np.arange(len(WORDS)), (count // len(WORDS) + 1, 1))
            shuffled = np.random.default_rng([self._salt, *seed]).permuted(rounds, axis=1)
            words += _WORD_ARRAY[shuffled.ravel()[:count]].tolist()
        return " ".join(words)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Allow a socket for each request in flight, and keep the garbage collector from pausing over older objects."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


# What came back


def _run_of(url: str, trace: Trace, sender: _Sender, rows: list[int]) -> RequestRun:
    """Return these requests as they really were: at the times when they left, and with the server's token counts."""
    sent_ns, prompt_tokens, output_tokens, ttft_ms, e2e_ms = zip(
        *(sender.sent[row].row(is_timed=row in sender.completed) for row in rows), strict=True
    )
    real = replace(
        trace.take(np.array(rows)),
        arrival_ns=np.array(sent_ns) - sent_ns[0],
        prompt_tokens=np.array(prompt_tokens, np.int32),
        output_tokens=np.array(output_tokens, np.int32),
        calls=None,
    )
    return RequestRun(
        origin=url, notes=trace.notes, trace=_within_prompts(real), ttft_ms=np.array(ttft_ms), e2e_ms=np.array(e2e_ms)
    )


def _measured_log(like: RunLog, trace: Trace, sender: _Sender, rows: list[int], simulator: Simulator) -> RunLog:
    """A failed request counts as rejected. One that was cut off gets its last token then, which is the best case."""
    completions = [sender.sent[row] for row in rows]
    start_ns, failed = completions[0].sent_ns, np.array([row in sender.failures for row in rows])
    first_ns = np.array([each.first_ns or sender.end_ns for each in completions])
    end_ns = np.array([sender.sent[row].last_ns if row in sender.completed else sender.end_ns for row in rows])
    tokens = [sender.sent[row].output_tokens + (row not in sender.completed) for row in rows]
    return replace(
        like.reordered(np.zeros(len(rows), np.int64)),
        trace=trace,
        status=np.where(failed, REJECTED, STATUS_NAMES.index("completed")).astype(np.int8),
        arrival_ns=trace.arrival_ns,
        first_token_ns=np.where(failed, -1, first_ns - start_ns),
        end_ns=np.where(failed, -1, np.maximum(end_ns, first_ns) - start_ns),
        generated_tokens=np.where(failed, 0, tokens),
        attempts=np.ones(len(rows), np.int8),
        cached_tokens=np.array([each.cached_tokens or 0 for each in completions], np.int32),
        gaps=_gap_log(trace, completions, simulator),
        clock_ns=sender.end_ns - start_ns,
    )


def _gap_log(trace: Trace, completions: list[Completion], simulator: Simulator) -> GapLog:
    """Gather the gaps between tokens in the histograms that the engine keeps."""
    edges = edges_at(trace.arrival_ns, simulator.traffic, simulator.target)
    cells = edges[np.searchsorted(edges, np.arange(len(trace)), side="right") - 1].tolist()
    classes = trace.labels["class"].codes.tolist() if "class" in trace.labels else [0] * len(trace)
    pages: dict[tuple[int, int, int], np.ndarray] = {}
    for cell, code, each in zip(cells, classes, completions if simulator.target.limits_itl else (), strict=False):
        gaps_ns = np.maximum(np.array(each.gaps_ns, np.float64), 1)
        octaves, buckets = np.divmod((np.log2(gaps_ns) * BUCKETS_PER_OCTAVE).astype(int), BUCKETS_PER_OCTAVE)
        for octave in np.unique(octaves).tolist():
            page, own = pages.setdefault((cell, code, octave), np.zeros((2, BUCKETS_PER_OCTAVE))), octaves == octave
            page += [np.bincount(buckets[own], weights, BUCKETS_PER_OCTAVE) for weights in (None, gaps_ns[own])]
    first_request, class_code, octave = np.array(list(pages), np.int64).reshape(-1, 3).T
    counts, sums_ns = np.array(list(pages.values())).reshape(-1, 2, BUCKETS_PER_OCTAVE).swapaxes(0, 1)
    return GapLog(first_request=first_request, class_code=class_code, octave=octave, counts=counts, sums_ns=sums_ns)


def _allowing_for_lag(outcome: Outcome, lag_ms: float) -> Outcome:
    """A client that sends late also reads late, so it cannot judge a value that is within its lag of the limit."""
    gaps = max(1.0, float(np.median(outcome.measurement.log.trace.output_tokens)) - 1)

    def rejudged(check: LimitCheck) -> LimitCheck:
        is_near = abs(check.share_of_limit - 1) * check.limit_ms < lag_ms / (gaps if check.metric == "tpot" else 1)
        return structs.replace(check, verdict="marginal") if is_near else check

    return replace(outcome, checks=tuple(map(rejudged, outcome.checks))) if lag_ms > _NOTABLE_LAG_MS else outcome


def _doubts(trace: Trace, sender: _Sender, lag_ms: float) -> Iterator[str]:
    """Yield each way in which the server had an easier time than the trace would give it. Any one forbids a pass."""
    if sender.stopped:
        yield (
            f"The run {_STOPS[sender.stopped]}, with {len(sender.completed):,} of {len(trace):,} requests completed. "
            "Those in flight count as if they had ended then."
        )
    if lag_ms > _MAX_LAG_MS:
        yield (
            f"The client could not keep up: 1% of requests left {format_ms(lag_ms)} or more late, which spreads bursts "
            "and adds to the latencies. Send from an idle machine, or prove fewer replicas with --load-scale."
        )
    completed = sender.completed
    for column, cause in (("prompt_tokens", "cuts prompts short"), ("output_tokens", "does not heed ignore_eos")):
        if (share := sender.share_counted(column)) < _LEAST_TOKEN_SHARE:
            yield f"The server counted {share:.0%} of the trace's {column.replace('_', ' ')}. Check whether it {cause}."
    if (buffered := sum(each.came_at_once for each in completed.values())) > _MAX_BUFFERED_SHARE * len(completed):
        yield f"{format_count(buffered, 'answer')} came all at once, which hides TPOT. Turn off buffering in any proxy."


def _warnings(scenario: Scenario, sender: _Sender, measured: Outcome, lag_ms: float) -> Iterator[str]:
    if _NOTABLE_LAG_MS < lag_ms <= _MAX_LAG_MS:
        yield f"The client lagged: 1% of requests left {format_ms(lag_ms)} or more late. Latencies are as uncertain."
    if failures := list(sender.failures.values()):
        yield f"{format_count(len(failures), 'request')} failed, counted as rejected. The first: {failures[0]}"
    if (share := sender.share_counted("prompt_tokens")) > 1 / _LEAST_TOKEN_SHARE:
        yield f"The server counted {share:.0%} of the trace's prompt tokens, so it had more work than was predicted."
    if not measured.stable:
        yield "The server fell behind: its backlog grew until the requests stopped."
    if scenario.slo.spare or scenario.slo.min_headroom > 1:
        yield "--spare and --min-headroom were not tried. Take replicas away yourself, or give --load-scale."
