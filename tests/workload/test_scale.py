"""A scaled trace against the same kind of traffic, drawn at the higher rate."""

import json
from dataclasses import replace

import numpy as np
import pytest

import fleetfit
from fleetfit.scenario.settings import Workload
from fleetfit.workload import Labels, Trace, scale_trace

S = 10**9
SPAN_S = 1_200


def trace_of(times_s, prompts=None, sessions=None):
    order = np.argsort(times_s)
    random = np.random.default_rng(1)
    prompts = random.integers(100, 2_000, len(order)) if prompts is None else np.asarray(prompts)[order]
    trace = Trace(
        arrival_ns=(np.asarray(times_s)[order] * S).astype(np.int64),
        prompt_tokens=prompts.astype(np.int32),
        output_tokens=random.integers(10, 200, len(order)).astype(np.int32),
    )
    if sessions is None:
        return trace
    names = tuple(map(str, range(max(sessions) + 1)))
    return replace(trace, labels={"session": Labels(np.asarray(sessions, np.int32)[order], names)})


def scaled(trace, load_scale):
    return scale_trace(trace, Workload(load_scale=load_scale))


def dispersion(trace, bin_s):
    counts = np.bincount(trace.arrival_ns // int(bin_s * S))[:-1]
    return counts.var() / counts.mean()


def share_within(trace, starts_s, length_s):
    since_s = trace.arrival_ns[:, None] / S - starts_s
    return ((since_s >= -0.1 * length_s) & (since_s <= 1.1 * length_s)).any(axis=1).mean()


def bursty(rate, bursts, size, length_s):
    random = np.random.default_rng(2)
    starts_s = (np.arange(bursts) + random.uniform(0.1, 0.6, bursts)) * SPAN_S / bursts
    in_bursts_s = np.repeat(starts_s, size) + random.uniform(0, length_s, bursts * size)
    return starts_s, np.append(in_bursts_s, random.uniform(0, SPAN_S, rate * SPAN_S))


@pytest.mark.parametrize(
    ("rate", "bursts", "size", "length_s"),
    [(0, 12, 25, 2), (1, 20, 12, 0.2), (2, 1, 40, 0.5), (2, 2, 400, 90), (1, 80, 6, 0.3), (1, 10, 15, 0)],
)
def test_bursts_keep_their_share_of_the_traffic(rate, bursts, size, length_s):
    starts_s, times_s = bursty(rate, bursts, size, length_s)
    trace, length_s = trace_of(times_s), length_s or 1e-6
    wanted = share_within(trace, starts_s - 1e-8, length_s)
    assert share_within(scaled(trace, 10), starts_s - 1e-8, length_s) == pytest.approx(wanted, rel=0.15)


@pytest.mark.parametrize("users", [20, 150])
def test_bursts_that_sessions_make_together_are_kept(users):
    starts_s, times_s = bursty(0, 12, 30, 2)
    trace = trace_of(times_s, sessions=np.random.default_rng(3).integers(0, users, len(times_s)))
    assert share_within(scaled(trace, 10), starts_s, 2) > 0.95


@pytest.mark.parametrize(("users", "tick_s"), [(None, 1e-9), (None, 0.01), (10, 1e-9)])
def test_chance_clumps_are_not_multiplied(users, tick_s):
    random = np.random.default_rng(4)
    times_s = np.round(random.uniform(0, 3_000, 9_000) / tick_s) * tick_s
    result = scaled(trace_of(times_s, sessions=users and random.integers(0, users, 9_000)), 20)
    assert [dispersion(result, bin_s) for bin_s in (0.1, 1, 10)] == pytest.approx([1] * 3, abs=0.2)
    assert dispersion(result, 60) < 1.6


def sparse_s(step_s, per_step, requests=600):
    return np.random.default_rng(6).integers(0, round(requests / per_step), requests) * step_s


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("step_s", "per_step"), [(1, 0.5), (60, 0.5), (60, 0.03), (3_600, 0.2)])
def test_chance_ties_of_rounded_times_are_not_multiplied(step_s, per_step, named):
    sessions = np.arange(600) if named else None
    result = scaled(trace_of(sparse_s(step_s, per_step), sessions=sessions), 100)
    assert dispersion(result, step_s / 10) == pytest.approx(1, abs=0.15)


def test_a_rush_in_a_sparse_rounded_log_fills_its_steps():
    rush_s = 30_000 + 60 * np.random.default_rng(7).integers(0, 8, 90)
    times_s = scaled(trace_of(np.append(sparse_s(60, 0.2), rush_s)), 50).arrival_ns / S
    counts = np.histogram(times_s, bins=42, range=(30_005, 30_425))[0]
    # 90 requests in 480 s, 50 times over, are 94 in each 10 s.
    assert 60 < counts.min() <= counts.max() < 140


@pytest.mark.parametrize(("bursts", "size"), [(1, 25), (60, 4), (150, 2)])
def test_ties_far_beyond_chance_stay_together(bursts, size):
    starts_s = np.random.default_rng(8).choice(30_000, bursts, replace=False)
    result = scaled(trace_of(np.append(sparse_s(1, 0.02), np.repeat(starts_s, size))), 10)
    in_bursts = np.isin(result.arrival_ns, starts_s * S).sum()
    assert in_bursts > (0.8 if size > 2 else 0.5) * 10 * bursts * size


def test_even_waves_stay_waves():
    result = scaled(trace_of(np.repeat(60 * np.arange(40), 20)), 5)
    assert not (result.arrival_ns % (60 * S)).any()


def test_a_run_of_long_prompts_at_a_steady_rate_stays_in_place():
    times_s = np.random.default_rng(5).uniform(0, SPAN_S, 2_400)
    result = scaled(trace_of(times_s, np.where((times_s > 600) & (times_s < 630), 30_000, 500)), 8)
    assert share_within(result.take(np.flatnonzero(result.prompt_tokens > 500)), 600, 30) > 0.95


def test_headroom_is_that_of_the_bursts(tmp_path):
    # Bursts of 20 in a second, and 100 ms for each request: the last of 20 * x waits 2 * x - 1 s.
    times_s = [60 * burst + request / 20 for burst in range(10) for request in range(20)]
    path = tmp_path / "bursts.csv"
    path.write_text("arrival_s,prompt_tokens,output_tokens\n" + "".join(f"{time_s},10,1\n" for time_s in times_s))
    plan = fleetfit.plan(path, step_time="100ms", max_num_seqs=1, replicas=1, slo="e2e.p99<=5s", jobs=1)
    assert plan.best.headroom == pytest.approx(3, rel=0.1)


def chat_log(path, conversations, system_prompts, turns, *, named):
    """Blocks of 512 tokens: eight of a system prompt, and one more for each turn."""
    rows = []
    for number in range(conversations):
        system = [100 * (number % system_prompts) + block for block in range(8)]
        for turn in range(1, turns + 1):
            own = [10_000 + 100 * number + block for block in range(turn)]
            row = {"timestamp": 10_000 * number + 900 * turn, "input_length": 512 * (8 + turn), "output_length": 1}
            rows.append(row | {"hash_ids": system + own} | ({"session": f"s{number}"} if named else {}))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def computed_blocks(path, **settings):
    """With every prefix cached for good."""
    result = fleetfit.replay(path, step_time="1ms", block_size=512, **settings)
    prompts = result.to_frame()["prompt_tokens"].sum()
    return round(prompts * (1 - result.prefix_hit_rate) / 512)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("conversations", "system_prompts", "turns"), [(6, 1, 1), (40, 5, 1), (12, 3, 6)])
def test_copies_share_system_prompts_and_no_conversation(tmp_path, conversations, system_prompts, turns, named):
    path = chat_log(tmp_path / "chat.jsonl", conversations, system_prompts, turns, named=named)
    assert computed_blocks(path, load_scale=5) == 8 * system_prompts + 5 * conversations * turns


def test_a_lone_conversation_is_no_system_prompt(tmp_path):
    path = chat_log(tmp_path / "chat.jsonl", 1, 1, 20, named=False)
    assert computed_blocks(path, load_scale=3) == 3 * (8 + 20)


def test_the_copies_for_users_share_system_prompts(tmp_path):
    path = chat_log(tmp_path / "chat.jsonl", 2, 1, 3, named=True)
    assert computed_blocks(path, users=4, think_time="1s") == 8 + 20 * 3


def test_copies_keep_the_hits_that_a_log_states(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("arrival_s,prompt_tokens,output_tokens,cached_tokens\n0,1000,1,600\n5,1000,1,200\n")
    assert fleetfit.replay(path, step_time="1ms", load_scale=7).prefix_hit_rate == pytest.approx(0.4)
