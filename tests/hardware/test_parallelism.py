"""The ways in which a model can be spread over a replica's GPUs."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import (
    CostConstants,
    Parallelism,
    check_memory,
    check_settings,
    load_gpu,
    load_model,
    memory_layout,
    parallelisms,
    step_cost,
    tensor_parallel_sizes,
)
from fleetfit.hardware.evidence import Traits, evidence_for, measured
from fleetfit.hardware.memory import drafter_size
from fleetfit.hardware.model import WEIGHT_FORMATS
from fleetfit.hardware.roofline import Roofline, mtp_draft_share
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import Server
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic
from hardware.helpers import deploy

# DeepSeek-V3 has 58 layers of 256 experts, each of three FP8 matrices.
EXPERT_BYTES = 3 * 7168 * 2048
ROUTED_BYTES = 58 * 256 * EXPERT_BYTES
PEAK_LINKS = CostConstants(link_efficiency=1, all_to_all_efficiency=1)


def deepseek(dp, gpu="gb200", ep=True, **more):
    return deploy("deepseek-v3", gpu=gpu, dp=dp, ep=ep, **more)


def start(deployment, **settings):
    server = Server(**settings)
    layout = memory_layout(deployment, server)
    check_memory(deployment, server, layout)
    check_settings(deployment, server, layout)
    return layout


def fleet_of(**settings):
    scenario = load_scenario(settings={"model": "deepseek-v3", "gpu": "gb200", "tp": 8, "count": 20} | settings)
    return resolve_fleet(scenario, Traffic(scenario.workload))


def test_expert_parallelism_takes_no_more_gpus():
    assert Parallelism(tp=2, dp=3, pp=4).gpus == Parallelism(tp=2, dp=3, pp=4, ep=True).gpus == 24


def test_experts_stay_whole_where_they_cannot_be_sliced():
    # 1,536 columns make 12 FP8 blocks.
    assert [deploy("minimax-m2.5", tp).parallelism.ep for tp in (4, 8)] == [False, True]
    with pytest.raises(InputError, match="no experts"):
        deploy("llama-3.1-8b", ep=True)


def test_tensor_parallel_sizes_follow_the_shape():
    assert tensor_parallel_sizes(load_model("llama-3.1-70b")) == (1, 2, 4, 8)
    assert tensor_parallel_sizes(load_model("qwen2.5-7b")) == (1, 2, 4)
    in_blocks = replace(WEIGHT_FORMATS["fp8"], block_size=128)
    assert tensor_parallel_sizes(replace(load_model("qwen2.5-14b"), weight_format=in_blocks)) == (1, 2, 4)


@pytest.mark.parametrize(("tp", "cause"), [(8, "28 attention heads"), (7, "4 KV heads"), (0, "one GPU")])
def test_a_forbidden_split_is_refused(tp, cause):
    with pytest.raises(InputError, match=f"{cause}.* Use --tp 1, 2, 4"):
        deploy("qwen2.5-7b", tp)


# The layouts that a plan tries


def test_a_rack_allows_wider_layouts_than_nodes_do():
    model = load_model("deepseek-v3")
    widest = {name: parallelisms(model, load_gpu(name))[-1].gpus for name in ("gb200", "h100", "l40s")}
    assert widest == {"gb200": 64, "h100": 32, "l40s": 8}
    layouts = parallelisms(model, load_gpu("h100"))
    assert {Parallelism(8), Parallelism(8, ep=True), Parallelism(8, pp=2), Parallelism(dp=16, ep=True)} <= set(layouts)
    assert not [layout for layout in layouts if layout.tp > 8 or min(layout.dp, layout.pp) > 1]


def test_a_dense_model_is_offered_neither_ranks_nor_expert_parallelism():
    layouts = parallelisms(load_model("qwen2.5-7b"), load_gpu("h100"))
    assert set(layouts) == {Parallelism(tp, pp=pp) for tp in (1, 2, 4) for pp in (1, 2, 4, 8)}


def test_given_parts_are_kept_even_if_they_cannot_run():
    model, gpu = load_model("deepseek-v3"), load_gpu("gb200")
    assert parallelisms(model, gpu, dp=72) == [Parallelism(dp=72, ep=True)]
    assert parallelisms(model, gpu, tp=4, dp=1, pp=1) == [Parallelism(4), Parallelism(4, ep=True)]
    assert parallelisms(model, gpu, tp=7) == [Parallelism(7)]


# Memory


@pytest.mark.parametrize(("dp", "ep", "experts_held"), [(8, True, 32), (8, False, 32), (48, True, 6)])
def test_ranks_repeat_all_but_the_routed_experts(dp, ep, experts_held):
    rest_bytes = load_model("deepseek-v3").weight_bytes() - ROUTED_BYTES
    deployment = deepseek(dp, ep=ep)
    assert deployment.weight_bytes_per_gpu == pytest.approx(rest_bytes + 58 * experts_held * EXPERT_BYTES, rel=0.005)
    assert deployment.kv_bytes_per_token_per_gpu == 61 * 576 * 2


def test_every_rank_has_room_for_the_tokens_of_all():
    narrow, wide = (start(deepseek(dp), max_num_batched_tokens=4096).working_bytes for dp in (16, 32))
    assert wide - narrow == pytest.approx(16 * 4096 * 2 * 7168 * 2)


def test_stages_are_divided_as_vllm_divides_them():
    assert [Parallelism(pp=pp).stage_layers(61) for pp in (1, 2, 4)] == [[61], [31, 30], [15, 15, 16, 15]]


def test_the_fullest_stage_sets_the_memory():
    # The first stage has 27 of Llama-70B's 80 layers, and the embedding.
    deployment = deploy("llama-3.1-70b", pp=3)
    layer = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    assert deployment.weight_bytes_per_gpu == pytest.approx(2 * (27 * layer + 128256 * 8192), rel=1e-3)
    assert deployment.kv_bytes_per_token_per_gpu == 27 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("layout", "cause"),
    [({"dp": 4}, "does not fit on h100 at --tp 1 --dp 4"), ({"pp": 2}, "does not fit"), ({"pp": 62}, "61 layers")],
)
def test_the_layout_that_a_refusal_offers_starts(layout, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        start(deploy("deepseek-v3", **layout))
    offer = {name: int(size) for name, size in re.findall(r"--(.p) (\d+)", str(refusal.value).split("starts is")[1])}
    assert offer.keys() == {"tp", *layout}
    assert start(deploy("deepseek-v3", **offer)).has_room


def test_ranks_of_a_dense_model_are_replicas():
    with pytest.raises(InputError, match="Leave out --dp, and ask for 4 times as many replicas"):
        deploy("llama-3.1-8b", dp=4)


def test_sglang_needs_its_experts_to_divide_evenly():
    assert start(deepseek(24)).has_room
    with pytest.raises(DoesNotFitError, match="equally many of the 256 experts"):
        start(deepseek(24, engine="sglang"))


@pytest.mark.parametrize("engine", ["vllm-0.29", "sglang"])
def test_not_every_server_speculates_over_stages(engine):
    assert start(deploy("deepseek-v3", 8, "h200", "vllm-0.30", pp=2), draft_tokens=1).has_room
    with pytest.raises(DoesNotFitError, match="does not speculate with --pp 2"):
        start(deploy("deepseek-v3", 8, "h200", engine, pp=2), draft_tokens=1)


# Step cost


@pytest.mark.parametrize("deployment", [deepseek(2), deepseek(72), deepseek(16, "h100", ep=False), deepseek(4, tp=4)])
def test_ranks_share_a_curve_that_rises_and_can_be_scaled(deployment):
    cost = step_cost(deployment)
    assert cost.expert_curve[0] == (0, 0)
    for curve in (cost.token_curve, cost.expert_curve):
        assert all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(curve))
    doubled = tuple((tokens, 2 * ps) for tokens, ps in cost.expert_curve)
    assert cost.scaled(2).expert_curve == doubled


def test_one_rank_shares_nothing():
    assert step_cost(deploy("deepseek-v3", 8, ep=True, pp=2)).expert_curve == ()


def test_the_busiest_gpu_is_further_ahead_with_more_ranks_and_smaller_batches():
    # With memory this fast, the experts' time is that of the busiest GPU's arithmetic.
    constants = CostConstants(memory_efficiency=1e6)

    def gpu_ps_per_token(dp, tokens):
        return dict(step_cost(deepseek(dp), constants).expert_curve)[tokens] * dp / tokens

    assert gpu_ps_per_token(4, 8192) < gpu_ps_per_token(32, 8192) < gpu_ps_per_token(32, 8)


@pytest.mark.parametrize(
    ("gpu", "peers", "bytes_per_s"), [("gb200", 31, 900e9), ("b200", 24, 50e9), ("b300", 24, 1e11)]
)
def test_an_all_to_all_goes_at_the_pace_of_its_slowest_link(gpu, peers, bytes_per_s):
    # A peer gets a token if it has any of its 8 experts. The token goes in FP8, and returns in 16 bits.
    copies = peers * (1 - (31 / 32) ** 8)
    cost = Roofline(deepseek(32, gpu), PEAK_LINKS).all_to_all()
    assert cost.token_s == pytest.approx(58 * copies * 7168 * 3 / bytes_per_s)


def test_without_expert_parallelism_every_token_goes_to_every_rank():
    (curve,) = Roofline(deepseek(8, ep=False), PEAK_LINKS).all_to_all().shared_curves
    assert curve.duration_s(1000) == pytest.approx(58 * 1000 * 2 * 7 / 8 * 7168 * 2 / 900e9)


@pytest.mark.parametrize(("tp", "near", "far"), [(2, 3, 0), (4, 2, 1), (8, 0, 3)])
def test_stages_hop_over_the_network_only_between_nodes(tp, near, far):
    cost = Roofline(deploy("llama-3.1-70b", tp, pp=4), PEAK_LINKS).stage_hops()
    assert cost.token_s == pytest.approx(2 * 8192 * 2 / tp * (near / 450e9 + far / 50e9))


@pytest.mark.parametrize(
    ("hardware", "link"),
    [
        ({}, "50GB/s/GPU"),
        ({"gpu": "b300"}, "100GB/s/GPU"),
        ({"gpu": "gb300", "prefill_gpu": "gb200"}, "50GB/s/GPU"),
    ],
)
def test_kv_moves_over_the_network_even_between_gpus_of_a_rack(hardware, link):
    assert fleet_of(prefill=1, decode=1, **hardware).scenario.fleet.kv_transfer == link


# A token of Llama has 8 KV heads of 40,960 bytes. One of DeepSeek has 61 layers of 576 values, whole on every GPU.
@pytest.mark.parametrize(
    ("settings", "sent_bytes", "received_bytes"),
    [
        ({"model": "llama-3.1-70b", "prefill_tp": 2}, 4 * 40_960, 40_960),
        ({"model": "llama-3.1-70b", "decode_tp": 2}, 40_960, 4 * 40_960),
        ({"model": "llama-3.1-70b", "decode_tp": 16}, 2 * 40_960, 40_960),
        ({"model": "llama-3.1-70b", "prefill_tp": 1, "prefill_pp": 2}, 4 * 40_960, 40_960),
        ({"model": "llama-3.1-70b", "kv_transfer": "50GB/s"}, 8 * 40_960, 8 * 40_960),
        ({}, 70_272, 70_272),
        ({"decode_tp": 1, "decode_dp": 8}, 70_272, 70_272),
        ({"prefill_tp": 1, "prefill_dp": 8, "kv_transfer": "1ms + 400Gbps/gpu"}, 8 * 70_272, 70_272),
    ],
)
def test_each_gpu_moves_its_own_shard_of_the_kv(settings, sent_bytes, received_bytes):
    link = fleet_of(prefill=1, decode=1, **settings).spec.transfer
    # At 50 GB/s, a byte takes 20 ps.
    assert (link.token_ps, link.receiving.token_ps) == (20 * sent_bytes, 20 * received_bytes)


def test_layouts_with_few_measurements_are_less_sure():
    usual = evidence_for(deploy("deepseek-v3", 8, "b200"), Traits()).error
    assert evidence_for(deepseek(32), Traits(is_disaggregated=True)).is_well_measured
    rare = [deepseek(16, "b200"), deepseek(8, "h200"), deepseek(1, tp=4, pp=2), deepseek(1, tp=16)]
    for evidence in (evidence_for(deployment, Traits()) for deployment in rare):
        assert not evidence.is_well_measured
        assert evidence.error.tpot.high > usual.tpot.high


@pytest.mark.parametrize(
    ("settings", "trait"),
    [
        ({"tp": 1, "dp": 8}, "ranks"),
        ({"prefill": 1, "decode": 1, "decode_tp": 1, "decode_dp": 8}, "ranks-disaggregated"),
        ({"pp": 2}, "pipeline"),
        ({"model": "llama-3.1-8b", "engine": "trtllm"}, "trtllm-dense"),
    ],
)
def test_a_fleets_range_holds_that_of_its_layout_and_engine(settings, trait):
    error = fleet_of(**settings).model_error
    assert error.widened(measured(trait).error) == error


# Multi-token prediction


@pytest.mark.parametrize(("quantization", "weight_bytes"), [(None, 1), ("fp4", 2)])
def test_the_mtp_block_is_one_layer_of_experts(quantization, weight_bytes):
    model = load_model("deepseek-v3", quantization)
    size = drafter_size(model, Server(draft_tokens=1), "auto", Parallelism())
    assert size.weight_bytes == pytest.approx(257 * EXPERT_BYTES * weight_bytes, rel=0.05)


def test_a_draft_costs_more_where_each_gpu_reads_the_whole_output_head():
    assert 1 / 61 < mtp_draft_share(deepseek(1, tp=8)) < mtp_draft_share(deepseek(8)) < 0.1


@pytest.mark.parametrize(("drafts", "published"), [(1, 1.85), (2, 2.18), (3, 2.44)])
def test_mtp_is_taken_to_yield_just_what_is_published(drafts, published):
    pool = fleet_of(draft_tokens=drafts).decode_pool
    assert pool.assumes_acceptance
    assert 0.97 * published < pool.spec.draft.yield_millionths / 1e6 <= published


def test_a_given_acceptance_and_cost_replace_those_of_mtp():
    plain, own = (fleet_of(**settings).decode_pool for settings in ({}, {"draft_tokens": 2}))
    given = fleet_of(draft_tokens=2, draft_acceptance=0.5, draft_cost=0).decode_pool
    assert own.spec.cost.context_token_ps == pytest.approx(plain.spec.cost.context_token_ps * 62 / 61, abs=1)
    assert own.spec.draft.step_ps > 0 == given.spec.draft.step_ps
    assert (given.spec.cost, given.spec.draft.yield_millionths) == (plain.spec.cost, 1_750_000)
    assert not given.assumes_acceptance
    with pytest.raises(InputError, match="Add --draft-acceptance"):
        fleet_of(draft_tokens=2, draft_model="acme/eagle3-head")
