"""Rule 2 of "Preemptive schedulers". The decoders kept from the previous step are `schedule.decode_batch`."""

from reference.offer import make_offer
from reference.ranks import in_order


def admit(schedule):
    replica = schedule.replica
    waiting_was_blocked = False
    while True:
        barred = waiting_was_blocked or schedule.evicted
        queued = schedule.resident + ([] if barred else replica.waiting)
        if not queued:
            return
        head = min(queued, key=in_order)

        if schedule.slot_is_free:
            budget_tokens = schedule.budget_left
        elif schedule.decode_batch and in_order(head) < in_order(max(schedule.decode_batch, key=in_order)):
            budget_tokens = schedule.budget_left + schedule.budget_per_decode
        else:
            return
        if budget_tokens == 0:
            return

        offer = offer_with_room(schedule, head, budget_tokens)
        if offer is None:
            if head.place is replica.resident:
                replica.tally["resident request blocked"] += 1
                return
            waiting_was_blocked = True
            continue

        if head.kv_is_elsewhere:
            schedule.fetch_kv(head, offer)
            continue
        if not schedule.slot_is_free:
            displace_last(schedule)
        schedule.admit(head, offer)
        if offer.cut_short:
            return


def displace_last(schedule):
    last = max(schedule.decode_batch, key=in_order)
    schedule.withdraw(last)
    last.move(schedule.replica.resident, schedule.now_ns)
    schedule.replica.tally[f"displacement under {schedule.spec.scheduler}"] += 1


def offer_with_room(schedule, head, budget_tokens):
    """Evicts what the rules allow. Returns None if the request is blocked."""
    offer = make_offer(schedule, head, budget_tokens)
    if schedule.blocked_whatever_is_free(head, offer):
        return None
    if evict_for(schedule, head, offer.needed_blocks):
        offer = make_offer(schedule, head, budget_tokens)
    return offer if schedule.fits(offer) and not schedule.blocked_whatever_is_free(head, offer) else None


def evict_for(schedule, head, needed_blocks):
    """Returns whether any was evicted."""
    memory, host = schedule.memory, schedule.replica.host
    if memory.has_room(needed_blocks, host.outgoing_blocks):
        return False
    if head.place is schedule.replica.resident:
        victims = [
            sequence for sequence in schedule.decode_batch + schedule.resident if in_order(sequence) > in_order(head)
        ]
    else:
        victims = [sequence for sequence in schedule.decode_batch + schedule.resident if sequence.rank > head.rank]
    if not memory.has_room(needed_blocks, host.outgoing_blocks + sum(victim.held_blocks for victim in victims)):
        return False
    victims.sort(key=in_order)
    while victims and not memory.has_room(needed_blocks, host.outgoing_blocks):
        schedule.evict(victims.pop())
        schedule.replica.tally["eviction by admission"] += 1
    return True
