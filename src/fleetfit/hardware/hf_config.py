"""Reads a model's shape from its Hugging Face config.json, and refuses what the cost model would get wrong."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

from msgspec import structs

from fleetfit.hardware.hf_fields import (
    MAX_FILE_BYTES,
    MAX_LAYERS,
    MAX_POSITION_TOKENS,
    QUANT_CONFIG_FILE,
    Config,
    Family,
)
from fleetfit.hardware.hf_layers import read_blocks
from fleetfit.hardware.hf_quantization import with_stored_quantization
from fleetfit.hardware.layers import LAYER_KINDS, Attention, Block, Experts, LayerGroup, Mlp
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
    family, config = whole.family_and_decoder()
    for key in ("dtype", "torch_dtype"):
        if config.text(key) not in _STORED_DTYPES:
            raise config.error(key, "bfloat16, float16 or float32")
    hidden_size = config.count("hidden_size")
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
    config.check_all_read(is_strict=not family.model_types)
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
    size = config.count_or_zero("hidden_size_per_layer_input")
    return layers * size * (config.count_or_zero("vocab_size_per_layer_input", most=1 << 24) + 3 * hidden_size)


def _residual_streams(config: Config, layers: int) -> int:
    """Attention residuals only read the sums of earlier runs of blocks, of which a layer has half on average."""
    run_layers = config.count("attn_res_block_size", most=MAX_LAYERS, default=layers)
    return config.count("hc_mult", most=64, default=1) + layers // run_layers // 4


def _mtp_layers(config: Config) -> int:
    """MiniMax counts modules of such layers, but its checkpoints that state no layers ship no modules either."""
    layers = config.count_or_zero("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", most=64)
    return layers * config.count("num_mtp_modules", most=64, default=1) if layers else 0


def _vision_parameters(whole: Config, family: Family, text_hidden_size: int) -> int:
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
    hidden_size = vision.count("hidden_size", "vt_hidden_size", "width")
    mlp_width = vision.count("intermediate_size", "vt_intermediate_size")
    mlp_matrices = 3 if vision.text("hidden_act") == "silu" or vision.get("hidden_activation") else 2
    attention_width = vision.count("qkv_hidden_size", default=hidden_size)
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
    return 24 * audio.count("num_hidden_layers", most=MAX_LAYERS) * audio.count("hidden_size") ** 2
