"""Kubernetes' objects for a fleet: Deployments or LeaderWorkerSets, a router, a Service, and what resizes a pool.

They are written for Kubernetes 1.34, LeaderWorkerSet 0.10, KEDA 2.20 and NVIDIA's DRA driver 0.4.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from fleetfit.deploy import containers
from fleetfit.deploy.containers import DRAIN_S, PORT, START_S, Document, FleetContainers, Manifest, PoolContainers
from fleetfit.deploy.server import Command
from fleetfit.errors import InputError
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S

_Flags = Sequence[tuple[str, object]]

# Every pod of a pool has the first label, and those that take requests the second. Its value is the pool's name.
POOL_LABEL, SERVES_LABEL = "fleetfit/pool", "fleetfit/serves"
HF_TOKEN = {
    "name": "HF_TOKEN",
    "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "HF_TOKEN", "optional": True}},
}
_GPU_LABEL = "fleetfit/gpu"
# Each cluster has its own name for its network ports. Under a wrong one pods wait, where with none they would be slow.
_RDMA = "rdma/ib"
# The router has this long to stop sending to a pod that is told to stop.
_LEAVING_S = 10
_HOST_GIB_PER_GPU = 8
_WAIT_FOR_LEADER = 'until getent hosts "$HEAD_IP"; do sleep 2; done'
DYNAMO_API = "nvidia.com/v1beta1"
_KUBECTL_IMAGE = "registry.k8s.io/kubectl:v1.34.1"
_MINUTE_NS = 60 * NS_PER_S
_DAY_MINUTES, _WEEK_MINUTES = 1_440, 10_080
# Traffic that is at most this much shorter or longer than a day or a week is taken for one.
_SLACK_MINUTES = 60
# The horizontal autoscaler's period belongs to the whole cluster. Its cool-down is a default.
_PERIOD_S, _COOLDOWN_S = 15, 300
# Each server's gauges of the requests that wait, of those that run, and of its cache.
_GAUGES = {
    "vllm": ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"),
    "sglang": ("num_queue_reqs", "num_running_reqs", "token_usage"),
}


def kubernetes_manifests(fleet: FleetContainers) -> dict[str, Manifest]:
    selectors = []
    for each in fleet.pools:
        flag = f"--{each.part}-selector" if fleet.is_disaggregated else "--selector"
        selectors += [flag, f"{SERVES_LABEL}={each.name}"]
    name = f"{fleet.name}-router"
    documents = [workload(fleet, each) for each in fleet.pools]
    if proxy := fleet.proxy("--service-discovery", *selectors):
        documents += [*_account(name, [_rule("", ["pods"], ["get", "list", "watch"])]), _router(name, fleet, proxy)]
    selector = {SERVES_LABEL: name if proxy else fleet.pools[0].name}
    ports = [{"name": "http", "port": PORT, "targetPort": PORT}]
    documents.append(resource("v1", "Service", fleet.name, spec={"selector": selector, "ports": ports}))
    usage = f"Start it with `kubectl apply -f .`, and call http://{fleet.name}:{PORT}."
    return {"fleet.yaml": on_cluster(fleet, [usage], documents)}


def on_cluster(
    fleet: FleetContainers, usage: list[str], documents: list[Document], joiner: str = "LeaderWorkerSet"
) -> Manifest:
    """Adds what the cluster needs to a platform's own objects. A replica of several nodes needs `joiner`."""
    notes = [*usage, *fleet.comments()]
    notes.append("For a gated model: `kubectl create secret generic hf-token --from-literal=HF_TOKEN=...`.")
    for name in dict.fromkeys(map(_gpu_name, fleet.pools)):
        notes.append(f"Label each node of this GPU type: `kubectl label node NODE {_GPU_LABEL}={name}`.")
    if any(each.nodes > 1 for each in fleet.pools):
        notes.append(f"The cluster needs {joiner}.")
    if any(each.spans_rack for each in fleet.pools):
        notes += ["It needs NVIDIA's DRA driver, and room for all of a replica in the rack where its first pod starts."]
        # The GPUs of different nodes share memory over NVLink only within such a domain.
        spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": f"{fleet.name}-nvlink"}}}
        documents = [resource("resource.nvidia.com/v1beta1", "ComputeDomain", fleet.name, spec=spec), *documents]
    if any(_needs_rdma(fleet, each) for each in fleet.pools):
        link = f", and KV was taken to move at {fleet.scenario.fleet.kv_transfer}" * fleet.is_disaggregated
        notes += [f"Pods need RDMA on a private network{link}. Change {_RDMA} to what gives them each GPU's port."]
    return Manifest(notes, documents)


def resource(version: str, kind: str, name: str, **fields: object) -> Document:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def _rule(group: str, resources: list[str], verbs: list[str], **limits: object) -> Document:
    return {"apiGroups": [group], "resources": resources, "verbs": verbs, **limits}


def _account(name: str, rules: list[Document]) -> list[Document]:
    """Returns a service account that may do only this, in its own namespace."""
    group, subjects = "rbac.authorization.k8s.io", [{"kind": "ServiceAccount", "name": name}]
    role = {"apiGroup": group, "kind": "Role", "name": name}
    return [
        resource("v1", "ServiceAccount", name),
        resource(f"{group}/v1", "Role", name, rules=rules),
        resource(f"{group}/v1", "RoleBinding", name, subjects=subjects, roleRef=role),
    ]


def workload(fleet: FleetContainers, each: PoolContainers, flags: _Flags = ()) -> Document:
    """Returns a pool's Deployment or LeaderWorkerSet, whose servers have these further flags."""
    leader = _server_pod(fleet, each, flags, is_leader=True)
    if each.nodes == 1:
        return _deployment(each.name, each.replicas, leader, max_surge=0)
    group = {
        "size": each.nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": leader,
        "workerTemplate": _server_pod(fleet, each, flags, is_leader=False),
    }
    spec = {"replicas": each.replicas, "startupPolicy": "LeaderCreated", "leaderWorkerTemplate": group}
    return resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", each.name, spec=spec)


def pod_with_weights(fleet: FleetContainers, image: str, command: Command, *preparation: str) -> Document:
    """Returns the template of a pod that can download a model, or has its folder."""
    words, environment = containers.invocation(command, *preparation)
    variables = [HF_TOKEN, *({"name": name, "value": value} for name, value in environment.items())]
    volumes, mounts = weight_volumes(fleet)
    mounts.append({"name": "cache", "mountPath": containers.CACHE_FOLDER})
    volumes.append({"name": "cache", "emptyDir": {}})
    container = {"name": "main", "image": image, "command": words, "env": variables, "volumeMounts": mounts}
    # Links would set VLLM_PORT, among others, if the namespace has a Service of that name.
    return {"spec": {"enableServiceLinks": False, "containers": [container], "volumes": volumes}}


def weight_volumes(fleet: FleetContainers) -> tuple[list[Document], list[Document]]:
    """Returns the volumes of the host's folders, and their mounts."""
    names = {place: place.rpartition("/")[2] for place in fleet.folders}
    volumes = [
        {"name": names[at], "hostPath": {"path": path, "type": "Directory"}} for at, path in fleet.folders.items()
    ]
    return volumes, [{"name": name, "mountPath": place, "readOnly": True} for place, name in names.items()]


def pod_with_gpus(fleet: FleetContainers, each: PoolContainers, pod: Document, *group_labels: str) -> Document:
    """Gives the pod its GPUs and links. In a rack it joins those of its pool that share `group_labels` with it."""
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    gpu = "amd.com/gpu" if each.gpu.is_amd else "nvidia.com/gpu"
    memory_gib = _HOST_GIB_PER_GPU * each.node_gpus + each.host_cache_gib
    container["resources"] = resources = {
        "limits": {gpu: str(each.node_gpus)},
        # A server has a process for each GPU, one for its engine and one for HTTP.
        "requests": {"cpu": str(each.node_gpus + 2), "memory": f"{memory_gib}Gi"},
    }
    spec["nodeSelector"] = {_GPU_LABEL: _gpu_name(each)}
    spec["tolerations"] = [{"key": gpu, "operator": "Exists", "effect": "NoSchedule"}]
    if _needs_rdma(fleet, each):
        resources["limits"][_RDMA] = "1"
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if each.spans_rack:
        if (gpus := each.pool.parallelism.gpus * (1 if group_labels else each.most_replicas)) > each.gpu.domain_gpus:
            raise InputError(f"these {gpus} GPUs would have to be in one rack, which has {each.gpu.domain_gpus}.")
        container["resources"]["claims"] = [{"name": "nvlink"}]
        spec["resourceClaims"] = [{"name": "nvlink", "resourceClaimTemplateName": f"{fleet.name}-nvlink"}]
        term = {"labelSelector": {"matchLabels": {POOL_LABEL: each.name}}, "topologyKey": "nvidia.com/gpu.clique"}
        terms = [term | {"matchLabelKeys": list(group_labels)} if group_labels else term]
        spec["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    return {"metadata": {"labels": {POOL_LABEL: each.name}}, "spec": spec}


def _server_pod(fleet: FleetContainers, each: PoolContainers, flags: _Flags, *, is_leader: bool) -> Document:
    command = each.command(is_leader=is_leader)
    for flag, value in flags:
        command.add(flag, value)
    pod = pod_with_weights(fleet, each.image, command, *[_WAIT_FOR_LEADER] * (not is_leader))
    pod = pod_with_gpus(fleet, each, pod, "leaderworkerset.sigs.k8s.io/group-key")
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if each.nodes > 1 or fleet.is_disaggregated:
        container["env"].append(_own_field("NODE_IP", "status.podIP"))
    if each.nodes > 1:
        # The leader binds to its address, so it cannot wait for its own name to be published.
        container["env"].append({"name": "HEAD_IP", "value": "$(NODE_IP)" if is_leader else "$(LWS_LEADER_ADDRESS)"})
    if not is_leader:
        container["env"].append({"name": "NODE_RANK", "value": "$(LWS_WORKER_INDEX)"})
        return pod
    (port,) = command.flags["--port"]
    # SGLang answers by generating a token, and allows itself 20 s for that.
    health = {"httpGet": {"path": "/health", "port": port}, "periodSeconds": 10, "timeoutSeconds": 25}
    container["ports"] = [{"name": "http", "containerPort": port}]
    container["startupProbe"] = health | {"failureThreshold": START_S // 10}
    container["readinessProbe"] = health | {"failureThreshold": 3}
    container["livenessProbe"] = health | {"failureThreshold": 12}
    container["lifecycle"] = {"preStop": {"sleep": {"seconds": _LEAVING_S}}}
    spec["terminationGracePeriodSeconds"] = DRAIN_S + 2 * _LEAVING_S
    pod["metadata"]["labels"][SERVES_LABEL] = each.name
    pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}
    return pod


def _router(name: str, fleet: FleetContainers, proxy: Command) -> Document:
    """There is one, since two would each see only a part of the load."""
    words, _ = containers.invocation(proxy.add("--service-discovery-port", PORT))
    container = {
        "name": "router",
        "image": fleet.proxy_image,
        "command": [*words, "--service-discovery-namespace", "$(NAMESPACE)"],
        "env": [_own_field("NAMESPACE", "metadata.namespace")],
        "ports": [{"name": "http", "containerPort": PORT}],
        "readinessProbe": {"tcpSocket": {"port": PORT}},
        "resources": {"requests": {"cpu": "2", "memory": "2Gi"}},
    }
    spec = {"serviceAccountName": name, "containers": [container]}
    return _deployment(name, 1, {"metadata": {"labels": {SERVES_LABEL: name}}, "spec": spec}, max_surge=1)


def _deployment(name: str, replicas: int, pod: Document, max_surge: int) -> Document:
    """A pool is updated with no surge, as the plan has no GPUs for a further replica."""
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {SERVES_LABEL: name}},
        "strategy": {"rollingUpdate": {"maxSurge": max_surge, "maxUnavailable": 1 - max_surge}},
        "progressDeadlineSeconds": START_S,
        "template": pod,
    }
    return resource("apps/v1", "Deployment", name, spec=spec)


def _own_field(name: str, path: str) -> Document:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _needs_rdma(fleet: FleetContainers, each: PoolContainers) -> bool:
    return fleet.is_disaggregated or (each.nodes > 1 and not each.spans_rack)


def _gpu_name(each: PoolContainers) -> str:
    return containers.label(each.gpu.name.removesuffix(".toml"))


class Calendar(NamedTuple):
    """Where a trace's clock lies in the day or the week over which its schedule repeats."""

    # Time 0 of the trace is this long after the start of a Sunday.
    offset_ns: int
    end_ns: int
    # This is 0 if the traffic does not show a whole day.
    cycle_minutes: int
    is_utc: bool

    @classmethod
    def of(cls, traffic: Traffic) -> "Calendar":
        """Traffic without dates begins at the start of a Monday."""
        workload, reading = traffic.workload, traffic.trace.reading
        stated = (reading and reading.start) or "2024-01-01"
        start = datetime.fromisoformat(stated.removesuffix(" UTC"))
        sunday = datetime(start.year, start.month, start.day) - timedelta(days=start.isoweekday() % 7)
        end_ns = traffic.span_ns[1] if traffic.span_ns else int(traffic.trace.arrival_ns[-1]) + 1
        cycles = [cycle for cycle in (_DAY_MINUTES, _WEEK_MINUTES) if end_ns >= (cycle - _SLACK_MINUTES) * _MINUTE_NS]
        keeps_time = workload.time_scale == 1 and workload.busiest is None
        offset_ns = round((start - sunday).total_seconds() * NS_PER_S)
        return cls(offset_ns, end_ns, max(cycles, default=0) * keeps_time, stated.endswith(" UTC"))

    @property
    def warning(self) -> str | None:
        """Says how the manifests' schedule differs from the simulated one."""
        if not self.cycle_minutes:
            return "A schedule is written only for a whole day or more, in real time. The manifests keep its peak size."
        if self.end_ns > (self.cycle_minutes + _SLACK_MINUTES) * _MINUTE_NS:
            cycle = "day" if self.cycle_minutes == _DAY_MINUTES else "week"
            return f"The manifests repeat each {cycle} with the schedule's largest size for each time, so cost more."
        return None

    def orders(self, first: int, schedule: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yields each minute of the cycle at which the size changes, and the size, never below the simulated one."""
        sizes = [0] * self.cycle_minutes
        steps = [(0, first), *(order for order in schedule if order[0] < self.end_ns)]
        for (from_ns, size), (until_ns, _) in pairwise([*steps, (self.end_ns, 0)]):
            start_ns, end_ns = self.offset_ns + from_ns, self.offset_ns + until_ns
            for minute in range(start_ns // _MINUTE_NS, -(-end_ns // _MINUTE_NS)):
                sizes[minute % len(sizes)] = max(size, sizes[minute % len(sizes)])
        sizes = [size or max(first, steps[-1][1]) for size in sizes]
        return ((minute, size) for minute, size in enumerate(sizes) if size != sizes[minute - 1])


def scaling_manifests(fleet: FleetContainers, objects: Sequence[Document], traffic: Traffic) -> dict[str, Manifest]:
    """A schedule takes CronJobs, since KEDA's cron trigger would ignore a change of up to 10%."""
    comments, documents = [], []
    named = {each["metadata"]["name"]: each for each in objects}
    for each in fleet.pools:
        # The object that holds a pool's size has its name. Dynamo's operator makes that one, where a pool asks for it.
        target = named.get(each.name) or {"apiVersion": DYNAMO_API, "kind": "DynamoGraphDeploymentScalingAdapter"}
        if each.tracking:
            comments.append(
                "This needs KEDA, and a Prometheus that scrapes the servers and labels `namespace` and `pod`."
            )
            documents.append(_scaled_object(each, target))
        elif each.schedule and (calendar := Calendar.of(traffic)).cycle_minutes:
            comments.append("A pool starts at its largest size, and each job orders replicas a cold start ahead.")
            if not calendar.is_utc:
                comments.append("Set timeZone to that of the traffic. Without dates, it begins on a Monday at 00:00.")
            documents += _cron_jobs(each, target, calendar)
    manifest = Manifest(["Apply it with fleet.yaml.", *dict.fromkeys(comments)], documents)
    return {"scaling.yaml": manifest} if documents else {}


def _cron_jobs(each: PoolContainers, target: Document, calendar: Calendar) -> Iterator[Document]:
    group, plural, name = target["apiVersion"].partition("/")[0], f"{target['kind'].lower()}s", each.name
    if orders := list(calendar.orders(each.pool.spec.replicas, each.schedule)):
        allowed = {plural: ["get"], f"{plural}/scale": ["get", "patch"]}
        rules = [_rule(group, [what], verbs, resourceNames=[name]) for what, verbs in allowed.items()]
        yield from _account(f"{name}-scaler", rules)
    for minutes, size in orders:
        day, (hour, minute) = minutes // _DAY_MINUTES, divmod(minutes % _DAY_MINUTES, 60)
        words = ["scale", f"{plural}.{group}/{name}", f"--replicas={size}"]
        container = {"name": "scale", "image": _KUBECTL_IMAGE, "args": words}
        pod = {"serviceAccountName": f"{name}-scaler", "restartPolicy": "OnFailure", "containers": [container]}
        is_weekly = calendar.cycle_minutes == _WEEK_MINUTES
        spec = {
            "schedule": f"{minute} {hour} * * {day if is_weekly else '*'}",
            "timeZone": "Etc/UTC" if calendar.is_utc else "YOUR-TIME-ZONE",
            "jobTemplate": {"spec": {"template": {"spec": pod}}},
        }
        yield resource("batch/v1", "CronJob", f"{name}-{f'{day}-' * is_weekly}{hour:02}{minute:02}", spec=spec)


def _scaled_object(each: PoolContainers, target: Document) -> Document:
    tracking, kind = each.tracking, each.engine.kind
    assert tracking is not None
    if tracking.period_ns != _PERIOD_S * NS_PER_S:
        raise InputError(f"Kubernetes' autoscaler looks every {_PERIOD_S}s. Leave out --autoscale-period.")
    if each.engine.is_sglang and each.pool.role != "colocated":
        raise InputError("SGLang's disaggregated pools count their queues in another way. Use a schedule.")
    if tracking.metric == "kv-use" and not each.engine.is_at_least("0.9.2"):
        raise InputError("vLLM has this gauge of its cache from 0.9.2. Give a later --engine.")
    waiting, running, cache = _GAUGES[kind]
    gauges = {"queue": [waiting], "concurrency": [waiting, running], "kv-use": [cache]}[tracking.metric]
    # One Prometheus serves many namespaces, and a fleet of the same name in another would add to the load.
    pods = f'{{namespace="YOUR-NAMESPACE",pod=~"{each.name}-.*"}}'
    query = " + ".join(f"sum(max by (pod, engine, dp_rank) ({kind}:{gauge}{pods}))" for gauge in gauges)
    # Each rank reports the use of its own cache.
    ranks = each.pool.parallelism.dp if tracking.metric == "kv-use" else 1
    trigger = {
        "serverAddress": "http://YOUR-PROMETHEUS:9090",
        "query": query,
        "threshold": f"{tracking.target_thousandths * ranks / 1000:.10g}",
        # A query that finds nothing would otherwise shrink the pool.
        "ignoreNullValues": "false",
    }
    spec: Document = {
        "scaleTargetRef": {"apiVersion": target["apiVersion"], "kind": target["kind"], "name": each.name},
        "minReplicaCount": tracking.min_replicas,
        "maxReplicaCount": each.most_replicas,
        "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
    }
    if (cooldown_s := -(-tracking.cooldown_ns // NS_PER_S)) != _COOLDOWN_S:
        if cooldown_s > 3_600:
            raise InputError("Kubernetes' autoscaler waits for at most 1h. Lower --cooldown.")
        # With any behaviour set, a pool of n may grow to n + 4 at once, where it was simulated to reach 4.
        behavior = {"scaleDown": {"stabilizationWindowSeconds": cooldown_s}}
        spec["advanced"] = {"horizontalPodAutoscalerConfig": {"behavior": behavior}}
    return resource("keda.sh/v1alpha1", "ScaledObject", each.name, spec=spec)
