"""Models, GPUs and server releases, and the memory size and step cost that follow from them.

A `Model` (model.py) is groups of layers (layers.py), loaded from the catalogue or a config (model_loader.py). With a
`Gpu`, a `Parallelism` and a server's release it makes a `Deployment`. From that, memory.py works out the KV cache,
startup.py whether the server would start, and roofline.py what a step costs, under the constants of constants.py.
evidence.py says how far public measurements are from that, and profile.py stores a fit to a user's own.
"""

from fleetfit.hardware.constants import FACTORS, CostConstants, fitted_constants, largest_share_of_peak, peak_constants
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.evidence import ErrorRange, ModelError
from fleetfit.hardware.gpus import UNKNOWN, Gpu, gpu_names, load_gpu, rentable_gpu_names
from fleetfit.hardware.layers import Parallelism
from fleetfit.hardware.memory import MemoryLayout, memory_layout
from fleetfit.hardware.model import Model
from fleetfit.hardware.model_loader import load_model, model_names
from fleetfit.hardware.profile import Profile, Seen, read_profile, write_profile
from fleetfit.hardware.roofline import front_end_delay, step_cost
from fleetfit.hardware.servers import EngineDefaults, engine_for_version, load_engine
from fleetfit.hardware.startup import (
    check_kernels,
    check_memory,
    check_parallelism,
    check_settings,
    parallelisms,
    tensor_parallel_sizes,
)

__all__ = [
    "FACTORS",
    "UNKNOWN",
    "CostConstants",
    "Deployment",
    "EngineDefaults",
    "ErrorRange",
    "Gpu",
    "MemoryLayout",
    "Model",
    "ModelError",
    "Parallelism",
    "Profile",
    "Seen",
    "check_kernels",
    "check_memory",
    "check_parallelism",
    "check_settings",
    "engine_for_version",
    "fitted_constants",
    "front_end_delay",
    "gpu_names",
    "largest_share_of_peak",
    "load_engine",
    "load_gpu",
    "load_model",
    "memory_layout",
    "model_names",
    "parallelisms",
    "peak_constants",
    "read_profile",
    "rentable_gpu_names",
    "step_cost",
    "tensor_parallel_sizes",
    "write_profile",
]
