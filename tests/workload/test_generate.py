"""Generating, scaling and describing traffic, against formulas."""

import math
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from fleetfit.analysis.traffic import describe
from fleetfit.errors import InputError
from fleetfit.scenario.settings import RequestClass, Workload
from fleetfit.workload import Labels, Trace, TrafficGenerator, concatenate, finite_trace, scale_trace

S = 10**9
CLASSES = {
    "chat": RequestClass(share=3, prompt_tokens="10:0.5,20..30:0.5"),
    "unused": RequestClass(share=0, prompt_tokens="99999"),
    "batch": RequestClass(share=1, output_tokens="7", priority=2),
}


def synthetic(**settings):
    return finite_trace(Workload(**settings))


def scaled(trace, load_scale, **settings):
    return scale_trace(trace, Workload(load_scale=load_scale, **settings))


def numbered(arrivals_s):
    """A trace whose prompt lengths identify its requests."""
    numbers = np.arange(1, len(arrivals_s) + 1, dtype=np.int32)
    arrival_ns = (np.asarray(arrivals_s) * S).astype(np.int64)
    return Trace(arrival_ns=arrival_ns, prompt_tokens=numbers, output_tokens=np.ones_like(numbers))


def rows(trace):
    columns = (trace.arrival_ns, trace.prompt_tokens, trace.output_tokens)
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("arrival", ["poisson", "constant", "gamma"])
def test_chunk_sizes_do_not_change_the_stream(arrival):
    workload = Workload(rate=0.003, arrival=arrival, classes=CLASSES, output_tokens="1..99")
    generator = TrafficGenerator(workload)
    joined = concatenate([generator.take(count) for count in (1, 0, 7, 992, 4_000)])
    whole = TrafficGenerator(workload).take(5_000)
    assert rows(joined) == rows(whole)
    assert (joined.labels["class"].codes == whole.labels["class"].codes).all()
    assert (joined.priority == whole.priority).all()


def test_poisson_gaps_are_not_capped():
    gaps_s = np.diff(synthetic(rate=10, count=10_000).arrival_ns) / S
    assert gaps_s.mean() == pytest.approx(0.1, rel=0.03)
    assert np.mean(gaps_s > 0.3) == pytest.approx(math.exp(-3), abs=0.007)


@pytest.mark.parametrize(("burstiness", "cv"), [(None, 2), (4, 0.5)])
def test_gamma_gaps(burstiness, cv):
    profile = describe(synthetic(rate=10, count=100_000, arrival="gamma", burstiness=burstiness))
    assert (profile.mean_rate_per_s, profile.burstiness_cv) == pytest.approx((10, cv), rel=0.03)


def test_constant_arrivals_do_not_drift():
    trace = synthetic(rate=3, arrival="constant", duration="100000s")
    assert len(trace) == 300_000
    assert (trace.arrival_ns[::3] == np.arange(100_000) * S).all()


def test_without_a_rate_all_arrive_at_once():
    assert rows(synthetic(count=2, load_scale=5)) == [(0, 512, 128)] * 2


def test_length_mixes():
    counts = Counter(synthetic(count=50_000, prompt_tokens="1..4:0.8,10000:0.2").prompt_tokens.tolist())
    assert counts == pytest.approx(dict.fromkeys([1, 2, 3, 4, 10_000], 10_000), rel=0.04)


def test_runs_share_their_random_numbers():
    common = {"count": 5_000, "prompt_tokens": "512,2048", "output_tokens": "1..99"}
    light, heavy = (
        synthetic(rate=1, long_fraction=0.1, **common),
        synthetic(rate=2, long_fraction=0.3, **common),
    )
    assert np.abs(light.arrival_ns - 2 * heavy.arrival_ns).max() <= 1
    assert (light.output_tokens == heavy.output_tokens).all()
    assert (light.prompt_tokens <= heavy.prompt_tokens).all()
    assert np.mean(heavy.prompt_tokens == 2048) == pytest.approx(0.3, abs=0.02)
    assert rows(synthetic(rate=1, long_fraction=0.1, seed=1, **common)) != rows(light)


def test_classes():
    generator = TrafficGenerator(Workload(classes=CLASSES, prompt_tokens="100", long_fraction=1))
    assert generator.longest_request_tokens == 30 + 128
    trace = generator.take(20_000)
    assert describe(trace).classes == pytest.approx({"chat": 15_000, "unused": 0, "batch": 5_000}, rel=0.04)
    seen = np.column_stack([trace.labels["class"].codes, trace.prompt_tokens, trace.output_tokens, trace.priority])
    assert np.unique(seen, axis=0).tolist() == [*([0, n, 128, 0] for n in range(20, 31)), [2, 100, 7, 2]]


@pytest.mark.parametrize(
    ("settings", "count", "gap_s"),
    [
        ({"count": 50, "duration": "2s"}, 20, 0.1),
        ({"count": 5, "duration": "2s"}, 5, 0.1),
        ({"count": 50, "load_scale": 2}, 100, 0.05),
        ({"duration": "2s", "load_scale": 2}, 40, 0.05),
        ({"duration": "2s", "time_scale": 4}, 20, 0.025),
    ],
)
def test_count_and_duration_describe_unscaled_traffic(settings, count, gap_s):
    trace = synthetic(rate=10, arrival="constant", **settings)
    assert trace.arrival_ns.tolist() == [round(index * gap_s * S) for index in range(count)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 1}, "needs an end"),
        ({"duration": "1m"}, "--rate"),
        ({"rate": 1e-4, "duration": "1ms"}, "no request arrives"),
        ({"rate": 1e6, "duration": "1d"}, "over 100,000,000"),
        ({"rate": 1e-4, "count": 100_000}, "ten years"),
        ({"count": 1, "long_fraction": 0.1}, "--long-fraction"),
        ({"count": 1, "classes": {"a": RequestClass(share=0)}}, "add up to 0"),
        ({"count": 1, "classes": {str(n): RequestClass() for n in range(1_001)}}, "at most 1,000"),
    ],
)
def test_impossible_workloads(settings, message):
    with pytest.raises(InputError, match=message):
        synthetic(**settings)


def test_a_file_is_cut_then_scaled(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("arrival_s,prompt_tokens,output_tokens\n10,1,1\n11,2,1\n12,3,1\n13,4,1\n")
    assert rows(synthetic(trace=str(path), duration="2s", time_scale=2)) == [(5 * S, 1, 1), (5.5 * S, 2, 1)]
    assert sorted(synthetic(trace=str(path), count=2, load_scale=2).prompt_tokens) == [1, 1, 2, 2]
    assert "do not apply to a recorded trace: rate" in synthetic(trace=str(path), rate=5).notes[0]


@pytest.mark.parametrize("session_size", [None, 5])
def test_scaling_is_nested_and_keeps_the_span(session_size):
    trace = numbered(np.arange(1_000))
    if session_size:
        codes = np.arange(1_000, dtype=np.int32) // session_size
        trace = replace(trace, labels={"session": Labels(codes, tuple(map(str, range(200))))})
    smaller = Counter()
    for scale in (0.1, 0.55, 1, 1.2, 1.3, 2, 3.7):
        result = scaled(trace, scale)
        assert len(result) == round(1_000 * scale)
        assert (np.diff(result.arrival_ns, prepend=0, append=999 * S) >= 0).all()
        assert smaller <= Counter(rows(result))
        smaller = Counter(rows(result))


def test_copies_fill_their_window_and_the_ends_stay_level():
    trace = numbered(np.arange(1_000))
    result = scaled(trace, 50, load_scale_window="100s")
    shifts_s = (result.arrival_ns - trace.arrival_ns[result.prompt_tokens - 1]) / S
    assert (shifts_s.min(), shifts_s.max()) == pytest.approx((-50, 50), abs=0.1)
    assert describe(result).rate_series.rates_per_s == pytest.approx([50] * 60, rel=0.15)


@pytest.mark.parametrize("scale", [0.5, 2.5, 8])
def test_scaled_poisson_stays_poisson(scale):
    result = scaled(synthetic(rate=5, count=20_000), scale)
    gaps_ns = np.diff(result.arrival_ns)
    assert gaps_ns.std() / gaps_ns.mean() == pytest.approx(1, abs=0.03)
    assert np.mean(gaps_ns > 3 * gaps_ns.mean()) == pytest.approx(math.exp(-3), abs=0.007)
    per_second = np.bincount(result.arrival_ns // S)
    assert per_second.var() / per_second.mean() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("scale", [0.5, 3.5])
def test_sessions_stay_whole(scale):
    codes = np.arange(100, dtype=np.int32) // 4
    names = ("a", "a#1", *map(str, range(23)))
    result = scaled(replace(numbered(np.arange(100)), labels={"session": Labels(codes, names)}), scale)
    sessions = result.labels["session"]
    assert len(set(sessions.names)) == len(sessions.names)
    for code in np.unique(sessions.codes):
        assert np.diff(result.arrival_ns[sessions.codes == code]).tolist() == [S] * 3


def test_requests_with_a_blank_session_are_independent():
    trace = replace(numbered(np.arange(100)), labels={"session": Labels(np.zeros(100, np.int32), ("",))})
    assert len(scaled(trace, 0.3)) == 30
    assert scaled(trace, 2).labels["session"].names == ("",)


def test_scaling_limits():
    assert rows(scaled(numbered([7]), 3)) == [(7 * S, 1, 1)] * 3
    with pytest.raises(InputError, match="leaves none"):
        scaled(numbered([0]), 0.1)
    with pytest.raises(InputError, match="the limit is"):
        scaled(numbered(np.arange(20_000)), 10_000)
    with pytest.raises(InputError, match="ten years"):
        scaled(numbered([0, 10**6]), 1, time_scale=0.001)


def test_describe_by_hand():
    profile = describe(numbered([10, 12, 12, 12.5, 14]))
    assert (profile.requests, profile.duration_s, profile.mean_rate_per_s) == (5, 4, 1)
    assert (profile.peak.rate_per_s, profile.peak.window_s, profile.peak.start_s) == (3, 1, 12)
    assert profile.rate_series.rates_per_s == (1, 0, 3, 1)
    assert profile.burstiness_cv == pytest.approx(math.sqrt((1 + 1 + 0.25 + 0.25) / 4))
    assert profile.shared_timestamp_share == 0.4
    lengths = profile.prompt_tokens
    assert (lengths.mean, lengths.p50, lengths.p90, lengths.max, lengths.total) == (3, 3, 4.6, 5, 15)


@pytest.mark.parametrize(("count", "shared"), [(0, None), (1, 0), (3, 1)])
def test_describe_without_a_duration(count, shared):
    profile = describe(numbered([5] * count))
    assert (profile.mean_rate_per_s, profile.peak, profile.rate_series, profile.burstiness_cv) == (None,) * 4
    assert profile.shared_timestamp_share == shared


def test_describing_a_long_trace_takes_one_more_column():
    count = 1_000_000
    # One a second, but for 600 at once far past the first piece.
    arrival_ns = np.sort(np.append(np.arange(count - 600), [700_000] * 600)) * 10**9
    tokens = np.ones(count, dtype=np.int32)
    tracemalloc.start()
    profile = describe(Trace(arrival_ns=arrival_ns, prompt_tokens=tokens, output_tokens=tokens))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (profile.peak.rate_per_s, profile.peak.start_s) == (11, 699_941)
    assert profile.burstiness_cv == pytest.approx((600 / (count - 601)) ** 0.5)
    assert peak_bytes < 2 * arrival_ns.nbytes
