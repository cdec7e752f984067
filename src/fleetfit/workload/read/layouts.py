"""The logs that are known, and the names that other tables commonly have.

To add a layout, add it to `LAYOUTS` at the end. The first whose marks are all in a table is used.
"""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Struct, convert, field

from fleetfit.workload.read.table import Record, Unpack, as_object, decode_json

LENGTHS = ("prompt_tokens", "output_tokens")


class Rule(NamedTuple):
    """Leaves out the rows whose column matches the pattern, in any letter case. `reason` is a key of `LEFT_OUT`."""

    reason: str
    column: str
    pattern: str


class Layout(NamedTuple):
    """What is known about one kind of log.

    Where columns are named, `a | b` is the first that has a value, `a + b` is a sum, and `a.b` is a path.
    """

    name: str
    # The layout is recognised by these columns.
    marks: tuple[str, ...]
    # The columns that give each field.
    fields: Mapping[str, str]
    # The unit of arrivals that are numbers. With `has_whole_times`, it holds only if they are whole.
    time_unit: str | None = None
    has_whole_times: bool = False
    # Whether dates that state no zone are in UTC.
    is_utc: bool = False
    hash_block_tokens: int | None = None
    rules: tuple[Rule, ...] = ()
    # Why a row with no token counts is left out. If None, it is a bad row.
    uncounted: str | None = None
    # Whether its models work together, as those of an agent do, so that one fleet may serve them all.
    is_one_workload: bool = False
    # This makes rows of a record that holds several requests. `fields` then names the columns of those rows.
    unpack: Unpack | None = None


# The start of a request is preferred to the time at which it was logged.
_ARRIVALS = (
    *("arrival", "arrival_time", "arrived_at", "start_time", "start_times", "started_at", "start_timestamp"),
    *("request_start", "request_timestamp", "received_at", "sent_at", "start"),
    *("timestamp", "@timestamp", "datetime", "date+time", "created", "created_at", "event_time", "ts", "time"),
    # These come last, because nginx logs a duration as request_time.
    *("request_time", "date", "t", "epoch", "unix_time", "offset"),
)
_TIME_ENDINGS = ("", "_s", "_sec", "_seconds", "_ms", "_millis", "_us", "_ns", "_utc", "_unix")
_ANY_ARRIVAL = " | ".join(name + ending for name in _ARRIVALS for ending in _TIME_ENDINGS)

_MODEL_KINDS = (
    *("", "request_", "requested_", "response_", "served_", "llm_", "ai_", "$ai_", "ls_", "base_", "target_"),
    # Warehouses flatten OpenTelemetry's dotted names.
    *("gen_ai_", "gen_ai_request_", "gen_ai_response_", "llm_request_", "llm_response_"),
    *("foundation_", "language_", "chat_", "deployed_", "serving_", "inference_", "upstream_", "provider_"),
)
_MODEL_ENDINGS = ("", "_name", "_id", "_permaslug", "_slug", "_version", "_used", "_alias", "_group", "_arn", "_key")
MODEL_NAMES = " | ".join(f"{kind}model{ending}" for kind in _MODEL_KINDS for ending in _MODEL_ENDINGS)
# These may mean something else, and are used only in a log with none of the above.
LOOSE_MODEL_NAMES = (
    "llm | llm_name | deployment | deployment_name | deployment_id | model_deployment | model_deployment_name"
    " | engine | model_type | model_family | model_path | models | model_names | served_entity_name"
    " | served_entity_id | served_entity"
)
# Under one of those loose names, these values are a server or its index.
NOT_A_MODEL = r"[0-9]{1,3}(?:\.0)?|vllm|sglang|tgi|trt-?llm|tensorrt(?:[-_]llm)?"

# These fields may stand beside a row's prompt and output tokens, in the same object, under any of these names.
BESIDE_LENGTHS = {
    "total_tokens": "total_tokens tokens_total totalTokenCount",
    "cached_tokens": "cached_tokens tokens_cached num_cached_tokens prompt_cache_hit_tokens cache_hit_tokens"
    " cached_input_tokens cached_prompt_tokens inputTokenDetails.cacheReadTokens"
    " input_cached_tokens cachedContentTokenCount cache_read_input_tokens cache_read_tokens input_cache_read"
    " prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens input_token_details.cache_read",
    "cache_write_tokens": "cache_creation_input_tokens cache_write_input_tokens cacheWriteInputTokenCount"
    " cache_creation_tokens cache_write_tokens input_cache_creation cache_creation.input_tokens"
    " inputTokenDetails.cacheWriteTokens",
    "reasoning_tokens": "reasoning_tokens tokens_reasoning reasoning_output_tokens output_reasoning_tokens"
    " output_reasoning thinking_tokens thoughts_tokens thoughtsTokenCount reasoning.output_tokens"
    " completion_tokens_details.reasoning_tokens output_tokens_details.reasoning_tokens output_token_details.reasoning"
    " outputTokenDetails.reasoningTokens",
}

# Any layout may have these fields besides its own.
OPTIONAL_FIELDS = {
    "cached_tokens": "cached_tokens | cached_prompt_tokens | cached_input_tokens",
    "class": "class | request_class | slo_class",
    # `user` is not among them, because in a transcript it is the prompt.
    "tenant": "tenant | tenant_id | team_id | team | customer_id | user_id",
    "session": "session | session_id | conversation_id | thread_id",
    "priority": "priority",
    "hash_ids": "hash_ids",
    "status": "status | status_code | http_status | level",
    "error": "error | error_code | error_type",
}

# This serves a table that has the marks of no known layout.
ANY_TABLE = Layout(
    "common names",
    (),
    {
        "arrival": _ANY_ARRIVAL,
        "prompt_tokens": "prompt_tokens | input_tokens + cache_read_input_tokens + cache_creation_input_tokens"
        " + cache_write_input_tokens | input_length | input_len | input_lens | prompt_length | prompt_len"
        " | prompt_size | isl | ContextTokens | request_tokens | num_prompt_tokens | num_input_tokens"
        " | number_input_tokens | num_prefill_tokens"
        " | prefill_tokens | tokens_in | in_tokens | tokens_prompt | input_toks"
        " | promptTokenCount + toolUsePromptTokenCount | tokens_input"
        " | inputTokenCount + cacheReadInputTokenCount + cacheWriteInputTokenCount | prompt_eval_count",
        "output_tokens": "output_tokens | completion_tokens | output_length | output_len | output_lens | osl"
        " | GeneratedTokens | response_tokens | response_length | completion_length | num_output_tokens"
        " | number_output_tokens | num_decode_tokens | num_generated_tokens | decode_tokens | token_size | tokens_out"
        " | out_tokens | tokens_completion | output_toks | candidatesTokenCount + thoughtsTokenCount"
        " | outputTokenCount | eval_count | tokens_output",
        "cached_tokens": OPTIONAL_FIELDS["cached_tokens"] + " | cache_read_input_tokens | cachedContentTokenCount"
        " | cacheReadInputTokenCount",
    },
)

_LITELLM = Layout(
    "LiteLLM",
    ("startTime", "prompt_tokens", "completion_tokens", "call_type | spend | model_group"),
    {
        "arrival": "startTime",
        "prompt_tokens": "prompt_tokens",
        "output_tokens": "completion_tokens",
        "cached_tokens": "metadata.usage_object.prompt_tokens_details.cached_tokens"
        " | metadata.additional_usage_values.prompt_tokens_details.cached_tokens"
        " | metadata.additional_usage_values.cache_read_input_tokens | cached_tokens",
        "model": "model | model_group",
        "tenant": "tenant | team_id | user | end_user",
        "request_id": "request_id | id",
    },
    is_utc=True,
    rules=(
        Rule("cached_replies", "cache_hit", "true|t|1"),
        Rule(
            "not_generating",
            "call_type",
            ".*(embed|rerank|moderation|image|video|speech|transcri|ocr|search|vector|mcp|batch|file).*",
        ),
    ),
)

_LANGFUSE = Layout(
    "Langfuse",
    (
        "startTime",
        "usageDetails | usageDetails.input | inputUsage | providedModelName | parentObservationId | usage.unit",
    ),
    {
        "arrival": "startTime",
        # Each kind of token, such as input_cached_tokens, is meant to be counted apart from the others.
        "prompt_tokens": "usageDetails.prompt_tokens | usageDetails.*input*"
        " | inputUsage | usage.input | promptTokens | inputTokens",
        "output_tokens": "usageDetails.completion_tokens"
        " | usageDetails.*output* + usageDetails.reasoning_tokens + usageDetails.reasoning"
        " + usageDetails.thoughts_token_count | outputUsage | usage.output | completionTokens | outputTokens",
        "bare_prompt_tokens": "usageDetails.input | usageDetails.input_tokens",
        "bare_output_tokens": "usageDetails.output | usageDetails.output_tokens",
        "tier_prompt_tokens": "usageDetails.input_priority | usageDetails.input_flex",
        "tier_output_tokens": "usageDetails.output_priority | usageDetails.output_flex",
        "cached_tokens": "usageDetails.input_cached_tokens | usageDetails.input_cache_read"
        " | usageDetails.cache_read_input_tokens | usageDetails.input_priority_cache_read"
        " | usageDetails.input_flex_cache_read",
        "total_tokens": "usageDetails.total | totalUsage | usage.total",
        "model": "providedModelName | model",
        "request_id": "id",
    },
    is_utc=True,
    rules=(
        Rule("not_generating", "type", "embedding"),
        Rule("not_model_calls", "type", "span|event|agent|tool|chain|retriever|evaluator|guardrail"),
        Rule("no_token_counts", "usage.unit | unit", "characters|milliseconds|seconds|images|requests"),
    ),
    uncounted="no_token_counts",
)

_USAGE = Layout(
    "usage object",
    ("usage.prompt_tokens | usage.input_tokens",),
    {
        "arrival": _ANY_ARRIVAL,
        # OpenAI counts cached tokens within the prompt. Anthropic counts them beside it.
        "prompt_tokens": "usage.prompt_tokens"
        " | usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens"
        " + usage.cacheWriteInputTokens",
        "output_tokens": "usage.completion_tokens | usage.output_tokens",
        "cached_tokens": "usage.prompt_tokens_details.cached_tokens | usage.input_tokens_details.cached_tokens"
        " | usage.cache_read_input_tokens | usage.prompt_cache_hit_tokens",
        "reasoning_tokens": "usage.completion_tokens_details.reasoning_tokens",
        "total_tokens": "usage.total_tokens",
        "request_id": "id | message.id",
    },
    rules=(Rule("not_generating", "object", "list|embedding"),),
    uncounted="no_token_counts",
)

_OPENROUTER = Layout(
    "OpenRouter",
    ("created_at", "tokens_prompt", "tokens_completion", "generation_id | model_permaslug | provider_name"),
    {
        "arrival": "created_at",
        # Native counts are those of the model's own tokenizer.
        "prompt_tokens": "native_tokens_prompt | tokens_prompt",
        "output_tokens": "native_tokens_completion | tokens_completion",
        "cached_tokens": "native_tokens_cached | tokens_cached",
        "tenant": "tenant | user | external_user",
        "request_id": "generation_id | id",
    },
    is_utc=True,
    uncounted="no_token_counts",
)

_AIPERF = Layout(
    "AIPerf",
    ("metadata.request_start_ns", "metrics"),
    {
        "arrival": "metadata.request_start_ns",
        "prompt_tokens": "metrics.input_sequence_length.value | metrics.usage_prompt_tokens.value",
        # The output sequence includes reasoning tokens.
        "output_tokens": "metrics.output_sequence_length.value | metrics.usage_completion_tokens.value",
        "cached_tokens": "metrics.usage_prompt_cache_read_tokens.value",
        # A conversation_id names an entry of the data set, which many sessions may replay.
        "session": "metadata.x_correlation_id",
    },
    rules=(Rule("warm_up", "metadata.phase_kind | metadata.benchmark_phase", "warmup"),),
    uncounted="failed",
)


def _attribute(*names: str) -> str:
    """A span keeps these under `attributes`, and a warehouse may give each a column."""
    return " | ".join(f"attributes.{name} | {name}" for name in names)


# These spans follow OpenTelemetry's GenAI conventions, or OpenInference's.
_SPANS = Layout(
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


class _ScopeSpans(Struct):
    spans: list[Record] | None = None


class _ResourceSpans(Struct, rename="camel"):
    resource: Record | None = None
    scope_spans: list[_ScopeSpans] | None = None


def _otlp_spans(export: Record) -> Iterator[Record]:
    """Yield each span of an OTLP export, with its attributes and those of its resource as objects."""
    for group in convert(export.get("resourceSpans") or [], list[_ResourceSpans]):
        resource = as_object((group.resource or {}).get("attributes"))
        for scope in group.scope_spans or ():
            for span in scope.spans or ():
                yield span | {"attributes": as_object(span.get("attributes")) or {}, "resource": resource}


_ZERO = Decimal(0)


class _WekaEntry(Struct):
    """A call, or a sub-agent with entries of its own. Times are in seconds."""

    t: Decimal
    type: str | None = None
    model: Any = None
    prompt: Any = field(name="in", default=None)
    out: Any = None
    hash_ids: Any = None
    api_time: Decimal | None = None
    think_time: Decimal | None = None
    duration_ms: Decimal | None = None
    requests: "list[_WekaEntry] | None" = None


class _WekaSession(Struct):
    id: str | int
    requests: list[_WekaEntry]
    block_size: Any = None
    hash_id_scope: str | None = None


class _Parent(NamedTuple):
    """A call that others may wait for, with its recorded times."""

    call: int
    start_s: Decimal
    end_s: Decimal


def _weka_calls(record: Record) -> list[Record]:
    """Return the calls of an agent session of WEKA's kv-cache-tester, with those of the sub-agents within it."""
    session = convert(record, _WekaSession, strict=False)
    rows: list[Record] = []

    def add_agent(entries: list[_WekaEntry], offset_s: Decimal, previous: list[_Parent]) -> list[_Parent]:
        """Add an agent's calls, and return its last. Sub-agents run side by side, and its next call joins them."""
        scopes = {"global": "", "local": f"{session.id}/"}
        scope = scopes.get(session.hash_id_scope or "", f"{session.id}/{len(rows)}/{offset_s}")
        branches: list[_Parent] = []
        is_first = True
        for entry in entries:
            if entry.type == "subagent":
                if entry.requests:
                    branches += add_agent(entry.requests, _subagent_offset_s(entry, offset_s, previous), previous)
                continue
            start_s, parents = offset_s + entry.t, branches or previous
            think_s = max(_ZERO, start_s - max(parent.end_s for parent in parents)) if parents else None
            # A stated think time runs from the agent's own last call, so it includes the work of sub-agents.
            if think_s is not None and entry.think_time is not None and not is_first:
                think_s = max(_ZERO, min(think_s, entry.think_time) if branches else entry.think_time)
            previous, branches, is_first = [_Parent(len(rows), start_s, start_s + (entry.api_time or 0))], [], False
            names = " ".join(str(parent.call) for parent in parents)
            call = {"t": start_s, "id": session.id, "call": len(rows), "parents": names, "think_time": think_s}
            hashes = {"hash_ids": entry.hash_ids, "block_size": session.block_size, "hash_id_scope": scope}
            rows.append({"in": entry.prompt, "out": entry.out, "model": entry.model} | call | hashes)
        return branches or previous

    add_agent(session.requests, _ZERO, [])
    return rows


def _subagent_offset_s(agent: _WekaEntry, outer_offset_s: Decimal, previous: list[_Parent]) -> Decimal:
    """Return what to add to the times of a sub-agent's calls."""
    first_s = (agent.requests or [agent])[0].t
    if first_s > 0 and first_s >= agent.t - 1:
        return outer_offset_s  # They are on the session's clock already.
    # The published sessions stamp a sub-agent when it ends.
    start_s = outer_offset_s + agent.t - (agent.duration_ms or _ZERO) / 1_000
    return start_s if start_s >= max((call.start_s for call in previous), default=_ZERO) else outer_offset_s + agent.t


_WEKA = Layout(
    "WEKA agent session",
    ("id", "requests", "block_size | hash_id_scope"),
    {
        "arrival": "t",
        "prompt_tokens": "in",
        "output_tokens": "out",
        "session": "id",
        "call": "call",
        "parents": "parents",
        "think_s": "think_time",
        "hash_block_tokens": "block_size",
        "hash_scope": "hash_id_scope",
    },
    time_unit="s",
    hash_block_tokens=64,
    is_one_workload=True,
    unpack=_weka_calls,
)

_TRACELAB_INPUTS = ("user_message", "agent_message", "system_message", "tool_result")
_TRACELAB_OUTPUTS = ("reasoning", "text", "tool_call")


class _TimingEvent(Struct):
    event_type: str | None = None
    timestamp: datetime | None = None


def _tracelab_round(record: Record) -> Iterator[Record]:
    """Yield a round of TraceLab, which is sent at its last input before any output and ends at its last output."""
    listed = record.get("timing_events") or []
    events = convert(decode_json(listed) if isinstance(listed, str) else listed, list[_TimingEvent])
    times = [(event.event_type, at.replace(tzinfo=at.tzinfo or UTC)) for event in events if (at := event.timestamp)]
    outputs = [at for kind, at in times if kind in _TRACELAB_OUTPUTS]
    inputs = [at for kind, at in times if kind in _TRACELAB_INPUTS and at <= min(outputs, default=at)]
    sent = max(inputs, default=min((at for _, at in times), default=None))
    ended = max(outputs, default=sent)
    timing = {"last_input": sent and sent.isoformat(), "last_output": ended and ended.isoformat()}
    yield record | {"timing_events": timing}


_TRACELAB = Layout(
    "TraceLab agent rounds",
    ("session_id", "input_tokens_total", "timing_events"),
    {
        "arrival": "timing_events.last_input",
        "ended": "timing_events.last_output",
        "prompt_tokens": "input_tokens_total",
        "output_tokens": "output_tokens",
        "cached_tokens": "prefix_tokens",
        "session": "session_id",
    },
    is_utc=True,
    uncounted="no_token_counts",
    is_one_workload=True,
    unpack=_tracelab_round,
)


def _plain(name: str, arrival: str, prompt: str, output: str, unit: str | None, *marks: str, **more: str) -> Layout:
    fields = {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output, **more}
    return Layout(name, (arrival, prompt, output, *marks), fields, unit)


NATIVE = _plain(
    "native", "arrival_s", *LENGTHS, "s", prefix="prefix", call="call", parents="parents", think_s="think_s"
)
_HASHED = ("timestamp", "input_length", "output_length")
_BAILIAN = _plain(
    "Qwen Bailian", *_HASHED, "s", "chat_id", "parent_chat_id", session="chat_id", follows="parent_chat_id"
)

LAYOUTS = (
    NATIVE,
    _plain("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    _BAILIAN._replace(hash_block_tokens=16),
    _plain("Mooncake", *_HASHED, "ms", "hash_ids")._replace(hash_block_tokens=512),
    _plain("Mooncake", *_HASHED, "ms")._replace(hash_block_tokens=512, has_whole_times=True),
    _plain("BurstGPT", "Timestamp", "Request tokens", "Response tokens", "s"),
    _plain("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
    _WEKA,
    _TRACELAB,
    _SPANS._replace(marks=("resourceSpans",), unpack=_otlp_spans),
    _SPANS,
    _LITELLM,
    _LANGFUSE,
    _OPENROUTER,
    _AIPERF,
    _USAGE,
)
