"""What each version of the server does when a setting is left open."""

import re
from dataclasses import dataclass

from fleetfit.errors import unknown_name
from fleetfit.hardware.catalogue import find_row, read_catalogue
from fleetfit.hardware.gpus import Gpu

_OLDEST, _FIRST_ASYNC, _NEWEST = "vllm-0.11", "vllm-0.19", "vllm"
# vLLM 0.14 of January 2026 turned async scheduling on. The second version is midway between our two later sets.
_ASYNC_SINCE, _ASYNC_SINCE_YEAR, _NEWEST_SINCE = (0, 14), 2026, (0, 27)
# These overlap scheduling with the GPU, and take a fixed share of memory.
_OTHER_ENGINES = ("sglang", "trtllm", "tensorrt-llm")


@dataclass(frozen=True, kw_only=True)
class EngineDefaults:
    name: str
    version: str
    block_size: int
    # None: the cache takes whatever is free after warm-up, less a margin.
    gpu_memory_utilization: float | None = None
    async_scheduling: bool
    reserve_full_prompt: bool
    truncate_output: bool
    # Whether CUDA graphs count against the utilisation, or live in the memory that it leaves.
    reserves_cuda_graphs: bool
    # The budget on GPUs of 160 GiB or more.
    largest_token_budget: int
    prefill_first: bool = False
    reserved_output_tokens: int = 0

    @property
    def is_sglang(self) -> bool:
        return self.name == "sglang"

    def token_budget(self, gpu: Gpu) -> int:
        if gpu.memory_gib >= 160:
            return self.largest_token_budget
        if self.is_sglang:
            return 2048 if gpu.memory_gib < 20 else 4096 if gpu.memory_gib < 60 else 8192
        return 8192 if _takes_large_batches(gpu) else 2048

    def max_num_seqs(self, gpu: Gpu) -> int:
        return 2048 if self.is_sglang else 1024 if _takes_large_batches(gpu) else 256


def _takes_large_batches(gpu: Gpu) -> bool:
    # vLLM singles out the A100 by name too.
    return gpu.memory_gib >= 70 and "a100" not in gpu.description.lower()


def engine_names() -> tuple[str, ...]:
    return tuple(read_catalogue("engines"))


def load_engine(name: str) -> EngineDefaults:
    row = find_row("engines", name)
    if row is None:
        raise unknown_name("engine", name, engine_names())
    return EngineDefaults(**row)


def engine_for_version(engine: str, version: str | None) -> str:
    """The name of the defaults nearest to a measured server's. `version` is free text; blank means vLLM 0.11."""
    engine, version = engine.strip().lower() or "vllm", (version or "").strip()
    if engine != "vllm" and engine not in _OTHER_ENGINES:
        if row := find_row("engines", engine):
            return str(row["name"])
        raise unknown_name("engine", engine, (*engine_names(), *_OTHER_ENGINES))
    if not version:
        return _OLDEST
    if engine != "vllm":
        return _FIRST_ASYNC
    if release := re.search(r"(?<!\d)(\d{1,2})\.(\d{1,3})", version):
        number = int(release[1]), int(release[2])
        return _OLDEST if number < _ASYNC_SINCE else _FIRST_ASYNC if number < _NEWEST_SINCE else _NEWEST
    if date := re.search(r"(20\d\d)-\d\d", version):
        return _OLDEST if int(date[1]) < _ASYNC_SINCE_YEAR else _FIRST_ASYNC
    return _NEWEST
