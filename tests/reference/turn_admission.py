"""Rule 2 of "Taking turns". The decoders kept from the previous step are `plan.standing`."""

from reference.offer import make_offer
from reference.ranks import in_order


def admit(plan):
    replica = plan.replica
    waiting_was_blocked = False
    while True:
        barred = waiting_was_blocked or plan.evicted
        queued = plan.resident + ([] if barred else replica.waiting)
        if not queued:
            return
        head = min(queued, key=in_order)

        if plan.slot_is_free:
            budget_tokens = plan.budget_left
        elif plan.standing and in_order(head) < in_order(max(plan.standing, key=in_order)):
            budget_tokens = plan.budget_left + plan.standing_budget_tokens
        else:
            return
        if budget_tokens == 0:
            return

        offer = offer_with_room(plan, head, budget_tokens)
        if offer is None:
            if head.place is replica.resident:
                replica.tally["resident request blocked"] += 1
                return
            waiting_was_blocked = True
            continue

        if head.kv_is_elsewhere:
            plan.fetch_kv(head, offer)
            continue
        if not plan.slot_is_free:
            displace_last(plan)
        plan.admit(head, offer)
        if offer.cut_short:
            return


def displace_last(plan):
    last = max(plan.standing, key=in_order)
    plan.withdraw_grant(last)
    last.move(plan.replica.resident, plan.now_ns)
    plan.replica.tally[f"displacement under {plan.spec.scheduler}"] += 1


def offer_with_room(plan, head, budget_tokens):
    """Evicts what the rules allow. Returns None if the request is blocked."""
    offer = make_offer(plan, head, budget_tokens)
    if plan.blocked_whatever_is_free(head, offer):
        return None
    if evict_for(plan, head, offer.needed_blocks):
        offer = make_offer(plan, head, budget_tokens)
    return offer if plan.fits(offer) and not plan.blocked_whatever_is_free(head, offer) else None


def evict_for(plan, head, needed_blocks):
    """Returns whether any was evicted."""
    memory, host = plan.memory, plan.replica.host
    if memory.has_room(needed_blocks, host.outgoing_blocks):
        return False
    if head.place is plan.replica.resident:
        victims = [sequence for sequence in plan.standing + plan.resident if in_order(sequence) > in_order(head)]
    else:
        victims = [sequence for sequence in plan.standing + plan.resident if sequence.rank > head.rank]
    if not memory.has_room(needed_blocks, host.outgoing_blocks + sum(victim.held_blocks for victim in victims)):
        return False
    victims.sort(key=in_order)
    while victims and not memory.has_room(needed_blocks, host.outgoing_blocks):
        plan.evict(victims.pop())
        plan.replica.tally["eviction by admission"] += 1
    return True
