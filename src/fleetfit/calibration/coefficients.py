"""What a calibration adjusts: factors on the physical model's terms, so that they mean something elsewhere too."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.hardware import CostConstants


class Coefficient(NamedTuple):
    meaning: str
    # The constants that it multiplies. Those that are efficiencies it divides, so that more is always slower.
    constants: tuple[str, ...]
    # How far from the physical model it may well be, as a logarithm.
    deviation: float


_TIMES = {
    "weights": Coefficient("reading weights", ("memory_efficiency",), 0.15),
    "matmul": Coefficient("matrix products", ("matmul_efficiency",), 0.3),
    "context": Coefficient("reading the KV cache", ("kv_read_efficiency",), 0.4),
    "attention": Coefficient("attention in prefill", ("attention_efficiency",), 0.4),
    "kernels": Coefficient(
        "small kernels and link latency",
        (
            *("layer_s", "expert_layer_s", "quantizing_layer_s", "block_scaling_layer_s"),
            *("nvlink_latency_s", "pcie_latency_s", "network_latency_s"),
        ),
        0.5,
    ),
    "prefill_step": Coefficient("the extra of a step with prefill", ("prefill_layer_s",), 1.0),
    "launches": Coefficient(
        "launching a large step's kernels", ("eager_layer_s", "eager_expert_layer_s", "eager_quantizing_layer_s"), 0.7
    ),
    "link": Coefficient("all-reduce traffic", ("link_efficiency",), 0.4),
    "sampling": Coefficient("sampling", ("sampler_bytes_per_logit",), 0.8),
    "host_step": Coefficient("host time a step", ("host_step_s",), 0.8),
    "host_sequence": Coefficient("host time a request in a step", ("host_sequence_s",), 0.8),
    "front_end": Coefficient("front end, a request", ("front_end_s",), 1.0),
    "front_end_token": Coefficient("front end, a prompt token", ("front_end_token_s",), 1.2),
}
COEFFICIENTS = _TIMES | {
    "experts": Coefficient("reading experts", ("expert_memory_efficiency", "blackwell_expert_memory_efficiency"), 0.25),
    "routing": Coefficient("how many experts a batch touches", ("routing_diversity",), 0.12),
    "knee": Coefficient("how sharply compute takes over from reading", ("knee_sharpness",), 0.4),
}
IS_TIME = np.array([name in _TIMES for name in COEFFICIENTS])
_RANGES = {"routing": (0.3, 1.0), "knee": (1.0, 12.0)}
_MAX_LOG_FACTOR = 12.0


def adjusted(constants: CostConstants, log_factors: Floats) -> CostConstants:
    changes = {
        name: float(f"{getattr(constants, name) * factor ** (-1 if name.endswith('efficiency') else 1):.5g}")
        for coefficient, factor in zip(COEFFICIENTS.values(), np.exp(log_factors), strict=True)
        for name in coefficient.constants
    }
    return structs.replace(constants, **changes)


def log_bounds(constants: CostConstants) -> tuple[Floats, Floats]:
    """The least and the greatest log factors. The range has room inside it even if a constant sits at one end."""
    bounds = [
        np.log(np.array(_RANGES[name]) / getattr(constants, coefficient.constants[0]))
        if name in _RANGES
        else (-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        for name, coefficient in COEFFICIENTS.items()
    ]
    lowest, highest = np.array(bounds).T
    return np.minimum(lowest, 0), np.maximum(highest, 0)
