"""Sending, the front end, timeouts and retries."""

from collections import Counter
from itertools import count

from reference.arrivals import Arrivals
from reference.request import Attempt, Sequence
from reference.sessions import Sessions
from reference.step_time import PS_PER_NS


class Clients:
    def __init__(self, fleet, requests):
        self.fleet = fleet
        self.spec = fleet.spec
        self.tally = fleet.tally
        has_calls = any(request.call for request in requests)
        self.source = (Sessions if has_calls else Arrivals)(fleet.spec, requests, fleet.tally)
        # Requests, both in the order first sent.
        self.sent = []
        self.in_flight = []
        # Attempts.
        self.front_end = []
        self.attempt_serials = count()
        # For `program-las`.
        self.attained_ns_of_session = Counter()

    @property
    def has_place(self):
        return len(self.in_flight) < self.spec.max_in_flight

    @property
    def are_done(self):
        return not self.in_flight and not self.source.event_times_ns(self.has_place)

    def event_times_ns(self):
        times_ns = [attempt.leaves_front_end_ns for attempt in self.front_end]
        times_ns += [r.attempt.timeout_ns if r.retry_ns is None else r.retry_ns for r in self.in_flight]
        return [time_ns for time_ns in times_ns if time_ns is not None] + self.source.event_times_ns(self.has_place)

    def time_out(self, now_ns):
        due = [r.attempt for r in self.in_flight if r.retry_ns is None and r.attempt.timeout_ns == now_ns]
        for attempt in sorted(due, key=lambda attempt: attempt.serial):
            if attempt in self.front_end:
                self.front_end.remove(attempt)
                self.tally["timeout in the front end"] += 1
            else:
                self.fleet.give_up(attempt, now_ns)
            self.retry_or_end(attempt.request, "timed-out", now_ns)

    def leave_front_end(self, now_ns):
        due = [attempt for attempt in self.front_end if attempt.leaves_front_end_ns == now_ns]
        for attempt in sorted(due, key=lambda attempt: attempt.request.serial):
            if attempt is not self.front_end[0]:
                self.tally["overtaking in the front end"] += 1
            self.front_end.remove(attempt)
            if reason := self.fleet.gateway.reason_to_reject(attempt.request, now_ns):
                self.retry_or_end(attempt.request, reason, now_ns)
            else:
                self.fleet.gateway.let_in(attempt, now_ns)
                self.fleet.pools[0].join(Sequence(attempt), now_ns)

    def send_retries(self, now_ns):
        for request in [request for request in self.in_flight if request.retry_ns == now_ns]:
            request.retry_ns = None
            self.send_attempt(request, now_ns)

    def send_new(self, now_ns):
        while request := self.source.take_next(now_ns, self.has_place):
            if request.arrival_ns < now_ns:
                self.tally["wait at the client"] += 1
            elif not self.spec.closed_loop and any(replica.ended_a_step_at(now_ns) for replica in self.fleet.replicas):
                self.tally["arrival ties with a step end"] += 1
            request.serial = len(self.sent)
            request.attained_ns = self.attained_ns_of_session[request.session]
            self.sent.append(request)
            self.in_flight.append(request)
            if self.is_too_long(request):
                request.attempts = 1
                self.end(request, "rejected", "too-long", now_ns)
                continue
            room_tokens = self.spec.pools[-1].max_model_len - request.prompt_tokens
            request.truncated = request.output_tokens > room_tokens
            request.output_tokens = min(request.output_tokens, room_tokens)
            self.send_attempt(request, now_ns)

    def is_too_long(self, request):
        if any(request.prompt_tokens >= pool.max_model_len for pool in self.spec.pools):
            return True
        last = self.spec.pools[-1]
        return not last.truncate_output and request.prompt_tokens + request.output_tokens > last.max_model_len

    def send_attempt(self, request, now_ns):
        link, timeout_ns = self.spec.front_end, self.spec.retry.timeout_ns
        request.attempts += 1
        request.attempt = Attempt(
            request,
            next(self.attempt_serials),
            timeout_ns=None if timeout_ns is None else now_ns + timeout_ns,
            leaves_front_end_ns=now_ns + link.latency_ns + request.prompt_tokens * link.token_ps // PS_PER_NS,
        )
        self.front_end.append(request.attempt)
        # A delay of 0 is over already.
        self.leave_front_end(now_ns)

    def retry_or_end(self, request, reason, now_ns):
        if request.attempts > self.spec.retry.retries:
            self.end(request, "rejected", reason, now_ns)
        else:
            request.retry_ns = now_ns + self.spec.retry.backoff_ns * 2 ** (request.attempts - 1)

    def note_served(self, attempt, now_ns):
        request = attempt.request
        assert attempt is request.attempt
        attempt.end_ns = now_ns
        if request.session:
            attained_ns = request.attained_ns + now_ns - attempt.started_ns
            by_session = self.attained_ns_of_session
            by_session[request.session] = max(by_session[request.session], attained_ns)
        if request.attempts > 1:
            self.tally["retry is served"] += 1
        self.end(request, "truncated" if request.truncated else "completed", "", now_ns)

    def end(self, request, status, reason, now_ns):
        assert request.status is None, "a request ends twice"
        request.status, request.reason, request.over_ns = status, reason, now_ns
        self.in_flight.remove(request)
        self.source.note_end(request, now_ns)
