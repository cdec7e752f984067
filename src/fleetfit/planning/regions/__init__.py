"""`fleetfit regions`: which GPUs to rent where, hour by hour, for demand in several regions.

Simulation gives what a pool of each GPU type can carry (`capacity`). With the regions' demand and offers (`market`),
that makes an integer programme (`placement`). Its answer is replayed, and repaired until every replay holds (`plan`).
The structs here are what it returns. Their field names are the JSON keys, and lists of rates are by hour.
"""

from msgspec import Struct

from fleetfit.analysis.verdicts import Verdict
from fleetfit.hardware import ModelError, Parallelism
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.results import ReplayResult, Result


class _Replica(Struct, frozen=True, kw_only=True):
    gpu: str
    tp: int
    dp: int
    pp: int
    ep: bool

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.dp, self.pp, self.ep)

    @property
    def gpus_per_replica(self) -> int:
        return self.parallelism.gpus


class PoolPlan(_Replica, frozen=True, kw_only=True):
    """The replicas of one GPU type in one region."""

    # This is for its fullest hour. Counts include the reserved GPUs, and those that only fill a node.
    gpus: int
    reserved_gpus: int
    quota: int | None
    # These are for one GPU for an hour.
    on_demand_price: float | None
    reserved_price: float | None
    cost_per_month: float
    gpus_by_hour: tuple[int, ...]
    replicas_by_hour: tuple[int, ...]
    load_per_s: tuple[float, ...]
    capacity_per_s: tuple[float, ...]
    launch: str | None
    # Like a plan's `launch`, this has that command and those for a replica's other nodes.
    launch_commands: dict[str, str]


class Confirmation(Struct, frozen=True, kw_only=True):
    """One pool in one hour, replayed. The limits of `result` are the SLO's, less the round trip."""

    gpu: str
    hour: int
    lost_region: str | None
    replicas: int
    rate_per_s: float
    round_trip_ms: float
    verdict: Verdict
    flags: tuple[str, ...]
    result: ReplayResult


class RegionPlan(Struct, frozen=True, kw_only=True):
    name: str
    # This is for its fullest hour.
    gpus: int
    reserved_gpus: int
    cost_per_month: float
    # This is None if the region cannot serve its users alone.
    standalone_cost_per_month: float | None
    # This is the worst verdict of its own replays or, if it has no GPUs, of the regions that serve its users.
    verdict: Verdict
    demand_per_s: tuple[float, ...]
    gpus_by_hour: tuple[int, ...]
    pools: tuple[PoolPlan, ...]
    replays: tuple[Confirmation, ...]


class Route(Struct, frozen=True, kw_only=True):
    """What the users of `origin` send to `region`."""

    origin: str
    region: str
    round_trip_ms: float
    rates_per_s: tuple[float, ...]
    # This is the share of all that they send.
    share: float


class Capacity(_Replica, frozen=True, kw_only=True):
    """What a pool of one GPU type carries while leaving room for a round trip, at the sizes that were simulated."""

    round_trip_ms: float
    replicas: tuple[int, ...]
    rates_per_s: tuple[float, ...]


class RegionsResult(Struct, Result, frozen=True, kw_only=True):
    """Without a plan, `regions` is empty, and `reason` and `blockers` say why."""

    format: int = FORMAT
    verdict: Verdict
    reason: str
    blockers: tuple[str, ...] = ()
    cost_per_month: float | None = None
    standalone_cost_per_month: float | None = None
    # No placement costs less, given the simulated capacities.
    lower_bound_per_month: float | None = None
    # The most GPUs that run at once, in all regions together.
    peak_gpus: int | None = None
    # These are estimates for steps that are faster, or slower, by the model's error. None means no number is enough.
    gpus_range: tuple[int | None, int | None] = (None, None)
    cost_range_per_month: tuple[float | None, float | None] = (None, None)
    calibrated: bool | None = None
    model_error: ModelError | None = None
    survive_region_loss: bool
    hours: int
    # Hour 0 is midnight in this zone, if the file names one.
    time_zone: str | None = None
    regions: tuple[RegionPlan, ...] = ()
    routes: tuple[Route, ...] = ()
    # The key is the region that is lost.
    failover_routes: dict[str, tuple[Route, ...]] = {}
    capacities: tuple[Capacity, ...]
    # How often a replay missed, and the problem was solved again.
    repairs: int
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    scenario: Scenario
