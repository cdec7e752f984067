"""Step times are corrected for the kind of fleet, and each kind has its own error."""

import csv
import statistics
from dataclasses import replace

import pytest
from paths import DATA

from fleetfit import validate
from fleetfit.engine import StepCost
from fleetfit.hardware import ErrorRange, ModelError, Profile, Seen, fitted_constants, gpu_names, step_cost
from fleetfit.hardware.bias import FAMILY_NAMES, Correction, FleetKind, measured_bias
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import Hardware, Server
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

SPLIT = {"prefill": 1, "decode": 1}


def set_up(profile=None, **settings):
    hardware = {} if "step_time" in settings else {"model": "llama-3.1-8b"}
    scenario = load_scenario(settings={"concurrency": 4, "count": 20} | hardware | settings)
    return resolve_fleet(scenario, Traffic(scenario.workload), profile)


def profile_of(gpu):
    return Profile(
        hardware=Hardware(model="llama-3.1-8b", gpu=gpu, tp=1),
        server=Server(),
        constants=fitted_constants(),
        error=ModelError(tpot=ErrorRange(0.98, 1.02), ttft=ErrorRange(0.9, 1.1)),
        seen=Seen(prompt_tokens=(100, 1_000), output_tokens=(50, 200), running_requests=(1, 16)),
    )


def is_uncorrected(pool):
    return pool.spec.cost == step_cost(pool.deployment)


def test_each_factor_scales_its_own_work():
    cost = StepCost(
        base_ps=10,
        context_token_ps=1,
        attention_pair_ps=5,
        window_tokens=128,
        token_curve=((0, 100), (512, 200), (513, 300), (2_048, 1_000)),
    )
    assert Correction(decode=2, prefill=3).applied_to(cost) == replace(
        cost,
        base_ps=20,
        context_token_ps=2,
        attention_pair_ps=15,
        token_curve=((0, 200), (512, 400), (513, 400 + 3 * 100), (2_048, 400 + 3 * 800)),
    )


def test_each_pool_has_the_correction_of_its_own_gpu():
    prefill, decode = set_up(prefill_gpu="h100", decode_gpu="mi300x", **SPLIT).pools
    assert is_uncorrected(prefill)
    assert decode.spec.cost.context_token_ps > 1.1 * step_cost(decode.deployment).context_token_ps


@pytest.mark.parametrize("measured_gpu", ["mi300x", "h100"])
def test_no_correction_applies_on_top_of_a_profile(measured_gpu):
    fleet = set_up(profile_of(measured_gpu), gpu="mi300x")
    assert is_uncorrected(fleet.prefill_pool)
    assert fleet.is_well_measured is (measured_gpu == "mi300x")


def test_a_profile_of_another_gpu_does_not_hide_the_slow_end():
    slowest = [
        fleet.prefill_pool.spec.cost.context_token_ps * fleet.model_error.tpot.high
        for fleet in (set_up(gpu="mi300x"), set_up(profile_of("h100"), gpu="mi300x"))
    ]
    assert slowest[1] == pytest.approx(slowest[0], rel=0.01)


@pytest.mark.parametrize("model", ["llama-3.2-3b", "gpt-oss-20b"])
@pytest.mark.parametrize("layout", [{}, SPLIT])
def test_only_colocated_hopper_and_blackwell_are_well_measured_and_the_rest_are_less_sure(model, layout):
    usual = set_up(model=model, gpu="h100").model_error
    for gpu in gpu_names():
        fleet = set_up(model=model, gpu=gpu, **layout)
        assert fleet.is_well_measured is (gpu in ("h100", "h200", "b200") and not layout)
        assert fleet.model_error.widened(usual) == fleet.model_error
        assert fleet.is_well_measured or fleet.model_error.tpot.high > usual.tpot.high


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


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_no_kind_is_made_faster(family):
    for kind in (FleetKind(family, experts, split) for experts in (False, True) for split in (False, True)):
        correction = measured_bias(kind).correction
        assert min(correction.decode, correction.prefill) >= 1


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
