"""Models, GPUs and engine versions, and the memory size and step cost that follow from them."""

from fleetfit.hardware.bias import ErrorRange, ModelError
from fleetfit.hardware.catalogue import UNKNOWN
from fleetfit.hardware.deployment import Deployment, tensor_parallel_sizes
from fleetfit.hardware.gpus import Gpu, gpu_names, load_gpu, rentable_gpu_names
from fleetfit.hardware.memory import MemoryLayout, memory_layout
from fleetfit.hardware.model import Model
from fleetfit.hardware.model_loader import load_model, model_names
from fleetfit.hardware.parallelism import Parallelism
from fleetfit.hardware.profile import Profile, Seen, read_profile, write_profile
from fleetfit.hardware.roofline import CostConstants, fitted_constants, front_end_delay, step_cost
from fleetfit.hardware.servers import EngineDefaults, engine_for_version, load_engine
from fleetfit.hardware.startup import check_kernels, check_memory, check_parallelism, check_settings

__all__ = [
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
    "load_engine",
    "load_gpu",
    "load_model",
    "memory_layout",
    "model_names",
    "read_profile",
    "rentable_gpu_names",
    "step_cost",
    "tensor_parallel_sizes",
    "write_profile",
]
