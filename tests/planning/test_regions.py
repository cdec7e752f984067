"""`regions`, on servers simple enough to work by hand, and on its example."""

import math
from itertools import product

import numpy as np
import pytest
from report.browser import HOSTILE, page, report, rows, tile, traces  # noqa: F401

import fleetfit
from fleetfit.engine import COMPILED
from fleetfit.planning.regions import capacity, placement

# A request takes one step of 100 ms alone on a replica, and they come evenly. So a replica carries 10 a second.
SERVER = """format = 1
[workload]
arrival = "constant"
count = 400
prompt_tokens = "1"
output_tokens = "1"
[hardware]
step_time = "100ms"
[server]
max_num_seqs = 1
[slo]
limits = ["ttft.p99<=200ms"]
"""


def offer(region, **fields):
    return f'[[offers]]\ngpu = "g"\nregion = "{region}"\n' + "".join(f"{k} = {v}\n" for k, v in fields.items())


def two_regions(a, b, trip="50ms", rule=""):
    return f'[regions.a]\ndemand = {a}\nround_trip = {{ b = "{trip}" }}\n{rule}\n[regions.b]\ndemand = {b}\n'


@pytest.fixture
def regions(cli, tmp_path):
    def run(*parts, flags="--json", server=SERVER):
        path = tmp_path / "regions.toml"
        path.write_text(server + "".join(parts), encoding="utf-8")
        return cli("regions", path, flags)

    return run


def gpus(plan):
    return [region["gpus_by_hour"] for region in plan["regions"]]


def test_reserves_what_runs_for_more_than_the_break_even_share(regions):
    # Reserving pays above 60% of the hours. The second GPU runs in 4 hours of 5, the third in 2.
    plan = regions("[regions.a]\ndemand = [5, 15, 15, 25, 35]\n", offer("a", on_demand=5, reserved=3)).json
    assert (plan["regions"][0]["reserved_gpus"], gpus(plan)) == (2, [[2, 2, 2, 3, 4]])
    assert plan["cost_per_month"] == plan["standalone_cost_per_month"] == 730 * (2 * 3 + 5 * 3 / 5)


def test_opposite_peaks_share_reserved_gpus(regions):
    offers = offer("a", on_demand=4, reserved=2.5), offer("b", on_demand=4, reserved=3)
    plan = regions(two_regions([32, 4], [4, 32]), *offers).json
    assert gpus(plan) == [[4, 4], [0, 0]]
    assert plan["cost_per_month"] == 730 * 4 * 2.5
    # Alone, each reserves one GPU and rents three more for half of the time.
    assert plan["standalone_cost_per_month"] == 730 * (2.5 + 3 + 2 * 3 * 4 / 2)
    assert [region["verdict"] for region in plan["regions"]] == ["pass", "pass"]
    (replay,) = plan["regions"][0]["replays"]
    assert (replay["rate_per_s"], replay["round_trip_ms"], replay["result"]["limits"][0]["limit_ms"]) == (36, 50, 150)


@pytest.mark.parametrize(
    ("trip", "rule", "expected"),
    [("95ms", "", [[0], [1]]), ("105ms", "", [[1], [1]]), ("95ms", "may_use = []", [[1], [0]])],
)
def test_round_trips_and_rules_keep_traffic_home(regions, trip, rule, expected):
    plan = regions(two_regions(4, 4, trip, rule), offer("a", on_demand=2), offer("b", on_demand=1)).json
    assert gpus(plan) == expected


def test_whole_nodes_and_quotas(regions):
    # A quota of 7 is one node of 4. The rest goes to the dearer region, and no more than that.
    offers = offer("a", on_demand=1, gpus_per_node=4, quota=7), offer("b", on_demand=3)
    plan = regions(two_regions(55, 0), *offers).json
    assert (gpus(plan), plan["cost_per_month"], plan["standalone_cost_per_month"]) == ([[4], [2]], 7300, None)
    assert [route["rates_per_s"][0] for route in plan["routes"]] == pytest.approx([40, 15], abs=1)


def test_a_replica_that_spans_nodes_is_warned_of(regions):
    server = SERVER.replace('step_time = "100ms"', 'model = "llama-3.1-8b"\ntp = 4').replace(
        "count = 400", "count = 50"
    )
    rented = offer("a", on_demand=1, gpus_per_node=2).replace('"g"', '"h100"')
    plan = regions("[regions.a]\ndemand = 1\n", rented, server=server).json
    assert any("4 x h100 spans nodes" in warning for warning in plan["warnings"])


def test_surviving_a_loss_keeps_a_full_fleet_in_each_of_two_regions(regions):
    parts = two_regions(12, 12), offer("a", on_demand=1), offer("b", on_demand=2)
    plan = regions(*parts, flags="--json --survive-region-loss").json
    assert gpus(plan) == [[3], [3]]
    assert [(r["lost_region"], r["rate_per_s"]) for r in plan["regions"][0]["replays"]] == [(None, 12), ("b", 24)]
    assert {route["region"] for route in plan["failover_routes"]["a"]} == {"b"}
    in_the_file = SERVER.replace("format = 1", "survive_region_loss = true")
    assert gpus(regions(*parts, server=in_the_file).json) == [[3], [3]]
    assert gpus(regions(*parts, server=in_the_file, flags="--json --no-survive-region-loss").json) == [[3], [0]]


@pytest.mark.parametrize("seed", range(5))
def test_a_simulated_plan_costs_the_same_as_exhaustive_search(regions, seed):
    random = np.random.default_rng(seed)
    # No demand, and no sum of two, is within the search's precision of a multiple of 10.
    demand = 10 * random.integers(0, 2, (2, 3)) + random.choice([2, 4, 7], (2, 3))
    on_demand, reserved = random.uniform(2, 3, 2).round(2), random.uniform(1, 2, 2).round(2)
    quotas, trip_ms = random.integers(2, 5, 2), [60, 140][seed % 3 == 2]
    offers = [offer(name, on_demand=on_demand[i], reserved=reserved[i], quota=quotas[i]) for i, name in enumerate("ab")]
    plan = regions(two_regions(*demand.tolist(), f"{trip_ms}ms"), *offers).json

    fleets = [np.array(fleet) for fleet in product(*(range(quota + 1) for quota in quotas))]

    def cheapest_hour(rates, held):
        enough = (n for n in fleets if (10 * n.sum() >= rates.sum() if trip_ms < 100 else all(10 * n >= rates)))
        return min(((n - held).clip(0) @ on_demand for n in enough), default=math.inf)

    best = min(held @ reserved + np.mean([cheapest_hour(rates, held) for rates in demand.T]) for held in fleets)
    assert plan["cost_per_month"] == pytest.approx(730 * best, abs=0.01)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_replay_that_misses_repairs_the_plan(regions, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(placement, "SMALL_PROGRAMME", 0)
        monkeypatch.setattr(placement, "MAX_TABLE_CELLS", 0)
    honest = capacity.interpolated
    monkeypatch.setattr(capacity, "interpolated", lambda *arguments: 1.3 * honest(*arguments))
    plan = regions("[regions.a]\ndemand = [12, 24]\n", offer("a", on_demand=1)).json
    assert (gpus(plan), plan["verdict"]) == ([[2, 3]], "pass")
    assert plan["repairs"] >= 1
    assert plan["standalone_cost_per_month"] == 730 * 2.5


def test_a_loose_limit_does_not_hide_a_growing_backlog(regions):
    plan = regions("[regions.a]\ndemand = 12\n", offer("a", on_demand=1), flags="--json --slo ttft.p99<=1m").json
    assert gpus(plan) == [[2]]


def test_headroom_and_load_scale_multiply_demand(regions):
    parts = "[regions.a]\ndemand = 12\n", offer("a", on_demand=1)
    assert gpus(regions(*parts, flags="--json --min-headroom 2").json) == [[3]]
    assert gpus(regions(*parts, flags="--json --load-scale 3").json) == [[4]]


def test_a_trace_gives_the_shape_and_its_replays_repeat(regions, cli, trace_file):
    # Requests come in pairs, and neither may wait, so two a second take two replicas. A quarter has no pairs.
    trace = trace_file([(second, 1, 1) for second in range(100) for _ in range(2)])
    server = f"[workload]\ntrace = '{trace.name}'\n" + SERVER[SERVER.index("[hardware]") :].replace("200ms", "150ms")
    plan = regions("[regions.a]\ndemand = [0.5, 2]\n", offer("a", on_demand=1), server=server).json
    assert gpus(plan) == [[1, 2]]
    replay = plan["regions"][0]["replays"][0]
    assert cli("replay", replay["flags"], "--json").json["ttft_ms"] == replay["result"]["ttft_ms"]


@pytest.mark.parametrize(
    ("parts", "flags", "expected"),
    [
        (
            (two_regions([5, 35], 0), offer("a", on_demand=1, quota=2), offer("b", on_demand=1, quota=1)),
            "",
            ["At hour 1", "of the 35 requests a second from a", "Quota: a allows 2 x g", "Quota: b allows 1 x g"],
        ),
        (
            (two_regions(5, 5, "130ms"), offer("b", on_demand=1)),
            "",
            ["round trip from a to b is 130 ms", "room for at most 100 ms"],
        ),
        ((two_regions(5, 0, "130ms"), offer("b", on_demand=1)), "", ["from a to b", "130 ms", "at most 100 ms"]),
        (
            (two_regions(5, 5, rule="may_use = []"), offer("a", on_demand=1), offer("b", on_demand=1)),
            "--survive-region-loss",
            ["with a lost", "may_use keeps the traffic of a out of b"],
        ),
        (
            (two_regions(5, 0), offer("a", on_demand=1)),
            "--slo ttft.p99<=80ms",
            ["ttft.p99 is 100 ms", "limit of 80 ms"],
        ),
        ((two_regions(5, 0), offer("a", on_demand=1, quota=4, gpus_per_node=8)), "", ["allows 4 x g", "is 8 GPUs"]),
        ((two_regions(5, 0), offer("a", on_demand=1, quota=0)), "", ["Quota: a allows 0 x g"]),
    ],
)
def test_no_plan_names_what_blocks_it(regions, parts, flags, expected):
    ran = regions(*parts, flags=flags)
    assert ran.status == 1
    assert [text for text in expected if text not in ran.out] == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("demand = [1, 2]", "demand = [1, -2]", "line 14, regions.a.demand: -2, for hour 1"),
        ("demand = [1, 2]", "demand = [1, nan]", "line 14, regions.a.demand: nan"),
        ("demand = [1, 2]", "demand = [1, 2, 3]", "line 18, regions.b.demand: it has 2 hours, and another region 3"),
        ("demand = [1, 2]", "", "line 13, regions.a.demand: give requests per second"),
        ("demand = [1, 2]", "demnad = 1", "line 14, regions.a.demnad: unknown field"),
        ('"50ms"', "50", "line 15, regions.a.round_trip.b: '50' has no unit"),
        ("{ b =", "{ c =", "line 15, regions.a.round_trip.c: unknown region 'c'"),
        ('round_trip = { b = "50ms" }', 'may_use = ["b"]', "line 15, regions.a.may_use: the round trip to b is not"),
        ("on_demand = 2", "on_demand = 0", "line 26, offers[2].on_demand: 0 will not do"),
        ("on_demand = 2", "", "line 23, offers[2]: it has no price"),
        ("on_demand = 2", "spot = 2", "line 26, offers[2].spot: unknown field"),
        ('region = "b"', 'region = "c"', "line 25, offers[2].region: unknown region 'c'"),
        ('region = "b"', 'region = "a"', "line 24, offers[2].gpu: g is offered twice for a"),
        ('step_time = "100ms"', 'model = "llama-3.1-8b"', "line 20, offers[1].gpu: unknown GPU 'g'"),
        ("count = 400", "rate = 5", "line 4, workload.rate: each region's demand sets the rate"),
        ("[server]", "[fleet]\nprefill = 2\n[server]", "line 10, fleet.prefill: `regions` places colocated"),
        ("[server]", "[scaling]\nby = '1h'\n[server]", "line 10, scaling.by: `regions` sizes each hour"),
        ("format = 1", "format = 2", "has format 2"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_field(regions, old, new, expected):
    text = SERVER + two_regions([1, 2], [3, 4]) + offer("a", on_demand=1) + offer("b", on_demand=2)
    ran = regions(server=text.replace(old, new))
    assert (ran.status, ran.out) == (2, "")
    assert "regions.toml" in ran.err
    assert expected in ran.err


@pytest.mark.parametrize(
    ("flags", "why"), [("--kv-tokens 9000", "true only of"), ("--set decode_server.kv_tokens=9000", "colocated")]
)
def test_one_logged_kv_capacity_is_not_applied_to_two_gpu_types(regions, flags, why):
    offers = (offer("a", on_demand=1).replace('"g"', f'"{gpu}"') for gpu in ("h100", "h200"))
    server = SERVER.replace('step_time = "100ms"', 'model = "llama-3.1-8b"\ntp = 1')
    ran = regions("[regions.a]\ndemand = 1\n", *offers, server=server, flags=flags)
    assert ran.status == 2
    assert why in ran.err


@pytest.mark.skipif(not COMPILED, reason="it takes minutes with the engine interpreted")
def test_three_regions_beats_each_alone_and_every_replay_passes(cli):
    plan = fleetfit.regions(example="three-regions").to_dict()
    assert plan["lower_bound_per_month"] <= plan["cost_per_month"] < plan["standalone_cost_per_month"]
    assert [region["verdict"] for region in plan["regions"]] == ["pass"] * 3
    prices = {"us-east": (3, 1.9), "eu-west": (3.4, 2.1), "ap-southeast": (3.2, 1.7)}
    bill = 0
    for region in plan["regions"]:
        sent = sum(np.array(route["rates_per_s"]) for route in plan["routes"] if route["origin"] == region["name"])
        assert sent == pytest.approx(region["demand_per_s"], rel=1e-4)
        for pool in region["pools"]:
            on_demand, reserved = prices[region["name"]]
            held = pool["reserved_gpus"]
            bill += 730 * (held * reserved + (np.mean(pool["gpus_by_hour"]) - held) * on_demand)
            assert pool["gpus"] <= pool["quota"]
        for replay in region["replays"]:
            assert replay["result"]["ttft_ms"]["p99"] + replay["round_trip_ms"] <= 900
            assert replay["result"]["tpot_ms"]["p99"] <= 40
    assert plan["cost_per_month"] == pytest.approx(bill, abs=0.01)
    assert [route["region"] for route in plan["routes"] if route["origin"] == "eu-west"] == ["eu-west"]
    # A larger pool runs hotter.
    capacity = plan["capacities"][0]
    assert capacity["rates_per_s"][-1] / capacity["replicas"][-1] > 1.1 * capacity["rates_per_s"][0]
    replay = plan["regions"][0]["replays"][0]
    assert cli("replay", replay["flags"], "--json").json["ttft_ms"] == replay["result"]["ttft_ms"]


@pytest.mark.parametrize("quota", [9, 0])
def test_the_page_shows_the_plan_and_keeps_names_as_text(report, tmp_path, quota):  # noqa: F811
    path = tmp_path / "regions.toml"
    text = two_regions([32, 4], [4, 25]) + offer("a", on_demand=4, reserved=2.5, quota=quota)
    text = text.replace("regions.b", f'regions."{HOSTILE}"').replace("{ b", f'{{ "{HOSTILE}"')
    path.write_text(f'time_zone = "Asia/Tokyo"\n{SERVER}{text}')
    shown, plan = report("regions", path)
    if not quota:
        assert "Quota: a allows 0 x g" in shown.inner_text("main")
        return
    assert tile(shown, "Cost a month") == f"${730 * (3 * 2.5 + 4 / 2):,.0f}"
    assert [row[2:4] for row in rows(shown, "#bill")[:2]] == [["2,190", "$2.50"], ["365", "$4.00"]]
    assert shown.text_content("#hours .xtitle") == "Hour (Asia/Tokyo)"
    assert rows(shown, "#routes") == [["a", "a 100%"], [HOSTILE, "a 100% (50 ms)"]]
    assert [trace["y"] for trace in traces(shown, "#hours")[:2]] == [[32, 4, 4], [4, 25, 25]]
    assert len(rows(shown, "#replays")) == len(plan["regions"][0]["replays"])


def test_a_short_duration_does_not_flatter_long_requests(regions):
    # Each lives 60 s, so two a second keep 120 in flight: four replicas of 32.
    server = SERVER.replace("count = 400", 'duration = "10s"').replace('output_tokens = "1"', 'output_tokens = "600"')
    server = server.replace("max_num_seqs = 1", "max_num_seqs = 32").replace("200ms", "1s")
    assert gpus(regions("[regions.a]\ndemand = 2\n", offer("a", on_demand=1), server=server).json) == [[4]]


@pytest.mark.parametrize(("price", "rented"), [(2.2, "h100"), (0.3, "mi300x")])
def test_a_little_measured_gpu_is_rented_only_if_it_wins_at_its_slow_end(regions, price, rented):
    server = '[workload]\nprompt_tokens = "1000"\noutput_tokens = "20"\n[hardware]\nmodel = "llama-3.1-8b"\ntp = 1\n'
    server += '[server]\nmax_num_batched_tokens = 2048\n[slo]\nlimits = ["ttft.p90<=2s"]\n'
    offers = "".join(
        offer("a", on_demand=rate).replace('"g"', f'"{gpu}"') for gpu, rate in (("h100", 3), ("mi300x", price))
    )
    plan = regions("[regions.a]\ndemand = 60\n", offers, server=server).json
    assert [pool["gpu"] for pool in plan["regions"][0]["pools"]] == [rented]
    assert any("mi300x in a is worth measuring" in note for note in plan["notes"]) == (rented == "h100")
