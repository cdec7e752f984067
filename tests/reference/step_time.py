"""How long a step takes."""

from itertools import pairwise

PS_PER_NS = 1000


def token_curve_ps(knots, tokens):
    value_ps = 0
    for (left_tokens, left_ps), (right_tokens, right_ps) in pairwise(knots):
        if tokens >= left_tokens:
            slope_ps = (right_ps - left_ps) // (right_tokens - left_tokens)
            value_ps = left_ps + slope_ps * (tokens - left_tokens)
    return value_ps


def flat_gpu_ps(cost, prefill_tokens, decodes):
    """The terms that do not depend on how long the contexts are."""
    return (
        cost.base_ps
        + (cost.prefill_base_ps if prefill_tokens else 0)
        + (cost.decode_base_ps if decodes else 0)
        + cost.prefill_token_ps * prefill_tokens
        + cost.decode_token_ps * decodes
        + token_curve_ps(cost.token_curve, prefill_tokens + decodes)
    )


def gpu_ps(cost, scheduled_tokens):
    contexts = [sequence.known_tokens for sequence in scheduled_tokens if sequence.decoding]
    positions = [
        s.computed_tokens + 1 + n for s, tokens in scheduled_tokens.items() if not s.decoding for n in range(tokens)
    ]
    decodes = sum(tokens for sequence, tokens in scheduled_tokens.items() if sequence.decoding)
    return (
        flat_gpu_ps(cost, len(positions), decodes)
        + cost.context_token_ps * sum(contexts)
        + cost.window_token_ps * sum(min(tokens, cost.window_tokens) for tokens in contexts)
        + cost.attention_pair_ps * sum(positions)
        + cost.window_pair_ps * sum(min(position, cost.window_tokens) for position in positions)
    )


def host_ps(cost, scheduled_tokens):
    return cost.host_base_ps + cost.host_sequence_ps * len(scheduled_tokens)


def step_ps(gpu_time_ps, host_time_ps, overlaps_host):
    return max(max(gpu_time_ps, host_time_ps) if overlaps_host else gpu_time_ps + host_time_ps, PS_PER_NS)
