"""benchmarks/servers/manifests.py checks such files against the platforms' own schemas, and the servers' parsers."""

import importlib.util
import json
import shlex
import shutil
from datetime import datetime, timedelta

import kubernetes_validate
import pytest
import yaml
from paths import ROOT

import fleetfit
from fleetfit.cli import main
from fleetfit.errors import InputError

_spec = importlib.util.spec_from_file_location("started", ROOT / "benchmarks" / "servers" / "started.py")
started = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(started)

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="containers' commands are read by Bash")

SMALL = {"model": "llama-3.1-8b", "gpu": "h200", "count": 2, "output_tokens": 2, "engine": "vllm-0.31"}
PLAN = SMALL | {"tp": 1, "rate": 1, "one_off": True, "slo": "ttft.p99<=9s", "max_num_batched_tokens": 2048, "jobs": 1}
SPLIT = {"prefill": 3, "decode": 2}
WIDE = {"model": "deepseek-v3", "enable_expert_parallel": True}
DRAFTS = {"draft_tokens": 2, "draft_acceptance": 0.7}
HOSTILE = "a: $(HF_HOME) ${HOME} $$ `touch x`; {{ .Values }} 'b' \"c\" #1\n- é"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


class Written:
    def __init__(self, folder, result):
        self.folder, self.result = folder, result
        self.texts = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.yaml")}
        self.platforms = {path.partition("/")[0] for path in self.texts}
        self.remarks = " ".join((*result.warnings, *result.notes))

    def documents(self, path, kind=None):
        return [each for each in yaml.safe_load_all(self.texts[path]) if kind in (None, each.get("kind"))]

    def containers(self, platform):
        if platform == "compose":
            return list(started.in_compose(self.documents("compose/compose.yaml")[0], self.folder.parent))
        return list(started.in_kubernetes(self.documents(f"{platform}/fleet.yaml"), self.folder.parent))


@pytest.fixture
def deploy(tmp_path):
    def write(trace=None, **settings):
        folder = tmp_path / "out"
        shutil.rmtree(folder, ignore_errors=True)
        given = {name: value for name, value in (SMALL | settings).items() if value is not None}
        return Written(folder, fleetfit.replay(trace, deploy=folder, **given))

    return write


def value(container, flag):
    return container.words[container.words.index(flag) + 1]


def pods(document):
    """Yields each pod template of an object, and how many pods it makes."""
    spec = document.get("spec", {})
    if group := spec.get("leaderWorkerTemplate"):
        yield group["leaderTemplate"], spec["replicas"]
        yield group["workerTemplate"], spec["replicas"] * (group["size"] - 1)
    elif "template" in spec:
        yield spec["template"], spec["replicas"]
    for each in spec.get("components", ()):
        yield each["podTemplate"], each["replicas"] * each.get("multinode", {"nodeCount": 1})["nodeCount"]


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({"replicas": 3, "tp": 2, "autoscale": "queue=4"}, 6),
        (SPLIT | {"decode_tp": 2}, 7),
        (WIDE | SPLIT | {"gpu": "gb200", "prefill_dp": 8, "decode_dp": 16}, 56),
        ({"model": "llama-3.1-405b", "tp": 16, "replicas": 2, "engine": "sglang", "gpu": "mi300x"}, 32),
    ],
)
def test_objects_pass_the_schemas_and_hold_the_simulated_gpus(deploy, settings, gpus):
    written, seen = deploy(**settings), []
    resource = "amd.com/gpu" if settings.get("gpu") == "mi300x" else "nvidia.com/gpu"
    assert {"kubernetes", "llm-d"} <= written.platforms
    for platform in written.platforms - {"compose"}:
        documents, asked = written.documents(f"{platform}/fleet.yaml"), 0
        native = [each for each in documents if each["apiVersion"].startswith(("v1", "apps/", "rbac."))]
        for pod, count in (pod for each in documents for pod in pods(each)):
            native.append({"apiVersion": "v1", "kind": "PodTemplate", "template": pod})
            (container,) = pod["spec"]["containers"]
            asked += count * int(container.get("resources", {}).get("limits", {}).get(resource, 0))
            volumes = {each["name"] for each in pod["spec"].get("volumes", ())}
            assert {each["name"] for each in container.get("volumeMounts", ())} == volumes
        assert asked == gpus
        for document in (each for each in native if each not in seen):
            seen.append(document)
            kubernetes_validate.validate(document, "1.34", strict=True)


@pytest.mark.parametrize("settings", [{}, SPLIT, WIDE | {"dp": 16, "replicas": 2}])
def test_a_request_finds_its_way_to_each_pod_that_serves(deploy, settings):
    written = deploy(**settings)
    templates = [pod for each in written.documents("kubernetes/fleet.yaml") for pod, _ in pods(each)]
    containers = written.containers("kubernetes")

    def chosen(selector):
        return [pod for pod in templates if selector.items() <= pod["metadata"]["labels"].items()]

    (service,) = written.documents("kubernetes/fleet.yaml", "Service")
    (front,) = chosen(service["spec"]["selector"])
    assert front["spec"]["containers"][0]["ports"][0]["containerPort"] == service["spec"]["ports"][0]["targetPort"]
    assert (containers[-1].words[0] == "vllm-router") == bool(settings)
    flags = {"--prefill-selector": "kv_producer", "--decode-selector": "kv_consumer", "--selector": "serve"}
    for flag in [flag for flag in flags if flag in containers[-1].words]:
        (pod,) = chosen(dict([value(containers[-1], flag).split("=")]))
        line = " ".join(pod["spec"]["containers"][0]["command"])
        assert flags[flag] in line and "--headless" not in line
        assert f"--port {value(containers[-1], '--service-discovery-port')}" in line


def test_each_node_starts_its_own_ranks_and_finds_the_leader(deploy):
    leader, *workers = deploy(**WIDE, gpu="gb200", dp=16).containers("kubernetes")
    assert [value(each, "--data-parallel-start-rank") for each in workers] == ["4", "8", "12"]
    assert {value(each, "--data-parallel-address") for each in workers} == {started.LEADER_NAME}
    assert value(leader, "--data-parallel-address") == started.OWN_ADDRESS
    assert ["--headless" in each.words for each in (leader, *workers)] == [False, True, True, True]
    nodes = deploy(model="llama-3.1-405b", tp=8, pp=3, engine="sglang").containers("llm-d")
    assert [(value(each, "--nnodes"), value(each, "--node-rank")) for each in nodes] == [("3", n) for n in "012"]


@pytest.mark.parametrize(("gpu", "has_domain"), [("gb200", True), ("b200", False)])
def test_nodes_of_a_rack_join_by_nvlink_and_others_by_rdma(deploy, gpu, has_domain):
    written = deploy(**WIDE, gpu=gpu, dp=16)
    domains = written.documents("kubernetes/fleet.yaml", "ComputeDomain")
    claims = [each["spec"]["channel"]["resourceClaimTemplate"]["name"] for each in domains]
    assert len(claims) == has_domain
    for pod, _ in pods(written.documents("kubernetes/fleet.yaml", "LeaderWorkerSet")[0]):
        assert [each["resourceClaimTemplateName"] for each in pod["spec"].get("resourceClaims", ())] == claims
        assert ("gpu.clique" in json.dumps(pod), "rdma/ib" in json.dumps(pod)) == (has_domain, not has_domain)


def test_every_platform_has_the_printed_flags_and_release(tmp_path):
    plan = fleetfit.plan(**PLAN, replicas=2, max_num_seqs=37, savings=False, deploy=tmp_path / "a" / "b")
    written, printed = Written(tmp_path / "a" / "b", plan), shlex.split(plan.best.launch["colocated"])
    assert sorted(plan.manifests) == sorted(str(written.folder / path) for path in written.texts)
    for platform in ("kubernetes", "llm-d", "compose"):
        assert written.containers(platform)[0].words[: len(printed)] == printed
        assert "vllm/vllm-openai:v0.31.0" in "".join(text for at, text in written.texts.items() if platform in at)
    assert written.containers("dynamo")[1].words == ["python3", "-m", "dynamo.vllm", "--model", *printed[2:]]


def test_compose_gives_each_replica_its_own_gpus_and_keeps_the_token_out(deploy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    written = deploy(**SPLIT, decode_tp=2)
    *servers, router = written.containers("compose")
    assert [each.variables["CUDA_VISIBLE_DEVICES"] for each in servers] == ["0", "1", "2", "3,4", "5,6"]
    assert {each.variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] for each in servers} == {started.OWN_ADDRESS}
    assert [word for word in router.words if "//" in word] == [f"http://{each.name}:8000" for each in servers]
    assert written.documents("compose/compose.yaml")[0]["services"]["router"]["ports"] == ["127.0.0.1:8000:8000"]
    assert "hf_secret" not in "".join(written.texts.values())


def test_llm_d_scores_as_simulated_and_decodes_behind_its_sidecar(deploy):
    written = deploy(**SPLIT, router="llm-d", decode_router="least-loaded", llm_d_weights="5,1,4")
    values = written.documents("llm-d/values.yaml")[0]["router"]
    config = yaml.safe_load(values["epp"]["pluginsCustomConfig"][values["epp"]["pluginsConfigFile"]])
    types = {each["name"]: each["type"] for each in config["plugins"]}
    prefill, decode = (
        {types[step["pluginRef"]]: step["weight"] for step in profile["plugins"] if "weight" in step}
        for profile in config["schedulingProfiles"]
    )
    assert prefill == {"prefix-cache-scorer": 5, "queue-scorer": 1, "kv-cache-utilization-scorer": 4}
    assert decode == {"active-request-scorer": 1}
    servers, deployments = written.containers("llm-d"), written.documents("llm-d/fleet.yaml")
    assert ["--kv-events-config" in each.words for each in servers] == [True, False]
    (sidecar,) = deployments[1]["spec"]["template"]["spec"]["initContainers"]
    assert {"--port=8000", f"--model-server-port={value(servers[1], '--port')}"} <= set(sidecar["args"])
    for each in deployments:
        assert values["modelServers"]["matchLabels"].items() <= each["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("settings", "platforms", "reason"),
    [
        ({"replicas": 2, "router": "kv-aware"}, "dynamo", "llm-d: its router does not route as kv-aware"),
        ({"replicas": 2, "router": "kv-aware", "engine": "vllm-0.36"}, "", "--engine vllm-0.31"),
        ({"replicas": 1, "router": "kv-aware", "engine": "vllm-0.36"}, "kubernetes llm-d compose", "Dynamo"),
        (WIDE | {"dp": 8, "router": "llm-d"}, "", "one endpoint for all their ranks"),
        ({"replicas": 9, "router": "round-robin"}, "kubernetes dynamo", "more than one machine"),
        ({"replicas": 2, "gpus_per_node": 1}, "kubernetes llm-d dynamo", "more than one machine"),
        (WIDE | {"dp": 16, "gpu": "gb200", "replicas": 5}, "kubernetes llm-d", "80 GPUs would have to be in one rack"),
        ({"replicas": 2, "router": "power-of-two"}, "dynamo", "vLLM's router does not route as power-of-two"),
        (SPLIT, "kubernetes llm-d dynamo compose", "has every replica tokenise each prompt"),
        ({"scheduler": "mlfq"}, "", "no such scheduler"),
        ({"engine": "trtllm"}, "", "vLLM or SGLang"),
        ({"model": "llama-3.1-405b", "tp": 16, "engine": "vllm-0.10"}, "", "from vLLM 0.11.1"),
        ({"autoscale": "queue=2", "autoscale_period": "1m"}, "", "every 15s"),
        ({"admit_ttft": "9s", "max_num_queued_reqs": 99}, "kubernetes llm-d compose", "enforces --admit-ttft:"),
        ({"quantization": "int4"}, "kubernetes llm-d dynamo compose", "replace YOUR-INT4-COPY-OF-llama-3.1-8b"),
    ],
)
def test_what_a_platform_cannot_give_is_left_out_or_named(deploy, settings, platforms, reason):
    written = deploy(**settings)
    assert written.platforms == set(platforms.split())
    assert reason in written.remarks


@pytest.mark.parametrize("settings", [{"replicas": 2}, SPLIT, {"tp": 16}])
def test_hostile_names_stay_text(deploy, tmp_path, settings):
    path = tmp_path / f"{HOSTILE}.json"
    path.write_text(json.dumps(CONFIG))
    written = deploy(**settings, **DRAFTS, model=str(path), draft_model=HOSTILE, draft_method="eagle3")
    assert "dynamo" not in written.platforms and len(written.platforms) >= 2
    for platform in written.platforms:
        servers = [each for each in written.containers(platform) if each.words[0] == "vllm"]
        assert {each.words[2] for each in servers} == {f"YOUR-CHECKPOINT-OF-{HOSTILE}"}
        assert {json.loads(value(each, "--speculative-config"))["model"] for each in servers} == {HOSTILE}
    assert "{{" not in written.texts["llm-d/values.yaml"]
    assert not (tmp_path / "x").exists()


def test_a_class_name_reaches_no_file(deploy, tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(json.dumps({"arrival_s": 0, "prompt_tokens": 9, "output_tokens": 2, "class": HOSTILE}))
    written = deploy(path, count=None, output_tokens=None)
    assert len(written.result.classes) == 1 and len(written.platforms) == 4
    assert "touch" not in "".join(written.texts.values())


def test_a_local_checkpoint_is_mounted(deploy, tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "model.safetensors").touch()
    written = deploy(model=str(folder))
    spec = written.documents("kubernetes/fleet.yaml")[0]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert spec["volumes"][0]["hostPath"]["path"] == str(folder)
    assert container["volumeMounts"][0]["mountPath"] == container["command"][2]
    mount = written.documents("compose/compose.yaml")[0]["services"]["server-1"]["volumes"][1]
    assert (mount["source"], mount["target"]) == (str(folder).replace("$", "$$"), container["command"][2])


def orders(written, platform="kubernetes"):
    jobs = [each["spec"] for each in written.documents(f"{platform}/scaling.yaml", "CronJob")]
    words = [job["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]["args"] for job in jobs]
    return {job["schedule"]: int(each[-1].partition("=")[2]) for job, each in zip(jobs, words, strict=True)}


@pytest.mark.parametrize(
    ("hours", "schedule", "wanted", "warning"),
    [
        # The log begins on a Wednesday at 22:30:20 UTC. A pool grows at the minute before, and shrinks at the next.
        (24, "2h=4,10h=2,23h=1", {"30 0 * * *": 4, "31 8 * * *": 2, "31 21 * * *": 1}, None),
        (168, "2h=4,100h=1", {"30 0 * * 4": 4, "31 2 * * 1": 1}, None),
        (48, "2h=4,3h=1,26h=2,30h=1", {"30 0 * * *": 4, "31 1 * * *": 2, "31 4 * * *": 1}, "repeat each day"),
        (6, "2h=4", None, "keep its peak size"),
    ],
)
def test_a_schedule_follows_the_clock_of_its_log(deploy, tmp_path, hours, schedule, wanted, warning):
    path, start = tmp_path / "log.csv", datetime(2024, 5, 9, 0, 30, 20)
    times = [start + timedelta(seconds=at_s, microseconds=at_s % 7) for at_s in (0, 1_001, hours * 3_600 - 9)]
    path.write_text(
        "timestamp,prompt_tokens,output_tokens\n" + "".join(f"{at.isoformat()}+02:00,9,2\n" for at in times)
    )
    written = deploy(path, count=None, output_tokens=None, replicas=1, schedule=schedule)
    assert written.documents("kubernetes/fleet.yaml")[0]["spec"]["replicas"] == 4
    assert warning in written.remarks if warning else "manifests" not in written.remarks
    if wanted is None:
        assert "kubernetes/scaling.yaml" not in written.texts
        return
    assert orders(written) == orders(written, "dynamo") == wanted
    for document in written.documents("kubernetes/scaling.yaml")[:4]:
        kubernetes_validate.validate(document, "1.34", strict=True)
    assert document["spec"]["timeZone"] == "Etc/UTC"


def test_a_plan_by_period_deploys_its_schedule(tmp_path):
    # A replica serves one request at a time, so only the hour from 7:00 needs more than one.
    rates = ",".join("0.3" if hour == 7 else "0.005" for hour in range(24))
    question = PLAN | {
        "hourly_rates": rates,
        "by": "1h",
        "max_num_seqs": 1,
        "output_tokens": 1000,
        "arrival": "constant",
    }
    question = {name: value for name, value in question.items() if name not in ("count", "rate", "one_off")}
    plan = fleetfit.plan(**question, layout="colocated", savings=False, deploy=tmp_path / "out")
    written, peak = Written(tmp_path / "out", plan), plan.schedule.periods[7].replicas["colocated"]
    assert peak > 1
    assert (orders(written)["57 6 * * *"], list(orders(written).values())[-1]) == (peak, 1)
    assert "replace YOUR-TIME-ZONE" in written.remarks


def test_an_autoscaler_keeps_its_target_and_bounds(deploy):
    settings = {"autoscale": "kv-use=0.6", "min_replicas": 2, "max_replicas": 7, "cooldown": "10m"}
    written = deploy(**WIDE, dp=16, replicas=3, **settings)
    spec = written.documents("kubernetes/scaling.yaml")[0]["spec"]
    (target,) = written.documents("kubernetes/fleet.yaml", spec["scaleTargetRef"]["kind"])
    assert (target["metadata"]["name"], target["spec"]["replicas"]) == (spec["scaleTargetRef"]["name"], 3)
    assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (2, 7)
    # The query adds up the shares of 16 ranks.
    assert spec["triggers"][0]["metadata"]["threshold"] == "9.6"
    assert 'kv_cache_usage_perc{namespace="YOUR-NAMESPACE",pod=~' in spec["triggers"][0]["metadata"]["query"]
    assert "YOUR-PROMETHEUS and YOUR-NAMESPACE" in written.remarks
    assert '"stabilizationWindowSeconds": 600' in json.dumps(spec)


def test_files_are_replaced_only_when_asked(tmp_path):
    folder = tmp_path / "out"
    fleetfit.replay(**SMALL, deploy=folder)
    before = (folder / "kubernetes" / "fleet.yaml").read_text()
    (folder / "dynamo" / "fleet.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"fleet\.yaml exists\. Give --overwrite"):
        fleetfit.replay(**SMALL, replicas=2, deploy=folder)
    assert (folder / "kubernetes" / "fleet.yaml").read_text() == before
    fleetfit.replay(**SMALL | {"engine": "vllm"}, replicas=9, deploy=folder, overwrite=True)
    assert "replicas: 9" in (folder / "kubernetes" / "fleet.yaml").read_text()
    # Ours of the earlier fleet is gone, and the user's own is not.
    assert not (folder / "compose" / "compose.yaml").exists()
    assert (folder / "dynamo" / "fleet.yaml").read_text() == "mine"
    with pytest.raises(InputError, match="is not a folder"):
        fleetfit.replay(**SMALL, deploy=folder / "dynamo" / "fleet.yaml" / "below")
    with pytest.raises(InputError, match="Give --deploy"):
        fleetfit.replay(**SMALL, overwrite=True)


def test_the_command_says_what_it_wrote_and_fails_if_nothing(tmp_path, capsys):
    words = ["replay", "--model", "llama-3.1-8b", "--count", "2", "--replicas", "2", "--deploy"]
    assert main([*words, str(tmp_path / "a")]) == 0
    assert str(tmp_path / "a" / "llm-d" / "values.yaml") in capsys.readouterr().err
    assert main([*words, str(tmp_path / "b"), "--router", "shared-queue"]) == 2
    printed = capsys.readouterr()
    assert "route as shared-queue" in printed.out and "no platform can run" in printed.err
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(("gpu", "node_gpus", "fits"), [("h200", 1, False), ("gb200", 2, False), ("gb200", 72, True)])
def test_a_replica_spans_only_nodes_that_it_is_timed_and_started_on(deploy, gpu, node_gpus, fits):
    settings = {"gpu": gpu, "tp": 8, "gpus_per_node": node_gpus}
    if fits:
        assert len(deploy(**settings).containers("kubernetes")) == 2
    else:
        with pytest.raises(InputError, match=f"8 GPUs is more than the {node_gpus} GPUs? of a node"):
            deploy(**settings)
