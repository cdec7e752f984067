"""When requests arrive, in a trace with calls."""


class Sessions:
    def __init__(self, spec, requests, tally):
        self.spec = spec
        self.tally = tally
        by_name = {}
        for request in requests:
            by_name.setdefault(request.session or request.input_row, []).append(request)
        # Rows are in order of arrival, so these are in order of start time and then of first row.
        self.sessions = list(by_name.values())
        self.number_of = {request: number for number, session in enumerate(self.sessions) for request in session}
        self.started = 0
        # When the next sessions start: at their own times, or as users are free.
        if spec.users is None:
            self.starts_ns = [session[0].arrival_ns for session in self.sessions]
        else:
            self.starts_ns = [user * spec.ramp_ns // spec.users for user in range(spec.users)]
        # Unsent calls whose arrival time is known.
        self.released = []

    def next_start_ns(self):
        if self.started == len(self.sessions) or not self.starts_ns:
            return None
        start_ns, until_ns = min(self.starts_ns), self.spec.send_until_ns
        return None if self.spec.users is not None and until_ns is not None and start_ns >= until_ns else start_ns

    def parents(self, request):
        return [other for other in self.sessions[self.number_of[request]] if other.call.number in request.call.parents]

    def release(self, request, now_ns):
        request.arrival_ns = now_ns + request.call.think_ns
        self.released.append(request)

    def take_next(self, now_ns, has_place):
        """The request to send now, if any."""
        while self.next_start_ns() == now_ns:
            self.starts_ns.remove(now_ns)
            for request in self.sessions[self.started]:
                if not self.parents(request):
                    self.release(request, now_ns)
            self.started += 1
        due = [request for request in self.released if request.arrival_ns <= now_ns]
        if not due or not has_place:
            return None
        request = min(due, key=lambda call: (call.arrival_ns, self.number_of[call], call.call.number))
        self.released.remove(request)
        return request

    def note_end(self, request, now_ns):
        session = self.sessions[self.number_of[request]]
        for child in session:
            parents = self.parents(child)
            if request in parents and all(parent.status for parent in parents):
                self.release(child, now_ns)
                self.tally["call joins several parents" if len(parents) > 1 else "call follows its parent"] += 1
                if not request.served:
                    self.tally["session goes on after a rejection"] += 1
        if self.spec.users is not None and all(call.status for call in session):
            self.starts_ns.append(now_ns)
            if self.started < len(self.sessions):
                self.tally["user stops" if self.next_start_ns() is None else "user starts another session"] += 1

    def event_times_ns(self, has_place):
        times_ns = [request.arrival_ns for request in self.released if has_place]
        return times_ns if self.next_start_ns() is None else [*times_ns, self.next_start_ns()]
