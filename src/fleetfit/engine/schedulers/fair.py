"""The virtual token counter, which `TenantQueues` keeps. Within a tenant, first come is first served."""

from fleetfit.engine.schedulers.fcfs import FirstComeFirstServed
from fleetfit.engine.spec import PoolSpec


class Fair(FirstComeFirstServed):
    def __init__(self, pool: PoolSpec, prefill_only: bool) -> None:
        super().__init__(pool, prefill_only)
        self.by_tenant = True
