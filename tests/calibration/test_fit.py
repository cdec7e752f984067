"""The truth here is a formula server, or arithmetic by hand, never the cost model that is being fitted."""

import csv
import json
import signal
import threading

import pytest

import fleetfit
from calibration.test_live import TOKEN_MS, MockServer
from fleetfit import InputError, calibrate, validate
from fleetfit.report.calibration import show_calibration, show_validation
from fleetfit.report.page import Page

TRUTH = {
    "step_time": "base=9ms,prefill_token=0.04ms,decode_token=0.03ms,context_token=0.00005ms",
    "max_num_batched_tokens": 8_192,
}
H100 = {"model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm-0.11"}
LOADS = [(1, "400..600"), (8, "1500..2500"), (32, "400..600"), (64, "1500..2500")]


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def sweep(path, loads=LOADS, **truth):
    rows = []
    for clients, prompts in loads:
        load = {"concurrency": clients, "count": 40 + 6 * clients, "prompt_tokens": prompts, "output_tokens": "80..120"}
        result = fleetfit.replay(**load, **TRUTH | truth, seed=5)
        rows.append(load | {"ttft_mean_ms": result.ttft_ms.mean, "tpot_mean_ms": result.tpot_ms.mean})
    return write_table(path, rows)


def error(result, name):
    return result.scores[name].median_absolute_percent


@pytest.fixture
def others(tmp_path):
    return sweep(tmp_path / "others.csv", [(4, "800..1200"), (16, "1500..2500"), (48, "800..1200")])


@pytest.mark.parametrize("known", [H100, {}], ids=["known", "stand-in"])
def test_four_loads_predict_others(tmp_path, others, known):
    result = calibrate(sweep(tmp_path / "loads.csv"), output=tmp_path / "p.json", **known)
    scored = validate(others, profile=tmp_path / "p.json")
    assert scored.calibrated
    assert error(scored, "tpot.mean") < 4
    assert error(scored, "ttft.mean") < 12
    assert result.profile.carries_over == bool(known)
    assert result.left_out["tpot.mean"].points == 4
    assert json.dumps(result.to_dict())


def test_a_server_far_slower_than_its_datasheet_is_still_fitted_and_warned_of(tmp_path):
    step_time = "base=200ms,prefill_token=2ms,decode_token=3ms"
    result = calibrate(sweep(tmp_path / "loads.csv", step_time=step_time), **H100)
    assert result.fitted["tpot.mean"].median_absolute_percent < 4
    assert "kv_tokens" not in result.inferred
    assert any("Check --model" in warning for warning in result.warnings)


def test_a_distant_client_is_not_taken_for_a_slow_server(tmp_path):
    result = calibrate(sweep(tmp_path / "loads.csv", front_end="200ms"), **H100)
    assert result.profile.constants.front_end_s == pytest.approx(0.2, rel=0.15)


def test_two_loads_already_help(tmp_path, others):
    calibrate(sweep(tmp_path / "two.csv", LOADS[::3]), output=tmp_path / "p.json", **H100)
    before, after = validate(others, **H100), validate(others, profile=tmp_path / "p.json")
    assert before.calibrated is False
    assert error(after, "tpot.mean") < error(before, "tpot.mean") / 3


def test_a_run_gives_back_the_step_times_of_a_slow_server(tmp_path):
    rows, profile = tmp_path / "rows.csv", tmp_path / "p.json"
    traffic = {"rate": 0.4, "count": 240, "prompt_tokens": "50..900", "output_tokens": "10..60"}
    fleetfit.replay(**traffic, step_time="base=20ms,prefill_token=1ms,decode_token=4ms", requests=rows)
    calibrate(rows, output=profile)
    alone = fleetfit.replay(
        profile=profile, model="unknown", concurrency=1, count=3, prompt_tokens=600, output_tokens=30
    )
    assert alone.ttft_ms.mean == pytest.approx(20 + 600, rel=0.06)
    assert alone.tpot_ms.mean == pytest.approx(20 + 4, rel=0.06)


def test_a_full_cache_is_found_and_a_stated_one_is_kept(tmp_path):
    loads = sweep(tmp_path / "loads.csv", [*LOADS, (48, "1500..2500")], kv_tokens=50_000)
    found = calibrate(loads, **H100, max_num_seqs=256)
    assert found.inferred["kv_tokens"] == pytest.approx(50_000, rel=0.1)
    assert any("--kv-tokens" in warning for warning in found.warnings)
    assert calibrate(loads, **H100, kv_tokens=50_000).profile.server.kv_tokens == 50_000


def test_a_cache_that_never_filled_is_not_invented(tmp_path):
    assert "kv_tokens" not in calibrate(sweep(tmp_path / "loads.csv"), **H100).inferred


def test_one_load_states_no_error_and_names_what_it_could_not_pin_down(tmp_path):
    result = calibrate(sweep(tmp_path / "one.csv", LOADS[:1]), **H100)
    assert result.profile.error is None
    assert not result.left_out
    assert {"context", "host_sequence"} <= set(result.profile.unpinned)
    assert "link" not in result.coefficients
    assert 400 <= result.profile.seen.prompt_tokens[0] < result.profile.seen.prompt_tokens[1] <= 600


def test_a_wild_point_is_missed_when_left_out_and_does_not_bend_the_fit(tmp_path, others):
    loads = sweep(tmp_path / "loads.csv", [*LOADS, (2, "900..1100"), (24, "900..1100")])
    rows = list(csv.DictReader(loads.read_text().splitlines()))
    rows[-1]["tpot_mean_ms"] = 4 * float(rows[-1]["tpot_mean_ms"])
    result = calibrate(write_table(loads, rows), output=tmp_path / "p.json", **H100)
    assert result.left_out["tpot.mean"].worst_percent == pytest.approx(-75, abs=3)
    assert any("line 7" in warning for warning in result.warnings)
    assert error(validate(others, profile=tmp_path / "p.json"), "tpot.mean") < 4


BY_HAND = {"concurrency": 1, "prompt_tokens": 100, "output_tokens": 11, "ttft_mean_ms": 8, "tpot_mean_ms": 20}


def test_errors_are_predicted_over_measured(tmp_path):
    result = validate(write_table(tmp_path / "t.csv", [BY_HAND]), step_time="10ms")
    assert result.calibrated is None
    assert {name: score.median_percent for name, score in result.scores.items()} == {"ttft.mean": 25, "tpot.mean": -50}


def test_blank_latencies_add_load_and_are_not_scored(tmp_path):
    path = tmp_path / "run.csv"
    path.write_text("arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms\n0,5,3,,\n0,5,2,40,50\n")
    result = validate(path, step_time="10ms", max_num_seqs=1)
    assert {comparison.error_percent for comparison in result.comparisons} == {0}


def test_mixed_deployments_are_refused_until_one_is_selected(tmp_path):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"tp": tp} for tp in (1, 2, 2)])
    with pytest.raises(InputError, match=r"tp 1, 2.*--filter tp=1"):
        calibrate(table, **H100)
    assert calibrate(table, filter="tp=2", **H100).profile.hardware.tp == 2
    assert validate(table, filter=["tp=1"], **H100).scores["ttft.mean"].points == 1
    for condition, message in (("tp=4", "others have tp: 1, 2"), ("tq=1", "unknown column"), ("tp", "COLUMN=VALUE")):
        with pytest.raises(InputError, match=message):
            validate(table, filter=condition, **H100)


def test_what_cannot_be_simulated_is_listed(tmp_path):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"model": name} for name in ("llama-3.1-8b", "llama-3.1-405b")])
    result = validate(table, gpu="h100")
    (missing,) = result.unpredicted
    assert "line 3" in missing.point
    assert "does not fit" in missing.reason
    assert "1 of 2" in result.warnings[0]


def test_flags_fill_only_what_the_file_leaves_out(tmp_path):
    row = {name: value for name, value in BY_HAND.items() if name != "prompt_tokens"}
    table = write_table(tmp_path / "t.csv", [row])
    with pytest.raises(InputError, match="line 2: prompt_tokens is not stated"):
        validate(table, step_time="10ms")
    result = validate(table, step_time="base=1ms,prefill_token=1ms", prompt_tokens=7, concurrency=50)
    assert result.scores["ttft.mean"].median_percent == 0


def test_bad_requests_are_refused_before_any_work(tmp_path):
    table = write_table(tmp_path / "t.csv", [BY_HAND])
    for call, message in (
        (lambda: calibrate([]), "nothing to fit"),
        (lambda: calibrate(table, output=table), "also an input"),
        (lambda: calibrate(table, step_time="10ms"), "Leave out --step-time"),
        (lambda: calibrate(table, gpu="h1000"), "unknown GPU"),
        (lambda: calibrate(table, requests=tmp_path / "rows.csv"), "Give --url"),
        (lambda: validate(table, model="llama-3.1-8b"), "Give --gpu"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_the_same_input_gives_the_same_profile_and_a_report(tmp_path, capsys):
    loads = sweep(tmp_path / "loads.csv", LOADS[:2])
    results = [calibrate(loads, output=tmp_path / name, **H100) for name in ("a.json", "b.json")]
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    show_calibration(Page(), results[0])
    show_validation(Page(), validate(loads, profile=tmp_path / "a.json"))
    text = capsys.readouterr().out
    assert all(words in text for words in ("left out", "Not pinned down", "Calibrated predictions against 2"))


def test_a_load_may_be_given_by_its_duration(tmp_path):
    row = BY_HAND | {"duration": "2s", "ttft_mean_ms": 40}
    rows = [row | {"rate": ""}, row | {"concurrency": "", "rate": 3}]
    assert calibrate(write_table(tmp_path / "t.csv", rows), **H100).fitted["tpot.mean"].median_absolute_percent < 3


def test_the_replica_column_gives_the_fleet(tmp_path):
    path = tmp_path / "run.csv"
    rows = "".join(f"0,5,2,{replica},10,20\n" for replica in range(3))
    path.write_text(f"arrival_s,prompt_tokens,output_tokens,replica,ttft_ms,e2e_ms\n{rows}")
    result = validate(path, step_time="10ms", max_num_seqs=1)
    assert {comparison.error_percent for comparison in result.comparisons} == {0}
    assert any("names 3 replicas" in note for note in result.notes)
    # In turn on one replica, first tokens come at 10, 30 and 50 ms.
    assert error(validate(path, step_time="10ms", max_num_seqs=1, replicas=1), "ttft.mean") == pytest.approx(200)


def test_a_count_alone_is_no_load(tmp_path):
    row = {"count": 20, "ttft_mean_ms": 10}
    table, lengths = write_table(tmp_path / "t.csv", [row]), {"prompt_tokens": 5, "output_tokens": 3}
    with pytest.raises(InputError, match="Give --concurrency or --rate"):
        calibrate(table, **lengths)
    for load in ({"concurrency": 1}, {"rate": 1, "arrival": "constant"}):
        result = validate(table, step_time="10ms", **lengths, **load)
        assert (error(result, "ttft.mean"), result.notes) == (0, ())


def test_a_poor_fit_is_warned_of_whenever_it_is_used(tmp_path):
    # No server is ten times faster with twice the clients.
    rows = [BY_HAND | {"concurrency": clients, "tpot_mean_ms": tpot_ms} for clients, tpot_ms in ((1, 100), (2, 10))]
    result = calibrate(write_table(tmp_path / "t.csv", rows), output=tmp_path / "p.json", **H100)
    assert any("misses tpot.mean" in warning and "--replicas" in warning for warning in result.warnings)
    used = fleetfit.replay(profile=tmp_path / "p.json", concurrency=1, count=3)
    assert any("poor fit: it misses" in warning for warning in used.warnings)


@pytest.mark.parametrize(
    ("change", "is_warned"),
    [({}, True), ({"output_tokens": 10.5}, True), ({"output_tokens": "8..14"}, False), ({"count": 4}, False)],
)
def test_clients_in_lockstep_are_warned_of(tmp_path, change, is_warned):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"concurrency": 4} | change])
    for result in (validate(table, **H100), calibrate(table, **H100)):
        assert any("819..1024" in warning for warning in result.warnings) == is_warned


def test_an_edited_gpu_file_is_other_hardware(tmp_path):
    gpu, profile = tmp_path / "gpu.toml", tmp_path / "p.json"
    text = "price_per_hour={}\nmemory_gib=80\nmemory_gb_per_s={}\nbf16_tflops=300\nnvlink=false\nlink_gb_per_s=32\n"
    gpu.write_text(text.format(1, 1000))
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"ttft_mean_ms": 30}])
    calibrate(table, output=profile, model="llama-3.1-8b", gpu=str(gpu))
    for figures, is_calibrated in (((2, 1000), True), ((1, 3000), False)):
        gpu.write_text(text.format(*figures))
        result = fleetfit.replay(profile=profile, concurrency=1, count=3)
        assert result.calibrated == is_calibrated
        assert any("has changed since" in warning for warning in result.warnings) != is_calibrated


def test_a_large_table_is_fitted_in_part_and_scored_whole(tmp_path):
    rows = [
        BY_HAND | {"count": 2, "prompt_tokens": tokens, "ttft_mean_ms": 30 + 0.05 * tokens}
        for tokens in (round(100 * 1.05**step) for step in range(60))
    ]
    result = calibrate(write_table(tmp_path / "t.csv", rows), **H100)
    assert result.fitted["ttft.mean"].points <= 48
    assert result.left_out["ttft.mean"].points == 60
    assert result.left_out["ttft.mean"].median_absolute_percent < 5
    assert any("Of 60 measurements" in note for note in result.notes)


def test_repeats_of_a_load_do_not_test_each_other(tmp_path):
    rows = [BY_HAND, BY_HAND | {"tpot_mean_ms": 20.1}, BY_HAND | {"prompt_tokens": 100.6}]
    result = calibrate(write_table(tmp_path / "t.csv", rows), **H100)
    assert (result.profile.error, result.left_out) == (None, {})


@pytest.mark.parametrize("stage", ["measuring Decode", "fitting"])
def test_ctrl_c_says_where_the_rows_are(tmp_path, stage):
    sent = []

    def interrupt(line):
        if line.lower().startswith(stage.lower()) and not sent:
            sent.append(line)
            signal.raise_signal(signal.SIGINT)

    with MockServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(KeyboardInterrupt, match=r"p\.requests\.csv"):
                calibrate(url=server.url, output=tmp_path / "p.json", budget_requests=12, progress=interrupt)
        finally:
            server.shutdown()
    assert (tmp_path / "p.requests.csv").is_file()


def test_a_live_server_gives_a_profile_and_its_rows(tmp_path):
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            result = calibrate(url=server.url, output=tmp_path / "p.json", budget_seconds=20, budget_requests=30)
        finally:
            server.shutdown()
    assert len(server.bodies) <= 30
    assert any("p.requests.csv" in note for note in result.notes)
    scored = validate(tmp_path / "p.requests.csv", profile=tmp_path / "p.json")
    (tpot,) = (c for c in scored.comparisons if (c.metric, c.statistic) == ("tpot", "mean"))
    assert tpot.predicted_ms > TOKEN_MS / 2
