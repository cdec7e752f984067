"""The truth here is a formula server, or arithmetic by hand, never the cost model that is being fitted."""

import csv
import json

import pytest

import fleetfit
from calibration.helpers import BY_HAND, H100, error, write_table
from fleetfit import InputError, calibrate, validate
from fleetfit.report.terminal import show
from fleetfit.report.validate import calibration as calibration_report
from fleetfit.report.validate import report as validation_report

TRUTH = {
    "step_time": "base=9ms,prefill_token=0.04ms,decode_token=0.03ms,context_token=0.00005ms",
    "max_num_batched_tokens": 8_192,
}
LOADS = [(1, "400..600"), (8, "1500..2500"), (32, "400..600"), (64, "1500..2500")]


def sweep(path, loads=LOADS, **truth):
    rows = []
    for clients, prompts in loads:
        load = {"concurrency": clients, "count": 40 + 6 * clients, "prompt_tokens": prompts, "output_tokens": "80..120"}
        result = fleetfit.replay(**load, **TRUTH | truth, seed=5)
        rows.append(load | {"ttft_mean_ms": result.ttft_ms.mean, "tpot_mean_ms": result.tpot_ms.mean})
    return write_table(path, rows)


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


@pytest.mark.parametrize("wait_ms", [0, 4_000])
def test_a_fresh_servers_wait_to_compile_is_in_no_later_replay(tmp_path, wait_ms):
    """Each client sends ten requests and only its first waits, so mean TTFT grows by a tenth of the wait."""
    truth, lengths = TRUTH | {"front_end": "10ms"}, {"prompt_tokens": "400..600", "output_tokens": "80..120"}
    rows = []
    for clients in (2, 8, 32):
        load = lengths | {"concurrency": clients, "count": 10 * clients}
        warm = fleetfit.replay(**load, **truth)
        latencies = {"ttft_mean_ms": warm.ttft_ms.mean + wait_ms / 10, "tpot_mean_ms": warm.tpot_ms.mean}
        rows.append({"source": "nightly"} | load | latencies)
    table, profile = write_table(tmp_path / "t.csv", rows), tmp_path / "p.json"
    result = calibrate(table, output=profile, **H100 | {"gpu": "mi300x"})
    assert any("compiles kernels" in note for note in result.notes)
    assert error(validate(table, profile=profile), "ttft.mean") < 10
    later = fleetfit.replay(profile=profile, concurrency=1, count=5, prompt_tokens=500, output_tokens=100)
    assert later.ttft_ms.mean == pytest.approx(10 + 9 + 500 * 0.04, rel=0.25)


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
    # The cost model has no term as large as this one for each decode, so a fit is 5 to 10% high at a batch of one.
    assert alone.tpot_ms.mean == pytest.approx(20 + 4, rel=0.1)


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


def test_mixed_deployments_are_refused_until_one_is_selected(tmp_path):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"tp": tp} for tp in (1, 2, 2)])
    with pytest.raises(InputError, match=r"tp 1, 2.*--filter tp=1"):
        calibrate(table, **H100)
    assert calibrate(table, filter="tp=2", **H100).profile.hardware.tp == 2
    assert validate(table, filter=["tp=1"], **H100).scores["ttft.mean"].points == 1
    for condition, message in (("tp=4", "others have tp: 1, 2"), ("tq=1", "unknown column"), ("tp", "COLUMN=VALUE")):
        with pytest.raises(InputError, match=message):
            validate(table, filter=condition, **H100)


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
    show(calibration_report(results[0]))
    show(validation_report(validate(loads, profile=tmp_path / "a.json")))
    text = capsys.readouterr().out
    assert all(words in text for words in ("left out", "Not pinned down", "Calibrated predictions against 2"))


def test_a_load_may_be_given_by_its_duration(tmp_path):
    row = BY_HAND | {"duration": "2s", "ttft_mean_ms": 40}
    rows = [row | {"rate": ""}, row | {"concurrency": "", "rate": 3}]
    assert calibrate(write_table(tmp_path / "t.csv", rows), **H100).fitted["tpot.mean"].median_absolute_percent < 3


def test_a_poor_fit_is_warned_of_whenever_it_is_used(tmp_path):
    # No server is ten times faster with twice the clients.
    rows = [BY_HAND | {"concurrency": clients, "tpot_mean_ms": tpot_ms} for clients, tpot_ms in ((1, 100), (2, 10))]
    result = calibrate(write_table(tmp_path / "t.csv", rows), output=tmp_path / "p.json", **H100)
    assert any("misses tpot.mean" in warning and "--replicas" in warning for warning in result.warnings)
    used = fleetfit.replay(profile=tmp_path / "p.json", concurrency=1, count=3)
    assert any("poor fit: it misses" in warning for warning in used.warnings)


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


def test_what_carries_over_is_from_the_gpu_file_as_it_was_measured(tmp_path):
    gpu, copy, profile = tmp_path / "gpu.toml", tmp_path / "copy.toml", tmp_path / "p.json"
    text = "price_per_hour=1\nmemory_gib=80\nmemory_gb_per_s=1000\nbf16_tflops=300\nnvlink=false\nlink_gb_per_s=32\n"
    gpu.write_text(text)
    copy.write_text(text + 'generation="cdna3"\n')
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"ttft_mean_ms": 30}])
    calibrate(table, output=profile, model="llama-3.1-8b", gpu=str(gpu))

    def tpot_ms(name):
        return fleetfit.replay(profile=profile, gpu=str(name), concurrency=1, count=3).tpot_ms.mean

    before_ms = tpot_ms("h100"), tpot_ms(copy)
    gpu.write_text(copy.read_text())
    assert (tpot_ms("h100"), tpot_ms(gpu)) == before_ms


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


@pytest.mark.parametrize("ttft_ms", [None, 60])
def test_a_capacity_is_not_inferred_where_nobody_waited(tmp_path, ttft_ms):
    """A cap on the batch would keep TPOT this flat, but only by making the other clients queue."""
    rows = [
        {"concurrency": clients, "count": 3 * clients, "prompt_tokens": "400..600", "output_tokens": "300..500"}
        | {"ttft_mean_ms": ttft_ms and ttft_ms + 4 * clients, "tpot_mean_ms": 7.5}
        for clients in (2, 32, 128)
    ]
    inferred = calibrate(write_table(tmp_path / "t.csv", rows), **H100).inferred
    assert not inferred.keys() & {"kv_tokens", "max_num_seqs"}


def test_memory_that_had_to_be_raised_is_noted_and_kept(tmp_path):
    """Beside 15 GiB of weights, nine tenths of 24 GiB cannot hold the 6.1 GiB of cache that 50,000 tokens take."""
    row = {"concurrency": 1, "count": 2, "prompt_tokens": 50_000, "output_tokens": 3, "tpot_mean_ms": 27}
    table, hardware = write_table(tmp_path / "t.csv", [row]), H100 | {"gpu": "rtx-4090"}
    fitted = calibrate(table, **hardware)
    assert fitted.profile.server.gpu_memory_utilization == 0.95
    for result in (fitted, validate(table, **hardware)):
        assert any("--gpu-memory-utilization, so it is 0.95" in note for note in result.notes)
