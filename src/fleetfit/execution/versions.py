"""The code that decides a result, apart from the scenario."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from fleetfit.errors import InputError


@cache
def versions() -> dict[str, str]:
    """NumPy's random streams may change with its release. The digest tells apart builds of one fleetfit release."""
    from importlib import metadata

    try:
        release = metadata.version("fleetfit")
    except metadata.PackageNotFoundError:
        release = "from source"
    return {
        "fleetfit": f"{release} (build {_source_digest()})",
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "NumPy": np.__version__,
    }


def check_versions(ours: dict[str, str], theirs: dict[str, str], who: str) -> None:
    for name, version in ours.items():
        if theirs.get(name) != version:
            found = f"{name} {theirs[name]}" if name in theirs else f"no {name} that can take tasks"
            raise InputError(
                f"{who} has {found}, and this is {name} {version}. Install the same on both, and restart it."
            )


def _source_digest() -> str:
    root = Path(__file__).parents[1]
    paths = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(root).as_posix() for path in paths if path.suffix in (".py", ".toml")):
        digest.update(name.encode() + (root / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]
