"""The simulation, and the formulas shown beside it, against textbook queues."""

import numpy as np
import pytest
from queue_formulas import md1_wait_quantile, mmc_wait_probability, pollaczek_khinchine_wait

import fleetfit
from fleetfit.simulation import queueing

ONE_AT_A_TIME = {"max_num_seqs": 1, "output_tokens": 1, "step_time": "prefill_token=1ms"}


@pytest.mark.parametrize(("servers", "load"), [(2, 1.0), (1, 0.5), (5, 3.5)])
def test_mmc_with_one_shared_queue(replay_rows, servers, load):
    random, count = np.random.default_rng(servers), 150_000
    arrivals_s = random.exponential(1 / load, count).cumsum().round(6)
    prompts = np.ceil(random.exponential(10_000, count)).astype(int)
    result, rows = replay_rows(
        zip(arrivals_s, prompts, [1] * count, strict=True),
        f"--step-time prefill_token=0.1ms --max-num-seqs 1 --router shared-queue --replicas {servers}",
    )
    waiting = mmc_wait_probability(servers, load)
    assert np.mean([float(row["queue_ms"]) > 0 for row in rows]) == pytest.approx(waiting, rel=0.03)
    assert result["queue_ms"]["mean"] / 1e3 == pytest.approx(waiting / (servers - load), rel=0.06)
    assert result["pools"]["colocated"]["utilization"] == pytest.approx(load / servers, rel=0.01)


def test_mg1_mean_wait_is_pollaczek_khinchine():
    result = fleetfit.replay(**ONE_AT_A_TIME, rate=25, prompt_tokens="10:0.8,100:0.2")
    assert result.queue_ms.mean == pytest.approx(pollaczek_khinchine_wait(0.025, [10, 100], [0.8, 0.2]), rel=0.03)


def test_md1_tail_is_erlangs():
    latency = fleetfit.replay(**ONE_AT_A_TIME, rate=70, prompt_tokens=10).e2e_ms
    assert latency.p99 == pytest.approx(10 * (1 + md1_wait_quantile(0.7, 0.99)), rel=0.03)
    assert latency.p99_interval == pytest.approx((latency.p99, latency.p99), rel=0.02)


def test_priority_means_are_cobhams():
    classes = {"workload.classes.urgent.priority": 0, "workload.classes.bulk.priority": 1}
    result = fleetfit.replay(**ONE_AT_A_TIME, **classes, rate=70, prompt_tokens=10, count=300_000, scheduler="priority")
    residual_ms = 0.07 * 10**2 / 2
    assert result.classes["urgent"].queue_ms.mean == pytest.approx(residual_ms / 0.65, rel=0.03)
    assert result.classes["bulk"].queue_ms.mean == pytest.approx(residual_ms / (0.65 * 0.3), rel=0.05)


def test_round_robin_with_a_small_quantum_is_processor_sharing():
    result = fleetfit.replay(
        step_time="1ms",
        max_num_seqs=1,
        prompt_tokens=1,
        output_tokens="20:0.9,320:0.1",
        rate=10,
        count=60_000,
        scheduler="round-robin",
    )
    assert result.e2e_ms.mean == pytest.approx(50 / (1 - 0.5), rel=0.05)


def test_closed_loop_keeps_littles_law():
    result = fleetfit.replay(model="llama-3.1-8b", concurrency=16, prompt_tokens="100..900", output_tokens="20..80")
    assert result.throughput.requests_per_s * result.e2e_ms.mean / 1e3 == pytest.approx(16, rel=0.01)


@pytest.mark.parametrize(("servers", "load"), [(1, 0.3), (2, 1.0), (6, 5.4), (40, 31.0)])
def test_erlang_c(servers, load):
    assert queueing.erlang_c(servers, load) == pytest.approx(mmc_wait_probability(servers, load))


def test_halfin_whitt_is_the_limit_of_erlang_c():
    assert queueing.halfin_whitt(1.0) == pytest.approx(0.2234, abs=1e-4)
    assert queueing.halfin_whitt(1.0) == pytest.approx(queueing.erlang_c(90_300, 90_000), abs=1e-3)
    assert queueing.square_root_staffing(100, queueing.spare_beta(30, 25)) == 110


def test_formulas_beside_one_prefill_replica_are_exact():
    queue = fleetfit.replay(example="split-sizing", prefill=1, rate=12, count=200_000).queueing
    wait_ms = pollaczek_khinchine_wait(0.012, [20.48, 40.96, 163.84], [0.2, 0.7, 0.1])
    assert queue.service_ms == pytest.approx(49.152, rel=0.005)
    assert queue.erlang_c_wait_probability == pytest.approx(0.012 * 49.152, rel=0.005)
    assert queue.simulated_wait_probability == pytest.approx(0.012 * 49.152, rel=0.01)
    assert queue.corrected_mean_wait_ms == pytest.approx(wait_ms, rel=0.02)
    assert queue.simulated_mean_wait_ms == pytest.approx(wait_ms, rel=0.04)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rate": 70}, "over capacity"),
        ({"arrival": "gamma"}, "Poisson"),
        ({"router": "round-robin"}, "own queue"),
        ({"max_num_seqs": 4}, "batches"),
        ({"scheduler": "shortest-prompt"}, "first come"),
        ({"kv_tokens": 3000}, "memory"),
    ],
)
def test_formulas_are_withheld_where_their_assumptions_fail(settings, reason):
    queue = fleetfit.replay(example="split-sizing", count=2_000, **settings).queueing
    assert reason in queue.withheld
    assert queue.erlang_c_wait_probability is queue.corrected_mean_wait_ms is queue.beta is None
