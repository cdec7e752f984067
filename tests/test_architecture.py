import ast

import pytest
from paths import ROOT

import fleetfit

SOURCE = ROOT / "src" / "fleetfit"
LEAVES = ["errors", "limits", "text", "units", "files", "policy"]
LAYERS = [
    *LEAVES,
    "scenario",
    "workload",
    "engine",
    "hardware",
    "analysis",
    "simulation",
    "execution",
    "deploy",
    "planning",
    "calibration",
    "report",
    "api",
    "cli",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fleetfit."):
            yield node.module.split(".")[1]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    paths = list((SOURCE / layer).rglob("*.py")) or [SOURCE / f"{layer}.py"]
    allowed = {"engine"} if layer == "engine" else set(LAYERS[: LAYERS.index(layer) + 1])
    assert {imported for path in paths for imported in imported_layers(path)} <= allowed


def test_every_public_name_loads():
    assert [getattr(fleetfit, name).__name__ for name in fleetfit.__all__] == fleetfit.__all__
