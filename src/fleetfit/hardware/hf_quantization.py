"""Reads how a Hugging Face checkpoint is quantised: the format of its weights, and the parts that it leaves out."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from fleetfit.errors import InputError
from fleetfit.hardware.hf_config import Config
from fleetfit.hardware.model import Model
from fleetfit.hardware.quantization import FORMAT_ALIASES, WEIGHT_FORMATS, WHOLE_ROW, WeightFormat

# NVIDIA's ModelOpt writes the format to this file, beside config.json.
QUANT_CONFIG_FILE = "hf_quant_config.json"

_PARTLY_QUANTIZED = "layers that are only partly quantised"
# Each method has its own key for the list of modules that it leaves unquantised.
_SKIP_LISTS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
# These modules are never counted as quantised, are too small to matter, or are not loaded.
_IRRELEVANT_MODULES = re.compile(
    r"lm_head|embed|norm|router|bias|vision|visual|projector|mtp|conv1d|in_proj_(a|b|ba)$|weights_proj|gate[$*]?$"
)
# A module belongs to the first of these parts whose pattern is in its name.
_PART_PATTERNS = {
    "shared_expert": "shared_expert",
    "experts": "experts",
    "linear_attention": "linear_attn",
    "attention": "attn|[qkvo]_proj",
    "mlp": "mlp|feed_forward",
}


def with_stored_quantization(model: Model, config: Config) -> Model:
    """Applies the config's `quantization_config`, or else the hf_quant_config.json beside it."""
    holder = config.decoder if config.decoder.get("quantization_config") else config
    scheme = holder.section("quantization_config")
    method = scheme.text("quant_method")
    if not scheme.values:
        path = config.path.with_name(QUANT_CONFIG_FILE)
        if not path.is_file():
            return model
        scheme, method = Config.read(path), "modelopt"
    if method == "modelopt" and scheme.get("quantization"):
        scheme = scheme.section("quantization")
    return replace(
        model,
        weight_format=_weight_format(scheme, method),
        unquantized_parts=_unquantized_parts(scheme, model),
        fp8_kv_cache=_has_fp8_cache(scheme),
    )


def _weight_format(scheme: Config, method: str) -> WeightFormat:
    if not method:
        raise scheme.error("quant_method", "the format of the weights, such as fp8")
    if method == "modelopt":
        if not scheme.text("quant_algo"):
            raise scheme.error("quant_algo", "the format of the weights, such as FP8")
        return _named_format(scheme.text("quant_algo"), scheme)
    if method == "compressed-tensors":
        return _compressed_tensors_format(scheme)
    if method in ("gptq", "awq"):
        return _named_format(f"int{scheme.count('bits', most=64)}", scheme, weight_only=True)
    return _named_format(method, scheme)


def _compressed_tensors_format(scheme: Config) -> WeightFormat:
    groups = scheme.section("config_groups")
    if not groups.values:
        raise scheme.error("config_groups", "the groups of quantised weights")
    if scheme.section("sparsity_config").text("format") not in ("", "dense"):
        raise _not_modelled(scheme, "sparse weights")
    formats = set()
    for group in map(groups.section, groups.values):
        if group.items("targets") not in ([], ["Linear"]):
            raise _not_modelled(scheme, _PARTLY_QUANTIZED)
        weights = group.section("weights")
        spelling = _number_format(weights)
        if spelling == "fp4" and weights.get("group_size") == WEIGHT_FORMATS["mxfp4"].group_size:
            spelling = "mxfp4"
        formats.add(_named_format(spelling, weights, weight_only=not group.get("input_activations")))
    if len(formats) > 1:
        raise _not_modelled(scheme, "weights in mixed formats")
    return formats.pop()


def _named_format(spelling: str, spec: Config, *, weight_only: bool = False) -> WeightFormat:
    """Returns the format of this name, with the groups or blocks that `spec` gives it."""
    usual = WEIGHT_FORMATS.get(FORMAT_ALIASES.get(spelling, ""))
    if usual is None:
        raise _not_modelled(spec, f"{spelling} weights")
    is_by_row = spec.get("group_size") == -1 or (weight_only and spec.text("strategy") in ("channel", "tensor"))
    group_size = WHOLE_ROW if is_by_row else spec.count("group_size", most=WHOLE_ROW, default=usual.group_size)
    block_key = spec.spelling("weight_block_size", "block_structure")
    block_sizes = spec.items(block_key)
    if not all(type(size) is int and size > 0 for size in block_sizes):
        raise spec.error(block_key, "two sizes, such as [128, 128]")
    return replace(usual, group_size=group_size, block_size=max(block_sizes, default=1), weight_only=weight_only)


def _number_format(spec: Config) -> str:
    """Turns a type and a number of bits into a name such as "fp8"."""
    kind = spec.text("type") or "int"
    return f"{'fp' if kind == 'float' else kind}{spec.count('num_bits', most=64)}"


def _has_fp8_cache(scheme: Config) -> bool:
    if isinstance(scheme.get("kv_cache_scheme"), dict):
        cache = _number_format(scheme.section("kv_cache_scheme"))
    else:
        cache = scheme.text("kv_cache_scheme") or scheme.text("kv_cache_quant_algo")
    if cache not in ("", "none", "fp8"):
        raise _not_modelled(scheme, f"{cache} KV caches")
    return cache == "fp8"


def _unquantized_parts(scheme: Config, model: Model) -> tuple[str, ...]:
    """Returns the parts that the checkpoint leaves out. It must leave each out in every layer and every matrix."""
    modules = [str(module) for key in _SKIP_LISTS for module in scheme.items(key)]
    # GPTQ marks the modules that it leaves out with "-:".
    modules += [rule for rule in scheme.section("dynamic").values if rule.startswith("-:")]
    layers_with = Counter(experts=model.experts.layers if model.experts else 0)
    for group in model.groups:
        layers_with.update(dict.fromkeys(group.matrices(model.shard()), group.layers))

    # The modules are sorted by part, and then by layer. A name with no layer, under None, means every layer.
    skipped: dict[str, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        index = re.search(r"layers\\?\.(\d{1,6})", module)
        layer = int(index[1]) if index else None
        if _IRRELEVANT_MODULES.search(module) or (layer or 0) >= model.layers:
            continue
        part = next((part for part, pattern in _PART_PATTERNS.items() if re.search(pattern, module)), None)
        # In a layer with experts, the name of the MLP covers them too.
        if part is None or (part == "mlp" and not layers_with["mlp"]):
            raise _not_modelled(scheme, _PARTLY_QUANTIZED)
        skipped[part][layer].append(module)
    for part, by_layer in skipped.items():
        whole_layers = {layer for layer, names in by_layer.items() if _covers_every_matrix(names)}
        if None not in whole_layers and len(whole_layers) < layers_with[part]:
            raise _not_modelled(scheme, _PARTLY_QUANTIZED)
    return tuple(sorted(skipped))


def _covers_every_matrix(names: list[str]) -> bool:
    """Whether these name the module itself, or both its first and its last matrix."""
    if any("proj" not in name for name in names):
        return True
    text = " ".join(names)
    return bool(re.search(r"q_|q\||gate|in_proj", text) and re.search(r"o_proj|o\)|down|out_proj", text))


def _not_modelled(scheme: Config, what: str) -> InputError:
    return InputError(
        f"{scheme.path}: {what} are not modelled. Use a checkpoint in 16 bits or in one of {', '.join(WEIGHT_FORMATS)}."
    )
