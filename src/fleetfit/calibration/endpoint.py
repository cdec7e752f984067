"""A client of an OpenAI-compatible server, which lists its models and times one streamed completion.

It contacts only the given address, and keeps the API key out of every message.
"""

import json
import re
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Annotated, Any, TypeVar

import httpx
import msgspec
from msgspec import Meta, Struct

from fleetfit.calibration.measurements import PromptTokens, Tokens
from fleetfit.errors import InputError
from fleetfit.text import quoted

_CONNECT_TIMEOUT_S = 10
_BUSY_STATUSES, _DEFAULT_WAIT_S = (429, 503), 1.0
_URL_REMEDY = "Give the server's address, as in http://HOST:8000."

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


class _Usage(Struct):
    prompt_tokens: PromptTokens
    completion_tokens: Tokens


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
    output_tokens: int = 0
    sent_ns: int = 0
    first_ns: int = 0
    last_ns: int = 0

    async def on_http_event(self, event: str, _: object) -> None:
        # The clock starts again here, because connecting is no part of the server's latency.
        if event == "http11.send_request_headers.started":
            self.sent_ns = time.perf_counter_ns()


class Endpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = _api_root(url)
        self._api_key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise InputError("the API key has a space or a character that HTTP does not allow. Copy it again.")
        self._client = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            # A redirect or a proxy would take the key elsewhere, and add to the latencies.
            follow_redirects=False,
            trust_env=False,
            verify=ssl.create_default_context(),
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            # llama.cpp drops connections unannounced, and one that closes as it is reused fails the request.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def models(self) -> dict[str, int]:
        """Return the context limit of each model that is served, or 0 where it is not stated."""
        async with self._call("GET", "models") as response:
            await response.aread()
        models = self._convert("models", self._object("models", response.text), _Models).data or []
        return {model.id: int(model.max_model_len or (model.meta and model.meta.n_ctx) or 0) for model in models}

    async def complete(self, model: str, prompt: str, max_tokens: int, completion: Completion) -> None:
        """Stream one completion, and record its times and the server's counts of its tokens in `completion`."""
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        usage = None
        completion.sent_ns = time.perf_counter_ns()
        async with self._call(
            "POST", "completions", json=body, extensions={"trace": completion.on_http_event}
        ) as response:
            async for line in response.aiter_lines():
                now_ns = time.perf_counter_ns()
                if not line.startswith("data:") or (data := line.removeprefix("data:").strip()) in ("", "[DONE]"):
                    continue
                chunk = self._convert("completions", self._object("completions", data), _Chunk)
                if chunk.error not in (None, ""):
                    raise InputError(f"{self.url}/completions failed with {self._excerpt(data)}. See the server's log.")
                # Some servers open with an empty chunk, before any prefill. Later, that may be a special token.
                if any(completion.first_ns or not choice.is_empty for choice in chunk.choices or ()):
                    completion.first_ns, completion.last_ns = completion.first_ns or now_ns, now_ns
                    completion.output_tokens += 1
                usage = chunk.usage or usage
        if usage is None or not completion.first_ns:
            raise InputError(
                f"{self.url}/completions did not stream tokens and then their usage. "
                "Use a server that supports stream and stream_options.include_usage."
            )
        counts = self._convert("completions", usage, _Usage)
        completion.prompt_tokens, completion.output_tokens = counts.prompt_tokens, counts.completion_tokens

    @asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        url = f"{self.url}/{path}"
        try:
            async with self._client.stream(method, url, **options) as response:
                if not response.is_success:
                    await response.aread()
                    status = response.status_code
                    raise StatusError(
                        f"{url} answered {status} {self._excerpt(response.text)}. {_remedy(status)}",
                        status,
                        _retry_after_s(status, response.headers.get("Retry-After", "").strip()),
                    )
                yield response
        except httpx.HTTPError as error:
            reason = self._excerpt(str(error) or type(error).__name__)
            raise InputError(f"the connection to {url} failed with {reason}. Check that the server is up.") from None

    def _object(self, path: str, text: str) -> dict[str, Any]:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise InputError(f"{self.url}/{path} answered {self._excerpt(text)}, not a JSON object. {_URL_REMEDY}")
        return values

    def _convert(self, path: str, values: dict[str, Any], layout: type[_T]) -> _T:
        try:
            return msgspec.convert(values, layout, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InputError(f"{self.url}/{path} gave an unusable answer: {error}. {_URL_REMEDY}") from None

    def _excerpt(self, text: str) -> str:
        # Some servers repeat a key that they refuse.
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
        parts = httpx.URL(url.strip())
        is_http = parts.scheme in ("http", "https") and parts.host and 0 <= (parts.port or 0) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        is_http = False
    if not is_http:
        raise InputError(f"the URL is not an http or https address. {_URL_REMEDY}")
    if parts.userinfo or parts.query or parts.fragment:
        raise InputError("the URL has a user name, a query or a fragment. Remove it, and give any API key apart.")
    root = re.sub(r"(/v1(/models|/completions|/chat/completions)?)?/*$", "", parts.path, count=1)
    return str(parts.copy_with(path=f"{root}/v1", query=None, fragment=None))


def _remedy(status: int) -> str:
    if 300 <= status < 400:
        return "Redirects are not followed: give the final URL."
    if status in (401, 403):
        return "Give a valid API key."
    if status == 404:
        return "Check the URL and the name of the served model."
    if status == 429:
        return "Measure a server with no other traffic, and past any rate limit."
    return "See the server's log."
