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
        ({"memory_gb": "32"}, "Did you mean memory_gib"),
        ({"memory_gb_per_s": "1.79"}, "is 1.79. Set it to a number from 20"),
        ({"bf16_tflops": "nan"}, "bf16_tflops is nan"),
        ({"nvlink": "'no'"}, "true or false"),
        ({"generation": "[1]"}, "one of ampere"),
        ({"nvlink": "no"}, "not valid TOML"),
    ],
)
def test_a_bad_file_names_itself_and_the_field(load_with, changes, message):
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        load_with(**changes)


@pytest.mark.parametrize(("name", "message"), [("h101", "Nearest: h100"), ("absent.toml", "No such file")])
def test_unknown_gpus(name, message):
    with pytest.raises(InputError, match=message):
        load_gpu(name)
