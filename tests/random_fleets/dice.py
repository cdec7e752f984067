"""A random generator that knows the sizes of its case."""

from random import Random

PS_PER_NS = 1000
CLASSES = 3
TENANTS = 3


class Dice(Random):
    def __init__(self, seed):
        super().__init__(seed)
        # Every duration is a few ticks. On the grid they are whole ticks, so events tie exactly.
        self.tick_ns = self.choice((1, 3, 1000, 1_000_000, 10_000_000))
        self.tick_ps = self.tick_ns * PS_PER_NS
        self.on_grid = self.chance(0.45)
        self.max_prompt_tokens = self.choice((2, 8, 30, 30, 100))
        self.max_output_tokens = self.choice((2, 6, 6, 20, 20, 60, 200))
        self.longest_tokens = self.max_prompt_tokens + self.max_output_tokens
        # About how long a request takes.
        self.request_ticks = 3 * self.max_output_tokens + 6
        self.shares_prefixes = self.chance(0.55)
        # Some cases have few of the optional features, and some have most.
        self.richness = self.choice((0.2, 1, 1, 1, 2))

    def chance(self, probability):
        return self.random() < probability

    def feature(self, probability):
        return self.chance(probability * self.richness)

    def time_ns(self, most_ticks, least_ticks=1):
        if self.on_grid:
            return self.randint(least_ticks, most_ticks) * self.tick_ns
        return self.randint(least_ticks * self.tick_ns, most_ticks * self.tick_ns)

    def token_ps(self, most_ticks_a_prompt):
        if self.on_grid:
            return self.tick_ps
        return self.randint(1, most_ticks_a_prompt * self.tick_ps // self.max_prompt_tokens)
