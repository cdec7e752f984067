"""Resizing a pool, by a schedule or by target tracking."""

from reference.routers import current_figures


def size(pool):
    return len(pool.that_are("starting", "serving"))


def grow(pool, now_ns):
    if off := pool.that_are("off"):
        off[0].state = "starting"
        off[0].ready_ns = now_ns + pool.spec.scaling.cold_start_ns
        pool.tally["replica started"] += 1
    else:
        pool.that_are("draining")[0].state = "serving"
        pool.tally["draining replica serves again"] += 1


def shrink(pool):
    if starting := pool.that_are("starting"):
        pool.turn_off(starting[-1])
        pool.tally["starting replica turned off"] += 1
    else:
        replica = pool.that_are("serving")[-1]
        replica.state = "draining"
        pool.tally["busy replica drains" if replica.unfinished else "idle replica drains"] += 1


def resize(pool, replicas, now_ns):
    while size(pool) < replicas:
        grow(pool, now_ns)
    while size(pool) > replicas:
        shrink(pool)


class Scaler:
    def __init__(self, pool):
        self.pool = pool
        self.spec = pool.spec.scaling
        # (time, replicas)
        self.recommendations = [(0, pool.spec.replicas)]

    def event_times_ns(self, now_ns):
        times_ns = [time_ns for time_ns, _ in self.spec.schedule + self.spec.failures if time_ns > now_ns]
        if tracking := self.spec.tracking:
            times_ns.append(now_ns - now_ns % tracking.period_ns + tracking.period_ns)
        return times_ns + [replica.ready_ns for replica in self.pool.that_are("starting")]

    def give_orders(self, now_ns):
        for time_ns, replicas in self.spec.schedule:
            if time_ns == now_ns:
                resize(self.pool, replicas, now_ns)
        if self.spec.tracking and now_ns > 0 and now_ns % self.spec.tracking.period_ns == 0:
            self.track(now_ns)

    def track(self, now_ns):
        pool, tracking, replicas = self.pool, self.spec.tracking, size(self.pool)
        total, target = self.metric_thousandths(), tracking.target_thousandths
        is_close = 10 * abs(total - replicas * target) <= replicas * target
        wanted = replicas if is_close else (total + target - 1) // target
        wanted = min(max(wanted, tracking.min_replicas), self.spec.max_replicas)
        self.recommendations = [made for made in self.recommendations if now_ns - made[0] < tracking.cooldown_ns]
        self.recommendations.append((now_ns, wanted))
        largest = max(recommended for _, recommended in self.recommendations)
        if largest > replicas:
            resize(pool, min(largest, max(2 * replicas, 4)), now_ns)
            pool.tally[f"growth on {tracking.metric}"] += 1
            if size(pool) < largest:
                pool.tally["growth is capped"] += 1
        elif largest < replicas:
            resize(pool, largest, now_ns)
            pool.tally["tracking shrinks"] += 1
        elif wanted < replicas:
            pool.tally["cool-down holds"] += 1

    def metric_thousandths(self):
        figures = [current_figures(replica) for replica in self.pool.that_are("serving")]
        blocks = self.pool.spec.blocks * self.pool.spec.dp
        match self.spec.tracking.metric:
            case "queue":
                return 1000 * (sum(each.queue for each in figures) + len(self.pool.queue))
            case "concurrency":
                return 1000 * (sum(each.load for each in figures) + len(self.pool.queue))
            case "kv-use":
                return sum(1000 * each.used_blocks // blocks for each in figures)
        raise AssertionError(f"unknown metric {self.spec.tracking.metric}")

    def make_ready(self, now_ns):
        for replica in self.pool.that_are("starting"):
            if replica.ready_ns == now_ns:
                replica.state = "serving"

    def remove_drained(self):
        for replica in self.pool.that_are("draining"):
            if not replica.is_busy and not replica.unfinished and not replica.pinned:
                assert not replica.used_blocks, "leak"
                self.pool.turn_off(replica)
