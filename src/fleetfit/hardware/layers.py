"""The kinds of layer that a decoder is made of. Each says what one GPU holds of it, and what work it does there.

A layer here is half of a decoder block: either the attention or the MLP. Kinds count parameters, bytes and
operations, and know nothing of GPUs: memory.py adds up the bytes, and roofline.py turns the work into time.

To add a kind, subclass `LayerGroup` (or `Attention`, if it caches KV), list it in `LAYER_KINDS`, and read it in
hf_config.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fleetfit.hardware.parallelism import Parallelism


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
    read_bytes: int
    decode_flops: int
    prefill_flops: int
    # It attends to at most this many tokens, or to all of them if this is 0.
    window_tokens: int = 0
    is_fp8: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerGroup(ABC):
    """A number of layers of one kind and shape. Each method gives one GPU's share of one of those layers."""

    layers: int
    # A request has a state of fixed size in such a layer, in place of KV for each token.
    is_recurrent: ClassVar[bool] = False

    @abstractmethod
    def matrices(self, shard: Shard) -> dict[str, int]:
        """The number of weights that every token is multiplied by, for each part that a checkpoint may quantise."""

    @abstractmethod
    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        """The dimensions that tensor parallelism cuts."""

    def uneven_heads(self, tp: int) -> str | None:
        """Says why the heads cannot be shared among `tp` GPUs, if they cannot."""
        return None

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


@dataclass(frozen=True, kw_only=True)
class Attention(LayerGroup):
    """Multi-head or grouped-query attention, over the whole context or over a sliding window."""

    heads: int
    kv_heads: int
    head_size: int
    # The layers attend only to this many of the latest tokens. 0 means full attention.
    window_tokens: int = 0
    # A gate as wide as the queries scales the output.
    has_output_gate: bool = False
    # Each head has a learnt logit that soaks up attention, which takes kernels of its own.
    has_sinks: bool = False

    @property
    def rotary_size(self) -> int:
        """The number of a key's values that carry its position."""
        return self.head_size

    def matrices(self, shard: Shard) -> dict[str, int]:
        heads = (2 + self.has_output_gate) * (self.heads // shard.tp) + 2 * self._kv_heads_per_gpu(shard)
        return {"attention": shard.hidden_size * heads * self.head_size}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("attention", "attention width", self.heads * self.head_size)
        yield ShardedWidth("attention", "KV width", max(self.kv_heads, tp) * self.head_size, is_output=True)

    def uneven_heads(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"its {self.heads} attention heads do not divide by {tp}"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"its {self.kv_heads} KV heads can be neither split nor copied evenly"
        return None

    def kv_bytes(self, shard: Shard) -> int:
        """One token's keys and values."""
        return 2 * self._kv_heads_per_gpu(shard) * self.head_size * shard.kv_value_bytes

    def cache_bytes(self, shard: Shard) -> int:
        """All that is cached of one token: its KV, and any index beside it."""
        return self.kv_bytes(shard)

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        # There is a multiply and an add for the score, and again for the value.
        flops = 4 * (self.heads // shard.tp) * self.head_size
        yield AttentionWork(self.kv_bytes(shard), flops, flops, self.window_tokens)

    def traffic_bytes(self, shard: Shard) -> int:
        """The token's KV is written to the cache."""
        return self.kv_bytes(shard)

    def _kv_heads_per_gpu(self, shard: Shard) -> int:
        """With more GPUs than KV heads, each GPU holds a copy of one."""
        return max(1, self.kv_heads // shard.tp)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Multi-head latent attention (MLA). All heads share one compressed vector per token, which every GPU caches."""

    kv_heads: int = 1
    kv_rank: int
    # 0 means that queries are not compressed.
    query_rank: int
    # A key is `head_size` values, and this many more that carry its position.
    rope_size: int
    value_size: int

    @property
    def rotary_size(self) -> int:
        return self.rope_size

    def matrices(self, shard: Shard) -> dict[str, int]:
        compression = shard.hidden_size * (self.query_rank + self.kv_rank + self.rope_size)
        query = (self.query_rank or shard.hidden_size) * (self.head_size + self.rope_size)
        key_and_value = self.kv_rank * (self.head_size + self.value_size)
        output = self.value_size * shard.hidden_size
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


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    """MLA over the `selected_tokens` that an index of small FP8 keys picks. Every GPU holds the whole index."""

    index_heads: int
    index_head_size: int
    selected_tokens: int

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
        return self.kv_bytes(shard) + self._index_bytes

    def attention_work(self, shard: Shard) -> Iterator[AttentionWork]:
        """The index scores every token. Attention over the selected ones uses the compressed form, even in prefill."""
        score_flops, flops = 2 * self.index_heads * self.index_head_size, self._compressed_flops(shard)
        yield AttentionWork(self._index_bytes, score_flops, score_flops, is_fp8=True)
        yield AttentionWork(self.kv_bytes(shard), flops, flops, self.selected_tokens)

    @property
    def _index_bytes(self) -> int:
        """One token's FP8 key and its 32-bit scale."""
        return self.index_head_size + 4


@dataclass(frozen=True, kw_only=True)
class LinearAttention(LayerGroup):
    """A gated delta network: a short convolution, then a matrix of state for each value head."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_tokens: int
    state_value_bytes: int
    is_recurrent: ClassVar[bool] = True

    def matrices(self, shard: Shard) -> dict[str, int]:
        gates_and_output = 2 * self.value_heads * (self.value_size + 1)
        return {"linear_attention": shard.hidden_size * (self._conv_channels + gates_and_output) // shard.tp}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("linear_attention", "linear-attention width", self.value_heads * self.value_size)

    def uneven_heads(self, tp: int) -> str | None:
        return f"its {self.key_heads} linear-attention heads do not divide by {tp}" if self.key_heads % tp else None

    def state_bytes(self, shard: Shard, draft_tokens: int = 0) -> int:
        """The convolution keeps its latest inputs, and one more for each draft token."""
        conv_values = (self.conv_tokens - 1 + draft_tokens) * self._conv_channels // shard.tp
        return self._state_values(shard) * self.state_value_bytes + conv_values * shard.value_bytes

    def state_flops(self, shard: Shard) -> int:
        """The delta rule reads, updates and queries each value of the state, with a multiply and an add each time."""
        return 6 * self._state_values(shard)

    def _state_values(self, shard: Shard) -> int:
        return self.value_heads * self.key_size * self.value_size // shard.tp

    @property
    def _conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True, kw_only=True)
class Mlp(LayerGroup):
    """A dense gated MLP, with its three matrices: gate, up and down."""

    width: int

    def matrices(self, shard: Shard) -> dict[str, int]:
        return {"mlp": 3 * shard.hidden_size * self.width // shard.tp}

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("mlp", "MLP width", self.width)

    def activation_bytes(self, shard: Shard) -> int:
        return 3 * self.width // shard.tp * shard.value_bytes

    def traffic_bytes(self, shard: Shard) -> int:
        """Gating reads two vectors and writes a third."""
        return self.activation_bytes(shard)


@dataclass(frozen=True, kw_only=True)
class Experts(LayerGroup):
    """A mixture of experts. Each token goes through `per_token` of `count` gated MLPs, and through a shared one."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0

    def matrices(self, shard: Shard) -> dict[str, int]:
        """The routed experts are not among these, as a token meets only some of them."""
        shared = 3 * shard.hidden_size * self.shared_width // shard.tp
        return {"shared_expert": shared, "router": shard.hidden_size * self.count}

    def expert_parameters(self, shard: Shard, tile: tuple[int, int] = (1, 1)) -> int:
        """One routed expert, with its rows and columns padded to multiples of `tile`."""
        rows, columns = shard.hidden_size, self.width // shard.parallelism.expert_shards
        return 3 * (rows + -rows % tile[0]) * (columns + -columns % tile[1])

    def sharded_widths(self, tp: int) -> Iterator[ShardedWidth]:
        yield ShardedWidth("shared_expert", "shared expert's width", self.shared_width)
        # With enough experts, each GPU can hold some of them whole, and their width need not divide.
        if self.count < tp:
            yield ShardedWidth("experts", "experts' width", self.width)

    def workspace_bytes(self, shard: Shard) -> int:
        """One token's part of the kernels' two buffers, which have a row for each of its experts."""
        width = self.width // shard.parallelism.expert_shards
        row_values = max(2 * width, shard.hidden_size) + max(width, shard.hidden_size)
        return self.per_token * row_values * shard.value_bytes

    def traffic_bytes(self, shard: Shard) -> int:
        """Each expert gates as an MLP does. Its result is written, and read again for the sum."""
        gate_values = 3 * (self.per_token * self.width + self.shared_width) // shard.tp
        return (gate_values + 2 * self.per_token * shard.hidden_size) * shard.value_bytes


# The kinds, by the name that data/models.toml gives them.
LAYER_KINDS: dict[str, type[LayerGroup]] = {
    "attention": Attention,
    "mla": LatentAttention,
    "sparse-attention": SparseAttention,
    "linear-attention": LinearAttention,
    "mlp": Mlp,
    "experts": Experts,
}
