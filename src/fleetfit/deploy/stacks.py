"""A fleet on the two serving stacks that run on Kubernetes with routers of their own: llm-d and Dynamo."""

import json

import yaml

from fleetfit.deploy import kubernetes
from fleetfit.deploy.containers import CACHE_FOLDER, PORT, START_S, Document, FleetContainers, Manifest, PoolContainers
from fleetfit.deploy.server import QUEUE_LIMITS, Command, compact_json
from fleetfit.deploy.vllm import VllmLaunch
from fleetfit.errors import InputError
from fleetfit.scenario.parsing import parse_score_weights

LLM_D_RELEASE = "v0.10.0"
_CHART = "oci://ghcr.io/llm-d/charts/llm-d-router-standalone"
_LLM_D_ROUTERS = ("least-loaded", "random", "session-affinity", "llm-d", "llm-d-approximate")
_FLEET_LABEL = "fleetfit/fleet"
# A decode server listens here, behind the sidecar that first takes each request to a prefill server.
_DECODE_PORT = 8200
_PRECISE = "precise-prefix-cache-producer"
_SESSION_S = 86_400

# Each release of Dynamo is built on one of vLLM.
DYNAMO_RELEASE, DYNAMO_ENGINE = "1.6.1", "vllm-0.31"
_DYNAMO_IMAGE = f"nvcr.io/nvidia/ai-dynamo/vllm-runtime:{DYNAMO_RELEASE}"
_DYNAMO_ROUTERS = ("least-loaded", "round-robin", "random", "power-of-two", "kv-aware")

# A router that follows the caches learns what they hold from these events.
_KV_EVENTS = {"enable_kv_cache_events": True, "publisher": "zmq"}


def llm_d_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    """Returns the servers' own objects, and values for the standalone chart of llm-d's router."""
    routers = fleet.routers(_LLM_D_ROUTERS, "its router")
    if any(each.picks_ranks for each in fleet.pools):
        raise InputError("these servers have one endpoint for all their ranks. Give --router least-loaded.")
    servers = {"type": fleet.engine.kind, "matchLabels": {_FLEET_LABEL: fleet.name}, "targetPorts": [{"number": PORT}]}
    picker: Document = {
        "image": {"tag": LLM_D_RELEASE},
        "pluginsConfigFile": "fleetfit.yaml",
        "pluginsCustomConfig": {"fleetfit.yaml": yaml.safe_dump(_picker_config(fleet, routers), sort_keys=False)},
    }
    values: Document = {"modelServers": servers, "inferencePool": {"create": False}, "epp": picker}
    usage = [
        f"Start it with `kubectl apply -f fleet.yaml` and `helm install {fleet.name} {_CHART} --version "
        f"{LLM_D_RELEASE} -f values.yaml`, and call http://{fleet.name}-epp:8081."
    ]
    if "llm-d" in routers:
        values["tokenizer"] = _tokenizer(fleet)
    if "session-affinity" in routers:
        picker["flags"] = {"allow-experimental-plugins": True}
        usage.append("Clients name their session in the header x-session-id.")
    workloads = kubernetes.on_cluster(fleet, usage, [_servers(fleet, each) for each in fleet.pools])
    return {"fleet.yaml": workloads, "values.yaml": Manifest(usage, [{"router": values}])}


def _servers(fleet: FleetContainers, each: PoolContainers) -> Document:
    flags: list[tuple[str, object]] = [("--port", _DECODE_PORT)] * (each.part == "decode")
    if each.router == "llm-d":
        events = _KV_EVENTS | {"endpoint": "tcp://*:5557", "topic": f"kv@{each.name}@{fleet.model_id}"}
        flags.append(("--kv-events-config", json.dumps(events)))
    document = kubernetes.workload(fleet, each, flags)
    pod = document["spec"].get("template") or document["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
    pod["metadata"]["labels"] |= {_FLEET_LABEL: fleet.name, "llm-d.ai/role": each.part.replace("server", "decode")}
    if each.part == "decode":
        connector = "sglang" if each.engine.is_sglang else "nixlv2"
        ports = [f"--port={PORT}", f"--model-server-port={_DECODE_PORT}"]
        sidecar = {
            "name": "sidecar",
            "image": f"ghcr.io/llm-d/llm-d-router-disagg-sidecar:{LLM_D_RELEASE}",
            "args": [*ports, f"--kv-connector={connector}", "--secure-proxy=false"],
            "ports": [{"name": "sidecar", "containerPort": PORT}],
            "restartPolicy": "Always",
        }
        pod["spec"]["initContainers"] = [sidecar]
    return document


def _picker_config(fleet: FleetContainers, routers: list[str]) -> Document:
    """Each pool has a profile: a filter for its pods, the scorers of its router, and a picker."""
    plugins: dict[str, Document] = {}

    def plugin(kind: str, name: str = "", **parameters: object) -> Document:
        name = name or kind
        plugins[name] = {"type": kind, "name": name} | ({"parameters": parameters} if parameters else {})
        return {"pluginRef": name}

    metrics = [plugin("core-metrics-extractor", defaultEngine=fleet.engine.kind)]
    sources = [plugin("metrics-data-source") | {"extractors": metrics}]
    if "llm-d" in routers:
        plugin("token-producer", modelName=fleet.model_id)
        index = plugin(_PRECISE, tokenProcessorConfig={"blockSizeTokens": fleet.pools[0].pool.spec.block_size})
        sources.append(plugin("endpoint-notification-source") | {"extractors": [index]})
    profiles = []
    for each, router in zip(fleet.pools, routers, strict=True):
        role = each.part.replace("server", "decode")
        steps = [plugin(f"{role}-filter")]
        if router.startswith("llm-d"):
            producer = {"prefixMatchInfoProducerName": _PRECISE} if router == "llm-d" else {}
            scorers = [plugin("prefix-cache-scorer", f"{role}-prefix", **producer)]
            scorers += [plugin("queue-scorer"), plugin("kv-cache-utilization-scorer")]
            weights = parse_score_weights(fleet.scenario.fleet.llm_d_weights)
            steps += [scorer | {"weight": weight} for scorer, weight in zip(scorers, weights, strict=True)]
        elif router != "random":
            steps.append(plugin("active-request-scorer") | {"weight": 1})
        if router == "session-affinity":
            session = {"strategy": "session_id", "sessionIdConfig": {"evictionTtlSeconds": _SESSION_S}}
            # It outweighs any difference in load.
            affinity = plugin("session-affinity-scorer", f"{role}-session", profileName=role, **session)
            steps.append(affinity | {"weight": 2})
        steps.append(plugin("random-picker" if router == "random" else "max-score-picker"))
        profiles.append({"name": role, "plugins": steps})
    if fleet.is_disaggregated:
        decider = plugin("always-disagg-pd-decider")["pluginRef"]
        plugin("disagg-profile-handler", deciders={"prefill": decider})
    else:
        plugin("single-profile-handler")
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": list(plugins.values()),
        "dataLayer": {"sources": sources},
        "schedulingProfiles": profiles,
    }


def _tokenizer(fleet: FleetContainers) -> Document:
    """To follow the caches themselves, the router needs each prompt's real tokens."""
    if fleet.engine.is_sglang or not fleet.engine.is_at_least("0.19"):
        raise InputError("following the caches takes vLLM 0.19 or later here. Give --router llm-d-approximate.")
    fleet.require_plain_names("llm-d")
    volumes, mounts = kubernetes.weight_volumes(fleet)
    return {
        "enabled": True,
        "modelName": fleet.model_id,
        "image": {"tag": f"v{fleet.pools[0].release}"},
        "extraArgs": ["--trust-remote-code"] * fleet.remote_code,
        "env": [kubernetes.HF_TOKEN],
        "volumes": volumes,
        "volumeMounts": mounts,
    }


def dynamo_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    """Returns a DynamoGraphDeployment. Its operator adds the probes, and the flags that join a replica's nodes."""
    fleet.routers(_DYNAMO_ROUTERS, "its frontend")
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
    pod = _with_arguments(kubernetes.pod_with_weights(fleet, _DYNAMO_IMAGE, frontend.add("HF_HOME", CACHE_FOLDER)))
    components = [{"name": "frontend", "type": "frontend", "replicas": 1, "podTemplate": pod}]
    components += [_workers(fleet, each, router) for each in fleet.pools]
    spec = {"backendFramework": "vllm", "components": components}
    graph = kubernetes.resource(kubernetes.DYNAMO_API, "DynamoGraphDeployment", fleet.name, spec=spec)
    usage = [
        f"Start it with `kubectl apply -f .`, and call http://{fleet.name}-frontend:{PORT}.",
        f"It is written for the operator of Dynamo {DYNAMO_RELEASE}.",
    ]
    return {"fleet.yaml": kubernetes.on_cluster(fleet, usage, [graph], "Grove, or LeaderWorkerSet and Volcano")}


def _workers(fleet: FleetContainers, each: PoolContainers, router: str) -> Document:
    assert isinstance(each.launch, VllmLaunch)
    _check_workers(fleet, each, router)
    command = each.launch.serve().add("HF_HOME", CACHE_FOLDER)
    command.words = ["python3", "-m", "dynamo.vllm", "--model", fleet.model_id]
    if fleet.is_disaggregated:
        # A worker has no HTTP port, and finds its own address.
        del command.flags["--port"], command.variables["VLLM_NIXL_SIDE_CHANNEL_HOST"]
        command.add("--disaggregation-mode", each.part)
    if router == "kv-aware" and each.part != "decode":
        command.add(
            "--kv-events-config", compact_json(_KV_EVENTS | {"endpoint": "tcp://*:20080", "topic": "kv-events"})
        )
    command.add("VLLM_ENGINE_READY_TIMEOUT_S", START_S)
    component: Document = {"name": each.part, "type": each.part.replace("server", "worker"), "replicas": each.replicas}
    if each.nodes > 1:
        component["multinode"] = {"nodeCount": each.nodes}
    if each.schedule:
        component["scalingAdapter"] = {}
    pod = kubernetes.pod_with_gpus(fleet, each, kubernetes.pod_with_weights(fleet, _DYNAMO_IMAGE, command))
    return component | {"sharedMemorySize": f"{each.shared_gib}Gi", "podTemplate": _with_arguments(pod)}


def _check_workers(fleet: FleetContainers, each: PoolContainers, router: str) -> None:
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
