"""The command that starts a replica with `trtllm-serve`. Most settings go in a file of options, which it writes."""

import json
import re
from typing import Any

from fleetfit.deploy.server import NODE_IP, PORTS, PROXY_PORT, Command, ServerLaunch
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware.model_loader import quantized_copy_id
from fleetfit.hardware.servers import USUAL_GRAPH_TOKENS
from fleetfit.scenario.declaration import Flag
from fleetfit.scenario.parsing import parse_swap_space
from fleetfit.scenario.settings import Server
from fleetfit.simulation.fleet import StockVllm

_DECODING_TYPES = {"eagle3": "Eagle3", "draft_model": "Draft_Target"}
_DTYPES = {"half": "float16", "float": "float32"}
_PROXY_SECTIONS = {"prefill": "context_servers", "decode": "generation_servers"}


class _Options(Command):
    """Here a name without dashes is a dotted key in the file of options."""

    def __init__(self, *words: object) -> None:
        super().__init__(*words)
        self.options: dict[str, Any] = {}

    def add(self, name: str, *values: object) -> "_Options":
        if name.startswith("-"):
            return super().add(name, *values)
        section, _, key = name.rpartition(".")
        (self.options.setdefault(section, {}) if section else self.options)[key] = values[0]
        return self


class TrtllmLaunch(ServerLaunch):
    title = "TensorRT-LLM"
    proxy = ("trtllm-serve", "disaggregated")
    proxy_policies = {"least-loaded": "load_balancing", "round-robin": "round_robin"}  # noqa: RUF012
    remote_code_flag = "--trust_remote_code"

    def commands(self) -> dict[str, str]:
        """One line starts every node of a replica, through Slurm, and only the first node reads the file."""
        role, path = self.role, f"fleetfit-{self.role}.yaml"
        node_gpus = self.parallelism.gpus // self.nodes
        spread = ["srun", "--nodes", self.nodes, "--ntasks-per-node", node_gpus, "--mpi", "pmix"]
        command = _Options(*[*spread, "trtllm-llmapi-launch"] * (self.nodes > 1), "trtllm-serve", self._model_id)
        self._with_settings(command)
        if self.nodes > 1:
            command.add("--gpus_per_node", node_gpus)
        if role != "prefill":
            # By default it has graphs for only some batch sizes up to 128, and runs the others without.
            command.add("cuda_graph_config.max_batch_size", min(self.pool.spec.max_num_seqs, USUAL_GRAPH_TOKENS))
            command.add("cuda_graph_config.enable_padding", True)
        if self.fleet.is_disaggregated:
            command.add("cache_transceiver_config.backend", "NIXL").add("--host", NODE_IP).add("--port", PORTS[role])
        # JSON is YAML too.
        write = Command("printf", "%s", json.dumps(command.options))
        return {role: f"{write} > {path} && {command.add('--extra_llm_api_options', path)}"}

    def proxy_command(self, replicas: dict[str, int]) -> str:
        config: dict[str, Any] = {"hostname": "%s", "port": PROXY_PORT}
        for pool in self.fleet.pools:
            role = pool.role
            config[_PROXY_SECTIONS[role]] = {
                "num_instances": replicas[role],
                "router": {"type": self.proxy_policies.get(pool.router, "load_balancing")},
                "urls": [f"{role}-{number + 1}:{PORTS[role]}" for number in range(replicas[role])],
            }
        path = "fleetfit-proxy.yaml"
        return f"{Command('printf', json.dumps(config), NODE_IP)} > {path} && {Command(*self.proxy, '-c', path)}"

    @staticmethod
    def _has_policies(server: Server, in_stock_vllm: StockVllm, /) -> bool:
        return server.scheduler == "fcfs" and in_stock_vllm == "yes"

    def check(self) -> None:
        super().check()
        spec = self.pool.spec
        if self.drafter and self.drafter.method == "eagle":
            raise InputError("TensorRT-LLM takes no EAGLE head before EAGLE-3. Name another --draft-model.")
        if spec.chunked_prefill and spec.token_budget < spec.block_size:
            raise DoesNotFitError(
                f"TensorRT-LLM prefills whole blocks. Use --max-num-batched-tokens {spec.block_size} or more."
            )
        if self.nodes > 1 and re.search(r"[\s*?\[]", self._model_id):
            raise InputError(
                "TensorRT-LLM's launcher splits a model's path at spaces and wildcards. Rename its folder."
            )

    @property
    def _model_id(self) -> str:
        """It does not quantise weights as it loads them."""
        is_converted = "--quantization" in self.model.serve_flags
        return quantized_copy_id(self.model, "fp8") if is_converted else self.model.serve_id

    def _add_setting(self, command: Command, name: str, flag: Flag, value: Any) -> None:
        match name:
            case "tp" | "enable_expert_parallel":
                command.add(flag.name, self.parallelism.stage_gpus)
            case "dp":
                command.add(flag.name, True)
            case "dtype":
                command.add(flag.name, _DTYPES.get(value, value))
            case "kv_offloading_size":
                command.add(flag.name, parse_swap_space(value) // self.parallelism.gpus)
            case "attention_dp_timeout_iters":
                if value:
                    command.add("attention_dp_config.enable_balance", True).add(flag.name, value)
                    # By default it would wait ten more steps once every rank has a prompt.
                    command.add("attention_dp_config.batching_wait_iters", 0)
            case "draft_tokens":
                if self.drafter:
                    tokens, method, model = self.drafter
                    command.add("speculative_config.decoding_type", _DECODING_TYPES.get(method, "MTP"))
                    # For MTP, this is the older name for the number of drafts, which every release takes.
                    command.add("speculative_config.num_nextn_predict_layers" if method == "mtp" else flag.name, tokens)
                    if model:
                        command.add("speculative_config.speculative_model", model)
            case _:
                command.add(flag.name, value if flag.means is None else value == flag.means)

    def _own_defaults(self) -> dict[str, Any]:
        # It would refuse every prompt over the token budget.
        return {"enable_chunked_prefill": False}
