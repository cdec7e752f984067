"""`--deploy`: a folder for each platform that can run the simulated fleet, and the reason for each that cannot."""

import re
import textwrap
from collections.abc import Iterable
from os import fspath
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fleetfit.deploy.containers import FleetContainers, Manifest, compose_manifests
from fleetfit.deploy.kubernetes import Calendar, kubernetes_manifests, scaling_manifests
from fleetfit.deploy.stacks import dynamo_manifests, llm_d_manifests
from fleetfit.errors import InputError
from fleetfit.files import FilePath, check_output_path, replacing, write_errors
from fleetfit.scenario.keys import SETTINGS, flatten
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

# Each platform has a title, a function, and the files that it may write.
# They go in a folder of its own, since applying two would start the fleet twice.
_PLATFORMS = {
    "kubernetes": ("plain Kubernetes", kubernetes_manifests, ("fleet.yaml", "scaling.yaml")),
    "llm-d": ("llm-d", llm_d_manifests, ("fleet.yaml", "values.yaml", "scaling.yaml")),
    "dynamo": ("Dynamo", dynamo_manifests, ("fleet.yaml", "scaling.yaml")),
    "compose": ("Compose", compose_manifests, ("compose.yaml",)),
}
_PATHS = [f"{folder}/{name}" for folder, (*_, names) in _PLATFORMS.items() for name in names]
_MARK = "# Written by fleetfit.\n"


class Manifests(NamedTuple):
    """The text of each file, by its path within the folder, and what the user should know about them."""

    texts: dict[str, str]
    left_out: list[str]
    warnings: list[str]


def manifests_of(scenario: Scenario, traffic: Traffic) -> Manifests:
    """`scenario` is as the user and the search left it, as for the printed commands."""
    try:
        fleet = FleetContainers(scenario, resolve_fleet(scenario, traffic))
    except InputError as error:
        return Manifests({}, [f"No files for any platform: {error}"], [])
    texts: dict[str, str] = {}
    left_out = []
    for folder, (title, manifests, _) in _PLATFORMS.items():
        try:
            files = manifests(fleet)
            if "fleet.yaml" in files:
                files |= scaling_manifests(fleet, files["fleet.yaml"].documents, traffic)
        except InputError as error:
            left_out.append(f"No files for {title}: {error}")
        else:
            texts |= {f"{folder}/{name}": _text(manifest) for name, manifest in files.items()}
    warnings = []
    if texts and any(each.schedule for each in fleet.pools) and (warning := Calendar.of(traffic).warning):
        warnings.append(warning)
    is_by_load = any(each.router == "least-loaded" for each in fleet.pools)
    if "kubernetes/fleet.yaml" in texts and is_by_load and fleet.is_disaggregated and not fleet.engine.is_sglang:
        warnings.append(
            "On plain Kubernetes and Compose, vLLM's router has every replica tokenise each prompt, which was not "
            "simulated. For a large fleet or long prompts, use llm-d or Dynamo."
        )
    admission = [SETTINGS[key].flag for key in flatten(Scenario(admission=fleet.scenario.admission))]
    if texts and (untold := [flag for flag in admission if flag not in fleet.pools[0].command().flags]):
        warnings.append(f"Nothing in the manifests enforces {', '.join(untold)}: that takes a gateway.")
    if placeholders := dict.fromkeys(re.findall(r"YOUR-(?:ROCM-RELEASE|[\w.-]*\w)", "".join(texts.values()))):
        warnings.append(f"Before you apply the manifests, replace {' and '.join(placeholders)} in them.")
    return Manifests(texts, left_out, warnings)


def check_folder(folder: FilePath, inputs: Iterable[str | None], *, overwrite: bool) -> None:
    """Refuses, before any work is done, a folder that cannot be written or that has manifests already."""
    if not fspath(folder):
        raise InputError("--deploy needs the name of a folder. Give one, or '.' for the current one.")
    with write_errors(fspath(folder)):
        for path in (Path(folder, name) for name in _PATHS):
            if (path.exists() or path.is_symlink()) and not overwrite:
                raise InputError(f"{path} exists. Give --overwrite to replace it, or choose another folder.")
            # The first part that is missing has to be made.
            missing = next((part for part in reversed(path.parents) if not part.is_dir()), path)
            if missing != path and missing.exists():
                raise InputError(f"cannot write {path}: {missing} is not a folder. Choose another place.")
            check_output_path(missing, inputs)


def write_manifests(folder: FilePath, texts: dict[str, str]) -> tuple[str, ...]:
    """Returns the paths. Our own files of an earlier fleet are removed, so that none is taken for this one's."""
    for name in _PATHS if texts else ():
        path = Path(folder, name)
        with write_errors(path):
            if name in texts:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    file.write(texts[name].encode())
            elif path.is_file() and path.read_bytes().startswith(_MARK.encode()):
                path.unlink()
    return tuple(str(Path(folder, name)) for name in texts)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Go reads YAML 1.2, where more words are numbers, so all but plain words are quoted."""
        is_plain = re.fullmatch(r"[-/]*[A-Za-z][\w./:=-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else "|" if "\n" in text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def _text(manifest: Manifest) -> str:
    lines = (
        f"# {line}\n"
        for comment in manifest.comments
        for line in textwrap.wrap(comment, 118, break_long_words=False, break_on_hyphens=False)
    )
    return "".join([_MARK, *lines, yaml.dump_all(manifest.documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)])
