"""A config is read by its fields: the kinds of layer, the MTP blocks, and checkpoints that mix precisions."""

import json

import pytest

from fleetfit.errors import InputError
from fleetfit.hardware import CostConstants, load_model, memory_layout, step_cost, tensor_parallel_sizes
from fleetfit.scenario.settings import Server
from hardware.helpers import SHAPE, deploy

SMALL = SHAPE | {"num_hidden_layers": 4}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1_024, "n_shared_experts": 1}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 1_536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
INDEX = {"index_topk": 2_048, "index_n_heads": 32, "index_head_dim": 128}
MAMBA = {"model_type": "nemotron_h", "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
MAMBA |= {"n_groups": 8, "conv_kernel": 4}


@pytest.fixture
def load(tmp_path):
    def load(**changes):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | changes))
        return load_model(str(tmp_path))

    return load


def bits(model, *parts):
    return [pytest.approx(8 * model.bytes_per_weight(part), abs=1e-4) for part in parts]


# Kinds of layer


def test_an_unknown_family_is_read_by_its_fields(load):
    shape = EXPERTS | MLA | INDEX | {"first_k_dense_replace": 1, "rms_norm_eps": 1e-6}
    assert load(model_type="next_month", **shape).groups == load(model_type="deepseek_v32", **shape).groups


def test_harmless_unknown_fields_are_accepted(load):
    extra = {"trained_by": "acme", "router_z_loss_coef": 0.1, "dspark_block_size": 5, "is_tuned": True, "build": 7}
    assert load(engram_layer_ids=[], **extra) == load()


@pytest.mark.parametrize(
    "sharing",
    [
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {"index_topk_pattern": "FSSF"},
        {"indexer_types": ["full", "shared", "shared", "full"]},
    ],
)
def test_layers_that_share_an_index_do_not_cache_one(load, sharing):
    assert load(**MLA, **INDEX, **sharing).kv_bytes_per_token() == 4 * 576 * 2 + 2 * 132


def test_both_spellings_of_a_mamba_hybrid_agree(load):
    lettered = load(hybrid_override_pattern="ME*-", **MAMBA, **EXPERTS)
    listed = load(layers_block_type=["mamba", "moe", "attention", "mlp"], num_hidden_layers=None, **MAMBA, **EXPERTS)
    assert lettered == listed
    # The state is in 32 bits, and the convolution keeps three inputs of each channel in 16.
    assert lettered.state_bytes(lettered.shard()) == 64 * 64 * 128 * 4 + 3 * (64 * 64 + 2 * 8 * 128) * 2
    assert tensor_parallel_sizes(lettered, within_node=False) == (1, 2, 4, 8)


def test_sliding_layers_may_have_their_own_heads(load):
    model = load(hybrid_layer_pattern=[0, 1, 1, 1], sliding_window=128, swa_num_key_value_heads=16, v_head_dim=64)
    assert (model.kv_bytes_per_token(), model.window_kv_ratio(model.shard())) == (8 * (128 + 64) * 2, 6)


def test_layers_that_share_kv_cache_none(load):
    assert load(num_kv_shared_layers=3).kv_bytes_per_token() == load().kv_bytes_per_token() // 4


def test_searched_blocks_may_lack_attention(load):
    whole = {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 4.2}}
    model = load(block_configs=[whole, whole, whole, whole | {"attention": {"no_op": True}}])
    # Two thirds of 4.2 times the hidden size is the usual width of 14,336.
    assert load().parameters - model.parameters == 5_120 * (2 * 32 + 2 * 8) * 128 + 5_120


def test_gemma_4_holds_its_windows_by_their_bytes():
    layout = memory_layout(deploy("gemma-4-31b", 2), Server())
    # 50 windows of 1,024 tokens have 16 heads of 256 values, and 10 full layers have 4 of 512.
    assert layout.sequence_blocks * layout.block_size == 1_024 * (50 * 16 * 256) // (10 * 4 * 512)


def test_minimax_m3_scans_its_index_and_reads_only_the_chosen_blocks():
    deployment = deploy("minimax-m3", 8, "b200")
    cost = step_cost(deployment, CostConstants(kv_read_efficiency=1))
    # A GPU has one KV head of 512 bytes, and the whole index of 256 bytes, and reads 8 bytes in a picosecond.
    assert (cost.context_token_ps, cost.window_token_ps) == ((3 * 512 + 57 * 256) / 8, 57 * 512 / 8)
    assert (cost.window_tokens, memory_layout(deployment, Server()).block_size) == (2_048, 128)


def test_deepseek_v4_caches_pooled_entries_and_a_fixed_tail():
    deployment = deploy("deepseek-v4-flash", 4, "b200")
    layout = memory_layout(deployment, Server())
    # vLLM's entry is 584 bytes, and a key of the index 132.
    token_bytes = 21 * (584 + 132) / 4 + 20 * 584 / 128
    tail_bytes = 43 * 128 * 584 + 4 * (21 * 8 * 4 * (512 + 128) + 20 * 128 * 2 * 512)
    assert deployment.kv_bytes_per_token_per_gpu == pytest.approx(token_bytes, rel=0.005)
    assert (layout.block_size, deployment.model.tail_bytes(deployment.shard)) == (256, tail_bytes)
    with pytest.raises(InputError, match="8 groups of attention heads do not divide by 16"):
        deploy("deepseek-v4-flash", 16, "b200")


def test_deepseek_v4_has_room_for_the_request_that_vllm_found_room_for():
    """In vllm-project/vllm#44376, 5.44 GiB of cache held one request of 13,528 tokens, prefilled in one step."""
    deployment = deploy("deepseek-v4-flash", 2, "h200", "vllm-0.22")
    kv_tokens = int(5.44 * 2**30 / deployment.kv_bytes_per_token_per_gpu)
    server = Server(kv_tokens=kv_tokens, max_num_batched_tokens=16_384, async_scheduling=False)
    assert memory_layout(deployment, server).room_tokens == pytest.approx(13_528, rel=0.03)


def test_deepseek_v4_pays_for_both_of_its_windows():
    deployment = deploy("deepseek-v4-flash", 4, "b200")
    cost = step_cost(deployment, CostConstants(attention_efficiency=1, sparse_attention_efficiency=1))
    entry_ps = 4 * 64 * 512 / 2_250
    assert cost.window_tokens == 4 * 512
    assert cost.window_pair_ps == pytest.approx(21 * entry_ps / 4, abs=1)
    assert cost.prefill_token_ps == pytest.approx(43 * 128 * entry_ps, abs=1)


def test_kimi_k3_has_the_size_of_its_checkpoint():
    assert load_model("kimi-k3").weight_bytes() == pytest.approx(1.56e12, rel=0.005)


# Multi-token prediction


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "mtp_num_hidden_layers"])
def test_an_mtp_block_is_one_more_block_and_a_projection(load, key):
    mtp, longer, plain = load(**{key: 1}).mtp, load(num_hidden_layers=5), load()
    assert plain.mtp is None
    assert mtp.parameters == longer.parameters - plain.parameters + 2 * 5_120**2 + 5_120
    assert mtp.kv_bytes_per_token() == plain.kv_bytes_per_token() // 4


@pytest.mark.parametrize(("skipped", "expected"), [([], 4.5), (["model.layers.4*"], 16), (["mtp*"], 16)])
def test_a_checkpoint_may_leave_its_mtp_block_unquantised(load, skipped, expected):
    model = load(num_nextn_predict_layers=1, quantization_config={"quant_algo": "NVFP4", "ignore": skipped})
    assert bits(model, "mlp") + bits(model.mtp, "mlp") == [4.5, expected]


# Mixed precisions

FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4, "group_size": 16}
FOUR_BIT_EXPERTS = {
    "modelopt": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            f"language_model.model.layers.{layer}.{module}": {"quant_algo": algorithm}
            for layer in range(4)
            for module, algorithm in [("block_sparse_moe.experts", "NVFP4"), ("self_attn", "FP8_PB_WO")]
        },
    },
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "a": {"targets": [r"re:.*self_attn\.[qkvo]_proj$"], "weights": FP8},
            "b": {"targets": [r"re:.*mlp\.experts\.\d+\..*_proj"], "weights": FP4},
        },
    },
    "quark": {
        "quant_method": "quark",
        "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 16}},
        "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}},
        "exclude": ["*shared_experts*", "*mlp.gate", "lm_head"],
    },
    "fp8": {
        "quant_method": "fp8",
        "expert_dtype": "fp4",
        "moe_quant_algo": "NVFP4",
        "ignored_layers": ["shared_experts"],
        "ignore": ["*.self_attn.*"],
    },
    "gptq": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "dynamic": {"+:.*attn.*": {"bits": 8}, "-:.*shared_expert.*": {}},
    },
}


@pytest.mark.parametrize("method", FOUR_BIT_EXPERTS)
def test_each_quantiser_may_give_each_part_its_own_format(load, method):
    model = load(quantization_config=FOUR_BIT_EXPERTS[method], **EXPERTS)
    assert bits(model, "experts", "attention", "shared_expert", "router", "output_head") == [4.5, 8, 16, 16, 16]


def test_a_part_in_two_formats_has_the_bytes_of_both_and_the_speed_of_the_larger(load):
    model = load(quantization_config={"quant_algo": "NVFP4", "ignore": ["model.layers.0.*", "o_proj"]})
    # The output projection is 32 of the 80 heads' worth of attention.
    assert bits(model, "mlp", "attention") == [(16 + 3 * 4.5) / 4, 16 - 3 / 4 * 48 / 80 * (16 - 4.5)]
    assert model.format_of("mlp") is None
    assert model.quantization == "nvfp4"


def test_compressed_tensors_leaves_out_only_the_modules_that_it_names_exactly(load):
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"], "weights": FP8}}}
    model = load(quantization_config=scheme | {"ignore": ["model.layers.0.mlp", "model.layers.1.mlp.down_proj"]})
    assert bits(model, "mlp") == [8 + 8 / 12]


def test_a_config_is_read_again_when_the_file_beside_it_changes(load, tmp_path):
    assert load().quantization is None
    for algorithm in ("fp8", "nvfp4"):
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
        assert load().quantization == algorithm


def test_a_quantised_output_head_takes_less(load):
    scheme = {"quant_method": "gptq", "bits": 8}
    saved = load(quantization_config=scheme).weight_bytes()
    assert saved - load(quantization_config=scheme | {"lm_head": True}).weight_bytes() == 131_072 * 5_120


def test_mxfp8_needs_blackwell_for_its_arithmetic(load):
    model = load(quantization_config={"quant_method": "mxfp8", "weight_block_size": [1, 32]})
    assert bits(model, "mlp") == [8.25]
    for gpu, is_faster in (("h100", False), ("b200", True)):
        narrow_ps, wide_ps = (step_cost(deploy(each, gpu=gpu)).token_curve[-1] for each in (model, load()))
        assert (narrow_ps[1] / narrow_ps[0] < wide_ps[1] / wide_ps[0]) == is_faster


INT4 = {"quant_method": "gptq", "bits": 4}


def test_only_the_modules_or_blocks_that_a_checkpoint_lists_are_quantised(load):
    modules = [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]
    model = load(quantization_config=INT4 | {"modules_in_block_to_quantize": modules})
    assert bits(model, "mlp", "attention") == [4.125, 16]
    for blocks, expected in (("model.layers.0,model.layers.1", (4.125 + 16) / 2), ([["model.layers"]], 4.125)):
        spec = INT4 | {"quant_method": "auto-round", "block_name_to_quantize": blocks}
        assert bits(load(quantization_config=spec, **EXPERTS), "experts", "router") == [expected, 16]


def leaving_out(experts):
    return {"quantization_config": INT4 | {"ignore": [f"model.layers.0.mlp.experts.{n}" for n in experts]}, **EXPERTS}


def test_a_layer_may_leave_out_all_of_its_experts_by_name(load):
    assert bits(load(**leaving_out(range(16))), "experts") == [(16 + 3 * 4.125) / 4]


def sparse(**changes):
    sizes = {"sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 16}
    return {"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1]} | sizes | changes}


@pytest.mark.parametrize(
    ("field", "changes"),
    [
        ("ignore", leaving_out(range(8, 16))),
        ("dynamic", {"quantization_config": INT4 | {"dynamic": {r"-:.*experts\.(8|9)\..*": {}}}, **EXPERTS}),
        ("to_quantize", {"quantization_config": INT4 | {"modules_in_block_to_quantize": [["o_proj"]]}, **EXPERTS}),
        ("use_sparse_attention", sparse(use_sparse_attention=False)),
        ("sparse_num_index_heads", sparse(sparse_num_index_heads=64)),
        ("sparse_disable_index_value", sparse(sparse_disable_index_value=[0, 0, 1, 1])),
        ("sparse_new_dim", sparse(sparse_new_dim=512)),
        ("engram_layer_ids", {"text_config": SMALL, "engram_layer_ids": [1]}),
        ("ngram_vocab_size_ratio", {"ngram_vocab_size_ratio": 78.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused_by_name(load, field, changes):
    with pytest.raises(InputError, match=f"{field} (is|sets) "):
        load(**changes)


def test_an_encoders_sizes_may_stand_beside_the_decoder(load):
    beside = {"patch_size": 14, "downsample_ratio": 0.5, "select_layer": -2, "vit_hidden_size": 1_024}
    assert load(text_config=SMALL | EXPERTS | {"moe_balance_coef": 0.01}, **beside, **EXPERTS) == load(**EXPERTS)
