"""Reads how a Hugging Face checkpoint is quantised: the format of each matrix, summed over each part of the model.

Every quantiser's config comes down to a list of rules, each of which gives some modules a format or leaves them out.
The first rule that names a matrix decides.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from fleetfit.errors import InputError
from fleetfit.hardware.hf_fields import QUANT_CONFIG_FILE, Config
from fleetfit.hardware.layers import (
    Attention,
    Block,
    CompressedAttention,
    Experts,
    LatentAttention,
    LayerGroup,
    LinearAttention,
    Mlp,
    Shard,
)
from fleetfit.hardware.model import (
    FORMAT_ALIASES,
    SELDOM_QUANTIZED_PARTS,
    WEIGHT_FORMATS,
    WHOLE_ROW,
    Model,
    Portion,
    WeightFormat,
)
from fleetfit.hardware.servers import parse_release

# Each method has its own key for the list of modules that it leaves unquantised.
_SKIP_LISTS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
# Checkpoints put one of these before "layers.0".
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone)\.)+")
# A module of a block must be one of these, or else a rule for it could be for weights that we count.
_KNOWN_MODULE = re.compile(
    r"attn|attention|mixer|mlp|ffn|feed_forward|moe|expert|router|gate|norm|proj|hc|scal|head|emb"
)
# Some configs name every expert. Once they are found to be alike, the first stands for all.
_LATER_EXPERT = re.compile(r"experts\.[1-9]")
# This is an expert's number in a name, or a regular expression for some of the numbers.
_EXPERT_NUMBER = re.compile(r"(?<!shared_)experts\\?\.((?:\(\?:|[(\[])*\d.*?)(?=\\?\.|$)")
# These values of a field came to vLLM after its quantiser did.
_VALUES_SINCE = {"mixed_precision": "0.17", "w4a16_nvfp4": "0.21"}


class _Rule(NamedTuple):
    # A module's name, a pattern with wildcards, or a regular expression after "re:".
    modules: str
    weight_format: WeightFormat | None


class _Matrix(NamedTuple):
    part: str
    # Its size, relative to the other matrices of its part in the layer.
    size: float
    # The names that checkpoints give it within a block.
    names: tuple[str, ...]


class _Scheme:
    """A checkpoint's rules, and the format of what they do not name."""

    def __init__(self, rules: Iterable[_Rule], default: WeightFormat | None, *, is_exact: bool = False) -> None:
        self.rules = [rule for rule in rules if not _LATER_EXPERT.search(rule.modules)]
        self.default = default
        # If the checkpoint lists what it quantised, the default is only for the modules that these rules name.
        self.listed: _Scheme | None = None
        # Unless it is exact, a plain name also means all that is inside that module, and may leave out its start.
        self.is_exact = is_exact
        # These hold each rule's position. A pattern also has the text that any name which it matches starts with.
        self._plain: dict[str, int] = {}
        self._patterns: list[tuple[int, str, re.Pattern[str]]] = []
        for position, rule in enumerate(self.rules):
            modules = _ROOT.sub("", rule.modules)
            if modules.startswith("re:"):
                self._patterns.append((position, "", re.compile(modules.removeprefix("re:"))))
            elif "*" in modules:
                self._patterns.append((position, modules.partition("*")[0], re.compile(fnmatch.translate(modules))))
            else:
                self._plain.setdefault(modules.removesuffix(".weight").strip("."), position)

    def format_of(self, block: str, names: tuple[str, ...], *, is_named_only: bool = False) -> WeightFormat | None:
        """Returns the format of the matrix that goes by these names in the block whose name starts like `block`."""
        full_names = spans = [block + name for name in names]
        if not self.is_exact:
            parents, inner = _spans(names)
            spans = [block.rstrip("."), *(block + parent for parent in parents), *inner]
        first = min((self._plain[span] for span in self._plain.keys() & spans), default=len(self.rules))
        for position, start, pattern in self._patterns:
            if position < first and (start.startswith(block) or block.startswith(start)):
                roots = [""] if start else _ROOTS
                if any(any(map(pattern.match, map(root.__add__, full_names))) for root in roots):
                    first = position
        if first < len(self.rules):
            return self.rules[first].weight_format
        if is_named_only or (self.listed and not self.listed.format_of(block, names)):
            return None
        return self.default


@cache
def _spans(names: tuple[str, ...]) -> tuple[set[str], set[str]]:
    """Returns the runs of words that these dotted names start with, and all of their runs of words."""
    starts = [words[:end] for words in (name.split(".") for name in names) for end in range(1, len(words) + 1)]
    return set(map(".".join, starts)), {".".join(words[first:]) for words in starts for first in range(len(words))}


def with_stored_quantization(model: Model, blocks: list[Block], config: Config) -> Model:
    """Applies the config's `quantization_config`, or else the hf_quant_config.json beside it."""
    spec, method = _find_spec(config)
    if not spec.values:
        return model
    try:
        if model.experts:
            _check_experts_are_alike(spec, model.experts.count)
        scheme = _read_scheme(spec, method, config.decoder, has_experts=model.experts is not None)
    except re.error as error:
        raise InputError(f"{spec.path}: {error.pattern!r} is no regular expression ({error}). Mend it.") from None
    _check_modules_are_known(scheme, spec)
    # Gemma's dense MLP keeps its own name where it serves as a shared expert.
    is_mlp_shared = config.decoder.flag("enable_moe_block")
    shard = model.shard()
    numbered = {f"layers.{number}.": block for number, block in enumerate(blocks)}
    weights = _weights_by_format(scheme, numbered, shard, is_mlp_shared=is_mlp_shared)
    if not model.tied_embeddings:
        head_format = scheme.format_of("", ("lm_head",), is_named_only=True)
        weights["output_head"][head_format] += model.output_head_parameters(shard)
    totals = sum(weights.values(), Counter[WeightFormat | None]())
    main = next((stored for stored, _ in totals.most_common() if stored), None)
    if main is None:
        raise InputError(
            f"{spec.path}: {spec.prefix.rstrip('.') or 'it'} names none of the model's matrices in a way that is "
            "understood. Use another checkpoint of the model, or its 16-bit config with --quantization."
        )
    usual = {part: None if part in SELDOM_QUANTIZED_PARTS else main for part in weights}
    others = {part: weights[part] for part in sorted(weights) if set(weights[part]) != {usual[part]}}
    return replace(
        model,
        weight_format=main,
        unquantized_parts=tuple(part for part, counts in others.items() if set(counts) == {None}),
        portions=tuple(
            Portion(part, stored, round(count / counts.total(), 6))
            for part, counts in others.items()
            for stored, count in counts.items()
            if set(counts) != {None}
        ),
        unquantized_mtp=_leaves_out_mtp(scheme, model, len(blocks)),
        fp8_kv_cache=model.fp8_kv_cache or _has_fp8_cache(spec),
        vllm_since=max([model.vllm_since, *_needed_releases(spec)], key=parse_release),
    )


def _find_spec(config: Config) -> tuple[Config, str]:
    """Returns the quantiser's fields, which are empty if there are none, and its name."""
    keys = ("quantization_config", "compression_config")
    spec = (config.decoder if config.decoder.get(*keys) else config).section(*keys)
    method = spec.text("quant_method")
    if method.startswith("modelopt") or (not method and spec.get("quant_algo", "quantization")):
        method = "modelopt"
    lacks_layers = spec.text("quant_algo") == "mixed_precision" and not spec.get("quantized_layers")
    if (not spec.values or lacks_layers) and (path := config.path.with_name(QUANT_CONFIG_FILE)).is_file():
        spec, method = Config.read(path), "modelopt"
    return spec.section("quantization") if method == "modelopt" and spec.get("quantization") else spec, method


def _weights_by_format(
    scheme: _Scheme, blocks: dict[str, Block], shard: Shard, *, is_mlp_shared: bool = False
) -> dict[str, Counter[WeightFormat | None]]:
    """Counts each part's weights in each format. Each block is under the start of its modules' names."""
    weights: dict[str, Counter[WeightFormat | None]] = defaultdict(Counter)
    for start, block in blocks.items():
        for layer in block:
            parameters = layer.matrices(shard)
            if isinstance(layer, Experts):
                parameters["experts"] = layer.count * layer.expert_parameters(shard)
            matrices = [each for each in _matrices(layer, shard, is_mlp_shared) if parameters.get(each.part)]
            for part, size, names in matrices:
                stored = scheme.format_of(start, names, is_named_only=part in SELDOM_QUANTIZED_PARTS)
                part_size = sum(each.size for each in matrices if each.part == part)
                weights[part][stored] += max(1, round(parameters[part] * size / part_size))
    return weights


def _leaves_out_mtp(scheme: _Scheme, model: Model, numbered_blocks: int) -> bool:
    """Whether most MTP weights are unquantised. Checkpoints number them after the other blocks, or put them apart."""
    if model.mtp is None:
        return False
    shares = []
    for start in (f"layers.{numbered_blocks}.", "mtp.0.", "mtp.layers.0.", "mtp.layers.1."):
        block = {start: model.mtp.groups}
        if scheme.listed and not any(map(any, _weights_by_format(scheme.listed, block, model.shard()).values())):
            continue
        totals = sum(_weights_by_format(scheme, block, model.shard()).values(), Counter[Any]())
        shares.append(totals[None] / totals.total())
    # Where rules list what is left out, one of these names is enough. Where they list what is quantised, likewise.
    return not shares or (max(shares) if scheme.default else min(shares)) > 0.5


def _check_modules_are_known(scheme: _Scheme, spec: Config) -> None:
    for rule in scheme.rules:
        module = re.match(r"layers\.\d+\.(\w+)", _ROOT.sub("", rule.modules))
        if module and not _KNOWN_MODULE.search(module[1]):
            raise _not_modelled(spec, f"modules such as {rule.modules}")


def _check_experts_are_alike(spec: Config, count: int) -> None:
    """Servers fuse a layer's experts in the format of the first, so what is said of a later one must be said of all."""
    numbers: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for field, name, value in _module_names(spec.values, spec.prefix):
        if found := _EXPERT_NUMBER.search(name.replace("[0-9]", r"\d")):
            which, others = found[1].rstrip("*"), (found.string[: found.start()], found.string[found.end() :])
            named = [int(which)] if which.isdecimal() else [n for n in range(count) if re.fullmatch(which, str(n))]
            numbers[field, *others, repr(value)].update(number for number in named if number < count)
    for (field, start, *_), alike in numbers.items():
        if any(alike) and len(alike) < count:
            raise InputError(
                f"{spec.path}: {field} sets apart {len(alike)} of the {count} experts in {start}experts, and a layer "
                "whose experts differ in format is not modelled. Use another checkpoint of the model."
            )


def _module_names(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Yields each name in a list and each key about experts, after the field that has it and before its own value."""
    for key, value in values.items():
        if "experts" in key and "." in key:
            yield prefix.rstrip("."), key, value
        elif isinstance(value, dict):
            yield from _module_names(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield from ((prefix + key, name, None) for name in _flattened(value))


def _flattened(names: list[Any]) -> list[str]:
    return [str(name) for each in names for name in (each if isinstance(each, list) else [each])]


def _needed_releases(spec: Config) -> list[str]:
    algorithms = {each.text("quant_algo") for each in (spec, *_quantized_layers(spec).values())}
    releases = [since for name, since in _VALUES_SINCE.items() if name in algorithms]
    return [*releases, "0.22"] if spec.get("moe_quant_algo") else releases


# The names of matrices


def _matrices(layer: LayerGroup, shard: Shard, is_mlp_shared: bool) -> list[_Matrix]:
    """Lists a layer's large matrices. Its small ones are taken to be stored as these are."""

    def named(part: str, modules: str, sizes: dict[str, float]) -> list[_Matrix]:
        return [
            _Matrix(part, size, tuple(f"{module}.{name}" for module in modules.split() for name in names.split()))
            for names, size in sizes.items()
            if size
        ]

    if isinstance(layer, Attention):
        modules = "attn self_attn" if isinstance(layer, CompressedAttention) else "self_attn mixer"
        return named("attention", modules, _attention_sizes(layer, shard.hidden_size))
    if isinstance(layer, LinearAttention) and layer.decay_rank:
        sizes: dict[str, float] = {"q_proj": 1, "k_proj": 1, "v_proj": 1, "o_proj": 1, "g_proj": not layer.gate_rank}
        return named("linear_attention", "self_attn", sizes)
    if isinstance(layer, LinearAttention):
        inputs = 1 + 2 * layer.key_heads * layer.key_size / (layer.value_heads * layer.value_size)
        sizes = {"in_proj_qkv in_proj_qkvz": inputs, "in_proj_z in_proj_qkvz": 1, "out_proj": 1}
        return named("linear_attention", "linear_attn", sizes)
    if not isinstance(layer, Mlp | Experts):
        return named("linear_attention", "mixer", {"in_proj": 2.25, "out_proj": 1})
    sizes = {"gate_proj gate_up_proj w1": layer.is_gated, "up_proj gate_up_proj w3": 1, "down_proj w2": 1}
    if isinstance(layer, Mlp):
        return named("mlp", "mlp feed_forward mixer", sizes)
    usual_parents = ["mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "mixer.", "moe."]
    parents = ["", "moe."] if is_mlp_shared else usual_parents
    routed = [f"{parent}experts" for parent in parents]
    shared = "mlp" if is_mlp_shared else " ".join(f"{p}shared_expert {p}shared_experts" for p in parents)
    latent = {"fc1_latent_proj routed_expert_down_proj": 1.0, "fc2_latent_proj routed_expert_up_proj": 1.0}
    # Experts are named one by one, or stacked in one tensor, or by the module that holds them.
    experts = named("experts", " ".join(["moe", *routed, *(f"{module}.0" for module in routed)]), sizes)
    return [
        *(matrix._replace(names=(*matrix.names, *routed, "moe")) for matrix in experts),
        *named("shared_expert", f"{shared} share_expert", sizes),
        *named("latent", "mixer block_sparse_moe mlp", latent),
    ]


def _attention_sizes(layer: Attention, hidden_size: int) -> dict[str, float]:
    heads = layer.heads
    if isinstance(layer, CompressedAttention):
        return {
            "wq_a q_a_proj": hidden_size * layer.query_rank,
            "wkv kv_proj": hidden_size * layer.head_size,
            "wq_b q_b_proj": layer.query_rank * heads * layer.head_size,
            "wo_a o_a_proj": heads * layer.head_size * layer.output_rank,
            "wo_b o_b_proj": layer.output_groups * layer.output_rank * hidden_size,
        }
    if isinstance(layer, LatentAttention):
        return {
            "q_a_proj fused_qkv_a_proj": hidden_size * layer.query_rank,
            "kv_a_proj_with_mqa fused_qkv_a_proj": hidden_size * (layer.kv_rank + layer.rope_size),
            "q_b_proj q_proj": (layer.query_rank or hidden_size) * heads * (layer.head_size + layer.rope_size),
            "kv_b_proj": layer.kv_rank * heads * (layer.head_size + layer.value_size),
            "o_proj": heads * layer.value_size * hidden_size,
            "g_proj": layer.has_output_gate * heads * layer.value_size * hidden_size,
        }
    kv_heads = 0 if layer.shares_kv else layer.kv_heads
    queries = heads * (1 + layer.has_output_gate)
    return {"q_proj qkv_proj": queries, "k_proj qkv_proj": kv_heads, "v_proj qkv_proj": kv_heads, "o_proj": heads}


# Each quantiser's rules


def _read_scheme(spec: Config, method: str, decoder: Config, *, has_experts: bool) -> _Scheme:
    if not method:
        raise spec.error("quant_method", "the format of the weights, such as fp8")
    # Where ModelOpt has converted the experts of an FP8 checkpoint, its own list names what stays in FP8.
    lists = [key for key in _SKIP_LISTS if key != "ignore" or not spec.get("moe_quant_algo")]
    skipped = [_Rule(str(module), None) for key in lists for module in spec.items(key)]
    if method == "modelopt":
        return _modelopt_scheme(spec, skipped)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors_scheme(spec, skipped, has_experts=has_experts)
    if method == "quark":
        layers = spec.section("layer_quant_config")
        rules = [_Rule(name, _quark_format(layers.section(name))) for name in layers.values]
        return _Scheme([*skipped, *rules], _quark_format(spec.section("global_quant_config")), is_exact=True)
    if FORMAT_ALIASES.get(method) == "int4" or method in ("auto-round", "auto_round", "moe_wna16"):
        return _integer_scheme(spec, skipped, has_experts=has_experts)
    if method in ("mxfp4", "gpt_oss_mxfp4") and has_experts:
        return _Scheme([*skipped, _Rule("experts", WEIGHT_FORMATS["mxfp4"])], None)
    # An FP8 checkpoint may keep its routed experts in four bits.
    experts = spec.text("store_dtype", "expert_dtype") or decoder.text("expert_dtype")
    if method == "w4afp8":
        experts, spec = "int4", spec.with_defaults({"weight_block_size": [128, 128]})
    default = _named_format("fp8" if method in ("w4afp8", "deepseek_v4_fp8") else method, spec)
    experts = spec.text("moe_quant_algo") or {"fp4": "mxfp4", "fp8": ""}.get(experts, experts)
    rules = [_Rule("experts", _named_format(experts, replace(spec, values={})))] if experts else []
    return _Scheme([*skipped, *rules], default)


def _modelopt_scheme(spec: Config, skipped: list[_Rule]) -> _Scheme:
    if (algorithm := spec.text("quant_algo")) in ("", "mixed_precision"):
        if layers := _quantized_layers(spec):
            return _Scheme([*skipped, *(_Rule(name, _modelopt_format(own)) for name, own in layers.items())], None)
        if spec.get("config_groups"):
            return _Scheme(*_grouped_rules(spec, skipped))
        if algorithm:
            raise spec.error("quantized_layers", "the format of each quantised module")
    return _Scheme(skipped, _modelopt_format(spec))


def _quantized_layers(spec: Config) -> dict[str, Config]:
    layers = spec.section("quantized_layers")
    return {name: layers.section(name) for name in layers.values if not _LATER_EXPERT.search(name)}


def _modelopt_format(spec: Config) -> WeightFormat:
    """A name such as W4A8_MXFP4_FP8 may give the bits of weights and activations, and gives the weights' type first."""
    algorithm = spec.text("quant_algo")
    if not algorithm:
        raise spec.error("quant_algo", "the format of the weights, such as FP8")
    kind = re.search(r"(?:nv|mx)?fp[48]|int[48]", algorithm)
    name = kind[0] if kind else "int4" if algorithm.startswith("w4a") else algorithm
    if algorithm in ("fp8_pb_wo", "fp8_block_scales"):
        return replace(WEIGHT_FORMATS["fp8"], block_size=128)
    stored = _named_format(name, spec, weight_only="a16" in algorithm or algorithm.endswith("_wo"))
    # ModelOpt states a group size even for formats that have no groups.
    return stored if stored.scale_bits or stored.weight_only else WEIGHT_FORMATS[stored.name]


def _compressed_tensors_scheme(spec: Config, skipped: list[_Rule], *, has_experts: bool) -> _Scheme:
    if not spec.get("config_groups"):
        raise spec.error("config_groups", "the groups of quantised weights")
    if spec.section("sparsity_config").text("format") not in ("", "dense"):
        raise _not_modelled(spec, "sparse weights")
    rules, default = _grouped_rules(spec, skipped)
    if has_experts and default and default.name == "mxfp4":
        # Servers quantise the activations of MXFP4 experts as they run, whatever the checkpoint says.
        default = WEIGHT_FORMATS["mxfp4"]
    return _Scheme(rules, default, is_exact=True)


def _grouped_rules(spec: Config, skipped: list[_Rule]) -> tuple[list[_Rule], WeightFormat | None]:
    """Returns the rules of `config_groups`, and the format of the group that is for every matrix."""
    groups, rules, default = spec.section("config_groups"), list(skipped), None
    for group in map(groups.section, groups.values):
        if not group.get("weights"):
            continue
        weights = group.section("weights")
        stored = _named_format(_number_format(weights), weights, weight_only=not group.get("input_activations"))
        targets = [str(target) for target in group.items("targets") or ["Linear"]]
        default = default or (stored if "Linear" in targets else None)
        # A target is a module's name or its class.
        rules += [_Rule("*.experts*" if re.fullmatch(r"\w*(MoE|Experts)", each) else each, stored) for each in targets]
    return rules, default


def _quark_format(spec: Config) -> WeightFormat | None:
    """Weights that are quantised in two stages are stored in the narrower type."""
    stages = spec.items("weight") if isinstance(spec.get("weight"), list) else [spec.get("weight")]
    formats = []
    for stage in stages:
        weight = replace(spec, values={"weight": stage}).section("weight")
        dtype = weight.text("dtype").removeprefix("u").partition("_")[0]
        if dtype not in ("", "bfloat16", "float16"):
            by_row = {"group_size": -1} if dtype.startswith("int") else {}
            weight = weight.with_defaults(by_row | {"block_structure": weight.get("block_size")})
            formats.append(_named_format(dtype, weight, weight_only=not spec.get("input_tensors")))
    return min(formats, key=lambda stored: stored.bits, default=None)


def _integer_scheme(spec: Config, skipped: list[_Rule], *, has_experts: bool) -> _Scheme:
    """Reads AWQ, GPTQ and AutoRound. The last two may give some modules other bits."""

    def integer_format(own: Config) -> WeightFormat | None:
        own = own.with_defaults(spec.values | {"group_size": spec.get("group_size", "q_group_size")})
        bits = own.count("bits", "w_bit", most=64)
        if bits >= 16:
            return None
        if not (own.text("data_type") or "int").startswith("int"):
            raise _not_modelled(own, f"{own.text('data_type')} weights")
        return _named_format(f"int{bits}", own, weight_only=True)

    default, dynamic, extra = integer_format(spec), spec.section("dynamic"), spec.section("extra_config")
    rules = [*skipped, *([_Rule("lm_head", default)] if spec.get("lm_head") is True else [])]
    for name in dynamic.values:
        stored = None if name.startswith("-:") else integer_format(dynamic.section(name))
        rules.append(_Rule("re:" + re.sub(r"^[+-]:", "", name), stored))
    rules += [
        _Rule(f"re:{name}" if "*" in name else name, integer_format(extra.section(name))) for name in extra.values
    ]
    scheme = _Scheme(rules, default)
    if listed := _listed_modules(spec, has_experts=has_experts):
        scheme.listed = _Scheme([_Rule(name, default) for name in listed], None)
    return scheme


def _listed_modules(spec: Config, *, has_experts: bool) -> list[str]:
    """GPTQ may list the modules that it quantised in each block, and AutoRound the blocks."""
    if modules := _flattened(spec.items("modules_in_block_to_quantize")):
        # By such a list the experts are in 16 bits, but vLLM loads them as if they were quantised.
        omits_experts = has_experts and not any(re.search(r"\bexperts(?:$|\.\w)", name) for name in modules)
        if omits_experts or any(not name.startswith("-:") for name in spec.section("dynamic").values):
            raise spec.not_modelled("modules_in_block_to_quantize")
        return modules
    key = spec.spelling("block_name_to_quantize", "to_quant_block_names")
    blocks = spec.get(key).split(",") if isinstance(spec.get(key), str) else _flattened(spec.items(key))
    return [f"{block.strip(' .')}.*" for block in blocks if block]


# Formats


def _named_format(spelling: str, spec: Config, *, weight_only: bool = False) -> WeightFormat:
    """Returns the format of this name, with the groups or blocks that `spec` gives it."""
    # Floats in groups of 32 are the microscaling formats.
    if spelling in ("fp4", "fp8") and spec.get("group_size") == WEIGHT_FORMATS["mxfp4"].group_size:
        spelling = f"mx{spelling}"
    usual = WEIGHT_FORMATS.get(FORMAT_ALIASES.get(spelling, ""))
    if usual is None:
        raise _not_modelled(spec, f"{spelling} weights")
    if usual.name == "mxfp8":
        return replace(usual, weight_only=weight_only)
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


def _has_fp8_cache(spec: Config) -> bool:
    if isinstance(spec.get("kv_cache_scheme"), dict):
        cache = _number_format(spec.section("kv_cache_scheme"))
    else:
        cache = spec.text("kv_cache_scheme") or spec.text("kv_cache_quant_algo")
    if cache not in ("", "none", "fp8"):
        raise _not_modelled(spec, f"{cache} KV caches")
    return cache == "fp8"


def _not_modelled(spec: Config, what: str) -> InputError:
    where = f" in {spec.prefix.rstrip('.')}" if spec.prefix else ""
    formats = ", ".join(WEIGHT_FORMATS)
    return InputError(f"{spec.path}: {what}{where} are not modelled. Use a checkpoint in 16 bits or in {formats}.")
