"""Each token is counted once, and each model and label is known for what it is."""

import pytest

from fleetfit.errors import InputError
from workload.read.log_files import S, json_lines, rows, table, texts

T = 1_740_823_200


def langfuse(**usage):
    return {"startTime": T, "usageDetails": usage}


def usage(**counts):
    return {"created": T, "usage": counts}


def flat(**counts):
    return {"ts": T, **counts}


def span(prefix, counts):
    return {"start_time": T, "attributes": {f"{prefix}.{key}": count for key, count in counts.items()}}


def gemini(**counts):
    return {"timestamp": T, "usageMetadata": {f"{kind}TokenCount": count for kind, count in counts.items()}}


# Each is a prompt of 900 tokens and an output of 70, with the cached tokens given.
SAME_REQUEST = [
    (usage(inputTokens=900, outputTokens=70, totalTokens=970, cachedInputTokens=512, reasoningTokens=30), 512),
    (usage(inputTokens=900, outputTokens=70, inputTokenDetails={"cacheReadTokens": 512, "cacheWriteTokens": 9}), 512),
    (langfuse(input=900, input_priority=900, output=70, output_priority=70, total=970), 0),
    (langfuse(input=900, input_flex=900, output=70, output_flex=70), 0),
    (langfuse(input=0, input_priority=900, output=0, output_priority=70, total=970), 0),
    (langfuse(input=500, input_priority=400, output=70, total=970), 0),
    (langfuse(input=600, input_priority=600, input_priority_cache_read=300, output=70, total=970), 300),
    (langfuse(input=900, input_cached_tokens=300, output=70, output_reasoning=30, total=970), 300),
    (langfuse(input=600, input_cached_tokens=300, output=40, output_reasoning=30, total=970), 300),
    (langfuse(input=600, cache_read_input_tokens=300, cache_creation_input_tokens=50, output=70, total=970), 300),
    (langfuse(input=600, cached_tokens=300, output=70, total=970), 300),
    (langfuse(input=900, output=40, reasoning_tokens=30), 0),
    (langfuse(input=900, output=70, reasoning_tokens=30, total=970), 0),
    (langfuse(prompt_tokens=900, completion_tokens=70, cache_read_input_tokens=300), 300),
    (usage(prompt_tokens=900, completion_tokens=70, completion_tokens_details={"reasoning_tokens": 30}), 0),
    (usage(prompt_tokens=900, completion_tokens=40, reasoning_tokens=30, total_tokens=970), 0),
    (usage(prompt_tokens=900, completion_tokens=10, completion_tokens_details={"reasoning_tokens": 60}), 0),
    (usage(input_tokens=900, cache_read_input_tokens=300, output_tokens=70, total_tokens=970), 300),
    (usage(input_tokens=100, cache_read_input_tokens=800, output_tokens=70, total_tokens=170), 800),
    (usage(inputTokens=550, cacheReadInputTokens=300, cacheWriteInputTokens=50, outputTokens=70), 300),
    (gemini(prompt=800, toolUsePrompt=100, cachedContent=300, candidates=40, thoughts=30, total=970), 300),
    (gemini(prompt=900, candidates=70, thoughts=30, total=970), 0),
    (flat(input_tokens=50, cache_read_tokens=800, cache_write_tokens=50, output_tokens=70), 800),
    (flat(prompt_tokens=600, cached_tokens=300, completion_tokens=70, total_tokens=970), 300),
    (flat(meta={"input_tokens": 900, "output_tokens": 70, "input_token_details": {"cache_read": 300}}), 300),
    (span("llm.token_count", {"prompt": 900, "prompt_details.cache_read": 300, "completion": 70}), 300),
    (span("llm.token_count", {"prompt": 900, "completion": 40, "completion_details.reasoning": 30, "total": 970}), 0),
    (span("gen_ai.usage", {"input_tokens": 100, "cache_read_input_tokens": 800, "output_tokens": 70}), 800),
]


@pytest.mark.parametrize("write", [json_lines, table])
@pytest.mark.parametrize(("record", "cached"), SAME_REQUEST)
def test_each_token_is_counted_once(read, write, record, cached):
    trace = read(write([record]))
    assert rows(trace) == [(0, 900, 70)]
    assert (0 if trace.cached_tokens is None else trace.cached_tokens[0]) == cached
    assert not any("total is not" in note for note in trace.notes)


def test_rows_that_show_a_model_to_count_apart_decide_for_its_other_rows(read):
    calls = [("a", 10, 60), ("a", 40, 30), ("b", 70, 30)]
    log = table([flat(model=name, isl=5, osl=output, reasoning_tokens=thought) for name, output, thought in calls])
    assert read(log, all_models=True).output_tokens.tolist() == [70, 70, 70]


def test_tokens_that_only_the_total_has_stop_the_run_until_the_user_names_the_columns(read):
    log = table([flat(isl=900, osl=40, musing=30, total_tokens=970)])
    with pytest.raises(InputError, match=r"column total_tokens: .* 30 tokens more.*output_tokens=A\+B"):
        read(log)
    assert rows(read(log, column=("output_tokens=osl+musing",))) == [(0, 900, 70)]
    trace = read(log, column=("output_tokens=osl",))
    assert rows(trace) == [(0, 900, 40)] and "total is not" in trace.notes[0]


@pytest.mark.parametrize(
    "naming",
    [
        *(lambda name, key=key: {key: name} for key in ("Model Version", "model_slug", "servedModel", "deployment")),
        lambda name: {"request": {"llm_model": name}, "deployment": "prod"},
        *(lambda name, key=key: {key: name} for key in ("gen_ai_response_model", "Foundation Model", "models")),
        lambda name: {"served_entity_name": name},
        lambda name: {"engine": name},
        lambda name: {"device": {"model": "phone"}, "call": {"model": name}},
        lambda name: {"model": {"name": name}},
        lambda name: {"properties": {"$ai_model": name}},
    ],
)
@pytest.mark.parametrize(
    "record", [flat(isl=1, osl=1), langfuse(input=1, output=1), usage(input_tokens=1, output_tokens=1)]
)
def test_several_models_are_noticed_under_any_name(read, naming, record):
    log = json_lines(record | naming(name) for name in "aab")
    with pytest.raises(InputError, match=r"2 models: 'a' \(2\), 'b' \(1\)"):
        read(log)
    assert len(read(log, filter=("model=a",))) == 2


def test_openrouter(read):
    header = "generation_id,created_at,tokens_prompt,tokens_completion,tokens_reasoning,tokens_cached,"
    header += "model_permaslug,user"
    lines = [f"g{at},2026-01-05 08:00:0{at}.000,900,70,30,{at}00,{name},ann" for at, name in enumerate("xyx", 1)]
    log = "\n".join([header, *lines, lines[0]])
    with pytest.raises(InputError, match="2 models"):
        read(log)
    trace = read(log, filter=("model=x",))
    assert (rows(trace), trace.cached_tokens.tolist()) == ([(0, 900, 70), (2 * S, 900, 70)], [100, 300])
    assert texts(trace, "tenant") == ["ann", "ann"]


def test_aiperf(read):
    def record(second, phase, **metrics):
        return {
            "metadata": {"request_start_ns": (T + second) * S + 1, "benchmark_phase": phase},
            "metrics": {name: {"value": value, "unit": "tokens"} for name, value in metrics.items()},
        }

    lengths = {"input_sequence_length": 900, "output_sequence_length": 70, "reasoning_token_count": 30}
    records = [record(0, "profiling", error_isl=5), record(1, "warmup", **lengths)]
    trace = read(json_lines([*records, record(5, "profiling", **lengths), record(2, "profiling", **lengths)]))
    assert (rows(trace), trace.reading.left_out) == ([(0, 900, 70), (3 * S, 900, 70)], {"warm_up": 1, "failed": 1})


def test_labels_that_look_the_same_are_one(read):
    names = ["Caf\u00e9 Sud", "Cafe\u0301\u00a0Sud", "\u200bCaf\u00e9\u202fSud\u2060", "Caf\u00e9  Sud \u200e"]
    log = table([flat(isl=1, osl=1, tenant=name, model=name) for name in names])
    assert texts(read(log), "tenant") == [names[0]] * 4
    assert len(read(log, filter=(f"tenant={names[1]}",))) == 4
