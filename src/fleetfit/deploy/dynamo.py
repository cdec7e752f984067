"""A fleet as a DynamoGraphDeployment. Dynamo's operator adds the probes, and the flags that join a replica's nodes."""

from fleetfit.deploy.containers import CACHE_FOLDER, PORT, START_S, Document, FleetContainers, Manifest, PoolContainers
from fleetfit.deploy.kubernetes import DYNAMO_API, on_cluster, pod_with_gpus, pod_with_weights, resource
from fleetfit.deploy.server import QUEUE_LIMITS, Command, compact_json
from fleetfit.deploy.vllm import VllmLaunch
from fleetfit.errors import InputError

# Each release of Dynamo is built on one of vLLM.
DYNAMO_RELEASE, DYNAMO_ENGINE = "1.6.1", "vllm-0.31"
_IMAGE = f"nvcr.io/nvidia/ai-dynamo/vllm-runtime:{DYNAMO_RELEASE}"
_ROUTERS = ("least-loaded", "round-robin", "random", "power-of-two", "kv-aware")
_KV_EVENTS = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:20080", "topic": "kv-events"}


def dynamo_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    fleet.routers(_ROUTERS, "its frontend")
    if any(each.gpu.is_amd for each in fleet.pools):
        raise InputError("its images are for NVIDIA's GPUs.")
    if fleet.engine.name != DYNAMO_ENGINE:
        raise InputError(f"the image of Dynamo {DYNAMO_RELEASE} has another server. Give --engine {DYNAMO_ENGINE}.")
    router, *others = {each.router for each in fleet.pools if each.router} or {"least-loaded"}
    if others:
        raise InputError("its frontend has one router for both pools. Leave out --decode-router.")
    # Its operator may hand the words to a shell, and does not quote them all.
    fleet.require_plain_names("its operator")
    frontend = Command("python3", "-m", "dynamo.frontend").add("--router-mode", router.removesuffix("-aware"))
    if router == "kv-aware" and (weight := fleet.scenario.fleet.kv_overlap_weight) != 1:
        frontend.add("--router-prefill-load-scale", weight)
    pod = _with_arguments(pod_with_weights(fleet, _IMAGE, frontend.add("HF_HOME", CACHE_FOLDER)))
    components = [{"name": "frontend", "type": "frontend", "replicas": 1, "podTemplate": pod}]
    components += [_workers(fleet, each, router) for each in fleet.pools]
    spec = {"backendFramework": "vllm", "components": components}
    graph = resource(DYNAMO_API, "DynamoGraphDeployment", fleet.name, spec=spec)
    usage = [
        f"Start it with `kubectl apply -f .`, and call http://{fleet.name}-frontend:{PORT}.",
        f"It is written for the operator of Dynamo {DYNAMO_RELEASE}.",
    ]
    return {"fleet.yaml": on_cluster(fleet, usage, [graph], "Grove, or LeaderWorkerSet and Volcano")}


def _workers(fleet: FleetContainers, each: PoolContainers, router: str) -> Document:
    assert isinstance(each.launch, VllmLaunch)
    _check(fleet, each, router)
    command = each.launch.serve().add("HF_HOME", CACHE_FOLDER)
    command.words = ["python3", "-m", "dynamo.vllm", "--model", fleet.model_id]
    if fleet.is_disaggregated:
        # A worker has no HTTP port, and finds its own address.
        del command.flags["--port"], command.variables["VLLM_NIXL_SIDE_CHANNEL_HOST"]
        command.add("--disaggregation-mode", each.part)
    if router == "kv-aware" and each.part != "decode":
        command.add("--kv-events-config", compact_json(_KV_EVENTS))
    command.add("VLLM_ENGINE_READY_TIMEOUT_S", START_S)
    component: Document = {"name": each.part, "type": each.part.replace("server", "worker"), "replicas": each.replicas}
    if each.nodes > 1:
        component["multinode"] = {"nodeCount": each.nodes}
    if each.schedule:
        component["scalingAdapter"] = {}
    pod = pod_with_gpus(fleet, each, pod_with_weights(fleet, _IMAGE, command))
    return component | {"sharedMemorySize": f"{each.shared_gib}Gi", "podTemplate": _with_arguments(pod)}


def _check(fleet: FleetContainers, each: PoolContainers, router: str) -> None:
    limits = [getattr(fleet.scenario.admission, name) for name in QUEUE_LIMITS]
    if any(limits) or each.pool.server.scheduler != "fcfs":
        raise InputError("its frontend stands in for vLLM's own, which takes the priorities and limits the queue.")
    if each.tracking:
        raise InputError("it has an autoscaler of its own, which was not simulated. Use a schedule.")
    if each.host_cache_gib and fleet.is_disaggregated:
        raise InputError("it joins a host cache to the transfer in its own way. Leave out --kv-offloading-size.")
    if each.nodes > 1 and each.pool.parallelism.dp > 1 and router not in ("least-loaded", "kv-aware"):
        raise InputError(f"its {router} routing would pick a node, and not a replica. Give --router least-loaded.")


def _with_arguments(pod: Document) -> Document:
    """The operator reads the sizes from `args`, and adds its own flags there."""
    (container,) = pod["spec"]["containers"]
    container["command"], container["args"] = container["command"][:1], container["command"][1:]
    return pod
