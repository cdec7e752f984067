"""The clock."""

from collections import Counter
from dataclasses import dataclass

from reference.columns import POOL_TOTALS
from reference.fleet import Fleet
from reference.invariants import check_drained, check_fleet, check_requests
from reference.request import Request, Row

# A livelock should fail a test rather than hang it.
MAX_INSTANTS = 1_000_000


@dataclass
class Result:
    # Those that were sent, in the order first sent.
    requests: list[Request]
    busy_ns: tuple[int, ...]
    paid_ns: tuple[int, ...]
    swapped_out_tokens: tuple[int, ...]
    swapped_in_tokens: tuple[int, ...]
    # How often notable things happened, so that tests can tell what their cases exercise.
    tally: Counter


def simulate(spec, rows):
    """Runs `Row`s, or tuples of their first fields, sorted by arrival."""
    requests = [Request(input_row, *Row(*row)) for input_row, row in enumerate(rows)]
    fleet = Fleet(spec, requests)
    end_ns = run_until_clients_are_done(fleet)
    check_requests(fleet, requests, end_ns)

    for replica in fleet.replicas:
        replica.cut_short(end_ns)
        if replica.is_busy:
            fleet.tally["run ends during a step"] += 1
    totals = {name: tuple(pool.totals[name] for pool in fleet.pools) for name in POOL_TOTALS}
    result = Result(fleet.clients.sent, tally=fleet.tally.copy(), **totals)

    # The result is settled. Attempts that were given up run out only to show that they leak nothing.
    fleet.scalers = []
    while (end_ns := fleet.next_instant_ns(end_ns)) is not None:
        fleet.run_instant(end_ns)
    check_drained(fleet)
    return result


def run_until_clients_are_done(fleet):
    now_ns = 0
    for _ in range(MAX_INSTANTS):
        fleet.run_instant(now_ns)
        check_fleet(fleet, now_ns)
        if fleet.clients.are_done:
            return now_ns
        next_ns = fleet.next_instant_ns(now_ns)
        assert next_ns is not None, "deadlock"
        assert next_ns > now_ns, "time must advance"
        fleet.pass_time(next_ns - now_ns)
        now_ns = next_ns
    raise AssertionError("livelock")
