"""The layouts and settings with which a server would start.

Where it would not, the error says why, and offers only changes that pass these same checks.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

from msgspec import structs

from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware.deployment import Deployment
from fleetfit.hardware.gpus import UNKNOWN, USUAL_NODE_GPUS, Gpu, load_gpu, read_catalogue, rentable_gpu_names
from fleetfit.hardware.layers import Attention, Parallelism
from fleetfit.hardware.memory import MemoryLayout, kernel_block_size, memory_layout
from fleetfit.hardware.model import WEIGHT_FORMATS, Model
from fleetfit.hardware.servers import parse_release
from fleetfit.scenario.settings import Server

# vLLM pads the vocabulary to a multiple of this before it cuts it.
_VOCAB_PADDING = 64
# The numbers of shards or of ranks, and of stages, that are tried.
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_PP_SIZES = (1, 2, 4, 8)
# Unasked, a replica spans at most a rack or this many nodes, and attention is cut into at most this many shards.
_MOST_NODES, _MOST_SHARDS = 4, 16
_OFFERED_GPUS = 3


def tensor_parallel_sizes(model: Model, *, within_node: bool = True) -> tuple[int, ...]:
    """The powers of two that vLLM accepts as `tp` for this model, whether or not the weights then fit."""
    return tuple(tp for tp in _SIZES if (tp <= USUAL_NODE_GPUS or not within_node) and not _uneven_cut(model, tp))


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
    tp_sizes = [tp] if tp else [size for size in _SIZES if size <= min(gpu.domain_gpus, _MOST_SHARDS)]
    dp_sizes = [dp] if dp else _SIZES if experts and simplest.pp == 1 else [1]
    found = set()
    for shards, ranks in product(tp_sizes, dp_sizes):
        if not dp and ranks > 1 and experts and experts.count % (shards * ranks):
            continue
        pp_sizes = [pp] if pp else _PP_SIZES if ranks == 1 else [1]
        ep_choices = [ep] if ep is not None else [True] if ranks > 1 else [False, True] if shards > 1 else [False]
        for stages, is_whole in product(pp_sizes, ep_choices):
            layout = model.with_needed_ep(Parallelism(shards, ranks, stages, is_whole))
            if layout.gpus <= max(most_gpus, simplest.gpus) and not _refusal(model, layout):
                found.add(layout)
    return sorted(found, key=lambda layout: (layout.gpus, layout.pp, layout.dp, layout.ep)) or [simplest]


def _refusal(model: Model, parallelism: Parallelism) -> str | None:
    """Says why the model cannot be laid out in this way, if it cannot."""
    experts = model.experts
    if min(parallelism.tp, parallelism.dp, parallelism.pp) < 1:
        return "a replica needs at least one GPU"
    if parallelism.pp > model.layers:
        return f"it has only {model.layers} layers"
    if experts is None and (parallelism.ep or parallelism.dp > 1):
        return "it has no experts"
    if reason := _uneven_cut(model, parallelism.tp):
        return reason
    if experts and experts.count < parallelism.expert_ranks:
        return f"its {experts.count} experts are too few for {parallelism.expert_ranks} GPUs"
    return None


@lru_cache(maxsize=256)
def _uneven_cut(model: Model, tp: int) -> str | None:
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
        stored, run = model.format_of(part), model.uncut_run(part)
        if is_output and not (stored and stored.block_size > 1):
            continue
        if size % tp:
            return f"its {noun} of {size:,} does not divide by {tp}"
        if size % (tp * run):
            return f"its {noun} of {size:,} is {size / run:g} quantisation groups, which do not divide by {tp}"
    if (model.vocab_size + -model.vocab_size % _VOCAB_PADDING) % tp:
        return f"its vocabulary does not divide by {tp}"
    return None


# Checks


def check_parallelism(deployment: Deployment) -> None:
    """Refuses a layout that cuts the model unevenly. Call it before the other checks."""
    model, parallelism = deployment.model, deployment.parallelism
    if model.experts is None and parallelism.dp > 1:
        raise InputError(
            f"{model.name} has no experts, so its data-parallel ranks are independent replicas. "
            f"Leave out {deployment.dp_flags[0]}, and ask for {parallelism.dp} times as many replicas."
        )
    if model.experts is None and parallelism.ep:
        raise InputError(f"{model.name} has no experts. Leave out expert parallelism.")
    if reason := _refusal(model, parallelism):
        sliced = replace(deployment, parallelism=replace(parallelism, ep=False))
        if parallelism.ep and not _refusal(model, sliced.parallelism):
            remedy = "Leave out expert parallelism."
        elif parallelism.dp == parallelism.pp == 1:
            remedy = _sizes_that_start(deployment)
        else:
            remedy = _least_that_starts(deployment, Server())
        raise InputError(f"{model.name} cannot run at {_given_layout(deployment)}: {reason}. {remedy}")
    if model.experts and parallelism.ep and (flag := deployment.no_ep_flag):
        raise DoesNotFitError(
            f"{model.name} cannot run at {_given_layout(deployment)} with {flag}: its experts, "
            f"{model.experts.width:,} wide, cannot be cut into {parallelism.stage_gpus} equal shards that keep any "
            f"quantisation groups whole. Use {flag.replace('--no-', '--')} instead, or fewer GPUs in a replica."
        )


def check_kernels(deployment: Deployment, server: Server) -> None:
    """Refuses a model that this release of the server has no code for on this GPU."""
    missing = _missing_kernel(deployment, server)
    if missing is None:
        return
    options = [f"--engine vllm-{missing.since} or later"] if missing.since else []
    usual = replace(deployment, kv_cache_dtype="auto")
    if _missing_kernel(usual, server) is None and _fits(usual, server):
        options.append("--kv-cache-dtype auto")
    options += _other_gpus(deployment, server)
    remedy = f"Use {', or '.join(options)}." if options else "Use another model or weight format."
    raise DoesNotFitError(f"{deployment.model.name} cannot run: {missing.what}. {remedy}")


def check_memory(deployment: Deployment, server: Server, layout: MemoryLayout) -> None:
    """Refuses a model that leaves no room for a request. If the cache's size is given, only the weights must fit."""
    if not _fits(deployment, server, layout):
        raise NoRoomError(deployment, server, layout)


class NoRoomError(DoesNotFitError):
    """It is worded only when read: the advice takes dozens of layouts to find, and a plan meets thousands of these."""

    def __str__(self) -> str:
        return _why_no_room(*self.args)

    def __reduce__(self) -> tuple[type[DoesNotFitError], tuple[str]]:
        return DoesNotFitError, (str(self),)

    def __repr__(self) -> str:
        return f"NoRoomError({str(self)!r})"


def _why_no_room(deployment: Deployment, server: Server, layout: MemoryLayout) -> str:
    needs = f"{deployment.model.name} does not fit on {deployment.gpu.name} at {_given_layout(deployment)}: "
    needs += f"each GPU needs {_gb(deployment.weight_bytes_per_gpu)} for weights"
    remedy = _least_that_starts(deployment, server)
    if server.kv_tokens is not None:
        return f"{needs}, and has {_gb(deployment.gpu.memory_bytes)}. {remedy}"
    if _fits(deployment, structs.replace(server, gpu_memory_utilization=None)):
        remedy = "Raise --gpu-memory-utilization, or leave it out."
    # Without chunked prefill, the length limit sets the token budget.
    step = "max_model_len" if server.enable_chunked_prefill is False else "max_num_batched_tokens"
    for smaller in ({step: 2048}, {step: 2048, "max_num_seqs": 128}):
        if _fits(deployment, structs.replace(server, **smaller)):
            flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in smaller.items())
            remedy += f" It also starts as it is with {flags}."
            break
    is_default = server.gpu_memory_utilization is None
    # SGLang's default share shrinks with the tokens of all ranks, down to nothing, where a usual one would do.
    for share in (0.8, 0.85, 0.9, 0.7) if is_default and deployment.engine.is_sglang else ():
        other = memory_layout(deployment, structs.replace(server, gpu_memory_utilization=share))
        if other.has_room and other.share_is_available:
            remedy += f" It also starts as it is with --gpu-memory-utilization {share:g}."
            break
    working = "" if deployment.engine.is_sglang else f" and {_gb(layout.working_bytes)} of working memory"
    has_share = layout.utilization is not None and not deployment.engine.is_trtllm
    source = f"the share that {deployment.engine.name} picks by default," if is_default else "--gpu-memory-utilization"
    limit = f" at {source} {layout.utilization:g}" if has_share else ""
    return f"{needs}{working} before any KV cache, and has {_gb(layout.allowed_bytes)}{limit}. {remedy}"


def check_settings(deployment: Deployment, server: Server, layout: MemoryLayout) -> None:
    """Refuses the values that the server refuses for this model and GPU."""
    model, engine = deployment.model, deployment.engine
    if _is_stand_in(deployment):
        return
    if (server.max_model_len or 0) > model.max_position_tokens:
        raise DoesNotFitError(
            f"--max-model-len {server.max_model_len} is past the {model.max_position_tokens:,} positions of "
            f"{model.name}, so the server would not start. Leave it out, "
            "or give a config.json whose max_position_embeddings and RoPE scaling reach that far."
        )
    if server.max_model_len and server.max_model_len > layout.room_tokens > 0:
        raise DoesNotFitError(
            f"a request of --max-model-len {server.max_model_len} does not fit in the KV cache of "
            f"{layout.kv_tokens:,} tokens, so the server would not start. Lower it, or leave it out."
        )
    multiple = kernel_block_size(deployment)
    if (server.block_size or multiple) % multiple:
        raise DoesNotFitError(
            f"--block-size {server.block_size}: the attention kernels for {model.name} on {deployment.gpu.name} take "
            f"multiples of {multiple}. Use --block-size {multiple}, or leave it out."
        )
    if server.block_size and not engine.takes_block_size(server.block_size):
        sizes = ", ".join(str(size) for size in engine.block_size_choices if size % multiple == 0)
        raise DoesNotFitError(f"--block-size {server.block_size}: {engine.name} takes only {sizes}. Use one of those.")
    if not layout.share_is_available:
        raise DoesNotFitError(
            f"--gpu-memory-utilization {layout.utilization:g} leaves too little of {deployment.gpu.name} for the "
            "server to start. Lower it, or leave it out."
        )
    if model.has_recurrent_state and engine.is_vllm:
        _check_recurrent_settings(deployment, server, layout)
    if model.has_recurrent_state and engine.is_trtllm and layout.prefix_caching:
        raise DoesNotFitError(
            f"{engine.name}'s prefix cache for the recurrent state of {model.name} is not simulated. "
            "Leave out --enable-prefix-caching, or use --engine vllm."
        )
    _check_layout_settings(deployment, server)


def _check_layout_settings(deployment: Deployment, server: Server) -> None:
    """Refuses what one server or release cannot do with stages or with whole experts."""
    model, engine, parallelism = deployment.model, deployment.engine, deployment.parallelism
    stages = f"{deployment.pp_flags[0]} {parallelism.pp}"
    speculates = engine.is_at_least("0.30") if engine.is_vllm else engine.is_sglang and deployment.role == "prefill"
    if parallelism.pp > 1 and server.draft_tokens and not speculates:
        remedy = f"Leave out --draft-tokens, or use --engine {'vllm-0.30 or later' if engine.is_vllm else 'vllm'}."
        raise DoesNotFitError(f"{engine.name} does not speculate with {stages}. {remedy}")
    if parallelism.pp > 1 and server.async_scheduling and not engine.async_with_stages:
        remedy = "Leave out --async-scheduling, or use --engine vllm."
        raise DoesNotFitError(f"{engine.name} does not schedule asynchronously with {stages}. {remedy}")
    if engine.is_trtllm and min(parallelism.tp, parallelism.dp) > 1:
        unsharded = replace(deployment, parallelism=replace(parallelism, tp=1, dp=parallelism.stage_gpus))
        remedy = f"Use {_layout_flags(unsharded)}, or --engine vllm."
        raise DoesNotFitError(f"{engine.name} does not shard the attention of data-parallel ranks. {remedy}")
    if not engine.is_vllm and model.experts and model.experts.count % parallelism.expert_ranks:
        raise DoesNotFitError(
            f"{engine.name} needs equally many of the {model.experts.count} experts of {model.name} on each of "
            f"{parallelism.expert_ranks} GPUs. {_least_that_starts(deployment, server)}"
        )


def _check_recurrent_settings(deployment: Deployment, server: Server, layout: MemoryLayout) -> None:
    """vLLM keeps recurrent state in the KV cache's blocks, which rules out some settings."""
    model, engine = deployment.model, deployment.engine
    if layout.prefix_caching and server.enable_chunked_prefill is False and not engine.is_at_least("0.33"):
        raise DoesNotFitError(
            f"{engine.name} caches the prefixes of {model.name} only with chunked prefill. "
            "Add --no-enable-prefix-caching, or leave chunked prefill on."
        )
    if layout.prefix_caching and layout.token_budget < layout.block_size:
        raise DoesNotFitError(
            f"a step of {layout.token_budget:,} tokens is less than a block of {model.name}, which grows to hold "
            f"its recurrent state. Use --max-num-batched-tokens {layout.block_size} or more."
        )
    if layout.has_room and layout.most_seqs is not None and layout.max_num_seqs > layout.most_seqs:
        raise DoesNotFitError(
            f"--max-num-seqs {layout.max_num_seqs} is over the {layout.most_seqs:,} blocks of recurrent state that "
            f"{model.name} has on {deployment.gpu.name}, so the server would not start. "
            f"Use --max-num-seqs {layout.safe_seqs} or less, or leave it out."
        )


def _is_stand_in(deployment: Deployment) -> bool:
    return UNKNOWN in (deployment.model.name, deployment.gpu.name)


def _fits(deployment: Deployment, server: Server, layout: MemoryLayout | None = None) -> bool:
    if server.kv_tokens is not None:
        return deployment.weight_bytes_per_gpu < deployment.gpu.memory_bytes
    return (layout or memory_layout(deployment, server)).has_room


# Kernels. data/kernels.toml says which release has which, on each generation of GPU.


class _MissingKernel(NamedTuple):
    what: str
    # The first release of vLLM that has it, or None if none does.
    since: str | None


def _missing_kernel(deployment: Deployment, server: Server) -> _MissingKernel | None:
    """Returns what this release lacks. Of several things it is the last to come, so that upgrading mends them all."""
    model, gpu, engine = deployment.model, deployment.gpu, deployment.engine
    if _is_stand_in(deployment):
        return None
    first_releases = {f"{engine.name} does not have its architecture": model.vllm_since} if engine.is_vllm else {}
    for need in _needed_kernels(deployment, server):
        row = read_catalogue("kernels")[need]
        what, releases = f"{engine.name} has no {row['what']} on {gpu.name}", row.get(engine.kind, {})
        since = releases.get(gpu.generation, releases.get("any"))
        if since == "never":
            return _MissingKernel(what, None)
        if since:
            first_releases[what] = since
    missing = [_MissingKernel(what, since) for what, since in first_releases.items() if not engine.is_at_least(since)]
    return max(missing, key=lambda each: parse_release(str(each.since)), default=None)


def _needed_kernels(deployment: Deployment, server: Server) -> list[str]:
    """The rows of data/kernels.toml that apply."""
    model, stored, has_fp8_cache = deployment.model, deployment.model.weight_format, deployment.has_fp8_cache
    other_formats = [portion.weight_format for portion in model.portions]
    needs = {
        "amd": deployment.gpu.is_amd,
        "latent-attention": model.has_mla,
        "sparse-attention": model.has_sparse_attention,
        "fp8-cache": has_fp8_cache,
        "latent-fp8-cache": has_fp8_cache and model.has_mla,
        "sinks-fp8-cache": has_fp8_cache and any(group.has_sinks for group in model.attention),
        "int8-activations": stored and stored.name == "int8" and not stored.weight_only,
        "fp8-weights": model.quantization == "fp8",
        "nvfp4": any(each and each.name == "nvfp4" for each in (stored, *other_formats)),
        "state-prefix-cache": model.has_recurrent_state and server.enable_prefix_caching,
    }
    return [name for name, is_needed in needs.items() if is_needed]


# Advice on what would start


def _sizes_that_start(deployment: Deployment) -> str:
    """Offers each `tp` at which this model starts on this GPU with the engine's defaults, or else other GPUs."""
    gpu, server = deployment.gpu, Server()
    layouts = [option.parallelism for option in _layouts_that_fit(deployment, server)]
    missing = _missing_kernel(deployment, server)
    if not layouts or (missing and missing.since is None):
        gpus = _other_gpus(deployment, server)
        remedy = f"Use {', or '.join(gpus)}." if gpus else _least_that_starts(deployment, server)
        return f"It starts on {gpu.name} at no other size. {remedy}"
    sizes = ", ".join(str(layout.tp) for layout in layouts)
    nodes = f" Over {gpu.node_gpus} takes several nodes." if layouts[-1].gpus > gpu.node_gpus else ""
    return f"Use {' and '.join(deployment.tp_flags)} {sizes} on {gpu.name}.{nodes}"


def _other_gpus(deployment: Deployment, server: Server) -> list[str]:
    """The flags for a few types of GPU that run it: those with the fewest GPUs per replica, and then the cheapest."""
    smallest: list[Deployment] = []
    for gpu in map(load_gpu, rentable_gpu_names()):
        moved = replace(deployment, gpu=gpu)
        if _missing_kernel(moved, server) is None:
            smallest += islice(_layouts_that_fit(moved, server), 1)
    smallest.sort(key=lambda option: (option.parallelism.gpus, option.gpu.price_per_hour))
    return [f"{each.gpu_flag} {each.gpu.name} {_layout_flags(each)}" for each in smallest[:_OFFERED_GPUS]]


def _least_that_starts(deployment: Deployment, server: Server) -> str:
    """Offers the smallest layout that fits with the weights as they are, and with them in FP8 if that is smaller."""
    model = deployment.model
    fp8_model = replace(model, weight_format=model.weight_format or WEIGHT_FORMATS["fp8"])
    as_stored = next(_layouts_that_fit(deployment, server), None)
    in_fp8 = next(_layouts_that_fit(replace(deployment, model=fp8_model), server), None)
    options = [_layout_flags(as_stored)] if as_stored else []
    if in_fp8 and (as_stored is None or in_fp8.parallelism.gpus < as_stored.parallelism.gpus):
        options.append(f"--quantization fp8 with {_layout_flags(in_fp8)}")
    if not options:
        even = "" if model.quantization else ", even in FP8"
        return f"No {deployment.tp_flags[0]} is enough{even}. Use more GPU memory, fewer bits or a smaller model."
    return f"The least that starts is {', or '.join(options)}."


def _layouts_that_fit(deployment: Deployment, server: Server) -> Iterator[Deployment]:
    """Yields valid layouts of the same kind, smallest first. Ranks and stages vary only where there are several."""
    model, given = deployment.model, deployment.parallelism
    layouts = [
        Parallelism(tp, dp, pp, given.ep and given.dp > 1)
        for tp in tensor_parallel_sizes(model, within_node=False)
        for dp in (_SIZES[1:] if given.dp > 1 else [1])
        for pp in (range(2, 9) if given.pp > 1 else [1])
        if not (deployment.engine.is_trtllm and min(tp, dp) > 1)
    ]
    experts = model.experts.count if model.experts and not deployment.engine.is_vllm else 0
    for layout in sorted(layouts, key=lambda layout: (layout.gpus, layout.tp != given.tp, layout.pp != given.pp)):
        option = replace(deployment, parallelism=layout)
        is_refused = _refusal(model, option.parallelism) or experts % option.parallelism.expert_ranks
        if not is_refused and not (option.parallelism.ep and deployment.no_ep_flag) and _fits(option, server):
            yield option


def _sizes(deployment: Deployment) -> list[tuple[tuple[str, ...], int]]:
    """Each size of a layout, after its flags. Ranks and stages are left out if there are none."""
    layout = deployment.parallelism
    others = (deployment.dp_flags, layout.dp), (deployment.pp_flags, layout.pp)
    return [(deployment.tp_flags, layout.tp), *((flags, size) for flags, size in others if size != 1)]


def _given_layout(deployment: Deployment) -> str:
    return " ".join(f"{flags[0]} {size}" for flags, size in _sizes(deployment))


def _layout_flags(option: Deployment) -> str:
    nodes = -(-option.parallelism.gpus // option.gpu.node_gpus)
    flags = " ".join(f"{flag} {size}" for flags, size in _sizes(option) for flag in flags)
    return flags + (f" (over {nodes} nodes)" if nodes > 1 else "")


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB"
