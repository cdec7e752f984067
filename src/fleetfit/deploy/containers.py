"""A fleet as containers: their images, commands and folders, and what no container can give.

Docker Compose runs them as they are, on one machine. kubernetes.py puts them in pods.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fleetfit.deploy import check_launchable, pool_launches
from fleetfit.deploy.server import NODE_IP, NODE_RANK, PROXY_PORT, Command, Unquoted
from fleetfit.deploy.sglang import SglangLaunch
from fleetfit.deploy.vllm import NNODES_SINCE, VllmLaunch
from fleetfit.errors import InputError
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS, parse_swap_space
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import Fleet, in_stock_vllm
from fleetfit.units import GIB

Document = dict[str, Any]

# Every server and router listens here, as each container has its own address.
PORT = PROXY_PORT
CACHE_FOLDER = "/cache"
# A server has this long to download and load its weights, and then to finish its requests when it is stopped.
START_S, DRAIN_S = 7_200, 300
SGLANG_RELEASE = "1.0.1"
# The servers' own routers have a power-of-two too, but it does not always go by the requests in flight.
_PROXY_ROUTERS = ("least-loaded", "round-robin", "random")
# The names of Kubernetes' objects are made from the fleet's, and some may have only 45 characters.
_NAME_CHARACTERS = 24
_SHARED_GIB = 16
_HEALTH = f"import urllib.request; urllib.request.urlopen('http://127.0.0.1:{PORT}/health')"
_FIND_ADDRESS = "read -r NODE_IP _ < <(hostname -i)"


class Manifest(NamedTuple):
    """One file. Its comments are sentences on how to use it."""

    comments: list[str]
    documents: list[Document]


class PoolContainers:
    """The containers of one pool. Each node of a replica runs one."""

    def __init__(self, launch: VllmLaunch | SglangLaunch, fleet_name: str) -> None:
        self.launch, self.pool, self.gpu, self.engine = launch, launch.pool, launch.gpu, launch.engine
        self.part = "server" if self.pool.role == "colocated" else str(self.pool.role)
        self.name = f"{fleet_name}-{self.part}"
        self.nodes, self.node_gpus = launch.nodes, self.pool.parallelism.gpus // launch.nodes
        rules = self.pool.spec.scaling
        self.schedule, self.tracking = (rules.schedule, rules.tracking) if rules else ((), None)
        self.most_replicas = rules.max_replicas if rules else self.pool.spec.replicas
        # A schedule starts at its largest size, as it may be applied at any time of day.
        self.replicas = self.most_replicas if self.schedule else self.pool.spec.replicas
        offloaded = self.pool.server.kv_offloading_size if self.pool.server.enable_prefix_caching else None
        self.host_cache_gib = -(-parse_swap_space(offloaded) // (self.nodes * GIB)) if offloaded else 0
        self.shared_gib = _SHARED_GIB + self.host_cache_gib
        self.picks_ranks = self.pool.parallelism.dp > 1 and self.pool.router in CACHE_FOLLOWING_ROUTERS
        # The simulated router is None if it had no choice to make.
        self.router = self.pool.router if self.most_replicas > 1 or self.picks_ranks else None
        # In a rack, NVLink joins the nodes of a replica.
        self.spans_rack = self.nodes > 1 and self.gpu.rack_gpus is not None
        self.release = SGLANG_RELEASE if self.engine.is_sglang else ".".join(map(str, self.engine.release))

    @property
    def image(self) -> str:
        if not self.engine.is_sglang:
            return f"vllm/vllm-openai{'-rocm' * self.gpu.is_amd}:v{self.release}"
        family = "mi30x" if self.gpu.generation == "cdna3" else "mi35x"
        return f"lmsysorg/sglang:v{self.release}" + f"-YOUR-ROCM-RELEASE-{family}" * self.gpu.is_amd

    def command(self, *, is_leader: bool = True) -> Command:
        """Returns the printed command, fitted to a container. That of the other nodes needs NODE_RANK."""
        command = self.launch.on_node(0 if is_leader else NODE_RANK).add("--port", PORT).add("HF_HOME", CACHE_FOLDER)
        if self.engine.is_sglang:
            return command.add("--host", "0.0.0.0").add("--enable-metrics")
        if self.engine.is_at_least("0.18"):
            # It would abort its requests as soon as it is told to stop.
            command.add("--shutdown-timeout", DRAIN_S)
        return command.add("VLLM_ENGINE_READY_TIMEOUT_S", START_S)


class FleetContainers:
    """Raises InputError, as the platforms do, to say why the simulated fleet cannot be written."""

    def __init__(self, scenario: Scenario, fleet: Fleet) -> None:
        check_launchable(scenario, fleet)
        launches = [each for each in pool_launches(scenario, fleet) if isinstance(each, VllmLaunch | SglangLaunch)]
        if not launches:
            raise InputError("manifests start vLLM or SGLang. Give one as --engine, and no --step-time.")
        self.fleet, self.scenario, self.is_disaggregated = fleet, fleet.scenario, fleet.is_disaggregated
        model = launches[0].model
        self.name = label(model.name)
        # The host's folders of weights, by their place in a container.
        self.folders: dict[str, str] = {}
        self.model_id = self._mounted(model.serve_id, "/models/model")
        drafter = launches[0].drafter
        self._draft_id = drafter and drafter.model and self._mounted(drafter.model, "/models/draft")
        for launch in launches:
            launch.model = replace(model, serve_id=self.model_id)
            launch.drafter = drafter and drafter._replace(model=self._draft_id)
        self.pools = [PoolContainers(launch, self.name) for launch in launches]
        self.engine, self.remote_code = launches[0].engine, model.remote_code
        for pool in self.pools:
            self._check(pool)

    def routers(self, offered: Collection[str], lacking: str) -> list[str]:
        """Returns each pool's router, which must be one of those that the platform named `lacking` offers."""
        routers = [pool.router or "least-loaded" for pool in self.pools]
        if missing := [router for router in routers if router not in offered]:
            choice = ", ".join(offered)
            raise InputError(f"{lacking} does not route as {missing[0]} does. Its --router can be {choice}.")
        return routers

    @property
    def proxy_image(self) -> str:
        """To find the least loaded, vLLM's 0.1.17 has every replica tokenise each prompt. 0.1.16 does not.

        But that one sends all of a disaggregated fleet's streams to one decode replica.
        """
        if self.engine.is_sglang:
            return "lmsysorg/sgl-model-gateway:v0.3.2"
        return f"vllm/vllm-router:v0.1.{17 if self.is_disaggregated else 16}"

    def proxy(self, *servers: object) -> Command | None:
        """Returns the server's own router, given the words that find the replicas. A lone replica needs none."""
        launch = self.pools[0].launch
        self.routers(_PROXY_ROUTERS, f"{launch.title}'s router")
        routers = [each.router or "round-robin" for each in self.pools]
        if not (self.is_disaggregated or self.pools[0].router):
            return None
        command = Command(*(launch.proxy if self.is_disaggregated else launch.proxy[:-1]), *servers)
        # Only clients retry in the simulation.
        return launch.with_routing(command.add("--host", "0.0.0.0"), routers).add("--disable-retries")

    def require_plain_names(self, reader: str) -> None:
        """For a program that takes a model's name apart, or hands it to a shell."""
        if not re.fullmatch(r"[\w./-]+", self.model_id + (self._draft_id or ""), re.ASCII):
            raise InputError(f"{reader} may misread this model's name. Use letters, digits, '.', '_', '/' and '-'.")

    def comments(self) -> Iterator[str]:
        yield f"Clients name the model {json.dumps(self.model_id)}. No request is authenticated."
        if self.folders:
            folders = " and ".join(map(json.dumps, self.folders.values()))
            yield f"Every machine needs {folders}, with no links that lead out of it."
        if self.remote_code:
            yield "The servers run code from the model's repository: check that you trust it."

    def _mounted(self, checkpoint: str, place: str) -> str:
        # The os.path functions do not raise on an impossible path, where those of Path do.
        if not os.path.isdir(path := os.path.expanduser(checkpoint)):  # noqa: PTH111, PTH112
            return checkpoint
        self.folders[place] = str(Path(path).resolve())
        return place

    def _check(self, each: PoolContainers) -> None:
        launch, server = each.launch, each.pool.server
        if not launch.is_stock(server, launch.role, in_stock_vllm(server)):
            raise InputError(f"stock {launch.title} has no such scheduler or swapping. Plan with its own.")
        if each.engine.is_sglang:
            return
        if each.gpu.is_amd and not each.engine.is_at_least("0.14"):
            raise InputError("vLLM's images for AMD begin at 0.14. Give a later --engine.")
        if (each.nodes > 1 or self.is_disaggregated) and not each.engine.is_at_least(NNODES_SINCE):
            raise InputError(f"containers join each other from vLLM {NNODES_SINCE}. Give a later --engine.")


def invocation(command: Command, *preparation: str) -> tuple[list[str], dict[str, str]]:
    """Returns a container's words and environment. If they need variables, Bash runs `preparation` and reads them.

    Kubernetes and Compose both expand what follows a dollar sign, unless it is doubled.
    """
    script = Command("exec", *command.arguments)
    script.variables = {name: value for name, value in command.variables.items() if isinstance(value, Unquoted)}
    needs_shell = script.variables or any(isinstance(word, Unquoted) for word in script.words)
    words = ["bash", "-c", "; ".join([*preparation, str(script)])] if needs_shell else command.arguments
    environment = {name: literal(value) for name, value in command.variables.items() if value != NODE_IP}
    return [literal(word) for word in words], environment


def label(name: str) -> str:
    """Returns the last part of a name or a path, in the letters that a host's name may have."""
    words = "-".join(re.findall("[a-z0-9]+", name.rpartition("/")[2].lower()))
    return (words if words[:1].isalpha() else f"llm-{words}")[:_NAME_CHARACTERS].rstrip("-")


def literal(value: object) -> str:
    return str(value).replace("$", "$$")


def compose_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    if any(each.schedule or each.tracking for each in fleet.pools):
        raise InputError("it cannot change a fleet's size.")
    machine_gpus = min(fleet.fleet.tariffs[0].node_gpus, fleet.pools[0].gpu.node_gpus)
    if fleet.fleet.gpus > machine_gpus or len({each.gpu for each in fleet.pools}) > 1:
        raise InputError("the fleet takes more than one machine.")
    if fleet.engine.is_sglang and fleet.is_disaggregated:
        raise InputError("SGLang would move KV between these containers over TCP, far slower than simulated.")
    services: dict[str, Document] = {}
    servers = [] if fleet.is_disaggregated else ["--worker-urls"]
    first_gpu = 0
    for each in fleet.pools:
        for number in range(1, each.replicas + 1):
            services[f"{each.part}-{number}"] = _service(fleet, each, first_gpu)
            servers += [*[f"--{each.part}"] * fleet.is_disaggregated, f"http://{each.part}-{number}:{PORT}"]
            first_gpu += each.node_gpus
    if proxy := fleet.proxy(*servers):
        services["router"] = {
            "image": fleet.proxy_image,
            "entrypoint": invocation(proxy)[0],
            "depends_on": {name: {"condition": "service_healthy"} for name in services},
            "restart": "unless-stopped",
        }
    services["router" if proxy else "server-1"]["ports"] = [f"127.0.0.1:{PORT}:{PORT}"]
    comments = [
        f"Start it with `docker compose up`, and call http://127.0.0.1:{PORT}.",
        *fleet.comments(),
        "For a gated model, set HF_TOKEN in your shell.",
    ]
    return {"compose.yaml": Manifest(comments, [{"name": fleet.name, "services": services, "volumes": {"cache": {}}}])}


def _service(fleet: FleetContainers, each: PoolContainers, first_gpu: int) -> Document:
    """Each container is given all GPUs and uses its own, since KV moves directly only between GPUs that it can open."""
    gpus = ",".join(map(str, range(first_gpu, first_gpu + each.node_gpus)))
    command = each.command().add("HIP_VISIBLE_DEVICES" if each.gpu.is_amd else "CUDA_VISIBLE_DEVICES", gpus)
    words, environment = invocation(command, _FIND_ADDRESS)
    folders = [
        {"type": "bind", "source": literal(path), "target": place, "read_only": True}
        for place, path in fleet.folders.items()
    ]
    service: Document = {
        "image": each.image,
        "entrypoint": words,
        "environment": {"HF_TOKEN": None, **environment},
        "volumes": [f"cache:{CACHE_FOLDER}", *folders],
        "healthcheck": {"test": ["CMD", "python3", "-c", _HEALTH], "interval": "10s", "start_period": f"{START_S}s"},
        "stop_grace_period": f"{DRAIN_S}s",
        "restart": "unless-stopped",
    }
    if each.gpu.is_amd:
        service |= {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
    else:
        devices = [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    if fleet.is_disaggregated:
        # Processes share a GPU's memory only if they share these too.
        return service | {"ipc": "host", "pid": "host"}
    return service | {"shm_size": f"{each.shared_gib}g"}
