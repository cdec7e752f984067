"""Checks what --deploy writes against the platforms' own schemas and tools, and the servers' own parsers.

    python benchmarks/servers/manifests.py FOLDER [SERVER ...] [--checkout PROJECT=PATH] [--without PROJECT]

FOLDER holds the servers' environments, and a clone of each project that is not given. No cluster or daemon is used.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import jsonschema
import kubernetes_validate
import yaml
from commands import Case, check, resolve, simulated, simulated_proxy
from configs import write_drafter, write_model
from started import LEADER_NAME, Started, in_compose, in_kubernetes

from fleetfit.deploy.manifests import manifests_of
from fleetfit.deploy.stacks import DYNAMO_ENGINE, DYNAMO_RELEASE, LLM_D_RELEASE
from fleetfit.errors import InputError
from fleetfit.scenario.keys import changed
from fleetfit.simulation.fleet import Fleet
from fleetfit.simulation.traffic import Traffic

_KUBERNETES = "1.34"
_PROJECTS = {
    "lws": ("kubernetes-sigs/lws", "v0.10.0"),
    "llm-d": ("llm-d/llm-d-router", LLM_D_RELEASE),
    "dynamo": ("ai-dynamo/dynamo", f"v{DYNAMO_RELEASE}"),
    "dra": ("NVIDIA/k8s-dra-driver-gpu", "v0.4.0"),
    "keda": ("kedacore/keda", "v2.20.2"),
    "compose": ("compose-spec/compose-spec", "170098ba07d9f53c383a41bfd4c5166b0a4529a6"),
}
_CRDS = {
    "LeaderWorkerSet": ("lws", "config/crd/bases/leaderworkerset.x-k8s.io_leaderworkersets.yaml"),
    "DynamoGraphDeployment": ("dynamo", "deploy/operator/config/crd/bases/nvidia.com_dynamographdeployments.yaml"),
    "ComputeDomain": ("dra", "deployments/helm/dra-driver-nvidia-gpu/crds/resource.nvidia.com_computedomains.yaml"),
    "ScaledObject": ("keda", "config/crd/bases/keda.sh_scaledobjects.yaml"),
}
_ENGINES = ("vllm-0.36", "vllm-0.26", DYNAMO_ENGINE, "sglang")
_SPLIT = {"prefill": 3, "decode": 2}
_WIDE = {"model": "deepseek-v3", "enable_expert_parallel": True}
_DRAFTS = {"replicas": 2, "draft_tokens": 2, "draft_acceptance": 0.7}
_DAY = {"hourly_rates": ",".join(["0.001"] * 24)}
_FLEETS = [
    {},
    *({"replicas": 3, "router": name} for name in ("least-loaded", "round-robin", "random", "power-of-two")),
    *({"replicas": 3, "router": name} for name in ("session-affinity", "kv-aware", "llm-d", "llm-d-approximate")),
    _DRAFTS | {"tp": 4, "kv_offloading_size": "400GiB", "draft_model": "local/eagle3-head"},
    _SPLIT,
    _SPLIT | {"prefill_tp": 1, "decode_tp": 2, "router": "round-robin", "decode_router": "random"},
    _SPLIT | {"router": "kv-aware", "kv_overlap_weight": 2, "enable_prefix_caching": True},
    _SPLIT | {"router": "llm-d", "enable_prefix_caching": True},
    _SPLIT | {"router": "session-affinity", "kv_offloading_size": "400GiB"},
    _SPLIT | {"prefill_gpu": "b200", "decode_gpu": "h200"},
    _SPLIT | {"model": "qwen3.5-27b"},
    {"model": "llama-3.1-405b", "tp": 16, "replicas": 2},
    {"model": "llama-3.1-405b", "tp": 8, "pp": 2, "gpu": "gb200"},
    _WIDE | {"dp": 8, "replicas": 2, "router": "kv-aware"},
    _WIDE | {"tp": 4, "dp": 8, "gpu": "h100", "max_num_seqs": 64, "max_num_batched_tokens": 2048},
    _WIDE | {"tp": 16, "dp": 2},
    _WIDE | _SPLIT | {"prefill_dp": 8, "decode_dp": 16},
    _WIDE | _SPLIT | {"quantization": "fp4", "draft_tokens": 2, "prefill_dp": 4, "decode_dp": 16, "gpu": "gb200"},
    {"replicas": 2, "gpu": "mi300x"},
    _SPLIT | _DAY | {"schedule": "417m=5,19h=2", "prefill_schedule": "477m=4,18h=3"},
    {"replicas": 2, "autoscale": "concurrency=40", "cooldown": "10m"},
    _WIDE | {"dp": 16, "autoscale": "kv-use=0.6"},
]
# The parsers need this many, so that the check cannot pass by leaving the files out.
_LEAST_COMMANDS = 40


class Schemas:
    """The checks of one file. Each returns its faults, and counts what it checked."""

    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self._folder, self._arguments, self._given = folder, arguments, dict(arguments.checkout)
        self._seen: set[str] = set()
        self.counts: Counter[str] = Counter()

    def faults(self, path: str, text: str) -> list[str]:
        documents = list(yaml.load_all(text, yaml.CSafeLoader))
        try:
            if path.endswith("values.yaml"):
                documents = self._rendered(text, documents[0])
            elif path.startswith("compose"):
                documents = self._compose(text, documents[0])
            for document in documents:
                self._object(document)
        except (jsonschema.ValidationError, kubernetes_validate.ValidationError) as error:
            return [f"{'.'.join(map(str, error.path))}: {error.message[:300]}"]
        except subprocess.CalledProcessError as error:
            return [error.stderr.strip()]
        except LookupError as error:
            return [str(error)]
        return []

    def _is_new(self, value: object) -> bool:
        text, before = json.dumps(value), len(self._seen)
        self._seen.add(text)
        return len(self._seen) > before

    def _object(self, document: dict) -> None:
        kind = document["kind"]
        if not self._is_new(document):
            return
        if kind not in _CRDS:
            kubernetes_validate.validate(document, _KUBERNETES, strict=True)
            self.counts[f"objects, by the schemas of Kubernetes {_KUBERNETES}"] += 1
        elif checkout := self._checkout(_CRDS[kind][0]):
            _crd_validator(checkout / _CRDS[kind][1], document["apiVersion"]).validate(document)
            self.counts[f"of {kind}, by its CRD"] += 1
        else:
            self.counts[f"of {kind} NOT CHECKED by its CRD"] += 1
        for component in document.get("spec", {}).get("components", ()):
            self._object({"apiVersion": "v1", "kind": "PodTemplate", "template": component["podTemplate"]})

    def _rendered(self, text: str, values: dict) -> list[dict]:
        """The chart has no schema. Its values must be ones that it reads, and its plugins ones that the router has."""
        if not (checkout := self._checkout("llm-d")) or not self._is_new(values):
            return []
        chart, templates, source = _chart(checkout, self._folder)
        config = yaml.safe_load(values["router"]["epp"].pop("pluginsCustomConfig")["fleetfit.yaml"])
        for key in {*values["router"], *(key for part in values["router"].values() for key in part)}:
            if f".{key}" not in templates:
                raise LookupError(f"the chart does not read {key}")
        wanted = [f'= "{plugin["type"]}"' for plugin in config["plugins"]] + [f'json:"{key}' for key in _keys(config)]
        if missing := [
            word for word in wanted if word not in source and word not in ('json:"apiVersion', 'json:"kind')
        ]:
            raise LookupError(f"the router's source has no {missing[0]}")
        printed = _run([self._arguments.helm, "template", "fleet", chart, "-f", "-"], text)
        self.counts["files of values, by helm and llm-d's chart"] += 1
        return [document for document in yaml.load_all(printed, yaml.CSafeLoader) if document]

    def _compose(self, text: str, document: dict) -> list[dict]:
        if (checkout := self._checkout("compose")) and self._is_new(document):
            jsonschema.validate(document, json.loads((checkout / "schema/compose-spec.json").read_text()))
            read = json.loads(
                _run([*shlex.split(self._arguments.compose), "-f", "-", "config", "--format", "json"], text)
            )
            # It prints a literal dollar sign doubled again, and nothing for a variable that is not set.
            for name, service in document["services"].items():
                if read["services"][name]["entrypoint"] != service["entrypoint"]:
                    raise LookupError(f"Compose changes the words of {name}")
            self.counts["Compose files, by the specification's schema and by Compose"] += 1
        return []

    def _checkout(self, project: str) -> Path | None:
        if project in self._arguments.without:
            return None
        path = Path(self._given.get(project, self._folder / "checkouts" / "-".join((project, _PROJECTS[project][1]))))
        if project not in self._given and not (path / "README.md").exists():
            repository, reference = _PROJECTS[project]
            subprocess.run(["git", "init", "--quiet", path], check=True)
            fetch = ["fetch", "--depth", "1", f"https://github.com/{repository}", reference]
            for words in (fetch, ["checkout", "--quiet", "FETCH_HEAD"]):
                subprocess.run(["git", "-C", path, *words], check=True)
        return path


def _run(words: list, text: str) -> str:
    return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys(item)


@cache
def _chart(checkout: Path, folder: Path) -> tuple[Path, str, str]:
    """Returns the chart with the library that it depends on, the text of their templates, and the router's source."""
    chart, charts = folder / "llm-d-chart", checkout / "config/charts"
    shutil.rmtree(chart, ignore_errors=True)
    shutil.copytree(charts / "llm-d-router-standalone", chart)
    shutil.copytree(charts / "routerlib", chart / "charts/router")
    source = [path for part in ("pkg", "apix") for path in (checkout / part).rglob("*.go") if "_test" not in path.name]
    return chart, *("".join(path.read_text() for path in paths) for paths in (chart.rglob("templates/*"), source))


@cache
def _crd_validator(path: Path, api_version: str) -> jsonschema.Draft7Validator:
    """As kubectl does by default, it refuses a field that the schema does not name."""

    def close(schema: dict) -> None:
        if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
            schema.setdefault("additionalProperties", False)
        for inner in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
            close(inner)

    crd = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
    (version,) = (
        each for each in crd["versions"] if f"{crd['group']}/{each['name']}" == api_version and each["served"]
    )
    close(schema := version["schema"]["openAPIV3Schema"])
    return jsonschema.Draft7Validator(schema)


def written(engine: str, options: dict) -> tuple[dict, Fleet, dict[str, str]]:
    """Returns the settings of a fleet, the fleet, and its files."""
    settings = {"model": "llama-3.1-8b", "gpu": "h200", "engine": engine} | options
    scaling = {key: settings.pop(key) for key in ("hourly_rates", "schedule", "prefill_schedule") if key in settings}

    def files(scenario, _):
        if scaling:
            day = {"workload.hourly_rates": scaling["hourly_rates"], "workload.count": None, "workload.rate": None}
            scenario = changed(scenario, day | {f"scaling.{key}": scaling[key] for key in scaling if key not in _DAY})
        return manifests_of(scenario, Traffic(scenario.workload)).texts

    return settings, *resolve(settings, files)


def cases(engine: str, root: Path, only: str, refusals: list[str]) -> Iterator[Case]:
    """Yields each distinct container as a line for Bash, with what its server should make of it."""
    seen = set()
    for options in _FLEETS:
        title = " ".join(f"{key}={value}" for key, value in options.items() if key not in _DAY)
        if only not in title or options.get("gpu") == "mi300x":
            continue
        try:
            settings, fleet, texts = written(engine, options)
        except InputError as error:
            refusals.append(f"{title}: {error}")
            continue
        write_model(root, settings["model"], fleet.model)
        if drafter := settings.get("draft_model"):
            write_drafter(root, drafter, fleet.model, is_eagle3=True)
        for path, text in texts.items():
            platform, name = path.split("/")
            documents = list(yaml.load_all(text, yaml.CSafeLoader))
            if name not in ("fleet.yaml", "compose.yaml") or (engine == DYNAMO_ENGINE) != (platform == "dynamo"):
                continue
            containers = list(
                in_compose(documents[0], root) if platform == "compose" else in_kubernetes(documents, root)
            )
            for container in containers:
                case = _case(f"{platform} {title}", fleet, settings, container, containers, documents)
                if (case.command, case.gpu) not in seen:
                    seen.add((case.command, case.gpu))
                    yield case


def _case(title: str, fleet: Fleet, settings: dict, own: Started, everyone: list[Started], documents: list) -> Case:
    part = re.search("(prefill|decode|server|worker|router|frontend)(-\\d+)?$", own.name)[1]
    pool = fleet.decode_pool if part == "decode" else fleet.prefill_pool
    words, nodes = own.words, sum(other.name == own.name for other in everyone)
    if part == "frontend":
        router = pool.router if pool.spec.replicas > 1 else "least-loaded"
        wanted = {"router": router.replace("kv-aware", "kv"), "kv_overlap_weight": settings.get("kv_overlap_weight", 1)}
    elif part == "router":
        wanted = {"policies": simulated_proxy(fleet)["policies"]} | _replicas_found(title, everyone)
    else:
        if title.startswith("dynamo"):
            (component,) = (each for each in documents[-1]["spec"]["components"] if each["name"] == own.name)
            nodes = component.get("multinode", {}).get("nodeCount", 1)
            words = [*words, *_operators_flags(pool.parallelism, nodes)]
        wanted = simulated(fleet, pool, own.rank, nodes, settings)
        wanted["port"] = 8200 if title.startswith("llm-d") and part == "decode" else 8000
        if title.startswith("dynamo"):
            wanted.pop("address", None)
            wanted["kv_events"] = pool.router == "kv-aware" and part != "decode"
        elif pool.engine.is_sglang:
            wanted["address"] = "0.0.0.0"
    # The parsers are offline, and cannot look a name up.
    words = [word.replace(LEADER_NAME, "192.0.2.2") for word in words]
    variables = [f"{name}={shlex.quote(value)}" for name, value in own.variables.items() if name[:3] in ("VLL", "SGL")]
    return Case(title, " ".join([*variables, shlex.join(words)]), pool.gpu, wanted)


def _replicas_found(title: str, everyone: list[Started]) -> dict:
    names = list(dict.fromkeys(each.name for each in everyone if not each.name.endswith("router")))
    if not title.startswith("compose"):
        return {"selectors": [{"fleetfit/serves": name} for name in names]}
    keys = {"urls": "server", "prefill_urls": "prefill", "decode_urls": "decode"}
    return {key: [f"http://{name}:8000" for name in names if name.startswith(part)] for key, part in keys.items()}


def _operators_flags(parallelism, nodes: int) -> list[str]:
    """Enough of what Dynamo's operator adds on the first node for vLLM to count the nodes."""
    if nodes == 1:
        return []
    is_spread = parallelism.dp < nodes
    return ["--nnodes", str(nodes)] if is_spread else ["--data-parallel-size-local", str(parallelism.dp // nodes)]


def check_schemas(folder: Path, arguments: argparse.Namespace) -> bool:
    schemas, files, wrong = Schemas(folder, arguments), {}, 0
    with tempfile.TemporaryDirectory() as directory:
        hostile = Path(directory, "a: $(HOME) ${HOME} {{ .Values }} 'b' #1")
        hostile.mkdir()
        odd = [_DRAFTS | {"draft_model": name} for name in (str(hostile), hostile.name, "1e3")]
        for engine in (DYNAMO_ENGINE, "sglang"):
            for options in _FLEETS + odd:
                files |= {text: path for path, text in written(engine, options)[2].items()}
    for text, path in files.items():
        for fault in schemas.faults(path, text):
            wrong += 1
            print(f"WRONG {path}: {fault}")
    counts = dict(schemas.counts)
    planted = [
        ("kubernetes/fleet.yaml", "kind: Deployment", "  replicas:", "  replica:"),
        ("kubernetes/fleet.yaml", "kind: LeaderWorkerSet", "leaderTemplate:", "leadTemplate:"),
        ("llm-d/scaling.yaml", "kind: ScaledObject", "minReplicaCount: 1", "minReplicaCount: one"),
        ("llm-d/values.yaml", "max-score-picker", "type: max-score-picker", "type: max-picker"),
        ("compose/compose.yaml", "NODE_IP", "$${NODE_IP?}", "${NODE_IP}"),
    ]
    caught = sum(
        bool(
            schemas.faults(path, next(text for text in files if files[text] == path and sign in text).replace(*change))
        )
        for path, sign, *change in planted
    )
    print(
        f"{len(files) - wrong} of {len(files)} distinct files pass. "
        f"{caught} of {len(planted)} planted faults were caught."
    )
    print("".join(f"  {count} {what}\n" for what, count in counts.items()), end="")
    return not wrong and caught == len(planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"Default: schemas, {', '.join(_ENGINES)}.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Parse only fleets with this text, as in dp=16.")
    parser.add_argument("--checkout", action="append", default=[], type=lambda text: text.split("=", 1))
    parser.add_argument("--without", action="append", default=[], choices=_PROJECTS, help="Skip this one's schema.")
    parser.add_argument("--helm", default="helm", metavar="COMMAND")
    parser.add_argument("--compose", default="docker compose", metavar="COMMAND")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    passed = [
        check_schemas(folder, arguments)
        if name == "schemas"
        else check(folder, name, arguments.only, cases, _LEAST_COMMANDS // (2 if name == DYNAMO_ENGINE else 1))
        for name in arguments.servers or ("schemas", *_ENGINES)
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
