"""What a plan returns. Field names are the JSON keys."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetfit.analysis.verdicts import MissedWindow, Verdict
from fleetfit.engine import Role
from fleetfit.scenario.keys import changed, pool_key
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.pricing import Purchase
from fleetfit.simulation.results import ReplayResult, Result, row_of

# Why a plan shows a fleet.
CandidateRole = Literal[
    "best",
    "runner-up",
    "best-of-gpu",
    "worth-measuring",
    "one-fewer",
    "marginal",
    "nearest-miss",
    "closest",
    "holds-worst-window",
    "other-router",
]
# Why a fleet misses the SLO.
Cause = Literal[
    "queueing",
    "prefill-interference",
    "decode-speed",
    "kv-memory",
    "prefill-speed",
    "request-length",
    "rejections",
    "no-spare",
]
# What may make a plan cheaper.
Change = Literal["fp8-kv-cache", "fp8-weights", "kv-offload", "looser-limit"]


class BreakEven(Struct, frozen=True, kw_only=True):
    """A fleet against a hosted API. Above `load_scale` times the planned load, the fleet is the cheaper."""

    api_cost_per_month: float
    load_scale: float | None
    requests_per_s: float | None
    # Whether the fleet still meets the SLO at that load.
    within_headroom: bool


class Failover(Struct, frozen=True, kw_only=True):
    """A replay in which the spare replicas of one pool die at the busiest time, and are not replaced."""

    pool: str
    time_s: float
    verdict: Verdict
    missed_windows: tuple[MissedWindow, ...]


class Candidate(Struct, frozen=True, kw_only=True):
    """One fleet, confirmed by a full replay. `gpu`, `tp`, `dp`, `pp` and `ep` are None where two pools differ."""

    role: CandidateRole
    gpus: int
    gpu: str | None
    tp: int | None
    dp: int | None
    pp: int | None
    ep: bool | None
    replicas: int | None
    prefill: int | None
    decode: int | None
    cost_per_hour: float | None
    cost_per_month: float | None
    # These are at the planned load. The first counts prompt and output tokens together.
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    region: str | None
    # This is more than `gpus` where whole nodes are paid for.
    paid_gpus: int
    break_even: BreakEven | None
    price_source: Literal["indicative", "user"] | None
    verdict: Verdict
    cause: Cause | None
    headroom: float | None
    headroom_is_lower_bound: bool
    # With --users, this is the headroom in users.
    max_users: int | None
    router: str
    calibrated: bool | None
    # False for a kind of fleet with few measurements, which wins only if it is the cheapest at its slow end.
    well_measured: bool
    # The GPUs needed if every step is faster, or slower, by the model's error. None means that no number is enough.
    gpus_range: tuple[int | None, int | None]
    cost_range_per_month: tuple[float | None, float | None] = (None, None)
    flags: tuple[str, ...]
    launch: dict[str, str]
    result: ReplayResult
    # This is what `flags` spell out. The result's scenario has the defaults too.
    _scenario: Scenario | None = None


class TriedFleet(Struct, frozen=True, kw_only=True):
    """One fleet of the search. Each tuple has a value for each pool, in the order of `roles`."""

    roles: tuple[Role, ...]
    gpu: tuple[str, ...]
    tp: tuple[int, ...]
    dp: tuple[int, ...]
    pp: tuple[int, ...]
    ep: tuple[bool, ...]
    replicas: tuple[int, ...]
    max_num_batched_tokens: int | None
    gpus: int
    cost_per_hour: float | None
    verdict: Verdict
    # How near it came to the limit that binds. This is infinite where the replay was abandoned as a wide miss.
    share_of_limit: float


class Period(Struct, frozen=True, kw_only=True):
    """The fleet's size in one period of a schedule. `start_s` is on the trace's clock."""

    start_s: float
    length_s: float
    requests: int
    replicas: dict[str, int]
    gpus: int


class Schedule(Struct, frozen=True, kw_only=True):
    """A size for each period, confirmed by one continuous replay. The fixed fleet is the plan's `best`."""

    periods: tuple[Period, ...]
    gpu_hours: float
    fixed_gpu_hours: float
    purchases: tuple[Purchase, ...]
    cost_per_month: float | None
    fixed_cost_per_month: float | None
    break_even: BreakEven | None
    verdict: Verdict
    flags: tuple[str, ...]
    result: ReplayResult


class Capacity(Struct, frozen=True, kw_only=True):
    """What --gpus adds to a plan. `best` is judged at the given load, and `result` at `best.headroom` times it."""

    gpus: int
    # The headroom if every step is slower, or faster, by the model's error. None means that no load passes.
    headroom_range: tuple[float | None, float | None]
    result: ReplayResult


class Saving(Struct, frozen=True, kw_only=True):
    """One change that is offered beside a plan. Where it `saves`, the rest is a fleet that passed a replay with it."""

    change: Change
    # What to add to the plan's command. The limits here replace the plan's.
    change_flags: tuple[str, ...]
    may_change_output: bool
    outcome: Literal["saves", "none-found", "not-replayed"]
    gpus: int | None = None
    cost_per_month: float | None = None
    saving_per_month: float | None = None
    flags: tuple[str, ...] = ()
    result: ReplayResult | None = None


class PlanResult(Struct, Result, frozen=True, kw_only=True):
    """`candidates` starts with `best`. `reason` says why there is none, or what the best one rests on."""

    format: int = FORMAT
    best: Candidate | None
    reason: str
    # Why the best fleet's layout beats the next best, where another layout passes.
    why_layout: str | None = None
    candidates: tuple[Candidate, ...] = ()
    fleets_tried: int = 0
    tried: tuple[TriedFleet, ...] = ()
    # This is set where the search ran on a sample of a long trace.
    sampled_requests: int | None = None
    # --spare adds the failovers, and --by the schedule.
    failovers: tuple[Failover, ...] = ()
    schedule: Schedule | None = None
    capacity: Capacity | None = None
    savings: tuple[Saving, ...] = ()
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    scenario: Scenario
    # The files that --deploy wrote.
    manifests: tuple[str, ...] = ()

    def fleet_to_run(self) -> Scenario | None:
        """Return the scenario of the best fleet, under the schedule if there is one."""
        scenario = self.best._scenario if self.best else None
        if scenario is None or self.schedule is None:
            return scenario
        scheduled = self.schedule.result
        counts = {pool_key(role, "fleet.replicas"): pool.replicas for role, pool in scheduled.pools.items()}
        return replace(changed(scenario, counts), scaling=scheduled.scenario.scaling)

    def without_requests(self) -> "PlanResult":
        """Return a copy that holds only the figures, and so takes little memory."""
        candidates = tuple(
            replace(candidate, result=candidate.result.without_requests()) for candidate in self.candidates
        )
        schedule = self.schedule and replace(self.schedule, result=self.schedule.result.without_requests())
        return replace(self, best=candidates[0] if self.best else None, candidates=candidates, schedule=schedule)


class PerModelResult(Struct, Result, frozen=True, kw_only=True):
    """A plan for each model of a log, by the log's name for it. The totals are of those that have a `best`."""

    format: int = FORMAT
    cost_per_month: float | None
    gpus: int
    # This is a pass only if every model has a fleet. `unplanned` says why each of the others has none.
    verdict: Verdict
    unplanned: dict[str, str]
    requests: dict[str, int]
    models: dict[str, PlanResult]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    scenario: Scenario

    def rows(self) -> list[dict[str, Any]]:
        best = {name: row_of(plan.best) for name, plan in self.models.items() if plan.best}
        return [
            {"model": name, "requests": count, **best.get(name, {}), "unplanned": self.unplanned.get(name)}
            for name, count in self.requests.items()
        ]
