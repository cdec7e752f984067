"""Reads a Hugging Face config.json, and refuses what the cost model would get wrong."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleetfit.errors import InputError
from fleetfit.hardware.layers import Experts, LatentAttention, LinearAttention, SparseIndex, Window
from fleetfit.hardware.model import Model

_MAX_FILE_BYTES = 16 << 20
_REMEDY = "Use the file as it was published with the model."


@dataclass(frozen=True)
class JsonFields:
    """One JSON object. A null field counts as absent."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""

    def get(self, field: str) -> Any:
        return self.values.get(field)

    def first_given(self, *fields: str) -> str:
        """The spelling that is present, or else the first."""
        return next((field for field in fields if self.get(field) is not None), fields[0])

    def with_defaults(self, defaults: dict[str, Any]) -> "JsonFields":
        given = {field: value for field, value in self.values.items() if value is not None}
        return JsonFields(self.path, defaults | given, self.prefix)

    def error(self, field: str, expected: str) -> InputError:
        value = self.get(field)
        found = "is missing" if value is None else f"is {json.dumps(value)[:60]}"
        return InputError(f"{self.path}: {self.prefix}{field} {found}. Set it to {expected}.")

    def count(self, field: str, most: int, default: int | None = None) -> int:
        value = default if self.get(field) is None else self.get(field)
        if type(value) is not int or not 1 <= value <= most:
            raise self.error(field, f"a whole number from 1 to {most:,}")
        return value

    def count_or_zero(self, field: str, most: int) -> int:
        return self.count(field, most) if self.get(field) else 0

    def flag(self, field: str) -> bool:
        value = self.get(field)
        if value is not None and not isinstance(value, bool):
            raise self.error(field, "true or false")
        return bool(value)

    def text(self, field: str) -> str:
        value = self.get(field)
        if value is not None and not isinstance(value, str):
            raise self.error(field, "a name in quotes")
        return (value or "").lower()

    def items(self, field: str) -> list[Any]:
        value = self.get(field)
        if value is not None and not isinstance(value, list):
            raise self.error(field, "a list")
        return value or []

    def section(self, field: str) -> "JsonFields":
        value = self.get(field)
        if value is not None and not isinstance(value, dict):
            raise self.error(field, "an object")
        return JsonFields(self.path, value or {}, f"{self.prefix}{field}.")


def read_json_fields(path: Path) -> JsonFields:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a readable config.json or its folder.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is too large for a config. Give the model's config.json, not its weights.")
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {_REMEDY}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. {_REMEDY}")
    return JsonFields(path, values)


EXPERTS = "a mixture of experts"
LATENT = "latent attention"
SPARSE = "sparse attention"
LINEAR = "hybrid linear-attention layers"
VISION = "a vision encoder"
_FEATURE_FIELDS = {
    EXPERTS: ("num_experts", "num_local_experts", "n_routed_experts"),
    LATENT: ("kv_lora_rank",),
    SPARSE: ("index_topk",),
    LINEAR: ("linear_num_key_heads",),
    VISION: ("vision_config",),
    "state-space layers": ("hybrid_override_pattern", "mamba_d_state"),
    "head sizes that differ by layer": ("global_head_dim",),
    "an audio encoder": ("audio_config",),
}


@dataclass(frozen=True)
class Family:
    features: tuple[str, ...] = ()
    # What the family's code assumes where a config is silent.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The family of `text_config`, for a model that wraps a decoder.
    text_family: str | None = None
    # The first release of vLLM that has it.
    vllm_since: str = "0.9"


_QK_NORM = {"use_qk_norm": True}
_QWEN2 = {"qkv_bias": True, "use_sliding_window": False}
_QWEN3 = _QK_NORM | {"use_sliding_window": False}
_QWEN_HYBRID = _QK_NORM | {"attn_output_gate": True, "full_attention_interval": 4}
_QWEN3_VISION = {"vision_config": {"deepstack_visual_indexes": [8, 16, 24]}}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window": 4_096}
# Every Llama 4 has this encoder.
_LLAMA4_VISION = {"vision_config": {"num_hidden_layers": 34, "hidden_size": 1_408, "intermediate_size": 5_632}}

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "phi3": Family(),
    "granite": Family(),
    "qwen2": Family(defaults=_QWEN2),
    "qwen3": Family(defaults=_QWEN3),
    "gemma2": Family(defaults=_GEMMA | {"sliding_window_pattern": 2}),
    "gemma3_text": Family(defaults=_GEMMA | _GEMMA3 | _QK_NORM | {"sliding_window_pattern": 6}),
    "mixtral": Family((EXPERTS,)),
    "qwen2_moe": Family((EXPERTS,), _QWEN2),
    "qwen3_moe": Family((EXPERTS,), _QWEN3),
    "glm4_moe": Family((EXPERTS,), vllm_since="0.10"),
    "gpt_oss": Family((EXPERTS,), {"sliding_window_pattern": 2, "attention_sinks": True}, vllm_since="0.10.1"),
    "minimax_m2": Family((EXPERTS,), vllm_since="0.11.1"),
    "llama4_text": Family((EXPERTS,), {"n_shared_experts": 1, "attention_chunk_size": 8_192}),
    "deepseek_v2": Family((EXPERTS, LATENT)),
    "deepseek_v3": Family((EXPERTS, LATENT)),
    "kimi_k2": Family((EXPERTS, LATENT)),
    "deepseek_v32": Family((EXPERTS, LATENT, SPARSE), vllm_since="0.11"),
    "qwen3_next": Family((EXPERTS, LINEAR), _QWEN_HYBRID, vllm_since="0.10.2"),
    "qwen3_5_text": Family((LINEAR,), _QWEN_HYBRID, vllm_since="0.17"),
    "qwen3_5_moe_text": Family((EXPERTS, LINEAR), _QWEN_HYBRID, vllm_since="0.17"),
    "gemma3": Family((VISION,), text_family="gemma3_text"),
    "mistral3": Family((VISION,), text_family="mistral"),
    "llama4": Family((VISION,), _LLAMA4_VISION, "llama4_text"),
    "kimi_k25": Family((VISION,), text_family="kimi_k2", vllm_since="0.15"),
    "qwen2_5_vl": Family((VISION,), text_family="qwen2"),
    "qwen3_vl": Family((VISION,), _QWEN3_VISION, "qwen3", vllm_since="0.11"),
    "qwen3_vl_moe": Family((VISION,), _QWEN3_VISION, "qwen3_moe", vllm_since="0.11"),
    "qwen3_5": Family((VISION,), text_family="qwen3_5_text", vllm_since="0.17"),
    "qwen3_5_moe": Family((VISION,), text_family="qwen3_5_moe_text", vllm_since="0.17"),
}


def split_config(config: JsonFields) -> tuple[JsonFields, JsonFields]:
    """The fields of the decoder and of the image encoder, with the family's defaults. Refuses what we do not know."""
    name = config.text("model_type")
    if not name:
        raise config.error("model_type", "the model's family, such as llama")
    text = config.section("text_config") if config.get("text_config") else config
    present = {
        feature
        for feature, fields in _FEATURE_FIELDS.items()
        if any(section.get(name) for section in (config, text) for name in fields)
    }
    if name not in FAMILIES:
        raise not_modelled(config, present - {EXPERTS, LATENT, SPARSE, LINEAR, VISION})
    family = FAMILIES[name]
    decoder = FAMILIES[family.text_family or name]
    if unknown := present - {*family.features, *decoder.features}:
        raise not_modelled(config, unknown)
    for feature in decoder.features:
        if feature not in present:
            raise text.error(_FEATURE_FIELDS[feature][0], "its published value")
    inherited = {"tie_word_embeddings": config.get("tie_word_embeddings"), "model_type": name}
    vision = config.section("vision_config").with_defaults(family.defaults.get("vision_config", {}))
    return text.with_defaults(inherited).with_defaults(decoder.defaults), vision


def not_modelled(config: JsonFields, features: set[str]) -> InputError:
    detail = f" with {' and '.join(sorted(features))}" if features else ""
    return InputError(
        f"{config.path}: the architecture {config.text('model_type')!r}{detail} is not modelled. "
        "Use a family listed in docs/hardware.md, or give measured costs with --step-time."
    )


MAX_LAYERS = 4_096
MAX_HEADS = 4_096
MAX_HEAD_SIZE = 16_384
MAX_WIDTH = 1 << 20
MAX_POSITION_TOKENS = 1 << 30
_WINDOW_TYPES = ("sliding_attention", "chunked_attention")


def check_layer_types(config: JsonFields, layers: int) -> None:
    types = [str(kind) for kind in config.items("layer_types")]
    known = {"full_attention", *_WINDOW_TYPES, *(["linear_attention"] if config.get("linear_num_key_heads") else [])}
    if unknown := set(types) - known:
        raise not_modelled(config, {f"hybrid {kind} layers" for kind in unknown})
    if types and len(types) != layers:
        raise config.error("layer_types", f"a list of {layers} types, one a layer")
    if types and set(types) == {"linear_attention"}:
        raise not_modelled(config, {"no attention layers"})


def read_experts(config: JsonFields, layers: int) -> Experts | None:
    count_field = config.first_given("num_experts", "num_local_experts", "n_routed_experts")
    if not config.get(count_field):
        return None
    count = config.count(count_field, 1 << 16)
    mlp_size = config.count(config.first_given("moe_intermediate_size", "intermediate_size"), MAX_WIDTH)
    shared_field = config.first_given("shared_expert_intermediate_size", "shared_intermediate_size")
    shared_size = config.count_or_zero(shared_field, MAX_WIDTH)
    first = config.count_or_zero("first_k_dense_replace", layers)
    step_field = config.first_given("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq")
    step = config.count(step_field, layers, default=1)
    # DeepSeek starts each period with its expert layer; the others end with it.
    phase = 0 if step_field == "moe_layer_freq" else step - 1
    dense = config.items("mlp_only_layers")
    expert_layers = sum(layer % step == phase and layer not in dense for layer in range(first, layers))
    if not expert_layers:
        return None
    return Experts(
        layers=expert_layers,
        count=count,
        per_token=config.count(config.first_given("num_experts_per_tok", "experts_per_token"), count),
        mlp_size=mlp_size,
        shared_mlp_size=shared_size or config.count_or_zero("n_shared_experts", count) * mlp_size,
    )


def read_window(config: JsonFields, layers: int, max_position_tokens: int) -> Window | None:
    """Many configs carry a window that is switched off, or wider than any request."""
    field = config.first_given("sliding_window", "attention_chunk_size")
    if not config.get(field) or config.get("use_sliding_window") is False:
        return None
    if types := config.items("layer_types"):
        sliding = sum(kind in _WINDOW_TYPES for kind in types)
    elif field == "attention_chunk_size":
        sliding = config.items("no_rope_layers").count(1) or layers - layers // 4
    elif config.get("sliding_window_pattern"):
        sliding = layers - layers // config.count("sliding_window_pattern", MAX_LAYERS)
    else:
        sliding = layers - config.count_or_zero("max_window_layers", MAX_LAYERS)
    tokens = config.count(field, MAX_POSITION_TOKENS)
    if sliding <= 0 or tokens >= max_position_tokens:
        return None
    if config.get("linear_num_key_heads") or config.get("index_topk"):
        raise not_modelled(config, {"sliding windows beside linear or sparse attention"})
    return Window(layers=min(sliding, layers), tokens=tokens)


def read_latent(config: JsonFields) -> LatentAttention | None:
    if not config.get("kv_lora_rank"):
        return None
    return LatentAttention(
        kv_rank=config.count("kv_lora_rank", MAX_WIDTH),
        query_rank=config.count_or_zero("q_lora_rank", MAX_WIDTH),
        rope_size=config.count("qk_rope_head_dim", MAX_HEAD_SIZE),
        value_size=config.count("v_head_dim", MAX_HEAD_SIZE),
    )


def read_sparse_index(config: JsonFields) -> SparseIndex | None:
    if not config.get("index_topk"):
        return None
    return SparseIndex(
        heads=config.count("index_n_heads", MAX_HEADS),
        head_size=config.count("index_head_dim", MAX_HEAD_SIZE),
        tokens=config.count("index_topk", MAX_POSITION_TOKENS),
    )


def read_linear_attention(config: JsonFields, layers: int) -> LinearAttention | None:
    if not config.get("linear_num_key_heads"):
        return None
    if types := config.items("layer_types"):
        linear_layers = types.count("linear_attention")
    else:
        linear_layers = layers - layers // config.count("full_attention_interval", layers)
    return LinearAttention(
        layers=linear_layers,
        key_heads=config.count("linear_num_key_heads", MAX_HEADS),
        key_size=config.count("linear_key_head_dim", MAX_HEAD_SIZE),
        value_heads=config.count("linear_num_value_heads", MAX_HEADS),
        value_size=config.count("linear_value_head_dim", MAX_HEAD_SIZE),
        conv_tokens=config.count("linear_conv_kernel_dim", 1_024),
        state_value_bytes=4 if config.text("mamba_ssm_dtype") == "float32" else 2,
    )


def read_vision_parameters(vision: JsonFields, text_hidden_size: int) -> int:
    """The encoder's blocks, and the two-layer MLPs that merge patches into tokens."""
    if not vision.values:
        return 0
    layers = vision.count(vision.first_given("num_hidden_layers", "depth", "vt_num_hidden_layers"), MAX_LAYERS)
    hidden_size = vision.count(vision.first_given("hidden_size", "vt_hidden_size"), MAX_WIDTH)
    mlp_size = vision.count(vision.first_given("intermediate_size", "vt_intermediate_size"), MAX_WIDTH)
    mlp_matrices = 3 if vision.text("hidden_act") == "silu" else 2
    merged_size = hidden_size * vision.count("spatial_merge_size", 16, default=2) ** 2
    mergers = 1 + len(vision.items("deepstack_visual_indexes"))
    blocks = layers * hidden_size * (4 * hidden_size + mlp_matrices * mlp_size)
    return blocks + mergers * merged_size * (merged_size + text_hidden_size)


# vLLM serves a float32 checkpoint in 16 bits unless it is told otherwise.
_STORED_DTYPES = ("", "bfloat16", "float16", "float32")
# Their makers' instructions run the checkpoint's own code. No other family's is trusted, as none needs it.
_FAMILIES_WITH_CODE = ("deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25", "minimax_m2")


def read_shape(whole: JsonFields) -> Model:
    config, vision = split_config(whole)
    for key in ("dtype", "torch_dtype"):
        if config.text(key) not in _STORED_DTYPES:
            raise config.error(key, "bfloat16, float16 or float32")

    layers = config.count("num_hidden_layers", MAX_LAYERS)
    check_layer_types(config, layers)
    hidden_size = config.count("hidden_size", MAX_WIDTH)
    heads = config.count("num_attention_heads", MAX_HEADS)
    kv_heads = config.count("num_key_value_heads", heads, default=heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"a divisor of the {heads} attention heads")
    experts, latent = read_experts(config, layers), read_latent(config)
    has_dense_mlp = experts is None or experts.layers < layers
    mlp_field = config.first_given("intermediate_size_mlp", "intermediate_size") if experts else "intermediate_size"
    implied_head_size = None if latent or hidden_size % heads else hidden_size // heads
    max_position_tokens, stated_position_tokens = _position_tokens(config)
    folder = config.path.absolute().parent
    # A server reads only config.json, which beside a file of another name is another model's.
    is_checkpoint = config.path.name == "config.json"
    return Model(
        name=folder.name if is_checkpoint else config.path.stem,
        serve_id=str(folder) if is_checkpoint else f"YOUR-CHECKPOINT-OF-{config.path.stem}",
        remote_code=bool(whole.get("auto_map")) and whole.text("model_type") in _FAMILIES_WITH_CODE,
        drafts_itself=any(config.get(field) for field in ("num_nextn_predict_layers", "mtp_num_hidden_layers")),
        overflows_float16=whole.text("model_type").startswith("gemma"),
        vllm_since=FAMILIES[whole.text("model_type")].vllm_since,
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=config.count(mlp_field, MAX_WIDTH) if has_dense_mlp else 0,
        heads=heads,
        kv_heads=1 if latent else kv_heads,
        head_size=config.count("qk_nope_head_dim" if latent else "head_dim", MAX_HEAD_SIZE, default=implied_head_size),
        vocab_size=config.count("vocab_size", 1 << 24),
        max_position_tokens=max_position_tokens,
        stated_position_tokens=stated_position_tokens,
        tied_embeddings=config.flag("tie_word_embeddings"),
        qkv_bias=config.flag("qkv_bias") or config.flag("attention_bias"),
        output_bias=config.flag("attention_bias") and not config.flag("qkv_bias"),
        mlp_bias=config.flag("mlp_bias"),
        qk_norm=config.flag("use_qk_norm"),
        gated_attention=config.flag("attn_output_gate"),
        attention_sinks=config.flag("attention_sinks"),
        experts=experts,
        window=read_window(config, layers, max_position_tokens),
        latent=latent,
        sparse_index=read_sparse_index(config),
        linear_attention=read_linear_attention(config, layers),
        vision_parameters=read_vision_parameters(vision, hidden_size),
    )


def _position_tokens(config: JsonFields) -> tuple[int, int | None]:
    """The limit, which some kinds of RoPE scaling stretch, and the stated one if servers disagree on it."""
    tokens = config.count("max_position_embeddings", MAX_POSITION_TOKENS)
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind, factor = rope.text("rope_type") or rope.text("type"), rope.get("factor")
    if kind in ("longrope", "su"):
        # vLLM takes it, but from 0.11.1 defaults to the length before scaling.
        return tokens, tokens
    # Gemma 3 states the stretched limit.
    if factor is None or kind == "llama3" or "gemma3" in config.text("model_type"):
        return tokens, None
    if type(factor) not in (int, float) or not 1 <= factor <= 1_024:
        raise rope.error("factor", "a number from 1 to 1,024")
    if kind != "yarn":
        return int(tokens * factor), None
    stretched = int(rope.count("original_max_position_embeddings", MAX_POSITION_TOKENS, default=tokens) * factor)
    return stretched, None if stretched == tokens else tokens
