"""The regions, their offers and the measured capacities: read from a file, placed, and replayed.

Where no placement serves the demand, `explain_shortfall` names the quotas, round trips and rules that stand in the way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.errors import InputError, unknown_name
from fleetfit.execution import run_each
from fleetfit.files import FilePath
from fleetfit.hardware import load_gpu
from fleetfit.planning.candidates import KV_TOKENS_ARE_MEASURED, gives_kv_tokens
from fleetfit.planning.regions.capacity import TRAVELLING, Curve, GpuStudy, Loads, Refusal
from fleetfit.planning.regions.placement import (
    Placement,
    Pool,
    Problem,
    Shortfall,
    Solved,
    Unit,
    cheapest_by_table,
    no_worse_than_alone,
    route,
    solve,
    worst_shortfall,
)
from fleetfit.scenario.keys import changed
from fleetfit.scenario.loading import example_path, is_split
from fleetfit.scenario.parsing import SESSION, parse_limit
from fleetfit.scenario.prices import Geography, Offer, RegionsFile
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.profiles import with_profile
from fleetfit.simulation.resolve import complete_scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import NS_PER_MS, format_count, format_ms, format_number
from fleetfit.workload.trace import Floats

_FROM_DEMAND = "each region's demand sets the rate. Leave this out; --load-scale multiplies all demand."
_FROM_OFFERS = "the regions file's [[offers]] set the prices. Leave this out."
# Why `regions` refuses a setting, or a whole table of them.
_REFUSED = {
    **{f"workload.{name}": _FROM_DEMAND for name in ("rate", "hourly_rates", "users", "concurrency", "time_scale")},
    **{f"workload.{name}": _FROM_DEMAND for name in ("daily_users", "requests_per_user", "peak_hour_share")},
    "fleet.gpus": "`regions` finds the cheapest placement. Leave this out, and cap GPUs with an offer's quota.",
    "hardware.gpu_price": _FROM_OFFERS,
    "cost": _FROM_OFFERS,
    "workload.one_off": "a region's demand lasts. Leave this out; `plan` takes it.",
    "scaling": "`regions` sizes each hour on its own. Leave this out; `plan --by` and `replay` take it.",
    "slo.spare": "`regions` keeps no spare replicas. Use --min-headroom or --survive-region-loss.",
    "fleet.replicas": "`regions` chooses the replica counts. Leave this out, and cap them with an offer's quota.",
}


class Question(NamedTuple):
    path: Path
    scenario: Scenario
    geography: Geography
    notes: list[str]


def read_question(
    source: FilePath | None, example: str | None, survive_region_loss: bool | None, settings: Mapping[str, object]
) -> Question:
    """Read a regions file or a bundled example, and apply the user's flags to it."""
    if (source is None) == (example is None):
        raise InputError("give either a regions file or --example three-regions. docs/inputs.md describes the file.")
    file = RegionsFile(example_path(str(example), "regions") if source is None else Path(source))
    given = with_profile(file.scenario(settings, _why_refused))
    workload, hardware = given.workload, given.hardware
    # Any rate will do: it keeps the bundled default's traffic out, and each simulation sets its own.
    shape: dict[str, Any] = {"workload.rate": 1.0}
    if workload.trace:
        shape = {} if workload.count or workload.duration else {"workload.busiest": workload.busiest or "1h"}
    scenario, notes = complete_scenario(changed(given, shape | {"workload.load_scale": 1.0}), planning=True)

    def gpu_name(name: str, folder: Path | None = file.path.parent) -> str:
        if hardware.step_time:
            return name
        return load_gpu(str(folder / name) if folder and name.lower().endswith(".toml") else name).name

    geography = file.geography(gpu_name)
    offers = geography.offers
    if hardware.gpu:
        wanted = [gpu_name(name.strip(), folder=None) for name in hardware.gpu.split(",")]
        offered = dict.fromkeys(offer.gpu for offer in offers)
        if missing := [name for name in wanted if name not in offered]:
            raise InputError(f"{file.path}: {unknown_name('offer of the GPU', missing[0], offered, 'Or add one.')}")
        if others := [name for name in offered if name not in wanted]:
            notes.append(f"Offers of {', '.join(others)} are left out, as --gpu or the profile names other types.")
        offers = tuple(offer for offer in offers if offer.gpu in wanted)
    if gives_kv_tokens(given) and not hardware.step_time and len({offer.gpu for offer in offers}) > 1:
        raise InputError(f"{KV_TOKENS_ARE_MEASURED} Name them with --gpu and --tp, or leave it out.")
    if workload.load_scale != 1:
        notes.append(f"All demand is multiplied by {workload.load_scale:g}.")
    regions = tuple(
        structs.replace(region, demand=tuple(rate * workload.load_scale for rate in region.demand))
        for region in geography.regions
    )
    survive = geography.survive_region_loss if survive_region_loss is None else survive_region_loss
    geography = structs.replace(geography, regions=regions, offers=offers, survive_region_loss=survive)
    return Question(file.path, changed(scenario, {"hardware.gpu": None}), geography, notes)


def _why_refused(key: str, value: Any) -> str | None:
    if is_split(key, value):
        return "`regions` places colocated replicas only. Leave this out; `plan` sizes a disaggregated fleet."
    if key == "slo.limits" and any(parse_limit(text).metric == SESSION for text in value):
        return "a round trip is counted for each request, not each session. Limit ttft or e2e instead."
    return _REFUSED.get(key) or _REFUSED.get(key.partition(".")[0])


class PoolHour(NamedTuple):
    """One pool in one hour, perhaps with another region lost."""

    pool: Pool
    hour: int
    lost: int | None
    replicas: int
    rate: float
    # The round trip of the farthest users that it serves, and the row of its capacity that this comes to.
    round_trip_ns: int
    reach: int


class Replayed(NamedTuple):
    load: PoolHour
    scenario: Scenario
    result: ReplayResult


@dataclass(frozen=True, eq=False)
class Market:
    geography: Geography
    loads: Loads
    # Each GPU type has either its capacities or the reason why it is of no use.
    curves: dict[str, Curve]
    refusals: dict[str, Refusal]

    @classmethod
    def measured(cls, geography: Geography, loads: Loads) -> "Market":
        studies = {study.gpu: study for study in cls(geography, loads, {}, {})._studies()}
        answers = dict(zip(studies, run_each(GpuStudy.run, studies.values(), "GPU types"), strict=True))
        curves = {gpu: answer for gpu, answer in answers.items() if isinstance(answer, Curve)}
        return cls(geography, loads, curves, {gpu: why for gpu, why in answers.items() if isinstance(why, Refusal)})

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(region.name for region in self.geography.regions)

    @cached_property
    def demand(self) -> Floats:
        """Requests a second, by hour and region."""
        return np.array([region.demand for region in self.geography.regions]).T

    @cached_property
    def problem(self) -> Problem:
        round_trips_ns = [[region.round_trip_ns.get(to, 0) for to in self.names] for region in self.geography.regions]
        pools = tuple(pool for offer in self.geography.offers if (pool := self._pool(offer)))
        return Problem(self.demand, np.array(round_trips_ns) / NS_PER_MS, pools, self.geography.survive_region_loss)

    @cached_property
    def shortfall(self) -> Shortfall | None:
        return worst_shortfall(self.problem)

    @cached_property
    def _solution(self) -> Solved:
        """The cheapest placement, for a market that has no shortfall."""
        return solve(self.problem, progress=self.loads.progress)

    def senders(self, offer: Offer) -> dict[int, int]:
        """Return the round trip in nanoseconds of each region that has demand, and may send it to this offer."""
        return {
            origin: region.round_trip_ns[offer.region]
            for origin, region in enumerate(self.geography.regions)
            if any(region.demand) and offer.region in region.may_use and offer.region in region.round_trip_ns
        }

    def without_hopeful_offers(self) -> tuple["Market", list[str]]:
        """Keep an offer of a little-measured GPU only if it is still worth renting at the slow end of its range.

        What stays is sized as simulated. Each offer that was rented only on that hope gets a note.
        """
        doubted = {gpu: curve for gpu, curve in self.curves.items() if not curve.layout.resolved.is_well_measured}
        if not doubted or len(self.curves) == 1:
            return self, []
        if not (hoped := [offer for offer in self._rented_offers() if offer.gpu in doubted]):
            return self, []
        curves = dict(self.curves)
        for gpu, curve in doubted.items():
            if curve.capacity.any():
                share = curve.share_at_error("slow", self.loads, 0, curve.counts[-1])
                curves[gpu] = replace(curve, capacity=share * curve.capacity)
        safe = replace(self, curves=curves)._rented_offers()
        offers = tuple(offer for offer in self.geography.offers if offer.gpu not in doubted or offer in safe)
        # If nothing is safe to rent, the demand cannot be served without that hope.
        if not safe or offers == self.geography.offers:
            return self, []
        notes = [
            f"{offer.gpu} in {offer.region} is worth measuring: it is cheaper as simulated, but not at the slow end of "
            "its range, so it is left out."
            for offer in hoped
            if offer not in safe
        ]
        return replace(self, geography=structs.replace(self.geography, offers=offers)), notes

    def place(self, earlier: dict[int | None, Solved]) -> tuple[Solved, list[Placement | None]]:
        """Solve the whole, and each region alone. `earlier` keeps each solution, to start from after a repair."""
        problem, progress = self.problem, self.loads.progress

        def solve_alone(region: int) -> Placement | None:
            progress(f"sizing {self.names[region]} alone")
            own = problem.alone(region)
            if worst_shortfall(own):
                return None
            if placement := cheapest_by_table(own, region):
                return placement
            earlier[region] = solve(own, earlier.get(region))
            return earlier[region].placement

        alone = [solve_alone(region) for region in range(len(self.names))]
        together = earlier[None] = solve(problem, earlier[None], progress) if None in earlier else self._solution
        placement = no_worse_than_alone(problem, together.placement, alone)
        # The same pools are kept, but no more traffic is sent away than they need.
        hours = zip(problem.demand, placement.running, strict=True)
        flows = [[route(problem, demand, running, lost) for lost in problem.losses] for demand, running in hours]
        return Solved(Placement.carrying(problem, np.array(flows)), together.lower_bound), alone

    def replay_hardest_hours(self, placement: Placement, known: dict[str, ReplayResult]) -> list[Replayed]:
        """Replay each pool's hardest hours, unless `known` has the result. It keeps each under its scenario's repr."""
        scenarios = {load: self._scenario_of(load) for load in self._hardest_hours(placement)}
        new = {repr(scenario): scenario for scenario in scenarios.values() if repr(scenario) not in known}
        self.loads.progress(f"confirming with {format_count(len(new), 'replay')}")
        tasks = [partial(self.loads.confirm, scenario) for scenario in new.values()]
        known.update(zip(new, run_each(call, tasks, "replays"), strict=True))
        return [Replayed(load, scenario, known[repr(scenario)]) for load, scenario in scenarios.items()]

    def with_lower_capacities(self, missed: Sequence[PoolHour], share: float) -> "Market":
        """Trust each pool that missed with this share of its load. All pools of its GPU type learn from that."""
        curves = dict(self.curves)
        for load in missed:
            gpu = load.pool.offer.gpu
            curves[gpu] = curves[gpu].lowered(load.reach, load.replicas, share * load.rate)
        return replace(self, curves=curves)

    def explain_shortfall(self, shortfall: Shortfall) -> tuple[str, tuple[str, ...]]:
        """Return a sentence on what cannot be served, and one on each thing that blocks it."""
        names, (hour, lost, unserved, flows) = self.names, shortfall
        short = np.flatnonzero(unserved).tolist()
        reason = (
            f"At hour {hour}{'' if lost is None else f', with {names[lost]} lost'}, "
            f"{format_number(unserved.sum())} of the {format_number(self.demand[hour, short].sum())} "
            f"requests a second from {', '.join(names[origin] for origin in short)} cannot be served."
        )
        # Whoever shares a pool with those who are short could make room for them, if only they could go elsewhere.
        blockers: dict[str, None] = {}
        for origin in short:
            blockers |= dict.fromkeys(self._blockers(origin, lost))
            shared = [at for at, pool in enumerate(self.problem.pools) if origin in pool.reach]
            short += [other for other in np.flatnonzero(flows[:, shared].any(axis=1)).tolist() if other not in short]
        return reason, tuple(sorted(blockers, key=lambda text: not text.startswith("Quota")))

    def _studies(self) -> Iterator[GpuStudy]:
        for gpu in dict.fromkeys(offer.gpu for offer in self.geography.offers):
            offers = [offer for offer in self.geography.offers if offer.gpu == gpu and self.senders(offer)]
            if most_gpus := max(map(self._most_gpus, offers), default=0):
                senders = [self.senders(offer) for offer in offers]
                yield GpuStudy(
                    gpu=gpu,
                    loads=self.loads,
                    round_trips_ns=[trip_ns for trips in senders for trip_ns in trips.values()],
                    most_gpus=most_gpus,
                    most_rate=max(float(self.demand[:, list(trips)].sum(axis=1).max()) for trips in senders),
                    usual_rate=float(self.demand[:, self.demand.any(axis=0)].mean()),
                )

    def _most_gpus(self, offer: Offer) -> int:
        most = self.loads.scenario.fleet.max_gpus
        return most if offer.quota is None else min(most, offer.quota)

    def _pool(self, offer: Offer) -> Pool | None:
        """Return the pool that this offer can make, or None if that could serve no one."""
        if (curve := self.curves.get(offer.gpu)) is None:
            return None
        unit = Unit.of(offer.gpus_per_node, curve.parallelism.gpus)
        capacity = curve.capacity[:, :: unit.replicas][:, : self._most_gpus(offer) // unit.gpus + 1]
        rows = {origin: curve.reach_of(trip_ns) for origin, trip_ns in self.senders(offer).items()}
        reach = {origin: row for origin, row in rows.items() if row is not None and capacity[row, -1] > 0}
        return Pool(self.names.index(str(offer.region)), offer, unit, capacity, reach) if reach else None

    def _rented_offers(self) -> list[Offer]:
        if self.shortfall:
            return []
        running = self._solution.placement.running
        return [pool.offer for pool, units in zip(self.problem.pools, running.T, strict=True) if units.any()]

    def _hardest_hours(self, placement: Placement) -> Iterator[PoolHour]:
        """Yield, for each pool, its region's busiest hour, its own fullest hour, and its fullest with a region lost."""
        problem = self.problem
        for position, pool in enumerate(problem.pools):
            flows, running = placement.flows[..., position], placement.running[:, position]
            rates = flows.sum(axis=2)
            fullness = rates / np.maximum(pool.capacities(flows, running), 1e-12)
            busiest = placement.flows[:, 0][..., problem.homes == pool.region].sum(axis=(1, 2)).argmax()
            # Each moment is an hour and a state of loss. In state 0, no region is lost.
            moments = [(int(busiest), 0), (int(fullness[:, 0].argmax()), 0)]
            if problem.survive_region_loss:
                hour, loss = divmod(int(fullness[:, 1:].argmax()), len(problem.losses) - 1)
                moments.append((hour, loss + 1))
            for hour, state in dict.fromkeys(moments):
                if origins := np.flatnonzero(flows[hour, state]).tolist():
                    yield PoolHour(
                        pool=pool,
                        hour=hour,
                        lost=problem.losses[state],
                        replicas=int(running[hour]) * pool.unit.replicas,
                        rate=float(rates[hour, state]),
                        round_trip_ns=max(self.senders(pool.offer)[origin] for origin in origins),
                        reach=max(pool.reach[origin] for origin in origins),
                    )

    def _scenario_of(self, load: PoolHour) -> Scenario:
        """Return a replay in which every request is held to the limits that are left for the farthest users."""

        def less_round_trip(text: str) -> str:
            limit = parse_limit(text)
            if not load.round_trip_ns or limit.metric not in TRAVELLING:
                return text
            return f"{limit.name}<={(limit.limit_ns - load.round_trip_ns) / NS_PER_MS:.15g}ms"

        fleet = self.curves[load.pool.offer.gpu].fleet(load.replicas)
        limits = tuple(map(less_round_trip, self.loads.scenario.slo.limits))
        return changed(self.loads.at_rate(load.rate), fleet.settings | {"slo.limits": limits})

    def _blockers(self, origin: int, lost: int | None) -> Iterator[str]:
        region = self.geography.regions[origin]
        offers = [offer for offer in self.geography.offers if lost is None or offer.region != self.names[lost]]
        if not offers:
            yield "Offers: no other region has any."
        barred = dict.fromkeys(str(offer.region) for offer in offers if offer.region not in region.may_use)
        if barred:
            yield f"Rule: may_use keeps the traffic of {region.name} out of {', '.join(barred)}."
        for offer in offers:
            if offer.region in barred:
                continue
            if offer.region not in region.round_trip_ns:
                yield f"Route: no round trip is given from {region.name} to {offer.region}."
            else:
                yield self._what_limits(offer, origin)

    def _what_limits(self, offer: Offer, origin: int) -> str:
        """Say why an offer that this region may use cannot take more of its traffic."""
        trip_ns, most_gpus = self.senders(offer)[origin], self._most_gpus(offer)
        trip, path = format_ms(trip_ns / NS_PER_MS), f"from {self.names[origin]} to {offer.region}"
        flag = "" if most_gpus == offer.quota else " (--max-gpus)"
        quota = f"Quota: {offer.region} allows {most_gpus:,} x {offer.gpu}{flag}"
        if not most_gpus:
            return f"{quota}."
        if refusal := self.refusals.get(offer.gpu):
            where = f" {path}" if trip_ns and refusal.kind == "Latency" else ""
            return f"{refusal.kind}: on {offer.gpu}{where}, {refusal.reason}."
        curve, pool = self.curves[offer.gpu], self._pool(offer)
        if pool is not None and origin in pool.reach:
            rate = pool.capacity[pool.reach[origin], -1]
            travelling = f" with a round trip of {trip}" if rate < pool.capacity[0, -1] else ""
            return f"{quota}, enough for {format_number(rate)} requests a second{travelling}."
        if (unit_gpus := Unit.of(offer.gpus_per_node, curve.parallelism.gpus).gpus) > most_gpus:
            return f"{quota}, and the least that can be rented and used is {format_count(unit_gpus, 'GPU')}."
        if trip_ns <= curve.max_slack_ns:
            return f"{quota}, too few to hold the SLO at any load{f' with a round trip of {trip}' if trip_ns else ''}."
        room = format_ms(curve.max_slack_ns / NS_PER_MS)
        return f"Latency: the round trip {path} is {trip}, and on {offer.gpu} the SLO leaves room for at most {room}."
