"""How `validate` scores measurements. The expected values are worked out by hand."""

import json

import pytest

from calibration.helpers import BY_HAND, H100, error, write_table
from fleetfit import InputError, calibrate, validate
from fleetfit.cli import main
from fleetfit.hardware import fitted_constants, load_engine, load_gpu


def test_errors_are_predicted_over_measured(tmp_path):
    result = validate(write_table(tmp_path / "t.csv", [BY_HAND]), step_time="10ms")
    assert result.calibrated is None
    assert {name: score.median_percent for name, score in result.scores.items()} == {"ttft.mean": 25, "tpot.mean": -50}


def test_blank_latencies_add_load_and_are_not_scored(tmp_path):
    path = tmp_path / "run.csv"
    path.write_text("arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms\n0,5,3,,\n0,5,2,40,50\n")
    result = validate(path, step_time="10ms", max_num_seqs=1)
    assert {comparison.error_percent for comparison in result.comparisons} == {0}


def test_what_cannot_be_simulated_is_listed(tmp_path):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"model": name} for name in ("llama-3.1-8b", "llama-3.1-405b")])
    result = validate(table, gpu="h100")
    (missing,) = result.unpredicted
    assert "line 3" in missing.point
    assert "does not fit" in missing.reason
    assert "1 of 2" in result.warnings[0]


def test_each_group_is_scored_apart(tmp_path, capsys):
    rows = [("a", 20, 1), ("a", 40, 1), ("a", 20, "two"), ("b", 8, 1), ("", 10, 1), ("c", 10, "two")]
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"group": g, "tpot_mean_ms": ms, "pp": n} for g, ms, n in rows])
    groups = validate(table, step_time="10ms").groups
    counts = {name: (group.predicted, group.measurements) for name, group in groups.items()}
    assert counts == {"": (1, 1), "a": (2, 3), "b": (1, 1), "c": (0, 1)}
    assert [groups[name].scores["tpot.mean"].median_percent for name in ("", "a", "b")] == [0, -62.5, 25]
    main(["validate", str(table), "--step-time", "10ms"])
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["b", "1", "of", "1", "25%", "+25%", "25%", "+25%"] in printed
    assert validate(write_table(table, [BY_HAND]), step_time="10ms").groups == {}


def test_flags_fill_only_what_the_file_leaves_out(tmp_path):
    row = {name: value for name, value in BY_HAND.items() if name != "prompt_tokens"}
    table = write_table(tmp_path / "t.csv", [row])
    with pytest.raises(InputError, match="line 2: prompt_tokens is not stated"):
        validate(table, step_time="10ms")
    result = validate(table, step_time="base=1ms,prefill_token=1ms", prompt_tokens=7, concurrency=50)
    assert result.scores["ttft.mean"].median_percent == 0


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


@pytest.mark.parametrize(
    ("change", "is_warned"),
    [({}, True), ({"output_tokens": 10.5}, True), ({"output_tokens": "8..14"}, False), ({"count": 4}, False)],
)
def test_clients_in_lockstep_are_warned_of(tmp_path, change, is_warned):
    table = write_table(tmp_path / "t.csv", [BY_HAND | {"concurrency": 4} | change])
    for result in (validate(table, **H100), calibrate(table, **H100)):
        assert any("819..1024" in warning for warning in result.warnings) == is_warned


def closed_loop_ms(tmp_path, columns=None, **flags):
    row = {"model": "gpt-oss-20b", "gpu": "mi300x", "prompt_tokens": 1000, "output_tokens": 100, "concurrency": 8}
    row |= {"count": 80, "ttft_mean_ms": 100, "tpot_mean_ms": 10} | (columns or {})
    (path := tmp_path / "loop.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    return {comparison.metric: comparison.predicted_ms for comparison in validate(path, **flags).comparisons}


def test_only_the_opening_requests_of_a_fresh_server_wait_for_it_to_compile(tmp_path):
    constants = fitted_constants(load_gpu("mi300x"), load_engine("vllm"))
    published = {"source": "nightly"}
    fresh, warm = closed_loop_ms(tmp_path, published), closed_loop_ms(tmp_path)
    assert closed_loop_ms(tmp_path, published, warmup="0s") == warm
    assert fresh["tpot"] == warm["tpot"]
    assert fresh["ttft"] - warm["ttft"] == pytest.approx(
        8 / 80 * 1e3 * (constants.compile_s + constants.compile_expert_s)
    )
    assert closed_loop_ms(tmp_path, published | {"gpu": "h100"}) == closed_loop_ms(tmp_path, {"gpu": "h100"})


def test_a_tools_own_file_is_of_a_warm_server(tmp_path):
    summary = {"completed": 80, "total_input_tokens": 80_000, "total_output_tokens": 8_000, "request_rate": "inf"}
    (path := tmp_path / "own.json").write_text(json.dumps(summary | {"max_concurrency": 8, "mean_ttft_ms": 100}))
    (ttft,) = validate(path, model="gpt-oss-20b", gpu="mi300x").comparisons
    assert ttft.predicted_ms == closed_loop_ms(tmp_path)["ttft"]


def test_clients_with_nominal_lengths_are_halfway_between_in_step_and_out_of_it(tmp_path):
    def ttft_ms(**columns):
        return closed_loop_ms(tmp_path, {"gpu": "h100", "count": 320} | columns)["ttft"]

    in_step, out_of_step = ttft_ms(length_distribution="fixed"), ttft_ms(output_tokens="90..110")
    assert in_step > 1.5 * out_of_step
    assert ttft_ms(length_distribution="nominal") == pytest.approx((in_step * out_of_step) ** 0.5)
    assert ttft_ms(length_distribution="nominal", max_num_batched_tokens=8192) == in_step


@pytest.mark.parametrize(("gpu", "taken"), [("b200", "fp8"), ("h200", "auto")])
def test_only_a_blank_kv_format_is_guessed(tmp_path, gpu, taken):
    row = {"model": "llama-3.1-8b", "gpu": gpu, "dtype": "fp8"}
    cells = {cell: closed_loop_ms(tmp_path, row | {"kv_cache_dtype": cell}) for cell in ("", "auto", "fp8")}
    assert cells[""] == cells[taken]
    assert closed_loop_ms(tmp_path, row) == cells["auto"] != cells["fp8"]


def test_a_kv_format_that_is_given_as_auto_is_not_guessed(tmp_path):
    blank = {"model": "llama-3.1-8b", "gpu": "b200", "dtype": "fp8", "kv_cache_dtype": ""}
    (config := tmp_path / "auto.toml").write_text('[hardware]\nkv_cache_dtype = "auto"\n')
    written = closed_loop_ms(tmp_path, blank | {"kv_cache_dtype": "auto"})
    assert closed_loop_ms(tmp_path, blank, kv_cache_dtype="auto") == written != closed_loop_ms(tmp_path, blank)
    assert closed_loop_ms(tmp_path, blank, config=config) == written
