"""How each server divides a GPU's memory, and what that leaves for the KV cache. docs/hardware.md has the rules."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from fleetfit.hardware.deployment import Deployment, uses_mtp
from fleetfit.hardware.layers import Parallelism, cache_bytes
from fleetfit.hardware.model import Model
from fleetfit.hardware.model_loader import known_drafter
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


class DrafterSize(NamedTuple):
    """What speculation's drafter takes on one GPU, beside the model."""

    weight_bytes: int
    kv_bytes_per_token: int


def memory_layout(deployment: Deployment, server: Server) -> "MemoryLayout":
    """Settings that `server` leaves open take the engine's defaults. This never refuses: startup.py does."""
    layout_of = {"vllm": _VllmLayout, "sglang": _SglangLayout, "trtllm": _TrtllmLayout}[deployment.engine.kind]
    layout = layout_of(deployment, server)
    if server.max_num_seqs or layout.safe_seqs is None or layout.max_num_seqs <= layout.safe_seqs:
        return layout

    def with_seqs(seqs: int) -> MemoryLayout:
        return layout_of(deployment, structs.replace(server, max_num_seqs=seqs))

    # The default limit is lowered to fit the blocks of recurrent state. Fewer sequences leave more memory for those.
    fitting = bisect_left(range(1, layout.max_num_seqs), True, key=lambda seqs: seqs > (with_seqs(seqs).safe_seqs or 0))
    return with_seqs(max(1, fitting))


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


class MemoryLayout:
    """One replica's memory, with the settings that decide it. A token is its KV in the layers that grow.

    Each server has a subclass that works these figures out. This class has the rules that they share.
    """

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
    share_is_available: bool

    def __init__(self, deployment: Deployment, server: Server) -> None:
        self._deployment, self._server = deployment, server
        self._model, self._engine = model, engine = deployment.model, deployment.engine
        self._shard, self._drafts = deployment.shard, server.draft_tokens or 0
        self._drafter = drafter_size(model, server, deployment.kv_cache_dtype, deployment.parallelism)
        usual_tokens = engine.token_budget(deployment.gpu)
        if engine.is_sglang and deployment.role != "decode":
            # SGLang shares its chunk of prefill out among the ranks.
            usual_tokens //= deployment.parallelism.dp
        if server.enable_chunked_prefill is False:
            # The default grows to hold the longest request.
            usual_tokens = max(usual_tokens, server.max_model_len or model.max_position_tokens)
        self.token_budget = server.max_num_batched_tokens or usual_tokens
        usually_caches = engine.caches_hybrid_prefixes or not model.has_recurrent_state
        usually_caches &= not (engine.is_sglang and deployment.role == "decode")
        self.prefix_caching = usually_caches if server.enable_prefix_caching is None else server.enable_prefix_caching

    @property
    def has_room(self) -> bool:
        return self.room_tokens >= self.block_size and self.max_num_seqs > 0

    def _seqs_within_budget(self) -> int:
        """Each sequence needs room in the budget for its drafts."""
        usual_seqs = self._engine.max_num_seqs(self._deployment.gpu)
        return self._server.max_num_seqs or min(usual_seqs, max(1, self.token_budget // (1 + self._drafts)))

    def _room_bytes(self) -> float:
        """What is left for the cache."""
        return self.allowed_bytes - self.working_bytes - self._deployment.weight_bytes_per_gpu

    def _hold(self, tokens: float) -> None:
        """Gives the cache the whole blocks of this many tokens, unless the settings give its size."""
        self.kv_tokens = self.room_tokens = int((self._server.kv_tokens or tokens) // self.block_size) * self.block_size

    # What a trial run measures, in vLLM and in TensorRT-LLM

    def _peak_activation_bytes(self, seqs: int) -> float:
        """A full batch peaks either inside an MLP, or in the sampler, where every GPU holds all the logits."""
        model, budget, parallelism = self._model, self.token_budget, self._shard.parallelism
        layer_bytes = self._layer_activation_bytes(budget)
        logit_bytes = model.value_bytes + self._engine.sampler_bytes_per_logit
        sampler_bytes = budget * self._shard.token_bytes + min(seqs, budget) * model.vocab_size * logit_bytes
        expert_bytes = budget * model.experts.workspace_bytes(self._shard) if model.experts else 0
        if not parallelism.ep:
            # A shard of every expert serves the tokens of all ranks. Whole experts serve as many as their rank sends.
            expert_bytes *= parallelism.dp
        if self._engine.keeps_expert_workspace:
            return _ACTIVATION_BASE_BYTES + max(layer_bytes, sampler_bytes) + expert_bytes
        return _ACTIVATION_BASE_BYTES + max(layer_bytes + expert_bytes, sampler_bytes)

    def _resident_bytes(self) -> float:
        """What one GPU holds for good, besides the model's weights and the cache."""
        model = self._model
        total_bytes = _LIBRARY_BYTES + self._position_table_bytes() + self._collective_buffer_bytes()
        total_bytes += self._exchange_bytes(self.token_budget) + self._drafter.weight_bytes
        if self._engine.reserves_cuda_graphs:
            graph_bytes = (model.layers - model.recurrent_layers) * _GRAPH_BYTES_PER_LAYER
            graph_bytes += model.recurrent_layers * _GRAPH_BYTES_PER_RECURRENT_LAYER
            total_bytes += graph_bytes * self._deployment.stage_share(model.layers)
            # The figures above are for the usual graphs. Larger ones also keep the activations of their largest step.
            graph_tokens = min(self.token_budget, self._engine.graph_tokens(self._deployment.gpu))
            total_bytes += self._layer_activation_bytes(max(0, graph_tokens - USUAL_GRAPH_TOKENS))
        return total_bytes

    def _layer_activation_bytes(self, tokens: int) -> int:
        """The widest layer's intermediate results, beside four copies of the hidden state."""
        widest_bytes = max(group.activation_bytes(self._shard) for group in self._model.groups)
        return tokens * (4 * self._shard.token_bytes + widest_bytes)

    def _position_table_bytes(self) -> int:
        """The rotary angles of every position that the model allows. A limit in the millions takes gigabytes."""
        model = self._model
        return model.max_position_tokens * max(group.rotary_size for group in model.attention) * model.value_bytes

    def _collective_buffer_bytes(self) -> float:
        if self._shard.parallelism.stage_gpus > 1:
            return _COLLECTIVE_BUFFER_BYTES
        return _STAGE_BUFFER_BYTES if self._shard.parallelism.pp > 1 else 0

    def _exchange_bytes(self, tokens: int) -> int:
        """Any rank may send all its tokens to one GPU, so each has room for those of all ranks, and for the results."""
        dp = self._shard.parallelism.dp
        return 2 * dp * tokens * self._shard.token_bytes if dp > 1 else 0

    # The separate pools of SGLang and TensorRT-LLM

    def _state_bytes(self) -> float:
        return self._model.state_bytes(self._shard) * self._deployment.stage_share(self._model.local_layers)

    def _hold_in_pools(self, room_bytes: float, token_bytes: float) -> None:
        """Fills this room with tokens of this size, unless the model's attention is compressed.

        SGLang then sets aside the latest tokens of every request that may run, and so runs fewer by default.
        TensorRT-LLM's pools for those are taken to be as large.
        """
        model, share, layers = self._model, self._deployment.stage_share, self._model.attention_layers
        if model.has_compressed_attention:
            self.max_num_seqs = self._server.max_num_seqs or min(self.max_num_seqs, _SGLANG_COMPRESSED_SEQS)
            room_bytes -= self.max_num_seqs * model.tail_bytes(self._shard) * share(model.layers)
            recent_bytes = _RECENT_PER_FULL_TOKEN * layers * model.layer_kv_bytes(self._shard) * share(layers)
            token_bytes = self._deployment.kv_bytes_per_token_per_gpu + recent_bytes
        self._hold(room_bytes / (token_bytes + self._drafter.kv_bytes_per_token))


class _VllmLayout(MemoryLayout):
    """vLLM measures a trial run, and gives the cache what that leaves."""

    def __init__(self, deployment: Deployment, server: Server) -> None:
        super().__init__(deployment, server)
        gpu, has_state = deployment.gpu, deployment.model.has_recurrent_state
        self.block_size = self._block_size()
        if has_state and self.prefix_caching and server.max_num_batched_tokens is None:
            self.token_budget = max(self.token_budget, self.block_size)
        self.max_num_seqs = self._seqs_within_budget()

        default_utilization = deployment.engine.default_utilization(transfers_kv=deployment.role != "colocated")
        self.utilization = server.gpu_memory_utilization or default_utilization
        activation_bytes = self._peak_activation_bytes(self.max_num_seqs)
        free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES
        if default_utilization is None:
            least_bytes = _MIN_ROCM_MARGIN_BYTES if gpu.is_amd else _MIN_MARGIN_BYTES
            free_bytes -= max(least_bytes, _MARGIN_PER_ACTIVATION_BYTE * activation_bytes)
        share_bytes = gpu.memory_bytes * (self.utilization or 1)
        self.share_is_available = default_utilization is None or share_bytes <= free_bytes
        self.allowed_bytes = max(0, min(free_bytes, share_bytes))
        self.working_bytes = activation_bytes + self._resident_bytes()

        token_bytes = deployment.kv_bytes_per_token_per_gpu + self._drafter.kv_bytes_per_token
        # vLLM keeps one block as a placeholder.
        self._hold(self._room_bytes() / token_bytes - self.block_size)
        self.sequence_blocks, self.room_tokens = self._request_room()
        if has_state:
            # It exits if it has more sequences than blocks.
            self.most_seqs = max(0, self.kv_tokens // self.block_size + 1)
            doubtful_blocks = max(_DOUBTFUL_SHARE * self.most_seqs, _DOUBTFUL_BYTES / (token_bytes * self.block_size))
            # A running request holds two blocks at the least, so half of them is a limit that never binds.
            self.safe_seqs = max(self.most_seqs // 2, int(self.most_seqs - doubtful_blocks))

    def _block_size(self) -> int:
        deployment, model, given = self._deployment, self._model, self._server.block_size
        block_size = given or _rounded_up(self._engine.block_size, kernel_block_size(deployment))
        if model.has_mla and not given:
            # The kernels that vLLM prefers for MLA take larger blocks than those that it falls back on.
            preferred = {"blackwell": 32, "hopper": 64 if deployment.has_fp8_cache else 0}
            block_size = max(block_size, preferred.get(deployment.gpu.generation, 0))
        if not model.has_recurrent_state:
            return block_size
        # Every layer's pages are of one size, so a block grows until one layer's KV is as large as one layer's state.
        state_bytes = max(group.state_bytes(self._shard, self._drafts) for group in model.groups)
        state_tokens = -(-state_bytes // model.layer_kv_bytes(self._shard))
        if not self._engine.is_at_least("0.20"):
            return max(block_size, _rounded_up(state_tokens, 16))
        return _rounded_up(state_tokens, block_size)

    def _request_room(self) -> tuple[int, int]:
        """Returns the blocks that every request holds, and the longest request that passes vLLM's check at start-up."""
        model, kv_tokens, block_size = self._model, self.kv_tokens, self.block_size
        if model.has_recurrent_state:
            # Layers share blocks in groups as large as that of the attention layers. Each draft needs its own state.
            groups = -(-model.local_layers // model.growing_layers)
            blocks = groups * (1 + self._drafts)
            # With a prefix cache, a state is copied from one block to the next.
            return blocks, kv_tokens - (blocks + groups * self.prefix_caching) * block_size
        # During prefill, a window also holds the steps that are in flight.
        step_tokens = self.token_budget * (1 if self._server.async_scheduling is False else 2)
        if model.has_compressed_attention:
            blocks, prefill_tokens = self._tail_blocks(0), self._tail_blocks(step_tokens) * block_size
            # A short request's steps are no longer than it is.
            room_tokens = max(kv_tokens - prefill_tokens, kv_tokens * step_tokens // (step_tokens + prefill_tokens))
        else:
            ratio, window_tokens = model.window_kv_ratio(self._shard), model.narrow_window_tokens
            blocks = -int(-ratio * window_tokens // block_size)
            prefill_tokens = window_tokens + step_tokens + block_size
            room_tokens = int(max(kv_tokens - ratio * prefill_tokens, kv_tokens / (1 + ratio)))
        return blocks, min(room_tokens, kv_tokens - blocks * block_size)

    def _tail_blocks(self, step_tokens: int) -> int:
        """The blocks that are as large as what a request holds of its latest tokens under compressed attention."""
        block_bytes = self.block_size * cache_bytes(self._model.growing_attention, self._shard)
        return -int(-_TAIL_PADDING * self._model.tail_bytes(self._shard, step_tokens) // block_bytes)


class _SglangLayout(MemoryLayout):
    """SGLang measures nothing. Weights and cache take a share of what is free before the weights load."""

    def __init__(self, deployment: Deployment, server: Server) -> None:
        super().__init__(deployment, server)
        model, gpu, budget = deployment.model, deployment.gpu, self.token_budget
        self.block_size = server.block_size or kernel_block_size(deployment)
        chosen_seqs = server.max_num_seqs or (min(_SGLANG_SPECULATING_SEQS, budget) if self._drafts else None)
        if chosen_seqs is None and deployment.parallelism.dp > 1:
            # A rank runs no more requests than its CUDA graphs hold, for which the all-to-all has buffers too.
            chosen_seqs = min(self._usual_graph_seqs(), budget)
        usual_seqs = deployment.engine.max_num_seqs(gpu)
        self.max_num_seqs = chosen_seqs or min(usual_seqs, budget)
        # A budget below the usual limit on requests becomes that limit in the launch command, and so sizes the graphs.
        graph_seqs = chosen_seqs or (budget if budget < usual_seqs else self._usual_graph_seqs())
        chunk_tokens = 16_384 if server.enable_chunked_prefill is False else budget

        self.utilization = server.gpu_memory_utilization or self._default_fraction(graph_seqs, chunk_tokens)
        free_bytes = gpu.memory_bytes - _CUDA_CONTEXT_BYTES - self._collective_buffer_bytes()
        self.allowed_bytes = free_bytes * self.utilization
        if gpu.is_amd and not model.has_mla and (server.max_model_len or model.max_position_tokens) > 8192:
            # AITER's attention kernels keep a workspace outside the share.
            self.allowed_bytes *= 0.85
        self.working_bytes = self._position_table_bytes() + self._drafter.weight_bytes
        step_bytes = _ACTIVATION_BASE_BYTES + _LIBRARY_BYTES + self._layer_activation_bytes(chunk_tokens)
        step_bytes += self._exchange_bytes(chunk_tokens)
        self.share_is_available = deployment.role == "decode" or step_bytes <= free_bytes - self.allowed_bytes

        room_bytes = self._room_bytes()
        if state_bytes := self._state_bytes():
            # Recurrent state has a pool of its own, where the prefix cache takes several slots for each request.
            slots = max(0, int(room_bytes * _STATE_PER_KV_BYTE / (1 + _STATE_PER_KV_BYTE) / state_bytes) - 1)
            slots_per_request = (3 if server.async_scheduling is False else 5) if self.prefix_caching else 1
            slots_per_request += self._drafts
            if self.prefix_caching or not (server.max_num_seqs or self._drafts):
                self.max_num_seqs = min(self.max_num_seqs, slots // slots_per_request)
            if not self.prefix_caching:
                slots = self.max_num_seqs * slots_per_request
            room_bytes -= (slots + 1) * state_bytes
        self._hold_in_pools(room_bytes, self._token_bytes())

    def _default_fraction(self, graph_seqs: int, chunk_tokens: int) -> float:
        """Its default --mem-fraction-static is all but a reserve for a step's activations and for CUDA graphs."""
        model, role, memory_gib = self._model, self._deployment.role, self._deployment.gpu.memory_gib
        dp, gpus = self._shard.parallelism.dp, self._shard.parallelism.gpus
        step_tokens = graph_seqs * (1 + self._drafts) if role == "decode" else dp * chunk_tokens
        reserve_mib = 512 + 1.5 * max(step_tokens, 2048) + 128 * gpus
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

    def _usual_graph_seqs(self) -> int:
        """The largest decode batch that it captures as a CUDA graph by default."""
        memory_gib = self._deployment.gpu.memory_gib
        narrow, wide = (8, 8) if memory_gib < 20 else (128, 160) if memory_gib < 60 else (256, 512)
        return narrow if self._shard.parallelism.stage_gpus < 4 and memory_gib < 160 else wide

    def _token_bytes(self) -> float:
        """Layers with a window have a pool of their own, with a fixed share of the tokens however narrow it is."""
        model = self._model
        all_bytes = cache_bytes(model.attention, self._shard)
        window_bytes = cache_bytes([group for group in model.attention if group.window_tokens], self._shard)
        if window_bytes in (0, all_bytes):
            return self._deployment.kv_bytes_per_token_per_gpu
        token_bytes = all_bytes - (1 - _WINDOW_PER_FULL_TOKEN) * window_bytes
        if not model.narrow_windows:
            # Requests shorter than a wide window fill that smaller pool first.
            token_bytes /= _WINDOW_PER_FULL_TOKEN
        return token_bytes * self._deployment.stage_share(model.attention_layers)


class _TrtllmLayout(MemoryLayout):
    """TensorRT-LLM measures a trial run too, and gives the cache a fraction of what that leaves free."""

    def __init__(self, deployment: Deployment, server: Server) -> None:
        super().__init__(deployment, server)
        engine, model = deployment.engine, deployment.model
        self.block_size = server.block_size or max(engine.block_size, kernel_block_size(deployment))
        self.max_num_seqs = self._seqs_within_budget()
        self.utilization = server.gpu_memory_utilization or engine.gpu_memory_utilization or 1
        self.share_is_available = self.utilization < 1
        self.allowed_bytes = deployment.gpu.memory_bytes - _CUDA_CONTEXT_BYTES
        # Its trial run has a few long prompts, so the most logits that it holds are those of the largest CUDA graph.
        activation_bytes = self._peak_activation_bytes(min(self.max_num_seqs, USUAL_GRAPH_TOKENS))
        self.working_bytes = activation_bytes + self._resident_bytes()

        room_bytes = self.utilization * self._room_bytes()
        if state_bytes := (1 + self._drafts) * self._state_bytes():
            # Every sequence that it may run has a slot for its state. Unasked, the slots take at most half of the room.
            fitting_seqs = max(1, int(room_bytes / 2 / state_bytes))
            self.max_num_seqs = server.max_num_seqs or min(self.max_num_seqs, fitting_seqs)
            room_bytes -= self.max_num_seqs * state_bytes
        token_bytes: float = deployment.kv_bytes_per_token_per_gpu
        if model.narrow_windows:
            # Unless it is told each layer's window, every layer holds the whole length.
            token_bytes = cache_bytes(model.attention, self._shard) * deployment.stage_share(model.attention_layers)
        self._hold_in_pools(room_bytes, token_bytes)


def _sglang_prefill_graphs(chunk_tokens: int) -> int:
    """The number of prefill graphs that it captures. Their sizes lie further apart as they grow."""
    spans = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256), (4096, chunk_tokens, 512))
    return sum(max(0, min(last, chunk_tokens) - first) // stride for first, last, stride in spans)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
