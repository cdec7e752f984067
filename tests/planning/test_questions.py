"""The buyers' questions of docs/recipes.md, each against plans and replays made one at a time."""

import random
from itertools import product

import pytest

import fleetfit
from fleetfit.planning import savings

pytestmark = pytest.mark.usefixtures("short_headroom")

# A replica serves one request at a time, in 10 ms for each token.
ONE_AT_A_TIME = {"step_time": "10ms", "max_num_seqs": 1, "layout": "colocated", "jobs": 1}
LIMITS = ["ttft.p99<=1s", "tpot.p99<=50ms"]
SMALL = {"tp": 1, "layout": "colocated", "max_num_batched_tokens": 2048, "slo": LIMITS, "jobs": 1}


def poisson_rows(count, rate, prompt=(500, 3000), output=(20, 200)):
    dice, now, rows = random.Random(1), 0, []
    for _ in range(count):
        now += dice.expovariate(rate)
        rows.append((round(now, 6), dice.randint(*prompt), dice.randint(*output)))
    return rows


def words(settings):
    return [f"--{name.replace('_', '-')}={each}" for name, value in settings.items() for each in listed(value)]


def listed(value):
    return value if isinstance(value, list) else [value]


# What would make it cheaper?


def test_each_saving_replays_and_is_no_more_than_a_plan_finds(cli, trace_file, tmp_path):
    log, page = trace_file(poisson_rows(600, 12)), tmp_path / "plan.html"
    asked = {**SMALL, "model": "qwen3-32b", "gpu": "h100", "tp": 2, "gpu_price": 2}
    plan = fleetfit.plan(log, **asked, html=page)
    assert [saving.change for saving in plan.savings] == ["fp8-kv-cache", "fp8-weights", "looser-limit"]
    assert [saving.may_change_output for saving in plan.savings] == [True, True, False]
    assert plan.best.flags == fleetfit.plan(log, **asked, savings=False).best.flags
    found = [saving for saving in plan.savings if saving.outcome == "saves"]
    assert "fp8-weights" in [saving.change for saving in found]
    for saving in found:
        assert cli("replay --json", list(saving.flags)).json["verdict"] == "pass"
        assert saving.saving_per_month == (plan.best.gpus - saving.gpus) * 2 * 730 > 0
        rest = {name: value for name, value in asked.items() if name != "slo" or saving.change != "looser-limit"}
        alone = cli("plan", log, "--json --no-savings", words(rest), list(saving.change_flags)).json
        assert alone["best"]["gpus"] <= saving.gpus
        assert alone["savings"] == []
    assert "FP8 can change the model" in page.read_text("utf-8")


def test_a_looser_limit_saves_what_the_queue_allows(cli, trace_file):
    """Eight requests of 100 ms come together. Four replicas end them within 200 ms, and two within 400 ms."""
    log = trace_file([(second, 1, 10) for second in range(30) for _ in range(8)])
    ran = cli("plan", log, words(ONE_AT_A_TIME), "--slo e2e.max<=210ms --gpu-price 1 --spread 0s")
    assert "Cheapest fleet: 4 GPUs" in ran.out
    row = next(line for line in ran.out.splitlines() if line.startswith("--slo"))
    assert "e2e.p100<=420ms" in row and "2 replicas" in row and "$1,460 (50%)" in row


def test_a_saving_of_one_replica_in_twenty_five_is_found(trace_file):
    """Of 25 requests that come together, the first ends in 10 ms. One other may wait for it, and no more."""
    log = trace_file([(second, 1, 50 if place else 1) for second in range(8) for place in range(25)])
    plan = fleetfit.plan(log, **ONE_AT_A_TIME, slo="ttft.max<=15ms", router="least-loaded", spread="0s")
    assert (plan.best.gpus, [saving.gpus for saving in plan.savings]) == (25, [24])


def test_a_saving_may_need_another_token_budget_or_be_too_near_for_a_probe(cli):
    asked = {"daily_users": 100_000, "requests_per_user": 12, "preset": "rag", "model": "llama-3.1-8b", "gpu": "h100"}
    plan = fleetfit.plan(**asked, tp=1, layout="colocated", slo=["ttft.p99<=500ms", "tpot.p99<=25ms"], jobs=1)
    found = {saving.change: saving for saving in plan.savings if saving.outcome == "saves"}
    assert {"fp8-weights", "looser-limit"} <= set(found)
    for saving in found.values():
        assert saving.gpus < plan.best.gpus
        assert cli("replay --json", list(saving.flags)).json["verdict"] == "pass"


def test_no_saving_rests_on_a_short_run():
    """This load keeps 2.1 replicas busy. Two would get through 20 seconds of it within the doubled limit."""
    asked = {"rate": 21, "arrival": "constant", "duration": "20s", "prompt_tokens": 1, "output_tokens": 10}
    assert fleetfit.plan(**asked, **ONE_AT_A_TIME, slo="e2e.p99<=2s", one_off=True).best.gpus == 2
    plan = fleetfit.plan(**asked, **ONE_AT_A_TIME, slo="e2e.p99<=1s")
    assert (plan.best.gpus, [saving.outcome for saving in plan.savings]) == (3, ["none-found"])


def test_offload_is_offered_for_shared_prefixes_and_nothing_twice():
    asked = {"rate": 30, "count": 400, "one_off": True, "system_prompt_tokens": 20_000, "system_prompts": 60}
    server = {"model": "llama-3.1-8b", "gpu": "h100", "router": "round-robin", "quantization": "fp8"}
    plan = fleetfit.plan(**asked, **server, **SMALL, kv_cache_dtype="fp8")
    assert [saving.change for saving in plan.savings] == ["kv-offload", "looser-limit"]
    assert plan.savings[0].change_flags == ("--kv-offloading-size", "128GiB")


def test_a_long_trace_claims_only_what_it_replayed(trace_file, monkeypatch):
    monkeypatch.setattr(savings, "LONG_TRACE_REQUESTS", 100)
    log, asked = trace_file(poisson_rows(400, 60)), {**SMALL, "model": "llama-3.1-8b", "gpu": "a100-80gb"}
    some, every = (fleetfit.plan(log, **asked, savings=wanted).savings for wanted in (None, True))
    assert sum(saving.outcome == "saves" for saving in every) > 1
    assert [saving.gpus for saving in some if saving.gpus] == [min(saving.gpus for saving in every if saving.gpus)]
    assert {saving.outcome for saving in some} >= {"saves", "not-replayed"}
    monkeypatch.setattr(savings, "VERY_LONG_REQUESTS", 100)
    unasked = fleetfit.plan(log, **asked).savings
    assert not any(saving.gpus for saving in unasked) and "not-replayed" in {saving.outcome for saving in unasked}


# What can my GPUs do?


@pytest.mark.parametrize("rate", [8, 80])
def test_given_gpus_carry_as_much_as_the_best_fleet_of_that_size(rate, cli, trace_file):
    log = trace_file(poisson_rows(1500, rate, output=(5, 40)))
    asked = {"step_time": "base=5ms,prefill_token=0.05ms", "slo": ["ttft.p99<=1s", "tpot.p99<=20ms"], "jobs": 1}
    fleets = [{"replicas": 5}, *({"prefill": count, "decode": 5 - count} for count in range(1, 5))]
    alone = [fleetfit.plan(log, **asked, **fleet, load_scale=24 / rate).best for fleet in fleets]
    most = max(best.headroom for best in alone if best) * 24 / rate
    ran = cli("plan", log, "--gpus 5 --json", words(asked))
    best = ran.json["best"]
    assert (ran.status, best["gpus"], best["headroom"]) == (0, 5, pytest.approx(most, rel=0.06))
    assert (best["headroom"] > 1) == (best["verdict"] == "pass") == (rate == 8)
    assert cli("replay --json", best["flags"], "--load-scale", best["headroom"]).json["verdict"] == "pass"


def test_given_gpus_hold_a_whole_number_of_clients(cli, tmp_path):
    """A request takes 100 ms, so each replica ends those of three clients within 350 ms."""
    flags = "--gpus 3 --concurrency 20 --prompt-tokens 1 --output-tokens 10 --slo"
    plan = cli("plan --json", words(ONE_AT_A_TIME), flags, "e2e.p99<=350ms --html", tmp_path / "plan.html").json
    assert plan["best"]["headroom"] == 9 / 20
    assert "Falls short of this traffic" in (tmp_path / "plan.html").read_text("utf-8")
    assert "wait without limit" in cli("plan", words(ONE_AT_A_TIME), flags, "tpot.p99<=50ms").err


def test_given_gpus_may_be_too_few_or_left_over(cli, trace_file):
    asked = [trace_file(poisson_rows(200, 5)), words({**SMALL, "model": "llama-3.1-70b", "gpu": "h100", "tp": 4})]
    ran = cli("plan --gpus 3", *asked)
    assert ran.status == 1 and "No layout fits on 3 GPUs" in ran.out and "takes 4" in ran.out
    assert "leaves 3 GPUs unused" in cli("plan --gpus 7", *asked).out
    assert "unused, as you gave its replica count" in cli("plan --gpus 8 --replicas 1", *asked).out
    assert "Whole nodes make that 8 GPUs" in cli("plan --gpus 4 --whole-nodes", *asked).out
    assert "At 50x the load, as --min-headroom asks" in cli("plan --gpus 4 --min-headroom 50", *asked).out
    assert "--gpus is a question for `plan`" in cli("replay --gpus 4", asked[0]).err


def test_a_sweep_of_given_gpus_shows_what_each_number_carries(cli, tmp_path):
    flags = "--concurrency 20 --prompt-tokens 1 --output-tokens 10 --slo e2e.p99<=350ms --count 200 --one-off --html"
    out = cli("sweep --plan --vary gpus=2,4", words(ONE_AT_A_TIME), flags, tmp_path / "sweep.html").out
    assert "Most traffic by gpus" in out and "0.3x" in out and "0.6x" in out


def test_thinning_does_not_hide_requests_that_no_fleet_can_serve(trace_file):
    log = trace_file([(second, 1, 100 if second % 50 == 7 else 5) for second in range(200)])
    plan = fleetfit.plan(log, gpus=2, **ONE_AT_A_TIME, slo="e2e.max<=500ms")
    assert plan.best is None and "the floor of e2e.p100 is 1 s" in plan.reason


# What does my whole gateway cost?


@pytest.fixture
def gateway(trace_file):
    def write(*names, count=300, rate=30):
        rows = [(*row, names[index % len(names)]) for index, row in enumerate(poisson_rows(count, rate))]
        return trace_file(rows, ["model"])

    return write


def test_the_bill_is_the_sum_of_plans_made_one_at_a_time(cli, gateway, tmp_path):
    served = {"hosted_vllm/meta-llama/Llama-3.1-8B-Instruct": "llama-3.1-8b", "gpt-4o-2024": "qwen3-14b"}
    log, asked = gateway(*served, "<b>closed</b>", ""), {**SMALL, "gpu": "h100"}
    ran = cli("plan", log, words(asked), "--per-model --model-map GPT-4o*=qwen3-14b --json --html", tmp_path / "p.html")
    alone = {name: fleetfit.plan(log, filter=f"model={name}", model=served[name], **asked).best for name in served}
    bill = ran.json
    assert bill["cost_per_month"] == sum(best.cost_per_month for best in alone.values())
    for name, best in alone.items():
        assert bill["models"][name]["best"]["result"]["ttft_ms"]["p99"] == best.result.ttft_ms.p99
    assert list(bill["unplanned"]) == ["<b>closed</b>", "(no model)"]
    assert set(bill["models"]) == {*served, *bill["unplanned"]}
    assert ran.status == 1 and "leaves out <b>closed</b>, (no model): 50%" in ran.err
    page = (tmp_path / "p.html").read_text("utf-8")
    assert "2 of 4 models" in page and "<b>closed" not in page


def test_ctrl_c_names_the_models_that_have_no_plan_yet(gateway):
    def interrupt(line):
        if line.startswith("b: "):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=r"bill is unfinished. a takes \d+ GPUs. Not planned yet: b, c. For b"):
        fleetfit.plan(gateway("a", "b", "c"), per_model=True, **ONE_AT_A_TIME, slo="e2e.p99<=9s", progress=interrupt)


def test_every_request_is_in_exactly_one_plan(gateway):
    log = gateway("a", "A", "a", "b", "a,b", "", count=18, rate=1)
    bill = fleetfit.plan(log, per_model=True, **ONE_AT_A_TIME, slo="ttft.p99<=9s", gpu_price=1)
    assert bill.to_frame()["gpus"].sum() == bill.gpus and all(name in repr(bill) for name in bill.models)
    offered = {name: plan.best.result.requests.offered for name, plan in bill.models.items()}
    assert offered == bill.requests == {"a": 9, "b": 3, "a,b": 3, "(no model)": 3}
    assert (bill.cost_per_month, bill.verdict) == (4 * 730, "pass")
    assert any(warning.startswith("b has only 3 requests") for warning in bill.warnings)


def test_a_quota_is_shared_at_least_cost(gateway, tmp_path):
    names, rates = ["llama-3.1-8b", "qwen3-14b"], {"h100": 2, "a100-80gb": 1.9}
    log, prices = gateway(*names), tmp_path / "prices.toml"
    needs = {
        (name, gpu): fleetfit.plan(log, filter=f"model={name}", model=name, gpu=gpu, savings=False, **SMALL).best.gpus
        for name, gpu in product(names, rates)
    }
    quota = max(needs[name, "h100"] for name in names)
    offers = [f'[[offers]]\ngpu = "{gpu}"\non_demand = {rate}\n' for gpu, rate in rates.items()]
    prices.write_text(f"{offers[0]}quota = {quota}\n{offers[1]}")
    costs = {
        gpus: 730 * sum(needs[name, gpu] * rates[gpu] for name, gpu in zip(names, gpus, strict=True))
        for gpus in product(rates, repeat=2)
    }
    assert costs.pop(("h100", "h100")) < min(costs.values())
    bill = fleetfit.plan(log, per_model=True, prices=prices, savings=False, **SMALL)
    assert bill.cost_per_month == pytest.approx(min(costs.values()))


def test_a_quota_that_cannot_be_met_names_who_is_left_out(cli, gateway):
    log = gateway("big", "big", "small", count=30, rate=0.1)
    ran = cli("plan", log, words(ONE_AT_A_TIME), "--per-model --max-gpus 1 --slo ttft.p99<=9s")
    assert ran.status == 1
    assert "1 of 2 models: 1 GPU" in ran.out and "No plan for small. The quota has no room" in ran.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--per-model --model-map gpt4=llama-3.1-8b", "unknown name in the log 'gpt4'"),
        ("--per-model --model-map gpt-4o=lama", "unknown model 'lama'"),
        ("--per-model --gpu h1000", "h1000"),
        ("--per-model --model llama-3.2-1b --gpu h100 --tp 1 --kv-tokens 9000", "true only of the model"),
        ("--per-model --concurrency 4", "divide among models"),
        ("--model-map gpt-4o=llama-3.1-8b", "--per-model"),
    ],
)
def test_a_mistake_in_the_question_is_an_error(flags, message, cli, gateway):
    ran = cli("plan", gateway("gpt-4o", "llama-3.1-8b", count=4), flags)
    assert ran.status == 2 and message in ran.err


# We have no log yet


def test_daily_users_are_planned_as_the_rate_of_their_peak_hour(cli, tmp_path):
    asked = {**ONE_AT_A_TIME, "output_tokens": 10, "slo": "e2e.p99<=2s", "gpu_price": 1}
    api = {"api_prompt_price": 0, "api_output_price": 1}
    daily = words({**asked, **api, "daily_users": 36_000, "requests_per_user": 10, "peak_hour_share": "25%"})
    ran, alone = cli("plan --json", daily), fleetfit.plan(rate=25, **asked).best
    best = ran.json["best"]
    assert (best["gpus"], best["headroom"], ran.json["scenario"]["workload"]["rate"]) == (3, alone.headroom, 25)
    # An API charges for a day's 3.6 million output tokens, and not for 24 peak hours.
    assert best["break_even"]["api_cost_per_month"] == pytest.approx(3.6 * 730 / 24, rel=0.03)
    assert "Peak hour: 25 requests/s = 36,000 daily users x 10 requests x 25%" in cli("replay", best["flags"]).out
    (stored := tmp_path / "plan.json").write_text(ran.out)
    for flags, rate in (("--daily-users 3600", 2.5), ("--rate 7", 7)):
        assert cli("replay --json --count 9 -c", stored, flags).json["scenario"]["workload"]["rate"] == rate


@pytest.mark.parametrize(
    ("preset", "prompt", "output"), [("chat", 1155, 211), ("rag", 2944, 283), ("coding-agent", 44_000, 461)]
)
def test_a_preset_has_the_means_of_its_source(preset, prompt, output):
    """The agents' prompts are those of the preset's shorter sessions."""
    traffic = fleetfit.inspect(preset=preset, daily_users=36_000, requests_per_user=10, duration="1h")
    assert traffic.requests == pytest.approx(36_000, rel=0.08)
    assert traffic.prompt_tokens.mean == pytest.approx(prompt, rel=0.05)
    assert traffic.output_tokens.mean == pytest.approx(output, rel=0.05)


def test_a_preset_overrides_an_example_and_yields_to_flags():
    traffic = fleetfit.inspect(example="chat", preset="rag", output_tokens=7, count=500)
    assert traffic.prompt_tokens.p50 > 2750 and traffic.output_tokens.max == 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--daily-users 100", "needs --requests-per-user"),
        ("--requests-per-user 5", "Give --daily-users"),
        ("--daily-users 100 --requests-per-user 5 --rate 3", "cannot be used with"),
        ("--daily-users 100 --requests-per-user 5 --peak-hour-share 10", "out of range"),
        ("--preset rag", "Add --daily-users or --rate"),
    ],
)
def test_half_a_description_of_the_users_is_refused(flags, message, cli):
    ran = cli("plan", flags)
    assert ran.status == 2 and message in ran.err
