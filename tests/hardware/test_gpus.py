import pytest

from fleetfit.errors import InputError
from fleetfit.hardware import (
    Deployment,
    Parallelism,
    gpu_names,
    load_engine,
    load_gpu,
    load_model,
    rentable_gpu_names,
    step_cost,
)
from fleetfit.hardware.gpus import GENERATIONS

FIELDS = {
    "price_per_hour": "0.9",
    "memory_gib": "31.4",
    "memory_gb_per_s": "1792",
    "bf16_tflops": "209",
    "nvlink": "false",
    "link_gb_per_s": "64",
}


@pytest.fixture
def load_with(tmp_path):
    def load(**changes):
        path = tmp_path / "mine.toml"
        path.write_text("".join(f"{key} = {value}\n" for key, value in (FIELDS | changes).items() if value))
        return load_gpu(str(path))

    return load


def test_every_listed_gpu_has_a_generation():
    assert {load_gpu(name).generation for name in gpu_names()} <= set(GENERATIONS) - {"other"}


def test_plans_leave_out_consumer_cards():
    assert set(gpu_names()) - set(rentable_gpu_names()) == {"rtx-4090", "rtx-5090"}


def test_a_mesh_gives_a_pair_only_their_own_link():
    assert [load_gpu("mi300x").link_bytes_per_s(gpus) for gpus in (2, 8)] == pytest.approx([64e9, 448e9])
    assert load_gpu("h100").link_bytes_per_s(2) == 450e9


def test_a_file_may_give_its_own_node_and_latencies(load_with):
    def base_s(**changes):
        shape = {"model": load_model("llama-3.1-8b"), "parallelism": Parallelism(4), "engine": load_engine("vllm")}
        return step_cost(Deployment(gpu=load_with(**changes), **shape)).base_ps / 1e12

    # There are 64 all-reduces, and four GPUs are two doublings.
    assert base_s(link_latency_us="20") - base_s(link_latency_us="10") == pytest.approx(64 * 2 * 10e-6)
    assert base_s(node_gpus="2", network_latency_us="100") - base_s() == pytest.approx(64 * 100e-6)
    assert base_s(node_gpus="2", rack_gpus="4", network_latency_us="100") == base_s()


def test_a_gpu_from_a_file_can_be_loaded_again_by_its_name(load_with):
    gpu = load_with(pcie_generation="5")
    assert (gpu.memory_gb_per_s, gpu.host_link_gb_per_s) == (1_792, 64)
    assert load_gpu(gpu.name) == gpu
    assert step_cost(
        Deployment(model=load_model("qwen3-8b", "fp8"), gpu=gpu, parallelism=Parallelism(2), engine=load_engine("vllm"))
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory_gib": None}, "lacks memory_gib"),
        ({"memory_gb": "32"}, "line 7.*Nearest: memory_gib"),
        ({"memory_gb_per_s": "1.79"}, "is 1.79. Set it to a number from 20"),
        ({"bf16_tflops": "nan"}, "bf16_tflops is nan"),
        ({"nvlink": "'no'"}, "true or false"),
        ({"generation": "[1]"}, "one of ampere"),
        ({"node_gpus": "2.5"}, "a whole number from 1"),
        ({"rack_gpus": "36"}, "a multiple of node_gpus, 8"),
        ({"nvlink": "no"}, "not valid TOML"),
    ],
)
def test_a_bad_file_names_itself_and_the_field(load_with, changes, message):
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        load_with(**changes)


@pytest.mark.parametrize(("name", "message"), [("h101", "Nearest: h100"), ("absent.toml", "no such file")])
def test_unknown_gpus(name, message):
    with pytest.raises(InputError, match=message):
        load_gpu(name)
