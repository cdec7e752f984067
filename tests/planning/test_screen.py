"""The search over ranks, stages and expert parallelism, on a small made-up model and GPU."""

import math

import pytest
from brute_force import fewest_gpus_with_experts, least_cost_shown, problem_with_experts

import fleetfit
from fleetfit.engine import PoolSpec, StepCost
from fleetfit.planning import screen
from fleetfit.planning.bounds import fewest_replicas
from fleetfit.planning.candidates import Style, open_layouts, style_of
from fleetfit.planning.estimate import Demand, estimate
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.simulator import Simulator

pytestmark = pytest.mark.usefixtures("short_headroom")

MS = 10**9
# benchmarks/plan_check.py has these problems at their full size.
SMALL = {"max_num_batched_tokens": 1024, "max_gpus": 4}


def simulator(**settings):
    return Simulator.of(load_scenario(settings={"step_time": "1ms", "arrival": "constant"} | settings))


@pytest.mark.parametrize("seed", [1, 2, 4, 5])
def test_cost_equals_that_of_trying_every_layout(seed, tmp_path):
    settings = problem_with_experts(seed, tmp_path) | SMALL
    plan = fleetfit.plan(**settings)
    assert least_cost_shown(plan) == fewest_gpus_with_experts(load_scenario(settings=settings))
    assert not any("less likely" in note for note in plan.notes)


def test_given_parts_are_kept_and_the_flags_replay_the_fleet(cli, tmp_path):
    settings = problem_with_experts(1, tmp_path) | SMALL
    plan = fleetfit.plan(**settings, decode_dp=2, prefill_pp=1, prefill_expert_parallel=False, prefill_dp=1)
    assert {(fleet.roles, fleet.dp, fleet.pp, fleet.ep) for fleet in plan.tried} == {
        (("prefill", "decode"), (1, 2), (1, 1), (False, True))
    }
    assert (plan.best.dp, plan.best.pp, plan.best.ep) == (None, 1, None)
    assert cli("replay", list(plan.best.flags), "--json").json == plan.best.result.to_dict()


def test_layouts_that_were_not_searched_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(screen, "SCREENED_REQUESTS", 0)
    settings = problem_with_experts(4, tmp_path) | SMALL
    assert any("less likely" in note for note in fleetfit.plan(**settings).notes)


@pytest.mark.parametrize("model", ["qwen3.5-27b", "qwen3.6-35b-a3b", "nemotron-3-nano", "llama-3.1-70b"])
def test_the_screen_loses_no_shape_that_starts(model, monkeypatch):
    # A recurrent model's blocks are larger than the smallest token budget, with which it therefore does not start.
    monkeypatch.setattr(screen, "UNSCREENED_REQUESTS", 0)
    question = {"model": model, "gpu": "h200", "layout": "colocated", "rate": 30, "slo": "tpot.p99<=60ms"}
    scenario = load_scenario(settings=question)
    screened = screen.Screen(scenario, load := Simulator.of(scenario))
    monkeypatch.setattr(screened, "_allowance", 1_000)
    screened.widen(math.inf)
    usual = {layout.shape for layout in open_layouts(scenario, load.traffic) if style_of(layout.shape) == Style.SHARDS}
    assert len(usual) >= 3
    assert usual <= {layout.shape for layout in screened.layouts}


def test_a_screened_closed_loop_with_no_limit_on_waiting(monkeypatch):
    monkeypatch.setattr(screen, "UNSCREENED_REQUESTS", 0)
    question = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "layout": "colocated", "concurrency": 200}
    question |= {"slo": "tpot.p99<=12ms", "savings": False}
    screened = fleetfit.plan(**question).best
    monkeypatch.undo()
    assert screened.gpus == fleetfit.plan(**question).best.gpus > 1


def test_ranks_win_on_hopper_where_kv_memory_binds_and_the_plan_says_so(tmp_path):
    # Every shard keeps the whole of MLA's cache, so eight ranks hold several times the KV of eight shards.
    question = {"model": "deepseek-v3", "gpu": "h200", "layout": "colocated", "pp": 1, "max_num_batched_tokens": 2048}
    question |= {"prompt_tokens": 200, "output_tokens": 8_000, "count": 600, "one_off": True, "max_gpus": 48}
    plan = fleetfit.plan(**question, slo=["ttft.p99<=60s", "tpot.p99<=100ms"], html=tmp_path / "plan.html")
    assert plan.best.dp > 1
    assert not plan.best.well_measured
    assert "for tp 8" in plan.why_layout
    assert "KV tokens" in plan.why_layout
    assert plan.why_layout[1:] in (tmp_path / "plan.html").read_text(encoding="utf-8")


def test_a_dense_model_gets_stages_only_where_no_node_holds_it():
    question = {"gpu": "h100", "layout": "colocated", "max_num_batched_tokens": 2048, "slo": "e2e.p99<=60s"}
    question |= {"count": 5, "one_off": True}
    # 810 GB of weights are more than the 640 GB of a node.
    best = fleetfit.plan(model="llama-3.1-405b", **question).best
    assert (best.gpus, best.pp > 1) == (16, True)
    assert {fleet.pp for fleet in fleetfit.plan(model="llama-3.1-70b", **question).tried} == {(1,)}


@pytest.mark.parametrize(("dp", "pp", "expected"), [(1, 1, 27), (4, 1, 14), (1, 3, 9)])
def test_the_capacity_bound_shares_own_work_among_ranks_but_not_that_of_experts(dp, pp, expected):
    # Each second brings 10,000 tokens, of 2 ms on their own rank and 1 ms of experts. The bound counts on 90% of that.
    cost = StepCost(prefill_token_ps=2 * MS, expert_curve=((0, 0), (1, MS)))
    pool = PoolSpec(role="prefill", cost=cost, dp=dp, pp=pp)
    load = simulator(rate=9.99, prompt_tokens=1_000)
    assert fewest_replicas(load, pool, may_shed=False) == expected


def test_mean_limits_bound_a_closed_loop():
    # 100 clients that wait at most 2 s send 50 prompts a second, of 0.1 s each. The bound counts on 90% of that.
    pool = PoolSpec(role="prefill", cost=StepCost(prefill_token_ps=MS))
    loop = {"concurrency": 100, "prompt_tokens": 100, "arrival": "poisson"}
    assert fewest_replicas(simulator(**loop, slo="e2e.mean<=2s"), pool, may_shed=False) == 5
    assert fewest_replicas(simulator(**loop, slo="e2e.p50<=2s"), pool, may_shed=False) == 1


def test_the_estimate_of_a_decode_pool_follows_from_littles_law():
    # Within 20 ms a rank decodes 100 requests, and so 5,000 tokens a second. Two ranks carry a tenth of the load.
    pool = PoolSpec(role="decode", dp=2, cost=StepCost(base_ps=10 * MS, decode_token_ps=MS // 10))
    demand = Demand.of(simulator(rate=100, output_tokens=1_000, slo="tpot.mean<=20ms"), min_headroom=1)
    assert estimate(pool, demand).replicas == pytest.approx(10, rel=0.05)


def test_the_batch_of_a_fleet_that_drafts_counts_each_request_once():
    question = {"model": "qwen3-8b", "gpu": "h100", "replicas": 1, "max_gpus": 2, "max_num_batched_tokens": 2048}
    question |= {"concurrency": 4, "count": 40, "prompt_tokens": 20, "output_tokens": 200, "slo": "ttft.p99<=9s"}
    plan = fleetfit.plan(**question, draft_tokens=2, draft_acceptance=0.8)
    # Four clients keep just under four requests in the batch of one GPU.
    assert 3.5 <= float(plan.why_layout.split("decodes ")[1].split()[0]) <= 4


def test_the_assumed_kv_link_is_that_of_the_chosen_fleet():
    question = {"model": "qwen3-8b", "gpu": "b200,l40s", "tp": 1, "layout": "split", "max_num_batched_tokens": 2048}
    plan = fleetfit.plan(**question, rate=1, count=3, one_off=True, slo="ttft.p99<=9s")
    assert plan.best.gpu == "l40s"
    assert f"KV link {plan.best.result.scenario.fleet.kv_transfer} (--kv-transfer)" in plan.assumptions
