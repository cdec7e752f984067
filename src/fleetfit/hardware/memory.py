"""How each server divides a GPU's memory, and what that leaves for the KV cache. docs/hardware.md has the rules."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import expanduser, isdir
from typing import NamedTuple

from msgspec import structs

from fleetfit.errors import InputError
from fleetfit.hardware.catalogue import find_row
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.model import Model
from fleetfit.hardware.model_loader import load_model
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.scenario.settings import Server
from fleetfit.units import GIB

_MIB = 1 << 20
# Read off vLLM 0.19's start-up logs on H100.
_ACTIVATION_BASE_BYTES = 0.12 * GIB
_LIBRARY_BYTES = 0.25 * GIB
_COLLECTIVE_BUFFER_BYTES = 1.87 * GIB
# Estimates: those logs leave them out. The figure for linear attention is from one log of 0.22.
_CUDA_CONTEXT_BYTES = 0.5 * GIB
_GRAPH_BYTES_PER_LAYER, _GRAPH_BYTES_PER_LINEAR_LAYER = 16 * _MIB, 44 * _MIB
# vLLM's margin when it sizes the cache from free memory.
_MIN_MARGIN_BYTES, _MIN_ROCM_MARGIN_BYTES = GIB, 2 * GIB
_MARGIN_PER_ACTIVATION_BYTE = 0.75
# The size of the cache is an estimate, so a limit that it sets is kept this far below it.
_DOUBTFUL_SHARE, _DOUBTFUL_BYTES = 0.1, GIB
# SGLang's --mamba-full-memory-ratio and --swa-full-tokens-ratio.
_STATE_PER_KV_BYTE, _WINDOW_PER_FULL_TOKEN = 0.9, 0.8
# Its --max-running-requests under speculation.
_SGLANG_SPECULATING_SEQS = 48


@dataclass(frozen=True, kw_only=True)
class MemoryLayout:
    """One replica's memory, with the settings that decide it. A token is its KV in the layers that grow with length."""

    # None: the cache takes what is free.
    utilization: float | None
    token_budget: int
    max_num_seqs: int
    block_size: int
    prefix_caching: bool
    # Of one GPU: the server's share, and the part of it that is neither weights nor cache.
    allowed_bytes: float
    working_bytes: float
    # Usable, in whole blocks. Zero or less if there is no room.
    kv_tokens: int
    # What a request holds besides its tokens: narrow windows and recurrent state.
    sequence_blocks: int = 0
    # The longest request that the server finds room for as it starts.
    room_tokens: int
    # If recurrent state limits sequences: the most that the server takes, and the most that it is sure to.
    most_seqs: int | None = None
    safe_seqs: int | None = None
    # False if the share is more than is free, or leaves the server too little to work in.
    share_is_available: bool = True

    @property
    def has_room(self) -> bool:
        return self.room_tokens >= self.block_size and self.max_num_seqs > 0


def memory_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    """What `server` leaves open takes the engine's default. This never refuses: hardware/startup.py does."""
    return (_sglang_layout if deployment.engine.is_sglang else _vllm_layout)(deployment, server)


def _token_budget(deployment: Deployment, server: Server) -> int:
    is_unchunked = server.enable_chunked_prefill is False
    whole_tokens = (server.max_model_len or deployment.model.max_position_tokens) if is_unchunked else 0
    return server.max_num_batched_tokens or max(deployment.engine.token_budget(deployment.gpu), whole_tokens)


def _caches_prefixes(deployment: Deployment, server: Server) -> bool:
    if server.enable_prefix_caching is not None:
        return server.enable_prefix_caching
    if deployment.engine.is_sglang and deployment.role == "decode":
        return False
    return deployment.engine.caches_hybrid_prefixes or not deployment.model.linear_attention


def _whole_blocks(tokens: float, block_size: int) -> int:
    return int(tokens // block_size) * block_size


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _vllm_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    """A server with more sequences than blocks of recurrent state exits, so the default is lowered."""
    layout = _vllm_layout_at(deployment, server, server.max_num_seqs)
    if server.max_num_seqs or layout.safe_seqs is None or layout.max_num_seqs <= layout.safe_seqs:
        return layout

    def is_too_many(seqs: int) -> bool:
        # Fewer sequences leave more memory for blocks.
        return seqs > (_vllm_layout_at(deployment, server, seqs).safe_seqs or 0)

    return _vllm_layout_at(
        deployment, server, max(1, bisect_left(range(1, layout.max_num_seqs), True, key=is_too_many))
    )


def _vllm_layout_at(deployment: Deployment, server: Server, max_num_seqs: int | None) -> MemoryLayout:
    engine, model, gpu = deployment.engine, _as_vllm_holds(deployment, server), deployment.gpu
    drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism.tp)
    token_bytes = (
        model.kv_bytes_per_token(deployment.kv_cache_dtype, deployment.parallelism.tp) + drafter.kv_bytes_per_token
    )
    prefix_caching = _caches_prefixes(deployment, server)
    block_size = _vllm_block_size(deployment, model, server)
    budget = _token_budget(deployment, server)
    if model.linear_attention and prefix_caching and server.max_num_batched_tokens is None:
        budget = max(budget, block_size)
    # Each sequence needs room in the budget for its drafts.
    max_num_seqs = max_num_seqs or min(engine.max_num_seqs(gpu), max(1, budget // (1 + (server.draft_tokens or 0))))

    default = engine.default_utilization(transfers_kv=deployment.role != "colocated")
    utilization = server.gpu_memory_utilization or default
    activation_bytes = _peak_activation_bytes(deployment, budget, max_num_seqs)
    free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES
    if default is None:
        least_bytes = _MIN_ROCM_MARGIN_BYTES if gpu.is_amd else _MIN_MARGIN_BYTES
        free_bytes -= max(least_bytes, _MARGIN_PER_ACTIVATION_BYTE * activation_bytes)
    share_bytes = gpu.memory_bytes * (utilization or 1)
    allowed_bytes = min(free_bytes, share_bytes)
    working_bytes = activation_bytes + _resident_bytes(deployment, budget) + drafter.weight_bytes

    cache_bytes = allowed_bytes - working_bytes - deployment.weight_bytes_per_gpu
    # vLLM keeps one block as a placeholder.
    kv_tokens = _whole_blocks(server.kv_tokens or cache_bytes / token_bytes - block_size, block_size)
    sequence_blocks, room_tokens = _vllm_request_room(deployment, model, server, kv_tokens, block_size, budget)
    most_seqs = safe_seqs = None
    if model.linear_attention:
        most_seqs = max(0, kv_tokens // block_size + 1)
        doubtful_blocks = max(_DOUBTFUL_SHARE * most_seqs, _DOUBTFUL_BYTES / (token_bytes * block_size))
        # A running request holds two blocks at the least, so half of them is a limit that never binds.
        safe_seqs = max(most_seqs // 2, int(most_seqs - doubtful_blocks))
    return MemoryLayout(
        utilization=utilization,
        token_budget=budget,
        max_num_seqs=max_num_seqs,
        block_size=block_size,
        prefix_caching=prefix_caching,
        allowed_bytes=max(0, allowed_bytes),
        working_bytes=working_bytes,
        kv_tokens=kv_tokens,
        sequence_blocks=sequence_blocks,
        room_tokens=room_tokens,
        most_seqs=most_seqs,
        safe_seqs=safe_seqs,
        share_is_available=default is None or share_bytes <= free_bytes,
    )


def _as_vllm_holds(deployment: Deployment, server: Server) -> Model:
    """Drafts lengthen the convolution's state."""
    model = deployment.model
    if (linear := model.linear_attention) and (drafts := server.draft_tokens):
        return replace(model, linear_attention=replace(linear, conv_tokens=linear.conv_tokens + drafts))
    return model


def _vllm_block_size(deployment: Deployment, model: Model, server: Server) -> int:
    """Every layer's pages are of one size, so a block grows until its KV is as large as a layer's state."""
    block_size = server.block_size or _rounded_up(deployment.engine.block_size, kernel_block_size(deployment))
    if model.latent and not server.block_size:
        # The kernels that vLLM prefers for latent attention take larger blocks than those that it falls back on.
        is_fp8 = deployment.kv_cache_dtype == "fp8" or model.fp8_kv_cache
        block_size = max(block_size, {"blackwell": 32, "hopper": 64 * is_fp8}.get(deployment.gpu.generation, 0))
    if linear := model.linear_attention:
        state_bytes = linear.state_bytes(deployment.parallelism.tp, model.value_bytes)
        state_tokens = -(-state_bytes // model.layer_kv_bytes(deployment.kv_cache_dtype, deployment.parallelism.tp))
        if not deployment.engine.is_at_least("0.20"):
            return max(block_size, _rounded_up(state_tokens, 16))
        return _rounded_up(state_tokens, block_size)
    return block_size


def kernel_block_size(deployment: Deployment) -> int:
    """The attention kernels take blocks that are a multiple of this."""
    model, gpu = deployment.model, deployment.gpu
    if gpu.is_amd:
        return 1 if model.latent or deployment.engine.is_sglang else 16
    if model.sparse_index:
        return 64
    if deployment.engine.is_sglang:
        return 64 if gpu.generation == "blackwell" else 1
    return 16


def _vllm_request_room(
    deployment: Deployment, model: Model, server: Server, kv_tokens: int, block_size: int, budget: int
) -> tuple[int, int]:
    """The blocks that every request holds, and the longest request that passes vLLM's check at start-up."""
    if linear := model.linear_attention:
        # Layers share blocks in groups as large as that of the attention layers. Each draft needs a state of its own.
        groups = -(-linear.layers // model.attention_layers)
        blocks = groups * (1 + (server.draft_tokens or 0))
        # With a prefix cache, a state is copied from one block to the next.
        return blocks, kv_tokens - (blocks + groups * _caches_prefixes(deployment, server)) * block_size
    window = model.fixed_window
    per_full_layer = window.layers / (model.attention_layers - window.layers)
    blocks = -int(-per_full_layer * window.tokens // block_size)
    # During prefill, a window also holds the steps that are in flight.
    steps = 1 if server.async_scheduling is False else 2
    window_tokens = window.tokens + steps * budget + block_size
    room_tokens = max(kv_tokens - per_full_layer * window_tokens, kv_tokens / (1 + per_full_layer))
    return blocks, min(int(room_tokens), kv_tokens - blocks * block_size)


def _resident_bytes(deployment: Deployment, token_budget: int) -> float:
    """What one GPU holds for good, besides weights and cache."""
    model = deployment.model
    total_bytes = (
        _LIBRARY_BYTES + _position_table_bytes(model) + (deployment.parallelism.tp > 1) * _COLLECTIVE_BUFFER_BYTES
    )
    if deployment.engine.reserves_cuda_graphs:
        linear_layers = model.layers - model.attention_layers
        total_bytes += model.attention_layers * _GRAPH_BYTES_PER_LAYER + linear_layers * _GRAPH_BYTES_PER_LINEAR_LAYER
        # The figures above are for the usual graphs. Larger ones also keep the activations of their largest step.
        graph_tokens = min(token_budget, deployment.engine.graph_tokens(deployment.gpu))
        total_bytes += _layer_activation_bytes(deployment, max(0, graph_tokens - USUAL_GRAPH_TOKENS))
    return total_bytes


def _peak_activation_bytes(deployment: Deployment, token_budget: int, max_num_seqs: int) -> float:
    """The peak of a full batch: inside an MLP, or in the sampler, where every GPU holds all the logits."""
    model, engine = deployment.model, deployment.engine
    layer_bytes = _layer_activation_bytes(deployment, token_budget)
    logits = min(max_num_seqs, token_budget) * model.vocab_size
    sampler_bytes = token_budget * model.hidden_size * model.value_bytes
    sampler_bytes += logits * (model.value_bytes + engine.sampler_bytes_per_logit)
    expert_bytes = token_budget * _expert_workspace_bytes_per_token(deployment)
    if engine.keeps_expert_workspace:
        return _ACTIVATION_BASE_BYTES + max(layer_bytes, sampler_bytes) + expert_bytes
    return _ACTIVATION_BASE_BYTES + max(layer_bytes + expert_bytes, sampler_bytes)


def _layer_activation_bytes(deployment: Deployment, tokens: int) -> int:
    model = deployment.model
    return tokens * (4 * model.hidden_size + 3 * model.mlp_size // deployment.parallelism.tp) * model.value_bytes


def _expert_workspace_bytes_per_token(deployment: Deployment) -> int:
    """Two buffers with a row for each of a token's experts."""
    model = deployment.model
    if model.experts is None:
        return 0
    width = model.experts.mlp_size // (1 if deployment.parallelism.ep else deployment.parallelism.tp)
    row_values = max(2 * width, model.hidden_size) + max(width, model.hidden_size)
    return model.experts.per_token * row_values * model.value_bytes


def _position_table_bytes(model: Model) -> int:
    """Rotary angles for every position that the model allows: gigabytes, for a limit in the millions."""
    return model.max_position_tokens * (model.latent.rope_size if model.latent else model.head_size) * model.value_bytes


def _sglang_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    """SGLang measures nothing: weights and cache take a share of what is free before the weights load."""
    model, gpu = deployment.model, deployment.gpu
    budget = _token_budget(deployment, server)
    block_size = server.block_size or kernel_block_size(deployment)
    prefix_caching = _caches_prefixes(deployment, server)
    if server.draft_tokens and not server.max_num_seqs:
        server = structs.replace(server, max_num_seqs=min(_SGLANG_SPECULATING_SEQS, budget))
    # A budget below its usual limit on requests becomes that limit in the launch command, and so sizes the graphs.
    is_told = server.max_num_seqs is None and budget < deployment.engine.max_num_seqs(gpu)
    told = structs.replace(server, max_num_seqs=budget) if is_told else server
    chunk_tokens = 16_384 if server.enable_chunked_prefill is False else budget
    fraction = server.gpu_memory_utilization or _sglang_default_fraction(deployment, told, chunk_tokens)
    free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES - (deployment.parallelism.tp > 1) * _COLLECTIVE_BUFFER_BYTES
    allowed_bytes = free_bytes * fraction
    if gpu.is_amd and not model.latent and (server.max_model_len or model.max_position_tokens) > 8192:
        # AITER's attention kernels keep a workspace outside the share.
        allowed_bytes *= 0.85
    drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism.tp)
    working_bytes = _position_table_bytes(model) + drafter.weight_bytes
    cache_bytes = allowed_bytes - working_bytes - deployment.weight_bytes_per_gpu

    max_num_seqs = server.max_num_seqs or min(deployment.engine.max_num_seqs(gpu), budget)
    if state_bytes := model.state_bytes(deployment.parallelism.tp):
        # Recurrent state has a pool of its own, where the prefix cache takes several slots for each request.
        slots = max(0, int(cache_bytes * _STATE_PER_KV_BYTE / (1 + _STATE_PER_KV_BYTE) / state_bytes) - 1)
        slots_per_request = (3 if server.async_scheduling is False else 5) if prefix_caching else 1
        slots_per_request += server.draft_tokens or 0
        if prefix_caching or server.max_num_seqs is None:
            max_num_seqs = min(max_num_seqs, slots // slots_per_request)
        if not prefix_caching:
            slots = max_num_seqs * slots_per_request
        cache_bytes -= (slots + 1) * state_bytes
    token_bytes = _sglang_token_bytes(deployment) + drafter.kv_bytes_per_token
    kv_tokens = _whole_blocks(server.kv_tokens or cache_bytes / token_bytes, block_size)
    step_bytes = _ACTIVATION_BASE_BYTES + _LIBRARY_BYTES + _layer_activation_bytes(deployment, chunk_tokens)
    return MemoryLayout(
        utilization=fraction,
        token_budget=budget,
        max_num_seqs=max_num_seqs,
        block_size=block_size,
        prefix_caching=prefix_caching,
        allowed_bytes=allowed_bytes,
        working_bytes=working_bytes,
        kv_tokens=kv_tokens,
        room_tokens=kv_tokens,
        share_is_available=deployment.role == "decode" or step_bytes <= free_bytes - allowed_bytes,
    )


def _sglang_default_fraction(deployment: Deployment, server: Server, chunk_tokens: int) -> float:
    """Its --mem-fraction-static: all but a reserve for a step's activations and for CUDA graphs."""
    model, role, memory_gib = deployment.model, deployment.role, deployment.gpu.memory_gib
    narrow, wide = (8, 8) if memory_gib < 20 else (128, 160) if memory_gib < 60 else (256, 512)
    graph_seqs = server.max_num_seqs or (narrow if deployment.parallelism.tp < 4 and memory_gib < 160 else wide)
    step_tokens = graph_seqs * (1 + (server.draft_tokens or 0)) if role == "decode" else chunk_tokens
    reserve_mib = 512 + 1.5 * max(step_tokens, 2048) + 128 * deployment.parallelism.tp
    if role != "prefill":
        reserve_mib += 2 * graph_seqs
    if role != "decode":
        reserve_mib += 1536 if model.latent else 8 * _sglang_prefill_graphs(chunk_tokens)
    if memory_gib > 60:
        reserve_mib = max(reserve_mib, 10 * 1024)
    fraction = round(1 - reserve_mib / (memory_gib * 1024), 3)
    if model.vision_parameters and role != "decode":
        # It weighs the encoder against ViT-L by layers times width squared, which is about as their parameters are.
        fraction *= 0.95 * min(1.05, max(0.8, 1.1 - 0.1 * model.vision_parameters / 302e6))
    return max(0.01, round(fraction, 3))


def _sglang_prefill_graphs(chunk_tokens: int) -> int:
    """Their sizes lie further apart as they grow."""
    spans = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256), (4096, chunk_tokens, 512))
    return sum(max(0, min(last, chunk_tokens) - first) // stride for first, last, stride in spans)


def _sglang_token_bytes(deployment: Deployment) -> float:
    """Layers with a window have a pool of their own, with a fixed share of the tokens however narrow the window is."""
    model, window = deployment.model, deployment.model.window
    if window is None or window.layers == model.attention_layers:
        return deployment.kv_bytes_per_token_per_gpu
    layers = model.attention_layers - (1 - _WINDOW_PER_FULL_TOKEN) * window.layers
    if not model.fixed_window.layers:
        # Requests shorter than a wide window fill that smaller pool first.
        layers /= _WINDOW_PER_FULL_TOKEN
    return layers * model.layer_kv_bytes(deployment.kv_cache_dtype, deployment.parallelism.tp)


# An EAGLE head is a dense layer and a projection, in squares of the hidden size, and an output head of its own.
_HEAD_SQUARES, _HEAD_VOCAB_SIZE = 16, 32_000


class DrafterSize(NamedTuple):
    """Of one GPU."""

    weight_bytes: int
    kv_bytes_per_token: int


def known_drafter(name: str | None) -> Model | None:
    """A catalogue model, or a folder that we can read. The network is not asked."""
    if name and (find_row("models", name) or isdir(expanduser(name))):  # noqa: PTH111, PTH112
        with suppress(InputError):
            return load_model(name)
    return None


def drafter_size(model: Model, server: Server, kv_cache_dtype: str, tp: int) -> DrafterSize:
    """A drafter whose shape is not at hand is taken to be one layer, as MTP and EAGLE are."""
    if not server.draft_tokens:
        return DrafterSize(0, 0)
    name = server.draft_model
    if whole := known_drafter(name):
        return DrafterSize(whole.weight_bytes(tp), whole.kv_bytes_per_token(kv_cache_dtype, tp))
    if model.drafts_itself and name is None:
        weight_bytes = model.weight_bytes(tp) // model.layers
    else:
        parameters = model.hidden_size * (_HEAD_SQUARES * model.hidden_size + _HEAD_VOCAB_SIZE)
        weight_bytes = parameters * model.value_bytes // tp
    return DrafterSize(weight_bytes, model.layer_kv_bytes(kv_cache_dtype, tp))
