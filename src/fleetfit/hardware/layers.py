"""The kinds of layer that a decoder is made of. Each says what one GPU of a `Parallelism` holds of it and does.

A layer here is half of a decoder block: either the attention or the MLP. Kinds count parameters, bytes and
operations, and know nothing of GPUs: memory.py adds up the bytes, and roofline.py turns the work into time.

To add a kind, subclass `LayerGroup` (or `Attention`, if it caches KV), list it in `LAYER_KINDS`, and read it in
hf_layers.py.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from msgspec import Struct, structs

from fleetfit.scenario.settings import Hardware


@dataclass(frozen=True)
class Parallelism:
    """The parallel layout of a replica, in vLLM's terms."""

    # Tensor parallelism: every matrix is cut into this many shards, one per GPU.
    tp: int = 1
    # Data parallelism: this many ranks each attend to their own requests.
    dp: int = 1
    # Pipeline parallelism: the layers are divided into this many stages.
    pp: int = 1
    # Expert parallelism: each GPU holds some experts whole, in place of a shard of each. It takes no more GPUs.
    ep: bool = False

    @classmethod
    def of(cls, hardware: Hardware) -> "Parallelism":
        """Returns the layout that these settings ask for."""
        return cls(hardware.tp or 1, hardware.dp or 1, hardware.pp or 1, bool(hardware.enable_expert_parallel))

    def __str__(self) -> str:
        """Words the layout as `tp 4`, `dp 16, ep` or `tp 8, pp 2`."""
        sizes = [f"{name} {size}" for name, size in (("tp", self.tp), ("dp", self.dp), ("pp", self.pp)) if size > 1]
        return ", ".join((sizes or ["tp 1"]) + ["ep"] * (self.ep and self.stage_gpus > 1))

    @property
    def gpus(self) -> int:
        """The GPUs per replica."""
        return self.tp * self.dp * self.pp

    @property
    def stage_gpus(self) -> int:
        """The GPUs of one pipeline stage, over which the experts of its layers are spread."""
        return self.tp * self.dp

    @property
    def expert_ranks(self) -> int:
        """The number of GPUs that the experts are dealt out among."""
        return self.stage_gpus if self.ep else 1

    @property
    def expert_shards(self) -> int:
        """The number of shards that each expert is cut into."""
        return 1 if self.ep else self.stage_gpus

    def stage_layers(self, layers: int) -> list[int]:
        """The layers of each stage. vLLM deals out the remainder backwards from the last stage but one."""
        each, remainder = divmod(layers, self.pp)
        return [each + (1 <= self.pp - 1 - stage <= remainder) for stage in range(self.pp)]


ONE_GPU = Parallelism()


class Shard(NamedTuple):
    """What a layer needs to know of the model and its deployment to work out one GPU's share."""

    parallelism: Parallelism
    hidden_size: int
    # The size of one activation, and of one value in the KV cache.
    value_bytes: int
    kv_value_bytes: int

    @property
    def tp(self) -> int:
        return self.parallelism.tp

    @property
    def token_bytes(self) -> int:
        """The size of one token's hidden state, which every GPU has whole."""
        return self.hidden_size * self.value_bytes


class ShardedWidth(NamedTuple):
    """A dimension of a matrix that tensor parallelism cuts. It must divide evenly, between quantisation groups."""

    part: str
    # What an error message calls it.
    noun: str
    size: int
    # Quantisation groups run along a matrix's input. Only square blocks span its output too.
    is_output: bool = False


class AttentionWork(NamedTuple):
    """What one layer does for one token of a request, with each earlier token that it attends to."""

    # A decode reads these bytes from the cache. In prefill, one read serves many tokens and is not counted.
    read_bytes: float
    decode_flops: float
    prefill_flops: float
    # It attends to at most this many tokens, or to all of them if this is 0.
    window_tokens: int = 0
    is_fp8: bool = False

    def pooled(self, tokens: int) -> "AttentionWork":
        """The same work, where this many earlier tokens share one entry of the cache."""
        return self._replace(
            read_bytes=self.read_bytes / tokens,
            decode_flops=self.decode_flops / tokens,
            prefill_flops=self.prefill_flops / tokens,
            window_tokens=self.window_tokens * tokens,
        )


class LayerGroup(Struct, frozen=True, kw_only=True):
    """A number of layers of one kind and shape. Each method gives one GPU's share of one of those layers."""

    layers: int = 1
    # A request has a state of fixed size in such a layer, in place of KV for each token.
    is_recurrent: ClassVar[bool] = False

    @abstractmethod
    def matrices(self, shard: Shard) -> dict[str, int]:
        """The number of weights that every token is multiplied by, for each part that a checkpoint may quantise."""

    @abstractmethod
    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        """The dimensions that tensor parallelism cuts."""

    def sharded_heads(self) -> dict[str, int]:
        """The counts that tensor parallelism must divide, by what an error message calls them."""
        return {}

    def state_bytes(self, shard: Shard, draft_tokens: int = 0) -> int:
        """The size of a request's recurrent state."""
        return 0

    def state_flops(self, shard: Shard) -> int:
        """The operations that update the recurrent state with one token."""
        return 0

    def activation_bytes(self, shard: Shard) -> int:
        """One token's intermediate results, which are freed when the layer ends."""
        return 0

    def traffic_bytes(self, shard: Shard) -> int:
        """One token's memory traffic outside matrix products and the layer's norm."""
        return 0


class Attention(LayerGroup, frozen=True, kw_only=True):
    """Multi-head or grouped-query attention, over the whole context or over a sliding window."""

    heads: int
    kv_heads: int
    head_size: int
    # 0 means that a value is as large as a key.
    value_size: int = 0
    # The layers attend only to this many of the latest tokens. 0 means full attention.
    window_tokens: int = 0
    # A gate as wide as the queries scales the output.
    has_output_gate: bool = False
    # Each head has a learnt logit that soaks up attention, which takes kernels of its own.
    has_sinks: bool = False
    # Queries and keys are normalised, in kernels of their own.
    has_qk_norm: bool = False
    # The layers read the KV of an earlier layer, and make none of their own.
    shares_kv: bool = False
    # Their kernels take only blocks that are a multiple of this many tokens.
    block_tokens: ClassVar[int] = 1
    # Queries and keys go through projections of low rank, which take kernels of their own.
    is_latent: ClassVar[bool] = False
    # The kernel gathers the tokens that it attends to, in place of reading them in order.
    is_sparse: ClassVar[bool] = False
    # Above 0, the layers score the earlier tokens to pick some, by keys of this size.
    index_head_size = 0

    @property
    def in_drafter(self) -> "Attention":
        """This layer as a block for multi-token prediction has it."""
        return self

    @property
    def rotary_size(self) -> int:
        """The number of a key's values that carry its position."""
        return self.head_size

    def matrices(self, shard: Shard) -> dict[str, int]:
        heads = self.heads // shard.tp + (0 if self.shares_kv else self._kv_heads_per_gpu(shard))
        gate = self.has_output_gate * (self.heads // shard.tp) * self.head_size
        return {"attention": shard.hidden_size * (heads * self._pair_size + gate)}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("attention", "attention width", self.heads * self.head_size)
        yield ShardedWidth("attention", "KV width", max(self.kv_heads, tp) * self.head_size, is_output=True)

    def sharded_heads(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def kv_bytes(self, shard: Shard) -> int:
        """One token's keys and values."""
        return self._kv_heads_per_gpu(shard) * self._pair_size * shard.kv_value_bytes

    def cache_bytes(self, shard: Shard) -> int:
        """All that is cached of one token: its KV, and any index beside it."""
        return 0 if self.shares_kv else self.kv_bytes(shard)

    def tail_bytes(self, shard: Shard, step_tokens: int = 0) -> int:
        """What a request holds of its latest tokens besides, during a step that computes this many."""
        return 0

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        # There is a multiply and an add for the score, and again for the value.
        flops = 2 * (self.heads // shard.tp) * self._pair_size
        yield AttentionWork(self.kv_bytes(shard), flops, flops, self.window_tokens)

    def traffic_bytes(self, shard: Shard) -> int:
        """The token's KV is written to the cache."""
        return self.kv_bytes(shard)

    def _kv_heads_per_gpu(self, shard: Shard) -> int:
        """With more GPUs than KV heads, each GPU holds a copy of one."""
        return max(1, self.kv_heads // shard.tp)

    @property
    def _pair_size(self) -> int:
        """The values of one head's key and value together."""
        return self.head_size + (self.value_size or self.head_size)


class BlockSparseAttention(Attention, frozen=True, kw_only=True):
    """Grouped-query attention over the blocks that an index picks. Each KV head picks its own, from one shared key."""

    index_head_size: int
    selected_tokens: int
    block_tokens: ClassVar[int] = 128
    is_sparse: ClassVar[bool] = True

    def matrices(self, shard: Shard) -> dict[str, int]:
        index = shard.hidden_size * (self._kv_heads_per_gpu(shard) + 1) * self.index_head_size
        return {"attention": super().matrices(shard)["attention"] + index}

    def cache_bytes(self, shard: Shard) -> int:
        """The index is not quantised with the KV."""
        return self.kv_bytes(shard) + self.index_head_size * shard.value_bytes

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        score_flops = 2 * self._kv_heads_per_gpu(shard) * self.index_head_size
        yield AttentionWork(self.index_head_size * shard.value_bytes, score_flops, score_flops)
        for work in super().attention_work(shard):
            yield work._replace(window_tokens=self.selected_tokens)


class _LowRankAttention(Attention, frozen=True, kw_only=True):
    """All heads share one cached vector, which every GPU holds whole."""

    kv_heads: int = 1
    # 0 means that queries are not compressed.
    query_rank: int
    # This many of a key's values carry its position.
    rope_size: int
    is_latent: ClassVar[bool] = True

    @property
    def rotary_size(self) -> int:
        return self.rope_size


class LatentAttention(_LowRankAttention, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA). The vector is compressed, and a key has `head_size` values and `rope_size`."""

    kv_rank: int

    def matrices(self, shard: Shard) -> dict[str, int]:
        compression = shard.hidden_size * (self.query_rank + self.kv_rank + self.rope_size)
        query = (self.query_rank or shard.hidden_size) * (self.head_size + self.rope_size)
        key_and_value = self.kv_rank * (self.head_size + self.value_size)
        output = (1 + self.has_output_gate) * self.value_size * shard.hidden_size
        return {"attention": compression + self.heads // shard.tp * (query + key_and_value + output)}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("attention", "attention width", self.heads * self.value_size)

    def kv_bytes(self, shard: Shard) -> int:
        return (self.kv_rank + self.rope_size) * shard.kv_value_bytes

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        """Prefill expands the keys and values. Decode works on the compressed vector."""
        expanded_flops = 2 * (self.heads // shard.tp) * (self.head_size + self.rope_size + self.value_size)
        yield AttentionWork(self.kv_bytes(shard), self._compressed_flops(shard), expanded_flops, self.window_tokens)

    def _compressed_flops(self, shard: Shard) -> int:
        return 2 * (self.heads // shard.tp) * (2 * self.kv_rank + self.rope_size)


class SparseAttention(LatentAttention, frozen=True, kw_only=True):
    """MLA over the `selected_tokens` that an index of small FP8 keys picks. Every GPU holds the whole index."""

    # Both are 0 in layers that attend to the tokens which an earlier layer picked.
    index_heads: int = 0
    index_head_size: int = 0
    # This many tokens share one key of the index.
    index_pool_tokens: int = 1
    selected_tokens: int
    is_sparse: ClassVar[bool] = True

    def matrices(self, shard: Shard) -> dict[str, int]:
        index_queries = (self.query_rank or shard.hidden_size) * self.index_heads * self.index_head_size
        index_keys = shard.hidden_size * (self.index_head_size + self.index_heads)
        return {"attention": super().matrices(shard)["attention"] + index_queries + index_keys}

    def kv_bytes(self, shard: Shard) -> int:
        if shard.kv_value_bytes > 1:
            return super().kv_bytes(shard)
        # In FP8, sparse kernels keep a 32-bit scale for every 128 values, and the position part in 16 bits.
        return self.kv_rank * 33 // 32 + 2 * self.rope_size

    def cache_bytes(self, shard: Shard) -> int:
        return self.kv_bytes(shard) + -(-_index_key_bytes(self.index_head_size) // self.index_pool_tokens)

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        """The index scores every token. Attention over the selected ones uses the compressed form, even in prefill."""
        yield _index_work(self.index_heads, self.index_head_size).pooled(self.index_pool_tokens)
        flops = self._compressed_flops(shard)
        yield AttentionWork(self.kv_bytes(shard), flops, flops, self.selected_tokens)


class CompressedAttention(_LowRankAttention, frozen=True, kw_only=True):
    """DeepSeek-V4's attention: over the latest tokens, and over the rest pooled into one entry for every few.

    The vector is both key and value. It has `head_size` values, `rope_size` among them, and is cached in FP8.
    """

    # The heads' results are projected in groups, each to this rank, before they are joined.
    output_groups: int
    output_rank: int
    recent_tokens: int
    # This many tokens share an entry. 0 means that the layers attend only to the latest tokens.
    pool_tokens: int = 0
    # With an index, they attend only to the entries that it picks. Otherwise these are 0, and they attend to all.
    index_heads: int = 0
    index_head_size: int = 0
    selected_entries: int = 0
    block_tokens: ClassVar[int] = 256
    is_sparse: ClassVar[bool] = True

    @property
    def in_drafter(self) -> Attention:
        return structs.replace(self, pool_tokens=0, index_heads=0, index_head_size=0, selected_entries=0)

    def matrices(self, shard: Shard) -> dict[str, int]:
        compression = shard.hidden_size * (self.query_rank + self.head_size)
        heads = self.heads * self.head_size * (self.query_rank + self.output_rank)
        output = self.output_groups * self.output_rank * shard.hidden_size
        index_queries = self.query_rank * self.index_heads * self.index_head_size
        return {
            "attention": compression + index_queries + (heads + output) // shard.tp,
            "pooling": shard.hidden_size * (self._pooling_values + self.index_heads),
        }

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("attention", "attention width", self.output_groups * self.output_rank)

    def sharded_heads(self) -> dict[str, int]:
        return {"groups of attention heads": self.output_groups} | super().sharded_heads()

    def kv_bytes(self, shard: Shard) -> int:
        """One entry: FP8 values with a scale for every 64 and a byte of padding, and the position part in 16 bits."""
        return (self.head_size - self.rope_size) * 65 // 64 + 1 + 2 * self.rope_size

    def cache_bytes(self, shard: Shard) -> int:
        entry_bytes = self.kv_bytes(shard) + _index_key_bytes(self.index_head_size)
        return -(-entry_bytes // self.pool_tokens) if self.pool_tokens else 0

    def tail_bytes(self, shard: Shard, step_tokens: int = 0) -> int:
        """The latest tokens have an entry each, and those still to be pooled keep their inputs in 32 bits."""
        pooling_bytes = (self._overlap * self.pool_tokens + step_tokens) * self._pooling_values * 4
        return (self.recent_tokens + step_tokens) * self.kv_bytes(shard) + pooling_bytes

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        # The kernel pads a GPU's heads to 64.
        flops = 4 * max(64, self.heads // shard.tp) * self.head_size
        yield AttentionWork(self.kv_bytes(shard), flops, flops, self.recent_tokens)
        if self.pool_tokens:
            yield AttentionWork(self.kv_bytes(shard), flops, flops, self.selected_entries).pooled(self.pool_tokens)
            yield _index_work(self.index_heads, self.index_head_size).pooled(self.pool_tokens)

    @property
    def _overlap(self) -> int:
        """Where there is an index, each token goes into two entries."""
        return 2 if self.index_heads else 1

    @property
    def _pooling_values(self) -> int:
        """A token's inputs to pooling: a value and a weight for each value of an entry and of its key in the index."""
        return 2 * self._overlap * (self.head_size + self.index_head_size) if self.pool_tokens else 0


def cache_bytes(groups: Iterable[Attention], shard: Shard) -> int:
    """What one GPU caches of a token, in all the layers of these groups."""
    return sum(group.layers * group.cache_bytes(shard) for group in groups)


def _index_key_bytes(head_size: int) -> int:
    """An FP8 key and its 32-bit scale."""
    return head_size + 4 if head_size else 0


def _index_work(heads: int, head_size: int) -> AttentionWork:
    return AttentionWork(_index_key_bytes(head_size), 2 * heads * head_size, 2 * heads * head_size, is_fp8=True)


class _Recurrent(LayerGroup, frozen=True, kw_only=True):
    """A short convolution, then a matrix of state for each head."""

    conv_tokens: int
    state_value_bytes: int
    is_recurrent: ClassVar[bool] = True

    def state_bytes(self, shard: Shard, draft_tokens: int = 0) -> int:
        """The convolution keeps its latest inputs, and one more for each draft token."""
        conv_values = (self.conv_tokens - 1 + draft_tokens) * self._conv_channels(shard.tp)
        return self._state_values(shard.tp) * self.state_value_bytes + conv_values * shard.value_bytes

    @abstractmethod
    def _state_values(self, tp: int) -> int: ...

    @abstractmethod
    def _conv_channels(self, tp: int) -> int: ...


class LinearAttention(_Recurrent, frozen=True, kw_only=True):
    """A gated delta network, in which each value head has a state."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    # In Kimi's delta attention (KDA), each channel decays at its own rate, which comes from a projection of this rank.
    decay_rank: int = 0
    # Above 0, the output's gate comes from a projection of this rank too.
    gate_rank: int = 0

    def matrices(self, shard: Shard) -> dict[str, int]:
        width, ranks = self.value_heads * self.value_size, self.decay_rank + self.gate_rank
        gates = (0 if self.gate_rank else width) + self.value_heads * (1 if self.decay_rank else 2)
        sharded = shard.hidden_size * (self._conv_channels(1) + gates + width) + ranks * width
        return {"linear_attention": sharded // shard.tp + shard.hidden_size * ranks}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("linear_attention", "linear-attention width", self.value_heads * self.value_size)

    def sharded_heads(self) -> dict[str, int]:
        return {"linear-attention heads": self.key_heads}

    def state_flops(self, shard: Shard) -> int:
        """The delta rule reads, updates and queries each value of the state, with a multiply and an add each time."""
        return 6 * self._state_values(shard.tp)

    def _state_values(self, tp: int) -> int:
        return self.value_heads * self.key_size * self.value_size // tp

    def _conv_channels(self, tp: int) -> int:
        return (2 * self.key_heads * self.key_size + self.value_heads * self.value_size) // tp


class StateSpace(_Recurrent, frozen=True, kw_only=True):
    """Mamba-2, whose heads share their inputs in groups."""

    heads: int
    head_size: int
    state_size: int
    head_groups: int

    def matrices(self, shard: Shard) -> dict[str, int]:
        gate_step_and_output = self.heads // shard.tp * (2 * self.head_size + 1)
        return {"linear_attention": shard.hidden_size * (self._conv_channels(shard.tp) + gate_step_and_output)}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("linear_attention", "Mamba width", self.heads * self.head_size)

    def sharded_heads(self) -> dict[str, int]:
        """vLLM copies a lone group to every GPU, but not one of several."""
        return {"Mamba heads": self.heads, "groups of Mamba heads": self.head_groups if self.head_groups > 1 else 0}

    def state_flops(self, shard: Shard) -> int:
        """Each value of the state is updated and queried, with a multiply and an add each time."""
        return 4 * self._state_values(shard.tp)

    def _state_values(self, tp: int) -> int:
        return self.heads // tp * self.head_size * self.state_size

    def _conv_channels(self, tp: int) -> int:
        return self.heads // tp * self.head_size + 2 * max(1, self.head_groups // tp) * self.state_size


class Mlp(LayerGroup, frozen=True, kw_only=True):
    """A dense MLP. It has two matrices, up and down, and a third if it is gated."""

    width: int
    is_gated: bool = True

    def matrices(self, shard: Shard) -> dict[str, int]:
        return {"mlp": (2 + self.is_gated) * shard.hidden_size * self.width // shard.tp}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("mlp", "MLP width", self.width)

    def activation_bytes(self, shard: Shard) -> int:
        return (2 + self.is_gated) * self.width // shard.tp * shard.value_bytes

    def traffic_bytes(self, shard: Shard) -> int:
        """The activation reads one vector, or two if it is gated, and writes another."""
        return self.activation_bytes(shard)


class Experts(LayerGroup, frozen=True, kw_only=True):
    """A mixture of experts. Each token goes through `per_token` of `count` MLPs, and through a shared one."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0
    is_gated: bool = True
    # Above 0, the routed experts work on a projection of the token to this size. Every GPU holds both projections.
    latent_size: int = 0

    def token_size(self, shard: Shard) -> int:
        """The number of values that a token brings to a routed expert, and takes from it."""
        return self.latent_size or shard.hidden_size

    def matrices(self, shard: Shard) -> dict[str, int]:
        """The routed experts are not among these, as a token meets only some of them."""
        shared = (2 + self.is_gated) * shard.hidden_size * self.shared_width // shard.tp
        latent = {"latent": 2 * shard.hidden_size * self.latent_size} if self.latent_size else {}
        return {"shared_expert": shared, "router": shard.hidden_size * self.count} | latent

    def expert_parameters(self, shard: Shard, tile: tuple[int, int] = (1, 1)) -> int:
        """One routed expert, with its rows and columns padded to multiples of `tile`."""
        rows, columns = self.token_size(shard), self.width // shard.parallelism.expert_shards
        return (2 + self.is_gated) * (rows + -rows % tile[0]) * (columns + -columns % tile[1])

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("shared_expert", "shared expert's width", self.shared_width)
        # With enough experts, each GPU can hold some of them whole, and their width need not divide.
        if self.count < tp:
            yield ShardedWidth("experts", "experts' width", self.width)

    def workspace_bytes(self, shard: Shard) -> int:
        """One token's part of the kernels' two buffers, which have a row for each of its experts."""
        width = self.width // shard.parallelism.expert_shards
        row_values = max((1 + self.is_gated) * width, self.token_size(shard)) + max(width, self.token_size(shard))
        return self.per_token * row_values * shard.value_bytes

    def traffic_bytes(self, shard: Shard) -> int:
        """Each expert gates as an MLP does. Its result is written, and read again for the sum."""
        gate_values = (2 + self.is_gated) * (self.per_token * self.width + self.shared_width) // shard.tp
        return (gate_values + 2 * self.per_token * self.token_size(shard)) * shard.value_bytes


# The layers under one number in a checkpoint's names, each as a group of one.
Block = tuple[LayerGroup, ...]

# The kinds, by the name that data/models.toml gives them, in the order in which a model lists them.
LAYER_KINDS: dict[str, type[LayerGroup]] = {
    "compressed-attention": CompressedAttention,
    "sparse-attention": SparseAttention,
    "block-sparse-attention": BlockSparseAttention,
    "mla": LatentAttention,
    "attention": Attention,
    "linear-attention": LinearAttention,
    "mamba": StateSpace,
    "mlp": Mlp,
    "experts": Experts,
}
