"""The command that starts a replica with `sglang serve`."""

from typing import Any

from fleetfit.deploy.server import HEAD_IP, NODE_IP, PORTS, Command, ServerLaunch, Unquoted
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.scenario.declaration import Flag
from fleetfit.scenario.parsing import parse_swap_space
from fleetfit.scenario.settings import Server
from fleetfit.simulation.fleet import StockVllm, scheduler_in_stock

_RENDEZVOUS_PORT = 20000
# DeepEP's low-latency kernels take at most this many tokens from one GPU in a step.
_MAX_DISPATCHED_TOKENS = 1024
_DEEPEP_MODES = {"colocated": "auto", "prefill": "normal", "decode": "low_latency"}
_ALGORITHMS = {"mtp": "EAGLE", "eagle": "EAGLE", "eagle3": "EAGLE3", "draft_model": "STANDALONE"}


class SglangLaunch(ServerLaunch):
    title = "SGLang"
    proxy = ("python", "-m", "sglang_router.launch_router", "--pd-disaggregation")

    def commands(self) -> dict[str, str]:
        role = self.role
        return {f"{role}_node_{rank}" if rank else role: str(self.on_node(rank)) for rank in range(self.nodes)}

    @staticmethod
    def _has_policies(server: Server, _in_stock_vllm: StockVllm, /) -> bool:
        return server.preemption_mode == "recompute" and scheduler_in_stock(server.scheduler) != "no"

    def check(self) -> None:
        super().check()
        spec = self.pool.spec
        if self.drafter and self.drafter.method == "draft_model" and not spec.prefill_first:
            raise InputError("SGLang always prefills first beside a whole draft model. Leave out --no-prefill-first.")
        if self.drafter and spec.pp > 1 and _ALGORITHMS[self.drafter.method] != "EAGLE":
            raise DoesNotFitError("SGLang's stages hold no drafter but MTP or EAGLE. Give --prefill-pp 1.")
        if spec.pp not in (1, self.fleet.prefill_pool.spec.pp):
            raise DoesNotFitError("SGLang sends KV only to one stage, or to as many as it has. Give --decode-pp 1.")
        if spec.chunked_prefill and self.role != "decode" and spec.token_budget % spec.block_size:
            raise DoesNotFitError(
                f"SGLang takes a token budget of whole blocks, here of {spec.block_size} tokens. "
                f"Use --max-num-batched-tokens {spec.token_budget + -spec.token_budget % spec.block_size}."
            )

    def on_node(self, node_rank: int | Unquoted) -> Command:
        model, pool = self.model, self.pool
        command = self._with_settings(Command("sglang", "serve", "--model-path", model.serve_id))
        if model.vision_parameters and not (model.has_recurrent_state or model.experts):
            # It has other defaults for Qwen3-VL on Hopper, tuned for requests with images.
            command.add("--prefill-decode-interval", 0).add("--radix-eviction-policy", "lru")
        if model.has_recurrent_state and pool.spec.prefix_caching and pool.spec.block_size > 1:
            # It would come to this by itself, but on Blackwell only after falling back to pages of one token.
            command.add("--mamba-radix-cache-strategy", "extra_buffer")
        if self._dispatches_tokens:
            self._add_all_to_all(command)
        if self.fleet.is_disaggregated:
            command.add("--disaggregation-mode", pool.role).add("--host", NODE_IP).add("--port", PORTS[pool.role])
        if self.nodes > 1:
            command.add("--nnodes", self.nodes).add("--node-rank", node_rank)
            command.add("--dist-init-addr", Unquoted(f"{HEAD_IP.text}:{_RENDEZVOUS_PORT}"))
        return command

    def _add_setting(self, command: Command, name: str, flag: Flag, value: Any) -> None:
        """SGLang counts the GPUs, the requests and the tokens of all data-parallel ranks together."""
        pool, dp = self.pool, self.parallelism.dp
        match name:
            case "tp" | "enable_expert_parallel":
                command.add(flag.name, pool.parallelism.stage_gpus)
            case "dp":
                # As simulated, a request goes to the emptiest rank, which has its own dense layers and output head.
                command.add(flag.name, dp).add("--load-balance-method", "total_requests").add("--enable-dp-lm-head")
                if pool.parallelism.tp == 1:
                    command.add("--moe-dense-tp-size", 1)
            case "max_num_seqs":
                command.add(flag.name, dp * value)
            case "scheduler":
                # As simulated, the lowest number goes first, no arrival preempts, and the least urgent is retracted.
                command.add(flag.name).add("--schedule-low-priority-values-first").add("--disable-priority-preemption")
                command.add("--retraction-policy", "priority")
            case "max_num_batched_tokens":
                if pool.spec.chunked_prefill:
                    command.add(flag.name, dp * value)
            case "enable_chunked_prefill":
                if not value:
                    command.add(flag.name, -1).add("--max-prefill-tokens", pool.spec.token_budget)
            case "enable_prefix_caching" if value and pool.role == "decode":
                command.add("--disaggregation-decode-enable-radix-cache")
            case "kv_offloading_size":
                # SGLang takes whole gigabytes for each GPU.
                size_gb = -(-parse_swap_space(value) // (pool.parallelism.gpus * 10**9))
                command.add("--enable-hierarchical-cache").add(flag.name, size_gb)
            case "draft_tokens":
                if drafter := self.drafter:
                    command.add("--speculative-algorithm", _ALGORITHMS[drafter.method])
                    if drafter.model:
                        command.add("--speculative-draft-model-path", drafter.model)
                    # The drafts are one chain. SGLang counts the token before them too.
                    command.add(flag.name, drafter.tokens).add("--speculative-eagle-topk", 1)
                    command.add("--speculative-num-draft-tokens", drafter.tokens + 1)
            case _:
                super()._add_setting(command, name, flag, value)

    def _add_all_to_all(self, command: Command) -> None:
        """Asks for kernels that send a token only to the GPUs of its experts, as priced, if any are known to fit."""
        pool = self.pool
        decode_tokens = -(-pool.spec.max_num_seqs * pool.spec.tokens_per_decode // pool.parallelism.tp)
        if self.model.quantization == "nvfp4":
            if self._has_one_sided_links:
                command.add("--moe-a2a-backend", "flashinfer_nvlink_one_sided")
                command.add("--moe-runner-backend", "flashinfer_cutlass")
        elif self._has_deepep and (pool.role == "prefill" or decode_tokens <= _MAX_DISPATCHED_TOKENS):
            command.add("--moe-a2a-backend", "deepep").add("--deepep-mode", _DEEPEP_MODES[pool.role])
            if pool.role != "prefill":
                command.add("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", decode_tokens + -decode_tokens % 4)

    def _own_defaults(self) -> dict[str, Any]:
        # Ranks share these two limits out, so each is then spelled out.
        shared = dict.fromkeys(("max_num_seqs", "max_num_batched_tokens")) if self.parallelism.dp > 1 else {}
        return {"enable_prefix_caching": self.role != "decode"} | shared

    def _kv_cache_dtype(self) -> str | None:
        # For these models, its default depends on the GPU and on how the checkpoint spells its format.
        if self._has_fp8_cache:
            return "fp8_e4m3"
        return "bf16" if self.model.has_sparse_attention else None
