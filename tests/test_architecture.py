import ast
from graphlib import TopologicalSorter

import pytest
from paths import ROOT

import fleetfit

SOURCE = ROOT / "src" / "fleetfit"
LEAVES = ["errors", "text", "units", "files"]
LAYERS = [
    *LEAVES,
    "scenario",
    "workload",
    "engine",
    "policy",
    "hardware",
    "analysis",
    "simulation",
    "schedulers",
    "execution",
    "deploy",
    "planning",
    "calibration",
    "report",
    "api",
    "cli",
]


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """The modules of ours that each module imports, also inside functions and for type checking alone."""
    paths = {module_name(path): path for path in SOURCE.rglob("*.py")}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in paths:
                submodules = [f"{node.module}.{alias.name}" for alias in node.names]
                found[name] |= {each if each in paths else node.module for each in submodules}
    return found


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(imports, layer):
    modules = [name for name in imports if name.split(".")[1:2] == [layer]]
    imported = {other.split(".")[1] for name in modules for other in imports[name] if "." in other}
    assert modules
    assert imported <= ({"engine"} if layer == "engine" else set(LAYERS[: LAYERS.index(layer) + 1]))


def test_there_is_no_import_cycle(imports):
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("fleetfit.engine.spec") < order.index("fleetfit.api")


def test_every_public_name_loads():
    assert [getattr(fleetfit, name).__name__ for name in fleetfit.__all__] == fleetfit.__all__
