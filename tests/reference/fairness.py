"""The virtual token counter, of a replica or of a shared queue."""

from collections import Counter


class TokenCounters:
    def __init__(self, token_prices, tally):
        self.token_prices = token_prices
        self.tally = tally
        self.by_tenant = Counter()
        self.last_charged_tenant = None

    def of(self, sequence):
        return self.by_tenant[sequence.request.tenant]

    def lift(self, request, waiting):
        """Called just before the request joins `waiting`."""
        tenants = {sequence.request.tenant for sequence in waiting}
        if request.tenant in tenants:
            return
        floor = min(self.by_tenant[tenant] for tenant in tenants or {self.last_charged_tenant})
        if floor > self.by_tenant[request.tenant]:
            self.by_tenant[request.tenant] = floor
            self.tally["counter lifted"] += 1

    def charge_prompt(self, request):
        self.by_tenant[request.tenant] += request.prompt_tokens * self.token_prices[request.tenant]
        self.last_charged_tenant = request.tenant

    def charge_output(self, request, tokens):
        self.by_tenant[request.tenant] += 2 * tokens * self.token_prices[request.tenant]
