"""A replica fails, and its requests start again."""

from reference import scaling
from reference.replica import free_pinned_blocks
from reference.request import Attempt, Sequence


def fail_those_due(fleet, pool, now_ns):
    for time_ns, index in pool.spec.scaling.failures:
        if time_ns == now_ns and pool.replicas[index].state != "off":
            fail(fleet, pool, pool.replicas[index], now_ns)


def fail(fleet, pool, replica, now_ns):
    fleet.tally[f"{replica.state} replica fails"] += 1
    replica.cut_short(now_ns)
    pool.turn_off(replica)
    for sequence in sorted(replica.unfinished + replica.pinned, key=lambda s: (s.request.serial, s.attempt.serial)):
        if sequence.place is sequence.replica.receiving:
            fleet.tally["failure ends a transfer"] += 1
        if not sequence.attempt.aborted:
            is_pinned = sequence.place is sequence.replica.pinned
            fleet.tally["pinned KV lost" if is_pinned else f"restart in {pool.role} pool"] += 1
            start_again(fleet, sequence.attempt, now_ns)
        free_pinned_blocks(sequence, now_ns)
    if pool.spec.scaling.replaces_failed and replica.state != "draining":
        scaling.grow(pool, now_ns)


def start_again(fleet, attempt, now_ns):
    fleet.give_up(attempt, now_ns)
    copy = attempt.request.attempt = Attempt(attempt.request, attempt.serial, attempt.timeout_ns)
    fleet.gateway.backlog.append(copy)
    fleet.pools[0].join(Sequence(copy), now_ns)
