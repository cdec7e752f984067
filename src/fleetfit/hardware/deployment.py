"""One replica: a model spread over GPUs of one type, under one engine. Also the ways in which a model can be cut."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product

from fleetfit.engine.spec import Role
from fleetfit.hardware.gpus import USUAL_NODE_GPUS, Gpu
from fleetfit.hardware.layers import Attention, Parallelism, Shard
from fleetfit.hardware.model import Model
from fleetfit.hardware.servers import EngineDefaults
from fleetfit.scenario.settings import Server

# vLLM pads the vocabulary to a multiple of this before it cuts it.
_VOCAB_PADDING = 64
_TP_SIZES = DP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_PP_SIZES = (1, 2, 4, 8)
# Unasked, a replica spans at most a rack or this many nodes, and attention is cut into at most this many shards.
_MOST_NODES, _MOST_SHARDS = 4, 16


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """All that a replica's memory and step cost depend on, but for the server's settings.

    Pass a new one to `check_parallelism`: sizes and costs mean nothing if the model cannot be cut that way.
    """

    model: Model
    gpu: Gpu
    # Expert parallelism is switched on if the experts cannot be cut into a shard for each GPU of a stage.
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
        object.__setattr__(self, "parallelism", _with_needed_ep(self.model, self.parallelism))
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


def tensor_parallel_sizes(model: Model, *, within_node: bool = True) -> tuple[int, ...]:
    """The powers of two that vLLM accepts as `tp` for this model, whether or not the weights then fit."""
    return tuple(tp for tp in _TP_SIZES if (tp <= USUAL_NODE_GPUS or not within_node) and not uneven_cut(model, tp))


def parallelisms(
    model: Model,
    gpu: Gpu,
    *,
    tp: int | None = None,
    dp: int | None = None,
    pp: int | None = None,
    ep: bool | None = None,
) -> list[Parallelism]:
    """The layouts that are worth trying and that vLLM accepts, whether or not the weights then fit. Smallest first.

    A part that is given is kept. If that rules out every layout, the simplest is returned all the same, so that
    `check_parallelism` can say why. Open parts are powers of two: shards stay where the GPUs' own link reaches, ranks
    hold equally many whole experts, and ranks and stages are not mixed.
    """
    simplest = Parallelism(tp or 1, dp or 1, pp or 1, bool(ep))
    experts = model.experts
    most_gpus = max(gpu.domain_gpus, _MOST_NODES * gpu.node_gpus) if gpu.nvlink else gpu.domain_gpus
    tp_sizes = [tp] if tp else [size for size in _TP_SIZES if size <= min(gpu.domain_gpus, _MOST_SHARDS)]
    dp_sizes = [dp] if dp else DP_SIZES if experts and simplest.pp == 1 else [1]
    found = set()
    for shards, ranks in product(tp_sizes, dp_sizes):
        if not dp and ranks > 1 and experts and experts.count % (shards * ranks):
            continue
        pp_sizes = [pp] if pp else _PP_SIZES if ranks == 1 else [1]
        ep_choices = [ep] if ep is not None else [True] if ranks > 1 else [False, True] if shards > 1 else [False]
        for stages, is_whole in product(pp_sizes, ep_choices):
            layout = _with_needed_ep(model, Parallelism(shards, ranks, stages, is_whole))
            if layout.gpus <= max(most_gpus, simplest.gpus) and not refusal(model, layout):
                found.add(layout)
    return sorted(found, key=lambda layout: (layout.gpus, layout.pp, layout.dp, layout.ep)) or [simplest]


def refusal(model: Model, parallelism: Parallelism) -> str | None:
    """Says why the model cannot be laid out in this way, if it cannot."""
    experts = model.experts
    if min(parallelism.tp, parallelism.dp, parallelism.pp) < 1:
        return "a replica needs at least one GPU"
    if parallelism.pp > model.layers:
        return f"it has only {model.layers} layers"
    if experts is None and (parallelism.ep or parallelism.dp > 1):
        return "it has no experts"
    if reason := uneven_cut(model, parallelism.tp):
        return reason
    if experts and experts.count < parallelism.expert_ranks:
        return f"its {experts.count} experts are too few for {parallelism.expert_ranks} GPUs"
    return None


@lru_cache(maxsize=256)
def uneven_cut(model: Model, tp: int) -> str | None:
    """Says why the model cannot be cut into `tp` shards, if it cannot. A search asks for every layout and GPU."""
    if tp == 1:
        return None
    for group in model.groups:
        for noun, count in group.sharded_heads().items():
            if count % tp:
                return f"its {count} {noun} do not divide by {tp}"
        if isinstance(group, Attention) and group.kv_heads % tp and tp % group.kv_heads:
            return f"its {group.kv_heads} KV heads can be neither split nor copied evenly"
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


def _with_needed_ep(model: Model, parallelism: Parallelism) -> Parallelism:
    experts, shards = model.experts, parallelism.stage_gpus
    if experts and shards > 1 and experts.width % (shards * _uncut_run(model, "experts")):
        return replace(parallelism, ep=True)
    return parallelism


def _uncut_run(model: Model, part: str) -> int:
    """The number of this part's adjacent weights that share a scale, and so must stay on one GPU."""
    stored = model.format_of(part)
    # Kernels that pad each shard of an expert make its groups whole again.
    if stored is None or (part == "experts" and stored.expert_tile != (1, 1)):
        return 1
    return stored.weights_per_scale
