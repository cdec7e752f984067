"""The ways in which a model can be spread over a replica's GPUs."""

from dataclasses import replace

import pytest

from fleetfit.errors import InputError
from fleetfit.hardware import Parallelism, load_model, tensor_parallel_sizes
from fleetfit.hardware.quantization import WEIGHT_FORMATS
from hardware.helpers import deploy


def test_expert_parallelism_takes_no_more_gpus():
    assert Parallelism(tp=2, dp=3, pp=4).gpus == Parallelism(tp=2, dp=3, pp=4, ep=True).gpus == 24


def test_experts_stay_whole_where_they_cannot_be_sliced():
    # 1,536 columns make 12 FP8 blocks.
    assert [deploy("minimax-m2.5", tp).parallelism.ep for tp in (4, 8)] == [False, True]
    with pytest.raises(InputError, match="no experts"):
        deploy("llama-3.1-8b", ep=True)


def test_tensor_parallel_sizes_follow_the_shape():
    assert tensor_parallel_sizes(load_model("llama-3.1-70b")) == (1, 2, 4, 8)
    assert tensor_parallel_sizes(load_model("qwen2.5-7b")) == (1, 2, 4)
    in_blocks = replace(WEIGHT_FORMATS["fp8"], block_size=128)
    assert tensor_parallel_sizes(replace(load_model("qwen2.5-14b"), weight_format=in_blocks)) == (1, 2, 4)


@pytest.mark.parametrize(("tp", "cause"), [(8, "28 attention heads"), (7, "4 KV heads"), (0, "one GPU")])
def test_a_forbidden_split_is_refused(tp, cause):
    with pytest.raises(InputError, match=f"{cause}.* Use --tp 1, 2, 4"):
        deploy("qwen2.5-7b", tp)
