"""When requests arrive, in a trace whose rows do not wait for one another."""


class Arrivals:
    def __init__(self, spec, requests, tally):
        self.spec = spec
        self.tally = tally
        self.unsent = list(requests)

    def take_next(self, now_ns, has_place):
        """The request to send now, if any."""
        if self.unsent and self.spec.send_until_ns is not None and now_ns >= self.spec.send_until_ns:
            self.tally["clients stop sending"] += 1
            self.unsent = []
        if not self.unsent or not has_place:
            return None
        if self.spec.closed_loop:
            self.unsent[0].arrival_ns = now_ns
        return self.unsent.pop(0) if self.unsent[0].arrival_ns <= now_ns else None

    def note_end(self, request, now_ns):
        """No request waits for another."""

    def event_times_ns(self, has_place):
        until_ns = self.spec.send_until_ns
        times_ns = [request.arrival_ns for request in self.unsent[:1] if has_place]
        return [time_ns for time_ns in times_ns if until_ns is None or time_ns < until_ns]
