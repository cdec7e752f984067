"""The command that starts a replica with `vllm serve`. Each release named here is the first that has the feature."""

from typing import Any

from fleetfit.deploy.server import HEAD_IP, NODE_IP, PORTS, Command, ServerLaunch, Unquoted, compact_json
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware.memory import drafter_size
from fleetfit.hardware.model_loader import known_drafter
from fleetfit.scenario.declaration import Flag
from fleetfit.scenario.parsing import parse_swap_space
from fleetfit.scenario.settings import Server
from fleetfit.simulation.fleet import StockVllm
from fleetfit.units import GIB

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# These lie well apart, since older releases add each GPU's rank to the port.
_SIDE_CHANNEL_PORTS = {"prefill": 5600, "decode": 5700}
_RAY_PORT = 6379
# Before this release, a replica spans nodes through Ray.
NNODES_SINCE = "0.11.1"
# These generations of GPU all pick FlashAttention for a plain model.
_FLASH_ATTENTION = {"ampere", "ada", "hopper"}
_NVIDIA = {*_FLASH_ATTENTION, "blackwell", "blackwell-rtx"}


class VllmLaunch(ServerLaunch):
    title = "vLLM"
    proxy = ("vllm-router", "--vllm-pd-disaggregation")

    def commands(self) -> dict[str, str]:
        role = self.role
        others = {f"{role}_node_{rank}": rank for rank in range(1, self.nodes)}
        if not self._spreads_one_engine or self.engine.is_at_least(NNODES_SINCE):
            return {role: str(self.on_node(0))} | {key: str(self.on_node(rank)) for key, rank in others.items()}
        join = Command("ray", "start", "--address", Unquoted(f"{HEAD_IP.text}:{_RAY_PORT}"))
        return {
            f"{role}_ray": str(Command("ray", "start", "--head", "--port", _RAY_PORT)),
            **dict.fromkeys(others, str(join)),
            role: str(self.serve().add("--distributed-executor-backend", "ray")),
        }

    @staticmethod
    def _has_policies(_server: Server, in_stock_vllm: StockVllm, /) -> bool:
        return in_stock_vllm != "no"

    def check(self) -> None:
        """Also refuses features that this release has, but not together."""
        model, server, drafter = self.model, self.pool.server, self.drafter
        if self._has_float16 and model.overflows_float16:
            raise InputError(f"vLLM refuses {model.name} in float16, where it overflows. Use bfloat16.")
        super().check()
        if self._spreads_one_engine and self.parallelism.dp > 1:
            self._require(NNODES_SINCE, "spread a data-parallel rank over several nodes", "Lower --tp")
        if server.async_scheduling and self._spreads_one_engine:
            self._require(NNODES_SINCE, "schedule asynchronously on several nodes", "Give --no-async-scheduling")
        if drafter and server.async_scheduling:
            since = "0.16" if drafter.method == "draft_model" else "0.11.1"
            self._require(since, "schedule asynchronously with this drafter", "Give --no-async-scheduling")
        if drafter and (since := {"draft_model": "0.15", "mtp": "0.11"}.get(drafter.method, "")):
            self._require(since, f"speculate by {drafter.method}", "Name an EAGLE head with --draft-model")
        whole = known_drafter(drafter.model) if drafter and drafter.method == "draft_model" else None
        if whole and whole.vocab_size != model.vocab_size:
            raise InputError(
                f"{whole.name} cannot draft for {model.name}: their vocabularies differ in size. "
                "Name a --draft-model with the same vocabulary, or an EAGLE head."
            )
        caches_state = model.has_recurrent_state and server.enable_prefix_caching
        if caches_state and drafter:
            self._require("0.17", "speculate with cached recurrent state", "Give --no-enable-prefix-caching")
        if caches_state and server.async_scheduling and self.engine.is_at_least("0.16"):
            self._require("0.17", "schedule asynchronously with cached recurrent state", "Give --no-async-scheduling")
        if self.model.is_hybrid and self._offloads:
            self._require("0.21", f"offload the KV of {model.name}", "Leave out --kv-offloading-size")
        if self.role == "decode":
            self._check_transfer()

    def _check_transfer(self) -> None:
        model = self.model
        prefill_tp, decode_tp = self.fleet.prefill_pool.parallelism.tp, self.fleet.decode_pool.parallelism.tp
        if prefill_tp != decode_tp:
            since = "0.14" if prefill_tp > decode_tp else "0.9.2"
            self._require(since, f"send KV from tp {prefill_tp} to tp {decode_tp}", "Give both pools one --tp")
        if self.model.is_hybrid:
            since = "0.22" if model.has_recurrent_state else "0.18"
            self._require(since, f"disaggregate {model.name} with the simulated KV cache", "Give --layout colocated")
        if self._kernels_differ and (model.has_mla or model.has_windows or self._generations - _NVIDIA):
            raise DoesNotFitError(
                f"vLLM sends KV only between like attention kernels, which these GPUs lack for {model.name}. "
                "Give both pools GPUs of one generation."
            )
        if self.parallelism.pp > 1:
            raise DoesNotFitError("vLLM does not send KV to pipeline stages. Give --decode-pp 1.")
        if self.fleet.prefill_pool.parallelism.pp > 1:
            if model.is_hybrid:
                raise DoesNotFitError(f"vLLM may not send the KV of {model.name} from stages. Give --prefill-pp 1.")
            self._require("0.36", "send KV from pipeline stages", "Give --prefill-pp 1")

    def _require(self, release: str, what: str, remedy: str) -> None:
        if not self.engine.is_at_least(release):
            later = f"--engine vllm-{release} or later"
            raise DoesNotFitError(f"{self.engine.name} cannot {what}. {remedy}, or give {later}.")

    def serve(self) -> Command:
        """Returns what all nodes of a replica have in common."""
        command = self._with_settings(Command("vllm", "serve", self.model.serve_id))
        if self.gpu.is_amd and not self.engine.is_at_least("0.9.2"):
            # It would start the V0 engine, which has another scheduler.
            command.add("VLLM_USE_V1", 1)
        if backend := self._all_to_all_backend:
            command.add("--all2all-backend" if self.engine.is_at_least("0.11.1") else "VLLM_ALL2ALL_BACKEND", backend)
        has_connector = self.fleet.is_disaggregated or self._offloads
        if has_connector and self.model.is_hybrid and not self.engine.is_at_least("0.22"):
            # A connector would otherwise give every layer the whole length.
            command.add("--no-disable-hybrid-kv-cache-manager")
        if self.fleet.is_disaggregated:
            self._add_transfer(command)
        return command

    def on_node(self, rank: int | Unquoted) -> Command:
        """The first node's server balances requests over the data-parallel ranks of all."""
        command = self.serve()
        if self.nodes == 1:
            return command
        if self._spreads_one_engine:
            command.add("--nnodes", self.nodes).add("--node-rank", rank).add("--master-addr", HEAD_IP)
        else:
            local_ranks = self.parallelism.dp // self.nodes
            command.add("--data-parallel-size-local", local_ranks).add("--data-parallel-address", HEAD_IP)
            if rank:
                first = rank * local_ranks if isinstance(rank, int) else Unquoted(f"$(({rank.text} * {local_ranks}))")
                command.add("--data-parallel-start-rank", first)
        return command.add("--headless") if rank else command

    def _add_transfer(self, command: Command) -> None:
        connector: dict[str, Any] = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[self.role]}
        if self._offloads:
            # --kv-offloading-size would put its connector in the place of NIXL's.
            size = {"cpu_bytes_to_use": self._offloaded_bytes}
            connector = _two_way("MultiConnector", {"connectors": [connector, _two_way("OffloadingConnector", size)]})
        command.add("--port", PORTS[self.role]).add("--kv-transfer-config", compact_json(connector))
        command.add("VLLM_NIXL_SIDE_CHANNEL_HOST", NODE_IP)
        command.add("VLLM_NIXL_SIDE_CHANNEL_PORT", _SIDE_CHANNEL_PORTS[self.role])
        if self.model.has_recurrent_state:
            command.add("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
        if self._kernels_differ:
            has_flag = self.engine.is_at_least("0.13")
            command.add("--attention-backend" if has_flag else "VLLM_ATTENTION_BACKEND", "FLASHINFER")

    def _add_setting(self, command: Command, name: str, flag: Flag, value: Any) -> None:
        match name:
            case "scheduler":
                command.add(flag.name, "priority")
            # vLLM keeps one block to itself.
            case "kv_tokens" if not self.engine.is_at_least("0.10.2"):
                command.add("--num-gpu-blocks-override", self.pool.spec.blocks + 1)
            case "kv_tokens":
                size = drafter_size(self.model, self.pool.server, self.hardware.kv_cache_dtype, self.parallelism)
                token_bytes = self.deployment.kv_bytes_per_token_per_gpu + size.kv_bytes_per_token
                command.add(flag.name, (self.pool.spec.blocks + 1) * self.pool.spec.block_size * token_bytes)
            case "kv_offloading_size":
                # In a disaggregated fleet, the size is part of the connector's config.
                if not self.fleet.is_disaggregated:
                    command.add(flag.name, f"{self._offloaded_bytes / GIB:g}")
            case "draft_tokens":
                if drafter := self.drafter:
                    model = {"model": drafter.model} if drafter.model else {}
                    config = {"method": drafter.method, **model, "num_speculative_tokens": drafter.tokens}
                    command.add(flag.name, compact_json(config))
            case _:
                super()._add_setting(command, name, flag, value)

    def _own_defaults(self) -> dict[str, Any]:
        # vLLM works out the block size as we do.
        defaults = {"block_size": self.pool.server.block_size}
        if self.engine.is_at_least("0.10.2"):
            defaults["max_num_seqs"] = min(self.engine.max_num_seqs(self.gpu), self.pool.spec.token_budget)
        return defaults

    def _kv_cache_dtype(self) -> str | None:
        # Older releases overlook a checkpoint's wish for an FP8 cache, in some of its spellings or in all.
        is_overlooked = self.model.fp8_kv_cache and not self.engine.is_at_least("0.17")
        # The first releases with compressed attention must be told the only format that it has.
        is_needed = is_overlooked or self.model.has_compressed_attention
        return "fp8" if self.hardware.kv_cache_dtype == "fp8" or is_needed else None

    @property
    def _group_gpus(self) -> int:
        """Each data-parallel rank is an engine of its own, with all of its stages."""
        return self.parallelism.gpus // self.parallelism.dp

    @property
    def _spreads_one_engine(self) -> bool:
        return self._group_gpus > self.parallelism.gpus // self.nodes

    @property
    def _all_to_all_backend(self) -> str | None:
        """The kernels that send each token only to the GPUs of its experts, as was priced, if any are known to fit."""
        engine, stored = self.engine, self.model.format_of("experts")
        if not self._dispatches_tokens:
            return None
        if self.gpu.is_amd:
            return "mori" if engine.is_at_least("0.34") else None
        is_per_tensor = stored is not None and stored.name == "fp8" and stored.block_size == 1
        if self._has_one_sided_links and engine.is_at_least("0.18") and not is_per_tensor:
            return "flashinfer_nvlink_one_sided"
        if not (self._has_deepep and engine.is_at_least("0.9.2")):
            return None
        if engine.is_at_least("0.24"):
            return "deepep_v2"
        if self.role == "prefill":
            return "deepep_high_throughput"
        # That one has no CUDA graphs. From 0.20, this one has buffers for a whole step, and so takes only small ones.
        return None if engine.is_at_least("0.20") else "deepep_low_latency"

    @property
    def _offloaded_bytes(self) -> int:
        """Each data-parallel rank takes this much of the host's memory."""
        return parse_swap_space(str(self.pool.server.kv_offloading_size)) // self.parallelism.dp

    @property
    def _offloads(self) -> bool:
        return bool(self.pool.server.kv_offloading_size and self.pool.server.enable_prefix_caching)

    @property
    def _generations(self) -> set[str]:
        return {pool.gpu.generation for pool in self.fleet.pools if pool.gpu} - {"other"}

    @property
    def _kernels_differ(self) -> bool:
        """Whether the two pools may pick different attention backends, which NIXL's handshake refuses."""
        model, generations = self.model, self._generations
        is_plain = not (model.has_mla or model.has_windows or self._has_fp8_cache)
        return len(generations) > 1 and not (is_plain and generations <= _FLASH_ATTENTION)


def _two_way(connector: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": config}
