"""The commands that start a whole fleet, what cannot be started at all, and what a reader is told beside them."""

import re
from collections.abc import Iterable, Iterator

from fleetfit.deploy.server import HEAD_IP, MISSING_DRAFTER, NODE_IP, QUEUE_LIMITS, ServerLaunch
from fleetfit.deploy.sglang import SglangLaunch
from fleetfit.deploy.trtllm import TrtllmLaunch
from fleetfit.deploy.vllm import VllmLaunch
from fleetfit.engine import Role
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import load_engine
from fleetfit.scenario.keys import NAMED_SETTINGS, for_pool
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import Fleet, scheduler_in_stock
from fleetfit.simulation.results import ReplayResult

_LAUNCHES: dict[str, type[ServerLaunch]] = {"vllm": VllmLaunch, "sglang": SglangLaunch, "trtllm": TrtllmLaunch}
# A command that holds one of these texts needs this step first.
_PREPARATIONS = {
    "vllm-router ": "pip install nixl vllm-router",
    "sglang_router.": "pip install mooncake-transfer-engine sglang-router",
    "deepep": "install DeepEP, unless the server's container has it",
    " trtllm-llmapi-launch ": "go to the first node of a Slurm allocation for each replica",
    NODE_IP.text: "set NODE_IP to each machine's own address",
    HEAD_IP.text: "set HEAD_IP to the address of the replica's first node",
    "=http://prefill-": "put the replicas' hosts in the proxy's URLs",
    '"prefill-1:': "put the replicas' hosts in the proxy's URLs",
    MISSING_DRAFTER: f"replace {MISSING_DRAFTER}, or name it with --draft-model",
    " --trust": "check that you trust the code in the model's repository",
}


def launch_commands(scenario: Scenario, fleet: Fleet) -> dict[str, str]:
    """Returns every command, in the order to run them. That of each replica of a pool is under the pool's role.

    `scenario` is as the user and the search left it, and gives the number of replicas.
    """
    launches = pool_launches(scenario, fleet)
    commands = {key: command for launch in launches for key, command in launch.commands().items()}
    if launches and fleet.is_disaggregated:
        replicas = {str(pool.role): for_pool(scenario, pool.role).fleet.replicas or 1 for pool in fleet.pools}
        commands["proxy"] = launches[0].proxy_command(replicas)
    return commands


def check_launchable(scenario: Scenario, fleet: Fleet) -> None:
    """Raises unless the servers can be started as simulated. DoesNotFitError means that another layout may be."""
    launches = pool_launches(scenario, fleet)
    if len({(launch.engine.kind, launch.engine.release) for launch in launches}) > 1:
        raise InputError("KV moves only between servers of one release. Give both pools the same --engine.")
    prefill_tp, decode_tp = fleet.prefill_pool.parallelism.tp, fleet.decode_pool.parallelism.tp
    if prefill_tp % decode_tp and decode_tp % prefill_tp:
        raise DoesNotFitError(
            f"KV does not move from tp {prefill_tp} to tp {decode_tp}. Make one a multiple of the other."
        )
    for launch in launches:
        launch.check()


def pool_launches(scenario: Scenario, fleet: Fleet) -> list[ServerLaunch]:
    """Returns a launch for each pool. An ideal server has none."""
    return [
        _LAUNCHES[pool.engine.kind](scenario, fleet, pool, fleet.model, pool.gpu)
        for pool in fleet.pools
        if fleet.model and pool.gpu
    ]


def launch_warnings(result: ReplayResult, launch: dict[str, str]) -> Iterator[str]:
    """Yields what the commands alone will not give, of the behaviour that was simulated."""
    if launch:
        yield from _scheduling_warnings(result)
        yield from _exchange_warnings(result, launch)
        yield from rank_routing_warnings(result)
    if "proxy" in launch:
        # With one replica there is no choice to make, so any router will do.
        pools = [for_pool(result.scenario, role).fleet for role in result.pools]
        routers = dict.fromkeys(str(pool.router) for pool in pools if pool.replicas != 1)
        policies = _launch_of(result, "prefill").proxy_policies
        if lacking := " or ".join(router for router in routers if router not in policies):
            yield f"The proxy has no {lacking} routing, and takes its nearest policy: latencies may differ."
    admission, enforced = result.scenario.admission, {"too-long", "timed-out"}
    limits = [f" {NAMED_SETTINGS[name].flag} " for name in QUEUE_LIMITS if getattr(admission, name)]
    if not admission.shed_share and all(limit in launch.get("colocated", "") for limit in limits):
        enforced.add("queue-full")
    if result.rejections.keys() - enforced:
        yield "This plan turns requests away, so it needs a gateway that applies the same admission settings."


def rank_routing_warnings(result: ReplayResult) -> Iterator[str]:
    """Even a pool of one replica has a choice of ranks, which its own server makes by load."""
    for role, pool in result.pools.items():
        router = for_pool(result.scenario, role).fleet.router
        if pool.dp > 1 and router in CACHE_FOLLOWING_ROUTERS:
            has_header = _launch_of(result, role) is not TrtllmLaunch
            header = ", or one that sets the X-data-parallel-rank header (vLLM from 0.11.1, SGLang 1.0)" * has_header
            yield (
                f"These latencies need a {router} router that addresses single ranks of the {role} pool, such as "
                f"Dynamo's{header}. As printed, each replica picks the rank itself, and TTFT may be far higher. "
                "Give least-loaded as the router to plan for that."
            )


def _launch_of(result: ReplayResult, role: Role) -> type[ServerLaunch]:
    return _LAUNCHES[load_engine(str(for_pool(result.scenario, role).server.engine)).kind]


def _exchange_warnings(result: ReplayResult, launch: dict[str, str]) -> Iterator[str]:
    """TensorRT-LLM picks its kernels for all-to-all by itself. The others have to be told."""
    for role, pool in result.pools.items():
        server = _launch_of(result, role)
        is_told = server is TrtllmLaunch or re.search("all2all.backend|a2a-backend", launch[role], re.IGNORECASE)
        if pool.dp > 1 and pool.ep and not is_told:
            yield (
                f"No all-to-all backend of {server.title} is known to suit this {role} pool, so its ranks gather all "
                "of each other's tokens: steps may be slower than these."
            )


def _scheduling_warnings(result: ReplayResult) -> Iterator[str]:
    servers = {role: for_pool(result.scenario, role).server for role in result.pools}
    for role, server in servers.items():
        launch = _launch_of(result, role)
        if not launch.is_stock(server, role, result.pools[role].stock_vllm):
            lacks = f"Stock {launch.title} has no such scheduler or swapping"
            yield f"{lacks}: the launch command alone will not give these latencies."
            return
    if any(load_engine(str(server.engine)).reserve_full_output for server in servers.values()):
        yield (
            "TensorRT-LLM sets memory aside for each request's max_tokens. This plan needs clients to set it near "
            "the real length of the output."
        )
    if any(scheduler_in_stock(server.scheduler) != "yes" for server in servers.values()):
        yield "This order of service needs clients to set each request's priority."


def by_title(launch: dict[str, str], gpu: str = "") -> dict[str, str]:
    """Returns the commands by what they start, such as "each prefill replica" or "node 1 of each h100 replica"."""
    titled = {}
    for key, command in launch.items():
        role, _, part = key.partition("_")
        replica = re.sub(" +", " ", f"each {gpu} {role.removeprefix('colocated')} replica")
        place = "Ray on the first node" if part == "ray" else part.replace("_", " ")
        titled["the proxy" if key == "proxy" else f"{place} of " * bool(part) + replica] = command
    return titled


def preparations(commands: Iterable[str]) -> str:
    """Returns a sentence on what to do before running these commands. It is empty if they run as they are."""
    text = "\n".join(commands)
    steps = [step for sign, step in _PREPARATIONS.items() if sign in text]
    return f"First {'; '.join(steps)}." if steps else ""
