"""A resolved fleet: pools with roles, each with its own GPU, parallelism and server settings.

resolve.py makes one from a scenario. Beside the specs that the engine runs, a fleet knows what it costs and how far
its step times can be trusted.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import UNLIMITED, FleetSpec, LinkSpec, PoolSpec, Role, StepCost
from fleetfit.hardware import Deployment, EngineDefaults, Gpu, Model, ModelError, Parallelism, Profile, load_engine
from fleetfit.hardware.evidence import Evidence, Traits, evidence_for
from fleetfit.scenario.settings import Scenario, Server
from fleetfit.simulation.pricing import Tariff
from fleetfit.simulation.profiles import profile_warnings
from fleetfit.workload import Trace


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Identical replicas that have one role, behind one router."""

    role: Role
    # An ideal server, which --step-time describes, has no GPU.
    gpu: Gpu | None
    parallelism: Parallelism
    # This is the name of a built-in router, or FILE.py:CLASS.
    router: str
    # Every default is filled in, so a limit that is None here means that there is no limit.
    server: Server
    spec: PoolSpec
    # The step costs are those of this deployment. Under a profile, it may be the one that was measured.
    deployment: Deployment | None = None
    # These aspects of the hardware differ from what the profile measured.
    unlike_profile: tuple[str, ...] = ()
    # Whether the length limit had to go below the model's own, for lack of KV memory.
    length_lowered: bool = False
    # The KV cache is sure to hold a request of this length.
    safe_length_tokens: int = UNLIMITED
    # An estimated KV cache takes this share of GPU memory. The smaller it is, the less sure the estimate.
    estimated_kv_share: float | None = None
    # Whether its drafts are accepted at a published rate, since the user gave none.
    assumes_acceptance: bool = False

    @property
    def engine(self) -> EngineDefaults:
        return load_engine(str(self.server.engine))

    @property
    def gpus(self) -> int:
        """The GPUs of all the replicas that the pool starts with."""
        return self.parallelism.gpus * self.spec.replicas


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """One colocated pool, or a prefill pool and then a decode pool."""

    pools: tuple[Pool, ...]
    # There is one for each pool.
    tariffs: tuple[Tariff, ...]
    # This is the question again, with every default filled in.
    scenario: Scenario
    model: Model | None
    profile: Profile | None
    spec: FleetSpec

    @property
    def is_disaggregated(self) -> bool:
        return self.spec.is_disaggregated

    @property
    def prefill_pool(self) -> Pool:
        """The pool that computes prompts, which may be the colocated one."""
        return self.pools[0]

    @property
    def decode_pool(self) -> Pool:
        """The pool that generates output, which may be the colocated one."""
        return self.pools[-1]

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    def paid_gpus(self, gpus: Iterable[int]) -> dict[Tariff, int]:
        """Returns the GPUs that are paid for, given those of each pool. Pools of one type share nodes and a quota."""
        used: defaultdict[Tariff, Counter[int]] = defaultdict(Counter)
        for tariff, pool, count in zip(self.tariffs, self.pools, gpus, strict=True):
            used[tariff][pool.parallelism.gpus] += count // pool.parallelism.gpus
        return {tariff: tariff.paid_gpus(replicas) for tariff, replicas in used.items()}

    @property
    def cost_per_hour(self) -> float | None:
        """The cost of running the replicas that it starts with all the time. It is None if they have no price."""
        paid = self.paid_gpus(pool.gpus for pool in self.pools)
        return round(sum(gpus * (tariff.steady_rate or 0) for tariff, gpus in paid.items()), 6) or None

    @property
    def calibrated(self) -> bool | None:
        """Whether a profile measured the step times of this very hardware. It is None for an ideal server."""
        if any(pool.deployment is None for pool in self.pools):
            return None
        if self.profile is None:
            return False
        # A profile that cannot be carried over to other hardware always gives the measured step times.
        return not (self.profile.carries_over and any(pool.unlike_profile for pool in self.pools))

    @property
    def _is_as_calibrated(self) -> bool:
        """Whether the profile also saw all else that a latency depends on: the same kinds of pool, and any drafts."""
        if not (self.profile and self.calibrated):
            return False
        has_new_drafts = self.traits.has_drafts and not self.profile.server.draft_tokens
        return self.is_disaggregated == self.profile.seen.is_disaggregated and not has_new_drafts

    @property
    def model_error(self) -> ModelError | None:
        """How wrong the step times may be. A profile's own error holds only for a fleet like the one it measured."""
        if self.calibrated is None:
            return None
        own = self.profile.error if self.profile else None
        if own and self._is_as_calibrated:
            return own
        errors = [evidence.error for evidence in self._evidence]
        return reduce(ModelError.widened, [*errors, own] if own else errors)

    @property
    def is_well_measured(self) -> bool:
        """Whether enough real servers like this one were measured for its step times to be taken at their word."""
        if self.calibrated is None or self._is_as_calibrated:
            return True
        return all(evidence.is_well_measured for evidence in self._evidence)

    @property
    def kind_of_fleet(self) -> str:
        """Words for messages, such as "disaggregated dense models on AMD"."""
        return " and ".join(dict.fromkeys(evidence.kind for evidence in self._evidence)) or "ideal servers"

    @property
    def traits(self) -> Traits:
        return Traits(
            is_disaggregated=self.is_disaggregated,
            has_ranks=any(pool.parallelism.dp > 1 for pool in self.pools),
            has_drafts=any(pool.spec.draft for pool in self.pools),
        )

    @cached_property
    def _evidence(self) -> list[Evidence]:
        """A search asks for it at every comparison of two layouts."""
        return [evidence_for(pool.deployment, self.traits) for pool in self.pools if pool.deployment]

    def profile_warnings(self, traffic: Trace | RunLog) -> list[str]:
        """Says where the profile fitted poorly, or is used beyond what it measured. Only a log shows batch sizes."""
        unlike = list(dict.fromkeys(aspect for pool in self.pools for aspect in pool.unlike_profile))
        return list(profile_warnings(self.profile, unlike, self.is_disaggregated, traffic)) if self.profile else []


def at_speed(spec: FleetSpec, factor: float) -> FleetSpec:
    """Returns the fleet with steps and a front end that take `factor` times as long."""
    front_end = LinkSpec(
        latency_ns=round(spec.front_end.latency_ns * factor), token_ps=round(spec.front_end.token_ps * factor)
    )
    return replace(spec, pools=tuple(pool.at_speed(factor) for pool in spec.pools), front_end=front_end)


def with_replicas_lost(spec: FleetSpec, spare: int) -> Iterator[FleetSpec | None]:
    """Yields the fleet with this many replicas gone from each pool in turn, or None where that empties the pool."""
    for pool in spec.pools if spare else ():
        if pool.cost == StepCost():
            continue  # A pool that takes no time only stands in for one, while the other is being sized.
        schedule = tuple((time_ns, count - spare) for time_ns, count in pool.scaling.schedule) if pool.scaling else ()
        if min([pool.replicas - spare, *(count for _, count in schedule)]) < 1:
            yield None
            continue
        scaling = pool.scaling and replace(pool.scaling, schedule=schedule)
        short = replace(pool, replicas=pool.replicas - spare, scaling=scaling)
        yield replace(spec, pools=tuple(short if other.role == pool.role else other for other in spec.pools))


# Whether an unmodified server can serve in this way. It orders requests by arrival, or by a priority that clients set.
StockVllm = Literal["yes", "with-client-priorities", "no"]


def scheduler_in_stock(scheduler: str | None) -> StockVllm:
    if scheduler in ("fcfs", "priority"):
        return "yes"
    return "with-client-priorities" if scheduler in ("shortest-prompt", "earliest-deadline", "program-las") else "no"


def in_stock_vllm(server: Server) -> StockVllm:
    """vLLM can neither swap a request out nor batch as SGLang does."""
    is_other = server.preemption_mode != "recompute" or server.prefill_first or server.reserved_output_tokens
    return "no" if is_other else scheduler_in_stock(server.scheduler)
