"""The benchmarks are too slow to run here, but must keep up with the names that they use."""

import importlib
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.stem for path in BENCHMARKS.glob("*.py") if '"__main__"' in path.read_text("utf-8"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_benchmark_loads(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    # Only the accuracy page's plots need it, and it is an extra.
    for module in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, MagicMock())
    assert callable(importlib.import_module(name).main)
