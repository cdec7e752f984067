"""The names that tables commonly have."""

from fleetfit.workload.read.layouts.layout import Layout

# The start of a request comes before the time at which it was logged.
_ARRIVALS = (
    *("arrival", "arrival_time", "arrived_at", "start_time", "start_times", "started_at", "start_timestamp"),
    *("request_start", "request_timestamp", "received_at", "sent_at", "start"),
    *("timestamp", "@timestamp", "datetime", "date+time", "created", "created_at", "event_time", "ts", "time"),
    # nginx logs a duration as request_time.
    *("request_time", "date", "t", "epoch", "unix_time", "offset"),
)
_ENDINGS = ("", "_s", "_sec", "_seconds", "_ms", "_millis", "_us", "_ns", "_utc", "_unix")

ANY_ARRIVAL = " | ".join(name + ending for name in _ARRIVALS for ending in _ENDINGS)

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
# Under such a name, these are a server or its index. An id may be a model's, though it is a number.
NOT_A_MODEL = r"[0-9]{1,3}(?:\.0)?|vllm|sglang|tgi|trt-?llm|tensorrt(?:[-_]llm)?"

# What may stand beside a row's prompt and output tokens, in the same object.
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

# What any layout may have besides its own.
OPTIONAL_FIELDS = {
    "cached_tokens": "cached_tokens | cached_prompt_tokens | cached_input_tokens",
    "class": "class | request_class | slo_class",
    # Not `user`, which in a transcript is the prompt.
    "tenant": "tenant | tenant_id | team_id | team | customer_id | user_id",
    "session": "session | session_id | conversation_id | thread_id",
    "priority": "priority",
    "hash_ids": "hash_ids",
    "status": "status | status_code | http_status | level",
    "error": "error | error_code | error_type",
}

ANY_TABLE = Layout(
    "common names",
    (),
    {
        "arrival": ANY_ARRIVAL,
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
