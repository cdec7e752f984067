"""Sliding windows and recurrent state, worked by hand from vLLM's rules. Blocks hold four tokens."""

import pytest
from reference import Row

import fleetfit
from engine.simulators import MS, check_timeline, fleet, ms, on_both_simulators, pool
from fleetfit.engine.spec import HybridSpec


def hybrid(rules=None, **settings):
    return fleet(pool(block_size=4, prefix_caching=True, hybrid=HybridSpec(groups=1, **rules or {}), **settings))


def window(rules=None, **settings):
    return hybrid({"window_tokens": 5, **(rules or {})}, **settings)


def one_by_one(*requests):
    """Of (prompt, output, run, shared tokens)."""
    return [
        Row(100 * MS * turn, prompt, output, prefix=((run, shared),))
        for turn, (prompt, output, run, shared) in enumerate(requests)
    ]


NEXT_TURN = one_by_one((6, 4, 0, 10), (12, 1, 0, 10))
# One request; three turns of another conversation; a request that needs one idle block; the first again.
OLD_TURNS = one_by_one((5, 1, 1, 5), (5, 1, 0, 5), (9, 1, 0, 9), (13, 1, 0, 13), (5, 1, 2, 5), (5, 1, 1, 5))

TIMELINES = {
    "a prefix shorter than a block is never found": (
        hybrid(),
        one_by_one(*[(6, 1, 0, 3)] * 3),
        {"cached_tokens": [0, 0, 0]},
    ),
    "the second request stops to save the state of a shared prefix, and the third finds it": (
        hybrid(),
        one_by_one(*[(14, 1, 0, 8)] * 3),
        {"cached_tokens": [0, 0, 8], "first_token_ns": ms(10, 120, 210)},
    ),
    "a release that does not look for shared prefixes never finds it": (
        hybrid({"caches_shared_prefixes": False, "caches_every_local_block": True}),
        one_by_one(*[(14, 1, 0, 8)] * 3),
        {"cached_tokens": [0, 0, 0]},
    ),
    "chunks are whole blocks": (hybrid(token_budget=6), [(0, 12, 1)], {"first_token_ns": ms(30)}),
    "a prompt takes a further step if its last state cannot be saved in passing": (
        hybrid({"caches_state_within_chunk": False}),
        [(0, 6, 1)],
        {"first_token_ns": ms(20)},
    ),
    "a hit waits for the step that computes its state": (
        hybrid(),
        [Row(0, 6, 1, prefix=((0, 6),))] * 2,
        {"cached_tokens": [0, 4], "first_token_ns": ms(10, 20)},
    ),
    "an assumed hit is cut to whole blocks": (hybrid(), [Row(0, 10, 1, assumed_tokens=7)], {"cached_tokens": [4]}),
    "the next turn starts from the last block of output": (hybrid(), NEXT_TURN, {"cached_tokens": [0, 8]}),
    "or from that of the prompt": (hybrid({"caches_decode_state": False}), NEXT_TURN, {"cached_tokens": [0, 4]}),
    "the state of two turns ago is forgotten before older ones": (
        hybrid(blocks=11, max_model_len=16),
        OLD_TURNS,
        {"cached_tokens": [0, 0, 4, 8, 0, 4]},
    ),
    "or else the oldest is": (
        hybrid({"caches_decode_state": False}, blocks=11, max_model_len=16),
        OLD_TURNS,
        {"cached_tokens": [0, 0, 4, 8, 0, 0]},
    ),
    "a request of 16 tokens holds four blocks and two of its window": (
        window(blocks=12, max_model_len=17),
        [(0, 4, 13)] * 2,
        {"preemptions": [0, 0]},
    ),
    "and no fewer": (window(blocks=11, max_model_len=17), [(0, 4, 13)] * 2, {"preemptions": [0, 1]}),
    "a prompt holds its window's blocks for a whole chunk": (
        window(blocks=15, max_model_len=17),
        [(0, 16, 1)] * 2,
        {"first_token_ns": ms(10, 20)},
    ),
    "a window is kept at a shared prefix once a second request has shown it": (
        window(),
        one_by_one(*[(18, 1, 0, 8)] * 3),
        {"cached_tokens": [0, 0, 8], "first_token_ns": ms(10, 110, 210)},
    ),
    "older releases keep every block of it": (
        window({"caches_every_local_block": True}),
        one_by_one(*[(18, 1, 0, 8)] * 3),
        {"cached_tokens": [0, 8, 8]},
    ),
}


@on_both_simulators
@pytest.mark.parametrize("name", TIMELINES)
def test_timeline(name, run):
    check_timeline(run, *TIMELINES[name])


def shared_prompt(model, shared_tokens, **settings):
    traffic = {"rate": 0.01, "count": 10, "prompt_tokens": 1_000, "output_tokens": 5}
    return fleetfit.replay(model=model, gpu="h200", system_prompt_tokens=shared_tokens, **traffic, **settings)


@pytest.mark.parametrize(
    ("model", "engine", "shared_tokens", "hits", "hit_tokens"),
    [
        # vLLM 0.36 logs blocks of 832 tokens for this model, and 0.26 of 784.
        ("qwen3.5-27b", "vllm-0.36", 700, 0, 0),
        ("qwen3.5-27b", "vllm-0.36", 2_000, 8, 2 * 832),
        ("qwen3.5-27b", "vllm-0.26", 2_000, 8, 2 * 784),
        ("gpt-oss-20b", "vllm-0.36", 2_000, 8, 31 * 64),
        ("gpt-oss-20b", "vllm-0.26", 2_000, 9, 125 * 16),
    ],
)
def test_a_system_prompt_is_found_as_each_release_finds_it(model, engine, shared_tokens, hits, hit_tokens):
    result = shared_prompt(model, shared_tokens, engine=engine, enable_prefix_caching=True)
    assert result.to_frame()["prefix_hit_tokens"].to_list() == [0] * (10 - hits) + [hit_tokens] * hits


def test_a_note_says_where_states_are_still_cached_for_free():
    def flatters(**settings):
        return any("flatters hits" in note for note in shared_prompt("qwen3.5-27b", 2_000, **settings).notes)

    assert not flatters()
    assert flatters(scheduler="mlfq") and flatters(engine="sglang") and flatters(kv_offloading_size="100GiB")
