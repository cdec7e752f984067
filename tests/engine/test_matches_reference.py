"""The engine jumps and the reference steps. They must give the same integers.

`FLEETFIT_SEEDS=5000:9000 pytest tests/engine/test_matches_reference.py` tries other cases.
"""

from collections import Counter

import pytest
from random_fleets.pools import PREEMPTIVE, REORDERING, ROUTERS
from random_fleets.scaling import METRICS

from engine.reference_runs import SEEDS, SEEDS_OF, as_drawn, behind_long_queues, in_small_chunks, outcome
from engine.simulators import engine_columns

ROLES = ("colocated", "prefill", "decode")


def assert_same(case, seed):
    assert_same_columns(engine_columns(*case(seed)), outcome(case, seed).columns, seed)


def assert_same_columns(actual, expected, seed):
    assert actual | {"max_gap_ns": None} == expected | {"max_gap_ns": None}, seed
    # A jump does not see how each step inside it was rounded.
    assert actual["max_gap_ns"] == pytest.approx(expected["max_gap_ns"], abs=1, rel=0), seed


@pytest.mark.parametrize("seed", SEEDS)
def test_engine_matches_reference(seed):
    assert_same(as_drawn, seed)


def test_engine_matches_reference_behind_long_queues():
    """There the engine keeps requests as rows, and makes them anew."""
    crowded_dps = []
    for seed in SEEDS_OF[behind_long_queues]:
        assert_same(behind_long_queues, seed)
        spec, rows = behind_long_queues(seed)
        starts_ns, first = outcome(behind_long_queues, seed).columns["started_ns"], spec.pools[0]
        if sum(time_ns > rows[-1].arrival_ns for time_ns in starts_ns) > 20 * first.most_replicas * first.dp:
            crowded_dps.append(first.dp)
    assert len(crowded_dps) >= 10 and max(crowded_dps) > 1


def test_engine_matches_reference_where_it_jumps_over_chunks():
    for seed in SEEDS_OF[in_small_chunks]:
        assert_same(in_small_chunks, seed)


def test_random_cases_exercise_the_hard_parts():
    cases_with = Counter()
    for seed in SEEDS:
        columns, tally = outcome(as_drawn, seed)
        ends = (reason or status for reason, status in zip(columns["reason"], columns["status"], strict=True))
        cases_with.update({*tally, *ends})
    features = (
        *(f"{event} in {role} pool" for event in ("preemption", "page-out", "fixed delay") for role in ROLES),
        *(f"overtaking under {scheduler}" for scheduler in REORDERING if scheduler != "fcfs"),
        *(f"displacement under {scheduler}" for scheduler in PREEMPTIVE),
        "overtaking in a shared queue",
        "a prefill step hides behind old gauges",
        "overtaking in the front end",
        "uncontended quantum ends under round-robin",
        "uncontended quantum ends under mlfq",
        "demotion",
        "skip-join",
        "boost",
        "eviction by admission",
        "resident request evicted",
        "resident request blocked",
        "stall",
        "host full",
        "page-out at the watermark",
        "page-in waits for another",
        "own blocks reused",
        "separate first token",
        "window fills while decoding",
        "clients stop sending",
        "step emptied by preemption",
        "arrival ties with a step end",
        "landing ties with a step end",
        "truncated",
        *("too-long", "queue-full", "predicted-late", "rate-limited", "timed-out"),
        "instant transfer",
        "timed transfer",
        "transfer of state and windows",
        "wait for a link",
        "wait at the client",
        "GPU overtakes host while decoding",
        *("prefix hit", "assumed hit", "host hit", "host cache cut", "idle block forgotten", "shared block"),
        *("block held in place of its own", "victim shares blocks", "page-in shares blocks"),
        *("hit shortens a transfer", "retry finds its own blocks"),
        *(f"{name} differs from least-loaded" for name in ROUTERS if name not in ("least-loaded", "shared-queue")),
        *("routed on stale figures", "active block counted once"),
        *("counter lifted", "overtaking in a fair queue", "victim is not the last under fair"),
        *("call follows its parent", "call joins several parents", "session goes on after a rejection"),
        *("user starts another session", "user stops"),
        *("shed by priority", "retry is served", "timeout in the front end", "run ends during a step"),
        *("dropped on a replica", "dropped while paged out"),
        *(f"given up in the queue of {role} pool" for role in ROLES),
        *(f"given-up attempt ends in {role} pool" for role in ROLES),
        *("drafts accepted", "drafts beyond the end"),
        *("decoder sits out", "victim is not the last under fcfs", "no room for output"),
        *("replica started", "starting replica turned off", "busy replica drains", "draining replica serves again"),
        *(f"growth on {metric}" for metric in METRICS),
        *("growth is capped", "tracking shrinks", "cool-down holds", "no replica serves"),
        *(f"{state} replica fails" for state in ("starting", "serving", "draining")),
        *(f"restart in {role} pool" for role in ROLES),
        *("hybrid hit", "hit cut short by local blocks", "hit waits for its state", "two blocks of one name"),
        *("block falls out of its window", "state given up", "state saved in passing", "decode state cached"),
        "state stranded",
        *("hybrid preemption", "several half prefilled", "request alone overdraws"),
        *("pinned KV lost", "failure ends a transfer"),
        *("a rank runs a dummy batch", "one rank's prefill holds up another"),
        "a queue on a full cache turns a request away",
        *("prompt held", "chunk held", "prompt released at the timeout", "prompt released as every rank has one"),
        "prompt released for a rank with nothing to decode",
        *("full pipeline", "a batch waits between stages", "a chunk need not wait for the one before"),
        *("no room to finish", "the index has more than the cache", "the index forgets"),
    )
    assert {feature: cases_with[feature] for feature in features if cases_with[feature] < 5} == {}


def test_random_cases_have_long_uncontended_runs_under_round_robin():
    ends = [outcome(as_drawn, seed).tally["uncontended quantum ends under round-robin"] for seed in SEEDS]
    assert sum(count >= 50 for count in ends) >= 5


def test_random_cases_preempt_requests_that_hold_sequence_blocks():
    seeds = [seed for seed in SEEDS if all(pool.sequence_blocks for pool in as_drawn(seed)[0].pools)]
    assert sum(any(outcome(as_drawn, seed).columns["preemptions"]) for seed in seeds) >= 5


def test_random_cases_meet_the_preconditions_of_a_pool():
    for seed in SEEDS:
        for pool in as_drawn(seed)[0].pools:
            draft_tokens = pool.draft.tokens if pool.draft else 0
            assert 1 <= pool.max_num_seqs * (1 + draft_tokens) <= pool.token_budget
            assert (pool.blocks - pool.sequence_blocks) * pool.block_size >= pool.max_model_len + draft_tokens
            assert pool.chunked_prefill or pool.token_budget >= pool.max_model_len
            assert pool.prefix_caching or not pool.host_cache
            assert pool.swap_delay_ns is None or (pool.swap_delay_ns > 0 and pool.swap is None)
            assert pool.scheduler == "mlfq" or (len(pool.quanta) == 1 and not pool.skip_join and pool.boost_ns is None)


def test_random_prefixes_form_a_tree():
    for seed in SEEDS:
        before_run = {}
        for row in as_drawn(seed)[1]:
            ends = [0, *(end for _, end in row.prefix)]
            assert ends == sorted(set(ends)) and ends[-1] <= row.prompt_tokens + row.output_tokens
            for position, (run, _) in enumerate(row.prefix):
                assert before_run.setdefault(run, row.prefix[:position]) == row.prefix[:position]
