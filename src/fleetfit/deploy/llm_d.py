"""A fleet behind llm-d's router: the servers' own objects, and values for its standalone chart."""

import json

import yaml

from fleetfit.deploy.containers import PORT, Document, FleetContainers, Manifest, PoolContainers
from fleetfit.deploy.kubernetes import HF_TOKEN, on_cluster, weight_volumes, workload
from fleetfit.errors import InputError
from fleetfit.scenario.parsing import parse_score_weights

LLM_D_RELEASE = "v0.10.0"
_CHART = "oci://ghcr.io/llm-d/charts/llm-d-router-standalone"
_ROUTERS = ("least-loaded", "random", "session-affinity", "llm-d", "llm-d-approximate")
_FLEET_LABEL = "fleetfit/fleet"
# A decode server listens here, behind the sidecar that first takes each request to a prefill server.
_DECODE_PORT = 8200
_PRECISE = "precise-prefix-cache-producer"
_SESSION_S = 86_400


def llm_d_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    routers = fleet.routers(_ROUTERS, "its router")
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
    workloads = on_cluster(fleet, usage, [_servers(fleet, each) for each in fleet.pools])
    return {"fleet.yaml": workloads, "values.yaml": Manifest(usage, [{"router": values}])}


def _servers(fleet: FleetContainers, each: PoolContainers) -> Document:
    flags: list[tuple[str, object]] = [("--port", _DECODE_PORT)] * (each.part == "decode")
    if each.router == "llm-d":
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:5557"}
        flags.append(("--kv-events-config", json.dumps(events | {"topic": f"kv@{each.name}@{fleet.model_id}"})))
    document = workload(fleet, each, flags)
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
    volumes, mounts = weight_volumes(fleet)
    return {
        "enabled": True,
        "modelName": fleet.model_id,
        "image": {"tag": f"v{fleet.pools[0].release}"},
        "extraArgs": ["--trust-remote-code"] * fleet.remote_code,
        "env": [HF_TOKEN],
        "volumes": volumes,
        "volumeMounts": mounts,
    }
