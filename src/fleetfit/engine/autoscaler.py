"""How replicas come and go: by a schedule, by tracking a target, or by failing. docs/simulator.md states the rules."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.gateway import Gateway
from fleetfit.engine.heaps import NEVER
from fleetfit.engine.pool import ReplicaPool
from fleetfit.engine.spec import ScalingSpec, TrackingSpec

# These are the states of a replica. It is paid for in all but the first.
_OFF: Final = 0
_STARTING: Final = 1
_SERVING: Final = 2
_DRAINING: Final = 3


@final
class Autoscaler:
    """Scales those of a fleet's pools that have a `ScalingSpec`."""

    def __init__(self, pools: list[ReplicaPool], gateway: Gateway) -> None:
        self._gateway: Final = gateway
        self._scalers: Final = [_PoolScaler(pool.spec.scaling, pool) for pool in pools if pool.spec.scaling is not None]
        self.next_event_ns: i64 = 0

    def run(self, now_ns: i64) -> None:
        """Lets replicas fail, then resizes the pools, and lets the replicas that have started up begin to serve."""
        for scaler in self._scalers:
            while (index := scaler.pop_failure(now_ns)) >= 0:
                self._gateway.restart_requests_on(scaler.pool.endpoints.first_index + index, now_ns)
                scaler.fail(index, now_ns)
        for scaler in self._scalers:
            scaler.resize(now_ns)
            scaler.finish_starting(now_ns)
        self.next_event_ns = min([scaler.next_event_ns() for scaler in self._scalers])

    def retire_drained(self, now_ns: i64) -> None:
        for scaler in self._scalers:
            scaler.retire_drained(now_ns)


@final
class _PoolScaler:
    def __init__(self, spec: ScalingSpec, pool: ReplicaPool) -> None:
        replicas = pool.spec.replicas
        self.pool: Final = pool
        self._spec: Final = spec
        self._states = [_SERVING] * replicas + [_OFF] * (spec.max_replicas - replicas)
        # This says when each replica that is starting will be ready.
        self._ready_ns: Final[dict[int, int]] = {}
        self._draining: Final[set[int]] = set()
        # Both of these have the next event last.
        self._schedule = list(reversed(spec.schedule))
        self._failures = list(reversed(spec.failures))
        self._tracking = None if spec.tracking is None else _TargetTracking(spec.tracking, pool)

    def next_event_ns(self) -> int:
        times_ns = [NEVER if self._tracking is None else int(self._tracking.next_ns), *self._ready_ns.values()]
        return min(times_ns + [events[-1][0] for events in (self._schedule, self._failures) if events])

    def pop_failure(self, now_ns: i64) -> i64:
        """Returns the index of a replica that fails now, or -1."""
        while self._failures and self._failures[-1][0] <= now_ns:
            index = self._failures.pop()[1]
            if self._states[index] != _OFF:
                return index
        return -1

    def fail(self, index: i64, now_ns: i64) -> None:
        """Turns off a replica whose requests have been restarted elsewhere, and starts another if that is asked for."""
        is_replaced = self._spec.replaces_failed and self._states[index] != _DRAINING
        self._set_state(index, _OFF, now_ns)
        if is_replaced:
            self._add_replica(now_ns)

    def resize(self, now_ns: i64) -> None:
        while self._schedule and self._schedule[-1][0] <= now_ns:
            self._resize_to(self._schedule.pop()[1], now_ns)
        if self._tracking is not None and self._tracking.next_ns <= now_ns:
            self._resize_to(self._tracking.decide(self._num_active(), now_ns), now_ns)

    def finish_starting(self, now_ns: i64) -> None:
        for index in [index for index, ready_ns in self._ready_ns.items() if ready_ns <= now_ns]:
            self._set_state(index, _SERVING, now_ns)

    def retire_drained(self, now_ns: i64) -> None:
        if self._draining:
            for index in sorted(self._draining):
                replica = self.pool.endpoints.at(index)
                has_pinned_kv = any(rank.scheduler.kv_cache.num_pinned_requests > 0 for rank in replica.ranks())
                if not (replica.is_busy or replica.num_requests() > 0 or has_pinned_kv):
                    self._set_state(index, _OFF, now_ns)

    def _num_active(self) -> int:
        """Returns how many replicas are starting or serving."""
        return len(self._ready_ns) + len(self.pool.endpoints.serving)

    def _resize_to(self, replicas: int, now_ns: i64) -> None:
        while self._num_active() < replicas:
            self._add_replica(now_ns)
        while self._num_active() > replicas:
            if self._ready_ns:
                self._set_state(max(self._ready_ns), _OFF, now_ns)
            else:
                serving = self.pool.endpoints.serving
                self._set_state(serving[len(serving) - 1], _DRAINING, now_ns)

    def _add_replica(self, now_ns: i64) -> None:
        if _OFF in self._states:
            self._set_state(self._states.index(_OFF), _STARTING, now_ns)
        else:
            self._set_state(min(self._draining), _SERVING, now_ns)

    def _set_state(self, index: int, state: int, now_ns: i64) -> None:
        history = self.pool.replica_counts
        paid = history[-1][1] + (self._states[index] == _OFF) - (state == _OFF)
        self._states[index] = state
        self._ready_ns.pop(index, None)
        self._draining.discard(index)
        if state == _OFF:
            self.pool.turn_off(index, now_ns)
        elif state == _STARTING:
            self._ready_ns[index] = now_ns + self._spec.cold_start_ns
        else:
            self.pool.set_serving(index, state == _SERVING)
            if state == _DRAINING:
                self._draining.add(index)
        if history[-1][0] == now_ns:
            history.pop()
        history.append((now_ns, paid, len(self.pool.endpoints.serving)))


@final
class _TargetTracking:
    """Holds a metric at its target, as Kubernetes' horizontal autoscaler does with no `behavior` set."""

    def __init__(self, spec: TrackingSpec, pool: ReplicaPool) -> None:
        self._spec: Final = spec
        self._pool: Final = pool
        self.next_ns: i64 = spec.period_ns
        # This has (when, replicas) for each recommendation within the cool-down.
        self._recommended = [(0, pool.spec.replicas)]

    def decide(self, replicas: int, now_ns: i64) -> int:
        """Returns how many replicas should be starting or serving, given that this many are."""
        spec = self._spec
        self.next_ns += spec.period_ns
        total, on_target = self._total_thousandths(now_ns), replicas * spec.target_thousandths
        # Kubernetes ignores a deviation of up to a tenth, and grows to no more than double or to four replicas.
        wanted = replicas if 10 * abs(total - on_target) <= on_target else -(-total // spec.target_thousandths)
        wanted = min(max(wanted, spec.min_replicas), self._pool.spec.most_replicas)
        self._recommended = [entry for entry in self._recommended if int(now_ns) - entry[0] < spec.cooldown_ns]
        self._recommended.append((now_ns, wanted))
        return min(max([entry[1] for entry in self._recommended]), max(2 * replicas, 4))

    def _total_thousandths(self, now_ns: i64) -> int:
        endpoints, metric = self._pool.endpoints, self._spec.metric
        blocks: i64 = self._pool.spec.blocks * self._pool.spec.dp
        total: i64 = 0 if metric == "kv-use" else 1000 * self._pool.queue.size
        for index in endpoints.serving:
            replica = endpoints.at(index)
            if metric == "kv-use":
                total += 1000 * replica.used_blocks(now_ns) // blocks
            else:
                total += 1000 * (replica.load if metric == "concurrency" else replica.num_unadmitted())
        return total
