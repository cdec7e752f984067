"""The rows of a trace."""

from itertools import count

from reference import Call, Row

from random_fleets.dice import CLASSES, TENANTS


def random_rows(dice):
    rows = plain_rows(dice)
    if dice.shares_prefixes:
        rows = with_prefixes(dice, rows)
    if dice.feature(0.2):
        rows = [row._replace(assumed_tokens=dice.choice((0, dice.randint(0, row.prompt_tokens)))) for row in rows]
    names = [f"session-{number}" for number in range(dice.randint(1, 8))]
    if dice.feature(0.3):
        return with_calls(dice, [row._replace(session=dice.choice(names)) for row in rows])
    if dice.chance(0.8):
        return [row._replace(session=dice.choice(("", *names))) for row in rows]
    return rows


def plain_rows(dice):
    # From everything at once, through overload, to idle spells between requests.
    max_gap_ticks = dice.choice((0, 2, 2, 6, 6, dice.max_output_tokens, 6 * dice.max_output_tokens))
    arrival_ns = dice.choice((0, 5 * dice.tick_ns))
    tenants = dice.choice((1, 2, TENANTS, TENANTS))
    most_rows = {200: 7, 60: 16}.get(dice.max_output_tokens, 30)
    rows = []
    for _ in range(max(dice.randint(1, most_rows), dice.randint(1, most_rows))):
        lengths = dice.randint(1, dice.max_prompt_tokens), dice.randint(1, dice.max_output_tokens)
        rows.append(Row(arrival_ns, *lengths, dice.randint(-1, 2), dice.randrange(CLASSES), dice.randrange(tenants)))
        if dice.chance(0.75):
            arrival_ns += dice.time_ns(max_gap_ticks, least_ticks=0)
    return rows


def with_prefixes(dice, rows):
    """Each request takes the start of an earlier one's runs and may add new ones, so the runs form a tree."""
    runs = count()
    may_leave_mid_run = dice.chance(0.5)
    most_run_tokens = dice.choice((1 + dice.max_prompt_tokens // 4, dice.max_prompt_tokens, dice.longest_tokens))
    done = []
    for row in rows:
        all_tokens = row.prompt_tokens + row.output_tokens
        limit = dice.choice((row.prompt_tokens, all_tokens, all_tokens, dice.randint(0, all_tokens)))
        prefix, start = [], 0
        for run, end in dice.choice(done).prefix if done and dice.chance(0.85) else ():
            if start == limit or (end > limit and not may_leave_mid_run) or dice.chance(0.1):
                break
            start = min(end, limit)
            prefix.append((run, start))
        while start < all_tokens and dice.chance(0.5 if prefix else 0.9):
            start = min(all_tokens, start + dice.randint(1, most_run_tokens))
            prefix.append((next(runs), start))
        done.append(row._replace(prefix=tuple(prefix)))
    return done


def with_calls(dice, rows):
    """Chains or graphs. Numbers have gaps and need not follow the rows, and some parents are not in the trace."""
    most_think_ticks = dice.choice((0, 3, dice.request_ticks))
    is_chain, is_shuffled = dice.chance(0.4), dice.chance(0.3)
    rows = list(rows)
    for session in sorted({row.session for row in rows}):
        indexes = [index for index, row in enumerate(rows) if row.session == session]
        if is_shuffled:
            dice.shuffle(indexes)
        numbers = sorted(dice.sample(range(len(indexes) + 1), len(indexes)))
        for position, (index, number) in enumerate(zip(indexes, numbers, strict=True)):
            recent = range(max(0, number - 4), number)
            parents = numbers[:position][-1:] if is_chain else [other for other in recent if dice.chance(0.4)]
            think_ns = dice.choice((0, dice.time_ns(most_think_ticks, least_ticks=0)))
            rows[index] = rows[index]._replace(call=Call(number, think_ns, tuple(parents)))
    return rows
