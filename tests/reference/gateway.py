"""Admission control. Without a GatewaySpec it lets everything in."""

from collections import Counter

from reference.names import assumed_hit_tokens
from reference.step_time import PS_PER_NS


def serving_count(pool):
    return max(1, len(pool.that_are("serving")))


class Gateway:
    def __init__(self, spec, pools, tally):
        self.spec = spec
        self.pools = pools
        self.tally = tally
        # Attempts.
        self.backlog = []
        # The `t`, `T` and `N` of the predicted TTFT.
        self.unanswered_ns = 0
        self.decayed_ns = 0
        self.decayed_count = 0
        self.bucket_full_ns = Counter()

    @property
    def unanswered(self):
        return [attempt for attempt in self.backlog if not attempt.token_times_ns]

    def pass_time(self, duration_ns):
        if self.spec and self.unanswered:
            self.unanswered_ns += duration_ns

    def note_first_token(self):
        self.decayed_ns += self.unanswered_ns - self.decayed_ns // 64
        self.decayed_count += 1024 - self.decayed_count // 64
        self.unanswered_ns = 0

    def reason_to_reject(self, request, now_ns):
        if self.spec is None:
            return ""
        shares = self.spec.shares_thousandths
        if reason := self.limit_exceeded(request, shares[min(max(request.priority, 0), len(shares) - 1)]):
            if not self.limit_exceeded(request, 1000):
                self.tally["shed by priority"] += 1
            return reason
        if self.spec.earn_token_ps:
            is_full = self.bucket_full_ns[request.tenant] <= now_ns
            ahead_ns = self.full_after_spending_ns(request, request.prompt_tokens, now_ns) - now_ns
            if not is_full and ahead_ns > self.spec.burst_ns:
                return "rate-limited"
        return ""

    def limit_exceeded(self, request, share_thousandths):
        spec = self.spec
        unanswered_tokens = sum(attempt.request.prompt_tokens for attempt in self.unanswered)
        for amount, limit, pool in (
            (len(self.backlog), spec.max_requests, self.pools[-1]),
            (unanswered_tokens, spec.max_unanswered_tokens, self.pools[0]),
        ):
            if limit is not None and 1000 * amount >= limit * serving_count(pool) * share_thousandths:
                return "queue-full"
        if spec.max_ttft_ns is None or 1000 * self.predicted_ttft_ns(request) <= spec.max_ttft_ns * share_thousandths:
            return ""
        return "predicted-late"

    def predicted_ttft_ns(self, request):
        pool, replicas = self.pools[0], serving_count(self.pools[0]) * self.pools[0].spec.dp
        hits = [
            rank.memory.prompt_hit_tokens(request) for replica in pool.that_are("serving") for rank in replica.ranks
        ]
        hit_tokens = max([assumed_hit_tokens(pool.spec, request), *hits])
        own_ns = self.spec.prompt_token_ps * (request.prompt_tokens - hit_tokens) // PS_PER_NS
        gap_ns = 1024 * self.decayed_ns // self.decayed_count if self.decayed_count else own_ns // replicas
        return own_ns + max(0, len(self.unanswered) - replicas + 1) * gap_ns

    def let_in(self, attempt, now_ns):
        self.backlog.append(attempt)
        self.spend(attempt.request, attempt.request.prompt_tokens, now_ns)

    def note_served(self, attempt, now_ns):
        self.backlog.remove(attempt)
        self.spend(attempt.request, attempt.generated_tokens, now_ns)

    def spend(self, request, tokens, now_ns):
        if self.spec and self.spec.earn_token_ps:
            self.bucket_full_ns[request.tenant] = self.full_after_spending_ns(request, tokens, now_ns)

    def full_after_spending_ns(self, request, tokens, now_ns):
        earn_ns = tokens * self.spec.earn_token_ps[request.tenant] // PS_PER_NS
        return max(self.bucket_full_ns[request.tenant], now_ns) + earn_ns
