"""The prefix cache's second tier. Without a HostCacheSpec it keeps nothing."""

from reference.names import hit_names


class HostCache:
    def __init__(self, pool_spec, tally):
        self.spec = pool_spec.host_cache
        self.block_size = pool_spec.block_size
        self.tally = tally
        # Only the keys matter: a list, front first.
        self.names = {}

    def store(self, names):
        if self.spec is None:
            return
        for name in names:
            self.names.pop(name, None)
            self.names[name] = None
        while len(self.names) > self.spec.blocks:
            del self.names[next(iter(self.names))]
            self.tally["host cache cut"] += 1

    def hit_tokens(self, sequence):
        return len(hit_names(sequence.request, sequence.known_tokens, self.block_size, self.names)) * self.block_size
