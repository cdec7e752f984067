"""Rule 2 of "Planning a step", for schedulers that only reorder."""

from reference.offer import make_offer
from reference.ranks import in_order


def first_in_line(replica, resident):
    if resident:
        return min(resident, key=in_order)
    if replica.counters:
        return min(replica.waiting, key=lambda sequence: (replica.counters.of(sequence), in_order(sequence)))
    return min(replica.waiting, key=in_order)


def admit(plan):
    if plan.rule_1_preempted:
        return
    while plan.slot_is_free and plan.budget_left > 0:
        queue = plan.resident or plan.replica.waiting
        if not queue:
            return
        head = first_in_line(plan.replica, plan.resident)
        offer = make_offer(plan, head, plan.budget_left)
        if plan.blocked_whatever_is_free(head, offer) or not plan.fits(offer):
            assert head.place is plan.replica.waiting, "a resident request already has its blocks"
            return
        if any(other.ticket < head.ticket for other in queue):
            plan.replica.tally[f"overtaking under {plan.spec.scheduler}"] += 1
        if head.kv_is_elsewhere:
            plan.fetch_kv(head, offer)
        else:
            plan.admit(head, offer)
