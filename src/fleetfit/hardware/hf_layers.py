"""Reads what each block of a decoder is made of from its Hugging Face config."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from fleetfit.hardware.hf_fields import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_POSITION_TOKENS, Config
from fleetfit.hardware.layers import (
    Attention,
    Block,
    BlockSparseAttention,
    CompressedAttention,
    Experts,
    LatentAttention,
    LayerGroup,
    LinearAttention,
    Mlp,
    SparseAttention,
    StateSpace,
)

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# A config may state the sizes of dense MLPs and of experts, though its model has only one of the two.
_SIZES_OF_EITHER_MLP = (
    *("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "mlp_intermediate_size"),
    *("moe_intermediate_size", "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
)
_GATED_ACTIVATIONS = ("", "silu", "swish", "swiglu", "swigluoai", "situ", "gelu_pytorch_tanh")
# Each table maps the ways in which configs spell a layer's type to our word for it.
_ATTENTION_TYPES = {
    **dict.fromkeys(("full_attention", "attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "window"),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"), "indexed"),
    "linear_attention": "linear",
}
_MLP_TYPES = {"dense": "mlp", **dict.fromkeys(("sparse", "moe", "hash_moe"), "experts")}
_SINGLE_TYPES = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "full"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "experts"),
}
_INDEXER_TYPES = {"F": "own", "full": "own", "S": "shared", "shared": "shared"}
# These are the two rates at which servers can compress attention. The lower one has an index.
_INDEXED_POOL_TOKENS, _UNINDEXED_POOL_TOKENS = 4, 128
_POOL_TOKENS = {
    **dict.fromkeys(("0", "1", "sliding_attention"), 0),
    **dict.fromkeys(("4", "compressed_sparse_attention"), _INDEXED_POOL_TOKENS),
    **dict.fromkeys(("128", "heavily_compressed_attention"), _UNINDEXED_POOL_TOKENS),
}


def read_blocks(config: Config, max_position_tokens: int) -> list[Block]:
    """Returns the decoder's blocks in order."""
    if config.get("hybrid_override_pattern", "layers_block_type"):
        return _single_layers(config)
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    if config.get("block_configs"):
        return _searched_blocks(config, layers)
    if config.get("o_lora_rank"):
        attention = _compressed_layers(config, layers)
    else:
        attention = _attention_layers(config, layers, max_position_tokens)
    return list(zip(attention, _mlp_layers(config, layers), strict=True))


def _per_layer(config: Config, key: str, layers: int, meanings: Mapping[str, Any]) -> list[Any]:
    """Translates a list, or a string of letters, with an entry for each layer. Those of MTP layers may follow."""
    value = config.get(key)
    entries = [str(entry) for entry in (value if isinstance(value, str) else config.items(key))]
    if unknown := [entry for entry in entries[:layers] if entry not in meanings]:
        raise config.with_values({key: unknown[:1]}).not_modelled(key)
    if len(entries) < layers:
        raise config.error(key, f"a list of {layers} entries, one for each layer")
    return [meanings[entry] for entry in entries[:layers]]


def _switches(config: Config, key: str, layers: int) -> list[bool]:
    return _per_layer(config, key, layers, {"0": False, "False": False, "1": True, "True": True})


def _single_layers(config: Config) -> list[Block]:
    """Nemotron's hybrids list Mamba, attention, MLPs and experts in any order, and number each on its own."""
    key = config.spelling("hybrid_override_pattern", "layers_block_type")
    pattern = config.get(key)
    if not isinstance(pattern, str | list) or len(pattern) > MAX_LAYERS:
        raise config.error(key, "a type for each layer")
    # The pattern decides the number of layers, and Mamba's heads decide its width.
    config.spelling("num_hidden_layers", "layer_types", "mamba_expand", "mamba_chunk_size", *_SIZES_OF_EITHER_MLP)
    if config.get("sliding_window"):
        raise config.not_modelled("sliding_window")
    types = _per_layer(config, key, len(pattern), _SINGLE_TYPES)
    widths = config.get("intermediate_size")
    blocks: list[Block] = []
    for layer, kind in enumerate(types):
        own = config
        if isinstance(widths, list) and widths:
            own = config.with_values({"intermediate_size": widths[types[:layer].count("mlp") % len(widths)]})
        blocks.append(({"mamba": _state_space, "full": _attention, "mlp": _mlp, "experts": _experts}[kind](own),))
    return blocks


def _searched_blocks(config: Config, layers: int) -> list[Block]:
    """After an architecture search, each block has its own KV heads and MLP width, and may lack either layer."""
    entries, hidden_size = config.items("block_configs"), config.count("hidden_size")
    if len(entries) != layers or not all(isinstance(entry, dict) and "ffn" in entry for entry in entries):
        raise config.not_modelled("block_configs")
    blocks: list[Block] = []
    for index, entry in enumerate(entries):
        described = Config(config.path, entry, f"{config.prefix}block_configs.{index}.")
        attention, ffn = described.section("attention"), described.section("ffn")
        block: list[LayerGroup] = []
        for section in (attention, ffn):
            if section.flag("replace_with_linear"):
                raise section.not_modelled("replace_with_linear")
        if not attention.flag("no_op"):
            heads = config.count("num_attention_heads", most=MAX_HEADS)
            kv_heads = heads // attention.count("n_heads_in_group", most=heads)
            block.append(_attention(config.with_values({"num_key_value_heads": kv_heads})))
            attention.check_all_read()
        if not ffn.flag("no_op"):
            width, factor = ffn.get("intermediate_size"), ffn.get("ffn_mult")
            if type(factor) in (int, float) and 0 < factor < 1_024:
                width = -(-int(2 * factor * hidden_size / 3) // 256) * 256
            block.append(_mlp(config.with_values({"intermediate_size": width})))
            ffn.check_all_read()
        blocks.append(tuple(block))
    return blocks


# Attention


def _attention_layers(config: Config, layers: int, max_position_tokens: int) -> list[LayerGroup]:
    types = _attention_types(config, layers)
    _check_sparse_section(config, types)
    window_key = config.spelling("sliding_window_size", "sliding_window", "attention_chunk_size")
    window_tokens = config.count_or_zero(window_key, most=MAX_POSITION_TOKENS)
    # Many configs have a window that is switched off, or is wider than any request.
    if config.get("use_sliding_window") is False or window_tokens >= max_position_tokens:
        window_tokens = 0
    if window_tokens and "window" in types and ("linear" in types or config.get("index_topk")):
        raise config.not_modelled(window_key)
    first_sharing = layers - config.count_or_zero("num_kv_shared_layers", most=layers - 1)
    has_own_index = _own_indexes(config, layers)
    result: list[LayerGroup] = []
    for layer, kind in enumerate(types):
        if kind == "linear":
            result.append(_linear_attention(config))
            continue
        own = _layer_config(config, layer, kind)
        if own.get("kv_lora_rank"):
            attention = _latent_attention(own, layer, has_own_index=has_own_index[layer])
        else:
            attention = _block_sparse_attention(own) if kind == "indexed" else _attention(own)
            attention = structs.replace(attention, shares_kv=layer >= first_sharing)
        result.append(structs.replace(attention, window_tokens=window_tokens * (kind == "window")))
    return result


def _attention_types(config: Config, layers: int) -> list[str]:
    """Returns "full", "window", "indexed" or "linear" for each layer, from the first field that says."""
    sparse, linear = config.section("sparse_attention_config"), config.section("linear_attn_config")
    period = config.count_or_zero("full_attention_interval", most=MAX_LAYERS)
    pattern, first_window = config.get("sliding_window_pattern"), config.get("max_window_layers")
    has_rope = config.items("no_rope_layers")
    numbers = range(1, layers + 1)
    if any(kind != 1 for kind in config.items("attn_type_list")):
        # MiniMax marks full attention with a 1.
        raise config.not_modelled("attn_type_list")
    if config.get("hybrid_layer_pattern"):
        return ["window" if slides else "full" for slides in _switches(config, "hybrid_layer_pattern", layers)]
    if config.get("layer_types"):
        return _per_layer(config, "layer_types", layers, _ATTENTION_TYPES)
    if sparse.get("sparse_attention_freq"):
        return ["indexed" if is_sparse else "full" for is_sparse in _switches(sparse, "sparse_attention_freq", layers)]
    if kda_layers := linear.items("kda_layers"):
        return ["linear" if number in kda_layers else "full" for number in numbers]
    if config.get("linear_num_key_heads", "linear_num_heads") or linear.values:
        period = period or config.count("full_attention_interval", most=layers)
        return ["linear" if number % period else "full" for number in numbers]
    if config.get("attention_chunk_size") and not config.get("sliding_window"):
        chunked = _switches(config, "no_rope_layers", layers) if has_rope else [n % 4 > 0 for n in numbers]
        return ["window" if is_chunked else "full" for is_chunked in chunked]
    if pattern:
        period = config.count("sliding_window_pattern", most=MAX_LAYERS)
        return ["window" if number % period else "full" for number in numbers]
    full_layers = config.count("max_window_layers", most=MAX_LAYERS) if first_window else 0
    return ["window" if number > full_layers else "full" for number in numbers]


def _check_sparse_section(config: Config, types: list[str]) -> None:
    """Refuses a `sparse_attention_config` that asks for more or less than `_block_sparse_attention` models."""
    sparse = config.section("sparse_attention_config")
    is_off = sparse.get("use_sparse_attention") is False
    if "indexed" not in types:
        if not is_off and not sparse.get("sparse_attention_freq"):
            sparse.check_all_read()
        return
    # Servers do not read this switch, so they would not run the model as its config says.
    if is_off:
        raise sparse.not_modelled("use_sparse_attention")
    if sparse.get("sparse_num_index_heads") not in (None, config.get("num_key_value_heads")):
        raise sparse.not_modelled("sparse_num_index_heads")
    if sparse.get(key := "sparse_disable_index_value"):
        # An index that has values caches them too.
        switches = zip(types, _switches(sparse, key, len(types)), strict=True)
        if any(kind == "indexed" and not is_disabled for kind, is_disabled in switches):
            raise sparse.not_modelled(key)
    sparse.spelling("sparse_attention_freq", "sparse_index_dim", "sparse_block_size", "sparse_topk_blocks")
    # The first and the latest blocks are among those that the index picks.
    sparse.spelling("sparse_init_block", "sparse_local_block")
    sparse.check_all_read()


def _layer_config(config: Config, layer: int, kind: str) -> Config:
    """Applies the fields that give the sliding layers, the others or this one layer a shape of their own."""
    other = config.section("attention_other_setting")
    in_windows = {
        "num_attention_heads": config.get("swa_num_attention_heads", "num_sliding_attention_heads")
        or other.get("num_attention_heads"),
        "num_key_value_heads": config.get("swa_num_key_value_heads") or other.get("num_attention_groups"),
        "head_dim": config.get("swa_head_dim") or other.get("head_dim"),
        "v_head_dim": config.get("swa_v_head_dim"),
        "attention_sinks": config.get("add_swa_attention_sink_bias"),
    }
    # Servers hold and cache the values even where they equal the keys, so that changes only which count applies.
    global_kv_heads = config.get("num_global_key_value_heads")
    kv_heads = global_kv_heads if config.flag("attention_k_eq_v") else None
    elsewhere = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": kv_heads}
    by_layer = config.section("per_layer_config")
    key = next((key for key in by_layer.values if key.lstrip("0") == str(layer).lstrip("0")), "")
    stated = by_layer.section(key)
    own = {name: stated.get(name) for name in in_windows}
    stated.check_all_read()
    return config.with_values(in_windows if kind == "window" else elsewhere).with_values(own)


def _attention(config: Config) -> Attention:
    hidden_size = config.count("hidden_size")
    heads = config.count("num_attention_heads", most=MAX_HEADS)
    kv_key = config.spelling("num_key_value_heads", "num_attention_groups")
    kv_heads = config.count(kv_key, most=heads, default=heads)
    if heads % kv_heads:
        raise config.error(kv_key, f"a divisor of the {heads} attention heads")
    implied_head_size = None if hidden_size % heads else hidden_size // heads
    head_size = config.count("head_dim", "attention_head_dim", most=MAX_HEAD_SIZE, default=implied_head_size)
    value_size = config.count_or_zero("v_head_dim", most=MAX_HEAD_SIZE)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=0 if value_size == head_size else value_size,
        has_output_gate=config.flag("attn_output_gate", "attention_output_gate"),
        has_sinks=config.flag("attention_sinks"),
        has_qk_norm=config.flag("use_qk_norm"),
    )


def _block_sparse_attention(config: Config) -> Attention:
    sparse = config.section("sparse_attention_config")
    config = config.with_values(
        {
            "index_head_dim": sparse.get("sparse_index_dim"),
            "index_block_size": sparse.get("sparse_block_size"),
            "index_topk_blocks": sparse.get("sparse_topk_blocks"),
        }
    )
    if not config.get("index_topk_blocks"):
        raise config.not_modelled(*(key for key in config.values if "index" in key or key == "layer_types"))
    # Servers give the index a head for each KV head, and count the latest blocks among those that it picks.
    config.spelling("index_n_heads", "index_local_blocks")
    block_tokens = config.count("index_block_size")
    return BlockSparseAttention(
        **structs.asdict(_attention(config)),
        index_head_size=config.count("index_head_dim", most=MAX_HEAD_SIZE),
        selected_tokens=block_tokens * config.count("index_topk_blocks"),
    )


def _latent_attention(config: Config, layer: int, *, has_own_index: bool) -> Attention:
    # These follow from the other sizes, or do not apply.
    config.spelling("num_key_value_heads", "head_dim", "qk_head_dim")
    latent = LatentAttention(
        heads=config.count("num_attention_heads", most=MAX_HEADS),
        head_size=config.count("qk_nope_head_dim", most=MAX_HEAD_SIZE),
        kv_rank=config.count("kv_lora_rank"),
        query_rank=config.count_or_zero("q_lora_rank"),
        rope_size=0 if config.get("qk_rope_head_dim") == 0 else config.count("qk_rope_head_dim", most=MAX_HEAD_SIZE),
        value_size=config.count("v_head_dim", most=MAX_HEAD_SIZE),
        has_output_gate=config.flag("mla_use_output_gate"),
    )
    index = config
    if config.get("dsa_config"):
        config.spelling("index_topk")
        defaults = {"index_topk": 2_048, "index_head_dim": 64, "index_num_heads": 16}
        index = config.section("dsa_config").with_defaults(defaults)
        if layer + 1 not in index.items("dsa_layers", "layers"):
            return latent
    if not index.get("index_topk"):
        return latent
    return SparseAttention(
        **structs.asdict(latent),
        index_heads=has_own_index * index.count("index_n_heads", "index_num_heads", most=MAX_HEADS),
        index_head_size=has_own_index * index.count("index_head_dim", most=MAX_HEAD_SIZE),
        index_pool_tokens=index.count("index_kpool", default=1),
        selected_tokens=index.count("index_topk", most=MAX_POSITION_TOKENS),
    )


def _own_indexes(config: Config, layers: int) -> list[bool]:
    """Returns whether each layer has an index of its own, where others attend to what an earlier layer picked."""
    if not config.get("index_topk"):
        return [True] * layers
    period = config.count("index_topk_freq", most=MAX_LAYERS, default=1)
    config = config.with_defaults({"index_skip_topk_offset": 2})
    offset = config.count_or_zero("index_skip_topk_offset", most=layers + 2)
    if config.get(key := config.spelling("indexer_types", "index_topk_pattern")):
        return [kind == "own" for kind in _per_layer(config, key, layers, _INDEXER_TYPES)]
    return [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]


def _compressed_layers(config: Config, layers: int) -> list[LayerGroup]:
    if any(_POOL_TOKENS.get(kind) != rate for kind, rate in config.section("compress_rates").values.items()):
        raise config.not_modelled("compress_rates")
    config.spelling("num_key_value_heads")
    head_size = config.count("head_dim", most=MAX_HEAD_SIZE)
    recent = CompressedAttention(
        heads=config.count("num_attention_heads", most=MAX_HEADS),
        head_size=head_size,
        query_rank=config.count("q_lora_rank"),
        rope_size=config.count("qk_rope_head_dim", most=head_size, default=head_size // 8),
        output_groups=config.count("o_groups", most=MAX_HEADS),
        output_rank=config.count("o_lora_rank"),
        recent_tokens=config.count("sliding_window", most=MAX_POSITION_TOKENS),
    )
    indexed = structs.replace(
        recent,
        pool_tokens=_INDEXED_POOL_TOKENS,
        index_heads=config.count("index_n_heads", most=MAX_HEADS),
        index_head_size=config.count("index_head_dim", most=MAX_HEAD_SIZE),
        selected_entries=config.count("index_topk", most=MAX_POSITION_TOKENS),
    )
    pools = _per_layer(config, config.spelling("compress_ratios", "layer_types"), layers, _POOL_TOKENS)
    return [
        indexed if tokens == _INDEXED_POOL_TOKENS else structs.replace(recent, pool_tokens=tokens) for tokens in pools
    ]


# Recurrent layers


def _linear_attention(config: Config) -> LinearAttention:
    kda = config.section("linear_attn_config")
    if not kda.values and not config.get("linear_num_heads"):
        if not config.get("linear_num_key_heads"):
            raise config.with_values({"layer_types": ["linear_attention"]}).not_modelled("layer_types")
        return LinearAttention(
            key_heads=config.count("linear_num_key_heads", most=MAX_HEADS),
            key_size=config.count("linear_key_head_dim", most=MAX_HEAD_SIZE),
            value_heads=config.count("linear_num_value_heads", most=MAX_HEADS),
            value_size=config.count("linear_value_head_dim", most=MAX_HEAD_SIZE),
            conv_tokens=config.count("linear_conv_kernel_dim", most=1_024),
            state_value_bytes=4 if config.text("mamba_ssm_dtype") == "float32" else 2,
        )
    names = {"linear_num_heads": "num_heads", "linear_head_dim": "head_dim"}
    names["linear_conv_kernel_dim"] = "short_conv_kernel_size"
    config = config.with_values({flat: kda.get(nested) for flat, nested in names.items()})
    heads, size = config.count("linear_num_heads", most=MAX_HEADS), config.count("linear_head_dim", most=MAX_HEAD_SIZE)
    gate_rank = 0 if kda.flag("use_full_rank_gate") else size
    kda.spelling("kda_layers", "full_attn_layers")
    kda.check_all_read()
    return LinearAttention(
        key_heads=heads,
        key_size=size,
        value_heads=heads,
        value_size=size,
        conv_tokens=config.count("linear_conv_kernel_dim", most=1_024),
        state_value_bytes=4,
        decay_rank=size,
        gate_rank=gate_rank,
    )


def _state_space(config: Config) -> StateSpace:
    return StateSpace(
        heads=config.count("mamba_num_heads", most=MAX_HEADS),
        head_size=config.count("mamba_head_dim", most=MAX_HEAD_SIZE),
        state_size=config.count("ssm_state_size", "mamba_state_dim", most=MAX_HEAD_SIZE),
        head_groups=config.count("mamba_n_groups", "n_groups", "mamba_num_groups", most=MAX_HEADS),
        conv_tokens=config.count("mamba_d_conv", "conv_kernel", most=1_024),
        state_value_bytes=4 if config.text("mamba_ssm_cache_dtype") in ("", "float32") else 2,
    )


# MLPs


def _mlp_layers(config: Config, layers: int) -> list[LayerGroup]:
    has_experts = _has_experts(config, layers)
    config.spelling(*_SIZES_OF_EITHER_MLP)
    count = config.get(*_EXPERT_COUNTS)
    # A config that routes tokens but states no number of experts has left it out by mistake.
    is_routed = config.get("num_experts_per_tok") if count is None else count
    experts = _experts(config) if is_routed else None
    # Gemma widens the MLP of the blocks that make no KV.
    wide_layers = config.flag("use_double_wide_mlp") * config.count_or_zero("num_kv_shared_layers", most=layers)
    return [
        experts if experts and has_experts[layer] else _mlp(config, widening=1 + (layer >= layers - wide_layers))
        for layer in range(layers)
    ]


def _has_experts(config: Config, layers: int) -> list[bool]:
    """Returns whether each layer has experts, if the model has any, from the first field that says."""
    first = config.count_or_zero("first_k_dense_replace", most=MAX_LAYERS)
    dense, listed = config.items("mlp_only_layers"), config.get("moe_layers_enum", "moe_layers")
    key = config.spelling("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "moe_every_n_layer")
    if config.get("mlp_layer_types"):
        return [kind == "experts" for kind in _per_layer(config, "mlp_layer_types", layers, _MLP_TYPES)]
    if listed:
        numbers = str(listed).strip("[]").replace(" ", "").split(",")
        return [str(layer) in numbers for layer in range(layers)]
    if isinstance(config.get(key), list):
        return _switches(config, key, layers)
    period = config.count(key, most=layers, default=1)
    # DeepSeek starts each period with its layer of experts, and the others end with it.
    phase = 0 if key == "moe_layer_freq" else period - 1
    return [layer >= first and layer % period == phase and layer not in dense for layer in range(layers)]


def _mlp(config: Config, widening: int = 1) -> Mlp:
    width = config.count("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    return Mlp(width=widening * width, is_gated=_is_gated(config))


def _experts(config: Config) -> Experts:
    count = config.count(*_EXPERT_COUNTS, most=1 << 16)
    width = config.count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared_count = config.count_or_zero("n_shared_experts", "num_shared_experts", most=count)
    shared_width = config.count_or_zero(
        "shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"
    )
    each_shared_width = config.count("moe_shared_expert_intermediate_size", default=width)
    if config.flag("enable_moe_block"):
        # Gemma's experts run beside its dense MLP, which is thus a shared expert.
        shared_width = config.count("intermediate_size")
    per_token_keys = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
    return Experts(
        count=count,
        per_token=config.count(*per_token_keys, most=count),
        width=width,
        shared_width=shared_width or shared_count * each_shared_width,
        is_gated=_is_gated(config),
        latent_size=config.count_or_zero("moe_latent_size", "routed_expert_hidden_size"),
    )


def _is_gated(config: Config) -> bool:
    """No field says so, but some activations always come with a gate, and Nemotron's squared ReLU never does."""
    if config.text("mlp_hidden_act") == "relu2":
        return False
    key = config.spelling("mlp_hidden_act", "hidden_activation", "hidden_act")
    if config.text(key) not in _GATED_ACTIVATIONS:
        raise config.not_modelled(key)
    return True
