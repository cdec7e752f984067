"""The prefix cache, speculation and SGLang's rules, worked by hand."""

import pytest
from reference import Call, Row, simulate

from engine.simulators import MS, ONE_MS_A_TOKEN, PS_PER_MS, check_timeline, fleet, ms, on_both_simulators, pool
from fleetfit.engine.spec import DraftSpec, HostCacheSpec, StepCost, SwapSpec

# A step takes 10 ms, and 1 ms for each prefill token.
TOKENS_SHOW = StepCost(base_ps=10 * PS_PER_MS, prefill_token_ps=PS_PER_MS)


def caching(cost=TOKENS_SHOW, **settings):
    return pool(cost, **{"block_size": 4, "prefix_caching": True} | settings)


def four_blocks(**settings):
    return fleet(caching(blocks=4, max_model_len=16, **settings))


def prompt(arrival_ms, run, tokens, output_tokens=1):
    """A request whose whole prompt is one run."""
    return Row(arrival_ms * MS, tokens, output_tokens, prefix=((run, tokens),))


TIMELINES = {
    "a prompt of whole blocks computes its last block again": (
        fleet(caching(block_size=16)),
        [prompt(0, 0, 64), prompt(100, 0, 64)],
        {"cached_tokens": [0, 48], "end_ns": ms(74, 126)},
    ),
    "one token more and every full block hits": (
        fleet(caching(block_size=16)),
        [prompt(0, 0, 65), prompt(100, 0, 65)],
        {"cached_tokens": [0, 64], "end_ns": ms(75, 111)},
    ),
    "with the cache off a preempted request computes 9 tokens again": (
        four_blocks(prefix_caching=False),
        [prompt(0, 0, 8, 3), prompt(0, 1, 8, 3)],
        {"preemptions": [0, 1], "end_ns": ms(46, 75)},
    ),
    "with the cache on it loses only its second block, and computes 5": (
        four_blocks(),
        [prompt(0, 0, 8, 3), prompt(0, 1, 8, 3)],
        {"preemptions": [0, 1], "cached_tokens": [0, 0], "end_ns": ms(46, 71)},
    ),
    "requests in one step share blocks, which count once": (
        four_blocks(),
        [prompt(0, 0, 9), prompt(0, 0, 9), prompt(0, 0, 9)],
        {"cached_tokens": [0, 8, 8], "end_ns": ms(20, 20, 31)},
    ),
    "a block is named by the run of its last token": (
        fleet(caching()),
        [Row(0, 13, 1, prefix=((0, 7), (1, 13))), Row(100 * MS, 13, 1, prefix=((0, 7), (2, 13)))],
        {"cached_tokens": [0, 4]},
    ),
    "output can be hit once its request has ended, without its last token": (
        fleet(caching()),
        [Row(0, 4, 8, prefix=((0, 12),)), Row(500 * MS, 13, 1, prefix=((0, 12),))],
        {"cached_tokens": [0, 8]},
    ),
    "output cannot be hit while its request runs": (
        fleet(caching()),
        [Row(0, 4, 20, prefix=((0, 12),)), Row(150 * MS, 13, 1, prefix=((0, 12),))],
        {"cached_tokens": [0, 4]},
    ),
    # The second takes the two blocks with no name and the first's last.
    "eviction takes a prefix from its end": (
        four_blocks(),
        [prompt(0, 0, 9), prompt(100, 1, 9), prompt(200, 0, 9)],
        {"cached_tokens": [0, 0, 4]},
    ),
    "host memory gives back what was evicted, at the link's price": (
        four_blocks(host_cache=HostCacheSpec(blocks=4, token_ps=PS_PER_MS // 2)),
        [prompt(0, 0, 9), prompt(100, 1, 9), prompt(200, 0, 9)],
        {"cached_tokens": [0, 0, 8], "end_ns": ms(19, 119, 213)},
    ),
    "a host cache that is too small adds nothing": (
        four_blocks(host_cache=HostCacheSpec(blocks=3, token_ps=PS_PER_MS // 2)),
        [prompt(0, 0, 9), prompt(100, 1, 9), prompt(200, 0, 9)],
        {"cached_tokens": [0, 0, 4], "end_ns": ms(19, 119, 215)},
    ),
    "an assumed hit leaves a token to compute, and saves no memory": (
        four_blocks(),
        [Row(0, 9, 1, assumed_tokens=9), Row(0, 9, 1, assumed_tokens=3)],
        {"cached_tokens": [8, 3], "end_ns": ms(11, 27)},
    ),
    # 9 tokens cross in 14 ms. Then the decode replica has 8 of them, and 1 crosses in 6 ms.
    "a hit on the decode replica shortens the transfer": (
        fleet(caching(), caching(), transfer=ONE_MS_A_TOKEN),
        [prompt(0, 0, 9), prompt(100, 0, 9)],
        {"cached_tokens": [0, 8], "end_ns": ms(43, 127)},
    ),
    # At 26 ms both need a fourth block, and one is free. The second is paged out, and its 12 tokens page in from
    # 46 ms, when the first has ended, to 58 ms.
    "a page-out leaves shared blocks to their other holders": (
        fleet(caching(blocks=5, max_model_len=20, swap=SwapSpec(host_blocks=3, token_ps=PS_PER_MS))),
        [prompt(0, 0, 12, 3), Row(0, 12, 3, prefix=((0, 8),))],
        {"preemptions": [0, 1], "swapped_out_tokens": [12], "end_ns": ms(46, 78)},
    ),
    # 2.5 tokens a step are 2, 3; 2, 3; 2, 3, if that many are left. Each such step is 10 + 4 * 1 + 2 ms.
    "drafts yield their mean by a credit": (
        fleet(
            pool(
                StepCost(base_ps=10 * PS_PER_MS, decode_token_ps=PS_PER_MS),
                max_num_seqs=4,
                draft=DraftSpec(tokens=3, yield_millionths=2_500_000, step_ps=2 * PS_PER_MS),
            )
        ),
        [(0, 10, 6), (100 * MS, 10, 4), (200 * MS, 10, 4)],
        {"generated_tokens": [6, 4, 4], "end_ns": ms(42, 142, 242)},
    ),
    "drafts take budget from a prompt": (
        fleet(pool(token_budget=8, max_num_seqs=2, draft=DraftSpec(tokens=3, yield_millionths=1_000_000))),
        [(0, 1, 9), (10 * MS, 12, 1)],
        {"end_ns": ms(90, 40)},
    ),
    "the first step after a transfer is a plain decode": (
        fleet(pool(), pool(max_num_seqs=2, draft=DraftSpec(tokens=3, yield_millionths=4_000_000))),
        [(0, 10, 2)],
        {"first_token_ns": ms(20), "end_ns": ms(30)},
    ),
    "decoders sit out a prefill, which has the whole budget": (
        fleet(pool(token_budget=8, prefill_first=True)),
        [(0, 1, 3), (10 * MS, 16, 1)],
        {"max_gap_ns": ms(30, 0), "end_ns": ms(50, 30)},
    ),
    "prefill first preempts the longer prompt, though it came first": (
        fleet(pool(block_size=4, blocks=3, max_model_len=12, prefill_first=True)),
        [(0, 8, 2), (0, 4, 2)],
        {"preemptions": [1, 0], "end_ns": ms(30, 20)},
    ),
    # 90 blocks are free, and 70 are kept for the first's output.
    "room for output keeps a request out": (
        fleet(pool(blocks=100, max_model_len=100, reserved_output_tokens=100)),
        [(0, 10, 3), (0, 21, 1)],
        {"started_ns": ms(0, 30)},
    ),
    "one token less and there is room": (
        fleet(pool(blocks=100, max_model_len=100, reserved_output_tokens=100)),
        [(0, 10, 3), (0, 20, 1)],
        {"started_ns": [0, 0]},
    ),
    # One block of 1,000 each, and 8 of 10 to spare: 15,000 * ratio // 1000 // 1000 is 8 from a ratio of 599, which
    # takes 101 decode steps after the prefill.
    "the room for output shrinks with each decode step": (
        fleet(pool(block_size=1000, blocks=10, max_model_len=1000, reserved_output_tokens=15_000)),
        [(0, 10, 200), (0, 10, 1)],
        {"started_ns": ms(0, 1020)},
    ),
}


@on_both_simulators
@pytest.mark.parametrize("name", TIMELINES)
def test_timeline(name, run):
    check_timeline(run, *TIMELINES[name])


def test_the_tokens_of_one_step_come_together():
    spec = fleet(pool(max_num_seqs=1, draft=DraftSpec(tokens=3, yield_millionths=2_500_000)))
    assert simulate(spec, [(0, 10, 7)]).requests[0].token_times_ns == ms(10, 20, 20, 30, 30, 30, 40)


def turns_of(session, run):
    """After a system prompt of 8 tokens, each turn adds 4 and gets 2."""
    return [
        Row(0, tokens, 2, session=session, prefix=((0, 8), (run, tokens + 2)), call=Call(turn, 0, parents))
        for turn, (tokens, parents) in enumerate(((12, ()), (18, (0,)), (24, (1,))))
    ]


@on_both_simulators
def test_users_chat_through_a_split_fleet_with_a_cache(run):
    """A turn is a prefill step and two decodes. The prefill replica has seen only the prompts of earlier turns."""
    spec = fleet(*[pool(block_size=4, prefix_caching=True)] * 2, users=2)
    expected = {
        "status": ["completed"] * 6,
        "input_row": [0, 3, 1, 4, 2, 5],
        "arrival_ns": ms(0, 0, 30, 30, 60, 60),
        "end_ns": ms(30, 30, 60, 60, 90, 90),
        "cached_tokens": [0, 8, 12, 12, 16, 16],
    }
    check_timeline(run, spec, turns_of("ann", 1) + turns_of("bo", 2), expected)
