"""Where each request's time went, beyond what its record says."""

from array import array
from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.request import Request

# Spans of time in nanoseconds. All are zero for a request that ran from its first step to its last on one replica.
DELAY_COLUMNS: Final = ("prefill_paused", "before_transfer", "transfer", "before_decode", "decode_paused", "first_step")


@final
class Started:
    """A request that has had a step, and has not ended."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prefill_ns: i64 = 0
        # The start of the step that emits its first token, where that is not the last step of its prefill.
        self.resumed_ns: i64 = -1
        self.interrupted_before_decode_ns: i64 = 0


@final
class Phases:
    def __init__(self) -> None:
        self._started: dict[int, Started] = {}
        self._ended_preemptions: i64 = 0
        # Only requests with any delay have a row. Single precision halves the memory of a long run.
        self.rows = array("i")
        self.delays_ns = array("f")

    def note_step(self, request: Request, start_ns: i64, end_ns: i64) -> None:
        """The request had a grant in this step, whose tokens are yet to be handed out."""
        if request.first_token_ns >= 0 or request.abandoned:
            return
        started = self._started.get(request.index)
        if started is None or started.request is not request:
            self._forget(request.index)
            started = self._started[request.index] = Started(request)
        if not request.prefilled:
            started.prefill_ns += end_ns - start_ns
        elif started.resumed_ns < 0:
            started.resumed_ns = start_ns
        else:
            return
        started.interrupted_before_decode_ns = request.interrupted_ns

    def under_way(self) -> i64:
        return len(self._started)

    def preemptions(self) -> i64:
        """So far, in the whole fleet. It takes time in proportion to the requests under way."""
        total = self._ended_preemptions
        for started in self._started.values():
            total += started.request.preemptions
        return total

    def end(self, request: Request) -> None:
        started = self._forget(request.index)
        if started is None or started.request is not request:
            return
        prefill_paused_ns = request.prefilled_ns - request.started_ns - started.prefill_ns
        decode_paused_ns = request.interrupted_ns - started.interrupted_before_decode_ns
        if prefill_paused_ns == 0 and decode_paused_ns == 0 and started.resumed_ns < 0:
            return
        sent_ns = max(request.transfer_ns, request.prefilled_ns)
        landed_ns = max(request.landed_ns, sent_ns)
        resumed_ns = max(started.resumed_ns, landed_ns)
        self.rows.append(request.index)
        self._add(prefill_paused_ns)
        self._add(sent_ns - request.prefilled_ns)
        self._add(landed_ns - sent_ns)
        self._add(resumed_ns - landed_ns)
        self._add(decode_paused_ns)
        self._add(request.first_token_ns - resumed_ns)

    def _forget(self, index: i64) -> Started | None:
        """Each attempt at a request is an object of its own, with the same index."""
        started = self._started.pop(index, None)
        if started is not None:
            self._ended_preemptions += started.request.preemptions
        return started

    def _add(self, delay_ns: i64) -> None:
        self.delays_ns.append(float(delay_ns))
