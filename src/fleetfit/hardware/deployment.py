"""One replica: a model split over GPUs of one type, under one engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from fleetfit.errors import InputError, unknown_name
from fleetfit.hardware.gpus import GPUS_PER_NODE, Gpu
from fleetfit.hardware.model import KV_CACHE_DTYPES, Model
from fleetfit.hardware.parallelism import Parallelism
from fleetfit.hardware.servers import EngineDefaults

_VOCAB_PADDING = 64
_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Pass a new one to `check_parallelism`. Expert parallelism is switched on where experts cannot be sharded."""

    model: Model
    gpu: Gpu
    parallelism: Parallelism
    engine: EngineDefaults
    kv_cache_dtype: str = "auto"
    # Its pool: colocated, prefill or decode.
    role: str = "colocated"
    # For advice: the flags that chose the size, this pool's own first, and the one that chose the GPU.
    tp_flags: tuple[str, ...] = field(default=("--tp",), compare=False)
    gpu_flag: str = field(default="--gpu", compare=False)

    def __post_init__(self) -> None:
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise unknown_name("KV cache format", self.kv_cache_dtype, KV_CACHE_DTYPES)
        if (self.parallelism.dp, self.parallelism.pp) != (1, 1):
            raise InputError("data and pipeline parallelism are not modelled. Use tensor and expert parallelism.")
        experts = self.model.experts
        if (
            experts
            and self.parallelism.tp > 0
            and not _splits(self.model, "experts", experts.mlp_size, self.parallelism.tp)
        ):
            object.__setattr__(self, "parallelism", replace(self.parallelism, ep=True))

    def at_each_size(self, quantization: str | None = None, gpu: Gpu | None = None) -> list["Deployment"]:
        """At each tensor parallel size that vLLM accepts, over several nodes too, whether or not the weights fit."""
        model = replace(self.model, quantization=self.model.quantization or quantization)
        sizes = [tp for tp in _SIZES if not obstacle_to_split(model, tp)]
        return [replace(self, model=model, gpu=gpu or self.gpu, parallelism=Parallelism(tp)) for tp in sizes]

    @cached_property
    def weight_bytes_per_gpu(self) -> int:
        return self.model.weight_bytes(self.parallelism.tp, expert_parallel=self.parallelism.ep)

    @property
    def kv_bytes_per_token_per_gpu(self) -> int:
        return self.model.kv_bytes_per_token(self.kv_cache_dtype, self.parallelism.tp)


def tensor_parallel_sizes(model: Model) -> tuple[int, ...]:
    """The sizes within one node that vLLM accepts for this shape, whether or not the weights fit."""
    return tuple(tp for tp in _SIZES if tp <= GPUS_PER_NODE and not obstacle_to_split(model, tp))


def obstacle_to_split(model: Model, tp: int) -> str | None:
    if tp < 1:
        return "a replica needs at least one GPU"
    if tp == 1:
        return None
    if model.heads % tp:
        return f"its {model.heads} attention heads do not divide by {tp}"
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"its {model.kv_heads} KV heads can be neither split nor copied evenly"
    if model.linear_attention and model.linear_attention.key_heads % tp:
        return f"its {model.linear_attention.key_heads} linear-attention heads do not divide by {tp}"
    for part, noun, width in _split_widths(model, tp):
        if not _splits(model, part, width, tp):
            group = model.group_of(part)
            if width % tp:
                return f"its {noun} of {width:,} does not divide by {tp}"
            return f"its {noun} of {width:,} is {width / group:g} quantisation groups, which do not divide by {tp}"
    if (model.vocab_size + -model.vocab_size % _VOCAB_PADDING) % tp:
        return f"its vocabulary does not divide by {tp}"
    return None


def _split_widths(model: Model, tp: int) -> Iterator[tuple[str, str, int]]:
    """The inputs of the matrices that are cut across them: the part, its name in a message, and the width."""
    yield "mlp", "MLP width", model.mlp_size
    yield "attention", "attention width", model.heads * (model.latent.value_size if model.latent else model.head_size)
    if model.quantization_block > 1 and not model.latent:
        # A block also spans outputs.
        yield "attention", "KV width", max(model.kv_heads, tp) * model.head_size
    if linear := model.linear_attention:
        yield "linear_attention", "linear-attention width", linear.value_heads * linear.value_size
    if experts := model.experts:
        yield "shared_expert", "shared expert's width", experts.shared_mlp_size
        # With enough experts, each GPU can hold some of them whole.
        if experts.count < tp:
            yield "experts", "experts' width", experts.mlp_size


def _splits(model: Model, part: str, width: int, tp: int) -> bool:
    return tp == 1 or width % (tp * model.group_of(part)) == 0
