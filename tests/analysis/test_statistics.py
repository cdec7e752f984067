"""What the figures of a replay mean."""

import numpy as np
import pytest
from queue_formulas import md1_wait_quantile
from reference import simulate

import fleetfit
from fleetfit.analysis.intervals import student_t
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

MD1 = {"step_time": "10ms", "max_num_seqs": 1, "output_tokens": 1}
# A request a second for 20 minutes, and 10 more at once in the third five minutes.
BURST = sorted([(second, 10, 1) for second in range(1_200)] + [(700.5, 10, 1)] * 10)


def test_figures_equal_numpy_on_the_reference_tokens(trace_file):
    random = np.random.default_rng(1)
    rows = [(i * 0.03, int(random.integers(1, 900)), int(random.integers(1, 90)), "ab"[i % 3 == 0]) for i in range(600)]
    settings = {"model": "llama-3.1-8b", "kv_tokens": 4_096, "block_size": 16, "warmup": "3s"}
    scenario = load_scenario(trace_file(rows, ["class"]), settings=settings)
    spec = resolve_fleet(scenario, Traffic(scenario.workload)).spec
    requests = simulate(spec, [(round(row[0] * 1e9), *row[1:3]) for row in rows]).requests
    result = fleetfit.replay(scenario)
    assert result.preemptions > 0
    for name, figures in {"ab": result, **result.classes}.items():
        chosen = [request for request, row in zip(requests[100:], rows[100:], strict=True) if row[3] in name]
        times_ms = [(np.array(request.token_times_ns) - request.arrival_ns) / 1e6 for request in chosen]
        expected = {
            "ttft": [times[0] for times in times_ms],
            "e2e": [times[-1] for times in times_ms],
            "tpot": [np.diff(times).mean() for times in times_ms if len(times) > 1],
            "itl": np.concatenate([np.diff(times) for times in times_ms]),
        }
        assert figures.requests.measured == len(chosen)
        for metric, values in expected.items():
            latency = getattr(figures, f"{metric}_ms")
            tolerance = 0.008 if metric == "itl" else 1e-9
            assert (latency.mean, latency.max) == pytest.approx((np.mean(values), np.max(values)), rel=1e-6)
            actual = (latency.p50, latency.p90, latency.p95, latency.p99)
            assert actual == pytest.approx(np.percentile(values, [50, 90, 95, 99]), rel=tolerance)


@pytest.mark.parametrize(("degrees", "table_value"), [(1, 12.706), (3, 3.182), (4, 2.776), (19, 2.093), (200, 1.972)])
def test_student_t(degrees, table_value):
    assert student_t(degrees) == pytest.approx(table_value, rel=0.01)


def test_interval_of_p99_covers_a_correlated_queue():
    true_ms = 10 * (1 + md1_wait_quantile(0.8, 0.99))
    intervals = [fleetfit.replay(**MD1, rate=80, count=50_000, seed=seed).e2e_ms.p99_interval for seed in range(100)]
    assert sum(low <= true_ms <= high for low, high in intervals) >= 90
    assert np.median([high / low for low, high in intervals]) < 1.5


@pytest.mark.parametrize(("limit_over_truth", "verdict"), [(1.2, "pass"), (1.0, "marginal"), (0.8, "fail")])
def test_steady_verdict_is_on_the_whole_interval(limit_over_truth, verdict):
    limit_ms = limit_over_truth * 10 * (1 + md1_wait_quantile(0.6, 0.99))
    assert fleetfit.replay(**MD1, rate=60, slo=f"e2e.p99<={limit_ms}ms").verdict == verdict


def test_finite_verdict_is_on_the_replayed_value_and_equality_passes():
    verdicts = [fleetfit.replay(**MD1, count=3, slo=f"e2e.max<={ms}ms").verdict for ms in (30, 29.999)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(("rate", "stable"), [(50, True), (95, True), (103, False), (300, False)])
def test_stability_follows_utilization(rate, stable):
    result = fleetfit.replay(**MD1, rate=rate, slo="e2e.p99<=1h", max_requests=300_000)
    assert (result.stable, result.verdict) == (stable, "pass" if stable else "fail")
    assert result.throughput.requests_per_s == pytest.approx(min(rate, 100), rel=0.02)


def test_slow_overload_never_passes_a_lax_limit():
    assert fleetfit.replay(**MD1, rate=100.2, slo="e2e.p99<=1h", max_requests=100_000).verdict != "pass"


def test_filling_a_large_fleet_is_not_instability():
    result = fleetfit.replay(step_time="50ms", rate=200, output_tokens=400)
    assert result.stable
    assert result.e2e_ms.mean == pytest.approx(400 * 50 + 25, rel=1e-3)


def test_overloaded_ideal_server_whose_steps_only_grow_is_unstable():
    assert not fleetfit.replay(step_time="prefill_token=0.1ms,decode_base=1ms", rate=30).stable


def test_drain_does_not_flatter_the_steady_state():
    # Each step takes 1 ms a decoder plus 5 ms, and 100 tokens at 6 a second fill 60% of the time: 12.5 ms on average.
    result = fleetfit.replay(step_time="base=5ms,decode_token=1ms", rate=6, arrival="constant", output_tokens=101)
    assert result.requests.offered > result.requests.measured
    assert result.tpot_ms.p50 == pytest.approx(12.5, rel=0.01)
    assert result.tpot_ms.mean == pytest.approx(result.tpot_ms.p50, rel=0.005)


def test_worst_five_minutes_show_what_the_percentile_hides(replay_rows):
    result, _ = replay_rows(BURST, "--max-num-seqs 1 --slo ttft.p99<=20ms")
    worst = result["worst_five_minutes"]["ttft.p99"]
    assert (result["verdict"], worst["start_s"], worst["requests"]) == ("pass", 600, 310)
    assert worst["value_ms"] == pytest.approx(np.percentile([10] * 300 + list(range(10, 101, 10)), 99))
    windowed, _ = replay_rows(BURST, "--max-num-seqs 1 --slo ttft.p99<=20ms --slo-window 5m")
    assert windowed["verdict"] == "fail"


def test_itl_limit_is_judged_in_each_window(replay_rows):
    # One long prompt stalls one decoder for 1 s: 1 gap of 10 in its minute, and 1 of 200 in all.
    rows = sorted([(60 * minute, 1, 11) for minute in range(20)] + [(300.05, 1_000, 1)])
    flags = "--step-time base=10ms,prefill_token=1ms --slo itl.p95<=20ms"
    assert [replay_rows(rows, flags, window)[0]["verdict"] for window in ("", "--slo-window 1m")] == ["pass", "fail"]


def test_goodput_counts_each_request_against_its_own_class(replay_rows):
    rows = [(0, 10, 1, "chat"), (1, 10, 9, "chat"), (2, 10, 9, "batch"), (3.8, 10, 20, "batch")]
    result, _ = replay_rows(rows, "--slo chat:e2e.p50<=50ms --slo e2e.max<=150ms", extra_columns=["class"])
    assert (result["duration_s"], result["slo_attainment"], result["throughput"]["goodput_per_s"]) == (4, 0.5, 0.5)
    assert [check["verdict"] for check in result["limits"]] == ["pass", "fail"]


def test_same_seed_gives_the_same_bytes_whatever_ran_between(cli):
    words = "replay --model llama-3.1-8b --rate 20 --count 3000 --prompt-tokens 10..3000 --json"
    first, other, again = cli(words), cli(words, "--seed 1"), cli(words)
    assert first.out == again.out != other.out


def test_seeds_give_the_mean_of_single_runs():
    singles = [fleetfit.replay(**MD1, rate=80, count=500, seed=seed).e2e_ms.p99 for seed in (3, 4, 5, 6)]
    latency = fleetfit.replay(**MD1, rate=80, count=500, seed=3, seeds=4).e2e_ms
    assert latency.p99 == pytest.approx(np.mean(singles))
    assert latency.p99_interval[1] - latency.p99 == pytest.approx(3.182 * np.std(singles, ddof=1) / 2, rel=0.01)


@pytest.mark.parametrize(("replicas", "ttft_ms", "e2e_ms"), [(4, 38.0452, 1378.7317), (1, 49.2352, 1749.8367)])
def test_means_match_dynamos_replay(azure, replicas, ttft_ms, e2e_ms):
    result = fleetfit.replay(
        azure,
        step_time="prefill_base=5ms,prefill_token=0.022ms,decode_base=6ms,context_token=0.00005ms",
        router="round-robin",
        max_num_batched_tokens=8192,
        max_num_seqs=256,
        replicas=replicas,
    )
    assert (result.ttft_ms.mean, result.e2e_ms.mean) == pytest.approx((ttft_ms, e2e_ms), rel=0.001)


def test_closed_loop_windows_cut_gaps_where_they_cut_requests():
    # With equal outputs, the mean gap is the mean TPOT.
    limits = ["itl.mean<=1s", "tpot.mean<=1s"]
    result = fleetfit.replay(concurrency=16, prompt_tokens="100..4000", duration="10m", slo_window="5s", slo=limits)
    itl, tpot = (check.worst_window for check in result.limits)
    assert (itl.start_s, itl.value_ms) == pytest.approx((tpot.start_s, tpot.value_ms))


def test_goodput_of_an_overload_is_its_attainment_times_the_offered_rate():
    result = fleetfit.replay(**MD1, rate=120, slo="e2e.p99<=5s")
    assert result.throughput.goodput_per_s == pytest.approx(120 * result.slo_attainment, rel=0.03)


def test_seeds_on_a_recorded_trace_keep_the_interval(trace_file):
    path = trace_file(BURST)
    assert (
        fleetfit.replay(path, step_time="10ms", max_num_seqs=1, seeds=3).e2e_ms
        == fleetfit.replay(path, step_time="10ms", max_num_seqs=1).e2e_ms
    )


@pytest.mark.parametrize(("load", "stable"), [(0.7, True), (1.3, False)])
def test_finite_run_notices_an_overload_that_a_large_batch_absorbs(load, stable):
    result = fleetfit.replay(step_time="base=5ms,decode_token=0.1ms", output_tokens=100, rate=100 * load, count=3_000)
    assert result.stable == stable


@pytest.mark.parametrize("quanta", ["10,50,inf", "10,50,100"])
@pytest.mark.parametrize(("load", "stable"), [(0.8, True), (1.5, False), (2.8, False)])
def test_finite_run_notices_an_overload_that_only_paused_requests_feel(quanta, load, stable):
    # A request takes 144 steps of 15 ms on average, so the capacity is 0.46 a second.
    overload = {"example": "mlfq-overload", "count": 600, "seed": 2, "one_off": True, "rate": 0.46 * load}
    assert fleetfit.replay(**overload, scheduler="mlfq", mlfq_quanta=quanta).stable == stable


def test_a_lucky_short_run_near_saturation_does_not_pass():
    # The true P99 is 5% over the limit.
    limit_ms = 10 * (1 + md1_wait_quantile(0.93, 0.99)) / 1.05
    settings = {**MD1, "rate": 93, "replicas": 1, "slo": f"e2e.p99<={limit_ms}ms", "max_requests": 50_000}
    assert not any(fleetfit.replay(**settings, seed=seed).verdict == "pass" for seed in range(20))


def test_a_warmup_leaves_the_worst_five_minutes_on_the_traces_clock(replay_rows):
    result, _ = replay_rows(BURST, "--max-num-seqs 1 --slo ttft.p99<=20ms --warmup 5m")
    assert result["worst_five_minutes"]["ttft.p99"]["start_s"] == 600
