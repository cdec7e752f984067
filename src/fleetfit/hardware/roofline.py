"""The cost of a step: a roofline model of the layers' work on the GPU's datasheet, as a sum of named terms.

To add a term, write a method of `Roofline` that returns its `Cost`, and name it in `TERMS`. Its constants, and the
factor by which calibration scales them, go in constants.py. Older profiles, which lack them, go on without it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from fleetfit.engine.spec import LinkSpec, StepCost
from fleetfit.hardware.constants import CostConstants, fitted_constants
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.gpus import USUAL_NETWORK_GB_PER_S
from fleetfit.hardware.layers import Attention, AttentionWork, Experts
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.units import NS_PER_S, PS_PER_S

TERMS = (
    *("weights", "matmul", "experts", "context", "attention", "activations", "kernels", "prefill_step", "launches"),
    *("link", "all_to_all", "rank_sync", "stage_hops", "sampling", "host_step", "host_sequence"),
)
# The token curve is straight beyond this multiple of the batch at which it bends last.
_STRAIGHT_BEYOND = 16
_MAX_KNEE_TOKENS = 1 << 14
# The CPU runs ahead of the GPU, so launches and work overlap almost wholly.
_LAUNCH_SHARPNESS = 6


class Curve(NamedTuple):
    """A time that is not proportional to the tokens in the step."""

    duration_s: Callable[[int], float]
    # Around this many tokens, it bends for the last time.
    knee_tokens: float


class Cost(NamedTuple):
    """What one term adds to a step on one GPU, in seconds. The GPUs of a replica work at the same time."""

    # Each of these is added to the coefficient of `StepCost` that has its name. docs/simulator.md has the formula.
    base_s: float = 0
    prefill_base_s: float = 0
    prefill_token_s: float = 0
    decode_token_s: float = 0
    context_token_s: float = 0
    attention_pair_s: float = 0
    window_token_s: float = 0
    window_pair_s: float = 0
    host_base_s: float = 0
    host_sequence_s: float = 0
    # The rest make up its `token_curve`. Reading weights, once per step, overlaps with each token's matrix products.
    weight_read_s: float = 0
    matmul_token_s: float = 0
    # These two are added to that: a time for each token of either kind, and any curves.
    token_s: float = 0
    curves: tuple[Curve, ...] = ()
    # These go by the tokens of all data-parallel ranks together, and make up its `expert_curve`.
    shared_curves: tuple[Curve, ...] = ()
    # A step that is too large for any CUDA graph lasts at least this long.
    launch_s: float = 0


def step_cost(deployment: Deployment, constants: CostConstants | None = None) -> StepCost:
    """Sums the terms into the coefficients by which the engine times a step."""
    roofline = Roofline(deployment, constants)
    total, sharpness = roofline.total(), roofline.constants.knee_sharpness
    return StepCost(
        base_ps=_ps(total.base_s),
        prefill_base_ps=_ps(total.prefill_base_s),
        prefill_token_ps=_ps(total.prefill_token_s),
        decode_token_ps=_ps(total.decode_token_s),
        context_token_ps=_ps(total.context_token_s),
        attention_pair_ps=_ps(total.attention_pair_s),
        window_token_ps=_ps(total.window_token_s),
        window_pair_ps=_ps(total.window_pair_s),
        window_tokens=roofline.window_tokens,
        token_curve=_token_curve(total, sharpness, deployment.engine.graph_tokens(deployment.gpu)),
        expert_curve=_expert_curve(total, deployment.parallelism.dp),
        host_base_ps=_ps(total.host_base_s),
        host_sequence_ps=_ps(total.host_sequence_s),
    )


def mtp_draft_share(deployment: Deployment) -> float:
    """The time of one draft by multi-token prediction, over that of a lone decode step.

    A draft passes through a projection, one block like the model's own, and the output head.
    """
    model, whole = deployment.model, Roofline(deployment)
    assert model.mtp, "only a model with MTP blocks drafts with them"
    # The last stage holds the blocks, and each draft passes through one of them.
    blocks = Roofline(replace(deployment, model=model.mtp, parallelism=replace(deployment.parallelism, pp=1)))
    # Every GPU holds the whole projection, which joins a hidden state to the next token's embedding.
    read_bytes = 2 * model.hidden_size**2 * model.value_bytes + model.output_head_bytes(deployment.shard)
    return (read_bytes / whole.memory_bytes_per_s + blocks.lone_step_s() / model.mtp_layers) / whole.lone_step_s()


def front_end_delay(constants: CostConstants, *, is_disaggregated: bool = False) -> LinkSpec:
    """The time that a request spends in HTTP and tokenising, outside any step."""
    latency_s = constants.front_end_s + is_disaggregated * constants.handover_s
    return LinkSpec(latency_ns=round(latency_s * NS_PER_S), token_ps=_ps(constants.front_end_token_s))


def compile_delay_s(deployment: Deployment, constants: CostConstants) -> float:
    """How long the first requests of a fresh server wait for kernels to compile. Only a short benchmark shows it."""
    model, engine, is_amd = deployment.model, deployment.engine, deployment.gpu.is_amd
    compiles_experts = model.experts is not None and (is_amd or engine.is_sglang)
    return (
        is_amd * constants.compile_s
        + compiles_experts * constants.compile_expert_s
        + (model.has_recurrent_state and engine.is_vllm) * constants.compile_recurrent_s
        + (deployment.parallelism.dp > 1 and not engine.is_vllm) * constants.compile_ranks_s
    )


class Roofline:
    """One deployment under some constants, or else the fitted ones. Each name in `TERMS` is a method."""

    def __init__(self, deployment: Deployment, constants: CostConstants | None = None) -> None:
        self.constants = constants = constants or fitted_constants(deployment.gpu, deployment.engine)
        self.model, self.gpu = model, gpu = deployment.model, deployment.gpu
        self.parallelism, self.shard = deployment.parallelism, deployment.shard
        self.has_fp8_cache = deployment.has_fp8_cache
        self.matrices = model.matrices(self.shard)
        # Each kind of work that attention does, after the layers that do it.
        self.work = [(group, work) for group in model.attention for work in group.attention_work(self.shard)]
        self.window_tokens = max(work.window_tokens for _, work in self.work)
        self.quantizing_blocks = model.layers if self._narrow_arithmetic("attention") else 0
        # One follows each layer of attention and each of MLP.
        self.all_reduces = sum(group.layers for group in model.groups)
        self.memory_bytes_per_s = gpu.memory_gb_per_s * 1e9 * constants.memory_efficiency
        self.unquantized_flops = gpu.peak_flops("fp32" if model.value_bytes == 4 else "bf16")
        self.network_bytes_per_s = constants.network_bytes_per_s * gpu.network_gb_per_s / USUAL_NETWORK_GB_PER_S
        self.network_s = gpu.network_latency_us * 1e-6 if gpu.network_latency_us else constants.network_latency_s

    def total(self) -> Cost:
        costs = [getattr(self, term)() for term in TERMS]
        return Cost._make(reduce(add, parts) for parts in zip(*costs, strict=True))

    def lone_step_s(self) -> float:
        total = self.total()
        curves_s = sum(curve.duration_s(1) for curve in (*total.curves, *total.shared_curves))
        return total.base_s + total.weight_read_s + curves_s

    # Matrix products

    def weights(self) -> Cost:
        """A step reads every dense matrix and the output head once. The input embedding is only looked up."""
        matrix_bytes = sum(count * self.model.bytes_per_weight(part) for part, count in self.matrices.items())
        return Cost(weight_read_s=(self.model.output_head_bytes(self.shard) + matrix_bytes) / self.memory_bytes_per_s)

    def matmul(self) -> Cost:
        """The dense GEMMs do a multiply and an add for each weight and token."""
        return Cost(matmul_token_s=sum(2 * count / self._matmul_flops(part) for part, count in self.matrices.items()))

    def experts(self) -> Cost:
        """Routed experts have a roofline of their own, in which the weights to read grow with the batch."""
        model, constants, ranks = self.model, self.constants, self.parallelism.expert_ranks
        if (experts := model.experts) is None:
            return Cost()
        parameters, is_shared = model.expert_parameters(self.shard), self.parallelism.dp > 1
        read_s = parameters * model.bytes_per_weight("experts") / self._expert_bytes_per_s()
        imbalance = constants.expert_imbalance if ranks > 1 and not is_shared else 1
        token_s = imbalance * 2 * parameters * experts.per_token / ranks / self._expert_flops(experts)
        favour = (1 - constants.routing_diversity) * (constants.shared_routing_factor if experts.shared_width else 1)
        sharpness = max(1, constants.knee_sharpness * constants.expert_knee_factor)

        def duration_s(tokens: int) -> float:
            touched = _experts_touched(experts, ranks, tokens ** (1 - favour), constants.busiest_reads_factor)
            load = _busiest_load(experts, ranks, tokens, constants.expert_popularity_spread) if is_shared else tokens
            return _overlapped_s(touched * read_s, load * token_s, sharpness)

        curve = Curve(duration_s, knee_tokens=experts.count / ranks * read_s / token_s)
        return Cost(shared_curves=(curve,)) if is_shared else Cost(curves=(curve,))

    def sampling(self) -> Cost:
        """Each decode goes through the output head, and the sampler passes over its logits."""
        head_flops = 2 * self.model.output_head_parameters(self.shard)
        logits_s = self.model.vocab_size * self.constants.sampler_bytes_per_logit / self.memory_bytes_per_s
        return Cost(decode_token_s=head_flops / (self.unquantized_flops * self.constants.matmul_efficiency) + logits_s)

    def _expert_bytes_per_s(self) -> float:
        stored, efficiency = self.model.format_of("experts"), self.constants.expert_memory_efficiency
        if stored and stored.bits == 4:
            efficiency *= self.constants.expert_four_bit_memory_efficiency
        # An expert sees so few tokens that widening its weights is not hidden behind reading them.
        if stored and not self._narrow_arithmetic("experts"):
            efficiency *= self.constants.widening_efficiency * self.constants.expert_widening_memory_efficiency
        return self.memory_bytes_per_s * efficiency

    def _expert_flops(self, experts: Experts) -> float:
        constants, width = self.constants, experts.width / self.parallelism.expert_shards
        efficiency = constants.expert_matmul_efficiency * width / (width + constants.expert_half_speed_width)
        if stored := self.model.format_of("experts"):
            efficiency *= constants.expert_mxfp4_efficiency if stored.name == "mxfp4" else 1
            by_arithmetic = {None: constants.expert_widening_efficiency, "fp4": constants.expert_four_bit_efficiency}
            efficiency *= by_arithmetic.get(self._narrow_arithmetic("experts"), constants.expert_eight_bit_efficiency)
        if self.parallelism.dp > 1 and self.parallelism.ep:
            efficiency *= constants.dispatch_efficiency
        return self._matmul_flops("experts") * efficiency

    def _matmul_flops(self, part: str) -> float:
        """The operations per second that this part's matrix products reach."""
        constants, efficiency = self.constants, self.constants.matmul_efficiency
        if (stored := self.model.format_of(part)) is None:
            return self.unquantized_flops * efficiency
        if (arithmetic := self._narrow_arithmetic(part)) is None:
            return self.gpu.peak_flops("bf16") * efficiency * constants.widening_efficiency
        narrow = constants.four_bit_efficiency if arithmetic == "fp4" else constants.eight_bit_efficiency
        scaling = constants.block_scaling_efficiency if stored.block_size > 1 else 1
        return self.gpu.peak_flops(arithmetic) * efficiency * narrow * scaling

    def _narrow_arithmetic(self, part: str) -> str | None:
        """The format of under 16 bits that this part's products are computed in, if there is one."""
        stored = self.model.format_of(part)
        if stored is None or stored.weight_only or stored.arithmetic == "bf16":
            return None
        # Only GPUs with FP4 units apply a scale to each small group of weights as they multiply.
        has_units = self.gpu.has_units(stored.arithmetic) and (not stored.scale_bits or self.gpu.has_units("fp4"))
        return stored.arithmetic if has_units else None

    # Attention

    def context(self) -> Cost:
        """A decode reads the KV of each token that it attends to. It reads any recurrent state, and writes it back."""
        bytes_per_s = self.gpu.memory_gb_per_s * 1e9 * self.constants.kv_read_efficiency
        kv_bytes_per_s = bytes_per_s * (self.constants.fp8_kv_read_efficiency if self.has_fp8_cache else 1)

        def token_s(group: Attention, work: AttentionWork, flops: float) -> float:
            # With MLA, the arithmetic may take longer than the read.
            flops *= self.constants.latent_decode_efficiency if group.is_latent else 1
            return max(work.read_bytes / kv_bytes_per_s, work.decode_flops / flops)

        context_s, window_s, narrower_s = self._attention_s(token_s)
        state_s = 2 * self.model.state_bytes(self.shard) / bytes_per_s
        return Cost(context_token_s=context_s, window_token_s=window_s, decode_token_s=state_s + narrower_s)

    def attention(self) -> Cost:
        """Prefill attention is bound by arithmetic: for each pair of tokens, or for each token in a recurrent layer."""
        pair_s, window_s, narrower_s = self._attention_s(lambda _, work, flops: work.prefill_flops / flops)
        state_flops = sum(group.layers * group.state_flops(self.shard) for group in self.model.groups)
        flops = self.unquantized_flops * self.constants.attention_efficiency * self.constants.recurrent_efficiency
        return Cost(attention_pair_s=pair_s, window_pair_s=window_s, prefill_token_s=state_flops / flops + narrower_s)

    def _attention_s(self, time_s: Callable[[Attention, AttentionWork, float], float]) -> tuple[float, float, float]:
        """A token's time for each one in its context, for each one in the widest window, and for all narrower windows.

        `time_s` is also given the operations per second that the work reaches. The engine follows only the widest
        window, so the narrower ones are taken to be always full.
        """
        context_s = window_s = narrower_s = 0.0
        for group, work in self.work:
            layers_s = group.layers * time_s(group, work, self._attention_flops(group, work))
            if not work.window_tokens:
                context_s += layers_s
            elif work.window_tokens == self.window_tokens:
                window_s += layers_s
            else:
                narrower_s += layers_s * work.window_tokens
        return context_s, window_s, narrower_s

    def _attention_flops(self, group: Attention, work: AttentionWork) -> float:
        constants = self.constants
        efficiency = constants.attention_efficiency * (constants.sparse_attention_efficiency if group.is_sparse else 1)
        if work.is_fp8:
            return self.gpu.peak_flops("fp8") * efficiency
        narrow = constants.fp8_attention_efficiency if self.has_fp8_cache and not group.is_sparse else 1
        return self.unquantized_flops * efficiency * narrow

    # Small kernels, and the host

    def activations(self) -> Cost:
        """Norms, gates and KV writes are bound by memory bandwidth."""
        model, shard = self.model, self.shard
        # On every GPU, each layer's norm reads and writes the hidden state and each residual.
        norm_bytes = 2 * (1 + model.residual_streams) * shard.token_bytes
        token_bytes: float = sum(group.layers * (norm_bytes + group.traffic_bytes(shard)) for group in model.groups)
        # Two of a block's GEMMs take the whole hidden state. The other two take a shard, of about 4 times that in all.
        values = model.hidden_size * (2 + 4 / shard.tp)
        token_bytes += self.quantizing_blocks * values * self.constants.quantizing_bytes
        return Cost(token_s=token_bytes / (self.memory_bytes_per_s * self.constants.activation_efficiency))

    def kernels(self) -> Cost:
        """Small kernels take about as long whatever the batch, and so does the latency of an all-reduce."""
        constants, gpu, tp = self.constants, self.gpu, self.parallelism.tp
        doublings = (tp - 1).bit_length()
        if gpu.link_latency_us:
            latency_s = doublings * gpu.link_latency_us * 1e-6
        else:
            doubling_s = constants.nvlink_latency_s if gpu.nvlink else constants.pcie_latency_s
            latency_s = (tp > 1) * constants.all_reduce_s + doublings * doubling_s
        latency_s += self.network_s if tp > gpu.domain_gpus else 0
        kernels_s = sum(blocks * run_s for blocks, run_s, _ in self._small_kernels())
        return Cost(base_s=constants.step_s + kernels_s + self.all_reduces * latency_s)

    def launches(self) -> Cost:
        """Beyond the largest CUDA graph, the CPU launches the kernels one by one."""
        return Cost(launch_s=sum(blocks * launch_s for blocks, _, launch_s in self._small_kernels()))

    def prefill_step(self) -> Cost:
        """A step with prefill does not run as one CUDA graph."""
        return Cost(prefill_base_s=self.model.layers * self.constants.prefill_layer_s)

    def host_step(self) -> Cost:
        return Cost(host_base_s=self.constants.host_step_s)

    def host_sequence(self) -> Cost:
        return Cost(host_sequence_s=self.constants.host_sequence_s)

    def _small_kernels(self) -> list[tuple[int, float, float]]:
        """For each kind: the number of blocks that have them, and one block's time to run them and to launch them."""
        model, constants = self.model, self.constants
        experts, stored = model.experts, model.format_of("attention")
        latent_blocks = sum(group.layers for group in model.attention if group.is_latent)
        indexed_blocks = sum(group.layers for group in model.attention if group.index_head_size)
        return [
            (model.layers, constants.layer_s, constants.eager_layer_s),
            (experts.layers if experts else 0, constants.expert_layer_s, constants.eager_expert_layer_s),
            (experts.layers if experts and experts.shared_width else 0, constants.shared_expert_layer_s, 0),
            (sum(group.layers for group in model.attention if group.has_qk_norm), constants.qk_norm_layer_s, 0),
            (latent_blocks, constants.latent_layer_s, constants.eager_latent_layer_s),
            (indexed_blocks, constants.index_layer_s, constants.eager_index_layer_s),
            (model.recurrent_layers, constants.recurrent_layer_s, constants.eager_recurrent_layer_s),
            (self.quantizing_blocks, constants.quantizing_layer_s, constants.eager_quantizing_layer_s),
            (self.quantizing_blocks if stored and stored.block_size > 1 else 0, constants.block_scaling_layer_s, 0),
        ]

    # Between GPUs

    def link(self) -> Cost:
        """Each token's hidden state is summed over the shards of its rank. A short message does not fill the link."""
        token_bytes = self.shard.token_bytes
        token_s = self.all_reduces * token_bytes * self._ring_byte_s(self.parallelism.tp, self.gpu.domain_gpus)
        ramp_tokens = self.constants.link_ramp_bytes / token_bytes
        ramp = Curve(lambda tokens: token_s * math.sqrt(tokens * ramp_tokens), ramp_tokens)
        return Cost(token_s=token_s, curves=(ramp,) if token_s * ramp_tokens else ())

    def all_to_all(self) -> Cost:
        """In each layer of experts, data-parallel ranks send their tokens to the experts, and get the results back."""
        experts, value_bytes, parallelism = self.model.experts, self.model.value_bytes, self.parallelism
        if experts is None or parallelism.dp == 1:
            return Cost()
        gpus, token_size = parallelism.stage_gpus, experts.token_size(self.shard)
        # vLLM places the stages of one rank side by side, so a domain holds that many fewer of a stage's GPUs.
        near_gpus = min(gpus, max(1, self.gpu.domain_gpus // parallelism.pp))
        base_s = experts.layers * (self.constants.all_to_all_s + (2 * self.network_s if gpus > near_gpus else 0))
        if not parallelism.ep:
            # An all-gather and a reduce-scatter of every rank's tokens move as much as one all-reduce of them.
            byte_s = self._ring_byte_s(parallelism.dp, max(1, near_gpus // parallelism.tp))
            token_s = experts.layers * token_size * value_bytes * byte_s
            return Cost(base_s=base_s, shared_curves=(Curve(lambda tokens: tokens * token_s, 0),))

        # A token goes once to each GPU that has one of its experts, in their arithmetic. Results return in 16 bits.
        sent_bytes = {None: value_bytes, "fp4": 0.5625}.get(self._narrow_arithmetic("experts"), 1)
        copy_bytes = token_size * (sent_bytes + value_bytes) * (1 - (1 - 1 / gpus) ** experts.per_token)
        near_s = (near_gpus - 1) * copy_bytes / self.gpu.link_bytes_per_s(near_gpus)
        far_s = (gpus - near_gpus) * copy_bytes / self.network_bytes_per_s
        # The link and the network carry their parts at once, and each of a rank's shards sends a part of its tokens.
        token_s = max(near_s, far_s) / self.constants.all_to_all_efficiency / parallelism.tp
        return Cost(base_s=base_s, token_s=experts.layers * token_s)

    def rank_sync(self) -> Cost:
        """Ranks agree on a step's size before any can start it. The engine adds their wait for the slowest."""
        return Cost(base_s=(self.parallelism.dp - 1).bit_length() * self.constants.rank_sync_s)

    def stage_hops(self) -> Cost:
        """A stage sends the next each token's hidden state and residual. Each of its shards sends a part."""
        tp, pp = self.parallelism.tp, self.parallelism.pp
        far_hops = min(pp, -(-tp * pp // self.gpu.domain_gpus)) - 1
        byte_s = (pp - 1 - far_hops) / self.gpu.link_bytes_per_s(2) + far_hops / self.network_bytes_per_s
        token_s = 2 * self.shard.token_bytes / tp * byte_s / self.constants.link_efficiency
        return Cost(base_s=(pp - 1) * self.constants.stage_hop_s + far_hops * self.network_s, token_s=token_s)

    def _ring_byte_s(self, members: int, near_members: int) -> float:
        """The time of a byte in an all-reduce. It goes round the members in a domain, and then round the domains."""
        gpu, inside, domains = self.gpu, min(members, near_members), -(-members // near_members)
        bytes_per_s = gpu.link_bytes_per_s(inside)
        if not (gpu.nvlink or gpu.mesh_links):
            # PCIe cards share their paths to the host's bridges, so each doubling slows them all.
            bytes_per_s *= self.constants.crowded_link_efficiency ** math.log2(max(1, inside / 2))
        near_s = 2 * (inside - 1) / inside / bytes_per_s
        far_s = 2 * (domains - 1) / domains / (near_members * self.network_bytes_per_s)
        return (near_s + far_s) / self.constants.link_efficiency


def _token_curve(total: Cost, knee_sharpness: float, graph_tokens: int) -> tuple[tuple[int, int], ...]:
    """Samples the time of a step's tokens at each doubling, and just past the largest CUDA graph."""

    def duration_s(tokens: int) -> float:
        gpu_s = _overlapped_s(total.weight_read_s, tokens * total.matmul_token_s, knee_sharpness)
        for curve in total.curves:
            gpu_s += curve.duration_s(tokens)
        gpu_s += tokens * total.token_s
        return gpu_s if tokens <= graph_tokens else _overlapped_s(gpu_s, launch_s, _LAUNCH_SHARPNESS)

    # The work that ranks share hides launches too, and is at least that of this rank's own tokens.
    launch_s = max(0, total.launch_s - sum(curve.duration_s(graph_tokens) for curve in total.shared_curves))

    knee_tokens = max([total.weight_read_s / total.matmul_token_s, *(curve.knee_tokens for curve in total.curves)])
    last_tokens = _STRAIGHT_BEYOND * max(min(knee_tokens, _MAX_KNEE_TOKENS), 2 * USUAL_GRAPH_TOKENS)
    last_tokens = max(last_tokens, 4 * graph_tokens)
    # A dense model's time is straight up to 16 tokens. A curve, such as that of experts, may bend from the first.
    first_doubling = 0 if total.curves else 4
    doublings = (1 << doubling for doubling in range(first_doubling, round(last_tokens).bit_length()))
    return tuple((tokens, _ps(duration_s(tokens))) for tokens in sorted({0, graph_tokens + 1, *doublings}))


def _expert_curve(total: Cost, ranks: int) -> tuple[tuple[int, int], ...]:
    """Samples the time of all ranks' tokens at each doubling."""
    if not total.shared_curves:
        return ()
    knee_tokens = max(ranks * USUAL_GRAPH_TOKENS, *(curve.knee_tokens for curve in total.shared_curves))
    doublings = (1 << doubling for doubling in range(round(_STRAIGHT_BEYOND * knee_tokens).bit_length()))
    return tuple(
        (tokens, _ps(sum(curve.duration_s(tokens) for curve in total.shared_curves))) for tokens in (0, *doublings)
    )


def _busiest_load(experts: Experts, ranks: int, tokens: int, popularity_spread: float) -> float:
    """The number of tokens that would give every GPU as much work as these give the busiest.

    A GPU's load varies with the popularity of its experts, which evens out if it has many, and by chance, which evens
    out in a large batch.
    """
    variance = (tokens * popularity_spread) ** 2 * ranks / experts.count + tokens * ranks / experts.per_token
    return tokens + math.sqrt(math.log(ranks) * variance)


def _experts_touched(experts: Experts, ranks: int, tokens: float, excess_factor: float) -> float:
    """The expected number of a layer's experts that independent tokens use, on the busiest GPU."""
    held = experts.count / ranks
    chance: float = 1 - (1 - experts.per_token / experts.count) ** tokens
    # The largest of n normal draws lies about sqrt(ln n) deviations above their mean, for small n.
    excess = math.sqrt(math.log(ranks) * held * chance * (1 - chance))
    return min(held, held * chance + excess_factor * excess)


def _overlapped_s(first_s: float, second_s: float, sharpness: float) -> float:
    """The length of two times that partly overlap: their sum at a sharpness of 1, and the longer at infinity."""
    return math.pow(first_s**sharpness + second_s**sharpness, 1 / sharpness)


def _ps(duration_s: float) -> int:
    return round(duration_s * PS_PER_S)
