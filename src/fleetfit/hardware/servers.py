"""What each release of a server does when a setting is left open. data/engines.toml has what changed when."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from fleetfit.engine.spec import Role
from fleetfit.errors import InputError, unknown_name
from fleetfit.hardware.gpus import Gpu, Row, read_catalogue
from fleetfit.hardware.model import Model

# A release is its major, minor and patch numbers.
Release = tuple[int, int, int]

# On most GPUs, vLLM captures steps of up to this many tokens as CUDA graphs.
USUAL_GRAPH_TOKENS = 512

_RELEASE = r"(\d{1,2}\.\d{1,3}(?:\.\d{1,3})?)"
# A table of measurements that leaves the version blank is taken to mean this one.
_UNSTATED = "vllm-0.11"
# These names mean a server's newest known release. Of the last two only one is known, which stands for any version.
_ANY_VERSION = r"(-v?\d[\w.+-]*)?"
_NAMES = {"vllm": "vllm", "sglang": f"sglang{_ANY_VERSION}", "trtllm": f"(trt|(trt|tensorrt)[-_ ]?llm){_ANY_VERSION}"}


@dataclass(frozen=True, kw_only=True)
class EngineDefaults:
    """The behaviour of one release of vLLM, SGLang or TensorRT-LLM."""

    # `load_engine` gives this engine for this name.
    name: str = field(compare=False)
    kind: Literal["vllm", "sglang", "trtllm"]
    release: Release
    block_size: int
    # None means that it depends on the GPU and the settings.
    gpu_memory_utilization: float | None = None
    # Unless a utilisation is set, the cache takes whatever is free after warm-up, less a margin.
    cache_takes_free_memory: bool = False
    async_scheduling: bool
    async_with_stages: bool = False
    # A request is admitted only if its whole prompt fits in the cache.
    reserve_full_prompt: bool
    # Or only if its whole output will fit too, so that none is ever preempted.
    reserve_full_output: bool = False
    # The ranks of a colocated replica hold back prompts for up to this many steps. None means that it has no such rule.
    attention_dp_timeout_iters: int | None = None
    # Output past the length limit is cut short. Otherwise the request is rejected.
    truncate_output: bool
    # Whether CUDA graphs count against the utilisation, or live in the memory that it leaves.
    reserves_cuda_graphs: bool = False
    # The trial run at start-up takes this much memory to sample, and may still hold its buffers for experts by then.
    sampler_bytes_per_logit: int = 0
    keeps_expert_workspace: bool = False
    # Whether the sampler does without sorting wherever FlashInfer is installed, as it is in vLLM's container.
    flashinfer_replaces_sort: bool = False
    # The default for tokens per step on GPUs of 160 GiB or more.
    largest_token_budget: int
    # The largest step that is captured as a CUDA graph on data-centre Blackwell.
    blackwell_graph_tokens: int = USUAL_GRAPH_TOKENS
    # Whether the prefix cache is on by default for a model with recurrent state.
    caches_hybrid_prefixes: bool
    # These say when sliding windows and recurrent state are freed and cached. docs/simulator.md has the rules.
    frees_windows_after_step: bool = False
    strands_states: bool = False
    caches_every_local_block: bool = True
    caches_shared_prefixes: bool = False
    caches_state_within_chunk: bool = False
    caches_decode_state: bool = False
    # Whether YaRN stretches the length limit that a config states.
    stretches_yarn: bool = False
    # The only values that --block-size takes, if it has such a list.
    block_size_choices: Sequence[int] = field(default=(), compare=False)
    # SGLang runs prefill in steps of its own before any decode, and admits a request only with room for some output.
    prefill_first: bool = False
    reserved_output_tokens: int = 0

    @property
    def is_vllm(self) -> bool:
        return self.kind == "vllm"

    @property
    def is_sglang(self) -> bool:
        return self.kind == "sglang"

    @property
    def is_trtllm(self) -> bool:
        return self.kind == "trtllm"

    def is_at_least(self, release: str) -> bool:
        """Whether this is that release, such as "0.11.1", or a later one. vllm-0.11 is 0.11.0."""
        return self.release >= parse_release(release)

    @property
    def stand_in_release(self) -> str | None:
        """The newest known release, if this one is newer still and is taken to behave as it does."""
        newest = list(_changes(self.kind))[-1]
        return newest if self.release[:2] > parse_release(newest)[:2] else None

    def in_its_container(self) -> "EngineDefaults":
        """Returns it with FlashInfer's sampler, as benchmarks usually run it. A plan cannot count on having that."""
        lean_bytes = load_engine("vllm").sampler_bytes_per_logit
        return replace(self, sampler_bytes_per_logit=lean_bytes) if self.flashinfer_replaces_sort else self

    def default_utilization(self, *, transfers_kv: bool = False) -> float | None:
        """None means that the cache takes what is free. With NIXL, it does so only on the few hosts that have IMEX."""
        return None if self.cache_takes_free_memory and not transfers_kv else self.gpu_memory_utilization

    def schedules_asynchronously(self, role: Role, pp: int) -> bool:
        """The default for --async-scheduling. TensorRT-LLM's manual turns it off for a prefill pool."""
        if pp > 1 and not self.async_with_stages:
            return False
        return self.async_scheduling and not (self.is_trtllm and role == "prefill")

    def serving(self, model: Model) -> Model:
        """Returns the model with the length limit that this server reads from its config."""
        stated = model.stated_position_tokens
        return replace(model, max_position_tokens=stated) if stated and not self.stretches_yarn else model

    def takes_block_size(self, tokens: int) -> bool:
        return not self.block_size_choices or tokens in self.block_size_choices

    def token_budget(self, gpu: Gpu) -> int:
        """The default for --max-num-batched-tokens."""
        if gpu.memory_gib >= 160 or self.is_trtllm:
            return self.largest_token_budget
        if self.is_sglang:
            return 2048 if gpu.memory_gib < 20 else 4096 if gpu.memory_gib < 60 else 8192
        return 8192 if _takes_large_batches(gpu) else 2048

    def graph_tokens(self, gpu: Gpu) -> int:
        """The tokens in the largest step that is captured as a CUDA graph."""
        return self.blackwell_graph_tokens if gpu.is_blackwell else USUAL_GRAPH_TOKENS

    def max_num_seqs(self, gpu: Gpu) -> int:
        return 2048 if not self.is_vllm else 1024 if _takes_large_batches(gpu) else 256


@lru_cache(maxsize=64)
def load_engine(name: str) -> EngineDefaults:
    """`name` is vllm-X.Y or vllm-X.Y.Z, vllm for the newest known release, sglang or trtllm."""
    spelling = name.strip().lower()
    for kind, names in _NAMES.items():
        if re.fullmatch(names, spelling, re.ASCII):
            return _engine(kind, kind, parse_release(list(_changes(kind))[-1]))
    numbers = re.fullmatch(rf"vllm-v?{_RELEASE}(?:[.+-]?(?:rc|post|dev|\d)[\w.+-]*)?", spelling, re.ASCII)
    if numbers is None:
        raise unknown_name(
            "engine", name, ("vllm", "vllm-X.Y", "sglang", "trtllm"), "X.Y is a release, as in vllm-0.26."
        )
    release, oldest = parse_release(numbers[1]), next(iter(_changes("vllm")))
    if release < parse_release(oldest):
        raise InputError(
            f"--engine {name}: releases before {oldest} have another scheduler. Use vllm-{oldest} or later."
        )
    return _engine(_vllm_name(release), "vllm", release)


def engine_for_version(engine: str, version: str | None) -> str:
    """Returns the name that `load_engine` takes for a measured server. `version` is free text, and may be a date."""
    engine, version = engine.strip().lower() or "vllm", (version or "").strip()
    if engine != "vllm":
        return load_engine(engine).name
    if not version:
        return _UNSTATED
    oldest = next(iter(_changes("vllm")))
    # A build from a checkout without tags calls itself 0.1.dev, whatever its age.
    if (numbers := re.search(rf"(?<![\d.]){_RELEASE}", version, re.ASCII)) and not version.startswith("0.1.dev"):
        return _vllm_name(max(parse_release(numbers[1]), parse_release(oldest)))
    if date := re.search(r"20\d\d-\d\d", version):
        earlier = [release for month, release in read_catalogue("engines")["months"].items() if month <= date[0]]
        return f"vllm-{earlier[-1] if earlier else oldest}"
    return "vllm"


@lru_cache(maxsize=256)
def parse_release(text: str) -> Release:
    major, minor, patch, *_ = (*map(int, text.split(".")), 0)
    return major, minor, patch


def _takes_large_batches(gpu: Gpu) -> bool:
    # vLLM singles out the A100 by name too.
    return gpu.memory_gib >= 70 and "a100" not in gpu.description.lower()


def _changes(kind: str) -> dict[str, Row]:
    """The fields that each release of this server changed, oldest first."""
    return read_catalogue("engines")[kind]


def _engine(name: str, kind: str, release: Release) -> EngineDefaults:
    fields: Row = {"name": name, "kind": kind, "release": release}
    for since, changes in _changes(kind).items():
        if parse_release(since) <= release:
            fields |= changes
    return EngineDefaults(**fields)


def _vllm_name(release: Release) -> str:
    return "vllm-" + ".".join(map(str, release if release[2] else release[:2]))
