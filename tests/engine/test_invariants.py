"""What must hold of the engine itself, whatever the reference says."""

import numpy as np
import pytest
from random_fleets import random_case

from engine.simulators import as_trace
from fleetfit.simulation.run import Run, run_trace

COLUMNS = ("status", "replica", "arrival_ns", "started_ns", "first_token_ns", "end_ns", "preemptions", "max_gap_ns")


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_a_run_in_tiny_pieces_is_the_same_and_frees_everything(first_seed):
    for seed in range(first_seed, first_seed + 50):
        spec, requests = random_case(seed)
        trace = as_trace(requests)
        whole = run_trace(spec, trace)
        run = Run(spec, np.zeros(1, np.int64), chunk_requests=2, instants_per_call=3)
        clocks_ns = [run.engine.now_ns for steps in (run.feed(trace), run.drain()) for _ in steps]
        pieces = run.log()
        assert all(getattr(pieces, name).tolist() == getattr(whole, name).tolist() for name in COLUMNS), seed
        assert clocks_ns == sorted(clocks_ns), seed
        assert (run.engine.clients.in_flight, run.ended) == (0, len(pieces)), seed
        # An attempt that was given up leaves its gaps behind, and may still be running at the end.
        if spec.retry.timeout_ns is None and not any(pool.scaling and pool.scaling.failures for pool in spec.pools):
            ranks = [rank for pool in run.engine.pools for replica in pool.own_replicas() for rank in replica.ranks()]
            assert not any(rank.scheduler.kv_cache.used_blocks(0) for rank in ranks), seed
            if not any(pool.draft for pool in spec.pools):
                assert pieces.gaps.counts.sum() == (pieces.generated_tokens[pieces.served] - 1).sum(), seed
