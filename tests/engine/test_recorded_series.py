"""The series that the engine records over time. tests/simulation/test_recording.py has the rest."""

from dataclasses import replace

import pytest

from engine.simulators import MS, as_trace, fleet, pool
from fleetfit.engine import LinkSpec
from fleetfit.engine.spec import ScalingSpec
from fleetfit.simulation.run import run_trace


def test_a_failed_prefill_replica_no_longer_holds_its_pinned_kv():
    # Replica 0 holds 8 blocks from 0 until it fails at 30 ms, during the transfer. Replica 1 then holds 8 for its
    # prefill of 10 ms and its transfer of 50 ms.
    prefill = pool(replicas=2, scaling=ScalingSpec(max_replicas=2, failures=((30 * MS, 0),)))
    spec = replace(fleet(prefill, pool(), transfer=LinkSpec(latency_ns=50 * MS)), records_timeline=True)
    timeline = run_trace(spec, as_trace([(0, 8, 20)])).timeline
    timeline.flush()
    block_ms = sum(timeline.buckets.sums(timeline.pools[0].kv_blocks)) / MS
    assert block_ms == pytest.approx(8 * (30 + 10 + 50))
