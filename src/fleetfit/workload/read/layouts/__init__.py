"""The layouts that are known. A new one is a row of `LAYOUTS`; the first whose marks are all there is used."""

from fleetfit.workload.read.layouts.common import ANY_ARRIVAL, ANY_TABLE, OPTIONAL_FIELDS
from fleetfit.workload.read.layouts.layout import Layout, Rule
from fleetfit.workload.read.layouts.otel import OTLP, SPANS
from fleetfit.workload.read.layouts.tracelab import TRACELAB
from fleetfit.workload.read.layouts.weka import WEKA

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
        "arrival": ANY_ARRIVAL,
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
        # It includes reasoning tokens.
        "output_tokens": "metrics.output_sequence_length.value | metrics.usage_completion_tokens.value",
        "cached_tokens": "metrics.usage_prompt_cache_read_tokens.value",
        # A conversation_id names an entry of the data set, which many sessions may replay.
        "session": "metadata.x_correlation_id",
    },
    rules=(Rule("warm_up", "metadata.phase_kind | metadata.benchmark_phase", "warmup"),),
    uncounted="failed",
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
    _OPENROUTER,
    _AIPERF,
    _USAGE,
)
