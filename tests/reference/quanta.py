"""Quanta and boost. Under the two schedulers that have them, a rank is a level."""

from reference.ranks import in_order

WITH_QUANTA = ("round-robin", "mlfq")


def start_quantum(replica, sequence, level):
    sequence.rank = level
    sequence.arrival_order = next(replica.arrivals)
    sequence.steps_left = replica.spec.quanta[level]


def charge(replica, sequences):
    for sequence in sorted(sequences, key=in_order):
        sequence.steps_left -= 1
        if sequence.steps_left > 0:
            continue
        level = min(sequence.rank + 1, len(replica.spec.quanta) - 1)
        if level > sequence.rank:
            replica.tally["demotion"] += 1
        if len(replica.unfinished) == 1:
            replica.tally[f"uncontended quantum ends under {replica.spec.scheduler}"] += 1
        start_quantum(replica, sequence, level)


def boost(replica, now_ns):
    if replica.spec.boost_ns is None:
        return
    for sequence in sorted(replica.resident + replica.waiting, key=in_order):
        if sequence.rank > 0 and now_ns - sequence.queued_ns >= replica.spec.boost_ns:
            start_quantum(replica, sequence, 0)
            replica.tally["boost"] += 1
