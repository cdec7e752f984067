"""Each GPU and engine has its own constants, and each class of fleet its own error."""

import csv
import statistics
from dataclasses import replace

import pytest
from msgspec import structs
from paths import DATA

from fleetfit import replay, validate
from fleetfit.hardware import ErrorRange, ModelError, Profile, Seen, fitted_constants, gpu_names, load_engine, load_gpu
from fleetfit.hardware.constants import calibrated, kernel_constants, peak_constants
from fleetfit.hardware.roofline import Roofline, step_cost
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import Hardware, Server
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic
from hardware.helpers import deploy

SPLIT = {"prefill": 1, "decode": 1}


def set_up(profile=None, **settings):
    hardware = {} if "step_time" in settings else {"model": "llama-3.1-8b"}
    scenario = load_scenario(settings={"concurrency": 4, "count": 20} | hardware | settings)
    return resolve_fleet(scenario, Traffic(scenario.workload), profile)


def profile_of(gpu):
    return Profile(
        hardware=Hardware(model="llama-3.1-8b", gpu=gpu, tp=1),
        server=Server(engine="vllm"),
        constants=calibrated(fitted_constants(load_gpu(gpu), load_engine("vllm")), {"context": 2}),
        error=ModelError(tpot=ErrorRange(0.98, 1.02), ttft=ErrorRange(0.9, 1.1)),
        seen=Seen(prompt_tokens=(100, 1_000), output_tokens=(50, 200), running_requests=(1, 16)),
    )


def test_each_pool_has_the_constants_of_its_own_gpu():
    pools = set_up(prefill_gpu="h100", decode_gpu="mi300x", **SPLIT).pools
    assert [pool.spec.cost for pool in pools] == [set_up(gpu=gpu).pools[0].spec.cost for gpu in ("h100", "mi300x")]


@pytest.mark.parametrize("used", [{"gpu": "h100"}, {"gpu": "mi300x"}, {"gpu": "b200", "engine": "sglang"}])
def test_a_profile_carries_over_as_factors_on_the_constants_of_the_other_server(used):
    plain, fitted = (set_up(profile, **used).pools[0].spec.cost for profile in (None, profile_of("h100")))
    assert fitted.context_token_ps == pytest.approx(2 * plain.context_token_ps, rel=1e-3)
    assert fitted.base_ps == pytest.approx(plain.base_ps, rel=1e-3)


def test_a_profile_of_another_gpu_has_the_error_of_no_profile():
    fleet = set_up(profile_of("h100"), gpu="mi300x")
    assert (fleet.model_error, fleet.is_well_measured) == (set_up(gpu="mi300x").model_error, False)


@pytest.mark.parametrize(
    ("gpu", "constant", "relative"),
    [
        ("rtx-5090", "layer_s", "rtx-pro-6000"),
        ("rtx-5090", "matmul_efficiency", "a100-80gb"),
        ("l4", "matmul_efficiency", "l40s"),
        ("a10g", "memory_efficiency", "a100-80gb"),
        ("a10g", "pcie_latency_s", "l40s"),
        ("h100-pcie", "kv_read_efficiency", "h100"),
        ("h100-pcie", "link_efficiency", "rtx-pro-6000"),
    ],
)
def test_a_gpu_with_no_timings_borrows_from_a_relative(gpu, constant, relative):
    assert getattr(kernel_constants(load_gpu(gpu)), constant) == getattr(kernel_constants(load_gpu(relative)), constant)


@pytest.mark.parametrize("used", [{"engine": "sglang"}, {"draft_tokens": 2, "draft_acceptance": 0.7}])
def test_a_profile_says_nothing_of_the_error_of_another_engine_or_of_drafts(used):
    assert set_up(profile_of("h100"), **used).model_error == set_up(gpu="h100", **used).model_error


@pytest.mark.parametrize(("same", "other"), [({}, SPLIT), (SPLIT, {})])
def test_a_profile_s_error_holds_only_for_the_layout_that_it_measured(same, other):
    profile = profile_of("h100")
    profile = structs.replace(profile, seen=structs.replace(profile.seen, is_disaggregated=same is SPLIT))
    assert set_up(profile, **same).model_error == profile.error
    fleet, plain = set_up(profile, **other), set_up(gpu="h100", **other)
    assert (fleet.model_error, fleet.is_well_measured) == (plain.model_error, plain.is_well_measured)
    assert "The profile measured no" in fleet.profile_warnings(Traffic(fleet.scenario.workload).trace)[0]


def test_a_profile_that_names_no_engine_keeps_its_constants_under_any():
    profile = structs.replace(profile_of("h100"), server=Server())
    assert profile.constants_for(load_gpu("h100"), load_engine("sglang")) == profile.constants


def test_the_link_has_no_bearing_on_a_single_gpu():
    with_nvlink = deploy("gpt-oss-20b", 1, "h100")
    assert step_cost(replace(with_nvlink, gpu=replace(with_nvlink.gpu, nvlink=False))) == step_cost(with_nvlink)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize(("model", "quantization"), [("gpt-oss-20b", None), ("llama-4-scout", "fp8")])
def test_no_experts_beat_the_datasheet(model, quantization, engine):
    for gpu in gpu_names():
        deployment = replace(deploy(model, 1, gpu, quantization=quantization), engine=load_engine(engine))
        fitted, peak = (
            Roofline(deployment, constants).experts().curves[0].duration_s
            for constants in (fitted_constants(deployment.gpu, deployment.engine), peak_constants())
        )
        assert all(fitted(tokens) > peak(tokens) for tokens in (1, 1 << 20))


@pytest.mark.parametrize(
    "rarer", [{"model": "llama-3.2-1b"}, {"quantization": "int4"}, {"gpu": "l40s", "tp": 2}, {"gpu": "a100"}]
)
def test_the_range_is_wider_where_nothing_was_measured(rarer):
    assert set_up(**{"gpu": "h100"} | rarer).model_error.tpot.high > 1.2 * set_up(gpu="h100").model_error.tpot.high


def test_the_range_widens_beyond_the_measured_lengths():
    short, usual, long = (
        replay(model="llama-3.1-8b", gpu="h200", concurrency=1, count=2, prompt_tokens=tokens).model_error
        for tokens in (100, 8_000, 120_000)
    )
    assert short == usual
    assert long.tpot.low < usual.tpot.low < usual.tpot.high < long.tpot.high


@pytest.mark.parametrize("model", ["llama-3.1-8b", "gpt-oss-20b"])
@pytest.mark.parametrize("layout", [{}, SPLIT])
def test_only_colocated_hopper_and_blackwell_are_well_measured_and_the_rest_are_less_sure(model, layout):
    usual = set_up(model=model, gpu="h100").model_error
    for gpu in gpu_names():
        fleet = set_up(model=model, gpu=gpu, **layout)
        assert fleet.is_well_measured is (gpu in ("h100", "h200", "b200", "b300", "gb200", "gb300") and not layout)
        assert fleet.model_error.widened(usual) == fleet.model_error
        if gpu in ("a10g", "l4", "a100-40gb", "a100-80gb", "h100-pcie"):
            assert fleet.model_error.tpot.high > usual.tpot.high


@pytest.mark.parametrize(("tflops", "is_alike"), [(900, True), (150, False)])
def test_a_gpu_borrows_confidence_only_from_close_relatives(tmp_path, tflops, is_alike):
    (path := tmp_path / "gpu.toml").write_text(
        f'generation = "hopper"\nprice_per_hour = 2\nmemory_gib = 94\nmemory_gb_per_s = 3900\nbf16_tflops = {tflops}\n'
        "nvlink = true\nlink_gb_per_s = 450\n"
    )
    fleet = set_up(gpu=str(path))
    assert fleet.is_well_measured is is_alike
    assert (fleet.model_error == set_up(gpu="h100").model_error) is is_alike


def test_an_ideal_server_is_well_measured_and_a_replica_across_nodes_is_not():
    assert set_up(step_time="10ms").is_well_measured
    assert not set_up(gpu="h100", tp=16).is_well_measured


def test_kinds_have_plain_names():
    assert set_up(gpu="mi300x", **SPLIT).kind_of_fleet == "disaggregated dense models on AMD CDNA 3"
    assert set_up(model="gpt-oss-20b", gpu="h100-pcie").kind_of_fleet == "mixture-of-experts models on PCIe cards"


@pytest.mark.skipif(not DATA.is_dir(), reason="the public measurements are absent")
@pytest.mark.parametrize("model", ["Llama", "gpt-oss"])
def test_the_mi300x_is_not_predicted_too_fast(tmp_path, model):
    with (DATA / "sweeps_more.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["gpu"] == "mi300x" and model in row["model"]][::4]
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    tpot = [c for c in validate(path).comparisons if (c.metric, c.statistic) == ("tpot", "mean")]
    assert len(tpot) == len(rows)
    assert statistics.median(c.predicted_ms / c.measured_ms for c in tpot) == pytest.approx(1, abs=0.08)
