"""Whether a server would start. If not, the error says why, and offers only changes that pass these same checks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware.catalogue import UNKNOWN, read_catalogue
from fleetfit.hardware.deployment import Deployment, obstacle_to_split
from fleetfit.hardware.gpus import GPUS_PER_NODE, load_gpu, rentable_gpu_names
from fleetfit.hardware.memory import MemoryLayout, kernel_block_size, memory_layout
from fleetfit.hardware.servers import parse_release
from fleetfit.scenario.settings import Server

_OFFERED_GPUS = 3


def check_parallelism(deployment: Deployment) -> None:
    """Refuses a layout that cuts the model unevenly. No memory size or step cost means anything until this passes."""
    model, tp, flag = deployment.model, deployment.parallelism.tp, deployment.tp_flags[0]
    if obstacle := obstacle_to_split(model, tp):
        raise InputError(f"{model.name} cannot run at {flag} {tp}: {obstacle}. {sizes_that_start(deployment)}")
    if deployment.parallelism.ep:
        if model.experts is None:
            raise InputError(f"{model.name} has no experts. Leave out expert parallelism.")
        if model.experts.count < tp:
            raise InputError(
                f"{model.name} has {model.experts.count} experts, too few for {flag} {tp}. "
                "Leave out expert parallelism."
            )


def check_kernels(deployment: Deployment, server: Server) -> None:
    gap = missing_kernel(deployment, server)
    if gap is None:
        return
    options = [f"--engine vllm-{gap.since} or later"] if gap.since else []
    if deployment.kv_cache_dtype != "auto" and _runs(replace(deployment, kv_cache_dtype="auto"), server):
        options.append("--kv-cache-dtype auto")
    options += list(_other_gpus(deployment, server))[:_OFFERED_GPUS]
    remedy = f"Use {', or '.join(options)}." if options else "Use another model or weight format."
    raise DoesNotFitError(f"{deployment.model.name} cannot run: {gap.what}. {remedy}")


def check_settings(deployment: Deployment, server: Server, layout: MemoryLayout) -> None:
    """Refuses the values that the server refuses for this model and GPU."""
    model, engine = deployment.model, deployment.engine
    if UNKNOWN in (model.name, deployment.gpu.name):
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
    if model.linear_attention and layout.prefix_caching and not engine.is_sglang:
        if server.enable_chunked_prefill is False and not engine.is_at_least("0.33"):
            raise DoesNotFitError(
                f"{engine.name} caches the prefixes of {model.name} only with chunked prefill. "
                "Add --no-enable-prefix-caching, or leave chunked prefill on."
            )
        if layout.token_budget < layout.block_size:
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


def check_memory(deployment: Deployment, server: Server, layout: MemoryLayout) -> None:
    """If the size of the cache is given, only the weights remain to be checked."""
    if _fits(deployment, server, layout):
        return
    needs = (
        f"{deployment.model.name} does not fit on {deployment.gpu.name} "
        f"at {deployment.tp_flags[0]} {deployment.parallelism.tp}: "
        f"each GPU needs {_gb(deployment.weight_bytes_per_gpu)} for weights"
    )
    remedy = _least_that_starts(deployment, lambda option: _fits(option, server))
    if server.kv_tokens is not None:
        raise DoesNotFitError(f"{needs}, and has {_gb(deployment.gpu.memory_bytes)}. {remedy}")
    if _fits(deployment, structs.replace(server, gpu_memory_utilization=None)):
        remedy = "Raise --gpu-memory-utilization, or leave it out."
    # Without chunked prefill, the length limit sets the token budget.
    step = "max_model_len" if server.enable_chunked_prefill is False else "max_num_batched_tokens"
    for smaller in ({step: 2048}, {step: 2048, "max_num_seqs": 128}):
        if _fits(deployment, structs.replace(server, **smaller)):
            flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in smaller.items())
            remedy += f" It also starts as it is with {flags}."
            break
    working = "" if deployment.engine.is_sglang else f" and {_gb(layout.working_bytes)} of working memory"
    limit = "" if layout.utilization is None else f" at --gpu-memory-utilization {layout.utilization:g}"
    raise DoesNotFitError(f"{needs}{working} before any KV cache, and has {_gb(layout.allowed_bytes)}{limit}. {remedy}")


def sizes_that_start(deployment: Deployment) -> str:
    """Advice on tensor parallelism: the sizes at which this model starts on this GPU, with the engine's defaults."""
    gpu, server = deployment.gpu, Server()
    sizes = [option.parallelism.tp for option in deployment.at_each_size() if _fits(option, server)]
    gap = missing_kernel(deployment, server)
    if not sizes or (gap and gap.since is None):
        gpus = list(_other_gpus(deployment, server))[:_OFFERED_GPUS]
        remedy = f"Use {', or '.join(gpus)}." if gpus else _least_that_starts(deployment, lambda d: _fits(d, server))
        return f"It starts on {gpu.name} at no other size. {remedy}"
    nodes = f" Over {GPUS_PER_NODE} takes several nodes." * (sizes[-1] > GPUS_PER_NODE)
    return f"Use {' and '.join(deployment.tp_flags)} {', '.join(map(str, sizes))} on {gpu.name}.{nodes}"


def _fits(deployment: Deployment, server: Server, layout: MemoryLayout | None = None) -> bool:
    if server.kv_tokens is not None:
        return deployment.weight_bytes_per_gpu < deployment.gpu.memory_bytes
    return (layout or memory_layout(deployment, server)).has_room


def _runs(deployment: Deployment, server: Server) -> bool:
    return missing_kernel(deployment, server) is None and _fits(deployment, server)


def _other_gpus(deployment: Deployment, server: Server) -> Iterator[str]:
    """Each at its least size, those with the fewest GPUs first and then the cheapest."""
    least = (
        next((option for option in deployment.at_each_size(gpu=load_gpu(name)) if _runs(option, server)), None)
        for name in rentable_gpu_names()
    )
    for option in sorted(filter(None, least), key=lambda option: (option.parallelism.tp, option.gpu.price_per_hour)):
        yield f"{deployment.gpu_flag} {option.gpu.name} {_size(deployment, option.parallelism.tp)}"


def _least_that_starts(deployment: Deployment, fits: Callable[[Deployment], bool]) -> str:
    """The smallest tensor parallelism that fits, as the weights are and in FP8."""
    tp, fp8_tp = (
        next((option.parallelism.tp for option in deployment.at_each_size(quantization) if fits(option)), None)
        for quantization in (None, "fp8")
    )
    options = [] if tp is None else [_size(deployment, tp)]
    if fp8_tp is not None and (tp is None or fp8_tp < tp):
        options.append(f"--quantization fp8 with {_size(deployment, fp8_tp)}")
    if not options:
        even = "" if deployment.model.quantization else ", even in FP8"
        return f"No {deployment.tp_flags[0]} is enough{even}. Use more GPU memory, fewer bits or a smaller model."
    return f"The least that starts is {', or '.join(options)}."


def _size(deployment: Deployment, tp: int) -> str:
    nodes = f" (over {tp // GPUS_PER_NODE} nodes)" * (tp > GPUS_PER_NODE)
    return " ".join(f"{flag} {tp}" for flag in deployment.tp_flags) + nodes


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB"


_NEVER = "never"


class Gap(NamedTuple):
    what: str
    # The first release of vLLM that lacks nothing that this deployment needs. None if there is none.
    since: str | None


def missing_kernel(deployment: Deployment, server: Server) -> Gap | None:
    """The need that is met last, if this release does not meet it."""
    model, gpu, engine = deployment.model, deployment.gpu, deployment.engine
    if UNKNOWN in (model.name, gpu.name):
        return None
    gaps = [] if engine.is_sglang else [Gap(f"{engine.name} does not have its architecture", model.vllm_since)]
    for need in _needs(deployment, server):
        row = read_catalogue("kernels")[need]
        releases = row.get(engine.kind, {})
        if since := releases.get(gpu.generation, releases.get("any")):
            gap = Gap(f"{engine.name} has no {row['what']} on {gpu.name}", None if since == _NEVER else since)
            if gap.since is None:
                return gap
            gaps.append(gap)
    unmet = [gap for gap in gaps if not engine.is_at_least(str(gap.since))]
    return max(unmet, key=lambda gap: parse_release(str(gap.since)), default=None)


def _needs(deployment: Deployment, server: Server) -> Iterator[str]:
    model = deployment.model
    has_fp8_cache = deployment.kv_cache_dtype == "fp8" or model.fp8_kv_cache
    needs = {
        "sparse-attention": model.sparse_index,
        "fp8-cache": has_fp8_cache,
        "latent-fp8-cache": model.latent and has_fp8_cache,
        "sinks-fp8-cache": model.attention_sinks and has_fp8_cache,
        "int8-activations": model.quantization == "int8" and not model.weight_only,
        "nvfp4": model.quantization == "nvfp4",
        "state-prefix-cache": model.linear_attention and server.enable_prefix_caching,
    }
    return (name for name, is_needed in needs.items() if is_needed)
