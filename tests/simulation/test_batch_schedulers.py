"""Schedulers that form the batch. `FLEETFIT_SEEDS=5000:9000` tries other random fleets."""

import inspect
import os
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from engine.simulators import engine_columns
from engine.test_matches_reference import assert_same_columns
from random_fleets import random_case

import fleetfit
from fleetfit.engine import UNLIMITED
from fleetfit.policy import UserPolicy
from fleetfit.scenario.objects import policy_name
from fleetfit.schedulers import FCFS, Andes, Sarathi, ShortestPredicted

SEEDS = range(*map(int, os.environ.get("FLEETFIT_SEEDS", "0:200").split(":")))
TICKS = {"step_time": "10ms", "block_size": 1}


def fcfs_case(seed):
    """A random fleet, without what a scheduler that forms the batch is refused."""
    spec, rows = random_case(seed)
    plain = {"scheduler": "fcfs", "quanta": (UNLIMITED,), "skip_join": False, "boost_ns": None, "dp": 1, "pp": 1}
    plain |= {"prefill_first": False, "reserved_output_tokens": 0, "reserve_full_output": False}
    plain |= {"swap_delay_ns": None, "hybrid": None}
    return replace(spec, pools=tuple(replace(pool, **plain) for pool in spec.pools)), rows


def under(scheduler, spec):
    policy = UserPolicy(path=policy_name(scheduler), class_name="", class_names=(), tenant_names=())
    own = {"scheduler": "user", "user_scheduler": policy, "forms_batch": True}
    return replace(spec, pools=tuple(replace(pool, **own) for pool in spec.pools))


class EveryStep(FCFS):
    only_on_change = False


def test_fcfs_equals_the_built_in_one_request_by_request():
    cases_with = Counter()
    for seed in SEEDS:
        spec, rows = fcfs_case(seed)
        expected, pool = engine_columns(spec, rows), spec.decode_pool
        for scheduler in (FCFS, EveryStep)[: 1 + (seed % 3 == 0)]:
            assert_same_columns(engine_columns(under(scheduler, spec), rows), expected, seed)
        preempts, hits = any(expected["preemptions"]), any(expected["cached_tokens"])
        cases_with.update(
            {
                "preemption, hits and async scheduling": preempts and hits and pool.async_scheduling,
                "swaps": any(expected["swapped_out_tokens"]),
                "transfers and preemption": spec.is_disaggregated and preempts,
                "drafts": pool.draft is not None,
                "timeouts": "timed-out" in expected["reason"],
            }
        )
    assert min(cases_with.values()) >= 5, cases_with


class Erratic:
    """Makes random choices within the rules, and checks what it is shown."""

    def __init__(self):
        self.random, self.calls = Random(0), 0

    def schedule(self, step):
        self.calls += 1
        for request in step.running + [request for request in step.waiting if request.num_blocks]:
            if self.calls < 200 and (draw := self.random.random()) < 0.1:
                if draw < 0.05 and request in step.running:
                    step.pause(request)
                else:
                    step.preempt(request, recompute=draw > 0.08)
        while step.free_blocks < 0:
            step.preempt(self.random.choice(step.running))
        if self.calls >= 200:
            for request in step.prefilling[1:] + [request for request in step.waiting if request.num_blocks][1:]:
                step.preempt(request)
            if not (step.waiting and step.waiting[0].num_blocks and not step.can_schedule(step.waiting[0])):
                FCFS().schedule(step)
            elif step.free_slots:
                step.preempt(step.waiting[0])
            else:
                all(step.schedule(each) if step.can_schedule(each) else step.preempt(each) for each in step.prefilling)
            return
        queue = step.prefilling + step.waiting
        for request in self.random.sample(queue, len(queue)):
            tokens = self.random.choice((None, 1, 3, 50))
            if step.can_schedule(request, tokens):
                step.schedule(request, tokens)
        assert min(step.free_blocks, step.free_slots, step.token_budget) >= 0
        step.wake_at(step.now_s + 0.001)


@pytest.mark.parametrize("scheduler", [Erratic, Sarathi(1e-3), Andes(1e3, 0, 1e-3), ShortestPredicted], ids=policy_name)
def test_any_choices_within_the_rules_serve_every_request(scheduler):
    for seed in SEEDS[: len(SEEDS) // 5]:
        spec, rows = fcfs_case(seed)
        spec = replace(spec, gateway=None, retry=replace(spec.retry, timeout_ns=None), send_until_ns=None, users=None)
        expected, actual = engine_columns(spec, rows), engine_columns(under(scheduler, spec), rows)
        for column in ("status", "generated_tokens"):
            assert Counter(actual[column]) == Counter(expected[column]), seed


def rows_of(scheduler, trace, *columns, **settings):
    return fleetfit.replay(trace, scheduler=scheduler, **TICKS | settings).to_frame().select(columns).rows()


def test_a_scheduler_is_called_at_every_step_or_only_on_change(trace_file):
    calls_ms = []

    class Watcher(FCFS):
        def schedule(self, step):
            calls_ms.append(round(1000 * step.now_s))
            super().schedule(step)
            if step.now_s < 0.5:
                step.wake_at(0.495)

    trace = trace_file([(0, 5, 100), (0.203, 5, 10)])
    rows_of(Watcher, trace, "e2e_ms")
    # Each arrives and is prefilled, the second ends after 10 steps, and then comes the time that was asked for.
    assert calls_ms == [0, 10, 210, 220, 310, 500]
    calls_ms.clear()
    Watcher.only_on_change = False
    rows_of(Watcher, trace, "e2e_ms")
    assert calls_ms == list(range(0, 1000, 10))


def test_a_replica_may_idle_until_a_time(trace_file):
    class InBatches(FCFS):
        def schedule(self, step):
            if step.running or step.now_s >= (start_s := step.waiting[0].arrival_s + 0.1):
                super().schedule(step)
            else:
                step.wake_at(start_s)

    assert rows_of(InBatches, trace_file([(0, 5, 2), (0.03, 5, 2), (2, 5, 1)]), "ttft_ms") == [(110,), (80,), (110,)]


def test_chunks_pauses_and_preemption_follow_a_timeline_worked_by_hand(trace_file):
    seen = []

    class Scripted:
        def schedule(self, step):
            now_ms = round(1000 * step.now_s)
            if now_ms == 40 and not seen:
                first, second = step.running
                seen.extend(
                    (each.num_tokens, each.num_computed_tokens, each.num_output_tokens, each.num_blocks)
                    for each in step.running
                )
                seen.append((first.first_token_s, first.last_token_s, second.deadline_s, second.tpot_limit_s))
                seen.append((step.free_blocks, step.free_slots, step.token_budget, first.oracle_output_tokens))
                step.pause(first)
                step.preempt(second)
            else:
                for request in step.prefilling + step.waiting:
                    step.schedule(request, 4)

    limits = {"kv_tokens": 100, "max_num_seqs": 5, "max_num_batched_tokens": 50, "enable_prefix_caching": False}
    limits["slo"] = ["ttft.p99<=2s", "tpot.p50<=70ms"]
    trace = trace_file([(0, 8, 5), (0, 12, 3)])
    # With two and three chunks, they have 3 and 2 tokens at 40 ms. The second then computes 14 again, in four chunks.
    assert rows_of(Scripted, trace, "ttft_ms", "e2e_ms", "preemptions", **limits) == [(20, 60, 0), (30, 80, 1)]
    assert seen == [(11, 10, 3, 10), (14, 13, 2, 13), (0.02, 0.04, 2, 0.07), (75, 3, 48, 5)]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_predicted_time_is_the_time_that_the_step_takes(is_async):
    ends_s, errors_s = [], []

    class Predictor:
        def schedule(self, step):
            if ends_s and step.running:
                errors_s.append(abs(step.now_s - ends_s[-1]))
            for request in step.prefilling + step.waiting:
                if step.can_schedule(request, 300):
                    promised_s = step.predict_s(request, 300)
                    step.schedule(request, 300)
                    errors_s.append(abs(step.predict_s() - promised_s))
            ends_s.append(step.now_s + step.predict_s())

    settings = {"model": "llama-3.1-8b", "gpu": "h100", "rate": 20, "count": 30, "system_prompt_tokens": 400}
    result = fleetfit.replay(scheduler=Predictor, async_scheduling=is_async, one_off=True, **settings)
    assert result.prefix_hit_rate > 0 and len(errors_s) > 300 and max(errors_s) < 2e-9


def twice(step):
    for request in step.waiting[:1] * 2:
        step.schedule(request)


def every(tokens):
    return lambda step: any(step.schedule(request, tokens) for request in step.prefilling + step.waiting)


@pytest.mark.parametrize(
    ("choose", "settings", "message"),
    [
        (every(None), {"max_num_seqs": 1}, "'max_num_seqs': request 1 needs a sequence slot"),
        (every(30), {"max_num_batched_tokens": 50}, "'token budget': request 1 needs more tokens than the 20"),
        (every(None), {"kv_tokens": 70}, "'KV blocks': request 1 needs 40, and 30 are free"),
        (every(None), {"kv_tokens": 90}, "'KV blocks': step.free_blocks is -2"),
        (every(10), {"enable_chunked_prefill": False}, "'no chunked prefill'"),
        (every(2.5), {}, "'arguments': max_tokens is 2.5"),
        (every(0), {}, "'arguments': max_tokens is 0"),
        (twice, {}, "'request state': request 0 has been scheduled"),
        (lambda step: step.preempt(step.waiting[0]), {}, "'request state': request 0 is waiting, and has no blocks"),
        (lambda step: step.schedule(0), {}, "'arguments': 0 is not one of this replica's requests"),
        (lambda step: None, {}, "'no idle replica'"),
        (lambda step: step.wake_at(step.now_s), {}, "'no idle replica'"),
        (lambda step: step.wake_at(step.now_s + 1), {}, "'progress'"),
        (lambda step: step.waiting, {}, "Return nothing"),
    ],
)
def test_a_wrong_choice_names_its_rule(trace_file, choose, settings, message):
    class Wrong:
        def schedule(self, step):
            return choose(step) or None

    with pytest.raises(fleetfit.InputError, match=f"^<Wrong.*{message}"):
        rows_of(Wrong, trace_file([(0, 40, 20), (0, 40, 20)]), "e2e_ms", **settings)


def test_a_wrong_choice_in_a_file_names_the_line(cli, tmp_path):
    (path := tmp_path / "mine.py").write_text("class Mine:\n def schedule(self, step):\n  step.pause(step.waiting[0])")
    ran = cli("replay --step-time 10ms --count 3", ["--scheduler", f"{path}:Mine"])
    assert (ran.status, len(ran.err.splitlines())) == (2, 1)
    assert "mine.py, line 3: the scheduler breaks the rule 'request state'" in ran.err


@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ({"pp": 2}, "pipeline stages"),
        ({"model": "qwen3-30b-a3b", "dp": 2}, "data-parallel ranks"),
        ({"engine": "sglang"}, "SGLang"),
        ({"engine": "trtllm"}, "TensorRT-LLM"),
        ({"preemption_mode": "fixed-delay", "swap_delay": "1s"}, "fixed-delay"),
        ({"model": "gpt-oss-20b", "system_prompt_tokens": 100}, "sliding windows"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, other):
    with pytest.raises(fleetfit.InputError, match=f"forms the batch together with .*{other}"):
        fleetfit.replay(**{"model": "llama-3.1-8b", "gpu": "h100", "count": 3, "scheduler": "sarathi"} | settings)


def test_rank_orders_what_a_scheduler_is_shown():
    class ShortFirst(FCFS):
        def rank(self, request):
            return request.prompt_tokens

    busy = {"example": "agents-h100", "count": 100, "one_off": True, "kv_tokens": 60_000}
    own, built_in = (fleetfit.replay(scheduler=each, **busy).to_frame() for each in (ShortFirst, "shortest-prompt"))
    assert own.drop("max_gap_ms").equals(built_in.drop("max_gap_ms"))


# The examples


@pytest.mark.parametrize("example", [Sarathi, Andes, ShortestPredicted])
def test_an_example_is_short(example):
    assert len(inspect.getsourcelines(example)[0]) < 60


def test_sarathi_ends_generation_stalls_at_little_cost_in_throughput():
    server = {"step_time": "base=10ms,prefill_token=0.05ms", "max_num_batched_tokens": 8192, "slo": "itl.p99<=40ms"}
    traffic = {"rate": 2, "count": 200, "one_off": True, "prompt_tokens": 4000, "output_tokens": 100}
    fcfs, sarathi = (fleetfit.replay(scheduler=each, **server, **traffic) for each in ("fcfs", "sarathi"))
    # A whole prompt stalls the others for 10 + 4,000 * 0.05 ms, and 600 tokens take 40.
    assert fcfs.itl_ms.max >= 210 and sarathi.itl_ms.max == pytest.approx(40)
    assert sarathi.throughput.output_tokens_per_s > 0.98 * fcfs.throughput.output_tokens_per_s


def test_andes_keeps_readers_fed_through_a_burst(trace_file):
    def share_kept_waiting(base):
        late = set()

        class Watched(base):
            def schedule(self, step):
                # A call follows each first token, and each token that ends an interruption.
                for each in step.running:
                    if each.last_token_s and each.last_token_s > each.arrival_s + 1 + (each.num_output_tokens - 1) / 5:
                        late.add(each.number)
                super().schedule(step)

        trace = trace_file([(0.25 * number, 200, 400) for number in range(60)])
        result = fleetfit.replay(trace, scheduler=Watched, step_time="base=20ms,prefill_token=0.02ms", kv_tokens=5000)
        return len(late) / 60, result.duration_s

    (fcfs, fcfs_s), (andes, andes_s) = share_kept_waiting(FCFS), share_kept_waiting(Andes)
    assert fcfs > 0.6 and andes < 0.1
    assert andes_s < 1.15 * fcfs_s


def test_shortest_predicted_first_gains_less_as_its_predictions_get_worse():
    schedulers = ["fcfs", *(ShortestPredicted(sigma) for sigma in (3, 0.7, 0))]
    traffic = {
        "rate": 10,
        "count": 300,
        "one_off": True,
        "prompt_tokens": 50,
        "output_tokens": "20:0.5,60:0.3,200:0.15,840:0.05",
    }
    result = fleetfit.compare(scheduler=schedulers, step_time="10ms", max_num_seqs=4, jobs=1, **traffic)
    fcfs, poor, fair, exact = result.to_frame()["e2e_mean_ms"]
    assert fcfs > poor > fair > exact and fair < 0.7 * fcfs
    assert any("true output length" in note for note in result.points[1].result.notes)


def test_a_plan_leaves_out_the_layouts_that_such_a_scheduler_cannot_run():
    question = {"model": "qwen3-30b-a3b", "gpu": "h200", "layout": "colocated", "max_num_batched_tokens": 2048}
    question |= {"count": 4, "output_tokens": 4, "max_gpus": 2, "slo": "ttft.p99<=9s", "savings": False}
    plan = fleetfit.plan(**question, scheduler="sarathi")
    assert plan.best is not None
    assert {(fleet.dp, fleet.pp) for fleet in plan.tried} == {((1,), (1,))}
    with pytest.raises(fleetfit.InputError, match="together with data-parallel ranks"):
        fleetfit.plan(**question, scheduler="sarathi", dp=2, tp=1)


def true_length(request):
    return request.oracle_output_tokens


def test_a_true_length_that_a_helper_function_reads_is_noted():
    class Peeks:
        def schedule(self, step):
            for request in sorted(step.waiting, key=true_length):
                step.schedule(request)

    assert any("true output length" in note for note in fleetfit.replay(count=2, scheduler=Peeks).notes)
