"""Regions, offers and measured capacities, put together as a placement problem."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fleetfit.analysis.intervals import Floats
from fleetfit.execution import run_each
from fleetfit.planning.regions.curves import Curve
from fleetfit.planning.regions.loads import Loads
from fleetfit.planning.regions.measuring import GpuQuestion, Refusal, measure, on_gpu
from fleetfit.planning.regions.problem import Pool, Problem, Unit
from fleetfit.scenario.prices import Offer
from fleetfit.scenario.regions import Geography
from fleetfit.simulation.target import Progress
from fleetfit.units import NS_PER_MS


@dataclass(frozen=True, eq=False)
class Market:
    geography: Geography
    loads: Loads
    progress: Progress
    # By GPU type: its capacities, or why it is of no use.
    curves: dict[str, Curve]
    refusals: dict[str, Refusal]

    @classmethod
    def measured(cls, geography: Geography, loads: Loads, progress: Progress) -> "Market":
        market = cls(geography, loads, progress, {}, {})
        questions = list(market._questions())
        answers = dict(
            zip((question.gpu for question in questions), run_each(measure, questions, "GPU types"), strict=True)
        )
        return replace(
            market,
            curves={gpu: curve for gpu, curve in answers.items() if isinstance(curve, Curve)},
            refusals={gpu: reason for gpu, reason in answers.items() if isinstance(reason, Refusal)},
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(region.name for region in self.geography.regions)

    @cached_property
    def demand(self) -> Floats:
        return np.array([region.demand for region in self.geography.regions]).T

    @cached_property
    def problem(self) -> Problem:
        round_trips_ns = [[region.round_trip_ns.get(to, 0) for to in self.names] for region in self.geography.regions]
        pools = tuple(pool for offer in self.geography.offers if (pool := self.pool(offer)))
        return Problem(self.demand, np.array(round_trips_ns) / NS_PER_MS, pools, self.geography.survive_region_loss)

    def senders(self, offer: Offer) -> dict[int, int]:
        """The round trip of each region that has demand, and may send it there."""
        return {
            origin: region.round_trip_ns[offer.region]
            for origin, region in enumerate(self.geography.regions)
            if any(region.demand) and offer.region in region.may_use and offer.region in region.round_trip_ns
        }

    def most_gpus(self, offer: Offer) -> int:
        most = self.loads.scenario.fleet.max_gpus
        return most if offer.quota is None else min(most, offer.quota)

    def pool(self, offer: Offer) -> Pool | None:
        """None if it could serve no one."""
        curve = self.curves.get(offer.gpu)
        if curve is None:
            return None
        unit = Unit.of(offer.gpus_per_node, curve.tp)
        capacity = curve.capacity[:, :: unit.replicas][:, : self.most_gpus(offer) // unit.gpus + 1]
        rows = {origin: curve.reach_of(trip_ns) for origin, trip_ns in self.senders(offer).items()}
        reach = {origin: row for origin, row in rows.items() if row is not None and capacity[row, -1] > 0}
        return Pool(self.names.index(str(offer.region)), offer, unit, capacity, reach) if reach else None

    def _questions(self) -> Iterator[GpuQuestion]:
        usual_rate = float(self.demand[:, self.demand.any(axis=0)].mean())
        for gpu in dict.fromkeys(offer.gpu for offer in self.geography.offers):
            offers = [offer for offer in self.geography.offers if offer.gpu == gpu and self.senders(offer)]
            if most_gpus := max(map(self.most_gpus, offers), default=0):
                senders = [self.senders(offer) for offer in offers]
                trips_ns = tuple(trip_ns for trips in senders for trip_ns in trips.values())
                most_rate = max(float(self.demand[:, list(trips)].sum(axis=1).max()) for trips in senders)
                scenario = on_gpu(self.loads.scenario, gpu)
                yield GpuQuestion(self.loads, gpu, scenario, trips_ns, most_gpus, most_rate, usual_rate, self.progress)
