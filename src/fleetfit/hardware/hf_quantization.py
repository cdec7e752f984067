"""Reads how a Hugging Face checkpoint is quantised."""

import re
from collections import defaultdict
from dataclasses import replace

from fleetfit.errors import InputError
from fleetfit.hardware.hf_config import JsonFields, read_json_fields
from fleetfit.hardware.model import Model
from fleetfit.hardware.quantization import FORMAT_ALIASES, WEIGHT_FORMATS, WHOLE_ROW

SIDE_FILE = "hf_quant_config.json"
_SKIP_LISTS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


def with_stored_quantization(model: Model, config: JsonFields) -> Model:
    """Apply the config's `quantization_config`, or else the hf_quant_config.json beside it."""
    scheme = config.section("quantization_config")
    method = scheme.text("quant_method")
    if not scheme.values:
        side_file = config.path.with_name(SIDE_FILE)
        if not side_file.is_file():
            return model
        scheme, method = read_json_fields(side_file), "modelopt"
    if method == "modelopt":
        scheme = scheme.section("quantization") if scheme.get("quantization") else scheme
        if not scheme.text("quant_algo"):
            raise scheme.error("quant_algo", "the format of the weights, such as FP8")
        model = _with_format(model, scheme.text("quant_algo"), scheme)
    elif method == "compressed-tensors":
        model = _with_compressed_tensors(model, scheme)
    elif method in ("gptq", "awq"):
        model = _with_format(model, f"int{scheme.count('bits', 64)}", scheme, weight_only=True)
    elif method:
        model = _with_format(model, method, scheme)
    else:
        raise scheme.error("quant_method", "the format of the weights, such as fp8")

    skipped = [str(module) for field in _SKIP_LISTS for module in scheme.items(field)]
    # GPTQ marks the modules that it leaves out with "-:".
    skipped += [rule for rule in scheme.section("dynamic").values if rule.startswith("-:")]
    parts = skipped_parts(model, skipped)
    if parts is None:
        raise _not_modelled(scheme, "layers that are only partly quantised")
    return replace(model, unquantized_parts=parts, fp8_kv_cache=_has_fp8_cache(scheme))


def _with_format(model: Model, spelling: str, spec: JsonFields, *, weight_only: bool = False) -> Model:
    name = FORMAT_ALIASES.get(spelling, "")
    if name not in WEIGHT_FORMATS:
        raise _not_modelled(spec, f"{spelling} weights")
    usual_group = WEIGHT_FORMATS[name].group_size
    is_by_row = spec.get("group_size") == -1 or (weight_only and spec.text("strategy") in ("channel", "tensor"))
    group = WHOLE_ROW if is_by_row else spec.count("group_size", WHOLE_ROW, usual_group)
    return replace(
        model,
        quantization=name,
        quantization_group=None if group == usual_group else group,
        quantization_block=_block_columns(spec, spec.first_given("weight_block_size", "block_structure")),
        weight_only=weight_only,
    )


def _not_modelled(scheme: JsonFields, what: str) -> InputError:
    return InputError(
        f"{scheme.path}: {what} are not modelled. Use a checkpoint in 16 bits or in one of {', '.join(WEIGHT_FORMATS)}."
    )


def _number_format(spec: JsonFields) -> str:
    kind = spec.text("type") or "int"
    return f"{'fp' if kind == 'float' else kind}{spec.count('num_bits', 64)}"


def _with_compressed_tensors(model: Model, scheme: JsonFields) -> Model:
    groups = scheme.section("config_groups")
    if not groups.values:
        raise scheme.error("config_groups", "the groups of quantised weights")
    if scheme.section("sparsity_config").text("format") not in ("", "dense"):
        raise _not_modelled(scheme, "sparse weights")
    variants = set()
    for group in map(groups.section, groups.values):
        if group.items("targets") not in ([], ["Linear"]):
            raise _not_modelled(scheme, "layers that are only partly quantised")
        weights = group.section("weights")
        spelling = _number_format(weights)
        if spelling == "fp4" and weights.get("group_size") == WEIGHT_FORMATS["mxfp4"].group_size:
            spelling = "mxfp4"
        variants.add(_with_format(model, spelling, weights, weight_only=not group.get("input_activations")))
    if len(variants) > 1:
        raise _not_modelled(scheme, "weights in mixed formats")
    return variants.pop()


def _block_columns(scheme: JsonFields, field: str) -> int:
    sizes = scheme.items(field)
    if not all(type(size) is int and size > 0 for size in sizes):
        raise scheme.error(field, "two sizes, such as [128, 128]")
    return int(max(sizes, default=1))


def _has_fp8_cache(scheme: JsonFields) -> bool:
    if isinstance(scheme.get("kv_cache_scheme"), dict):
        cache = _number_format(scheme.section("kv_cache_scheme"))
    else:
        cache = scheme.text("kv_cache_scheme") or scheme.text("kv_cache_quant_algo")
    if cache not in ("", "none", "fp8"):
        raise _not_modelled(scheme, f"{cache} KV caches")
    return cache == "fp8"


# Never counted as quantised, too small to matter, or not loaded.
_IRRELEVANT = re.compile(
    r"lm_head|embed|norm|router|bias|vision|visual|projector|mtp|conv1d|in_proj_(a|b|ba)$|weights_proj|gate[$*]?$"
)
# The first match names the part.
_PARTS = {
    "shared_expert": "shared_expert",
    "experts": "experts",
    "linear_attention": "linear_attn",
    "attention": "attn|[qkvo]_proj",
    "mlp": "mlp|feed_forward",
}


def skipped_parts(model: Model, modules: list[str]) -> tuple[str, ...] | None:
    """None if the list leaves some part quantised only in some layers or matrices, or names what we do not know."""
    expert_layers = model.layers - model.dense_mlp_layers
    layers_with = {
        "shared_expert": expert_layers,
        "experts": expert_layers,
        "linear_attention": model.layers - model.attention_layers,
        "attention": model.attention_layers,
        "mlp": model.dense_mlp_layers,
    }
    # By part, then by layer; None is every layer.
    named: dict[str, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        index = re.search(r"layers\\?\.(\d{1,6})", module)
        layer = int(index[1]) if index else None
        if _IRRELEVANT.search(module) or (layer or 0) >= model.layers:
            continue
        part = next((part for part, pattern in _PARTS.items() if re.search(pattern, module)), None)
        # In a layer with experts, the name of the MLP covers them too.
        if part is None or (part == "mlp" and not model.dense_mlp_layers):
            return None
        named[part][layer].append(module)
    for part, by_layer in named.items():
        whole = {layer for layer, names in by_layer.items() if _covers_every_matrix(names)}
        if None not in whole and len(whole) < layers_with[part]:
            return None
    return tuple(sorted(named))


def _covers_every_matrix(names: list[str]) -> bool:
    """The module itself is named, or both its first and its last matrix."""
    if any("proj" not in name for name in names):
        return True
    text = " ".join(names)
    return bool(re.search(r"q_|q\||gate|in_proj", text) and re.search(r"o_proj|o\)|down|out_proj", text))
