"""What `calibrate` refuses to believe, how far a profile is believed, and what never leaves the machine.

Llama-3.1-8B reads 15 GB a step, which takes an H100 4.5 ms, and needs 14 GFLOP a prompt token, which take it 14 us.
"""

import json

import numpy as np
import pytest
from hardware.profiles import ERROR, PROFILE, set_up
from msgspec import structs
from paths import DATA

import fleetfit
from calibration.helpers import H100, write_table
from fleetfit import InputError, calibrate, validate
from fleetfit.calibration.calibrate import check_fit, check_measurements
from fleetfit.calibration.case import Case
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.hardware import model_loader, read_profile, write_profile
from fleetfit.scenario.keys import unflatten
from fleetfit.scenario.settings import Hardware, Scenario
from fleetfit.simulation.profiles import check_can_plan, error_at

SWEEPS = DATA / "sweeps.csv"
LENGTHS = {"prompt_tokens": "1800..2200", "output_tokens": "20..40"}


@pytest.fixture
def loads(tmp_path):
    """A believable server, with its latencies multiplied."""

    def write(ttft_factor=1, tpot_factor=1, **columns):
        rows = [
            {"concurrency": clients, "count": 6 * clients, **LENGTHS, **columns}
            | {"ttft_mean_ms": ttft_ms * ttft_factor, "tpot_mean_ms": tpot_ms * tpot_factor}
            for clients, ttft_ms, tpot_ms in ((1, 65, 7.5), (4, 105, 11))
        ]
        return write_table(tmp_path / "loads.csv", rows)

    return write


@pytest.mark.parametrize(
    ("factors", "hardware", "cause"),
    [
        ((0.001, 0.001), H100, "were seconds read as ms"),
        ((0.001, 1), H100, "TTFT of 0.065 ms.*were seconds read as ms"),
        ((0.001, 0.001), {}, "were seconds read as ms"),
        ((0.001, 1), {}, "were seconds read as ms"),
        ((1_000, 1_000), H100, "were microseconds read as ms"),
        ((1_000, 1), H100, "TTFT.*were microseconds read as ms"),
        ((1_000, 1_000), {}, "were microseconds read as ms"),
        ((0.25, 1), H100, "Check the units.*Prefix-cache hits"),
        ((1, 0.4), H100, "at least 4.48 ms. Check the units.*Speculative decoding"),
    ],
)
def test_what_no_gpu_could_give_is_refused_and_still_scored(loads, tmp_path, factors, hardware, cause):
    with pytest.raises(InputError, match=f"loads.csv, line .*{cause}"):
        calibrate(loads(*factors), output=tmp_path / "p.json", **hardware)
    assert not (tmp_path / "p.json").exists()
    assert validate(loads(*factors), **H100, jobs=1).scores["tpot.mean"].points == 2


def test_a_stated_cause_of_speed_is_believed(loads):
    hits = calibrate(loads(0.3, 0.8), **H100, prefix_hit_rate=0.9)
    drafts = calibrate(loads(1, 0.4), **H100, draft_tokens=3, draft_acceptance=0.8)
    assert hits.profile.constants.matmul_efficiency < 1
    assert drafts.profile.server.draft_tokens == 3


def test_many_replicas_taken_for_one_are_refused(tmp_path):
    """Each latency could be that of a lone request, but no one GPU prefills 64 such prompts in 0.3 s."""
    rows = [
        {"concurrency": clients, "count": 3 * clients, **LENGTHS, "ttft_mean_ms": 65, "tpot_mean_ms": 7.5}
        for clients in (32, 64)
    ]
    with pytest.raises(InputError, match="--replicas"):
        calibrate(write_table(tmp_path / "t.csv", rows), **H100)


@pytest.mark.parametrize("load", [{"concurrency": 100}, {"rate": 150}])
def test_one_load_beyond_the_peak_throughput_is_refused(tmp_path, load):
    """About 150 prompts of 2,000 tokens a second take 4 s of a GPU, and 0.4 s if nine tenths are cached."""
    rows = [
        {"concurrency": None, "rate": None, "count": count, **LENGTHS, "ttft_mean_ms": ttft_ms, "tpot_mean_ms": tpot_ms}
        | stated
        for stated, count, ttft_ms, tpot_ms in (({"concurrency": 1}, 6, 65, 7.5), (load, 600, 200, 15))
    ]
    path = write_table(tmp_path / "t.csv", rows)
    with pytest.raises(InputError, match=r"line 3: no GPU could give.* 2\d\d,\d{3} tokens a second, [34]\.\d times"):
        calibrate(path, output=tmp_path / "p.json", **H100)
    assert not (tmp_path / "p.json").exists()
    for stated in ({"workload.prefix_hit_rate": 0.9}, {"fleet.replicas": 4}, {"hardware.pp": 4}):
        heavy = read_measurements(path)[1]
        given = unflatten({"hardware.model": "llama-3.1-8b", "hardware.gpu": "h100", "hardware.tp": 1, **stated})
        assert check_measurements([Case(heavy, scenario_of(heavy, given)[0])], PROFILE) is None


def test_a_run_beyond_the_peak_throughput_is_refused(tmp_path):
    rows = [
        {"arrival_s": row / 200, "prompt_tokens": 2_000, "output_tokens": 11, "ttft_ms": 70, "e2e_ms": 150}
        for row in range(200)
    ]
    # 402,000 tokens in 1.145 s.
    with pytest.raises(InputError, match="351,092 tokens a second"):
        calibrate(write_table(tmp_path / "t.csv", rows), **H100)


@pytest.mark.parametrize(
    ("before", "after", "is_refused"),
    [
        ((1.2, 1.05), (1.6, 1.0), True),
        ((3.0, 1.2), (6.0, 1.0), True),
        ((1.2, 1.5), (1.3, 1.0), False),
        ((1.02, 1.02), (1.1, 1.05), False),
    ],
)
def test_a_fit_worse_than_none_is_refused(loads, before, after, is_refused):
    """By what factors TTFT and TPOT are missed."""
    cases = [Case(load, scenario_of(load, Scenario())[0]) for load in read_measurements(loads())]
    physical_ms, fitted_ms = (np.concatenate([case.measured_ms * by for case in cases]) for by in (before, after))
    if is_refused:
        with pytest.raises(InputError, match=r"worse than none: it misses TTFT.*prefix-cache hits"):
            check_fit(cases, PROFILE, physical_ms, fitted_ms, None)
    else:
        assert check_fit(cases, PROFILE, physical_ms, fitted_ms, None) is None


def faster(factor, **changes):
    values = structs.asdict(PROFILE.constants)
    speeds = {name: values[name] * factor for name in ("memory_efficiency", "matmul_efficiency", "kv_read_efficiency")}
    times = {name: value / factor for name, value in values.items() if name.endswith("_s") and "per" not in name}
    return structs.replace(PROFILE, constants=structs.replace(PROFILE.constants, **speeds, **times), **changes)


@pytest.mark.parametrize(
    ("profile", "speed"),
    [
        (faster(5), "times the datasheet's peak in reading weights"),
        (faster(1_000, hardware=Hardware(model="unknown", gpu="unknown", tp=1)), "ms per decode step"),
    ],
)
def test_a_profile_far_beyond_the_peak_replays_and_cannot_plan(tmp_path, profile, speed):
    write_profile(profile, tmp_path / "p.json")
    assert fleetfit.replay(profile=tmp_path / "p.json", concurrency=1, count=3).tpot_ms.mean < 1.5
    with pytest.raises(InputError, match=f"{speed}.*units"):
        check_can_plan(read_profile(str(tmp_path / "p.json")))
    assert check_can_plan(faster(3)) is None


def test_the_error_widens_with_the_distance_from_what_was_measured(tmp_path):
    write_profile(PROFILE, tmp_path / "p.json")

    def highs(name, values):
        logs = (set_up(profile=tmp_path / "p.json", **{name: value})[1] for value in values)
        return [error_at(PROFILE, ERROR, log).tpot.high for log in logs]

    for name, values in (("concurrency", (8, 32, 64)), ("prompt_tokens", (500, 2_000, 8_000))):
        seen, near, far = highs(name, values)
        assert ERROR.tpot.high == seen < near < far
    assert highs("output_tokens", [10])[0] > ERROR.tpot.high


@pytest.mark.skipif(not SWEEPS.is_file(), reason="the shared data folder, which holds the public sweeps, is absent")
def test_heavier_loads_of_public_sweeps_lie_within_the_range(tmp_path):
    header, *lines = SWEEPS.read_text().splitlines()
    inside = []
    for sweep in ("418", "428", "617"):
        rows = sorted((line for line in lines if line.split(",")[2] == sweep), key=lambda r: float(r.split(",")[22]))
        for name, part in (("light.csv", rows[:2]), ("heavy.csv", rows[2:5])):
            (tmp_path / name).write_text("\n".join([header, *part]))
        calibrate(tmp_path / "light.csv", output=tmp_path / "p.json")
        scored = validate(tmp_path / "heavy.csv", profile=tmp_path / "p.json", jobs=1)
        inside += [c.range_ms[0] <= c.measured_ms <= c.range_ms[1] for c in scored.comparisons if c.range_ms]
    assert len(inside) == 18
    assert np.mean(inside) > 0.85


@pytest.fixture
def fetched(monkeypatch):
    """The names that would have gone to Hugging Face."""
    names = []

    def fetch_config(name):
        names.append(name)
        raise model_loader.HubError("a mock")

    monkeypatch.setattr(model_loader, "fetch_config", fetch_config)
    return names


def test_a_name_from_a_benchmark_is_fetched_only_when_asked(loads, fetched):
    table = loads(model="corp/secret-8b", checkpoint="corp/secret-8b-FP8")
    assert calibrate(table, **H100).profile.hardware.model == "llama-3.1-8b"
    assert validate(table, **H100, jobs=1).scores
    with pytest.raises(InputError, match="give --model corp/secret-8b to fetch it"):
        validate(table, gpu="h100", jobs=1)
    assert fetched == []
    with pytest.raises(InputError, match="a mock"):
        validate(table, gpu="h100", model="corp/secret-8b", jobs=1)
    assert fetched == ["corp/secret-8b"]


def test_one_flag_does_not_stand_for_several_models(tmp_path, fetched):
    row = {"concurrency": 1, **LENGTHS, "tpot_mean_ms": 8}
    table = write_table(tmp_path / "t.csv", [row | {"model": name} for name in ("qwen3-32b", "corp/secret-400b")])
    (refused,) = validate(table, **H100, jobs=1).unpredicted
    assert ("--filter model=corp/secret-400b" in refused.reason, fetched) == (True, [])


def test_a_profiles_model_is_fetched_only_to_simulate_it(tmp_path, fetched):
    profile = structs.replace(PROFILE, hardware=Hardware(model="corp/secret-8b", gpu="h100", tp=1))
    write_profile(profile, tmp_path / "p.json")
    traffic = {"profile": tmp_path / "p.json", "concurrency": 1, "count": 3}
    check_can_plan(profile)
    assert (fleetfit.replay(**traffic, model="qwen3-32b").calibrated, fetched) == (False, [])
    with pytest.raises(InputError, match="a mock"):
        fleetfit.replay(**traffic)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"engine": "SGLang", "version": "0.5.9"}, {}),
        ({"engine": "sglang"}, {}),
        ({"version": "1.0.1"}, {"engine": "sglang"}),
    ],
)
def test_sglang_measurements_plan_an_sglang_server(loads, tmp_path, columns, flags):
    hardware = {"model": "llama-3.1-8b", "gpu": "h100"} | flags
    calibrate(loads(**columns), output=tmp_path / "p.json", **hardware)
    assert json.loads((tmp_path / "p.json").read_text())["server"]["engine"] == "sglang"
    plan = fleetfit.plan(profile=tmp_path / "p.json", rate=1, count=50, slo="ttft.p99<=5s", layout="colocated", jobs=1)
    assert plan.best.launch["colocated"].startswith("sglang serve")
