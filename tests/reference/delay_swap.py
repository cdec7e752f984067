"""`--preemption-mode fixed-delay`."""


def bring_back(replica, now_ns):
    for sequence in list(replica.away):
        if sequence.due_ns <= now_ns:
            replica.memory.take(sequence, replica.away_tokens.pop(sequence), named_tokens=sequence.computed_tokens)
            sequence.arrival_order = next(replica.arrivals)
            sequence.move(replica.resident, now_ns)
            replica.totals["swapped_in_tokens"] += sequence.computed_tokens


def send_away_excess(schedule):
    replica, memory = schedule.replica, schedule.memory
    if memory.free_blocks >= 0:
        return
    for sequence in list(replica.running):
        sequence.move(replica.resident, schedule.now_ns)
    while memory.free_blocks < 0 and schedule.resident:
        sequence = min(schedule.resident, key=lambda resident: (-resident.rank, resident.request.serial))
        replica.away_tokens[sequence] = len(sequence.blocks) * replica.spec.block_size
        memory.release(sequence)
        sequence.due_ns = schedule.now_ns + replica.spec.swap_delay_ns
        sequence.move(replica.away, schedule.now_ns)
        sequence.attempt.preemptions += 1
        replica.totals["swapped_out_tokens"] += sequence.computed_tokens
        replica.tally[f"fixed delay in {replica.role} pool"] += 1
