"""The benchmarks are too slow to run here in full, but must keep up with the names that they use."""

import importlib
import sys
from unittest.mock import MagicMock

import pytest
from paths import ROOT

from fleetfit.scenario.loading import load_scenario

BENCHMARKS = ROOT / "benchmarks"
SCRIPTS = sorted(path.stem for path in BENCHMARKS.glob("*.py") if '"__main__"' in path.read_text("utf-8"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_benchmark_loads(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    # Only the accuracy page's plots need it, and it is an extra.
    for module in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, MagicMock())
    assert callable(importlib.import_module(name).main)


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("long_run")


@pytest.mark.parametrize("seed", [0, 2, 4, 5])
def test_a_share_of_the_long_run_benchmark(long_run, seed):
    row = long_run.check(seed)
    assert (row["unstable"], row["refuses"], row["cheaper"]) == (False, False, None)
    assert row["share_of_limit"] <= 1.1


def test_the_long_run_benchmark_sees_a_fleet_that_is_too_small(long_run):
    # A replica serves 10 a second.
    question = {"step_time": "100ms", "max_num_seqs": 1, "output_tokens": 1, "rate": 21, "slo": "ttft.p99<=5s"}
    runs = [long_run.LongRun(load_scenario(settings=question | {"replicas": n}), 1, 20_000) for n in (2, 3)]
    assert [(run.is_unstable, run.share_of_limit > 1) for run in runs] == [(True, True), (False, False)]
