"""Rule 2 of "Planning a step", for schedulers that only reorder."""

from reference.offer import make_offer
from reference.ranks import in_order


def first_in_line(replica, resident):
    if resident:
        return min(resident, key=in_order)
    if replica.counters:
        return min(replica.waiting, key=lambda sequence: (replica.counters.of(sequence), in_order(sequence)))
    return min(replica.waiting, key=in_order)


def admit(schedule):
    if schedule.rule_1_preempted:
        return
    while schedule.slot_is_free and schedule.budget_left > 0:
        queue = schedule.resident or schedule.replica.waiting
        if not queue:
            return
        head = first_in_line(schedule.replica, schedule.resident)
        offer = make_offer(schedule, head, schedule.budget_left)
        if schedule.blocked_whatever_is_free(head, offer) or not schedule.fits(offer):
            assert head.place is schedule.replica.waiting, "a resident request already has its blocks"
            return
        if any(other.arrival_order < head.arrival_order for other in queue):
            schedule.replica.tally[f"overtaking under {schedule.spec.scheduler}"] += 1
        if head.kv_is_elsewhere:
            schedule.fetch_kv(head, offer)
        else:
            schedule.admit(head, offer)
