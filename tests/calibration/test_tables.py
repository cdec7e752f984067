"""Our own two layouts: a table of requests and a table of loads."""

import gzip

import numpy as np
import pytest
from paths import DATA

import fleetfit
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.measurements import mix_of_mean, mix_of_spread
from fleetfit.errors import InputError
from fleetfit.scenario.keys import unflatten
from fleetfit.scenario.parsing import parse_lengths

REQUESTS = "arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms"
LOADS = "concurrency,prompt_tokens,ttft_mean_ms"


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "m.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_measurements(tmp_path / "m.csv")

    return read


def mean_of(mix):
    return sum((part.low + part.high) / 2 * part.share for part in parse_lengths(mix))


def test_latencies_follow_their_rows_through_sorting(read):
    (run,) = read(REQUESTS, "2,20,5,22,220", "", "0,10,5,11,110", "1,30,5,,")
    assert run.trace.prompt_tokens.tolist() == [10, 30, 20]
    np.testing.assert_array_equal(run.ttft_ms, [11, np.nan, 22])
    np.testing.assert_array_equal(run.e2e_ms, [110, np.nan, 220])
    assert "1 request with blank latencies" in run.notes[-1]


def test_a_truncated_request_is_load_but_not_fitted(read):
    (run,) = read(f"{REQUESTS},status", "0,10,5,11,110,completed", "1,10,500,11,110,truncated")
    np.testing.assert_array_equal(run.e2e_ms, [110, np.nan])
    assert "status" in run.notes[-1]


def test_the_output_of_a_replay_is_a_measurement(tmp_path):
    result = fleetfit.replay(step_time="10ms", rate=1, arrival="constant", count=5, output_tokens="3")
    result.write_requests(tmp_path / "r.csv")
    (run,) = read_measurements(tmp_path / "r.csv")
    assert (run.ttft_ms.tolist(), run.e2e_ms.tolist()) == ([10] * 5, [30] * 5)


def test_a_load_states_only_what_its_row_does(read):
    closed, open_loop = read(
        "Model,GPU,tp,prefill_workers,dtype,engine,arrival,rate,concurrency,prompt_tokens,TTFT mean ms,tpot_p99.9_ms",
        "a/b,h100,2,,FP8,vllm,closed,,4.0,1024.0,50,",
        ",,,3,checkpoint default (mxfp4),,constant (a tool),2.5,,100..500,,7",
    )
    assert closed.settings == {
        "hardware.model": "a/b",
        "hardware.gpu": "h100",
        "hardware.tp": 2,
        "hardware.quantization": "fp8",
        "workload.concurrency": 4,
        "workload.count": 40,
        "workload.prompt_tokens": "1024",
    }
    assert (closed.latencies_ms, closed.tags) == ({("ttft", "mean"): 50}, {"dtype": "FP8", "engine": "vllm"})
    assert open_loop.settings == {
        "fleet.prefill": 3,
        "workload.arrival": "constant",
        "workload.rate": 2.5,
        "workload.prompt_tokens": "100..500",
    }
    assert open_loop.latencies_ms == {("tpot", "p99.9"): 7}
    assert open_loop.origin.endswith("m.csv, line 3")


@pytest.mark.parametrize(
    ("distribution", "longest"),
    [("uniform +-50% around 64/256", 384), ("output capped at 2048, EOS honoured", 2048), ("fixed", 241)],
)
def test_a_stated_spread_keeps_the_measured_mean(read, distribution, longest):
    (point,) = read("output_tokens,length_distribution,tpot_mean_ms", f'240.5,"{distribution}",9')
    mix = point.settings["workload.output_tokens"]
    assert (mean_of(mix), parse_lengths(mix)[-1].high) == (pytest.approx(240.5, rel=1e-4), longest)


def test_mixes_keep_their_mean():
    for low, high in [(1, 1), (1, 2), (5, 7), (1, 4_000)]:
        for mean in np.linspace(low, high, 23):
            assert mean_of(mix_of_spread(low, mean, high)) == pytest.approx(mean, rel=1e-3)
            assert mean_of(mix_of_mean(mean)) == pytest.approx(mean, rel=1e-3)


def test_what_is_unknown_or_missing_is_noted(read):
    (point,) = read("concurency,prompt_tokens,ttft_mean_ms", "4,1.024E+03,50")
    assert point.settings == {"workload.prompt_tokens": "1024"}
    assert "concurency" in " ".join(point.notes)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([REQUESTS, "0,1,2,30,40", "1,1,2,fast,40"], "line 3, column ttft_ms: 'fast' is not a number"),
        ([REQUESTS, "0,1,2,30,0.04"], "line 2, column e2e_ms: '0.04' is less than ttft_ms"),
        ([REQUESTS, "0,1,2,-3,40"], "out of range"),
        ([REQUESTS, "0,1,2,,"], "no completed request"),
        (["arrival_s,prompt_tokens,output_tokens", "0,1,2"], "no column ttft_ms"),
        ([LOADS, "4,512,0"], "line 2, column ttft_mean_ms: '0' is no time"),
        ([LOADS, "4,512,"], "line 2: every latency is blank"),
        ([LOADS, "4.5,512,9"], "line 2, column concurrency"),
        ([LOADS, '4,"128,512",9'], "one length or several"),
        ([LOADS, '4,512,"9,500"'], "'9,500' may have a decimal mark .* --decimal-mark"),
        ([LOADS, "4,512"], "line 2"),
        ([LOADS, "4,1.024,9"], "may be a thousand"),
        ([f"group,{LOADS}", "a,4,512,9", "Total,4,512,9"], "line 3, column group: 'Total' marks a row of totals"),
        ([LOADS], "no results"),
        ([f"{LOADS},tpot_mean_s", "4,512,9,1"], "tpot_mean_s looks like a latency"),
        ([f"{LOADS},Concurrency", "4,512,9,1"], "2 columns are named"),
        ([f"{LOADS},arrival,rate", "4,512,9,closed,1"], "closed loop"),
        (["a,b", "1,2"], "Unknown format: no known measurements"),
        (["a", "1"], "nor the header of a table"),
        ([" "], "is empty"),
        (['{"a": 1}', '{"a": '], "line 2: not valid JSON"),
        (["[1]"], "item 1: not a JSON object"),
    ],
)
def test_bad_input_is_named(read, lines, message):
    with pytest.raises(InputError, match=message):
        read(*lines)


def test_unreadable_files(tmp_path):
    (tmp_path / "z.gz").write_bytes(b"\x1f\x8b\x08")
    for path in (tmp_path, tmp_path / "absent", tmp_path / "z.gz"):
        with pytest.raises(InputError, match=path.name):
            read_measurements(path)


@pytest.mark.skipif(not DATA.exists(), reason="the public measurements are not beside the checkout")
def test_public_measurements():
    points = read_measurements(DATA / "sweeps.csv")
    assert len(points) == 2_164
    for point in points:
        assert unflatten(point.settings).workload.count or "workload.concurrency" not in point.settings
        assert not any("not understood" in note for note in point.notes)
    (run,) = read_measurements(DATA / "runs/rtx4090_llama8b.csv")
    assert (len(run.trace), run.ttft_ms[0]) == (300, 689.435)


@pytest.mark.parametrize(
    "content",
    [
        "Benchmarks, May\n\nConcurrency;Prompt Tokens;TTFT mean ms\n4;1.024;1.250,5\n;;\n8;512;9,5\n".encode("utf-16"),
        'concurrency,prompt_tokens,ttft_mean_ms\n4,"1,024","1,250.5"\n8,512,9.5\n'.encode("utf-8-sig"),
        gzip.compress(
            "für Jörg\nconcurrency\tprompt_tokens\tttft_mean_ms\n4\t1 024\t1 250,5\n8\t512\t9,5\n".encode("cp1252")
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "loads").write_bytes(content)
    points = read_measurements(tmp_path / "loads")
    read = [(point.settings["workload.prompt_tokens"], point.latencies_ms["ttft", "mean"]) for point in points]
    assert read == [("1024", 1_250.5), ("512", 9.5)]


def test_latencies_stay_with_their_requests_when_one_is_left_out(tmp_path):
    (tmp_path / "run").write_text(f"{REQUESTS}\n2,30,2,3,40\n1,20,0,,\n0,10,2,1,40\n".replace(",", ";"))
    (run,) = read_measurements(tmp_path / "run")
    assert (run.trace.prompt_tokens.tolist(), run.ttft_ms.tolist()) == ([10, 30], [1, 3])


def test_a_flag_settles_the_decimal_mark_of_a_table(cli, tmp_path):
    (tmp_path / "loads").write_text("concurrency;prompt_tokens;output_tokens;ttft_mean_ms\n1;512;2;1,250\n")
    command = ("validate", tmp_path / "loads", "--model llama-3.1-8b --gpu h100 --json")
    assert "--decimal-mark" in cli(*command).err
    assert "1250.0" in cli(*command, "--decimal-mark point").out


def test_a_prompt_that_slipped_into_a_number_is_not_shown(read):
    with pytest.raises(InputError, match=r"line 2.*prompt_tokens") as refusal:
        read(f"{REQUESTS},prompt", "1,swordfish,1,1,1,1")
    assert "swordfish" not in str(refusal.value)
