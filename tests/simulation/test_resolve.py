"""A scenario resolves to pools with roles, each with its own hardware and server settings."""

import json

import pytest

import fleetfit
from fleetfit.errors import InputError
from fleetfit.hardware import CostConstants, Parallelism, Profile
from fleetfit.hardware.profile import Seen, write_profile
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import Hardware, Server
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic


def resolved(source=None, **settings):
    scenario = load_scenario(source, settings={"model": "qwen3-8b", "count": 1} | settings)
    return resolve_fleet(scenario, Traffic(scenario.workload))


def test_a_colocated_pool_both_prefills_and_decodes():
    fleet = resolved(replicas=3, tp=2)
    (pool,) = fleet.pools
    assert fleet.prefill_pool is fleet.decode_pool is pool
    assert (pool.role, pool.spec.role, fleet.is_disaggregated, fleet.gpus) == ("colocated", "colocated", False, 6)


def test_each_disaggregated_pool_has_its_own_hardware_and_settings():
    pools = {"prefill": 3, "decode": 2, "decode_tp": 4, "decode_gpu": "h200", "decode_server.max_num_seqs": 7}
    fleet = resolved(gpu="h100", tp=2, max_num_seqs=50, router="round-robin", **pools)
    assert [
        (pool.role, pool.gpu.name, pool.parallelism.gpus, pool.router, pool.spec.replicas, pool.spec.max_num_seqs)
        for pool in (fleet.prefill_pool, fleet.decode_pool)
    ] == [("prefill", "h100", 2, "round-robin", 3, 50), ("decode", "h200", 4, "round-robin", 2, 7)]
    assert (fleet.is_disaggregated, fleet.gpus) == (True, 3 * 2 + 2 * 4)
    assert resolved(fleet.scenario).spec == fleet.spec


def test_each_pool_has_its_own_ranks_stages_and_experts(tmp_path):
    (tmp_path / "fleet.toml").write_text("[hardware]\ndata_parallel_size = 4\n[fleet]\nprefill_dp = 1\nprefill_pp = 2")
    pools = {"prefill": 3, "decode": 2, "prefill_expert_parallel": False, "enable_expert_parallel": True}
    result = fleetfit.replay(config=tmp_path / "fleet.toml", model="qwen3-30b-a3b", count=4, gpu_price=2, **pools)
    names = ("tp", "dp", "pp", "ep", "gpus")
    assert {role: tuple(map(pool.get, names)) for role, pool in result.to_dict()["pools"].items()} == {
        "prefill": (1, 1, 2, False, 6),
        "decode": (1, 4, 1, True, 8),
    }
    assert result.cost_per_hour == 2 * 14
    again = resolve_fleet(result.scenario, Traffic(result.scenario.workload))
    assert [(pool.dp, pool.pp) for pool in again.spec.pools] == [(1, 2), (4, 1)]


def test_the_report_names_the_layout_and_each_ranks_cache(cli):
    out = cli(
        "replay --model qwen3-30b-a3b --data-parallel-size 4 --enable-expert-parallel --kv-tokens 6400 --count 2"
    ).out
    assert "4 x h100 as 1 replica (dp 4, ep)" in out
    assert "4 x 6,400" in out


def test_a_rack_is_paid_for_by_its_hosts_of_four():
    assert (
        resolved(model="qwen3-30b-a3b", gpu="gb200", dp=2, replicas=5, whole_nodes=True, gpu_price=1).cost_per_hour
        == 12
    )


def test_an_ideal_server_has_no_layout():
    with pytest.raises(InputError, match="--step-time describes one GPU"):
        resolved(step_time="1ms", decode_dp=2)


@pytest.mark.parametrize(
    ("given", "layout", "is_calibrated"),
    [
        ({}, Parallelism(2, 4), True),
        ({"dp": 4}, Parallelism(2, 4), True),
        ({"tp": 8}, Parallelism(8), False),
        ({"dp": 8}, Parallelism(1, 8), False),
    ],
)
def test_a_profiles_sizes_go_together(tmp_path, given, layout, is_calibrated):
    hardware = Hardware(model="qwen3-30b-a3b", gpu="h100", tp=2, dp=4)
    seen = Seen(prompt_tokens=(1, 999), output_tokens=(1, 999), running_requests=(1, 99))
    profile = Profile(
        hardware=hardware, server=Server(kv_tokens=6400), constants=CostConstants(), error=None, seen=seen
    )
    write_profile(profile, path := tmp_path / "profile.json")
    assert "pp" not in json.loads(path.read_text())["hardware"]
    fleet = resolved(model="qwen3-30b-a3b", profile=str(path), **given)
    (pool,) = fleet.pools
    assert (pool.parallelism, fleet.calibrated, pool.server.kv_tokens == 6400) == (layout, is_calibrated, is_calibrated)


def test_a_drafters_path_starts_at_the_scenarios_folder(tmp_path):
    (tmp_path / "head").mkdir()
    for name, expected in (("head", str(tmp_path / "head")), ("acme/head", "acme/head")):
        (tmp_path / "fleet.toml").write_text(f"[server]\ndraft_model = '{name}'")
        assert load_scenario(config=tmp_path / "fleet.toml").server.draft_model == expected


def test_trtllm_has_its_own_defaults_and_gives_the_cache_a_share_of_what_is_free():
    (pool,) = resolved(engine="TensorRT-LLM", gpu="l40s").spec.pools
    assert (pool.token_budget, pool.max_num_seqs, pool.block_size, pool.reserve_full_output) == (8192, 2048, 32, True)
    (half,) = resolved(engine="trtllm-1.2.0rc6", gpu="l40s", gpu_memory_utilization=0.45).spec.pools
    assert half.blocks == pool.blocks // 2


def test_only_the_ranks_of_a_colocated_trtllm_replica_wait_to_prefill_together():
    def timeouts(**settings):
        pools = resolved(**{"model": "qwen3-30b-a3b", "engine": "trtllm", "dp": 2} | settings).spec.pools
        return [pool.attention_dp_timeout_iters for pool in pools]

    assert (timeouts(), timeouts(attention_dp_timeout_iters=5)) == ([60], [5])
    assert timeouts(attention_dp_timeout_iters=0) == timeouts(dp=1) == timeouts(engine="vllm") == [0]
    assert timeouts(prefill=1, decode=1) == [0, 0]
    with pytest.raises(InputError, match="has no --attention-dp-timeout-iters"):
        timeouts(engine="vllm", attention_dp_timeout_iters=5)


def test_a_draft_costs_its_share_of_a_whole_lone_step_with_ranks_too():
    lone = {"model": "qwen3-30b-a3b", "dp": 4, "prompt_tokens": 1, "output_tokens": 2, "async_scheduling": False}
    (pool,) = resolved(**lone, draft_tokens=1, draft_acceptance=0, draft_cost=1).spec.pools
    host_ps = pool.cost.host_base_ps + pool.cost.host_sequence_ps
    assert (pool.draft.step_ps + host_ps) / 1e9 == pytest.approx(
        fleetfit.replay(**lone, count=1).tpot_ms.mean, rel=0.01
    )


@pytest.mark.parametrize(("choice", "is_noted"), [("router", True), ("scheduler", False)])
def test_only_the_round_robin_scheduler_has_a_use_for_a_quantum(choice, is_noted):
    result = fleetfit.replay(step_time="1ms", count=1, quantum=4, **{choice: "round-robin"})
    assert any("no effect with the other settings: --quantum" in note for note in result.notes) == is_noted
