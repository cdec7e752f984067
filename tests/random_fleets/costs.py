"""Step costs and links."""

from dataclasses import replace

from fleetfit.engine.spec import LinkSpec, StepCost
from random_fleets.dice import PS_PER_NS


def random_cost(dice):
    tick_ps = dice.tick_ps
    if dice.on_grid:
        cost = round_cost(dice, tick_ps)
    else:
        cost = odd_cost(dice, tick_ps, dice.max_prompt_tokens, dice.longest_tokens)
    return with_window(dice, cost, tick_ps, dice.on_grid, dice.longest_tokens) if dice.chance(0.3) else cost


def with_window(dice, cost, tick_ps, on_grid, longest_tokens):
    window_tokens = dice.randint(1, longest_tokens)
    if on_grid:
        return replace(cost, window_tokens=window_tokens, window_token_ps=tick_ps)
    return replace(
        cost,
        window_tokens=window_tokens,
        window_token_ps=dice.randint(1, 4 * tick_ps // window_tokens),
        window_pair_ps=dice.randint(0, 1 + 4 * tick_ps // window_tokens**2),
    )


def round_cost(dice, tick_ps):
    def sometimes(chance, most_ticks):
        return dice.randint(1, most_ticks) * tick_ps if dice.random() < chance else 0

    return StepCost(
        base_ps=dice.randint(1, 2) * tick_ps,
        prefill_base_ps=sometimes(0.3, 3),
        decode_base_ps=sometimes(0.2, 1),
        prefill_token_ps=sometimes(0.1, 1),
        decode_token_ps=sometimes(0.2, 1),
        context_token_ps=sometimes(0.1, 1),
        host_base_ps=sometimes(0.3, 4),
        host_sequence_ps=sometimes(0.1, 1),
    )


def odd_cost(dice, tick_ps, max_prompt_tokens, longest_tokens):
    def sometimes(most_ps):
        return dice.randint(1, max(1, most_ps)) if dice.random() < 0.7 else 0

    # Free steps take 1 ns. With a long tick, a replica that preempts itself while it waits for a
    # transfer would take millions of them.
    steps_may_be_free = tick_ps <= 3 * PS_PER_NS
    if steps_may_be_free and dice.random() < 0.3:
        return dice.choice((StepCost(), StepCost(context_token_ps=dice.randint(1, 60))))
    cost = StepCost(
        base_ps=sometimes(tick_ps) if steps_may_be_free else dice.randint(tick_ps // 2, tick_ps),
        prefill_base_ps=sometimes(tick_ps),
        decode_base_ps=sometimes(tick_ps),
        prefill_token_ps=sometimes(4 * tick_ps // max_prompt_tokens),
        decode_token_ps=sometimes(tick_ps // 4),
        context_token_ps=sometimes(4 * tick_ps // longest_tokens),
        attention_pair_ps=sometimes(4 * tick_ps // max_prompt_tokens**2),
        token_curve=random_curve(dice, tick_ps) if dice.random() < 0.4 else (),
        host_base_ps=sometimes(3 * tick_ps),
        host_sequence_ps=sometimes(tick_ps // 2),
    )
    if dice.random() < 0.4:
        # Host time that the GPU's overtakes part of the way through a decode run.
        context_token_ps = dice.randint(1, 4 * tick_ps // longest_tokens)
        crossing_ps = context_token_ps * dice.randint(1, longest_tokens)
        flat_ps = cost.base_ps + cost.decode_base_ps + cost.decode_token_ps
        cost = replace(cost, context_token_ps=context_token_ps, host_base_ps=flat_ps + crossing_ps)
    return cost


def random_curve(dice, tick_ps):
    knots = [(0, dice.choice((0, dice.randint(0, tick_ps))))]
    for _ in range(dice.randint(1, 4)):
        tokens, value_ps = knots[-1]
        knots.append((tokens + dice.randint(1, 12), value_ps + dice.randint(0, tick_ps // 2)))
    return tuple(knots)


def random_link(dice):
    return LinkSpec(latency_ns=dice.choice((0, dice.time_ns(6))), token_ps=dice.choice((0, dice.token_ps(8))))


def with_state_and_windows(dice, link):
    windows = tuple((dice.randint(1, dice.max_prompt_tokens), dice.token_ps(4)) for _ in range(dice.randint(0, 2)))
    return replace(link, state_ps=dice.choice((0, dice.token_ps(4) * dice.randint(1, 8))), windows=windows)
