"""How far the cost model is from real servers: a correction for each kind of fleet, and the error that is left.

benchmarks/refit_bias.py measures both, and writes them to data/bias.toml.
"""

from dataclasses import replace
from functools import cache

from msgspec import Struct, convert, structs

from fleetfit.engine.spec import StepCost
from fleetfit.hardware.catalogue import read_catalogue
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.gpus import USUAL_NODE_GPUS, Gpu, load_gpu
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS

FAMILY_NAMES = {
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "cdna3": "AMD CDNA 3",
    "cdna4": "AMD CDNA 4",
    "pcie": "PCIe cards",
    "ampere": "Ampere",
    "other": "other GPUs",
}
_WELL_MEASURED_DEPLOYMENTS = 10
# GPUs of one generation speak for each other if their peaks are within this factor, as the H100's and H200's are.
_ALIKE_FACTOR = 1.5

_Knots = tuple[tuple[int, int], ...]


class ErrorRange(Struct, frozen=True, forbid_unknown_fields=True):
    """Most measurements that the fit left out lay between simulations with steps `low` and `high` times as long."""

    low: float
    high: float


class ModelError(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How far real step times may be from simulated ones, as each latency shows it. TPOT is the mean step itself."""

    tpot: ErrorRange
    ttft: ErrorRange

    def of(self, metric: str) -> ErrorRange:
        return self.ttft if metric == "ttft" else self.tpot

    def widened(self, other: "ModelError") -> "ModelError":
        """Returns the narrowest ranges that hold both these and the other's."""
        tpot, ttft = (
            ErrorRange(min(mine.low, theirs.low), max(mine.high, theirs.high))
            for mine, theirs in ((self.tpot, other.tpot), (self.ttft, other.ttft))
        )
        return ModelError(tpot=tpot, ttft=ttft)


class FleetKind(Struct, frozen=True):
    """Fleets of one kind share a correction and an error."""

    # A key of `FAMILY_NAMES`.
    family: str
    has_experts: bool
    is_disaggregated: bool = False

    @property
    def key(self) -> str:
        """The name of its table in data/bias.toml."""
        return f"{self.family}-{'moe' if self.has_experts else 'dense'}{'-disaggregated' * self.is_disaggregated}"

    def __str__(self) -> str:
        models = "mixture-of-experts models" if self.has_experts else "dense models"
        return f"{'disaggregated ' * self.is_disaggregated}{models} on {FAMILY_NAMES[self.family]}"


class Correction(Struct, frozen=True, forbid_unknown_fields=True):
    """Factors on the time of decode work and of prefill work."""

    decode: float = 1.0
    prefill: float = 1.0

    def applied_to(self, cost: StepCost) -> StepCost:
        """A step's tokens count as decode work up to the usual CUDA graph, and as prefill work beyond it."""
        decode, prefill = cost.scaled(self.decode), cost.scaled(self.prefill)
        return replace(
            decode,
            prefill_base_ps=prefill.prefill_base_ps,
            prefill_token_ps=prefill.prefill_token_ps,
            attention_pair_ps=prefill.attention_pair_ps,
            window_pair_ps=prefill.window_pair_ps,
            token_curve=_spliced(decode.token_curve, prefill.token_curve),
            expert_curve=_spliced(decode.expert_curve, prefill.expert_curve),
        )


def _spliced(decode: _Knots, prefill: _Knots) -> _Knots:
    """Follows the first curve up to the usual CUDA graph, and rises as the second does from there."""
    if not decode:
        return ()
    shift_ps = dict(decode)[USUAL_GRAPH_TOKENS] - dict(prefill)[USUAL_GRAPH_TOKENS]
    small = [knot for knot in decode if knot[0] <= USUAL_GRAPH_TOKENS]
    return (*small, *((tokens, ps + shift_ps) for tokens, ps in prefill if tokens > USUAL_GRAPH_TOKENS))


class Bias(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What was measured of one kind of fleet."""

    correction: Correction
    # The error that is left after the correction.
    error: ModelError
    # The number of deployments of vLLM that were measured, on each GPU of the catalogue.
    deployments: dict[str, int]

    @property
    def uncorrected_error(self) -> ModelError:
        """The error of step times that go without the correction. Real ones may be slower by that much more."""
        decode, prefill = self.correction.decode, self.correction.prefill
        tpot, ttft = self.error.tpot, self.error.ttft
        return ModelError(
            tpot=ErrorRange(tpot.low, round(tpot.high * decode, 2)),
            ttft=ErrorRange(ttft.low, round(ttft.high * max(decode, prefill), 2)),
        )


class Trait(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What was measured of the fleets that share a layout or an engine, whatever their kind. It has no correction."""

    error: ModelError
    # The number of deployments that were measured, on any engine, on each GPU of the catalogue.
    deployments: dict[str, int]


class Evidence(Struct, frozen=True, kw_only=True):
    """What public measurements say of one deployment."""

    kind: FleetKind
    bias: Bias
    is_well_measured: bool


def gpu_family(gpu: Gpu) -> str:
    """A family is the GPUs that run the same kernels over the same kind of link."""
    # An AMD card has AMD's kernels, whatever its links.
    if not gpu.nvlink and not gpu.is_amd:
        return "pcie"
    return gpu.generation if gpu.generation in FAMILY_NAMES else "other"


def traits_of(deployment: Deployment, *, is_disaggregated: bool, has_ranks: bool = False) -> list[str]:
    """Names its tables under `traits` in data/bias.toml. A measurement counts towards only the first."""
    has_trait = {
        f"data-parallel{'-disaggregated' * is_disaggregated}": has_ranks or deployment.parallelism.dp > 1,
        "pipeline": deployment.parallelism.pp > 1,
        f"trtllm-{'moe' if deployment.model.experts else 'dense'}": deployment.engine.is_trtllm,
    }
    return [name for name, has in has_trait.items() if has]


def evidence_for(deployment: Deployment, *, is_disaggregated: bool, has_ranks: bool = False) -> Evidence:
    """`has_ranks` says that some pool of the fleet has data-parallel attention, even if this one has not."""
    gpu, parallelism = deployment.gpu, deployment.parallelism
    kind = FleetKind(gpu_family(gpu), deployment.model.experts is not None, is_disaggregated)
    bias = measured_bias(kind)
    has_ranks = has_ranks or parallelism.dp > 1
    traits = traits_of(deployment, is_disaggregated=is_disaggregated, has_ranks=has_ranks)
    # Hardly any measured replica has stages, or shards that are wider than a usual node.
    is_usual = parallelism.pp == 1 and parallelism.tp <= USUAL_NODE_GPUS
    # Few of the public deployments with ranks run on vLLM, so those of every engine count.
    deployments = _deployments_like(gpu, traits[0] if has_ranks else kind)
    is_well_measured = is_usual and parallelism.gpus <= gpu.domain_gpus and deployments >= _WELL_MEASURED_DEPLOYMENTS
    is_rare_layout = not is_well_measured and (has_ranks or parallelism.pp > 1 or bool(gpu.rack_gpus and not is_usual))
    if is_rare_layout or not _deployments_like(gpu, FleetKind(kind.family, kind.has_experts)):
        # Its family's correction is the best guess, but it is as unsure as a GPU with no family.
        unmeasured = measured_bias(FleetKind("other", kind.has_experts, is_disaggregated))
        bias = Bias(correction=bias.correction, error=bias.error.widened(unmeasured.error), deployments={})
    for name in traits:
        bias = structs.replace(bias, error=bias.error.widened(measured_trait(name).error))
    return Evidence(kind=kind, bias=bias, is_well_measured=is_well_measured)


@cache
def measured_bias(kind: FleetKind) -> Bias:
    return convert(read_catalogue("bias")[kind.key], Bias)


@cache
def measured_trait(name: str) -> Trait:
    return convert(read_catalogue("bias")["traits"][name], Trait)


@cache
def _deployments_like(gpu: Gpu, kind_or_trait: FleetKind | str) -> int:
    """Counts its measured deployments that ran on GPUs like this one."""
    measured = measured_trait(kind_or_trait) if isinstance(kind_or_trait, str) else measured_bias(kind_or_trait)
    return sum(count for name, count in measured.deployments.items() if _are_alike(gpu, load_gpu(name)))


def _are_alike(gpu: Gpu, other: Gpu) -> bool:
    ratios = (gpu.memory_gb_per_s / other.memory_gb_per_s, gpu.bf16_tflops / other.bf16_tflops)
    return gpu.generation == other.generation and all(1 / _ALIKE_FACTOR <= ratio <= _ALIKE_FACTOR for ratio in ratios)
