"""What becomes of a request that must give up its memory, one rule a file."""

from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.eviction.fixed_delay import FixedDelaySwap
from fleetfit.engine.eviction.host_swap import HostSwap
from fleetfit.engine.eviction.recompute import Recompute
from fleetfit.engine.spec import PoolSpec


def eviction_rule(pool: PoolSpec, roster: Roster) -> Recompute:
    if pool.swap is not None:
        return HostSwap(roster, pool.swap)
    if pool.swap_delay_ns is not None:
        return FixedDelaySwap(roster, pool.blocks, pool.swap_delay_ns)
    return Recompute(roster)
