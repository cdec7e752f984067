"""Writes a catalogue model as the Hugging Face folder that a server reads, without weights or a tokenizer."""

import json
import re
from pathlib import Path

from fleetfit.hardware import Model
from fleetfit.hardware.layers import BlockSparseAttention, LinearAttention, Mlp, StateSpace

# By the start of the catalogue's name: model_type, class, and the decoder's model_type if there is an image encoder.
_FAMILIES = {
    "llama-4": ("llama4", "Llama4ForConditionalGeneration", "llama4_text"),
    "llama": ("llama", "LlamaForCausalLM", None),
    "mistral": ("mistral", "MistralForCausalLM", None),
    "qwen2.5": ("qwen2", "Qwen2ForCausalLM", None),
    r"qwen3\.\d-\d+b-a": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    r"qwen3\.\d": ("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3-vl": ("qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3-coder-next": ("qwen3_next", "Qwen3NextForCausalLM", None),
    r"qwen3-(coder-)?\d+b-a": ("qwen3_moe", "Qwen3MoeForCausalLM", None),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", None),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM", None),
    "minimax-m3": ("minimax_m3_vl_text", "MiniMaxM3SparseForCausalLM", None),
    "minimax": ("minimax_m2", "MiniMaxM2ForCausalLM", None),
    r"deepseek-v3\.2": ("deepseek_v32", "DeepseekV32ForCausalLM", None),
    "deepseek-v4": ("deepseek_v4", "DeepseekV4ForCausalLM", None),
    "deepseek": ("deepseek_v3", "DeepseekV3ForCausalLM", None),
    "kimi-k3": ("kimi_k3", "KimiK3ForConditionalGeneration", "kimi_linear"),
    "kimi": ("kimi_k25", "KimiK25ForConditionalGeneration", "kimi_k2"),
    "glm-4": ("glm4_moe", "Glm4MoeForCausalLM", None),
    "glm-5": ("glm_moe_dsa", "GlmMoeDsaForCausalLM", None),
    "gemma-4": ("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text"),
    "nemotron": ("nemotron_h", "NemotronHForCausalLM", None),
}


def write_model(root: Path, catalogue_name: str, model: Model) -> None:
    """Under the id that the command serves, so that a server started in `root` takes it for a local folder."""
    kind, architecture, text_kind = next(row for start, row in _FAMILIES.items() if re.match(start, catalogue_name))
    text = _decoder(model, catalogue_name) | _family_fields(model, kind)
    config = {"text_config": text | {"model_type": text_kind}, "vision_config": {}} if text_kind else text
    config |= {"model_type": kind, "architectures": [architecture], "dtype": "bfloat16"}
    if decoder := {"kimi_k2": "DeepseekV3ForCausalLM", "kimi_linear": "KimiLinearForCausalLM"}.get(text_kind):
        config["text_config"]["architectures"] = [decoder]
    # A flag among `serve_flags` converts the checkpoint as it loads.
    if model.quantization and "--quantization" not in model.serve_flags:
        config["quantization_config"] = _quantization(model)
    _write(root / model.serve_id, config)


def write_drafter(root: Path, name: str, target: Model, *, is_eagle3: bool) -> None:
    """One dense layer of the target's width and vocabulary."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLMEagle3" if is_eagle3 else "LlamaForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": 4 * target.hidden_size,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": target.max_position_tokens,
    }
    _write(root / name, config)


def _write(folder: Path, config: dict) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def _decoder(model: Model, name: str) -> dict:
    groups = {type(group): group for group in model.groups}
    attention, mlp = model.attention[-1], groups.get(Mlp)
    config = {
        "dtype": "bfloat16",
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": (mlp or model.experts).width,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.heads if model.has_mla else attention.kv_heads,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.max_position_tokens,
        "tie_word_embeddings": model.tied_embeddings,
    }
    if model.drafts_itself:
        config["num_nextn_predict_layers"] = 1
    if model.has_compressed_attention:
        attention = max(model.attention, key=lambda group: group.index_heads)
        config |= {"num_key_value_heads": 1, "head_dim": attention.head_size}
    elif model.has_mla:
        config |= {
            "kv_lora_rank": attention.kv_rank,
            "q_lora_rank": attention.query_rank,
            "v_head_dim": attention.value_size,
        }
        config |= {"qk_rope_head_dim": attention.rope_size, "qk_nope_head_dim": attention.head_size}
        config["num_nextn_predict_layers"] = int(model.drafts_itself)
    else:
        config["head_dim"] = attention.head_size
    if model.has_sparse_attention:
        config |= {"index_n_heads": attention.index_heads, "index_head_dim": attention.index_head_size}
        config["index_topk"] = getattr(attention, "selected_entries", None) or attention.selected_tokens
    if experts := model.experts:
        count = "n_routed_experts" if model.has_mla or name.startswith(("glm", "nemotron")) else "num_local_experts"
        count = "num_experts" if name.startswith(("qwen", "gemma", "kimi-k3")) else count
        config |= {count: experts.count, "num_experts_per_tok": experts.per_token}
        config |= {"moe_intermediate_size": experts.width, "first_k_dense_replace": model.layers - experts.layers}
    if name.startswith("gpt-oss"):
        config |= {"sliding_window": attention.window_tokens, "layer_types": _types(model, "sliding_attention", 2)}
    elif name.startswith("llama") and model.has_windows:
        config["attention_chunk_size"] = attention.window_tokens
    elif name.startswith("mistral"):
        config["sliding_window"] = None
    if (linear := groups.get(LinearAttention)) and not linear.decay_rank:
        config |= {
            "layer_types": _types(model, "linear_attention", model.layers // attention.layers),
            "linear_num_key_heads": linear.key_heads,
            "linear_key_head_dim": linear.key_size,
            "linear_num_value_heads": linear.value_heads,
            "linear_value_head_dim": linear.value_size,
            "linear_conv_kernel_dim": linear.conv_tokens,
            "mamba_ssm_dtype": "float32" if linear.state_value_bytes == 4 else "bfloat16",
            "mtp_num_hidden_layers": int(model.drafts_itself),
        }
    return config


def _family_fields(model: Model, kind: str) -> dict:
    """Returns the fields that only this family has."""
    groups, full, experts = {type(group): group for group in model.groups}, model.attention[0], model.experts
    if kind == "deepseek_v4":
        ratios = [group.pool_tokens for group in model.attention for _ in range(group.layers)]
        fields = {"q_lora_rank": full.query_rank, "o_lora_rank": full.output_rank, "o_groups": full.output_groups}
        return fields | {"compress_ratios": ratios, "sliding_window": full.recent_tokens, "expert_dtype": "fp4"}
    if kind == "gemma4":
        window = model.attention[1]
        fields = {"global_head_dim": full.head_size, "num_global_key_value_heads": full.kv_heads}
        fields |= {"layer_types": _types(model, "sliding_attention", 6), "sliding_window": window.window_tokens}
        fields |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        routing = {"top_k_experts": experts.per_token, "intermediate_size": experts.shared_width} if experts else {}
        return fields | routing | {"enable_moe_block": bool(experts)}
    if kind == "nemotron_h":
        mamba = groups[StateSpace]
        return {
            "hybrid_override_pattern": "M" * mamba.layers + "*" * full.layers + "E" * experts.layers,
            "num_hidden_layers": mamba.layers + full.layers + experts.layers,
            "mamba_num_heads": mamba.heads,
            "mamba_head_dim": mamba.head_size,
            "ssm_state_size": mamba.state_size,
            "n_groups": mamba.head_groups,
            "conv_kernel": mamba.conv_tokens,
            "moe_shared_expert_intermediate_size": experts.shared_width,
            "moe_latent_size": experts.latent_size or None,
        }
    if kind == "kimi_k3":
        linear = groups[LinearAttention]
        numbers = list(range(1, model.layers + 1))
        kda = {"kda_layers": numbers[: linear.layers], "full_attn_layers": numbers[linear.layers :]}
        kda |= {"num_heads": linear.key_heads, "head_dim": linear.key_size, "use_full_rank_gate": True}
        kda["short_conv_kernel_size"] = linear.conv_tokens
        fields = {"num_experts_per_token": experts.per_token, "routed_expert_hidden_size": experts.latent_size}
        return fields | {"linear_attn_config": kda, "mla_use_nope": True}
    if sparse := groups.get(BlockSparseAttention):
        dense = model.layers - sparse.layers
        return {"layer_types": ["full_attention"] * dense + ["indexed_attention"] * sparse.layers}
    return {}


def _types(model: Model, other: str, period: int) -> list[str]:
    return [other if (layer + 1) % period else "full_attention" for layer in range(model.layers)]


def _quantization(model: Model) -> dict:
    if model.has_compressed_attention:
        experts = {"moe_quant_algo": "NVFP4"} if model.quantization == "nvfp4" else {}
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]} | experts
    if model.quantization == "mxfp4" and model.experts:
        return {"quant_method": "mxfp4"}
    if model.quantization == "fp8" and model.weight_format.block_size > 1:
        size = model.weight_format.block_size
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [size, size]}
    if model.quantization == "nvfp4" or model.fp8_kv_cache:
        config = {"quant_method": "modelopt", "quant_algo": model.quantization.upper(), "group_size": 16, "ignore": []}
        cache = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if model.fp8_kv_cache else {}
        return config | cache | {"producer": {"name": "modelopt"}}
    bits, kind, layout, group = {
        "fp8": (8, "float", "float-quantized", None),
        "int8": (8, "int", "int-quantized", None),
        "int4": (4, "int", "pack-quantized", model.weight_format.group_size),
        "mxfp4": (4, "float", "mxfp4-pack-quantized", 32),
    }[model.quantization]
    numbers = {"num_bits": bits, "type": kind, "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": "group" if group else "channel", "group_size": group},
        "input_activations": None if group else numbers | {"strategy": "token", "dynamic": True},
    }
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": scheme}}
