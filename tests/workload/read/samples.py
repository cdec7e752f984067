"""Records of known layouts, which several test files read or damage."""

from workload.read.log_files import HEADER, S, json_lines

SECRET = "my password is swordfish, keep it safe"


def spend_log(second, prompt, output, cached=0, **columns):
    """A row of LiteLLM_SpendLogs. It ends the sooner, the later it starts."""
    return {
        "request_id": f"chatcmpl-{second}",
        "call_type": "acompletion",
        "spend": 0.01,
        "total_tokens": prompt + output,
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "endTime": f"2025-06-21 16:12:{59 - second:02}.000",
        "startTime": f"2025-06-21 16:11:{second:02}.250",
        "completionStartTime": "2025-06-21 16:12:00.000",
        "model": "llama",
        "model_group": "chat",
        "user": "ann",
        "metadata": {"usage_object": {"prompt_tokens_details": {"cached_tokens": cached}}},
        "cache_hit": "False",
        "team_id": "",
        "messages": [{"role": "user", "content": SECRET}],
        "session_id": "s1",
        "status": "success",
    } | columns


SPEND_LOGS = [
    spend_log(1, 100, 10, cached=64, team_id="=1+1"),
    spend_log(2, 100, 10, cache_hit="True"),
    spend_log(3, 50, 0, call_type="aembedding", model="bge"),
    spend_log(4, 0, 0, call_type="", status="failure"),
    spend_log(5, 200, 20, cache_hit="None", user="[red]"),
    spend_log(5, 200, 20, cache_hit="None", user="[red]"),
    spend_log(9, 300, 30, model="qwen"),
]


def span(number, attributes, **fields):
    typed = [
        {"key": f"gen_ai.{key}", "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in attributes.items()
    ]
    start = str(1_750_000_000 * S + number * S + number)
    return {"traceId": "t", "spanId": f"s{number}", "startTimeUnixNano": start, "attributes": typed} | fields


CALLS = f"{HEADER},session,call,parents,think_s\n"


def hashed(requests):
    return json_lines(
        {"timestamp": time, "input_length": prompt, "output_length": 1, "hash_ids": ids}
        for time, (prompt, ids) in enumerate(requests)
    )


def weka_call(t, ids, api_time, think_time, model="big"):
    times = {"t": t, "api_time": api_time, "think_time": think_time}
    return times | {"type": "n", "model": model, "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids}


def weka_session(name, scope="local"):
    def subagent(end, duration_ms, *requests):
        return {"t": end, "type": "subagent", "duration_ms": duration_ms, "requests": requests}

    requests = [
        weka_call(0, [1], 4, 0),
        subagent(15, 10_000, weka_call(0, [7], 2, 0, "small"), weka_call(5, [7, 8], 5, 3, "small")),
        subagent(26, 20_000, weka_call(0, [7, 9], 20, 0, "small")),
        weka_call(28, [1, 2], 2, 24),
        weka_call(40, [1, 2, 3], 2, 10),
    ]
    return {"id": name, "block_size": 64, "hash_id_scope": scope, "requests": requests}
