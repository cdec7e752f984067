"""What measurements say of the cost model: how far public ones are from it, and a `Profile` fitted to a user's own.

benchmarks/accuracy.py measures the ranges, with each model and GPU pair left out of the fit, for data/ranges.toml.
"""

from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, convert, structs

from fleetfit.errors import InputError, unreadable_format
from fleetfit.files import replacing
from fleetfit.hardware.constants import CostConstants, fitted_constants, without_new_terms
from fleetfit.hardware.gpus import UNKNOWN, USUAL_NODE_GPUS, Gpu, load_gpu, read_catalogue
from fleetfit.hardware.layers import BlockSparseAttention, CompressedAttention, StateSpace
from fleetfit.hardware.servers import Deployment, EngineDefaults, load_engine
from fleetfit.scenario.keys import flatten
from fleetfit.scenario.loading import read_layer
from fleetfit.scenario.settings import DEFAULT_ENGINE, Hardware, Scenario, Server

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


# Profiles

PROFILE_FORMAT = 2
_MAX_BYTES = 1 << 20
_REMEDY = "Make it again with `fleetfit calibrate`."
# No fit goes this far from where it starts, and beyond it step times could overflow.
_MAX_FACTOR = 1e7
# These constants are not scales, and have ranges of their own.
_RANGES = {"knee_sharpness": (1, 20), "routing_diversity": (0.1, 1)}
# In format 1, one set of constants served every GPU, and these were factors on it for data-centre Blackwell.
_BLACKWELL_FACTORS = tuple(f"blackwell_{name}_efficiency" for name in ("memory", "matmul", "link", "expert_memory"))
# Every profile has these constants. One that came later may be missing, so do not add it here.
_FIRST_CONSTANTS = """
    memory_efficiency kv_read_efficiency matmul_efficiency attention_efficiency link_efficiency eight_bit_efficiency
    four_bit_efficiency widening_efficiency block_scaling_efficiency expert_memory_efficiency expert_matmul_efficiency
    routing_diversity expert_imbalance knee_sharpness layer_s prefill_layer_s expert_layer_s quantizing_layer_s
    block_scaling_layer_s eager_layer_s eager_expert_layer_s eager_quantizing_layer_s nvlink_latency_s pcie_latency_s
    network_latency_s network_bytes_per_s sampler_bytes_per_logit host_step_s host_sequence_s front_end_s
    front_end_token_s
""".split()  # noqa: SIM905
# Format 1 knew nothing of ranks and stages, so it has these at their defaults. Any other that it lacks has no effect.
_LAYOUT_CONSTANTS = ("all_to_all_s", "all_to_all_efficiency", "rank_sync_s", "stage_hop_s", "expert_popularity_spread")


class Seen(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The least and the most that the measurements held."""

    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    # The mean number of requests that a replica was serving, as each request found it.
    running_requests: tuple[float, float]
    # The same number, with the waiting requests counted too.
    requests_in_flight: tuple[float, float] | None = None
    # Whether they were of a prefill pool and a decode pool, and not of colocated replicas.
    is_disaggregated: bool = False


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Cost constants fitted to one server, with what was seen of it. The JSON file has these fields and names."""

    fleetfit_profile: int = PROFILE_FORMAT
    hardware: Hardware
    # What the measurements stated or showed of the server's settings.
    server: Server
    # All the constants are stored, so that a profile keeps its meaning when the built-in ones are refitted.
    constants: CostConstants
    # None means that there were too few measurements to leave any out.
    error: ModelError | None
    seen: Seen
    # The measurements could not tell these factors apart, so they stay near 1.
    unpinned: tuple[str, ...] = ()
    # Each is a reason not to trust the fit, in words that follow "The profile".
    doubts: tuple[str, ...] = ()
    # These record what the names in `hardware` stood for, since a GPU file or a config can be edited.
    gpu_figures: dict[str, float | bool | str] | None = None
    model_shape: tuple[int, ...] | None = None

    @property
    def carries_over(self) -> bool:
        """Whether it says anything of other hardware. If not, it gives the same step times on any."""
        return UNKNOWN not in (self.hardware.model, self.hardware.gpu)

    @property
    def engine(self) -> EngineDefaults:
        return load_engine(self.server.engine or DEFAULT_ENGINE)

    @property
    def built_in_constants(self) -> CostConstants:
        """Those that the measured server would have without a profile. Its GPU file may have been edited since."""
        return fitted_constants(load_gpu(str(self.hardware.gpu)).with_figures(self.gpu_figures or {}), self.engine)

    def constants_for(self, gpu: Gpu, engine: EngineDefaults) -> CostConstants:
        """On another GPU or engine, each constant is as many times the built-in one as it is on the measured server."""
        # Measurements that named no engine may have been of this one, so its factors must not count again.
        engine = engine if self.server.engine else self.engine
        is_measured_gpu = gpu.name == self.hardware.gpu and gpu == gpu.with_figures(self.gpu_figures or {})
        if not self.carries_over or (is_measured_gpu and engine == self.engine):
            return self.constants
        here, there = structs.asdict(self.built_in_constants), structs.asdict(fitted_constants(gpu, engine))
        return self.constants.times({name: there[name] / here[name] for name in here if there[name] != here[name]})


class _Format1Profile(Profile, frozen=True, kw_only=True):
    """It was fitted under one set of constants for data-centre Blackwell and one for the rest, whatever the engine."""

    blackwell_constants: CostConstants

    def constants_for(self, gpu: Gpu, engine: EngineDefaults) -> CostConstants:
        return self.blackwell_constants if gpu.is_blackwell else self.constants


def write_profile(profile: Profile, path: str | Path) -> None:
    document = msgspec.to_builtins(profile)
    for section in ("hardware", "server"):
        document[section] = {key: value for key, value in document[section].items() if value is not None}
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def read_profile(path: str) -> Profile:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: {reason}. Give a profile that `fleetfit calibrate` wrote.") from None
    return _decode(path, content)


@lru_cache(maxsize=8)
def _decode(path: str, content: bytes) -> Profile:
    """A plan reads its profile for every candidate, so the result is kept for as long as the file is unchanged."""
    try:
        document = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or "fleetfit_profile" not in document:
        raise InputError(f"{path} is not a profile. Make one from measurements with `fleetfit calibrate`.")
    if (version := document["fleetfit_profile"]) not in (1, PROFILE_FORMAT):
        raise unreadable_format(path, version, PROFILE_FORMAT)
    try:
        stored = msgspec.convert(document.get("constants", {}), dict[str, float])
        own = {name: value for name, value in stored.items() if version > 1 or name not in _BLACKWELL_FACTORS}
        profile = msgspec.convert(document | {"constants": own}, Profile)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. {_REMEDY}") from None
    _check(path, profile, stored)
    needed = [*_FIRST_CONSTANTS, *(_BLACKWELL_FACTORS if version == 1 else ())]
    if missing := [name for name in needed if name not in stored]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{path}: constants lacks {missing[0]}{more}. {_REMEDY}")
    profile = structs.replace(profile, constants=structs.replace(profile.constants, **without_new_terms(own.keys())))
    return _from_format_1(profile, stored) if version == 1 else profile


def _from_format_1(profile: Profile, stored: dict[str, float]) -> Profile:
    """Switches off each part of the cost model that format 1 did not have, so that it predicts what it did."""
    lacked = [name for name in CostConstants.__struct_fields__ if name not in (*stored, *_LAYOUT_CONSTANTS)]
    constants = structs.replace(
        profile.constants, **{name: float(name.endswith(("efficiency", "factor"))) for name in lacked}
    )
    memory, matmul, link, expert_memory = (stored[name] for name in _BLACKWELL_FACTORS)
    # The factor for experts stood in place of two others.
    blackwell = structs.replace(constants, expert_memory_efficiency=expert_memory / memory).times(
        {"memory_efficiency": memory, "matmul_efficiency": matmul, "link_efficiency": link}
    )
    fields: dict[str, Any] = structs.asdict(profile) | {"constants": constants, "blackwell_constants": blackwell}
    return _Format1Profile(**fields)


def _check(path: str, profile: Profile, constants: dict[str, float]) -> None:
    """Refuses values that have the right type but are out of range."""
    read_layer(flatten(Scenario(hardware=profile.hardware, server=profile.server)), lambda key: f"{path}: {key}")
    if not (profile.hardware.model and profile.hardware.gpu and profile.hardware.tp):
        raise InputError(f"{path}: hardware lacks a model, a gpu or a tp. {_REMEDY}")
    for name, value in constants.items():
        usual = getattr(CostConstants(), name, 1.0)
        low, high = _RANGES.get(name, (usual / _MAX_FACTOR, usual * _MAX_FACTOR))
        if not low <= value <= high:
            raise InputError(f"{path}: constants.{name} is {value:g}, outside {low:g} to {high:g}. {_REMEDY}")
    for name, error in structs.asdict(profile.error).items() if profile.error else ():
        if not 0 < error.low <= 1 <= error.high < _MAX_FACTOR:
            raise InputError(f"{path}: error.{name} must have 0 < low <= 1 <= high. {_REMEDY}")
