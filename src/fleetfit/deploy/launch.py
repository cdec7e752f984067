"""A fleet's commands, what cannot be started at all, and what the commands alone will not give."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fleetfit.deploy import sglang, vllm
from fleetfit.deploy.server import (
    HEAD_IP,
    MISSING_DRAFTER,
    NODE_IP,
    PORTS,
    QUEUE_LIMITS,
    Command,
    Replica,
    Unquoted,
    order_in_stock,
)
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import load_engine
from fleetfit.scenario.parsing import CACHE_FOLLOWING_ROUTERS
from fleetfit.scenario.settings import Fleet, Scenario
from fleetfit.simulation.pools import in_stock_vllm
from fleetfit.simulation.resolve import FleetSetup, pool_server
from fleetfit.simulation.results import ReplayResult


def launch_commands(scenario: Scenario, setup: FleetSetup) -> dict[str, str]:
    """All that it takes to run, in the order to run it. A pool's name gives the command of each of its replicas."""
    commands: dict[str, str] = {}
    replicas = _replicas(scenario, setup)
    for replica in replicas:
        commands |= sglang.commands(replica) if replica.engine.is_sglang else vllm.commands(replica)
    if len(replicas) == 2:
        fleet = setup.scenario.fleet
        counted = replace(fleet, prefill=scenario.fleet.prefill or 1, decode=scenario.fleet.decode or 1)
        commands["proxy"] = proxy_command(counted, is_sglang=replicas[0].engine.is_sglang)
    return commands


def check_launchable(scenario: Scenario, setup: FleetSetup) -> None:
    """Raises unless the server can be started as simulated. DoesNotFitError means that another layout may be."""
    replicas = _replicas(scenario, setup)
    if len({(replica.engine.kind, replica.engine.release) for replica in replicas}) > 1:
        raise InputError("KV moves only between servers of one release. Give both pools the same --engine.")
    sizes = [replica.pool.tp for replica in replicas]
    if sizes and max(sizes) % min(sizes):
        raise DoesNotFitError(
            f"KV does not move from tp {sizes[0]} to tp {sizes[1]}. Make one a multiple of the other."
        )
    for replica in replicas:
        replica.check_settings()
        (sglang.check if replica.engine.is_sglang else vllm.check)(replica)


def launch_warnings(result: ReplayResult, launch: dict[str, str]) -> Iterator[str]:
    scenario = result.scenario
    if launch:
        yield from _server_warnings(result)
    if "proxy" in launch and (lacking := routers_lacking(scenario.fleet)):
        yield f"The proxy has no {' or '.join(lacking)} routing, and takes its nearest policy: latencies may differ."
    enforced = {"too-long", "timed-out"}
    limits = [f" --{name.replace('_', '-')} " for name in QUEUE_LIMITS if getattr(scenario.admission, name)]
    if not scenario.admission.shed_share and all(limit in launch.get("colocated", "") for limit in limits):
        enforced.add("queue-full")
    if result.rejections.keys() - enforced:
        yield "This plan turns requests away, so it needs a gateway that applies the same admission settings."


def _server_warnings(result: ReplayResult) -> Iterator[str]:
    servers = {name: pool_server(result.scenario, name) for name in result.pools}
    if is_sglang := any(load_engine(str(server.engine)).is_sglang for server in servers.values()):
        stock = {in_stock_vllm(replace(s, prefill_first=False, reserved_output_tokens=0)) for s in servers.values()}
    else:
        stock = {pool.stock_vllm for pool in result.pools.values()}
    if "no" in stock or any(server.separate_first_token for name, server in servers.items() if name != "decode"):
        yield (
            f"Stock {'SGLang' if is_sglang else 'vLLM'} has no such scheduler or swapping: "
            "the launch command alone will not give these latencies."
        )
    elif any(order_in_stock(server) != "yes" for server in servers.values()):
        yield "This order of service needs clients to set each request's priority."


def _replicas(scenario: Scenario, setup: FleetSetup) -> list[Replica]:
    """An ideal server has none."""
    model = setup.model
    return [Replica(scenario, setup, pool, model, pool.gpu) for pool in setup.pools if model and pool.gpu]


_PORT = 8000
# Neither proxy has least-loaded by name. With no imbalance allowed, cache_aware is that, and the cache breaks ties.
_POLICIES = {"least-loaded": "cache_aware", "round-robin": "round_robin", "power-of-two": "power_of_two"}


def proxy_command(fleet: Fleet, *, is_sglang: bool) -> str:
    """`fleet` is resolved."""
    if is_sglang:
        words: list[object] = ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    else:
        words = ["vllm-router", "--vllm-pd-disaggregation"]
    for name, replicas in (("prefill", fleet.prefill), ("decode", fleet.decode)):
        numbers = "1" if replicas == 1 else f"{{1..{replicas}}}"
        words.append(Unquoted(f"--{name}=http://{name}-{numbers}:{PORTS[name]}"))
    command = Command(*words).add("--host", NODE_IP).add("--port", _PORT)
    routers = _routers(fleet)
    prefill, decode = (_POLICIES.get(router, "cache_aware") for router in routers)
    command.add("--policy", prefill)
    if decode != prefill:
        command.add("--decode-policy", decode)
    if "cache_aware" in (prefill, decode) and not any(router in CACHE_FOLLOWING_ROUTERS for router in routers):
        command.add("--balance-abs-threshold", 0).add("--balance-rel-threshold", 1.0001)
    return str(command)


def routers_lacking(fleet: Fleet) -> list[str]:
    """Those that the proxy only comes near. With one replica there is no choice to make."""
    pools = zip(_routers(fleet), (fleet.prefill, fleet.decode), strict=True)
    return list(dict.fromkeys(router for router, replicas in pools if router not in _POLICIES and replicas != 1))


def _routers(fleet: Fleet) -> tuple[str, str]:
    return str(fleet.router), str(fleet.decode_router)


# What a command holds, and what that takes.
_PREPARATIONS = {
    "vllm-router ": "pip install nixl vllm-router",
    "sglang_router.": "pip install mooncake-transfer-engine sglang-router",
    NODE_IP.text: "set NODE_IP to each machine's own address",
    HEAD_IP.text: "set HEAD_IP to the address of the replica's first node",
    "=http://prefill-": "put the replicas' hosts in the proxy's URLs",
    MISSING_DRAFTER: f"replace {MISSING_DRAFTER}, or name it with --draft-model",
    " --trust-remote-code": "check that you trust the code in the model's repository",
}


def by_title(launch: dict[str, str], gpu: str = "") -> dict[str, str]:
    """The commands by what they start: "each prefill replica", "node 1 of each h100 replica"."""
    return {_title(key, gpu): command for key, command in launch.items()}


def _title(key: str, gpu: str) -> str:
    if key == "proxy":
        return "the proxy"
    pool, _, part = key.partition("_")
    replica = re.sub(" +", " ", f"each {gpu} {pool.removeprefix('colocated')} replica")
    if part == "ray":
        return f"Ray on the first node of {replica}"
    return f"{part.replace('_', ' ')} of {replica}" if part else replica


def preparations(commands: Iterable[str]) -> str:
    """One sentence, or none if the commands run as they are."""
    text = "\n".join(commands)
    steps = [step for sign, step in _PREPARATIONS.items() if sign in text]
    return f"First {'; '.join(steps)}." if steps else ""
