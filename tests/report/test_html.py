"""Each kind of page, opened from disk in a real Chromium, against the JSON of the same run."""

import json
import re
import shlex
from datetime import datetime, timedelta
from itertools import pairwise

import pytest
from playwright.sync_api import expect

import fleetfit
from fleetfit.engine import COMPILED
from report.browser import HOSTILE, about, ms, numbers, rows, shapes, tile, traces

GPU = "--model llama-3.1-8b --gpu h100 --tp 1"
QUEUE = "--step-time 10ms --max-num-seqs 1 --output-tokens 10 --count 40 --slo ttft.p99<=5s"


def readout(page, group, name, track=0):
    tracks = page.locator(".tracks", has=page.locator(f"h3:text-is('{group}')")).locator(".track")
    return tracks.nth(track).locator(".readout", has=page.locator(f"dt:text-is('{name}')")).locator("dd").inner_text()


def check_limits(page, result):
    assert page.locator("#answer .limit").count() == len(result["limits"]) > 0
    for row, limit in zip(page.locator("#answer .limit").all(), result["limits"], strict=True):
        assert row.locator("code").inner_text() == limit["name"]
        assert ms(row.locator(".figure strong").inner_text()) == about(limit["value_ms"])
        assert row.locator(".badge").inner_text().endswith(limit["verdict"])
        margin = 100 * abs(1 - limit["value_ms"] / limit["limit_ms"])
        assert numbers(row.locator(".margin").inner_text())[0] == pytest.approx(margin, abs=0.51)
        assert ms(row.locator(".details span").first.inner_text().split(" to ")[1]) == about(limit["interval_ms"][1])


def check_reproduces(page, cli, result, tmp_path):
    program, *words, _, _ = shlex.split(page.locator("#reproduce pre").first.text_content())
    assert program == "fleetfit"
    assert cli(words, "--json").json == result
    (tmp_path / "again.toml").write_text(page.locator("#reproduce details pre").text_content(), encoding="utf-8")
    return tmp_path / "again.toml"


def test_replay_and_its_scrubber(report, cli, tmp_path):
    flags = f"{GPU} --replicas 2 --rate 2 --duration 12m --kv-tokens 9000 --prompt-tokens 100..4000 --output-tokens 300"
    page, result = report("replay", flags, "--slo ttft.p99<=9s --timeline", tmp_path / "timeline.json")
    timeline = json.loads((tmp_path / "timeline.json").read_text())
    pool, slider = timeline["pools"]["colocated"], page.get_by_role("slider")
    check_limits(page, result)
    assert numbers(tile(page, "Cost a month")) == [result["cost_per_hour"] * 730]
    assert tile(page, "Step-time model") == "Uncalibrated"
    ttft = result["ttft_ms"]
    assert [ms(cell) for cell in rows(page, "#latency")[0][1:6]] == [
        about(ttft[name]) for name in ("mean", "p50", "p90", "p99", "max")
    ]
    curve = traces(page, "#latency")[0]
    assert curve["y"][curve["x"].index(2)] == about(ttft["p99"])
    assert ms(page.locator(".breakdown strong").nth(1).inner_text()) == about(ttft["mean"])
    worst = result["worst_five_minutes"]["ttft.p99"]
    assert f"from 0:{worst['start_s'] / 60:02.0f}:00" in page.inner_text("#over-time .finding")
    assert ms(page.inner_text("#over-time .finding")) == about(worst["value_ms"])

    for position in (0, 333, len(timeline["arrivals"]) - 1):
        slider.fill(str(position))
        assert numbers(page.inner_text(".time")) == [0, *divmod(position * timeline["bucket_s"], 60)]
        assert numbers(readout(page, "Queues", "Running")) == [about(pool["running"]["mean"][position])]
        assert numbers(readout(page, "Queues", "Peak of all")) == [pool["held_up"]["peak"][position]]
        fullest = 100 * pool["kv_tokens"]["peak"][position] / pool["kv_limit_tokens"]
        assert numbers(readout(page, "KV memory", "Peak, fullest replica")) == [pytest.approx(fullest, abs=0.51)]
        busiest = max(lane["peak"][position] for lane in pool["load"])
        assert numbers(readout(page, "Load on each replica", "Busiest, at its peak")) == [busiest]

    slider.focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(slider).to_have_value("1")
    page.keyboard.press("n")
    full = [
        position
        for position, tokens in enumerate(pool["kv_tokens"]["peak"])
        if tokens >= 0.95 * pool["kv_limit_tokens"] or timeline["preemptions"][position]
    ]
    expect(slider).to_have_value(str(full[0]))
    page.keyboard.press("Space")
    expect(slider).not_to_have_value(str(full[0]))
    page.get_by_role("button", name="Pause").click()
    paused_at = slider.input_value()
    page.wait_for_timeout(150)
    assert slider.input_value() == paused_at

    # A click on a tick of the time axis puts every cursor there.
    tick = page.locator(".plot").first.locator(".xtick", has_text="0:05:00")
    tick.scroll_into_view_if_needed()
    box = tick.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] - 30)
    assert int(slider.input_value()) * timeline["bucket_s"] == pytest.approx(300, abs=2)
    for cursor in page.locator(".cursor").all():
        assert cursor.bounding_box()["x"] == pytest.approx(box["x"] + box["width"] / 2, abs=3)

    again = cli("replay --json -c", check_reproduces(page, cli, result, tmp_path)).json
    assert again["ttft_ms"] == ttft


def test_tenants_sessions_and_rejections(report, tmp_path):
    flags = "--example noisy-tenant --rate 20 --duration 20 --turns 2 --think-time 1s --max-num-queued-reqs 60"
    page, result = report("replay", flags, "--max-rejected 0.9 --slo session.p90<=1m --timeline", tmp_path / "t.json")
    tenants = [(name, tenant["offered"], about(tenant["ttft_ms"]["p99"])) for name, tenant in result["tenants"].items()]
    assert [(row[0], numbers(row[2])[0], ms(row[5])) for row in rows(page, "#tenants")] == tenants
    assert numbers(page.inner_text("#tenants p.line"))[0] == round(result["fairness_index"], 3)
    assert [numbers(row[1])[0] for row in rows(page, "#rejected")] == [result["rejections"]["queue-full"]]
    assert sum(json.loads((tmp_path / "t.json").read_text())["rejections"]) == result["requests"]["rejected"]
    assert numbers(page.locator(".limit .figure").last.inner_text()) == [
        about(100 * result["rejection_limit"]["value"]),
        90,
    ]
    assert ms(rows(page, "#latency")[-1][2]) == about(result["sessions"]["time_ms"]["p50"])
    assert numbers(tile(page, "Prefix cache")) == [pytest.approx(100 * result["prefix_hit_rate"], abs=0.051)]


def test_plan(report, cli):
    flags = f"{GPU} --rate 60 --count 600 --prompt-tokens 1000..3000 --output-tokens 40 --max-num-batched-tokens 8192"
    page, plan = report("plan", flags, "--slo ttft.p99<=400ms --slo tpot.p99<=15ms")
    best = plan["best"]
    assert numbers(page.inner_text("h1"))[0] == best["gpus"]
    assert numbers(tile(page, "Cost a month")) == [best["cost_per_month"]]
    assert numbers(tile(page, "Headroom")) == [round(100 * (best["headroom"] - 1))]
    check_limits(page, best["result"])
    bills = sorted(numbers(row[2])[0] for row in rows(page, "#choices"))
    bills = sorted([*bills, *(numbers(row[3])[0] for row in rows(page, "#gpu-types"))])
    assert bills == sorted(candidate["cost_per_month"] for candidate in plan["candidates"])

    frontier, *marks = traces(page, "#choices")
    share = max(limit["share_of_limit"] for limit in best["result"]["limits"])
    assert (marks[-1]["x"], marks[-1]["y"]) == ([best["cost_per_month"]], [about(share)])
    points = [point for mark in marks for point in zip(mark["x"], mark["y"], strict=True)]
    unbeaten = {(x, y) for x, y in points if not any(a <= x and b <= y and (a, b) != (x, y) for a, b in points)}
    assert set(zip(frontier["x"], frontier["y"], strict=True)) == unbeaten
    assert numbers(page.inner_text(".heat .chosen")) == [pytest.approx(100 * share, abs=0.51), best["cost_per_month"]]

    def replayed(*extra):
        return cli("replay --json", flags, "--slo ttft.p99<=400ms --slo tpot.p99<=15ms", *extra).json["limits"]

    title = page.locator(".heat:has-text('Decode replicas') tbody td").last.get_attribute("title")
    prefill, decode = map(int, numbers(title)[:2])
    corner = max(limit["share_of_limit"] for limit in replayed(f"--prefill {prefill} --decode {decode}"))
    assert numbers(page.inner_text(f"td[title='{title}']"))[0] == pytest.approx(100 * corner, abs=0.51)
    curve = traces(page, "#load")[1]
    lightest = cli("replay --json", best["flags"], "--load-scale", curve["x"][0]).json
    assert curve["y"][0] == about(lightest["ttft_ms"]["p99"])


def test_a_neighbour_passes_only_if_it_has_the_spare_that_the_plan_needs(cli, tmp_path):
    flags = "--rate 20 --count 400 --step-time 10ms --max-num-seqs 4 --output-tokens 20 --layout colocated --spare 1"
    best = cli("plan", flags, "--slo ttft.p99<=300ms --json --html", tmp_path / "page.html").json["best"]
    passing = re.findall(r'title="(\d+) replicas?: pass"', (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert min(map(int, passing)) == best["replicas"]


def test_no_plan(cli, tmp_path):
    ran = cli("plan --step-time 10ms --rate 5 --count 50 --slo ttft.p99<=1ms --json --html", tmp_path / "page.html")
    answer = f'<h1>No fleet in this search meets the limits</h1><p class="lead">{ran.json["reason"]}</p>'
    assert (ran.status, answer in (tmp_path / "page.html").read_text(encoding="utf-8")) == (1, True)


def test_sweep(report, cli, tmp_path):
    page, sweep = report("sweep --example split-sizing --count 2000 --one-off --output-tokens 8 --vary rate=20:80:20")
    results = [point["result"] for point in sweep["points"]]
    assert numbers(page.inner_text("h1")) == [about(sweep["max_slo_rate"])]
    assert numbers(tile(page, "Knee")) == [about(sweep["knee_rate"])]
    whiskers, curve = traces(page, "#curves")
    plotted = dict(zip(curve["x"], curve["y"], strict=True))
    assert [plotted.pop(rate) for rate in (20, 40, 60, 80)] == [about(result["e2e_ms"]["p99"]) for result in results]
    # The curve passes through the landmarks, so it meets the limit of 500 ms where the headline says.
    landmarks = [about(sweep[f"{name}_rate"]) for name in ("knee", "max_slo", "capacity")]
    assert list(plotted) == landmarks[:2]
    assert 400 < plotted[max(plotted)] <= 500
    assert whiskers["y"][:2] == about(results[0]["e2e_ms"]["p99_interval"])
    *marks, limit = shapes(page, "#curves")
    assert ([mark["x0"] for mark in marks], limit["y0"]) == (landmarks, 500)
    assert traces(page, "#theory")[1]["y"][1] == about(results[1]["queueing"]["erlang_c_wait_probability"])
    check_reproduces(page, cli, sweep, tmp_path)


def test_sweep_of_plans(report):
    flags = "--step-time 10ms --max-num-seqs 4 --output-tokens 20 --count 200 --layout colocated --slo ttft.p99<=200ms"
    page, sweep = report("sweep --plan --vary rate=20,80", flags)
    assert traces(page, "#curves")[1]["y"] == [point["result"]["best"]["gpus"] for point in sweep["points"]]


def test_compare_shows_memory_at_its_limit_and_an_empty_top_queue(report, cli, tmp_path):
    flags = "--example mlfq-overload --count 300 --scheduler fcfs,mlfq --timeline"
    page, comparison = report("compare", flags, tmp_path / "timeline.json")
    fcfs, mlfq = (point["timeline"] for point in json.loads((tmp_path / "timeline.json").read_text())["points"])
    assert [ms(cell) for cell in rows(page, "#figures")[1][1:3]] == about(comparison["figures"][0]["values"])
    assert len(set(page.eval_on_selector_all(".plot .chart", "cs => cs.map(c => c.layout.xaxis.range + '')"))) == 1
    position = int(200 / mlfq["bucket_s"])
    page.get_by_role("slider").fill(str(position))
    waiting = fcfs["pools"]["colocated"]["queues"]["waiting"]["mean"][position]
    assert numbers(readout(page, "Queues", "Waiting")) == [about(waiting)]
    assert waiting > 100
    # MLFQ's far shorter queues fill a scale of their own.
    tops = page.eval_on_selector_all(".plot .chart", "charts => charts.map(chart => chart.layout.yaxis.range[1])")
    assert tops[1] < 1.1 * max(mlfq["pools"]["colocated"]["held_up"]["peak"]) < tops[0] / 2
    assert page.locator(".track h4").nth(1).inner_text() == "mlfq, on a scale of its own"
    assert numbers(readout(page, "KV memory", "Mean", track=1))[0] > 90
    assert numbers(readout(page, "The top queue", "Mean"))[0] < 1
    assert numbers(readout(page, "Preemptions", "Preemptions")) == [
        about(mlfq["preemptions"][position] / mlfq["bucket_s"])
    ]
    check_reproduces(page, cli, comparison, tmp_path)


def test_validate(report, cli, tmp_path):
    measured = tmp_path / "measured.csv"
    cli("replay --step-time 40ms --rate 5 --count 100 --output-tokens 20 --requests", measured)
    page, result = report("validate", measured, GPU)
    assert page.inner_text("#answer .context") == "For llama-3.1-8b on 1 replica (h100, tp 1)"
    axes = "charts => charts.map(({layout}) => [layout.xaxis.range, layout.yaxis.range])"
    assert all(x == y for x, y in page.eval_on_selector_all(".chart", axes))
    assert [numbers(row[2])[0] for row in rows(page, "#errors .card:first-of-type")] == [
        pytest.approx(score["median_absolute_percent"], abs=0.051) for score in result["scores"].values()
    ]
    first = result["comparisons"][0]
    marks = next(trace for trace in traces(page, "#predictions") if trace["mode"] == "markers")
    assert (marks["x"][0], marks["y"][0]) == (about(first["measured_ms"]), about(first["predicted_ms"]))


def test_names_stay_text_in_every_theme_and_in_print(report, cli, trace_file, tmp_path):
    names = [HOSTILE, "<b>%{x}</b> & $title"]
    trace = trace_file([(row / 10, 10, 5, names[row % 2], HOSTILE) for row in range(40)], ["class", "tenant"])
    page, result = report("replay", trace, "--step-time 10ms --slo", [f"{HOSTILE}:ttft.p99<=1s"])
    assert {row[0] for row in rows(page, "#classes > .card")} == set(names)
    assert page.inner_text(".limit code") == f"{HOSTILE}:ttft.p99"
    assert HOSTILE in page.locator("#latency .legend li").all_inner_texts()
    chart = page.locator("#latency .chart").first
    for curve, name in enumerate(result["classes"], start=1):
        chart.evaluate("(chart, curveNumber) => Plotly.Fx.hover(chart, [{curveNumber, pointNumber: 3}])", curve)
        expect(chart.locator(".hovertext")).to_contain_text(name)
    assert page.locator("img, main b").count() == 0
    check_reproduces(page, cli, result, tmp_path)

    def line_color():
        return chart.evaluate("chart => chart.data[0].line.color")

    light = line_color()
    page.get_by_role("button", name="Switch to the dark theme").press("Enter")
    page.reload()
    assert line_color() != light
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert line_color() == light
    expect(page.locator("#reproduce details pre")).to_be_visible()
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.get_by_role("button", name="Switch to the light theme").press("Enter")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.querySelector('.chart').layout.width < 360")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    "command",
    [
        "plan --users 6 --think-time 0s --turns 3 --layout colocated --output-tokens 9 --slo session.p90<=1m",
        "plan --count 60 --rate 50 --max-num-queued-reqs 9 --max-rejected 0",
        "sweep --count 60 --rate 50 --max-num-queued-reqs 9 --max-rejected 0.1 --vary replicas=1,9",
        "replay --count 1 --output-tokens 1",
        "replay --count 5 --max-model-len 10 --slo ttft.p99<=1s",
        "replay --concurrency 4 --duration 20 --warmup 5 --seeds 2 --prefill 1 --decode 2",
        "replay --rate 500 --max-num-seqs 1 --output-tokens 2 --max-requests 12000 --slo e2e.mean<=1s",
        "compare --count 20 --rate 5 --max-model-len 10,9000 --slo itl.p99<=1s",
        "sweep --count 20 --rate 5 --vary scheduler=fcfs,mlfq --vary ttft.p99=1ms,1s",
        "plan --count 50 --rate 50 --max-num-seqs 1 --replicas 1 --slo ttft.p99<=1s --slo-window 1s",
    ],
)
def test_unusual_runs_still_make_a_page(cli, tmp_path, command):
    ran = cli(command, "--step-time 10ms --html", tmp_path / "page.html")
    assert ran.status != 2, ran.err
    body = re.sub("<script.*?</script>", "", (tmp_path / "page.html").read_text(encoding="utf-8"), flags=re.DOTALL)
    assert "<h1>" in body
    assert not re.search(r"\b(None|nan|inf)\b(?! with| is)", body)


def test_a_result_in_a_notebook_fits_any_width(page):
    result = fleetfit.replay(model="llama-3.1-8b", gpu="h100", tp=1, rate=20, count=60, slo="ttft.p99<=2s")
    page.set_content(result._repr_html_())
    for width in (390, 800, 1440):
        page.set_viewport_size({"width": width, "height": 700})
        (shown,) = page.locator("pre:visible").all_inner_texts()
        assert page.evaluate("document.documentElement.scrollWidth") == width
        # A character is under 8 px wide, so no row of a table is broken.
        assert "KV tokens per replica" in shown and max(map(len, shown.splitlines())) * 8 < width


def test_the_page_of_a_million_requests_is_under_8_mb(cli, tmp_path):
    if not COMPILED:
        pytest.skip("a million requests take minutes on the interpreted engine")
    flags = "--count 1000000 --rate 1000 --replicas 64 --step-time 10ms --output-tokens 1..2"
    assert cli("replay", flags, "--html", tmp_path / "page.html").status == 0
    assert (tmp_path / "page.html").stat().st_size < 8_000_000


def test_a_schedule_and_a_fleet_that_scales(report):
    flags = "--step-time 1s --max-num-seqs 1 --output-tokens 1 --arrival constant --hourly-rates 0.5,2.5,1.5"
    flags += " --gpu-price 4 --reserved-price 2 --slo ttft.p99<=1.5s"
    page, plan = report("plan", flags, "--layout colocated --by 1h")
    schedule = plan["schedule"]
    assert numbers(tile(page, "Cost a month")) == [round(schedule["cost_per_month"])]
    assert [row[-1] for row in rows(page, "#schedule")] == [str(period["gpus"]) for period in schedule["periods"]]
    page, result = report("replay", flags, "--autoscale concurrency=1 --cold-start 10m")
    paid, _ = traces(page, "#scaling")
    assert paid["y"][:-1] == [count["paid"] for count in result["scaling"]["replicas"]["colocated"]]
    assert len(rows(page, "#scaling")) == len(result["scaling"]["missed_windows"]) > 0


def test_a_schedule_for_a_dated_log(report, tmp_path):
    """Requests of 0.9 s come every 2 s, and for ten minutes four a second, which takes four replicas."""
    times_s = [*range(0, 600, 2), *(600 + at / 4 for at in range(2_400)), *range(1_200, 1_800, 2)]
    first = datetime(2025, 7, 1, 23, 45, 0, 123_000)
    log = tmp_path / "log.csv"
    log.write_text("timestamp,isl,osl\n" + "".join(f"{first + timedelta(seconds=at)},15,1\n" for at in times_s))
    flags = "--step-time 900ms --max-num-seqs 1 --kv-tokens 160 --block-size 16 --layout colocated --cold-start 1m"
    flags += " --by 10m --time-zone Europe/Berlin --gpu-price 4 --reserved-price 2.125 --slo ttft.p99<=1s"
    page, plan = report("plan", log, flags)

    assert page.inner_text("#schedule th") == "From (Europe/Berlin)"
    assert [(row[0], row[-1]) for row in rows(page, "#schedule")] == [
        ("1 Jul 23:45:00", "1"),
        ("1 Jul 23:55:00", "4"),
        ("2 Jul 00:05:00", "1"),
    ]
    axis = page.locator("#schedule .chart").first.evaluate("chart => chart.layout.xaxis")
    assert axis["tickvals"][axis["ticktext"].index("2 Jul")] == about(900)
    assert re.search(r"Worst 5m: 900 ms at . Jul ..:.[05]:00 Europe/Berlin", page.inner_text(".limit"))
    # The bar is the worst window's, and the whole run's interval is not drawn on it.
    assert page.locator(".limit .interval").count() == 0
    assert page.inner_text(".limit .details span").startswith("Whole run 900 ms, 95% interval")

    # Three more are paid for from a minute before the rush, for 11 minutes of 30.
    reserved, on_demand, total = ([numbers(cell) for cell in row[1:]] for row in rows(page, "#bill"))
    assert reserved == [[730], [2.125], [1_551]]
    assert on_demand == [[about(3 * 730 * 11 / 30)], [4], [about(4 * 3 * 730 * 11 / 30)]]
    assert total[-1] == [round(plan["schedule"]["cost_per_month"])]

    assert rows(page, "#replay")[0][1] == "1 to 4"
    for position, time, replicas, busy in ((150, "1 Jul 23:50:00", 1, 0.45), (450, "2 Jul 00:00:00", 4, 0.9)):
        page.get_by_role("slider").fill(str(position))
        assert page.inner_text(".time") == f"{time} Europe/Berlin"
        load = [readout(page, "Load on each replica", name) for name in ("Replicas up", "Mean", "Least busy, mean")]
        assert list(map(float, load)) == [replicas, busy, busy]
        # A request holds one block of ten.
        assert numbers(readout(page, "KV memory", "Mean")) == [about(10 * busy)]


def test_each_worst_window_is_shaded_on_its_own_chart_with_several_seeds(report, cli):
    flags = "--step-time 10ms --max-num-seqs 2 --rate 1 --duration 30m --output-tokens 10..200 --seed 3"
    flags += " --slo ttft.p99<=60s --slo e2e.p50<=1.5s"
    worst = cli("replay --json", flags).json["worst_five_minutes"]
    assert worst["ttft.p99"]["start_s"] != worst["e2e.p50"]["start_s"]
    page, _ = report("replay", flags, "--seeds 2")
    for selector, name in (("#over-time > .card", "e2e.p50"), ("#over-time .columns", "ttft.p99")):
        start_s = worst[name]["start_s"]
        shaded = [(each["x0"], each["x1"]) for each in shapes(page, selector) if each["type"] == "rect"]
        assert shaded == [(start_s, start_s + 300)]
        assert f"of {name}, from 0:{start_s / 60:02.0f}:00" in page.inner_text(f"{selector} .legend")
    assert f"from 0:{worst['e2e.p50']['start_s'] / 60:02.0f}:00, P50 end-to-end" in page.inner_text("#over-time")


def test_a_plan_stands_alone_on_a_phone_and_on_paper(report, trace_file, tmp_path):
    """Eight very long prompts are under 1% of the requests, but decide the five minutes in which they come."""
    trace = trace_file([(at, 60_000 if 600 <= at < 840 and at % 30 == 0 else 100, 300) for at in range(1_800)])
    prices = {"h100": 310, "h200": 450}
    offers = "".join(f'[[offers]]\ngpu = "{gpu}"\non_demand = {price}\n' for gpu, price in prices.items())
    (tmp_path / "prices.toml").write_text(offers)
    flags = "--model llama-3.1-8b --gpu h100,h200 --layout colocated --max-num-seqs 1 --max-num-batched-tokens 8192"
    page, plan = report("plan", trace, flags, "--max-gpus 8 --slo ttft.p99<=200ms --prices", tmp_path / "prices.toml")
    best, by_role = plan["best"], {each["role"]: each for each in plan["candidates"]}
    monthly = 730 * prices[best["gpu"]]

    sections = page.eval_on_selector_all("section", "sections => sections.map(section => section.id)")
    assert sections[:6] == ["answer", "bill", "gpu-types", "smaller", "error", "launch"]
    assert numbers(page.inner_text("h1"))[-1] == best["gpus"] * monthly
    (bill,) = rows(page, "#bill")
    assert numbers(" ".join(bill[1:])) == [730 * best["gpus"], prices[best["gpu"]], best["gpus"] * monthly]
    types = {row[0].split()[-1].lower(): numbers(row[2])[0] for row in rows(page, "#gpu-types")}
    assert types == prices
    assert numbers(page.inner_text("#smaller .line"))[0] == by_role["one-fewer"]["gpus"]
    assert page.inner_text("#smaller .limit .badge").endswith("fail")
    fewest, most = best["gpus_range"]
    ends = [numbers(" ".join(row[1:])) for row in rows(page, "#error")]
    assert ends == [[gpus, gpus * monthly] for gpus in (fewest, best["gpus"], most)]
    assert numbers(tile(page, "Bill, with error"))[-1] == most * monthly
    assert page.inner_text("#launch pre") == best["launch"]["colocated"]

    runners_up = [each["result"] for each in plan["candidates"] if each["role"] == "runner-up"]
    missed = [each["worst_five_minutes"]["ttft.p99"]["value_ms"] > 200 for each in runners_up]
    assert any(missed)
    assert ["worst 5 min" in row[-1] for row in rows(page, "#choices > .card:last-child")] == missed
    assert "worst 5 min" in page.inner_text(".status")

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.querySelector('.chart').layout.width < 390")
    hidden = "cells => cells.filter(c => c.getBoundingClientRect().right > 376 || c.scrollWidth > c.clientWidth + 1)"
    assert page.eval_on_selector_all("td, .tile, .limit", f"{hidden}.map(cell => cell.innerText)") == []
    link = page.get_by_role("link", name="Launch")
    expect(link).to_be_hidden()
    page.get_by_role("button", name="Menu").click()
    link.click()
    expect(page.locator("#launch pre")).to_be_in_viewport()
    expect(link).to_be_hidden()

    page.emulate_media(media="print")
    boxes = page.eval_on_selector_all("#answer > *", "blocks => blocks.map(b => b.getBoundingClientRect().toJSON())")
    page.emulate_media(media="null")
    assert all(above["bottom"] <= below["top"] for above, below in pairwise(boxes))


def test_a_plan_with_a_spare_and_an_apis_prices(report):
    flags = "--rate 20 --duration 1m --spare 1 --api-prompt-price 1 --api-output-price 3 --layout colocated"
    page, plan = report("plan", GPU, flags, "--one-off --slo ttft.p99<=300ms")
    break_even, *_, failover, _ = page.locator("#answer p.line").all_inner_texts()
    assert traces(page, "#bill")[1]["y"] == [plan["best"]["cost_per_month"]] * 2
    assert numbers(break_even)[1] == about(plan["best"]["break_even"]["load_scale"])
    assert "1 replica lost" in failover


def test_a_failure_after_a_warm_up_is_on_the_clock_of_the_charts(report, tmp_path):
    trace = tmp_path / "late.csv"
    trace.write_text("arrival_s,isl,osl\n" + "".join(f"{3_600 + 0.75 * at},1,1\n" for at in range(800)))
    flags = "--step-time 1s --max-num-seqs 1 --replicas 2 --warmup 2m --slo ttft.p99<=2s --slo-window 1m --fail 65m"
    page, result = report("replay", trace, flags)
    assert page.locator("#answer .context").all_inner_texts()[1:] == [
        "The first 2m warm the fleet up, and are not measured.",
        "The run has 1 replica failure.",
    ]
    assert traces(page, "#scaling")[0]["x"][-1] == about(120 + result["duration_s"])
    assert rows(page, "#scaling")[0][0] == "0:05:00"
    assert "missed, at 0:05:00" in page.inner_text("#scaling")


@pytest.fixture
def said(cli, tmp_path):
    """Runs a command, and gives what it printed and the words of its page. It needs no browser."""

    def run(*parts):
        ran = cli(*parts, "--html", tmp_path / "page.html")
        assert ran.status != 2, ran.err
        main = (tmp_path / "page.html").read_text(encoding="utf-8").partition("<main")[2].partition("</main>")[0]
        return ran.out, re.sub("<script.*?</script>|<[^>]*>", "", main, flags=re.DOTALL)

    return run


def test_the_answer_names_the_class_rejected_and_the_limit_without_samples(said, tmp_path):
    trace = tmp_path / "classes.csv"
    trace.write_text("arrival_s,isl,osl,class\n0,1,2,early\n10,1,2,chat\n20,99,2,chat\n")
    _, page = said("replay", trace, "--step-time 1ms --max-model-len 50 --max-rejected 0.1 --slo chat:ttft.p99<=1s")
    assert "50% of chat requests go unserved" in page
    assert "Requests rejected (chat)" in page
    assert "Half the served requests get their first token" in page
    _, page = said("replay", trace, "--step-time 1ms --warmup 5s --slo ttft.p99<=1s --slo early:e2e.p99<=1s")
    assert "P99 end-to-end time (early) cannot be judged" in page


@pytest.mark.parametrize(
    ("command", "in_terminal", "on_page"),
    [
        (f"plan {QUEUE} --rate 1 --replicas 5", "Cheapest fleet of the size given: 5", "fleet of the size given"),
        (
            f"sweep {QUEUE} --turns 2 --vary rate=0.1,0.2",
            "at least to 0.2 sessions/s",
            "at least to 0.2 sessions a second",
        ),
        (f"replay {QUEUE} --rate 1 --time-scale 2", "speed x2", "speed x2"),
        (f"sweep {QUEUE} --rate 1 --vary gpu-price=2,1", "Cheapest that passes: gpu-price=1", "Cost a month$730"),
        (f"compare {QUEUE} --rate 1,2", *["First column: 1 replica; Poisson arrivals at 1/s"] * 2),
        ("sweep --count 20 --rate 1 --vary model=llama-3.2-1b,qwen3-8b", *["llama-3.2-1b or qwen3-8b"] * 2),
        (f"sweep --plan {GPU} --layout colocated --count 20 --vary rate=1,2", "Uncalibrated: ", "Uncalibrated"),
    ],
)
def test_an_answer_claims_only_what_was_run(said, command, in_terminal, on_page):
    printed, page = said(command)
    assert in_terminal in printed
    assert on_page in page
