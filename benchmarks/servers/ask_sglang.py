"""Gives commands to SGLang's parser, its resolution of defaults and its checks. Runs in SGLang's environment."""

from unittest import mock

from stand_in import GPU, answer, blank_out, read_proxy, replace_everywhere

blank_out("torchvision", "sgl_kernel", "flashinfer", "deep_gemm")


def read(words: list[str]) -> dict:
    if words[0] == "python":
        return read_proxy("sglang_router", words[3:])
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.environ import envs
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(words[2:])
    arguments.resolve_once()
    arguments.check_server_args()
    got, model = arguments.resolved_dict(), model_config_of(arguments)
    is_chunked, dp = got["chunked_prefill_size"] > 0, got["attn_dp_size"]
    return {
        "tp": got["tp_size"] // dp,
        "dp": dp,
        "pp": got["pp_size"],
        "all_to_all": got["moe_a2a_backend"],
        "nodes": got["nnodes"],
        "node_rank": got["node_rank"],
        "expert_parallel": got["ep_size"] > 1,
        "value_bytes": model.dtype.itemsize,
        "is_quantized": model.quantization is not None,
        "fp8_kv_cache": got["kv_cache_dtype"].startswith("fp8"),
        "remote_code": got["trust_remote_code"],
        "token_budget": got["chunked_prefill_size" if is_chunked else "max_prefill_tokens"],
        # Left open, it is from 2,048 to 4,096 by the memory that the server finds.
        "max_num_seqs": (got["max_running_requests"] or 0) // dp or 2048,
        "max_model_len": model.context_len,
        "block_size": got["page_size"],
        "memory_share": got["mem_fraction_static"],
        "kv_tokens": got["max_total_tokens"],
        "chunked_prefill": is_chunked,
        "prefix_caching": not got["disable_radix_cache"],
        "async_scheduling": not got["disable_overlap_schedule"],
        "prefill_first": not got["enable_mixed_chunk"] and not got["prefill_decode_interval"],
        "reserved_output_tokens": envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get(),
        "by_priority": got["enable_priority_scheduling"] and got["schedule_low_priority_values_first"],
        "draft_tokens": (got["speculative_num_draft_tokens"] or 1) - 1,
        "role": got["disaggregation_mode"].replace("null", "colocated"),
        "host_cache_bytes": got["enable_hierarchical_cache"]
        * got["hicache_size"]
        * got["tp_size"]
        * got["pp_size"]
        * 10**9,
        "address": got["host"],
        "port": got["port"],
    }


def stand_in_platform() -> None:
    """SGLang asks about its GPU through one module. These are the answers."""
    from sglang.srt.utils import device

    def is_generation(*majors: int):
        return lambda *_: GPU.capability[0] in majors

    answers = {
        "is_cuda": lambda: True,
        "is_flashinfer_available": lambda: True,
        "is_integrated_gpu": lambda: False,
        "get_device": lambda *_, **__: "cuda",
        "get_device_name": lambda *_: GPU.name,
        "get_device_count": lambda: GPU.count,
        "get_device_capability": lambda *_, **__: GPU.capability,
        "get_device_sm": lambda *_, **__: 10 * GPU.capability[0] + GPU.capability[1],
        "get_device_memory_capacity": lambda *_: GPU.memory_bytes >> 20,
        "is_sm80_supported": is_generation(8),
        "is_sm90_supported": is_generation(9),
        "is_hopper_with_cuda_12_3": is_generation(9),
        "is_sm100_supported": is_generation(10),
        "is_sm100_or_sm110_supported": is_generation(10),
        "is_sm110_supported": is_generation(11),
        "is_sm120_supported": is_generation(12),
        "is_blackwell_supported": is_generation(10, 12),
    }
    for name, answering in answers.items():
        replace_everywhere("sglang", name, getattr(device, name), answering)
    mock.patch("torch.cuda.get_device_capability", answers["get_device_capability"]).start()


if __name__ == "__main__":
    stand_in_platform()
    answer(read)
