"""The result files of benchmark tools."""

import copy
import csv
import io
import json
import math
from contextlib import suppress

import numpy as np
import pytest
from paths import DATA

from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.errors import InputError
from fleetfit.scenario.keys import unflatten
from fleetfit.scenario.settings import Scenario

SAMPLES = DATA / "formats"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not beside the checkout")

TOTALS = {"completed": 2, "total_input_tokens": 200, "total_output_tokens": 8, "output_throughput": 40.0}
VLLM = TOTALS | {
    "model_id": "a/b",
    "num_prompts": 3,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": 2,
    "mean_ttft_ms": 30,
    "median_tpot_ms": 10,
    "p99.9_e2el_ms": 90,
    "mean_itl_ms": 0,
    "std_ttft_ms": 5,
}
DETAILS = {
    "input_lens": [50, 70, 150],
    "output_lens": [3, 0, 5],
    "ttfts": [0.02, 0.0, 0.04],
    "itls": [[0.01, 0.01], [], [0.04, 0.04]],
    "errors": ["", "Bad Gateway", ""],
}
SGLANG = TOTALS | {
    "total_output_tokens_retokenized": 7,
    "dataset_name": "random",
    "request_rate": math.inf,
    "max_concurrency": None,
    "random_input_len": 160,
    "random_output_len": 7,
    "random_range_ratio": 0.25,
    "mean_e2e_latency_ms": 80,
}
SGLANG_SERVER = {
    "model_path": "qwen3-32b",
    "version": "0.5.9",
    "tp_size": 2,
    "dp_size": 3,
    "max_total_num_tokens": 64_000,
    "chunked_prefill_size": 4_096,
    "max_running_requests": None,
    "kv_cache_dtype": "fp8_e4m3",
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 2,
}
GENAI_BENCH = {
    "aggregated_metrics": {"num_concurrency": 2},
    "individual_request_metrics": [
        {"ttft": 20, "e2e_latency": 60, "num_input_tokens": 50, "num_output_tokens": 5, "error_code": None},
        {"ttft": None, "error_code": 500},
    ],
    "_time_unit": "ms",
}
PRINTED = """\
Traffic request rate: 3.0
Burstiness factor: 0.5 (Gamma distribution)
Maximum request concurrency: None
100%|##########| 10/10 [00:04<00:00,  2.50it/s]
============ Serving Benchmark Result ============
Successful requests:                     8
Failed requests:                         2
Total input tokens:                      800
Total generated tokens:                  400
---------------Time to First Token----------------
Mean TTFT (ms):                          30.50
P99.9 TTFT (ms):                         80.00
Median E2EL (ms):                        700.00
==================================================
============ Serving Benchmark Result ============
Backend:                                 sglang-oai
Traffic request rate:                    inf
Max request concurrency:                 4
Successful requests:                     8
Total input tokens:                      800
Total generated tokens:                  400
Total generated tokens (retokenized):    390
Mean E2E Latency (ms):                   600.00
Max ITL (ms):                            90.00
==================================================
"""
# By metric: the title in the grouped CSV, and the mean.
GUIDELLM_METRICS = {
    "time_to_first_token_ms": ("Time to First Token", "Successful ms", 30),
    "inter_token_latency_ms": ("Inter Token Latency", "Successful ms", 10),
    "time_per_output_token_ms": ("Time per Output Token", "Successful ms", 12),
    "request_latency": ("Request Latency", "Successful Sec", 0.5),
    "prompt_token_count": ("Token Metrics", "Successful Input Tokens", 100),
    "output_token_count": ("Token Metrics", "Successful Output Tokens", 48),
}
GUIDELLM_TOTALS = {"successful": 18, "incomplete": 1, "errored": 1}
STRATEGY = {"type_": "constant", "rate": 2.0}
AIPERF = {
    "request_count": {"unit": "requests", "avg": 9.0},
    "error_request_count": {"unit": "requests", "avg": 1.0},
    "request_latency": {"unit": "sec", "avg": 0.5},
    "inter_token_latency": {"unit": "ms", "avg": 10, "max": 12},
    "inter_chunk_latency": {"unit": "ms", "p99": 40},
    "input_sequence_length": {"unit": "tokens", "avg": 100, "min": 50, "max": 150},
    "output_sequence_length": {"unit": "tokens", "avg": 48},
}
AIPERF_PHASES = {
    "models": {"items": [{"name": "a/b"}]},
    "phases": [{"name": "warmup", "type": "concurrency"}, {"name": "profiling", "type": "poisson", "rate": 2}],
}
AIPERF_REQUEST = {
    "metadata": {"request_start_ns": 1_700_000_000_000_000_001, "benchmark_phase": "profiling"},
    "metrics": {
        "input_sequence_length": {"value": 50, "unit": "tokens"},
        "output_sequence_length": {"value": 3, "unit": "tokens"},
        "time_to_first_token": {"value": 20, "unit": "ms"},
        "request_latency": {"value": 40, "unit": "ms"},
    },
    "error": None,
}
STAGE = {
    "load_summary": {"requested_rate": 10, "concurrency": 2},
    "successes": {
        "count": 9,
        "latency": {
            "time_to_first_token": {"mean": 0.03},
            "request_latency": {"mean": 0.5},
            "time_per_output_token": {"mean": 0.01, "median": 0.009},
        },
        "prompt_tokens": {"mean": 100},
        "output_len": {"mean": 45},
        "output_tokens": {"mean": 48},
    },
    "failures": {"count": 1},
}
LIFECYCLE = {
    "start_time": 7.0,
    "end_time": 7.04,
    "info": {
        "request_metrics": {"text": {"input_tokens": 50}},
        "response_metrics": {
            "output_tokens": 2,
            "server_usage": {"completion_tokens": 3},
            "output_token_times": [7.02],
        },
    },
    "error": None,
}
LLMPERF_RESPONSE = {
    "error_code": None,
    "inter_token_latency_s": 0.0133,
    "ttft_s": 0.02,
    "end_to_end_latency_s": 0.04,
    "number_input_tokens": 50,
    "number_output_tokens": 3,
}
LLMPERF_SUMMARY = {
    "num_concurrent_requests": 2,
    "results_num_completed_requests": 9,
    "results_number_errors": 1,
    "results_inter_token_latency_s_mean": 0.0104,
    "results_ttft_s_mean": 0.03,
    "results_ttft_s_quantiles_p99": 0.06,
    "results_end_to_end_latency_s_mean": 0.5,
    "results_number_input_tokens_mean": 100,
    "results_number_output_tokens_mean": 48,
}


def guidellm_metrics():
    return {
        name: {"successful": {"mean": mean, "median": mean, "percentiles": {"p99": 2 * mean}}}
        for name, (_, _, mean) in GUIDELLM_METRICS.items()
    }


def guidellm_report():
    benchmark = {
        "config": {"strategy": STRATEGY, "backend": {"model": "a/b"}},
        "metrics": guidellm_metrics() | {"request_totals": GUIDELLM_TOTALS},
    }
    return {"benchmarks": [benchmark]}


def early_guidellm_report():
    benchmark = {"args": {"strategy": STRATEGY}, "worker": {"backend_model": "a/b"}, "request_totals": GUIDELLM_TOTALS}
    return {"benchmarks": [benchmark | {"metrics": guidellm_metrics()}]}


def guidellm_row():
    row = {"Args": json.dumps({"strategy": STRATEGY}), "Worker": json.dumps({"backend_model": "a/b"})}
    row |= {f"{status.capitalize()} Requests": count for status, count in GUIDELLM_TOTALS.items()}
    for name, (_, _, mean) in GUIDELLM_METRICS.items():
        title = f"Successful {name.replace('_', ' ').capitalize()}"
        row[f"{title} mean"] = mean
        row[f"{title} [min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"] = str([mean] * 9 + [2 * mean, mean])
    return row


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def grouped_guidellm_csv():
    columns = [
        ("Run Info", "Run Index", "", 1),
        ("Run Info", "Profile", "", json.dumps({"rate": [1.0, 2.0]})),
        ("Run Info", "Backend", "", json.dumps({"model": "a/b"})),
        ("Benchmark", "Strategy", "", "constant"),
        *(("Request Counts", status.capitalize(), "", count) for status, count in GUIDELLM_TOTALS.items()),
    ]
    for group, unit, mean in GUIDELLM_METRICS.values():
        columns += [(group, unit, "Mean", mean), (group, unit, "Percentiles", str([mean] * 9 + [2 * mean, mean]))]
    return as_csv(*zip(*columns, strict=True))


def spans(service, *span_ids):
    attributes = [
        {"key": "gen_ai.usage.prompt_tokens", "value": {"intValue": "50"}},
        {"key": "gen_ai.usage.completion_tokens", "value": {"intValue": "3"}},
        {"key": "gen_ai.latency.time_to_first_token", "value": {"doubleValue": 0.02}},
        {"key": "gen_ai.latency.e2e", "value": {"doubleValue": 0.04}},
    ]
    requests = [
        {
            "name": "llm_request",
            "spanId": digit,
            "startTimeUnixNano": f"170000000000000000{digit}",
            "attributes": attributes,
        }
        for digit in span_ids
    ]
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [{"name": "other"}, *requests]}]}]}


@pytest.fixture
def read(tmp_path):
    def read(*values):
        lines = [value if isinstance(value, str) else json.dumps(value) for value in values]
        (tmp_path / "results").write_text("\n".join(lines), encoding="utf-8")
        return read_measurements(tmp_path / "results")

    return read


def workload_of(point):
    return {key.removeprefix("workload."): value for key, value in point.settings.items() if "workload" in key}


def test_vllm_summary(read):
    (point,) = read(VLLM)
    assert workload_of(point) == {"concurrency": 2, "count": 3, "prompt_tokens": "100", "output_tokens": "4"}
    assert point.latencies_ms == {("ttft", "mean"): 30, ("tpot", "p50"): 10, ("e2e", "p99.9"): 90}
    assert point.settings["hardware.model"] == "a/b"
    assert "1 of 3 requests failed" in point.notes[0]


@pytest.mark.parametrize(
    ("options", "load"),
    [
        ({}, {"concurrency": 3}),
        ({"request_rate": 2}, {"rate": 2, "arrival": "poisson"}),
        ({"request_rate": 2, "burstiness": 0.5}, {"rate": 2, "arrival": "gamma", "burstiness": 0.5}),
        ({"request_rate": 2, "burstiness": math.inf}, {"rate": 2, "arrival": "constant"}),
    ],
)
def test_vllm_loads(read, options, load):
    (point,) = read(VLLM | {"max_concurrency": None} | options)
    assert workload_of(point) == load | {"count": 3, "prompt_tokens": "100", "output_tokens": "4"}


@pytest.mark.parametrize("errors", [DETAILS["errors"], [""] * 3])
def test_vllm_details_without_start_times_give_the_real_mix(read, errors):
    (point,) = read(VLLM | DETAILS | {"errors": errors})
    assert point.settings["workload.prompt_tokens"] == "50:1,150:1"
    assert point.latencies_ms["tpot", "mean"] == pytest.approx(15)
    assert "1 of 3 requests failed" in point.notes[0]


def test_vllm_details_with_start_times_give_a_run(read):
    (run,) = read(VLLM | DETAILS | {"start_times": [900.5, 0, 900.0], "latencies": [0.05, 0, 0.13]})
    assert run.trace.arrival_ns.tolist() == [0, 500_000_000]
    assert (run.ttft_ms.tolist(), run.e2e_ms.tolist()) == ([40, 20], [130, 50])


def test_a_failed_request_may_have_nulls_and_a_served_one_may_not(read):
    details = DETAILS | {"start_times": [900.5, None, 900.0], "ttfts": [0.02, None, 0.04]}
    (run,) = read(VLLM | details)
    assert run.ttft_ms.tolist() == [40, 20]
    with pytest.raises(InputError, match=r"ttfts\[0\]"):
        read(VLLM | details | {"ttfts": [None, None, 0.04]})


def test_null_and_blank_fields_are_absent_at_any_depth(read):
    (plain,) = read(SGLANG)
    (blank,) = read(SGLANG | {"cache_report": None, "failed": " ", "server_info": {"dp_size": None, "model_path": ""}})
    assert blank == plain


def test_results_saved_as_a_table_read_as_the_json_does(read):
    result = VLLM | {"request_rate": 2.5, "mean_ttft_ms": 30.25}
    (point,) = read(";".join(result), ";".join(str(value).replace(".", ",") for value in result.values()))
    assert (point.settings["workload.rate"], point.latencies_ms["ttft", "mean"]) == (2.5, 30.25)
    assert point.settings == read(result)[0].settings


def test_sglang_states_its_server(read):
    (point,) = read(SGLANG | {"server_info": SGLANG_SERVER, "accept_length": 1 + 0.5 + 0.25})
    scenario, _ = scenario_of(point, Scenario())
    hardware, server = scenario.hardware, scenario.server
    assert (hardware.model, hardware.tp, hardware.kv_cache_dtype, scenario.fleet.replicas) == ("qwen3-32b", 2, "fp8", 3)
    assert (server.engine, server.kv_tokens, server.max_num_batched_tokens) == ("sglang", 64_000, 4_096)
    assert (server.draft_tokens, server.draft_acceptance) == (2, 0.5)


def test_sglang_behind_a_router_states_its_pools(read):
    (point,) = read(SGLANG | {"server_info": {"prefill": [{"tp_size": 2}] * 3, "decode": [{"tp_size": 4}]}})
    fleet = scenario_of(point, Scenario())[0].fleet
    assert (fleet.prefill, fleet.prefill_tp, fleet.decode, fleet.decode_tp) == (3, 2, 1, 4)


def test_sglang_states_its_cache_hits(read):
    (point,) = read(SGLANG | {"cache_report": {"total_cached_tokens": 50, "total_prompt_tokens": 200}})
    assert point.settings["workload.prefix_hit_rate"] == 0.25


def test_sglangs_ranks_are_replicas_unless_attention_is_data_parallel(read):
    (point,) = read(SGLANG | {"server_info": {"model_path": "qwen3-30b-a3b", "dp_size": 3}})
    scenario, _ = scenario_of(point, Scenario())
    assert (scenario.fleet.replicas, scenario.hardware.dp) == (3, None)


def test_sglang_may_have_measured_another_server(read):
    (point,) = read(SGLANG | {"backend": "vllm"})
    assert scenario_of(point, Scenario())[0].server.engine is None


@pytest.mark.parametrize(
    ("result", "name"),
    [
        (SGLANG | {"server_info": {"enable_dp_attention": True}}, "enable_dp_attention"),
        (VLLM | {"data_parallel_size": "2"}, "dp"),
        (VLLM | {"spec_decode_acceptance_length": 2.1}, "accept_length"),
    ],
)
def test_a_result_of_a_server_that_cannot_be_simulated_is_refused(read, result, name):
    with pytest.raises(InputError, match=f"^{name} is"):
        scenario_of(*read(result), Scenario())


def test_a_replayed_trace_has_its_mean_rate(read):
    (point,) = read(SGLANG | {"request_rate": "trace", "duration": 4})
    assert point.settings["workload.rate"] == 0.5


@pytest.mark.parametrize(("prefix", "space"), [("", " "), ("2026-01-05T08:00:00Z \x1b[0m", " "), ("", "\xa0")])
def test_printed_results(read, prefix, space):
    vllm, sglang = read(*(f"{prefix}{line}   \r".replace(" ", space) for line in PRINTED.splitlines()))
    lengths = {"prompt_tokens": "100", "output_tokens": "50"}
    assert workload_of(vllm) == lengths | {"count": 10, "rate": 3, "arrival": "gamma", "burstiness": 0.5}
    assert vllm.latencies_ms == {("ttft", "mean"): 30.5, ("ttft", "p99.9"): 80, ("e2e", "p50"): 700}
    assert workload_of(sglang) == lengths | {"count": 8, "concurrency": 4}
    assert (sglang.latencies_ms, sglang.tags["engine"]) == ({("e2e", "mean"): 600}, "sglang")
    with pytest.raises(InputError, match="line 15: the result is cut short"):
        read(*PRINTED.splitlines()[:-1])


@pytest.mark.parametrize(("unit", "ms_per_unit"), [("ms", 1), ("s", 1_000), (None, 1_000)])
def test_genai_bench(read, unit, ms_per_unit):
    (point,) = read(GENAI_BENCH | {"_time_unit": unit})
    assert workload_of(point) == {"concurrency": 2, "count": 2, "prompt_tokens": "50", "output_tokens": "5"}
    assert [point.latencies_ms[metric, "mean"] / ms_per_unit for metric in ("ttft", "tpot")] == [20, 10]


def test_inference_perf_with_only_computed_metrics(read):
    computed = {"time_to_first_token": 0.02, "input_tokens": 50, "output_tokens": 3}
    (run,) = read([{"start_time": 7, "end_time": 7.5, "computed_metrics": computed, "error": None}])
    assert (run.trace.prompt_tokens[0], run.trace.output_tokens[0], run.ttft_ms[0], run.e2e_ms[0]) == (50, 3, 20, 500)


@pytest.mark.parametrize(
    ("strategy", "load"),
    [
        ("concurrent@12", {"concurrency": 12}),
        ("throughput@512", {"concurrency": 512}),
        ("poisson@0.12", {"rate": 0.125, "arrival": "poisson"}),
        ("constant@7.25", {"rate": 7.25, "arrival": "constant"}),
    ],
)
def test_guidellm_names_a_strategy_with_its_load(read, strategy, load):
    (point,) = read(
        "Run Info,Run Info,Benchmark,Request Counts,Time to First Token,Token Metrics,Token Metrics",
        "Run Index,Profile,Strategy,Successful,Successful ms,Successful Input Tokens,Successful Output Tokens",
        ",,,,Mean,Mean,Mean",
        f'0,"{{""rate"": [4.0, 0.125]}}",{strategy},20,30,100,48',
    )
    assert workload_of(point) == load | {"count": 20, "prompt_tokens": "100", "output_tokens": "48"}


@pytest.mark.parametrize("content", [{"benchmarks": [{"name": "sort", "real_time": 4}]}, {"benchmarks": 3}, {"a": 1}])
def test_another_tools_file_is_an_unknown_format(read, content):
    with pytest.raises(InputError, match=r"Unknown format.*vllm bench serve.*GuideLLM.*genai-bench"):
        read(content)


def test_sglang_range_ratio_is_shortest_over_longest(read):
    spread, chats = read(SGLANG, SGLANG | {"dataset_name": "sharegpt"})
    assert workload_of(spread) == {"concurrency": 2, "count": 2, "prompt_tokens": "40..160", "output_tokens": "1..7"}
    assert (spread.latencies_ms, chats.settings["workload.prompt_tokens"]) == ({("e2e", "mean"): 80}, "100")
    assert chats.origin.endswith("line 2")


@pytest.mark.parametrize(
    "content",
    [
        guidellm_report(),
        early_guidellm_report(),
        [guidellm_row()],
        as_csv(guidellm_row(), guidellm_row().values()),
        grouped_guidellm_csv(),
    ],
    ids=["json", "early json", "flat json", "flat csv", "grouped csv"],
)
def test_guidellm_layouts_agree(read, content):
    (point,) = read(content)
    assert workload_of(point) == {
        "rate": 2,
        "arrival": "constant",
        "count": 20,
        "prompt_tokens": "100",
        "output_tokens": "48",
    }
    keys = [("ttft", "mean"), ("tpot", "mean"), ("tpot", "p99"), ("e2e", "mean")]
    assert [point.latencies_ms[key] for key in keys] == [30, 10, 20, 500]
    assert point.settings["hardware.model"] == "a/b"
    assert "1 of 20 requests failed" in point.notes[0]


def test_a_negative_guidellm_ttft_spoils_even_a_positive_mean(read):
    report = guidellm_report()
    report["benchmarks"][0]["metrics"]["time_to_first_token_ms"]["successful"]["min"] = -1.7e12
    (point,) = read(report)
    assert [statistic for metric, statistic in point.latencies_ms if metric == "ttft"] == ["p99", "p50"]


@pytest.mark.parametrize(
    "config", [AIPERF_PHASES, {"endpoint": {"model_names": ["a/b"]}, "loadgen": {"request_rate": 2}}]
)
def test_aiperf_summary(read, config):
    (point,) = read(AIPERF | {"input_config": config})
    assert point.latencies_ms == {("tpot", "mean"): 10, ("itl", "p99"): 40, ("e2e", "mean"): 500}
    assert workload_of(point) == {
        "rate": 2,
        "arrival": "poisson",
        "count": 10,
        "prompt_tokens": "50..150",
        "output_tokens": "48",
    }
    assert point.settings["hardware.model"] == "a/b"


def test_aiperf_requests(read):
    warm_up = AIPERF_REQUEST | {"metadata": {"request_start_ns": 1_700_000_000 * 10**9, "benchmark_phase": "warmup"}}
    (run,) = read(AIPERF_REQUEST, warm_up, {"metadata": {}, "metrics": {}, "error": {"code": 500}})
    assert run.trace.arrival_ns.tolist() == [0, 1]
    np.testing.assert_array_equal(run.ttft_ms, [np.nan, 20])
    assert "1 of 3 requests failed" in run.notes[0]


def test_inference_perf_stage(read):
    (point,) = read(STAGE)
    assert workload_of(point) == {"concurrency": 2, "count": 10, "prompt_tokens": "100", "output_tokens": "48"}
    assert point.latencies_ms["tpot", "p50"] == pytest.approx(9)


def test_a_halved_inference_perf_tpot_is_replaced(read):
    stage = copy.deepcopy(STAGE)
    stage["successes"]["latency"]["time_per_output_token"] = {"mean": 0.005, "median": 0.005}
    (point,) = read(stage)
    assert point.latencies_ms["tpot", "mean"] == pytest.approx(10)
    assert ("tpot", "p50") not in point.latencies_ms


def test_inference_perf_requests(read):
    early = LIFECYCLE | {"info": {"input_tokens": 50, "output_tokens": 3, "output_token_times": [7.02]}}
    (run,) = read([LIFECYCLE, early, LIFECYCLE | {"error": {"error_type": "timeout"}}])
    assert run.trace.output_tokens.tolist() == [3, 3]
    np.testing.assert_allclose([run.ttft_ms, run.e2e_ms], [[20, 20], [40, 40]])
    assert "1 of 3 requests failed" in run.notes[0]


@pytest.mark.parametrize("content", [[LLMPERF_RESPONSE] * 9 + [{"error_code": -1}], LLMPERF_SUMMARY])
def test_llmperf_tpot_leaves_out_the_first_token(read, content):
    (point,) = read(content)
    assert point.latencies_ms["tpot", "mean"] == pytest.approx(10)
    assert "1 of 10 requests failed" in point.notes[0]


def test_spans_give_one_run_a_server(read):
    first, second = read(spans("a", "5", "1"), spans("b", "2"), spans("a", "1"))
    assert (first.trace.arrival_ns.tolist(), first.ttft_ms.tolist(), len(second.trace)) == ([0, 4], [20, 20], 1)
    assert "1 repeated span" in first.notes[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VLLM | {"completed": 0}, "field completed: no request completed"),
        (VLLM | {"mean_ttft_ms": math.nan}, "field mean_ttft_ms: 'NaN' is not a number"),
        (VLLM | {"ramp_up_strategy": "linear"}, "the rate changed"),
        (VLLM | DETAILS | {"input_lens": [1]}, "field input_lens: it has 1 values"),
        (VLLM | DETAILS | {"ttfts": [0.1, 0, "x"]}, r"field ttfts\[2\]"),
        (AIPERF | {"request_latency": {"unit": "tokens", "avg": 1}}, "request_latency.unit"),
        (AIPERF | {"input_config": {"phases": [{"type": "fixed_schedule"}]}}, "not a steady load"),
        (STAGE | {"load_summary": {"count": 10}}, "file of each stage"),
        ([LLMPERF_RESPONSE | {"ttft_s": 20}], "item 1, field end_to_end_latency_s: the request ends before"),
        ([LLMPERF_RESPONSE | {"error_code": 429}], "1 of 1 failed"),
        (GENAI_BENCH | {"individual_request_metrics": [{}]}, r"metrics\[0\].num_input_tokens: the value is missing"),
        (STAGE | {"failures": {"count": -1}}, r"results, field failures.count: .*>= 0. Use the file as the tool wrote"),
        (STAGE | {"failures": 3}, "field failures: the value is not an object"),
        (STAGE | {"successes": {"count": 0}}, "no request completed"),
        (LIFECYCLE | {"end_time": 6}, "field end_time: the answer comes before the request"),
        (SGLANG | {"server_info": {"tp_size": 0}}, "results, tp: 0 is out of range"),
        (spans("a"), "no span named llm_request"),
    ],
)
def test_bad_results_are_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def damaged(value):
    """Copies with one part replaced."""
    yield from (None, "x", -1, 0, 1e18, math.inf, 10**400, [], {"a": []})
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([part, *value[1:]] for first in value[:1] for part in damaged(first))
        yield from ([*value[:-1], part] for last in value[1:][-1:] for part in damaged(last))


@pytest.mark.parametrize(
    "content",
    [
        SGLANG | {"server_info": SGLANG_SERVER, "accept_length": 2, "request_rate": "trace", "duration": 4},
        GENAI_BENCH,
        VLLM,
        VLLM | DETAILS | {"start_times": [1, 2, 3]},
        SGLANG,
        guidellm_report(),
        guidellm_row(),
        AIPERF | {"input_config": AIPERF_PHASES},
        AIPERF_REQUEST,
        STAGE,
        LIFECYCLE,
        LLMPERF_RESPONSE,
        LLMPERF_SUMMARY,
        spans("a", "1"),
    ],
)
def test_damage_is_an_input_error_or_harmless(read, content):
    for variant in damaged(content):
        with suppress(InputError):
            for measured in read(variant):
                unflatten(measured.settings)
                assert all(0 < value < math.inf for value in getattr(measured, "latencies_ms", {}).values())


@needs_samples
@pytest.mark.parametrize(
    ("name", "count", "tpot_ms"),
    [
        ("vllm_bench_summary.json", 500, 10.25),
        ("vllm_bench_detailed.json", 1_000, 104.75),
        ("guidellm_sweep.json", 201, 7.06),
        ("inference_perf_stage.json", 3_707, 10.5),
        ("llmperf_responses.json", 150, 14.83),
    ],
)
def test_public_summaries(name, count, tpot_ms):
    point = read_measurements(SAMPLES / name)[0]
    assert point.settings["workload.count"] == count
    assert point.latencies_ms["tpot", "mean"] == pytest.approx(tpot_ms, abs=0.01)


@needs_samples
def test_public_spans():
    (run,) = read_measurements(SAMPLES / "vllm_spans.otlp.jsonl")
    assert (len(run.trace), run.trace.prompt_tokens[0], round(run.ttft_ms[0])) == (282, 1_527, 274)
