"""Prompts that repeat, and caches that have seen them before the run starts."""

import json

import numpy as np
import pytest

import fleetfit
from fleetfit.errors import InputError
from fleetfit.scenario.settings import Workload
from fleetfit.workload import TrafficGenerator, concatenate

# A prompt of 1,000 tokens takes a second, so the time to the first token counts what was not cached.
SERVER = {"step_time": "prefill_token=1ms,decode_base=10ms"}
SHARED = {"system_prompt_tokens": 900, "system_prompts": 4, "prompt_tokens": 100, "output_tokens": 5}
SLOW = SERVER | SHARED | {"rate": 0.5, "arrival": "constant", "count": 24}


def test_distinct_prompts_come_in_turn_with_their_own_lengths_in_any_chunks():
    workload = Workload(rate=1, prompt_tokens="50..150", system_prompt_tokens=900, system_prompts=4, distinct_prompts=3)
    whole, generator = TrafficGenerator(workload).take(36), TrafficGenerator(workload)
    chunked = concatenate([generator.take(count) for count in (5, 0, 31)])
    assert (chunked.prefixes.values == whole.prefixes.values).all()
    system_run, _, prompt_run, end = whole.prefixes.values.reshape(36, 4).T
    assert (end == whole.prompt_tokens).all()
    assert len(set(prompt_run[:12])) == 12
    assert np.bincount(system_run[:12]).tolist() == [3, 3, 3, 3]
    for column in (system_run, prompt_run, end):
        assert (column[12:] == column[:-12]).all()


def test_a_whole_prompt_is_a_hit_from_its_second_time():
    hits = fleetfit.replay(**SLOW, distinct_prompts=3).to_frame()["prefix_hit_tokens"].to_list()
    assert sorted(hits[:12]) == [0] * 4 + [900] * 8
    assert hits[12:] == [999] * 12


@pytest.mark.parametrize(("settings", "ttft_ms"), [({}, 100), ({"distinct_prompts": 3}, 1)])
def test_a_warm_cache_has_every_shared_start_and_no_figure_counts_the_warming(settings, ttft_ms):
    result = fleetfit.replay(**SLOW | settings, warm_cache=True)
    rows = result.to_frame()
    assert rows["ttft_ms"].to_list() == [ttft_ms] * 24
    assert rows["arrival_s"].to_list() == pytest.approx(range(0, 48, 2))
    busy_s = (ttft_ms + 40) / 1000
    assert result.gpu_hours == pytest.approx((46 + busy_s) / 3600)
    assert result.pools["colocated"].utilization == pytest.approx(24 * busy_s / (46 + busy_s))
    assert result.itl_ms.mean == pytest.approx(10)


def test_warming_goes_through_the_router_and_leaves_only_what_fits():
    warm = SLOW | {"distinct_prompts": 1, "system_prompts": 3, "warm_cache": True}
    # Three prompts in turn meet the other of two replicas on their second time round, and both from then on.
    spread = fleetfit.replay(**warm, replicas=2, router="round-robin").to_frame()
    assert spread["prefix_hit_tokens"].to_list() == [0] * 3 + [999] * 21
    # With room for two of the three, each has just been evicted when its turn comes.
    assert fleetfit.replay(**warm, kv_tokens=2010).prefix_hit_rate < 0.01


def test_a_closed_loop_has_its_whole_duration_after_the_warming():
    result = fleetfit.replay(**SERVER | SHARED, concurrency=1, duration="1400ms", warm_cache=True)
    assert result.to_frame()["e2e_ms"].to_list() == [140] * 10


def test_sessions_start_on_a_warm_cache():
    rows = fleetfit.replay(**SLOW, turns=2, distinct_prompts=2, warm_cache=True).to_frame()
    # The second turn finds all but the last token of the first one's output.
    assert rows["prefix_hit_tokens"].to_list() == [999, 1004] * 24
    assert rows["arrival_s"][:3].to_list() == pytest.approx([0, 0.041, 2])


def test_the_timeline_starts_with_the_run(tmp_path):
    from fleetfit.cli import main

    path = tmp_path / "timeline.json"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SLOW.items()]
    assert main(["replay", *flags, "--warm-cache", f"--timeline={path}"]) == 0
    timeline = json.loads(path.read_text())
    assert (timeline["start_s"], timeline["end_s"]) == (0, pytest.approx(46.14))
    running_s = sum(timeline["pools"]["colocated"]["running"]["mean"]) * timeline["bucket_s"]
    assert running_s == pytest.approx(24 * 0.14, abs=2 * timeline["bucket_s"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 2, "fail": "10s"}, "Use --warmup"),
        ({"system_prompts": 10**6, "distinct_prompts": 2}, "Lower --system-prompts or --distinct-prompts"),
    ],
)
def test_what_cannot_be_warmed_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        fleetfit.replay(**SLOW | settings, warm_cache=True)


def test_a_warm_cache_with_nothing_shared_is_said_to_have_no_effect():
    assert "--warm-cache" in " ".join(fleetfit.replay(**SERVER, count=3, warm_cache=True).notes)
