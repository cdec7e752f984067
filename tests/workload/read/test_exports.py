"""Exports that could be misread without a word."""

import pytest

from fleetfit.errors import InputError
from workload.read.log_files import S, json_lines, rows, table

T = 1_740_823_200


def noted(trace, words):
    return any(words in note for note in trace.notes)


@pytest.mark.parametrize("prompts", [['"so', "b", 'a 5"', "d"], ['"a" or b', 'c "d', "e", '{"f": "g"}']])
@pytest.mark.parametrize("ending", ["\n", "\n\n"])
def test_quotes_in_a_tsv_without_quoting_swallow_no_rows(read, prompts, ending):
    lines = "".join(f"{at}\t{prompt}\t{at + 1}\t2{ending}" for at, prompt in enumerate(prompts))
    trace = read("arrival_s\tprompt\tprompt_tokens\toutput_tokens\n" + lines)
    assert rows(trace) == [(0, 1, 2), (S, 2, 2), (2 * S, 3, 2), (3 * S, 4, 2)]


@pytest.mark.parametrize("prompt", ['say "a"', 'a\tb\n"c"'])
def test_a_tsv_with_quoting_keeps_its_cells(read, prompt):
    record = {"arrival_s": 0, "prompt_tokens": 1, "output_tokens": 2, "tenant": 'a "b"', "prompt": prompt}
    trace = read(table([record] * 2, delimiter="\t"))
    assert (rows(trace), trace.labels["tenant"].names) == ([(0, 1, 2)] * 2, ('a "b"',))


@pytest.mark.parametrize(
    "content",
    [
        " arrival_s | isl | osl \n-----------+-----+-----\n 0 | 10 | 5\n 2 | 11 | 5\n(2 rows)\n\n",
        "+---+---+---+\n| arrival_s | isl | osl |\n+---+---+---+\n| 0 | 10 | 5 |\n| 2 | 11 | 5 |\n+---+---+---+\n",
        "| arrival_s | isl | osl |\n|:---|---:|---|\n| 0 | 10 | 5 |\n| 2 | 11 | 5 |\n",
    ],
)
def test_rulings_are_no_rows(read, content):
    assert rows(read(content)) == [(0, 10, 5), (2 * S, 11, 5)]


def test_langfuse_usage_under_openai_names_is_read_and_characters_are_not(read):
    usages = [
        ({"prompt_tokens": 9, "completion_tokens": 3}, {"input": 0, "output": 0, "unit": "TOKENS"}),
        ({}, {"input": 500, "output": 50, "unit": "CHARACTERS"}),
    ]
    trace = read(json_lines({"startTime": T, "usageDetails": details, "usage": usage} for details, usage in usages))
    assert (rows(trace), trace.reading.left_out) == ([(0, 9, 3)], {"no_token_counts": 1})


def test_bedrock_counts_cached_tokens_beside_the_prompt(read):
    counts = {"inputTokenCount": 10, "cacheReadInputTokenCount": 1_000, "cacheWriteInputTokenCount": 5}
    trace = read(json_lines([{"timestamp": T, "input": counts, "output": {"outputTokenCount": 4}}]))
    assert (rows(trace), trace.cached_tokens.tolist()) == ([(0, 1_015, 4)], [1_000])


def test_openinference_spans_are_model_calls_too(read):
    counts = [
        {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 5},
        {"llm.token_count.prompt": 4, "llm.token_count.completion": 3},
    ]
    trace = read(json_lines({"start_time": T + at, "attributes": one} for at, one in enumerate(counts)))
    assert rows(trace) == [(0, 10, 5), (S, 4, 3)]


@pytest.mark.parametrize("ids", ["aab", "abc"])
def test_parts_of_one_reply_get_a_note(read, ids):
    usage = {"input_tokens": 4, "output_tokens": 50}
    trace = read(json_lines({"ts": T + at, "message": {"id": one, "usage": usage}} for at, one in enumerate(ids)))
    assert noted(trace, "comes again in 1 row") == (ids == "aab")


@pytest.mark.parametrize(("times", "is_doubted"), [("853 412 612 300 950", True), ("1 3 2 4 5", False)])
def test_durations_taken_for_arrivals_get_a_note(read, times, is_doubted):
    trace = read("time_ms,isl,osl\n" + "".join(f"{time},1,2\n" for time in times.split()))
    assert noted(trace, "time_ms are in no order") == is_doubted


def test_a_cache_hit_column_outside_litellm_gets_a_note(read):
    content = f"startTime,prompt_tokens,completion_tokens,cache_hit\n{T},1,2,False\n{T + 1},3,4,True\n"
    assert noted(read(content), "--filter 'cache_hit!=True'")
    filtered = read(content, filter=("cache_hit!=True",))
    assert (rows(filtered), noted(filtered, "cache_hit")) == ([(0, 1, 2)], False)


def test_a_short_prompt_in_place_of_a_header_is_not_shown(read):
    with pytest.raises(InputError, match=r"in '1740823200,\.\.\.,1,2'"):
        read(f"{T},my pin 1234,1,2\n{T},hello,1,2\n")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda records: dict(enumerate(records)),
        lambda records: {f"req.{at}": record for at, record in enumerate(records)},
        lambda records: {"created": T, "totals": {"prompt_tokens": 6, "output_tokens": 6}, "requests": records},
    ],
)
def test_one_object_that_holds_the_requests_is_not_one_request(read, wrap):
    records = [{"timestamp": T + at, "prompt_tokens": at + 1, "output_tokens": 2} for at in range(3)]
    assert rows(read(json_lines([wrap(records)]))) == [(0, 1, 2), (S, 2, 2), (2 * S, 3, 2)]


def test_a_lone_request_with_parts_stays_one(read):
    usage = {"input_tokens": 3, "output_tokens": 4}
    record = {"created": T, "usage": usage, "estimate": usage, "steps": [usage, usage]}
    assert rows(read(json_lines([record]))) == [(0, 3, 4)]
