"""How far public measurements are from the cost model, for deployments like a given one.

benchmarks/accuracy.py measures the ranges, with each model and GPU pair left out of the fit, for data/ranges.toml.
"""

from functools import cache, reduce

from msgspec import Struct, convert

from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.gpus import USUAL_NODE_GPUS, Gpu, load_gpu, read_catalogue
from fleetfit.hardware.layers import BlockSparseAttention, CompressedAttention, StateSpace

_FAMILY_NAMES = {
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "cdna3": "AMD CDNA 3",
    "cdna4": "AMD CDNA 4",
    "pcie": "PCIe cards",
    "ampere": "Ampere",
    "other": "other GPUs",
}
# Only these families were measured by several sources, and over more than one release.
_WELL_MEASURED_FAMILIES, _WELL_MEASURED_DEPLOYMENTS = ("hopper", "blackwell"), 10
# GPUs of one generation speak for each other if their peaks are within this factor, as the H100's and H200's are.
_ALIKE_FACTOR = 1.5
_RARE_LAYERS = (BlockSparseAttention, CompressedAttention, StateSpace)
_SMALLEST_PARAMETERS = 7e9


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


class Measured(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What was measured of one class of fleets."""

    error: ModelError
    # The number of deployments on each GPU of the catalogue.
    deployments: dict[str, int]


class Traits(Struct, frozen=True, kw_only=True):
    """What a fleet has as a whole, even if one of its pools has not."""

    is_disaggregated: bool = False
    has_ranks: bool = False
    has_drafts: bool = False


class Evidence(Struct, frozen=True, kw_only=True):
    """What public measurements say of one deployment."""

    # Words for messages, such as "disaggregated dense models on AMD CDNA 3".
    kind: str
    error: ModelError
    is_well_measured: bool


def classes_of(deployment: Deployment, traits: Traits) -> list[str]:
    """Names its tables in data/ranges.toml. Its range holds them all, and a measurement counts only for the first."""
    gpu, models = deployment.gpu, "moe" if deployment.model.experts else "dense"
    applies = {
        "pipeline": deployment.parallelism.pp > 1,
        f"ranks{'-disaggregated' * traits.is_disaggregated}": traits.has_ranks or deployment.parallelism.dp > 1,
        "disaggregated": traits.is_disaggregated and not traits.has_ranks,
        "speculative": traits.has_drafts,
        "amd": gpu.is_amd,
        "pcie": gpu.family == "pcie",
        f"{deployment.engine.kind}-{models}": True,
    }
    return [name for name, is_of_class in applies.items() if is_of_class]


def evidence_for(deployment: Deployment, traits: Traits) -> Evidence:
    gpu, parallelism, classes = deployment.gpu, deployment.parallelism, classes_of(deployment, traits)
    family, has_ranks = gpu.family, traits.has_ranks or parallelism.dp > 1
    # Hardly any measured replica has stages, or shards that are wider than a usual node.
    is_usual = parallelism.pp == 1 and parallelism.tp <= USUAL_NODE_GPUS and parallelism.gpus <= gpu.domain_gpus
    is_near = is_usual and _is_like_measured_models(deployment) and _deployments_like(gpu) > 0
    # What PCIe carries between several cards depends on the host.
    is_near &= family != "pcie" or parallelism.gpus == 1
    if is_near and has_ranks:
        is_near = _deployments_like(gpu, classes[0]) >= _WELL_MEASURED_DEPLOYMENTS
    # Disaggregation was measured with ranks and on other engines, and hardly with tensor parallelism on vLLM.
    is_own_kind = has_ranks or (
        not traits.is_disaggregated and _deployments_like(gpu, classes[-1]) >= _WELL_MEASURED_DEPLOYMENTS
    )
    errors = [measured(name).error for name in (*classes, *["unmeasured"] * (not is_near))]
    models = "mixture-of-experts models" if deployment.model.experts else "dense models"
    under = {"sglang": " under SGLang", "trtllm": " under TensorRT-LLM"}.get(deployment.engine.kind, "")
    return Evidence(
        kind=f"{'disaggregated ' * traits.is_disaggregated}{models} on {_FAMILY_NAMES[family]}{under}",
        error=reduce(ModelError.widened, errors),
        is_well_measured=is_usual and is_own_kind and family in _WELL_MEASURED_FAMILIES and (is_near or not has_ranks),
    )


@cache
def measured(name: str) -> Measured:
    return convert(read_catalogue("ranges")[name], Measured)


def _is_like_measured_models(deployment: Deployment) -> bool:
    """No more than a few measurements are of a small model, of these kinds of layer, or of these dense formats."""
    model = deployment.model
    is_rare_format = model.value_bytes > 2 or (not model.experts and model.quantization in ("int4", "int8"))
    has_rare_layers = any(isinstance(group, _RARE_LAYERS) for group in model.groups)
    return model.parameters >= _SMALLEST_PARAMETERS and not is_rare_format and not has_rare_layers


@cache
def _deployments_like(gpu: Gpu, name: str | None = None) -> int:
    """Counts the measured deployments of one class, or of any, that ran on GPUs like this one."""
    tables = map(measured, [name] if name else read_catalogue("ranges"))
    return sum(
        count for table in tables for other, count in table.deployments.items() if _are_alike(gpu, load_gpu(other))
    )


def _are_alike(gpu: Gpu, other: Gpu) -> bool:
    ratios = (gpu.memory_gb_per_s / other.memory_gb_per_s, gpu.bf16_tflops / other.bf16_tflops)
    return gpu.generation == other.generation and all(1 / _ALIKE_FACTOR <= ratio <= _ALIKE_FACTOR for ratio in ratios)
