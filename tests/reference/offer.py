"""What admission would give a request, and the blocks that must be free for it."""

from dataclasses import dataclass

from reference.names import assumed_hit_tokens


@dataclass(frozen=True)
class Offer:
    tokens: int
    cut_short: bool
    needed_blocks: int
    # Of those, the room for output.
    reserved_blocks: int = 0
    # The blocks found in the GPU's cache.
    hit: tuple = ()
    # What would count as computed by a hit of any kind, and the part of it that comes from host memory.
    cached_tokens: int = 0
    loaded_tokens: int = 0


def make_offer(schedule, sequence, budget_tokens):
    memory, known_tokens = schedule.memory, sequence.known_tokens
    if sequence.place is not schedule.replica.waiting:
        tokens = min(sequence.gap_tokens, budget_tokens)
        needed_blocks = memory.extra_blocks(sequence, sequence.computed_tokens + tokens)
        return Offer(tokens, tokens < sequence.gap_tokens, needed_blocks)

    if sequence.host_blocks:
        hit, shared_blocks = (), memory.computed_blocks_held_by_others(sequence)
    else:
        hit = tuple(memory.hit(sequence.request, known_tokens))
        shared_blocks = sum(bool(block.holders) for block in hit)

    cached_tokens = loaded_tokens = 0
    if not sequence.kv_is_elsewhere:
        cached_tokens = len(hit) * schedule.spec.block_size
        if sequence.attempt.started_ns < 0:
            cached_tokens = max(cached_tokens, assumed_hit_tokens(schedule.spec, sequence.request))
        loaded_tokens = max(0, memory.host_cache.hit_tokens(sequence) - cached_tokens)
        cached_tokens += loaded_tokens

    computed_tokens = sequence.computed_tokens + cached_tokens
    tokens = min(known_tokens - computed_tokens, budget_tokens)
    needs_all = schedule.spec.reserve_full_prompt or sequence.kv_is_elsewhere
    own_blocks = memory.extra_blocks(sequence, known_tokens if needs_all else computed_tokens + tokens) - shared_blocks
    reserved_blocks = room_for_output_blocks(schedule)
    return Offer(
        tokens=tokens,
        cut_short=computed_tokens + tokens < known_tokens,
        needed_blocks=own_blocks + reserved_blocks,
        reserved_blocks=reserved_blocks,
        hit=hit,
        cached_tokens=cached_tokens,
        loaded_tokens=loaded_tokens,
    )


def room_for_output_blocks(schedule):
    ratio = max(98, 700 - schedule.replica.decode_steps_since_eviction * 602 // 600)
    running = len(schedule.scheduled_tokens) + len(schedule.replica.in_flight)
    return running * schedule.spec.reserved_output_tokens * ratio // 1000 // schedule.spec.block_size
