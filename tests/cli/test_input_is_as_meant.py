"""Users' think times, things given twice, price files, and outputs that cannot be written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fleetfit
from fleetfit import InputError

USERS = {"step_time": "10ms", "users": 4, "count": 40, "output_tokens": 10}
NOTE = "taken as 0s"


def noted(result):
    return any(NOTE in note for note in result.notes)


def test_generated_users_need_a_think_time():
    with pytest.raises(InputError, match=r"--users needs a think time.*--think-time 0s"):
        fleetfit.replay(**USERS)
    never_pausing = fleetfit.replay(think_time="0s", **USERS)
    assert never_pausing.throughput.requests_per_s == pytest.approx(4 / 0.1, rel=0.05)
    assert not noted(never_pausing)
    assert len(fleetfit.sweep(vary="think_time=1s,2s", jobs=1, **USERS).points) == 2


def test_the_think_times_of_classes_count():
    classes = {"workload.classes.a.think_time": "1s", "workload.classes.b.share": 1}
    with pytest.raises(InputError, match="the class b has none"):
        fleetfit.replay(**USERS, **classes)
    assert fleetfit.replay(**USERS, **classes, **{"workload.classes.b.think_time": "0s"}).requests.completed == 40


@pytest.mark.parametrize("recorded", [False, True])
def test_stored_users_without_a_think_time_still_open(tmp_path, trace_file, recorded):
    traffic = {"trace": str(trace_file([(0, 5, 10), (9, 5, 10)]))} if recorded else {"count": 40}
    wanted = fleetfit.replay(step_time="10ms", users=4, think_time="0s", **traffic)
    stored = wanted.to_dict()
    stored["scenario"]["workload"]["think_time"] = None
    (tmp_path / "old.json").write_text(json.dumps(stored))
    text = "[hardware]\nstep_time = '10ms'\n[workload]\nusers = 4\n{} = {!r}\n".format(*next(iter(traffic.items())))
    (tmp_path / "old.toml").write_text("format = 1\n" + text)
    for name in ("old.json", "old.toml"):
        again = fleetfit.replay(config=tmp_path / name)
        assert (again.throughput, noted(again)) == (wanted.throughput, True)
        with pytest.raises(InputError, match="--users needs a think time"):
            fleetfit.replay(config=tmp_path / name, users=9)


def test_the_argument_is_the_trace_that_is_replayed(cli, trace_file, tmp_path):
    named, other = trace_file([(0, 5, 1)] * 3), trace_file([(0, 5, 1)] * 7, name="other.csv")
    (tmp_path / "s.toml").write_text("trace = 'other.csv'")
    for flags in (["--trace", other], ["--set", f"workload.trace={other}"], ["-c", tmp_path / "s.toml"]):
        assert cli("replay --step-time 1ms --json", named, flags).json["requests"]["offered"] == 3
    assert fleetfit.inspect(named, **{"workload.trace": other}).requests == 3


def test_nothing_else_is_given_twice_and_ignored(cli, trace_file, tmp_path):
    first, second = trace_file([(0, 5, 1)]), trace_file([(0, 5, 1)], name="other.csv")
    (tmp_path / "s.toml").write_text("tp = 2\n[hardware]\ntp = 4\n")
    for words, cause in [
        (["replay", "--example", "chat", "--example", "overload"], "--example is given twice"),
        (["replay", "-c", "a.toml", "-c", "b.toml"], "-c is given twice"),
        (["replay", "-c", tmp_path / "s.toml"], "line 3, hardware.tp: it is also given as tp"),
        (["sweep", first, "--vary", f"trace={first};{second}"], "also named as the argument"),
    ]:
        ran = cli(words)
        assert (ran.status, cause in ran.err) == (2, True), ran.err


def priced(tmp_path, text, **settings):
    (tmp_path / "prices.toml").write_text(text)
    return fleetfit.replay(model="llama-3.1-8b", gpu="h100", count=2, prices=tmp_path / "prices.toml", **settings)


@pytest.mark.parametrize("price", ["3.25", "$3.25", " $ 3.250", "3,25", "3.25 USD"])
def test_a_price_typed_as_text_is_read(tmp_path, price):
    text = f"[[offers]]\ngpu = 'h100'\non_demand = '{price}'\nquota = '8'\n[api]\nprompt = '$0.5'\noutput = '1'"
    assert priced(tmp_path, text).cost_per_hour == 3.25


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no prices"),
        ("format = 1\noffers = []", "has no prices"),
        ("[[offers]]\ngpu = 'h100'\non_demand = 2", "none to choose from|names no region"),
        ("[[offers]]\ngpu = 'h100'\non_demand = '€3.25'", "Give dollars"),
        ("[[offers]]\ngpu = 'h100'\non_demand = '3,250'", "Give dollars"),
    ],
)
def test_a_price_file_that_cannot_serve_says_why(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        priced(tmp_path, text, region="west")


def run(words, stdout):
    command = [sys.executable, "-m", "fleetfit", *words.split()]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


REPLAY = "replay --step-time 1ms --count 3"
needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")


@needs_full_disk
@pytest.mark.parametrize("words", [REPLAY, f"{REPLAY} --json", f"{REPLAY} --requests -", "--help"])
def test_a_full_standard_output_is_one_line(words):
    with Path("/dev/full").open("w") as full:
        ran = run(words, full)
    assert (ran.returncode, ran.stderr.count("\n"), "no space left" in ran.stderr) == (2, 1, True), ran.stderr


@needs_full_disk
@pytest.mark.parametrize(
    "words",
    [
        *(f"{REPLAY} --{flag}" for flag in ("requests", "html", "timeline", "perfetto")),
        "generate --rate 1 --count 3 -o",
        "compare --step-time 1ms --count 3 --jobs 1 --replicas 1,2 --csv",
    ],
)
def test_a_full_disk_is_one_line(cli, words):
    ran = cli(words, "/dev/full")
    assert (ran.status, ran.err.count("\n"), "no space left" in ran.err) == (2, 1, True), ran.err


@pytest.mark.parametrize("words", [REPLAY, f"{REPLAY} --json"])
def test_a_closed_pipe_is_quiet_and_no_missed_limit(words):
    reader, writer = os.pipe()
    os.close(reader)
    ran = run(words, writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, "")
