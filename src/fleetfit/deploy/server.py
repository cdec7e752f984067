"""A line for the shell, in which only our own variables and patterns expand."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import EngineDefaults, Gpu, Model, memory_layout
from fleetfit.hardware.gpus import GPUS_PER_NODE
from fleetfit.hardware.model_loader import known_drafter
from fleetfit.scenario.keys import NAMED_SETTINGS, as_flags
from fleetfit.scenario.settings import Flag, NoFlag, Scenario, Server
from fleetfit.simulation.pools import PoolSetup, StockVllm, gpu_pool, in_stock_vllm
from fleetfit.simulation.profiles import with_measured_server
from fleetfit.simulation.resolve import FleetSetup, pool_server
from fleetfit.units import GIB


@dataclass(frozen=True)
class Unquoted:
    text: str


# The shell stops with the variable's name if it is not set.
NODE_IP = Unquoted("${NODE_IP?}")
HEAD_IP = Unquoted("${HEAD_IP?}")


class Command:
    def __init__(self, *words: object) -> None:
        self._variables: list[str] = []
        self._words = [_spelled(word) for word in words]

    def add(self, name: str, *values: object) -> "Command":
        """A flag and its values, or without dashes an environment variable."""
        if name.startswith("-"):
            self._words += [name, *map(_spelled, values)]
        else:
            self._variables.append(f"{name}={_spelled(values[0])}")
        return self

    def __str__(self) -> str:
        return " ".join([*self._variables, *self._words])


def _spelled(word: object) -> str:
    return word.text if isinstance(word, Unquoted) else shlex.quote(str(word))


MISSING_DRAFTER = "YOUR-DRAFT-MODEL"
# They differ, so that a replica of each pool can share a host.
PORTS = {"prefill": 8100, "decode": 8200}
QUEUE_LIMITS = ("max_num_queued_reqs", "max_num_queued_tokens")

# Adds a setting whose value a server takes in another form, given its declared flag and our value.
Translation = Callable[["Replica", Command, str, Any], object]


class Drafter(NamedTuple):
    tokens: int
    method: str
    # None if the model drafts with its own layers.
    model: str | None


@dataclass(frozen=True)
class Replica:
    """`scenario` is as the user and the search left it; `setup` has every default filled in."""

    scenario: Scenario
    setup: FleetSetup
    pool: PoolSetup
    model: Model
    gpu: Gpu

    @cached_property
    def engine(self) -> EngineDefaults:
        return self.pool.engine

    @property
    def is_disaggregated(self) -> bool:
        return len(self.setup.pools) > 1

    @property
    def nodes(self) -> int:
        """Each takes the same number of GPUs."""
        return next(nodes for nodes in count(-(-self.pool.tp // GPUS_PER_NODE)) if self.pool.tp % nodes == 0)

    @property
    def drafter(self) -> Drafter | None:
        """A prefill replica loads the decode pool's, since the drafter's KV is sent with the model's."""
        server = self.setup.pools[-1].server
        if not server.draft_tokens:
            return None
        method, name = server.draft_method, server.draft_model
        if name is None and method in (None, "mtp") and self.model.drafts_itself:
            return Drafter(server.draft_tokens, "mtp", None)
        named = next((kind for kind in ("eagle3", "eagle") if kind in (name or "eagle3").lower()), "draft_model")
        known = known_drafter(name)
        return Drafter(server.draft_tokens, method or named, known.serve_id if known else name or MISSING_DRAFTER)

    def declared(self, name: str) -> Flag | NoFlag:
        flags = NAMED_SETTINGS[name].server_flags
        assert flags is not None, f"{name} does not say what it is on the real servers"
        return flags.sglang if self.engine.is_sglang else flags.vllm

    def flag(self, name: str) -> Flag | None:
        """None if this release cannot be told the setting."""
        flag = self.declared(name)
        return flag if isinstance(flag, Flag) and self.engine.is_at_least(flag.since) else None

    def add_settings(self, command: Command, translations: Mapping[str, Translation]) -> None:
        for name, value in (self._hardware_settings() | self._server_settings() | self._queue_limits()).items():
            if (flag := self.flag(name)) is None:
                continue
            if name in translations:
                translations[name](self, command, flag.name, value)
            elif not isinstance(value, bool):
                command.add(flag.name, value)
            elif flag.means is None:
                command.add(flag.name if value else flag.name.replace("--", "--no-", 1))
            elif flag.means == value:
                command.add(flag.name)
        if self.model.remote_code:
            command.add("--trust-remote-code")

    def check_settings(self) -> None:
        """Refuses a simulated setting that this release cannot be told."""
        if self._hardware_settings().get("dtype") in ("half", "float16"):
            if self.model.quantization == "mxfp4":
                raise InputError("the kernels for mxfp4 weights take only bfloat16. Leave out --dtype.")
            if self.model.overflows_float16 and not self.engine.is_sglang:
                raise InputError(f"vLLM refuses {self.model.name} in float16, where it overflows. Use bfloat16.")
        self._check_kv_tokens()
        for name, value in self._changed_settings.items():
            flag = self.declared(name)
            if self.flag(name) or flag in (NoFlag.FACT, NoFlag.RESEARCH):
                continue
            given = " ".join(as_flags({name: value}))
            other = f"vllm-{flag.since} or later" if isinstance(flag, Flag) else "vllm"
            raise InputError(
                f"{self.engine.name} cannot be started with {given}. Leave that out, or give --engine {other}."
            )

    def require(self, release: str, what: str, remedy: str) -> None:
        if not self.engine.is_at_least(release):
            raise DoesNotFitError(
                f"{self.engine.name} cannot {what}. {remedy}, or give --engine vllm-{release} or later."
            )

    def _check_kv_tokens(self) -> None:
        """A size from a log may pass our estimate, but not all that the weights leave of the server's share."""
        deployment, server = self.pool.deployment, self.pool.server
        tokens = pool_server(self.scenario, self.pool.name).kv_tokens
        if tokens is None or deployment is None or self.setup.profile is not None:
            return
        # The share is an estimate too.
        left_bytes = memory_layout(deployment, server).allowed_bytes + GIB - deployment.weight_bytes_per_gpu
        if tokens * deployment.kv_bytes_per_token_per_gpu > left_bytes:
            raise DoesNotFitError(
                f"--kv-tokens {tokens} is more than this server can hold on {self.gpu.name} beside the weights. "
                "Leave it out, or add the --gpu-memory-utilization and --kv-cache-dtype of the server that logged it."
            )

    @cached_property
    def _changed_settings(self) -> dict[str, Any]:
        """Those that are not what the server does when it is told nothing."""
        engine, server = self.engine, self.pool.server
        seqs = engine.max_num_seqs(self.gpu)
        lowers_seqs = not engine.is_sglang and engine.is_at_least("0.10.2")
        own = Server(
            scheduler="fcfs",
            max_num_batched_tokens=engine.token_budget(self.gpu),
            max_num_seqs=min(seqs, self.pool.spec.token_budget) if lowers_seqs else seqs,
            max_model_len=None if self.model.stated_position_tokens else self.model.max_position_tokens,
            # vLLM works out the block size as we do. SGLang's depends on the kernel that it picks.
            block_size=engine.block_size if engine.is_sglang else server.block_size,
            gpu_memory_utilization=engine.default_utilization(),
            enable_chunked_prefill=True,
            enable_prefix_caching=not (engine.is_sglang and self.pool.name == "decode"),
            async_scheduling=engine.async_scheduling,
            scheduler_reserve_full_isl=engine.reserve_full_prompt,
            prefill_first=engine.prefill_first,
            reserved_output_tokens=engine.reserved_output_tokens,
        )
        values = asdict(replace(server, kv_tokens=None))
        if order_in_stock(server) == "no":
            del values["scheduler"]
        return {name: value for name, value in values.items() if value not in (None, getattr(own, name))}

    def _hardware_settings(self) -> dict[str, Any]:
        hardware, deployment = self.setup.scenario.hardware, self.pool.deployment
        converted = dict(zip(self.model.serve_flags[::2], self.model.serve_flags[1::2], strict=True))
        kv_cache_dtype = "" if hardware.kv_cache_dtype == "auto" else str(hardware.kv_cache_dtype)
        if self.engine.is_sglang and (self.model.fp8_kv_cache or self.model.has_sparse_attention):
            # What its own default is for these depends on the GPU and on how the checkpoint spells its format.
            kv_cache_dtype = "fp8" if kv_cache_dtype or self.model.fp8_kv_cache else "bf16"
        elif self.model.fp8_kv_cache and not self.engine.is_at_least("0.17"):
            # Older releases overlook the checkpoint's wish, in some of its spellings or in all.
            kv_cache_dtype = "fp8"
        values = {
            "quantization": converted.get("--quantization"),
            "dtype": converted.get("--dtype", hardware.dtype),
            "tp": self.pool.tp,
            "kv_cache_dtype": kv_cache_dtype,
            "enable_expert_parallel": deployment is not None and deployment.parallelism.ep,
        }
        return {name: value for name, value in values.items() if value}

    def _server_settings(self) -> dict[str, Any]:
        """What was chosen, even if it is the default, and what the simulation had to change."""
        given = chosen = pool_server(self.scenario, self.pool.name)
        if self.setup.profile is not None:
            chosen = with_measured_server(given, self.setup.profile, self.pool.unlike_profile)
        names = {name for name, value in asdict(chosen).items() if value is not None} | self._changed_settings.keys()
        # The servers change these defaults for such models and for speculation.
        if self.model.has_recurrent_state:
            names |= {"max_num_seqs", "enable_prefix_caching"}
        if self.model.has_sparse_attention:
            names.add("block_size")
        # One that grew to hold recurrent state grows again by itself.
        if not self.engine.takes_block_size(self.pool.spec.block_size):
            names.discard("block_size")
        if self.drafter:
            names |= {"max_num_seqs", "async_scheduling"}
        if not self._caps_kv_cache(given):
            names.discard("kv_tokens")
        if "scheduler" not in self._changed_settings:
            names.discard("scheduler")
        # The host cache lies behind the prefix cache, and is not simulated without it.
        if not self.pool.server.enable_prefix_caching:
            names.discard("kv_offloading_size")
        values = asdict(self.pool.server)
        # The search's own choice comes first.
        order = dict.fromkeys(["max_num_batched_tokens", *values])
        return {name: values[name] for name in order if name in names - {"draft_model", "draft_method"}}

    def _caps_kv_cache(self, given: Server) -> bool:
        """A size from a server's log is what it takes by itself. One below our estimate may not be."""
        if given.kv_tokens is None:
            return False
        pool, hardware = self.pool, self.setup.scenario.hardware
        server = replace(pool.server, kv_tokens=None)
        try:
            free = gpu_pool(
                pool.name,
                self.model,
                self.gpu,
                pool.tp,
                hardware,
                server,
                replicas=1,
                router="",
                longest_request_tokens=1,
            )
        except DoesNotFitError:
            return False
        return pool.spec.blocks < free.spec.blocks

    def _queue_limits(self) -> dict[str, Any]:
        """Two pools need them at one gateway: a decode replica would reject a request after its prefill."""
        limits = {name: getattr(self.scenario.admission, name) for name in QUEUE_LIMITS}
        return {name: value for name, value in limits.items() if value and not self.is_disaggregated}


def order_in_stock(server: Server) -> StockVllm:
    """Both servers have two orders of service: by arrival, and by each request's priority."""
    return in_stock_vllm(Server(scheduler=server.scheduler, preemption_mode="recompute"))
