"""The command line's contract: settings, files, errors and exit status."""

import json
import os
import signal
import subprocess
import sys

import pytest

import fleetfit
from fleetfit.engine import COMPILED
from fleetfit.scenario.keys import as_flags, flatten
from fleetfit.scenario.loading import example_names, load_scenario

SMALL = "--step-time 10ms --count 3"
LATENCY_KEYS = {"mean", "p50", "p90", "p95", "p99", "max", "p99_interval"}


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("replay missing.csv", ["missing.csv"]),
        ("replay -c missing.toml", ["missing.toml"]),
        ("replay --prompt-tokens -5", ["--prompt-tokens", "-5"]),
        ("replay --step-time 10parsecs", ["--step-time", "parsecs", "ms"]),
        ("replay --step-time -10ms", ["--step-time", "-10ms"]),
        ("replay --step-time bse=1ms", ["'bse'", "base"]),
        ("plan --slo ttft.p99<=500", ["--slo", "no unit"]),
        ("plan --slo ttft.p101<=1s", ["p101"]),
        ("plan --slo latency.p99<=1s", ["'latency'", "ttft"]),
        ("plan --slo vip:ttft.p99<=1s", ["vip", "no classes"]),
        ("plan --model lama-3.1-70b", ["lama-3.1-70b", "llama-3.1-70b"]),
        ("plan --gpu h101", ["h101", "h100"]),
        ("plan --example mlfq", ["mlfq-overload"]),
        ("replay --rate nan", ["--rate"]),
        ("replay --replicas 1.5", ["--replicas", "whole number"]),
        ("replay --replicas 2 --prefill 1", ["--replicas", "--prefill"]),
        ("replay some.csv --rate 5", ["--rate", "--load-scale"]),
        ("replay --step-time 1ms --tp 2", ["--tp", "one GPU"]),
        ("replay --step-time 1ms --prefill 1 --kv-transfer 64GB/s", ["--kv-bytes-per-token"]),
        ("replay --max-num-seqs 600 --max-num-batched-tokens 512", ["--max-num-seqs"]),
        ("replay --rate 1 --slo ttft.p99<=1s --slo-window 5m", ["--duration"]),
        ("replay --rate 10 --count 5 --warmup 1h", ["--warmup"]),
        ("replay --step-time prefill_token=1h --count 1 --prompt-tokens 1000000", ["--step-time"]),
        ("replay --replcas 2", ["--replicas"]),
        ("replay --set fleet.replcas=2", ["fleet.replicas"]),
        ("replay --set replicas", ["KEY=VALUE"]),
        ("replay --requests no/such/folder/out.csv", ["no/such/folder"]),
        ("generate --rate 5 -o out.csv", ["--count"]),
        ("pln", ["plan"]),
        ("plan --jobs 0", ["--jobs"]),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, flags, words):
    ran = cli(flags)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert all(word in ran.err for word in words), ran.err


def test_negative_length_names_file_line_and_column(cli, trace_file):
    ran = cli("replay", trace_file([(0, 10, 1), (1, -7, 1)]))
    assert ran.status == 2
    assert all(word in ran.err for word in ("trace.csv", "line 3", "prompt_tokens", "-7"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[workload]\n\nrate = -1\n", ["line 3", "workload.rate"]),
        ("[fleet]\nreplcas = 2\n", ["line 2", "fleet.replicas"]),
        ("[workload.classes.a]\nshare = 'much'\n", ["line 2", "'much'"]),
        ("[workload]\nrate = \n", ["line 2"]),
        ("format = 2\n", ["format 2", "Upgrade"]),
    ],
)
def test_scenario_file_errors_name_their_place(cli, tmp_path, text, words):
    path = tmp_path / "bad.toml"
    path.write_text(text)
    ran = cli("replay -c", path)
    assert ran.status == 2
    assert all(word in ran.err for word in ("bad.toml", *words)), ran.err


def test_flags_override_a_file_whose_trace_is_beside_it(cli, trace_file, tmp_path):
    trace_file([(0, 10, 1)] * 4)
    path = tmp_path / "scenario.toml"
    path.write_text(
        "[workload]\ntrace = 'trace.csv'\n[hardware]\nstep_time = '10ms'\n"
        "[fleet]\nprefill = 2\n[decode_server]\nmax_num_seqs = 1\n"
    )
    assert cli("replay -c", path, "--json").json["e2e_ms"]["max"] == 10 + 40
    assert cli("replay -c", path, "--max-num-seqs 4 --json").json["e2e_ms"]["max"] == 20
    assert cli("replay -c", path, "--set decode_server.max_num_seqs=2 --json").json["e2e_ms"]["max"] == 30
    assert list(cli("replay -c", path, "--replicas 9 --replicas 2 --json").json["pools"].values()) == [
        cli("replay", tmp_path / "trace.csv", "--step-time 10ms --replicas 2 --json").json["pools"]["colocated"]
    ]


@pytest.mark.parametrize("example", example_names())
def test_flags_reproduce_each_example(cli, example):
    short = "--count 200 --duration 1h --json"
    flags = as_flags(flatten(load_scenario(example=example)))
    assert cli("replay", flags, short).json == cli("replay --example", example, short).json


def test_json_has_the_promised_keys(cli):
    plan = cli("plan", SMALL, "--slo ttft.p99<=1s --json").json
    assert {"format", "best", "reason", "candidates"} <= set(plan)
    assert set(plan["best"]) >= {
        *("gpus", "gpu", "tp", "replicas", "prefill", "decode", "cost_per_hour", "cost_per_month", "price_source"),
        *("verdict", "headroom", "calibrated", "gpus_range", "flags", "result"),
    }
    result = plan["best"]["result"]
    assert set(result) >= {
        *("format", "requests", "duration_s", "stable", "preemptions", "prefix_hit_rate", "kv_tokens"),
        *("throughput", "slo_attainment", "pools", "classes", "verdict", "scenario"),
    }
    assert all(set(result[f"{metric}_ms"]) == LATENCY_KEYS for metric in ("ttft", "tpot", "itl", "e2e"))
    assert plan["format"] == result["format"] == 1


def test_api_gives_what_the_command_prints(cli):
    assert fleetfit.replay(step_time="10ms", count=3).to_dict() == cli("replay", SMALL, "--json").json
    with pytest.raises(fleetfit.InputError, match="replicas"):
        fleetfit.replay(replcas=2)


def test_generated_trace_replays_as_the_synthetic_run_does(cli, tmp_path):
    traffic, path = "--rate 20 --count 500 --prompt-tokens 10..900 --output-tokens 1..50", tmp_path / "made.csv"
    assert cli("generate", traffic, "-o", path).status == 0
    assert cli("inspect", path, "--json").json["requests"] == 500
    assert "500 requests" in cli("inspect", path).out
    assert cli("replay", path, "--json").json["e2e_ms"] == cli("replay", traffic, "--json").json["e2e_ms"]


def test_requests_file_is_in_input_order_and_never_replaces_the_trace(cli, replay_rows, trace_file):
    _, rows = replay_rows([(2, 30, 3), (0, 10, 1), (1, 20, 2)])
    assert [(row["prompt_tokens"], float(row["e2e_ms"])) for row in rows] == [("30", 30), ("10", 10), ("20", 20)]
    path = trace_file([(0, 1, 1)])
    assert cli("replay", path, "--requests", path).status == 2
    assert path.read_text().splitlines()[1] == "0,1,1"


def test_names_stay_text_in_the_terminal(cli, trace_file):
    ran = cli("replay", trace_file([(0, 1, 1, "[red]"), (0, 1, 1, "a\x1b[2Jb")], ["class"]))
    assert "[red]" in ran.out
    assert "\x1b" not in ran.out


def test_a_command_loads_only_the_libraries_that_it_needs():
    probe = "import sys; from fleetfit.cli import main\ntry: main({})\nfinally: print(sorted({} & set(sys.modules)))"
    assert python("-c", probe.format(["plan", "--help"], {"numpy", "polars", "rich"})).stdout.endswith("[]\n")
    unneeded = {"scipy", "polars", "plotly", "htpy", "fleetfit.calibration"}
    assert python("-c", probe.format(["plan", "--count", "50"], unneeded)).stdout.endswith("[]\n")


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_long_work_shows_progress_and_stops_cleanly_on_ctrl_c():
    # Some hundred million steps, one at a time.
    words = "replay --step-time 1ms --max-num-seqs 1 --scheduler round-robin --count 100 --output-tokens 9000000"
    fast_clock = "import time; clock = time.monotonic; time.monotonic = lambda: 5 * clock()"
    script = f"{fast_clock}; from fleetfit.cli import main; raise SystemExit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", script, *words.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "of 100 requests" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out, err) == (130, "", "fleetfit: interrupted\n")


def test_an_interpreted_engine_says_so(cli, monkeypatch):
    monkeypatch.setattr("fleetfit.engine.COMPILED", False)
    assert "slower" in cli("replay", SMALL).err


@pytest.mark.skipif(not os.environ.get("FLEETFIT_REQUIRE_COMPILED"), reason="only CI requires the compiled engine")
def test_the_engine_is_compiled():
    assert COMPILED


def test_a_replay_calibrates_a_profile_that_plans_and_validates(cli, tmp_path):
    rows, profile = tmp_path / "rows.csv", tmp_path / "profile.json"
    traffic = "--rate 20 --count 400 --prompt-tokens 100..3000 --output-tokens 20..200"
    # An H200 stands in for an H100 that is faster than its datasheet.
    truth = cli("replay --model llama-3.1-8b --gpu h200", traffic, "--json --requests", rows).json
    hardware = "--model llama-3.1-8b --gpu h100"
    assert cli("validate", rows, hardware, "--json").json["scores"]["tpot.mean"]["median_percent"] > 15
    assert "written to" in cli("calibrate", rows, hardware, "-o", profile).out
    assert "Calibrated" in cli("validate", rows, "--profile", profile).out
    fitted = cli("replay --profile", profile, traffic, "--json").json
    for metric in ("ttft_ms", "tpot_ms"):
        assert fitted[metric]["mean"] == pytest.approx(truth[metric]["mean"], rel=0.04)
    best = cli("plan --profile", profile, traffic, "--slo ttft.p99<=1s --json").json["best"]
    assert (best["calibrated"], best["gpu"], best["tp"]) == (True, "h100", 1)


def test_a_gpu_outside_the_measurements_is_warned_of(cli):
    assert "few measurements of dense models on PCIe cards" in cli("replay --gpu l40s --count 1").out
    assert "few measurements" not in cli("replay --gpu h200 --count 1").out


@pytest.mark.parametrize("command", ["replay --prefill 1 --decode 2", "plan --slo ttft.p99<=1s --tp 1"])
def test_a_stored_result_asks_its_question_again(cli, tmp_path, command):
    first = cli(command, "--model llama-3.1-8b --gpu h100 --rate 20 --count 200 --one-off --turns 2 --json").json
    (tmp_path / "result.json").write_text(json.dumps(first), encoding="utf-16")
    again = cli(command.split()[0], "--json -c", tmp_path / "result.json").json
    assert (
        again.get("best", again).get("result", again)["e2e_ms"]
        == first.get("best", first).get("result", first)["e2e_ms"]
    )
    (tmp_path / "result.json").write_text(json.dumps(first | {"format": 2}))
    assert "Upgrade fleetfit" in cli("replay -c", tmp_path / "result.json").err


def test_a_logs_model_is_not_quietly_replaced_by_the_default(cli, trace_file):
    log = trace_file([(0, 5, 5, "big"), (1, 5, 5, "big")], ["model"])
    assert "The log is of big" in cli("replay", log).out
    assert "--model" in cli("replay --filter model=big", log).err


@pytest.mark.parametrize("flag", ["--scheduler {}:Mine", "--admission {}:Mine", "--gpu h100,{}", "--decode-gpu {}"])
def test_no_file_that_a_setting_names_is_replaced(cli, tmp_path, flag):
    path = tmp_path / "mine.py"
    path.write_text("kept")
    assert "also an input" in cli("plan", flag.format(path), "--html", path).err


def test_a_file_in_the_wrong_place_or_under_a_wrong_name(cli, tmp_path):
    assert "put -c before it" in cli("replay", tmp_path / "scenario.toml").err
    assert "writes plain CSV" in cli("generate --rate 1 --count 1 -o", tmp_path / "trace.parquet").err


def test_a_dash_is_standard_output(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fleetfit.generate(count=1, output="-")
    assert capfd.readouterr().out == "arrival_s,prompt_tokens,output_tokens\n0.000000000,512,128\n"
