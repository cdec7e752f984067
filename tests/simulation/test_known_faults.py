"""Faults that other simulators shipped, each with its right answer, through the command line."""

import pytest

TIGHT = "--kv-tokens 16 --block-size 4 --no-enable-prefix-caching"


def column(rows, name):
    return [float(row[name]) if row[name] else None for row in rows]


def test_prompt_larger_than_the_cache_is_rejected_and_the_next_runs(replay_rows):
    result, rows = replay_rows([(0, 100, 1), (0, 10, 1)], "--kv-tokens 64")
    assert [row["status"] for row in rows] == ["rejected", "completed"]
    assert column(rows, "e2e_ms") == [None, 10]
    assert result["requests"]["rejected"] == 1


def test_request_that_outgrows_the_cache_is_cut_and_marked(replay_rows):
    result, (row,) = replay_rows([(0, 60, 20)], "--kv-tokens 64 --max-model-len 64")
    assert (row["status"], float(row["e2e_ms"]), result["preemptions"]) == ("truncated", 40, 0)
    assert "cut short" in result["warnings"][0]


def test_older_engine_rejects_that_request(replay_rows):
    _, (row,) = replay_rows([(0, 60, 20)], "--kv-tokens 64 --max-model-len 64 --engine vllm-0.11")
    assert row["status"] == "rejected"


def test_preemption_happens_once_and_its_stall_is_one_long_gap(replay_rows):
    result, rows = replay_rows([(0, 8, 3), (0, 8, 3)], TIGHT)
    assert result["preemptions"] == 1
    assert column(rows, "e2e_ms") == [30, 50]
    assert column(rows, "ttft_ms") == [10, 10]
    assert column(rows, "max_gap_ms") == [10, 30]
    assert result["itl_ms"]["mean"] == (10 + 10 + 30 + 10) / 4
    assert result["throughput"]["output_tokens_per_s"] * result["duration_s"] == pytest.approx(6)


@pytest.mark.parametrize(("caching", "recomputed"), [("--no-enable-prefix-caching", 9), ("--enable-prefix-caching", 5)])
def test_preempted_request_recomputes_what_did_not_survive(replay_rows, caching, recomputed):
    _, rows = replay_rows([(0, 8, 3), (0, 8, 3)], TIGHT, caching, "--step-time base=10ms,prefill_token=1ms")
    assert column(rows, "e2e_ms") == [30 + 16, 50 + 16 + recomputed]


@pytest.mark.parametrize(
    ("flags", "field"),
    [("--rate 0", "--rate"), ("--rate 1 --prefill 1 --decode 0", "--decode"), ("--count 0", "--count")],
)
def test_zero_is_a_one_line_error_naming_the_field(cli, flags, field):
    ran = cli("replay --step-time 10ms", flags)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert field in ran.err


def test_empty_trace_is_a_one_line_error(cli, trace_file):
    ran = cli("replay", trace_file([]), "--step-time 10ms")
    assert (ran.status, ran.err.count("\n")) == (2, 1)
    assert "trace.csv" in ran.err


@pytest.mark.parametrize(
    "traffic", ["--count 5", "--rate 5", "--concurrency 2", "--concurrency 2 --duration 1s", "--rate 5 --count 500"]
)
@pytest.mark.parametrize("limit", ["ttft.p99<=1s", "itl.p50<=1s", "tpot.mean<=1s"])
def test_all_rejected_gives_no_samples_and_fails(cli, traffic, limit):
    words = f"replay --step-time 10ms --prompt-tokens 100 --kv-tokens 64 --slo {limit} {traffic}"
    result, text = cli(words, "--json").json, cli(words)
    assert (result["verdict"], result["slo_attainment"], text.status) == ("fail", 0, 1)
    assert set(result["ttft_ms"].values()) == {None}
    assert "no samples" in text.out


def test_n_tokens_have_n_minus_one_gaps(replay_rows):
    result, rows = replay_rows([(0, 10, 3), (1, 10, 1)])
    assert column(rows, "ttft_ms") == [10, 10]
    assert column(rows, "tpot_ms") == [10, None]
    assert column(rows, "e2e_ms") == [30, 10]
    assert result["itl_ms"]["p50"] == result["itl_ms"]["max"] == 10


def test_engine_does_not_sleep_while_requests_wait(replay_rows):
    _, rows = replay_rows([(0, 10, 1)] * 3, "--max-num-seqs 1")
    assert column(rows, "e2e_ms") == [10, 20, 30]


def test_split_ttft_includes_the_transfer_and_the_decode_queue(replay_rows):
    split = "--prefill 1 --decode 1 --kv-transfer 50ms"
    _, (alone,) = replay_rows([(0, 10, 2)], split)
    assert (float(alone["ttft_ms"]), float(alone["e2e_ms"])) == (70, 80)
    # The first holds the only decode slot from 60 to 260 ms, so the second's transfer starts only then.
    _, rows = replay_rows([(0, 10, 20), (0.1, 10, 2)], split, "--max-num-seqs 1")
    assert column(rows, "ttft_ms") == [70, 260 + 50 + 10 - 100]


def test_link_bandwidth_sets_the_transfer_time(replay_rows):
    _, (row,) = replay_rows([(0, 4096, 1)], "--prefill 1 --decode 1 --model llama-3.1-70b --kv-transfer 50GB/s")
    assert float(row["ttft_ms"]) == pytest.approx(20 + 4096 * 327_680 / 50e9 * 1e3)


@pytest.mark.parametrize(
    ("model", "prompt_tokens", "megabytes"),
    [
        # A token has 81,920 bytes in the layers that grow, and 819,200 in windows of 1,024 tokens.
        ("gemma-4-31b", 512, 512 * 0.90112),
        ("gemma-4-31b", 4096, 4096 * 0.08192 + 1024 * 0.8192),
        # A request's state is 449 MB, and 24 layers cache 576 values of each token.
        ("kimi-k3", 512, 449 + 512 * 24 * 576 * 2 / 1e6),
    ],
)
def test_a_transfer_carries_state_and_windows(replay_rows, model, prompt_tokens, megabytes):
    _, (row,) = replay_rows([(0, prompt_tokens, 1)], f"--prefill 1 --decode 1 --model {model} --kv-transfer 1GB/s")
    assert float(row["ttft_ms"]) == pytest.approx(20 + megabytes, abs=0.5)


def test_waiting_at_the_client_counts(replay_rows):
    _, rows = replay_rows([(0, 10, 1), (0.1, 10, 1), (0.2, 10, 1)], "--step-time 500ms --concurrency 1")
    assert column(rows, "e2e_ms") == [500, 900, 1300]


def test_rejected_requests_neither_pollute_nor_flatter(replay_rows):
    rows = [(second, 100 if second % 10 == 0 else 10, 1) for second in range(100)]
    result, _ = replay_rows(rows, "--kv-tokens 64 --slo ttft.p99<=1s")
    assert (result["requests"]["measured"], result["slo_attainment"], result["verdict"]) == (90, 0.9, "fail")
    assert result["ttft_ms"]["max"] == result["ttft_ms"]["mean"] == 10


def test_plan_lowers_max_model_len_so_that_the_server_starts(cli):
    words = "plan --model llama-3.1-8b --gpu h100 --tp 1 --kv-tokens 20000 --rate 1 --prompt-tokens 100..1500"
    best = cli(words, "--slo ttft.p99<=1s --json").json["best"]
    length = int(best["flags"][best["flags"].index("--max-model-len") + 1])
    assert 1500 + 128 <= length <= 20_000
    assert f"--max-model-len {length}" in best["launch"]["colocated"]
    refused = cli(words, "--slo ttft.p99<=1s --max-model-len 131072")
    assert refused.status == 2
    assert "would not start" in refused.err


@pytest.mark.parametrize("traffic", ["--rate 5", "--rate 5 --count 100", "--concurrency 4"])
def test_plan_names_the_floor_without_trying_a_fleet(cli, traffic):
    ran = cli("plan --step-time prefill_base=100ms,decode_base=1ms --slo ttft.p99<=50ms --json", traffic)
    assert (ran.status, ran.json["best"], ran.json["fleets_tried"]) == (1, None, 0)
    assert "No number of replicas helps: the floor of ttft.p99 is 100 ms" in ran.json["reason"]


@pytest.mark.parametrize("command", ["plan", "replay"])
def test_weights_that_do_not_fit_are_not_blamed_on_the_slo(cli, command):
    ran = cli(command, "--model llama-3.1-70b --gpu h100 --tp 1 --rate 1 --slo ttft.p99<=1s")
    assert (ran.status, ran.err.count("\n")) == (2, 1)
    assert "does not fit" in ran.err


def test_long_prompt_is_kept_whole(replay_rows):
    _, (row,) = replay_rows([(0, 10_000, 1)], "--step-time prefill_token=0.1ms")
    assert (row["prompt_tokens"], float(row["ttft_ms"])) == ("10000", 1000)
