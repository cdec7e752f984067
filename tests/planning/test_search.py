"""`plan`'s search, against trying every fleet and against servers simple enough to work by hand."""

import shlex

import pytest
from brute_force import candidates, cheapest_cost, least_cost_shown, small_problem

import fleetfit
from fleetfit.planning import plan as planner
from fleetfit.planning import search, stand_in
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.simulator import Simulator

# Evenly spaced requests of 100 ms each, one at a time: n replicas hold exactly 10 n a second.
CONVEYOR = {"step_time": "100ms", "max_num_seqs": 1, "output_tokens": 1, "arrival": "constant", "duration": "60s"}
CONVEYOR |= {"one_off": True}
LLAMA_70B = "--model llama-3.1-70b --gpu h100 --slo ttft.p99<=2s --slo tpot.p99<=60ms"


@pytest.mark.usefixtures("short_headroom")
@pytest.mark.parametrize("seed", range(48))
def test_cost_equals_that_of_trying_every_candidate(seed, monkeypatch):
    gpus, settings = small_problem(seed)
    expected = cheapest_cost(load_scenario(settings=settings), candidates(settings["max_gpus"], gpus))
    assert least_cost_shown(fleetfit.plan(**settings)) == expected
    # Large problems get the pruned search alone, so that must be right by itself.
    monkeypatch.setattr(search, "EXHAUSTIVE_REQUESTS", 0)
    assert least_cost_shown(fleetfit.plan(**settings)) == expected


def test_size_cost_and_headroom_of_a_conveyor():
    plan = fleetfit.plan(**CONVEYOR, rate=25, prompt_tokens=999, gpu_price=2, slo="e2e.max<=100ms")
    best = plan.best
    assert (best.replicas, best.cost_per_hour, best.cost_per_month, best.price_source) == (3, 6, 6 * 730, "user")
    assert best.cost_per_million_tokens == pytest.approx(6 / (25 * 1000 * 3600) * 1e6, rel=0.01)
    assert best.headroom == pytest.approx(30 / 25, abs=0.015)
    assert best.gpus_range == (3, 3)
    (fewer,) = (candidate for candidate in plan.candidates if candidate.role == "one-fewer")
    assert (fewer.replicas, fewer.verdict, fewer.cause) == (2, "fail", "queueing")
    assert any("TPOT has no limit" in warning for warning in plan.warnings)


def test_min_headroom_buys_the_larger_fleet():
    settings = {**CONVEYOR, "rate": 25, "slo": "e2e.max<=100ms", "min_headroom": 1.5}
    assert fleetfit.plan(**settings).best.replicas == 4
    assert fleetfit.replay(**settings, replicas=3).verdict == "fail"


def test_what_the_user_fixed_is_kept():
    settings = {**CONVEYOR, "rate": 25, "slo": "e2e.max<=200ms"}
    assert fleetfit.plan(**settings, replicas=7).best.replicas == 7
    split = fleetfit.plan(**settings, decode=5).best
    assert (split.prefill, split.decode, split.replicas) == (3, 5, None)
    too_few = fleetfit.plan(**settings, replicas=2)
    assert too_few.best is None
    assert "queueing" in too_few.reason
    assert "--max-gpus" in fleetfit.plan(**settings, max_gpus=2).reason


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("queueing", {"step_time": "10ms", "max_num_seqs": 4, "slo": "ttft.p99<=100ms"}),
        ("kv-memory", {"step_time": "10ms", "kv_tokens": 2_500, "slo": "ttft.p99<=100ms"}),
        ("prefill-interference", {"step_time": "base=5ms,prefill_token=0.1ms", "slo": "tpot.p99<=10ms"}),
        ("decode-speed", {"step_time": "base=5ms,decode_token=1ms", "slo": "tpot.p99<=10ms"}),
    ],
)
def test_cause_of_the_miss_with_one_replica_fewer(cause, settings):
    plan = fleetfit.plan(**settings, rate=20, count=2_000, one_off=True, output_tokens=50, layout="colocated")
    assert [candidate.cause for candidate in plan.candidates if candidate.role == "one-fewer"] == [cause]


@pytest.mark.usefixtures("short_headroom")
def test_plan_names_the_fleet_that_holds_the_worst_five_minutes(trace_file):
    path = trace_file(sorted([(second, 10, 1) for second in range(1_200)] + [(700.5, 10, 1)] * 10))
    settings = {"step_time": "10ms", "max_num_seqs": 1, "slo": "ttft.p99<=20ms", "layout": "colocated"}
    plan = fleetfit.plan(path, **settings)
    (steadier,) = (candidate for candidate in plan.candidates if candidate.role == "holds-worst-window")
    # P99 of 310 lets three be late. Three replicas leave four of the ten past 20 ms, and four leave two.
    assert (plan.best.replicas, steadier.replicas) == (1, 4)
    assert fleetfit.plan(path, **settings, slo_window="5m").best.replicas == 4


def test_real_trace_plan_replays_and_no_cheaper_fleet_passes(cli, azure):
    ran = cli("plan", azure, LLAMA_70B, "--json")
    best = ran.json["best"]
    assert ran.status == 0
    assert cli("replay", best["flags"], "--json").json == best["result"]
    assert best["result"]["verdict"] == "pass"
    assert cli("replay", best["flags"], f"--load-scale {best['headroom']}").status == 0
    assert cli("replay", best["flags"], f"--load-scale {best['headroom'] * 1.1}").status == 1
    assert best["gpus_range"][0] <= best["gpus"] <= best["gpus_range"][1]
    scenario = load_scenario(azure, settings={"model": "llama-3.1-70b", "slo": ["ttft.p99<=2s", "tpot.p99<=60ms"]})
    assert cheapest_cost(scenario, candidates(best["gpus"] - 1, ["h100"])) is None


def test_default_plan_fits_one_screen(cli):
    ran = cli("plan")
    assert ran.status == 0
    assert len(ran.out.splitlines()) <= 24
    for expected in ("an hour", "a month", "per million tokens", "indicative", "Headroom", "one fewer", "vllm serve"):
        assert expected in ran.out


def test_one_price_is_not_spread_over_every_gpu_type():
    plan = fleetfit.plan(model="llama-3.1-8b", rate=5, count=100, gpu_price=2, slo="ttft.p99<=1s")
    assert {candidate.gpu for candidate in plan.candidates} == {"h100"}
    assert "--gpu-price" in plan.notes[0]


def test_gpu_range_of_a_capacity_bound_fleet_follows_the_step_error():
    settings = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "layout": "colocated", "max_num_batched_tokens": 8192}
    best = fleetfit.plan(**settings, rate=400, prompt_tokens=2000, slo="e2e.p99<=30s", savings=False).best
    steps = best.result.model_error.tpot
    needed = best.gpus / best.headroom
    assert best.gpus_range == pytest.approx((needed * steps.low, needed * steps.high), rel=0.12)


@pytest.mark.parametrize("more", [{}, {"slo_window": "5m"}, {"layout": "split"}])
def test_a_plan_from_a_sample_is_the_plan_from_the_whole_trace(more):
    question = {"step_time": "base=200ms,prefill_token=1ms", "max_num_seqs": 4, "output_tokens": "1..20"}
    question |= {"hourly_rates": "0.5,1,4,2", "layout": "colocated", "slo": "ttft.p99<=4s"} | more
    whole, sampled = fleetfit.plan(**question), fleetfit.plan(sample_above=20_000, **question)
    assert whole.sampled_requests is None
    assert sampled.sampled_requests < whole.best.result.requests.offered / 2
    assert (sampled.best.gpus, sampled.best.result.requests) == (whole.best.gpus, whole.best.result.requests)
    assert {other.verdict for other in sampled.candidates if other.role == "one-fewer"} == {"fail"}
    # Two splits of equal cost may differ in headroom, so it is checked on the fleet itself.
    scenario, factor = sampled.best.result.scenario, sampled.best.headroom
    assert fleetfit.replay(scenario, load_scale=factor).verdict == "pass"
    assert fleetfit.replay(scenario, load_scale=1.1 * factor).lasting_verdict() != "pass"


def test_a_burst_that_the_sample_misses_does_not_flatter_the_headroom(trace_file):
    # One request a second, but for two minutes with 2.8. Those take three replicas, and the rest one.
    burst = [4_000 + n / 2.8 for n in range(336)]
    path = trace_file([(at_s, 10, 1) for at_s in [*range(4_000), *burst, *range(4_120, 14_400)]])
    question = {"step_time": "1s", "max_num_seqs": 1, "layout": "colocated", "slo": "e2e.p99<=10s"}
    plan = fleetfit.plan(path, sample_above=1_000, **question)
    (fewer,) = (other for other in plan.candidates if other.role == "one-fewer")
    assert (plan.best.replicas, fewer.verdict, fewer.cause) == (3, "fail", "queueing")
    assert fleetfit.replay(path, **question, replicas=3, load_scale=plan.best.headroom).verdict == "pass"
    assert fleetfit.replay(path, **question, replicas=3, load_scale=1.1 * plan.best.headroom).verdict == "fail"
    assert any("sample" in warning and "as hard as the whole" in warning for warning in plan.warnings)


@pytest.mark.parametrize("is_in_sample", [True, False])
def test_a_brief_change_of_mix_picks_the_layout(trace_file, monkeypatch, is_in_sample):
    # Two minutes of long outputs end an hour of long prompts. At tp 2 this model has little room for their KV.
    rows = [(n / 10, 1_400, 4) for n in range(36_000)] + [(3_600 + n / 8, 100, 1_200) for n in range(960)]
    question = {"model": "llama-3.1-70b", "gpu": "h100", "layout": "colocated", "max_num_batched_tokens": 1024}
    question |= {"slo": ["ttft.p99.9<=3s", "e2e.p99.9<=60s"], "savings": False, "spread": "0s"}
    path = trace_file(rows)
    whole, carried = fleetfit.plan(path, **question).best, fleetfit.plan(path, **question, gpus=8, tp=4).best
    if not is_in_sample:
        monkeypatch.setattr(stand_in, "_LEAN", 0.2)
    sampled = fleetfit.plan(path, **question, sample_above=5_000)
    assert sampled.sampled_requests
    assert sampled.best.gpus == whole.gpus == 8
    assert fleetfit.plan(path, **question, sample_above=5_000, gpus=8).best.headroom > 0.9 * carried.headroom


def test_a_sample_that_lacks_a_limited_class_is_not_used(tmp_path):
    rows = "".join(f"{second},10,1,{'rare' if second == 0 else 'usual'}\n" for second in range(7_200))
    (path := tmp_path / "trace.csv").write_text(f"arrival_s,prompt_tokens,output_tokens,class\n{rows}")
    question = {"step_time": "1s", "max_num_seqs": 1, "layout": "colocated", "sample_above": 1_000}
    assert fleetfit.plan(path, **question, slo="usual:ttft.p99<=2s").sampled_requests
    assert fleetfit.plan(path, **question, slo="rare:ttft.p99<=2s").sampled_requests is None


def test_of_fleets_that_cost_the_same_the_one_with_most_headroom_wins():
    question = {"model": "llama-3.1-70b", "gpu": "h100", "max_num_batched_tokens": 512, "rate": 12, "count": 1_500}
    question |= {"one_off": True}
    question |= {"prompt_tokens": "200..3000", "output_tokens": "10..100", "slo": ["ttft.p99<=2s", "tpot.p99<=80ms"]}
    # Eight GPUs either way. Two large replicas are further from the limits, but four small ones outlast them.
    large, small = {"tp": 4, "replicas": 2}, {"tp": 2, "replicas": 4}
    shares = [fleetfit.replay(**question, **fleet).binding_check().share_of_limit for fleet in (large, small)]
    assert shares[0] < shares[1] < 1
    assert [fleetfit.replay(**question, **fleet, load_scale=1.1).verdict for fleet in (large, small)] == [
        "fail",
        "pass",
    ]
    best = fleetfit.plan(**question, layout="colocated").best
    assert (best.tp, best.replicas) == (2, 4)


def test_many_replicas_are_compared_in_slices_and_sized_whole():
    # Each request holds one of a replica's 10 places for 10 s, so 99.5 a second fill 995 of them.
    question = {"step_time": "1s", "max_num_seqs": 10, "output_tokens": 10, "arrival": "constant", "rate": 99.5}
    plan = fleetfit.plan(**question, layout="colocated", slo="ttft.p99<=30s", savings=False)
    (fewer,) = (other for other in plan.candidates if other.role == "one-fewer")
    assert "a few replicas" in plan.reason
    assert (plan.best.replicas, plan.best.headroom, fewer.verdict) == (100, 1, "fail")


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("searching", "no fleet has passed yet"),
        ("best so far", "The best so far is"),
        ("checking the alternatives (", r"3 GPUs at \$6.00 an hour, as 3 colocated.*passed a full replay"),
        ("looking for savings", r"3 GPUs at \$6.00 an hour. It passed a full replay"),
    ],
)
def test_ctrl_c_tells_of_the_best_fleet_so_far(cli, stage, expected):
    def interrupt(line):
        if stage in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=f"unfinished.*{expected}") as stopped:
        fleetfit.plan(**CONVEYOR, rate=25, gpu_price=2, slo="e2e.max<=100ms", progress=interrupt)
    if flags := str(stopped.value).partition("fleetfit replay ")[2]:
        assert cli("replay", shlex.split(flags)).status == 0


def test_a_very_long_trace_is_replayed_only_for_the_winner_and_one_fewer(trace_file, monkeypatch):
    # Each takes a second, and 11.5 come in one.
    path = trace_file([(n / 11.5, 10, 1) for n in range(160_000)])
    question = {"step_time": "1s", "max_num_seqs": 1, "layout": "colocated", "slo": "e2e.p99<=2s", "savings": False}
    whole_runs, run = [], Simulator.run

    def counted(simulator, spec):
        whole_runs.extend([spec.pools[0].replicas] * (not simulator.stands_in))
        return run(simulator, spec)

    monkeypatch.setattr(Simulator, "run", counted)
    monkeypatch.setattr(planner, "VERY_LONG_REQUESTS", 100_000)
    plan = fleetfit.plan(path, **question, sample_above=1_000)
    assert (plan.best.replicas, whole_runs) == (12, [12, 11])
    assert plan.best.headroom == pytest.approx(12 / 11.5, abs=0.045)
    assert any("headroom from a larger sample" in warning for warning in plan.warnings)
