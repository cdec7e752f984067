import csv
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from paths import DATA

from fleetfit.errors import InputError
from fleetfit.hardware import load_model, model_loader, model_names
from fleetfit.hardware.layers import Experts, Mlp
from hardware.helpers import SHAPE

CONFIGS = DATA / "models"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are absent")

# As the makers state them, in the model's name or on its card.
PUBLISHED_BILLIONS = {
    "llama-2-70b": 69.0,
    "llama-3.1-8b": 8.03,
    "llama-3.1-70b": 70.6,
    "llama-3.1-405b": 406,
    "llama-3.2-1b": 1.24,
    "llama-3.2-3b": 3.21,
    "llama-3.3-70b": 70.6,
    "mistral-7b": 7.25,
    "qwen2.5-7b": 7.61,
    "qwen2.5-14b": 14.7,
    "qwen2.5-32b": 32.8,
    "qwen2.5-72b": 72.7,
    "qwen3-8b": 8.2,
    "qwen3-14b": 14.8,
    "qwen3-32b": 32.8,
    "llama-4-scout": 109,
    "qwen3-30b-a3b": 30.5,
    "qwen3-235b-a22b": 235,
    "qwen3-vl-8b": 8.77,
    "qwen3.5-27b": 27.3,  # 27.8 with the layer for speculative decoding
    "qwen3.5-397b-a17b": 397,
    "gpt-oss-20b": 20.9,
    "gpt-oss-120b": 116.8,
    "minimax-m2.5": 229,
    "deepseek-v3": 671,
    "deepseek-v3.2": 671,
    "kimi-k2.5": 1_026,
    "qwen3-coder-30b-a3b": 30.5,
    "qwen3-coder-480b-a35b": 480,
    "qwen3-coder-next": 80,
    "qwen3.5-122b-a10b": 122,
    "qwen3.6-27b": 27.3,
    "qwen3.6-35b-a3b": 35,
    "glm-4.5-air": 106,
    "glm-4.6": 355,
    "glm-5": 744,
    "deepseek-v4-flash": 284,
    "deepseek-v4-pro": 1_600,
    "kimi-k3": 2_800,
    "minimax-m3": 428,
    "gemma-4-26b-a4b": 25.75,  # 25.2, and 0.55 for the image encoder
    "gemma-4-31b": 31.25,  # 30.7, and likewise
    "nemotron-3-nano": 31.6,
    "nemotron-3-super": 120,
}


@pytest.fixture
def load_with(tmp_path):
    def load(**changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPE | changes))
        return load_model(str(tmp_path))

    return load


def sliding_layers(model):
    return sum(group.layers for group in model.attention if group.window_tokens)


def compressed(kind, bits, activations=True):
    spec = {"type": kind, "num_bits": bits}
    group = {"weights": spec, "input_activations": spec if activations else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}, "ignore": ["lm_head"]}


@pytest.mark.parametrize("name", model_names())
def test_catalogue_has_the_published_parameter_counts(name):
    # Makers round a size in trillions to two digits.
    error = 0.02 if PUBLISHED_BILLIONS[name] > 1_500 else 0.01
    assert load_model(name).parameters == pytest.approx(PUBLISHED_BILLIONS[name] * 1e9, rel=error)


@pytest.mark.parametrize("name", model_names())
def test_every_block_has_one_layer_of_attention_and_one_of_mlp(name):
    model = load_model(name)
    mlp_layers = sum(group.layers for group in model.groups if isinstance(group, Mlp | Experts))
    assert model.growing_layers + model.local_layers == model.layers
    # Nemotron has no MLP between a Mamba layer and the attention that follows it.
    assert mlp_layers == model.layers - (model.growing_layers if name.startswith("nemotron") else 0)


def test_names_ignore_case_and_a_hub_id_is_served_as_given():
    assert load_model("Llama-3.1-8B").serve_id == "meta-llama/Llama-3.1-8B-Instruct"
    base = load_model("meta-llama/llama-3.1-8b")
    assert (base.name, base.serve_id) == ("llama-3.1-8b", "meta-llama/Llama-3.1-8B")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lama-3.1-70b", "Nearest: llama-3.1-70b"),
        ("./absent/config.json", "no such file"),
        ("", "unknown model"),
        ("x" * 5_000, "unknown model"),
    ],
    ids=["typo", "path", "empty", "long"],
)
def test_unknown_models(name, message):
    with pytest.raises(InputError, match=message):
        load_model(name)


def test_an_explicit_head_size_sets_the_kv_size(load_with):
    assert load_with().kv_bytes_per_token("auto") == 163_840
    assert load_with().kv_bytes_per_token("fp8") == 81_920
    assert load_with(head_dim=None).kv_bytes_per_token("auto") == 204_800


def test_tied_embeddings_and_biases_are_counted(load_with):
    plain = load_with().parameters
    assert plain - load_with(tie_word_embeddings=True).parameters == 131_072 * 5_120
    assert load_with(attention_bias=True).parameters - plain == 40 * (4_096 + 2 * 1_024 + 5_120)
    assert load_with(mlp_bias=True).parameters - plain == 40 * (2 * 14_336 + 5_120)


def test_a_float32_checkpoint_is_served_in_16_bits_unless_asked(load_with, tmp_path):
    assert load_with(torch_dtype="float32").kv_bytes_per_token("auto") == 163_840
    wide = load_model(str(tmp_path / "config.json"), "fp32")
    assert (wide.kv_bytes_per_token("auto"), wide.serve_flags) == (327_680, ("--dtype", "float32"))


def test_only_an_unquantised_checkpoint_needs_the_fp8_flag(load_with, tmp_path):
    assert load_model("qwen3-8b", "FP8").serve_flags == ("--quantization", "fp8")
    assert load_with(quantization_config=compressed("float", 8)).quantization == "fp8"
    assert load_model(str(tmp_path), "fp8").serve_flags == ()
    with pytest.raises(InputError, match="stored in fp8"):
        load_model(str(tmp_path), "bf16")
    with pytest.raises(InputError, match="'gguf' is not modelled"):
        load_model("qwen3-8b", "gguf")


@pytest.mark.parametrize(
    ("scheme", "kind", "bits", "weight_only"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "int4", 4.125, True),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "int4", 4.5, True),
        (compressed("int", 8), "int8", 8, False),
        (compressed("float", 8, activations=False), "fp8", 8, True),
        (compressed("float", 4), "nvfp4", 4.5, False),
        ({"quant_method": "mxfp4"}, "mxfp4", 4.25, False),
    ],
)
def test_stored_formats(load_with, scheme, kind, bits, weight_only):
    model = load_with(quantization_config=scheme)
    assert (model.quantization, 8 * model.bytes_per_weight("mlp"), model.weight_format.weight_only) == (
        kind,
        bits,
        weight_only,
    )


def test_a_format_that_needs_another_checkpoint_is_not_served_from_this_one():
    assert load_model("qwen3-8b", "awq").serve_id == "YOUR-INT4-COPY-OF-qwen3-8b"
    assert load_model("minimax-m2.5", "fp4").quantization == "nvfp4"
    assert load_model("gpt-oss-20b", "fp4") == load_model("gpt-oss-20b")


def test_a_model_whose_layers_all_slide_has_the_memory_of_full_attention(load_with):
    model = load_with(sliding_window=512)
    assert (sliding_layers(model), model.kv_bytes_per_token(), model.is_hybrid) == (40, 163_840, False)


def test_mixtral_has_its_published_sizes(load_with):
    shape = {"num_hidden_layers": 32, "hidden_size": 4_096, "vocab_size": 32_000}
    model = load_with(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2, **shape)
    assert model.parameters == pytest.approx(46.7e9, rel=0.005)


def test_gemma_takes_its_family_defaults(load_with):
    text = {"num_hidden_layers": 34, "hidden_size": 2_560, "intermediate_size": 10_240, "sliding_window": 1_024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    vision = {"num_hidden_layers": 27, "hidden_size": 1_152, "intermediate_size": 4_304}
    model = load_with(model_type="gemma3", text_config=text, vision_config=vision)
    assert model.parameters == pytest.approx(4.3e9, rel=0.02)
    assert (sliding_layers(model), model.max_position_tokens) == (29, 131_072)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    names = ("GatedRepoError", "RepositoryNotFoundError", "LocalEntryNotFoundError", "EntryNotFoundError")
    errors = SimpleNamespace(**{name: type(name, (Exception,), {}) for name in names})

    def download(hub_id, file):
        if hub_id != "acme/small":
            raise errors.RepositoryNotFoundError
        if file != "config.json":
            raise errors.EntryNotFoundError
        (tmp_path / file).write_text(json.dumps(SHAPE))
        return str(tmp_path / file)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(errors=errors, hf_hub_download=download))
    model_loader.fetch_config.cache_clear()


@pytest.mark.usefixtures("fake_hub")
def test_other_ids_come_from_the_hub():
    model = load_model("acme/small")
    assert (model.name, model.serve_id, model.layers) == ("acme/small", "acme/small", 40)
    with pytest.raises(InputError, match=r"Nearest: qwen3-32b.*no such model"):
        load_model("Qwen/Qwen3-32")


def test_yarn_stretches_the_length_limit(load_with):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    assert load_with(rope_scaling=rope).max_position_tokens == 131_072


def test_an_inactive_window_is_accepted(load_with):
    assert load_with(sliding_window=32_768) == load_with()
    assert load_with(model_type="qwen2", sliding_window=4_096, use_sliding_window=False).layers == 40


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_local_experts": 8}, "num_experts_per_tok is missing"),
        ({"kv_lora_rank": 512}, "qk_nope_head_dim is missing"),
        ({"layer_types": ["linear_attention"] * 40}, "layer_types is .*linear_attention.* not modelled"),
        ({"layer_types": ["conv"] * 40}, "layer_types is .*conv.* not modelled"),
        ({"layer_types": ["full_attention"]}, "layer_types is .* a list of 40"),
        ({"model_type": "gpt2"}, "'gpt2', with no rms_norm_eps, is not modelled"),
        ({"hidden_act": "relu2"}, "hidden_act is .relu2.* not modelled"),
        ({"engram_layer_ids": [1, 14]}, "engram_layer_ids is .* not modelled"),
        ({"kv_compression": 0.5}, "kv_compression is 0.5.* not modelled"),
        ({"model_type": "new", "rms_norm_eps": 1e-6, "parallel_block": True}, "parallel_block is true.* not modelled"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "int3 weights"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes weights"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["model.layers.0.wide.w"]}}, "layers.0.wide.w"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "no regular expression"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["*"]}}, "names none of the model's matrices"),
        ({"quantization_config": {"quant_algo": "MIXED_PRECISION"}}, "quantized_layers is missing"),
        ({"quantization_config": "fp8"}, "quantization_config is .* Set it to an object"),
        ({"model_type": "mixtral", "num_experts_per_tok": 2}, "num_experts is missing"),
        ({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ({"hidden_size": None}, "hidden_size is missing. Set it to"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"vocab_size": "many"}, "vocab_size is"),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5"),
        ({"rope_scaling": {"type": "linear", "factor": float("nan")}}, "rope_scaling.factor"),
        ({"torch_dtype": "int8"}, "torch_dtype is"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(load_with, changes, message):
    with pytest.raises(InputError, match=rf"config\.json: .*{message}"):
        load_with(**changes)


@pytest.mark.parametrize("content", [None, b"", b"{", b"[]", b"\xff\xfe\xfa", b"[" * 5_000], ids=range(6))
def test_unreadable_configs(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=r"config\.json"):
        load_model(str(tmp_path))


SAME_SHAPE = {
    "Meta-Llama-3.1-8B": "llama-3.1-8b",
    "Meta-Llama-3.1-70B": "llama-3.1-70b",
    "Meta-Llama-3.1-405B": "llama-3.1-405b",
    "Qwen2.5-7B-Instruct": "qwen2.5-7b",
    "Qwen3-32B": "qwen3-32b",
    "Qwen3-32B-FP8": "Qwen/Qwen3-32B-FP8",
    "Llama-3.1-70B-Instruct-FP8": "nvidia/Llama-3.1-70B-Instruct-FP8",
    "Llama-4-Scout-17B-16E-Instruct": "llama-4-scout",
    "Qwen3-30B-A3B": "qwen3-30b-a3b",
    "Qwen3-235B-A22B-FP8": "Qwen/Qwen3-235B-A22B-FP8",
    "Qwen3-235B-A22B-NVFP4": "nvidia/Qwen3-235B-A22B-NVFP4",
    "Qwen3-VL-8B-Instruct": "qwen3-vl-8b",
    "Qwen3.5-27B": "qwen3.5-27b",
    "Qwen3.5-397B-A17B": "qwen3.5-397b-a17b",
    "gpt-oss-20b": "gpt-oss-20b",
    "gpt-oss-120b": "gpt-oss-120b",
    "MiniMax-M2.5": "minimax-m2.5",
    "DeepSeek-V3": "deepseek-v3",
    "DeepSeek-V3.2": "deepseek-v3.2",
    "Kimi-K2.5": "kimi-k2.5",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron-3-nano",
    "gemma-4-26B-A4B": "gemma-4-26b-a4b",
    "DeepSeek-R1": "deepseek-v3",
    "DeepSeek-V3.1-NVFP4": "nvidia/DeepSeek-V3.1-NVFP4",
    "DeepSeek-V4-Flash": "deepseek-v4-flash",
    "DeepSeek-V4-Pro": "deepseek-v4-pro",
    "GLM-4.5-Air": "glm-4.5-air",
    "GLM-4.6": "glm-4.6",
    "GLM-5": "glm-5",
    "Gemma-4-31B-IT-NVFP4": "nvidia/Gemma-4-31B-IT-NVFP4",
    "Kimi-K2.5-NVFP4": "nvidia/Kimi-K2.5-NVFP4",
    "Kimi-K3": "kimi-k3",
    "MiniMax-M3": "minimax-m3",
    "NVIDIA-Nemotron-3-Super-120B-A12B-FP8": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "Qwen3-Coder-30B-A3B-Instruct": "qwen3-coder-30b-a3b",
    "Qwen3-Coder-480B-A35B-Instruct": "qwen3-coder-480b-a35b",
    "Qwen3-Coder-Next": "qwen3-coder-next",
    "Qwen3.5-122B-A10B": "qwen3.5-122b-a10b",
    "Qwen3.6-27B": "qwen3.6-27b",
    "Qwen3.6-27B-NVFP4": "nvidia/Qwen3.6-27B-NVFP4",
    "Qwen3.6-35B-A3B": "qwen3.6-35b-a3b",
}


@needs_configs
@pytest.mark.parametrize(("folder", "name"), SAME_SHAPE.items())
def test_catalogue_agrees_with_published_configs(folder, name):
    listed = load_model(name)
    (path,) = DATA.glob(f"models*/{folder}")
    assert replace(load_model(str(path)), name=listed.name, serve_id=listed.serve_id) == listed


@needs_configs
@pytest.mark.usefixtures("fake_hub")
def test_every_measured_model_is_in_the_catalogue():
    with (CONFIGS.parent / "sweeps.csv").open() as file:
        measured = {(row["model"], row["dtype"]) for row in csv.DictReader(file)}
    for name, dtype in measured:
        load_model(name, None if dtype.startswith("checkpoint") else dtype)
    with (CONFIGS.parent / "sweeps_more.csv").open() as file:
        names = {row[column] for row in csv.DictReader(file) for column in ("model", "checkpoint")} - {""}
    assert all(load_model(name).serve_id.lower().endswith(name.lower()) for name in names)
