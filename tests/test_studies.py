"""The two bundled studies against their published or independently simulated figures."""

import pytest

import fleetfit

# Rate, long fraction, prefill GPUs and steady-state P99 in ms, from an independent queue simulation.
SPLIT_SIZING = [
    (30, 0, 2, 121),
    (30, 0.05, 2, 249),
    (30, 0.1, 2, 394),
    (30, 0.1, 3, 199),
    (30, 0.15, 2, 677),
    (30, 0.3, 3, 424),
    (30, 0.33, 3, 499),
    (30, 0.4, 3, 856),
    (30, 0.4, 4, 307),
    (60, 0.1, 6, 177),
    (100, 0.1, 6, 250),
    (110, 0.1, 6, 372),
    (115, 0.1, 6, 584),
]
# Loads near saturation would run to five million requests, which these tolerances do not need.
SPLIT_STUDY = {"example": "split-sizing", "max_requests": 1_500_000}
# In ticks, under FIFO and under MLFQ, from AI-MLFQ.
MLFQ_OVERLOAD = {
    (None, "time to drain"): (718_323, 718_323),
    ("interactive", "mean turnaround"): (228_962, 99.73),
    ("interactive", "p99 TTFT"): (462_352, 16),
    ("interactive", "mean time between tokens"): (1.00, 3.89),
    ("heavy", "mean turnaround"): (233_435, 350_837),
    ("heavy", "p99 TTFT"): (461_569, 415),
    ("heavy", "mean time between tokens"): (1.00, 492.37),
}
MLFQ_TOLERANCES = {("interactive", "p99 TTFT"): 0.25, ("heavy", "p99 TTFT"): 0.3}


@pytest.mark.parametrize(("rate", "long_fraction", "prefill", "p99_ms"), SPLIT_SIZING)
def test_split_sizing_table(rate, long_fraction, prefill, p99_ms):
    result = fleetfit.replay(**SPLIT_STUDY, rate=rate, long_fraction=long_fraction, prefill=prefill, decode=1)
    assert result.e2e_ms.p99 == pytest.approx(p99_ms, rel=0.05)


def test_split_sizing_headline():
    best = fleetfit.plan(example="split-sizing", long_fraction=0.3).best
    assert (best.gpus, best.prefill, best.decode) == (4, 3, 1)


def test_split_sizing_at_the_limit_is_not_sold_as_safe():
    plan = fleetfit.plan(example="split-sizing", long_fraction=0.33)
    (tight,) = (candidate for candidate in plan.candidates if (candidate.prefill, candidate.decode) == (3, 1))
    assert tight.verdict == "marginal" or (tight.verdict == "pass" and tight.headroom < 1.05)


def test_split_sizing_knee_and_capacity():
    # The points only bracket the landmarks, whose own probes stop at this length.
    study = SPLIT_STUDY | {"max_requests": 600_000}
    sweep = fleetfit.sweep(**study, prefill=6, decode=1, vary="rate=20,60,80,90,100,110,120,130,140")
    assert 104 <= sweep.knee_rate <= 114
    assert sweep.capacity_rate == pytest.approx(6 / 0.049152, rel=0.01)
    # The table has 372 ms at 110 a second and 584 ms at 115.
    assert 110 <= sweep.max_slo_rate < 115
    assert [point.set["rate"] for point in sweep.points if not point.result.stable] == [130, 140]


def test_mlfq_overload_table():
    comparison = fleetfit.compare(example="mlfq-overload", scheduler=["fcfs", "mlfq"], seeds=5)
    ticks = {(f.class_name, f.name): [value / 15 for value in f.values] for f in comparison.figures if f.unit == "ms"}
    for key, (fifo, mlfq) in MLFQ_OVERLOAD.items():
        assert ticks[key][0] == pytest.approx(fifo, rel=0.1), key
        assert ticks[key][1] == pytest.approx(mlfq, rel=MLFQ_TOLERANCES.get(key, 0.1)), key
    fifo, mlfq = (point.result for point in comparison.points)
    assert fifo.duration_s == mlfq.duration_s
    assert [mlfq.classes[name].requests.offered for name in ("interactive", "heavy")] == [4_250, 750]
    assert comparison.tick_ms == 15
