"""One replica: a model spread over GPUs of one type, under one engine. Also the ways in which a model can be cut."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from fleetfit.engine.spec import Role
from fleetfit.errors import InputError
from fleetfit.hardware.gpus import GPUS_PER_NODE, Gpu
from fleetfit.hardware.layers import Shard
from fleetfit.hardware.model import Model
from fleetfit.hardware.parallelism import Parallelism
from fleetfit.hardware.servers import EngineDefaults

# vLLM pads the vocabulary to a multiple of this before it cuts it.
_VOCAB_PADDING = 64
_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """All that a replica's memory and step cost depend on, but for the server's settings.

    Pass a new one to `check_parallelism`: sizes and costs mean nothing if the model cannot be cut that way.
    """

    model: Model
    gpu: Gpu
    # Expert parallelism is switched on if the experts cannot be cut into `tp` shards.
    parallelism: Parallelism
    engine: EngineDefaults
    kv_cache_dtype: str = "auto"
    role: Role = "colocated"
    # Advice in an error names these: the flags that set `tp`, this pool's own first, and the flag that chose the GPU.
    tp_flags: tuple[str, ...] = field(default=("--tp",), compare=False)
    gpu_flag: str = field(default="--gpu", compare=False)
    # What the model's layers need to work out one GPU's share.
    shard: Shard = field(init=False, compare=False)

    def __post_init__(self) -> None:
        parallelism, experts = self.parallelism, self.model.experts
        if (parallelism.dp, parallelism.pp) != (1, 1):
            raise InputError("data and pipeline parallelism are not modelled. Use tensor and expert parallelism.")
        if experts and parallelism.tp > 1 and experts.width % (parallelism.tp * _uncut_run(self.model, "experts")):
            object.__setattr__(self, "parallelism", replace(parallelism, ep=True))
        object.__setattr__(self, "shard", self.model.shard(self.parallelism, self.kv_cache_dtype))

    @cached_property
    def weight_bytes_per_gpu(self) -> int:
        return self.model.weight_bytes(self.parallelism)

    @cached_property
    def kv_bytes_per_token_per_gpu(self) -> int:
        return self.model.kv_bytes_per_token(self.kv_cache_dtype, self.parallelism)

    @property
    def has_fp8_cache(self) -> bool:
        return self.shard.kv_value_bytes == 1


def tensor_parallel_sizes(model: Model, *, within_node: bool = True) -> tuple[int, ...]:
    """The powers of two that vLLM accepts as `tp` for this model, whether or not the weights then fit."""
    return tuple(tp for tp in _TP_SIZES if (tp <= GPUS_PER_NODE or not within_node) and not uneven_cut(model, tp))


def uneven_cut(model: Model, tp: int) -> str | None:
    """Says why the model cannot be cut into `tp` shards, if it cannot."""
    if tp < 1:
        return "a replica needs at least one GPU"
    if tp == 1:
        return None
    for group in model.groups:
        if reason := group.uneven_heads(tp):
            return reason
    widths = [width for group in model.groups for width in group.sharded_widths(tp)]
    # The MLP is the usual obstacle, so it is the one named if there are several.
    for part, noun, size, is_output in sorted(widths, key=lambda width: width.part != "mlp"):
        stored, run = model.format_of(part), _uncut_run(model, part)
        if is_output and not (stored and stored.block_size > 1):
            continue
        if size % tp:
            return f"its {noun} of {size:,} does not divide by {tp}"
        if size % (tp * run):
            return f"its {noun} of {size:,} is {size / run:g} quantisation groups, which do not divide by {tp}"
    if (model.vocab_size + -model.vocab_size % _VOCAB_PADDING) % tp:
        return f"its vocabulary does not divide by {tp}"
    return None


def _uncut_run(model: Model, part: str) -> int:
    """The number of this part's adjacent weights that share a scale, and so must stay on one GPU."""
    stored = model.format_of(part)
    # Kernels that pad each shard of an expert make its groups whole again.
    if stored is None or (part == "experts" and stored.expert_tile != (1, 1)):
        return 1
    return stored.weights_per_scale
