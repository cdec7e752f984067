"""A profile: cost constants fitted to one server, with what was seen of it. It is a small JSON file."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from fleetfit.errors import InputError, unreadable_format
from fleetfit.files import replacing
from fleetfit.hardware.constants import CostConstants, fitted_constants, without_new_terms
from fleetfit.hardware.evidence import ModelError
from fleetfit.hardware.gpus import UNKNOWN, Gpu, load_gpu
from fleetfit.hardware.servers import EngineDefaults, load_engine
from fleetfit.scenario.keys import flatten
from fleetfit.scenario.loading import read_layer
from fleetfit.scenario.settings import DEFAULT_ENGINE, Hardware, Scenario, Server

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
