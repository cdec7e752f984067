"""Metrics as traffic and as a measurement. The expected values are those of the requests that the metrics count."""

import gzip
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import fleet_metrics
import httpx
import numpy as np
import pytest
from fleet_metrics import START_S, VLLM_BUCKETS, Served, answer_of, series_of, written

import fleetfit
from fleetfit.errors import InputError
from fleetfit.scenario.settings import TraceReading
from fleetfit.workload import read_trace
from fleetfit.workload.metrics import prometheus
from fleetfit.workload.periods import roughened

SPAN = {"since": "2025-03-01T09:55Z", "until": "2025-03-01T10:25Z"}


def traffic(count=6_000, span_s=600, pods=2, hit_rate=0.0):
    random = np.random.default_rng(1)
    prompt, output = (random.lognormal(mean, 0.8, count).astype(int) + 2 for mean in (7, 4))
    return Served.at_once(np.sort(random.random(count)) * span_s, prompt, output, (hit_rate * prompt).astype(int), pods)


SERVED = traffic()
SERIES = list(series_of(SERVED))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="answer.json"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else answer_of(content), "utf-8")
        return path

    return save


@pytest.fixture
def read(saved):
    return lambda content, **settings: read_trace(saved(content), TraceReading(**settings))


def changed(series, change):
    return [(change(labels), times, values) for labels, times, values in series]


def without(series, text):
    return [each for each in series if text not in written(each[0])]


def totals(trace):
    return len(trace), trace.prompt_tokens.sum(), trace.output_tokens.sum()


def assert_counts(trace, served=SERVED, rel=0.001):
    assert totals(trace) == pytest.approx((len(served.prompt), served.prompt.sum(), served.output.sum()), rel=rel)


def busiest(trace, window_s=15):
    return np.bincount(trace.arrival_ns // (window_s * 10**9)).max()


def test_lengths_fill_the_buckets_and_add_up_to_the_sums(read):
    trace = read(SERIES)
    assert_counts(trace)
    for drawn, real in ((trace.prompt_tokens, SERVED.prompt), (trace.output_tokens, SERVED.output)):
        assert [(drawn <= le).sum() for le in VLLM_BUCKETS] == [(real <= le).sum() for le in VLLM_BUCKETS]
        assert np.percentile(drawn, [50, 90, 99]) == pytest.approx(np.percentile(real, [50, 90, 99]), rel=0.15)
    assert (trace.reading.models, trace.reading.start) == ({"chat": 6_000}, "2025-03-01 09:59:45 UTC")


@pytest.mark.parametrize("tokens", [512, 110_000])
def test_a_fixed_length_stays_nearly_fixed(read, tokens):
    trace = read(series_of(Served.at_once(SERVED.arrival_s, tokens, 128)))
    assert np.percentile(trace.prompt_tokens, [1, 99]) == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("waits_s", [0, 50])
def test_a_burst_stays_where_it_arrived_however_late_it_was_served(read, waits_s):
    served = Served.at_once(np.append(np.arange(0.5, 600), np.linspace(301, 314, 900)), 500, 3_000)
    late_s = (np.arange(1_500) >= 600) * np.linspace(0, waits_s, 1_500)
    trace = read(series_of(served._replace(first_s=served.first_s + late_s, end_s=served.end_s + late_s)))
    # The first scrape is 15 s before time 0.
    assert np.bincount(trace.arrival_ns // (15 * 10**9))[20:23].tolist() == [15, 915, 15]


def test_traffic_that_swings_between_periods_swings_within_them(read):
    rates = np.random.default_rng(0).gamma(3, 100, 40).astype(int)
    arrival_s = np.concatenate([15 * period + np.linspace(1, 14, count) for period, count in enumerate(rates)])
    dispersions = []
    for served in (SERVED, Served.at_once(arrival_s, 100, 10)):
        halves = np.bincount(read(series_of(served)).arrival_ns // (75 * 10**8))[2:82].reshape(-1, 2)
        dispersions.append((np.diff(halves) ** 2).sum() / halves.sum())
    assert dispersions[0] < 2 and dispersions[1] > 20


@pytest.mark.parametrize("clump", [1, 5])
def test_clumps_that_the_counts_betray_are_kept(read, clump):
    """Poisson clumps of n requests make any count's variance n times its mean."""
    arrival_s = np.repeat(traffic(12_000 // clump, 1_800).arrival_s, clump)
    counts = np.bincount(read(series_of(Served.at_once(arrival_s, 100, 2))).arrival_ns // 10**8)[300:-300]
    assert counts.var() / counts.mean() == pytest.approx(clump, rel=0.3)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_hit_rate_is_kept(read, engine):
    served = traffic(hit_rate=0.6)
    trace = read(series_of(served, engine=engine))
    assert_counts(trace, served)
    assert trace.cached_tokens.sum() == pytest.approx(served.cached.sum(), rel=0.01)
    assert (trace.cached_tokens < trace.prompt_tokens).all()
    # Only vLLM's series here show what was computed of each prompt. Otherwise some prompts must miss whole.
    assert np.mean(trace.cached_tokens == 0) == pytest.approx(0 if engine == "vllm" else 0.4, abs=0.05)


def test_a_restart_and_a_gap(read):
    trace = read(series_of(SERVED, restart_s=195.001, gap_s=(300, 420)))
    assert_counts(trace, rel=0.003)
    assert busiest(trace) < 200
    assert "1 restart" in trace.notes[0] and "2 gaps" in trace.notes[1]


@pytest.mark.parametrize("step_s", [5, 10, 15])
def test_the_repeats_of_a_range_query_are_no_bursts(read, step_s):
    steps_s = START_S + np.arange(0, 645, step_s)
    series = series_of(SERVED, gap_s=(300, 420))
    trace = read((labels, steps_s, values[np.searchsorted(at, steps_s, "right") - 1]) for labels, at, values in series)
    assert_counts(trace, rel=0.01)
    assert busiest(trace, 5) < 110


def queried(series, steps_s, lag_s=0):
    """As a range query gives the scrapes: at each step, the newest one."""
    return [
        (labels, steps_s, values[np.searchsorted(at + lag_s, steps_s, "right") - 1]) for labels, at, values in series
    ]


def test_a_range_query_that_starts_between_scrapes_starts_with_no_burst(read):
    trace = read(queried(series_of(traffic(pods=1), step_s=60), START_S + np.arange(105, 600, 15)))
    # Ten requests come each second.
    assert busiest(trace) < 200


def test_real_silence_stays_silent(read):
    trace = read(series_of(Served.at_once(np.append(np.arange(0, 200, 0.1), np.arange(400, 600, 0.1)), 100, 10)))
    assert np.diff(trace.arrival_ns).max() > 175e9


SPELLINGS = {
    "Ray": lambda name: "ray_" + name.replace(":", "_"),
    "no _total": lambda name: name.removesuffix("_total"),
    "vLLM 0.9": lambda name: name.replace(":prefix_cache", ":gpu_prefix_cache"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings(read, spell):
    series = without(series_of(traffic(600, hit_rate=0.5)), "kv_computed")
    trace = read(changed(series, lambda labels: labels | {"__name__": spell(labels["__name__"])}))
    assert (len(trace), trace.cached_tokens.sum() / trace.prompt_tokens.sum()) == pytest.approx((600, 0.5), rel=0.01)


def test_counters_alone_give_means(read):
    trace = read(each for each in SERIES if each[0]["__name__"].endswith("_total"))
    assert_counts(trace)
    assert "exponential" in trace.notes[-1]


def test_pods_with_other_buckets(read):
    short = series_of(SERVED._replace(pod=SERVED.pod + 2), buckets=VLLM_BUCKETS[:10])
    trace = read([*SERIES, *short])
    assert np.count_nonzero(trace.prompt_tokens <= 1_000) == 2 * np.count_nonzero(SERVED.prompt <= 1_000)
    assert trace.prompt_tokens.sum() == pytest.approx(2 * SERVED.prompt.sum(), rel=0.001)


def test_no_request_is_counted_twice(read):
    assert_counts(read([*SERIES, *series_of(SERVED, job="again")]))
    prefilling = series_of(traffic(hit_rate=0.5)._replace(output=np.ones(6_000, int)), role="prefill")
    trace = read([*SERIES, *prefilling])
    assert_counts(trace)
    assert trace.cached_tokens.sum() == pytest.approx(SERVED.prompt.sum() / 2, rel=0.01)


def test_a_pod_counts_once_whenever_it_is_scraped_and_however_it_is_labelled(read):
    steps_s = START_S + np.arange(0, 645, 15)
    again = queried(series_of(SERVED, step_s=5, job="pods", app="vllm"), steps_s, lag_s=3)
    assert_counts(read([*queried(SERIES, steps_s), *again]), rel=0.01)
    # These have one address and equal counts, but are not the same engines.
    for one, other in (({"cluster": "a"}, {"cluster": "b"}), ({}, {"engine": "1"})):
        both = [each for more in (one, other) for each in changed(SERIES, lambda labels, more=more: labels | more)]
        assert len(read(both)) == 12_000
    assert len(read([*SERIES, *series_of(traffic(5_000), job="elsewhere")])) == 11_000


def test_the_requests_of_a_pod_without_ttft_keep_their_times(read):
    series = series_of(SERVED._replace(pod=(SERVED.arrival_s > 400).astype(int)))
    trace = read(each for each in series if "first_token" not in written(each[0]) or "pod-1" in written(each[0]))
    assert_counts(trace)
    assert busiest(trace) < 200


def test_several_models_and_filters(read):
    series = [*SERIES, *series_of(traffic(600), model_name="code")]
    with pytest.raises(InputError, match=r"2 models: 'chat' \(6,000\), 'code' \(600\).*--filter model=NAME"):
        read(series)
    assert read(series, all_models=True).reading.models == {"chat": 6_000, "code": 600}
    assert len(read(series, filter=("model=code",))) == 600
    assert len(read(series, filter=("model!=code", "instance=pod-1:8000"))) == 3_000


def test_a_plan_for_each_model(saved, cli):
    path = saved([*series_of(traffic(300), restart_s=200), *series_of(traffic(100), model_name="code")])
    ran = cli("plan", path, "--per-model --step-time 10ms --slo ttft.p90<=2s --jobs 1 --no-savings --json")
    assert (ran.status, list(ran.json["models"])) == (0, ["chat", "code"])
    assert ran.json["models"]["code"]["best"]["result"]["requests"]["offered"] == 100


def test_a_chosen_time(read):
    series = list(series_of(Served.at_once(np.append(np.arange(0.5, 600), np.linspace(301, 358, 900)), 500, 2)))
    assert len(read(series, busiest="1m")) == 960
    assert len(read(series, since="2025-03-01T11:01+01:00", until="2025-03-01T10:03")) == 120
    assert len(read(series, until="75s")) == 60


def test_pages_in_any_order_give_the_whole(read, saved):
    pages = [answer_of((labels, at[part], values[part]) for labels, at, values in SERIES) for part in np.s_[20:, :25]]
    whole = read(SERIES)
    assert (read("".join(pages)).arrival_ns == whole.arrival_ns).all()
    folder = saved(json.dumps(json.loads(pages[0]), indent=2, sort_keys=True), "pages/a.json").parent
    (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(json.loads(pages[1])["data"]["result"]).encode()))
    assert (read_trace(folder).prompt_tokens == whole.prompt_tokens).all()


def scrapes(pod):
    """Yield the time and the text of each scrape. A server does not label its own instance."""
    series = [each for each in SERIES if each[0]["instance"] == f"pod-{pod}:8000"]
    names = [written({key: labels[key] for key in labels.keys() - {"instance", "job"}}) for labels, _, _ in series]
    for number, at in enumerate(series[0][1]):
        lines = [f"{name} {values[number]}\n" for name, (_, _, values) in zip(names, series, strict=True)]
        yield at, "# HELP python_info Python platform information\npython_info 1.0\n" + "".join(lines)


@pytest.mark.parametrize("way", ["names", "dates in names", "lines", "samples"])
def test_scrapes(saved, way):
    for pod in (0, 1):
        for at, text in scrapes(pod) if "names" in way else ():
            stamp = int(at) if way == "names" else str(np.datetime64(int(at), "s")).replace(":", "-")
            path = saved(text, f"scrapes/pod{pod}-{stamp}.txt")
        if way == "lines":
            path = saved("".join(f"{at:.0f}\n{text}" for at, text in scrapes(pod)), f"scrapes/{pod}.txt")
        if way == "samples":
            texts = (text.replace("\n", f" {at * 1e3:.0f}\r\n") for at, text in scrapes(pod))
            path = saved("".join(texts), f"scrapes/{pod}.txt")
    assert_counts(read_trace(path.parent))


def summed_over_pods():
    series = list(series_of(SERVED, restart_s=500, step_s=15))
    pairs = zip(series[: len(series) // 2], series[len(series) // 2 :], strict=True)
    return [(labels, at, values + other[2]) for (labels, at, values), other in pairs]


def lacking(label, where=""):
    return changed(SERIES, lambda old: {key: old[key] for key in old if key != label or where not in written(old)})


def unnamed(series):
    return changed(series, lambda old: {key: old[key] for key in old if key != "instance"})


FAULTS = {
    "names no pod, as others do": lambda: [*SERIES, *unnamed(series_of(traffic(pods=1)))],
    "names no pod and jumps": lambda: [
        (labels, at, values + 9 * values[-1] * (at > START_S + 300))
        for labels, at, values in unnamed(series_of(traffic(pods=1)))
    ],
    "blank in many rows": lambda: (
        "time,rps,avg_input_tokens,avg_output_tokens\n"
        + "".join(f"{START_S + 60 * at},{at % 2 or ''},500,50\n" for at in range(20))
    ),
    "no metric counts the requests.*'vllm:request_prompt_toks'": lambda: changed(
        SERIES, lambda labels: labels | {"__name__": "vllm:request_prompt_toks"}
    ),
    "no label __name__": lambda: lacking("__name__"),
    "no label le": lambda: lacking("le"),
    "no label model_name": lambda: lacking("model_name", "pod-1"),
    "lacks vllm:request_generation_tokens_sum": lambda: without(SERIES, "generation"),
    "lacks vllm:request_prompt_tokens_sum, or some": lambda: [
        (labels, at[:end], values[:end])
        for labels, at, values in SERIES
        for end in [20 if labels["__name__"].endswith("prompt_tokens_sum") else None]
    ],
    "falls without starting again": summed_over_pods,
    "two values.*instance": lambda: "".join(f"{START_S}\n{list(scrapes(pod))[9][1]}" for pod in (0, 1)),
    "line 3: the scrape has no time": lambda: next(scrapes(0))[1],
    "line 2: .* is not a sample": lambda: '# TYPE a counter\nvllm:prompt_tokens_total{engine="0\n',
    "one sample of each": lambda: [(labels, at[:1], values[:1]) for labels, at, values in SERIES],
    "no generated token": lambda: [(labels, at, 0 * values) for labels, at, values in SERIES],
    "no series": lambda: [],
    "not a whole answer": lambda: answer_of(SERIES)[:-500],
    "may lack traffic.*'store down'": lambda: answer_of(SERIES)[:-1] + ', "warnings": ["store down"]}',
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_gets_one_clear_message(read, message):
    with pytest.raises(InputError, match=f"answer.json.*{message}"):
        read(FAULTS[message]())


def test_a_wrong_filter_and_too_large_an_answer(read, monkeypatch):
    with pytest.raises(InputError, match=r"unknown label 'namespace'.*instance"):
        read(SERIES, filter=("namespace=prod",))
    monkeypatch.setattr(prometheus, "MAX_ANSWER_BYTES", 1 << 16)
    with pytest.raises(InputError, match=r"the answer is over .* the limit.*a file each"):
        read(SERIES)


# A dashboard


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Time,Requests/s,Avg prompt length,Avg output tokens,Cache hit rate", "{},2.5 req/s,800.5,90,25%"),
        ("A title\n\ntimestamp;rpm;mean_input_tokens;mean_output_tokens;hit_rate", "{};150;800,5;90;0,25"),
        ("time,qps,prompt_tokens_per_s,generation tokens/s,hit_rate_pct", "{},2.5,2001.25,225,25"),
    ],
)
def test_a_dashboard(read, header, row):
    trace = read("\n".join([header, *(row.format(f"2025-03-01 10:{minute:02}:00") for minute in range(20))]))
    assert totals(trace) == pytest.approx((3_000, 3_000 * 800.5, 3_000 * 90), rel=0.002)
    assert trace.cached_tokens.sum() == pytest.approx(3_000 * 800.5 / 4, rel=0.01)
    assert np.bincount(trace.arrival_ns // (60 * 10**9)).tolist() == [150] * 20


def test_a_dashboard_by_model_and_pod(read):
    rows = [f"{START_S + 60 * at},{key},{1 + at},500,50\n" for at in range(4) for key in ("a,x", "a,y", "b,x")]
    text = "time,model,pod,rps,avg_input_tokens,avg_output_tokens\n" + "".join(rows)
    assert read(text, all_models=True).reading.models == {"a": 1_200, "b": 600}
    assert len(read(text, filter=("model=a", "pod=y"))) == 600
    assert len(read(text.replace("model,pod", "model_name,Pod"), filter=("model_name=a", "pod=y"))) == 600
    with pytest.raises(InputError, match="unknown model 'c'"):
        read(text, filter=("model=c",))
    with pytest.raises(InputError, match="a time comes twice"):
        read(text + rows[-1], all_models=True)
    with pytest.raises(InputError, match=r"line 2, column avg_input_tokens: '1\.2 K' is not a number.*formatting\.$"):
        read(text.replace("500", "1.2 K", 1))


def test_a_dashboard_is_chosen_from_as_a_log_is(read, saved):
    text = "time,rps,avg_input_tokens,avg_output_tokens\n"
    text += "".join(f"2025-03-01 10:0{at},1,500,50\n" for at in range(4))
    assert len(read(text, since="2025-03-01T10:01")) == 180
    with pytest.raises(InputError, match="has a time zone, and the log has none"):
        read(text, since="2025-03-01T11:01+01:00")
    assert len(read_trace([saved("", "empty.csv"), saved(text)])) == 240


# Plans


def test_the_range_allows_for_what_metrics_hide(read, saved, cli):
    trace = read(SERIES)
    rough = roughened(trace)
    assert totals(rough) == pytest.approx(totals(trace), rel=0.001)
    assert (rough.arrival_ns // (15 * 10**9) == trace.arrival_ns // (15 * 10**9)).all()
    assert np.corrcoef(np.log(rough.prompt_tokens), np.log(rough.output_tokens))[0, 1] > 0.35
    # A replica serves 1.25 a second, so 10 a second take over 8, and bursts of 15 a second for 10 s take about 12.
    question = "--step-time 400ms --max-num-seqs 1 --layout colocated --slo ttft.p90<=2s --jobs 1 --no-savings"
    path = saved(series_of(Served.at_once(SERVED.arrival_s[:2_000], 10, 2)))
    best = cli("plan", path, question, "--json").json["best"]
    assert 8 < best["gpus"] == best["gpus_range"][0] < best["gpus_range"][1] <= 13
    assert "GPUs, allowing for what metrics hide" in cli("plan", path, question).out


# A real Prometheus


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its limit on samples makes a reader ask for shorter pages."""
    if not fleet_metrics.PROMTOOL:
        assert not os.environ.get("FLEETFIT_REQUIRE_PROMETHEUS"), "Prometheus is missing"
        pytest.skip("Prometheus is not installed: run `make prometheus`")
    folder = tmp_path_factory.mktemp("prometheus")
    other = series_of(traffic(600, pods=1), model_name="org/code (v1.5)")
    fleet_metrics.fill(folder, [*series_of(SERVED, restart_s=195.001, gap_s=(300, 420)), *other])
    with fleet_metrics.prometheus(folder, "--query.max-samples=4000") as url:
        yield url


def test_a_plan_from_prometheus_is_that_from_the_log(server, trace_file):
    question = {"step_time": "25ms", "max_num_seqs": 2, "layout": "colocated", "slo": "ttft.p95<=2s"}
    question |= {"jobs": 1, "savings": False}
    log = trace_file(zip(SERVED.arrival_s, SERVED.prompt, SERVED.output, strict=True))
    expected = fleetfit.plan(log, **question).best.gpus
    best = fleetfit.plan(server, filter="model=chat", **SPAN, **question).best
    assert expected > 8 and abs(best.gpus - expected) <= 1
    assert best.gpus_range[0] <= expected <= best.gpus_range[1]


def test_the_pages_of_a_server_give_every_sample(server, read):
    trace = read_trace(f"{server}/graph", TraceReading(filter=("model=chat",), **SPAN))
    assert (trace.arrival_ns == read(series_of(SERVED, restart_s=195.001, gap_s=(300, 420))).arrival_ns).all()
    assert len(read_trace(server, TraceReading(filter=("model=org/code (v1.5)",), **SPAN))) == 600


def test_saved_answers_of_a_real_server(server, read):
    def ask(query, step=15):
        span = {"start": START_S - 5, "end": START_S + 640, "step": step}
        return httpx.get(f"{server}/api/v1/query_range", params={"query": query, **span}).text

    # Across the gap, Prometheus repeats the last sample.
    trace = read(ask('{__name__=~"vllm:request_(prompt|generation)_tokens.*",model_name="chat"}', 20))
    assert_counts(trace, rel=0.01)
    assert busiest(trace) < 300
    for message, answer in {
        "11,000 points.*shorter times": ask("up", 0.05),
        "too many samples.*fewer series": ask('{__name__=~"vllm.*"}'),
        "parse error": ask("sum("),
        "no series": ask("vllm:misspelt"),
        "no label __name__": ask("sum(rate(vllm:request_success_total[1m]))"),
    }.items():
        with pytest.raises(InputError, match=message):
            read(answer)


def test_a_server_without_the_series(server, cli):
    assert "there are no series" in cli("inspect", server).err
    ran = cli("inspect", server, "--since 2025-03-01T10:00 --until 2025-03-01T10:02 --filter model=chatt")
    assert ran.status == 2 and "unknown model 'chatt'. Choose from: chat, org/code (v1.5)." in ran.err
    assert "answered 404 at /api/v1/query" in cli("inspect", f"{server}/metrics").err


@contextmanager
def mock(status, body):
    """Yield an address, and the Authorization header of each request to it."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", seen
        finally:
            listener.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, '{"status":"success","data":{"resultType":"matrix","result":[]},"warnings":["a"]}', "may lack traffic"),
        (503, '{"status":"error","errorType":"timeout","error":"query timed out"}', "timed out.*fewer pods"),
        (200, "<html>Sign in</html>", "not as Prometheus does"),
    ],
)
def test_a_reply_that_is_partial_or_no_answer(status, body, message):
    with mock(status, body) as (url, seen), pytest.raises(InputError, match=message):
        read_trace(url)
    assert len(seen) < 10


def test_a_credential_goes_only_to_its_host_and_is_never_shown(cli, monkeypatch):
    with mock(401, "") as (url, seen):
        errors = [cli("inspect", url.replace("//", "//me:secret@")).err]
        for host in ("elsewhere", "127.0.0.1"):
            monkeypatch.setenv("FLEETFIT_PROMETHEUS_AUTH", f"{host} Bearer secret")
            errors.append(cli("inspect", url).err)
    assert seen == [None, "Bearer secret"]
    assert all("FLEETFIT_PROMETHEUS_AUTH" in error and "secret" not in error for error in errors)


def test_a_credential_passes_no_proxy(cli, monkeypatch):
    with mock(401, "") as (url, seen), mock(401, "") as (proxy, passed):
        for name, value in {
            "FLEETFIT_PROMETHEUS_AUTH": "127.0.0.1 Bearer a",
            "http_proxy": proxy,
            "no_proxy": "",
        }.items():
            monkeypatch.setenv(name, value)
        cli("inspect", url)
    assert (seen, passed) == (["Bearer a"], [])


# As a measurement


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_validate_takes_the_means_of_each_number_of_pods(saved, engine):
    served = SERVED._replace(pod=np.where(SERVED.arrival_s < 300, 0, SERVED.pod))
    series = [
        (labels, at[keep], values[keep])
        for labels, at, values in series_of(served, engine=engine)
        for keep in [(at > START_S + 285) | (labels["instance"] == "pod-0:8000")]
    ]
    result = fleetfit.validate(saved(series), step_time="12ms", jobs=1)
    assert list(result.scores) == ["ttft.mean", "tpot.mean"]
    assert [each.measured_ms for each in result.comparisons] == pytest.approx([100, 10] * 2)
    # Under SGLang's scheduler, each prefill also stalls the others.
    assert result.scores["tpot.mean"].median_percent == pytest.approx(20 if engine == "vllm" else 30, abs=4)
    assert result.comparisons[-1].point.endswith("from 2025-03-01 10:04:45 UTC")
    with pytest.raises(InputError, match="no latencies"):
        fleetfit.validate(saved(without(series, "seconds")), step_time="12ms", jobs=1)


def test_a_profile_from_metrics_notices_a_slower_server(saved, tmp_path):
    def served_at(step_ms):
        load = {"rate": 4, "duration": "12m", "prompt_tokens": "200..800", "output_tokens": "20..60", "replicas": 2}
        fleetfit.replay(step_time=f"base={step_ms}ms,prefill_token=0.05ms", requests=tmp_path / "rows.csv", **load)
        return Served.replayed(tmp_path / "rows.csv")

    good, slow = served_at(20), served_at(27)
    profile = tmp_path / "profile.json"
    assert fleetfit.calibrate(saved(series_of(good)), output=profile).left_out["tpot.mean"].median_absolute_percent < 3
    mixed = Served(*(np.where(good.arrival_s < 360, *columns) for columns in zip(good, slow, strict=True)))
    drift = fleetfit.validate(
        saved(series_of(mixed)), profile=profile, by="3m", since="15s", until="735s", jobs=1
    ).drift
    assert [window.status for window in drift.windows] == ["within", "within", "slower", "slower"]
