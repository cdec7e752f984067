"""One replica: a model spread over GPUs of one type, under one release of a server."""

from dataclasses import dataclass, field
from functools import cached_property

from fleetfit.engine.spec import Role
from fleetfit.hardware.gpus import Gpu
from fleetfit.hardware.layers import Parallelism, Shard
from fleetfit.hardware.model import Model
from fleetfit.hardware.servers import EngineDefaults
from fleetfit.scenario.settings import Server


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One replica: all that its memory and step cost depend on, but for the server's settings.

    Pass a new one to `check_parallelism`: sizes and costs mean nothing if the model cannot be cut that way.
    """

    model: Model
    gpu: Gpu
    parallelism: Parallelism
    engine: EngineDefaults
    kv_cache_dtype: str = "auto"
    role: Role = "colocated"
    # Advice in an error names these: the flags that set each size, this pool's own first, and the one for the GPU.
    tp_flags: tuple[str, ...] = field(default=("--tp",), compare=False)
    dp_flags: tuple[str, ...] = field(default=("--dp",), compare=False)
    pp_flags: tuple[str, ...] = field(default=("--pp",), compare=False)
    gpu_flag: str = field(default="--gpu", compare=False)
    # The flag with which the user ruled out expert parallelism, if any. A layout that needs it is then refused.
    no_ep_flag: str | None = field(default=None, compare=False)
    # What the model's layers need to work out one GPU's share.
    shard: Shard = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parallelism", self.model.with_needed_ep(self.parallelism))
        object.__setattr__(self, "shard", self.model.shard(self.parallelism, self.kv_cache_dtype))

    @cached_property
    def weight_bytes_per_gpu(self) -> int:
        """The weights on a GPU of the fullest stage."""
        model, parallelism = self.model, self.parallelism
        total_bytes = model.weight_bytes(parallelism)
        if parallelism.pp == 1:
            return total_bytes
        # The first stage holds the embedding, and the last the output head, even if the two are tied.
        end_bytes = model.output_head_parameters(self.shard) * model.value_bytes
        layer_bytes = total_bytes - end_bytes - (0 if model.tied_embeddings else model.output_head_bytes(self.shard))
        heavy_layers = model.experts.layers if model.experts else model.layers
        return max(
            round(layer_bytes * self.stage_share(heavy_layers, layers)) + end_bytes * (stage in (0, parallelism.pp - 1))
            for stage, layers in enumerate(parallelism.stage_layers(model.layers))
        )

    @cached_property
    def kv_bytes_per_token_per_gpu(self) -> int:
        """A token's KV on a GPU of the rank that serves it, in the stage that holds the most."""
        token_bytes = self.model.kv_bytes_per_token(self.kv_cache_dtype, self.parallelism)
        return round(token_bytes * self.stage_share(self.model.growing_layers))

    def stage_share(self, layers: int, stage_layers: int | None = None) -> float:
        """Of this many layers, which lie evenly through the model, the share that a stage, or the longest, may hold."""
        if stage_layers is None:
            stage_layers = max(self.parallelism.stage_layers(self.model.layers))
        return -(-layers * stage_layers // self.model.layers) / max(1, layers)

    @property
    def has_fp8_cache(self) -> bool:
        return self.shard.kv_value_bytes == 1


def uses_mtp(model: Model, server: Server) -> bool:
    """Whether the drafts come from the model's own layers for multi-token prediction."""
    return model.drafts_itself and server.draft_model is None and server.draft_method in (None, "mtp")
