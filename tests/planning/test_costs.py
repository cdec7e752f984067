"""Prices, spare replicas and schedules, against answers worked by hand."""

from itertools import product

import pytest

import fleetfit
from fleetfit.simulation.pricing import Tariff, cheapest_mix

# Each replica serves exactly 10 of these a second.
TEN_A_SECOND = {
    "step_time": "100ms",
    "max_num_seqs": 1,
    "output_tokens": 1,
    "prompt_tokens": 100,
    "arrival": "constant",
    "layout": "colocated",
    "slo": "ttft.p99<=150ms",
}
SMALL = {"model": "llama-3.1-8b", "tp": 1, "rate": 60, "count": 1200, "prompt_tokens": 2000, "output_tokens": 100}
SMALL |= {"one_off": True, "max_num_batched_tokens": 4096, "slo": ["ttft.p99<=1s", "tpot.p99<=40ms"]}


@pytest.fixture
def prices(tmp_path):
    def write(*offers, more=""):
        rows = ("[[offers]]\n" + "".join(f"{key} = {value!r}\n" for key, value in offer.items()) for offer in offers)
        (tmp_path / "prices.toml").write_text("".join(rows) + more)
        return str(tmp_path / "prices.toml")

    return write


@pytest.mark.parametrize(
    ("reserved_rate", "reserved", "hourly"), [(1, 5, 6.5), (2, 2, 10), (2.9, 2, 11.8), (3.5, 0, 12)]
)
def test_a_gpu_is_reserved_if_it_is_used_past_the_break_even(reserved_rate, reserved, hourly):
    # Two GPUs run always, three more half of the time, and four more an eighth of it.
    mix = cheapest_mix(Tariff("h100", 3, reserved_rate, None, 1, False), {2: 12, 5: 9, 9: 3})
    assert (mix.reserved_gpus, mix.peak_gpus, mix.cost_per_month) == (reserved, 9, pytest.approx(730 * hourly))


def test_a_schedule_follows_the_hours_and_pays_for_its_cold_starts(cli):
    question = {"hourly_rates": "0.5,2.5,1.5,0.5", "by": "1h", "cold_start": "6m", "gpu_price": 4, "reserved_price": 2}
    plan = fleetfit.plan(**TEN_A_SECOND | {"step_time": "1s", "slo": "ttft.p99<=1.5s"}, **question)
    schedule = plan.schedule
    assert ([period.gpus for period in schedule.periods], plan.best.gpus) == ([1, 3, 2, 1], 3)
    assert "54m=3,2h=2,3h=1" in schedule.flags
    assert (schedule.gpu_hours, schedule.fixed_gpu_hours) == pytest.approx((7.2, 12), rel=1e-3)
    # The second GPU runs 2.1 hours of 4, which is past the break-even of a half. The third runs 1.1.
    assert schedule.purchases[0].reserved_gpus == 2
    assert schedule.cost_per_month == pytest.approx(730 * (2 * 2 + 4 * 1.1 / 4), rel=1e-3)
    assert schedule.fixed_cost_per_month == 730 * 3 * 2
    again = cli("replay --json", list(schedule.flags)).json
    assert (again["verdict"], again["gpu_hours"], again["scaling"]["missed_windows"]) == (
        "pass",
        schedule.gpu_hours,
        [],
    )


def test_a_schedule_keeps_its_spare_and_rests_in_empty_hours():
    question = TEN_A_SECOND | {"step_time": "1s", "slo": "ttft.p99<=1.5s", "hourly_rates": "0.5,0,1.5"}
    schedule = fleetfit.plan(by="1h", spare=1, **question).schedule
    assert ([period.gpus for period in schedule.periods], schedule.verdict) == ([2, 2, 3], "pass")


def test_a_split_fleet_and_sessions_can_follow_a_schedule():
    question = {"step_time": "base=200ms,prefill_token=2ms", "max_num_seqs": 2, "output_tokens": 8, "turns": 2}
    question |= {"hourly_rates": "0.1,0.8", "layout": "split", "slo": "ttft.p90<=5s", "prompt_tokens": 300}
    schedule = fleetfit.plan(by="1h", **question).schedule
    assert schedule.verdict == "pass"
    assert schedule.periods[0].gpus < schedule.periods[1].gpus


def test_the_daily_example_holds_every_window_for_fewer_gpu_hours():
    schedule = fleetfit.plan(example="daily-load", savings=False).schedule
    scaling = schedule.result.scaling
    assert (schedule.verdict, scaling.windows, scaling.missed_windows) == ("pass", 288, ())
    assert any(count.paid > count.serving for count in scaling.replicas["colocated"])
    assert schedule.gpu_hours < 0.8 * schedule.fixed_gpu_hours


def test_a_longer_cold_start_hurts_an_autoscaler():
    points = fleetfit.compare(example="daily-load", duration="9h", cold_start=["10s", "10m"]).points
    quick, slow = (point.result for point in points)
    assert len(quick.scaling.missed_windows) < len(slow.scaling.missed_windows)
    assert slow.ttft_ms.p99 > 10 * quick.ttft_ms.p99


def test_a_failed_replicas_request_starts_again_with_its_clock_running(replay_rows):
    result, rows = replay_rows([(0, 10, 10), (0, 10, 10)], "--replicas 2 --fail 55ms:1")
    assert [(float(row["ttft_ms"]), float(row["e2e_ms"])) for row in rows] == [(10, 100), (70, 160)]
    assert result["requests"]["completed"] == 2
    assert result["gpu_hours"] * 3600 == pytest.approx(0.16 + 0.055)


@pytest.mark.parametrize(("layout", "counts"), [("colocated", [4]), ("split", [4, 4])])
@pytest.mark.usefixtures("short_headroom")
def test_a_spare_is_one_more_replica_in_each_pool(layout, counts):
    question = TEN_A_SECOND | {"rate": 25, "duration": "20s", "layout": layout, "slo": "ttft.p99<=290ms"}
    plan = fleetfit.plan(spare=1, **question)
    assert [pool.replicas for pool in plan.best.result.pools.values()] == counts
    assert [failover.pool for failover in plan.failovers] == list(plan.best.result.pools)
    assert {other.verdict for other in plan.candidates if other.role == "one-fewer"} == {"fail"}
    assert fleetfit.plan(**question).best.gpus == sum(counts) - len(counts)


def test_whole_nodes_and_the_break_even_with_an_api():
    question = {"rate": 25, "duration": "20s", "gpu_price": 2, "api_prompt_price": 1, "api_output_price": 100}
    best = fleetfit.plan(whole_nodes=True, gpus_per_node=4, **TEN_A_SECOND, **question).best
    assert (best.gpus, best.paid_gpus, best.cost_per_hour) == (3, 4, 8)
    # A request costs $0.0002 there, so $8 an hour buys 11.1 a second.
    assert (best.break_even.requests_per_s, best.break_even.within_headroom) == (pytest.approx(100 / 9), True)


@pytest.mark.parametrize(
    ("node_gpus", "replicas_by_gpus", "nodes"),
    [
        (8, {6: 37}, 37),
        (72, {16: 9}, 3),
        (8, {12: 2}, 4),
        (8, {6: 3, 2: 3}, 3),
        (8, {6: 3, 2: 4}, 4),
        (8, {3: 3, 1: 7}, 2),
        (8, {4: 3, 2: 2, 1: 0}, 2),
        (8, {4: 3, 1: 5}, 3),
        (1, {6: 2, 1: 3}, 15),
    ],
)
def test_whole_replicas_are_packed_into_nodes(node_gpus, replicas_by_gpus, nodes):
    assert Tariff("h100", 1, None, None, node_gpus, False).paid_gpus(replicas_by_gpus) == nodes * node_gpus


def test_replicas_of_six_gpus_take_a_node_each():
    question = {"model": "qwen3-8b", "gpu": "h100", "tp": 2, "pp": 3, "replicas": 4, "count": 4, "one_off": True}
    question |= {"whole_nodes": True, "gpu_price": 1, "max_num_batched_tokens": 2048, "slo": "ttft.p99<=9s"}
    best = fleetfit.plan(**question).best
    assert (best.gpus, best.paid_gpus, best.cost_per_hour, best.result.cost_per_hour) == (24, 32, 32, 32)


def test_a_node_has_eight_gpus_with_or_without_a_price_file(prices):
    question = {"model": "llama-3.1-8b", "gpu": "h100", "replicas": 3, "rate": 1, "count": 10, "whole_nodes": True}
    assert fleetfit.replay(**question, gpu_price=2).cost_per_hour == 16
    assert fleetfit.replay(**question, prices=prices({"gpu": "h100", "on_demand": 2})).cost_per_hour == 16


def test_a_plan_with_prices_costs_what_trying_every_fleet_does(prices):
    rates = {"h100": 3.0, "a100-80gb": 0.9}
    path = prices(*({"gpu": gpu, "on_demand": rate, "quota": 6, "gpus_per_node": 2} for gpu, rate in rates.items()))
    plan = fleetfit.plan(prices=path, whole_nodes=True, **SMALL | {"rate": 45})
    best = plan.best
    fleets = [{"gpu": gpu, "replicas": count} for gpu in rates for count in range(1, 7)]
    fleets += [
        {"prefill_gpu": first, "decode_gpu": last, "prefill": prefill, "decode": decode}
        for first, last, prefill, decode in product(rates, rates, range(1, 7), range(1, 7))
    ]

    def cost(fleet):
        used = dict.fromkeys(rates, 0)
        for gpu, count in (("gpu", "replicas"), ("prefill_gpu", "prefill"), ("decode_gpu", "decode")):
            if gpu in fleet:
                used[fleet[gpu]] += fleet[count]
        return sum((count + count % 2) * rates[gpu] if count <= 6 else 1e9 for gpu, count in used.items())

    cheapest = next(
        fleet for fleet in sorted(fleets, key=cost) if fleetfit.replay(**SMALL | {"rate": 45} | fleet).verdict == "pass"
    )
    assert (best.cost_per_hour, best.price_source) == (pytest.approx(cost(cheapest)), "user")
    assert any(len(set(fleet.gpu)) == 2 for fleet in plan.tried)


def test_a_quota_moves_the_plan_or_is_named(prices):
    cheap = {"gpu": "h100", "region": "west", "on_demand": 1.0, "quota": 1}
    path = prices(cheap, {"gpu": "h100", "region": "east", "on_demand": 2.0})
    assert fleetfit.plan(prices=path, layout="colocated", **SMALL).best.region == "east"
    reason = fleetfit.plan(prices=path, layout="colocated", region="west", **SMALL).reason
    assert "x h100 in west, against a quota of 1" in reason


@pytest.mark.parametrize(
    ("offers", "flags", "message"),
    [
        ([{"gpu": "h100", "on_demand": "3$"}], "", "line 3, offers[1].on_demand"),
        ([{"gpu": "h100", "on_demand": 1}, {"gpu": "h200"}], "", "line 4"),
        ([{"gpu": "h100", "ondemand": 1}], "", "ondemand"),
        ([{"gpu": "h1000", "on_demand": 1}], "", "h100"),
        ([{"gpu": "h100", "on_demand": 1}] * 2, "", "2 offers"),
        ([{"gpu": "h100", "on_demand": 1}], "--gpu h200", "no offer of h200"),
        ([{"gpu": "h100", "on_demand": 1, "region": name} for name in "ab"], "", "--region"),
    ],
)
def test_a_bad_price_file_is_one_clear_line(cli, prices, offers, flags, message):
    ran = cli("replay --model llama-3.1-8b --count 1", flags, ["--prices", prices(*offers)])
    assert (ran.status, len(ran.err.splitlines())) == (2, 1)
    assert "prices.toml" in ran.err
    assert message in ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("replay --count 9 --fail 1s", "no replica"),
        ("replay --count 9 --replicas 2 --fail 1s:2", "0 to 1"),
        ("replay --count 9 --fail 1s:prefill", "no prefill pool"),
        ("replay --rate 9 --autoscale queue=2", "--duration"),
        ("replay --count 9 --autoscale kv-use=0.5", "--kv-tokens"),
        ("replay --count 9 --schedule 2s=1,1s=2", "in order"),
        ("replay --hourly-rates 0,0", "not all 0"),
        ("plan --rate 9 --by 1h", "--hourly-rates"),
        ("plan --count 9 --autoscale queue=2", "--by"),
    ],
)
def test_scaling_that_cannot_work_is_refused(cli, flags, message):
    ran = cli(flags, "--step-time 10ms")
    assert (ran.status, len(ran.err.splitlines())) == (2, 1)
    assert message in ran.err


def test_the_bill_covers_idle_hours_and_does_not_depend_on_where_the_day_starts():
    question = TEN_A_SECOND | {"step_time": "1s", "slo": "ttft.p99<=1.5s", "gpu_price": 1, "cold_start": "30m"}
    question |= {"by": "1h", "api_prompt_price": 10, "api_output_price": 0}
    for rates in ("0,2.5,0,0", "2.5,0,0,0", "0,0,0,2.5"):
        plan = fleetfit.plan(hourly_rates=rates, **question)
        # One GPU for four hours, and two more for an hour and a half. The API gets $9 for that hour.
        assert (plan.schedule.gpu_hours, plan.schedule.cost_per_month) == pytest.approx((7, 730 * 7 / 4), rel=2e-3)
        assert plan.schedule.break_even.api_cost_per_month == pytest.approx(730 * 9 / 4, rel=2e-3)
    replayed = fleetfit.replay(plan.best.result.scenario, load_scale=plan.best.headroom)
    assert (replayed.verdict, plan.best.headroom) == ("pass", pytest.approx(1.2, abs=0.06))


def test_a_failure_that_changes_nothing_is_warned_of():
    result = fleetfit.replay(step_time="10ms", rate=1, duration="1m", autoscale="concurrency=50", fail="20s:5")
    assert any("was not running" in warning for warning in result.warnings)


def test_a_failure_makes_a_fixed_fleet_no_cheaper():
    result = fleetfit.replay(step_time="10ms", rate=1, duration="1m", replicas=3, gpu_price=2, fail="20s")
    assert result.cost_per_hour == 6
