from dataclasses import replace
from itertools import pairwise, product

import pytest
from msgspec import structs

from fleetfit.hardware import (
    FACTORS,
    CostConstants,
    gpu_names,
    load_gpu,
    load_model,
    model_names,
    step_cost,
    tensor_parallel_sizes,
)
from fleetfit.hardware.constants import calibrated, without_new_terms
from fleetfit.hardware.roofline import TERMS, Cost, Roofline
from hardware.helpers import deploy

# Nothing but arithmetic, at the datasheet's rate for each format.
ARITHMETIC = {f"{name}_efficiency": 1 for name in ("widening", "eight_bit", "four_bit")} | {
    "memory_efficiency": 1e6,
    "link_efficiency": 1e6,
    "eager_layer_s": 0,
    "eager_quantizing_layer_s": 0,
    "quantizing_bytes": 0,
}


def cost_of(model, gpu="h100", tp=1, quantization=None, kv_cache_dtype="auto", expert_parallel=False, **constants):
    deployment = deploy(model, tp, gpu, quantization=quantization, ep=expert_parallel, kv_cache_dtype=kv_cache_dtype)
    return step_cost(deployment, CostConstants(**constants))


def curve_ps(cost, tokens):
    pieces = list(pairwise(cost.token_curve))
    (x0, y0), (x1, y1) = next((piece for piece in pieces if tokens <= piece[1][0]), pieces[-1])
    return y0 + (y1 - y0) / (x1 - x0) * (tokens - x0)


def step_ms(cost, *, prompt=0, decoding=0, context=0):
    """A synchronous step, by the formula of docs/simulator.md."""
    return 1e-9 * (
        cost.base_ps
        + (cost.prefill_base_ps if prompt else 0)
        + (cost.decode_base_ps if decoding else 0)
        + cost.prefill_token_ps * prompt
        + (cost.decode_token_ps + cost.context_token_ps * context) * decoding
        + cost.attention_pair_ps * prompt * (prompt + 1) / 2
        + cost.window_token_ps * min(context, cost.window_tokens) * decoding
        + cost.window_pair_ps * sum(min(position + 1, cost.window_tokens) for position in range(int(prompt)))
        + curve_ps(cost, prompt + decoding)
        + cost.host_base_ps
        + cost.host_sequence_ps * (decoding + bool(prompt))
    )


def test_at_full_efficiency_the_terms_are_the_textbook_roofline():
    names = ("memory", "kv_read", "matmul", "attention")
    cost = cost_of("llama-3.1-8b", **{f"{name}_efficiency": 1 for name in names})
    embedding = 128_256 * 4_096
    assert curve_ps(cost, 1) == pytest.approx(2 * (8.03e9 - embedding) / 3.35, rel=0.01)
    # Norms, gates and KV writes, in bytes a token.
    traffic = 32 * (8 * 4_096 + 3 * 14_336) * 2 + 131_072
    assert curve_ps(cost, 8_192) == pytest.approx(
        8_192 * (2 * (8.03e9 - 2 * embedding) / 989 + traffic / 3.35), rel=0.01
    )
    assert cost.context_token_ps == round(131_072 / 3.35)
    assert cost.attention_pair_ps == round(4 * 32 * 4_096 / 989)


@pytest.mark.parametrize("name", model_names())
def test_every_curve_is_short_and_rising(name):
    for quantization in (None, "fp4") if load_model(name).quantization else (None, "fp8", "int4"):
        model = load_model(name, quantization)
        for gpu, tp in product(gpu_names(), tensor_parallel_sizes(model)):
            curve = cost_of(name, gpu, tp, quantization).token_curve
            assert curve[0][0] == 0
            assert 2 <= len(curve) < 24
            assert all(x0 < x1 and y0 <= y1 for (x0, y0), (x1, y1) in pairwise(curve))


def test_batching_is_nearly_free_at_first_and_then_stops_paying():
    cost = cost_of("llama-3.1-70b", tp=4)
    one, eight, large, double = (step_ms(cost, decoding=n, context=500) for n in (1, 8, 1_024, 2_048))
    assert eight < 1.1 * one
    assert double > 1.85 * large


def test_tensor_parallelism_gains_less_than_it_costs():
    times = [step_ms(cost_of("llama-3.1-70b", tp=tp), prompt=2_048) for tp in (2, 4, 8)]
    assert all(before / 2 < after < before for before, after in pairwise(times))


def test_slower_links_cost_more():
    nvlink, pcie = (cost_of("llama-3.1-70b", gpu, 8) for gpu in ("h100", "h100-pcie"))
    for slower in (pcie, cost_of("llama-3.1-70b", "h100", 16)):
        assert slower.base_ps > nvlink.base_ps
    assert curve_ps(pcie, 8_192) > 2 * curve_ps(nvlink, 8_192)


@pytest.mark.parametrize(("gpu", "ratio"), [("h100", 0.5), ("a100", 1)])
def test_fp8_speeds_up_arithmetic_only_on_fp8_units(gpu, ratio):
    wide, narrow = (cost_of("llama-3.1-70b", gpu, 4, kind) for kind in (None, "fp8"))
    assert curve_ps(narrow, 1) / curve_ps(wide, 1) == pytest.approx(0.5, abs=0.02)
    wide, narrow = (cost_of("llama-3.1-70b", gpu, 4, kind, **ARITHMETIC) for kind in (None, "fp8"))
    assert curve_ps(narrow, 8_192) / curve_ps(wide, 8_192) == pytest.approx(ratio, abs=0.02)


def test_an_fp8_cache_halves_the_cost_of_context():
    wide, narrow = (cost_of("qwen3-32b", kv_cache_dtype=dtype, fp8_kv_read_efficiency=1) for dtype in ("auto", "fp8"))
    assert narrow.context_token_ps == pytest.approx(wide.context_token_ps / 2, abs=1)


@pytest.mark.parametrize(
    ("gpu", "kind", "ratio"), [("b200", "fp4", 0.25), ("h100", "fp4", 1), ("b200", "int4", 1), ("a100", "int8", 0.5)]
)
def test_narrow_weights_speed_up_arithmetic_only_on_their_own_units(gpu, kind, ratio):
    wide, narrow = (cost_of("llama-3.1-70b", gpu, 4, weights, **ARITHMETIC) for weights in (None, kind))
    assert curve_ps(narrow, 8_192) / curve_ps(wide, 8_192) == pytest.approx(ratio, abs=0.02)


def test_one_token_reads_the_active_weights_and_a_batch_reads_them_all():
    ideal = {"memory_efficiency": 1, "expert_memory_efficiency": 1, "routing_diversity": 1, "knee_sharpness": 20}
    cost = cost_of("qwen3-30b-a3b", **ideal)
    embedding = 151_936 * 2_048
    assert curve_ps(cost, 1) == pytest.approx(2 * (3.3e9 - embedding) / 3.35, rel=0.03)
    assert curve_ps(cost, 128) == pytest.approx(2 * (30.5e9 - embedding) / 3.35, rel=0.02)


def test_expert_parallelism_waits_for_the_busiest_gpu():
    same_speed = {"expert_half_speed_width": 0}
    sliced, whole = (cost_of("qwen3-235b-a22b", tp=8, expert_parallel=ep, **same_speed) for ep in (False, True))
    assert all(1 < curve_ps(whole, tokens) / curve_ps(sliced, tokens) < 2 for tokens in (1, 8, 8_192))


def test_only_full_attention_layers_pay_for_the_whole_context():
    cost = cost_of("gpt-oss-120b", kv_read_efficiency=1)
    assert cost.window_tokens == 128
    assert cost.context_token_ps == cost.window_token_ps == round(18 * 2 * 8 * 64 * 2 / 3.35)
    assert cost_of("qwen3.5-27b", kv_read_efficiency=1).context_token_ps == round(16 * 2 * 4 * 256 * 2 / 3.35)


def test_every_gpu_reads_the_whole_latent_cache():
    assert cost_of("deepseek-v3", "h200", 8, kv_read_efficiency=1).context_token_ps == round(61 * 576 * 2 / 4.8)


def test_sparse_attention_makes_long_contexts_cheaper():
    full, sparse = (cost_of(name, "h200", 8) for name in ("deepseek-v3", "deepseek-v3.2"))
    assert step_ms(sparse, decoding=16, context=100_000) < 0.75 * step_ms(full, decoding=16, context=100_000)


def test_a_step_beyond_the_largest_cuda_graph_waits_for_its_launches():
    cost = cost_of("llama-3.1-70b", tp=8, eager_layer_s=1e-3)
    assert curve_ps(cost, 512) < 30e9
    assert curve_ps(cost, 513) == pytest.approx(80e9, rel=0.01)
    assert curve_ps(cost, 16_384) == pytest.approx(curve_ps(cost_of("llama-3.1-70b", tp=8), 16_384), rel=0.01)


def test_an_all_reduce_of_the_ramp_s_size_runs_at_half_speed():
    # 64 tokens of 8,192 values are 1 MiB. Each of 4 GPUs sends 3/2 of that, twice in each of 80 layers.
    constants = CostConstants(link_efficiency=1, link_ramp_bytes=1 << 20)
    cost = Roofline(deploy("llama-3.1-70b", 4), constants).link()
    assert 64 * cost.token_s + cost.curves[0].duration_s(64) == pytest.approx(2 * 160 * 1.5 * 2**20 / 450e9)


def test_pcie_cards_crowd_each_others_links():
    constants = CostConstants(link_efficiency=1, crowded_link_efficiency=0.5)
    two, eight = (Roofline(deploy("llama-3.1-70b", tp, "l40s"), constants).link().token_s for tp in (2, 8))
    assert (two, eight) == pytest.approx((160 * 16_384 / 32e9, 160 * 16_384 * 1.75 / 8e9))


@pytest.mark.parametrize(
    ("model", "constant", "blocks"),
    [
        ("deepseek-v3", "shared_expert_layer_s", 58),
        ("qwen3-235b-a22b", "shared_expert_layer_s", 0),
        ("qwen3-32b", "qk_norm_layer_s", 64),
        ("llama-3.1-70b", "qk_norm_layer_s", 0),
        ("deepseek-v3", "latent_layer_s", 61),
        ("deepseek-v3", "index_layer_s", 0),
        ("deepseek-v3.2", "index_layer_s", 61),
        ("qwen3.5-27b", "recurrent_layer_s", 48),
    ],
)
def test_only_blocks_of_a_kind_pay_for_its_small_kernels(model, constant, blocks):
    more, none = (cost_of(model, "h200", 8, **{constant: time_s}).base_ps for time_s in (1e-3, 0))
    assert more - none == pytest.approx(blocks * 1e9, abs=1)


@pytest.mark.parametrize("gpu", gpu_names())
def test_the_fitted_constants_beat_no_datasheet(gpu):
    cost, peak = step_cost(deploy("llama-3.1-8b", gpu=gpu)), load_gpu(gpu)
    assert curve_ps(cost, 1) > 15e9 / peak.memory_gb_per_s * 1e3
    assert curve_ps(cost, 8_192) > 8_192 * 14e9 / peak.bf16_tflops
    assert cost.context_token_ps > 131_072 / peak.memory_gb_per_s * 1e3


def test_a_new_term_is_added_to_the_step(monkeypatch):
    before = cost_of("qwen3-8b")
    monkeypatch.setattr(Roofline, "extra", lambda _: Cost(base_s=1e-3, token_s=1e-6), raising=False)
    monkeypatch.setattr("fleetfit.hardware.roofline.TERMS", (*TERMS, "extra"))
    after = cost_of("qwen3-8b")
    assert after.base_ps - before.base_ps == pytest.approx(1e9, abs=1)
    assert curve_ps(after, 256) - curve_ps(before, 256) == pytest.approx(256e6, abs=1)
    assert replace(after, base_ps=before.base_ps, token_curve=before.token_curve) == before


@pytest.mark.parametrize("name", [name for name in TERMS if name in FACTORS])
def test_a_factor_above_one_makes_its_term_slower(name):
    deployment, constants = deploy("qwen3-235b-a22b", 8), CostConstants()

    def seconds(constants):
        cost = getattr(Roofline(deployment, constants), name)()
        return sum(cost._replace(curves=0, shared_curves=0)) + sum(curve.duration_s(1) for curve in cost.curves)

    assert 1.5 < seconds(calibrated(constants, {name: 2})) / seconds(constants) < 2.001


def test_a_profile_that_is_older_than_a_term_goes_without_it():
    def without(*names):
        return CostConstants(**without_new_terms(structs.asdict(CostConstants()).keys() - names))

    deployment = deploy("llama-3.1-70b", 4)
    assert without() == CostConstants()
    assert step_cost(deployment, without("host_step_s")) == replace(cost_of("llama-3.1-70b", tp=4), host_base_ps=0)
    no_links = without(*FACTORS["link"].constants)
    assert curve_ps(step_cost(deployment, no_links), 512) == curve_ps(
        cost_of("llama-3.1-70b", tp=4, link_efficiency=1e30), 512
    )
    # A term that the profile has other constants of is not new, and must not become free.
    assert without("handover_s", "index_layer_s") == CostConstants()
