"""OpenTelemetry spans that follow the GenAI conventions, as OTLP JSON or one span a row."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, convert

from fleetfit.workload.read.layouts.layout import Layout, Rule
from fleetfit.workload.read.names import Record, as_object


class _Scope(Struct):
    spans: list[Record] | None = None


class _Resource(Struct, rename="camel"):
    resource: Record | None = None
    scope_spans: list[_Scope] | None = None


def _spans(export: Record) -> Iterator[Record]:
    groups: Any = export.get("resourceSpans") or []
    for group in convert(groups, list[_Resource]):
        resource = as_object((group.resource or {}).get("attributes"))
        for scope in group.scope_spans or ():
            for span in scope.spans or ():
                yield span | {"attributes": as_object(span.get("attributes")) or {}, "resource": resource}


def _attribute(*names: str) -> str:
    return " | ".join(f"attributes.{name} | {name}" for name in names)


SPANS = Layout(
    "OpenTelemetry",
    ("gen_ai.usage.input_tokens | gen_ai.usage.prompt_tokens | llm.token_count.prompt",),
    {
        "arrival": "startTimeUnixNano | start_time | timestamp",
        "prompt_tokens": _attribute(
            "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"
        ),
        "output_tokens": _attribute(
            "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"
        ),
        "cached_tokens": _attribute(
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
            "llm.token_count.prompt_details.cache_read",
            "gen_ai.usage.input_tokens.cached",
        ),
        "cache_write_tokens": _attribute(
            "gen_ai.usage.cache_creation.input_tokens", "llm.token_count.prompt_details.cache_write"
        ),
        "reasoning_tokens": _attribute("llm.token_count.completion_details.reasoning"),
        "total_tokens": _attribute("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total"),
        "model": _attribute("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
        "session": _attribute("gen_ai.conversation.id", "session.id"),
        "tenant": _attribute("tenant", "user.id", "enduser.id"),
        "error": _attribute("error.type"),
        "status": "status.code | status.status_code | status_code",
        "request_id": "spanId | context.span_id",
        "parent_id": "parentSpanId | parent_id",
    },
    is_utc=True,
    rules=(
        Rule("not_generating", _attribute("gen_ai.operation.name"), "embeddings?"),
        # An agent's span may add up the tokens of the calls within it.
        Rule("not_model_calls", _attribute("gen_ai.operation.name"), "(invoke|create|execute)_.*|retrieval"),
        Rule("not_generating", _attribute("openinference.span.kind"), "embedding|reranker"),
        Rule("not_model_calls", _attribute("openinference.span.kind"), "chain|agent|tool|retriever"),
    ),
    uncounted="not_model_calls",
)
OTLP = SPANS._replace(marks=("resourceSpans",), unpack=_spans)
