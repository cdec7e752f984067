"""KV memory: its blocks, the prefixes that they keep, and copies between replicas."""
