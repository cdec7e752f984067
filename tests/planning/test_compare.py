"""`compare`, on servers simple enough to work by hand."""

import pytest

import fleetfit

MD1 = "--step-time 10ms --max-num-seqs 1 --output-tokens 1"
# A long job, then a short one 10 ms later.
LONG_THEN_SHORT = [(0, 1, 100, "long"), (0.01, 1, 2, "short")]


def test_compare_shows_who_pays(cli, trace_file):
    words = ("compare", trace_file(LONG_THEN_SHORT, ["class"]), "--step-time 10ms --max-num-seqs 1 --mlfq-quanta 5,inf")
    comparison = cli(*words, "--scheduler fcfs,mlfq --json").json
    figures = {(figure["class_name"], figure["name"]): figure for figure in comparison["figures"]}
    # Under MLFQ the short job runs once the long one has had its five steps.
    assert figures["short", "mean turnaround"]["values"] == [1010, 60]
    assert figures["long", "mean turnaround"]["change_percent"] == [None, pytest.approx(2)]
    assert figures["long", "longest stall"]["values"] == [10, 30]
    assert figures[None, "time to drain"]["values"] == [1020, 1020]
    assert [point["result"]["pools"]["colocated"]["stock_vllm"] for point in comparison["points"]] == ["yes", "no"]
    assert cli(*words, "--scheduler fcfs --scheduler mlfq --json").json == comparison
    ticks = cli(*words, "--scheduler fcfs,mlfq --ticks").out
    assert ["mean", "turnaround", "101", "6", "-94%"] in [line.split() for line in ticks.splitlines()]


def test_compare_counts_bytes_over_a_physical_link(cli, trace_file):
    flags = "--step-time 10ms --kv-tokens 16 --block-size 4 --kv-bytes-per-token 1000000 --swap-link 1GB/s"
    points = cli("compare", trace_file([(0, 8, 3)] * 2), flags, "--preemption-mode recompute,swap --json").json[
        "points"
    ]
    assert [point["result"]["swap"]["bytes"] for point in points] == [0, 2 * 8 * 10**6]
    # The 8 ms page-out stalls the first request's second step.
    assert points[1]["result"]["e2e_ms"]["p50"] == (38 + 38 + 8 + 20) / 2


def test_paired_interval_is_tighter_than_the_spread_between_seeds():
    comparison = fleetfit.compare(
        step_time=["10ms", "10.1ms"], max_num_seqs=1, output_tokens=1, rate=80, count=500, seeds=5
    )
    turnaround = comparison.figures[0]
    low, high = turnaround.change_interval_percent[1]
    assert 0 < low < turnaround.change_percent[1] < high < 10
    latency = comparison.points[0].result.e2e_ms
    assert latency.p99_interval[1] / latency.p99 > 1.1


def test_a_varied_setting_keeps_the_flags_beside_it():
    points = fleetfit.compare(count=5, prefill_tp=4, tp=[1, 2]).points
    assert [[pool.tp for pool in point.result.pools.values()] for point in points] == [[4, 1], [4, 2]]


def test_an_unstable_column_has_no_latencies(cli):
    figures = cli("compare", MD1, "--rate 150 --replicas 1,3 --json").json["figures"]
    by_key = {figure["key"]: figure["values"] for figure in figures}
    assert by_key["ttft_ms.mean"][0] is None
    assert by_key["throughput.requests_per_s"] == pytest.approx([100, 150], rel=0.02)


def test_another_server_is_not_stock_vllm(cli):
    shown = cli("compare", ["--model", "qwen3-8b", "--count", "3", "--engine", "vllm,sglang,trtllm"]).out
    [row] = (line for line in shown.splitlines() if "stock vLLM" in line)
    assert row.split()[-3:] == ["yes", "no", "no"]
