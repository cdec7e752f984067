"""What neither a model's shape nor a GPU's datasheet says, and how far the result is from real servers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from msgspec import Struct, convert

from fleetfit.engine.spec import LinkSpec, StepCost
from fleetfit.hardware.catalogue import read_catalogue
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.gpus import GPUS_PER_NODE
from fleetfit.hardware.layers import Experts
from fleetfit.hardware.quantization import WEIGHT_FORMATS
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.units import NS_PER_S, PS_PER_S


class CostConstants(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One set serves every model. These defaults are where a refit starts; `fitted_constants` is what it found."""

    # Shares of the datasheet's peak that real kernels reach.
    memory_efficiency: float = 0.88
    kv_read_efficiency: float = 0.85
    matmul_efficiency: float = 0.70
    attention_efficiency: float = 0.55
    link_efficiency: float = 0.65
    # Multiply `matmul_efficiency`: on 8-bit units, on 4-bit units, and where weights are first widened to 16 bits.
    eight_bit_efficiency: float = 0.90
    four_bit_efficiency: float = 0.70
    widening_efficiency: float = 0.80
    # And again where FP8 weights are scaled block by block.
    block_scaling_efficiency: float = 0.80
    # Multiply the memory, matmul and link efficiencies on Blackwell data-centre GPUs.
    blackwell_memory_efficiency: float = 0.90
    blackwell_matmul_efficiency: float = 0.90
    blackwell_link_efficiency: float = 0.90
    # Multiply `memory_efficiency` and `matmul_efficiency` for the many small products of experts.
    expert_memory_efficiency: float = 0.85
    expert_matmul_efficiency: float = 0.60
    # Blackwell has its own kernels for experts, so this replaces both of the memory factors above.
    blackwell_expert_memory_efficiency: float = 0.85
    # Tokens favour the same experts: n of them touch as many as n ** this would by uniform chance.
    routing_diversity: float = 0.85
    # Under expert parallelism, the busiest GPU's tokens over the mean.
    expert_imbalance: float = 1.2
    # Memory and compute time combine as a p-norm: 1 adds them, infinity takes the longer.
    knee_sharpness: float = 2.5
    # A layer's small kernels, and the extra when prefill rules out one CUDA graph for the whole step.
    layer_s: float = 35e-6
    prefill_layer_s: float = 30e-6
    # More small kernels: to route tokens among experts, to quantise activations, and to scale them block by block.
    expert_layer_s: float = 30e-6
    quantizing_layer_s: float = 10e-6
    block_scaling_layer_s: float = 20e-6
    # A step too large for any CUDA graph lasts at least as long as the CPU takes to launch its kernels.
    eager_layer_s: float = 300e-6
    eager_expert_layer_s: float = 300e-6
    eager_quantizing_layer_s: float = 300e-6
    # Latency of an all-reduce, for each doubling of the GPUs in it.
    nvlink_latency_s: float = 6e-6
    pcie_latency_s: float = 15e-6
    # Between nodes: added latency of an all-reduce, and one 400 Gbit/s port a GPU.
    network_latency_s: float = 25e-6
    network_bytes_per_s: float = 50e9
    # Memory traffic of sampling.
    sampler_bytes_per_logit: float = 32
    # Scheduling, preparing inputs and handling outputs on the CPU.
    host_step_s: float = 0.8e-3
    host_sequence_s: float = 20e-6
    # HTTP and tokenising.
    front_end_s: float = 10e-3
    front_end_token_s: float = 3e-6


@cache
def fitted_constants() -> CostConstants:
    return convert(read_catalogue("cost")["constants"], CostConstants)


# The curve is straight from this multiple of the batch at which it bends last.
_STRAIGHT_BEYOND = 16
_MAX_KNEE_TOKENS = 1 << 14
# The CPU runs ahead of the GPU, so launches and work overlap almost wholly.
_LAUNCH_SHARPNESS = 6
_ALL_REDUCES_PER_LAYER = 2
# The delta rule reads, updates and queries each value of its state.
_FLOPS_PER_STATE_VALUE = 6


def front_end_delay(constants: CostConstants) -> LinkSpec:
    return LinkSpec(latency_ns=round(constants.front_end_s * NS_PER_S), token_ps=_ps(constants.front_end_token_s))


def step_cost(deployment: Deployment, constants: CostConstants | None = None) -> StepCost:
    """The GPUs of a replica work in parallel, so each term is the time of one GPU's share."""
    constants = constants or fitted_constants()
    model, gpu, tp = deployment.model, deployment.gpu, deployment.parallelism.tp
    peak_bytes_per_s = gpu.memory_gb_per_s * 1e9
    bytes_per_s = _memory_bytes_per_s(deployment, constants)
    unquantized_flops = _unquantized_flops(deployment)

    all_reduces = _ALL_REDUCES_PER_LAYER * model.layers
    latency_s, transfer_s_per_byte = _all_reduce_s(deployment, constants)
    traffic_s = (
        all_reduces * model.hidden_size * model.value_bytes * transfer_s_per_byte
        + _elementwise_bytes_per_token(deployment) / bytes_per_s
    )
    sampling_s = (
        2 * model.output_head_parameters(tp) / (unquantized_flops * constants.matmul_efficiency)
        + model.vocab_size * constants.sampler_bytes_per_logit / bytes_per_s
    )
    attention_flops = unquantized_flops * constants.attention_efficiency
    kv_bytes_per_s = peak_bytes_per_s * constants.kv_read_efficiency
    attention = _attention(deployment, attention_flops, kv_bytes_per_s)
    linear = model.linear_attention
    state_flops = _FLOPS_PER_STATE_VALUE * linear.layers * linear.state_values(tp) if linear else 0
    # A decode reads the whole recurrent state and writes it back.
    state_s = 2 * model.state_bytes(tp) / kv_bytes_per_s
    return replace(
        attention,
        base_ps=_ps(_small_kernels_s(deployment, constants) + all_reduces * latency_s),
        prefill_base_ps=_ps(model.layers * constants.prefill_layer_s),
        prefill_token_ps=_ps(state_flops / attention_flops),
        decode_token_ps=_ps(sampling_s + state_s),
        token_curve=_token_curve(deployment, constants, traffic_s),
        host_base_ps=_ps(constants.host_step_s),
        host_sequence_ps=_ps(constants.host_sequence_s),
    )


def _small_kernels_s(deployment: Deployment, constants: CostConstants) -> float:
    """Kernels that take about as long whatever the batch."""
    model = deployment.model
    layer_s = constants.layer_s
    if _arithmetic(deployment, "attention") is not None:
        layer_s += constants.quantizing_layer_s + (model.quantization_block > 1) * constants.block_scaling_layer_s
    return model.layers * layer_s + (model.layers - model.dense_mlp_layers) * constants.expert_layer_s


def _attention(deployment: Deployment, flops: float, bytes_per_s: float) -> StepCost:
    """The terms that grow with the context: over all of it, or over a window."""
    model = deployment.model
    heads = model.heads // deployment.parallelism.tp
    # A multiply and an add, for the score and again for the value.
    prefill_flops = decode_flops = 4 * heads * model.head_size
    if latent := model.latent:
        # Prefill expands keys and values. Decode works on the compressed vector, and may be bound by arithmetic.
        prefill_flops = 2 * heads * (model.head_size + latent.rope_size + latent.value_size)
        decode_flops = 2 * heads * (latent.cached_values + latent.kv_rank)
    token_s = max(
        model.layer_kv_bytes(deployment.kv_cache_dtype, deployment.parallelism.tp) / bytes_per_s, decode_flops / flops
    )
    if index := model.sparse_index:
        # The index scores every token, in FP8. Attention over the chosen ones takes the compressed form throughout.
        index_flops = flops * deployment.gpu.peak_flops("fp8") / _unquantized_flops(deployment)
        score_s = 2 * index.heads * index.head_size / index_flops
        return StepCost(
            context_token_ps=_ps(model.layers * max(index.bytes_per_token / bytes_per_s, score_s)),
            attention_pair_ps=_ps(model.layers * score_s),
            window_token_ps=_ps(model.layers * token_s),
            window_pair_ps=_ps(model.layers * decode_flops / flops),
            window_tokens=index.tokens,
        )
    window_layers, window_tokens = (model.window.layers, model.window.tokens) if model.window else (0, 0)
    full_layers = model.attention_layers - window_layers
    return StepCost(
        context_token_ps=_ps(full_layers * token_s),
        attention_pair_ps=_ps(full_layers * prefill_flops / flops),
        window_token_ps=_ps(window_layers * token_s),
        window_pair_ps=_ps(window_layers * prefill_flops / flops),
        window_tokens=window_tokens,
    )


def _token_curve(deployment: Deployment, constants: CostConstants, traffic_s: float) -> tuple[tuple[int, int], ...]:
    """Matrix products and each token's `traffic_s`, or beyond the largest CUDA graph the launches, if longer."""
    model = deployment.model
    products_s, knee_tokens = _matrix_products(deployment, constants)
    expert_layers = model.layers - model.dense_mlp_layers
    launches_s = model.layers * constants.eager_layer_s + expert_layers * constants.eager_expert_layer_s
    if _arithmetic(deployment, "attention") is not None:
        launches_s += model.layers * constants.eager_quantizing_layer_s

    graph_tokens = deployment.engine.graph_tokens(deployment.gpu)

    def step_s(tokens: int) -> float:
        gpu_s = products_s(tokens) + tokens * traffic_s
        return gpu_s if tokens <= graph_tokens else _norm(gpu_s, launches_s, _LAUNCH_SHARPNESS)

    # Experts bend the curve all the way from one token on.
    first_doubling = 0 if model.experts else 4
    last_tokens = _STRAIGHT_BEYOND * max(min(knee_tokens, _MAX_KNEE_TOKENS), 2 * USUAL_GRAPH_TOKENS)
    last_tokens = max(last_tokens, 4 * graph_tokens)
    doublings = (1 << doubling for doubling in range(first_doubling, round(last_tokens).bit_length()))
    return tuple((tokens, _ps(step_s(tokens))) for tokens in sorted({0, graph_tokens + 1, *doublings}))


def _matrix_products(deployment: Deployment, constants: CostConstants) -> tuple[Callable[[int], float], float]:
    """Their time for a number of tokens, and the batch at which the arithmetic takes as long as reading weights."""
    model, tp, sharpness = deployment.model, deployment.parallelism.tp, constants.knee_sharpness
    bytes_per_s = _memory_bytes_per_s(deployment, constants)
    matrices = model.matrices(tp).items()
    # The input embedding is looked up, not read whole.
    head_bytes = model.output_head_parameters(tp) * model.value_bytes
    read_s = (head_bytes + sum(count * model.bytes_per_weight(part) for part, count in matrices)) / bytes_per_s
    token_s = sum(2 * count / _matmul_flops(deployment, part, constants) for part, count in matrices)
    experts = model.experts
    if experts is None:
        return lambda tokens: _norm(read_s, tokens * token_s, sharpness), read_s / token_s

    holders, slices = (tp, 1) if deployment.parallelism.ep else (1, tp)
    parameters = model.padded_expert_parameters(slices)
    expert_read_s = parameters * model.bytes_per_weight("experts") / _expert_bytes_per_s(deployment, constants)
    expert_flops = _matmul_flops(deployment, "experts", constants) * constants.expert_matmul_efficiency
    imbalance = constants.expert_imbalance if holders > 1 else 1
    expert_token_s = imbalance * 2 * parameters * experts.per_token / holders / expert_flops

    def products_s(tokens: int) -> float:
        touched = _experts_touched(experts, holders, tokens**constants.routing_diversity)
        routed_s = _norm(touched * expert_read_s, tokens * expert_token_s, sharpness)
        return _norm(read_s, tokens * token_s, sharpness) + routed_s

    return products_s, max(read_s / token_s, experts.count / holders * expert_read_s / expert_token_s)


def _experts_touched(experts: Experts, holders: int, tokens: float) -> float:
    """The expected number that independent tokens use in a layer, on the busiest of the GPUs that hold them."""
    held = experts.count / holders
    chance: float = 1 - (1 - experts.per_token / experts.count) ** tokens
    # The largest of n normal draws lies about sqrt(ln n) deviations above their mean, for small n.
    excess = math.sqrt(math.log(holders) * held * chance * (1 - chance))
    return min(held, held * chance + excess)


def _norm(first_s: float, second_s: float, power: float) -> float:
    """Two times that partly overlap: their sum at a power of 1, and the longer at infinity."""
    return math.pow(first_s**power + second_s**power, 1 / power)


def _memory_bytes_per_s(deployment: Deployment, constants: CostConstants) -> float:
    generation = constants.blackwell_memory_efficiency if deployment.gpu.generation == "blackwell" else 1
    return deployment.gpu.memory_gb_per_s * 1e9 * constants.memory_efficiency * generation


def _expert_bytes_per_s(deployment: Deployment, constants: CostConstants) -> float:
    gpu = deployment.gpu
    is_blackwell = gpu.generation == "blackwell"
    kernels = constants.blackwell_expert_memory_efficiency if is_blackwell else constants.expert_memory_efficiency
    # An expert sees so few tokens that widening its weights is not hidden behind reading them.
    if deployment.model.format_of("experts") and _arithmetic(deployment, "experts") is None:
        kernels *= constants.widening_efficiency
    return gpu.memory_gb_per_s * 1e9 * constants.memory_efficiency * kernels


def _unquantized_flops(deployment: Deployment) -> float:
    return deployment.gpu.peak_flops("fp32" if deployment.model.value_bytes == 4 else "bf16")


def _arithmetic(deployment: Deployment, part: str) -> str | None:
    """The narrow format that this part's products are computed in, if they are."""
    model, gpu = deployment.model, deployment.gpu
    if (name := model.format_of(part)) is None or model.weight_only:
        return None
    stored = WEIGHT_FORMATS[name]
    has_units = gpu.has_units(stored.arithmetic) and (stored.bits > 4 or gpu.has_units("fp4"))
    return stored.arithmetic if has_units and stored.arithmetic != "bf16" else None


def _matmul_flops(deployment: Deployment, part: str, constants: CostConstants) -> float:
    gpu = deployment.gpu
    generation = constants.blackwell_matmul_efficiency if gpu.generation == "blackwell" else 1
    efficiency = constants.matmul_efficiency * generation
    if deployment.model.format_of(part) is None:
        return _unquantized_flops(deployment) * efficiency
    if (arithmetic := _arithmetic(deployment, part)) is None:
        return gpu.peak_flops("bf16") * efficiency * constants.widening_efficiency
    narrow = constants.four_bit_efficiency if arithmetic == "fp4" else constants.eight_bit_efficiency
    blocks = constants.block_scaling_efficiency if deployment.model.quantization_block > 1 else 1
    return gpu.peak_flops(arithmetic) * efficiency * narrow * blocks


def _elementwise_bytes_per_token(deployment: Deployment) -> int:
    """Two norms read and write the state and the residual on every GPU; the MLP's gate is split."""
    model, tp = deployment.model, deployment.parallelism.tp
    values = model.layers * 8 * model.hidden_size + model.dense_mlp_layers * 3 * model.mlp_size // tp
    if experts := model.experts:
        gates = 3 * (experts.per_token * experts.mlp_size + experts.shared_mlp_size) // tp
        # Each expert's result is written, and read again for the sum.
        values += experts.layers * (gates + 2 * experts.per_token * model.hidden_size)
    return values * model.value_bytes + model.attention_layers * model.layer_kv_bytes(deployment.kv_cache_dtype, tp)


def _all_reduce_s(deployment: Deployment, constants: CostConstants) -> tuple[float, float]:
    """The latency of one all-reduce, and its time for each byte reduced."""
    gpu, tp = deployment.gpu, deployment.parallelism.tp
    doublings = (tp - 1).bit_length()
    latency_s = doublings * (constants.nvlink_latency_s if gpu.nvlink else constants.pcie_latency_s)
    s_per_byte = _ring_traffic(min(tp, GPUS_PER_NODE)) / gpu.link_bytes_per_s(min(tp, GPUS_PER_NODE))
    nodes = -(-tp // GPUS_PER_NODE)
    if nodes > 1:
        latency_s += constants.network_latency_s
        s_per_byte += _ring_traffic(nodes) / (GPUS_PER_NODE * constants.network_bytes_per_s)
    generation = constants.blackwell_link_efficiency if gpu.generation == "blackwell" else 1
    return latency_s, s_per_byte / (constants.link_efficiency * generation)


def _ring_traffic(members: int) -> float:
    """Bytes that each member sends for each byte reduced."""
    return 2 * (members - 1) / members


def _ps(duration_s: float) -> int:
    return round(duration_s * PS_PER_S)
