"""Measures a running server: offers it a series of loads, within a budget of time and of requests, and times them."""

import asyncio
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fleetfit.calibration.endpoint import Completion, Endpoint, StatusError, check_budget
from fleetfit.calibration.measurements import Benchmark, RequestRow, RequestRun
from fleetfit.errors import MAX_REQUEST_TOKENS, InputError
from fleetfit.simulation.target import Progress
from fleetfit.units import MS_PER_S
from fleetfit.workload import write_trace


class Stage(NamedTuple):
    """A closed loop of clients, whose lengths are spread between these bounds."""

    name: str
    clients: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    # The budget of requests is shared among the stages in proportion to this.
    requests: int


_WARM_UP = Stage("warm-up", 1, (16, 32), (8, 8), 2)
# Each stage changes one thing, which tells apart the costs of a step, a prompt token, a request and a context token.
STAGES = (
    Stage("prefill alone", 1, (32, 8_192), (4, 8), 12),
    Stage("decode alone", 1, (32, 128), (32, 128), 6),
    Stage("decode on long contexts", 1, (2_048, 8_192), (32, 128), 6),
    Stage("4 clients", 4, (64, 2_048), (32, 256), 16),
    Stage("16 clients on short contexts", 16, (32, 128), (64, 256), 32),
    Stage("16 clients on long contexts", 16, (1_024, 4_096), (64, 256), 32),
    Stage("64 clients on short contexts", 64, (32, 128), (64, 256), 96),
    Stage("64 clients", 64, (128, 2_048), (64, 256), 96),
)

_MIN_STAGE_REQUESTS = 3
# Requests are sent for this share of a stage's time. The rest lets the last ones finish.
_SENDING_SHARE = 0.6
# This much of the budget is kept back for closing the connections.
_CLOSING_S = 0.25
# A stage's clients start this far apart, so that their requests reach the server in the order that is recorded.
_STAGGER_S = 0.005
# A client this busy reads tokens late, and would be timing itself.
_MAX_CLIENT_CPU_SHARE = 0.85
_TOO_LONG_STATUSES = (400, 413, 422)
_MIN_CONTEXT_TOKENS = 64
# A busy server is asked again this many times in a row, after a wait between these bounds.
_MAX_WAITS, _LEAST_WAIT_S, _MAX_WAIT_S = 8, 0.05, 60

# Common words are one token each under most tokenizers, which keeps the length predictable.
_VOCABULARY = """
air answer apple area back bank bed bird black blue boat book box bread bridge call car cat chair city cloud cold
corn day dog door dream earth east egg eye farm field fire fish floor food forest friend game garden glass gold
green hand heart hill home horse house ice iron island key king lake land light line map market milk money moon
morning music name night north number ocean page paper park plant rain red river road rock room salt sand school
sea ship sky snow song south star stone story street summer sun table time town train tree water west wind winter
"""
WORDS = _VOCABULARY.split()


def measure_server(
    url: str,
    *,
    served_model: str | None,
    max_seconds: float,
    max_requests: int,
    api_key: str | None,
    progress: Progress,
) -> RequestRun:
    """Load the server at `url`, and time every request. Warm-up and failures count towards the budgets.

    After Ctrl-C or a failure, what was measured is still returned, and `tags["stopped"]` is `interrupted` or
    `failed`. If nothing was, the `KeyboardInterrupt` or `InputError` is raised.
    """
    check_budget(max_seconds, max_requests, _WARM_UP.requests + _MIN_STAGE_REQUESTS)
    endpoint = Endpoint(url, api_key)
    driver = _Driver(endpoint, max_seconds, max_requests, progress)
    tags = {"source": "live"}
    try:
        asyncio.run(driver.run(served_model))
    except (KeyboardInterrupt, InputError) as error:
        if not driver.has_measured():
            raise
        tags["stopped"] = "failed" if isinstance(error, InputError) else "interrupted"
        driver.notes.append(f"Measuring stopped early: {str(error) or 'interrupted.'}")
    if not driver.has_measured():
        reason = " ".join(driver.notes) or f"Allow more than {max_seconds:g} s."
        raise InputError(f"no request to {endpoint.url} was measured. {reason}")
    tags |= {"served_model": endpoint.model, "most_clients": str(driver.most_clients)}
    return Benchmark(endpoint.url, tags, notes=driver.notes).run(driver.rows, len(driver.rows) + driver.failed)


def write_run(run: RequestRun, path: str | Path) -> None:
    """Write a table of requests, which is both a measurement and a trace. It appears whole or not at all."""
    write_trace(run.trace, path, {"ttft_ms": run.ttft_ms, "e2e_ms": run.e2e_ms})


class _Driver:
    """Runs the stages. What it has measured stays in its public fields, since Ctrl-C may end `run` at any point."""

    def __init__(self, endpoint: Endpoint, max_seconds: float, max_requests: int, progress: Progress) -> None:
        self.rows: list[RequestRow] = []
        self.failed = 0
        # Only the stages that ran to their end count towards this.
        self.most_clients = 1
        self.notes: list[str] = []
        self._endpoint, self._progress = endpoint, progress
        self._deadline_s, self._requests_left = time.monotonic() + max_seconds - _CLOSING_S, max_requests
        self._pace = Pace()
        # It has no seed, or a second measurement would find the prompts of the first in the prefix cache.
        self._random = random.Random()
        # The words of the prompts so far, and the tokens that the server counted in them.
        self._words, self._tokens = 1, 1
        self._failure: InputError | None = None
        # No request is sent before `_resume_s`. `_waits` counts the waits since the last answer.
        self._resume_s, self._waits = 0.0, 0
        # How long the present stage has waited for a busy server.
        self._paused_s = 0.0

    def has_measured(self) -> bool:
        return any(not math.isnan(row.e2e_ms) for row in self.rows)

    async def run(self, served_model: str | None) -> None:
        try:
            async with self._endpoint, asyncio.timeout(self._seconds_left()):
                await self._choose_model(served_model)
                await self._offer(_WARM_UP, _WARM_UP.requests, self._seconds_left() / 2)
                await self._offer_stages()
        except TimeoutError:
            self._note("Time ran out before the last stage ended. Allow more to measure them all.")

    async def _choose_model(self, served_model: str | None) -> None:
        while True:
            try:
                self._pace.context_tokens = await self._endpoint.choose_model(served_model) or MAX_REQUEST_TOKENS
                return
            except StatusError as error:
                if not self._will_wait(error):
                    raise
            await self._wait()

    def _will_wait(self, error: InputError) -> bool:
        """Arrange a wait if the server is only busy. Clients that are turned away together share one wait."""
        if not isinstance(error, StatusError) or error.retry_after_s is None:
            return False
        now_s = time.monotonic()
        self._waits += now_s >= self._resume_s
        if self._waits > _MAX_WAITS or error.retry_after_s > min(_MAX_WAIT_S, self._seconds_left()):
            return False
        added_s = max(0.0, now_s + max(error.retry_after_s, _LEAST_WAIT_S) - max(self._resume_s, now_s))
        self._resume_s, self._paused_s = max(self._resume_s, now_s) + added_s, self._paused_s + added_s
        self._note(f"The server was busy ({error.status}), so measuring paused. The pauses are in no latency.")
        return True

    async def _wait(self) -> None:
        while (wait_s := self._resume_s - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)

    async def _offer_stages(self) -> None:
        for done, stage in enumerate(STAGES):
            if self._requests_left == 0:
                self._note("Requests ran out before the last stage. Allow more to measure them all.")
                return
            share = stage.requests / sum(later.requests for later in STAGES[done:])
            requests = min(self._requests_left, max(_MIN_STAGE_REQUESTS, round(share * self._requests_left)))
            first_row, began_s, began_cpu_s = len(self.rows), time.monotonic(), time.thread_time()
            await self._offer(stage, requests, self._seconds_left() / (len(STAGES) - done))
            busy_s = max(time.monotonic() - began_s - self._paused_s, _STAGGER_S)
            if stage.clients > 1 and len(self.rows) > first_row:
                self._pace.learn_batched(self.rows[first_row:], busy_s)
            if time.thread_time() - began_cpu_s > _MAX_CLIENT_CPU_SHARE * busy_s:
                self.rows[first_row:] = map(_without_latencies, self.rows[first_row:])
                self._note(f"The client could not keep up with the stage '{stage.name}', which is not fitted.")

    async def _offer(self, stage: Stage, requests: int, stage_s: float) -> None:
        clients = min(requests, self._pace.clients(stage, stage_s))
        if clients < stage.clients:
            self._note("The budget held some stages below their number of clients. Allow more for larger batches.")
        numbers = iter(range(requests))
        last_send_s, self._paused_s = time.monotonic() + _SENDING_SHARE * stage_s, 0.0
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(self._client(stage, numbers, clients, stage_s, last_send_s))
                await asyncio.sleep(_STAGGER_S)
        if self._failure is not None:
            raise self._failure
        self.most_clients = max(self.most_clients, clients)

    async def _client(
        self, stage: Stage, numbers: Iterator[int], clients: int, stage_s: float, last_send_s: float
    ) -> None:
        for number in numbers:
            if time.monotonic() > last_send_s + self._paused_s:
                return
            is_done = False
            while not is_done:
                await self._wait()
                if self._failure is not None or self._requests_left == 0:
                    return
                self._requests_left -= 1
                is_done = await self._request(stage, *self._pace.lengths(stage, number, clients, stage_s))
            self._progress(
                f"measuring {stage.name}: {len(self.rows):,} requests done, {self._seconds_left():.0f} s left at most"
            )

    async def _request(self, stage: Stage, prompt_tokens: int, output_tokens: int) -> bool:
        """Send one request and record it. Return False if the server was busy, and it is to be sent again."""
        words = self._random.choices(WORDS, k=max(1, round(prompt_tokens * self._words / self._tokens)))
        completion = Completion(prompt_tokens)
        try:
            await self._endpoint.complete(" ".join(words), output_tokens, completion)
        except InputError as error:
            if self._will_wait(error):
                return False
            self.failed += 1
            if not self._shortened_context(error, prompt_tokens + output_tokens):
                self._failure = self._failure or error
            return True
        except asyncio.CancelledError:
            self.rows.append(completion.row(is_timed=False))
            raise
        self._waits = 0
        self._words, self._tokens = self._words + len(words), self._tokens + completion.prompt_tokens
        row = completion.row(is_timed=not completion.came_at_once)
        if completion.output_tokens < output_tokens:
            self._note("Some outputs ended early in spite of ignore_eos. Their real lengths are used.")
        if completion.came_at_once:
            self._note("Some answers came all at once, and are not fitted. Turn off buffering in any proxy.")
        self._pace.learn(row)
        self.rows.append(_without_latencies(row) if stage is _WARM_UP else row)
        return True

    def _shortened_context(self, error: InputError, request_tokens: int) -> bool:
        """Lower the context limit if this was the longest request yet. Servers word that refusal in many ways."""
        accepted_tokens = self._pace.longest_accepted_tokens
        if not isinstance(error, StatusError) or error.status not in _TOO_LONG_STATUSES:
            return False
        if accepted_tokens == 0 or request_tokens <= max(accepted_tokens, _MIN_CONTEXT_TOKENS):
            return False
        self._pace.context_tokens = min(self._pace.context_tokens, max(accepted_tokens, request_tokens * 2 // 3))
        self._note("The server refused some long requests, so later ones were shorter.")
        return True

    def _seconds_left(self) -> float:
        return self._deadline_s - time.monotonic()

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _without_latencies(row: RequestRow) -> RequestRow:
    return row._replace(ttft_ms=math.nan, e2e_ms=math.nan)


# The lengths of the requests

_MIN_PROMPT_TOKENS, _MIN_OUTPUT_TOKENS = 16, 4
# Multiples of an irrational number spread evenly over a range, however few are taken.
_PROMPT_STRIDE, _OUTPUT_STRIDE = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1
# Prompt lengths are only estimated, so requests use at most this share of the context limit.
_USABLE_CONTEXT = 0.85
# One round of prefills may take this share of a stage's time, and so may one request's decoding.
_PHASE_SHARE = 0.2
# Decoding is taken to have had at least this share of a stage's time.
_MIN_DECODE_SHARE = 0.25


@dataclass
class Pace:
    """Learns what the server can take, and shrinks the stages to suit a slow server or a short context."""

    context_tokens: int = MAX_REQUEST_TOKENS
    longest_accepted_tokens: int = 0
    _prefill_token_s: float = math.inf
    _output_token_s: float = math.inf

    def learn(self, row: RequestRow) -> None:
        """The quickest request bounds each cost from above, as every latency also holds overheads and waiting."""
        self.longest_accepted_tokens = max(self.longest_accepted_tokens, row.prompt_tokens + row.output_tokens)
        if math.isnan(row.e2e_ms):
            return
        self._prefill_token_s = min(self._prefill_token_s, row.ttft_ms / MS_PER_S / row.prompt_tokens)
        if row.output_tokens > 1:
            step_s = (row.e2e_ms - row.ttft_ms) / MS_PER_S / (row.output_tokens - 1)
            self._output_token_s = min(self._output_token_s, step_s)

    def learn_batched(self, rows: Sequence[RequestRow], busy_s: float) -> None:
        """Only a stage's throughput shows what batching saves: some of its clients may have been queued."""
        prefill_s = self._prefill_token_s * sum(row.prompt_tokens for row in rows)
        decode_s = max(busy_s - prefill_s, _MIN_DECODE_SHARE * busy_s)
        self._output_token_s = decode_s / sum(row.output_tokens for row in rows)

    def clients(self, stage: Stage, stage_s: float) -> int:
        return max(1, min(stage.clients, _affordable(stage_s, _MIN_PROMPT_TOKENS * self._prefill_token_s)))

    def lengths(self, stage: Stage, number: int, clients: int, stage_s: float) -> tuple[int, int]:
        """Return the prompt and output tokens of the stage's request with this number."""
        usable_tokens = int(self.context_tokens * _USABLE_CONTEXT)
        most_output = min(usable_tokens // 4, _affordable(stage_s, clients * self._output_token_s))
        output = _drawn(stage.output_tokens, max(_MIN_OUTPUT_TOKENS, most_output), number * _OUTPUT_STRIDE)
        most_prompt = min(usable_tokens - output, _affordable(stage_s, clients * self._prefill_token_s))
        return _drawn(stage.prompt_tokens, max(_MIN_PROMPT_TOKENS, most_prompt), number * _PROMPT_STRIDE), output


def _affordable(stage_s: float, each_s: float) -> int:
    """Return how many things of this cost fit in a stage. Before a cost has been seen, nothing is held back."""
    return int(_PHASE_SHARE * stage_s / each_s) if 0 < each_s < math.inf else MAX_REQUEST_TOKENS


def _drawn(bounds: tuple[int, int], most: int, position: float) -> int:
    """Pick a length on a logarithmic scale between the bounds, which are lowered to keep it within `most`."""
    high = min(bounds[1], most)
    low = bounds[0] if high == bounds[1] else min(bounds[0], high // 2)
    return round(low * math.pow(high / low, position % 1))
