"""What the launch commands of all servers have in common: which settings have to be spelled out, and how.

Each setting's flag is declared with the setting, in scenario/settings.py. A subclass of `ServerLaunch` adds what is
particular to one server.
"""

import json
import math
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from msgspec.structs import asdict, replace

from fleetfit.engine import Role
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import Deployment, Gpu, Model, memory_layout
from fleetfit.hardware.model_loader import known_drafter
from fleetfit.scenario.declaration import Flag, NoFlag
from fleetfit.scenario.keys import NAMED_SETTINGS, as_flags, for_pool
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import Admission, Scenario, Server
from fleetfit.simulation.fleet import Fleet, Pool, StockVllm, scheduler_in_stock
from fleetfit.simulation.profiles import with_measured_server
from fleetfit.units import GIB

MISSING_DRAFTER = "YOUR-DRAFT-MODEL"
# The ports differ, so that a replica of each pool can share a host.
PORTS = {"prefill": 8100, "decode": 8200}
PROXY_PORT = 8000
# These are the settings of admission that a server can enforce by itself.
QUEUE_LIMITS = tuple(name for name, setting in Admission.declared.items() if setting.no_flag is None)


@dataclass(frozen=True)
class Unquoted:
    """A word of our own, in which the shell may expand variables and patterns."""

    text: str


# If one of these variables is not set, the shell stops and names it.
NODE_IP = Unquoted("${NODE_IP?}")
HEAD_IP = Unquoted("${HEAD_IP?}")
NODE_RANK = Unquoted("${NODE_RANK?}")


class Command:
    """A line for the shell. Every word but an `Unquoted` one is quoted, so that a user's text stays text."""

    def __init__(self, *words: object) -> None:
        self.words = list(words)
        self.flags: dict[str, tuple[object, ...]] = {}
        self.variables: dict[str, object] = {}

    def add(self, name: str, *values: object) -> Self:
        """Sets a flag and its values, or without dashes an environment variable."""
        if name.startswith("-"):
            self.flags[name] = values
        else:
            self.variables[name] = values[0]
        return self

    @property
    def arguments(self) -> list[object]:
        """The program and all that follows it."""
        return [*self.words, *(word for name, values in self.flags.items() for word in (name, *values))]

    def __str__(self) -> str:
        variables = [f"{name}={self._quoted(value)}" for name, value in self.variables.items()]
        return " ".join([*variables, *map(self._quoted, self.arguments)])

    @staticmethod
    def _quoted(word: object) -> str:
        return word.text if isinstance(word, Unquoted) else shlex.quote(str(word))


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class Drafter(NamedTuple):
    tokens: int
    method: str
    # This is None if the model drafts with its own layers.
    model: str | None


class ServerLaunch(ABC):
    """How one replica of a pool is started, so that it behaves as it was simulated."""

    # This is the server's name in messages.
    title: ClassVar[str]
    # These words start the server's own proxy for a disaggregated fleet.
    proxy: ClassVar[tuple[str, ...]]
    # It has these of our routers. With no imbalance allowed, cache_aware is least-loaded, and the cache breaks ties.
    proxy_policies: ClassVar[dict[str, str]] = {
        "least-loaded": "cache_aware",
        "round-robin": "round_robin",
        "random": "random",
        "power-of-two": "power_of_two",
    }
    remote_code_flag: ClassVar[str] = "--trust-remote-code"

    def __init__(self, scenario: Scenario, fleet: Fleet, pool: Pool, model: Model, gpu: Gpu) -> None:
        """`scenario` is as the user and the search left it, while `fleet` has every default filled in."""
        self.fleet, self.pool, self.model, self.gpu, self.engine = fleet, pool, model, gpu, pool.engine
        self.hardware = for_pool(fleet.scenario, pool.role).hardware
        self.role, self.parallelism, self._given = pool.role, pool.parallelism, for_pool(scenario, pool.role)
        self._has_fp8_cache = self.hardware.kv_cache_dtype == "fp8" or model.fp8_kv_cache
        # FlashInfer's all-to-all runs within one NVLink domain of Blackwell GPUs.
        self._has_one_sided_links = gpu.is_blackwell and gpu.nvlink and pool.parallelism.gpus <= gpu.domain_gpus
        self._has_deepep = gpu.nvlink and gpu.generation in ("hopper", "blackwell")

    @abstractmethod
    def commands(self) -> dict[str, str]:
        """Returns the replica's command under the pool's role, and those of any further nodes, in the order to run."""

    @staticmethod
    @abstractmethod
    def _has_policies(server: Server, in_stock_vllm: StockVllm, /) -> bool:
        """Whether the unmodified server can schedule and preempt in this way, given whether vLLM can."""

    @classmethod
    def is_stock(cls, server: Server, role: Role, in_stock_vllm: StockVllm) -> bool:
        """Whether the unmodified server can serve a pool of this role as it was simulated."""
        return cls._has_policies(server, in_stock_vllm) and not (server.separate_first_token and role != "decode")

    def _own_defaults(self) -> dict[str, Any]:
        """Returns the defaults that this server works out in its own way, by the names of our settings."""
        return {}

    def _kv_cache_dtype(self) -> str | None:
        """Returns the format of the KV cache in the server's own spelling, or None if it need not be told."""
        return "fp8" if self._has_fp8_cache else None

    def check(self) -> None:
        """Refuses a simulated setting that this release cannot be told."""
        if self._has_float16 and self.model.quantization == "mxfp4":
            raise InputError("the kernels for mxfp4 weights take only bfloat16. Leave out --dtype.")
        self._check_kv_tokens()
        # A replica is simulated and paid for on the fewest nodes that hold it.
        if self.nodes > (fewest := math.ceil(self.parallelism.gpus / self.gpu.node_gpus)):
            raise DoesNotFitError(
                f"a replica of {self.parallelism} does not divide evenly among {fewest} nodes of {self.gpu.node_gpus} "
                "GPUs. Choose --tp, --dp and --pp so that it fills whole nodes."
            )
        for name, value in self._changed_settings.items():
            flag = NAMED_SETTINGS[name].flag_on(self.engine.kind)
            if self._flag(name) is None and flag not in (NoFlag.FACT, NoFlag.RESEARCH):
                given = " ".join(as_flags({name: value}))
                other = f"vllm-{flag.since} or later" if isinstance(flag, Flag) else "vllm"
                raise InputError(
                    f"{self.engine.name} cannot be started with {given}. Leave that out, or give --engine {other}."
                )

    def proxy_command(self, replicas: dict[str, int]) -> str:
        """Returns the command for the router that takes each request through a prefill and then a decode replica."""
        urls = []
        for role, port in PORTS.items():
            numbers = "1" if replicas[role] == 1 else f"{{1..{replicas[role]}}}"
            urls.append(Unquoted(f"--{role}=http://{role}-{numbers}:{port}"))
        command = Command(*self.proxy, *urls).add("--host", NODE_IP)
        return str(self.with_routing(command, [pool.router for pool in self.fleet.pools]))

    def with_routing(self, command: Command, routers: list[str]) -> Command:
        """Gives the proxy its port, and the policy that is nearest to the router of each pool."""
        prefill, decode = (self.proxy_policies.get(router, "cache_aware") for router in (routers[0], routers[-1]))
        command.add("--port", PROXY_PORT).add("--policy", prefill)
        if decode != prefill:
            command.add("--decode-policy", decode)
        if "cache_aware" in (prefill, decode) and not any(router in CACHE_FOLLOWING_ROUTERS for router in routers):
            command.add("--balance-abs-threshold", 0).add("--balance-rel-threshold", 1.0001)
        return command

    @cached_property
    def nodes(self) -> int:
        """The nodes that a replica spans. Each holds as many of its GPUs, and whole groups or an equal part of one."""
        gpus, group = self.parallelism.gpus, self._group_gpus
        shares = (share for share in range(self.gpu.node_gpus, 0, -1) if gpus % share == 0)
        return gpus // next(share for share in shares if share % group == 0 or group % share == 0)

    @property
    def _group_gpus(self) -> int:
        """The GPUs that the server keeps side by side, which are by default those of a pipeline stage."""
        return self.parallelism.stage_gpus

    @property
    def _dispatches_tokens(self) -> bool:
        """Whether ranks send tokens to whole experts, which takes kernels for all-to-all in these experts' format."""
        stored = self.model.format_of("experts")
        return self.parallelism.dp > 1 and self.parallelism.ep and (stored is None or stored.name in ("fp8", "nvfp4"))

    @cached_property
    def drafter(self) -> Drafter | None:
        """A prefill replica loads the decode pool's drafter too, since the drafter's KV is sent with the model's."""
        server = self.fleet.decode_pool.server
        if not server.draft_tokens:
            return None
        method, name = server.draft_method, server.draft_model
        if name is None and method in (None, "mtp") and self.model.drafts_itself:
            return Drafter(server.draft_tokens, "mtp", None)
        named = next((kind for kind in ("eagle3", "eagle") if kind in (name or "eagle3").lower()), "draft_model")
        known = known_drafter(name)
        return Drafter(server.draft_tokens, method or named, known.serve_id if known else name or MISSING_DRAFTER)

    @cached_property
    def deployment(self) -> Deployment:
        """The replica as it is started. Under a profile, the pool's own deployment may be the measured one."""
        return Deployment(
            model=self.model,
            gpu=self.gpu,
            parallelism=self.parallelism,
            engine=self.engine,
            kv_cache_dtype=self.hardware.kv_cache_dtype,
            role=self.role,
        )

    def _with_settings(self, command: Command) -> Command:
        """Adds every setting that has to be spelled out, and that this release has a flag for."""
        settings = self._hardware_settings() | self._server_settings()
        if not self.fleet.is_disaggregated:
            # Two pools need these at one gateway, or a decode replica would reject a request after its prefill.
            settings |= {name: limit for name in QUEUE_LIMITS if (limit := getattr(self._given.admission, name))}
        for name, value in settings.items():
            if flag := self._flag(name):
                self._add_setting(command, name, flag, value)
        return command.add(self.remote_code_flag) if self.model.remote_code else command

    def _add_setting(self, command: Command, name: str, flag: Flag, value: Any) -> None:
        """Adds one setting. A subclass overrides this for those that its server takes in another form."""
        if not isinstance(value, bool):
            command.add(flag.name, value)
        elif flag.means is None:
            command.add(flag.name if value else flag.name.replace("--", "--no-", 1))
        elif flag.means == value:
            command.add(flag.name)

    def _flag(self, name: str) -> Flag | None:
        """Returns None if this release cannot be told the setting."""
        flag = NAMED_SETTINGS[name].flag_on(self.engine.kind)
        return flag if isinstance(flag, Flag) and self.engine.is_at_least(flag.since) else None

    def _hardware_settings(self) -> dict[str, Any]:
        # The model knows which flags, if any, convert its checkpoint to the simulated format.
        converted = dict(zip(self.model.serve_flags[::2], self.model.serve_flags[1::2], strict=True))
        values = {
            "model": None,  # It is at the start of the command.
            "quantization": converted.get("--quantization"),
            "dtype": converted.get("--dtype", self.hardware.dtype),
            "tp": self.parallelism.tp,
            "dp": self.parallelism.dp > 1 and self.parallelism.dp,
            "pp": self.parallelism.pp > 1 and self.parallelism.pp,
            "kv_cache_dtype": self._kv_cache_dtype(),
            "enable_expert_parallel": self.parallelism.ep,
        }
        values |= {name: value for name, value in asdict(self.hardware).items() if name not in values}
        return {name: value for name, value in values.items() if value}

    @property
    def _has_float16(self) -> bool:
        return self._hardware_settings().get("dtype") in ("half", "float16")

    def _server_settings(self) -> dict[str, Any]:
        """Returns what was chosen, even if it is the default, and what the simulation had to change."""
        server, chosen = self.pool.server, self._given.server
        if self.fleet.profile is not None:
            chosen = with_measured_server(chosen, self.fleet.profile, self.pool.unlike_profile)
        names = {name for name, value in asdict(chosen).items() if value is not None} | self._changed_settings.keys()
        # The servers change these defaults for such models and for speculation.
        if self.model.has_recurrent_state:
            names |= {"max_num_seqs", "enable_prefix_caching"}
        if self.model.has_sparse_attention or self.model.block_tokens > 1:
            names.add("block_size")
        if self.model.has_compressed_attention:
            names.add("max_num_seqs")
        if self.drafter:
            names |= {"max_num_seqs", "async_scheduling"}
        # These two are given with the number of drafts.
        names -= {"draft_model", "draft_method"}
        # A block that grew to hold recurrent state grows again by itself.
        if not self.engine.takes_block_size(self.pool.spec.block_size):
            names.discard("block_size")
        if not self._caps_kv_cache():
            names.discard("kv_tokens")
        if "scheduler" not in self._changed_settings:
            names.discard("scheduler")
        # The host cache lies behind the prefix cache, and is not simulated without it.
        if not server.enable_prefix_caching:
            names.discard("kv_offloading_size")
        # The search's own choice comes first.
        order = ["max_num_batched_tokens", *Server.declared]
        return {name: getattr(server, name) for name in order if name in names}

    @cached_property
    def _changed_settings(self) -> dict[str, Any]:
        """The simulated server settings that are not what the server does when it is told nothing."""
        engine, model = self.engine, self.model
        defaults = {
            "scheduler": "fcfs",
            "max_num_batched_tokens": engine.token_budget(self.gpu),
            "max_model_len": None if model.stated_position_tokens else model.max_position_tokens,
            "gpu_memory_utilization": engine.default_utilization(),
            "max_num_seqs": engine.max_num_seqs(self.gpu),
            # The real default may depend on the kernel that the server picks, so any other size is spelled out.
            "block_size": engine.block_size,
            "enable_chunked_prefill": True,
            "enable_prefix_caching": True,
            "async_scheduling": engine.async_scheduling,
            "scheduler_reserve_full_isl": engine.reserve_full_prompt,
            "prefill_first": engine.prefill_first,
            "reserved_output_tokens": engine.reserved_output_tokens,
        } | self._own_defaults()
        values = asdict(replace(self.pool.server, kv_tokens=None))
        if scheduler_in_stock(self.pool.server.scheduler) == "no":
            del values["scheduler"]
        return {name: value for name, value in values.items() if value not in (None, defaults.get(name))}

    def _caps_kv_cache(self) -> bool:
        """A size from a server's log is what it takes by itself. One below our estimate may not be."""
        if self._given.server.kv_tokens is None:
            return False
        estimate = memory_layout(self.deployment, replace(self.pool.server, kv_tokens=None))
        return self.pool.spec.blocks < estimate.kv_tokens // estimate.block_size

    def _check_kv_tokens(self) -> None:
        """A size from a log may pass our estimate, but not all that the weights leave of the server's share."""
        tokens = self._given.server.kv_tokens
        if tokens is None or self.fleet.profile is not None:
            return
        deployment = self.deployment
        # The share is an estimate too, so a little more is allowed.
        left_bytes = memory_layout(deployment, self.pool.server).allowed_bytes + GIB - deployment.weight_bytes_per_gpu
        if tokens * deployment.kv_bytes_per_token_per_gpu > left_bytes:
            raise DoesNotFitError(
                f"--kv-tokens {tokens} is more than this server can hold on {self.gpu.name} beside the weights. "
                "Leave it out, or add the --gpu-memory-utilization and --kv-cache-dtype of the server that logged it."
            )
