"""Reads a model's shape from its Hugging Face config.json, and refuses what the cost model would get wrong."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fleetfit.hardware.hf_fields import (
    MAX_FILE_BYTES,
    MAX_LAYERS,
    MAX_POSITION_TOKENS,
    MAX_WIDTH,
    QUANT_CONFIG_FILE,
    Config,
)
from fleetfit.hardware.hf_layers import Block, read_blocks
from fleetfit.hardware.hf_quantization import with_stored_quantization
from fleetfit.hardware.layers import LAYER_KINDS, Attention, Experts, LayerGroup, Mlp
from fleetfit.hardware.model import Model
from fleetfit.hardware.servers import parse_release

# vLLM serves a float32 checkpoint in 16 bits unless it is told otherwise.
_STORED_DTYPES = ("", "bfloat16", "float16", "float32")
# These fields came to vLLM after the families that have them.
_FIELDS_SINCE = {
    "moe_shared_expert_intermediate_size": "0.11.1",
    "moe_latent_size": "0.13",
    "index_topk_freq": "0.21",
    "index_topk_pattern": "0.21",
    "dsa_config": "0.34",
}


def read_checkpoint(path: Path) -> Model:
    """A plan asks for its model for every layout, so that is kept for as long as its files are unchanged."""
    return _read(path, (path.absolute(), _content_hash(path), _content_hash(path.with_name(QUANT_CONFIG_FILE))))


def _content_hash(path: Path) -> int | None:
    with suppress(OSError):
        return hash(path.read_bytes()) if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else None
    return None


@lru_cache(maxsize=8)
def _read(path: Path, _version: object) -> Model:
    whole = Config.read(path)
    family, config = _family_and_decoder(whole)
    for key in ("dtype", "torch_dtype"):
        if config.text(key) not in _STORED_DTYPES:
            raise config.error(key, "bfloat16, float16 or float32")
    hidden_size = config.count("hidden_size", most=MAX_WIDTH)
    max_position_tokens, stated_position_tokens = _position_tokens(config)
    blocks = read_blocks(config, max_position_tokens)
    groups = _grouped(blocks)
    mlp_layers = sum(group.layers for group in groups if isinstance(group, Mlp | Experts))
    if not mlp_layers or not any(isinstance(group, Attention) for group in groups):
        raise config.refusal("a model with no attention or no MLP")
    layers = max(mlp_layers, sum(group.layers for group in groups) - mlp_layers)
    releases = [family.vllm_since, *(since for key, since in _FIELDS_SINCE.items() if config.values.get(key))]
    folder = config.path.absolute().parent
    # A server reads only config.json. Beside a file of another name, that is another model's config.
    is_checkpoint = config.path.name == "config.json"
    model = Model(
        name=folder.name if is_checkpoint else config.path.stem,
        layers=layers,
        groups=groups,
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size", most=1 << 24),
        tied_embeddings=config.flag("tie_word_embeddings"),
        max_position_tokens=max_position_tokens,
        stated_position_tokens=stated_position_tokens,
        bias_and_norm_parameters=_bias_and_norm_parameters(config, groups, hidden_size),
        vision_parameters=_vision_parameters(whole, family, hidden_size) + _audio_parameters(whole),
        block_embedding_parameters=_block_embedding_parameters(config, layers, hidden_size),
        residual_streams=_residual_streams(config, layers),
        mtp_layers=_mtp_layers(config),
        serve_id=str(folder) if is_checkpoint else f"YOUR-CHECKPOINT-OF-{config.path.stem}",
        remote_code=family.runs_own_code and bool(whole.get("auto_map")),
        overflows_float16=whole.text("model_type").startswith(("gemma2", "gemma3")),
        vllm_since=max(releases, key=parse_release),
    )
    config.check_all_read(is_strict=family is _UNKNOWN_FAMILY)
    whole.check_beside_decoder()
    if not model.kv_bytes_per_token():
        raise config.refusal("a model whose cache does not grow")
    # Servers cache compressed attention in FP8 alone.
    return with_stored_quantization(replace(model, fp8_kv_cache=model.has_compressed_attention), blocks, whole)


def _grouped(blocks: list[Block]) -> tuple[LayerGroup, ...]:
    """Counts alike layers. Of one kind, those without a window come first."""
    kinds = list(LAYER_KINDS.values())
    groups = [structs.replace(layer, layers=count) for layer, count in Counter(chain(*blocks)).items()]
    return tuple(sorted(groups, key=lambda group: (kinds.index(type(group)), getattr(group, "window_tokens", 0))))


def _position_tokens(config: Config) -> tuple[int, int | None]:
    """Returns the length limit, which RoPE scaling may stretch, and the stated one if servers disagree on that."""
    tokens = config.count("max_position_embeddings", "model_max_length", most=MAX_POSITION_TOKENS)
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind, factor = rope.text("rope_type") or rope.text("type"), rope.get("factor")
    if kind in ("longrope", "su"):
        # vLLM accepts this length, but from 0.11.1 it defaults to the length before scaling.
        return tokens, tokens
    # Llama 3 and Gemma 3 state the stretched limit.
    if factor is None or kind == "llama3" or "gemma3" in config.text("model_type"):
        return tokens, None
    if type(factor) not in (int, float) or not 1 <= factor <= 1_024:
        raise rope.error("factor", "a number from 1 to 1,024")
    if kind != "yarn":
        return int(tokens * factor), None
    stretched = int(rope.count("original_max_position_embeddings", most=MAX_POSITION_TOKENS, default=tokens) * factor)
    return stretched, None if stretched == tokens else tokens


def _bias_and_norm_parameters(config: Config, groups: tuple[LayerGroup, ...], hidden_size: int) -> int:
    """Counts one block's biases, and its norms of queries and keys."""
    attention = next(group for group in groups if isinstance(group, Attention))
    mlp_width = next((group.width for group in groups if isinstance(group, Mlp)), 0)
    parameters = 2 * attention.head_size if config.flag("use_qk_norm") else 0
    if config.flag("qkv_bias") or config.flag("attention_bias"):
        parameters += (attention.heads + 2 * attention.kv_heads) * attention.head_size
    # `attention_bias` gives the output projection one too.
    if config.flag("attention_bias") and not config.flag("qkv_bias"):
        parameters += hidden_size
    if config.flag("mlp_bias"):
        parameters += 2 * mlp_width + hidden_size
    return parameters


def _block_embedding_parameters(config: Config, layers: int, hidden_size: int) -> int:
    """Counts the table of each block's embeddings, and the three thin matrices that mix them in."""
    size = config.count_or_zero("hidden_size_per_layer_input", most=MAX_WIDTH)
    return layers * size * (config.count_or_zero("vocab_size_per_layer_input", most=1 << 24) + 3 * hidden_size)


def _residual_streams(config: Config, layers: int) -> int:
    """Attention residuals only read the sums of earlier runs of blocks, of which a layer has half on average."""
    run_layers = config.count("attn_res_block_size", most=MAX_LAYERS, default=layers)
    return config.count("hc_mult", most=64, default=1) + layers // run_layers // 4


def _mtp_layers(config: Config) -> int:
    """MiniMax counts modules of such layers, but its checkpoints that state no layers ship no modules either."""
    layers = config.count_or_zero("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", most=64)
    return layers * config.count("num_mtp_modules", most=64, default=1) if layers else 0


def _vision_parameters(whole: Config, family: "_Family", text_hidden_size: int) -> int:
    """Counts the image encoder's blocks, and the two-layer MLPs that merge patches into tokens."""
    vision = whole.section("vision_config")
    if whole.get("vision_n_layers"):
        flat = {"depth": "vision_n_layers", "hidden_size": "vision_dim", "intermediate_size": "vision_inter_dim"}
        vision = vision.with_values({key: whole.get(name) for key, name in flat.items()})
    if whole.get("text_config") or vision.values:
        vision = vision.with_defaults(family.vision_defaults)
    # Some models embed patches directly, with no encoder.
    if not vision.values or vision.get("mm_embed_dim"):
        return 0
    layers = vision.count("num_hidden_layers", "depth", "vt_num_hidden_layers", "layers", most=MAX_LAYERS)
    hidden_size = vision.count("hidden_size", "vt_hidden_size", "width", most=MAX_WIDTH)
    mlp_width = vision.count("intermediate_size", "vt_intermediate_size", most=MAX_WIDTH)
    mlp_matrices = 3 if vision.text("hidden_act") == "silu" or vision.get("hidden_activation") else 2
    attention_width = vision.count("qkv_hidden_size", most=MAX_WIDTH, default=hidden_size)
    merged_size = hidden_size * vision.count("spatial_merge_size", most=16, default=2) ** 2
    mergers = 1 + len(vision.items("deepstack_visual_indexes"))
    blocks = layers * hidden_size * (4 * attention_width + mlp_matrices * mlp_width)
    return blocks + mergers * merged_size * (merged_size + text_hidden_size)


def _audio_parameters(whole: Config) -> int:
    """Counts a conformer, whose block has two MLPs, attention and a convolution: 24 squares of its width."""
    audio = whole.section("audio_config")
    if not audio.values or audio.get("audio_embed_dim"):
        return 0
    if not audio.get("conv_kernel_size"):
        raise whole.not_modelled("audio_config")
    return 24 * audio.count("num_hidden_layers", most=MAX_LAYERS) * audio.count("hidden_size", most=MAX_WIDTH) ** 2


# Families. The fields say what a model is made of. Its family adds only what its code assumes where they are silent.


class _Family(Struct, frozen=True):
    # The first release of vLLM that has it.
    vllm_since: str = "0.9"
    # Its code assumes these values of the decoder's fields, and of the image encoder's.
    defaults: dict[str, Any] = {}
    vision_defaults: dict[str, Any] = {}
    # Its maker's instructions run the checkpoint's own code. No other family's code is trusted, as none needs it.
    runs_own_code: bool = False


_UNKNOWN_FAMILY = _Family()
_QK_NORM = {"use_qk_norm": True}
_QWEN2 = {"qkv_bias": True, "use_sliding_window": False}
_QWEN3 = _QK_NORM | {"use_sliding_window": False}
_QWEN_HYBRID = _QK_NORM | {"attn_output_gate": True, "full_attention_interval": 4}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA3 = _GEMMA | _QK_NORM | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
_GEMMA3 |= {"sliding_window": 4_096, "sliding_window_pattern": 6}
_GEMMA4 = _GEMMA | _QK_NORM | {"global_head_dim": 512, "sliding_window_pattern": 6}
_LLAMA4 = {"n_shared_experts": 1, "attention_chunk_size": 8_192}
# Every Llama 4 has this encoder.
_LLAMA4_VISION = {"num_hidden_layers": 34, "hidden_size": 1_408, "intermediate_size": 5_632}
_MINIMAX_VISION = {"num_hidden_layers": 32, "hidden_size": 1_280, "intermediate_size": 5_120}

# By `model_type`. A decoder's own type may add `_text` to that of the whole model.
_FAMILIES = {
    name: family
    for names, family in {
        "llama mistral mistral3 ministral3 phi3 granite mixtral": _Family(),
        "llama4": _Family("0.9", _LLAMA4, _LLAMA4_VISION),
        "qwen2 qwen2_moe qwen2_5_vl": _Family("0.9", _QWEN2),
        "qwen3 qwen3_moe": _Family("0.9", _QWEN3),
        "qwen3_vl qwen3_vl_moe": _Family("0.11", _QWEN3, {"deepstack_visual_indexes": [8, 16, 24]}),
        "qwen3_next": _Family("0.10.2", _QWEN_HYBRID),
        "qwen3_5 qwen3_5_moe": _Family("0.17", _QWEN_HYBRID),
        "gemma2": _Family("0.9", _GEMMA | {"sliding_window_pattern": 2}),
        "gemma3": _Family("0.9", _GEMMA3),
        "gemma4": _Family("0.19", _GEMMA4),
        "gemma4_unified": _Family("0.23", _GEMMA4),
        "gpt_oss": _Family("0.10.1", {"sliding_window_pattern": 2, "attention_sinks": True}),
        "glm4_moe": _Family("0.10"),
        "glm4_moe_lite": _Family("0.15"),
        "glm_moe_dsa": _Family("0.16"),
        "glm5_next": _Family("0.30", {"full_attention_interval": 4, "hc_mult": 4, "index_kpool": 16}),
        "deepseek_v2 deepseek_v3 kimi_k2 nemotron-nas": _Family(runs_own_code=True),
        "deepseek_v32": _Family("0.11"),
        "deepseek_v4": _Family("0.20"),
        "kimi_k25": _Family("0.15", runs_own_code=True),
        "kimi_linear": _Family("0.11.1", runs_own_code=True),
        "kimi_k3": _Family("0.27", runs_own_code=True),
        "minimax_m2": _Family("0.11.1", runs_own_code=True),
        "minimax_m3 minimax_m3_vl": _Family("0.24", vision_defaults=_MINIMAX_VISION),
        "nemotron_h": _Family("0.10", {"mlp_hidden_act": "relu2"}, runs_own_code=True),
        "mimo_v2 mimo_v2_flash": _Family("0.14", {"swa_num_key_value_heads": 8}, runs_own_code=True),
        "step3p5": _Family("0.16", runs_own_code=True),
        "step3p7": _Family("0.23", vision_defaults={"intermediate_size": 8_960}, runs_own_code=True),
    }.items()
    for name in names.split()
}


def _family_and_decoder(whole: Config) -> tuple[_Family, Config]:
    """Returns the family of the model or else of its decoder, and the decoder's fields with that family's defaults."""
    name, decoder = whole.text("model_type"), whole.decoder
    if not name:
        raise whole.error("model_type", "the model's family, such as llama")
    known = [_FAMILIES.get(each.removesuffix("_text")) for each in (name, decoder.text("model_type"))]
    family = known[0] or known[1] or _UNKNOWN_FAMILY
    # Older designs differ from Llama's in ways that no field states, such as an MLP without a gate.
    if family is _UNKNOWN_FAMILY and not decoder.get("rms_norm_eps", "hybrid_override_pattern", "layers_block_type"):
        raise whole.refusal(f"the architecture {name!r}, with no rms_norm_eps,")
    inherited = {"tie_word_embeddings": whole.get("tie_word_embeddings"), "model_type": name}
    return family, decoder.with_defaults(inherited).with_defaults((known[1] or family).defaults)
