"""What every format is read into. Metrics have our definitions, whatever the tool called them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetfit.scenario.keys import find_setting
from fleetfit.workload import Trace

# Tags that say what was deployed.
PARALLELISM_COLUMNS = tuple(f"{pool}{name}" for pool in ("", "prefill_", "decode_") for name in ("dp", "pp", "ep"))
DEPLOYMENT_COLUMNS = (
    *PARALLELISM_COLUMNS,
    *("gpus", "speculative", "speculative_tokens", "accept_length", "checkpoint"),
    *("routing", "shared_prefix_tokens", "prefix_groups", "prompts_per_group"),
)
# What vLLM, SGLang and their benchmarks call our columns.
SERVER_SPELLINGS = {
    theirs: ours
    for ours, spellings in {
        "tp": ("tensor_parallel_size", "tensor_parallel", "tp_size"),
        "dp": ("data_parallel_size", "data_parallel", "dp_size"),
        "pp": ("pipeline_parallel_size", "pipeline_parallel", "pp_size"),
        "ep": ("expert_parallel_size", "ep_size"),
        "gpus": ("num_gpus", "gpu_count"),
        "speculative": ("speculative_algorithm", "speculative_method", "spec_decoding"),
        "speculative_tokens": ("num_speculative_tokens", "speculative_num_steps"),
    }.items()
    for theirs in spellings
}


COLUMN_NAMES = {"quantization": "dtype", "prefill": "prefill_workers", "decode": "decode_workers"}


@dataclass(frozen=True, kw_only=True)
class _Stated:
    # The file, and the line or item within it.
    origin: str
    # What the file states of the workload and the deployment, by dotted scenario key.
    settings: dict[str, Any] = field(default_factory=dict)
    # Text that is not a setting, as the file has it. Blanks are left out.
    tags: dict[str, str] = field(default_factory=dict)
    # What the reader assumed or left out.
    notes: tuple[str, ...] = ()

    def columns(self) -> dict[str, str]:
        """Return the settings and the tags, under the names that they have as columns of a table of loads."""
        stated = {find_setting(key).name or key: str(value) for key, value in self.settings.items()}
        return {COLUMN_NAMES.get(name, name): value for name, value in stated.items()} | self.tags


@dataclass(frozen=True, kw_only=True)
class RequestRun(_Stated):
    """One run, request by request."""

    trace: Trace
    # These line up with the trace, and are NaN where nothing was measured. Such a request only adds load.
    ttft_ms: NDArray[np.float64]
    e2e_ms: NDArray[np.float64]
    # How many replicas the file names as having served requests.
    replicas: int | None = None

    @property
    def is_measured(self) -> NDArray[np.bool_]:
        """Whether each request has either latency."""
        return ~(np.isnan(self.ttft_ms) & np.isnan(self.e2e_ms))


@dataclass(frozen=True, kw_only=True)
class LoadPoint(_Stated):
    """The summary of one steady load."""

    # The keys are a metric (ttft, tpot, itl or e2e) and a statistic (mean, p50, p99.9, ...). Each value is above 0.
    latencies_ms: dict[tuple[str, str], float]


Measurement = RequestRun | LoadPoint
