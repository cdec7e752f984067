"""Logs of gateways and tracers, built from their publishers' schemas."""

import io
import json

import polars as pl
import pytest
from paths import DATA

from fleetfit.errors import InputError
from workload.read.log_files import HEADER, S, json_lines, rows, table, texts
from workload.read.samples import SECRET, SPEND_LOGS, span, spend_log


def parquet(records):
    out = io.BytesIO()
    pl.read_json(json.dumps(records).encode(), infer_schema_length=None).write_parquet(out)
    return out.getvalue()


@pytest.mark.parametrize("write", [table, json_lines, json.dumps, parquet])
def test_litellm(read, write):
    with pytest.raises(InputError, match=r"2 models: 'llama' \(2\), 'qwen' \(1\).*--filter model=NAME.*--all-models"):
        read(write(SPEND_LOGS))
    trace = read(write(SPEND_LOGS), filter=("model=llama",))
    assert rows(trace) == [(0, 100, 10), (4 * S, 200, 20)]
    assert (trace.cached_tokens.tolist(), texts(trace, "tenant")) == ([64, 0], ["=1+1", "[red]"])
    assert trace.reading.left_out == dict.fromkeys(
        ("not_generating", "cached_replies", "failed", "filtered", "repeated"), 1
    )
    assert (trace.reading.columns["arrival"], trace.calls) == ("startTime", None)
    assert len(read(write(SPEND_LOGS), all_models=True)) == 3


def test_outputs_count_what_was_left_out_and_hold_no_prompt(cli, tmp_path):
    log, out = tmp_path / "log.csv", tmp_path / "out.csv"
    log.write_text(table([*SPEND_LOGS, spend_log(10, 1, 1, prompt_tokens=SECRET)]) + f'"{SECRET}",1\n')
    flags = "--all-models --skip-bad-rows"
    fleet = "--step-time 1ms --slo ttft.p99<=1s"
    commands = [
        ("inspect", flags),
        ("inspect", flags, "--json"),
        ("generate", flags, "-o", out),
        ("replay", flags, fleet, "--json"),
        ("plan", flags, fleet),
        ("sweep", flags, fleet, "--vary replicas=1,2"),
        ("compare", flags, fleet, "--replicas 1,2"),
        ("replay", flags, fleet, "--requests", out),
    ]
    for command, *words in commands:
        ran = cli(command, log, *words)
        shown = ran.out + ran.err
        assert ran.status == 0
        assert "Skipped 2 bad rows" in shown and "1 answered from a cache" in shown
        assert "swordfish" not in shown + (out.read_text() if out.exists() else "")
    assert ",'=1+1," in out.read_text()
    assert "\n[red] " in cli("inspect", log, flags).out
    refused = cli("inspect", log, "--all-models")
    assert refused.status == 2 and "line 10" in refused.err and "swordfish" not in refused.err


def test_opentelemetry(read):
    usage = {"usage.input_tokens": 100, "usage.output_tokens": 10}
    spans = [
        span(0, {}, name="GET /chat"),
        span(1, {"operation.name": "invoke_agent", **usage}),
        span(2, {"operation.name": "chat", "usage.cache_read.input_tokens": 32, "conversation.id": "c", **usage}),
        span(3, {"operation.name": "embeddings", "usage.input_tokens": 9}),
        span(4, {"operation.name": "chat"}, status={"code": 2}),
        span(5, {"operation.name": "chat", **usage}),
        span(6, {"usage.prompt_tokens": 7, "usage.completion_tokens": 3}, parentSpanId="s5"),
    ]
    trace = read(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    assert rows(trace) == [(0, 100, 10), (4 * S + 4, 7, 3)]
    assert (trace.cached_tokens.tolist(), texts(trace, "session")) == ([32, 0], ["c", ""])
    assert trace.reading.left_out == {"not_model_calls": 2, "not_generating": 1, "failed": 1, "repeated": 1}
    flat = {"start_time": "2025-01-01T00:00:00Z", "attributes": {f"gen_ai.{key}": n for key, n in usage.items()}}
    assert rows(read(json_lines([flat]))) == rows(read(table([flat]))) == [(0, 100, 10)]


@pytest.mark.parametrize("write", [table, json_lines, parquet])
def test_langfuse_adds_up_its_kinds_of_token(read, write):
    def observation(second, kind, **usage):
        return {
            "id": f"o{second}",
            "type": kind,
            "created_at": "2024-05-29 14:00:00.000000",
            "start_time": f"2024-05-29 13:46:0{second}.963000",
            "input": json.dumps({"model": f"m{second}", "question": SECRET}),
            "provided_model_name": "llama" * bool(usage),
            "usage_details": usage,
        }

    trace = read(
        write(
            [
                observation(0, "SPAN"),
                observation(1, "GENERATION", input=20, output=5, total=25),
                observation(3, "GENERATION", input=20, input_cached_tokens=80, output=5, output_reasoning_tokens=45),
                observation(4, "EMBEDDING", input=20),
            ]
        )
    )
    assert (rows(trace), trace.cached_tokens.tolist()) == ([(0, 20, 5), (2 * S, 100, 50)], [0, 80])
    assert trace.reading.left_out == {"not_model_calls": 1, "not_generating": 1}


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 60}},
        {"input_tokens": 100, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 60}},
        {"input_tokens": 10, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 60, "output_tokens": 9},
    ],
)
def test_usage_objects_at_any_depth(read, usage):
    errors = [{"timestamp": "2025-01-01T00:00:00Z", "response": {"error": SECRET * 100}}] * 300
    trace = read(json_lines([*errors, {"timestamp": "2025-01-01T00:00:01Z", "response": {"body": {"usage": usage}}}]))
    assert (rows(trace), trace.cached_tokens.tolist()) == ([(0, 100, 9)], [60])
    assert trace.reading.left_out == {"no_token_counts": 300}


@pytest.mark.parametrize(
    "content",
    [
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,472,18,490,Conversation log\n45,ChatGPT,1087,0,1087,API log\n118,ChatGPT,417,276,693,API log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5.0,a,43,GPT-4,472,18,490,Conversation log\n45.0,,0,GPT-4,0,0,0,API log\n118.0,,2,GPT-4,417,276,693,API log\n",
    ],
)
def test_burstgpt(read, content):
    trace = read(content)
    assert (rows(trace), trace.reading.left_out) == ([(5 * S, 472, 18), (118 * S, 417, 276)], {"failed": 1})


def test_bailian_is_in_seconds_with_blocks_of_16(read):
    turns = [(7, -1, 0.5, [1, 2]), (8, -1, 1, [3, 2]), (9, 7, 2, [1, 2, 4]), (10, 9, 61, [1, 5])]
    names = ("chat_id", "parent_chat_id", "timestamp", "hash_ids")
    trace = read(
        json_lines(
            dict(zip(names, turn, strict=True), input_length=16 * len(turn[3]), output_length=1) for turn in turns
        )
    )
    assert trace.arrival_ns.tolist() == [S // 2, S, 2 * S, 61 * S]
    assert (texts(trace, "session"), trace.prefixes.values[:, 1].tolist()) == (["7", "8", "7", "7"], [32, 32, 16])


def test_any_table_through_named_columns(read):
    content = json_lines([{"when": 1500, "usage": {"input": 5, "output": 2, "thought": 4}}])
    with pytest.raises(InputError, match="--column prompt_tokens=NAME"):
        read(content)
    columns = ("arrival_ms=when", "prompt_tokens=usage.input", "output_tokens=usage.output+usage.thought")
    assert rows(read(content, column=columns)) == [(1_500_000_000, 5, 6)]
    for wrong, message in (("tenant=who", "unknown column 'who'"), ("tenant=usage.who", "no row has a value")):
        with pytest.raises(InputError, match=message):
            read(content, column=(*columns, wrong))


def test_a_key_that_first_appears_late_is_read(read):
    early = [{"arrival_s": 0, "prompt_tokens": 1, "output_tokens": 1, "prompt": SECRET * 300}] * 200
    assert texts(read(json_lines([*early, early[0] | {"class": "batch"}])), "class")[-2:] == ["default", "batch"]


def test_skipped_rows_are_counted(read):
    content = f'{HEADER}\n0,1,1\n1,x,1\n2,1\n3,"1,1\n4,4,4\n5,5,0\n,6,6\n1700000000,7,7\n8,8,8\n'
    trace = read(content, skip_bad_rows=True)
    assert rows(trace) == [(0, 1, 1), (4 * S, 4, 4), (8 * S, 8, 8)]
    assert (trace.reading.rows, trace.reading.bad_rows, trace.reading.left_out) == (9, 5, {"failed": 1})


@pytest.mark.skipif(not DATA.is_dir(), reason="the published traces are not beside this checkout")
@pytest.mark.parametrize(
    ("name", "requests"),
    [
        ("traces/weka_agent_session.json", 41),
        ("traces/tracelab_agent_rounds.jsonl", 19),
        ("formats/azure_2024.csv", 10),
        ("formats/vidur_trace.csv", 500),
        ("formats/vllm_spans.otlp.jsonl", 282),
        ("runs/rtx4090_llama8b.csv", 300),
    ],
)
def test_published_samples_replay_without_a_flag(cli, name, requests):
    assert cli("replay", DATA / name, "--step-time 1ms --json").json["requests"]["completed"] == requests
