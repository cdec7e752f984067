"""What the planner may choose, and what it must show beside its choice."""

import random

import pytest

import fleetfit
from fleetfit.errors import InputError

SLO = ["ttft.p99<=2s", "tpot.p99<=60ms"]
LLAMA_70B = {"model": "llama-3.1-70b", "gpu": "h100", "layout": "colocated", "max_num_batched_tokens": 2048}


def by_role(plan, role):
    return [candidate for candidate in plan.candidates if candidate.role == role]


def chats(rate, seconds, seed=0):
    rng, rows, now = random.Random(seed), [], 0.0
    while (now := now + rng.expovariate(rate)) < seconds:
        rows.append((round(now, 6), rng.randint(200, 2_000), rng.randint(50, 400)))
    return rows


@pytest.mark.usefixtures("short_headroom")
def test_a_rare_long_request_is_not_refused_to_save_gpus(trace_file):
    # 141 GB of weights leave two H100s under 20 GB, and 100,000 tokens take 33 GB.
    path = trace_file([(30 * n, 100_000 if n == 20 else 500, 20) for n in range(40)])
    best = fleetfit.plan(path, **LLAMA_70B, slo="ttft.p90<=5s").best
    assert (best.tp, best.result.requests.rejected, best.result.requests.truncated) == (4, 0, 0)
    assert fleetfit.plan(path, **LLAMA_70B, slo="ttft.p90<=5s", tp=2).best is None
    chosen = fleetfit.plan(path, **LLAMA_70B, slo="ttft.p90<=5s", max_model_len=4_096).best
    assert (chosen.tp, chosen.result.requests.rejected) == (2, 1)


@pytest.mark.usefixtures("short_headroom")
def test_a_lowered_length_is_the_most_that_safely_fits(trace_file):
    best = fleetfit.plan(trace_file(chats(0.2, 200)), **LLAMA_70B, tp=2, slo=SLO).best
    length = best.result.scenario.server.max_model_len
    assert 0.85 * best.result.kv_tokens < length < best.result.kv_tokens
    assert f"--max-model-len {length}" in best.launch["colocated"]


@pytest.mark.parametrize("left_open", [{"gpu": "h100"}, {"gpu": "h100,h200", "tp": 4}])
def test_measured_kv_tokens_need_their_gpu_and_layout(left_open):
    with pytest.raises(InputError, match="--gpu and --tp"):
        fleetfit.plan(model="llama-3.1-70b", **left_open, rate=1, kv_tokens=400_000, slo=SLO)


def test_routers_are_searched_where_sessions_share_prefixes():
    question = {"step_time": "base=20ms,prefill_token=0.1ms", "layout": "colocated", "users": 24, "turns": 6}
    question |= {"think_time": "2s", "prompt_tokens": 2_000, "output_tokens": 20, "slo": "ttft.p90<=900ms"}
    question |= {"count": 120, "one_off": True, "max_gpus": 32}
    # A turn that finds its history computes 2,000 tokens, and one that does not up to 12,000.
    sticky = fleetfit.plan(**question, router="session-affinity").best.replicas
    assert fleetfit.plan(**question).best.replicas <= sticky
    assert fleetfit.replay(**question, router="least-loaded", replicas=sticky).verdict == "fail"


def test_a_little_measured_gpu_must_win_at_its_slow_end(trace_file, tmp_path):
    path = trace_file(chats(150, 40))
    question = {"model": "llama-3.1-8b", "tp": 1, "layout": "colocated", "max_num_batched_tokens": 2048, "slo": SLO}
    h100, amd = (fleetfit.plan(path, **question, gpu=gpu).best for gpu in ("h100", "mi300x"))
    assert (h100.well_measured, amd.well_measured) == (True, False)
    assert amd.gpus_range[1] > amd.gpus

    def plan_where_amd_costs_the_same_with(gpus):
        offers = {"h100": 3, "mi300x": 3 * h100.gpus / gpus}
        prices = tmp_path / "prices.toml"
        prices.write_text("".join(f'[[offers]]\ngpu = "{gpu}"\non_demand = {rate}\n' for gpu, rate in offers.items()))
        return fleetfit.plan(path, **question, prices=prices)

    hopeful = plan_where_amd_costs_the_same_with(amd.gpus + 0.5)
    assert (hopeful.best.gpu, [other.gpu for other in by_role(hopeful, "worth-measuring")]) == ("h100", ["mi300x"])
    safe = plan_where_amd_costs_the_same_with(amd.gpus_range[1] + 1.5)
    # The rule picks the kind, and does not pad the size.
    assert (safe.best.gpu, safe.best.gpus) == ("mi300x", amd.gpus)
    assert [(other.gpu, other.gpus) for other in by_role(safe, "best-of-gpu")] == [("h100", h100.gpus)]


def test_the_range_is_over_every_layout(trace_file):
    path = trace_file(chats(5, 600))
    low, high = fleetfit.plan(path, **LLAMA_70B, slo=SLO).best.gpus_range
    own = [fleetfit.plan(path, **LLAMA_70B, slo=SLO, tp=tp).best.gpus_range for tp in (2, 4, 8)]
    assert len(set(own)) > 1
    assert (low, high) == (min(low for low, _ in own), min(high for _, high in own if high))


def test_the_nearest_cheaper_miss_is_named(trace_file):
    path = trace_file(chats(3, 600))
    cheaper = fleetfit.replay(path, **LLAMA_70B, tp=2, replicas=3)
    limit = f"tpot.p99<={cheaper.tpot_ms.p99 / 1.02:.2f}ms"
    plan = fleetfit.plan(path, **LLAMA_70B | {"max_gpus": 8}, tp=2, slo=[limit, "ttft.p99<=2s"])
    missed = [other for other in plan.candidates if other.replicas == 3]
    assert [(other.verdict, round(other.result.binding_check().share_of_limit, 2)) for other in missed] == [
        ("fail", 1.02)
    ]


@pytest.mark.usefixtures("short_headroom")
def test_of_fleets_that_cost_the_same_one_that_holds_the_worst_five_minutes_wins(trace_file):
    # One request a second for two hours, and ten long prompts in one window: under 1% of all, but 3% of that.
    path = trace_file([(at_s, 30_000 if at_s in range(600, 900, 30) else 100, 5) for at_s in range(7_200)])
    question = {"model": "llama-3.1-8b", "gpu": "h100", "layout": "colocated", "max_num_batched_tokens": 8192}
    # A node of two costs the same whether one GPU is used or both. Only both prefill 30,000 tokens within a second.
    question |= {"whole_nodes": True, "gpus_per_node": 2, "slo": "ttft.p99<=1s"}
    one = fleetfit.replay(path, **question, tp=1)
    assert (one.verdict, one.holds_worst_five_minutes()) == ("pass", False)
    plan = fleetfit.plan(path, **question)
    assert (plan.best.tp, plan.best.paid_gpus, by_role(plan, "holds-worst-window")) == (2, 2, [])


def test_the_range_of_a_sampled_trace_is_that_of_the_whole(trace_file):
    burst = [(4_000 + at_s, prompt, output) for at_s, prompt, output in chats(80, 30, seed=1)]
    path = trace_file(sorted([*chats(2, 14_400), *burst]))
    question = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "layout": "colocated", "slo": SLO}
    question |= {"max_num_batched_tokens": 2048}
    whole, sampled = fleetfit.plan(path, **question), fleetfit.plan(path, **question, sample_above=5_000)
    assert sampled.sampled_requests
    assert whole.best.gpus_range[1] > 1
    assert (sampled.best.gpus, sampled.best.gpus_range) == (whole.best.gpus, whole.best.gpus_range)
