"""What every format is read into. Metrics have our definitions, whatever the tool called them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True, kw_only=True)
class RequestRun:
    """One run, request by request."""

    trace: Trace
    # Aligned with the trace. NaN where not measured: such a request adds load and is not fitted.
    ttft_ms: NDArray[np.float64]
    e2e_ms: NDArray[np.float64]
    # How many the file names as having served requests.
    replicas: int | None = None
    # What the file states of the deployment, by dotted scenario key.
    settings: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    origin: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LoadPoint:
    """The summary of one load."""

    # What the file states of the workload and the deployment, by dotted scenario key.
    settings: dict[str, Any]
    # By metric (ttft, tpot, itl, e2e) and statistic (mean, p50, p99.9, ...). Never empty; each is above 0.
    latencies_ms: dict[tuple[str, str], float]
    # Text that is not a setting, as the file has it. Blanks are left out.
    tags: dict[str, str] = field(default_factory=dict)
    origin: str
    notes: tuple[str, ...] = ()


Measured = RequestRun | LoadPoint
