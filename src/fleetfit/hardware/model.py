"""A model: its groups of layers and the formats of its weights, and the sizes that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from fleetfit.errors import unknown_name
from fleetfit.hardware.layers import (
    ONE_GPU,
    Attention,
    CompressedAttention,
    Experts,
    LayerGroup,
    Parallelism,
    Shard,
    cache_bytes,
)

# This group size stands for one scale per row, however long the row is.
WHOLE_ROW = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """One of `WEIGHT_FORMATS`, with whatever details a checkpoint changes."""

    name: str
    bits: int
    # Each group of weights along a matrix's input shares one scale of this many bits. 0 means too few to count.
    scale_bits: int = 0
    group_size: int = 128
    # Above 1, each square block of this many rows and columns shares one scale, as in DeepSeek's FP8.
    block_size: int = 1
    # Products are computed in this format, on a GPU that has units for it and for the weights' own.
    arithmetic: str
    # The activations are not quantised, so products are computed in 16 bits on any GPU.
    weight_only: bool = False
    # The kernels for experts pad the hidden size and an expert's width to multiples of these.
    expert_tile: tuple[int, int] = (1, 1)

    @property
    def bytes_per_weight(self) -> float:
        return (self.bits + self.scale_bits / self.group_size) / 8


class Portion(NamedTuple):
    """A share of the weights of one part of a model, and their format. None means that they are not quantised."""

    part: str
    weight_format: WeightFormat | None
    share: float = 1


WEIGHT_FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat(name="fp8", bits=8, arithmetic="fp8"),
        WeightFormat(name="mxfp8", bits=8, scale_bits=8, group_size=32, arithmetic="fp8"),
        WeightFormat(name="int8", bits=8, arithmetic="int8"),
        WeightFormat(name="int4", bits=4, scale_bits=16, arithmetic="bf16"),
        WeightFormat(name="nvfp4", bits=4, scale_bits=8, group_size=16, arithmetic="fp4"),
        WeightFormat(name="mxfp4", bits=4, scale_bits=8, group_size=32, arithmetic="fp8", expert_tile=(256, 128)),
    )
}

# Maps each spelling that flags and checkpoints use to a key of `WEIGHT_FORMATS`, or to an unquantised type.
FORMAT_ALIASES = {
    alias: name
    for name, aliases in {
        "bf16": ("bfloat16",),
        "fp16": ("float16", "half"),
        "fp32": ("float32",),
        "fp8": ("fp8_e4m3", "fp8-dynamic", "fbgemm_fp8", "modelopt", "fp8_per_channel_per_token", "fp8_pb_wo"),
        "mxfp8": ("modelopt_mxfp8",),
        "int8": ("w8a8", "w8a8_sq_per_channel"),
        "int4": ("w4a16", "w4a16_awq", "gptq", "gptq_marlin", "awq", "awq_marlin"),
        "nvfp4": ("fp4", "modelopt_fp4"),
        "mxfp4": (),
    }.items()
    for alias in (name, *aliases)
}


_KV_CACHE_DTYPES = ("auto", "fp8")
# A request holds min(length, window) tokens in a sliding layer. We charge the whole window up to this width,
# and the whole length beyond it. Neither overstates how many requests fit.
_WIDEST_NARROW_WINDOW_TOKENS = 1024
# A checkpoint's format does not apply to these parts, unless it names them.
SELDOM_QUANTIZED_PARTS = ("router", "output_head", "latent", "pooling")


@dataclass(frozen=True, kw_only=True)
class Model:
    """A decoder, as one checkpoint stores it. Methods that take a `Shard` give one GPU's share of all its layers."""

    name: str

    # The number of decoder blocks. Each has a layer of attention and one of MLP, though some families leave out one.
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
    # Encoders of images and sound take memory even when requests are text.
    vision_parameters: int = 0
    # Some models look up a further embedding of the token for each block.
    block_embedding_parameters: int = 0
    # Each layer reads and writes this many residuals. Hyper-connections and attention residuals have several.
    residual_streams: int = 1
    # The blocks for multi-token prediction (MTP), with which speculation needs no other model.
    mtp_layers: int = 0

    # The size of an activation, and of a weight that is not quantised.
    value_bytes: int = 2
    # It applies to the layers' matrices, but for `unquantized_parts`. Embeddings are never quantised.
    weight_format: WeightFormat | None = None
    unquantized_parts: tuple[str, ...] = ()
    # In a checkpoint that mixes precisions, these cover the whole of each part that is stored in another way.
    portions: tuple[Portion, ...] = ()
    # Many quantised checkpoints leave the MTP blocks out. Otherwise those are stored as the other blocks are.
    unquantized_mtp: bool = False
    # The checkpoint itself asks for an FP8 cache, so that is what --kv-cache-dtype auto gives.
    fp8_kv_cache: bool = False

    # `vllm serve` takes this id, and these flags to hold the weights in this format.
    serve_id: str
    serve_flags: tuple[str, ...] = ()
    # The checkpoint brings code that the server has to run.
    remote_code: bool = False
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
        return any(group.is_latent for group in self.attention)

    @cached_property
    def has_sparse_attention(self) -> bool:
        return any(group.is_latent and group.is_sparse for group in self.attention)

    @cached_property
    def has_compressed_attention(self) -> bool:
        return any(isinstance(group, CompressedAttention) for group in self.groups)

    @cached_property
    def block_tokens(self) -> int:
        """Its attention takes only blocks that are a multiple of this many tokens, on any server."""
        return max(group.block_tokens for group in self.attention)

    @property
    def drafts_itself(self) -> bool:
        return self.mtp_layers > 0

    @cached_property
    def mtp(self) -> "Model | None":
        """The MTP blocks as a model of their own, which borrows this one's embedding and output head.

        Each has this model's first kind of attention and last kind of MLP, and a projection that joins the hidden state
        to the next token's embedding.
        """
        if not self.mtp_layers:
            return None
        kinds = self.attention[0].in_drafter, self.groups[-1]
        blocks = replace(
            self,
            layers=self.mtp_layers,
            groups=tuple(structs.replace(group, layers=self.mtp_layers) for group in kinds),
            vocab_size=0,
            vision_parameters=0,
            bias_and_norm_parameters=self.bias_and_norm_parameters + 2 * self.hidden_size**2,
            mtp_layers=0,
        )
        return replace(blocks, weight_format=None, portions=()) if self.unquantized_mtp else blocks

    @property
    def has_windows(self) -> bool:
        return any(group.window_tokens for group in self.attention)

    @property
    def has_recurrent_state(self) -> bool:
        return self.recurrent_layers > 0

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
    def attention_layers(self) -> int:
        return sum(group.layers for group in self.attention)

    @cached_property
    def recurrent_layers(self) -> int:
        return sum(group.layers for group in self.groups if group.is_recurrent)

    @cached_property
    def growing_layers(self) -> int:
        return sum(group.layers for group in self.growing_attention)

    @property
    def local_layers(self) -> int:
        """The layers in which a request holds as much whatever its length: narrow windows and recurrent state."""
        return self.attention_layers - self.growing_layers + self.recurrent_layers

    @property
    def is_hybrid(self) -> bool:
        """Whether it has local layers beside those that grow, which is when vLLM uses its hybrid KV cache manager."""
        return self.local_layers > 0 or self.has_compressed_attention

    # Weights

    @property
    def quantization(self) -> str | None:
        """The name of the format that most of its quantised weights have, if there are any."""
        return self.weight_format.name if self.weight_format else None

    def format_of(self, part: str) -> WeightFormat | None:
        """`part` is a key of `matrices`, "experts" for the routed ones, or "output_head". None means not quantised.

        Of a part in several formats, this is the one that holds the most bytes.
        """
        return max(self._portions_of(part), key=self._portion_bytes).weight_format

    def bytes_per_weight(self, part: str) -> float:
        return sum(map(self._portion_bytes, self._portions_of(part)))

    def uncut_run(self, part: str) -> int:
        """The number of adjacent weights along a matrix's input that share a scale, and so must stay on one GPU."""
        stored = self.format_of(part)
        # Kernels that pad each shard of an expert make its groups whole again.
        if stored is None or stored.group_size == WHOLE_ROW or (part == "experts" and stored.expert_tile != (1, 1)):
            return 1
        is_grouped = stored.scale_bits or (stored.name == "int8" and stored.weight_only)
        return stored.group_size if is_grouped else stored.block_size

    def with_needed_ep(self, parallelism: Parallelism) -> Parallelism:
        """Switches on expert parallelism if the experts cannot be cut into a shard for each GPU of a stage."""
        experts, shards = self.experts, parallelism.stage_gpus
        if experts and shards > 1 and experts.width % (shards * self.uncut_run("experts")):
            return replace(parallelism, ep=True)
        return parallelism

    def _portions_of(self, part: str) -> list[Portion]:
        is_left_out = part in SELDOM_QUANTIZED_PARTS or part in self.unquantized_parts
        stated = [portion for portion in self.portions if portion.part == part]
        return stated or [Portion(part, None if is_left_out else self.weight_format)]

    def _portion_bytes(self, portion: Portion) -> float:
        return portion.share * (portion.weight_format.bytes_per_weight if portion.weight_format else self.value_bytes)

    @cached_property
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

    def output_head_bytes(self, shard: Shard) -> float:
        return self.output_head_parameters(shard) * self.bytes_per_weight("output_head")

    def weight_bytes(self, parallelism: Parallelism = ONE_GPU) -> int:
        """The weights on the GPU that holds the most."""
        shard = self.shard(parallelism)
        total = sum(count * self.bytes_per_weight(part) for part, count in self.matrices(shard).items())
        if experts := self.experts:
            held = -(-experts.count // parallelism.expert_ranks)
            total += held * self.expert_parameters(shard) * self.bytes_per_weight("experts")
        # The output head is among the other parameters, which are counted as not quantised.
        total -= self.output_head_parameters(shard) * (self.value_bytes - self.bytes_per_weight("output_head"))
        return round(total) + self._other_parameters(shard) * self.value_bytes

    def _other_parameters(self, shard: Shard) -> int:
        """Embeddings, the image encoder, biases, and a norm before each layer and after the last."""
        embeddings = self.output_head_parameters(shard) * (1 if self.tied_embeddings else 2)
        norms = (sum(group.layers for group in self.groups) + 1) * self.hidden_size
        others = (self.vision_parameters + self.block_embedding_parameters) // shard.tp
        return embeddings + others + norms + self.layers * self.bias_and_norm_parameters

    # Cache

    def kv_bytes_per_token(self, kv_cache_dtype: str = "auto", parallelism: Parallelism = ONE_GPU) -> int:
        """What a request's cache on one GPU grows by with each token."""
        return cache_bytes(self.growing_attention, self.shard(parallelism, kv_cache_dtype))

    def layer_kv_bytes(self, shard: Shard) -> int:
        """One token's KV in a single layer, the largest."""
        return max(group.kv_bytes(shard) for group in self.attention)

    def window_kv_ratio(self, shard: Shard) -> float:
        """A token's bytes in the narrow windows, for each of its bytes in the layers that grow."""
        return cache_bytes(self.narrow_windows, shard) / cache_bytes(self.growing_attention, shard)

    def tail_bytes(self, shard: Shard, step_tokens: int = 0) -> int:
        """What a request holds of its latest tokens under compressed attention, during a step of this many."""
        return sum(group.layers * group.tail_bytes(shard, step_tokens) for group in self.attention)

    def state_bytes(self, shard: Shard) -> int:
        """A request's recurrent state."""
        return sum(group.layers * group.state_bytes(shard) for group in self.groups)
