"""The time series, the phases and the Perfetto trace, against cases worked by hand and requests' own times."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from engine.simulators import as_trace
from random_fleets import random_case

from fleetfit.engine import FleetSpec, PoolSpec, StepCost
from fleetfit.engine.spec import LinkSpec, RetrySpec
from fleetfit.simulation.recording import stretches_ns, time_series
from fleetfit.simulation.run import run_trace

MS = 1_000_000


@pytest.fixture
def recorded(cli, trace_file, tmp_path):
    """Replays rows with steps of one second, and gives what `--timeline` writes."""

    def replay(rows, flags=""):
        ran = cli("replay", trace_file(rows), "--step-time 1s --json --timeline", tmp_path / "timeline.json", flags)
        assert ran.status == 0, ran.err
        return json.loads((tmp_path / "timeline.json").read_text())

    return replay


def at(timeline, values, seconds):
    return [values[int(second / timeline["bucket_s"])] for second in seconds]


def test_queue_and_memory_of_two_requests_in_turn(recorded):
    timeline = recorded([(100, 10, 3), (100, 20, 2)], "--max-num-seqs 1 --kv-tokens 100 --block-size 1")
    pool, seconds = timeline["pools"]["colocated"], [0.5, 2.5, 3.5, 4.5]
    assert (timeline["start_s"], timeline["end_s"], pool["kv_limit_tokens"]) == (0, 5, 100)
    assert at(timeline, pool["queues"]["waiting"]["mean"], seconds) == [1, 1, 0, 0]
    assert at(timeline, pool["running"]["mean"], seconds) == [1, 1, 1, 1]
    assert at(timeline, pool["load"][0]["peak"], seconds) == [2, 2, 1, 1]
    assert at(timeline, pool["kv_tokens"]["peak"], [0.5, 2.99, 3.5, 4.5]) == [10, 12, 20, 21]
    assert timeline["phases"]["e2e"]["slowest"] == {
        "requests": 1,
        "phases_ms": {"queue": 3000, "prefill": 1000, "transfer": 0, "decode": 1000, "preempted": 0},
    }


def test_levels_of_a_feedback_queue(recorded):
    # A runs 0-1 and is demoted. B runs 1-2, C 2-3 and ends. Then A runs 3-5, B 5-7, and both are at the last level.
    rows = [(0, 1, 5), (0, 1, 5), (0, 1, 1)]
    timeline = recorded(rows, "--max-num-seqs 1 --scheduler mlfq --mlfq-quanta 1,2,9")
    queues, seconds = timeline["pools"]["colocated"]["queues"], [0.5, 1.5, 2.5, 3.5, 5.5, 7.5]
    assert [at(timeline, queues[f"level_{level}"]["mean"], seconds) for level in (1, 2, 3)] == [
        [2, 1, 0, 0, 0, 0],
        [0, 1, 2, 1, 0, 0],
        [0, 0, 0, 0, 1, 1],
    ]
    slowest = timeline["phases"]["e2e"]["slowest"]["phases_ms"]
    assert slowest == {"queue": 1000, "prefill": 1000, "transfer": 0, "decode": 4000, "preempted": 5000}


def test_a_long_top_queue_is_counted_closely(recorded):
    timeline = recorded([(0, 1, 2)] * 2000, "--max-num-seqs 1 --scheduler mlfq --mlfq-quanta 1,9")
    top = timeline["pools"]["colocated"]["queues"]["level_1"]["mean"]
    assert at(timeline, top, [100, 800, 1500]) == pytest.approx([1900, 1200, 500], abs=20)


def test_a_pause_within_a_prefill_is_not_prefill(recorded):
    flags = "--max-num-seqs 1 --max-num-batched-tokens 10 --scheduler mlfq --mlfq-quanta 2,9"
    slowest = recorded([(0, 30, 1), (0, 1, 2)], flags)["phases"]["ttft"]["slowest"]["phases_ms"]
    assert (slowest["prefill"], slowest["preempted"]) == (3000, 2000)


def test_a_transfer_keeps_the_prefill_replica_s_memory_until_it_lands(recorded):
    timeline = recorded([(0, 10, 3)], "--prefill 1 --decode 1 --kv-transfer 2s --block-size 1")
    prefill, decode = timeline["pools"].values()
    assert at(timeline, prefill["kv_tokens"]["peak"], [0.5, 2.5, 3.5]) == [10, 10, 0]
    assert at(timeline, decode["queues"]["moving"]["mean"], [0.5, 2.5, 3.5]) == [0, 1, 0]
    phases = timeline["phases"]["ttft"]["all"]["phases_ms"]
    assert phases == {"queue": 0, "prefill": 1000, "transfer": 2000, "decode": 1000, "preempted": 0}


def test_a_preemption_is_counted_when_it_happens(recorded):
    # Two requests hold 4 + 4 tokens after the first step, and 5 + 5 after the second. The third has no room.
    timeline = recorded([(0, 4, 6), (0, 4, 6)], "--kv-tokens 10 --block-size 1")
    assert sum(timeline["preemptions"]) == at(timeline, timeline["preemptions"], [2])[0] == 1


def test_an_attempt_that_timed_out_is_time_in_the_queue(recorded):
    # B is given up at 3.5 s, during the first of its two prefill steps. Its next attempt starts at 4 s.
    flags = "--max-num-seqs 1 --max-num-batched-tokens 10 --timeout 3.5s --retries 1 --retry-backoff 1ms"
    flags += " --no-enable-prefix-caching"
    slowest = recorded([(0, 1, 3), (0, 20, 1)], flags)["phases"]["ttft"]["slowest"]["phases_ms"]
    assert slowest == {"queue": 4000, "prefill": 2000, "transfer": 0, "decode": 0, "preempted": 0}


def test_a_spike_of_a_second_survives_a_run_of_a_week(recorded):
    timeline = recorded([(0, 1, 1), *[(300_000, 1, 1)] * 3, (604_800, 1, 1)], "--max-num-seqs 1")
    held_up = timeline["pools"]["colocated"]["held_up"]
    assert 512 <= len(held_up["peak"]) <= 1024
    assert at(timeline, held_up["peak"], [300_000]) == [2]
    assert max(held_up["mean"]) < 0.01
    assert max(filter(None, timeline["latency"]["values_ms"]["ttft"]["max"])) == 3000


def test_neighbours_in_a_large_pool_share_a_lane():
    pool = PoolSpec(cost=StepCost(base_ps=1000 * 1000 * MS), replicas=1000)
    log = run_trace(FleetSpec(pools=(pool,), records_timeline=True), as_trace([(0, 1, 1, 0, 0)] * 1016))
    lanes = time_series(log, {"pool": pool}).pools["pool"].load
    assert (len(lanes), sum(lane.replicas for lane in lanes)) == (32, 1000)
    assert [(lane.mean[0], lane.peak[0]) for lane in (lanes[0], lanes[-1])] == [(1.5, 2), (1, 1)]


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_the_series_agrees_with_the_requests_own_times(first_seed):
    for seed in range(first_seed, first_seed + 100):
        spec, rows = random_case(seed)
        plain, log = (run_trace(replace(spec, records_timeline=on), as_trace(rows)) for on in (False, True))
        assert plain.timeline is None
        assert (plain.end_ns == log.end_ns).all()
        if not log.served.any():
            continue
        series = time_series(log, dict(enumerate(spec.pools)))
        # The log forgets the attempts that were given up.
        gives_up = spec.retry != RetrySpec() or any(pool.scaling for pool in spec.pools)
        assert log.preemptions.sum() <= sum(series.preemptions) <= (math.inf if gives_up else log.preemptions.sum()), (
            seed
        )
        served = np.flatnonzero(log.served)
        spans_ns = stretches_ns(log, served)
        assert all((spans >= 0).all() for spans in spans_ns.values()), seed
        assert sum(spans_ns.values()) == pytest.approx(log.latency_ns("e2e", served), rel=1e-5), seed
        assert (spans_ns["prefill"] > 0).all(), seed
        for pool, pool_spec, swapped in zip(series.pools.values(), spec.pools, log.swapped_out_tokens, strict=True):
            assert sum(pool.swapped_out_tokens) == swapped, seed
            assert all(min(level.mean) >= 0 for level in pool.queues.values()), seed
            if pool.kv_limit_tokens and pool_spec.swap_delay_ns is None:
                assert max(pool.kv_tokens.peak) <= pool.kv_limit_tokens, seed
        if not gives_up and spec.front_end == LinkSpec() and spec.max_in_flight > len(rows):
            # Little's law: the area under the number in the fleet is the sum of the times spent in it.
            lengths_s = np.diff(series.start_s + series.bucket_s * np.arange(len(series.arrivals)), append=series.end_s)
            present = sum(np.add(pool.running.mean, pool.held_up.mean) for pool in series.pools.values())
            assert present @ lengths_s == pytest.approx(log.latency_ns("e2e", served).sum() / 1e9, rel=1e-3), seed


def test_perfetto_has_the_phases_of_the_window_s_requests(cli, trace_file, tmp_path):
    path = tmp_path / "trace.json"
    trace = trace_file([(0, 10, 3, "a"), (10, 10, 3, "b"), (10.5, 999, 3, "c"), (20, 10, 3, "d")], ["class"])
    flags = "--step-time 1s --prefill 1 --decode 1 --kv-transfer 2s --max-model-len 99 --perfetto-window 5s..20s"
    assert cli("replay", trace, flags, "--perfetto", path).status == 0
    events = json.loads(path.read_text())["traceEvents"]
    assert [(e["name"], e["ts"], e.get("dur"), e["args"]["class"]) for e in events if e["ph"] in "Xi"] == [
        ("prefill", 10e6, 1e6, "b"),
        ("transfer", 11e6, 2e6, "b"),
        ("decode", 13e6, 3e6, "b"),
        ("rejected", 10.5e6, None, "c"),
    ]
    assert max(e["args"]["peak"] for e in events if e["name"] == "prefill: KV tokens, fullest replica") >= 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--perfetto {out} --perfetto-window 5m", "write it as FROM..TO"),
        ("--perfetto {out} --perfetto-window 5m..4m", "must end after it starts"),
        ("--perfetto {out} --perfetto-window 5m..6m", "no request arrives"),
        ("--perfetto-window 0..1", "Give --perfetto FILE"),
        ("--html {out} --timeline {out}", "--html and --timeline are both"),
        ("--html {trace}", "it is also an input"),
        ("--html {out}/report.html", "there is no folder"),
    ],
)
def test_bad_outputs_are_refused(cli, trace_file, tmp_path, flags, message):
    trace, out = trace_file([(0, 10, 3)]), tmp_path / "out"
    ran = cli("replay", trace, "--step-time 1s", flags.format(out=out, trace=trace))
    assert (ran.status, message in ran.err, out.exists()) == (2, True, False), ran.err
