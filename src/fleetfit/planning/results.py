"""What a plan returns. Field names are the JSON keys."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetfit.analysis.verdicts import Verdict
from fleetfit.planning.diagnosis import Cause
from fleetfit.scenario.settings import FORMAT, Scenario
from fleetfit.simulation.results import ReplayResult, Result

Role = Literal["best", "runner-up", "one-fewer", "marginal", "closest", "holds-worst-window", "other-router"]


class Candidate(Struct, frozen=True, kw_only=True):
    """One fleet, confirmed by a full replay. `gpu` and `tp` are None where two pools differ."""

    role: Role
    gpus: int
    gpu: str | None
    tp: int | None
    replicas: int | None
    prefill: int | None
    decode: int | None
    cost_per_hour: float | None
    cost_per_month: float | None
    # Prompt and output tokens together, then output tokens alone, at the planned load.
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    price_source: Literal["indicative", "user"] | None
    verdict: Verdict
    cause: Cause | None
    headroom: float | None
    headroom_is_lower_bound: bool
    # With --users: the most that the fleet holds, which is its headroom in users.
    max_users: int | None
    router: str
    calibrated: bool | None
    # The GPUs needed if every step is faster, or slower, by the model's error. None: no number is enough.
    gpus_range: tuple[int | None, int | None]
    flags: tuple[str, ...]
    launch: dict[str, str]
    result: ReplayResult


class TriedFleet(Struct, frozen=True, kw_only=True):
    """One fleet of the search. Each tuple has a value for each pool, the prefill pool first."""

    gpu: tuple[str, ...]
    tp: tuple[int, ...]
    replicas: tuple[int, ...]
    token_budget: int | None
    gpus: int
    cost_per_hour: float | None
    verdict: Verdict
    # Of the limit that binds. Infinite where the replay was abandoned as a wide miss.
    share_of_limit: float


class PlanResult(Struct, Result, frozen=True, kw_only=True):
    """`candidates` starts with `best`. `reason` says why there is none, or what the best one rests on."""

    format: int = FORMAT
    best: Candidate | None
    reason: str
    candidates: tuple[Candidate, ...]
    fleets_tried: int
    tried: tuple[TriedFleet, ...]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    scenario: Scenario

    def without_requests(self) -> "PlanResult":
        """A copy that holds only the figures, and so takes little memory."""
        candidates = tuple(
            replace(candidate, result=candidate.result.without_requests()) for candidate in self.candidates
        )
        return replace(self, best=candidates[0] if self.best else None, candidates=candidates)
