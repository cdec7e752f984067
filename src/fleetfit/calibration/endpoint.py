"""A client of an OpenAI-compatible server, which lists its models and times one streamed completion.

It contacts only the given address, and keeps the API key out of every message. It uses aiohttp, which reads a token in
a quarter of the time that httpx takes: with httpx, one core cannot follow the output of one GPU.
"""

import asyncio
import errno
import re
import time
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Meta, Struct
from yarl import URL

from fleetfit.calibration.measurements import PromptTokens, RequestRow, Tokens
from fleetfit.errors import MAX_SPAN_S, InputError, unknown_name
from fleetfit.text import quoted
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count

_CONNECT_TIMEOUT_S = 10
_MAX_LINE_BYTES = 1 << 24
_BUSY_STATUSES, _DEFAULT_WAIT_S = (429, 503), 1.0
_EXHAUSTED_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
# No server decodes this fast, so such tokens were held in a buffer and came together.
_MIN_TOKEN_GAP_NS = 100_000
_URL_REMEDY = "Give the server's address, as in http://HOST:8000."
_REMEDIES = {
    **dict.fromkeys(range(300, 400), "Redirects are not followed: give the final URL."),
    **dict.fromkeys((401, 403), "Give a valid API key."),
    404: "Check the URL and the name of the served model.",
    429: "Measure a server with no other traffic, and past any rate limit.",
}

_Limit = Annotated[float, Meta(ge=0, le=1e19)]
_T = TypeVar("_T")


class _ModelMeta(Struct):
    n_ctx: _Limit | None = None


class _Model(Struct):
    id: str = ""
    # vLLM and SGLang state the context limit in the first of these, and llama.cpp in the second.
    max_model_len: _Limit | None = None
    meta: _ModelMeta | None = None


class _Models(Struct):
    data: list[_Model] | None = None


class _Choice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    token_ids: Any = None
    finish_reason: Any = None

    @property
    def is_empty(self) -> bool:
        has_text = self.text or any(map((self.delta or {}).get, ("content", "reasoning_content", "reasoning")))
        return not (has_text or self.token_ids or self.finish_reason)


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    # Only the last usage is read, as `_Usage`. Earlier ones may be partial.
    usage: dict[str, Any] | None = None
    error: Any = None


class _PromptDetails(Struct):
    cached_tokens: Tokens | None = None


class _Usage(Struct):
    prompt_tokens: PromptTokens
    completion_tokens: Tokens
    prompt_tokens_details: _PromptDetails | None = None


class ExhaustedError(InputError):
    """This machine cannot open another connection, which is no fault of the server."""


class StatusError(InputError):
    """The server turned a request down."""

    def __init__(self, message: str, status: int, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        # How long to wait before asking again, if the server is only busy.
        self.retry_after_s = retry_after_s


@dataclass
class Completion:
    """The progress of one request. It is filled in as it streams, so that one that is cut off still shows its load."""

    prompt_tokens: int
    # The request connects at once, and then waits for this time. All times are those of `time.perf_counter_ns`.
    due_ns: int = 0
    output_tokens: int = 0
    # Only some servers report their cache hits.
    cached_tokens: int | None = None
    sent_ns: int = 0
    first_ns: int = 0
    last_ns: int = 0
    gaps_ns: "array[float]" = field(default_factory=lambda: array("f"))

    @property
    def came_at_once(self) -> bool:
        return self.last_ns - self.first_ns < _MIN_TOKEN_GAP_NS * (self.output_tokens - 1)

    def row(self, *, is_timed: bool) -> RequestRow:
        """Without `is_timed`, the row only adds load."""
        latencies_ms = ((time_ns - self.sent_ns) / NS_PER_MS for time_ns in (self.first_ns, self.last_ns) if is_timed)
        return RequestRow(self.sent_ns, self.prompt_tokens, max(1, self.output_tokens), *latencies_ms)


def check_budget(max_seconds: float, max_requests: int, least_requests: int) -> None:
    if not 1 <= max_seconds <= MAX_SPAN_S:
        raise InputError(f"cannot send for {max_seconds:g} s. Allow from 1 s to ten years; minutes are typical.")
    if max_requests < least_requests:
        raise InputError(f"cannot send only {format_count(max_requests, 'request')}. Allow {least_requests} or more.")


async def sleep_until(time_ns: int) -> None:
    while (wait_ns := time_ns - time.perf_counter_ns()) > 0:
        await asyncio.sleep(wait_ns / NS_PER_S)


async def _leave_on_time(_: object, context: SimpleNamespace, __: object) -> None:
    """aiohttp calls this before it writes. The clock starts here, as connecting is no part of the server's latency."""
    if completion := context.trace_request_ctx:
        await sleep_until(completion.due_ns)
        completion.sent_ns = time.perf_counter_ns()


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event. aiohttp's own reader of lines takes a quarter of the client's time."""
    rest, is_open = b"", True
    while is_open:
        is_open = bool(received := await response.content.readany())
        *lines, rest = (rest + (received or b"\n")).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise aiohttp.ClientPayloadError("a line that does not end")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data


class Endpoint:
    """It sends requests inside `async with`, once `choose_model` has been called."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = _api_root(url)
        self.model = ""
        self._api_key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise InputError("the API key has a space or a character that HTTP does not allow. Copy it again.")

    async def __aenter__(self) -> None:
        hooks = aiohttp.TraceConfig()
        hooks.on_request_headers_sent.append(_leave_on_time)
        self._session = aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            # llama.cpp drops connections unannounced, and one that closes as it is reused fails the request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # A balancer's cookie would hold every request to one replica.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
            trace_configs=[hooks],
        )

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def choose_model(self, name: str | None) -> int:
        """Use this model, or else the only one that is served. Return its context limit, or 0 if none is stated."""
        try:
            async with self._call("GET", "models") as response:
                models = self._decode("models", await response.read(), _Models).data or []
        except StatusError as error:
            if name is None or error.status != 404:
                raise
            models = []
        limits = {model.id: int(model.max_model_len or (model.meta and model.meta.n_ctx) or 0) for model in models}
        if name is None and len(limits) != 1:
            names = f" ({', '.join(map(repr, list(limits)[:8]))})" if limits else ""
            raise InputError(f"{self.url} lists {len(limits)} models{names}. Name one with --served-model.")
        self.model = next(iter(limits)) if name is None else name
        if limits and self.model not in limits:
            raise unknown_name("served model", self.model, limits)
        return limits.get(self.model, 0)

    async def complete(self, prompt: str, max_tokens: int, completion: Completion, priority: int = 0) -> None:
        """Stream one completion, and record its times and the server's counts of its tokens in `completion`."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"priority": priority} if priority else {})
        usage = None
        completion.sent_ns = max(completion.due_ns, time.perf_counter_ns())
        async with self._call("POST", "completions", json=body, trace_request_ctx=completion) as response:
            async for data in _events(response):
                now_ns = time.perf_counter_ns()
                chunk = self._decode("completions", data, _Chunk)
                # A server that stops, or drops a request, may still end the stream as usual.
                is_dropped = any(choice.finish_reason in ("abort", "error") for choice in chunk.choices or ())
                if is_dropped or chunk.error not in (None, ""):
                    raise InputError(f"{self.url}/completions failed with {self._excerpt(data)}. See the server's log.")
                # Some servers open with an empty chunk, before any prefill. Later, that may be a special token.
                if chunk.choices and (completion.first_ns or not all(choice.is_empty for choice in chunk.choices)):
                    if completion.first_ns:
                        completion.gaps_ns.append(now_ns - completion.last_ns)
                    completion.first_ns, completion.last_ns = completion.first_ns or now_ns, now_ns
                    completion.output_tokens += 1
                usage = chunk.usage or usage
        if usage is None or not completion.first_ns:
            raise InputError(
                f"{self.url}/completions did not stream tokens and then their usage. "
                "The answer broke off, or the server does not support stream and stream_options.include_usage."
            )
        counts = self._decode("completions", msgspec.json.encode(usage), _Usage)
        completion.prompt_tokens, completion.output_tokens = counts.prompt_tokens, counts.completion_tokens
        completion.cached_tokens = counts.prompt_tokens_details.cached_tokens if counts.prompt_tokens_details else None
        # A last chunk that only says why the answer ended is no token.
        del completion.gaps_ns[max(0, completion.output_tokens - 1) :]

    @asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.url}/{path}"
        try:
            # A redirect would take the key elsewhere. Nor does aiohttp use a proxy, unless it is told to.
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if not 200 <= (status := response.status) < 300:
                    remedy = _REMEDIES.get(status, "See the server's log.")
                    raise StatusError(
                        f"{url} answered {status} {self._excerpt(await response.read())}. {remedy}",
                        status,
                        _retry_after_s(status, response.headers.get("Retry-After", "").strip()),
                    )
                yield response
        except (aiohttp.ClientError, HttpProcessingError) as error:
            if getattr(error, "errno", None) in _EXHAUSTED_ERRORS:
                raise ExhaustedError("this machine cannot open more connections. Raise `ulimit -n`.") from None
            reason = self._excerpt((str(error) or type(error).__name__).encode(errors="replace"))
            raise InputError(f"the connection to {url} failed with {reason}. Check that the server is up.") from None

    def _decode(self, path: str, data: bytes, layout: type[_T]) -> _T:
        try:
            # A token may be half of a character.
            return msgspec.json.decode(data.decode(errors="replace"), type=layout, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.url}/{path} gave an unusable answer: {error}. {_URL_REMEDY}") from None
        except (ValueError, RecursionError):
            message = f"{self.url}/{path} answered {self._excerpt(data)}, not a JSON object. {_URL_REMEDY}"
            raise InputError(message) from None

    def _excerpt(self, data: bytes) -> str:
        # Some servers repeat a key that they refuse.
        text = data.decode(errors="replace")
        return quoted(text.replace(self._api_key, "[key]") if self._api_key else text, 200)


def _retry_after_s(status: int, header: str) -> float | None:
    """Read Retry-After, which is seconds or a date. Without it, only a 429 says that waiting will help."""
    if status not in _BUSY_STATUSES:
        return None
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    if date := parsedate_tz(header):
        with suppress(ValueError, OverflowError):
            return max(0.0, mktime_tz(date) - time.time())
    return _DEFAULT_WAIT_S if status == 429 else None


def _api_root(url: str) -> str:
    # The messages leave the URL out, as it may hold a secret.
    try:
        parts = URL(url.strip())
        is_http = parts.scheme in ("http", "https") and parts.host and parts.port is not None
    except ValueError:
        is_http = False
    if not is_http:
        raise InputError(f"the URL is not an http or https address. {_URL_REMEDY}")
    if parts.user or parts.password or parts.query_string or parts.fragment:
        raise InputError("the URL has a user name, a query or a fragment. Remove it, and give any API key apart.")
    root = re.sub(r"(/v1(/models|/completions|/chat/completions)?)?/*$", "", parts.path, count=1)
    return str(parts.with_path(f"{root}/v1"))
