"""A model: its groups of layers and the format of its weights, and the sizes that follow from them."""

from dataclasses import dataclass
from functools import cached_property

from fleetfit.errors import unknown_name
from fleetfit.hardware.layers import Attention, Experts, LatentAttention, LayerGroup, Shard, SparseAttention
from fleetfit.hardware.parallelism import ONE_GPU, Parallelism
from fleetfit.hardware.quantization import WeightFormat

_KV_CACHE_DTYPES = ("auto", "fp8")
# A request holds min(length, window) tokens in a sliding layer. We charge the whole window up to this width,
# and the whole length beyond it. Neither overstates how many requests fit.
_WIDEST_NARROW_WINDOW_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class Model:
    """A decoder, as one checkpoint stores it. Methods that take a `Shard` give one GPU's share of all its layers."""

    name: str

    # The number of decoder blocks. Each has a layer of attention and one of MLP, so `groups` hold twice as many.
    layers: int
    # The order of layers changes neither memory nor time, so alike ones are grouped. At most one group is `Experts`.
    groups: tuple[LayerGroup, ...]
    hidden_size: int
    vocab_size: int
    tied_embeddings: bool = False
    max_position_tokens: int
    # This is the config's own limit, if its RoPE scaling makes servers disagree on which to take.
    stated_position_tokens: int | None = None
    # Biases and the norms of queries and keys are so small that every block is taken to have this many parameters.
    bias_and_norm_parameters: int = 0
    # An image encoder takes memory even when no request has an image.
    vision_parameters: int = 0

    # The size of an activation, and of a weight that is not quantised.
    value_bytes: int = 2
    # It applies to the layers' matrices, except for routers and `unquantized_parts`. Embeddings are never quantised.
    weight_format: WeightFormat | None = None
    unquantized_parts: tuple[str, ...] = ()
    # The checkpoint itself asks for an FP8 cache, so that is what --kv-cache-dtype auto gives.
    fp8_kv_cache: bool = False

    # `vllm serve` takes this id, and these flags to hold the weights in this format.
    serve_id: str
    serve_flags: tuple[str, ...] = ()
    # The checkpoint brings code that the server has to run.
    remote_code: bool = False
    # It has layers for multi-token prediction (MTP), so speculation needs no other model.
    drafts_itself: bool = False
    # vLLM refuses to serve it in float16.
    overflows_float16: bool = False
    # The first release of vLLM that has this architecture.
    vllm_since: str = "0.9"

    # What it is made of

    @cached_property
    def attention(self) -> list[Attention]:
        """The groups that cache KV. There is always at least one."""
        return [group for group in self.groups if isinstance(group, Attention)]

    @cached_property
    def experts(self) -> Experts | None:
        groups = [group for group in self.groups if isinstance(group, Experts)]
        assert len(groups) <= 1, "weights and step costs count only one group of experts"
        return groups[0] if groups else None

    @cached_property
    def has_mla(self) -> bool:
        return any(isinstance(group, LatentAttention) for group in self.groups)

    @cached_property
    def has_sparse_attention(self) -> bool:
        return any(isinstance(group, SparseAttention) for group in self.groups)

    @property
    def has_windows(self) -> bool:
        return any(group.window_tokens for group in self.attention)

    @cached_property
    def has_recurrent_state(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    @cached_property
    def narrow_windows(self) -> list[Attention]:
        """The sliding-window groups in which every request is taken to hold the whole window, and no more."""
        narrow = [group for group in self.attention if 0 < group.window_tokens <= _WIDEST_NARROW_WINDOW_TOKENS]
        return narrow if len(narrow) < len(self.attention) else []

    @property
    def narrow_window_tokens(self) -> int:
        """The width of the narrow windows, or 0 if there are none."""
        return max((group.window_tokens for group in self.narrow_windows), default=0)

    @cached_property
    def growing_attention(self) -> list[Attention]:
        """The groups in which a request's cache grows with each token."""
        return [group for group in self.attention if group not in self.narrow_windows]

    @cached_property
    def growing_layers(self) -> int:
        return sum(group.layers for group in self.growing_attention)

    @cached_property
    def local_layers(self) -> int:
        """The layers in which a request holds as much whatever its length: narrow windows and recurrent state."""
        recurrent = [group for group in self.groups if group.is_recurrent]
        return sum(group.layers for group in (*self.narrow_windows, *recurrent))

    @property
    def is_hybrid(self) -> bool:
        """Whether it has local layers beside those that grow, which is when vLLM uses its hybrid KV cache manager."""
        return self.local_layers > 0

    # Weights

    @property
    def quantization(self) -> str | None:
        """The name of its weight format, if it is quantised."""
        return self.weight_format.name if self.weight_format else None

    def format_of(self, part: str) -> WeightFormat | None:
        """`part` is a key of `matrices`, or "experts" for the routed ones. None means that it is not quantised."""
        return None if part == "router" or part in self.unquantized_parts else self.weight_format

    def bytes_per_weight(self, part: str) -> float:
        stored = self.format_of(part)
        return stored.bytes_per_weight if stored else self.value_bytes

    @property
    def parameters(self) -> int:
        """This leaves out the MTP layers, which a server loads only on request."""
        whole, experts = self.shard(), self.experts
        routed = experts.layers * experts.count * experts.expert_parameters(whole) if experts else 0
        return sum(self.matrices(whole).values()) + routed + self._other_parameters(whole)

    def shard(self, parallelism: Parallelism = ONE_GPU, kv_cache_dtype: str = "auto") -> Shard:
        if kv_cache_dtype not in _KV_CACHE_DTYPES:
            raise unknown_name("KV cache format", kv_cache_dtype, _KV_CACHE_DTYPES)
        kv_value_bytes = 1 if kv_cache_dtype == "fp8" or self.fp8_kv_cache else self.value_bytes
        return Shard(parallelism, self.hidden_size, self.value_bytes, kv_value_bytes)

    def matrices(self, shard: Shard) -> dict[str, int]:
        """The number of weights that every token is multiplied by, for each part of the layers."""
        parameters: dict[str, int] = {}
        for group in self.groups:
            for part, count in group.matrices(shard).items():
                parameters[part] = parameters.get(part, 0) + group.layers * count
        return parameters

    def expert_parameters(self, shard: Shard) -> int:
        """One routed expert from each layer, padded as the kernels hold it."""
        experts, stored = self.experts, self.format_of("experts")
        if experts is None:
            return 0
        return experts.layers * experts.expert_parameters(shard, stored.expert_tile if stored else (1, 1))

    def output_head_parameters(self, shard: Shard) -> int:
        return self.vocab_size * self.hidden_size // shard.tp

    def weight_bytes(self, parallelism: Parallelism = ONE_GPU) -> int:
        """The weights on the GPU that holds the most."""
        shard = self.shard(parallelism)
        total = sum(count * self.bytes_per_weight(part) for part, count in self.matrices(shard).items())
        if experts := self.experts:
            held = -(-experts.count // parallelism.expert_ranks)
            total += held * self.expert_parameters(shard) * self.bytes_per_weight("experts")
        return round(total) + self._other_parameters(shard) * self.value_bytes

    def _other_parameters(self, shard: Shard) -> int:
        """Embeddings, the image encoder, biases, and a norm before each layer and after the last."""
        embeddings = self.output_head_parameters(shard) * (1 if self.tied_embeddings else 2)
        norms = (sum(group.layers for group in self.groups) + 1) * self.hidden_size
        return embeddings + self.vision_parameters // shard.tp + norms + self.layers * self.bias_and_norm_parameters

    # Cache

    def kv_bytes_per_token(self, kv_cache_dtype: str = "auto", parallelism: Parallelism = ONE_GPU) -> int:
        """What a request's cache on one GPU grows by with each token."""
        shard = self.shard(parallelism, kv_cache_dtype)
        return sum(group.layers * group.cache_bytes(shard) for group in self.growing_attention)

    def layer_kv_bytes(self, shard: Shard) -> int:
        """One token's KV in a single layer, the largest."""
        return max(group.kv_bytes(shard) for group in self.attention)

    def state_bytes(self, shard: Shard) -> int:
        """A request's recurrent state."""
        return sum(group.layers * group.state_bytes(shard) for group in self.groups)
