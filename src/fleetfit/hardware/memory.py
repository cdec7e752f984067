"""How each server divides a GPU's memory, and what that leaves for the KV cache. docs/hardware.md has the rules."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetfit.hardware.deployment import Deployment, uses_mtp
from fleetfit.hardware.model import Model
from fleetfit.hardware.model_loader import known_drafter
from fleetfit.hardware.parallelism import Parallelism
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.scenario.settings import Server
from fleetfit.units import GIB

_MIB = 1 << 20
# These were read off vLLM 0.19's start-up logs on H100.
_ACTIVATION_BASE_BYTES = 0.12 * GIB
_LIBRARY_BYTES = 0.25 * GIB
_COLLECTIVE_BUFFER_BYTES = 1.87 * GIB
# Stages that only send to each other need no more than NCCL's own buffers, which AISimulate puts at this.
_STAGE_BUFFER_BYTES = 392 * _MIB
# These are estimates, as those logs leave them out. The figure for recurrent layers is from one log of 0.22.
_CUDA_CONTEXT_BYTES = 0.5 * GIB
_GRAPH_BYTES_PER_LAYER, _GRAPH_BYTES_PER_RECURRENT_LAYER = 16 * _MIB, 44 * _MIB
# Pages for the latest tokens of compressed attention are padded by this much. It is from one log of 0.22.
_TAIL_PADDING = 1.33
# vLLM leaves this margin when it sizes the cache from free memory.
_MIN_MARGIN_BYTES, _MIN_ROCM_MARGIN_BYTES = GIB, 2 * GIB
_MARGIN_PER_ACTIVATION_BYTE = 0.75
# The size of the cache is an estimate, so a limit that it sets is kept this far below it.
_DOUBTFUL_SHARE, _DOUBTFUL_BYTES = 0.1, GIB
# These are SGLang's defaults for --mamba-full-memory-ratio and --swa-full-tokens-ratio.
_STATE_PER_KV_BYTE, _WINDOW_PER_FULL_TOKEN = 0.9, 0.8
# Under compressed attention, the second is this.
_RECENT_PER_FULL_TOKEN = 0.1
# These are its defaults for --max-running-requests under speculation, and under compressed attention.
_SGLANG_SPECULATING_SEQS, _SGLANG_COMPRESSED_SEQS = 48, 256
# An EAGLE head has a dense block and a projection, which come to 16 squares of the hidden size, and an output head.
_EAGLE_SQUARES, _EAGLE_VOCAB_SIZE = 16, 32_000


@dataclass(frozen=True, kw_only=True)
class MemoryLayout:
    """One replica's memory, with the settings that decide it. A token is its KV in the layers that grow."""

    # None means that the cache takes whatever is free.
    utilization: float | None
    token_budget: int
    max_num_seqs: int
    block_size: int
    prefix_caching: bool
    # The server's share of one GPU, and the part of that share which is neither the model's weights nor cache.
    allowed_bytes: float
    working_bytes: float
    # The usable cache, in whole blocks. It is zero or less if there is no room.
    kv_tokens: int
    # Every request holds this many blocks besides those of its tokens, for narrow windows and recurrent state.
    sequence_blocks: int = 0
    # The longest request that the server finds room for as it starts.
    room_tokens: int
    # If recurrent state limits --max-num-seqs, these are the most that the server takes, and the most it is sure to.
    most_seqs: int | None = None
    safe_seqs: int | None = None
    # False if the share is more than is free, or leaves the server too little to work in.
    share_is_available: bool = True

    @property
    def has_room(self) -> bool:
        return self.room_tokens >= self.block_size and self.max_num_seqs > 0


class DrafterSize(NamedTuple):
    """What speculation's drafter takes on one GPU, beside the model."""

    weight_bytes: int
    kv_bytes_per_token: int


def memory_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    """Settings that `server` leaves open take the engine's defaults. This never refuses: startup.py does."""
    layouts = {"vllm": _vllm_layout, "sglang": _sglang_layout, "trtllm": _trtllm_layout}
    return layouts[deployment.engine.kind](deployment, server)


def kernel_block_size(deployment: Deployment) -> int:
    """The attention kernels take only blocks that are a multiple of this many tokens."""
    model, gpu = deployment.model, deployment.gpu
    if model.block_tokens > 1:
        return model.block_tokens
    if gpu.is_amd:
        return 1 if model.has_mla or deployment.engine.is_sglang else 16
    if model.has_sparse_attention:
        return 64
    if deployment.engine.is_sglang:
        return 64 if gpu.is_blackwell else 1
    if deployment.engine.is_trtllm and model.has_mla and gpu.generation == "hopper":
        return 64
    return 16


def drafter_size(model: Model, server: Server, kv_cache_dtype: str, parallelism: Parallelism) -> DrafterSize:
    """A drafter whose shape is not at hand is taken to be one block, as EAGLE is."""
    if not server.draft_tokens:
        return DrafterSize(0, 0)
    if drafter := known_drafter(server.draft_model):
        # A drafter is sharded as the model is, but its size is estimated without expert parallelism.
        sliced = replace(parallelism, ep=False)
        return DrafterSize(drafter.weight_bytes(sliced), drafter.kv_bytes_per_token(kv_cache_dtype, sliced))
    if model.mtp and uses_mtp(model, server):
        token_bytes = model.mtp.kv_bytes_per_token(kv_cache_dtype, parallelism)
        return DrafterSize(model.mtp.weight_bytes(parallelism), token_bytes)
    parameters = model.hidden_size * (_EAGLE_SQUARES * model.hidden_size + _EAGLE_VOCAB_SIZE)
    weight_bytes = parameters * model.value_bytes // parallelism.tp
    return DrafterSize(weight_bytes, model.layer_kv_bytes(model.shard(parallelism, kv_cache_dtype)))


# vLLM measures a trial run, and gives the cache what that leaves.


def _vllm_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    """vLLM exits if it has more sequences than blocks of recurrent state, so the default limit is lowered to fit."""
    layout = _vllm_layout_at(deployment, server, server.max_num_seqs)
    if server.max_num_seqs or layout.safe_seqs is None or layout.max_num_seqs <= layout.safe_seqs:
        return layout

    def is_too_many(seqs: int) -> bool:
        # Fewer sequences leave more memory for blocks.
        return seqs > (_vllm_layout_at(deployment, server, seqs).safe_seqs or 0)

    most_that_fit = bisect_left(range(1, layout.max_num_seqs), True, key=is_too_many)
    return _vllm_layout_at(deployment, server, max(1, most_that_fit))


def _vllm_layout_at(deployment: Deployment, server: Server, max_num_seqs: int | None) -> MemoryLayout:
    engine, model, gpu = deployment.engine, deployment.model, deployment.gpu
    drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism)
    token_bytes = deployment.kv_bytes_per_token_per_gpu + drafter.kv_bytes_per_token
    prefix_caching = _caches_prefixes(deployment, server)
    block_size = _vllm_block_size(deployment, server)
    budget = _token_budget(deployment, server)
    if model.has_recurrent_state and prefix_caching and server.max_num_batched_tokens is None:
        budget = max(budget, block_size)
    # Each sequence needs room in the budget for its drafts.
    max_num_seqs = max_num_seqs or min(engine.max_num_seqs(gpu), max(1, budget // (1 + (server.draft_tokens or 0))))

    default_utilization = engine.default_utilization(transfers_kv=deployment.role != "colocated")
    utilization = server.gpu_memory_utilization or default_utilization
    activation_bytes = _vllm_peak_activation_bytes(deployment, budget, max_num_seqs)
    free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES
    if default_utilization is None:
        least_bytes = _MIN_ROCM_MARGIN_BYTES if gpu.is_amd else _MIN_MARGIN_BYTES
        free_bytes -= max(least_bytes, _MARGIN_PER_ACTIVATION_BYTE * activation_bytes)
    share_bytes = gpu.memory_bytes * (utilization or 1)
    allowed_bytes = min(free_bytes, share_bytes)
    working_bytes = activation_bytes + _vllm_resident_bytes(deployment, budget) + drafter.weight_bytes

    cache_bytes = allowed_bytes - working_bytes - deployment.weight_bytes_per_gpu
    # vLLM keeps one block as a placeholder.
    kv_tokens = _whole_blocks(server.kv_tokens or cache_bytes / token_bytes - block_size, block_size)
    sequence_blocks, room_tokens = _vllm_request_room(deployment, server, kv_tokens, block_size, budget)
    most_seqs = safe_seqs = None
    if model.has_recurrent_state:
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
        share_is_available=default_utilization is None or share_bytes <= free_bytes,
    )


def _vllm_block_size(deployment: Deployment, server: Server) -> int:
    model, shard = deployment.model, deployment.shard
    block_size = server.block_size or _rounded_up(deployment.engine.block_size, kernel_block_size(deployment))
    if model.has_mla and not server.block_size:
        # The kernels that vLLM prefers for MLA take larger blocks than those that it falls back on.
        preferred = {"blackwell": 32, "hopper": 64 if deployment.has_fp8_cache else 0}
        block_size = max(block_size, preferred.get(deployment.gpu.generation, 0))
    if not model.has_recurrent_state:
        return block_size
    # Every layer's pages are of one size, so a block grows until one layer's KV is as large as one layer's state.
    state_bytes = max(group.state_bytes(shard, server.draft_tokens or 0) for group in model.groups)
    state_tokens = -(-state_bytes // model.layer_kv_bytes(shard))
    if not deployment.engine.is_at_least("0.20"):
        return max(block_size, _rounded_up(state_tokens, 16))
    return _rounded_up(state_tokens, block_size)


def _vllm_request_room(
    deployment: Deployment, server: Server, kv_tokens: int, block_size: int, budget: int
) -> tuple[int, int]:
    """Returns the blocks that every request holds, and the longest request that passes vLLM's check at start-up."""
    model = deployment.model
    if model.has_recurrent_state:
        # Layers share blocks in groups as large as that of the attention layers. Each draft needs a state of its own.
        groups = -(-model.local_layers // model.growing_layers)
        blocks = groups * (1 + (server.draft_tokens or 0))
        # With a prefix cache, a state is copied from one block to the next.
        return blocks, kv_tokens - (blocks + groups * _caches_prefixes(deployment, server)) * block_size
    # During prefill, a window also holds the steps that are in flight.
    steps = 1 if server.async_scheduling is False else 2
    if model.has_compressed_attention:
        blocks, prefill_blocks = (_tail_blocks(deployment, block_size, tokens) for tokens in (0, steps * budget))
        # A short request's steps are no longer than it is.
        short_tokens = kv_tokens * steps * budget // (steps * budget + prefill_blocks * block_size)
        return blocks, min(max(kv_tokens - prefill_blocks * block_size, short_tokens), kv_tokens - blocks * block_size)
    window_ratio, window_tokens = model.window_kv_ratio(deployment.shard), model.narrow_window_tokens
    blocks = -int(-window_ratio * window_tokens // block_size)
    prefill_window_tokens = window_tokens + steps * budget + block_size
    room_tokens = max(kv_tokens - window_ratio * prefill_window_tokens, kv_tokens / (1 + window_ratio))
    return blocks, min(int(room_tokens), kv_tokens - blocks * block_size)


def _vllm_resident_bytes(deployment: Deployment, token_budget: int) -> float:
    """What one GPU holds for good, besides weights and cache."""
    model = deployment.model
    total_bytes = _LIBRARY_BYTES + _position_table_bytes(model) + _collective_buffer_bytes(deployment)
    total_bytes += _exchange_bytes(deployment, token_budget)
    if deployment.engine.reserves_cuda_graphs:
        recurrent = sum(group.layers for group in model.groups if group.is_recurrent)
        graph_bytes = (model.layers - recurrent) * _GRAPH_BYTES_PER_LAYER + recurrent * _GRAPH_BYTES_PER_RECURRENT_LAYER
        total_bytes += graph_bytes * deployment.stage_share(model.layers)
        # The figures above are for the usual graphs. Larger ones also keep the activations of their largest step.
        graph_tokens = min(token_budget, deployment.engine.graph_tokens(deployment.gpu))
        total_bytes += _layer_activation_bytes(deployment, max(0, graph_tokens - USUAL_GRAPH_TOKENS))
    return total_bytes


def _vllm_peak_activation_bytes(deployment: Deployment, token_budget: int, max_num_seqs: int) -> float:
    """A full batch peaks either inside an MLP, or in the sampler, where every GPU holds all the logits."""
    model, engine, experts = deployment.model, deployment.engine, deployment.model.experts
    layer_bytes = _layer_activation_bytes(deployment, token_budget)
    logits = min(max_num_seqs, token_budget) * model.vocab_size
    sampler_bytes = token_budget * model.hidden_size * model.value_bytes
    sampler_bytes += logits * (model.value_bytes + engine.sampler_bytes_per_logit)
    expert_bytes = token_budget * experts.workspace_bytes(deployment.shard) if experts else 0
    if not deployment.parallelism.ep:
        # A shard of every expert serves the tokens of all ranks. Whole experts serve as many as their rank sends.
        expert_bytes *= deployment.parallelism.dp
    if engine.keeps_expert_workspace:
        return _ACTIVATION_BASE_BYTES + max(layer_bytes, sampler_bytes) + expert_bytes
    return _ACTIVATION_BASE_BYTES + max(layer_bytes + expert_bytes, sampler_bytes)


# SGLang measures nothing. Weights and cache take a share of what is free before the weights load.


def _sglang_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    model, gpu = deployment.model, deployment.gpu
    budget, usual_seqs = _token_budget(deployment, server), deployment.engine.max_num_seqs(gpu)
    block_size = server.block_size or kernel_block_size(deployment)
    prefix_caching = _caches_prefixes(deployment, server)
    chosen_seqs = server.max_num_seqs or (min(_SGLANG_SPECULATING_SEQS, budget) if server.draft_tokens else None)
    if chosen_seqs is None and deployment.parallelism.dp > 1:
        # A rank runs no more requests than its CUDA graphs hold, for which the all-to-all has buffers too.
        chosen_seqs = min(_sglang_graph_seqs(deployment), budget)
    # A budget below the usual limit on requests becomes that limit in the launch command, and so sizes the graphs.
    graph_seqs = chosen_seqs or (budget if budget < usual_seqs else _sglang_graph_seqs(deployment))
    chunk_tokens = 16_384 if server.enable_chunked_prefill is False else budget
    fraction = server.gpu_memory_utilization or _sglang_default_fraction(deployment, server, graph_seqs, chunk_tokens)

    free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES - _collective_buffer_bytes(deployment)
    allowed_bytes = free_bytes * fraction
    if gpu.is_amd and not model.has_mla and (server.max_model_len or model.max_position_tokens) > 8192:
        # AITER's attention kernels keep a workspace outside the share.
        allowed_bytes *= 0.85
    drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism)
    working_bytes = _position_table_bytes(model) + drafter.weight_bytes
    cache_bytes = allowed_bytes - working_bytes - deployment.weight_bytes_per_gpu

    max_num_seqs = chosen_seqs or min(usual_seqs, budget)
    if model.has_compressed_attention:
        # It sets aside the latest tokens of every request that may run, and so runs fewer by default.
        max_num_seqs = server.max_num_seqs or min(max_num_seqs, _SGLANG_COMPRESSED_SEQS)
        cache_bytes -= max_num_seqs * model.tail_bytes(deployment.shard) * deployment.stage_share(model.layers)
    if state_bytes := model.state_bytes(deployment.shard) * deployment.stage_share(model.local_layers):
        # Recurrent state has a pool of its own, where the prefix cache takes several slots for each request.
        slots = max(0, int(cache_bytes * _STATE_PER_KV_BYTE / (1 + _STATE_PER_KV_BYTE) / state_bytes) - 1)
        slots_per_request = (3 if server.async_scheduling is False else 5) if prefix_caching else 1
        slots_per_request += server.draft_tokens or 0
        if prefix_caching or not (server.max_num_seqs or server.draft_tokens):
            max_num_seqs = min(max_num_seqs, slots // slots_per_request)
        if not prefix_caching:
            slots = max_num_seqs * slots_per_request
        cache_bytes -= (slots + 1) * state_bytes
    token_bytes = _sglang_token_bytes(deployment) + drafter.kv_bytes_per_token
    kv_tokens = _whole_blocks(server.kv_tokens or cache_bytes / token_bytes, block_size)
    step_bytes = _ACTIVATION_BASE_BYTES + _LIBRARY_BYTES + _layer_activation_bytes(deployment, chunk_tokens)
    step_bytes += _exchange_bytes(deployment, chunk_tokens)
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


def _sglang_default_fraction(deployment: Deployment, server: Server, graph_seqs: int, chunk_tokens: int) -> float:
    """Its default --mem-fraction-static, which is all but a reserve for a step's activations and for CUDA graphs."""
    model, role, memory_gib = deployment.model, deployment.role, deployment.gpu.memory_gib
    dp = deployment.parallelism.dp
    step_tokens = graph_seqs * (1 + (server.draft_tokens or 0)) if role == "decode" else dp * chunk_tokens
    reserve_mib = 512 + 1.5 * max(step_tokens, 2048) + 128 * deployment.parallelism.gpus
    if role != "prefill":
        reserve_mib += 2 * graph_seqs
    if role != "prefill" and dp > 1:
        reserve_mib += dp * graph_seqs * (4.5 if graph_seqs > 300 else 3)
    if role != "decode":
        reserve_mib += 1536 if model.has_mla else 8 * _sglang_prefill_graphs(chunk_tokens)
    if memory_gib > 60:
        reserve_mib = max(reserve_mib, 10 * 1024)
    fraction = round(1 - reserve_mib / (memory_gib * 1024), 3)
    if model.vision_parameters and role != "decode":
        # It weighs the encoder against ViT-L by layers times width squared, which is about as their parameters are.
        fraction *= 0.95 * min(1.05, max(0.8, 1.1 - 0.1 * model.vision_parameters / 302e6))
    return max(0.01, round(fraction, 3))


def _sglang_graph_seqs(deployment: Deployment) -> int:
    """The largest decode batch that it captures as a CUDA graph by default."""
    memory_gib = deployment.gpu.memory_gib
    narrow, wide = (8, 8) if memory_gib < 20 else (128, 160) if memory_gib < 60 else (256, 512)
    return narrow if deployment.parallelism.stage_gpus < 4 and memory_gib < 160 else wide


def _sglang_prefill_graphs(chunk_tokens: int) -> int:
    """The number of prefill graphs that it captures. Their sizes lie further apart as they grow."""
    spans = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256), (4096, chunk_tokens, 512))
    return sum(max(0, min(last, chunk_tokens) - first) // stride for first, last, stride in spans)


def _sglang_token_bytes(deployment: Deployment) -> float:
    """Layers with a window have a pool of their own, with a fixed share of the tokens however narrow the window is."""
    model, shard = deployment.model, deployment.shard
    layers = sum(group.layers for group in model.attention)
    if model.has_compressed_attention:
        recent_bytes = _RECENT_PER_FULL_TOKEN * layers * model.layer_kv_bytes(shard) * deployment.stage_share(layers)
        return deployment.kv_bytes_per_token_per_gpu + recent_bytes
    all_bytes = sum(group.layers * group.cache_bytes(shard) for group in model.attention)
    window_bytes = sum(group.layers * group.cache_bytes(shard) for group in model.attention if group.window_tokens)
    if window_bytes in (0, all_bytes):
        return deployment.kv_bytes_per_token_per_gpu
    token_bytes = all_bytes - (1 - _WINDOW_PER_FULL_TOKEN) * window_bytes
    if not model.narrow_windows:
        # Requests shorter than a wide window fill that smaller pool first.
        token_bytes /= _WINDOW_PER_FULL_TOKEN
    return token_bytes * deployment.stage_share(layers)


# TensorRT-LLM measures a trial run too, and gives the cache a fraction of what that leaves free.


def _trtllm_layout(deployment: Deployment, server: Server) -> MemoryLayout:
    engine, model, gpu = deployment.engine, deployment.model, deployment.gpu
    budget, step_tokens = _token_budget(deployment, server), 1 + (server.draft_tokens or 0)
    block_size = server.block_size or max(engine.block_size, kernel_block_size(deployment))
    max_num_seqs = server.max_num_seqs or min(engine.max_num_seqs(gpu), max(1, budget // step_tokens))
    fraction = server.gpu_memory_utilization or engine.gpu_memory_utilization or 1

    drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism)
    # Its trial run has a few long prompts, so the most logits that it holds are those of the largest CUDA graph.
    working_bytes = _vllm_peak_activation_bytes(deployment, budget, min(max_num_seqs, USUAL_GRAPH_TOKENS))
    working_bytes += _vllm_resident_bytes(deployment, budget) + drafter.weight_bytes
    allowed_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES
    cache_bytes = fraction * (allowed_bytes - working_bytes - deployment.weight_bytes_per_gpu)
    if state_bytes := step_tokens * model.state_bytes(deployment.shard) * deployment.stage_share(model.local_layers):
        # Every sequence that it may run has a slot for its state. Unasked, the slots take at most half of the room.
        max_num_seqs = server.max_num_seqs or min(max_num_seqs, max(1, int(cache_bytes / 2 / state_bytes)))
        cache_bytes -= max_num_seqs * state_bytes
    token_bytes: float = deployment.kv_bytes_per_token_per_gpu
    if model.narrow_windows:
        # Unless it is told each layer's window, every layer holds the whole length.
        layers = sum(group.layers for group in model.attention)
        token_bytes = sum(group.layers * group.cache_bytes(deployment.shard) for group in model.attention)
        token_bytes *= deployment.stage_share(layers)
    elif model.has_compressed_attention:
        # Its pools for the latest tokens are taken to be as large as SGLang's.
        token_bytes = _sglang_token_bytes(deployment)
        max_num_seqs = server.max_num_seqs or min(max_num_seqs, _SGLANG_COMPRESSED_SEQS)
        cache_bytes -= max_num_seqs * model.tail_bytes(deployment.shard) * deployment.stage_share(model.layers)
    kv_tokens = _whole_blocks(server.kv_tokens or cache_bytes / (token_bytes + drafter.kv_bytes_per_token), block_size)
    return MemoryLayout(
        utilization=fraction,
        token_budget=budget,
        max_num_seqs=max_num_seqs,
        block_size=block_size,
        prefix_caching=_caches_prefixes(deployment, server),
        allowed_bytes=allowed_bytes,
        working_bytes=working_bytes,
        kv_tokens=kv_tokens,
        room_tokens=kv_tokens,
        share_is_available=fraction < 1,
    )


# All servers share these rules.


def _token_budget(deployment: Deployment, server: Server) -> int:
    """Without chunked prefill, the default grows to hold the longest request."""
    is_unchunked = server.enable_chunked_prefill is False
    whole_tokens = (server.max_model_len or deployment.model.max_position_tokens) if is_unchunked else 0
    usual_tokens = deployment.engine.token_budget(deployment.gpu)
    if deployment.engine.is_sglang and deployment.role != "decode":
        # SGLang shares its chunk of prefill out among the ranks.
        usual_tokens //= deployment.parallelism.dp
    return server.max_num_batched_tokens or max(usual_tokens, whole_tokens)


def _caches_prefixes(deployment: Deployment, server: Server) -> bool:
    if server.enable_prefix_caching is not None:
        return server.enable_prefix_caching
    if deployment.engine.is_sglang and deployment.role == "decode":
        return False
    return deployment.engine.caches_hybrid_prefixes or not deployment.model.has_recurrent_state


def _tail_blocks(deployment: Deployment, block_size: int, step_tokens: int = 0) -> int:
    """The blocks that are as large as what a request holds of its latest tokens under compressed attention."""
    block_bytes = block_size * deployment.model.kv_bytes_per_token(deployment.kv_cache_dtype, deployment.parallelism)
    return -int(-_TAIL_PADDING * deployment.model.tail_bytes(deployment.shard, step_tokens) // block_bytes)


def _layer_activation_bytes(deployment: Deployment, tokens: int) -> int:
    """The widest layer's intermediate results, beside four copies of the hidden state."""
    model = deployment.model
    widest_bytes = max(group.activation_bytes(deployment.shard) for group in model.groups)
    return tokens * (4 * model.hidden_size * model.value_bytes + widest_bytes)


def _position_table_bytes(model: Model) -> int:
    """The rotary angles of every position that the model allows. They take gigabytes for a limit in the millions."""
    return model.max_position_tokens * max(group.rotary_size for group in model.attention) * model.value_bytes


def _collective_buffer_bytes(deployment: Deployment) -> float:
    if deployment.parallelism.stage_gpus > 1:
        return _COLLECTIVE_BUFFER_BYTES
    return _STAGE_BUFFER_BYTES if deployment.parallelism.pp > 1 else 0


def _exchange_bytes(deployment: Deployment, token_budget: int) -> int:
    """Any rank may send all of its tokens to one GPU, so each has room for those of all ranks, and for the results."""
    model, dp = deployment.model, deployment.parallelism.dp
    return 2 * dp * token_budget * model.hidden_size * model.value_bytes if dp > 1 else 0


def _whole_blocks(tokens: float, block_size: int) -> int:
    return int(tokens // block_size) * block_size


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
