"""The constants of the cost model, their values for a GPU under an engine, and the factors that calibration fits.

They come in two layers. data/kernel_fits.toml has each GPU's own, fitted to timings of single kernels. data/cost.toml
has the factors by which whole servers differ from those: for all of them, for each engine, and for each family of GPUs.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, structs

from fleetfit.hardware.gpus import Gpu, load_gpu, read_catalogue
from fleetfit.hardware.model import Model
from fleetfit.hardware.servers import EngineDefaults

# Generations in one group run the same kernels. A GPU of any other borrows Hopper's constants.
_SAME_KERNELS = (("ampere", "ada", "blackwell-rtx"), ("hopper",), ("blackwell",))
_FAR_RIDGE = math.log(2)
# Each of these products is the share of a peak that some kernel reaches. If it is too high, its last factor is lowered.
_SHARES = [
    [f"{name}_efficiency" for name in product.split()]
    for product in (
        *("memory", "kv_read", "link", "matmul", "matmul eight_bit", "matmul four_bit"),
        "matmul eight_bit block_scaling",
        *("memory expert_memory", "memory expert_memory expert_four_bit_memory", "matmul expert_matmul"),
        "memory expert_memory expert_four_bit_memory widening expert_widening_memory",
        *(f"matmul expert_matmul {kind} expert_{kind}" for kind in ("eight_bit", "four_bit", "widening")),
        "matmul expert_matmul eight_bit block_scaling expert_eight_bit",
        *(f"matmul expert_matmul {kind} expert_{kind} expert_mxfp4" for kind in ("eight_bit", "widening")),
    )
]
_MOST_OF_PEAK = 0.95
# GeForce cards add up their products at half the rate, and so have fewer than this many operations for each byte.
_GEFORCE_RIDGE = 200
_LINK_CONSTANTS = (
    *("link_efficiency", "crowded_link_efficiency", "link_ramp_bytes"),
    *("all_reduce_s", "nvlink_latency_s", "pcie_latency_s"),
)


class CostConstants(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What neither a model's shape nor a GPU's datasheet says. One set serves every model.

    These defaults stand where no kernel was timed. A name that ends in `efficiency` is a share of a peak or a factor on
    one, a name that ends in `_per_s` is a rate, and any other that ends in `_s` is a time.
    """

    # GEMMs reach these shares of the datasheet's peaks.
    memory_efficiency: float = 0.88
    matmul_efficiency: float = 0.75
    # These multiply `matmul_efficiency` on 8-bit units, on 4-bit units, and where weights are first widened to 16 bits.
    eight_bit_efficiency: float = 0.90
    four_bit_efficiency: float = 0.70
    widening_efficiency: float = 0.80
    # This multiplies it again where FP8 weights are scaled block by block.
    block_scaling_efficiency: float = 0.80
    # Memory time and compute time combine as a p-norm with this power: 1 adds them, and infinity takes the longer.
    knee_sharpness: float = 2.5
    # This multiplies `memory_efficiency` in the kernels between the GEMMs.
    activation_efficiency: float = 1.0
    # Quantising a GEMM's input takes as long as moving this many bytes for each value.
    quantizing_bytes: float = 4

    # Experts run many small products. These multiply the efficiencies of a GEMM in the same format, and its power.
    expert_memory_efficiency: float = 0.90
    expert_matmul_efficiency: float = 0.80
    expert_knee_factor: float = 1.0
    # These multiply the first where the weights have 4 bits or are widened, and the second for each narrow format.
    expert_four_bit_memory_efficiency: float = 1.0
    expert_widening_memory_efficiency: float = 1.0
    expert_eight_bit_efficiency: float = 1.0
    expert_four_bit_efficiency: float = 1.0
    expert_widening_efficiency: float = 1.0
    # This multiplies the second again for MXFP4, which has kernels of its own.
    expert_mxfp4_efficiency: float = 1.2
    # The shard of an expert that is this wide runs at half the speed of a very wide one.
    expert_half_speed_width: float = 200
    # This multiplies their speed where an all-to-all brings each GPU only the tokens of its whole experts.
    dispatch_efficiency: float = 1.0
    # Tokens favour the same experts: n of them touch as many as n ** this would by uniform chance.
    routing_diversity: float = 0.80
    # Where a shared expert does the common work, they favour them less: this multiplies 1 less that power.
    shared_routing_factor: float = 0.7
    # Under expert parallelism, the busiest GPU gets this many times the mean number of tokens.
    expert_imbalance: float = 1.2
    # It reads more experts than the mean by chance. This multiplies that excess.
    busiest_reads_factor: float = 1.0
    # Over data-parallel ranks, the load of the busiest grows as experts' popularity varies by this share of its mean.
    expert_popularity_spread: float = 1.5

    # Attention reaches these shares of the bandwidth in decode, and of the 16-bit peak in prefill.
    kv_read_efficiency: float = 0.85
    attention_efficiency: float = 0.55
    # These multiply the two with an FP8 cache.
    fp8_kv_read_efficiency: float = 0.90
    fp8_attention_efficiency: float = 1.1
    # These multiply the second in MLA's decode, with an index that picks tokens, and in recurrent layers.
    latent_decode_efficiency: float = 1.0
    sparse_attention_efficiency: float = 0.7
    recurrent_efficiency: float = 0.05

    # A step has kernels that take about as long whatever the batch: some once, and most in each block.
    step_s: float = 0.2e-3
    layer_s: float = 35e-6
    # A block has more of them with each of these.
    expert_layer_s: float = 20e-6
    shared_expert_layer_s: float = 10e-6
    qk_norm_layer_s: float = 8e-6
    latent_layer_s: float = 15e-6
    index_layer_s: float = 50e-6
    recurrent_layer_s: float = 10e-6
    quantizing_layer_s: float = 10e-6
    block_scaling_layer_s: float = 15e-6
    # This is added to each block when prefill rules out one CUDA graph for the whole step.
    prefill_layer_s: float = 30e-6
    # Outside a CUDA graph, the CPU takes this long to launch a block's kernels, and longer with each of the others.
    eager_layer_s: float = 300e-6
    eager_expert_layer_s: float = 300e-6
    eager_quantizing_layer_s: float = 300e-6
    eager_latent_layer_s: float = 300e-6
    eager_index_layer_s: float = 500e-6
    eager_recurrent_layer_s: float = 500e-6

    # A long all-reduce reaches this share of a link. Without NVLink, the second applies for each doubling past 2 GPUs.
    link_efficiency: float = 0.65
    crowded_link_efficiency: float = 0.8
    # One of this many bytes reaches half of that speed.
    link_ramp_bytes: float = 0.5e6
    # It has the first latency whatever its size, and another for each doubling of the GPUs in it.
    all_reduce_s: float = 3e-6
    nvlink_latency_s: float = 1e-6
    pcie_latency_s: float = 8e-6
    # Over the network it has this much more, and a 400 Gbit/s port carries this much.
    network_latency_s: float = 25e-6
    network_bytes_per_s: float = 50e9
    # Sending a layer's tokens to their experts and back takes this long at the least, and reaches this share of a link.
    all_to_all_s: float = 55e-6
    all_to_all_efficiency: float = 0.55
    # Before each step, data-parallel ranks tell each other their numbers of tokens. This is for each doubling of them.
    rank_sync_s: float = 100e-6
    # A pipeline stage takes this long to hand a batch to the next, besides the time of its bytes.
    stage_hop_s: float = 500e-6

    # Sampling reads and writes the logits several times.
    sampler_bytes_per_logit: float = 32
    # The CPU schedules, prepares inputs and handles outputs: once per step, and once for each request in it.
    host_step_s: float = 0.6e-3
    host_sequence_s: float = 15e-6
    # HTTP and tokenising take this long per request, and per prompt token.
    front_end_s: float = 10e-3
    front_end_token_s: float = 3e-6
    # In a disaggregated fleet, a request also goes through a proxy and a second server's front end.
    handover_s: float = 30e-3
    # A fresh server compiles kernels during its first requests: on AMD, and for experts, recurrent layers and ranks.
    compile_s: float = 0.3
    compile_expert_s: float = 0.5
    compile_recurrent_s: float = 5.0
    compile_ranks_s: float = 1.0

    def times(self, factors: Mapping[str, float]) -> "CostConstants":
        """Returns the constants with some of them multiplied, each rounded to five digits."""
        changes = {name: float(f"{getattr(self, name) * factor:.5g}") for name, factor in factors.items()}
        return structs.replace(self, **changes)


def is_speed(constant: str) -> bool:
    """Whether a larger value makes a step shorter."""
    return constant.endswith(("efficiency", "_per_s"))


def factor_tables(gpu: Gpu, engine: EngineDefaults) -> list[str]:
    """Names the tables of data/cost.toml that apply."""
    is_rtx = gpu.generation in ("ada", "blackwell-rtx")
    chips = "rtx" if is_rtx else gpu.generation
    applies = {
        "amd": gpu.is_amd,
        "geforce": is_rtx and 1e3 * gpu.bf16_tflops / gpu.memory_gb_per_s < _GEFORCE_RIDGE,
        # This one has only the constants of links.
        "pcie": gpu.family == "pcie",
    }
    return ["all", engine.kind, chips, f"{engine.kind}-{chips}", *(name for name in applies if applies[name])]


# A table of data/cost.toml may give one factor for all the constants of such a group.
GROUPS = {
    name: tuple(constant for constant in CostConstants.__struct_fields__ if re.search(pattern, constant))
    for name, pattern in {
        "kernels": "^step_s|^(?!eager|prefill).*layer_s",
        "expert_kernels": "^(shared_)?expert_layer_s",
        "launches": "^eager",
        "expert_launches": "^eager_(expert|latent)",
        "link_latency": "^(all_reduce|nvlink_latency|pcie_latency)_s|link_ramp",
        "rank_latency": "^(all_to_all|rank_sync)_s",
        "host": "^host",
        "compiling": "^compile",
    }.items()
}


@lru_cache(maxsize=256)
def fitted_constants(gpu: Gpu, engine: EngineDefaults) -> CostConstants:
    return with_factors(gpu, engine, read_catalogue("cost"))


def with_factors(gpu: Gpu, engine: EngineDefaults, tables: Mapping[str, Mapping[str, float]]) -> CostConstants:
    """Returns the GPU's own constants times the factors that apply, from tables like those of data/cost.toml."""
    factors: defaultdict[str, float] = defaultdict(lambda: 1)
    for table in factor_tables(gpu, engine):
        for name, factor in tables.get(table, {}).items():
            for constant in GROUPS.get(name, (name,)):
                factors[constant] *= factor
    return within_peaks(kernel_constants(gpu).times(factors))


def within_peaks(constants: CostConstants) -> CostConstants:
    """Nothing beats its datasheet, even if that would explain a setting that a measurement left unstated."""
    values = structs.asdict(constants)
    for *others, last in _SHARES:
        values[last] = min(values[last], _MOST_OF_PEAK / math.prod(values[name] for name in others))
    return CostConstants(**values)


@lru_cache(maxsize=64)
def kernel_constants(gpu: Gpu) -> CostConstants:
    """What kernel timings alone say of a GPU. One that was not timed borrows from its nearest relatives."""
    fits = read_catalogue("kernel_fits")
    timed = [load_gpu(name) for name in fits]
    generations = next((group for group in _SAME_KERNELS if gpu.generation in group), ("hopper",))
    relatives = [other for other in timed if other.generation in generations]

    def distance(other: Gpu) -> tuple[bool, float]:
        sizes = _apart(gpu.memory_gb_per_s, other.memory_gb_per_s) + _apart(gpu.memory_gib, other.memory_gib)
        return other.generation != gpu.generation, sizes + _apart(gpu.bf16_tflops, other.bf16_tflops)

    def ridge_distance(other: Gpu) -> float:
        return _apart(gpu.bf16_tflops / gpu.memory_gb_per_s, other.bf16_tflops / other.memory_gb_per_s)

    nearest = min(relatives, key=distance)
    # The more operations a GPU has for each byte of bandwidth, the harder its peak is to reach.
    computing = nearest if ridge_distance(nearest) < _FAR_RIDGE else min(relatives, key=ridge_distance)
    same_links = [other for other in timed if (other.family == "pcie") == (gpu.family == "pcie")]
    linked = min(same_links, key=lambda other: (_apart(gpu.link_gb_per_s, other.link_gb_per_s), distance(other)))
    values = {name: value for name, value in fits[nearest.name].items() if name not in _LINK_CONSTANTS}
    values |= {name: value for name, value in fits[linked.name].items() if name in _LINK_CONSTANTS}
    return CostConstants(**values | {"matmul_efficiency": fits[computing.name]["matmul_efficiency"]})


def _apart(first: float, second: float) -> float:
    return abs(math.log(first / second))


# Calibration


class Factor(NamedTuple):
    """A number that calibration fits. It multiplies `constants`, but divides speeds, so more is slower."""

    meaning: str
    constants: tuple[str, ...]
    # The standard deviation of its logarithm, before anything is measured.
    deviation: float
    # On a server that is slower all round, every factor on a time grows alike.
    is_time: bool = True
    # Its constant must stay in this range, if it has one.
    bounds: tuple[float, float] | None = None


_LATENCIES = ("all_reduce_s", "nvlink_latency_s", "pcie_latency_s", "network_latency_s")
_LATENCIES_OF_LAYOUTS = ("all_to_all_s", "rank_sync_s", "stage_hop_s")
# Each is under the name of its term in roofline.py. `activations` follows the factor of `weights`. The terms of ranks
# and stages follow those of `kernels` and `link`, so a profile of any layout says something of them.
_TERM_FACTORS = {
    "weights": Factor("reading weights", ("memory_efficiency",), 0.15),
    "matmul": Factor("matrix products", ("matmul_efficiency",), 0.3),
    # The two factors above apply to experts too. Their own is relative to that of the weights.
    "experts": Factor("reading experts", ("expert_memory_efficiency",), 0.25, is_time=False),
    "context": Factor("reading the KV cache", ("kv_read_efficiency",), 0.4),
    "attention": Factor("attention in prefill", ("attention_efficiency",), 0.4),
    "kernels": Factor("small kernels and link latency", (*GROUPS["kernels"], *_LATENCIES, *_LATENCIES_OF_LAYOUTS), 0.5),
    "prefill_step": Factor("the extra of a step with prefill", ("prefill_layer_s",), 1.0),
    "launches": Factor("launching a large step's kernels", GROUPS["launches"], 0.7),
    "link": Factor("all-reduce traffic", ("link_efficiency", "all_to_all_efficiency"), 0.4),
    "sampling": Factor("sampling", ("sampler_bytes_per_logit",), 0.8),
    "host_step": Factor("host time a step", ("host_step_s",), 0.8),
    "host_sequence": Factor("host time a request in a step", ("host_sequence_s",), 0.8),
}
# The front end and compiling are outside the step. The other two shape the token curve.
_OTHER_FACTORS = {
    "front_end": Factor("front end, a request", ("front_end_s", "handover_s"), 1.0),
    "front_end_token": Factor("front end, a prompt token", ("front_end_token_s",), 1.2),
    "routing": Factor("how many experts a batch touches", ("routing_diversity",), 0.12, is_time=False, bounds=(0.3, 1)),
    "knee": Factor(
        "how sharply compute takes over from reading", ("knee_sharpness",), 0.4, is_time=False, bounds=(1, 12)
    ),
    "compiling": Factor("a fresh server's wait for kernels to compile", GROUPS["compiling"], 2.0, is_time=False),
}
# All that calibration fits, with the factors on times first.
FACTORS = dict(sorted((_TERM_FACTORS | _OTHER_FACTORS).items(), key=lambda item: not item[1].is_time))


def calibrated(constants: CostConstants, factors: Mapping[str, float]) -> CostConstants:
    """Returns the constants with these of `FACTORS` applied."""
    by_constant = {name: factor for term, factor in factors.items() for name in FACTORS[term].constants}
    return constants.times({name: 1 / factor if is_speed(name) else factor for name, factor in by_constant.items()})


def peak_constants() -> CostConstants:
    """The constants of a server that runs at the datasheet's peaks with no overhead. No real one is faster."""
    names = CostConstants.__struct_fields__
    efficiencies = {name: 1.0 for name in names if name.endswith("efficiency")}
    return CostConstants(
        **efficiencies | {"fp8_attention_efficiency": 2.0},
        **{name: 0.0 for name in names if name.endswith("_s") and not is_speed(name)},
        sampler_bytes_per_logit=0,
        link_ramp_bytes=0,
        quantizing_bytes=0,
        expert_half_speed_width=0,
        expert_imbalance=1,
        expert_popularity_spread=0,
        routing_diversity=0.3,
        shared_routing_factor=1,
        busiest_reads_factor=0,
        knee_sharpness=20,
    )


def largest_share_of_peak(constants: CostConstants, model: Model | None) -> tuple[float, str]:
    """Returns the highest share of the datasheet's peak at which these constants run any work, and that work.

    Every slowdown that may apply is counted, so the share is not overstated. `model` is None if it is not at hand.
    """
    matmul = constants.matmul_efficiency
    if model is None or model.experts:
        matmul *= min(1, constants.expert_matmul_efficiency)
    if model is None or model.quantization:
        matmul *= min(1, constants.widening_efficiency, constants.eight_bit_efficiency, constants.four_bit_efficiency)
    shares = {"weights": constants.memory_efficiency, "matmul": matmul, "context": constants.kv_read_efficiency}
    return max((share, FACTORS[term].meaning) for term, share in shares.items())


def without_new_terms(stored: Set[str]) -> dict[str, float]:
    """Returns the constants that make a term cost nothing, for each term that is wholly newer than a profile.

    Its fit has already put that time into the other terms.
    """
    new = [factor for factor in (*_TERM_FACTORS.values(), FACTORS["compiling"]) if stored.isdisjoint(factor.constants)]
    return {name: math.inf if is_speed(name) else 0.0 for factor in new for name in factor.constants}
