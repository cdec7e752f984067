"""A fleet that passes holds for as long as its traffic lasts. Expected sizes come from Little's law."""

import pytest

import fleetfit
from fleetfit.errors import InputError
from fleetfit.planning.shortlist import confirming_replay
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import SteadyRun

# Ten steps of 10 ms, one request at a time: a replica serves 10 a second, and TPOT is 10 ms however long they queue.
ONE_AT_A_TIME = {"step_time": "10ms", "max_num_seqs": 1, "slo": "tpot.p99<=20ms"}
# Each request lives 60 s, so two a second keep 120 in flight. That takes four replicas of 32.
LONG_LIVED = {
    "step_time": "100ms",
    "max_num_seqs": 32,
    "output_tokens": 600,
    "arrival": "constant",
    "rate": 2,
    "slo": "ttft.p99<=1s",
}


@pytest.fixture
def busy_log(trace_file):
    """25 requests a second for ten minutes."""
    return trace_file([(n / 25, 10, 10) for n in range(15_000)])


def test_a_growing_backlog_fails_though_no_limit_sees_it(busy_log):
    behind, enough = (fleetfit.replay(busy_log, **ONE_AT_A_TIME, replicas=n) for n in (2, 3))
    assert behind.tpot_ms.p99 == pytest.approx(10)
    assert (behind.stable, behind.verdict, enough.verdict) == (False, "fail", "pass")


def test_every_command_gives_that_verdict(cli, busy_log):
    flags = "--step-time 10ms --max-num-seqs 1 --slo tpot.p99<=20ms --layout colocated --json"
    assert cli("replay", busy_log, flags, "--replicas 2").status == 1
    assert cli("plan", busy_log, flags).json["best"]["replicas"] == 3
    assert cli("plan", busy_log, flags, "--by 5m").json["best"]["replicas"] == 3
    points = cli("sweep", busy_log, flags, "--vary replicas=1..3").json["points"]
    assert [point["result"]["verdict"] for point in points] == ["fail", "fail", "pass"]


def test_a_queue_of_minutes_fails_even_if_a_lull_clears_it(trace_file):
    rush = [(n / 25, 10, 10) for n in range(15_000)]
    path = trace_file([*rush, *((600 + second, 10, 10) for second in range(1_800))])
    assert fleetfit.plan(path, **ONE_AT_A_TIME, layout="colocated").best.replicas == 3


def test_a_burst_that_clears_is_no_backlog(trace_file):
    path = trace_file(sorted([*((second, 10, 10) for second in range(600)), *[(300.5, 10, 10)] * 100]))
    assert fleetfit.replay(path, **ONE_AT_A_TIME, replicas=1).verdict == "pass"


def test_a_one_off_batch_may_queue(busy_log):
    assert fleetfit.plan(busy_log, **ONE_AT_A_TIME, layout="colocated", one_off=True).best.replicas == 1
    assert fleetfit.plan(**LONG_LIVED, layout="colocated", count=20, one_off=True).best.replicas == 1
    with pytest.raises(InputError, match="--count or --duration"):
        fleetfit.plan(**LONG_LIVED, one_off=True)


@pytest.mark.parametrize("end", [{}, {"duration": "10s"}, {"duration": "1h"}, {"count": 20}])
def test_a_plan_does_not_depend_on_where_the_traffic_is_cut(end):
    best = fleetfit.plan(**LONG_LIVED, **end, layout="colocated").best
    assert best.replicas == 4
    assert best.headroom == pytest.approx(128 / 120, abs=0.02)


@pytest.mark.parametrize("limit", [{"slo": "ttft.max<=1s"}, {"slo_window": "5m"}])
def test_a_limit_on_the_worst_case_is_not_flattered_by_a_short_run(limit):
    assert fleetfit.plan(**LONG_LIVED | limit, duration="10s", layout="colocated").best.replicas == 4


def test_a_replay_reports_its_own_run_and_says_that_the_long_run_differs(cli):
    result = fleetfit.replay(**LONG_LIVED, duration="10s", replicas=1)
    assert (result.requests.offered, result.verdict, result.long_run_verdict) == (20, "pass", "fail")
    assert any("long run differs" in warning for warning in result.warnings)
    enough = fleetfit.replay(**LONG_LIVED, duration="10s", replicas=4)
    assert (enough.long_run_verdict, enough.warnings) == ("pass", ())
    assert "for this run" in cli("replay --step-time 10ms --rate 1 --duration 10s --slo ttft.p99<=1s").out


# By Little's law, 64 places that are each held for 20 s serve 3.2 a second. The M/D/1 server serves 100.
BATCHED = {"step_time": "20ms", "max_num_seqs": 64, "output_tokens": "500..1500"}
MD1 = {"step_time": "10ms", "max_num_seqs": 1, "output_tokens": 1}


@pytest.mark.parametrize(("fleet", "capacity"), [(MD1, 100), (BATCHED, 3.2)])
@pytest.mark.parametrize("load", [0.8, 1.2])
def test_a_short_run_keeps_up_only_below_capacity(fleet, capacity, load):
    runs = (fleetfit.replay(**fleet, rate=load * capacity, count=80, seed=seed) for seed in range(5))
    assert {run.stable for run in runs} == {load < 1}


def test_a_fleet_that_is_still_filling_is_not_called_overloaded():
    # There is a place for every request, and none ends within the first 10 s.
    roomy = {"step_time": "10ms", "max_num_seqs": 4_000, "output_tokens": 1_000, "rate": 200, "max_requests": 2_000}
    assert fleetfit.replay(**roomy, count=2_000).stable
    assert fleetfit.replay(**roomy).stable


def test_a_policy_meets_only_the_requests_of_its_run():
    class FromTable:
        def rank(self, request):
            return ([0] * 80)[request.number]

    assert fleetfit.replay(**BATCHED, rate=2, count=80, scheduler=FromTable).requests.completed == 80


@pytest.mark.parametrize(("prefix", "replicas"), [("1:6000", 1), ("{n}:6000", 6)])
def test_a_file_of_lengths_holds_its_system_prompt_once_in_the_long_run(trace_file, prefix, replicas):
    # Twenty requests are in flight. Each adds 200 tokens to a shared prompt, or else a replica has room for four.
    rows = [(n / 2, 6_100, 100, prefix.format(n=n // 2)) for n in range(600)]
    question = {"step_time": "100ms", "kv_tokens": 30_000, "layout": "colocated", "router": "least-loaded"}
    question |= {"column": "arrival=", "rate": 2, "slo": "ttft.p99<=20s", "savings": False}
    assert fleetfit.plan(trace_file(rows, ["prefix"]), **question).best.replicas == replicas


def test_a_run_too_short_to_tell_says_so():
    result = fleetfit.replay(step_time="20ms", output_tokens=1_000, rate=10_000, count=10)
    assert any("too short to show" in warning for warning in result.warnings)


def test_the_landmarks_of_a_sweep_are_those_of_the_long_run():
    question = {key: value for key, value in LONG_LIVED.items() if key != "rate"}
    swept = fleetfit.sweep(**question, replicas=4, duration="10s", vary={"rate": [1, 2, 3, 4]})
    assert swept.max_slo_rate == pytest.approx(128 / 60, rel=0.03)
    assert swept.capacity_rate == pytest.approx(128 / 60, rel=0.03)
    assert swept.knee_rate == pytest.approx(128 / 60, rel=0.05)


def test_sessions_are_sized_for_all_their_turns():
    # A session a second, of six calls of 10 s, keeps 60 in flight. The first 30 s see a third of that.
    sessions = {"rate": 1, "arrival": "constant", "turns": 6, "think_time": "20s", "output_tokens": 100}
    server = {"step_time": "100ms", "max_num_seqs": 16, "router": "least-loaded", "layout": "colocated"}
    assert fleetfit.plan(**sessions, **server, duration="30s", slo="ttft.p99<=2s").best.replicas == 4


def test_max_users_does_not_depend_on_the_duration():
    question = {"users": 40, "think_time": "5s..15s", "turns": "3..5", "output_tokens": "50..150", "replicas": 2}
    question |= {"step_time": "100ms", "max_num_seqs": 16, "router": "least-loaded", "slo": "ttft.p90<=1s"}
    short, long = (fleetfit.plan(**question, duration=duration).best.max_users for duration in ("20s", "30m"))
    # A user is busy for half the time or more, so 32 places hold fewer than 70.
    assert 40 <= short == long < 70


def test_the_opening_burst_of_a_closed_loop_does_not_size_a_plan():
    # Sixteen prompts of 100 ms take 1.6 s when they come at once. Later they come one by one.
    question = {"step_time": "base=10ms,prefill_token=0.1ms", "max_num_batched_tokens": 1_100, "concurrency": 16}
    question |= {"prompt_tokens": 1_000, "output_tokens": "200..600", "duration": "30s", "slo": "ttft.p99<=600ms"}
    result = fleetfit.replay(**question, replicas=1)
    assert (result.verdict, result.long_run_verdict) == ("fail", "pass")
    assert any("opening burst" in warning for warning in result.warnings)
    assert fleetfit.plan(**question, layout="colocated").best.replicas == 1


def steady(rate, from_s, until_s):
    return [(from_s + n / rate, 10, 10) for n in range(round(rate * (until_s - from_s)))]


def dump(requests, at_s, over_s):
    return [(at_s + over_s * n / requests, 10, 10) for n in range(requests)]


TPOT, E2E = "tpot.p99<=20ms", "e2e.p99<=10m"


# Two replicas serve 20 a second.
@pytest.mark.parametrize(
    ("rows", "slo", "stable"),
    [
        # 9,000 are left over, and the last waits 450 s.
        pytest.param([*steady(1, 0, 3_600), *steady(170, 900, 960)], TPOT, False, id="a short, steep overload"),
        pytest.param(
            [*steady(1, 0, 3_600), *dump(3_000, 100, 5), *steady(23, 1_800, 2_400)],
            TPOT,
            False,
            id="a long overload behind a higher burst",
        ),
        pytest.param([*steady(24, 0, 600), (7_200, 10, 10)], E2E, False, id="a stray row after"),
        pytest.param([(0, 10, 10), *steady(24, 7_200, 7_800)], E2E, False, id="a stray row before"),
        pytest.param([*dump(3_000, 0, 1), *steady(22, 0, 600)], E2E, False, id="an opening burst, then overload"),
        pytest.param([*dump(3_000, 0, 1), *steady(18, 0, 600)], E2E, True, id="an opening burst that shrinks"),
        pytest.param([*steady(2, 0, 300), *dump(3_000, 300, 2)], E2E, True, id="a closing burst"),
        pytest.param(dump(1_000, 0, 2), E2E, True, id="one burst"),
    ],
)
def test_growth_is_told_from_bursts(trace_file, rows, slo, stable):
    path, question = trace_file(sorted(rows)), ONE_AT_A_TIME | {"slo": slo}
    result = fleetfit.replay(path, **question, replicas=2)
    assert (result.stable, result.verdict) == (stable, "pass" if stable else "fail")
    # The search must reach the same verdict as the replay.
    assert (fleetfit.plan(path, **question, layout="colocated", replicas=2).best is not None) == stable


def test_a_file_of_lengths_with_sessions_is_planned_for_the_long_run(tmp_path):
    # Each lives 10 s, so 4.5 a second keep 45 in flight.
    rows = "".join(f"100,100,s{n % 20}\n" for n in range(60))
    (path := tmp_path / "lengths.csv").write_text(f"prompt_tokens,output_tokens,session\n{rows}")
    question = {"step_time": "100ms", "max_num_seqs": 10, "layout": "colocated", "router": "least-loaded"}
    assert fleetfit.plan(path, **question, rate=4.5, slo="ttft.p99<=20s").best.replicas == 5


# With hits a session costs 4 x 100 ms, so a replica carries 2.5 a second. Without, it costs 1 s, and it carries 1.
CACHED_SESSIONS = {"step_time": "prefill_token=1ms", "prompt_tokens": 100, "output_tokens": 1, "turns": 4}
CACHED_SESSIONS |= {"think_time": "1s", "arrival": "constant", "kv_tokens": 8_000, "max_num_seqs": 1, "replicas": 1}
CACHED_SESSIONS |= {"slo": "ttft.p99<=5s", "max_requests": 30_000}


def test_a_fleet_that_would_lose_its_cache_for_good_does_not_pass():
    near, safe = (fleetfit.replay(**CACHED_SESSIONS, rate=rate) for rate in (2.3, 2))
    assert near.ttft_ms.p99 < 1_000
    assert (near.verdict, safe.verdict) == ("marginal", "pass")
    assert any("tipping point" in warning for warning in near.warnings)
    assert (near.near_tipping_point, safe.near_tipping_point) == (True, False)


def test_a_plan_says_why_it_turned_down_a_fleet_that_would_lose_its_cache():
    asked = CACHED_SESSIONS | {"replicas": None, "layout": "colocated", "router": "session-affinity"}
    plan = fleetfit.plan(**asked, rate=2.3, savings=False)
    assert plan.best.replicas == 2
    assert "marginal, one burst could evict its cache for good. Cause: KV memory." in " ".join(str(plan).split())


def test_a_fleet_that_preempts_is_not_passed_on_a_lucky_short_run():
    """On this seed the first 50,000 requests meet no long queue, and a run eight times as long misses the limit."""
    asked = {"model": "llama-3.1-8b", "gpu": "a100-80gb", "tp": 1, "replicas": 15, "max_num_batched_tokens": 4096}
    asked |= {"prompt_tokens": "4000..16000", "output_tokens": "100..800", "rate": 10.8, "seed": 91}
    asked |= {"slo": "ttft.p99<=15.3s", "router": "least-loaded"}
    short, long = (fleetfit.replay(**asked, max_requests=requests) for requests in (54_072, 432_576))
    assert (short.verdict, short.preemptions > 0, long.ttft_ms.p99 > 15_300) == ("pass", True, True)
    scenario = load_scenario(settings=asked)
    assert confirming_replay(scenario, Simulator.of(scenario)).verdict == "marginal"


def test_a_confirming_replay_runs_its_surge_once(monkeypatch):
    surges, collapses = [], SteadyRun.collapses
    monkeypatch.setattr(SteadyRun, "collapses", lambda run: surges.append(run) or collapses(run))
    scenario = load_scenario(settings=CACHED_SESSIONS | {"rate": 2.3})
    assert confirming_replay(scenario, Simulator.of(scenario)).verdict == "marginal"
    assert len(surges) == 1
