"""Reads a model's shape from its Hugging Face config.json, and refuses what the cost model would get wrong."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fleetfit.errors import InputError
from fleetfit.hardware.layers import (
    Attention,
    Experts,
    LatentAttention,
    LayerGroup,
    LinearAttention,
    Mlp,
    SparseAttention,
)
from fleetfit.hardware.model import Model

_MAX_FILE_BYTES = 16 << 20
_MAX_LAYERS = 4_096
_MAX_HEADS = 4_096
_MAX_HEAD_SIZE = 16_384
_MAX_WIDTH = 1 << 20
_MAX_POSITION_TOKENS = 1 << 30
# vLLM serves a float32 checkpoint in 16 bits unless it is told otherwise.
_STORED_DTYPES = ("", "bfloat16", "float16", "float32")
_WINDOW_TYPES = ("sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Config:
    """One JSON object from a model's files. A null field counts as absent, and errors name the file and the field.

    There is no fixed schema, as families spell one field in several ways and need different ones.
    """

    path: Path
    values: dict[str, Any]
    # The way to this object from the top of the file, such as "text_config.".
    prefix: str = ""

    @staticmethod
    def read(path: Path) -> "Config":
        try:
            with path.open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give a readable config.json or its folder.") from None
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is too large for a config. Give the model's config.json, not its weights.")
        remedy = "Use the file as it was published with the model."
        try:
            # Some published configs hold Infinity, which Python's reader takes and stricter ones do not.
            values = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {remedy}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} does not hold a JSON object. {remedy}")
        return Config(path, values)

    @property
    def decoder(self) -> "Config":
        """The decoder's fields, which a model with an image encoder keeps in a section."""
        return self.section("text_config") if self.get("text_config") else self

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        return replace(self, values=defaults | {key: value for key, value in self.values.items() if value is not None})

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def spelling(self, *keys: str) -> str:
        """Returns the first of these keys that is present, or else the first of them."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def count(self, *keys: str, most: int, default: int | None = None) -> int:
        """Returns a positive whole number, under any of these spellings."""
        key = self.spelling(*keys)
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not 1 <= value <= most:
            raise self.error(key, f"a whole number from 1 to {most:,}")
        return value

    def count_or_zero(self, *keys: str, most: int) -> int:
        return self.count(*keys, most=most) if self.get(self.spelling(*keys)) else 0

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, bool, "true or false"))

    def text(self, key: str) -> str:
        """Returns a name in lower case, or "" if it is absent."""
        return str(self._typed(key, str, "a name in quotes")).lower()

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, list, "a list"))

    def section(self, key: str) -> "Config":
        return Config(self.path, self._typed(key, dict, "an object"), f"{self.prefix}{key}.")

    def error(self, key: str, expected: str) -> InputError:
        value = self.get(key)
        found = "is missing" if value is None else f"is {json.dumps(value)[:60]}"
        return InputError(f"{self.path}: {self.prefix}{key} {found}. Set it to {expected}.")

    def _typed(self, key: str, kind: type, expected: str) -> Any:
        """Returns the field, or the type's empty value if it is absent."""
        value = kind() if self.get(key) is None else self.get(key)
        if not isinstance(value, kind):
            raise self.error(key, expected)
        return value


def read_architecture(whole: Config) -> Model:
    """Returns the model with its weights in 16 bits. hf_quantization.py reads how they are really stored."""
    family, config, vision = _split_by_family(whole)
    for key in ("dtype", "torch_dtype"):
        if config.text(key) not in _STORED_DTYPES:
            raise config.error(key, "bfloat16, float16 or float32")
    layers = config.count("num_hidden_layers", most=_MAX_LAYERS)
    _check_layer_types(config, layers)
    hidden_size = config.count("hidden_size", most=_MAX_WIDTH)
    max_position_tokens, stated_position_tokens = _position_tokens(config)
    groups = (*_attention_groups(config, layers, hidden_size, max_position_tokens), *_mlp_groups(config, layers))
    folder = config.path.absolute().parent
    # A server reads only config.json. Beside a file of another name, that is another model's config.
    is_checkpoint = config.path.name == "config.json"
    return Model(
        name=folder.name if is_checkpoint else config.path.stem,
        layers=layers,
        groups=groups,
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size", most=1 << 24),
        tied_embeddings=config.flag("tie_word_embeddings"),
        max_position_tokens=max_position_tokens,
        stated_position_tokens=stated_position_tokens,
        bias_and_norm_parameters=_bias_and_norm_parameters(config, groups, hidden_size),
        vision_parameters=_vision_parameters(vision, hidden_size),
        serve_id=str(folder) if is_checkpoint else f"YOUR-CHECKPOINT-OF-{config.path.stem}",
        remote_code=family.runs_own_code and bool(whole.get("auto_map")),
        drafts_itself=any(config.get(key) for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers")),
        overflows_float16=whole.text("model_type").startswith("gemma"),
        vllm_since=family.vllm_since,
    )


# Groups of layers


def _attention_groups(config: Config, layers: int, hidden_size: int, max_position_tokens: int) -> list[LayerGroup]:
    """Divides the blocks among full attention, sliding windows and linear attention."""
    attention = _attention(config, layers, hidden_size)
    window_layers, window_tokens = _window(config, layers, max_position_tokens)
    others: list[LayerGroup] = [replace(attention, layers=window_layers, window_tokens=window_tokens)]
    if config.get("linear_num_key_heads"):
        others.append(_linear_attention(config, layers))
    full = replace(attention, layers=layers - sum(group.layers for group in others))
    return [group for group in (full, *others) if group.layers]


def _attention(config: Config, layers: int, hidden_size: int) -> Attention:
    heads = config.count("num_attention_heads", most=_MAX_HEADS)
    kv_heads = config.count("num_key_value_heads", most=heads, default=heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"a divisor of the {heads} attention heads")
    has_output_gate, has_sinks = config.flag("attn_output_gate"), config.flag("attention_sinks")
    if not (config.get("kv_lora_rank") or config.get("index_topk")):
        implied_head_size = None if hidden_size % heads else hidden_size // heads
        return Attention(
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.count("head_dim", most=_MAX_HEAD_SIZE, default=implied_head_size),
            has_output_gate=has_output_gate,
            has_sinks=has_sinks,
        )
    latent = LatentAttention(
        layers=layers,
        heads=heads,
        head_size=config.count("qk_nope_head_dim", most=_MAX_HEAD_SIZE),
        kv_rank=config.count("kv_lora_rank", most=_MAX_WIDTH),
        query_rank=config.count_or_zero("q_lora_rank", most=_MAX_WIDTH),
        rope_size=config.count("qk_rope_head_dim", most=_MAX_HEAD_SIZE),
        value_size=config.count("v_head_dim", most=_MAX_HEAD_SIZE),
        has_sinks=has_sinks,
    )
    if not config.get("index_topk"):
        return latent
    return SparseAttention(
        **asdict(latent),
        index_heads=config.count("index_n_heads", most=_MAX_HEADS),
        index_head_size=config.count("index_head_dim", most=_MAX_HEAD_SIZE),
        selected_tokens=config.count("index_topk", most=_MAX_POSITION_TOKENS),
    )


def _window(config: Config, layers: int, max_position_tokens: int) -> tuple[int, int]:
    """Returns the number of layers that slide, and the window's width.

    Both are 0 for the many configs whose window is switched off, or is wider than any request.
    """
    key = config.spelling("sliding_window", "attention_chunk_size")
    if not config.get(key) or config.get("use_sliding_window") is False:
        return 0, 0
    if types := config.items("layer_types"):
        sliding = sum(kind in _WINDOW_TYPES for kind in types)
    elif key == "attention_chunk_size":
        sliding = config.items("no_rope_layers").count(1) or layers - layers // 4
    elif config.get("sliding_window_pattern"):
        sliding = layers - layers // config.count("sliding_window_pattern", most=_MAX_LAYERS)
    else:
        sliding = layers - config.count_or_zero("max_window_layers", most=_MAX_LAYERS)
    tokens = config.count(key, most=_MAX_POSITION_TOKENS)
    if sliding <= 0 or tokens >= max_position_tokens:
        return 0, 0
    if config.get("linear_num_key_heads") or config.get("index_topk"):
        raise _not_modelled(config, {"sliding windows beside linear or sparse attention"})
    return min(sliding, layers), tokens


def _linear_attention(config: Config, layers: int) -> LinearAttention:
    if types := config.items("layer_types"):
        linear_layers = types.count("linear_attention")
    else:
        linear_layers = layers - layers // config.count("full_attention_interval", most=layers)
    return LinearAttention(
        layers=linear_layers,
        key_heads=config.count("linear_num_key_heads", most=_MAX_HEADS),
        key_size=config.count("linear_key_head_dim", most=_MAX_HEAD_SIZE),
        value_heads=config.count("linear_num_value_heads", most=_MAX_HEADS),
        value_size=config.count("linear_value_head_dim", most=_MAX_HEAD_SIZE),
        conv_tokens=config.count("linear_conv_kernel_dim", most=1_024),
        state_value_bytes=4 if config.text("mamba_ssm_dtype") == "float32" else 2,
    )


def _check_layer_types(config: Config, layers: int) -> None:
    types = [str(kind) for kind in config.items("layer_types")]
    known = {"full_attention", *_WINDOW_TYPES, *(["linear_attention"] if config.get("linear_num_key_heads") else [])}
    if unknown := set(types) - known:
        raise _not_modelled(config, {f"hybrid {kind} layers" for kind in unknown})
    if types and len(types) != layers:
        raise config.error("layer_types", f"a list of {layers} types, one a layer")
    if set(types) == {"linear_attention"}:
        raise _not_modelled(config, {"no attention layers"})


def _mlp_groups(config: Config, layers: int) -> list[LayerGroup]:
    """Divides the blocks between dense MLPs and experts."""
    experts = _experts(config, layers)
    if experts is None:
        return [Mlp(layers=layers, width=config.count("intermediate_size", most=_MAX_WIDTH))]
    if experts.layers == layers:
        return [experts]
    width = config.count("intermediate_size_mlp", "intermediate_size", most=_MAX_WIDTH)
    return [Mlp(layers=layers - experts.layers, width=width), experts]


def _experts(config: Config, layers: int) -> Experts | None:
    count = config.count_or_zero(*_FEATURE_KEYS[_EXPERTS], most=1 << 16)
    if not count:
        return None
    width = config.count("moe_intermediate_size", "intermediate_size", most=_MAX_WIDTH)
    shared_width = config.count_or_zero("shared_expert_intermediate_size", "shared_intermediate_size", most=_MAX_WIDTH)
    first = config.count_or_zero("first_k_dense_replace", most=layers)
    period_key = config.spelling("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq")
    period = config.count(period_key, most=layers, default=1)
    # DeepSeek starts each period with its layer of experts, and the others end with it.
    phase = 0 if period_key == "moe_layer_freq" else period - 1
    dense = config.items("mlp_only_layers")
    expert_layers = sum(layer % period == phase and layer not in dense for layer in range(first, layers))
    if not expert_layers:
        return None
    return Experts(
        layers=expert_layers,
        count=count,
        per_token=config.count("num_experts_per_tok", "experts_per_token", most=count),
        width=width,
        shared_width=shared_width or config.count_or_zero("n_shared_experts", most=count) * width,
    )


# The rest of the shape


def _position_tokens(config: Config) -> tuple[int, int | None]:
    """Returns the length limit, which RoPE scaling may stretch, and the stated one if servers disagree on that."""
    tokens = config.count("max_position_embeddings", most=_MAX_POSITION_TOKENS)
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
    stretched = int(rope.count("original_max_position_embeddings", most=_MAX_POSITION_TOKENS, default=tokens) * factor)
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


def _vision_parameters(vision: Config, text_hidden_size: int) -> int:
    """Counts the image encoder's blocks, and the two-layer MLPs that merge patches into tokens."""
    if not vision.values:
        return 0
    layers = vision.count("num_hidden_layers", "depth", "vt_num_hidden_layers", most=_MAX_LAYERS)
    hidden_size = vision.count("hidden_size", "vt_hidden_size", most=_MAX_WIDTH)
    mlp_width = vision.count("intermediate_size", "vt_intermediate_size", most=_MAX_WIDTH)
    mlp_matrices = 3 if vision.text("hidden_act") == "silu" else 2
    merged_size = hidden_size * vision.count("spatial_merge_size", most=16, default=2) ** 2
    mergers = 1 + len(vision.items("deepstack_visual_indexes"))
    blocks = layers * hidden_size * (4 * hidden_size + mlp_matrices * mlp_width)
    return blocks + mergers * merged_size * (merged_size + text_hidden_size)


# Families. A config does not spell out its layers, so only the architectures listed here are read.

_EXPERTS = "a mixture of experts"
_MLA = "latent attention"
_SPARSE = "sparse attention"
_LINEAR = "hybrid linear-attention layers"
_VISION = "a vision encoder"
# Each feature, as an error calls it, and the keys that show it in a config.
_FEATURE_KEYS = {
    _EXPERTS: ("num_experts", "num_local_experts", "n_routed_experts"),
    _MLA: ("kv_lora_rank",),
    _SPARSE: ("index_topk",),
    _LINEAR: ("linear_num_key_heads",),
    _VISION: ("vision_config",),
    "state-space layers": ("hybrid_override_pattern", "mamba_d_state"),
    "head sizes that differ by layer": ("global_head_dim",),
    "an audio encoder": ("audio_config",),
}


@dataclass(frozen=True)
class _Family:
    # A decoder's config must have these features, and no others.
    features: tuple[str, ...] = ()
    # The family's code assumes these values where a config is silent.
    defaults: dict[str, Any] = field(default_factory=dict)
    # A model that wraps a decoder has one of this family in its `text_config`.
    text_family: str | None = None
    # The first release of vLLM that has it.
    vllm_since: str = "0.9"
    # Its maker's instructions run the checkpoint's own code. No other family's code is trusted, as none needs it.
    runs_own_code: bool = False


_QK_NORM = {"use_qk_norm": True}
_QWEN2 = {"qkv_bias": True, "use_sliding_window": False}
_QWEN3 = _QK_NORM | {"use_sliding_window": False}
_QWEN_HYBRID = _QK_NORM | {"attn_output_gate": True, "full_attention_interval": 4}
_QWEN3_VISION = {"vision_config": {"deepstack_visual_indexes": [8, 16, 24]}}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window": 4_096}
# Every Llama 4 has this encoder.
_LLAMA4_VISION = {"vision_config": {"num_hidden_layers": 34, "hidden_size": 1_408, "intermediate_size": 5_632}}

_FAMILIES = {
    "llama": _Family(),
    "mistral": _Family(),
    "phi3": _Family(),
    "granite": _Family(),
    "qwen2": _Family(defaults=_QWEN2),
    "qwen3": _Family(defaults=_QWEN3),
    "gemma2": _Family(defaults=_GEMMA | {"sliding_window_pattern": 2}),
    "gemma3_text": _Family(defaults=_GEMMA | _GEMMA3 | _QK_NORM | {"sliding_window_pattern": 6}),
    "mixtral": _Family((_EXPERTS,)),
    "qwen2_moe": _Family((_EXPERTS,), _QWEN2),
    "qwen3_moe": _Family((_EXPERTS,), _QWEN3),
    "glm4_moe": _Family((_EXPERTS,), vllm_since="0.10"),
    "gpt_oss": _Family((_EXPERTS,), {"sliding_window_pattern": 2, "attention_sinks": True}, vllm_since="0.10.1"),
    "minimax_m2": _Family((_EXPERTS,), vllm_since="0.11.1", runs_own_code=True),
    "llama4_text": _Family((_EXPERTS,), {"n_shared_experts": 1, "attention_chunk_size": 8_192}),
    "deepseek_v2": _Family((_EXPERTS, _MLA), runs_own_code=True),
    "deepseek_v3": _Family((_EXPERTS, _MLA), runs_own_code=True),
    "kimi_k2": _Family((_EXPERTS, _MLA), runs_own_code=True),
    "deepseek_v32": _Family((_EXPERTS, _MLA, _SPARSE), vllm_since="0.11"),
    "glm_moe_dsa": _Family((_EXPERTS, _MLA, _SPARSE), vllm_since="0.16"),
    "qwen3_next": _Family((_EXPERTS, _LINEAR), _QWEN_HYBRID, vllm_since="0.10.2"),
    "qwen3_5_text": _Family((_LINEAR,), _QWEN_HYBRID, vllm_since="0.17"),
    "qwen3_5_moe_text": _Family((_EXPERTS, _LINEAR), _QWEN_HYBRID, vllm_since="0.17"),
    "gemma3": _Family((_VISION,), text_family="gemma3_text"),
    "mistral3": _Family((_VISION,), text_family="mistral"),
    "llama4": _Family((_VISION,), _LLAMA4_VISION, "llama4_text"),
    "kimi_k25": _Family((_VISION,), text_family="kimi_k2", vllm_since="0.15", runs_own_code=True),
    "qwen2_5_vl": _Family((_VISION,), text_family="qwen2"),
    "qwen3_vl": _Family((_VISION,), _QWEN3_VISION, "qwen3", vllm_since="0.11"),
    "qwen3_vl_moe": _Family((_VISION,), _QWEN3_VISION, "qwen3_moe", vllm_since="0.11"),
    "qwen3_5": _Family((_VISION,), text_family="qwen3_5_text", vllm_since="0.17"),
    "qwen3_5_moe": _Family((_VISION,), text_family="qwen3_5_moe_text", vllm_since="0.17"),
}


def _split_by_family(whole: Config) -> tuple[_Family, Config, Config]:
    """Returns the family, and the fields of the decoder and of the image encoder with that family's defaults."""
    name = whole.text("model_type")
    if not name:
        raise whole.error("model_type", "the model's family, such as llama")
    decoder = whole.decoder
    present = {
        feature for feature, keys in _FEATURE_KEYS.items() if any(whole.get(key) or decoder.get(key) for key in keys)
    }
    if name not in _FAMILIES:
        # The error names only the features that no family has.
        raise _not_modelled(whole, present.difference(*(family.features for family in _FAMILIES.values())))
    family = _FAMILIES[name]
    decoder_family = _FAMILIES[family.text_family or name]
    if unknown := present.difference(family.features, decoder_family.features):
        raise _not_modelled(whole, unknown)
    for feature in decoder_family.features:
        if feature not in present:
            raise decoder.error(_FEATURE_KEYS[feature][0], "its published value")
    inherited = {"tie_word_embeddings": whole.get("tie_word_embeddings"), "model_type": name}
    vision = whole.section("vision_config").with_defaults(family.defaults.get("vision_config", {}))
    return family, decoder.with_defaults(inherited).with_defaults(decoder_family.defaults), vision


def _not_modelled(config: Config, features: set[str]) -> InputError:
    detail = f" with {' and '.join(sorted(features))}" if features else ""
    return InputError(
        f"{config.path}: the architecture {config.text('model_type')!r}{detail} is not modelled. "
        "Use a family listed in docs/hardware.md, or give measured costs with --step-time."
    )
