"""Quanta, demotion and boost: how the order of service changes as requests are served."""

from typing import final

from mypy_extensions import i64

from fleetfit.engine.batching.grants import Grants
from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request


@final
class Turns:
    def __init__(self, roster: Roster, grants: Grants, boost_ns: int | None) -> None:
        self._roster = roster
        self._scheduler = roster.scheduler
        self._grants = grants
        self._boost_ns: i64 = NEVER if boost_ns is None else boost_ns

    def steps_in_same_order(self, steps: i64) -> i64:
        """With nobody queued, a new turn at the same level changes only tickets, which `review` catches up on."""
        contested = self._roster.queued() > 0
        decoders = self._roster.decoders.by_last_step
        for slot in range(decoders.size):
            request = decoders.items[slot]
            if request.quantum_left < steps and (contested or self._scheduler.demote(request.rank) != request.rank):
                steps = request.quantum_left
        return steps

    def next_boost_ns(self) -> i64:
        if self._boost_ns == NEVER or not self._roster.joinings:
            return NEVER
        return i64(self._roster.joinings[0][0]) + self._boost_ns

    def charge(self, steps: i64, tokens: i64) -> None:
        decoders = self._roster.decoders.by_last_step
        for slot in range(decoders.size):
            request = decoders.items[slot]
            request.quantum_left -= steps
            if self._scheduler.ranks_by_work_left:
                request.rank -= tokens * self._scheduler.rank_per_decode
        for slot in range(self._grants.requests.size):
            request = self._grants.requests.items[slot]
            if not request.recovering:
                request.quantum_left -= 1

    def review(self, now_ns: i64) -> None:
        if self._scheduler.ranks_by_work_left:
            self._rerank_granted(now_ns)
        else:
            self._end_spent_turns(now_ns)
        if self.next_boost_ns() <= now_ns:
            self._boost(now_ns)

    def _rerank_granted(self, now_ns: i64) -> None:
        for slot in range(self._grants.requests.size):
            request = self._grants.requests.items[slot]
            queued = request.queued_ns >= 0
            if queued:
                self._roster.take(request)
            request.rank = self._scheduler.rank(request)
            if queued:
                self._roster.enqueue(request, now_ns)

    def _end_spent_turns(self, now_ns: i64) -> None:
        spent: list[Request] = []
        decoders = self._roster.decoders.by_last_step
        for slot in range(decoders.size):
            if decoders.items[slot].quantum_left <= 0:
                spent.append(decoders.items[slot])
        for slot in range(self._grants.requests.size):
            request = self._grants.requests.items[slot]
            if request.quantum_left <= 0 and request.queued_ns >= 0:
                spent.append(request)
        if len(spent) > 1:
            spent.sort(key=lambda request: (-self._steps_into_turn(request), request.rank, request.ticket))
        for request in spent:
            steps_into_turn = self._steps_into_turn(request)
            self._restart(request, self._scheduler.demote(request.rank), now_ns)
            request.quantum_left -= steps_into_turn

    def _steps_into_turn(self, request: Request) -> i64:
        """Above 0 only after an uncontested jump that ran past the end of the request's turn."""
        return -request.quantum_left % self._scheduler.quantum(request.rank)

    def _boost(self, now_ns: i64) -> None:
        starved: dict[int, Request] = {}
        while self.next_boost_ns() <= now_ns:
            since_ns, request = self._roster.joinings.popleft()
            # A request that has since moved on, even to another replica, leaves a stale entry.
            if request.queued_ns == since_ns and request.rank > 0:
                starved[request.index] = request
        for request in sorted(starved.values(), key=lambda request: (request.rank, request.ticket)):
            self._restart(request, 0, now_ns)

    def _restart(self, request: Request, rank: i64, now_ns: i64) -> None:
        queued = request.queued_ns >= 0
        if queued:
            self._roster.take(request)
        self._roster.start_turn(request, rank)
        if queued:
            self._roster.enqueue(request, now_ns)
