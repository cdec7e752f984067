"""All that happens at one instant."""

from collections import Counter

from reference import failures
from reference.clients import Clients
from reference.gateway import Gateway
from reference.pool import Pool
from reference.replica import free_pinned_blocks
from reference.request import Sequence
from reference.scaling import Scaler


class Fleet:
    def __init__(self, spec, requests):
        self.spec = spec
        self.tally = Counter()
        self.pools = [Pool(pool_spec, spec.transfer, self.tally) for pool_spec in spec.pools]
        self.scalers = [Scaler(pool) for pool in self.pools if pool.spec.scaling]
        self.gateway = Gateway(spec.gateway, self.pools, self.tally)
        self.clients = Clients(self, requests)

    @property
    def replicas(self):
        """Those that can have work."""
        return [each for pool in self.pools for each in pool.replicas if each.state in ("serving", "draining")]

    def run_instant(self, now_ns):
        """The nine stages of "Ties"."""
        for pool in self.pools:
            pool.router.refresh(pool.replicas, now_ns)
        self.end_steps(now_ns)
        self.land_transfers(now_ns)
        self.scale(now_ns)
        self.clients.time_out(now_ns)
        self.clients.leave_front_end(now_ns)
        self.clients.send_retries(now_ns)
        self.clients.send_new(now_ns)
        for pool in reversed(self.pools):
            pool.route(now_ns)
        for pool in reversed(self.pools):
            for replica in pool.that_are("serving", "draining"):
                replica.try_to_start_step(now_ns)
        for scaler in self.scalers:
            scaler.remove_drained()

    def end_steps(self, now_ns):
        for pool in reversed(self.pools):
            for server in pool.that_are("serving", "draining"):
                for step in server.end_step(now_ns):
                    self.end_step(step, now_ns)

    def end_step(self, step, now_ns):
        replica = step.replica
        unanswered = [s.attempt for s in step.schedule.scheduled_tokens if not s.attempt.token_times_ns]
        ended = replica.end_step(step, now_ns)
        for attempt in unanswered:
            if attempt.token_times_ns and not attempt.aborted:
                self.gateway.note_first_token()
        for sequence in ended:
            if sequence.attempt.aborted:
                self.tally[f"given-up attempt ends in {replica.role} pool"] += 1
            elif replica.role == "prefill":
                tokens = sequence.request.prompt_tokens - 1
                self.pools[-1].join(Sequence(sequence.attempt, sequence, tokens, decoding=True), now_ns)
            else:
                self.serve(sequence.attempt, now_ns)

    def serve(self, attempt, now_ns):
        self.gateway.note_served(attempt, now_ns)
        self.clients.note_served(attempt, now_ns)
        for pool in self.pools:
            if pool.counters:
                pool.counters.charge_output(attempt.request, attempt.generated_tokens)

    def land_transfers(self, now_ns):
        due = [s for replica in self.replicas for rank in replica.ranks for s in rank.receiving if s.due_ns == now_ns]
        for sequence in sorted(due, key=lambda s: (s.request.serial, s.attempt.serial)):
            sequence.replica.land(sequence, now_ns)
            sequence.replica.unseen_landings.append(sequence)
            if self.pools[-1].replicas[sequence.replica.index].ended_a_step_at(now_ns):
                self.tally["landing ties with a step end"] += 1

    def scale(self, now_ns):
        for scaler in self.scalers:
            failures.fail_those_due(self, scaler.pool, now_ns)
        for scaler in self.scalers:
            scaler.give_orders(now_ns)
        for scaler in self.scalers:
            scaler.make_ready(now_ns)

    def give_up(self, attempt, now_ns):
        """For an attempt that the gateway has let in."""
        attempt.aborted = True
        self.gateway.backlog.remove(attempt)
        for pool in self.pools:
            for sequence in [sequence for sequence in pool.queue if sequence.attempt is attempt]:
                sequence.move(None, now_ns)
                free_pinned_blocks(sequence, now_ns)
                self.tally[f"given up in the queue of {pool.role} pool"] += 1

    def next_instant_ns(self, now_ns):
        times_ns = [time_ns for replica in self.replicas for time_ns in replica.event_times_ns()]
        times_ns += [time_ns for scaler in self.scalers for time_ns in scaler.event_times_ns(now_ns)]
        return min(times_ns + self.clients.event_times_ns(), default=None)

    def pass_time(self, duration_ns):
        self.gateway.pass_time(duration_ns)
        for pool in self.pools:
            pool.totals["paid_ns"] += duration_ns * len(pool.that_are("starting", "serving", "draining"))
