"""The attempt that each request is on: when its client gives up, and when it tries again."""

from collections import deque
from typing import final

from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.kv.transfers import MAX_TIME_NS
from fleetfit.engine.request import Request
from fleetfit.engine.spec import RetrySpec


@final
class Attempts:
    def __init__(self, spec: RetrySpec) -> None:
        self._timeout_ns: i64 = spec.timeout_ns or 0
        self._retries: i64 = spec.retries
        self._backoff_ns = spec.backoff_ns
        # By index, each attempt that a client is waiting for.
        self.live: dict[int, Request] = {}
        # (deadline, index, attempt) in order of sending, which is that of the deadlines.
        self._deadlines: deque[tuple[int, int, int]] = deque()
        self._by_retry_ns = RequestHeap()

    def begin(self, request: Request, now_ns: i64) -> None:
        request.may_repeat = True
        self.live[request.index] = request
        if self._timeout_ns > 0:
            self._deadlines.append((now_ns + self._timeout_ns, request.index, request.attempts))

    def end(self, request: Request) -> None:
        del self.live[request.index]

    def retry(self, request: Request, now_ns: i64) -> bool:
        """This attempt has failed. False if it was the last."""
        if request.attempts > self._retries:
            return False
        again = request.afresh()
        again.attempts += 1
        wait_ns = min(self._backoff_ns << int(request.attempts - 1), MAX_TIME_NS)
        self._by_retry_ns.push(again, now_ns + wait_ns, again.index)
        return True

    def next_retry_ns(self) -> i64:
        return self._by_retry_ns.head_key() if self._by_retry_ns.size > 0 else i64(NEVER)

    def take_retry(self) -> Request:
        return self._by_retry_ns.pop()

    def next_timeout_ns(self) -> i64:
        while self._deadlines:
            deadline_ns, index, attempt = self._deadlines[0]
            if index in self.live and self.live[index].attempts == attempt:
                return deadline_ns
            self._deadlines.popleft()
        return NEVER

    def take_timed_out(self) -> Request:
        return self.live[self._deadlines.popleft()[1]]
