"""The layouts that are known. A new one is a row of `LAYOUTS`; the first whose marks are all there is used."""

from fleetfit.workload.reading.layouts.common import ANY_ARRIVAL, ANY_TABLE, OPTIONAL_FIELDS
from fleetfit.workload.reading.layouts.layout import Layout, Rule
from fleetfit.workload.reading.layouts.otel import OTLP, SPANS
from fleetfit.workload.reading.layouts.tracelab import TRACELAB
from fleetfit.workload.reading.layouts.weka import WEKA

__all__ = ["ANY_TABLE", "LAYOUTS", "NATIVE", "OPTIONAL_FIELDS", "Layout"]


def _plain(name: str, arrival: str, prompt: str, output: str, time_unit: str | None) -> Layout:
    fields = {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output}
    return Layout(name, (arrival, prompt, output), fields, time_unit)


def _with(layout: Layout, *marks: str, **fields: str) -> Layout:
    return layout._replace(marks=(*layout.marks, *marks), fields={**layout.fields, **fields})


NATIVE = _with(
    _plain("native", "arrival_s", "prompt_tokens", "output_tokens", "s"),
    **{name: name for name in ("prefix", "call", "parents", "think_s")},
)
_MOONCAKE = _plain("Mooncake", "timestamp", "input_length", "output_length", "ms")._replace(hash_block_tokens=512)
_BAILIAN = _plain("Qwen Bailian", "timestamp", "input_length", "output_length", "s")._replace(hash_block_tokens=16)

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
        # Each kind of token, such as input_cached_tokens, is counted apart from the others.
        "prompt_tokens": "usageDetails.*input* | usageDetails.prompt_tokens"
        " | inputUsage | usage.input | promptTokens | inputTokens",
        "output_tokens": "usageDetails.*output* | usageDetails.completion_tokens"
        " | outputUsage | usage.output | completionTokens | outputTokens",
        "cached_tokens": "usageDetails.input_cached_tokens | usageDetails.input_cache_read"
        " | usageDetails.cache_read_input_tokens",
        "total_tokens": "usageDetails.total",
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
        "arrival": ANY_ARRIVAL,
        # OpenAI counts cached tokens within the prompt. Anthropic counts them beside it.
        "prompt_tokens": "usage.prompt_tokens"
        " | usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens",
        "output_tokens": "usage.completion_tokens | usage.output_tokens",
        "cached_tokens": "usage.prompt_tokens_details.cached_tokens | usage.input_tokens_details.cached_tokens"
        " | usage.cache_read_input_tokens | usage.prompt_cache_hit_tokens",
        "total_tokens": "usage.total_tokens",
        "request_id": "id | message.id",
    },
    rules=(Rule("not_generating", "object", "list|embedding"),),
    uncounted="no_token_counts",
)

LAYOUTS = (
    NATIVE,
    _plain("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    _with(_BAILIAN, "chat_id", "parent_chat_id", session="chat_id", follows="parent_chat_id"),
    _with(_MOONCAKE, "hash_ids"),
    _MOONCAKE._replace(has_whole_times=True),
    _plain("BurstGPT", "Timestamp", "Request tokens", "Response tokens", "s"),
    _plain("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
    WEKA,
    TRACELAB,
    OTLP,
    SPANS,
    _LITELLM,
    _LANGFUSE,
    _USAGE,
)
