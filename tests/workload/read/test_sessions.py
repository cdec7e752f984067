"""Shared prefixes, and calls that wait for one another, as files give them."""

import json
import random

import numpy as np
import pytest
from paths import DATA

from fleetfit.analysis.traffic import describe
from fleetfit.errors import InputError
from fleetfit.workload import read_trace, write_trace
from workload.read.log_files import HEADER, S, json_lines, lists, rows, texts
from workload.read.samples import CALLS, hashed, weka_session

MOONCAKE = DATA / "traces/mooncake_conversation.jsonl"


def tokens_of(pairs):
    return [run for (run, end), (_, start) in zip(pairs, [(0, 0), *pairs], strict=False) for _ in range(start, end)]


def common_length(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def waits(trace):
    calls = trace.calls
    return list(zip(calls.number.tolist(), lists(calls.parents), (calls.think_ns / S).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_runs_share_exactly_what_the_hashes_share(read, seed):
    """Three ids in all, so that equal ones follow different prefixes."""
    rng = random.Random(seed)
    ids = [rng.choices([1, 11, 2], k=rng.randint(1, 6)) for _ in range(40)]
    prompts = [4 * len(blocks) - rng.randrange(4) for blocks in ids]
    trace = read(hashed(zip(prompts, ids, strict=True)), hash_block_tokens=4)
    tokens = [tokens_of(pairs) for pairs in lists(trace.prefixes)]
    reused = 0
    for one in range(40):
        shared = [min(4 * common_length(ids[one], ids[other]), prompts[one], prompts[other]) for other in range(one)]
        assert [common_length(tokens[one], tokens[other]) for other in range(one)] == shared
        reused += min(max(shared, default=0), prompts[one] - 1)
    assert describe(trace).prefix_reuse.share == reused / sum(prompts)


def test_a_run_ends_only_at_a_fork(read):
    ids = [[1, 2], [1, 2, 3, 9], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 8], [1, 2, 3, 6], [1, 2, 3, 6], [7]]
    pairs = lists(read(hashed((512 * len(blocks) - 12, blocks) for blocks in ids)).prefixes)
    assert [[end for _, end in row] for row in pairs] == [
        [1_012], [1_536], [1_536, 2_548], [1_536, 2_560], [1_536, 2_036], [1_536, 2_036], []
    ]  # fmt: skip
    assert len({run for row in pairs for run, _ in row}) == 3


def test_the_size_of_a_block_is_checked(read):
    assert read(hashed([(640, list(range(10)))] * 2)).reading.units["hash_ids"] == "blocks of 64 tokens"
    with pytest.raises(InputError, match="--hash-block-tokens"):
        read(hashed([(1_000, list(range(10)))] * 2))


@pytest.mark.skipif(not MOONCAKE.exists(), reason="the published traces are not beside this checkout")
def test_mooncake_hits_what_its_hashes_say():
    trace = read_trace(MOONCAKE)
    cached, hit_tokens = {}, 0
    for prompt, pairs in zip(trace.prompt_tokens.tolist(), lists(trace.prefixes), strict=True):
        hit = max((min(end, cached[run]) for run, end in pairs if run in cached), default=0)
        hit_tokens += min(hit, prompt - 1) // 512 * 512
        cached |= {run: max(cached.get(run, 0), end // 512 * 512) for run, end in pairs}
    assert round(hit_tokens / trace.prompt_tokens.sum(), 4) == 0.3734


def test_weka_subagents_fan_out_and_join(read):
    trace = read(json.dumps(weka_session("a")))
    assert (trace.arrival_ns // S).tolist() == [0, 5, 6, 10, 28, 40]
    assert waits(trace) == [(0, [], 0), (1, [0], 1), (3, [0], 2), (2, [1], 3), (4, [2, 3], 2), (5, [4], 10)]
    assert [row[-1][1] for row in lists(trace.prefixes)] == [64, 64, 64, 64, 128, 128]
    assert any("one workload" in note for note in trace.notes)


@pytest.mark.parametrize(("scope", "shares"), [("local", False), ("global", True)])
def test_weka_hashes_are_local_where_it_says_so(read, scope, shares):
    trace = read(json_lines([weka_session("a", scope), weka_session("b", scope)]))
    first, second = lists(trace.prefixes)[:2]
    assert (texts(trace, "session")[:2], first == second) == (["a", "b"], shares)


def test_tracelab_thinks_from_last_output_to_last_input(read):
    def round_of(prefix, **events):
        timed = [
            {"event_type": kind.rstrip("_"), "timestamp": f"2026-06-01T05:40:{at:02}.5Z"} for kind, at in events.items()
        ]
        return {
            "session_id": "s",
            "input_tokens_total": 90,
            "prefix_tokens": prefix,
            "output_tokens": 3,
            "timing_events": timed,
        }

    trace = read(
        json_lines(
            [
                round_of(0, user_message=1, reasoning=3, tool_call=4, usage_report=5),
                round_of(64, tool_result=6, tool_result_=11, text=15),
                round_of(80, user_message=45, text=46),
            ]
        )
    )
    assert (trace.arrival_ns // S).tolist() == [0, 10, 44]
    assert (waits(trace), trace.cached_tokens.tolist()) == ([(0, [], 0), (1, [0], 7), (2, [1], 30)], [0, 64, 80])


def test_sessions_with_think_times_are_chains(read):
    trace = read(f"{HEADER},session,think_s\n5,1,1,a,2.5\n0,1,1,a,0\n1,1,1,,\n2,1,1,,\n")
    assert waits(trace) == [(0, [], 0), (0, [], 0), (0, [], 0), (1, [0], 2.5)]
    assert len(set(texts(trace, "session")) - {""}) == 3


def test_calls_are_numbered_after_their_parents(read):
    trace = read(f"{CALLS}0,1,1,a,sum,plan 9,1\n1,1,1,a,9,plan,2\n2,1,1,a,plan,,0\n")
    assert waits(trace) == [(2, [0, 1], 1), (1, [0], 2), (0, [], 0)]


def test_a_call_that_is_left_out_passes_its_wait_on(read):
    content = f"{CALLS}0,1,1,a,0,,0\n10,1,0,a,1,0,3\n20,1,1,a,2,1,4\n30,1,1,a,3,2,5\n"
    assert waits(read(content)) == [(0, [], 0), (2, [0], 7), (3, [2], 5)]
    assert waits(read(content, since="15")) == [(2, [], 0), (3, [2], 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{CALLS}0,1,1,a,0,1,0\n1,1,1,a,1,0,0\n", "column parents: .* cycle"),
        (f"{CALLS}0,1,1,a,0,0,0\n", "line 2, column parents: .* cycle"),
        (f"{CALLS}0,1,1,a,0,,0\n1,1,1,b,1,0,0\n", "line 3, column parents: session 'b' has no call '0'"),
        (f"{CALLS}0,1,1,,1,0,0\n", "line 2, column parents: .* session"),
        (f"{CALLS}0,1,1,a,0,,0\n1,1,1,a,0,,0\n", "line 3, column call: .* twice"),
        (f"{CALLS}0,1,1,a,0,,-1\n", "line 2, column think_s: '-1'"),
        (f"{HEADER},think_s\n0,1,1,0\n", "needs a column session"),
        (f"{HEADER},prefix\n0,9,1,1:5 2:5\n", "line 2, column prefix: .* do not rise"),
        (f"{HEADER},prefix\n0,9,1,1:11\n", "ends after"),
        (f"{HEADER},prefix\n0,9,1,1:-2\n", "not a list of pairs"),
        (f"{HEADER},prefix\n0,9,1,1:4 2:8\n1,9,1,1:5 2:8\n", "line 3, column prefix: run 2 .*line 2"),
        (f"{HEADER},prefix\n0,9,1,1:4 2:8\n1,9,1,3:4 2:8\n", "line 3, column prefix: run 2"),
        (f"{HEADER},prefix\n0,9,1,1:4 1:8\n", "line 2, column prefix: run 1"),
        (f"{HEADER},cached_tokens\n0,9,1,10\n", "line 2, column cached_tokens: '10' is more than the prompt"),
    ],
)
def test_what_the_engine_relies_on_is_checked(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_native_file_carries_it_all(read, tmp_path):
    trace = read(json_lines([weka_session("=a"), weka_session("b")]))
    write_trace(trace, tmp_path / "out.csv")
    again = read_trace(tmp_path / "out.csv")
    assert (rows(again), waits(again), texts(again, "session")) == (rows(trace), waits(trace), texts(trace, "session"))
    assert lists(again.prefixes) == lists(trace.prefixes)
    write_trace(trace.take(np.arange(4, len(trace))), tmp_path / "out.csv")
    assert len(read_trace(tmp_path / "out.csv")) == len(trace) - 4


def test_a_file_without_waits_keeps_its_times_beside_one_with(tmp_path):
    (tmp_path / "a").write_text(f"{CALLS}0,1,1,a,0,,0\n")
    (tmp_path / "b").write_text(f"{HEADER},session\n2,1,1,b\n5,1,1,b\n")
    assert waits(read_trace(tmp_path)) == [(0, [], 0), (0, [], 0), (1, [], 3)]


@pytest.mark.parametrize("blank", ["NULL", "\\N", "-"])
def test_a_databases_blank_is_no_parent(read, blank):
    assert waits(read(f"{CALLS}0,1,1,a,0,{blank},0\n1,1,1,a,1,0,2\n")) == [(0, [], 0), (1, [0], 2)]
