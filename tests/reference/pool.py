"""Replicas behind a queue and a router."""

from collections import Counter

from reference.fairness import TokenCounters
from reference.ranks import first_rank
from reference.routers import Router, is_open
from reference.server import PipelinedServer, Server


class Pool:
    def __init__(self, spec, link, tally):
        self.spec = spec
        self.role = spec.role
        self.link = link
        self.tally = tally
        self.totals = Counter()
        indexes = range(spec.scaling.max_replicas if spec.scaling else spec.replicas)
        self.new_replica = PipelinedServer if spec.pp > 1 else Server
        self.replicas = [
            self.new_replica(self, index, "serving" if index < spec.replicas else "off") for index in indexes
        ]
        self.router = Router(spec, spec.role, tally)
        # In order of joining.
        self.queue = []
        self.is_shared = spec.router == "shared-queue"
        self.counters = TokenCounters(spec.token_prices, tally) if self.is_shared and spec.scheduler == "fair" else None

    def that_are(self, *states):
        return [replica for replica in self.replicas if replica.state in states]

    def turn_off(self, replica):
        """All that the next replica at this index inherits are the links."""
        successor = self.replicas[replica.index] = self.new_replica(self, replica.index, "off")
        for old, new in zip(replica.ranks, successor.ranks, strict=True):
            new.link_free_ns = old.link_free_ns

    def join(self, sequence, now_ns):
        if self.counters:
            self.counters.lift(sequence.request, self.queue)
        sequence.move(self.queue, now_ns)

    def route(self, now_ns):
        while self.queue:
            replicas = self.that_are("serving")
            if not replicas:
                self.tally["no replica serves"] += 1
            if self.is_shared:
                replicas = [replica for replica in replicas if is_open(replica)]
            if not replicas:
                return
            sequence = self.first_in_queue()
            if sequence is not self.queue[0]:
                self.tally[f"overtaking in a {'fair' if self.counters else 'shared'} queue"] += 1
            if self.counters:
                self.counters.charge_prompt(sequence.request)
            self.router.pick(sequence.request, replicas).accept(sequence, now_ns)

    def first_in_queue(self):
        # Of equals, min() takes the first to have joined.
        if self.counters:
            return min(self.queue, key=self.counters.of)
        if self.is_shared:
            return min(self.queue, key=lambda sequence: first_rank(self.spec, self.role, sequence))
        return self.queue[0]
