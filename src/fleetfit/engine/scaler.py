"""The comings and goings of one pool's replicas."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.pool import Pool
from fleetfit.engine.spec import ScalingSpec
from fleetfit.engine.tracking import Tracking

_OFF: Final = 0
_STARTING: Final = 1
_SERVING: Final = 2
_DRAINING: Final = 3


@final
class Scaler:
    def __init__(self, spec: ScalingSpec, pool: Pool) -> None:
        replicas = len(pool.members.serving)
        self.pool = pool
        self._spec = spec
        self._states = [_SERVING] * replicas + [_OFF] * (spec.max_replicas - replicas)
        self._ready_ns: dict[int, int] = {}
        self._draining: set[int] = set()
        # Each with the next one last.
        self._orders = list(reversed(spec.schedule))
        self._failures = list(reversed(spec.failures))
        self._tracking = None if spec.tracking is None else Tracking(spec.tracking, pool, replicas)
        # (time, replicas paid for, replicas serving) from each change on.
        self.history = [(0, replicas, replicas)]
        self.next_ns: i64 = 0

    def take_failure(self, now_ns: i64) -> i64:
        """The index of a replica that fails now, or -1."""
        while self._failures and self._failures[-1][0] <= now_ns:
            index = self._failures.pop()[1]
            if self._states[index] != _OFF:
                return index
        return -1

    def fail(self, index: i64, now_ns: i64) -> None:
        """Its requests have been seen to."""
        replace = self._spec.replaces_failed and self._states[index] != _DRAINING
        self._set(index, _OFF, now_ns)
        if replace:
            self._grow(now_ns)

    def resize(self, now_ns: i64) -> None:
        while self._orders and self._orders[-1][0] <= now_ns:
            self._resize_to(self._orders.pop()[1], now_ns)
        if self._tracking is not None and self._tracking.next_ns <= now_ns:
            self._resize_to(self._tracking.decide(self._active(), now_ns), now_ns)

    def make_ready(self, now_ns: i64) -> None:
        for index in [index for index, ready_ns in self._ready_ns.items() if ready_ns <= now_ns]:
            self._set(index, _SERVING, now_ns)
        times_ns = [NEVER if self._tracking is None else int(self._tracking.next_ns), *self._ready_ns.values()]
        self.next_ns = min(times_ns + [events[-1][0] for events in (self._orders, self._failures) if events])

    def retire_drained(self, now_ns: i64) -> None:
        if self._draining:
            for index in sorted(self._draining):
                replica = self.pool.members.at(index)
                if not replica.running and replica.roster.present == 0 and replica.pins == 0:
                    self._set(index, _OFF, now_ns)

    def _active(self) -> int:
        return len(self._ready_ns) + len(self.pool.members.serving)

    def _resize_to(self, replicas: int, now_ns: i64) -> None:
        while self._active() < replicas:
            self._grow(now_ns)
        while self._active() > replicas:
            if self._ready_ns:
                self._set(max(self._ready_ns), _OFF, now_ns)
            else:
                serving = self.pool.members.serving
                self._set(serving[len(serving) - 1], _DRAINING, now_ns)

    def _grow(self, now_ns: i64) -> None:
        if _OFF in self._states:
            self._set(self._states.index(_OFF), _STARTING, now_ns)
        else:
            self._set(min(self._draining), _SERVING, now_ns)

    def _set(self, index: int, state: int, now_ns: i64) -> None:
        paid = self.history[-1][1] + (self._states[index] == _OFF) - (state == _OFF)
        self._states[index] = state
        self._ready_ns.pop(index, None)
        self._draining.discard(index)
        if state == _OFF:
            self.pool.renew(index, now_ns)
        elif state == _STARTING:
            self._ready_ns[index] = now_ns + self._spec.cold_start_ns
        else:
            self.pool.set_serving(index, state == _SERVING)
            if state == _DRAINING:
                self._draining.add(index)
        if self.history[-1][0] == now_ns:
            self.history.pop()
        self.history.append((now_ns, paid, len(self.pool.members.serving)))
