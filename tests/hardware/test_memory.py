import csv
import re
from dataclasses import replace

import pytest
from paths import DATA

from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    check_memory,
    load_engine,
    load_gpu,
    memory_layout,
)
from fleetfit.hardware.model import WEIGHT_FORMATS
from fleetfit.scenario.settings import Server
from hardware.helpers import deploy

needs_logs = pytest.mark.skipif(not DATA.is_dir(), reason="the public start-up logs are absent")
GIB = 1 << 30
GPTQ = replace(WEIGHT_FORMATS["int4"], weight_only=True)


def layout(deployment, **settings):
    return memory_layout(deployment, Server(**settings))


def capacity(deployment, **settings):
    check_memory(deployment, Server(**settings), layout(deployment, **settings))
    return layout(deployment, **settings).kv_tokens


def cache_gib(deployment, **settings):
    return layout(deployment, **settings).kv_tokens * deployment.kv_bytes_per_token_per_gpu / GIB


def logged_caches():
    """Each row of the two tables: its deployment, its settings, and the GiB of cache that the server logged."""
    for row in csv.DictReader((DATA / "kv_capacity.csv").read_text().splitlines()):
        weights = "fp8" if row["quantization"] == "fp8" else "fp32" if "32" in row["dtype"] else None
        deployment = deploy(
            row["model"], int(row["tp"]), "h100", "vllm-0.19", weights, kv_cache_dtype=row["kv_cache_dtype"]
        )
        yield (
            deployment,
            {"gpu_memory_utilization": float(row["gpu_memory_utilization"])},
            float(row["available_kv_gib"]),
        )
    for row in csv.DictReader((DATA / "kv_reports.csv").read_text().splitlines()):
        flags = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", row["other_flags"])}
        name = row["model"].split()[0]
        engine = flags.pop("engine", f"vllm-{row['vllm_version']}")
        model = f"Qwen/{name}" if name.startswith("Qwen") else name
        deployment = deploy(model, int(row["tp"]), row["gpu"], engine, flags.pop("quantization", None))
        if "GPTQ" in row["model"]:
            deployment = replace(deployment, model=replace(deployment.model, weight_format=GPTQ))
        settings = {name: int(value) for name, value in flags.items()}
        settings["gpu_memory_utilization"] = float(row["utilisation"])
        if deployment.model.has_recurrent_state:
            # The server measured its memory with this default, and then exited because of it.
            settings["max_num_seqs"] = 1024
        logged_gib = row["logged_gib"] or int(row["logged_tokens"]) * deployment.kv_bytes_per_token_per_gpu / GIB
        yield deployment, settings, float(logged_gib)


@needs_logs
def test_capacity_is_near_what_servers_logged():
    within = []
    for deployment, settings, logged_gib in logged_caches():
        if logged_gib < 0:
            with pytest.raises(DoesNotFitError):
                capacity(deployment, **settings)
        error_gib = cache_gib(deployment, **settings) - logged_gib
        if deployment.engine.is_sglang or deployment.model.has_recurrent_state:
            assert abs(error_gib) < 0.02 * logged_gib
        within.append(abs(error_gib) <= max(0.04 * logged_gib, 0.75))
        print(f"{deployment.model.name} on {deployment.gpu.name}, {deployment.engine.name}:", end=" ")
        print(f"{error_gib:+.2f} GiB of {logged_gib:.2f}")
    print(f"KV capacity: {sum(within)} of {len(within)} rows within 4% or 0.75 GiB")
    assert len(within) == 41
    assert all(within)


def test_before_0_17_the_trial_run_sorts_every_logit():
    # 1,024 sequences of 128,256 logits, at 24 bytes more each.
    sorting, later = (cache_gib(deploy("llama-3.1-8b", engine=f"vllm-0.{minor}")) for minor in (16, 17))
    assert later - sorting == pytest.approx(1024 * 128_256 * 24 / GIB, abs=0.01)


def test_only_the_oldest_releases_sort_less_in_their_container():
    for release, saved_bytes in (("0.11", 24), ("0.11.1", 0)):
        plain = deploy("llama-3.1-8b", engine=f"vllm-{release}")
        gain_gib = cache_gib(replace(plain, engine=plain.engine.in_its_container())) - cache_gib(plain)
        assert gain_gib == pytest.approx(1024 * 128_256 * saved_bytes / GIB, abs=0.01)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_beside_nixl_the_cache_does_not_take_what_is_free(role):
    alone, pooled = deploy("qwen3-32b"), deploy("qwen3-32b", role=role)
    assert (layout(alone).utilization, layout(pooled).utilization) == (None, 0.92)
    assert capacity(pooled) == capacity(alone, gpu_memory_utilization=0.92) < capacity(alone)


def test_the_margin_is_two_gib_on_rocm_and_one_on_cuda():
    for gpu, margin_gib in (("mi300x", 2), ("b200", 1)):
        deployment = deploy("llama-3.2-1b", gpu=gpu)
        allowed_gib = layout(deployment, max_num_seqs=8, max_num_batched_tokens=512).allowed_bytes / GIB
        assert allowed_gib == pytest.approx(deployment.gpu.memory_gib - 0.5 - margin_gib)


@pytest.mark.parametrize(
    ("gpu", "role", "settings", "reserve_mib"),
    [
        # 512, then 1.5 a token, 128 a GPU, 2 for each decode graph's sequence and 8 for each prefill graph.
        ("l40s", "colocated", {}, 512 + 6144 + 128 + 256 + 8 * 50),
        ("l40s", "decode", {}, 512 + 3072 + 128 + 256),
        ("h100", "colocated", {}, 512 + 12_288 + 128 + 512 + 8 * 58),
        ("h100", "prefill", {"max_num_batched_tokens": 16_384}, 512 + 24_576 + 128 + 8 * 74),
        ("h100", "colocated", {"max_num_batched_tokens": 2048}, 10_240),
    ],
)
def test_sglang_keeps_a_reserve_by_its_own_rule(gpu, role, settings, reserve_mib):
    deployment = deploy("qwen3-8b", gpu=gpu, engine="sglang", role=role)
    share = 1 - reserve_mib / 1024 / deployment.gpu.memory_gib
    assert layout(deployment, **settings).utilization == round(share, 3)


def test_sglang_leaves_less_than_nine_tenths_would():
    with pytest.raises(DoesNotFitError, match="also starts as it is with --max-num-batched-tokens 2048"):
        capacity(deploy("llama-3.1-8b", gpu="l4", engine="sglang"))
    assert capacity(deploy("llama-3.1-8b", gpu="l4", engine="sglang"), max_num_batched_tokens=2048) > 0
    rocm = deploy("llama-3.1-70b", gpu="mi300x", engine="sglang")
    assert capacity(rocm) == pytest.approx(30_000, rel=0.05)
    assert layout(rocm).allowed_bytes == pytest.approx(0.85 * layout(rocm, max_model_len=8192).allowed_bytes)


def test_sglang_gives_windows_and_state_pools_of_their_own():
    windowed, hybrid = (deploy(model, gpu="h200", engine="sglang") for model in ("gpt-oss-20b", "qwen3.5-27b"))
    pools_gib = [(layout(d).allowed_bytes - d.weight_bytes_per_gpu) / GIB for d in (windowed, hybrid)]
    # Half of the layers slide, with 0.8 as many tokens. State takes 0.9 as much memory as KV, at 5 slots a request.
    assert cache_gib(windowed) == pytest.approx(pools_gib[0] / 1.8, rel=0.01)
    assert cache_gib(hybrid) == pytest.approx(pools_gib[1] / 1.9, rel=0.05)
    assert layout(hybrid).max_num_seqs == pytest.approx(0.9 * cache_gib(hybrid) * GIB / (48 * 3_207_168) / 5, rel=0.05)


def test_a_narrow_window_is_a_fixed_share():
    assert layout(deploy("llama-3.1-8b")).sequence_blocks == 0
    # Half of the layers hold 128 tokens.
    assert layout(deploy("gpt-oss-120b", 2), block_size=16).sequence_blocks == 8
    assert deploy("gpt-oss-120b").kv_bytes_per_token_per_gpu == 18 * 2 * 8 * 64 * 2


def test_a_wide_window_takes_memory_as_full_attention_does():
    scout = deploy("llama-4-scout", 4)
    assert (layout(scout).sequence_blocks, scout.kv_bytes_per_token_per_gpu) == (0, 48 * 2 * 2 * 128 * 2)


@pytest.mark.parametrize(
    ("model", "tp", "engine", "kv_cache_dtype", "block_size"),
    [
        # A layer's state is 3,207,168 bytes, and a token's KV in a layer 4,096: 783 tokens.
        ("qwen3.5-27b", 1, "vllm-0.22", "auto", 784),
        ("qwen3.5-27b", 1, "vllm", "auto", 832),
        ("qwen3.5-27b", 1, "vllm-0.22", "fp8", 1568),
        # State is split eight ways and KV only four.
        ("qwen3.5-27b", 8, "vllm-0.22", "auto", 400),
        ("qwen3.5-397b-a17b", 8, "vllm-0.22", "auto", 528),
    ],
)
def test_a_block_grows_to_hold_the_recurrent_state(model, tp, engine, kv_cache_dtype, block_size):
    found = layout(deploy(model, tp, "h200", engine, kv_cache_dtype=kv_cache_dtype))
    assert (found.block_size, found.sequence_blocks, found.kv_tokens % block_size) == (block_size, 3, 0)


def test_each_draft_takes_a_state_of_its_own():
    found = layout(deploy("qwen3.5-27b", engine="vllm-0.22"), draft_tokens=2)
    assert (found.block_size, found.sequence_blocks) == (800, 9)


def test_hybrid_models_cache_prefixes_by_default_from_0_28():
    assert [layout(deploy("qwen3.5-27b", engine=f"vllm-0.{minor}")).prefix_caching for minor in (27, 28)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("tp", [1, 8, 16])
def test_a_latent_cache_is_not_split(tp):
    assert deploy("deepseek-v3", tp).kv_bytes_per_token_per_gpu == 70_272


@pytest.mark.parametrize(("tp", "tokens"), [(4, 131_072), (8, 262_144), (16, 262_144)])
def test_kv_heads_are_split_and_then_copied(tp, tokens):
    assert 10 * GIB // deploy("llama-3.1-70b", tp).kv_bytes_per_token_per_gpu == tokens


def test_capacity_follows_the_settings():
    older = deploy("llama-3.1-8b", engine="vllm-0.19")
    assert capacity(older) == capacity(older, gpu_memory_utilization=0.9)
    assert capacity(older) < capacity(deploy("llama-3.1-8b")) < (80 - 15) * GIB / 131_072
    assert capacity(older, max_num_batched_tokens=65_536) < capacity(older) < capacity(older, max_num_seqs=64)
    assert capacity(older, block_size=48) % 48 == 0


@pytest.mark.parametrize("settings", [{}, {"kv_tokens": 10_000}])
def test_weights_that_do_not_fit_say_what_would(settings):
    def check(deployment):
        capacity(deployment, **settings)

    with pytest.raises(DoesNotFitError, match=r"does not fit .* 141\.1 GB .* has 8\d\.\d GB.* --tp 2"):
        check(deploy("llama-3.1-70b"))
    with pytest.raises(DoesNotFitError, match=r"is --tp 16 \(over 2 nodes\), or --quantization fp8 with --tp 8"):
        check(deploy("llama-3.1-405b", 8))
    with pytest.raises(DoesNotFitError, match="No --tp"):
        check(deploy("deepseek-v3", 8, "l4"))
    check(deploy("llama-3.1-70b", 2))


def test_a_setting_that_leaves_no_room_is_named():
    with pytest.raises(DoesNotFitError, match=r"--gpu-memory-utilization 0\.1"):
        capacity(deploy("llama-3.1-8b"), gpu_memory_utilization=0.1)
    with pytest.raises(DoesNotFitError, match="with --max-num-batched-tokens 2048"):
        capacity(deploy("llama-3.1-8b"), max_num_batched_tokens=10**7)


@pytest.mark.parametrize(
    ("gpu", "limits"),
    [("H100", (8192, 1024)), ("h200", (8192, 1024)), ("a100", (2048, 256)), ("l40s", (2048, 256))],
)
def test_batch_defaults_depend_on_the_gpu(gpu, limits):
    engine = load_engine("vllm-0.35")
    assert (engine.token_budget(load_gpu(gpu)), engine.max_num_seqs(load_gpu(gpu))) == limits


@pytest.mark.parametrize("change", [{"engine": "tgi"}, {"kv_cache_dtype": "int4"}])
def test_unknown_names_list_the_choices(change):
    with pytest.raises(InputError, match="Choose from"):
        deploy("llama-3.1-8b", **change)


def test_a_small_cache_is_near_a_measured_one():
    # casys-kaist/LLMServingSim recorded 2,588 blocks. An error of a few hundred MB is a large share here.
    error = capacity(deploy("llama-3.1-8b", 1, "rtx-4090", "vllm-0.19")) / (2_588 * 16) - 1
    print(f"KV capacity, RTX 4090: {error:+.1%}")
    assert abs(error) < 0.1
