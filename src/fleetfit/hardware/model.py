"""The shape of a decoder, and the sizes that follow from it."""

from dataclasses import dataclass

from fleetfit.errors import unknown_name
from fleetfit.hardware.layers import Experts, LatentAttention, LinearAttention, SparseIndex, Window
from fleetfit.hardware.quantization import WEIGHT_FORMATS, WHOLE_ROW

KV_CACHE_DTYPES = ("auto", "fp8")
# A request holds min(length, window) tokens in a sliding layer. We charge the whole window up to this width,
# and the whole length beyond it. Neither overstates how many requests fit.
_WIDEST_FIXED_WINDOW_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class Model:
    """Layers of full attention and a gated MLP, unless a field says otherwise. `tp` asks for one GPU's share."""

    name: str
    serve_id: str
    # What `vllm serve` needs beyond `serve_id` to hold the weights in this format.
    serve_flags: tuple[str, ...] = ()
    # The checkpoint brings code that the server has to run.
    remote_code: bool = False
    # It has layers that predict further tokens (MTP), so speculation needs no other model.
    drafts_itself: bool = False
    # vLLM refuses it in float16.
    overflows_float16: bool = False
    # The first release of vLLM that has this architecture.
    vllm_since: str = "0.9"
    layers: int
    hidden_size: int
    # Of the layers without experts.
    mlp_size: int = 0
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_position_tokens: int
    # The config's own figure, where its RoPE scaling makes servers disagree on the limit.
    stated_position_tokens: int | None = None
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    attention_sinks: bool = False
    experts: Experts | None = None
    window: Window | None = None
    latent: LatentAttention | None = None
    sparse_index: SparseIndex | None = None
    linear_attention: LinearAttention | None = None
    # An image encoder takes memory even when no request has an image.
    vision_parameters: int = 0
    # The width of activations, and of whatever is not quantised.
    value_bytes: int = 2
    # A key of WEIGHT_FORMATS. It covers the matrices of the layers, not the embeddings or routers.
    quantization: str | None = None
    # Keys of `matrices` that the checkpoint leaves as they are.
    unquantized_parts: tuple[str, ...] = ()
    # Weights to a scale, if not the format's usual number.
    quantization_group: int | None = None
    # Columns that share a scale. Tensor parallelism cannot cut through such a block.
    quantization_block: int = 1
    # Activations are not quantised, so the products are computed in 16 bits.
    weight_only: bool = False
    # The checkpoint itself asks for an FP8 cache, so that is what "auto" means.
    fp8_kv_cache: bool = False

    @property
    def parameters(self) -> int:
        """Without the layers for speculative decoding, which a server loads only on request."""
        experts = self.experts.count * self._expert_parameters() if self.experts else 0
        return sum(self.matrices().values()) + experts + self._other_parameters()

    @property
    def attention_layers(self) -> int:
        return self.layers - (self.linear_attention.layers if self.linear_attention else 0)

    @property
    def dense_mlp_layers(self) -> int:
        return self.layers - (self.experts.layers if self.experts else 0)

    def matrices(self, tp: int = 1) -> dict[str, int]:
        """The weights that every token is multiplied by, for each part of the layers."""
        linear, experts = self.linear_attention, self.experts
        return {
            "attention": self.attention_layers * self._attention_parameters(tp),
            "linear_attention": linear.layers * linear.parameters(self.hidden_size, tp) if linear else 0,
            "mlp": self.dense_mlp_layers * 3 * self.hidden_size * self.mlp_size // tp,
            "shared_expert": experts.layers * 3 * self.hidden_size * experts.shared_mlp_size // tp if experts else 0,
            "router": experts.layers * self.hidden_size * experts.count if experts else 0,
        }

    def format_of(self, part: str) -> str | None:
        """The quantisation of a key of `matrices`, or of "experts"."""
        return None if part == "router" or part in self.unquantized_parts else self.quantization

    def bytes_per_weight(self, part: str) -> float:
        if (name := self.format_of(part)) is None:
            return self.value_bytes
        stored = WEIGHT_FORMATS[name]
        return (stored.bits + stored.scale_bits / (self.quantization_group or stored.group_size)) / 8

    def group_of(self, part: str) -> int:
        """How many weights along a matrix's input share a scale. Tensor parallelism cannot cut through them."""
        if (name := self.format_of(part)) is None or self.quantization_group == WHOLE_ROW:
            return 1
        stored = WEIGHT_FORMATS[name]
        if part == "experts" and stored.expert_tile != (1, 1):
            # Each slice is padded to whole groups.
            return 1
        is_grouped = stored.scale_bits or (name == "int8" and self.weight_only)
        return (self.quantization_group or stored.group_size) if is_grouped else self.quantization_block

    def padded_expert_parameters(self, slices: int = 1) -> int:
        """One slice of one expert in every layer, as the kernels hold it."""
        if self.experts is None:
            return 0
        name = self.format_of("experts")
        rows, columns = WEIGHT_FORMATS[name].expert_tile if name else (1, 1)
        width = self.experts.mlp_size // slices
        return self.experts.layers * 3 * (self.hidden_size + -self.hidden_size % rows) * (width + -width % columns)

    def output_head_parameters(self, tp: int = 1) -> int:
        return self.vocab_size * self.hidden_size // tp

    def weight_bytes(self, tp: int = 1, *, expert_parallel: bool = False) -> int:
        total = sum(count * self.bytes_per_weight(part) for part, count in self.matrices(tp).items())
        if self.experts:
            holders, slices = (tp, 1) if expert_parallel else (1, tp)
            held = -(-self.experts.count // holders)
            total += held * self.padded_expert_parameters(slices) * self.bytes_per_weight("experts")
        return round(total) + self._other_parameters(tp) * self.value_bytes

    def kv_heads_per_gpu(self, tp: int) -> int:
        """With more GPUs than KV heads, each GPU holds a copy of one."""
        return max(1, self.kv_heads // tp)

    def layer_kv_bytes(self, kv_cache_dtype: str = "auto", tp: int = 1) -> int:
        """One token's KV in one attention layer."""
        if kv_cache_dtype not in KV_CACHE_DTYPES:
            raise unknown_name("KV cache format", kv_cache_dtype, KV_CACHE_DTYPES)
        value_bytes = 1 if kv_cache_dtype == "fp8" or self.fp8_kv_cache else self.value_bytes
        if self.latent and self.sparse_index and value_bytes == 1:
            # Sparse kernels keep a 32-bit scale for every 128 values, and the position part in 16 bits.
            return self.latent.kv_rank * 33 // 32 + 2 * self.latent.rope_size
        values = self.latent.cached_values if self.latent else 2 * self.kv_heads_per_gpu(tp) * self.head_size
        return values * value_bytes

    def kv_bytes_per_token(self, kv_cache_dtype: str = "auto", tp: int = 1) -> int:
        """What a request's memory grows by with each token."""
        index_bytes = self.sparse_index.bytes_per_token if self.sparse_index else 0
        growing_layers = self.attention_layers - self.fixed_window.layers
        return growing_layers * (self.layer_kv_bytes(kv_cache_dtype, tp) + index_bytes)

    def state_bytes(self, tp: int = 1) -> int:
        """A request's recurrent state."""
        linear = self.linear_attention
        return linear.layers * linear.state_bytes(tp, self.value_bytes) if linear else 0

    def sequence_bytes(self, kv_cache_dtype: str = "auto", tp: int = 1) -> int:
        """What a request holds whatever its length: narrow windows and recurrent state."""
        window = self.fixed_window
        return window.layers * window.tokens * self.layer_kv_bytes(kv_cache_dtype, tp) + self.state_bytes(tp)

    @property
    def fixed_window(self) -> Window:
        """The layers whose memory is taken to be the same for every request."""
        window = self.window
        if window and window.layers < self.attention_layers and window.tokens <= _WIDEST_FIXED_WINDOW_TOKENS:
            return window
        return Window(layers=0, tokens=0)

    def _attention_parameters(self, tp: int) -> int:
        heads = self.heads // tp
        if self.latent is None:
            columns = (2 + self.gated_attention) * heads + 2 * self.kv_heads_per_gpu(tp)
            return self.hidden_size * columns * self.head_size
        query_size = self.latent.query_rank or self.hidden_size
        index = self.sparse_index.parameters(self.hidden_size, query_size) if self.sparse_index else 0
        return self.latent.parameters(self.hidden_size, heads, self.head_size) + index

    def _expert_parameters(self) -> int:
        return self.experts.layers * 3 * self.hidden_size * self.experts.mlp_size if self.experts else 0

    def _other_parameters(self, tp: int = 1) -> int:
        """Embeddings, the image encoder, norms and biases."""
        embeddings = self.output_head_parameters(tp) * (1 if self.tied_embeddings else 2)
        per_layer = (
            2 * self.hidden_size
            + self.qk_norm * 2 * self.head_size
            + self.qkv_bias * (self.heads + 2 * self.kv_heads) * self.head_size
            + self.output_bias * self.hidden_size
            + self.mlp_bias * (2 * self.mlp_size + self.hidden_size)
        )
        return embeddings + self.vision_parameters // tp + self.layers * per_layer + self.hidden_size
