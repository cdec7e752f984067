"""Batching under the virtual token counter."""

from mypy_extensions import i64

from fleetfit.engine.batching.batcher import Batcher
from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.eviction.recompute import Recompute
from fleetfit.engine.kv.transfers import Transfers
from fleetfit.engine.request import Request
from fleetfit.engine.spec import PoolSpec


class FairBatcher(Batcher):
    def __init__(self, pool: PoolSpec, roster: Roster, eviction: Recompute, transfers: Transfers) -> None:
        super().__init__(pool, roster, eviction, transfers)
        assert roster.tenants is not None
        self._tenants = roster.tenants

    def steps_unchanged(self) -> i64:
        # Another tenant may come to the front, with a request that fits.
        return i64(1) if self._tenants.is_contested() and self._has_slot() else super().steps_unchanged()

    def charge(self, steps: i64, tokens: i64) -> None:
        decoders = self.roster.decoders
        for slot in range(decoders.count):
            request = decoders.by_last_step.items[slot]
            self._tenants.charge_output(request, min(tokens, request.final_tokens - decoders.known_tokens(request)))

    def _victim(self) -> Request | None:
        return max(
            self.roster.running(),
            key=lambda request: (self._tenants.counter(request.tenant), request.ticket),
            default=None,
        )
