"""A server that would not start is refused, and what the error offers does start."""

import json
import re

import pytest

import fleetfit
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    Deployment,
    Parallelism,
    load_engine,
    load_gpu,
    load_model,
    step_cost,
    tensor_parallel_sizes,
)

REPLAY = "replay --rate 1 --count 3 --json"
LOAD = {"rate": 1, "count": 3}
HYBRID = {"model": "qwen3.5-27b", "gpu": "h100", "quantization": "fp8"}
# 11,008 is 86 groups of 128, and 172 of 64.
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_attention_heads": 32,
    "vocab_size": 32_000,
    "max_position_embeddings": 4096,
}


def folder(tmp_path, quantization, **changes):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"quantization_config": quantization} | changes))
    return str(tmp_path)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int"} | weights}}}


@pytest.mark.parametrize(
    ("quantization", "sizes"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, (1, 2)),
        ({"quant_method": "gptq", "bits": 4, "group_size": 64}, (1, 2, 4)),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, (1, 2)),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, (1, 2, 4, 8)),
        (compressed(num_bits=4, strategy="group", group_size=128), (1, 2)),
        (compressed(num_bits=4, strategy="channel"), (1, 2, 4, 8)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (1, 2)),
        ({"quant_method": "fp8"}, (1, 2, 4, 8)),
    ],
)
def test_tensor_parallelism_does_not_cut_through_a_group(tmp_path, quantization, sizes):
    assert tensor_parallel_sizes(load_model(folder(tmp_path, quantization))) == sizes


def test_groups_in_attention_count_too(tmp_path):
    # 24 heads of 64 are 12 groups.
    shape = {"num_attention_heads": 24, "head_dim": 64, "intermediate_size": 8192}
    model = folder(tmp_path, {"quant_method": "awq", "bits": 4}, **shape)
    with pytest.raises(InputError, match=r"attention width of 1,536 is 12 quantisation groups.* Use --tp 1, 2, 4 on"):
        fleetfit.replay(**LOAD, model=model, tp=8)


def test_experts_whose_groups_do_not_divide_stay_whole():
    def is_whole(model, tp):
        deployment = Deployment(
            model=model, gpu=load_gpu("h100"), parallelism=Parallelism(tp), engine=load_engine("vllm")
        )
        return deployment.parallelism.ep

    # 768 columns are 6 groups. MXFP4's kernels pad each slice instead.
    assert [is_whole(load_model("qwen3-30b-a3b", "gptq"), tp) for tp in (2, 4)] == [False, True]
    assert not is_whole(load_model("gpt-oss-120b"), 8)


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        ("--model deepseek-v3.2 --gpu a100 --tp 16", "no kernel for sparse attention on a100-80gb"),
        ("--model deepseek-v3.2 --gpu l40s --tp 16 --engine sglang", "no kernel for sparse attention"),
        ("--model deepseek-v3.2 --gpu rtx-pro-6000 --tp 16 --engine vllm-0.23", "no kernel for sparse attention"),
        ("--model deepseek-v3 --gpu a100 --tp 16 --kv-cache-dtype fp8", "latent attention with an FP8 cache"),
        ("--model gpt-oss-20b --gpu a10g --kv-cache-dtype fp8", "attention sinks with an FP8 cache"),
        ("--model qwen3-8b --quantization w8a8 --gpu b200", "INT8 activations"),
        ("--model qwen3-8b --quantization nvfp4 --gpu mi300x --engine vllm-0.19", "NVFP4"),
        ("--model qwen3.5-27b --gpu h200 --engine vllm-0.16", "does not have its architecture"),
        ("--model qwen3-8b --quantization w8a8 --gpu h100 --decode-gpu b200 --decode-tp 2", "--decode-gpu"),
        ("--model deepseek-v3.2 --gpu a100 --tp 3", "at no other size"),
        ("--model qwen3-8b --block-size 1", "multiples of 16"),
        ("--model deepseek-v3.2 --gpu h200 --tp 8 --block-size 32", "multiples of 64"),
        ("--model qwen3.5-27b --gpu h200 --max-num-batched-tokens 512", "less than a block"),
        ("--model qwen3.5-27b --gpu h100 --max-num-seqs 1000", "blocks of recurrent state"),
        ("--model qwen3-vl-8b --gpu l4 --no-enable-chunked-prefill", "with --max-model-len 2048"),
        ("--model llama-3.1-70b --prefill-tp 1 --decode-tp 4", "at --prefill-tp 1"),
        ("--model llama-3.1-70b --prefill-tp 4 --decode-tp 1", "at --decode-tp 1"),
        ("--model llama-3.1-70b --prefill-tp 1 --decode-tp 1", "at --prefill-tp 1"),
    ],
)
def test_every_change_that_a_refusal_offers_starts(cli, server, reason):
    refused = cli(REPLAY, server)
    error = " ".join(refused.err.split())
    assert refused.status != 0
    assert reason in error
    advice = re.search(r"(?:Use|The least that starts is) (.*)", error)[1].replace(" with ", " ")
    offers = re.findall(r"(?:--[\w-]+ \w+(?:[.-]\w+)* ?)+", advice)
    assert offers
    for offer in offers:
        assert cli(REPLAY, server, offer).status == 0, offer


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "qwen3-8b", "max_model_len": 40_961}, "past the 40,960 positions"),
        ({"model": "qwen3-8b", "engine": "vllm-0.30", "gpu_memory_utilization": 1}, "leaves too little"),
        ({"model": "qwen3-8b", "engine": "sglang", "gpu_memory_utilization": 0.995}, "leaves too little"),
        # Windows hold a step or two of the prompt, not just their 128 tokens.
        ({"model": "gpt-oss-20b", "kv_tokens": 20_000, "max_model_len": 16_000}, "does not fit in the KV cache"),
    ],
)
def test_a_value_that_the_server_refuses_can_be_left_out(settings, reason):
    with pytest.raises(DoesNotFitError, match=f"{reason}.*eave it out"):
        fleetfit.replay(**LOAD, **settings)
    assert fleetfit.replay(**LOAD, **dict(list(settings.items())[:-1])).requests.offered == 3


def test_a_plan_leaves_out_a_gpu_without_the_kernel():
    fleet = {
        "model": "qwen3-8b",
        "quantization": "w8a8",
        "tp": 1,
        "layout": "colocated",
        "max_num_batched_tokens": 2048,
    }
    plan = fleetfit.plan(**LOAD, **fleet, gpu="rtx-pro-6000,h200", slo="ttft.p99<=9s", jobs=1)
    assert plan.best.result.scenario.hardware.gpu == "h200"


def test_a_hybrid_model_gets_no_more_sequences_than_blocks_of_state():
    # vllm-project/recipes#551: this server had 856 blocks, and exited at the default of 1,024 sequences.
    settings = HYBRID | {"engine": "vllm-0.22", "gpu_memory_utilization": 0.95}
    assert 856 // 2 < fleetfit.replay(**LOAD, **settings).scenario.server.max_num_seqs < 856
    assert fleetfit.replay(**LOAD, **settings, max_num_seqs=856).scenario.server.max_num_seqs == 856
    with pytest.raises(DoesNotFitError, match="blocks of recurrent state"):
        fleetfit.replay(**LOAD, **settings, max_num_seqs=900)


@pytest.mark.parametrize("engine", ["vllm", "vllm-0.19", "sglang"])
def test_a_resolved_hybrid_server_resolves_to_itself(engine):
    first = fleetfit.replay(**LOAD, **HYBRID, engine=engine)
    assert fleetfit.replay(first.scenario).scenario == first.scenario


def test_a_hybrid_model_reuses_no_prefix_shorter_than_its_block():
    def hit_rate(model):
        shared = {"system_prompt_tokens": 600, "prompt_tokens": 40, "output_tokens": 4}
        return fleetfit.replay(model=model, gpu="h200", rate=1, count=20, **shared).prefix_hit_rate

    assert hit_rate("qwen3.5-27b") == 0
    assert hit_rate("qwen3-32b") > 0.8


def test_a_measured_server_ran_whatever_the_tables_say(tmp_path):
    """A nightly build has a model before its release does, and a server may stretch the model's context."""
    table = tmp_path / "loads.csv"
    table.write_text(
        "engine,version,concurrency,count,prompt_tokens,output_tokens,ttft_mean_ms,tpot_mean_ms\n"
        "vllm,0.16.0,1,4,100,10,60,16\n"
    )
    fleetfit.calibrate(table, output=tmp_path / "p.json", max_model_len=300_000, **HYBRID)
    server = fleetfit.replay(**LOAD, profile=tmp_path / "p.json").scenario.server
    assert (server.engine, server.max_model_len) == ("vllm-0.16", 262_144)


def test_blackwell_captures_a_short_prefill_as_a_graph_from_0_35():
    def step_ps(gpu, engine):
        deployment = Deployment(
            model=load_model("qwen3-8b", "fp8"),
            gpu=load_gpu(gpu),
            parallelism=Parallelism(4),
            engine=load_engine(engine),
        )
        return dict(step_cost(deployment).token_curve)[2048]

    assert step_ps("b200", "vllm-0.35") < 0.8 * step_ps("b200", "vllm-0.34")
    assert step_ps("h200", "vllm-0.35") == step_ps("h200", "vllm-0.34")


@pytest.mark.parametrize(
    ("settings", "clash"),
    [
        ({"dp": 2, "pp": 2}, "ranks together with pipeline stages"),
        ({"dp": 2, "preemption_mode": "swap"}, "swapping together with data-parallel ranks"),
        ({"pp": 2, "scheduler": "mlfq"}, "pauses requests together with pipeline stages"),
        ({"pp": 2, "prefill_first": True, "scheduler_reserve_full_isl": False}, "prompts that do not fit whole"),
        ({"engine": "trtllm", "prefill_first": True}, "together with the rules of SGLang"),
    ],
)
def test_features_that_are_not_simulated_together_are_refused(settings, clash):
    with pytest.raises(InputError, match=clash):
        fleetfit.replay(model="qwen3-30b-a3b", gpu="h200", **LOAD, **settings)
