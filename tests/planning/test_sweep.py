"""`sweep`: its points, its CSV file, and the landmarks of its curve."""

import csv

import numpy as np
import pytest
from queue_formulas import md1_wait_quantile

from fleetfit.scenario.variations import read_variation

MD1 = "--step-time 10ms --max-num-seqs 1 --output-tokens 1"
CONVEYOR = "--step-time 100ms --max-num-seqs 1 --output-tokens 1 --arrival constant --duration 60s"


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("rate", "20:50:10", (20, 30, 40, 50)),
        ("long-fraction", "0:0.3:0.1", (0, 0.1, 0.2, 0.3)),
        ("prefill", "1..3,8", (1, 2, 3, 8)),
        ("kv-transfer", "10ms:30ms:10ms", ("10ms", "20ms", "30ms")),
        ("prompt-tokens", "512,100..200", ("512", "100..200")),
        ("mlfq-quanta", "10,50,inf;5,inf", ("10,50,inf", "5,inf")),
        ("decode_server.async_scheduling", "true,false", (True, False)),
        ("ttft.p99", "500ms,1s", ("500ms", "1s")),
    ],
)
def test_values_of_a_variation(key, text, values):
    assert read_variation(key, text).values == values


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("sweep", "one or two settings"),
        ("sweep --vary rate=1:9:0", "never reaches"),
        ("sweep --vary rate=9:1:1", "never reaches"),
        ("sweep --vary rate=1:99999999:1", "points"),
        ("sweep --vary rate=1:9", "FIRST:LAST:STEP"),
        ("sweep --vary rate", "no values"),
        ("sweep --vary rate=0,1", "out of range"),
        ("sweep --vary rte=1,2", "Nearest: rate"),
        ("sweep --vary rate=1,2 --vary rate=3", "twice"),
        ("sweep --vary prompt-tokens=5:0.5,9:0.5", "';'"),
        ("sweep --vary ttft.p99=5,6", "no unit"),
        ("sweep --vary tp=2,1 --model llama-3.1-70b", "at tp=1"),
        ("compare --scheduler fcfs", "none has"),
        ("compare --scheduler fcfs,mlfq --replicas 1,2", "each have several"),
        ("compare --scheduler fcfs,lifo", "'lifo'"),
        ("compare --scheduler fcfs,mlfq --ticks", "constant step"),
        ("compare --step-time 1ms --preemption-mode recompute,swap", "--kv-bytes-per-token"),
    ],
)
def test_bad_questions_get_one_line(cli, flags, words):
    ran = cli(flags)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert words in ran.err


def test_landmarks_of_an_md1_queue_lie_between_the_points(cli):
    sweep = cli("sweep", MD1, "--vary rate=5,45,85,125 --slo e2e.p99<=50ms --max-requests 400000 --json").json
    loads = np.arange(0.05, 0.8, 0.005)
    p99_ms = [10 * (1 + md1_wait_quantile(load, 0.99)) for load in loads]
    assert sweep["knee_rate"] == pytest.approx(100 * np.interp(20, p99_ms, loads), rel=0.08)
    assert sweep["max_slo_rate"] == pytest.approx(100 * np.interp(50, p99_ms, loads), rel=0.04)
    assert sweep["capacity_rate"] == pytest.approx(100, rel=0.002)


def test_no_knee_is_claimed_beyond_the_points(cli):
    sweep = cli("sweep", CONVEYOR, "--vary rate=2,4 --slo e2e.p99<=1s --json").json
    assert (sweep["knee_rate"], sweep["max_slo_rate"]) == (None, 4)
    assert sweep["curves"][0]["max_slo_rate_is_lower_bound"]
    assert sweep["capacity_rate"] == pytest.approx(10, rel=0.01)


def test_shared_random_numbers_make_a_short_sweep_monotone(cli):
    points = cli("sweep", MD1, "--count 300 --vary rate=60:70:0.5 --json").json["points"]
    means_ms = [point["result"]["e2e_ms"]["mean"] for point in points]
    assert len(means_ms) == 21
    assert means_ms == sorted(means_ms)


def test_a_point_equals_its_replay(cli):
    (_, point) = cli("sweep", MD1, "--rate 150 --count 500 --vary replicas=1,2 --json").json["points"]
    assert point == {
        "set": {"replicas": 2},
        "result": cli("replay", MD1, "--rate 150 --count 500 --replicas 2 --json").json,
    }


def test_split_table_and_its_csv(cli, tmp_path):
    out = tmp_path / "points.csv"
    ran = cli("sweep", CONVEYOR, "--rate 15 --slo e2e.max<=200ms --vary prefill=1..3 --vary decode=1,2 --csv", out)
    with out.open() as file:
        verdicts = {(row["prefill"], row["decode"]): row["verdict"] for row in csv.DictReader(file)}
    assert [key for key, verdict in verdicts.items() if verdict == "pass"] == [("2", "2"), ("3", "2")]
    assert (len(verdicts), ran.status) == (6, 0)
    assert "Cheapest that passes: prefill=2, decode=2" in ran.out


@pytest.mark.usefixtures("short_headroom")
def test_sweep_of_plans_against_rate_and_limit(cli):
    words = ("sweep --plan --jobs 1", CONVEYOR, "--slo e2e.max<=1s --vary rate=5,25,45 --vary e2e.max=50ms,100ms")
    points = cli(*words, "--json").json["points"]
    assert [point["result"]["best"] and point["result"]["best"]["gpus"] for point in points] == [
        None,
        1,
        None,
        3,
        None,
        5,
    ]
    assert "5 replicas" in cli(*words).out


def test_earliest_deadline_takes_its_deadlines_from_the_slo(replay_rows):
    rows = [(0, 1, 1, "lax"), (0.001, 1, 1, "lax"), (0.002, 1, 1, "tight")]
    flags = "--max-num-seqs 1 --scheduler earliest-deadline --slo ttft.max<=1s --slo tight:ttft.max<=20ms"
    result, served = replay_rows(rows, flags, extra_columns=["class"])
    assert ([float(row["ttft_ms"]) for row in served], result["verdict"]) == ([10, 29, 18], "pass")


@pytest.mark.parametrize("question", ["sweep --vary rate=3,6", "sweep --vary output-tokens=1,2", "compare --rate 3,6"])
def test_a_varied_setting_never_displaces_the_trace(cli, trace_file, tmp_path, question):
    path = trace_file([(0, 1, 1)])
    (tmp_path / "s.toml").write_text("[workload]\ntrace = 'trace.csv'\n")
    for source in ([path], ["-c", tmp_path / "s.toml"]):
        ran = cli(question, source)
        assert ran.status == 2
        assert "--load-scale" in ran.err


def test_a_wide_table_breaks_no_word(cli):
    ran = cli("sweep", CONVEYOR, "--vary replicas=1,2 --vary rate=21:50:1")
    assert max(map(len, ran.out.split("Warning:")[0].split("\n\n", 1)[1].splitlines())) <= 120
    assert ran.out.split().count("unstable") == 60


@pytest.mark.parametrize("text", ["rate=0.123456789012,2", "prompt_tokens=512:0.9,2048:0.1;", "ttft.p99=1s,2s"])
def test_a_variation_is_worded_as_it_was_given(text):
    assert read_variation(*text.split("=")).text == text
