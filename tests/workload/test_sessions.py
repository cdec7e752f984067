import csv

import pytest
from conftest import AZURE

import fleetfit

CHAT = {"step_time": "10ms", "prompt_tokens": 10, "output_tokens": 5, "think_time": "1s"}


def requests(tmp_path, **settings):
    result = fleetfit.replay(requests=tmp_path / "out.csv", **settings)
    with (tmp_path / "out.csv").open(newline="") as file:
        return result, list(csv.DictReader(file))


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_turns_wait_and_carry_the_conversation(tmp_path):
    result, rows = requests(tmp_path, count=1, turns=3, **CHAT)
    assert column(rows, "arrival_s") == [0, 1.05, 2.1]
    assert column(rows, "prompt_tokens") == [10, 25, 40]
    assert column(rows, "prefix_hit_tokens") == [0, 14, 29]
    assert (result.sessions.measured, result.sessions.time_ms.max) == (1, 2150)


def test_a_join_waits_for_its_slowest_branch(tmp_path):
    result, rows = requests(tmp_path, count=1, turns=3, fan_out=3, max_num_seqs=1, **CHAT)
    assert column(rows, "arrival_s") == [0, 1.05, 1.05, 1.05, 2.2]
    assert column(rows, "prompt_tokens") == [10, 25, 25, 25, 40]
    assert result.sessions.time_ms.max == 2250


def test_sessions_go_on_in_a_split_fleet_with_a_shared_prefix(tmp_path):
    result, rows = requests(tmp_path, count=2, turns=3, system_prompt_tokens=32, prefill=1, decode=1, **CHAT)
    assert result.requests.completed == 6
    assert column(rows, "arrival_s") == pytest.approx([0, 1.06, 2.12] * 2)
    assert column(rows, "prefix_hit_tokens") == [0, 42, 57, 32, 42, 57]


def test_a_run_with_sessions_is_again_a_trace(tmp_path):
    fleet = {"step_time": "base=5ms,prefill_token=0.1ms", "max_num_seqs": 3}
    first, _ = requests(tmp_path, rate=2, count=40, turns="1..5", fan_out=2, think_time="0s..2s", **fleet)
    again = fleetfit.replay(tmp_path / "out.csv", **fleet)
    assert (again.e2e_ms, again.sessions, again.prefix_hit_rate) == (
        first.e2e_ms,
        first.sessions,
        first.prefix_hit_rate,
    )


def test_users_follow_the_response_time_law():
    result = fleetfit.replay(users=50, turns=4, **CHAT)
    assert result.throughput.requests_per_s == pytest.approx(50 / 1.055, rel=0.01)


def test_a_plan_says_how_many_users_a_fleet_holds():
    # One slot serves 20 requests a second, so N users wait N / 20 - 1 seconds: 60 of them wait 2 s.
    question = CHAT | {"max_num_seqs": 1, "replicas": 1, "duration": "3m", "warmup": "20s", "slo": "e2e.p99<=2s"}
    assert fleetfit.plan(users=50, **question).best.max_users == 60
    too_many = fleetfit.plan(users=100, **question)
    assert too_many.best is None
    assert too_many.candidates[0].max_users in (58, 59, 60)


def test_a_limit_on_session_time_has_a_floor_and_counts_broken_sessions():
    question = CHAT | {"rate": 1, "count": 30, "turns": 3}
    assert "the floor of session.p50 is 2.15 s" in fleetfit.plan(slo="session.p50<=2s", **question).reason
    broken = fleetfit.replay(slo="session.p50<=1h", max_model_len=40, **question)
    assert (broken.sessions.broken, broken.requests.rejected, broken.verdict) == (30, 30, "fail")


def test_least_attained_service_favours_short_programs():
    classes = {"workload.classes.short.turns": 2, "workload.classes.short.share": 9, "workload.classes.long.turns": 60}
    fleet = {"step_time": "10ms", "max_num_seqs": 1, "output_tokens": 5, "rate": 2.3, "count": 600}
    fcfs, las = (fleetfit.replay(scheduler=name, **fleet, **classes) for name in ("fcfs", "program-las"))
    assert las.sessions.time_ms.p50 < 0.7 * fcfs.sessions.time_ms.p50


@pytest.mark.parametrize(
    ("name", "calls", "sessions"), [("weka_agent_session.json", 41, 1), ("tracelab_agent_rounds.jsonl", 19, 2)]
)
def test_agent_traces_replay_as_sessions(name, calls, sessions):
    path = AZURE.with_name(name)
    if not path.is_file():
        pytest.skip("the shared data folder is absent")
    fast, slow = (fleetfit.replay(path, step_time=step) for step in ("1ms", "50ms"))
    assert (fast.requests.completed, fast.sessions.measured) == (calls, sessions)
    assert fast.prefix_hit_rate > 0.7
    # Each call waits for the one before, so every extra millisecond of a call is one of its session.
    assert (slow.sessions.time_ms.mean - fast.sessions.time_ms.mean) * sessions == pytest.approx(
        (slow.e2e_ms.mean - fast.e2e_ms.mean) * calls
    )
    copied = fleetfit.replay(path, step_time="1ms", users=3 * sessions)
    assert (copied.sessions.measured, copied.prefix_hit_rate) == (15 * sessions, fast.prefix_hit_rate)


def test_users_of_a_short_recorded_trace_are_active_together(tmp_path):
    fleet = {"step_time": "10ms", "max_num_seqs": 1, "users": 60}
    fleetfit.generate(output=tmp_path / "one.csv", rate=1, count=1, **CHAT | {"turns": 20, "step_time": None})
    assert fleetfit.replay(tmp_path / "one.csv", **fleet).e2e_ms.p50 == pytest.approx(2000, rel=0.1)
    plan = fleetfit.plan(count=5, turns=2, replicas=1, slo="e2e.p99<=2s", **CHAT | fleet)
    assert plan.best.max_users <= 60
    short = fleetfit.replay(count=5, turns=2, **CHAT | fleet)
    assert any("so few sessions" in warning for warning in short.warnings)


def test_time_scale_shortens_thinking():
    assert fleetfit.replay(count=1, turns=3, time_scale=4, **CHAT).sessions.time_ms.max == 650


def test_a_search_reaches_the_replicas_that_a_fan_out_or_a_cache_needs():
    question = {"step_time": "prefill_token=0.1ms,decode_base=1ms", "layout": "colocated", "output_tokens": 2}
    question |= {"think_time": "0s", "one_off": True}
    wide = {"users": 1, "count": 5, "turns": 2, "fan_out": 16, "prompt_tokens": 1000, "prefix_source": "none"}
    assert fleetfit.plan(slo="ttft.max<=250ms", **question, **wide).best.replicas == 16
    # Sixty slow conversations are open at once, and a replica's cache holds two.
    slow = {"rate": 1, "count": 60, "turns": 10, "think_time": "5m", "prompt_tokens": 100, "kv_tokens": 2100}
    best = fleetfit.plan(slo="ttft.p90<=11ms", router="kv-aware", **question | slow).best
    assert best.replicas >= 25


def test_the_requests_as_a_frame_are_those_of_the_file_and_again_a_trace(tmp_path):
    result, rows = requests(tmp_path, count=2, turns=2, **CHAT, **{"workload.classes.a.tenant": "=1+1"})
    frame = result.to_frame()
    assert frame.columns == list(rows[0])
    assert (frame["arrival_s"].to_list(), frame["e2e_ms"].to_list()) == ([0, 1.05, 0, 1.05], [50] * 4)
    assert (frame["tenant"][0], rows[0]["tenant"], frame["replica"][0]) == ("=1+1", "'=1+1", 0)
    assert fleetfit.replay(frame, step_time="10ms").sessions == result.sessions
