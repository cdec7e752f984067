"""`--preemption-mode fixed-delay`."""


def bring_back(replica, now_ns):
    for sequence in list(replica.away):
        if sequence.due_ns <= now_ns:
            replica.memory.take(sequence, replica.away_tokens.pop(sequence), named_tokens=sequence.computed_tokens)
            sequence.ticket = next(replica.tickets)
            sequence.move(replica.resident, now_ns)
            replica.totals["swapped_in_tokens"] += sequence.computed_tokens


def send_away_excess(plan):
    replica, memory = plan.replica, plan.memory
    if memory.free_blocks >= 0:
        return
    for sequence in list(replica.running):
        sequence.move(replica.resident, plan.now_ns)
    while memory.free_blocks < 0 and plan.resident:
        sequence = min(plan.resident, key=lambda resident: (-resident.rank, resident.request.serial))
        replica.away_tokens[sequence] = len(sequence.blocks) * replica.spec.block_size
        memory.release(sequence)
        sequence.due_ns = plan.now_ns + replica.spec.swap_delay_ns
        sequence.move(replica.away, plan.now_ns)
        sequence.attempt.preemptions += 1
        replica.totals["swapped_out_tokens"] += sequence.computed_tokens
        replica.tally[f"fixed delay in {replica.role} pool"] += 1
